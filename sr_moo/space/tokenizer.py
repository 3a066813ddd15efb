"""The tokenizer that splits architecture text into names and `option=value` pairs."""

import re
from collections.abc import Mapping
from typing import Any

from sr_moo.utils.errors import InputError, format_suggestion

MAX_TEXT_LENGTH = 20_000


def _split_tokens(text: str) -> list[str]:
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(f"An architecture must have at most {MAX_TEXT_LENGTH:,} characters, got {len(text):,}.")
    normalized_text = "=".join(part.strip() for part in text.split("="))
    # Brackets and quotes are separators too, so that a pasted Python list parses.
    return re.findall(r"""[^\s,;\[\]'"]+""", normalized_text)


def parse_names(text: str) -> list[str]:
    """Return the block and network names in `text`."""
    return [token for token in _split_tokens(text) if "=" not in token]


def parse_options(text: str, option_types: Mapping[str, type]) -> dict[str, Any]:
    """Return the `option=value` pairs in `text`, each converted to its type (int or str) in `option_types`."""
    options: dict[str, Any] = {}
    for token in _split_tokens(text):
        option, separator, value_text = token.lower().partition("=")
        if not separator:
            continue
        if option not in option_types:
            raise InputError(f"'{token}' is not an option. {format_suggestion(option, option_types)}")
        if option_types[option] is int and not re.fullmatch(r"[0-9]{1,9}", value_text):
            raise InputError(f"{option} must be a non-negative integer, like {option}=32, got '{token}'.")
        value = option_types[option](value_text)
        if options.setdefault(option, value) != value:
            raise InputError(f"'{option}' is given twice in '{text}'. Remove one value.")
    return options
