"""Detection of flat images, whose PSNR changes by many dB with imperceptible errors."""

from collections.abc import Sequence
from statistics import median_high

from sr_moo.data.pairs import Example
from sr_moo.images.bicubic import downscale, upscale_bicubic
from sr_moo.images.metrics import compute_luma_mse

_ROUNDING_ERROR = 0.25  # in integer levels
_MIN_RATIO_TO_MEDIAN = 0.1


def measure_detail(example: Example, scale: int) -> float:
    """Measure the luma MSE that the HR image of `example` loses to bicubic resampling by `scale`, or at x1 by 2."""
    factor = max(scale, 2)
    blurred = upscale_bicubic(downscale(example.hr, factor), factor, example.peak)
    region = slice(blurred.shape[0]), slice(blurred.shape[1])
    valid_mask = None if example.valid_mask is None else example.valid_mask[region]
    return compute_luma_mse(blurred, example.hr[region], scale, example.peak, valid_mask)


def find_flat_images(details: Sequence[float], peaks: Sequence[int], max_detail: float = 1) -> list[bool]:
    """Flag each of `details` that is rounding noise at its peak, or is below `max_detail` and far below the median."""
    noise_floors = [(_ROUNDING_ERROR * 255 / peak) ** 2 for peak in peaks]
    pairs = list(zip(details, noise_floors, strict=True))
    median = median_high([detail for detail, noise_floor in pairs if detail >= noise_floor] or [0])
    threshold = min(median * _MIN_RATIO_TO_MEDIAN, max_detail)
    return [detail < max(noise_floor, threshold) for detail, noise_floor in pairs]
