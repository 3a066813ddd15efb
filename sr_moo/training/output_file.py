"""The model file that a full training writes: protection against overwriting, and reuse of a finished one."""

import logging
from itertools import chain
from pathlib import Path
from typing import Any

from sr_moo.blocks.verification import compare_settings
from sr_moo.data.sources import list_sources
from sr_moo.networks import load_model
from sr_moo.networks.model_file import read_training_metadata
from sr_moo.settings.declarations import ImageSettings
from sr_moo.space import Blocks
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import RUN_DATABASE, check_output, get_file_identities

log = logging.getLogger(__name__)


def validate_output_path(path: Path, input_files: list[Any], settings: ImageSettings) -> None:
    """Reject a `path` that is one of `input_files`, a file in an image directory of `settings`, or a file of a run."""
    protected_files = list(input_files)
    if path.is_file():
        if path.parent.name == "models" and (path.parent.parent / RUN_DATABASE).is_file():
            raise InputError(f"{path} belongs to a run, whose files are never overwritten. Choose another output.")
        if not _is_model_file(path):  # a model from an earlier training may be replaced, wherever it is
            values = settings.train, settings.val, settings.train_lr, settings.val_lr
            for source in chain.from_iterable(map(list_sources, values)):
                if isinstance(source, Path):
                    protected_files.extend(source.rglob("*", recurse_symlinks=True))
            if (path.parent / RUN_DATABASE).is_file():
                protected_files.append(path)
    check_output(path, overwrite=True, inputs=get_file_identities(protected_files))


def _is_model_file(path: Path) -> bool:
    try:
        read_training_metadata(path)
    except InputError:
        return False
    return True


def read_finished_metadata(path: Path, settings: dict[str, Any], blocks: Blocks) -> dict[str, Any]:
    """Return the training metadata of the model file `path`. Raise `InputError` unless it has these `settings`."""
    hint = "Choose another output, or pass --overwrite."
    try:
        metadata = read_training_metadata(path)
        differences, unverified_block_types = compare_settings(metadata, settings)
    except (InputError, KeyError) as error:
        raise InputError(f"{path} exists already. {hint}") from error
    if differences:
        raise InputError(f"{path} exists already, from other settings: {differences}. {hint}")
    if unverified_block_types:
        load_model(path, blocks)  # rejects `blocks` that do not reproduce the outputs stored in the file
    log.info("%s already holds a finished training with these settings.", path)
    return metadata
