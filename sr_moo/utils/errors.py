"""Exceptions whose messages are shown to the user."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """An invalid value or file from the user. The message names it, and the fix."""


class RunError(RuntimeError):
    """A failure of work that had already started. The message gives the cause."""


class OutputRangeError(RunError):
    """A model output that is not finite, or is far outside the valid pixel range."""


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `word` in `choices`, or else lists them all."""
    choice_by_key = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), choice_by_key, n=1)
    if matches:
        return f"Did you mean '{choice_by_key[matches[0]]}'?"
    return f"Choose from: {', '.join(choice_by_key.values())}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, or raise an `InputError` that says to install `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the package '{module}'. In sr-moo's source directory, run: pip install '.[{extra}]'"
        ) from error
