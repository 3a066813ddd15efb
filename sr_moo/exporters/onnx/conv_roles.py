"""The roles of the non-learned convolutions of an inference model, which decide their precision in a graph."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto

from torch import Tensor, nn

from sr_moo.inference.fused_gates import FusedGatedLayer
from sr_moo.inference.inference_model import FixedBicubic
from sr_moo.inference.portable_layers import PortableMuxOut
from sr_moo.inference.symmetric_padding import ShallowMirror
from sr_moo.networks.upscalers import BackProjection


class ConvRole(Enum):
    """The purpose of a convolution."""

    LEARNED = auto()
    BICUBIC_SKIP = auto()  # float32, with an unquantized input
    IMAGE_FILTER = auto()  # any other fixed filter of the image; also float32, with an unquantized input
    MEAN_SQUARE = auto()  # of RMS normalization; float32, because squares underflow in float16
    FLOAT_ONLY = auto()  # a broadcast, a shift or a channel selection; float16 or float32, but never int8


# By the name of a convolution's weight in the graph. A name that is absent has the role LEARNED.
type ConvRoles = Mapping[str, ConvRole]


def find_conv_roles(model: nn.Module) -> ConvRoles:
    """Return the role of each non-learned convolution in `model`, by the qualified name of its weight."""
    roles_by_id = {id(weight): role for module in model.modules() for weight, role in _list_weight_roles(module)}
    named_weights = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: roles_by_id[id(weight)] for name, weight in named_weights if id(weight) in roles_by_id}


def _list_weight_roles(module: nn.Module) -> Iterator[tuple[Tensor, ConvRole]]:
    match module:
        case FixedBicubic():
            yield module.fixed.weight, ConvRole.BICUBIC_SKIP
        case BackProjection():
            yield module.kernel, ConvRole.IMAGE_FILTER
        case ShallowMirror():
            yield module.negation.weight, ConvRole.IMAGE_FILTER
        case FusedGatedLayer():
            yield module.energy.weight, ConvRole.MEAN_SQUARE
            yield module.broadcast.weight, ConvRole.FLOAT_ONLY
            yield module.shift.weight, ConvRole.FLOAT_ONLY
        case PortableMuxOut():
            yield module.selection.weight, ConvRole.FLOAT_ONLY
