"""Polling of a run directory while its search is running."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from sr_moo.runs.result import SearchResult, load_run
from sr_moo.runs.run_store import RunStore
from sr_moo.utils.file_io import is_directory_locked

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
START_TIMEOUT_SECONDS = 60.0
_IDLE_RATIO = 9  # of the time between two updates to the time of one, which limits them to 10% of a core


def wait_for_search(directory: Path) -> None:
    """Wait until `directory` holds a run, for at most `START_TIMEOUT_SECONDS`."""
    if RunStore(directory).find_metadata() is not None:
        return
    log.info("Waiting up to %.0f seconds for a search to start in %s.", START_TIMEOUT_SECONDS, directory)
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while RunStore(directory).find_metadata() is None and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def _get_progress(result: SearchResult) -> tuple[object, ...]:
    """Return values that change when the report of `result` would."""
    finalist_scores = None if result.finalists is None else result.finalists[result.objective.column].tolist()
    return len(result.history), finalist_scores, result.finished, result.versus


def follow_search(directory: Path, update: Callable[[SearchResult], object]) -> None:
    """Call `update` with the run in `directory` whenever it has changed, until its search ends or is killed."""
    previous_progress = None
    next_update_time = 0.0
    while is_directory_locked(directory):
        start_time = time.monotonic()
        if start_time >= next_update_time:
            result = load_run(directory)
            if _get_progress(result) != previous_progress:
                previous_progress = _get_progress(result)
                update(result)
            next_update_time = start_time + (1 + _IDLE_RATIO) * (time.monotonic() - start_time)
        time.sleep(POLL_SECONDS)
