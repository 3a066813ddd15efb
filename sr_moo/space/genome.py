"""The genome encoding: a flat integer array with two genes per slot, its on/off state and its block config index.

If an option of the space has several values, one final gene indexes the space's `variants`, the valid combinations of
option values.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

Chain = tuple[int, ...]  # The indices into `space.kinds` of the active slots.


class Candidate(NamedTuple):
    """The phenotype of a genome. Genomes with equal candidates are duplicates."""

    chain: Chain
    variant: int = 0


class GenomeSpace(Protocol):
    """The attributes of a problem's `space` that the operators read."""

    @property
    def kinds(self) -> Sequence[Any]: ...
    @property
    def variants(self) -> Sequence[tuple[Hashable, ...]]: ...
    @property
    def slots(self) -> int: ...
    @property
    def min_active(self) -> int: ...


def get_genome_bounds(space: GenomeSpace) -> dict[str, Any]:
    """Return the keyword arguments that describe the genomes of `space` to pymoo's `Problem`."""
    upper_bounds = [1, len(space.kinds) - 1] * space.slots
    if len(space.variants) > 1:
        upper_bounds.append(len(space.variants) - 1)
    return {"n_var": len(upper_bounds), "xl": 0, "xu": np.array(upper_bounds), "vtype": int}


def get_slot_genes(genome: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return writable (..., slots) views of the states and the block config indices in `genome`, of (..., n_var)."""
    return genome[..., 0:-1:2], genome[..., 1::2]


def get_variant_gene(genome: np.ndarray) -> np.ndarray:
    """Return a writable view of the variant gene of `genome`. Its shape is (1,), or (0,) if there is one variant."""
    return genome[len(genome) // 2 * 2 :]


def encode_genome(chain: Sequence[int], space: GenomeSpace, variant: int = 0) -> np.ndarray:
    """Return the (n_var,) genome with `chain` in its first slots and the variant index `variant`."""
    genome = np.zeros(get_genome_bounds(space)["n_var"], dtype=int)
    states, config_indices = get_slot_genes(genome)
    states[: len(chain)] = 1
    config_indices[: len(chain)] = chain
    get_variant_gene(genome)[:] = variant
    return genome


def candidate_of(genome: np.ndarray) -> Candidate:
    """Decode the (n_var,) `genome`, whose genes are rounded to integers."""
    genome = np.rint(genome).astype(int)
    states, config_indices = get_slot_genes(genome)
    chain = tuple(config_indices[states == 1].tolist())
    return Candidate(chain, *get_variant_gene(genome).tolist())


def decode_chain(genome: np.ndarray) -> Chain:
    """Return the block config indices in the active slots of `genome`."""
    return candidate_of(genome).chain
