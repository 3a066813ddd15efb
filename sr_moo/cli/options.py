"""Options and printing that several commands share."""

import json
from collections.abc import Callable, Container
from typing import Any

import click

from sr_moo.api.run_models import resolve_run_model
from sr_moo.settings.declarations import ImageSettings, LimitSettings, Settings
from sr_moo.utils.units import parse_scale

Decorator = Callable[[Any], Any]


def combine_options(*options: Decorator) -> Decorator:
    """Return one decorator that applies all `options`, which --help lists in this order."""

    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def add_settings_options(settings: type[Settings], without: Container[str] = ()) -> Decorator:
    """Return a decorator that adds an option for each field of `settings`, except those in `without`.

    Values are passed on as strings, so that they are parsed as in the Python API and in a study file.
    """
    options = []
    for name, field in settings.model_fields.items():
        if name not in without:
            spec = settings.get_spec(name)
            flag = f"--{name.replace('_', '-')}"
            options.append(
                click.option(flag, metavar=spec.metavar, multiple=spec.is_repeatable, help=field.description)
            )
    return combine_options(*options)


def pop_selection_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Remove the values of `selection_options` from `settings`, and return them."""
    return {key: settings.pop(key) for key in ("id", "knee", *LimitSettings.model_fields) if key in settings}


def filter_provided(options: dict[str, Any]) -> dict[str, Any]:
    """Return the `options` that the user provided, so that the others get the Python function's defaults."""
    return {name: value for name, value in options.items() if value not in (None, ()) and value is not False}


def resolve_model(model: str, settings: dict[str, Any]) -> Any:
    """Resolve `model`, which may be a run directory, and remove the values of `selection_options` from `settings`."""
    return resolve_run_model(model, **filter_provided(pop_selection_options(settings)))


def print_result(as_json: bool, data: dict[str, Any], text: str) -> None:
    click.echo(json.dumps(data, default=str) if as_json else text)


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
scale = click.option("--scale", type=parse_scale, metavar="N", help=ImageSettings.model_fields["scale"].description)
model_scale = click.option(
    "--scale", type=parse_scale, metavar="N", help="For a pretrained model: 2 (default), 3 or 4."
)
device = click.option("--device", help="auto (default), cpu, cuda or cuda:N.")
blocks = click.option("--blocks", multiple=True, metavar="FILE.py", help="Custom block types. The file is executed.")
sample_seed = click.option("--seed", type=int, help="For HRes: the seed of the noise sample. Default: 0.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
selection_options = combine_options(
    click.option("--id", type=int, help="Pick the network with this id."),
    click.option("--knee", is_flag=True, help="Pick the knee point of the front instead of its best score."),
    add_settings_options(LimitSettings),
)
