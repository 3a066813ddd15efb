"""The sample dataset: freely licensed photos from scikit-image's wheel, used when no training images are given."""

from importlib.resources import files
from pathlib import Path

from sr_moo.data.dataset_layout import Pair

# Each is CC0 or in the public domain; scikit-image's documentation of `skimage.data` names its source.
_FILE_NAMES_BY_SPLIT = {
    "train": ("astronaut.png", "chelsea.png", "rocket.jpg", "ihc.png", "coins.png", "brick.png", "text.png"),
    "val": ("coffee.png", "camera.png"),
}


def list_sample_pairs(split: str) -> list[Pair]:
    return [Pair(Path(str(files("skimage.data") / name))) for name in _FILE_NAMES_BY_SPLIT[split]]
