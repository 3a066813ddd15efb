"""`evaluate` and the whole-image scorer."""

import csv
import io
import json

import numpy as np
import pytest
from helpers import make_photo, save_with_pillow

import sr_moo
from sr_moo import InputError
from sr_moo.data.pairs import Example
from sr_moo.images import downscale
from sr_moo.inference.whole_image_scorer import compute_mean_scores
from sr_moo.networks import build_network

BICUBIC_REFERENCE_SCORES = {
    2: [(33.673, 0.9303), (30.325, 0.8699)],
    3: [(30.403, 0.8689), (27.631, 0.7759)],
    4: [(28.429, 0.8111), (26.088, 0.7048)],
}


@pytest.mark.parametrize("scale", BICUBIC_REFERENCE_SCORES)
def test_bicubic_matches_the_reference_scores(research_data, cli, scale):
    output = cli("evaluate", "bicubic", research_data / "Set5", research_data / "Set14/HR", "--scale", scale, "--json")
    datasets = json.loads(output.stdout)["datasets"]
    assert [(dataset["name"], dataset["images"]) for dataset in datasets] == [("Set5", 5), ("Set14", 14)]
    for dataset, (psnr, ssim) in zip(datasets, BICUBIC_REFERENCE_SCORES[scale], strict=True):
        assert dataset["psnr"] == pytest.approx(psnr, abs=0.002)
        assert dataset["ssim"] == pytest.approx(ssim, abs=0.0002)


def test_model_score_equals_the_score_of_its_saved_pngs(model, tmp_path):
    ground_truths = {
        "color": make_photo(4, 71, 53),
        "gray": make_photo(5)[..., 1],
        "neutral": np.dstack([make_photo(6)[..., 0]] * 3),
    }
    for name, ground_truth in ground_truths.items():
        save_with_pillow(ground_truth, tmp_path / f"set/{name}.png")
        save_with_pillow(downscale(ground_truth, 2), tmp_path / f"lr/{name}x2.png")
    sr_moo.upscale(model, tmp_path / "lr", tmp_path / "outputs")
    model_scores = sr_moo.evaluate(model, tmp_path / "set").datasets
    assert model_scores == sr_moo.evaluate(tmp_path / "outputs", tmp_path / "set", scale=2).datasets
    assert model_scores[0].psnr > sr_moo.evaluate("bicubic", tmp_path / "set").datasets[0].psnr


def test_errors_name_the_invalid_scale_or_file(model, images, tmp_path):
    with pytest.raises(InputError, match="upscales by 2, not by 3"):
        sr_moo.evaluate(model, images["val"], scale=3)
    save_with_pillow(make_photo(4, 10, 40), tmp_path / "4.png")
    with pytest.raises(InputError, match=r"4\.png is too small"):
        sr_moo.evaluate("bicubic", tmp_path)
    with pytest.raises(InputError, match=r"5\.png has no paired image"):
        sr_moo.evaluate(tmp_path, images["val"], scale=2)
    save_with_pillow(make_photo(5), tmp_path / "5.png")
    with pytest.raises(InputError, match=r"4\.png is 40x10"):
        sr_moo.evaluate(tmp_path, images["val"], scale=2)


def test_tables_escape_names_and_show_the_published_rows(tmp_path, cli):
    save_with_pillow(make_photo(), tmp_path / "Set5" / "=1+a_b|<i>&.png")

    def render_table(format, option):
        return cli("evaluate", "bicubic", tmp_path / "Set5", "--format", format, option).stdout

    rows = list(csv.reader(io.StringIO(render_table("csv", "--by-image"))))
    assert rows[1][:2] == ["Set5", "'=1+a_b|<i>&.png"] and rows[1][2:] == rows[2][2:]
    assert r"=1+a\_b\|\<i\>\&.png" in render_table("markdown", "--by-image")
    assert r"a\_b" in render_table("latex", "--by-image") and r"\&.png" in render_table("latex", "--by-image")
    last_row = " ".join(render_table("text", "--published").splitlines()[-1].split())
    assert last_row == "x2 ESRN-V (published) 73.4 324 37.85/0.9600"


@pytest.mark.parametrize("model", ["bicubic", "swift"])
def test_flat_images_are_excluded_and_reported(tmp_path, model, cli):
    save_with_pillow(make_photo(), tmp_path / "photo.png")
    expected = sr_moo.evaluate(model, tmp_path).datasets[0].psnr
    white = np.full((72, 80, 3), 255, np.uint8)
    save_with_pillow(white, tmp_path / "white.png")
    white[30, 30] = 200
    save_with_pillow(white, tmp_path / "speck.png")
    result = cli("evaluate", model, tmp_path, "--json")
    (dataset,) = json.loads(result.stdout)["datasets"]
    assert (dataset["psnr"], dataset["images"], dataset["flat_images"]) == (expected, 1, ["speck.png", "white.png"])
    assert "speck.png, white.png" in result.stderr


