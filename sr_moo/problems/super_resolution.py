"""Neural architecture search for super-resolution, as pymoo Problems."""

import logging
from collections.abc import Sequence
from itertools import compress
from typing import Any, Self

import moocore
import numpy as np
from pymoo.core.algorithm import Algorithm
from pymoo.core.problem import Problem

from sr_moo.evaluation import Abilities, Evaluator, LatencyMeter, Request
from sr_moo.evaluation.objective_spec import ObjectiveSpec
from sr_moo.evaluation.objectives import BUILT_IN_OBJECTIVES, LATENCY
from sr_moo.problems.latency_model import LatencyModel
from sr_moo.space import Architecture, Budget, SearchSpace
from sr_moo.space.cost_constraints import SIZE_METRICS
from sr_moo.space.genome import Candidate, candidate_of, get_genome_bounds
from sr_moo.utils.errors import InputError, format_suggestion
from sr_moo.workers.runner import EvaluationRunner

log = logging.getLogger(__name__)

GENERATIONS_KEY = "sr_moo generations"  # in `algorithm.data`: the evaluated genomes of each generation


def build_cost_constraints(space: SearchSpace, scale: int, objective_spec: ObjectiveSpec) -> Budget:
    limits = map(objective_spec.get_upper_bound, SIZE_METRICS)
    return Budget(space, scale, *limits, output_size=objective_spec.output_size)


def check_supported_metrics(objective_spec: ObjectiveSpec, supported_metrics: Sequence[str]) -> None:
    for name in objective_spec.training_metrics:
        if name not in supported_metrics:
            cost_metrics = [column for column, metric in BUILT_IN_OBJECTIVES.items() if metric.is_cost]
            suggestion = format_suggestion(name, [*supported_metrics, *cost_metrics])
            raise InputError(f"The evaluator does not measure '{name}'. {suggestion}")


