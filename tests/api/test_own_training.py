"""`train`, `search` and `TorchEvaluator` with a user's dataset, loss, degradation and learning rate."""

import json
import pickle

import numpy as np
import pytest
import torch
from custom_losses import compute_randomly_masked_loss
from helpers import make_photo, save_with_pillow
from torch import nn

import sr_moo
from sr_moo import InputError
from sr_moo.evaluation.store import EvaluationStore
from sr_moo.problems import SRProblem
from sr_moo.training import retraining
from sr_moo.training.losses.custom import CustomLoss

ARCHITECTURE = "L_1_3_8 width=8 frame=minimal"
SPACE = {"base": "tiny", "kinds": ["S_1_4_8", "G_2_8_8"], "width": [8], "slots": 2}


class BrightnessLoss(nn.Module):
    """A loss whose optimum is `gain` times the target."""

    def __init__(self, gain):
        super().__init__()
        self.register_buffer("gain", torch.tensor(gain))

    def forward(self, output, target):
        return (output - self.gain * target).view(len(output), -1).square().mean(1)


def build_degradation(sigma):
    return lambda hr, scale: hr[::scale, ::scale] + np.random.normal(0, sigma, hr[::scale, ::scale].shape)


CHANGES = {
    "train": ([make_photo(index) for index in (0, 1, 3)], "training images was"),
    "loss": (BrightnessLoss(0.91), "recipe loss was 'custom:"),
    "degrade": (build_degradation(0.03), "degrade was 'custom:"),
    "learning_rate": (0.002, "rate was"),
}


@pytest.fixture
def own_settings(quick_settings):
    own = {"loss": BrightnessLoss(0.9), "degrade": build_degradation(0.02), "learning_rate": 0.001}
    return quick_settings | own | {"train": [make_photo(index) for index in range(3)], "steps": 4}


def read_weights(path):
    return sr_moo.load_model(path).state_dict()


def test_loss_is_optimized_and_latest_weights_are_written_despite_a_lower_psnr(quick_settings, tmp_path):
    model = sr_moo.train(ARCHITECTURE, out=tmp_path / "initial", **quick_settings | {"steps": 1}).path
    settings = quick_settings | {"loss": BrightnessLoss(0.5), "steps": 25, "learning_rate": 0.05}
    result = sr_moo.train(init=model, out=tmp_path / "model", **settings)
    assert result.best_step == 25 and result.psnr < result.curve[0][1]
    image = torch.tensor(make_photo() / 255, dtype=torch.float32).permute(2, 0, 1)[None]
    assert sr_moo.load_model(result.path)(image).mean() < 0.8 * image.mean()


def test_interrupted_training_rejects_changes_and_resumes_exactly(own_settings, tmp_path, monkeypatch):
    settings = own_settings | {"loss": compute_randomly_masked_loss, "out": tmp_path / "resumed"}
    save_checkpoint = retraining.Retraining._save

    def save_and_stop(self):
        save_checkpoint(self)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(retraining, "CHECKPOINT_SECONDS", 0)
        patch.setattr(retraining.Retraining, "_save", save_and_stop)
        sr_moo.train(ARCHITECTURE, **settings)
    for name, (value, message) in CHANGES.items():
        with pytest.raises(InputError, match=f"unfinished training with other settings: .*{message}"):
            sr_moo.train(ARCHITECTURE, **settings | {name: value})
    resumed = sr_moo.train(ARCHITECTURE, **settings)
    uninterrupted = sr_moo.train(ARCHITECTURE, **settings | {"out": tmp_path / "uninterrupted"})
    torch.testing.assert_close(read_weights(resumed.path), read_weights(uninterrupted.path), rtol=0, atol=0)


def test_fine_tuning_needs_the_degradation_function_again(own_settings, quick_settings, tmp_path):
    path = sr_moo.train(ARCHITECTURE, out=tmp_path / "model", **own_settings).path
    settings = quick_settings | {"init": path, "steps": 1, "out": tmp_path / "tuned"}
    with pytest.raises(InputError, match="Pass it again as degrade=function"):
        sr_moo.train(**settings)
    tuned = sr_moo.train(**settings, degrade=own_settings["degrade"])
    assert sr_moo.load_model(tuned.path).trained_for == sr_moo.load_model(path).trained_for


def test_each_change_gives_another_score_and_cache_key(own_settings, tmp_path):
    variants = [{}, {}, *({name: value} for name, (value, _) in CHANGES.items())]
    evaluators = [sr_moo.TorchEvaluator(**own_settings | variant, init="none") for variant in variants]
    keys = [EvaluationStore.open_cache(evaluator, tmp_path).evaluator for evaluator in evaluators]
    scores = [evaluator(ARCHITECTURE).psnr for evaluator in evaluators]
    for values in (keys, scores):
        assert values[0] == values[1] and len(set(values)) == 1 + len(CHANGES)


