"""Parsers of the frame count, resolution and color space that libvips omits for PNG, JPEG, WebP and AVIF files."""

import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image, JpegImagePlugin

from sr_moo.images.decoded_image import Resolution

_PNG_COLOR_CHUNKS = b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI"
_ADOBE_RGB_CHUNKS = {
    b"gAMA": struct.pack(">I", 45471),
    b"cHRM": struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000),
}
_MP_ENTRIES_TAG = 0xB002
_MAX_BOX_OFFSET = 2**20


class Header(NamedTuple):
    """The metadata of an image file.

    `color_chunks` maps a PNG chunk type to its data. `auxiliary_count` counts undecoded maps, such as depth.
    """

    frame_count: int = 1
    resolution: Resolution | None = None
    color_chunks: dict[bytes, bytes] | None = None
    auxiliary_count: int = 0


def read_png_header(path: Path) -> Header:
    """Parse the chunks of `path` that precede its pixels."""
    chunks: dict[bytes, bytes] = {}
    with path.open("rb") as file:
        file.seek(8)
        while len(prefix := file.read(8)) == 8 and prefix[4:] != b"IDAT":
            length, chunk_type = struct.unpack(">I4s", prefix)
            chunks[chunk_type] = file.read(min(length, 32))
            file.seek(length - len(chunks[chunk_type]) + 4, os.SEEK_CUR)
    frame_count, resolution = 1, None
    if b"acTL" in chunks:
        # Without a preceding fcTL chunk, the default image is not one of the animation's frames.
        frame_count = int.from_bytes(chunks[b"acTL"][:4]) + (b"fcTL" not in chunks)
    if len(chunks.get(b"pHYs", b"")) == 9:
        x, y, is_metric = struct.unpack(">IIB", chunks[b"pHYs"])
        resolution = Resolution(x / 100, y / 100, "centimeter") if is_metric else get_aspect_ratio(x, y)
    return Header(frame_count, resolution, {key: chunks[key] for key in _PNG_COLOR_CHUNKS if key in chunks})


def get_aspect_ratio(x: float, y: float) -> Resolution | None:
    """Return the unitless densities `x` and `y` as a resolution, or None for square pixels."""
    return None if x == y else Resolution(x, y, "none")


def read_jpeg_header(path: Path, exif_data: bytes | None, has_gain_map: bool) -> Header:
    """Parse the JFIF and multi-picture segments of `path`, and its `exif_data`. `has_gain_map` is from libvips."""
    header = parse_exif(exif_data)
    try:
        with JpegImagePlugin.jpeg_factory(path) as image:  # type: ignore[arg-type]
            entries = (image._getmp() or {}).get(_MP_ENTRIES_TAG, [])
            info = image.info.copy()
            frame_count = 1 if has_gain_map else _count_mpo_frames(image, path)
    except SyntaxError, ValueError, TypeError, IndexError:  # libjpeg decodes files whose metadata Pillow rejects
        return header
    image_count = sum("Thumbnail" not in entry["Attribute"]["MPType"] for entry in entries)
    density = info.get("jfif_density", (1, 1))
    unit = {1: "inch", 2: "centimeter"}.get(info.get("jfif_unit", 0))
    resolution = Resolution(density[0], density[1], unit) if unit else header.resolution or get_aspect_ratio(*density)
    auxiliary_count = max(image_count - frame_count - has_gain_map, 0)
    return Header(frame_count, resolution, header.color_chunks, auxiliary_count)


def _count_mpo_frames(image: JpegImagePlugin.JpegImageFile, path: Path) -> int:
    """Count the frames of `image`. Cameras store previews, gain maps and depth maps in the same way as frames."""
    primary_layout = image.size, image.mode
    frame_count = 1
    for index, entry in enumerate(getattr(image, "mpinfo", {}).get(_MP_ENTRIES_TAG, [])[1:], start=1):
        entry_type = entry["Attribute"]["MPType"]
        if "Thumbnail" in entry_type:
            continue
        image.seek(index)
        is_declared_frame = "Multi-Frame" in entry_type or path.suffix.lower() == ".mpo"
        frame_count += is_declared_frame or (image.size, image.mode) == primary_layout
    return frame_count


def parse_exif(exif_data: bytes | None) -> Header:
    """Parse the resolution in `exif_data`, and the flag with which cameras declare Adobe RGB without a profile."""
    exif = Image.Exif()
    try:
        exif.load(exif_data or b"")
        unit = {2: "inch", 3: "centimeter"}.get(exif.get(ExifTags.Base.ResolutionUnit, 2))
        x = float(exif.get(ExifTags.Base.XResolution, 0))
        y = float(exif.get(ExifTags.Base.YResolution, x))
        has_interop = ExifTags.IFD.Interop in exif.get_ifd(ExifTags.IFD.Exif)
        is_adobe_rgb = has_interop and exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"
    except SyntaxError, ValueError, TypeError, struct.error:  # malformed EXIF data does not affect the pixels
        return Header()
    resolution = Resolution(x, y, unit) if unit and x > 0 and y > 0 else None
    return Header(resolution=resolution, color_chunks=_ADOBE_RGB_CHUNKS if is_adobe_rgb else None)


def read_leading_boxes(path: Path) -> bytes:
    """Return the start of the AVIF or JPEG 2000 file `path`, which holds its metadata boxes."""
    with path.open("rb") as file:
        return file.read(_MAX_BOX_OFFSET)


def read_avif_color_chunks(path: Path) -> dict[bytes, bytes]:
    """Return the nclx color space of `path` as a cICP chunk, or no chunk if it is displayed as sRGB."""
    box = re.search(rb"colrnclx\x00(.)\x00(.)", read_leading_boxes(path), re.DOTALL)
    if not box:
        return {}
    # In ITU-T H.273, 2 is unspecified. Browsers display the BT.709 and BT.601 transfer functions as sRGB's, 13.
    primaries = 1 if box[1][0] == 2 else box[1][0]
    transfer = 13 if box[2][0] in (1, 2, 6) else box[2][0]
    return {} if (primaries, transfer) == (1, 13) else {b"cICP": bytes([primaries, transfer, 0, 1])}
