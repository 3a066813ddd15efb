import os
from pathlib import Path

import matplotlib
import pytest
import torch
from click.testing import CliRunner
from helpers import make_photo, save_with_pillow
from matplotlib.figure import Figure

import sr_moo
from sr_moo.cli import main

matplotlib.use("Agg")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def research_data():
    """Set5, Set14 and PngSuite samples, which the project may not redistribute."""
    directory = Path(__file__).parents[1] / "../shared/data"
    if not directory.is_dir():
        message = f"the research data sets are missing from {directory}"
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    return directory.resolve()


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """`train` and `val` directories of small photographs."""
    root = tmp_path_factory.mktemp("images")
    for index in range(6):
        save_with_pillow(make_photo(index), root / ("train" if index < 4 else "val") / f"{index}.png")
    return {"train": root / "train", "val": root / "val"}


@pytest.fixture(scope="session")
def quick_settings(images):
    """Settings for a training that takes a fraction of a second."""
    return {**images, "steps": 12, "batch": 2, "patch": 12, "val_crops": 2, "device": "cpu", "threads": 1}


@pytest.fixture(scope="session")
def model(quick_settings, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    sr_moo.train("S_2_8_8 C_2_8_12_2 G_4_8_8 width=8", out=path, verbose=False, **quick_settings | {"steps": 150})
    return path


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """A temporary cache directory, so that teacher outputs are not written to the user's."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SR_MOO_CACHE_DIR", str(directory))
    return directory


@pytest.fixture(autouse=True)
def blank_plots(request, monkeypatch):
    """A stub for pareto.png, which dominates the time of a search without training. The `plots` marker disables it."""
    if request.node.get_closest_marker("plots") is None:
        monkeypatch.setattr("sr_moo.reports.plots.create_front_figure", lambda result: Figure((0.1, 0.1)))


@pytest.fixture
def cli():
    def run_cli(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run_cli
