"""Latency from a user's function or command, alone and in a search."""

import json
import runpy
import shlex
import sys
import tempfile

import onnx
import psutil
import pytest
from helpers import TESTS_DIRECTORY, FakeEvaluator, format_cli_options, wait_until

import sr_moo
from sr_moo import InputError, RunError
from sr_moo.exporters.onnx import external_latency
from sr_moo.exporters.onnx.external_latency import ExternalLatency
from sr_moo.problems import SRProblem

ARCHITECTURE = "L_1_3_8 width=8 frame=minimal"
SEARCH_SETTINGS = {"space": "tiny", "population": 4, "generations": 2, "baselines": 0, "verbose": False}


@pytest.fixture(autouse=True)
def no_retry_delays(monkeypatch):
    monkeypatch.setattr(external_latency, "RETRY_DELAYS", (0, 0))


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return f"{shlex.quote(str(path))} {{model}}"


def count_conv_milliseconds(model_path):
    return sum(node.op_type == "Conv" for node in onnx.load(model_path).graph.node) / 1000


class Device:
    """A timer that fails while its list `outages` has the number of the call."""

    def __init__(self, outages=()):
        self.calls, self.outages = [], list(outages)

    def __call__(self, model_path):
        self.calls.append(model_path)
        if len(self.calls) in self.outages:
            raise ConnectionError("device offline")
        return count_conv_milliseconds(model_path)


def run_search(directory, **settings):
    return sr_moo.search(out=directory, evaluator=FakeEvaluator(), **SEARCH_SETTINGS | settings)


def test_each_measurement_is_logged(caplog):
    with caplog.at_level("INFO", "sr_moo"):
        ExternalLatency(lambda model_path: 0.25, output_size="32x32").measure(ARCHITECTURE)
    (message,) = caplog.messages
    assert message.startswith("Latency of 'L_1_3_8 ") and message.endswith(": 250 ms.")


def test_function_gets_the_graph_that_export_writes_for_the_output_size(tmp_path):
    timed = {}

    def record_graph(model_path):
        timed[model_path] = onnx.load(model_path).graph
        return 0.25

    network = sr_moo.networks.build_network("X_1_2_3_8 width=8 frame=minimal", 3)
    assert ExternalLatency(record_graph, output_size="1920x1080").measure(network) == 0.25
    sr_moo.export(network, tmp_path / "exported.onnx", size="640x360")
    ((path, graph),) = timed.items()
    assert graph == onnx.load(tmp_path / "exported.onnx").graph
    assert not path.parent.exists()


def test_path_is_one_argument_and_no_shell_reads_it(tmp_path, monkeypatch):
    directory = tmp_path / "a b; touch injected $(touch injected) 'c"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    monkeypatch.chdir(tmp_path)
    command = write_script(tmp_path / "time it", 'test $# = 2 && test -s "$1" && echo progress && echo "$2"')
    assert ExternalLatency(command + " {threads}ms", threads=7).measure(ARCHITECTURE) == pytest.approx(0.007)
    assert not (tmp_path / "injected").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("echo 0.1; echo no device >&2; exit 3", "exited with status 3: no device"),
        ("echo took 12", "last line of its output must be the seconds.* got 'took 12'"),
        ("true", "last line of its output .* got ''"),
        ("echo nan", "positive, finite number of seconds, got nan"),
        ("echo 0", "positive, finite number of seconds, got 0"),
    ],
)
def test_failing_command_is_tried_three_times(tmp_path, body, message):
    command = write_script(tmp_path / "time.sh", f'echo >> "$0.log"; {body}')
    with pytest.raises(RunError, match=f"failed 3 times for 'L_1_3_8.*{message}"):
        ExternalLatency(command).measure(ARCHITECTURE)
    assert (tmp_path / "time.sh.log").read_text() == "\n" * 3


