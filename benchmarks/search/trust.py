"""Kendall's tau between search scores and trainings 20 times as long, among networks of similar cost. It resumes."""

import argparse
from itertools import product

import numpy as np
from scipy.stats import bootstrap, kendalltau

import sr_moo
from benchmarks import common
from sr_moo.evaluation import Request
from sr_moo.settings.presets import PRESETS
from sr_moo.utils.allocator import retain_freed_memory

PRESET = PRESETS["demo"]
MIN_MULTI_ADDS, MAX_MULTI_ADDS = 1.0e9, 1.4e9
# name -> (multiplier of the preset's steps, seed)
TRAININGS = {"search": (1, 0), "search again": (1, 3), "finalist": (4, 1), "long": (20, 2), "long again": (20, 4)}


def format_kendall_tau(first, second):
    """Format Kendall's tau of two score arrays, with its 95% bootstrap confidence interval."""

    def compute_tau(x, y):
        return kendalltau(x, y).statistic

    lower, upper = bootstrap((first, second), compute_tau, paired=True, n_resamples=999, rng=0).confidence_interval
    return f"{compute_tau(first, second):.2f} ({lower:.2f} to {upper:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_image_arguments(parser)
    parser.add_argument("--networks", type=int, default=16)
    arguments = parser.parse_args()
    retain_freed_memory()
    evaluator = sr_moo.TorchEvaluator(
        arguments.train, arguments.val, val_crops=PRESET["val_crops"], device="cpu", init="none"
    )
    sample = common.sample_architectures(PRESET["space"], 200, seed=7, max_multi_adds=MAX_MULTI_ADDS)
    networks = [network for network in sample if network.cost(2).multi_adds > MIN_MULTI_ADDS][: arguments.networks]
    psnr = {(row["chain"], row["training"]): row["psnr"] for row in common.read_records("trust")}
    for network, (name, (factor, seed)) in product(networks, TRAININGS.items()):
        key = network.chain, name
        if key not in psnr:
            psnr[key] = round(evaluator.evaluate(Request(network, factor * PRESET["steps"], seed)).psnr, 4)
            common.append_record("trust", {"chain": network.chain, "training": name, "psnr": psnr[key]})
    psnr_by_training = {name: np.array([psnr[network.chain, name] for network in networks]) for name in TRAININGS}
    search_psnr, finalist_psnr = psnr_by_training["search"], psnr_by_training["finalist"]
    scores = {
        "the search's": search_psnr,
        "the same with another seed": psnr_by_training["search again"],
        "plus 0.05 ln(parameters)": search_psnr + 0.05 * np.log([network.cost(2).params for network in networks]),
        "the better half as finalists": np.where(
            search_psnr > np.median(search_psnr), 100 + finalist_psnr, search_psnr
        ),
        "all as finalists": finalist_psnr,
        "the same, plus half of the gain since the search": finalist_psnr + (finalist_psnr - search_psnr) / 2,
    }
    long_psnr = (psnr_by_training["long"] + psnr_by_training["long again"]) / 2
    results = {name: format_kendall_tau(score, long_psnr) for name, score in scores.items()}
    results["one long training against the other"] = format_kendall_tau(
        psnr_by_training["long"], psnr_by_training["long again"]
    )
    print(*(f"{name}: {value}" for name, value in results.items()), sep="\n")
    print(f"The long trainings have a standard deviation of {long_psnr.std(ddof=1):.3f} dB.")
    common.save_results("trust", results)


if __name__ == "__main__":
    main()
