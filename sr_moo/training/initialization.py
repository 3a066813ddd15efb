"""Weight initialization."""

import torch
from torch import nn

from sr_moo.layers.convolution import apply_identity_init
from sr_moo.layers.equivariance import tie_weights
from sr_moo.networks import Network, build_network
from sr_moo.networks.network import get_non_dense_blocks
from sr_moo.space import Model
from sr_moo.training.recipes import Recipe


def build_initial_network(architecture: Model, scale: int, recipe: Recipe, seed: int) -> Network:
    """Build an untrained network of `architecture` and `scale`, initialized from `seed` as `recipe` prescribes."""
    network = build_network(architecture, scale, seed)
    if recipe.quick_start:
        _initialize_for_residual(network)
        tie_weights(network.ties())
    return network


@torch.no_grad()
def _initialize_for_residual(network: Network) -> None:
    """Apply identity initialization to the inner convolutions, and make the input convolution a high-pass filter.

    From torch's default initialization, a deep network stays a linear filter for hundreds of steps.
    """
    input_convs, output_convs = network.inputs_and_outputs()
    self_initialized = set(get_non_dense_blocks(network).modules())
    for name, conv in network.named_modules():
        if not isinstance(conv, nn.Conv2d) or conv in self_initialized:
            continue
        if conv.bias is not None:
            conv.bias.zero_()
        is_3x3 = conv.kernel_size == (3, 3)
        uses_identity_init = conv.in_channels == conv.out_channels if is_3x3 else not name.endswith("exit")
        # Identity layers preserve the signal's magnitude, so the last block learns as early as the first.
        if uses_identity_init and conv not in (*input_convs, *output_convs):
            apply_identity_init(conv)
    if getattr(network.architecture, "skip", None) == "none":  # without an image skip, it must pass low frequencies
        return
    # With zero-mean kernels and no biases, each ReLU is activated by edges and not by brightness.
    network.first.weight.sub_(network.first.weight.mean((2, 3), keepdim=True)).mul_(2)
    # A small initial residual starts the training at about the score of the image skip.
    for conv in output_convs:
        conv.weight.mul_(0.1)
