"""Guided mutation in pymoo's own algorithms, on problems that report no credits."""

import pickle

import cloudpickle
import moocore
import numpy as np
import pytest
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.core.problem import Problem
from pymoo.operators.crossover.pntx import TwoPointCrossover
from pymoo.operators.mutation.bitflip import BitflipMutation
from pymoo.operators.sampling.rnd import BinaryRandomSampling, IntegerRandomSampling
from pymoo.optimize import minimize
from pymoo.problems.multi.zdt import ZDT5
from pymoo.problems.single.knapsack import create_random_knapsack_problem
from scipy.optimize import LinearConstraint, milp
from sklearn.linear_model import BayesianRidge, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sr_moo.operators import GuidedMutation, RandomMutation, credit_matrix

pytestmark = pytest.mark.filterwarnings("error")
KNAPSACK = create_random_knapsack_problem(40)
COSTS = np.random.default_rng(0).permutation(30) + 1.0


class FunctionOutputProblem(Problem):
    """A problem whose outputs are the dictionary `function(X)`, and which records its solutions."""

    def __init__(self, function, n_var=30, xu=1, vtype=bool, **options):
        super().__init__(n_var=n_var, xl=0, xu=xu, vtype=vtype, **options)
        self.function, self.solutions = function, []

    def _evaluate(self, X, out, *_, **__):
        self.solutions += X.tolist()
        out.update(self.function(X))


def create_algorithm(mutation, algorithm_class=GA, sampling=BinaryRandomSampling, population_size=20):
    return algorithm_class(population_size, sampling=sampling(), crossover=TwoPointCrossover(), mutation=mutation)


def run_search(problem, mutation, evaluation_count, seed=0, **options):
    return minimize(problem, create_algorithm(mutation, **options), ("n_eval", evaluation_count), seed=seed)


def solve_knapsack():
    return milp(-KNAPSACK.P, constraints=LinearConstraint(KNAPSACK.W, ub=KNAPSACK.C), integrality=1, bounds=(0, 1)).fun


@pytest.mark.parametrize("seed", range(3))
def test_knapsack_is_within_5_percent_of_its_exact_optimum_after_200_evaluations(seed):
    assert run_search(KNAPSACK, GuidedMutation(), 200, seed).F[0] / solve_knapsack() > 0.95


@pytest.mark.parametrize("regressor", [Ridge(1e-3), make_pipeline(StandardScaler(), BayesianRidge())])
def test_regressor_guides_the_knapsack_and_is_not_modified(regressor):
    state = pickle.dumps(regressor)
    algorithm = create_algorithm(GuidedMutation(surrogate=regressor))
    result = minimize(KNAPSACK, algorithm, ("n_eval", 200), seed=0, copy_algorithm=False)
    assert result.F[0] / solve_knapsack() > 0.9
    assert pickle.dumps(regressor) == state


def test_zdt5_is_binary_although_it_declares_real_variables():
    result = run_search(ZDT5(), GuidedMutation(), 60, algorithm_class=NSGA2)
    assert result.X.dtype == bool and credit_matrix(result.algorithm).values.shape == (2, 80)


def test_biobjective_front_has_more_hypervolume_than_with_bit_flips():
    def compute_hypervolume(mutation):
        problem = FunctionOutputProblem(lambda X: {"F": np.column_stack([-(X @ COSTS), X.sum(1)])}, n_obj=2)
        return moocore.hypervolume(run_search(problem, mutation, 140, algorithm_class=NSGA2).F, [0, 30])

    # The Pareto front takes the k most profitable items, for each k.
    optimum = np.sort(COSTS)[::-1].cumsum()[:-1].sum()
    assert compute_hypervolume(GuidedMutation()) > 0.9 * optimum > compute_hypervolume(BitflipMutation())


def test_estimated_credits_guide_mutation_without_screening():
    problem = FunctionOutputProblem(lambda X: {"F": X @ COSTS})
    guided, random = (
        run_search(problem, mutation, 100).pop.get("F").mean()
        for mutation in (GuidedMutation(prob_var=0.3, screen=1), RandomMutation(prob_var=0.3))
    )
    assert guided < 0.7 * random


def test_equality_constraint_is_met_near_the_optimum():
    problem = FunctionOutputProblem(lambda X: {"F": X @ COSTS, "H": X.sum(1) - 5}, n_eq_constr=1)
    result = run_search(problem, GuidedMutation(), 160)
    assert result.X.sum() == 5 and result.F[0] <= sum(range(1, 6)) + 3


def test_many_constraints_are_met_from_an_infeasible_population():
    problem = FunctionOutputProblem(lambda X: {"F": -(X @ COSTS), "G": X[:, :10] + X[:, 10:20] - 0.5}, n_ieq_constr=10)
    result = run_search(problem, GuidedMutation(), 160)
    assert result.X is not None and not result.X[:20].any()


@pytest.mark.parametrize("penalty", [1e10, np.inf, np.nan])
def test_penalties_and_failures_do_not_disturb_the_surrogate(penalty):
    is_penalized = COSTS == 1
    problem = FunctionOutputProblem(lambda X: {"F": np.where(X[:, is_penalized].all(1), penalty, X @ COSTS)})
    assert np.nanmin(run_search(problem, GuidedMutation(), 160).pop.get("F")) < 10


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_constant_objective_gives_distinct_solutions(value):
    problem = FunctionOutputProblem(lambda X: {"F": np.full(len(X), value)})
    run_search(problem, GuidedMutation(), 60)
    assert len(set(map(tuple, problem.solutions))) == 60


def test_wide_integer_domains_converge_to_the_target():
    target = np.array([3, 250, 700, 999])
    problem = FunctionOutputProblem(lambda X: {"F": ((X - target) ** 2).sum(1)}, n_var=4, xu=999, vtype=int)
    result = run_search(problem, GuidedMutation(), 200, sampling=IntegerRandomSampling, population_size=10)
    assert np.abs(result.X - target).max() < 20


def test_exhausted_space_is_evaluated_once():
    problem = FunctionOutputProblem(lambda X: {"F": X.sum(1)}, n_var=4)
    run_search(problem, GuidedMutation(), 16, population_size=4)
    assert len(set(map(tuple, problem.solutions[:14]))) == 14


@pytest.mark.parametrize("surrogate", ["gaussian_process", Ridge()])
def test_pickled_search_resumes_to_the_same_population(surrogate):
    algorithm = create_algorithm(GuidedMutation(surrogate=surrogate))
    algorithm.setup(KNAPSACK, termination=("n_gen", 3), seed=1)
    algorithm.next()
    algorithm.next()
    resumed = pickle.loads(cloudpickle.dumps(algorithm)).run()
    np.testing.assert_array_equal(resumed.pop.get("X"), algorithm.run().pop.get("X"))
