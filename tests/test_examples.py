import os
import subprocess
import sys

import pytest
from helpers import TESTS_DIRECTORY


@pytest.mark.parametrize(
    "script", sorted((TESTS_DIRECTORY.parent / "operators").glob("*.py")), ids=lambda path: path.name
)
def test_example_runs_outside_checkout(script, tmp_path):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    assert " dB" in subprocess.check_output([sys.executable, script], cwd=tmp_path, env=environment, text=True)
