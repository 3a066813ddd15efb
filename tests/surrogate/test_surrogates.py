"""The contract of every registered surrogate, and the selection of one by name."""

import numpy as np
import pytest
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.optimize import minimize

from sr_moo import InputError
from sr_moo.operators import BlockCrossover, BlockSampling, GuidedGA, GuidedMutation
from sr_moo.problems import SlotProblem
from sr_moo.problems.slots import SlotSpace
from sr_moo.space.genome import Candidate
from sr_moo.surrogate.protocol import Surrogate
from sr_moo.surrogate.registry import SURROGATES

POPULATION_SIZE = 8


class ChainSumSurrogate(Surrogate):
    """A toy surrogate that ignores its targets, and predicts the sum of a candidate's choices for each of them."""

    sign = 1

    def __init__(self, space, candidates, targets):
        self.target_count = targets.shape[1]

    def predict(self, candidates):
        mean = np.array([[self.sign * sum(candidate.chain)] * self.target_count for candidate in candidates], float)
        return mean, np.zeros_like(mean)


class NegatedChainSumSurrogate(ChainSumSurrogate):
    sign = -1


class UninformativeProblem(SlotProblem):
    """A problem whose objectives and credits favor no choice, so that only the surrogate can."""

    def __init__(self, n_obj):
        super().__init__(range(10), slots=6, n_obj=n_obj)
        self.solutions = []

    def score(self, chosen):
        self.solutions.append(chosen)
        return {"F": [len(self.solutions) % 2] * self.n_obj, "credits": [0] * len(chosen)}


@pytest.mark.parametrize(("algorithm_class", "objective_count"), [(GuidedGA, 1), (NSGA2, 2)])
def test_registered_surrogate_controls_prescreening(monkeypatch, algorithm_class, objective_count):
    monkeypatch.setitem(SURROGATES, "chain_sum", ChainSumSurrogate)
    monkeypatch.setitem(SURROGATES, "negated_chain_sum", NegatedChainSumSurrogate)

    def compute_offspring_means(surrogate):
        mutation = GuidedMutation(prob_var=0.5, surrogate=surrogate)
        algorithm = algorithm_class(
            pop_size=POPULATION_SIZE, sampling=BlockSampling(), crossover=BlockCrossover(), mutation=mutation
        )
        result = minimize(UninformativeProblem(objective_count), algorithm, ("n_gen", 2), seed=1)
        # GuidedGA generates the first half by crossover and the second by mutation.
        return np.reshape(result.problem.solutions[POPULATION_SIZE:], (2, -1)).mean(axis=1)

    assert (compute_offspring_means("chain_sum") + 1.5 < compute_offspring_means("negated_chain_sum")).all()


@pytest.mark.parametrize("name", ["gausian_process", None, ["gaussian_process"]])
def test_unregistered_surrogate_is_rejected(name):
    with pytest.raises(InputError, match=r"surrogate must be a registered name or .*, got .*gaussian_process"):
        GuidedMutation(surrogate=name)


@pytest.mark.parametrize("name", SURROGATES)
def test_surrogate_follows_the_protocol(name):
    space = SlotSpace(kinds=("a", "b", "c"), slots=4, min_active=1)
    candidates = [Candidate(chain) for chain in [(0,), (1, 2), (2, 2, 0), (0, 1, 2, 1), (1,)]]
    targets = np.arange(8.0).reshape(4, 2)
    surrogate = SURROGATES[name](space, candidates[:4], targets)
    mean, standard_deviation = surrogate.predict(candidates)
    assert mean.shape == standard_deviation.shape == (5, 2)
    assert np.isfinite(mean).all() and (standard_deviation >= 0).all()
    credits = surrogate.compute_credits()
    assert credits is None or credits.shape == (2, 3, 4)
