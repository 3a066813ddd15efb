"""Latency measurement in PyTorch and ONNX Runtime."""

import math
import platform
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sr_moo.blocks.cost import get_input_size
from sr_moo.exporters.onnx.conv_roles import find_conv_roles
from sr_moo.exporters.onnx.quantization import convert_to_fp16, quantize_to_int8, validate_precision
from sr_moo.exporters.onnx.translation import build_onnx_feed, build_onnx_graph
from sr_moo.inference.inference_model import InferenceModel
from sr_moo.inference.onnx_model import OnnxModel, create_onnx_session, resolve_gpu_index
from sr_moo.networks import Network, build_network
from sr_moo.networks.devices import OutOfMemoryHandler, resolve_device, use_cpu_threads, use_deterministic_inference
from sr_moo.space import Model
from sr_moo.space.output_size import OutputSize, OutputSizeLike
from sr_moo.utils.errors import InputError, format_suggestion, import_extra
from sr_moo.workers.processes import count_usable_cores

if TYPE_CHECKING:
    from onnx import ModelProto

RUNTIMES = ("torch", "onnx")
_MIN_PASSES = 3
_MAX_PASSES = 50
_TARGET_SECONDS = 0.25

type ForwardPass = Callable[[], object]


def get_processor_name() -> str:
    """Return the model name of this CPU."""
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    model_names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(model_names, platform.processor() or platform.machine())


def _measure_seconds(forward_pass: ForwardPass) -> float:
    start_time = time.perf_counter()
    forward_pass()
    return time.perf_counter() - start_time


def _measure_min_seconds(*forward_passes: ForwardPass) -> list[float]:
    """Return the minimum time of each of `forward_passes`, over interleaved runs.

    The minimum is the least noisy estimate, because other load only adds time. It also discards the warm-up.
    """
    rounds: list[list[float]] = []
    while len(rounds) < _MIN_PASSES or (sum(map(min, rounds)) < _TARGET_SECONDS and len(rounds) < _MAX_PASSES):
        rounds.append([_measure_seconds(forward_pass) for forward_pass in forward_passes])
    return [min(timings) for timings in zip(*rounds, strict=True)]


def measure_720p_latencies(*models: OnnxModel) -> list[float]:
    """Return the seconds per 720p output of each of `models`, scaled by area if it needs another input size."""
    forward_passes = []
    area_ratios = []
    for model in models:
        requested_size = get_input_size(model.scale)
        size = model.get_accepted_size(*requested_size)
        inputs = [torch.full((1, count, *size), 0.5) for count in (model.channels, model.noise_channels)]
        forward_passes.append(partial(model.session.run, None, model.build_feed(inputs)))
        area_ratios.append(math.prod(requested_size) / math.prod(size))
    timings = _measure_min_seconds(*forward_passes)
    return [seconds * area_ratio for seconds, area_ratio in zip(timings, area_ratios, strict=True)]


def _build_inputs(model: Network | InferenceModel, output_size: OutputSize) -> tuple[Tensor, ...]:
    return tuple(tensor + 0.5 for tensor in model.blank_inputs(*output_size.get_input_size(model.scale)))


def build_timed_graph(network: Network, output_size: OutputSize, precision: str) -> ModelProto:
    """Return the graph of `network` in `precision`, with the fixed input size that yields `output_size`."""
    with use_deterministic_inference():
        model = InferenceModel(network.for_deployment().cpu())
        graph = build_onnx_graph(model, output_size.get_input_size(model.scale))
    if precision == "fp16":
        return convert_to_fp16(graph, find_conv_roles(model))
    if precision == "int8":
        return quantize_to_int8(graph, find_conv_roles(model), [build_onnx_feed(_build_inputs(model, output_size))])
    return graph


class Latency:
    """A latency meter: the minimum time of at least three forward passes.

    `runtime` is "torch" for PyTorch, or "onnx" for the exported graph in ONNX Runtime, in `precision`. `threads` is the
    CPU thread count, by default all cores. A pass yields one image of `output_size`, by default 1280x720. Latency
    hardly depends on the weights, so it is measured before training.
    """

    def __init__(
        self,
        runtime: str = "torch",
        device: str = "auto",
        threads: int | None = None,
        precision: str = "fp32",
        output_size: OutputSizeLike = None,
    ) -> None:
        if runtime not in RUNTIMES:
            raise InputError(f"The latency runtime '{runtime}' is unknown. {format_suggestion(runtime, RUNTIMES)}")
        if threads is not None and threads < 1:
            raise InputError(f"threads must be an integer >= 1, or None for all cores, got {threads!r}.")
        self.runtime = runtime
        self.device = resolve_device(device)
        self.threads = threads or count_usable_cores()
        self.precision = validate_precision(precision)
        self.output_size = OutputSize.parse(output_size)
        if runtime == "onnx":
            import_extra("onnx", "onnx")
            self._gpu_index = resolve_gpu_index(str(self.device))
        elif self.precision != "fp32":
            raise InputError(f"precision {self.precision} needs the latency runtime onnx, got {runtime}.")

    @property
    def name(self) -> str:
        """The runtime, the output size unless it is the default, and the hardware."""
        runtime_name = f"onnx {self.precision}" if self.runtime == "onnx" else self.runtime
        if not self.output_size.is_default:
            runtime_name += f" at {self.output_size}"
        if self.device.type == "cuda":
            return f"{runtime_name} on {torch.cuda.get_device_name(self.device)}"
        return f"{runtime_name} on {self.threads} thread(s) of {get_processor_name()}"

    def measure(self, architecture: str | Model | Network, scale: int = 2) -> float:
        """Return the seconds per output of `architecture`. `scale` is ignored for a built network."""
        network = architecture if isinstance(architecture, Network) else build_network(architecture, scale)
        prepare_pass = self._prepare_onnx_pass if self.runtime == "onnx" else self._prepare_torch_pass
        with (
            use_cpu_threads(self.threads),
            use_deterministic_inference(),
            OutOfMemoryHandler("Measure latency on another device."),
        ):
            network = network.for_deployment().cpu()
            inputs = _build_inputs(network, self.output_size)
            (seconds,) = _measure_min_seconds(prepare_pass(network, inputs))
        del network
        torch.cuda.empty_cache()  # the workers train on this GPU next
        return seconds

    def _prepare_onnx_pass(self, network: Network, inputs: tuple[Tensor, ...]) -> ForwardPass:
        graph = build_timed_graph(network, self.output_size, self.precision)
        feed = build_onnx_feed(inputs)
        session = create_onnx_session(graph.SerializeToString(), self._gpu_index, self.threads)
        return lambda: session.run(None, feed)

    def _prepare_torch_pass(self, network: Network, inputs: tuple[Tensor, ...]) -> ForwardPass:
        network = network.to(self.device)
        inputs = tuple(tensor.to(self.device) for tensor in inputs)

        def run_forward_pass() -> Tensor:
            output = network(*inputs)
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            return output

        return run_forward_pass
