"""The speed-up of the gated layers' CPU kernels over PyTorch, for a whole training step and for upscaling an image."""

import argparse
from functools import partial
from itertools import product
from unittest import mock

import torch
from skimage import data

import sr_moo
from benchmarks import common
from benchmarks.models.symmetry import build_step_function
from sr_moo.blocks.minimal import fused, module
from sr_moo.data.dataset import load_images
from sr_moo.inference import tiling
from sr_moo.utils.allocator import retain_freed_memory

MODELS, THREAD_COUNTS = ("nano", "micro"), (1, 2)
REPEATS, TRAINING_ROUNDS = 3, 6


def run_without_kernels(function):
    with mock.patch.object(fused, "_apply_fused_layers", module.apply_layers):
        function()


def measure_speedups(function, rounds):
    """Return the seconds of `function` with the kernels, and its speed-up, for each repeat."""
    times = [
        common.time_interleaved([function, partial(run_without_kernels, function)], rounds) for _ in range(REPEATS)
    ]
    return {"seconds": [fast for fast, _ in times], "speed-up": [slow / fast for fast, slow in times]}


@mock.patch.object(tiling, "_MIN_FUSED_MULTI_ADDS", 0)  # the image is too small to use the kernels by default
def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    retain_freed_memory()
    images, photo, results = load_images(None, None, 2, 32)[0], data.astronaut()[:256, :384], {}
    for name, thread_count in product(MODELS, THREAD_COUNTS):
        torch.set_num_threads(thread_count)
        network = sr_moo.load_model(name)
        results[f"{name}, threads={thread_count}"] = row = {
            "training step": measure_speedups(build_step_function(network.architecture, images), TRAINING_ROUNDS),
            "upscaling": measure_speedups(partial(tiling.TiledUpscaler(network), photo), 1),
        }
        print(name, thread_count, {task: common.format_median_and_range(row[task]["speed-up"]) for task in row})
    common.save_results("gated_kernels", results)


if __name__ == "__main__":
    main()
