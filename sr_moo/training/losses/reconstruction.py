"""Pixel losses: L1, and the root mean square (RMS) error in luma, per patch or per window."""

from torch import Tensor
from torch.nn import functional

from sr_moo.images.metrics import LUMA_WEIGHTS
from sr_moo.training.losses.base import ReconstructionLoss

_L1_WEIGHT = 0.1  # of the term that penalizes chroma errors, which luma ignores
_LOCAL_WINDOW_SIZE = 16
_EPSILON = 1e-6  # keeps the gradient of the square root finite at 0


def compute_rms(errors: Tensor) -> Tensor:
    """Return the RMS of each sample in `errors`, (N, ...), averaged over the batch."""
    mean_squares = errors.square().mean(tuple(range(1, errors.ndim)))
    return (mean_squares + _EPSILON).sqrt().mean()


def compute_luma(planes: Tensor) -> Tensor:
    """Return the (N, H, W) sum of the channels of `planes`, (N, 1 or 3, H, W), with the BT.601 luma weights."""
    if planes.shape[1] == 1:
        return planes[:, 0]
    red, green, blue = (float(weight) * plane for weight, plane in zip(LUMA_WEIGHTS, planes.unbind(1), strict=True))
    return red + green + blue


def compute_luma_loss(output: Tensor, target: Tensor) -> Tensor:
    """Return the luma RMS error per patch plus a small L1 term, for (N, C, H, W) `output` and `target`."""
    error = output - target
    return compute_rms(compute_luma(error)) + _L1_WEIGHT * error.abs().mean()


def compute_local_loss(output: Tensor, target: Tensor) -> Tensor:
    """Return `compute_luma_loss` with the RMS per 16x16 window, so that a few hard edges do not dominate a patch."""
    error = output - target
    mean_squares = functional.avg_pool2d(compute_luma(error).square()[:, None], _LOCAL_WINDOW_SIZE, ceil_mode=True)
    return (mean_squares + _EPSILON).sqrt().mean() + _L1_WEIGHT * error.abs().mean()


class L1Loss(ReconstructionLoss):
    """The mean absolute error."""

    name = "l1"

    def compute_distance(self, output: Tensor, target: Tensor) -> Tensor:
        return functional.l1_loss(output, target)


class LumaLoss(ReconstructionLoss):
    """The RMS error of each patch in luma, the channel on which PSNR is measured."""

    name = "luma"

    def compute_distance(self, output: Tensor, target: Tensor) -> Tensor:
        return compute_luma_loss(output, target)


class LocalLumaLoss(ReconstructionLoss):
    """The RMS error of each 16x16 window in luma."""

    name = "local"

    def compute_distance(self, output: Tensor, target: Tensor) -> Tensor:
        return compute_local_loss(output, target)
