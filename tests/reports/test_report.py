import csv
import os
import shlex
import shutil
from dataclasses import replace
from unittest.mock import Mock

import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import TESTS_DIRECTORY, FakeEvaluator
from jinja2 import UndefinedError
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

import sr_moo
from sr_moo import Evaluation, InputError, reports
from sr_moo.evaluation.objectives import LATENCY
from sr_moo.reports.html_report import _render_interactive_front, render_report
from sr_moo.reports.plots import compute_hypervolumes
from sr_moo.reports.summary import describe_baseline_comparison
from sr_moo.reports.tables import format_network_rows
from sr_moo.runs.front_plot import get_baseline_rows

pytestmark = pytest.mark.plots

UNSAFE_TEXT = "=<img src=x onerror=alert(1)> & 'run' $x$"


class FailOnceEvaluator(FakeEvaluator):
    def evaluate(self, request):
        evaluation = super().evaluate(request)
        return Evaluation(failure="error", cause=UNSAFE_TEXT) if len(self.calls) == 3 else evaluation


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    out = tmp_path_factory.mktemp("report") / UNSAFE_TEXT
    return sr_moo.search(
        out=out, evaluator=FailOnceEvaluator(), space="tiny", population=5, generations=3, final_steps=0, verbose=False
    )


def find_collections(ax, label):
    return [collection for collection in ax.collections if collection.get_label() == label]


@pytest.mark.parametrize("name", ["plot_front", "plot_hypervolume", "plot_elite_psnr", "plot_credits"])
def test_plots_take_and_return_axes(result, name):
    figure, ax = plt.subplots()
    assert getattr(reports, name)(result, ax) is ax and ax.has_data() and ax.get_xlabel()
    plt.close(figure)


def test_plotted_points_equal_pareto_front(result):
    (points,) = find_collections(result.plot(x="params"), "Pareto front")
    assert points.get_offsets().tolist() == result.front[["params", "psnr"]].to_numpy().tolist()


def test_every_numeric_column_can_be_the_x_axis(result):
    columns = result.history.select_dtypes("number").columns
    assert {"seconds", "generation", "id", "depth"} <= set(columns)
    for column in columns:
        for results, label in ((result, "Pareto front"), ({"run": result}, "run")):
            ax = reports.plot_front(results, Figure().subplots(), column)
            (points,) = find_collections(ax, label)
            expected = result.front[[column, "psnr"]].dropna()  # a mean over no blocks is missing
            assert np.ma.compress_rows(points.get_offsets()).tolist() == expected.to_numpy().tolist()


@pytest.mark.parametrize("column", ["architecture", "second", None])
def test_non_numeric_x_column_is_rejected(result, column):
    with pytest.raises(InputError, match=f"x must name a numeric column of the run, got {column!r}"):
        result.plot(x=column)


def test_edited_report_is_kept_and_unedited_report_is_replaced(result, tmp_path, monkeypatch):
    directory = shutil.copytree(result.folder, tmp_path / "run", ignore=shutil.ignore_patterns("report*"))
    pages = [f"<title>{number}: sr-moo report</title>" for number in range(3)]
    monkeypatch.setattr("sr_moo.api.report.render_report", Mock(side_effect=pages))
    sr_moo.report(directory)
    path = sr_moo.report(directory)
    path.write_text(path.read_text() + "notes")
    sr_moo.report(directory)
    expected = {"report.html": pages[2], "report.kept-1.html": pages[1] + "notes"}
    assert {file.name: file.read_text() for file in directory.glob("report*")} == expected


def test_baselines_are_marked(result):
    (markers,) = find_collections(result.plot(x="params"), "Baseline")
    assert sorted(markers.get_offsets().tolist()) == sorted(result.baselines[["params", "psnr"]].to_numpy().tolist())


def test_hypervolume_of_known_points(result):
    points = result.front[:2].assign(psnr=[30, 31], params=[10, 20], multi_adds=[10, 20], generation=[1, 2])
    two_point_result = replace(result, history=points)
    margin = 1 - 1 / 1.1
    assert compute_hypervolumes(two_point_result).tolist() == pytest.approx([margin, margin + margin**2 - margin**3])


def test_hypervolume_uses_logarithmic_costs(result):
    costs = [10, 100, 1000]
    points = result.front[:3].assign(psnr=[30, 31, 32], params=costs, multi_adds=costs, generation=[2, 1, 2])
    assert compute_hypervolumes(replace(result, history=points))[1] == pytest.approx((1 - 0.5 / 1.1) ** 3)


def test_failure_cause_is_escaped_in_csv(result):
    with (result.folder / "history.csv").open(newline="") as file:
        assert [row["cause"] for row in csv.DictReader(file) if row["failure"]] == [f"'{UNSAFE_TEXT}"]


@pytest.mark.parametrize("has_credits", [True, False])
def test_run_without_credits_has_no_blank_plot(result, monkeypatch, has_credits):
    monkeypatch.setattr("sr_moo.reports.html_report._render_interactive_front", lambda result: "")
    monkeypatch.setattr("sr_moo.reports.html_report.render_png", lambda plot, size, dpi: b"")
    history = result.front[:1] if has_credits else result.front[:1].assign(credits=[()])
    run = replace(result, history=history, facts=result.facts | {"versus": None})
    assert ("Block credits" in render_report(run)) == has_credits
    texts = [text.get_text() for text in reports.plot_credits(run, Figure().subplots()).texts]
    assert any('init="none"' in text for text in texts) != has_credits


