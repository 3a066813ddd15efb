import itertools
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import FakeEvaluator
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.algorithms.moo.nsga3 import NSGA3
from pymoo.algorithms.moo.sms import SMSEMOA
from pymoo.algorithms.moo.spea2 import SPEA2
from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.core.population import Population
from pymoo.optimize import minimize
from pymoo.util.ref_dirs import get_reference_directions

from sr_moo import Evaluation, InputError, RunError, SearchSpace, TorchEvaluator
from sr_moo.comparison.trials import run_evolutionary_search
from sr_moo.operators import (
    BlockCrossover,
    BlockSampling,
    BudgetRepair,
    CreditMatrix,
    GuidedGA,
    GuidedMutation,
    NetworkDuplicateElimination,
    RandomMutation,
    RouletteSelection,
    credit_matrix,
)
from sr_moo.operators.credits import compute_selection_probabilities
from sr_moo.problems import ConstrainedSRProblem, SRProblem, TableProblem
from sr_moo.space import SPACES, Budget
from sr_moo.space.genome import decode_chain
from sr_moo.surrogate.feature_encoding import BlockFeatures

SMALL_SPACE = SearchSpace(["S_4_16_16", "S_4_24_16", "G_4_16_16", "C_4_16_16_1", "C_4_24_24_2"], slots=12, min_active=3)


def create_nsga3(**options):
    return NSGA3(get_reference_directions("das-dennis", 3, n_partitions=3), **options)


parametrize_algorithms = pytest.mark.parametrize("algorithm", [NSGA2, create_nsga3, SMSEMOA, SPEA2, GA, GuidedGA])


def create_fast_guided_mutation():
    return GuidedMutation(screen=4)


def run_search(
    algorithm_class,
    mutation=create_fast_guided_mutation,
    evaluator=None,
    space="full",
    seed=1,
    generations=5,
    callback=None,
    **limits,
):
    problem_class = ConstrainedSRProblem if algorithm_class in (GA, GuidedGA) else SRProblem
    problem = problem_class(evaluator or FakeEvaluator(), space, **limits)
    algorithm = algorithm_class(pop_size=12, sampling=BlockSampling(), crossover=BlockCrossover(), mutation=mutation())
    return minimize(
        problem, algorithm, ("n_gen", generations), seed=seed, **({"callback": callback} if callback else {})
    )


def get_trained_networks(result):
    return result.problem.evaluator.calls


@parametrize_algorithms
def test_search_is_reproducible_and_trains_no_network_twice(algorithm):
    first, repeated, other = (get_trained_networks(run_search(algorithm, seed=seed)) for seed in (1, 1, 2))
    assert first == repeated != other
    assert len(set(first)) == len(first) == 60


@parametrize_algorithms
def test_tight_limits_yield_distinct_feasible_networks(algorithm):
    networks = get_trained_networks(run_search(algorithm, max_params="110K", max_multi_adds="20G"))
    assert len(set(networks)) == 60
    assert all(network.cost(2).params < 110_000 and network.cost(2).multi_adds < 20e9 for network in networks)
    assert all(5 <= len(network.blocks) <= 20 for network in networks)


@parametrize_algorithms
def test_credits_bias_block_sampling(algorithm):
    class ConstantPsnrEvaluator(FakeEvaluator):
        """An evaluator with a constant PSNR, so that only credits can favor G blocks."""

        def evaluate(self, request):
            return Evaluation(psnr=30, credits=super().evaluate(request).credits)

    def measure_group_block_fraction(mutation):
        results = [run_search(algorithm, mutation, ConstantPsnrEvaluator(), SMALL_SPACE, seed) for seed in range(3)]
        return np.mean(
            [
                block.type == "G"
                for result in results
                for network in get_trained_networks(result)[12:]
                for block in network.blocks
            ]
        )

    control = measure_group_block_fraction(RandomMutation)
    assert (
        measure_group_block_fraction(GuidedMutation.of_the_paper) > control + 0.1
        and measure_group_block_fraction(GuidedMutation) > control + 0.05
    )


