"""Image encoding that preserves bands, bit depth, color space, resolution, metadata and georeferencing."""

import errno
import logging
import os
from collections.abc import Container
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyvips
from PIL import Image

from sr_moo.images.chunks import (
    PNG_HEADER_END,
    encode_png_chunk,
    encode_riff_chunk,
    insert_jpeg_segments,
    pack_uint24,
    split_webp_chunks,
)
from sr_moo.images.color_profiles import UnsupportedColorSpaceError, derive_profile
from sr_moo.images.decoded_image import DecodedImage, Resolution
from sr_moo.images.exif import EXIF_PREFIX, LONG, Exif, parse_tiff_structure, read_tiff_structure
from sr_moo.images.georeferencing import Georeference
from sr_moo.images.metadata import MAX_JPEG_EXIF_BYTES, select_descriptive_tags
from sr_moo.images.tiff_tags import XMP_TAG
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import open_atomically, write_atomically

log = logging.getLogger(__name__)

_JPEG_OPTIONS = {"Q": 97, "subsample_mode": "off"}
_TIFF_OPTIONS: dict[str, Any] = {"compression": "zlib", "predictor": True, "planarconfig": "contig", "metadata": None}
ENCODER_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"compression": 3, "filter": pyvips.enums.ForeignPngFilter.UP},
    ".jpg": _JPEG_OPTIONS,
    ".jpeg": _JPEG_OPTIONS,
    ".tif": _TIFF_OPTIONS,
    ".tiff": _TIFF_OPTIONS,
    ".webp": {"lossless": True, "effort": 1},
    ".bmp": {},
}
JPEG_SUFFIXES = ".jpg", ".jpeg"
_MAX_SIDE = {".jpg": 65_500, ".jpeg": 65_500, ".webp": 16_383}
_MAX_PIXELS_PER_MILLIMETER = (2**31 - 1) / 1000
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_MAX_JPEG_XMP_BYTES = 65533 - len(_XMP_PREFIX)
_WEBP_FLAGS = {b"ANIM": 2, b"XMP ": 4, b"EXIF": 8, b"ICCP": 32}
_WEBP_ALPHA_FLAG = 16


def check_writable(image: DecodedImage, path: Path, scale: int = 1, georeference: Georeference | None = None) -> None:
    """Raise `InputError` if the format of `path` cannot store `image`, upscaled by `scale`, and its `georeference`."""
    suffix = path.suffix.lower()
    if suffix not in ENCODER_OPTIONS:
        raise InputError(f"Cannot write {path}. Its suffix must be one of: {', '.join(ENCODER_OPTIONS)}.")
    is_tiff = suffix in (".tif", ".tiff")
    has_geotiff_tags = georeference is not None and bool(georeference.tags)
    density = max(image.resolution.per_millimeter) * scale if image.resolution else 0
    profile = get_output_profile(image, path)
    for is_lost, feature in (
        (image.bands and not is_tiff, "extra bands"),
        (has_geotiff_tags and not is_tiff, "georeferencing"),
        (density > _MAX_PIXELS_PER_MILLIMETER and not is_tiff, "resolution"),
        (image.alpha is not None and suffix in (*JPEG_SUFFIXES, ".bmp"), "transparency"),
        (image.color.dtype == np.uint16 and suffix not in (".png", ".tif", ".tiff"), "16 bits per channel"),
        (profile is not None and suffix == ".bmp", "color profile"),
        (max(image.color.shape) * scale > _MAX_SIDE.get(suffix, np.inf), "size"),
    ):
        if is_lost:
            formats = ".tif" if feature in ("extra bands", "georeferencing", "resolution") else ".png or .tif"
            raise InputError(f"{path} cannot store the image's {feature}. Write a {formats} file.")


def write_image(image: DecodedImage, path: Path, georeference: Georeference | None = None) -> None:
    """Write `image` to `path`, with the tags and the sidecar files of `georeference`."""
    check_writable(image, path, georeference=georeference)
    georeference = georeference or Georeference()
    suffix = path.suffix.lower()
    image = remove_unsupported_metadata(image, path)
    with open_atomically(path) as file:
        if suffix in (".tif", ".tiff"):
            _write_tiff(image, file, georeference)
        elif suffix == ".bmp":
            _write_bmp(image, file)
        elif suffix == ".webp":
            _write_webp(image, file)
        else:
            _write_with_vips(image, file, suffix)
        for sidecar_path, content in georeference.get_sidecar_files(path).items():
            write_atomically(sidecar_path, content)


