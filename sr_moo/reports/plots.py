"""Plots of a search: Pareto front, hypervolume, elite scores, convergence curves and block credits."""

import logging
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import moocore
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, SymmetricalLogLocator
from pymoo.core.result import Result

from sr_moo.blocks.registry import get_type_colors
from sr_moo.blocks.rules import get_type_name
from sr_moo.evaluation.objective_spec import ObjectiveSpec, compute_hypervolume
from sr_moo.evaluation.objectives import MULTI_ADDS, Objective
from sr_moo.runs.from_pymoo import to_search_result
from sr_moo.runs.front_plot import plot_labeled_fronts, plot_run_front
from sr_moo.runs.result import SearchResult
from sr_moo.space import Architecture
from sr_moo.utils.errors import InputError
from sr_moo.utils.plotting import (
    ACCENT_COLOR,
    CUSTOM_BLOCK_COLORS,
    RETRAINED_COLOR,
    add_legend,
    assign_styles,
    create_subplots,
    get_or_create_axes,
    style_axes,
)

log = logging.getLogger(__name__)

type Results = SearchResult | Result | Mapping[str, SearchResult | Result]

_CURVE_STYLES = ((ACCENT_COLOR, "o-"), (RETRAINED_COLOR, "s-"), ("#009e73", "^--"), ("0.45", ".:"))


def _label_results(results: Results) -> dict[str, SearchResult]:
    """Convert `results` to a dict by legend label. A single result gets the empty label."""
    if isinstance(results, list | tuple):
        raise InputError(
            'result must be one result or a dict by label, such as {"guided": first, "random": second}, '
            f"got a {type(results).__name__}."
        )
    if not isinstance(results, Mapping):
        return {"": to_search_result(results)}
    if not results:
        raise InputError("result must hold at least one labeled result, got an empty dict.")
    runs = {str(label).replace("$", r"\$"): to_search_result(result) for label, result in results.items()}
    score_names = sorted({run.objective.name for run in runs.values()})
    if len(score_names) > 1:
        raise InputError(
            f"The results must share their first objective, got different scores: {' and '.join(score_names)}. "
            "Plot them separately."
        )
    bicubic_scores = {round(run.bicubic_score, 2) for run in runs.values() if run.bicubic_score is not None}
    if len(bicubic_scores) > 1:
        log.warning("These results were scored on different images or scales, so their scores cannot be compared.")
    return runs


def plot_front(result: Results, ax: Axes | None = None, x: str = "multi_adds") -> Axes:
    """Plot every trained network of `result`, its Pareto front, and a line for the best score at each cost.

    `x` is any numeric column of the history. Baselines are marked with a square.
    `result` may be a dict of results by label, which get one color each.
    """
    runs = _label_results(result)
    if isinstance(result, Mapping):
        return plot_labeled_fronts(runs, ax, x)
    return plot_run_front(runs[""], ax, x)


def get_tradeoff_metrics(result: SearchResult) -> list[Objective]:
    """Return the metrics to plot the score against: the other objectives and the constrained metrics."""
    return list(result.goals.metrics.values())[1:] or [result.goals.built_in_metrics[MULTI_ADDS.column]]


def create_front_figure(result: SearchResult) -> Figure:
    """Create the figure of pareto.png, with one Pareto front plot for each trade-off metric of `result`."""
    metrics = get_tradeoff_metrics(result)
    figure, axes = create_subplots(len(metrics), sharey=True)
    for ax, metric in zip(axes, metrics, strict=True):
        plot_run_front(result, ax, metric.column).label_outer()
    # Retain only the longest legend: a panel that shows a limit has every entry.
    legends = list(filter(None, map(Axes.get_legend, axes)))
    legends.sort(key=lambda legend: len(legend.get_texts()), reverse=True)
    for legend in legends[1:]:
        legend.remove()
    return figure


def compute_hypervolumes(result: SearchResult, reference_rows: pd.DataFrame | None = None) -> pd.Series:
    """Compute the normalized hypervolume of all networks up to each generation, indexed by generation.

    Objectives are normalized to their range in `reference_rows` (default: the run's networks) plus 10%.
    """
    rows = result.goals.sort_feasible(result.history)
    if rows.empty:
        return pd.Series({}, dtype=float)
    if reference_rows is None:
        reference_rows = rows
    points = ObjectiveSpec(result.goals.objectives).normalize_objectives(rows, reference_rows)
    front = points[:0]
    hypervolumes = {}
    for generation, indices in rows.groupby("generation").indices.items():
        front = moocore.filter_dominated(np.vstack([front, points[indices]]))
        hypervolumes[generation] = compute_hypervolume(front)
    return pd.Series(hypervolumes, dtype=float)


def _get_x_positions(result: SearchResult, generations: Any, by_network_count: bool) -> np.ndarray:
    """Return `generations`, or the cumulative network count at each, which is comparable across population sizes."""
    if not by_network_count:
        return generations
    return np.sort(result.history["generation"]).searchsorted(generations, "right")


