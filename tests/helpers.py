"""Test images, a fake evaluator and other shared helpers."""

import os
import time
import zlib
from functools import cache
from pathlib import Path

from PIL import Image

from sr_moo import Evaluation

TESTS_DIRECTORY = Path(__file__).parent
CHILD_ENVIRONMENT = {**os.environ, "PYTHONPATH": str(TESTS_DIRECTORY)}


@cache
def _load_astronaut():
    from skimage import data

    return data.astronaut()


def make_photo(index=0, height=72, width=80):
    """Return an RGB uint8 crop of a photograph. `index` selects its position."""
    top, left = 40 + 61 * (index % 5), 90 + 83 * (index // 5)
    return _load_astronaut()[top : top + height, left : left + width].copy()


def save_with_pillow(pixels, path, **options):
    """Save `pixels`, an array or a Pillow image, independently of sr-moo's writers, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)
    return path


def format_cli_options(settings):
    return [argument for key, value in settings.items() for argument in (f"--{key.replace('_', '-')}", str(value))]


def get_stable_history(result):
    """Return the history of `result` without `seconds`, the only column that differs between equal runs."""
    return result.history.drop(columns="seconds")


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition() was still false after {timeout} seconds"
        time.sleep(0.01)


class FakeEvaluator:
    """An evaluator that trains nothing. G blocks get the highest credit, and each network has deterministic noise.

    Each evaluation sleeps for `delay_seconds`, and appends its process id and architecture to the file `call_log`.
    """

    scale, steps, seed = 2, 1, 0

    def __init__(self, cache=None, delay_seconds=0.0, call_log=None):
        self.cache = cache
        self.delay_seconds = delay_seconds
        self.call_log = call_log
        self.calls = []

    def evaluate(self, request):
        self.calls.append(request.architecture)
        if self.call_log:
            with Path(self.call_log).open("a") as file:
                file.write(f"{os.getpid()} {request.architecture}\n")
        time.sleep(self.delay_seconds)
        credits = [0.1 + 0.4 * (block.type == "G") + block.growth / 1000 for block in request.architecture.blocks]
        noise = zlib.crc32(str(request.architecture).encode()) / 2**32 / 100
        return Evaluation(psnr=30 + sum(credits) + noise, credits=credits, model=str(request.architecture).encode())
