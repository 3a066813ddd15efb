"""The duration of every command, with interpreter startup, and of the expensive functions, at two input sizes."""

import argparse
import subprocess
import sys
import tempfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.population import Population
from pymoo.optimize import minimize

import sr_moo
from benchmarks import common
from sr_moo.data.dataset import load_images
from sr_moo.images import downscale, psnr, read_rgb, ssim
from sr_moo.operators import BlockCrossover, BlockSampling, BudgetRepair, GuidedMutation
from sr_moo.problems import SRProblem, TableProblem
from sr_moo.space import SPACES, kinds_of
from sr_moo.training.validation import ValidationCrops

NETWORKS = {"small": "swift", "large": "mini"}

OPERATORS = {"sampling": BlockSampling(), "crossover": BlockCrossover(), "mutation": GuidedMutation()}


class FakeEvaluator:
    """An evaluator that trains nothing, so that only the search's overhead is timed."""

    scale, steps, seed = 2, 1, 0

    def evaluate(self, request):
        credits = [0.1 + block.layers / 100 for block in request.architecture.blocks]
        noise = zlib.crc32(str(request.architecture).encode()) / 2**32 / 10
        return sr_moo.Evaluation(psnr=30 + sum(credits) + noise, credits=credits)


def build_command_job(*arguments):
    return partial(
        subprocess.run, [sys.executable, "-m", "sr_moo", *map(str, arguments)], check=True, capture_output=True
    )


def build_custom_space(is_large):
    custom_blocks = kinds_of(Path(__file__).parents[2] / "problems/blocks.py")
    return sr_moo.SearchSpace([*custom_blocks, *SPACES["full" if is_large else "tiny"].kinds])


def build_jobs(size, photo, directory):
    is_large = size == "large"
    image = photo[:720, :1280] if is_large else photo[400:656, 800:1056]
    model, run, images = NETWORKS[size], directory / "run", directory / "images"
    images.mkdir()
    Image.fromarray(image).save(images / "hr.png")
    Image.fromarray(downscale(image, 2)).save(directory / "lr.png")
    network = sr_moo.load_model(model)
    generations = 40 if is_large else 2
    search = partial(sr_moo.search, evaluator=FakeEvaluator(), space="general", population=16, generations=generations)
    search(out=run)
    pymoo_result = minimize(TableProblem(), NSGA2(8, **OPERATORS), ("n_gen", generations), seed=0)
    population = 1000 if is_large else 16
    problem = SRProblem(FakeEvaluator(), "general", max_params="30K")
    oversized = BlockSampling().do(SRProblem(FakeEvaluator(), "general"), population, seed=0).get("X")
    crops = ValidationCrops(load_images(None, None, 2, 32)[1], 200 if is_large else 16)
    metric_image = photo if is_large else image
    return {
        "--help": build_command_job("--help"),
        "cost": build_command_job("cost", NETWORKS[size]),
        "models": build_command_job("models"),
        "pick": build_command_job("pick", run),
        "report": build_command_job("report", run),
        "train, 10 steps": build_command_job(
            "train", NETWORKS[size], "--steps", 10, "--out", directory / "m", "--overwrite"
        ),
        "evaluate": build_command_job("evaluate", model, images),
        "evaluate bicubic": build_command_job("evaluate", "bicubic", images),
        "upscale": build_command_job(
            "upscale", model, directory / "lr.png", "--out", directory / "out.png", "--overwrite"
        ),
        "export": build_command_job("export", model, "--out", directory / "model.onnx", "--overwrite"),
        "filters": build_command_job(
            "filters", model, directory / "lr.png", "--out", directory / "filters.png", "--overwrite"
        ),
        "compare": build_command_job(
            "compare", "--seeds", 10 if is_large else 2, "--out", directory / "compared", "--overwrite"
        ),
        "a space with a block of one's own": lambda: SRProblem(
            FakeEvaluator(), build_custom_space(is_large)
        ).space.recorded(),
        "search(), without its trainings": lambda: search(out=tempfile.mkdtemp(dir=directory), verbose=False),
        "network_table()": partial(sr_moo.network_table, pymoo_result),
        "save_run()": lambda: sr_moo.save_run(pymoo_result, tempfile.mkdtemp(dir=directory)),
        "load_run()": partial(sr_moo.load_run, run),
        "load_model()": partial(sr_moo.load_model, model),
        "validation": partial(crops.compute_psnr, network),
        "psnr()": partial(psnr, metric_image, np.roll(metric_image, 1, 0), 2),
        "ssim()": partial(ssim, metric_image, np.roll(metric_image, 1, 0), 2),
        "sampling": partial(BlockSampling().do, problem, population, seed=0),
        "repair": lambda: BudgetRepair().do(problem, Population.new(X=oversized), random_state=0),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", required=True, help="one DIV2K image")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--only", nargs="+", metavar="JOB", help="other jobs keep their recorded results")
    arguments = parser.parse_args()
    results = {name: sizes for name, sizes in common.load_results("commands").items() if name != "hardware"}
    for size in NETWORKS:
        with tempfile.TemporaryDirectory() as directory:
            for name, job in build_jobs(size, read_rgb(arguments.photo), Path(directory)).items():
                if arguments.only is None or name in arguments.only:
                    times = [round(common.time_call(job), 3) for _ in range(arguments.repeats)]
                    results.setdefault(name, {})[size] = times
    common.save_results("commands", results)
    for name, sizes in results.items():
        print(name, *(common.format_median_and_range(times) for times in sizes.values()), sep=" | ")


if __name__ == "__main__":
    main()
