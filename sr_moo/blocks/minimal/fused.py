"""A sequence of gated layers as one differentiable operation on a CPU, computed by the JIT-compiled kernels."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sr_moo.blocks.minimal import kernels
from sr_moo.blocks.minimal.module import apply_layers, gated_layer_runner
from sr_moo.layers import simd
from sr_moo.layers.planes import TILE_ROWS, TILE_VECTORS

_CACHE_LINE_FLOATS = 16
_MAX_THREADS_PER_SAMPLE = 2  # with gradients, the kernels use one thread for each sample
_MIN_PIXELS_PER_THREAD = 4096  # of one image, below which a thread costs more than it saves


def _map_in_threads[Result](
    pool: ThreadPoolExecutor, function: Callable[..., Result], *arguments: Iterable[Any]
) -> list[Result]:
    """Return the results of `map(function, *arguments)`. All calls but the first run in `pool`.

    `function` must not compute with torch, which would start a team of OpenMP threads for each of the pool's.
    """
    first_call, *other_calls = zip(*arguments, strict=True)
    futures = [pool.submit(function, *call) for call in other_calls]
    return [function(*first_call), *(future.result() for future in futures)]


class _Workspace:
    """The memory layout and scratch buffers for running layers of `gate_count` and `kernel_size` on the batch `x`.

    The forward pass splits each image's pixels over up to `thread_count` threads.
    """

    def __init__(self, x: Tensor, gate_count: int, kernel_size: int, thread_count: int) -> None:
        self.sample_count, self._width, self._image_height, self._image_width = x.shape
        radius, tile_size = kernel_size // 2, TILE_VECTORS * simd.LANE_COUNT
        self._row_length = self._image_width + radius
        tile_count = math.ceil(self._image_height * self._row_length / tile_size)
        pixel_count = tile_count * tile_size
        halo = math.ceil(radius * (self._row_length + 1) / tile_size) * tile_size  # covers the furthest tap
        self._stride = (math.ceil((pixel_count + halo) / _CACHE_LINE_FLOATS) | 1) * _CACHE_LINE_FLOATS
        thread_count = max(min(thread_count, pixel_count // _MIN_PIXELS_PER_THREAD), 1)
        boundaries = [tile_count * index // thread_count * tile_size for index in range(thread_count + 1)]
        self._pixel_ranges = list(pairwise(boundaries))

        self._mask = x.new_zeros(self._stride)
        self._get_image_view(self._mask).fill_(1)
        self._chunk_scratch = x.new_empty(thread_count, kernels.CHUNK_ROWS_PER_GATE * gate_count, kernels.CHUNK_STRIDE)
        # The taps read zeros beyond the ends of each row. The first row only provides those of the second.
        self._image_scratch = x.new_empty(1 + kernels.IMAGE_ROWS_PER_GATE * gate_count, self._stride)
        self._image_scratch[:, pixel_count:] = 0
        sizes = self.sample_count, self._width, gate_count, self._row_length, pixel_count, self._stride, halo
        self._shared_arguments = self._mask.data_ptr(), self._image_scratch[1].data_ptr(), *sizes
        self._layer_inputs: list[Tensor] = []

    def _get_image_view(self, planes: Tensor) -> Tensor:
        """Return the (..., H, W) view of the (..., stride) tensor `planes`."""
        shape = self._image_height, self._row_length
        return planes[..., : math.prod(shape)].unflatten(-1, shape)[..., : self._image_width]

    def convert_to_planes(self, images: Tensor) -> Tensor:
        planes = images.new_zeros(self.sample_count, self._width, self._stride)
        self._get_image_view(planes).copy_(images)
        return planes

    def run_forward(
        self, planes: Tensor, kernel: simd.Kernel, weights: Tensor, keeps_inputs: bool, pool: ThreadPoolExecutor
    ) -> Tensor:
        """Return the output of the layers. With `keeps_inputs`, store each layer's input for `run_backward`."""
        scratch_addresses = list(map(Tensor.data_ptr, self._chunk_scratch))
        for layer_weights in weights:
            outputs = torch.empty_like(planes)
            addresses = map(Tensor.data_ptr, (planes, outputs, layer_weights))
            run_range = partial(kernel, *addresses, *self._shared_arguments)
            _map_in_threads(pool, run_range, scratch_addresses, *zip(*self._pixel_ranges, strict=True))
            if keeps_inputs:
                self._layer_inputs.append(planes)
            planes = outputs
        return self._get_image_view(planes)

    def run_backward(
        self, gradient: Tensor, weight_gradients: Tensor, partial_sums: Tensor, kernel: simd.Kernel, weights: Tensor
    ) -> Tensor:
        """Return the input's gradient for the output's `gradient`, which is overwritten. Fill `weight_gradients`."""
        for index, inputs in reversed(list(enumerate(self._layer_inputs))):
            buffers = inputs, gradient, weight_gradients[index], partial_sums, weights[index]
            kernel(*map(Tensor.data_ptr, buffers), *self._shared_arguments, self._chunk_scratch.data_ptr())
        return self._get_image_view(gradient)


