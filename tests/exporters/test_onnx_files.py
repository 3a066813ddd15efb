import json
import re

import numpy as np
import onnx
import pytest
import torch
from helpers import make_photo, save_with_pillow
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import sr_moo
from sr_moo import InputError
from sr_moo.exporters.onnx import exporter, latency, quantization_aware_training
from sr_moo.exporters.onnx.conv_roles import find_conv_roles
from sr_moo.exporters.onnx.fp16_emulation import emulate_fp16
from sr_moo.exporters.onnx.quantization import convert_to_fp16, list_int8_nodes, quantize_to_int8
from sr_moo.images import read_rgb
from sr_moo.inference.inference_model import InferenceModel
from sr_moo.inference.onnx_model import OnnxModel, create_onnx_session
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.networks import build_network, save_model


@pytest.fixture(autouse=True)
def reduced_latency_workload(monkeypatch):
    monkeypatch.setattr(latency, "get_input_size", lambda scale: (18, 32))
    monkeypatch.setattr(latency, "_MAX_PASSES", 3)


@pytest.fixture(scope="module")
def plain_model_path(quick_settings, tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "plain.safetensors"
    sr_moo.train("L_2_3_8 L_1_3_6 width=8 frame=minimal", out=path, verbose=False, **quick_settings | {"steps": 100})
    sr_moo.export(path, path.with_suffix(".onnx"))
    return path


def read_operator_types(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_plain_network_exports_only_npu_operators_and_keeps_its_psnr(plain_model_path, images, cli):
    onnx_path = plain_model_path.with_suffix(".onnx")
    assert read_operator_types(onnx_path) == {"Pad", "Conv", "LeakyRelu", "Add", "DepthToSpace"}
    evaluation = json.loads(cli("evaluate", onnx_path, images["val"], "--beside", "bicubic", "--json").stdout)
    assert evaluation["datasets"][0]["psnr"] == pytest.approx(
        sr_moo.evaluate(plain_model_path, images["val"]).datasets[0].psnr, 1e-5
    )
    assert evaluation["seconds"] > 0 and evaluation["beside"][0]["model"] == "Bicubic"
    header, _, *rows = cli("evaluate", "bicubic", images["val"], "--beside", onnx_path).stdout.splitlines()
    assert "720p (ms)" in header and [len(row.split()) for row in rows] == [3, 6]
    flat = TiledUpscaler(OnnxModel(onnx_path))(np.full((9, 11, 3), 90, np.uint8))
    assert (flat == np.tile(flat[8:10, 10:12], (9, 11, 1))).all()


@pytest.mark.parametrize("is_plain", [True, False])
def test_static_shape_file_upscales_any_image_by_tiling(plain_model_path, model, tmp_path, is_plain):
    source, (width, height) = (plain_model_path, (40, 30)) if is_plain else (model, (64, 56))
    onnx_path = tmp_path / "fixed.onnx"
    sr_moo.export(source, onnx_path, size=(width, height))
    assert [value.shape for value in OnnxModel(onnx_path).session.get_inputs()] == [[1, 3, height, width]]
    upscaler = TiledUpscaler(sr_moo.load_model(source))
    rng = np.random.default_rng(0)
    sizes = (72, 80), (7, 9), (1, 1), (height, width), (height - 1, width - 1), (height, 9), (height + 1, width)
    for image in (make_photo(), *(rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes)):
        sr_moo.upscale(onnx_path, save_with_pillow(image, tmp_path / "a.png"), tmp_path / "b.png", overwrite=True)
        assert np.abs(read_rgb(tmp_path / "b.png").astype(int) - upscaler(image)).max() <= 1, image.shape


@pytest.mark.parametrize("flags", [[], ["--symmetric"]])
def test_quantization_aware_training_runs_when_calibration_loss_is_large(
    plain_model_path, images, tmp_path, monkeypatch, cli, flags
):
    network = sr_moo.load_model(plain_model_path).requires_grad_(False)
    network.blocks[0][0].bias[0] = 60  # widens the activation range
    network.blocks[0][1].weight[:, 0] = 0  # but has no effect on the output
    model = tmp_path / "model.safetensors"
    save_model(network, model)
    monkeypatch.setattr(quantization_aware_training, "STEP_COUNT", 60)
    monkeypatch.setattr(quantization_aware_training, "_RANGE_LEARNING_RATE", 0.1)
    onnx_path = tmp_path / "int8.onnx"
    arguments = "--precision", "int8", *flags, "--calibrate", images["train"], "--json", "--out", onnx_path
    output = cli("export", model, *arguments)
    result = json.loads(output.stdout)
    calibration_loss = float(re.search(r"alone loses (\S+) dB", output.stderr)[1])
    assert result["fine_tuned"] and result["psnr_lost"] < calibration_loss / 2
    assert min(result["seconds"], result["fp32_seconds"]) > 0
    graph = onnx.load(onnx_path).graph
    initializers = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [initializers[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert zero_points and any(map(np.any, zero_points)) == (not flags)
    fp32_psnr, int8_psnr = (
        sr_moo.evaluate(path, images["train"]).datasets[0].by_image[0].psnr for path in (model, onnx_path)
    )
    assert result["psnr_lost"] == pytest.approx(fp32_psnr - int8_psnr, abs=1e-4)


def test_each_call_of_a_recursive_convolution_learns_its_own_activation_range(monkeypatch):
    monkeypatch.setattr(quantization_aware_training, "STEP_COUNT", 0)
    model = InferenceModel(build_network("W_1_2_3_8_3 width=8 frame=minimal"))
    graph = exporter.build_onnx_graph(model)
    nodes = list_int8_nodes(graph, find_conv_roles(model))
    image = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    _, ranges = quantization_aware_training.fine_tune_for_int8(model, nodes, [[image]])
    names = [node.output[0] for node in nodes if node.op_type == "Conv" and node.input[1].endswith("narrow.weight")]
    activations = ReferenceEvaluator(graph).run(names, {"image": image.numpy()})
    assert len(names) == 3
    expected = [(activation.min(), activation.max()) for activation in activations]
    np.testing.assert_allclose([ranges[name] for name in names], expected, rtol=0.05)


def test_fp16_emulation_rounds_and_overflows_like_the_reference_evaluator():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]> square_root_of_square (float[n] x) => (float[n] y) {
            half = Cast<to=10>(x)
            square = Mul(half, half)
            root = Sqrt(square)
            y = Cast<to=1>(root)
        }""")
    feed = {"x": np.float32([1e-4, 3e-4, 0.1, 255, 256])}
    with np.errstate(over="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feed)
    assert (expected[0], expected[-1]) == (0, np.inf)
    session = create_onnx_session(emulate_fp16(model).SerializeToString())
    np.testing.assert_array_equal(session.run(None, feed)[0], expected)


@pytest.mark.parametrize(
    ("gain", "offset", "message"), [(1, 0, None), (1e4, 0, "overflows in float16"), (1, 1000, "differs from float32")]
)
def test_fp16_file_is_written_only_if_emulated_float16_matches_float32(images, tmp_path, gain, offset, message):
    """Undo the first layer's `gain` and `offset` in the second, so that the float32 output does not depend on them."""
    network = build_network("L_2_1_4 width=4 frame=minimal").requires_grad_(False)
    first, second = network.blocks[0]
    network.first.weight *= 20
    first.weight *= gain
    first.bias += offset
    second.weight /= gain
    second.bias -= offset * second.weight.sum((1, 2, 3))
    path = tmp_path / "fp16.onnx"
    if message:
        with pytest.raises(InputError, match=message):
            sr_moo.export(network, path, precision="fp16", calibrate=images["val"])
    else:
        assert 0 < sr_moo.export(network, path, precision="fp16", calibrate=images["val"]).fp16_difference < 2
    assert path.exists() == (message is None)


def test_skip_connection_and_gate_normalization_stay_in_float32():
    """Use onnx's reference evaluator, since ONNX Runtime's CPU kernels compute float16 in float32."""
    network = build_network("X_1_2_3_8 width=8 frame=minimal").requires_grad_(False)
    network.first.weight *= 0.003  # the squares of the gates then underflow in float16
    for parameter in network.tail.parameters():
        parameter *= 0.01
    model = InferenceModel(network)
    conv_roles = find_conv_roles(model)
    image = torch.rand(1, 3, 6, 7, generator=torch.Generator().manual_seed(0))
    feed = {"image": image.numpy()}
    graph = exporter.build_onnx_graph(model)
    fp16_graph = convert_to_fp16(graph, conv_roles)
    onnx.checker.check_model(fp16_graph, full_check=True)
    assert sum(tensor.data_type == TensorProto.FLOAT16 for tensor in fp16_graph.graph.initializer) > 10
    with torch.no_grad():
        np.testing.assert_allclose(ReferenceEvaluator(fp16_graph).run(None, feed)[0], model(image), atol=5e-5)
        int8_model = OnnxModel(quantize_to_int8(graph, conv_roles, [feed]).SerializeToString())
        np.testing.assert_allclose(int8_model.run([image]), model(image), atol=5e-4)


def test_latency_is_measured_in_the_requested_precision(monkeypatch):
    graphs = []

    def record_graph(graph, *arguments):
        graphs.append(graph)
        return create_onnx_session(graph, *arguments)

    monkeypatch.setattr(latency, "create_onnx_session", record_graph)
    meter = sr_moo.Latency("onnx", "cpu", 1, precision="int8", output_size="64x36")
    assert meter.measure("L_1_3_8 width=8 frame=minimal") > 0
    assert "int8" in meter.name
    weights = onnx.load_from_string(graphs[0]).graph.initializer
    assert sum(tensor.data_type == TensorProto.INT8 and len(tensor.dims) == 4 for tensor in weights) == 2
    with pytest.raises(InputError, match="precision fp16 needs the latency runtime onnx, got torch"):
        sr_moo.Latency("torch", precision="fp16")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("x.pth", {}, r"out must end with \.onnx, got .*x\.pth"),
        ("x.onnx", {"size": "640"}, "size must be .* got '640'"),
        ("x.onnx", {"size": "0x9"}, "size must be .* got '0x9'"),
        ("x.onnx", {"precision": "int4"}, "Did you mean 'int8'"),
        ("x.onnx", {"symmetric": True}, "symmetric needs precision int8, got fp32"),
        ("x.onnx", {"calibrate": "photos"}, "calibrate needs precision int8 or fp16, got fp32"),
        ("x.onnx", {"precision": "int8", "calibrate": "nowhere"}, "nowhere is not a directory"),
    ],
)
def test_invalid_export_options_are_rejected(plain_model_path, tmp_path, name, settings, message):
    with pytest.raises(InputError, match=message):
        sr_moo.export(plain_model_path, tmp_path / name, **settings)
    assert not list(tmp_path.iterdir())


def write_external_model(path, shape, *steps, element_type=TensorProto.FLOAT):
    """Write a sequential graph without sr-moo's metadata. Each of `steps` is (operator, constants, attributes)."""
    nodes, initializers = [], []
    for index, (operator, constants, attributes) in enumerate(steps):
        tensors = [
            numpy_helper.from_array(np.float32(constant), f"c{index}.{constant_index}")
            for constant_index, constant in enumerate(constants)
        ]
        input_names = [f"x{index}", *(tensor.name for tensor in tensors)]
        nodes.append(helper.make_node(operator, input_names, [f"x{index + 1}"], **attributes))
        initializers += tensors
    inputs = [helper.make_tensor_value_info("x0", element_type, shape)]
    outputs = [helper.make_empty_tensor_value_info(f"x{len(steps)}")]
    graph = helper.make_graph(nodes, "external", inputs, outputs, initializers)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path)
    return path


