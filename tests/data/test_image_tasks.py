"""Tasks with 16-bit images, degradations, one channel or a scale of 1."""

import io

import numpy as np
import pytest
import torch
from helpers import make_photo, save_with_pillow
from PIL import Image
from scipy.ndimage import gaussian_filter

import sr_moo
from sr_moo import Architecture, InputError
from sr_moo.data.dataset import load_images
from sr_moo.data.dataset_layout import Pair
from sr_moo.data.degradation import FILTERS, PRESETS, Degradation
from sr_moo.data.pairs import read_examples, validate_pairs
from sr_moo.data.scale_augmentation import add_downscaled_copies
from sr_moo.data.task import ImageTask
from sr_moo.images import downscale, upscale_bicubic
from sr_moo.images.metrics import LUMA_WEIGHTS
from sr_moo.inference.whole_image_scorer import score_outputs
from sr_moo.networks import build_network, count_cost
from sr_moo.networks.model_file import read_training_metadata
from sr_moo.networks.weight_inheritance import inherit_weights
from sr_moo.training.patches import PatchLoader
from sr_moo.training.recipes import Recipe
from sr_moo.training.validation import ValidationCrops

create_rng = np.random.default_rng
TINY_ARCHITECTURE = "L_2_3_8 width=8 frame=minimal"


def make_grayscale(index, bits=8):
    return np.round(make_photo(index)[..., 1] / 255 * (2**bits - 1)).astype(np.uint8 if bits == 8 else np.uint16)


def save_grayscale_dataset(root, bits):
    for index in range(6):
        save_with_pillow(make_grayscale(index, bits), root / ("train" if index < 4 else "val") / f"{index}.png")
    return {"train": root / "train", "val": root / "val"}


def create_patch_loader(images, seed=0, batch=16):
    return PatchLoader(images, Recipe(batch=batch, patch=12, rate=1, schedule="constant"), seed, torch.device("cpu"))


def score_bicubic(path, **task):
    task = validate_pairs([Pair(path)], ImageTask(**task))
    (example,) = read_examples(Pair(path), task)
    return score_outputs([upscale_bicubic(example.lr, task.scale, example.peak)], [example], task.scale)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_high_bit_depth_scores_match_8_bits_and_follow_the_peak(tmp_path, bits):
    path_8_bit = save_with_pillow(make_grayscale(2), tmp_path / "8_bit.png")
    path_16_bit = save_with_pillow(make_grayscale(2, bits), tmp_path / "16_bit.tif")
    assert validate_pairs([Pair(path_8_bit), Pair(path_16_bit)], ImageTask()).peak == 2**bits - 1
    assert score_bicubic(path_16_bit)[0] == pytest.approx(score_bicubic(path_8_bit)[0], abs=0.1)
    assert score_bicubic(path_16_bit)[1] == pytest.approx(score_bicubic(path_8_bit)[1], abs=0.005)
    gain = 20 * np.log10(65535 / (2**bits - 1))
    assert score_bicubic(path_16_bit, peak=65535)[0] == pytest.approx(score_bicubic(path_16_bit)[0] + gain, abs=0.02)
    with pytest.raises(InputError, match=r"16_bit\.tif has values up to .* above the peak of 300"):
        score_bicubic(path_16_bit, peak=300)


def test_patches_preserve_16_bit_values_and_8_bit_images_are_stored_as_bytes(tmp_path, images):
    image_16_bit = create_rng(0).integers(4096, size=(24, 24), dtype=np.uint16)
    save_with_pillow(image_16_bit, tmp_path / "16_bit.png")
    save_with_pillow(make_photo(0, 24, 24), tmp_path / "color.png")
    train, val = load_images(tmp_path, images["val"], 2, 12)
    assert train.pixels.path.stat().st_size == 1.25 * (24 * 24 * (2 + 3) + len(val) * 72 * 80 * 3)
    expected = [np.sort(np.dstack([image_16_bit] * 3).ravel()) / 4095, np.sort(make_photo(0, 24, 24).ravel()) / 255]
    lr, hr = create_patch_loader(train)[0]
    matches = [[np.allclose(patch.flatten().sort().values, values, atol=1e-6) for values in expected] for patch in hr]
    assert np.any(matches, 1).all() and np.any(matches, 0).all() and lr.max() <= 1
    augmented = add_downscaled_copies(train, (0.8,), 8)
    assert [hr.dtype for _, hr in augmented][2:] == [hr.dtype for _, hr in train]


def test_overshoot_in_a_paired_lr_image_does_not_raise_the_peak(tmp_path):
    edges = np.where(make_grayscale(2) > 120, 4095, 0).astype(np.uint16)
    lr = downscale(edges, 2)
    pair = Pair(save_with_pillow(edges, tmp_path / "hr.png"), save_with_pillow(lr, tmp_path / "lr.png"))
    assert lr.max() > 4095 == validate_pairs([pair], ImageTask()).peak


