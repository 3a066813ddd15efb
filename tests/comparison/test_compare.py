import json

import numpy as np
import pandas as pd
import pytest
from helpers import FakeEvaluator, format_cli_options
from pymoo.indicators.hv import HV

import sr_moo
from sr_moo import InputError
from sr_moo.comparison.statistics import (
    compute_convergence_curves,
    compute_median_confidence_band,
    count_evaluations_to_target,
    run_wilcoxon_test,
)


def run_comparison(out, **settings):
    return sr_moo.compare(out=out, verbose=False, **{"seeds": 2, "evaluations": 20} | settings)


def test_searches_share_budget_and_initial_population_per_seed(tmp_path):
    trials = run_comparison(tmp_path, seed=5, table="dense").trials
    searches = trials.groupby(["algorithm", "seed", "method"])["architecture"]
    assert searches.ngroups == 2 * 2 * 4 and set(trials["seed"]) == {5, 6}
    assert (searches.nunique() == 20).all() and (searches.size() == 20).all()
    initial_populations = searches.agg(lambda rows: tuple(rows[:8])).groupby(["algorithm", "seed"])
    assert (initial_populations.nunique() == 1).all() and initial_populations.first().nunique() == 4
    assert trials[trials["algorithm"] == "ga"]["params"].max() < 105_000 < trials["params"].max()


def test_command_prints_and_writes_results(tmp_path, cli):
    arguments = ["compare", "--out", tmp_path, "--seeds", 3, "--evaluations", 32]
    summary = json.loads(cli(*arguments, "--json").stdout)
    assert summary == json.loads((tmp_path / "comparison.json").read_text())
    guided, random = (summary["algorithms"]["nsga2"][name] for name in ("guided", "random"))
    assert summary["speedup"] == random["evaluations"] / guided["evaluations"] and 0 < summary["p_value"] <= 1
    assert len(pd.read_csv(tmp_path / "table.csv")) == 6 and len(pd.read_csv(tmp_path / "trials.csv")) == 6 * 3 * 32
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert "random-search" in cli(*arguments).stdout


def test_default_guided_mutation_outperforms_random_on_lookup_table(tmp_path):
    result = run_comparison(tmp_path, seeds=16, evaluations=48, algorithm="nsga2", methods=[], seed=5000)
    assert result.p_value < 0.01 and result.table().loc["guided", "effect_size"] > 0.5 and result.speedup > 1


def test_comparison_on_light_table_evolves_width(tmp_path, cli):
    cli("compare", "--out", tmp_path, "--table", "light", "--seeds", 1, "--evaluations", 16)
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert set(trials["architecture"].str.extract(r"width=(\d+)")[0]) == {"8", "16", "24"}
    assert trials[trials["algorithm"] == "ga"]["params"].max() < 8500 < trials["params"].max()
    with pytest.raises(InputError, match="other settings"):
        run_comparison(tmp_path, seeds=1, evaluations=16)
    with pytest.raises(InputError, match="trains nothing"):
        run_comparison(tmp_path, table="light", evaluator=FakeEvaluator())


def test_default_table_compares_fronts_and_limits_of_latency(tmp_path):
    result = run_comparison(tmp_path, limits="latency<200ms", seeds=1, methods=[])
    trials = result.trials[(result.trials["algorithm"] == "ga") & (result.trials["method"] == "guided")]
    assert result.table("ga").loc["guided", "final"] == trials[trials["latency"] < 0.2]["psnr"].max()
    assert (trials["latency"] >= 0.2).any()
    result = run_comparison(tmp_path / "front", objectives="psnr,latency", seeds=1, methods=[])
    assert list(result.curves) == ["nsga2"] and 0 < result.table().loc["guided", "final"] <= 1


def test_stored_comparison_on_the_dense_table_is_extended_by_a_call_that_names_no_table(tmp_path):
    settings = {"algorithm": "ga", "evaluations": 8}
    stored = run_comparison(tmp_path, table="dense", seeds=1, **settings).trials
    pd.testing.assert_frame_equal(run_comparison(tmp_path, **settings).trials[: len(stored)], stored)


def test_search_terminates_after_all_feasible_networks(tmp_path):
    result = run_comparison(tmp_path, table="dense", max_params="40K", evaluations=96)
    assert (result.trials.groupby(["algorithm", "method", "seed"]).size() == 5).all() and result.speedup == 1


def test_evaluations_are_shared_between_searches_and_resumed(tmp_path):
    first, resumed = FakeEvaluator(), FakeEvaluator()
    result = run_comparison(tmp_path, evaluator=first, space="small", population=4, evaluations=12)
    assert len(first.calls) == result.trials["architecture"].nunique()
    extended = run_comparison(tmp_path, evaluator=resumed, space="small", population=4, evaluations=12, seeds=3)
    pd.testing.assert_frame_equal(extended.trials[: len(result.trials)], result.trials)
    assert resumed.calls and not set(resumed.calls) & set(first.calls)


