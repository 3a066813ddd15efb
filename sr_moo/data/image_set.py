"""A set of decoded images, stored in shared memory at their original bit depth."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sr_moo.data.task import ImageTask
from sr_moo.utils.shared_memory import SharedBytes


class ArrayDescriptor(NamedTuple):
    """The byte offset and layout of an (H, W, bands) array of little-endian unsigned integers in a buffer."""

    offset: int
    height: int
    width: int
    band_count: int
    itemsize: int

    @classmethod
    def store(cls, array: np.ndarray, pixels: SharedBytes) -> ArrayDescriptor:
        """Append the (H, W, bands) `array` to the buffer `pixels`, and return its descriptor."""
        height, width, band_count = array.shape
        return cls(pixels.append(array), height, width, band_count, array.itemsize)

    def view(self, pixels: np.ndarray) -> np.ndarray:
        """Return the array as a view of the byte buffer `pixels`."""
        return np.ndarray((self.height, self.width, self.band_count), f"<u{self.itemsize}", pixels, self.offset)


@dataclass(frozen=True)
class StoredImage:
    """One plane of a file, with the file's digests. `lr` is None if a degradation generates the LR image.

    For an image from a torch dataset, `path` is its label.
    """

    path: Path | str
    hr_digest: str
    lr_digest: str
    lr: ArrayDescriptor | None
    hr: ArrayDescriptor
    valid_mask: ArrayDescriptor | None


@dataclass(frozen=True, eq=False)
class ImageSet:
    """LR-HR pairs, sorted by digest so that file paths cannot affect a result. `task.peak` is the detected peak."""

    images: Sequence[StoredImage]
    pixels: SharedBytes
    task: ImageTask
    has_paired_lr: bool

    def __iter__(self) -> Iterator[tuple[np.ndarray | None, np.ndarray]]:
        """Iterate over (LR, HR) views."""
        pixels = self.pixels.map_array()
        return ((image.lr and image.lr.view(pixels), image.hr.view(pixels)) for image in self.images)

    def __len__(self) -> int:
        return len(self.images)

    @property
    def scale(self) -> int:
        return self.task.scale

    @property
    def lr_sizes(self) -> np.ndarray:
        return np.array([(image.hr.height, image.hr.width) for image in self.images]) // self.scale

    @property
    def fingerprint(self) -> str:
        digests_by_path = {image.path: image.hr_digest + image.lr_digest for image in self.images}
        digest = hashlib.sha256("".join(digests_by_path.values()).encode()).hexdigest()
        return f"{len(digests_by_path)} images, fingerprint {digest[:16]}"
