"""The parts of a search's long training that use torch. They touch no run, so a worker process can execute them."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sr_moo.data.image_set import ImageSet
from sr_moo.data.validation_crops import CROP_SIDE
from sr_moo.evaluation.objectives import Objective
from sr_moo.inference.validation_scoring import score_whole_images
from sr_moo.networks import load_model
from sr_moo.networks.devices import resolve_device, use_cpu_threads
from sr_moo.runs.metadata import Validation
from sr_moo.settings.declarations import TrainingSettings
from sr_moo.space import Architecture, BlockKind
from sr_moo.training.job import run_training
from sr_moo.training.loop import DivergedError
from sr_moo.training.range_penalty import is_in_range
from sr_moo.training.recipes import get_retraining_recipes, resolve_recipe
from sr_moo.training.throughput import MIN_STEPS, estimate_max_steps, measure_throughput
from sr_moo.training.validation import ValidationCrops
from sr_moo.utils.errors import OutputRangeError, RunError
from sr_moo.utils.file_io import PathLike


@dataclass(frozen=True, kw_only=True)
class LongTrainer:
    """The sizing, training and validation of any network of one search.

    `settings`, `teacher`, `value_range` and `blocks` are arguments of `train`. The loaded `images`, `validation` and
    `crops` are the search's.
    """

    settings: TrainingSettings
    teacher: PathLike | None
    value_range: str | None
    blocks: list[BlockKind]
    images: ImageSet
    validation: ImageSet
    crops: ValidationCrops
    objective: Objective

    def validate_model(self, path: Path | None) -> Validation:
        """Score the model file `path`, or bicubic if it is None, on whole validation images."""
        with use_cpu_threads(self.settings.threads):
            network = None if path is None else load_model(path, self.blocks).to(resolve_device(self.settings.device))
            try:
                scores = score_whole_images(network, self.validation, self.objective)
            except OutputRangeError:
                return Validation({}, is_in_range=False)
            return Validation(scores, network is None or is_in_range(network))

    def estimate_steps(self, architecture: Architecture, seconds: float) -> int:
        """Return the number of steps of `architecture` that fit into `seconds`, with this call and a validation."""
        settings, deadline = self.settings, time.monotonic() + seconds
        recipes, device = get_retraining_recipes(architecture), resolve_device(settings.device)
        recipe = resolve_recipe(settings.recipe, recipes, settings.batch, settings.patch, settings.loss)
        try:
            with use_cpu_threads(settings.threads):
                return estimate_max_steps(
                    partial(measure_throughput, architecture, self.images, self.crops, recipe, device),
                    lambda: deadline - time.monotonic(),
                    2 * self.validation.lr_sizes.prod(axis=1).sum() / (self.crops.count * CROP_SIDE**2),
                )
        except DivergedError:
            return MIN_STEPS

    def train_model(
        self, architecture: Architecture, steps: int, initial_path: Path | None, output_path: Path, verbose: bool
    ) -> str | None:
        """Train `architecture` into `output_path`. Return the cause if it diverged with no weights to write there."""
        try:
            # With `overwrite`, a corrupt checkpoint restarts the training. A valid one is still resumed.
            run_training(
                architecture,
                self.settings.model_copy(update={"steps": steps}),
                out=output_path,
                init=initial_path,
                teacher=self.teacher,
                value_range=self.value_range,
                blocks=self.blocks,
                overwrite=True,
                verbose=verbose,
            )
        except RunError as error:
            # After a divergence, the training writes the best weights from before it, if it had validated any.
            if not output_path.exists():
                if not isinstance(error, DivergedError):
                    raise
                return str(error)
        return None
