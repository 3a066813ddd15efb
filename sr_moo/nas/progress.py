"""The progress display of a search's stages."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from sr_moo.evaluation.records import Evaluation, Request
from sr_moo.utils.progress import ProgressTracker, track_progress

log = logging.getLogger(__name__)


class ProgressCallback:
    """The runner's callback, which advances the current stage's progress bar and logs failed evaluations."""

    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._trackers: list[ProgressTracker] = []

    @contextmanager
    def track_stage(self, description: str, total: int, deadline: float | None = None) -> Iterator[ProgressTracker]:
        """Show a progress bar labeled `description` for a stage of `total` evaluations.

        `deadline`, a value of `time.monotonic`, replaces the estimate of the search's remaining time.
        """
        with track_progress(description, total, self._verbose) as tracker:
            tracker.deadline = deadline
            self._trackers.append(tracker)
            yield tracker

    def __call__(self, request: Request, evaluation: Evaluation) -> None:
        self._trackers[-1].advance()
        if evaluation.failure is not None:
            log.warning("'%s' failed (%s): %s", request.architecture.chain, evaluation.failure, evaluation.cause)
