"""Convolutions and their weight gradients for SIMD kernels, on activations with one row of pixels per channel."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from sr_moo.layers.simd import Accumulator, Operand, Pointer, Tracer, Value

# A matrix product holds this many rows by this many vectors in registers, of which AVX2 has 16.
TILE_ROWS, TILE_VECTORS = 4, 3
_GRADIENT_TILE_COLUMNS = 2


@dataclass(frozen=True)
class Planes:
    """Activations of `channels` rows, which start `stride` floats apart. `planes[channel]` is the address of a row."""

    start: Pointer
    channels: Value
    stride: Operand

    def __getitem__(self, channel: Value) -> Pointer:
        return self.start + channel * self.stride

    def offset(self, pixel_count: Operand) -> Planes:
        return Planes(self.start + pixel_count, self.channels, self.stride)


def list_tile_offsets(tracer: Tracer) -> range:
    """Return the offset of each vector in a tile of pixels. The range's `stop` is the size of a tile."""
    return range(0, TILE_VECTORS * tracer.lane_count, tracer.lane_count)


def emit_pointwise_conv(
    source: Planes,
    target: Planes,
    pixel_count: Value,
    weights: Pointer,
    *,
    is_transposed: bool = False,
    bias: Pointer | None = None,
    finish: Callable[[Value, Value, Value], Value] = lambda vector, channel, pixel: vector,
) -> None:
    """Emit the 1x1 convolution of `source` into `target`, which has at least `TILE_ROWS` channels.

    `weights` is a (target, source) matrix, or with `is_transposed` a (source, target) one. `finish` maps each vector,
    with its channel and pixel index, to the one that is stored.
    """
    tracer, offsets = weights.tracer, list_tile_offsets(weights.tracer)
    row_stride, column_stride = (1, target.channels) if is_transposed else (source.channels, 1)
    with tracer.loop(pixel_count, offsets.stop) as pixel, tracer.loop(target.channels, TILE_ROWS) as tile_start:
        first_row = tile_start.clamp(upper=target.channels - TILE_ROWS)  # the last tile may overlap the one before
        rows = [first_row + index for index in range(TILE_ROWS)]
        sums = [[Accumulator(bias.broadcast(row) if bias else tracer.broadcast(0.0)) for _ in offsets] for row in rows]
        with tracer.loop(source.channels) as column:
            vectors = [source[column][pixel + offset] for offset in offsets]
            for row, row_sums in zip(rows, sums, strict=True):
                weight = (weights + row * row_stride).broadcast(column * column_stride)
                for total, vector in zip(row_sums, vectors, strict=True):
                    total.add(weight * vector)
        for row, row_sums in zip(rows, sums, strict=True):
            for total, offset in zip(row_sums, offsets, strict=True):
                target[row][pixel + offset] = finish(total.value, row, pixel + offset)


def add_to_gradient(gradients: Pointer, index: Value, vector: Value) -> None:
    """Add `vector` to the entry `index` of `gradients`, which holds a vector of partial sums for each weight."""
    gradients[index * vector.tracer.lane_count] += vector


def emit_pointwise_weight_gradient(
    source: Planes, target_gradient: Planes, pixel_count: Value, gradients: Pointer
) -> None:
    """Emit the gradient of a 1x1 convolution's (target, source) matrix, and add it to `gradients`.

    The channel count of `source` is even, and that of `target_gradient` is a multiple of `TILE_ROWS`.
    """
    tracer = gradients.tracer
    with (
        tracer.loop(target_gradient.channels, TILE_ROWS) as first_row,
        tracer.loop(source.channels, _GRADIENT_TILE_COLUMNS) as first_column,
    ):
        rows = [first_row + index for index in range(TILE_ROWS)]
        columns = [first_column + index for index in range(_GRADIENT_TILE_COLUMNS)]
        sums = {pair: Accumulator(tracer.broadcast(0.0)) for pair in product(rows, columns)}
        with tracer.loop(pixel_count, tracer.lane_count) as pixel:
            for (row, column), total in sums.items():
                total.add(target_gradient[row][pixel] * source[column][pixel])
        for (row, column), total in sums.items():
            add_to_gradient(gradients, row * source.channels + column, total.value)


def list_tap_offsets(kernel_size: int, row_length: Value) -> list[Value]:
    """Return the offset of each tap of a centered square kernel, in an image with rows of `row_length` pixels."""
    shifts = range(-(kernel_size // 2), kernel_size // 2 + 1)
    return [row_length * row + column for row, column in product(shifts, shifts)]


def emit_depthwise_conv(
    source: Planes, target: Planes, pixel_count: Value, weights: Pointer, bias: Pointer, tap_offsets: list[Value]
) -> None:
    """Emit the depthwise convolution of `source` into `target`. `source` is read at `tap_offsets` from each pixel."""
    tracer, offsets = weights.tracer, list_tile_offsets(weights.tracer)
    with tracer.loop(source.channels) as channel:
        taps = [weights.broadcast(channel * len(tap_offsets) + index) for index in range(len(tap_offsets))]
        channel_bias = bias.broadcast(channel)
        with tracer.loop(pixel_count, offsets.stop) as pixel:
            sums = [channel_bias for _ in offsets]
            for tap, tap_offset in zip(taps, tap_offsets, strict=True):
                neighbors = source[channel] + tap_offset + pixel
                sums = [total + tap * neighbors[offset] for total, offset in zip(sums, offsets, strict=True)]
            for total, offset in zip(sums, offsets, strict=True):
                target[channel][pixel + offset] = total
