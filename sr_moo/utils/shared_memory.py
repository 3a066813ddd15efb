"""Shared memory for large read-only data, as a memory-mapped file that all workers on a machine use."""

import tempfile
import weakref
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from sr_moo.utils.file_io import add_filename_to_errors

_DIRECTORY_PREFIX = "sr-moo-pixels-"


class SharedBytes:
    """Bytes in a temporary file, pickled as its `path`. The instance that creates the file deletes it when freed."""

    def __init__(self, path: Path | None = None) -> None:
        if path is None:
            _delete_orphaned_files()
            directory = Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX))
            lock = FileLock(directory / "lock", thread_local=False)
            lock.acquire()
            path = directory / "bytes"
            path.touch()
            weakref.finalize(self, _delete_file, path, lock)
        self.path = path

    def append(self, array: np.ndarray) -> int:
        """Append the bytes of `array`, and return their offset."""
        with add_filename_to_errors(self.path), self.path.open("ab") as file:
            offset = file.tell()
            file.write(np.ascontiguousarray(array).data)
        return offset

    def map_array(self) -> np.ndarray:
        """Memory-map the file as a flat uint8 array."""
        # torch requires writable memory. A copy-on-write mapping would count against each worker's commit limit.
        return np.asarray(np.memmap(self.path, np.uint8, mode="r+"))

    def __reduce__(self) -> tuple[Any, ...]:
        return attach_shared_bytes, (self.path,)

    def __deepcopy__(self, memo: Any) -> SharedBytes:
        return self


@lru_cache(maxsize=1)
def attach_shared_bytes(path: Path) -> SharedBytes:
    """Open another process's file at `path`. The result is cached, so that a worker's tasks share one GPU copy."""
    return SharedBytes(path)


def _delete_file(path: Path, lock: BaseFileLock) -> None:
    with suppress(OSError):
        path.unlink()
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
        path.parent.rmdir()


def _delete_orphaned_files() -> None:
    """Delete the files of killed processes, which no longer hold their locks."""
    for path in Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*/bytes"):
        with suppress(Timeout, OSError):
            lock = FileLock(path.with_name("lock"))
            lock.acquire(blocking=False)
            _delete_file(path, lock)
