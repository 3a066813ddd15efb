"""Trained networks stay near the pixel range on graphics. The graphics here are independent of the training's."""

import copy

import matplotlib
import numpy as np
import pytest
import torch
from helpers import make_photo
from PIL import Image, ImageDraw, ImageFont

import sr_moo
from sr_moo import TorchEvaluator
from sr_moo.data.graphics import render_graphics
from sr_moo.evaluation import Request
from sr_moo.networks import save_model
from sr_moo.networks.weight_inheritance import InitialModel
from sr_moo.training import loop, range_penalty
from sr_moo.training.recipes import get_retraining_recipes
from sr_moo.training.retraining import select_best_validation


def draw_text(foreground, background):
    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSansMono.ttf", 11)
    image = Image.new("RGB", (48, 40), background)
    for line in range(4):
        ImageDraw.Draw(image).text((1, 11 * line), "The quick brown"[2 * line :], foreground, font)
    return np.asarray(image)


def measure_distance(network):
    """Return the largest distance of an output from mid-grey, where black and white are at 0.5."""
    checkerboard = np.dstack([np.indices((40, 48)).sum(0) % 2 * 255] * 3)
    dither = np.asarray(Image.fromarray(make_photo(1, 40, 48)).convert("1").convert("RGB"))
    texts = [draw_text(*colors) for colors in (("yellow", "navy"), ("red", "white"), ("red", "blue"))]
    with torch.no_grad():
        output = network(torch.tensor(np.array([checkerboard, dither, *texts])).permute(0, 3, 1, 2) / 255)
    return (output - 0.5).abs().max().item()


@pytest.mark.parametrize(("name", "scale"), [(row["name"], row["scale"]) for row in sr_moo.models()])
def test_pretrained_models_stay_in_range(name, scale):
    # The penalty starts at 2, so a model may settle just above that. Inference rejects an output beyond 3.5.
    assert measure_distance(sr_moo.load_model(name, scale=scale)) < 2.5


@pytest.fixture
def unstable_model(quick_settings, tmp_path):
    """A model that scores well on grey images, and amplifies differences between red and blue."""
    for role in ("train", "val"):
        (tmp_path / role).mkdir()
        for path in quick_settings[role].iterdir():
            Image.open(path).convert("L").save(tmp_path / role / path.name)
    settings = quick_settings | {"train": tmp_path / "train", "val": tmp_path / "val", "verbose": False}
    trained = sr_moo.train("X_2_2_3_8 width=8 frame=minimal", out=tmp_path / "stable", **settings | {"steps": 60})
    network = sr_moo.load_model(trained.path)
    with torch.no_grad():
        network.first.weight[:, :, 1, 1] += torch.tensor([9.0, 0, -9])
    save_model(network, tmp_path / "unstable")
    return tmp_path / "unstable", settings


def test_training_brings_a_network_into_range_on_colors_that_its_images_lack(unstable_model, tmp_path, monkeypatch):
    path, settings = unstable_model
    assert measure_distance(sr_moo.load_model(path)) > 4
    penalized = sr_moo.train(init=path, out=tmp_path / "penalized", **settings | {"steps": 300})
    monkeypatch.setattr(range_penalty.RangePenalty, "update", lambda self, step: None)
    control = sr_moo.train(init=path, out=tmp_path / "control", **settings | {"steps": 300})
    assert measure_distance(sr_moo.load_model(penalized.path)) < 2 < measure_distance(sr_moo.load_model(control.path))
    _, initial_psnr = penalized.curve[0]
    assert penalized.psnr > initial_psnr


def test_a_finalist_that_starts_out_of_range_recovers(unstable_model):
    path, settings = unstable_model
    del settings["verbose"]
    evaluator, architecture = TorchEvaluator(init=path, **settings), sr_moo.load_model(path).architecture
    distances = {}
    for stage in ("search", "final"):
        evaluation = evaluator.evaluate(Request(architecture, 100, 0, stage))
        distances[stage] = measure_distance(InitialModel.deserialize(evaluation.model, None, ()).network)
    assert distances["final"] < 2 < distances["search"]


def test_the_penalty_does_not_change_a_training_that_stays_in_range(quick_settings, monkeypatch):
    images, start = (
        TorchEvaluator(**quick_settings).images,
        sr_moo.networks.build_network("L_1_3_8 width=8 frame=minimal"),
    )
    recipe = get_retraining_recipes(start.architecture)["paper"]

    def train_weights():
        trainer = loop.Trainer(copy.deepcopy(start), images, loop.Recipe(**vars(recipe) | {"patch": 8}), 33, 0)
        trainer.run_until(33)
        return trainer.network.state_dict()

    penalized = train_weights()
    monkeypatch.setattr(range_penalty.RangePenalty, "update", lambda self, step: None)
    torch.testing.assert_close(penalized, train_weights(), atol=0, rtol=0)


def test_weights_that_leave_the_range_lose_to_any_that_stay_in_it():
    curve = [(0, 33.0), (200, 32.5), (400, 32.0)]
    assert [select_best_validation(curve, "luma", steps)[0] for steps in ([], [0], [0, 200], [0, 200, 400])] == [
        0,
        200,
        400,
        0,
    ]


@pytest.mark.parametrize("side", [8, 33])
def test_graphics_depend_on_the_seed_alone(side):
    images = [render_graphics(seed, side) for seed in range(40)]
    assert all(image.shape == (side, side, 3) and image.dtype == np.uint8 for image in images)
    assert all(np.array_equal(image, render_graphics(seed, side)) for seed, image in enumerate(images))
    assert len({image.tobytes() for image in images}) > 35
