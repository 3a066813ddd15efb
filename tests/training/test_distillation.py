import json

import numpy as np
import pytest
import torch
from helpers import format_cli_options, make_photo, save_with_pillow
from PIL import Image

import sr_moo
from sr_moo import InputError
from sr_moo.data.dataset import load_images
from sr_moo.images import downscale, read_rgb
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.networks import build_network, save_model
from sr_moo.networks.model_file import compute_weights_digest
from sr_moo.training import patches, retraining
from sr_moo.training.distillation import Teacher

STUDENT = "L_2_3_8 width=8 frame=minimal"


def train_and_digest(out, **settings):
    result = sr_moo.train(STUDENT, out=out, verbose=False, **settings)
    return compute_weights_digest(sr_moo.load_model(result.path))


def distill(images, teacher="swift"):
    return Teacher(teacher, "cpu", ()).replace_targets(images, verbose=False)


def forbid_inference(patch):
    patch.setattr(TiledUpscaler, "__call__", lambda *_, **__: pytest.fail("The teacher ran."))


@pytest.fixture
def lr_only_settings(quick_settings, images, tmp_path):
    for path in images["train"].iterdir():
        save_with_pillow(downscale(read_rgb(path), 2), tmp_path / "inputs" / path.name)
    settings = {key: value for key, value in quick_settings.items() if key not in images}
    return settings | {"train_lr": tmp_path / "inputs"}


@pytest.mark.parametrize("channels", [1, 3])
def test_targets_equal_upscale_outputs(images, tmp_path, channels):
    originals = load_images(images["train"], images["val"], 2, 12, channels=channels)[0]
    before = [hr.copy() for _, hr in originals]
    lr, hr = next(iter(distill(originals)))
    Image.fromarray(lr.squeeze()).save(tmp_path / "small.png")
    sr_moo.upscale("swift", tmp_path / "small.png", tmp_path / "large.png", device="cpu")
    assert np.array_equal(hr[..., 0], read_rgb(tmp_path / "large.png")[..., 0]) and hr.shape == before[0].shape
    assert np.array_equal(lr, downscale(before[0], 2))
    assert all(np.array_equal(old, new) for old, (_, new) in zip(before, originals, strict=True))


def test_degradation_applies_to_student_inputs_but_not_teacher_inputs(images):
    clean, degraded = (load_images(images["train"], images["val"], 2, 12, degrade=name)[0] for name in (None, "noise"))
    distilled = distill(degraded)
    assert {hr.tobytes() for _, hr in distilled} == {hr.tobytes() for _, hr in distill(clean)}
    assert all(lr is None for lr, _ in distilled) and distilled.task.degrade == degraded.task.degrade


def test_outputs_are_cached_by_teacher_and_image(images, cache_directory, monkeypatch):
    originals = load_images(images["train"], images["val"], 2, 12)[0]
    expected = [hr.tobytes() for _, hr in distill(originals)]
    with monkeypatch.context() as patch:
        forbid_inference(patch)
        assert [hr.tobytes() for _, hr in distill(originals)] == expected
    entries = sorted(cache_directory.rglob("*.npy"))
    assert len(entries) == len(set(expected)) == 4
    entries[0].write_bytes(entries[0].read_bytes()[:200])
    entries[1].write_bytes(b"")
    assert [hr.tobytes() for _, hr in distill(originals)] == expected
    assert not {hr.tobytes() for _, hr in distill(originals, "brisk")} & set(expected)


def test_stale_device_copy_is_replaced_after_targets_are_appended(images):
    originals, device = load_images(images["train"], images["val"], 2, 12)[0], torch.device("cpu")
    uploaded = patches.upload_pixels(originals, device).clone()
    patches._device_copies[originals.pixels][device] = uploaded  # simulates the cached copy on a GPU
    assert patches.upload_pixels(originals, device) is uploaded
    distilled = distill(originals)
    assert np.array_equal(patches.upload_pixels(distilled, device), distilled.pixels.map_array())


