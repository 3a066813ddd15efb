"""Value range detection: the black and white levels at the input and the output of another tool's model."""

import re
from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sr_moo.utils.errors import InputError, OutputRangeError

_NUMBER_PATTERN = r"\s*(-?[0-9]{1,6}(?:\.[0-9]{1,6})?)\s*"
_MAX_COLOR_ERROR = 0.1  # mean error of the blurred output, where black to white is 1
_MAX_EQUIVALENT_ERROR = 0.25 / 255
_MIN_MARGIN_DB, _MIN_GAIN_DB = 0.5, 1.0  # over the other ranges, and over bicubic
_MAX_DEFICIT_DB, _MAX_BASELINE_DB = 2.5, 25.0
_SHAPE_COUNT = 400


class Interval(NamedTuple):
    black: float
    white: float

    def __str__(self) -> str:
        return f"{self.black:g}..{self.white:g}"

    def encode(self, image: Tensor) -> Tensor:
        """Map `image` from 0..1 to this interval."""
        return image if self == UNIT else image * (self.white - self.black) + self.black

    def decode(self, values: Tensor) -> Tensor:
        """Map `values` from this interval to 0..1."""
        return values if self == UNIT else (values - self.black) / (self.white - self.black)


UNIT, BYTE, SIGNED = Interval(0, 1), Interval(0, 255), Interval(-1, 1)
COMMON_INTERVALS = UNIT, BYTE, SIGNED


class ValueRange(NamedTuple):
    input: Interval = UNIT
    output: Interval = UNIT

    def __str__(self) -> str:
        return str(self.input) if self.input == self.output else f"{self.input}:{self.output}"


def parse_value_range(text: str) -> ValueRange:
    """Parse `text`, which is BLACK..WHITE, or two of those as INPUT:OUTPUT."""
    matches = [re.fullmatch(rf"{_NUMBER_PATTERN}(?:\.\.|-){_NUMBER_PATTERN}", part) for part in str(text).split(":")]
    intervals = [Interval(float(match[1]), float(match[2])) for match in matches if match]
    if (
        len(matches) > 2
        or len(intervals) < len(matches)
        or any(interval.black >= interval.white for interval in intervals)
    ):
        raise InputError(
            f"value_range is {text!r}. Expected BLACK..WHITE, such as 0..1, 0..255 or -1..1, "
            "or INPUT:OUTPUT if they differ, such as 0..1:0..255."
        )
    return ValueRange(intervals[0], intervals[-1])


def render_test_image(channels: int, height: int, width: int, scale: int) -> Tensor:
    """Render antialiased overlapping discs, many of them pure black or white, at `scale` times `height` by `width`."""
    generator = torch.Generator().manual_seed(0)
    rows, columns = ((torch.arange(side * scale) + 0.5) / scale for side in (height, width))
    image = torch.full((channels, len(rows), len(columns)), 0.5)
    for index in range(_SHAPE_COUNT):
        y, x, brightness, *tint = torch.rand(3 + channels, generator=generator).tolist()
        color = (2 * brightness - 0.5 + 0.3 * (torch.tensor(tint) - 0.5)).clamp(0, 1)
        radius = max(height, width) / 2 / (1 + index) ** 0.5
        distance = torch.hypot(rows[:, None] - y * height, columns - x * width)
        image.lerp_(color[:, None, None], ((radius - distance) * scale + 0.5).clamp(0, 1))
    return image[None]


def detect_value_range(
    run: Callable[[Tensor], Tensor], ground_truth: Tensor, scale: int, input_intervals: tuple[Interval, ...], name: str
) -> ValueRange:
    """Find the range in which `run` best restores `ground_truth`, (1, C, H, W) in 0..1, after downscaling by `scale`.

    A model with a skip connection gives a plausible image in any of `input_intervals`, so that is not enough. If
    another range cannot be ruled out, and gives a different image, raise InputError with the model's `name`.
    """
    size = ground_truth.shape[2] // scale, ground_truth.shape[3] // scale
    downscaled = functional.interpolate(ground_truth, size, mode="bicubic", antialias=True)
    image = downscaled.clamp(0, 1).mul(255).round() / 255
    raw_outputs = {interval: run(interval.encode(image)) for interval in input_intervals}
    if not any(output.isfinite().all() for output in raw_outputs.values()):
        raise OutputRangeError(f"The output of {name} is not finite on a test image. Use another model.")
    outputs: dict[ValueRange, Tensor] = {}
    for input_interval, raw_output in raw_outputs.items():
        for output_interval in COMMON_INTERVALS:
            output = output_interval.decode(raw_output).clamp(0, 1)
            if functional.adaptive_avg_pool2d(output - ground_truth, 4).abs().mean() < _MAX_COLOR_ERROR:
                outputs[ValueRange(input_interval, output_interval)] = output
    hint = "State it with --value-range (value_range= in Python)"
    if not outputs:
        raise InputError(
            f"The value range of {name} cannot be detected: its output does not resemble a test image in any of "
            f"{', '.join(map(str, input_intervals))}. {hint}, or name a super-resolution model."
        )
    psnr_by_range = {value_range: _compute_psnr(output, ground_truth) for value_range, output in outputs.items()}
    bicubic_output = functional.interpolate(image, ground_truth.shape[2:], mode="bicubic").clamp(0, 1)
    threshold = _compute_psnr_threshold(max(psnr_by_range.values()), _compute_psnr(bicubic_output, ground_truth))
    candidates = [value_range for value_range, psnr in psnr_by_range.items() if psnr > threshold]
    differences = ((outputs[first] - outputs[second]).abs().mean() for first, second in combinations(candidates, 2))
    if any(difference > _MAX_EQUIVALENT_ERROR for difference in differences):
        scores = " and ".join(f"{psnr_by_range[candidate]:.2f} dB in {candidate}" for candidate in candidates)
        raise InputError(f"The value range of {name} is ambiguous: on a test image it scores {scores}. {hint}.")
    return candidates[0]


def _compute_psnr(output: Tensor, ground_truth: Tensor) -> float:
    return float(-10 * (output - ground_truth).square().mean().add(1e-10).log10())


def _compute_psnr_threshold(best_psnr: float, bicubic_psnr: float) -> float:
    """Compute the PSNR at or below which a range is ruled out.

    A margin is evidence only if `best_psnr` clearly exceeds `bicubic_psnr`. A GAN or a denoiser can score higher in a
    wrong range, where little but its skip connection acts, so otherwise only a broken output rules a range out.
    """
    if best_psnr > bicubic_psnr + _MIN_GAIN_DB:
        return best_psnr - _MIN_MARGIN_DB
    return min(best_psnr, bicubic_psnr, _MAX_BASELINE_DB) - _MAX_DEFICIT_DB
