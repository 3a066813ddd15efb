"""The differences between stored settings and requested ones."""

import json
from collections.abc import Mapping
from typing import Any

_MAX_LISTED_ENTRIES = 4


def format_differences(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> str:
    """Describe each setting that differs between `stored` and `requested` as JSON. Return "" if none does."""
    stored, requested = json.loads(json.dumps([stored, requested]))
    return "; ".join(
        f"{name} was {_format_value(stored.get(name))} and is now {_format_value(requested.get(name))}"
        for name in {**stored, **requested}
        if stored.get(name) != requested.get(name)
    )


def _format_value(value: Any) -> str:
    if value is None:
        return "not set"
    if isinstance(value, list) and len(value) > _MAX_LISTED_ENTRIES:
        return f"{len(value)} entries ({value[0]} ... {value[-1]})"
    return f"'{value}'" if isinstance(value, str) else str(value)
