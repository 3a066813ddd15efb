"""Architecture diagrams. Their data coordinates are inches, so that shapes and text keep their proportions."""

import math
from itertools import cycle, groupby
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Patch, Rectangle

from sr_moo.blocks.cost import SCALES
from sr_moo.blocks.custom import CUSTOM_NAME_PATTERN, PlaceholderConfig
from sr_moo.blocks.registry import get_type_colors
from sr_moo.reports.layer_graph import LayerGraph, Node, NodeKind, build_layer_graph, get_block_structure
from sr_moo.space import Architecture, Model, Upscaler, parse_model
from sr_moo.space.tokenizer import parse_names
from sr_moo.utils.errors import InputError
from sr_moo.utils.plotting import CUSTOM_BLOCK_COLORS, FigureSize, get_or_create_axes

# All lengths are in inches. A pitch is the width of a layer plus that of the gap after it.
_PAGE_WIDTH = 7.0  # both columns of a paper
_MAX_WIDTH = 40.0
_MIN_PITCH, _MAX_PITCH = 0.06, 0.26
_FRAME_PITCH = 0.2
_LABELED_PITCH = 0.15  # the narrowest at which a label fits in its layer
_MIN_HEIGHT, _MAX_HEIGHT = 0.26, 0.8
_SKIP_CLEARANCE = 0.06
_FONT_POINTS = 7
_CHARACTER_WIDTH = 0.062
_LINE_HEIGHT = 0.14
_LEGEND_ENTRY_WIDTH = 1.7
_MAX_LEGEND_WIDTH = 2 * _LEGEND_ENTRY_WIDTH  # if the chain is narrower

_FILL_FRACTION = 0.68  # of a pitch
_OPERATOR_FRACTION = 0.62  # an operator's pitch, relative to a layer's
_LINE_COLOR = "0.25"
_PLAIN_STYLES = {NodeKind.CONVOLUTION: ("convolution", "0.85"), NodeKind.RESAMPLING: ("resampling", "white")}


class _Caption(NamedTuple):
    text: str
    nodes: range


