"""A complete, resumable search in one call."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sr_moo.api.logging_setup import log_to_stderr
from sr_moo.api.run_models import resolve_run_model
from sr_moo.evaluation import Evaluator
from sr_moo.nas.setup import open_search, resolve_study
from sr_moo.reports.outputs import write_outputs
from sr_moo.reports.tables import format_front_table
from sr_moo.runs.result import SearchResult, load_run
from sr_moo.space import Blocks, kinds_of
from sr_moo.utils.errors import InputError, RunError
from sr_moo.utils.file_io import PathLike


def search(
    study: PathLike | None = None,
    *,
    out: PathLike,
    blocks: Blocks = (),
    evaluator: Evaluator | None = None,
    executor: Any = None,
    callback: Callable[[SearchResult], object] | None = None,
    verbose: bool = True,
    **settings: Any,
) -> SearchResult:
    """Run or resume the search in the directory `out`. `settings` override the `study` file, and have its keys.

    `blocks` are custom block types, which are added to the space.
    `evaluator` replaces the built-in training. `executor` is a `concurrent.futures.Executor` or a Dask Client.
    `callback` is called with the result so far after each generation. An exception from it stops the search resumably.
    """
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function that takes a SearchResult, got {callback!r}.")
    directory = Path(out).expanduser()
    config = resolve_study(study, settings, directory, kinds_of(blocks), evaluator, resolve_run_model)
    with log_to_stderr(verbose), open_search(config, directory, evaluator, executor, verbose) as active_search:
        try:
            active_search.run(callback, format_front_table)
        except KeyboardInterrupt, RunError:
            write_outputs(active_search.store)
            raise
        result = write_outputs(active_search.store)
        if config.budget is None:
            return result
        from sr_moo.nas.final_training import train_best_networks  # imports torch

        train_best_networks(active_search, verbose)
        return load_run(directory)
