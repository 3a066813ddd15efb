"""`train` with an initial model, with a budget, and its outputs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from helpers import make_photo, save_with_pillow

import sr_moo
from sr_moo import InputError
from sr_moo.images import downscale, read_rgb
from sr_moo.networks.model_file import compute_weights_digest, read_training_metadata
from sr_moo.training import job, loop, retraining

ARCHITECTURE = "L_1_3_8 width=8 frame=minimal"


@pytest.fixture
def train(quick_settings, tmp_path):
    def run_train(name, architecture=None, **overrides):
        return sr_moo.train(architecture, out=tmp_path / name, verbose=False, **quick_settings | overrides)

    return run_train


def interrupt_after_first_save(patch):
    save_checkpoint = retraining.Retraining._save

    def save_and_stop(self):
        save_checkpoint(self)
        raise KeyboardInterrupt

    patch.setattr(retraining, "CHECKPOINT_SECONDS", -1)
    patch.setattr(retraining.Retraining, "_save", save_and_stop)


def test_initial_weights_are_kept_if_training_does_not_improve_on_them(train, caplog):
    unstable_recipe = loop.Recipe(batch=2, patch=12, rate=3e-3, schedule="constant")
    result = train("worse", init="swift", recipe=unstable_recipe)
    (_, initial_psnr), (_, final_psnr) = result.curve
    assert final_psnr < initial_psnr == result.psnr and result.best_step == 0
    assert compute_weights_digest(sr_moo.load_model(result.path)) == compute_weights_digest(sr_moo.load_model("swift"))
    assert "did not improve on the initial weights" in caplog.text


def test_init_degradation_is_inherited_unless_overridden(train):
    first = train("first", ARCHITECTURE, degrade="jpeg", steps=1).path
    degradations = [
        sr_moo.load_model(train(f"second-{degrade}", init=first, degrade=degrade, steps=1).path).trained_for.degrade
        for degrade in (None, "noise=3", "none")
    ]
    assert [degradation and str(degradation) for degradation in degradations] == ["jpeg=30..90", "noise=3", None]


def test_val_lr_conflict_names_inherited_degradation(train, images, tmp_path):
    initial = train("initial", ARCHITECTURE, degrade="jpeg", steps=1).path
    val_lr = tmp_path / "val_lr"
    for path in images["val"].iterdir():
        save_with_pillow(downscale(read_rgb(path), 2), val_lr / path.name)
    with pytest.raises(InputError, match=r"init was trained for .*'jpeg=30\.\.90'.* inherits.*--degrade none"):
        train("tuned", init=initial, val_lr=val_lr)
    result = train("tuned", init=initial, val_lr=val_lr, degrade="none", steps=1)
    assert sr_moo.load_model(result.path).trained_for.degrade is None


def test_init_peak_is_inherited_unless_overridden(train, tmp_path):
    directory = tmp_path / "frames"
    directory.mkdir()
    for index in range(5):
        tifffile.imwrite(directory / f"{index}.tif", make_photo(index)[..., 1].astype(np.uint16) * 16)
    frames = {"train": directory, "val": None, "steps": 1}
    assert train("detected", ARCHITECTURE, **frames).peak == 4095
    full_range_model = train("full-range", ARCHITECTURE, peak=65535, **frames).path
    assert train("inherited", init=full_range_model, **frames).peak == 65535
    assert train("overridden", init=full_range_model, peak=4095, **frames).peak == 4095
    assert train("eight-bit", init=full_range_model, steps=1).peak is None


def test_continued_training_samples_new_patches_with_same_seed(train, monkeypatch):
    batches, take_step = [], loop.Trainer._take_step

    def record_batch(self, lr, *inputs):
        batches.append(lr.numpy().tobytes())
        return take_step(self, lr, *inputs)

    monkeypatch.setattr(loop.Trainer, "_take_step", record_batch)
    train("second", init=train("first", ARCHITECTURE).path)
    assert len(set(batches)) == len(batches) == 24


def test_smaller_network_inherits_evenly_spaced_layers():
    source = sr_moo.networks.build_network("X_5_2_3_8 width=8 frame=minimal", seed=1)
    network = sr_moo.networks.build_network("X_3_2_3_8 width=8 frame=minimal")
    job.inherit_weights(network, source)
    for layer, source_index in zip(network.blocks[0], (0, 2, 4), strict=True):  # the pointwise kernels are refitted
        torch.testing.assert_close(layer.spread.state_dict(), source.blocks[0][source_index].spread.state_dict())


def test_pruned_model_starts_above_bicubic_and_gets_a_higher_learning_rate(train):
    results = [
        train(name, architecture, init="swift", train=None, val=None, steps=1)
        for name, architecture in (("pruned", "L_3_3_12 width=12 frame=minimal"), ("intact", None))
    ]
    pruned, intact = (read_training_metadata(result.path) for result in results)
    assert results[0].curve[0][1] > results[0].bicubic_psnr + 0.3
    assert pruned["settings"]["recipe shampoo_rate"] > 3 * intact["settings"]["recipe shampoo_rate"]
    assert pruned["parent"] == intact["parent"] == "swift"


def test_init_of_another_scale_starts_above_bicubic(train):
    result = train("x3", init=sr_moo.space.pretrained.resolve_model_path("swift", 2), scale=3, steps=1)
    assert result.curve[0][1] > result.bicubic_psnr + 0.3


def test_budget_sets_steps_once_and_resume_keeps_them(train, monkeypatch):
    monkeypatch.setattr(job, "measure_throughput", lambda *_: (10.0, 0.0))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_save(patch)
        train("timed", ARCHITECTURE, steps=None, budget="20m")
    monkeypatch.setattr(job, "measure_throughput", lambda *_: pytest.fail("The speed was measured again."))
    with pytest.raises(InputError, match="budget was 1200"):
        train("timed", ARCHITECTURE, steps=None, budget="10m")
    result = train("timed", ARCHITECTURE, steps=None, budget="20m")
    steps = read_training_metadata(result.path)["settings"]["steps"]
    assert 100 < steps < 120 and result.curve[-1][0] == steps
    assert train("timed", ARCHITECTURE, steps=None, budget="20m") == result
    with pytest.raises(InputError, match="both set"):
        train("both", ARCHITECTURE, budget="20m")


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mapped files")
def test_resumed_checkpoint_is_not_memory_mapped_when_replaced(train, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_save(patch)
        train("mapped", ARCHITECTURE)
    mapped_files = []
    monkeypatch.setattr(
        retraining.Retraining, "_save", lambda _: mapped_files.append(Path("/proc/self/maps").read_text())
    )
    train("mapped", ARCHITECTURE)
    assert mapped_files and not any("mapped.checkpoint" in text for text in mapped_files)


@pytest.mark.parametrize("name", ["photos/1.png", "run/run.sqlite", "run/front.csv", "run/models/4.safetensors"])
def test_overwrite_never_replaces_image_or_run_file(train, quick_settings, tmp_path, name):
    shutil.copytree(quick_settings["train"], tmp_path / "photos")
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v2", tmp_path / "run")
    before = (tmp_path / name).read_bytes()
    with pytest.raises(InputError, match="never overwritten"):
        train(name, ARCHITECTURE, train=tmp_path / "photos", overwrite=True)
    assert (tmp_path / name).read_bytes() == before


def test_overwrite_replaces_previous_model_in_image_directory(train, quick_settings, tmp_path):
    shutil.copytree(quick_settings["train"], tmp_path / "photos")
    settings = {"train": tmp_path / "photos", "overwrite": True, "steps": 2}
    first, second = (train("photos/model", ARCHITECTURE, seed=seed, **settings) for seed in (0, 1))
    assert first.psnr != second.psnr
