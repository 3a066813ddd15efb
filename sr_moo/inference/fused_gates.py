"""Operator fusion for the gated layer, whose elementwise operations take as long as its convolutions."""

import math
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from sr_moo.blocks.minimal.config import GATE_EPSILON, GATE_SLOPE
from sr_moo.blocks.minimal.module import GatedLayer
from sr_moo.layers.convolution import build_conv

_VALUE_BRANCH, _GATE_BRANCH = 0, 1  # the halves of a `GatedLayer`'s expanded channels
_MAX_LOGIT = 60  # its exponential is finite in float32, and its sigmoid is saturated
_NO_ACTIVATION: tuple[str, list[float], str] = "none", [], ""


def _set_parameters(conv: nn.Conv2d, weight: Tensor | float, bias: Tensor | float | None = None) -> nn.Conv2d:
    conv.weight[:] = weight
    if conv.bias is not None and bias is not None:
        conv.bias[:] = bias
    return conv


def _extract_branch(layer: GatedLayer, branch_index: int) -> nn.Sequential:
    """Copy the convolutions of one branch of `layer`, so that no activation has to be split."""
    channels = len(layer.shift)
    pointwise = build_conv(layer.widen.in_channels, channels, 1)
    depthwise = build_conv(channels, channels, layer.spread.kernel_size[0], groups=channels)
    for target, source in ((pointwise, layer.widen), (depthwise, layer.spread)):
        _set_parameters(target, *(parameter.chunk(2)[branch_index] for parameter in source.parameters()))
    return nn.Sequential(pointwise, depthwise)


def _can_use_onednn(x: Tensor) -> bool:
    return x.is_cpu and torch.backends.mkldnn.is_available()


def _apply_branch(branch: nn.Sequential, x: Tensor) -> Tensor:
    """Return `branch(x)`. PyTorch's own dispatch would run a 1x1 convolution on one thread without oneDNN."""
    if not _can_use_onednn(x):
        return branch(x)
    for conv in branch:
        geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        x = torch.ops.mkldnn._convolution_pointwise(x, conv.weight, conv.bias, *geometry, *_NO_ACTIVATION)
    return x


def _add_pointwise_conv(residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `residual` plus the 1x1 convolution of `x` with `weight` and `bias`, in one oneDNN kernel on a CPU."""
    if not _can_use_onednn(x):
        return functional.conv2d(x, weight, bias).add_(residual)
    geometry = (0, 0), (1, 1), (1, 1), 1
    return torch.ops.mkldnn._convolution_pointwise.binary(
        x, residual, weight, bias, *geometry, "add", None, None, [], None
    )


class FusedGatedLayer(nn.Module):
    """The inference form of a `GatedLayer`, which uses in-place operations in PyTorch.

    In an exported graph, the mean, the broadcast and the shift of the gates' RMS normalization are convolutions,
    which a runtime fuses with adjacent operators and runs in its own memory layout.
    """

    @torch.no_grad()
    def __init__(self, layer: GatedLayer) -> None:
        super().__init__()
        self.gate_channels = channels = len(layer.shift)
        self.kernel_size = layer.kernel_size
        self.values = _extract_branch(layer, _VALUE_BRANCH)
        self.gates = _extract_branch(layer, _GATE_BRANCH)
        self.narrow = layer.narrow
        self.energy = _set_parameters(build_conv(channels, 1, 1), 1 / channels, GATE_EPSILON)
        self.broadcast = _set_parameters(build_conv(1, channels, 1, bias=False), GATE_SLOPE)
        self.shift = _set_parameters(build_conv(channels, channels, 1, groups=channels), 1, GATE_SLOPE * layer.shift)

    def list_kernel_weights(self) -> list[Any]:
        """List tensors that concatenate to the same vector as those of `GatedLayer.list_kernel_weights`."""
        assert self.shift.bias is not None
        branch_pairs = zip(self.values.parameters(), self.gates.parameters(), strict=True)
        return [self.shift.bias / GATE_SLOPE, *chain.from_iterable(branch_pairs), *self.narrow.parameters()]

    def forward(self, x: Tensor) -> Tensor:
        # Quantization-aware training parametrizes the convolutions, and its hooks need their modules to be called.
        is_quantized = any(map(parametrize.is_parametrized, self.modules()))
        if torch.compiler.is_exporting() or torch.is_grad_enabled() or is_quantized:
            gates = self.gates(x)
            gates = gates * self.broadcast(torch.rsqrt(self.energy(gates * gates)))
            return x + self.narrow(self.values(x) * torch.sigmoid(self.shift(gates)))
        return self._forward_in_place(x)

    def _forward_in_place(self, x: Tensor) -> Tensor:
        """Compute sigmoid(z + shift) as c / (c + 2 ** (-z / ln 2)), where c = exp(shift) scales `narrow`'s weights.

        This takes one elementwise pass fewer, and `exp2` takes about half the time of `sigmoid` on a CPU.
        """
        assert self.shift.bias is not None
        odds = self.shift.bias.clamp(-_MAX_LOGIT, _MAX_LOGIT).exp().view(-1, 1, 1)
        gates = _apply_branch(self.gates, x)
        mean_square = torch.linalg.vector_norm(gates, dim=1, keepdim=True).square_().div_(self.gate_channels)
        gain = mean_square.add_(GATE_EPSILON).rsqrt_().mul_(-GATE_SLOPE / math.log(2))
        denominators = gates.mul_(gain).exp2_().add_(odds)
        gated_values = _apply_branch(self.values, x).div_(denominators)
        return _add_pointwise_conv(x, gated_values, self.narrow.weight * odds, self.narrow.bias)
