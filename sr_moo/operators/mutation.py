"""Random and credit-guided mutation, of block genomes and of integer or Choice variables."""

import warnings
from collections.abc import Container
from functools import partial
from typing import Any, Self

import numpy as np
from pymoo.core.algorithm import Algorithm
from pymoo.core.mutation import Mutation
from pymoo.core.problem import Problem
from scipy.special import softmax

from sr_moo.operators.archive import SearchArchive, VariableArchive, create_archive, update_archive
from sr_moo.operators.credits import compute_selection_probabilities, standardize_credits
from sr_moo.operators.duplicates import sample_unique_genome
from sr_moo.operators.options import mutate_options
from sr_moo.operators.prescreening import prescreen_offspring
from sr_moo.operators.repair import repair_genome
from sr_moo.operators.variable_sampler import VariableSampler
from sr_moo.operators.variable_screening import screen_variables
from sr_moo.space.genome import Candidate, get_slot_genes
from sr_moo.surrogate.feature_encoding import get_feature_encoder
from sr_moo.surrogate.registry import DEFAULT_SURROGATE, resolve_surrogate
from sr_moo.surrogate.regressor import Regressor
from sr_moo.utils.errors import InputError, format_suggestion
from sr_moo.utils.validation import validate_integer

_CREDIT_MODES = ("shared", "paper")
_MAX_BLOCK_RATE = 0.2  # the paper's, for 20 slots
_RESAMPLED_SLOTS = 4
_SAMPLES_PER_OBJECTIVE = 16
_SAMPLES_FOR_VARIABLES = 48
_SCALARIZATION_COUNT = 16
_MAX_POOL_SIZE = 4096  # pre-screening takes time in proportion to the pool size times the number of offspring


def _sample_choice(credits: np.ndarray, rng: np.random.Generator) -> int:
    cumulative_probabilities = compute_selection_probabilities(credits).cumsum()
    return int(cumulative_probabilities.searchsorted(rng.random() * cumulative_probabilities[-1]))


