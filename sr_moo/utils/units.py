"""Parsing and formatting of counts, durations, scales and seeds."""

import math
import re
from decimal import Decimal

from sr_moo.utils.errors import InputError
from sr_moo.utils.validation import validate_integer

MAX_STEPS = 100_000_000
_MAX_SEED = 2**63 - 1
_NUMBER_PATTERN = r"(\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?"
_MULTIPLIER_BY_SUFFIX = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_SECONDS_BY_UNIT = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def reject_thousands_dot(text: str) -> None:
    """Reject `text` such as "2.000", whose dot may be a decimal point or a thousands separator."""
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise InputError(f"{text} is ambiguous, as its dot may mark thousands. Write it like {text.replace('.', '')}.")


def parse_count(value: str | float) -> int:
    """Parse a `value` such as `325K`, `1.2M`, `74G`, `325,000` or a plain number as a positive integer."""
    text = str(value).strip().lower().replace("_", "")
    reject_thousands_dot(text)
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
        text = text.replace(",", "")
    match = re.fullmatch(rf"(?P<number>{_NUMBER_PATTERN})\s*(?P<suffix>[kmgt]?)", text)
    count = Decimal(match["number"]) * _MULTIPLIER_BY_SUFFIX[match["suffix"]] if match else Decimal(0)
    if count < 1 or count != int(count):
        raise InputError(f"'{value}' is not a positive integer. Write it like 325K, 1.2M, 74G or 325000.")
    return int(count)


def parse_duration(value: str | float) -> float:
    """Convert a `value` such as `2h`, `1h30m`, `90s` or `40ms` to seconds. A number is in seconds already."""
    if isinstance(value, str):
        units = "|".join(sorted(_SECONDS_BY_UNIT, key=len, reverse=True))
        term_pattern = rf"(\d+\.\d+|\.?\d+)\s*({units})\s*"
        text = value.strip().lower()
        terms = re.findall(term_pattern, text) if re.fullmatch(f"({term_pattern})+", text) else []
        seconds = sum(float(number) * _SECONDS_BY_UNIT[unit] for number, unit in terms)
    else:
        seconds = float(value)
    if not 0 < seconds < math.inf:
        raise InputError(f"'{value}' is not a duration. Give a positive time with its unit: 2h, 30m, 90s, 40ms.")
    return seconds


def parse_scale(value: str | int) -> int:
    """Parse a `value` such as `2`, `x2` or `2x` as a scale factor."""
    digits = str(value).strip("xX ")
    if not re.fullmatch(r"[0-9]{1,3}", digits):
        raise InputError(f"'{value}' is not a scale. Write it like 2 or x2.")
    return int(digits)


def check_seed(seed: int) -> None:
    validate_integer("seed", seed, minimum=0, maximum=_MAX_SEED)


def format_count(count: float) -> str:
    """Format `count` with four significant digits and a suffix, such as `1.2M`."""
    for suffix, multiplier in reversed(_MULTIPLIER_BY_SUFFIX.items()):
        if count >= multiplier:
            return f"{count / multiplier:.4g}{suffix.upper()}"
    return f"{count:.4g}"


def format_model_size(params: int, trainable: int, multi_adds: int) -> str:
    """Format `params` and `multi_adds`, and the unique parameter count `trainable` if weights are tied."""
    tying_note = "" if trainable == params else f" ({format_count(trainable)} distinct)"
    return f"{format_count(params)} parameters{tying_note}, {format_count(multi_adds)} Multi-Adds"
