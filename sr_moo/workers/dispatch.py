"""The scheduling of requests on an executor, with load balancing and retries of transient failures."""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import replace
from itertools import chain
from queue import Empty, SimpleQueue
from typing import Any

from sr_moo.evaluation import Abilities, Evaluation, Evaluator, Failure, Request
from sr_moo.evaluation.objectives import LATENCY, get_metric_column
from sr_moo.utils.errors import InputError, RunError, import_extra
from sr_moo.utils.validation import validate_integer
from sr_moo.workers.processes import MAX_WORKERS, LocalWorkers, WorkerDiedError

ResultCallback = Callable[[Request, Evaluation], None]
_POLL_INTERVAL_SECONDS = 0.2


class TimeLimitError(Exception):
    """An expired deadline."""


def evaluate_safely(evaluator: Any, group: Sequence[Request]) -> list[Evaluation]:
    """Evaluate the requests in `group` with `evaluator`, and convert any exception to failed evaluations."""
    start_time = time.perf_counter()
    try:
        results = evaluator.evaluate_group(group) if len(group) > 1 else [evaluator.evaluate(group[0])]
        results = [_validate_evaluation(result, request) for request, result in zip(group, results, strict=True)]
    except Exception as error:
        failure = Failure.OUT_OF_MEMORY if isinstance(error, MemoryError) else Failure.ERROR
        results = [Evaluation(failure=failure, cause=f"{type(error).__name__}: {error}")] * len(group)
    seconds = (time.perf_counter() - start_time) / len(group)
    return [replace(result, seconds=seconds) for result in results]


def _validate_evaluation(evaluation: Evaluation, request: Request) -> Evaluation:
    """Return `evaluation` with plain floats and valid column names. A non-finite requested metric is a divergence."""
    if not isinstance(evaluation, Evaluation):
        raise TypeError(f"The evaluator returned a {type(evaluation).__name__}. Return sr_moo.Evaluation(psnr=...).")
    if evaluation.failure is not None:
        return Evaluation(failure=Failure(evaluation.failure), cause=evaluation.cause)
    values = {get_metric_column(name): float(value) for name, value in evaluation.values.items()}
    if len(values) < len(evaluation.values):
        raise ValueError(f"Two of the metrics {list(evaluation.values)} map to the same column. Rename one.")
    if LATENCY.column in values and not 0 < values[LATENCY.column] < math.inf:
        raise ValueError(f"The metric 'latency' must be a positive number of seconds, got {values[LATENCY.column]}.")
    for name in request.metrics:
        if name not in values:
            raise ValueError(
                f"The evaluator returned no '{name}', only {list(values)}. "
                "Return it, or remove it from the objectives and limits."
            )
        if not math.isfinite(values[name]):
            return Evaluation(failure=Failure.DIVERGED, cause=f"The {name} was {values[name]}.")
    credits = () if evaluation.credits is None else tuple(map(float, evaluation.credits))
    block_count = len(request.architecture.blocks)
    if len(credits) not in (0, block_count):
        raise ValueError(f"The evaluator returned {len(credits)} credits for {block_count} blocks.")
    return replace(evaluation.with_values(values), credits=credits)


def _requires_restart(result: Any) -> bool:
    """Return whether `result` lists failed evaluations whose error may leave the process unusable, as in CUDA."""
    return isinstance(result, list) and result[0].failure == Failure.ERROR


