"""Knowledge distillation: a student is trained on a teacher's outputs in place of the HR images.

Most of an HR image's detail cannot be predicted, and only adds gradient noise. A teacher's output omits it.
"""

import hashlib
import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from sr_moo.data.image_set import ArrayDescriptor, ImageSet
from sr_moo.images.bicubic import downscale
from sr_moo.inference.loading import compute_model_digest, load_any_model
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.networks import Network
from sr_moo.networks.weight_inheritance import InitialModel
from sr_moo.space import Blocks
from sr_moo.space.pretrained import resolve_model_path
from sr_moo.training.validation import ValidationCrops
from sr_moo.utils.errors import InputError, OutputRangeError
from sr_moo.utils.file_io import PathLike, open_atomically
from sr_moo.utils.progress import track_progress

log = logging.getLogger(__name__)


def validate_value_range(value_range: str | None, teacher: PathLike | None) -> None:
    """Raise `InputError` if `value_range` is set without a `teacher`."""
    if value_range is not None and teacher is None:
        raise InputError(f"value_range={value_range!r} describes a teacher, and none is given. Leave it out.")


class Teacher:
    """A teacher `model` in any format that `upscale` takes. Its outputs are cached on disk by model and input."""

    def __init__(self, model: PathLike, device: str, blocks: Blocks, value_range: str | None = None) -> None:
        inference_model = load_any_model(model, device, blocks, None, value_range)
        self.scale, self.digest = inference_model.scale, compute_model_digest(inference_model)
        self.source_models: list[str] = []  # the pretrained models that it is, or derives from
        if isinstance(inference_model, Network):
            self.source_models = InitialModel.load(resolve_model_path(model), None, blocks).source_models
        cache_root = os.environ.get("SR_MOO_CACHE_DIR") or user_cache_path("sr-moo", appauthor=False)
        self.cache_directory = Path(cache_root).expanduser() / "teachers" / self.digest
        self._upscaler = TiledUpscaler(inference_model)

    def validate_scale(self, scale: int) -> None:
        """Raise `InputError` unless the teacher upscales by `scale`."""
        if self.scale != scale:
            raise InputError(f"The teacher is for x{self.scale}, and this training for x{scale}. Use one scale.")

    def upscale(self, image: np.ndarray, peak: int) -> np.ndarray:
        """Return the output for `image`, an (H, W, 1 or 3) integer array with values up to `peak`."""
        key = hashlib.sha256(f"{image.shape} {image.dtype} {peak}".encode() + image.tobytes()).hexdigest()[:32]
        path = self.cache_directory / f"{key}.npy"
        with suppress(OSError, ValueError, EOFError):  # a missing or truncated entry is computed again
            return np.load(path, allow_pickle=False)
        output = self._upscaler(image, peak=peak)
        try:
            with open_atomically(path) as file:
                np.save(file, output)
        except OSError as error:
            log.warning("The teacher's outputs cannot be cached in %s: %s.", self.cache_directory, error.strerror)
        return output

    def replace_targets(self, images: ImageSet, verbose: bool) -> ImageSet:
        """Return `images` with the teacher's outputs as HR images.

        With a degradation, the teacher gets the clean LR image, and the student a degraded version of it.
        """
        log.info("The teacher upscales %d images. Its outputs are cached in %s.", len(images), self.cache_directory)
        is_degraded = images.task.degrade is not None
        distilled = []
        with track_progress("Running the teacher", len(images), verbose) as tracker:
            for image, (lr, hr) in zip(images.images, images, strict=True):
                clean_lr = downscale(hr, images.scale) if lr is None else lr
                try:
                    target = self.upscale(clean_lr, images.task.get_peak(clean_lr))
                except OutputRangeError as error:
                    raise InputError(f"The teacher fails on {image.path}. {error}") from error
                stored_target = ArrayDescriptor.store(target, images.pixels)
                distilled.append(replace(image, lr=None if is_degraded else image.lr, hr=stored_target))
                tracker.advance()
        return replace(images, images=distilled, has_paired_lr=images.has_paired_lr and not is_degraded)

    def validate(self, crops: ValidationCrops, is_degraded: bool) -> float:
        """Return the PSNR of the teacher's targets on `crops`. Reject a teacher that is no better than bicubic."""
        inputs = [downscale(hr, crops.scale) for hr in crops.hr] if is_degraded else crops.lr
        psnr = crops.score_outputs(map(self.upscale, inputs, crops.peaks, strict=True))["psnr"]
        if psnr <= crops.bicubic["psnr"]:
            raise InputError(
                f"The teacher scores {psnr:.2f} dB on the validation crops, and bicubic {crops.bicubic['psnr']:.2f}. "
                "Use a teacher that suits these images, or none. To imitate it regardless, give its inputs as "
                "--train-lr, without --train."
            )
        return psnr
