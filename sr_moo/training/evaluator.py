"""The evaluator that trains each candidate with PyTorch."""

import copy
import time
import zlib
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from sr_moo.blocks.cost import Cost, count_input_pixels
from sr_moo.data.dataset import load_images
from sr_moo.data.scale_augmentation import add_downscaled_copies
from sr_moo.data.sources import make_paths_absolute
from sr_moo.data.task import ImageTask
from sr_moo.evaluation import Evaluation, Failure, Request
from sr_moo.evaluation.objectives import BUILT_IN_OBJECTIVES, PSNR, SSIM
from sr_moo.evaluation.records import SEARCH
from sr_moo.networks import SRNetwork, count_cost
from sr_moo.networks.custom_blocks import verify_block_definitions
from sr_moo.networks.devices import (
    OutOfMemoryError,
    OutOfMemoryHandler,
    parse_device_names,
    resolve_device,
    resolve_devices,
    use_cpu_threads,
    use_device,
)
from sr_moo.networks.flop_count import verify_flop_counter
from sr_moo.networks.model_file import serialize_model
from sr_moo.networks.weight_inheritance import Adaptation, InitialModel, add_teacher_names, inherit_weights
from sr_moo.settings.declarations import EvaluatorSettings, ImageSettings
from sr_moo.space import Architecture, Blocks, kinds_of
from sr_moo.space.pretrained import get_pretrained_name
from sr_moo.training.checkpoint import CandidateTraining
from sr_moo.training.distillation import Teacher, validate_value_range
from sr_moo.training.domain_adaptation import adapt_to_domain, select_adaptation
from sr_moo.training.initialization import build_initial_network
from sr_moo.training.loop import DivergedError, Trainer
from sr_moo.training.losses.joint import compute_credit_step
from sr_moo.training.losses.registry import select_search_loss
from sr_moo.training.parent_models import load_parent_models, resolve_model_file
from sr_moo.training.range_penalty import CANDIDATE_INTERVAL, RECOVERY_INTERVAL, is_in_range
from sr_moo.training.recipes import OUT_OF_MEMORY_HINT, SEARCH_RECIPES, Recipe, resolve_recipe
from sr_moo.training.streams import run_concurrently
from sr_moo.training.throughput import measure_throughput
from sr_moo.training.validation import ValidationCrops, get_score_settings
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import PathLike
from sr_moo.utils.settings_diff import format_differences
from sr_moo.workers.processes import count_usable_cores, get_assigned_device

_INHERITANCE_SEED = 0  # of new weights, so that they depend only on the architecture
_MAX_GROUP_SIZE = 8
_MIN_GROUP_SIZE_FOR_TWO_WORKERS = 4
_GPU_BYTES_PER_WORKER = 900_000_000  # the CUDA context, its kernels and the libraries' workspaces
_GPU_BYTES_PER_PIXEL = 200_000  # of a batch: enough for the activations of the largest network in the paper's space
_MIN_BATCH_PIXELS = 16 * 32**2
# An evaluation's fixed cost: the score and the credits, and building, inheriting and saving the network.
_VALIDATIONS_PER_EVALUATION, _SETUP_STEPS = 3, 3


