"""Pillow decoders for the formats that libvips' wheels do not include."""

import math
import re
import struct
from pathlib import Path

import numpy as np
import pyvips
from PIL import ImageFile

from sr_moo.images.decoded_image import Resolution
from sr_moo.images.headers import Header, read_leading_boxes
from sr_moo.utils.errors import InputError

PILLOW_PLUGINS = {
    "BMP": ["BMP", "DIB"],
    "JPEG 2000": ["JPEG2000"],
    "Netpbm": ["PPM"],
    "Sun raster": ["SUN"],
    **{name: [name] for name in ("TGA", "PCX", "DCX", "QOI", "SGI", "PSD", "ICO", "XBM", "XPM")},
}


def decode_with_pillow(image: ImageFile.ImageFile, path: Path) -> tuple[pyvips.Image, Header]:
    """Decode the first frame of `image`, which was opened from `path`."""
    is_16_bit = image.mode.startswith("I")
    if image.mode == "F" or (_read_bit_depth(image, path) > 8 and not is_16_bit):
        raise InputError(
            f"{path} cannot be decoded ({image.format} with more than 8 bits per channel). "
            "Save it as 16-bit PNG or TIFF."
        )
    dpi = image.info.get("dpi")
    header = Header(_count_frames(image, path), Resolution(dpi[0], dpi[1], "inch") if dpi else None)
    if is_16_bit:
        decoded = pyvips.Image.new_from_array(np.asarray(image).astype(np.uint16))
    elif image.mode == "CMYK":
        decoded = pyvips.Image.new_from_array(np.asarray(image), interpretation="cmyk")
    else:
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        mode += "A" if image.has_transparency_data else ""
        decoded = pyvips.Image.new_from_array(np.asarray(image.convert(mode)))
    decoded = decoded.copy()
    profile = image.info.get("icc_profile") or _read_profile(image, path)
    if profile:
        decoded.set_type(pyvips.GValue.blob_type, "icc-profile-data", profile)
    return decoded, header


def _read_bit_depth(image: ImageFile.ImageFile, path: Path) -> int:
    """Return the bits per sample in `path`. Pillow reduces color to 8 bits without a warning."""
    if image.format == "PPM" and isinstance(image.tile[0].args, tuple):
        return int(image.tile[0].args[-1]).bit_length()
    if image.format == "SGI":
        return 8 * read_leading_boxes(path)[3]
    if image.format == "JPEG2000":
        depth = re.search(rb"ihdr.{10}(.)|\xff\x4f\xff\x51.{38}(.)", read_leading_boxes(path), re.DOTALL)
        return ((depth[1] or depth[2])[0] & 0x7F) + 1 if depth else 8
    return 8


def _count_frames(image: ImageFile.ImageFile, path: Path) -> int:
    if image.format == "ICO":
        return len(image.info["sizes"])
    if image.format == "PPM" and image.tile[0].codec_name != "ppm_plain":
        # A binary Netpbm file may be a concatenation of images.
        row_bits = image.width * len(image.getbands()) * {"1": 1, "I": 16}.get(image.mode, 8)
        frame_end = image.tile[0].offset + image.height * math.ceil(row_bits / 8)
        with path.open("rb") as file:
            file.seek(frame_end)
            has_next_frame = re.match(rb"\s*P[1-6]\s", file.read(8))
        return max(round(path.stat().st_size / frame_end), 2) if has_next_frame else 1
    return max(getattr(image, "n_frames", 1), 1)


def _read_profile(image: ImageFile.ImageFile, path: Path) -> bytes | None:
    """Return the ICC profile of a BMP or JPEG 2000 file, which Pillow does not read."""
    if image.format == "JPEG2000":
        boxes = read_leading_boxes(path)
        box = re.search(rb"colr[\x02\x03]..(?=(....).{32}acsp)", boxes, re.DOTALL)
        return boxes[box.end() : box.end() + int.from_bytes(box[1])] if box else None
    if image.format == "BMP":
        with path.open("rb") as file:
            header = file.read(138)[14:]
            if header[:4] == struct.pack("<I", 124) and header[56:60] == b"DEBM":  # BITMAPV5HEADER, PROFILE_EMBEDDED
                offset, length = struct.unpack_from("<II", header, 112)
                file.seek(14 + offset)
                return file.read(length)
    return None
