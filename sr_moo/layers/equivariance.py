"""Group-equivariant convolutions (G-CNNs; Cohen and Welling, 2016) by weight tying.

The `order` selects the group: 4 is the cyclic group C4 of rotations by 90 degrees, 8 is the dihedral group D4, which
adds reflections, and 16 adds negation of the pixel values. A group element transforms each feature map spatially and
permutes the channels. A kernel is equivariant if that spatial transformation and those permutations leave it unchanged.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from sr_moo.utils.errors import InputError


class GroupElement(NamedTuple):
    """An optional reflection, then `rotations` by 90 degrees, and an optional negation."""

    rotations: int
    is_reflected: bool
    is_negated: bool

    def __call__(self, maps: Tensor) -> Tensor:
        """Reflect and rotate the last two axes of `maps`. Negation is left to the `ChannelRepresentation`."""
        if self.is_reflected:
            maps = maps.flip(-1)
        return maps.rot90(self.rotations, (-2, -1))


def list_group_elements(order: int) -> list[GroupElement]:
    """List the elements of the group of this `order`, starting with the identity."""
    return [GroupElement(index % 4, bool(index & 4), bool(index & 8)) for index in range(order)]


@dataclass(frozen=True)
class ChannelRepresentation:
    """The group's action on a layer's channels, as signed permutations.

    `source_channels` (order, channels) holds each group element's permutation, and `signs` (order,) its sign.
    """

    order: int
    source_channels: Tensor
    signs: Tensor

    @classmethod
    def build_trivial(cls, channels: int, order: int) -> Self:
        """Build the trivial representation, in which no group element changes the channels."""
        return cls(order, torch.arange(channels).expand(order, -1), torch.ones(order))

    @classmethod
    def build_color(cls, channels: int, order: int) -> Self:
        """Build the representation of pixel values centered on zero, whose sign only negation changes."""
        signs = torch.tensor([-1.0 if element.is_negated else 1.0 for element in list_group_elements(order)])
        return cls(order, cls.build_trivial(channels, order).source_channels, signs)

    @classmethod
    def build_reflection(cls, channels: int, order: int) -> Self:
        """Build channel pairs that reflection swaps. With `order` 16, negation swaps adjacent pairs."""
        masks = torch.tensor([element.is_reflected + 2 * element.is_negated for element in list_group_elements(order)])
        return cls(order, torch.arange(channels) ^ masks[:, None], torch.ones(order))

    @classmethod
    def build_regular(cls, channels: int, order: int) -> Self:
        """Build copies of the regular representation, each of which has one channel per group element.

        They are ordered so that a pixel shuffle by 2 turns them into the representation of `build_reflection`.
        """
        if channels % order:
            raise InputError(f"Each layer's channel count must be a multiple of {order}, got {channels}.")
        return cls.build_reflection(channels // 4, order).invert_pixel_shuffle(2)

    def invert_pixel_shuffle(self, factor: int) -> Self:
        """Return the representation that a pixel shuffle by `factor` maps to this one."""
        phase_grid = torch.arange(factor**2).view(factor, factor)
        phases = torch.stack([element(phase_grid).flatten() for element in list_group_elements(self.order)])
        source_channels = self.source_channels[:, :, None] * factor**2 + phases[:, None]
        return type(self)(self.order, source_channels.flatten(1), self.signs)

    def transform_features(self, features: Tensor, element_index: int) -> Tensor:
        """Apply the group element at `element_index` to the (N, C, H, W) `features`."""
        element = list_group_elements(self.order)[element_index]
        return element(features[:, self.source_channels[element_index]]) * self.signs[element_index]


# Each layer's input and output representations. A missing layer, or None, means the regular representation.
LayerRepresentations = Mapping[nn.Module, tuple[ChannelRepresentation | None, ChannelRepresentation | None]]


class WeightTying(NamedTuple):
    """The weight sharing within one parameter. Both tensors have the parameter's shape.

    Each value equals the one at the flat index in `representative_indices`, times the 1, -1 or 0 in `signs`.
    """

    representative_indices: Tensor
    signs: Tensor

    @property
    def unique_parameter_count(self) -> int:
        return len(self.representative_indices[self.signs != 0].unique())

    def tie_tensor(self, tensor: Tensor) -> Tensor:
        return tensor.flatten()[self.representative_indices] * self.signs


def _compute_orbits(shape: torch.Size, representations: list[ChannelRepresentation]) -> WeightTying:
    """Tie each index of `shape` to the smallest in its orbit. `representations` act on the leading dimensions."""
    indices = torch.arange(shape.numel()).view(shape)
    representatives = indices.clone()
    signs = torch.ones(shape)
    for element_index, element in enumerate(list_group_elements(representations[0].order)):
        transformed = element(indices) if len(shape) == 4 else indices
        sign = 1.0
        for dimension, representation in enumerate(representations):
            transformed = transformed.index_select(dimension, representation.source_channels[element_index])
            sign *= representation.signs[element_index].item()
        # A value that must equal both its representative and the negative of that is zero.
        is_consistent = (transformed > representatives) | (signs == sign)
        signs = torch.where(transformed < representatives, sign, signs.where(is_consistent, 0))
        representatives = representatives.minimum(transformed)
    return WeightTying(representatives, signs)


def _get_tying_shape(layer: nn.Module, parameter: Tensor) -> torch.Size:
    """Return the shape of `parameter` as a square kernel, a matrix or a per-channel vector."""
    sizes = [size for size in parameter.shape if size > 1]
    if parameter.ndim == 4 and (isinstance(layer, nn.Conv2d) or len(sizes) > 1):
        height, width = parameter.shape[2:]
        if height != width:
            raise InputError(f"Each kernel must be square, got {height}x{width}.")
        return parameter.shape
    if len(sizes) > 2:
        raise InputError(
            f"Each parameter must be a kernel, a matrix or a per-channel vector, got shape {tuple(parameter.shape)}."
        )
    return torch.Size(sizes or [1])


def _compute_parameter_tying(
    shape: torch.Size, declared: tuple[ChannelRepresentation | None, ChannelRepresentation | None], order: int
) -> WeightTying:
    """Return the tying of a parameter of `shape`, given the `declared` representations of its leading dimensions."""
    representations = []
    for size, representation in zip(shape, declared, strict=False):
        if representation is not None:
            representations.append(representation)
        elif size > 1:
            representations.append(ChannelRepresentation.build_regular(size, order))
        else:  # such as the one input channel of a depthwise kernel
            representations.append(ChannelRepresentation.build_trivial(size, order))
    return _compute_orbits(shape, representations)


@lru_cache(maxsize=128)
def _compute_regular_tying(shape: torch.Size, order: int, _device: torch.device) -> WeightTying:
    """Return the tying between regular representations. `_device`, torch's default device, is only a cache key."""
    with torch.inference_mode(False):
        return _compute_parameter_tying(shape, (None, None), order)


