"""Surrogate-assisted pre-screening of offspring."""

from collections.abc import Container

import numpy as np
from pymoo.core.problem import Problem

from sr_moo.operators.archive import SearchArchive
from sr_moo.space.genome import Candidate, candidate_of
from sr_moo.surrogate.acquisition import compute_lower_confidence_bound, select_by_acquisition
from sr_moo.surrogate.protocol import SurrogateFactory


def prescreen_offspring(
    problem: Problem,
    archive: SearchArchive,
    surrogate_factory: SurrogateFactory,
    genomes: np.ndarray,
    count: int,
    pending: Container[Candidate] = (),
) -> list[int]:
    """Return the rows of up to `count` distinct `genomes` with the highest acquisition values.

    Candidates that are in `archive` or in `pending` are skipped.
    """
    row_by_candidate = {
        candidate: row
        for row, candidate in enumerate(map(candidate_of, genomes))
        if candidate not in archive.evaluated and candidate not in pending
    }
    if len(row_by_candidate) <= count:
        return list(row_by_candidate.values())

    # The objective surrogate is fitted to feasible candidates only, so it rates infeasible regions as unexplored.
    candidates = list(row_by_candidate)
    violations = archive.predict_violation(surrogate_factory, candidates)
    retained_count = max((violations <= 0).sum(), 2 * count)
    candidates = [candidates[index] for index in violations.argsort(kind="stable")[:retained_count]]
    surrogate = archive.fit_objective_surrogate(surrogate_factory)
    if surrogate is None:
        return [row_by_candidate[candidate] for candidate in candidates[:count]]

    predicted = compute_lower_confidence_bound(*surrogate.predict(candidates))
    if hasattr(problem, "known_objectives"):
        known = problem.known_objectives(candidates)
    else:
        known = np.full_like(predicted, np.nan)
    observed = np.array(list(archive.objectives.values()))
    return [row_by_candidate[candidates[index]] for index in select_by_acquisition(predicted, known, observed, count)]
