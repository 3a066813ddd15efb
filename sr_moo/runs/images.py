"""Verification, by fingerprint, that a run's images are unchanged since they were used for its scores."""

import logging
from collections.abc import Collection
from pathlib import Path

from sr_moo.runs.metadata import RunMetadata
from sr_moo.utils.errors import InputError
from sr_moo.utils.settings_diff import format_differences

log = logging.getLogger(__name__)


def verify_images(directory: Path, metadata: RunMetadata, splits: Collection[str]) -> None:
    """Raise InputError if the images of the run in `directory` differ from the fingerprints in its `metadata`.

    `splits` are those to compare: "training", "validation" or both.
    """
    settings, images = metadata.settings, metadata.images
    if "recipe patch" not in settings:
        log.warning("%s was scored by an evaluator that recorded no images. Provide the images to train on.", directory)
        return
    if images.get("train") is None:
        return
    from sr_moo.data.dataset import load_images  # reading a run needs no image library

    hint = "Restore them, or provide the images to train on with --train and --val."
    try:
        training, validation = load_images(**{"scale": settings["scale"], **images}, patch=settings["recipe patch"])
    except InputError as error:
        raise InputError(f"The images of {directory} can no longer be read: {error} {hint}") from error
    datasets = {"training": training, "validation": validation}
    fingerprints = {f"{split} images": datasets[split].fingerprint for split in splits}
    differences = format_differences({key: settings[key] for key in fingerprints}, fingerprints)
    if not differences:
        return
    message = f"The images of {directory}, in {images['train']}, have changed: {differences}."
    if metadata.has_file_digests:
        raise InputError(f"{message} {hint}")
    log.warning(
        "%s An earlier version of sr-moo started that run, and may have preprocessed them differently.", message
    )
