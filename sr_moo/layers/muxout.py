"""MuxOut, a generalized pixel shuffle, and its adjoint T-MuxOut (Navarrete Michelini and Liu, 2017)."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from sr_moo.utils.errors import InputError
from sr_moo.utils.validation import validate_integer

MAX_FACTOR = 16


class _PolyphaseLayer(nn.Module):
    """The base of both layers. Phase p is the pixels at row p // mx and column p % mx of each (my, mx) cell."""

    # In a custom block, this name and the torch calls of `forward` enter stored digests (see `describe_block`).
    table: Tensor

    def __init__(self, factors: Sequence[int], permutations: Iterable[Sequence[int]] | None = None) -> None:
        super().__init__()
        if not isinstance(factors, Sequence) or len(factors) != 2:
            raise InputError(f"factors must be a pair of integers, such as (2, 2), got {factors!r}.")
        self.my = validate_integer("factors[0]", factors[0], minimum=1, maximum=MAX_FACTOR)
        self.mx = validate_integer("factors[1]", factors[1], minimum=1, maximum=MAX_FACTOR)
        phases = list(range(self.my * self.mx))
        if permutations is None:
            permutations = [phases[shift:] + phases[:shift] for shift in phases]
        rows = list(permutations)
        if not rows or not all(isinstance(row, Iterable) and sorted(row) == phases for row in rows):
            raise InputError(f"permutations must be one or more permutations of {phases}, got {rows}.")
        self.permutation_count = len(rows)
        self.phase_count = len(phases)
        table = torch.tensor([list(row) for row in rows], dtype=torch.long)
        self.register_buffer("table", table, persistent=False)

    def _count_groups(self, features: Tensor, group_size: int) -> int:
        if not torch.jit.is_tracing() and (features.ndim != 4 or features.shape[1] % group_size):
            raise InputError(
                f"{self} expects (N, C, H, W) with C a multiple of {group_size}, got {tuple(features.shape)}."
            )
        return features.shape[1] // group_size

    def _compute_source_channels(self, groups: int) -> Tensor:
        """Return the low-resolution channel for each (group, permutation, phase)."""
        table = self.table
        return table + self.phase_count * torch.arange(groups, device=table.device)[:, None, None]

    def extra_repr(self) -> str:
        return f"({self.my}, {self.mx}), {self.permutation_count} permutation(s)"


class MuxOut(_PolyphaseLayer):
    """A layer from (N, G * M, H, W) to (N, G * K, my * H, mx * W), for M = my * mx phases and K permutations.

    Output k of a group has that group's input `permutations[k][p]` on phase p. The default set is the M
    circular shifts, which keeps the number of channels; the identity alone gives pixel shuffle.
    """

    def forward(self, x: Tensor) -> Tensor:
        groups = self._count_groups(x, self.phase_count)
        source_channels = self._compute_source_channels(groups)
        batch, _, height, width = x.shape
        out_channels = groups * self.permutation_count
        out_height, out_width = height * self.my, width * self.mx
        if x.is_contiguous():
            cells = x.index_select(1, source_channels.flatten())
            cells = cells.reshape(batch, out_channels, self.my, self.mx, height, width)
            return cells.permute(0, 1, 4, 2, 5, 3).reshape((batch, out_channels, out_height, out_width))
        # In channels_last, one gather along each pixel's channels writes the output in its final order.
        indices = source_channels.reshape(-1, self.phase_count).T.reshape(self.my, 1, -1)
        indices = indices.expand(batch, height, -1, width, -1)
        pixels = x.permute(0, 2, 3, 1)[:, :, None].expand(-1, -1, self.my, -1, -1)
        return pixels.gather(4, indices).reshape(batch, out_height, out_width, out_channels).permute(0, 3, 1, 2)


class TMuxOut(_PolyphaseLayer):
    """The adjoint of `MuxOut` with the same arguments: (N, G * K, my * H, mx * W) to (N, G * M, H, W)."""

    def forward(self, y: Tensor) -> Tensor:
        permutation_count, phase_count = self.permutation_count, self.phase_count
        groups = self._count_groups(y, permutation_count)
        batch, _, height, width = y.shape
        if not torch.jit.is_tracing() and (height % self.my or width % self.mx):
            raise InputError(f"{self} expects a height and width divisible by its factors, got {tuple(y.shape)}.")
        height, width = height // self.my, width // self.mx
        if not (y.is_contiguous() or torch.jit.is_tracing() or torch.compiler.is_exporting()):
            # In channels_last, each row of a cell accumulates into the output's channels in one pass.
            rows = y.permute(0, 2, 3, 1).reshape(batch, height, self.my, width, -1).unbind(2)
            output = y.new_zeros(batch, height, width, groups * phase_count)
            indices_by_row = self._compute_source_channels(groups).reshape(-1, phase_count).T.reshape(self.my, -1)
            for row, indices in zip(rows, indices_by_row, strict=True):
                output.scatter_add_(3, indices.expand_as(row), row)
            return output.permute(0, 3, 1, 2)
        cells = y.reshape(batch, groups, permutation_count, height, self.my, width, self.mx)
        cells = cells.permute(0, 1, 2, 4, 6, 3, 5)
        # In output k, input m of a group is on the phase that permutation k maps to m.
        inverse_permutations = self.table.argsort(1)
        indices = inverse_permutations + phase_count * torch.arange(permutation_count, device=y.device)[:, None]
        cells = cells.reshape(batch, groups, permutation_count * phase_count, height, width)
        gathered = cells.index_select(2, indices.flatten())
        return gathered.reshape(batch, groups, permutation_count, phase_count, height, width).sum(2).flatten(1, 2)
