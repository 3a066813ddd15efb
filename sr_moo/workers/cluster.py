"""Distributed evaluation on a Dask cluster whose workers share no file system with the caller."""

import io
import logging
import pickle
import uuid
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
from distributed import Client, KilledWorker, Worker, WorkerPlugin, get_worker
from distributed.utils import sync
from filelock import FileLock

from sr_moo.evaluation.records import Evaluator, Request
from sr_moo.utils.errors import InputError
from sr_moo.utils.shared_memory import SharedBytes, attach_shared_bytes

log = logging.getLogger(__name__)

_CHUNK_BYTES = 2**26


class _CleanupPlugin(WorkerPlugin):
    """A plugin whose teardown deletes a worker's files that start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def teardown(self, worker: Worker) -> None:
        for path in Path(worker.local_directory).glob(f"{self.prefix}*"):
            path.unlink(missing_ok=True)


def _download_file(worker: Worker, path: Path, chunk_count: int) -> None:
    """Download `path` from the scheduler's metadata in `chunk_count` chunks, unless `worker` has it already.

    Worker plugins cannot carry the data: a worker that joins late receives all of them in one message.
    """
    with FileLock(f"{path}.lock"):
        if path.exists():
            return
        temporary_path = path.with_suffix(".partial")
        with temporary_path.open("wb") as file:
            for index in range(chunk_count):
                file.write(sync(worker.loop, worker.scheduler.get_metadata, keys=[f"{path.name}-{index}"]))
        temporary_path.rename(path)


def _run_on_worker(
    task: Callable[[Evaluator, list[Request]], Any],
    evaluator_filename: str,
    chunk_counts: dict[str, int],
    group: list[Request],
) -> Any:
    worker = get_worker()
    directory = Path(worker.local_directory)
    for filename, chunk_count in chunk_counts.items():
        _download_file(worker, directory / filename, chunk_count)

    class SharedBytesUnpickler(pickle.Unpickler):
        def persistent_load(self, filename: str) -> SharedBytes:
            return attach_shared_bytes(directory / filename)

    with (directory / evaluator_filename).open("rb") as file:
        return task(SharedBytesUnpickler(file).load(), group)


class ClusterWorkers(Executor):
    """A Dask executor of `task(evaluator, group)`. Each worker downloads `evaluator` and its images once.

    `cluster` is a client, or a scheduler's address.
    """

    crash_error = KilledWorker

    def __init__(self, cluster: Client | str, evaluator: Evaluator) -> None:
        self._owns_client = isinstance(cluster, str)
        try:
            self._client = Client(cluster, set_as_default=False, timeout=20) if isinstance(cluster, str) else cluster
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler responds at '{cluster}' ({error}). Check the address.") from error
        if not self._client.nthreads():
            log.warning("The cluster has no workers yet. The search waits for them.")
        self._executor = self._client.get_executor(pure=False)
        self._chunk_counts: dict[str, int] = {}
        self._prefix = f"sr-moo-{uuid.uuid4().hex}"
        self._evaluator_filename = f"{self._prefix}-evaluator"
        self._client.register_plugin(_CleanupPlugin(self._prefix), name=self._prefix)
        self._upload_evaluator(evaluator)

    def _upload_evaluator(self, evaluator: Evaluator) -> None:
        prefix = self._prefix
        filename_by_path: dict[Path, str] = {}

        class SharedBytesPickler(cloudpickle.Pickler):
            def persistent_id(self, value: object) -> str | None:
                if isinstance(value, SharedBytes):
                    return filename_by_path.setdefault(value.path, f"{prefix}-{len(filename_by_path)}")
                return None

        buffer = io.BytesIO()
        SharedBytesPickler(buffer).dump(evaluator)
        self._upload_file(self._evaluator_filename, buffer)
        for path, filename in filename_by_path.items():
            with path.open("rb") as file:
                self._upload_file(filename, file)

    def _upload_file(self, filename: str, file: io.BufferedIOBase) -> None:
        file.seek(0)
        self._chunk_counts[filename] = 0
        while chunk := file.read(_CHUNK_BYTES):
            self._client.set_metadata(f"{filename}-{self._chunk_counts[filename]}", chunk)
            self._chunk_counts[filename] += 1

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        _evaluator, group = args
        return self._executor.submit(_run_on_worker, fn, self._evaluator_filename, self._chunk_counts, group)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._client.status == "running":
            self._executor.shutdown(wait=not cancel_futures)
            with suppress(OSError, ValueError):  # the cluster may have shut down already
                self._client.unregister_worker_plugin(self._prefix)
                for filename, chunk_count in self._chunk_counts.items():
                    for index in range(chunk_count):
                        self._client.set_metadata(f"{filename}-{index}", None)
        if self._owns_client:
            self._client.close()
