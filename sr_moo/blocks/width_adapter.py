"""The 1x1 convolution that adapts the input of a width-preserving block."""

from collections.abc import Callable

from torch import nn

from sr_moo.layers.convolution import apply_identity_init, build_conv


def build_with_width_adapter(in_channels: int, width: int, build_module: Callable[[], nn.Module]) -> nn.Sequential:
    """Return the result of `build_module()`, preceded by a 1x1 convolution if `in_channels` differs from `width`."""
    adapter = nn.Identity() if in_channels == width else apply_identity_init(build_conv(in_channels, width, 1))
    return nn.Sequential(adapter, build_module())
