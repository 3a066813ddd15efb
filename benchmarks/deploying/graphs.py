"""The speed of exported models against small published networks, and the speed of `upscale`.

Graphs and their scores are cached in --runs, so a second call only repeats the timings. Each job saves its results.
The tables and the plot of docs/results/deploying.md are then regenerated.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import torch
from matplotlib.figure import Figure

import sr_moo
from benchmarks import common
from benchmarks.deploying.small_peers import PEERS, replace_prelu_with_relu
from sr_moo.exporters.onnx.translation import capture_program, translate_network
from sr_moo.images import downscale, psnr, read_rgb
from sr_moo.images.decoded_image import DecodedImage
from sr_moo.images.listing import list_images
from sr_moo.images.reading import read_image
from sr_moo.images.writing import write_image
from sr_moo.inference.inference_model import InferenceModel
from sr_moo.inference.onnx_model import OnnxModel
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.inference.value_range import parse_value_range
from sr_moo.networks.devices import use_cpu_threads
from sr_moo.networks.model_file import compute_weights_digest
from sr_moo.utils.allocator import retain_freed_memory

MODELS = ("nano", "micro", "mini", "swift", "brisk")
REDUCED_PRECISIONS = {
    "swift": ("int8", "fp16"),
    "brisk": ("int8",),
}
TILE_SIZES = 64, 128, 192, 256, 384
PAGE = Path(__file__).parents[2] / "docs/results/deploying.md"
# A child inherits its parent's peak memory, so commands are measured through this small process.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_python_command(*arguments, **environment):
    command = [sys.executable, "-c", LAUNCHER_SCRIPT, sys.executable, *map(str, arguments)]
    start_time = time.perf_counter()
    kilobytes = int(subprocess.check_output(command, env=os.environ | environment).split()[-1])
    return {"seconds": round(time.perf_counter() - start_time, 1), "peak_gigabytes": round(kilobytes * 1024 / 1e9, 2)}


def pad_to_24_megapixels(photo):
    return np.pad(photo, [(0, 4000 - len(photo)), (0, 6000 - photo.shape[1]), (0, 0)], "symmetric")


def export_peer(network, path):
    """Export the luma `network` to `path`, without graph rewrites or intermediate shapes. It has no scores."""
    program = capture_program(network.eval(), (torch.zeros(2, 1, 131, 137),), dynamic=True)
    graph = translate_network(program)
    del graph.graph.value_info[:]
    path.write_bytes(graph.SerializeToString())
    return {}


def export_and_score(network, precision, arguments, path):
    calibrate = None if precision == "fp32" else arguments.calibrate
    result = sr_moo.export(network, path, precision=precision, calibrate=calibrate, overwrite=True)
    val, set5 = sr_moo.evaluate(path, [arguments.val, arguments.set5], device="cpu").datasets
    return {"val": val.psnr, "set5": set5.psnr, "printed_loss": result.psnr_lost, "fine_tuned": result.fine_tuned}


def export_graphs(arguments):
    """Export each graph that is not cached yet, and return the file names and scores of all."""
    graphs = {}

    def add_graph(name, version, export, **published_scores):
        path = arguments.runs / f"{name} {version}.onnx"
        scores_path = path.with_suffix(".json")
        if not scores_path.exists():
            scores_path.write_text(json.dumps(export(path)))
            print(name, scores_path.read_text(), flush=True)
        graphs[name] = {"file": path.name, **json.loads(scores_path.read_text()), **published_scores}

    for name in MODELS:
        network = sr_moo.load_model(name)
        digest = compute_weights_digest(network)
        add_graph(name, digest, partial(export_and_score, network, "fp32", arguments))
        for precision in REDUCED_PRECISIONS.get(name, ()):
            add_graph(f"{name} {precision}", digest, partial(export_and_score, network, precision, arguments))
    for name, peer_class in PEERS.items():
        add_graph(name, "any", partial(export_peer, peer_class()), set5=peer_class.set5)
        add_graph(f"{name} with ReLU", "any", partial(export_peer, replace_prelu_with_relu(peer_class())))
    return graphs


def time_rounds(jobs, rounds, threads=1):
    """Return the milliseconds of each of `jobs` in `rounds` interleaved rounds, after one warm-up round.

    With one thread it measures CPU time, which other processes do not affect.
    """
    clock = time.process_time if threads == 1 else time.perf_counter
    times = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            times[name].append(round(1000 * common.time_call(job, clock), 1))
    return {name: values[1:] for name, values in times.items()}


def build_forward_job(path, threads):
    # The peers have random weights, so their value range cannot be detected.
    model = OnnxModel(path, threads=threads, value_range=parse_value_range("0..1"))
    return partial(model.session.run, None, model.build_feed([torch.rand(1, model.channels, 360, 640)]))


def measure_latencies(arguments):
    paths = {name: arguments.runs / graph["file"] for name, graph in export_graphs(arguments).items()}
    results = {}
    for threads in (1, 2):
        jobs = {name: build_forward_job(path, threads) for name, path in paths.items()}
        results[str(threads)] = time_rounds(jobs, arguments.rounds, threads)
    return results


@torch.no_grad()
def upscale_without_padding(network, image):
    output = network(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0)
    return (output.clamp(0, 1) * 255).round().byte().numpy()


def measure_border_effects(arguments):
    """Measure the validation PSNR and the maximum error on constant images, without and with symmetric padding."""
    hr_images = [read_rgb(path) for path in arguments.val_images]
    hr_images = [image[: len(image) // 2 * 2, : image.shape[1] // 2 * 2] for image in hr_images]
    flat_images = [np.full((32, 32, 3), level, np.uint8) for level in (0, 64, 128, 192, 255)]
    results = {}
    for name in MODELS:
        network = sr_moo.load_model(name)
        model = InferenceModel(network)
        results[name] = {"margin": model.margin}
        upscalers = {"network": partial(upscale_without_padding, network), "extended": TiledUpscaler(model)}
        for variant, upscale in upscalers.items():
            results[name][variant] = {
                "val": statistics.fmean(psnr(upscale(downscale(hr, 2)), hr, 2) for hr in hr_images),
                "flat_error": max(int(np.abs(upscale(flat).astype(int) - flat[0, 0]).max()) for flat in flat_images),
            }
    return results


def measure_tile_sizes(arguments):
    """Time tiled inference in PyTorch against the untiled network, on one thread and 768x384 pixels."""
    image = read_rgb(arguments.photo)[:384, :768].copy()
    results = {}
    for name in ("swift", "nano"):
        network = sr_moo.load_model(name)
        model = InferenceModel(network)
        jobs = {"network": partial(upscale_without_padding, network, image)}
        jobs |= {str(size): partial(TiledUpscaler(model, size), image) for size in TILE_SIZES}
        with use_cpu_threads(1):
            results[name] = time_rounds(jobs, 3)
    return results


def measure_large_photo(arguments):
    """Time `sr-moo upscale swift` from JPEG to JPEG, and its stages. The network's time is from its ONNX graph."""
    graph_path = arguments.runs / export_graphs(arguments)["swift"]["file"]
    threads = 2
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        source, output = Path(directory) / "in.jpg", Path(directory) / "out.jpg"
        write_image(DecodedImage(pad_to_24_megapixels(read_rgb(arguments.photo))), source)
        command = "-m", "sr_moo", "upscale", "swift", source, "--out", output, "--overwrite", "--device", "cpu"
        for _ in range(arguments.repeats):
            row = measure_python_command(*command, OMP_NUM_THREADS=str(threads))
            times = time_rounds({"forward": build_forward_job(graph_path, threads)}, 9, threads)
            forward_seconds = statistics.median(times["forward"]) / 1000
            row["network"] = round(forward_seconds * 6000 * 4000 / (640 * 360), 2)
            row["read"] = round(common.time_call(partial(read_image, source)), 2)
            row["write"] = round(common.time_call(partial(write_image, read_image(output), output)), 2)
            rows.append(row)
    return {str(threads): rows}


