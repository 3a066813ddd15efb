"""The duration of `sr-moo export` for each family of blocks, and the cost of one candidate's latency measurement."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import sr_moo
from benchmarks import common
from sr_moo.exporters.onnx.external_latency import ExternalLatency
from sr_moo.networks import build_network, save_model

PRETRAINED_NAMES = ("swift", "nano", "mini")
UNTRAINED_ARCHITECTURES = {
    "dense": "S_4_16_24 G_4_16_24 C_4_16_24_2 width=16",
    "modern": "P_2_16 B_2_16 M_2_16 width=16",
    "pooled and recursive": "H_4_4_3_16 W_2_4_3_16_2 width=16 frame=minimal",
    "SRes": "SRes",
}


def measure_command(arguments, environment):
    """Return the elapsed and the processor seconds of Python with `arguments`."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run = partial(subprocess.run, [sys.executable, *arguments], env=environment, check=True, capture_output=True)
    elapsed_seconds = common.time_call(run)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return round(elapsed_seconds, 2), round(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, 2)


def measure_exports(directory, repeats):
    models = {name: name for name in PRETRAINED_NAMES}
    for name, architecture in UNTRAINED_ARCHITECTURES.items():
        models[name] = directory / f"{name}.safetensors"
        save_model(build_network(architecture), models[name])
    commands = {"import torch": ["-c", "import torch"]}
    for name, model in models.items():
        commands[name] = ["-m", "sr_moo", "export", model, "--out", directory / "model.onnx", "--overwrite"]
    # The first command stores the modules' bytecode, which an installation by pip has already.
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    measure_command(commands["swift"], environment)
    results = {name: {"elapsed": [], "processor": []} for name in commands}
    for _ in range(repeats):
        for name, arguments in commands.items():
            for times, seconds in zip(results[name].values(), measure_command(arguments, environment), strict=True):
                times.append(seconds)
    return results


def measure_meters(repeats):
    """Return the processor seconds that each meter spends on a candidate, on one thread."""
    torch.set_num_threads(1)
    meters = {runtime: sr_moo.Latency(runtime, "cpu", 1) for runtime in ("torch", "onnx")}
    meters["file for a device"] = ExternalLatency(lambda model_path: 1)
    meters["onnx"].measure("L_1_1_4 width=4 frame=minimal")  # imports the libraries
    return {
        name: {
            label: [round(common.time_call(partial(meter.measure, name), time.process_time), 2) for _ in range(repeats)]
            for label, meter in meters.items()
        }
        for name in PRETRAINED_NAMES[:2]
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as directory:
        results = {"export": measure_exports(Path(directory), repeats), "meters": measure_meters(repeats)}
    common.save_results("export_speed", results)
    for table in results.values():
        print("", "", *next(iter(table.values())), "", sep=" | ")
        for name, columns in table.items():
            print("|", name, "|", " | ".join(map(common.format_median_and_range, columns.values())), "|")


if __name__ == "__main__":
    main()
