"""The training loop, for a search's candidates and for full trainings."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

from sr_moo.blocks.minimal.fused import use_fused_gated_layers
from sr_moo.data.image_set import ImageSet
from sr_moo.networks import Network, SRNetwork
from sr_moo.networks.devices import copy_to_device, get_native_half_dtype
from sr_moo.training import cuda_graphs
from sr_moo.training.compiling import compile_gated_layers
from sr_moo.training.losses.base import ReconstructionLoss
from sr_moo.training.losses.joint import compute_joint_loss, compute_last_block_weight
from sr_moo.training.optimizers.flat_optimizer import FlatOptimizer
from sr_moo.training.optimizers.loss_scale import LossScaler
from sr_moo.training.patches import PatchLoader
from sr_moo.training.range_penalty import CANDIDATE_INTERVAL, RangePenalty
from sr_moo.training.recipes import Recipe
from sr_moo.utils.errors import RunError

# The EMA's time constant is 1/20 of the steps so far, so that it does not lag in short trainings, up to 1,000 steps.
_EMA_WARMUP_RATIO, _MIN_EMA_WEIGHT = 20, 1e-3


class DivergedError(RunError):
    """A divergence: the loss or the network's outputs are non-finite or far out of range."""


class Trainer:
    """The training of `network`, in place and on its device. A step's inputs depend only on `seed` and its index.

    `joint_loss` also supervises the reconstructions after earlier blocks. With `use_ema`, `ema_model` holds the
    exponential moving average (EMA) of the weights. The range penalty is evaluated every `penalty_interval` steps.
    Mixed-precision training keeps float32 master weights in `network`, and computes gradients on a 16-bit copy.
    """

    def __init__(
        self,
        network: Network,
        images: ImageSet,
        recipe: Recipe,
        steps: int,
        seed: int,
        *,
        joint_loss: bool = False,
        use_ema: bool = False,
        penalty_interval: int = CANDIDATE_INTERVAL,
    ) -> None:
        self.network, self.recipe, self.steps, self.seed = network.eval(), recipe, steps, seed
        self.step = 0
        self.device = network.first.weight.device
        self._patch_loader = PatchLoader(images, recipe, seed, self.device)
        self._optimizer = FlatOptimizer(network, recipe)
        self.ema_model: Network | None = None
        self._ema_weights: Tensor | None = None
        if use_ema:
            self.ema_model, self._ema_weights = self._optimizer.clone_network(torch.float32)

        needs_float32 = network.own_blocks() or images.task.peak  # 16-bit floats cannot represent 16-bit pixels
        half_dtype = get_native_half_dtype(self.device) if recipe.bfloat16 and not needs_float32 else None
        self.dtype = half_dtype or torch.float32
        self._loss_scaler = LossScaler(self.device) if half_dtype == torch.float16 else None
        self._compute_model, self._compute_weights = self._optimizer.clone_network(self.dtype)
        self._compute_model.train().use_fast_gradients()
        compile_gated_layers(self._compute_model, steps * recipe.batch * recipe.patch**2)
        self._compute_parameters = self._optimizer.get_parameters(self._compute_model)

        self._loss = recipe.loss_class(network, recipe, seed)
        self._block_count = len(network.blocks) if isinstance(network, SRNetwork) else 0
        self._uses_joint_loss = joint_loss and self._block_count > 1 and isinstance(self._loss, ReconstructionLoss)
        self._range_penalty = RangePenalty(network, self._optimizer, seed, penalty_interval)
        is_graphed = cuda_graphs.is_cuda_graph_supported(self.device) and self._loss.is_capturable
        self.graph = self._create_graph() if is_graphed else None

    def get_state(self) -> list[Tensor]:
        """Return the tensors that a resume needs beside `step`. Checkpoints store them by index, so keep the order."""
        state = self._optimizer.get_state()
        if self._ema_weights is not None:
            state.append(self._ema_weights)
        for block, _ in self.network.own_blocks():
            state.extend(block.buffers())
        return state + self._loss.get_state()

    def _create_graph(self) -> cuda_graphs.GraphedStep:
        state = self.get_state()
        if self._loss_scaler is not None:  # not in checkpoints, so that they resume on GPUs with another 16-bit format
            state.append(self._loss_scaler.factor)
        return cuda_graphs.GraphedStep(state)

    def run_until(self, stop: int) -> None:
        """Train until `step` equals `stop`."""
        for _ in self.iterate_until(stop):
            pass

    def iterate_until(self, stop: int) -> Iterator[None]:
        """Train until `step` equals `stop`, and yield after each step.

        On a GPU a step is only enqueued, so a divergence is detected by the next validation.
        """
        while self.step < stop:
            if self._uses_joint_loss and compute_last_block_weight(self.step, self.steps) == 1:
                self._disable_joint_loss()
            random_inputs = self._loss.sample_inputs(self.step)
            inputs = (*self._patch_loader[self.step], self._compute_step_scalars(), *random_inputs)
            self._range_penalty.update(self.step)
            self.step += 1
            if self.graph is not None:
                self.graph(self._take_step, *inputs)
            else:
                loss = self._take_step(*inputs)
                if not loss.isfinite():
                    raise DivergedError(f"The loss was {loss.item()} at step {self.step}.")
            self._optimizer.update_preconditioners(self.step)
            yield

    def _disable_joint_loss(self) -> None:
        self._uses_joint_loss = False
        if self.graph is not None:
            self.graph = self._create_graph()

    def _compute_step_scalars(self) -> Tensor:
        """Return the scalars that vary by step, as a tensor: a CUDA graph would freeze Python numbers."""
        learning_rate_multiplier = self.recipe.compute_learning_rate_multiplier(self.step, self.steps)
        last_block_weight = compute_last_block_weight(self.step, self.steps)
        auxiliary_depth = 0
        if self._uses_joint_loss:
            # The earlier blocks have equal weights, so one that is sampled uniformly gives an unbiased estimate.
            auxiliary_depth = random.Random(f"{self.seed} {self.step}").randrange(1, self._block_count)
        ema_weight = max(_EMA_WARMUP_RATIO / (self.step + _EMA_WARMUP_RATIO), _MIN_EMA_WEIGHT)
        scalars = [learning_rate_multiplier, last_block_weight, auxiliary_depth, ema_weight]
        return copy_to_device(torch.tensor(scalars, dtype=torch.float32), self.device)

    @use_fused_gated_layers()
    def _take_step(self, lr: Tensor, hr: Tensor, step_scalars: Tensor, *random_inputs: Tensor) -> Tensor:
        learning_rate_multiplier, last_block_weight, auxiliary_depth, ema_weight = step_scalars
        self._compute_weights.copy_(self._optimizer.weights)
        if self._uses_joint_loss:
            loss = self._compute_joint_loss(lr, hr, last_block_weight, auxiliary_depth)
        else:
            loss = self._loss.compute(self._compute_model, lr, hr, learning_rate_multiplier, list(random_inputs))
        loss_scale = self._loss_scaler.factor if self._loss_scaler else None
        gradients = torch.autograd.grad(loss, self._compute_parameters, loss_scale, materialize_grads=True)
        self._optimizer.step(gradients, learning_rate_multiplier, self._loss_scaler, self._range_penalty.gradient)
        if self._ema_weights is not None:
            self._ema_weights.lerp_(self._optimizer.weights, ema_weight)
        return loss.detach()

    def _compute_joint_loss(self, lr: Tensor, hr: Tensor, last_block_weight: Tensor, auxiliary_depth: Tensor) -> Tensor:
        loss, network = self._loss, self._compute_model
        assert isinstance(loss, ReconstructionLoss) and isinstance(network, SRNetwork)
        return compute_joint_loss(
            loss, network, lr, hr, last_block_weight, auxiliary_depth, index_on_device=self.graph is not None
        )
