"""The inference form of a network, which `upscale` runs and `export` writes.

It computes the network's output for the symmetrically padded image. The network itself zero-pads its layers, which
leaves border artifacts that are visible on a constant image.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from sr_moo.blocks.minimal.module import GatedBlock, GatedLayer, SingleBlock
from sr_moo.inference.fused_gates import FusedGatedLayer
from sr_moo.inference.padding import NO_PADDING, Padding, crop_border, pad_replicate, sum_padding
from sr_moo.inference.portable_layers import use_portable_layers
from sr_moo.inference.receptive_field import compute_grid, measure_margin, measure_overlap
from sr_moo.inference.symmetric_padding import ShallowMirror, pad_symmetric
from sr_moo.layers.convolution import compute_bicubic_skip, use_weight_seed
from sr_moo.networks import Network, SRNetwork
from sr_moo.networks.devices import use_deterministic_inference
from sr_moo.networks.tails import get_last_conv

_CHANNEL_MULTIPLE = 4  # ONNX Runtime's fast convolutions require a multiple of this many input channels
_BICUBIC_RADIUS = 2


class FixedBicubic(nn.Module):
    """Bicubic upscaling as a fixed sub-pixel convolution, because runtimes resize slowly or not at all."""

    def __init__(self, channels: int, scale: int) -> None:
        super().__init__()
        self.scale = scale
        kernel_size = 2 * _BICUBIC_RADIUS + 1
        impulses = torch.eye(channels * kernel_size**2).view(-1, channels, kernel_size, kernel_size)
        responses = functional.pixel_unshuffle(compute_bicubic_skip(impulses, scale), scale)
        center_responses = responses[:, :, _BICUBIC_RADIUS, _BICUBIC_RADIUS]
        self.fixed = nn.Conv2d(channels, channels * scale**2, kernel_size, bias=False).requires_grad_(False)
        self.fixed.weight.copy_(center_responses.T.reshape_as(self.fixed.weight))

    def compute_phases(self, image: Tensor, context: Padding) -> Tensor:
        """Return the (N, C * scale**2, H, W) input of the pixel shuffle, for `image` without its `context` pixels."""
        return self.fixed(pad_replicate(image, [_BICUBIC_RADIUS - width for width in context]))

    def forward(self, image: Tensor) -> Tensor:
        return _shuffle_pixels(self.compute_phases(image, NO_PADDING), self.scale)


def _shuffle_pixels(phases: Tensor, scale: int) -> Tensor:
    return functional.pixel_shuffle(phases, scale) if scale > 1 else phases


def _build_unpadded_conv(conv: nn.Conv2d, in_channels: int, out_channels: int) -> nn.Conv2d:
    """Copy `conv` without spatial padding, with zero weights up to `in_channels` and `out_channels`."""
    assert conv.bias is not None
    unpadded = nn.Conv2d(in_channels, out_channels, conv.kernel_size[0])
    extra_inputs, extra_outputs = in_channels - conv.in_channels, out_channels - conv.out_channels
    unpadded.weight = nn.Parameter(functional.pad(conv.weight, (0, 0, 0, 0, 0, extra_inputs, 0, extra_outputs)))
    unpadded.bias = nn.Parameter(functional.pad(conv.bias, (0, extra_outputs)))
    return unpadded


def _fuse_convs(first: nn.Conv2d, second: nn.Conv2d) -> nn.Conv2d:
    """Fuse the unpadded convolutions `first` and `second`, which have no activation between them, into one."""
    assert first.bias is not None and second.bias is not None
    padding = second.kernel_size[0] - 1
    kernel = functional.conv2d(first.weight.transpose(0, 1), second.weight.flip(2, 3), padding=padding).transpose(0, 1)
    fused = nn.Conv2d(first.in_channels, second.out_channels, kernel.shape[2])
    fused.weight = nn.Parameter(kernel)
    fused.bias = nn.Parameter(second.bias + second.weight.sum((2, 3)) @ first.bias)
    return fused


class _BlockChainBody(nn.Module):
    """An `SRNetwork` with its mean shift folded into biases, and its skip added before the last pixel shuffle."""

    def __init__(self, network: SRNetwork) -> None:
        super().__init__()
        self.network, self.scale = network, network.scale
        first, last = network.first, get_last_conv(network.tail)
        assert first.bias is not None and last.bias is not None
        first.bias -= first.weight.sum((1, 2, 3)) / 2
        network.first = _build_unpadded_conv(first, first.in_channels, first.out_channels)
        self.skip = FixedBicubic(network.channels, self.scale) if network.architecture.skip == "bicubic" else None
        if self.skip is None:
            last.bias += 0.5
        for block in network.blocks:
            if isinstance(block, GatedBlock):
                for index, layer in enumerate(block):
                    block[index] = FusedGatedLayer(layer) if isinstance(layer, GatedLayer) else layer

    def _reconstruct_image(self, phases: Tensor, image: Tensor, context: Padding) -> Tensor:
        if self.skip is not None:
            phases = phases + self.skip.compute_phases(image, context)
        return _shuffle_pixels(phases, self.scale)

    def forward(self, inputs: Sequence[Tensor], context: Padding, padding: Padding) -> Tensor:
        network = self.network
        image = pad_symmetric(inputs[0], padding)
        context = sum_padding(context, padding)
        features = network.trunk(network.first(pad_replicate(image, [1] * 4)))
        if network.architecture.tail == "lean":
            return self._reconstruct_image(crop_border(network.tail[0](features), context), image, context)
        output = crop_border(network.tail(features), context, self.scale)
        if self.skip is None:
            return output
        return output + _shuffle_pixels(self.skip.compute_phases(image, context), self.scale)


class _PlainBody(_BlockChainBody):
    """A plain network as unpadded convolutions, which consume `receptive_radius` pixels, so no output is cropped."""

    @staticmethod
    def is_compatible(network: SRNetwork) -> bool:
        architecture = network.architecture
        is_minimal = architecture.frame == "minimal" and architecture.tail == "lean"
        return is_minimal and all(isinstance(block, SingleBlock) for block in network.blocks)

    def __init__(self, network: SRNetwork) -> None:
        super().__init__(network)
        self.mirror = ShallowMirror(network.channels)
        self.receptive_radius = 1
        in_channels = network.first.out_channels
        for parent in (*network.blocks, network.tail):
            for name, layer in parent.named_children():
                if isinstance(layer, nn.Conv2d):
                    extra_channels = 0 if parent is network.tail else -layer.out_channels % _CHANNEL_MULTIPLE
                    out_channels = layer.out_channels + extra_channels
                    parent.set_submodule(name, _build_unpadded_conv(layer, in_channels, out_channels))
                    in_channels = out_channels
                    self.receptive_radius += layer.kernel_size[0] // 2
        first_block = network.blocks[0]
        assert isinstance(first_block, SingleBlock) and isinstance(first_block[0], nn.Conv2d)
        first_block[0] = _fuse_convs(network.first, first_block[0])

    def forward(self, inputs: Sequence[Tensor], context: Padding, padding: Padding) -> Tensor:
        padding = [min(width, self.mirror.max_padding) for width in padding]
        image = self.mirror(inputs[0], padding)
        context = sum_padding(context, padding)
        x = pad_replicate(image, [self.receptive_radius - width for width in context])
        for layer in (*self.network.blocks, self.network.tail[0]):
            x = layer(x)
        return self._reconstruct_image(x, image, context)


class _UpscalerBody(nn.Module):
    """SRes or HRes, with `FixedBicubic` in place of each bicubic `nn.Upsample`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        for name, module in list(network.named_modules()):
            if isinstance(module, nn.Upsample) and module.mode == "bicubic":
                network.set_submodule(name, FixedBicubic(network.channels, network.scale))

    def forward(self, inputs: Sequence[Tensor], context: Padding, padding: Padding) -> Tensor:
        output = self.network(*(pad_symmetric(tensor, padding) for tensor in inputs))
        return crop_border(output, sum_padding(context, padding), self.network.scale)


