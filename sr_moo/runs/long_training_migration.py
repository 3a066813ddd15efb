"""Migration of a run whose long training wrote directly to best.safetensors, with no digest in the database."""

from pathlib import Path

from sr_moo.runs.run_store import RunStore
from sr_moo.utils.errors import InputError


def is_untracked_long_training(store: RunStore, path: Path, architecture: str, steps: int) -> bool:
    """Return whether `path` has no digest in `store`, and its header records `architecture` trained for `steps`."""
    if store.get_digests(path):
        return False
    from sr_moo.networks.model_file import read_training_metadata  # imports torch

    try:
        recorded = read_training_metadata(path).get("settings", {})
    except InputError:
        return False
    expected = {"architecture": architecture, "scale": store.read_metadata().settings["scale"], "steps": steps}
    return all(recorded.get(name) == value for name, value in expected.items())


def migrate_long_training(store: RunStore, old_path: Path, new_path: Path, architecture: str, steps: int) -> None:
    """Copy the long training of `architecture` for `steps` from `old_path` to `new_path`, or move its checkpoint."""
    if is_untracked_long_training(store, old_path, architecture, steps):
        content = old_path.read_bytes()
        store.write_file(new_path, content)
        store.record_digest(old_path, content)
    checkpoint_path = old_path.with_name(f"{old_path.name}.checkpoint")
    if checkpoint_path.is_file() and not store.get_digests(old_path):
        store.checkpoint_directory.mkdir(exist_ok=True)
        checkpoint_path.replace(store.checkpoint_directory / f"{new_path.name}.checkpoint")
