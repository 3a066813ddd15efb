"""The `evaluate` command: PSNR, SSIM and latency of a model."""

from __future__ import annotations  # so that `inspect.signature` needs none of the type-checking imports

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sr_moo.api.run_models import accept_run_as_model
from sr_moo.inference.scoring import Scores, load_upscaling_method, score_datasets
from sr_moo.space import Blocks
from sr_moo.utils.file_io import PathLike
from sr_moo.utils.units import check_seed

if TYPE_CHECKING:
    from torch import nn

    from sr_moo.inference.external_model import ExternalModel
    from sr_moo.networks import Network

log = logging.getLogger(__name__)


@accept_run_as_model
def evaluate(
    model: PathLike | nn.Module,
    datasets: PathLike | Iterable[PathLike],
    *,
    scale: int | None = None,
    lr: PathLike | None = None,
    degrade: str | Callable[..., Any] | None = None,
    peak: int | None = None,
    value_range: str | None = None,
    seed: int = 0,
    timed: bool = False,
    blocks: Blocks = (),
    device: str = "auto",
) -> Scores:
    """Score a model, "bicubic", or a directory of another tool's outputs, against directories of HR images.

    `model` may be an sr-moo model, an ONNX file, a checkpoint that spandrel loads, or a torch module.
    A model defines its scale, and a directory of outputs requires `scale`. Otherwise it is 2 unless given.
    `lr` is the directory of paired LR images of a single dataset, where its layout does not give them.
    `degrade` generates the LR images instead, reproducibly for a `seed`.
    `peak` is the white level of 16-bit files, by default that of the fewest bits which hold a dataset's values.
    `value_range`, such as "0..255", is that of another tool's ONNX file or of a module. By default it is detected.
    An ONNX file is always timed. With `timed`, so is the graph that `export` would write of an sr-moo model.
    Flat images are excluded, and named in a warning and in `flat_images`.
    """
    if isinstance(datasets, str | os.PathLike):
        datasets = [datasets]
    directories = [Path(dataset).expanduser() for dataset in datasets]
    check_seed(seed)
    method = load_upscaling_method(model, scale=scale, peak=peak, value_range=value_range, blocks=blocks, device=device)
    measure_latency = None if method.model is None else _prepare_latency_measurement(method.model, timed, device)
    scores = score_datasets(method, directories, lr=lr, degrade=degrade, peak=peak, seed=seed)
    return scores if measure_latency is None else replace(scores, seconds=measure_latency())


def _prepare_latency_measurement(
    model: Network | ExternalModel, timed: bool, device: str
) -> Callable[[], float] | None:
    """Return a function that times a 720p output of `model` in ONNX Runtime, or None if `model` is not timed.

    A missing runtime or an invalid `device` raises here, before any image is scored.
    """
    import torch  # not needed for bicubic or for a directory of outputs

    from sr_moo.exporters.onnx.latency import Latency, measure_720p_latencies
    from sr_moo.inference.external_model import ExternalModel
    from sr_moo.inference.onnx_model import OnnxModel, resolve_gpu_index

    if isinstance(model, OnnxModel):
        return lambda: measure_720p_latencies(model)[0]
    if not timed:
        return None
    if isinstance(model, ExternalModel):
        log.info("%s is not timed, because it has no ONNX graph.", model.name)
        return None
    onnx_device = "cpu" if resolve_gpu_index(device) is None else device
    latency_meter = Latency("onnx", onnx_device, torch.get_num_threads())
    return lambda: latency_meter.measure(model)
