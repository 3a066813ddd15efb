"""Detection of the peak (white level) of an image. A 16-bit file often has a lower bit depth, without recording it."""

import logging
from collections.abc import Sequence

import numpy as np

from sr_moo.utils.errors import InputError
from sr_moo.utils.validation import validate_integer

log = logging.getLogger(__name__)

_STANDARD_PEAKS = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_MAX_CLIPPED_FRACTION = 0.01  # of the values of an image: a peak that clips more is too low
_MAX_OUTLIER_FRACTION = 0.001
_MAX_CLUSTER_SIZE = 4  # outliers in one window
_WINDOW_OFFSETS = np.arange(-2, 3)
_MIN_OUTLIER_CONTRAST = 2  # the excess of an outlier over its neighbors, as a multiple of their range


def check_peak(peak: int | None) -> None:
    """Raise `InputError` unless `peak` is None or a valid peak."""
    if peak is not None:
        validate_integer("peak", peak, minimum=2, maximum=65535, hint="such as 4095 for 12 bits")


def round_up_to_peak(max_value: int) -> int:
    """Return the smallest peak of 8, 10, 12, 14 or 16 bits that is at least `max_value`."""
    return next(peak for peak in _STANDARD_PEAKS if peak >= max_value)


def exceeds_peak(pixels: np.ndarray, peak: float) -> bool:
    """Return whether too many values of `pixels` are above `peak` to be clipped as defects."""
    return bool(np.count_nonzero(pixels > peak) > _get_count_limit(pixels, _MAX_CLIPPED_FRACTION))


def clip_to_peak(path: object, pixels: np.ndarray, peak: int | None) -> np.ndarray:
    """Clip the 16-bit `pixels` of the file `path` to `peak`. Raise `InputError` if `peak` is too low for them."""
    if peak is None or pixels.dtype != np.uint16:
        return pixels
    maximum = int(pixels.max(initial=0))
    if maximum <= peak:
        return pixels
    if exceeds_peak(pixels, peak):
        raise InputError(
            f"{path} has values up to {maximum}, and {np.mean(pixels > peak):.1%} of its values are above the peak of "
            f"{peak}, where at most {_MAX_CLIPPED_FRACTION:.0%} are clipped. Increase peak, or omit it."
        )
    return np.minimum(pixels, peak)


def warn_of_clipping(paths: Sequence[object], peak: int) -> None:
    """Log that the files `paths`, if there are any, have values above `peak`."""
    if paths:
        message = "Clipped outliers above the peak of %d in %d image(s), such as %s. A higher --peak keeps them."
        log.warning(message, peak, len(paths), paths[0])


def find_inlier_maximum(pixels: np.ndarray) -> int:
    """Return the maximum of (H, W) or (H, W, bands) `pixels`, without outliers that alone would raise their peak."""
    pixels = np.atleast_3d(pixels)
    maximum = int(pixels.max(initial=0))
    for peak in reversed(_STANDARD_PEAKS):
        if peak >= maximum:
            continue
        is_above = pixels > peak
        if not _are_outliers(pixels, is_above):
            break
        inlier_maximum = int(pixels.max(initial=0, where=~is_above))
        if inlier_maximum == pixels.min():  # on a constant background, isolated points are the signal
            break
        maximum = inlier_maximum
    return maximum


def _get_count_limit(pixels: np.ndarray, fraction: float) -> float:
    """Return `fraction` of the values of `pixels`, or one cluster in each band if that is more."""
    return max(fraction * pixels.size, _MAX_CLUSTER_SIZE * np.atleast_3d(pixels).shape[2])


def _are_outliers(pixels: np.ndarray, is_selected: np.ndarray) -> bool:
    """Return whether the values of `pixels` at `is_selected` are rare, isolated and far above their neighbors.

    Such values are hot pixels. A star or a highlight is not, because the optics spread it over its neighbors.
    """
    if np.count_nonzero(is_selected) > _get_count_limit(pixels, _MAX_OUTLIER_FRACTION):
        return False
    rows, columns, bands = (index[:, None, None] for index in np.nonzero(is_selected))
    rows, columns = rows + _WINDOW_OFFSETS[:, None], columns + _WINDOW_OFFSETS
    height, width = pixels.shape[:2]
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    windows = rows.clip(0, height - 1), columns.clip(0, width - 1), bands
    if (is_selected[windows] & is_inside).sum(axis=(1, 2)).max() > _MAX_CLUSTER_SIZE:
        return False
    neighbors = pixels[windows].astype(np.int32)
    is_neighbor = ~is_selected[windows]
    neighbor_maximum = neighbors.max(axis=(1, 2), initial=0, where=is_neighbor)
    neighbor_minimum = neighbors.min(axis=(1, 2))
    return bool(
        (pixels[is_selected] - neighbor_maximum > _MIN_OUTLIER_CONTRAST * (neighbor_maximum - neighbor_minimum)).all()
    )


def detect_peak(pixels: np.ndarray, preferred_peak: int | None = None) -> int:
    """Return the peak that normalizes `pixels`. For 16 bits it is `preferred_peak`, if that clips only outliers."""
    if pixels.dtype != np.uint16:
        return 255
    max_value = find_inlier_maximum(pixels)
    if preferred_peak is not None and max_value <= preferred_peak:
        return preferred_peak
    return round_up_to_peak(max_value)


def rescale_to_peak(pixels: np.ndarray, peak: int, target_peak: int, dtype: type[np.unsignedinteger]) -> np.ndarray:
    """Map `pixels` from 0..`peak` to integers of `dtype` in 0..`target_peak`. Values above `peak` are clipped."""
    clipped = np.minimum(pixels, np.float32(peak))
    return np.rint(clipped * np.float32(target_peak / peak)).astype(dtype)


def convert_to_rgb(pixels: np.ndarray, peak: int) -> np.ndarray:
    """Convert (..., 1 or 3) integer `pixels` with this `peak` to (..., 3) uint8."""
    pixels = pixels if pixels.dtype == np.uint8 else rescale_to_peak(pixels, peak, 255, np.uint8)
    return np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:-1], 3)))