@parametrize_algorithms
def test_credits_are_counted_once_including_the_last_generation(algorithm):
    class NoisyCreditEvaluator(FakeEvaluator):
        """An evaluator with varying credits, since the EMA of a constant would hide double counting."""

        def evaluate(self, request):
            evaluation = super().evaluate(request)
            return replace(evaluation, credits=[evaluation.psnr % 0.01 + credit for credit in evaluation.credits])

    expected, reported = CreditMatrix(5, 12), {}

    def record_credits(algorithm):
        reported.update({decode_chain(child.X): child.get("credits") for child in algorithm.off})

    result = run_search(algorithm, evaluator=NoisyCreditEvaluator(), space=SMALL_SPACE, callback=record_credits)
    for chain, credits in reported.items():
        expected.update(chain, credits)
    assert len(reported) == 60
    np.testing.assert_allclose(credit_matrix(result.algorithm).values, expected.values)


@parametrize_algorithms
def test_failed_candidates_are_excluded_from_the_front_and_the_search_continues(algorithm):
    class FailingEvaluator(FakeEvaluator):
        def evaluate(self, request):
            evaluation = super().evaluate(request)
            if request.architecture.blocks[0].type == "C":
                return Evaluation(psnr=float("nan")) if len(self.calls) % 2 else 1 / 0
            return evaluation

    result = run_search(algorithm, evaluator=FailingEvaluator(), space=SMALL_SPACE)
    assert any(network.blocks[0].type == "C" for network in get_trained_networks(result))
    assert all(result.problem.decode(genome).blocks[0].type != "C" for genome in np.atleast_2d(result.X))
    assert np.isfinite(result.pop.get("F")).all()


@parametrize_algorithms
def test_search_with_failed_candidates_is_reproducible(algorithm):
    class DivergingEvaluator(FakeEvaluator):
        def evaluate(self, request):
            evaluation = super().evaluate(request)
            return evaluation if int(evaluation.psnr * 1e6) % 2 else Evaluation(psnr=float("nan"))

    first, *others = (
        get_trained_networks(run_search(algorithm, RandomMutation, DivergingEvaluator(), "tiny", generations=4))
        for _ in range(3)
    )
    assert others == [first] * 2


def test_credit_ema_and_selection_probabilities_follow_equations_4_to_6():
    matrix = CreditMatrix(kinds=4, depths=2)
    matrix.update([0, 1], [0.5, np.nan])
    matrix.update([0], [1.5])
    matrix.update([1], [0.2])
    np.testing.assert_allclose(matrix.values[:2, 0], [0.9 * 0.5 + 0.1 * 1.5, 0.2])
    weights = np.array([0.401, 0.001, 0.201, 0.201]) ** 2
    np.testing.assert_allclose(compute_selection_probabilities(matrix.filled())[:, 0], weights / weights.sum())
    np.testing.assert_allclose(compute_selection_probabilities(matrix.filled())[:, 1], 0.25)


def test_block_is_sampled_by_its_depth_among_the_active_slots():
    problem = SRProblem(FakeEvaluator(), SMALL_SPACE.replace(slots=5, min_active=2))
    algorithm = NSGA2().setup(problem)
    credit_matrix(algorithm).values[:] = np.eye(5)
    parents = Population.new(X=np.tile([0, 4, 1, 4, 0, 4, 1, 4, 0, 4], (200, 1)))
    children = GuidedMutation.of_the_paper(prob_var=1).do(problem, parents, algorithm=algorithm, seed=0)
    assert {decode_chain(genome) for genome in children.get("X")} == {tuple(range(depth)) for depth in (2, 3, 4, 5)}


def test_mutation_resamples_a_fifth_of_active_slots_and_no_inactive_slot():
    problem = SRProblem(FakeEvaluator())
    before = BlockSampling().do(problem, 400, seed=0).get("X")
    after = RandomMutation().do(problem, Population.new(X=before.copy()), seed=0).get("X")
    changed, was_active, is_active = (before != after)[:, 1::2], before[:, ::2] == 1, after[:, ::2] == 1
    assert changed[was_active & is_active].mean() == pytest.approx(0.2, abs=0.02)
    assert changed[~was_active & is_active].mean() > 0.98
    assert not changed[~is_active].any()


def test_guided_mutation_warns_without_credits():
    problem = SRProblem(FakeEvaluator())
    with pytest.warns(UserWarning, match="no credits"):
        GuidedMutation().do(problem, BlockSampling().do(problem, 2))


