"""Pruning and growing a trained network, and the selection of a parent."""

import pytest
import torch

from sr_moo import InputError
from sr_moo.data.sample_dataset import list_sample_pairs
from sr_moo.images import read_rgb
from sr_moo.networks import build_network, load_model
from sr_moo.networks.inheritance import chain
from sr_moo.networks.inheritance.channel_maps import resize_kernel
from sr_moo.networks.weight_inheritance import inherit_weights, resolve_target_architecture
from sr_moo.space import Architecture, parents
from sr_moo.space.pretrained import PRETRAINED_ARCHITECTURES

IMAGE = torch.tensor(read_rgb(list_sample_pairs("train")[0].hr)[80:124:2, 190:242:2]).permute(2, 0, 1)[None] / 255


def build_minimal(text, scale=2, seed=0):
    return build_network(text if "frame=" in text else f"{text} frame=minimal", scale, seed).eval()


def build_source(text, scale=2):
    """Build a network whose biases and gate shifts, which start at zero, are random too."""
    source, generator = build_minimal(text, scale), torch.Generator().manual_seed(0)
    tying = source.ties()
    for parameter in source.parameters():
        if parameter.ndim == 1:
            values = 0.05 * torch.randn(parameter.shape, generator=generator)
            parameter.data.copy_(tying[parameter].tie_tensor(values) if tying else values)
    return source


def derive_network(text, source, scale=None, seed=1):
    network = build_minimal(text, scale or source.scale, seed)
    inherit_weights(network, source)
    return network


@torch.no_grad()
def compute_relative_error(network, source):
    """Return the RMS difference of the outputs, relative to the RMS of what `source` adds to its image skip."""
    residual = source(IMAGE) - torch.nn.functional.interpolate(IMAGE, scale_factor=source.scale, mode="bicubic")
    return ((network(IMAGE) - source(IMAGE)).norm() / residual.norm()).item()


def assert_weights_are_tied(network):
    for parameter, tying in network.ties().items():
        assert torch.equal(parameter, tying.tie_tensor(parameter))


@pytest.mark.parametrize(
    ("source_text", "text"),
    [
        pytest.param("X_3_2_3_8 width=8", "X_1_2_3_8 X_2_2_3_8 width=8", id="regrouped"),
        pytest.param("X_2_2_3_8 X_1_2_3_8 width=8", "X_4_2_3_8 X_3_2_3_8 width=8", id="gated layers"),
        pytest.param("X_2_2_3_8 width=8", "X_1_2_3_8 H_2_2_3_8 X_1_2_3_8 width=8", id="pooled block"),
        pytest.param("X_2_2_3_8 width=8", "W_2_2_3_8_2 X_2_2_3_8 width=8", id="recursive block"),
        pytest.param("X_1_2_3_8 H_2_2_3_8 width=8", "X_2_2_3_8 H_3_4_5_8 width=8", id="pooled layers"),
        pytest.param("W_2_2_3_8_2 width=8", "W_3_4_5_8_2 width=8", id="recursive layers"),
        pytest.param("X_2_2_3_8 width=8", "X_2_4_3_8 width=8", id="twice the gates"),
        pytest.param("X_2_2_3_8 width=8", "X_2_7_3_8 width=8", id="3.5 times the gates"),
        pytest.param("X_2_2_3_8 width=8", "X_2_2_7_8 width=8", id="gated kernel"),
        pytest.param("X_2_3_3_8 width=8", "X_2_2_3_12 width=12", id="gated width"),
        pytest.param("X_2_2_3_8 width=8", "X_1_2_3_8 X_1_2_3_16 X_1_2_3_8 width=12", id="adapters"),
        pytest.param("X_1_2_3_8 X_1_2_3_4 width=6", "X_2_2_3_16 X_1_2_3_8 width=8", id="source adapters"),
        pytest.param("X_2_2_3_8 width=8", "X_2_2_3_8 R_2_4_8 B_1_8 width=8", id="other residual blocks"),
        pytest.param("X_1_2_3_8 B_1_8 width=8", "X_2_2_3_8 B_1_8 X_1_2_3_8 width=8", id="inherited other block"),
        pytest.param("L_1_1_8 L_2_3_6 width=8", "L_1_3_8 L_2_5_6 width=8", id="plain kernels"),
        pytest.param("L_1_1_8 L_2_3_6 width=8", "L_1_1_12 L_1_3_7 L_1_3_16 width=10", id="plain widths"),
        pytest.param("L_2_3_8 width=8", "L_1_3_8 X_2_2_3_12 L_1_3_8 width=8", id="gated in plain"),
        pytest.param("X_2_2_3_8 width=8 symmetry=8", "X_3_2_5_16 width=16 symmetry=8", id="symmetry 8"),
        pytest.param("X_1_2_3_16 width=16 symmetry=16", "X_2_4_3_16 width=32 symmetry=16", id="symmetry 16"),
        pytest.param("X_2_2_3_8 width=8 symmetry=8", "X_3_4_3_12 width=12 symmetry=4", id="lower symmetry"),
        pytest.param("L_2_3_4 width=4", "L_2_3_16 width=16 symmetry=4", id="higher symmetry"),
        pytest.param("X_1_2_3_8 width=8 tail=wide", "X_2_2_3_16 width=16 tail=wide", id="wide tail"),
        pytest.param("X_1_2_3_8 width=8 tail=muxout", "X_2_2_3_8 width=8 tail=muxout", id="muxout tail"),
        pytest.param("X_1_2_3_6 R_1_4_8 width=8 frame=full", "X_3_2_3_6 R_1_4_8 width=8 frame=full", id="full frame"),
    ],
)
def test_growing_preserves_the_function(source_text, text, request):
    source = build_source(source_text)
    network = derive_network(text, source)
    with torch.no_grad():
        expected = source(IMAGE)
        if request.node.callspec.id == "higher symmetry":  # the result is the source's self-ensemble
            rotated_outputs = [source(IMAGE.rot90(turns, (2, 3))).rot90(-turns, (2, 3)) for turns in range(4)]
            expected = torch.stack(rotated_outputs).mean(0)
        torch.testing.assert_close(network(IMAGE), expected, atol=2e-5, rtol=0)
    assert_weights_are_tied(network)


