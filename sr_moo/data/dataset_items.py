"""Reading a user's torch dataset, once, into images that the loader treats like files."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sr_moo.data.array_conversion import convert_image, is_image, quantize_pixels, validate_float_range
from sr_moo.data.dataset_layout import Pair
from sr_moo.data.global_random import use_global_seed
from sr_moo.data.image_set import ArrayDescriptor
from sr_moo.data.sources import DatasetSource
from sr_moo.images.decoded_image import DecodedImage
from sr_moo.utils.errors import InputError
from sr_moo.utils.shared_memory import SharedBytes

log = logging.getLogger(__name__)

MAX_ITEM_COUNT = 1_000_000
_ROLE_BY_KEY = {"hr": "HR", "gt": "HR", "target": "HR", "lr": "LR", "lq": "LR", "input": "LR"}
_EXPECTED_ITEM = "Expected an HR image, an (LR, HR) tuple, or a dict with the keys 'lr' and 'hr'."

type _Pixels = tuple[np.ndarray, np.ndarray | None]  # color and alpha


@dataclass(frozen=True)
class DatasetImage:
    """An image that a dataset returned, stored in the temporary buffer `pixels`. Its text is its `label`."""

    label: str
    color: ArrayDescriptor
    alpha: ArrayDescriptor | None
    pixels: SharedBytes = field(repr=False)

    def __str__(self) -> str:
        return self.label

    def decode(self) -> DecodedImage:
        buffer = self.pixels.map_array()
        return DecodedImage(self.color.view(buffer).copy(), self.alpha and self.alpha.view(buffer).copy())


type ImageFile = Path | DatasetImage
type AnyPair = Pair[Path] | Pair[DatasetImage]


def read_dataset(source: DatasetSource, label: str, peak: int | None) -> list[Pair[DatasetImage]]:
    """Read each item of `source`, which messages call `label`. Floats are quantized to `peak`, or else to 8 bits."""
    if source.dataset is None:
        raise InputError(f"{label} was a {source} in Python, and runs store no datasets. Pass it again.")
    item_count = len(source.dataset)
    if not 1 <= item_count <= MAX_ITEM_COUNT:
        raise InputError(f"{label} must have from 1 to {MAX_ITEM_COUNT:,} items, got a {source} of {item_count:,}.")
    if _has_random_items(source, label):
        log.warning("%s has random transforms, but each item is read only once. Return whole images instead.", label)
    pixels, pairs = SharedBytes(), []
    for index in range(item_count):
        item_label = f"item {index} of {label}"
        images = _assign_roles(_read_item(source, index, label, seed=index), item_label)
        stored = {}
        for role, (color, alpha) in images.items():
            image_label = f"the {role} image in {item_label}" if len(images) > 1 else item_label
            stored_color = ArrayDescriptor.store(_convert_to_integers(color, image_label, role, peak), pixels)
            stored_alpha = None if alpha is None else ArrayDescriptor.store(alpha, pixels)
            stored[role] = DatasetImage(image_label, stored_color, stored_alpha, pixels)
        pairs.append(Pair(stored["HR"], stored.get("LR")))
    return pairs


def _has_random_items(source: DatasetSource, label: str) -> bool:
    first, second = (_read_item(source, 0, label, seed).values() for seed in (0, 1))
    return any(
        not np.array_equal(left[0], right[0], equal_nan=True) for left, right in zip(first, second, strict=False)
    )


def _read_item(source: DatasetSource, index: int, label: str, seed: int) -> dict[Any, _Pixels]:
    """Return the images in item `index`, by their key or position. Class labels and file names are ignored."""
    item_label = f"Item {index} of {label}"
    try:
        with use_global_seed(seed):
            item = source.dataset[index]
    except NotImplementedError as error:
        raise InputError(f"{label} must be a map-style dataset, got a {source} without __getitem__.") from error
    except Exception as error:
        raise InputError(f"{item_label} cannot be read: {type(error).__name__}: {error}") from error
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if not isinstance(item, Mapping):
        item = dict(enumerate(item if isinstance(item, list | tuple) else [item]))
    images = {key: value for key, value in item.items() if is_image(value)}
    named_images = {key: image for key, image in images.items() if str(key).lower() in _ROLE_BY_KEY}
    if "HR" in (_ROLE_BY_KEY[key.lower()] for key in named_images):
        images = named_images  # any others are masks, kernels or the like
    if len(images) not in (1, 2):
        types = ", ".join(type(value).__name__ for value in item.values())
        raise InputError(f"{item_label} holds {len(images)} images, in ({types:.200}). {_EXPECTED_ITEM}")
    return {key: convert_image(image, item_label) for key, image in images.items()}


def _assign_roles(images: dict[Any, _Pixels], label: str) -> dict[str, _Pixels]:
    """Return the one or two `images` by their role, "HR" or "LR", which follows from their keys or their sizes."""
    if len(images) == 1:
        return {"HR": next(iter(images.values()))}
    images_by_role = {_ROLE_BY_KEY.get(str(key).lower(), ""): image for key, image in images.items()}
    if images_by_role.keys() == {"HR", "LR"}:
        return images_by_role
    lr, hr = sorted(images.values(), key=lambda image: len(image[0]))
    if len(lr[0]) == len(hr[0]):
        raise InputError(
            f"Both images in {label} have a height of {len(hr[0])}, so it is ambiguous which is the target. Return "
            "the LR image at its own size, or for scale=1 a dict with the keys 'lr' and 'hr'."
        )
    return {"HR": hr, "LR": lr}


def _convert_to_integers(color: np.ndarray, label: str, role: str, peak: int | None) -> np.ndarray:
    if color.dtype.kind != "f":
        return color
    validate_float_range(color, label[0].upper() + label[1:], is_lr=role == "LR")
    peak = peak or 255
    return quantize_pixels(color * peak, peak, np.dtype(np.uint8 if peak == 255 else np.uint16))
