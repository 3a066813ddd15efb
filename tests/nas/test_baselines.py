"""The default spaces, and the hand-designed baselines that every search is compared with."""

import zlib

import numpy as np
import pandas as pd
import pytest
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.population import Population
from pymoo.optimize import minimize
from scipy.stats import kstest

import sr_moo
from sr_moo import Architecture, Evaluation, InputError
from sr_moo.evaluation.objective_spec import ObjectiveSpec
from sr_moo.networks import SRNetwork, count_cost
from sr_moo.operators import BlockCrossover, BlockSampling, BudgetRepair, GuidedMutation
from sr_moo.problems import ConstrainedSRProblem, SRProblem
from sr_moo.reports.summary import describe_baseline_comparison
from sr_moo.runs.baseline_comparison import select_matched_pair
from sr_moo.space import SPACES
from sr_moo.space.baselines import select_baselines
from sr_moo.space.genome import candidate_of


class BiasedEvaluator:
    """An evaluator whose PSNR grows with size. Blocks that no baseline has add `bonus`, and a per-seed `noise`."""

    scale, steps, seed = 2, 1, 0

    def __init__(self, bonus=0.0, noise=0.0):
        self.bonus, self.noise = bonus, noise

    def evaluate(self, request):
        blocks = request.architecture.blocks
        differs_from_baselines = any(block.kernel != 3 or getattr(block, "widening", 4) != 4 for block in blocks)
        seed_noise = self.noise * (-1) ** request.seed * differs_from_baselines
        size = np.log(request.architecture.cost(2).multi_adds) / 1000
        return Evaluation(
            psnr=30 + size + self.bonus * differs_from_baselines + seed_noise,
            credits=[0.1] * len(blocks),
            model=b"weights",
        )


class FakeLatencyMeter:
    name = "a formula"

    def measure(self, architecture, scale):
        cost_weights = [5 if block.type == "X" else 1 for block in architecture.blocks]
        weighted_multi_adds = sum(
            weight * cost.multi_adds
            for weight, cost in zip(cost_weights, architecture.compute_block_costs(scale), strict=True)
        )
        return (2e-3 + weighted_multi_adds * 1e-11) * (1 + zlib.crc32(str(architecture).encode()) / 2**32 / 20)


@pytest.mark.parametrize(("limit", "count", "small_size", "large_size"), [(None, 60, 3e3, 1e6), ("10K", 30, 2e3, 9e3)])
def test_sampled_sizes_are_log_uniform(limit, count, small_size, large_size):
    problem = SRProblem(BiasedEvaluator(), "general", max_params=limit)
    networks = list(map(problem.decode, BlockSampling().do(problem, count, seed=1).get("X")))
    sizes = np.log([network.cost(2).params for network in networks])
    assert len(set(networks)) == count and sizes.min() < np.log(small_size) and sizes.max() > np.log(large_size)
    assert kstest((sizes - sizes.min()) / np.ptp(sizes), "uniform").statistic < 0.12


def test_blocks_have_the_network_width_and_sizes_match_fvcore():
    problem = SRProblem(BiasedEvaluator(), "light")
    for genome in BlockSampling().do(problem, 4, seed=0).get("X"):
        network = problem.decode(genome)
        assert {block.out for block in network.blocks} == {network.width}
        assert problem.decode(problem.space.encode(network.chain)) == network
        counted = count_cost(SRNetwork(network))
        assert problem.evaluate(genome)[0][1:].tolist() == [counted.params, counted.multi_adds]
    with pytest.raises(InputError, match="X_1_4_3_24 is not in the space"):
        problem.space.encode("X_1_4_3_16 X_1_4_3_24")


@pytest.mark.parametrize(
    ("limit", "pretrained", "layers", "width"), [("6.3G", "nano", 11, 16), ("21.8G", "micro", 12, 32)]
)
def test_first_baseline_matches_the_pretrained_model_of_its_cost(limit, pretrained, layers, width):
    problem = SRProblem(BiasedEvaluator(), "general", max_multi_adds=limit)
    gated, plain, smaller = (
        problem.space.build_architecture(*candidate) for candidate in select_baselines(problem.space, problem.budget, 3)
    )
    assert gated.cost(2) == Architecture.parse(pretrained).cost(2)
    assert (sum(block.layers for block in gated.blocks), gated.width) == (layers, width)
    assert {block.type for block in plain.blocks} == {"L"}
    assert 0.8 < plain.cost(2).multi_adds / gated.cost(2).multi_adds < 1.1
    assert smaller.cost(2).multi_adds <= gated.cost(2).multi_adds / 4


@pytest.mark.parametrize("space", SPACES)
def test_every_space_has_baselines_within_a_limit(space):
    problem = SRProblem(BiasedEvaluator(), space, max_params="400K")
    candidates = select_baselines(problem.space, problem.budget, 3)
    assert candidates and all(
        problem.space.build_architecture(*candidate).cost(2).params < 400_000 for candidate in candidates
    )


