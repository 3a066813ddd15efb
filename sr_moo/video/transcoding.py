"""Writing of an upscaled video, with a copy of its other streams, its chapters and its tags."""

import logging
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import av
from av import Packet, VideoFrame, VideoStream
from av.container import InputContainer, OutputContainer
from av.stream import Discard, Stream

from sr_moo.images.decoded_image import DecodedImage
from sr_moo.images.formats import VIDEO_MUXERS
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import open_atomically
from sr_moo.video.color import ColorConverter
from sr_moo.video.decoding import Video, get_main_stream, is_cover, open_video, read_items
from sr_moo.video.encoders import HEVC, STATIC_HDR_SIDE_DATA, add_encoded_stream, select_encoder

log = logging.getLogger(__name__)

# The frame side data that affects playback, and that PyAV cannot pass to an encoder.
_UNSUPPORTED_SIDE_DATA = {
    "A53_CC": "closed captions",
    "STEREO3D": "stereo 3D layout",
    "SPHERICAL": "spherical projection",
    "ICC_PROFILE": "ICC profile",
    "DYNAMIC_HDR_PLUS": "HDR10+ metadata",
    "DYNAMIC_HDR_VIVID": "HDR Vivid metadata",
    "DOVI_RPU_BUFFER": "Dolby Vision metadata",
    "AMBIENT_VIEWING_ENVIRONMENT": "ambient viewing environment",
}
# Tags that describe the input's encoding, in lower case and without a language suffix.
_ENCODING_TAGS = {
    *("major_brand", "minor_version", "compatible_brands", "encoder", "duration", "alpha_mode", "bps"),
    *("number_of_frames", "number_of_bytes", "_statistics_writing_app", "_statistics_writing_date_utc"),
    *("_statistics_tags", "itunsmpb", "vendor_id"),
}
_LOCATION_TAG = re.compile("location|gps|xyz|latitude|longitude|altitude|xmp", re.IGNORECASE)


@dataclass(frozen=True)
class VideoWriter:
    """A writer of `video`, upscaled by `scale`, to `path`. The other fields are the arguments of `upscale`.

    With `uses_custom_tags`, an MP4 file stores tags under their own keys, instead of in the few standard boxes.
    """

    video: Video
    path: Path
    scale: int
    crf: int | None
    keep_metadata: bool
    drop_unsupported: bool
    uses_custom_tags: bool = False

    def prepare(self) -> VideoWriter:
        """Return a writer that has passed a trial with one frame, or raise `InputError` with what `path` would lose."""
        if self.path.suffix.lower() not in VIDEO_MUXERS:
            raise InputError(
                f"{self.path} cannot store the video {self.video.path}. "
                f"Its suffix must be one of: {', '.join(VIDEO_MUXERS)}."
            )
        writer = self
        lost_features, lost_tags = writer._run_trial()
        if lost_tags and VIDEO_MUXERS[self.path.suffix.lower()] in ("mp4", "mov"):
            writer = replace(self, uses_custom_tags=True)
            lost_features, lost_tags = writer._run_trial()
        lost = ", ".join([*lost_features, *(f"tag '{key}'" for key in lost_tags)])
        if lost and not self.drop_unsupported:
            raise InputError(
                f"{self.path} cannot store this from {self.video.path}: {lost}. "
                "Choose another format, such as the input's or .mkv, or pass --drop-unsupported."
            )
        if lost:
            log.warning("%s omits this from %s: %s.", self.path, self.video.path, lost)
        return writer

    def write(self, upscale_frame: Callable[[DecodedImage], DecodedImage]) -> None:
        """Write the output atomically, with `upscale_frame` applied to each frame."""
        converter = ColorConverter(self.video.color)
        top, _, left, _ = self.video.crop
        visible_area = slice(top, top + self.video.height), slice(left, left + self.video.width)
        with (
            open_atomically(self.path) as file,
            open_video(self.video.path) as source,
            self._open_muxer(source, Path(file.name)) as muxer,
        ):
            for item in read_items(source, self.video.path):
                if isinstance(item, Packet):
                    muxer.copy_packet(item)
                    continue
                image = converter.convert_to_image(item)
                alpha = None if image.alpha is None else image.alpha[visible_area]
                upscaled = upscale_frame(DecodedImage(image.color[visible_area], alpha))
                frame = converter.convert_to_frame(upscaled, muxer.pixel_format)
                frame.pts, frame.duration, frame.time_base = item.pts, item.duration, item.time_base
                muxer.encode_frame(frame)

    def _run_trial(self) -> tuple[list[str], list[str]]:
        """Write the copied streams and one black frame, read them back, and return the lost features and tags."""
        with tempfile.TemporaryDirectory() as directory, open_video(self.video.path) as source:
            trial_path = Path(directory) / f"trial{self.path.suffix}"
            with self._open_muxer(source, trial_path) as muxer:
                context = muxer.video_stream.cctx
                frame = VideoFrame.solid(context.width, context.height, "black", muxer.pixel_format)
                frame.pts = get_main_stream(source, self.video.path).start_time or 0
                frame.duration, frame.time_base = 1, context.time_base
                muxer.encode_frame(frame)
                for packet in read_items(source, self.video.path, should_decode=False):
                    assert isinstance(packet, Packet)
                    muxer.copy_packet(packet)
            with open_video(trial_path) as trial:
                lost_features = [*muxer.omitted_streams, *self._find_lost_side_data()]
                lost_counts = muxer.part_counts - _count_parts(trial)
                lost_features += [f"{count} {name}" for name, count in lost_counts.items()]
                trial_keys = {key.lower() for key in trial.metadata}
            return lost_features, [key for key in muxer.select_tags(source.metadata) if key.lower() not in trial_keys]

    def _find_lost_side_data(self) -> list[str]:
        descriptions = dict(_UNSUPPORTED_SIDE_DATA)
        if select_encoder(self.video, self.path, self.scale)[0] is not HEVC:
            descriptions |= dict.fromkeys(STATIC_HDR_SIDE_DATA, "HDR10 metadata")
        return sorted({descriptions[name] for name in self.video.side_data if name in descriptions})

    @contextmanager
    def _open_muxer(self, source: InputContainer, file_path: Path) -> Iterator[_Muxer]:
        muxer_name = VIDEO_MUXERS[self.path.suffix.lower()]
        options = {}
        if muxer_name in ("mp4", "mov"):
            options["movflags"] = "+faststart+use_metadata_tags" if self.uses_custom_tags else "+faststart"
        if source.format.name in ("mpeg", "mpegts") and source.start_time:  # their clocks start at any time
            options["output_ts_offset"] = f"{-source.start_time}us"
        try:
            with av.open(file_path, "w", muxer_name, container_options=options) as output:
                muxer = _Muxer(self, source, output)
                yield muxer
                muxer.encode_frame(None)
        except av.FFmpegError as error:
            raise InputError(
                f"{self.path} cannot be written from {self.video.path} ({error.strerror}). "
                "Check the free space, or choose another format, such as .mkv."
            ) from error


