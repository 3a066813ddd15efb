"""On one core: what weight tying adds to a training step."""

import argparse
from dataclasses import replace
from functools import partial

import torch

from benchmarks import common
from sr_moo.data.dataset import load_images
from sr_moo.space import Architecture
from sr_moo.training.initialization import build_initial_network
from sr_moo.training.loop import Trainer
from sr_moo.training.range_penalty import FULL_TRAINING_INTERVAL
from sr_moo.training.recipes import get_retraining_recipes
from sr_moo.utils.allocator import retain_freed_memory

NETWORKS = ("nano", "brisk", "S_4_24_24 S_4_24_24 width=24")
REPEATS, ROUNDS = 3, 15


def build_step_function(architecture, images):
    recipe = get_retraining_recipes(architecture)["fast"]
    trainer = Trainer(
        build_initial_network(architecture, 2, recipe, 0),
        images,
        recipe,
        200,
        0,
        use_ema=True,
        penalty_interval=FULL_TRAINING_INTERVAL,
    )
    return partial(next, trainer.iterate_until(200))


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    retain_freed_memory()
    torch.set_num_threads(1)
    images, results = load_images(None, None, 2, 32)[0], {}
    for text in NETWORKS:
        tied = replace(Architecture.parse(text), symmetry=8)
        jobs = [build_step_function(replace(tied, symmetry=1), images), build_step_function(tied, images)]
        times = [common.time_interleaved(jobs, ROUNDS) for _ in range(REPEATS)]
        results[text] = {"tied over free": [tied_time / free_time for free_time, tied_time in times]}
        print(text, common.format_median_and_range(results[text]["tied over free"]), flush=True)
    common.save_results("symmetry", results)


if __name__ == "__main__":
    main()
