"""The guided genetic algorithm: algorithm 1 of the ESRN paper."""

import math
from typing import Any

import numpy as np
from pymoo.algorithms.base.genetic import GeneticAlgorithm
from pymoo.algorithms.soo.nonconvex.ga import FitnessSurvival
from pymoo.core.crossover import Crossover
from pymoo.core.mutation import Mutation
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.core.sampling import Sampling
from pymoo.core.selection import Selection
from pymoo.util.display.single import SingleObjectiveOutput

from sr_moo.operators.archive import update_archive
from sr_moo.operators.crossover import BlockCrossover
from sr_moo.operators.duplicates import NetworkDuplicateElimination
from sr_moo.operators.mutation import GuidedMutation
from sr_moo.operators.prescreening import prescreen_offspring
from sr_moo.operators.sampling import BlockSampling
from sr_moo.operators.selection import RouletteSelection
from sr_moo.operators.variables import check_slots
from sr_moo.space.genome import candidate_of
from sr_moo.utils.errors import InputError

_MAX_MATING_ROUNDS = 20


class GuidedGA(GeneticAlgorithm):
    """A genetic algorithm with elitism. Half of the offspring are mutated elites, and half come from crossover.

    `pop` holds the latest offspring and the previous elites. `n_elites` defaults to half of `pop_size`, and
    `selection` to roulette wheel selection.
    """

    def __init__(
        self,
        pop_size: int = 16,
        n_elites: int | None = None,
        sampling: Sampling | None = None,
        selection: Selection | None = None,
        crossover: Crossover | None = None,
        mutation: Mutation | None = None,
        **pymoo_options: Any,
    ) -> None:
        pymoo_options.setdefault("output", SingleObjectiveOutput())
        pymoo_options.setdefault("eliminate_duplicates", NetworkDuplicateElimination())
        super().__init__(
            pop_size=pop_size,
            sampling=BlockSampling() if sampling is None else sampling,
            selection=selection or RouletteSelection(),
            crossover=crossover or BlockCrossover(prob=1.0),
            mutation=mutation or GuidedMutation(),
            survival=FitnessSurvival(),
            **pymoo_options,
        )
        self.n_elites = max(pop_size // 2, 1) if n_elites is None else n_elites
        if self.n_elites < 1:
            raise InputError(f"n_elites must be at least 1, got {n_elites!r}.")

    @property
    def elites(self) -> Population:
        return self.survival.do(self.problem, self.pop, n_survive=self.n_elites)

    def _setup(self, problem: Problem, **_: Any) -> None:
        check_slots(problem)
        if problem.n_obj != 1:
            raise InputError(
                f"GuidedGA takes one objective, got n_obj={problem.n_obj}. "
                "Use ConstrainedSRProblem, or NSGA2 for a Pareto front."
            )

    def _infill(self) -> Population | None:
        context = {"algorithm": self, "random_state": self.random_state}
        problem, mating = self.problem, self.mating
        elite_genomes = self.elites.get("X")
        archive = update_archive(self)
        offspring = Population.empty()

        def generate_by_crossover(count: int) -> Population:
            is_guided = isinstance(mating.mutation, GuidedMutation)
            samples_per_child = mating.mutation.draws(archive, count) if is_guided else 1
            pair_count = math.ceil(count * samples_per_child / 2)
            parents = mating.selection(problem, self.pop, pair_count, n_parents=mating.crossover.n_parents, **context)
            pool = mating.crossover(problem, parents, **context)
            if samples_per_child > 1:
                factory = mating.mutation.surrogate_factory
                return pool[prescreen_offspring(problem, archive, factory, pool.get("X"), count)]
            return pool

        def generate_by_mutation(count: int) -> Population:
            elite_indices = np.resize(self.random_state.permutation(len(elite_genomes)), count)
            pending = {candidate_of(child.X) for child in offspring}
            return mating.mutation(problem, Population.new(X=elite_genomes[elite_indices]), pending=pending, **context)

        # Mutation is last, so that it also makes up for any shortage of new offspring from crossover.
        stages = (generate_by_crossover, self.n_offsprings // 2), (generate_by_mutation, self.n_offsprings)
        for generate_offspring, target_count in stages:
            for _ in range(_MAX_MATING_ROUNDS):
                missing_count = target_count - len(offspring)
                if missing_count == 0:
                    break
                batch = self.repair(problem, generate_offspring(missing_count), **context)
                batch = self.eliminate_duplicates.do(batch, offspring)
                new_rows = [row for row, child in enumerate(batch) if candidate_of(child.X) not in archive.evaluated]
                offspring = Population.merge(offspring, batch[new_rows[:missing_count]])
        if len(offspring) == 0:
            self.termination.force_termination = True
            return None
        return offspring

    def _advance(self, infills: Population | None = None, **_: Any) -> None:
        if infills is not None:
            self.pop: Population = Population.merge(self.elites, infills)