def _sample_objective_weights(objective_count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample Dirichlet weights for a random scalarization, so that offspring cover the whole Pareto front."""
    return rng.dirichlet(np.ones(objective_count))


def _mutate_blocks(
    problem: Problem, credits: np.ndarray, mutation_rate: float, rng: np.random.Generator, parent: np.ndarray
) -> np.ndarray:
    space = problem.space
    child = parent.astype(int)
    states, choices = get_slot_genes(child)
    is_flipped = rng.random(space.slots) < mutation_rate / 2
    states ^= is_flipped
    missing_count = space.min_active - states.sum()
    if missing_count > 0:
        # Activate slots here and not in the repair, so that their blocks are also sampled at their final depth.
        activated_slots = rng.choice(np.flatnonzero(states == 0), missing_count, replace=False)
        states[activated_slots] = 1
        is_flipped[activated_slots] ^= True
    is_resampled = is_flipped | (rng.random(space.slots) < mutation_rate)
    objective_weights = _sample_objective_weights(len(credits), rng)
    active_slots = states.nonzero()[0]
    for depth in is_resampled[active_slots].nonzero()[0].tolist():
        choices[active_slots[depth]] = _sample_choice(objective_weights @ credits[:, :, depth], rng)
    mutate_options(space, child, mutation_rate, rng)
    return repair_genome(problem, child, rng)


def _compute_value_weights(
    credits: np.ndarray, valid_mask: np.ndarray, is_reported: bool, rng: np.random.Generator
) -> np.ndarray:
    """Convert random scalarizations of `credits` to sampling weights, (scalarization_count, value_count, slot_count).

    The paper's rule, which applies if `is_reported`, almost excludes a variable's worst value. An estimate from the
    surrogate can be wrong about that value, and pre-screening needs variety, so these use the softmax function.
    """
    scalarization_count = _SCALARIZATION_COUNT if len(credits) > 1 else 1
    target_weights = [_sample_objective_weights(len(credits), rng) for _ in range(scalarization_count)]
    scalarized = np.tensordot(target_weights, credits, axes=1)
    scalarized = np.where(valid_mask, scalarized, scalarized.min(1, keepdims=True, where=valid_mask, initial=np.inf))
    if is_reported:
        return np.array(list(map(compute_selection_probabilities, scalarized)))
    return softmax(scalarized, axis=1)


class RandomMutation(Mutation):
    """Uniform random mutation, applied to an individual with probability `prob`.

    It flips each slot's state with half of `prob_var`, then resamples each active block and each option with
    `prob_var`, by default 0.2 or 4 / slots if that is less. A child that the search has already evaluated is resampled.
    On a problem with integer, binary or Choice variables, it resamples each variable with `prob_var`, by default
    2 / n_var or 0.5 if that is less.
    """

    surrogate_factory = staticmethod(resolve_surrogate(DEFAULT_SURROGATE))  # used only where `draws` exceeds 1

    def __init__(self, prob: float = 1.0, prob_var: float | None = None) -> None:
        for name, probability in (("prob", prob), ("prob_var", 0 if prob_var is None else prob_var)):
            if not 0 <= probability <= 1:
                raise InputError(f"{name} must be from 0 to 1, got {probability!r}.")
        super().__init__(prob=prob, prob_var=prob_var)

    def draws(self, memory: SearchArchive, children: int) -> int:
        """Return the number of samples to pre-screen for each of `children` offspring, given the archive `memory`."""
        return 1

    def _get_credits(self, problem: Problem, archive: SearchArchive) -> np.ndarray:
        return np.zeros((1, *archive.credits.values.shape))

    def _do(
        self,
        problem: Problem,
        X: np.ndarray,
        *,
        random_state: np.random.Generator,
        algorithm: Algorithm | None = None,
        pending: Container[Candidate] = (),
        **_: Any,
    ) -> np.ndarray:
        archive = create_archive(problem, X) if algorithm is None else update_archive(algorithm)
        mutation_rate = None if self.prob_var is None else self.get_prob_var(problem)
        credits = self._get_credits(problem if algorithm is None else algorithm.problem, archive)
        if isinstance(archive, VariableArchive):
            return self._mutate_variables(problem, archive, X, credits, mutation_rate, random_state)

        if mutation_rate is None:
            mutation_rate = min(_RESAMPLED_SLOTS / archive.space.slots, _MAX_BLOCK_RATE)
        mutate = partial(_mutate_blocks, problem, credits, mutation_rate, random_state)
        if algorithm is None:
            return np.array(list(map(mutate, X)))
        batch: set[Candidate] = set()
        offspring = np.array([sample_unique_genome(partial(mutate, parent), batch, archive.evaluated) for parent in X])
        samples_per_child = self.draws(archive, len(X))
        has_new_candidates = not batch <= archive.evaluated.keys()
        if samples_per_child > 1 and has_new_candidates:
            extra_samples = [mutate(parent) for parent in X for _ in range(samples_per_child - 1)]
            pool = np.array([*offspring, *extra_samples])
            # The `pending` candidates are those that the generation already contains.
            selected_rows = prescreen_offspring(problem, archive, self.surrogate_factory, pool, len(X), pending)
            offspring[: len(selected_rows)] = pool[selected_rows]
        return offspring

    def _mutate_variables(
        self,
        problem: Problem,
        archive: VariableArchive,
        X: np.ndarray,
        credits: np.ndarray,
        mutation_rate: float | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        space = archive.space
        slots = space.get_slots(problem)
        parents = space.encode(X, slots)
        has_all_variables = len(slots) == space.slots  # as duplicate elimination and pre-screening require
        samples_per_child = self.draws(archive, len(X)) if has_all_variables else 1
        surrogate = archive.fit_joint_surrogate(self.surrogate_factory) if samples_per_child > 1 else None
        is_reported = surrogate is None and archive.credits.has_observations()
        weights = _compute_value_weights(credits, space.valid_mask, is_reported, rng)
        sampler = VariableSampler(space, slots, weights, mutation_rate, rng)
        if surrogate is None:
            children = sampler.sample_children(parents)
        else:
            children = screen_variables(archive, surrogate, sampler, parents, samples_per_child)
        if has_all_variables and archive.evaluated:
            children = sampler.replace_duplicates(children, parents, archive.evaluated)
        return space.decode(children, slots, X)


class GuidedMutation(RandomMutation):
    """Credit-guided mutation: a new block or value is sampled more often the higher its credit at that position.

    `credits="shared"` generalizes reported credits over similar blocks and nearby depths, and estimates from the
    surrogate those of variables. `credits="paper"` uses each reported cell of the credit matrix alone.
    Pre-screening keeps one of `screen` samples: by default 16 per objective for blocks, and 48 for variables.
    `surrogate` is a regressor with scikit-learn's `fit` and `predict`, or a name in `sr_moo.surrogate.registry`.
    """

    def __init__(
        self,
        prob: float = 1.0,
        prob_var: float | None = None,
        *,
        credits: str = "shared",
        screen: int | None = None,
        surrogate: str | Regressor = DEFAULT_SURROGATE,
    ) -> None:
        super().__init__(prob, prob_var)
        if credits not in _CREDIT_MODES:
            raise InputError(f"Unknown value credits={credits!r}. {format_suggestion(str(credits), _CREDIT_MODES)}")
        if screen is not None:
            validate_integer("screen", screen, minimum=1, hint="1 disables pre-screening")
        self.credits: str = credits
        self.screen: int | None = screen
        self.surrogate_factory = resolve_surrogate(surrogate)

    @classmethod
    def of_the_paper(cls, prob: float = 1.0, prob_var: float = 0.2) -> Self:
        """Create the mutation of the ESRN paper's equations 4 to 6, without shared credits or pre-screening."""
        return cls(prob, prob_var, credits="paper", screen=1)

    def estimate(self, problem: Problem, memory: SearchArchive) -> np.ndarray:
        """Estimate credits from the archive `memory`, as (target_count, len(space.kinds), space.slots).

        The surrogate gives them for each objective, and for the constraints of a problem with variables. Reported
        credits replace those of the first objective. Blocks with no reported credits get equal ones, since estimates
        add nothing to their pre-screening.
        """
        if self.credits == "paper":
            return memory.credits.filled()[None]
        has_reported_credits = memory.credits.has_observations()
        surrogate = None
        if isinstance(memory, VariableArchive):
            surrogate = memory.fit_joint_surrogate(self.surrogate_factory)
        elif problem.n_obj > 1 and has_reported_credits:
            surrogate = memory.fit_objective_surrogate(self.surrogate_factory)
        credits = None if surrogate is None else surrogate.compute_credits()
        if credits is None:
            credits = super()._get_credits(problem, memory)
        if has_reported_credits:
            credits = np.array([memory.credits.shared(get_feature_encoder(memory.space)), *credits[1:]])
        return standardize_credits(credits, getattr(memory.space, "valid_mask", True))

    def draws(self, memory: SearchArchive, children: int) -> int:
        if isinstance(memory, VariableArchive):
            default_count = _SAMPLES_FOR_VARIABLES
        else:
            default_count = _SAMPLES_PER_OBJECTIVE * memory.objective_count
        return min(self.screen or default_count, max(_MAX_POOL_SIZE // children, 1))

    def _get_credits(self, problem: Problem, archive: SearchArchive) -> np.ndarray:
        if not archive.credits.has_observations():
            if not archive.evaluated:
                warnings.warn(
                    "GuidedMutation has no credits and no evaluations, and samples uniformly. It needs an algorithm "
                    "that passes itself to its operators, which MOEAD does not.",
                    stacklevel=1,
                )
            elif self.credits == "paper":
                warnings.warn(
                    "GuidedMutation has no credits, and samples uniformly. With credits='paper' it needs a problem "
                    "that reports out['credits']. The default, 'shared', needs none.",
                    stacklevel=1,
                )
        return self.estimate(problem, archive)