def _concatenate_batches(batches: Sequence[Tensor]) -> Tensor:
    """Concatenate `batches` into one channels-last tensor."""
    sizes = list(map(len, batches))
    shape = sum(sizes), *batches[0].shape[1:]
    result = torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)
    for target, batch in zip(result.split(sizes), batches, strict=True):
        target.copy_(batch)
    return result


class _FusedLayers(torch.autograd.Function):
    """Gated layers with one row of `weights` for each. The samples, or one image's pixels, are split over threads."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, gate_count: int, kernel_size: int, keeps_inputs: bool) -> Tensor:
        thread_count = torch.get_num_threads()
        batches = x.chunk(thread_count)
        threads_per_batch = max(thread_count // len(x), 1)  # above 1 only for batches of one sample
        ctx.workspaces = [_Workspace(batch, gate_count, kernel_size, threads_per_batch) for batch in batches]
        ctx.kernel_size = kernel_size
        ctx.save_for_backward(weights)
        kernel, weights = kernels.compile_forward(kernel_size, simd.LANE_COUNT), weights.detach()
        with ThreadPoolExecutor(thread_count) as pool:
            run = partial(_Workspace.run_forward, kernel=kernel, weights=weights, keeps_inputs=keeps_inputs, pool=pool)
            planes = map(_Workspace.convert_to_planes, ctx.workspaces, batches, strict=True)
            return _concatenate_batches(_map_in_threads(pool, run, ctx.workspaces, planes))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        batches = output_gradient.split([workspace.sample_count for workspace in ctx.workspaces])
        kernel = kernels.compile_backward(ctx.kernel_size, simd.LANE_COUNT)
        weights = ctx.saved_tensors[0].detach()
        planes = map(_Workspace.convert_to_planes, ctx.workspaces, batches, strict=True)
        weight_gradients = weights.new_empty(len(batches), *weights.shape)
        partial_sums = weights.new_zeros(len(batches), weights.shape[1], simd.LANE_COUNT)
        run = partial(_Workspace.run_backward, kernel=kernel, weights=weights)
        with ThreadPoolExecutor(len(batches)) as pool:
            gradients = _map_in_threads(pool, run, ctx.workspaces, planes, weight_gradients, partial_sums)
        return _concatenate_batches(gradients), weight_gradients.sum(0), None, None, None


def _apply_fused_layers(layers: list[Any], x: Tensor) -> Tensor:
    """Apply `layers`, which have one shape, with the kernels if those support them and are faster, else with torch."""
    gate_count, width, kernel_size = layers[0].narrow.in_channels, layers[0].narrow.out_channels, layers[0].kernel_size
    needs_gradients = torch.is_grad_enabled()
    is_supported = x.is_cpu and x.dtype != torch.float64 and x.shape[1] == width
    is_supported &= width % TILE_ROWS == 0 and gate_count >= TILE_ROWS
    if not is_supported or (needs_gradients and torch.get_num_threads() > _MAX_THREADS_PER_SAMPLE * len(x)):
        return apply_layers(layers, x)
    weights = torch.cat([tensor.flatten() for layer in layers for tensor in layer.list_kernel_weights()])
    weights = weights.float().view(len(layers), -1)
    return _FusedLayers.apply(x.float(), weights, gate_count, kernel_size, needs_gradients).to(x.dtype)


@contextmanager
def use_fused_gated_layers() -> Iterator[None]:
    """Compute gated blocks on a CPU with the kernels, which bypass hooks and tracing and have no second derivative."""
    with gated_layer_runner.set(_apply_fused_layers):
        yield
