"""The interface of a training loss."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from sr_moo.evaluation.objectives import PSNR, Objective
from sr_moo.networks import Network

if TYPE_CHECKING:
    from sr_moo.training.recipes import Recipe


class Loss(ABC):
    """The loss of one training of `network`, with its state and its validation metric.

    On a GPU, `compute` is captured in a CUDA graph, so it must not copy from the host or branch on a tensor's value.
    Create constant tensors on `device` in `__init__`, and random ones in `sample_inputs`.
    """

    # The value of `Recipe.loss`, which runs, checkpoints and model files store.
    name: ClassVar[str]
    # The validation metric, PSNR or SSIM, by which a full training selects its weights.
    metric: ClassVar[Objective] = PSNR
    # Whether it trains a network with noise inputs.
    is_generative: ClassVar[bool] = False
    # Whether a full training selects its latest weights, because `metric` does not measure the loss's aim.
    selects_latest_weights: ClassVar[bool] = False
    # The smallest side of an HR patch, in pixels.
    min_target_size: ClassVar[int] = 1
    # False if a CUDA graph of `compute` would replay Python values that should vary by step.
    is_capturable: bool = True

    def __init__(self, network: Network, recipe: Recipe, seed: int) -> None:
        self.device = network.first.weight.device

    def get_state(self) -> list[Tensor]:
        """Return the tensors that `compute` updates in place. Checkpoints store them in this order."""
        return []

    def sample_inputs(self, step: int) -> list[Tensor]:
        """Return the `random_inputs` of `compute`. They must depend only on the seed and on `step`."""
        return []

    @abstractmethod
    def compute(
        self, network: Network, lr: Tensor, hr: Tensor, learning_rate_multiplier: Tensor, random_inputs: list[Tensor]
    ) -> Tensor:
        """Return the scalar loss of `network` on `lr`, (N, C, H, W), and `hr`, (N, C, scale * H, scale * W).

        `learning_rate_multiplier` is the schedule's scalar for this step, for a loss that has its own optimizer.
        """


class ReconstructionLoss(Loss):
    """A distance between the network's output and the target. A search applies it at several depths, as joint loss."""

    @abstractmethod
    def compute_distance(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the scalar distance between `output` and `target`, both (N, C, H, W) with a pixel range of [0, 1]."""

    def compute(
        self, network: Network, lr: Tensor, hr: Tensor, learning_rate_multiplier: Tensor, random_inputs: list[Tensor]
    ) -> Tensor:
        return self.compute_distance(network(lr), hr)
