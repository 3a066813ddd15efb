"""Training checkpoints: one file format, for a search's candidates and for full trainings.

A checkpoint is a safetensors file. Its tensors are keyed by index, and its JSON header holds "settings" and "step".
"""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sr_moo.networks.model_file import read_tensor_file, serialize_tensors
from sr_moo.training.loop import Trainer
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import write_atomically
from sr_moo.utils.settings_diff import format_differences

_FILE_KIND = "checkpoint"
_MIN_SAVE_INTERVAL = 2.0  # seconds, for a candidate
_INTERVAL_TO_SAVE_TIME_RATIO = 50  # limits a candidate's checkpointing overhead to 2%


class Checkpoint(NamedTuple):
    """The contents of a checkpoint file."""

    header: dict[str, Any]
    tensors: dict[str, Tensor]


def read_checkpoint(path: Path) -> Checkpoint:
    """Read the checkpoint file `path`. Raise `InputError` if it is missing or corrupt."""
    header, tensors = read_tensor_file(_FILE_KIND, path)
    # The tensors are memory-mapped, and Windows cannot replace a mapped file.
    return Checkpoint(header, {key: tensor.clone() for key, tensor in tensors.items()})


class Checkpointer:
    """The saving and restoring of `trainer`'s state, followed by that of `extra_module`, in the file `path`.

    A save is due after `min_interval` seconds, or after `interval_to_save_time_ratio` times the duration of the
    previous save if that is longer.
    """

    def __init__(
        self,
        path: Path,
        trainer: Trainer,
        *,
        extra_module: nn.Module | None = None,
        min_interval: float,
        interval_to_save_time_ratio: float = 0,
    ) -> None:
        self.path, self._trainer, self._extra_module = path, trainer, extra_module
        self._min_interval, self._interval_to_save_time_ratio = min_interval, interval_to_save_time_ratio
        self._next_save_time = time.monotonic() + min_interval

    def _get_tensors(self) -> dict[str, Tensor]:
        tensors = self._trainer.get_state()
        if self._extra_module is not None:
            tensors.extend(self._extra_module.state_dict().values())
        return {str(index): tensor for index, tensor in enumerate(tensors)}

    def is_save_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def save(self, header: Mapping[str, Any]) -> None:
        """Write the tensors and `header`, with the trainer's step added, atomically."""
        tensors = {key: tensor.cpu() for key, tensor in self._get_tensors().items()}  # waits for enqueued steps
        start_time = time.monotonic()
        write_atomically(self.path, serialize_tensors(_FILE_KIND, {**header, "step": self._trainer.step}, tensors))
        end_time = time.monotonic()
        interval = max(self._min_interval, self._interval_to_save_time_ratio * (end_time - start_time))
        self._next_save_time = end_time + interval

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        """Copy the tensors and the step from `checkpoint`, whose settings the caller has verified."""
        for key, tensor in self._get_tensors().items():
            tensor.copy_(checkpoint.tensors[key])
        self._trainer.step = checkpoint.header["step"]


class CandidateTraining:
    """A candidate's training, which resumes from the checkpoint `path`. `scores_by_depth` is saved with the weights.

    A checkpoint that is corrupt or has other `settings` is ignored. None is written if `path` is None, or if its
    directory does not exist, as on a remote worker.
    """

    def __init__(self, trainer: Trainer, path: Path | None, settings: dict[str, Any]) -> None:
        self._trainer, self._settings = trainer, settings
        self.scores_by_depth: list[float] = []
        self._checkpointer: Checkpointer | None = None
        if path is not None and path.parent.is_dir():
            self._checkpointer = Checkpointer(
                path, trainer, min_interval=_MIN_SAVE_INTERVAL, interval_to_save_time_ratio=_INTERVAL_TO_SAVE_TIME_RATIO
            )
            self._restore_if_compatible(self._checkpointer)

    def _restore_if_compatible(self, checkpointer: Checkpointer) -> None:
        try:
            checkpoint = read_checkpoint(checkpointer.path)
        except InputError:
            return
        if not format_differences(checkpoint.header["settings"], self._settings):
            checkpointer.restore(checkpoint)
            self.scores_by_depth = checkpoint.header["readings"]

    def iterate_until(self, stop: int) -> Iterator[None]:
        """Yield after each training step until step `stop`, and save a checkpoint whenever one is due."""
        for _ in self._trainer.iterate_until(stop):
            if self._checkpointer is not None and self._checkpointer.is_save_due():
                self._checkpointer.save({"settings": self._settings, "readings": self.scores_by_depth})
            yield
