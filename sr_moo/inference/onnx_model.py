"""An ONNX file, from `export` or from another tool, as a tileable model in ONNX Runtime."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt
from torch import Tensor

from sr_moo.blocks.cost import Cost
from sr_moo.inference.external_model import DEFAULT_OVERLAP, PROBE_SIZE, ExternalModel, summarize_error
from sr_moo.inference.padding import NO_PADDING, Padding, round_up, sum_padding
from sr_moo.inference.receptive_field import DEFAULT_GRID
from sr_moo.inference.symmetric_padding import pad_like_exported_graph
from sr_moo.inference.value_range import BYTE, COMMON_INTERVALS, ValueRange
from sr_moo.networks.devices import parse_device_names, resolve_device
from sr_moo.utils.errors import InputError, RunError, import_extra

METADATA_KEY = "sr-moo"
MAX_FIXED_SIDE = 8192
_EXTERNAL_DATA_KEY = b"location"
_CPU_PROVIDER, _CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
_NUMPY_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}


class OnnxMetadata(BaseModel):
    """The JSON that `export` stores under `METADATA_KEY`. The field names are part of the file format."""

    architecture: str
    precision: str
    cost: Cost
    trainable: int
    peak: int | None = Field(ge=2, le=65535)
    grid: PositiveInt | None
    overlap: NonNegativeInt
    margin: NonNegativeInt = 0
    is_plain: bool = False


def create_onnx_session(graph: bytes | Path, gpu: int | None = None, threads: int = 0) -> Any:
    """Load `graph` in ONNX Runtime, on the GPU with index `gpu` or else the CPU. `threads` of 0 uses all cores."""
    provider = _CPU_PROVIDER if gpu is None else (_CUDA_PROVIDER, {"device_id": gpu, "use_tf32": 0})
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # log only fatal errors, since the others are raised as exceptions
    # Idle threads would otherwise busy-wait, and slow down whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # In a fixed-size graph, constant folding would spend seconds on image-sized tensors that are computed at run time.
    options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", str(2**20))
    session = runtime.InferenceSession(graph, options, providers=[provider])
    if provider != _CPU_PROVIDER and session.get_providers() == [_CPU_PROVIDER]:
        raise RunError("ONNX Runtime could not start on the GPU. Check its CUDA libraries, or use the CPU.")
    return session


def resolve_gpu_index(device: str) -> int | None:
    """Return the GPU index of `device`, or None for the CPU. "auto" selects a GPU only if ONNX Runtime has CUDA."""
    has_cuda = _CUDA_PROVIDER in import_extra("onnxruntime", "onnx").get_available_providers()
    if parse_device_names(device) == ["auto"] and not has_cuda:
        return None
    torch_device = resolve_device(device)
    if torch_device.type == "cpu":
        return None
    if not has_cuda:
        raise InputError(
            f"device is '{device}', but this ONNX Runtime has no CUDA. Install onnxruntime-gpu, or use the CPU."
        )
    return torch_device.index


class OnnxModel(ExternalModel):
    """An ONNX graph, which declares its layout, channels and data type. Its scale and value range are detected."""

    def __init__(
        self,
        graph: bytes | Path,
        device: str = "cpu",
        scale: int | None = None,
        threads: int = 0,
        value_range: ValueRange | None = None,
    ) -> None:
        self._graph = graph
        self.name = "The graph" if isinstance(graph, bytes) else str(graph)
        if isinstance(graph, Path) and not graph.is_file():
            raise InputError(f"There is no model file {graph}. Check the name.")
        gpu = resolve_gpu_index(device)
        try:
            self.session = create_onnx_session(graph, gpu, threads or torch.get_num_threads())
            metadata_json = self.session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
            self.metadata = None if metadata_json is None else OnnxMetadata.model_validate_json(metadata_json)
        except RunError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
            raise InputError(
                f"{self.name} is not an ONNX model that ONNX Runtime can load. Copy or export it again. "
                f"({summarize_error(error)})"
            ) from error
        self._parse_input_signature()
        self._detect_scale()
        metadata = self.metadata
        if metadata:
            self._check_scale(self.scale if scale is None else scale)
            self.peak, self.grid = metadata.peak, metadata.grid
            self.margin = metadata.margin if self.fixed_size and metadata.grid else 0
        else:
            self._check_scale(scale)
            self._detect_size_multiple()
            has_uint8_input = _NUMPY_DTYPES[self._inputs[0].type] is np.uint8
            input_intervals = (BYTE,) if has_uint8_input else COMMON_INTERVALS
            self.value_range = value_range or self._detect_value_range(input_intervals)

    def _parse_input_signature(self) -> None:
        self._inputs = self.session.get_inputs()
        if len(self._inputs) != 1 and not self.metadata:
            raise self._build_unsupported_error(f"it takes {len(self._inputs)} inputs, and not one image")
        image, *noise = self._inputs
        shape = [side if isinstance(side, int) and side > 0 else None for side in image.shape]
        self._is_channels_last = len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3)
        if self._is_channels_last:
            shape.insert(1, shape.pop())
        if (
            len(shape) != 4
            or shape[0] not in (None, 1)
            or shape[1] not in (None, 1, 3)
            or image.type not in _NUMPY_DTYPES
        ):
            reason = f"it takes a {image.type} of shape {image.shape}, and not an image of 1 or 3 channels"
            raise self._build_unsupported_error(reason)
        self.channels = shape[1] or 3
        self.noise_channels = noise[0].shape[1] if noise else 0
        height, width = (side or PROBE_SIZE for side in shape[2:])
        if max(height, width) > MAX_FIXED_SIDE:
            raise InputError(f"{self.name} takes {width}x{height} pixels, and the limit is {MAX_FIXED_SIDE} a side.")
        self.fixed_size = (height, width) if any(shape[2:]) else None

    def _choose_overlap(self) -> int:
        if self.metadata:
            return self.metadata.overlap
        if self.fixed_size:
            return round_up(min(min(self.fixed_size) // 8, DEFAULT_OVERLAP), DEFAULT_GRID)
        return super()._choose_overlap()

    def compute_content_digest(self) -> str:
        """Hash the graph. If it may refer to weights in external data files, hash one output too."""
        content = self._graph if isinstance(self._graph, bytes) else self._graph.read_bytes()
        digest = hashlib.sha256(content)
        if _EXTERNAL_DATA_KEY in content:
            digest.update(self._run_test_image().numpy().tobytes())
        return digest.hexdigest()

    def build_feed(self, inputs: Sequence[Tensor]) -> dict[str, np.ndarray]:
        """Convert `inputs`, which are in the graph's native value range, to its layout and data type."""
        feed = {}
        for graph_input, tensor in zip(self._inputs, inputs, strict=False):
            values = tensor.permute(0, 2, 3, 1) if self._is_channels_last else tensor
            dtype = _NUMPY_DTYPES[graph_input.type]
            if dtype is np.uint8:
                values = values.round().clamp(0, 255)
            feed[graph_input.name] = np.ascontiguousarray(values.numpy(), dtype)
        return feed

    def upscale_tile(
        self, inputs: Sequence[Tensor], context: Padding = NO_PADDING, padding: Padding = NO_PADDING
    ) -> Tensor:
        """Apply `padding` here, because a fixed-size graph adds its margin only outside its fixed size."""
        if self.metadata and any(padding):
            inputs = [pad_like_exported_graph(tensor, padding, self.metadata.is_plain) for tensor in inputs]
        return super().upscale_tile(inputs, sum_padding(context, padding))

    def run_raw(self, inputs: Sequence[Tensor]) -> Tensor:
        try:
            graph_outputs = self.session.run(None, self.build_feed(inputs))
            output = torch.from_numpy(np.asarray(graph_outputs[0], np.float32))
        except Exception as error:
            height, width = inputs[0].shape[2:]
            raise RunError(f"{self.name} fails on {width}x{height} pixels: {summarize_error(error)}") from error
        if output.ndim == 4 and output.shape[1] != self.channels and output.shape[3] == self.channels:
            output = output.permute(0, 3, 1, 2)
        return output
