"""Selection of validation crops, so that no single image dominates the validation score."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median_high
from typing import NamedTuple

import numpy as np

from sr_moo.data.flatness import find_flat_images, measure_detail
from sr_moo.data.image_set import ImageSet, StoredImage
from sr_moo.data.pairs import Example
from sr_moo.images.bicubic import upscale_bicubic
from sr_moo.images.metrics import SSIM_WINDOW, compute_luma_mse
from sr_moo.utils.errors import InputError

log = logging.getLogger(__name__)

CROP_SIDE = 48
_SAMPLES_PER_CROP = 3
_SAMPLES_PER_FLAT_CROP = 30
_MIN_VALID_FRACTION = 0.25


class Crop(NamedTuple):
    """A validation crop. `detail` is the luma MSE of `bicubic_output` that a network could remove."""

    image: StoredImage
    example: Example
    bicubic_output: np.ndarray
    detail: float


def select_crops(images: ImageSet, count: int) -> tuple[list[Crop], str | None]:
    """Select `count` crops from `images` round-robin. Also return a note on any small or flat images, or None."""
    lr_sides = dict(zip(images.images, images.lr_sizes.min(axis=1).tolist(), strict=True))
    crop_side = min(CROP_SIDE, median_high(lr_sides.values()))
    sampler = _CropSampler(images, crop_side)
    excluded = {"small": [image for image, side in lr_sides.items() if side < crop_side], "flat": []}
    usable = [image for image, side in lr_sides.items() if side >= crop_side]
    # Order the first plane of every file before the second plane of any.
    plane_counters: dict[Path | str, Iterator[int]] = defaultdict(itertools.count)
    usable.sort(key=lambda image: next(plane_counters[image.path]))
    while usable:
        rng = np.random.default_rng(0)
        crops = [sampler.sample_hardest(usable[index % len(usable)], _SAMPLES_PER_CROP, rng) for index in range(count)]
        # An image with little detail is sampled again, more densely, before it is classified as flat.
        low_detail_images = _find_flat_sources(crops)
        blank_images = _find_flat_sources(crops, max_detail=0)
        resampled_crops = [
            sampler.sample_hardest(crop.image, _SAMPLES_PER_FLAT_CROP, rng) if crop.image in low_detail_images else crop
            for crop in crops
        ]
        flat_images = _find_flat_sources(resampled_crops) & low_detail_images
        if not flat_images:
            crops = [new if old.image in blank_images else old for old, new in zip(crops, resampled_crops, strict=True)]
            return crops, _report_adjustments(excluded, len(blank_images))
        excluded["flat"] += [image for image in usable if image in flat_images]
        usable = [image for image in usable if image not in flat_images]
    raise InputError(
        f"No validation image has anything to restore: {excluded['flat'][0].path} is flat, nearly all "
        "transparent, or equal to its paired LR image. Validate on images with detail."
    )


def _report_adjustments(excluded: dict[str, list[StoredImage]], resampled_count: int) -> str | None:
    """Log the `excluded` images and return the note. Runs and cache keys store it, so its wording must not change."""
    notes = [f"{resampled_count} nearly flat image(s) searched for detail"] if resampled_count else []
    for cause, images in excluded.items():
        if images:
            notes.append(f"{len(images)} {cause} image(s) left out")
            log.warning("Validation excludes %d %s image(s), such as %s.", len(images), cause, images[0].path)
    return ", ".join(notes) or None


def _find_flat_sources(crops: list[Crop], max_detail: float = 1) -> set[StoredImage]:
    """Return the images that `find_flat_images` flags for `max_detail`, given the mean detail of their `crops`."""
    crops_by_image = defaultdict(list)
    for crop in crops:
        crops_by_image[crop.image].append(crop)
    details = [fmean(crop.detail for crop in image_crops) for image_crops in crops_by_image.values()]
    peaks = [image_crops[0].example.peak for image_crops in crops_by_image.values()]
    return set(itertools.compress(crops_by_image, find_flat_images(details, peaks, max_detail)))


class _CropSampler:
    def __init__(self, images: ImageSet, side: int) -> None:
        self._pixels = images.pixels.map_array()
        self._task = images.task
        self._side = side

    def sample_hardest(self, image: StoredImage, sample_count: int, rng: np.random.Generator) -> Crop:
        """Return the crop with the largest bicubic error among `sample_count` random crops of `image`."""
        scale, degrade = self._task.scale, self._task.degrade
        position_counts = np.array([image.hr.height, image.hr.width]) // scale - self._side + 1
        positions = [tuple(rng.integers(position_counts).tolist()) for _ in range(sample_count)]
        crops = {position: self._extract_crop(image, *position) for position in dict.fromkeys(positions)}
        best_position = max(crops, key=lambda position: crops[position].detail)
        crop = crops[best_position]
        if degrade:
            window = (*best_position, self._side, self._side)
            lr = degrade(image.hr.view(self._pixels), scale, crop.example.peak, rng, window)
            return self._build_crop(image, replace(crop.example, lr=lr), crop.detail)
        if crop.detail:  # noise in a paired LR image does not count as detail
            return crop._replace(detail=min(crop.detail, measure_detail(crop.example, scale)))
        return crop

    def _extract_crop(self, image: StoredImage, top: int, left: int) -> Crop:
        scale, side = self._task.scale, self._side
        hr_region = slice(top * scale, (top + side) * scale), slice(left * scale, (left + side) * scale)
        hr = image.hr.view(self._pixels)[hr_region]
        valid_mask = image.valid_mask and image.valid_mask.view(self._pixels)[hr_region][..., 0] > 0
        lr = image.lr.view(self._pixels)[top : top + side, left : left + side] if image.lr else hr
        example = Example.from_arrays(lr, hr, self._task.peak, valid_mask)
        border = min(scale + SSIM_WINDOW // 2, (side * scale - 1) // 2)
        if valid_mask is not None and valid_mask[border:-border, border:-border].mean() < _MIN_VALID_FRACTION:
            return Crop(image, replace(example, valid_mask=np.zeros_like(valid_mask)), hr, 0)
        if image.lr:
            return self._build_crop(image, example)
        return Crop(image, example, hr, measure_detail(example, scale))

    def _build_crop(self, image: StoredImage, example: Example, max_detail: float = np.inf) -> Crop:
        scale = self._task.scale
        output = upscale_bicubic(example.lr, scale, example.peak)
        error = compute_luma_mse(output, example.hr, scale, example.peak, example.valid_mask) if max_detail else 0
        return Crop(image, example, output, min(error, max_detail))