def test_12_bit_training_matches_8_bit_and_the_model_records_the_peak(quick_settings, tmp_path):
    gains = {}
    for bits in (8, 12):
        directories = save_grayscale_dataset(tmp_path / str(bits), bits)
        save_with_pillow(make_grayscale(0, bits), directories["train"] / "0.png")
        for name in "123":
            (directories["train"] / f"{name}.png").unlink()  # so that both see the same patches
        (directories["val"] / "5.png").unlink()
        result = sr_moo.train(
            TINY_ARCHITECTURE,
            channels=1,
            out=tmp_path / f"m{bits}",
            verbose=False,
            **quick_settings | directories | {"steps": 60},
        )
        gains[result.peak] = result.psnr - result.bicubic_psnr
        assert sr_moo.load_model(result.path).trained_for == ImageTask(2, 1, peak=result.peak)
    assert gains[None] > 0.3 and gains[4095] == pytest.approx(gains[None], abs=0.15)
    with pytest.raises(InputError, match="peak was 4095 and is now 8191"):
        sr_moo.train(
            TINY_ARCHITECTURE,
            channels=1,
            peak=8191,
            out=result.path,
            verbose=False,
            **quick_settings | directories | {"steps": 60},
        )


@pytest.mark.parametrize(
    ("text", "canonical_text"),
    [
        *PRESETS.items(),
        ("JPEG = 40 .. 95, noise=0..5;blur=.5", "blur=0.5 noise=0..5 jpeg=40..95"),
        ("noise jpeg=75", "noise=2..15 jpeg=75"),
        ("noise,jpeg", "noise=2..15 jpeg=30..90"),
        ("photo blur=0 filter=lanczos, box", "filter=box,lanczos noise=0..5 jpeg=40..95"),
    ],
)
def test_degradation_text_has_a_canonical_form(text, canonical_text):
    assert str(Degradation.parse(text)) == canonical_text and Degradation.parse(canonical_text) == Degradation.parse(
        text
    )


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"degrade": "jpg"}, "Did you mean 'jpeg'"),
        ({"degrade": "jpeg=95..40"}, "from low to high"),
        ({"degrade": "jpeg=0"}, r"within 1\.\.100"),
        ({"degrade": "noise=nan"}, "must be a number or a range"),
        ({"degrade": "noise=1 noise=2"}, "given twice"),
        ({"degrade": "filter=lancos"}, "Did you mean 'lanczos'"),
        ({"degrade": " "}, "degrade must be one of"),
        ({"degrade": "jpeg", "train_lr": "lr"}, "not both"),
        ({"scale": 1}, "nothing to restore"),
        ({"scale": 1, "degrade": "filter=box"}, "nothing to restore"),
        ({"channels": 2}, "1 channel or 3"),
        ({"peak": 70_000}, "from 2 to 65,535"),
        ({"peak": 4095}, "all of these images have 8 bits"),
    ],
)
def test_invalid_task_is_rejected(images, task, message):
    with pytest.raises(InputError, match=message):
        load_images(**images | {"scale": 2, "patch": 8} | task)


