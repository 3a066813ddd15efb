"""Upscaling of image and video files. Still images are read and written in background threads."""

import logging
import mmap
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from torch import nn

from sr_moo.images.animation import ANIMATION_FORMATS
from sr_moo.images.decoded_image import DecodedImage
from sr_moo.images.formats import is_video
from sr_moo.images.georeferencing import Georeference, read_georeference
from sr_moo.images.metadata import update_metadata
from sr_moo.images.peaks import check_peak, clip_to_peak, detect_peak, warn_of_clipping
from sr_moo.images.reading import read_image
from sr_moo.images.writing import JPEG_SUFFIXES, check_writable, write_image
from sr_moo.inference.loading import load_any_model
from sr_moo.inference.output_paths import record_output_in_manifest, resolve_output_paths
from sr_moo.inference.receptive_field import TileableModel
from sr_moo.inference.sequences import FrameSequence, OutputOptions, prepare_animation, prepare_video
from sr_moo.inference.tiling import DEFAULT_TILE, TiledUpscaler
from sr_moo.space import Blocks
from sr_moo.utils.errors import InputError, OutputRangeError
from sr_moo.utils.file_io import PathLike, check_output, get_file_identities
from sr_moo.utils.progress import track_progress
from sr_moo.utils.units import check_seed
from sr_moo.utils.validation import validate_integer

log = logging.getLogger(__name__)

MAX_SAMPLES = 1000
_PROGRESS_INTERVAL_SECONDS = 3

type _Input = tuple[DecodedImage, Georeference] | FrameSequence


@dataclass
class UpscaleResult:
    """The result of `upscale`.

    `written` maps each input to its output, or its first sample. `failed` maps the other inputs to an error message.
    `outputs` lists every file that was written.
    """

    written: dict[Path, Path] = field(default_factory=dict)
    failed: dict[Path, str] = field(default_factory=dict)
    outputs: list[Path] = field(default_factory=list)


def upscale(
    model: PathLike | nn.Module,
    source: PathLike,
    out: PathLike,
    *,
    scale: int | None = None,
    format: str | None = None,
    tile: int = DEFAULT_TILE,
    peak: int | None = None,
    value_range: str | None = None,
    seed: int = 0,
    samples: int = 1,
    crf: int | None = None,
    keep_metadata: bool = False,
    drop_unsupported: bool = False,
    blocks: Blocks = (),
    device: str = "auto",
    overwrite: bool = False,
) -> UpscaleResult:
    """Upscale `source`, an image, a video or all of those under a directory, to `out`. One failure stops no other.

    `model` is a model file, an ONNX file, a checkpoint that spandrel recognizes, a torch module or the name of a
    pretrained model, whose `scale` is 2 unless given. `value_range`, such as "0..255", is that of another tool's model.
    Files in a directory keep their names and formats, unless `format` (such as "png") is given.
    `peak` is the white level of 16-bit files. By default it is the model's, or else detected from each image.
    HRes generates the sample of `seed`, or several `samples` from consecutive seeds, with names that end in `-seedN`.
    `crf` is a video's constant rate factor, from 1 (best) to 51.
    `keep_metadata` copies EXIF and XMP data, which may hold a location, and a video's location tags.
    `drop_unsupported` omits, with a warning, the streams and side data that would otherwise make a video fail.
    """
    source, out = Path(source).expanduser(), Path(out).expanduser()
    check_peak(peak)
    options = OutputOptions(crf, keep_metadata, drop_unsupported)
    upscaler = TiledUpscaler(load_any_model(model, device, blocks, scale, value_range), tile)
    seeds = _resolve_seeds(upscaler.model, seed, samples)
    output_paths = {
        input_path: _build_sample_paths(output_path, seeds)
        for input_path, output_path in resolve_output_paths(source, out, format).items()
    }
    input_identities = get_file_identities([*output_paths, model])
    for paths_by_seed in output_paths.values():
        for output_path in paths_by_seed.values():
            check_output(output_path, overwrite, input_identities)
    with ThreadPoolExecutor(2) as executor:
        return _UpscalePipeline(upscaler, source, output_paths, peak, options, executor, overwrite).run()


