"""The pixels and the metadata of a decoded image file."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sr_moo.images.bicubic import upscale_bicubic


class Resolution(NamedTuple):
    """Pixels per `unit`, which is "inch", "centimeter", or "none" if the file names no known unit."""

    x: float
    y: float
    unit: str

    @property
    def per_millimeter(self) -> tuple[float, float]:
        if self.unit == "none":  # only the aspect ratio is known
            return 72 / 25.4, 72 / 25.4 * self.y / self.x
        unit_millimeters = 25.4 if self.unit == "inch" else 10
        return self.x / unit_millimeters, self.y / unit_millimeters


@dataclass(frozen=True)
class DecodedImage:
    """The first of an image file's `frame_count` frames, with its metadata.

    `color` is (H, W, 1 or 3). `alpha` and each of a TIFF's extra `bands` are (H, W, 1). All have the same dtype.
    `color_chunks` maps a PNG chunk type to its data. `gain_map` has the libvips fields of an HDR gain map, which
    applies at any size. `auxiliary_count` counts other embedded maps. Samples that equal `no_data` are missing.
    `source_exif` and `source_xmp` are the file's metadata blocks, from which `update_metadata` makes the `exif` and
    `xmp` that are written.
    """

    color: np.ndarray
    alpha: np.ndarray | None = None
    profile: bytes | None = None
    frame_count: int = 1
    bands: tuple[np.ndarray, ...] = ()
    resolution: Resolution | None = None
    color_chunks: dict[bytes, bytes] = field(default_factory=dict)
    format_name: str | None = None
    gain_map: dict[str, tuple[int, Any]] = field(default_factory=dict)
    auxiliary_count: int = 0
    was_reoriented: bool = False
    no_data: int | None = None
    source_exif: bytes | None = None
    source_xmp: bytes | None = None
    exif: bytes | None = None
    xmp: bytes | None = None

    @property
    def valid_mask(self) -> np.ndarray | None:
        """The (H, W) mask of the pixels with nonzero alpha, or None if no pixel is fully transparent."""
        return None if self.alpha is None or self.alpha.all() else self.alpha[..., 0] > 0

    def get_filled_planes(self) -> list[np.ndarray]:
        """Return the color planes, then each band, with no-data and transparent pixels set to the nearest valid value.

        Their stored values would otherwise cause a fringe around the valid area.
        """
        planes = [self.color, *self.bands]
        if self.no_data is not None:
            planes = [_fill_no_data(plane, self.no_data) for plane in planes]
        valid_mask = self.valid_mask
        if valid_mask is None or not valid_mask.any():
            return planes
        nearest_indices = _find_nearest_valid(valid_mask)
        return [plane[nearest_indices] for plane in planes]

    def upscale(self, scale: int, upscale_plane: Callable[[np.ndarray], np.ndarray]) -> DecodedImage:
        """Return a copy that is `scale` times as large, with the same physical size.

        `upscale_plane` is applied to the color and to each band, and bicubic interpolation to alpha.
        """
        color, *bands = map(upscale_plane, self.get_filled_planes())
        if self.no_data is not None:
            color, *bands = (
                _restore_no_data(output, source == self.no_data, self.no_data)
                for output, source in zip([color, *bands], [self.color, *self.bands], strict=True)
            )
        alpha = None if self.alpha is None else upscale_bicubic(self.alpha, scale)
        resolution = self.resolution
        if resolution:
            resolution = Resolution(resolution.x * scale, resolution.y * scale, resolution.unit)
        return replace(self, color=color, bands=tuple(bands), alpha=alpha, resolution=resolution)


def _find_nearest_valid(valid_mask: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return, for each pixel, the row and column of the nearest one at which `valid_mask` is true."""
    from scipy.ndimage import distance_transform_edt  # slow to import, and seldom needed

    return tuple(distance_transform_edt(~valid_mask, return_distances=False, return_indices=True))


def _fill_no_data(plane: np.ndarray, no_data: int) -> np.ndarray:
    """Replace the samples of `plane` that equal `no_data` by the nearest valid sample of their channel."""
    filled = np.zeros_like(plane)
    for index, channel in enumerate(np.moveaxis(plane, 2, 0)):
        valid_mask = channel != no_data
        if valid_mask.any():
            filled[..., index] = channel if valid_mask.all() else channel[_find_nearest_valid(valid_mask)]
    return filled


def _restore_no_data(output: np.ndarray, missing_mask: np.ndarray, no_data: int) -> np.ndarray:
    """Return `output` with `no_data` exactly where the input's `missing_mask` is true. Other samples move one level."""
    height, width, channel_count = missing_mask.shape
    scale = len(output) // height
    restored = np.array(output).reshape(height, scale, width, scale, channel_count)
    restored[restored == no_data] = no_data - 1 if no_data else 1
    np.copyto(restored, no_data, where=missing_mask[:, None, :, None])
    return restored.reshape(output.shape)
