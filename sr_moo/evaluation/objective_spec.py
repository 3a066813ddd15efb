"""A search's objectives and constraints, with feasibility, the Pareto front and the hypervolume indicator."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import moocore
import numpy as np
import pandas as pd

from sr_moo.evaluation.objectives import (
    BUILT_IN_OBJECTIVES,
    LATENCY,
    MULTI_ADDS,
    PARAMS,
    Objective,
    get_built_in_objectives,
    parse_objective,
)
from sr_moo.space.output_size import OutputSize, OutputSizeLike
from sr_moo.utils.errors import InputError

OBJECTIVE_SETTINGS = {"objective", "objectives", "limits", "max_params", "max_multi_adds", "max_latency", "output_size"}
_MIN_VIOLATION = 1e-9  # a value equal to its bound is infeasible, while pymoo treats a violation of 0 as feasible


@dataclass(frozen=True)
class Limit:
    """A strict inequality constraint: `metric < bound` if `is_upper_bound`, and otherwise `metric > bound`."""

    metric: Objective
    bound: float
    is_upper_bound: bool = True

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([^<>=]+)([<>])([^<>=]+)", text)
        if not match:
            raise InputError(f"'{text}' is not a limit. Write it in quotes, like 'trainable<10K' or 'ssim>0.9'.")
        metric_text, operator, bound_text = match.groups()
        metric = parse_objective(metric_text)
        return cls(metric, metric.parse(bound_text), operator == "<")

    @property
    def text(self) -> str:
        """The limit in the syntax of `parse`."""
        operator = "<" if self.is_upper_bound else ">"
        bound = np.format_float_positional(self.bound, trim="-")
        unit = "s" if self.metric == LATENCY else ""
        return f"{self.metric}{operator}{bound}{unit}"

    def is_satisfied(self, values: Any) -> Any:
        """Test `values`, a scalar or an array, elementwise."""
        return values < self.bound if self.is_upper_bound else values > self.bound

    def compute_violation(self, value: float) -> float:
        """Return the constraint violation of `value` relative to the bound, or 0 if it is feasible."""
        if self.is_satisfied(value):
            return 0
        return abs(value - self.bound) / (abs(self.bound) or 1) + _MIN_VIOLATION

    def __str__(self) -> str:
        return f"{self.metric.column} {'under' if self.is_upper_bound else 'over'} {self.bound:,}"


def parse_limits(limits: str | Iterable[str] | None = None, **upper_bounds: Any) -> tuple[Limit, ...]:
    """Parse `limits` such as "params<1M", and `upper_bounds` such as the equivalent `max_params="1M"`."""
    parsed = []
    for key, bound in upper_bounds.items():
        if bound is not None:
            metric = BUILT_IN_OBJECTIVES[key.removeprefix("max_")]
            parsed.append(Limit(metric, metric.parse(bound)))
    texts = [limits] if isinstance(limits, str) else limits or ()
    return (*parsed, *map(Limit.parse, texts))


@dataclass(frozen=True)
class ObjectiveSpec:
    """A search's `objectives` and `limits`, in which Multi-Adds and latency are for one output of `output_size`.

    Each `rows` argument has a row per network and a column per metric.
    """

    objectives: tuple[Objective, ...]
    limits: tuple[Limit, ...] = ()
    output_size: OutputSize = field(default_factory=OutputSize)

    @classmethod
    def parse(
        cls,
        objective: str = "psnr",
        objectives: str | Iterable[str] | None = None,
        *,
        output_size: OutputSizeLike = None,
        **limits: Any,
    ) -> Self:
        """Parse `objectives`, which default to `objective`, params and Multi-Adds. `limits` go to `parse_limits`."""
        if objectives is None:
            parsed = [parse_objective(objective), PARAMS, MULTI_ADDS]
        else:
            names = objectives.split(",") if isinstance(objectives, str) else objectives
            parsed = [parse_objective(name) for name in names]
        by_column = {metric.column: metric for metric in parsed}
        if not parsed or parsed[0].is_cost:
            raise InputError(
                f"The first objective must be a score from training, such as psnr, got {list(by_column)}. "
                "Put costs after it."
            )
        size = OutputSize.parse(output_size)
        built_in = get_built_in_objectives(size)
        labeled = tuple(built_in.get(column, metric) for column, metric in by_column.items())
        return cls(labeled, parse_limits(**limits), size)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Parse the `OBJECTIVE_SETTINGS` among `settings`."""
        return cls.parse(**{key: settings[key] for key in OBJECTIVE_SETTINGS if settings.get(key) is not None})

    @property
    def score(self) -> Objective:
        """The first objective. It comes from training, is the metric of credits, and ranks the networks."""
        return self.objectives[0]

    @property
    def metrics(self) -> dict[str, Objective]:
        """The objectives, and then the metrics that only have a limit, by column."""
        objectives = {objective.column: objective for objective in self.objectives}
        built_in = self.built_in_metrics
        constrained = {limit.metric.column: built_in.get(limit.metric.column, limit.metric) for limit in self.limits}
        return objectives | constrained | objectives

    @property
    def built_in_metrics(self) -> dict[str, Objective]:
        """Every built-in metric by column, with an axis label for `output_size`."""
        return get_built_in_objectives(self.output_size)

    @property
    def training_metrics(self) -> tuple[str, ...]:
        return tuple(column for column, metric in self.metrics.items() if not metric.is_cost)

    def get_upper_bound(self, column: str) -> float | None:
        """Return the tightest upper bound on `column`, or None if it has none."""
        bounds = [limit.bound for limit in self.limits if limit.is_upper_bound and limit.metric.column == column]
        return min(bounds, default=None)

    def convert_to_output_size(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the metrics `values` of an evaluation, with its Multi-Adds scaled from 720p to `output_size`."""
        converted = dict(values)
        if converted.get(MULTI_ADDS.column) is not None:
            converted[MULTI_ADDS.column] = self.output_size.convert_multi_adds(converted[MULTI_ADDS.column])
        return converted

    def compute_violation(self, values: Mapping[str, float]) -> float:
        """Return the total constraint violation of `values`, ignoring limits on metrics that it does not contain."""
        limits = [limit for limit in self.limits if limit.metric.column in values]
        return sum(limit.compute_violation(values[limit.metric.column]) for limit in limits)

    def is_feasible(self, rows: pd.DataFrame) -> pd.Series:
        """Return a mask of the `rows` that have a score and satisfy every limit."""
        mask = rows[self.score.column].notna()
        for limit in self.limits:
            mask &= limit.is_satisfied(rows[limit.metric.column])
        return mask

    def get_objective_matrix(self, rows: pd.DataFrame) -> np.ndarray:
        """Return the (networks, objectives) values of `rows`, signed so that every objective is minimized."""
        columns = [objective.sign * rows[objective.column].to_numpy(float) for objective in self.objectives]
        return np.column_stack(columns)

    def sort_feasible(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the feasible `rows`, best score first."""
        rows = rows[self.is_feasible(rows)]
        return rows.sort_values(self.score.column, ascending=not self.score.maximize, kind="stable", ignore_index=True)

    def compute_pareto_front(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the Pareto front: the feasible, non-dominated `rows`, best score first."""
        rows = self.sort_feasible(rows)
        if rows.empty:
            return rows
        is_non_dominated = moocore.is_nondominated(self.get_objective_matrix(rows), keep_weakly=True)
        return rows[is_non_dominated].reset_index(drop=True)

    def normalize_objectives(self, rows: pd.DataFrame, reference_rows: pd.DataFrame) -> np.ndarray:
        """Min-max normalize the objectives of `rows` to the range of the feasible `reference_rows` plus 10%.

        Costs are on a log scale. An infeasible row maps to the reference point (1, 1, ...), and adds no hypervolume.
        """
        reference = self._get_log_cost_matrix(reference_rows[self.is_feasible(reference_rows)])
        extent = 1.1 * np.ptp(reference, axis=0) + 1e-12
        normalized = (self._get_log_cost_matrix(rows) - reference.min(0)) / extent
        return np.where(self.is_feasible(rows).to_numpy()[:, None], normalized, 1)

    def _get_log_cost_matrix(self, rows: pd.DataFrame) -> np.ndarray:
        points = self.get_objective_matrix(rows)
        is_cost = [objective.is_cost for objective in self.objectives]
        points[:, is_cost] = np.log(points[:, is_cost])
        return points


def compute_hypervolume(points: np.ndarray) -> float:
    """Compute the hypervolume indicator of (networks, objectives) `points` from `normalize_objectives`."""
    return moocore.hypervolume(points, ref=np.ones(points.shape[1]))
