"""Layer-wise reconstruction after pruning (He et al., 2017): each convolution is refitted to its parent's output."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sr_moo.networks.base import Network
from sr_moo.networks.inheritance.calibration import run_with_hooks
from sr_moo.networks.inheritance.channel_maps import TyingByParameter, assign_channels, gather_channels

_RIDGE = 0.03  # relative to the mean variance of the inputs
_MAX_FAN_IN = 600  # the calibration images have too few pixels for more unknowns


class Reconstruction(NamedTuple):
    """The output that a convolution should reproduce: the channels `channel_map` of the output of `source`.

    If the convolution ends a residual branch, `residual_layers` holds its layer and that of `source`. It then also
    corrects the difference between their inputs, which earlier pruning has caused.
    """

    source: nn.Conv2d
    channel_map: Tensor
    residual_layers: tuple[nn.Module, nn.Module] | None = None


def refit_convs(
    network: Network,
    reconstructions: Mapping[nn.Module, Reconstruction],
    source_inputs: Mapping[nn.Module, Tensor],
    tying: TyingByParameter,
) -> None:
    """Refit the convolutions in `reconstructions`, in one pass of `network` over the calibration images.

    `source_inputs` holds the inputs of the parent's modules for those images, and `tying` is that of `network`.
    """
    layer_inputs: dict[nn.Module, Tensor] = {}

    def refit_conv(module: nn.Module, features: Tensor) -> None:
        if not isinstance(module, nn.Conv2d):
            layer_inputs[module] = features
            return
        source, channel_map, residual_layers = reconstructions[module]
        expected, actual = source(source_inputs[source]), module(features)
        if residual_layers is not None:
            layer, source_layer = residual_layers
            expected += source_inputs[source_layer]
            actual += layer_inputs.pop(layer)
        updates = solve_conv_update(module, features, gather_channels(expected, channel_map, 1) - actual)
        for parameter, update in zip(module.parameters(), updates, strict=False):
            assign_channels(parameter, parameter + update, channel_map, tying)

    layers = [target.residual_layers[0] for target in reconstructions.values() if target.residual_layers]
    run_with_hooks(network, [*reconstructions, *layers], refit_conv)


def solve_conv_update(conv: nn.Conv2d, features: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the updates of the weight and bias of `conv` that add `errors` to its output, by ridge regression.

    `features`, its input, and `errors` are (N, C, H, W). Of a kernel with too many weights, only the center is updated.
    """
    size = conv.kernel_size[0] if conv.weight[0].numel() <= _MAX_FAN_IN else 1
    patches = features if size == 1 else functional.unfold(features, size, padding=size // 2)
    inputs, outputs = (tensor.movedim(1, -1).flatten(0, -2) for tensor in (patches, errors))
    input_means = inputs.mean(0) * (conv.bias is not None)
    centered = inputs - input_means
    covariance = (centered.T @ centered).double()
    covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + 1e-12)
    weight = torch.linalg.solve(covariance, (centered.T @ outputs).double()).T.to(outputs)
    bias = outputs.mean(0) - weight @ input_means
    margin = (conv.kernel_size[0] - size) // 2
    return functional.pad(weight.reshape(len(weight), -1, size, size), [margin] * 4), bias
