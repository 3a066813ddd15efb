"""Discovery of HR images and their paired LR images in the common directory layouts of datasets."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sr_moo.images.listing import list_images, list_subdirectories
from sr_moo.images.output_manifest import MANIFEST_NAME, exclude_outputs
from sr_moo.utils.errors import InputError

log = logging.getLogger(__name__)

_HR_DIRECTORY_PATTERN = re.compile(r"(?P<prefix>.*[_\- ])?hr|gt(mod\d+)?", re.IGNORECASE)
_LR_DIRECTORY_PATTERN = re.compile(r"(.*[_\- ])?lr([_\- ].*|bic.*)?|lq", re.IGNORECASE)
_SCALE_DIRECTORY_PATTERN = re.compile(r"x\d", re.IGNORECASE)


@dataclass(frozen=True)
class Pair[File = Path]:
    """An HR file and its paired LR file. If `lr` is None, the LR image is generated from the HR image."""

    hr: File
    lr: File | None = None


def describe_lr_source(pairs: Sequence[Pair[Any]], degrade: object = None) -> str:
    lr_paths = [pair.lr for pair in pairs if pair.lr is not None]
    if not lr_paths:
        return f"LR made by {degrade or 'bicubic'}"
    suffix = "" if len(lr_paths) == len(pairs) else f" for {len(lr_paths)} of them, else made by bicubic"
    are_files = all(isinstance(path, Path) for path in lr_paths)
    location = find_common_directory(lr_paths) if are_files else "the given pairs"
    return f"LR read from {location}{suffix}"


def find_common_directory(files: list[Path]) -> Path:
    """Return the innermost directory that contains all `files`, or that of the first if they have no common root."""
    common_parents = (parent for parent in files[0].parents if all(file.is_relative_to(parent) for file in files))
    return next(common_parents, files[0].parent)


def find_div2k_split(directory: Path, split: str) -> Path | None:
    """Return the HR directory of `split` ("train" or "valid"), if `directory` contains both as in DIV2K."""
    subdirectories = list_subdirectories(directory) if directory.is_dir() else []
    split_directories = {
        name: subdirectory
        for subdirectory in subdirectories
        for name in ("train", "valid")
        if subdirectory.name.lower().endswith(f"{name}_hr")
    }
    return split_directories[split] if len(split_directories) == 2 else None


def find_pairs(directory: Path, scale: int, lr_directory: Path | None = None) -> list[Pair]:
    """List the HR images under `directory`, each with its LR image for `scale` if the layout or `lr_directory` has one.

    An ambiguous layout raises `InputError`, so that an LR image is never used as an HR image.
    """
    if lr_directory is not None:
        scale_directory = _resolve_scale_directory(lr_directory, scale)
        return pair_by_name(directory, _list_originals(directory, lr_directory), scale_directory, scale)
    if _HR_DIRECTORY_PATTERN.fullmatch(directory.name) and directory.is_dir():
        return _find_pairs_in_hr_directory(directory, scale, is_explicit=True)

    hr_directories: set[Path] = set()
    unclassified_images, lr_images = [], []
    for image in _list_originals(directory):
        role_directory = _find_role_directory(image, directory)
        if role_directory is None:
            unclassified_images.append(image)
        elif _HR_DIRECTORY_PATTERN.fullmatch(role_directory.name):
            hr_directories.add(role_directory)
        else:
            lr_images.append(image)

    pairs = []
    for hr_directory in sorted(hr_directories):
        pairs += _find_pairs_in_hr_directory(hr_directory, scale, is_explicit=False)
    if not pairs and lr_images:
        raise InputError(
            f"{lr_images[0]} looks like an LR image, but {directory} has no subdirectory named HR. "
            "Pass the directory of HR images itself, and any paired LR images as the LR directory."
        )
    if not pairs:
        pairs, unclassified_images = _pair_by_suffix(unclassified_images)
    if unclassified_images and not any(pair.lr for pair in pairs):
        raise InputError(
            f"{directory} contains both {pairs[0].hr} and other images, such as {unclassified_images[0]}, so it is "
            "unclear which are the HR images. Pass the directory that contains only them, or rename the one named HR."
        )
    if unclassified_images:
        log.warning(
            "Skipped %d image(s) that belong to no LR-HR pair, such as %s.",
            len(unclassified_images),
            unclassified_images[0],
        )
    return pairs


def _find_role_directory(image: Path, root: Path) -> Path | None:
    """Return the outermost ancestor of `image` below `root` whose name marks it as an HR or an LR directory."""
    for parent in reversed(image.relative_to(root).parents[:-1]):
        if _HR_DIRECTORY_PATTERN.fullmatch(parent.name) or _LR_DIRECTORY_PATTERN.fullmatch(parent.name):
            return root / parent
    return None


def _list_originals(directory: Path, excluded_directory: Path | None = None) -> list[Path]:
    """List the images under `directory`, except those in `excluded_directory` and the outputs of `upscale`."""
    images = list_images(directory, excluded_directory=excluded_directory)
    originals = exclude_outputs(images)
    if not originals:
        raise InputError(
            f"Every image in {directory} is an output of sr-moo upscale, so none is a true HR image. Pass a directory "
            f"of original images. To use the outputs as HR images, delete the {MANIFEST_NAME} files beside them."
        )
    output_count = len(images) - len(originals)
    if output_count:
        log.info("Skipped %d output(s) of sr-moo upscale in %s.", output_count, directory)
    return originals


def _pair_by_suffix(images: list[Path]) -> tuple[list[Pair], list[Path]]:
    """Return pairs such as `a_HR.png` and `a_LR.png`, and the remaining `images`. Without such pairs, all are HR."""
    images_by_name = {str(image.with_suffix("")).lower(): image for image in images}
    pairs = []
    for name, image in images_by_name.items():
        lr_name = f"{name[:-2]}lr"
        if re.search(r"[_\- ]hr$", name) and lr_name in images_by_name:
            pairs.append(Pair(image, images_by_name[lr_name]))
    if not pairs:
        return list(map(Pair, images)), []
    paired_paths = {path for pair in pairs for path in (pair.hr, pair.lr)}
    return pairs, sorted(set(images) - paired_paths)


def _find_pairs_in_hr_directory(hr_directory: Path, scale: int, is_explicit: bool) -> list[Pair]:
    """Pair the images of `hr_directory` with those of a sibling LR directory.

    If the user passed `hr_directory` (`is_explicit`), only a bicubic sibling is used, which may have extra files.
    """
    lr_directory = _find_sibling_lr_directory(hr_directory, scale, is_explicit)
    hr_directory = _list_scale_directories(hr_directory).get(f"x{scale}", hr_directory)
    images = _list_originals(hr_directory)
    if lr_directory is None:
        return list(map(Pair, images))
    return pair_by_name(hr_directory, images, lr_directory, scale, allow_extra=is_explicit)


def _find_sibling_lr_directory(hr_directory: Path, scale: int, is_explicit: bool) -> Path | None:
    match = _HR_DIRECTORY_PATTERN.fullmatch(hr_directory.name)
    prefix = match["prefix"].lower() if match and match["prefix"] else ""
    siblings = {}
    for sibling in list_subdirectories(hr_directory.parent):
        name = sibling.name.lower()
        if _LR_DIRECTORY_PATTERN.fullmatch(name) and name.startswith((prefix, "lr", "lq")):
            siblings[name.removeprefix(prefix)] = sibling
    generic_directory = siblings.get("lr") or siblings.get("lq")
    bicubic_directory = siblings.get("lr_bicubic") or siblings.get(f"lrbicx{scale}")
    non_bicubic_directories = [path for name, path in siblings.items() if not name.startswith(("lr_bicubic", "lrbic"))]

    if non_bicubic_directories and is_explicit:
        log.warning("%s is not used. To use it, pass it as the LR directory.", non_bicubic_directories[0])
    if generic_directory and not is_explicit:
        return _resolve_scale_directory(generic_directory, scale)
    if bicubic_directory:
        scale_directories = _list_scale_directories(bicubic_directory)
        return scale_directories.get(f"x{scale}") if scale_directories else bicubic_directory
    if non_bicubic_directories and not is_explicit:
        raise InputError(
            f"It is unclear whether {non_bicubic_directories[0]} contains the x{scale} LR images of {hr_directory}. "
            "Pass the HR directory itself, and to use those LR images, pass their directory as the LR directory."
        )
    return None


def _unwrap_directory(directory: Path) -> Path:
    """Descend into a sole subdirectory with the name of `directory`, which archive extractors often create."""
    nested = directory / directory.name
    return nested if directory.name and nested.is_dir() and list_subdirectories(directory) == [nested] else directory


def _list_scale_directories(directory: Path) -> dict[str, Path]:
    return {
        subdirectory.name.lower(): subdirectory
        for subdirectory in list_subdirectories(_unwrap_directory(directory))
        if _SCALE_DIRECTORY_PATTERN.fullmatch(subdirectory.name) and not (subdirectory / MANIFEST_NAME).exists()
    }


def _resolve_scale_directory(lr_directory: Path, scale: int) -> Path:
    if not lr_directory.is_dir():
        raise InputError(f"{lr_directory} is not a directory. Expected a directory of LR images.")
    scale_directories = _list_scale_directories(lr_directory)
    if scale_directories and f"x{scale}" not in scale_directories:
        raise InputError(f"{lr_directory} has no X{scale} subdirectory. Add one, or choose another scale.")
    return scale_directories.get(f"x{scale}", lr_directory)


def _get_relative_name(path: Path, root: Path) -> str:
    unwrapped_root = _unwrap_directory(root)
    if path.is_relative_to(unwrapped_root):
        root = unwrapped_root
    return path.relative_to(root).with_suffix("").as_posix().casefold()


def pair_by_name(
    hr_directory: Path, hr_paths: list[Path], lr_directory: Path, scale: int, allow_extra: bool = False
) -> list[Pair]:
    """Pair each of `hr_paths`, under `hr_directory`, with the file of the same relative name in `lr_directory`.

    Case, extensions and suffixes such as `x2` or `_LR` are ignored. An unpaired LR file is an error unless
    `allow_extra` is true.
    """
    suffix_pattern = re.compile(rf"([_\- ]?x{scale}|[_\- ](lr|hr|sr|gt|bicubic))+$")
    lr_paths = list_images(lr_directory)
    lr_by_name: dict[str, list[Path]] = {}
    lr_by_base_name: dict[str, list[Path]] = {}
    for lr_path in lr_paths:
        name = _get_relative_name(lr_path, lr_directory)
        lr_by_name.setdefault(name, []).append(lr_path)
        lr_by_base_name.setdefault(suffix_pattern.sub("", name), []).append(lr_path)

    hr_by_lr: dict[Path, Path] = {}
    for hr_path in hr_paths:
        name = _get_relative_name(hr_path, hr_directory)
        base_name = suffix_pattern.sub("", name)
        matches = lr_by_name.get(name) or lr_by_name.get(f"{name}x{scale}") or lr_by_base_name.get(base_name, [])
        matches = [match for match in matches if match.suffix.lower() == hr_path.suffix.lower()] or matches
        if not matches:
            raise InputError(
                f"{hr_path} has no paired image of the same name in {lr_directory}. Add one, or remove this file."
            )
        if len(matches) > 1:
            raise InputError(f"{hr_path} matches both {matches[0]} and {matches[1]}. Remove or rename one.")
        if hr_by_lr.setdefault(matches[0], hr_path) != hr_path:
            raise InputError(f"{matches[0]} matches both {hr_by_lr[matches[0]]} and {hr_path}. Rename one.")
    if not allow_extra:
        extra_paths = exclude_outputs(lr_path for lr_path in lr_paths if lr_path not in hr_by_lr)
        if extra_paths:
            raise InputError(
                f"{extra_paths[0]} has no HR image of the same name in {hr_directory}. Add one, or remove this file."
            )
    return [Pair(hr_path, lr_path) for lr_path, hr_path in hr_by_lr.items()]
