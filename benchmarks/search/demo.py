"""The duration and the results of the README's first search, and its front against the pretrained models.

The curve interpolates the pretrained gated models' PSNR over the logarithm of their Multi-Adds. It is measured on the
search's own validation crops, and is undefined outside the range of those models.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import numpy as np

import sr_moo
from benchmarks import common
from sr_moo.training.range_penalty import is_in_range

CURVE_MODELS = ("pico", "nano", "small", "micro", "mini")


def measure_curve_gaps(run):
    """Return the dB by which each member of the front of `run`, within the curve's range, is below the curve."""
    crops = sr_moo.TorchEvaluator(val_crops=run.settings["val_crops"]).crops
    networks = sorted(map(sr_moo.load_model, CURVE_MODELS), key=lambda network: network.architecture.cost(2).multi_adds)
    costs = [network.architecture.cost(2).multi_adds for network in networks]
    front = run.front[run.front["multi_adds"].between(costs[0], costs[-1])]
    curve = np.interp(np.log(front["multi_adds"]), np.log(costs), list(map(crops.compute_psnr, networks)))
    return curve - front["psnr"]


def measure_demo(seed, budget):
    with tempfile.TemporaryDirectory() as output_directory:
        options = ["--out", output_directory, "--seed", str(seed), "--budget", budget]
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-m", "sr_moo", "search", *options], check=True)
        seconds = time.perf_counter() - start_time
        run = sr_moo.load_run(output_directory)
        networks = [sr_moo.load_model(run.model(id=network_id)) for network_id in run.front["id"]]
    gaps = measure_curve_gaps(run)
    return {
        "seconds": seconds,
        "candidates": len(run.trained),
        "front members": len(run.front),
        "members in the curve's range": len(gaps),
        "members out of the pixel range": sum(not is_in_range(network) for network in networks),
        "largest gap to the curve": float(gaps.max()),
        "span of Multi-Adds": float(run.front["multi_adds"].max() / run.front["multi_adds"].min()),
        "over bicubic": run.best["psnr"] - run.best["bicubic_psnr"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--budget", default="100s")
    arguments = parser.parse_args()
    runs = []
    for seed in range(arguments.seeds):
        runs.append(measure_demo(seed, arguments.budget))
        common.save_results("demo", {"budget": arguments.budget, "runs": runs})
    print({key: common.format_median_and_range([run[key] for run in runs]) for key in runs[0]})


if __name__ == "__main__":
    main()
