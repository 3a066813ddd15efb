"""The forward and backward pass of a `GatedLayer` as CPU kernels, which keep its wide activations in the cache.

Each channel of an image is one flat row of pixels, with padding after each image row, which `mask` marks with zeros.
The kernels work on chunks of that row. The backward pass recomputes the wide activations from the layer's input.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from sr_moo.blocks.minimal.config import GATE_EPSILON, GATE_SLOPE
from sr_moo.layers.planes import (
    Planes,
    add_to_gradient,
    emit_depthwise_conv,
    emit_pointwise_conv,
    emit_pointwise_weight_gradient,
    list_tap_offsets,
    list_tile_offsets,
)
from sr_moo.layers.simd import Accumulator, Kernel, Operand, Pointer, Value

CHUNK_SIZE = 192  # pixels, a multiple of the tile size for every lane count
CHUNK_STRIDE = CHUNK_SIZE + 16  # an odd number of cache lines, so that the channels use different cache sets
CHUNK_ROWS_PER_GATE, IMAGE_ROWS_PER_GATE = 4, 4  # the rows of the two scratch buffers


class _Parameters(NamedTuple):
    """The addresses of a layer's parameters, which are concatenated in this order."""

    shift: Pointer
    widen: Pointer
    widen_bias: Pointer
    spread: Pointer
    spread_bias: Pointer
    narrow: Pointer
    narrow_bias: Pointer


