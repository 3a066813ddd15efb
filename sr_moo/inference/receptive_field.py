"""Measurement of a model's effective receptive field: the alignment grid, border margin and overlap of its tiles."""

from collections.abc import Sequence
from itertools import product
from math import lcm
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn import functional

from sr_moo.inference.noise import sample_noise_inputs
from sr_moo.inference.padding import NO_PADDING, Padding, round_up
from sr_moo.networks import Network
from sr_moo.networks.block_validation import generate_probe_features
from sr_moo.networks.devices import use_deterministic_inference

DEFAULT_GRID = 8  # a multiple of most blocks' grids, for a model whose grid is unknown
_TOLERANCE = 0.05 / 255
_OVERLAP_PROBE_RADII = (48, 96, 192, 384, 768)
_OVERLAP_PROBE_HEIGHT = 64
_MARGIN_PROBE_RADII = (24, 48, 96)
_CANDIDATE_GRIDS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64)
_GRID_PROBE_LENGTH = 384


class TileableModel(Protocol):
    """A model that `TiledUpscaler` can run: an `InferenceModel` or an `ExternalModel`.

    `peak` is that of its 16-bit training images, and `fixed_size` the only (height, width) that it accepts, if any.
    Tiles start at multiples of `grid`, which is None if the model cannot be tiled. `margin` is the padding at an
    image's border, and `overlap` the context around a tile, both in input pixels.
    """

    scale: int
    channels: int
    noise_channels: int
    peak: int | None
    device: torch.device
    grid: int | None
    margin: int

    @property
    def fixed_size(self) -> tuple[int, int] | None: ...

    @property
    def overlap(self) -> int: ...

    def upscale_tile(
        self, inputs: Sequence[Tensor], context: Padding = NO_PADDING, padding: Padding = NO_PADDING
    ) -> Tensor:
        """Upscale `inputs`, an (N, C, H, W) image and any noise, after adding a synthetic border of `padding`.

        The output excludes that border, and the `context` pixels at the sides of `inputs`.
        """


@runtime_checkable
class _GridAlignedModule(Protocol):
    """A built-in module that is equivariant only to shifts by multiples of `grid`, or to none if that is None."""

    grid: int | None


def compute_grid(network: Network) -> int | None:
    """Return the period of the shift equivariance of `network`, to which tiles are aligned.

    It is None if a block depends on the whole image or on its size.
    """
    custom_blocks = network.own_blocks()
    custom_modules = {module for block, _ in custom_blocks for module in block.modules()}
    grids = [
        module.grid
        for module in network.modules()
        if isinstance(module, _GridAlignedModule) and module not in custom_modules
    ]
    grids += [_measure_block_grid(block, in_channels, network.first.weight) for block, in_channels in custom_blocks]
    return lcm(*filter(None, grids)) if all(grids) else None


