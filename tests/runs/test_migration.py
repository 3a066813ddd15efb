"""The typed metadata of stored runs, and the migration of their settings and study files."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from helpers import TESTS_DIRECTORY, FakeEvaluator
from pandas.testing import assert_frame_equal

import sr_moo
from sr_moo import InputError
from sr_moo.runs.migration import migrate_settings, restore_default_space
from sr_moo.settings.study import build_study
from sr_moo.space import kinds_of

FIXTURES = TESTS_DIRECTORY / "fixtures"


def read_stored_values(directory):
    with closing(sqlite3.connect(directory / "run.sqlite")) as database:
        return {key: json.loads(value) for key, value in database.execute("SELECT name, value FROM facts")}


def write_stored_value(directory, key, value):
    with closing(sqlite3.connect(directory / "run.sqlite")) as database, database:
        database.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (key, json.dumps(value)))


def run_search(study, directory, evaluator=None, **settings):
    return sr_moo.search(study, out=directory, evaluator=evaluator or FakeEvaluator(), verbose=False, **settings)


@pytest.mark.parametrize("name", ["budget-run", "unfinished-run"])
def test_facts_have_the_stored_keys_and_values(name, tmp_path):
    directory = shutil.copytree(FIXTURES / "format-3" / name, tmp_path / "run")
    write_stored_value(directory, "an unknown key", [1])
    stored, result = read_stored_values(directory), sr_moo.load_run(directory)
    assert result.settings | {"latency_objective": False} == stored.pop("settings")
    assert result.facts == stored


def test_metadata_maps_stored_keys_to_typed_fields():
    metadata = sr_moo.load_run(FIXTURES / "format-3/budget-run").metadata
    assert metadata.has_file_digests and metadata.finalists.ids == [5, 3, 4, 1]
    assert (metadata.schedule.generation_count, metadata.schedule.long_training_steps) == (2, 1527)
    assert (metadata.baseline_comparison.network, metadata.best.id) == (3, 5)


def test_metadata_of_the_wrong_type_is_reported_by_key(tmp_path):
    directory = shutil.copytree(FIXTURES / "format-3/budget-run", tmp_path / "run")
    write_stored_value(directory, "finalists", {"steps": "many", "ids": []})
    with pytest.raises(InputError, match=r"run\.sqlite is corrupt.*'finalists\.steps'"):
        sr_moo.load_run(directory)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"objectives": None}, ["psnr", "params", "multi_adds", "latency"]),
        ({"objective": "ssim"}, ["ssim", "params", "multi_adds", "latency"]),
        ({"objectives": "PSNR, trainable"}, ["psnr", "trainable", "latency"]),
        ({"objectives": ["psnr", "latency", "params"]}, ["psnr", "latency", "params"]),
    ],
)
def test_latency_flag_becomes_an_objective(settings, expected):
    assert migrate_settings(settings | {"latency_objective": True}) == settings | {"objectives": expected}
    assert migrate_settings(settings | {"latency_objective": False}) == settings


def test_run_and_study_file_with_the_latency_flag_open_and_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(sr_moo.Latency, "measure", lambda _, architecture, scale: 1 / len(architecture.blocks))
    directory, settings = tmp_path / "run", {"generations": 1, "device": "cpu"}
    expected = run_search(None, directory, space="tiny", objectives="psnr,params,multi_adds,latency", **settings)
    write_stored_value(directory, "settings", expected.settings | {"objectives": None, "latency_objective": True})
    study = directory / "study.toml"
    study.write_text("Latency-Objective = true")

    stored = sr_moo.load_run(directory)
    assert stored.settings == expected.settings
    assert_frame_equal(stored.front, expected.front)
    evaluator = FakeEvaluator()
    assert_frame_equal(run_search(study, directory, evaluator, **settings).front, expected.front)
    assert not evaluator.calls
    assert run_search(study, tmp_path / "new", **settings).settings == expected.settings
    assert study.read_text() == "Latency-Objective = true"


def test_run_in_an_implicitly_selected_space_resumes_without_naming_it(tmp_path):
    expected = run_search(None, tmp_path, space="tiny", generations=1)
    assert_frame_equal(run_search(None, tmp_path, generations=1).history, expected.history)
    with pytest.raises(InputError, match="space slots was 4 and is now 8"):
        run_search(None, tmp_path, space="small", generations=1)


@pytest.mark.parametrize(
    "table",
    [
        {},
        {"slots": 3, "tail": ["lean", "muxout"]},
        {"types": "CG", "growth": [8, 4], "recursion": [3, 2]},
        {"types": "SPX", "layers": 2},
        {"kinds": ["Gated", "S_2_4_8"], "width": 8},
        {"kinds": ["Gated", "Mix"], "width": 8},
    ],
)
def test_space_table_without_a_base_rebuilds_the_stored_space(table):
    custom_blocks = kinds_of(FIXTURES / "blocks.py")
    expected = build_study(None, {"space": table | {"base": "tiny"}}, custom_blocks).space
    stored_settings = json.loads(json.dumps(expected.recorded()))
    assert build_study(None, {"space": table}, custom_blocks, restore_default_space(stored_settings)).space == expected
