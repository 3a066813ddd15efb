"""The archive of evaluated candidates. It is stored in `algorithm.data`, which survives `minimize`'s deep copy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from pymoo.core.algorithm import Algorithm
from pymoo.core.individual import Individual
from pymoo.core.problem import Problem

from sr_moo.operators.credits import CreditMatrix
from sr_moo.operators.variables import VariableSpace, has_slots
from sr_moo.space.genome import Candidate, candidate_of
from sr_moo.surrogate.protocol import Surrogate, SurrogateFactory
from sr_moo.surrogate.targets import build_constraint_targets, cap_penalties
from sr_moo.utils.errors import InputError

_ARCHIVE_KEY = "sr_moo"
_MAX_TRAINING_SAMPLES = 400  # the most recent; the time to fit a Gaussian process is cubic in this
_MIN_TRAINING_WINDOW = 200
_TRAINING_SAMPLES_PER_VARIABLE = 2


class SearchArchive:
    """The `evaluated` candidates, the `objectives` of the feasible ones, their credits, and the fitted surrogates.

    `evaluated` maps each candidate to its objectives, followed by its constraints as inequalities g <= 0.
    """

    def __init__(self, space: Any, objective_count: int) -> None:
        self.space = space
        self.objective_count = objective_count
        self.credits = CreditMatrix(len(space.kinds), space.slots)
        self.evaluated: dict[Candidate, np.ndarray] = {}
        self.objectives: dict[Candidate, np.ndarray] = {}
        self._surrogate_cache: dict[tuple[SurrogateFactory, str], Surrogate] = {}

    def add(self, individual: Individual) -> None:
        """Record `individual`, unless its candidate is recorded already."""
        candidate = candidate_of(individual.X)
        if candidate not in self.evaluated:
            self._record_evaluation(candidate, individual)

    def fit_objective_surrogate(self, factory: SurrogateFactory) -> Surrogate | None:
        """Return a surrogate of the objectives from `factory`, or None with fewer than two feasible candidates."""
        if len(self.objectives) < 2:
            return None
        candidates = list(self.objectives)[-_MAX_TRAINING_SAMPLES:]
        return self._fit_surrogate(factory, candidates, self._get_objectives)

    def predict_violation(self, factory: SurrogateFactory, candidates: Sequence[Candidate]) -> np.ndarray:
        """Predict the largest constraint of each of `candidates`, which is positive if it is infeasible or fails."""
        training_candidates = [candidate for candidate in self.evaluated if candidate.chain][-_MAX_TRAINING_SAMPLES:]
        if len(self.objectives) == len(self.evaluated) or len(training_candidates) < 2:
            return np.zeros(len(candidates))
        mean, _ = self._fit_surrogate(factory, training_candidates, self._build_constraints).predict(candidates)
        return mean.max(1, initial=-np.inf)

    def _record_evaluation(self, candidate: Candidate, individual: Individual) -> None:
        inequalities, equalities = (() if values is None else values for values in (individual.G, individual.H))
        self.evaluated[candidate] = np.concatenate([individual.F, inequalities, equalities, np.negative(equalities)])
        self._surrogate_cache.clear()
        credits = individual.get("credits")
        if credits is not None:
            self.credits.update(candidate.chain, credits)
        if candidate.chain and individual.feas and np.isfinite(individual.F).all():
            self.objectives[candidate] = individual.F

    def _get_objectives(self, candidates: Sequence[Candidate]) -> np.ndarray:
        return np.array([self.objectives[candidate] for candidate in candidates], float)

    def _get_outputs(self, candidates: Sequence[Candidate]) -> list[np.ndarray]:
        """Return the objectives and the constraints of `candidates`, feasible or not, each with a row per candidate."""
        return np.hsplit(np.array([self.evaluated[candidate] for candidate in candidates]), [self.objective_count])

    def _build_constraints(self, candidates: Sequence[Candidate]) -> np.ndarray:
        objectives, constraints = self._get_outputs(candidates)
        is_infeasible = np.array([candidate not in self.objectives for candidate in candidates])
        # A constraint that is never negative has no slope among feasible candidates, so an indicator locates it better.
        if not (constraints < 0).any() and not is_infeasible.all():
            return is_infeasible[:, None] - 0.5
        return build_constraint_targets(constraints, ~np.isfinite(objectives).all(1))

    def _fit_surrogate(
        self,
        factory: SurrogateFactory,
        candidates: Sequence[Candidate],
        build_targets: Callable[[Sequence[Candidate]], np.ndarray],
    ) -> Surrogate:
        key = factory, build_targets.__name__
        if key not in self._surrogate_cache:
            self._surrogate_cache[key] = factory(self.space, candidates, build_targets(candidates))
        return self._surrogate_cache[key]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_surrogate_cache": {}}  # pymoo's save_history copies the archive in every generation


class VariableArchive(SearchArchive):
    """An archive in which solutions that differ only in real variables are one candidate, but all give credits."""

    def __init__(self, space: VariableSpace, objective_count: int) -> None:
        super().__init__(space, objective_count)
        self._recorded_solutions: set[tuple[Candidate, tuple[float, ...]]] = set()

    def add(self, individual: Individual) -> None:
        space = self.space
        candidate = Candidate(tuple(space.encode_solution(individual.X).tolist()))
        real_values = tuple(individual.X[name] for name in space.real_names)
        if (candidate, real_values) in self._recorded_solutions:
            return
        credits = individual.get("credits")
        if credits is not None and np.shape(credits) != (space.slots,):
            raise InputError(
                f"out['credits'] has {np.size(credits)} credits for a solution of {space.slots} variables. "
                "Expected one per variable, with NaN for a variable that has none."
            )
        self._recorded_solutions.add((candidate, real_values))
        self._record_evaluation(candidate, individual)

    def fit_joint_surrogate(self, factory: SurrogateFactory) -> Surrogate | None:
        """Return a surrogate of the objectives and then the constraints, or None with fewer than two candidates.

        It learns the objectives from infeasible candidates too, so it guides a search that has found no feasible one.
        """
        if len(self.evaluated) < 2:
            return None
        window = max(_TRAINING_SAMPLES_PER_VARIABLE * self.space.slots, _MIN_TRAINING_WINDOW)
        candidates = list(self.evaluated)[-min(window, _MAX_TRAINING_SAMPLES) :]
        return self._fit_surrogate(factory, candidates, self._build_joint_targets)

    def _build_joint_targets(self, candidates: Sequence[Candidate]) -> np.ndarray:
        objectives, constraints = self._get_outputs(candidates)
        constraint_targets = build_constraint_targets(constraints, ~np.isfinite(objectives).all(1))
        return np.column_stack([*map(cap_penalties, objectives.T), constraint_targets])


def create_archive(problem: Problem, solutions: np.ndarray | None) -> SearchArchive:
    """Create an empty archive for `problem`. Boolean `solutions` show that its variables are binary."""
    if has_slots(problem):
        return SearchArchive(problem.space, problem.n_obj)
    return VariableArchive(VariableSpace(problem, np.asarray(solutions).dtype == bool), problem.n_obj)


def update_archive(algorithm: Algorithm) -> SearchArchive:
    """Add the last evaluated offspring of `algorithm` to its archive, and return the archive."""
    if _ARCHIVE_KEY not in algorithm.data:
        solutions = None if algorithm.off is None else algorithm.off.get("X")
        algorithm.data[_ARCHIVE_KEY] = create_archive(algorithm.problem, solutions)
    archive: SearchArchive = algorithm.data[_ARCHIVE_KEY]
    if algorithm.off is not None:
        for individual in algorithm.off:
            archive.add(individual)
    return archive


def get_evaluated(data: Mapping[str, Any]) -> list[Candidate]:
    """Return the archived candidates in an algorithm's `data`. The list is empty if it has no sr-moo mutation."""
    return list(data[_ARCHIVE_KEY].evaluated) if _ARCHIVE_KEY in data else []


def credit_matrix(algorithm: Algorithm) -> CreditMatrix:
    """Return the credits reported to `algorithm`, such as `result.algorithm`, which must use an sr-moo mutation."""
    return update_archive(algorithm).credits
