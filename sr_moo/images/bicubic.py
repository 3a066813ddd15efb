"""Bicubic resampling as in MATLAB's `imresize`, for integer factors: antialiasing, symmetric padding, height first.

At scales 2, 3 and 4 float32 rounds every 8-bit result as MATLAB's doubles do: the weights are exact binary
fractions at 2 and 4, and at 3 no sum comes near a tie.
"""

import numpy as np

_STRIP_ROWS = 32  # keeps the float intermediates in cache, and small relative to a large image


def evaluate_cubic_kernel(distance: np.ndarray) -> np.ndarray:
    """Return Keys' cubic convolution kernel (Catmull-Rom, a = -0.5) at each `distance`."""
    x = np.abs(distance)
    inner = (1.5 * x - 2.5) * x**2 + 1
    outer = ((-0.5 * x + 2.5) * x - 4) * x + 2
    return np.where(x <= 1, inner, np.where(x < 2, outer, 0))


def _resize_height(image: np.ndarray, output_height: int, peak: int) -> np.ndarray:
    input_height = len(image)
    kernel_scale = max(input_height // output_height, 1)
    centers = (np.arange(output_height) + 0.5) * input_height / output_height - 0.5
    taps = np.floor(centers - 2 * kernel_scale).astype(int)[:, None] + np.arange(1, 4 * kernel_scale + 1)
    weights = evaluate_cubic_kernel((centers[:, None] - taps) / kernel_scale)
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    symmetric_indices = np.concatenate([np.arange(input_height), np.arange(input_height)[::-1]])
    taps = symmetric_indices[taps % (2 * input_height)]

    rows = np.ascontiguousarray(image).reshape(input_height, -1)
    resized = np.empty((output_height, rows.shape[1]), image.dtype)
    for start in range(0, output_height, _STRIP_ROWS):
        strip = slice(start, start + _STRIP_ROWS)
        weighted_sums = np.einsum("rt,rtc->rc", weights[strip], rows[taps[strip]].astype(np.float32))
        resized[strip] = np.clip(weighted_sums + 0.5, 0, peak)
    return resized.reshape(output_height, *image.shape[1:])


def _transpose_image(image: np.ndarray) -> np.ndarray:
    """Swap the rows and columns of `image`. Copying each pixel as one item is faster than copying its channels."""
    height, width = image.shape[:2]
    pixels = image.reshape(height, -1).view(f"V{image[0, 0].nbytes}")
    return np.ascontiguousarray(pixels.T).view(image.dtype).reshape(width, height, *image.shape[2:])


def _resize(image: np.ndarray, height: int, width: int, peak: int | None = None) -> np.ndarray:
    if (height, width) == image.shape[:2]:
        return image
    peak = peak or np.iinfo(image.dtype).max
    # Rows are contiguous in memory, so the width is resized as the height of the transposed image.
    transposed = _transpose_image(_resize_height(image, height, peak))
    return _transpose_image(_resize_height(transposed, width, peak))


def crop_to_multiple(image: np.ndarray, scale: int) -> np.ndarray:
    """Crop the bottom and the right of the (H, W, ...) `image` to multiples of `scale` (modcrop)."""
    return image[: image.shape[0] // scale * scale, : image.shape[1] // scale * scale]


def downscale(image: np.ndarray, scale: int) -> np.ndarray:
    """Return the bicubic LR image of the (H, W, ...) integer `image`, after cropping it to a multiple of `scale`."""
    return _resize(crop_to_multiple(image, scale), image.shape[0] // scale, image.shape[1] // scale)


def upscale_bicubic(image: np.ndarray, scale: int, peak: int | None = None) -> np.ndarray:
    """Upscale the (H, W, ...) integer `image` by `scale`, clipped to `peak` or else to the maximum of its dtype."""
    return _resize(image, image.shape[0] * scale, image.shape[1] * scale, peak)
