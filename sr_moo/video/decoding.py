"""Demuxing and decoding of a video file, and the pass that validates it before any frame is upscaled."""

import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import av
from av import Packet, VideoFrame, VideoStream
from av.container import InputContainer
from av.stream import Disposition, Stream

from sr_moo.images.formats import identify_format
from sr_moo.utils.errors import InputError
from sr_moo.video.color import MATRICES, ColorFormat, detect_color_format

log = logging.getLogger(__name__)

# FFmpeg also has demuxers for playlists, which open other files and URLs.
_INPUT_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,ogg,yuv4mpegpipe,mxf",
    "protocol_whitelist": "file",
}
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders ignore the alpha plane
_MAX_MISSING_SECONDS = 1
_DOLBY_VISION_IPT_PROFILE = b"\x05"


@dataclass
class Video:
    """The properties of the video file `path`.

    `crop` has the pixels that players remove at the top, bottom, left and right, and `width` and `height` exclude
    them. `side_data` has the first value of each type of frame side data, and `covers` each cover image by stream.
    """

    path: Path
    width: int
    height: int
    crop: tuple[int, ...]
    color: ColorFormat
    frame_count: int = 0
    has_variable_rate: bool = False
    side_data: dict[str, bytes] = field(default_factory=dict)
    covers: dict[int, bytes] = field(default_factory=dict)


@contextmanager
def open_video(path: Path) -> Iterator[InputContainer]:
    with _translate_decoder_errors(path):
        container = av.open(path, "r", container_options=_INPUT_OPTIONS)
    with container:
        yield container


@contextmanager
def _translate_decoder_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise InputError(
            f"{path} cannot be decoded as {identify_format(path)} ({error.strerror}). Replace or remove it."
        ) from error


def is_cover(stream: Stream) -> bool:
    return stream.type == "video" and Disposition.attached_pic in stream.disposition


def get_main_stream(container: InputContainer, path: Path) -> VideoStream:
    """Return the only video stream of `container`, the file `path`, that is not a cover image."""
    streams = [stream for stream in container.streams.video if not is_cover(stream)]
    if len(streams) != 1:
        raise InputError(f"{path} has {len(streams)} video streams, and exactly one is expected.")
    if streams[0].cctx is None:
        raise InputError(f"{path} has a video codec that PyAV cannot decode. Convert it to H.264.")
    return streams[0]


def read_items(container: InputContainer, path: Path, should_decode: bool = True) -> Iterator[VideoFrame | Packet]:
    """Yield the frames of the main stream, with their timestamps, and the packets of the others, in file order.

    Without `should_decode`, the main stream is skipped.
    """
    stream = get_main_stream(container, path)
    decoder = stream.cctx
    has_alpha_plane = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha_plane and decoder.name in _ALPHA_DECODERS:
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")  # type: ignore[assignment]
    decoder.thread_type = "AUTO"
    next_timestamp = 0
    with _translate_decoder_errors(path):
        for packet in container.demux():
            if packet.is_corrupt and packet.stream is stream:
                raise InputError(f"{path} is truncated or corrupt at byte {packet.pos}. Replace or remove it.")
            if packet.stream is not stream:
                if packet.size:
                    yield packet
            elif should_decode:
                for frame in decoder.decode(packet):
                    timestamp = frame.best_effort_timestamp
                    frame.pts = next_timestamp if timestamp is None else timestamp
                    frame.time_base = stream.time_base
                    next_timestamp = frame.pts + max(frame.duration, 1)
                    yield frame


def inspect_video(path: Path) -> Video:
    """Decode all of `path`, which is fast next to upscaling. Raise `InputError` if it is corrupt or unsupported."""
    with open_video(path) as container:
        inspector = _Inspector(path, get_main_stream(container, path))
        for item in read_items(container, path):
            inspector.add_item(item)
        return inspector.finish(container)


