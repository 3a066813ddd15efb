"""Error handling in a run: the user's files are preserved, and lost run files are regenerated or reported."""

import errno
import json
import os
import random
import re
import shutil
import sqlite3
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest
from helpers import TESTS_DIRECTORY, FakeEvaluator, format_cli_options
from pandas.testing import assert_frame_equal

import sr_moo
from sr_moo import Architecture, Evaluation, InputError
from sr_moo.evaluation import Request
from sr_moo.problems import SRProblem
from sr_moo.runs.run_store import RunStore
from sr_moo.training import checkpoint, loop
from sr_moo.utils.shared_memory import SharedBytes

SMALL_SEARCH = {"preset": "demo", "population": 2, "generations": 1, "workers": 0, "verbose": False}


def run_search(out, evaluator=None, **settings):
    return sr_moo.search(
        out=out, evaluator=evaluator or FakeEvaluator(), **SMALL_SEARCH | {"space": "tiny", "population": 8} | settings
    )


@pytest.fixture(scope="module")
def trained_run(quick_settings, tmp_path_factory):
    """A run whose directory is inside its training image directory, and its settings."""
    train = shutil.copytree(quick_settings["train"], tmp_path_factory.mktemp("real") / "train")
    settings = quick_settings | SMALL_SEARCH | {"train": train, "steps": 2, "init": "none"}
    return sr_moo.search(out=train / "run", **settings), settings


def test_plot_of_a_run_is_not_loaded_as_a_training_image(trained_run):
    result, settings = trained_run
    assert_frame_equal(sr_moo.search(out=result.folder, **settings).history, result.history)


def test_retraining_rejects_changed_images(trained_run, tmp_path, cli):
    result, settings = trained_run
    command = "train", "--from", result.folder, "--out", tmp_path / "model", "--steps", 1, "--val-crops", 1
    moved = shutil.move(settings["train"] / "0.png", tmp_path)
    try:
        error_message = cli(*command, status=2).stderr
        assert "was '4 images" in error_message and "is now '3 images" in error_message
        cli(*command, *format_cli_options({key: settings[key] for key in ("train", "val")}))
    finally:
        shutil.move(moved, settings["train"])


@pytest.mark.parametrize("pattern", ["samples.safetensors", "models/*"])
def test_corrupt_file_still_allows_a_report_and_is_regenerated(trained_run, pattern, tmp_path, caplog):
    directory = shutil.copytree(trained_run[0].folder, tmp_path / "run")
    contents = {path: path.read_bytes() for path in directory.glob(pattern)}
    for path in contents:
        os.truncate(path, 100)
    assert "Crops by bicubic" not in sr_moo.report(directory).read_text() and "search's command" in caplog.text
    sr_moo.search(out=directory, **trained_run[1])
    assert {path: path.read_bytes() for path in contents} == contents


def test_provided_evaluator_has_its_images_recorded_and_its_cache_filled(quick_settings, tmp_path):
    evaluator = sr_moo.TorchEvaluator(**quick_settings | {"steps": 2}, init="none", cache=tmp_path / "cache")
    for unused_setting in ({"device": "cuda:7"}, {"threads": 3}):
        with pytest.raises(InputError, match=f"'{next(iter(unused_setting))}' would have no effect"):
            sr_moo.search(out=tmp_path / "run", evaluator=evaluator, **SMALL_SEARCH, **unused_setting)
    result = sr_moo.search(out=tmp_path / "run", evaluator=evaluator, **SMALL_SEARCH)
    assert [Path(result.retraining_settings()[key]) for key in ("train", "val")] == [
        quick_settings["train"],
        quick_settings["val"],
    ]
    problem = SRProblem(evaluator, "light", workers=0)
    objectives, _ = problem.evaluate(problem.space.encode(result.history["architecture"][0]))
    assert (problem.runner.training_count, -objectives[0]) == (0, result.history["psnr"][0])


