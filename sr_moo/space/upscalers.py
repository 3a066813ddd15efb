"""The architectures and closed-form costs of the MuxOut paper's upscalers, SRes and HRes."""

from dataclasses import dataclass

from sr_moo.blocks.cost import Cost, check_channels, compute_conv_cost, count_input_pixels
from sr_moo.blocks.custom import Blocks
from sr_moo.blocks.rules import MAX_CHANNELS, MAX_LAYERS
from sr_moo.space.architecture import MIN_WIDTH, Architecture, check_option_range
from sr_moo.space.named import UPSCALER_NAMES
from sr_moo.space.tails import TailStage, build_muxout_stage, compute_stages_cost
from sr_moo.space.tokenizer import parse_names, parse_options
from sr_moo.utils.errors import InputError

NOISE_CHANNELS = 16


def count_downscale_taps(scale: int) -> int:
    """Return the side length of the bicubic kernel that downscales by `scale`."""
    return 4 * scale - scale % 2


@dataclass(frozen=True)
class Upscaler:
    """SRes or HRes: `depth` convolutions of `width` channels, then MuxOut stages for luma and one layer for chroma."""

    name: str
    width: int = 64
    depth: int = 5
    channels: int = 3

    def __post_init__(self) -> None:
        check_option_range("width", self.width, MIN_WIDTH, MAX_CHANNELS)
        check_option_range("depth", self.depth, 1, MAX_LAYERS)
        check_channels(self.channels)

    def __str__(self) -> str:
        channels_suffix = " channels=1" if self.channels == 1 else ""
        return f"{self.name} width={self.width} depth={self.depth}{channels_suffix}"

    @property
    def noise_channels(self) -> int:
        return NOISE_CHANNELS if self.name == "HRes" else 0

    def compute_definition_digests(self) -> dict[str, str]:
        return {}

    def get_luma_stages(self, scale: int) -> list[TailStage]:
        factors = (2, 2) if scale == 4 else (scale,)
        return [*(build_muxout_stage(self.width, factor) for factor in factors), TailStage(1)]

    def get_chroma_stages(self, scale: int) -> list[TailStage]:
        return [TailStage(2, scale)] if self.channels == 3 else []

    def trainable(self, scale: int) -> int:
        return self.cost(scale).params

    def cost(self, scale: int) -> Cost:
        if scale == 1 and self.noise_channels:
            raise InputError(
                "HRes requires scale >= 2, got 1: its output is consistent with its input, so at x1 it is the "
                "identity. Use SRes."
            )
        pixel_count, width = count_input_pixels(scale), self.width
        costs = [
            compute_conv_cost(self.channels, width, 3, pixel_count),
            *[compute_conv_cost(width, width, 3, pixel_count)] * (self.depth - 1),
            compute_stages_cost(width, self.get_luma_stages(scale), pixel_count),
            compute_stages_cost(width, self.get_chroma_stages(scale), pixel_count),
        ]
        if self.noise_channels:
            noise_weight_count = self.noise_channels * width
            downscale_tap_count = self.channels * count_downscale_taps(scale) ** 2
            multi_adds = (noise_weight_count + downscale_tap_count) * pixel_count
            costs.append(Cost(noise_weight_count, noise_weight_count, multi_adds))
        return sum(costs, Cost())


Model = Architecture | Upscaler


def parse_model(text: str | Model, blocks: Blocks = ()) -> Model:
    """Parse `text` as an architecture with the custom `blocks`, or as SRes or HRes.

    SRes and HRes take the options `width=`, `depth=` and `channels=`.
    """
    if not isinstance(text, str):
        return text
    names = parse_names(text)
    if len(names) == 1 and names[0].upper() in UPSCALER_NAMES:
        options = parse_options(text, {"width": int, "depth": int, "channels": int})
        return Upscaler(UPSCALER_NAMES[names[0].upper()], **options)
    return Architecture.parse(text, blocks)
