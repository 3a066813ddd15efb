"""A full training of one network: periodic validation, selection of the best EMA weights, and exact resume."""

import copy
import time
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from sr_moo.blocks.verification import compare_settings, get_torch_stamp
from sr_moo.networks import Network
from sr_moo.training.checkpoint import Checkpoint, Checkpointer, read_checkpoint
from sr_moo.training.checkpoint_verification import verify_checkpoint_blocks
from sr_moo.training.loop import DivergedError, Trainer
from sr_moo.training.losses.custom import CustomLoss
from sr_moo.training.losses.registry import get_loss_class
from sr_moo.training.range_penalty import is_in_range
from sr_moo.training.validation import ValidationCrops
from sr_moo.utils.errors import InputError
from sr_moo.utils.settings_diff import format_differences

CHECKPOINT_SECONDS = 30
VALIDATION_COUNT = 20
MIN_VALIDATION_INTERVAL = 200  # steps
# The learning curve: (step, PSNR) for each validation, or (step, PSNR, SSIM) if the loss's metric is SSIM.
Curve = list[tuple[Any, ...]]


def select_best_validation(
    curve: Curve, loss: str | CustomLoss, out_of_range_steps: Container[int] = ()
) -> tuple[Any, ...]:
    """Return the point of `curve` with the best value of the metric of `loss`, or the latest if `loss` selects that.

    Points at `out_of_range_steps`, whose outputs leave the pixel range, rank below all others.
    """
    key_index = 0 if get_loss_class(loss).selects_latest_weights else -1
    return max(curve, key=lambda point: (point[0] not in out_of_range_steps, point[key_index]))


class Retraining:
    """A full training by `trainer`, validated on `crops`. `settings` identify it in the checkpoint and the model file.

    After a kill at any moment, `restore` with the file `checkpoint_path` leads to the same final weights.
    """

    def __init__(
        self, trainer: Trainer, crops: ValidationCrops, checkpoint_path: Path, settings: dict[str, Any]
    ) -> None:
        self.trainer, self._crops, self._settings = trainer, crops, settings
        self.divergence_cause: str | None = None
        self._best_network = copy.deepcopy(trainer.network)
        self._curve: Curve = []
        self._out_of_range_steps: list[int] = []
        self._elapsed_seconds = 0.0
        self._checkpointer = Checkpointer(
            checkpoint_path, trainer, extra_module=self._best_network, min_interval=CHECKPOINT_SECONDS
        )

    def validate_initial_weights(self, on_validation: Callable[..., None]) -> None:
        """Add step 0 to the curve, so that the initial weights are selected unless the training improves on them."""
        with suppress(DivergedError):  # the training may still recover
            self._validate()
            on_validation(*self._curve[-1])

    def get_metadata(self) -> dict[str, Any]:
        """Return the metadata that both the checkpoint and the model file store."""
        return {
            "settings": self._settings,
            **get_torch_stamp(),
            "curve": self._curve,
            "out of range": self._out_of_range_steps,
            "seconds": self._elapsed_seconds,
        }

    def run(self, on_step: Callable[[], None], on_validation: Callable[..., None]) -> Network:
        """Train to the last step, and return the network that `select_best_validation` selects.

        `on_validation` gets each point of the curve as arguments. A divergence raises `DivergedError` before the
        first validation, and sets `divergence_cause` after it.
        """
        try:
            self._train(on_step, on_validation)
        except DivergedError as error:
            if not self._curve:
                self._checkpointer.path.unlink(missing_ok=True)
                raise
            self.divergence_cause = str(error)
        return self._best_network

    def _train(self, on_step: Callable[[], None], on_validation: Callable[..., None]) -> None:
        trainer = self.trainer
        validation_interval = max(trainer.steps // VALIDATION_COUNT, MIN_VALIDATION_INTERVAL)
        while trainer.step < trainer.steps:
            start_time = time.monotonic()
            trainer.run_until(trainer.step + 1)
            on_step()
            is_validation_step = trainer.step % validation_interval == 0 or trainer.step == trainer.steps
            if is_validation_step:
                self._validate()
                on_validation(*self._curve[-1])
            self._elapsed_seconds += time.monotonic() - start_time
            if is_validation_step or self._checkpointer.is_save_due():
                self._save()

    def _validate(self) -> None:
        step, ema_model = self.trainer.step, self.trainer.ema_model
        assert ema_model is not None
        point = (step, *self._crops.compute_scores(ema_model).values())
        self._curve.append(point)
        if not is_in_range(ema_model):
            self._out_of_range_steps.append(step)
        if select_best_validation(self._curve, self.trainer.recipe.loss, self._out_of_range_steps) is point:
            self._best_network.load_state_dict(ema_model.state_dict())

    def _save(self) -> None:
        self._checkpointer.save(self.get_metadata() | {"sampling seed": self.trainer.seed})

    def restore(self, checkpoint: Checkpoint) -> None:
        """Resume from `checkpoint`, a result of `read_compatible_checkpoint`."""
        self._checkpointer.restore(checkpoint)
        self._elapsed_seconds = checkpoint.header["seconds"]
        self._curve = list(map(tuple, checkpoint.header["curve"]))
        self._out_of_range_steps = checkpoint.header.get("out of range", [])
        if self._curve and not is_in_range(self._best_network):
            self._out_of_range_steps = [point[0] for point in self._curve]


def read_compatible_checkpoint(
    path: Path, settings: dict[str, Any], network: Network, crops: ValidationCrops, loss: str | CustomLoss
) -> Checkpoint:
    """Read a full training's checkpoint from `path`. Raise `InputError` if it is corrupt or has other `settings`.

    If the digests of custom blocks are not comparable, `network` with the checkpoint's best weights by `loss` must
    reproduce its stored PSNR on `crops`.
    """
    try:
        checkpoint = read_checkpoint(path)
    except InputError as error:
        raise InputError(f"{path} is corrupt. Delete it, or pass --overwrite, to restart the training.") from error
    header = checkpoint.header
    differences, unverified_block_types = compare_settings(header, settings)
    if unverified_block_types and not differences:
        stored_psnr = None
        if header["curve"]:
            stored_psnr = select_best_validation(header["curve"], loss, header.get("out of range", ()))[1]
        if not verify_checkpoint_blocks(path, network, checkpoint.tensors, crops, stored_psnr):
            differences = format_differences(header["settings"], settings)
    if differences:
        raise InputError(
            f"{path} holds an unfinished training with other settings: {differences}. "
            "Use those settings to resume it, choose another output, or pass --overwrite."
        )
    return checkpoint
