"""Duplicate elimination by phenotype, which ignores the genes of inactive slots."""

from collections.abc import Callable, Container

import numpy as np
from pymoo.core.duplicate import DuplicateElimination
from pymoo.core.population import Population

from sr_moo.space.genome import Candidate, candidate_of

_MAX_ATTEMPTS = 30


def sample_unique_genome(
    sample_genome: Callable[[], np.ndarray], batch: set[Candidate], evaluated: Container[Candidate] = ()
) -> np.ndarray:
    """Find a genome that is in neither `batch` nor `evaluated` by rejection sampling, and add it to `batch`.

    After `_MAX_ATTEMPTS` calls of `sample_genome`, the last genome is accepted.
    """
    for _ in range(_MAX_ATTEMPTS):
        genome = sample_genome()
        candidate = candidate_of(genome)
        if candidate not in batch and candidate not in evaluated:
            break
    batch.add(candidate)
    return genome


class NetworkDuplicateElimination(DuplicateElimination):
    """Duplicate elimination that compares decoded networks. pymoo's default compares raw genomes."""

    def _do(self, pop: Population, other: Population | None, is_duplicate: np.ndarray) -> np.ndarray:
        seen = set() if other is None else {candidate_of(individual.X) for individual in other}
        for index, individual in enumerate(pop):
            candidate = candidate_of(individual.X)
            is_duplicate[index] |= candidate in seen
            if other is None:
                seen.add(candidate)
        return is_duplicate
