"""The degradation model that generates LR images: Gaussian blur, downscaling, Gaussian noise, then JPEG compression."""

import io
import re
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from sr_moo.data.array_conversion import quantize_pixels
from sr_moo.utils.errors import InputError, format_suggestion

PRESETS = {
    "jpeg": "jpeg=30..90",
    "noise": "noise=2..15",
    "blur": "blur=0.4..1.6",
    "photo": "blur=0.2..1.5 filter=bicubic,bilinear,box,lanczos noise=0..5 jpeg=40..95",
}
FILTERS = ("bicubic", "bilinear", "box", "hamming", "lanczos")
MAX_JPEG_SIDE = 65_500
_BOUNDS = {"blur": (0, 8), "noise": (0, 100), "jpeg": (1, 100)}
_PARAMETER_NAMES = (*_BOUNDS, "filter")
_NUMBER_PATTERN = r"(\d{1,9}(?:\.\d{1,9})?|\.\d{1,9})"
_MAX_TEXT_LENGTH = 500
Range = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Degradation:
    """A random degradation. For each image it samples a value uniformly from each range, and one of the `filters`.

    `blur` is a Gaussian's sigma in HR pixels, `noise` a sigma in 255ths of the peak, and `jpeg` libjpeg's quality.
    """

    blur: Range | None = None
    filters: tuple[str, ...] = ("bicubic",)
    noise: Range | None = None
    jpeg: Range | None = None

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in _BOUNDS.items():
            interval = getattr(self, name)
            if interval and not minimum <= interval[0] <= interval[1] <= maximum:
                raise InputError(
                    f"{name} must be a range from low to high within {minimum}..{maximum}, "
                    f"got {_format_range(interval)}."
                )
        for name in self.filters:
            if name not in FILTERS:
                raise InputError(f"Unknown filter '{name}'. {format_suggestion(name, FILTERS)}")

    @classmethod
    def parse(cls, text: str | Degradation) -> Degradation:
        """Parse `text`: preset names, and overrides such as `noise=0..5`, `jpeg=75` and `filter=box,lanczos`."""
        if isinstance(text, Degradation):
            return text
        if not isinstance(text, str) or not text.strip() or len(text) > _MAX_TEXT_LENGTH:
            raise InputError(
                f"degrade must be one of {', '.join(PRESETS)}, a short text such as 'noise=0..5 jpeg=40..95', "
                f"or a function, got {text!r:.80}."
            )
        overrides: dict[str, str] = {}
        preset_values: dict[str, str] = {}
        for token in _tokenize(text):
            name, separator, value = token.partition("=")
            if not separator:
                if token not in PRESETS:
                    raise InputError(f"Unknown degradation preset '{token}'. {format_suggestion(token, PRESETS)}")
                preset_values |= dict(assignment.split("=") for assignment in PRESETS[token].split())
            elif name not in _PARAMETER_NAMES:
                suggestion = format_suggestion(name, _PARAMETER_NAMES)
                raise InputError(f"Unknown degradation parameter in '{token}'. {suggestion}")
            elif overrides.setdefault(name, value) != value:
                raise InputError(f"'{name}' is given twice in '{text}'. Keep one.")
        values = preset_values | overrides
        filters = tuple(sorted({name.strip() for name in values.pop("filter", "bicubic").split(",")}))
        return cls(filters=filters, **{name: _parse_range(name, value) for name, value in values.items()})

    def __str__(self) -> str:
        tokens = [f"{name}={_format_range(getattr(self, name))}" for name in _BOUNDS if getattr(self, name)]
        if self.filters != Degradation.filters or not tokens:
            tokens.insert(1 if self.blur else 0, f"filter={','.join(self.filters)}")
        return " ".join(tokens)

    @property
    def only_resamples(self) -> bool:
        return not (self.blur or self.noise or self.jpeg)

    def __call__(
        self, hr: np.ndarray, scale: int, peak: int, rng: np.random.Generator, window: tuple[int, ...] | None = None
    ) -> np.ndarray:
        """Sample an LR image for `hr`, (H, W, 1 or 3) integers up to `peak`, downscaled by `scale`.

        `window` restricts the result to (top, left, height, width), in LR pixels.
        """
        kernel = _compute_resampling_kernel(self.filters[rng.integers(len(self.filters))], scale)
        if self.blur:
            kernel = _blur_kernel(kernel, rng.uniform(*self.blur))
        lr = _downscale_window(hr, kernel, scale, window or (0, 0, hr.shape[0] // scale, hr.shape[1] // scale))
        if self.noise:
            lr += rng.uniform(*self.noise) * peak / 255 * rng.standard_normal(lr.shape, np.float32)
        if self.jpeg:
            quality = int(rng.integers(round(self.jpeg[0]), round(self.jpeg[1]), endpoint=True))
            lr_8_bit = quantize_pixels(lr * (255 / peak), 255, np.dtype(np.uint8))
            lr = _apply_jpeg_compression(lr_8_bit, quality) * np.float32(peak / 255)
        return quantize_pixels(lr, peak, hr.dtype)


def _tokenize(text: str) -> list[str]:
    normalized = " ".join(text.lower().split())
    normalized = re.sub(r" ?(=|\.\.) ?", r"\1", normalized)
    # A comma separates tokens only before a preset or a parameter, since it also separates filter names.
    return re.split(r"[ ,;]+(?=blur|noise|jpeg|photo|[a-z]+=)|(?<![,;]) ", normalized)


def _parse_range(name: str, text: str) -> Range | None:
    match = re.fullmatch(rf"{_NUMBER_PATTERN}(?:\.\.{_NUMBER_PATTERN})?", text)
    if not match:
        raise InputError(f"{name} must be a number or a range, such as {PRESETS[name]}, got '{text}'.")
    interval = float(match[1]), float(match[2] or match[1])
    return interval if any(interval) or name == "jpeg" else None


def _format_range(interval: Range) -> str:
    return "..".join(np.format_float_positional(bound, trim="-") for bound in dict.fromkeys(interval))


@cache
def _compute_resampling_kernel(filter_name: str, scale: int) -> np.ndarray:
    """Return the taps of Pillow's filter `filter_name` for downscaling by `scale`, from its impulse response."""
    impulses = Image.fromarray(np.eye(9 * scale, dtype=np.float32))
    kernel = np.asarray(impulses.resize((9 * scale, 9), Image.Resampling[filter_name.upper()]))[4]
    first_tap = np.flatnonzero(abs(kernel) > 1e-6)[0]
    return kernel[first_tap:-first_tap]


def _blur_kernel(kernel: np.ndarray, sigma: float) -> np.ndarray:
    from scipy.ndimage import gaussian_filter1d  # slow to import, and most trainings do not need it

    radius = int(4 * sigma + 0.5)
    if not radius:
        return kernel
    return gaussian_filter1d(np.pad(kernel, radius), sigma, mode="constant", radius=radius)


def _downscale_window(hr: np.ndarray, kernel: np.ndarray, scale: int, window: tuple[int, ...]) -> np.ndarray:
    """Compute `window` of `hr` downscaled with the separable `kernel`, with symmetric padding at the image border."""
    top, left, height, width = window
    margin = (len(kernel) - scale) // 2
    slices, padding = [], []
    for lr_start, lr_size, hr_size in ((top, height, hr.shape[0]), (left, width, hr.shape[1])):
        start = lr_start * scale - margin
        stop = (lr_start + lr_size) * scale + margin
        slices.append(slice(max(start, 0), stop))
        padding.append((max(-start, 0), max(stop - hr_size, 0)))
    image = hr[tuple(slices)]
    if any(map(any, padding)):
        image = np.pad(image, [*padding, (0, 0)], "symmetric")
    planes = np.moveaxis(image, 2, 0).astype(np.float32, order="C")
    for _ in range(2):  # filter one axis, then transpose
        planes = (sliding_window_view(planes, len(kernel), axis=1)[:, ::scale] @ kernel).swapaxes(1, 2).copy()
    return np.moveaxis(planes, 0, 2).copy()


def _apply_jpeg_compression(image: np.ndarray, quality: int) -> np.ndarray:
    """Encode and decode the (H, W, 1 or 3) uint8 `image` as JPEG at `quality`, with 4:2:0 chroma subsampling."""
    height, width, band_count = image.shape
    if max(height, width) > MAX_JPEG_SIDE:
        raise InputError(
            f"JPEG supports at most {MAX_JPEG_SIDE:,} pixels a side, got an image of {width}x{height}. "
            "Split it into smaller images."
        )
    encoded = io.BytesIO()
    Image.fromarray(image[..., 0] if band_count == 1 else image).save(encoded, "JPEG", quality=quality)
    return np.asarray(Image.open(encoded, formats=["JPEG"])).reshape(image.shape)
