import math

import pytest

from sr_moo.blocks.verification import Measurement, compare_settings, find_mismatch, get_torch_stamp

STORED = {"seed": 0, "the definition of Gated": "old", "the definition of Mix": "same"}
REQUESTED = STORED | {"the definition of Gated": "new"}


def test_changed_digest_is_difference_on_same_torch_version():
    record = {"settings": STORED, **get_torch_stamp()}
    assert compare_settings(record, REQUESTED) == ("the definition of Gated was 'old' and is now 'new'", [])


@pytest.mark.parametrize("stamp", [{}, {"torch": "0.1"}])
def test_changed_digest_is_unverified_on_other_torch_version(stamp):
    record = {"settings": STORED, **stamp}
    assert compare_settings(record, REQUESTED) == ("", ["Gated"])
    assert compare_settings(record, REQUESTED | {"seed": 1}) == ("seed was 0 and is now 1", ["Gated"])


@pytest.mark.parametrize(
    ("measurement", "expected"),
    [
        (Measurement("count", 3, 3), None),
        (Measurement("count", 3, 4), "count was 3 and is now 4"),
        (Measurement("PSNR", 30.0, 30.0009, atol=1e-3), None),
        (Measurement("PSNR", 30.0, 30.0011, atol=1e-3), "PSNR was 30.0 and is now 30.0011"),
        (Measurement("PSNR", 30.0, math.nan, atol=1e-3), "PSNR was 30.0 and is now nan"),
        (Measurement("output", [0.0, 1.0], [0.0, 0.5], atol=1e-4), "output differs by up to 0.5"),
    ],
)
def test_find_mismatch_applies_tolerance(measurement, expected):
    assert find_mismatch([Measurement("digest", "a", "a"), measurement]) == expected
