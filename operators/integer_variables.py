"""Guided and random mutation on a plain pymoo problem with integer variables: a radio channel for each mast."""

import numpy as np
from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.core.problem import ElementwiseProblem
from pymoo.operators.crossover.ux import UniformCrossover
from pymoo.operators.sampling.rnd import IntegerRandomSampling
from pymoo.optimize import minimize

from sr_moo.operators import GuidedMutation, RandomMutation, credit_matrix

MAST_COUNT, CHANNEL_COUNT = 12, 16


class ChannelAssignmentProblem(ElementwiseProblem):
    def __init__(self, seed=0):
        super().__init__(n_var=MAST_COUNT, xl=0, xu=CHANNEL_COUNT - 1, vtype=int)
        rng = np.random.default_rng(seed)
        self.noise = 10 ** rng.uniform(-3, -1, (MAST_COUNT, CHANNEL_COUNT))
        positions = rng.uniform(0, 10, (MAST_COUNT, 2))
        self.coupling = (1 - np.eye(MAST_COUNT)) / (1 + ((positions[:, None] - positions) ** 2).sum(axis=2))

    def _evaluate(self, x, out, *args, **kwargs):
        # A mast receives the noise on its channel, and interference from nearby masts on the same or adjacent channels.
        interference = (self.coupling * 0.1 ** np.abs(x[:, None] - x)).sum(axis=1)
        snr = -10 * np.log10(self.noise[np.arange(MAST_COUNT), x] + interference)
        out["F"] = -snr.mean()
        out["credits"] = snr  # optional: without this line, guided mutation estimates the credits


def run_search(problem, mutation, seed, generations=10):
    algorithm = GA(pop_size=16, sampling=IntegerRandomSampling(), crossover=UniformCrossover(), mutation=mutation)
    return minimize(problem, algorithm, ("n_gen", generations), seed=seed)


if __name__ == "__main__":
    for mutation in (RandomMutation(), GuidedMutation()):
        results = [run_search(ChannelAssignmentProblem(), mutation, seed) for seed in range(3)]
        print(f"{mutation.name}: {np.mean([-result.F[0] for result in results]):.1f} dB signal-to-noise ratio")
    print("The first mast's credit for each channel:", credit_matrix(results[0].algorithm).values[:, 0].round(1))
