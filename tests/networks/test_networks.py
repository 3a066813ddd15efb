import json
import pickle

import pytest
import safetensors.torch
import torch
from torch.nn import functional as F

from sr_moo import InputError, load_model
from sr_moo.layers.feature_buffer import ConcatenatedFeatures, PreallocatedFeatures
from sr_moo.networks import DenseBlock, SRNetwork, save_model
from sr_moo.space import DenseKind


def run_reference_block(block, config, x):
    """Run `block` as the paper describes it, with an explicit channel shuffle."""
    x0 = block.entry(x)
    features = [F.avg_pool2d(x0, 2) if config.type == "C" else x0]
    for i, layer in enumerate(block.layers, start=1):
        y, weight, groups = torch.cat(features, 1), layer.conv.weight, 1
        if config.type == "G":
            groups = [1, 2, 2, 4, 4, 4][i - 1]
            y = F.channel_shuffle(y.contiguous(), i)
            weight = F.channel_shuffle(weight.contiguous(), i)
        elif config.type != "R" and i > 1:
            y = layer.squeeze(y)
        for _ in range(config.recursion):
            y = F.relu(F.conv2d(y, weight, layer.conv.bias, padding=1, groups=groups))
        features.append(y)
    y = torch.cat(features, 1)
    y = block.exit(F.pixel_shuffle(y, 2) if config.type == "C" else y)
    if x.shape[1] == config.out:
        return y + x
    return y + (x0 if config.growth == config.out else block.projection(x))


@pytest.mark.parametrize(
    "name", ["R_3_8_12", "S_4_8_8", "S_2_12_16", "G_6_8_12", "G_4_24_16", "C_4_8_8_3", "C_2_16_12_1", "S_1_8_8"]
)
@pytest.mark.parametrize("features_class", [ConcatenatedFeatures, PreallocatedFeatures])
def test_dense_block_matches_reference_output_and_gradient(name, features_class):
    torch.manual_seed(0)
    config = DenseKind.parse(name)
    block = DenseBlock(config, 12).double()
    block.features_class = features_class
    x = torch.rand(2, 12, 6, 8, dtype=torch.double, requires_grad=True)
    actual, expected = block(x), run_reference_block(block, config, x)
    torch.testing.assert_close(actual, expected)
    inputs = [x, *block.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (actual, expected)))


def test_reconstruction_fuses_only_preceding_blocks():
    network = SRNetwork("S_2_8_12 G_2_8_16 C_2_8_8_1 width=8 skip=none")
    image = torch.rand(1, 3, 6, 6)
    shallow = network.first(image - 0.5)
    outputs = [network.second(shallow)]
    for block in network.blocks:
        outputs.append(block(outputs[-1]))
    for depth, actual in enumerate(network.reconstructions(image, range(4))):
        masked = torch.cat([output * (index < depth) for index, output in enumerate(outputs[1:])], 1)
        torch.testing.assert_close(actual, network.tail(network.blend(network.fusion(masked)) + shallow) + 0.5)


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("options", ["tail=lean", "tail=paper skip=none"])
def test_network_accepts_any_height_and_width(scale, options):
    network = SRNetwork(f"C_2_8_8_2 G_4_8_12 width=8 {options}", scale)
    for height, width in [(1, 1), (1, 6), (7, 1), (5, 9), (8, 4)]:
        assert network(torch.rand(2, 3, height, width)).shape == (2, 3, height * scale, width * scale)


def test_building_network_preserves_global_random_state():
    rng_state = torch.get_rng_state()
    first, same_seed, other_seed = (SRNetwork("S_2_8_8", seed=seed).blend.weight for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.equal(first, same_seed)
    assert not torch.equal(first, other_seed)


def test_model_file_round_trip(tmp_path):
    network = SRNetwork("G_4_8_12 C_2_8_8_2 width=8 tail=paper", 3, seed=5)
    save_model(network, tmp_path / "m")
    loaded, image = load_model(tmp_path / "m"), torch.rand(1, 3, 5, 7)
    assert (loaded.architecture, loaded.scale) == (network.architecture, 3)
    assert torch.equal(loaded(image), network(image))


def serialize_with_header(tensors=None, **overrides):
    header = {"version": 1, "architecture": "S_2_8_8", "scale": 2} | overrides
    return safetensors.torch.save(tensors or {"a": torch.zeros(1)}, {"sr-moo model": json.dumps(header)})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an sr-moo model"),
        (pickle.dumps({"weights": 1}), "not an sr-moo model"),
        (safetensors.torch.save({"a": torch.zeros(1)}), "not an sr-moo model"),
        (serialize_with_header()[:-2], "not an sr-moo model"),
        (serialize_with_header(), "do not match"),
        (serialize_with_header(architecture=7), "corrupt"),
        (serialize_with_header(version=2), "newer sr-moo"),
        (serialize_with_header(architecture="R_64_1024_1024"), "limit is 200,000,000"),
    ],
    ids=range(8),
)
def test_invalid_model_files_are_rejected(tmp_path, content, message):
    (tmp_path / "m").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "m")
