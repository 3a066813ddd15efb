"""The configurations and costs of three block types based on SPAN and ECBSR, on BSRN, and on SAFMN."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil

from sr_moo.blocks.cost import BILINEAR_MULTI_ADDS, Cost, compute_conv_cost, count_input_pixels, get_input_size
from sr_moo.blocks.family import BuiltInFamily
from sr_moo.blocks.rules import MAX_CHANNELS, MAX_LAYERS, check_hyperparameter, combine_choices, parse_hyperparameters

MODERN_TYPES = ("P", "B", "M")
ATTENTION_POOL_SIZE = 4
MODULATION_POOL_SIZES = (1, 2, 4, 8)
# The Multi-Adds that fvcore counts per output element of these operators.
_NEAREST_MULTI_ADDS = 1
_LAYER_NORM_MULTI_ADDS = 5


@dataclass(frozen=True)
class ModernKind:
    """A plain (P), blueprint-separable (B) or modulation (M) block, whose internal width is `out`."""

    type: str
    layers: int
    out: int

    def __post_init__(self) -> None:
        check_hyperparameter(self, "type", MODERN_TYPES)
        check_hyperparameter(self, "layers", range(1, MAX_LAYERS + 1))
        check_hyperparameter(self, "out", range(4, MAX_CHANNELS + 1, 4), f"a multiple of 4 up to {MAX_CHANNELS}")

    @classmethod
    def parse(cls, name: str) -> ModernKind:
        layers, out_channels = parse_hyperparameters(name, "TYPE_layers_out", "P_3_32")
        return cls(name.strip()[0].upper(), layers, out_channels)

    @property
    def name(self) -> str:
        return f"{self.type}_{self.layers}_{self.out}"

    @property
    def asymmetry_reason(self) -> str | None:
        return "its fixed edge filters are directional" if self.type == "P" else None

    def get_channel_counts(self) -> dict[str, int]:
        return {"channels in a quarter of its width": self.out // 4}

    def cost(self, inputs: int, scale: int) -> Cost:
        return _compute_modern_cost(self, inputs, scale)


def _count_pooled_pixels(scale: int, pool_size: int) -> int:
    if pool_size == 1:
        return count_input_pixels(scale)
    height, width = get_input_size(scale)
    return ceil(height / pool_size) * ceil(width / pool_size)


def _compute_separable_costs(in_channels: int, out_channels: int, pixel_count: int) -> list[Cost]:
    return [
        compute_conv_cost(in_channels, out_channels, 1, pixel_count),
        compute_conv_cost(out_channels, out_channels, 3, pixel_count, groups=out_channels),
    ]


def _compute_distillation_costs(width: int, layer_count: int, scale: int) -> list[Cost]:
    pixel_count = count_input_pixels(scale)
    pooled_pixel_count = _count_pooled_pixels(scale, ATTENTION_POOL_SIZE)
    distilled_width, attention_width = width // 2, width // 4
    layer_costs = [
        compute_conv_cost(width, distilled_width, 1, pixel_count),
        *_compute_separable_costs(width, width, pixel_count),
    ]
    return [
        *layer_costs * layer_count,
        *_compute_separable_costs(width, distilled_width, pixel_count),
        compute_conv_cost((layer_count + 1) * distilled_width, width, 1, pixel_count),
        compute_conv_cost(width, attention_width, 1, pixel_count),
        compute_conv_cost(attention_width, attention_width, 3, pooled_pixel_count),
        Cost(multi_adds=BILINEAR_MULTI_ADDS * attention_width * pooled_pixel_count * ATTENTION_POOL_SIZE**2),
        compute_conv_cost(attention_width, width, 1, pixel_count),
    ]


def _compute_modulation_layer_costs(width: int, scale: int) -> list[Cost]:
    pixel_count = count_input_pixels(scale)
    level_width = width // len(MODULATION_POOL_SIZES)
    costs = [
        Cost(params=2 * width, multi_adds=_LAYER_NORM_MULTI_ADDS * width * pixel_count),
        compute_conv_cost(width, width, 1, pixel_count),
        compute_conv_cost(width, 2 * width, 3, pixel_count),
        compute_conv_cost(2 * width, width, 1, pixel_count),
    ]
    for pool_size in MODULATION_POOL_SIZES:
        pooled_pixel_count = _count_pooled_pixels(scale, pool_size)
        costs.append(compute_conv_cost(level_width, level_width, 3, pooled_pixel_count, groups=level_width))
        if pool_size > 1:
            costs.append(Cost(multi_adds=_NEAREST_MULTI_ADDS * level_width * pooled_pixel_count * pool_size**2))
    return costs


@lru_cache(maxsize=2**16)
def _compute_modern_cost(block_config: ModernKind, in_channels: int, scale: int) -> Cost:
    pixel_count, width = count_input_pixels(scale), block_config.out
    if block_config.type == "P":
        costs = [compute_conv_cost(width, width, 3, pixel_count)] * block_config.layers
    elif block_config.type == "B":
        costs = _compute_distillation_costs(width, block_config.layers, scale)
    else:
        costs = _compute_modulation_layer_costs(width, scale) * block_config.layers
    adapter_cost = Cost() if in_channels == width else compute_conv_cost(in_channels, width, 1, pixel_count)
    return sum(costs, adapter_cost)


@dataclass(frozen=True)
class ModernBlocks:
    """Every combination of these choices, for each letter of `types`."""

    types: Sequence[str] = MODERN_TYPES
    layers: Sequence[int] = (1, 2, 3, 4)
    out: Sequence[int] = (24, 32, 48, 64)

    def kinds(self) -> list[ModernKind]:
        return [ModernKind(*values) for values in combine_choices(self.types, self.layers, self.out)]


MODERN_FAMILY = BuiltInFamily(
    type_colors={"P": "#9d8df1", "B": "#c9c230", "M": "#f08a7e"},
    config_class=ModernKind,
    choices_class=ModernBlocks,
    module_factory="sr_moo.blocks.modern.module:build_modern_block",
)
