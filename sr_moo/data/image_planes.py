"""The planes of a decoded image file."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sr_moo.data.dataset_items import ImageFile
from sr_moo.images.bicubic import crop_to_multiple
from sr_moo.images.peaks import clip_to_peak, exceeds_peak, find_inlier_maximum
from sr_moo.images.reading import read_image
from sr_moo.utils.errors import InputError

MAX_OVERSHOOT = 1.5  # the factor by which ringing and noise in an LR image can exceed the peak of its HR image


class ImagePlanes(NamedTuple):
    """A file's color plane and extra bands, each (H, W, 1 or 3). Pixels outside the (H, W) `valid_mask` are filled."""

    arrays: list[np.ndarray]
    valid_mask: np.ndarray | None = None

    @classmethod
    def read(cls, path: ImageFile) -> ImagePlanes:
        image = read_image(path) if isinstance(path, Path) else path.decode()
        if image.frame_count > 1:
            raise InputError(f"{path} holds {image.frame_count} pages or frames. Save each as a separate file.")
        color, *bands = image.get_filled_planes()
        # The subsampled test rejects most color images cheaply.
        is_grayscale = all((pixels == pixels[..., :1]).all() for pixels in (color[::16, ::16], color))
        return cls([color[..., :1] if is_grayscale else color, *bands], image.valid_mask)

    @property
    def size(self) -> tuple[int, ...]:
        return self.arrays[0].shape[:2]

    @property
    def has_valid_pixels(self) -> bool:
        return self.valid_mask is None or bool(self.valid_mask.any())

    def find_max_value(self) -> int | None:
        """Return the largest value of a 16-bit file, excluding outliers. Return None for an 8-bit file."""
        return max(map(find_inlier_maximum, self.arrays)) if self.arrays[0].itemsize == 2 else None

    def exceeds_range(self, peak: int) -> bool:
        """Test whether these planes have a larger range of values than an HR image with this `peak`."""
        return any(exceeds_peak(plane, MAX_OVERSHOOT * peak) for plane in self.arrays)

    def clip_outliers(self, path: ImageFile, peak: int | None) -> ImagePlanes:
        """Clip these planes of the file `path` to `peak`. Raise `InputError` if `peak` is wrong for them."""
        return ImagePlanes([clip_to_peak(path, plane, peak) for plane in self.arrays], self.valid_mask)

    def crop_to_multiple(self, scale: int) -> ImagePlanes:
        """Crop the height and width to multiples of `scale` (modcrop)."""
        valid_mask = None if self.valid_mask is None else crop_to_multiple(self.valid_mask, scale)
        return ImagePlanes([crop_to_multiple(plane, scale) for plane in self.arrays], valid_mask)

    def compute_digest(self) -> str:
        """Return the SHA-256 of the pixels and the mask. A grayscale image has the digest of its RGB equivalent."""
        rgb_shape = (*self.size, 3)
        digest = hashlib.sha256(str(rgb_shape).encode())
        masks = [] if self.valid_mask is None else [self.valid_mask]
        for array in (np.broadcast_to(self.arrays[0], rgb_shape), *self.arrays[1:], *masks):
            digest.update(np.ascontiguousarray(array).ravel().data)
        return digest.hexdigest()
