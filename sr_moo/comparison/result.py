"""The result of a comparison."""

from __future__ import annotations  # so that `inspect.signature` does not evaluate TYPE_CHECKING imports

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from tabulate import tabulate

from sr_moo.blocks.verification import get_torch_stamp
from sr_moo.comparison.statistics import compute_median_confidence_band, count_evaluations_to_target, run_wilcoxon_test
from sr_moo.evaluation.objective_spec import ObjectiveSpec
from sr_moo.utils.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# column -> (printed heading, format string)
_COLUMNS = {
    "method": ("Method", "{}"),
    "final": ("Final", "{:.4f}"),
    "evaluations": ("To random's final", "{}"),
    "speedup": ("Speed-up", "{:.2f}"),
    "gain": ("Mean margin", "{:+.4f}"),
    "p_value": ("p", "{:.2g}"),
    "effect_size": ("Effect", "{:+.2f}"),
    "psnr": ("Best PSNR", "{:.3f}"),
    "params": ("Its params", "{:,.0f}"),
    "multi_adds": ("Its Multi-Adds", "{:,.0f}"),
}


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The result of `compare`. `trials` has a row for each network that each search evaluated.

    `curves[algorithm]` holds the convergence curves: a row for each method and seed, and a column for each generation.
    """

    folder: Path
    settings: dict[str, Any]
    trials: pd.DataFrame
    curves: dict[str, pd.DataFrame]

    @property
    def _objective_spec(self) -> ObjectiveSpec:
        return ObjectiveSpec.from_settings(self.settings)

    def _resolve_algorithm(self, algorithm: str | None) -> str:
        algorithm = algorithm or next(iter(self.curves))
        if algorithm not in self.curves:
            hint = format_suggestion(algorithm, self.curves)
            raise InputError(f"algorithm must be one that this comparison ran, got {algorithm!r}. {hint}")
        return algorithm

    def _get_curves_by_method(self, algorithm: str | None) -> dict[str, pd.DataFrame]:
        groups = self.curves[self._resolve_algorithm(algorithm)].groupby("method", sort=False)
        return {str(method): curves.droplevel(0) for method, curves in groups}

    def _get_title_and_metric_label(self, algorithm: str | None) -> tuple[str, str]:
        if self._resolve_algorithm(algorithm) == "nsga2":
            return "NSGA-II", "Share of the best hypervolume"
        score = self._objective_spec.score
        return "Constrained GA", score.format_label(f"Best {score.name}{'' if score.maximize else ', negated'}")

    def _compute_statistics(self, algorithm: str | None = None) -> dict[str, dict[str, Any]]:
        """Return the row of `table` for each method, with random mutation as the control."""
        curves_by_method = self._get_curves_by_method(algorithm)
        control = curves_by_method["random"]
        target = float(control.iloc[:, -1].median())
        control_evaluations = count_evaluations_to_target(target, control) or 0
        trials = self.trials[self.trials["algorithm"] == self._resolve_algorithm(algorithm)]
        best_trials = self._objective_spec.sort_feasible(trials).drop_duplicates(["method", "seed"])
        medians = best_trials.groupby("method")[["psnr", "params", "multi_adds"]].median()
        medians = medians.reindex(list(curves_by_method))

        rows = {}
        for method, curves in curves_by_method.items():
            evaluations = count_evaluations_to_target(target, curves)
            row = {
                "final": float(curves.iloc[:, -1].median()),
                "evaluations": evaluations,
                "speedup": None if evaluations is None else control_evaluations / evaluations,
            }
            if method != "random":
                row.update(run_wilcoxon_test(curves, control))
            rows[method] = row | {column: float(medians[column][method]) for column in medians.columns}
        return rows

    def table(self, algorithm: str | None = None) -> pd.DataFrame:
        """Compare each method with random mutation, as in the paper's Table 2. Values are medians over seeds."""
        return pd.DataFrame.from_dict(self._compute_statistics(algorithm), orient="index").rename_axis("method")

    def evaluations_to(self, target: float, algorithm: str | None = None) -> dict[str, int | None]:
        """Count the evaluations until each method's median reaches `target`, a PSNR or a relative hypervolume."""
        curves_by_method = self._get_curves_by_method(algorithm)
        return {method: count_evaluations_to_target(target, curves) for method, curves in curves_by_method.items()}

    @property
    def speedup(self) -> float | None:
        """Guided mutation's speed-up in the first algorithm. None if it never reached random's final result."""
        return self._compute_statistics()["guided"]["speedup"]

    @property
    def p_value(self) -> float:
        return self._compute_statistics()["guided"]["p_value"]

    def summary(self) -> dict[str, Any]:
        return {
            "speedup": self.speedup,
            "p_value": self.p_value,
            "algorithms": {algorithm: self._compute_statistics(algorithm) for algorithm in self.curves},
            "settings": self.settings,
            **get_torch_stamp(),
        }

    def plot(self, ax: Axes | None = None, algorithm: str | None = None) -> Axes:
        """Plot each method's median convergence curve with a 95% confidence band, after the paper's Figure 4."""
        from sr_moo.reports.plots import plot_confidence_bands

        bands = {
            method: (curves.median(), *compute_median_confidence_band(curves))
            for method, curves in self._get_curves_by_method(algorithm).items()
        }
        title, metric_label = self._get_title_and_metric_label(algorithm)
        return plot_confidence_bands(bands, title, metric_label, ax)

    def _format_table(self, algorithm: str) -> str:
        rows = []
        for method, statistics in self._compute_statistics(algorithm).items():
            values = {"method": method, **statistics}
            rows.append([_format_cell(column, values.get(column)) for column in _COLUMNS])
        headings = [heading for heading, _ in _COLUMNS.values()]
        title, metric_label = self._get_title_and_metric_label(algorithm)
        return f"{title}. Final: {metric_label}.\n{tabulate(rows, headings, disable_numparse=True)}"

    def __repr__(self) -> str:
        footer = "Medians over {seeds} paired seeds, each of {evaluations} networks in generations of {population}."
        if self.settings["seeds"] < 6:
            footer += " Under six seeds cannot give p < 0.05."
        return "\n\n".join([*map(self._format_table, self.curves), footer.format(**self.settings)])


def _format_cell(column: str, value: Any) -> str:
    _, format_string = _COLUMNS[column]
    return "-" if value is None else format_string.format(value)
