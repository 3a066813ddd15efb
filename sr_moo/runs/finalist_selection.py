"""Selection of the networks that train in each round of successive halving."""

import numpy as np
import pandas as pd

from sr_moo.evaluation.objectives import MULTI_ADDS
from sr_moo.runs.baseline_comparison import select_matched_pair
from sr_moo.runs.metadata import RunMetadata
from sr_moo.space.architecture import split_into_layers

BEST_FINALIST_COUNT = 4
_LEARNING_CURVE_EXPONENT = -1 / 3
_EXTRAPOLATION_FACTOR = 30  # of the longest finalist's steps: about the length of a long training


def select_baseline_pair(metadata: RunMetadata, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the searched network and the baseline among `rows` that the run with `metadata` compares, or no rows."""
    return select_matched_pair(metadata.objective_spec, rows, metadata.baselines or [], metadata.within_limits)


def select_finalists(metadata: RunMetadata, rows: pd.DataFrame, max_count: int | None = None) -> pd.DataFrame:
    """Return the evolution's `rows` that enter the first round.

    These are up to `max_count` of the best scores or of the Pareto front, the baselines and their variants, and the
    network that is matched with a baseline.
    """
    ranked, is_ga = metadata.objective_spec.sort_feasible(rows), metadata.settings["algorithm"] == "ga"
    if metadata.continues_training:
        ranked = _drop_equivalent_networks(ranked, metadata.baselines or [])
    groups = []
    if is_ga or (metadata.continues_training and metadata.within_limits):
        groups.append(ranked[: min(BEST_FINALIST_COUNT, max_count or BEST_FINALIST_COUNT)])
    if not is_ga:
        groups.append(_select_from_front(metadata, ranked, max_count))
    # A pruned variant scores low until it has recovered, so the evolution's ranking must not eliminate it.
    groups.append(ranked[ranked["architecture"].isin([*(metadata.baselines or []), *metadata.baseline_variants])])
    groups.append(select_baseline_pair(metadata, ranked))
    return pd.concat(groups).drop_duplicates("id")


def select_survivors(metadata: RunMetadata, rows: pd.DataFrame, remaining_round_count: int) -> pd.DataFrame:
    """Return about half of one round's `rows`, always with the best score and the pair that is compared.

    With limits, they are the best scores, and few enough to halve to two in `remaining_round_count` rounds.
    Otherwise they are evenly spaced members of the Pareto front.
    """
    ranked, count = metadata.objective_spec.sort_feasible(rows), len(rows) // 2
    required = pd.concat([ranked[:1], select_baseline_pair(metadata, ranked)]).drop_duplicates("id")
    if metadata.within_limits:
        count, others = min(count, 2**remaining_round_count), ranked
    else:
        others = _select_evenly(metadata.objective_spec.compute_pareto_front(rows), count)
    return pd.concat([required, others]).drop_duplicates("id")[: max(count, len(required))]


def select_long_training_pair(metadata: RunMetadata, finalists: pd.DataFrame) -> pd.DataFrame:
    """Return the baseline and the other one of `finalists` with the best extrapolated scores, or else two others.

    A pruned network trails a smaller, converged one for hundreds of steps, so its score alone would exclude it.
    """
    rows = metadata.objective_spec.sort_feasible(finalists)
    losses = metadata.objective_spec.score.sign * _extrapolate_scores(metadata, rows)
    ranked = rows.loc[losses.sort_values(kind="stable").index]
    is_baseline = ranked["architecture"].isin(metadata.baselines or [])
    return pd.concat([ranked[is_baseline][:1], ranked[~is_baseline]])[:2]


def _extrapolate_scores(metadata: RunMetadata, finalists: pd.DataFrame) -> pd.Series:
    """Predict the scores of `finalists` after a long training, by a power law through their first and last scores."""
    column, first_steps = metadata.objective_spec.score.column, max(metadata.settings["steps"], 1)
    last_steps = first_steps + finalists["final_steps"]
    first_term, last_terms, long_term = (
        steps**_LEARNING_CURVE_EXPONENT for steps in (first_steps, last_steps, _EXTRAPOLATION_FACTOR * last_steps.max())
    )
    gains = finalists[column] - finalists[f"search_{column}"]
    return finalists[column] + gains * (last_terms - long_term) / (first_term - last_terms)


def _drop_equivalent_networks(rows: pd.DataFrame, baselines: list[str]) -> pd.DataFrame:
    """Keep one of the `rows` that differ only in how their layers are grouped: one of `baselines`, or the first."""
    ordered = rows["architecture"].sort_values(key=lambda texts: ~texts.isin(baselines), kind="stable")
    return rows.drop(index=ordered.index[ordered.map(split_into_layers).duplicated()])


def _select_from_front(metadata: RunMetadata, rows: pd.DataFrame, max_count: int | None) -> pd.DataFrame:
    """Return up to `max_count` members of the Pareto front of `rows`.

    Inherited baselines already span the front, so the others are then ranked by their margin over the curve through
    those, on a logarithmic axis of Multi-Adds. Otherwise the members are evenly spaced.
    """
    objective_spec, cost = metadata.objective_spec, MULTI_ADDS.column
    front = objective_spec.compute_pareto_front(rows)
    is_inherited_baseline = rows["architecture"].isin(metadata.baselines or []) & rows["id"].isin(metadata.parents)
    baselines = rows[is_inherited_baseline].sort_values(cost)
    if max_count is None or baselines.empty or cost not in objective_spec.metrics:
        return _select_evenly(front, max_count)
    score, others = objective_spec.score, front[~front["id"].isin(baselines["id"])]
    curve = np.interp(np.log(others[cost]), np.log(baselines[cost]), baselines[score.column])
    return others.loc[(score.sign * (others[score.column] - curve)).nsmallest(max_count).index]


def _select_evenly(front: pd.DataFrame, max_count: int | None) -> pd.DataFrame:
    count = min(len(front), max_count or len(front))
    return front.iloc[np.linspace(0, len(front) - 1, count).round().astype(int)]
