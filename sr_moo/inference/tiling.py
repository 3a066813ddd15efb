"""Tiled inference: running a model on an image of any size in bounded memory, with overlapping tiles."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain
from math import ceil, isfinite
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sr_moo.blocks.minimal.fused import use_fused_gated_layers
from sr_moo.images.metrics import LUMA_WEIGHTS
from sr_moo.images.peaks import detect_peak
from sr_moo.inference.fused_gates import FusedGatedLayer
from sr_moo.inference.inference_model import InferenceModel
from sr_moo.inference.noise import sample_noise_inputs
from sr_moo.inference.padding import Padding, round_up
from sr_moo.inference.receptive_field import TileableModel
from sr_moo.networks import Network
from sr_moo.networks.devices import OutOfMemoryHandler, use_deterministic_inference
from sr_moo.utils.errors import InputError, OutputRangeError, RunError

DEFAULT_TILE, MIN_TILE = 256, 16
MAX_UNTILED_PIXELS = 16_000_000
MIN_OUTPUT, MAX_OUTPUT = -3, 4  # where 0..1 is black to white
_MAX_IN_MEMORY_OUTPUT_BYTES = 100_000_000
_MIN_FUSED_MULTI_ADDS = 10**10  # of gated layers on one image; fewer do not amortize compiling their kernel

_FractionCallback = Callable[[float], None]


class _TileSpan(NamedTuple):
    """A tile's extent along one axis, with the image pixels (`context`) and the `padding` before and after it."""

    start: int
    stop: int
    context: tuple[int, int] = (0, 0)
    padding: tuple[int, ...] = (0, 0)

    @property
    def window(self) -> slice:
        return slice(self.start - self.context[0], self.stop + self.context[1])