class _Layout:
    """The geometry of `graph` within `_PAGE_WIDTH`, or wider if its layers need it.

    The chain of nodes is at y = 0. Skip connections are above it, and captions and the legend are below.
    """

    def __init__(self, graph: LayerGraph) -> None:
        self.graph = graph
        self.captions = _list_captions(graph)
        self.pitches = self._compute_pitches()
        advances = self.pitches + self._compute_caption_padding()
        self.right_edges = np.cumsum(advances)
        self.centers = self.right_edges - advances / 2
        channels = np.array([node.channels for node in graph.nodes])
        heights = _MIN_HEIGHT + (_MAX_HEIGHT - _MIN_HEIGHT) * channels / channels.max()
        self.node_tops = np.where(channels, heights / 2, 0)
        self.arcs = [self._compute_arc(source, target) for source, target in graph.dense_connections]
        self.skip_heights = self._compute_skip_heights()
        self.top = max([_MAX_HEIGHT / 2, *self.skip_heights]) + _LINE_HEIGHT

        self.caption_top = -_MAX_HEIGHT / 2 - 1.3 * _LINE_HEIGHT
        rotated_lengths = [len(caption.text) for caption in self.captions if self.is_rotated(caption)]
        caption_height = max(_LINE_HEIGHT, _CHARACTER_WIDTH * max(rotated_lengths, default=0))
        self.legend_entries = _list_legend_entries(graph)
        legend_width = min(_LEGEND_ENTRY_WIDTH * len(self.legend_entries), _MAX_LEGEND_WIDTH)
        self.width = max(float(self.right_edges[-1]), legend_width)
        self.legend_column_count = int((self.width + 0.01) / _LEGEND_ENTRY_WIDTH)
        legend_height = _LINE_HEIGHT * (math.ceil(len(self.legend_entries) / self.legend_column_count) + 1)
        self.bottom = self.caption_top - caption_height - legend_height

    @property
    def size(self) -> FigureSize:
        return self.width, self.top - self.bottom

    def _compute_pitches(self) -> np.ndarray:
        """Return the pitch of each node. The nodes of blocks share the width that the others leave."""
        nodes = self.graph.nodes
        weights = np.array([_OPERATOR_FRACTION if node.kind is NodeKind.OPERATOR else 1 for node in nodes])
        is_in_block = np.zeros(len(nodes), bool)
        for group in self.graph.groups:
            is_in_block[group.nodes] = group.is_block
        pitches = np.where([node.kind is NodeKind.TERMINAL for node in nodes], 1.5, 1) * _FRAME_PITCH
        frame_width, total_weight = pitches[~is_in_block].sum(), weights[is_in_block].sum()
        pitch = np.clip((_PAGE_WIDTH - frame_width) / total_weight, _MIN_PITCH, _MAX_PITCH)
        pitch = min(pitch, (_MAX_WIDTH - frame_width) / total_weight)
        return np.where(is_in_block, pitch * weights, pitches)

    def _compute_arc(self, source: int, target: int) -> np.ndarray:
        """Return the (points, 2) parabola from the output of node `source` to the top of node `target`."""
        fractions = np.linspace(0, 1, 17)
        start_x = self.centers[source] if self.node_tops[source] else self.right_edges[source]
        x = start_x + fractions * (self.centers[target] - start_x)
        rise = 0.2 * (1 - 1.5 / (target - source))
        y = self.node_tops[source] + fractions * (self.node_tops[target] - self.node_tops[source])
        if not self.node_tops[source]:  # it starts on the chain, and must rise above the layer that follows
            y = self.node_tops[target] * (fractions > 0)
        return np.column_stack([x, y + 4 * rise * fractions * (1 - fractions)])

    def _compute_skip_heights(self) -> list[float]:
        """Return the height of each skip connection, which clears the nodes and connections that it spans."""
        ceilings = self.node_tops.copy()
        for (source, target), arc in zip(self.graph.dense_connections, self.arcs, strict=True):
            ceilings[source + 1 : target] = np.maximum(ceilings[source + 1 : target], arc[:, 1].max())
        heights = []
        for skip in self.graph.skips:
            span = slice(skip.sources[0] + 1, skip.target + 1)
            heights.append(float(ceilings[span].max()) + _SKIP_CLEARANCE)
            ceilings[span] = heights[-1] + (_LINE_HEIGHT - _SKIP_CLEARANCE / 2 if skip.label else 0)
        return heights

    def _compute_caption_padding(self) -> np.ndarray:
        """Return the extra width of each node that lets all captions be horizontal, or zeros if the page lacks it."""
        padding = np.zeros_like(self.pitches)
        for text, nodes in self.captions:
            missing_width = _CHARACTER_WIDTH * (len(text) + 1) - self.pitches[nodes].sum()
            padding[nodes] = max(missing_width, 0) / len(nodes)
        return padding * (padding.sum() + self.pitches.sum() <= _PAGE_WIDTH)

    def get_extent(self, caption: _Caption) -> tuple[float, float]:
        """Return the left and right edges of the nodes of `caption`."""
        return self.right_edges[caption.nodes.start - 1], self.right_edges[caption.nodes.stop - 1]

    def is_rotated(self, caption: _Caption) -> bool:
        left, right = self.get_extent(caption)
        return _CHARACTER_WIDTH * (len(caption.text) - 0.8) > right - left


def _list_captions(graph: LayerGraph) -> list[_Caption]:
    """Return a caption for each run of named groups in `graph` that have the same name."""
    captions = []
    for name, run in groupby(graph.groups, lambda group: group.name):
        groups = list(run)
        text = name if len(groups) == 1 else f"{len(groups)} \N{MULTIPLICATION SIGN} {name}"
        if name:
            captions.append(_Caption(text, range(groups[0].nodes.start, groups[-1].nodes.stop)))
    return captions


