"""The `report` function: the HTML report of a run."""

import logging
from collections.abc import Sequence
from pathlib import Path

from sr_moo.reports.following import follow_search, wait_for_search
from sr_moo.reports.html_report import render_report
from sr_moo.runs.result import SearchResult, load_run
from sr_moo.runs.run_store import RunStore
from sr_moo.space import BlockKind, Blocks, kinds_of
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import PathLike, check_creatable

log = logging.getLogger(__name__)


def _write_report(result: SearchResult, custom_blocks: Sequence[BlockKind], is_live: bool = False) -> Path:
    path = result.folder / "report.html"
    check_creatable(path)
    if path.exists() and b": sr-moo report</title>" not in path.read_bytes():
        raise InputError(f"{path} is not an sr-moo report, and would be overwritten. Move or rename it.")
    RunStore(result.folder).write_file(path, render_report(result, custom_blocks, is_live).encode())
    if is_live:
        log.info("%s follows the search. Open it in a browser.", path)
    return path


def report(run: PathLike | SearchResult, *, follow: bool = False, blocks: Blocks = ()) -> Path:
    """Write report.html for `run`, a self-contained page that works offline, and return its path.

    With `follow`, rewrite the page, which then reloads itself, until the run's search ends or is killed.
    A report that has been edited since it was written is first renamed to report.kept-N.html.
    The page omits crops and filters if their networks have custom block types that `blocks` does not define.
    """
    custom_blocks = kinds_of(blocks)
    if not follow:
        return _write_report(load_run(run), custom_blocks)
    directory = run.folder if isinstance(run, SearchResult) else Path(run).expanduser()
    wait_for_search(directory)
    try:
        follow_search(directory, lambda result: _write_report(result, custom_blocks, is_live=True))
    except KeyboardInterrupt:
        _write_report(load_run(directory), custom_blocks)  # otherwise the page would reload forever
        raise
    return _write_report(load_run(directory), custom_blocks)
