"""Convolutions, their seeded initialization, and the bicubic skip connection."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

_GLOBAL_GENERATOR_LOCK = threading.RLock()


@contextmanager
def use_weight_seed(seed: int) -> Iterator[None]:
    """Initialize the modules built in this context from `seed`, and restore the global random state afterwards."""
    with _GLOBAL_GENERATOR_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        yield


def build_conv(in_channels: int, out_channels: int, kernel_size: int, groups: int = 1, bias: bool = True) -> nn.Conv2d:
    """Build a zero-padded convolution that preserves height and width."""
    # fvcore would count no Multi-Adds for padding="same".
    return nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, groups=groups, bias=bias)


@torch.no_grad()
def apply_identity_init(layer: nn.Conv2d, gain: float = 1.0) -> nn.Conv2d:
    """Adjust torch's default initialization of `layer`, in place, so that it scales its input by about `gain`.

    A 3x3 that keeps its width gets an identity (Dirac) initialization plus noise, unless it is grouped.
    A 1x1, or a layer that changes the width, gets a variance-preserving (LeCun) initialization.
    """
    if layer.bias is not None:
        layer.bias.zero_()
    if layer.kernel_size == (1, 1) or layer.in_channels != layer.out_channels:
        layer.weight.mul_(3**0.5)
    elif layer.groups == 1:
        layer.weight.mul_(0.5)
        layer.weight[:, :, 1, 1].diagonal().add_(1)
    if gain != 1:
        layer.weight.mul_(gain)
    return layer


def compute_bicubic_skip(image: Tensor, scale: int) -> Tensor:
    """Upscale the (N, C, H, W) `image` by `scale`, for the global residual (bicubic skip) connection."""
    if scale == 1:
        return image
    return functional.interpolate(image, scale_factor=float(scale), mode="bicubic")
