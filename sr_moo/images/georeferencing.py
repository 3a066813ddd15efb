"""Georeferencing in GeoTIFF tags and sidecar files, and its rescaling for an upscaled image."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from sr_moo.images.decoded_image import DecodedImage
from sr_moo.images.headers import read_leading_boxes
from sr_moo.images.tiff_tags import open_main_page
from sr_moo.utils.errors import InputError

_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _RPC = 33550, 33922, 34264, 50844
_GEO_KEYS, _GEO_DOUBLES, _GEO_ASCII, _GDAL_METADATA, _NO_DATA = 34735, 34736, 34737, 42112, 42113
_TAG_TYPES = {
    **dict.fromkeys([_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _RPC, _GEO_DOUBLES], "d"),
    **dict.fromkeys([_GEO_ASCII, _GDAL_METADATA, _NO_DATA], "s"),
    _GEO_KEYS: "H",
}
_PIXEL_IS_POINT = [1025, 0, 1, 2]  # the GeoKey entry GTRasterTypeGeoKey = RasterPixelIsPoint
_JP2_GEOREFERENCING = re.compile(rb"uuid\xb1\x4b\xf8\xbd\x08\x3d\x4b\x43|lbl gml\.data")
# A sidecar's name, as a template of its image's name.
_WORLD_FILES = "{stem}.{abbreviation}w", "{name}w", "{stem}.wld"
_PROJECTION_FILE, _GDAL_FILE = "{stem}.prj", "{name}.aux.xml"
_UNSUPPORTED_FILES = "{stem}.rpb", "{stem}_rpc.txt", "{name}.msk"


@dataclass(frozen=True)
class Georeference:
    """The georeferencing of one image.

    `tags` are arguments for tifffile's `extratags`. `sidecars` maps a name template to the file's content.
    """

    tags: list[tuple[int, str, int, Any]] = field(default_factory=list)
    sidecars: dict[str, bytes] = field(default_factory=dict)
    no_data: int | None = None
    source_files: list[Path] = field(default_factory=list)

    def get_sidecar_files(self, image_path: Path) -> dict[Path, bytes]:
        """Return the path and content of each sidecar of the image at `image_path`."""
        return {_get_sidecar_path(image_path, template): content for template, content in self.sidecars.items()}


def read_georeference(path: Path, image: DecodedImage, scale: int) -> Georeference:
    """Return the georeferencing of `image`, which was read from `path`, as it is after upscaling by `scale`."""
    files = _find_sidecars(path)
    unsupported = [file.name for template, file in files.items() if template in _UNSUPPORTED_FILES]
    if image.format_name == "JPEG 2000" and _JP2_GEOREFERENCING.search(read_leading_boxes(path)):
        unsupported.append("its JPEG 2000 boxes")
    if unsupported:
        raise InputError(
            f"{path} has geospatial data in {unsupported[0]}, which cannot be kept. Convert it to GeoTIFF."
        )
    try:
        tags = _read_tags(path) if image.format_name == "TIFF" else {}
        sidecars = {template: _rescale_sidecar(template, file, scale) for template, file in files.items()}
        no_data = _parse_no_data(tags, sidecars, image)
        georeference = Georeference(
            tags=[(code, _TAG_TYPES[code], len(value), value) for code, value in _rescale_tags(tags, scale).items()],
            sidecars={template: content for template, content in sidecars.items() if content},
            no_data=no_data,
            source_files=list(files.values()),
        )
    except (OSError, ValueError, KeyError, IndexError, ElementTree.ParseError) as error:
        names = ", ".join(file.name for file in [path, *files.values()])
        raise InputError(f"The georeferencing of {path} cannot be kept ({error}). Check {names}.") from error
    if image.was_reoriented and (georeference.tags or georeference.sidecars):
        raise InputError(f"{path} has both georeferencing and an orientation tag, which conflict. Remove the tag.")
    return georeference


def _parse_no_data(tags: dict[int, Any], sidecars: dict[str, bytes], image: DecodedImage) -> int | None:
    """Return the no-data value in `sidecars` or else in `tags`, or None if no sample of `image` can equal it."""
    values = set(re.findall(rb"<NoDataValue[^>]*>([^<]+)", sidecars.get(_GDAL_FILE, b"")))
    if len(values) > 1:
        raise ValueError("its bands have different no-data values")
    value = float(values.pop() if values else tags.get(_NO_DATA) or "nan")
    return int(value) if value.is_integer() and 0 <= value <= np.iinfo(image.color.dtype).max else None


def _get_sidecar_path(image_path: Path, template: str) -> Path:
    extension = image_path.suffix[1:]
    abbreviation = (extension[:1] + extension[-1:]).lower()
    return image_path.with_name(template.format(stem=image_path.stem, name=image_path.name, abbreviation=abbreviation))


def _find_sidecars(path: Path) -> dict[str, Path]:
    """Return the existing sidecars of `path` by name template. The part after the stem may be in upper case."""
    files = {}
    for template in (*_WORLD_FILES, _PROJECTION_FILE, _GDAL_FILE, *_UNSUPPORTED_FILES):
        file = _get_sidecar_path(path, template)
        upper_case_file = file.with_name(path.stem + file.name.removeprefix(path.stem).upper())
        for candidate in (file, upper_case_file):
            if candidate.is_file():
                files[template] = candidate
                break
    return files


def _read_tags(path: Path) -> dict[int, Any]:
    """Return the geospatial tags of `path`: text as bytes, and numbers as arrays."""
    tags: dict[int, Any] = {}
    with open_main_page(path) as (page, _):
        for tag in page.tags.values():
            if _TAG_TYPES.get(tag.code) == "s":
                # tifffile strips and decodes text, which would shift the offsets that GeoKeys point to.
                page.parent.filehandle.seek(tag.valueoffset)
                tags[tag.code] = page.parent.filehandle.read(tag.count).rstrip(b"\0")
            elif tag.code in _TAG_TYPES:
                tags[tag.code] = np.array(tag.value, _TAG_TYPES[tag.code]).ravel()
        has_direct_samples = page.photometric in (1, 2, 6) and page.bitspersample in (8, 16)
    if _NO_DATA in tags and not has_direct_samples:
        raise ValueError("its no-data value is not a gray or RGB level; expand it to RGBA")
    if _GDAL_METADATA in tags:
        tags[_GDAL_METADATA] = re.sub(rb'\s*<Item name="STATISTICS_[^<]*</Item>', b"", tags[_GDAL_METADATA])
        if b"<Item" not in tags[_GDAL_METADATA]:
            del tags[_GDAL_METADATA]
    return tags


def _rescale_tags(tags: dict[int, Any], scale: int) -> dict[int, Any]:
    """Return `tags` for raster coordinates that are `scale * coordinate + shift`."""
    tags = dict(tags)
    center_shift = (scale - 1) / 2  # applies where coordinate 0 is the first pixel's center, and not its corner
    keys = np.asarray(tags.get(_GEO_KEYS, []))
    shift = center_shift if _PIXEL_IS_POINT in keys[: len(keys) // 4 * 4].reshape(-1, 4).tolist() else 0
    if _TIE_POINTS in tags:
        points = tags[_TIE_POINTS].reshape(-1, 6).copy()
        points[:, :2] = points[:, :2] * scale + shift
        if _PIXEL_SCALE in tags and len(points) == 1:
            # Many readers assume that the tie point is at raster coordinate 0, so the model coordinate moves instead.
            points[0, :2] -= shift
            points[0, 3:5] -= shift * tags[_PIXEL_SCALE][:2] / scale * [1, -1]
        tags[_TIE_POINTS] = points.ravel()
    if _PIXEL_SCALE in tags:
        tags[_PIXEL_SCALE] = np.r_[tags[_PIXEL_SCALE][:2] / scale, tags[_PIXEL_SCALE][2:]]
    if _TRANSFORMATION in tags:
        to_output = np.diag([scale, scale, 1.0, 1.0])
        to_output[:2, 3] = shift
        tags[_TRANSFORMATION] = (tags[_TRANSFORMATION].reshape(4, 4) @ np.linalg.inv(to_output)).ravel()
    if _RPC in tags:
        tags[_RPC] = coefficients = tags[_RPC].copy()
        coefficients[2:4] = coefficients[2:4] * scale + center_shift  # LINE_OFF and SAMP_OFF
        coefficients[7:9] *= scale  # LINE_SCALE and SAMP_SCALE
    return {code: value if isinstance(value, bytes) else value.tolist() for code, value in tags.items()}


def _rescale_sidecar(template: str, file: Path, scale: int) -> bytes:
    content = file.read_bytes()
    if template == _PROJECTION_FILE:
        return content
    return _rescale_gdal_file(content, scale) if template == _GDAL_FILE else _rescale_world_file(content, scale)


def _rescale_world_file(content: bytes, scale: int) -> bytes:
    """Rescale the column step, the row step and the first pixel's center, each an x and a y."""
    numbers = [float(word) for word in content.decode("utf-8-sig").replace(",", ".").split()[:6]]
    if len(numbers) < 6:
        raise ValueError(f"its world file has {len(numbers)} numbers, where 6 are expected")
    vectors = np.reshape(numbers, (3, 2))
    vectors[:2] /= scale
    vectors[2] -= vectors[:2].sum(0) * (scale - 1) / 2
    return "".join(f"{number!r}\n" for number in vectors.ravel().tolist()).encode()


