"""Equivalent forms of the ONNX operator patterns that a deployment runtime computes incorrectly."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx_ir import Model


def _read_constant(value: Any) -> list[int] | None:
    from onnx_ir.convenience import get_const_tensor

    tensor = get_const_tensor(value)
    return None if tensor is None else tensor.numpy().ravel().tolist()


def _match_reciprocal(op: Any, x: Any) -> Any:
    return op.Reciprocal(x)


def _replace_with_division(op: Any, x: Any) -> Any:
    """Write a reciprocal as a Div. OpenCV 5.1 gives wrong values for a Reciprocal between two convolutions."""
    import onnx_ir

    return op.Div(op.Constant(value=onnx_ir.tensor([1], dtype=x.dtype)), x)


def _match_gelu(op: Any, halved: Any, scaled: Any) -> Any:
    return op.Mul(halved, op.Add(op.Erf(scaled), 1.0))


def _expand_gelu(op: Any, halved: Any, scaled: Any) -> Any:
    """Write the product as a sum. OpenCV 5.1 crashes on the form of GELU that PyTorch writes."""
    return op.Add(halved, op.Mul(halved, op.Erf(scaled)))


def _match_crop(op: Any, x: Any, top: Any, bottom: Any, left: Any, right: Any) -> Any:
    return op.Slice(op.Slice(x, top, bottom, [2], [1]), left, right, [3], [1])


def _is_border_crop(context: Any, x: Any, **bounds: Any) -> bool:
    """Return whether `bounds` are constants that count from the start and from the end of each axis."""
    top, bottom, left, right = (_read_constant(bounds[name]) for name in ("top", "bottom", "left", "right"))
    is_4d = x.shape is None or len(x.shape) == 4
    return bool(is_4d and top and bottom and left and right and min(top + left) >= 0 > max(bottom + right))


def _crop_with_extra_channel(op: Any, x: Any, top: Any, bottom: Any, left: Any, right: Any) -> Any:
    """Prepend a channel, and remove it in the same Slice as the border. Like two Slices, this makes two copies.

    pnnx 20261020 deletes a Slice that changes only dynamic axes, because it takes unknown sizes for equal ones.
    """
    starts, ends = [1], [2**31 - 1]
    for start, end in ((top, bottom), (left, right)):
        starts += _read_constant(start) or []
        ends += _read_constant(end) or []
    padded = op.Pad(x, op.Constant(value_ints=[0, 1, 0, 0, 0, 0, 0, 0]), mode="constant")
    return op.Slice(padded, *(op.Constant(value_ints=values) for values in (starts, ends, [1, 2, 3], [1, 1, 1])))


def apply_portability_rewrites(model: Model) -> None:
    """Apply the graph rewrites of this module to `model`, in place."""
    from onnx_ir.passes.common import LiftConstantsToInitializersPass
    from onnxscript.rewriter import pattern, rewrite

    rules = [
        pattern.RewriteRule(_match_reciprocal, _replace_with_division),
        pattern.RewriteRule(_match_gelu, _expand_gelu),
        pattern.RewriteRule(_match_crop, _crop_with_extra_channel, _is_border_crop),
    ]
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(rewrite(model, rules))
