"""The acquisition function: the additive epsilon indicator of a lower confidence bound (LCB), weighted by cost."""

import moocore
import numpy as np

_LCB_KAPPA = 0.5
_COST_WEIGHT_BOUNDS = 0.4, 2.5  # without bounds, an expensive network would never be selected


def compute_lower_confidence_bound(mean: np.ndarray, standard_deviation: np.ndarray) -> np.ndarray:
    return mean - _LCB_KAPPA * standard_deviation


def normalize_front(observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Pareto front of `observed` divided by the range of each objective, and those ranges."""
    objective_ranges = np.ptp(observed, axis=0) + 1e-12
    return observed[moocore.is_nondominated(observed)] / objective_ranges, objective_ranges


def compute_improvements(predicted: np.ndarray, front: np.ndarray) -> np.ndarray:
    """Return the additive epsilon indicator of each row of `predicted`. It is negative if `front` dominates the row."""
    return (front[:, None] - predicted).max(2).min(0)


def select_by_acquisition(predicted: np.ndarray, known: np.ndarray, observed: np.ndarray, count: int) -> list[int]:
    """Select `count` candidates greedily, by their improvement over the Pareto front and over earlier selections.

    `predicted` is (candidate_count, objective_count). `known` has the same shape: the exact value of each objective
    that needs no evaluation, and NaN elsewhere. `observed` is (evaluated_count, objective_count).

    Known, positive objectives are costs. They are compared on a log scale, and an improvement is divided by a cost
    weight. That never extends a wide front at its expensive end, so the first selection is the candidate with the
    best predicted first objective whenever that is better than every observed value.
    """
    predicted = np.where(np.isnan(known), predicted, known)
    observed = observed.astype(float)
    cost_weights = np.ones(len(predicted))
    is_cost = (np.vstack([known, observed]) > 0).all(0)
    if is_cost.any():
        log_costs = np.log(known[:, is_cost])
        predicted[:, is_cost] = log_costs
        observed[:, is_cost] = np.log(observed[:, is_cost])
        cost_weights = np.exp(log_costs.mean(1) - log_costs.mean()).clip(*_COST_WEIGHT_BOUNDS)

    front, objective_ranges = normalize_front(observed)
    predicted /= objective_ranges
    improvements = compute_improvements(predicted, front)
    extends_front = is_cost.any() and count > 1 and predicted[:, 0].min() < front[:, 0].min()
    is_multi_objective = predicted.shape[1] > 1

    selected: list[int] = []
    for _ in range(count):
        if extends_front and not selected:
            acquisition_values = -predicted[:, 0]
        else:
            acquisition_values = improvements / cost_weights ** np.sign(improvements)
        best_index = int(acquisition_values.argmax())
        selected.append(best_index)
        if is_multi_objective:
            improvements = np.minimum(improvements, (predicted[best_index] - predicted).max(1))
        improvements[best_index] = -np.inf
    return selected
