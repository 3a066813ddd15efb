"""The result of a full training."""

from dataclasses import dataclass
from pathlib import Path

from sr_moo.training.retraining import Curve


@dataclass(frozen=True)
class TrainResult:
    """The result of `train`. `psnr` and `ssim` are those of the selected weights, which are from `best_step`.

    `curve` holds each validation's step and PSNR, and its SSIM if that is the loss. Step 0 is that of `init`.
    `seconds` is the total over all resumes. `peak` is None unless the images had 16 bits. `teacher_psnr` is the
    teacher's score on the same crops. With no HR images, `validated_against` is "teacher", and every score is
    relative to the teacher's outputs.
    """

    path: Path
    architecture: str
    scale: int
    psnr: float
    bicubic_psnr: float
    seconds: float
    curve: Curve
    ssim: float | None = None
    peak: int | None = None
    best_step: int = 0
    teacher_psnr: float | None = None
    validated_against: str = "hr"
