"""Detection of misaligned LR-HR pairs, by image registration.

The gradients of both images are cross-correlated at each level of an image pyramid, from fine to coarse. Blur, noise,
compression and exposure weaken the correlation at the fine levels, but they do not move its peak.
"""

from itertools import permutations

import numpy as np

# The side of the window that is compared at each level.
_MIN_WINDOW_SIDE, _MAX_WINDOW_SIDE = 12, 96
# Unrelated images rarely reach a correlation of _MIN_CORRELATION + _CHANCE_MARGIN / sqrt(pixel_count).
_MIN_CORRELATION, _CHANCE_MARGIN = 0.5, 5
# In LR pixels. Decimation by 4 shifts by 0.375, and one HR pixel at x2 by 0.5.
_MAX_SHIFT = 0.44
_THUMBNAIL_SIDE = 12
# Mean squared errors of standardized thumbnails: the smallest mismatch, and the fraction that its correction may leave.
_MIN_CHANNEL_ERROR, _MAX_RESIDUAL_FRACTION = 1e-3, 0.05
_INVERTED = "has inverted values compared with"


def find_mismatch(lr: np.ndarray, hr: np.ndarray, scale: int) -> str | None:
    """Describe how (H, W, C) `lr` fails to match `hr`, which is `scale` times as large. Return None if it matches.

    The description is a phrase to put between the two file names.
    """
    channel_mismatch = find_channel_mismatch(lr, hr, scale)
    if channel_mismatch:
        return channel_mismatch
    is_conclusive = False
    for level in range(min(lr.shape[:2]).bit_length()):
        factor = 2**level
        size = [min(side // factor, _MAX_WINDOW_SIDE) for side in lr.shape[:2]]
        if min(size) < _MIN_WINDOW_SIDE:
            break
        top, left = _find_detailed_window(hr, scale, size[0] * factor, size[1] * factor)
        hr_window = _average_pool(hr[top * scale :, left * scale :], size, factor * scale)
        lr_window = _average_pool(lr[top:, left:], size, factor)
        correlation, shift, is_significant = _estimate_shift(
            _compute_gradients(hr_window), _compute_gradients(lr_window)
        )
        if abs(correlation) > _MIN_CORRELATION + _CHANCE_MARGIN / hr_window.size**0.5:
            if correlation < 0:
                return _INVERTED
            tolerance = _MAX_SHIFT + max(0.9 - correlation, 0)  # a weaker correlation gives a less precise shift
            if not is_significant or abs(shift).max() < tolerance:
                return None
            return _describe_shift(*(shift * factor * scale))
        is_lr_blank = np.ptp(lr_window) == 0 and hr_window.std() > 4
        is_conclusive |= _has_structure(hr_window) and (_has_structure(lr_window) or is_lr_blank)

    return "shows a different scene than, or is far offset from," if is_conclusive else None


def find_channel_mismatch(image: np.ndarray, hr: np.ndarray, scale: int) -> str | None:
    """Describe how `image` is inverted or has permuted channels. Arguments and result are as for `find_mismatch`."""
    factor = min(image.shape[:2]) // _THUMBNAIL_SIDE
    if not factor:
        return None
    size = [side // factor for side in image.shape[:2]]
    actual = _make_thumbnail(image, size, factor)
    expected = _make_thumbnail(hr, size, factor * scale)
    error = np.square(actual - expected).mean()
    if error < _MIN_CHANNEL_ERROR:
        return None
    corrections = {_INVERTED: -actual}
    if image.shape[2] == hr.shape[2] == 3:
        for order in permutations(range(3)):
            name = "".join("RGB"[channel] for channel in order)
            corrections[f"has the channel order {name}, not the RGB of"] = actual[..., np.argsort(order)]
    residuals = {cause: np.square(corrected - expected).mean() for cause, corrected in corrections.items()}
    cause = min(residuals, key=residuals.__getitem__)
    return cause if residuals[cause] < _MAX_RESIDUAL_FRACTION * error else None


def _describe_shift(row_shift: float, column_shift: float) -> str:
    horizontal = "left" if column_shift < 0 else "right"
    vertical = "up" if row_shift < 0 else "down"
    return f"is shifted by {abs(column_shift):.1f} HR pixels {horizontal} and {abs(row_shift):.1f} {vertical} from"


def _make_thumbnail(image: np.ndarray, size: list[int], factor: int) -> np.ndarray:
    """Pool `image` by `factor` to `size`, and standardize it, so that neither exposure nor bit depth matters."""
    height, width = size
    rows = image[: height * factor, : width * factor].reshape(height, factor, -1).sum(1, np.float32)
    pooled = rows.reshape(height, width, factor, -1).sum(2, np.float64)
    return (pooled - pooled.mean()) / (pooled.std() or 1)


def _find_detailed_window(hr: np.ndarray, scale: int, height: int, width: int) -> tuple[int, int]:
    """Return the (top, left) of the most detailed `height` x `width` window on a 3x3 grid, all in LR pixels."""

    def measure_detail(position: tuple[int, int]) -> float:
        top, left = position
        window = hr[top * scale : (top + height) * scale, left * scale : (left + width) * scale, hr.shape[2] // 2]
        subsampled = window[:: height * scale // 16 or 1, :: width * scale // 16 or 1].astype(np.float32)
        return min(float(abs(np.diff(subsampled, axis=axis)).mean()) for axis in (0, 1))

    max_top = hr.shape[0] // scale - height
    max_left = hr.shape[1] // scale - width
    positions = {(max_top * row // 2, max_left * column // 2) for row in range(3) for column in range(3)}
    return max(positions, key=measure_detail)


def _average_pool(image: np.ndarray, size: list[int], factor: int) -> np.ndarray:
    """Average `image` over its channels and over blocks of `factor` x `factor` pixels, to the shape `size`."""
    height, width = size
    rows = image[: height * factor, : width * factor].reshape(height, factor, -1).sum(1, np.float32)
    return rows.reshape(height, width, -1).mean(2) / factor


def _compute_gradients(image: np.ndarray) -> np.ndarray:
    """Return the gradients of the (H, W) `image` after a binomial filter, as (2, H - 2, W - 2)."""
    for _ in range(2):
        image = (image[:-2] + 2 * image[1:-1] + image[2:]).T
    return np.array(np.gradient(image))


def _has_structure(image: np.ndarray) -> bool:
    """Test whether `image` is spatially correlated. In white noise, `roughness` is 4 times the variance."""
    roughness = np.square(np.diff(image, axis=0)).mean() + np.square(np.diff(image, axis=1)).mean()
    return bool(image.std() > 1 and roughness < 2.5 * image.var())


def _estimate_shift(reference: np.ndarray, moving: np.ndarray) -> tuple[float, np.ndarray, bool]:
    """Register (2, H, W) `moving` to `reference`, by normalized cross-correlation with subpixel refinement.

    Return the peak correlation, its (row, column) shift, and whether it is significantly better than no shift.
    """
    size = np.array(reference.shape[1:])
    taper = np.outer(*(np.hanning(side + 2)[1:-1] ** 0.5 for side in size))
    reference = (reference - reference.mean((1, 2), keepdims=True)) * taper
    moving = (moving - moving.mean((1, 2), keepdims=True)) * taper
    norm = np.linalg.norm(reference) * np.linalg.norm(moving)
    if not norm:
        return 0, np.zeros(2), False
    cross_spectrum = (np.fft.fft2(moving) * np.fft.fft2(reference).conj()).sum(0) / norm
    correlations = np.fft.ifft2(cross_spectrum).real
    unshifted_correlation = correlations[0, 0]
    if -unshifted_correlation > correlations.max():  # one image is inverted
        return unshifted_correlation, np.zeros(2), False

    peak_index = np.array(np.unravel_index(correlations.argmax(), correlations.shape))
    integer_shift = (peak_index + size // 2) % size - size // 2
    subpixel_offsets = np.linspace(-0.6, 0.6, 61)
    row_basis, column_basis = (
        np.exp(2j * np.pi * np.outer(center + subpixel_offsets, np.fft.fftfreq(side)))
        for center, side in zip(integer_shift, size, strict=True)
    )
    upsampled = (row_basis @ cross_spectrum @ column_basis.T).real / size.prod()
    peak_correlation = float(upsampled.max())
    shift = integer_shift + subpixel_offsets[list(np.unravel_index(upsampled.argmax(), upsampled.shape))]
    improvement = peak_correlation - unshifted_correlation
    is_significant = improvement * size.prod() > 100 * (1 - peak_correlation) and improvement > 0.004
    return peak_correlation, shift, bool(is_significant)