def test_added_plain_layer_preserves_non_negative_features():
    source = build_source("L_1_3_8 width=8")
    source.blocks[0][0].bias.data += 3
    assert compute_relative_error(derive_network("L_3_3_8 width=8", source), source) < 1e-5


@pytest.mark.parametrize(
    ("source_text", "text"), [("X_2_2_3_8 width=8", "X_2_3_3_8 width=8"), ("L_3_3_8 width=8", "L_4_3_8 width=8")]
)
def test_inexact_growing_nearly_preserves_the_function(source_text, text):
    source = build_source(source_text)
    assert compute_relative_error(derive_network(text, source), source) < 0.03


def test_every_new_weight_gets_a_gradient_within_two_steps():
    network = derive_network("X_3_5_5_12 H_1_2_3_12 width=12", build_source("X_2_2_3_8 width=8"))
    for _ in range(3):
        network.zero_grad()
        network(IMAGE).square().mean().backward()
        for parameter in network.parameters():
            parameter.data -= 0.1 * parameter.grad
    assert [name for name, parameter in network.named_parameters() if not parameter.grad.all()] == []


@pytest.mark.parametrize("symmetry", [1, 4])
@pytest.mark.parametrize(
    ("source_text", "text"), [("X_2_4_3_12", "X_2_2_3_12"), ("L_1_3_12 L_1_3_12", "L_1_3_8 L_1_3_12")]
)
def test_pruning_keeps_the_important_channels(source_text, text, symmetry):
    options = f"width=12 symmetry={symmetry}"
    source = build_source(f"{source_text} {options}")
    if text.startswith("L"):
        source.blocks[1][0].weight.data[:, :4] = 0
    else:
        for layer in source.blocks[0]:
            layer.narrow.weight.data[:, :12] = 0
    network = derive_network(f"{text} {options}", source)
    assert compute_relative_error(network, source) < 0.05
    assert_weights_are_tied(network)


