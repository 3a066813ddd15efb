"""The whole-image scorer: luma PSNR and SSIM for evaluation, validation and quantization calibration.

An image is a sequence of `Example`s: one for its color plane and one for each extra band.
"""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

import numpy as np

from sr_moo.data.pairs import Example
from sr_moo.images.bicubic import upscale_bicubic
from sr_moo.images.metrics import compute_luma_mse, convert_mse_to_psnr, ssim

UpscaleFunction = Callable[[Example], np.ndarray]
_Metric = Callable[[np.ndarray, np.ndarray, int, int, np.ndarray | None], float]


def upscale_example_bicubic(example: Example, scale: int) -> np.ndarray:
    """Return the bicubic baseline for `example`: its LR plane upscaled by `scale`."""
    return upscale_bicubic(example.lr, scale, example.peak)


def score_outputs(outputs: Sequence[np.ndarray], examples: Sequence[Example], scale: int) -> tuple[float, float]:
    """Return the PSNR and SSIM of one image, excluding a border of `scale` pixels.

    `outputs` has one (H, W, 1 or 3) array for each of the image's `examples`.
    """
    return _compute_psnr(outputs, examples, scale), _average_metric(ssim, outputs, examples, scale)


def compute_mean_scores(
    upscale: UpscaleFunction, images: Iterable[Sequence[Example]], scale: int, *, with_ssim: bool = False
) -> dict[str, float]:
    """Return the mean "psnr" of `upscale` over `images` at `scale`, and the mean "ssim" if `with_ssim` is set."""
    psnr_values, ssim_values = [], []
    for examples in images:
        outputs = [upscale(example) for example in examples]
        psnr_values.append(_compute_psnr(outputs, examples, scale))
        if with_ssim:
            ssim_values.append(_average_metric(ssim, outputs, examples, scale))
    scores = {"psnr": fmean(psnr_values)}
    if with_ssim:
        scores["ssim"] = fmean(ssim_values)
    return scores


def _compute_psnr(outputs: Sequence[np.ndarray], examples: Sequence[Example], scale: int) -> float:
    return float(convert_mse_to_psnr(_average_metric(compute_luma_mse, outputs, examples, scale)))


def _average_metric(metric: _Metric, outputs: Sequence[np.ndarray], examples: Sequence[Example], scale: int) -> float:
    return fmean(
        metric(output, example.hr, scale, example.peak, example.valid_mask)
        for output, example in zip(outputs, examples, strict=True)
    )
