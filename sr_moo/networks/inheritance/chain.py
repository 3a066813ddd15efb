"""Network morphism and structured pruning: the weights of a chain of layers, derived from those of another chain."""

from functools import cached_property
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sr_moo.blocks.minimal.module import GatedLayer
from sr_moo.networks.inheritance.calibration import record_inputs
from sr_moo.networks.inheritance.channel_maps import (
    NEW,
    assign_channels,
    gather_channels,
    replicate_gates,
    resize_kernel,
    select_channels,
)
from sr_moo.networks.inheritance.reconstruction import Reconstruction, refit_convs
from sr_moo.networks.network import SRNetwork
from sr_moo.space.layer_alignment import (
    GATED,
    PLAIN,
    LayerShape,
    align_layers,
    list_block_layers,
    retains_all_layers,
)


class Layer(NamedTuple):
    """A layer's `shape` and its `module`."""

    shape: LayerShape
    module: nn.Module


def list_layer_modules(network: SRNetwork) -> list[list[Layer]]:
    """List the layers of each block of `network`."""
    return [
        list(map(Layer, shapes, [block] if shapes[0].is_whole_block else block.children(), strict=True))
        for shapes, block in zip(list_block_layers(network.architecture), network.blocks, strict=True)
    ]


def zero_parameters(module: nn.Module) -> None:
    """Set all parameters of `module` to zero."""
    for parameter in module.parameters():
        nn.init.zeros_(parameter)


def _list_convs(module: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]


