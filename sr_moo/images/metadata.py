"""The EXIF and XMP data of an upscaled image: that of the input, with what describes the pixel grid updated."""

import io
import logging
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from sr_moo.images.decoded_image import DecodedImage
from sr_moo.images.exif import (
    EXIF_PREFIX,
    LONG,
    RATIONAL,
    SHORT,
    Directory,
    Exif,
    parse_tiff_structure,
    read_tiff_structure,
)
from sr_moo.images.peaks import convert_to_rgb, detect_peak
from sr_moo.images.tiff_tags import open_main_page
from sr_moo.images.xmp import update_xmp

log = logging.getLogger(__name__)

MAX_JPEG_EXIF_BYTES = 65533 - len(EXIF_PREFIX)
_THUMBNAIL_SIDE = 160
# The other tags of a main IFD describe how the pixels are stored.
_DESCRIPTIVE_TAGS = {
    *(Base.DocumentName, Base.ImageDescription, Base.Make, Base.Model, Base.PageName, Base.Software, Base.DateTime),
    *(Base.Artist, Base.HostComputer, Base.Rating, Base.RatingPercent, Base.Copyright, IFD.Exif, IFD.GPSInfo),
    *(Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject),
}
_RESOLUTION_UNITS = {"none": 1, "inch": 2, "centimeter": 3}
# TIFF descriptions that declare the array's shape or pixel size: those of tifffile, ImageJ and OME-TIFF.
_LAYOUT_DESCRIPTIONS = b'{"shape"', b"shape=", b"ImageJ=", b"<?xml", b"<OME"


def update_metadata(image: DecodedImage, path: Path, scale: int) -> DecodedImage:
    """Return `image`, read from `path`, with the EXIF and XMP data for its output at `scale`. Warn if it is corrupt."""
    height, width = (scale * length for length in image.color.shape[:2])
    exif_data = xmp_data = None
    try:
        exif = _read_exif(image, path)
        if exif and any(tag in _DESCRIPTIVE_TAGS for tag in exif.root):
            _update_exif(exif, image, scale)
            exif_data = _serialize_with_thumbnail(exif, image.color)
    except (ValueError, struct.error) as error:
        log.warning("The EXIF data of %s is not copied, because %s.", path, error)
    try:
        if image.source_xmp:
            xmp_data = update_xmp(image.source_xmp, width, height, scale, image.was_reoriented)
    except ValueError as error:
        log.warning("The XMP data of %s is not copied, because %s.", path, error)
    return replace(image, exif=exif_data, xmp=xmp_data)


def select_descriptive_tags(directory: Directory) -> Directory:
    """Return the entries of the main IFD `directory` that do not depend on how the pixels are stored."""
    return {tag: entry for tag, entry in directory.items() if tag in _DESCRIPTIVE_TAGS}


def _read_exif(image: DecodedImage, path: Path) -> Exif | None:
    if image.format_name != "TIFF":
        return parse_tiff_structure(image.source_exif.removeprefix(EXIF_PREFIX)) if image.source_exif else None
    with open_main_page(path) as (page, _):
        exif = read_tiff_structure(path, page.offset)
        if page.description.encode().startswith(_LAYOUT_DESCRIPTIONS):
            exif.root.pop(Base.ImageDescription, None)
        if page.software == "tifffile.py":  # written by default, so the file has no metadata of its own
            exif.root.pop(Base.Software, None)
    orientation = {tag: entry for tag, entry in exif.root.items() if tag == Base.Orientation}
    return replace(exif, root=select_descriptive_tags(exif.root) | orientation, has_thumbnail=False)


def _update_exif(exif: Exif, image: DecodedImage, scale: int) -> None:
    root, camera = exif.root, exif.get_child(IFD.Exif)
    is_transposed = image.was_reoriented and exif.decode_numbers(root.get(Base.Orientation)) in ([5], [6], [7], [8])
    if image.format_name == "AVIF":  # its decoder applies a rotation that the container declares
        stored_width = exif.decode_numbers(camera.get(Base.ExifImageWidth))
        is_transposed = stored_width not in ([], [image.color.shape[1]])
    root[Base.Orientation] = exif.encode_numbers(SHORT, 1)
    height, width = (exif.encode_numbers(LONG, scale * length) for length in image.color.shape[:2])
    camera.update({Base.ExifImageWidth: width, Base.ExifImageHeight: height})
    if Base.ImageWidth in root:
        root.update({Base.ImageWidth: width, Base.ImageLength: height})
    if image.resolution:
        root[Base.XResolution] = exif.encode_numbers(RATIONAL, scale * image.resolution.x)
        root[Base.YResolution] = exif.encode_numbers(RATIONAL, scale * image.resolution.y)
        root[Base.ResolutionUnit] = exif.encode_numbers(SHORT, _RESOLUTION_UNITS[image.resolution.unit])

    # Photogrammetry derives the sensor's size from these and the pixel dimensions.
    focal_plane_tags = [Base.FocalPlaneXResolution, Base.FocalPlaneYResolution]
    densities = [exif.decode_numbers(camera.pop(tag, None)) for tag in focal_plane_tags]
    for tag, values in zip(focal_plane_tags, densities[::-1] if is_transposed else densities, strict=True):
        if values:
            camera[tag] = exif.encode_numbers(RATIONAL, scale * values[0])
    for position_tag in (0x9214, 0xA214):  # SubjectArea and SubjectLocation, in stored pixels
        coordinates = [scale * value for value in exif.decode_numbers(camera.pop(position_tag, None))]
        if coordinates and max(coordinates) < 2**16 and not image.was_reoriented:
            camera[position_tag] = exif.encode_numbers(SHORT, *coordinates)


def _serialize_with_thumbnail(exif: Exif, pixels: np.ndarray) -> bytes:
    """Serialize `exif`, with a new thumbnail of the upright `pixels` if it had one and a JPEG segment can hold it."""
    if not exif.has_thumbnail:
        return exif.serialize()
    stride = max(max(pixels.shape[:2]) // (4 * _THUMBNAIL_SIDE), 1)
    subsampled = pixels[::stride, ::stride]
    thumbnail = Image.fromarray(convert_to_rgb(subsampled, detect_peak(subsampled)))
    thumbnail.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    thumbnail.save(buffer, "JPEG")
    serialized = exif.serialize(buffer.getvalue())
    return serialized if len(serialized) <= MAX_JPEG_EXIF_BYTES else exif.serialize()
