"""A degradation that a user's function computes."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any

import numpy as np

from sr_moo.data.array_conversion import convert_image, is_image, quantize_pixels, validate_float_range
from sr_moo.data.global_random import use_global_seed
from sr_moo.data.response_digest import compute_response_digest, render_probe_image
from sr_moo.images.metrics import LUMA_WEIGHTS
from sr_moo.utils.errors import InputError
from sr_moo.utils.pickling import CloudPickled

_CONTEXT_MARGIN = 8  # LR pixels around a window, so that the function's border handling does not affect the window
_PROBE_SIDE, _PROBE_COUNT = 32, 64  # the side is in LR pixels
_OPTIONAL_KEYWORDS = {"scale", "rng"}
_OUTPUT_LABEL = "The output of degrade"


class CustomDegradation(CloudPickled):
    """The degradation `function(hr, scale=..., rng=...)`, which may omit either keyword. `digest` identifies it.

    Files store only the digest. An instance that is read from one has no `function`, and cannot be called.
    """

    def __init__(self, digest: str, function: Callable[..., Any] | None = None, channels: int = 3) -> None:
        self.digest, self.function, self._channels = digest, function, channels
        self.only_resamples = False
        self._keywords: set[str] = set()
        if function is not None:
            signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
            self._keywords = signature.parameters.keys() & _OPTIONAL_KEYWORDS

    @classmethod
    def from_function(cls, function: Callable[..., Any], scale: int, channels: int) -> CustomDegradation:
        """Validate `function` on a probe image with `channels` channels at `scale`, and compute its digest."""
        degradation = cls("", function, channels)
        hr = render_probe_image(_PROBE_SIDE * scale, channels)
        *outputs, repeated_output = (degradation._apply_function(hr, scale, seed) for seed in [*range(_PROBE_COUNT), 0])
        for output in outputs:
            validate_float_range(output, _OUTPUT_LABEL, is_lr=True)
        if not np.array_equal(outputs[0], repeated_output):
            raise InputError(
                "degrade returns different outputs for the same image and seed, so its scores would not repeat. "
                "Give it a parameter named rng, and sample from that NumPy generator instead of its own."
            )
        # Relative to the image, a small change to the degradation would be lost in the digest's rounding.
        box_downscaled = hr.reshape(_PROBE_SIDE, scale, _PROBE_SIDE, scale, channels).mean(axis=(1, 3))
        residuals = np.array([output - box_downscaled for output in outputs])
        degradation.digest = compute_response_digest([residuals])
        degradation.only_resamples = not residuals.any()
        return degradation

    def __str__(self) -> str:
        return self.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomDegradation) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __call__(
        self, hr: np.ndarray, scale: int, peak: int, rng: np.random.Generator, window: tuple[int, ...] | None = None
    ) -> np.ndarray:
        """Sample an LR image, with the arguments of `Degradation.__call__`. It has the task's channel count."""
        lr_height, lr_width = hr.shape[0] // scale, hr.shape[1] // scale
        top, left, height, width = window or (0, 0, lr_height, lr_width)
        first_row, first_column = max(top - _CONTEXT_MARGIN, 0), max(left - _CONTEXT_MARGIN, 0)
        stop_row = min(top + height + _CONTEXT_MARGIN, lr_height)
        stop_column = min(left + width + _CONTEXT_MARGIN, lr_width)
        region = hr[first_row * scale : stop_row * scale, first_column * scale : stop_column * scale]
        lr = self._apply_function(region / np.float32(peak), scale, int(rng.integers(2**32)))
        if not np.isfinite(lr).all():
            raise InputError(f"{_OUTPUT_LABEL} has values that are not finite, for an input of shape {region.shape}.")
        lr_window = lr[top - first_row :, left - first_column :][:height, :width]
        return quantize_pixels(lr_window * peak, peak, hr.dtype)

    def _apply_function(self, hr: np.ndarray, scale: int, seed: int) -> np.ndarray:
        """Return the function's output for the float image `hr`, as (H, W, channels) floats with a peak of 1."""
        if self.function is None:
            raise InputError(
                f"The degradation '{self}' is a Python function, and files store no code. "
                "Pass it again as degrade=function, or pass another degradation, or 'none'."
            )
        hr = np.broadcast_to(hr, (*hr.shape[:2], self._channels)).copy()  # the function may modify its input
        keywords = {"scale": scale, "rng": np.random.default_rng(seed)}
        try:
            with use_global_seed(seed):
                output = self.function(hr, **{name: keywords[name] for name in self._keywords})
        except Exception as error:
            raise InputError(
                f"degrade failed on a float32 array of shape {hr.shape}: {type(error).__name__}: {error}"
            ) from error
        return self._convert_output(output, hr.shape, scale)

    def _convert_output(self, output: Any, hr_shape: tuple[int, ...], scale: int) -> np.ndarray:
        if not is_image(output):
            raise InputError(f"degrade must return an array, a tensor or a PIL image, got a {type(output).__name__}.")
        lr, _ = convert_image(output, _OUTPUT_LABEL)
        expected_shape = hr_shape[0] // scale, hr_shape[1] // scale, self._channels
        if lr.shape[:2] != expected_shape[:2]:
            raise InputError(
                f"degrade returned the shape {lr.shape} for an input of {hr_shape}, expected {expected_shape} at "
                f"scale={scale}. The function must also downscale the image."
            )
        if lr.dtype.kind == "u":
            lr = lr / np.float32(np.iinfo(lr.dtype).max)
        if lr.shape[2] > self._channels:
            lr = (lr @ LUMA_WEIGHTS)[..., None]
        return np.broadcast_to(lr, expected_shape)