def test_two_point_crossover_swaps_one_contiguous_range_of_slots():
    problem = SRProblem(FakeEvaluator())
    parents = Population.new(X=np.array([[1, 0] * 20, [1, 7] * 20]))
    children = BlockCrossover(prob=1).do(problem, parents, np.tile([0, 1], (50, 1)), seed=0).get("X")[:, 1::2]
    assert (children[:50] + children[50:] == 7).all()
    assert all((np.diff(np.flatnonzero(child)) == 1).all() and child.any() for child in children[:50])


def test_duplicate_elimination_compares_networks_not_genomes():
    same, other = [[1, 3, 0, 5, 1, 2], [0, 9, 1, 3, 1, 2]], [1, 2, 1, 3, 0, 0]
    pop = Population.new(X=np.array([*same, other]))
    assert NetworkDuplicateElimination().do(pop).get("X").tolist() == [same[0], other]
    assert NetworkDuplicateElimination().do(pop, pop[[1]]).get("X").tolist() == [other]


def test_roulette_selection_is_proportional_to_the_margin_over_the_worst():
    pop = Population.new(F=-np.array([[34.1], [34.2], [34.4], [0]]), G=np.array([[0], [0], [0], [1.0]]))
    selected = RouletteSelection().do(None, pop, 4000, 1, to_pop=False, seed=0)
    np.testing.assert_allclose(np.bincount(selected.ravel(), minlength=4) / 4000, [0, 0.25, 0.75, 0], atol=0.025)


def test_guided_ga_elites_are_the_best_evaluated_networks():
    result = run_search(GuidedGA, generations=6)
    best = sorted((evaluation.psnr for evaluation in result.problem.runner.evaluations.values()), reverse=True)[:6]
    assert (-result.algorithm.elites.get("F").ravel()).tolist() == best
    assert len(result.pop) == 12 + 6


@pytest.mark.parametrize("seed", range(2))
def test_guided_ga_fills_every_generation_with_a_large_screen(seed):
    sizes = []
    algorithm = GuidedGA(8, mutation=GuidedMutation(screen=300))
    problem = TableProblem(psnr_only=True)
    minimize(problem, algorithm, ("n_gen", 3), seed=seed, callback=lambda current: sizes.append(len(current.off)))
    assert sizes == [8, 8, 8]


@pytest.mark.parametrize("algorithm", [NSGA2, GuidedGA])
def test_search_terminates_when_the_space_is_exhausted(algorithm):
    space = SearchSpace(["S_4_16_16", "G_4_16_16"], slots=2, min_active=1)
    assert len(get_trained_networks(run_search(algorithm, space=space, generations=3))) == 6


def test_smallest_feasible_networks_match_exhaustive_search():
    space = SPACES["tiny"].replace(min_active=2)
    costs = {
        (cost.params, cost.multi_adds)
        for chain in itertools.product(range(len(space.kinds)), repeat=2)
        for cost in [space.build_architecture(chain).cost(2)]
    }
    non_dominated = {a for a in costs if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in costs)}
    constraints = Budget(space, 2)
    assert {tuple(constraints.cost(*candidate)) for candidate in constraints.smallest_feasible} == non_dominated


def test_limits_are_strict_and_an_infeasible_limit_names_the_smallest_network():
    smallest = SPACES["full"].build_architecture((SPACES["full"].encode("G_4_16_16 " * 5)[1],) * 5).cost(2).params
    with pytest.raises(InputError, match=f"G_4_16_16', has {smallest:,} parameters"):
        SRProblem(FakeEvaluator(), max_params=smallest)
    problem = SRProblem(FakeEvaluator(), max_params=smallest + 1)
    repaired = BudgetRepair().do(problem, BlockSampling().do(SRProblem(FakeEvaluator()), 3, seed=0), random_state=0)
    assert [problem.decode(genome).cost(2).params for genome in repaired.get("X")] == [smallest] * 3


def test_invalid_genomes_are_not_trained():
    problem = SRProblem(FakeEvaluator(), max_params="200K")
    objectives, violations = problem.evaluate(np.array([[1, 74] * 20, [0, 0] * 20]))
    assert (violations > 0).all() and np.isfinite(objectives).all() and not problem.evaluator.calls