def _rescale_gdal_file(content: bytes, scale: int) -> bytes:
    """Rescale GDAL's auxiliary XML and remove its statistics. Return no bytes if it has no georeferencing."""
    root = ElementTree.fromstring(content)
    for domain in ("RPC", "GEOLOCATION", "xml:ESRI"):
        if root.find(f"Metadata[@domain='{domain}']") is not None and root.find("GeoTransform") is None:
            raise ValueError(f"the metadata domain {domain} is not supported; convert the image to GeoTIFF")
    if all(root.find(f".//{tag}") is None for tag in ("SRS", "GeoTransform", "GCP", "NoDataValue", "Scale")):
        return b""
    for transform in root.iter("GeoTransform"):
        numbers = np.array((transform.text or "").split(","), float).reshape(2, 3) / [1, scale, scale]
        transform.text = ", ".join(map(repr, numbers.ravel().tolist()))
    for point in root.iter("GCP"):
        for axis in ("Pixel", "Line"):
            point.set(axis, repr(float(point.attrib[axis]) * scale))
    for parent in list(root.iter()):
        for child in list(parent):
            is_statistic = child.tag == "Histograms" or child.get("key", "").startswith("STATISTICS_")
            if is_statistic or child.get("domain") in ("IMAGE_STRUCTURE", "RPC", "GEOLOCATION"):
                parent.remove(child)
    return ElementTree.tostring(root)
