"""The mutations on plain pymoo problems, which do not depend on sr-moo."""

import numpy as np
import pytest
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.core.mixed import MixedVariableDuplicateElimination, MixedVariableGA, MixedVariableMating
from pymoo.core.population import Population
from pymoo.core.problem import ElementwiseProblem, Problem
from pymoo.core.variable import Binary, Choice, Integer, Real
from pymoo.operators.crossover.ux import UniformCrossover
from pymoo.operators.mutation.pm import PM
from pymoo.operators.sampling.rnd import IntegerRandomSampling
from pymoo.optimize import minimize
from pymoo.problems.functional import FunctionalProblem

from sr_moo import InputError
from sr_moo.operators import BlockCrossover, GuidedGA, GuidedMutation, RandomMutation, credit_matrix

LOWER_BOUNDS, UPPER_BOUNDS, TARGET = (
    np.array([-20, 0, 5, 7, 100]),
    np.array([20, 1, 45, 7, 160]),
    np.array([-15, 1, 40, 7, 110]),
)


class DistanceProblem(Problem):
    def __init__(self, n_obj=1, credit_count=5):
        super().__init__(n_var=5, n_obj=n_obj, xl=LOWER_BOUNDS, xu=UPPER_BOUNDS, vtype=int)
        self.credit_count, self.solutions = credit_count, []

    def _evaluate(self, X, out, *_, **__):
        self.solutions += X.tolist()
        out["F"] = np.column_stack([np.abs(X - TARGET).sum(1), X[:, 2]])[:, : self.n_obj]
        out["credits"] = -np.abs(X - TARGET)[:, : self.credit_count]


def run_search(problem, mutation, algorithm=GA, seed=1, generations=5, **operators):
    operators = {"sampling": IntegerRandomSampling(), "crossover": UniformCrossover()} | operators
    return minimize(problem, algorithm(pop_size=8, mutation=mutation, **operators), ("n_gen", generations), seed=seed)


def test_guided_mutation_converges_faster_than_random():
    def measure_mean_distance(mutation):
        return np.mean([run_search(DistanceProblem(), mutation, seed=seed).F[0] for seed in range(4)])

    assert measure_mean_distance(GuidedMutation(screen=4)) < 0.7 * measure_mean_distance(RandomMutation())


def test_offspring_are_distinct_in_bounds_integers_and_reproducible():
    first, repeated = (
        run_search(DistanceProblem(2), GuidedMutation(screen=2), NSGA2).problem.solutions for _ in range(2)
    )
    assert first == repeated and len(set(map(tuple, first))) == 40
    assert np.array(first).dtype == int and (first >= LOWER_BOUNDS).all() and (first <= UPPER_BOUNDS).all()


@pytest.mark.parametrize("vtype", [np.integer, np.signedinteger, np.int32, np.dtype("int64"), "int"])
def test_all_integer_vtypes_give_the_same_search(vtype):
    problem = DistanceProblem()
    problem.vtype = vtype
    expected = run_search(DistanceProblem(), RandomMutation(), generations=2).problem.solutions
    assert run_search(problem, RandomMutation(), generations=2).problem.solutions == expected


@pytest.mark.parametrize("vtype", [bool, np.bool_])
def test_boolean_vtype_needs_no_bounds(vtype):
    parents = Population.new(X=np.zeros((20, 4), bool))
    children = RandomMutation(prob_var=1).do(Problem(n_var=4, vtype=vtype), parents, seed=0).get("X")
    assert children.dtype == bool and 0.3 < children.mean() < 0.7


@pytest.mark.parametrize("vtype", [np.floating, np.number])
def test_abstract_real_vtype_is_rejected(vtype):
    with pytest.raises(InputError, match="set vtype=int"):
        RandomMutation().do(Problem(n_var=4, xl=0, xu=3, vtype=vtype), Population.new(X=np.zeros((2, 4))))


def test_credit_matrix_rows_start_at_the_lower_bound():
    result = run_search(DistanceProblem(), RandomMutation())
    expected = np.full((61, 5), np.nan)
    for x in result.problem.solutions:
        expected[x - LOWER_BOUNDS, range(5)] = -np.abs(x - TARGET)
    np.testing.assert_allclose(credit_matrix(result.algorithm).values, expected)


