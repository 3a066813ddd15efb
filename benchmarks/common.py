"""Shared helpers of the benchmarks: result files, timing, and the description of the hardware."""

import json
import platform
import statistics
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from sr_moo.exporters.onnx.latency import get_processor_name
from sr_moo.operators import BlockSampling
from sr_moo.problems import SRProblem
from sr_moo.utils.file_io import write_atomically
from sr_moo.workers.processes import count_usable_cores

RESULTS_DIRECTORY = Path(__file__).parent / "results"
IMAGE_DIRECTORY = Path(__file__).parents[1] / "docs/images"


def describe_hardware(device="cpu"):
    gpu = "" if device == "cpu" else f"{torch.cuda.get_device_name(device)}, "
    cores = f"{count_usable_cores()} cores of {get_processor_name()}"
    return f"{gpu}{cores}, Python {platform.python_version()}, torch {torch.__version__}"


def load_results(name):
    path = RESULTS_DIRECTORY / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def save_results(name, results, device="cpu"):
    text = json.dumps({**results, "hardware": describe_hardware(device)}, indent=1)
    write_atomically(RESULTS_DIRECTORY / f"{name}.json", f"{text}\n".encode())


def read_records(name):
    """Return the records that `append_record` wrote under `name`."""
    path = RESULTS_DIRECTORY / f"{name}.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def append_record(name, record):
    """Append `record` to a JSON Lines file, so that a long benchmark can resume, or run in several processes."""
    with (RESULTS_DIRECTORY / f"{name}.jsonl").open("a") as file:
        file.write(json.dumps(record, separators=(",", ":")) + "\n")


def format_median_and_range(values, digits=2):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def add_image_arguments(parser):
    parser.add_argument("--train", required=True, help="directory of HR training images")
    parser.add_argument("--val", required=True, help="directory of HR validation images")


def sample_architectures(space, count, seed, scale=2, **limits):
    """Sample `count` architectures from `space` within `limits`, as a search samples its initial population."""
    problem = SRProblem(SimpleNamespace(scale=scale), space, **limits)
    return list(map(problem.decode, BlockSampling().do(problem, count, seed=seed).get("X")))


def time_call(function, clock=time.perf_counter):
    """Return the seconds that `function()` takes on `clock`."""
    start_time = clock()
    function()
    return clock() - start_time


def time_interleaved(jobs, rounds):
    """Return the median seconds of each of `jobs` over `rounds` interleaved rounds, after one warm-up round."""
    times = np.zeros((rounds + 1, len(jobs)))
    for round_index, job_index in np.ndindex(times.shape):
        times[round_index, job_index] = time_call(jobs[job_index])
    return np.median(times[1:], axis=0).tolist()
