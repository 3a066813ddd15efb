"""The calibration set of a reduced-precision graph, and the validation images on which its PSNR is measured."""

import logging
import math
from dataclasses import replace

from torch import Tensor

from sr_moo.data.dataset_layout import Pair
from sr_moo.data.pairs import Example, list_task_pairs, read_examples, validate_pairs
from sr_moo.data.sample_dataset import list_sample_pairs
from sr_moo.data.task import ImageTask
from sr_moo.images.peaks import detect_peak
from sr_moo.inference.noise import sample_noise_inputs
from sr_moo.inference.receptive_field import TileableModel
from sr_moo.inference.tiling import TiledUpscaler, convert_to_inputs
from sr_moo.inference.whole_image_scorer import compute_mean_scores
from sr_moo.utils.file_io import PathLike

log = logging.getLogger(__name__)

MAX_IMAGE_COUNT = 32
MAX_CROP_SIZE = 192  # in LR pixels
VALIDATION_STRIDE = 4


class CalibrationDataset:
    """Center crops of the HR images in `directory`, or of the built-in photos, degraded as in `training_task`.

    They are split into calibration and validation examples. A single image is used for both.
    """

    def __init__(self, directory: PathLike | None, training_task: ImageTask) -> None:
        task = replace(training_task, peak=None)
        if task.lacks_degradation_function:
            log.warning(
                "The model was trained with a degradation function, which its file does not store. "
                "Calibration uses paired LR images, or else bicubic ones."
            )
            task = replace(task, degrade=None)
        if directory is None:
            pairs = [*list_sample_pairs("val"), *list_sample_pairs("train")]
        else:
            pairs = list_task_pairs(directory, None, task)
        pairs = pairs[:: math.ceil(len(pairs) / MAX_IMAGE_COUNT)]
        if task.scale == 1 and not (task.degrade or all(pair.lr for pair in pairs)):
            task = replace(task, degrade="noise")  # type: ignore[arg-type]
        self._task = validate_pairs(pairs, task)
        validation_pairs = pairs[::VALIDATION_STRIDE]
        calibration_pairs = [pair for pair in pairs if pair not in validation_pairs]
        self._validation_examples = self._read_crops(validation_pairs)
        self._calibration_examples = self._read_crops(calibration_pairs) or self._validation_examples

    def _read_crops(self, pairs: list[Pair]) -> list[Example]:
        return [self._crop_center(example) for pair in pairs for example in read_examples(pair, self._task)]

    def _crop_center(self, example: Example) -> Example:
        scale = self._task.scale
        top, left = (max(side - MAX_CROP_SIZE, 0) // 2 for side in example.lr.shape[:2])
        bottom, right = top + MAX_CROP_SIZE, left + MAX_CROP_SIZE
        lr = example.lr[top:bottom, left:right]
        hr = example.hr[top * scale : bottom * scale, left * scale : right * scale]
        # No valid mask is needed, because transparent pixels have the values of their nearest valid neighbors.
        return Example(lr.copy(), hr.copy(), example.peak, None)

    def build_inputs(self, model: TileableModel) -> list[list[Tensor]]:
        """Return the (1, C, H, W) inputs of `model` for each calibration example: the image and any noise."""
        return [
            [image, *sample_noise_inputs(model, 0, 0, 0, *image.shape[2:])]
            for example in self._calibration_examples
            for image in convert_to_inputs(example.lr, detect_peak(example.lr, model.peak), model)
        ]

    def compute_psnr(self, model: TileableModel) -> float:
        """Return the mean PSNR of `model` on the validation examples."""
        upscaler = TiledUpscaler(model)
        images = [[example] for example in self._validation_examples]
        return compute_mean_scores(lambda example: upscaler(example.lr), images, model.scale)["psnr"]
