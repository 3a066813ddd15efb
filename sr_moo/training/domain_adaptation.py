"""Linear probing before fine-tuning (Kumar et al., 2022), whose gain also measures the domain shift.

On a distant domain, a trained tail adds a wrong residual, and its first gradients would distort the features.
"""

import copy
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from sr_moo.blocks.minimal.module import GatedLayer
from sr_moo.data.image_set import ImageSet
from sr_moo.networks import SRNetwork
from sr_moo.networks.inheritance.channel_maps import assign_channels
from sr_moo.networks.inheritance.reconstruction import solve_conv_update
from sr_moo.networks.tails import get_last_conv
from sr_moo.networks.weight_inheritance import Adaptation, InitialModel
from sr_moo.space.parents import is_pruned
from sr_moo.training.patches import PatchLoader
from sr_moo.training.recipes import Recipe
from sr_moo.training.validation import ValidationCrops

_PATCH_COUNT, _MAX_PATCH_SIZE, _PATCH_SEED = 16, 32, 2**62
_MIN_GAIN = 0.02  # dB: a smaller one is within the noise of the validation crops
_FULL_RATE_GAIN = 1.6  # dB: from this gain on, a network gets the learning rate of a training from scratch
_PRUNED_RATE_FACTOR = 0.25


def adapt_to_domain(
    network: SRNetwork, initial: InitialModel, images: ImageSet, crops: ValidationCrops, recipe: Recipe, metric: str
) -> tuple[Adaptation, dict[str, float]]:
    """Refit the last convolution of `network`, which inherited from `initial`, to `images` if that helps on `crops`.

    Return the adaptation that its training needs, and its scores. `recipe` supplies the patch size, and the
    score `metric` must not fall.
    """
    probed = _refit_last_conv(network, images, recipe).to(network.first.weight.device)

    def upscale_with_both_tails(lr: Tensor) -> list[Tensor]:
        states, reconstruct_image = network.unrolled(lr)
        *_, features = states
        return [reconstruct_image(features), probed.unrolled(lr)[1](features)]

    scores, probed_scores = crops.compute_variant_scores(network, upscale_with_both_tails)
    gain = probed_scores["psnr"] - scores["psnr"]
    if gain < _MIN_GAIN or probed_scores[metric] < scores[metric]:
        return select_adaptation(network, initial), scores
    network.load_state_dict(probed.state_dict())
    if gain >= _FULL_RATE_GAIN:
        _shrink_gate_weights(network)
        probed_scores = crops.compute_scores(network)
    return select_adaptation(network, initial, gain), probed_scores


def select_adaptation(network: SRNetwork, initial: InitialModel, gain: float = 0.0) -> Adaptation:
    """Return the adaptation of `network`, which inherited from `initial`, and gained `gain` dB by linear probing."""
    rate_factor = round(min(gain / _FULL_RATE_GAIN, 1), 2)
    if is_pruned(network.architecture, initial.network.architecture):
        return Adaptation(max(rate_factor, _PRUNED_RATE_FACTOR), 0)
    if initial.adaptation is not None and initial.adaptation.rate_factor >= rate_factor:
        return initial.adaptation
    return Adaptation(rate_factor, 0)


@torch.no_grad()
def _refit_last_conv(network: SRNetwork, images: ImageSet, recipe: Recipe) -> SRNetwork:
    """Return a copy of `network` on the CPU, whose last convolution is a least-squares fit to patches of `images`."""
    probed = copy.deepcopy(network).cpu()
    sampling = replace(recipe, batch=_PATCH_COUNT, patch=min(recipe.patch, _MAX_PATCH_SIZE))
    lr, hr = PatchLoader(images, sampling, _PATCH_SEED, torch.device("cpu"))[0]
    conv, conv_inputs = get_last_conv(probed.tail), []
    with conv.register_forward_pre_hook(lambda _, inputs: conv_inputs.append(inputs[0])):
        errors = hr - probed(lr)
    features = conv_inputs[0]
    subpixel_errors = functional.pixel_unshuffle(errors, errors.shape[-1] // features.shape[-1])
    # Ridge regression stays near the present weights, so a residual that is too strong is scaled down first.
    residual = conv(features)
    excess = (-(subpixel_errors * residual).sum() / residual.square().sum().clamp(min=1e-12)).clamp(0, 1)
    subpixel_errors += excess * residual
    tying = probed.ties()
    for parameter, update in zip(conv.parameters(), solve_conv_update(conv, features, subpixel_errors), strict=True):
        assign_channels(parameter, (1 - excess) * parameter + update, torch.arange(len(parameter)), tying)
    return probed


@torch.no_grad()
def _shrink_gate_weights(network: SRNetwork) -> None:
    """Scale the kernels of the gates down to their initial norm, which the gates' RMS normalization cancels.

    A long training enlarges them about fivefold, and so lowers their effective learning rate.
    """
    for layer in network.modules():
        if isinstance(layer, GatedLayer):
            bias_factor = 1.0
            for conv in layer.widen, layer.spread:
                assert conv.bias is not None
                gate_kernels, gate_biases = conv.weight.chunk(2)[1], conv.bias.chunk(2)[1]
                factor = 1 / max(gate_kernels.norm().item() / len(gate_kernels) ** 0.5, 1)
                bias_factor *= factor
                gate_kernels.mul_(factor)
                gate_biases.mul_(bias_factor)
