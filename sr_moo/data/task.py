"""The description of an image restoration task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sr_moo.blocks.cost import check_channels, count_input_pixels
from sr_moo.data.custom_degradation import CustomDegradation
from sr_moo.data.degradation import Degradation
from sr_moo.data.response_digest import CUSTOM_PREFIX
from sr_moo.images.peaks import check_peak


@dataclass(frozen=True, init=False)
class ImageTask:
    """The scale, channel count, degradation and peak value of a task.

    `degrade` generates the LR images, instead of bicubic downscaling or paired files. `peak` is the value of white in
    16-bit files.
    """

    scale: int
    channels: int
    degrade: Degradation | CustomDegradation | None
    peak: int | None

    def __init__(
        self,
        scale: int = 2,
        channels: int = 3,
        degrade: str | Callable[..., Any] | None = None,
        peak: int | None = None,
    ) -> None:
        count_input_pixels(scale)  # validates `scale`
        check_channels(channels)
        check_peak(peak)
        degradation = _resolve_degradation(degrade, int(scale), int(channels))
        vars(self).update(scale=int(scale), channels=int(channels), degrade=degradation, peak=peak and int(peak))

    @property
    def lacks_degradation_function(self) -> bool:
        """Whether `degrade` was read from a file, which holds only the digest of a user's function."""
        return isinstance(self.degrade, CustomDegradation) and self.degrade.function is None

    def get_peak(self, pixels: np.ndarray) -> int:
        return (self.peak or 65535) if pixels.itemsize == 2 else 255

    def to_settings(self) -> dict[str, Any]:
        """Return the fields other than `scale` that differ from their defaults, as JSON-compatible values."""
        values = {"channels": self.channels, "degrade": self.degrade and str(self.degrade), "peak": self.peak}
        return {name: value for name, value in values.items() if value != getattr(_DEFAULTS, name)}


def _resolve_degradation(degrade: Any, scale: int, channels: int) -> Degradation | CustomDegradation | None:
    if degrade is None or isinstance(degrade, Degradation | CustomDegradation):
        return degrade
    if callable(degrade):
        return CustomDegradation.from_function(degrade, scale, channels)
    if isinstance(degrade, str) and degrade.startswith(CUSTOM_PREFIX):
        return CustomDegradation(degrade)
    return Degradation.parse(degrade)


_DEFAULTS = ImageTask()
