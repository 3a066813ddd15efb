"""Loading of the training and validation sets, with checks for data leakage between them."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from sr_moo.data.custom_degradation import CustomDegradation
from sr_moo.data.dataset_items import AnyPair
from sr_moo.data.dataset_layout import describe_lr_source, find_div2k_split
from sr_moo.data.decoding import Decoder, FileRecord, decode_input, decode_pair, store_pairs
from sr_moo.data.image_set import ImageSet, StoredImage
from sr_moo.data.lr_consistency import check_lr_consistency
from sr_moo.data.near_duplicates import find_near_duplicate
from sr_moo.data.pairs import check_task, reject_mismatches
from sr_moo.data.sample_dataset import list_sample_pairs
from sr_moo.data.source_listing import list_source_inputs, list_source_pairs
from sr_moo.data.sources import format_sources, list_sources
from sr_moo.data.task import ImageTask
from sr_moo.data.validation_split import select_validation_indices
from sr_moo.data.value_range import resolve_peak
from sr_moo.utils.errors import InputError

log = logging.getLogger(__name__)

_MIN_SPLIT_VALIDATION_SIDE = 4  # in LR pixels


def load_images(
    train: Any, val: Any, scale: int, patch: int, train_lr: Any = None, val_lr: Any = None, **task: Any
) -> tuple[ImageSet, ImageSet]:
    """Load the training and validation sets from the HR images in `train` and `val`, and any LR directories.

    Each of those four is a directory, a torch dataset or a list of them, as `parse_sources` takes.
    If `train` is None, the sample dataset is used. If `val` is None, the validation set is split from `train`. `scale`
    and `task` are the settings of an `ImageTask`. Images whose LR side is below `patch` pixels are skipped.
    """
    if isinstance(task.get("degrade"), CustomDegradation):  # its code may have changed since it was pickled
        task["degrade"] = task["degrade"].function or task["degrade"]
    requested = ImageTask(scale, **task)
    train_pairs, val_pairs = _list_pairs(train, val, train_lr, val_lr, requested)
    check_task([*train_pairs, *val_pairs], requested)
    training, validation = _load_sets(train_pairs, val_pairs, requested, patch, decode_pair)
    if val_pairs:
        check_lr_consistency(training, validation)
    train_source = describe_lr_source(train_pairs, requested.degrade)
    val_source = describe_lr_source(val_pairs or train_pairs, requested.degrade)
    log.info("Training images: %d at x%d, %s.", len(training), requested.scale, train_source)
    log.info("Validation images: %d, %s.", len(validation), val_source)
    return training, validation


def load_inputs(train_lr: Any, val_lr: Any, scale: int, patch: int, **task: Any) -> tuple[ImageSet, ImageSet]:
    """Load training and validation sets from the sources `train_lr` and `val_lr`, which have no HR images.

    If `val_lr` is None, the validation set is split from `train_lr`. `scale` and `task` are the settings of an
    `ImageTask`. The `hr` of each image is a placeholder that equals its `lr`, so `ImageSet.lr_sizes` is valid only
    after the caller has replaced it by a teacher's output.
    """
    requested = ImageTask(scale, **task)
    train_pairs = list_source_inputs("train_lr", train_lr, requested.peak)
    val_pairs = list_source_inputs("val_lr", val_lr, requested.peak)
    unscaled = ImageTask(1, requested.channels, peak=requested.peak)
    training, validation = _load_sets(train_pairs, val_pairs, unscaled, patch, decode_input)
    log.info("Training inputs: %d at x%d, read from %s.", len(training), requested.scale, format_sources(train_lr))
    log.info(
        "Validation inputs: %d, read from %s.", len(validation), format_sources(val_lr) or format_sources(train_lr)
    )
    resolved = replace(requested, peak=training.task.peak)
    return _convert_to_inputs(training, resolved), _convert_to_inputs(validation, resolved)


def _list_pairs(
    train: Any, val: Any, train_lr: Any, val_lr: Any, task: ImageTask
) -> tuple[list[AnyPair], list[AnyPair]]:
    """List the training and validation pairs, for the arguments of `load_images`."""
    if train is None and (val is not None or train_lr is not None):
        name, value = ("train_lr", train_lr) if val is None else ("val", val)
        raise InputError(
            f"{name} is {format_sources(value)}, but there is no directory of HR training images. Set train."
        )
    if val is None and val_lr is not None:
        raise InputError(
            f"val_lr is {format_sources(val_lr)}, but there is no directory of HR validation images. Set val."
        )
    if train is None:
        log.info("Using the built-in photos of scikit-image. Pass --train to use other images.")
        return [*list_sample_pairs("train")], [*list_sample_pairs("val")]
    if val is None:
        directories = [source for source in list_sources(train) if isinstance(source, Path)]
        val = list(filter(None, (find_div2k_split(directory, "valid") for directory in directories))) or None
    return list_source_pairs("train", train, train_lr, task), list_source_pairs("val", val, val_lr, task)


def _convert_to_inputs(image_set: ImageSet, task: ImageTask) -> ImageSet:
    images = [replace(image, lr=image.hr) for image in image_set.images]
    return ImageSet(images, image_set.pixels, task, has_paired_lr=True)


def _load_sets(
    train_pairs: list[AnyPair], val_pairs: list[AnyPair], task: ImageTask, patch_size: int, decode: Decoder
) -> tuple[ImageSet, ImageSet]:
    """Decode, check and store both sets. If `val_pairs` is empty, the validation set is split from `train_pairs`."""
    pairs = [*train_pairs, *val_pairs]
    needs_split = not val_pairs
    pixels, records = store_pairs(pairs, task, decode, needs_split)
    reject_mismatches(record.mismatch for record in records)
    resolved = resolve_peak(task, [record.value_range for record in records])
    if resolved.peak and not task.peak and any(record.value_range.hr_maximum > resolved.peak for record in records):
        # Outliers must be clipped before the LR images are computed, and the peak is known only now.
        pixels, records = store_pairs(pairs, resolved, decode, needs_split)
    if resolved.peak is None and task.peak not in (None, 255):
        raise InputError(f"peak={task.peak} is for 16-bit files, but all of these images have 8 bits. Omit it.")

    train_records, val_records = records[: len(train_pairs)], records[len(train_pairs) :]
    if needs_split:
        train_records, val_records = _split_records(train_records)
    training = _select_usable_images(train_records, patch_size, resolved.scale, "training")
    min_val_side = _MIN_SPLIT_VALIDATION_SIDE if needs_split else patch_size
    validation = _select_usable_images(val_records, min_val_side, resolved.scale, "validation")
    _check_disjoint(training, validation)
    if not needs_split:  # the split keeps near duplicates together
        _check_near_duplicates(train_records, val_records, patch_size)
    if resolved.peak:
        log.info("In the 16-bit files, white and the peak of PSNR are %d. Set --peak to override it.", resolved.peak)
    return (
        ImageSet(training, pixels, resolved, has_paired_lr=any(pair.lr for pair in train_pairs)),
        ImageSet(validation, pixels, resolved, has_paired_lr=any(pair.lr for pair in val_pairs or train_pairs)),
    )


def _split_records(records: list[FileRecord]) -> tuple[list[FileRecord], list[FileRecord]]:
    val_indices = select_validation_indices([record.descriptor for record in records])
    if not val_indices:
        raise InputError(
            f"{records[0].path} is the only usable image, apart from any duplicates of it, so none can be held out "
            "for validation. Add other images, or pass a validation directory."
        )
    log.warning(
        "No validation directory was given: holding out %d of the %d training images.", len(val_indices), len(records)
    )
    train_records = [record for index, record in enumerate(records) if index not in val_indices]
    return train_records, [records[index] for index in sorted(val_indices)]


def _select_usable_images(records: list[FileRecord], min_side: int, scale: int, split: str) -> list[StoredImage]:
    """Return the images of the `records` whose LR side is at least `min_side`, sorted by digest."""
    retained = [record for record in records if record.lr_side >= min_side]
    min_size = f"{min_side * scale}x{min_side * scale}"
    if not retained:
        raise InputError(
            f"Every {split} image, such as {records[0].path}, is smaller than one patch ({min_size} pixels), "
            "or transparent. Use larger images or a smaller patch."
        )
    skipped_count = len(records) - len(retained)
    if skipped_count:
        log.warning("Skipped %d %s image(s) smaller than a patch (%s), or transparent.", skipped_count, split, min_size)
    images = [image for record in retained for image in record.images]
    return sorted(images, key=lambda image: (image.hr_digest, image.lr_digest))


def _check_disjoint(training: list[StoredImage], validation: list[StoredImage]) -> None:
    train_paths_by_digest = {image.hr_digest: image.path for image in training}
    for image in validation:
        if image.hr_digest in train_paths_by_digest:
            raise InputError(
                f"The validation image {image.path} is the same as the training image "
                f"{train_paths_by_digest[image.hr_digest]}. Keep it in one set only."
            )


def _check_near_duplicates(train_records: list[FileRecord], val_records: list[FileRecord], min_side: int) -> None:
    training = {record.path: record.descriptor for record in train_records if record.lr_side >= min_side}
    validation = {record.path: record.descriptor for record in val_records if record.lr_side >= min_side}
    duplicate = find_near_duplicate(training, validation)
    if duplicate:
        validation_path, training_path = duplicate
        raise InputError(
            f"The validation image {validation_path} is a near duplicate of the training image {training_path}: "
            "it differs only in compression, size, orientation or brightness. Keep it in one set only."
        )