def test_pickled_problem_reloads_its_dataset(own_settings):
    problem = SRProblem(sr_moo.TorchEvaluator(**own_settings), workers=0)
    restored = pickle.loads(pickle.dumps(problem))
    assert restored.evaluator(ARCHITECTURE).psnr == problem.evaluator(ARCHITECTURE).psnr


NOTEBOOK_CELL = """
import threading
import numpy as np, torch
from helpers import make_photo

EPSILON = 1e-6

class Photos(torch.utils.data.Dataset):
    def __init__(self):
        self.lock = threading.Lock()  # cannot be pickled, like an open file
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return make_photo(index)

class Charbonnier(torch.nn.Module):
    def forward(self, output, target):
        return ((output - target) ** 2 + EPSILON).sqrt().mean()

def degrade(hr):
    return hr[::2, ::2] + np.random.normal(0, 0.02)

parts = {"train": Photos(), "loss": Charbonnier(), "degrade": degrade, "learning_rate": 0.001}
"""


def test_parts_defined_in_a_notebook_reach_worker_processes(cli, images, tmp_path):
    notebook = {"__name__": "__main__"}
    exec(NOTEBOOK_CELL, notebook)
    settings = {"space": SPACE, "population": 2, "generations": 1, "steps": 2, "batch": 1, "patch": 12, "threads": 1}
    settings |= {"val_crops": 1, "baselines": 0, "device": "cpu", **notebook["parts"]}
    scores = [
        sr_moo.search(out=tmp_path / f"run{count}", workers=count, **settings).history["psnr"] for count in (0, 1)
    ]
    assert scores[1].notna().all() and scores[1].equals(scores[0])
    notebook["EPSILON"] = 1e-4
    with pytest.raises(InputError, match="a run with other settings: recipe loss was 'custom:"):
        sr_moo.search(out=tmp_path / "run1", **settings)

    cli("upscale", tmp_path / "run1", images["val"], "--out", tmp_path / "large")
    error = cli("train", "--from", tmp_path / "run1", "--out", tmp_path / "model", status=2)
    assert "train was a Photos in Python" in error.output


def test_several_directories_in_options_and_study_files(cli, tmp_path):
    for index, name in enumerate("abcd"):
        save_with_pillow(make_photo(index), tmp_path / name / "image.png")
    study = {"train": ["a", "b"], "val": ["c", "d"], "steps": 1, "population": 2, "generations": 1, "baselines": 0}
    study |= {"learning_rate": 0.001, "patch": 12, "val_crops": 2, "workers": 0, "device": "cpu"}
    lines = [f"{key} = {json.dumps(value)}" for key, value in study.items()]
    lines += [f"space.{key} = {json.dumps(value)}" for key, value in SPACE.items()]
    (tmp_path / "study.toml").write_text("\n".join(lines))
    cli("search", tmp_path / "study.toml", "--out", tmp_path / "run")
    run_settings = sr_moo.load_run(tmp_path / "run").settings
    assert run_settings["training images"][:8] == run_settings["validation images"][:8] == "2 images"

    options = ["--out", tmp_path / "model", "--steps", 1, "--patch", 12, "--val-crops", 2]
    cli("train", "--from", tmp_path / "run", *options)
    directories = [f"--{split}={tmp_path / name}" for split in ("train", "val") for name in reversed(study[split])]
    architecture = sr_moo.load_model(tmp_path / "model").architecture
    assert "already holds a finished training" in cli("train", architecture, *directories, *options).output


def test_loss_digest_depends_on_gradients_only():
    losses = [nn.L1Loss(), nn.MSELoss(), nn.HuberLoss(delta=0.01), nn.HuberLoss(delta=0.011), BrightnessLoss(0.99)]
    digests = [str(CustomLoss(loss, 3, 24)) for loss in losses]
    assert len(set(digests)) == len(losses)
    assert str(CustomLoss(lambda output, target: (target - output).abs(), 3, 24)) == digests[0]
    assert digests[1] == "custom:c3a28427d254bc3f", "users' runs and checkpoints store this digest"


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.L1Loss, r"Pass L1Loss\(\)"),
        (nn.Conv2d(3, 3, 1), r"loss\(output, target\) failed on float32 CPU tensors of shape \(2, 3, 24, 24\)"),
        (lambda output, target: (output - target).abs().mean().item(), "must return a tensor, got a float"),
        (lambda output, target: (output.detach() - target).abs().mean(), "must be differentiable"),
        (lambda output, target: (output - target).sqrt().mean(), "must be finite"),
    ],
)
def test_invalid_loss_is_rejected_before_anything_is_written(loss, message, quick_settings, tmp_path):
    with pytest.raises(InputError, match=message):
        sr_moo.train(ARCHITECTURE, out=tmp_path / "model", loss=loss, **quick_settings)
    assert not list(tmp_path.iterdir())
