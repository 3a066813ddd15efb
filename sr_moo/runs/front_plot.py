"""The Pareto front plot behind `SearchResult.plot` and `reports.plot_front`. Cost axes are logarithmic."""

from __future__ import annotations  # so that `inspect.signature` does not evaluate TYPE_CHECKING imports

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from sr_moo.evaluation.objectives import Objective
from sr_moo.runs.genes import get_gene_columns
from sr_moo.utils.errors import InputError, format_suggestion
from sr_moo.utils.plotting import (
    ACCENT_COLOR,
    MUTED_COLOR,
    RETRAINED_COLOR,
    add_legend,
    assign_styles,
    get_or_create_axes,
    style_axes,
)

if TYPE_CHECKING:
    from sr_moo.runs.result import SearchResult

# The numeric columns of a run's history that are not among its `metrics`.
_HISTORY_AXES = (
    Objective("seconds", unit="s", axis="Training time"),
    Objective("generation", axis="Generation"),
    Objective("id", axis="Network id"),
)


def plot_run_front(result: SearchResult, ax: Axes | None = None, x: str = "multi_adds") -> Axes:
    """Plot the score against column `x` for all trained networks of `result`, and highlight its Pareto front."""
    x_metric = _get_x_metric(result, x)
    ax = get_or_create_axes(ax)
    if result.trained.empty:
        return style_axes(ax, x_metric.axis_label, result.objective.axis_label, integer_x_ticks=False)
    _draw_search_stage(ax, result, x)
    if result.finalists is not None:
        _draw_finalists(ax, result, x)
    _mark_baselines(ax, get_baseline_rows(result), x, result.objective.column)
    return _annotate_axes(ax, [result], result.trained, x_metric)


def plot_labeled_fronts(results: Mapping[str, SearchResult], ax: Axes | None, x: str) -> Axes:
    """Plot the final Pareto front of each of `results` against column `x`, in one color per label."""
    x_metrics = [_get_x_metric(result, x) for result in results.values()]
    if len({metric.axis_label for metric in x_metrics}) > 1:
        labels = {label: metric.axis_label for label, metric in zip(results, x_metrics, strict=True)}
        raise InputError(f"x={x!r} must mean the same in each result, got {labels}. Plot them separately.")
    objective = next(iter(results.values())).objective
    ax = get_or_create_axes(ax)
    if all(result.trained.empty for result in results.values()):
        return style_axes(ax, x_metrics[0].axis_label, objective.axis_label, integer_x_ticks=False)
    plotted_rows = []
    for label, result, color, marker in assign_styles(results):
        rows = result.trained if result.finalists is None else result.finalists
        front, y = result.front, result.objective.column
        ax.scatter(rows[x], rows[y], s=10, marker=marker, color=color, alpha=0.25, linewidths=0)
        _draw_attainment_curve(ax, result, rows, x, color)
        ax.scatter(front[x], front[y], s=28, marker=marker, color=color, linewidths=0, zorder=3, label=label)
        plotted_rows.append(rows)
    _mark_baselines(ax, pd.concat([result.baselines for result in results.values()]), x, y)
    return _annotate_axes(ax, list(results.values()), pd.concat(plotted_rows), x_metrics[0])


def get_baseline_rows(result: SearchResult) -> pd.DataFrame:
    """Return the rows of the baselines in the search stage, followed by their rows as finalists."""
    stages = [result.trained] if result.finalists is None else [result.trained, result.finalists]
    return pd.concat(map(result.filter_baselines, stages))


def get_dominated_rows(result: SearchResult) -> pd.DataFrame:
    """Return the trained networks that are not on the front of the search stage."""
    return result.trained[~result.trained["id"].isin(result.search_front["id"])]


def get_dominated_finalists(result: SearchResult) -> pd.DataFrame:
    """Return the finalists that are not on the final front."""
    finalists = result.history[:0] if result.finalists is None else result.finalists
    return finalists[~finalists["id"].isin(result.front["id"])]


def _get_x_metric(result: SearchResult, x: str) -> Objective:
    """Return the label and direction of column `x`, which must be a numeric column of `result.history`."""
    numeric_genes = result.history[get_gene_columns(result.history)].select_dtypes("number")
    metrics = result.metrics | {axis.column: axis for axis in (*_HISTORY_AXES, *map(Objective, numeric_genes.columns))}
    if x not in metrics:
        raise InputError(f"x must name a numeric column of the run, got {x!r}. {format_suggestion(str(x), metrics)}")
    return metrics[x]


