"""Baselines from trained networks: the parents that fit the limits, and parents resized to fill them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations_with_replacement, takewhile
from math import log
from typing import Any

import numpy as np

from sr_moo.blocks.rules import MAX_LAYERS, get_type_name
from sr_moo.space.architecture import Architecture
from sr_moo.space.cost_constraints import Budget
from sr_moo.space.genome import Candidate
from sr_moo.space.neighborhood import MAX_FILLER_COUNT, find_main_block, get_network_types
from sr_moo.space.search_space import SearchSpace

FILL_TOLERANCE = 0.03
_MAX_DEPTH_FACTOR = 4

type LatencyTest = Callable[[Candidate], bool]


def select_pretrained_baselines(
    space: SearchSpace,
    budget: Budget,
    architectures: Iterable[str | Architecture],
    is_too_slow: LatencyTest | None = None,
) -> list[Candidate]:
    """Return those of `architectures` that are in `space` and within the limits, by descending Multi-Adds."""
    parents = _find_parents(space, budget, architectures)
    fitting = set[Candidate]()
    for family in _group_by_family(parents):
        fitting.update(_select_fitting(family, budget, is_too_slow))
    return [candidate for candidate in reversed(parents) if candidate in fitting]


def select_filling_variants(
    space: SearchSpace,
    budget: Budget,
    architectures: Iterable[str | Architecture],
    is_too_slow: LatencyTest | None = None,
) -> list[Candidate]:
    """Return networks just within the limits, or none if there is no limit.

    Among the gated and among the plain `architectures`, the largest that fits is deepened, and the next one loses
    layers. `is_too_slow` tests a latency limit, and is called about six times for each result, in a binary search.
    """
    if is_too_slow is None and np.isinf(budget.limits).all():
        return []
    if is_too_slow is not None:
        is_too_slow = cache(is_too_slow)
    parents = _find_parents(space, budget, architectures)
    variants = []
    for family in _group_by_family(parents):
        fitting_count = len(_select_fitting(family, budget, is_too_slow))
        max_multi_adds = budget.cost(*family[fitting_count])[1] if fitting_count < len(family) else np.inf
        for parent in family[max(fitting_count - 1, 0) : fitting_count + 1]:
            resized = _list_by_utilization(budget, _generate_resized_candidates(space, parents[parent]))
            if is_too_slow is not None:
                resized = [candidate for candidate in resized if budget.cost(*candidate)[1] < max_multi_adds]
                resized = resized[: bisect_left(resized, True, key=is_too_slow)]
            variants += resized[-1:]
    return list(dict.fromkeys(variants))


def _find_parents(
    space: SearchSpace, budget: Budget, architectures: Iterable[str | Architecture]
) -> dict[Candidate, Architecture]:
    """Return the `architectures` that `space` contains by their candidates, in ascending order of Multi-Adds."""
    parents = {}
    for architecture in map(space.parse, architectures):
        candidate = space.find_candidate(architecture)
        if candidate is not None:
            parents[candidate] = architecture
    return dict(sorted(parents.items(), key=lambda item: budget.cost(*item[0])[1]))


def _group_by_family(parents: dict[Candidate, Architecture]) -> list[list[Candidate]]:
    """Return the gated and the plain `parents`, each in their given order."""
    families: dict[object, list[Candidate]] = {}
    for candidate, parent in parents.items():
        families.setdefault(get_network_types(parent), []).append(candidate)
    return list(families.values())


def _select_fitting(family: list[Candidate], budget: Budget, is_too_slow: LatencyTest | None) -> list[Candidate]:
    """Return the members of `family` before the first that exceeds a limit, so that no slower one is timed."""

    def is_within_limits(candidate: Candidate) -> bool:
        return budget.is_feasible(*candidate) and not (is_too_slow is not None and is_too_slow(candidate))

    return list(takewhile(is_within_limits, family))


def _list_by_utilization(budget: Budget, candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return the first feasible one of `candidates` in each interval of `FILL_TOLERANCE`, from the smallest size.

    The size is the largest fraction of a limit in `budget`, or the Multi-Adds if it has no limit.
    """
    has_limit = np.isfinite(budget.limits).any()
    candidates_by_interval: dict[float, Candidate] = {}
    for candidate in candidates:
        sizes = budget.sizes(*candidate)
        if (sizes < budget.limits).all():
            size = (sizes / budget.limits).max() if has_limit else sizes[1]
            candidates_by_interval.setdefault(log(size) // log(1 - FILL_TOLERANCE), candidate)
    return [candidates_by_interval[interval] for interval in sorted(candidates_by_interval, reverse=True)]


def _generate_resized_candidates(space: SearchSpace, parent: Architecture) -> Iterator[Candidate]:
    """Yield `parent` at each depth, then also with one and with two fillers: single layers of another size."""
    main_block = find_main_block(parent)
    if main_block is None:
        return
    resized = filter(None, map(space.find_candidate, _generate_depths(parent, main_block)))
    deepest_first = list(resized)[::-1]
    if not deepest_first:
        return
    variant = deepest_first[0].variant
    filler_indices = _find_fillers(space, variant, main_block)
    for filler_count in range(MAX_FILLER_COUNT + 1):
        for chain, _ in deepest_first:
            if len(chain) + filler_count > space.slots:
                continue
            middle = (len(chain) + 1) // 2
            for fillers in combinations_with_replacement(filler_indices, filler_count):
                yield Candidate((*chain[:middle], *fillers, *chain[middle:]), variant)


def _find_fillers(space: SearchSpace, variant: int, main_block: Any) -> list[int]:
    configs: dict[int, Any] = {
        index: space.get_block_config(index, variant) for index in np.flatnonzero(space.fits[variant]).tolist()
    }
    return [
        index
        for index, config in configs.items()
        if get_type_name(config) == main_block.type and config.layers == 1 and config != main_block
    ]


def _generate_depths(parent: Architecture, main_block: Any) -> Iterator[Architecture]:
    """Yield `parent` with each number of `main_block` layers, which its blocks of that layer share in proportion."""
    blocks: list[Any] = list(parent.blocks)
    depths = np.array([block.layers if _has_layers_of(block, main_block) else 0 for block in blocks])
    for total_depth in range(1, min(_MAX_DEPTH_FACTOR * depths.sum(), MAX_LAYERS) + 1):
        new_depths = np.diff(np.rint(depths.cumsum() * total_depth / depths.sum()), prepend=0).astype(int).tolist()
        resized_blocks = [
            replace(block, layers=new_depth) if depth else block
            for block, depth, new_depth in zip(blocks, depths, new_depths, strict=True)
            if new_depth or not depth
        ]
        yield replace(parent, blocks=tuple(resized_blocks))


def _has_layers_of(block_config: Any, main_block: Any) -> bool:
    return type(block_config) is type(main_block) and replace(block_config, layers=1) == main_block
