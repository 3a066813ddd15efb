"""An ablation of guided mutation on a lookup table, with controls and Optuna's TPE. Seeds under 1000 are for tuning."""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from tabulate import tabulate

from benchmarks import common
from sr_moo.comparison.config import TABLE_MAX_PARAMS, TABLE_POPULATION
from sr_moo.comparison.statistics import compute_convergence_curves, count_evaluations_to_target, run_wilcoxon_test
from sr_moo.comparison.trials import evaluate_candidates, run_evolutionary_search, run_random_search
from sr_moo.evaluation.table import TABLES
from sr_moo.nas.factories import build_algorithm
from sr_moo.operators import GuidedMutation, RandomMutation
from sr_moo.operators.credits import standardize_credits
from sr_moo.problems import TableProblem
from sr_moo.settings.study import build_study

EVALUATIONS = 96
EVALUATION_COUNTS = np.arange(TABLE_POPULATION, EVALUATIONS + 1, 2)
CASES = ("front", "latency front", "limit")


class CreditMutation(GuidedMutation):
    """The default, but with credits from the surrogate where the problem reports none."""

    def estimate(self, problem, memory):
        if memory.credits.has_observations():
            return super().estimate(problem, memory)
        return standardize_credits(memory.fit_objective_surrogate(self.surrogate_factory).compute_credits())


class ShuffledCreditMutation(CreditMutation):
    """A permutation control: those credits, assigned to the wrong block configs."""

    def estimate(self, problem, memory):
        rng = np.random.default_rng(next(iter(memory.objectives)).chain)  # one permutation for each search
        return rng.permuted(super().estimate(problem, memory), axis=1)


class ScreeningMutation(GuidedMutation):
    """Pre-screening of blocks that are sampled uniformly."""

    def estimate(self, problem, memory):
        return np.zeros((1, *memory.credits.values.shape))


MUTATIONS = {
    "default": GuidedMutation,
    "estimated credits": CreditMutation,
    "shuffled credits": ShuffledCreditMutation,
    "no credits": ScreeningMutation,
    "no screening": partial(GuidedMutation, screen=1),
    "the paper's rule": GuidedMutation.of_the_paper,
    "random mutation": RandomMutation,
}
METHODS = (*MUTATIONS, "random search", "Optuna TPE")
# Without reported credits, these equal the default or random mutation.
METHODS_FOR_REPORTED_CREDITS = ("no credits", "no screening", "the paper's rule")


def build_problem(table, case):
    if case == "limit":
        return TableProblem(table=table, psnr_only=True, max_params=TABLE_MAX_PARAMS[table])
    return TableProblem(table=table, objectives="psnr,latency" if case == "latency front" else None)


def run_search(problem, method, seed):
    if method == "random search":
        candidates = run_random_search(problem, seed, EVALUATIONS)
    elif method == "Optuna TPE":
        from benchmarks.search import optuna_peer

        candidates = optuna_peer.run_tpe_search(problem, seed, EVALUATIONS)
    else:
        study = build_study(None, {"algorithm": "ga" if problem.psnr_only else "nsga2", "population": TABLE_POPULATION})
        candidates = run_evolutionary_search(problem, build_algorithm(study, MUTATIONS[method]()), seed, EVALUATIONS)
    return evaluate_candidates(problem, candidates).assign(method=method, seed=seed)


def compute_curves(problem, methods, seeds):
    trials = pd.concat([run_search(problem, method, seed) for method in methods for seed in seeds])
    feasible = [candidate for candidate in problem.evaluator.candidates if problem.budget.is_feasible(*candidate)]
    reference_rows = evaluate_candidates(problem, feasible)
    return compute_convergence_curves(trials, EVALUATION_COUNTS, not problem.psnr_only, reference_rows, problem.goals)


def compare_methods(curves, method, reference):
    """Return the final result of `method`, the evaluations that it and `reference` need for that, and a paired test."""
    final = curves.loc[method].iloc[:, -1]
    test = run_wilcoxon_test(curves.loc[reference], curves.loc[method])
    return {
        "final": round(final.median(), 4),
        "quartiles": final.quantile([0.25, 0.75]).round(4).tolist(),
        "evaluations": count_evaluations_to_target(final.median(), curves.loc[method]),
        f"evaluations of {reference}": count_evaluations_to_target(final.median(), curves.loc[reference]),
        f"margin of {reference}": round(test["gain"], 4),
        f"p of {reference}": float(f"{test['p_value']:.2g}"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--seed", type=int, default=1000, help="the first seed")
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="others keep their recorded results")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="as for --cases")
    arguments = parser.parse_args()
    seeds, name = range(arguments.seed, arguments.seed + arguments.seeds), f"mutation_{arguments.table}"
    evaluator = TableProblem(table=arguments.table).evaluator
    excluded = ("estimated credits",) if evaluator.has_credits else METHODS_FOR_REPORTED_CREDITS
    methods = list(dict.fromkeys(["default", *(method for method in arguments.methods if method not in excluded)]))
    for case in arguments.cases:
        if case == "latency front" and "latency" not in evaluator.offers:
            continue
        curves = compute_curves(build_problem(arguments.table, case), methods, seeds)
        rows = {method: compare_methods(curves, method, "default") for method in methods}
        if {"estimated credits", "shuffled credits"} <= set(methods):
            rows["shuffled credits"] |= compare_methods(curves, "shuffled credits", "estimated credits")
        print(case, tabulate([{"": method, **row} for method, row in rows.items()], "keys"), sep="\n", flush=True)
        results = common.load_results(name)
        if results.get("seeds") != [seeds[0], seeds[-1]]:
            results = {"seeds": [seeds[0], seeds[-1]]}
        common.save_results(name, results | {case: results.get(case, {}) | rows})


if __name__ == "__main__":
    main()
