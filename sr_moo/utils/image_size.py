"""Parsing of an image's size."""

import re

from sr_moo.utils.errors import InputError


def parse_image_size(
    name: str, size: str | tuple[int, int], example: str, min_side: int, max_side: int
) -> tuple[int, int]:
    """Return the (width, height) of `size`, which is "WxH" or that pair. `name` and `example` are for the error."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX\u00d7]\s*([0-9]{1,9})\s*", text)
    if not match or not all(min_side <= int(side) <= max_side for side in match.groups()):
        raise InputError(
            f"{name} must be WxH, such as {example}, with sides from {min_side} to {max_side}, got '{text}'."
        )
    return int(match[1]), int(match[2])
