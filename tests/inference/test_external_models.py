"""Other tools' checkpoints, ONNX files and torch modules, and the checks on every model's output."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from helpers import make_photo, save_with_pillow
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from torch import nn
from torch.nn import functional

import sr_moo
from sr_moo import InputError
from sr_moo.exporters.onnx import latency
from sr_moo.images import read_rgb
from sr_moo.inference.loading import compute_model_digest, load_any_model
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.networks import build_network, save_model
from sr_moo.networks.model_file import compute_weights_digest
from sr_moo.utils.errors import OutputRangeError


@pytest.fixture(autouse=True)
def small_720p(monkeypatch):
    monkeypatch.setattr(latency, "get_input_size", lambda scale: (18, 32))
    monkeypatch.setattr(latency, "_MAX_PASSES", 3)


@pytest.fixture(scope="module")
def compact_weights():
    from spandrel.architectures.Compact import Compact

    torch.manual_seed(0)
    return Compact(num_feat=8, num_conv=2, upscale=2).state_dict()


@pytest.fixture(scope="module")
def swift_graph(tmp_path_factory):
    path = tmp_path_factory.mktemp("graph") / "swift.onnx"
    sr_moo.export("swift", path)
    return path


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, image):
        return self.function(image)


def load_cpu_model(model, value_range=None):
    return load_any_model(model, "cpu", (), None, value_range)


def compute_psnr(model, directory, **settings):
    return sr_moo.evaluate(model, directory, device="cpu", **settings).datasets[0].psnr


def upscale_nearest(image):
    return image.repeat_interleave(2, 2).repeat_interleave(2, 3)


def run_spandrel(path, image):
    from spandrel import ModelLoader

    output = ModelLoader().load_from_file(path)(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
    return output[0].permute(1, 2, 0).numpy() * 255


def save_rescaled_graph(source, path, input_interval, output_interval):
    """Save the graph `source` without metadata, so that it takes `input_interval` and returns `output_interval`."""
    model = onnx.load(source)
    del model.metadata_props[:]
    constants = {
        "input_black": input_interval[0],
        "input_span": input_interval[1] - input_interval[0],
        "output_black": output_interval[0],
        "output_span": output_interval[1] - output_interval[0],
    }
    graph = model.graph
    graph.initializer.extend(numpy_helper.from_array(np.float32(value), name) for name, value in constants.items())
    graph.node.insert(0, helper.make_node("Sub", ["input", "input_black"], ["shifted"]))
    graph.node.insert(1, helper.make_node("Div", ["shifted", "input_span"], ["image"]))
    graph.node.append(helper.make_node("Mul", ["upscaled", "output_span"], ["scaled"]))
    graph.node.append(helper.make_node("Add", ["scaled", "output_black"], ["output"]))
    graph.input[0].name, graph.output[0].name = "input", "output"
    onnx.save(model, path)
    return path


def save_nearest_graph(path, gain=1.0, size=("height", "width"), data_type=TensorProto.FLOAT, **save_options):
    weight = np.diag(np.float32([gain] * 3)).repeat(4, 0)[..., None, None]
    nodes = [
        helper.make_node("Cast", ["input"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Conv", ["floats", "weight"], ["phases"]),
        helper.make_node("DepthToSpace", ["phases"], ["shuffled"], blocksize=2, mode="CRD"),
        helper.make_node("Cast", ["shuffled"], ["output"], to=data_type),
    ]
    inputs = [helper.make_tensor_value_info("input", data_type, [1, 3, *size])]
    outputs = [helper.make_empty_tensor_value_info("output")]
    graph = helper.make_graph(nodes, "nearest", inputs, outputs, [numpy_helper.from_array(weight, "weight")])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(model, path, **save_options)
    return path


@pytest.mark.parametrize("suffix", [".pth", ".pt", ".safetensors"])
def test_tiled_checkpoint_matches_spandrel(tmp_path, compact_weights, suffix, cli):
    path, reference_path, image = tmp_path / f"model{suffix}", tmp_path / "reference.pth", make_photo(0, 41, 90)
    torch.save(compact_weights, reference_path)
    if suffix == ".safetensors":
        safetensors.torch.save_file(compact_weights, path)
    else:
        torch.save({"params_ema": compact_weights}, path)
    source = save_with_pillow(image, tmp_path / "input.png")
    cli("upscale", path, source, "--out", tmp_path / "output.png", "--tile", 16)
    assert np.abs(read_rgb(tmp_path / "output.png") - run_spandrel(reference_path, image)).max() < 0.51


def test_published_checkpoint_matches_spandrel_below_its_minimum_size(research_data):
    path, image = research_data / "teachers/dctlsa-x4.pth", make_photo(1, 5, 21)
    assert np.abs(TiledUpscaler(load_cpu_model(path))(image) - run_spandrel(path, image)).max() < 0.51


def test_loading_runs_no_code(tmp_path, compact_weights):
    marker = tmp_path / "marker"

    class Payload:
        def __reduce__(self):
            return Path.touch, (marker,)

    torch.save({"params": compact_weights, "extra": Payload()}, tmp_path / "pickle.pth")
    torch.save(compact_weights, tmp_path / "script.pt")
    with zipfile.ZipFile(tmp_path / "script.pt", "a") as archive:
        archive.writestr("script/constants.pkl", b"")  # the entry by which torch recognizes TorchScript
    for name in ("pickle.pth", "script.pt"):
        with pytest.raises(InputError, match="can run code"):
            load_cpu_model(tmp_path / name)
    assert not marker.exists()


def test_unusable_checkpoints_raise_input_errors(tmp_path, compact_weights, monkeypatch):
    torch.save({"weight": torch.ones(1)}, tmp_path / "unknown.pth")
    torch.save([torch.ones(1)], tmp_path / "list.pth")
    torch.save(compact_weights, tmp_path / "valid.pth")
    (tmp_path / "truncated.pth").write_bytes((tmp_path / "valid.pth").read_bytes()[:500])
    messages = {"unknown": "spandrel cannot", "list": "a list", "truncated": "corrupt", "absent": "no model file"}
    for stem, message in messages.items():
        with pytest.raises(InputError, match=message):
            load_cpu_model(tmp_path / f"{stem}.pth")
    with pytest.raises(InputError, match="by 2, not by 4"):
        load_any_model(tmp_path / "valid.pth", "cpu", (), 4)
    monkeypatch.setitem(sys.modules, "spandrel", None)
    with pytest.raises(InputError, match=r"\[spandrel\]"):
        load_cpu_model(tmp_path / "valid.pth")


def test_native_model_file_loads_with_a_checkpoint_suffix(tmp_path):
    network = sr_moo.load_model("swift")
    save_model(network, tmp_path / "swift.pt")
    assert compute_model_digest(load_cpu_model(tmp_path / "swift.pt")) == compute_weights_digest(network)


def test_digest_depends_on_content_and_value_range(tmp_path, compact_weights):
    def compute_digest(model, value_range="0..1"):
        return compute_model_digest(load_cpu_model(model, value_range))

    graph = save_nearest_graph(tmp_path / "first.onnx")
    assert compute_digest(graph) == compute_digest(shutil.copy(graph, tmp_path / "copy.onnx"))
    digests = [compute_digest(graph), compute_digest(graph, "0..255")]
    for gain in (1, 0.9):
        directory = tmp_path / str(gain)
        directory.mkdir()
        external_data = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        digests.append(compute_digest(save_nearest_graph(directory / "model.onnx", gain, **external_data)))
        torch.save({name: gain * weight for name, weight in compact_weights.items()}, tmp_path / "model.pth")
        digests.append(compute_digest(tmp_path / "model.pth"))
    for function in (upscale_nearest, lambda image: upscale_nearest(image) / 2):
        digests.append(compute_digest(FunctionModule(function)))
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize(
    ("input_interval", "output_interval"),
    [((0, 1), (0, 1)), ((0, 255), (0, 255)), ((-1, 1), (-1, 1)), ((0, 1), (0, 255)), ((0, 255), (-1, 1))],
)
def test_value_range_is_detected_despite_a_skip_connection(
    tmp_path, images, swift_graph, input_interval, output_interval
):
    path = save_rescaled_graph(swift_graph, tmp_path / "model.onnx", input_interval, output_interval)
    assert compute_psnr(path, images["val"]) == pytest.approx(compute_psnr("swift", images["val"]), abs=0.005)


def test_every_command_applies_an_explicit_value_range(tmp_path, images, swift_graph, cli):
    path = save_rescaled_graph(swift_graph, tmp_path / "model.onnx", (-128, 127), (0, 1023))
    option = "--value-range", "-128..127:0..1023"
    source = save_with_pillow(make_photo(0, 24, 24), tmp_path / "input.png")
    assert "--value-range" in cli("evaluate", path, images["val"], status=2).stderr
    scores = json.loads(cli("evaluate", path, images["val"], "--beside", "swift", "--json", *option).stdout)
    assert scores["datasets"][0]["psnr"] == pytest.approx(scores["beside"][0]["datasets"][0]["psnr"], abs=0.005)
    cli("upscale", path, source, "--out", tmp_path / "output.png", *option)
    expected = TiledUpscaler(sr_moo.load_model("swift"))(read_rgb(source)).astype(int)
    assert np.abs(read_rgb(tmp_path / "output.png") - expected).max() <= 1
    cli("filters", path, source, "--out", tmp_path / "filters.png", "--at", "9,9", *option)
    assert (tmp_path / "filters.png").is_file()


def test_value_range_is_ambiguous_if_a_wrong_range_has_higher_psnr():
    def add_texture(image):
        """Imitate a GAN in 0..1, whose texture vanishes in 0..255."""
        output = functional.interpolate(image, scale_factor=2, mode="bicubic")
        return output + 0.08 * torch.sin(300 * output)

    with pytest.raises(InputError, match=r"ambiguous.*--value-range"):
        load_cpu_model(FunctionModule(add_texture))


@pytest.mark.parametrize("value_range", ["255", "1..0", "0..1:0..1:0..1", "0..nan", "", 255])
def test_malformed_value_range_is_rejected(value_range):
    with pytest.raises(InputError, match=r"Expected BLACK\.\.WHITE"):
        load_cpu_model("swift", value_range)


def test_torch_module_scores_like_pillows_nearest_neighbor(tmp_path):
    for name, size in (("hr", (80, 72)), ("lr", (40, 36))):
        save_with_pillow(Image.fromarray(make_photo()).resize(size), tmp_path / name / "0.png")
    output = Image.open(tmp_path / "lr/0.png").resize((80, 72), Image.Resampling.NEAREST)
    expected = compute_psnr(save_with_pillow(output, tmp_path / "outputs/0.png").parent, tmp_path / "hr", scale=2)
    module = nn.Sequential(nn.Dropout(), nn.Upsample(scale_factor=2))
    assert compute_psnr(module, tmp_path / "hr", lr=tmp_path / "lr") == expected
    assert module.training


@pytest.mark.parametrize("model", [nn.Flatten(), nn.Linear(5, 5), FunctionModule(lambda image: [image]), 7])
def test_objects_that_do_not_upscale_raise_input_errors(images, model):
    with pytest.raises(InputError, match=r"does not upscale|Expected a path"):
        sr_moo.evaluate(model, images["val"])


def test_tile_size_is_bounded_with_global_pooling():
    sides = []

    def subtract_mean(image):
        sides.append(max(image.shape[2:]))
        return upscale_nearest(image - image.mean() + 0.5)

    TiledUpscaler(load_cpu_model(FunctionModule(subtract_mean), "0..1"), 64)(np.tile(make_photo(0, 8), (1, 10, 1)))
    assert max(sides) <= 3 * 64


@pytest.mark.parametrize("gain", [float("nan"), float("inf"), 1000, -1000])
@pytest.mark.parametrize("model_format", ["native", "onnx", "checkpoint", "module"])
def test_diverged_output_is_never_written(tmp_path, images, compact_weights, model_format, gain):
    if model_format == "native":
        model = build_network("L_1_3_8 width=8 frame=minimal", 2)
        nn.init.constant_(model.tail[0].bias, gain)
    elif model_format == "onnx":
        model = save_nearest_graph(tmp_path / "model.onnx", gain)
    elif model_format == "checkpoint":
        model = tmp_path / "model.pth"
        torch.save(compact_weights | {"body.6.bias": torch.full((12,), gain)}, model)
    else:
        model = FunctionModule(lambda image: gain * upscale_nearest(image))
    with pytest.raises(OutputRangeError):
        sr_moo.upscale(model, images["val"] / "4.png", tmp_path / "output.png", value_range="0..1")
    with pytest.raises(OutputRangeError):
        sr_moo.filters(model, make_photo(0, 16, 16), tmp_path / "output.png", value_range="0..1")
    with pytest.raises(OutputRangeError, match=r"4\.png"):
        sr_moo.evaluate(model, images["val"], value_range="0..1")
    assert not (tmp_path / "output.png").exists()


def test_output_limits_are_minus_three_and_four():
    def upscale_with_outlier(value):
        def set_pixel(image):
            output = upscale_nearest(image)
            output[0, 1, -1, -1] = value
            return output

        return TiledUpscaler(load_cpu_model(FunctionModule(set_pixel), "0..1"))(make_photo())[-1, -1, 1]

    assert (upscale_with_outlier(-3), upscale_with_outlier(4)) == (0, 255)
    for value in (-3.01, 4.01, float("nan")):
        with pytest.raises(OutputRangeError):
            upscale_with_outlier(value)


def test_nan_graph_is_reported_before_range_detection(tmp_path):
    with pytest.raises(OutputRangeError, match="not finite"):
        load_cpu_model(save_nearest_graph(tmp_path / "model.onnx", float("nan")))


def test_filters_of_an_onnx_file_match_automatic_differentiation(swift_graph):
    expected, actual = (sr_moo.EffectiveFilters(model, make_photo(), radius=6) for model in ("swift", swift_graph))
    assert np.allclose(actual.columns([(40, 30)]), expected.columns([(40, 30)]), atol=0.005)
    assert np.allclose(actual.bias([(80, 60)]), expected.bias([(80, 60)]), atol=0.005)
    with pytest.raises(InputError, match="gradients"):
        actual.rows([(80, 60)])


@pytest.mark.parametrize(
    "options",
    [{"size": (24, 32)}, {"data_type": TensorProto.UINT8}, {"data_type": TensorProto.FLOAT16}],
    ids=["fixed", "uint8", "float16"],
)
def test_filter_of_a_nearest_neighbor_graph_is_a_box(tmp_path, options):
    image = make_photo()
    image[50, 61] = 255, 0, 128
    filters = sr_moo.EffectiveFilters(save_nearest_graph(tmp_path / "model.onnx", **options), image, radius=2)
    expected = np.eye(3)[..., None, None] * np.pad(np.ones((2, 2)), 4)
    assert np.allclose(filters.columns([(61, 50)])[0], expected, atol=0.01)


def test_filter_rows_and_columns_of_a_checkpoint_agree(tmp_path, compact_weights):
    torch.save(compact_weights, tmp_path / "model.pth")
    filters = sr_moo.EffectiveFilters(tmp_path / "model.pth", make_photo(), radius=5)
    column, row = filters.columns([(40, 30)])[0, :, :, 10, 10], filters.rows([(80, 60)])[0, :, :, 5, 5]
    assert np.allclose(column, row.T, atol=2e-3) and row.trace() > 2
