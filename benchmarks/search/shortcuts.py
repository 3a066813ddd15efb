"""A search against its shortcuts, in equal time and on test images. It resumes, and prints the recorded results.

The methods are this search, the same in a tenth of the time, the search of an older checkout, a fine-tuning of the
pretrained model that fits and scores best on photos, and random search with the same inheritance and the same training.
Each runs as one command, on an otherwise idle machine.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import NamedTuple

import pandas as pd

import sr_moo
from benchmarks import common
from sr_moo.space.pretrained import PRETRAINED_ARCHITECTURES
from sr_moo.utils.units import parse_count, parse_duration

DOMAINS = ("photos", "screenshots", "jpeg")
METHODS = ("search", "fine-tuning", "random search", "older search", "search in a tenth")
COMPARISONS = (
    ("search", "older search"),
    ("search in a tenth", "older search"),
    ("search", "fine-tuning"),
    ("search", "random search"),
)
CASE_KEYS = ["budget", "domain", "limit", "seed"]
LATENCY = "latency"  # as a limit, the geometric mean of the latencies of `LATENCY_BRACKET` on this machine
LATENCY_BRACKET = ("swift", "brisk")
SCREENSHOT_SPLITS = ("train", "test", "train", "val", "train", "test", "train", "val", "train", "test")
SCALE = 2
REPOSITORY = Path(__file__).parents[2]


class Images(NamedTuple):
    train: Path
    val: Path
    test: list[Path]
    degrade: str | None = None


def split_screenshots(paths, directory):
    """Copy the files `paths`, named SOURCE-CROP, into splits in `directory`. A source's crops stay in one split."""
    sources = sorted({path.stem.rpartition("-")[0] for path in paths})
    for path in paths:
        split = SCREENSHOT_SPLITS[sources.index(path.stem.rpartition("-")[0]) % len(SCREENSHOT_SPLITS)]
        (directory / split).mkdir(exist_ok=True)
        shutil.copy(path, directory / split)
    return Images(directory / "train", directory / "val", [directory / "test"])


def resolve_images(domain, arguments, directory):
    if domain == "screenshots":
        return split_screenshots(arguments.screenshots, directory)
    train, val, *test = (Path(path).resolve() for path in (arguments.train, arguments.val, *arguments.test))
    return Images(train, val, test, "jpeg" if domain == "jpeg" else None)


def measure_pretrained_latencies(name):
    """Return each pretrained model's seconds in ONNX Runtime. They are measured once, and stored under `name`."""
    if not common.load_results(name):
        meter = sr_moo.Latency("onnx", "cpu")
        seconds = {model: meter.measure(sr_moo.Architecture.parse(model), SCALE) for model in PRETRAINED_ARCHITECTURES}
        common.save_results(name, {"latencies": seconds})
    return common.load_results(name)["latencies"]


def resolve_limit(limit, name):
    """Return the options of a search within `limit`, and the pretrained models that fit it."""
    if limit == LATENCY:
        costs = measure_pretrained_latencies(name)
        maximum = geometric_mean(costs[model] for model in LATENCY_BRACKET)
        options = ["--max-latency", f"{maximum * 1000:.1f}ms", "--latency-runtime", "onnx"]
    else:
        costs = {model: sr_moo.Architecture.parse(model).cost(SCALE).multi_adds for model in PRETRAINED_ARCHITECTURES}
        maximum, options = parse_count(limit), ["--max-multi-adds", limit]
    return options, [model for model, cost in costs.items() if cost < maximum]


def compute_psnr(model, directories, degrade):
    scores = sr_moo.evaluate(model, directories, scale=SCALE, degrade=degrade)
    return fmean(image.psnr for dataset in scores.datasets for image in dataset.by_image)


@cache
def compute_psnr_on_photos(directory, model):
    return compute_psnr(model, directory, None)


def find_record(name, case, method):
    return next((row for row in common.read_records(name) if (case | {"method": method}).items() <= row.items()), None)