@pytest.mark.parametrize(
    "text",
    [
        "X_3_4_3_16 width=16 symmetry=4",
        "X_5_3_3_16 width=16 symmetry=4",
        "X_5_4_3_12 width=12 symmetry=4",
        "X_5_4_3_16 width=16 symmetry=8",
        "X_2_4_3_16 X_2_3_5_16 width=16",
        "X_2_4_3_16 W_2_4_3_16_2 width=16 symmetry=4",
    ],
)
def test_refitting_recovers_much_of_what_pruning_loses(text, monkeypatch):
    source = load_model("pico")
    network = derive_network(text, source)
    monkeypatch.setattr(chain, "refit_convs", lambda *_: None)
    assert compute_relative_error(network, source) < 0.8 * compute_relative_error(derive_network(text, source), source)
    assert_weights_are_tied(network)


def test_pruned_weights_do_not_depend_on_the_seed():
    source = build_source("X_3_4_3_8 L_2_3_8 width=8")
    first, second = (derive_network("X_2_2_3_6 L_1_1_6 width=6", source, seed=seed) for seed in (1, 2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


def test_cropped_kernel_keeps_its_response_to_a_constant():
    weight = torch.rand(2, 3, 7, 7)
    cropped = resize_kernel(weight, 3)
    torch.testing.assert_close(cropped.sum((2, 3)), weight.sum((2, 3)))
    assert torch.equal(cropped[:, :, 1, 1], weight[:, :, 3, 3])


@torch.no_grad()
def test_tail_at_x1_averages_the_subpixels_in_grayscale():
    source, gray = build_source("X_2_2_3_8 width=8 symmetry=4 skip=none"), IMAGE[:, :1]
    network = derive_network("X_3_2_3_16 width=16 symmetry=4 skip=none channels=1", source, scale=1)
    pooled = torch.nn.functional.avg_pool2d(source(gray.expand(-1, 3, -1, -1)), 2)
    expected = torch.einsum("nchw,c->nhw", pooled, torch.tensor([0.299, 0.587, 0.114]))
    torch.testing.assert_close(network(gray)[:, 0], expected, atol=1e-4, rtol=0)
    assert_weights_are_tied(network)


@pytest.mark.parametrize("text", ["X_2_2_3_8", "L_2_3_8 frame=minimal", "X_2_2_3_8 frame=minimal skip=none", "SRes"])
def test_architecture_with_nothing_to_inherit_is_rejected(text):
    with pytest.raises(InputError, match="needs frame=minimal, the same skip, and a layer"):
        resolve_target_architecture(text, Architecture.parse("X_2_2_3_8 frame=minimal"), ())


@pytest.mark.parametrize("name", parents.list_pretrained_parents())
def test_pretrained_architecture_is_its_own_parent(name):
    assert parents.select_pretrained_parent(PRETRAINED_ARCHITECTURES[name]) == name


@pytest.mark.parametrize(
    ("text", "degrade", "expected"),
    [
        ("X_3_4_3_16 H_2_4_3_16 X_4_4_3_16 width=16 frame=minimal", None, "short"),
        ("X_8_4_3_16 width=16 frame=minimal", None, "long"),
        ("X_10_4_3_32 width=32 frame=minimal", "noise", "wide"),
        ("X_10_4_3_32 width=32 frame=minimal", "jpeg=50", "photo"),
        ("X_5_4_3_32 width=32 frame=minimal symmetry=8", None, "wide"),
        ("X_5_4_3_24 width=24 frame=minimal symmetry=4", None, "short"),
        ("L_9_3_24 frame=minimal", "jpeg", "plain"),
        ("X_5_4_3_16 width=16", None, None),
        ("B_2_16 width=16 frame=minimal", None, None),
    ],
)
def test_nearest_model_of_the_family_is_the_parent(text, degrade, expected, monkeypatch):
    architectures = {
        "short": "X_5_4_3_16 width=16 frame=minimal symmetry=4",
        "long": "X_10_4_3_16 width=16 frame=minimal symmetry=4",
        "wide": "X_10_4_3_32 width=32 frame=minimal symmetry=8",
        "plain": "L_5_3_16 width=16 frame=minimal",
        "photo": "X_10_4_3_32 width=32 frame=minimal symmetry=8",
    }
    monkeypatch.setattr(parents, "PRETRAINED_ARCHITECTURES", architectures)
    assert parents.select_pretrained_parent(text, degrade) == expected
