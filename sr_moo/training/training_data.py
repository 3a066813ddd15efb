"""The training images and validation crops of a full training."""

import logging
from dataclasses import replace
from typing import Any

from sr_moo.data.dataset import load_images, load_inputs
from sr_moo.data.scale_augmentation import add_downscaled_copies
from sr_moo.data.sources import format_sources
from sr_moo.networks import Network
from sr_moo.networks.weight_inheritance import InitialModel
from sr_moo.settings.declarations import ImageSettings, TrainingSettings
from sr_moo.training.distillation import Teacher
from sr_moo.training.recipes import Recipe
from sr_moo.training.validation import ValidationCrops
from sr_moo.utils.errors import InputError

log = logging.getLogger(__name__)

_DEFAULT_VAL_CROPS = 100


class TrainingData:
    """The `images` and validation `crops` that `settings` name, at the scale and channel count of `network`.

    `initial` supplies the degradation and the peak where `settings` do not. With a `teacher`, `train_lr` alone
    suffices: `has_hr_images` is then False, and the teacher's outputs are the validation targets too.
    """

    def __init__(
        self,
        settings: TrainingSettings,
        network: Network,
        recipe: Recipe,
        initial: InitialModel | None,
        teacher: Teacher | None,
        verbose: bool,
    ) -> None:
        self._recipe, self._teacher, self._verbose = recipe, teacher, verbose
        self.has_hr_images = not (teacher and settings.train_lr and settings.train is None and settings.val is None)
        values = settings.get_group_values(ImageSettings, scale=network.scale, channels=network.channels)
        values["degrade"] = self._resolve_degradation(values, initial)
        if self.has_hr_images:
            training, validation = load_images(**values, patch=recipe.patch)
        else:
            del values["train"], values["val"]
            training, validation = load_inputs(**values, patch=recipe.patch)
        task = training.task
        if initial is not None and values["peak"] is None:
            task = replace(task, peak=initial.inherit_peak(task.peak))
        self.images = replace(training, task=task)
        validation = replace(validation, task=task)
        if teacher is not None and not self.has_hr_images:
            log.warning("There are no HR images, so validation scores are against the teacher's outputs.")
            validation = teacher.replace_targets(validation, verbose)
        crop_count = settings.get_provided_values().get("val_crops", _DEFAULT_VAL_CROPS)
        self.crops = ValidationCrops(validation, crop_count, recipe.loss_class.metric)

    def _resolve_degradation(self, values: dict[str, Any], initial: InitialModel | None) -> Any:
        """Return `values["degrade"]` if it is set, and else that of `initial`, unless training has paired LR images."""
        requested = values["degrade"]
        if requested is not None:
            return None if str(requested).strip().lower() == "none" else requested
        if initial is None or (self.has_hr_images and values["train_lr"]):
            return None
        inherited = initial.network.trained_for.degrade
        if inherited is not None and self.has_hr_images and values["val_lr"]:
            raise InputError(
                f"init was trained for the degradation '{inherited}', which this training inherits. It generates the "
                f"LR images, so val_lr={format_sources(values['val_lr'])} cannot be used. Pass --degrade none, or "
                "leave out --val-lr."
            )
        return initial.inherit_degradation()

    def prepare_targets(self) -> float | None:
        """Augment `images`, and replace their targets by the teacher's. Return its PSNR, if it can be scored."""
        teacher, teacher_psnr = self._teacher, None
        if self.has_hr_images:
            if teacher is not None:
                teacher_psnr = teacher.validate(self.crops, is_degraded=self.images.task.degrade is not None)
                log.info("The teacher scores %.3f dB on the validation crops.", teacher_psnr)
            self.images = add_downscaled_copies(self.images, self._recipe.rescales, self._recipe.patch)
        if teacher is not None:
            self.images = teacher.replace_targets(self.images, self._verbose)
        return teacher_psnr
