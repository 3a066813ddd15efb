"""Gene columns, and importances on problems whose variance decomposition is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import TESTS_DIRECTORY, FakeEvaluator
from matplotlib.figure import Figure

import sr_moo
from sr_moo import Evaluation, InputError, reports
from sr_moo.runs.genes import add_gene_columns, get_gene_columns

KINDS = ["X_1_2_3_16", "X_1_2_5_16", "X_3_2_3_16", "L_1_3_16", "L_2_5_16"]
SPACE_SETTINGS = {"space kinds": KINDS, "space slots": 5, "space width": [8, 16, 24], "space tail": ["lean", "wide"]}


@pytest.fixture(scope="module")
def stored_run():
    return sr_moo.load_run(TESTS_DIRECTORY / "fixtures/run-v1")


def build_result(stored_run, compute_psnr, network_count=1000, kinds=KINDS):
    """Return a result of networks with independent, uniform genes, whose one objective is `compute_psnr(history)`."""
    random = np.random.default_rng(0)
    architectures = [
        f"{' '.join(random.choice(kinds, random.integers(1, 6)))} width={random.choice([8, 16, 24])} "
        f"tail={random.choice(['lean', 'wide'])}"
        for _ in range(network_count)
    ]
    settings = stored_run.settings | SPACE_SETTINGS | {"objectives": ["psnr"], "space kinds": kinds}
    networks = pd.DataFrame({"architecture": architectures, "psnr": 0.0, "failure": None, "cause": None})
    history = add_gene_columns(networks, settings)
    return replace(stored_run, history=history.assign(psnr=compute_psnr(history)), settings=settings)


def standardize(values):
    return (values - values.mean()) / values.std()


def test_gene_columns_of_known_architectures():
    networks = pd.DataFrame(
        {"architecture": ["X_3_2_3_16 L_2_5_16 width=8", "L_1_3_16 width=24 tail=wide"], "cause": None}
    )
    history = add_gene_columns(networks, SPACE_SETTINGS | {"space slots": 2})
    assert history[get_gene_columns(history)].astype(object).fillna(-1).to_dict("list") == {
        "width": [8, 24],
        "tail": ["lean", "wide"],
        "depth": [2, 1],
        "layers": [5, 1],
        "X_blocks": [1, 0],
        "L_blocks": [1, 1],
        "mean_widening": [2, -1],
        "mean_kernel": [(3 * 3 + 2 * 5) / 5, 3],
        "mean_out": [16, 16],
        "block_1": ["X_3_2_3_16", "L_1_3_16"],
        "block_2": ["L_2_5_16", -1],
    }


def test_metric_keeps_its_column_when_a_gene_has_its_name():
    networks = pd.DataFrame({"architecture": ["L_1_3_16"], "depth": [0.5], "cause": None})
    assert add_gene_columns(networks, SPACE_SETTINGS).loc[0, ["depth", "depth_gene"]].tolist() == [0.5, 1]


@pytest.mark.parametrize("name", ["run-v1", "run-v2", "run-v2-own", "format-3/budget-run"])
def test_stored_runs_have_gene_columns(name):
    result = sr_moo.load_run(TESTS_DIRECTORY / "fixtures" / name)
    for table in (result.history, result.front):
        chains = [" ".join(blocks.dropna()) for _, blocks in table.filter(regex="^block_").iterrows()]
        assert chains == [text.split(" width")[0] for text in table["architecture"]]
        assert table["depth"].tolist() == [len(chain.split()) for chain in chains]
    assert "depth" not in result.metrics


def test_importances_equal_the_variance_fractions_of_an_additive_problem(stored_run):
    expected = {"width": 0.4, "depth": 0.25, "block_1": 0.15, "tail": 0.1}

    def compute_psnr(history):
        terms = {
            "width": history["width"] == 16,  # not monotonic
            "depth": history["depth"],
            "block_1": history["block_1"].str.startswith("L"),
            "tail": history["tail"] == "wide",
        }
        noise = np.random.default_rng(1).normal(0, 0.1**0.5, len(history))
        return sum(expected[gene] ** 0.5 * standardize(term) for gene, term in terms.items()) + noise

    importances = build_result(stored_run, compute_psnr).compute_importances()["psnr"]
    assert list(importances.index[:4]) == list(expected)
    assert importances[:4].to_dict() == pytest.approx(expected, abs=0.03)
    assert importances[4:].sum() < 0.03


def test_absent_blocks_take_no_importance_from_depth(stored_run):
    result = build_result(stored_run, lambda history: 1.0 * (history["depth"] >= 4), network_count=60)
    assert result.compute_importances().loc["depth", "psnr"] > 0.95


def test_label_of_a_custom_block_belongs_to_its_gene(stored_run):
    kinds = ["Mine_a_16", "Mine_b_16", "L_1_3_16"]
    result = build_result(stored_run, lambda history: 1.0 * (history["block_1"] == "Mine_b_16"), 40, kinds)
    assert result.compute_importances().loc["block_1", "psnr"] > 0.95


@pytest.mark.parametrize("deviation", [0, 1])
def test_no_gene_explains_noise_or_a_constant(stored_run, deviation):
    result = build_result(stored_run, lambda history: np.random.default_rng(2).normal(30, deviation, len(history)), 100)
    assert result.compute_importances()["psnr"].sum() < 0.05


def test_bars_show_the_importances_and_the_unexplained_rest(stored_run):
    result = build_result(stored_run, lambda history: history["width"] / 8 + history["depth"], network_count=60)
    ax = reports.plot_importances(result, Figure().subplots())
    bars = {label.get_text(): bar.get_width() for label, bar in zip(ax.get_yticklabels(), ax.patches, strict=True)}
    assert bars["depth"] == result.compute_importances().loc["depth", "psnr"]
    assert sum(bars.values()) == pytest.approx(1)


def test_short_history_is_rejected(stored_run):
    with pytest.raises(InputError, match=r"at least 10 trained networks, and .* has 6"):
        stored_run.compute_importances()


def test_objectives_of_a_search_have_their_own_genes(tmp_path):
    class WidthEvaluator(FakeEvaluator):
        def evaluate(self, request):
            architecture = request.architecture
            return Evaluation(psnr=30 + architecture.width / 8, metrics={"energy": len(architecture.blocks)})

    settings = {"space": "light", "population": 30, "generations": 1, "final_steps": 0, "verbose": False}
    result = sr_moo.search(out=tmp_path, evaluator=WidthEvaluator(), objectives="psnr,energy", **settings)
    importances = result.compute_importances()
    assert importances.idxmax().to_dict() == {"psnr": "width", "energy": "depth"} and importances.max().min() > 0.95
