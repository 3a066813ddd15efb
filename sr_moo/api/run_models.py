"""Resolution of a run, passed as a model argument, to one of its model files."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import RUN_DATABASE


def resolve_run_model(model: Any, **selection: Any) -> Any:
    """Return the model file of `model` if it is a run or a run directory, and otherwise `model` itself.

    `selection` has the keywords of `SearchResult.pick`, and requires a run.
    """
    directory = getattr(model, "folder", model)
    if isinstance(directory, str | Path) and (Path(directory).expanduser() / RUN_DATABASE).is_file():
        from sr_moo.runs.result import load_run  # imports pandas

        return load_run(directory).model(**selection)
    if selection:
        option = next(iter(selection)).replace("_", "-")
        raise InputError(f"--{option} selects a network from a run, but {model} is not a run directory.")
    return model


def accept_run_as_model[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate `function` so that its first argument, a model, may also be a run or a run directory."""

    @wraps(function)
    def call_with_model(model: Any, *args: Any, **kwargs: Any) -> Result:
        return function(resolve_run_model(model), *args, **kwargs)

    return call_with_model  # type: ignore[return-value]