def test_comparison_with_torch_evaluator(quick_settings, tmp_path, cli):
    settings = quick_settings | {
        "space": "tiny",
        "population": 2,
        "evaluations": 4,
        "seeds": 1,
        "workers": 0,
        "steps": 3,
    }
    summary = json.loads(
        cli("compare", "--out", tmp_path, "--algorithm", "ga", *format_cli_options(settings), "--json").stdout
    )
    assert summary["settings"]["evaluator"] == "TorchEvaluator" and summary["algorithms"]["ga"]["guided"]["psnr"] > 20


def test_different_results_are_replaced_only_with_overwrite(tmp_path):
    run_comparison(tmp_path / "a")
    with pytest.raises(InputError, match="seeds was 2 and is now 1"):
        run_comparison(tmp_path / "a", seeds=1)
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        run_comparison(tmp_path / "a", seed=1)
    assert set(run_comparison(tmp_path / "a", seed=1, overwrite=True).trials["seed"]) == {1, 2}
    (tmp_path / "table.csv").write_text("user data")
    with pytest.raises(InputError, match=r"table\.csv would be overwritten"):
        run_comparison(tmp_path)
    assert (tmp_path / "table.csv").read_text() == "user data"


def read_backups(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.kept-*")}


def test_edited_outputs_are_kept_and_unedited_outputs_are_replaced(tmp_path):
    settings = {"algorithm": "ga", "methods": [], "evaluations": 8}
    run_comparison(tmp_path, seeds=1, **settings)
    run_comparison(tmp_path, seeds=2, **settings)
    assert not read_backups(tmp_path)

    paths = [tmp_path / name for name in ("comparison.json", "comparison.png", "table.csv", "trials.csv")]
    originals = {path: path.read_bytes() for path in paths}
    for path in paths:
        path.write_bytes(originals[path] + b"\n")
    run_comparison(tmp_path, seeds=2, **settings)
    expected = {f"{path.stem}.kept-1{path.suffix}": originals[path] + b"\n" for path in paths}
    assert read_backups(tmp_path) == expected
    assert {path: path.read_bytes() for path in paths} == originals

    (tmp_path / "table.csv").write_bytes(b"second edit")
    run_comparison(tmp_path, seeds=1, overwrite=True, **settings)
    assert read_backups(tmp_path) == expected | {"table.kept-2.csv": b"second edit"}


def test_without_recorded_digests_only_outputs_that_differ_are_kept(tmp_path):
    settings = {"algorithm": "ga", "methods": [], "evaluations": 8, "seeds": 1}
    run_comparison(tmp_path, **settings)
    (tmp_path / ".sr-moo-digests").unlink()
    (tmp_path / "trials.csv").write_bytes(b"edited")
    run_comparison(tmp_path, **settings)
    assert read_backups(tmp_path) == {"trials.kept-1.csv": b"edited"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seeds": 0}, "seeds must be an integer from 1 to"),
        ({"evaluations": 3}, "from 8 to"),
        ({"methods": ["papr"]}, "Did you mean 'paper'"),
        ({"methods": ["paper"]}, "'paper' needs credits"),
        ({"table": "dense", "objectives": "psnr,latency"}, "latencies only on the table 'inherited'"),
        ({"steps": 5}, "'steps' would have no effect on the table"),
        ({"space": "small"}, "'space' would have no effect on the table"),
        ({"max_params": "1K"}, "No network in this space"),
        ({"time_limit": "1h"}, "not of a comparison"),
    ],
)
def test_invalid_settings_are_rejected_before_any_output(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run_comparison(tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_convergence_curve_is_best_psnr_or_pymoo_hypervolume_and_skips_failures():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.uniform(30, 40, (12, 3)), columns=["psnr", "params", "multi_adds"])
    rows.loc[2, "psnr"] = np.nan
    trials, points = rows.assign(method="m", seed=0), np.column_stack([-rows["psnr"], np.log(rows.iloc[:, 1:])])
    assert list(compute_convergence_curves(trials, [4, 12], False, rows).iloc[0]) == [
        rows["psnr"][:4].max(),
        rows["psnr"].max(),
    ]
    points = np.delete(points, 2, 0)
    hypervolume = HV(ref_point=1.1 * points.max(0) - 0.1 * points.min(0))
    assert list(compute_convergence_curves(trials, [4, 12], True, rows).iloc[0]) == pytest.approx(
        [hypervolume(points[:3]) / hypervolume(points), 1]
    )


def test_statistics_match_manually_computed_values():
    curves = pd.DataFrame([[1, 2, 9], [1, 5, 6], [4, 4, 4]], columns=[8, 16, 24])
    assert [count_evaluations_to_target(target, curves) for target in (1, 4, 4.5, 7)] == [8, 16, 24, None]
    differences = pd.DataFrame([[-1.0], [2], [3], [4], [5], [0]])
    # Of the 32 ways to sign five ranks, four have a rank sum of 1 or less on one side.
    assert run_wilcoxon_test(differences, differences * 0) == pytest.approx(
        {"gain": 13 / 6, "p_value": 4 / 32, "effect_size": 13 / 15}
    )
    assert run_wilcoxon_test(differences, differences)["p_value"] == 1
    assert compute_median_confidence_band(pd.DataFrame(np.arange(1, 21))) == (6, 15)  # the textbook ranks for 20
