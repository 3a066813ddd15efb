"""A search with a time budget, on a fake clock, and a run as a model argument."""

import json
import os
import shutil
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from helpers import FakeEvaluator, format_cli_options, get_stable_history, make_photo, save_with_pillow
from pandas.testing import assert_frame_equal

import sr_moo
from sr_moo import InputError
from sr_moo.nas import final_training, long_training, setup, successive_halving, time_budget
from sr_moo.networks.model_file import compute_weights_digest, read_training_metadata, save_model
from sr_moo.reports.summary import format_summary_lines
from sr_moo.runs.metadata import BestModel
from sr_moo.runs.run_store import RunStore
from sr_moo.training import loop, retraining, throughput
from sr_moo.training.job import run_training
from sr_moo.workers import dispatch

STEP_SECONDS = 0.1


@pytest.fixture(scope="module")
def settings(quick_settings):
    space = {"base": "plain", "width": [8, 16], "slots": 2}
    return {key: value for key, value in quick_settings.items() if key != "steps"} | {
        "space": space,
        "population": 2,
        "workers": 0,
        "budget": "2m",
        "init": "none",
    }


@pytest.fixture(scope="module")
def clock():
    """A fake clock that advances only during training steps."""
    clock, take_step = SimpleNamespace(now=0.0), loop.Trainer._take_step
    clock.monotonic = clock.perf_counter = lambda: clock.now

    def take_timed_step(*arguments):
        clock.now += STEP_SECONDS
        return take_step(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop.Trainer, "_take_step", take_timed_step)
        for module in (setup, long_training, time_budget, throughput, dispatch, retraining):
            patch.setattr(module, "time", clock)
        yield clock


@pytest.fixture(scope="module")
def run(settings, clock, tmp_path_factory):
    started = clock.now
    result = sr_moo.search(out=tmp_path_factory.mktemp("budget"), verbose=False, **settings)
    return SimpleNamespace(result=result, folder=result.folder, seconds=clock.now - started)


def test_budget_is_divided_and_ends_in_a_long_training_of_the_best_network(run, images):
    result, path = run.result, run.folder / "best.safetensors"
    assert run.seconds == pytest.approx(120, rel=0.02) and result.finished
    assert result.settings["steps"] <= result.final_steps < result.best["steps"]
    assert result.best["steps"] * STEP_SECONDS > 0.35 * 120
    recorded = read_training_metadata(path)["settings"]
    assert (recorded["architecture"], recorded["steps"]) == (result.pick()["architecture"], result.best["steps"])
    model_psnr, bicubic_psnr = (sr_moo.evaluate(model, images["val"]).datasets[0].psnr for model in (path, "bicubic"))
    assert (result.best["psnr"], result.best["bicubic_psnr"]) == pytest.approx(
        (model_psnr, bicubic_psnr)
    ) and model_psnr > bicubic_psnr + 1
    assert recorded["initial weights"] == compute_weights_digest(
        sr_moo.load_model(result.model_path(result.best["id"]))
    )
    assert f"after {result.best['steps']:,} more steps" in sr_moo.report(run.folder).read_text(encoding="utf-8")


def test_resume_follows_the_recorded_schedule(run, settings, clock, tmp_path):
    shutil.copytree(run.folder, tmp_path / "run")
    before = clock.now
    resumed = sr_moo.search(out=tmp_path / "run", verbose=False, **settings)
    assert clock.now == before and resumed.best == run.result.best and resumed.history.equals(run.result.history)
    with pytest.raises(InputError, match=r"budget was 120\.0 and is now 300\.0"):
        sr_moo.search(out=tmp_path / "run", verbose=False, **settings | {"budget": "5m"})


def test_run_resolves_to_its_best_or_selected_model(run, cli, images, tmp_path):
    def evaluate_psnr(*arguments):
        return json.loads(cli("evaluate", *arguments, images["val"], "--json").stdout)["datasets"][0]["psnr"]

    assert evaluate_psnr(run.folder) == evaluate_psnr(run.folder / "best.safetensors")
    other_id = max(set(run.result.finalists["id"].tolist()) - {run.result.best["id"]})
    assert other_id != run.result.best["id"] and evaluate_psnr("--id", other_id, run.folder) == evaluate_psnr(
        run.result.model(id=other_id)
    )
    assert run.result.model(id=other_id).name.startswith((f"{other_id}.", f"{other_id}-final-"))
    sr_moo.upscale(run.result, save_with_pillow(make_photo(), tmp_path / "small.png"), tmp_path / "large.png")
    assert (tmp_path / "large.png").exists()
    assert "--knee selects a network from a run" in cli("evaluate", "bicubic", images["val"], "--knee", status=2).stderr