def test_student_follows_teacher_and_is_validated_on_ground_truth(quick_settings, tmp_path):
    # This teacher scores about as bicubic does, which bounds its student's score.
    undertrained = sr_moo.train(STUDENT, out=tmp_path / "undertrained", verbose=False, **quick_settings | {"steps": 2})
    weak, strong = (
        sr_moo.train(STUDENT, out=tmp_path / name, teacher=teacher, verbose=False, **quick_settings | {"steps": 150})
        for name, teacher in (("weak", undertrained.path), ("strong", "swift"))
    )
    assert weak.bicubic_psnr == strong.bicubic_psnr and strong.psnr > weak.psnr + 0.5
    assert weak.teacher_psnr == pytest.approx(undertrained.psnr, abs=0.1) and strong.teacher_psnr > strong.psnr


@pytest.mark.parametrize("degrade", [None, "noise=25"])
def test_training_without_hr_images_reports_validation_against_teacher(
    lr_only_settings, images, cli, tmp_path, degrade
):
    settings = lr_only_settings | {"steps": 150} | ({"degrade": degrade} if degrade else {})
    output = cli(
        "train", STUDENT, "--teacher", "swift", "--out", tmp_path / "m", "--json", *format_cli_options(settings)
    )
    assert json.loads(output.stdout)["validated_against"] == "teacher" and "against the teacher" in output.stderr
    student, bicubic = (sr_moo.evaluate(name, images["val"], degrade=degrade) for name in (tmp_path / "m", "bicubic"))
    assert student.datasets[0].psnr > bicubic.datasets[0].psnr + 0.5


def test_second_student_uses_cached_teacher_outputs(quick_settings, lr_only_settings, tmp_path, monkeypatch):
    for index, settings in enumerate((quick_settings | {"steps": 2}, lr_only_settings | {"steps": 2})):
        first = train_and_digest(tmp_path / f"first-{index}", teacher="swift", **settings)
        with monkeypatch.context() as patch:
            forbid_inference(patch)
            assert train_and_digest(tmp_path / f"second-{index}", teacher="swift", **settings) == first


def test_distillation_resumes_exactly_and_only_with_same_teacher(quick_settings, tmp_path, monkeypatch):
    uninterrupted = train_and_digest(tmp_path / "uninterrupted", teacher="swift", **quick_settings)
    with monkeypatch.context() as patch:
        patch.setattr(retraining, "CHECKPOINT_SECONDS", -1)
        save_checkpoint = retraining.Retraining._save

        def save_and_stop(self):
            save_checkpoint(self)
            if self.trainer.step == 5:
                raise KeyboardInterrupt

        patch.setattr(retraining.Retraining, "_save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            train_and_digest(tmp_path / "interrupted", teacher="swift", **quick_settings)
        forbid_inference(patch)
        with pytest.raises(InputError, match="teacher was"):
            train_and_digest(tmp_path / "interrupted", teacher="brisk", **quick_settings)
    assert train_and_digest(tmp_path / "interrupted", teacher="swift", **quick_settings) == uninterrupted


def test_teacher_of_another_scale_is_rejected(quick_settings, cli, tmp_path):
    teacher = tmp_path / "teacher"
    save_model(build_network(STUDENT, 2), teacher)
    options = format_cli_options(quick_settings | {"teacher": teacher, "out": tmp_path / "m", "scale": 3})
    assert "is for x2" in cli("train", STUDENT, *options, status=2).stderr


def test_teacher_below_bicubic_on_paired_images_is_rejected(quick_settings, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(6):
        lr = downscale(make_photo(index), 2)
        noisy = (lr + rng.normal(0, 20, lr.shape)).clip(0, 255).astype(np.uint8)
        save_with_pillow(noisy, tmp_path / ("train" if index < 4 else "val") / f"{index}.png")
    with pytest.raises(InputError, match=r"teacher scores .* and bicubic"):
        train_and_digest(
            tmp_path / "m", teacher="swift", train_lr=tmp_path / "train", val_lr=tmp_path / "val", **quick_settings
        )


def test_teacher_file_is_never_overwritten(quick_settings, tmp_path):
    path = tmp_path / "teacher"
    before = train_and_digest(path, **quick_settings)
    with pytest.raises(InputError, match="is an input"):
        train_and_digest(path, teacher=path, overwrite=True, **quick_settings)
    assert compute_weights_digest(sr_moo.load_model(path)) == before
