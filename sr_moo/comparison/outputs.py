"""The output directory of a comparison: checking its contents, and writing the results."""

import json
import logging
from pathlib import Path
from typing import Any

import pandas as pd

from sr_moo.blocks.verification import compare_settings
from sr_moo.comparison.result import Comparison
from sr_moo.runs.file_integrity import back_up_modified_file, compute_digest
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import write_atomically

log = logging.getLogger(__name__)

SUMMARY_FILENAME = "comparison.json"
_OUTPUT_FILENAMES = (SUMMARY_FILENAME, "comparison.png", "table.csv", "trials.csv")
# The SHA-256 digests of all outputs that were ever written to the directory, one per line.
_MANIFEST_FILENAME = ".sr-moo-digests"


def read_summary(directory: Path) -> dict[str, Any] | None:
    """Return the contents of comparison.json in `directory`, or None if it is missing or is not a comparison's."""
    try:
        summary = json.loads((directory / SUMMARY_FILENAME).read_bytes())
        is_valid = all(isinstance(summary["settings"][key], int) for key in ("seeds", "evaluations"))
    except OSError, ValueError, KeyError, TypeError:
        return None
    return summary if is_valid else None


def check_output_directory(directory: Path, settings: dict[str, Any]) -> None:
    """Raise InputError if `directory` holds outputs, unless `settings` repeat or extend the comparison stored there."""
    existing_filenames = [name for name in _OUTPUT_FILENAMES if (directory / name).exists()]
    if not existing_filenames:
        return
    hint = "Choose another output directory, or pass --overwrite."
    summary = read_summary(directory)
    if summary is None:
        raise InputError(
            f"{directory} holds no comparison, and its {existing_filenames[0]} would be overwritten. {hint}"
        )
    for key in ("seeds", "evaluations"):  # these may increase
        summary["settings"][key] = max(summary["settings"][key], settings[key])
    differences, unverified_types = compare_settings(summary, settings)
    if differences:
        raise InputError(f"{directory} holds a comparison with other settings: {differences}. {hint}")
    if unverified_types:  # the cache is keyed by digest, and stores no model with which to verify the blocks
        log.warning(
            "%s was written with another torch version, so networks with your blocks are trained again: %s.",
            directory,
            ", ".join(unverified_types),
        )


def write_comparison(result: Comparison) -> None:
    """Write the outputs of `result`. An existing output that was modified is first renamed to NAME.kept-N."""
    table = pd.concat({algorithm: result.table(algorithm) for algorithm in result.curves}, names=["algorithm"])
    contents = (
        json.dumps(result.summary(), indent=1).encode(),
        _render_curves(result),
        table.to_csv(lineterminator="\n").encode(),
        result.trials.to_csv(index=False, lineterminator="\n").encode(),
    )
    # Record the digests first, so that no output of an interrupted call counts as modified.
    digests = _record_digests(result.folder / _MANIFEST_FILENAME, set(map(compute_digest, contents)))
    for filename, content in zip(_OUTPUT_FILENAMES, contents, strict=True):
        back_up_modified_file(result.folder / filename, digests)
        write_atomically(result.folder / filename, content)


def _record_digests(manifest: Path, new_digests: set[str]) -> set[str]:
    """Add `new_digests` to the file `manifest`, and return all digests in it."""
    digests = set(new_digests)
    if manifest.exists():
        digests.update(manifest.read_text(encoding="ascii", errors="replace").split())
    write_atomically(manifest, "".join(f"{digest}\n" for digest in sorted(digests)).encode())
    return digests


def _render_curves(result: Comparison) -> bytes:
    from sr_moo.utils.plotting import create_subplots, encode_png  # matplotlib is slow to import

    figure, axes = create_subplots(len(result.curves))
    for ax, algorithm in zip(axes, result.curves, strict=True):
        result.plot(ax, algorithm)
    return encode_png(figure, dpi=200)