def test_timeout_kills_the_command_and_its_children(tmp_path):
    command = write_script(tmp_path / "time.sh", 'sleep 600 & echo $! >> "$0.log"; wait')
    with pytest.raises(RunError, match=r"latency timeout of 0\.3 s"):
        ExternalLatency(command, timeout="300ms").measure(ARCHITECTURE)

    def is_dead(process_id):
        try:
            return psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    process_ids = list(map(int, (tmp_path / "time.sh.log").read_text().split()))
    wait_until(lambda: all(map(is_dead, process_ids)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"latency_command": "echo 1"}, "must have {model} as an argument"),
        ({"latency_command": "echo '{model}"}, "cannot be split into arguments"),
        ({"latency_command": "no-such-timer {model}"}, "'no-such-timer', which is not an executable"),
        ({"latency_command": "echo {model} | tail"}, r"without a shell, so '\|' would be an argument"),
        ({"latency_command": "echo {model}", "latency_threads": 2}, "latency_threads and {threads}"),
        ({"latency_command": "echo {model}", "latency_runtime": "onnx"}, "'latency_runtime' would have no effect"),
        ({"latency": count_conv_milliseconds, "latency_command": "echo {model}"}, "would have no effect"),
        ({"latency": count_conv_milliseconds, "latency_timeout": "1s"}, "'latency_timeout' would have no effect"),
        ({"latency": "echo {model}"}, "latency must be a function"),
        ({"latency": count_conv_milliseconds, "max_latency": None}, "no effect without latency as a limit"),
        ({"latency": count_conv_milliseconds, "max_latency": "1ms"}, "No network in this space meets"),
    ],
)
def test_invalid_settings_are_rejected_before_a_run_exists(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run_search(tmp_path / "run", **{"max_latency": "1s"} | settings)
    assert not (tmp_path / "run").exists()


def test_study_file_cannot_run_a_command(tmp_path):
    command = write_script(tmp_path / "time.sh", 'touch "$0.log"; echo 0.001')
    (tmp_path / "study.toml").write_text(f'max_latency = "1s"\nlatency_command = {json.dumps(command)}\n')
    with pytest.raises(InputError, match="never runs code"):
        sr_moo.search(tmp_path / "study.toml", out=tmp_path / "run", evaluator=FakeEvaluator())
    assert not (tmp_path / "time.sh.log").exists()


def test_search_resumes_after_an_outage_without_a_failed_network(tmp_path):
    settings = {"objectives": "psnr,latency"}
    healthy = Device(outages=[2])  # one retry hides this
    expected = run_search(tmp_path / "expected", latency=healthy, **settings)
    with pytest.raises(RunError, match=r"failed 3 times .* ConnectionError: device offline"):
        run_search(tmp_path / "run", latency=Device(outages=[6, 7, 8]), **settings)
    assert sr_moo.load_run(tmp_path / "run").failures.empty
    restored = Device()
    result = run_search(tmp_path / "run", latency=restored, **settings)
    assert result.history[["architecture", "latency"]].equals(expected.history[["architecture", "latency"]])
    assert result.failures.empty and len(restored.calls) == len(result.history) - 5


def test_repair_keeps_most_networks_within_the_devices_limit(tmp_path):
    unlimited = run_search(tmp_path / "unlimited", latency=count_conv_milliseconds, objectives="psnr,latency")
    limit = unlimited.history["latency"].quantile(0.25)
    result = run_search(tmp_path / "run", latency=count_conv_milliseconds, max_latency=limit)
    assert (result.front["latency"] < limit).all() and (result.history["latency"] < limit).mean() > 0.5


def test_run_resumes_only_with_the_same_command_and_never_runs_a_stored_one(tmp_path, cli):
    script_path, log_path = tmp_path / "time.sh", tmp_path / "time.sh.log"
    command = write_script(script_path, 'echo >> "$0.log"; echo 0.004')
    settings = {"objectives": "psnr,latency", "generations": 1}
    assert set(run_search(tmp_path / "run", latency_command=command, **settings).history["latency"]) == {0.004}
    log_path.unlink()
    run_search(tmp_path / "run", latency_command=command, **settings)
    cli("pick", tmp_path / "run")
    for changed in ({}, {"latency_command": f"{command} --fast"}, {"latency": count_conv_milliseconds}):
        with pytest.raises(InputError, match=r"latency was 'onnx fp32 at 720p by command `.*time\.sh"):
            run_search(tmp_path / "run", **settings | changed)
    write_script(script_path, "echo 0.002")
    with pytest.raises(InputError, match="other settings: latency was"):
        run_search(tmp_path / "run", latency_command=command, **settings)
    assert not log_path.exists()


def test_cache_reuses_latencies_only_for_the_same_function(tmp_path):
    calls = []

    def measure_first_network(seconds):
        def report_seconds(model_path):
            calls.append(model_path)
            return seconds

        meter = ExternalLatency(report_seconds)
        with SRProblem(FakeEvaluator(cache=tmp_path), "tiny", objectives="psnr,latency", latency=meter) as problem:
            return problem.measure_latency(problem.budget.smallest_feasible[0])

    assert [measure_first_network(seconds) for seconds in (0.1, 0.1, 0.2)] == [0.1, 0.1, 0.2]
    assert len(calls) == 2


def test_budgeted_search_uses_the_command(quick_settings, tmp_path, cli):
    command = write_script(tmp_path / "time.sh", "echo 4ms")
    settings = quick_settings | {"steps": 2, "population": 2, "workers": 0, "baselines": 0, "space": "plain"}
    arguments = "--budget", "1s", "--max-latency", "5ms", "--latency-command", command, "--output-size", "640x360"
    output = json.loads(
        cli("search", *format_cli_options(settings), *arguments, "--out", tmp_path / "run", "--json").stdout
    )
    assert output["best"] and {row["latency"] for row in output["front"]} == {0.004}


def test_openvino_example_works_as_a_function_and_as_a_command():
    script_path = TESTS_DIRECTORY.parent / "problems/openvino_latency.py"
    function = runpy.run_path(script_path)["measure_in_openvino"]
    assert ExternalLatency(function, output_size="64x36").measure("HRes width=8") > 0
    command = [sys.executable, script_path, "{model}", "{threads}"]
    assert ExternalLatency(command, output_size="64x36", threads=1).measure(ARCHITECTURE) > 0
