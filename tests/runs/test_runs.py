import json
import multiprocessing
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from helpers import (
    CHILD_ENVIRONMENT,
    FakeEvaluator,
    format_cli_options,
    get_stable_history,
    make_photo,
    save_with_pillow,
    wait_until,
)
from pandas.testing import assert_frame_equal
from search_process import run_interruptible_search

import sr_moo
from sr_moo import InputError, RunError
from sr_moo.runs.run_store import RunStore

SETTINGS = {"space": "small", "population": 6, "generations": 5}


def run_search(out, evaluator=None, **settings):
    return sr_moo.search(out=out, evaluator=evaluator or FakeEvaluator(), verbose=False, **SETTINGS | settings)


def start_search_process(out, call_log, delay_seconds, **settings):
    """Start a search in a script that has no __main__ guard."""
    script = call_log.with_suffix(".py")
    script.write_text(
        "import signal, sr_moo, helpers\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a shell's background job ignores it
        f"evaluator = helpers.FakeEvaluator(delay_seconds={delay_seconds}, call_log={str(call_log)!r})\n"
        f"sr_moo.search(out={str(out)!r}, evaluator=evaluator, verbose=False, **{SETTINGS | settings})"
    )
    call_log.touch()
    return subprocess.Popen([sys.executable, script], env=CHILD_ENVIRONMENT, start_new_session=True)


def read_lines(call_log):
    return call_log.read_text().splitlines()


def read_stored_models(result):
    return {int(path.stem): path.read_text() for path in (result.folder / "models").glob("*.safetensors")}


@pytest.mark.parametrize("algorithm", ["nsga2", "ga"])
def test_front_is_non_dominated_and_its_weights_are_stored(tmp_path, algorithm):
    result = run_search(tmp_path, algorithm=algorithm, max_params="300K")
    points = result.history[["psnr", "params", "multi_adds"]].to_numpy() * [-1, 1, 1]
    is_dominated = np.array([((points <= point).all(1) & (points < point).any(1)).any() for point in points])
    assert set(result.front["id"]) == set(result.history["id"][~is_dominated])
    assert list(result.history["id"]) == list(range(1, 31)) and result.finished
    assert read_stored_models(result) == dict(zip(result.front["id"], result.front["architecture"], strict=True))
    for name, table in (("front", result.front), ("history", result.history)):
        columns = ["id", "architecture", "psnr", "params", "multi_adds"]
        assert_frame_equal(pd.read_csv(tmp_path / f"{name}.csv").iloc[:, :5], table[columns])


@pytest.mark.parametrize("algorithm", ["nsga2", "ga"])
def test_repeatedly_killed_search_resumes_to_the_same_history(tmp_path, algorithm):
    expected = run_search(tmp_path / "uninterrupted", algorithm=algorithm)
    out, call_log = tmp_path / "killed", tmp_path / "journal"
    kill_points = [(0, 0), (1, 0.0), (6, 0.011), (12, 0.013), (16, 0.01), (19, 0.004), (27, 0.016)]
    call_log.touch()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "helpers", "search_process"])
    settings = SETTINGS | {"out": out, "algorithm": algorithm, "evaluator": FakeEvaluator(None, 0.01, call_log)}
    for index, (evaluation_count, delay) in enumerate(kill_points):
        process = context.Process(target=run_interruptible_search, kwargs=settings)
        process.start()
        wait_until(lambda: (out / "run.sqlite").exists() and len(read_lines(call_log)) >= evaluation_count)  # noqa: B023
        time.sleep(delay)
        if index == 4:
            process.interrupt()
        else:
            process.kill()
        process.join()
    evaluator = FakeEvaluator(call_log=call_log)
    resumed = run_search(out, evaluator, algorithm=algorithm)
    assert_frame_equal(get_stable_history(resumed), get_stable_history(expected))
    assert read_stored_models(resumed) == read_stored_models(expected)
    assert len(read_lines(call_log)) <= 30 + len(kill_points)