def make_nearest_upscale_steps(channels, scale):
    weight = np.eye(channels).repeat(scale**2, 0)[..., None, None]
    return ("Conv", [weight], {}), ("DepthToSpace", [], {"blocksize": scale, "mode": "CRD"})


def make_transpose_step(*order):
    return "Transpose", [], {"perm": order}


def make_cast_step(element_type):
    return "Cast", [], {"to": element_type}


DYNAMIC_SHAPE = ["n", 3, "h", "w"]
UNSHUFFLE_AND_SHUFFLE = ("SpaceToDepth", [], {"blocksize": 2}), ("DepthToSpace", [], {"blocksize": 2})


@pytest.mark.parametrize(
    ("scale", "shape", "steps", "element_type"),
    [
        (3, DYNAMIC_SHAPE, make_nearest_upscale_steps(3, 3), TensorProto.FLOAT),
        (2, [1, 1, 24, 32], make_nearest_upscale_steps(1, 2), TensorProto.FLOAT),
        (
            2,
            [1, "h", "w", 3],
            [make_transpose_step(0, 3, 1, 2), *make_nearest_upscale_steps(3, 2), make_transpose_step(0, 2, 3, 1)],
            TensorProto.FLOAT,
        ),
        (2, DYNAMIC_SHAPE, [*UNSHUFFLE_AND_SHUFFLE, *make_nearest_upscale_steps(3, 2)], TensorProto.FLOAT),
        (
            4,
            DYNAMIC_SHAPE,
            [make_cast_step(TensorProto.FLOAT), *make_nearest_upscale_steps(3, 4), make_cast_step(TensorProto.UINT8)],
            TensorProto.UINT8,
        ),
        (2, DYNAMIC_SHAPE, [("Round", [], {}), *make_nearest_upscale_steps(3, 2)], TensorProto.FLOAT),
    ],
    ids=["default", "static grayscale", "channels last", "even sides", "uint8", "range 0..255"],
)
def test_external_graph_upscales_in_tiles(tmp_path, scale, shape, steps, element_type):
    onnx_path = write_external_model(tmp_path / "m.onnx", shape, *steps, element_type=element_type)
    image = make_photo(0, 41, 53)
    sr_moo.upscale(onnx_path, save_with_pillow(image, tmp_path / "a.png"), tmp_path / "b.png", tile=20)
    assert np.array_equal(read_rgb(tmp_path / "b.png"), image.repeat(scale, 0).repeat(scale, 1))


