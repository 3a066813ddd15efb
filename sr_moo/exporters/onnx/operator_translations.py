"""The ONNX nodes of each torch function that the tracer supports.

A translation takes the graph and the torch function's arguments, and raises `NotImplementedError` for those that it
does not support. It writes the same portable forms as `rewrites.py`, which says why each is needed.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from torch import Tensor

from sr_moo.exporters.onnx.graph_builder import GraphBuilder, Operand, Value

_SPATIAL_AXES = (2, 3)
_END = 2**63 - 1
_PAD_MODES = {"constant": "constant", "replicate": "edge", "reflect": "reflect"}
_RESIZE_ATTRIBUTES = {
    "nearest": {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    "bilinear": {"mode": "linear", "coordinate_transformation_mode": "half_pixel"},
}

type Pair = int | Sequence[int]
type Scalable = Value | Tensor | float


class DynamicSize:
    """The size of `value` along `axis`, which is known only at run time. It supports no use but as a slice's end."""

    def __init__(self, value: Value, axis: int) -> None:
        self.value = value
        self.axis = axis

    def __eq__(self, other: object) -> bool:
        raise NotImplementedError("a comparison of a dynamic size")


def _require(condition: object, description: str) -> None:
    if not condition:
        raise NotImplementedError(description)


def _to_int64(values: Iterable[int]) -> np.ndarray:
    return np.array(list(values), np.int64)


def _to_pair(value: Pair) -> list[int]:
    return list(value) if isinstance(value, Sequence) else [value, value]


def _resize_axes(graph: GraphBuilder, x: Value, axes: Iterable[int]) -> list[int | str]:
    """Return the shape of `x`, with a new symbol on each of `axes`."""
    shape = list(x.shape)
    for axis in axes:
        _require(isinstance(shape[axis], str), f"a resize of the static axis {axis}, whose result may broadcast")
        shape[axis] = graph.create_symbol()
    return shape


def _get_static_size(x: Value, axis: int) -> int:
    size = x.shape[axis]
    if isinstance(size, str):
        raise NotImplementedError(f"a division of the dynamic axis {axis}")
    return size


def _merge_sizes(graph: GraphBuilder, first: int | str, second: int | str) -> int | str:
    """Return the size that `first` and `second` broadcast to."""
    if isinstance(first, str) and isinstance(second, str):
        graph.unify_symbols(first, second)
    return second if first == 1 else first


def _translate_binary(operator: str, graph: GraphBuilder, first: Scalable, second: Scalable) -> Value:
    _require(all(isinstance(operand, Value | Tensor | int | float) for operand in (first, second)), "this operand")
    reversed_shapes = (reversed(getattr(operand, "shape", ())) for operand in (first, second))
    shape = [_merge_sizes(graph, *sizes) for sizes in zip_longest(*reversed_shapes, fillvalue=1)]
    return graph.add_value(operator, [first, second], shape[::-1])


def _translate_unary(operator: str, graph: GraphBuilder, x: Value) -> Value:
    return graph.add_value(operator, [x], x.shape)


def _translate_leaky_relu(graph: GraphBuilder, x: Value, negative_slope: float = 0.01) -> Value:
    return graph.add_value("LeakyRelu", [x], x.shape, alpha=float(negative_slope))


def _translate_prelu(graph: GraphBuilder, x: Value, weight: Tensor) -> Value:
    return graph.add_value("PRelu", [x, weight.view(-1, *[1] * (len(x.shape) - 2))], x.shape)


def _translate_silu(graph: GraphBuilder, x: Value) -> Value:
    return graph.add_value("Mul", [x, _translate_unary("Sigmoid", graph, x)], x.shape)


def _translate_rsqrt(graph: GraphBuilder, x: Value) -> Value:
    return graph.add_value("Div", [np.ones(1, np.float32), _translate_unary("Sqrt", graph, x)], x.shape)


def _translate_gelu(graph: GraphBuilder, x: Value, approximate: str = "none") -> Value:
    _require(approximate == "none", "an approximate GELU")
    erf = _translate_unary("Erf", graph, graph.add_value("Div", [x, math.sqrt(2)], x.shape))
    halved = graph.add_value("Mul", [x, 0.5], x.shape)
    return graph.add_value("Add", [halved, graph.add_value("Mul", [halved, erf], x.shape)], x.shape)


