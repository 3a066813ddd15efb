"""The Muon optimizer (Jordan et al., 2024), batched over many small kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return `matrices`, (N, rows, columns), with all singular values near 1, by the Newton-Schulz iteration.

    An iteration multiplies X by a polynomial of the Gram matrix X X^T, so all of them run on that smaller matrix.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    gram = matrices @ matrices.mT
    squared_norms = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
    gram /= squared_norms
    factors: list[Tensor] = []
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    product = factors[0]
    for factor in factors[1:]:
        product = factor @ product
    return product.mul_(squared_norms.rsqrt()) @ matrices


class Muon:
    """Nesterov momentum, orthogonalized per matrix and scaled to the RMS of Adam's updates.

    It works on one vector that concatenates row-major matrices of `shapes`, with one of `learning_rate_multipliers`
    for each.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, int]], learning_rate_multipliers: Sequence[float], device: torch.device
    ) -> None:
        sizes = [rows * columns for rows, columns in shapes]
        total_size = sum(sizes)
        self._momentum = torch.zeros(total_size, device=device)
        self._nesterov_momentum = torch.zeros(total_size + 1, device=device)  # the extra zero is the padding value
        # Matrices with equal row counts form one batch. Padding them with zero columns changes no result.
        indices_by_row_count: dict[int, list[Tensor]] = {}
        for indices, shape in zip(torch.arange(total_size, dtype=torch.int32).split(sizes), shapes, strict=True):
            indices_by_row_count.setdefault(shape[0], []).append(indices.view(shape).T)
        self._batch_indices = [
            pad_sequence(group, batch_first=True, padding_value=total_size).mT.contiguous().to(device)
            for group in indices_by_row_count.values()
        ]
        permutation = torch.cat([indices.flatten() for indices in self._batch_indices])
        self._inverse_permutation = permutation.argsort()[:total_size].int()
        gains = [
            0.4 * multiplier * max(shape) ** 0.5
            for shape, multiplier in zip(shapes, learning_rate_multipliers, strict=True)
        ]
        self._gains = torch.tensor(gains).repeat_interleave(torch.tensor(sizes)).to(device)

    def get_state(self) -> list[Tensor]:
        return [self._momentum]

    def compute_direction(self, gradient: Tensor) -> Tensor:
        """Update the momentum with the vector `gradient`, and return the vector to subtract at learning rate 1."""
        self._momentum.lerp_(gradient, 1 - _MOMENTUM)
        torch.lerp(gradient, self._momentum, _MOMENTUM, out=self._nesterov_momentum[:-1])
        directions = []
        for indices in self._batch_indices:
            matrices = self._nesterov_momentum.index_select(0, indices.flatten()).view_as(indices)
            directions.append(orthogonalize(matrices).flatten())
        return torch.cat(directions).index_select(0, self._inverse_permutation).mul_(self._gains)
