"""The preparation of raw objectives and constraints for regression."""

import numpy as np

_MAX_CONSTRAINT_TARGETS = 8
_PENALTY_GAP_RATIO = 1000


def cap_penalties(values: np.ndarray) -> np.ndarray:
    """Replace the non-finite `values` and the penalties, such as 1e10, by the worst of the other values.

    A penalty lies above a gap of `_PENALTY_GAP_RATIO` times the range of the values below it. Without this cap, it
    would leave no variance in those after standardization.
    """
    is_finite = np.isfinite(values)
    levels = np.unique(values[is_finite])
    if not levels.size:
        return np.zeros_like(values)
    is_gap = np.diff(levels) > _PENALTY_GAP_RATIO * (levels[:-1] - levels[0])
    is_gap[: max(len(levels) // 4, 2)] = False  # the best few values may differ by rounding only
    worst = levels[is_gap.argmax()] if is_gap.any() else levels[-1]
    return np.where(is_finite & (values <= worst), values, worst)


def build_constraint_targets(constraints: np.ndarray, has_failed: np.ndarray) -> np.ndarray:
    """Return columns that are positive where a row of `constraints` is violated, or where `has_failed`.

    More than `_MAX_CONSTRAINT_TARGETS` constraints are reduced to one, which bounds the time of a fit: their total
    violation, or their maximum where none is violated.
    """
    if constraints.shape[1] > _MAX_CONSTRAINT_TARGETS:
        constraints = (constraints.clip(0).sum(1) + constraints.max(1).clip(max=0))[:, None]
    columns = list(map(cap_penalties, constraints.T))
    is_unexplained = has_failed.copy()
    for raw, capped in zip(constraints.T, columns, strict=True):
        is_unexplained |= ~(raw <= 0) & (capped <= 0)  # the cap has hidden a violation
    if is_unexplained.any():
        columns.append(is_unexplained - 0.5)
    return np.array(columns).reshape(-1, len(constraints)).T
