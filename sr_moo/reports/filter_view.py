"""The plot of a network's effective filters at selected pixels of an image."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke
from scipy import ndimage

from sr_moo.images.bicubic import evaluate_cubic_kernel
from sr_moo.images.metrics import LUMA_WEIGHTS
from sr_moo.inference.filters import EffectiveFilters
from sr_moo.utils.plotting import RETRAINED_COLOR, FigureSize, get_or_create_axes

_MAX_RADIUS = 4
_PANELS_PER_ROW = 3
_MAX_IMAGE_SIZE = 1000
_IMAGE_INCHES = 4.0
_FILTER_INCHES = 1.9


def _compute_subsampling_stride(image: np.ndarray) -> int:
    return max(image.shape[:2]) // _MAX_IMAGE_SIZE + 1


def find_flat_and_edge_pixels(image: np.ndarray) -> list[tuple[int, int]]:
    """Return (x, y) of the flattest region and of the steepest luma gradient in `image` (height, width, 3).

    A border is excluded if the image is large enough.
    """
    stride = _compute_subsampling_stride(image)
    gradient = ndimage.gaussian_gradient_magnitude(image[::stride, ::stride] @ LUMA_WEIGHTS, 1)
    margin = min(2 * _MAX_RADIUS, (min(gradient.shape) - 1) // 2)
    interior = np.s_[margin : gradient.shape[0] - margin, margin : gradient.shape[1] - margin]
    flat_index = ndimage.maximum_filter(gradient, 2 * _MAX_RADIUS + 1)[interior].argmin()
    edge_index = gradient[interior].argmax()
    rows, columns = np.unravel_index((flat_index, edge_index), gradient[interior].shape)
    return [(int(x + margin) * stride, int(y + margin) * stride) for x, y in zip(columns, rows, strict=True)]


def compute_filter_figure_size(pixel_count: int) -> FigureSize:
    row_count = math.ceil((pixel_count + 1) / _PANELS_PER_ROW)
    return _IMAGE_INCHES + _PANELS_PER_ROW * _FILTER_INCHES, max(row_count * (_FILTER_INCHES + 0.3), 3.2)


def plot_filters(filters: EffectiveFilters, at: Sequence[tuple[int, int]], ax: Axes | None = None) -> Axes:
    """Plot the image with the (x, y) pixels `at` marked, the bicubic kernel, and the luma response to each pixel."""
    panels = _compute_filter_panels(filters, at)
    figure_width, figure_height = compute_filter_figure_size(len(at))
    ax = get_or_create_axes(ax, (figure_width, figure_height))
    ax.set_axis_off()
    _draw_marked_image(ax.inset_axes((0, 0, 0.96 * _IMAGE_INCHES / figure_width, 1)), filters.image, at)

    row_count = math.ceil(len(panels) / _PANELS_PER_ROW)
    max_weight = max(np.abs(weights).max() for _, weights in panels)
    for index, (title, weights) in enumerate(panels):
        row, column = divmod(index, _PANELS_PER_ROW)
        left = (_IMAGE_INCHES + column * 0.9 * _FILTER_INCHES) / figure_width
        bottom = 1 - (row + 1) / row_count
        panel = ax.inset_axes((left, bottom, 0.84 * _FILTER_INCHES / figure_width, 0.88 / row_count))
        heatmap = panel.imshow(weights, cmap="RdBu_r", vmin=-max_weight, vmax=max_weight, interpolation="nearest")
        panel.set(xticks=[], yticks=[])
        panel.set_title(title, fontsize="small")
    colorbar = ax.figure.colorbar(heatmap, cax=ax.inset_axes((0.94, 0.25, 0.012, 0.5)))
    colorbar.ax.tick_params(labelsize="small")
    return ax


def _compute_filter_panels(
    filters: EffectiveFilters, pixels: Sequence[tuple[int, int]]
) -> list[tuple[str, np.ndarray]]:
    """Return (title, 2-D weights) for the bicubic kernel and for each of `pixels`."""
    radius, scale = min(_MAX_RADIUS, filters.radius), filters.scale
    window = slice((filters.radius - radius) * scale, (filters.radius + radius + 1) * scale)
    luma_responses = np.einsum("lioyx,o->lyx", filters.columns(pixels)[..., window, window], LUMA_WEIGHTS)
    taps = evaluate_cubic_kernel((np.arange((2 * radius + 1) * scale) + 0.5) / scale - radius - 0.5)
    panels = [("Bicubic", np.outer(taps, taps))]
    for number, ((x, y), response) in enumerate(zip(pixels, luma_responses, strict=True), start=1):
        panels.append((f"{number}: at {x},{y}", response))
    return panels


def _draw_marked_image(ax: Axes, image: np.ndarray, pixels: Sequence[tuple[int, int]]) -> None:
    height, width = image.shape[:2]
    stride = _compute_subsampling_stride(image)
    ax.imshow(image[::stride, ::stride], extent=(-0.5, width - 0.5, height - 0.5, -0.5))
    ax.set_axis_off()
    outline = [withStroke(linewidth=3, foreground="white")]
    for number, (x, y) in enumerate(pixels, start=1):
        ax.plot(x, y, "o", markerfacecolor="none", color=RETRAINED_COLOR, path_effects=outline)
        ax.annotate(str(number), (x, y), (5, 5), textcoords="offset points", path_effects=outline)
