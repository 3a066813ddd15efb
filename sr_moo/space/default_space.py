"""The selection of the space for a search whose candidates inherit weights."""

from collections.abc import Mapping
from math import ceil

from sr_moo.space.architecture import Architecture
from sr_moo.space.cost_constraints import SIZE_METRICS, Budget, compute_size_metrics
from sr_moo.space.neighborhood import describe_neighborhood, get_network_types, list_pretrained_architectures
from sr_moo.space.search_space import SPACES, SearchSpace
from sr_moo.utils.errors import InputError

# Less of a parent than this fraction is better replaced by a narrower network, which a neighborhood does not contain.
_MIN_PARENT_FRACTION = 0.5


def select_default_space(
    scale: int, limits: Mapping[str, float | None], *, uses_latency: bool, parent: Architecture | None = None
) -> str | SearchSpace | None:
    """Return the space around `parent`, or the name of the space around the pretrained models.

    `limits` holds upper bounds on `SIZE_METRICS` at `scale`, with Multi-Adds for 720p. Plain networks are included if
    the search `uses_latency`. Return None if `parent` is neither gated nor plain, or if `limits` are far below it.
    """
    parents = list_pretrained_architectures(include_plain=uses_latency) if parent is None else [parent]
    if not any(get_network_types(candidate) and _is_near_limits(candidate, scale, limits) for candidate in parents):
        return None
    name = "mixed" if uses_latency else "gated"
    space = SPACES[name] if parent is None else SearchSpace(**describe_neighborhood([parent]))
    integer_limits = [limit and ceil(limit) for limit in map(limits.get, SIZE_METRICS)]
    try:
        Budget(space, scale, *integer_limits)
    except InputError:  # At a large scale, the tail alone is much of a parent.
        return None
    return name if parent is None else space


def _is_near_limits(parent: Architecture, scale: int, limits: Mapping[str, float | None]) -> bool:
    sizes = compute_size_metrics(parent, scale)
    return all(limit is None or limit > _MIN_PARENT_FRACTION * sizes[name] for name, limit in limits.items())
