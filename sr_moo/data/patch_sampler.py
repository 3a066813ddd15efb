"""Patch sampling on the host: random crops with flip and rotation augmentation, and on-the-fly degradation."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from sr_moo.data.custom_degradation import CustomDegradation
from sr_moo.data.image_set import ImageSet

_STEPS_PER_PERIOD = 256
_DEGRADED_PIXELS_PER_PERIOD = 2**19  # about 40 ms of work
_JPEG_BLOCK_SIDE = 16  # a tile is this much larger than a patch, so that patches meet the JPEG grid at every offset
_PIXEL_REUSE_COUNT = 3  # patches per degraded pixel, each with a different position and orientation
_MAX_PATCHES_PER_TILE = 16
_PREFETCHED_PERIODS = 2
_MAX_CACHED_PERIODS = 16
_prefetch_executor = ThreadPoolExecutor(1)


class PatchIndices(NamedTuple):
    """The patches of one period of steps. The LR indices refer to `lr_pixels` if it is not None.

    `offsets_and_strides` is (2, 5, steps, batch_size). Its first axis is LR and HR. Its second holds the byte offset,
    the row, column and band strides, and 1 for 16-bit values. Flips and rotations change only the offset and strides.
    """

    offsets_and_strides: np.ndarray
    lr_pixels: np.ndarray | None = None


class PatchSampler:
    """A seeded sampler of patches, in periods of `steps` steps. `by_area` weights images by their patch positions.

    Degraded periods are kept in an LRU cache, since all candidates of a search request the same ones.
    """

    def __init__(self, images: ImageSet, batch_size: int, patch_size: int, by_area: bool, seed: int) -> None:
        self._task = images.task
        self._images = images.images
        self._pixels = images.pixels.map_array()
        self._lr_sizes = images.lr_sizes
        self._patch_size = patch_size
        self._seed = seed
        self._hr_descriptors = np.array([image.hr for image in images.images])
        self._lr_descriptors = None if images.task.degrade else np.array([image.lr for image in images.images])
        position_counts = (self._lr_sizes - patch_size + 1).prod(axis=1)
        self._image_probabilities = position_counts / position_counts.sum() if by_area else None
        self.steps = _STEPS_PER_PERIOD
        if self._lr_descriptors is None:
            pixels_per_step = batch_size * patch_size**2
            self.steps = int(np.clip(_DEGRADED_PIXELS_PER_PERIOD // pixels_per_step, 4, _STEPS_PER_PERIOD // 4))
        self._shape = self.steps, batch_size
        self._cache: dict[int, Future[PatchIndices]] = {}

    def sample_indices(self, period: int, look_ahead: bool) -> PatchIndices:
        """Return the patches of `period`. `look_ahead` prefetches the next periods, so that a GPU need not wait."""
        if self._lr_descriptors is not None:
            return self._sample_stored_patches(period, self._lr_descriptors)
        # A user's function runs with seeded global generators, from which the training must not sample meanwhile.
        can_prefetch = look_ahead and not isinstance(self._task.degrade, CustomDegradation)
        prefetch_count = _PREFETCHED_PERIODS if can_prefetch else 0
        for requested_period in range(period, period + 1 + prefetch_count):
            future = self._cache.pop(requested_period, None)
            if future is None:
                future = _prefetch_executor.submit(self._sample_degraded_patches, requested_period)
            self._cache[requested_period] = future
        while len(self._cache) > _MAX_CACHED_PERIODS:
            del self._cache[next(iter(self._cache))]
        return self._cache[period].result()

    def _sample_stored_patches(self, period: int, lr_descriptors: np.ndarray) -> PatchIndices:
        rng = np.random.default_rng([self._seed, period])
        image_indices = rng.choice(len(self._lr_sizes), self._shape, p=self._image_probabilities)
        corners = _sample_corners(rng, self._lr_sizes[image_indices], self._patch_size)
        lr, hr = lr_descriptors[image_indices], self._hr_descriptors[image_indices]
        return PatchIndices(self._sample_orientations(rng, lr, corners, hr, corners))

    def _sample_degraded_patches(self, period: int) -> PatchIndices:
        """Degrade random tiles, each with its own parameters, and sample several patches from each tile."""
        task = self._task
        assert task.degrade is not None
        rng = np.random.default_rng([self._seed, period])
        patch_count = np.prod(self._shape)
        tile_area_ratio = (1 + _JPEG_BLOCK_SIDE / self._patch_size) ** 2
        tile_count = math.ceil(patch_count / min(_PIXEL_REUSE_COUNT * tile_area_ratio, _MAX_PATCHES_PER_TILE))
        image_indices = rng.choice(len(self._lr_sizes), tile_count, p=self._image_probabilities)
        tile_sizes = np.minimum(self._lr_sizes[image_indices], self._patch_size + _JPEG_BLOCK_SIDE)
        tile_origins = _sample_corners(rng, self._lr_sizes[image_indices], tile_sizes)
        windows = np.hstack([tile_origins, tile_sizes])
        tiles, band_counts_and_itemsizes = [], []
        for image_index, window in zip(image_indices.tolist(), windows.tolist(), strict=True):
            hr_image = self._images[image_index].hr.view(self._pixels)
            tile = task.degrade(hr_image, task.scale, task.get_peak(hr_image), rng, window)
            tiles.append(tile.ravel().view(np.uint8))
            band_counts_and_itemsizes.append((tile.shape[2], tile.itemsize))
        tile_offsets = np.cumsum([0, *map(len, tiles[:-1])])
        tile_descriptors = np.column_stack([tile_offsets, tile_sizes, band_counts_and_itemsizes])

        tile_indices = rng.permutation(patch_count).reshape(self._shape) % tile_count
        corners = _sample_corners(rng, tile_sizes[tile_indices], self._patch_size)
        lr, hr = tile_descriptors[tile_indices], self._hr_descriptors[image_indices[tile_indices]]
        offsets_and_strides = self._sample_orientations(rng, lr, corners, hr, tile_origins[tile_indices] + corners)
        return PatchIndices(offsets_and_strides, np.concatenate(tiles))

    def _sample_orientations(
        self, rng: np.random.Generator, lr: np.ndarray, lr_corners: np.ndarray, hr: np.ndarray, hr_corners: np.ndarray
    ) -> np.ndarray:
        """Sample a random flip and rotation per patch (dihedral data augmentation), and return `offsets_and_strides`.

        `lr` and `hr` are (steps, batch_size, 5), with the fields of `ArrayDescriptor` last. `lr_corners` and
        `hr_corners` are (steps, batch_size, 2), both in LR pixels.
        """
        flip_rows, flip_columns, transpose = rng.integers(2, size=(3, *self._shape))
        offsets_and_strides = []
        for descriptors, corners, scale in ((lr, lr_corners, 1), (hr, hr_corners, self._task.scale)):
            image_offset, _, width, band_count, itemsize = np.moveaxis(descriptors, -1, 0)
            top, left = np.moveaxis(corners * scale, -1, 0)
            last_index = self._patch_size * scale - 1
            pixel_bytes = band_count * itemsize
            first_row = top + flip_rows * last_index
            first_column = left + flip_columns * last_index
            offset = image_offset + (first_row * width + first_column) * pixel_bytes
            vertical_stride = width * pixel_bytes * (1 - 2 * flip_rows)
            horizontal_stride = pixel_bytes * (1 - 2 * flip_columns)
            row_stride = np.where(transpose, horizontal_stride, vertical_stride)
            column_stride = np.where(transpose, vertical_stride, horizontal_stride)
            band_stride = itemsize * (band_count > 1)  # zero broadcasts a grayscale image
            offsets_and_strides.append([offset, row_stride, column_stride, band_stride, itemsize - 1])
        return np.array(offsets_and_strides)


def _sample_corners(rng: np.random.Generator, outer_sizes: np.ndarray, inner_sizes: np.ndarray | int) -> np.ndarray:
    """Sample the (top, left) of a crop of `inner_sizes` in each of `outer_sizes`, which is (..., 2)."""
    position_counts = np.moveaxis(outer_sizes - inner_sizes + 1, -1, 0)
    return np.stack([rng.integers(counts) for counts in position_counts], -1)


_sampler_cache: WeakKeyDictionary[ImageSet, tuple[tuple[int, ...], PatchSampler]] = WeakKeyDictionary()


def get_patch_sampler(images: ImageSet, batch_size: int, patch_size: int, by_area: bool, seed: int) -> PatchSampler:
    """Return a `PatchSampler`. Consecutive or concurrent trainings with the same arguments share one."""
    key = batch_size, patch_size, by_area, seed
    if images not in _sampler_cache or _sampler_cache[images][0] != key:
        _sampler_cache[images] = key, PatchSampler(images, *key)
    return _sampler_cache[images][1]
