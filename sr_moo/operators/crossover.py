"""Crossover of block genomes."""

from typing import Any

import numpy as np
from pymoo.core.crossover import Crossover
from pymoo.core.problem import Problem

from sr_moo.operators.options import cross_options
from sr_moo.operators.repair import repair_genome
from sr_moo.operators.variables import check_slots


class BlockCrossover(Crossover):
    """Two-point crossover of slots and uniform crossover of options, applied to a pair with probability `prob`."""

    def __init__(self, prob: float = 0.9) -> None:
        super().__init__(n_parents=2, n_offsprings=2, prob=prob)

    def _do(self, problem: Problem, X: np.ndarray, *, random_state: np.random.Generator, **_: Any) -> np.ndarray:
        check_slots(problem)
        offspring = X.astype(int)
        for mating in range(X.shape[1]):
            cut_points = np.sort(random_state.choice(problem.space.slots + 1, 2, replace=False))
            start, stop = 2 * cut_points  # a slot has two genes
            offspring[:, mating, start:stop] = X[::-1, mating, start:stop]
            cross_options(problem.space, offspring[:, mating], random_state)
            for child in offspring[:, mating]:
                repair_genome(problem, child, random_state)
        return offspring
