"""A frequency-domain loss, as in SMFANet (Zheng et al., 2024)."""

import torch
from torch import Tensor

from sr_moo.training.losses.base import ReconstructionLoss
from sr_moo.training.losses.reconstruction import compute_local_loss

# SMFANet weights the unnormalized FFT of a 128x128 patch by 0.05. The orthonormal FFT is 128 times smaller there, and
# its magnitude does not grow with the patch size.
_SPECTRUM_WEIGHT = 0.05 * 128


class FourierLoss(ReconstructionLoss):
    """The `local` loss, plus the L1 distance between the real and imaginary parts of each channel's 2-D FFT."""

    name = "fourier"

    def compute_distance(self, output: Tensor, target: Tensor) -> Tensor:
        error_spectrum = torch.fft.rfft2((output - target).float(), norm="ortho")
        return compute_local_loss(output, target) + _SPECTRUM_WEIGHT * torch.view_as_real(error_spectrum).abs().mean()
