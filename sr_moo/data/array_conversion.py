"""Conversion of the PIL images, arrays and tensors that users' code returns to (H, W, 1 or 3) arrays."""

from typing import Any

import numpy as np
from PIL import Image, ImageOps

from sr_moo.utils.errors import InputError

_CHANNEL_COUNTS = (1, 3)
# Resampling overshoots the range of an HR image a little. Noise in an LR image has no bound, but is rarely large.
_HR_TOLERANCE, _LR_TOLERANCE = 0.25, 0.5
_MAX_LR_OUTLIER_FRACTION = 0.05


def is_image(value: Any) -> bool:
    """Return whether `value` is a PIL image, or an array or tensor of at least two dimensions."""
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2


def convert_image(image: Any, label: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the (H, W, 1 or 3) uint8, uint16 or float32 pixels of `image`, and its (H, W, 1) alpha channel or None.

    `label` names the image in errors.
    """
    if isinstance(image, Image.Image):
        return _convert_pillow_image(image, label)
    if hasattr(image, "detach"):  # a tensor
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image  # NumPy has no bfloat16
    return _convert_array(np.asarray(image), label), None


def _convert_pillow_image(image: Image.Image, label: str) -> tuple[np.ndarray, np.ndarray | None]:
    image = ImageOps.exif_transpose(image)
    if image.mode == "L" or image.mode.startswith(("I", "F")):
        return _convert_array(np.asarray(image), label), None
    if not image.has_transparency_data:
        return np.asarray(image.convert("RGB")), None
    pixels = np.asarray(image.convert("RGBA"))
    return pixels[..., :3], pixels[..., 3:]


def _convert_array(array: np.ndarray, label: str) -> np.ndarray:
    array = _move_channels_last(array, label)
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise InputError(
            f"{label} has the dtype {array.dtype}, whose range is ambiguous. "
            "Expected uint8, uint16, or floats from 0 to 1."
        )
    return array.astype(f"<u{array.itemsize}", copy=False)


def _move_channels_last(array: np.ndarray, label: str) -> np.ndarray:
    if array.ndim == 2 and array.size:
        return array[..., None]
    if array.ndim == 3 and array.size:
        is_channels_first, is_channels_last = array.shape[0] in _CHANNEL_COUNTS, array.shape[2] in _CHANNEL_COUNTS
        if is_channels_first and is_channels_last:
            raise InputError(f"{label} has the shape {array.shape}, in which the channel axis is ambiguous.")
        if is_channels_first or is_channels_last:
            return array if is_channels_last else np.moveaxis(array, 0, 2)
    raise InputError(
        f"{label} has the shape {array.shape}. Expected (H, W), (H, W, C) or (C, H, W), with C = 1 or 3. "
        "Remove any batch axis or alpha channel."
    )


def validate_float_range(pixels: np.ndarray, label: str, *, is_lr: bool) -> None:
    """Raise `InputError` unless the float `pixels` are finite and in [0, 1], apart from overshoot and LR noise."""
    if not np.isfinite(pixels).all():
        raise InputError(f"{label} has values that are not finite. Expected floats from 0 to 1.")
    tolerance, max_outlier_fraction = (_LR_TOLERANCE, _MAX_LR_OUTLIER_FRACTION) if is_lr else (_HR_TOLERANCE, 0)
    if np.mean(np.abs(pixels - 0.5) > 0.5 + tolerance) > max_outlier_fraction:
        raise InputError(
            f"{label} has floats from {pixels.min():.3g} to {pixels.max():.3g}, expected 0 to 1. "
            "Remove any normalization, and divide values of up to 255 by 255."
        )


def quantize_pixels(levels: np.ndarray, peak: int, dtype: np.dtype) -> np.ndarray:
    """Round the float `levels` to integers of `dtype`, clipped to 0 to `peak`."""
    return np.rint(levels).clip(0, peak).astype(dtype)
