"""The protocols of built-in and custom blocks, and the validation of their hyperparameters."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, Protocol, runtime_checkable

from sr_moo.blocks.cost import Cost
from sr_moo.utils.errors import InputError

MAX_LAYERS = 64
MAX_RECURSION = 16
MAX_CHANNELS = 1024
MAX_BLOCK_CONFIGS = 20_000


class BlockKind(Protocol):
    """A hashable block configuration: a block type with a value for each hyperparameter.

    A custom one also has `module(inputs)`, which builds its torch module, and `definition(inputs)`, a text that changes
    whenever the module does. A symmetric network also requires `distinct(inputs, order)`, the number of unique
    parameters after weight tying.
    """

    @property
    def name(self) -> str:
        """The type name and the hyperparameter values, joined by underscores."""

    @property
    def out(self) -> int:
        """The number of output channels."""

    def cost(self, inputs: int, scale: int) -> Cost:
        """Return the cost of the deployed block with `inputs` input channels, for a 720p output at `scale`."""


@runtime_checkable
class BlockType(Protocol):
    """A set of block configurations that a search space can sample."""

    def kinds(self) -> Sequence[BlockKind]: ...


def get_type_name(block_config: BlockKind) -> str:
    """Return the part of `block_config.name` before the first underscore."""
    return block_config.name.partition("_")[0]


def check_hyperparameter(block_config: BlockKind, name: str, allowed: Sequence[Any], expected: str = "") -> None:
    """Raise `InputError` unless the attribute `name` is in `allowed`. `expected` replaces the default description."""
    value = getattr(block_config, name)
    if value in allowed:
        return
    if not expected and isinstance(allowed, range):
        expected = f"from {allowed[0]} to {allowed[-1]}"
    elif not expected:
        expected = f"{', '.join(map(str, allowed[:-1]))} or {allowed[-1]}"
    raise InputError(f"Block '{block_config.name}' cannot be built: {name} must be {expected}, got {value!r}.")


def combine_choices(*choices: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """Return the Cartesian product of the unique values in `choices`, if it has at most `MAX_BLOCK_CONFIGS` items."""
    unique_choices = [dict.fromkeys(values) for values in choices]
    combination_count = prod(map(len, unique_choices))
    if combination_count > MAX_BLOCK_CONFIGS:
        raise InputError(
            f"A space can hold at most {MAX_BLOCK_CONFIGS:,} block kinds, got {combination_count:,} of one type. "
            "Give fewer choices."
        )
    return product(*unique_choices)


def parse_hyperparameters(name: str, template: str, example: str) -> list[int]:
    """Return the integers in the block name `name`, which must match a `template` like "L_layers_kernel_out"."""
    value_count = template.count("_")
    if not re.fullmatch(rf"[A-Za-z](_[0-9]{{1,9}}){{{value_count}}}", name.strip()):
        raise InputError(f"'{name}' is not a block. Expected {template}, like {example}.")
    return [int(value) for value in name.split("_")[1:]]