def test_latency_limit_sizes_the_baselines_and_few_offspring_violate_it():
    problem = ConstrainedSRProblem(BiasedEvaluator(), "general", latency=FakeLatencyMeter(), max_latency="20ms")
    candidates = select_baselines(
        problem.space, problem.budget, 2, lambda candidate: problem.measure_latency(candidate) >= 0.02
    )
    assert all(0.015 < problem.measure_latency(candidate) < 0.02 for candidate in candidates) and len(candidates) == 2
    algorithm = NSGA2(10, sampling=BlockSampling(), crossover=BlockCrossover(), mutation=GuidedMutation())
    result = minimize(problem, algorithm, ("n_gen", 4), seed=0)
    assert len(problem.runner.evaluations) > 0.8 * result.algorithm.evaluator.n_eval


@pytest.mark.parametrize("problem_class", [SRProblem, ConstrainedSRProblem])
def test_initial_population_without_baselines_mostly_satisfies_a_latency_limit(problem_class):
    problem = problem_class(BiasedEvaluator(), "general", latency=FakeLatencyMeter(), max_latency="20ms")
    networks = map(problem.decode, BlockSampling().do(problem, 20, seed=0).get("X"))
    assert sum(FakeLatencyMeter().measure(network, 2) < 0.02 for network in networks) >= 15


@pytest.mark.parametrize(
    ("evaluator", "expected_text"),
    [
        (BiasedEvaluator(bonus=0.2), "beats the best hand-designed network (1: X_3_4_3_16"),
        (BiasedEvaluator(bonus=-0.2), "did not beat"),
        (BiasedEvaluator(bonus=0.05, noise=0.04), "may be noise. Between two seeds, the gap differs by 0.080 dB"),
    ],
)
def test_search_reports_whether_it_outperformed_its_baselines(tmp_path, evaluator, expected_text):
    settings = {"space": "general", "max_multi_adds": "6G", "algorithm": "ga", "generations": 2, "final_steps": 4}
    result = sr_moo.search(out=tmp_path, evaluator=evaluator, verbose=False, **settings)
    table, front = (pd.read_csv(tmp_path / name) for name in ("baselines.csv", "front.csv"))
    assert list(table) == list(front) and sorted(table["id"]) == [1, 2, 3] and set(table["generation"]) == {1}
    assert expected_text in describe_baseline_comparison(result) and result.versus.network > 3
    assert not list((tmp_path / "models").glob("*repeat*"))


def test_matched_network_costs_no_more_than_its_baseline(tmp_path):
    result = sr_moo.search(out=tmp_path, evaluator=BiasedEvaluator(bonus=0.2), space="light", verbose=False)
    network, baseline = (result.pick(network_id) for network_id in (result.versus.network, result.versus.baseline))
    assert network["params"] <= baseline["params"] and network["multi_adds"] <= baseline["multi_adds"]
    assert result.versus.leads == [
        pytest.approx(network["psnr"] - baseline["psnr"])
    ] and "one seed" in describe_baseline_comparison(result)


def test_baseline_split_into_other_blocks_is_not_matched():
    chains = "X_1_4_3_8 X_2_4_3_8 L_2_3_8", "X_3_4_3_8 L_1_3_8 L_1_3_8", "X_2_4_3_8 L_2_3_8"
    texts = [str(Architecture.parse(f"{chain} width=8 frame=minimal")) for chain in chains]
    rows = pd.DataFrame({"architecture": texts, "psnr": [33, 32, 31], "params": 1, "multi_adds": 1, "id": [1, 2, 3]})
    assert select_matched_pair(ObjectiveSpec.parse(), rows, [texts[1]], within_limits=True)["id"].tolist() == [3, 2]


def test_baselines_can_be_disabled(tmp_path):
    result = sr_moo.search(
        out=tmp_path, evaluator=BiasedEvaluator(), space="light", baselines=0, generations=1, verbose=False
    )
    assert (
        result.baselines.empty
        and describe_baseline_comparison(result) is None
        and not (tmp_path / "baselines.csv").exists()
    )


def test_latency_repair_keeps_the_width_of_a_slightly_slow_network():
    problem = ConstrainedSRProblem(BiasedEvaluator(), "general", latency=FakeLatencyMeter(), max_latency="50ms")
    BlockSampling().do(problem, 2, seed=0)
    genome = problem.space.encode("L_3_3_16 L_3_3_16 L_3_3_16 L_1_3_16")
    assert 1 < problem.latency_model.predict_latency_ratio(candidate_of(genome)) < 1.5
    repaired = BudgetRepair().do(problem, Population.new(X=np.array([genome] * 60)), random_state=0).get("X")
    assert {problem.decode(genome).width for genome in repaired} == {16}
    assert all(problem.latency_model.predict_latency_ratio(candidate_of(genome)) < 1 for genome in repaired)
