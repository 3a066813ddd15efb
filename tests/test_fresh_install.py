"""The wheel, installed with the latest dependency versions that pip resolves. This needs the package index."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

from helpers import TESTS_DIRECTORY, format_cli_options

_EXCLUDED_VARIABLES = "PIP_CONSTRAINT", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"
_LARGE_PACKAGES = re.compile(r"torch|triton|nvidia-.*|cuda-.*")


def link_torch(link_directory, environment):
    """Symlink the installed torch and CUDA packages into `environment`. pip still installs newer versions, if any."""
    link_directory.mkdir()
    packages = [package for package in distributions() if _LARGE_PACKAGES.fullmatch(package.name)]
    top_level_paths = {
        package.locate_file(file.parts[0]) for package in packages for file in package.files if file.parts[0] != ".."
    }
    for path in top_level_paths:
        (link_directory / path.name).symlink_to(path)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (site_packages / "linked.pth").write_text(str(link_directory))


def test_wheel_runs_search_without_constraints_or_checkout(tmp_path, quick_settings):
    def run_command(*command):
        variables = {name: value for name, value in os.environ.items() if name not in _EXCLUDED_VARIABLES}
        return subprocess.run(command, cwd=tmp_path, env=variables, check=True, stdout=subprocess.PIPE).stdout

    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    link_torch(tmp_path / "linked", environment)
    pip, sr_moo = (sys.executable, "-m", "pip", "--quiet"), environment / "bin/sr-moo"
    run_command(*pip, "wheel", "--no-deps", TESTS_DIRECTORY.parent)
    (wheel,) = tmp_path.glob("*.whl")
    upgrade_options = "--upgrade", "--upgrade-strategy", "eager"
    run_command(*pip, "--python", environment, "install", "--no-compile", *upgrade_options, f"{wheel}[onnx]")

    settings = quick_settings | {"preset": "demo", "population": 2, "generations": 1, "workers": 1}
    settings["max_multi_adds"] = "3G"
    front = json.loads(run_command(sr_moo, "search", "--out", "run", "--json", *format_cli_options(settings)))["front"]
    assert front and all(row["psnr"] > 20 and row["multi_adds"] > 0 for row in front)
    run_command(sr_moo, "report", "run")
    run_command(sr_moo, "export", f"run/models/{front[0]['id']}.safetensors", "--out", "model.onnx")
    assert (tmp_path / "run/report.html").exists() and (tmp_path / "model.onnx").exists()
