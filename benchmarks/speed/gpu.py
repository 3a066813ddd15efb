"""Throughput in candidates per hour on one GPU, against Vega.

It uses the built-in photos. Without --peer (see vega_peer.py), Vega is skipped.
"""

import argparse
import sys
import time

import torch
from tabulate import tabulate

import sr_moo
from benchmarks import common
from benchmarks.speed import vega_peer
from sr_moo.networks.devices import resolve_devices
from sr_moo.settings.presets import PRESETS
from sr_moo.workers.runner import EvaluationRunner

PRESET, PATCH = PRESETS["gpu"], 32


def measure_evaluation_time(networks, device, steps):
    """Return a candidate's (overhead, per-step) seconds, from evaluations on the default workers at two step counts."""
    evaluator = sr_moo.TorchEvaluator(device=device, batch=PRESET["batch"], val_crops=PRESET["val_crops"], init="none")
    runner = EvaluationRunner(evaluator)
    seconds = []
    for step_count in (11, 12, steps // 5, steps):  # the first two start the workers and load their kernels
        evaluator.steps = step_count
        start_time = time.perf_counter()
        for evaluation in runner.evaluate(networks):
            if evaluation.failure:
                sys.exit(f"A candidate failed: {evaluation.cause}")
        seconds.append((time.perf_counter() - start_time) / len(networks))
    runner.dispatcher.close()
    step_seconds = (seconds[-1] - seconds[-2]) / (steps - steps // 5)
    return seconds[-1] - steps * step_seconds, step_seconds


def measure_vega_step_time(vega_directory, architecture, device, steps):
    network = vega_peer.build_network(vega_directory, architecture, device)
    step = vega_peer.build_training_step(network, PRESET["batch"], PATCH)

    def run_steps():
        for _ in range(steps):
            step()
        torch.get_device_module(device).synchronize(device)

    return common.time_interleaved([run_steps], 1)[0] / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer")
    parser.add_argument("--device", default="cuda:0", help="cpu is a dry run that records nothing")
    parser.add_argument("--networks", type=int, default=8, help="for each budget")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="for sampling the networks")
    arguments = parser.parse_args()
    try:
        device = resolve_devices(arguments.device)[0]
    except sr_moo.InputError as error:
        parser.error(str(error))

    networks = vega_peer.sample_architectures(arguments.networks, arguments.seed)
    overhead_seconds, step_seconds = measure_evaluation_time(networks, device, arguments.steps)
    candidate_seconds = overhead_seconds + PRESET["steps"] * step_seconds
    results = {
        "Milliseconds a step, side by side": 1000 * step_seconds,
        "Seconds a candidate beside its steps": overhead_seconds,
        f"Candidates an hour, {PRESET['steps']} steps": 3600 / candidate_seconds,
    }
    if arguments.peer:
        vega_step_times = [
            measure_vega_step_time(arguments.peer, network, device, arguments.steps // 50 + 1) for network in networks
        ]
        vega_candidate_seconds = PRESET["steps"] * sum(vega_step_times) / len(vega_step_times)
        results |= {
            "Vega's candidates an hour, steps alone": 3600 / vega_candidate_seconds,
            "Ours over Vega's": vega_candidate_seconds / candidate_seconds,
        }
    print(tabulate([(name, f"{value:.2f}") for name, value in results.items()]))
    if device != "cpu":
        common.append_record("gpu", {"seed": arguments.seed, **results, "hardware": common.describe_hardware(device)})


if __name__ == "__main__":
    main()
