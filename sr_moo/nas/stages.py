"""The stages of a search: the evolution, the successive halving of its finalists, and the comparison with baselines."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from pymoo.core.population import Population

from sr_moo.nas.factories import build_algorithm, build_mutation
from sr_moo.nas.initial_population import resolve_baselines
from sr_moo.nas.progress import ProgressCallback
from sr_moo.nas.successive_halving import SuccessiveHalving
from sr_moo.nas.time_budget import TimeBudget
from sr_moo.problems import SRProblem
from sr_moo.problems.generations import iterate_generations
from sr_moo.runs.parents import record_parents
from sr_moo.runs.result import SearchResult, load_run
from sr_moo.runs.run_store import RunStore
from sr_moo.settings.study import Study
from sr_moo.utils.progress import ProgressTracker
from sr_moo.workers.dispatch import TimeLimitError

log = logging.getLogger(__name__)

type GenerationCallback = Callable[[SearchResult], object]


@dataclass(frozen=True)
class Search:
    """A search in its run directory.

    A resumed search replays its recorded generations, whose evaluations are in `store`, so no state is pickled.
    """

    study: Study
    problem: SRProblem
    store: RunStore
    initial_architectures: list[str]
    progress: ProgressCallback
    budget: TimeBudget | None

    @property
    def _search_steps(self) -> int:
        return int(self.problem.evaluator.steps)

    def run(self, callback: GenerationCallback | None, format_front: Callable[[SearchResult], str]) -> None:
        """Run all stages and mark the run as finished, or stop with a warning at the study's `time_limit`.

        After each generation, `callback` gets the result so far, and a terminal shows the text from `format_front`.
        """
        self._log_settings()
        halving = SuccessiveHalving(self.study, self.problem, self.store, self.progress, self.budget)
        try:
            self._run_evolution(halving, callback, format_front)
            halving.run()
            halving.compare_with_baselines()
        except TimeLimitError:
            if self.problem.runner.training_count or any(self.store.checkpoint_directory.glob("*.checkpoint")):
                log.warning("Stopped at the time limit. The same command resumes the search.")
            else:
                log.warning("Stopped at the time limit. No training finished within it, so resume with a longer one.")
            return
        with self.store.edit_metadata() as metadata:
            metadata.finished = True

    def _log_settings(self) -> None:
        study = self.study
        log.info(
            "Preset '%s': %s with %s mutation, %s of %d, %d steps each.",
            study.preset,
            study.algorithm,
            study.mutation,
            "generations" if self.budget else f"{study.generations} generations",
            study.population,
            self._search_steps,
        )
        log.info("Space: %s.", study.space)
        worker_counts = Counter(self.problem.runner.dispatcher.devices)
        if worker_counts:
            log.info("Workers: %s.", ", ".join(f"{count} on {device}" for device, count in worker_counts.items()))

    def _run_evolution(
        self,
        halving: SuccessiveHalving,
        callback: GenerationCallback | None,
        format_front: Callable[[SearchResult], str],
    ) -> None:
        """Run the evolutionary algorithm for the study's generations, or for its part of the budget."""
        study, budget, runner = self.study, self.budget, self.problem.runner
        baselines = resolve_baselines(study, self.problem, self.store, len(self.initial_architectures))
        algorithm = build_algorithm(study, build_mutation(study.mutation), [*self.initial_architectures, *baselines])
        total = study.population * study.generations
        with self.progress.track_stage("Searching", total, budget.deadline if budget else None) as tracker:
            generation_start, training_count = budget.elapsed_seconds if budget else 0, runner.training_count
            recorded_count = self.store.count_generations()
            for generation, _ in iterate_generations(algorithm, self.problem, study.seed, self._replay_or_record):
                record_parents(self.store, self.problem)
                self.store.prune_models()
                tracker.skip_to(generation * study.population)
                is_replay = generation <= recorded_count and runner.training_count == training_count
                if not is_replay and (callback is not None or log.isEnabledFor(logging.INFO)):
                    result = load_run(self.store.directory)
                    if budget is None:
                        tracker.later_stage_seconds = halving.estimate_seconds(result)
                    self._log_generation(generation, result, tracker)
                    if tracker.is_visible:
                        tracker.show_caption(format_front(result))
                    if callback is not None:
                        callback(result)
                if budget is not None:
                    self._schedule_generations(budget, generation, budget.elapsed_seconds - generation_start)
                if generation == (budget.schedule.generation_count if budget else study.generations):
                    return
                generation_start, training_count = budget.elapsed_seconds if budget else 0, runner.training_count

    def _log_generation(self, generation: int, result: SearchResult, tracker: ProgressTracker) -> None:
        """Log the best score in `result` at the end of `generation`, and the remaining time from `tracker`."""
        score, front = result.objective, result.search_front
        if tracker.remaining_time_text and not front.empty:
            position = str(generation) if self.budget else f"{generation} of {self.study.generations}"
            best_score = score.format_value(front[score.column].iloc[0])
            log.info("Generation %s: best %s %s, %s.", position, score.name, best_score, tracker.remaining_time_text)

    def _schedule_generations(self, budget: TimeBudget, generation: int, generation_seconds: float) -> None:
        """Make `generation` the last one if the evolution's part of `budget` has no time for half of another."""
        if budget.schedule.generation_count is None:
            remaining_seconds = budget.get_remaining_seconds(budget.allocation.evolution_fraction)
            is_out_of_time = remaining_seconds < generation_seconds / 2
            is_at_maximum = self.study.is_provided("generations") and generation == self.study.generations
            if is_at_maximum or (is_out_of_time and self.store.get_genomes(generation + 1) is None):
                budget.schedule.generation_count = generation
        budget.save()

    def _replay_or_record(self, generation: int, offspring: Population | None) -> Population | None:
        """Return the recorded population of `generation`, or else record and return `offspring`.

        Recorded genomes take precedence, because another version of a library might sample different offspring.
        """
        genomes = self.store.get_genomes(generation)
        if genomes is not None:
            lower, upper = self.problem.bounds()
            if genomes.shape[1:] != lower.shape or ((genomes < lower) | (genomes > upper)).any():
                raise self.store.build_corruption_error(
                    f"the genomes of generation {generation} are outside the search space"
                )
            return Population.new(X=genomes)
        if offspring is None:
            log.info("The search finds no new network in this space, and ends after %d generations.", generation - 1)
            return None
        genomes = offspring.get("X")
        architectures = list(map(self.problem.decode, genomes))
        self.store.record_generation(generation, genomes, architectures, self.problem.evaluator.scale)
        record_parents(self.store, self.problem)  # an interrupted generation's networks are usable too
        return offspring
