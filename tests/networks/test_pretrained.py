"""The trained models in the package."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
from helpers import TESTS_DIRECTORY, make_photo, save_with_pillow
from PIL import Image

import sr_moo
from sr_moo import Architecture
from sr_moo.networks import count_cost
from sr_moo.networks.model_file import compute_weights_digest, read_training_metadata
from sr_moo.space import SingleKind
from sr_moo.space.pretrained import get_pretrained_path

MAX_MULTI_ADDS = {
    "pico": 3.1e9,
    "nano": 6.3e9,
    "small": 11e9,
    "micro": 21.8e9,
    "mini": 45e9,
    "swift": 3.1e9,
    "brisk": 22e9,
    "photo": 22e9,
}
ROWS = sr_moo.models()
for_each_model = pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['name']}-x{row['scale']}")


def test_every_name_comes_at_every_scale(cli):
    listed = json.loads(cli("models", "--json").stdout)["models"]
    assert [(row["name"], row["scale"]) for row in listed] == list(product(MAX_MULTI_ADDS, (2, 3, 4)))
    text = cli("models").stdout
    assert all(row["architecture"] in text and row["commands"][-1] in text for row in listed)


@for_each_model
def test_catalogue_describes_the_file(row):
    path, network = get_pretrained_path(row["name"], row["scale"]), sr_moo.load_model(row["name"], scale=row["scale"])
    assert path.stat().st_size < 1_000_000 and compute_weights_digest(network) == row["digest"]
    assert network.architecture == Architecture.parse(row["name"]) == Architecture.parse(row["architecture"])
    cost = count_cost(network)
    assert (cost.params, cost.multi_adds) == (row["params"], row["multi_adds"]) and cost.multi_adds < MAX_MULTI_ADDS[
        row["name"]
    ]
    assert row["trainable"] == pytest.approx(sum(len(value.unique()) for value in network.parameters()), rel=0.002)
    assert f"--steps {read_training_metadata(path)['settings']['steps']} " in row["commands"][-1]
    assert row["name"] not in ("swift", "brisk") or all(isinstance(b, SingleKind) for b in network.architecture.blocks)


@for_each_model
def test_the_listed_and_published_scores_are_the_models(row, research_data):
    (scored,) = sr_moo.evaluate(row["name"], research_data / "Set5", scale=row["scale"]).datasets
    assert {"psnr": scored.psnr, "ssim": scored.ssim} == pytest.approx(row["scores"]["Set5"], abs=1e-3)
    page = (TESTS_DIRECTORY.parent / "docs/results/models.md").read_text(encoding="utf-8")
    assert all(f"{value['psnr']:.2f} / {value['ssim']:.4f}" in page for value in row["scores"].values())


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_a_name_upscales_better_than_bicubic(cli, tmp_path, scale):
    ground_truth = make_photo(width=84)
    small = save_with_pillow(sr_moo.images.bicubic.downscale(ground_truth, scale), tmp_path / "small.png")
    cli("upscale", "Nano", small, "--out", tmp_path / "large.png", *(["--scale", scale] if scale != 2 else []))
    bicubic = sr_moo.images.upscale_bicubic(np.array(Image.open(small)), scale)
    model_psnr, bicubic_psnr = (
        sr_moo.images.psnr(value, ground_truth, scale)
        for value in (np.array(Image.open(tmp_path / "large.png")), bicubic)
    )
    assert model_psnr > bicubic_psnr + 1


def test_a_file_shadows_a_pretrained_name_and_a_directory_does_not(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model, "micro")
    (tmp_path / "nano").mkdir()
    assert sr_moo.load_model("micro").architecture == sr_moo.load_model(model).architecture
    assert sr_moo.load_model("nano").architecture == Architecture.parse("nano")


def test_a_wrong_name_or_scale_is_explained(cli, model, tmp_path):
    small, out = save_with_pillow(make_photo(), tmp_path / "small.png"), tmp_path / "large.png"
    assert (
        "pico, nano, small, micro, mini, swift, brisk, photo"
        in cli("upscale", "mikro", small, "--out", out, status=2).stderr
    )
    assert "--init micro --scale 1" in cli("upscale", "micro", small, "--out", out, "--scale", 1, status=2).stderr
    assert "upscales by 2, not by 4" in cli("upscale", model, small, "--out", out, "--scale", 4, status=2).stderr


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_a_training_starts_from_a_name(quick_settings, tmp_path, scale):
    result = sr_moo.train(init="swift", scale=scale, out=tmp_path / "m", **quick_settings | {"steps": 2})
    assert result.psnr > result.bicubic_psnr + 1


def test_photo_beats_micro_and_bicubic_on_jpeg_input(images):
    scores = {
        name: sr_moo.evaluate(name, images["val"], degrade="jpeg=60").datasets[0].psnr
        for name in ("photo", "micro", "bicubic")
    }
    assert scores["photo"] > max(scores["micro"], scores["bicubic"]) + 0.5
