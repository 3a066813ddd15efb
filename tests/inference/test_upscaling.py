"""`upscale` on files and directories."""

import json
import os
import struct
import zlib

import numpy as np
import pytest
import pyvips
import tifffile
import torch
from helpers import make_photo, save_with_pillow
from PIL import Image, ImageCms, ImageOps

import sr_moo
from sr_moo import InputError
from sr_moo.data.task import ImageTask
from sr_moo.images import read_rgb
from sr_moo.images.output_manifest import MANIFEST_NAME
from sr_moo.images.reading import read_image
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.utils.errors import OutputRangeError

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def render_with_pillow(path):
    """Render `path` upright over gray with Pillow, which is independent of the library that wrote it."""
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I"):
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", upright.size, "gray"), upright.convert("RGBA"))


def assert_output_matches_source(source, output, tolerance):
    source_image, output_image = render_with_pillow(source), render_with_pillow(output)
    assert output_image.size == (source_image.width * 2, source_image.height * 2), source.name
    assert np.abs(np.asarray(output_image.reduce(2), float) - np.asarray(source_image)).mean() < tolerance, source.name


def test_outputs_keep_their_mode_and_icc_profile(model, tmp_path):
    rgb, source, out = make_photo(0, 30, 41), tmp_path / "in", tmp_path / "out"
    rotation_exif = Image.Exif()
    rotation_exif[0x0112] = 6
    modes = {
        save_with_pillow(rgb[..., 0], source / "gray.png"): "L",
        save_with_pillow(rgb[..., 0], source / "gray.JPG"): "L",
        save_with_pillow(rgb[..., :2], source / "gray-alpha.png"): "LA",
        save_with_pillow(rgb[..., 0].astype(np.uint16) * 257, source / "16-bit.tif"): "I;16",
        save_with_pillow(np.dstack([rgb, rgb[..., 0]]), source / "sub/alpha.webp", lossless=True): "RGBA",
        save_with_pillow(np.dstack([rgb, rgb[..., 0]]), source / "alpha.tiff"): "RGBA",
        save_with_pillow(rgb, source / "rotated.jpg", exif=rotation_exif): "RGB",
        save_with_pillow(Image.fromarray(rgb).convert("CMYK"), source / "cmyk.jpg"): "RGB",
        save_with_pillow(rgb[:, :1], source / "one-wide.png"): "RGB",
        save_with_pillow(rgb, source / "plain.bmp"): "RGB",
        **{
            save_with_pillow(rgb, source / f"profile.{suffix}", icc_profile=SRGB_PROFILE): "RGB"
            for suffix in ("png", "jpg", "tif", "webp")
        },
    }
    written = sr_moo.upscale(model, source, out).written
    assert written == {path: out / path.relative_to(source) for path in modes}
    for path, mode in modes.items():
        assert_output_matches_source(path, written[path], 4)
        with Image.open(written[path]) as image:
            assert image.mode == mode, path.name
            assert (image.info.get("icc_profile") or None) == (SRGB_PROFILE if path.stem == "profile" else None), (
                path.name
            )


def test_16_bit_output_keeps_its_precision(model, tmp_path):
    levels = np.arange(30_000, 30_400, 10, dtype=np.uint16)
    ramp = np.broadcast_to(levels[:, None, None], (40, 8, 3)) + np.uint16([0, 9, 99])
    pyvips.Image.new_from_array(ramp, interpretation="rgb16").write_to_file(tmp_path / "a.png")
    sr_moo.upscale(model, tmp_path / "a.png", tmp_path / "b.png")
    assert len(np.unique(read_image(tmp_path / "b.png").color[..., 0])) > 40
    with pytest.raises(InputError, match="16 bits"):
        sr_moo.upscale(model, tmp_path / "a.png", tmp_path / "b.jpg")


