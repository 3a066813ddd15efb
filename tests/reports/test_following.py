"""`report(follow=True)` beside a search that runs in another thread, or that was killed."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from helpers import TESTS_DIRECTORY, FakeEvaluator, wait_until

import sr_moo
from sr_moo import InputError
from sr_moo.utils.file_io import lock_directory


@pytest.fixture(autouse=True)
def short_polling_and_text_pages(monkeypatch):
    def render_report(result, custom_blocks, is_live):
        return f"<title>: sr-moo report</title> networks={len(result.history)} live={is_live}"

    monkeypatch.setattr("sr_moo.reports.following.POLL_SECONDS", 0.01)
    monkeypatch.setattr("sr_moo.api.report.render_report", render_report)


@pytest.fixture
def unfinished_run(tmp_path):
    return shutil.copytree(TESTS_DIRECTORY / "fixtures/format-3/unfinished-run", tmp_path / "run")


def test_page_follows_each_generation_and_ends_with_the_search(tmp_path):
    path = tmp_path / "run/report.html"

    def wait_for_page(result):
        wait_until(lambda: path.exists() and f"networks={len(result.history)} live=True" in path.read_text())

    with ThreadPoolExecutor() as pool:
        follower = pool.submit(sr_moo.report, path.parent, follow=True)  # before the run exists
        settings = {"space": "tiny", "population": 4, "generations": 2, "final_steps": 0, "verbose": False}
        result = sr_moo.search(out=path.parent, evaluator=FakeEvaluator(), callback=wait_for_page, **settings)
        assert follower.result(120) == path
    assert path.read_text().endswith(f"networks={len(result.history)} live=False")


def test_following_ends_if_the_search_was_killed(unfinished_run, cli):
    (unfinished_run / ".sr-moo-lock").touch()  # what a killed process leaves
    cli("report", unfinished_run, "--follow")
    assert (unfinished_run / "report.html").read_text().endswith("live=False")


def test_interrupted_follower_leaves_a_page_that_does_not_reload(unfinished_run, monkeypatch):
    monkeypatch.setattr(
        "sr_moo.reports.following.time", Mock(monotonic=lambda: 0, sleep=Mock(side_effect=KeyboardInterrupt))
    )
    with lock_directory(unfinished_run), pytest.raises(KeyboardInterrupt):
        sr_moo.report(unfinished_run, follow=True)
    assert (unfinished_run / "report.html").read_text().endswith("live=False")


def test_directory_without_a_search_is_rejected_after_the_timeout(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "sr_moo")
    monkeypatch.setattr("sr_moo.reports.following.START_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(InputError, match="is not a run"):
        sr_moo.report(tmp_path / "missing", follow=True)
    assert not list(tmp_path.iterdir())
    assert caplog.text.count("Waiting up to") == 1
