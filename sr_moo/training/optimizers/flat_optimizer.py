"""An optimizer on flattened parameters, whose update takes the same few operations for any number of layers."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from sr_moo.layers.equivariance import WeightTying
from sr_moo.networks import Network
from sr_moo.networks.devices import use_ieee_float32
from sr_moo.networks.network import get_non_dense_blocks
from sr_moo.networks.upscalers import Critic
from sr_moo.training.optimizers.loss_scale import LossScaler
from sr_moo.training.optimizers.muon import Muon
from sr_moo.training.optimizers.shampoo import Shampoo

if TYPE_CHECKING:
    from sr_moo.training.recipes import Recipe

# The output convolution adds a small residual to the image skip connection, so its weights are small.
_OUTPUT_LEARNING_RATE_MULTIPLIER = 0.4
_MAX_PENALTY_RATIO = 2.0  # of the penalty's gradient norm to the loss's


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate `tensors` into one vector, with 4-D tensors in channels-last order."""
    return torch.cat([(tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).flatten() for tensor in tensors])


def _unflatten_vector(vector: Tensor, templates: list[Tensor]) -> list[Tensor]:
    """Return views of `vector` with the shapes of `templates`. It is the inverse of `flatten_tensors`."""
    views = []
    for template, chunk in zip(templates, vector.split([template.numel() for template in templates]), strict=True):
        if template.ndim == 4:
            views.append(chunk.view(len(template), *template.shape[2:], -1).permute(0, 3, 1, 2))
        else:
            views.append(chunk.view_as(template))
    return views


def _bind_parameters(vector: Tensor, parameters: list[Tensor]) -> None:
    for parameter, view in zip(parameters, _unflatten_vector(vector, parameters), strict=True):
        parameter.data = view


def _compute_fan_in_multiplier(fan_in: int) -> float:
    """Return the learning rate multiplier that gives a kernel the relative update of a 3x3 one over 32 channels."""
    return min(max(32 * 9 / fan_in, 1), 32) ** 0.5


class _FlatWeightTying:
    """A network's weight tying, as indices into the flattened `parameters`."""

    def __init__(self, weight_tying: Mapping[Any, WeightTying], parameters: list[Tensor]) -> None:
        device = parameters[0].device
        flat_indices = _unflatten_vector(torch.arange(sum(map(Tensor.numel, parameters))), parameters)
        representative_indices = [
            indices.flatten()[weight_tying[parameter].representative_indices]
            for parameter, indices in zip(parameters, flat_indices, strict=True)
        ]
        self._representative_indices = flatten_tensors(representative_indices).int().to(device)
        self._signs = flatten_tensors([weight_tying[parameter].signs for parameter in parameters]).to(device)

    def broadcast_representatives(self, vector: Tensor) -> Tensor:
        return vector.index_select(0, self._representative_indices).mul_(self._signs)

    def sum_tied_gradients(self, gradient: Tensor) -> Tensor:
        sums = torch.zeros_like(gradient).index_add_(0, self._representative_indices, gradient * self._signs)
        return self.broadcast_representatives(sums)