def test_dataset_with_nothing_to_restore_is_rejected(tmp_path):
    save_with_pillow(np.full((72, 80, 3), 255, np.uint8), tmp_path / "flat/white.png")
    with pytest.raises(sr_moo.InputError, match=r"white\.png is flat"):
        sr_moo.evaluate("bicubic", tmp_path / "flat")


def test_input_equal_to_its_target_is_excluded(tmp_path):
    for name, lr_image in {"equal.png": make_photo(), "quantized.png": make_photo() // 16 * 16}.items():
        save_with_pillow(make_photo(), tmp_path / "hr" / name)
        save_with_pillow(lr_image, tmp_path / "lr" / name)
    scores = sr_moo.evaluate("bicubic", tmp_path / "hr", lr=tmp_path / "lr", scale=1)
    assert scores.datasets[0].flat_images == ["equal.png"]


def test_identity_model_at_scale_1_scores_like_its_input(tmp_path):
    save_with_pillow(make_photo(), tmp_path / "a.png")
    identity_network = build_network("L_2_3_8 L_1_5_6 width=8 frame=minimal", 1).requires_grad_(False)
    for parameter in identity_network.tail.parameters():
        parameter.zero_()
    scores = [
        sr_moo.evaluate(model, tmp_path, scale=1, degrade="noise=10").datasets
        for model in (identity_network, "bicubic")
    ]
    assert scores[0] == scores[1] and 28 < scores[0][0].psnr < 35
    with pytest.raises(InputError, match="nothing to restore"):
        sr_moo.evaluate(identity_network, tmp_path)


def test_degraded_score_is_reproducible_for_a_seed(images):
    def compute_psnr(**settings):
        return sr_moo.evaluate("bicubic", images["val"], **settings).datasets[0].psnr

    assert (
        compute_psnr()
        > compute_psnr(degrade="photo")
        == compute_psnr(degrade="photo")
        != compute_psnr(degrade="photo", seed=1)
    )


def test_16_bit_images_are_scored_against_the_reported_peak(model, tmp_path, cli):
    gray = make_photo()[..., 0]
    save_with_pillow(gray, tmp_path / "eight/a.png")
    save_with_pillow(np.rint(gray * (4095 / 255)).astype(np.uint16), tmp_path / "twelve/a.png")
    eight, twelve = sr_moo.evaluate(model, [tmp_path / "eight", tmp_path / "twelve"]).datasets
    assert (eight.peak, twelve.peak) == (None, 4095) and twelve.psnr == pytest.approx(eight.psnr, abs=0.15)
    detected, explicit = (
        sr_moo.evaluate("bicubic", tmp_path / "twelve", peak=peak).datasets[0] for peak in (None, 40950)
    )
    assert explicit.psnr == pytest.approx(detected.psnr + 20, abs=0.05)
    assert "(peak 5000)" in cli("evaluate", "bicubic", tmp_path / "twelve", "--peak", 5000).stdout


def test_transparent_pixels_are_ignored_and_mismatched_lr_images_are_reported(model, tmp_path):
    for hidden_value in (0, 255):
        image = np.dstack([make_photo(), np.full((72, 80), 255, np.uint8)])
        image[:, 40:] = hidden_value, hidden_value, hidden_value, 0
        save_with_pillow(image, tmp_path / f"alpha/{hidden_value}.png")
    black, white = sr_moo.evaluate(model, tmp_path / "alpha").datasets[0].by_image
    assert (black.psnr, black.ssim) == (white.psnr, white.ssim)
    save_with_pillow(make_photo(), tmp_path / "hr/a.png")
    save_with_pillow(downscale(make_photo(3), 2), tmp_path / "lr/a.png")
    with pytest.raises(InputError, match=r"do not match[\s\S]*lr/a\.png"):
        sr_moo.evaluate(model, tmp_path / "hr", lr=tmp_path / "lr")


def test_scorer_averages_mse_over_planes_and_psnr_over_images():
    def build_example(error):
        hr = np.full((24, 24, 1), 100, np.uint8)
        return Example(hr + error, hr, 255, None)

    images = [[build_example(1), build_example(7)], [build_example(10)]]
    rms_luma_errors = np.array([5, 10]) * 219 / 255
    expected = np.mean(20 * np.log10(255 / rms_luma_errors))
    assert compute_mean_scores(lambda example: example.lr, images, 1) == {"psnr": pytest.approx(expected)}
    assert compute_mean_scores(lambda example: example.hr, images, 1, with_ssim=True) == {"psnr": 100, "ssim": 1}
