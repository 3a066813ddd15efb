"""Progress bars with the estimated remaining time (ETA), on stderr."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text


class _CaptionedProgress(Progress):
    """A progress bar below the lines of `caption`, which are not interpreted as markup."""

    caption = ""

    def get_renderables(self) -> Iterator[RenderableType]:
        if self.caption:
            yield Text(self.caption, no_wrap=True, overflow="ellipsis")
        yield from super().get_renderables()


class ProgressTracker:
    """Progress through `total` units. The remaining time is estimated from the units that were not skipped."""

    def __init__(self, bar: _CaptionedProgress, description: str, total: int) -> None:
        self._bar = bar
        self._task = bar.add_task(description, total=total, remaining_time="")
        self._total = total
        self._start_time = time.monotonic()
        self._completed_count = 0
        self._timed_count = 0
        self.later_stage_seconds = 0.0  # added to the estimate
        self.deadline: float | None = None  # a value of `time.monotonic`, which replaces the estimate

    @property
    def is_visible(self) -> bool:
        return not self._bar.disable

    def show_caption(self, text: str) -> None:
        """Show the lines of `text` above the bar, as many as fit the terminal."""
        self._bar.caption = "\n".join(text.splitlines()[: self._bar.console.height - 2])
        self._bar.refresh()

    def advance(self) -> None:
        self._timed_count += 1
        self.skip_to(self._completed_count + 1)

    def skip_to(self, completed_count: int) -> None:
        self._completed_count = completed_count
        total = max(self._total, completed_count)
        self._bar.update(self._task, completed=completed_count, total=total, remaining_time=self.remaining_time_text)

    @property
    def remaining_time_text(self) -> str:
        if not self._timed_count:
            return ""
        seconds_per_unit = (time.monotonic() - self._start_time) / self._timed_count
        remaining_count = max(self._total - self._completed_count, 0)
        seconds = seconds_per_unit * remaining_count + self.later_stage_seconds
        if self.deadline is not None:
            seconds = max(self.deadline - time.monotonic(), 0)
        return f"{timedelta(seconds=round(seconds))} left"


@contextmanager
def track_progress(description: str, total: int, verbose: bool) -> Iterator[ProgressTracker]:
    """Yield a tracker for `total` units. It draws a bar if `verbose` is set and stderr is a terminal."""
    console = Console(stderr=True, force_jupyter=False)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[remaining_time]}"),
    )
    is_visible = verbose and console.is_terminal
    bar = _CaptionedProgress(*columns, console=console, transient=True, redirect_stdout=False, disable=not is_visible)
    with bar:
        yield ProgressTracker(bar, description, total)
