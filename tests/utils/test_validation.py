import numpy as np
import pytest

from sr_moo import InputError
from sr_moo.utils.validation import validate_integer


@pytest.mark.parametrize("value", [1, 8, np.int8(1), np.uint64(8)])
def test_integers_within_inclusive_bounds_are_returned_as_int(value):
    result = validate_integer("count", value, minimum=1, maximum=8)
    assert result == value
    assert type(result) is int


@pytest.mark.parametrize("value", [0, 9, np.int64(9), 2**70, 3.0, "3", None, [3]])
def test_other_values_are_rejected(value):
    with pytest.raises(InputError) as error:
        validate_integer("count", value, minimum=1, maximum=8)
    assert str(error.value) == f"count must be an integer from 1 to 8, got {value!r}."


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "an integer"),
        ({"maximum": 1000}, "an integer <= 1,000"),
        ({"minimum": 0, "hint": "in pixels"}, "an integer >= 0 (in pixels)"),
    ],
)
def test_error_states_bounds_and_hint(options, expected):
    with pytest.raises(InputError) as error:
        validate_integer("radius", 0.5, **options)
    assert str(error.value) == f"radius must be {expected}, got 0.5."