def _resolve_seeds(model: TileableModel, seed: int, samples: int) -> range:
    check_seed(seed)
    validate_integer("samples", samples, minimum=1, maximum=MAX_SAMPLES)
    if samples > 1 and not model.noise_channels:
        raise InputError(f"samples must be 1 for a deterministic model, got {samples}. Only HRes generates several.")
    return range(seed, seed + samples)


def _build_sample_paths(output_path: Path, seeds: range) -> dict[int, Path]:
    if len(seeds) == 1:
        return {seeds[0]: output_path}
    return {seed: output_path.with_stem(f"{output_path.stem}-seed{seed}") for seed in seeds}


@contextmanager
def _add_path_to_range_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OutputRangeError as error:
        raise OutputRangeError(f"Cannot upscale {path}. {error}") from error


class _UpscalePipeline:
    """A pipeline that upscales one image while it prefetches the next and writes the previous one.

    `output_paths` maps each input to its output path for each seed. Nothing is prefetched during a large image, and
    no video is prefetched.
    """

    def __init__(
        self,
        upscaler: TiledUpscaler,
        source: Path,
        output_paths: dict[Path, dict[int, Path]],
        peak: int | None,
        options: OutputOptions,
        executor: ThreadPoolExecutor,
        overwrite: bool,
    ) -> None:
        self._upscaler = upscaler
        self._source = source
        self._output_paths = output_paths
        self._peak = peak
        self._options = options
        self._executor = executor
        self._overwrite = overwrite
        self._log_prefixes = {path: f"[{index + 1}/{len(output_paths)}]" for index, path in enumerate(output_paths)}
        self._pending_reads: dict[Path, Future[_Input]] = {}
        self._pending_writes = deque[tuple[Path, Future[Path]]]()
        self._result = UpscaleResult()
        self._last_log_time = time.monotonic()

    def run(self) -> UpscaleResult:
        input_paths = list(self._output_paths)
        for path, next_path in zip(input_paths, [*input_paths[1:], None], strict=True):
            with self._record_failure(path):
                self._upscale_file(path, next_path)
        self._wait_for_writes()
        return self._result

    @contextmanager
    def _record_failure(self, path: Path) -> Iterator[None]:
        """Record an error as the failure of `path` if the source is a directory. For a single file, raise it."""
        try:
            yield
        except (InputError, OutputRangeError) as error:
            if not self._source.is_dir():
                raise
            self._result.failed[path] = str(error)
            log.warning("%s %s", self._log_prefixes[path], error)

    def _read_input(self, path: Path) -> _Input:
        output_paths = list(self._output_paths[path].values())
        if is_video(path):
            log.info("%s %s: checking", self._log_prefixes[path], path)
            return prepare_video(path, output_paths, self._upscaler, self._options)
        image = read_image(path)
        if self._options.keep_metadata:
            image = update_metadata(image, path, self._upscaler.scale)
        if image.frame_count > 1 and image.format_name in ANIMATION_FORMATS:
            return prepare_animation(path, image, output_paths, self._upscaler.scale)
        if image.frame_count > 1:
            raise InputError(
                f"{path} holds {image.frame_count} pages or frames, and multi-frame {image.format_name} is not "
                "supported. Save each as a separate file."
            )
        georeference = read_georeference(path, image, self._upscaler.scale)
        image = replace(image, no_data=georeference.no_data)
        for output_path in output_paths:
            check_writable(image, output_path, self._upscaler.scale, georeference)
            self._check_sidecars(georeference, output_path)
        if image.gain_map and output_path.suffix.lower() not in JPEG_SUFFIXES:
            log.warning("%s has an HDR gain map, which only a JPEG output keeps.", path)
        if image.auxiliary_count:
            log.warning("%s embeds %d depth or vendor gain map(s), which are not copied.", path, image.auxiliary_count)
        return image, georeference

    def _check_sidecars(self, georeference: Georeference, output_path: Path) -> None:
        """Reject a sidecar of `output_path` that would change an input, or another file unless `overwrite` is set."""
        for sidecar_path, content in georeference.get_sidecar_files(output_path).items():
            if not sidecar_path.is_file() or sidecar_path.read_bytes() != content:
                check_output(sidecar_path, self._overwrite, get_file_identities(georeference.source_files))

    def _upscale_file(self, path: Path, next_path: Path | None) -> None:
        content = self._pending_reads.pop(path).result() if path in self._pending_reads else self._read_input(path)
        if isinstance(content, FrameSequence):
            self._wait_for_writes()
            for seed, output_path in self._output_paths[path].items():
                self._upscale_sequence(content, path, seed, output_path)
            return
        image, georeference = content
        if next_path and not is_video(next_path) and not self._upscaler.is_output_memory_mapped(image.color):
            self._pending_reads[next_path] = self._executor.submit(self._read_input, next_path)
        for seed, output_path in self._output_paths[path].items():
            upscale_plane = partial(self._upscale_plane, path, seed)
            self._submit_write(image.upscale(self._upscaler.scale, upscale_plane), georeference, output_path, path)

    def _upscale_sequence(self, sequence: FrameSequence, path: Path, seed: int, output_path: Path) -> None:
        """Stream the frames of `sequence`, the file `path`, to `output_path`. Progress is logged once a percent."""
        frame_numbers = count(1)
        self._last_log_time = time.monotonic()
        logged_percent = -1

        def upscale_plane(plane: np.ndarray) -> np.ndarray:
            with _add_path_to_range_errors(path):
                return self._upscaler(plane, seed=seed, peak=np.iinfo(plane.dtype).max)

        def upscale_frame(frame: DecodedImage) -> DecodedImage:
            nonlocal logged_percent
            upscaled = frame.upscale(self._upscaler.scale, upscale_plane)
            tracker.advance()
            frame_number = next(frame_numbers)
            percent = 100 * frame_number // sequence.frame_count
            status = f"frame {frame_number} of {sequence.frame_count}, {tracker.remaining_time_text}"
            if logged_percent < percent < 100 and self._log_status(path, status):
                logged_percent = percent
            return upscaled

        with track_progress("Frames", sequence.frame_count, verbose=log.isEnabledFor(logging.INFO)) as tracker:
            sequence.writers[output_path](upscale_frame)
        record_output_in_manifest(output_path, self._source)
        self._record_output(path, output_path)

    def _upscale_plane(self, path: Path, seed: int, plane: np.ndarray) -> np.ndarray:
        """Upscale `plane` of the file `path`, with its outliers clipped to the peak."""
        peak = self._peak or detect_peak(plane, self._upscaler.model.peak)
        clipped = clip_to_peak(path, plane, peak)
        if clipped is not plane:
            warn_of_clipping([path], peak)
        with _add_path_to_range_errors(path):
            return self._upscaler(clipped, seed=seed, peak=peak, on_progress=partial(self._log_progress, path))

    def _submit_write(
        self, image: DecodedImage, georeference: Georeference, output_path: Path, input_path: Path
    ) -> None:
        self._wait_for_writes()
        future = self._executor.submit(self._write_output, image, georeference, output_path)
        self._pending_writes.append((input_path, future))
        # Of a memory-mapped output, only the rows that are being encoded need to be resident.
        buffer = image.color.base
        if isinstance(buffer, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            while wait([future], timeout=0.05).not_done:
                buffer.madvise(mmap.MADV_DONTNEED)

    def _write_output(self, image: DecodedImage, georeference: Georeference, output_path: Path) -> Path:
        write_image(image, output_path, georeference)
        record_output_in_manifest(output_path, self._source)
        return output_path

    def _wait_for_writes(self) -> None:
        while self._pending_writes:
            input_path, future = self._pending_writes.popleft()
            with self._record_failure(input_path):
                self._record_output(input_path, future.result())

    def _record_output(self, input_path: Path, output_path: Path) -> None:
        self._result.outputs.append(output_path)
        self._result.written.setdefault(input_path, output_path)
        log.info("%s %s", self._log_prefixes[input_path], output_path)
        self._last_log_time = time.monotonic()

    def _log_progress(self, path: Path, fraction: float) -> None:
        if fraction < 1:
            self._log_status(path, f"{int(100 * fraction)}%")

    def _log_status(self, path: Path, status: str) -> bool:
        """Log `status` for `path`, unless the previous message is recent. Return whether it was logged."""
        if time.monotonic() - self._last_log_time <= _PROGRESS_INTERVAL_SECONDS:
            return False
        self._last_log_time = time.monotonic()
        log.info("%s %s: %s", self._log_prefixes[path], path, status)
        return True
