"""Bands, frames, resolution, color spaces and variants of image files."""

import io
import struct

import numpy as np
import pytest
import pyvips
import tifffile
from helpers import make_photo, save_with_pillow
from PIL import ExifTags, Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from sr_moo import InputError
from sr_moo.data.dataset import load_images
from sr_moo.images import read_rgb, upscale_bicubic
from sr_moo.images.reading import read_image
from sr_moo.images.writing import write_image


def upscale_file(source, name="out.tif"):
    output_path = source.with_name(name)
    write_image(read_image(source).upscale(2, lambda plane: upscale_bicubic(plane, 2)), output_path)
    return output_path


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize(
    ("photometric", "extras"),
    [("rgb", [0]), ("rgb", [0, 0]), ("rgb", [2, 0]), ("minisblack", [0]), ("minisblack", [0, 0])],
)
def test_every_band_keeps_its_values_and_its_sample_type(tmp_path, photometric, extras, planar):
    band_count = len(extras) + (3 if photometric == "rgb" else 1)
    pixels = np.dstack([make_photo(0), make_photo(1)])[..., :band_count].astype(np.uint16) * 16 + 1
    if extras[-1] == 0:
        pixels[:, 40:, -1] = 0  # zeros in an unspecified band are data, not transparency
    stored = pixels if planar == "contig" else np.moveaxis(pixels, 2, 0)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric=photometric, extrasamples=extras, planarconfig=planar)
    with tifffile.TiffFile(upscale_file(tmp_path / "a.tif")) as file:
        assert np.array_equal(file.asarray(), upscale_bicubic(pixels, 2))
        assert (file.pages.first.photometric.name.lower(), list(file.pages.first.extrasamples)) == (photometric, extras)
    with pytest.raises(InputError, match="extra bands"):
        upscale_file(tmp_path / "a.tif", "out.png")


@pytest.mark.parametrize(("channels", "bands"), [(3, [3, 1, 1]), (1, [1] * 5)])
def test_every_band_is_in_the_training_set(tmp_path, images, channels, bands):
    pixels = np.dstack([make_photo(0), make_photo(1)[..., :2]])
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=[0, 0], planarconfig="contig")
    planes = [hr for _, hr in load_images(tmp_path, images["val"], 2, 16, channels=channels)[0]]
    assert [plane.shape[2] for plane in planes] == bands
    assert np.array_equal(np.dstack(planes), pixels)