def test_settings_that_conflict_with_a_budget_are_rejected(quick_settings, cli, tmp_path):
    with pytest.raises(InputError, match="Omit 'time_limit'"):
        sr_moo.search(out=tmp_path, budget="5m", time_limit="1m")
    with pytest.raises(InputError, match="custom evaluator"):
        sr_moo.search(out=tmp_path, budget="5m", evaluator=FakeEvaluator())
    (tmp_path / "best.safetensors").write_text("mine")
    assert (
        "would be overwritten"
        in cli("search", "--out", tmp_path, "--budget", "5m", *format_cli_options(quick_settings), status=2).stderr
    )
    assert (tmp_path / "best.safetensors").read_text() == "mine"


LONG_STEPS = 8


@pytest.fixture(scope="module")
def short_settings(settings):
    space = {"base": "plain", "width": 8, "slots": 1, "symmetry": 1}
    return settings | {"space": space, "steps": 4, "final_steps": 6, "generations": 2, "verbose": False}


@pytest.fixture(scope="module")
def run_short_search(short_settings, clock):
    """A function that runs a search whose long training has 8 steps, and validates after every 4."""

    def run_search(directory, **overrides):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(long_training, "estimate_max_steps", lambda *_: LONG_STEPS)
            patch.setattr(retraining, "MIN_VALIDATION_INTERVAL", 4)
            return sr_moo.search(out=directory, **short_settings | overrides)

    return run_search


@pytest.fixture(scope="module")
def short_run(run_short_search, tmp_path_factory):
    return run_short_search(tmp_path_factory.mktemp("short"))


@pytest.fixture
def run_copy(short_run, tmp_path):
    return shutil.copytree(short_run.folder, tmp_path / "run")


def raise_on_call(monkeypatch, owner, name, error, call_number=1):
    original, calls = getattr(owner, name), count(1)

    def call(*arguments, **keywords):
        if next(calls) == call_number:
            raise error
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, call)


@pytest.fixture(scope="module")
def snapshots(run_short_search, tmp_path_factory):
    """Copies of one run by the stage at which it was interrupted. Each is resumed from the one before."""
    interruptions = {
        "in the first generation": (dispatch, "evaluate_safely", 2),
        "in the second generation": (dispatch, "evaluate_safely", 3),
        "in the first round": (dispatch, "evaluate_safely", 3),
        "in a later round": (dispatch, "evaluate_safely", 4),
        "before the baseline comparison": (successive_halving.SuccessiveHalving, "compare_with_baselines", 1),
        "in the validation of earlier weights": (long_training, "score_whole_images", 2),
        "before the long training": (long_training, "run_training", 1),
        "in the long training": (retraining.Retraining, "_save", 2),
        "before the selection": (final_training, "read_training_metadata", 1),
    }
    root, directories = tmp_path_factory.mktemp("interrupted"), {}
    for stage, (owner, name, call_number) in interruptions.items():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            raise_on_call(patch, owner, name, KeyboardInterrupt, call_number)
            run_short_search(root / "run")
        directories[stage] = shutil.copytree(root / "run", root / stage)
    return directories


def test_run_whose_finalists_restart_resumes_in_the_baseline_comparison(run_short_search, snapshots, tmp_path):
    uninterrupted = shutil.copytree(snapshots["in the second generation"], tmp_path / "uninterrupted")
    with RunStore(uninterrupted).edit_metadata() as metadata:
        metadata.continues_training = False
    interrupted, expected = shutil.copytree(uninterrupted, tmp_path / "interrupted"), run_short_search(uninterrupted)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_on_call(patch, successive_halving.SuccessiveHalving, "compare_with_baselines", KeyboardInterrupt)
        run_short_search(interrupted)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_on_call(patch, dispatch, "evaluate_safely", KeyboardInterrupt, 2)
        run_short_search(interrupted)
    resumed = run_short_search(interrupted)
    assert len(expected.versus.leads) == 2 and resumed.versus == expected.versus and resumed.best == expected.best