def remove_unsupported_metadata(image: DecodedImage, path: Path) -> DecodedImage:
    """Return `image` without the EXIF or XMP data that the format of `path` cannot store, and warn of each."""
    suffix = path.suffix.lower()
    max_exif_bytes = max_xmp_bytes = np.inf
    if suffix in JPEG_SUFFIXES:
        max_exif_bytes, max_xmp_bytes = MAX_JPEG_EXIF_BYTES, _MAX_JPEG_XMP_BYTES
    elif suffix in (".bmp", ".gif"):
        max_exif_bytes = max_xmp_bytes = 0
    elif suffix in (".tif", ".tiff") and _needs_bigtiff(image):
        max_exif_bytes = 0
    message = "%s cannot store the image's %d bytes of %s data. A .png file keeps them."
    if image.exif and len(image.exif) > max_exif_bytes:
        log.warning(message, path, len(image.exif), "EXIF")
        image = replace(image, exif=None)
    if image.xmp and len(image.xmp) > max_xmp_bytes:
        log.warning(message, path, len(image.xmp), "XMP")
        image = replace(image, xmp=None)
    return image


def get_output_profile(image: DecodedImage, path: Path) -> bytes | None:
    """Return the ICC profile for `image` in the file `path`. Raise `InputError` if only PNG has its color space."""
    try:
        return _derive_output_profile(image, path.suffix.lower())
    except UnsupportedColorSpaceError as error:
        raise InputError(f"{path} cannot store the image's {error}. Write a .png file.") from error


def _derive_output_profile(image: DecodedImage, suffix: str) -> bytes | None:
    if suffix == ".png":
        return image.profile
    return derive_profile(image.color_chunks, image.profile, is_gray=image.color.shape[2] == 1)


def _write_bmp(image: DecodedImage, file: BinaryIO) -> None:
    x, y = image.resolution.per_millimeter if image.resolution else (0, 0)
    pixels = image.color if image.color.shape[2] == 3 else image.color[..., 0]
    Image.fromarray(pixels).save(file, "BMP", dpi=(x * 25.4, y * 25.4))


def _write_with_vips(image: DecodedImage, file: BinaryIO, suffix: str) -> None:
    """Write a PNG or JPEG file. It is buffered in memory only if it has metadata that libvips would drop or alter."""
    vips_image, options = prepare_encoding(image, suffix)
    chunks = encode_png_metadata(image) if suffix == ".png" else b""
    if chunks:
        encoded = memoryview(vips_image.write_to_buffer(suffix, **options))
        file.writelines([encoded[:PNG_HEADER_END], chunks, encoded[PNG_HEADER_END:]])
    elif image.exif or image.xmp:
        encoded_jpeg = vips_image.write_to_buffer(suffix, **options)
        payloads = [prefix + data for prefix, data in ((EXIF_PREFIX, image.exif), (_XMP_PREFIX, image.xmp)) if data]
        file.writelines(insert_jpeg_segments(encoded_jpeg, payloads))
    else:
        try:
            vips_image.write_to_target(pyvips.Target.new_to_descriptor(file.fileno()), suffix, **options)
        except pyvips.Error as error:
            raise OSError(errno.EIO, " ".join(str(error).split())) from error


def prepare_encoding(image: DecodedImage, suffix: str) -> tuple[pyvips.Image, dict[str, Any]]:
    """Return `image` for libvips, with the profile that the format `suffix` needs, and the encoder's options."""
    is_gray = image.color.shape[2] == 1
    if image.color.dtype == np.uint16:
        interpretation = "grey16" if is_gray else "rgb16"
    else:
        interpretation = "b-w" if is_gray else "srgb"
    vips_image = _convert_to_vips(image.color)
    if image.alpha is not None:
        vips_image = vips_image.bandjoin(_convert_to_vips(image.alpha))
    xres, yres = (image.resolution or Resolution(72, 72, "inch")).per_millimeter
    vips_image = vips_image.copy(interpretation=interpretation, xres=xres, yres=yres)
    profile = _derive_output_profile(image, suffix)
    if profile is not None:
        vips_image.set_type(pyvips.GValue.blob_type, "icc-profile-data", profile)
        if suffix == ".webp" and profile[16:20] == b"GRAY":  # WebP stores RGB, to which it does not apply
            vips_image = vips_image.icc_transform("srgb", embedded=True)
    # JPEG and WebP files store their resolution in their EXIF block.
    metadata_flags = pyvips.enums.ForeignKeep.ICC
    if image.resolution and suffix != ".png":
        metadata_flags |= pyvips.enums.ForeignKeep.EXIF
    if suffix in JPEG_SUFFIXES and image.gain_map:
        metadata_flags |= pyvips.enums.ForeignKeep.GAINMAP
        for name, (value_type, value) in image.gain_map.items():
            vips_image.set_type(value_type, name, value)
    return vips_image, {"keep": metadata_flags, **ENCODER_OPTIONS[suffix]}