class _Muxer:
    """The streams of `output`, in the order of those of `source`.

    `omitted_streams` describes those that its format cannot store, and `part_counts` counts what it should hold.
    """

    video_stream: VideoStream

    def __init__(self, writer: VideoWriter, source: InputContainer, output: OutputContainer) -> None:
        self._writer, self._output = writer, output
        self._copies_by_index: dict[int, Stream] = {}
        self.omitted_streams: list[str] = []
        self.part_counts = _count_parts(source)
        main_stream = get_main_stream(source, writer.video.path)
        for stream in source.streams:
            if stream is main_stream:
                self.video_stream = add_encoded_stream(
                    output, main_stream, writer.video, writer.path, writer.scale, writer.crf
                )
                self._copy_properties(stream, self.video_stream)
            else:
                self._add_copied_stream(stream)
        self.pixel_format = str(self.video_stream.cctx.pix_fmt)
        output.metadata.update(self.select_tags(source.metadata))
        output.set_chapters(source.chapters())

    def select_tags(self, tags: dict[str, str]) -> dict[str, str]:
        """Return those of `tags` that the output should have."""
        if not self._writer.keep_metadata:
            tags = {key: value for key, value in tags.items() if not _LOCATION_TAG.search(key)}
        return {key: value for key, value in tags.items() if value and key.lower().split("-")[0] not in _ENCODING_TAGS}

    def _add_copied_stream(self, stream: Stream) -> None:
        is_matroska = self._output.format.name == "matroska"
        codec_name = stream.cctx.codec.canonical_name if stream.cctx else None
        if stream.type == "data" and (stream.discard == Discard.all or "timecode" in stream.metadata):
            return  # the muxer generates the chapter track and the timecode track again
        if is_cover(stream) and is_matroska:
            subtype = "jpeg" if codec_name == "mjpeg" else codec_name
            name = stream.metadata.get("filename", f"cover.{subtype}")
            self._output.add_attachment(name, f"image/{subtype}", self._writer.video.covers[stream.index])
        elif codec_name in self._output.supported_codecs or (stream.type == "attachment" and is_matroska):
            copy = self._output.add_stream_from_template(stream, opaque=True)
            self._copy_properties(stream, copy)
            self._copies_by_index[stream.index] = copy
        else:
            details = codec_name or stream.metadata.get("filename") or stream.metadata.get("handler_name", "unknown")
            self.omitted_streams.append(f"{stream.type} stream {stream.index} ({details})")
            self.part_counts[_get_part_name(stream)] -= 1

    def _copy_properties(self, stream: Stream, copy: Stream) -> None:
        tags = self.select_tags(stream.metadata)
        if "name" in tags:  # FFmpeg reads an MP4 track's title under this key
            tags.setdefault("title", tags.pop("name"))
        copy.metadata.update(tags)
        copy.disposition = stream.disposition

    def copy_packet(self, packet: Packet) -> None:
        if packet.stream_index in self._copies_by_index:
            packet.stream = self._copies_by_index[packet.stream_index]
            self._output.mux(packet)

    def encode_frame(self, frame: VideoFrame | None) -> None:
        """Encode `frame`, or flush the encoder if it is None."""
        self._output.mux(self.video_stream.encode(frame))


def _get_part_name(stream: Stream) -> str:
    return "cover image(s)" if is_cover(stream) else f"{stream.type} stream(s)"


def _count_parts(container: InputContainer) -> Counter[str]:
    """Count the chapters of `container`, and its streams of each type but data."""
    counts = Counter(_get_part_name(stream) for stream in container.streams if stream.type != "data")
    counts["chapter(s)"] = len(container.chapters())
    return counts
