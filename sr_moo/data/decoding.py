"""Parallel decoding of image pairs into shared memory."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sr_moo.data.dataset_items import AnyPair, ImageFile
from sr_moo.data.image_planes import ImagePlanes
from sr_moo.data.image_set import ArrayDescriptor, StoredImage
from sr_moo.data.pairs import describe_mismatch, read_lr_planes
from sr_moo.data.task import ImageTask
from sr_moo.data.validation_split import PerceptualDescriptor
from sr_moo.data.value_range import ValueRange, measure_range
from sr_moo.utils.shared_memory import SharedBytes

_THREAD_COUNT = min(os.process_cpu_count() or 1, 8)


class FileRecord(NamedTuple):
    """The metadata of a stored pair. `lr_side` is the shorter side of the LR image, or 0 if it is transparent."""

    path: ImageFile
    images: list[StoredImage]
    lr_side: int
    value_range: ValueRange
    mismatch: str | None
    descriptor: PerceptualDescriptor


class DecodedPair(NamedTuple):
    lr: ImagePlanes | None
    hr: ImagePlanes
    hr_digest: str
    lr_digest: str
    record: FileRecord


type Decoder = Callable[[AnyPair, ImageTask, bool], DecodedPair]


def decode_pair(pair: AnyPair, task: ImageTask, needs_split: bool) -> DecodedPair:
    """Decode and measure `pair` for `task`. `needs_split` is true if there is no separate validation set."""
    unclipped_hr = ImagePlanes.read(pair.hr)
    uncropped_hr = unclipped_hr.clip_outliers(pair.hr, task.peak)
    hr = uncropped_hr.crop_to_multiple(task.scale)
    lr = None if task.degrade else read_lr_planes(pair, uncropped_hr, task.scale)
    hr_digest = hr.compute_digest()
    lr_digest = lr.compute_digest() if lr else ""
    # The split sorts by the digest at x2, so that it is the same at every scale.
    x2_hr = uncropped_hr.crop_to_multiple(2)
    split_digest = x2_hr.compute_digest() if needs_split and x2_hr.size != hr.size else hr_digest
    descriptor = PerceptualDescriptor.from_planes(uncropped_hr, split_digest)
    lr_side = min(hr.size) // task.scale if hr.has_valid_pixels else 0
    value_range = measure_range(pair, lr, unclipped_hr, task.peak)
    mismatch = describe_mismatch(pair, lr, hr, task.scale, value_range)
    record = FileRecord(pair.hr, [], lr_side, value_range, mismatch, descriptor)
    return DecodedPair(lr, hr, hr_digest, lr_digest, record)


def decode_input(pair: AnyPair, task: ImageTask, needs_split: bool) -> DecodedPair:
    """Decode `pair.hr` as a network input, for a `task` of scale 1. The result has its pixels as `hr`, and no `lr`."""
    decoded = decode_pair(pair, task, needs_split)
    return decoded._replace(lr=None, hr=ImagePlanes(decoded.hr.arrays), lr_digest=decoded.hr_digest)


def store_pairs(
    pairs: list[AnyPair], task: ImageTask, decode: Decoder, needs_split: bool
) -> tuple[SharedBytes, list[FileRecord]]:
    """Decode `pairs` concurrently with `decode`. Return a buffer of their pixels, and one record per pair."""
    pixels = SharedBytes()
    records = []
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        # `buffersize` applies backpressure, which bounds the memory of decoded images that await the writer.
        results = executor.map(lambda pair: decode(pair, task, needs_split), pairs, buffersize=4 * _THREAD_COUNT)
        for decoded in results:
            records.append(decoded.record)
            if decoded.record.lr_side:
                decoded.record.images.extend(_store_planes(decoded, task.channels, pixels))
    return pixels, records


def _store_planes(decoded: DecodedPair, channels: int, pixels: SharedBytes) -> Iterator[StoredImage]:
    valid_mask = decoded.hr.valid_mask
    stored_mask = None if valid_mask is None else ArrayDescriptor.store(valid_mask[..., None], pixels)
    # Workers receive each `StoredImage`, so it must not refer to the buffer of a dataset's image.
    path = decoded.record.path if isinstance(decoded.record.path, Path) else str(decoded.record.path)
    for lr, hr in _iterate_planes(decoded.lr, decoded.hr, channels):
        stored_lr = None if lr is None else ArrayDescriptor.store(lr, pixels)
        stored_hr = ArrayDescriptor.store(hr, pixels)
        yield StoredImage(path, decoded.hr_digest, decoded.lr_digest, stored_lr, stored_hr, stored_mask)


def _iterate_planes(
    lr: ImagePlanes | None, hr: ImagePlanes, channels: int
) -> Iterator[tuple[np.ndarray | None, np.ndarray]]:
    """Yield the (LR, HR) arrays of each plane. If `channels` is 1, each color channel is a separate image."""
    for index, hr_plane in enumerate(hr.arrays):
        lr_plane = lr.arrays[index] if lr else None
        if channels == 3:
            yield lr_plane, hr_plane
            continue
        band_count = max(plane.shape[2] for plane in (lr_plane, hr_plane) if plane is not None)
        for band in range(band_count):
            yield None if lr_plane is None else _get_band(lr_plane, band), _get_band(hr_plane, band)


def _get_band(image: np.ndarray, band: int) -> np.ndarray:
    return image[..., band % image.shape[2], None]
