"""Outliers in 16-bit images do not affect the detected peak, and are clipped to it."""

import numpy as np
import pytest
from helpers import make_photo, save_with_pillow
from scipy.ndimage import gaussian_filter

import sr_moo
from sr_moo import InputError
from sr_moo.data.dataset import load_images
from sr_moo.images import downscale, psnr
from sr_moo.images.peaks import detect_peak


def make_frame(index=2, defect=None, value=65535):
    frame = make_photo(index, 128, 128)[..., 1].astype(np.uint16) * 16
    if defect is not None:
        frame[defect] = value
    return frame


def save_frames(directory, defect=None, value=65535):
    save_with_pillow(make_frame(2, defect, value), directory / "0.png")
    save_with_pillow(make_frame(14), directory / "1.png")
    return directory


def evaluate_bicubic(directory, **options):
    dataset = sr_moo.evaluate("bicubic", directory, **options).datasets[0]
    return dataset.peak, dataset.psnr, dataset.ssim


@pytest.mark.parametrize("value", [16383, 65535])
@pytest.mark.parametrize("defect", [(0, 0), (60, 127), np.s_[:2, :2], np.s_[50:52, 50:52], np.s_[::40, ::40]])
def test_hot_pixels_do_not_raise_the_peak(defect, value):
    frame = make_frame(2, defect, value)
    assert detect_peak(frame) == detect_peak(np.dstack([frame] * 3)) == 4095
    assert detect_peak(frame, preferred_peak=5000) == 5000


def test_stars_highlights_and_sparse_points_raise_the_peak():
    points = np.zeros((128, 128))
    points[60, 60] = 1
    star = gaussian_filter(points, 0.8)
    for signal in (
        make_frame() // 16 + 5000 * star / star.max(),
        make_frame(2, np.s_[60:63, 60:63], 9000),
        9000 * points,
    ):
        assert detect_peak(signal.astype(np.uint16), preferred_peak=4095) == 16383


@pytest.mark.parametrize(("defect", "peak"), [((60, 60), None), ((60, 60), 4095), (np.s_[:, 60], 4095)])
@pytest.mark.parametrize("degrade", [None, "blur"])
def test_outliers_load_and_score_as_white_pixels(tmp_path, images, caplog, defect, peak, degrade):
    white_directory, hot_directory = (
        save_frames(tmp_path / "white", defect, 4095),
        save_frames(tmp_path / "hot", defect),
    )
    task = {"peak": peak, "degrade": degrade}
    expected_scores = evaluate_bicubic(white_directory, **task)
    assert expected_scores[0] == 4095 and "Clipped" not in caplog.text
    assert evaluate_bicubic(hot_directory, **task) == expected_scores
    assert "Clipped outliers above the peak of 4095 in 1 image" in caplog.text
    expected, actual = (
        load_images(images["val"], directory, 2, 16, **task)[1] for directory in (white_directory, hot_directory)
    )
    assert (actual.task, actual.fingerprint) == (expected.task, expected.fingerprint)
    assert np.array_equal(actual.pixels.map_array(), expected.pixels.map_array())


def test_peak_that_clips_more_than_outliers_is_rejected(tmp_path, images):
    save_frames(tmp_path, np.s_[:, 60:63])
    with pytest.raises(InputError, match=r"0\.png has values up to 65535, and 2\.3% .* above the peak of 4095"):
        load_images(tmp_path, images["val"], 2, 16, peak=4095)


@pytest.mark.parametrize("hot_file", ["HR", "LR", "both"])
def test_outlier_in_a_pair_neither_raises_the_peak_nor_fails_the_alignment_check(tmp_path, hot_file):
    hr = make_frame(2, None if hot_file == "LR" else (60, 60))
    lr = downscale(hr if hot_file == "both" else make_frame(), 2)
    if hot_file == "LR":
        lr[30, 30] = 65535
    save_with_pillow(hr, tmp_path / "HR/0.png")
    save_with_pillow(lr, tmp_path / "LR/0.png")
    assert evaluate_bicubic(tmp_path)[0] == 4095


def test_psnr_of_arrays_clips_outliers():
    output, hot, white = (
        frame[..., None] for frame in (make_frame() // 2, make_frame(2, (60, 60)), make_frame(2, (60, 60), 4095))
    )
    assert psnr(output, hot, 2) == psnr(output, white, 2, peak=4095)


@pytest.mark.parametrize(("defect", "peak"), [((60, 60), None), (np.s_[:, 60], 4095)])
def test_outliers_are_upscaled_as_white_pixels(tmp_path, defect, peak):
    outputs = []
    for value in (4095, 65535):
        source = save_with_pillow(make_frame(2, defect, value), tmp_path / f"{value}.png")
        outputs += sr_moo.upscale("swift", source, tmp_path / f"{value}-large.png", peak=peak).outputs
    assert outputs[0].read_bytes() == outputs[1].read_bytes()


def test_outputs_with_a_different_value_range_are_rejected(tmp_path):
    save_with_pillow(make_frame(), tmp_path / "ground_truth/0.png")
    save_with_pillow(make_frame() * 16, tmp_path / "outputs/0.png")
    with pytest.raises(InputError, match=r"but the peak of .* is 4095"):
        sr_moo.evaluate(tmp_path / "outputs", tmp_path / "ground_truth", scale=2)
