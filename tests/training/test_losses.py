"""The built-in losses, and the registry of losses."""

import numpy as np
import pytest
import torch
from helpers import make_photo
from skimage.metrics import structural_similarity
from torch.nn import functional

import sr_moo
from sr_moo import InputError
from sr_moo.images import downscale, upscale_bicubic
from sr_moo.networks import build_network
from sr_moo.training import retraining
from sr_moo.training.losses import registry
from sr_moo.training.losses.base import ReconstructionLoss
from sr_moo.training.losses.fourier import FourierLoss
from sr_moo.training.losses.reconstruction import compute_local_loss, compute_luma_loss
from sr_moo.training.losses.ssim import SSIMLoss
from sr_moo.training.recipes import SEARCH_RECIPES

ARCHITECTURE = "L_1_3_8 L_1_3_8 width=8 frame=minimal"


class DarkeningLoss(ReconstructionLoss):
    """A toy loss whose optimum is half of the target's brightness. Its state counts its evaluations."""

    name = "darkening"

    def __init__(self, network, recipe, seed):
        super().__init__(network, recipe, seed)
        self.call_count = torch.zeros((), device=self.device)

    def get_state(self):
        return [self.call_count]

    def compute_distance(self, output, target):
        self.call_count += 1
        return functional.mse_loss(output, target / 2)


@pytest.fixture
def toy_losses(monkeypatch):
    """The instances of `DarkeningLoss`, which is registered for the test."""
    instances = []

    class RecordedLoss(DarkeningLoss):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            instances.append(self)

    monkeypatch.setitem(registry.LOSSES, RecordedLoss.name, RecordedLoss)
    return instances


def test_registered_loss_trains_a_network_and_its_state_is_checkpointed(
    toy_losses, quick_settings, tmp_path, monkeypatch
):
    settings = quick_settings | {"out": tmp_path / "model", "loss": "darkening", "steps": 40, "verbose": False}
    save_checkpoint = retraining.Retraining._save

    def save_and_stop(self):
        save_checkpoint(self)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(retraining, "CHECKPOINT_SECONDS", 0)
        patch.setattr(retraining.Retraining, "_save", save_and_stop)
        sr_moo.train(ARCHITECTURE, **settings)
    result = sr_moo.train(ARCHITECTURE, **settings)
    assert [loss.call_count.item() for loss in toy_losses] == [1, 40]
    image = torch.tensor(make_photo() / 255, dtype=torch.float32).permute(2, 0, 1)[None]
    assert sr_moo.load_model(result.path)(image).mean() < 0.8 * image.mean()


def test_registered_loss_is_used_in_the_joint_loss_of_a_search(toy_losses, quick_settings):
    evaluator = sr_moo.TorchEvaluator(**quick_settings, loss="darkening", init="none")
    assert evaluator(ARCHITECTURE).psnr < evaluator.bicubic_psnr
    assert evaluator.settings["recipe loss"] == "darkening"
    assert toy_losses[0].call_count == 2 * 8 + 4  # the first 8 of 12 steps supervise two depths


def test_luma_loss_weights_green_error():
    green_error = torch.zeros(2, 3, 4, 4).index_fill(1, torch.tensor(1), 0.3)
    loss = compute_luma_loss(green_error, torch.zeros(2, 3, 4, 4))
    assert loss.item() == pytest.approx(0.587 * 0.3 + 0.01, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("channel_weights", [[0.299, 0.587, 0.114], [1]])
def test_ssim_loss_matches_scikit_image(channel_weights, dtype):
    channel_count = len(channel_weights)
    target = make_photo()[..., :channel_count]
    blurred = upscale_bicubic(downscale(target, 2), 2)
    options = {"data_range": 255, "gaussian_weights": True, "use_sample_covariance": False}
    expected = [structural_similarity(blurred[..., i], target[..., i], **options) for i in range(channel_count)]
    loss = SSIMLoss(build_network(f"{ARCHITECTURE} channels={channel_count}"), SEARCH_RECIPES["fast"], 0)
    batches = [torch.tensor(image / 255, dtype=dtype).permute(2, 0, 1)[None] for image in (blurred, target)]
    assert 1 - loss.compute_distance(*batches).item() == pytest.approx(np.dot(expected, channel_weights), abs=1e-5)


def test_fourier_term_matches_the_unnormalized_formula_of_smfanet_at_its_patch_size():
    output, target = np.random.default_rng(0).random((2, 1, 3, 128, 128), np.float32)
    spectrum_error = np.fft.rfft2(output) - np.fft.rfft2(target)
    expected = 0.05 * np.abs([spectrum_error.real, spectrum_error.imag]).mean()
    batches = torch.from_numpy(output), torch.from_numpy(target)
    loss = FourierLoss(build_network(ARCHITECTURE), SEARCH_RECIPES["fast"], 0)
    assert (loss.compute_distance(*batches) - compute_local_loss(*batches)).item() == pytest.approx(expected, rel=1e-4)


def test_selected_validation_depends_on_loss():
    assert retraining.select_best_validation([(1, 31.0), (2, 32.0), (3, 30.0)], "luma")[0] == 2
    assert retraining.select_best_validation([(1, 31.0, 0.92), (2, 32.0, 0.91)], "ssim")[0] == 1
    assert retraining.select_best_validation([(1, 31.0), (2, 32.0), (3, 30.0)], "adversarial")[0] == 3


def test_only_a_loss_with_its_own_metric_is_kept_for_retraining():
    search_losses = ["ssim", "luma", "unregistered", None]
    assert list(map(registry.select_retraining_loss, search_losses)) == ["ssim", None, None, None]


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("SRes", {"patch": 5}, "at least 6 pixels"),
        ("SRes", {"loss": "sim"}, "Did you mean 'ssim'"),
        ("SRes", {"loss": "adversarial"}, "without noise inputs.* got 'adversarial'"),
        ("HRes", {"loss": "l1"}, "loss must be 'adversarial'.* got 'l1'"),
    ],
)
def test_incompatible_loss_is_rejected(model, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sr_moo.train(model, out=tmp_path / "model", **settings)
