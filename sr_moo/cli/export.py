"""The export command."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

import sr_moo
from sr_moo.api.logging_setup import log_to_stderr
from sr_moo.cli import options

if TYPE_CHECKING:
    from sr_moo.exporters.base import ExportResult  # which imports torch


@click.command()
@click.argument("model")
@click.option("--out", required=True, metavar="FILE.onnx")
@click.option("--precision", metavar="fp32|fp16|int8", help="Default: fp32.")
@click.option("--symmetric", is_flag=True, help="With int8: make every zero point 0, as TensorRT requires.")
@click.option("--calibrate", metavar="DIR", help="HR images for fp16 or int8. Default: the built-in photos.")
@click.option("--size", metavar="WxH", help="A fixed input size. Default: any size.")
@options.model_scale
@options.overwrite
@options.selection_options
@options.blocks
@options.as_json
def export(model: str, out: str, as_json: bool, **settings: Any) -> None:
    """Write MODEL as ONNX."""
    with log_to_stderr(verbose=True):
        model = options.resolve_model(model, settings)
        result = sr_moo.export(model, out, **options.filter_provided(settings))
    options.print_result(as_json, {"path": out, **asdict(result)}, _format_result(result, out))


def _format_result(result: ExportResult, output_path: str) -> str:
    lines = [f"Wrote {output_path}. Its float32 form agrees with PyTorch to {result.difference:.1e}."]
    if result.seconds and result.fp32_seconds:
        lines.append(
            f"Against float32, it loses {result.psnr_lost:z.3f} dB on validation images, and a 720p output takes "
            f"{result.seconds * 1000:.1f} ms instead of {result.fp32_seconds * 1000:.1f} on this CPU: "
            f"{result.fp32_seconds / result.seconds:.2f} times the speed."
        )
    if result.fp16_difference is not None:
        lines.append(
            f"On saturated text and patterns, it is within {result.fp16_difference:.1f} 8-bit levels of float32."
        )
    return "\n".join(lines)
