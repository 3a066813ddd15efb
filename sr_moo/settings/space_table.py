"""The `[space]` table of a study file."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, create_model

from sr_moo.blocks import registry
from sr_moo.blocks.rules import get_type_name
from sr_moo.settings.declarations import SearchSettings, Settings
from sr_moo.settings.fields import Integer, IntegerList, LowercaseString, LowercaseTokenList, TokenList, to_string_list
from sr_moo.space import BlockKind, SearchSpace
from sr_moo.utils.errors import InputError


def _parse_type_names(value: Any) -> list[str]:
    type_names = list(filter(str.isalpha, "".join(to_string_list(value)).upper()))
    built_in_types = registry.get_built_in_types()
    if not set(type_names) <= built_in_types.keys():
        raise InputError(f"It takes letters from {', '.join(built_in_types)}. List a custom type under 'kinds'.")
    return type_names


class _BlockSelection(Settings):
    base: LowercaseString | None = None
    kinds: TokenList | None = None
    types: Annotated[list[str], BeforeValidator(_parse_type_names)] | None = None


# Every hyperparameter of a registered family is a key of the table.
_HYPERPARAMETER_FIELDS: dict[str, Any] = {
    name: (IntegerList | None, None) for family in registry.BUILT_IN_FAMILIES for name in family.hyperparameter_names
}
_BlockChoices: Any = create_model("_BlockChoices", __base__=_BlockSelection, **_HYPERPARAMETER_FIELDS)


class SpaceTable(_BlockChoices):
    """Overrides of a named space. Its blocks are listed in `kinds`, or are every combination of the choices."""

    slots: Integer | None = None
    min_active: Integer | None = None
    width: IntegerList | None = None
    tail: LowercaseTokenList | None = None
    skip: LowercaseTokenList | None = None
    frame: LowercaseTokenList | None = None
    symmetry: IntegerList | None = None

    @classmethod
    def get_unknown_key_hint(cls, name: str) -> str | None:
        if name in SearchSettings.model_fields:
            return f"'{name}' is not a setting of the space. Move it above [space]."
        return None

    def build(self, default_base: str | SearchSpace, custom_blocks: Sequence[BlockKind]) -> SearchSpace:
        """Return `base`, or else `default_base`, with this table's overrides. `kinds` can name `custom_blocks`."""
        base = SearchSpace.from_name(self.base or default_base)
        choices = self.model_dump(exclude_none=True, include={"types", *_HYPERPARAMETER_FIELDS})
        if choices and self.kinds is not None:
            raise InputError(f"The space has both 'kinds' and '{next(iter(choices))}'. Keep one.")
        if self.kinds is not None:
            block_configs = [config for name in self.kinds for config in _resolve_name(name, custom_blocks)]
        elif choices:
            block_configs = _combine_choices(base, choices)
        else:
            block_configs = list(base.kinds)
        if self.out is not None or self.kinds is not None:
            base = base.replace(same_width=False)
        overrides = self.model_dump(exclude_none=True, exclude=set(_BlockChoices.model_fields))
        return base.replace(**overrides, kinds=block_configs)


def _resolve_name(name: str, custom_blocks: Sequence[BlockKind]) -> list[BlockKind]:
    """Return all configurations of the custom type `name`, or else the one configuration called `name`."""
    type_configs = [config for config in custom_blocks if get_type_name(config).casefold() == name.casefold()]
    return type_configs or [registry.BlockRegistry(custom_blocks).parse_config(name)]


def _combine_choices(base: SearchSpace, choices: Mapping[str, Any]) -> list[BlockKind]:
    """Return every combination of `choices`.

    A hyperparameter that `choices` omits takes its values from `base`, or the family's defaults if `base` has no block
    of that family.
    """
    type_names = choices.get("types", list(dict.fromkeys(map(get_type_name, base.kinds))))
    block_configs: list[BlockKind] = []
    unused_names = set(choices) - {"types"}
    for family in registry.BUILT_IN_FAMILIES:
        family_types = [type_name for type_name in type_names if type_name in family.type_colors]
        if not family_types:
            continue
        base_configs = [config for config in base.kinds if isinstance(config, family.config_class)]
        family_choices = {}
        for name in family.hyperparameter_names:
            if name in choices:
                family_choices[name] = choices[name]
            elif base_configs:
                family_choices[name] = list(dict.fromkeys(getattr(config, name) for config in base_configs))
            if any(family.has_hyperparameter(type_name, name) for type_name in family_types):
                unused_names.discard(name)
        block_configs += family.build_configs(family_types, family_choices)
    if type_names and unused_names:
        raise InputError(
            f"{', '.join(type_names)} blocks have no '{min(unused_names)}'. Remove it from the space, "
            'or select blocks that have it with types or with a base such as base = "tiny".'
        )
    return block_configs
