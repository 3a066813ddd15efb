"""The pooled (H) and recursive (W) gated blocks, against references that are built from ordinary gated blocks."""

import numpy as np
import pytest
import torch
from helpers import make_photo
from scipy import ndimage
from torch.utils.flop_counter import FlopCounterMode

from sr_moo import Architecture, InputError
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.networks import SRNetwork, count_cost
from sr_moo.settings.study import build_study
from sr_moo.surrogate.feature_encoding import encode_choices

CHAIN = "X_1_2_3_8 H_2_2_3_16 W_2_2_3_8_2 H_1_2_5_8 width=8 frame=minimal"


def build_block(name, in_channels=4):
    return SRNetwork(f"{name} width={in_channels} frame=minimal").blocks[0].double().requires_grad_(False)


def copy_into_gated_block(block, name, in_channels=4):
    gated_block = build_block(name, in_channels)
    gated_block.load_state_dict(block.state_dict())
    return gated_block


@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 4), (6, 8), (7, 9)])
def test_pooled_block_matches_scipy_reference(height, width):
    block, features = build_block("H_2_2_3_4"), torch.randn(1, 4, height, width, dtype=torch.double)
    padded = np.pad(features[0].numpy(), [(0, 0), (0, height % 2), (0, width % 2)], "edge")
    pooled = torch.tensor(padded.reshape(4, -1, 2, padded.shape[2] // 2, 2).mean((2, 4)))[None]
    update = (copy_into_gated_block(block, "X_2_2_3_4")(pooled) - pooled).numpy()
    upsampled = ndimage.zoom(update, (1, 1, 2, 2), order=1, mode="nearest", grid_mode=True)
    torch.testing.assert_close(block(features), features + torch.tensor(upsampled)[..., :height, :width])


def test_recursive_block_applies_adapter_once_and_layers_repeatedly():
    block, features = build_block("W_2_2_3_6_3"), torch.randn(1, 4, 5, 7, dtype=torch.double)
    adapter, first, second = copy_into_gated_block(block, "X_2_2_3_6")
    torch.testing.assert_close(block(features), second(first(second(first(second(first(adapter(features))))))))


@pytest.mark.parametrize("name", ["H_2_2_3_4", "W_2_2_3_4_2"])
def test_block_with_zero_projections_is_identity(name):
    block, features = build_block(name), torch.randn(1, 4, 5, 7, dtype=torch.double)
    for layer in block:
        layer.narrow.weight.zero_()
    assert torch.equal(block(features), features)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.005), (torch.bfloat16, 0.03)])
def test_16_bit_output_is_near_float32_at_odd_size(dtype, tolerance):
    network, image = SRNetwork(CHAIN), torch.rand(1, 3, 7, 9, generator=torch.Generator().manual_seed(0))
    expected = network(image)
    torch.testing.assert_close(network.to(dtype)(image), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("scale", "frame"), [(1, "minimal"), (2, "minimal"), (3, "full"), (4, "minimal")])
def test_closed_form_cost_equals_fvcore_and_torch_counts(scale, frame):
    architecture = Architecture.parse(CHAIN.replace("minimal", frame))
    network, cost = SRNetwork(architecture, scale).requires_grad_(False), architecture.cost(scale)
    assert count_cost(network) == cost
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, 2, 2))
    upsampling_multi_adds = 4 * (16 + 8)  # per pixel, which only fvcore counts
    assert (counter.get_total_flops() // 8 + upsampling_multi_adds) * 1280 * 720 // scale**2 == cost.multi_adds
    assert Architecture.parse(str(architecture).lower()) == architecture


def test_tied_network_is_equivariant_at_even_size():
    network, image = SRNetwork(f"{CHAIN} symmetry=8"), torch.rand(1, 3, 6, 10)
    for transform in (lambda x: x.rot90(1, (2, 3)), lambda x: x.flip(3)):
        torch.testing.assert_close(network(transform(image)), transform(network(image)))
    unique_count = sum(tying.unique_parameter_count for tying in network.ties().values())
    assert network.architecture.trainable(2) == unique_count


def test_tiled_output_equals_untiled_output():
    network, image = SRNetwork(CHAIN), make_photo(0, 75, 83)
    assert np.abs(TiledUpscaler(network, 27)(image).astype(int) - TiledUpscaler(network)(image)).max() <= 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("H_4_16", "Expected H_layers_widening_kernel_out, like H_4_4_3_16"),
        ("W_2_4_3_16", "Expected W_layers_widening_kernel_out_recursion, like W_2_4_3_16_2"),
        ("W_2_4_3_16_1", "recursion must be from 2 to 16, got 1"),
    ],
)
def test_invalid_block_name_is_rejected(name, message):
    with pytest.raises(InputError, match=message):
        Architecture.parse(name)


def test_space_table_combines_choices():
    table = {"base": "light", "types": "HW", "layers": 2, "widening": 4, "kernel": 3, "recursion": [2, 4]}
    names = [config.name for config in build_study(None, {"space": table}).space.kinds]
    assert names == ["H_2_4_3_8", "W_2_4_3_8_2", "W_2_4_3_8_4"]


def test_surrogate_features_are_shared_within_a_block_type():
    configs = Architecture.parse("H_1_4_3_8 H_2_4_3_8 X_2_4_3_8 W_2_4_3_8_2").blocks
    pooled_shallow, pooled, gated, recursive = encode_choices(configs).toarray()
    distances = [np.linalg.norm(pooled_shallow - other) for other in (pooled, gated, recursive)]
    assert distances[0] < distances[1] < distances[2]
