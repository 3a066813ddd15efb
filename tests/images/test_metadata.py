"""The EXIF and XMP data of `upscale`'s outputs, which Pillow and tifffile write and read back."""

import io
import struct

import numpy as np
import pytest
import pyvips
import tifffile
from helpers import make_photo, save_with_pillow
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import IFDRational

import sr_moo
from sr_moo.images import read_rgb
from sr_moo.images.decoded_image import DecodedImage
from sr_moo.images.metadata import update_metadata

XMP = """<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description
 xmlns:tiff="http://ns.adobe.com/tiff/1.0/" xmlns:exif="http://ns.adobe.com/exif/1.0/"
 xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
 xmlns:GCamera="http://ns.google.com/photos/1.0/camera/" xmlns:GPano="http://ns.google.com/photos/1.0/panorama/"
 tiff:Orientation="{orientation}" GCamera:MotionPhoto="1" GPano:FullPanoWidthPixels="40">
<exif:PixelXDimension>40</exif:PixelXDimension><dc:source>Été &amp; co</dc:source><xmp:Thumbnails>old</xmp:Thumbnails>
</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>"""
MAKER_NOTE = b"maker note with absolute offsets"


def make_exif(orientation=1):
    exif = Image.Exif()
    exif.update({Base.Make: "Camera", Base.Orientation: orientation, Base.XResolution: 300, Base.YResolution: 300})
    exif[IFD.Exif] = {
        Base.DateTimeOriginal: "2020:02:03 04:05:06",
        Base.MakerNote: MAKER_NOTE,
        Base.ExifImageWidth: 40,
        Base.ExifImageHeight: 24,
        Base.FocalPlaneXResolution: IFDRational(1000),
        Base.FocalPlaneYResolution: IFDRational(500),
    }
    exif[IFD.GPSInfo] = {GPS.GPSLatitude: (48.0, 51.0, 29.5)}
    return exif


def save_photo(path, orientation=1):
    exif, xmp = make_exif(orientation), XMP.format(orientation=orientation).encode()
    if path.suffix == ".tif":
        exif[700] = xmp
    return save_with_pillow(make_photo(0, 24, 40), path, exif=exif.tobytes(), xmp=xmp)


def upscale_photo(source, suffix):
    return sr_moo.upscale("swift", source, source.with_name(f"large{suffix}"), keep_metadata=True).outputs[0]


@pytest.mark.parametrize(
    ("source_suffix", "suffix"),
    [(".jpg", ".jpg"), (".jpg", ".tif"), (".tif", ".png"), (".webp", ".webp"), (".avif", ".jpg")],
)
def test_exif_and_xmp_are_kept_for_the_upright_output(tmp_path, source_suffix, suffix):
    with Image.open(upscale_photo(save_photo(tmp_path / f"a{source_suffix}", orientation=6), suffix)) as image:
        exif, xmp = image.getexif(), image.info["xmp"].decode()
        camera, position = exif.get_ifd(IFD.Exif), exif.get_ifd(IFD.GPSInfo)
        assert (exif[Base.Make], exif.get(Base.Orientation, 1), exif[Base.XResolution]) == ("Camera", 1, 600)
        assert image.size == (48, 80)
    assert (camera[Base.DateTimeOriginal], camera[Base.MakerNote]) == ("2020:02:03 04:05:06", MAKER_NOTE)
    assert (camera[Base.ExifImageWidth], camera[Base.ExifImageHeight]) == (48, 80)
    assert (camera[Base.FocalPlaneXResolution], camera[Base.FocalPlaneYResolution]) == (1000, 2000)
    assert position[GPS.GPSLatitude] == (48, 51, 29.5)
    assert all(text in xmp for text in ('Orientation="1"', "Dimension>48<", "Été &amp; co", '<?xpacket end="w"?>'))
    assert "MotionPhoto" not in xmp and "Thumbnails" not in xmp


def test_png_metadata_is_read_and_panorama_pixels_are_scaled(tmp_path):
    first_output = upscale_photo(save_photo(tmp_path / "a.jpg"), ".png")
    with Image.open(upscale_photo(first_output, ".jpg")) as image:
        assert image.getexif()[Base.Make] == "Camera" and b'FullPanoWidthPixels="160"' in image.info["xmp"]


