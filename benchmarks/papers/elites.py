"""The ESRN paper's Figure 4: the elites of each generation under guided and random mutation. It resumes.

Every search trains its networks, which consist of the paper's S, G and C blocks.
"""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import sr_moo
from benchmarks import common

POPULATION, GENERATIONS, ELITE_COUNT = 8, 6, 4
SEARCH_SETTINGS = {"space": "tiny", "algorithm": "ga", "max_params": "40K", "steps": 60, "patch": 24, "val_crops": 8}
LABELS = {"random": "Random mutation", "paper": "The paper's guided mutation", "guided": "sr-moo's default"}


def list_elites(trials):
    """Return a row for each elite of each generation of each search in `trials`."""
    generations = []
    for generation in range(1, GENERATIONS + 1):
        ranked = trials[trials["evaluation"] <= generation * POPULATION].sort_values("psnr", ascending=False)
        generations.append(ranked.groupby(["method", "seed"]).head(ELITE_COUNT).assign(generation=generation))
    return pd.concat(generations)


def plot_elites(elites):
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    ax = figure.subplots()
    for index, (method, label) in enumerate(LABELS.items()):
        rows, offset, color = elites[elites["method"] == method], 0.15 * (index - 1), f"C{index}"
        ax.scatter(rows["generation"] + offset, rows["psnr"], s=10, color=color, alpha=0.45, linewidths=0)
        means = rows.groupby("generation")["psnr"].mean()
        ax.plot(means.index + offset, means, color=color, label=label)
    ax.set(xlabel="Generation", ylabel="Validation PSNR (dB)")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="lower right", frameon=False)
    figure.savefig(common.IMAGE_DIRECTORY / "elites.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_image_arguments(parser)
    parser.add_argument("--out", type=Path, default="runs/elites", help="directory of the comparison")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    sizes = {"population": POPULATION, "elites": ELITE_COUNT, "evaluations": POPULATION * GENERATIONS}
    comparison = sr_moo.compare(**vars(arguments), **sizes, **SEARCH_SETTINGS, methods=["paper"])
    elites = list_elites(comparison.trials)
    plot_elites(elites)
    final_means = elites[elites["generation"] == GENERATIONS].pivot_table("psnr", "seed", "method")
    margins = final_means.sub(final_means["random"], axis=0)
    results = {
        method: {
            "elites": final_means[method].round(4).tolist(),
            "margin": common.format_median_and_range(margins[method], 3),
            **statistics,
        }
        for method, statistics in comparison.summary()["algorithms"]["ga"].items()
    }
    print(comparison, pd.DataFrame(results).loc["margin"].to_string(), sep="\n")
    common.save_results("esrn_elites", {"networks": int(comparison.trials["architecture"].nunique()), **results})


if __name__ == "__main__":
    main()
