"""The models from which the candidates of a search inherit their weights."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from sr_moo.data.task import ImageTask
from sr_moo.networks.weight_inheritance import InitialModel, can_inherit
from sr_moo.space import Architecture, Blocks, kinds_of
from sr_moo.space.parents import list_pretrained_parents, select_pretrained_parent
from sr_moo.space.pretrained import (
    PRETRAINED_ARCHITECTURES,
    PRETRAINED_SCALES,
    get_pretrained_name,
    get_pretrained_path,
    resolve_model_path,
)
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import PathLike


class ParentModels(Protocol):
    """A set of parents, with their `architectures` and a `digest` of their weights.

    `source_models` names the pretrained models that all of them derive from.
    """

    architectures: list[str]
    source_models: list[str]
    digest: str

    def select_parent(self, architecture: Architecture) -> str | None:
        """Return the name of the parent of `architecture`, or None if it can inherit from none."""

    def load_parent(self, name: str) -> InitialModel:
        """Load the parent `name`."""


def _select_pretrained_scale(scale: int) -> int:
    return max(scale, min(PRETRAINED_SCALES))


def resolve_model_file(model: PathLike, scale: int) -> Path:
    """Return the file of `model`: a path, or a pretrained model's name, at its scale that is nearest to `scale`."""
    return resolve_model_path(model, _select_pretrained_scale(scale))


class PretrainedParents:
    """The pretrained models for `task`, of which each candidate inherits from the nearest."""

    def __init__(self, task: ImageTask) -> None:
        self._task = task
        self.source_models: list[str] = []
        names = list_pretrained_parents(task.degrade)
        self.architectures = list(
            dict.fromkeys(str(Architecture.parse(PRETRAINED_ARCHITECTURES[name])) for name in names)
        )
        content = b"".join(self._get_path(name).read_bytes() for name in names)
        self.digest = f"pretrained {hashlib.sha256(content).hexdigest()[:16]}"

    def _get_path(self, name: str) -> Path:
        return get_pretrained_path(name, _select_pretrained_scale(self._task.scale))

    def select_parent(self, architecture: Architecture) -> str | None:
        return select_pretrained_parent(architecture, self._task.degrade)

    def load_parent(self, name: str) -> InitialModel:
        return InitialModel.load(self._get_path(name), self._task.scale, ())


class SingleParent:
    """The file or pretrained `model`, with its custom `blocks`, as the parent of all candidates for `task`.

    It holds the file's content, so that a remote worker needs no access to the file.
    """

    def __init__(self, model: str, task: ImageTask, blocks: Blocks) -> None:
        self._scale, self._blocks = task.scale, kinds_of(blocks)
        path = resolve_model_file(model, task.scale)
        self._name = get_pretrained_name(model) or str(path.absolute())
        initial = InitialModel.load(path, task.scale, self._blocks)
        self._architecture = initial.network.architecture
        if getattr(self._architecture, "frame", None) != "minimal":
            raise InputError(
                f"init must be auto, none or a model with frame=minimal, got {model}, which is '{self._architecture}'. "
                "Use `train --init` to fine-tune that model."
            )
        self.architectures, self.digest = [str(self._architecture)], initial.digest
        self._content, self._provenance = path.read_bytes(), initial.provenance
        self.source_models = initial.source_models

    def select_parent(self, architecture: Architecture) -> str | None:
        return self._name if can_inherit(architecture, self._architecture) else None

    def load_parent(self, name: str) -> InitialModel:
        return replace(InitialModel.deserialize(self._content, self._scale, self._blocks), provenance=self._provenance)


def load_parent_models(init: str, task: ImageTask, blocks: Blocks) -> ParentModels | None:
    """Return the parents for `task` that `init` names: "auto", "none", or a model with the custom `blocks`."""
    if init == "none":
        return None
    return PretrainedParents(task) if init == "auto" else SingleParent(init, task, blocks)