def write_plot(results):
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    ax = figure.subplots()
    groups = {
        "pretrained, float32": (MODELS, "o", "tab:blue"),
        "pretrained, int8": (["swift int8", "brisk int8"], "v", "tab:cyan"),
        "published score, luma only": (list(PEERS), "s", "tab:orange"),
    }
    for label, (names, marker, color) in groups.items():
        points = [(min(results["timings"]["1"][name]), results["graphs"][name]["set5"]) for name in names]
        ax.scatter(*zip(*points, strict=True), marker=marker, color=color, label=label, zorder=2)
        for name, point in zip(names, points, strict=True):
            is_label_on_right = name == "nano" or name in PEERS
            offset, alignment = ((7, -3), "left") if is_label_on_right else ((-7, -3), "right")
            ax.annotate(name, point, offset, textcoords="offset points", ha=alignment)
    ax.set(xscale="log", ylabel="PSNR on Set5 at x2 (dB)", xlabel="Milliseconds for a 720p output, one thread")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.margins(0.18, 0.08)
    ax.grid(alpha=0.3, which="both")
    ax.legend(loc="lower right")
    figure.savefig(PAGE.parents[1] / "images/deploy-speed.png", dpi=120)


def format_speedup_rows(results):
    graphs, timings = results["graphs"], results["timings"]

    def format_row(label, reference, name):
        if name is None:
            return [label, "none scores as well", "", ""]
        return [label, name, *(f"{min(times[reference]) / min(times[name]):.2f}" for times in timings.values())]

    def find_fastest_model(min_psnr):
        names = [name for name in MODELS if graphs[name]["set5"] >= min_psnr]
        return min(names, key=lambda name: min(timings["1"][name]), default=None)

    for name in PEERS:
        yield format_row(name, name, find_fastest_model(graphs[name]["set5"]))
    for name in REDUCED_PRECISIONS:
        yield format_row(f"{name} in float32", name, f"{name} int8")