def test_run_deletes_and_replaces_only_files_that_it_wrote(tmp_path):
    result = run_search(tmp_path)
    dominated_id, best_id = min(set(result.history["id"]) - set(result.front["id"])), result.front["id"][0]
    names = (
        ".lock",
        ".sr-moo-lock",
        "front.csv",
        "report.html",
        f"models/{dominated_id}.safetensors",
        f"models/{best_id}.safetensors",
    )
    for name in names:
        (tmp_path / name).write_text(f"my {name}")
    for network_id in (dominated_id, best_id):
        with pytest.raises(InputError, match=r"stores no weights|modified after the run wrote it"):
            result.model_path(network_id)
    resumed = run_search(tmp_path)
    with pytest.raises(InputError, match="would be overwritten"):
        sr_moo.report(resumed)
    assert {path.read_bytes() for path in tmp_path.rglob("*.*")} >= {f"my {name}".encode() for name in names}
    assert (tmp_path / names[4]).exists() and resumed.model_path(best_id).read_text() == resumed.front["architecture"][
        0
    ]


@pytest.mark.parametrize("final_steps", [0, 3])
def test_missing_model_is_retrained(tmp_path, final_steps):
    result = run_search(tmp_path, final_steps=final_steps)
    (path := result.model_path(result.front["id"][0])).unlink()
    run_search(tmp_path, evaluator := FakeEvaluator(), final_steps=final_steps)
    assert list(map(str, evaluator.calls)) == [path.read_text()] == [result.front["architecture"][0]]


def test_empty_database_is_rejected_and_the_tables_are_preserved(tmp_path):
    run_search(tmp_path)
    (tmp_path / "run.sqlite").write_bytes(b"")
    before = (tmp_path / "history.csv").read_text()
    for open_run in (run_search, sr_moo.load_run):
        with pytest.raises(InputError, match=r"run\.sqlite is corrupt"):
            open_run(tmp_path)
    assert (tmp_path / "history.csv").read_text() == before


@pytest.mark.parametrize("replacement", [0xFF, ord("q")])
def test_one_corrupt_byte_in_the_database_is_harmless_or_an_input_error(tmp_path, replacement):
    run_search(tmp_path, final_steps=2, population=4)
    content = (path := tmp_path / "run.sqlite").read_bytes()
    offsets = [match.start() for match in re.finditer(rb"[ -~]", content)]
    rejected_count = 0
    for offset in random.Random(replacement).sample(offsets, 60):
        path.write_bytes(content[:offset] + bytes([replacement]) + content[offset + 1 :])
        try:
            sr_moo.load_run(tmp_path).pick()
        except InputError as error:
            assert "run.sqlite is corrupt" in str(error)
            rejected_count += 1
    assert rejected_count > 5


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'{"psnr"', b'{"\xffsnr"'), (b'{"psnr"', b'["psnr"'), (b"finished", b"finishxd"), (b'"scale"', b'"scalx"')],
)
def test_corrupt_text_in_the_database_is_reported(tmp_path, old, new):
    run_search(tmp_path)
    (path := tmp_path / "run.sqlite").write_bytes(path.read_bytes().replace(old, new))
    for open_run in (sr_moo.load_run, run_search):
        with pytest.raises(InputError, match=r"run\.sqlite is corrupt"):
            open_run(tmp_path)


def test_database_of_another_program_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "evaluations.sqlite")) as database:
        database.execute("CREATE TABLE mine (x)")
    with pytest.raises(InputError, match="another program's"):
        SRProblem(FakeEvaluator(cache=tmp_path), "tiny")


def test_pick_warns_about_an_unfinished_search(tmp_path, cli):
    run_search(tmp_path)
    assert "unfinished" not in cli("pick", tmp_path).stderr
    run_search(tmp_path, generations=50, time_limit="1ms")
    picked = cli("pick", tmp_path, "--json")
    assert "unfinished" in picked.stderr and json.loads(picked.stdout)["finished"] is False


def test_empty_study_is_rejected(tmp_path):
    (tmp_path / "study.toml").write_text("# nothing yet\n")
    with pytest.raises(InputError, match="contains no settings"):
        sr_moo.search(tmp_path / "study.toml", out=tmp_path / "run")


