"""Structural reparameterization: modules that train in one form and are deployed in a cheaper, equivalent one."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sr_moo.layers.convolution import build_conv, use_weight_seed

_SOBEL = torch.tensor([1.0, 2, 1])[:, None] * torch.tensor([1.0, 0, -1])
_LAPLACIAN = torch.tensor([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]])


def reparameterize(module: nn.Module) -> nn.Module:
    """Replace `module` and each submodule, in place, by the result of its `deployed()` method if it has one."""
    if hasattr(module, "deployed"):
        with torch.no_grad(), use_weight_seed(0):
            deployed = module.deployed()  # type: ignore[operator]
        if deployed is not module:
            module = deployed.requires_grad_()  # it may have been frozen, and now holds the trained weights
    for name, child in list(module.named_children()):
        setattr(module, name, reparameterize(child))
    return module


class EdgeOrientedConv(nn.Module):
    """The edge-oriented convolution block (ECB) of ECBSR (Zhang et al., 2021), on `width` channels.

    Its branches are a 3x3, an expanding 1x1 before a 3x3, and 1x1s before Sobel and Laplacian filters. All are linear,
    so their kernels are summed in every step (online reparameterization), and only one convolution runs.
    """

    filters: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.direct = build_conv(width, width, 3)
        self.widen = nn.Parameter(torch.randn(2 * width, width, 1, 1) / (8 * width) ** 0.5)
        self.narrow = nn.Parameter(torch.zeros(width, 2 * width, 3, 3))
        self.edges = nn.Parameter(torch.zeros(width, 3 * width, 1, 1))
        self.register_buffer("filters", torch.stack([_SOBEL, _SOBEL.T, _LAPLACIAN]) / 8, persistent=False)

    def merge_kernels(self) -> Tensor:
        """Return the (width, width, 3, 3) sum of the branches' kernels."""
        width = len(self.edges)
        expansion_kernel = torch.einsum("omyx,mi->oiyx", self.narrow, self.widen.flatten(1))
        edge_weights = self.edges.reshape(width, width, -1)
        edge_kernel = torch.einsum("oif,fyx->oiyx", edge_weights, self.filters.to(self.edges.dtype))
        return self.direct.weight + expansion_kernel + edge_kernel

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, self.merge_kernels(), self.direct.bias, padding=1)

    def deployed(self) -> nn.Conv2d:
        self.direct.weight.copy_(self.merge_kernels())
        return self.direct
