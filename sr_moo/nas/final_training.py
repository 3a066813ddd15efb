"""The last stage of a search with a budget: long trainings that continue its best networks, and model selection."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from sr_moo.blocks.registry import is_custom
from sr_moo.data.sources import DatasetSource, list_sources
from sr_moo.evaluation.records import FINAL, LONG, SEARCH
from sr_moo.nas.long_training import LongTrainer
from sr_moo.nas.stages import Search
from sr_moo.nas.time_budget import TimeBudget, require_training_evaluator
from sr_moo.networks.model_file import read_training_metadata
from sr_moo.runs.baseline_comparison import BaselineComparison
from sr_moo.runs.file_integrity import compute_digest
from sr_moo.runs.finalist_selection import select_long_training_pair
from sr_moo.runs.long_training_migration import migrate_long_training
from sr_moo.runs.metadata import BestModel, Validation
from sr_moo.runs.result import BEST_MODEL_FILENAME, SearchResult, load_run
from sr_moo.settings.declarations import TrainingSettings
from sr_moo.space import Architecture
from sr_moo.training.losses.registry import select_retraining_loss
from sr_moo.training.throughput import MIN_STEPS
from sr_moo.utils.errors import RunError
from sr_moo.workers.processes import WorkerDiedError, count_usable_cores

log = logging.getLogger(__name__)

_STAGE_ORDER = (SEARCH, FINAL, LONG)
_MIN_PAIR_SECONDS = 10  # in less time, no network overtakes the best finalist


def train_best_networks(search: Search, verbose: bool) -> None:
    """Train the best networks of `search` for the rest of its budget, and write the best weights to one file."""
    result = load_run(search.store.directory)
    if search.budget is None or not result.metadata.finished or result.front.empty:
        return
    _FinalTraining(search, search.budget, result, verbose).run()
    search.budget.save()


@dataclass
class _Finalist:
    """A network with the `steps`, the model file and the validation of each of its trainings, by stage."""

    id: int
    architecture: Architecture
    steps: dict[str, int] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)
    validations: dict[str, Validation] = field(default_factory=dict)


def _call_without_logging[Result](function: Callable[[], Result]) -> Result:
    logging.disable()  # a worker's warnings would repeat those of the main process
    return function()


class _FinalTraining:
    """The long trainings and model selection. Each result is recorded in the run, so a resume repeats no work.

    A small network gains little from more threads, so within limits two train at once, each on half of the cores.
    """

    def __init__(self, search: Search, budget: TimeBudget, result: SearchResult, verbose: bool) -> None:
        self._study, self._store, self._dispatcher = search.study, search.store, search.problem.runner.dispatcher
        self._budget, self._result, self._verbose = budget, result, verbose
        self._evaluator = evaluator = require_training_evaluator(search.problem.evaluator)
        self._validations = dict(result.metadata.validations)
        self._divergences = dict(result.metadata.divergences)
        study, space, rows = search.study, search.problem.space, self._select_networks()
        self._finalists = list(map(_Finalist, rows["id"].tolist(), map(space.parse, rows["architecture"]), strict=True))
        self._uses_worker = len(rows) > 1 and self._has_second_worker()
        if not self._uses_worker:
            self._dispatcher.close()  # idle workers hold memory, on a GPU too
        values = study.get_group_values(
            TrainingSettings,
            steps=MIN_STEPS,
            loss=select_retraining_loss(evaluator.recipe.loss) or study.loss,
            degrade=evaluator.images.task.degrade if callable(study.degrade) else study.degrade,
            threads=study.threads or (max(count_usable_cores() // 2, 1) if self._uses_worker else None),
        )
        self._trainer = LongTrainer(
            settings=TrainingSettings.from_values(values),
            teacher=study.teacher,
            value_range=study.value_range,
            blocks=list(filter(is_custom, space.kinds)),  # the teacher may have any of them
            images=evaluator.images,
            validation=evaluator.validation,
            crops=evaluator.crops,
            objective=result.objective,
        )

    def _has_second_worker(self) -> bool:
        """Return whether a local CPU worker can train beside this process. A torch dataset may be unpicklable."""
        study = self._study
        image_settings = study.train, study.val, study.train_lr, study.val_lr
        has_dataset = any(
            isinstance(source, DatasetSource) for value in image_settings for source in list_sources(value)
        )
        return self._dispatcher.devices.count("cpu") > 1 and not has_dataset

    def _select_networks(self) -> pd.DataFrame:
        """Return the rows of the one or two networks that train on. A resume keeps their number."""
        result, schedule = self._result, self._budget.schedule
        if schedule.long_training_steps is None:
            is_pair = (
                self._study.is_near_parents
                and result.within_limits
                and not result.metadata.keeps_latest_weights  # no score could select between the two
                and self._budget.get_remaining_seconds() > _MIN_PAIR_SECONDS
                and self._has_second_worker()
            )
        else:
            is_pair = schedule.second_training_steps is not None
        if is_pair and result.finalists is not None:
            return select_long_training_pair(result.metadata, result.finalists)
        return result.front[:1]

    def _call_concurrently[Result](self, functions: Sequence[Callable[[], Result]]) -> list[Result]:
        """Return the results of `functions`. All but the first run in workers, if there are any."""
        executor = self._dispatcher.connect() if self._uses_worker else None
        if executor is None:
            return [function() for function in functions]
        futures = [executor.submit(_call_without_logging, function) for function in functions[1:]]
        try:
            return [*(function() for function in functions[:1]), *(future.result() for future in futures)]
        except WorkerDiedError as error:
            raise RunError(
                f"The search is saved in {self._store.directory}, but a worker died in its last stage: {error} "
                "The same command retries it, and --workers 1 trains one network at a time."
            ) from error

    def run(self) -> None:
        """Write the best-scoring weights of all stages to best.safetensors, and record them in the metadata."""
        store, result, finalists = self._store, self._result, self._finalists
        if result.metadata.best and result.metadata.best.id not in [finalist.id for finalist in finalists]:
            with store.edit_metadata() as metadata:
                metadata.best = metadata.long_comparison = None
        for finalist in finalists:
            finalist.steps[SEARCH], finalist.paths[SEARCH] = result.settings["steps"], store.get_model_path(finalist.id)
            if last_round := result.find_last_round(finalist.id):
                finalist.paths[FINAL], finalist.steps[FINAL] = last_round
        # These are scored first, so that the long trainings are sized to the time that remains afterwards.
        self._validate_stage(FINAL)
        self._validate_stage(SEARCH)
        (bicubic_validation,) = self._validate_models([None])

        for finalist, steps in zip(finalists, self._schedule_steps(), strict=False):
            if steps:
                finalist.steps[LONG], finalist.paths[LONG] = steps, store.get_model_path(finalist.id, LONG, steps)
        self._ensure_trained([finalist for finalist in finalists if LONG in finalist.paths])
        self._validate_stage(LONG)  # last, since on a tie it has not improved
        self._record_best_model(bicubic_validation)

    def _validate_stage(self, stage: str) -> None:
        finalists = [
            finalist
            for finalist in self._finalists
            if stage in finalist.paths and self._store.is_intact(finalist.paths[stage])
        ]
        validations = self._validate_models([finalist.paths[stage] for finalist in finalists])
        for finalist, validation in zip(finalists, validations, strict=True):
            finalist.validations[stage] = validation

    def _validate_models(self, paths: Sequence[Path | None]) -> list[Validation]:
        """Validate the model files `paths`, in which None is bicubic, unless the run has recorded the results."""
        keys = ["bicubic" if path is None else compute_digest(path.read_bytes()) for path in paths]
        missing = {key: path for key, path in zip(keys, paths, strict=True) if key not in self._validations}
        if missing:
            functions = [partial(self._trainer.validate_model, path) for path in missing.values()]
            self._validations.update(zip(missing, self._call_concurrently(functions), strict=True))
            with self._store.edit_metadata() as metadata:
                metadata.validations = self._validations
        return [self._validations[key] for key in keys]

    def _schedule_steps(self) -> list[int]:
        """Return the recorded lengths of the long trainings, after estimating and recording them if there are none.

        Inherited weights are of use as they are, so a length is 0 if the shortest training would overrun the budget.
        """
        schedule = self._budget.schedule
        if schedule.long_training_steps is None:
            remaining_seconds, step_counts = self._budget.get_remaining_seconds(), [MIN_STEPS] * len(self._finalists)
            if remaining_seconds > 0:
                seconds = remaining_seconds - self._evaluator.loading_seconds
                step_counts = self._call_concurrently(
                    [
                        partial(self._trainer.estimate_steps, finalist.architecture, seconds)
                        for finalist in self._finalists
                    ]
                )
            if self._study.is_near_parents:
                step_counts = [0 if steps == MIN_STEPS else steps for steps in step_counts]
            schedule.long_training_steps = step_counts[0]
            if len(step_counts) > 1:
                schedule.second_training_steps = step_counts[1]
            self._budget.save()
        return [schedule.long_training_steps, schedule.second_training_steps or 0]

    def _ensure_trained(self, finalists: Sequence[_Finalist]) -> None:
        """Store the long training of each of `finalists`, unless it is stored, or has diverged with no weights."""
        store, untrained = self._store, []
        for finalist in finalists:
            path, text = finalist.paths[LONG], str(finalist.architecture)
            migrate_long_training(store, store.directory / BEST_MODEL_FILENAME, path, text, finalist.steps[LONG])
            has_no_weights = path.name in self._divergences and not store.get_digests(path)
            if not store.is_intact(path) and not has_no_weights:
                untrained.append(finalist)
        if untrained:
            self._train_models(untrained)
        for path in (finalist.paths[LONG] for finalist in finalists):
            if store.is_intact(path):
                self._record_divergence(path, read_training_metadata(path).get("diverged"))

    def _train_models(self, finalists: Sequence[_Finalist]) -> None:
        """Train `finalists` in the checkpoint directory, and move the weights of those that finish into the run."""
        store, result = self._store, self._result
        if len(finalists) > 1:
            ids = [finalist.id for finalist in finalists]
            log.info("Training networks %d and %d for equal times. The progress below is that of the first.", *ids)
        output_paths = [store.checkpoint_directory / finalist.paths[LONG].name for finalist in finalists]
        functions: list[Callable[[], str | None]] = []
        for finalist, output_path in zip(finalists, output_paths, strict=True):
            output_path.unlink(missing_ok=True)
            initial_path = result.model_path(finalist.id) if result.continues_training else None
            arguments = finalist.architecture, finalist.steps[LONG], initial_path, output_path
            functions.append(partial(self._trainer.train_model, *arguments, verbose=self._verbose and not functions))
        try:
            for finalist, cause in zip(finalists, self._call_concurrently(functions), strict=True):
                self._record_divergence(finalist.paths[LONG], cause)
        finally:  # one training may have finished before the other was interrupted
            for finalist, output_path in zip(finalists, output_paths, strict=True):
                if output_path.exists():
                    store.write_file(finalist.paths[LONG], output_path.read_bytes())
                    output_path.unlink()
        store.prune_models()

    def _record_divergence(self, path: Path, cause: str | None) -> None:
        if cause:
            self._divergences[path.name] = cause
            with self._store.edit_metadata() as metadata:
                metadata.divergences = self._divergences

    def _rank_stage(self, finalist: _Finalist, stage: str) -> tuple[bool, float]:
        """Return the sort key of the weights of `stage`. As in `train`, those that stay in the pixel range are best."""
        validation = finalist.validations[stage]
        if self._result.metadata.keeps_latest_weights:
            return validation.is_in_range, _STAGE_ORDER.index(stage)
        return validation.is_in_range, validation.scores[self._result.objective.column]

    def _select_stages(self) -> list[tuple[_Finalist, str]]:
        """Return each finalist that has valid weights, with the stage of its best ones."""
        selections = []
        for finalist in self._finalists:
            if stages := [stage for stage, validation in finalist.validations.items() if validation.scores]:
                selections.append((finalist, max(stages, key=partial(self._rank_stage, finalist))))
        if not selections:
            raise RunError(
                f"No training of network {self._finalists[0].id} gives valid pixels on whole validation images. "
                f"Train another network: sr-moo train --from {self._store.directory} --id ID."
            )
        return selections

    def _record_best_model(self, bicubic_validation: Validation) -> None:
        store, selections = self._store, self._select_stages()
        best, stage = max(selections, key=lambda selection: self._rank_stage(*selection))
        store.write_file(store.directory / BEST_MODEL_FILENAME, best.paths[stage].read_bytes())
        long_training: dict[str, Any] | None = None
        if LONG in best.steps:
            long_training = {"steps": best.steps[LONG], "diverged": self._divergences.get(best.paths[LONG].name)}
            long_training |= best.validations[LONG].scores if LONG in best.validations else {}
        best_fields = {
            "id": best.id,
            "stage": stage,
            "steps": best.steps[stage],
            **best.validations[stage].scores,
            **{f"bicubic_{metric}": value for metric, value in bicubic_validation.scores.items()},
            "long_training": long_training,
            "out_of_range": [stage for stage, validation in best.validations.items() if not validation.is_in_range],
        }
        with store.edit_metadata() as metadata:
            metadata.best = BestModel.model_validate(best_fields)
            if len(self._finalists) > 1:
                metadata.long_comparison = self._compare_with_baseline(selections)

    def _compare_with_baseline(self, selections: Sequence[tuple[_Finalist, str]]) -> BaselineComparison | None:
        """Return the margin of the second of `selections` over the first, if that is a baseline."""
        if len(selections) < 2 or selections[0][0].id not in self._result.baselines["id"].tolist():
            return None
        baseline_score, network_score = (
            finalist.validations[stage].scores[self._result.objective.column] for finalist, stage in selections
        )
        return BaselineComparison(selections[1][0].id, selections[0][0].id, [network_score - baseline_score])