def plot_hypervolume(result: Results, ax: Axes | None = None) -> Axes:
    """Plot the hypervolume indicator by generation. A dict of results by label shares one normalization."""
    runs = _label_results(result)
    by_network_count = isinstance(result, Mapping)
    if len({frozenset(run.goals.objectives) for run in runs.values()}) > 1:
        columns = {label: [objective.column for objective in run.goals.objectives] for label, run in runs.items()}
        raise InputError(f"Hypervolumes need the same objectives in each result, got different objectives: {columns}.")
    ax = get_or_create_axes(ax)
    reference_rows = pd.concat([run.goals.sort_feasible(run.history) for run in runs.values()])
    for label, run, color, marker in assign_styles(runs):
        hypervolumes = compute_hypervolumes(run, reference_rows)
        positions = _get_x_positions(run, hypervolumes.index, by_network_count)
        ax.plot(positions, hypervolumes.to_numpy(), marker=marker, markersize=3, color=color, label=label)
    add_legend(ax, "lower right")
    return style_axes(ax, "Networks trained" if by_network_count else "Generation", "Hypervolume (normalised)")


def _compute_elite_scores(result: SearchResult, elite_count: int) -> dict[Any, list[float]]:
    """Return the `elite_count` best scores up to each generation, best first."""
    rows = result.goals.sort_feasible(result.history)
    elite_scores: list[float] = []
    scores_by_generation = {}
    for generation, new_scores in rows.groupby("generation")[result.objective.column]:
        elite_scores = sorted([*elite_scores, *new_scores], reverse=result.objective.maximize)[:elite_count]
        scores_by_generation[generation] = elite_scores
    return scores_by_generation


def plot_elite_psnr(result: Results, ax: Axes | None = None) -> Axes:
    """Plot the scores of the best networks up to each generation, as in the ESRN paper's Figure 4.

    `result` may be a dict of results by label, which get one color each.
    """
    runs = _label_results(result)
    by_network_count = isinstance(result, Mapping)
    ax = get_or_create_axes(ax)
    for label, run, color, marker in assign_styles(runs):
        elite_count = run.settings["elites"] or max(run.settings["population"] // 2, 1)
        elites = _compute_elite_scores(run, elite_count)
        generations = [generation for generation, scores in elites.items() for _ in scores]
        ax.scatter(
            _get_x_positions(run, generations, by_network_count),
            [score for scores in elites.values() for score in scores],
            s=12,
            marker=marker,
            color=color,
            alpha=0.5,
            linewidths=0,
            label=label or f"Best {elite_count} so far",
        )
        best_scores = [scores[0] for scores in elites.values()]
        ax.plot(_get_x_positions(run, list(elites), by_network_count), best_scores, color=color, linewidth=1)
    add_legend(ax, "lower right")
    return style_axes(ax, "Networks trained" if by_network_count else "Generation", run.objective.axis_label)


def plot_confidence_bands(
    bands: Mapping[str, tuple[pd.Series, np.ndarray, np.ndarray]], title: str, y_label: str, ax: Axes | None = None
) -> Axes:
    """Plot `bands`, which maps each label to (median, lower, upper). The median is indexed by evaluation count."""
    ax = get_or_create_axes(ax)
    for (label, band), (color, line_format) in zip(bands.items(), cycle(_CURVE_STYLES)):
        median, lower, upper = band
        ax.fill_between(median.index, lower, upper, color=color, alpha=0.15, linewidth=0)
        ax.plot(median.index, median.to_numpy(), line_format, color=color, markersize=3, linewidth=1.3, label=label)
    ax.set_title(title, fontsize="medium")
    ax.legend(loc="lower right", fontsize="small", title="Median, with a 95% band", title_fontsize="small")
    return style_axes(ax, "Networks trained", y_label)


def _collect_block_credits(result: SearchResult) -> pd.DataFrame:
    """Return one row of (type, depth, credit) for each block of each trained network."""
    rows = []
    for architecture, credits in result.trained[["architecture", "credits"]].itertuples(index=False):
        blocks = Architecture.outline(architecture).blocks
        for depth, (block, credit) in enumerate(zip(blocks, credits, strict=False), start=1):
            rows.append((get_type_name(block), depth, credit))
    return pd.DataFrame(rows, columns=["type", "depth", "credit"])


def plot_credits(result: SearchResult | Result, ax: Axes | None = None) -> Axes:
    """Plot the median credit and its quartiles by depth for each block type. The y axis is linear near zero."""
    result = to_search_result(result)
    ax = get_or_create_axes(ax)
    credits = _collect_block_credits(result)
    type_count = credits["type"].nunique()
    type_colors, custom_colors = get_type_colors(), cycle(CUSTOM_BLOCK_COLORS)
    for index, (block_type, rows) in enumerate(credits.groupby("type")):
        credits_by_depth = rows.groupby("depth")["credit"]
        lower, median, upper = (credits_by_depth.quantile(quantile) for quantile in (0.25, 0.5, 0.75))
        x_offset = 0.1 * (index - (type_count - 1) / 2)
        ax.errorbar(
            median.index + x_offset,
            median,
            yerr=[median - lower, upper - median],
            marker="o",
            markersize=4,
            linewidth=1,
            color=type_colors.get(str(block_type)) or next(custom_colors),
            label=f"{block_type} blocks",
        )
    ax.axhline(0, color="0.3", linewidth=0.6)
    linear_threshold = 10.0 ** (1 - result.objective.digits)
    ax.set_yscale("symlog", linthresh=linear_threshold)
    ax.yaxis.set_major_locator(SymmetricalLogLocator(linthresh=linear_threshold, base=10, subs=(1, 3)))
    ax.autoscale_view()
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    if credits.empty:
        message = 'This run has no block credits.\nInherited weights have none: search with init="none".'
        ax.text(0.5, 0.75, message, transform=ax.transAxes, ha="center", va="center", fontsize="small")
    else:
        ax.legend(fontsize="small")
    return style_axes(ax, "Depth", result.objective.format_label("Block credit"))
