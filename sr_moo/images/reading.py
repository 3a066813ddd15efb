"""Image decoding, with the EXIF orientation applied and the bit depth preserved."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyvips
from PIL import Image

from sr_moo.images.decoded_image import DecodedImage, Resolution
from sr_moo.images.formats import SUPPORTED_FORMATS, identify_format
from sr_moo.images.headers import Header, parse_exif, read_avif_color_chunks, read_jpeg_header, read_png_header
from sr_moo.images.peaks import convert_to_rgb, detect_peak
from sr_moo.images.pillow_decoding import PILLOW_PLUGINS, decode_with_pillow
from sr_moo.images.tiff_tags import TiffTags, interleave_planes, read_tiff_tags
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import PathLike

MAX_PIXELS = 128_000_000
# libjpeg only warns of lost data, as it does of some cameras' harmless deviations from the standard.
_LOST_JPEG_DATA = re.compile("premature end|bad Huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_UNSUPPORTED_FEATURE = re.compile(
    r"[^:\n]{0,80}(not configured|not implemented|unsupported|not supported|requires the|whole number of bytes)[^\n]*",
    re.IGNORECASE,
)
# What libvips, Pillow and tifffile raise on malformed files.
_DECODER_ERRORS = (
    pyvips.Error,
    struct.error,
    OSError,
    ValueError,
    TypeError,
    SyntaxError,
    LookupError,
    ArithmeticError,
    EOFError,
    RuntimeError,
    StopIteration,
)
_LAB_INTERPRETATIONS = "lab", "labs", "labq"


def read_image(path: Path) -> DecodedImage:
    """Decode the first frame of the file `path`. Raise `InputError` if it is corrupt or unsupported."""
    with translate_decoder_errors(path):
        try:
            return _decode_image(path, fail_on="warning")
        except pyvips.Error as error:
            if _LOST_JPEG_DATA.search(str(error)):
                raise
            return _decode_image(path, fail_on="error")


def is_16_bit_image(path: Path) -> bool:
    """Return whether the file `path` has 16 bits per channel, according to its header."""
    with translate_decoder_errors(path):
        image, _, _ = _open_image(path, _get_supported_format(path), fail_on="error")
        return image.format in ("ushort", "short")


def read_rgb(path: PathLike) -> np.ndarray:
    """Return the color of the image file `path` as (H, W, 3) uint8, with its EXIF orientation applied."""
    color = read_image(Path(path)).color
    return convert_to_rgb(color, detect_peak(color))


@contextmanager
def translate_decoder_errors(path: Path) -> Iterator[None]:
    """Convert the errors of a decoder of the file `path` to `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path} is above the limit of {MAX_PIXELS // 10**6} megapixels. Split it into tiles."
        ) from error
    except _DECODER_ERRORS as error:
        if path.is_dir() or not os.access(path, os.R_OK):
            raise InputError(f"{path} cannot be opened. Check that it exists, and that it is readable.") from error
        unsupported_feature = _UNSUPPORTED_FEATURE.search(str(error))
        if unsupported_feature:
            raise InputError(
                f"{path} cannot be decoded ({unsupported_feature[0].strip()}). Save it as PNG or plain TIFF."
            ) from error
        raise InputError(f"{path} is corrupt, or is not a readable image. Replace or remove it.") from error


def _get_supported_format(path: Path) -> str:
    """Return the name of the format of `path`, and reject one that has no decoder."""
    format_name = identify_format(path)
    if format_name is None:
        raise InputError(f"{path} is not an image in a known format. Save it as PNG, JPEG or TIFF.")
    if format_name not in SUPPORTED_FORMATS:
        is_sequence = format_name.endswith(("video", "animation"))
        hint = "Save its frames as PNG files." if is_sequence else "Save it as PNG or TIFF."
        raise InputError(f"{path} has the format {format_name}, which is not supported. {hint}")
    return format_name


def _decode_image(path: Path, fail_on: str) -> DecodedImage:
    format_name = _get_supported_format(path)
    source_image, header, tags = _open_image(path, format_name, fail_on)
    if source_image.format not in ("uchar", "ushort") and source_image.interpretation not in _LAB_INTERPRETATIONS:
        raise InputError(f"{path} has '{source_image.format}' samples. Save it with 8 or 16 unsigned bits per channel.")
    image = _convert_to_gray_or_rgb(source_image)
    orientation = _get_field(image, "orientation") or 1
    resolution = header.resolution if header.resolution and min(header.resolution[:2]) > 0 else None
    if resolution and orientation in (5, 6, 7, 8):
        resolution = Resolution(resolution.y, resolution.x, resolution.unit)
    image = image.autorot()
    pixels = image.numpy().reshape(image.height, image.width, image.bands)
    channel_count = 1 if (tags and tags.is_gray) or image.bands < 3 else 3
    bands = [pixels[..., index : index + 1] for index in range(channel_count, image.bands)]
    alpha_index = tags.alpha_index if tags else 0  # other formats have no extra band except alpha
    alpha = None
    if alpha_index is not None and alpha_index < len(bands):
        alpha = bands.pop(alpha_index)
    return DecodedImage(
        color=pixels[..., :channel_count],
        alpha=alpha,
        profile=None if source_image.interpretation in _LAB_INTERPRETATIONS else _get_field(image, "icc-profile-data"),
        frame_count=header.frame_count,
        bands=tuple(bands),
        resolution=resolution,
        color_chunks=header.color_chunks or {},
        format_name=format_name,
        auxiliary_count=header.auxiliary_count,
        gain_map=_read_gain_map(source_image, orientation),
        was_reoriented=orientation != 1,
        source_exif=_get_field(source_image, "exif-data"),
        source_xmp=tags.xmp if tags else _get_field(source_image, "xmp-data"),
    )


def _read_gain_map(image: pyvips.Image, orientation: int) -> dict[str, tuple[int, Any]]:
    """Return the type and value of each libvips field of the HDR gain map of `image`, with `orientation` applied."""
    names = [name for name in image.get_fields() if name.startswith("gainmap-")]
    fields = {name: (image.get_typeof(name), image.get(name)) for name in names}
    if fields and orientation != 1:
        gain_map = pyvips.Image.jpegload_buffer(image.get("gainmap-data")).copy()
        gain_map.set_type(pyvips.GValue.gint_type, "orientation", orientation)
        encoded = gain_map.autorot().jpegsave_buffer(Q=97, keep=pyvips.enums.ForeignKeep.ICC)
        fields["gainmap-data"] = pyvips.GValue.blob_type, encoded
    return fields


def _get_field(image: pyvips.Image, name: str) -> Any:
    return image.get(name) if image.get_typeof(name) else None


def _open_image(path: Path, format_name: str, fail_on: str) -> tuple[pyvips.Image, Header, TiffTags | None]:
    """Return the main image of `path`, its metadata, and its tags if `format_name` is TIFF."""
    plugins = ["AVIF"] if _is_avif_sequence(path, format_name) else PILLOW_PLUGINS.get(format_name)
    if plugins:
        return *_open_with_pillow(path, format_name, plugins), None
    # Given a file name, libvips would cache by that name, and parse brackets in it as options.
    source = pyvips.Source.new_from_file(os.fsencode(path))
    if format_name == "TIFF":
        tags = read_tiff_tags(path)
        check_size(path, *tags.size)
        # `unlimited`, because libtiff's default limit rejects a strip of over 50 MB.
        if tags.needs_interleaving:
            image = pyvips.Image.tiffload_buffer(interleave_planes(path), unlimited=True)
        else:
            image = pyvips.Image.tiffload_source(source, fail_on=fail_on, unlimited=True, **tags.load_options)
        return image, Header(tags.frame_count, tags.resolution), tags
    image = pyvips.Image.new_from_source(source, "", fail_on=fail_on)
    check_size(path, image.width, image.height, image.bands)
    return image, _read_header(path, format_name, image), None


def _open_with_pillow(path: Path, format_name: str, plugins: list[str]) -> tuple[pyvips.Image, Header]:
    try:
        with Image.open(path, formats=plugins) as image:
            check_size(path, *image.size)
            return decode_with_pillow(image, path)
    except OSError as error:
        if "truncated" in str(error):
            raise
        # Pillow reports a valid variant that it does not implement, such as 16-bit PSD, as it does a corrupt file.
        raise InputError(
            f"{path} cannot be decoded as {format_name}: it is an unsupported variant, or is incomplete. "
            "Save it as PNG or TIFF."
        ) from error


def _is_avif_sequence(path: Path, format_name: str) -> bool:
    """Return whether `path` has the brand of an animated AVIF file, whose frames libvips does not count."""
    if format_name != "AVIF":
        return False
    with path.open("rb") as file:
        return b"avis" in file.read(48)


def _read_header(path: Path, format_name: str, image: pyvips.Image) -> Header:
    if format_name == "PNG":
        return read_png_header(path)
    if format_name == "JPEG":
        return read_jpeg_header(
            path, _get_field(image, "exif-data"), has_gain_map=bool(image.get_typeof("gainmap-data"))
        )
    resolution = parse_exif(_get_field(image, "exif-data")).resolution
    return Header(image.get_n_pages(), resolution, read_avif_color_chunks(path) if format_name == "AVIF" else None)


def check_size(path: Path, width: int, height: int, band_count: int = 1) -> None:
    """Raise `InputError` if the image `path` of `width` by `height` pixels and `band_count` bands is too large."""
    if band_count > 4 and width * height * band_count > 4 * MAX_PIXELS:
        raise InputError(
            f"{path} has more than {4 * MAX_PIXELS:,} values in its {band_count} bands. Split it into tiles."
        )
    if width * height > MAX_PIXELS:
        raise InputError(
            f"{path} is {width}x{height}, above the limit of {MAX_PIXELS // 10**6} megapixels. Split it into tiles."
        )


def _convert_to_gray_or_rgb(image: pyvips.Image) -> pyvips.Image:
    if image.interpretation in _LAB_INTERPRETATIONS:
        return image.colourspace("rgb16" if image.interpretation == "labs" else "srgb")
    if image.interpretation != "cmyk":
        return image
    peak = 255 if image.format == "uchar" else 65535
    if image.get_typeof("icc-profile-data"):
        return image.icc_transform("srgb", embedded=True, depth=peak.bit_length())
    # Without a profile, use the naive CMYK to RGB conversion, as browsers do.
    rgb = ((peak - image[:3]) * (peak - image[3]) / peak + 0.5).cast(image.format)
    return rgb.bandjoin(image[4:]) if image.bands > 4 else rgb
