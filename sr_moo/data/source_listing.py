"""Listing the images of one setting, such as `train`, over all of its directories and datasets."""

from pathlib import Path
from typing import Any

from sr_moo.data.dataset_items import AnyPair, read_dataset
from sr_moo.data.dataset_layout import Pair
from sr_moo.data.pairs import list_task_pairs
from sr_moo.data.sources import DatasetSource, Source, format_sources, list_sources
from sr_moo.data.task import ImageTask
from sr_moo.images.listing import list_images
from sr_moo.images.output_manifest import exclude_outputs
from sr_moo.utils.errors import InputError


def list_source_pairs(name: str, hr_value: Any, lr_value: Any, task: ImageTask) -> list[AnyPair]:
    """List the pairs of the setting `name`, "train" or "val", whose sources `hr_value` and `lr_value` go in order."""
    hr_sources = _label_sources(name, hr_value)
    lr_directories = _list_lr_directories(name, list(hr_sources.values()), lr_value)
    pairs: list[AnyPair] = []
    for (label, source), lr_directory in zip(hr_sources.items(), lr_directories, strict=True):
        if isinstance(source, Path):
            pairs += list_task_pairs(source, lr_directory, task, "train" if name == "train" else "valid")
            continue
        items = read_dataset(source, label, task.peak)
        if task.degrade and any(item.lr for item in items):
            raise InputError(
                f"LR images are made by the degradation '{task.degrade}' or read from {label}, not both. "
                "Return only HR images, or omit degrade. If init supplies it, pass degrade='none'."
            )
        pairs += items
    _reject_repeated_files(name, pairs, len(hr_sources))
    return pairs


def list_source_inputs(name: str, value: Any, peak: int | None) -> list[AnyPair]:
    """List the images in the sources `value` of the setting `name`, as pairs without an LR image.

    Outputs of `upscale` count only in a directory that has no other images.
    """
    sources = _label_sources(name, value)
    pairs: list[AnyPair] = []
    for label, source in sources.items():
        if isinstance(source, Path):
            paths = list_images(source)
            pairs += map(Pair, exclude_outputs(paths) or paths)
        else:
            pairs += read_dataset(source, label, peak)
    if any(pair.lr for pair in pairs):
        raise InputError(f"{name} must hold single images, got pairs. Pass a dataset of pairs as train or val.")
    _reject_repeated_files(name, pairs, len(sources))
    return pairs


def _label_sources(name: str, value: Any) -> dict[str, Source]:
    sources = list_sources(value)
    return {name if len(sources) == 1 else f"{name}[{index}]": source for index, source in enumerate(sources)}


def _list_lr_directories(name: str, hr_sources: list[Source], lr_value: Any) -> list[Path | None]:
    lr_sources = list_sources(lr_value)
    if not lr_sources:
        return [None] * len(hr_sources)
    if any(isinstance(source, DatasetSource) for source in (*hr_sources, *lr_sources)):
        raise InputError(
            f"{name}_lr pairs files by name, so neither it nor {name} can be a dataset. "
            f"Pass one dataset of (LR, HR) pairs as {name}."
        )
    if len(lr_sources) != len(hr_sources):
        raise InputError(
            f"{name}_lr must have one directory for each of the {len(hr_sources)} in {name}, in the same order, "
            f"got {len(lr_sources)}: {format_sources(lr_value)}."
        )
    return [source for source in lr_sources if isinstance(source, Path)]


def _reject_repeated_files(name: str, pairs: list[AnyPair], source_count: int) -> None:
    """Raise `InputError` if several sources list one HR file. A file's path identifies it in an `ImageSet`."""
    if source_count < 2:
        return
    listed_paths: set[Path] = set()
    for path in (pair.hr.absolute() for pair in pairs if isinstance(pair.hr, Path)):
        if path in listed_paths:
            raise InputError(f"{name} lists {path} twice. Remove the directory that repeats or contains another.")
        listed_paths.add(path)
