"""The `export` function."""

from pathlib import Path

from sr_moo.api.run_models import accept_run_as_model
from sr_moo.exporters.base import ExportOptions, ExportResult
from sr_moo.exporters.registry import get_exporter
from sr_moo.inference.onnx_model import MAX_FIXED_SIDE
from sr_moo.networks import Network
from sr_moo.networks.model_file import load_network_on_device
from sr_moo.space import Blocks
from sr_moo.space.pretrained import resolve_model_path
from sr_moo.utils.file_io import PathLike, check_output, get_file_identities, write_atomically
from sr_moo.utils.image_size import parse_image_size


@accept_run_as_model
def export(
    model: PathLike | Network,
    out: PathLike,
    *,
    scale: int | None = None,
    precision: str = "fp32",
    symmetric: bool = False,
    calibrate: PathLike | None = None,
    size: str | tuple[int, int] | None = None,
    blocks: Blocks = (),
    overwrite: bool = False,
) -> ExportResult:
    """Write `model` to `out` in the format of its suffix: .onnx for ONNX.

    The file takes any batch, height and width, or one input of `size`, such as "640x360". `precision` is "fp32",
    "fp16" or "int8". The last two are calibrated and scored on the HR images in the directory `calibrate`, by default
    on the built-in photos. With `symmetric`, every int8 zero point is 0, as TensorRT requires. The result's
    `difference` is the largest difference from PyTorch in float32.
    """
    output_path = Path(out).expanduser()
    options = ExportOptions(
        precision=str(precision).lower(),
        symmetric=symmetric,
        calibration_directory=calibrate,
        input_size=None if size is None else _parse_size(size),
    )
    input_paths = [] if isinstance(model, Network) else [resolve_model_path(model, scale)]
    check_output(output_path, overwrite, get_file_identities(input_paths))
    exporter = get_exporter(output_path)
    exporter.validate_options(options)
    network = load_network_on_device(model, "cpu", blocks, scale)
    content, result = exporter.serialize_network(network, options)
    write_atomically(output_path, content)
    return result


def _parse_size(size: str | tuple[int, int]) -> tuple[int, int]:
    """Return the (height, width) of `size`, which is "WxH" or (width, height)."""
    width, height = parse_image_size("size", size, "640x360 for the input", 1, MAX_FIXED_SIDE)
    return height, width
