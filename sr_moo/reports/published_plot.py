"""The plot of models' test scores against their cost, beside the pretrained models and published networks."""

from __future__ import annotations  # so that `inspect.signature` does not evaluate TYPE_CHECKING imports

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from sr_moo.reports.published import list_published_networks
from sr_moo.space.pretrained import models
from sr_moo.utils.errors import InputError
from sr_moo.utils.plotting import ACCENT_COLOR, RETRAINED_COLOR, add_legend, get_or_create_axes, style_axes
from sr_moo.utils.units import format_count

if TYPE_CHECKING:
    from sr_moo.inference.scoring import Scores

_MAX_PUBLISHED_MULTI_ADDS = 250e9  # larger networks would compress the range of the small ones
# A label's (x offset in points, y offset in points, horizontal alignment), in order of preference.
_LABEL_POSITIONS = [(x, y, "left" if x > 0 else "right") for y in (0, 7, -7, 14, -14) for x in (5, -5)]
_MARKER_RADIUS_POINTS = 3


class _Point(NamedTuple):
    name: str
    multi_adds: float
    psnr: float
    source: str = ""


def _list_published_points(dataset: str, scale: int) -> list[_Point]:
    networks = [network for network in list_published_networks(scale) if network.get_scores(dataset)]
    if not networks:
        raise InputError(
            f"There are no published scores for dataset={dataset!r} at scale={scale}. "
            "Choose Set5, Set14, B100 or Urban100, at scale 2, 3 or 4."
        )
    return [
        _Point(network.name, network.multi_adds, network.get_scores(dataset)[0], network.source)
        for network in networks
        if network.multi_adds <= _MAX_PUBLISHED_MULTI_ADDS
    ]


def _list_pretrained_points(dataset: str, scale: int) -> list[_Point]:
    """Return the pretrained models that were scored on `dataset`, except `photo`, which is for compressed inputs."""
    return [
        _Point(model["name"], model["multi_adds"], scores["psnr"])
        for model in models()
        for name, scores in model["scores"].items()
        if name.lower() == dataset.lower() and model["scale"] == scale and model["name"] != "photo"
    ]


def _get_model_point(model: Scores, dataset: str, scale: int) -> _Point:
    psnr_by_dataset = {scores.name.lower(): scores.psnr for scores in model.datasets}
    if model.cost is None or model.scale != scale or model.degrade or dataset.lower() not in psnr_by_dataset:
        raise InputError(
            f"scores must be of networks with a known cost, on {dataset} at x{scale} without degrade. {model.name} has "
            f"cost={model.cost}, scale={model.scale}, degrade={model.degrade!r} and {list(psnr_by_dataset)}."
        )
    return _Point(model.name.replace("$", r"\$"), model.cost.multi_adds, psnr_by_dataset[dataset.lower()])


def _label_points(ax: Axes, colored_points: Sequence[tuple[_Point, str]]) -> None:
    """Write the name of each point beside it, at the first position that overlaps no marker or earlier label."""
    ax.get_figure(root=True).draw_without_rendering()  # type: ignore[union-attr]
    centers = ax.transData.transform([(point.multi_adds, point.psnr) for point, _ in colored_points])
    marker_radius = _MARKER_RADIUS_POINTS * ax.figure.dpi / 72
    boxes = [Bbox([center, center]).padded(marker_radius) for center in centers]
    for point, color in colored_points:
        label = ax.annotate(point.name, point[1:3], (0, 0), textcoords="offset points", va="center", size=8, c=color)
        for x_offset, y_offset, alignment in _LABEL_POSITIONS:
            label.set(position=(x_offset, y_offset), ha=alignment)
            if not label.get_window_extent().count_overlaps(boxes):
                break
        boxes.append(label.get_window_extent())


def _add_sources(ax: Axes, points: Sequence[_Point]) -> None:
    """Write the distinct sources of `points` below the x axis of `ax`."""
    text = f"Published scores: {'; '.join(dict.fromkeys(point.source for point in points))}."
    if "*" in text:
        text += "\n* From a secondary source, and not checked against the paper."
    position: dict[str, Any] = {"xycoords": ("axes fraction", ax.xaxis.label), "textcoords": "offset points"}
    ax.annotate(text, (0, 0), (0, -5), va="top", size=6.5, color="0.35", **position)


def plot_published(
    scores: Scores | Sequence[Scores] = (), ax: Axes | None = None, dataset: str = "Set5", scale: int = 2
) -> Axes:
    """Plot PSNR on `dataset` at `scale` against Multi-Adds, for published networks and the pretrained models.

    `scores` are results of `evaluate`, which are added to the plot. Published networks over 250G are omitted.
    """
    evaluated_models = scores if isinstance(scores, Sequence) else [scores]
    published_points = _list_published_points(dataset, scale)
    series = [
        ("Published", published_points, "0.35", "s"),
        ("Pretrained", _list_pretrained_points(dataset, scale), ACCENT_COLOR, "o"),
        ("Evaluated", [_get_model_point(model, dataset, scale) for model in evaluated_models], RETRAINED_COLOR, "D"),
    ]
    ax = get_or_create_axes(ax, (7, 4.5))
    for label, points, color, marker in series:
        if points:
            _, multi_adds, psnrs, _ = zip(*points, strict=True)
            ax.scatter(multi_adds, psnrs, s=24, color=color, marker=marker, linewidths=0, label=label)
    ax.set_xscale("log")
    ax.set_xmargin(0.13)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_count(value)))
    ax.xaxis.set_minor_formatter(NullFormatter())
    add_legend(ax, "upper left")
    style_axes(ax, "Multi-Adds for a 1280x720 output", f"PSNR on {dataset} at x{scale} (dB)", integer_x_ticks=False)
    _add_sources(ax, published_points)
    _label_points(ax, [(point, color) for _, points, color, _ in series for point in points])
    return ax
