"""Mixed-precision float16 conversion and static post-training quantization (PTQ) to int8, with ONNX Runtime's tools."""

import copy
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from sr_moo.exporters.onnx.conv_roles import ConvRole, ConvRoles
from sr_moo.utils.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

PRECISIONS = ("fp32", "fp16", "int8")
# The 7-bit range of `reduce_range`. With 8-bit weights, sums overflow on processors without VNNI.
MAX_QUANTIZED_WEIGHT = 64
_FIXED_FILTER_ROLES = (ConvRole.BICUBIC_SKIP, ConvRole.IMAGE_FILTER)
_NORMALIZATION_OPERATORS = {"Pow", "ReduceMean", "Sqrt", "LayerNormalization"}
_INT8_OPERATORS = ["Conv", "Relu", "LeakyRelu", "Concat"]

type Feed = Mapping[str, np.ndarray]
type ActivationRanges = Mapping[str, tuple[float, float]]


def validate_precision(precision: str) -> str:
    """Return `precision` in lower case. Raise `InputError` if it is not in `PRECISIONS`."""
    name = str(precision).lower()
    if name not in PRECISIONS:
        raise InputError(f"precision '{precision}' is unknown. {format_suggestion(name, PRECISIONS)}")
    return name


def _get_conv_role(node: NodeProto, conv_roles: ConvRoles) -> ConvRole | None:
    if node.op_type != "Conv":
        return None
    return conv_roles.get(node.input[1], ConvRole.LEARNED)


def _list_reducible_nodes(model: ModelProto, conv_roles: ConvRoles) -> list[NodeProto]:
    """Return the nodes between the first learned convolution and the last, except those of normalizations.

    The skip connection and the sum that gives the output are outside that range, so they stay in float32.
    """
    nodes = list(model.graph.node)
    body_convs = {node.name for node in nodes if _get_conv_role(node, conv_roles) not in (None, *_FIXED_FILTER_ROLES)}
    downstream_tensors: set[str] = set()
    for node in nodes:
        if node.name in body_convs or downstream_tensors.intersection(node.input):
            downstream_tensors.update(node.output)
    upstream_tensors: set[str] = set()
    for node in reversed(nodes):
        if node.name in body_convs or upstream_tensors.intersection(node.output):
            upstream_tensors.update(node.input, node.output)

    def is_normalization(node: NodeProto) -> bool:
        is_square = node.op_type == "Mul" and node.input[0] == node.input[1]
        is_mean_square = _get_conv_role(node, conv_roles) is ConvRole.MEAN_SQUARE
        is_reciprocal = node.op_type == "Div" and node.input[0] not in downstream_tensors
        return node.op_type in _NORMALIZATION_OPERATORS or is_square or is_mean_square or is_reciprocal

    body_tensors = downstream_tensors & upstream_tensors
    return [node for node in nodes if node.output[0] in body_tensors and not is_normalization(node)]


def list_int8_nodes(model: ModelProto, conv_roles: ConvRoles) -> list[NodeProto]:
    """Return the nodes of `model` that `quantize_to_int8` quantizes."""
    nodes = [
        node
        for node in _list_reducible_nodes(model, conv_roles)
        if node.op_type in _INT8_OPERATORS and _get_conv_role(node, conv_roles) is not ConvRole.FLOAT_ONLY
    ]
    has_skip = any(_get_conv_role(node, conv_roles) is ConvRole.BICUBIC_SKIP for node in model.graph.node)
    # Without a skip connection, the last convolution outputs the image and not a residual, so it stays in float32.
    return nodes if has_skip else nodes[:-1]


@contextmanager
def _suppress_root_logger() -> Iterator[None]:
    """Keep the `logging.warning` calls of ONNX Runtime's tools from installing a handler on the root logger."""
    root_logger = logging.getLogger()
    handler = logging.NullHandler()
    root_logger.addHandler(handler)
    try:
        yield
    finally:
        root_logger.removeHandler(handler)


