"""Training one network in one call."""

from typing import Any

from sr_moo.api.logging_setup import log_to_stderr
from sr_moo.api.run_models import resolve_run_model
from sr_moo.settings.declarations import TrainingSettings
from sr_moo.space import Blocks, Model
from sr_moo.training.job import run_training
from sr_moo.training.result import TrainResult
from sr_moo.utils.file_io import PathLike


def train(
    architecture: str | Model | None = None,
    *,
    out: PathLike,
    init: PathLike | None = None,
    teacher: PathLike | None = None,
    value_range: str | None = None,
    budget: str | float | None = None,
    blocks: Blocks = (),
    overwrite: bool = False,
    verbose: bool = True,
    **settings: Any,
) -> TrainResult:
    """Train one network and write its best EMA weights to `out`. The same call resumes after an interruption.

    `settings` are those of a search that concern images and training; here `steps` is 10,000 and `val_crops` 100.
    Among them, `train` and `val` take a directory, a torch `Dataset` or a list of those, `loss` also takes a module
    that is called as `loss(output, target)`, and `degrade` a function `degrade(hr, scale, rng)`. `learning_rate`
    replaces the peak learning rate of the kernels, which otherwise follows from the recipe and the training's length.
    `budget`, such as "10m", sizes the training to that time, in place of `steps`.
    `init` is a model to fine-tune, of this scale or another. It also supplies the architecture, the scale, the
    degradation and the peak where they are not given. An architecture may differ from it by a lower symmetry, and by
    the number of gated layers. Its weights are kept if the training does not improve on them.
    `teacher` is a model in any format for knowledge distillation: its outputs replace the HR training images. With it,
    `train_lr` needs no `train`. `value_range` states the pixel range of a teacher that is another tool's ONNX file.
    """
    with log_to_stderr(verbose):
        return run_training(
            architecture,
            TrainingSettings.from_values(settings),
            out=out,
            init=init and resolve_run_model(init),
            teacher=teacher and resolve_run_model(teacher),
            value_range=value_range,
            budget=budget,
            blocks=blocks,
            overwrite=overwrite,
            verbose=verbose,
        )
