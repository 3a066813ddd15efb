"""The `compare` function: guided mutation against its control methods."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sr_moo.api.logging_setup import log_to_stderr
from sr_moo.comparison.config import build_experiment_config
from sr_moo.comparison.outputs import read_summary
from sr_moo.comparison.result import Comparison
from sr_moo.comparison.runner import run_comparison
from sr_moo.evaluation import Evaluator
from sr_moo.runs.migration import restore_default_space
from sr_moo.settings.study import load_settings
from sr_moo.space import Blocks, kinds_of
from sr_moo.utils.file_io import PathLike


def compare(
    study: PathLike | None = None,
    *,
    out: PathLike,
    seeds: int | None = None,
    evaluations: int | None = None,
    methods: Sequence[str] | None = None,
    table: str | None = None,
    blocks: Blocks = (),
    evaluator: Evaluator | None = None,
    executor: Any = None,
    overwrite: bool = False,
    verbose: bool = True,
    **settings: Any,
) -> Comparison:
    """Compare guided mutation, random mutation and further `methods` over `seeds` paired seeds, starting at `seed`.

    It uses a built-in lookup `table`, "inherited" by default, "dense" or "light", unless images, a preset or an
    `evaluator` are provided. `methods` default to "random-search", and "paper" where networks report credits.
    `study` and `settings` are as for `search`; without `algorithm`, both run. The same call resumes its trainings.
    An output file that was edited is renamed to NAME.kept-N before it is written again.
    """
    output_directory = Path(out).expanduser()
    stored_summary = None if overwrite else read_summary(output_directory)
    config = build_experiment_config(
        load_settings(study, settings),
        kinds_of(blocks),
        evaluator=evaluator,
        seeds=seeds,
        evaluations=evaluations,
        methods=methods,
        table=table,
        default_space=restore_default_space(stored_summary["settings"]) if stored_summary else None,
    )
    with log_to_stderr(verbose):
        return run_comparison(config, output_directory, executor, overwrite, verbose)
