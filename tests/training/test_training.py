import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import format_cli_options, make_photo, save_with_pillow, wait_until

import sr_moo
from sr_moo import InputError, TorchEvaluator
from sr_moo.data.dataset import load_images
from sr_moo.data.scale_augmentation import add_downscaled_copies
from sr_moo.images import downscale
from sr_moo.networks import SRNetwork
from sr_moo.training import loop, retraining
from sr_moo.training.initialization import build_initial_network
from sr_moo.training.losses import joint
from sr_moo.training.optimizers.loss_scale import LossScaler
from sr_moo.training.patches import PatchLoader
from sr_moo.training.recipes import RETRAINING_RECIPES, SEARCH_RECIPES, Recipe

CPU = torch.device("cpu")
ARCHITECTURE = "S_2_8_8 C_2_8_12_2 G_4_8_8 width=8"


@pytest.mark.parametrize("scale", [2, 3])
def test_patches_are_aligned_and_cover_all_eight_dihedral_transforms(images, scale):
    train, _ = load_images(images["train"], images["val"], scale, 12)
    batches = PatchLoader(train, Recipe(batch=64, patch=12, rate=1, schedule="constant"), 0, CPU)[300]
    lr, hr = ((batch * 255).round().byte().permute(0, 2, 3, 1).numpy() for batch in batches)
    windows = {
        image[top : top + 12, left : left + 12].tobytes()
        for image, _ in train
        for top, left in np.ndindex(len(image) - 11, image.shape[1] - 11)
    }
    transform_indices = set()
    for lr_patch, hr_patch in zip(lr, hr, strict=True):
        error = np.abs(downscale(hr_patch, scale) - lr_patch.astype(int))[2:-2, 2:-2]
        assert error.max() <= 3  # a transpose changes the order of rounding
        variants = [np.rot90(patch, rotation) for patch in (lr_patch, lr_patch[::-1]) for rotation in range(4)]
        transform_indices.add([variant.tobytes() in windows for variant in variants].index(True))
    assert len(transform_indices) == 8


@pytest.mark.parametrize(("by_area", "expected_fraction"), [(False, 0.5), (True, 0.9)])
def test_images_are_sampled_uniformly_or_by_area(images, tmp_path, by_area, expected_fraction):
    save_with_pillow(np.zeros((8, 8), np.uint8), tmp_path / "one-position.png")
    save_with_pillow(np.full((12, 12), 255, np.uint8), tmp_path / "nine-positions.png")
    train, _ = load_images(tmp_path, images["val"], 2, 4)
    recipe = Recipe(batch=2000, patch=4, rate=1, schedule="constant", by_area=by_area)
    assert PatchLoader(train, recipe, 0, CPU)[0][1].mean().item() == pytest.approx(expected_fraction, abs=0.03)


def test_scale_augmentation_applies_only_to_small_bicubic_sets(images, tmp_path, monkeypatch):
    train, _ = load_images(images["train"], images["val"], 2, 20)
    augmented = add_downscaled_copies(train, (0.8, 0.5), 20)
    assert Counter(lr.shape[:2] for lr, _ in augmented) == {(36, 40): 4, (29, 32): 4}
    assert all(np.array_equal(lr, downscale(hr, 2)) for lr, hr in augmented)

    for index in (0, 7):
        save_with_pillow(make_photo(index), tmp_path / f"HR/{index}.png")
        save_with_pillow(make_photo(index)[::2, ::2], tmp_path / f"LR/{index}.png")
    assert len(add_downscaled_copies(load_images(tmp_path, None, 2, 20)[0], (0.8,), 20)) == 1
    monkeypatch.setattr("sr_moo.data.scale_augmentation.MAX_AUGMENTED_PIXELS", 1000)
    assert len(add_downscaled_copies(train, (0.8,), 20)) == 4