def test_running_search_is_readable_and_locked_and_its_workers_exit_with_it(tmp_path):
    out, call_log = tmp_path / "run", tmp_path / "journal"
    with start_search_process(out, call_log, 0.2, workers=2, generations=500) as process:
        try:
            wait_until(lambda: len(read_lines(call_log)) > 4)
            running = sr_moo.load_run(out)
            assert len(running.history) >= 2 and not running.finished
            with pytest.raises(InputError, match="in use by another process"):
                run_search(out)
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert {int(line.split()[0]) for line in read_lines(call_log)} <= {child.pid for child in children}

    def has_exited(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, children)), 30)
    assert_frame_equal(get_stable_history(run_search(out)), get_stable_history(run_search(tmp_path / "uninterrupted")))


def test_sigint_to_the_process_group_records_no_failure(tmp_path):
    out, call_log = tmp_path / "run", tmp_path / "journal"
    with start_search_process(out, call_log, 0.2, workers=2, generations=500) as process:
        wait_until(lambda: len(read_lines(call_log)) > 3)
        os.killpg(process.pid, signal.SIGINT)
    history = pd.read_csv(out / "history.csv")
    assert len(history) >= 2 and history["failure"].isna().all() and not sr_moo.load_run(out).finished


def test_full_disk_stops_the_search_without_data_loss(tmp_path, monkeypatch):
    connect = sqlite3.connect

    def connect_to_small_disk(*arguments, **keywords):
        database = connect(*arguments, **keywords)
        if len(before.calls) > 6:
            database.execute("PRAGMA max_page_count = 1")  # the file may not grow
        return database

    before, after = FakeEvaluator(), FakeEvaluator()
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect_to_small_disk)
        with pytest.raises(RunError, match="disk is full"):
            run_search(tmp_path / "run", before)
    assert_frame_equal(
        get_stable_history(run_search(tmp_path / "run", after)),
        get_stable_history(run_search(tmp_path / "uninterrupted")),
    )
    assert len(before.calls) > 6 and len(before.calls) + len(after.calls) <= 31


@pytest.mark.parametrize("algorithm", ["nsga2", "ga"])
def test_raising_generations_extends_a_run_repeatedly(tmp_path, algorithm):
    evaluator = FakeEvaluator()
    for generations in (2, 3, 5, 4):
        extended = run_search(tmp_path / "run", evaluator, algorithm=algorithm, generations=generations)
    assert_frame_equal(
        get_stable_history(extended), get_stable_history(run_search(tmp_path / "uninterrupted", algorithm=algorithm))
    )
    assert len(evaluator.calls) == 30


def test_recorded_genomes_are_replayed_after_an_operator_change(tmp_path, monkeypatch):
    before = run_search(tmp_path, generations=3)
    monkeypatch.setattr("sr_moo.operators.GuidedMutation", sr_moo.operators.RandomMutation)
    evaluator = FakeEvaluator()
    assert_frame_equal(get_stable_history(run_search(tmp_path, evaluator))[:18], get_stable_history(before))
    assert len(evaluator.calls) == 12


