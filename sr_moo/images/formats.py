"""Identification of image and video formats by file signature and by suffix."""

import os
import re
from pathlib import Path


def _index_by_suffix(suffixes_by_format: dict[str, str]) -> dict[str, str]:
    return {f".{suffix}": name for name, suffixes in suffixes_by_format.items() for suffix in suffixes.split()}


_DATASET_FORMATS = _index_by_suffix(
    {
        "PNG": "png apng",
        "JPEG": "jpg jpeg jpe jfif",
        "TIFF": "tif tiff",
        "WebP": "webp",
        "GIF": "gif",
        "AVIF": "avif",
        "BMP": "bmp dib",
        "JPEG 2000": "jp2 j2k j2c jpc jpf jpx",
        "Netpbm": "pbm pgm ppm pnm",
        "TGA": "tga",
        "PCX": "pcx",
        "QOI": "qoi",
        "SGI": "sgi",
        "Sun raster": "ras",
    }
)
# These can be decoded, but in a dataset they are icons, drawings or the sources of other images.
_UPSCALE_ONLY_FORMATS = _index_by_suffix(
    {
        "JPEG": "mpo",
        "AVIF": "avifs",
        "PSD": "psd",
        "ICO": "ico",
        "DCX": "dcx",
        "XBM": "xbm",
        "XPM": "xpm",
        "SVG": "svg",
    }
)
_VIDEO_FORMATS = _index_by_suffix(
    {
        "MP4 video": "mp4 m4v 3gp",
        "QuickTime video": "mov",
        "Matroska video": "mkv",
        "WebM video": "webm",
        "AVI video": "avi",
        "MPEG video": "mpg mpeg mts m2ts vob",
        "Windows Media video": "wmv",
        "Flash video": "flv",
        "Ogg video": "ogv",
        "Y4M video": "y4m",
        "MXF video": "mxf",
    }
)
_UNSUPPORTED_FORMATS = _index_by_suffix(
    {
        "HEIF": "heic heics heif heifs hif",
        "JPEG XL": "jxl",
        "JPEG XR": "jxr wdp",
        "JPEG-LS": "jls",
        "OpenEXR": "exr",
        "PFM": "pfm",
        "PAM": "pam",
        "DDS": "dds",
        "KTX": "ktx ktx2",
        "BLP": "blp",
        "ICNS": "icns",
        "Windows cursor": "cur",
        "Windows metafile": "wmf emf",
        "EPS": "eps",
        "XCF": "xcf",
        "PSB": "psb",
        "Photo CD": "pcd",
        "DPX": "dpx",
        "DICOM": "dcm",
        "FITS": "fits",
        "NITF": "ntf nitf",
        "microscope image": "czi nd2 lif lsm svs ndpi",
        "camera raw": "3fr arw cr2 cr3 crw dng erf iiq kdc mrw nef nrw orf pef raf rw2 rwl sr2 srf srw x3f",
        "FLIC animation": "fli flc",
        "MNG animation": "mng",
    }
)
_FORMATS_BY_SUFFIX = _DATASET_FORMATS | _UPSCALE_ONLY_FORMATS | _VIDEO_FORMATS | _UNSUPPORTED_FORMATS
# The first match is used. No text file matches a signature by chance.
_SIGNATURES = {
    "Apple CgBI": rb"\x89PNG.{8}CgBI",
    "PNG": rb"\x89PNG\r\n",
    "JPEG-LS": rb"\xff\xd8\xff\xf7",
    "JPEG": rb"\xff\xd8\xff",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00\x00\x00",
    "JPEG 2000": rb"\x00\x00\x00\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"\x00\x00\x00\x0cJXL |\xff\x0a",
    "AVIF": rb"....ftyp(....){0,8}avi[fs]",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "QuickTime video": rb"....ftypqt",
    "MP4 video": rb"....ftyp(iso|mp4|avc1|M4V|3gp)",
    "AVI video": rb"RIFF....AVI ",
    "Matroska video": rb"\x1a\x45\xdf\xa3",
    "MPEG video": rb"G@[\x00\x11].{185}G",
    "PSD": rb"8BPS\x00\x01",
    "SGI": rb"\x01\xda[\x00\x01][\x01\x02]\x00",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)\n",
    "FITS": rb"SIMPLE  = {20}T",
    "DICOM": rb".{128}DICM\x02\x00",
}
_SIGNATURE_LENGTH = 189
# Overviews, masks, thumbnails and backups, which have the signature of an image or a video.
_SIDECAR_SUFFIXES = {".ovr", ".msk", ".thm", ".lrv", ".bak", ".m4a", ".mka"}

IMAGE_SUFFIXES = set(_DATASET_FORMATS)
# The FFmpeg muxer for each suffix of an output video.
VIDEO_MUXERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
SUPPORTED_FORMATS = {*_DATASET_FORMATS.values(), *_UPSCALE_ONLY_FORMATS.values()}


def identify_format(path: Path) -> str | None:
    """Return the name of the format of `path`, by its signature or else by its suffix, or None if neither is known."""
    suffix_format = _FORMATS_BY_SUFFIX.get(path.suffix.lower())
    with path.open("rb") as file:
        header = file.read(_SIGNATURE_LENGTH)
    matches = (name for name, signature in _SIGNATURES.items() if re.match(signature, header, re.DOTALL))
    signature_format = next(matches, None)
    # Camera raw and microscope formats are TIFF containers, of which a TIFF decoder would read only a part.
    if signature_format == "TIFF" and path.suffix.lower() in _UNSUPPORTED_FORMATS:
        return suffix_format
    if signature_format == "Matroska video" and suffix_format == "WebM video":
        return suffix_format
    return signature_format or suffix_format


def is_video(path: Path) -> bool:
    """Return whether `path` is a readable file in a video format."""
    return path.is_file() and os.access(path, os.R_OK) and identify_format(path) in _VIDEO_FORMATS.values()


def is_media_file(path: Path) -> bool:
    """Return whether `path` is an image or a video, in a supported format or not."""
    if path.suffix.lower() in _FORMATS_BY_SUFFIX:
        return True
    if path.suffix.lower() in _SIDECAR_SUFFIXES or not path.is_file():
        return False
    try:
        return identify_format(path) is not None
    except OSError:
        return False
