"""The closed-form cost model: weights, parameters and Multi-Adds for a 720p output."""

from dataclasses import dataclass

from sr_moo.utils.errors import InputError

SCALES = (1, 2, 3, 4)
OUTPUT_HEIGHT, OUTPUT_WIDTH = 720, 1280
BILINEAR_MULTI_ADDS = 4  # per output element of a bilinear interpolation, as fvcore counts it


def count_input_pixels(scale: int) -> int:
    """Return the pixel count of the input that yields a 720p output at `scale`. Multi-Adds refer to this size."""
    if scale not in SCALES:
        raise InputError(f"scale must be 1, 2, 3 or 4, got {scale!r}.")
    return OUTPUT_HEIGHT * OUTPUT_WIDTH // scale**2


def get_input_size(scale: int) -> tuple[int, int]:
    """Return the rounded (height, width) of the input that yields a 720p output at `scale`."""
    return OUTPUT_HEIGHT // scale, round(OUTPUT_WIDTH / scale)


def check_channels(channels: int) -> None:
    """Raise `InputError` unless `channels` is a supported number of image channels."""
    if channels not in (1, 3):
        raise InputError(f"A network takes 1 channel or 3 (grayscale or RGB), got channels={channels!r}.")


@dataclass(frozen=True, slots=True)
class Cost:
    """The size and arithmetic of a network or a layer. `weights` excludes biases, and `params` includes them."""

    weights: int = 0
    params: int = 0
    multi_adds: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.weights + other.weights, self.params + other.params, self.multi_adds + other.multi_adds)


def compute_conv_cost(in_channels: int, out_channels: int, kernel_size: int, pixel_count: int, groups: int = 1) -> Cost:
    """Return the cost of a square convolution with a bias that is evaluated at `pixel_count` positions."""
    weight_count = in_channels * out_channels * kernel_size**2 // groups
    return Cost(weight_count, weight_count + out_channels, weight_count * pixel_count)
