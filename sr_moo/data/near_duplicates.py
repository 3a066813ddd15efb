"""Near-duplicate detection: validation images that are compressed, resized, flipped or rotated training images.

Perceptual descriptors select a few candidates for each validation image. Images of a narrow domain often have the same
descriptor, so a candidate is a duplicate only if its fine detail also agrees in every block.
"""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from PIL import Image

from sr_moo.data.dataset_items import ImageFile
from sr_moo.data.image_planes import ImagePlanes
from sr_moo.data.validation_split import PerceptualDescriptor, list_orientations
from sr_moo.images.metrics import LUMA_WEIGHTS
from sr_moo.images.peaks import detect_peak

_MIN_EDGE_MAP_CORRELATION = 0.9
_CANDIDATE_COUNT = 3
_MAX_THUMBNAIL_SIDE = 256
_BLOCK_SIDE = 8
# The squared difference of two blocks is 0 for equal content, and equals their summed energy for unrelated content.
_MAX_RELATIVE_ERROR = 0.02
_NOISE_FLOOR = 0.03  # of the mean energy of the image: compression erases detail that is weaker


def find_near_duplicate(
    training: Mapping[ImageFile, PerceptualDescriptor], validation: Mapping[ImageFile, PerceptualDescriptor]
) -> tuple[ImageFile, ImageFile] | None:
    """Return the first path of `validation` that duplicates one of `training`, and that path, or else None."""
    training_paths = list(training)
    edge_maps = np.array([descriptor.edge_map.ravel() for descriptor in training.values()])
    read_thumbnail = lru_cache(maxsize=256)(_read_thumbnail)
    for path, descriptor in validation.items():
        orientations = np.array([oriented.ravel() for oriented in list_orientations(descriptor.edge_map)])
        correlations = edge_maps @ orientations.T
        best_correlations = correlations.max(axis=1)
        for index in np.argsort(-best_correlations, kind="stable")[:_CANDIDATE_COUNT]:
            if best_correlations[index] < _MIN_EDGE_MAP_CORRELATION:
                break
            candidate = training_paths[index]
            oriented = list_orientations(read_thumbnail(path))[correlations[index].argmax()]
            # At half the resolution of the smaller image, resampling filters and JPEG leave little difference.
            side = min(descriptor.side // 2, training[candidate].side // 2, _MAX_THUMBNAIL_SIDE)
            if _have_same_detail(oriented, read_thumbnail(candidate), side):
                return path, candidate
    return None


def _read_thumbnail(path: ImageFile) -> np.ndarray:
    """Read the luma of the file `path` as a square array."""
    pixels = ImagePlanes.read(path).arrays[0]
    weights = LUMA_WEIGHTS if pixels.shape[2] == 3 else np.ones(1)
    luma = np.minimum(pixels, detect_peak(pixels)) @ weights.astype(np.float32)
    return _resize_to_square(luma, _MAX_THUMBNAIL_SIDE)


def _resize_to_square(image: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR))


def _extract_detail(thumbnail: np.ndarray, side: int) -> np.ndarray:
    """Return the high-pass component of `thumbnail` at `side` pixels, with a mean square of 1 unless it is flat."""
    resized = _resize_to_square(thumbnail, side)
    detail = resized - _resize_to_square(_resize_to_square(resized, side // 4), side)
    return detail / max(float(detail.std()), 1e-6)


def _have_same_detail(first: np.ndarray, second: np.ndarray, side: int) -> bool:
    """Test whether the thumbnails `first` and `second` agree in every block, at about `side` pixels."""
    block_count = max(side // _BLOCK_SIDE, 1)
    first = _extract_detail(first, block_count * _BLOCK_SIDE)
    second = _extract_detail(second, block_count * _BLOCK_SIDE)
    error, energy = (
        values.reshape(block_count, _BLOCK_SIDE, block_count, _BLOCK_SIDE).mean(axis=(1, 3))
        for values in ((first - second) ** 2, first**2 + second**2)
    )
    return bool((error < _MAX_RELATIVE_ERROR * energy + _NOISE_FLOOR).all())
