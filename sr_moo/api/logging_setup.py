"""Output of the package's log to stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("sr_moo")


class _StderrHandler(logging.Handler):
    """A handler that drops duplicate messages, since one call may load the same images several times."""

    def __init__(self) -> None:
        super().__init__()
        self._emitted_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message not in self._emitted_messages:
            self._emitted_messages.add(message)
            # sys.stderr is looked up each time, because a progress bar redirects it to print messages above itself.
            print(message, file=sys.stderr, flush=True)


@contextmanager
def log_to_stderr(verbose: bool) -> Iterator[None]:
    """Print the package's log, from level INFO, within the context if `verbose`. Nested uses share one handler."""
    if not verbose or any(isinstance(handler, _StderrHandler) for handler in log.handlers):
        yield
        return
    previous_level, previous_propagate = log.level, log.propagate
    handler = _StderrHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
        log.propagate = previous_propagate
