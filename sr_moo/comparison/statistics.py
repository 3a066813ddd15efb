"""Convergence curves of searches, and statistical tests over paired seeds."""

import numpy as np
import pandas as pd
from scipy import stats

from sr_moo.evaluation.objective_spec import ObjectiveSpec, compute_hypervolume
from sr_moo.utils.errors import InputError


def compute_convergence_curves(
    trials: pd.DataFrame,
    evaluation_counts: np.ndarray,
    use_hypervolume: bool,
    reference_rows: pd.DataFrame,
    objective_spec: ObjectiveSpec | None = None,
) -> pd.DataFrame:
    """Compute each search's progress: a row for each (method, seed) in `trials`, a column per `evaluation_counts`.

    Progress is the best score so far, or with `use_hypervolume` the hypervolume relative to that of `reference_rows`.
    Higher is better, so a minimized score is negated.
    """
    objective_spec = objective_spec or ObjectiveSpec.parse()
    is_feasible = objective_spec.is_feasible(reference_rows)
    if not is_feasible.any():
        raise InputError(f"None of this comparison's {len(reference_rows)} networks is within the limits. Relax them.")
    reference_scores = objective_spec.get_objective_matrix(reference_rows[is_feasible])[:, 0]
    infeasible_score = reference_scores.max() + 0.1 * np.ptp(reference_scores)
    reference_hypervolume = compute_hypervolume(objective_spec.normalize_objectives(reference_rows, reference_rows))
    curves = {}
    for key, rows in trials.groupby(["method", "seed"], sort=False):
        if use_hypervolume:
            points = objective_spec.normalize_objectives(rows, reference_rows)
            curves[key] = [compute_hypervolume(points[:count]) / reference_hypervolume for count in evaluation_counts]
        else:
            scores = objective_spec.get_objective_matrix(rows)[:, 0]
            scores = np.where(objective_spec.is_feasible(rows), scores, infeasible_score)
            curves[key] = [-scores[:count].min() for count in evaluation_counts]
    return pd.DataFrame(curves, index=evaluation_counts).T.rename_axis(index=["method", "seed"], columns="evaluations")


def count_evaluations_to_target(target: float, curves: pd.DataFrame) -> int | None:
    """Return the first evaluation count at which the median of `curves` (seeds, counts) reaches `target`, or None."""
    is_reached = curves.median() >= target - 1e-12
    return int(is_reached.index[is_reached][0]) if is_reached.any() else None


def run_wilcoxon_test(curves: pd.DataFrame, control_curves: pd.DataFrame) -> dict[str, float]:
    """Run the two-sided Wilcoxon signed-rank test on the mean of `curves - control_curves` (seeds, counts) by seed.

    Return the mean difference as `gain`, the `p_value`, and the rank-biserial correlation as `effect_size`.
    """
    differences = (curves - control_curves).mean(axis=1).round(12).to_numpy()
    nonzero_differences = differences[differences != 0]
    if not nonzero_differences.size:
        return {"gain": 0.0, "p_value": 1.0, "effect_size": 0.0}
    ranks = stats.rankdata(np.abs(nonzero_differences))
    return {
        "gain": float(differences.mean()),
        "p_value": float(stats.wilcoxon(nonzero_differences).pvalue),
        "effect_size": float(np.sign(nonzero_differences) @ ranks / ranks.sum()),
    }


def compute_median_confidence_band(curves: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bound of the 95% confidence interval for the median of `curves` (seeds, counts).

    The bounds are order statistics. With up to eight seeds, they are the minimum and the maximum.
    """
    sorted_values = np.sort(curves.to_numpy(), axis=0)
    lower_index = max(int(stats.binom.ppf(0.025, len(sorted_values), 0.5)) - 1, 0)
    return sorted_values[lower_index], sorted_values[-1 - lower_index]
