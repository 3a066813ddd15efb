"""The interface of a model that is run as a black box: an ONNX file, a spandrel checkpoint or a torch module."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from math import lcm

import torch
from torch import Tensor
from torch.nn import functional

from sr_moo.inference.padding import NO_PADDING, Padding, crop_border, round_up, sum_padding
from sr_moo.inference.receptive_field import DEFAULT_GRID, measure_overlap
from sr_moo.inference.symmetric_padding import pad_symmetric
from sr_moo.inference.value_range import (
    COMMON_INTERVALS,
    Interval,
    ValueRange,
    detect_value_range,
    render_test_image,
)
from sr_moo.networks.devices import use_deterministic_inference
from sr_moo.utils.errors import InputError, RunError

log = logging.getLogger(__name__)

MAX_SCALE = 16
PROBE_SIZE = 64
DEFAULT_OVERLAP = 32
_MAX_OVERLAP = 64
_CANDIDATE_SIZE_MULTIPLES = (1, 2, 4, 8, 16, 32)


class ExternalModel(ABC):
    """A `TileableModel` for images in 0..1, which wraps a subclass's `run_raw`."""

    name: str
    scale: int
    channels: int
    noise_channels = 0
    margin = 0
    peak: int | None = None
    fixed_size: tuple[int, int] | None = None
    grid: int | None = DEFAULT_GRID
    device = torch.device("cpu")
    value_range = ValueRange()
    _size_multiple = 1

    @abstractmethod
    def run_raw(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run the model on `inputs`, one NCHW image and any noise, in its native value range, or raise RunError."""

    @abstractmethod
    def compute_content_digest(self) -> str:
        """Hash the file or the weights."""

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run the model on `inputs`, one image in 0..1 of a size that it accepts, and any noise."""
        image, *noise = inputs
        return self.value_range.output.decode(self.run_raw([self.value_range.input.encode(image), *noise]))

    def get_accepted_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the size to which an input of `height` by `width` pixels is padded."""
        multiple = self._size_multiple
        return self.fixed_size or (round_up(max(height, 2), multiple), round_up(max(width, 2), multiple))

    def pad_input(self, image: Tensor, padding: Padding) -> Tensor:
        return pad_symmetric(image, padding)

    def upscale_tile(
        self, inputs: Sequence[Tensor], context: Padding = NO_PADDING, padding: Padding = NO_PADDING
    ) -> Tensor:
        """Run each image of `inputs` at an accepted size, and crop `context`. With no margin, `padding` is zero."""
        height, width = inputs[0].shape[2:]
        accepted_height, accepted_width = self.get_accepted_size(height, width)
        size_padding = (0, accepted_width - width, 0, accepted_height - height)
        samples = zip(*(self.pad_input(tensor, size_padding).split(1) for tensor in inputs), strict=True)
        output = torch.cat([self.run(sample) for sample in samples])
        return crop_border(output, sum_padding(context, size_padding), self.scale)

    @cached_property
    def overlap(self) -> int:
        return self._choose_overlap()

    def _choose_overlap(self) -> int:
        """Measure the context that a tile needs. No overlap is exact under global attention, so it has a maximum."""
        assert self.grid is not None
        max_overlap = round_up(_MAX_OVERLAP, self.grid)
        image = render_test_image(self.channels, PROBE_SIZE, 3 * max_overlap, 1).to(self.device)
        with use_deterministic_inference():
            untiled = self.upscale_tile([image], (0, 2 * max_overlap, 0, 0))
            tiled = self.upscale_tile([image[..., : 2 * max_overlap]], (0, max_overlap, 0, 0))
        if (untiled - tiled).abs().max() > 0.05 / 255:
            return max_overlap
        return min(measure_overlap(self), max_overlap)

    def _build_unsupported_error(self, reason: str) -> InputError:
        return InputError(f"{self.name} does not upscale images: {reason}. Name a super-resolution model.")

    def _run_probe(self, image: Tensor) -> Tensor:
        noise = torch.zeros(1, self.noise_channels, *image.shape[2:])
        with use_deterministic_inference():
            return self.run_raw([image.to(self.device), noise]).cpu()

    def _run_test_image(self) -> Tensor:
        """Run a fixed image. The output is rounded to 8-bit steps, which hides most floating-point noise."""
        image = render_test_image(self.channels, PROBE_SIZE, PROBE_SIZE, 1)
        image = functional.interpolate(image, self.get_accepted_size(PROBE_SIZE, PROBE_SIZE))
        raw_output = self._run_probe(self.value_range.input.encode(image))
        return self.value_range.output.decode(raw_output).mul(255).round()

    def _detect_scale(self) -> None:
        height, width = self.fixed_size or (PROBE_SIZE, PROBE_SIZE)
        image = torch.full((1, self.channels, height, width), 0.5)
        try:
            output = self._run_probe(image)
        except RunError as error:
            reason = f"it fails on a {width}x{height} image ({summarize_error(error.__cause__ or error)})"
            raise self._build_unsupported_error(reason) from error
        self.scale = output.shape[2] // height if output.ndim == 4 else 0
        if output.shape != (1, self.channels, height * self.scale, width * self.scale) or self.scale > MAX_SCALE:
            reason = f"an input of shape {list(image.shape)} gives an output of shape {list(output.shape)}"
            raise self._build_unsupported_error(reason)

    def _check_scale(self, expected: int | None) -> None:
        if self.scale == 1 and expected != 1:
            raise InputError(f"{self.name} does not upscale: it keeps an image's size. If it restores, give scale 1.")
        if expected not in (None, self.scale):
            raise InputError(f"{self.name} upscales by {self.scale}, not by {expected}. Omit the scale.")

    def _detect_size_multiple(self) -> None:
        if not self.fixed_size:
            self._size_multiple = next(filter(self._is_multiple_accepted, _CANDIDATE_SIZE_MULTIPLES), PROBE_SIZE)
        self.grid = lcm(self._size_multiple, DEFAULT_GRID)

    def _is_multiple_accepted(self, multiple: int) -> bool:
        side = PROBE_SIZE + multiple
        try:
            output = self._run_probe(torch.zeros(1, self.channels, side, side))
        except RunError:
            return False
        return output.shape[2:] == (side * self.scale, side * self.scale)

    def _detect_value_range(self, input_intervals: tuple[Interval, ...] = COMMON_INTERVALS) -> ValueRange:
        """Detect which of `input_intervals` the model takes, on a test image that is padded or cropped to fit it."""
        height, width = (min(side, PROBE_SIZE) for side in self.fixed_size or (PROBE_SIZE, PROBE_SIZE))
        accepted_height, accepted_width = self.get_accepted_size(height, width)
        padding = (0, accepted_width - width, 0, accepted_height - height)

        def run_padded(image: Tensor) -> Tensor:
            return crop_border(self._run_probe(pad_symmetric(image, padding)), padding, self.scale)

        ground_truth = render_test_image(self.channels, height, width, self.scale)
        value_range = detect_value_range(run_padded, ground_truth, self.scale, input_intervals, self.name)
        if value_range != ValueRange():
            log.info("%s has the value range %s.", self.name, value_range)
        return value_range


def summarize_error(error: BaseException) -> str:
    """Shorten the message of `error` to its last 200 characters, on one line."""
    return " ".join(str(error).split())[-200:]
