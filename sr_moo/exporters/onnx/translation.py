"""Translation of a network to ONNX: by the tracer, or else by torch.export and torch's ONNX exporter."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from sr_moo.exporters.onnx.graph_builder import OPSET_VERSION
from sr_moo.exporters.onnx.rewrites import apply_portability_rewrites
from sr_moo.exporters.onnx.tracing import trace_module
from sr_moo.inference.inference_model import InferenceModel
from sr_moo.networks.devices import use_export_precision
from sr_moo.utils.errors import import_extra

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

log = logging.getLogger(__name__)

INPUT_NAMES = ("image", "noise")
OUTPUT_NAME = "upscaled"
_DYNAMIC_AXES = {0: "batch", 2: "height", 3: "width"}
_CAPTURED_SIZE = 131, 137  # no pooling divides these or reduces them to 1, so every crop stays in the graph


def build_onnx_feed(inputs: Sequence[Tensor]) -> dict[str, np.ndarray]:
    """Return `inputs`, the image and any noise, as arrays by the names of a graph's inputs."""
    return {name: tensor.numpy() for name, tensor in zip(INPUT_NAMES, inputs, strict=False)}


def build_onnx_graph(model: InferenceModel, input_size: tuple[int, int] | None = None) -> ModelProto:
    """Return the float32 graph of `model`, for one input of `input_size` (height, width), or else for any shape."""
    import_extra("onnx", "onnx")
    channel_counts = filter(None, (model.channels, model.noise_channels))
    try:
        graph = _name_dynamic_axes(
            trace_module(model, dict(zip(INPUT_NAMES, channel_counts, strict=False)), OUTPUT_NAME)
        )
    except Exception as error:  # a custom block may use a proxy tensor in any way that only a real one supports
        log.debug("Using torch's exporter, since the tracer raised %r.", error)
    else:
        return graph if input_size is None else set_static_shapes(graph, *input_size, model.scale)
    if input_size is not None:
        return translate_network(capture_program(model, model.blank_inputs(*input_size)))
    inputs = tuple(tensor.repeat(2, 1, 1, 1) for tensor in model.blank_inputs(*_CAPTURED_SIZE))
    return translate_network(capture_program(model, inputs, dynamic=True))


def capture_program(module: nn.Module, inputs: tuple[Tensor, ...], dynamic: bool = False) -> ExportedProgram:
    """Trace `module` for the shapes of `inputs`, or with `dynamic`, for any batch size, height and width."""
    dynamic_shapes = [dict.fromkeys(_DYNAMIC_AXES, Dim.DYNAMIC)] * len(inputs) if dynamic else None
    # torch.onnx.export can capture a module too, but its analysis of sizes of 1 takes minutes for blocks that crop.
    with torch.no_grad(), use_export_precision():
        return torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)


@contextmanager
def _suppress_warnings(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def translate_program(program: ExportedProgram, **options: Any) -> ModelProto:
    """Translate `program` to ONNX and apply the portability rewrites. `options` go to `torch.onnx.export`."""
    import_extra("onnxscript", "onnx")
    # Every call would warn that torchvision is missing, and of each constant that is not folded.
    with (
        use_export_precision(),
        _suppress_warnings("torch.onnx"),
        _suppress_warnings("onnxscript"),
        _suppress_warnings("onnx_ir"),
    ):
        translated = torch.onnx.export(program, opset_version=OPSET_VERSION, verbose=False, **options)
    assert translated is not None
    apply_portability_rewrites(translated.model)
    for node in translated.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain the paths of the user's files
    return translated.model_proto


def translate_network(program: ExportedProgram) -> ModelProto:
    """Translate the `program` of a network, and name its inputs, its output and their dynamic axes.

    Intermediate shapes stay symbolic, because ONNX Runtime fuses more nodes where it can prove two shapes equal.
    """
    input_count = len(program.graph_signature.user_inputs)
    return _name_dynamic_axes(
        translate_program(program, input_names=INPUT_NAMES[:input_count], output_names=[OUTPUT_NAME])
    )


def _name_dynamic_axes(model: ModelProto) -> ModelProto:
    output_dimensions = _get_dimensions(model.graph.output[0])
    names_by_symbol = {
        output_dimensions[axis].dim_param: f"{OUTPUT_NAME}_{name}" for axis, name in _DYNAMIC_AXES.items()
    }
    for value in model.graph.input:
        names_by_symbol |= {_get_dimensions(value)[axis].dim_param: name for axis, name in _DYNAMIC_AXES.items()}
    names_by_symbol.pop("", None)  # a static dimension has no symbol
    for value in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        for dimension in _get_dimensions(value):
            if dimension.dim_param in names_by_symbol:
                dimension.dim_param = names_by_symbol[dimension.dim_param]
    return model


def set_static_shapes(model: ModelProto, height: int, width: int, scale: int) -> ModelProto:
    """Return `model` with static shapes for one input of `height` by `width`. This also modifies the argument."""
    from onnx.shape_inference import infer_shapes
    from onnx.tools.update_model_dims import update_inputs_outputs_dims

    input_shapes = {value.name: [1, _get_dimensions(value)[1].dim_value, height, width] for value in model.graph.input}
    channel_count = input_shapes[INPUT_NAMES[0]][1]
    output_shapes = {OUTPUT_NAME: [1, channel_count, scale * height, scale * width]}
    del model.graph.value_info[:]
    return infer_shapes(update_inputs_outputs_dims(model, input_shapes, output_shapes), data_prop=True)


def _get_dimensions(value: ValueInfoProto) -> Any:
    return value.type.tensor_type.shape.dim