def test_full_disk_error_names_the_path(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left on device: .*models/\d+\.safetensors"):
        run_search(tmp_path)


@pytest.mark.parametrize(
    ("failure", "is_permanent"), [("out of memory", 0), ("crashed", 0), ("error", 0), ("diverged", 1)]
)
def test_only_a_divergence_is_a_permanent_failure(tmp_path, failure, is_permanent):
    class FailingOnceEvaluator(FakeEvaluator):
        is_failing = True

        def evaluate(self, request):
            evaluation = super().evaluate(request)
            return Evaluation(failure=failure) if self.is_failing and len(self.calls) == 1 else evaluation

    for is_failing in (True, False):
        FailingOnceEvaluator.is_failing = is_failing
        problem = SRProblem(FailingOnceEvaluator(cache=tmp_path / "cache"), "tiny")
        _, violation = problem.evaluate(problem.space.encode("S_2_16_16"))
        assert (
            violation
            == len(run_search(tmp_path / "run", FailingOnceEvaluator()).failures)
            == (is_failing or is_permanent)
        )


@pytest.mark.parametrize("last_step", [3, 11])
def test_candidate_training_resumes_from_its_checkpoint_to_the_same_result(
    quick_settings, tmp_path, monkeypatch, last_step
):
    settings, steps, take_step = quick_settings | SMALL_SEARCH | {"init": "none"}, count(1), loop.Trainer._take_step
    uninterrupted = sr_moo.search(out=tmp_path / "uninterrupted", **settings)

    def take_step_or_interrupt(*arguments):
        if next(steps) == last_step + 1:
            raise KeyboardInterrupt
        return take_step(*arguments)

    monkeypatch.setattr(loop.Trainer, "_take_step", take_step_or_interrupt)
    monkeypatch.setattr(checkpoint, "_MIN_SAVE_INTERVAL", 0)
    monkeypatch.setattr(checkpoint, "_INTERVAL_TO_SAVE_TIME_RATIO", 0)
    with pytest.raises(KeyboardInterrupt):
        sr_moo.search(out=tmp_path / "run", **settings)
    resumed = sr_moo.search(out=tmp_path / "run", **settings)
    assert_frame_equal(resumed.history.drop(columns="seconds"), uninterrupted.history.drop(columns="seconds"))
    assert next(steps) - 1 == 2 * 12 + 1 and not (tmp_path / "run/checkpoints").exists()


def test_corrupt_training_checkpoint_is_preserved_unless_overwrite_is_set(quick_settings, tmp_path):
    (checkpoint_path := tmp_path / "model.checkpoint").write_text("invalid")
    with pytest.raises(InputError, match="Delete it, or pass --overwrite"):
        sr_moo.train("L_1_3_8 frame=minimal", out=tmp_path / "model", **quick_settings)
    assert checkpoint_path.read_text() == "invalid"
    result = sr_moo.train("L_1_3_8 frame=minimal", out=tmp_path / "model", overwrite=True, **quick_settings)
    assert result.curve[-1][0] == quick_settings["steps"] and not checkpoint_path.exists()


def test_corrupt_candidate_checkpoint_is_ignored(quick_settings, tmp_path):
    evaluator, architecture = sr_moo.TorchEvaluator(**quick_settings), Architecture.parse("S_1_8_8 width=8")
    (tmp_path / "checkpoint").write_text("invalid")
    assert evaluator.evaluate(Request(architecture, 12, 0, checkpoint=tmp_path / "checkpoint")) == evaluator(
        architecture
    )


def test_reading_a_released_run_does_not_modify_its_database(tmp_path):
    directory = shutil.copytree(TESTS_DIRECTORY / "fixtures/run-v2", tmp_path / "run")
    assert len(sr_moo.load_run(directory).finalists) == 3
    assert (directory / "run.sqlite").read_bytes() == (TESTS_DIRECTORY / "fixtures/run-v2/run.sqlite").read_bytes()


def test_released_run_with_other_preprocessing_is_rejected_with_a_hint(tmp_path):
    directory = shutil.copytree(TESTS_DIRECTORY / "fixtures/run-v2", tmp_path / "run")
    with RunStore(directory).edit_metadata() as metadata:
        metadata.settings |= {"training images": "an earlier fingerprint"}
    with pytest.raises(InputError, match=f"no longer comparable.*--start-from {directory}"):
        sr_moo.search(directory / "study.toml", out=directory)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_images_are_mapped_as_shared_memory():
    (pixels := SharedBytes()).path.write_bytes(bytes(4096))
    mapped = pixels.map_array()
    (line,) = (mapping for mapping in Path("/proc/self/maps").read_text().splitlines() if str(pixels.path) in mapping)
    assert line.split()[1] == "rw-s" and len(mapped) == 4096