class SRProblem(Problem):
    """The multi-objective search problem. It minimizes `objectives`, by default -PSNR, parameters and Multi-Adds.

    A maximized objective is negated. SSIM replaces PSNR if it is the evaluator's `objective`. Limits are strict, and a
    network that exceeds a cost limit is never trained. The single constraint is positive for a network that exceeds a
    limit or whose training failed. `out["credits"]` holds the credits by depth, padded with NaN.
    """

    psnr_only = False
    _has_warned_of_latency = False

    def __init__(
        self,
        evaluator: Evaluator,
        space: SearchSpace | str = "full",
        *,
        objectives: str | Sequence[str] | None = None,
        limits: str | Sequence[str] | None = None,
        max_params: float | str | None = None,
        max_multi_adds: float | str | None = None,
        latency: LatencyMeter | None = None,
        max_latency: float | str | None = None,
        output_size: str | tuple[int, int] | None = None,
        workers: int | None = None,
        executor: Any = None,
        runner: EvaluationRunner | None = None,
    ) -> None:
        capabilities = Abilities.from_evaluator(evaluator)
        self.evaluator = evaluator
        self.latency = latency
        self.objective_settings: dict[str, Any] = {
            "objective": capabilities.objective,
            "objectives": objectives,
            "max_params": max_params,
            "max_multi_adds": max_multi_adds,
            "max_latency": max_latency,
            "limits": limits,
            "output_size": output_size,
        }
        self.goals = ObjectiveSpec.parse(**self.objective_settings)
        self._check_metrics(capabilities)
        self.objectives = self.goals.objectives[:1] if self.psnr_only else self.goals.objectives
        self.space = SearchSpace.from_name(space)
        if capabilities.channels is not None:
            self.space = self.space.replace(channels=capabilities.channels)
        self.budget = build_cost_constraints(self.space, evaluator.scale, self.goals)
        self.runner = runner or EvaluationRunner(evaluator, workers, executor)
        super().__init__(n_obj=len(self.objectives), n_ieq_constr=1, **get_genome_bounds(self.space))
        self._retained_model_objectives: dict[Request, list[float]] = {}
        self.latency_model = None
        latency_limit = self.goals.get_upper_bound(LATENCY.column)
        if latency is not None and latency_limit is not None:
            self.latency_model = LatencyModel(self.space, evaluator.scale, latency_limit)
            self._check_latency_limit(latency, latency_limit)

    def evaluate(self, X: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        # The genomes are recorded in the algorithm, since several studies may share one problem.
        algorithm = kwargs.get("algorithm")
        if isinstance(algorithm, Algorithm):
            genomes_by_generation = algorithm.data.setdefault(GENERATIONS_KEY, {})
            genomes_by_generation.setdefault(algorithm.n_gen, []).extend(np.array(X, ndmin=2))
        return super().evaluate(X, *args, **kwargs)

    @property
    def required_metrics(self) -> tuple[str, ...]:
        """The metrics that each evaluation must contain."""
        if self.latency is None and LATENCY.column in self.goals.metrics:
            return (*self.goals.training_metrics, LATENCY.column)
        return self.goals.training_metrics

    def decode(self, genome: np.ndarray) -> Architecture:
        return self.space.decode(genome)

    def faults(self, candidate: Candidate) -> int:
        """Count the missing and the incompatible blocks of `candidate`. sr-moo's operators never produce any."""
        chain, variant = candidate
        missing_count = max(self.space.min_active - len(chain), 0)
        incompatible_count = int((~self.space.fits[variant, list(chain)]).sum())
        return missing_count + incompatible_count

    def known_objectives(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Return the closed-form objectives of `candidates` as (candidate_count, n_obj), with NaN for the others."""
        known = np.full((len(candidates), self.n_obj), np.nan)  # a subclass may increase n_obj
        known[:, : len(self.objectives)] = [
            self._build_objective_vector(self._compute_size_metrics(candidate), np.nan) for candidate in candidates
        ]
        return known

    def measure_latency(self, candidate: Candidate) -> float:
        assert self.latency is not None
        seconds = self.runner.measure_latency(self.latency, self.space.build_architecture(*candidate))
        if self.latency_model is not None:
            self.latency_model.add_measurement(candidate, seconds)
        return seconds

    def close(self) -> None:
        """Stop the workers now, instead of at garbage collection or interpreter exit."""
        self.runner.dispatcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_metrics(self, capabilities: Abilities) -> None:
        """Check that each metric of the objectives and limits has exactly one source."""
        has_meter = self.latency is not None
        uses_latency = LATENCY.column in self.goals.metrics
        if has_meter and not hasattr(self.latency, "measure"):
            raise InputError(
                f"latency must be a meter, got {self.latency!r}. "
                "Wrap a function or a command in sr_moo.ExternalLatency."
            )
        meter_size = getattr(self.latency, "output_size", self.goals.output_size)
        if str(meter_size) != str(self.goals.output_size):
            raise InputError(
                f"The latency meter's output_size is {meter_size}, and the problem's is {self.goals.output_size}. "
                "Pass the same to both."
            )
        if has_meter and capabilities.offers_latency:
            raise InputError("The evaluator offers 'latency', so a `latency` meter would have no effect. Omit it.")
        if has_meter != uses_latency and not capabilities.offers_latency:
            raise InputError(
                "A `latency` meter and latency as a limit or an objective require each other. Pass both or neither. "
                "If the evaluator returns latency itself, list 'latency' in its `offers`."
            )
        if self.psnr_only and LATENCY in self.goals.objectives:
            raise InputError("The constrained search has the score as its only objective. Limit the latency instead.")
        if capabilities.offers is not None:
            check_supported_metrics(self.goals, list(capabilities.offers))

    def _check_latency_limit(self, meter: LatencyMeter, limit: float) -> None:
        cheapest = min(self.budget.smallest_feasible, key=lambda candidate: self.budget.cost(*candidate)[1])
        architecture = self.space.build_architecture(*cheapest)
        seconds = meter.measure(architecture, self.evaluator.scale)
        if seconds >= limit:
            raise InputError(
                f"No network in this space meets the latency limit of {LATENCY.format_value(limit)}. The smallest, "
                f"'{architecture.chain}', takes {LATENCY.format_value(seconds)} ({meter.name}). Increase the limit."
            )

    def _warn_of_undeclared_latency(self, meter: LatencyMeter) -> None:
        if not self._has_warned_of_latency:
            self._has_warned_of_latency = True
            log.warning(
                "The evaluator returns 'latency', which replaces the value measured by %s. A network whose measured "
                "value exceeds a limit is still skipped. List 'latency' in the evaluator's `offers` to measure none.",
                meter.name,
            )

    def _compute_size_metrics(self, candidate: Candidate) -> dict[str, float]:
        return dict(zip(SIZE_METRICS, self.budget.sizes(*candidate).tolist(), strict=True))

    def _build_objective_vector(self, metrics: dict[str, float], default: float) -> list[float]:
        return [objective.sign * metrics.get(objective.column, default) for objective in self.objectives]

    def _drop_dominated_models(self, new_metrics: dict[Request, dict[str, float]]) -> None:
        """Retain trained weights only for the feasible, non-dominated networks among `new_metrics` and earlier ones."""
        retained = self._retained_model_objectives
        for request, metrics in new_metrics.items():
            if self.goals.compute_violation(metrics):
                self.runner.drop_model(request)
            else:
                retained[request] = [objective.sign * metrics[objective.column] for objective in self.goals.objectives]
        if not retained:
            return
        is_non_dominated = moocore.is_nondominated(np.array(list(retained.values()), float), keep_weakly=True)
        for request in compress(list(retained), ~is_non_dominated):
            self.runner.drop_model(request)
            del retained[request]

    def _evaluate(self, X: np.ndarray, out: dict[str, Any], *_: Any, **__: Any) -> None:
        candidates = list(map(candidate_of, X))
        metrics = list(map(self._compute_size_metrics, candidates))
        error_counts = np.zeros(len(X))
        credits = np.full((len(X), self.space.slots), np.nan)
        feasible_architectures: dict[int, Architecture] = {}
        for row, candidate in enumerate(candidates):
            error_counts[row] = self.faults(candidate)
            if error_counts[row] or self.goals.compute_violation(metrics[row]):
                continue
            architecture = self.space.build_architecture(*candidate)
            if self.latency is not None:
                metrics[row][LATENCY.column] = self.measure_latency(candidate)
            if not self.goals.compute_violation(metrics[row]):
                feasible_architectures[row] = architecture

        evaluations = self.runner.evaluate(list(feasible_architectures.values()), self.required_metrics)
        model_metrics = {}
        for (row, architecture), evaluation in zip(feasible_architectures.items(), evaluations, strict=True):
            if self.latency is not None and LATENCY.column in evaluation.metrics:
                self._warn_of_undeclared_latency(self.latency)
            metrics[row] |= self.goals.convert_to_output_size(evaluation.values)
            error_counts[row] = evaluation.failure is not None
            credits[row, : len(evaluation.credits)] = evaluation.credits
            if evaluation.model is not None:
                model_metrics[self.runner.build_request(architecture)] = metrics[row]
        self._drop_dominated_models(model_metrics)

        violations = error_counts + list(map(self.goals.compute_violation, metrics))
        out["F"] = np.array([self._build_objective_vector(row_metrics, 0.0) for row_metrics in metrics])
        out["G"] = violations[:, None]
        out["credits"] = credits


class ConstrainedSRProblem(SRProblem):
    """The single-objective search problem. It minimizes -PSNR, or the first of `objectives`, under the same limits."""

    psnr_only = True
