"""The training of a search's finalists by successive halving, and their comparison with the baselines."""

import logging
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import pandas as pd

from sr_moo.evaluation.records import REPEAT, SEARCH, Failure, Request
from sr_moo.nas.progress import ProgressCallback
from sr_moo.nas.time_budget import TimeBudget
from sr_moo.problems import SRProblem
from sr_moo.runs.baseline_comparison import BaselineComparison
from sr_moo.runs.finalist_selection import (
    BEST_FINALIST_COUNT,
    select_baseline_pair,
    select_finalists,
    select_survivors,
)
from sr_moo.runs.metadata import Finalists, Round
from sr_moo.runs.result import SearchResult, load_run
from sr_moo.runs.run_store import RunStore
from sr_moo.settings.study import Study
from sr_moo.utils.errors import RunError

log = logging.getLogger(__name__)

# Each round's fraction of `final_steps`, with which the total doubles from round to round, and of the finalists' time.
_STEP_FRACTIONS = (0.25, 0.25, 0.5)
_TIME_FRACTIONS = (0.5, 0.25, 0.25)
# The default of `final_steps`, as a multiple of the evolution's steps.
_FINAL_STEPS_FACTOR, _INHERITED_FINAL_STEPS_FACTOR = 4, 10
# With a budget, finalists are dropped until the first round reaches its target steps or their count its minimum.
_TARGET_STEPS_FACTOR = 2
_MIN_FINALIST_COUNT = 3
_MIN_CONTINUED_STEPS = 5
_MAX_RESTART_STEPS_FACTOR = 10


