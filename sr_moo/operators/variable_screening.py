"""Pre-screening for integer, binary and Choice variables: a short local search on the surrogate from each parent."""

import numpy as np

from sr_moo.operators.archive import VariableArchive
from sr_moo.operators.variable_sampler import VariableSampler
from sr_moo.space.genome import Candidate
from sr_moo.surrogate.acquisition import compute_improvements, compute_lower_confidence_bound, normalize_front
from sr_moo.surrogate.protocol import Surrogate
from sr_moo.surrogate.variable_embedding import CandidateMatrix

_MAX_ROUNDS = 3
_MIN_SAMPLES_PER_ROUND = 8


def screen_variables(
    archive: VariableArchive,
    surrogate: Surrogate,
    sampler: VariableSampler,
    parents: np.ndarray,
    samples_per_child: int,
) -> np.ndarray:
    """Return a child for each row of `parents`, selected from `samples_per_child` samples over several rounds.

    Each round mutates the child so far, and keeps the best sample that is neither in `archive` nor another child.
    """
    round_count = min(max(samples_per_child // _MIN_SAMPLES_PER_ROUND, 1), _MAX_ROUNDS)
    samples_per_round = samples_per_child // round_count
    children = parents.copy()
    for _ in range(round_count):
        pool = sampler.sample_pool(children.repeat(samples_per_round, axis=0))
        pool[::samples_per_round] = children
        candidates = CandidateMatrix(pool)
        candidate_by_child: dict[int, Candidate] = {}
        selected: set[Candidate] = set()
        for row in _rank_candidates(archive, surrogate, candidates).tolist():
            child_index = row // samples_per_round
            if child_index in candidate_by_child:
                continue
            candidate = candidates[row]
            if candidate not in archive.evaluated and candidate not in selected:
                candidate_by_child[child_index] = candidate
                selected.add(candidate)
                children[child_index] = pool[row]
    return children


def _rank_candidates(archive: VariableArchive, surrogate: Surrogate, candidates: CandidateMatrix) -> np.ndarray:
    """Sort the indices of `candidates` by predicted constraint violation, then by improvement over the Pareto front."""
    predicted = compute_lower_confidence_bound(*surrogate.predict(candidates))
    objectives, constraints = np.hsplit(predicted, [archive.objective_count])
    if archive.objectives and archive.objective_count > 1:
        front, objective_ranges = normalize_front(np.array(list(archive.objectives.values())))
        costs = -compute_improvements(objectives / objective_ranges, front)
    else:
        costs = objectives.sum(1)
    return np.lexsort((costs, constraints.clip(0).sum(1)))
