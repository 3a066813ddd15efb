"""The upsampling tail: sub-pixel convolution (pixel shuffle) or MuxOut stages."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sr_moo.layers.convolution import build_conv
from sr_moo.layers.muxout import MuxOut
from sr_moo.space.tails import TailStage


class BiasedReLU(nn.Module):
    """A per-channel bias and a ReLU. A bias before MuxOut would differ by phase, and cause checkerboard artifacts."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.bias.view(1, -1, 1, 1)).relu_()


def build_tail(in_channels: int, stages: Iterable[TailStage]) -> nn.Sequential:
    """Build a 3x3 convolution and an upsampling layer for each of `stages`, starting from `in_channels`."""
    tail = nn.Sequential()
    for stage in stages:
        tail.append(build_conv(in_channels, stage.conv_output_channels, 3, bias=not stage.is_muxout))
        if stage.is_muxout:
            tail.extend([MuxOut((stage.factor, stage.factor)), BiasedReLU(stage.channels)])
        elif stage.factor > 1:
            tail.append(nn.PixelShuffle(stage.factor))
        in_channels = stage.channels
    return tail


def get_last_conv(tail: nn.Sequential) -> nn.Conv2d:
    return [module for module in tail if isinstance(module, nn.Conv2d)][-1]
