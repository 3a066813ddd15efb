"""Multi-Adds and latency for another output than 1280x720."""

import json

import pytest
import torch
from helpers import FakeEvaluator
from torch.utils.flop_counter import FlopCounterMode

import sr_moo
from sr_moo import InputError
from sr_moo.networks import build_network
from sr_moo.operators import BlockSampling
from sr_moo.problems import SRProblem


def run_search(directory, **settings):
    defaults = {"space": "tiny", "population": 6, "generations": 2, "verbose": False}
    return sr_moo.search(out=directory, evaluator=FakeEvaluator(), **defaults | settings)


def test_cost_equals_the_count_of_a_forward_pass_at_that_size(cli):
    text = "S_2_8_8 G_4_8_12 width=8"
    with FlopCounterMode(display=False) as counter:
        build_network(text, 3)(torch.zeros(1, 3, 10, 14))
    report = json.loads(cli("cost", text, "--scale", 3, "--output-size", "42x30", "--json").stdout)
    assert (report["multi_adds"], report["output_size"]) == (counter.get_total_flops() // 2, "42x30")
    assert 0 < sum(block["multi_adds"] for block in report["blocks"]) < report["multi_adds"]
    assert cli("cost", text, "--output-size", "42x30").stdout.endswith("at x2, 42x30.\n")


@pytest.mark.parametrize("size", ["1080p", "1920", "8x8", "9000x100"])
def test_invalid_size_is_rejected(size, cli):
    assert f"output_size must be WxH, such as 1920x1080, with sides from 16 to 8192, got '{size}'" in (
        cli("cost", "swift", "--output-size", size, status=2).stderr
    )


def test_search_at_four_times_the_area_equals_one_with_a_quarter_of_the_limit(tmp_path):
    expected = run_search(tmp_path / "720p", max_multi_adds="12G")
    result = run_search(tmp_path / "1440p", max_multi_adds="48G", output_size="2560x1440")
    assert result.history["architecture"].equals(expected.history["architecture"])
    assert result.history["multi_adds"].equals(4 * expected.history["multi_adds"])
    assert result.front["id"].equals(expected.front["id"])
    assert result.metrics["multi_adds"].axis_label == "Multi-Adds at 2560x1440"
    assert expected.metrics["multi_adds"].axis_label == "Multi-Adds at 720p"


def test_run_resumes_only_at_its_size_in_any_spelling(tmp_path):
    run_search(tmp_path / "default", generations=1)
    run_search(tmp_path / "default", generations=1, output_size=(1280, 720))
    with pytest.raises(InputError, match="output_size was not set and is now '1920x1080'"):
        run_search(tmp_path / "default", generations=1, output_size="1920 X 1080")


def test_one_cache_serves_every_size(tmp_path):
    def evaluate_genomes(output_size):
        evaluator = FakeEvaluator(cache=tmp_path)
        problem = SRProblem(evaluator, "tiny", output_size=output_size)
        genomes = BlockSampling().do(problem, 3, seed=0).get("X")
        return problem.evaluate(genomes, return_values_of=["F"])[:, 2], len(evaluator.calls)

    (small, first_call_count), (default, second_call_count) = evaluate_genomes("640x360"), evaluate_genomes(None)
    assert (4 * small == default).all() and (first_call_count, second_call_count) == (3, 0)


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_latency_meter_times_that_size(runtime, monkeypatch):
    output_shapes = []

    def record_shape(forward_pass):
        output_shapes.append(tuple(forward_pass()[0].shape[-2:]))
        return [1.0]

    monkeypatch.setattr("sr_moo.exporters.onnx.latency._measure_min_seconds", record_shape)
    meter = sr_moo.Latency(runtime, "cpu", 1, output_size="96x54")
    meter.measure("L_1_3_8 width=8 frame=minimal", 3)
    assert output_shapes == [(54, 96)] and "at 96x54" in meter.name
    with pytest.raises(InputError, match="output_size is 96x54, and the problem's is 1280x720"):
        SRProblem(FakeEvaluator(), "tiny", objectives="psnr,latency", latency=meter)
