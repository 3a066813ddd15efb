"""The holdout validation split. It depends only on image content, and keeps near duplicates in the same set."""

from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

import numpy as np
from PIL import Image

from sr_moo.data.image_planes import ImagePlanes

_MAX_VALIDATION_IMAGES = 20
_PREFERRED_MIN_SIDE = 128  # one patch at x4
_EDGE_MAP_SIDE = 20
_DUPLICATE_CORRELATION = 0.8  # of two edge maps
_MIN_VALID_FRACTION = 0.25


class PerceptualDescriptor(NamedTuple):
    """An image's digest, shorter side and `edge_map`: the unit-norm Laplacian of a thumbnail, or zero if it is flat."""

    digest: str
    side: int
    edge_map: np.ndarray

    @classmethod
    def from_planes(cls, planes: ImagePlanes, digest: str) -> PerceptualDescriptor:
        stride = max(min(planes.size) // (12 * _EDGE_MAP_SIDE), 1)
        bands = (plane[::stride, ::stride, band] for plane in planes.arrays for band in range(plane.shape[2]))
        grayscale = Image.fromarray(np.asarray(sum(band.astype(np.float32) for band in bands)))
        thumbnail = np.asarray(grayscale.resize((_EDGE_MAP_SIDE + 2,) * 2, Image.Resampling.BILINEAR))
        above, below = thumbnail[:-2, 1:-1], thumbnail[2:, 1:-1]
        left, right = thumbnail[1:-1, :-2], thumbnail[1:-1, 2:]
        laplacian = 4 * thumbnail[1:-1, 1:-1] - above - below - left - right
        norm = np.linalg.norm(laplacian)
        is_transparent = planes.valid_mask is not None and planes.valid_mask.mean() < _MIN_VALID_FRACTION
        is_flat = is_transparent or norm < 1e-3 * thumbnail.max() + 1e-6
        return cls(digest, min(planes.size), np.zeros_like(laplacian) if is_flat else laplacian / norm)


def select_validation_indices(descriptors: Sequence[PerceptualDescriptor]) -> set[int]:
    """Select about a tenth of `descriptors`, each with all of its duplicates. Return none if all are duplicates."""
    edge_maps = np.array([descriptor.edge_map.ravel() for descriptor in descriptors])
    digests = np.array([descriptor.digest for descriptor in descriptors])
    target_count = min(max(len(set(digests)) // 10, 1), _MAX_VALIDATION_IMAGES)
    min_side = min(_PREFERRED_MIN_SIDE, median_high(descriptor.side for descriptor in descriptors))

    def get_sort_key(index: int) -> tuple[bool, bool, str]:
        """Order flat and small images last, since they are poor validation images."""
        descriptor = descriptors[index]
        return not descriptor.edge_map.any(), descriptor.side < min_side, descriptor.digest

    selected: set[int] = set()
    visited: set[int] = set()
    for index in sorted(range(len(descriptors)), key=get_sort_key):
        if len(set(digests[list(selected)])) >= target_count:
            break
        if index in visited:
            continue
        cluster = _find_duplicate_cluster(index, edge_maps, digests)
        visited |= cluster
        if len(selected | cluster) <= len(descriptors) / 2:
            selected |= cluster
    return selected


def list_orientations(image: np.ndarray) -> list[np.ndarray]:
    """Return the eight rotations and reflections of the two-dimensional `image`."""
    return [np.rot90(reflection, rotation) for reflection in (image, image.T) for rotation in range(4)]


def _find_duplicate_cluster(start_index: int, edge_maps: np.ndarray, digests: np.ndarray) -> set[int]:
    """Return the connected component of `start_index` among compressed, resized, flipped or rotated copies."""
    cluster = {start_index}
    stack = [start_index]
    while stack:
        index = stack.pop()
        edge_map = edge_maps[index].reshape(_EDGE_MAP_SIDE, -1)
        orientations = np.array([oriented.ravel() for oriented in list_orientations(edge_map)])
        is_duplicate = ((edge_maps @ orientations.T).max(1) > _DUPLICATE_CORRELATION) | (digests == digests[index])
        new_indices = set(np.flatnonzero(is_duplicate).tolist()) - cluster
        stack.extend(new_indices)
        cluster |= new_indices
    return cluster
