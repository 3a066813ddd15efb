"""The TIFF metadata that libvips omits: the meaning of bands and pages, and the physical pixel size."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import pyvips

from sr_moo.images.decoded_image import Resolution

if TYPE_CHECKING:
    from tifffile import TiffPage

_MICRONS_PER_UNIT = {
    **dict.fromkeys(["um", "µm", "μm", "\\u00B5m", "micron", "microns"], 1),
    "pm": 1e-6,
    "Å": 1e-4,
    "nm": 1e-3,
    "mm": 1e3,
    "cm": 1e4,
    "inch": 25_400,
    "m": 1e6,
    "meter": 1e6,
}
_JPEG_TABLES = 347
XMP_TAG = 700


class TiffTags(NamedTuple):
    """The layout of the main image of a TIFF file.

    `alpha_index` counts from the first band after the color. `frame_count` excludes previews. `load_options` select
    the main image in libvips, and `size` is its width, height and band count. `needs_interleaving` is true for a
    planar gray image, whose bands libvips scrambles, and for a planar tiled one, which libvips rejects.
    """

    is_gray: bool
    alpha_index: int | None
    frame_count: int
    resolution: Resolution | None
    load_options: dict[str, int]
    needs_interleaving: bool
    size: tuple[int, int, int]
    xmp: bytes | None


@contextmanager
def open_main_page(path: Path) -> Iterator[tuple[TiffPage, int]]:
    """Yield the first image in `path` that is not a preview, and the number of such images, in pages and SubIFDs."""
    import tifffile  # slow to import

    with tifffile.TiffFile(path) as file:
        pages = [page.aspage() for page in file.pages]
        pages += [child.aspage() for page in pages if page.subifds for child in page.pages or ()]
        pages = [page for page in pages if not page.is_reduced] or [file.pages.first]
        frame_count = sum(page.imagedepth for page in pages)
        # These formats can store a whole stack after a single page.
        if frame_count == 1 and (file.is_imagej or file.is_shaped or file.is_stk) and file.series[0].is_truncated:
            frame_count = file.series[0].size // pages[0].size
        yield pages[0], frame_count


def read_tiff_tags(path: Path) -> TiffTags:
    """Return the layout of the main image of the TIFF file `path`."""
    import tifffile  # slow to import

    with open_main_page(path) as (page, frame_count):
        if page.dtype is None or page.dtype.kind == "c":
            raise ValueError(f"sample format {page.sampleformat} with {page.bitspersample} bits is not supported")
        is_gray = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.MINISWHITE)
        xmp = page.tags.valueof(XMP_TAG)
        return TiffTags(
            is_gray=is_gray,
            alpha_index=next((index for index, sample_type in enumerate(page.extrasamples) if sample_type), None),
            frame_count=frame_count,
            resolution=_parse_resolution(page.resolution, page.resolutionunit, page.description),
            load_options=dict(zip(("page", "subifd"), page.treeindex, strict=False)),
            needs_interleaving=page.axes == "SYX" and (is_gray or page.is_tiled),
            size=(page.imagewidth, page.imagelength, page.samplesperpixel),
            xmp=xmp.encode() if isinstance(xmp, str) else xmp,
        )


def interleave_planes(path: Path) -> bytes:
    """Return the main image of `path` as an interleaved TIFF file."""
    import tifffile  # slow to import

    buffer = io.BytesIO()
    with open_main_page(path) as (page, _):
        if page.bitspersample % 8:
            raise ValueError(f"planes of {page.bitspersample} bits are not supported")
        tifffile.imwrite(
            buffer,
            np.dstack([_decode_plane(page, index) for index in range(page.samplesperpixel)]),
            photometric=page.photometric,
            planarconfig="contig",
            extrasamples=page.extrasamples or None,
            iccprofile=page.iccprofile,
            extratags=[(274, "H", 1, page.tags.valueof("Orientation", 1), True)],
        )
    return buffer.getvalue()


def _decode_plane(page: TiffPage, index: int) -> np.ndarray:
    """Decode plane `index` of `page` as a separate file, with libvips. tifffile alone has no LZW or JPEG codec."""
    import tifffile  # slow to import

    segment_count = len(page.dataoffsets) // page.samplesperpixel
    selection = slice(index * segment_count, (index + 1) * segment_count)
    segments = page.parent.filehandle.read_segments(
        page.dataoffsets[selection], page.databytecounts[selection], sort=False
    )
    buffer = io.BytesIO()
    tifffile.imwrite(
        buffer,
        (cast("bytes | None", data) or b"" for data, _ in segments),
        shape=page.shape[1:],
        dtype=page.dtype,
        byteorder=page.parent.byteorder,
        compression="zlib",  # makes tifffile copy the encoded segments; the tag is corrected below
        predictor=page.predictor if page.compression != 1 else None,
        tile=page.tile,
        rowsperstrip=page.rowsperstrip,
        extratags=[(_JPEG_TABLES, 7, len(page.jpegtables), page.jpegtables, True)] if page.jpegtables else [],
    )
    buffer.seek(0)
    with tifffile.TiffFile(buffer) as file:
        file.pages.first.tags["Compression"].overwrite(page.compression)
    plane = pyvips.Image.tiffload_buffer(buffer.getvalue(), fail_on="error", unlimited=True)
    return plane.numpy().reshape(page.shape[1:])


def _parse_resolution(density: tuple[float, float], unit_code: int, description: str) -> Resolution | None:
    """Return the resolution in `description`, as OME-TIFF and ImageJ store it, or else `density` per `unit_code`."""
    ome_attributes = dict(re.findall(r'\bPhysicalSize([XY](?:Unit)?)="([^"]{1,40})"', description))
    pixel_microns = [
        float(ome_attributes[axis]) * _MICRONS_PER_UNIT.get(ome_attributes.get(f"{axis}Unit", "µm"), 0)
        for axis in "XY"
        if axis in ome_attributes
    ]
    if pixel_microns:
        return Resolution(1e4 / pixel_microns[0], 1e4 / pixel_microns[-1], "centimeter") if all(pixel_microns) else None
    imagej_unit = re.search(r"^unit=(.+)$", description, re.MULTILINE)
    if imagej_unit and imagej_unit[1] in _MICRONS_PER_UNIT:
        unit_microns = _MICRONS_PER_UNIT[imagej_unit[1]]
        return Resolution(density[0] * 1e4 / unit_microns, density[1] * 1e4 / unit_microns, "centimeter")
    if density == (1, 1):
        return None
    return Resolution(*density, {2: "inch", 3: "centimeter"}.get(unit_code, "none"))
