"""The pretrained models that come with the package."""

import json
from pathlib import Path
from typing import Any

from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import PathLike

PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "trained"
PRETRAINED_SCALES = (2, 3, 4)
PRETRAINED_ARCHITECTURES = {
    "pico": "X_5_4_3_16 width=16 frame=minimal symmetry=4",
    "nano": "X_11_4_3_16 width=16 frame=minimal symmetry=4",
    "small": "X_21_4_3_16 width=16 frame=minimal symmetry=4",
    "micro": "X_12_4_3_32 width=32 frame=minimal symmetry=4",
    "mini": "X_26_4_3_32 width=32 frame=minimal symmetry=4",
    "swift": "L_1_1_16 L_4_3_16 L_1_3_14 width=16 frame=minimal",
    "brisk": "L_9_3_32 L_1_3_24 width=32 frame=minimal symmetry=4",
    "photo": "X_12_4_3_32 width=32 frame=minimal symmetry=4",
}


def get_pretrained_name(model: PathLike) -> str | None:
    """Return the pretrained model's name that `model` is, or None. A file of that name takes precedence."""
    name = str(model).lower()
    return name if name in PRETRAINED_ARCHITECTURES and not Path(model).is_file() else None


def get_pretrained_path(name: str, scale: int) -> Path:
    return PRETRAINED_DIRECTORY / f"{name}-x{scale}.safetensors"


def resolve_model_path(model: PathLike, scale: int | None = None) -> Path:
    """Return the file for `model`, which is a path, or a pretrained model's name at `scale` (default 2)."""
    if (name := get_pretrained_name(model)) is None:
        return Path(model).expanduser()
    if scale not in (None, *PRETRAINED_SCALES):
        raise InputError(
            f"'{name}' comes at x2, x3 and x4, got scale={scale}. To train a model that keeps the size: "
            f"sr-moo train --init {name} --scale 1 --degrade noise --train IMAGES --out mine.safetensors"
        )
    return get_pretrained_path(name, scale or 2)


def models() -> list[dict[str, Any]]:
    """List each pretrained model at each scale, with its architecture, cost, latency, scores, images and commands."""
    return json.loads((PRETRAINED_DIRECTORY / "catalogue.json").read_text(encoding="utf-8"))
