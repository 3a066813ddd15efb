"""Verification that a custom block still computes what it did when a score, model or checkpoint was stored.

A block is identified by the digest of its definition, which `compare_settings` compares. Digests from different
versions of torch are not comparable, and a model file stores none. The caller then recomputes whatever its file
format does store, and `find_mismatch` compares those `Measurement`s.
"""

import logging
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sr_moo.utils.settings_diff import format_differences

log = logging.getLogger(__name__)

DEFINITION_KEY_PREFIX = "the definition of "  # followed by a block type's name, the settings key of its digest


class Measurement(NamedTuple):
    """A quantity that depends on a custom block: the `stored` value, and the one `recomputed` with the current code.

    Numbers and lists of numbers may differ by `atol + rtol * abs(stored)`. Without tolerances, they must be equal.
    """

    name: str
    stored: Any
    recomputed: Any
    atol: float = 0
    rtol: float = 0

    def is_reproduced(self) -> bool:
        if not self.atol and not self.rtol:
            return self.recomputed == self.stored
        return bool(np.allclose(self.recomputed, self.stored, rtol=self.rtol, atol=self.atol))

    def format_mismatch(self) -> str:
        if np.ndim(self.stored):
            return f"{self.name} differs by up to {np.abs(np.subtract(self.recomputed, self.stored)).max():.3g}"
        return f"{self.name} was {self.stored} and is now {self.recomputed}"


def get_torch_stamp() -> dict[str, str]:
    """Return the torch version, to be stored beside any settings that may contain block digests."""
    return {"torch": version("torch")}


def compare_settings(record: Mapping[str, Any], requested: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Compare `record["settings"]` with `requested`. Return the differences as text, and the unverified block types.

    A type is unverified if its digest differs and `record` has another torch stamp. It then counts as no difference.
    """
    stored = record["settings"]
    unverified_digests = {}
    if not get_torch_stamp().items() <= record.items():
        unverified_digests = {
            key: digest
            for key, digest in requested.items()
            if key.startswith(DEFINITION_KEY_PREFIX) and stored.get(key, digest) != digest
        }
    differences = format_differences(stored | unverified_digests, requested)
    return differences, [key.removeprefix(DEFINITION_KEY_PREFIX) for key in unverified_digests]


def find_mismatch(measurements: Iterable[Measurement]) -> str | None:
    """Describe the first of `measurements` that is not reproduced. Return None if all of them are."""
    for measurement in measurements:
        if not measurement.is_reproduced():
            return measurement.format_mismatch()
    return None


def warn_incomparable_digests(path: Path, evidence: str, hint: str) -> None:
    """Log that the blocks in `path` were accepted on `evidence`, without a digest. `hint` says how to start again."""
    log.warning(
        "%s was written with another torch version, so its digests of custom blocks cannot be compared. %s "
        "If their code has changed since, %s.",
        path,
        evidence,
        hint,
    )
