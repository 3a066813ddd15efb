"""Upscaled validation crops beside their ground truth."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from numpy.lib.stride_tricks import sliding_window_view

from sr_moo.images import psnr, upscale_bicubic
from sr_moo.images.metrics import LUMA_WEIGHTS
from sr_moo.runs.result import SearchResult
from sr_moo.space import Blocks
from sr_moo.utils.errors import InputError
from sr_moo.utils.plotting import FigureSize, get_or_create_axes
from sr_moo.utils.units import format_count

_ROW_COUNT = 3
_MAX_NETWORK_COUNT = 3
_WINDOW_PIXELS = 40
_CELL_INCHES = 1.6
_GAP_FRACTION = 0.03  # of a cell's side


def _upscale_samples(
    result: SearchResult, network_ids: Sequence[int], blocks: Blocks, crop_count: int | None = None
) -> np.ndarray:
    """Return the (crops, images, H, W, 3) outputs of bicubic and of each of `network_ids`, then the ground truth."""
    from sr_moo.inference.tiling import TiledUpscaler  # imports torch
    from sr_moo.networks import load_model

    samples = result.samples()
    upscalers = [TiledUpscaler(load_model(result.model(id=network_id), blocks)) for network_id in network_ids]
    rows = [
        [upscale_bicubic(lr, result.settings["scale"]), *(upscale(lr) for upscale in upscalers), hr]
        for lr, hr in zip(samples["lr"][:crop_count], samples["hr"][:crop_count], strict=True)
    ]
    return np.array(rows)


def _draw_grid(ax: Axes, cells: np.ndarray, titles: Sequence[str], scale: int) -> Axes:
    """Show the (rows, columns, H, W, 3) `cells` under `titles`, each with its PSNR against the last of its row."""
    gap = max(round(_GAP_FRACTION * cells.shape[2]), 1)
    padded = np.pad(cells, [(0, 0), (0, 0), (0, gap), (0, gap), (0, 0)], constant_values=255)
    cell_size = padded.shape[2]
    ax.imshow(np.vstack([np.hstack(row) for row in padded]), interpolation="nearest")
    label_box = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1.5}
    for row, (*outputs, ground_truth) in enumerate(cells):
        for column, output in enumerate(outputs):
            label = f"{psnr(output, ground_truth, scale):.2f} dB"
            ax.text(column * cell_size + gap / 2, row * cell_size + gap / 2, label, va="top", size=8, bbox=label_box)
    ax.set_xticks((np.arange(len(titles)) + 0.5) * cell_size, titles)
    ax.tick_params(left=False, bottom=False, labelleft=False, labelbottom=False, labeltop=True, length=0)
    ax.spines[:].set_visible(False)
    return ax


def plot_crops(result: SearchResult, ax: Axes | None = None, id: int | None = None, blocks: Blocks = ()) -> Axes:
    """Show validation crops upscaled by bicubic and by network `id` (default: the best), beside the ground truth."""
    network_id = int(result.pick(id)["id"])
    cells = _upscale_samples(result, [network_id], blocks, _ROW_COUNT)
    ax = get_or_create_axes(ax, (6.5, 2.2 * len(cells)))
    return _draw_grid(ax, cells, ["Bicubic", f"Network {network_id}", "Truth"], result.settings["scale"])


def select_compared_ids(result: SearchResult) -> list[int]:
    """Return the ids of the worst, the middle and the best network of the front of `result`."""
    ids = result.front["id"].tolist()[::-1]
    positions = np.linspace(0, len(ids) - 1, min(len(ids), _MAX_NETWORK_COUNT))
    return [ids[round(position)] for position in positions]


def compute_differences_size(network_count: int) -> FigureSize:
    return _CELL_INCHES * (network_count + 2), _CELL_INCHES * _ROW_COUNT + 0.4


def _are_overlapping(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the center of the (H, W, 3) window `first` occurs in `second`, as when two crops overlap."""
    margin = 2 * len(first) // 5
    center = first[margin:-margin, margin:-margin]
    return bool((sliding_window_view(second, center.shape) == center).all(axis=(-3, -2, -1)).any())


def cut_most_different_windows(cells: np.ndarray) -> np.ndarray:
    """Cut the windows in which the networks' luma varies most from `cells`, as returned by `_upscale_samples`.

    Each crop contributes one window at most, and none is repeated. A single network is compared with bicubic.
    """
    side = min(_WINDOW_PIXELS, *cells.shape[2:4])
    outputs = cells[:, 1:-1] if cells.shape[1] > 3 else cells[:, :-1]
    variances = (outputs @ LUMA_WEIGHTS).var(axis=1)
    window_sums = sliding_window_view(variances, side, axis=1).sum(-1)
    window_sums = sliding_window_view(window_sums, side, axis=2).sum(-1)  # (crops, top, left)
    windows: list[np.ndarray] = []
    for index in np.argsort(-window_sums.max(axis=(1, 2)), kind="stable"):
        top, left = np.unravel_index(window_sums[index].argmax(), window_sums[index].shape)
        window = cells[index, :, top : top + side, left : left + side]
        if not any(_are_overlapping(window[-1], selected[-1]) for selected in windows):
            windows.append(window)
    return np.array(windows[:_ROW_COUNT])


def plot_differences(
    result: SearchResult, ax: Axes | None = None, ids: Sequence[int] | None = None, blocks: Blocks = ()
) -> Axes:
    """Show the parts of the validation crops in which the outputs of the networks `ids` differ most.

    `ids` default to the worst, the middle and the best network of the front. `blocks` define their custom blocks.
    """
    ids = select_compared_ids(result) if ids is None else list(ids)
    if not ids:
        raise InputError(f"ids must name at least one network of the front of {result.folder}, got none.")
    titles = [f"Network {id}\n{format_count(result.pick(id)['multi_adds'])} Multi-Adds" for id in ids]
    windows = cut_most_different_windows(_upscale_samples(result, ids, blocks))
    ax = get_or_create_axes(ax, compute_differences_size(len(ids)))
    return _draw_grid(ax, windows, ["Bicubic", *titles, "Truth"], result.settings["scale"])
