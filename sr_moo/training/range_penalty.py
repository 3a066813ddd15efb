"""A penalty on outputs that leave the pixel range, taken on synthetic graphics.

A gated layer's output grows with its input, so gains multiply from layer to layer. Photos hardly excite those gains,
and so do not limit them. The penalty needs no target image, and its gradient is zero for a network that stays in range.

Divergence is rare on valid images once it is penalized, and so gives few gradients. The graphics therefore have their
contrast raised past the pixel range, where it is common. That also leaves a safety margin for valid images.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from sr_moo.blocks.minimal.fused import use_fused_gated_layers
from sr_moo.data.graphics import render_graphics
from sr_moo.networks import Network
from sr_moo.networks.devices import copy_to_device, use_deterministic_inference
from sr_moo.training import cuda_graphs
from sr_moo.training.losses.reconstruction import compute_rms
from sr_moo.training.optimizers.flat_optimizer import FlatOptimizer, flatten_tensors

# Distances from mid-grey, where black and white are at 0.5, relative to the contrast.
# A linear sharpening filter reaches up to 2 on dither, and penalizing that costs PSNR on photos.
_PENALIZED_DISTANCE, _VALID_DISTANCE = 2.0, 3.0
# Steps between two evaluations of the penalty. A search's candidates train too briefly to build up much gain.
FULL_TRAINING_INTERVAL, CANDIDATE_INTERVAL = 8, 32
RECOVERY_INTERVAL = 2  # for a finalist that starts out of range
_PATCH_COUNT, _PENALIZED_PATCH_COUNT, _PATCH_SIDE = 8, 2, 32
_CONTRASTS = (1.5, 2.0, 3.0)
_VALIDATION_BATCH_COUNT, _VALIDATION_CONTRAST = 4, 1.5


@lru_cache(maxsize=8)  # concurrent candidates request the same batch
def _render_batch(batch_index: int, channels: int) -> Tensor:
    seeds = range(batch_index * _PATCH_COUNT, (batch_index + 1) * _PATCH_COUNT)
    images = np.array([render_graphics(seed, _PATCH_SIDE)[..., :channels] for seed in seeds])
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def _compute_distances(network: Network, graphics: Tensor, contrast: Tensor | float) -> Tensor:
    """Return each output value's distance from mid-grey, for `graphics` at `contrast`, divided by `contrast`."""
    return (network(0.5 + contrast * (graphics - 0.5)) - 0.5).abs() / contrast


def is_in_range(network: Network) -> bool:
    """Return whether the outputs of `network` stay near the pixel range, on graphics that no training uses."""
    with use_deterministic_inference(), use_fused_gated_layers():
        for batch_index in range(_VALIDATION_BATCH_COUNT):
            graphics = _render_batch(batch_index, network.channels).to(network.first.weight.device)
            if not _compute_distances(network, graphics, _VALIDATION_CONTRAST).max() < _VALID_DISTANCE:
                return False
    return True


class RangePenalty:
    """Holds in `gradient` the penalty's gradient for the current step, in the layout of `optimizer.weights`."""

    def __init__(self, network: Network, optimizer: FlatOptimizer[Network], seed: int, interval: int) -> None:
        self._network, self._seed, self._interval = network, seed, interval
        self._parameters = optimizer.get_parameters(network)
        self.gradient = torch.zeros_like(optimizer.weights)
        self._graph = (
            cuda_graphs.GraphedStep([self.gradient])
            if cuda_graphs.is_cuda_graph_supported(self.gradient.device)
            else None
        )

    def update(self, step: int) -> None:
        """Set `gradient` for the zero-based `step`. It is zero except on the last step of each interval."""
        interval_index, position = divmod(step, self._interval)
        if position == 0:
            self.gradient.zero_()
        if position < self._interval - 1:
            return
        batch_index = (self._seed + 1) * 2**32 + interval_index
        graphics = copy_to_device(_render_batch(batch_index, self._network.channels), self.gradient.device)
        contrast = copy_to_device(torch.tensor(_CONTRASTS[interval_index % len(_CONTRASTS)]), self.gradient.device)
        if self._graph is None:
            self._compute_gradient(graphics, contrast)
        else:
            self._graph(self._compute_gradient, graphics, contrast)

    @use_fused_gated_layers()
    def _compute_gradient(self, graphics: Tensor, contrast: Tensor) -> None:
        with torch.no_grad():
            worst = self._compute_excess(graphics, contrast).amax((1, 2, 3)).topk(_PENALIZED_PATCH_COUNT)
        if self._graph is None and not worst.values.any():  # a CUDA graph cannot branch
            return
        # The logarithm keeps one diverging pixel from hiding the others.
        loss = compute_rms(self._compute_excess(graphics.index_select(0, worst.indices), contrast).log1p())
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        self.gradient.copy_(flatten_tensors(gradients).nan_to_num(0, 0, 0))

    def _compute_excess(self, graphics: Tensor, contrast: Tensor) -> Tensor:
        return (_compute_distances(self._network, graphics, contrast) - _PENALIZED_DISTANCE).relu()
