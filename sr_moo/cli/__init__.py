"""The `sr-moo` command. Each subcommand imports what it needs when it runs, so that `--help` is fast."""

import atexit
import gc
import sys
from typing import Any

import click

from sr_moo import __version__
from sr_moo.cli import export, inference, models, runs
from sr_moo.utils.allocator import retain_freed_memory
from sr_moo.utils.errors import InputError, RunError


class _ErrorHandlingGroup(click.Group):
    """A command group that turns expected exceptions into one message and an exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (InputError, RunError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt:
            click.echo("Interrupted. A search or a training resumes with the same command.", err=True)
            ctx.exit(130)


def _skip_garbage_collection() -> None:
    """Keep the collector from visiting every object of torch at exit. Triton would report its objects as leaked."""
    if "triton" not in sys.modules:
        gc.freeze()


@click.group(
    cls=_ErrorHandlingGroup,
    commands=[
        runs.search,
        runs.compare,
        runs.pick,
        runs.report,
        models.models,
        models.cost,
        models.train,
        inference.evaluate,
        inference.upscale,
        export.export,
        inference.filters,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="sr-moo")
def main() -> None:
    """Search for super-resolution networks, then retrain, score and deploy one."""
    retain_freed_memory()
    atexit.register(_skip_garbage_collection)