def test_multipage_tiff_is_rejected_and_previews_are_not_counted(tmp_path, images):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(make_photo())
        file.write(make_photo()[::4, ::4], subfiletype=1)
    assert read_image(tmp_path / "a.tif").frame_count == 1
    tifffile.imwrite(tmp_path / "a.tif", np.array([make_photo(0), make_photo(1)]))
    with pytest.raises(InputError, match="holds 2 pages"):
        load_images(tmp_path, images["val"], 2, 16)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"resolution": (20_000, 10_000), "resolutionunit": "centimeter"}, (40_000, 20_000, 3)),
        ({"resolution": (300, 300), "resolutionunit": "inch"}, (600, 600, 2)),
        ({"resolution": (300, 100), "resolutionunit": "inch", "extratags": [(274, "H", 1, 6)]}, (200, 600, 2)),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um"}}, (40_000, 40_000, 3)),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25}}, (40_000, 80_000, 3)),
        ({"resolution": (0, 0), "resolutionunit": "inch"}, (1, 1, 1)),
        ({}, (1, 1, 1)),
    ],
)
def test_the_pixel_size_is_divided_by_the_scale(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", make_photo()[..., 1], **options)
    with tifffile.TiffFile(upscale_file(tmp_path / "a.tif")) as file:
        assert (*file.pages.first.resolution, file.pages.first.resolutionunit) == pytest.approx(expected)


def read_dpi(path):
    with Image.open(path) as image:
        exif = image.getexif()
        return (exif[282], exif[283]) if image.format in ("JPEG", "WEBP") else image.info["dpi"]


@pytest.mark.parametrize("dpi", [(72, 72), (300, 150)])
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp", "webp", "avif"])
def test_dpi_is_multiplied_by_the_scale(tmp_path, suffix, dpi):
    exif = Image.Exif()
    exif.update({282: dpi[0], 283: dpi[1], 296: 2})
    options = {"exif": exif} if suffix in ("webp", "avif") else {"dpi": dpi}
    source = save_with_pillow(make_photo(0, 16, 16), tmp_path / f"a.{suffix}", **options)
    for output_suffix in ("png", "jpg", "tif", "bmp", "webp"):
        assert read_dpi(upscale_file(source, f"out.{output_suffix}")) == pytest.approx(np.multiply(dpi, 2), abs=0.1)


def test_lab_is_read_and_written_as_rgb(tmp_path):
    source = save_with_pillow(Image.fromarray(make_photo()).convert("LAB"), tmp_path / "lab.tif")
    assert np.abs(read_rgb(upscale_file(source, "out.png")) - upscale_bicubic(make_photo(), 2).astype(int)).mean() < 3
    assert read_image(source).profile is None


def test_tiff_with_one_large_strip_is_decoded(tmp_path):
    pixels = np.resize(make_photo(), (3000, 6000, 3))
    options = {"compression": "zlib", "compressionargs": {"level": 0}, "rowsperstrip": 3000}
    tifffile.imwrite(tmp_path / "strip.tif", pixels, **options)
    assert np.array_equal(read_rgb(tmp_path / "strip.tif"), pixels)


@pytest.mark.parametrize(("tag", "value"), [("Compression", 34712), ("BitsPerSample", 12)])
def test_unsupported_encoding_is_not_reported_as_corrupt(tmp_path, tag, value):
    tifffile.imwrite(tmp_path / "a.tif", make_photo()[..., 1].astype(np.uint16))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        file.pages.first.tags[tag].overwrite(value)
    with pytest.raises(InputError, match="cannot be decoded"):
        read_image(tmp_path / "a.tif")


def write_tiff_with_subifd(path, first_image, second_image, preview_index=None):
    with tifffile.TiffWriter(path) as file:
        file.write(first_image, subifds=1, subfiletype=int(preview_index == 0), metadata=None)
        file.write(second_image, subfiletype=int(preview_index == 1), metadata=None)


def test_frames_are_counted_in_every_container(tmp_path):
    first, *others = frames = [Image.fromarray(make_photo(index, 32, 32)) for index in range(3)]
    stack = np.stack(frames)[..., 0]
    for suffix in ("png", "gif", "webp", "avif", "tif", "mpo"):
        first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=others)
    first.save(tmp_path / "stereo.jpg", "MPO", save_all=True, append_images=others)
    first.save(tmp_path / "default.png", save_all=True, append_images=others, default_image=True)
    first.save(tmp_path / "a.ico", sizes=[(8, 8), (16, 16), (32, 32)])
    (tmp_path / "a.ppm").write_bytes(save_with_pillow(first, tmp_path / "a.ppm").read_bytes() * 3)
    tifffile.imwrite(tmp_path / "imagej.tif", stack, imagej=True, truncate=True, metadata={"axes": "ZYX"})
    tifffile.imwrite(tmp_path / "shaped.tif", stack, truncate=True, photometric="minisblack")
    tifffile.imwrite(tmp_path / "volume.tif", stack, volumetric=True, tile=(16, 16, 16), photometric="minisblack")
    frame_counts = {path.name: read_image(path).frame_count for path in tmp_path.iterdir()}
    assert frame_counts == dict.fromkeys(frame_counts, 3)
    write_tiff_with_subifd(tmp_path / "sub.tif", make_photo(0), make_photo(1))
    assert read_image(tmp_path / "sub.tif").frame_count == 2


@pytest.mark.parametrize("preview_index", [0, 1])
def test_the_main_image_is_read_and_not_its_preview(tmp_path, preview_index):
    images = [make_photo()[::4, ::4] if index == preview_index else make_photo() for index in range(2)]
    write_tiff_with_subifd(tmp_path / "sub.tif", *images, preview_index)
    with tifffile.TiffWriter(tmp_path / "pages.tif") as file:
        for index, image in enumerate(images):
            file.write(image, subfiletype=int(index == preview_index))
    for decoded in map(read_image, tmp_path.iterdir()):
        assert decoded.frame_count == 1
        assert np.array_equal(decoded.color, make_photo())


