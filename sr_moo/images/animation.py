"""Decoding of animated GIF, PNG and WebP files, one composited frame at a time."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyvips
from PIL import Image, ImageOps, ImageSequence

from sr_moo.images.decoded_image import DecodedImage
from sr_moo.images.reading import translate_decoder_errors
from sr_moo.utils.errors import InputError

ANIMATION_FORMATS = "GIF", "PNG", "WebP"
MAX_FRAME_COUNT = 100_000
MAX_DELAY_DENOMINATOR = 2**16 - 1  # of a PNG frame

# The RGBA pixels of a frame, and its duration in seconds.
type _RawFrame = tuple[np.ndarray, Fraction | None]


@dataclass(frozen=True)
class Animation:
    """The animation in the file `path`, which has the metadata of `first_image`.

    `durations` has each frame's seconds, or None for a PNG's default image, which is not part of the animation.
    `play_count` is 0 for an endless loop. `has_partial_alpha` is set if a pixel is neither opaque nor transparent.
    """

    path: Path
    first_image: DecodedImage
    durations: list[Fraction | None]
    play_count: int
    has_alpha: bool
    has_partial_alpha: bool

    def decode_frames(self) -> Iterator[DecodedImage]:
        """Yield each frame as it is displayed, with the metadata of `first_image`."""
        for pixels, _ in _decode_raw_frames(self.path, self.first_image):
            color = pixels[..., : self.first_image.color.shape[2]]
            yield replace(self.first_image, color=color, alpha=pixels[..., 3:] if self.has_alpha else None)


def read_animation(path: Path, first_image: DecodedImage) -> Animation:
    """Decode every frame of `path` once, to validate it. `first_image` is the result of `read_image`."""
    if first_image.color.dtype != np.uint8:
        raise InputError(f"{path} is an animation of 16 bits per channel, and only 8 are supported. Save it with 8.")
    if first_image.frame_count > MAX_FRAME_COUNT:
        raise InputError(f"{path} has {first_image.frame_count:,} frames, and the limit is {MAX_FRAME_COUNT:,}.")
    durations = []
    alpha_histogram = np.zeros(256, int)
    for pixels, duration in _decode_raw_frames(path, first_image):
        durations.append(duration)
        alpha_histogram += np.bincount(pixels[..., 3].ravel(), minlength=256)
    has_alpha, has_partial_alpha = bool(alpha_histogram[:255].any()), bool(alpha_histogram[1:255].any())
    first_image = replace(first_image, alpha=None)
    with translate_decoder_errors(path), Image.open(path) as image:
        play_count = _get_play_count(image)
        if image.format == "GIF":  # libvips accepts a truncated frame
            for frame in ImageSequence.Iterator(image):
                frame.load()
    return Animation(path, first_image, durations, play_count, has_alpha, has_partial_alpha)


def is_animated_gif(path: Path) -> bool:
    """Return whether `path` is a readable GIF file with several frames."""
    try:
        return _open_gif(path, page_count=1).get_n_pages() > 1
    except pyvips.Error:
        return False


def _open_gif(path: Path, page_count: int) -> pyvips.Image:
    source = pyvips.Source.new_from_file(os.fsencode(path))
    return pyvips.Image.gifload_source(source, n=page_count, access="sequential", fail_on="error")


def _get_play_count(image: Image.Image) -> int:
    loop = image.info.get("loop")
    if loop is None:
        return 1
    # A GIF counts the repetitions after the first play.
    return loop + 1 if loop and image.format == "GIF" else loop


def _decode_raw_frames(path: Path, first_image: DecodedImage) -> Iterator[_RawFrame]:
    with translate_decoder_errors(path):
        yield from _decode_gif_frames(path) if first_image.format_name == "GIF" else _decode_pillow_frames(path)


def _decode_gif_frames(path: Path) -> Iterator[_RawFrame]:
    """Decode with libvips, because Pillow loses the transparency of later frames if the first one is opaque."""
    pages = _open_gif(path, page_count=-1)
    pages = pages if pages.bands == 4 else pages.bandjoin(255)
    width, height = pages.width, pages.get_page_height()
    region = pyvips.Region.new(pages)
    for index, milliseconds in enumerate(pages.get("delay")):
        pixels = np.frombuffer(region.fetch(0, index * height, width, height), np.uint8)
        yield pixels.reshape(height, width, 4), Fraction(milliseconds, 1000)


def _decode_pillow_frames(path: Path) -> Iterator[_RawFrame]:
    """Decode with Pillow, because libvips reads no animated PNG, and changes the short durations of a WebP."""
    with Image.open(path) as image:
        for index in range(getattr(image, "n_frames", 1)):
            image.seek(index)
            pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))
            if index == 0 and image.info.get("default_image"):
                yield pixels, None
            else:
                yield pixels, Fraction(image.info["duration"] / 1000).limit_denominator(MAX_DELAY_DENOMINATOR)
