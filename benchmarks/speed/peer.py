"""Training and upscaling speed against Vega, on the same networks, batch, precision and cores."""

import argparse
import statistics
from dataclasses import replace
from functools import partial

import loky
import numpy as np
import torch

from benchmarks import common
from benchmarks.speed import vega_peer
from sr_moo.blocks.cost import count_input_pixels
from sr_moo.data.dataset import load_images
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.networks.devices import get_native_half_dtype, use_cpu_threads
from sr_moo.training.initialization import build_initial_network
from sr_moo.training.loop import Trainer
from sr_moo.training.recipes import SEARCH_RECIPES
from sr_moo.utils.allocator import retain_freed_memory

BATCH, PATCH, ROUNDS = 16, 32, 3


def measure_peak_throughput(dtype):
    """Return the multiply-adds per second of a wide convolution, which is torch's peak on these cores."""
    x, kernel = (
        torch.rand(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((4, 128, 66, 66), (128, 128, 3, 3))
    )
    return 4 * 64**2 * kernel.numel() / common.time_interleaved([lambda: torch.conv2d(x, kernel)], 20)[0]


def build_job(images, architecture, job):
    recipe = replace(SEARCH_RECIPES["fast"], batch=BATCH, patch=PATCH, bfloat16=job == "bfloat16")
    network = build_initial_network(architecture, 2, recipe, 0)
    if job == "upscaling":
        return partial(TiledUpscaler(network), np.random.default_rng(0).integers(256, size=(360, 640, 3), dtype="u1"))
    return partial(next, Trainer(network, images, recipe, 1000, 0).iterate_until(1000))


def compare_with_vega(vega_directory, default_process, images, architecture, job):
    """Time `job` here and in Vega, which runs with both the default allocator settings and sr-moo's."""
    vega_job = partial(vega_peer.run_job, vega_directory, architecture, job, BATCH, PATCH)
    jobs = [build_job(images, architecture, job), lambda: default_process.submit(vega_job).result(), vega_job]
    seconds, vega_seconds, vega_tuned_allocator_seconds = common.time_interleaved(
        jobs, 1 if job == "upscaling" else ROUNDS
    )
    # A step is three passes: forward, and the gradients of the inputs and of the weights.
    frame_count = 1 if job == "upscaling" else 3 * BATCH * PATCH**2 / count_input_pixels(2)
    peak_throughput = measure_peak_throughput(torch.bfloat16 if job == "bfloat16" else torch.float32)
    return {
        "seconds": seconds,
        "over Vega": vega_seconds / seconds,
        "over Vega with our allocator": vega_tuned_allocator_seconds / seconds,
        "share of the limit": frame_count * architecture.cost(2).multi_adds / seconds / peak_throughput,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=".venv/peer", help="from `make .venv/peer`")
    parser.add_argument("--networks", type=int, default=4, help="for each budget")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    retain_freed_memory()
    images, _ = load_images(None, None, 2, PATCH)
    has_bfloat16 = bool(get_native_half_dtype(torch.device("cpu")))
    jobs = ["float32", "bfloat16", "upscaling"] if has_bfloat16 else ["float32", "upscaling"]
    default_process = loky.ProcessPoolExecutor(1, initializer=torch.set_num_threads, initargs=(arguments.threads,))
    rows = {}
    with use_cpu_threads(arguments.threads), default_process:
        for architecture in vega_peer.sample_architectures(arguments.networks, arguments.seed):
            row = {job: compare_with_vega(arguments.peer, default_process, images, architecture, job) for job in jobs}
            rows[architecture.chain] = row
    common.save_results(
        "peer", {**common.load_results("peer"), f"{arguments.threads} thread(s), seed {arguments.seed}": rows}
    )
    for job, metrics in row.items():
        for metric in metrics:
            values = [network_row[job][metric] for network_row in rows.values()]
            print(f"{job} {metric}: {statistics.geometric_mean(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
