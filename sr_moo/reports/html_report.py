"""The report of a run, as one self-contained HTML page rendered from page.html."""

import base64
import logging
import shlex
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly import graph_objects
from plotly.subplots import make_subplots

from sr_moo.blocks.rules import get_type_name
from sr_moo.evaluation.objectives import LATENCY
from sr_moo.reports import diagrams, plots
from sr_moo.reports.crops import compute_differences_size, plot_differences, select_compared_ids
from sr_moo.reports.importance_plot import IMPORTANCES_SIZE, plot_importances
from sr_moo.reports.summary import describe_baseline_comparison, describe_best_model
from sr_moo.reports.tables import format_network_rows
from sr_moo.runs.front_plot import get_baseline_rows, get_dominated_finalists, get_dominated_rows
from sr_moo.runs.importances import MIN_NETWORK_COUNT
from sr_moo.runs.result import SearchResult
from sr_moo.runs.run_store import RunStore
from sr_moo.space import Architecture, BlockKind
from sr_moo.space.pretrained import PRETRAINED_SCALES, models
from sr_moo.utils.errors import InputError, OutputRangeError
from sr_moo.utils.plotting import ACCENT_COLOR, MUTED_COLOR, RETRAINED_COLOR, FigureSize, render_png

log = logging.getLogger(__name__)

MAX_DIAGRAMS = 200
_MAX_LIVE_DIAGRAMS = 3
_RELOAD_SECONDS = 10
_DIAGRAM_PIXELS_PER_INCH = 125
_DOMINATED_FINALIST_COLOR = "#f0c7a6"


def _render_image(plot: Callable[..., Any], size: FigureSize, pixels_per_inch: int = 100) -> dict[str, Any]:
    """Render `plot` as the argument of the template's `embed_image`: a base64 PNG and its width in CSS pixels."""
    png = render_png(plot, size, dpi=round(1.5 * pixels_per_inch))
    return {"png": base64.b64encode(png).decode(), "width": round(size[0] * pixels_per_inch)}


def _list_front_series(result: SearchResult) -> list[tuple[str, pd.DataFrame, dict[str, Any]]]:
    """Return (legend label, networks, plotly marker) for each series of the interactive plot."""
    front_label = "Front of the search" if result.final_steps else "Pareto front"
    series = [
        ("Dominated", get_dominated_rows(result), {"color": MUTED_COLOR, "size": 7}),
        (front_label, result.search_front, {"color": ACCENT_COLOR, "size": 11}),
    ]
    if result.final_steps:
        diamond = {"size": 9, "symbol": "diamond"}
        series += [
            ("Finalists, dominated", get_dominated_finalists(result), {"color": _DOMINATED_FINALIST_COLOR, **diamond}),
            ("Front of the finalists", result.front, {"color": RETRAINED_COLOR, **diamond}),
        ]
    series.append(("Baseline", get_baseline_rows(result), {"color": "#1a1a1a", "size": 17, "symbol": "square-open"}))
    return series


def _format_hover_text(row: dict[str, str]) -> str:
    # The cells come from parsed architectures and numbers, so they need no escaping.
    return "<br>".join(f"{heading}: {cell}" for heading, cell in row.items())


def _render_interactive_front(result: SearchResult) -> Markup:
    metrics = plots.get_tradeoff_metrics(result)
    figure = make_subplots(1, len(metrics), shared_yaxes=True, horizontal_spacing=0.04)
    for label, networks, marker in _list_front_series(result):
        hover_texts = [_format_hover_text(row) for row in format_network_rows(result, networks)]
        for column, metric in enumerate(metrics, start=1):
            trace = graph_objects.Scatter(
                x=networks[metric.column].tolist(),
                y=networks[result.objective.column].tolist(),
                mode="markers",
                marker=marker,
                hovertext=hover_texts,
                hoverinfo="text",
                name=label,
                legendgroup=label,
                showlegend=column == 1,
            )
            figure.add_trace(trace, 1, column)
    for column, metric in enumerate(metrics, start=1):
        figure.update_xaxes(title=metric.axis_label, col=column)
        if metric.is_cost:
            values = result.trained[metric.column]
            tick_step = "D2" if values.max() > 8 * values.min() else "D1"
            figure.update_xaxes(type="log", tickformat=".2~s", dtick=tick_step, col=column)
        if metric == LATENCY:  # plotly adds a tick suffix only to powers of ten, so the unit is in the title
            figure.update_xaxes(title=f"{metric.axis_label} (s)", tickformat=".2~r", col=column)
    figure.update_yaxes(title=result.objective.axis_label, col=1)
    figure.update_layout(
        template="plotly_white",
        height=430,
        margin={"l": 60, "r": 10, "t": 30, "b": 50},
        legend={"orientation": "h", "y": 1.02, "yanchor": "bottom"},
    )
    config = {"displaylogo": False, "modeBarButtonsToRemove": ["sendChartToCloud"], "responsive": True}
    return Markup(figure.to_html(full_html=False, include_plotlyjs=True, div_id="front", config=config))


