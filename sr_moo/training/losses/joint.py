"""The joint loss of the ESRN paper: deep supervision of the reconstruction after each block."""

import torch
from torch import Tensor

from sr_moo.networks import SRNetwork
from sr_moo.training.losses.base import ReconstructionLoss


def compute_last_block_weight(step: int, steps: int) -> float:
    """Return the last reconstruction's weight at `step`: 1/16, doubled after every sixth of `steps`, up to 1."""
    return min(0.0625 * 2 ** (6 * step // steps), 1.0)


def compute_credit_step(steps: int) -> int:
    """Return the first of `steps` that supervises only the last reconstruction. The others degrade from then on."""
    return -(-4 * steps // 6)


def compute_joint_loss(
    loss: ReconstructionLoss,
    network: SRNetwork,
    lr: Tensor,
    hr: Tensor,
    last_block_weight: Tensor,
    auxiliary_depth: Tensor,
    *,
    index_on_device: bool,
) -> Tensor:
    """Return the weighted mean of `loss` after the last block and after `auxiliary_depth` blocks.

    `lr` and `hr` are (N, C, H, W) batches, and the other tensors are scalars. With `index_on_device` the host never
    reads `auxiliary_depth`, as a CUDA graph requires.
    """
    feature_iterator, reconstruct = network.unrolled(lr)
    features_by_depth = list(feature_iterator)
    if index_on_device:
        stack = torch.stack([features.permute(0, 2, 3, 1) for features in features_by_depth[1:-1]])
        auxiliary_features = stack.index_select(0, auxiliary_depth.long()[None] - 1)[0].permute(0, 3, 1, 2)
    else:
        auxiliary_features = features_by_depth[int(auxiliary_depth)]
    auxiliary_loss = loss.compute_distance(reconstruct(auxiliary_features), hr)
    last_block_loss = loss.compute_distance(reconstruct(features_by_depth[-1]), hr)
    return auxiliary_loss.lerp(last_block_loss, last_block_weight)