def _build_body(network: Network) -> nn.Module:
    if not isinstance(network, SRNetwork):
        return _UpscalerBody(network)
    return _PlainBody(network) if _PlainBody.is_compatible(network) else _BlockChainBody(network)


class InferenceModel(nn.Module):
    """A `TileableModel` built from a reparameterized copy of `network`, with the same inputs."""

    fixed_size = None

    def __init__(self, network: Network) -> None:
        super().__init__()
        network = network.for_deployment()
        self.scale = network.scale
        self.peak = network.trained_for.peak
        self.device = network.first.weight.device
        self.channels, self.noise_channels = network.channels, network.noise_channels
        self.has_custom_blocks = bool(network.own_blocks())
        self.grid = compute_grid(network)
        with use_weight_seed(0), use_deterministic_inference():
            use_portable_layers(network)
            self.body = _build_body(network)
        self.is_plain = isinstance(self.body, _PlainBody)
        self.eval().to(self.device, torch.float32, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.margin = self.body.receptive_radius if isinstance(self.body, _PlainBody) else measure_margin(self)

    @cached_property
    def overlap(self) -> int:
        if self.is_plain:
            return self.margin
        return max(measure_overlap(self), self.margin) if self.grid else 0

    def blank_inputs(self, height: int, width: int) -> tuple[Tensor, ...]:
        """Return zero tensors of shape (1, C, `height`, `width`) for each input, like `Network.blank_inputs`."""
        channel_counts = [count for count in (self.channels, self.noise_channels) if count]
        return tuple(torch.zeros(1, count, height, width, device=self.device) for count in channel_counts)

    def upscale_tile(
        self, inputs: Sequence[Tensor], context: Padding = NO_PADDING, padding: Padding = NO_PADDING
    ) -> Tensor:
        return self.body(inputs, context, padding)

    def forward(self, image: Tensor, noise: Tensor | None = None) -> Tensor:
        return self.upscale_tile([image] if noise is None else [image, noise], padding=[self.margin] * 4)
