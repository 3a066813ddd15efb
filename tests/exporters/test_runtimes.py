"""Parity of exported files with PyTorch in each deployment runtime."""

import sys
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from helpers import make_photo
from onnx import TensorProto, numpy_helper
from runtimes import LOADERS
from torch import nn
from torch.nn import functional

import sr_moo
from sr_moo.exporters.onnx.conv_roles import find_conv_roles
from sr_moo.exporters.onnx.quantization import convert_to_fp16, quantize_to_int8
from sr_moo.exporters.onnx.translation import build_onnx_feed, set_static_shapes
from sr_moo.inference.inference_model import InferenceModel
from sr_moo.networks import build_network


class Untraceable(nn.Module):
    """A custom block that needs torch's exporter, with each pattern that is rewritten for portability."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, width, 1)

    def forward(self, x):
        y = self.second(torch.rsqrt(self.first(x).clamp(min=0.5)))
        return x + functional.gelu(y)


CUSTOM_BLOCKS = [sr_moo.ModuleBlocks(Untraceable, out=[8])]
NETWORKS = {
    "custom": (sr_moo.Architecture.parse("Untraceable_8 width=8 frame=minimal", CUSTOM_BLOCKS), 2),
    "single": ("L_2_3_8 L_1_5_6 width=8 frame=minimal", 4),
    "gated": ("X_1_2_3_16 width=16 frame=minimal", 2),
    "recursive": ("W_1_2_3_16_2 width=16 frame=minimal", 2),
    "pooled gated": ("H_1_2_3_24 width=16 frame=minimal", 2),
    "unpooled": ("S_2_8_8 G_4_8_8 R_2_8_8 P_1_8 width=8 tail=muxout", 2),
    "pooled": ("C_2_8_8_2 B_1_8 M_1_8 width=8 tail=paper", 3),
    "hres": ("HRes width=16 depth=2", 2),  # SRes has a subset of its layers
}
POOLED_NAMES = "pooled", "pooled gated"
SIZES = (32, 48), (41, 37), (3, 5)
LEVEL = 1 / 255


@cache
def create_network(name):
    """Perturb the initial weights, so that no bias and no layer is zero."""
    network = build_network(*NETWORKS[name]).for_deployment()
    generator = torch.Generator().manual_seed(0)
    for parameter in network.requires_grad_(False).parameters():
        parameter += 0.02 * torch.randn(parameter.shape, generator=generator)
    return network


def create_inputs(name, size):
    image = torch.from_numpy(make_photo(0, *size)).permute(2, 0, 1)[None].contiguous() / 255
    generator = torch.Generator().manual_seed(0)
    _, *blank_noise = create_network(name).blank_inputs(*size)
    noise = [torch.randn(tensor.shape, generator=generator) for tensor in blank_noise]
    return [image, *noise]


@cache
@torch.no_grad()
def compute_expected_output(name, size):
    return InferenceModel(create_network(name))(*create_inputs(name, size)).numpy()


def assert_matches_pytorch(runtime, path, name, sizes, tolerance):
    run_network = LOADERS[runtime](path)
    for size in sizes:
        actual = run_network(*(tensor.numpy() for tensor in create_inputs(name, size)))
        np.testing.assert_allclose(actual, compute_expected_output(name, size), rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def export_once(tmp_path_factory):
    @cache
    def export_network(name):
        path = tmp_path_factory.mktemp("export") / "model.onnx"
        sr_moo.export(create_network(name), path)
        return path

    return export_network


@pytest.mark.parametrize("name", NETWORKS)
def test_every_runtime_matches_pytorch_at_dynamic_sizes(export_once, name, subtests):
    for runtime in LOADERS:
        # pnnx cannot convert a Slice that ends at another tensor's size.
        if runtime != "ncnn" or name not in POOLED_NAMES:
            with subtests.test(runtime):
                assert_matches_pytorch(runtime, export_once(name), name, SIZES, 0.01 * LEVEL)


@pytest.mark.parametrize("name", POOLED_NAMES)
def test_every_runtime_matches_pytorch_at_a_fixed_size(export_once, name, tmp_path, subtests):
    graph = set_static_shapes(onnx.load(export_once(name)), *SIZES[1], create_network(name).scale)
    path = tmp_path / "fixed.onnx"
    onnx.save(graph, path)
    for runtime in LOADERS:
        with subtests.test(runtime):
            assert_matches_pytorch(runtime, path, name, SIZES[1:2], 0.01 * LEVEL)


@pytest.mark.parametrize("name", ["single", "gated", "recursive", "pooled gated"])
def test_fp16_and_int8_files_give_the_same_image_in_every_runtime(export_once, name, tmp_path, subtests):
    """Exclude ncnn: it converts only float32 files, and reduces their precision with its own tools."""
    graph = onnx.load(export_once(name))
    conv_roles = find_conv_roles(InferenceModel(create_network(name)))
    feeds = [build_onnx_feed(create_inputs(name, size)) for size in SIZES]
    # Runtimes may round an activation differently in each call of a layer, and the recursive block has two calls.
    tolerance = 2 * LEVEL if name == "recursive" else LEVEL
    for precision, reduced_graph in {
        "fp16": convert_to_fp16(graph, conv_roles),
        "int8": quantize_to_int8(graph, conv_roles, feeds),
        "symmetric_int8": quantize_to_int8(graph, conv_roles, feeds, symmetric=True),
    }.items():
        path = tmp_path / f"{precision}.onnx"
        onnx.save(reduced_graph, path)
        run_reference, *other_runners = (LOADERS[runtime](path) for runtime in ("onnxruntime", "opencv", "openvino"))
        with subtests.test(precision):
            for size, feed in zip(SIZES, feeds, strict=True):
                expected = run_reference(feed["image"])
                assert np.abs(expected - compute_expected_output(name, size)).mean() < 2 * LEVEL
                for run_network in other_runners:
                    np.testing.assert_allclose(run_network(feed["image"]), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["single", "gated", "recursive", "pooled gated", "unpooled"])
def test_symmetric_int8_has_only_int8_zero_points_of_zero(export_once, name):
    feeds = [build_onnx_feed(create_inputs(name, SIZES[0]))]
    conv_roles = find_conv_roles(InferenceModel(create_network(name)))
    graph = quantize_to_int8(onnx.load(export_once(name)), conv_roles, feeds, symmetric=True).graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    zero_points = [initializers[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert {tensor.data_type for tensor in zero_points} == {TensorProto.INT8}
    assert not any(numpy_helper.to_array(tensor).any() for tensor in zero_points)


def test_openvino_is_imported_without_its_telemetry():
    assert "openvino" in sys.modules
    assert not [name for name in sys.modules if name.startswith(("openvino_telemetry", "openvino.tools.ovc."))]
