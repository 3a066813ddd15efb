"""Validation of a custom block's module before training: shapes, determinism, reparameterization and equivariance."""

import copy

import torch
from torch import Tensor, nn

from sr_moo.layers.equivariance import ChannelRepresentation, compute_weight_tying, tie_weights
from sr_moo.layers.reparameterization import reparameterize
from sr_moo.utils.errors import InputError

PROBE_SIZES = (32, 32), (33, 47)


def generate_probe_features(channels: int, height: int, width: int, batch: int = 1) -> Tensor:
    """Return seeded standard normal (batch, channels, height, width) features in channels_last memory format."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(batch, height, width, channels, generator=generator).permute(0, 3, 1, 2)


def run_block(module: nn.Module, features: Tensor) -> Tensor:
    """Return `module(features)`, and convert a `RuntimeError` to an `InputError` with a hint."""
    try:
        return module(features)
    except RuntimeError as error:
        hint = "it must accept any size"
        if "view size" in str(error):
            hint = "they are channels_last, so use reshape and not view"
        raise InputError(f"It fails on features of shape {tuple(features.shape)}, and {hint}: {error}") from error


def validate_block(module: nn.Module, in_channels: int, out_channels: int) -> None:
    """Raise an `InputError` unless `module` is a pure, size-preserving map from `in_channels` to `out_channels`.

    This perturbs the module's weights, and consumes the global generator, which the caller must fork.
    """
    for size in PROBE_SIZES:
        features = generate_probe_features(in_channels, *size, batch=2).requires_grad_().clone()
        original_features = features.detach().clone()
        rng_state = torch.get_rng_state()
        output = run_block(module.train(), features)
        expected_shape = (2, out_channels, *size)
        actual_shape = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        if actual_shape != expected_shape:
            raise InputError(
                f"For features of shape {tuple(features.shape)} it must return {expected_shape}, got {actual_shape}."
            )
        if not torch.equal(features, original_features):
            raise InputError(
                "It modifies its input, which the network still needs. Do not begin with inplace=True or +=."
            )
        if not torch.equal(rng_state, torch.get_rng_state()):
            raise InputError("It consumes random numbers, as dropout does, so its scores would not be reproducible.")
        output.sum().backward()
    _validate_reparameterization(module, original_features)


@torch.no_grad()
def _validate_reparameterization(module: nn.Module, features: Tensor) -> None:
    _perturb_weights(module)
    expected = module.eval()(features)
    actual = reparameterize(copy.deepcopy(module)).eval()(features)
    if not (actual - expected).norm() <= 1e-4 * expected.norm():
        raise InputError("Its output is not finite, or differs from that of its deployed() form.")


@torch.no_grad()
def validate_equivariance(module: nn.Module, in_channels: int, order: int) -> None:
    """Tie the weights of `module`, and test numerically that it is equivariant under the group of this `order`."""
    _perturb_weights(module)
    tie_weights(compute_weight_tying(module, order))
    features = generate_probe_features(in_channels, *PROBE_SIZES[0], batch=2)
    # Running statistics are not tied, and break equivariance only after an update.
    module.train()(features + generate_probe_features(in_channels, 1, 1))
    output = module.eval()(features)
    input_representation = ChannelRepresentation.build_regular(in_channels, order)
    output_representation = ChannelRepresentation.build_regular(output.shape[1], order)
    for element_index in range(1, order):
        transformed = input_representation.transform_features(features, element_index)
        actual = module(transformed.contiguous(memory_format=torch.channels_last))
        expected = output_representation.transform_features(output, element_index)
        if not actual.dist(expected) <= 1e-5 * output.norm():
            raise InputError(
                "With tied weights, it is not equivariant: a reflected or rotated input does not give the reflected or "
                f"rotated output. It must be isotropic, and split or mix its channels only in groups of {order}."
            )


def _perturb_weights(module: nn.Module) -> None:
    """Add noise to the trainable parameters, since a zero-initialized branch would hide an error."""
    for parameter in module.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.05 * parameter.requires_grad)
