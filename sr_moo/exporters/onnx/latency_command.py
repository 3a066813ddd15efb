"""A user's command that prints the latency of an ONNX file."""

import hashlib
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from sr_moo.utils.errors import InputError, RunError
from sr_moo.utils.units import parse_duration

DEFAULT_TIMEOUT = 300  # seconds
_MODEL_PLACEHOLDER = "{model}"
_THREADS_PLACEHOLDER = "{threads}"
_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
_SCRIPT_SUFFIXES = {".py", ".sh"}
_MAX_OUTPUT_BYTES = 500  # the end of each stream that is read


class LatencyCommand:
    """A function that runs `command` without a shell, and returns the seconds on the last line of its output.

    A string is split like a POSIX command line. In each argument, {model} becomes the file's path and {threads}
    becomes `threads`. After `timeout`, the command and its child processes are killed.
    """

    def __init__(
        self, command: str | Sequence[str], threads: int | None = None, timeout: float | str | None = None
    ) -> None:
        arguments = _split_command(command)
        _validate_arguments(arguments, threads)
        self._arguments = [argument.replace(_THREADS_PLACEHOLDER, str(threads)) for argument in arguments]
        self._timeout = DEFAULT_TIMEOUT if timeout is None else parse_duration(timeout)

    @property
    def name(self) -> str:
        """The command, and a digest of the scripts among its arguments."""
        paths = [Path(shutil.which(self._arguments[0]) or self._arguments[0]), *map(Path, self._arguments[1:])]
        scripts = [path.read_bytes() for path in paths if _is_script(path)]
        digest_text = f" (script {hashlib.sha256(b''.join(scripts)).hexdigest()[:12]})" if scripts else ""
        command_line = shlex.join(self._arguments).replace(shlex.quote(_MODEL_PLACEHOLDER), _MODEL_PLACEHOLDER)
        return f"command `{command_line}`{digest_text}"

    def __call__(self, model_path: Path) -> float:
        arguments = [argument.replace(_MODEL_PLACEHOLDER, str(model_path)) for argument in self._arguments]
        # The streams are files: a pipe would stay open in a daemon that the command starts, as adb does.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            exit_status = self._run_process(arguments, stdout, stderr)
            output, error_output = _read_tail(stdout), _read_tail(stderr)
        if exit_status:
            raise RunError(f"it exited with status {exit_status}: {error_output or output or 'no output'}")
        return _parse_seconds(output)

    def _run_process(self, arguments: list[str], stdout: IO[bytes], stderr: IO[bytes]) -> int:
        with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr) as process:
            try:
                return process.wait(self._timeout)
            except subprocess.TimeoutExpired:
                raise RunError(f"it did not finish within the latency timeout of {self._timeout:g} s") from None
            finally:
                if process.returncode is None:
                    _kill_process_tree(process.pid)


def _split_command(command: str | Sequence[str]) -> list[str]:
    if not isinstance(command, str):
        return list(map(str, command))
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InputError(f"latency_command cannot be split into arguments ({error}), got {command!r}.") from None


def _validate_arguments(arguments: list[str], threads: int | None) -> None:
    text = " ".join(arguments)
    if _MODEL_PLACEHOLDER not in " ".join(arguments[1:]):
        raise InputError(
            f"latency_command must have {{model}} as an argument, like 'python time_model.py {{model}}', got {text!r}."
        )
    operators = _SHELL_OPERATORS.intersection(arguments)
    if operators:
        raise InputError(
            f"latency_command runs without a shell, so '{min(operators)}' would be an argument, got {text!r}. "
            "Put the commands in a script, and pass {model} to it."
        )
    if (_THREADS_PLACEHOLDER in text) != (threads is not None):
        raise InputError(
            "latency_threads and {threads} in latency_command require each other, "
            f"got latency_threads={threads} and {text!r}. Pass both or neither."
        )
    if shutil.which(arguments[0]) is None:
        raise InputError(
            f"latency_command begins with '{arguments[0]}', which is not an executable file or a program on PATH. "
            "Give its path, or begin with its interpreter."
        )


def _is_script(path: Path) -> bool:
    """Return whether `path` is a script. Any other file may be one that the command writes, such as a log."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix in _SCRIPT_SUFFIXES or file.read(2) == b"#!"


def _kill_process_tree(process_id: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process_id)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _read_tail(stream: IO[bytes]) -> str:
    size = stream.seek(0, 2)
    stream.seek(max(size - _MAX_OUTPUT_BYTES, 0))
    return stream.read().decode(errors="replace").strip()


def _parse_seconds(output: str) -> float:
    """Parse the last line of `output` as a number of seconds, or as a duration with a unit."""
    last_line = output.rpartition("\n")[2].strip()
    with suppress(ValueError):
        return float(last_line)
    try:
        return parse_duration(last_line)
    except InputError:
        raise RunError(
            f"the last line of its output must be the seconds, like 0.012 or 12ms, got {last_line!r}"
        ) from None
