"""Commands that create or read a run directory."""

import json
from dataclasses import asdict
from typing import Any

import click

import sr_moo
from sr_moo.api.logging_setup import log_to_stderr
from sr_moo.cli import options
from sr_moo.settings.declarations import SEARCH_ONLY_SETTINGS, SearchSettings


@click.command()
@click.argument("study", required=False)
@click.option(
    "--out",
    default="runs/search",
    show_default=True,
    metavar="RUN",
    help="The run directory. The same command resumes it.",
)
@options.add_settings_options(SearchSettings, without=("latency",))
@options.blocks
@options.as_json
def search(study: str | None, out: str, as_json: bool, **settings: Any) -> None:
    """Search for networks, from options or a STUDY file in TOML."""
    from sr_moo.reports.summary import format_summary_lines
    from sr_moo.reports.tables import format_front_table

    result = sr_moo.search(study, out=out, **options.filter_provided(settings))
    data = {
        "run": result.folder,
        "finished": result.finished,
        "networks": len(result.history),
        "failed": len(result.failures),
        "final_steps": result.final_steps,
        "bicubic_psnr": result.bicubic_psnr,
        "versus": result.versus and asdict(result.versus),
        "best": result.best,
        "derived_from": result.derived_from,
        "front": json.loads(result.front.to_json(orient="records", double_precision=15)),
    }
    summary = f"{len(result.front)} of {len(result.history)} networks are on the front. Results are in {result.folder}."
    if result.final_steps and result.continues_training:
        summary += f" These scores are after up to {result.final_steps:,} more steps."
    elif result.final_steps:
        summary += f" These scores are from a new training of {result.final_steps:,} steps."
    lines = [format_front_table(result), "", summary, *format_summary_lines(result)]
    options.print_result(as_json, data, "\n".join(lines))


@click.command()
@click.argument("study", required=False)
@click.option("--out", required=True, metavar="DIR", help="The output directory. The same command resumes it.")
@click.option(
    "--method", "methods", multiple=True, metavar="NAME", help="paper or random-search. Default: all that apply."
)
@click.option(
    "--table", metavar="NAME", help="inherited (the default), or from scratch: dense (the paper's blocks) or light."
)
@click.option("--seeds", type=int, help="Paired searches, starting at --seed. Default: 20 on a table, else 3.")
@click.option("--evaluations", type=int, help="Distinct networks in each search. Default: 12 generations.")
@options.add_settings_options(SearchSettings, without=SEARCH_ONLY_SETTINGS)
@options.overwrite
@options.blocks
@options.as_json
def compare(study: str | None, as_json: bool, **settings: Any) -> None:
    """Compare guided with random mutation: on a built-in lookup table, or by training if --train is given.

    Both algorithms run, unless --algorithm selects one.
    """
    result = sr_moo.compare(study, **options.filter_provided(settings))
    options.print_result(as_json, result.summary(), f"{result}\n\nResults are in {result.folder}.")


@click.command()
@click.argument("run")
@options.selection_options
# Accepted and ignored, so that scripts can pass --blocks to every command.
@click.option("--blocks", multiple=True, expose_value=False, hidden=True)
@options.as_json
def pick(run: str, as_json: bool, **selection: Any) -> None:
    """Print the architecture of one network of RUN: by default its best."""
    with log_to_stderr(verbose=True):
        result = sr_moo.load_run(run)
        row = result.pick(**selection)
    values = [f"{metric.name} {metric.format_value(row[column])}" for column, metric in result.goals.metrics.items()]
    click.echo(f"Network {row['id']}: {', '.join(values)}.", err=True)
    data = json.loads(row.to_json(double_precision=15)) | {"finished": result.finished}
    options.print_result(as_json, data, row["architecture"])


@click.command()
@click.argument("run")
@click.option("--follow", is_flag=True, help="Rewrite the page until RUN's search ends. An open page reloads itself.")
@options.blocks
@options.as_json
def report(run: str, follow: bool, blocks: tuple[str, ...], as_json: bool) -> None:
    """Write RUN/report.html, one page that works offline."""
    with log_to_stderr(verbose=True):
        path = sr_moo.report(run, follow=follow, blocks=blocks)
    options.print_result(as_json, {"report": path}, f"Wrote {path}.")