class ChainInheritance:
    """The derivation of the weights of `network` from `source`, which has the minimal frame and the same task.

    A new channel keeps its initial incoming weights, so it can learn. Its outgoing weights are zero.
    """

    def __init__(self, network: SRNetwork, source: SRNetwork) -> None:
        self._network, self._source = network, source
        self._layers = list(chain.from_iterable(list_layer_modules(network)))
        self._source_layers = list(chain.from_iterable(list_layer_modules(source)))
        self._symmetry, self._source_symmetry = network.architecture.symmetry, source.architecture.symmetry
        self._tying = network.ties()
        self._reconstructions: dict[nn.Module, Reconstruction] = {}
        self._is_exact = True
        self._feature_map = torch.arange(network.channels)  # the channel map of the output of the layers so far

    @cached_property
    def _source_inputs(self) -> dict[nn.Module, Tensor]:
        """The input of each layer and convolution of the source, for the calibration images."""
        modules = {*_list_convs(self._source), *(layer.module for layer in self._source_layers)}
        return record_inputs(self._source, modules)

    def run(self, inherits_tail: bool) -> None:
        """Set the weights, and the tail's if `inherits_tail`. Refit them unless they reproduce the source exactly."""
        shapes = tuple(layer.shape for layer in self._layers)
        source_shapes = tuple(layer.shape for layer in self._source_layers)
        alignment = align_layers(shapes, source_shapes)
        self._is_exact &= retains_all_layers(shapes, source_shapes)

        source_depth = 0
        self._inherit_feature_conv(self._network.first, self._source.first, source_depth)
        for index, layer in enumerate(self._layers):
            if index in alignment:
                source_depth = alignment[index] + 1
                self._inherit_layer(layer, source_depth)
            else:
                self._add_identity_layer(layer, source_depth)
        if inherits_tail:
            self._inherit_tail()
        if not self._is_exact:
            refit_convs(self._network, self._reconstructions, self._source_inputs, self._tying)

    def _select_channels(self, importance: Tensor, count: int) -> Tensor:
        return select_channels(importance, count, self._symmetry, self._source_symmetry)

    def _needs_pruning(self, count: int, source_count: int) -> bool:
        return count < source_count * max(self._symmetry // self._source_symmetry, 1)

    def _compute_input_importance(self, source_conv: nn.Conv2d) -> Tensor:
        """Return the fraction of the output variance of `source_conv` that is due to each of its input channels."""
        variances = source_conv.weight.square().sum((0, 2, 3)) * self._source_inputs[source_conv].var((0, 2, 3))
        return variances / variances.sum().clamp(min=1e-30)

    def _compute_feature_importance(self, source_depth: int, count: int, source_count: int) -> Tensor:
        """Return the importance of the `source_count` features after `source_depth` layers, if `count` is too few."""
        if not self._needs_pruning(count, source_count):
            return torch.ones(source_count)
        self._is_exact = False
        importance = torch.zeros(source_count)
        for shape, module in self._source_layers[source_depth:]:
            if shape.is_whole_block:
                return importance
            importance += self._compute_input_importance(_list_convs(module)[0])
            if not shape.is_residual:
                return importance
        return importance + self._compute_input_importance(_list_convs(self._source.tail)[0])

    def _assign(self, parameter: Tensor | None, values: Tensor | None, channel_map: Tensor) -> None:
        """Set the output channels of `parameter` to those of `values` that `channel_map` selects."""
        if parameter is not None and values is not None:
            assign_channels(parameter, gather_channels(values, channel_map), channel_map, self._tying)

    def _copy_conv(
        self, conv: nn.Conv2d, weight: Tensor, bias: Tensor | None, input_map: Tensor, output_map: Tensor
    ) -> None:
        self._assign(conv.weight, resize_kernel(gather_channels(weight, input_map, 1), conv.kernel_size[0]), output_map)
        self._assign(conv.bias, bias, output_map)

    def _inherit_conv(self, conv: nn.Conv2d, source: nn.Conv2d, output_map: Tensor) -> None:
        """Derive `conv`, which reads the current features, from the output channels `output_map` of `source`."""
        self._copy_conv(conv, source.weight, source.bias, self._feature_map, output_map)
        self._reconstructions[conv] = Reconstruction(source, output_map)

    def _inherit_feature_conv(self, conv: nn.Conv2d, source: nn.Conv2d, source_depth: int) -> None:
        """Derive `conv` from `source`, which computes the features after `source_depth` layers."""
        importance = self._compute_feature_importance(source_depth, conv.out_channels, source.out_channels)
        output_map = self._select_channels(importance, conv.out_channels)
        self._inherit_conv(conv, source, output_map)
        self._feature_map = output_map

    def _inherit_layer(self, layer: Layer, source_depth: int) -> None:
        """Derive `layer` from the last of the source's first `source_depth` layers."""
        source = self._source_layers[source_depth - 1]
        if layer.shape.is_whole_block:
            layer.module.load_state_dict(source.module.state_dict())
            for parameter in filter(self._tying.__contains__, layer.module.parameters()):
                parameter.copy_(self._tying[parameter].tie_tensor(parameter))
            self._feature_map = torch.arange(layer.shape.out_channels)
        elif layer.shape.is_residual:
            self._inherit_gated_layer(layer, source)
        else:
            self._inherit_feature_conv(_list_convs(layer.module)[0], _list_convs(source.module)[0], source_depth)

    def _inherit_gated_layer(self, layer: Layer, source_layer: Layer) -> None:
        (shape, module), (source_shape, source) = layer, source_layer
        assert isinstance(module, GatedLayer) and isinstance(source, GatedLayer)
        assert source.spread.bias is not None and source.narrow.bias is not None
        count, source_count = shape.out_channels, source_shape.out_channels
        importance = torch.ones(source_count)
        if self._needs_pruning(count, source_count):
            importance = self._compute_input_importance(source.narrow)
        value_map = self._select_channels(importance, count)
        gate_map, gate_gains = value_map, torch.ones(count)
        if self._symmetry > self._source_symmetry:
            self._is_exact = False  # the transformed copies of the gates change their RMS
        elif count > source_count:
            gate_map, gate_gains = replicate_gates(count, source_count)
            self._is_exact &= count >= 2 * source_count

        expanded_map = torch.cat([value_map, gate_map.where(gate_map == NEW, gate_map + source_count)])
        self._inherit_conv(module.widen, source.widen, expanded_map)
        self._copy_conv(module.spread, source.spread.weight, source.spread.bias, torch.arange(1), expanded_map)
        for parameter in module.spread.parameters():
            parameter[count:].movedim(0, -1).mul_(gate_gains)
        self._assign(module.shift, source.shift, value_map)

        # A layer that is applied more often than its source takes proportionally smaller steps.
        gain = min(source_shape.recursion / shape.recursion, 1)
        weight, bias = gain * source.narrow.weight, gain * source.narrow.bias
        self._copy_conv(module.narrow, weight, bias, value_map, self._feature_map)
        if shape.kind == GATED and shape.recursion == source_shape.recursion == 1:
            self._reconstructions[module.narrow] = Reconstruction(source.narrow, self._feature_map, (module, source))

    def _add_identity_layer(self, layer: Layer, source_depth: int) -> None:
        """Make `layer`, which follows `source_depth` layers of the source, pass the current features on."""
        shape, module = layer
        if isinstance(module, GatedLayer):
            zero_parameters(module.narrow)
        elif shape.is_whole_block:
            self._is_exact &= _zero_residual_branch(module, shape.in_channels)
            new_channels = torch.full((shape.out_channels,), NEW)
            self._feature_map = torch.cat([self._feature_map, new_channels])[: shape.out_channels]
        else:
            source_count = self._count_source_features(source_depth)
            importance = self._compute_feature_importance(source_depth, shape.out_channels, source_count)
            is_present = torch.isin(torch.arange(source_count), self._feature_map)
            output_map = self._select_channels(importance.where(is_present, -1), shape.out_channels)
            identity, bias = torch.eye(source_count)[:, :, None, None], torch.zeros(source_count)
            self._copy_conv(_list_convs(module)[0], identity, bias, self._feature_map, output_map)
            self._feature_map = output_map
            self._is_exact &= shape.kind != PLAIN  # its leaky ReLU shrinks the negative values

    def _count_source_features(self, source_depth: int) -> int:
        if source_depth < len(self._source_layers):
            return self._source_layers[source_depth].shape.in_channels
        return self._source.architecture.tail_input_channels

    def _inherit_tail(self) -> None:
        """Derive the tail from one of the same type. Of its hidden channels, the leading ones are kept."""
        for layer, source in zip(self._network.tail, self._source.tail, strict=True):
            if isinstance(layer, nn.Conv2d) and isinstance(source, nn.Conv2d):
                indices = torch.arange(layer.out_channels)
                output_map = indices.where(indices < source.out_channels, NEW)
                self._inherit_conv(layer, source, output_map)
                self._feature_map = output_map
            elif isinstance(layer, nn.PixelShuffle):
                self._feature_map = self._feature_map[:: layer.upscale_factor**2] // layer.upscale_factor**2
            else:
                for parameter, source_parameter in zip(layer.parameters(), source.parameters(), strict=True):
                    self._assign(parameter, source_parameter, self._feature_map)


def _zero_residual_branch(block: nn.Module, in_channels: int) -> bool:
    """Zero the last convolution of `block` without which it is the identity. Return whether there is one."""
    features = torch.linspace(-1, 1, in_channels * 32**2).view(1, 32, 32, -1).permute(0, 3, 1, 2)
    for conv in reversed(_list_convs(block)):
        state = {name: tensor.clone() for name, tensor in conv.state_dict().items()}
        zero_parameters(conv)
        if torch.equal(block(features.clone()), features):
            return True
        conv.load_state_dict(state)
    return False