def test_color_of_transparent_pixels_does_not_affect_the_output(model, tmp_path):
    for hidden_value in (0, 255):
        image = np.dstack([make_photo(), np.full((72, 80), 255, np.uint8)])
        image[:, 40:] = hidden_value, hidden_value, hidden_value, 0
        sr_moo.upscale(model, save_with_pillow(image, tmp_path / f"{hidden_value}.png"), tmp_path / "out")
    assert render_with_pillow(tmp_path / "out/0.png") == render_with_pillow(tmp_path / "out/255.png")


def test_pngsuite_and_exif_rotated_photo_are_upscaled(research_data, tmp_path):
    result = sr_moo.upscale("swift", research_data / "odd-files", tmp_path)
    assert len(result.written) == 15 and not result.failed
    for source, output in result.written.items():
        assert_output_matches_source(source, output, 15)  # some are a few pixels of pure colors
        source_image, output_image = read_image(source), read_image(output)
        assert (source_image.color.shape[2], source_image.color.dtype) == (
            output_image.color.shape[2],
            output_image.color.dtype,
        )
        assert (source_image.alpha is None) == (output_image.alpha is None)
        with Image.open(source) as source_file, Image.open(output) as output_file:
            assert source_file.info.get("gamma") == output_file.info.get("gamma")


def test_corrupt_file_sets_the_exit_status_and_other_files_are_upscaled(model, tmp_path, cli):
    save_with_pillow(make_photo(), tmp_path / "in/b.png")
    (tmp_path / "in/a.png").write_bytes(b"nothing")
    save_with_pillow(make_photo(), tmp_path / "in/c.tif", save_all=True, append_images=[Image.fromarray(make_photo(1))])
    result = cli("upscale", model, tmp_path / "in", "--out", tmp_path / "out", "--json", status=2)
    assert "a.png is corrupt" in result.stderr and "c.tif holds 2 pages" in result.stderr
    assert json.loads(result.stdout)["written"] == [str(tmp_path / "out/b.png")]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [MANIFEST_NAME, "b.png"]


def test_every_image_and_video_in_a_directory_is_written_or_failed(tmp_path):
    source, image = tmp_path / "in", Image.fromarray(make_photo(0, 16, 16))
    readable = {save_with_pillow(image, source / name) for name in ("a.jpg", "b.ppm", "c.jp2", "d.tga", "e.jpe")}
    readable |= {save_with_pillow(image, source / "no-suffix", format="JPEG")}
    save_with_pillow(image, source / "animated.avif", save_all=True, append_images=[image.rotate(90)])
    save_with_pillow(image, source / "raw.NEF", format="TIFF")
    save_with_pillow(image, source / "a.jpg.ovr", format="TIFF")
    for name, brand in (("a.HEIC", b"heic"), ("a.mp4", b"isom"), ("renamed.jpg", b"heic")):
        (source / name).write_bytes(b"\0\0\0\x18ftyp" + brand + bytes(100))
    for name in ("notes.txt", ".DS_Store", "a.xmp", "a.json", "Thumbs.db", "README"):
        (source / name).write_text("BMW, GIF and PNG")
    result = sr_moo.upscale("swift", source, tmp_path / "out", format="png")
    expected_names = {path: f"{path.stem}.png" for path in readable}
    assert {path: output.name for path, output in result.written.items()} == expected_names
    formats = {
        "a.HEIC": "HEIF",
        "renamed.jpg": "HEIF",
        "a.mp4": "MP4",
        "animated.avif": "AVIF",
        "raw.NEF": "camera raw",
    }
    assert {path.name for path in result.failed} == set(formats)
    for path, message in result.failed.items():
        assert formats[path.name] in message and "is corrupt" not in message
    with pytest.raises(InputError, match="cannot be decoded as MP4 video"):
        sr_moo.upscale("swift", source / "a.mp4", tmp_path / "large.mp4")


