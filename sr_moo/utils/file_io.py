"""Atomic file writes, validation of output paths, and inter-process file locks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from sr_moo.utils.errors import InputError

PathLike = str | os.PathLike[str]
RUN_DATABASE = "run.sqlite"
_DIRECTORY_LOCK_NAME = ".sr-moo-lock"


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, so that a crash leaves either the previous file or the complete new one."""
    with open_atomically(path) as file:
        file.write(content)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file for writing, which replaces `path` if the context exits without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name[-60:]}.sr-moo-partial")
    try:
        with add_filename_to_errors(path), temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def add_filename_to_errors(path: Path) -> Iterator[None]:
    """Add `path` to any `OSError` that has no filename, such as that of a write to a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename is not None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def check_creatable(path: Path) -> None:
    """Reject `path` if its nearest existing ancestor is not a writable directory."""
    ancestor = next(parent for parent in path.absolute().parents if parent.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(f"Cannot write {path}: {ancestor} is not a writable directory. Choose another output.")


def get_file_identities(paths: Iterable[object]) -> set[tuple[int, int]]:
    """Return the (device, inode) of each existing file in `paths`. Values that are not paths are ignored."""
    files = [Path(path).expanduser() for path in paths if isinstance(path, str | os.PathLike)]
    statuses = [file.stat() for file in files if file.exists()]
    return {(status.st_dev, status.st_ino) for status in statuses}


def check_output(path: Path, overwrite: bool, inputs: set[tuple[int, int]]) -> None:
    """Reject an output `path` that is unwritable, exists without `overwrite`, or has an identity in `inputs`."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. Name a file to write.")
    if get_file_identities([path]) & inputs:
        raise InputError(f"{path} is an input, and inputs are never overwritten. Choose another output.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists already. Choose another output, or pass --overwrite.")
    check_creatable(path)


@contextmanager
def lock_output(lock_path: Path, output_path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `lock_path` to protect `output_path`. The OS releases it if the process dies."""
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"{output_path} is in use by another process. Wait for it to end, or choose another output."
        ) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                if not lock_path.stat().st_size:  # a non-empty file of this name belongs to the user
                    lock_path.unlink()


def lock_directory(directory: Path) -> AbstractContextManager[None]:
    """Return a context that holds an exclusive lock on `directory`."""
    return lock_output(directory / _DIRECTORY_LOCK_NAME, directory)


def is_directory_locked(directory: Path) -> bool:
    """Return whether a live process holds `lock_directory(directory)`."""
    if not (directory / _DIRECTORY_LOCK_NAME).exists():
        return False
    try:
        with lock_directory(directory):  # a killed process leaves the file, but not its lock
            return False
    except InputError:
        return True
