"""The reliability and validity of each credit estimator, on the trainings that table.py recorded.

Repeat: the rank correlation between two seeds' credits, centered at each depth, as mutation ignores the mean.
Swap: for two networks that differ in one block, the rank correlation between the difference of that block's
estimate and the difference in PSNR. Estimates come from a random sample of other networks, as in a search.
"""

import argparse
from collections import defaultdict
from functools import partial
from itertools import combinations

import numpy as np
from scipy.stats import spearmanr

from benchmarks import common
from benchmarks.search.table import TABLES, read_scored_networks, read_table_records
from sr_moo.operators.credits import CreditMatrix
from sr_moo.space.genome import Candidate
from sr_moo.surrogate.feature_encoding import BlockFeatures
from sr_moo.surrogate.gaussian_process import GaussianProcessSurrogate

CREDIT_DEFINITIONS = {
    "the paper's": lambda row: row["credits"][-1],
    "bypass": lambda row: row["bypass"],
}


def build_credit_matrix(space, definition, rows):
    """Return the exponential moving average of the credits in `rows`, under one of `CREDIT_DEFINITIONS`."""
    matrix = CreditMatrix(len(space.kinds), space.slots)
    for row in rows:
        matrix.update(row["chain"], CREDIT_DEFINITIONS[definition](row))
    return matrix


def build_estimators(space):
    """Return functions by name that map recorded trainings to credits of shape (block configs, depths)."""

    def estimate_by_moving_average(definition, rows):
        return build_credit_matrix(space, definition, rows).filled()

    def estimate_by_shared_features(rows):
        return build_credit_matrix(space, "the paper's", rows).shared(BlockFeatures(space))

    def estimate_by_gaussian_process(rows):
        candidates = [Candidate(tuple(row["chain"]), row["variant"]) for row in rows]
        objectives = np.array([[-row["psnr"][-1]] for row in rows])
        return GaussianProcessSurrogate(space, candidates, objectives).compute_credits()[0]

    estimators = {definition: partial(estimate_by_moving_average, definition) for definition in CREDIT_DEFINITIONS}
    return estimators | {"the paper's, shared": estimate_by_shared_features, "regression": estimate_by_gaussian_process}


def compute_repeat_correlations(estimate, rows_by_seed):
    candidates = sorted(set.intersection(*map(set, rows_by_seed.values())))
    matrices = [estimate([rows[candidate] for candidate in candidates]) for rows in rows_by_seed.values()]
    centered = [(matrix - matrix.mean(0)).ravel() for matrix in matrices]
    return [spearmanr(first, second).statistic for first, second in combinations(centered, 2)]


def compute_swap_correlation(estimate, credited_rows, rows, sample_size, seed):
    candidates = list(credited_rows)
    indices = np.random.default_rng(seed).choice(len(candidates), sample_size, replace=False)
    sample = [candidates[index] for index in indices]
    credits = estimate([credited_rows[candidate] for candidate in sample])
    test_candidates = rows.keys() - sample
    predicted, measured = [], []
    for chain, variant in test_candidates:
        for depth, old_block in enumerate(chain):
            for new_block in range(len(credits)):
                neighbor = (*chain[:depth], new_block, *chain[depth + 1 :]), variant
                if new_block != old_block and neighbor in test_candidates:
                    predicted.append(credits[new_block, depth] - credits[old_block, depth])
                    measured.append(rows[neighbor]["psnr"][-1] - rows[chain, variant]["psnr"][-1])
    return spearmanr(predicted, measured).statistic


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    table = parser.parse_args().table
    rows_by_seed = defaultdict(dict)
    for (candidate, seed), row in read_table_records(table).items():
        if "credits" in row:
            rows_by_seed[seed][candidate] = row
    rows = {candidate: row for (candidate, seed), row in read_scored_networks(table).items() if seed == 0}
    space = TABLES[table].space
    results = {}
    for name, estimate in build_estimators(space).items():
        results[name] = {"repeat": common.format_median_and_range(compute_repeat_correlations(estimate, rows_by_seed))}
        for size in (8, 16, 64):
            correlations = [compute_swap_correlation(estimate, rows_by_seed[0], rows, size, seed) for seed in range(20)]
            results[name][f"swap, {size}"] = common.format_median_and_range(correlations)
        print(name, *results[name].values(), sep=" | ")
    common.save_results(f"credits_{table}", results)


if __name__ == "__main__":
    main()
