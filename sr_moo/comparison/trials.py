"""Single searches with a fixed budget of distinct networks, as a comparison runs them."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from pymoo.core.algorithm import Algorithm
from pymoo.core.population import Population

from sr_moo.operators import BlockSampling
from sr_moo.problems import SRProblem
from sr_moo.problems.generations import iterate_generations
from sr_moo.space.cost_constraints import SIZE_METRICS
from sr_moo.space.genome import Candidate, candidate_of

_MAX_STAGNANT_GENERATIONS = 5


def run_evolutionary_search(
    problem: SRProblem, algorithm: Algorithm, seed: int, evaluation_count: int
) -> list[Candidate]:
    """Return the first `evaluation_count` distinct candidates that `algorithm` evaluates, or fewer if it stagnates."""
    first_generations: dict[Candidate, int] = {}

    def record_offspring(generation: int, offspring: Population | None) -> Population | None:
        """Record the new candidates in `offspring`. Return it, or None to terminate the search."""
        if offspring is not None:
            for genome in offspring.get("X"):
                first_generations.setdefault(candidate_of(genome), generation)
        stagnant_generations = generation - max(first_generations.values())
        if len(first_generations) >= evaluation_count or stagnant_generations >= _MAX_STAGNANT_GENERATIONS:
            return None
        return offspring

    for _ in iterate_generations(algorithm, problem, seed, record_offspring):
        pass
    return list(first_generations)[:evaluation_count]


def run_random_search(problem: SRProblem, seed: int, evaluation_count: int) -> list[Candidate]:
    """Return the candidates of a random search. The first are the initial population of any search with `seed`."""
    population = BlockSampling().do(problem, evaluation_count, random_state=np.random.default_rng(seed))
    return list(dict.fromkeys(map(candidate_of, population.get("X"))))


def evaluate_candidates(problem: SRProblem, candidates: Iterable[Candidate]) -> pd.DataFrame:
    """Return a row for each of `candidates`, numbered from 1 in the column `evaluation`. A failure has NaN scores."""
    candidates = list(candidates)
    training_metrics = problem.goals.training_metrics
    architectures = [problem.space.build_architecture(*candidate) for candidate in candidates]
    evaluations = problem.runner.evaluate(architectures, training_metrics)
    rows: list[dict[str, object]] = []
    for candidate, architecture, evaluation in zip(candidates, architectures, evaluations, strict=True):
        sizes = dict(zip(SIZE_METRICS, problem.budget.sizes(*candidate), strict=True))
        rows.append({"evaluation": len(rows) + 1, "architecture": str(architecture), **sizes, **evaluation.values})
    columns = ["evaluation", "architecture", "psnr", *training_metrics, "params", "multi_adds", *problem.goals.metrics]
    return pd.DataFrame(rows, columns=list(dict.fromkeys(columns)))
