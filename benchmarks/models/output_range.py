"""Measure how far the pretrained models' outputs leave the pixel range, and what the range penalty costs a training."""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import sr_moo
from benchmarks import common
from sr_moo.data.graphics import render_graphics
from sr_moo.training.range_penalty import RangePenalty

GRAPHICS_SEEDS, GRAPHICS_SIDE = range(10**6, 10**6 + 128), 40  # no training or validation uses these seeds
ARCHITECTURE, STEPS, SEEDS = "X_6_4_3_16 width=16 frame=minimal symmetry=4", 600, (0, 1, 2)


@torch.no_grad()
def measure_max_distance(network):
    """Return the largest distance of an output from mid-grey, where black and white are at 0.5."""
    images = np.array([render_graphics(seed, GRAPHICS_SIDE) for seed in GRAPHICS_SEEDS])
    batches = (torch.from_numpy(images).permute(0, 3, 1, 2) / 255).split(4)
    return max((network(batch) - 0.5).abs().max().item() for batch in batches)


def measure_pretrained_models(arguments):
    names = [(row["name"], row["scale"]) for row in sr_moo.models()]
    return {f"{name}-x{scale}": measure_max_distance(sr_moo.load_model(name, scale=scale)) for name, scale in names}


def measure_penalty_cost(arguments):
    """Train on grey copies of the images, with and without the penalty."""
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        directories = {role: Path(temporary, role) for role in ("train", "val")}
        for role, directory in directories.items():
            directory.mkdir()
            for path in Path(getattr(arguments, role)).iterdir():
                Image.open(path).convert("L").save(directory / f"{path.stem}.png", compress_level=1)
        for seed in SEEDS:
            for is_penalized in (True, False):
                update = RangePenalty.update if is_penalized else lambda *_: None
                with mock.patch.object(RangePenalty, "update", update):
                    out = Path(temporary, f"{seed}-{is_penalized}")
                    result = sr_moo.train(ARCHITECTURE, out=out, steps=STEPS, seed=seed, threads=1, **directories)
                distance = measure_max_distance(sr_moo.load_model(out))
                rows.append({"seed": seed, "penalized": is_penalized, "psnr": result.psnr, "distance": distance})
    return rows


PARTS = {"pretrained": measure_pretrained_models, "grey": measure_penalty_cost}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    common.add_image_arguments(parser)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for part in arguments.parts:
        measured = PARTS[part](arguments)
        print(part, measured)
        common.save_results("output_range", common.load_results("output_range") | {part: measured})


if __name__ == "__main__":
    main()
