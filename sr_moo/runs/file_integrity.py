"""Content digests that tell the files sr-moo wrote from files that were modified or corrupted since."""

import hashlib
import logging
from collections.abc import Container
from itertools import count
from pathlib import Path

log = logging.getLogger(__name__)


def compute_digest(content: bytes) -> str:
    """Return the SHA-256 digest of `content`, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def matches_digest(path: Path, digests: Container[str]) -> bool:
    """Return whether `path` is a file whose digest is in `digests`."""
    return path.is_file() and compute_digest(path.read_bytes()) in digests


def back_up_modified_file(path: Path, digests: Container[str]) -> None:
    """Rename `path` to NAME.kept-N, with a warning, if it exists and its digest is not in `digests`."""
    if not path.exists() or matches_digest(path, digests):
        return
    candidates = (path.with_stem(f"{path.stem}.kept-{number}") for number in count(1))
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    path.rename(backup_path)
    log.warning(
        "%s was modified after sr-moo wrote it. It is regenerated, and yours is kept as %s.", path, backup_path.name
    )
