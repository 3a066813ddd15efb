"""The commands that run a trained model: evaluate, upscale and filters."""

import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

import sr_moo
from sr_moo.api.logging_setup import log_to_stderr
from sr_moo.cli import options
from sr_moo.utils.errors import InputError
from sr_moo.utils.units import parse_scale

if TYPE_CHECKING:
    from sr_moo.inference.scoring import DatasetScore, Scores


_peak_option = click.option("--peak", type=int, help="White level of 16-bit files, like 4095. Default: detected.")
_value_range_option = click.option(
    "--value-range", metavar="0..1|0..255|-1..1", help="Black and white in another tool's ONNX file. Default: detected."
)


@click.command()
@click.argument("model", metavar="MODEL|FILE.onnx|FILE.pth|bicubic|OUTPUTS")
@click.argument("directories", metavar="DIR...", nargs=-1, required=True)
@click.option("--beside", multiple=True, metavar="MODEL", help="Another row for the table. May be repeated.")
@click.option("--time", "timed", is_flag=True, help="Time each model's ONNX graph. An ONNX file implies it.")
@click.option("--scale", type=parse_scale, metavar="N", help="1, 2, 3 or 4. Default: the model's, or 2 for bicubic.")
@click.option("--lr", metavar="DIR", help="Paired LR images for a single DIR.")
@click.option(
    "--degrade", metavar="jpeg|noise|blur|photo|RANGES", help="How to generate the LR images. Default: bicubic."
)
@click.option("--seed", type=int, help="Random seed of --degrade. Default: 0.")
@_peak_option
@_value_range_option
@click.option("--format", type=click.Choice(["text", "csv", "markdown", "latex"]), default="text")
@click.option("--by-image", is_flag=True, help="One row for each image.")
@click.option(
    "--published", is_flag=True, help="Add published networks: the ESRN paper's Tables 3 and 4, and small ones at x2."
)
@options.device
@options.selection_options
@options.blocks
@options.as_json
def evaluate(
    model: str,
    directories: tuple[str, ...],
    beside: tuple[str, ...],
    format: str,
    by_image: bool,
    published: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Score a model, an ONNX file, a checkpoint, bicubic or a directory of outputs on the HR images in each DIR."""
    if by_image and (beside or published):
        raise InputError("--by-image shows one model alone. Omit --beside and --published.")
    settings["timed"] |= any(name.lower().endswith(".onnx") for name in (model, *beside))
    with log_to_stderr(verbose=True):
        model = options.resolve_model(model, settings)
        scores = sr_moo.evaluate(model, directories, **options.filter_provided(settings))
        beside_settings = options.filter_provided(settings | {"scale": scores.scale})
        beside_scores = [sr_moo.evaluate(other_model, directories, **beside_settings) for other_model in beside]
    data = _serialize_scores(scores)
    if beside:
        data["beside"] = [_serialize_scores(other_scores) for other_scores in beside_scores]
    table = sr_moo.score_table([scores, *beside_scores], format, by_image=by_image, published=published)
    options.print_result(as_json, data, table)


def _serialize_scores(scores: Scores) -> dict[str, Any]:
    return {
        "model": scores.name,
        "scale": scores.scale,
        "seconds": scores.seconds,
        "degrade": scores.degrade,
        "datasets": [_serialize_dataset_score(dataset) for dataset in scores.datasets],
    }


def _serialize_dataset_score(dataset: DatasetScore) -> dict[str, Any]:
    summary = {"name": dataset.name, "psnr": dataset.psnr, "ssim": dataset.ssim, "images": len(dataset.by_image)}
    return summary | asdict(dataset)


@click.command()
@click.argument("model")
@click.argument("source", metavar="INPUT")
@click.option("--out", required=True, metavar="OUTPUT", help="A file, or a directory.")
@options.model_scale
@click.option(
    "--format",
    metavar="png|jpg|tif|webp|bmp|mp4|mov|mkv|webm",
    help="For a directory's images, or its videos. Default: each input's format.",
)
@click.option("--tile", type=int, help="Side of a tile in input pixels. Smaller needs less memory.")
@_peak_option
@_value_range_option
@options.sample_seed
@click.option("--samples", type=int, help="For HRes: generate this many, from --seed on, as NAME-seedN.")
@click.option("--crf", type=int, help="A video's constant rate factor, from 1 (best) to 51. Default: 17 for H.264.")
@click.option("--keep-metadata", is_flag=True, help="Copy EXIF and XMP data, and a video's location tags.")
@click.option("--drop-unsupported", is_flag=True, help="Omit the streams that an output video cannot store.")
@options.device
@options.overwrite
@options.selection_options
@options.blocks
@options.as_json
def upscale(model: str, source: str, as_json: bool, **settings: Any) -> None:
    """Upscale an image, a video or a directory with a MODEL file, an ONNX file, a checkpoint or a model like micro."""
    with log_to_stderr(verbose=True):
        model = options.resolve_model(model, settings)
        result = sr_moo.upscale(model, source, **options.filter_provided(settings))
    data = {
        "written": result.outputs,
        "failed": {str(path): message for path, message in result.failed.items()},
    }
    options.print_result(as_json, data, f"Upscaled {len(result.written)} file(s).")
    if result.failed:
        raise InputError(f"{len(result.failed)} file(s) could not be upscaled, for the reasons above.")


def _parse_location(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"[(\s]*([0-9]{1,9})\s*,\s*([0-9]{1,9})[)\s]*", text)
    if not match:
        raise InputError(f"--at must be X,Y in input pixels, like 40,25, got '{text}'.")
    return int(match[1]), int(match[2])


@click.command()
@click.argument("model")
@click.argument("image")
@click.option(
    "--at", multiple=True, metavar="X,Y", help="An input pixel. May be repeated. Default: a flat one and an edge."
)
@click.option("--out", required=True, metavar="FILE.png")
@options.model_scale
@_value_range_option
@options.sample_seed
@options.overwrite
@options.selection_options
@options.blocks
@options.as_json
def filters(model: str, image: str, at: tuple[str, ...], out: str, as_json: bool, **settings: Any) -> None:
    """Plot the interpolation filters that MODEL applies at locations in IMAGE, beside bicubic's."""
    model = options.resolve_model(model, settings)
    locations = [_parse_location(text) for text in at]
    plotted_locations = sr_moo.filters(model, image, out, at=locations, **options.filter_provided(settings))
    options.print_result(as_json, {"path": out, "at": plotted_locations}, f"Wrote {out}.")
