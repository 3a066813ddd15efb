import re
import shlex
import subprocess
import sys

from helpers import TESTS_DIRECTORY


def test_tutorial_commands_run_with_reduced_budget(tmp_path, cli, monkeypatch):
    page = (TESTS_DIRECTORY.parent / "docs/tutorial.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("source .venv/bin/activate\n", "")
    reduced_budget = "--budget 1s --population 2 --steps 5 --val-crops 2 --max-params 9K --workers 0"
    script = script.replace("--budget 100s", reduced_budget).replace("--steps 1000", "--steps 5 --val-crops 2")
    monkeypatch.chdir(tmp_path)
    for program, *arguments in map(shlex.split, script.splitlines()):
        if program == "sr-moo":
            cli(*arguments)
        else:
            assert program == "python"
            subprocess.run([sys.executable, *arguments], check=True)
    expected_files = "demo/best.safetensors", "demo/report.html", "large/hubble.png", "best.onnx"
    assert all((tmp_path / "runs" / name).exists() for name in expected_files)
