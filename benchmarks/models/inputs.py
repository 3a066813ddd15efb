"""Prepare the images that the pretrained models are trained and validated on.

PHOTOS are directories of photos that were downscaled from their originals, and so can serve as LR inputs as they are.
The script writes, under --out:
  all                              PHOTOS and --train, without the held-out photos
  crops                            a teacher's inputs: the crops of PHOTOS with the most edges, and --train halved
  val/general, val/structured      HR validation images: those of --val, and held-out photos of regular structures
"""

import argparse
import heapq
import shutil
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from sr_moo.images import downscale, read_rgb

# Facades, railings and shelves, from DIV2K and Sun-Hays80.
STRUCTURED_STEMS = {"0915_quarter", "0924_quarter", "0958_quarter"} | {f"sunhays-{n:03}" for n in (4, 5, 42, 59, 72)}
SCREENSHOT_PREFIX = "screen-"  # the search benchmarks test on gb82's screenshots
CROP_SIZE, WINDOW_SIZE = 128, 8
CROP_COUNTS = {1: 1030, 2: 200}  # by downscaling factor; the halved photos have more aliasing
RANK_PENALTY = 0.15  # lowers the score of each further crop of one photo, so that the crops come from many


def compute_edge_score(crop):
    """Return the mean strength of oriented edges in `crop`, from the anisotropy of each window's structure tensor."""
    vertical, horizontal = np.gradient(crop.mean(2))
    windows = ((horizontal + 1j * vertical) ** 2).reshape(-1, WINDOW_SIZE, CROP_SIZE // WINDOW_SIZE, WINDOW_SIZE)
    return np.sqrt(abs(windows.mean((1, 3)))).mean()


def score_crops(path, factor):
    """Yield (score, name, pixels) for each crop of a grid over the image at `path`, downscaled by `factor`."""
    pixels = read_rgb(path) if factor == 1 else downscale(read_rgb(path), factor)
    corners = product(*(range(0, side - CROP_SIZE + 1, CROP_SIZE) for side in pixels.shape[:2]))
    crops = {f"{path.stem}-{factor}-{y}-{x}": pixels[y : y + CROP_SIZE, x : x + CROP_SIZE] for y, x in corners}
    ranking = sorted(((compute_edge_score(crop), name) for name, crop in crops.items()), reverse=True)
    for rank, (score, name) in enumerate(ranking):
        yield score / (1 + RANK_PENALTY * rank), name, crops[name]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--train", required=True, type=Path)
    parser.add_argument("--val", required=True, type=Path)
    parser.add_argument("--out", required=True, type=Path)
    arguments = parser.parse_args()
    paths = sorted(path for directory in arguments.photos for path in directory.iterdir())
    photos = [path for path in paths if not path.name.startswith(SCREENSHOT_PREFIX)]
    training_photos = [path for path in photos if path.stem not in STRUCTURED_STEMS]
    copies = {
        "all": [*training_photos, *arguments.train.iterdir()],
        "val/general": arguments.val.iterdir(),
        "val/structured": set(photos) - set(training_photos),
    }
    for name, paths in copies.items():
        (arguments.out / name).mkdir(parents=True)
        for path in paths:
            shutil.copyfile(path, arguments.out / name / path.name)
    inputs = {path.stem: downscale(read_rgb(path), 2) for path in arguments.train.iterdir()}
    for factor, count in CROP_COUNTS.items():
        scored_crops = (crop for path in training_photos for crop in score_crops(path, factor))
        inputs |= {name: pixels for _, name, pixels in heapq.nlargest(count, scored_crops)}
    (arguments.out / "crops").mkdir()
    for name, pixels in inputs.items():
        Image.fromarray(pixels).save(arguments.out / "crops" / f"{name}.png", compress_level=1)


if __name__ == "__main__":
    main()
