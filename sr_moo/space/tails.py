"""The upsampling tail: its stages and their closed-form cost."""

from collections.abc import Iterable
from math import ceil
from typing import NamedTuple

from sr_moo.blocks.cost import Cost, compute_conv_cost

TAILS = ("lean", "paper", "wide", "muxout")


class TailStage(NamedTuple):
    """A 3x3 convolution, then a pixel shuffle by `factor` or, if `is_muxout`, a MuxOut, the bias and a ReLU."""

    channels: int
    factor: int = 1
    is_muxout: bool = False

    @property
    def conv_output_channels(self) -> int:
        return self.channels if self.is_muxout else self.channels * self.factor**2


def build_muxout_stage(channels: int, factor: int) -> TailStage:
    """Return a MuxOut stage, with `channels` rounded up to a multiple of its `factor**2` phases."""
    phase_count = factor**2
    return TailStage(ceil(channels / phase_count) * phase_count, factor, is_muxout=True)


def build_tail_stages(tail: str, width: int, scale: int, channels: int = 3) -> list[TailStage]:
    """Return the stages of the tail named `tail`, which maps `width` features to `channels` image channels."""
    if tail == "lean":
        return [TailStage(channels, scale)]
    if tail == "muxout":
        return [build_muxout_stage(width // 2, scale), TailStage(channels)]
    if scale == 4:
        return [TailStage(width, 2), TailStage(width, 2), TailStage(channels)]
    upsampled_width = width if tail == "wide" else width * 3 // 4
    return [TailStage(upsampled_width, scale), TailStage(channels)]


def compute_stages_cost(in_channels: int, stages: Iterable[TailStage], pixel_count: int) -> Cost:
    """Return the total cost of `stages` for an input of `in_channels` channels and `pixel_count` pixels."""
    cost = Cost()
    for stage in stages:
        cost += compute_conv_cost(in_channels, stage.conv_output_channels, 3, pixel_count)
        in_channels = stage.channels
        pixel_count *= stage.factor**2
    return cost
