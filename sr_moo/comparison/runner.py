"""The execution of a comparison's searches."""

import logging
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sr_moo.comparison.config import ExperimentConfig
from sr_moo.comparison.outputs import SUMMARY_FILENAME, check_output_directory, write_comparison
from sr_moo.comparison.result import Comparison
from sr_moo.comparison.statistics import compute_convergence_curves
from sr_moo.comparison.trials import evaluate_candidates, run_evolutionary_search, run_random_search
from sr_moo.evaluation.store import EvaluationStore
from sr_moo.evaluation.table import TableEvaluator
from sr_moo.nas.factories import build_algorithm, build_evaluator, build_mutation, build_problem, build_runner
from sr_moo.problems import SRProblem
from sr_moo.space.genome import Candidate
from sr_moo.utils.file_io import check_creatable, lock_directory
from sr_moo.utils.progress import track_progress

log = logging.getLogger(__name__)


def run_comparison(
    config: ExperimentConfig, output_directory: Path, executor: Any, overwrite: bool, verbose: bool
) -> Comparison:
    """Run all searches of `config`, and write the results to `output_directory`."""
    check_creatable(output_directory / SUMMARY_FILENAME)
    evaluator = config.evaluator or build_evaluator(config.first_study, executor)
    store = None if config.table else EvaluationStore.open_cache(evaluator, output_directory)
    # All searches share one runner, so that no network is trained twice.
    runner = build_runner(config.first_study, evaluator, executor, store=store)
    problems = {algorithm: build_problem(study, runner) for algorithm, study in config.studies.items()}
    settings = config.to_settings(evaluator)
    with lock_directory(output_directory), problems[config.first_study.algorithm]:
        if not overwrite:
            check_output_directory(output_directory, settings)
        if store is not None:
            store.create()
        table_candidates = TableEvaluator(table=config.table).candidates if config.table else []
        feasible_candidates = {
            algorithm: [candidate for candidate in table_candidates if problem.budget.is_feasible(*candidate)]
            for algorithm, problem in problems.items()
        }
        trials = _run_searches(config, problems, feasible_candidates, verbose)

        population = config.first_study.population
        evaluation_counts = np.array([*range(population, config.evaluation_count, population), config.evaluation_count])
        curves = {}
        for algorithm, problem in problems.items():
            rows = trials[trials["algorithm"] == algorithm]
            reference_rows = evaluate_candidates(problem, feasible_candidates[algorithm]) if config.table else rows
            use_hypervolume = algorithm == "nsga2"
            curves[algorithm] = compute_convergence_curves(
                rows, evaluation_counts, use_hypervolume, reference_rows, problem.goals
            )
        result = Comparison(output_directory, settings, trials, curves)
        write_comparison(result)
        return result


def _run_searches(
    config: ExperimentConfig,
    problems: dict[str, SRProblem],
    feasible_candidates: dict[str, list[Candidate]],
    verbose: bool,
) -> pd.DataFrame:
    """Run one search for each seed, algorithm and method, and return a row for each network that each evaluated.

    `feasible_candidates` lists the lookup table's feasible networks for each algorithm, or none without a table.
    """
    first_seed = config.first_study.seed
    searches = list(product(range(first_seed, first_seed + config.seed_count), problems, config.methods))
    log.info("Running %d searches of %d networks each.", len(searches), config.evaluation_count)
    trials = []
    with track_progress("Comparing", len(searches), verbose) as progress:
        for seed, algorithm, method in searches:
            problem = problems[algorithm]
            evaluation_count = config.evaluation_count
            if feasible_candidates[algorithm]:
                evaluation_count = min(evaluation_count, len(feasible_candidates[algorithm]))
            if method == "random-search":
                candidates = run_random_search(problem, seed, evaluation_count)
            else:
                pymoo_algorithm = build_algorithm(config.studies[algorithm], build_mutation(method))
                candidates = run_evolutionary_search(problem, pymoo_algorithm, seed, evaluation_count)
            rows = evaluate_candidates(problem, candidates)
            trials.append(rows.assign(algorithm=algorithm, method=method, seed=seed))
            progress.advance()
            if not config.table:
                best_score = _format_best_score(problem, rows)
                log.info("Seed %d, %s, %s: %s, %s.", seed, algorithm, method, best_score, progress.remaining_time_text)
    return pd.concat(trials, ignore_index=True)


def _format_best_score(problem: SRProblem, rows: pd.DataFrame) -> str:
    score = problem.goals.score
    best_value = score.sign * (score.sign * rows[score.column]).min()
    return f"best {score.name} {score.format_value(best_value)}"
