"""Users' losses that a CUDA graph cannot replay correctly."""

import random

import torch
from torch import nn


def compute_branching_loss(output, target):
    error = (output - target).abs().mean()
    return error if error.item() > 0.01 else 2 * error


def compute_randomly_masked_loss(output, target):
    return ((output - target).abs() * (torch.rand_like(target) > random.random())).mean()


class WarmUpLoss(nn.Module):
    """A loss that switches from L1 to MSE by a Python counter."""

    call_count = 0

    def forward(self, output, target):
        self.call_count += 1
        return (output - target).abs().pow(1 if self.call_count < 12 else 2).mean()


UNCAPTURABLE_LOSSES = {
    "host read": compute_branching_loss,
    "random": compute_randomly_masked_loss,
    "python state": WarmUpLoss(),
}
