"""A checkpoint of a published architecture, which spandrel recognizes by the names and shapes of its weights."""

import hashlib
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from math import lcm
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from sr_moo.inference.external_model import DEFAULT_OVERLAP, ExternalModel, summarize_error
from sr_moo.inference.padding import Padding, pad_replicate, round_up
from sr_moo.inference.torch_model import call_module
from sr_moo.layers.convolution import use_weight_seed
from sr_moo.utils.errors import InputError, import_extra

PICKLE_SUFFIXES = (".pth", ".pt", ".ckpt")
_ORDERED_DICT_ALIAS = OrderedDict, "typing.OrderedDict"  # which spandrel allows too
_WINDOW_GRID = 16  # aligns tiles with the attention windows of most architectures


def read_state_dict(path: Path) -> dict[str, Any]:
    """Read the tensors in `path` without running code from it, which spandrel's reader does for TorchScript."""
    if not path.is_file():
        raise InputError(f"There is no model file {path}. Check the name.")
    try:
        if path.suffix.lower() in PICKLE_SUFFIXES:
            # torch warns before it rejects a TorchScript archive.
            with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals([_ORDERED_DICT_ALIAS]):
                state_dict = torch.load(path, map_location="cpu", weights_only=True)
        else:
            state_dict = safetensors.torch.load_file(path)
    except Exception as error:  # a corrupt pickle may raise anything
        raise InputError(
            f"{path} is not an sr-moo model or a checkpoint of plain tensors, or is corrupt. TorchScript and pickled "
            "objects are not loaded, because they can run code. Save model.state_dict(), or export an ONNX file."
        ) from error
    if not isinstance(state_dict, dict):
        raise InputError(f"{path} contains a {type(state_dict).__name__}. Expected a state dict of model weights.")
    return state_dict


class SpandrelModel(ExternalModel):
    """A checkpoint whose architecture, scale, channels and size requirements come from spandrel. Its range is 0..1."""

    def __init__(self, path: Path, device: torch.device, scale: int | None) -> None:
        self.name, self.device, self._path = str(path), device, path
        self._descriptor = descriptor = self._load_descriptor(read_state_dict(path))
        self.scale, self.channels = descriptor.scale, descriptor.input_channels
        if self.channels not in (1, 3) or descriptor.output_channels != self.channels:
            reason = f"it maps {self.channels} channels to {descriptor.output_channels}, not 1 to 1 or 3 to 3"
            raise self._build_unsupported_error(reason)
        self._check_scale(scale)
        self.module = descriptor.model.eval().requires_grad_(False).to(device, torch.float32)
        self.grid = lcm(descriptor.size_requirements.multiple_of, _WINDOW_GRID)

    def _load_descriptor(self, state_dict: dict[str, Any]) -> Any:
        spandrel = import_extra("spandrel", "spandrel")
        try:
            with use_weight_seed(0):
                descriptor = spandrel.MAIN_REGISTRY.load(spandrel.canonicalize_state_dict(state_dict))
        except Exception as error:  # the exception type for unexpected weights depends on the architecture
            cause = summarize_error(error) or "unknown architecture"
            raise InputError(
                f"{self.name} is not an sr-moo model, and spandrel cannot load it ({cause}). "
                "Name a checkpoint of an architecture that spandrel supports, or export an ONNX file."
            ) from error
        if not isinstance(descriptor, spandrel.ImageModelDescriptor):
            raise self._build_unsupported_error(f"its purpose is {descriptor.purpose}")
        return descriptor

    def run_raw(self, inputs: Sequence[Tensor]) -> Tensor:
        # Calling the descriptor would clamp the output, which hides divergence, and would disable gradients.
        return call_module(partial(self._descriptor._call_fn, self.module), inputs[0], self.name)

    def compute_content_digest(self) -> str:
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def get_accepted_size(self, height: int, width: int) -> tuple[int, int]:
        right, bottom = self._descriptor.size_requirements.get_padding(width, height)
        return height + bottom, width + right

    def pad_input(self, image: Tensor, padding: Padding) -> Tensor:
        """Pad `image` on the right and bottom as spandrel does: by reflection, and beyond that by replication."""
        _, right, _, bottom = padding
        reflect_padding = 0, min(right, image.shape[3] - 1), 0, min(bottom, image.shape[2] - 1)
        replicate_padding = 0, right - reflect_padding[1], 0, bottom - reflect_padding[3]
        return pad_replicate(functional.pad(image, reflect_padding, "reflect"), replicate_padding)

    def _choose_overlap(self) -> int:
        """Use a fixed overlap: these models are slow to probe, and most have attention over the whole input."""
        assert self.grid is not None
        return round_up(DEFAULT_OVERLAP, self.grid)