@pytest.mark.parametrize("scale", [2, 3])
@pytest.mark.parametrize("name", FILTERS)
def test_blur_and_filters_match_scipy_and_pillow(name, scale):
    hr = make_photo(0, 96, 96)[..., 1]
    blurred = Image.fromarray(gaussian_filter(hr.astype(np.float32), 1.2))
    expected = np.asarray(blurred.resize((96 // scale,) * 2, Image.Resampling[name.upper()])).clip(0, 255)
    degrade = Degradation.parse(f"blur=1.2 filter={name}")
    full_lr = degrade(hr[..., None], scale, 255, create_rng(0))
    assert np.abs(full_lr[..., 0] - expected)[3:-3, 3:-3].max() < 0.51
    assert (
        np.abs(degrade(hr[..., None], scale, 255, create_rng(0), (1, 9, 8, 20)) - full_lr[1:9, 9:29].astype(int)).max()
        <= 1
    )


def test_jpeg_matches_pillow_and_noise_scales_with_the_peak():
    encoded = io.BytesIO()
    Image.fromarray(make_photo()).save(encoded, "JPEG", quality=35)
    assert np.array_equal(Degradation.parse("jpeg=35")(make_photo(), 1, 255, create_rng(0)), Image.open(encoded))
    noisy = Degradation.parse("noise=10")(np.full((100, 100, 1), 2000, np.uint16), 1, 4095, create_rng(0))
    assert noisy.std() == pytest.approx(10 / 255 * 4095, rel=0.03)


@pytest.mark.parametrize("scale", [1, 2, 3])
def test_degraded_patches_are_aligned_varied_and_reproducible(images, scale):
    def load_sets():
        return load_images(**images, scale=scale, patch=12, degrade="noise=1..4")

    (train, val), (reloaded_train, reloaded_val) = load_sets(), load_sets()
    lr, hr = create_patch_loader(train, batch=32)[70]
    clean = torch.nn.functional.interpolate(hr, 12, mode="bicubic", antialias=True).clamp(0, 1)
    sigmas = (255 * (lr - clean))[:, :, 2:-2, 2:-2].flatten(1).std(1)
    assert 0.5 < sigmas.min() < 2 and 3 < sigmas.max() < 4.7
    assert torch.equal(lr, create_patch_loader(reloaded_train, batch=32)[70][0])
    assert not any(
        torch.equal(lr, batch[0])
        for batch in (create_patch_loader(train, 1, 32)[70], create_patch_loader(train, 0, 32)[70 + 64])
    )
    assert np.array_equal(ValidationCrops(val, 3).lr, ValidationCrops(reloaded_val, 3).lr)


def test_scoring_degradation_depends_only_on_the_image_and_the_seed(tmp_path):
    first, renamed = (Pair(save_with_pillow(make_photo(), tmp_path / name)) for name in ("a.png", "b.bmp"))
    reference, renamed_lr, reseeded_lr = (
        read_examples(pair, ImageTask(degrade="photo"), seed)[0].lr
        for pair, seed in ((first, 0), (renamed, 0), (first, 1))
    )
    assert np.array_equal(reference, renamed_lr) and not np.array_equal(reference, reseeded_lr)


@pytest.mark.parametrize("has_paired_lr", [False, True])
def test_network_learns_to_denoise_at_x1(quick_settings, tmp_path, has_paired_lr):
    task = {"degrade": "noise=20"}
    if has_paired_lr:
        for index in range(6):
            save_with_pillow(make_photo(2 * index), tmp_path / f"HR/{index}.png")
            save_with_pillow(
                Degradation.parse("noise=20")(make_photo(2 * index), 1, 255, create_rng(index)),
                tmp_path / f"LR/{index}.png",
            )
        task = {"train": tmp_path, "val": None}
    result = sr_moo.train(
        TINY_ARCHITECTURE, scale=1, out=tmp_path / "m", verbose=False, **quick_settings | {"steps": 80} | task
    )
    # The input's own score: independent noise in three colors weighs 0.57 in luma.
    assert result.bicubic_psnr == pytest.approx(20 * np.log10(255 / (20 * 0.574)), abs=0.8)
    assert result.psnr > result.bicubic_psnr + 1.5
    assert read_training_metadata(result.path)["settings"].get("degrade") == task.get("degrade")
    assert sr_moo.load_model(result.path).trained_for == ImageTask(1, degrade=task.get("degrade"))


@pytest.mark.parametrize(("channels", "scale"), [(1, 1), (1, 3), (3, 1)])
@pytest.mark.parametrize(
    "text", [f"{TINY_ARCHITECTURE} symmetry=8", "S_2_8_8 width=8 tail=paper", "S_2_8_8 tail=muxout", "SRes width=8"]
)
def test_output_shapes_and_costs_match_for_each_task(text, channels, scale):
    network = build_network(f"{text} channels={channels}", scale)
    assert network(torch.rand(1, channels, 6, 7)).shape == (1, channels, 6 * scale, 7 * scale)
    assert count_cost(network) == network.architecture.cost(scale)
    weight_tying = network.ties()
    if weight_tying:
        assert sum(tying.unique_parameter_count for tying in weight_tying.values()) == network.architecture.trainable(
            scale
        )


@pytest.mark.parametrize("text", [f"{TINY_ARCHITECTURE} symmetry=8", "S_2_8_8 width=8 tail=wide", "SRes width=8"])
@pytest.mark.parametrize("channels", [(3, 1), (1, 3)])
def test_weight_inheritance_across_channel_counts_preserves_grayscale_outputs(text, channels):
    networks = [build_network(f"{text} channels={count}", seed=count) for count in channels]
    inherit_weights(*reversed(networks))
    image = torch.rand(1, 1, 8, 8)
    outputs = [network(image.repeat(1, network.channels, 1, 1)).movedim(1, -1) for network in networks]
    lumas = [output.expand(-1, -1, -1, 3).double() @ torch.tensor(LUMA_WEIGHTS) for output in outputs]
    torch.testing.assert_close(*lumas, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("token", "count"), [(" ", 100_000), (" ", 19_000), ("S_2_8_8 ", 100_000), ("RDN ", 4000)])
def test_oversized_architecture_text_is_rejected(token, count):
    with pytest.raises(InputError):
        Architecture.parse(token * count)


def test_fine_tuning_uses_a_higher_learning_rate_for_a_different_task(quick_settings, tmp_path):
    settings = quick_settings | {"train": None, "val": None, "val_crops": 8}  # photos, on which `swift` has converged
    learning_rates = []
    for task in ({}, {"degrade": "jpeg", "channels": 1}):
        result = sr_moo.train(init="swift", out=tmp_path / "m", overwrite=True, verbose=False, **settings | task)
        learning_rates.append(read_training_metadata(result.path)["settings"]["recipe shampoo_rate"])
    assert learning_rates[1] > 10 * learning_rates[0] and result.architecture.endswith("channels=1")
