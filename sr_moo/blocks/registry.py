"""The block registry, which maps type names and block configurations to built-in and custom families."""

import re
from collections import defaultdict
from collections.abc import Iterable

from sr_moo.blocks.custom import CUSTOM_NAME_PATTERN, build_undefined_type_error
from sr_moo.blocks.dense.config import DENSE_FAMILY
from sr_moo.blocks.family import BlockFamily, BuiltInFamily, CustomFamily
from sr_moo.blocks.minimal.config import GATED_FAMILY, POOLED_FAMILY, RECURSIVE_FAMILY, SINGLE_FAMILY
from sr_moo.blocks.modern.config import MODERN_FAMILY
from sr_moo.blocks.rules import BlockKind, get_type_name
from sr_moo.utils.errors import InputError

# To register a built-in family, append it. A study's [space] table lists its blocks in this order.
BUILT_IN_FAMILIES: tuple[BuiltInFamily, ...] = (
    DENSE_FAMILY,
    MODERN_FAMILY,
    GATED_FAMILY,
    SINGLE_FAMILY,
    POOLED_FAMILY,
    RECURSIVE_FAMILY,
)


def get_built_in_types() -> dict[str, BuiltInFamily]:
    """Return the family of each built-in type name, in registration order."""
    families_by_type: dict[str, BuiltInFamily] = {}
    for family in BUILT_IN_FAMILIES:
        for type_name in family.type_colors:
            if type_name in families_by_type or not re.fullmatch("[A-Z]", type_name):
                raise ValueError(f"A built-in type name must be one unused uppercase letter, got {type_name!r}.")
            families_by_type[type_name] = family
    return families_by_type


def get_type_colors() -> dict[str, str]:
    """Return the plot color of each built-in type name."""
    return {type_name: family.type_colors[type_name] for type_name, family in get_built_in_types().items()}


def get_family(block_config: BlockKind) -> BlockFamily:
    """Return the family of a built-in or custom `block_config`."""
    for family in BUILT_IN_FAMILIES:
        if isinstance(block_config, family.config_class):
            return family
    return CustomFamily(block_configs=[block_config])


def is_custom(block_config: BlockKind) -> bool:
    """Return whether `block_config` has a user-defined type."""
    return isinstance(get_family(block_config), CustomFamily)


class BlockRegistry:
    """The block types that an architecture can name: the built-in types and those of `custom_configs`."""

    def __init__(self, custom_configs: Iterable[BlockKind] = ()) -> None:
        configs_by_type = defaultdict(list)
        for block_config in custom_configs:
            configs_by_type[get_type_name(block_config).casefold()].append(block_config)
        self._families: dict[str, BlockFamily] = {}
        for type_name, family in get_built_in_types().items():
            self._families[type_name.casefold()] = family
        for type_name, block_configs in configs_by_type.items():
            self._families[type_name] = CustomFamily(block_configs=block_configs)

    def parse_config(self, name: str) -> BlockKind:
        """Return the block configuration called `name`, such as "S_4_16_24", or raise `InputError`."""
        type_name = name.strip().partition("_")[0]
        family = self._families.get(type_name.casefold())
        if family is not None:
            return family.parse_config(name)
        if CUSTOM_NAME_PATTERN.fullmatch(name.strip()):
            raise build_undefined_type_error(name.strip())
        raise InputError(
            f"'{name}' is not a block: its type must be one of {', '.join(get_built_in_types())}, got '{type_name}'. "
            "Write a name like S_4_16_24."
        )
