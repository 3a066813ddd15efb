"""The manifest by which `upscale` marks its outputs, so that they are not read back as original images."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

# In a directory of outputs: their SHA-256 digests, one per line.
MANIFEST_NAME = ".sr-moo-outputs"


def record_output(path: Path) -> None:
    """Append the digest of the file `path` to the manifest of its directory."""
    with path.with_name(MANIFEST_NAME).open("ab") as manifest:
        manifest.write(_compute_digest(path) + b"\n")


def exclude_outputs(paths: Iterable[Path]) -> list[Path]:
    """Return the `paths` whose content is not in the manifest of their directory. Symbolic links are followed."""

    @cache
    def read_manifest(directory: Path) -> set[bytes]:
        manifest = directory / MANIFEST_NAME
        return set(manifest.read_bytes().split()) if manifest.is_file() else set()

    def is_output(path: Path) -> bool:
        digests = read_manifest((path.resolve() if path.is_symlink() else path).parent)
        return bool(digests) and path.is_file() and _compute_digest(path) in digests

    return [path for path in paths if not is_output(path)]


def _compute_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
