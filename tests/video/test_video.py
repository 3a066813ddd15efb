"""`upscale` on videos, which PyAV writes and reads back without sr-moo's conversions."""

import gc
import os
import struct
import sys
from fractions import Fraction
from itertools import accumulate

import av
import numpy as np
import pytest
from av.stream import Disposition
from helpers import make_photo, save_with_pillow

import sr_moo
from sr_moo import InputError
from sr_moo.images import psnr, upscale_bicubic
from sr_moo.inference import upscaling
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.utils.errors import OutputRangeError

MILLISECOND = Fraction(1, 1000)
LUMA_COEFFICIENTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
LIMITED, FULL = 1, 2
QUIET_X265 = "log-level=none"
CHAPTERS = [("Start", 0, 80), ("Fin é", 80, 200)]


def write_video(path, frames=None, codec="libx264", durations=(40,) * 5, options=None, configure=None, **context):
    """Encode `frames`, by default photos. `configure` may add streams, and returns their packets."""
    frames = frames or [av.VideoFrame.from_ndarray(make_photo(index % 5, 32, 48)) for index in range(len(durations))]
    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, options or {})
        defaults = {"width": frames[0].width, "height": frames[0].height, "pix_fmt": "yuv420p", "max_b_frames": 0}
        for name, value in (defaults | {"time_base": MILLISECOND} | context).items():
            setattr(stream.cctx, name, value)
        stream.cctx.flags |= av.codec.context.Flags.frame_duration
        container.mux((configure and configure(container, stream)) or [])
        for frame, start, duration in zip(frames, accumulate([0, *durations]), durations, strict=False):
            frame.pts, frame.duration, frame.time_base = start, duration, MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def add_audio(container, codec="aac", language="eng"):
    stream = container.add_stream(codec, 48_000, layout="mono")
    stream.metadata.update(language=language, title=f"Track {language}")
    samples = np.sin(np.arange(9600, dtype=np.float32) * len(container.streams) / 20)
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate, frame.pts = 48_000, 0
    return stream, frame


def configure_audio(container, _):
    stream, frame = add_audio(container)
    return stream.encode(frame) + stream.encode()


def upscale_video(source, suffix=None, **options):
    return sr_moo.upscale("swift", source, source.with_name(f"large{suffix or source.suffix}"), **options).outputs[0]


def read_frames(path):
    with av.open(path) as container:
        return list(container.decode(video=0))


def read_packets(path):
    """Return the type, language, disposition, title and packets of each copied stream of `path`."""
    with av.open(path) as container:
        packets = [packet for packet in container.demux() if packet.size]
        return [
            (
                (
                    stream.type,
                    stream.language,
                    stream.disposition,
                    stream.metadata.get("name", stream.metadata.get("title")),
                ),
                [
                    (packet.pts and packet.pts * packet.time_base, bytes(packet))
                    for packet in packets
                    if packet.stream is stream
                ],
            )
            for stream in list(container.streams)[1:]
            if stream.type != "data"
        ]


@pytest.mark.parametrize("durations", [(40,) * 8, (40, 10, 300, 33, 34, 120, 20, 500)], ids=["constant", "variable"])
@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm"])
def test_timing_rotation_aspect_ratio_and_color_tags_are_kept(tmp_path, suffix, durations):
    tags = {"colorspace": 1, "color_range": FULL, "color_primaries": 12, "color_trc": 13}
    source = write_video(
        tmp_path / "a.mp4",
        durations=durations,
        configure=lambda _, stream: stream.set_display_rotation(-90),
        sample_aspect_ratio=Fraction(4, 3),
        **tags,
    )
    output = upscale_video(source, suffix)
    frames = read_frames(output)
    assert [round(1000 * frame.time) for frame in frames] == list(accumulate([0, *durations[:-1]]))
    assert {(frame.width, frame.height, frame.rotation) for frame in frames} == {(96, 64, -90)}
    assert {name: getattr(frames[0], name) for name in tags} == tags
    with av.open(output) as container:
        assert container.duration == 1000 * sum(durations)
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)
    for small, large in zip(read_frames(source), frames, strict=True):
        assert psnr(upscale_bicubic(small.to_ndarray(format="rgb24"), 2), large.to_ndarray(format="rgb24"), 2) > 30


