"""The duration of the `gpu` preset on the built-in photos, extrapolated from its first generation."""

import tempfile
import time

import sr_moo
from benchmarks import common
from sr_moo.settings.presets import PRESETS

DEVICE = "cuda:0"


def main():
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        run = sr_moo.search(
            out=output_directory, preset="gpu", device=DEVICE, generations=1, final_steps=0, init="none"
        )
        seconds = time.perf_counter() - start_time
    results = {
        "networks": len(run.history),
        "failed": len(run.failures),
        "mean parameters": run.history["params"].mean(),
        "best PSNR over bicubic's": run.history["psnr"].max() - run.bicubic_psnr,
        "worst PSNR over bicubic's": run.history["psnr"].min() - run.bicubic_psnr,
        "seconds": seconds,
        "projected hours": PRESETS["gpu"]["generations"] * seconds / 3600,
    }
    print(results)
    common.save_results("gpu_preset", results, DEVICE)


if __name__ == "__main__":
    main()