def format_tables(results):
    """Return the rows of each table on the page, by the first cell of its header."""
    graphs = results["graphs"]
    return {
        "Against": format_speedup_rows(results),
        "Graph": (
            [
                name,
                *(f"{graph[key]:.2f}" if key in graph else "" for key in ("val", "set5")),
                *(f"{min(times[name]):,.0f} ({max(times[name]):,.0f})" for times in results["timings"].values()),
            ]
            for name, graph in graphs.items()
        ),
        "Reduced graph": (
            [
                name,
                f"{graph['printed_loss']:z.3f}",
                *(f"{graphs[name.split()[0]][key] - graph[key]:z.3f}" for key in ("val", "set5")),
                "yes" if graph["fine_tuned"] else "no",
            ]
            for name, graph in graphs.items()
            if graph.get("printed_loss") is not None
        ),
        "Extended model": (
            [
                name,
                row["margin"],
                f"{(1 + 2 * row['margin'] / 640) * (1 + 2 * row['margin'] / 360) - 1:.0%}",
                f"{row['network']['val'] - row['extended']['val']:z.3f}",
                *(row[variant]["flat_error"] for variant in ("network", "extended")),
            ]
            for name, row in results.get("border", {}).items()
        ),
        "Tiled model": (
            [name, *(f"{min(times):,.0f}" for times in row.values())] for name, row in results.get("tiles", {}).items()
        ),
        "Threads": (
            [threads, *(common.format_median_and_range([row[key] for row in rows]) for key in rows[0])]
            for threads, rows in results.get("photo", {}).items()
        ),
    }


def update_page(results):
    text = PAGE.read_text()
    for header, rows in format_tables(results).items():
        body = "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)
        text = re.sub(rf"(?m)(^\| {header} \|.*\n\|-.*\n)(\|.*\n)*", rf"\g<1>{body}", text)
    PAGE.write_text(text)


JOBS = {
    "graphs": export_graphs,
    "border": measure_border_effects,
    "timings": measure_latencies,
    "tiles": measure_tile_sizes,
    "photo": measure_large_photo,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=JOBS, help="default: all")
    parser.add_argument("--calibrate", required=True, help="directory of HR images for int8 calibration")
    parser.add_argument("--val", required=True, type=Path, help="directory of HR validation images")
    parser.add_argument("--set5", required=True)
    parser.add_argument("--photo", required=True, help="one DIV2K image")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=2, help="of the photo job")
    parser.add_argument("--runs", type=Path, default=Path("runs/deploy"))
    arguments = parser.parse_args()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    arguments.val_images = list_images(arguments.val)
    retain_freed_memory()  # as the CLI does
    results = common.load_results("deploy_speed")
    has_vnni = any(is_supported for name, is_supported in torch.cpu.get_capabilities().items() if "vnni" in name)
    for name in arguments.jobs or JOBS:
        results["load"] = results.get("load", {}) | {name: round(psutil.getloadavg()[0], 1)}
        results |= {name: JOBS[name](arguments), "onnxruntime": onnxruntime.__version__, "vnni": has_vnni}
        common.save_results("deploy_speed", results)
    if {"graphs", "timings"} <= results.keys():
        write_plot(results)
        update_page(results)


if __name__ == "__main__":
    main()
