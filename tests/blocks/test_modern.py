"""The plain, blueprint-separable and modulation blocks."""

import numpy as np
import pytest
import torch
from helpers import FakeEvaluator, make_photo
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import sr_moo
from sr_moo import Architecture, InputError
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.layers.reparameterization import EdgeOrientedConv
from sr_moo.networks import SRNetwork, count_cost, save_model
from sr_moo.settings.study import build_study
from sr_moo.space import SPACES, ModernBlocks

CHAIN = "P_2_8 B_2_12 M_2_8 C_1_8_8_1 width=8"
ARCHITECTURES = st.builds(
    Architecture,
    st.lists(st.sampled_from(ModernBlocks(layers=(1, 3), out=(4, 12)).kinds()), min_size=1, max_size=3).map(tuple),
    width=st.just(4),
)


@pytest.fixture(scope="module")
def trained_model(quick_settings, tmp_path_factory):
    path = tmp_path_factory.mktemp("modern") / "model"
    return sr_moo.train(CHAIN, out=path, verbose=False, **quick_settings | {"steps": 120})


@settings(max_examples=10, derandomize=True, deadline=None)
@given(ARCHITECTURES, st.sampled_from([2, 3, 4]))
def test_closed_form_cost_equals_fvcore_count_of_deployed_network(architecture, scale):
    cost = architecture.cost(scale)
    traced_cost = count_cost(SRNetwork(architecture, scale))
    assert (cost.weights, cost.params) == (traced_cost.weights, traced_cost.params)
    # At x3 the traced input has 427 columns, while the closed form uses 1280 / 3.
    assert cost.multi_adds == pytest.approx(traced_cost.multi_adds, rel=1e-3 if scale == 3 else 0)


def test_merged_kernel_equals_sum_of_branch_outputs():
    layer, x = EdgeOrientedConv(4).double(), torch.rand(2, 4, 5, 6, dtype=torch.double)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    expected = layer.direct(x) + functional.conv2d(functional.conv2d(x, layer.widen), layer.narrow, padding=1)
    for index, taps in enumerate(layer.filters):
        mixed = functional.conv2d(x, layer.edges[:, index::3])
        expected = expected + functional.conv2d(mixed, taps.expand(4, 1, 3, 3), padding=1, groups=4)
    torch.testing.assert_close(layer(x), expected)


def test_reparameterization_preserves_output_and_matches_parameter_count(tmp_path):
    network, image = SRNetwork(CHAIN), torch.rand(1, 3, 9, 13)
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    expected = network(image)
    save_model(network, tmp_path / "model")
    loaded = sr_moo.load_model(tmp_path / "model")
    torch.testing.assert_close(loaded(image), expected)
    torch.testing.assert_close(network(image), expected)
    deployed_count = sum(parameter.numel() for parameter in loaded.parameters())
    training_count = sum(parameter.numel() for parameter in network.parameters())
    assert deployed_count == network.architecture.cost(2).params < training_count


def test_network_trains_fine_tunes_and_exports(trained_model, quick_settings, tmp_path):
    assert trained_model.psnr > trained_model.bicubic_psnr + 1
    settings = quick_settings | {"steps": 2}
    fine_tuned = sr_moo.train(init=trained_model.path, out=tmp_path / "fine_tuned", verbose=False, **settings)
    assert fine_tuned.psnr == pytest.approx(trained_model.psnr, abs=0.2)
    assert sr_moo.export(trained_model.path, tmp_path / "model.onnx").difference < 1e-5


@pytest.mark.parametrize("tile_size", [37, 70])
def test_tiled_output_equals_untiled_output(trained_model, tile_size):
    network, image = sr_moo.load_model(trained_model.path), make_photo(0, 131, 149)
    tiled = TiledUpscaler(network, tile_size)
    assert np.abs(tiled(image).astype(int) - TiledUpscaler(network)(image)).max() <= 1
    assert tiled.grid == 8 and tiled.overlap < 64


def test_effective_filters_equal_finite_difference_jacobian(trained_model):
    network, image = sr_moo.load_model(trained_model.path).double(), make_photo(0, 101, 117) / 255
    column = sr_moo.EffectiveFilters(network, image).columns([(75, 61)])[0, 1]
    perturbed = image.copy()
    perturbed[61, 75, 1] += 1e-7
    with torch.no_grad():
        before, after = (
            network(torch.tensor(pixels).permute(2, 0, 1)[None])[0].numpy() for pixels in (image, perturbed)
        )
    center = slice(column.shape[1] // 2 - 9, column.shape[1] // 2 + 9)
    np.testing.assert_allclose(column[:, center, center], (after - before)[:, 114:132, 142:160] / 1e-7, atol=1e-3)


def test_space_table_combines_modern_choices():
    def list_block_names(**table):
        return [block_config.name for block_config in build_study(None, {"space": table}).space.kinds]

    assert list_block_names(base="modern") == [block_config.name for block_config in SPACES["modern"].kinds]
    assert list_block_names(base="modern", layers=2, out=8) == ["P_2_8", "B_2_8", "M_2_8"]
    assert list_block_names(base="tiny", types="SP", layers=2, growth=8, out=8) == ["S_2_8_8", "P_2_8"]
    for table, message in [({"base": "modern", "growth": 8}, "no 'growth'"), ({"kinds": "M_1_10"}, "multiple of 4")]:
        with pytest.raises(InputError, match=message):
            list_block_names(**table)


def test_modern_search_satisfies_multi_adds_limit(tmp_path):
    class LayerCountEvaluator(FakeEvaluator):
        def evaluate(self, request):
            credits = [block_config.layers for block_config in request.architecture.blocks]
            return sr_moo.Evaluation(psnr=30 + sum(credits), credits=credits)

    result = sr_moo.search(
        out=tmp_path, evaluator=LayerCountEvaluator(), space="modern", max_multi_adds="20G", verbose=False
    )
    assert len(result.history) == 24 and result.history["multi_adds"].max() < 20e9
