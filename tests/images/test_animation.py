"""`upscale` on animated GIF, PNG and WebP files, which Pillow writes and reads back."""

import numpy as np
import pytest
from helpers import make_photo, save_with_pillow
from PIL import ExifTags, GifImagePlugin, Image, ImageCms, ImageSequence

import sr_moo
from sr_moo import InputError
from sr_moo.inference.tiling import TiledUpscaler

DURATIONS = [40, 10, 250, 70]


def make_frames(has_alpha):
    """Return frames in which a red square moves over a photo, with a transparent square if `has_alpha` is set."""
    frames = []
    for index in range(len(DURATIONS)):
        pixels = np.dstack([make_photo(0, 24, 33) // 32 * 32, np.full((24, 33), 255, np.uint8)])
        pixels[3:10, 1 + 7 * index : 8 + 7 * index] = 255, 0, 0, 255
        if has_alpha:
            pixels[14:22, 7 * index : 8 + 7 * index] = 0
        frames.append(Image.fromarray(pixels))
    return frames


def save_animation(frames, path, **options):
    options = {"duration": DURATIONS, "lossless": True, "disposal": 2 if path.suffix == ".gif" else 0} | options
    return save_with_pillow(frames[0], path, save_all=True, append_images=frames[1:], **options)


def read_animation(path):
    with Image.open(path) as image:
        loop = image.info.get("loop")
        frames = [
            (np.asarray(frame.convert("RGBA")), frame.info.get("duration")) for frame in ImageSequence.Iterator(image)
        ]
    return [pixels for pixels, _ in frames], [duration for _, duration in frames], loop


def upscale_animation(source, suffix):
    output = source.with_name(f"large{suffix}")
    return sr_moo.upscale("swift", source, output, keep_metadata=True, overwrite=True).outputs[0]


@pytest.mark.parametrize("has_alpha", [False, True])
@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp"])
def test_frames_durations_and_transparency_are_kept(tmp_path, suffix, has_alpha):
    source = save_animation(make_frames(has_alpha), tmp_path / f"in/a{suffix}", loop=3)
    (output,) = sr_moo.upscale("swift", source.parent, tmp_path / "out").outputs
    frames, durations, loop = read_animation(output)
    assert (output.suffix, durations, loop) == (suffix, DURATIONS, 3)
    upscaler = TiledUpscaler(sr_moo.load_model("swift"))
    for small, large in zip(read_animation(source)[0], frames, strict=True):
        is_opaque = small[..., 3].repeat(2, 0).repeat(2, 1) > 0
        assert np.mean((large[..., 3] > 127) != is_opaque) < 0.002 and is_opaque.all() != has_alpha
        errors = np.abs(large[..., :3] - upscaler(small[..., :3]).astype(int))[is_opaque]
        assert errors.mean() <= (5 if has_alpha or suffix == ".gif" else 0)


@pytest.mark.parametrize(("gif_loop", "play_count"), [(None, 1), (0, 0), (2, 3)])
def test_play_count_is_converted_between_formats(tmp_path, gif_loop, play_count):
    source = save_animation(make_frames(False), tmp_path / "a.gif", **({} if gif_loop is None else {"loop": gif_loop}))
    for suffix in (".png", ".webp"):
        output = upscale_animation(source, suffix)
        assert read_animation(output)[1:] == (DURATIONS, play_count)
    assert read_animation(upscale_animation(output, ".gif"))[1:] == (DURATIONS, gif_loop)


def test_equal_frames_and_late_transparency_are_kept(tmp_path):
    frame = Image.new("P", (8, 8))
    frame.putpalette([200, 0, 0, 0, 0, 0])
    parts = GifImagePlugin.getheader(frame, info={"duration": 50})[0]
    for options in ({}, {"disposal": 2, "transparency": 1}, {"transparency": 0}):
        parts += GifImagePlugin.getdata(frame, duration=50, **options)
    (tmp_path / "a.gif").write_bytes(b"".join([*parts, b";"]))
    for suffix in (".png", ".webp"):
        frames, durations, _ = read_animation(upscale_animation(tmp_path / "a.gif", suffix))
        assert durations == [50] * 3 and [pixels[..., 3].max() for pixels in frames] == [255, 255, 0]


def test_gif_durations_are_rounded_without_drift(tmp_path):
    source = save_animation(make_frames(False), tmp_path / "a.png", duration=1000 / 30)
    assert read_animation(upscale_animation(source, ".png"))[1] == pytest.approx([1000 / 30] * 4)
    assert read_animation(upscale_animation(source, ".gif"))[1] == [30, 40, 30, 30]


@pytest.mark.parametrize("suffix", [".png", ".webp"])
def test_profile_and_exif_are_kept_and_the_orientation_is_applied(tmp_path, suffix):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "Artist"})
    source = save_animation(make_frames(False), tmp_path / f"a{suffix}", exif=exif, icc_profile=profile)
    output = upscale_animation(source, suffix)
    with Image.open(output) as image:
        assert (image.size, image.n_frames, image.info["icc_profile"]) == ((48, 66), 4, profile)
        assert (image.getexif()[ExifTags.Base.Artist], image.getexif()[ExifTags.Base.Orientation]) == ("Artist", 1)
    with pytest.raises(InputError, match="color profile"):
        upscale_animation(source, ".gif")


def test_what_a_format_cannot_store_fails(tmp_path):
    frames = make_frames(False)
    with_default = save_animation(frames, tmp_path / "default.png", default_image=True, duration=DURATIONS[1:])
    frames[2].putalpha(100)
    translucent = save_animation(frames, tmp_path / "translucent.png")
    truncated = save_animation(frames, tmp_path / "truncated.gif")
    truncated.write_bytes(truncated.read_bytes()[:-100])
    for source, suffix, message in [
        (translucent, ".gif", "partial transparency"),
        (translucent, ".jpg", "cannot store the 4 frames"),
        (with_default, ".webp", "default image"),
        (truncated, ".gif", "is corrupt"),
    ]:
        with pytest.raises(InputError, match=message):
            upscale_animation(source, suffix)
    assert not list(tmp_path.glob("*large*"))
    assert read_animation(upscale_animation(with_default, ".png"))[1] == [None, *DURATIONS[1:]]
    assert read_animation(upscale_animation(translucent, ".webp"))[0][2][..., 3].max() == 100
