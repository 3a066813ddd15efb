"""Validation PSNR and SSIM on a fixed set of crops."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sr_moo.blocks.minimal.fused import use_fused_gated_layers
from sr_moo.data.image_set import ImageSet
from sr_moo.data.validation_crops import select_crops
from sr_moo.evaluation.objectives import PSNR, SSIM, Objective
from sr_moo.images.metrics import SSIM_WINDOW, compute_luma_mse, convert_mse_to_psnr, ssim
from sr_moo.images.peaks import convert_to_rgb
from sr_moo.networks import Network, SRNetwork
from sr_moo.networks.devices import use_deterministic_inference
from sr_moo.training.loop import DivergedError
from sr_moo.training.recipes import Recipe
from sr_moo.utils.errors import InputError

MAX_CROPS = 10_000
_BATCH_SIZE_BY_DEVICE = {"cpu": 4, "cuda": 64}
_MAX_MEAN_OUTPUT = 10  # a larger mean absolute output counts as a divergence


class ValidationCrops:
    """`count` crops, taken from `images` round-robin. They are the same for every seed of a search.

    Scores are dicts with the key "psnr", and "ssim" if that is the `objective`. `bicubic` holds those of bicubic.
    """

    def __init__(self, images: ImageSet, count: int, objective: Objective = PSNR) -> None:
        if not 1 <= count <= MAX_CROPS:
            raise InputError(f"val_crops must be from 1 to {MAX_CROPS:,}, got {count}.")
        self.scale, self.objective, self.fingerprint = images.scale, objective, images.fingerprint
        self.count = count
        crops, self.adjustments = select_crops(images, count)
        crops = [crop for crop in crops if crop.example.valid_mask is None or crop.example.valid_mask.any()]
        examples = [crop.example for crop in crops]
        self.lr = np.array([_broadcast_channels(example.lr, images.task.channels) for example in examples])
        self.hr = np.array([_broadcast_channels(example.hr, images.task.channels) for example in examples])
        crop_size, min_ssim_size = self.hr.shape[1], SSIM_WINDOW + 2 * self.scale
        if objective == SSIM and crop_size < min_ssim_size:
            raise InputError(
                f"The validation images are too small for SSIM: their crops have {crop_size} pixels a side, "
                f"and at least {min_ssim_size} are needed at x{self.scale}."
            )
        self.peaks = [example.peak for example in examples]
        self._valid_masks = [example.valid_mask for example in examples]
        index_by_path = {path: index for index, path in enumerate(dict.fromkeys(crop.image.path for crop in crops))}
        self._image_indices = np.array([index_by_path[crop.image.path] for crop in crops])
        self.bicubic = self.score_outputs(crop.bicubic_output for crop in crops)

    def get_samples(self, count: int) -> dict[str, np.ndarray]:
        """Return the first `count` "lr" and "hr" crops for display, as (N, H, W, 3) 8-bit arrays."""
        return {
            name: np.array(list(map(convert_to_rgb, crops[:count], self.peaks, strict=False)))
            for name, crops in (("lr", self.lr), ("hr", self.hr))
        }

    def compute_scores(self, network: Network) -> dict[str, float]:
        """Return the scores of `network`. Raise `DivergedError` if its outputs are non-finite or far out of range."""
        return self.compute_variant_scores(network, lambda lr: [network(lr)])[0]

    def compute_psnr(self, network: Network) -> float:
        return self.compute_scores(network)["psnr"]

    def compute_scores_by_depth(self, network: SRNetwork, depths: Collection[int]) -> list[float]:
        """Return the `objective` of the reconstruction after each of `depths` blocks of `network`."""
        scores_by_depth = self.compute_variant_scores(network, lambda lr: network.reconstructions(lr, depths))
        return [scores[self.objective.column] for scores in scores_by_depth]

    def score_outputs(self, outputs: Iterable[np.ndarray]) -> dict[str, float]:
        """Return the scores of `outputs`, one upscaled (H, W, channels) integer image for each crop."""
        return self._aggregate_measurements(self._measure_outputs(outputs, 0))

    def compute_variant_scores(
        self, network: Network, upscale: Callable[[Tensor], Sequence[Tensor]]
    ) -> list[dict[str, float]]:
        """Return the scores of each of the outputs that `upscale` gives for an (N, C, H, W) batch."""
        device = network.first.weight.device
        batch_size = _BATCH_SIZE_BY_DEVICE[device.type]
        measurements = []
        with use_deterministic_inference(), use_fused_gated_layers():
            for start in range(0, len(self.lr), batch_size):
                batch = slice(start, start + batch_size)
                peaks = torch.tensor(self.peaks[batch], dtype=torch.float32, device=device).view(-1, 1, 1, 1)
                lr = torch.tensor(self.lr[batch].astype(np.float32), device=device).permute(0, 3, 1, 2) / peaks
                outputs = torch.stack([output.permute(0, 2, 3, 1) for output in upscale(lr)])
                mean_output = outputs[-1].abs().mean().item()
                if not mean_output < _MAX_MEAN_OUTPUT or not outputs.isfinite().all():
                    raise DivergedError(
                        f"The network's mean absolute output is {mean_output:.3g}, expected pixels from 0 to 1."
                    )
                quantized = outputs.clamp_(0, 1).mul_(peaks).round_().cpu().numpy()
                measurements.append([self._measure_outputs(variant, start) for variant in quantized])
        return list(map(self._aggregate_measurements, np.concatenate(measurements, axis=2)))

    def _measure_outputs(self, outputs: Iterable[np.ndarray], start: int) -> np.ndarray:
        """Return a row of MSE, and one of SSIM if that is the objective, for the crops from index `start` on."""
        arguments_by_crop = [
            (output, self.hr[index], self.scale, self.peaks[index], self._valid_masks[index])
            for index, output in enumerate(outputs, start)
        ]
        metrics = (compute_luma_mse, ssim) if self.objective == SSIM else (compute_luma_mse,)
        return np.array([[metric(*arguments) for arguments in arguments_by_crop] for metric in metrics])

    def _aggregate_measurements(self, measurements: np.ndarray) -> dict[str, float]:
        """Average `measurements` over each image's crops, and the resulting scores over images, as for whole images."""
        crop_counts = np.bincount(self._image_indices)
        image_means = [np.bincount(self._image_indices, row) / crop_counts for row in measurements]
        scores = {"psnr": float(convert_mse_to_psnr(image_means[0]).mean())}
        if self.objective == SSIM:
            scores["ssim"] = float(image_means[1].mean())
        return scores


def get_score_settings(images: ImageSet, crops: ValidationCrops, recipe: Recipe) -> dict[str, Any]:
    """Return the stored settings that a validation score depends on, apart from the network, steps and seed."""
    return {
        "training images": images.fingerprint,
        "validation images": crops.fingerprint,
        "val_crops": crops.count,
        **({"validation crops": crops.adjustments} if crops.adjustments else {}),
        **images.task.to_settings(),
        **{f"recipe {name}": value for name, value in recipe.to_settings().items()},
    }


def _broadcast_channels(image: np.ndarray, channels: int) -> np.ndarray:
    return np.broadcast_to(image, (*image.shape[:2], channels))