def test_unreadable_subdirectory_is_reported_as_failed(tmp_path, monkeypatch):
    for name in ("a.png", "private/b.png"):
        save_with_pillow(make_photo(0, 8, 8), tmp_path / "in" / name)
    scandir = os.scandir

    def deny_private(path):
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_private)
    result = sr_moo.upscale("swift", tmp_path / "in", tmp_path / "out")
    assert len(result.written) == 1 and "cannot be opened" in result.failed[tmp_path / "in/private"]


class DivergesOnWhite(torch.nn.Module):
    def forward(self, image):
        upscaled = torch.nn.functional.interpolate(image, scale_factor=2)
        return torch.where(torch.nn.functional.avg_pool2d(upscaled, 15, 1, 7) > 254, torch.nan, upscaled)


def test_diverging_output_fails_only_its_file(tmp_path):
    paths = [
        save_with_pillow(np.full((24, 24), value, np.uint8), tmp_path / f"in/{value}.png") for value in (100, 255, 50)
    ]
    result = sr_moo.upscale(DivergesOnWhite(), tmp_path / "in", tmp_path / "out", value_range="0..255")
    assert list(result.failed) == [paths[1]] and "not finite" in result.failed[paths[1]]
    with pytest.raises(OutputRangeError, match=r"255\.png"):
        sr_moo.upscale(DivergesOnWhite(), paths[1], tmp_path / "out", value_range="0..255")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [MANIFEST_NAME, "100.png", "50.png"]


@pytest.mark.parametrize("peak", [None, 4095])
def test_hot_pixel_is_clipped_to_the_peak(tmp_path, peak, caplog):
    pixels = make_photo()[..., 0].astype(np.uint16) * 16
    for value in (4095, 65535):
        pixels[30, 30] = value
        tifffile.imwrite(tmp_path / f"{value}.tif", pixels)
    outputs = sr_moo.upscale("swift", tmp_path, tmp_path / "out", peak=peak).outputs
    assert np.array_equal(*map(tifffile.imread, outputs)) and caplog.text.count("Clipped outliers") == 1


def test_non_utf8_and_long_names_are_upscaled_into_a_subdirectory(model, tmp_path):
    for name in (os.fsdecode(b"caf\xe9.png"), "x" * 248 + ".png"):
        save_with_pillow(make_photo(0, 8, 8), tmp_path / name)
    for _ in range(2):
        assert len(sr_moo.upscale(model, tmp_path, tmp_path / "large", overwrite=True).written) == 2


def test_output_paths_never_collide(model, tmp_path):
    names = ["a.png", "A.png", "a.jpg", "a.bmp", "a.jpg.png", "a.jpg.tif"]
    for index, name in enumerate(names):
        save_with_pillow(make_photo(0, 8 + index, 8), tmp_path / "in" / name)
    written = sr_moo.upscale(model, tmp_path / "in", tmp_path / "out", format="png").written
    assert len({path.name.lower() for path in written.values()}) == len(names)
    assert all(len(read_rgb(output)) == 2 * len(read_rgb(source)) for source, output in written.items())


def test_inputs_are_never_overwritten_and_other_files_only_on_request(model, tmp_path):
    source = save_with_pillow(make_photo(), tmp_path / "in/a.png")
    save_with_pillow(make_photo(1), tmp_path / "in/in/a.png")
    os.link(source, tmp_path / "link.png")
    original_bytes = source.read_bytes()
    for pair in ((source, source), (source, source.parent), (source, tmp_path / "link.png"), (source.parent, tmp_path)):
        with pytest.raises(InputError, match="never overwritten"):
            sr_moo.upscale(model, *pair, overwrite=True)
    assert source.read_bytes() == original_bytes
    other = save_with_pillow(make_photo(2), tmp_path / "other.png")
    with pytest.raises(InputError, match="exists already"):
        sr_moo.upscale(model, source, other)
    sr_moo.upscale(model, source, other, overwrite=True)
    assert read_rgb(other).shape == (144, 160, 3)


