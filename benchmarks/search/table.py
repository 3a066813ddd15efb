"""Train every network of a table's space, and write the package's data file. It resumes.

Networks also get the bypass credits that credits.py compares, and some are trained with extra seeds.
The latencies of the table "inherited" are measured last, and need an otherwise idle machine.
"""

import argparse
import copy
import json
import random
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls

import sr_moo
from benchmarks import common
from sr_moo.evaluation import Request
from sr_moo.evaluation.table import TABLE_DIRECTORY
from sr_moo.networks.devices import get_native_half_dtype, use_cpu_threads
from sr_moo.networks.weight_inheritance import InitialModel
from sr_moo.space import SPACES
from sr_moo.space.architecture import split_into_layers
from sr_moo.space.genome import Candidate
from sr_moo.utils.allocator import retain_freed_memory
from sr_moo.utils.file_io import write_atomically

DENSE_BLOCKS = "S_4_16_16", "S_4_32_24", "G_4_16_24", "C_4_16_16_1", "C_4_24_24_3"
LIGHT_BLOCKS = "X_1_4_3_8", "X_2_4_3_8", "X_2_2_3_8", "X_1_2_5_8", "L_1_3_8", "L_2_1_8"
GATED_BLOCKS = "X_1_4_3_16", "X_2_4_3_16", "X_2_3_3_16", "X_1_2_3_16", "X_1_3_5_16", "W_1_4_3_16_2"
SINGLE_BLOCKS = "L_1_1_16", "L_1_3_16", "L_2_3_16", "L_3_3_16", "L_1_5_16"
INHERITED_SPACE = sr_moo.SearchSpace(
    GATED_BLOCKS + SINGLE_BLOCKS,
    slots=4,
    min_active=2,
    width=16,
    frame="minimal",
    symmetry=(4, 1),
    subspaces=("types=XW width=16 symmetry=4", "types=L width=16 symmetry=1"),
)


class Table(NamedTuple):
    space: sr_moo.SearchSpace
    step_counts: tuple[int, ...]
    parents: tuple[str, ...] = ()  # one for each variant of the space


TABLES = {
    "inherited": Table(INHERITED_SPACE, (80,), ("pico", "swift")),
    "dense": Table(sr_moo.SearchSpace(DENSE_BLOCKS, slots=4, min_active=2, width=24), (15, 50, 200)),
    "light": Table(SPACES["light"].replace(kinds=LIGHT_BLOCKS, slots=3, width=(8, 16, 24)), (150,)),
}
VAL_CROPS = 20
REPEATED_NETWORK_COUNT = 30
EXTRA_SEEDS = (1, 2)
CREDITED_JOB_COUNT = 200  # A search gets no credits from inherited networks, so only credits.py needs a sample.
TIMED_SIZE, TIMED_AREA_RATIO = "640x360", 4  # of a 1280x720 output to the timed one
METHOD = (
    "Made by benchmarks/search/table.py. Each PSNR is from a training of its own, at x2 with seed 0, for the steps "
    "given. Credits are the paper's, from the longest. A chain lists indices of the space's kinds. The seed noise "
    f"is a standard deviation in dB, from {REPEATED_NETWORK_COUNT} networks and three seeds. "
    "Trained on T91 (Yang et al.) and 20 images of General100 (Dong et al.), and scored on a crop of each of 20 others."
)
INHERITED_METHOD = (
    "Each network inherits the weights of pico or swift, and has no credits. Chains with the same layers share a "
    "training. A latency is in seconds, and is a sum over the blocks, fitted to a measurement of every combination of "
    f"blocks in ONNX Runtime at {TIMED_SIZE}, and scaled by area to 1280x720."
)


