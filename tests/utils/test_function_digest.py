"""The digest with which a resume notices that a user's function has changed."""

from functools import partial

import pytest

from sr_moo.utils.function_digest import compute_function_digest

SOURCE = """
import math
SERIAL = "phone"
calls, call_count = [], 0
def run_on(serial, repeats=3):
    return len(serial) * repeats
def measure(path):
    global call_count
    call_count += 1
    calls.append(path)
    return min(run_on(SERIAL[1:]) for _ in range(2)) * math.sqrt(0.5)
class Timer:
    def __init__(self, port):
        self.port = port
    def __call__(self, path):
        return measure(path)
"""


def load_definitions(source):
    namespace = {"__name__": "user_module"}
    exec(source, namespace)
    return namespace


@pytest.mark.parametrize(
    ("old", "new"),
    [("phone", "board"), ("=3", "=4"), ("* repeats", "+ repeats"), ("0.5", "0.6"), ("sqrt", "exp"), ("[1:]", "[2:]")],
)
def test_change_of_code_constant_or_helper_changes_the_digest(old, new):
    original, changed = (load_definitions(source)["measure"] for source in (SOURCE, SOURCE.replace(old, new)))
    assert compute_function_digest(original) != compute_function_digest(changed)


def test_comments_and_mutable_state_do_not_change_the_digest():
    original = load_definitions(SOURCE)["measure"]
    commented = load_definitions(SOURCE.replace("    calls.append", "    # comment\n    calls.append"))["measure"]
    commented("model.onnx")
    assert compute_function_digest(original) == compute_function_digest(commented)


def test_bound_values_change_the_digest():
    definitions = load_definitions(SOURCE)
    for bind in (
        definitions["Timer"],
        lambda port: partial(definitions["run_on"], repeats=[port]),
        lambda port: lambda path: port,
    ):
        first, second, third = (compute_function_digest(bind(port)) for port in (1, 1, 2))
        assert first == second != third