class Dispatcher:
    """A scheduler of requests on `executor`: a `concurrent.futures.Executor`, a Dask Client or a scheduler's address.

    Without one, `workers` local processes are started on first use; 0 evaluates in this process.
    """

    def __init__(
        self, evaluator: Evaluator, workers: int | None = None, executor: Any = None, deadline: float = math.inf
    ) -> None:
        if workers is not None:
            if executor is not None:
                raise InputError(f"workers must be omitted with a scheduler or an executor, got {workers!r}.")
            validate_integer("workers", workers, minimum=0, maximum=MAX_WORKERS)
        self.evaluator = evaluator
        self.deadline = deadline
        capabilities = Abilities.from_evaluator(evaluator)
        self.devices = list(capabilities.worker_devices(workers)) if executor is None else []
        self.group_size = capabilities.group_size(self.devices) if self.devices else 1
        self._provided_executor = executor
        self._owned_executor: Executor | None = None

    def connect(self) -> Executor | None:
        """Return the executor, and start it if necessary. Return None for evaluation in this process."""
        if isinstance(self._provided_executor, Executor):
            return self._provided_executor
        if self._owned_executor is None and (self._provided_executor is not None or self.devices):
            self._owned_executor = self._start_executor()
            self._finalizer = weakref.finalize(self, self._owned_executor.shutdown, cancel_futures=True)
        return self._owned_executor

    def _start_executor(self) -> Executor:
        if self._provided_executor is None:
            return LocalWorkers(self.devices, _requires_restart)
        import_extra("distributed", "dask")
        from sr_moo.workers.cluster import ClusterWorkers

        return ClusterWorkers(self._provided_executor, self._get_worker_evaluator())

    def _get_worker_evaluator(self) -> Evaluator:
        copy_for_workers = Abilities.from_evaluator(self.evaluator).copy_for_workers
        return self.evaluator if copy_for_workers is None else copy_for_workers()

    def close(self) -> None:
        """Stop the workers that this dispatcher started. A later request starts new ones."""
        if self._owned_executor is not None:
            self._owned_executor = None
            self._finalizer()

    def __getstate__(self) -> dict[str, Any]:
        address = self._provided_executor if isinstance(self._provided_executor, str) else None
        return {**vars(self), "_provided_executor": address, "_owned_executor": None, "_finalizer": None}

    def check_deadline(self) -> None:
        if time.monotonic() >= self.deadline:
            raise TimeLimitError

    def run(self, requests: Sequence[Request], on_result: ResultCallback) -> None:
        """Evaluate `requests`, most expensive first, and pass each final result to `on_result` as it arrives."""
        scale = self.evaluator.scale
        requests = sorted(requests, key=lambda request: -request.architecture.cost(scale).multi_adds)
        executor = self.connect()
        if executor is None:
            for request in requests:
                self.check_deadline()
                (evaluation,) = evaluate_safely(self.evaluator, [request])
                on_result(request, evaluation)
            return
        try:
            self._run_with_retries(executor, requests, on_result)
        except BaseException:
            self.close()
            raise

    def _run_with_retries(self, executor: Executor, requests: list[Request], on_result: ResultCallback) -> None:
        retries: dict[Failure, list[Request]] = {failure: [] for failure in Failure if failure != Failure.DIVERGED}

        def report_or_retry(request: Request, evaluation: Evaluation) -> None:
            if evaluation.failure in retries:
                retries[evaluation.failure].append(request)
            else:
                on_result(request, evaluation)

        self._run_concurrently(executor, self._partition_requests(requests), report_or_retry)
        crashed = retries[Failure.CRASHED]
        retries[Failure.CRASHED] = []
        self._run_concurrently(executor, [[request] for request in crashed], report_or_retry)
        # The last attempt is serial: concurrent requests may have caused an out-of-memory error or kill.
        for request in chain(*retries.values()):
            self._run_concurrently(executor, [[request]], on_result)

    def _partition_requests(self, requests: list[Request]) -> list[list[Request]]:
        """Assign `requests`, sorted by descending cost, to groups round-robin, to balance the load."""
        # Trainings overlap on a GPU only within one process, so its second worker is used only when the first is full.
        device_count = self.devices.count("cpu") + len(set(self.devices) - {"cpu"})
        group_count = max(math.ceil(len(requests) / self.group_size), min(device_count, len(requests)))
        return [requests[start::group_count] for start in range(group_count)]

    def _run_concurrently(self, executor: Executor, groups: list[list[Request]], on_result: ResultCallback) -> None:
        completed: SimpleQueue[Future[list[Evaluation]]] = SimpleQueue()
        pending: dict[Future[list[Evaluation]], list[Request]] = {}
        crash_error = getattr(executor, "crash_error", WorkerDiedError)
        evaluator = self._get_worker_evaluator()

        def collect_results(future: Future[list[Evaluation]]) -> None:
            results = _get_results(future, len(pending[future]), crash_error)
            for request, evaluation in zip(pending[future], results, strict=True):
                on_result(request, evaluation)
            del pending[future]

        try:
            for group in groups:
                future = executor.submit(evaluate_safely, evaluator, group)
                pending[future] = group
                future.add_done_callback(completed.put)
            while pending:
                try:
                    future = completed.get(timeout=_POLL_INTERVAL_SECONDS)
                except Empty:
                    pass
                else:
                    collect_results(future)
                if pending:
                    self.check_deadline()
        except KeyboardInterrupt, TimeLimitError:
            for future in list(pending):
                if future.done() and not future.cancelled() and future.exception() is None:
                    collect_results(future)
            raise
        finally:
            for future in pending:
                future.cancel()


def _get_results(
    future: Future[list[Evaluation]], request_count: int, crash_error: type[Exception]
) -> list[Evaluation]:
    try:
        return future.result()
    except crash_error as error:
        return [Evaluation(failure=Failure.CRASHED, cause=str(error))] * request_count
    except Exception as error:
        raise RunError(f"The workers could not run an evaluation: {type(error).__name__}: {error}") from error
