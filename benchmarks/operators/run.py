"""Run optimizers on third-party binary problems, and record each search. Recorded searches are skipped.

Run it with OMP_NUM_THREADS=1. Seeds under 1000 were used for tuning.
"""

import argparse
import itertools
from functools import partial
from time import process_time
from typing import NamedTuple

from benchmarks import common
from benchmarks.operators.methods import METHODS
from benchmarks.operators.problems import HALVES, RecordingProblem

RESULTS_NAME = "operators"
FIRST_SEED = 1000


class Size(NamedTuple):
    variable_count: int
    evaluation_count: int
    population_size: int


SIZES = {"large": Size(100, 1000, 20), "small": Size(25, 100, 10)}


def measure_search(size_name, problem_name, method, seed):
    size = SIZES[size_name]
    problem = RecordingProblem(problem_name, size.variable_count)
    run_search = partial(METHODS[method], problem, seed, size.evaluation_count, size.population_size)
    optimizer_seconds = common.time_call(run_search, process_time) - problem.evaluation_seconds
    return {
        "size": size_name,
        "problem": problem_name,
        "method": method,
        "seed": seed,
        "milliseconds_per_evaluation": round(1000 * optimizer_seconds / len(problem.objectives), 3),
        "improvements": problem.list_improvements(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("methods", nargs="+", choices=METHODS)
    all_problems = HALVES["reported"] + HALVES["tuning"]
    parser.add_argument("--problems", nargs="+", default=HALVES["reported"], choices=all_problems)
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    records = common.read_records(RESULTS_NAME)
    finished = {(record["size"], record["problem"], record["method"], record["seed"]) for record in records}
    seeds = range(FIRST_SEED, FIRST_SEED + arguments.seeds)
    for seed, problem_name, method in itertools.product(seeds, arguments.problems, arguments.methods):
        key = arguments.size, problem_name, method, seed
        if key not in finished:
            common.append_record(RESULTS_NAME, measure_search(*key))


if __name__ == "__main__":
    main()
