"""Gaussian input noise for a generative network, which does not depend on the tiling of the image."""

from itertools import product
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sr_moo.inference.padding import round_up

_CELL_SIZE = 64  # each square cell of the noise field has its own random stream


class HasNoiseChannels(Protocol):
    noise_channels: int


def sample_noise_inputs(
    network: HasNoiseChannels, seed: int, top: int, left: int, height: int, width: int
) -> list[Tensor]:
    """Return the noise inputs of `network`: none, or one tensor of shape (1, noise_channels, `height`, `width`).

    The tensor is the window at (`top`, `left`) of an unbounded noise field that `seed` determines.
    """
    channels = network.noise_channels
    if not channels:
        return []
    cell_rows, cell_columns = _get_cell_range(top, height), _get_cell_range(left, width)
    cells = np.empty((len(cell_rows), _CELL_SIZE, len(cell_columns), _CELL_SIZE, channels), np.float32)
    for (y, cell_row), (x, cell_column) in product(enumerate(cell_rows), enumerate(cell_columns)):
        rng = np.random.default_rng([cell_row, cell_column, seed])
        cells[y, :, x] = rng.standard_normal((_CELL_SIZE, _CELL_SIZE, channels), np.float32)
    field = cells.reshape(len(cell_rows) * _CELL_SIZE, -1, channels)[top % _CELL_SIZE :, left % _CELL_SIZE :]
    return [torch.from_numpy(field[:height, :width]).permute(2, 0, 1)[None]]


def _get_cell_range(start: int, length: int) -> range:
    return range(start // _CELL_SIZE, round_up(start + length, _CELL_SIZE) // _CELL_SIZE)