def build_command(method, case, images, arguments):
    """Return the subcommand of `method` for `case`, and its options apart from the seed and the output."""
    limit_options, fitting_models = resolve_limit(case["limit"], arguments.name)
    seconds = parse_duration(case["budget"]) / (10 if method == "search in a tenth" else 1)
    options = ["--train", images.train, "--val", images.val, "--budget", f"{seconds}s"]
    if images.degrade:
        options += ["--degrade", images.degrade]
    if method == "fine-tuning":
        # Before fine-tuning, scores on a distant domain do not rank the models, so the clean photos do.
        best_model = max(fitting_models, key=partial(compute_psnr_on_photos, arguments.val))
        return ["train", "--init", best_model, *options]
    if method == "random search":
        search = find_record(arguments.name, case, "search")
        if search is None:
            sys.exit("Random search samples as many networks as the search. Run the method 'search' first.")
        options += ["--population", search["networks"], "--steps", search["steps"], "--generations", 1]
        options += ["--baselines", 0]
    return ["search", *options, *limit_options]


def run_method(method, case, images, arguments, directory):
    """Run `method` on `case` in `directory`, and return its record."""
    out = directory / "output"
    command = [*build_command(method, case, images, arguments), "--seed", case["seed"], "--out", out, "--json"]
    checkout = arguments.older if method == "older search" else REPOSITORY
    start_time = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "sr_moo", *map(str, command)], cwd=checkout)
    record = case | {"method": method, "seconds": round(time.perf_counter() - start_time, 1)}
    model = out
    if method != "fine-tuning":
        run = sr_moo.load_run(out)
        model = run.model()
        record |= {"networks": len(run.history), "steps": run.settings["steps"]}
        record["versus"] = json.loads(output)["versus"]
    architecture = sr_moo.load_model(model).architecture
    return record | {
        "architecture": str(architecture),
        "multi_adds": architecture.cost(SCALE).multi_adds,
        "validation psnr": round(compute_psnr(model, images.val, images.degrade), 4),
        "psnr": round(compute_psnr(model, images.test, images.degrade), 4),
    }


def print_tables(name, budget):
    """Print the mean test PSNR and seconds of each method, and the paired margins over all cases and seeds."""
    records = pd.DataFrame([row for row in common.read_records(name) if row["budget"] == budget])
    if records.empty:
        return
    for column in ("psnr", "seconds"):
        table = records.pivot_table(column, ["domain", "limit"], "method")
        print(f"Mean {column}\n{table.round(3).to_string()}\n")
    scores = records.pivot_table("psnr", CASE_KEYS, "method")
    margins = {
        f"{method} over {other}": scores[method] - scores[other]
        for method, other in COMPARISONS
        if {method, other} <= set(scores)
    }
    if margins:
        print(pd.DataFrame(margins).agg(["count", "mean", "std", "min", "max"]).T.round(3).to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_image_arguments(parser)
    parser.add_argument("--test", nargs="+", required=True, help="directories of HR test photos")
    parser.add_argument("--screenshots", nargs="+", type=Path, help="files named SOURCE-CROP, of four or more sources")
    parser.add_argument("--older", type=Path, help="a checkout of an older version")
    parser.add_argument("--domains", nargs="+", choices=DOMAINS, default=DOMAINS)
    parser.add_argument("--limits", nargs="+", default=["4.4G", "15G", LATENCY], help=f"Multi-Adds, or {LATENCY}")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--budget", default="5m")
    parser.add_argument("--name", default="shortcuts", help="the stem of the result files")
    arguments = parser.parse_args()
    if "older search" in arguments.methods and not (arguments.older and (arguments.older / "sr_moo").is_dir()):
        parser.error("the method 'older search' requires --older CHECKOUT")
    if arguments.methods and "screenshots" in arguments.domains and not arguments.screenshots:
        parser.error("the domain 'screenshots' requires --screenshots FILE...")

    for seed, domain, limit, method in product(arguments.seeds, arguments.domains, arguments.limits, arguments.methods):
        case = {"budget": arguments.budget, "domain": domain, "limit": limit, "seed": seed}
        if find_record(arguments.name, case, method) is None:
            with tempfile.TemporaryDirectory() as directory:
                images = resolve_images(domain, arguments, Path(directory))
                record = run_method(method, case, images, arguments, Path(directory))
            common.append_record(arguments.name, record | {"hardware": common.describe_hardware()})
            print(record, flush=True)
    print_tables(arguments.name, arguments.budget)


if __name__ == "__main__":
    main()
