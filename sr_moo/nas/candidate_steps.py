"""The training steps per candidate that fill the evolution's part of a time budget."""

import time

import numpy as np

from sr_moo.nas.time_budget import TimeBudget, require_training_evaluator
from sr_moo.operators import BlockSampling
from sr_moo.problems import SRProblem
from sr_moo.settings.study import Study
from sr_moo.space import Architecture
from sr_moo.space.genome import candidate_of

_COST_SAMPLE_COUNT = 32
_MAX_STEPS_FACTOR = 2  # of the preset's steps


def fit_candidate_steps(study: Study, problem: SRProblem, budget: TimeBudget) -> int:
    """Return the steps of `study` if they are provided, and else those with which its generations fit `budget`.

    Either way, a typical network of `problem` is timed, and its overhead is set in the schedule of `budget`.
    """
    evaluator, architecture = require_training_evaluator(problem.evaluator), _sample_typical_network(study, problem)
    fraction = budget.allocation.evolution_fraction
    step_seconds, overhead_seconds = evaluator.measure_seconds(architecture, budget.get_remaining_seconds(fraction))
    budget.schedule.overhead_steps = overhead_seconds / step_seconds
    if study.is_provided("steps"):
        return study.steps
    latency_seconds = _time_latency_measurement(problem, architecture)
    wall_seconds = budget.get_remaining_seconds(fraction) / (study.population * study.generations)
    # Latency is measured serially, while every worker waits.
    worker_seconds = (wall_seconds - latency_seconds) * max(len(problem.runner.dispatcher.devices), 1)
    steps = (worker_seconds - overhead_seconds) / step_seconds
    return int(np.clip(steps, budget.allocation.min_candidate_steps, _MAX_STEPS_FACTOR * study.steps))


def _sample_typical_network(study: Study, problem: SRProblem) -> Architecture:
    """Return the network whose Multi-Adds are nearest to the mean of a sample from `problem`."""
    genomes = BlockSampling().do(problem, _COST_SAMPLE_COUNT, seed=study.seed).get("X")
    costs = np.array([problem.budget.cost(*candidate_of(genome))[1] for genome in genomes])
    return problem.decode(genomes[np.abs(costs - costs.mean()).argmin()])


def _time_latency_measurement(problem: SRProblem, architecture: Architecture) -> float:
    if problem.latency is None:
        return 0
    start_time = time.monotonic()
    problem.latency.measure(architecture, problem.evaluator.scale)
    return time.monotonic() - start_time