def convert_to_fp16(model: ModelProto, conv_roles: ConvRoles) -> ModelProto:
    """Return a float16 copy of `model`. Its inputs, output, skip connection and normalizations stay in float32."""
    import onnx_ir
    from onnx_ir.passes import common
    from onnxruntime.transformers.float16 import convert_float_to_float16

    fp16_names = {node.name for node in _list_reducible_nodes(model, conv_roles)}
    fp32_names = {node.name for node in model.graph.node} - fp16_names
    converted = onnx_ir.from_proto(
        convert_float_to_float16(copy.deepcopy(model), keep_io_types=True, node_block_list=fp32_names)
    )
    for weight in converted.graph.initializers.values():
        weight.dtype = weight.const_value.dtype
    # The converter casts to float16 and back even between two float32 nodes. Bypass those pairs of casts.
    for node in converted.graph:
        if node.op_type == "Cast" and node.outputs[0].dtype == onnx_ir.DataType.FLOAT:
            source: Any = node.inputs[0]
            producer = source.producer()
            if producer is not None and producer.op_type == "Cast":
                source = producer.inputs[0]
            if source.dtype == onnx_ir.DataType.FLOAT:
                node.op_type = "Identity"
                node.attributes.clear()
                node.replace_input_with(0, source)
    for pass_type in (common.TopologicalSortPass, common.RemoveUnusedNodesPass, common.IdentityEliminationPass):
        pass_type()(converted)
    return onnx_ir.to_proto(converted)


def _find_unquantized_inputs(model: ModelProto, conv_roles: ConvRoles) -> dict[str, str]:
    """Return the first input of each node that must read it in float32, by node name.

    Those are the fixed filters, and the residual sum of a pooled block: OpenVINO 2026.5 computes a wrong sum of a
    dequantized tensor and a crop of dynamic size. A Relu's output exists only in int8, since quantization absorbs it.
    """
    producer_types = {name: node.op_type for node in model.graph.node for name in node.output}
    inputs = {}
    for node in model.graph.node:
        input_types = [producer_types.get(name) for name in node.input]
        is_sum_with_crop = node.op_type == "Add" and input_types[1] == "Slice" and input_types[0] != "Relu"
        if is_sum_with_crop or _get_conv_role(node, conv_roles) in _FIXED_FILTER_ROLES:
            inputs[node.name] = node.input[0]
    return inputs


def quantize_to_int8(
    model: ModelProto,
    conv_roles: ConvRoles,
    feeds: Iterable[Feed],
    activation_ranges: ActivationRanges | None = None,
    symmetric: bool = False,
) -> ModelProto:
    """Return a copy of `model` in the QDQ (QuantizeLinear, DequantizeLinear) format, with per-channel weight scales.

    Each activation's range comes from min-max calibration on `feeds`, unless `activation_ranges` overrides it.
    Activations are uint8 with a zero point. With `symmetric` they are int8 with zero point 0, and biases stay in
    float32, since TensorRT accepts neither other zero points nor int32 in DequantizeLinear.
    """
    import onnx
    from onnxruntime.quantization import QuantType, quantize_static

    feed_iterator = iter(feeds)
    overrides = {
        name: [{"rmin": np.array(minimum, np.float32), "rmax": np.array(maximum, np.float32)}]
        for name, (minimum, maximum) in (activation_ranges or {}).items()
    }
    with tempfile.TemporaryDirectory() as directory, _suppress_root_logger():
        path = Path(directory) / "int8.onnx"
        quantize_static(
            copy.deepcopy(model),
            path,
            SimpleNamespace(get_next=lambda: next(feed_iterator, None)),
            op_types_to_quantize=_INT8_OPERATORS,
            nodes_to_quantize=[node.name for node in list_int8_nodes(model, conv_roles)],
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QInt8 if symmetric else QuantType.QUInt8,
            extra_options={
                "TensorQuantOverrides": overrides,
                "ActivationSymmetric": symmetric,
                "QuantizeBias": not symmetric,
            },
        )
        quantized = onnx.load(path)
    # `quantize_static` redirects every consumer of a quantized tensor.
    unquantized_inputs = _find_unquantized_inputs(model, conv_roles)
    for node in quantized.graph.node:
        if node.name in unquantized_inputs:
            node.input[0] = unquantized_inputs[node.name]
    return quantized