def test_thumbnail_is_upright_and_the_maker_note_does_not_move(tmp_path):
    stored = pyvips.Image.new_from_file(save_photo(tmp_path / "a.jpg", orientation=6)).copy()
    stored.set_type(pyvips.GValue.blob_type, "jpeg-thumbnail-data", stored.jpegsave_buffer(keep=0))
    stored.jpegsave(tmp_path / "b.jpg")
    with Image.open(tmp_path / "b.jpg") as before, Image.open(upscale_photo(tmp_path / "b.jpg", ".jpg")) as after:
        assert after.info["exif"].index(MAKER_NOTE) == before.info["exif"].index(MAKER_NOTE)
    thumbnail_data = pyvips.Image.new_from_file(tmp_path / "large.jpg").get("jpeg-thumbnail-data")
    thumbnail = np.asarray(Image.open(io.BytesIO(thumbnail_data)))
    assert np.abs(thumbnail - read_rgb(tmp_path / "b.jpg").astype(int)).mean() < 6


def test_ultra_hdr_keeps_its_gain_map_beside_the_metadata(tmp_path):
    linear = pyvips.Image.new_from_array((make_photo() / np.float32(255)) ** 2 * 4, interpretation="scrgb").copy()
    linear.set_type(pyvips.GValue.gstr_type, "exif-ifd0-Make", "Camera (Camera, ASCII, 7 components, 7 bytes)")
    linear.uhdrsave(tmp_path / "a.jpg")
    output = upscale_photo(tmp_path / "a.jpg", ".jpg")
    assert pyvips.Image.uhdrload(output).uhdr2scRGB().max() > 1.5
    with Image.open(output) as image:
        assert image.getexif()[Base.Make] == "Camera"
        assert sum(entry["Size"] for entry in image._getmp()[0xB002]) == output.stat().st_size


def test_big_endian_exif_is_kept_in_a_16_bit_tiff_but_a_layout_description_is_not(tmp_path):
    pixels = make_photo().astype(np.uint16) * 256
    tifffile.imwrite(tmp_path / "a.tif", pixels, byteorder=">", bigtiff=True, extratags=[(Base.Artist, 2, 0, "Artist")])
    with tifffile.TiffFile(upscale_photo(tmp_path / "a.tif", ".tif")) as file:
        assert file.pages.first.tags["Artist"].value == "Artist" and not file.pages.first.description
        assert np.abs(file.asarray()[::2, ::2].astype(int) - pixels).mean() < 1500


@pytest.mark.filterwarnings("ignore:Corrupt EXIF data")
def test_metadata_is_omitted_by_default_and_reported_if_it_cannot_be_kept(tmp_path, caplog):
    sr_moo.upscale("swift", save_photo(tmp_path / "a.jpg"), tmp_path / "default.jpg")
    with Image.open(tmp_path / "default.jpg") as image:
        assert Base.Make not in image.getexif() and "xmp" not in image.info and not caplog.text
    upscale_photo(tmp_path / "a.jpg", ".bmp")
    assert "bytes of EXIF data" in caplog.text and "bytes of XMP data" in caplog.text
    upscale_photo(
        save_with_pillow(make_photo(), tmp_path / "b.jpg", xmp=b"<a>", exif=b"Exif\0\0II*\0\xff\xff\0\0"), ".png"
    )
    assert "The EXIF data of" in caplog.text and "The XMP data of" in caplog.text


@given(st.lists(st.tuples(st.integers(6, 250), st.integers(0, 255)), max_size=6), st.integers(0, 300))
def test_corrupt_exif_never_raises(changes, length):
    data = bytearray(make_exif(6).tobytes())
    for offset, value in changes:
        struct.pack_into("B", data, offset, value)
    image = DecodedImage(np.zeros((4, 4, 3), np.uint8), source_exif=bytes(data[: len(data) - length]))
    updated = update_metadata(image, "a.jpg", 2)
    assert updated.exif is None or updated.exif.startswith((b"II*\0", b"MM\0*"))
