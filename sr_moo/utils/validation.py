"""Validation of integer arguments."""

from functools import cache
from numbers import Integral
from typing import TYPE_CHECKING, Annotated

from sr_moo.utils.errors import InputError

if TYPE_CHECKING:
    from pydantic import TypeAdapter


def validate_integer(
    name: str, value: object, *, minimum: int | None = None, maximum: int | None = None, hint: str = ""
) -> int:
    """Return `value`, a Python or NumPy integer from `minimum` to `maximum` inclusive, as an `int`.

    Otherwise raise an `InputError` that names the parameter `name`, with `hint` in parentheses.
    """
    try:
        return int(_build_adapter(minimum, maximum).validate_python(value))
    except ValueError:  # pydantic's ValidationError
        expected = "an integer" + _format_bounds(minimum, maximum)
        if hint:
            expected += f" ({hint})"
        raise InputError(f"{name} must be {expected}, got {value!r}.") from None


@cache
def _build_adapter(minimum: int | None, maximum: int | None) -> TypeAdapter[Integral]:
    from pydantic import Field, InstanceOf, TypeAdapter  # slow to import, and most workers validate nothing

    # pydantic's `int` accepts "3" and 3.0, and its `StrictInt` rejects NumPy integers.
    return TypeAdapter(Annotated[InstanceOf[Integral], Field(ge=minimum, le=maximum)])


def _format_bounds(minimum: int | None, maximum: int | None) -> str:
    if minimum is None:
        return "" if maximum is None else f" <= {maximum:,}"
    return f" >= {minimum:,}" if maximum is None else f" from {minimum:,} to {maximum:,}"
