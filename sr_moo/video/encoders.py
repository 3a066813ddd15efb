"""The choice and the configuration of the encoder that keeps a video's bit depth, chroma subsampling and alpha."""

import os
import struct
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
from av import VideoStream
from av.container import OutputContainer

from sr_moo.images.formats import VIDEO_MUXERS
from sr_moo.utils.errors import InputError
from sr_moo.video.decoding import Video

STATIC_HDR_SIDE_DATA = "MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL"


class Encoder(NamedTuple):
    """An FFmpeg encoder, with its `options`, and the `default_crf` of its constant-quality mode if it has one."""

    name: str
    bit_depths: tuple[int, ...]
    subsamplings: tuple[str, ...]
    has_alpha: bool
    default_crf: int | None
    options: dict[str, str]


_ANY_SUBSAMPLING = "420", "422", "444"
_H264 = Encoder("libx264", (8,), _ANY_SUBSAMPLING, False, 17, {"preset": "fast"})
HEVC = Encoder("libx265", (10, 12), _ANY_SUBSAMPLING, False, 17, {"preset": "fast"})
_VP9 = Encoder("libvpx-vp9", (8,), _ANY_SUBSAMPLING, True, 20, {"b": "0", "cpu-used": "4", "row-mt": "1"})
_AV1 = Encoder("libsvtav1", (10,), ("420",), False, 22, {"preset": "8"})
_PRORES = Encoder("prores_ks", (10,), ("444",), True, None, {"profile": "4444"})
_FFV1 = Encoder("ffv1", (8, 10, 12, 16), _ANY_SUBSAMPLING, True, None, {"level": "3"})
_ENCODERS_BY_MUXER = {
    "mp4": (_H264, HEVC),
    "mov": (_H264, HEVC, _PRORES),
    "matroska": (_H264, HEVC, _FFV1),
    "webm": (_VP9, _AV1),
}


def select_encoder(video: Video, path: Path, scale: int) -> tuple[Encoder, str]:
    """Return the encoder and the pixel format for `video`, upscaled by `scale`, in the file `path`."""
    color = video.color
    # H.264 and HEVC have no odd sizes with subsampled chroma.
    is_odd = video.width * scale % 2 or video.height * scale % 2
    min_subsampling = "444" if is_odd else color.subsampling
    for encoder in _ENCODERS_BY_MUXER[VIDEO_MUXERS[path.suffix.lower()]]:
        if color.has_alpha and not encoder.has_alpha:
            continue
        supported_formats = {pixel_format.name for pixel_format in av.Codec(encoder.name, "w").video_formats or ()}
        for bit_depth in (depth for depth in encoder.bit_depths if depth >= color.bit_depth):
            for subsampling in (value for value in encoder.subsamplings if value >= min_subsampling):
                pixel_format = f"yuv{'a' * color.has_alpha}{subsampling}p{f'{bit_depth}le' * (bit_depth > 8)}"
                if pixel_format in supported_formats:
                    return encoder, pixel_format
    samples = f"{color.bit_depth}-bit {':'.join(min_subsampling)} samples{' with alpha' * color.has_alpha}"
    raise InputError(f"{path} cannot store the {samples} of {video.path}. Write a .mkv file.")


def add_encoded_stream(
    output: OutputContainer, source: VideoStream, video: Video, path: Path, scale: int, crf: int | None
) -> VideoStream:
    """Add the stream for `source`, upscaled by `scale`, to `output`, the file `path`. `crf` overrides the default."""
    encoder, pixel_format = select_encoder(video, path, scale)
    options = dict(encoder.options)
    if encoder.default_crf is not None:
        options["crf"] = str(encoder.default_crf if crf is None else crf)
    if encoder is HEVC:
        options["x265-params"] = ":".join(["log-level=none", *_format_hdr_parameters(video.side_data)])
    if encoder is _AV1:
        os.environ.setdefault("SVT_LOG", "1")  # its only setting that limits stderr to errors
    if video.has_variable_rate:
        options["bf"] = "0"  # with reordered frames, MP4 derives wrong durations from the decoding timestamps
    stream = output.add_stream(encoder.name, source.average_rate or source.guessed_rate or None, options)
    assert isinstance(stream, VideoStream)
    context, color = stream.cctx, video.color
    context.width, context.height, context.pix_fmt = video.width * scale, video.height * scale, pixel_format
    context.time_base = stream.time_base = source.time_base
    context.flags |= av.codec.context.Flags.frame_duration
    context.thread_type = "AUTO"
    context.colorspace, context.color_range = color.matrix, color.range
    context.color_primaries, context.color_trc = color.primaries, color.transfer
    context.chroma_sample_location = color.chroma_location
    if encoder is HEVC and output.format.name != "matroska":
        context.codec_tag = "hvc1"  # Apple's players reject the default, hev1
    if source.sample_aspect_ratio:
        context.sample_aspect_ratio = source.sample_aspect_ratio
    if "DISPLAYMATRIX" in video.side_data:
        matrix = list(struct.unpack("9i", video.side_data["DISPLAYMATRIX"]))
        # The translation is in pixels. Matroska stores no matrix that has one.
        matrix[6:8] = [0 if output.format.name in ("matroska", "webm") else scale * value for value in matrix[6:8]]
        stream.set_display_matrix(matrix)
    return stream


def _format_hdr_parameters(side_data: dict[str, bytes]) -> list[str]:
    """Convert FFmpeg's structures of static HDR metadata in `side_data` to x265 parameters."""
    mastering_display, light_level = (side_data.get(name) for name in STATIC_HDR_SIDE_DATA)
    parameters = []
    if mastering_display:
        values = [Fraction(pair[0], pair[1] or 1) for pair in struct.iter_unpack("2i", mastering_display[:80])]
        coordinates = [round(50_000 * value) for value in values[:8]]
        red, green, blue, white = (f"({x},{y})" for x, y in zip(coordinates[::2], coordinates[1::2], strict=True))
        min_luminance, max_luminance = (round(10_000 * value) for value in values[8:])
        parameters.append(f"master-display=G{green}B{blue}R{red}WP{white}L({max_luminance},{min_luminance})")
    if light_level:
        parameters.append("max-cll={},{}".format(*struct.unpack_from("2I", light_level)))
    return parameters
