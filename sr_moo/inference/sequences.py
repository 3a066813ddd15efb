"""Videos and animations as inputs of `upscale`. Each is validated first, and then streamed frame by frame."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sr_moo.images.animation import Animation, read_animation
from sr_moo.images.animation_writing import check_animation_writable, write_animation
from sr_moo.images.decoded_image import DecodedImage
from sr_moo.images.reading import check_size
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.utils.errors import InputError, import_extra
from sr_moo.utils.validation import validate_integer

MAX_CRF = 51

type FrameFunction = Callable[[DecodedImage], DecodedImage]


@dataclass(frozen=True)
class OutputOptions:
    """The arguments of `upscale` that select what an output holds."""

    crf: int | None = None
    keep_metadata: bool = False
    drop_unsupported: bool = False

    def __post_init__(self) -> None:
        if self.crf is not None:
            validate_integer("crf", self.crf, minimum=1, maximum=MAX_CRF, hint="lower is better and larger")


class FrameSequence(NamedTuple):
    """An input of `frame_count` frames. `writers` write each output path, with a function applied to every frame."""

    frame_count: int
    writers: dict[Path, Callable[[FrameFunction], None]]


def prepare_video(
    path: Path, output_paths: list[Path], upscaler: TiledUpscaler, options: OutputOptions
) -> FrameSequence:
    """Validate the video `path`, and that each of `output_paths` can store it."""
    try:
        import_extra("av", "video")
    except InputError as error:
        raise InputError(f"{path} is a video. {error}") from error
    from sr_moo.video.decoding import inspect_video
    from sr_moo.video.transcoding import VideoWriter

    video = inspect_video(path)
    check_size(path, video.width, video.height)
    upscaler.check_size(video.height, video.width)
    settings = upscaler.scale, options.crf, options.keep_metadata, options.drop_unsupported
    writers = [VideoWriter(video, output_path, *settings).prepare() for output_path in output_paths]
    return FrameSequence(video.frame_count, {writer.path: writer.write for writer in writers})


def prepare_animation(path: Path, first_image: DecodedImage, output_paths: list[Path], scale: int) -> FrameSequence:
    """Validate the animation `path`, which starts with `first_image`, and that each of `output_paths` can store it."""
    animation = read_animation(path, first_image)
    for output_path in output_paths:
        check_animation_writable(animation, output_path, scale)
    writers = {output_path: partial(_write_animation, animation, output_path) for output_path in output_paths}
    return FrameSequence(len(animation.durations), dict(writers))


def _write_animation(animation: Animation, output_path: Path, upscale_frame: FrameFunction) -> None:
    write_animation(animation, map(upscale_frame, animation.decode_frames()), output_path)