class _Inspector:
    """An accumulator of the properties of `stream`, the main stream of `path`, in constant memory."""

    def __init__(self, path: Path, stream: VideoStream) -> None:
        self._path, self._stream = path, stream
        self._video: Video | None = None
        self._first_layout: tuple[int, int, ColorFormat] | None = None
        self._covers: dict[int, bytes] = {}
        self._previous_timestamp = self._first_interval = self._concealed_count = 0
        self._end_seconds = Fraction(0)

    def add_item(self, item: VideoFrame | Packet) -> None:
        if item.pts is not None and item.time_base:
            time_base = Fraction(item.time_base.numerator, item.time_base.denominator)
            self._end_seconds = max(self._end_seconds, (item.pts + (item.duration or 0)) * time_base)
        if isinstance(item, VideoFrame):
            self._add_frame(item)
        elif item.stream and is_cover(item.stream):
            self._covers[item.stream_index] = bytes(item)

    def _add_frame(self, frame: VideoFrame) -> None:
        layout = frame.width, frame.height, detect_color_format(frame)
        if self._video is None:
            self._video, self._first_layout = self._describe_video(*layout), layout
        video, location = self._video, f"at {frame.time:.2f} s"
        if frame.interlaced_frame:
            raise InputError(f"{self._path} is interlaced {location}. Deinterlace it first, as FFmpeg's bwdif does.")
        if layout != self._first_layout:
            raise InputError(f"{self._path} changes its frame size or color format {location}. Split it there.")
        assert frame.pts is not None
        if video.frame_count:
            interval = frame.pts - self._previous_timestamp
            if interval <= 0:
                raise InputError(f"The timestamps of {self._path} do not increase {location}. Split it there.")
            self._first_interval = self._first_interval or interval
            video.has_variable_rate |= abs(interval - self._first_interval) > 1  # one tick is rounding
        self._previous_timestamp = frame.pts
        self._concealed_count += frame.is_corrupt
        video.frame_count += 1
        for side_data_type, side_data in frame.side_data.items():
            video.side_data.setdefault(side_data_type.name, bytes(side_data))

    def _describe_video(self, width: int, height: int, color: ColorFormat) -> Video:
        stream_side_data = self._stream.cctx.coded_side_data
        is_ipt = stream_side_data.get("dovi_conf", b"")[2:3] == _DOLBY_VISION_IPT_PROFILE
        if color.matrix not in MATRICES or is_ipt:
            matrix = "of Dolby Vision profile 5" if is_ipt else f"{color.matrix} of ITU-T H.273"
            raise InputError(f"{self._path} has the color matrix {matrix}. Convert it to BT.709 or BT.2020.")
        top, bottom, left, right = crop = struct.unpack("<4I", stream_side_data.get("frame_cropping", bytes(16)))
        if left + right >= width or top + bottom >= height:
            raise InputError(f"{self._path} crops {crop} pixels from frames of {width}x{height}. Replace or remove it.")
        video = Video(self._path, width - left - right, height - top - bottom, crop, color, covers=self._covers)
        if "display_matrix" in stream_side_data:
            video.side_data["DISPLAYMATRIX"] = stream_side_data["display_matrix"]
        return video

    def finish(self, container: InputContainer) -> Video:
        if self._video is None:
            raise InputError(f"{self._path} has no frame that can be decoded. Replace or remove it.")
        declared_seconds = (container.duration or 0) / av.time_base
        is_declared = container.duration_estimation_method == "stream"
        if is_declared and declared_seconds - self._end_seconds > _MAX_MISSING_SECONDS:
            raise InputError(
                f"{self._path} is truncated: it ends at {float(self._end_seconds):.1f} s of {declared_seconds:.1f} s. "
                "Replace or remove it."
            )
        if self._concealed_count:
            log.warning("%s has %d corrupt frame(s), whose errors are concealed.", self._path, self._concealed_count)
        return self._video
