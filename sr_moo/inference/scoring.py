"""Benchmark evaluation: PSNR and SSIM on image directories, by dataset and by image."""

from __future__ import annotations  # so that `inspect.signature` needs none of the type-checking imports

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from sr_moo.blocks.cost import Cost
from sr_moo.data.custom_degradation import CustomDegradation
from sr_moo.data.dataset_layout import Pair, describe_lr_source, find_common_directory, pair_by_name
from sr_moo.data.degradation import Degradation
from sr_moo.data.flatness import find_flat_images, measure_detail
from sr_moo.data.pairs import Example, check_task, list_task_pairs, read_examples, read_outputs, validate_pairs
from sr_moo.data.task import ImageTask
from sr_moo.images.metrics import compute_luma_mse
from sr_moo.inference.whole_image_scorer import UpscaleFunction, score_outputs, upscale_example_bicubic
from sr_moo.space import Blocks
from sr_moo.utils.errors import InputError, OutputRangeError
from sr_moo.utils.file_io import PathLike

if TYPE_CHECKING:
    from torch import nn

    from sr_moo.inference.external_model import ExternalModel
    from sr_moo.networks import Network

log = logging.getLogger(__name__)

_GROUND_TRUTH_DIRECTORY_NAMES = ("hr", "gt", "gtmod12")


@dataclass(frozen=True)
class ImageScore:
    name: str
    psnr: float
    ssim: float


@dataclass(frozen=True)
class DatasetScore:
    """The scores of one dataset.

    `peak` is the maximum value that 16-bit images were scored against, or None if there are none.
    `flat_images` names the images that are excluded from `by_image` and the means, because they have no detail.
    """

    name: str
    by_image: list[ImageScore]
    peak: int | None = None
    flat_images: list[str] = field(default_factory=list)

    @property
    def psnr(self) -> float:
        return fmean(image.psnr for image in self.by_image)

    @property
    def ssim(self) -> float:
        return fmean(image.ssim for image in self.by_image)


@dataclass(frozen=True)
class Scores:
    """The result of `evaluate`: a model's scores on each of `datasets`.

    `cost` and `trainable`, the number of unique parameters, are None for bicubic and for another tool's files.
    `seconds` is the latency of a 720p output in ONNX Runtime, if it was measured.
    `degrade` is the degradation that generated the LR images.
    """

    name: str
    scale: int
    cost: Cost | None
    datasets: list[DatasetScore]
    trainable: int | None = None
    seconds: float | None = None
    degrade: str | None = None


@dataclass(frozen=True, kw_only=True)
class UpscalingMethod:
    """The subject of an evaluation: a `model`, bicubic, or a directory of precomputed outputs.

    Exactly one of `upscale` and `output_directory` is set.
    """

    name: str
    scale: int
    upscale: UpscaleFunction | None = None
    output_directory: Path | None = None
    model: Network | ExternalModel | None = None
    cost: Cost | None = None
    unique_parameter_count: int | None = None
    training_degradation: Degradation | CustomDegradation | None = None


def load_upscaling_method(
    model: PathLike | nn.Module,
    *,
    scale: int | None,
    peak: int | None,
    value_range: str | None,
    blocks: Blocks,
    device: str,
) -> UpscalingMethod:
    """Resolve `model`: "bicubic", a directory of outputs, or anything that `load_any_model` accepts.

    `scale`, `peak`, `value_range`, `blocks` and `device` are as in `sr_moo.evaluate`.
    """
    if isinstance(model, str) and model.lower() == "bicubic":
        scale = 2 if scale is None else scale
        return UpscalingMethod(name="Bicubic", scale=scale, upscale=partial(upscale_example_bicubic, scale=scale))
    name = _get_model_name(model)
    if isinstance(model, str | Path) and Path(model).expanduser().is_dir():
        if scale is None:
            raise InputError(
                f"scale is required, because model {model} is a directory of outputs and the scale sets the border "
                "to crop. Give the scale."
            )
        return UpscalingMethod(name=name, scale=scale, output_directory=Path(model).expanduser())

    from sr_moo.inference.loading import load_any_model  # imports torch, which the cases above do not need

    return _wrap_model(load_any_model(model, device, blocks, scale, value_range), name, peak)


def _get_model_name(model: PathLike | nn.Module) -> str:
    if isinstance(model, str | Path):
        return Path(model).absolute().name.removesuffix(".safetensors")
    return "Model"


def _wrap_model(model: Network | ExternalModel, name: str, peak: int | None) -> UpscalingMethod:
    from sr_moo.inference.onnx_model import OnnxModel
    from sr_moo.inference.tiling import TiledUpscaler
    from sr_moo.networks import Network

    upscaler = TiledUpscaler(model)

    def upscale_example(example: Example) -> np.ndarray:
        return upscaler(example.lr, peak=peak or upscaler.model.peak or example.peak)

    method = UpscalingMethod(name=name, scale=model.scale, upscale=upscale_example, model=model)
    if isinstance(model, Network):
        return replace(
            method,
            cost=model.architecture.cost(model.scale),
            unique_parameter_count=model.architecture.trainable(model.scale),
            training_degradation=model.trained_for.degrade,
        )
    if isinstance(model, OnnxModel) and model.metadata:
        return replace(method, cost=model.metadata.cost, unique_parameter_count=model.metadata.trainable)
    return method


