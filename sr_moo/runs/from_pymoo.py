"""Conversion of the result of pymoo's `minimize` into a run, which everything that reads a search can read."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from pymoo.core.population import Population
from pymoo.core.result import Result

from sr_moo.operators.archive import get_evaluated
from sr_moo.problems.super_resolution import GENERATIONS_KEY, SRProblem
from sr_moo.runs.parents import record_parents
from sr_moo.runs.result import SearchResult, load_run
from sr_moo.runs.run_directory import start_or_resume_run, validate_run_directory
from sr_moo.runs.run_store import RunStore
from sr_moo.settings.study import Study
from sr_moo.space import Architecture
from sr_moo.space.genome import candidate_of, encode_genome
from sr_moo.utils.errors import InputError

log = logging.getLogger(__name__)


def _get_warm_start(result: Result) -> list[np.ndarray]:
    """Return the evaluated genomes of the Population that `result`'s algorithm was given as its `sampling`, if any."""
    initialization = getattr(result.algorithm, "initialization", None)
    sampling = getattr(initialization, "sampling", None)
    if not isinstance(sampling, Population):
        return []
    return [individual.X for individual in sampling if individual.evaluated]


def _collect_generations(result: Result) -> dict[int, list[np.ndarray]]:
    """Return the genomes of each generation of `result`, by its number.

    pymoo does not pass individuals that are already evaluated to the problem, so the problem's record lacks them.
    They are added to generation 1.
    """
    recorded = result.data.get(GENERATIONS_KEY, {})
    warm_start = _get_warm_start(result)
    if not recorded and not warm_start:
        raise InputError(
            "result does not record which networks it evaluated. Between ask and tell, evaluate with "
            "algorithm.evaluator.eval(problem, children, algorithm=algorithm)."
        )
    # Only `minimize` sets `result.algorithm`. Otherwise the mutation's archive and the last population replace it.
    archived = [encode_genome(chain, result.problem.space, variant) for chain, variant in get_evaluated(result.data)]
    recorded_candidates = {candidate_of(genome) for genomes in recorded.values() for genome in genomes}
    unrecorded = [
        genome for genome in (*archived, *result.pop.get("X")) if candidate_of(genome) not in recorded_candidates
    ]
    initial = [*warm_start, *unrecorded, *recorded.get(1, [])]
    distinct = {candidate_of(genome): genome for genome in initial}
    later_generations = {number: genomes for number, genomes in recorded.items() if number != 1}
    return {1: list(distinct.values()), **later_generations}


def _build_study(result: Result) -> Study:
    """Return the settings of `result`. Their mutation is "pymoo", so `search` never resumes the run."""
    problem = getattr(result, "problem", None)
    if not isinstance(problem, SRProblem):
        raise InputError(
            f"result must be what pymoo's minimize returned for an SRProblem, got a {type(result).__name__} "
            f"whose problem is {type(problem).__name__}."
        )
    settings = {
        **problem.objective_settings,
        "algorithm": "ga" if problem.psnr_only else "pymoo",
        "population": len(_collect_generations(result)[1]),
        "seed": getattr(result.algorithm, "seed", None),
    }
    json_settings = {name: np.asarray(value).tolist() for name, value in settings.items()}
    return Study.model_construct(**json_settings, mutation="pymoo", preset="pymoo", baselines=0, space=problem.space)


def validate_recordable(result: Result, store: RunStore) -> None:
    """Raise InputError unless `result` can be recorded as a new run in `store`."""
    validate_run_directory(store, _build_study(result))
    if store.find_metadata() is not None:
        raise InputError(f"{store.directory} already contains a run. Choose another output directory.")


def _select_valid_genomes(problem: SRProblem, genomes: list[np.ndarray]) -> list[np.ndarray]:
    return [genome for genome in genomes if not problem.faults(candidate_of(genome))]


def _evaluate_missing(problem: SRProblem, genomes: list[np.ndarray]) -> None:
    """Evaluate those `genomes` for which `problem` has no result, as when another problem scored a warm start."""
    runner = problem.runner
    missing = [
        genome
        for genome in _select_valid_genomes(problem, genomes)
        if runner.build_request(problem.decode(genome)) not in runner.evaluations
    ]
    if missing:
        problem.evaluate(np.array(missing))  # trains no network that is cached or exceeds a limit


def record_scores(result: Result, store: RunStore) -> SearchResult:
    """Write the generations, evaluations and latencies of `result` to `store`, and return the finished run."""
    study, problem = _build_study(result), result.problem
    runner, scale = problem.runner, problem.evaluator.scale
    generations = _collect_generations(result)
    _evaluate_missing(problem, generations[1])
    start_or_resume_run(store, study, problem, [])
    architectures: list[Architecture] = []
    for number, genomes in generations.items():
        decoded = [problem.decode(genome) for genome in _select_valid_genomes(problem, genomes)]
        store.record_generation(number, np.array(genomes), decoded, scale)
        architectures += decoded
    record_parents(store, problem)
    requests = map(runner.build_request, architectures)
    store.add_evaluations(
        {request: runner.evaluations[request] for request in requests if request in runner.evaluations}
    )
    for architecture in runner.latencies.keys() & architectures:
        meter_key, text, _ = runner.get_latency_key(problem.latency, architecture)
        store.add_latency(meter_key, text, scale, runner.latencies[architecture])
    with store.edit_metadata() as metadata:
        metadata.finished = True
    return load_run(store.directory)


def record_weights(result: Result, store: RunStore, front: pd.DataFrame) -> None:
    """Write the weights of the networks in `front` to `store`, retraining those that the problem of `result` lacks.

    It lacks the weights of a network whose score came from a cache, or that another study of it has dominated.
    """
    problem, runner = result.problem, result.problem.runner
    architectures = map(problem.space.parse, front["architecture"])
    requests = [runner.build_request(architecture, problem.required_metrics) for architecture in architectures]
    if not runner.has_missing_models:
        missing = [request for request in requests if not runner.evaluations[request].model]
        if missing:
            log.info("Retraining %d networks of the front for their weights.", len(missing))
            runner.train(missing)
    for network_id, request in zip(front["id"], requests, strict=True):
        model = runner.evaluations[request].model
        if model is not None:
            store.write_file(store.get_model_path(network_id), model)


def to_search_result(result: SearchResult | Result) -> SearchResult:
    """Return `result` as a SearchResult. One converted from pymoo has tables but no files."""
    if isinstance(result, SearchResult):
        return result
    with tempfile.TemporaryDirectory() as directory:
        return record_scores(result, RunStore(Path(directory)))
