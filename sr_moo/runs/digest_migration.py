"""Migration of a run's custom-block digests from another torch version to the current one."""

from collections.abc import Collection
from pathlib import Path

from sr_moo.blocks.registry import is_custom
from sr_moo.blocks.verification import Measurement, find_mismatch, warn_incomparable_digests
from sr_moo.runs.run_store import RunStore
from sr_moo.space import Architecture, SearchSpace
from sr_moo.utils.errors import InputError


def migrate_digests(store: RunStore, space: SearchSpace, scale: int, block_types: Collection[str]) -> None:
    """Replace the digests of `block_types` in `store`, if its parameter counts and model files are reproduced."""
    parameter_counts = {}
    for text, parameter_count in store.get_parameter_counts().items():
        architecture = space.parse(text)
        if architecture.custom_types & set(block_types):
            parameter_counts[architecture] = parameter_count
    mismatch = find_mismatch(
        Measurement(f"the parameter count of '{architecture.chain}'", stored, architecture.cost(scale).params)
        for architecture, stored in parameter_counts.items()
    )
    if mismatch:
        raise _build_changed_blocks_error(store, block_types, mismatch)

    verified = []
    for path in sorted(store.models_directory.glob("*.safetensors")):
        model_architecture = _read_architecture(path, space)
        if model_architecture in parameter_counts:
            if not _can_load_model(path, space):
                mismatch = f"{path.name} does not reproduce its stored outputs"
                raise _build_changed_blocks_error(store, block_types, mismatch)
            verified.append(model_architecture)
    store.update_block_digests(parameter_counts, scale)

    evidence = f"The parameter counts agree, and {len(verified)} stored model(s) reproduce their outputs."
    unverified_names = _get_custom_block_names(parameter_counts) - _get_custom_block_names(verified)
    if unverified_names:
        evidence += f" No stored model contains {', '.join(sorted(unverified_names))}."
    warn_incomparable_digests(store.directory, evidence, "search in another directory")


def _build_changed_blocks_error(store: RunStore, block_types: Collection[str], mismatch: str) -> InputError:
    return InputError(
        f"{store.directory} was searched with another definition of {', '.join(block_types)}: {mismatch}. "
        "Give the original definition to resume it, or choose another directory."
    )


def _get_custom_block_names(architectures: Collection[Architecture]) -> set[str]:
    return {config.name for architecture in architectures for config in architecture.blocks if is_custom(config)}


def _read_architecture(path: Path, space: SearchSpace) -> Architecture | None:
    from sr_moo.networks.model_file import read_tensor_file  # imports torch

    try:
        header, _ = read_tensor_file("model", path)
        return space.parse(header["architecture"])
    except InputError:  # a custom evaluator may store any bytes
        return None


def _can_load_model(path: Path, space: SearchSpace) -> bool:
    """Return whether `load_model` accepts `path`, which includes verifying the reference output that it stores."""
    from sr_moo.networks import load_model  # imports torch

    try:
        load_model(path, [config for config in space.kinds if is_custom(config)])
    except InputError:
        return False
    return True