def test_a_depth_map_is_not_a_frame(tmp_path):
    depth_map = Image.fromarray(make_photo()[::2, ::2, 0])
    decoded = read_image(
        save_with_pillow(make_photo(), tmp_path / "a.jpg", format="MPO", save_all=True, append_images=[depth_map])
    )
    assert (decoded.frame_count, decoded.auxiliary_count) == (1, 1)


def test_an_ultra_hdr_jpeg_keeps_its_highlights(tmp_path):
    linear = pyvips.Image.new_from_array((make_photo() / np.float32(255)) ** 2 * 4, interpretation="scrgb")
    linear.uhdrsave(tmp_path / "a.jpg")
    paths = tmp_path / "a.jpg", upscale_file(tmp_path / "a.jpg", "out.jpg")
    before, after = (pyvips.Image.uhdrload(path).uhdr2scRGB() for path in paths)
    assert read_image(paths[0]).frame_count == 1 and after.width == 2 * before.width
    assert after.max() > 1.5 and after.avg() == pytest.approx(before.avg(), rel=0.03)


@pytest.mark.parametrize("suffix", ["ppm", "jp2", "j2k", "tga", "pcx", "qoi", "sgi", "dib", "apng"])
def test_lossless_formats_are_decoded_exactly(tmp_path, suffix):
    assert np.array_equal(read_rgb(save_with_pillow(make_photo(), tmp_path / f"a.{suffix}")), make_photo())


@pytest.mark.parametrize(("name", "format_name"), [("a.png", "BMP"), ("a.bmp", "PNG"), ("a.jpg", "TIFF")])
def test_the_signature_overrides_the_suffix(tmp_path, name, format_name):
    assert np.array_equal(read_rgb(save_with_pillow(make_photo(), tmp_path / name, format=format_name)), make_photo())


def test_sixteen_bits_are_never_reduced_to_eight(tmp_path):
    pixels = make_photo().astype(np.uint16) * 250
    for suffix in ("pgm", "jp2"):
        assert np.array_equal(
            read_image(save_with_pillow(pixels[..., 0], tmp_path / f"a.{suffix}")).color, pixels[..., :1]
        )
    (tmp_path / "a.ppm").write_bytes(b"P6 80 72 65535\n" + pixels.astype(">u2").tobytes())
    for path in (tmp_path / "a.ppm", save_with_pillow(make_photo(), tmp_path / "a.sgi", bpc=2)):
        with pytest.raises(InputError, match="more than 8 bits"):
            read_image(path)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"photometric": "minisblack", "extrasamples": ["assocalpha"]}, 199),
        ({"photometric": "miniswhite", "extrasamples": ["unassalpha"]}, 155),
    ],
)
def test_planar_gray_is_read_as_interleaved(tmp_path, tags, expected, dtype):
    level = np.iinfo(dtype).max // 255
    planes = [np.full((20, 24), value * level, dtype) for value in (100, 128)]
    for config, pixels in (("separate", np.stack(planes)), ("contig", np.dstack(planes))):
        tifffile.imwrite(tmp_path / "a.tif", pixels, planarconfig=config, **tags)
        decoded = read_image(tmp_path / "a.tif")
        assert decoded.color / level == pytest.approx(np.full((20, 24, 1), expected), abs=1)
        assert (decoded.alpha == 128 * level).all()


def encode_lzw(data):
    """Encode literal codes only, with a clear code before the code width would grow."""
    codes = [code for start in range(0, len(data), 200) for code in (256, *data[start : start + 200])]
    return np.packbits([int(bit) for code in [*codes, 257] for bit in f"{code:09b}"]).tobytes()


def test_planar_lzw_and_planar_tiles_are_decoded(tmp_path):
    planes = np.moveaxis(make_photo(0, 20, 24), 2, 0)
    strips = (encode_lzw(plane[start : start + 8].tobytes()) for plane in planes for start in (0, 8, 16))
    options = {"photometric": "minisblack", "planarconfig": "separate", "compression": "zlib", "rowsperstrip": 8}
    tifffile.imwrite(tmp_path / "lzw.tif", strips, shape=planes.shape, dtype=np.uint8, **options)
    with tifffile.TiffFile(tmp_path / "lzw.tif", mode="r+") as file:
        file.pages.first.tags["Compression"].overwrite(5)
    tifffile.imwrite(tmp_path / "tiles.tif", planes, photometric="rgb", planarconfig="separate", tile=(16, 16))
    for path in tmp_path.iterdir():
        assert np.array_equal(np.dstack(read_image(path).get_filled_planes()), make_photo(0, 20, 24))


