"""The operators on a problem unrelated to super-resolution: a chain of passive filters that should pass speech."""

from typing import NamedTuple

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.optimize import minimize

from sr_moo.operators import BlockCrossover, BlockSampling, GuidedMutation, NetworkDuplicateElimination
from sr_moo.problems import SlotProblem

FREQUENCIES = np.geomspace(20, 20_000, 200)
PASSBAND = (FREQUENCIES > 300) & (FREQUENCIES < 3400)


class Stage(NamedTuple):
    filter_type: str
    cutoff: int
    order: int

    def compute_power_gain(self):
        ratio = FREQUENCIES / self.cutoff if self.filter_type == "low" else self.cutoff / FREQUENCIES
        return 1 / (1 + ratio ** (2 * self.order))


class FilterChain(SlotProblem):
    def score(self, chosen):
        power_gains = np.cumprod([np.ones_like(FREQUENCIES), *(stage.compute_power_gain() for stage in chosen)], axis=0)
        errors = 10 * np.log10(((power_gains - PASSBAND) ** 2).mean(axis=1))
        # A stage's credit is how much it lowers the error of the stages before it.
        return {"F": [errors[-1], sum(stage.order for stage in chosen)], "credits": -np.diff(errors)}


cutoffs = (100, 200, 300, 600, 1500, 3500, 5000, 9000)
stages = [
    Stage(filter_type, cutoff, order) for filter_type in ("low", "high") for cutoff in cutoffs for order in (1, 2, 4)
]
problem = FilterChain(stages, slots=5, min_active=1, n_obj=2)
algorithm = NSGA2(
    pop_size=12,
    sampling=BlockSampling(),
    crossover=BlockCrossover(),
    mutation=GuidedMutation(),
    eliminate_duplicates=NetworkDuplicateElimination(),
)
result = minimize(problem, algorithm, ("n_gen", 15), seed=1)

for genome, (error, order) in zip(result.X, result.F, strict=True):
    print(f"{error:.1f} dB of error at order {order:.0f}: {[tuple(stage) for stage in problem.decode(genome)]}")
