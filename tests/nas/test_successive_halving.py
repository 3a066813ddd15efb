"""Finalists that continue from their weights, in searches whose candidates inherit."""

import json
import zlib

import numpy as np
import pandas as pd
import pytest
from helpers import FakeEvaluator, format_cli_options
from pandas.testing import assert_frame_equal

import sr_moo
from sr_moo import Architecture, Evaluation, InputError
from sr_moo.networks.model_file import read_training_metadata
from sr_moo.reports.summary import format_summary_lines
from sr_moo.runs.finalist_selection import select_finalists
from sr_moo.runs.metadata import RunMetadata
from sr_moo.settings.study import build_study
from sr_moo.space.parents import list_pretrained_parents, select_pretrained_parent

LIMIT = 4.4e9  # between pico and nano


class ContinuingEvaluator:
    """An evaluator whose model files list their trainings. Those near `LIMIT` score low until they train on."""

    scale, steps, seed = 2, 2, 0
    accepts_initial_model = True
    parent_architectures = tuple(list_pretrained_parents())
    get_parent = staticmethod(select_pretrained_parent)

    def __init__(self, interrupt_at=None, diverge_at=None):
        self.requests, self.interrupt_at, self.diverge_at = [], interrupt_at, diverge_at

    def evaluate(self, request):
        if len(self.requests) == self.interrupt_at:
            raise KeyboardInterrupt
        self.requests.append(request)
        text, trainings = json.loads(request.initial_model) if request.initial_model else (request.architecture, [])
        assert str(text) == str(request.architecture)
        trainings.append(request.steps)
        size = np.log(request.architecture.cost(2).multi_adds / 1e9)
        is_near_limit = 0.9 * LIMIT < request.architecture.cost(2).multi_adds < LIMIT
        noise = zlib.crc32(str(text).encode()) / 2**32 / 1000
        psnr = 30 + sum(trainings) / 100 + size / 10 + noise - (is_near_limit and len(trainings) == 1)
        if len(trainings) == self.diverge_at and is_near_limit:
            psnr = float("nan")
        return Evaluation(psnr, model=json.dumps([str(text), trainings]).encode())


def run_search(out, evaluator=None, **settings):
    settings = {"max_multi_adds": LIMIT, "population": 8, "generations": 2, "mutation": "random"} | settings
    return sr_moo.search(out=out, evaluator=evaluator or ContinuingEvaluator(), verbose=False, **settings)


def read_trainings(path):
    return json.loads(path.read_bytes())[1]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sr_moo.api.search.write_outputs", lambda store: sr_moo.load_run(store.directory))
        return run_search(tmp_path_factory.mktemp("halving"))


