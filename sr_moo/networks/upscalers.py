"""SRes and HRes (Navarrete Michelini and Liu, 2017), and the GAN critic (discriminator) that trains HRes."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sr_moo.images.bicubic import evaluate_cubic_kernel
from sr_moo.images.metrics import LUMA_WEIGHTS
from sr_moo.layers.convolution import build_conv, use_weight_seed
from sr_moo.layers.muxout import TMuxOut
from sr_moo.networks.base import Network
from sr_moo.networks.tails import build_tail, get_last_conv
from sr_moo.space import Upscaler
from sr_moo.space.upscalers import count_downscale_taps

_RED_WEIGHT, _GREEN_WEIGHT, _BLUE_WEIGHT = LUMA_WEIGHTS.tolist()
_CRITIC_WIDTHS = (16, 32, 64)
_EDGE_GAIN = 16


class BackProjection(nn.Module):
    """One step of iterative back-projection, which adds the upscaled error of the output's bicubic downscale."""

    kernel: Tensor

    def __init__(self, scale: int, channels: int = 3) -> None:
        super().__init__()
        self.scale = scale
        self.upsample = nn.Upsample(scale_factor=float(scale), mode="bicubic")
        tap_count = count_downscale_taps(scale)
        offsets = (np.arange(tap_count) - (tap_count - 1) / 2) / scale
        weights = torch.tensor(evaluate_cubic_kernel(offsets) / scale, dtype=torch.float32)
        self.register_buffer("kernel", torch.outer(weights, weights).repeat(channels, 1, 1, 1), persistent=False)

    def downscale(self, image: Tensor) -> Tensor:
        """Downscale the (N, C, H, W) `image` with an antialiased bicubic filter."""
        padding = (count_downscale_taps(self.scale) - self.scale) // 2
        padded = functional.pad(image, [padding] * 4, mode="replicate")
        return functional.conv2d(padded, self.kernel, stride=self.scale, groups=len(self.kernel))

    def forward(self, output: Tensor, image: Tensor) -> Tensor:
        return output + self.upsample(image - self.downscale(output))


class MuxOutUpscaler(Network):
    """A network that adds a residual to a bicubic upscale: luma through MuxOut stages, and chroma through one layer.

    HRes generates one sample for each `noise`. Without noise it returns its lowest-distortion image.
    """

    architecture: Upscaler

    def __init__(self, architecture: Upscaler, scale: int = 2, seed: int = 0) -> None:
        super().__init__(architecture, scale)
        width = architecture.width
        self.noise_channels = architecture.noise_channels
        branches = architecture.get_luma_stages(scale), architecture.get_chroma_stages(scale)
        with use_weight_seed(seed):
            self.first = build_conv(self.channels, width, 3)
            self.layers = nn.ModuleList(build_conv(width, width, 3) for _ in range(architecture.depth - 1))
            self.tail = nn.ModuleList(build_tail(width, stages) for stages in branches if stages)
            self.noise = build_conv(self.noise_channels, width, 1, bias=False) if self.noise_channels else None
        self.upsample = nn.Upsample(scale_factor=float(scale), mode="bicubic")
        self.projection = BackProjection(self.scale, self.channels) if self.noise_channels else None
        self.to(memory_format=torch.channels_last)

    def inputs_and_outputs(self) -> tuple[list[nn.Conv2d], list[nn.Conv2d]]:
        input_convs = [self.first] if self.noise is None else [self.first, self.noise]
        output_convs = [get_last_conv(branch) for branch in self.tail]  # type: ignore[arg-type]
        return input_convs, output_convs

    def forward(self, image: Tensor, noise: Tensor | None = None) -> Tensor:
        image = image.contiguous(memory_format=torch.channels_last)
        x = self.first((image - 0.5).to(self.first.weight.dtype))
        for layer in self.layers:
            x = layer(x.relu_())
        x = x.relu_()
        if self.noise is not None and noise is not None:
            x = x + x * self.noise(noise.to(x.dtype))  # multiplicative noise adds no texture to flat regions
        luma, *chroma = (branch(x).to(image.dtype) for branch in self.tail)
        output = self.upsample(image) + luma
        if chroma:
            red, blue = chroma[0][:, :1], chroma[0][:, 1:]
            # This green makes the luma of the chroma residual zero.
            green = red * (-_RED_WEIGHT / _GREEN_WEIGHT) + blue * (-_BLUE_WEIGHT / _GREEN_WEIGHT)
            output = output + torch.cat([red, green, blue], 1)
        return output if self.projection is None else self.projection(output, image)


class Critic(nn.Module):
    """A conditional critic, which downsamples by T-MuxOut stages."""

    min_input_size = 2 ** (len(_CRITIC_WIDTHS) - 1)

    def __init__(self, seed: int, channels: int = 3) -> None:
        super().__init__()
        with use_weight_seed(seed):
            self.first = build_conv(2 * channels, _CRITIC_WIDTHS[0], 3, bias=False)
            self.layers = nn.ModuleList(
                build_conv(in_channels, out_channels, 3) for in_channels, out_channels in pairwise(_CRITIC_WIDTHS)
            )
            self.last = build_conv(_CRITIC_WIDTHS[-1], 1, 1, bias=False)
        self.downsample = TMuxOut((2, 2))
        self.to(memory_format=torch.channels_last)

    def inputs_and_outputs(self) -> tuple[list[nn.Conv2d], list[nn.Conv2d]]:
        return [self.first], [self.last]

    def forward(self, residual: Tensor, bicubic: Tensor) -> Tensor:
        """Return the (N,) scores of a `residual` that is added to the `bicubic` upscale. Both are (N, C, H, W)."""
        height, width = (size - size % self.min_input_size for size in residual.shape[2:])
        edges = bicubic - functional.avg_pool2d(bicubic, 5, 1, 2, count_include_pad=False)
        x = torch.cat([residual, _EDGE_GAIN * edges], 1)[:, :, :height, :width]
        # With signed features, the critic and the generator oscillate between fixed patterns.
        x = self.first(x).abs()
        for layer in self.layers:
            x = functional.leaky_relu(layer(self.downsample(x)), 0.2)
        scores = self.last(x).flatten(1)
        return scores.sum(1) / scores.shape[1] ** 0.5  # the gradient norm is then independent of the patch size
