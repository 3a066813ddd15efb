"""A user's function as the degradation."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from helpers import make_photo, save_with_pillow
from PIL import Image
from scipy.ndimage import gaussian_filter

from sr_moo import InputError
from sr_moo.data.dataset import load_images
from sr_moo.data.task import ImageTask
from sr_moo.training.patches import PatchLoader
from sr_moo.training.recipes import SEARCH_RECIPES


def average_pixels(hr, scale=2):
    return hr.reshape(len(hr) // scale, scale, -1, scale, hr.shape[2]).mean(axis=(1, 3))


def add_noise(hr, rng, sigma=0.02, probability=1):
    lr = average_pixels(hr)
    return lr + rng.normal(0, sigma, lr.shape) * (rng.random() < probability)


def compute_digest(function):
    return str(ImageTask(degrade=function).degrade)


@pytest.mark.parametrize(
    "function",
    [
        lambda hr, scale: average_pixels(hr, scale),
        lambda hr: torch.nn.functional.avg_pool2d(torch.from_numpy(hr).permute(2, 0, 1), 3),
        lambda hr, scale: Image.fromarray(np.rint(hr * 255).astype(np.uint8)).reduce(scale),
    ],
)
def test_function_may_return_an_array_a_tensor_or_a_pillow_image(function):
    hr = make_photo(0, 72, 81)
    lr = ImageTask(3, degrade=function).degrade(hr, 3, 255, np.random.default_rng(0))
    assert lr.dtype == np.uint8
    np.testing.assert_allclose(lr, np.asarray(Image.fromarray(hr).reduce(3)).astype(int), atol=1)


@pytest.mark.parametrize("window", [(0, 0, 10, 12), (13, 11, 9, 9), (26, 28, 10, 12)])
def test_window_equals_that_region_of_the_whole_image(window):
    degrade = ImageTask(degrade=lambda hr: average_pixels(gaussian_filter(hr, (3, 3, 0)))).degrade
    hr, rng = make_photo(), np.random.default_rng(0)
    top, left, height, width = window
    expected = degrade(hr, 2, 255, rng)[top : top + height, left : left + width]
    np.testing.assert_array_equal(degrade(hr, 2, 255, rng, window), expected)


def test_patches_of_gray_images_get_the_colors_that_the_function_returns(tmp_path):
    for index in range(3):
        save_with_pillow(make_photo(index)[..., 1], tmp_path / f"{index}.png")
    gains = np.array([1, 0.5, 0.25], np.float32)
    images, _ = load_images(tmp_path, None, 2, 32, degrade=lambda hr: average_pixels(hr) * gains)
    lr, hr = PatchLoader(images, SEARCH_RECIPES["fast"], 0, torch.device("cpu"))[0]
    expected = torch.nn.functional.avg_pool2d(hr, 2) * torch.tensor(gains).view(3, 1, 1)
    torch.testing.assert_close(lr, expected, atol=0.51 / 255, rtol=0)


def test_global_generators_are_seeded_for_each_call():
    def add_global_noise(hr):
        return average_pixels(hr) + 0.1 * (random.random() - np.random.random() + torch.rand(()).item())

    degrade = ImageTask(degrade=add_global_noise).degrade
    first, repeated, other = (degrade(make_photo(), 2, 255, np.random.default_rng(seed)) for seed in (0, 0, 1))
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


def test_digest_depends_on_behavior_only():
    variants = [{}, {"sigma": 0.0202}, {"probability": 0.9}, {"sigma": 0}]
    digests = [compute_digest(partial(add_noise, **keywords)) for keywords in variants]
    assert len(set(digests)) == len(variants)
    assert compute_digest(lambda image, rng: add_noise(image, rng).astype(np.float32)) == digests[0]
    assert digests[0] == "custom:d09b319c5c8f155b", "users' runs and checkpoints store this digest"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda hr: hr, r"expected \(32, 32, 3\) at scale=2. The function must also downscale"),
        (lambda hr: average_pixels(hr) * 255, "divide values of up to 255"),
        (lambda hr: average_pixels(hr) * np.nan, "not finite"),
        (lambda hr: None, "got a NoneType"),
        (lambda hr: hr.convert("RGB"), r"failed on a float32 array of shape \(64, 64, 3\): AttributeError"),
        (lambda hr: add_noise(hr, np.random.default_rng()), "a parameter named rng"),
    ],
)
def test_invalid_function_is_rejected(function, message):
    with pytest.raises(InputError, match=message):
        ImageTask(degrade=function)


def test_identity_function_has_nothing_to_restore(images):
    with pytest.raises(InputError, match="nothing to restore"):
        load_images(**images, scale=1, patch=12, degrade=lambda hr: hr)
