"""Recursive listing of the image files in a directory."""

import logging
from pathlib import Path

from sr_moo.images.formats import IMAGE_SUFFIXES, is_media_file
from sr_moo.utils.errors import InputError

log = logging.getLogger(__name__)

MAX_IMAGES = 200_000
# sr-moo's plots are not input images. Each is recognized by the result file in the same directory.
_RESULT_FILES_BY_PLOT = {"pareto.png": "run.sqlite", "comparison.png": "comparison.json"}


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found", "System Volume Information")


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories of `directory` that are not hidden."""
    return sorted(child for child in directory.iterdir() if child.is_dir() and not _is_hidden(child.name))


def list_images(directory: Path, excluded_directory: Path | None = None) -> list[Path]:
    """Return the image files under `directory`, except in `excluded_directory`. Raise `InputError` if it has none."""
    images, other_inputs = scan_directory(directory, excluded_directory)
    if other_inputs:
        log.warning(
            "Skipped %d input(s) that cannot be opened or are not in a dataset format, such as %s.",
            len(other_inputs),
            other_inputs[0],
        )
    check_not_empty(directory, images)
    return images


def check_not_empty(directory: Path, images: list[Path]) -> None:
    """Raise `InputError` if the list `images` of `directory` is empty."""
    if not images:
        raise InputError(f"{directory} contains no images. Expected files of type {', '.join(sorted(IMAGE_SUFFIXES))}.")


def scan_directory(directory: Path, excluded_directory: Path | None = None) -> tuple[list[Path], list[Path]]:
    """Return the files under `directory` with a suffix in `IMAGE_SUFFIXES`, and the other inputs.

    The other inputs are images and videos with any other name, and subdirectories that cannot be listed.
    `excluded_directory` is skipped.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Expected a directory of images.")
    images: list[Path] = []
    other_inputs: list[Path] = []
    errors: list[OSError] = []
    visited = {excluded_directory.resolve()} - {directory.resolve()} if excluded_directory else set()
    for root, subdirectory_names, file_names in directory.walk(on_error=errors.append, follow_symlinks=True):
        resolved_root = root.resolve()
        if resolved_root in visited:
            subdirectory_names.clear()
            continue
        visited.add(resolved_root)
        subdirectory_names[:] = sorted(name for name in subdirectory_names if not _is_hidden(name))
        plot_names = {plot for plot, result_file in _RESULT_FILES_BY_PLOT.items() if result_file in file_names}
        files = [root / name for name in file_names if not _is_hidden(name) and name not in plot_names]
        images += [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
        other_inputs += [file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES and is_media_file(file)]
        if len(images) > MAX_IMAGES:
            raise InputError(f"{directory} contains more than {MAX_IMAGES:,} images. Use a smaller directory.")
    return sorted(images), sorted(other_inputs + [Path(error.filename) for error in errors])