def test_cache_persists_across_evaluators_and_is_keyed_by_settings(tmp_path):
    first, repeated = (run_search(NSGA2, evaluator=FakeEvaluator(tmp_path)) for _ in range(2))
    assert (len(get_trained_networks(first)), len(get_trained_networks(repeated))) == (60, 0)
    np.testing.assert_array_equal(first.F, repeated.F)
    changed = FakeEvaluator(tmp_path)
    changed.settings = {"images": "others"}
    assert len(get_trained_networks(run_search(NSGA2, evaluator=changed))) == 60


def test_failure_of_all_candidates_reports_the_cause_and_is_not_cached(tmp_path):
    evaluator = FakeEvaluator(tmp_path, delay_seconds="not a number")
    with pytest.raises(RunError, match=r"Every one of 12 candidates failed.*TypeError"):
        run_search(NSGA2, evaluator=evaluator)
    assert len(get_trained_networks(run_search(NSGA2, evaluator=FakeEvaluator(tmp_path)))) == 60


def test_nsga2_runs_with_real_training(quick_settings):
    with SRProblem(TorchEvaluator(**quick_settings), "tiny", workers=1) as problem:
        algorithm = NSGA2(pop_size=3, sampling=BlockSampling(), crossover=BlockCrossover(), mutation=GuidedMutation())
        result = minimize(problem, algorithm, ("n_gen", 2), seed=1, save_history=True)
        assert pickle.loads(pickle.dumps(problem)).space == problem.space
    evaluation = problem.evaluator(problem.decode(result.X[0]))
    assert result.F[0].tolist() == [-evaluation.psnr, evaluation.params, evaluation.multi_adds]


def test_search_packages_do_not_import_torch():
    program = "import sys, sr_moo.operators, sr_moo.problems, sr_moo.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_shared_credits_generalize_to_similar_blocks_and_nearby_depths():
    space = SPACES["full"]
    index_by_name = {config.name: index for index, config in enumerate(space.kinds)}
    matrix = CreditMatrix(len(space.kinds), space.slots)
    matrix.update([index_by_name["G_4_16_16"]], [0.5])
    matrix.update([index_by_name["S_4_16_16"]], [0.1])
    shared = matrix.shared(BlockFeatures(space))
    margin = shared[index_by_name["G_6_24_16"]] - shared[index_by_name["S_6_24_16"]]
    assert 0.4 > margin[0] > margin[1] > margin[19] > 0


def test_mutation_trades_credit_against_cost_objectives():
    class ConstantCreditEvaluator(FakeEvaluator):
        def evaluate(self, request):
            return Evaluation(psnr=30, credits=[0.1] * len(request.architecture.blocks))

    def measure_mean_growth(mutation):
        result = run_search(NSGA2, RandomMutation, ConstantCreditEvaluator(), "small", generations=3)
        children = mutation.do(
            result.problem, BlockSampling().do(result.problem, 100, seed=0), algorithm=result.algorithm, seed=0
        )
        return np.mean([block.growth for genome in children.get("X") for block in result.problem.decode(genome).blocks])

    assert (
        measure_mean_growth(GuidedMutation(prob_var=1, screen=1))
        < measure_mean_growth(GuidedMutation.of_the_paper(prob_var=1)) - 1
    )


@pytest.mark.parametrize("seed", range(4))
def test_prescreening_favors_cheap_networks_and_extends_the_front_to_expensive_ones(seed):
    class LogParamsEvaluator:
        scale, steps, seed = 2, 1, 0

        def evaluate(self, request):
            network = request.architecture
            return Evaluation(psnr=20 + np.log(network.cost(2).params), credits=[0.1] * len(network.blocks))

    problem = SRProblem(LogParamsEvaluator(), "general")
    algorithm = NSGA2(8, sampling=BlockSampling(), crossover=BlockCrossover(), mutation=GuidedMutation())
    sizes = [
        problem.budget.cost(*candidate)[0] for candidate in run_evolutionary_search(problem, algorithm, seed, 40)[8:]
    ]
    # The space spans 1.2K to 2M parameters, so 50K is its geometric mean.
    assert np.median(sizes) < 50_000 and max(sizes) > 200_000
    assert np.mean(np.less(sizes, 50_000)) > 2 / 3


@pytest.mark.parametrize("options", [{"credits": "papr"}, {"screen": 0}, {"screen": 1.5}, {"prob_var": 2}])
def test_mutation_rejects_invalid_options(options):
    with pytest.raises(InputError, match=next(iter(options))):
        GuidedMutation(**options)
