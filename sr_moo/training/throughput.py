"""Measuring the training throughput of this machine, and sizing a training to a time budget."""

import time
from collections.abc import Callable

import torch

from sr_moo.data.image_set import ImageSet
from sr_moo.networks.devices import use_device
from sr_moo.space import Model
from sr_moo.training.initialization import build_initial_network
from sr_moo.training.loop import Trainer
from sr_moo.training.range_penalty import FULL_TRAINING_INTERVAL
from sr_moo.training.recipes import Recipe
from sr_moo.training.retraining import MIN_VALIDATION_INTERVAL, VALIDATION_COUNT
from sr_moo.training.validation import ValidationCrops
from sr_moo.utils.units import MAX_STEPS

MIN_STEPS = 50
_WARM_UP_STEPS, _TIMED_STEPS = 5, 3
# The measurement takes this fraction of the time budget, up to a maximum.
_MEASURED_FRACTION, _MAX_MEASURED_SECONDS = 0.03, 20


def measure_throughput(
    architecture: Model,
    images: ImageSet,
    crops: ValidationCrops,
    recipe: Recipe,
    device: torch.device,
    budget_seconds: float,
    steps: int = MIN_STEPS,
) -> tuple[float, float]:
    """Return the seconds per step and per validation in a training of `steps` steps and about `budget_seconds`."""
    network = build_initial_network(architecture, images.scale, recipe, 0).to(device)
    measured_seconds = min(_MEASURED_FRACTION * budget_seconds, _MAX_MEASURED_SECONDS)
    with use_device(device):
        recipe = recipe.adapt_to_steps(steps)
        trainer = Trainer(network, images, recipe, steps, 0, use_ema=True, penalty_interval=FULL_TRAINING_INTERVAL)
        _time_steps(trainer, _WARM_UP_STEPS)
        durations = [_time_steps(trainer, _TIMED_STEPS)]
        while sum(durations) < measured_seconds and trainer.step + _TIMED_STEPS <= steps:
            durations.append(_time_steps(trainer, _TIMED_STEPS))
        start_time = time.perf_counter()
        crops.compute_scores(network)
    return sum(durations) / len(durations) / _TIMED_STEPS, time.perf_counter() - start_time


def _time_steps(trainer: Trainer, step_count: int) -> float:
    start_time = time.perf_counter()
    trainer.run_until(trainer.step + step_count)
    torch.get_device_module(trainer.device).synchronize(trainer.device)
    return time.perf_counter() - start_time


def estimate_max_steps(
    measure: Callable[[float, int], tuple[float, float]],
    get_remaining_seconds: Callable[[], float],
    extra_validation_count: float,
) -> int:
    """Return the steps of the longest full training that fits, with its validations, into the remaining time.

    `measure` is `measure_throughput` with all but its last two arguments bound. Time is also reserved for
    `extra_validation_count` validations.
    """
    steps = MIN_STEPS
    for _ in range(2):  # the step count of the first pass decides whether layers are compiled in the second
        step_seconds, validation_seconds = measure(get_remaining_seconds(), steps)
        available_seconds = get_remaining_seconds() - (extra_validation_count + 1) * validation_seconds
        steps_at_min_interval = available_seconds / (step_seconds + validation_seconds / MIN_VALIDATION_INTERVAL)
        steps_at_max_count = (available_seconds - VALIDATION_COUNT * validation_seconds) / step_seconds
        steps = min(max(int(steps_at_min_interval), int(steps_at_max_count), MIN_STEPS), MAX_STEPS)
    return steps
