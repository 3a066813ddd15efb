"""The neighborhood of trained networks: a search space whose networks can inherit most of their weights from one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

from sr_moo.blocks.minimal.config import (
    KERNEL_SIZES,
    MAX_EXPANSION_RATIO,
    GatedConfig,
    GatedKind,
    PooledKind,
    RecursiveKind,
    SingleKind,
)
from sr_moo.blocks.registry import get_family
from sr_moo.blocks.rules import MAX_LAYERS, BlockKind
from sr_moo.space.architecture import MAX_BLOCKS, Architecture
from sr_moo.space.pretrained import PRETRAINED_ARCHITECTURES
from sr_moo.space.subspace import Subspace

GATED_TYPES = GatedKind.type + PooledKind.type + RecursiveKind.type
PLAIN_TYPES = SingleKind.type
MAX_FILLER_COUNT = 2  # the slots beyond a parent's own, for the blocks that fill a limit
# Inheritance adds layers at no loss and drops them at a large one, so a gated block may be as deep as the parent's.
_BLOCK_DEPTH_BOUNDS = {GATED_TYPES: (4, 8), PLAIN_TYPES: (4, 4)}
_MIN_SLOTS = 6
_MIN_ACTIVE = 3


def get_network_types(architecture: Architecture) -> str | None:
    """Return `GATED_TYPES` or `PLAIN_TYPES` if `architecture` is such a network in the minimal frame, else None."""
    if architecture.frame != "minimal":
        return None
    if all(isinstance(block_config, GatedConfig) for block_config in architecture.blocks):
        return GATED_TYPES
    if all(isinstance(block_config, SingleKind) for block_config in architecture.blocks):
        return PLAIN_TYPES
    return None


def list_pretrained_architectures(include_plain: bool) -> list[Architecture]:
    """List the distinct architectures of the gated pretrained models, then with `include_plain` of the plain ones."""
    architectures = list(dict.fromkeys(map(Architecture.parse, PRETRAINED_ARCHITECTURES.values())))
    included_types = [GATED_TYPES, PLAIN_TYPES] if include_plain else [GATED_TYPES]
    return [parent for types in included_types for parent in architectures if get_network_types(parent) == types]


def describe_neighborhood(parents: Sequence[Architecture]) -> dict[str, Any]:
    """Return the `SearchSpace` arguments for the networks near `parents`, which are gated or plain networks."""
    exact_blocks_by_subspace: dict[Subspace, dict[BlockKind, None]] = {}
    block_configs: list[BlockKind] = []
    for parent in parents:
        types = get_network_types(parent)
        assert types is not None
        exact_blocks = exact_blocks_by_subspace.setdefault(Subspace(types, parent.width, parent.symmetry), {})
        for block_config in parent.blocks:
            if block_config.out != parent.width:
                exact_blocks[block_config] = None
        neighbors = _generate_gated_neighbors(parent) if types == GATED_TYPES else _generate_plain_neighbors(parent)
        block_configs += [neighbor for neighbor in neighbors if _supports_symmetry(neighbor, parent.symmetry)]
    subspaces = [replace(key, exact_blocks=tuple(blocks)) for key, blocks in exact_blocks_by_subspace.items()]
    block_counts = [_count_required_slots(parent) for parent in parents]
    return {
        "kinds": [*block_configs, *(block_config for subspace in subspaces for block_config in subspace.exact_blocks)],
        "slots": min(max(_MIN_SLOTS, max(block_counts) + MAX_FILLER_COUNT), MAX_BLOCKS),
        "min_active": min(_MIN_ACTIVE, *map(_count_divisible_blocks, parents)),
        "width": [parent.width for parent in parents],
        "tail": [parent.tail for parent in parents],
        "skip": [parent.skip for parent in parents],
        "frame": "minimal",
        "symmetry": [parent.symmetry for parent in parents],
        "same_width": True,
        "subspaces": list(map(str, subspaces)),
    }


def find_main_block(parent: Architecture) -> Any:
    """Return the one-layer configuration of the sequential layer that is most frequent in `parent`, or None."""
    layers = [
        replace(block_config, layers=1)
        for block_config in _select_layer_sequences(parent)
        for _ in range(block_config.layers)
    ]
    return max(dict.fromkeys(layers), key=layers.count, default=None)


def _select_layer_sequences(parent: Architecture) -> list[Any]:
    """Return the blocks of `parent` that have its width and can be split into blocks of fewer layers."""
    return [block for block in parent.blocks if get_family(block).is_layer_sequence and block.out == parent.width]


def _get_max_block_depth(parent: Architecture) -> int:
    lower_bound, upper_bound = _BLOCK_DEPTH_BOUNDS[get_network_types(parent) or GATED_TYPES]
    deepest = max((block.layers for block in _select_layer_sequences(parent)), default=1)
    return min(max(deepest, lower_bound), upper_bound)


def _count_required_slots(parent: Architecture) -> int:
    max_depth = _get_max_block_depth(parent)
    extra_counts = [ceil(block.layers / max_depth) - 1 for block in _select_layer_sequences(parent)]
    return len(parent.blocks) + sum(extra_counts)


def _count_divisible_blocks(parent: Architecture) -> int:
    return len(parent.blocks) + sum(block.layers - 1 for block in _select_layer_sequences(parent))


def _generate_own_blocks(parent: Architecture) -> Iterator[BlockKind]:
    """Yield the blocks that `parent` consists of, and its main layer at each depth that a block may have."""
    main_block, max_depth = find_main_block(parent), _get_max_block_depth(parent)
    if main_block is not None:
        yield from _vary_layers(main_block, range(1, max_depth + 1))
    for block_config in _select_layer_sequences(parent):
        yield from _vary_layers(block_config, range(1, min(block_config.layers, max_depth) + 1))
    yield from (
        block for block in parent.blocks if block.out == parent.width and not get_family(block).is_layer_sequence
    )


def _generate_gated_neighbors(parent: Architecture) -> Iterator[BlockKind]:
    """Yield the blocks of `parent`, and blocks that differ from its main layer in one respect.

    Sampling is uniform over blocks, so the number of depths of each one sets its probability.
    """
    yield from _generate_own_blocks(parent)
    template: Any = find_main_block(parent) or parent.blocks[0]
    ratio, kernel, width = template.widening, template.kernel, parent.width
    step = 1 + width % 2  # An odd width needs an even expansion ratio.
    lower_ratio = max(ratio - step, step)
    larger_kernel = min(kernel + 2, max(KERNEL_SIZES))
    yield from _vary_layers(GatedKind(1, lower_ratio, kernel, width), (1, 2))
    yield GatedKind(1, max(ratio - 2 * step, step), kernel, width)
    yield GatedKind(1, min(ratio + step, MAX_EXPANSION_RATIO), kernel, width)
    yield GatedKind(1, lower_ratio, larger_kernel, width)
    yield from _vary_layers(PooledKind(1, ratio, kernel, width), (4, 8))
    for pooled in (block for block in parent.blocks if isinstance(block, PooledKind) and block.out == width):
        layer_counts = range(max(pooled.layers - 1, 1), min(pooled.layers + 1, MAX_LAYERS) + 1)
        yield from _vary_layers(pooled, layer_counts)
        yield from _vary_layers(replace(pooled, widening=lower_ratio), layer_counts)
    yield from _vary_layers(RecursiveKind(1, ratio, kernel, width, 2), (1, 3))


def _generate_plain_neighbors(parent: Architecture) -> Iterator[BlockKind]:
    yield from _generate_own_blocks(parent)
    yield SingleKind(1, 1, parent.width)


def _vary_layers(block_config: Any, layer_counts: Iterable[int]) -> Iterator[BlockKind]:
    return (replace(block_config, layers=layer_count) for layer_count in layer_counts)


def _supports_symmetry(block_config: BlockKind, order: int) -> bool:
    return getattr(block_config, "gate_count", block_config.out) % order == 0
