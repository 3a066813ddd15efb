"""The `filters` command: a plot of a model's effective filters."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch import nn

from sr_moo.api.run_models import accept_run_as_model
from sr_moo.inference.filters import EffectiveFilters
from sr_moo.reports.filter_view import compute_filter_figure_size, find_flat_and_edge_pixels, plot_filters
from sr_moo.space import Blocks
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import PathLike, check_output, get_file_identities, write_atomically
from sr_moo.utils.plotting import render_png

MAX_PLOTTED_LOCATIONS = 50


@accept_run_as_model
def filters(
    model: PathLike | nn.Module,
    image: PathLike,
    out: PathLike,
    *,
    at: Sequence[tuple[int, int]] = (),
    scale: int | None = None,
    value_range: str | None = None,
    seed: int = 0,
    blocks: Blocks = (),
    overwrite: bool = False,
) -> list[tuple[int, int]]:
    """Plot the effective filters of `model` at the pixels `at` of `image` to the PNG file `out`, and return `at`.

    `at` lists (x, y) in input pixels, by default one in a flat region and one on an edge.
    `model`, `scale` and `value_range` are as in `evaluate`.
    """
    out = Path(out).expanduser()
    if out.suffix.lower() != ".png":
        raise InputError(f"out must be a PNG file, got {out}. End its name with .png.")
    if len(at) > MAX_PLOTTED_LOCATIONS:
        raise InputError(f"at must have at most {MAX_PLOTTED_LOCATIONS} locations, got {len(at)}.")
    check_output(out, overwrite, get_file_identities([model, image]))
    effective_filters = EffectiveFilters(model, image, seed=seed, blocks=blocks, scale=scale, value_range=value_range)
    at = list(at) or find_flat_and_edge_pixels(effective_filters.image)
    png = render_png(partial(plot_filters, effective_filters, at), compute_filter_figure_size(len(at)))
    write_atomically(out, png)
    return at
