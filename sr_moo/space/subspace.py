"""Subspaces, which partition a search space by block types, width and symmetry."""

from dataclasses import dataclass
from typing import Self

from sr_moo.blocks.registry import BlockRegistry, get_built_in_types
from sr_moo.blocks.rules import BlockKind
from sr_moo.space.tokenizer import parse_names, parse_options
from sr_moo.utils.errors import InputError

_OPTION_TYPES = {"types": str, "width": int, "symmetry": int}


@dataclass(frozen=True)
class Subspace:
    """The networks of one `width` and `symmetry` whose blocks have the type letters in `types`.

    `exact_blocks` keep their own output channels, and occur in no other subspace.
    """

    types: str
    width: int
    symmetry: int
    exact_blocks: tuple[BlockKind, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text`, like "types=L width=16 symmetry=1 L_1_3_14"."""
        options = parse_options(text, _OPTION_TYPES)
        type_letters = options.get("types", "").upper()
        if options.keys() != _OPTION_TYPES.keys() or not set(type_letters) <= get_built_in_types().keys():
            raise InputError(f"A subspace must be like 'types=XH width=16 symmetry=4', got '{text}'.")
        exact_blocks = tuple(map(BlockRegistry().parse_config, parse_names(text)))
        return cls(type_letters, options["width"], options["symmetry"], exact_blocks)

    def __str__(self) -> str:
        block_names = [block_config.name for block_config in self.exact_blocks]
        return " ".join([f"types={self.types} width={self.width} symmetry={self.symmetry}", *block_names])
