"""A new export format, added as one class and one registration."""

import json

import pytest

import sr_moo
from sr_moo import InputError
from sr_moo.exporters.base import ExportResult
from sr_moo.exporters.registry import EXPORTERS


class JsonExporter:
    def validate_options(self, options):
        if options.precision != "fp32":
            raise InputError(f"precision must be fp32 for a JSON file, got {options.precision}.")

    def serialize_network(self, network, options):
        content = {"weight": network.first.weight.tolist(), "input_size": options.input_size}
        return json.dumps(content).encode(), ExportResult(difference=0.25)


@pytest.fixture(autouse=True)
def json_format(monkeypatch):
    monkeypatch.setitem(EXPORTERS, ".json", JsonExporter())


def test_registered_format_is_selected_by_suffix(tmp_path):
    path = tmp_path / "model.JSON"
    assert sr_moo.export("swift", path, size="64x36") == ExportResult(difference=0.25)
    expected_weight = sr_moo.load_model("swift").first.weight.tolist()
    assert json.loads(path.read_text()) == {"weight": expected_weight, "input_size": [36, 64]}
    with pytest.raises(InputError, match="exists"):
        sr_moo.export("swift", path)


def test_export_command_writes_a_registered_format(tmp_path, cli):
    path = tmp_path / "model.json"
    assert json.loads(cli("export", "swift", "--out", path, "--json").stdout) == {
        "path": str(path),
        "difference": 0.25,
        "psnr_lost": None,
        "seconds": None,
        "fp32_seconds": None,
        "fine_tuned": False,
        "fp16_difference": None,
    }
    assert path.is_file()


@pytest.mark.parametrize(
    ("name", "precision", "message"),
    [("model.json", "INT8", "must be fp32 for a JSON file, got int8"), ("model.pth", "fp32", r"\.onnx or \.json")],
)
def test_unsupported_option_or_suffix_is_rejected_before_writing(tmp_path, name, precision, message):
    with pytest.raises(InputError, match=message):
        sr_moo.export("swift", tmp_path / name, precision=precision)
    assert not list(tmp_path.iterdir())
