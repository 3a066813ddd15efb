"""Channel maps, which hold for each channel of a layer the index of its parent's channel, or `NEW` if it has none."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sr_moo.layers.equivariance import WeightTying

NEW = -1
TyingByParameter = Mapping[Any, WeightTying]


def select_channels(importance: Tensor, count: int, symmetry: int, source_symmetry: int) -> Tensor:
    """Return a map of `count` channels to the source channels of the highest `importance`, in their original order.

    A channel of negative importance is never selected. Channels that a symmetry ties are selected together. If
    `symmetry` exceeds `source_symmetry`, each group has `NEW` channels, which tying fills with transformed copies.
    """
    group_size = min(symmetry, source_symmetry)
    group_importance = importance.view(-1, group_size).sum(1)
    ranking = group_importance.argsort(descending=True, stable=True)[: count // symmetry]
    groups = ranking[group_importance[ranking] >= 0].sort().values
    channel_map = torch.full((count // symmetry, symmetry), NEW)
    channel_map[: len(groups), :group_size] = groups[:, None] * group_size + torch.arange(group_size)
    return channel_map.flatten()


def gather_channels(tensor: Tensor, channel_map: Tensor, dim: int = 0) -> Tensor:
    """Index `dim` of `tensor` by `channel_map`, with zeros for `NEW` channels and for indices past its size."""
    size = tensor.shape[dim]
    padded = torch.cat([tensor, torch.zeros_like(tensor.narrow(dim, 0, 1))], dim)
    return padded.index_select(dim, channel_map.where(channel_map != NEW, size).clamp(max=size))


def resize_kernel(weight: Tensor, size: int) -> Tensor:
    """Pad the (out, in, k, k) `weight` with zeros to `size`, or crop it.

    Cropped taps are added to the nearest remaining ones, which preserves the response to a constant input.
    """
    margin = (size - weight.shape[-1]) // 2
    if margin >= 0:
        return functional.pad(weight, [margin] * 4)
    nearest_taps = (torch.arange(weight.shape[-1]) + margin).clamp(0, size - 1)
    folding = functional.one_hot(nearest_taps, size).to(weight)
    return folding.T @ weight @ folding


def replicate_gates(count: int, source_count: int) -> tuple[Tensor, Tensor]:
    """Return the channel map and the gains of `count` gates that have the RMS of their `source_count` sources.

    The RMS is exact if there is room for a complete second copy, and approximate otherwise.
    """
    copy_count = count // source_count - 1
    gains = torch.ones(count)
    if copy_count:
        gains[source_count:] = ((count / source_count - 1) / copy_count) ** 0.5
        gains[(copy_count + 1) * source_count :] = 0
    return torch.arange(count) % source_count, gains


def assign_channels(parameter: Tensor, values: Tensor, channel_map: Tensor, tying: TyingByParameter) -> None:
    """Copy `values` into the output channels of `parameter` that are not `NEW` in `channel_map`.

    Each set of weights that `tying` ties gets the mean of those of its values that are copied.
    """
    mask = (channel_map != NEW).view(-1, *[1] * (parameter.ndim - 1)).expand_as(parameter)
    if parameter in tying:
        indices, signs = tying[parameter]
        sums, counts = (
            indices.flatten().bincount(addends.flatten().double(), indices.numel())
            for addends in (values * signs * mask, mask)
        )
        values = tying[parameter].tie_tensor(sums / counts.clamp(min=1)).to(parameter.dtype)
        mask = counts[indices] > 0
    parameter.copy_(values.where(mask, parameter))