def _get_legend_label(node: Node) -> str:
    if node.kind is NodeKind.BLOCK_LAYER:
        return f"{node.type_name}: {get_block_structure(node.type_name).description}"
    return _PLAIN_STYLES[node.kind][0]


def _list_legend_entries(graph: LayerGraph) -> dict[str, str]:
    """Return the fill color of each kind of layer in `graph`, by legend label."""
    type_colors, custom_colors = get_type_colors(), cycle(CUSTOM_BLOCK_COLORS)
    entries = dict(style for kind, style in _PLAIN_STYLES.items() if any(node.kind is kind for node in graph.nodes))
    for node in graph.nodes:
        if node.kind is NodeKind.BLOCK_LAYER and _get_legend_label(node) not in entries:
            entries[_get_legend_label(node)] = type_colors.get(node.type_name) or next(custom_colors)
    return entries


def _add_text(ax: Axes, x: float, y: float, text: str, **style: Any) -> None:
    defaults: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": _FONT_POINTS, "in_layout": False}
    ax.text(x, y, text, **defaults | style)


def _draw_layers(ax: Axes, layout: _Layout) -> None:
    """Draw a box for each layer, and its channel count below it wherever that changes and there is space."""
    labeled_channels, labeled_x = 0, -math.inf
    for node, x, pitch, top in zip(layout.graph.nodes, layout.centers, layout.pitches, layout.node_tops, strict=True):
        if node.kind is NodeKind.TERMINAL:
            _add_text(ax, x, 0, node.label, fontweight="bold", bbox={"color": "white", "pad": 1})
        if not node.channels:
            continue
        width, color = _FILL_FRACTION * pitch, layout.legend_entries[_get_legend_label(node)]
        style: dict[str, Any] = {"facecolor": color, "edgecolor": _LINE_COLOR, "linewidth": min(0.5, 4 * pitch)}
        ax.add_artist(Rectangle((x - width / 2, -top), width, 2 * top, zorder=2, **style))
        if pitch >= _LABELED_PITCH and node.kind is NodeKind.RESAMPLING:  # rotation would turn its arrow
            _add_text(ax, x, 0, "\n".join(node.label), fontsize=_FONT_POINTS - 1)
        elif pitch >= _LABELED_PITCH:
            _add_text(ax, x, 0, node.label, rotation=90, fontsize=_FONT_POINTS - 1)
        if node.channels != labeled_channels and x - labeled_x > _CHARACTER_WIDTH * len(str(node.channels)):
            _add_text(ax, x, -top - 0.03, str(node.channels), va="top", fontsize=_FONT_POINTS - 1)
            labeled_channels, labeled_x = node.channels, x


def _draw_operators(ax: Axes, layout: _Layout) -> None:
    """Draw each sum or product as a circled sign."""
    for marker in "+x":
        is_selected = [node.kind is NodeKind.OPERATOR and node.label == marker for node in layout.graph.nodes]
        x = layout.centers[is_selected]
        diameters = 72 * np.minimum(0.75 * layout.pitches[is_selected], 0.1)  # in points
        style: dict[str, Any] = {"linewidths": np.minimum(diameters / 8, 0.6), "zorder": 3}
        ax.scatter(x, np.zeros_like(x), diameters**2, facecolors="white", edgecolors=_LINE_COLOR, **style)
        ax.scatter(x, np.zeros_like(x), (0.7 * diameters) ** 2, marker=marker, color=_LINE_COLOR, **style)


