"""Colors and matplotlib helpers that the plots share."""

import io
from collections.abc import Callable, Iterator, Mapping
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

type FigureSize = tuple[float, float]  # (width, height) in inches

ACCENT_COLOR = "#0072b2"
MUTED_COLOR = "#b4b4b4"
RETRAINED_COLOR = "#d55e00"
CUSTOM_BLOCK_COLORS = ("#a9825a", "#8c9bab", "#7fae4e")

_SERIES_COLORS = (ACCENT_COLOR, RETRAINED_COLOR, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "0.3")
_SERIES_MARKERS = "oD^vP"


def get_or_create_axes(ax: Axes | None, size: FigureSize = (5.5, 4)) -> Axes:
    """Return `ax`, or the axes of a new pyplot figure of `size` if it is None."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # image files are rendered without pyplot, so that they need no display

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def create_subplots(count: int, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    """Create a figure with one row of `count` axes."""
    figure = Figure(figsize=(4.4 * count, 3.5), layout="constrained")
    return figure, list(figure.subplots(1, count, sharey=sharey, squeeze=False)[0])


def encode_png(figure: Figure, dpi: int) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def render_png(plot: Callable[..., Any], size: FigureSize, dpi: int = 150) -> bytes:
    """Call `plot(ax=...)` on a new figure of `size`, and return that figure as a PNG at `dpi`."""
    figure = Figure(figsize=size, layout="constrained")
    plot(ax=figure.subplots())
    return encode_png(figure, dpi)


def assign_styles[T](series: Mapping[str, T]) -> Iterator[tuple[str, T, str, str]]:
    """Iterate over (label, value, color, marker) for the items of `series`."""
    return zip(series, series.values(), cycle(_SERIES_COLORS), cycle(_SERIES_MARKERS))


def style_axes(ax: Axes, x_label: str, y_label: str, integer_x_ticks: bool = True) -> Axes:
    """Set the axis labels, grid and spines of `ax`, and return it."""
    ax.set(xlabel=x_label, ylabel=y_label)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25, linewidth=0.5)
    ax.set_axisbelow(True)
    if integer_x_ticks:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return ax


def add_legend(ax: Axes, location: Any) -> None:
    """Add a legend at `location`, with one entry for each distinct label on `ax`."""
    artists_by_label = {}
    for artist in (*ax.collections, *ax.lines):
        label = str(artist.get_label())
        if label and not label.startswith("_child"):  # "_childN" is matplotlib's default label
            artists_by_label[label] = artist
    if artists_by_label:
        # Explicit entries retain labels with a leading underscore, which matplotlib would omit.
        ax.legend(artists_by_label.values(), artists_by_label, loc=location, fontsize="small", framealpha=0.6)