def list_jobs(space):
    """Return all (candidate, seed) pairs, shuffled so that a partial table is an unbiased sample."""
    depths = range(space.min_active, space.slots + 1)
    chains = [chain for depth in depths for chain in product(range(len(space.kinds)), repeat=depth)]
    combinations = product(chains, range(len(space.variants)))
    candidates = [Candidate(chain, variant) for chain, variant in combinations if space.fits[variant, chain].all()]
    random.Random(0).shuffle(candidates)
    return [*product(candidates[:REPEATED_NETWORK_COUNT], EXTRA_SEEDS), *product(candidates, (0,))]


def read_table_records(name):
    """Return the recorded trainings of table `name`, by (candidate, seed)."""
    return {
        (Candidate(tuple(row["chain"]), row["variant"]), row["seed"]): row
        for row in common.read_records(f"table_{name}")
    }


def load_network(evaluation):
    return InitialModel.deserialize(evaluation.model, None, ()).network


@torch.no_grad()
def compute_bypass_credits(evaluator, evaluation):
    """Return the PSNR loss from ablating each block, which leaves only its identity or residual path."""
    trained, psnr_losses = load_network(evaluation), []
    for depth in range(len(trained.blocks)):
        network = copy.deepcopy(trained)
        if network.architecture.frame == "minimal":
            network.blocks[depth] = torch.nn.Identity()
        else:
            network.blocks[depth].exit.weight.zero_()
            network.blocks[depth].exit.bias.zero_()
        psnr_losses.append(round(evaluation.psnr - evaluator.crops.compute_psnr(network), 4))
    return psnr_losses


def get_credits(evaluator, evaluation):
    """Return the credits of `evaluation`, or compute them from its final weights if it inherited, and so has none."""
    if evaluation.credits:
        return evaluation.credits
    network = load_network(evaluation)
    scores = evaluator.crops.compute_scores_by_depth(network, range(len(network.blocks) + 1))
    return [after - before for before, after in pairwise(scores)]


def train_and_score(evaluator, architecture, step_counts, seed, with_credits):
    results = [evaluator.evaluate(Request(architecture, steps, seed)) for steps in step_counts]
    record = {
        "seed": seed,
        "bfloat16": bool(get_native_half_dtype(torch.device("cpu"))),
        "psnr": [round(evaluation.psnr, 4) for evaluation in results],
        "cost": [results[-1].params, results[-1].multi_adds],
    }
    if with_credits:
        record["credits"] = [[round(credit, 4) for credit in get_credits(evaluator, result)] for result in results]
        record["bypass"] = compute_bypass_credits(evaluator, results[-1])
    return record


def group_equivalent_jobs(space, jobs, inherits):
    """Return the first of `jobs` with the same result as each: inherited weights do not depend on block boundaries."""
    first_job_by_layers, first_jobs = {}, {}
    for candidate, seed in jobs:
        layers = split_into_layers(str(space.build_architecture(*candidate))) if inherits else candidate
        first_jobs[candidate, seed] = first_job_by_layers.setdefault((layers, seed), (candidate, seed))
    return first_jobs


def train_networks(evaluators, name, is_reversed):
    space, step_counts, parents = TABLES[name]
    jobs = list_jobs(space)
    first_jobs = group_equivalent_jobs(space, jobs, bool(parents))
    credited_jobs = jobs[:CREDITED_JOB_COUNT] if parents else jobs
    for candidate, seed in jobs[:: -1 if is_reversed else 1]:
        if first_jobs[candidate, seed] == (candidate, seed) and (candidate, seed) not in read_table_records(name):
            architecture, with_credits = space.build_architecture(*candidate), (candidate, seed) in credited_jobs
            evaluator = evaluators[candidate.variant if parents else 0]
            record = train_and_score(evaluator, architecture, step_counts, seed, with_credits)
            common.append_record(f"table_{name}", candidate._asdict() | record)


def read_scored_networks(name):
    """Return the record of every job of table `name`, which may be that of an equivalent network."""
    space, _, parents = TABLES[name]
    records, first_jobs = read_table_records(name), group_equivalent_jobs(space, list_jobs(space), bool(parents))
    return {job: records[first_job] for job, first_job in first_jobs.items()}