class _LayerEmitter:
    """Emits the stages of one layer with `weights`. The other arguments are the last ones of both kernels.

    `image_scratch` has rows of `stride` floats, and `chunk_scratch` of `CHUNK_STRIDE`. `pixel_count` and `halo`, which
    is at least the offset of the furthest tap, are multiples of the tile size.
    """

    def __init__(
        self,
        kernel_size: int,
        weights: Pointer,
        mask: Pointer,
        image_scratch: Pointer,
        sample_count: Value,
        width: Value,
        gate_count: Value,
        row_length: Value,
        pixel_count: Value,
        stride: Value,
        halo: Value,
        chunk_scratch: Pointer,
    ) -> None:
        self.tracer, self.mask, self.sample_count, self.halo = weights.tracer, mask, sample_count, halo
        self.width, self.gate_count, self.pixel_count, self.stride = width, gate_count, pixel_count, stride
        self.tap_offsets = list_tap_offsets(kernel_size, row_length)
        wide_count = gate_count * 2
        sizes = [gate_count, wide_count * width, wide_count, wide_count * kernel_size**2, wide_count]
        *self._parameter_offsets, self.parameter_count = accumulate(
            [*sizes, width * gate_count, width], initial=width * 0
        )
        self.weights = self.locate_parameters(weights, 1)
        self.widened = Planes(image_scratch, wide_count, stride)
        self.spread_gradient = Planes(self.widened[wide_count], wide_count, stride)
        self.spread = Planes(chunk_scratch, wide_count, CHUNK_STRIDE)
        self.gated = Planes(self.spread[wide_count], gate_count, CHUNK_STRIDE)
        self.gated_gradient = Planes(self.gated[gate_count], gate_count, CHUNK_STRIDE)

    def locate_parameters(self, start: Pointer, floats_per_value: int) -> _Parameters:
        return _Parameters(*(start + offset * floats_per_value for offset in self._parameter_offsets))

    def get_sample(self, batch: Pointer, index: Value) -> Planes:
        return Planes(batch + index * self.width * self.stride, self.width, self.stride)

    @contextmanager
    def clip_chunk(self, start: Value, lower: Operand = 0, upper: Value | None = None) -> Iterator[tuple[Value, Value]]:
        """Yield the start and size of the chunk at `start`, within the bounds or the image. Skip an empty one."""
        clipped_start = start.clamp(lower=lower)
        size = (start + CHUNK_SIZE).clamp(upper=upper or self.pixel_count) - clipped_start
        with self.tracer.if_positive(size):
            yield clipped_start, size

    def emit_widen(self, x: Planes, start: Value, size: Value) -> None:
        emit_pointwise_conv(
            x.offset(start),
            self.widened.offset(start),
            size,
            self.weights.widen,
            bias=self.weights.widen_bias,
            finish=lambda vector, _, pixel: vector * (self.mask + start)[pixel],
        )

    def emit_spread(self, start: Value, size: Value) -> None:
        weights, source = self.weights, self.widened.offset(start)
        emit_depthwise_conv(source, self.spread, size, weights.spread, weights.spread_bias, self.tap_offsets)

    def _emit_inverse_rms(self, pixels: list[Value]) -> list[Value]:
        sums = [Accumulator(self.tracer.broadcast(0.0)) for _ in pixels]
        with self.tracer.loop(self.gate_count) as channel:
            for total, pixel in zip(sums, pixels, strict=True):
                gate = self.spread[self.gate_count + channel][pixel]
                total.add(gate * gate)
        inverse_count = self.tracer.broadcast(self.gate_count).reciprocal()
        return [(total.value * inverse_count + GATE_EPSILON).sqrt().reciprocal() for total in sums]

    def _emit_sigmoid(self, normalized_gate: Value, channel: Value) -> Value:
        exponent = (normalized_gate + self.weights.shift.broadcast(channel)) * (-GATE_SLOPE / math.log(2))
        return (exponent.exp2() + 1.0).reciprocal()

    def emit_gate(self, size: Value) -> None:
        offsets = list_tile_offsets(self.tracer)
        with self.tracer.loop(size, offsets.stop) as tile_start:
            pixels = [tile_start + offset for offset in offsets]
            gains = self._emit_inverse_rms(pixels)
            with self.tracer.loop(self.gate_count) as channel:
                values, gates = self.spread[channel], self.spread[self.gate_count + channel]
                products = [
                    values[pixel] * self._emit_sigmoid(gates[pixel] * gain, channel)
                    for pixel, gain in zip(pixels, gains, strict=True)
                ]
                for pixel, product in zip(pixels, products, strict=True):
                    self.gated[channel][pixel] = product

    def emit_gate_backward(self, start: Value, size: Value, gradients: _Parameters) -> None:
        """Emit the gate, and the gradient of its input from `gated_gradient`, which is overwritten."""
        tracer, offsets, target = self.tracer, list_tile_offsets(self.tracer), self.spread_gradient.offset(start)
        inverse_count = tracer.broadcast(self.gate_count).reciprocal()
        with tracer.loop(size, offsets.stop) as tile_start:
            pixels = [tile_start + offset for offset in offsets]
            gains = self._emit_inverse_rms(pixels)
            projections = [Accumulator(tracer.broadcast(0.0)) for _ in pixels]
            with tracer.loop(self.gate_count) as channel:
                gates = self.spread[self.gate_count + channel]
                sigmoids = [
                    self._emit_sigmoid(gates[pixel] * gain, channel) for pixel, gain in zip(pixels, gains, strict=True)
                ]
                shift_gradient = tracer.broadcast(0.0)
                for pixel, sigmoid, projection in zip(pixels, sigmoids, projections, strict=True):
                    value = self.spread[channel][pixel]
                    value_gradient = self.gated_gradient[channel][pixel] * sigmoid
                    gated = value * sigmoid
                    logit_gradient = value_gradient * (value - gated) * float(GATE_SLOPE)
                    projection.add(logit_gradient * gates[pixel])
                    shift_gradient += logit_gradient
                    self.gated[channel][pixel] = gated
                    self.gated_gradient[channel][pixel] = logit_gradient
                    target[channel][pixel] = value_gradient
                add_to_gradient(gradients.shift, channel, shift_gradient)
            # The RMS normalization removes the gradient's component along the gates.
            slopes = [total.value * gain * gain * inverse_count for total, gain in zip(projections, gains, strict=True)]
            with tracer.loop(self.gate_count) as channel:
                row = self.gate_count + channel
                for pixel, gain, slope in zip(pixels, gains, slopes, strict=True):
                    target[row][pixel] = gain * (self.gated_gradient[channel][pixel] - slope * self.spread[row][pixel])

    def emit_spread_backward(self, start: Value, size: Value, gradients: _Parameters) -> None:
        """Emit the depthwise convolution's gradients. That of its input is written to `spread`."""
        tracer, tap_count = self.tracer, len(self.tap_offsets)
        with tracer.loop(self.spread.channels) as channel:
            output_gradient, widened = self.spread_gradient[channel] + start, self.widened[channel] + start
            neighbors = [output_gradient + offset for offset in reversed(self.tap_offsets)]
            tap_sums = [Accumulator(tracer.broadcast(0.0)) for _ in neighbors]
            spread_bias_sum, widen_bias_sum = (Accumulator(tracer.broadcast(0.0)) for _ in range(2))
            with tracer.loop(size, tracer.lane_count) as pixel:
                for total, neighbor in zip(tap_sums, neighbors, strict=True):
                    total.add(widened[pixel] * neighbor[pixel])
                spread_bias_sum.add(output_gradient[pixel])
            taps = [self.weights.spread.broadcast(channel * tap_count + index) for index in range(tap_count)]
            offsets = list_tile_offsets(tracer)
            with tracer.loop(size, offsets.stop) as tile_start:
                pixels = [tile_start + offset for offset in offsets]
                sums = [taps[0] * neighbors[0][pixel] for pixel in pixels]
                for tap, neighbor in zip(taps[1:], neighbors[1:], strict=True):
                    sums = [total + tap * neighbor[pixel] for total, pixel in zip(sums, pixels, strict=True)]
                for pixel, vector in zip(pixels, sums, strict=True):
                    masked = vector * (self.mask + start)[pixel]
                    widen_bias_sum.add(masked)
                    self.spread[channel][pixel] = masked
            for index, total in enumerate(tap_sums):
                add_to_gradient(gradients.spread, channel * tap_count + index, total.value)
            add_to_gradient(gradients.spread_bias, channel, spread_bias_sum.value)
            add_to_gradient(gradients.widen_bias, channel, widen_bias_sum.value)

    def emit_narrow_backward(self, output_gradient: Planes, start: Value, size: Value, gradients: _Parameters) -> None:
        """Emit the backward pass from the layer's output to that of the depthwise convolution."""
        tracer, chunk = self.tracer, output_gradient.offset(start)
        emit_pointwise_conv(chunk, self.gated_gradient, size, self.weights.narrow, is_transposed=True)
        self.emit_gate_backward(start, size, gradients)
        emit_pointwise_weight_gradient(self.gated, chunk, size, gradients.narrow)
        with tracer.loop(self.width) as channel:
            total = Accumulator(tracer.broadcast(0.0))
            with tracer.loop(size, tracer.lane_count) as pixel:
                total.add(chunk[channel][pixel])
            add_to_gradient(gradients.narrow_bias, channel, total.value)


