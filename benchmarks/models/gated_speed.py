"""On one core: the time that a symmetric gated network needs for the PSNR that a chain of the paper's blocks has after
5,000 steps. Each has its default recipe. It resumes.
"""

import argparse
from functools import partial

import torch

from benchmarks import common
from sr_moo.data.dataset import load_images
from sr_moo.data.scale_augmentation import add_downscaled_copies
from sr_moo.space import SPACES, Architecture
from sr_moo.training.initialization import build_initial_network
from sr_moo.training.loop import Trainer
from sr_moo.training.range_penalty import FULL_TRAINING_INTERVAL
from sr_moo.training.recipes import RETRAINING_RECIPES, get_retraining_recipes
from sr_moo.training.validation import ValidationCrops
from sr_moo.utils.allocator import retain_freed_memory

STEPS, CHAINS, CHAIN_SEED, SEEDS = 5000, 3, 2027, (0, 1)
STEP_COUNTS = [round(150 * 1.3**exponent) for exponent in range(14)]
GATED = Architecture.parse("X_6_4_3_16 width=16 frame=minimal symmetry=8")


def sample_chains():
    """Sample chains that each cost more than the gated network."""
    return common.sample_architectures(SPACES["tiny"].replace(min_active=2), CHAINS, CHAIN_SEED, max_multi_adds="9G")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_image_arguments(parser)
    arguments = parser.parse_args()
    retain_freed_memory()
    torch.set_num_threads(1)
    images, validation = load_images(arguments.train, arguments.val, 2, 32)
    images, crops = (
        add_downscaled_copies(images, RETRAINING_RECIPES["fast"].rescales, 32),
        ValidationCrops(validation, 100),
    )

    def build_trainer(architecture, steps, seed=0):
        recipe = get_retraining_recipes(architecture)["fast"].adapt_to_steps(steps)
        return Trainer(
            build_initial_network(architecture, 2, recipe, seed),
            images,
            recipe,
            steps,
            seed,
            use_ema=True,
            penalty_interval=FULL_TRAINING_INTERVAL,
        )

    def measure_psnr(architecture, steps, seed):
        key = {"architecture": str(architecture), "steps": steps, "seed": seed}
        for row in common.read_records("gated_speed"):
            if key.items() <= row.items():
                return row["psnr"]
        trainer = build_trainer(architecture, steps, seed)
        trainer.run_until(steps)
        psnr = crops.compute_psnr(trainer.ema_model)
        common.append_record("gated_speed", key | {"psnr": psnr})
        return psnr

    results = {}
    for chain in sample_chains():
        target = measure_psnr(chain, STEPS, 0)
        required_steps = [
            next(steps for steps in STEP_COUNTS if measure_psnr(GATED, steps, seed) >= target) for seed in SEEDS
        ]
        # Fifty steps hold one of Shampoo's refreshes. Interleaving gives both the same load from other programs.
        trainers = [build_trainer(architecture, 400) for architecture in (chain, GATED)]
        jobs = [partial(lambda trainer: trainer.run_until(trainer.step + 50), trainer) for trainer in trainers]
        chain_step_time, gated_step_time = (seconds / 50 for seconds in common.time_interleaved(jobs, 3))
        results[chain.chain] = {
            "multi_adds": chain.cost(2).multi_adds,
            "psnr": target,
            "seconds": STEPS * chain_step_time,
            "gated steps": required_steps,
            "gated seconds": [steps * gated_step_time for steps in required_steps],
            "speed-up": [STEPS * chain_step_time / (steps * gated_step_time) for steps in required_steps],
        }
        print(chain.chain, results[chain.chain], flush=True)
    common.save_results("gated_speed", results)


if __name__ == "__main__":
    main()
