"""Model loading for every format: sr-moo, ONNX, spandrel checkpoints and torch modules."""

import hashlib
import logging
import os
from pathlib import Path

from torch import nn

from sr_moo.inference.external_model import ExternalModel
from sr_moo.inference.onnx_model import OnnxModel
from sr_moo.inference.spandrel_model import PICKLE_SUFFIXES, SpandrelModel
from sr_moo.inference.torch_model import TorchModel
from sr_moo.inference.value_range import ValueRange, parse_value_range
from sr_moo.networks import Network
from sr_moo.networks.devices import resolve_device
from sr_moo.networks.model_file import compute_weights_digest, load_network_on_device, read_metadata_keys
from sr_moo.space import Blocks
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import PathLike

log = logging.getLogger(__name__)


def load_any_model(
    model: PathLike | nn.Module, device: str, blocks: Blocks, scale: int | None, value_range: str | None = None
) -> Network | ExternalModel:
    """Load `model` on `device`, without running code from a file.

    `model` is an sr-moo model, an ONNX file, a checkpoint that spandrel recognizes, or a torch module.
    `value_range`, such as "0..255", replaces detection for another tool's ONNX file and for a torch module.
    """
    requested_range = None if value_range is None else parse_value_range(value_range)
    loaded_model = _load_any_format(model, device, blocks, scale, requested_range)
    actual_range = loaded_model.value_range if isinstance(loaded_model, ExternalModel) else ValueRange()
    if requested_range not in (None, actual_range):
        log.warning(
            "value_range=%s does not apply to a model whose format defines it as %s.", value_range, actual_range
        )
    return loaded_model


def _load_any_format(
    model: PathLike | nn.Module, device: str, blocks: Blocks, scale: int | None, value_range: ValueRange | None
) -> Network | ExternalModel:
    if isinstance(model, Network):
        return load_network_on_device(model, device, blocks, scale)
    if isinstance(model, nn.Module):
        return TorchModel(model, resolve_device(device), scale, value_range)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model is a {type(model).__name__}. Expected a path, a model's name or a torch.nn.Module.")
    path = Path(model).expanduser()
    if path.suffix.lower() == ".onnx":
        return OnnxModel(path, device, scale, value_range=value_range)
    if _is_external_checkpoint(path):
        return SpandrelModel(path, resolve_device(device), scale)
    return load_network_on_device(model, device, blocks, scale)


def _is_external_checkpoint(path: Path) -> bool:
    """Decide by content first, because an sr-moo model file may have any suffix."""
    keys = read_metadata_keys(path)
    if keys is None:
        return path.suffix.lower() in PICKLE_SUFFIXES
    return not any(key.startswith("sr-moo ") for key in keys)


def compute_model_digest(model: Network | ExternalModel) -> str:
    """Hash what determines the outputs of `model`, a result of `load_any_model`."""
    if isinstance(model, Network):
        return compute_weights_digest(model)
    return hashlib.sha256(f"{model.compute_content_digest()} {model.value_range}".encode()).hexdigest()[:16]
