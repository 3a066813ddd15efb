"""Warm start: the architectures of `start_from` and the baselines, which enter the initial population."""

import logging

from sr_moo.evaluation import Abilities
from sr_moo.evaluation.objectives import LATENCY
from sr_moo.operators import BlockSampling
from sr_moo.problems import SRProblem
from sr_moo.runs.metadata import RunMetadata
from sr_moo.runs.result import load_run
from sr_moo.runs.run_store import RunStore
from sr_moo.settings.study import Study, is_run_path
from sr_moo.space import Architecture
from sr_moo.space.architecture import OPTION_TYPES
from sr_moo.space.baselines import select_baselines
from sr_moo.space.genome import Candidate
from sr_moo.space.parent_baselines import LatencyTest, select_filling_variants, select_pretrained_baselines
from sr_moo.space.tokenizer import parse_options
from sr_moo.utils.errors import InputError

log = logging.getLogger(__name__)


def resolve_initial_architectures(study: Study, problem: SRProblem, stored: RunMetadata | None) -> list[str]:
    """Return the architecture texts that the `start_from` of `study` names in the space of `problem`.

    A resumed search, which has `stored` metadata, reuses its own: the source run may since have moved or grown.
    """
    if stored and study.start_from in ([], stored.start_from):
        return stored.settings["start_from"]
    run_paths = list(filter(is_run_path, study.start_from))
    texts = [_normalize_architecture(source, problem) for source in study.start_from if source not in run_paths]
    max_count_per_run = max((study.population - len(texts)) // max(len(run_paths), 1), 1)
    for run_path in run_paths:
        texts += _select_from_front(run_path, problem, max_count_per_run)
    BlockSampling(texts).given(problem, study.population)  # validates them
    return texts


def _normalize_architecture(text: str, problem: SRProblem) -> str:
    space = problem.space
    requested, encoded = space.parse(text), problem.decode(space.encode(text))
    for option in parse_options(text, OPTION_TYPES):
        if getattr(requested, option) != getattr(encoded, option):
            raise InputError(
                f"start_from '{text}' has {option}={getattr(requested, option)}, which is not in the space ({space}). "
                "Pass its blocks without options."
            )
    return space.searched_text(encoded)


def _select_from_front(run_path: str, problem: SRProblem, max_count: int) -> list[str]:
    """Return up to `max_count` networks of the run's front that are feasible in `problem`, evenly spaced by rank."""
    front = [
        problem.space.searched_text(Architecture.outline(text)) for text in load_run(run_path).front["architecture"]
    ]
    feasible = []
    last_error = "It has no trained network."
    for text in front:
        try:
            BlockSampling([text]).given(problem, 1)
            feasible.append(text)
        except InputError as error:
            last_error = f"{error} A search of that run's networks needs its space, as --space NAME or [space]."
    if not feasible:
        raise InputError(f"No network on the front of {run_path} is feasible in this search. {last_error}")
    count = min(len(feasible), max_count)
    log.info(
        "Starting from %d of the %d networks on the front of %s; %d are feasible.",
        count,
        len(front),
        run_path,
        len(feasible),
    )
    return [feasible[index * len(feasible) // count] for index in range(count)]


def resolve_baselines(study: Study, problem: SRProblem, store: RunStore, start_from_count: int) -> list[str]:
    """Return the baselines and their variants that `store` has recorded, after selecting them if the run is new.

    They join `start_from_count` other architectures in the initial population of `study`.
    """
    metadata = store.read_metadata()
    if metadata.baselines is None and store.get_genomes(1) is None:
        baselines, variants = _select_baselines_and_variants(study, problem, study.population - start_from_count)
        with store.edit_metadata() as metadata:
            metadata.baselines, metadata.baseline_variants = (
                [str(problem.space.build_architecture(*candidate)) for candidate in candidates]
                for candidates in (baselines, variants)
            )
    return [*(metadata.baselines or []), *metadata.baseline_variants]


def fit_latency_model(problem: SRProblem) -> None:
    """Measure the parents and their variants near the latency limit of `problem`, if it has one.

    Sampling would otherwise fit the latency model to random networks, which can take many times the limit to run.
    """
    is_too_slow = _build_latency_test(problem)
    if is_too_slow is not None:
        parents = Abilities.from_evaluator(problem.evaluator).parent_architectures
        select_filling_variants(problem.space, problem.budget, parents, is_too_slow)


def _build_latency_test(problem: SRProblem) -> LatencyTest | None:
    max_latency = problem.goals.get_upper_bound(LATENCY.column)
    if max_latency is None or problem.latency is None:
        return None
    return lambda candidate: problem.measure_latency(candidate) >= max_latency


def _select_baselines_and_variants(
    study: Study, problem: SRProblem, capacity: int
) -> tuple[list[Candidate], list[Candidate]]:
    """Return the parents that fit, or else hand-designed networks, and the parents' variants that fill the limits.

    The baselines are at most half of the population, and both lists together at most `capacity`.
    """
    space, constraints, is_too_slow = problem.space, problem.budget, _build_latency_test(problem)
    count = min(study.baselines, study.population // 2, capacity)
    parents = Abilities.from_evaluator(problem.evaluator).parent_architectures if count else ()
    baselines = select_pretrained_baselines(space, constraints, parents, is_too_slow)[:count]
    baselines = baselines or select_baselines(space, constraints, count, is_too_slow)
    variants = select_filling_variants(space, constraints, parents, is_too_slow)
    return baselines, [variant for variant in variants if variant not in baselines][: capacity - len(baselines)]
