"""The check of an export against PyTorch, and the timing rule of `Latency`."""

from types import SimpleNamespace

import pytest

import sr_moo
from sr_moo.exporters.onnx import exporter
from sr_moo.inference.inference_model import InferenceModel
from sr_moo.networks import SRNetwork


def test_export_that_differs_from_pytorch_is_not_written(model, tmp_path, monkeypatch, cli):
    mismatched_graph = exporter.build_onnx_graph(InferenceModel(SRNetwork("L_1_3_4")))
    monkeypatch.setattr(exporter, "build_onnx_graph", lambda network: mismatched_graph)
    assert "differs from PyTorch" in cli("export", model, "--out", tmp_path / "m.onnx", status=1).stderr
    assert not list(tmp_path.iterdir())
    assert "is an input" in cli("export", model, "--out", model, "--overwrite", status=2).stderr


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_latency_is_the_fastest_of_three_passes(runtime, monkeypatch):
    clock = iter([0, 5, 10, 13, 20, 24])
    monkeypatch.setattr("sr_moo.exporters.onnx.latency.time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert sr_moo.Latency(runtime, "cpu", threads=1, output_size="96x54").measure("C_1_4_4_1 width=4", 3) == 3
