"""Effective filters and the `filters` command."""

import json

import numpy as np
import pytest
import torch
from helpers import make_photo, save_with_pillow

import sr_moo
from sr_moo import EffectiveFilters, InputError, load_model
from sr_moo.networks import SRNetwork, build_network, save_model
from sr_moo.reports.filter_view import find_flat_and_edge_pixels


def list_all_pixels(height, width):
    return [(x, y) for y in range(height) for x in range(width)]


@pytest.mark.parametrize(("scale", "options"), [(2, ""), (3, "tail=paper skip=none")])
def test_rows_match_columns_and_reproduce_the_output_as_in_theorem_1(scale, options):
    network = SRNetwork(f"S_2_4_4 C_1_4_8_2 G_2_4_4 width=4 {options}", scale).double()
    height, width, radius = 3, 4, 4
    image = np.random.default_rng(0).random((height, width, 3))
    filters = EffectiveFilters(network, image, radius)
    outputs = list_all_pixels(height * scale, width * scale)

    def align_to_image(window, x, y, scale):
        return window[:, :, (radius - y) * scale :, (radius - x) * scale :][:, :, : height * scale, : width * scale]

    inputs = list_all_pixels(height, width)
    columns = [
        align_to_image(window, x, y, scale) for window, (x, y) in zip(filters.columns(inputs), inputs, strict=True)
    ]
    rows = [
        align_to_image(window, x // scale, y // scale, 1)
        for window, (x, y) in zip(filters.rows(outputs), outputs, strict=True)
    ]
    matrix = np.transpose(rows, (0, 1, 3, 4, 2)).reshape(3 * len(outputs), -1)
    np.testing.assert_allclose(np.transpose(columns, (3, 4, 2, 0, 1)).reshape(matrix.shape), matrix, atol=1e-12)

    expected = network(torch.tensor(image).permute(2, 0, 1)[None])[0].permute(1, 2, 0).detach().numpy()
    np.testing.assert_allclose(matrix @ image.ravel() + filters.bias(outputs).ravel(), expected.ravel(), atol=1e-12)


def test_filters_of_a_local_crop_match_those_of_the_whole_image(model):
    image, at = make_photo(0, 90, 101), [(51, 43), (0, 89)]
    cropped, uncropped = EffectiveFilters(model, image), EffectiveFilters(load_model(model), image, radius=101)
    assert cropped.radius < 20
    for method, scale in (("columns", 2), ("rows", 1)):
        inner = slice((101 - cropped.radius) * scale, (102 + cropped.radius) * scale)
        np.testing.assert_allclose(
            getattr(cropped, method)(at), getattr(uncropped, method)(at)[..., inner, inner], atol=1e-3
        )
    np.testing.assert_allclose(cropped.bias(at), uncropped.bias(at), atol=1e-3)


def test_default_locations_are_a_flat_pixel_and_an_edge_pixel():
    image = np.zeros((40, 60, 3), np.uint8)
    image[:, 40:] = 200
    (flat_x, _), (edge_x, _) = find_flat_and_edge_pixels(image)
    assert flat_x < 33 and edge_x in (39, 40)
    assert find_flat_and_edge_pixels(image[:1, :1]) == [(0, 0)] * 2


def test_filters_command_validates_arguments_and_writes_a_png(model, tmp_path, cli):
    arguments = ["filters", model, save_with_pillow(make_photo(), tmp_path / "in.png"), "--out", tmp_path / "out.png"]
    assert "Keep X under 80 and Y under 72" in cli(*arguments, "--at", "80,3", status=2).stderr
    assert "like 40,25" in cli(*arguments, "--at", "3;4;5", status=2).stderr
    assert "is an input" in cli(*arguments[:-1], tmp_path / "in.png", "--overwrite", status=2).stderr
    assert json.loads(cli(*arguments, "--at", "79,3", "--at", "(5, 6)", "--json").stdout)["at"] == [[79, 3], [5, 6]]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "exists already" in cli(*arguments, status=2).stderr


def test_single_pair_is_rejected_as_a_list_of_locations(model):
    with pytest.raises(InputError, match="pairs of integers"):
        EffectiveFilters(model, make_photo()).columns((3, 4))


def test_seed_selects_the_noise_of_hres(tmp_path, cli):
    save_model(build_network("HRes"), tmp_path / "hres", {})
    source = save_with_pillow(make_photo(), tmp_path / "in.png")
    arguments = ["filters", tmp_path / "hres", source, "--at", "40,30", "--out"]
    for name, seed in (("default", []), ("0", ["--seed", 0]), ("1", ["--seed", 1])):
        cli(*arguments, tmp_path / f"{name}.png", *seed)
    default, first, second = ((tmp_path / f"{name}.png").read_bytes() for name in ("default", "0", "1"))
    assert default == first != second


@pytest.mark.parametrize("scale", [1, 2])
def test_single_channel_network_filters_each_channel_separately(tmp_path, scale):
    network = SRNetwork("L_1_3_4 width=4 frame=minimal channels=1", scale)
    l1_norms = np.abs(EffectiveFilters(network, make_photo()).columns([(9, 9)])[0]).sum((2, 3))
    assert np.array_equal(l1_norms > 0, np.eye(3))
    sr_moo.filters(network, save_with_pillow(make_photo(), tmp_path / "a.png"), tmp_path / "filters.png", at=[(9, 9)])
    assert (tmp_path / "filters.png").exists()