def test_each_round_continues_the_weights_of_the_round_before(result):
    expected_trainings = {5: [2, 5], 10: [2, 5, 5], 20: [2, 5, 5, 10]}
    assert result.final_steps == 20 and set(result.finalists["final_steps"]) == expected_trainings.keys()
    for row in result.finalists.itertuples():
        assert read_trainings(result.model(id=row.id)) == expected_trainings[row.final_steps]
    counts = [(result.finalists["final_steps"] >= steps).sum() for steps in expected_trainings]
    assert counts[1:] == [min(counts[0] // 2, 4), 2]


def test_pretrained_models_that_fit_are_baselines_and_a_slow_starter_that_fills_the_limit_wins(result):
    assert result.baselines["multi_adds"].tolist() == [Architecture.parse("pico").cost(2).multi_adds]
    winner = result.pick()
    assert winner["multi_adds"] > 0.97 * LIMIT and winner["search_psnr"] < result.history["psnr"].median()


def test_margin_is_over_a_baseline_with_equal_training_and_is_reported_with_the_parents(result):
    network, baseline = result.pick(result.versus.network), result.pick(result.versus.baseline)
    assert network["final_steps"] == baseline["final_steps"] == 20 and network["id"] == result.pick()["id"]
    assert result.versus.leads == [pytest.approx(network["psnr"] - baseline["psnr"])]
    assert set(result.derived_from) == set(map(select_pretrained_parent, result.front["architecture"]))
    summary = "\n".join(format_summary_lines(result))
    assert f"{result.versus.lead:.3f} dB ahead of the best fine-tuned baseline" in summary
    assert "after the same 22 steps" in summary and f"derive from {result.derived_from[0]}" in summary


def test_without_limits_every_member_of_the_front_trains_on(tmp_path):
    result = run_search(tmp_path, max_multi_adds=None, generations=1)
    assert set(result.search_front["id"]) <= set(result.finalists["id"]) and len(result.front) > 2
    assert all(len(read_trainings(result.model(id=network_id))) > 1 for network_id in result.front["id"])
    assert result.pick()["final_steps"] == result.final_steps


def test_short_budget_selects_the_members_nearest_to_the_curve_through_the_baselines():
    settings = {"algorithm": "nsga2", "scale": 2, "steps": 1, "start_from": [], "objectives": ["psnr", "multi_adds"]}
    texts = [f"X_{layer_count}_4_3_16" for layer_count in (1, 2, 4, 8, 16, 32)]
    # The curve through networks 2 and 6 has 30, 30, 31, 32, 33 and 34 dB.
    scores = {"psnr": [29, 30, 30.9, 31.2, 33.1, 34], "multi_adds": [1, 2, 4, 8, 16, 32], "failure": None}
    rows = pd.DataFrame({"id": range(1, 7), "architecture": texts, **scores})
    metadata = RunMetadata.model_construct(settings=settings, baselines=[texts[1], texts[5]], parents={2: "a", 6: "b"})
    assert set(select_finalists(metadata, rows, 2)["id"]) == {2, 3, 5, 6}


def test_interrupted_round_resumes_and_lost_weights_are_retrained(result, tmp_path):
    rounds = result.metadata.finalists.rounds
    training_count = len(result.history) + sum(len(halving_round.ids) for halving_round in rounds)
    with pytest.raises(KeyboardInterrupt):
        run_search(tmp_path, ContinuingEvaluator(interrupt_at=training_count - 3))
    assert sr_moo.load_run(tmp_path).finalists is None
    resumed = run_search(tmp_path, evaluator := ContinuingEvaluator())
    assert len(evaluator.requests) == 3
    assert_frame_equal(resumed.finalists.drop(columns="seconds"), result.finalists.drop(columns="seconds"))

    for path in tmp_path.glob(f"models/{resumed.pick()['id']}[-.]*"):
        path.unlink()
    evaluator.requests.clear()
    assert run_search(tmp_path, evaluator).model().read_bytes() == result.model().read_bytes()
    assert [request.steps for request in evaluator.requests] == [2, 5, 5, 10]


def test_networks_of_an_interrupted_generation_have_their_parents(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_search(tmp_path, ContinuingEvaluator(interrupt_at=3))
    result = sr_moo.load_run(tmp_path)
    assert result.derived_from and set(result.front["id"]) <= result.parents.keys()


def test_other_final_steps_reuse_no_round_that_started_from_other_weights(tmp_path):
    assert read_trainings(run_search(tmp_path, final_steps=7, generations=1).model()) == [2, 1, 1, 5]
    assert read_trainings(run_search(tmp_path, final_steps=9, generations=1).model()) == [2, 2, 2, 5]


def test_finalist_that_diverges_keeps_the_weights_of_its_previous_round(tmp_path):
    result = run_search(tmp_path, ContinuingEvaluator(diverge_at=3), generations=1)
    assert not result.failures.empty and result.pick()["final_steps"] == 20
    assert all(read_trainings(result.model(id=network_id)) == [2, 5] for network_id in result.failures["id"])


def test_callback_gets_each_new_generation_and_may_stop_the_search(tmp_path):
    settings = {"out": tmp_path, "space": "tiny", "population": 3, "generations": 3, "verbose": False}
    network_counts = []

    def record_and_stop(result):
        network_counts.append(len(result.history))
        if len(network_counts) == 2:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        sr_moo.search(evaluator=FakeEvaluator(), callback=record_and_stop, **settings)
    assert sr_moo.search(evaluator=FakeEvaluator(), callback=record_and_stop, **settings).finished
    assert network_counts == [3, 6, 9]
    with pytest.raises(InputError, match="callback must be a function"):
        sr_moo.search(evaluator=FakeEvaluator(), callback="print", **settings)


def test_terminal_shows_the_current_front_and_the_remaining_time(tmp_path, monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    result = sr_moo.search(out=tmp_path, evaluator=FakeEvaluator(), space="tiny", population=3, generations=2)
    output = capsys.readouterr().err
    assert all(Architecture.parse(text).chain in output for text in result.front["architecture"]) and " left" in output


@pytest.mark.parametrize(
    ("settings", "expected_init", "expected_space", "expected_steps"),
    [
        ({}, "auto", "gated", 10),
        ({"max_latency": "1s"}, "auto", "mixed", 10),
        ({"init": "None"}, "none", "light", 150),
        ({"max_multi_adds": "1G"}, "auto", "light", 150),
        ({"max_multi_adds": "1G", "output_size": "320x180"}, "auto", "gated", 10),
        ({"space": "tiny"}, "none", "tiny", 150),
        ({"preset": "paper"}, "none", "paper", 18_000),
    ],
)
def test_defaults_follow_whether_candidates_inherit(settings, expected_init, expected_space, expected_steps):
    study = build_study(None, settings, default_init="auto")
    assert (study.init, study.steps) == (expected_init, expected_steps)
    assert study.space == sr_moo.SearchSpace.from_name(expected_space)


def test_run_from_scratch_resumes_from_scratch_in_its_space(quick_settings, tmp_path):
    settings = quick_settings | {"out": tmp_path, "population": 2, "generations": 1, "max_params": "9K", "workers": 0}
    stored = sr_moo.search(init="none", verbose=False, **settings | {"steps": 1})
    resumed = sr_moo.search(verbose=False, **settings | {"steps": 1})
    assert resumed.settings == stored.settings and "space subspaces" not in resumed.settings and not resumed.parents
    with pytest.raises(InputError, match="initial weights was not set"):
        sr_moo.search(init="auto", **settings | {"steps": 1})
    with pytest.raises(InputError, match="steps=0 scores inherited weights"):
        sr_moo.search(**settings | {"steps": 0})


def test_search_with_no_steps_returns_the_scores_and_weights_of_the_parent(quick_settings, tmp_path, cli):
    settings = quick_settings | {"steps": 0, "population": 2, "generations": 1, "workers": 0, "budget": "1ms"}
    options = *format_cli_options(settings), "--max-multi-adds", "3G", "--init", "pico", "--json"
    assert json.loads(cli("search", "--out", tmp_path, *options).stdout)["derived_from"] == ["pico"]
    result, crops = sr_moo.load_run(tmp_path), sr_moo.TorchEvaluator(**quick_settings).crops
    assert result.baselines["psnr"].tolist() == [pytest.approx(crops.compute_psnr(sr_moo.load_model("pico")), abs=1e-3)]
    assert result.finished and result.best["long_training"] is None and result.final_steps is None
    assert read_training_metadata(result.model())["parent"] == "pico"
    assert result.find_initial_model(result.best["id"]) == result.model()


def test_search_names_the_pretrained_models_behind_a_users_parent_and_teacher(quick_settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = quick_settings | {"steps": 1, "verbose": False}
    sr_moo.train(init="swift", teacher="pico", out="parent", **settings)
    sr_moo.train(init="brisk", out="teacher", **settings)
    search_settings = {"population": 2, "generations": 1, "final_steps": 0, "workers": 0}
    result = sr_moo.search(init="parent", teacher="teacher", out="run", **settings, **search_settings)
    assert set(result.derived_from) == {str(tmp_path / "parent"), str(tmp_path / "teacher"), "swift", "pico", "brisk"}
    metadata = read_training_metadata(result.model())
    assert (metadata["parent"], metadata["teacher name"]) == ("swift", "pico, brisk")


def test_search_with_a_custom_loss_keeps_the_latest_weights_even_if_they_score_lower(
    quick_settings, tmp_path, monkeypatch
):
    def compute_brightening_loss(output, target):
        return (output - target - 0.1).abs().mean()

    monkeypatch.setattr("sr_moo.nas.long_training.estimate_max_steps", lambda *_: 51)
    settings = quick_settings | {"steps": 0, "population": 2, "generations": 1, "workers": 0, "budget": "10m"}
    result = sr_moo.search(out=tmp_path, init="swift", loss=compute_brightening_loss, final_steps=0, **settings)
    initial_psnr = sr_moo.evaluate(result.model_path(result.best["id"]), quick_settings["val"]).datasets[0].psnr
    assert result.best["stage"] == "long" and result.best["psnr"] < initial_psnr
