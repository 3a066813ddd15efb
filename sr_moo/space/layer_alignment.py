"""Sequence alignment of the layers of two architectures, which decides what each layer inherits weights from."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from sr_moo.blocks.minimal.config import GatedConfig, PooledKind, SingleKind
from sr_moo.space.architecture import Architecture

ADAPTER, PLAIN, GATED, POOLED = "adapter", "plain", "gated", "pooled"
_POSITION_WEIGHT = 1e-3  # so small that the position only breaks ties between equally complete alignments
_RECURSION_MISMATCH_FACTOR = 0.5


class LayerShape(NamedTuple):
    """One layer of a gated or single block, or a whole block of another type, whose name is then the `kind`.

    `out_channels` of a gated layer counts its gates, and `recursion` is the number of times that it is applied.
    """

    kind: str
    in_channels: int
    out_channels: int
    kernel: int = 1
    recursion: int = 1

    @property
    def is_residual(self) -> bool:
        return self.kind in (GATED, POOLED)

    @property
    def is_whole_block(self) -> bool:
        return self.kind not in (ADAPTER, PLAIN, GATED, POOLED)


def list_block_layers(architecture: Architecture) -> list[list[LayerShape]]:
    """List the layers of each block of `architecture`, in the order of the block module's children."""
    layers_by_block = []
    for config, in_channels in zip(architecture.blocks, architecture.block_input_channels, strict=True):
        if isinstance(config, GatedConfig):
            kind = POOLED if isinstance(config, PooledKind) else GATED
            layer = LayerShape(kind, config.out, config.gate_count, config.kernel, getattr(config, "recursion", 1))
            adapters = [] if in_channels == config.out else [LayerShape(ADAPTER, in_channels, config.out)]
            layers_by_block.append(adapters + [layer] * config.layers)
        elif isinstance(config, SingleKind):
            input_widths = [in_channels, *[config.out] * (config.layers - 1)]
            layers_by_block.append([LayerShape(PLAIN, width, config.out, config.kernel) for width in input_widths])
        else:
            layers_by_block.append([LayerShape(config.name, in_channels, config.out)])
    return layers_by_block


def list_layers(architecture: Architecture) -> tuple[LayerShape, ...]:
    """List the layers of all blocks of `architecture`."""
    return tuple(layer for layers in list_block_layers(architecture) for layer in layers)


@lru_cache(maxsize=2**14)
def compute_retained_fraction(layer: LayerShape, source: LayerShape) -> float:
    """Estimate the fraction of the layer `source` that `layer` can hold: 1 if nothing is pruned, 0 for another kind."""
    if layer.kind != source.kind or layer.is_whole_block:
        return float(layer == source)
    fraction = min(layer.in_channels / source.in_channels, 1) * min(layer.out_channels / source.out_channels, 1)
    fraction *= min(layer.kernel / source.kernel, 1)
    return fraction if layer.recursion == source.recursion else fraction * _RECURSION_MISMATCH_FACTOR


def _compute_positions(layers: tuple[LayerShape, ...]) -> list[float]:
    """Return each layer's position among the `layers` of its kind, from 0 to 1."""
    totals, counts = Counter(layer.kind for layer in layers), Counter[str]()
    positions = []
    for layer in layers:
        positions.append(counts[layer.kind] / max(totals[layer.kind] - 1, 1))
        counts[layer.kind] += 1
    return positions


def align_layers(layers: tuple[LayerShape, ...], source_layers: tuple[LayerShape, ...]) -> dict[int, int]:
    """Return the index in `source_layers` for each index in `layers` that has a counterpart.

    The alignment preserves the order and retains as much as it can, by dynamic programming (Needleman-Wunsch).
    Surplus layers of either sequence are evenly spaced.
    """
    positions, source_positions = _compute_positions(layers), _compute_positions(source_layers)
    scores = [[0.0] * (len(source_layers) + 1) for _ in range(len(layers) + 1)]
    for index, layer in enumerate(layers):
        for source_index, source in enumerate(source_layers):
            distance = positions[index] - source_positions[source_index]
            gain = compute_retained_fraction(layer, source) * (1 - _POSITION_WEIGHT * distance**2)
            scores[index + 1][source_index + 1] = max(
                scores[index][source_index] + gain, scores[index][source_index + 1], scores[index + 1][source_index]
            )
    alignment = {}
    index, source_index = len(layers), len(source_layers)
    while index and source_index:
        if scores[index][source_index] == scores[index - 1][source_index]:
            index -= 1
        elif scores[index][source_index] == scores[index][source_index - 1]:
            source_index -= 1
        else:
            index, source_index = index - 1, source_index - 1
            alignment[index] = source_index
    return alignment


def retains_all_layers(layers: tuple[LayerShape, ...], source_layers: tuple[LayerShape, ...]) -> bool:
    """Return whether each of `source_layers` is aligned with one of `layers` that can hold all of it."""
    pairs = align_layers(layers, source_layers).items()
    fractions = [compute_retained_fraction(layers[index], source_layers[source_index]) for index, source_index in pairs]
    return sum(fractions) == len(source_layers)