def test_oversized_image_is_rejected_from_its_header(model, tmp_path):
    content = bytearray(save_with_pillow(make_photo(), tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", 40_000, 40_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match="40000x40000, above the limit of 128 megapixels"):
        sr_moo.upscale(model, tmp_path / "a.png", tmp_path / "b.png")


def test_12_bit_output_matches_8_bit_output(model, tmp_path):
    pixels_12_bit = np.rint(make_photo()[..., 0] * (4095 / 255)).astype(np.uint16)
    output_8_bit = TiledUpscaler(sr_moo.load_model(model))(make_photo()[..., :1])
    network = sr_moo.load_model(model)

    def upscale_pixels(pixels, **settings):
        source = save_with_pillow(pixels, tmp_path / "a.png")
        sr_moo.upscale(network, source, tmp_path / "b.png", overwrite=True, **settings)
        return read_image(tmp_path / "b.png").color

    assert np.abs(upscale_pixels(pixels_12_bit) * (255 / 4095) - output_8_bit).max() < 0.7
    assert len(np.unique(upscale_pixels(pixels_12_bit))) > 1000
    detected_peak_output = upscale_pixels(pixels_12_bit // 5)
    explicit_peak_output = upscale_pixels(pixels_12_bit // 5, peak=4095)
    network.trained_for = ImageTask(2, peak=4095)
    assert np.array_equal(upscale_pixels(pixels_12_bit // 5), explicit_peak_output)
    assert not np.array_equal(detected_peak_output, explicit_peak_output)
    assert upscale_pixels(pixels_12_bit * 16).max() > 50_000
    with pytest.raises(InputError, match="above the peak of 1023"):
        upscale_pixels(pixels_12_bit, peak=1023)


def test_tiff_keeps_its_bands_and_physical_size(model, tmp_path):
    pixels = np.dstack([make_photo(), make_photo(1)[..., :2]])
    layout = {"photometric": "rgb", "planarconfig": "contig", "extrasamples": ["unspecified"] * 2}
    tifffile.imwrite(tmp_path / "a.tif", pixels, resolution=(20_000, 20_000), resolutionunit="centimeter", **layout)
    sr_moo.upscale(model, tmp_path / "a.tif", tmp_path / "b.tif")
    upscaler = TiledUpscaler(sr_moo.load_model(model))
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        assert file.pages[0].resolution == (40_000, 40_000)
        assert np.array_equal(file.asarray(), np.dstack(list(map(upscaler, np.dsplit(pixels, [3, 4])))))


def test_originals_inside_the_input_directory_are_never_overwritten(model, tmp_path):
    save_with_pillow(make_photo(), tmp_path / "in/a.png")
    original = save_with_pillow(make_photo(1), tmp_path / "in/sub/a.png")
    original_bytes = original.read_bytes()
    linked_directory = save_with_pillow(make_photo(1), tmp_path / "elsewhere/a.png").parent
    (tmp_path / "in/link").symlink_to(linked_directory)
    for out in (original.parent, linked_directory):
        with pytest.raises(InputError, match="never overwritten"):
            sr_moo.upscale(model, tmp_path / "in", out, overwrite=True)
    assert original.read_bytes() == (linked_directory / "a.png").read_bytes() == original_bytes


def test_outputs_are_excluded_from_inputs_unless_they_are_the_source(model, tmp_path):
    source = save_with_pillow(make_photo(0, 8, 8), tmp_path / "a.png")
    for out in ("large", "larger", "large"):
        assert list(sr_moo.upscale(model, tmp_path, tmp_path / out, overwrite=True).written) == [source]
    assert len(sr_moo.upscale(model, tmp_path / "large", tmp_path / "twice").written) == 1
    save_with_pillow(make_photo(1), tmp_path / "larger/a.png")  # no longer an output
    with pytest.raises(InputError, match="never overwritten"):
        sr_moo.upscale(model, tmp_path, tmp_path / "larger", overwrite=True)
