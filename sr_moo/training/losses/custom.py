"""A loss that a user's module or function computes."""

import copy
import random
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from sr_moo.data.global_random import use_global_seed
from sr_moo.data.response_digest import compute_response_digest, render_probe_image
from sr_moo.networks import Network
from sr_moo.training.losses.base import ReconstructionLoss
from sr_moo.utils.errors import InputError
from sr_moo.utils.pickling import CloudPickled

if TYPE_CHECKING:
    from sr_moo.training.recipes import Recipe

type LossFunction = Callable[[Tensor, Tensor], Tensor]

_PROBE_ERRORS = (0.002, 0.02, 0.2)  # standard deviations, so that thresholds such as a Huber loss's affect the digest


class _FunctionModule(nn.Module):
    def __init__(self, function: LossFunction) -> None:
        super().__init__()
        self.function = function

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return self.function(output, target)


class CustomLoss(CloudPickled):
    """A frozen copy of `loss(output, target)`, validated on HR patches of `channels` x `target_size` x `target_size`.

    Its text is a digest of its gradients. `is_random` is true if it samples from a global generator, and
    `has_python_state` if a call changes one of its numeric attributes.
    """

    def __init__(self, loss: LossFunction, channels: int, target_size: int) -> None:
        if isinstance(loss, type):
            raise InputError(f"loss must be an instance, got the class {loss.__name__}. Pass {loss.__name__}().")
        function = loss.module if isinstance(loss, CustomLoss) else loss
        image = torch.from_numpy(render_probe_image(target_size, channels)).permute(2, 0, 1)
        target = torch.stack([image, image.mT])
        try:
            module = function if isinstance(function, nn.Module) else _FunctionModule(function)
            self.module: nn.Module = copy.deepcopy(module).cpu().eval().requires_grad_(False)
            self._probe_module(target)
        except Exception as error:
            cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            raise InputError(
                f"loss(output, target) failed on float32 CPU tensors of shape {tuple(target.shape)}. {cause}"
            ) from error

    def _probe_module(self, target: Tensor) -> None:
        module = copy.deepcopy(self.module)  # a call may change its state
        noise = torch.from_numpy(np.random.default_rng(0).standard_normal(target.shape, np.float32))
        with use_global_seed(0):
            undisturbed_samples = _sample_global_generators()
        with use_global_seed(0):
            gradients = [_compute_gradient(module, target + error * noise, target) for error in _PROBE_ERRORS]
            self.is_random = _sample_global_generators() != undisturbed_samples
        self.has_python_state = _list_numeric_attributes(module) != _list_numeric_attributes(self.module)
        self._digest = compute_response_digest(gradients)

    def __str__(self) -> str:
        return self._digest

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        return _compute_value(self.module, output, target)


def _compute_value(module: nn.Module, output: Tensor, target: Tensor) -> Tensor:
    # The network's output is channels-last, on which users' calls of `view` would fail.
    value = module(output.float().contiguous(), target.contiguous())
    if not isinstance(value, Tensor):
        raise InputError(f"The loss must return a tensor, got a {type(value).__name__}.")
    return value.mean()


def _compute_gradient(module: nn.Module, output: Tensor, target: Tensor) -> np.ndarray:
    with torch.enable_grad():
        value = _compute_value(module, output.requires_grad_(), target.clone())
    if not value.requires_grad:
        raise InputError("The loss must be differentiable with respect to output, but its result is detached.")
    (gradient,) = torch.autograd.grad(value, output)
    if not (value.isfinite() and gradient.isfinite().all()):
        raise InputError(f"The loss and its gradient must be finite, also for output outside [0, 1]. It is {value:g}.")
    return gradient.numpy()


def _sample_global_generators() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand(()).item()


def _list_numeric_attributes(module: nn.Module) -> list[Any]:
    return [value for child in module.modules() for value in vars(child).values() if isinstance(value, int | float)]


class ModuleLoss(ReconstructionLoss):
    """The `CustomLoss` of a recipe, on the training device. Its state is the module's buffers."""

    name = "custom"
    selects_latest_weights = True  # a perceptual loss lowers PSNR on purpose

    def __init__(self, network: Network, recipe: Recipe, seed: int) -> None:
        super().__init__(network, recipe, seed)
        assert isinstance(recipe.loss, CustomLoss)
        self._module = copy.deepcopy(recipe.loss.module).to(self.device)
        self._is_random, self._seed, self._step = recipe.loss.is_random, seed, 0
        # A graph would be captured without an error, and then replay one step's Python values forever.
        self.is_capturable = not (recipe.loss.is_random or recipe.loss.has_python_state)

    def get_state(self) -> list[Tensor]:
        return list(self._module.buffers())

    def sample_inputs(self, step: int) -> list[Tensor]:
        self._step = step
        return []

    def compute_distance(self, output: Tensor, target: Tensor) -> Tensor:
        if not self._is_random:
            return _compute_value(self._module, output, target)
        seed = int(np.random.default_rng([self._seed, self._step, 2]).integers(2**32))
        is_cuda = self.device.type == "cuda"
        with use_global_seed(seed), torch.random.fork_rng([self.device]) if is_cuda else nullcontext():
            if is_cuda:
                torch.cuda.manual_seed(seed)
            return _compute_value(self._module, output, target)
