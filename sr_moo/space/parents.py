"""The selection of the pretrained model, the parent, from which an architecture inherits its weights."""

import math
from functools import cache, lru_cache
from pathlib import Path

from sr_moo.space.architecture import Architecture
from sr_moo.space.layer_alignment import (
    ADAPTER,
    align_layers,
    compute_retained_fraction,
    list_layers,
    retains_all_layers,
)
from sr_moo.space.pretrained import PRETRAINED_ARCHITECTURES, PRETRAINED_SCALES, get_pretrained_path
from sr_moo.space.upscalers import Model

_JPEG_MODEL_PREFIX = "photo"
_JPEG_MODEL_BONUS = 1.0  # subtracted from its distance, which a small network still finds too long
# The weight of pruning in the distance, relative to growing by the same factor. Added layers learn so slowly that
# three quarters of the next larger model end a long training ahead of them.
_PRUNING_WEIGHT = 1.4


def find_pretrained_name(path: Path) -> str | None:
    """Return the name of the pretrained model whose file is `path`, or None."""
    for name in PRETRAINED_ARCHITECTURES:
        if any(path == get_pretrained_path(name, scale) for scale in PRETRAINED_SCALES):
            return name
    return None


def list_pretrained_parents(degrade: object = None) -> list[str]:
    """List the pretrained models that may be parents for the degradation `degrade`."""
    jpeg_names = [name for name in PRETRAINED_ARCHITECTURES if name.startswith(_JPEG_MODEL_PREFIX)]
    other_names = [name for name in PRETRAINED_ARCHITECTURES if name not in jpeg_names]
    has_jpeg = any(word in str(degrade).lower() for word in ("jpeg", "photo"))
    return jpeg_names + other_names if has_jpeg else other_names


def select_pretrained_parent(architecture: str | Architecture, degrade: object = None) -> str | None:
    """Return the name of the pretrained model nearest to `architecture`, or None if it can inherit from none."""
    target = Architecture.outline(architecture)
    distances = {
        name: compute_parent_distance(target, _parse_architecture(PRETRAINED_ARCHITECTURES[name]))
        - _JPEG_MODEL_BONUS * name.startswith(_JPEG_MODEL_PREFIX)
        for name in list_pretrained_parents(degrade)
    }
    nearest = min(distances, key=distances.__getitem__)
    return nearest if math.isfinite(distances[nearest]) else None


_parse_architecture = cache(Architecture.parse)


def is_pruned(architecture: Architecture, parent: Model) -> bool:
    """Return whether `architecture` lacks layers, channels or kernel taps of `parent`, or has a higher symmetry."""
    if not isinstance(parent, Architecture):
        return False
    is_narrower = architecture.width < parent.width or architecture.symmetry > parent.symmetry
    return is_narrower or not retains_all_layers(list_layers(architecture), list_layers(parent))


@lru_cache(maxsize=2**14)
def compute_parent_distance(architecture: Architecture, parent: Architecture) -> float:
    """Return how far `architecture` is from `parent`: 0 for the same layers, and infinity for no common layer.

    It adds the logarithms of the factors by which `parent` is pruned and then grown.
    """
    if not architecture.frame == parent.frame == "minimal" or architecture.skip != parent.skip:
        return math.inf
    layers, parent_layers = list_layers(architecture), list_layers(parent)
    # A higher symmetry fills the channels with transformed copies, so fewer of the parent's channels fit.
    copy_count = max(architecture.symmetry // parent.symmetry, 1)
    retained = covered = 0.0
    for index, parent_index in align_layers(layers, parent_layers).items():
        layer, parent_layer = layers[index], parent_layers[parent_index]
        if layer.kind != ADAPTER:
            distinct = layer._replace(
                in_channels=layer.in_channels // copy_count, out_channels=layer.out_channels // copy_count
            )
            retained += compute_retained_fraction(distinct, parent_layer)
            covered += compute_retained_fraction(parent_layer, layer)
    if not retained:
        return math.inf
    return _PRUNING_WEIGHT * math.log(len(parent_layers) / retained) + math.log(len(layers) / covered)
