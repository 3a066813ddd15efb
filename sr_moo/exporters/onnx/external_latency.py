"""Latency on the user's own device or runtime, from a function or a command that times an ONNX file."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path

from sr_moo.evaluation.objectives import LATENCY
from sr_moo.exporters.onnx.latency import build_timed_graph
from sr_moo.exporters.onnx.latency_command import LatencyCommand
from sr_moo.exporters.onnx.quantization import validate_precision
from sr_moo.networks import Network, build_network
from sr_moo.space import Model
from sr_moo.space.output_size import OutputSize, OutputSizeLike
from sr_moo.utils.errors import InputError, RunError, import_extra
from sr_moo.utils.function_digest import compute_function_digest, get_function_name

log = logging.getLogger(__name__)

RETRY_DELAYS = (1, 5)  # seconds before each further attempt


class ExternalLatency:
    """A latency meter that passes each network's ONNX file to `timer`, a function or a command.

    A function takes the file's `Path` and returns seconds. A command has {model} among its arguments and prints the
    seconds; only it takes `threads`, as {threads}, and a `timeout`, by default 5 minutes. The file is in `precision`,
    with the fixed input size that yields `output_size`. Stored latencies are reused only under the same `name`, which
    by default identifies the command or the function's code. After three failed attempts, `measure` raises `RunError`.
    """

    def __init__(
        self,
        timer: Callable[[Path], float] | str | Sequence[str],
        *,
        name: str | None = None,
        precision: str = "fp32",
        output_size: OutputSizeLike = None,
        threads: int | None = None,
        timeout: float | str | None = None,
    ) -> None:
        self.precision = validate_precision(precision)
        self.output_size = OutputSize.parse(output_size)
        self.threads = threads
        self._timer: Callable[[Path], float]
        if isinstance(timer, str | list | tuple):
            self._timer = LatencyCommand(timer, threads, timeout)
            self._timer_name = name or self._timer.name
        elif not callable(timer):
            raise InputError(f"timer must be a function or a command, got {timer!r}.")
        elif threads is not None or timeout is not None:
            raise InputError(
                f"latency_threads and latency_timeout apply to a command, got {threads} and {timeout} with a "
                "function. Omit them, and set both inside the function."
            )
        else:
            self._timer = timer
            self._timer_name = name or f"function {get_function_name(timer)} (code {compute_function_digest(timer)})"
        import_extra("onnx", "onnx")

    @property
    def name(self) -> str:
        """The precision, the timer and the output size."""
        return f"onnx {self.precision} at {self.output_size.label} by {self._timer_name}"

    def measure(self, architecture: str | Model | Network, scale: int = 2) -> float:
        """Return the seconds per output of `architecture`. `scale` is ignored for a built network."""
        network = architecture if isinstance(architecture, Network) else build_network(architecture, scale)
        content = build_timed_graph(network, self.output_size, self.precision).SerializeToString()
        seconds = self._time_with_retries(content, network)
        log.info("Latency of '%s': %s.", network.architecture, LATENCY.format_value(seconds))
        return seconds

    def _time_with_retries(self, content: bytes, network: Network) -> float:
        """Return the seconds of the ONNX file `content`, which was exported from `network`."""
        for delay in RETRY_DELAYS:
            try:
                return self._time_file(content)
            except Exception as error:  # a user's function may raise anything
                log.warning("Latency measurement failed: %s. Retrying in %g s.", _describe_error(error), delay)
                time.sleep(delay)
        try:
            return self._time_file(content)
        except Exception as error:
            raise RunError(
                f"Latency measurement by {self._timer_name} failed {len(RETRY_DELAYS) + 1} times for "
                f"'{network.architecture}': {_describe_error(error)}. No result was stored for that network. Check "
                "the device; the same command then resumes a search."
            ) from error

    def _time_file(self, content: bytes) -> float:
        with tempfile.TemporaryDirectory(prefix="sr-moo-") as directory:
            model_path = Path(directory) / "model.onnx"
            model_path.write_bytes(content)
            seconds = self._timer(model_path)
        if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
            raise RunError(f"the result must be a positive, finite number of seconds, got {seconds!r}")
        return float(seconds)


def _describe_error(error: Exception) -> str:
    text = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
    return text.rstrip(".")
