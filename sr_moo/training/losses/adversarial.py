"""The adversarial loss of HRes: a Wasserstein GAN with gradient penalty (WGAN-GP; Gulrajani et al., 2017)."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sr_moo.layers.convolution import compute_bicubic_skip
from sr_moo.networks import Network
from sr_moo.networks.devices import copy_to_device
from sr_moo.networks.upscalers import Critic
from sr_moo.training.losses.base import Loss
from sr_moo.training.losses.reconstruction import compute_luma_loss, compute_rms
from sr_moo.training.optimizers.flat_optimizer import FlatOptimizer

if TYPE_CHECKING:
    from sr_moo.training.recipes import Recipe

_RESIDUAL_GAIN = 8  # scales the residual over bicubic to about the pixel range
_GRADIENT_PENALTY_WEIGHT = 10
_CRITIC_LEARNING_RATE_MULTIPLIER = 4  # two time-scale update rule (TTUR), in place of several critic steps
_ADVERSARIAL_WEIGHT, _CONSISTENCY_WEIGHT = 0.3, 2.0


def _compute_local_rms(residual: Tensor, scale: int) -> Tensor:
    return (functional.avg_pool2d(residual.square(), scale) + 1e-6).sqrt()


class AdversarialLoss(Loss):
    """The sum of reconstruction, diversity, LR consistency and adversarial terms. Its state is that of the critic.

    Each patch is upscaled twice, with antithetic noise. The mean of both outputs is compared with the target, and one
    of them is scored by the critic. Detail that is independent of the noise is thus penalized: no mode collapse.
    """

    name = "adversarial"
    is_generative = True
    selects_latest_weights = True

    def __init__(self, network: Network, recipe: Recipe, seed: int) -> None:
        super().__init__(network, recipe, seed)
        self._seed = seed
        self._critic = Critic(seed, network.channels).to(self.device)
        self._optimizer = FlatOptimizer(self._critic, recipe)
        self._noise_shape = recipe.batch, recipe.patch, recipe.patch, network.noise_channels

    def get_state(self) -> list[Tensor]:
        return self._optimizer.get_state()

    def sample_inputs(self, step: int) -> list[Tensor]:
        """Return the generator's (N, C, H, W) noise, and the gradient penalty's (N, 1, 1, 1) interpolation weights."""
        rng = np.random.default_rng([self._seed, step, 1])
        noise = rng.standard_normal(self._noise_shape, np.float32).transpose(0, 3, 1, 2)
        interpolation_weights = rng.random((len(noise), 1, 1, 1), np.float32)
        return [copy_to_device(torch.from_numpy(array), self.device) for array in (noise, interpolation_weights)]

    def compute(
        self, network: Network, lr: Tensor, hr: Tensor, learning_rate_multiplier: Tensor, random_inputs: list[Tensor]
    ) -> Tensor:
        """Update the critic, and return the loss of the generator `network`."""
        noise, interpolation_weights = random_inputs
        sample, antithetic_sample = network(lr.repeat(2, 1, 1, 1), torch.cat([noise, -noise])).chunk(2)
        bicubic = compute_bicubic_skip(lr, network.scale)
        fake = _RESIDUAL_GAIN * (sample - bicubic)
        real = _RESIDUAL_GAIN * (hr - bicubic)
        self._update_critic(fake.detach(), real, bicubic, interpolation_weights, learning_rate_multiplier)

        # The critic's gradient has norm 1, so this term's gradient has the magnitude of an RMS error's.
        critic_score = self._critic(fake, bicubic).mean() / (_RESIDUAL_GAIN * fake[0].numel() ** 0.5)
        # Compared with the downscaled `hr` and not with `lr`, which differs at patch borders and for paired LR images.
        consistency_error = functional.interpolate(sample - hr, lr.shape[2:], mode="bicubic", antialias=True)
        mean = (sample + antithetic_sample) / 2
        # The local RMS of the sampled detail should equal that of the mean's error.
        sampled_rms = _compute_local_rms(sample - mean, network.scale)
        error_rms = _compute_local_rms(hr - mean.detach(), network.scale)
        diversity_loss = (sampled_rms - error_rms).abs().mean()
        return (
            compute_luma_loss(mean, hr)
            + diversity_loss
            + _CONSISTENCY_WEIGHT * compute_rms(consistency_error)
            - _ADVERSARIAL_WEIGHT * critic_score
        )

    def _update_critic(
        self,
        fake: Tensor,
        real: Tensor,
        bicubic: Tensor,
        interpolation_weights: Tensor,
        learning_rate_multiplier: Tensor,
    ) -> None:
        interpolated = real.lerp(fake, interpolation_weights).requires_grad_()
        interpolated_scores = self._critic(interpolated, bicubic)
        (input_gradients,) = torch.autograd.grad(interpolated_scores.sum(), interpolated, create_graph=True)
        gradient_penalty = (input_gradients.flatten(1).norm(dim=1) - 1).square().mean()
        fake_scores, real_scores = self._critic(torch.cat([fake, real]), bicubic.repeat(2, 1, 1, 1)).chunk(2)
        loss = (fake_scores - real_scores).mean() + _GRADIENT_PENALTY_WEIGHT * gradient_penalty
        gradients = torch.autograd.grad(loss, self._optimizer.get_parameters(self._critic))
        self._optimizer.step(gradients, _CRITIC_LEARNING_RATE_MULTIPLIER * learning_rate_multiplier)