def _format_train_command(result: SearchResult, network_id: str, architecture: Architecture) -> str:
    arguments = ["sr-moo", "train", "--from", str(result.folder), "--id", network_id]
    if architecture.custom_types:
        arguments += ["--blocks", "FILE.py"]
    return shlex.join([*arguments, "--out", f"network-{network_id}.safetensors"])


def _render_crops_and_filters(result: SearchResult, custom_blocks: Sequence[BlockKind]) -> dict[str, Any]:
    """Return the template variables that need the front's weights. They are empty if its networks cannot be run."""
    defaults: dict[str, Any] = {"crops": None, "filters": None, "undefined_types": []}
    if result.front.empty or not (RunStore(result.folder).samples_path.exists() or result.metadata.images):
        return defaults
    best = result.front.iloc[0]
    defined_types = set(map(get_type_name, custom_blocks))
    compared_ids = select_compared_ids(result)
    compared_texts = result.front.set_index("id").loc[compared_ids, "architecture"]
    undefined_types = {name for text in compared_texts for name in Architecture.outline(text).custom_types}
    undefined_types -= defined_types
    if undefined_types:
        return defaults | {"undefined_types": sorted(undefined_types)}
    try:
        crop = result.samples()["lr"][0]
        model_path = result.model(id=best["id"])
        from sr_moo.inference.filters import EffectiveFilters  # a run without models must not import torch
        from sr_moo.reports.filter_view import compute_filter_figure_size, find_flat_and_edge_pixels, plot_filters

        filters = EffectiveFilters(model_path, crop, blocks=custom_blocks)
        pixels = find_flat_and_edge_pixels(crop)
        plot_crops = partial(plot_differences, result, ids=compared_ids, blocks=custom_blocks)
        return defaults | {
            "crops": _render_image(plot_crops, compute_differences_size(len(compared_ids))),
            "filters": _render_image(partial(plot_filters, filters, pixels), compute_filter_figure_size(len(pixels))),
        }
    except (InputError, OutputRangeError) as error:
        log.warning("The report has no crops and no filters. %s", error)
        return defaults


def _describe_source_models(result: SearchResult) -> dict[str, str]:
    """Describe the origin of each model that the front of `result` derives from, by name."""
    scale = max(result.settings["scale"], min(PRETRAINED_SCALES))  # a search at x1 inherits from the x2 models
    training_images = {model["name"]: model["training_images"] for model in models() if model["scale"] == scale}
    return {
        name: f"sr-moo's pretrained model, trained on {training_images[name]}"
        if name in training_images
        else "a model file that was given to the search"
        for name in result.derived_from
    }


def _render_diagram(architecture: Architecture, scale: int) -> dict[str, Any]:
    plot = partial(diagrams.plot_architecture, architecture, scale=scale)
    return _render_image(plot, diagrams.compute_diagram_size(architecture, scale), _DIAGRAM_PIXELS_PER_INCH)


def render_report(result: SearchResult, custom_blocks: Sequence[BlockKind] = (), is_live: bool = False) -> str:
    """Render the HTML report of `result`. `custom_blocks` define the custom block types of its front.

    If `is_live`, the page reloads itself, and has fewer diagrams.
    """
    front_rows = format_network_rows(result, result.front)
    architectures = list(map(Architecture.outline, result.front["architecture"]))
    diagram_count = _MAX_LIVE_DIAGRAMS if is_live else MAX_DIAGRAMS
    architecture_images = [
        _render_diagram(architecture, result.settings["scale"]) for architecture in architectures[:diagram_count]
    ]
    train_commands = [
        _format_train_command(result, row["id"], architecture)
        for row, architecture in zip(front_rows, architectures, strict=True)
    ]
    has_offspring = (result.history["generation"] > 1).any()
    has_credits = any(map(len, result.trained["credits"]))
    has_importances = len(result.trained) >= MIN_NETWORK_COUNT
    environment = Environment(loader=PackageLoader("sr_moo.reports", ""), autoescape=True, undefined=StrictUndefined)
    return environment.get_template("page.html").render(
        name=result.folder.resolve().name,
        result=result,
        reload_seconds=_RELOAD_SECONDS if is_live else None,
        source_models=_describe_source_models(result),
        update_time=time.strftime("%H:%M:%S"),
        importances=has_importances and _render_image(partial(plot_importances, result), IMPORTANCES_SIZE),
        min_network_count=MIN_NETWORK_COUNT,
        front_plot=_render_interactive_front(result),
        front_panel_count=len(plots.get_tradeoff_metrics(result)),
        front_rows=front_rows,
        baseline_rows=format_network_rows(result, result.baselines),
        baseline_comparison=describe_baseline_comparison(result),
        best_model=describe_best_model(result),
        diagrams=architecture_images,
        train_commands=train_commands,
        hypervolume=has_offspring and _render_image(partial(plots.plot_hypervolume, result), (5, 3.3)),
        elites=has_offspring and _render_image(partial(plots.plot_elite_psnr, result), (5, 3.3)),
        credits=has_credits and _render_image(partial(plots.plot_credits, result), (6.5, 3.5)),
        **_render_crops_and_filters(result, custom_blocks),
        failures=result.failures.fillna({"cause": ""}).to_dict("records"),
    )
