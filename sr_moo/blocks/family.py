"""Block families: how the blocks of related types are parsed and built, and what the search may assume about them."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from sr_moo.blocks.rules import BlockKind
from sr_moo.utils.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class BlockFamily(ABC):
    """The interface of built-in and custom families. The default of each flag is correct for any block."""

    # False if the training form is the deployed form.
    needs_reparameterization: bool = True
    # True if Multi-Adds are proportional to the input area, so that a trace at a small size can be scaled.
    has_area_proportional_cost: bool = False
    # True if, in the minimal frame, a block of n `layers` is the same network as n blocks of one layer.
    is_layer_sequence: bool = False
    # True if memory traffic dominates the latency. The latency model fits separate coefficients for such blocks.
    is_memory_bound: bool = False

    @abstractmethod
    def parse_config(self, name: str) -> BlockKind:
        """Return the block configuration called `name`, in any letter case, or raise `InputError`."""

    @abstractmethod
    def build_module(self, block_config: BlockKind, in_channels: int) -> nn.Module:
        """Build a module that maps (N, in_channels, H, W) to (N, block_config.out, H, W)."""


@dataclass(frozen=True, kw_only=True)
class BuiltInFamily(BlockFamily):
    """The declaration of a built-in family, which its `config.py` makes without importing torch."""

    # Each type's name, which is one uppercase letter, and its color in plots.
    type_colors: Mapping[str, str]
    # A frozen dataclass that implements `BlockKind`, with an `out` field and a `parse(name)` class method. For weight
    # tying it may define `get_channel_counts()` or `asymmetry_reason`: see `sr_moo.space.symmetry`.
    config_class: Any
    # A dataclass that implements `BlockType`. Its fields are keys of a study's [space] table, with integer values.
    # A family of several types also has the field `types`.
    choices_class: Any
    # "package.module:name" of a callable that takes (block_config, in_channels). It is imported on first use.
    module_factory: str
    # The hyperparameters that apply only to some types, each with the names of those types.
    type_specific_hyperparameters: Mapping[str, Collection[str]] = field(default_factory=dict)

    def parse_config(self, name: str) -> BlockKind:
        return self.config_class.parse(name)

    def build_module(self, block_config: BlockKind, in_channels: int) -> nn.Module:
        return pkgutil.resolve_name(self.module_factory)(block_config, in_channels)

    @property
    def hyperparameter_names(self) -> list[str]:
        return [choice.name for choice in fields(self.choices_class) if choice.name != "types"]

    def has_hyperparameter(self, type_name: str, name: str) -> bool:
        """Return whether the hyperparameter `name` applies to the type `type_name`."""
        applicable_types = self.type_specific_hyperparameters.get(name, self.type_colors)
        return name in self.hyperparameter_names and type_name in applicable_types

    def build_configs(self, type_names: Sequence[str], choices: Mapping[str, Sequence[int]]) -> Sequence[BlockKind]:
        """Return every combination of `choices` for each of `type_names`. A missing choice takes its default."""
        type_choice = {"types": type_names} if len(self.type_colors) > 1 else {}
        return self.choices_class(**choices, **type_choice).kinds()


@dataclass(frozen=True, kw_only=True)
class CustomFamily(BlockFamily):
    """The family of one user-defined type, which consists of the `block_configs` that the caller passed."""

    block_configs: Sequence[BlockKind]

    def parse_config(self, name: str) -> BlockKind:
        configs_by_name = {block_config.name.casefold(): block_config for block_config in self.block_configs}
        block_config = configs_by_name.get(name.strip().casefold())
        if block_config is None:
            type_name = name.strip().partition("_")[0]
            suggestion = format_suggestion(name, [known.name for known in configs_by_name.values()])
            raise InputError(f"'{name}' is not among the choices of the type '{type_name}'. {suggestion}")
        return block_config

    def build_module(self, block_config: BlockKind, in_channels: int) -> nn.Module:
        if not hasattr(block_config, "module"):
            raise InputError(
                f"The block '{block_config.name}' has no torch module. Create its type with sr_moo.ModuleBlocks."
            )
        return block_config.module(in_channels)
