"""The configurations and costs of the ESRN paper's four residual dense blocks (RDB)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from sr_moo.blocks.cost import Cost, compute_conv_cost, count_input_pixels
from sr_moo.blocks.family import BuiltInFamily
from sr_moo.blocks.rules import MAX_CHANNELS, MAX_LAYERS, MAX_RECURSION, check_hyperparameter, combine_choices
from sr_moo.utils.errors import InputError

DENSE_TYPES = ("S", "G", "C", "R")
DEFAULT_RECURSION = 3


def get_group_count(layer_number: int) -> int:
    """Return the number of groups in the 3x3 convolution of a G block's layer. `layer_number` starts at 1."""
    if layer_number == 1:
        return 1
    return 2 if layer_number <= 3 else 4


@dataclass(frozen=True)
class DenseKind:
    """A plain (R), shrink (S), group (G) or contextual (C) residual dense block."""

    type: str
    layers: int
    growth: int
    out: int
    recursion: int = 1

    def __post_init__(self) -> None:
        check_hyperparameter(self, "type", DENSE_TYPES)
        check_hyperparameter(self, "layers", range(1, MAX_LAYERS + 1))
        check_hyperparameter(self, "growth", range(1, MAX_CHANNELS + 1))
        check_hyperparameter(self, "out", range(1, MAX_CHANNELS + 1))
        check_hyperparameter(self, "recursion", range(1, MAX_RECURSION + 1))
        if self.type != "C":
            check_hyperparameter(self, "recursion", [1], "1 except in a C block")
        if self.type in ("G", "C"):
            check_hyperparameter(self, "growth", range(4, MAX_CHANNELS + 1, 4), "a multiple of 4 in a G or C block")

    @classmethod
    def parse(cls, name: str) -> DenseKind:
        normalized_name = name.strip().upper()
        if not re.fullmatch(r"[A-Z](_[0-9]{1,9}){3}|C(_[0-9]{1,9}){4}", normalized_name):
            raise InputError(
                f"'{name}' is not a block. Expected TYPE_layers_growth_out, like S_4_16_24. "
                "A C block can append its recursion, like C_8_16_16_2."
            )
        type_name, *values = normalized_name.split("_")
        if type_name == "C" and len(values) == 3:
            values.append(str(DEFAULT_RECURSION))
        return cls(type_name, *map(int, values))

    @property
    def name(self) -> str:
        recursion_suffix = f"_{self.recursion}" if self.type == "C" else ""
        return f"{self.type}_{self.layers}_{self.growth}_{self.out}{recursion_suffix}"

    def get_channel_counts(self) -> dict[str, int]:
        channel_counts = {"output channels": self.out, "channels of growth": self.growth}
        if self.type == "G":
            channel_counts["channels of growth in each group"] = self.growth // get_group_count(self.layers)
        return channel_counts

    def cost(self, inputs: int, scale: int) -> Cost:
        return _compute_dense_cost(self, inputs, count_input_pixels(scale))


@lru_cache(maxsize=2**16)
def _compute_dense_cost(block_config: DenseKind, in_channels: int, pixel_count: int) -> Cost:
    growth, out_channels = block_config.growth, block_config.out
    pooling_area = 4 if block_config.type == "C" else 1
    layer_pixel_count = pixel_count // pooling_area
    cost = compute_conv_cost((block_config.layers + 1) * growth // pooling_area, out_channels, 1, pixel_count)
    if in_channels != growth:
        cost += compute_conv_cost(in_channels, growth, 1, pixel_count)
    if out_channels not in (in_channels, growth):
        cost += compute_conv_cost(in_channels, out_channels, 1, pixel_count)
    for layer_number in range(1, block_config.layers + 1):
        if block_config.type in ("R", "G"):
            groups = get_group_count(layer_number) if block_config.type == "G" else 1
            cost += compute_conv_cost(layer_number * growth, growth, 3, pixel_count, groups)
            continue
        if layer_number > 1:
            cost += compute_conv_cost(layer_number * growth, growth, 1, layer_pixel_count)
        cost += compute_conv_cost(growth, growth, 3, layer_pixel_count * block_config.recursion)
    return cost


@dataclass(frozen=True)
class DenseBlocks:
    """Every combination of these choices, for each letter of `types`. The defaults are the paper's."""

    types: Sequence[str] = "SGC"
    layers: Sequence[int] = (4, 6, 8)
    growth: Sequence[int] = (16, 24, 32, 48, 64)
    out: Sequence[int] = (16, 24, 32, 48, 64)
    recursion: Sequence[int] = (1, 2, 3, 4)

    def kinds(self) -> list[DenseKind]:
        block_configs = []
        for type_name in self.types:
            recursion = self.recursion if type_name == "C" else (1,)
            for values in combine_choices(self.layers, self.growth, self.out, recursion):
                block_configs.append(DenseKind(type_name, *values))
        return block_configs


DENSE_FAMILY = BuiltInFamily(
    type_colors={"S": "#56b4e9", "G": "#3fbf9b", "C": "#e69f00", "R": "#cc79a7"},
    config_class=DenseKind,
    choices_class=DenseBlocks,
    module_factory="sr_moo.blocks.dense.module:DenseBlock",
    type_specific_hyperparameters={"recursion": ["C"]},
    needs_reparameterization=False,
    has_area_proportional_cost=True,
)