def sort_blocks(candidate):
    return Candidate(tuple(sorted(candidate.chain)), candidate.variant)


def measure_latencies(name, candidates):
    """Return the latency of each of `candidates` with sorted blocks, measuring those that have no record."""
    space, record_name = TABLES[name].space, f"table_{name}_latency"
    meter = sr_moo.Latency("onnx", "cpu", output_size=TIMED_SIZE)
    latencies = {
        Candidate(tuple(row["chain"]), row["variant"]): row["seconds"] for row in common.read_records(record_name)
    }
    for candidate in map(sort_blocks, candidates):
        if candidate not in latencies:
            latencies[candidate] = round(TIMED_AREA_RATIO * meter.measure(space.build_architecture(*candidate)), 4)
            common.append_record(record_name, candidate._asdict() | {"seconds": latencies[candidate]})
    return latencies


def fit_latencies(space, measurements):
    """Return the `measurements` as predicted by a sum over blocks, which averages out the machine's varying speed."""
    counts = [
        [*np.bincount(chain, minlength=len(space.kinds)), *np.eye(len(space.variants))[variant]]
        for chain, variant in measurements
    ]
    seconds = np.array(list(measurements.values()))
    predicted = counts @ nnls(counts / seconds[:, None], np.ones(len(seconds)))[0]
    print(f"The median relative error of the fitted latencies is {np.median(abs(predicted / seconds - 1)):.2f}.")
    return dict(zip(measurements, predicted.round(4).tolist(), strict=True))


def write_table(evaluator, name):
    space, step_counts, _ = TABLES[name]
    records = read_scored_networks(name)
    repeated = [candidate for candidate, seed in list_jobs(space) if seed == EXTRA_SEEDS[0]]
    psnr = np.array([[records[candidate, seed]["psnr"] for candidate in repeated] for seed in (0, *EXTRA_SEEDS)])
    # Subtract each seed's mean, as an offset common to all networks changes no ranking.
    noise = np.sqrt((psnr - psnr.mean(1, keepdims=True)).var(0, ddof=1).mean(0))
    columns = ["chain", "variant", "psnr", "credits", "params", "multi_adds"]
    rows = {
        candidate: [*candidate, record["psnr"], [] if evaluator.inherits else record["credits"][-1], *record["cost"]]
        for (candidate, seed), record in sorted(records.items())
        if seed == 0
    }
    if evaluator.inherits:
        latencies = fit_latencies(space, measure_latencies(name, [candidate for candidate, _ in list_jobs(space)]))
        columns.append("latency")
        for candidate, row in rows.items():
            row.append(latencies[sort_blocks(candidate)])
    table = {
        "method": f"{METHOD} {INHERITED_METHOD}" if evaluator.inherits else METHOD,
        "hardware": common.describe_hardware(),
        "trained_in_bfloat16": sum(record["bfloat16"] for record in records.values() if record["seed"] == 0),
        "settings": evaluator.settings,
        "space": space.settings(),
        "steps": step_counts,
        "seed_noise": noise.round(4).tolist(),
        "bicubic_psnr": round(evaluator.bicubic_psnr, 4),
        "columns": columns,
        "rows": list(rows.values()),
    }
    text = json.dumps(table, separators=(",", ":")).replace("],[[", "],\n[[")
    write_atomically(TABLE_DIRECTORY / f"{name}.json", f"{text}\n".encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    common.add_image_arguments(parser)
    parser.add_argument("--backwards", action="store_true", help="only train, in reverse, as a second process")
    arguments = parser.parse_args()
    retain_freed_memory()
    name = arguments.table
    evaluators = [
        sr_moo.TorchEvaluator(arguments.train, arguments.val, val_crops=VAL_CROPS, device="cpu", init=init)
        for init in TABLES[name].parents or ["none"]
    ]
    train_networks(evaluators, name, arguments.backwards)
    if not arguments.backwards:
        write_table(evaluators[0], name)


if __name__ == "__main__":
    with use_cpu_threads(1):
        main()
