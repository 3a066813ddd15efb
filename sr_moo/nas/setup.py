"""Setup of a search: its settings, then its evaluator, problem and locked run directory."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sr_moo.evaluation import Abilities, Evaluator
from sr_moo.nas.candidate_steps import fit_candidate_steps
from sr_moo.nas.factories import (
    build_evaluator,
    build_problem,
    build_runner,
    validate_custom_evaluator_settings,
)
from sr_moo.nas.initial_population import fit_latency_model, resolve_initial_architectures
from sr_moo.nas.progress import ProgressCallback
from sr_moo.nas.stages import Search
from sr_moo.nas.time_budget import TimeBudget
from sr_moo.runs.migration import is_from_scratch, migrate_study_file, restore_default_space
from sr_moo.runs.run_directory import start_or_resume_run, validate_run_directory
from sr_moo.runs.run_store import RunStore
from sr_moo.settings.fields import INIT_KEYWORDS
from sr_moo.settings.study import Study, build_study, load_settings
from sr_moo.space import Architecture, BlockKind
from sr_moo.utils.file_io import PathLike, lock_directory


def resolve_study(
    path: PathLike | None,
    overrides: Mapping[str, Any],
    directory: Path,
    custom_blocks: Sequence[BlockKind],
    evaluator: Evaluator | None,
    resolve_model: Callable[[Any], Any],
) -> Study:
    """Return the study in the file `path` with `overrides` and `custom_blocks`, validated for a custom `evaluator`.

    If the search resumes a run in `directory`, or `path` is a run's study.toml, the study is migrated as that run's.
    `resolve_model` converts a run that is passed as a model to its model file.
    """
    store = RunStore(directory)
    stored = store.find_metadata()
    if stored is None and path is not None and Path(path).name == "study.toml":
        store = RunStore(Path(path).expanduser().parent)
        stored = store.find_metadata()
    migrate, default_space = None, None
    if evaluator is None:
        inherits = stored is None or not is_from_scratch(stored.settings)
    else:
        inherits = bool(Abilities.from_evaluator(evaluator).parent_architectures)
    if stored is not None:
        migrate = partial(migrate_study_file, run_settings=stored.settings)
        with store.detect_corruption():
            default_space = restore_default_space(stored.settings)
    provided = load_settings(path, overrides, migrate)
    parent = None
    if "teacher" in provided:
        provided["teacher"] = resolve_model(provided["teacher"])
    if str(provided.get("init", "auto")).strip().lower() not in INIT_KEYWORDS:
        provided["init"] = resolve_model(provided["init"])
        parent = _read_architecture(provided["init"], custom_blocks)
    study = build_study(None, provided, custom_blocks, default_space, "auto" if inherits else "none", parent)
    if evaluator is not None:
        validate_custom_evaluator_settings(study, provided, evaluator)
    return study


def _read_architecture(model: PathLike, custom_blocks: Sequence[BlockKind]) -> Architecture | None:
    """Return the architecture of the file or pretrained `model`, or None if it is not a chain of blocks."""
    from sr_moo.networks import load_model  # imports torch

    architecture = load_model(model, custom_blocks).architecture
    return architecture if isinstance(architecture, Architecture) else None


@contextmanager
def open_search(
    study: Study, directory: Path, evaluator: Evaluator | None, executor: Any, verbose: bool
) -> Iterator[Search]:
    """Yield the search of `study`, started or resumed in `directory`, which stays locked.

    `evaluator` and `executor` replace the built-in ones. Invalid input is rejected before anything is written.
    """
    start_time = time.monotonic()
    deadline = start_time + (study.time_limit or math.inf)
    store, progress = RunStore(directory), ProgressCallback(verbose)
    validate_run_directory(store, study)
    with ExitStack() as stack:
        # An existing directory is locked before the slow checks; a new one is created only once they have passed.
        is_existing = directory.exists()
        if is_existing:
            stack.enter_context(lock_directory(directory))
        evaluator = evaluator or build_evaluator(study, executor)
        runner = build_runner(study, evaluator, executor, deadline=deadline, on_result=progress)
        problem = build_problem(study, runner)
        budget = None if study.budget is None else TimeBudget(study, store, start_time)
        stored = store.find_metadata()
        initial_architectures = resolve_initial_architectures(study, problem, stored)
        if budget is not None and stored is None:
            fit_latency_model(problem)
            evaluator.steps = fit_candidate_steps(study, problem, budget)
        elif budget is not None and stored is not None and not study.is_provided("steps"):
            evaluator.steps = stored.settings["steps"]
        with closing(problem):
            runner.dispatcher.connect()
            if not is_existing:
                stack.enter_context(lock_directory(directory))
            start_or_resume_run(store, study, problem, initial_architectures)
            # Only now does the database exist, with settings that are known to match.
            runner.attach_store(store, problem.latency)
            if budget is not None:
                budget.save()
            yield Search(study, problem, store, initial_architectures, progress, budget)
