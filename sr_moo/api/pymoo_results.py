"""Conversion of a pymoo result into a table or a run directory."""

from pathlib import Path

import pandas as pd
from pymoo.core.result import Result

from sr_moo.api.logging_setup import log_to_stderr
from sr_moo.reports.outputs import write_outputs
from sr_moo.runs.from_pymoo import record_scores, record_weights, to_search_result, validate_recordable
from sr_moo.runs.result import SearchResult
from sr_moo.runs.run_store import RunStore
from sr_moo.utils.file_io import PathLike, lock_directory


def network_table(result: SearchResult | Result) -> pd.DataFrame:
    """Return a row for each network in `result`, from a search or pymoo's `minimize`. `on_front` marks the front."""
    run = to_search_result(result)
    return run.history.assign(on_front=run.history["id"].isin(run.front["id"]))


def save_run(result: Result, out: PathLike, *, verbose: bool = True) -> SearchResult:
    """Write the `result` of pymoo's `minimize` into the new run directory `out`, with the weights of its front.

    A member of the front whose score came from a cache is retrained.
    """
    store = RunStore(Path(out).expanduser())
    validate_recordable(result, store)
    with log_to_stderr(verbose), lock_directory(store.directory):
        run = record_scores(result, store)
        record_weights(result, store, run.front)
        return write_outputs(store)