class FlatOptimizer[Module: Network | Critic]:
    """An optimizer of `network`: Shampoo or Muon for its kernels if `recipe` has one, and Adam for the rest.

    The parameters become views of the vector `weights`. Tied weights stay exactly equal.
    """

    def __init__(self, network: Module, recipe: Recipe) -> None:
        self._network, self._recipe = network, recipe
        trainable = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        kernels = self._select_kernels(trainable)
        adam_names = [name for name in trainable if name not in kernels]
        # Sizes that are no multiple of 8 go last, so that the others have the 16-byte alignment of fast GPU kernels.
        adam_names.sort(key=lambda name: trainable[name].numel() % 8 != 0)
        self._parameter_names = [*kernels, *adam_names]
        parameters = self.get_parameters(network)
        self.weights = flatten_tensors(parameters).detach()
        _bind_parameters(self.weights, parameters)
        weight_tying = network.ties() if isinstance(network, Network) else {}
        self._weight_tying = _FlatWeightTying(weight_tying, parameters) if weight_tying else None

        self._kernel_optimizer = self._build_kernel_optimizer(list(kernels.values()))
        self._kernel_value_count = sum(kernel.numel() for kernel in kernels.values())
        adam_value_count = len(self.weights) - self._kernel_value_count
        self._first_moment, self._second_moment = self.weights.new_zeros(2, adam_value_count)
        self._step_count = self.weights.new_zeros(())

    def _select_kernels(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return those of `parameters` that Shampoo or Muon trains."""
        kernels = {name: parameter for name, parameter in parameters.items() if parameter.ndim in (2, 4)}
        if self._recipe.shampoo_rate:
            return kernels
        if not self._recipe.muon_rate:
            return {}
        input_convs, output_convs = self._network.inputs_and_outputs()
        excluded = {conv.weight for conv in (*input_convs, *output_convs)}
        return {name: kernel for name, kernel in kernels.items() if kernel not in excluded}

    def _build_kernel_optimizer(self, kernels: list[Tensor]) -> Muon | Shampoo | None:
        shapes = [(len(kernel), kernel[0].numel()) for kernel in kernels]
        if self._recipe.shampoo_rate:
            _, output_convs = self._network.inputs_and_outputs()
            output_kernels = {conv.weight for conv in output_convs}
            multipliers = [
                kernel[0].numel() ** -0.5 * (_OUTPUT_LEARNING_RATE_MULTIPLIER if kernel in output_kernels else 1)
                for kernel in kernels
            ]
            return Shampoo(shapes, multipliers, self.weights.device)
        if not kernels:
            return None
        non_dense = set(get_non_dense_blocks(self._network).parameters())
        multipliers = [
            _compute_fan_in_multiplier(kernel[0].numel()) if kernel in non_dense else 1.0 for kernel in kernels
        ]
        return Muon(shapes, multipliers, self.weights.device)

    def get_parameters(self, network: Module) -> list[Tensor]:
        """Return the parameters of `network`, the optimized one or a clone, in the order of `weights`."""
        return list(map(network.get_parameter, self._parameter_names))

    def clone_network(self, dtype: torch.dtype) -> tuple[Module, Tensor]:
        """Return a copy of the network, and the new `dtype` vector that holds its weights. Buffers are shared."""
        shared_buffers = {id(buffer): buffer for buffer in self._network.buffers()}
        clone = copy.deepcopy(self._network, shared_buffers)
        weights = self.weights.to(dtype, copy=True)
        _bind_parameters(weights, self.get_parameters(clone))
        return clone, weights

    def get_state(self) -> list[Tensor]:
        """Return the tensors that `step` updates, in the order in which checkpoints store them."""
        state = [self.weights, self._first_moment, self._second_moment, self._step_count]
        if self._kernel_optimizer is not None:
            state += self._kernel_optimizer.get_state()
        return state

    def update_preconditioners(self, step_count: int) -> None:
        """Recompute Shampoo's preconditioners if they are due after `step_count` steps."""
        if isinstance(self._kernel_optimizer, Shampoo):
            self._kernel_optimizer.update_preconditioners(step_count)

    def step(
        self,
        gradients: Sequence[Tensor],
        learning_rate_multiplier: Tensor,
        loss_scaler: LossScaler | None = None,
        penalty_gradient: Tensor | None = None,
    ) -> None:
        """Update `weights` with `gradients`, which are ordered as by `get_parameters` and scaled by `loss_scaler`.

        `learning_rate_multiplier` is a scalar. `penalty_gradient` has the shape of `weights`, and is added after
        gradient clipping relative to the norm of `gradients`.
        """
        gradient = flatten_tensors(gradients).to(self.weights.dtype)
        if loss_scaler is not None:
            gradient = loss_scaler.unscale_and_update(gradient)
        if penalty_gradient is not None:
            max_norm = _MAX_PENALTY_RATIO * gradient.norm()
            gradient.addcmul_(penalty_gradient, (max_norm / (penalty_gradient.norm() + 1e-30)).clamp_(max=1))
        if self._weight_tying is not None:
            gradient = self._weight_tying.sum_tied_gradients(gradient)
        self._update_kernels(gradient[: self._kernel_value_count], learning_rate_multiplier)
        self._update_with_adam(gradient[self._kernel_value_count :], learning_rate_multiplier)
        if self._weight_tying is not None:  # rounding errors would make tied weights diverge
            self.weights.copy_(self._weight_tying.broadcast_representatives(self.weights))

    def _update_kernels(self, gradient: Tensor, learning_rate_multiplier: Tensor) -> None:
        learning_rate = self._recipe.shampoo_rate or self._recipe.muon_rate
        if self._kernel_optimizer is None or not learning_rate:
            return
        with use_ieee_float32():  # the calling program may allow TF32, in which the Newton-Schulz iteration diverges
            direction = self._kernel_optimizer.compute_direction(gradient)
        kernel_weights = self.weights[: self._kernel_value_count]
        direction.add_(kernel_weights, alpha=self._recipe.muon_decay)  # decoupled weight decay
        kernel_weights.addcmul_(direction, learning_rate_multiplier, value=-learning_rate)

    def _update_with_adam(self, gradient: Tensor, learning_rate_multiplier: Tensor) -> None:
        # The functional form: the optimizer classes import torch's compiler, which takes seconds in each worker.
        adam(
            [self.weights[self._kernel_value_count :]],
            [gradient],
            [self._first_moment],
            [self._second_moment],
            [],
            [self._step_count],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=self._recipe.beta2,
            lr=learning_rate_multiplier * self._recipe.rate,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )
