"""The pydantic types of settings' values, which also parse the text of an option or a study file."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from sr_moo.data.sources import parse_sources
from sr_moo.utils.errors import InputError
from sr_moo.utils.units import parse_count, parse_duration, parse_scale

INIT_KEYWORDS = ("auto", "none")


def _parse_integer(value: Any) -> Any:
    if isinstance(value, bool):
        raise InputError("It should be an integer.")
    if isinstance(value, str) and not re.fullmatch(r"\s*-?\d+\s*", value):
        return parse_count(value)
    return value


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise InputError("It should be a number.")
    return value


def _parse_steps(value: Any) -> int:
    return 0 if str(value).strip() == "0" else parse_count(value)


def _normalize_init(init: str) -> str:
    return init.strip().lower() if init.strip().lower() in INIT_KEYWORDS else init


def _to_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def to_string_list(value: Any) -> list[str]:
    """Return the elements of `value` as strings. Anything but a list, tuple or range is a single element."""
    return [str(element) for element in _to_list(value)]


def build_string_validator(convert: Callable[[str], Any]) -> BeforeValidator:
    """Return a validator that applies `convert` to a string, and passes other values through."""
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


def _split_tokens(value: Any) -> list[str]:
    return re.findall(r"[^\s,|]+", " ".join(to_string_list(value)))


def _split_at_commas(value: Any) -> list[str]:
    parts = ",".join(to_string_list(value)).split(",")
    return [part.strip() for part in parts if part.strip()]


LOWERCASE = build_string_validator(lambda text: text.strip().lower())
LowercaseString = Annotated[str, LOWERCASE]
TokenList = Annotated[list[str], BeforeValidator(_split_tokens)]
LowercaseTokenList = Annotated[TokenList, AfterValidator(lambda tokens: list(map(str.lower, tokens)))]
CommaSeparatedList = Annotated[list[str], BeforeValidator(_split_at_commas)]
String = Annotated[str, BeforeValidator(str)]
# A run, which stands for its best model, is converted to its directory.
ModelName = Annotated[str, BeforeValidator(lambda model: str(getattr(model, "folder", model)))]
Init = Annotated[ModelName, AfterValidator(_normalize_init)]
StringOrCallable = Annotated[Any, BeforeValidator(lambda value: value if callable(value) else str(value))]
ImageSources = Annotated[Any, BeforeValidator(parse_sources)]
StringList = Annotated[list[str], BeforeValidator(to_string_list)]
Integer = Annotated[int, BeforeValidator(_parse_integer)]
IntegerList = Annotated[
    list[Integer], BeforeValidator(_to_list), build_string_validator(_split_tokens), Field(max_length=32)
]
Count = Annotated[int, BeforeValidator(parse_count)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]
Steps = Annotated[int, BeforeValidator(_parse_steps)]
Duration = Annotated[float, BeforeValidator(parse_duration)]
Scale = Annotated[int, build_string_validator(parse_scale)]