def score_datasets(
    method: UpscalingMethod,
    directories: list[Path],
    *,
    lr: PathLike | None,
    degrade: str | Callable[..., Any] | None,
    peak: int | None,
    seed: int,
) -> Scores:
    """Score `method` on the HR images in each of `directories`, after validating all of them.

    `lr`, `degrade`, `peak` and `seed` are as in `sr_moo.evaluate`.
    """
    if method.training_degradation and not (degrade or lr):
        log.info("This model was trained for the degradation '%s', which is not applied.", method.training_degradation)
    task = ImageTask(method.scale, degrade=degrade, peak=peak)
    output_directory, has_multiple_datasets = method.output_directory, len(directories) > 1
    if lr is not None and (has_multiple_datasets or output_directory is not None):
        raise InputError(f"lr is {lr}, but it applies only to one dataset, with a model or bicubic. Omit lr.")
    if degrade is not None and output_directory is not None:
        raise InputError(
            f"degrade is '{degrade}', but the outputs in {output_directory} are precomputed. Omit degrade."
        )

    if output_directory is None:
        datasets = [_find_input_pairs(directory, task, lr) for directory in directories]
    else:
        datasets = [
            _find_output_pairs(directory, task, output_directory, has_multiple_datasets) for directory in directories
        ]
    dataset_scores = [
        _score_dataset(name, pairs, dataset_task, method.upscale, seed)
        for name, (pairs, dataset_task) in zip(_get_unique_dataset_names(directories), datasets, strict=True)
    ]
    return Scores(
        name=method.name,
        scale=method.scale,
        cost=method.cost,
        datasets=dataset_scores,
        trainable=method.unique_parameter_count,
        degrade=str(task.degrade) if task.degrade else None,
    )


def _get_dataset_name(directory: Path) -> str:
    directory = directory.resolve()
    return directory.parent.name if directory.name.lower() in _GROUND_TRUTH_DIRECTORY_NAMES else directory.name


def _get_unique_dataset_names(directories: list[Path]) -> list[str]:
    names = [_get_dataset_name(directory) for directory in directories]
    return [name if names.count(name) == 1 else str(path) for name, path in zip(names, directories, strict=True)]


def _find_input_pairs(directory: Path, task: ImageTask, lr: PathLike | None) -> tuple[list[Pair], ImageTask]:
    """Return the validated HR-LR pairs of `directory`, and `task` with their peak."""
    pairs = list_task_pairs(directory, lr, task)
    check_task(pairs, task)
    log.info("Images in %s: %d, %s.", directory, len(pairs), describe_lr_source(pairs, task.degrade))
    return pairs, validate_pairs(pairs, task)


def _find_output_pairs(
    directory: Path, task: ImageTask, output_directory: Path, has_multiple_datasets: bool
) -> tuple[list[Pair], ImageTask]:
    """Pair each HR image of `directory` with its file in `output_directory`, and return `task` with their peak."""
    hr_paths = [pair.hr for pair in list_task_pairs(directory, None, task)]
    dataset_subdirectory = output_directory / _get_dataset_name(directory)
    if dataset_subdirectory.is_dir():
        output_directory = dataset_subdirectory
    hr_root = find_common_directory(hr_paths)
    pairs = pair_by_name(hr_root, hr_paths, output_directory, task.scale, has_multiple_datasets)
    return pairs, validate_pairs([Pair(path) for path in hr_paths], task)


def _score_dataset(
    name: str, pairs: list[Pair], task: ImageTask, upscale: UpscaleFunction | None, seed: int
) -> DatasetScore:
    """Score `upscale` on `pairs`. If it is None, the `lr` of each pair is a precomputed output."""
    hr_root = find_common_directory([pair.hr for pair in pairs])
    if task.peak:
        log.info("%s: 16-bit images are scored against a peak of %d.", name, task.peak)
    image_scores, detail_mses, peaks = [], [], []
    for pair in pairs:
        examples = read_examples(pair, task, seed) if upscale else read_outputs(pair, task)
        try:
            outputs = [upscale(example) if upscale else example.lr for example in examples]
        except OutputRangeError as error:
            raise OutputRangeError(f"{pair.hr}: {error}") from error
        psnr, ssim = score_outputs(outputs, examples, task.scale)
        image_scores.append(ImageScore(pair.hr.relative_to(hr_root).as_posix(), psnr, ssim))
        has_input = upscale is not None
        detail_mses.append(fmean(_measure_missing_detail(example, task, has_input) for example in examples))
        peaks.append(examples[0].peak)
    return _exclude_flat_images(DatasetScore(name, image_scores, task.peak), find_flat_images(detail_mses, peaks))


def _measure_missing_detail(example: Example, task: ImageTask, has_input: bool) -> float:
    """Measure the MSE to restore in `example`. It is model-independent, so all models are scored on the same images."""
    detail_mse = measure_detail(example, task.scale)
    if has_input and task.scale == 1 and not task.degrade:  # the input may equal its HR image
        return min(detail_mse, compute_luma_mse(example.lr, example.hr, 1, example.peak, example.valid_mask))
    return detail_mse


def _exclude_flat_images(dataset: DatasetScore, is_flat: list[bool]) -> DatasetScore:
    flat_names = [image.name for image, flat in zip(dataset.by_image, is_flat, strict=True) if flat]
    if all(is_flat):
        raise InputError(
            f"No image in {dataset.name} has anything to restore: {flat_names[0]} is flat, or equal to its LR "
            "image. Evaluate on images with detail."
        )
    if flat_names:
        log.warning(
            "%s: the score excludes %d flat image(s): %s.", dataset.name, len(flat_names), ", ".join(flat_names)
        )
    by_image = [image for image in dataset.by_image if image.name not in flat_names]
    return replace(dataset, by_image=by_image, flat_images=flat_names)