class TiledUpscaler:
    """An upscaler that runs `model` on square tiles of `tile` input pixels, each with the model's measured overlap.

    A model that depends on the whole image gets the whole image, and a fixed-size graph gets tiles of its size.
    """

    def __init__(self, model: Network | TileableModel, tile: int = DEFAULT_TILE) -> None:
        if tile < MIN_TILE:
            raise InputError(f"tile must be at least {MIN_TILE} pixels, got {tile}.")
        self.model: TileableModel = InferenceModel(model) if isinstance(model, Network) else model
        self.tile, self.scale, self.grid = tile, self.model.scale, self.model.grid
        modules = self.model.modules() if isinstance(self.model, InferenceModel) else ()
        gated_layers = [module for module in modules if isinstance(module, FusedGatedLayer)]
        self._gated_weight_count = sum(weight.numel() for layer in gated_layers for weight in layer.parameters())

    @property
    def overlap(self) -> int:
        return self.model.overlap

    def check_size(self, height: int, width: int) -> None:
        """Raise InputError if an image of `height` by `width` pixels needs tiles and the model cannot be tiled."""
        if height * width > MAX_UNTILED_PIXELS and self.grid is None:
            raise InputError(
                f"A block of this network depends on the whole image, so it cannot work in tiles. The image must have "
                f"at most {MAX_UNTILED_PIXELS:,} pixels, got {height * width:,}. Use a smaller image."
            )

    def is_output_memory_mapped(self, image: np.ndarray) -> bool:
        """Test whether the output for `image` is large enough to be stored in a temporary file instead of memory."""
        return image.nbytes * self.scale**2 > _MAX_IN_MEMORY_OUTPUT_BYTES

    def __call__(
        self, image: np.ndarray, seed: int = 0, peak: int | None = None, on_progress: _FractionCallback | None = None
    ) -> np.ndarray:
        """Upscale `image`, (H, W, 1 or 3) uint8 or uint16, keeping its dtype and channels. Grayscale stays grayscale.

        `seed` selects a generative network's sample. `peak` is the white level of 16-bit pixels, by default the
        model's. `on_progress` is called with the completed fraction after each tile.
        """
        height, width, channels = image.shape
        self.check_size(height, width)
        strips = self._upscale_strips(image, seed, detect_peak(image, peak or self.model.peak), on_progress)
        output_shape = height * self.scale, width * self.scale, channels
        is_fused = height * width * self._gated_weight_count >= _MIN_FUSED_MULTI_ADDS
        with use_fused_gated_layers() if is_fused else nullcontext():
            if not self.is_output_memory_mapped(image):
                row_dtype = np.dtype((image.dtype, output_shape[1:]))
                return np.fromiter(chain.from_iterable(strips), row_dtype, output_shape[0])
            with tempfile.TemporaryFile() as file:
                file.writelines(strip.data for strip in strips)
                file.flush()
                return np.memmap(file, image.dtype, "r", shape=output_shape)

    def _upscale_strips(
        self, image: np.ndarray, seed: int, peak: int, on_progress: _FractionCallback | None
    ) -> Iterator[np.ndarray]:
        """Yield the output of each row of tiles."""
        height, width, channels = image.shape
        # The subsampled image rejects most color images early.
        is_grayscale = all((pixels == pixels[..., :1]).all() for pixels in (image[::16, ::16], image))
        row_spans, column_spans = self._split_image(height, width)
        tile_count = len(row_spans) * len(column_spans)
        completed_count = 0
        for rows in row_spans:
            strip = np.empty(((rows.stop - rows.start) * self.scale, width * self.scale, channels), image.dtype)
            for columns in column_spans:
                tile = image[rows.window, columns.window, : 1 if is_grayscale else None]
                noise = sample_noise_inputs(self.model, seed, rows.window.start, columns.window.start, *tile.shape[:2])
                context, padding = columns.context + rows.context, columns.padding + rows.padding
                output = self._upscale_tile(tile, peak, noise, context, padding)
                strip[:, columns.start * self.scale : columns.stop * self.scale] = output
                completed_count += 1
                if on_progress is not None:
                    on_progress(completed_count / tile_count)
            yield strip

    def _split_image(self, height: int, width: int) -> tuple[list[_TileSpan], list[_TileSpan]]:
        """Return the spans of the tile rows and of the tile columns."""
        if (height, width) == self.model.fixed_size:
            return [_TileSpan(0, height)], [_TileSpan(0, width)]
        fixed_height, fixed_width = self.model.fixed_size or (None, None)
        return self._split_axis(height, fixed_height), self._split_axis(width, fixed_width)

    def _split_axis(self, length: int, fixed_length: int | None) -> list[_TileSpan]:
        """Split an axis of `length` pixels into tiles, for a model that accepts only `fixed_length`, if that is set."""
        margin = self.model.margin
        if fixed_length:
            is_single_tile = length + 2 * margin <= fixed_length
        else:
            is_single_tile = length <= self.tile or self.grid is None
        if is_single_tile:
            return [_TileSpan(0, length, padding=(margin, margin))]

        overlap = self.overlap
        if self.grid is None or (fixed_length and fixed_length < 2 * overlap + self.grid):
            if fixed_length and length <= fixed_length:  # it fits only without its margin
                return [_TileSpan(0, length)]
            raise InputError(
                f"This graph's fixed side of {fixed_length} pixels is too short to tile an image side of {length}. "
                "Export it with a larger size, or with none."
            )
        if fixed_length:
            stride = (fixed_length - 2 * overlap) // self.grid * self.grid
        else:
            tile_count = ceil(length / self.tile)
            stride = round_up(ceil(length / tile_count), self.grid)
        spans = []
        for start in range(0, length, stride):
            stop = min(start + stride, length)
            context = min(overlap, start), min(overlap, length - stop)
            padding = tuple(min(margin, overlap - width) for width in context)
            spans.append(_TileSpan(start, stop, context, padding))
        return spans

    def _upscale_tile(
        self, tile: np.ndarray, peak: int, noise_inputs: list[Tensor], context: Padding, padding: Padding
    ) -> np.ndarray:
        model = self.model
        noise_inputs = [noise.to(model.device) for noise in noise_inputs]
        try:
            with use_deterministic_inference(), OutOfMemoryHandler("Use a smaller tile."):
                outputs = [
                    model.upscale_tile([image, *noise_inputs], context, padding)[0]
                    for image in convert_to_inputs(tile, peak, model)
                ]
        except RuntimeError as error:
            has_custom_blocks = isinstance(model, InferenceModel) and model.has_custom_blocks
            if isinstance(error, RunError) or not has_custom_blocks:
                raise
            raise InputError(f"A block fails on {tile.shape[1]}x{tile.shape[0]} pixels: {error}") from error
        output = (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).permute(1, 2, 0)
        check_output_range(output)
        if tile.shape[2] < model.channels:
            output = output @ output.new_tensor(LUMA_WEIGHTS)[:, None]
        return output.mul_(peak).clamp_(0, peak).round_().cpu().numpy().astype(tile.dtype)


def check_output_range(output: Tensor) -> None:
    """Raise OutputRangeError if `output` has diverged. Clamping would turn it into a valid but meaningless image."""
    minimum, maximum = float(output.amin()), float(output.amax())
    if minimum >= MIN_OUTPUT and maximum <= MAX_OUTPUT:
        return
    actual = f"spans {minimum:.4g}..{maximum:.4g}" if isfinite(minimum) and isfinite(maximum) else "is not finite"
    raise OutputRangeError(
        f"The model's output {actual}. Expected values within {MIN_OUTPUT}..{MAX_OUTPUT}, where 0..1 is black to "
        "white. The model diverges on this image, or its value range is wrong. "
        "Use another model, or check --value-range."
    )


def convert_to_inputs(image: np.ndarray, peak: int, model: TileableModel) -> list[Tensor]:
    """Convert `image`, (H, W, 1 or 3) integers up to `peak`, to (1, C, H, W) inputs of `model` in 0..1.

    A single-channel `model` gets one input for each channel of `image`. Otherwise there is one input.
    """
    pixels = torch.from_numpy(image.astype(np.float32)).to(model.device).div_(peak).clamp_(max=1)[None]
    chunks = pixels.split(model.channels, 3)
    return [chunk.expand(-1, -1, -1, model.channels).contiguous().permute(0, 3, 1, 2) for chunk in chunks]
