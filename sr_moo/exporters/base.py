"""The protocol that an export format implements, with its options and its result."""

from dataclasses import dataclass
from typing import Protocol

from sr_moo.networks import Network
from sr_moo.utils.file_io import PathLike


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The options of `sr_moo.export`. `precision` is in lower case, and `input_size` is (height, width) or None."""

    precision: str = "fp32"
    symmetric: bool = False
    calibration_directory: PathLike | None = None
    input_size: tuple[int, int] | None = None


@dataclass(frozen=True)
class ExportResult:
    """The measurements of an exported file.

    `difference` is the largest difference between the format's runtime and PyTorch in float32. Below float32,
    `psnr_lost` is in dB on validation images, and `seconds` and `fp32_seconds` are latencies for a 720p output.
    `fine_tuned` is true if quantization-aware training changed the weights. `fp16_difference` is the largest
    difference from float32 on saturated text and patterns, in 8-bit levels.
    """

    difference: float
    psnr_lost: float | None = None
    seconds: float | None = None
    fp32_seconds: float | None = None
    fine_tuned: bool = False
    fp16_difference: float | None = None


class Exporter(Protocol):
    """A file format. `sr_moo.export` loads the network, checks the output path and writes the file atomically."""

    def validate_options(self, options: ExportOptions) -> None:
        """Raise `InputError` if the format does not support `options`. This runs before the network is loaded."""

    def serialize_network(self, network: Network, options: ExportOptions) -> tuple[bytes, ExportResult]:
        """Return the content of the file for `network`, which is on the CPU, and its measurements."""
