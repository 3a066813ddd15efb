import json

import numpy as np
import pytest
import torch
from helpers import make_photo, save_with_pillow

import sr_moo
from sr_moo import InputError
from sr_moo.images import downscale, psnr, read_rgb
from sr_moo.images.metrics import LUMA_WEIGHTS
from sr_moo.inference.noise import sample_noise_inputs
from sr_moo.inference.onnx_model import create_onnx_session
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.networks import build_network, count_cost
from sr_moo.networks.model_file import compute_weights_digest
from sr_moo.networks.upscalers import BackProjection
from sr_moo.training.loop import Trainer

SIZE_OPTIONS = "width=16 depth=2"


@pytest.fixture(scope="module")
def sres(quick_settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("sres") / "model"
    return sr_moo.train(f"sres {SIZE_OPTIONS}", out=out, verbose=False, **quick_settings | {"steps": 100}).path


@pytest.fixture(scope="module")
def hres(quick_settings, sres):
    out = sres.with_name("hres")
    return sr_moo.train("HRes", out=out, init=sres, verbose=False, **quick_settings | {"steps": 60}).path


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("name", ["SRes", "HRes"])
def test_closed_form_costs_match_fvcore(name, scale, cli):
    printed = json.loads(cli("cost", name, "--scale", scale, "--json").stdout)
    network = build_network(name, scale)
    counted = count_cost(network)
    assert (printed["params"], printed["multi_adds"]) == (counted.params, counted.multi_adds)
    assert network(torch.rand(2, 3, 1, 5)).shape == (2, 3, scale, 5 * scale)


def test_chroma_branch_does_not_change_luma():
    network, image = build_network(f"SRes {SIZE_OPTIONS}"), torch.rand(1, 3, 6, 7)
    with torch.no_grad():
        before = network(image)
        network.tail[1][0].weight.mul_(5)
        difference = (network(image) - before).permute(0, 2, 3, 1).numpy()
    assert np.abs(difference).max() > 0.01
    assert np.abs(difference @ LUMA_WEIGHTS).max() < 1e-6


def test_sres_outperforms_bicubic_and_exports(sres, images, tmp_path):
    sres_scores, bicubic_scores = (sr_moo.evaluate(model, images["val"]).datasets[0] for model in (sres, "bicubic"))
    assert sres_scores.psnr > bicubic_scores.psnr + 0.5
    assert sres_scores.ssim > bicubic_scores.ssim
    assert sr_moo.export(sres, tmp_path / "model.onnx").difference < 1e-5


def test_samples_are_distinct_reproducible_and_consistent_with_input(hres, tmp_path, cli):
    lr_image = downscale(make_photo(7), 2)
    source = save_with_pillow(lr_image, tmp_path / "in.png")
    arguments = "upscale", hres, source, "--out", tmp_path / "out.png"
    written = json.loads(cli(*arguments, "--seed", 5, "--samples", 2, "--json").stdout)["written"]
    assert written == [str(tmp_path / f"out-seed{seed}.png") for seed in (5, 6)]
    cli(*arguments, "--seed", 6)
    sample_5, sample_6, single_sample_6 = map(read_rgb, [*written, tmp_path / "out.png"])
    assert np.array_equal(sample_6, single_sample_6)
    assert psnr(sample_5, sample_6, 2) < 50
    assert psnr(downscale(sample_5, 2), lr_image, 1) > 40
    assert "out-seed6.png exists" in cli(*arguments, "--seed", 6, "--samples", 2, status=2).stderr


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_back_projection_downscale_matches_matlab(scale):
    image = make_photo(3, 48, 60)
    batch = torch.tensor(image).float().permute(2, 0, 1)[None]
    lr_image = BackProjection(scale).downscale(batch)[0].permute(1, 2, 0)
    assert np.abs(lr_image.clamp(0, 255).numpy() - downscale(image, scale))[2:-2, 2:-2].max() < 1.5


def test_sample_is_independent_of_tile_size(hres):
    network, image = sr_moo.load_model(hres), make_photo(0, 75, 141)
    untiled, tiled = (TiledUpscaler(network, tile)(image, seed=3).astype(int) for tile in (320, 32))
    assert np.abs(untiled - tiled).max() <= 1
    (noise,) = sample_noise_inputs(network, 3, 50, 60, 100, 90)
    assert abs(noise.mean()) < 0.02
    assert abs(noise.std() - 1) < 0.02
    assert len(noise.unique()) > 0.99 * noise.numel()


def test_exported_generator_has_noise_input(hres, tmp_path):
    assert sr_moo.export(hres, tmp_path / "model.onnx").difference < 1e-5
    inputs = create_onnx_session((tmp_path / "model.onnx").read_bytes()).get_inputs()
    assert [(node.name, node.shape[1]) for node in inputs] == [("image", 3), ("noise", 16)]


def test_theorem_1_holds_for_sample(hres):
    network, image = sr_moo.load_model(hres).double(), np.random.default_rng(0).random((5, 5, 3))
    filters = sr_moo.EffectiveFilters(network, image, radius=2, seed=4)
    noise_inputs = sample_noise_inputs(network, 4, 0, 0, 5, 5)
    expected = network(torch.tensor(image).permute(2, 0, 1)[None], *noise_inputs)[0, :, 4, 5]
    affine = np.einsum("oiyx,yxi->o", filters.rows([(5, 4)])[0], image) + filters.bias([(5, 4)])[0]
    np.testing.assert_allclose(affine, expected.detach(), atol=1e-12)


def test_interrupted_adversarial_training_resumes_to_same_weights(quick_settings, tmp_path, monkeypatch):
    def train_and_hash(name):
        result = sr_moo.train(f"HRes {SIZE_OPTIONS}", out=tmp_path / name, verbose=False, **quick_settings)
        return compute_weights_digest(sr_moo.load_model(result.path))

    def run_with_interrupt(trainer, stop, run_until=Trainer.run_until):
        if stop == 7:
            raise KeyboardInterrupt
        run_until(trainer, stop)

    monkeypatch.setattr("sr_moo.training.retraining.CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run_until", run_with_interrupt)
        train_and_hash("resumed")
    assert (tmp_path / "resumed.checkpoint").exists()
    assert train_and_hash("resumed") == train_and_hash("straight")


def test_invalid_arguments_are_rejected(sres, hres, images, tmp_path):
    for model, settings, message in [
        (sres, {"samples": 2}, "Only HRes"),
        (hres, {"samples": 0}, "from 1 to 1,000"),
        (hres, {"seed": -1}, "seed must be"),
    ]:
        with pytest.raises(InputError, match=message):
            sr_moo.upscale(model, images["val"], tmp_path, **settings)
    for text, message in [("SRes S_4_16_16", "whole model"), ("SRes tail=lean", "width, depth"), ("SRez", "'SRes'")]:
        with pytest.raises(InputError, match=message):
            build_network(text)
