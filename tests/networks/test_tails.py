from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from helpers import FakeEvaluator
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.optimize import minimize

import sr_moo
from sr_moo import InputError, SearchSpace
from sr_moo.networks import SRNetwork
from sr_moo.operators import BlockCrossover, BlockSampling, GuidedMutation
from sr_moo.problems import SRProblem
from sr_moo.space import SPACES, Budget
from sr_moo.space.genome import candidate_of

SPACE = SPACES["tiny"].replace(tail=["lean", "muxout", "paper"])


class TailBiasedEvaluator(FakeEvaluator):
    def __init__(self, tail):
        super().__init__()
        self.tail = tail

    def evaluate(self, request):
        evaluation = super().evaluate(request)
        return replace(evaluation, psnr=evaluation.psnr + (request.architecture.tail == self.tail))


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_muxout_tail_bias_causes_no_checkerboard(scale):
    tail = SRNetwork("S_1_8_8 tail=muxout", scale).tail
    torch.nn.init.uniform_(tail[2].bias)
    interior = tail(torch.zeros(1, 32, 4, 4))[0, :, 1:-1, 1:-1]
    assert interior.shape == (3, 4 * scale - 2, 4 * scale - 2)
    assert interior.std((1, 2)).max() < 1e-6


def test_cost_constraints_include_tail_cost():
    constraints = Budget(SPACE, 3)
    for blocks, tail in product([(0,), (5, 31, 2)], range(3)):
        architecture = SPACE.build_architecture(blocks, tail)
        assert architecture.tail == SPACE.options["tail"][tail]
        assert candidate_of(SPACE.encode(str(architecture))) == (blocks, tail)
        assert constraints.cost(blocks, tail).tolist() == [architecture.cost(3).params, architecture.cost(3).multi_adds]


@pytest.mark.parametrize("tail", ["lean", "muxout"])
def test_evolution_converges_to_better_tail(tail, tmp_path):
    settings = {"space": {"base": "tiny", "tail": "Lean, muxout"}, "algorithm": "ga", "generations": 6}
    history = sr_moo.search(out=tmp_path, evaluator=TailBiasedEvaluator(tail), verbose=False, **settings).history
    tail_fraction = history["architecture"].str.contains(f"tail={tail}").groupby(history["generation"]).mean()
    assert 0 < tail_fraction[1] < 1
    assert tail_fraction[3:].mean() > 0.85
    assert sr_moo.search(out=tmp_path, evaluator=TailBiasedEvaluator(tail), verbose=False, **settings).finished


def test_infeasible_tail_is_never_trained():
    evaluator, space = FakeEvaluator(), SPACE.replace(tail=["paper", "lean"])
    algorithm = NSGA2(6, BlockSampling(), crossover=BlockCrossover(), mutation=GuidedMutation())
    result = minimize(SRProblem(evaluator, space, max_params="25K"), algorithm, ("n_gen", 3), seed=0)
    assert {architecture.tail for architecture in evaluator.calls} == {"lean"}
    assert np.all(result.pop.get("G") == 0)


def test_start_from_preserves_tail(tmp_path):
    start = "S_2_16_16 tail=paper"
    result = sr_moo.search(out=tmp_path, evaluator=FakeEvaluator(), space=SPACE, start_from=start, verbose=False)
    assert result.history["architecture"][0] == "S_2_16_16 width=24 tail=paper skip=bicubic"


@pytest.mark.parametrize(("tail", "message"), [([], "needs a tail"), (["lean", "muxuot"], "Did you mean 'muxout'")])
def test_invalid_tails_are_rejected(tail, message):
    with pytest.raises(InputError, match=message):
        SearchSpace(tail=tail)
