"""The operators on problems unrelated to super-resolution."""

from dataclasses import dataclass

import numpy as np
import pytest
from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.optimize import minimize

from sr_moo import InputError
from sr_moo.operators import BlockCrossover, BlockSampling, GuidedGA, GuidedMutation, RandomMutation
from sr_moo.problems import SlotProblem


class FunctionProblem(SlotProblem):
    def __init__(self, choices, function, **options):
        super().__init__(choices, slots=6, **options)
        self.function, self.solutions = function, []

    def score(self, chosen):
        self.solutions.append(chosen)
        return self.function(chosen)


def run_search(problem, mutation, algorithm_class=GA, generations=8):
    algorithm = algorithm_class(pop_size=12, sampling=BlockSampling(), crossover=BlockCrossover(), mutation=mutation)
    return minimize(problem, algorithm, ("n_gen", generations), seed=1)


def test_guided_mutation_finds_a_better_sum_than_random():
    def find_best_sum(mutation):
        return -run_search(
            FunctionProblem(range(100), lambda solution: {"F": -sum(solution), "credits": solution}), mutation
        ).F[0]

    assert find_best_sum(GuidedMutation()) > find_best_sum(RandomMutation()) + 20


@pytest.mark.parametrize("algorithm", [GA, GuidedGA])
def test_prescreening_avoids_infeasible_candidates(algorithm):
    problem = FunctionProblem(
        range(20), lambda solution: {"F": -sum(solution), "G": sum(solution) - 60, "credits": solution}, n_ieq_constr=1
    )
    assert run_search(problem, GuidedMutation(), algorithm).F[0] == -60
    assert np.mean([sum(solution) > 60 for solution in problem.solutions[24:]]) < 0.65


@pytest.mark.parametrize("extra", [{}, {"credits": None}])
def test_paper_rule_without_credits_warns_and_equals_random_mutation(extra):
    guided, random = (FunctionProblem("abcdef", lambda solution: {"F": solution.count("a"), **extra}) for _ in range(2))
    with pytest.warns(UserWarning, match="no credits"):
        run_search(guided, GuidedMutation.of_the_paper(), generations=3)
    run_search(random, RandomMutation(), generations=3)
    assert guided.solutions == random.solutions


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("algorithm", [GA, GuidedGA])
def test_guided_mutation_without_credits_finds_a_better_sum_than_random(algorithm):
    def find_best_sum(mutation):
        problem = FunctionProblem(range(100), lambda solution: {"F": -sum(solution)})
        return -run_search(problem, mutation, algorithm, generations=5).F[0]

    assert find_best_sum(GuidedMutation()) > find_best_sum(RandomMutation()) + 20


def test_predicted_violation_leads_an_infeasible_population_to_feasibility():
    def find_min_violation(mutation):
        problem = FunctionProblem(range(100), lambda solution: {"F": 0, "G": sum(solution) - 40}, n_ieq_constr=1)
        return run_search(problem, mutation, generations=4).pop.get("CV").min()

    assert find_min_violation(GuidedMutation()) < find_min_violation(RandomMutation()) - 20


@pytest.mark.parametrize("non_finite_value", [np.inf, np.nan])
def test_non_finite_objectives_are_never_optimal(non_finite_value):
    problem = FunctionProblem(
        range(9), lambda solution: {"F": non_finite_value if solution[0] > 6 else -sum(solution), "credits": solution}
    )
    assert -6 * 8 < run_search(problem, GuidedMutation(), GuidedGA).F[0] < -35


@dataclass(eq=False)
class Layer:
    sizes: list


@pytest.mark.parametrize("choices", [[Layer, int], [Layer([1]), Layer([2])], [None, "a", (1, "b"), 2.5]])
def test_any_hashable_choices_are_accepted(choices):
    problem = FunctionProblem(
        choices,
        lambda solution: {"F": solution.count(choices[0]), "credits": [choice != choices[0] for choice in solution]},
    )
    assert run_search(problem, GuidedMutation(), generations=3).F[0] == 0


def test_credit_count_must_match_the_solution_length():
    with pytest.raises(InputError, match="2 credits for 6 choices"):
        run_search(FunctionProblem(range(3), lambda solution: {"F": 0, "credits": [1, 2]}), GuidedMutation())