def _translate_conv(
    graph: GraphBuilder,
    x: Value,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Value:
    _require(isinstance(weight, Tensor) and not isinstance(padding, str), "a computed kernel, or padding by name")
    strides, pads, dilations = map(_to_pair, (stride, padding, dilation))
    kernel_shape = list(weight.shape[2:])
    resized_axes = [
        axis
        for index, axis in enumerate(_SPATIAL_AXES)
        if strides[index] != 1 or 2 * pads[index] != dilations[index] * (kernel_shape[index] - 1)
    ]
    shape = _resize_axes(graph, x, resized_axes)
    shape[1] = len(weight)
    inputs: list[Operand] = [x, weight] if bias is None else [x, weight, bias]
    attributes = {"kernel_shape": kernel_shape, "strides": strides, "pads": 2 * pads, "dilations": dilations}
    return graph.add_value("Conv", inputs, shape, group=groups, **attributes)


def _add_pool(
    graph: GraphBuilder, operator: str, x: Value, kernel_size: Pair, stride: Pair | None, padding: Pair, **flags: bool
) -> Value:
    return graph.add_value(
        operator,
        [x],
        _resize_axes(graph, x, _SPATIAL_AXES),
        kernel_shape=_to_pair(kernel_size),
        strides=_to_pair(stride or kernel_size),
        pads=2 * _to_pair(padding),
        **{name: int(flag) for name, flag in flags.items()},
    )


def _translate_average_pool(
    graph: GraphBuilder,
    x: Value,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    _require(divisor_override is None, "divisor_override")
    flags = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _add_pool(graph, "AveragePool", x, kernel_size, stride, padding, **flags)


def _translate_max_pool(
    graph: GraphBuilder,
    x: Value,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    _require(_to_pair(dilation) == [1, 1] and not return_indices, "dilation or return_indices")
    return _add_pool(graph, "MaxPool", x, kernel_size, stride, padding, ceil_mode=ceil_mode)


def _translate_mean(graph: GraphBuilder, x: Value, dim: Pair, keepdim: bool = False) -> Value:
    _require(keepdim, "a mean that removes its axes")
    axes = [axis % len(x.shape) for axis in (dim if isinstance(dim, Sequence) else [dim])]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return graph.add_value("ReduceMean", [x, _to_int64(axes)], shape)


def _translate_adaptive_average_pool(graph: GraphBuilder, x: Value, output_size: Pair) -> Value:
    _require(_to_pair(output_size) == [1, 1], "an adaptive pooling that is not global")
    return graph.add_value("GlobalAveragePool", [x], [*x.shape[:2], 1, 1])


def _translate_layer_norm(
    graph: GraphBuilder, x: Value, normalized_shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float
) -> Value:
    _require(weight is not None and bias is not None, "a layer normalization without a weight and a bias")
    return graph.add_value("LayerNormalization", [x, weight, bias], x.shape, axis=-len(normalized_shape), epsilon=eps)


def _translate_interpolate(
    graph: GraphBuilder, x: Value, scale_factor: float | None = None, mode: str = "nearest", **options: Any
) -> Value:
    if not isinstance(scale_factor, int | float) or scale_factor % 1:
        raise NotImplementedError("a resize by anything but an integer factor")
    _require(mode in _RESIZE_ATTRIBUTES and not any(options.values()), f"a {mode} resize with {options}")
    scales = np.array([1, 1, scale_factor, scale_factor], np.float32)
    return graph.add_value("Resize", [x, "", scales], _resize_axes(graph, x, _SPATIAL_AXES), **_RESIZE_ATTRIBUTES[mode])


def _translate_pixel_shuffle(graph: GraphBuilder, x: Value, upscale_factor: int) -> Value:
    shape = _resize_axes(graph, x, _SPATIAL_AXES)
    shape[1] = _get_static_size(x, 1) // upscale_factor**2
    return graph.add_value("DepthToSpace", [x], shape, blocksize=upscale_factor, mode="CRD")


def _translate_pad(
    graph: GraphBuilder, x: Value, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Value:
    _require(mode in _PAD_MODES and not value, f"{mode} padding with {value}")
    _require(mode == "constant" or min(pad) >= 0, f"{mode} padding that crops")
    widths = [*pad, *[0] * (2 * len(x.shape) - len(pad))]
    before, after = widths[-2::-2], widths[::-2]
    shape = list(x.shape)
    for axis, size in enumerate(x.shape):
        if before[axis] or after[axis]:
            shape[axis] = graph.create_symbol() if isinstance(size, str) else before[axis] + size + after[axis]
    return graph.add_value("Pad", [x, _to_int64(before + after)], shape, mode=_PAD_MODES[mode])


def _translate_cat(graph: GraphBuilder, tensors: Sequence[Value], dim: int = 0) -> Value:
    _require(all(isinstance(tensor, Value) for tensor in tensors), "a concatenation with a constant")
    shape = list(tensors[0].shape)
    sizes = [tensor.shape[dim] for tensor in tensors]
    static_sizes = [size for size in sizes if isinstance(size, int)]
    shape[dim] = sum(static_sizes) if static_sizes == sizes else graph.create_symbol()
    return graph.add_value("Concat", tensors, shape, axis=dim)


def _translate_split(graph: GraphBuilder, x: Value, split_size: Pair, dim: int = 0) -> tuple[Value, ...]:
    total = _get_static_size(x, dim)
    if isinstance(split_size, int):
        split_size = [min(split_size, total - start) for start in range(0, total, split_size)]
    names = graph.add_node("Split", [x, _to_int64(split_size)], len(split_size), axis=dim)
    parts = []
    for name, size in zip(names, split_size, strict=True):
        shape = list(x.shape)
        shape[dim] = size
        parts.append(graph.declare_value(name, shape))
    return tuple(parts)


def _translate_chunk(graph: GraphBuilder, x: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    return _translate_split(graph, x, math.ceil(_get_static_size(x, dim) / chunks), dim)


def _translate_permute(graph: GraphBuilder, x: Value, *dims: Any) -> Value:
    order = [axis % len(x.shape) for axis in (dims[0] if len(dims) == 1 else dims)]
    return graph.add_value("Transpose", [x], [x.shape[axis] for axis in order], perm=order)


def _translate_slice(
    graph: GraphBuilder, x: Value, dim: int, start: int | None, end: int | DynamicSize | None, step: int = 1
) -> Value:
    shape, size = list(x.shape), x.shape[dim]
    if isinstance(end, DynamicSize):
        (ends,) = graph.add_node("Shape", [end.value], start=end.axis, end=end.axis + 1)
        shape[dim] = graph.create_symbol()
    else:
        ends = _to_int64([_END if end is None else end])  # type: ignore[assignment]
        length = len(range(_END if isinstance(size, str) else size)[start:end:step])
        # A length of 1 must be static, because it broadcasts, and `_merge_sizes` takes two symbols to be equal.
        shape[dim] = graph.create_symbol() if isinstance(size, str) and length != 1 else length
    return graph.add_value("Slice", [x, _to_int64([start or 0]), ends, _to_int64([dim]), _to_int64([step])], shape)


def _translate_narrow(graph: GraphBuilder, x: Value, dim: int, start: int, length: int) -> Value:
    return _translate_slice(graph, x, dim, start, start + length or None)


def _translate_flip(graph: GraphBuilder, x: Value, dims: int) -> Value:
    _require(isinstance(dims, int), "a flip of several axes")
    return graph.add_value("Slice", [x, *(_to_int64([bound]) for bound in (-1, -_END - 1, dims, -1))], x.shape)


def _is_border_crop(slices: Sequence[slice]) -> bool:
    """Return whether `slices` keep the batch and the channels, and count from both ends of both spatial axes."""
    if len(slices) != 4 or any(isinstance(index.stop, DynamicSize) for index in slices):
        return False
    is_cropped = [(index.start or 0) >= 0 > (index.stop or 0) and index.step is None for index in slices[2:]]
    return list(slices[:2]) == [slice(None)] * 2 and all(is_cropped)


def _translate_getitem(graph: GraphBuilder, x: Value, indices: Any) -> Value:
    slices = indices if isinstance(indices, tuple) else (indices,)
    _require(all(isinstance(index, slice) for index in slices), "an index that is not a slice")
    if _is_border_crop(slices):
        rows, columns = slices[2:]
        starts, ends = [1, rows.start or 0, columns.start or 0], [2**31 - 1, rows.stop, columns.stop]
        padded = _translate_pad(graph, x, (0, 0, 0, 0, 1, 0))
        bounds = map(_to_int64, (starts, ends, [1, 2, 3], [1, 1, 1]))
        return graph.add_value("Slice", [padded, *bounds], _resize_axes(graph, x, _SPATIAL_AXES))
    for axis, index in enumerate(slices):
        if index.start or index.stop is not None or index.step:
            x = _translate_slice(graph, x, axis, index.start, index.stop, index.step or 1)
    return x


def _translate_expand_as(graph: GraphBuilder, x: Value | Tensor, other: Value) -> Value:
    return graph.add_value("Expand", [x, *graph.add_node("Shape", [other])], other.shape)


# By the name of the torch function or method, without underscores at its ends. These return new tensors.
TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_translate_binary, name.capitalize()) for name in ("add", "sub", "mul", "div")},
    **{
        name: partial(_translate_unary, name.capitalize()) for name in ("abs", "neg", "relu", "sigmoid", "sqrt", "tanh")
    },
    "adaptive_avg_pool2d": _translate_adaptive_average_pool,
    "avg_pool2d": _translate_average_pool,
    "cat": _translate_cat,
    "conv2d": _translate_conv,
    "flip": _translate_flip,
    "gelu": _translate_gelu,
    "interpolate": _translate_interpolate,
    "layer_norm": _translate_layer_norm,
    "leaky_relu": _translate_leaky_relu,
    "max_pool2d": _translate_max_pool,
    "mean": _translate_mean,
    "pad": _translate_pad,
    "pixel_shuffle": _translate_pixel_shuffle,
    "prelu": _translate_prelu,
    "rsqrt": _translate_rsqrt,
    "silu": _translate_silu,
}
# These return views, which share memory with their first argument.
VIEW_TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "chunk": _translate_chunk,
    "contiguous": lambda graph, x, memory_format=None: x,
    "expand_as": _translate_expand_as,
    "getitem": _translate_getitem,
    "narrow": _translate_narrow,
    "permute": _translate_permute,
    "slice": _translate_slice,
    "split": _translate_split,
}