def test_compared_network_is_described_only_if_it_is_not_on_the_front(result):
    network = result.pick(result.versus.network)
    sentence = f"Network {network['id']} ({sr_moo.Architecture.parse(network['architecture']).chain}) is not on"
    is_compared = result.history["id"] == network["id"]
    assert sentence not in describe_baseline_comparison(replace(result, finalists=result.history[is_compared]))
    assert sentence in describe_baseline_comparison(replace(result, finalists=result.history[~is_compared]))


def test_rows_of_finalists_show_their_own_steps(result):
    rows = format_network_rows(result, result.front[:2].assign(final_steps=[1500, 375]))
    assert [row["more steps"] for row in rows] == ["1,500", "375"]
    assert "more steps" not in format_network_rows(result, result.front)[0]


def test_template_raises_on_missing_result_attribute(tmp_path, monkeypatch):
    # page.html refers to attributes by name, and refactoring tools do not update it.
    empty = sr_moo.search(out=tmp_path, evaluator=FakeEvaluator(), space="tiny", time_limit="1ms", verbose=False)
    monkeypatch.delattr(type(empty), "finished")
    with pytest.raises(UndefinedError, match="finished"):
        sr_moo.report(empty)


def test_report_of_run_without_trained_networks(tmp_path):
    empty = sr_moo.search(out=tmp_path, evaluator=FakeEvaluator(), space="tiny", time_limit="1ms", verbose=False)
    assert "has not finished" in sr_moo.report(empty).read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("chromium is not installed")
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline_flags)


def open_page_offline(browser, path):
    page = browser.new_page(offline=True)
    unexpected_events = []
    page.on("pageerror", lambda error: unexpected_events.append(error))
    page.on("dialog", lambda dialog: unexpected_events.append(dialog) or dialog.dismiss())
    page.on("request", lambda request: request.is_navigation_request() or unexpected_events.append(request.url))
    page.goto(path.as_uri())
    page.wait_for_selector("#front .point")
    assert not unexpected_events
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


def test_report_works_offline_and_escapes_names(browser, result, monkeypatch):
    monkeypatch.setattr("sr_moo.reports.html_report.MAX_DIAGRAMS", 1)
    page = open_page_offline(browser, sr_moo.report(result))
    assert page.inner_text("h1") == page.inner_text("#failures td:last-child") == UNSAFE_TEXT
    assert page.locator("img[alt*=variance]").count() == 1
    best = result.pick()
    command = shlex.split(page.inner_text("pre"))
    assert command[:6] == ["sr-moo", "train", "--from", str(result.folder), "--id", str(best["id"])]
    assert page.locator("#front .scatterlayer .point").count() == 2 * (
        len(result.trained) + len(get_baseline_rows(result))
    )
    assert page.inner_text("#baseline-comparison") == describe_baseline_comparison(result)
    assert page.locator("#baselines td:first-child").all_inner_texts() == list(map(str, result.baselines["id"]))
    page.locator("#front .subplot.xy .trace").nth(-2).locator(".point").first.hover(force=True)
    hover = page.wait_for_selector("#front .hovertext").text_content()
    assert sr_moo.Architecture.parse(best["architecture"]).chain in hover
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 390")


def test_latency_axis_is_in_seconds(browser, result, monkeypatch):
    monkeypatch.setattr("sr_moo.reports.plots.get_tradeoff_metrics", lambda result: [LATENCY])
    history = result.front[:2].assign(latency=[0.015, 0.25])
    page = browser.new_page(offline=True)
    page.set_content(str(_render_interactive_front(replace(result, history=history))))
    page.wait_for_selector("#front .xtick")
    assert page.locator("#front .xtick").all_text_contents() == ["0.02", "0.05", "0.1", "0.2"]
    assert page.locator("#front .xtitle").text_content() == "Latency at 720p (s)"


def test_report_of_stored_run_shows_crops_without_source_images(browser, tmp_path, cli):
    directory = shutil.copytree(TESTS_DIRECTORY / "fixtures/run-v1", tmp_path / "run")
    cli("report", directory)
    page = open_page_offline(browser, directory / "report.html")
    assert page.locator("img[alt^=Crops]").count() == 1
    assert page.locator("img[alt*=filters]").count() == 1
    assert page.locator("h2").all_inner_texts()[:3] == ["Pareto front", "Gene importances", "Crops"]
    assert page.locator("img").count() == 5 + len(sr_moo.load_run(directory).front)


def test_live_page_reloads_itself_and_credits_its_source_models(browser, result, tmp_path, monkeypatch):
    monkeypatch.setattr("sr_moo.reports.html_report._render_interactive_front", lambda result: "")
    monkeypatch.setattr("sr_moo.reports.html_report.render_png", lambda plot, size, dpi: b"")
    history = result.front[:2]
    parents = dict(zip(map(str, history["id"]), ["nano", UNSAFE_TEXT], strict=True))
    derived_result = replace(result, history=history, facts=result.facts | {"parents": parents, "versus": None})
    path = tmp_path / "report.html"
    path.write_text(render_report(derived_result, is_live=True), encoding="utf-8")
    page = browser.new_page(offline=True)
    page.clock.install()
    page.goto(path.as_uri())
    pretrained_credit, file_credit = page.locator("#source-models li").all_inner_texts()
    assert pretrained_credit.startswith("nano") and "DIV2K" in pretrained_credit
    assert file_credit.startswith(UNSAFE_TEXT)
    path.write_text("<p id=next>", encoding="utf-8")
    page.clock.fast_forward(11_000)
    page.wait_for_selector("#next", state="attached")
