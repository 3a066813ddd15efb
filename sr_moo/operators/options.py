"""Mutation and crossover of the options of a network, such as its width."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from sr_moo.space.genome import GenomeSpace, get_variant_gene


@lru_cache(maxsize=8)
def _find_searched_options(variants: tuple[tuple[Hashable, ...], ...]) -> dict[int, list[Hashable]]:
    """Return the values of each option that the options before it do not determine, by its index in a variant."""
    searched_options = {}
    previous_prefix_count = 1
    for option_index, column in enumerate(zip(*variants, strict=True)):
        prefix_count = len({variant[: option_index + 1] for variant in variants})
        if prefix_count > previous_prefix_count:
            searched_options[option_index] = list(dict.fromkeys(column))
        previous_prefix_count = prefix_count
    return searched_options


def _set_option(space: GenomeSpace, genome: np.ndarray, option_index: int, value: Hashable) -> None:
    """Move `genome` to the variant with `value` at `option_index` that differs in the fewest searched options."""
    current_variant = space.variants[genome[-1]]
    searched_options = _find_searched_options(tuple(space.variants))

    def compute_hamming_distance(index: int) -> int:
        return sum(current_variant[option] != space.variants[index][option] for option in searched_options)

    matching_indices = [index for index, variant in enumerate(space.variants) if variant[option_index] == value]
    get_variant_gene(genome)[:] = min(matching_indices, key=compute_hamming_distance)


def _list_neighbors(values: list[Any], current: Any) -> list[Any]:
    """List the `values` that `current` may mutate to. An integer moves one step, to stay similar to its parent."""
    if not isinstance(current, int):
        return values
    ordered = sorted(values)
    index = ordered.index(current)
    return [ordered[neighbor] for neighbor in (index - 1, index + 1) if 0 <= neighbor < len(ordered)]


def mutate_options(space: GenomeSpace, genome: np.ndarray, mutation_rate: float, rng: np.random.Generator) -> None:
    """Resample each option of `genome` in place, with probability `mutation_rate`."""
    for option_index, values in _find_searched_options(tuple(space.variants)).items():
        if rng.random() < mutation_rate:
            neighbors = _list_neighbors(values, space.variants[genome[-1]][option_index])
            _set_option(space, genome, option_index, neighbors[rng.integers(len(neighbors))])


def cross_options(space: GenomeSpace, pair: np.ndarray, rng: np.random.Generator) -> None:
    """Apply uniform crossover in place to the options of `pair`, (2, gene_count)."""
    parent_variants = pair[:, -1].copy()
    for option_index in _find_searched_options(tuple(space.variants)):
        if rng.random() < 0.5:
            for genome, other_variant in zip(pair, parent_variants[::-1], strict=True):
                _set_option(space, genome, option_index, space.variants[other_variant][option_index])