def test_schedules_match_paper():
    weights = [joint.compute_last_block_weight(epoch, 60) for epoch in (0, 9, 10, 20, 39, 40, 59)]
    assert weights == [0.0625, 0.0625, 0.125, 0.25, 0.5, 1, 1]
    for steps in range(2, 200):
        step = joint.compute_credit_step(steps)
        assert joint.compute_last_block_weight(step - 1, steps) < 1 == joint.compute_last_block_weight(step, steps)
    paper = RETRAINING_RECIPES["paper"]
    assert (paper.rate, paper.batch, paper.patch) == (1e-4, 16, 64)
    multipliers = [paper.compute_learning_rate_multiplier(epoch, 1000) for epoch in (299, 300, 600, 999)]
    assert multipliers == [1, 0.5, 0.25, 0.125]


def test_joint_loss_samples_auxiliary_depth_uniformly(images):
    train, _ = load_images(images["train"], images["val"], 2, 8)
    network = SRNetwork("S_1_4_4 " * 4 + "width=4")
    trainer = loop.Trainer(network, train, replace(SEARCH_RECIPES["fast"], loss="l1"), 6000, 0, joint_loss=True)
    trainer._compute_model.unrolled = lambda image: (torch.arange(5.0), lambda fused: fused)
    loss_counts = Counter()
    for step in range(900):
        trainer.step = step
        _, last_block_weight, auxiliary_depth, _ = trainer._compute_step_scalars()
        loss = trainer._compute_joint_loss(None, torch.tensor(0.0), last_block_weight, auxiliary_depth)
        loss_counts[loss.item()] += 1
    assert sorted(loss_counts) == [4 / 16 + depth * 15 / 16 for depth in (1, 2, 3)]
    assert min(loss_counts.values()) > 250


def test_evaluator_learns_and_credits_sum_to_gain_over_depth_zero(quick_settings, monkeypatch):
    evaluator = TorchEvaluator(**quick_settings | {"steps": 150, "batch": 4})
    psnrs = {}
    compute_original = evaluator.crops.compute_scores_by_depth

    def record_scores(network, depths):
        psnrs[0] = compute_original(network, [0])[0]
        psnrs[1] = compute_original(network, [1])[0]
        psnrs[2] = evaluator.crops.compute_psnr(network)
        return compute_original(network, depths)

    monkeypatch.setattr(evaluator.crops, "compute_scores_by_depth", record_scores)
    evaluation = evaluator("S_2_16_16 G_2_16_16 width=16")
    assert evaluation.psnr > max(evaluator.bicubic_psnr + 0.7, psnrs[2])
    assert evaluation.credits == pytest.approx([psnrs[1] - psnrs[0], psnrs[2] - psnrs[1]], abs=1e-3)
    assert evaluation.credits[0] > 0


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_evaluation_depends_on_seed_and_not_on_order(quick_settings, recipe):
    evaluator = TorchEvaluator(**quick_settings, recipe=recipe)
    first = evaluator(ARCHITECTURE)
    evaluator("S_1_8_8")
    torch.manual_seed(99)
    assert evaluator(ARCHITECTURE) == first
    assert TorchEvaluator(**quick_settings, recipe=recipe, seed=1)(ARCHITECTURE).psnr != first.psnr


