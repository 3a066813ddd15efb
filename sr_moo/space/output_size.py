"""The size of the output image that Multi-Adds and latency refer to."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sr_moo.blocks.cost import OUTPUT_HEIGHT, OUTPUT_WIDTH
from sr_moo.utils.image_size import parse_image_size

_MIN_SIDE = 16
_MAX_SIDE = 8192


@dataclass(frozen=True)
class OutputSize:
    """An output of `width` by `height` pixels. Cost models, evaluations and caches always count for 1280x720."""

    width: int = OUTPUT_WIDTH
    height: int = OUTPUT_HEIGHT

    @classmethod
    def parse(cls, size: OutputSizeLike) -> Self:
        """Parse `size`, which is "WxH", (width, height), or None for 1280x720."""
        if size is None:
            return cls()
        if isinstance(size, OutputSize):
            return cls(size.width, size.height)
        return cls(*parse_image_size("output_size", size, "1920x1080", _MIN_SIDE, _MAX_SIDE))

    @property
    def is_default(self) -> bool:
        return self == OutputSize()

    @property
    def label(self) -> str:
        """The name on axes and in messages."""
        return "720p" if self.is_default else str(self)

    def get_input_size(self, scale: int) -> tuple[int, int]:
        """Return the rounded (height, width) of the input that yields this output at `scale`."""
        return round(self.height / scale), round(self.width / scale)

    def convert_multi_adds(self, multi_adds: Any) -> Any:
        """Scale `multi_adds`, an integer or an array that is counted for a 720p output, by area to this size."""
        if self.is_default:
            return multi_adds
        area_ratio = self.width * self.height / (OUTPUT_WIDTH * OUTPUT_HEIGHT)
        converted = np.rint(multi_adds * area_ratio).astype(np.int64)
        return converted if np.ndim(multi_adds) else int(converted)

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


type OutputSizeLike = OutputSize | str | tuple[int, int] | None
