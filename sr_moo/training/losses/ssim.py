"""The structural similarity (SSIM) loss (Wang et al., 2004)."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from sr_moo.evaluation.objectives import SSIM
from sr_moo.images.metrics import SSIM_WINDOW
from sr_moo.networks import Network
from sr_moo.training.losses.base import ReconstructionLoss
from sr_moo.training.losses.reconstruction import compute_luma

if TYPE_CHECKING:
    from sr_moo.training.recipes import Recipe

_GAUSSIAN_SIGMA = 1.5
_C1, _C2 = 0.01**2, 0.03**2  # the paper's stabilizing constants, for a pixel range of [0, 1]


class SSIMLoss(ReconstructionLoss):
    """1 - SSIM, with an 11x11 Gaussian window and no padding. Channels are averaged with the luma weights."""

    name = "ssim"
    metric = SSIM
    min_target_size = SSIM_WINDOW

    def __init__(self, network: Network, recipe: Recipe, seed: int) -> None:
        super().__init__(network, recipe, seed)
        window = torch.signal.windows.gaussian(SSIM_WINDOW, std=_GAUSSIAN_SIGMA, device=self.device)
        self._kernels = (window / window.sum()).repeat(network.channels, 1, 1, 1)

    def compute_distance(self, output: Tensor, target: Tensor) -> Tensor:
        output = output.to(target.dtype)  # 16-bit floats cannot resolve the variances
        output_mean, target_mean = self._blur(output), self._blur(target)
        mean_product = output_mean * target_mean
        squared_mean_sum = output_mean.square() + target_mean.square()
        covariance = self._blur(output * target) - mean_product
        variance_sum = self._blur(output.square() + target.square()) - squared_mean_sum
        luminance = (2 * mean_product + _C1) / (squared_mean_sum + _C1)
        contrast_structure = (2 * covariance + _C2) / (variance_sum + _C2)
        return 1 - compute_luma(luminance * contrast_structure).mean()

    def _blur(self, images: Tensor) -> Tensor:
        """Apply the Gaussian window to each channel of `images`, (N, C, H, W), as a separable convolution."""
        kernels = self._kernels.to(images.dtype)
        blurred_rows = functional.conv2d(images, kernels, groups=len(kernels))
        return functional.conv2d(blurred_rows, kernels.mT, groups=len(kernels))
