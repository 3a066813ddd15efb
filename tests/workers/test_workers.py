import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from distributed import Client, LocalCluster
from helpers import FakeEvaluator, get_stable_history, wait_until
from pandas.testing import assert_frame_equal

import sr_moo
from sr_moo import Architecture, Evaluation, RunError
from sr_moo.evaluation import Request
from sr_moo.workers.dispatch import Dispatcher, evaluate_safely
from sr_moo.workers.processes import LocalWorkers, get_assigned_device
from sr_moo.workers.runner import EvaluationRunner

ARCHITECTURES = [Architecture.parse(f"S_{layers}_16_16") for layers in (2, 8, 4, 6)]


def test_most_expensive_requests_start_first():
    evaluator = FakeEvaluator()
    with ThreadPoolExecutor(1) as executor:
        results = EvaluationRunner(evaluator, executor=executor).evaluate(ARCHITECTURES)
    assert [architecture.blocks[0].layers for architecture in evaluator.calls] == [8, 6, 4, 2]
    assert [result.params for result in results] == [architecture.cost(2).params for architecture in ARCHITECTURES]


def test_crashed_worker_is_replaced_and_request_gets_at_most_three_attempts(tmp_path):
    class CrashingEvaluator:
        scale, steps, seed = 2, 1, 0

        def evaluate(self, request):
            layers = request.architecture.blocks[0].layers
            with (tmp_path / str(layers)).open("a") as attempts:
                attempts.write("x")
            if layers == 8 or (layers == 4 and (tmp_path / "4").read_text() == "x"):
                os.kill(os.getpid(), signal.SIGKILL)
            return Evaluation(psnr=30)

    runner = EvaluationRunner(CrashingEvaluator(), workers=2)
    results = runner.evaluate(ARCHITECTURES)
    runner.dispatcher.close()
    assert [result.failure for result in results] == [None, "crashed", None, None]
    assert "SIGKILL" in results[1].cause
    assert [(tmp_path / name).read_text() for name in "2846"] == ["x", "xxx", "xx", "x"]


def test_failing_gpu_worker_backs_off_and_its_requests_are_retried(tmp_path):
    class TwoGpuEvaluator:
        scale, steps, seed = 2, 1, 0

        def worker_devices(self, workers):
            return ["good", "bad"]

        def evaluate(self, request):
            if get_assigned_device() == "good":
                time.sleep(0.3)
                return Evaluation(psnr=30)
            with (tmp_path / "pids").open("a") as pids:
                print(os.getpid(), file=pids)
            raise RuntimeError("CUDA error")

    runner = EvaluationRunner(TwoGpuEvaluator())
    results = runner.evaluate([Architecture.parse(f"S_{layers}_8_8") for layers in range(1, 15)])
    runner.dispatcher.close()
    pids = (tmp_path / "pids").read_text().split()
    assert [result.psnr for result in results] == [30] * 14
    assert len(set(pids)) == len(pids) <= 3


def test_out_of_memory_request_is_retried_serially():
    class MemoryBoundEvaluator(FakeEvaluator):
        def __init__(self):
            super().__init__()
            self.running = set()

        def evaluate(self, request):
            self.running.add(request)
            time.sleep(0.1)
            is_concurrent = len(self.running) > 1
            self.running.remove(request)
            if is_concurrent or request.architecture == ARCHITECTURES[0]:
                raise MemoryError("allocation failed")
            return super().evaluate(request)

    with ThreadPoolExecutor(4) as executor:
        results = EvaluationRunner(MemoryBoundEvaluator(), executor=executor).evaluate(ARCHITECTURES)
    assert [result.failure for result in results] == ["out of memory", None, None, None]


def test_unpicklable_evaluator_raises_and_records_no_failure():
    evaluator = FakeEvaluator()
    evaluator.handle = (number for number in [1])
    runner = EvaluationRunner(evaluator, workers=1)
    with pytest.raises(RunError, match="could not run"):
        runner.evaluate(ARCHITECTURES)
    assert not runner.evaluations


def test_evaluator_pickle_excludes_image_data():
    evaluator = sr_moo.TorchEvaluator(val_crops=1)
    assert len(pickle.dumps(evaluator)) < evaluator.images.pixels.path.stat().st_size / 100