class SuccessiveHalving:
    """The rounds in which the finalists of the run in `store` continue from their weights.

    If the run cannot continue a training, there is one round, whose finalists restart with a new seed.
    """

    def __init__(
        self, study: Study, problem: SRProblem, store: RunStore, progress: ProgressCallback, budget: TimeBudget | None
    ) -> None:
        self._study, self._problem, self._store, self._progress, self._budget = study, problem, store, progress, budget
        self._search_steps = int(problem.evaluator.steps)
        self._continues_training = store.read_metadata().continues_training
        self._step_fractions = _STEP_FRACTIONS if self._continues_training else (1,)
        self._time_fractions = _TIME_FRACTIONS if self._continues_training else (1,)

    def run(self) -> None:
        """Train every round, and then record them all, so that an interrupted run never mixes stages."""
        result, rounds = load_run(self._store.directory), list[Round]()
        self._restore_models(result.search_front, SEARCH, self._search_steps, {})
        rows, steps = self._plan_first_round(result)
        initial_paths = {}
        if self._continues_training:
            self._restore_models(rows, SEARCH, self._search_steps, {})
            initial_paths = {network_id: self._store.get_model_path(network_id) for network_id in rows["id"]}
        while steps and not rows.empty:
            rounds.append(Round(steps=steps, ids=rows["id"].tolist()))
            stage = Finalists.from_rounds(rounds).get_stages()[-1]
            trained = self._train_round(rows, stage, steps, initial_paths)
            if trained.empty and len(rounds) == 1:
                return
            if self._continues_training:
                initial_paths = {
                    network_id: self._store.get_model_path(network_id, stage, steps) for network_id in trained["id"]
                }
            rows, steps = self._plan_next_round(result, trained, rounds)
        with self._store.edit_metadata() as metadata:
            metadata.finalists = Finalists.from_rounds(rounds) if rounds else None

    def estimate_seconds(self, result: SearchResult) -> float:
        """Estimate the duration of all rounds without a budget, from the evolution so far in `result`."""
        step_seconds = self._estimate_step_seconds(result, select_finalists(result.metadata, result.history))
        return sum(step_seconds * steps / 2**index for index, steps in enumerate(self._split_final_steps(result)))

    def _split_final_steps(self, result: SearchResult) -> list[int]:
        """Return each round's steps without regard to a budget. They total `final_steps`, or else those of `result`."""
        study, total_steps = self._study, self._study.final_steps
        if total_steps is None:
            factor = 0 if study.preset == "demo" else _FINAL_STEPS_FACTOR
            factor = _INHERITED_FINAL_STEPS_FACTOR if study.is_near_parents else factor
            total_steps = result.final_steps or factor * self._search_steps
        earlier_steps = [int(fraction * total_steps) for fraction in self._step_fractions[:-1]]
        return list(filter(None, [*earlier_steps, total_steps - sum(earlier_steps)]))

    def _plan_first_round(self, result: SearchResult) -> tuple[pd.DataFrame, int]:
        """Return the finalists among the networks of `result`, and their steps. A budget records its decision."""
        budget = self._budget
        if budget is None or self._study.final_steps is not None:
            return select_finalists(result.metadata, result.history), next(iter(self._split_final_steps(result)), 0)
        if budget.schedule.finalist_count_and_steps is None:
            budget.schedule.finalist_count_and_steps = self._fit_first_round(result, budget)
            budget.save()
        max_count, steps = budget.schedule.finalist_count_and_steps
        return select_finalists(result.metadata, result.history, max_count), steps

    def _fit_first_round(self, result: SearchResult, budget: TimeBudget) -> tuple[int, int]:
        """Return the finalist count and steps that fill their part of `budget`. The steps are 0 if time is short."""
        available_seconds, search_steps = self._get_available_seconds(budget, 0), self._search_steps
        target_steps = max(_TARGET_STEPS_FACTOR * search_steps, budget.allocation.target_finalist_steps)
        for count in range(max(len(result.search_front), BEST_FINALIST_COUNT), _MIN_FINALIST_COUNT - 1, -1):
            finalists = select_finalists(result.metadata, result.history, count)
            steps = self._fit_steps(result, finalists, search_steps, available_seconds)
            if steps >= target_steps:
                break
        if self._continues_training:
            if steps < target_steps:  # the first round, which trains every finalist, may take the later ones' time
                all_seconds = available_seconds / self._time_fractions[0]
                steps = min(self._fit_steps(result, finalists, search_steps, all_seconds), target_steps)
            return count, steps
        if steps < search_steps / 2:
            return count, 0
        return count, min(max(steps, search_steps), _MAX_RESTART_STEPS_FACTOR * search_steps)

    def _plan_next_round(
        self, result: SearchResult, trained: pd.DataFrame, rounds: list[Round]
    ) -> tuple[pd.DataFrame, int]:
        """Return the survivors among `trained`, the rows from the last of `rounds`, and their steps, or 0 steps."""
        budget, index = self._budget, len(rounds)
        remaining_round_count = len(self._step_fractions) - index
        if not remaining_round_count:
            return trained, 0
        survivors = select_survivors(result.metadata, trained, remaining_round_count)
        if budget is None or self._study.final_steps is not None:
            return survivors, next(iter(self._split_final_steps(result)[index:]), 0)
        if len(budget.schedule.later_round_steps) < index:
            steps = self._fit_steps(result, survivors, rounds[-1].steps, self._get_available_seconds(budget, index))
            budget.schedule.later_round_steps = [*budget.schedule.later_round_steps, steps]
            budget.save()
        return survivors, budget.schedule.later_round_steps[index - 1]

    def _get_available_seconds(self, budget: TimeBudget, round_index: int) -> float:
        """Return the part of `budget` for round `round_index`. It shrinks, but remains, if earlier stages overran."""
        allocation, fraction = budget.allocation, self._time_fractions[round_index]
        planned_seconds = budget.get_remaining_seconds(allocation.evolution_fraction + allocation.finalists_fraction)
        return max(
            planned_seconds * fraction / sum(self._time_fractions[round_index:]),
            allocation.finalists_fraction * fraction * budget.get_remaining_seconds(),
        )

    def _fit_steps(self, result: SearchResult, rows: pd.DataFrame, measured_steps: int, seconds: float) -> int:
        """Return the steps with which `rows` train in `seconds`, or 0 if too few fit to be of use."""
        step_seconds = self._estimate_step_seconds(result, rows, measured_steps)
        steps = int(seconds / step_seconds - self._get_overhead_steps()) if step_seconds else 0
        return steps if steps >= _MIN_CONTINUED_STEPS else 0

    def _get_overhead_steps(self) -> float:
        return self._budget.schedule.overhead_steps if self._budget else 0

    def _estimate_step_seconds(
        self, result: SearchResult, rows: pd.DataFrame, measured_steps: int | None = None
    ) -> float:
        """Return the wall-clock seconds per step of training all `rows`, whose "seconds" are for `measured_steps`."""
        worker_count = max(len(self._problem.runner.dispatcher.devices), 1)
        stage_durations = [rows["seconds"]]
        if not self._continues_training:  # the compared pair trains once more
            stage_durations.append(select_baseline_pair(result.metadata, rows)["seconds"])
        makespans = [max([durations.sum() / worker_count, *durations]) for durations in stage_durations]
        steps = measured_steps or self._search_steps
        return sum(makespans) / max(steps + self._get_overhead_steps(), 1)

    def _build_requests(
        self, rows: pd.DataFrame, stage: str, steps: int, initial_paths: dict[int, Path]
    ) -> list[Request]:
        """Return a request for each of `rows`, which continues from the file that `initial_paths` has for its id.

        Finalists, and again their repetition, have a seed of their own, which removes the selection bias.
        """
        problem, requests = self._problem, []
        seed = int(problem.evaluator.seed) + {SEARCH: 0, REPEAT: 2}.get(stage, 1)
        for network_id, text in zip(rows["id"], rows["architecture"], strict=True):
            request = Request(problem.space.parse(text), steps, seed, stage, problem.required_metrics)
            if network_id in initial_paths:
                if not initial_paths[network_id].exists():
                    raise RunError(
                        f"The evaluator has accepts_initial_model, but returned no model for network {network_id}. "
                        "Return one in each Evaluation, or set accepts_initial_model to False."
                    )
                request = replace(request, initial_model=initial_paths[network_id].read_bytes())
            requests.append(request)
        return requests

    def _track_stage(self, description: str, total: int) -> AbstractContextManager[object]:
        return self._progress.track_stage(description, total, self._budget.deadline if self._budget else None)

    def _restore_models(self, rows: pd.DataFrame, stage: str, steps: int, initial_paths: dict[int, Path]) -> None:
        """Retrain those of `rows` whose model file for `stage` and `steps` was written, and is no longer intact."""
        store = self._store
        paths = [store.get_model_path(network_id, stage, steps) for network_id in rows["id"]]
        missing = rows.loc[[bool(store.get_digests(path)) and not store.is_intact(path) for path in paths]]
        if not missing.empty:
            log.warning("The weights of network(s) %s are missing or corrupt. Retraining.", missing["id"].tolist())
            with self._track_stage("Restoring", len(missing)):
                self._problem.runner.train(self._build_requests(missing, stage, steps, initial_paths))

    def _train_round(self, rows: pd.DataFrame, stage: str, steps: int, initial_paths: dict[int, Path]) -> pd.DataFrame:
        """Train `rows` for `steps` steps in `stage`, and return the new rows of those that did not diverge."""
        if self._continues_training:
            log.info("Training the best %d networks for %d more steps.", len(rows), steps)
        else:
            log.info("Retraining the best %d networks for %d steps, with a new seed.", len(rows), steps)
        self._evaluate_finalists(self._build_requests(rows, stage, steps, initial_paths))
        trained = self._store.read_history(rows["id"], stage, steps)
        trained = trained[trained["failure"].isna()]
        self._restore_models(trained, stage, steps, initial_paths)
        return trained

    def _evaluate_finalists(self, requests: list[Request]) -> None:
        try:
            with self._track_stage("Finalists", len(requests)):
                evaluations = self._problem.runner.evaluate_requests(requests)
            # These networks have trained before, so any failure but a divergence is caused by the environment.
            failed = [evaluation for evaluation in evaluations if evaluation.failure not in (None, Failure.DIVERGED)]
            if failed:
                raise RunError(f"{len(failed)} ended as '{failed[0].failure}': {failed[0].cause}")
        except RunError as error:
            raise RunError(
                f"The search is saved in {self._store.directory}, but retraining its best networks failed. {error} "
                "The same command retries it, and --final-steps 0 skips the retraining."
            ) from error

    def compare_with_baselines(self) -> None:
        """Record the margin of a searched network over its matched baseline, after equally many steps.

        Finalists that restarted are trained with one more seed, which estimates the noise in that margin.
        """
        result, score = load_run(self._store.directory), self._problem.goals.score
        pair = self._select_compared_pair(result)
        if pair.empty:
            with self._store.edit_metadata() as metadata:
                metadata.baseline_comparison = None
            return
        score_pairs = [pair[score.column].tolist()]
        if result.final_steps and not self._continues_training:
            with self._track_stage("Comparing", len(pair)):
                requests = self._build_requests(pair, REPEAT, result.final_steps, {})
                evaluations = self._problem.runner.evaluate_requests(requests)
            if all(evaluation.failure is None for evaluation in evaluations):
                score_pairs.append([evaluation.values[score.column] for evaluation in evaluations])
        network_id, baseline_id = pair["id"].tolist()
        margins = [score.sign * (baseline_score - network_score) for network_score, baseline_score in score_pairs]
        with self._store.edit_metadata() as metadata:
            metadata.baseline_comparison = BaselineComparison(network_id, baseline_id, margins)

    def _select_compared_pair(self, result: SearchResult) -> pd.DataFrame:
        """Return the matched pair among the networks of `result` that have trained the longest."""
        rows = result.history if result.finalists is None else result.finalists
        if result.finalists is not None and self._continues_training:
            rows = rows[rows["final_steps"] == result.final_steps]
        return select_baseline_pair(result.metadata, rows)