_LAYER_ARGUMENT_CLASSES = [Pointer] * 3 + [Value] * 7 + [Pointer]  # those of `_LayerEmitter`, from `weights` on


@cache
def compile_forward(kernel_size: int, lane_count: int) -> Kernel:
    """Return the kernel that writes a layer's `outputs` for `inputs`, both (sample_count, width, stride).

    Its last two arguments are the range of pixels to write. Threads with different ranges of one sample may share
    `image_scratch`, since they write equal values where their halos overlap.
    """

    def emit(inputs: Pointer, outputs: Pointer, *arguments: Any) -> None:
        *layer_arguments, first_pixel, stop_pixel = arguments
        layer, tracer = _LayerEmitter(kernel_size, *layer_arguments), inputs.tracer
        span = stop_pixel - first_pixel + layer.halo * 2
        with tracer.loop(layer.sample_count) as sample, tracer.loop(span, CHUNK_SIZE) as distance:
            x, y = layer.get_sample(inputs, sample), layer.get_sample(outputs, sample)
            position = first_pixel - layer.halo + distance
            with layer.clip_chunk(position) as (start, size):
                layer.emit_widen(x, start, size)
            with layer.clip_chunk(position - layer.halo, first_pixel, stop_pixel) as (start, size):
                layer.emit_spread(start, size)
                layer.emit_gate(size)
                emit_pointwise_conv(
                    layer.gated,
                    y.offset(start),
                    size,
                    layer.weights.narrow,
                    bias=layer.weights.narrow_bias,
                    finish=lambda vector, channel, pixel: vector + x.offset(start)[channel][pixel],
                )

    return Kernel(emit, [Pointer, Pointer, *_LAYER_ARGUMENT_CLASSES, Value, Value], lane_count)


@cache
def compile_backward(kernel_size: int, lane_count: int) -> Kernel:
    """Return the kernel that turns `activation_gradients` from those of a layer's outputs into those of its `inputs`.

    It writes `weight_gradients` too. `partial_sums` has a zero vector for each weight, and is zero again afterwards.
    """

    def emit(
        inputs: Pointer,
        activation_gradients: Pointer,
        weight_gradients: Pointer,
        partial_sums: Pointer,
        *arguments: Any,
    ) -> None:
        layer, tracer = _LayerEmitter(kernel_size, *arguments), inputs.tracer
        gradients, halo = layer.locate_parameters(partial_sums, lane_count), layer.halo
        with (
            tracer.loop(layer.sample_count) as sample,
            tracer.loop(layer.pixel_count + halo * 2, CHUNK_SIZE) as position,
        ):
            x, gradient = layer.get_sample(inputs, sample), layer.get_sample(activation_gradients, sample)
            with layer.clip_chunk(position) as (start, size):
                layer.emit_widen(x, start, size)
            with layer.clip_chunk(position - halo) as (start, size):
                layer.emit_spread(start, size)
                layer.emit_narrow_backward(gradient, start, size, gradients)
            with layer.clip_chunk(position - halo * 2) as (start, size):
                layer.emit_spread_backward(start, size, gradients)
                emit_pointwise_weight_gradient(x.offset(start), layer.spread, size, gradients.widen)
                emit_pointwise_conv(
                    layer.spread,
                    gradient.offset(start),
                    size,
                    layer.weights.widen,
                    is_transposed=True,
                    finish=lambda vector, channel, pixel: vector + gradient.offset(start)[channel][pixel],
                )
        with tracer.loop(layer.parameter_count) as index:
            weight_gradients.store_sum(index, partial_sums[index * lane_count])
            partial_sums[index * lane_count] = tracer.broadcast(0.0)

    return Kernel(emit, [Pointer] * 4 + _LAYER_ARGUMENT_CLASSES, lane_count)