def test_value_is_sampled_by_the_credits_of_its_variable():
    algorithm = GA().setup(problem := DistanceProblem())
    values = credit_matrix(algorithm).values
    values[:], values[TARGET - LOWER_BOUNDS, range(5)] = 0, 10
    parents = Population.new(X=LOWER_BOUNDS[None])
    child = GuidedMutation.of_the_paper(prob_var=1).do(problem, parents, algorithm=algorithm, seed=0)
    assert child.get("X").tolist() == [TARGET.tolist()]


class MixedVariableProblem(ElementwiseProblem):
    def __init__(self):
        variables = {"real": Real(bounds=(0, 1)), "count": Integer(bounds=(3, 9)), "flag": Binary()}
        super().__init__(
            vars=variables | {"letter": Choice(options=list("abcdefgh")), "size": Choice(options=[64, 8, "x"])}
        )
        self.letters = []

    def _evaluate(self, x, out, *_, **__):
        assert 3 <= x["count"] <= 9 and x["flag"] in (False, True) and str(x["size"]) in ("64", "8", "x")
        self.letters.append(x["letter"])
        out["F"] = x["real"]  # so only the credits can favor a letter
        out["credits"] = [np.nan, x["count"], x["flag"], x["letter"] == "c", 0]


def run_mixed_search(mutation, real_mutation=None):
    mutations = dict.fromkeys((Integer, Binary, Choice), mutation) | {Real: real_mutation or PM()}
    mating = MixedVariableMating(mutation=mutations, eliminate_duplicates=MixedVariableDuplicateElimination())
    return minimize(MixedVariableProblem(), MixedVariableGA(pop_size=24, mating=mating), ("n_gen", 3), seed=1)


def test_mixed_variables_follow_their_credits():
    guided, random = (
        run_mixed_search(mutation_class(prob_var=1)) for mutation_class in (GuidedMutation, RandomMutation)
    )
    assert guided.problem.letters[24:].count("c") > 36 > 2 * random.problem.letters[24:].count("c")
    np.testing.assert_allclose(credit_matrix(random.algorithm).values[:7, 1], range(3, 10))


def test_paper_rule_on_a_problem_without_credits_causes_a_warning():
    problem = FunctionalProblem(4, sum, xl=0, xu=5, vtype=int)
    with pytest.warns(UserWarning, match=r"reports out\['credits'\]"):
        result = minimize(problem, NSGA2(4, mutation=GuidedMutation.of_the_paper()), ("n_gen", 2), seed=1)
    assert result.algorithm.off.get("X").dtype == int


@pytest.mark.parametrize("variable_count", [10, 200])
def test_default_rate_flips_one_bit_on_average(variable_count):
    parents = Population.new(X=np.zeros((1000, variable_count), bool))
    children = RandomMutation().do(Problem(n_var=variable_count, vtype=bool), parents, seed=0).get("X")
    assert children.sum(1).mean() == pytest.approx(1, abs=0.1)


def test_random_mutation_samples_each_domain_uniformly():
    problem = Problem(n_var=3, xl=np.array([-2, 7, 0]), xu=np.array([2, 7, 1]), vtype=int)
    children = RandomMutation(prob_var=1).do(problem, Population.new(X=np.tile([0, 7, 0], (2000, 1))), seed=0).get("X")
    for column, expected_values in zip(children.T, [[-2, -1, 0, 1, 2], [7], [0, 1]], strict=True):
        values, counts = np.unique(column, return_counts=True)
        assert values.tolist() == expected_values
        np.testing.assert_allclose(counts / 2000, 1 / len(values), atol=0.035)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: run_search(DistanceProblem(credit_count=3), GuidedMutation()), "3 credits for a solution of 5"),
        (lambda: run_search(FunctionalProblem(2, sum, xl=0, xu=5, vtype=float), RandomMutation()), "vtype=int"),
        (lambda: run_search(FunctionalProblem(2, sum, xl=0, xu=1e9, vtype=int), RandomMutation()), "10,000 values"),
        (lambda: run_search(DistanceProblem(), RandomMutation(), crossover=BlockCrossover()), "no slots"),
        (lambda: run_search(DistanceProblem(), RandomMutation(), GuidedGA), "no slots"),
        (lambda: run_mixed_search(RandomMutation(), RandomMutation()), "'real' is real"),
    ],
)
def test_unsupported_configurations_are_rejected(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()
