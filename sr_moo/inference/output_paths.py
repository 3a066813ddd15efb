"""The output path of each input of `upscale`. No input is overwritten, and no output is later read as an input."""

from collections import Counter
from pathlib import Path

from sr_moo.images.animation import is_animated_gif
from sr_moo.images.formats import IMAGE_SUFFIXES, VIDEO_MUXERS, is_video
from sr_moo.images.listing import check_not_empty, scan_directory
from sr_moo.images.output_manifest import exclude_outputs, record_output
from sr_moo.images.writing import ENCODER_OPTIONS
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import check_creatable


def record_output_in_manifest(output_path: Path, source: Path) -> None:
    """Record `output_path` as an output, unless `source` is a single file whose directory does not contain it."""
    if source.is_dir() or output_path.resolve().is_relative_to(source.resolve().parent):
        record_output(output_path)


def resolve_output_paths(source: Path, out: Path, format: str | None) -> dict[Path, Path]:
    """Map each input file of `source`, a file or a directory, to its output: `out` itself, or a file under it.

    `format`, such as "png", replaces the suffix of each image, and one such as "mp4" that of each video.
    """
    suffix = None if format is None else f".{format.lower().lstrip('.')}"
    output_suffixes = [*ENCODER_OPTIONS, *VIDEO_MUXERS]
    if suffix is not None and suffix not in output_suffixes:
        raise InputError(f"format must be one of {', '.join(output_suffixes)}, got '{format}'.")
    if not source.exists():
        raise InputError(f"There is no file or directory {source}. Check the name.")
    if source.is_file() and out.suffix and not out.is_dir():
        if suffix is not None and suffix != out.suffix.lower():
            raise InputError(f"format '{format}' does not match the suffix of {out}. Omit the format.")
        return {source: out}
    if source.is_file():
        return _assign_unique_paths([source], source.parent, out, suffix)

    if out.is_file() or (out.suffix.lower() in {*IMAGE_SUFFIXES, *VIDEO_MUXERS} and not out.is_dir()):
        raise InputError(f"out must be a directory, because the source {source} is one, got {out}.")
    if out.resolve() == source.resolve():
        raise InputError(f"{out} contains the inputs, and inputs are never overwritten. Choose another directory.")
    check_creatable(out / "image")
    return _assign_unique_paths(_list_inputs(source, out), source, out, suffix)


def _list_inputs(source: Path, output_directory: Path) -> list[Path]:
    """List the images and videos under `source`, excluding those that `upscale` wrote into its subdirectories."""
    images, other_inputs = scan_directory(source)
    check_not_empty(source, images + other_inputs)
    inputs = images + other_inputs
    original_images, original_others = exclude_outputs(images), exclude_outputs(other_inputs)
    # If `source` contains only outputs, the user named it to upscale them again.
    if original_images or (original_others and all(image.parent != source for image in images)):
        inputs = original_images + original_others
    resolved_output_directory = output_directory.resolve()
    if not source.resolve().is_relative_to(resolved_output_directory):
        for path in inputs:
            if path.resolve().is_relative_to(resolved_output_directory):
                raise InputError(
                    f"{path} is an input in {output_directory}, and inputs are never overwritten. "
                    "Choose another directory."
                )
    return inputs


def _choose_output_suffix(input_path: Path, requested_suffix: str | None) -> str:
    """Return `requested_suffix` or else that of `input_path`, if it is one for its kind of input, or else a default."""
    if is_video(input_path):
        valid_suffixes, default_suffix = set(VIDEO_MUXERS), ".mkv"
    else:
        valid_suffixes, default_suffix = set(ENCODER_OPTIONS), ".png"
    if requested_suffix and requested_suffix in valid_suffixes:
        return requested_suffix
    suffix = input_path.suffix
    is_kept = suffix.lower() in valid_suffixes or (suffix.lower() == ".gif" and is_animated_gif(input_path))
    return suffix if is_kept else default_suffix


def _assign_unique_paths(
    input_paths: list[Path], input_root: Path, output_directory: Path, suffix: str | None
) -> dict[Path, Path]:
    """Assign output paths that differ on a case-insensitive file system: `a.jpg` beside `a.png` becomes `a.jpg.png`."""
    default_paths = {
        path: (output_directory / path.relative_to(input_root)).with_suffix(_choose_output_suffix(path, suffix))
        for path in input_paths
    }
    # A raw file beside a photo of the same stem must not change the name of the photo's output.
    default_key_counts = Counter(
        _get_path_key(default_path)
        for path, default_path in default_paths.items()
        if path.suffix.lower() in IMAGE_SUFFIXES or default_path.suffix.lower() in VIDEO_MUXERS
    )
    output_paths: dict[Path, Path] = {}
    assigned_keys: set[str] = set()
    for input_path, default_path in default_paths.items():
        output_path = default_path
        key = _get_path_key(output_path)
        if (default_key_counts[key] > 1 or key in assigned_keys) and output_path.name != input_path.name:
            output_path = output_path.with_name(input_path.name + output_path.suffix)
            key = _get_path_key(output_path)
        while key in assigned_keys or (output_path != default_path and key in default_key_counts):
            output_path = output_path.with_stem(output_path.stem + "_")
            key = _get_path_key(output_path)
        assigned_keys.add(key)
        output_paths[input_path] = output_path
    return output_paths


def _get_path_key(path: Path) -> str:
    return str(path).casefold()
