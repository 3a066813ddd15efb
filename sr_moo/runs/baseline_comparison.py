"""The matched-pair comparison of a searched network with the best baseline."""

from dataclasses import dataclass
from statistics import fmean

import pandas as pd

from sr_moo.evaluation.objective_spec import ObjectiveSpec
from sr_moo.space.architecture import split_into_layers


@dataclass(frozen=True)
class BaselineComparison:
    """The ids of the best `baseline` and of the searched `network` that is matched with it.

    `leads` has the network's margin over the baseline for each training seed. Positive is better.
    """

    network: int
    baseline: int
    leads: list[float]

    @property
    def lead(self) -> float:
        """The mean margin over the seeds."""
        return fmean(self.leads)

    @property
    def noise(self) -> float | None:
        """The range of the margins, or None with a single seed."""
        return max(self.leads) - min(self.leads) if len(self.leads) > 1 else None


def is_within_limits(algorithm: str, objective_spec: ObjectiveSpec) -> bool:
    """Return whether a search seeks the best score within limits on cost, and not the best at every cost."""
    return algorithm == "ga" or any(limit.metric.is_cost for limit in objective_spec.limits)


def select_matched_pair(
    objective_spec: ObjectiveSpec, rows: pd.DataFrame, baselines: list[str], within_limits: bool
) -> pd.DataFrame:
    """Return two of `rows`: the best eligible searched network, and the best of `baselines` that has one.

    A network is eligible if its layers differ from every baseline's and, unless `within_limits`, it costs no more
    than the baseline in any objective. The result is empty if there is no such pair.
    """
    ranked = objective_spec.sort_feasible(rows)
    is_baseline = ranked["architecture"].isin(baselines)
    baseline_layers = [split_into_layers(text) for text in baselines]
    is_distinct = ~ranked["architecture"].map(split_into_layers).isin(baseline_layers)
    cost_columns = [objective.column for objective in objective_spec.objectives if objective.is_cost]
    matched_columns = [] if within_limits else cost_columns
    for baseline_index in ranked.index[is_baseline]:
        is_affordable = (ranked[matched_columns] <= ranked.loc[baseline_index, matched_columns]).all(axis=1)
        is_eligible = is_distinct & is_affordable
        if is_eligible.any():
            return ranked.loc[[is_eligible.idxmax(), baseline_index]]
    return ranked[:0]
