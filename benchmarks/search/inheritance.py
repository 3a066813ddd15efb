"""Inherited weights against a training from scratch in seven domains, and the noise between seeds with a teacher.

    python -m benchmarks.search.inheritance --train DIR --val DIR --screenshots TRAIN_DIR VAL_DIR

Both networks are pruned from their parents, which is the harder case. Scores are on validation crops. Each training is
appended to results/inheritance.jsonl, so the script resumes, and it prints the tables of docs/method.md.
"""

import argparse
import string
import tempfile
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from PIL import Image, ImageDraw, ImageFont

from benchmarks.common import add_image_arguments, append_record, describe_hardware, read_records
from sr_moo.evaluation import Request
from sr_moo.images import read_rgb
from sr_moo.space import Architecture
from sr_moo.training.evaluator import TorchEvaluator
from sr_moo.utils.allocator import retain_freed_memory

ARCHITECTURES = {
    "gated": "X_4_4_3_16 width=16 frame=minimal symmetry=4",
    "plain": "L_1_1_16 L_3_3_16 L_1_3_14 width=16 frame=minimal",
}
DOMAINS = ("photos", "screenshots", "text", "grey 16-bit", "JPEG", "heavy noise", "x1 denoising")
STEPS, LONG_STEPS, SEEDS, TEACHER_SEEDS = 100, 400, range(2), range(4)
LONG_DOMAINS = ("heavy noise", "x1 denoising")
TEACHER = "micro"
KEY_NAMES = ("domain", "network", "init", "teacher", "steps", "seed")


def write_text_pages(directory, seeds):
    """Write a page of random black words on white for each of `seeds`."""
    directory.mkdir()
    for seed in seeds:
        rng, page = np.random.default_rng(seed), Image.new("RGB", (256, 256), "white")
        size = int(rng.integers(12, 28))
        for top in range(0, page.height, size + 2):
            line = "".join(rng.choice(list(string.ascii_letters + string.digits + " " * 12), 60))
            ImageDraw.Draw(page).text((0, top), line, "black", ImageFont.load_default(size))
        page.save(directory / f"{seed}.png")
    return directory


def write_grey_frames(directory, source_directory):
    """Write the images of `source_directory` as a camera's raw frames: grey, 16-bit and linear in light."""
    directory.mkdir()
    for path in sorted(Path(source_directory).iterdir()):
        linear = ((read_rgb(path) / 255) ** 2.2).mean(2)
        tifffile.imwrite(directory / f"{path.stem}.tif", (linear * 65535).round().astype(np.uint16))
    return directory


def build_image_settings(arguments, scratch_directory):
    """Return the settings of each domain."""
    photos = {"train": arguments.train, "val": arguments.val}
    return {
        "photos": photos,
        "screenshots": dict(zip(photos, arguments.screenshots, strict=True)),
        "text": {
            "train": write_text_pages(scratch_directory / "text-train", range(16)),
            "val": write_text_pages(scratch_directory / "text-val", range(16, 21)),
        },
        "grey 16-bit": {
            "channels": 1,
            **{split: write_grey_frames(scratch_directory / f"grey-{split}", path) for split, path in photos.items()},
        },
        "JPEG": photos | {"degrade": "jpeg"},
        "heavy noise": photos | {"degrade": "noise=25"},
        "x1 denoising": photos | {"degrade": "noise=15", "scale": 1},
    }


def list_trainings():
    """List each training as a tuple with the fields of `KEY_NAMES`, those with the first seed first."""
    inits = ("auto", "none")
    trainings = [
        *product(DOMAINS, ARCHITECTURES, inits, ["none"], [STEPS], SEEDS),
        *product(LONG_DOMAINS, ARCHITECTURES, inits, ["none"], [LONG_STEPS], SEEDS[:1]),
        *product(["photos"], ["gated"], inits, ["none", TEACHER], [STEPS], TEACHER_SEEDS),
    ]
    return sorted(dict.fromkeys(trainings), key=lambda training: training[-1])


def run_trainings(settings_by_domain):
    @cache
    def build_evaluator(domain, init, teacher):
        teacher = None if teacher == "none" else teacher
        return TorchEvaluator(**settings_by_domain[domain], init=init, teacher=teacher, val_crops=20, device="cpu")

    finished = {tuple(record[name] for name in KEY_NAMES) for record in read_records("inheritance")}
    for training in list_trainings():
        if training in finished:
            continue
        domain, network, init, teacher, steps, seed = training
        evaluator = build_evaluator(domain, init, teacher)
        architecture = Architecture.parse(f"{ARCHITECTURES[network]} channels={evaluator.channels}")
        record = dict(zip(KEY_NAMES, training, strict=True)) | {
            "psnr": round(evaluator.evaluate(Request(architecture, steps, seed)).psnr, 3),
            "bicubic": round(evaluator.bicubic_psnr, 3),
            "parent": evaluator.get_parent(architecture),
            "parents": evaluator.settings.get("initial weights"),
            "hardware": describe_hardware(),
        }
        append_record("inheritance", record)


def print_tables():
    records = pd.DataFrame(read_records("inheritance"))
    untaught = records[(records["teacher"] == "none") & records["seed"].isin(SEEDS)]
    scores = untaught.pivot(index=["steps", "domain", "network", "seed"], columns="init", values="psnr")
    margins = (scores["auto"] - scores["none"]).groupby(["steps", "domain", "network"])
    print("The margin of inheriting, in dB:", margins.agg(["mean", "min", "max", "count"]).round(2), sep="\n")
    photos = records.query("domain == 'photos' and network == 'gated' and steps == @STEPS")
    by_teacher = photos.groupby(["init", "teacher"])["psnr"].agg(["mean", "std", "count"]).round(3)
    print("PSNR over seeds, by teacher:", by_teacher, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_image_arguments(parser)
    parser.add_argument("--screenshots", nargs=2, required=True, help="directories of training and validation images")
    arguments = parser.parse_args()
    retain_freed_memory()
    with tempfile.TemporaryDirectory() as directory:
        run_trainings(build_image_settings(arguments, Path(directory)))
    print_tables()


if __name__ == "__main__":
    main()