def _compute_layer_tying(
    layer: nn.Module, layer_representations: LayerRepresentations, order: int
) -> Iterator[tuple[nn.Parameter, WeightTying]]:
    for parameter in layer.parameters(recurse=False):
        shape = _get_tying_shape(layer, parameter)
        if layer in layer_representations:
            input_representation, output_representation = layer_representations[layer]
            tying = _compute_parameter_tying(shape, (output_representation, input_representation), order)
        else:
            tying = _compute_regular_tying(shape, order, torch.get_default_device())
        yield parameter, WeightTying(*(tensor.reshape(parameter.shape).clone() for tensor in tying))


def compute_weight_tying(module: nn.Module, order: int) -> dict[nn.Parameter, WeightTying]:
    """Compute the tying of each parameter that makes `module` equivariant under the group of this `order`.

    Channels have the regular representation, unless a submodule's `get_channel_representations(order)` overrides it.
    """
    representations: dict[nn.Module, tuple[ChannelRepresentation | None, ChannelRepresentation | None]] = {}
    for submodule in module.modules():
        if hasattr(submodule, "get_channel_representations"):
            representations |= submodule.get_channel_representations(order)  # type: ignore[operator]
    weight_tying: dict[nn.Parameter, WeightTying] = {}
    for layer in module.modules():
        weight_tying.update(_compute_layer_tying(layer, representations, order))
    return weight_tying


@torch.no_grad()
def tie_weights(weight_tying: Mapping[nn.Parameter, WeightTying]) -> None:
    """Set each weight to its orbit's representative. Unlike a mean, that preserves the norm of a random kernel."""
    for parameter, tying in weight_tying.items():
        parameter.copy_(tying.tie_tensor(parameter))
