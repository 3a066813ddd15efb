"""Tables of networks and of scores. User-provided names are escaped in every format."""

from __future__ import annotations  # so that `inspect.signature` does not evaluate TYPE_CHECKING imports

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from sr_moo.reports.latex import escape_latex
from sr_moo.reports.published import list_published_networks
from sr_moo.space import Architecture
from sr_moo.utils.errors import InputError, format_suggestion

if TYPE_CHECKING:
    import pandas as pd

    from sr_moo.inference.scoring import Scores
    from sr_moo.runs.result import SearchResult

FORMATS = ("text", "csv", "markdown", "latex")


def _escape_formula(cell: Any) -> Any:
    """Prevent CSV formula injection: prefix `cell` with an apostrophe if a spreadsheet would evaluate it."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def _escape_markdown(cell: str) -> str:
    return re.sub(r"([\\`*_<>\[\]|&$~])", r"\\\1", cell)


def format_networks_csv(networks: pd.DataFrame) -> str:
    """Format `networks`, which are rows of a run's history, as CSV."""
    rows = networks.assign(credits=networks["credits"].map(json.dumps), cause=networks["cause"].map(_escape_formula))
    return rows.to_csv(index=False, lineterminator="\n")


def format_network_rows(result: SearchResult, networks: pd.DataFrame) -> list[dict[str, str]]:
    """Format each of `networks` from `result` as heading -> cell: id, scores, steps, costs, options and blocks."""
    from sr_moo.runs.genes import get_searched_options  # imports pandas, which `score_table` does not need

    objective, bicubic_score, trained = result.objective, result.bicubic_score, result.trained
    metrics = {column: metric for column, metric in result.metrics.items() if trained[column].notna().any()}
    if "trainable" not in result.goals.metrics and trained["trainable"].equals(trained["params"]):
        metrics.pop("trainable", None)
    score_metrics = {column: metric for column, metric in metrics.items() if not metric.is_cost}
    cost_metrics = {column: metric for column, metric in metrics.items() if metric.is_cost}
    searched_options = get_searched_options(result.settings)

    rows = []
    for network in networks.to_dict("records"):
        architecture = Architecture.outline(network["architecture"])
        row = {"id": str(network["id"])}
        row |= {metric.name: metric.format_number(network[column]) for column, metric in score_metrics.items()}
        if bicubic_score is not None:
            row["over bicubic"] = f"{network[objective.column] - bicubic_score:+.{objective.digits}f}"
        if "final_steps" in network:  # finalists leave in different rounds, so their scores are after different steps
            row["more steps"] = f"{network['final_steps']:,}"
        row |= {metric.name: metric.format_number(network[column]) for column, metric in cost_metrics.items()}
        row |= {name: str(getattr(architecture, name)) for name in searched_options}
        row["blocks"] = architecture.chain
        rows.append(row)
    return rows


def format_front_table(result: SearchResult) -> str:
    """Format the Pareto front of `result` as a text table, with a last row for bicubic."""
    rows = format_network_rows(result, result.front)
    if result.bicubic_score is not None:
        rows.append({result.objective.name: result.objective.format_number(result.bicubic_score), "blocks": "bicubic"})
    return tabulate(rows, headers="keys", disable_numparse=True)


def score_table(
    scores: Scores | Sequence[Scores], format: str = "text", *, by_image: bool = False, published: bool = False
) -> str:
    """Format `scores` with a row for each model, as in the ESRN paper's Tables 3 and 4.

    `by_image` gives a row for each image of one model. `published` appends the rows of published networks.
    """
    models = list(scores) if isinstance(scores, Sequence) else [scores]
    _check_comparable(models)
    if by_image and len(models) > 1:
        raise InputError(f"by_image needs the scores of one model, got {len(models)}. Make one table for each.")
    if format not in FORMATS:
        raise InputError(f"format must name a table format, got {format!r}. {format_suggestion(format, FORMATS)}")
    if by_image and published:
        raise InputError("by_image and published cannot be combined, as the published rows have no scores by image.")
    is_csv = format == "csv"
    rows = _build_image_rows(models[0], is_csv) if by_image else _build_model_rows(models, is_csv, published)
    return _render_table(rows, format)