@pytest.mark.parametrize(("suffix", "subtitle_codec"), [(".mp4", "mov_text"), (".mkv", "subrip")])
def test_audio_subtitles_chapters_attachments_and_tags_are_copied(tmp_path, suffix, subtitle_codec):
    cover = save_with_pillow(make_photo(), tmp_path / "cover.jpg").read_bytes()

    def configure(container, _):
        tracks = [add_audio(container), add_audio(container, "libopus", "fra")]
        tracks[1][0].disposition = Disposition.default
        packets = [av.Packet(b"\0\x05Hello" if suffix == ".mp4" else b"Hello")]
        packets[0].stream = container.add_mux_stream(subtitle_codec, time_base=MILLISECOND)
        packets[0].pts, packets[0].dts, packets[0].duration, packets[0].time_base = 0, 0, 100, MILLISECOND
        if suffix == ".mkv":
            container.add_attachment("font.ttf", "font/ttf", b"glyphs")
            container.add_attachment("cover.jpg", "image/jpeg", cover)
        else:
            packets.append(av.Packet(cover))
            packets[1].stream = container.add_mux_stream("mjpeg", width=80, height=72)
            packets[1].stream.disposition = Disposition.attached_pic
        container.metadata.update(title="Été", creation_time="2020-02-03T04:05:06.000000Z")
        container.set_chapters(
            [
                {"id": start + 1, "start": start, "end": end, "time_base": MILLISECOND, "metadata": {"title": title}}
                for title, start, end in CHAPTERS
            ]
        )
        return packets + [packet for stream, frame in tracks for packet in stream.encode(frame) + stream.encode()]

    source = write_video(tmp_path / f"a{suffix}", configure=configure)
    output = upscale_video(source)
    assert len(read_packets(source)) >= 4 and read_packets(output) == read_packets(source)
    assert [frame.time for frame in read_frames(output)] == [frame.time for frame in read_frames(source)]
    with av.open(source) as before, av.open(output) as after:
        assert len(after.chapters()) == 2 and after.chapters() == before.chapters()
        assert after.metadata["title"] == "Été" and after.metadata["creation_time"].startswith("2020-02-03")
        assert [stream.data for stream in after.streams.attachments] == [b"glyphs"] * (suffix == ".mkv")


def test_location_tags_are_kept_only_on_request(tmp_path):
    source = write_video(tmp_path / "a.mkv", configure=lambda container, _: container.metadata.update(GPS="+48.8+2.3"))
    for keep_metadata, expected in ((True, "+48.8+2.3"), (False, None)):
        with av.open(upscale_video(source, ".mp4", keep_metadata=keep_metadata, overwrite=True)) as container:
            assert container.metadata.get("GPS") == expected


def encode_ycbcr(rgb, matrix, color_range, bit_depth):
    """Return the codes of `rgb`, in 0..1, by the equations of ITU-T H.273."""
    red_weight, blue_weight = LUMA_COEFFICIENTS[matrix]
    luma = np.dot(rgb, [red_weight, 1 - red_weight - blue_weight, blue_weight])
    chroma = np.array([(rgb[2] - luma) / (2 - 2 * blue_weight), (rgb[0] - luma) / (2 - 2 * red_weight)])
    if color_range == FULL:
        return np.rint([(2**bit_depth - 1) * luma, *((2**bit_depth - 1) * chroma + 2 ** (bit_depth - 1))])
    return np.rint(2 ** (bit_depth - 8) * np.array([16 + 219 * luma, *(128 + 224 * chroma)]))