def test_receptive_field_of_an_external_graph_is_measured(tmp_path):
    blur = "AveragePool", [], {"kernel_shape": [21, 21], "pads": [10] * 4}
    model = OnnxModel(write_external_model(tmp_path / "m.onnx", DYNAMIC_SHAPE, blur, *make_nearest_upscale_steps(3, 2)))
    assert np.abs(TiledUpscaler(model, 24)(make_photo()).astype(int) - TiledUpscaler(model)(make_photo())).max() <= 1


def test_invalid_external_model_gives_a_one_line_error(tmp_path, images, cli):
    (tmp_path / "junk.onnx").write_text("junk")
    (tmp_path / "empty.onnx").touch()
    identity_path = write_external_model(tmp_path / "same.onnx", DYNAMIC_SHAPE, ("Relu", [], {}))
    for onnx_path, message in {
        tmp_path / "junk.onnx": "is not an ONNX model",
        tmp_path / "empty.onnx": "is not an ONNX model",
        tmp_path / "absent.onnx": "There is no model file",
        identity_path: "keeps an image's size",
        write_external_model(tmp_path / "classes.onnx", DYNAMIC_SHAPE, ("Flatten", [], {})): "does not upscale",
        write_external_model(tmp_path / "smaller.onnx", DYNAMIC_SHAPE, UNSHUFFLE_AND_SHUFFLE[0]): "does not upscale",
        write_external_model(tmp_path / "table.onnx", ["n", 7], ("Relu", [], {})): "does not upscale",
    }.items():
        (line,) = cli("evaluate", onnx_path, images["val"], status=2).stderr.splitlines()
        assert message in line and onnx_path.name in line
    assert sr_moo.evaluate(identity_path, images["val"], scale=1, degrade="noise").scale == 1
