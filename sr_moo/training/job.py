"""One call of `train`: validating its arguments, and running or resuming the training."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from sr_moo.evaluation.objectives import format_scores
from sr_moo.networks import Network, SRNetwork, save_model
from sr_moo.networks.custom_blocks import validate_patch_size
from sr_moo.networks.devices import OutOfMemoryHandler, resolve_device, use_cpu_threads, use_device
from sr_moo.networks.flop_count import verify_flop_counter
from sr_moo.networks.model_file import read_training_metadata
from sr_moo.networks.weight_inheritance import (
    Adaptation,
    InitialModel,
    add_teacher_names,
    inherit_weights,
    resolve_target_architecture,
)
from sr_moo.settings.declarations import TrainingSettings
from sr_moo.space import Architecture, Blocks, Model, kinds_of, parse_model
from sr_moo.space.pretrained import PRETRAINED_SCALES, resolve_model_path
from sr_moo.training.checkpoint import Checkpoint, read_checkpoint
from sr_moo.training.distillation import Teacher, validate_value_range
from sr_moo.training.domain_adaptation import adapt_to_domain
from sr_moo.training.initialization import build_initial_network
from sr_moo.training.loop import Trainer
from sr_moo.training.output_file import read_finished_metadata, validate_output_path
from sr_moo.training.range_penalty import FULL_TRAINING_INTERVAL
from sr_moo.training.recipes import OUT_OF_MEMORY_HINT, RETRAINING_STEPS, Recipe, get_retraining_recipes, resolve_recipe
from sr_moo.training.result import TrainResult
from sr_moo.training.retraining import Retraining, read_compatible_checkpoint, select_best_validation
from sr_moo.training.throughput import estimate_max_steps, measure_throughput
from sr_moo.training.training_data import TrainingData
from sr_moo.training.validation import get_score_settings
from sr_moo.utils.errors import InputError, RunError
from sr_moo.utils.file_io import PathLike, lock_output
from sr_moo.utils.progress import track_progress
from sr_moo.utils.units import parse_duration

log = logging.getLogger(__name__)

# The steps of `init` lower the learning rate. After a domain shift they count as at most this many times the new ones.
_MAX_PREVIOUS_STEP_RATIO = 4


def run_training(
    architecture: str | Model | None,
    settings: TrainingSettings,
    *,
    out: PathLike,
    init: PathLike | None = None,
    teacher: PathLike | None = None,
    value_range: str | None = None,
    budget: str | float | None = None,
    blocks: Blocks = (),
    overwrite: bool = False,
    verbose: bool = True,
) -> TrainResult:
    """Train or fine-tune one network into `out`. The arguments are those of `sr_moo.train`, but no model is a run."""
    start_time = time.monotonic()
    budget_seconds = None if budget is None else parse_duration(budget)
    if budget is not None and "steps" in settings.get_provided_values():
        raise InputError(f"budget={budget!r} and steps={settings.steps} both set the training's length. Give one.")
    validate_value_range(value_range, teacher)

    embedded_blocks = architecture.blocks if isinstance(architecture, Architecture) else ()
    custom_blocks = list({config.name: config for config in (*kinds_of(blocks), *embedded_blocks)}.values())
    scale = settings.get_provided_values().get("scale")
    init_path = _resolve_model_file(init, scale) if init else None
    initial = InitialModel.load(init_path, scale, custom_blocks) if init_path else None
    if initial is not None and scale is None:
        scale = initial.network.scale
    teacher_path = _resolve_model_file(teacher, scale) if teacher else None
    output_path = Path(out).expanduser()
    block_sources = blocks if isinstance(blocks, list | tuple) else [blocks]
    validate_output_path(output_path, [init_path, teacher_path, *block_sources], settings)

    with use_cpu_threads(settings.threads), OutOfMemoryHandler(OUT_OF_MEMORY_HINT):
        loaded_teacher = Teacher(teacher_path, settings.device, custom_blocks, value_range) if teacher_path else None
        network, recipe = _build_network(architecture, settings, initial, loaded_teacher, custom_blocks)
        device = resolve_device(settings.device)
        with use_device(device):
            network.to(device)
            data = TrainingData(settings, network, recipe, initial, loaded_teacher, verbose)
            network.trained_for = data.images.task
            job = _TrainingJob(
                network=network,
                recipe=recipe,
                data=data,
                settings=settings,
                initial=initial,
                teacher=loaded_teacher,
                blocks=custom_blocks,
                budget_seconds=budget_seconds,
                start_time=start_time,
                output_path=output_path,
                overwrite=overwrite,
                verbose=verbose,
            )
            return job.run()


def _resolve_model_file(model: PathLike, scale: int | None) -> Path:
    return resolve_model_path(model, scale if scale in PRETRAINED_SCALES else None)


def _build_network(
    architecture: str | Model | None,
    settings: TrainingSettings,
    initial: InitialModel | None,
    teacher: Teacher | None,
    blocks: Blocks,
) -> tuple[Network, Recipe]:
    """Return the initialized network and its recipe, after every check that needs no images."""
    provided = settings.get_provided_values()
    if initial is not None:
        model = resolve_target_architecture(architecture, initial.network.architecture, blocks)
    elif architecture is not None:
        model = parse_model(architecture, blocks)
    else:
        raise InputError("There is no network to train. Give an architecture, --init MODEL or --from RUN.")
    model = replace(model, channels=provided.get("channels", model.channels))
    scale = settings.scale if initial is None else provided.get("scale", initial.network.scale)
    if teacher is not None:
        teacher.validate_scale(scale)
    presets = get_retraining_recipes(model)
    recipe = resolve_recipe(settings.recipe, presets, settings.batch, settings.patch)
    recipe = recipe.with_loss(settings.loss, model.channels, scale)
    verify_flop_counter()
    validate_patch_size(getattr(model, "blocks", ()), recipe.patch)
    network = build_initial_network(model, scale, recipe, settings.seed)
    recipe.validate_loss(scale, is_generative=network.noise_channels > 0)
    if initial is not None:
        inherit_weights(network, initial.network)
    return network, recipe


@dataclass(kw_only=True)
class _TrainingJob:
    """A training with loaded inputs. `budget_seconds` counts from `start_time`, a value of `time.monotonic`."""

    network: Network
    recipe: Recipe
    data: TrainingData
    settings: TrainingSettings
    initial: InitialModel | None
    teacher: Teacher | None
    blocks: Blocks
    budget_seconds: float | None
    start_time: float
    output_path: Path
    overwrite: bool
    verbose: bool
    adaptation: Adaptation | None = None

    @property
    def checkpoint_path(self) -> Path:
        return self.output_path.with_name(f"{self.output_path.name}.checkpoint")

    def run(self) -> TrainResult:
        """Return the result of the finished training in `output_path`, after running or resuming it if necessary."""
        path = self.output_path
        with lock_output(path.with_name(f".{path.name}.lock"), path):
            is_finished = path.exists() and not self.overwrite
            previous_settings = self._read_previous_settings(is_finished)
            steps, self.adaptation = self._resolve_steps(previous_settings), Adaptation.from_metadata(previous_settings)
            if is_finished:
                metadata = read_finished_metadata(path, self._get_stored_settings(steps), self.blocks)
            else:
                checkpoint = self._read_checkpoint(steps)
                teacher_psnr = self.data.prepare_targets()
                if checkpoint is None:
                    self.adaptation = self._adapt_to_domain()
                if self.budget_seconds is not None and checkpoint is None:
                    steps = self._estimate_steps(deadline=self.start_time + self.budget_seconds)
                metadata = self._train(steps, checkpoint, teacher_psnr)
                self.checkpoint_path.unlink(missing_ok=True)  # a training can diverge before its first one
        if metadata["diverged"]:
            raise RunError(
                f"The training diverged. {metadata['diverged']} {path} holds the best weights from before that. "
                "Try a larger batch or another seed."
            )
        return self._build_result(metadata)

    def _read_previous_settings(self, is_finished: bool) -> dict[str, Any]:
        """Return the settings that an earlier call stored in the model file or the checkpoint, if there was one."""
        with suppress(InputError, KeyError):
            if is_finished:
                return read_training_metadata(self.output_path)["settings"]
            return read_checkpoint(self.checkpoint_path).header["settings"]
        return {}

    def _adapt_to_domain(self) -> Adaptation | None:
        """Probe the inherited network on the images, unless the recipe or `learning_rate` fixes its learning rate."""
        has_fixed_rate = self.settings.learning_rate is not None or not self.recipe.shampoo_rate
        if self.initial is None or has_fixed_rate or not isinstance(self.network, SRNetwork):
            return None
        images, crops = self.data.images, self.data.crops
        adaptation, _ = adapt_to_domain(self.network, self.initial, images, crops, self.recipe, crops.objective.column)
        return adaptation if adaptation.rate_factor else None

    def _resolve_steps(self, previous_settings: dict[str, Any]) -> int:
        """Return the requested steps. With a budget, return those that an earlier call stored, or 1 if none did."""
        if self.budget_seconds is None:
            default_steps = RETRAINING_STEPS["paper" if self.settings.recipe == "paper" else "fast"]
            return self.settings.get_provided_values().get("steps", default_steps)
        return previous_settings.get("steps", 1)

    def _estimate_steps(self, deadline: float) -> int:
        architecture, device = self.network.architecture, self.network.first.weight.device
        measure = partial(measure_throughput, architecture, self.data.images, self.data.crops, self.recipe, device)
        initial_validation_count = 0 if self.initial is None else 1
        return estimate_max_steps(measure, lambda: deadline - time.monotonic(), initial_validation_count)

    def _adapt_recipe(self, steps: int) -> Recipe:
        """Return the recipe with the learning rate for a training of `steps`."""
        if self.settings.learning_rate is not None:
            return self.recipe.with_learning_rate(self.settings.learning_rate)
        if self.initial is None:
            return self.recipe.adapt_to_steps(steps)
        previous_steps, images = self.initial.steps, self.data.images
        has_paired_lr = images.has_paired_lr and self.data.has_hr_images
        if has_paired_lr or images.task.degrade != self.initial.network.trained_for.degrade:
            previous_steps = min(previous_steps, _MAX_PREVIOUS_STEP_RATIO * steps)
        return self.recipe.adapt_to_fine_tuning(steps, previous_steps, self.adaptation)

    def _get_stored_settings(self, steps: int) -> dict[str, Any]:
        """Return the settings that the result depends on, as stored in the checkpoint and the model file."""
        optional = {
            "adaptation": self.adaptation and list(self.adaptation),
            "budget": self.budget_seconds,
            "teacher": self.teacher and self.teacher.digest,
            "validated against": None if self.data.has_hr_images else "teacher",
        }
        return {
            "architecture": str(self.network.architecture),
            "scale": self.network.scale,
            "steps": steps,
            "seed": self.settings.seed,
            "initial weights": self.initial and self.initial.digest,
            **{name: value for name, value in optional.items() if value is not None},
            **self.network.architecture.compute_definition_digests(),
            **get_score_settings(self.data.images, self.data.crops, self._adapt_recipe(steps)),
        }

    def _read_checkpoint(self, steps: int) -> Checkpoint | None:
        """Return the checkpoint to resume, if any. With `overwrite`, an incompatible one is ignored."""
        if not self.checkpoint_path.exists():
            return None
        settings = self._get_stored_settings(steps)
        try:
            return read_compatible_checkpoint(
                self.checkpoint_path, settings, self.network, self.data.crops, self.recipe.loss
            )
        except InputError:
            if self.overwrite:
                return None
            raise

    def _get_sampling_seed(self, checkpoint: Checkpoint | None) -> int:
        if checkpoint is not None:
            return checkpoint.header.get("sampling seed", self.settings.seed)
        if self.initial is not None:  # the seed alone would repeat the patches that the initial model was trained on
            return self.settings.seed ^ (int(self.initial.digest, 16) >> 1)
        return self.settings.seed

    def _train(self, steps: int, checkpoint: Checkpoint | None, teacher_psnr: float | None) -> dict[str, Any]:
        """Train up to step `steps`, write the model file, and return its training metadata."""
        stored_settings, seed = self._get_stored_settings(steps), self._get_sampling_seed(checkpoint)
        recipe = self._adapt_recipe(steps)
        trainer = Trainer(
            self.network, self.data.images, recipe, steps, seed, use_ema=True, penalty_interval=FULL_TRAINING_INTERVAL
        )
        retraining = Retraining(trainer, self.data.crops, self.checkpoint_path, stored_settings)
        if checkpoint is not None:
            retraining.restore(checkpoint)
        log.info(
            "Training '%s' on %s, from step %d to %d. Bicubic scores %s.",
            self.network.architecture,
            trainer.device,
            trainer.step,
            steps,
            format_scores(**self.data.crops.bicubic),
        )
        with track_progress("Training", steps, self.verbose) as tracker:

            def log_validation(step: int, *scores: float) -> None:
                details = filter(None, [format_scores(*scores), tracker.remaining_time_text])
                log.info("Step %d: %s.", step, ", ".join(details))

            tracker.skip_to(trainer.step)
            if self.initial is not None and checkpoint is None:
                retraining.validate_initial_weights(log_validation)
            best_network = retraining.run(tracker.advance, log_validation)
        metadata = retraining.get_metadata() | {
            "diverged": retraining.divergence_cause,
            "teacher psnr": teacher_psnr,
            **(self.initial.get_continued_metadata(steps, self.adaptation) if self.initial else {"total steps": steps}),
        }
        if self.teacher is not None:
            add_teacher_names(metadata, self.teacher.source_models)
        save_model(best_network, self.output_path, metadata)
        return metadata

    def _build_result(self, metadata: dict[str, Any]) -> TrainResult:
        path, curve = self.output_path, list(map(tuple, metadata["curve"]))
        out_of_range_steps = metadata.get("out of range", [])
        best_step, psnr, *ssim = select_best_validation(curve, self.recipe.loss, out_of_range_steps)
        if best_step == 0:
            log.warning("The training did not improve on the initial weights in validation, so %s holds those.", path)
        if best_step in out_of_range_steps:
            log.warning("The outputs of %s leave the pixel range on saturated graphics. Train it for longer.", path)
        return TrainResult(
            path=path,
            architecture=str(self.network.architecture),
            scale=self.network.scale,
            psnr=psnr,
            bicubic_psnr=self.data.crops.bicubic["psnr"],
            seconds=metadata["seconds"],
            curve=curve,
            ssim=ssim[0] if ssim else None,
            peak=self.data.images.task.peak,
            best_step=best_step,
            teacher_psnr=metadata.get("teacher psnr"),
            validated_against="hr" if self.data.has_hr_images else "teacher",
        )
