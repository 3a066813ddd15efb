"""Compare three rules for the weights that `train` writes: best on the crops, best on whole images, and latest.

Each rule's weights are scored on whole validation images, and on other images that no rule has seen.
"""

import argparse
import tempfile
from pathlib import Path
from unittest.mock import patch

import sr_moo
from benchmarks import common
from sr_moo.data.dataset import load_images
from sr_moo.evaluation.objectives import PSNR
from sr_moo.inference.validation_scoring import score_whole_images
from sr_moo.training.retraining import Retraining

TRAININGS = {
    "pico": {"init": "pico", "steps": 1000},
    "swift": {"init": "swift", "steps": 1000},
    "from scratch": {"architecture": "L_2_3_8 width=8 frame=minimal", "steps": 2400},
}


def record_curves(settings, arguments):
    """Train with `settings`, and return each validation's step and its PSNR on the crops, `val` and `other`."""
    other, val = load_images(arguments.other, arguments.val, 2, 32)
    validate, points = Retraining._validate, []

    def validate_and_record(retraining):
        validate(retraining)
        network = retraining.trainer.ema_model
        step, crop_psnr = retraining._curve[-1]
        val_psnr, other_psnr = (score_whole_images(network, images, PSNR)["psnr"] for images in (val, other))
        points.append({"step": step, "crops": crop_psnr, "val": val_psnr, "other": other_psnr})

    with tempfile.TemporaryDirectory() as directory, patch.object(Retraining, "_validate", validate_and_record):
        output_path = Path(directory, "model")
        sr_moo.train(out=output_path, train=arguments.train, val=arguments.val, threads=1, verbose=False, **settings)
    return points


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "val", "other"):
        parser.add_argument(f"--{name}", required=True, help="a directory of HR images")
    arguments = parser.parse_args()
    curves = {}
    for name, settings in TRAININGS.items():
        curves[name] = record_curves(settings, arguments)
        for rule in ("crops", "val", "step"):
            print(name, f"by {rule}:", max(curves[name], key=lambda point: point[rule]), flush=True)
    common.save_results("weight_selection", {"curves": curves})


if __name__ == "__main__":
    main()