def diverge_long_training(monkeypatch, step):
    run_until = loop.Trainer.run_until

    def run_or_diverge(trainer, end):
        if trainer.steps == LONG_STEPS and trainer.step == step:
            raise loop.DivergedError(f"The loss was nan at step {step}.")
        run_until(trainer, end)

    monkeypatch.setattr(loop.Trainer, "run_until", run_or_diverge)


def perturb_long_training(monkeypatch):
    def train_and_perturb(*arguments, out, **keywords):
        try:
            run_training(*arguments, out=out, **keywords)
        finally:
            network, metadata = sr_moo.load_model(out), read_training_metadata(out)
            with torch.no_grad():
                for parameter in network.parameters():
                    parameter += 0.02
            save_model(network, out, metadata)

    monkeypatch.setattr(long_training, "run_training", train_and_perturb)


@pytest.mark.parametrize(
    ("is_perturbed", "divergence_step", "metric", "expected_text"),
    [
        (True, None, "psnr", "8 steps scored"),
        (True, None, "ssim", "8 steps scored"),
        (True, 5, "psnr", "8 steps diverged and scored"),
        (False, 1, "psnr", "8 steps diverged, so it lost"),
    ],
)
def test_earlier_weights_are_kept_when_the_long_training_is_worse(
    run_short_search,
    snapshots,
    clock,
    images,
    tmp_path,
    monkeypatch,
    is_perturbed,
    divergence_step,
    metric,
    expected_text,
):
    if metric == "psnr":
        shutil.copytree(snapshots["before the long training"], tmp_path, dirs_exist_ok=True)
    if not is_perturbed:  # only a training that restarts can diverge with no weights to keep
        with RunStore(tmp_path).edit_metadata() as metadata:
            metadata.continues_training = False
    with monkeypatch.context() as patch:
        if is_perturbed:
            perturb_long_training(patch)
        diverge_long_training(patch, divergence_step)
        result = run_short_search(tmp_path, objective=metric)

    def score_model(model):
        return getattr(sr_moo.evaluate(model, images["val"]).datasets[0], metric)

    best_id = result.best["id"]
    stored = [result.model_path(best_id), tmp_path / f"models/{best_id}.safetensors", *tmp_path.glob("models/*-long-*")]
    expected = max(stored, key=score_model)
    assert result.finished and result.best["stage"] != "long" and len(stored) == 2 + is_perturbed
    assert result.model().read_bytes() == expected.read_bytes() and result.model().name == "best.safetensors"
    assert result.best[metric] == pytest.approx(score_model(tmp_path))
    assert result.best[f"bicubic_{metric}"] == pytest.approx(score_model("bicubic"))
    assert bool(result.best["long_training"]["diverged"]) == (divergence_step is not None)
    assert expected_text in "\n".join(format_summary_lines(result))

    before = clock.now
    assert run_short_search(tmp_path, objective=metric).best == result.best and clock.now == before
    assert result.model().read_bytes() == expected.read_bytes() and not list(tmp_path.rglob("*.kept-*"))


