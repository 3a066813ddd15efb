"""FLOP counting with fvcore: the Multi-Adds (multiply-accumulates, MACs) and parameters of a torch module."""

import copy
from collections import Counter
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from sr_moo.blocks.cost import Cost, count_input_pixels, get_input_size
from sr_moo.layers.convolution import build_conv, use_weight_seed
from sr_moo.networks.base import Network
from sr_moo.utils.errors import RunError

# fvcore does not count these or elementwise operators, and neither do papers. Any other unsupported one is an error.
FREE_OPERATORS = set(
    """avg_pool2d max_pool2d adaptive_max_pool2d mean sum var std var_mean max min amax amin norm linalg_vector_norm
    softmax prelu hardswish leaky_relu upsample_bicubic2d pad reflection_pad2d replication_pad2d pixel_shuffle
    pixel_unshuffle channel_shuffle unflatten movedim numpy_T mT expand_as view_as type_as repeat repeat_interleave
    roll flip gather index_select im2col col2im copy fill ones_like zeros_like new_ones glu log_sigmoid
    rms_norm _weight_norm unfold tensor_split tile _upsample_nearest_exact2d feature_dropout""".split()  # noqa: SIM905
)
_PRODUCT_OPERATORS = "conv", "addmm", "bmm", "einsum", "linear", "matmul", "mm", "scaled_dot_product_attention"
_MIN_TRACE_SIZE = 4  # even, so that pooling by two is exact
_TRACE_SIZES = (32, 32), (34, 38)
_HINT_BY_OPERATOR = {
    "aten::_convolution_mode": " Give convolutions their padding as a number.",
    "prim::PythonOp": " Write an autograd.Function with plain operators.",
}
InputFactory = Callable[[int, int], tuple[Tensor, ...]]


def _is_free_operator(operator: str) -> bool:
    namespace, _, name = operator.rstrip("_").partition("::")
    packet = getattr(torch.ops.aten, name, None) if namespace == "aten" else None
    if packet is None:
        return False
    if name in FREE_OPERATORS:
        return True
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


def _count_attention(inputs: list[Any], _outputs: object) -> int:
    query_shape, _, value_shape = (operand.type().sizes() for operand in inputs[:3])
    return prod(query_shape[:-1]) * value_shape[-2] * (query_shape[-1] + value_shape[-1])


def _count_matmul(inputs: list[Any], outputs: list[Any]) -> int:
    """Count a matmul. fvcore's handler omits the batch over which the left operand is broadcast."""
    return prod(outputs[0].type().sizes()) * inputs[0].type().sizes()[-1]


def _count_einsum(inputs: list[Any], _outputs: object) -> int:
    """Count an einsum. fvcore's handler rounds to four digits, and assumes another contraction order than torch's."""
    operands = [torch.empty(operand.type().sizes(), device="meta") for operand in inputs[1].node().inputs()]
    return _count_with_torch(torch.einsum, (inputs[0].toIValue(), *operands))


_OPERATOR_HANDLERS = {
    "aten::scaled_dot_product_attention": _count_attention,
    "aten::matmul": _count_matmul,
    "aten::einsum": _count_einsum,
}


def _count_with_torch(function: Callable[..., object], inputs: tuple[Any, ...]) -> int:
    from torch.utils.flop_counter import FlopCounterMode  # slow to import, like fvcore

    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        function(*inputs)
    return counter.get_total_flops() // 2


def _count_with_fvcore(module: nn.Module, inputs: tuple[Tensor, ...]) -> Counter[str]:
    """Trace `module` on `inputs`, and return its Multi-Adds by operator."""
    from sr_moo.networks.fvcore_import import FlopCountAnalysis  # slow to import, and loading a model does not need it

    with torch.no_grad():
        analysis = FlopCountAnalysis(module, inputs).set_op_handle(**_OPERATOR_HANDLERS)
        counts = analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).by_operator()
    unsupported = ", ".join(sorted(name for name in analysis.unsupported_ops() if not _is_free_operator(name)))
    if unsupported:
        hints = "".join(hint for operator, hint in _HINT_BY_OPERATOR.items() if operator in unsupported)
        raise RunError(f"fvcore would count these operators as free: {unsupported}.{hints}")
    return counts


def _count_with_cross_check(module: nn.Module, inputs: tuple[Tensor, ...]) -> int:
    """Return fvcore's total, after verifying that it includes every convolution and product that torch counts."""
    counts = _count_with_fvcore(module, inputs)
    fvcore_count = sum(counts[name] for name in _PRODUCT_OPERATORS)
    frozen = copy.deepcopy(module).requires_grad_(False)  # torch's counter fails on a view of a trainable weight
    torch_count = _count_with_torch(frozen, inputs)
    if fvcore_count < torch_count:
        raise RunError(
            f"fvcore counts {fvcore_count:,} Multi-Adds in its convolutions and products, where torch counts "
            f"{torch_count:,}. It must use every result, and compute the same when it is traced."
        )
    return int(counts.total())


def verify_flop_counter() -> None:
    """Raise a `RunError` if fvcore miscounts a known convolution. It depends on torch internals that may be removed."""
    with use_weight_seed(0):
        layer = build_conv(1, 1, 3)
    try:
        multi_adds = _count_with_fvcore(layer, (torch.zeros(1, 1, 2, 2),)).total()
        if multi_adds != 9 * 4:
            raise ValueError(f"expected 36 for a 3x3 on four pixels, got {multi_adds}")
    except Exception as error:
        raise RunError(
            f"fvcore cannot count Multi-Adds on torch {torch.__version__} ({type(error).__name__}: {error}). "
            "Install the versions of both that sr-moo's constraints.txt names."
        ) from error


def _build_cost(module: nn.Module, multi_adds: int) -> Cost:
    parameters = list(module.parameters())
    weight_count = sum(parameter.numel() for parameter in parameters if parameter.ndim > 1)
    parameter_count = sum(parameter.numel() for parameter in parameters)
    return Cost(weight_count, parameter_count, multi_adds)


def count_module_cost(module: nn.Module, build_inputs: InputFactory, scale: int) -> Cost:
    """Count the cost of `module` for a 720p output at `scale`. `build_inputs(height, width)` returns its inputs.

    Two small traces are scaled by area if they agree. A module that pools or pads unevenly is traced at full size.
    """
    multi_adds_per_pixel = {
        _count_with_cross_check(module, build_inputs(height, width)) / (height * width)
        for height, width in _TRACE_SIZES
    }
    if len(multi_adds_per_pixel) == 1:
        return _build_cost(module, round(multi_adds_per_pixel.pop() * count_input_pixels(scale)))
    counts = _count_with_fvcore(module, build_inputs(*get_input_size(scale)))
    return _build_cost(module, int(counts.total()))


def count_cost(network: Network) -> Cost:
    """Count the weights, parameters and Multi-Adds of the deployed form of `network`, for a 720p output."""
    if not network.even:
        return count_module_cost(network.for_deployment(), network.blank_inputs, network.scale)
    counts = _count_with_fvcore(network, network.blank_inputs(_MIN_TRACE_SIZE, _MIN_TRACE_SIZE))
    return _build_cost(network, int(counts.total()) * count_input_pixels(network.scale) // _MIN_TRACE_SIZE**2)
