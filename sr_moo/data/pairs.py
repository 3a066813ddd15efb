"""Validation and reading of LR-HR file pairs, into the arrays that a network is trained or scored on."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sr_moo.data.alignment import find_channel_mismatch, find_mismatch
from sr_moo.data.dataset_items import AnyPair
from sr_moo.data.dataset_layout import Pair, find_common_directory, find_div2k_split, find_pairs
from sr_moo.data.image_planes import ImagePlanes
from sr_moo.data.task import ImageTask
from sr_moo.data.value_range import ValueRange, measure_range, resolve_peak
from sr_moo.images.bicubic import downscale
from sr_moo.images.metrics import SSIM_WINDOW
from sr_moo.images.peaks import rescale_to_peak, round_up_to_peak
from sr_moo.images.reading import is_16_bit_image
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import PathLike

log = logging.getLogger(__name__)

_MAX_LISTED_MISMATCHES = 10


@dataclass(frozen=True)
class Example:
    """One plane of a pair, as (H, W, 1 or 3) integers up to `peak`. Only the `hr` pixels in `valid_mask` are scored."""

    lr: np.ndarray
    hr: np.ndarray
    peak: int
    valid_mask: np.ndarray | None

    @classmethod
    def from_arrays(cls, lr: np.ndarray, hr: np.ndarray, peak: int | None, valid_mask: np.ndarray | None) -> Example:
        """Build an example. `peak` applies to 16-bit arrays; an 8-bit array paired with one is rescaled to it."""
        if peak is None or lr.itemsize == hr.itemsize == 1:
            return cls(lr, hr, 255, valid_mask)
        lr, hr = (rescale_to_peak(image, peak if image.itemsize == 2 else 255, peak, np.uint16) for image in (lr, hr))
        return cls(lr, hr, peak, valid_mask)


def list_task_pairs(
    directory: PathLike, lr_directory: PathLike | None, task: ImageTask, split: str = "valid"
) -> list[Pair]:
    """List the pairs that `task` uses from `directory` and `lr_directory`. In a DIV2K layout, list those of `split`."""
    if task.degrade and lr_directory is not None:
        raise InputError(f"LR images are made by a degradation or read from {lr_directory}, not both. Omit one.")
    directory = Path(directory).expanduser()
    lr_directory = None if lr_directory is None else Path(lr_directory).expanduser()
    pairs = find_pairs(find_div2k_split(directory, split) or directory, task.scale, lr_directory)
    lr_paths = [pair.lr for pair in pairs if pair.lr]
    if task.degrade and lr_paths:
        log.warning("%s is not used, since the degradation generates the LR images.", find_common_directory(lr_paths))
        return [Pair(pair.hr) for pair in pairs]
    return pairs


def check_task(pairs: Iterable[AnyPair], task: ImageTask) -> None:
    """Raise `InputError` if `task` would give one of `pairs` an LR image that equals its HR image."""
    unpaired_path = next((pair.hr for pair in pairs if pair.lr is None), None)
    if task.scale == 1 and unpaired_path and (task.degrade is None or task.degrade.only_resamples):
        raise InputError(
            f"At x1 there is nothing to restore in {unpaired_path}. Pass a degradation with blur, noise or JPEG, "
            "such as --degrade noise, or a directory of degraded images as the LR directory."
        )


def read_lr_planes(pair: AnyPair, uncropped_hr: ImagePlanes, scale: int) -> ImagePlanes:
    """Read the LR file of `pair`, or if it has none, downscale `uncropped_hr` by `scale` with bicubic interpolation."""
    hr_height, hr_width = uncropped_hr.size
    height, width = hr_height // scale, hr_width // scale
    if pair.lr is None:
        return ImagePlanes(
            [downscale(plane, scale) if height * width else plane[:0, :0] for plane in uncropped_hr.arrays]
        )
    lr = ImagePlanes.read(pair.lr)
    if lr.size != (height, width):
        raise InputError(
            f"{pair.lr} is {lr.size[1]}x{lr.size[0]}, but as the x{scale} LR image of {pair.hr} "
            f"({hr_width}x{hr_height}) it must be {width}x{height}. Replace it, or check the scale."
        )
    _check_band_counts(pair, lr, uncropped_hr)
    return ImagePlanes(lr.arrays)


def _check_band_counts(pair: AnyPair, lr: ImagePlanes, hr: ImagePlanes) -> None:
    if len(lr.arrays) != len(hr.arrays):
        raise InputError(
            f"{pair.lr} and {pair.hr} differ in their number of bands: they have {len(lr.arrays) - 1} and "
            f"{len(hr.arrays) - 1} extra bands. Replace one of them."
        )


def describe_mismatch(
    pair: AnyPair, lr: ImagePlanes | None, hr: ImagePlanes, scale: int, value_range: ValueRange
) -> str | None:
    """Return a sentence on how the LR file of `pair` fails to match its HR file, or None if it matches."""
    if not (pair.lr and lr and hr.has_valid_pixels):
        return None
    lr_color, hr_color = lr.arrays[0], hr.arrays[0]
    if value_range.max_value is not None:  # an outlier would dominate the correlation
        peak = np.uint16(round_up_to_peak(value_range.max_value))
        lr_color, hr_color = np.minimum(lr_color, peak), np.minimum(hr_color, peak)
    cause = find_mismatch(lr_color, hr_color, scale)
    return f"{pair.lr} {cause} {pair.hr}." if cause else None


def reject_mismatches(descriptions: Iterable[str | None]) -> None:
    """Raise one `InputError` that lists the `descriptions` of mismatches, unless all are None."""
    mismatches = [description for description in descriptions if description]
    if not mismatches:
        return
    lines = [f"{len(mismatches)} LR image(s) do not match their HR images. Align, replace or remove them:"]
    lines += mismatches[:_MAX_LISTED_MISMATCHES]
    if len(mismatches) > _MAX_LISTED_MISMATCHES:
        lines.append(f"And {len(mismatches) - _MAX_LISTED_MISMATCHES} more.")
    raise InputError("\n  ".join(lines))


def validate_pairs(pairs: Sequence[Pair], task: ImageTask) -> ImageTask:
    """Check each LR file of `pairs` against its HR file, and return `task` with the detected peak."""
    mismatches, value_ranges = [], []
    for pair in pairs:
        if pair.lr or is_16_bit_image(pair.hr):
            unclipped_hr = ImagePlanes.read(pair.hr)
            hr = unclipped_hr.clip_outliers(pair.hr, task.peak)
            lr = read_lr_planes(pair, hr, task.scale) if pair.lr else None
            value_range = measure_range(pair, lr, unclipped_hr, task.peak)
            value_ranges.append(value_range)
            mismatches.append(describe_mismatch(pair, lr, hr, task.scale, value_range))
    reject_mismatches(mismatches)
    return resolve_peak(task, value_ranges)


def read_examples(pair: Pair, task: ImageTask, seed: int = 0) -> list[Example]:
    """Read one example per plane of `pair`, for a `task` that `validate_pairs` returned.

    A degradation's random parameters depend only on the image and on `seed`.
    """
    check_task([pair], task)
    uncropped_hr = ImagePlanes.read(pair.hr).clip_outliers(pair.hr, task.peak)
    hr = _crop_for_scoring(pair.hr, uncropped_hr, task.scale)
    if task.degrade:
        rng = np.random.default_rng([int(uncropped_hr.compute_digest(), 16), seed])
        lr_planes = [task.degrade(plane, task.scale, task.get_peak(plane), rng) for plane in hr.arrays]
    else:
        lr_planes = read_lr_planes(pair, uncropped_hr, task.scale).arrays
    return _build_examples(lr_planes, hr, task.peak)


def read_outputs(pair: Pair, task: ImageTask) -> list[Example]:
    """Read one example per plane of `pair`, where `pair.lr`, and so each example's `lr`, is another tool's output."""
    assert pair.lr is not None
    output = ImagePlanes.read(pair.lr)
    uncropped_hr = ImagePlanes.read(pair.hr)
    hr = _crop_for_scoring(pair.hr, uncropped_hr, task.scale)
    if output.size not in (hr.size, uncropped_hr.size):
        raise InputError(
            f"{pair.lr} is {output.size[1]}x{output.size[0]}, but {pair.hr} is {hr.size[1]}x{hr.size[0]} "
            f"at x{task.scale}. Check the scale and the directory."
        )
    _check_band_counts(pair, output, hr)
    max_value = output.find_max_value()
    peak = task.peak or (None if max_value is None else round_up_to_peak(max_value))
    if peak and output.exceeds_range(peak):
        raise InputError(
            f"{pair.lr} has values up to {max_value}, but the peak of {pair.hr} is {peak}. "
            "Rescale the outputs to that range, or set --peak."
        )
    examples = _build_examples(output.crop_to_multiple(task.scale).arrays, hr, peak)
    cause = find_channel_mismatch(examples[0].lr, examples[0].hr, scale=1)
    if cause:
        raise InputError(f"{pair.lr} {cause} {pair.hr}. Convert the outputs before scoring them.")
    return examples


def _build_examples(lr_planes: list[np.ndarray], hr: ImagePlanes, peak: int | None) -> list[Example]:
    return [
        Example.from_arrays(lr_plane, hr_plane, peak, hr.valid_mask)
        for lr_plane, hr_plane in zip(lr_planes, hr.arrays, strict=True)
    ]


def _crop_for_scoring(path: Path, uncropped_hr: ImagePlanes, scale: int) -> ImagePlanes:
    hr = uncropped_hr.crop_to_multiple(scale)
    border = SSIM_WINDOW // 2 + scale
    if min(hr.size) <= 2 * border:
        raise InputError(
            f"{path} is too small to score: SSIM at x{scale} needs {2 * border + 1} pixels a side, got "
            f"{hr.size[1]}x{hr.size[0]}. Remove it."
        )
    if hr.valid_mask is not None and not hr.valid_mask[border:-border, border:-border].any():
        raise InputError(f"{path} is transparent, so there is nothing to score. Remove it.")
    return hr
