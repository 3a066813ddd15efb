"""Score `photo`, `micro` and bicubic at x2 on LR images that are compressed as JPEG."""

import argparse

import sr_moo
from benchmarks import common

QUALITIES = 40, 60, 75, 90
MODELS = "photo", "micro", "bicubic"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test", required=True, help="the directory of the data set to score on")
    arguments = parser.parse_args()
    results = {}
    for quality in QUALITIES:
        scores = [sr_moo.evaluate(model, arguments.test, degrade=f"jpeg={quality}") for model in MODELS]
        results[quality] = {model: score.datasets[0].psnr for model, score in zip(MODELS, scores, strict=True)}
        print(quality, results[quality], flush=True)
    common.save_results("compressed_photos", {"psnr by quality": results})


if __name__ == "__main__":
    main()
