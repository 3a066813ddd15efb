"""The Evaluator protocol, with its requests and results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Protocol, Self

from sr_moo.space import Architecture

SEARCH = "search"
FINAL = "final"
REPEAT = "repeat"
STAGES = SEARCH, FINAL, REPEAT
LONG = "long"  # the last training of a search with a time budget, which is not a request to an evaluator
_METRIC_FIELDS = ("psnr", "ssim", "params", "multi_adds")


class Failure(StrEnum):
    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out of memory"
    CRASHED = "crashed"
    ERROR = "error"


@dataclass(frozen=True)
class Request:
    """One training. `stage` is "search", "final" for a finalist, or "repeat" for a finalist with another seed.

    `metrics` lists the metrics that the result must contain.
    `checkpoint` is a file in which a long training may save its state, to resume after an interruption.
    `initial_model` is the `Evaluation.model` from which a finalist continues, for `steps` more steps.
    """

    architecture: Architecture
    steps: int
    seed: int
    stage: str = SEARCH
    metrics: tuple[str, ...] = field(default=("psnr",), compare=False)
    checkpoint: Path | None = field(default=None, compare=False)
    initial_model: bytes | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Evaluation:
    """Validation scores with one credit per block, or a `failure` and its `cause`. `metrics` holds custom metrics.

    Omitted costs are computed in closed form. `model` is the trained network as a model file's bytes.
    """

    psnr: float | None = None
    credits: Sequence[float] = ()
    params: int | None = None
    multi_adds: int | None = None
    seconds: float = field(default=0.0, compare=False)
    failure: Failure | None = None
    cause: str | None = None
    model: bytes | None = field(default=None, repr=False, compare=False)
    ssim: float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)

    @property
    def values(self) -> dict[str, Any]:
        """Every metric by name."""
        built_in = {name: getattr(self, name) for name in _METRIC_FIELDS if getattr(self, name) is not None}
        return built_in | dict(self.metrics)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        built_in: dict[str, Any] = {name: values.get(name) for name in _METRIC_FIELDS}
        custom = {name: value for name, value in values.items() if name not in _METRIC_FIELDS}
        return replace(self, **built_in, metrics=custom)

    def settles(self, request: Request) -> bool:
        """Return whether this result is final for `request`. Every failure but divergence is transient, and retried."""
        if self.failure is not None:
            return self.failure == Failure.DIVERGED
        return set(request.metrics) <= self.values.keys()


class Evaluator(Protocol):
    """An object that scores architectures. Its `steps` and `seed` are those of the search's requests.

    It may also have any of the attributes of `sr_moo.evaluation.Abilities`.
    """

    scale: int
    steps: int
    seed: int

    def evaluate(self, request: Request) -> Evaluation: ...


class LatencyMeter(Protocol):
    """An object that measures inference latency."""

    @property
    def name(self) -> str:
        """The runtime and the hardware. Latencies under different names are not comparable."""

    def measure(self, architecture: Architecture, scale: int) -> float:
        """Return the seconds that `architecture` takes for one output at `scale`."""
