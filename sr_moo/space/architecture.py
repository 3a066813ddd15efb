"""The architecture of a network, with its canonical text form and its closed-form cost."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from sr_moo.blocks.cost import SCALES, Cost, check_channels, compute_conv_cost, count_input_pixels
from sr_moo.blocks.custom import CUSTOM_NAME_PATTERN, Blocks, PlaceholderConfig, compute_definition_digests, kinds_of
from sr_moo.blocks.registry import BlockRegistry, get_built_in_types, is_custom
from sr_moo.blocks.rules import MAX_CHANNELS, BlockKind, get_type_name
from sr_moo.space.named import NAMED_ARCHITECTURES, UPSCALER_NAMES
from sr_moo.space.pretrained import PRETRAINED_ARCHITECTURES
from sr_moo.space.symmetry import (
    SYMMETRY_ORDERS,
    check_block_symmetry,
    check_channel_counts,
    check_tail_symmetry,
    count_unique_output_biases,
    count_unique_parameters,
)
from sr_moo.space.tails import TAILS, TailStage, build_tail_stages, compute_stages_cost
from sr_moo.space.tokenizer import parse_names, parse_options
from sr_moo.utils.errors import InputError, format_suggestion

MAX_BLOCKS = 200
MIN_WIDTH = 4
SKIPS = ("bicubic", "none")
FRAMES = ("full", "minimal")
OPTION_TYPES = {"width": int, "tail": str, "skip": str, "entry": int, "frame": str, "symmetry": int, "channels": int}
# Architecture text and recorded settings omit these options where they have these default values.
IMPLICIT_OPTIONS = {"frame": "full", "symmetry": 1, "channels": 3}


@dataclass(frozen=True)
class Architecture:
    """A chain of blocks and its macro-architecture, `frame`. The first block has `entry` input channels, or `width`.

    The minimal frame has one convolution before the chain, and the tail directly after it. `symmetry` ties weights so
    that the network is equivariant to rotations (4), also to reflections (8), or also to negation (16).
    `channels` is the number of image channels.
    """

    blocks: tuple[BlockKind, ...]
    width: int = 32
    tail: str = "lean"
    skip: str = "bicubic"
    entry: int | None = None
    frame: str = "full"
    symmetry: int = 1
    channels: int = 3

    def __post_init__(self) -> None:
        if not 1 <= len(self.blocks) <= MAX_BLOCKS:
            raise InputError(
                f"An architecture needs 1 to {MAX_BLOCKS} blocks, like 'S_4_16_24 G_4_16_16', got {len(self.blocks)}."
            )
        check_option_range("width", self.width, MIN_WIDTH, MAX_CHANNELS)
        check_option_range("entry", self.entry_channels, MIN_WIDTH, MAX_CHANNELS)
        for option, allowed_values in (("tail", TAILS), ("skip", SKIPS), ("frame", FRAMES)):
            value = getattr(self, option)
            if value not in allowed_values:
                raise InputError(f"{option}={value} is unknown. {format_suggestion(value, allowed_values)}")
        check_channels(self.channels)
        if self.entry == self.width:
            object.__setattr__(self, "entry", None)
        if self.entry and self.frame == "minimal":
            raise InputError(f"entry={self.entry} requires frame=full. With frame=minimal, set width instead.")
        if self.symmetry != 1:
            self._check_symmetry()

    def _check_symmetry(self) -> None:
        order = self.symmetry
        if order not in SYMMETRY_ORDERS:
            raise InputError(f"symmetry={order} is unknown. Choose 1, 4, 8 or 16.")
        for block_config in self.blocks:
            check_block_symmetry(block_config, order)
        channel_counts = {"channels of width": self.width, "channels of entry": self.entry_channels}
        check_channel_counts("The frame", order, channel_counts)
        for scale in SCALES:
            check_tail_symmetry(self.tail, self.get_tail_stages(scale), order)

    @classmethod
    def parse(cls, text: str | Architecture, blocks: Blocks = ()) -> Architecture:
        """Parse `text`: block names or a network's name, and `option=value` pairs, which override that network's.

        `blocks` are the custom block types that `text` can name.
        """
        if isinstance(text, Architecture):
            return text
        registry = BlockRegistry(kinds_of(blocks))
        block_configs: list[BlockKind] = []
        inherited_options: dict[str, Any] = {}
        for name in parse_names(text):
            named_text = NAMED_ARCHITECTURES.get(name.upper()) or PRETRAINED_ARCHITECTURES.get(name.lower())
            if named_text:
                named_architecture = cls.parse(named_text)
                inherited_options = vars(named_architecture)
                block_configs += named_architecture.blocks
            elif name.upper() in UPSCALER_NAMES:
                raise InputError(f"{name} is a whole model and cannot be combined with blocks. Give its name alone.")
            elif "_" in name:
                block_configs.append(registry.parse_config(name))
            else:
                known_names = [*PRETRAINED_ARCHITECTURES, *NAMED_ARCHITECTURES, *UPSCALER_NAMES.values()]
                raise InputError(
                    f"'{name}' is neither a block, like S_4_16_24, nor a network's name. "
                    + format_suggestion(name, known_names)
                )
        options = inherited_options | parse_options(text, OPTION_TYPES)
        options["blocks"] = tuple(block_configs)
        return cls(**options)

    @classmethod
    def outline(cls, text: str | Architecture) -> Architecture:
        """Parse `text` with placeholders for custom blocks. The result can be listed and plotted, but not built."""
        custom_names = filter(CUSTOM_NAME_PATTERN.fullmatch, parse_names(str(text)))
        return cls.parse(text, [PlaceholderConfig(name) for name in custom_names])

    def __str__(self) -> str:
        entry = f" entry={self.entry}" if self.entry else ""
        return f"{self.chain} width={self.width}{entry} tail={self.tail} skip={self.skip}{self.further_options}"

    @property
    def further_options(self) -> str:
        """The text of `frame`, `symmetry` and `channels`, for those that differ from their defaults."""
        options = [option for option, default in IMPLICIT_OPTIONS.items() if getattr(self, option) != default]
        return "".join(f" {option}={getattr(self, option)}" for option in options)

    @property
    def chain(self) -> str:
        return " ".join(block_config.name for block_config in self.blocks)

    @property
    def entry_channels(self) -> int:
        return self.width if self.entry is None else self.entry

    @property
    def block_input_channels(self) -> list[int]:
        return [self.entry_channels, *(block_config.out for block_config in self.blocks[:-1])]

    @property
    def tail_input_channels(self) -> int:
        return self.width if self.frame == "full" else self.blocks[-1].out

    @property
    def custom_types(self) -> set[str]:
        return {get_type_name(block_config) for block_config in self.blocks if is_custom(block_config)}

    def get_tail_stages(self, scale: int) -> list[TailStage]:
        return build_tail_stages(self.tail, self.tail_input_channels, scale, self.channels)

    def _pair_blocks_with_input_channels(self) -> list[tuple[BlockKind, int]]:
        return list(zip(self.blocks, self.block_input_channels, strict=True))

    def compute_definition_digests(self) -> dict[str, str]:
        return compute_definition_digests(self._pair_blocks_with_input_channels())

    def compute_block_costs(self, scale: int) -> list[Cost]:
        return [
            block_config.cost(in_channels, scale)
            for block_config, in_channels in self._pair_blocks_with_input_channels()
        ]

    def cost(self, scale: int) -> Cost:
        """Return the weights, parameters and Multi-Adds for a 720p output at `scale`, in closed form."""
        fused_channels = sum(block_config.out for block_config in self.blocks) if self.frame == "full" else 0
        frame_cost = _compute_frame_cost(self.channels, self.width, self.entry_channels, fused_channels, scale)
        tail_cost = _compute_tail_cost(self.tail, self.tail_input_channels, scale, self.channels)
        return sum(self.compute_block_costs(scale), frame_cost + tail_cost)

    def block_trainables(self, scale: int) -> list[int]:
        """Return each block's number of unique parameters after weight tying."""
        return [
            count_unique_parameters(block_config, in_channels, scale, self.symmetry)
            for block_config, in_channels in self._pair_blocks_with_input_channels()
        ]

    def trainable(self, scale: int) -> int:
        """Return the deployed network's number of unique parameters: each set of tied parameters counts once."""
        parameter_count = self.cost(scale).params
        if self.symmetry == 1:
            return parameter_count
        last_stage = self.get_tail_stages(scale)[-1]
        block_parameter_count = sum(cost.params for cost in self.compute_block_costs(scale))
        # Except for the output biases, each parameter outside the blocks has an orbit of `symmetry` elements.
        frame_parameter_count = parameter_count - block_parameter_count - last_stage.conv_output_channels
        return (
            sum(self.block_trainables(scale))
            + frame_parameter_count // self.symmetry
            + count_unique_output_biases(last_stage, self.symmetry)
        )


