"""The interface that every network provides to training and inference."""

import copy
from typing import Self

from torch import Tensor, nn

from sr_moo.data.task import ImageTask
from sr_moo.layers.equivariance import WeightTying
from sr_moo.space import Model
from sr_moo.utils.errors import InputError

MAX_PARAMS = 200_000_000


class Network(nn.Module):
    """A module from (N, channels, H, W) floats in [0, 1] to (N, channels, scale * H, scale * W), unclamped.

    `trained_for` holds the peak of its 16-bit training images and their degradation, if any.
    If `noise_channels` is not 0, it also takes (N, noise_channels, H, W) standard normal noise.
    If `even` is true, it needs no reparameterization, and its Multi-Adds are proportional to the input area.
    """

    first: nn.Conv2d
    noise_channels = 0
    even = True

    def __init__(self, architecture: Model, scale: int) -> None:
        super().__init__()
        self.architecture = architecture
        self.scale = int(scale)
        self.channels = architecture.channels
        self.trained_for = ImageTask(scale, self.channels)
        parameter_count = architecture.cost(scale).params
        if parameter_count > MAX_PARAMS:
            raise InputError(f"This network has {parameter_count:,} parameters, and the limit is {MAX_PARAMS:,}.")

    def blank_inputs(self, height: int, width: int) -> tuple[Tensor, ...]:
        """Return a (1, C, `height`, `width`) tensor of zeros for each input, as example inputs for tracing."""
        channel_counts = self.channels, self.noise_channels
        return tuple(self.first.weight.new_zeros(1, count, height, width) for count in channel_counts if count)

    def inputs_and_outputs(self) -> tuple[list[nn.Conv2d], list[nn.Conv2d]]:
        """Return the input convolutions and the output convolutions."""
        raise NotImplementedError

    def own_blocks(self) -> list[tuple[nn.Module, int]]:
        """Return each custom block with its input channel count."""
        return []

    def ties(self) -> dict[nn.Parameter, WeightTying]:
        """Return the weight tying of each parameter. It is empty without a symmetry."""
        return {}

    def fold(self) -> None:
        """Reparameterize the network into its deployed form, in place."""

    def for_deployment(self) -> Self:
        """Return a reparameterized copy, in eval mode."""
        network = copy.deepcopy(self)
        network.fold()
        return network.eval()

    def use_fast_gradients(self) -> None:
        """Switch to a faster backward pass, which supports neither tracing nor double backward."""