def _draw_connections(ax: Axes, layout: _Layout) -> None:
    lines: list[list[tuple[float, float]]] = [[(layout.centers[0], 0), (layout.centers[-1], 0)]]
    loops: list[list[tuple[float, float]]] = []
    arrowheads = []
    for skip, height in zip(layout.graph.skips, layout.skip_heights, strict=True):
        starts, end = layout.right_edges[list(skip.sources)], layout.centers[skip.target]
        if skip.is_loop:
            end = layout.right_edges[skip.target] - 0.01
        path = [(starts[0], 0), (starts[0], height), (end, height), (end, 0)]
        (loops if skip.is_loop else lines).append(path)
        lines += [[(start, 0), (start, height)] for start in starts[1:]]
        if skip.label:
            _add_text(ax, (starts[0] + end) / 2, height + 0.01, skip.label, va="bottom", fontsize=_FONT_POINTS - 1)
            tip_y = height - _SKIP_CLEARANCE if skip.is_loop else max(layout.node_tops[skip.target], 0.05)
            arrowheads.append((starts[0] if skip.is_loop else end, tip_y + 0.025))
    style: dict[str, Any] = {"color": _LINE_COLOR, "linewidth": min(0.7, 10 * layout.pitches.min()), "zorder": 1}
    ax.add_collection(LineCollection(lines, **style))
    ax.add_collection(LineCollection(loops, linestyle="--", **style))
    ax.add_collection(LineCollection(layout.arcs, color="0.45", linewidth=0.3, zorder=1))
    x, y = np.reshape(arrowheads, (-1, 2)).T
    ax.scatter(x, y, s=12, marker="v", color=_LINE_COLOR, linewidths=0)


def _draw_captions(ax: Axes, layout: _Layout) -> None:
    y = layout.caption_top
    brackets = []
    for caption in layout.captions:
        left, right = np.add(layout.get_extent(caption), (0.015, -0.015))
        brackets.append([(left, y + 0.03), (left, y), (right, y), (right, y + 0.03)])
        _add_text(ax, (left + right) / 2, y - 0.03, caption.text, va="top", rotation=90 * layout.is_rotated(caption))
    ax.add_collection(LineCollection(brackets, color="0.45", linewidth=0.5))
    style: dict[str, Any] = {"edgecolor": _LINE_COLOR, "linewidth": 0.5}
    handles = [Patch(facecolor=color, label=label, **style) for label, color in layout.legend_entries.items()]
    spacing: dict[str, Any] = {"handlelength": 0.9, "borderaxespad": 0, "borderpad": 0, "labelspacing": 0.3}
    column_count = layout.legend_column_count
    ax.legend(handles=handles, loc="lower center", ncols=column_count, fontsize=_FONT_POINTS, frameon=False, **spacing)


def _build_graph(architecture: str | Model, scale: int) -> LayerGraph:
    """Validate the arguments of `plot_architecture`, and return their graph. Custom blocks need no definition."""
    if not isinstance(architecture, str | Architecture | Upscaler):
        raise InputError(
            'architecture must be its text or name, such as result.pick()["architecture"] or "nano", '
            f"got a {type(architecture).__name__}."
        )
    if scale not in SCALES:
        raise InputError(f"scale must be one of {SCALES}, got {scale!r}.")
    custom_names = filter(CUSTOM_NAME_PATTERN.fullmatch, parse_names(str(architecture)))
    return build_layer_graph(parse_model(architecture, list(map(PlaceholderConfig, custom_names))), scale)


def compute_diagram_size(architecture: str | Model, scale: int = 2) -> FigureSize:
    """Return the size of the figure that `plot_architecture` creates for `architecture` at `scale`."""
    return _Layout(_build_graph(architecture, scale)).size


def plot_architecture(architecture: str | Model, ax: Axes | None = None, scale: int = 2) -> Axes:
    """Draw the layers and skip connections of `architecture`, with its tail for the upscaling factor `scale`.

    A layer's height grows with its output channels, which are written below it where they change.
    The text is sized for a new figure, which is at most 7 inches wide for up to about 50 layers.
    """
    layout = _Layout(_build_graph(architecture, scale))
    ax = get_or_create_axes(ax, layout.size)
    _draw_layers(ax, layout)
    _draw_operators(ax, layout)
    _draw_connections(ax, layout)
    _draw_captions(ax, layout)
    margin = (layout.width - layout.right_edges[-1]) / 2
    ax.set(xlim=(-margin, layout.width - margin), ylim=(layout.bottom, layout.top))
    ax.set_axis_off()
    return ax
