"""Sampling of the initial population."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from pymoo.core.problem import Problem
from pymoo.core.sampling import Sampling

from sr_moo.operators.duplicates import sample_unique_genome
from sr_moo.operators.repair import repair_genome
from sr_moo.operators.variables import check_slots
from sr_moo.space.genome import candidate_of, get_slot_genes, get_variant_gene
from sr_moo.utils.errors import InputError

_MIN_POOL_SIZE = 400
_POOL_SIZE_PER_SAMPLE = 3


class BlockSampling(Sampling):
    """The networks of `start_from`, then distinct feasible networks with uniformly random depth, blocks and options.

    With several objectives, in a space whose blocks follow its width, it uses stratified sampling over the logarithm
    of the parameter count.
    """

    def __init__(self, start_from: Iterable[Any] = ()) -> None:
        super().__init__()
        self.start_from = [start_from] if isinstance(start_from, str) else list(start_from)

    def given(self, problem: Problem, n_samples: int) -> list[np.ndarray]:
        """Return the genomes of `start_from`. Raise `InputError` if one is infeasible or they exceed `n_samples`."""
        check_slots(problem)
        encoded = [problem.space.encode(solution) for solution in self.start_from]
        genomes = {candidate_of(genome): genome for genome in encoded}
        if len(genomes) > n_samples:
            raise InputError(
                f"start_from has {len(genomes)} architectures, which do not fit a population of {n_samples}. "
                "Increase the population, or pass fewer architectures."
            )
        constraints = getattr(problem, "budget", None)
        for candidate in genomes:
            if constraints is not None and not constraints.is_feasible(*candidate):
                params, multi_adds = constraints.cost(*candidate)
                architecture = problem.space.build_architecture(*candidate)
                raise InputError(
                    f"'{architecture.chain}' in start_from is over the limits, with {params:,} parameters and "
                    f"{multi_adds:,} Multi-Adds. Increase the limits, or start from another network."
                )
        return list(genomes.values())

    def _do(self, problem: Problem, n_samples: int, *, random_state: np.random.Generator, **_kwargs: Any) -> np.ndarray:
        genomes = self.given(problem, n_samples)
        sample_genome = partial(_sample_genome, problem, random_state)

        # Fit the latency model first: without it, most of the initial population would exceed the latency limit.
        latency_model = getattr(problem, "latency_model", None)
        if latency_model is not None:
            for _ in range(latency_model.missing_measurement_count):
                problem.measure_latency(candidate_of(sample_genome()))

        batch = set(map(candidate_of, genomes))
        count = n_samples - len(genomes)
        if problem.n_obj == 1 or not getattr(problem.space, "same_width", False):
            return np.array(genomes + [sample_unique_genome(sample_genome, batch) for _ in range(count)])

        samples = [sample_genome() for _ in range(max(_MIN_POOL_SIZE, _POOL_SIZE_PER_SAMPLE * count))]
        distinct_samples = {candidate_of(genome): genome for genome in samples}
        pool = [genome for candidate, genome in distinct_samples.items() if candidate not in batch]
        log_params = np.log([problem.budget.cost(*candidate_of(genome))[0] for genome in pool])
        selected = [pool[index] for index in _sample_stratified(log_params, min(count, len(pool)), random_state)]
        return np.array(genomes + selected + [sample_genome() for _ in range(count - len(selected))])


def _sample_genome(problem: Problem, rng: np.random.Generator) -> np.ndarray:
    space = problem.space
    genome = np.zeros(problem.n_var, dtype=int)
    states, choices = get_slot_genes(genome)
    slot_order = rng.permutation(space.slots)
    active_count = rng.integers(space.min_active, space.slots + 1)
    states[slot_order[:active_count]] = 1
    choices[:] = rng.integers(len(space.kinds), size=space.slots)
    variant_gene = get_variant_gene(genome)
    variant_gene[:] = rng.integers(len(space.variants), size=variant_gene.size)
    return repair_genome(problem, genome, rng)


def _sample_stratified(values: np.ndarray, count: int, rng: np.random.Generator) -> Iterator[int]:
    """Yield `count` distinct indices of `values`, each nearest to a random point in one of `count` equal strata."""
    remaining = values.copy()
    for fraction in (rng.permutation(count) + rng.random(count)) / max(count, 1):
        nearest_index = int(np.abs(remaining - values.min() - fraction * np.ptp(values)).argmin())
        yield nearest_index
        remaining[nearest_index] = np.inf
