"""Scale augmentation: downscaled copies of a small training set, which add more and sharper detail."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from sr_moo.data.image_set import ArrayDescriptor, ImageSet, StoredImage
from sr_moo.images.bicubic import downscale

log = logging.getLogger(__name__)

MAX_AUGMENTED_PIXELS = 100_000_000  # a twentieth of DIV2K: larger sets are diverse enough, and copies cost memory


def add_downscaled_copies(images: ImageSet, factors: Sequence[float], patch_size: int) -> ImageSet:
    """Return `images` with a copy of each image at each of `factors`, unless its LR side is below `patch_size`.

    A large set, or one with paired LR images that are not bicubic downscales, is returned unchanged.
    """
    scale, lr_sizes = images.scale, images.lr_sizes
    if not factors or lr_sizes.prod(1).sum() * scale**2 > MAX_AUGMENTED_PIXELS:
        return images
    if not all(lr is None or np.array_equal(lr, downscale(hr, scale)) for lr, hr in images):
        return images
    copies: list[StoredImage] = []
    for image, (_, hr), lr_size in zip(images.images, images, lr_sizes.tolist(), strict=True):
        for factor in factors:
            height, width = (round(side * factor) for side in lr_size)
            if min(height, width) >= patch_size:
                resized_hr = _resize_bicubic(hr, height * scale, width * scale)
                stored_lr = image.lr and ArrayDescriptor.store(downscale(resized_hr, scale), images.pixels)
                stored_hr = ArrayDescriptor.store(resized_hr, images.pixels)
                copies.append(replace(image, lr=stored_lr, hr=stored_hr, valid_mask=None))
    log.info("The training set is small: adding %d downscaled copies of its images.", len(copies))
    return replace(images, images=[*images.images, *copies])


def _resize_bicubic(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize each band of the (H, W, C) `image` separately, since Pillow has no 16-bit color mode."""
    bands = (Image.fromarray(band) for band in np.moveaxis(image, 2, 0))
    return np.dstack([np.asarray(band.resize((width, height), Image.Resampling.BICUBIC)) for band in bands])