def make_flat_frame(codes, pixel_format, width=32):
    frame = av.VideoFrame(width, 16, pixel_format)
    dtype = np.dtype("<u2" if pixel_format.endswith("le") else "u1")
    for plane, code in zip(frame.planes, codes, strict=True):
        plane.update(np.full(plane.buffer_size // dtype.itemsize, code, dtype))
    return frame


@pytest.fixture
def network_inputs(monkeypatch):
    """The images that reach the network, which is replaced by pixel replication."""
    images = []

    def replicate_pixels(upscaler, image, **_):
        images.append(image)
        return image.repeat(upscaler.scale, 0).repeat(upscaler.scale, 1)

    monkeypatch.setattr(TiledUpscaler, "__call__", replicate_pixels)
    return images


@pytest.mark.parametrize(
    ("pixel_format", "matrix", "color_range", "width", "is_tagged"),
    [
        ("yuv420p", 1, LIMITED, 32, True),
        ("yuv420p", 6, FULL, 32, True),
        ("yuv444p", 1, FULL, 32, True),
        ("yuv420p10le", 9, LIMITED, 32, True),
        ("yuv422p10le", 1, FULL, 32, True),
        ("yuv420p", 6, LIMITED, 720, False),
        ("yuv420p", 1, LIMITED, 1280, False),
    ],
)
def test_both_conversions_use_the_matrix_and_range(
    tmp_path, network_inputs, pixel_format, matrix, color_range, width, is_tagged
):
    bit_depth = 10 if "10" in pixel_format else 8
    colors = np.array([[0.9, 0.2, 0.1], [0.1, 0.8, 0.6], [0.97, 0.97, 0.97], [0.03, 0.03, 0.03]])
    codes = [encode_ycbcr(color, matrix, color_range, bit_depth) for color in colors]
    tags = {"colorspace": matrix, "color_range": color_range} if is_tagged else {}
    frames = [make_flat_frame(frame_codes, pixel_format, width) for frame_codes in codes]
    source = write_video(tmp_path / "a.mkv", frames, "ffv1", pix_fmt=pixel_format, **tags)
    outputs = read_frames(upscale_video(source, crf=1))
    for color, expected_codes, image, frame in zip(colors, codes, network_inputs, outputs, strict=True):
        assert image.dtype == (np.uint8 if bit_depth == 8 else np.uint16)
        assert image[8, 8] / np.iinfo(image.dtype).max == pytest.approx(color, abs=1.5 / 2**bit_depth)
        assert (frame.format.name.replace("j", ""), frame.colorspace) == (pixel_format, matrix)
        assert frame.color_range == color_range
        actual_codes = [int(np.frombuffer(plane, image.dtype)[8]) for plane in frame.planes]
        assert actual_codes == pytest.approx(expected_codes, abs=1)


@pytest.mark.parametrize(("location", "offset"), [(1, 0), (2, 0.5)], ids=["left", "center"])
@pytest.mark.parametrize(("pixel_format", "dtype", "gain"), [("yuv420p", "u1", 1), ("yuv420p10le", "<u2", 4)])
def test_chroma_is_not_shifted(tmp_path, network_inputs, location, offset, pixel_format, dtype, gain):
    frame = make_flat_frame([128 * gain] * 3, pixel_format)
    columns = np.arange(frame.planes[1].line_size // np.dtype(dtype).itemsize)
    frame.planes[1].update(np.tile((gain * (68 + 8 * columns)).astype(dtype), 8))  # 4 codes for each luma pixel
    source = write_video(tmp_path / "a.mkv", [frame], "ffv1", pix_fmt=pixel_format, chroma_sample_location=location)
    (output,) = read_frames(upscale_video(source, crf=1))
    positions = (2 * np.arange(8, 24) + offset + 0.5) / 2 - 0.5  # of the output's chroma, in input pixels
    actual = np.frombuffer(output.planes[1], dtype)[8:24] / gain
    assert output.chroma_location == location and abs(np.mean(actual - (68 + 4 * (positions - offset)))) < 0.4


def test_container_crop_is_applied(tmp_path, network_inputs):
    source = write_video(tmp_path / "a.mp4")
    upscale_video(source)
    content = bytearray(source.read_bytes())
    clean_aperture = struct.pack(">I4s8i", 40, b"clap", 40, 1, 24, 1, 2, 1, 0, 1)  # 40x24, 2 pixels right of center
    for box_type in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        offset = content.index(box_type, content.index(b"moov")) - 4
        struct.pack_into(">I", content, offset, int.from_bytes(content[offset : offset + 4]) + len(clean_aperture))
    offset = content.index(b"avcC") - 4
    source.write_bytes(content[:offset] + clean_aperture + content[offset:])
    assert read_frames(upscale_video(source, ".mkv"))[0].width == 80
    assert np.array_equal(network_inputs[5], network_inputs[0][4:28, 6:46])


def test_hdr10_metadata_is_kept(tmp_path):
    display = "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"
    options = {"x265-params": f"{QUIET_X265}:{display}:max-cll=1000,400"}
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 16}
    source = write_video(tmp_path / "a.mp4", codec="libx265", options=options, pix_fmt="yuv420p10le", **tags)
    before, after = read_frames(source)[0], read_frames(upscale_video(source))[0]
    assert (after.format.name, after.color_trc, after.color_primaries) == ("yuv420p10le", 16, 9)
    for name in ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL"):
        assert bytes(after.side_data[name]) == bytes(before.side_data[name])
    with pytest.raises(InputError, match="HDR10 metadata"):
        upscale_video(source, ".webm")


def test_alpha_is_kept_or_fails(tmp_path):
    pixels = np.dstack([make_photo(0, 32, 48), np.tile(np.linspace(0, 255, 48).astype(np.uint8), (32, 1))])
    frames = [av.VideoFrame.from_ndarray(pixels, "rgba")]
    source = write_video(tmp_path / "a.webm", frames, "libvpx-vp9", options={"lossless": "1"}, pix_fmt="yuva420p")
    with pytest.raises(InputError, match=r"8-bit 4:2:0 samples with alpha.*\.mkv"):
        upscale_video(source, ".mp4")
    for suffix in (".mkv", ".mov", ".webm"):
        with av.open(upscale_video(source, suffix)) as container:
            stream = container.streams.video[0]
            decoder = av.CodecContext.create("libvpx-vp9", "r") if suffix == ".webm" else stream.cctx
            (frame,) = (frame for packet in container.demux(stream) for frame in decoder.decode(packet))
        alpha = frame.to_ndarray(format="rgba")[..., 3].astype(int)
        assert np.abs(alpha - upscale_bicubic(pixels[..., 3], 2)).mean() < 1.5


@pytest.mark.parametrize(
    ("name", "codec", "context"),
    [
        ("a.avi", "mpeg4", {"max_b_frames": 2, "time_base": Fraction(1, 25)}),
        ("a.ts", "libx264", {"max_b_frames": 2}),
        ("a.mov", "png", {"pix_fmt": "rgb24", "width": 47}),
        ("a.avi", "mjpeg", {"pix_fmt": "yuvj422p", "time_base": Fraction(1, 25)}),
        ("a.mkv", "ffv1", {"pix_fmt": "gray"}),
    ],
)
def test_other_containers_and_pixel_formats_are_upscaled(tmp_path, name, codec, context):
    source = write_video(tmp_path / name, codec=codec, **context)
    frames = read_frames(upscale_video(source, ".mp4", scale=3))
    assert np.diff([frame.time for frame in frames]) == pytest.approx([0.04] * 4) and frames[0].time < 0.05
    for small, large in zip(read_frames(source), frames, strict=True):
        assert psnr(upscale_bicubic(small.to_ndarray(format="rgb24"), 3), large.to_ndarray(format="rgb24"), 3) > 29


def test_what_cannot_be_kept_fails_before_any_frame_is_upscaled(tmp_path, network_inputs, caplog):
    with_audio = write_video(tmp_path / "audio.mp4", configure=configure_audio)
    truncated = write_video(tmp_path / "truncated.mkv", codec="ffv1", durations=(1000,) * 5)
    truncated.write_bytes(truncated.read_bytes()[:-4000])
    resized = write_video(tmp_path / "resized.ts")
    resized.write_bytes(resized.read_bytes() + write_video(tmp_path / "second.ts", width=32).read_bytes())
    playlist = tmp_path / "playlist.mp4"
    playlist.write_text("ffconcat version 1.0\nfile audio.mp4\n")
    stereo = write_video(tmp_path / "stereo.mp4", options={"x264-params": "frame-packing=3"})
    for source, suffix, message in [
        (with_audio, ".webm", r"audio stream 1 \(aac\).*--drop-unsupported"),
        (with_audio, ".gif", "suffix must be one of: .mp4"),
        (stereo, ".mp4", "stereo 3D layout"),
        (truncated, ".mkv", "is truncated"),
        (resized, ".mkv", "changes its frame size|corrupt"),
        (playlist, ".mp4", "cannot be decoded as MP4"),
        (write_video(tmp_path / "fields.mp4", options={"x264-params": "tff=1"}), ".mp4", "is interlaced"),
        (write_video(tmp_path / "ycgco.mp4", colorspace=8), ".mp4", "color matrix 8"),
    ]:
        with pytest.raises(InputError, match=message):
            upscale_video(source, suffix)
    with pytest.raises(InputError, match="crf must be"):
        upscale_video(with_audio, crf=52)
    assert not network_inputs and not list(tmp_path.glob("*large*"))
    assert len(read_frames(upscale_video(with_audio, ".webm", drop_unsupported=True))) == 5
    assert "omits this" in caplog.text


def test_non_utf8_name_and_tag_are_kept(tmp_path):
    source = write_video(tmp_path / "a.mkv", configure=lambda container, _: container.metadata.update(title="cafX"))
    renamed = source.with_name(os.fsdecode(b"pipe:caf\xe9 %d.mkv"))
    renamed.write_bytes(source.read_bytes().replace(b"cafX", b"caf\xe9"))
    (output,) = sr_moo.upscale("swift", renamed, tmp_path / "out").outputs
    assert output.name == renamed.name and b"caf\xe9" in output.read_bytes()


def test_missing_extra_fails_only_the_videos(tmp_path, monkeypatch):
    video = write_video(tmp_path / "in/a.mp4")
    save_with_pillow(make_photo(0, 8, 8), tmp_path / "in/a.png")
    monkeypatch.setitem(sys.modules, "av", None)
    result = sr_moo.upscale("swift", tmp_path / "in", tmp_path / "out")
    assert len(result.written) == 1 and "pip install '.[video]'" in result.failed[video]


def test_failure_in_a_late_frame_keeps_the_previous_output(tmp_path, monkeypatch):
    source, output = write_video(tmp_path / "a.mp4"), tmp_path / "large.mp4"
    output.write_bytes(b"previous")
    successes = iter(range(3))

    def diverge_later(upscaler, image, **_):
        assert output.read_bytes() == b"previous"
        if next(successes, None) is None:
            raise OutputRangeError("It diverges.")
        return image.repeat(2, 0).repeat(2, 1)

    monkeypatch.setattr(TiledUpscaler, "__call__", diverge_later)
    with pytest.raises(OutputRangeError, match=r"a\.mp4"):
        upscale_video(source, overwrite=True)
    assert output.read_bytes() == b"previous" and sorted(tmp_path.iterdir()) == [source, output]


def test_frames_are_released_without_the_garbage_collector(tmp_path, monkeypatch):
    source = write_video(tmp_path / "a.mp4", durations=(40,) * 60)
    live_counts = []

    def count_frames(upscaler, image, **_):
        live_counts.append(sum(isinstance(item, av.VideoFrame) for item in gc.get_objects(0)))
        return image.repeat(2, 0).repeat(2, 1)

    monkeypatch.setattr(TiledUpscaler, "__call__", count_frames)
    gc.collect()
    gc.disable()
    try:
        upscale_video(source)
    finally:
        gc.enable()
    assert len(live_counts) == 60 and 0 < max(live_counts) < 10


def test_directory_has_its_videos_upscaled_once_with_progress(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(upscaling, "_PROGRESS_INTERVAL_SECONDS", 0)
    write_video(tmp_path / "a.mp4")
    write_video(tmp_path / "a.avi", codec="mpeg4")
    save_with_pillow(make_photo(0, 8, 8), tmp_path / "a.jpg")
    for options, expected_names in (
        ((), ["a.jpg", "a.mkv", "a.mp4"]),
        (("--format", "mp4", "--overwrite"), ["a.avi.mp4", "a.jpg", "a.mkv", "a.mp4"]),
    ):
        result = cli("upscale", "swift", tmp_path, "--out", tmp_path / "large", *options)
        assert "Upscaled 3 file(s)" in result.stdout and "a.mp4: frame 2 of 5, 0:00:0" in result.stderr
        assert sorted(path.name for path in (tmp_path / "large").glob("a*")) == expected_names