def _draw_attainment_curve(ax: Axes, result: SearchResult, rows: pd.DataFrame, x: str, color: str) -> None:
    """Draw the best score that the feasible `rows` attain at each value of column `x`, as a step function."""
    feasible_rows = rows[result.goals.is_feasible(rows)]
    sorted_rows = feasible_rows.sort_values(x, ascending=not _get_x_metric(result, x).maximize)
    sign = result.objective.sign
    best_scores = sign * (sign * sorted_rows[result.objective.column]).cummin()
    ax.step(sorted_rows[x], best_scores, where="post", color=color, linewidth=1, alpha=0.5)


def _draw_search_stage(ax: Axes, result: SearchResult, x: str) -> None:
    dominated, front, y = get_dominated_rows(result), result.search_front, result.objective.column
    ax.scatter(dominated[x], dominated[y], s=14, color=MUTED_COLOR, linewidths=0, label="Dominated")
    _draw_attainment_curve(ax, result, result.trained, x, ACCENT_COLOR)
    label = "Pareto front" if result.finalists is None else f"Front at {result.settings['steps']:,} steps"
    ax.scatter(front[x], front[y], s=30, color=ACCENT_COLOR, edgecolors="white", linewidths=0.5, zorder=3, label=label)


def _draw_finalists(ax: Axes, result: SearchResult, x: str) -> None:
    dominated, front, y = get_dominated_finalists(result), result.front, result.objective.column
    training = "after up to {:,} more steps" if result.continues_training else "retrained for {:,} steps"
    label = f"Front, {training.format(result.final_steps)}"
    ax.scatter(front[x], front[y], s=26, marker="D", color=RETRAINED_COLOR, zorder=3, label=label)
    if not dominated.empty:
        style: dict[str, Any] = {"color": RETRAINED_COLOR, "alpha": 0.35, "linewidths": 0}
        ax.scatter(dominated[x], dominated[y], s=20, marker="D", label="Finalists, dominated", **style)


def _mark_baselines(ax: Axes, rows: pd.DataFrame, x: str, y: str) -> None:
    if not rows.empty:
        style: dict[str, Any] = {"marker": "s", "facecolors": "none", "edgecolors": "0.1", "linewidths": 0.9}
        ax.scatter(rows[x], rows[y], s=85, zorder=4, label="Baseline", **style)


def _annotate_axes(ax: Axes, results: Sequence[SearchResult], rows: pd.DataFrame, x_metric: Objective) -> Axes:
    """Add the bicubic score, limits, x scale, legend and labels to `ax`, on which `rows` are plotted."""
    objective, x = results[0].objective, x_metric.column
    bicubic_score = results[0].bicubic_score
    if bicubic_score is not None and all(result.bicubic_score == bicubic_score for result in results):
        _draw_bicubic_score(ax, objective, bicubic_score, rows[objective.column])
    if x_metric.is_cost:
        _set_logarithmic_x_axis(ax, x_metric, rows[x])
    line_functions = {x: ax.axvline, objective.column: ax.axhline}
    for limit in dict.fromkeys(limit for result in results for limit in result.goals.limits):
        column = limit.metric.column
        if column in line_functions and limit.bound < 2 * rows[column].abs().max():
            line_functions[column](limit.bound, color="0.3", linestyle=":", linewidth=1, label="Limit")
    add_legend(ax, "best")
    has_integer_ticks = not x_metric.is_cost and pd.api.types.is_integer_dtype(rows[x])
    return style_axes(ax, x_metric.axis_label, objective.axis_label, has_integer_ticks)


def _draw_bicubic_score(ax: Axes, objective: Objective, bicubic_score: float, scores: pd.Series) -> None:
    label = f"Bicubic: {objective.format_value(bicubic_score)}"
    if scores.min() - bicubic_score < np.ptp(scores.to_numpy()) / 2:
        ax.axhline(bicubic_score, color="0.3", linestyle="--", linewidth=1, label=label)
    else:  # a line far below `scores` would compress their range, so add only its legend entry
        ax.plot([], [], " ", label=label)


def _set_logarithmic_x_axis(ax: Axes, metric: Objective, values: pd.Series) -> None:
    ax.set_xscale("log")
    max_to_min_ratio = values.max() / values.min()
    if max_to_min_ratio > 4:
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5) if max_to_min_ratio < 20 else (1, 3)))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: metric.format_number(value)))
    ax.xaxis.set_minor_formatter(NullFormatter())
