"""The retraining of a search's finalists."""

import json
import zlib

import pandas as pd
import pytest
from helpers import FakeEvaluator, format_cli_options, get_stable_history
from pandas.testing import assert_frame_equal

import sr_moo
from sr_moo import Evaluation
from sr_moo.evaluation import Request


class NoisyEvaluator(FakeEvaluator):
    """An evaluator whose score grows with the steps, and has large seed-dependent noise."""

    def evaluate(self, request):
        evaluation = super().evaluate(request)
        noise = 3 * zlib.crc32(f"{request.architecture} {request.seed}".encode()) / 2**32
        return Evaluation(
            evaluation.psnr + 10 * (request.steps - 1) + noise, evaluation.credits, model=repr(request).encode()
        )


def run_search(out, evaluator=None, **settings):
    settings = {"preset": "laptop", "space": "small", "population": 6, "generations": 4, "baselines": 0} | settings
    return sr_moo.search(out=out, evaluator=evaluator or NoisyEvaluator(), verbose=False, **settings)


def test_final_front_uses_only_the_retrained_scores(tmp_path):
    result, short = run_search(tmp_path / "a"), run_search(tmp_path / "b", final_steps=0)
    assert_frame_equal(get_stable_history(result), get_stable_history(short))
    assert short.finalists is None and result.final_steps == 4
    assert dict(result.finalists[["id", "search_psnr"]].values) == dict(short.front[["id", "psnr"]].values)
    points = result.finalists[["psnr", "params", "multi_adds"]].to_numpy() * [-1, 1, 1]
    is_dominated = [((points <= point).all(1) & (points < point).any(1)).any() for point in points]
    assert any(is_dominated) and set(result.front["id"]) == set(result.finalists["id"][~pd.Series(is_dominated)])
    assert result.front["psnr"].min() > 60 > result.history["psnr"].max()
    assert list(pd.read_csv(tmp_path / "a/front.csv")["psnr"]) == pytest.approx(list(result.front["psnr"]))
    assert result.pick()["psnr"] == result.pick(result.front["id"][0])["psnr"] == result.front["psnr"].max()
    assert all("steps=4, seed=1" in result.model_path(network_id).read_text() for network_id in result.front["id"])


def test_model_is_the_better_of_the_search_weights_and_the_retrained_weights(tmp_path):
    result = run_search(tmp_path, final_steps=1, population=12, objectives="psnr,params")
    is_search_better = result.finalists["search_psnr"] > result.finalists["psnr"]
    assert set(is_search_better) == {False, True}
    for network_id, expects_search in zip(result.finalists["id"], is_search_better, strict=True):
        assert f"stage='{'search' if expects_search else 'final'}'" in result.model(id=network_id).read_text()


def test_ga_retrains_its_best_four_and_the_demo_preset_none(tmp_path):
    result = run_search(tmp_path / "a", algorithm="ga")
    assert set(result.finalists["id"]) == set(result.history.nlargest(4, "psnr")["id"])
    smallest = result.history.loc[result.history["params"].idxmin()]
    assert result.pick(max_params=smallest["params"] + 1)["id"] == smallest["id"]
    assert run_search(tmp_path / "b", preset="demo").finalists is None


def test_interrupted_or_extended_run_never_mixes_stages_and_repeats_no_training(tmp_path):
    class InterruptingEvaluator(NoisyEvaluator):
        def evaluate(self, request):
            if request.steps > 1 and len(self.calls) == 24 + 2:
                raise KeyboardInterrupt
            return super().evaluate(request)

    with pytest.raises(KeyboardInterrupt):
        run_search(tmp_path / "a", InterruptingEvaluator())
    stopped = sr_moo.load_run(tmp_path / "a")
    assert not stopped.finished and stopped.finalists is None and stopped.front["psnr"].max() < 60
    resumed = run_search(tmp_path / "a", evaluator := InterruptingEvaluator())
    assert len(evaluator.calls) == len(resumed.finalists) - 2
    extended, uninterrupted = (
        run_search(tmp_path / "a", InterruptingEvaluator(), generations=6),
        run_search(tmp_path / "b", generations=6),
    )
    assert_frame_equal(extended.front.drop(columns="seconds"), uninterrupted.front.drop(columns="seconds"))


class FailingEvaluator(NoisyEvaluator):
    def __init__(self, fail, period=3):
        super().__init__()
        self.fail, self.period = fail, period

    def evaluate(self, request):
        evaluation = super().evaluate(request)
        return self.fail() if request.steps > 1 and len(self.calls) % self.period == 0 else evaluation


@pytest.mark.parametrize("period", [1, 3])
def test_retraining_error_is_retried_on_resume_and_the_search_is_preserved(tmp_path, period):
    with pytest.raises(sr_moo.RunError, match=r"ZeroDivisionError.*--final-steps 0"):
        run_search(tmp_path / "a", evaluator := FailingEvaluator(lambda: 1 / 0, period))
    assert len(pd.read_csv(tmp_path / "a/history.csv")) == 24 and not sr_moo.load_run(tmp_path / "a").finished
    evaluator.period = 1000
    assert list(run_search(tmp_path / "a", evaluator).front["id"]) == list(run_search(tmp_path / "b").front["id"])


def test_diverged_finalist_is_listed_as_a_failure(tmp_path):
    result = run_search(tmp_path, FailingEvaluator(lambda: Evaluation(psnr=float("nan"))))
    assert len(result.failures) > 0 and not set(result.failures["id"]) & set(result.front["id"])
    assert len(result.failures) + len(result.finalists) == len(result.search_front)


def test_finalists_are_retained_until_others_replace_them(tmp_path, caplog):
    result = run_search(tmp_path, final_steps=7)
    assert_frame_equal(run_search(tmp_path).front, result.front)
    assert_frame_equal(run_search(tmp_path, final_steps=9, time_limit=1e-9).front, result.front)
    assert "No training finished" in caplog.text
    assert run_search(tmp_path, final_steps=0).finalists is None
    with pytest.raises(sr_moo.InputError, match="final_steps"):
        run_search(tmp_path, final_steps=10**13)


def test_with_real_training_the_model_has_trained_in_every_round(quick_settings, tmp_path, cli):
    settings = quick_settings | {"space": "tiny", "population": 3, "generations": 1, "workers": 0, "steps": 5}
    output = json.loads(cli("search", "--out", tmp_path, *format_cli_options(settings), "--json").stdout)
    best = output["front"][0]
    evaluator, architecture = sr_moo.TorchEvaluator(**quick_settings), sr_moo.Architecture.parse(best["architecture"])
    evaluation = evaluator.evaluate(Request(architecture, 5, 0))
    for steps in (5, 5, 10):
        evaluation = evaluator.evaluate(Request(architecture, steps, 1, initial_model=evaluation.model))
    assert output["final_steps"] == 20 and evaluation.psnr == pytest.approx(best["psnr"], abs=1e-9)
    network = sr_moo.load_model(sr_moo.load_run(tmp_path).model_path(best["id"]))
    assert evaluator.crops.compute_psnr(network) == pytest.approx(best["psnr"], abs=1e-4)
    assert "20 more steps" in sr_moo.report(tmp_path).read_text(encoding="utf-8")
