"""Streaming encoders of animated PNG, WebP and GIF files.

Pillow and libvips hold every frame in memory, or merge equal frames. Here they encode one frame at a time, as the
rectangle that differs from the previous frame.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import GifImagePlugin, Image

from sr_moo.images.animation import MAX_DELAY_DENOMINATOR, Animation
from sr_moo.images.chunks import PNG_SIGNATURE, encode_png_chunk, encode_riff_chunk, pack_uint24, split_png_chunks
from sr_moo.images.decoded_image import DecodedImage
from sr_moo.images.writing import (
    check_writable,
    encode_png_metadata,
    encode_webp_chunks,
    encode_webp_header,
    get_output_profile,
    prepare_encoding,
    remove_unsupported_metadata,
)
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import open_atomically

_MAX_UINT16 = 2**16 - 1
_MAX_WEBP_BYTES = 2**32 - 10
_WEBP_NO_BLENDING = 2
_GIF_KEEP, _GIF_CLEAR = 1, 2  # disposal methods
_GIF_TRANSPARENT_INDEX = 255


class _Patch(NamedTuple):
    """The rectangle `image` of a frame, at (`left`, `top`), which is displayed for `duration` seconds."""

    image: DecodedImage
    left: int
    top: int
    duration: Fraction | None


def check_animation_writable(animation: Animation, path: Path, scale: int) -> None:
    """Raise `InputError` if the format of `path` cannot store `animation`, upscaled by `scale`."""
    suffix, image = path.suffix.lower(), animation.first_image
    if suffix not in _WRITERS:
        raise InputError(
            f"{path} cannot store the {len(animation.durations)} frames of {animation.path}. "
            f"Its suffix must be one of: {', '.join(_WRITERS)}."
        )
    is_gif, is_png = suffix == ".gif", suffix == ".png"
    if not is_gif:
        check_writable(image, path, scale)
    durations = [duration for duration in animation.durations if duration is not None]
    for is_lost, feature in (
        (not is_png and None in animation.durations, "default image"),
        (not is_png and animation.play_count > _MAX_UINT16, "loop count"),
        (not is_png and any(duration > (655 if is_gif else 16_777) for duration in durations), "frame durations"),
        (is_gif and any(0 < duration < Fraction(1, 100) for duration in durations), "frame durations"),
        (is_gif and animation.has_partial_alpha, "partial transparency"),
        (is_gif and get_output_profile(image, path) is not None, "color profile"),
        (is_gif and max(image.color.shape) * scale > _MAX_UINT16, "size"),
    ):
        if is_lost:
            raise InputError(f"{path} cannot store the animation's {feature}. Write a .png file.")


def write_animation(animation: Animation, frames: Iterable[DecodedImage], path: Path) -> None:
    """Write `frames` to `path`, with the durations and the play count of `animation`."""
    # A GIF frame cannot make a pixel transparent again, so each one replaces the whole canvas.
    needs_full_frames = path.suffix.lower() == ".gif" and animation.has_alpha
    with open_atomically(path) as file:
        patches = _generate_patches(frames, animation.durations, needs_full_frames, path)
        _WRITERS[path.suffix.lower()](animation, patches, file)


def _generate_patches(
    frames: Iterable[DecodedImage], durations: list[Fraction | None], needs_full_frames: bool, path: Path
) -> Iterator[_Patch]:
    previous: DecodedImage | None = None
    for index, (frame, duration) in enumerate(zip(frames, durations, strict=True)):
        frame = replace(frame, exif=None, xmp=None) if index else remove_unsupported_metadata(frame, path)
        if previous is None or needs_full_frames:
            yield _Patch(frame, 0, 0, duration)
        else:
            rows, columns = _find_changed_area(previous, frame)
            alpha = None if frame.alpha is None else frame.alpha[rows, columns]
            patch_image = replace(frame, color=frame.color[rows, columns], alpha=alpha)
            yield _Patch(patch_image, columns.start, rows.start, duration)
        previous = None if duration is None else frame


def _find_changed_area(previous: DecodedImage, frame: DecodedImage) -> tuple[slice, slice]:
    """Return the rows and columns in which `frame` differs from `previous`, or one pixel. WebP needs even offsets."""
    is_changed = frame.color != previous.color
    if frame.alpha is not None:
        is_changed |= frame.alpha != previous.alpha
    rows, columns = np.flatnonzero(is_changed.any((1, 2))), np.flatnonzero(is_changed.any(0).any(1))
    if not len(rows):
        return slice(0, 1), slice(0, 1)
    return slice(int(rows[0]) // 2 * 2, rows[-1] + 1), slice(int(columns[0]) // 2 * 2, columns[-1] + 1)


def _round_durations(durations: list[Fraction | None], ticks_per_second: int) -> list[int]:
    """Convert `durations` to ticks. Rounding their running sum keeps the total duration."""
    end_time, end_ticks = Fraction(0), [0]
    for duration in durations:
        end_time += duration or 0
        end_ticks.append(int(end_time * ticks_per_second + Fraction(1, 2)))
    return np.diff(end_ticks).tolist()


def _write_png(animation: Animation, patches: Iterator[_Patch], file: BinaryIO) -> None:
    sequence_numbers = count()
    for index, (image, left, top, duration) in enumerate(patches):
        vips_image, options = prepare_encoding(image, ".png")
        chunks = list(split_png_chunks(vips_image.write_to_buffer(".png", **options)))
        if index == 0:
            header, *others = (encode_png_chunk(*chunk) for chunk in chunks if chunk[0] not in (b"IDAT", b"IEND"))
            frame_count = len(animation.durations) - (duration is None)
            control = encode_png_chunk(b"acTL", struct.pack(">II", frame_count, animation.play_count))
            file.writelines([PNG_SIGNATURE, header, encode_png_metadata(image), *others, control])
        if duration is not None:
            delay = duration.limit_denominator(int(MAX_DELAY_DENOMINATOR / max(float(duration), 1)))
            geometry = vips_image.width, vips_image.height, left, top
            fields = struct.pack(">5I2H2x", next(sequence_numbers), *geometry, *delay.as_integer_ratio())
            file.write(encode_png_chunk(b"fcTL", fields))
        data = b"".join(data for chunk_type, data in chunks if chunk_type == b"IDAT")
        if index == 0:
            file.write(encode_png_chunk(b"IDAT", data))
        else:
            file.write(encode_png_chunk(b"fdAT", next(sequence_numbers).to_bytes(4) + data))
    file.write(encode_png_chunk(b"IEND", b""))


def _write_webp(animation: Animation, patches: Iterator[_Patch], file: BinaryIO) -> None:
    first_chunks: dict[bytes, bytes] = {}

    def write_first_chunks(*chunk_types: bytes) -> None:
        file.writelines(encode_riff_chunk(key, first_chunks[key]) for key in chunk_types if key in first_chunks)

    for patch, milliseconds in zip(patches, _round_durations(animation.durations, 1000), strict=True):
        chunks = encode_webp_chunks(patch.image)
        if not first_chunks:
            first_chunks = chunks | {b"ANIM": struct.pack("<4xH", animation.play_count)}
            file.write(b"RIFF\0\0\0\0WEBP" + encode_webp_header(patch.image, first_chunks))
            write_first_chunks(b"ICCP", b"ANIM")
        height, width = patch.image.color.shape[:2]
        fields = pack_uint24(patch.left // 2, patch.top // 2, width - 1, height - 1, milliseconds)
        bitstream = encode_riff_chunk(b"VP8L", chunks[b"VP8L"])
        file.write(encode_riff_chunk(b"ANMF", fields + bytes([_WEBP_NO_BLENDING]) + bitstream))
        if file.tell() > _MAX_WEBP_BYTES:
            raise InputError(f"The output of {animation.path} exceeds WebP's limit of 4 GB. Write a .png file.")
    write_first_chunks(b"EXIF", b"XMP ")
    riff_size = file.tell() - 8
    file.seek(4)
    file.write(riff_size.to_bytes(4, "little"))


def _write_gif(animation: Animation, patches: Iterator[_Patch], file: BinaryIO) -> None:
    options = {"disposal": _GIF_KEEP, "include_color_table": True}
    if animation.has_alpha:
        options |= {"disposal": _GIF_CLEAR, "transparency": _GIF_TRANSPARENT_INDEX}
    for patch, centiseconds in zip(patches, _round_durations(animation.durations, 100), strict=True):
        frame = _quantize_colors(patch.image)
        if file.tell() == 0:
            file.write(b"GIF89a" + struct.pack("<HHB2x", *frame.size, 0x70))  # no global color table
            if animation.play_count != 1:
                repeat_count = max(animation.play_count - 1, 0)
                file.write(b"!\xff\x0bNETSCAPE2.0\x03\x01" + struct.pack("<Hx", repeat_count))
        file.writelines(GifImagePlugin.getdata(frame, (patch.left, patch.top), duration=10 * centiseconds, **options))
    file.write(b";")


def _quantize_colors(image: DecodedImage) -> Image.Image:
    """Return `image` with a palette of 255 colors, and `_GIF_TRANSPARENT_INDEX` where it is mostly transparent."""
    color = np.broadcast_to(image.color, (*image.color.shape[:2], 3))
    frame = Image.fromarray(color).quantize(_GIF_TRANSPARENT_INDEX)
    frame.putpalette(bytes(frame.getpalette() or ()).ljust(3 * 256, b"\0"))
    if image.alpha is not None:
        frame.paste(_GIF_TRANSPARENT_INDEX, mask=Image.fromarray(image.alpha[..., 0] < 128))
    return frame


_WRITERS: dict[str, Callable[[Animation, Iterator[_Patch], BinaryIO], None]] = {
    ".png": _write_png,
    ".webp": _write_webp,
    ".gif": _write_gif,
}
