from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import sr_moo
from sr_moo.exporters.onnx.latency import build_timed_graph
from sr_moo.exporters.onnx.tracing import trace_module
from sr_moo.exporters.onnx.translation import (
    INPUT_NAMES,
    OUTPUT_NAME,
    build_onnx_feed,
    build_onnx_graph,
    capture_program,
    translate_network,
)
from sr_moo.inference.inference_model import InferenceModel
from sr_moo.inference.onnx_model import create_onnx_session
from sr_moo.networks import SRNetwork, build_network
from sr_moo.space.output_size import OutputSize


class Norm(nn.RMSNorm):
    def __init__(self, width):
        super().__init__(width)

    def forward(self, x):
        return x + super().forward(x.movedim(1, -1)).movedim(-1, 1)


class MixedOperators(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, 2 * width, 3, padding=1, padding_mode="replicate", groups=width, bias=False)

    def forward(self, x):
        a, b = self.conv(x).chunk(2, 1)
        y = functional.leaky_relu(a * (a * a).mean(1, keepdim=True).add(0.1).rsqrt(), 0.1) * b.sigmoid()
        coarse = functional.avg_pool2d(y, 3, ceil_mode=True)
        return y + functional.interpolate(coarse, size=x.shape[2:], mode="bilinear")


class InPlaceWrite(nn.Module):
    def __init__(self, width):
        super().__init__()

    def forward(self, x):
        y = 2 * x
        y[:, :2] = x[:, 2:4]
        return y


BLOCKS = [sr_moo.ModuleBlocks(module_type, out=[8, 12]) for module_type in (Norm, MixedOperators, InPlaceWrite)]


def build_deployment_network(text, scale=2):
    architecture = text if text == "HRes" else sr_moo.Architecture.parse(text, BLOCKS)
    return build_network(architecture, scale).for_deployment()


def assert_graph_matches_network(network, content, *sizes):
    session = create_onnx_session(content, threads=1)
    model = InferenceModel(network)
    for size in sizes:
        inputs = [torch.rand_like(tensor) for tensor in model.blank_inputs(*size)]
        actual = session.run(None, build_onnx_feed(inputs))[0]
        np.testing.assert_allclose(actual, model(*inputs).detach(), atol=1e-4)


@pytest.mark.parametrize(("scale", "macro_options"), [(2, "tail=lean"), (3, "tail=lean"), (4, "tail=paper skip=none")])
def test_exported_graph_accepts_any_input_size(tmp_path, scale, macro_options):
    network = SRNetwork(f"S_2_8_12 C_2_8_8_2 G_4_8_8 R_2_8_8 width=8 {macro_options}", scale)
    sr_moo.export(network, tmp_path / "m.onnx")
    assert_graph_matches_network(network, (tmp_path / "m.onnx").read_bytes(), (1, 1), (12, 7), (33, 40), (6, 6))


def test_custom_blocks_are_exported_with_named_axes_and_no_source_paths(tmp_path, capfd):
    network = build_deployment_network("Norm_8 MixedOperators_12 InPlaceWrite_12 width=8")
    sr_moo.export(network, tmp_path / "m.onnx")
    assert capfd.readouterr() == ("", "")
    content = (tmp_path / "m.onnx").read_bytes()
    assert_graph_matches_network(network, content, (12, 7), (33, 40))
    onnx.checker.check_model(content, full_check=True)
    session = create_onnx_session(content)
    assert [(value.name, value.shape) for value in (*session.get_inputs(), *session.get_outputs())] == [
        ("image", ["batch", 3, "height", "width"]),
        ("upscaled", ["batch", 3, "upscaled_height", "upscaled_width"]),
    ]
    assert b"test_onnx.py" not in content


def trace_graph(network):
    model = InferenceModel(network)
    channel_counts = [tensor.shape[1] for tensor in model.blank_inputs(1, 1)]
    return trace_module(model, dict(zip(INPUT_NAMES, channel_counts, strict=False)), OUTPUT_NAME)


@pytest.mark.parametrize(
    "text",
    [
        "C_2_8_8_2 G_4_8_8 S_2_8_12 R_2_8_8 width=8 tail=muxout",
        "P_1_8 B_1_8 M_1_8 width=8",
        "H_1_2_3_24 W_1_2_5_16_3 X_1_2_3_16 width=16 frame=minimal symmetry=4",
        "L_2_3_8 L_1_5_6 width=8 frame=minimal skip=none",
        "HRes",
    ],
)
def test_tracer_translates_every_built_in_block_type(text):
    network = build_deployment_network(text)
    graph = trace_graph(network)
    onnx.checker.check_model(graph, full_check=True)
    assert_graph_matches_network(network, graph.SerializeToString(), (13, 18), (20, 9), (2, 2))


def test_timed_graph_of_an_untraceable_block_matches_its_network():
    network = build_deployment_network("InPlaceWrite_8 width=8")
    graph = build_timed_graph(network, OutputSize(36, 26), "fp32")
    assert [size.dim_value for size in graph.graph.input[0].type.tensor_type.shape.dim] == [1, 3, 13, 18]
    assert_graph_matches_network(network, graph.SerializeToString(), (13, 18))


def test_traced_and_torch_exported_graphs_optimize_to_the_same_operators(tmp_path):
    def count_optimized_operators(content):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
        options.log_severity_level = 3
        onnxruntime.InferenceSession(content, options)
        image_tensors = {"image"}  # shape arithmetic is not counted, because its cost is negligible
        counts = Counter()
        for node in onnx.load(options.optimized_model_filepath).graph.node:
            if node.op_type != "Shape" and image_tensors & {*node.input}:
                image_tensors.update(node.output)
                counts[node.op_type] += node.op_type != "Reshape"
        assert counts["Conv"] > 5
        return +counts

    network = build_deployment_network("S_2_16_16 X_1_2_3_32 width=16")
    model = InferenceModel(network)
    exported = translate_network(capture_program(model, model.blank_inputs(36, 64))).SerializeToString()
    for input_size in (None, (36, 64)):
        traced = build_onnx_graph(model, input_size).SerializeToString()
        assert count_optimized_operators(traced) == count_optimized_operators(exported)
