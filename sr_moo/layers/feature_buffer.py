"""The feature maps of a dense block (DenseNet connectivity): concatenated, or in a preallocated buffer for training."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class ConcatenatedFeatures:
    """Up to `capacity` (N, C, H, W) feature maps of one shape, in a form that torch can trace and export."""

    def __init__(self, first_map: Tensor, capacity: int) -> None:
        self.maps = [first_map]
        self.capacity = capacity

    def append(self, feature_map: Tensor) -> None:
        self.maps.append(feature_map)

    def concatenate_maps(self, groups: int = 1) -> Tensor:
        """Concatenate the maps by channel, so that each of `groups` gets an equal slice of every map."""
        if len(self.maps) == 1:
            return self.maps[0]
        if groups == 1:
            return torch.cat(self.maps, 1)
        # The paper's channel shuffle gives each group these same channels. It also interleaves them, which
        # only reorders the group's weights, and copying contiguous slices is much faster.
        slices = [feature_map.permute(0, 2, 3, 1).unflatten(3, (groups, -1)) for feature_map in self.maps]
        return torch.cat(slices, 4).flatten(3).permute(0, 3, 1, 2)

    def apply_pointwise_conv(self, conv: nn.Conv2d) -> Tensor:
        """Apply the 1x1 `conv` to all maps."""
        return conv(self.concatenate_maps())

    def apply_conv(self, conv: nn.Conv2d) -> Tensor:
        """Apply `conv` to all maps. Each of its groups reads an equal slice of every map."""
        return conv(self.concatenate_maps(conv.groups))


class PreallocatedFeatures(ConcatenatedFeatures):
    """Feature maps that are copied once into an (N * H * W, capacity * C) buffer, instead of once for each layer.

    A 1x1 convolution is then a matrix product with the leading columns, and its gradient accumulates in place in a
    second buffer. Double backward is not supported.
    """

    _buffer: Tensor | None = None
    _buffered_count = 0

    def apply_pointwise_conv(self, conv: nn.Conv2d) -> Tensor:
        start = self._buffered_count
        self._buffered_count = len(self.maps)
        self._buffer, output = _BufferedPointwiseConv.apply(
            self._buffer, conv.weight, conv.bias, start, self.capacity, *self.maps[start:]
        )
        return output

    def apply_conv(self, conv: nn.Conv2d) -> Tensor:
        if conv.groups == 1 or not has_slow_grouped_conv(conv.weight.device):
            return super().apply_conv(conv)
        features = self.concatenate_maps()
        return functional.conv2d(features, _build_dense_kernel(conv, len(self.maps)), conv.bias, padding=conv.padding)


def has_slow_grouped_conv(device: torch.device) -> bool:
    """Return whether a dense kernel with zeros is faster on `device`. cuDNN pads and copies each small group."""
    return device.type == "cuda"


def _build_dense_kernel(conv: nn.Conv2d, map_count: int) -> Tensor:
    """Expand the grouped kernel of `conv` to all channels of `map_count` concatenated maps, filling in zeros."""
    groups = conv.groups
    kernel = conv.weight.permute(0, 2, 3, 1)
    group_mask = torch.eye(groups, dtype=kernel.dtype, device=kernel.device).view(groups, 1, 1, groups, 1)
    expanded = kernel.reshape(groups, -1, map_count, 1, kernel.shape[3] // map_count) * group_mask
    return expanded.reshape(*kernel.shape[:3], -1).permute(0, 3, 1, 2)


def _flatten_pixels(feature_map: Tensor) -> Tensor:
    return feature_map.permute(0, 2, 3, 1).flatten(0, 2)


def _unflatten_pixels(rows: Tensor, template: Tensor) -> Tensor:
    return rows.view(len(template), *template.shape[2:], -1).permute(0, 3, 1, 2)


class _BufferedPointwiseConv(torch.autograd.Function):
    """A 1x1 convolution over the buffer, which is an input and an output so that autograd chains its gradient."""

    @staticmethod
    def forward(
        ctx: Any, buffer: Tensor | None, weight: Tensor, bias: Tensor, start: int, capacity: int, *new_maps: Tensor
    ) -> tuple[Tensor, Tensor]:
        template = new_maps[0]
        width = template.shape[1]
        # Each column is written once, so it is safe to bypass autograd's version counter with `.data`.
        buffer = template.new_empty(template.numel() // width, capacity * width) if buffer is None else buffer.data
        for index, feature_map in enumerate(new_maps, start):
            buffer[:, index * width : (index + 1) * width] = _flatten_pixels(feature_map)
        ctx.save_for_backward(buffer.data, weight)
        ctx.first_new_column = start * width
        ctx.width = width
        ctx.set_materialize_grads(False)
        rows = torch.addmm(bias, buffer[:, : weight.shape[1]], weight.flatten(1).T)
        return buffer, _unflatten_pixels(rows, template)

    @staticmethod
    def backward(ctx: Any, buffer_gradient: Tensor | None, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        buffer, weight = ctx.saved_tensors
        rows = _flatten_pixels(output_gradient)
        column_count = weight.shape[1]
        accumulate = buffer_gradient is not None
        if buffer_gradient is None:
            buffer_gradient = torch.empty_like(buffer)
        buffer_gradient[:, :column_count].addmm_(rows, weight.flatten(1), beta=accumulate)
        features_gradient = _unflatten_pixels(buffer_gradient, output_gradient)
        map_gradients = features_gradient[:, ctx.first_new_column : column_count].split(ctx.width, 1)
        weight_gradient = (rows.T @ buffer[:, :column_count]).view_as(weight)
        input_buffer_gradient = buffer_gradient if ctx.first_new_column else None
        return input_buffer_gradient, weight_gradient, rows.sum(0), None, None, *map_gradients
