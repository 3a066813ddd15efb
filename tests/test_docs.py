import inspect
import re
import runpy

import pytest
from helpers import TESTS_DIRECTORY

import sr_moo

ROOT = TESTS_DIRECTORY.parent


def read_text(path):
    return (ROOT / path).read_text(encoding="utf-8")


def list_anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", read_text(page))
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.stem)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", read_text(page)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), f"{file}#{anchor}"


def test_source_paths_in_papers_page_exist():
    paths = re.findall(r"`(\w+/\w+\.py)`", read_text("docs/reference/papers.md"))
    assert paths and not [path for path in paths if not ((ROOT / "sr_moo" / path).exists() or (ROOT / path).exists())]


def test_api_reference_is_up_to_date():
    assert (
        read_text("docs/reference/api.md") == runpy.run_path(ROOT / "docs/reference/write_api.py")["render_page"]()
    ), "run docs/reference/write_api.py"


def test_signatures_can_be_inspected():
    assert "ax" in inspect.signature(sr_moo.SearchResult.plot).parameters
    assert "datasets" in inspect.signature(sr_moo.evaluate).parameters
    assert "result" in inspect.signature(sr_moo.reports.plot_front).parameters


def test_documented_block_example_matches_tested_file():
    assert read_text("problems/blocks.py").partition("\n\n")[2] in read_text("docs/how-to/own-blocks.md")