def test_time_limit_stops_the_search_resumably(tmp_path):
    stopped = run_search(tmp_path / "run", FakeEvaluator(delay_seconds=0.1), time_limit="1s")
    assert not stopped.finished and len(stopped.history) < 30 and (tmp_path / "run/pareto.png").exists()
    assert run_search(tmp_path / "none", time_limit="1ms").front.empty
    assert_frame_equal(
        get_stable_history(run_search(tmp_path / "run")), get_stable_history(run_search(tmp_path / "uninterrupted"))
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 3}, "seed was 0 and is now 3"),
        ({"max_params": "1M"}, "max_params was not set and is now 1000000"),
        ({"space": {"base": "small", "width": 16}}, "space width was 32 and is now 16"),
        ({"mutation": "random"}, "mutation was 'guided' and is now 'random'"),
    ],
)
def test_resume_with_other_settings_is_rejected_and_modifies_nothing(tmp_path, change, message):
    run_search(tmp_path, generations=1)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(InputError, match=message):
        run_search(tmp_path, **change)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_directory_with_unrelated_results_is_rejected(tmp_path):
    (tmp_path / "front.csv").write_text("mine")
    with pytest.raises(InputError, match=r"front\.csv would be overwritten"):
        run_search(tmp_path)
    with pytest.raises(InputError, match="not a run"):
        sr_moo.load_run(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["front.csv"]


def test_start_from_accepts_architectures_and_runs(tmp_path):
    first = run_search(tmp_path / "a", start_from=["S_4_16_24,G_6_32_16"], generations=1)
    assert first.history["architecture"][0].startswith("S_4_16_24 G_6_32_16 width")
    second = run_search(tmp_path / "b", start_from=tmp_path / "a", seed=1, generations=1)
    assert set(first.front["architecture"]) <= set(second.history["architecture"])
    shutil.rmtree(tmp_path / "a")
    assert len(run_search(tmp_path / "b", start_from=tmp_path / "a", seed=1).history) == 30
    with pytest.raises(InputError, match="S_8_64_64 is not in the space"):
        run_search(tmp_path / "c", start_from="S_4_16_24 S_8_64_64")
    with pytest.raises(InputError, match="over the limits"):
        run_search(tmp_path / "c", start_from="S_6_32_32 S_6_32_32", max_params="100K")
    with pytest.raises(InputError, match="width=64, which is not in the space"):
        run_search(tmp_path / "c", start_from="S_4_16_24 S_4_16_24 width=64")
    assert not (tmp_path / "c").exists()


def test_start_from_uses_only_feasible_members_of_a_front(tmp_path):
    front = run_search(tmp_path / "a").front
    limit = int(front["params"].nsmallest(3).max())
    seeded = run_search(tmp_path / "b", start_from=tmp_path / "a", algorithm="ga", max_params=limit, generations=1)
    feasible = list(front["architecture"][front["params"] < limit])
    assert list(seeded.history["architecture"][: len(feasible)]) == feasible != []


@pytest.mark.parametrize("population", [3, 6])
def test_evaluator_error_during_the_search_stops_it_and_records_no_failure(tmp_path, population):
    broken = FakeEvaluator()
    broken.evaluate = lambda request: FakeEvaluator.evaluate(broken, request) if len(broken.calls) < 7 else 1 / 0
    with pytest.raises(RunError, match="ZeroDivisionError"):
        run_search(tmp_path, broken, population=population)
    resumed = run_search(tmp_path, population=population)
    assert len(resumed.trained) == len(resumed.history) > 4 * population


def test_pick_selects_by_score_id_limit_and_knee_point(tmp_path):
    result = run_search(tmp_path)
    history = result.history
    assert result.pick()["psnr"] == history["psnr"].max()
    assert result.pick(7)["architecture"] == history["architecture"][6]
    limit = int(result.pick()["params"])
    assert result.pick(max_params=limit)["psnr"] == history["psnr"][history["params"] < limit].max()
    with pytest.raises(InputError, match="the minimum is"):
        result.pick(max_params="1K")
    with pytest.raises(InputError, match="no network 99"):
        result.pick(99)
    curve = history[:4].assign(psnr=[30, 33, 33.5, 34], params=[10, 20, 60, 100], multi_adds=[10, 20, 60, 100])
    assert replace(result, history=curve).pick(knee=True)["id"] == 2


def test_latency_is_a_limit_and_an_objective(tmp_path, monkeypatch):
    evaluator = FakeEvaluator()
    monkeypatch.setattr(sr_moo.Latency, "measure", lambda _, architecture, scale: len(architecture.blocks) / 100)
    result = run_search(
        tmp_path / "run", evaluator, max_latency="50ms", objectives="psnr,params,multi_adds,latency", device="cpu"
    )
    is_too_slow = result.history["latency"] >= 0.05
    assert is_too_slow.any() and (result.history["failure"][is_too_slow] == "too slow").all()
    assert max(len(architecture.blocks) for architecture in evaluator.calls) == 4
    assert result.pick(max_latency="40ms")["latency"] < 0.04
    with pytest.raises(InputError, match="takes 20 ms"):
        run_search(tmp_path / "other", max_latency="10ms", device="cpu")


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_latency_threads_is_used_and_recorded(tmp_path, monkeypatch, runtime):
    thread_counts = set()

    def prepare_pass(meter, *_):
        thread_counts.add((meter.threads, torch.get_num_threads()))
        return lambda: None

    monkeypatch.setattr(sr_moo.Latency, f"_prepare_{runtime}_pass", prepare_pass)
    settings = {"max_latency": "1s", "latency_runtime": runtime, "device": "cpu", "generations": 1, "space": "tiny"}
    result = run_search(tmp_path, latency_threads=3, **settings)
    assert thread_counts == {(3, 3)} and result.settings["latency_threads"] == 3
    with pytest.raises(InputError, match=r"latency was '.* on 3 thread\(s\).* on 5 thread"):
        run_search(tmp_path, latency_threads=5, **settings)


def test_run_with_default_latency_threads_resumes_on_another_core_count(tmp_path, monkeypatch):
    monkeypatch.setattr(sr_moo.Latency, "measure", lambda *_: 0.01)
    settings = {"max_latency": "1s", "device": "cpu", "generations": 1}
    monkeypatch.setattr("sr_moo.exporters.onnx.latency.count_usable_cores", lambda: 6)
    first = run_search(tmp_path, **settings)
    assert first.settings.pop("latency_threads") == 6
    with RunStore(tmp_path).edit_metadata() as metadata:
        metadata.settings = first.settings  # as stored before the setting existed
    assert_frame_equal(run_search(tmp_path, **settings).history, first.history)
    monkeypatch.setattr("sr_moo.exporters.onnx.latency.count_usable_cores", lambda: 2)
    assert_frame_equal(run_search(tmp_path, latency_threads=6, **settings).history, first.history)


def test_lower_latency_precision_is_measured_in_onnx_runtime(tmp_path, monkeypatch):
    monkeypatch.setattr(sr_moo.Latency, "measure", lambda *_: 0.01)
    result = run_search(tmp_path, objectives="psnr,latency", latency_precision="INT8", device="cpu", generations=1)
    assert result.settings["latency"] == sr_moo.Latency("onnx", "cpu", precision="int8").name


def test_cli_search_pick_and_train_end_to_end(quick_settings, tmp_path, cli):
    settings = quick_settings | {"preset": "demo", "population": 3, "generations": 1, "workers": 2}
    settings |= {"max_multi_adds": "3G", "steps": 2, "final_steps": 2}
    data = json.loads(cli("search", "--out", tmp_path / "run", *format_cli_options(settings), "--json").stdout)
    assert (data["networks"], data["failed"], data["finished"]) == (3, 0, True)

    settings |= {"train": shutil.copytree(quick_settings["train"], tmp_path / "moved"), "workers": 0, "generations": 2}
    assert "bicubic" in cli("search", "--out", tmp_path / "run", *format_cli_options(settings)).stdout
    result = sr_moo.load_run(tmp_path / "run")
    assert_frame_equal(
        get_stable_history(result), get_stable_history(sr_moo.search(out=tmp_path / "uninterrupted", **settings))
    )
    best = result.pick()
    crops = sr_moo.TorchEvaluator(**quick_settings).crops
    assert crops.compute_psnr(sr_moo.load_model(result.model_path(best["id"]))) == best["psnr"]

    assert cli("pick", result.folder).stdout.strip() == best["architecture"]
    cli("train", "--from", result.folder, "--id", 2, "--steps", 2, "--val-crops", 2, "--out", tmp_path / "m")
    assert str(sr_moo.load_model(tmp_path / "m").architecture) == result.pick(2)["architecture"]

    save_with_pillow(make_photo(9), tmp_path / "moved/new.png")
    error_message = cli("search", "--out", result.folder, *format_cli_options(settings | {"steps": 5}), status=2).stderr
    assert "training images was '4 images" in error_message and "steps was 2 and is now 5" in error_message


def test_newer_or_corrupt_run_is_rejected(tmp_path):
    run_search(tmp_path, generations=1)
    with RunStore(tmp_path).transaction(write=True) as database:
        database.execute("PRAGMA user_version = 4")
    with pytest.raises(InputError, match="newer sr-moo"):
        sr_moo.load_run(tmp_path)
    (tmp_path / "run.sqlite").write_bytes(b"something else" * 100)
    with pytest.raises(InputError, match="is corrupt"):
        run_search(tmp_path)