def test_divergence_and_out_of_memory_are_failures(quick_settings, monkeypatch):
    evaluation = TorchEvaluator(**quick_settings, recipe=replace(SEARCH_RECIPES["fast"], rate=1e3, muon_rate=1e3))(
        ARCHITECTURE
    )
    assert (evaluation.failure, evaluation.psnr) == ("diverged", None)
    monkeypatch.setattr(loop.Trainer, "iterate_until", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert TorchEvaluator(**quick_settings)(ARCHITECTURE).failure == "out of memory"


def test_workers_are_distributed_over_gpus_by_memory(quick_settings, monkeypatch):
    class FakeDeviceProperties:
        def __init__(self, device):
            self.total_memory = {"cuda:0": 80, "cuda:1": 7}[device] * 2**30

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("sr_moo.networks.devices._get_unavailable_reason", lambda index: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", FakeDeviceProperties)
    monkeypatch.setattr("sr_moo.training.evaluator.count_usable_cores", lambda: 16)
    evaluator = TorchEvaluator(**quick_settings | {"device": "auto"})
    assert Counter(evaluator.worker_devices(None)) == {"cuda:0": 2, "cuda:1": 1}
    assert [evaluator.group_size(devices) for devices in (["cuda:0"] * 2, ["cuda:0", "cuda:1"], ["cuda:1"] * 9)] == [
        8,
        2,
        1,
    ]
    devices = TorchEvaluator(**quick_settings | {"device": "cuda:1,cuda:0"}).worker_devices(3)
    assert devices == ["cuda:1", "cuda:0", "cuda:1"]
    assert TorchEvaluator(**quick_settings).worker_devices(None) == ["cpu"] * 16
    with pytest.raises(InputError, match="'cuda:2' is not available"):
        TorchEvaluator(**quick_settings | {"device": "cuda:2"}).worker_devices(None)


@pytest.mark.parametrize("half_dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("text", [ARCHITECTURE, "X_2_2_3_8 width=8 frame=minimal"])
def test_mixed_precision_matches_float32(quick_settings, monkeypatch, half_dtype, text):
    evaluator = TorchEvaluator(**quick_settings)
    psnrs = []
    for dtype in (None, half_dtype):
        network = build_initial_network(sr_moo.Architecture.parse(text), 2, evaluator.recipe, 0)
        monkeypatch.setattr(loop, "get_native_half_dtype", lambda _, dtype=dtype: dtype)
        trainer = loop.Trainer(network, evaluator.images, evaluator.recipe, 30, 0, joint_loss=True)
        trainer.run_until(30)
        psnrs.append(evaluator.crops.compute_psnr(network))
    assert psnrs[0] != psnrs[1] == pytest.approx(psnrs[0], abs=0.05)


def test_loss_scaler_skips_overflows_until_factor_reaches_one():
    scaler = LossScaler(torch.device("cpu"))
    assert scaler.unscale_and_update(torch.tensor([4096.0, -2048.0])).tolist() == [1, -0.5]
    outcomes = [scaler.unscale_and_update(torch.tensor([1, torch.inf]))[1].item() for _ in range(14)]
    assert outcomes == [0] * 13 + [torch.inf]


def has_equal_weights(first, second):
    pairs = zip(sr_moo.load_model(first).parameters(), sr_moo.load_model(second).parameters(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def test_killed_training_resumes_to_same_weights(quick_settings, tmp_path, cli):
    settings = quick_settings | {"steps": 450, "batch": 1}
    arguments = ["train", "S_1_8_8 width=8", *format_cli_options(settings), "--out", tmp_path / "killed"]
    with subprocess.Popen([sys.executable, "-m", "sr_moo", *arguments]) as process:
        wait_until((tmp_path / "killed.checkpoint").exists)
        process.kill()
    assert not (tmp_path / "killed").exists()
    assert "seed was 0 and is now 1" in cli(*arguments, "--seed", 1, status=2).stderr
    assert "from step 0 " not in cli(*arguments).stderr
    sr_moo.train("S_1_8_8 width=8", out=tmp_path / "uninterrupted", **settings)
    assert has_equal_weights(tmp_path / "killed", tmp_path / "uninterrupted")
    assert not (tmp_path / "killed.checkpoint").exists()


def test_best_validated_ema_weights_are_selected(quick_settings, tmp_path, monkeypatch):
    validated_weights = []

    def record_weights(_, network):
        validated_weights.append(network.tail[0].weight.clone())
        return {"psnr": [30, 32, 31][len(validated_weights) - 1]}

    monkeypatch.setattr(retraining, "MIN_VALIDATION_INTERVAL", 4)
    monkeypatch.setattr("sr_moo.training.validation.ValidationCrops.compute_scores", record_weights)
    result = sr_moo.train(ARCHITECTURE, out=tmp_path / "m", **quick_settings)
    assert (result.psnr, result.curve) == (32, [(4, 30), (8, 32), (12, 31)])
    selected = sr_moo.load_model(result.path).tail[0].weight
    assert [torch.equal(selected, weights) for weights in validated_weights] == [False, True, False]


def test_existing_model_is_replaced_only_with_overwrite(quick_settings, tmp_path, cli):
    arguments = ["train", ARCHITECTURE, *format_cli_options(quick_settings), "--out", tmp_path / "m", "--json"]
    first = json.loads(cli(*arguments).stdout)
    content = (tmp_path / "m").read_bytes()
    assert json.loads(cli(*arguments).stdout) == first
    assert "steps was 12 and is now 13" in cli(*arguments, "--steps", 13, status=2).stderr
    assert "is an input" in cli(*arguments, "--init", tmp_path / "m", "--overwrite", status=2).stderr
    assert (tmp_path / "m").read_bytes() == content
    cli(*arguments, "--steps", 13, "--overwrite")
    assert (tmp_path / "m").read_bytes() != content


@pytest.mark.parametrize("scale", [3, 4])
def test_init_transfers_x2_weights_to_another_scale(quick_settings, model, tmp_path, scale):
    result = sr_moo.train(init=model, scale=scale, out=tmp_path / "m", **quick_settings | {"steps": 1})
    new, old = sr_moo.load_model(result.path), sr_moo.load_model(model)
    assert new(torch.rand(1, 3, 4, 4)).shape == (1, 3, 4 * scale, 4 * scale)
    torch.testing.assert_close(new.blocks.state_dict(), old.blocks.state_dict(), atol=0.01, rtol=0)
    with pytest.raises(InputError, match="The initial model is"):
        sr_moo.train("S_1_8_8", init=model, out=tmp_path / "n", **quick_settings)


def test_late_divergence_keeps_best_weights_and_is_reported(quick_settings, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(retraining, "MIN_VALIDATION_INTERVAL", 4)
    monkeypatch.setattr(
        Recipe, "compute_learning_rate_multiplier", lambda _, step, steps: 1 if step < 5 else float("nan")
    )
    arguments = ["train", ARCHITECTURE, *format_cli_options(quick_settings), "--out", tmp_path / "m"]
    for _ in range(2):
        assert "diverged" in cli(*arguments, status=1).stderr
    assert sr_moo.load_model(tmp_path / "m")(torch.rand(1, 3, 4, 4)).isfinite().all()


def test_fine_tuning_that_diverges_before_any_checkpoint_keeps_the_initial_weights(
    model, quick_settings, tmp_path, monkeypatch, cli
):
    monkeypatch.setattr(Recipe, "compute_learning_rate_multiplier", lambda _, step, steps: float("nan"))
    arguments = ["train", "--init", model, *format_cli_options(quick_settings), "--out", tmp_path / "m"]
    assert "diverged" in cli(*arguments, status=1).stderr
    torch.testing.assert_close(*(sr_moo.load_model(path).blocks.state_dict() for path in (tmp_path / "m", model)))


def test_numpy_integers_are_accepted_as_settings(quick_settings):
    numbers = {"steps": 3, "seed": 1, "scale": 3, "batch": 2, "patch": 8}
    as_numpy = {name: np.int64(value) for name, value in numbers.items()}
    assert TorchEvaluator(**quick_settings | as_numpy)(ARCHITECTURE) == TorchEvaluator(**quick_settings | numbers)(
        ARCHITECTURE
    )


def test_network_without_image_skip_learns_flat_colors(quick_settings):
    evaluator = sr_moo.TorchEvaluator(**quick_settings)
    network = build_initial_network(sr_moo.Architecture.parse("S_2_16_16 skip=none"), 2, evaluator.recipe, 0)
    loop.Trainer(network, evaluator.images, evaluator.recipe, 100, 0).run_until(100)
    colors = torch.tensor([[0.7, 0.4, 0.3], [0.4, 0.4, 0.5]])[:, :, None, None]
    assert (network(colors.expand(-1, -1, 16, 16))[:, :, 8:24, 8:24] - colors).abs().mean() < 0.05