def test_dask_cluster_without_shared_disk_survives_killed_worker(quick_settings, tmp_path, monkeypatch):
    quick_settings = quick_settings | {"steps": 4}
    settings = quick_settings | {"preset": "demo", "population": 4, "generations": 2, "max_params": "4K"}
    expected = sr_moo.search(out=tmp_path / "local", workers=0, **settings)
    monkeypatch.setattr("sr_moo.workers.cluster._CHUNK_BYTES", 50_000)
    cluster_options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None, "local_directory": tmp_path}
    with LocalCluster(n_workers=2, threads_per_worker=1, **cluster_options) as cluster, Client(cluster) as client:
        evaluator = sr_moo.TorchEvaluator(**quick_settings)
        search_settings = {key: settings[key] for key in ("preset", "population", "generations", "max_params")}
        with ThreadPoolExecutor(1) as background:
            future = background.submit(
                sr_moo.search,
                out=tmp_path / "run",
                evaluator=evaluator,
                scheduler=cluster.scheduler_address,
                **search_settings,
            )
            wait_until((tmp_path / "run/run.sqlite").exists)
            evaluator.images.pixels.path.unlink()  # from here on, workers can read only their downloaded copies
            wait_until(lambda: future.done() or list((tmp_path / "run/models").glob("*.safetensors")))
            pids = client.run(os.getpid)
            os.kill(pids[max(pids, key=lambda worker: len(client.processing().get(worker, ())))], signal.SIGKILL)
            assert not future.done()
            assert_frame_equal(get_stable_history(future.result(240)), get_stable_history(expected))

        client_result = sr_moo.search(out=tmp_path / "client", executor=client, **settings | {"generations": 1})
        assert_frame_equal(get_stable_history(client_result), get_stable_history(expected)[:4])
        remaining_files = client.run(lambda dask_worker: list(Path(dask_worker.local_directory).glob("sr-moo-*")))
        assert not any(remaining_files.values())


@pytest.mark.parametrize(("user_value", "expected"), [(None, "32"), ("4", "4")])
def test_workers_set_cuda_max_connections_unless_already_set(monkeypatch, user_value, expected):
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    if user_value:
        monkeypatch.setenv(name, user_value)
    else:
        monkeypatch.delenv(name, raising=False)
    with LocalWorkers(["cpu"], lambda _: False) as workers:
        assert workers.submit(os.getenv, name).result() == expected


@pytest.mark.parametrize(
    ("gpu_count", "gigabytes", "worker_count", "expected_sizes"),
    [(1, 16, 1, [4] * 4), (1, 80, 2, [8] * 2), (8, 80, 16, [2] * 8), (8, 16, 8, [2] * 8)],
)
def test_sixteen_requests_are_partitioned_across_gpus(
    quick_settings, monkeypatch, gpu_count, gigabytes, worker_count, expected_sizes
):
    gpus, sizes = [f"cuda:{index}" for index in range(gpu_count)], []
    monkeypatch.setattr("sr_moo.training.evaluator.resolve_devices", lambda _: gpus)
    monkeypatch.setattr("sr_moo.training.evaluator.count_usable_cores", lambda: 64)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 10**9))
    dispatcher = Dispatcher(sr_moo.TorchEvaluator(**quick_settings))
    monkeypatch.setattr(dispatcher, "_run_concurrently", lambda _, groups, on_result: sizes.extend(map(len, groups)))
    dispatcher.run([Request(Architecture.parse(f"S_{layers}_8_8"), 1, 0) for layers in range(1, 17)], None)
    assert (len(dispatcher.devices), dispatcher.devices[:gpu_count], sizes) == (worker_count, gpus, expected_sizes)


def test_late_dask_worker_downloads_evaluator_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("sr_moo.workers.cluster._CHUNK_BYTES", 50_000)
    evaluator = FakeEvaluator()
    evaluator.payload = os.urandom(500_000)
    cluster_options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None, "local_directory": tmp_path}
    with (
        LocalCluster(n_workers=0, processes=False, protocol="tcp", **cluster_options) as cluster,
        Client(cluster) as client,
    ):
        runner = EvaluationRunner(evaluator, executor=client)
        runner.dispatcher.connect()
        assert sum(map(len, cluster.scheduler.worker_plugins.values())) < 50_000
        cluster.scale(1)
        assert runner.evaluate(ARCHITECTURES) == EvaluationRunner(FakeEvaluator()).evaluate(ARCHITECTURES)
        runner.dispatcher.close()
        assert not any(isinstance(value, bytes) for value in cluster.scheduler.task_metadata.values())


def test_none_credits_become_empty_tuple():
    evaluator = SimpleNamespace(evaluate=lambda request: sr_moo.Evaluation(psnr=30, credits=None))
    (result,) = evaluate_safely(evaluator, [Request(sr_moo.Architecture.parse("S_2_8_8"), 1, 0)])
    assert (result.failure, result.psnr, result.credits) == (None, 30, ())
