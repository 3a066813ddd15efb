"""Print the Markdown tables of the searches that `benchmarks.operators.run` has recorded.

The target is a peer's median score after some number of evaluations. A ratio is the median number of evaluations
that guided mutation needs to reach it, divided by the peer's own median. Less than 1 is better.
"""

import statistics

import numpy as np
import pandas as pd
from scipy.stats import mannwhitneyu
from tabulate import tabulate

from benchmarks import common
from benchmarks.operators.run import RESULTS_NAME

BUDGETS = {"large": [100, 200, 500, 1000], "small": [100]}
SIGNIFICANCE_LEVEL = 0.05


def get_score(improvements, evaluation_count):
    return max(score for count, score in improvements if count <= evaluation_count)


def count_evaluations_to_target(improvements, target):
    return next((count for count, score in improvements if score >= target), np.inf)


def compare_searches(guided_searches, peer_searches, budget):
    """Compare the evaluations to the median score of `peer_searches` after `budget`, by a Mann-Whitney U test."""
    target = statistics.median_low(get_score(improvements, budget) for improvements in peer_searches)
    guided_counts, peer_counts = (
        [count_evaluations_to_target(improvements, target) for improvements in searches]
        for searches in (guided_searches, peer_searches)
    )
    test = mannwhitneyu(guided_counts, peer_counts)
    ratio = statistics.median_low(guided_counts) / statistics.median_low(peer_counts)
    is_significant = test.pvalue < SIGNIFICANCE_LEVEL
    is_more = test.statistic > len(guided_counts) * len(peer_counts) / 2
    return {"ratio": ratio, "fewer": is_significant and not is_more, "more": is_significant and is_more}


def compare_all_searches(records):
    searches = records.groupby(["size", "problem", "method"], sort=False)["improvements"].agg(list)
    rows = []
    for (size, problem, method), peer_searches in searches.items():
        if method != "guided":
            for budget in BUDGETS[size]:
                comparison = compare_searches(searches[size, problem, "guided"], peer_searches, budget)
                rows.append({"size": size, "problem": problem, "peer": method, "budget": budget, **comparison})
    return pd.DataFrame(rows)


def format_ratio(row):
    text = f"{row.ratio:.2f}" if np.isfinite(row.ratio) else "not reached"
    if row.more:
        return f"**{text}**"
    return text if row.fewer else f"({text})"


def print_table(table):
    print(tabulate(table, "keys", "github", disable_numparse=True, missingval=""), end="\n\n")


def main():
    records = pd.DataFrame(common.read_records(RESULTS_NAME))
    comparisons = compare_all_searches(records)
    comparisons["text"] = list(map(format_ratio, comparisons.itertuples()))
    print("Bold: significantly more evaluations. In parentheses: no significant difference.\n")
    for size, rows in comparisons.groupby("size"):
        print(size)
        table = rows.pivot(index="problem", columns=["peer", "budget"], values="text").fillna("")
        print_table(table.set_axis([f"{peer}, {budget}" for peer, budget in table.columns], axis=1))
    summary = comparisons.groupby(["size", "peer", "budget"]).agg(
        problems=("ratio", "size"), median_ratio=("ratio", "median"), fewer=("fewer", "sum"), more=("more", "sum")
    )
    print_table(summary.round(2))
    timings = records.groupby(["size", "method"]).agg(
        seeds=("seed", "nunique"),
        searches=("seed", "size"),
        milliseconds_per_evaluation=("milliseconds_per_evaluation", common.format_median_and_range),
    )
    print_table(timings)
    records["final_score"] = [improvements[-1][1] for improvements in records["improvements"]]
    final_scores = records.pivot_table("final_score", ["size", "problem"], "method", "median")
    print_table(final_scores.round(2).astype(object).fillna(""))


if __name__ == "__main__":
    main()
