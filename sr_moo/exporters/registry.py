"""The registry of export formats by file suffix."""

from pathlib import Path

from sr_moo.exporters.base import Exporter
from sr_moo.exporters.onnx.exporter import OnnxExporter
from sr_moo.utils.errors import InputError

# To add a format, implement `Exporter` in a new module and add its lower-case suffix here.
EXPORTERS: dict[str, Exporter] = {".onnx": OnnxExporter()}


def get_exporter(path: Path) -> Exporter:
    """Return the exporter that is registered for the suffix of `path`."""
    suffix = path.suffix.lower()
    if suffix not in EXPORTERS:
        raise InputError(f"out must end with {' or '.join(EXPORTERS)}, got {path}.")
    return EXPORTERS[suffix]
