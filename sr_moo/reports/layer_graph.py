"""The layers and skip connections of a model, in the order in which its diagram shows them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import combinations
from typing import NamedTuple

from sr_moo.blocks.minimal.config import POOL_SIZE
from sr_moo.blocks.rules import BlockKind, get_type_name
from sr_moo.runs.genes import get_hyperparameters
from sr_moo.space import Architecture, Model, Upscaler
from sr_moo.space.tails import TailStage


class BlockStructure(NamedTuple):
    """How the layers of a block type are connected. The defaults describe a plain sequence of layers."""

    description: str
    has_width_adapter: bool = False
    has_layer_residuals: bool = False
    has_block_residual: bool = False
    has_dense_connections: bool = False
    is_pooled: bool = False


_DENSE = {"has_width_adapter": True, "has_dense_connections": True, "has_block_residual": True}
_RESIDUAL_LAYERS = {"has_width_adapter": True, "has_layer_residuals": True}
_STRUCTURES = {
    "X": BlockStructure("gated layer", **_RESIDUAL_LAYERS),
    "H": BlockStructure("pooled gated layer", **_RESIDUAL_LAYERS, has_block_residual=True, is_pooled=True),
    "W": BlockStructure("recursive gated layer", **_RESIDUAL_LAYERS),
    "L": BlockStructure("convolution, leaky ReLU"),
    "R": BlockStructure("dense layer", **_DENSE),
    "S": BlockStructure("shrink dense layer", **_DENSE),
    "G": BlockStructure("group dense layer", **_DENSE),
    "C": BlockStructure("contextual dense layer", **_DENSE, is_pooled=True),
    "P": BlockStructure("convolution with attention", has_width_adapter=True, has_block_residual=True),
    "B": BlockStructure("separable, with attention", **_RESIDUAL_LAYERS, has_block_residual=True),
    "M": BlockStructure("modulation layer", **_RESIDUAL_LAYERS),
}


def get_block_structure(type_name: str) -> BlockStructure:
    """Return the structure of the block type `type_name`. The inside of a custom type is not drawn."""
    return _STRUCTURES.get(type_name) or BlockStructure("custom block")


class NodeKind(Enum):
    TERMINAL = auto()  # the input or the output image
    CONVOLUTION = auto()
    RESAMPLING = auto()
    BLOCK_LAYER = auto()
    OPERATOR = auto()  # an elementwise sum or product


class Node(NamedTuple):
    """One operation with `channels` output channels. `type_name` is the block type of a `BLOCK_LAYER`."""

    kind: NodeKind
    label: str
    channels: int = 0
    type_name: str = ""


class Skip(NamedTuple):
    """A connection from the outputs of the nodes `sources` to the node `target`. A loop runs in reverse."""

    sources: tuple[int, ...]
    target: int
    label: str = ""
    is_loop: bool = False


class Group(NamedTuple):
    """The `nodes` of one block, or of one stage outside the blocks, under their `name`."""

    name: str
    nodes: range
    is_block: bool


@dataclass
class LayerGraph:
    """A chain of `nodes`. The other fields refer to them by index, and each of `skips` follows those that it spans."""

    nodes: list[Node] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)
    dense_connections: list[tuple[int, int]] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)

    @property
    def last_index(self) -> int:
        return len(self.nodes) - 1

    def add_node(self, kind: NodeKind, label: str, channels: int = 0, type_name: str = "") -> int:
        """Append a node, and return its index."""
        self.nodes.append(Node(kind, label, channels, type_name))
        return self.last_index

    def add_convolution(self, kernel_size: int, channels: int) -> int:
        return self.add_node(NodeKind.CONVOLUTION, f"{kernel_size}\N{MULTIPLICATION SIGN}{kernel_size}", channels)

    def add_residual(self, source: int, label: str = "") -> None:
        """Append a sum with the output of the node `source`."""
        self.skips.append(Skip((source,), self.add_node(NodeKind.OPERATOR, "+"), label))

    def close_group(self, name: str, is_block: bool = False) -> None:
        """Group the nodes that follow the previous group, or the input."""
        start = self.groups[-1].nodes.stop if self.groups else 1
        self.groups.append(Group(name, range(start, len(self.nodes)), is_block))


def _add_block(graph: LayerGraph, block_config: BlockKind, in_channels: int) -> None:
    type_name, hyperparameters = get_type_name(block_config), get_hyperparameters(block_config)
    structure = get_block_structure(type_name)
    channels = hyperparameters.get("growth", block_config.out)
    residual_source = graph.last_index
    if structure.has_width_adapter and in_channels != channels:
        graph.add_convolution(1, channels)
        # A dense block adds its own input, or a projection of it, unless only the adapter's output has its width.
        if not structure.has_dense_connections or channels == block_config.out:
            residual_source = graph.last_index
    if structure.is_pooled:
        graph.add_node(NodeKind.RESAMPLING, f"↓{POOL_SIZE}", channels)

    first_input = graph.last_index
    kernel_size = hyperparameters.get("kernel", 3 if type_name in _STRUCTURES else None)
    label = f"{kernel_size}\N{MULTIPLICATION SIGN}{kernel_size}" if kernel_size else ""
    for _ in range(hyperparameters["layers"]):
        index = graph.add_node(NodeKind.BLOCK_LAYER, label, channels, type_name)
        if structure.has_layer_residuals:
            graph.add_residual(index - 1)
    recursion = hyperparameters.get("recursion", 1)
    if recursion > 1 and not structure.has_dense_connections:  # a C block repeats a convolution within each layer
        graph.skips.append(Skip((first_input,), graph.last_index, f"\N{MULTIPLICATION SIGN}{recursion}", is_loop=True))

    layers_end = graph.last_index + 1
    if structure.is_pooled:
        graph.add_node(NodeKind.RESAMPLING, f"↑{POOL_SIZE}", channels)
    if structure.has_dense_connections:
        graph.add_convolution(1, block_config.out)
        pairs = combinations(range(first_input, layers_end + 1), 2)
        graph.dense_connections += [(source, target) for source, target in pairs if target > source + 1]
    if structure.has_block_residual:
        graph.add_residual(residual_source)
    graph.close_group(block_config.name, is_block=True)


def _add_tail(graph: LayerGraph, stages: Iterable[TailStage]) -> None:
    for stage in stages:
        graph.add_convolution(3, stage.conv_output_channels)
        if stage.factor > 1:
            graph.add_node(NodeKind.RESAMPLING, f"↑{stage.factor}", stage.channels)


def _add_architecture(graph: LayerGraph, architecture: Architecture, scale: int) -> None:
    has_fusion = architecture.frame == "full"
    shallow_features = graph.add_convolution(3, architecture.width)
    if has_fusion:
        graph.add_convolution(3, architecture.entry_channels)
    graph.close_group("head")
    block_outputs = []
    for block_config, in_channels in zip(architecture.blocks, architecture.block_input_channels, strict=True):
        _add_block(graph, block_config, in_channels)
        block_outputs.append(graph.last_index)
    if has_fusion:
        fusion = graph.add_convolution(1, architecture.width)
        if len(block_outputs) > 1:
            graph.skips.append(Skip(tuple(block_outputs[:-1]), fusion, "concatenation"))
        graph.add_convolution(3, architecture.width)
        graph.add_residual(shallow_features, "global residual")
        graph.close_group("fusion")
    _add_tail(graph, architecture.get_tail_stages(scale))
    graph.close_group("MuxOut" if architecture.tail == "muxout" else "tail")
    if architecture.skip == "bicubic":
        graph.add_residual(0, f"bicubic ↑{scale}")


def _add_upscaler(graph: LayerGraph, upscaler: Upscaler, scale: int) -> None:
    for _ in range(upscaler.depth):
        graph.add_convolution(3, upscaler.width)
    graph.close_group("features", is_block=True)
    if upscaler.noise_channels:
        graph.add_node(NodeKind.OPERATOR, "x")
        graph.close_group("noise")
    features = graph.last_index
    _add_tail(graph, upscaler.get_luma_stages(scale))
    graph.close_group("luma")
    if upscaler.get_chroma_stages(scale):
        graph.add_residual(features, f"chroma: 3\N{MULTIPLICATION SIGN}3, ↑{scale}")
    graph.add_residual(0, f"bicubic ↑{scale}")
    if upscaler.noise_channels:
        graph.close_group("")
        graph.add_node(NodeKind.RESAMPLING, "↓↑", upscaler.channels)
        graph.close_group("projection")


def build_layer_graph(model: Model, scale: int) -> LayerGraph:
    """Return the layers and skip connections of `model`, with its tail for the upscaling factor `scale`."""
    graph = LayerGraph()
    graph.add_node(NodeKind.TERMINAL, "LR")
    if isinstance(model, Upscaler):
        _add_upscaler(graph, model, scale)
    else:
        _add_architecture(graph, model, scale)
    graph.add_node(NodeKind.TERMINAL, "SR")
    return graph