def test_weights_that_leave_the_pixel_range_lose_despite_their_score(
    run_short_search, snapshots, tmp_path, monkeypatch
):
    shutil.copytree(snapshots["before the long training"], tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(long_training, "score_whole_images", lambda *_: {"psnr": 99.0})
    monkeypatch.setattr(long_training, "is_in_range", lambda _: False)
    result = run_short_search(tmp_path)
    assert result.best["long_training"]["psnr"] == 99 and result.best["stage"] != "long"
    assert "gave outputs outside the pixel range" in "\n".join(format_summary_lines(result))


def test_run_resumed_from_each_stage_equals_an_uninterrupted_run(run_short_search, short_run, snapshots, tmp_path):
    assert not any(sr_moo.load_run(directory).finished for directory in snapshots.values())
    shutil.copytree(snapshots["before the selection"], tmp_path, dirs_exist_ok=True)
    result = run_short_search(tmp_path)
    assert_frame_equal(get_stable_history(result), get_stable_history(short_run))
    assert result.finished and (result.best, result.versus) == (short_run.best, short_run.versus)
    assert {path.name for path in tmp_path.rglob("*")} == {path.name for path in short_run.folder.rglob("*")}


@pytest.mark.parametrize(("state", "expected_steps"), [("valid", 4), ("untracked", 4), ("corrupt", 8)])
def test_long_training_resumes_from_its_checkpoint(
    run_short_search, short_run, snapshots, clock, tmp_path, state, expected_steps
):
    shutil.copytree(snapshots["in the long training"], tmp_path, dirs_exist_ok=True)
    (checkpoint,) = tmp_path.rglob("*.checkpoint")
    if state == "untracked":
        checkpoint.replace(tmp_path / "best.safetensors.checkpoint")
    elif state == "corrupt":
        os.truncate(checkpoint, 100)
    before = clock.now
    assert run_short_search(tmp_path).best == short_run.best
    assert clock.now - before == pytest.approx(expected_steps * STEP_SECONDS)
    assert not list(tmp_path.rglob("*.checkpoint"))


def convert_to_untracked_format(directory):
    """Make `directory` a run whose long training wrote directly to best.safetensors, and return that file."""
    store = RunStore(directory)
    (long_path,) = directory.glob("models/*-long-*")
    best = store.read_metadata().best
    with store.transaction(write=True) as database:
        database.execute("DELETE FROM files WHERE name = 'best.safetensors' OR name LIKE '%-long-%'")
        database.execute("DELETE FROM facts WHERE name = 'whole image validations'")
    with store.edit_metadata() as metadata:
        steps, psnr = best.long_training.steps, best.long_training.psnr
        metadata.best = BestModel(id=best.id, steps=steps, psnr=psnr, bicubic_psnr=best.bicubic_psnr)
    return long_path.replace(directory / "best.safetensors")


@pytest.mark.parametrize(
    ("modification", "is_untracked"),
    [("truncated", False), ("replaced", False), ("deleted", False), ("replaced", True)],
)
def test_modified_best_model_is_rejected_and_restored(
    run_short_search, short_run, run_copy, model, modification, is_untracked
):
    path = convert_to_untracked_format(run_copy) if is_untracked else run_copy / "best.safetensors"
    content = model.read_bytes() if modification == "replaced" else path.read_bytes()[:100]
    path.unlink()
    if modification != "deleted":
        path.write_bytes(content)
    with pytest.raises(InputError, match=r"best\.safetensors is missing, or was modified after the run wrote it"):
        sr_moo.load_run(run_copy).model()
    result = run_short_search(run_copy)
    assert result.best == short_run.best and result.model() == path
    assert [backup.read_bytes() for backup in run_copy.glob("best.kept-*")] == [content] * (modification != "deleted")


def test_untracked_best_model_opens_and_resumes_without_training(run_short_search, short_run, run_copy, clock):
    path, before = convert_to_untracked_format(run_copy), clock.now
    stored = sr_moo.load_run(run_copy)
    assert stored.model() == path and "after 8 more steps" in "\n".join(format_summary_lines(stored))
    assert run_short_search(run_copy).best == short_run.best and clock.now == before
    assert not list(run_copy.rglob("*.kept-*"))


def test_long_training_continues_from_a_new_best_finalist(run_short_search, short_run, run_copy, images):
    result = run_short_search(run_copy, final_steps=60)
    finalist_psnr = sr_moo.evaluate(result.model_path(result.best["id"]), images["val"]).datasets[0].psnr
    assert result.best["psnr"] >= finalist_psnr > short_run.best["psnr"]


def test_new_finalists_are_compared_with_the_long_training(run_short_search, short_run, run_copy):
    with RunStore(run_copy).edit_metadata() as metadata:
        metadata.continues_training = False  # so that the long training cannot profit from the finalist's steps
    result = run_short_search(run_copy, final_steps=60)
    assert (result.best["stage"], result.best["steps"]) == ("final", 60)
    assert result.best["psnr"] > short_run.best["psnr"]
    assert result.model().read_bytes() == result.model_path(result.best["id"]).read_bytes()


def test_rejected_resume_with_a_budget_leaves_the_run_unchanged(short_settings, tmp_path):
    without_budget = short_settings | {"budget": None, "generations": 1, "final_steps": 0}
    sr_moo.search(out=tmp_path, **without_budget)
    content = (tmp_path / "run.sqlite").read_bytes()
    with pytest.raises(InputError, match="budget was not set"):
        sr_moo.search(out=tmp_path, **short_settings | {"steps": None})
    assert (tmp_path / "run.sqlite").read_bytes() == content
