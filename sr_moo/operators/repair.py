"""The repair operator, which enforces the minimum number of active slots and the cost and latency constraints."""

from typing import Any

import numpy as np
from pymoo.core.problem import Problem
from pymoo.core.repair import Repair

from sr_moo.operators.variables import check_slots
from sr_moo.space import Budget
from sr_moo.space.genome import candidate_of, get_slot_genes, get_variant_gene

_ATTEMPTS_PER_SLOT = 10
_LARGE_LATENCY_RATIO = 2
_DEACTIVATE_SLOT, _REPLACE_BLOCK, _REPLACE_VARIANT = range(3)


def repair_genome(problem: Problem, genome: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Repair `genome` in place and return it. A feasible genome is unchanged."""
    states, _ = get_slot_genes(genome)
    min_active = problem.space.min_active
    missing_count = min_active - states.sum()
    if missing_count > 0:
        states[rng.choice(np.flatnonzero(states == 0), missing_count, replace=False)] = 1
    constraints = getattr(problem, "budget", None)
    if constraints is not None and not constraints.is_unconstrained:
        _repair_cost(genome, min_active, constraints, rng)
    if getattr(problem, "latency_model", None) is not None:
        _repair_latency(genome, problem, rng)
    return genome


def _repair_cost(genome: np.ndarray, min_active: int, constraints: Budget, rng: np.random.Generator) -> None:
    """Remove or replace random blocks and options, so that repaired networks stay diverse and near the limit."""
    states, choices = get_slot_genes(genome)
    variant = candidate_of(genome).variant
    is_compatible = constraints.fits[variant]
    for slot in ((states == 1) & ~is_compatible[choices]).nonzero()[0]:
        choices[slot] = rng.choice(np.flatnonzero(is_compatible))
    active_slots = states.nonzero()[0]
    violation = float(constraints.excess(constraints.sizes(tuple(choices[active_slots].tolist()), variant)))
    for _ in range(_ATTEMPTS_PER_SLOT * len(states)):
        if violation == 0:
            return
        chain = tuple(choices[active_slots].tolist())
        depth = int(rng.integers(len(active_slots) + get_variant_gene(genome).size))
        if depth == len(active_slots):  # the index after the last block selects the variant gene
            variant, violation = _sample_improvement(constraints.excess_by_variant(chain), variant, rng)
            genome[-1] = variant
        elif len(active_slots) > min_active and rng.random() < 0.5:
            states[active_slots[depth]] = 0
            active_slots = states.nonzero()[0]
            violation = float(constraints.excess(constraints.sizes(chain[:depth] + chain[depth + 1 :], variant)))
        else:
            violations = constraints.excess_after_swap(chain, depth, variant)
            choices[active_slots[depth]], violation = _sample_improvement(violations, chain[depth], rng)
    # Under very tight constraints no single replacement may help, so fall back to one of the smallest networks.
    chain, variant = constraints.smallest_feasible[rng.integers(len(constraints.smallest_feasible))]
    states[active_slots[min_active:]] = 0
    choices[active_slots[:min_active]] = chain
    get_variant_gene(genome)[:] = variant


def _repair_latency(genome: np.ndarray, problem: Problem, rng: np.random.Generator) -> None:
    """Lower the predicted latency of `genome` by stochastic hill climbing, until it is below the limit.

    Options change only in later attempts or at a large latency ratio, since a new width alters the whole network.
    """
    space = problem.space
    predict_latency_ratio = problem.latency_model.predict_latency_ratio
    latency_ratio = predict_latency_ratio(candidate_of(genome))
    for attempt in range(_ATTEMPTS_PER_SLOT * (space.slots + len(space.variants))):
        if latency_ratio < 1:
            return
        neighbor = genome.copy()
        states, choices = get_slot_genes(neighbor)
        can_change_variant = latency_ratio > _LARGE_LATENCY_RATIO or attempt >= _ATTEMPTS_PER_SLOT * space.slots // 2
        slot = rng.choice(np.flatnonzero(states))
        move = rng.integers(3 if can_change_variant else 2)
        if move == _DEACTIVATE_SLOT and states.sum() != space.min_active:
            states[slot] = 0
        elif move == _REPLACE_BLOCK:
            choices[slot] = rng.integers(len(space.kinds))
        elif move == _REPLACE_VARIANT:
            get_variant_gene(neighbor)[:] = rng.integers(len(space.variants))
        candidate = candidate_of(neighbor)
        if not problem.budget.is_feasible(*candidate):
            continue
        neighbor_ratio = predict_latency_ratio(candidate)
        if neighbor_ratio < latency_ratio:
            genome[:] = neighbor
            latency_ratio = neighbor_ratio


def _sample_improvement(violations: np.ndarray, current_index: int, rng: np.random.Generator) -> tuple[int, float]:
    """Return a random index and its violation: zero if possible, else lower than at `current_index`, else unchanged."""
    is_improvement = violations == 0 if violations.min() == 0 else violations < violations[current_index]
    indices = is_improvement.nonzero()[0]
    index = int(indices[rng.integers(len(indices))]) if len(indices) else current_index
    return index, violations[index]


class BudgetRepair(Repair):
    """The repair operator for studies with other operators. sr-moo's operators already repair their offspring."""

    def _do(self, problem: Problem, X: np.ndarray, random_state: Any = None, **_: Any) -> np.ndarray:
        check_slots(problem)
        rng = np.random.default_rng(random_state)
        genomes = np.rint(X).clip(problem.xl, problem.xu).astype(int)
        return np.array([repair_genome(problem, genome, rng) for genome in genomes])
