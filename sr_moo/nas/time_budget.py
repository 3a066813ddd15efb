"""Allocation of a time budget to the evolution, the finalists and the best network's long training."""

import time
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from sr_moo.evaluation import Evaluator
from sr_moo.runs.baseline_comparison import is_within_limits
from sr_moo.runs.metadata import BudgetSchedule
from sr_moo.runs.run_store import RunStore
from sr_moo.settings.study import Study
from sr_moo.space import Architecture
from sr_moo.utils.errors import InputError

if TYPE_CHECKING:  # these import torch, which a search with a custom evaluator does not need
    from sr_moo.data.image_set import ImageSet
    from sr_moo.training.recipes import Recipe
    from sr_moo.training.validation import ValidationCrops


class Allocation(NamedTuple):
    """The fractions of a budget for two stages, whose rest goes to the long training, and their bounds on steps."""

    evolution_fraction: float
    finalists_fraction: float
    min_candidate_steps: int
    target_finalist_steps: int


_FROM_SCRATCH = Allocation(0.3, 0.2, 50, 0)
# Within limits, the result competes with a fine-tuning that has all the time, so most of it goes to the winner.
_INHERITED_WITHIN_LIMITS = Allocation(0.1, 0.13, 4, 100)
_INHERITED_FRONT = Allocation(0.35, 0.45, 0, 25)


def _select_allocation(study: Study) -> Allocation:
    if not study.is_near_parents:
        return _FROM_SCRATCH
    return _INHERITED_WITHIN_LIMITS if is_within_limits(study.algorithm, study.goals) else _INHERITED_FRONT


@runtime_checkable
class TrainingEvaluator(Protocol):
    """An evaluator that exposes its data and recipe, so that its trainings can be timed and sized to a budget."""

    images: ImageSet
    validation: ImageSet
    crops: ValidationCrops
    recipe: Recipe
    loading_seconds: float

    def measure_seconds(self, architecture: Architecture, budget_seconds: float) -> tuple[float, float]:
        """Return the seconds of a step of `architecture`, and of the rest of its evaluation."""


def require_training_evaluator(evaluator: Evaluator) -> TrainingEvaluator:
    """Return `evaluator`, or raise InputError if it does not implement `TrainingEvaluator`."""
    if not isinstance(evaluator, TrainingEvaluator):
        raise InputError(f"budget requires an evaluator that exposes its training, got {type(evaluator).__name__}.")
    return evaluator


class TimeBudget:
    """The clock of a search with the budget of `study`, which this process began at `start_time` (monotonic).

    Each field of `schedule` is set once, from the throughput measured until then, and saved. A resume follows it.
    """

    def __init__(self, study: Study, store: RunStore, start_time: float) -> None:
        assert study.budget is not None
        self._total_seconds = study.budget
        self.allocation = _select_allocation(study)
        self._store = store
        metadata = store.find_metadata()
        self.schedule = metadata.schedule if metadata and metadata.schedule else BudgetSchedule()
        self._start_time = start_time - self.schedule.elapsed_seconds

    @property
    def elapsed_seconds(self) -> float:
        """The time spent in this process and in those that it resumes."""
        return time.monotonic() - self._start_time

    @property
    def deadline(self) -> float:
        """The value of `time.monotonic` at which the budget is spent."""
        return self._start_time + self._total_seconds

    def get_remaining_seconds(self, fraction: float = 1) -> float:
        """Return the time until `fraction` of the budget is spent, which is negative once it is exceeded."""
        return fraction * self._total_seconds - self.elapsed_seconds

    def save(self) -> None:
        """Store `schedule` and the elapsed time in the run."""
        self.schedule.elapsed_seconds = self.elapsed_seconds
        with self._store.edit_metadata() as metadata:
            metadata.schedule = self.schedule