def check_option_range(option: str, value: int, minimum: int, maximum: int) -> None:
    """Raise `InputError` unless `minimum <= value <= maximum`."""
    if not minimum <= value <= maximum:
        raise InputError(f"{option}={value} is out of range. Expected an integer from {minimum} to {maximum}.")


def split_into_layers(text: str) -> str:
    """Return the canonical architecture `text` with each block that is a sequence of layers split into one per layer.

    Texts that differ only in how such layers are grouped into blocks then compare equal. The full frame is returned
    unchanged, since its feature fusion reads the output of every block.
    """
    if "frame=minimal" not in text:
        return text
    families_by_type = get_built_in_types()
    tokens = []
    for token in text.split(" "):
        family = families_by_type.get(token.partition("_")[0])
        if family is None or not family.is_layer_sequence:
            tokens.append(token)
            continue
        block_config: Any = family.parse_config(token)
        tokens += [replace(block_config, layers=1).name] * block_config.layers
    return " ".join(tokens)


@lru_cache(maxsize=4096)
def _compute_frame_cost(channels: int, width: int, entry_channels: int, fused_channels: int, scale: int) -> Cost:
    """Return the cost outside the blocks and the tail. `fused_channels` is 0 in the minimal frame."""
    pixel_count = count_input_pixels(scale)
    cost = compute_conv_cost(channels, width, 3, pixel_count)
    if fused_channels:
        cost += compute_conv_cost(width, entry_channels, 3, pixel_count)
        cost += compute_conv_cost(fused_channels, width, 1, pixel_count)
        cost += compute_conv_cost(width, width, 3, pixel_count)
    return cost


@lru_cache(maxsize=256)
def _compute_tail_cost(tail: str, in_channels: int, scale: int, channels: int) -> Cost:
    stages = build_tail_stages(tail, in_channels, scale, channels)
    return compute_stages_cost(in_channels, stages, count_input_pixels(scale))
