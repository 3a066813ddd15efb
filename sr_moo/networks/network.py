"""The super-resolution network: shallow feature extraction, a chain of blocks, feature fusion and upsampling."""

from collections import deque
from collections.abc import Callable, Container, Iterator
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn import functional

from sr_moo.blocks.dense.module import DenseBlock
from sr_moo.blocks.registry import get_family, is_custom
from sr_moo.layers.convolution import build_conv, compute_bicubic_skip, use_weight_seed
from sr_moo.layers.equivariance import (
    ChannelRepresentation,
    LayerRepresentations,
    WeightTying,
    compute_weight_tying,
    tie_weights,
)
from sr_moo.layers.feature_buffer import PreallocatedFeatures
from sr_moo.layers.reparameterization import reparameterize
from sr_moo.networks.base import Network
from sr_moo.networks.tails import build_tail, get_last_conv
from sr_moo.networks.upscalers import MuxOutUpscaler
from sr_moo.space import Architecture, Model, Upscaler, parse_model


class SRNetwork(Network):
    """The network of an `Architecture`. `seed` determines the initial weights."""

    architecture: Architecture

    def __init__(self, architecture: str | Architecture, scale: int = 2, seed: int = 0) -> None:
        architecture = Architecture.parse(architecture)
        super().__init__(architecture, scale)
        width = architecture.width
        is_full_frame = architecture.frame == "full"
        families = list(map(get_family, architecture.blocks))
        self._is_reparameterized = not any(family.needs_reparameterization for family in families)
        self.even = self._is_reparameterized and all(family.has_area_proportional_cost for family in families)
        architecture.trainable(scale)  # This rejects a custom block whose weights cannot be tied.
        # The frame is initialized before the blocks, so that candidates with the same seed share its initial weights.
        with use_weight_seed(seed):
            padding_mode = "zeros" if is_full_frame else "replicate"
            self.first = nn.Conv2d(self.channels, width, 3, padding=1, padding_mode=padding_mode)  # type: ignore[arg-type]
            if is_full_frame:
                self.second = build_conv(width, architecture.entry_channels, 3)
                self.blend = build_conv(width, width, 3)
            self.tail = build_tail(architecture.tail_input_channels, architecture.get_tail_stages(scale))
            self.blocks = nn.ModuleList(
                family.build_module(block_config, in_channels)
                for family, block_config, in_channels in zip(
                    families, architecture.blocks, architecture.block_input_channels, strict=True
                )
            )
            if is_full_frame:
                self.fusion = build_conv(sum(block_config.out for block_config in architecture.blocks), width, 1)
        self.to(memory_format=torch.channels_last)
        tie_weights(self.ties())

    def ties(self) -> dict[nn.Parameter, WeightTying]:
        return {} if self.architecture.symmetry == 1 else compute_weight_tying(self, self.architecture.symmetry)

    def get_channel_representations(self, order: int) -> LayerRepresentations:
        color_representation = ChannelRepresentation.build_color(self.channels, order)
        representations: dict[nn.Module, tuple[ChannelRepresentation | None, ChannelRepresentation | None]] = {
            self.first: (color_representation, None)
        }
        tail_convs = [layer for layer in self.tail if isinstance(layer, nn.Conv2d)]
        for conv, stage in zip(tail_convs, self.architecture.get_tail_stages(self.scale), strict=True):
            if conv is tail_convs[-1]:
                stage_output = color_representation
            else:
                stage_output = ChannelRepresentation.build_regular(stage.channels, order)
            representations[conv] = None, stage_output.invert_pixel_shuffle(stage.factor)
        return representations

    def inputs_and_outputs(self) -> tuple[list[nn.Conv2d], list[nn.Conv2d]]:
        return [self.first], [get_last_conv(self.tail)]

    def own_blocks(self) -> list[tuple[nn.Module, int]]:
        blocks = zip(self.architecture.blocks, self.blocks, self.architecture.block_input_channels, strict=True)
        return [(block, in_channels) for block_config, block, in_channels in blocks if is_custom(block_config)]

    def fold(self) -> None:
        if self._is_reparameterized:
            return
        self._is_reparameterized = True
        self.eval()
        reparameterize(self.blocks).to(self.first.weight, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def use_fast_gradients(self) -> None:
        for block in self.blocks:
            if isinstance(block, DenseBlock):
                block.features_class = PreallocatedFeatures

    def forward(self, image: Tensor) -> Tensor:
        return self.reconstructions(image, {len(self.blocks)})[0]

    def reconstructions(self, image: Tensor, depths: Container[int]) -> list[Tensor]:
        """Return the early-exit output for `image` after each of `depths` blocks, in ascending depth from 0."""
        states, reconstruct_image = self.unrolled(image)
        return [reconstruct_image(state) for depth, state in enumerate(states) if depth in depths]

    def unrolled(self, image: Tensor) -> tuple[Iterator[Tensor], Callable[[Tensor], Tensor]]:
        """Return the features of `image` after 0, 1, 2, ... blocks, and a function that maps any of them to an output.

        `image` is (N, channels, H, W), and all the features have the same shape.
        """
        image = image.contiguous(memory_format=torch.channels_last)
        image_skip: Tensor | float = 0.5
        if self.architecture.skip == "bicubic":
            image_skip = compute_bicubic_skip(image, self.scale)
        shallow = self.first((image - 0.5).to(self.first.weight.dtype))

        def reconstruct_image(state: Tensor) -> Tensor:
            # The skip is added in the image's dtype, since bfloat16 cannot represent 8-bit pixel values.
            return self.tail(self._add_global_residual(state, shallow)).to(image.dtype) + image_skip

        return self._generate_states(shallow), reconstruct_image

    def trunk(self, shallow: Tensor) -> Tensor:
        """Map `shallow`, the (N, width, H, W) output of `first`, to the input of `tail`."""
        last_state = deque(self._generate_states(shallow), maxlen=1).pop()
        return self._add_global_residual(last_state, shallow)

    def _generate_states(self, shallow: Tensor) -> Iterator[Tensor]:
        if self.architecture.frame == "full":
            return self._generate_fused_features(shallow)
        return self._generate_tail_inputs(shallow)

    def _add_global_residual(self, state: Tensor, shallow: Tensor) -> Tensor:
        return self.blend(state) + shallow if self.architecture.frame == "full" else state

    def _generate_block_outputs(self, x: Tensor) -> Iterator[Tensor]:
        for block in self.blocks:
            if not self.even:
                x = x.contiguous(memory_format=torch.channels_last)
            x = block(x)
            yield x

    def _generate_fused_features(self, shallow: Tensor) -> Iterator[Tensor]:
        """Yield the global feature fusion as a running sum of one 1x1 projection per block, which retains no output."""
        assert self.fusion.bias is not None
        block_outputs = self._generate_block_outputs(self.second(shallow))
        fused = self.fusion.bias.view(1, -1, 1, 1)
        yield fused.expand_as(shallow)
        projections = self.fusion.weight.split([block_config.out for block_config in self.architecture.blocks], dim=1)
        for block_output, projection in zip(block_outputs, projections, strict=True):
            fused = functional.conv2d(block_output, projection) + fused
            yield fused

    def _generate_tail_inputs(self, shallow: Tensor) -> Iterator[Tensor]:
        """Yield each block's output with its channels cropped or zero-padded to the width of the tail.

        Identity initialization keeps the leading channels aligned from block to block.
        """
        widths = self.architecture.width, *(block_config.out for block_config in self.architecture.blocks)
        tail_width = widths[-1]
        for x, width in zip(chain([shallow], self._generate_block_outputs(shallow)), widths, strict=True):
            yield x if width == tail_width else functional.pad(x, (0, 0, 0, 0, 0, tail_width - width))


def get_non_dense_blocks(network: nn.Module) -> nn.ModuleList:
    """Return the blocks of `network` that are not residual dense blocks, including custom ones."""
    return nn.ModuleList(block for block in getattr(network, "blocks", ()) if not isinstance(block, DenseBlock))


def build_network(model: str | Model, scale: int = 2, seed: int = 0) -> Network:
    """Build the network of `model`, an architecture, SRes or HRes. `seed` determines the initial weights."""
    model = parse_model(model)
    if isinstance(model, Upscaler):
        return MuxOutUpscaler(model, scale, seed)
    return SRNetwork(model, scale, seed)
