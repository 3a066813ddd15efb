"""The configurations and costs of the blocks for the minimal frame: gated layers and single convolutions."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import ClassVar, Self

from sr_moo.blocks.cost import BILINEAR_MULTI_ADDS, Cost, compute_conv_cost, count_input_pixels
from sr_moo.blocks.family import BuiltInFamily
from sr_moo.blocks.rules import (
    MAX_CHANNELS,
    MAX_LAYERS,
    MAX_RECURSION,
    check_hyperparameter,
    combine_choices,
    parse_hyperparameters,
)

KERNEL_SIZES = (1, 3, 5, 7)
MAX_EXPANSION_RATIO = 8
POOL_SIZE = 2
GATE_SLOPE = 2
GATE_EPSILON = 1e-6


def _check_common_hyperparameters(block_config: GatedConfig | SingleKind) -> None:
    check_hyperparameter(block_config, "layers", range(1, MAX_LAYERS + 1))
    check_hyperparameter(block_config, "kernel", KERNEL_SIZES)
    check_hyperparameter(block_config, "out", range(1, MAX_CHANNELS + 1))


@dataclass(frozen=True)
class GatedConfig:
    """The base of the blocks that consist of residual gated linear units (GLU).

    Each of `layers` has a 1x1 expansion by the ratio `widening`, a depthwise `kernel`, a gate and a 1x1 projection.
    """

    type: ClassVar[str]
    example: ClassVar[str]
    layers: int
    widening: int
    kernel: int
    out: int

    def __post_init__(self) -> None:
        _check_common_hyperparameters(self)
        check_hyperparameter(self, "widening", range(1, MAX_EXPANSION_RATIO + 1))
        if self.out % 2:
            check_hyperparameter(self, "widening", range(2, MAX_EXPANSION_RATIO + 1, 2), "even when out is odd")

    @classmethod
    def parse(cls, name: str) -> Self:
        template = "_".join([cls.type, *(hyperparameter.name for hyperparameter in fields(cls))])
        return cls(*parse_hyperparameters(name, template, cls.example))

    @property
    def name(self) -> str:
        return "_".join([self.type, *map(str, vars(self).values())])

    @property
    def gate_count(self) -> int:
        return self.widening * self.out // 2

    @property
    def layer_evaluations(self) -> float:
        """The number of layer evaluations per input pixel, to which the block's memory traffic is proportional."""
        return self.layers

    def get_channel_counts(self) -> dict[str, int]:
        return {"output channels": self.out, "gates (widening * out / 2)": self.gate_count}

    def cost(self, inputs: int, scale: int) -> Cost:
        return _compute_gated_cost(self, inputs, count_input_pixels(scale))

    def compute_body_cost(self, pixel_count: int) -> Cost:
        """Return the cost of the block after its width adapter, for an input of `pixel_count` pixels."""
        expanded_width = 2 * self.gate_count
        layer_costs = [
            compute_conv_cost(self.out, expanded_width, 1, pixel_count),
            compute_conv_cost(expanded_width, expanded_width, self.kernel, pixel_count, groups=expanded_width),
            Cost(params=self.gate_count),
            compute_conv_cost(self.gate_count, self.out, 1, pixel_count),
        ]
        return sum(layer_costs * self.layers, Cost())


@lru_cache(maxsize=2**16)
def _compute_gated_cost(block_config: GatedConfig, in_channels: int, pixel_count: int) -> Cost:
    width = block_config.out
    adapter_cost = Cost() if in_channels == width else compute_conv_cost(in_channels, width, 1, pixel_count)
    return adapter_cost + block_config.compute_body_cost(pixel_count)


@dataclass(frozen=True)
class GatedKind(GatedConfig):
    """Gated layers, each applied once at the full resolution."""

    type: ClassVar[str] = "X"
    example: ClassVar[str] = "X_3_4_3_16"


