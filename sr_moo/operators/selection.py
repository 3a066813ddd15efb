"""Parent selection."""

from typing import Any

import numpy as np
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.core.selection import Selection


class RouletteSelection(Selection):
    """Roulette wheel (fitness-proportionate) selection of distinct parents, by the first objective.

    Fitness is the margin over the worst feasible individual (windowing). Raw PSNR would give almost no selection
    pressure: 34.1 and 34.3 would be equally likely.
    """

    def _do(
        self,
        problem: Problem,
        pop: Population,
        n_select: int,
        n_parents: int,
        *,
        random_state: np.random.Generator,
        **_: Any,
    ) -> np.ndarray:
        is_eligible = pop.get("feas") & np.isfinite(pop.get("F")[:, 0])
        if is_eligible.any():
            fitness = -pop.get("F")[:, 0]
        else:  # rank an infeasible population by constraint violation
            fitness = -np.nan_to_num(pop.get("cv"), nan=1e100, posinf=1e100)
            is_eligible = np.ones(len(pop), bool)
        margins = np.where(is_eligible, fitness - fitness[is_eligible].min(), 0)
        weights = margins + np.where(is_eligible, 1e-3, 1e-9) * (margins.max() or 1)
        probabilities = weights / weights.sum()
        parent_indices = [
            random_state.choice(len(pop), n_parents, replace=n_parents > len(pop), p=probabilities)
            for _ in range(n_select)
        ]
        return np.array(parent_indices)
