"""The search space: the architectures that a search can sample, and their genomes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np

from sr_moo.blocks.custom import compute_definition_digests, kinds_of
from sr_moo.blocks.dense.config import DenseBlocks
from sr_moo.blocks.minimal.config import GatedBlocks, SingleBlocks
from sr_moo.blocks.modern.config import ModernBlocks
from sr_moo.blocks.registry import BlockRegistry, get_family, is_custom
from sr_moo.blocks.rules import MAX_BLOCK_CONFIGS, BlockKind, BlockType, get_type_name
from sr_moo.space.architecture import IMPLICIT_OPTIONS, MAX_BLOCKS, OPTION_TYPES, Architecture
from sr_moo.space.genome import Candidate, Chain, candidate_of, encode_genome
from sr_moo.space.neighborhood import describe_neighborhood, list_pretrained_architectures
from sr_moo.space.subspace import Subspace
from sr_moo.space.tokenizer import parse_options
from sr_moo.utils.errors import InputError, format_suggestion

MAX_VARIANTS = 500
MAX_CONFIG_VARIANT_PAIRS = 100_000
# In `encode`, matching one explicit option outweighs matching all the default ones.
_EXPLICIT_OPTION_WEIGHT = 11


class Variant(NamedTuple):
    """One value for each `Architecture` option that a space sets. Options with several values evolve."""

    width: int
    tail: str
    skip: str
    frame: str
    symmetry: int
    channels: int


class SubspaceVariant(NamedTuple):
    """A `Variant` that admits only the block `types` of one subspace."""

    types: str
    width: int
    tail: str
    skip: str
    frame: str
    symmetry: int
    channels: int


def _get_options(variant: Variant | SubspaceVariant) -> dict[str, Any]:
    return {option: getattr(variant, option) for option in Variant._fields}


class SearchSpace:
    """Chains of `min_active` to `slots` blocks. `kinds` holds block names, block configurations or block types.

    An option with several values, as in `width=[8, 16, 24]`, evolves. `variants` lists the valid combinations of
    options, and `fits[variant, kind]` says whether a variant is compatible with a kind. A problem sets `channels` to
    its evaluator's. With `same_width`, `width` overrides the output channels of every built-in block.

    `subspaces` restricts the combinations of block types, width and symmetry to those listed, each as a text like
    "types=XH width=16 symmetry=4". A type that no subspace lists is allowed in all of them.
    """

    def __init__(
        self,
        kinds: Iterable[str | BlockKind | BlockType] = (DenseBlocks(),),
        *,
        slots: int = 20,
        min_active: int = 5,
        width: int | Sequence[int] = 32,
        tail: str | Sequence[str] = "lean",
        skip: str | Sequence[str] = "bicubic",
        frame: str | Sequence[str] = "full",
        symmetry: int | Sequence[int] = 1,
        channels: int = 3,
        same_width: bool = False,
        subspaces: Sequence[str] = (),
    ) -> None:
        registry = BlockRegistry()
        sources = [registry.parse_config(source) if isinstance(source, str) else source for source in kinds]
        block_configs = kinds_of(sources)
        self.slots = slots
        self.min_active = min_active
        self.same_width = same_width
        self.options: dict[str, tuple[Any, ...]] = {}
        for option, values in zip(Variant._fields, (width, tail, skip, frame, symmetry, int(channels)), strict=True):
            self.options[option] = tuple(dict.fromkeys(np.ravel(values).tolist()))
            if not self.options[option]:
                raise InputError(f"A space needs a {option}, got {values!r}. Give one or more values, or omit it.")
        self.subspaces = tuple(map(Subspace.parse, subspaces))
        self._check_subspaces()
        self._exact_blocks = {block_config for subspace in self.subspaces for block_config in subspace.exact_blocks}
        min_width = min(self.options["width"])
        self.kinds = tuple(dict.fromkeys(self._apply_width(block_config, min_width) for block_config in block_configs))
        self._check_size()
        self.variants, self.fits = self._find_valid_variants()

    def _check_subspaces(self) -> None:
        for option in ("width", "symmetry") if self.subspaces else ():
            subspace_values = sorted({getattr(subspace, option) for subspace in self.subspaces})
            if subspace_values != sorted(self.options[option]):
                raise InputError(
                    f"{option} must have the values of the subspaces, {subspace_values}, "
                    f"got {list(self.options[option])}."
                )

    def _check_size(self) -> None:
        if not 1 <= len(self.kinds) <= MAX_BLOCK_CONFIGS:
            raise InputError(f"A space needs 1 to {MAX_BLOCK_CONFIGS:,} block kinds, got {len(self.kinds):,}.")
        if not 1 <= self.min_active <= self.slots <= MAX_BLOCKS:
            raise InputError(
                f"A space needs 1 <= min_active <= slots <= {MAX_BLOCKS}, "
                f"got min_active={self.min_active} and slots={self.slots}."
            )
        max_variant_count = min(MAX_VARIANTS, MAX_CONFIG_VARIANT_PAIRS // len(self.kinds))
        variant_count = prod(map(len, self.options.values()))
        if variant_count > max_variant_count:
            raise InputError(
                f"The options of this space can have at most {max_variant_count} combinations, got {variant_count:,}. "
                "Give fewer values."
            )

    def _apply_width(self, block_config: BlockKind, width: int) -> BlockKind:
        if self.same_width and not is_custom(block_config) and block_config not in self._exact_blocks:
            return replace(block_config, out=width)  # type: ignore[type-var]
        return block_config

    def get_block_config(self, config_index: int, variant: int = 0) -> BlockKind:
        return self._apply_width(self.kinds[config_index], self.variants[variant].width)

    def allows_type(self, variant: Variant | SubspaceVariant, type_name: str) -> bool:
        """Return whether the subspace of `variant`, if it has one, admits blocks of the type `type_name`."""
        if not isinstance(variant, SubspaceVariant) or type_name in set(variant.types):
            return True
        return not any(type_name in set(subspace.types) for subspace in self.subspaces)

    def _generate_variants(self) -> Iterator[tuple[Variant | SubspaceVariant, set[BlockKind]]]:
        """Yield each combination of options, and the exact blocks of other subspaces, which it excludes."""
        variants = list(map(Variant._make, product(*self.options.values())))
        if not self.subspaces:
            yield from ((variant, set()) for variant in variants)
        for subspace, variant in product(self.subspaces, variants):
            if (variant.width, variant.symmetry) == (subspace.width, subspace.symmetry):
                yield SubspaceVariant(subspace.types, *variant), self._exact_blocks - set(subspace.exact_blocks)

    def _find_valid_variants(self) -> tuple[tuple[Variant | SubspaceVariant, ...], np.ndarray]:
        """Return the variants that are compatible with some block, and their (variants, kinds) compatibility matrix.

        Raise `InputError` if a block configuration or an option value occurs in no valid combination.
        """
        compatibility: dict[Variant | SubspaceVariant, list[bool]] = {}
        # A choice is a block configuration or an (option, value) pair.
        first_errors: dict[Any, InputError] = {}
        valid_choices: set[Any] = set()
        for variant, excluded_configs in self._generate_variants():
            options = _get_options(variant)
            compatibility[variant] = []
            for block_config in self.kinds:
                if block_config in excluded_configs or not self.allows_type(variant, get_type_name(block_config)):
                    compatibility[variant].append(False)
                    continue
                choices = [block_config, *options.items()]
                try:
                    Architecture((self._apply_width(block_config, variant.width),), **options)
                except InputError as error:
                    for choice in choices:
                        first_errors.setdefault(choice, error)
                    compatibility[variant].append(False)
                else:
                    valid_choices.update(choices)
                    compatibility[variant].append(True)
        for choice, first_error in first_errors.items():
            if choice not in valid_choices:
                raise first_error
        variants = tuple(variant for variant, row in compatibility.items() if any(row))
        return variants, np.array([compatibility[variant] for variant in variants])

    def _get_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {"kinds": self.kinds, "slots": self.slots, "min_active": self.min_active}
        for option, values in self.options.items():
            arguments[option] = values if len(values) > 1 else values[0]
        if self.same_width:
            arguments["same_width"] = True
        if self.subspaces:
            arguments["subspaces"] = tuple(map(str, self.subspaces))
        return arguments

    @staticmethod
    def from_name(space: str | SearchSpace) -> SearchSpace:
        if isinstance(space, SearchSpace):
            return space
        if space not in SPACES:
            raise InputError(f"There is no space '{space}'. {format_suggestion(space, SPACES)}")
        return SPACES[space]

    def settings(self) -> dict[str, Any]:
        """Return the constructor arguments of this space, with block names in place of configurations."""
        return self._get_arguments() | {"kinds": [block_config.name for block_config in self.kinds]}

    def recorded(self) -> dict[str, Any]:
        """Return the settings and custom block digests that must be unchanged for a search to resume."""
        settings = {
            f"space {name}": value for name, value in self.settings().items() if IMPLICIT_OPTIONS.get(name) != value
        }
        input_widths = sorted({*self.options["width"], *(block_config.out for block_config in self.kinds)})
        return settings | compute_definition_digests(product(self.kinds, input_widths))

    def parse(self, text: str | Architecture) -> Architecture:
        """Parse `text` as `Architecture.parse` does, with the custom blocks of this space."""
        custom_configs = [block_config for block_config in self.kinds if is_custom(block_config)]
        return Architecture.parse(text, custom_configs)

    def replace(self, **changes: Any) -> SearchSpace:
        """Return this space with `changes` to its arguments.

        A subset of the widths selects their subspaces. A new width, a symmetry or `same_width=False` removes them all.
        """
        arguments = self._get_arguments() | changes
        if self.subspaces and "subspaces" not in changes:
            widths = set(np.ravel(arguments["width"]).tolist())
            retained = [subspace for subspace in self.subspaces if subspace.width in widths]
            if "symmetry" in changes or not arguments["same_width"] or not widths <= set(self.options["width"]):
                retained = []
            if retained:
                arguments["symmetry"] = [subspace.symmetry for subspace in retained]
            arguments["subspaces"] = list(map(str, retained))
        return SearchSpace(**arguments)

    def build_architecture(self, chain: Chain, variant: int = 0) -> Architecture:
        block_configs = tuple(self.get_block_config(config_index, variant) for config_index in chain)
        return Architecture(block_configs, **_get_options(self.variants[variant]))

    def searched_text(self, architecture: Architecture) -> str:
        """Return the text of the blocks of `architecture`, and of its options that evolve in this space."""
        evolving_options = [option for option, values in self.options.items() if len(values) > 1]
        option_texts = [f"{option}={getattr(architecture, option)}" for option in evolving_options]
        return " ".join([architecture.chain, *option_texts])

    def decode(self, genome: np.ndarray) -> Architecture:
        return self.build_architecture(*candidate_of(genome))

    def encode(self, architecture: str | Architecture) -> np.ndarray:
        """Return a genome with the blocks of `architecture`, and the variant that best matches its options."""
        parsed = self._split_deep_blocks(self.parse(architecture))
        if not self.min_active <= len(parsed.blocks) <= self.slots:
            raise InputError(
                f"'{architecture}' has {len(parsed.blocks)} blocks, but the space holds {self.min_active} to "
                f"{self.slots}. Change the architecture or the space."
            )
        explicit_options = set(parse_options(str(architecture), OPTION_TYPES))
        if self.same_width and "width" not in explicit_options:
            parsed = replace(parsed, width=parsed.blocks[0].out)
            explicit_options.add("width")
        chain = self._find_config_indices(parsed)
        weights = {option: _EXPLICIT_OPTION_WEIGHT if option in explicit_options else 1 for option in Variant._fields}
        match_scores = [
            sum(weight for option, weight in weights.items() if getattr(parsed, option) == getattr(variant, option))
            for variant in self.variants
        ]
        is_compatible = self.fits[:, chain].all(axis=1)
        best_variant = int(np.where(is_compatible, match_scores, -1).argmax())
        return encode_genome(chain, self, best_variant)

    def find_candidate(self, architecture: Architecture) -> Candidate | None:
        """Return the candidate with the layers and options of `architecture`, or None if the space has none.

        The number of image channels may differ.
        """
        try:
            candidate = candidate_of(self.encode(architecture))
        except InputError:
            return None
        expected_options = {option: getattr(architecture, option) for option in Variant._fields if option != "channels"}
        has_options = expected_options.items() <= _get_options(self.variants[candidate.variant]).items()
        return candidate if has_options and self.fits[candidate.variant, list(candidate.chain)].all() else None

    def _split_deep_blocks(self, architecture: Architecture) -> Architecture:
        """Return the same network with each sequence of layers split evenly into blocks as deep as the space has."""
        if self.options["frame"] != ("minimal",):
            return architecture
        block_configs: list[BlockKind] = []
        missing_count = self.min_active - len(architecture.blocks)
        for block_config in architecture.blocks:
            parts = self._split_block(block_config, missing_count + 1)
            missing_count -= len(parts) - 1
            block_configs += parts
        return replace(architecture, blocks=tuple(block_configs))

    def _split_block(self, block_config: Any, min_count: int) -> list[BlockKind]:
        """Split `block_config` into the fewest blocks of this space, and at least `min_count`, or return it alone."""
        if not get_family(block_config).is_layer_sequence or block_config in self._exact_blocks:
            return [block_config]
        layer_count = block_config.layers
        for part_count in range(min(max(min_count, 1), layer_count), layer_count + 1):
            depths = [ceil((layer_count - index) / part_count) for index in range(part_count)]
            parts = {depth: replace(block_config, layers=depth) for depth in set(depths)}
            if all(self._apply_width(part, min(self.options["width"])) in self.kinds for part in parts.values()):
                return [parts[depth] for depth in depths]
        return [block_config]

    def _find_config_indices(self, architecture: Architecture) -> list[int]:
        widths = self.options["width"]
        width = architecture.width if architecture.width in widths else widths[0]
        block_configs = [self._apply_width(block_config, width) for block_config in self.kinds]
        for block_config in architecture.blocks:
            if block_config not in block_configs:
                raise InputError(
                    f"Block {block_config.name} is not in the space. Change the architecture or the space."
                )
        return list(map(block_configs.index, architecture.blocks))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SearchSpace) and self._get_arguments() == other._get_arguments()

    def __repr__(self) -> str:
        option_texts = [
            f"{option}={'|'.join(map(str, values))}"
            for option, values in self.options.items()
            if values != (IMPLICIT_OPTIONS.get(option),)
        ]
        return f"{len(self.kinds)} kinds, {self.min_active} to {self.slots} blocks, {' '.join(option_texts)}"


def _build_minimal_space(*block_types: BlockType, slots: int, widths: Sequence[int]) -> SearchSpace:
    return SearchSpace(
        block_types, slots=slots, min_active=1, width=widths, frame="minimal", symmetry=8, same_width=True
    )


_WIDTHS = 8, 16, 24, 32, 48, 64, 96
SPACES = {
    "gated": SearchSpace(**describe_neighborhood(list_pretrained_architectures(include_plain=False))),
    "mixed": SearchSpace(**describe_neighborhood(list_pretrained_architectures(include_plain=True))),
    "light": _build_minimal_space(GatedBlocks(layers=(1, 2)), SingleBlocks(layers=(1, 2)), slots=4, widths=_WIDTHS[:4]),
    "general": _build_minimal_space(GatedBlocks(), SingleBlocks(), slots=8, widths=_WIDTHS),
    "plain": _build_minimal_space(SingleBlocks(), slots=8, widths=_WIDTHS),
    "tiny": SearchSpace([DenseBlocks("SGC", (2, 4), (16, 24), (16, 24), (1, 2))], slots=4, min_active=1, width=24),
    "small": SearchSpace([DenseBlocks("SGC", (4, 6), (16, 24, 32), (16, 24, 32), (1, 2))], slots=8, min_active=2),
    "full": SearchSpace(),
    "modern": SearchSpace([ModernBlocks()], slots=10, min_active=2),
    "paper": SearchSpace(tail="paper", skip="none"),
}
