"""The inference form of a network, symmetric padding and tiling."""

import numpy as np
import pytest
import torch
from helpers import TESTS_DIRECTORY, make_photo, save_with_pillow
from torch.nn import functional

import sr_moo
from sr_moo.images.reading import read_image
from sr_moo.inference import fused_gates, tiling, upscaling
from sr_moo.inference.inference_model import InferenceModel
from sr_moo.inference.symmetric_padding import ShallowMirror, pad_symmetric
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.networks import SRNetwork, build_network

PLAIN_ARCHITECTURE = "L_2_3_8 L_1_5_6 width=8 frame=minimal"


def build_perturbed_network(text, scale=2):
    """Build a network with nonzero biases, like a trained one."""
    network = build_network(text, scale).for_deployment()
    generator = torch.Generator().manual_seed(0)
    for parameter in network.requires_grad_(False).parameters():
        parameter += 0.02 * torch.randn(parameter.shape, generator=generator)
    return network


@pytest.mark.parametrize(
    ("text", "scale"),
    [
        (PLAIN_ARCHITECTURE, 2),
        ("L_1_1_5 width=8 frame=minimal", 3),
        (f"{PLAIN_ARCHITECTURE} skip=none", 4),
        (f"{PLAIN_ARCHITECTURE} channels=1", 1),
        (f"{PLAIN_ARCHITECTURE} tail=paper", 4),
        ("X_2_2_5_12 L_1_3_8 width=8 frame=minimal", 2),
        ("SRes", 3),
        ("HRes", 2),
    ],
)
def test_inference_model_matches_the_network_on_the_padded_image_with_and_without_tiles(text, scale):
    network = build_perturbed_network(text, scale)
    inference_model = InferenceModel(network)
    image = torch.rand(2, network.channels, 9, 14)
    margin = inference_model.margin
    with torch.no_grad():
        if inference_model.is_plain:
            mirrored = inference_model.body.mirror(image, [2] * 4)
            expected = network(functional.pad(mirrored, [margin - 2] * 4, "replicate"))
        else:
            expected = network(pad_symmetric(image, [margin] * 4))
        inner = slice(margin * scale, -margin * scale)
        torch.testing.assert_close(inference_model(image), expected[..., inner, inner], atol=1e-5, rtol=0)
    untiled, tiled = (TiledUpscaler(inference_model, tile)(make_photo(0, 35, 50)).astype(int) for tile in (99, 16))
    assert np.abs(untiled - tiled).max() <= 1


@pytest.mark.parametrize("size", [(1, 1), (1, 4), (2, 2), (5, 3)])
def test_symmetric_padding_matches_numpy(size):
    # Replicate padding would cost a well-trained model 0.1 dB on small images.
    image = torch.rand(2, 3, *size)
    expected = torch.from_numpy(np.pad(image, [(0, 0), (0, 0), (2, 2), (2, 2)], "symmetric"))
    torch.testing.assert_close(pad_symmetric(image, [2] * 4), expected)
    for pad in (pad_symmetric, ShallowMirror(3)):
        torch.testing.assert_close(pad(image, [2] * 4)[..., 2:-2], expected[..., 2:-2])
        torch.testing.assert_close(pad(image, [2] * 4)[..., 2:-2, :], expected[..., 2:-2, :])
        torch.testing.assert_close(pad(image, [1, 2, 0, 0]), expected[..., 2:-2, 1:])


@pytest.mark.parametrize("name", ["model-v1", "models/modern", "models/muxout", "models/sres"])
def test_released_model_has_no_border_artifacts_on_a_constant_image(name):
    network = sr_moo.load_model(TESTS_DIRECTORY / f"fixtures/{name}.safetensors").requires_grad_(False)
    flat = torch.tensor([0.1, 0.9, 0.4]).view(1, 3, 1, 1).expand(-1, -1, 96, 96)
    inner = slice(40 * network.scale, 56 * network.scale)
    expected = network(flat)[..., inner, inner]
    small_image = flat[..., :16, :16]
    assert (network(small_image) - expected).abs().max() > 0.5 / 255
    with torch.no_grad():
        assert (InferenceModel(network)(small_image) - expected).abs().max() < 0.1 / 255


def test_constant_image_gives_a_constant_output(model):
    upscaler = TiledUpscaler(sr_moo.load_model(model))
    for level in (0, 128, 255):
        assert np.abs(upscaler(np.full((20, 31, 3), level, np.uint8)).astype(int) - level).max() <= 1


def test_single_channel_model_upscales_each_channel_separately():
    upscaler, image = TiledUpscaler(build_perturbed_network(f"{PLAIN_ARCHITECTURE} channels=1")), make_photo()
    assert np.array_equal(upscaler(image), np.dstack([upscaler(image[..., [band]]) for band in range(3)]))


@pytest.mark.parametrize("max_in_memory_bytes", [0, 10**6])
def test_directory_logs_progress_and_maps_each_input_to_its_output(tmp_path, monkeypatch, caplog, max_in_memory_bytes):
    monkeypatch.setattr(tiling, "_MAX_IN_MEMORY_OUTPUT_BYTES", max_in_memory_bytes)
    monkeypatch.setattr(upscaling, "_PROGRESS_INTERVAL_SECONDS", 0)
    network = build_perturbed_network(PLAIN_ARCHITECTURE)
    images = {f"{index}.png": make_photo(index, 16, 32) for index in (0, 2, 3)}
    for name, image in images.items():
        save_with_pillow(image, tmp_path / "in" / name)
    (tmp_path / "in/1.png").write_bytes(b"nothing")
    with caplog.at_level("INFO", "sr_moo"):
        result = sr_moo.upscale(network, tmp_path / "in", tmp_path / "out", tile=16)
    assert [path.name for path in result.outputs] == list(images) and list(result.failed) == [tmp_path / "in/1.png"]
    for path in result.outputs:
        assert np.array_equal(read_image(path).color, TiledUpscaler(network, 16)(images[path.name]))
    assert f"[4/4] {tmp_path / 'in/3.png'}: 50%" in caplog.text


@pytest.mark.parametrize(("chain", "scale"), [("C_4_8_8_4 " * 4, 2), ("G_4_8_8 C_2_8_8_1 tail=paper", 3)])
def test_tiled_output_equals_untiled(chain, scale):
    network = SRNetwork(f"{chain} width=8", scale)
    with torch.no_grad():
        for name, weight in network.blocks.named_parameters():
            if name.endswith("conv.weight"):
                weight *= 2.6  # gives a larger effective receptive field than the initial weights do
    image = make_photo(0, 131, 301)
    untiled = TiledUpscaler(network, 1000)(image)
    tiled = TiledUpscaler(network, 70)
    assert np.abs(tiled(image).astype(int) - untiled).max() <= 1
    tiled.model.overlap = 2
    assert np.abs(tiled(image).astype(int) - untiled).max() > 1


@pytest.mark.parametrize("has_onednn", [True, False])
def test_fused_gated_layer_matches_the_trained_layer_for_any_shift(has_onednn, monkeypatch):
    monkeypatch.setattr(fused_gates, "_can_use_onednn", lambda x: has_onednn)
    layer = build_perturbed_network("X_1_2_3_8 width=8 frame=minimal").blocks[0][0]
    layer.shift[:] = torch.tensor([-500, -40, -3, -0.5, 0, 2, 40, 500])
    features = torch.randn(2, 8, 5, 7).contiguous(memory_format=torch.channels_last)
    features[0] = 0
    with torch.no_grad():
        torch.testing.assert_close(fused_gates.FusedGatedLayer(layer)(features), layer(features))
