"""Hand-designed baselines: one block with default hyperparameters, repeated up to a target cost."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from sr_moo.blocks.rules import BlockKind, get_type_name
from sr_moo.space.cost_constraints import Budget
from sr_moo.space.genome import Candidate
from sr_moo.space.search_space import SearchSpace

_PREFERRED_TYPES = ("X", "L", "S", "R", "M", "G")  # All other types of a space follow, in its order.
_MAX_TYPE_COUNT = 2
_DEFAULT_HYPERPARAMETERS = {"widening": 4, "kernel": 3, "recursion": 1}
# The range of the pretrained models.
_MIN_LAYERS_PER_CHANNEL = 0.25
_MAX_LAYERS_PER_CHANNEL = 0.8
# Without a limit, the largest baseline is at this fraction of the range of Multi-Adds, on a log scale.
_UNCONSTRAINED_COST_FRACTION = 0.7
_COST_RATIO = 4  # Between consecutive baselines of one type.


def select_baselines(
    space: SearchSpace, budget: Budget, count: int, is_too_slow: Callable[[Candidate], bool] | None = None
) -> list[Candidate]:
    """Return up to `count` baselines: the largest of each type within `budget`, then successively smaller ones.

    `is_too_slow` tests a latency limit. It must be monotonic in Multi-Adds, since it is used in a binary search.
    """
    space_types = list(dict.fromkeys(map(get_type_name, space.kinds)))
    type_names = [name for name in dict.fromkeys([*_PREFERRED_TYPES, *space_types]) if name in space_types]
    candidate_lists = [_list_candidates_by_cost(space, budget, type_name) for type_name in type_names]
    candidate_lists = list(filter(None, candidate_lists))[: min(_MAX_TYPE_COUNT, count)]
    if is_too_slow is not None:
        truncated_lists = [
            candidates[: bisect_left(candidates, True, key=is_too_slow)] for candidates in candidate_lists
        ]
        candidate_lists = list(filter(None, truncated_lists))
    if not candidate_lists:
        return []
    is_constrained = is_too_slow is not None or np.isfinite(budget.limits).any()
    baselines = []
    for baseline_index in range(count):
        size_rank, type_index = divmod(baseline_index, len(candidate_lists))
        candidates = candidate_lists[type_index]
        multi_adds = np.array([budget.cost(*candidate)[1] for candidate in candidates])
        max_multi_adds = multi_adds[-1]
        if not is_constrained:
            max_multi_adds = multi_adds[0] * (multi_adds[-1] / multi_adds[0]) ** _UNCONSTRAINED_COST_FRACTION
        affordable_count = multi_adds.searchsorted(max_multi_adds / _COST_RATIO**size_rank, "right")
        baselines.append(candidates[max(affordable_count - 1, 0)])
    return list(dict.fromkeys(baselines))


def _list_candidates_by_cost(space: SearchSpace, budget: Budget, type_name: str) -> list[Candidate]:
    """Return the feasible baselines of one type by ascending Multi-Adds. Ties go to the one with the fewest blocks."""
    candidates_by_cost: dict[int, Candidate] = {}
    for candidate in sorted(_generate_uniform_candidates(space, type_name), key=lambda candidate: len(candidate.chain)):
        if _has_balanced_depth(space, candidate) and budget.is_feasible(*candidate):
            candidates_by_cost.setdefault(int(budget.cost(*candidate)[1]), candidate)
    return [candidates_by_cost[cost] for cost in sorted(candidates_by_cost)]


def _has_balanced_depth(space: SearchSpace, candidate: Candidate) -> bool:
    """Return whether the depth is proportional to the width, as in compound scaling. Only `same_width` requires it."""
    if not space.same_width:
        return True
    width = space.variants[candidate.variant].width
    layer_count = sum(_get_layer_count(space.kinds[config_index]) for config_index in candidate.chain)
    max_layer_count = _MAX_LAYERS_PER_CHANNEL * width
    if width == min(space.options["width"]):
        return layer_count <= 2 * max_layer_count
    return _MIN_LAYERS_PER_CHANNEL * width <= layer_count <= max_layer_count


def _generate_uniform_candidates(space: SearchSpace, type_name: str) -> Iterator[Candidate]:
    """Yield chains of one repeated block in the first variant of each width. The last block may have fewer layers."""
    variant_indices = [index for index, variant in enumerate(space.variants) if space.allows_type(variant, type_name)]
    first_variants = {space.variants[index].width: index for index in reversed(variant_indices)}
    block_counts = range(space.min_active, space.slots + 1)
    for variant in first_variants.values():
        config_indices = _find_default_configs(space, variant, type_name)
        layer_counts = {index: _get_layer_count(space.kinds[index]) for index in config_indices}
        for repeated_index, last_index, block_count in product(config_indices, config_indices, block_counts):
            if last_index == repeated_index or layer_counts[last_index] < layer_counts[repeated_index]:
                yield Candidate((*[repeated_index] * (block_count - 1), last_index), variant)


def _find_default_configs(space: SearchSpace, variant: int, type_name: str) -> list[int]:
    """Return the indices of the type's configurations that are nearest to the defaults and to the variant's width."""
    defaults = _DEFAULT_HYPERPARAMETERS | dict.fromkeys(("growth", "out"), space.variants[variant].width)

    def compute_log_distance(block_config: BlockKind) -> float:
        ratios = [(getattr(block_config, name, None) or default) / default for name, default in defaults.items()]
        return sum(abs(np.log(ratio)) for ratio in ratios)

    distances = {
        index: compute_log_distance(space.get_block_config(index, variant))
        for index in np.flatnonzero(space.fits[variant]).tolist()
        if get_type_name(space.kinds[index]) == type_name
    }
    min_distance = min(distances.values(), default=0)
    return [index for index, distance in distances.items() if distance == min_distance]


def _get_layer_count(block_config: BlockKind) -> int:
    return getattr(block_config, "layers", 1)