def _measure_block_grid(block: nn.Module, in_channels: int, reference: Tensor) -> int | None:
    """Find the smallest shift at which cropping both ends of a strip leaves its center unchanged, on both axes.

    The strip has the device and dtype of `reference`.
    """
    length = _GRID_PROBE_LENGTH
    center = slice(length // 2, length // 2 + 16)
    strip = generate_probe_features(in_channels, 32, length, batch=2).to(reference)
    # Offset the far end, with both signs, so that any global statistic changes when that end is cropped.
    offsets = 40 * generate_probe_features(in_channels, 1, 1).to(reference)
    strip[..., -48:] += torch.cat([offsets, -offsets])

    def compute_center_output(start: int, stop: int, is_transposed: bool) -> Tensor:
        crop = strip[..., start:stop]
        output = block((crop.mT if is_transposed else crop).contiguous(memory_format=torch.channels_last))
        return (output.mT if is_transposed else output)[..., center.start - start : center.stop - start]

    def is_equivariant(shift: int, is_transposed: bool) -> bool:
        expected = uncropped_outputs[is_transposed]
        actual = compute_center_output(shift, length - 49, is_transposed)
        return bool(actual.dist(expected) <= 1e-5 * expected.norm())

    with use_deterministic_inference():
        uncropped_outputs = {transpose: compute_center_output(0, length, transpose) for transpose in (False, True)}
        for grid in _CANDIDATE_GRIDS:
            if is_equivariant(grid, is_transposed=False) and is_equivariant(grid, is_transposed=True):
                return grid
    return None


def measure_margin(model: TileableModel) -> int:
    """Measure how many input pixels the border artifacts of `model` extend into a constant image.

    Return 0 if they extend throughout the largest probe, because no margin would remove them.
    """
    grid = model.grid or DEFAULT_GRID
    colors = torch.tensor([*product([0.0, 1.0], repeat=model.channels), [0.5] * model.channels], device=model.device)
    for probe_radius in _MARGIN_PROBE_RADII:
        radius = round_up(probe_radius, grid)
        constant_images = colors[:, :, None, None].expand(-1, -1, 2 * radius, 2 * radius)
        zero_noise = [0 * noise for noise in _sample_probe_noise(model, constant_images)]
        with use_deterministic_inference():
            output = model.upscale_tile([constant_images, *zero_noise])
        center = slice(radius * model.scale, (radius + grid) * model.scale)
        period_count = 2 * radius // grid
        expected = output[:, :, center, center].tile(period_count, period_count)
        error = (output - expected).abs().amax((0, 1))
        axis_distances = radius - _compute_center_distances(error) / model.scale
        border_distances = axis_distances.minimum(axis_distances[:, None])
        artifact_width = int(border_distances.where(error > _TOLERANCE, 0).max().ceil())
        if artifact_width == 0:
            return 0
        if artifact_width <= radius * 2 // 3:
            return round_up(max(artifact_width, 2), grid)  # a margin of one pixel could not be mirrored
    return 0


def measure_overlap(model: TileableModel) -> int:
    """Measure the tile overlap that `model` needs: its effective receptive radius, far below the theoretical one."""
    assert model.grid is not None
    for probe_radius in _OVERLAP_PROBE_RADII:
        probe = _generate_overlap_probe(model.channels, 2 * round_up(probe_radius, model.grid)).to(model.device)
        radius = max(_measure_seam_radius(model, probe, axis=3), _measure_seam_radius(model, probe.mT, axis=2))
        if radius <= probe_radius * 2 // 3:
            break
    # The safety margin covers images in which a change propagates further than in the probe.
    return round_up(radius + radius // 4 + 2, model.grid)


def _sample_probe_noise(model: TileableModel, images: Tensor) -> list[Tensor]:
    noise_inputs = sample_noise_inputs(model, 0, 0, 0, *images.shape[2:])
    return [noise.to(images).expand(len(images), -1, -1, -1) for noise in noise_inputs]


def _compute_center_distances(values: Tensor) -> Tensor:
    """Return the distance of each index along the first axis of `values` from the center of that axis."""
    return (torch.arange(len(values), device=values.device) + 0.5 - len(values) / 2).abs()


def _measure_seam_radius(model: TileableModel, probe: Tensor, axis: int) -> int:
    """Measure how many input pixels from the seam the output changes when `probe` is split in two along `axis`."""
    inputs = [probe, *_sample_probe_noise(model, probe)]
    halves = zip(*(tensor.chunk(2, axis) for tensor in inputs), strict=True)
    with use_deterministic_inference():
        stitched = torch.cat([model.upscale_tile(half) for half in halves], axis)
        error = (stitched - model.upscale_tile(inputs)).abs().transpose(axis, 0).flatten(1).amax(1)
    return int(_compute_center_distances(error).where(error > _TOLERANCE, 0).max() / model.scale) + 1


def _generate_overlap_probe(channels: int, length: int) -> Tensor:
    """Generate strips of random saturated squares of 1, 4 and 16 pixels, with more contrast than a photograph."""
    generator = torch.Generator().manual_seed(0)
    strips = []
    for side in (1, 4, 16):
        squares = torch.rand(1, channels, _OVERLAP_PROBE_HEIGHT // side, length // side + 1, generator=generator)
        strips.append(functional.interpolate(squares.round(), (_OVERLAP_PROBE_HEIGHT, length)))
    return torch.cat(strips)
