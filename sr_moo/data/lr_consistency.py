"""The check for a domain shift between training and validation LR images: both sets are bicubic, or neither is."""

from pathlib import Path

import numpy as np

from sr_moo.data.image_set import ImageSet
from sr_moo.images.bicubic import downscale
from sr_moo.utils.errors import InputError

_SAMPLE_COUNT = 32
_MAX_NON_BICUBIC_FRACTION = 0.1
# Implementations of bicubic differ by one 8-bit level through rounding, and by more at borders and where they clip.
_MAX_DIFFERING_VALUE_FRACTION = 0.04
_BORDER = 2


def check_lr_consistency(training: ImageSet, validation: ImageSet) -> None:
    """Raise `InputError` if exactly one of `training` and `validation` has bicubic downscales as its LR images."""
    training_path = _find_non_bicubic(training)
    validation_path = _find_non_bicubic(validation)
    if training_path and not validation_path:
        raise InputError(
            f"The training LR images, such as that of {training_path}, are not bicubic downscales, but the "
            "validation LR images are, so validation would select weights for another task. Give validation pairs of "
            "the same kind with --val and --val-lr, or omit --val to hold out training pairs."
        )
    if validation_path and not training_path:
        raise InputError(
            f"The validation LR images, such as that of {validation_path}, are not bicubic downscales, but the "
            "training LR images are, so validation would select weights for another task. Give training pairs of the "
            "same kind with --train-lr, or omit --val-lr and give only the directory of HR images as --val."
        )


def _find_non_bicubic(image_set: ImageSet) -> Path | str | None:
    """Return the HR path of a pair whose LR image is not bicubic, if such pairs are common in `image_set`."""
    if not image_set.has_paired_lr:
        return None
    pairs = list(zip(image_set.images, image_set, strict=True))
    samples = pairs[:: max(len(pairs) // _SAMPLE_COUNT, 1)]
    paths = [
        image.path
        for image, (lr, hr) in samples
        if lr is not None and not _is_bicubic(lr, hr, image_set.scale, image_set.task.get_peak(hr))
    ]
    return paths[0] if len(paths) > _MAX_NON_BICUBIC_FRACTION * len(samples) else None


def _is_bicubic(lr: np.ndarray, hr: np.ndarray, scale: int, peak: int) -> bool:
    if lr.dtype != hr.dtype:
        return False
    difference = np.minimum(lr, peak).astype(np.int32) - np.minimum(downscale(hr, scale), peak)
    interior = difference[_BORDER:-_BORDER, _BORDER:-_BORDER]
    return bool(np.count_nonzero(abs(interior) > max(peak / 255, 1)) <= _MAX_DIFFERING_VALUE_FRACTION * interior.size)
