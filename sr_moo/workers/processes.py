"""A local process pool with crash isolation and backoff, as a `concurrent.futures.Executor`."""

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import loky
import psutil
from loky.process_executor import TerminatedWorkerError

from sr_moo.utils.allocator import get_huge_page_environment, retain_freed_memory

MAX_WORKERS = 1024
_IDLE_TIMEOUT_SECONDS = 300
_BACKOFF_SECONDS = 300
_FAILURES_BEFORE_BACKOFF = 3
# loky restarts a worker that has grown by 300 MB, which loading CUDA's kernels or retaining freed memory causes.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": str(2**40)}
# With CUDA's default of 8 work queues, trainings on different streams share some and block each other.
_CUDA_WORK_QUEUES = "32"
_assigned_device: str | None = None


class WorkerDiedError(Exception):
    """The termination of a worker process before its task returned."""


def count_usable_cores() -> int:
    """Count the physical cores within this process's CPU affinity and its container's quota."""
    return int(loky.cpu_count(only_physical_cores=True))


def get_assigned_device() -> str | None:
    """Return this worker's device, or None outside a local worker."""
    return _assigned_device


def _initialize_worker(device: str, parent_pid: int) -> None:
    global _assigned_device
    _assigned_device = device
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    retain_freed_memory()
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", _CUDA_WORK_QUEUES)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Run a watchdog that terminates this process once the process `parent_pid` has ended."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.25)
    os._exit(1)


class _Worker:
    """A lazily started process for `device`. It has a pool of size 1, so that a crash fails only one task."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.is_busy = False
        self.consecutive_failures = 0
        self.last_task_time = 0.0
        self._pool: loky.ProcessPoolExecutor | None = None

    def has_backoff_elapsed(self) -> bool:
        return time.monotonic() - self.last_task_time > _BACKOFF_SECONDS

    def ensure_pool(self) -> loky.ProcessPoolExecutor:
        if self._pool is None:
            self._pool = loky.ProcessPoolExecutor(
                1,
                timeout=_IDLE_TIMEOUT_SECONDS,
                initializer=_initialize_worker,
                initargs=(self.device, os.getpid()),
                env=_ENVIRONMENT | get_huge_page_environment(),
            )
        return self._pool

    def stop(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown(kill_workers=True)


class LocalWorkers(Executor):
    """One process for each entry of `devices`. A process is restarted if `requires_restart(result)` is true.

    loky spawns new interpreters and does not import the caller's script, which makes them safe in a notebook,
    without a `__main__` guard, and after CUDA has been initialized.
    """

    def __init__(self, devices: Sequence[str], requires_restart: Callable[[Any], bool]) -> None:
        self._workers = [_Worker(device) for device in devices]
        self._requires_restart = requires_restart
        self._threads = ThreadPoolExecutor(len(devices))
        self._condition = threading.Condition()
        self._is_closed = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._run_task, fn, args, kwargs)

    def _select_idle_worker(self) -> _Worker | None:
        """Return the idle worker with the fewest consecutive failures, or None.

        A worker that keeps failing while another succeeds would drain the queue, so it backs off.
        """
        min_failures = min(worker.consecutive_failures for worker in self._workers)
        backoff_threshold = min_failures + _FAILURES_BEFORE_BACKOFF
        available = [
            worker
            for worker in self._workers
            if not worker.is_busy and (worker.consecutive_failures < backoff_threshold or worker.has_backoff_elapsed())
        ]
        return min(available, key=lambda worker: worker.consecutive_failures, default=None)

    def _run_task(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._condition:
            self._condition.wait_for(lambda: self._is_closed or self._select_idle_worker())
            worker = self._select_idle_worker()
            if self._is_closed or worker is None:
                raise CancelledError
            worker.is_busy = True
        has_failed = True
        try:
            with self._condition:
                if self._is_closed:
                    raise CancelledError
                future = worker.ensure_pool().submit(fn, *args, **kwargs)
            result = future.result()
            has_failed = self._requires_restart(result)
            return result
        except TerminatedWorkerError as error:
            raise WorkerDiedError(" ".join(str(error).split())) from None
        finally:
            if has_failed:
                worker.stop()
            with self._condition:
                worker.is_busy = False
                worker.last_task_time = time.monotonic()
                worker.consecutive_failures = worker.consecutive_failures + 1 if has_failed else 0
                self._condition.notify_all()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop the workers. With `cancel_futures`, running tasks are killed too."""
        self._threads.shutdown(wait=not cancel_futures, cancel_futures=cancel_futures)
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        for worker in self._workers:
            worker.stop()
