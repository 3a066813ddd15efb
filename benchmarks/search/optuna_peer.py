"""Optuna's TPE on a lookup table. Optuna is not a dependency: `pip install optuna` first.

Duplicate and infeasible proposals do not count as evaluations, and it receives every result before its next proposal.
"""

import warnings

import numpy as np
import optuna

from sr_moo.space.genome import Candidate

_TRIALS_PER_NETWORK = 4
optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)


def suggest_candidate(trial, space):
    """Suggest a variant, then blocks among those that it admits. Variants with the same blocks share parameters."""
    if space.subspaces:
        variant = trial.suggest_categorical("family", range(len(space.variants)))
    else:
        variant = trial.suggest_int("width", 0, len(space.variants) - 1)
    choices = np.flatnonzero(space.fits[variant]).tolist()
    blocks = [trial.suggest_categorical(f"slot {slot} of {choices}", choices) for slot in range(space.slots)]
    return Candidate(tuple(blocks[: trial.suggest_int("depth", space.min_active, space.slots)]), variant)


def run_tpe_search(problem, seed, evaluation_count):
    candidates = {}
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=8, multivariate=True, group=True)
    study = optuna.create_study(directions=["minimize"] * problem.n_obj, sampler=sampler)
    for _ in range(_TRIALS_PER_NETWORK * evaluation_count):
        trial = study.ask()
        candidate = suggest_candidate(trial, problem.space)
        violation = float(problem.budget.excess(problem.budget.sizes(*candidate)))
        if violation:  # this ranks it below every feasible network, whose value is a negated PSNR
            study.tell(trial, [violation] * problem.n_obj)
            continue
        (evaluation,) = problem.runner.evaluate([problem.space.build_architecture(*candidate)])
        costs = [evaluation.values[objective.column] for objective in problem.objectives[1:]]
        study.tell(trial, [-evaluation.psnr, *np.log(costs)])
        candidates[candidate] = None
        if len(candidates) == evaluation_count:
            break
    return list(candidates)