def save_with_chunks(pixels, path, chunks):
    info = PngInfo()
    for chunk_type, data in chunks.items():
        info.add(chunk_type, data)
    return save_with_pillow(pixels, path, pnginfo=info)


def render_srgb(path):
    """Return the first pixel of `path` as a color-managed viewer displays it, computed by Little CMS."""
    with Image.open(path) as image:
        if profile := image.info.get("icc_profile"):
            image = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
        return image.convert("RGB").getpixel((0, 0))


LINEAR = {b"gAMA": struct.pack(">I", 100_000)}
P3_PRIMARIES = {b"cHRM": struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)}


# The expected values follow from the sRGB transfer function and the P3 matrices of CSS Color 4.
@pytest.mark.parametrize(
    ("chunks", "color", "expected"),
    [
        (LINEAR, (128, 55, 13), (188, 128, 64)),
        (LINEAR, 55, (128, 128, 128)),
        (P3_PRIMARIES, (200, 100, 50), (215, 93, 31)),
        ({b"cICP": bytes([12, 13, 0, 1])} | LINEAR, (200, 100, 50), (215, 93, 31)),
        ({b"sRGB": b"\0"} | LINEAR, (200, 100, 50), (200, 100, 50)),
        ({b"gAMA": struct.pack(">I", 45455)}, (200, 100, 10), (200, 100, 10)),
    ],
)
def test_png_color_chunks_apply_in_every_format(tmp_path, chunks, color, expected):
    source = save_with_chunks(Image.new("L" if color == 55 else "RGB", (8, 8), color), tmp_path / "a.png", chunks)
    for suffix in ("jpg", "tif", "webp"):
        assert render_srgb(upscale_file(source, f"out.{suffix}")) == pytest.approx(expected, abs=2), suffix
    content = upscale_file(source, "out.png").read_bytes()
    assert all(chunk_type + data in content for chunk_type, data in chunks.items())
    if color == expected:
        assert render_srgb(upscale_file(source, "out.bmp")) == expected
    else:
        with pytest.raises(InputError, match="color profile"):
            upscale_file(source, "out.bmp")


def test_an_hdr_transfer_function_needs_png(tmp_path):
    source = save_with_chunks(make_photo(), tmp_path / "a.png", {b"cICP": bytes([9, 16, 0, 1])})
    with pytest.raises(InputError, match=r"transfer 16\). Write a \.png file"):
        upscale_file(source, "out.tif")


def test_a_gray_profile_applies_in_webp(tmp_path):
    gray_path = upscale_file(save_with_chunks(Image.new("L", (8, 8), 55), tmp_path / "a.png", LINEAR))
    assert render_srgb(upscale_file(gray_path, "out.webp")) == pytest.approx((128, 128, 128), abs=1)


def test_color_spaces_without_a_profile_are_kept(tmp_path):
    image = Image.new("RGB", (8, 8), (200, 100, 50))
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: "R03"}}
    adobe_rgb = save_with_pillow(image, tmp_path / "a.jpg", exif=exif, quality=100)
    assert render_srgb(upscale_file(adobe_rgb)) == pytest.approx((227, 100, 42), abs=2)
    avif = save_with_pillow(image, tmp_path / "a.avif", quality=100)
    avif.write_bytes(avif.read_bytes().replace(b"nclx\0\x01", b"nclx\0\x0c"))
    assert render_srgb(upscale_file(avif)) == pytest.approx((215, 93, 31), abs=3)


def test_a_bmp_profile_is_kept(tmp_path):
    profile = bytes(pyvips.Image.profile_load("p3"))
    header = struct.pack("<IiiHH40x4s52xII4x", 124, 1, 1, 1, 24, b"DEBM", 128, len(profile))
    (tmp_path / "a.bmp").write_bytes(struct.pack("<2s8xI", b"BM", 138) + header + bytes([50, 100, 200, 0]) + profile)
    assert render_srgb(upscale_file(tmp_path / "a.bmp")) == pytest.approx((215, 93, 31), abs=2)
