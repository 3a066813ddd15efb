"""The values of `train`, `val`, `train_lr` and `val_lr`: directories and torch datasets, alone or in a list."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sr_moo.utils.errors import InputError

_DATASET_KEY = "dataset"


@dataclass(frozen=True, eq=False)
class DatasetSource:
    """A map-style `dataset` of the class `name`. Runs store only the name, so one that is read from a run has None."""

    name: str
    dataset: Any = None

    def __str__(self) -> str:
        return self.name


type Source = Path | DatasetSource
type Sources = Source | tuple[Source, ...]


def parse_sources(value: Any) -> Sources:
    """Return the source that `value` is, or a tuple if it lists several. A list of images or pairs is a dataset."""
    if isinstance(value, list | tuple) and not value:
        raise InputError("It is empty. Expected a directory, a torch Dataset, or a list of those.")
    if isinstance(value, list | tuple) and not _is_dataset_item(value[0]):
        sources = tuple(map(_parse_source, value))
        return sources if len(sources) > 1 else sources[0]
    return _parse_source(value)


def list_sources(value: Any) -> list[Source]:
    """List the sources in `value`, which is None or an argument of `parse_sources`, with `~` expanded."""
    if value is None:
        return []
    parsed = parse_sources(value)
    sources = parsed if isinstance(parsed, tuple) else (parsed,)
    return [source.expanduser() if isinstance(source, Path) else source for source in sources]


def format_sources(value: Any) -> str:
    return ", ".join(map(str, list_sources(value)))


def make_paths_absolute(value: Any) -> Any:
    """Return the `value` of an image setting with each of its paths absolute."""
    if isinstance(value, tuple):
        return tuple(map(make_paths_absolute, value))
    return value.expanduser().absolute() if isinstance(value, Path) else value


def serialize_image_setting(value: Any) -> Any:
    """Return the `value` of an image setting as JSON: a dataset as its class name, and a degradation as its text."""
    if isinstance(value, tuple):
        return list(map(serialize_image_setting, value))
    if isinstance(value, DatasetSource):
        return {_DATASET_KEY: value.name}
    return str(value) if isinstance(value, Path) or callable(value) else value


def _is_stored_dataset(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() == {_DATASET_KEY}


def _is_dataset_item(value: Any) -> bool:
    """Return whether `value` is an image or a pair, and not a source. An array with four axes is a source."""
    if isinstance(value, list | tuple | Mapping):
        return not _is_stored_dataset(value)
    is_array = hasattr(value, "__array_interface__") or hasattr(value, "ndim")
    return is_array and getattr(value, "ndim", 0) < 4


def _parse_source(value: Any) -> Source:
    if isinstance(value, str | os.PathLike):
        return Path(value)
    if isinstance(value, DatasetSource):
        return value
    if _is_stored_dataset(value):
        return DatasetSource(str(value[_DATASET_KEY]))
    if hasattr(value, "__len__") and hasattr(value, "__getitem__") and not isinstance(value, Mapping | type):
        return DatasetSource(type(value).__name__, value)
    hint = " Pass its .dataset." if hasattr(value, "dataset") else ""
    raise InputError(
        f"Expected a directory, or a torch Dataset with __len__ and __getitem__, got a {type(value).__name__}.{hint}"
    )
