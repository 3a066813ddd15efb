"""The torch modules of the gated and single-convolution blocks, which accept any size and initialize their weights."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sr_moo.blocks.minimal.config import GATE_EPSILON, GATE_SLOPE, POOL_SIZE, GatedConfig, RecursiveKind, SingleKind
from sr_moo.layers.convolution import build_conv

_NEGATIVE_SLOPE = 0.1


@torch.no_grad()
def _zero_bias(conv: nn.Conv2d) -> nn.Conv2d:
    assert conv.bias is not None
    conv.bias.zero_()
    return conv


@torch.no_grad()
def _init_near_identity(conv: nn.Conv2d, noise_scale: float) -> nn.Conv2d:
    """Scale the random weights of `conv` by `noise_scale`, add the identity (Dirac) kernel and zero the bias."""
    conv.weight.mul_(noise_scale)
    center_taps = conv.weight[:, :, conv.padding[0], conv.padding[1]]  # type: ignore[index]
    identity_taps = center_taps.diagonal() if conv.groups == 1 else center_taps
    identity_taps.add_(1)
    return _zero_bias(conv)


class GatedLayer(nn.Module):
    """A residual gated linear unit (GLU). RMS normalization over channels makes its gates independent of contrast."""

    def __init__(self, block_config: GatedConfig) -> None:
        super().__init__()
        width, gate_count = block_config.out, block_config.gate_count
        expanded_width = 2 * gate_count
        self.kernel_size = block_config.kernel
        self.widen = _zero_bias(build_conv(width, expanded_width, 1))
        depthwise_conv = build_conv(expanded_width, expanded_width, block_config.kernel, groups=expanded_width)
        self.spread = _init_near_identity(depthwise_conv, noise_scale=0.5)
        self.shift = nn.Parameter(torch.zeros(gate_count))
        self.narrow = _zero_bias(build_conv(gate_count, width, 1))

    def list_kernel_weights(self) -> list[Any]:
        """List the parameters in the order in which the CPU kernels read them."""
        widen, spread, narrow = self.widen, self.spread, self.narrow
        return [self.shift, widen.weight, widen.bias, spread.weight, spread.bias, narrow.weight, narrow.bias]

    def forward(self, x: Tensor) -> Tensor:
        values, gates = self.spread(self.widen(x)).chunk(2, 1)
        upcast_gates = gates.float() if gates.dtype == torch.float16 else gates  # The squares overflow float16.
        inverse_rms = torch.rsqrt((upcast_gates * upcast_gates).mean(1, keepdim=True) + GATE_EPSILON)
        gates = (upcast_gates * inverse_rms).to(gates.dtype)
        return x + self.narrow(values * torch.sigmoid(GATE_SLOPE * (gates + self.shift.view(-1, 1, 1))))


def apply_layers(layers: list[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


gated_layer_runner = ContextVar("gated_layer_runner", default=apply_layers)  # see `use_fused_gated_layers`


def _apply_gated_layers(layers: list[nn.Module], x: Tensor) -> Tensor:
    runner = apply_layers if torch.compiler.is_compiling() else gated_layer_runner.get()  # it cannot trace `get`
    return runner(layers, x)


class GatedBlock(nn.Sequential):
    """A sequence of `GatedLayer`, preceded by a 1x1 convolution if `in_channels` differs from `block_config.out`."""

    def __init__(self, block_config: GatedConfig, in_channels: int) -> None:
        layers: list[nn.Module] = []
        if in_channels != block_config.out:
            layers.append(_init_near_identity(build_conv(in_channels, block_config.out, 1), noise_scale=1))
        layers.extend(GatedLayer(block_config) for _ in range(block_config.layers))
        super().__init__(*layers)
        self.adapter_count = len(layers) - block_config.layers

    def forward(self, x: Tensor) -> Tensor:
        modules = list(self)
        return self._apply_body(modules[self.adapter_count :], apply_layers(modules[: self.adapter_count], x))

    def _apply_body(self, layers: list[nn.Module], x: Tensor) -> Tensor:
        return _apply_gated_layers(layers, x)


class PooledBlock(GatedBlock):
    """A `GatedBlock` whose layers run on average-pooled features. Their update is upsampled bilinearly and added."""

    grid = POOL_SIZE

    def _apply_body(self, layers: list[nn.Module], x: Tensor) -> Tensor:
        pooled = functional.avg_pool2d(x, POOL_SIZE, ceil_mode=True, count_include_pad=False)
        update = _apply_gated_layers(layers, pooled) - pooled
        update = functional.interpolate(update, scale_factor=float(POOL_SIZE), mode="bilinear")
        return x + update[:, :, : x.shape[2], : x.shape[3]].to(x.dtype)


class RecursiveBlock(GatedBlock):
    """A `GatedBlock` that applies its sequence of layers `recursion` times."""

    def __init__(self, block_config: RecursiveKind, in_channels: int) -> None:
        super().__init__(block_config, in_channels)
        self.recursion = block_config.recursion

    def _apply_body(self, layers: list[nn.Module], x: Tensor) -> Tensor:
        return _apply_gated_layers(layers * self.recursion, x)


class SingleBlock(nn.ModuleList):
    """Convolutions with leaky ReLUs. Identity initialization replaces the residual connections at no training cost."""

    def __init__(self, block_config: SingleKind, in_channels: int) -> None:
        input_widths = [in_channels, *[block_config.out] * (block_config.layers - 1)]
        super().__init__(
            _init_near_identity(build_conv(input_width, block_config.out, block_config.kernel), noise_scale=1)
            for input_width in input_widths
        )

    def forward(self, x: Tensor) -> Tensor:
        for conv in self:
            x = functional.leaky_relu_(conv(x), _NEGATIVE_SLOPE)
        return x