@dataclass(frozen=True)
class PooledKind(GatedConfig):
    """Gated layers at half the resolution, whose update of the features is upsampled bilinearly and added."""

    type: ClassVar[str] = "H"
    example: ClassVar[str] = "H_4_4_3_16"

    @property
    def layer_evaluations(self) -> float:
        return self.layers / POOL_SIZE**2

    @property
    def traits(self) -> dict[str, int]:
        """The surrogate's features of this block. Its fields alone would equal those of a `GatedKind`."""
        return vars(self) | {"pool_size": POOL_SIZE}

    def compute_body_cost(self, pixel_count: int) -> Cost:
        upsampling_cost = Cost(multi_adds=BILINEAR_MULTI_ADDS * self.out * pixel_count)
        return super().compute_body_cost(pixel_count // POOL_SIZE**2) + upsampling_cost


@dataclass(frozen=True)
class RecursiveKind(GatedConfig):
    """A sequence of gated layers that is applied `recursion` times with shared weights."""

    type: ClassVar[str] = "W"
    example: ClassVar[str] = "W_2_4_3_16_2"
    recursion: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_hyperparameter(self, "recursion", range(2, MAX_RECURSION + 1))

    @property
    def layer_evaluations(self) -> float:
        return self.layers * self.recursion

    def compute_body_cost(self, pixel_count: int) -> Cost:
        return super().compute_body_cost(pixel_count * self.recursion)


@dataclass(frozen=True)
class SingleKind:
    """Layers of one convolution and one leaky ReLU. The first layer maps the input channels to `out`."""

    type: ClassVar[str] = "L"
    layers: int
    kernel: int
    out: int

    def __post_init__(self) -> None:
        _check_common_hyperparameters(self)

    @classmethod
    def parse(cls, name: str) -> SingleKind:
        return cls(*parse_hyperparameters(name, "L_layers_kernel_out", "L_4_3_16"))

    @property
    def name(self) -> str:
        return f"{self.type}_{self.layers}_{self.kernel}_{self.out}"

    def cost(self, inputs: int, scale: int) -> Cost:
        pixel_count = count_input_pixels(scale)
        first_layer_cost = compute_conv_cost(inputs, self.out, self.kernel, pixel_count)
        later_layer_cost = compute_conv_cost(self.out, self.out, self.kernel, pixel_count)
        return sum([later_layer_cost] * (self.layers - 1), first_layer_cost)


@dataclass(frozen=True)
class GatedBlocks:
    """The gated blocks for every combination of these choices."""

    layers: Sequence[int] = (1, 2, 3)
    widening: Sequence[int] = (2, 4)
    kernel: Sequence[int] = (3, 5)
    out: Sequence[int] = (16, 24, 32, 48)

    def kinds(self) -> list[GatedKind]:
        return [GatedKind(*values) for values in combine_choices(self.layers, self.widening, self.kernel, self.out)]


@dataclass(frozen=True)
class PooledBlocks:
    """The pooled gated blocks for every combination of these choices."""

    layers: Sequence[int] = (2, 4)
    widening: Sequence[int] = (2, 4)
    kernel: Sequence[int] = (3, 5)
    out: Sequence[int] = (16, 24, 32, 48)

    def kinds(self) -> list[PooledKind]:
        return [PooledKind(*values) for values in combine_choices(self.layers, self.widening, self.kernel, self.out)]


@dataclass(frozen=True)
class RecursiveBlocks:
    """The recursive gated blocks for every combination of these choices."""

    layers: Sequence[int] = (1, 2)
    widening: Sequence[int] = (2, 4)
    kernel: Sequence[int] = (3, 5)
    out: Sequence[int] = (16, 24, 32, 48)
    recursion: Sequence[int] = (2, 3)

    def kinds(self) -> list[RecursiveKind]:
        combinations = combine_choices(self.layers, self.widening, self.kernel, self.out, self.recursion)
        return [RecursiveKind(*values) for values in combinations]


@dataclass(frozen=True)
class SingleBlocks:
    """The single-convolution blocks for every combination of these choices."""

    layers: Sequence[int] = (1, 2, 3)
    kernel: Sequence[int] = (1, 3)
    out: Sequence[int] = (8, 16, 24, 32, 48)

    def kinds(self) -> list[SingleKind]:
        return [SingleKind(*values) for values in combine_choices(self.layers, self.kernel, self.out)]


GATED_FAMILY = BuiltInFamily(
    type_colors={GatedKind.type: "#62c6d4"},
    config_class=GatedKind,
    choices_class=GatedBlocks,
    module_factory="sr_moo.blocks.minimal.module:GatedBlock",
    needs_reparameterization=False,
    has_area_proportional_cost=True,
    is_layer_sequence=True,
    is_memory_bound=True,
)

POOLED_FAMILY = replace(
    GATED_FAMILY,
    type_colors={PooledKind.type: "#8fb86a"},
    config_class=PooledKind,
    choices_class=PooledBlocks,
    module_factory="sr_moo.blocks.minimal.module:PooledBlock",
    is_layer_sequence=False,
)

RECURSIVE_FAMILY = replace(
    GATED_FAMILY,
    type_colors={RecursiveKind.type: "#dcaeea"},
    config_class=RecursiveKind,
    choices_class=RecursiveBlocks,
    module_factory="sr_moo.blocks.minimal.module:RecursiveBlock",
    is_layer_sequence=False,
)

SINGLE_FAMILY = BuiltInFamily(
    type_colors={SingleKind.type: "#d9b38c"},
    config_class=SingleKind,
    choices_class=SingleBlocks,
    module_factory="sr_moo.blocks.minimal.module:SingleBlock",
    needs_reparameterization=False,
    has_area_proportional_cost=True,
    is_layer_sequence=True,
)
