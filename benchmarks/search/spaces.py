"""Measure how the two costs correlate in each minimal-frame space, and how closely resized parents fill a limit."""

import numpy as np

from benchmarks import common
from sr_moo.space import SPACES, Budget
from sr_moo.space.neighborhood import list_pretrained_architectures
from sr_moo.space.parent_baselines import select_filling_variants

SCALE = 2
SEEDS = range(3)
SAMPLE_COUNT = 300
LIMIT_COUNT = 200


def compute_cost_correlation(space_name, seed):
    """Return Pearson's correlation of parameters and Multi-Adds over an initial population."""
    costs = [network.cost(SCALE) for network in common.sample_architectures(space_name, SAMPLE_COUNT, seed)]
    return np.corrcoef([cost.params for cost in costs], [cost.multi_adds for cost in costs])[0, 1]


def compute_worst_fill(metric):
    """Return the lowest fraction of a limit on `metric` that is filled, from the smallest to the largest parent."""
    space, parents = SPACES["gated"], list_pretrained_architectures(include_plain=False)
    sizes = [getattr(parent.cost(SCALE), metric) for parent in parents]
    fractions = []
    for limit in np.geomspace(min(sizes), max(sizes), LIMIT_COUNT).astype(int).tolist():
        variants = select_filling_variants(space, Budget(space, SCALE, **{f"max_{metric}": limit}), parents)
        costs = [space.build_architecture(*variant).cost(SCALE) for variant in variants]
        fractions.append(max(getattr(cost, metric) for cost in costs) / limit)
    return min(fractions)


def main():
    correlations = {
        name: [round(compute_cost_correlation(name, seed), 4) for seed in SEEDS]
        for name in ("light", "general", "gated", "mixed")
    }
    worst_fills = {metric: round(compute_worst_fill(metric), 4) for metric in ("params", "multi_adds")}
    common.save_results("spaces", {"correlation": correlations, "worst fill": worst_fills})
    for name, values in correlations.items():
        print(f"{name}: correlation {common.format_median_and_range(values, 4)}")
    print(f"The lowest fraction of a limit that is filled: {worst_fills}")


if __name__ == "__main__":
    main()
