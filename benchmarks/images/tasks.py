"""The quality and cost of degradations, 16-bit images and fine-tuning, measured on test images. It resumes.

Parts: `scratch` and `tuned` train and score, `steps` times a training step, `loading` times the loading of large
images, and `parsing` times the rejection of huge architectures. Without a part, it prints the recorded results.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import torch
from PIL import Image

import sr_moo
from benchmarks import common
from sr_moo.data.dataset import load_images
from sr_moo.data.dataset_layout import find_pairs
from sr_moo.images import read_rgb
from sr_moo.space import parse_model
from sr_moo.training.initialization import build_initial_network
from sr_moo.training.loop import Trainer
from sr_moo.training.recipes import get_retraining_recipes

STEPS = 5000
# name -> (bit depth of a grayscale copy of the images or None, training settings)
TASKS = {
    "clean": (None, {}),
    "jpeg": (None, {"degrade": "jpeg"}),
    "noise x1": (None, {"degrade": "noise", "scale": 1}),
    "grey 8": (8, {"channels": 1}),
    "grey 12": (12, {"channels": 1}),
}
SCRATCH_TASKS = {"swift": list(TASKS), "micro": ["jpeg"]}
FINE_TUNING_TASKS = {"swift": ["jpeg", "noise x1", "grey 12"], "micro": ["jpeg"]}
HUGE_ARCHITECTURES = [(" ", 100_000), (" ", 19_000), ("S_2_8_8 ", 100_000), ("RDN ", 4000)]
MAX_PARSING_SECONDS = 0.5
LOADING_SCRIPT = """
import json, sys, time
from sr_moo.data.dataset import load_images
cpu, wall = time.process_time(), time.perf_counter()
load_images(sys.argv[1], None, 2, 32)
print(json.dumps({"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}))
"""


def convert_bit_depth(directory, bits, work_directory):
    """Return a copy of the green channel of the images in `directory` with `bits` bits, or `directory` for None."""
    if bits is None:
        return directory
    output_directory = work_directory / f"grey-{bits}" / Path(directory).name
    output_directory.mkdir(parents=True, exist_ok=True)
    for index, pair in enumerate(find_pairs(Path(directory), 2)):
        path = output_directory / f"{index}.png"
        if not path.exists():
            levels = np.round(read_rgb(pair.hr)[..., 1] / 255 * (2**bits - 1))
            Image.fromarray(levels.astype(np.uint8 if bits == 8 else np.uint16)).save(path)
    return output_directory


def train_model(network, task, seed, tuned, arguments):
    bits, settings = TASKS[task]
    directories = {name: convert_bit_depth(getattr(arguments, name), bits, arguments.runs) for name in ("train", "val")}
    initialization = {"architecture": network, "steps": STEPS}
    if tuned:
        initialization = {"init": network, "steps": STEPS // 5}
    out = arguments.runs / f"{network}-{task.replace(' ', '-')}-{seed}-{tuned or 'scratch'}.safetensors"
    return sr_moo.train(
        **initialization, **directories, **settings, seed=seed, out=out, threads=1, device="cpu", verbose=False
    )


def compute_test_psnr(model, task, arguments):
    """Return the mean PSNR of `model` over all test images."""
    bits, settings = TASKS[task]
    directories = [convert_bit_depth(directory, bits, arguments.runs) for directory in arguments.test]
    scores = sr_moo.evaluate(model, directories, scale=settings.get("scale", 2), degrade=settings.get("degrade"))
    return round(fmean(image.psnr for dataset in scores.datasets for image in dataset.by_image), 3)


def measure_quality(tuned, arguments):
    """Train and score each task. `tuned` labels the initial weights of a fine-tuning, and is None from scratch."""
    completed_jobs = {(row["network"], row["task"], row["seed"], row["tuned"]) for row in common.read_records("images")}
    tasks = FINE_TUNING_TASKS if tuned else SCRATCH_TASKS
    jobs = [(name, task, seed) for seed in arguments.seeds for name in arguments.networks for task in tasks[name]]
    for network, task, seed in jobs:
        if (network, task, seed, tuned) in completed_jobs:
            continue
        result = train_model(network, task, seed, tuned, arguments)
        if arguments.test:
            row = {"network": network, "task": task, "seed": seed, "tuned": tuned, "validation": round(result.psnr, 3)}
            test_task = "jpeg" if task == "clean" else task
            scores = {
                "test": compute_test_psnr(result.path, test_task, arguments),
                "bicubic": compute_test_psnr("bicubic", test_task, arguments),
            }
            common.append_record("images", row | {"tested on": test_task} | scores)


def measure_steps(arguments):
    """Measure the CPU milliseconds per training step of `swift`, a network for which patch sampling is significant."""
    model = parse_model("swift")
    recipe = get_retraining_recipes(model)["fast"]
    trainers = {}
    for degrade in (None, "jpeg", "photo"):
        images, _ = load_images(arguments.train, arguments.val, 2, recipe.patch, degrade=degrade)
        trainers[degrade or "none"] = Trainer(build_initial_network(model, 2, recipe, 0), images, recipe, STEPS, 0)
    times = {name: [] for name in trainers}
    for _ in range(6):
        for name, trainer in trainers.items():
            start_time = time.process_time()
            trainer.run_until(trainer.step + 128)
            times[name].append(round((time.process_time() - start_time) / 128 * 1000, 2))
    return {name: values[1:] for name, values in times.items()}


def measure_loading(arguments):
    """Measure the seconds to load --count PNG files, which are hard links to 20 shifted copies of --photo."""
    directory = arguments.runs.absolute() / f"large-{arguments.count}"
    directory.mkdir(exist_ok=True)
    photo = read_rgb(arguments.photo)
    for index in range(arguments.count):
        path = directory / f"{index}.png"
        if path.exists():
            continue
        if index < 20:
            Image.fromarray(np.roll(photo, 97 * index, 1)).save(path, compress_level=1)
        else:
            path.hardlink_to(directory / f"{index % 20}.png")
    output = subprocess.check_output([sys.executable, "-c", LOADING_SCRIPT, directory], cwd=Path(__file__).parents[2])
    return json.loads(output) | {"count": arguments.count}


def measure_parsing(arguments):
    """Measure the CPU seconds in which each of `HUGE_ARCHITECTURES` is rejected, and fail if their sum is too high."""
    seconds = {}
    for token, count in HUGE_ARCHITECTURES:
        start_time = time.process_time()
        with suppress(sr_moo.InputError):
            sr_moo.Architecture.parse(token * count)
        seconds[f"{token!r} * {count}"] = round(time.process_time() - start_time, 4)
    if sum(seconds.values()) >= MAX_PARSING_SECONDS:
        sys.exit(f"Parsing took {seconds} CPU seconds, but their sum must be below {MAX_PARSING_SECONDS}.")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["scratch", "tuned", "steps", "loading", "parsing"])
    common.add_image_arguments(parser)
    parser.add_argument("--test", nargs="+", help="the data sets to score on; without them it only trains")
    parser.add_argument("--networks", nargs="+", choices=SCRATCH_TASKS, default=list(SCRATCH_TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--photo", help="a large photo, for loading")
    parser.add_argument("--count", type=int, default=800, help="how many files to load")
    parser.add_argument("--runs", type=Path, default=Path("runs/images"))
    arguments = parser.parse_args()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for part in arguments.parts:
        if part in ("scratch", "tuned"):
            measure_quality("shipped" if part == "tuned" else None, arguments)
        else:
            measurements = {"steps": measure_steps, "loading": measure_loading, "parsing": measure_parsing}[part](
                arguments
            )
            common.save_results("images", common.load_results("images") | {part: measurements})
    print(pd.DataFrame(common.read_records("images")).to_string(), json.dumps(common.load_results("images")), sep="\n")


if __name__ == "__main__":
    main()
