"""The metrics that a search can maximize, minimize or constrain, each with a name, a direction and a unit."""

import math
import re
from dataclasses import dataclass, field, replace
from functools import cache
from typing import ClassVar

from sr_moo.space.output_size import OutputSize
from sr_moo.utils.errors import InputError
from sr_moo.utils.units import format_count, parse_count, parse_duration

_METRIC_NAME_PATTERN = r"[A-Za-z][A-Za-z0-9_]{0,39}"
_OBJECTIVE_PATTERN = r"(?:(?P<direction>max|min):)?\s*(?P<name>[\w-]+)\s*(?:\((?P<unit>[\w%/. ]{1,16})\))?"
_RESERVED_COLUMNS = {"id", "architecture", "generation", "seconds", "credits", "failure", "cause", "blocks"}


@dataclass(frozen=True)
class Objective:
    """A metric. `column` is its key in an `Evaluation` and in tables; `heading` and `axis` are display names."""

    column: str
    maximize: bool = False
    unit: str = ""
    digits: int = 4
    heading: str = ""
    axis: str = field(default="", compare=False)  # which depends on the output size
    # A cost is known before training, and is compared on a log scale.
    is_cost: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return self.heading or self.column

    @property
    def sign(self) -> int:
        """The factor that converts it to a minimization objective."""
        return -1 if self.maximize else 1

    @property
    def axis_label(self) -> str:
        return self.format_label(self.axis or self.name)

    def format_label(self, text: str) -> str:
        """Append the unit to `text`, in parentheses."""
        return f"{text} ({self.unit})" if self.unit else text

    def format_number(self, value: float) -> str:
        return f"{value:.{self.digits}f}" if self.heading else f"{value:.{self.digits + 1}g}"

    def format_value(self, value: float) -> str:
        """Format `value` with its unit."""
        return f"{self.format_number(value)} {self.unit}".strip()

    def parse(self, text: str) -> float:
        """Parse `text` as a bound on this metric."""
        try:
            value = float(text.strip().removesuffix(self.unit))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(f"The limit on {self.column} must be a finite, plain number, got '{text}'.")
        return value

    def __str__(self) -> str:
        """Return the objective in the syntax of `parse_objective`."""
        if self.column in BUILT_IN_OBJECTIVES:
            return self.column
        return self.format_label(f"max:{self.column}" if self.maximize else self.column)


class _CountObjective(Objective):
    is_cost = True

    def format_number(self, value: float) -> str:
        return format_count(value)

    def parse(self, text: str) -> float:
        return parse_count(text)


class _DurationObjective(Objective):
    is_cost = True

    def format_number(self, value: float) -> str:
        return f"{value * 1000:.4g} ms"

    def parse(self, text: str) -> float:
        return parse_duration(text)


PSNR = Objective("psnr", maximize=True, unit="dB", digits=3, heading="PSNR", axis="Validation PSNR")
SSIM = Objective("ssim", maximize=True, heading="SSIM", axis="Validation SSIM")
PARAMS = _CountObjective("params", axis="Parameters")
TRAINABLE = _CountObjective("trainable", axis="Distinct values")
MULTI_ADDS = _CountObjective("multi_adds", heading="Multi-Adds", axis="Multi-Adds at 720p")
LATENCY = _DurationObjective("latency", axis="Latency at 720p")
BUILT_IN_OBJECTIVES = {metric.column: metric for metric in (PSNR, SSIM, PARAMS, TRAINABLE, MULTI_ADDS, LATENCY)}


@cache
def get_built_in_objectives(output_size: OutputSize) -> dict[str, Objective]:
    """Return `BUILT_IN_OBJECTIVES` with axis labels that name `output_size`."""
    return {
        column: replace(metric, axis=metric.axis.replace(OutputSize().label, output_size.label))
        for column, metric in BUILT_IN_OBJECTIVES.items()
    }


def is_metric_name(name: str) -> bool:
    """Return whether `name` is an identifier that no other table column uses."""
    is_reserved = name in _RESERVED_COLUMNS or name.startswith("search_")
    return bool(re.fullmatch(_METRIC_NAME_PATTERN, name)) and not is_reserved


def get_metric_column(name: str) -> str:
    """Return the table column for an evaluator's metric `name`: itself, or a prefixed form if it is not a valid one."""
    return name if is_metric_name(name) else "evaluator_" + re.sub("[^A-Za-z0-9]", "_", name)


def parse_objective(text: str) -> Objective:
    """Parse `text` as a built-in or a custom metric, such as `energy (mJ)`. Only `max:name` maximizes a custom one."""
    match = re.fullmatch(_OBJECTIVE_PATTERN, text.strip())
    built_in = BUILT_IN_OBJECTIVES.get(match["name"].lower().replace("-", "_")) if match else None
    if match and built_in:
        if match["direction"] not in (None, "max" if built_in.maximize else "min"):
            raise InputError(f"'{text}' has the wrong direction for {built_in.column}. Write '{built_in.column}'.")
        return built_in
    if not match or not is_metric_name(match["name"]):
        raise InputError(
            f"'{text}' cannot name an objective. Choose from {', '.join(BUILT_IN_OBJECTIVES)}, or name a metric that "
            "your evaluator returns, like 'energy (mJ)' or 'max:sharpness'."
        )
    return Objective(match["name"], maximize=match["direction"] == "max", unit=match["unit"] or "")


def format_scores(psnr: float, ssim: float | None = None) -> str:
    text = PSNR.format_value(psnr)
    return text if ssim is None else f"{text} and an SSIM of {SSIM.format_value(ssim)}"
