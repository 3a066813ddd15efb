"""The Shampoo optimizer (Gupta et al., 2018) with the statistics of KL-Shampoo (Lin et al., 2025), batched."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_MOMENTUM, _COVARIANCE_DECAY = 0.9, 0.98
_PRECONDITIONER_INTERVAL = 50  # steps
_MAX_BLOCK_SIZE = 320  # a larger matrix is preconditioned in blocks, since the cost is cubic in a side's length


def _split_into_blocks(matrix: Tensor) -> list[Tensor]:
    row_splits, column_splits = (math.ceil(size / _MAX_BLOCK_SIZE) for size in matrix.shape)
    return [block for rows in matrix.tensor_split(row_splits) for block in rows.tensor_split(column_splits, 1)]


class _KroneckerFactor:
    """A batch of `count` covariance matrices, (size, size), and their inverse square roots, the preconditioners."""

    def __init__(self, count: int, size: int, device: torch.device) -> None:
        self.covariance = torch.zeros(count, size, size, device=device)
        self.preconditioner = torch.eye(size, device=device).repeat(count, 1, 1)

    def update_covariance(self, matrices: Tensor) -> None:
        self.covariance.baddbmm_(matrices, matrices.mT, beta=_COVARIANCE_DECAY, alpha=1 - _COVARIANCE_DECAY)

    def update_preconditioner(self, damping: float) -> None:
        mean_variance = self.covariance.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
        # A zero or non-finite covariance gives a multiple of the identity, which preconditions nothing.
        normalized = (self.covariance / mean_variance).nan_to_num_(0, 0, 0)
        eigenvalues, eigenvectors = torch.linalg.eigh(normalized.cpu())  # faster than a GPU for many small matrices
        inverse_roots = (eigenvalues.clamp(min=0) + damping).rsqrt()
        self.preconditioner.copy_(eigenvectors * inverse_roots[:, None] @ eigenvectors.mT)


class Shampoo:
    """Nesterov momentum, whitened over each matrix's rows and columns, and normalized to an RMS of its multiplier.

    Neighboring pixels are highly correlated, so a raw gradient is dominated by a few low-pass filters. Muon whitens
    the matrix of one step. Shampoo's statistics span many steps, and also whiten kernels that are far from square.
    It works on one vector that concatenates row-major matrices of `shapes`, with one of `learning_rate_multipliers`
    for each.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, int]], learning_rate_multipliers: Sequence[float], device: torch.device
    ) -> None:
        sizes = [rows * columns for rows, columns in shapes]
        self._momentum = torch.zeros(sum(sizes), device=device)
        blocks_by_shape: dict[torch.Size, list[Tensor]] = {}
        for indices, shape in zip(torch.arange(sum(sizes), dtype=torch.int32).split(sizes), shapes, strict=True):
            for block in _split_into_blocks(indices.view(shape)):
                blocks_by_shape.setdefault(block.shape, []).append(block)
        self._batch_shapes = [torch.Size((len(blocks), *shape)) for shape, blocks in blocks_by_shape.items()]
        self._factor_pairs = [
            (_KroneckerFactor(count, rows, device), _KroneckerFactor(count, columns, device))
            for count, rows, columns in self._batch_shapes
        ]
        self._factors = [factor for pair in self._factor_pairs for factor in pair]
        block_indices = [block.flatten() for blocks in blocks_by_shape.values() for block in blocks]
        self._permutation = torch.cat(block_indices).to(device)
        self._inverse_permutation = self._permutation.argsort().int()
        self._gains = torch.tensor(learning_rate_multipliers).repeat_interleave(torch.tensor(sizes)).to(device)

    def get_state(self) -> list[Tensor]:
        state = [self._momentum]
        for factor in self._factors:
            state += [factor.covariance, factor.preconditioner]
        return state

    def compute_direction(self, gradient: Tensor) -> Tensor:
        """Update the statistics with the vector `gradient`, and return the vector to subtract at learning rate 1."""
        gradient = gradient.index_select(0, self._permutation)
        self._momentum.lerp_(gradient, 1 - _MOMENTUM)
        nesterov_momentum = gradient.lerp(self._momentum, _MOMENTUM)
        directions = []
        for (left, right), gradients, momenta in zip(
            self._factor_pairs, self._split_batches(gradient), self._split_batches(nesterov_momentum), strict=True
        ):
            # Each factor gets the gradient as whitened by the other, so that no correlation is removed twice.
            left.update_covariance(gradients @ right.preconditioner)
            right.update_covariance((left.preconditioner @ gradients).mT)
            whitened = (left.preconditioner @ momenta @ right.preconditioner).flatten(1)
            inverse_rms = whitened.square().mean(1, keepdim=True).add_(1e-30).rsqrt_()
            directions.append((whitened * inverse_rms).flatten())
        return torch.cat(directions).index_select(0, self._inverse_permutation).mul_(self._gains)

    def _split_batches(self, vector: Tensor) -> list[Tensor]:
        chunks = vector.split([shape.numel() for shape in self._batch_shapes])
        return [chunk.view(shape) for chunk, shape in zip(chunks, self._batch_shapes, strict=True)]

    def update_preconditioners(self, step_count: int) -> None:
        """Recompute the preconditioners if `step_count` is a multiple of the interval, or a smaller power of two.

        This is separate from `compute_direction`, because a CUDA graph cannot capture an eigendecomposition.
        """
        is_early_update = step_count < _PRECONDITIONER_INTERVAL and step_count.bit_count() == 1
        if is_early_update or step_count % _PRECONDITIONER_INTERVAL == 0:
            damping = max(0.1 / step_count**2, 1e-5)  # the covariances of the first steps have a low rank
            for factor in self._factors:
                factor.update_preconditioner(damping)