def _check_comparable(models: Sequence[Scores]) -> None:
    conditions = {
        (model.degrade, tuple((dataset.name, dataset.peak) for dataset in model.datasets)) for model in models
    }
    if len(conditions) != 1:
        raise InputError(
            "scores must be on the same data sets, with the same peak and degradation, "
            f"got (degrade, (name, peak) of each data set): {sorted(conditions, key=str)}."
        )
    flat_images = {tuple(tuple(dataset.flat_images) for dataset in model.datasets) for model in models}
    if len(flat_images) != 1:
        raise InputError(
            f"scores must be on the same images, but they differ in flat_images: {sorted(flat_images)}. "
            "Remove those images."
        )


def _get_score_headings(is_csv: bool) -> list[str]:
    return ["PSNR", "SSIM"] if is_csv else ["PSNR/SSIM"]


def _format_score_cells(scores: Sequence[float], is_csv: bool) -> list[str]:
    """Format (PSNR, SSIM), (PSNR,) or () as the cells under `_get_score_headings`."""
    psnr_format = ".4f" if is_csv else ".2f"
    cells = [format(score, score_format) for score, score_format in zip(scores, (psnr_format, ".4f"), strict=False)]
    return [*cells, "", ""][:2] if is_csv else ["/".join(cells)]


def _build_image_rows(model: Scores, is_csv: bool) -> list[list[str]]:
    """Return a header row, a row for each image of `model`, and one for the mean of each data set."""
    rows = [["Data set", "Image", *_get_score_headings(is_csv)]]
    for dataset in model.datasets:
        for image in dataset.by_image:
            rows.append([dataset.name, image.name, *_format_score_cells((image.psnr, image.ssim), is_csv)])
        rows.append([dataset.name, "mean", *_format_score_cells((dataset.psnr, dataset.ssim), is_csv)])
    return rows


def _build_model_rows(models: Sequence[Scores], is_csv: bool, published: bool) -> list[list[str]]:
    """Return a header row, a row for each of `models`, and with `published` the published ones at their scale."""
    has_tied_weights = any(model.cost and model.trainable not in (None, model.cost.params) for model in models)
    has_latency = any(model.seconds for model in models)
    scale, datasets = models[0].scale, models[0].datasets

    def select_cost_cells(multi_adds: str, params: str, trainable: str, latency: str) -> list[str]:
        cells = [multi_adds, params]
        if has_tied_weights:
            cells.append(trainable)
        if has_latency:
            cells.append(latency)
        return cells

    header = ["Scale", "Model", *select_cost_cells("Multi-Adds (G)", "Params (K)", "Trainable (K)", "720p (ms)")]
    for dataset in datasets:
        peak = f" (peak {dataset.peak})" if dataset.peak else ""
        header += [f"{dataset.name} {heading}{peak}" for heading in _get_score_headings(is_csv)]
    rows = [header]

    params_digits = 1 if has_tied_weights else 0
    for model in models:
        row = [f"x{model.scale}", model.name]
        row += select_cost_cells(
            multi_adds=f"{model.cost.multi_adds / 1e9:.1f}" if model.cost else "",
            params=f"{model.cost.params / 1e3:.{params_digits}f}" if model.cost else "",
            trainable=f"{model.trainable / 1e3:.1f}" if model.trainable else "",
            latency=f"{model.seconds * 1000:.1f}" if model.seconds else "",
        )
        for dataset in model.datasets:
            row += _format_score_cells((dataset.psnr, dataset.ssim), is_csv)
        rows.append(row)

    for network in list_published_networks(scale) if published else []:
        params = f"{network.params / 1e3:.0f}"
        row = [f"x{scale}", f"{network.name} (published)"]
        row += select_cost_cells(f"{network.multi_adds / 1e9:.1f}", params, trainable=params, latency="")
        for dataset in datasets:
            row += _format_score_cells(network.get_scores(dataset.name), is_csv)
        rows.append(row)
    return rows


def _map_cells(function: Callable[[str], str], rows: list[list[str]]) -> list[list[str]]:
    return [list(map(function, row)) for row in rows]


def _render_table(rows: list[list[str]], format: str) -> str:
    """Escape and render `rows`, of which the first is the header, in one of `FORMATS`."""
    if format == "csv":
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerows(_map_cells(_escape_formula, rows))
        return buffer.getvalue().rstrip("\n")
    rows = _map_cells(lambda cell: re.sub(r"[\x00-\x1f]", " ", cell), rows)
    if format == "markdown":
        rows = _map_cells(_escape_markdown, rows)
    if format == "latex":
        rows = _map_cells(escape_latex, rows)
    tabulate_format = {"text": "simple", "markdown": "github", "latex": "latex_raw"}[format]
    return tabulate(rows[1:], rows[0], tabulate_format, disable_numparse=True)