class TorchEvaluator:
    """An evaluator that trains each network, and returns PSNR and block credits on fixed validation crops.

    With `init="auto"` a network inherits the weights of the nearest pretrained model, and with `init=MODEL` those of
    that model. With `init="none"`, the paper's recipe or no parent, it trains from scratch with the joint loss.
    `teacher` is a model whose outputs replace the HR training images. `blocks` defines custom blocks in either model.
    With the `objective` "ssim" it returns SSIM too, credits are in SSIM, and that is the default `loss`.
    With no `val`, a validation split is taken from `train`; with no `train` either, the built-in photos are used.
    `settings` are those of a search that concern images and training; here `steps` is 400 and `val_crops` 40.
    `threads`, 1 by default, is for each training on a CPU. `cache` is a directory in which scores persist.
    """

    offers = (PSNR.column, SSIM.column)
    accepts_initial_model = True

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        scale: int | str = 2,
        *,
        cache: PathLike | None = None,
        blocks: Blocks = (),
        **settings: Any,
    ) -> None:
        config = EvaluatorSettings.from_values({"train": train, "val": val, "scale": scale, **settings})
        count_input_pixels(config.scale)  # rejects an unsupported scale
        parse_device_names(config.device)  # syntax only: a cluster's workers may have GPUs that this machine lacks
        self.scale, self.steps, self.seed, self.objective = config.scale, config.steps, config.seed, config.objective
        self.channels, self.device, self.threads = config.channels, config.device, config.threads or 1
        self.cache = None if cache is None else Path(cache).expanduser()
        self._adapts_recipe = isinstance(config.recipe, str)  # a `Recipe` object is used as it is
        default_loss = select_search_loss(BUILT_IN_OBJECTIVES[self.objective]) if self._adapts_recipe else None
        recipe = resolve_recipe(config.recipe, SEARCH_RECIPES, config.batch, config.patch)
        self.recipe = recipe.with_loss(default_loss if config.loss is None else config.loss, self.channels, self.scale)
        self.recipe.validate_loss(self.scale)
        self.learning_rate = config.learning_rate
        verify_flop_counter()
        self.image_settings: dict[str, Any] = {
            name: make_paths_absolute(value) for name, value in config.get_group_values(ImageSettings).items()
        }
        task = ImageTask(self.scale, self.channels, config.degrade)
        if callable(config.degrade):  # its wrapper can be pickled, and its text is a digest
            self.image_settings["degrade"] = task.degrade
        self.init = config.init
        self._blocks = kinds_of(blocks)
        init = "none" if (config.init, config.recipe) == ("auto", "paper") else config.init
        self._parents = load_parent_models(init, task, self._blocks)
        if self.steps == 0 and not self.inherits:
            raise InputError("steps=0 scores inherited weights, and these networks inherit none. Use at least 1 step.")
        validate_value_range(config.value_range, config.teacher)
        self.teacher_path = resolve_model_file(config.teacher, self.scale).absolute() if config.teacher else None
        self._value_range = config.value_range
        self._teacher_source_models: list[str] = []
        self._load_images(config.val_crops)
        self.source_models = [*(self._parents.source_models if self._parents else ()), *self._teacher_source_models]
        if config.teacher and get_pretrained_name(config.teacher) is None:
            self.source_models.append(str(self.teacher_path))

    def _load_images(self, crop_count: int) -> None:
        start_time = time.monotonic()
        images, self.validation = load_images(**self.image_settings, patch=self.recipe.patch)
        self.crops = ValidationCrops(self.validation, crop_count, BUILT_IN_OBJECTIVES[self.objective])
        self.settings = get_score_settings(images, self.crops, self.recipe)
        if self.learning_rate is not None:
            self.settings["learning_rate"] = self.learning_rate
        if self._parents is not None:
            self.settings["initial weights"] = self._parents.digest
        self.images = add_downscaled_copies(images, self.recipe.rescales, self.recipe.patch)
        if self.teacher_path is not None:
            self._replace_targets(self.teacher_path)
        self.loading_seconds = time.monotonic() - start_time

    def _replace_targets(self, teacher_path: Path) -> None:
        with use_cpu_threads(self.threads):
            teacher = Teacher(teacher_path, self.device, self._blocks, self._value_range)
            teacher.validate_scale(self.scale)
            teacher.validate(self.crops, is_degraded=self.images.task.degrade is not None)
            self.images = teacher.replace_targets(self.images, verbose=False)
        self.settings["teacher"], self._teacher_source_models = teacher.digest, teacher.source_models

    def restore(self) -> None:
        """Reload the images after unpickling: a pickle refers only to a temporary file of the process that wrote it."""
        previous_settings = self.settings
        self.recipe = self.recipe.with_loss(self.recipe.loss, self.channels, self.scale)  # its code may have changed
        self._load_images(self.crops.count)
        differences = format_differences(previous_settings, self.settings)
        if differences:
            raise InputError(f"The images have changed since this study was saved: {differences}. Restore them.")

    def copy_for_workers(self) -> Self:
        """Return a copy without `image_settings`, in which a dataset may be large or unpicklable."""
        evaluator = copy.copy(self)
        evaluator.image_settings = {}
        return evaluator

    @property
    def inherits(self) -> bool:
        """Whether networks inherit weights where they have a parent."""
        return self._parents is not None

    @property
    def parent_architectures(self) -> list[str]:
        """The architectures of the models that networks may inherit weights from."""
        return [] if self._parents is None else self._parents.architectures

    def get_parent(self, architecture: str | Architecture) -> str | None:
        """Return the name or path of the model that `architecture` inherits weights from, or None if it has none."""
        if self._parents is None:
            return None
        return self._parents.select_parent(Architecture.parse(architecture, self._blocks))

    def get_recipe(
        self, architecture: Architecture, steps: int, previous_steps: int = 0, adaptation: Adaptation | None = None
    ) -> Recipe:
        """Return the recipe with which `architecture` is trained for `steps` steps, after `previous_steps` steps."""
        recipe = self.recipe
        if self._adapts_recipe and architecture.frame == "minimal":
            recipe = recipe.replace_muon_with_shampoo().adapt_to_fine_tuning(steps, previous_steps, adaptation)
        return recipe if self.learning_rate is None else recipe.with_learning_rate(self.learning_rate)

    def measure_seconds(self, architecture: Architecture, budget_seconds: float) -> tuple[float, float]:
        """Return the seconds of one step of `architecture` and of the rest of its evaluation, in `budget_seconds`."""
        device = resolve_device(self.device)
        recipe = self.get_recipe(architecture, max(self.steps, 1))
        with use_cpu_threads(self.threads):
            step_seconds, validation_seconds = measure_throughput(
                architecture, self.images, self.crops, recipe, device, budget_seconds
            )
        return step_seconds, _VALIDATIONS_PER_EVALUATION * validation_seconds + _SETUP_STEPS * step_seconds

    @cached_property
    def _crops_with_ssim(self) -> ValidationCrops:
        return self.crops if self.objective == SSIM.column else ValidationCrops(self.validation, self.crops.count, SSIM)

    @property
    def bicubic_psnr(self) -> float:
        """Bicubic's score on the same crops."""
        return self.crops.bicubic["psnr"]

    @property
    def bicubic_ssim(self) -> float | None:
        return self.crops.bicubic.get("ssim")

    def samples(self, count: int) -> dict[str, np.ndarray]:
        return self.crops.get_samples(count)

    def worker_devices(self, workers: int | None) -> list[str]:
        """Return a device for each of `workers` workers. If it is None, they occupy every core, or every GPU."""
        devices = resolve_devices(self.device)
        if workers is not None:
            return [devices[index % len(devices)] for index in range(workers)]
        max_workers = max(count_usable_cores() // self.threads, 1)
        if devices == ["cpu"]:
            return devices * max_workers
        # A second worker keeps a GPU busy while the first builds and scores its networks, but needs its own memory.
        shareable_gpus = [
            gpu for gpu in devices if self._estimate_capacity(gpu, worker_count=2) >= _MIN_GROUP_SIZE_FOR_TWO_WORKERS
        ]
        return devices + shareable_gpus[: max(max_workers - len(devices), 0)]

    def group_size(self, devices: Sequence[str]) -> int:
        """Return the number of requests that each worker trains concurrently. `devices` has one entry per worker."""
        if "cpu" in devices:
            return 1
        capacities = [self._estimate_capacity(gpu, devices.count(gpu)) for gpu in set(devices)]
        return max(min(_MAX_GROUP_SIZE, *capacities), 1)

    def _estimate_capacity(self, gpu: str, worker_count: int) -> int:
        """Return the number of candidates that fit beside the images into one worker's part of the memory of `gpu`."""
        total_bytes = torch.cuda.get_device_properties(gpu).total_memory
        image_bytes = self.images.pixels.path.stat().st_size
        uploaded_bytes = image_bytes if image_bytes < total_bytes / 2 else 0  # larger image sets stay on the host
        available_bytes = total_bytes // worker_count - _GPU_BYTES_PER_WORKER - uploaded_bytes
        batch_pixels = max(self.recipe.batch * self.recipe.patch**2, _MIN_BATCH_PIXELS)
        return available_bytes // (_GPU_BYTES_PER_PIXEL * batch_pixels)

    def __call__(self, architecture: str | Architecture) -> Evaluation:
        """Train `architecture` in this process."""
        parsed = replace(Architecture.parse(architecture), channels=self.channels)
        return self.evaluate(Request(parsed, self.steps, self.seed))

    def evaluate(self, request: Request) -> Evaluation:
        return self.evaluate_group([request])[0]

    def evaluate_group(self, requests: Sequence[Request]) -> list[Evaluation]:
        """Train `requests` concurrently. Each result equals the one that its request would get alone."""
        device = resolve_device(get_assigned_device() or self.device)
        with use_cpu_threads(self.threads), use_device(device):
            return run_concurrently([self._train_or_fail(request, device) for request in requests], device)

    def _train_or_fail(self, request: Request, device: torch.device) -> Generator[None, None, Evaluation]:
        try:
            with OutOfMemoryHandler(OUT_OF_MEMORY_HINT):
                return (yield from self._train(request, device))
        except DivergedError as error:
            return Evaluation(failure=Failure.DIVERGED, cause=str(error))
        except OutOfMemoryError as error:
            return Evaluation(failure=Failure.OUT_OF_MEMORY, cause=str(error))

    def _train(self, request: Request, device: torch.device) -> Generator[None, None, Evaluation]:
        verify_block_definitions(request.architecture)
        initial = self._load_initial_model(request)
        if initial is None:
            return (yield from self._train_from_scratch(request, device))
        return (yield from self._fine_tune(request, initial, device))

    def _load_initial_model(self, request: Request) -> InitialModel | None:
        """Return the model that `request` continues, or else its parent, if it has one."""
        architecture = request.architecture
        if request.initial_model is not None:
            initial = InitialModel.deserialize(request.initial_model, self.scale, architecture.blocks)
            if (initial.network.architecture, initial.network.scale) != (architecture, self.scale):
                raise InputError(
                    f"initial_model must be '{architecture}' at x{self.scale}, "
                    f"got '{initial.network.architecture}' at x{initial.network.scale}."
                )
            return initial
        parent = self.get_parent(architecture)
        return None if self._parents is None or parent is None else self._parents.load_parent(parent)

    def _get_crops(self, request: Request) -> ValidationCrops:
        return self._crops_with_ssim if SSIM.column in request.metrics else self.crops

    def _train_from_scratch(self, request: Request, device: torch.device) -> Generator[None, None, Evaluation]:
        recipe = self.get_recipe(request.architecture, max(request.steps, 1))
        network = build_initial_network(request.architecture, self.scale, recipe, request.seed)
        assert isinstance(network, SRNetwork)
        network.trained_for = self.images.task
        # Blocks whose cost is not proportional to the area need a full-size trace, which their configs have cached.
        cost = count_cost(network) if network.even else request.architecture.cost(self.scale)
        trainer = Trainer(network.to(device), self.images, recipe, request.steps, request.seed, joint_loss=True)
        training = CandidateTraining(trainer, request.checkpoint, {"scale": self.scale, **self.settings})
        if not training.scores_by_depth:
            yield from training.iterate_until(compute_credit_step(request.steps))
            training.scores_by_depth = self.crops.compute_scores_by_depth(network, range(len(network.blocks) + 1))
        yield from training.iterate_until(request.steps)
        scores = self._get_crops(request).compute_scores(network)
        credits = tuple(after - before for before, after in pairwise(training.scores_by_depth))
        return self._build_evaluation(request, network, scores, cost, credits=credits)

    def _fine_tune(
        self, request: Request, initial: InitialModel, device: torch.device
    ) -> Generator[None, None, Evaluation]:
        """Train from the weights of `initial`, and return the starting weights if they score better than the result.

        A finalist becomes a model to deploy, so its weights that stay in the pixel range come first, as in `train`.
        There are no credits: they need the joint loss, which would retrain the tail for the earlier blocks' features.
        """
        architecture, steps, crops = request.architecture, request.steps, self._get_crops(request)
        network = build_initial_network(architecture, self.scale, self.recipe, _INHERITANCE_SEED)
        assert isinstance(network, SRNetwork)
        inherit_weights(network, initial.network)
        network.trained_for = self.images.task
        network.to(device).eval()
        seed, adaptation = request.seed, initial.adaptation
        if request.initial_model is not None:  # new patches, which finalists with equal histories share
            seed ^= zlib.crc32(str(initial.steps).encode())
        if steps and (request.initial_model is None or not (adaptation and adaptation.steps)):
            adaptation, scores = adapt_to_domain(network, initial, self.images, crops, self.recipe, self.objective)
        else:
            adaptation, scores = select_adaptation(network, initial), crops.compute_scores(network)
        if steps:
            trained, recipe = copy.deepcopy(network), self.get_recipe(architecture, steps, initial.steps, adaptation)
            is_finalist = request.stage != SEARCH
            starts_in_range = not is_finalist or is_in_range(network)
            interval = CANDIDATE_INTERVAL if starts_in_range else RECOVERY_INTERVAL
            trainer = Trainer(trained, self.images, recipe, steps, seed, penalty_interval=interval)
            checkpoint_settings = {"scale": self.scale, "initial model": initial.digest, **self.settings}
            with suppress(DivergedError):
                yield from CandidateTraining(trainer, request.checkpoint, checkpoint_settings).iterate_until(steps)
                trained_scores = crops.compute_scores(trained)
                has_higher_score = trained_scores[self.objective] > scores[self.objective]
                is_better = has_higher_score or recipe.loss_class.selects_latest_weights
                ends_in_range = not is_finalist or is_in_range(trained)
                if (ends_in_range, is_better) > (starts_in_range, False):
                    network, scores = trained, trained_scores
        history = initial.get_continued_metadata(steps, adaptation)
        return self._build_evaluation(request, network, scores, architecture.cost(self.scale), history=history)

    def _build_evaluation(
        self,
        request: Request,
        network: SRNetwork,
        scores: dict[str, float],
        cost: Cost,
        credits: tuple[float, ...] = (),
        history: dict[str, Any] | None = None,
    ) -> Evaluation:
        metadata = {"steps": request.steps, "seed": request.seed, **self.settings, **(history or {})}
        add_teacher_names(metadata, self._teacher_source_models)
        return Evaluation(
            psnr=scores["psnr"],
            ssim=scores.get("ssim"),
            credits=credits,
            params=cost.params,
            multi_adds=cost.multi_adds,
            model=serialize_model(network, metadata),
        )
