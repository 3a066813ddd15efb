"""Train the pretrained models, and with --test, put them into the package with their scores and latencies.

It resumes, also from the files in the package. Each command starts from scratch or from a file that an earlier one
wrote, and may have another as its teacher. The test images are read only for a model that is finished, and only once.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import sr_moo
from benchmarks import common
from benchmarks.models.stages import DCTLSA, STAGES, format_command, get_final_stage, is_derived_from, list_lineage
from sr_moo.networks.model_file import compute_weights_digest, read_training_metadata
from sr_moo.space.pretrained import (
    PRETRAINED_ARCHITECTURES,
    PRETRAINED_DIRECTORY,
    PRETRAINED_SCALES,
    get_pretrained_path,
)
from sr_moo.utils.file_io import write_atomically

TRAINING_IMAGES = (
    "T91 (Yang et al.), 20 images of General100 (Dong et al.) and 135 downscaled images of DIV2K "
    "(Agustsson and Timofte, for academic research only)"
)
ADDED_IMAGES = (
    "; and photos of Sun-Hays80 (Sun and Hays, no stated licence), CLIC 2025 (Unsplash licence) and gb82 (CC0)"
)
TEACHER = "DCTLSA (Zeng et al., 2023, github.com/zengkun301/DCTLSA, Apache-2.0), directly or through another model"


def train_stage(stage, arguments):
    if (path := arguments.runs / f"{stage}.safetensors").exists():
        return
    for row in sr_moo.models():
        if row["commands"][-1] == format_command(stage):
            shutil.copyfile(get_pretrained_path(row["name"], row["scale"]), path)
            return
    for dependency in filter(STAGES.__contains__, STAGES[stage][:2]):
        train_stage(dependency, arguments)
    paths = {
        "TRAIN": Path(arguments.train),
        "VAL": arguments.data / "val/general",
        "CROPS": arguments.data / "crops",
        "PHOTOS": arguments.data / "all",
        DCTLSA: arguments.teacher,
    }
    words = [paths[word].absolute() if word in paths else word for word in shlex.split(format_command(stage))[1:]]
    subprocess.run([sys.executable, "-m", "sr_moo", *words], cwd=arguments.runs, check=True)


def get_minutes(stage, runs):
    """Return the duration of a stage, from the catalogue if its file was not trained into `runs`."""
    for row in sr_moo.models():
        if format_command(stage) in row["commands"]:
            return row["minutes"][row["commands"].index(format_command(stage))]
    return read_training_metadata(runs / f"{stage}.safetensors")["seconds"] / 60


def get_latency(architecture, scale, remeasure):
    """Return the catalogue's latency fields for `architecture`, measuring them if it has none or with `remeasure`."""
    for row in sr_moo.models():
        deployed = replace(sr_moo.Architecture.parse(row["architecture"]), symmetry=1)  # tying changes no graph
        if (deployed, row["scale"]) == (replace(architecture, symmetry=1), scale) and not remeasure:
            return {key: row[key] for key in ("latency", "latencies", "latency_meter")}
    meter = sr_moo.Latency("onnx", "cpu", threads=1)
    latencies = [meter.measure(architecture, scale) for _ in range(3)]
    return {"latency": min(latencies), "latencies": latencies, "latency_meter": meter.name}


def install_model(name, scale, arguments):
    """Copy the model's final stage into the package, and return its row of the catalogue."""
    stage = get_final_stage(name, scale)
    path = arguments.runs / f"{stage}.safetensors"
    network = sr_moo.load_model(path)
    digest, latency = compute_weights_digest(network), get_latency(network.architecture, scale, arguments.time)
    validation_psnr = sr_moo.evaluate(path, arguments.data / "val/general", device="cpu").datasets[0].psnr
    for row in sr_moo.models():
        if row["digest"] == digest:
            return row | latency | {"validation_psnr": validation_psnr}
    shutil.copyfile(path, get_pretrained_path(name, scale))
    has_added_images = is_derived_from(stage, "CROPS") or is_derived_from(stage, "PHOTOS")
    scores = sr_moo.evaluate(path, arguments.test, device="cpu")
    return {
        "name": name,
        "scale": scale,
        "architecture": str(network.architecture),
        **asdict(scores.cost),
        "trainable": scores.trainable,
        **latency,
        "scores": {dataset.name: {"psnr": dataset.psnr, "ssim": dataset.ssim} for dataset in scores.datasets},
        "validation_psnr": validation_psnr,
        "training_images": TRAINING_IMAGES + (ADDED_IMAGES if has_added_images else ""),
        "teacher": TEACHER if is_derived_from(stage, DCTLSA) else None,
        "commands": list(map(format_command, list_lineage(stage))),
        "minutes": [get_minutes(ancestor, arguments.runs) for ancestor in list_lineage(stage)],
        "hardware": common.describe_hardware(),
        "digest": digest,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PRETRAINED_ARCHITECTURES))
    parser.add_argument("--train", required=True, help="the directory of the earlier stages' HR images")
    parser.add_argument("--data", required=True, type=Path, help="the output of benchmarks.models.inputs")
    parser.add_argument("--teacher", required=True, type=Path, help="DCTLSA's checkpoint for x2")
    parser.add_argument("--test", nargs="+", help="the data sets to score on")
    parser.add_argument("--scales", type=int, nargs="+", default=PRETRAINED_SCALES)
    parser.add_argument("--time", action="store_true", help="measure latencies that the catalogue has again")
    parser.add_argument("--runs", type=Path, default=Path("runs/pretrained"))
    arguments = parser.parse_args()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    requested = [(name, scale) for scale in arguments.scales for name in arguments.names]
    final_stages = {get_final_stage(name, scale) for name, scale in requested}
    for stage in filter(final_stages.__contains__, STAGES):
        train_stage(stage, arguments)
    if not arguments.test:
        return
    rows = {(row["name"], row["scale"]): row for row in sr_moo.models()}
    rows |= {key: install_model(*key, arguments) for key in requested}
    ordered = [
        rows[name, scale] for name in PRETRAINED_ARCHITECTURES for scale in PRETRAINED_SCALES if (name, scale) in rows
    ]
    write_atomically(PRETRAINED_DIRECTORY / "catalogue.json", f"{json.dumps(ordered, indent=1)}\n".encode())


if __name__ == "__main__":
    main()
