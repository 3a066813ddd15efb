"""Memoized evaluation of batches of architectures."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sr_moo.evaluation import Abilities, Evaluation, Evaluator, Failure, LatencyMeter, Request
from sr_moo.evaluation.store import EvaluationStore, get_definition_suffix
from sr_moo.space import Architecture
from sr_moo.utils.errors import RunError
from sr_moo.workers.dispatch import Dispatcher, ResultCallback

_MAX_CONSECUTIVE_FAILURES = 4


class EvaluationRunner:
    """A source of evaluations: from memory, then from `store`, then from the workers. `on_result` gets each new one.

    `store` must exist by the first request or latency measurement, and the evaluator's cache is then only written.
    Without a `store`, that cache is also read, and `evaluations` retain their weights until `drop_model`.
    `deadline` is a value of `time.monotonic`.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        workers: int | None = None,
        executor: Any = None,
        *,
        store: EvaluationStore | None = None,
        deadline: float = math.inf,
        on_result: ResultCallback | None = None,
    ) -> None:
        self.evaluator = evaluator
        self.on_result = on_result
        self.dispatcher = Dispatcher(evaluator, workers, executor, deadline)
        self.evaluations: dict[Request, Evaluation] = {}
        self.latencies: dict[Architecture, float] = {}
        self.training_count = 0
        self.has_missing_models = False
        self._retains_models = store is None
        self._consecutive_failures: set[Request] = set()
        self._stores = [] if store is None else [store]
        cache_directory = Abilities.from_evaluator(evaluator).cache
        if cache_directory is not None:
            cache = EvaluationStore.open_cache(evaluator, cache_directory)
            cache.create()
            self._stores.append(cache)
        self.store = self._stores[0] if self._stores else None

    def __deepcopy__(self, memo: Any) -> EvaluationRunner:
        return self  # pymoo's save_history copies the problem in every generation

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The evaluator's own __setstate__ cannot do this, as it also runs for each task of a worker.
        vars(self).update(state)
        restore = Abilities.from_evaluator(self.evaluator).restore
        if restore is not None:
            restore()

    def attach_store(self, store: EvaluationStore, meter: LatencyMeter | None) -> None:
        """Use `store` as if it had been passed to the constructor, and save the latencies that `meter` has measured."""
        self._stores.insert(0, store)
        self.store = store
        self._retains_models = False
        if meter is not None:
            for architecture, seconds in self.latencies.items():
                store.add_latency(*self.get_latency_key(meter, architecture), seconds)
        self.latencies.clear()  # an earlier measurement in `store` takes precedence

    def build_request(self, architecture: Architecture, metrics: Sequence[str] = ("psnr",)) -> Request:
        """Build the request for `metrics` of `architecture`, with the evaluator's steps and seed."""
        return Request(architecture, int(self.evaluator.steps), int(self.evaluator.seed), metrics=tuple(metrics))

    def drop_model(self, request: Request) -> None:
        self.evaluations[request] = replace(self.evaluations[request], model=None)

    def evaluate(self, architectures: Sequence[Architecture], metrics: Sequence[str] = ("psnr",)) -> list[Evaluation]:
        return self.evaluate_requests([self.build_request(architecture, metrics) for architecture in architectures])

    def evaluate_requests(self, requests: Sequence[Request]) -> list[Evaluation]:
        """Return an evaluation for each of `requests`, and train only those that have no final result yet."""
        unique_requests = list(dict.fromkeys(requests))
        if self.store is not None:
            cache_misses = [request for request in unique_requests if request not in self.evaluations]
            self.evaluations |= self.store.find(cache_misses)
        self.train([request for request in unique_requests if not self._has_final_result(request)])
        self._check_systemic_failure(unique_requests)
        return [self.evaluations[request] for request in requests]

    def train(self, requests: Sequence[Request]) -> None:
        """Dispatch all `requests`, even those that have a result already."""
        if self.store is not None:
            requests = [replace(request, checkpoint=self.store.get_checkpoint_path(request)) for request in requests]
        if requests:
            self.dispatcher.run(requests, self._record_result)

    def get_latency_key(self, meter: LatencyMeter, architecture: Architecture) -> tuple[str, str, int]:
        return meter.name + get_definition_suffix(architecture), str(architecture), self.evaluator.scale

    def measure_latency(self, meter: LatencyMeter, architecture: Architecture) -> float:
        """Return the cached latency of `architecture`, or run `meter` in this process while no worker is training."""
        if architecture not in self.latencies:
            key = self.get_latency_key(meter, architecture)
            seconds = self.store.find_latency(*key) if self.store else None
            if seconds is None:
                self.dispatcher.check_deadline()
                seconds = meter.measure(architecture, self.evaluator.scale)
                if self.store:
                    self.store.add_latency(*key, seconds)
            self.latencies[architecture] = seconds
        return self.latencies[architecture]

    def _has_final_result(self, request: Request) -> bool:
        return request in self.evaluations and self.evaluations[request].settles(request)

    def _record_result(self, request: Request, evaluation: Evaluation) -> None:
        cost = request.architecture.cost(self.evaluator.scale)
        evaluation = replace(
            evaluation,
            params=int(evaluation.params or cost.params),
            multi_adds=int(evaluation.multi_adds or cost.multi_adds),
        )
        if evaluation.settles(request) or not self._has_final_result(request):
            for store in self._stores:
                store.add(request, evaluation)
            self.evaluations[request] = evaluation if self._retains_models else replace(evaluation, model=None)
        self.has_missing_models |= evaluation.failure is None and evaluation.model is None
        self.training_count += 1
        if self.on_result is not None:
            self.on_result(request, evaluation)

    def _check_systemic_failure(self, batch: list[Request]) -> None:
        """Act as a circuit breaker: raise a `RunError` if all of `batch` failed, and no network is the likely cause.

        The machine or the settings are then the cause, so the failures are deleted, including divergences.
        """
        if any(self.evaluations[request].failure is None for request in batch):
            self._consecutive_failures.clear()
            return
        self._consecutive_failures.update(
            request for request in batch if self.evaluations[request].failure != Failure.DIVERGED
        )
        has_any_success = any(evaluation.failure is None for evaluation in self.evaluations.values())
        if len(self._consecutive_failures) < _MAX_CONSECUTIVE_FAILURES and (has_any_success or len(batch) < 2):
            return
        first_result = self.evaluations[batch[0]]
        self._consecutive_failures.clear()
        for store in self._stores:
            store.delete_failures(batch)
        for request in batch:
            del self.evaluations[request]
        raise RunError(
            f"Every one of {len(batch)} candidates failed. The first, '{batch[0].architecture}', "
            f"ended as '{first_result.failure}': {first_result.cause}"
        )