def encode_webp_chunks(image: DecodedImage) -> dict[bytes, bytes]:
    """Return the data of each chunk of `image` as a WebP file, by type and in order, without the header VP8X."""
    vips_image, options = prepare_encoding(image, ".webp")
    chunks = dict(split_webp_chunks(vips_image.write_to_buffer(".webp", **options)))
    chunks |= {chunk_type: data for chunk_type, data in ((b"EXIF", image.exif), (b"XMP ", image.xmp)) if data}
    return {key: chunks[key] for key in (b"ICCP", b"VP8L", b"EXIF", b"XMP ") if key in chunks}


def encode_webp_header(image: DecodedImage, chunk_types: Container[bytes]) -> bytes:
    """Return the VP8X chunk of `image`, in a file that has `chunk_types`."""
    flags = sum(flag for chunk_type, flag in _WEBP_FLAGS.items() if chunk_type in chunk_types)
    flags += 0 if image.alpha is None else _WEBP_ALPHA_FLAG
    height, width = image.color.shape[:2]
    return encode_riff_chunk(b"VP8X", flags.to_bytes(4, "little") + pack_uint24(width - 1, height - 1))


def _write_webp(image: DecodedImage, file: BinaryIO) -> None:
    chunks = encode_webp_chunks(image)
    parts = [b"WEBP", encode_webp_header(image, chunks), *starmap(encode_riff_chunk, chunks.items())]
    file.writelines([b"RIFF", sum(map(len, parts)).to_bytes(4, "little"), *parts])


def _write_tiff(image: DecodedImage, file: BinaryIO, georeference: Georeference) -> None:
    """Write `image` with tifffile, because libvips marks any extra band as alpha."""
    import tifffile  # slow to import

    alpha = [] if image.alpha is None else [image.alpha]
    planes = [image.color, *alpha, *image.bands]
    pixels = np.dstack(planes) if len(planes) > 1 else image.color
    exif = parse_tiff_structure(image.exif) if image.exif else None
    extra_tags = [(*tag, True) for tag in georeference.tags]
    if image.xmp:
        extra_tags.append((XMP_TAG, "B", len(image.xmp), image.xmp, True))
    tifffile.imwrite(
        file,
        pixels if pixels.shape[2] > 1 else pixels[..., 0],
        photometric="rgb" if image.color.shape[2] == 3 else "minisblack",
        extrasamples=["unassalpha"] * len(alpha) + ["unspecified"] * len(image.bands),
        resolution=image.resolution and image.resolution[:2],
        resolutionunit=image.resolution and image.resolution.unit,
        iccprofile=_derive_output_profile(image, ".tif"),
        extratags=extra_tags,
        bigtiff=_needs_bigtiff(image),
        byteorder=">" if exif and exif.byte_order == ">" else "<",
        **_TIFF_OPTIONS,
    )
    if exif:
        _append_exif(file, exif)


def _needs_bigtiff(image: DecodedImage) -> bool:
    planes = [image.color, *image.bands] + ([] if image.alpha is None else [image.alpha])
    return sum(plane.nbytes for plane in planes) > 2**32 - 2**27


def _append_exif(file: BinaryIO, exif: Exif) -> None:
    """Replace the IFD of the TIFF `file` by one that also has the tags of `exif`. tifffile writes no nested IFD."""
    file.write(bytes(file.seek(0, os.SEEK_END) % 2))
    file.flush()
    directory = read_tiff_structure(Path(file.name)).root | select_descriptive_tags(exif.root)
    output = bytearray()
    directory_offset = exif.append_directory(output, directory, {}, base_offset=file.tell())
    file.write(output)
    file.seek(4)
    file.write(exif.encode_numbers(LONG, directory_offset).data)


def _convert_to_vips(pixels: np.ndarray) -> pyvips.Image:
    height, width, band_count = pixels.shape
    sample_format = "ushort" if pixels.dtype == np.uint16 else "uchar"
    return pyvips.Image.new_from_memory(np.ascontiguousarray(pixels).data, width, height, band_count, sample_format)


def encode_png_metadata(image: DecodedImage) -> bytes:
    """Serialize the color, EXIF and XMP chunks of `image`. Viewers apply color chunks like a profile."""
    chunks = dict(image.color_chunks)
    if image.profile is not None:  # PNG forbids sRGB together with iCCP
        chunks.pop(b"sRGB", None)
    if image.exif:
        chunks[b"eXIf"] = image.exif
    if image.xmp:
        chunks[b"iTXt"] = b"XML:com.adobe.xmp" + bytes(5) + image.xmp
    return b"".join(starmap(encode_png_chunk, chunks.items()))
