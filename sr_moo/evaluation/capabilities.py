"""An evaluator's optional capabilities, and their defaults."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from sr_moo.evaluation.objectives import LATENCY
from sr_moo.evaluation.records import Evaluator
from sr_moo.space import Architecture
from sr_moo.utils.file_io import PathLike


def _get_default_worker_devices(workers: int | None) -> list[str]:
    return ["cpu"] * (workers or 0)


def _get_default_group_size(devices: Sequence[str]) -> int:
    return 1


@dataclass(frozen=True)
class Abilities:
    """An evaluator's capabilities: its optional attributes, with their defaults.

    - `objective` is the metric of its credits, and a search's default first objective.
    - `offers` lists its supported metrics, so that any other is rejected before training.
      If it includes "latency", the search uses the evaluator's latency in seconds, and measures none itself.
    - `settings` holds everything else that a score depends on, and `cache` is a directory that stores the scores.
    - `channels` is the channel count of its images, and so of every network's input and output.
    - `image_settings` are the keywords with which `train` would use the same images.
    - `bicubic_psnr` and `bicubic_ssim` are baseline scores, and `samples(count)` returns "lr" and "hr" crops
      in 8-bit RGB for the report.
    - `worker_devices(workers)` returns a device name for each local worker to start.
    - `group_size(devices)` returns how many requests a worker takes at once, through `evaluate_group(requests)`.
    - `accepts_initial_model` is True if it continues the training of a request's `initial_model`.
    - `parent_architectures` are the trained models that candidates inherit from, which become the baselines.
      `get_parent(architecture)` returns the name of the one that it uses, or None.
    - `source_models` names the other models that every result derives from, such as a teacher.
    - `copy_for_workers()` returns the evaluator that workers receive, without state that only the caller needs.
    - `restore()` is called when a problem is unpickled, to reload state that is not pickled, such as images.
    """

    objective: str = "psnr"
    offers: Collection[str] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    cache: PathLike | None = None
    channels: int | None = None
    image_settings: Mapping[str, Any] = field(default_factory=dict)
    bicubic_psnr: float | None = None
    bicubic_ssim: float | None = None
    samples: Callable[[int], dict[str, Any]] | None = None
    worker_devices: Callable[[int | None], Sequence[str]] = _get_default_worker_devices
    group_size: Callable[[Sequence[str]], int] = _get_default_group_size
    restore: Callable[[], None] | None = None
    copy_for_workers: Callable[[], Evaluator] | None = None
    accepts_initial_model: bool = False
    parent_architectures: Sequence[str] = ()
    source_models: Sequence[str] = ()
    get_parent: Callable[[Architecture], str | None] | None = None

    @property
    def offers_latency(self) -> bool:
        return LATENCY.column in (self.offers or ())

    @classmethod
    def from_evaluator(cls, evaluator: Evaluator) -> Self:
        names = [capability.name for capability in fields(cls)]
        return cls(**{name: getattr(evaluator, name) for name in names if hasattr(evaluator, name)})


def get_evaluator_settings(evaluator: Evaluator) -> dict[str, Any]:
    """Return everything that a score of `evaluator` depends on, apart from the request. Runs and caches store it."""
    capabilities = Abilities.from_evaluator(evaluator)
    settings = {"evaluator": type(evaluator).__name__, "scale": evaluator.scale}
    if capabilities.objective != Abilities.objective:
        settings["objective"] = capabilities.objective
    return {**settings, **capabilities.settings}
