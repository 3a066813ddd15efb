"""The plot of how much of each objective's variance each gene explains."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from pymoo.core.result import Result

from sr_moo.runs.from_pymoo import to_search_result
from sr_moo.runs.result import SearchResult
from sr_moo.utils.plotting import assign_styles, get_or_create_axes, style_axes

IMPORTANCES_SIZE = (5.5, 4.2)
_MAX_GENE_COUNT = 8
_MIN_IMPORTANCE = 0.01


def plot_importances(result: SearchResult | Result, ax: Axes | None = None) -> Axes:
    """Plot `result.compute_importances()` as bars: the main genes, the sum of the others, and the unexplained rest."""
    result = to_search_result(result)
    importances = result.compute_importances()
    max_importances = importances.max(axis=1)
    is_shown = max_importances.rank(ascending=False, method="first") <= _MAX_GENE_COUNT
    is_shown &= max_importances >= _MIN_IMPORTANCE
    rows = importances[is_shown].copy()
    rows.loc["other genes"] = importances[~is_shown].sum()
    rows.loc["unexplained"] = 1 - importances.sum()

    ax = get_or_create_axes(ax, IMPORTANCES_SIZE)
    objectives = {objective.name: objective.column for objective in result.goals.objectives}
    bar_height = 0.8 / len(objectives)
    for index, (name, column, color, _) in enumerate(assign_styles(objectives)):
        positions = np.arange(len(rows)) + (index - (len(objectives) - 1) / 2) * bar_height
        bars = ax.barh(positions, rows[column], bar_height, color=color, label=name)
        bars[-1].set_alpha(0.4)
    ax.set_yticks(range(len(rows)), rows.index)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.set_xlim(left=0)
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, fontsize="small", frameon=False, borderaxespad=0)
    style_axes(ax, f"Fraction of the variance over {len(result.trained):,} networks", "", integer_x_ticks=False)
    ax.grid(axis="y", visible=False)
    return ax
