"""Model serialization: one safetensors file whose JSON header holds the architecture."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sr_moo.blocks.verification import Measurement, find_mismatch
from sr_moo.data.task import ImageTask
from sr_moo.networks.base import Network
from sr_moo.networks.block_fingerprint import compute_reference_output
from sr_moo.networks.devices import resolve_device
from sr_moo.networks.network import SRNetwork, build_network
from sr_moo.space import Blocks, kinds_of, parse_model
from sr_moo.space.pretrained import PRETRAINED_ARCHITECTURES, resolve_model_path
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import PathLike, write_atomically

FORMAT_VERSION = 1
_REFERENCE_OUTPUT_KEY = "answer"
_FILE_HINT = "Name a file that `sr-moo train` or a search wrote"


def serialize_tensors(file_type: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    """Serialize `tensors` and a JSON `header` as an sr-moo file of `file_type`, such as "model" or "checkpoint"."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    metadata = {f"sr-moo {file_type}": json.dumps({"version": FORMAT_VERSION, **header})}
    return safetensors.torch.save(cpu_tensors, metadata)


def read_tensor_file(file_type: str, path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read the header and the tensors of `path`, which must be an sr-moo file of `file_type`."""
    if not path.is_file():
        raise InputError(f"There is no {file_type} file {path}. {_FILE_HINT}.")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[f"sr-moo {file_type}"])
            is_newer_format = header["version"] > FORMAT_VERSION
            tensors = {} if is_newer_format else {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not an sr-moo {file_type}, or is corrupt. {_FILE_HINT}.") from error
    if is_newer_format:
        raise InputError(f"{path} has format version {header['version']}, from a newer sr-moo. Upgrade sr-moo.")
    return header, tensors


def read_metadata_keys(path: Path) -> list[str] | None:
    """List the metadata keys of the safetensors file `path`. Return None if it is not such a file."""
    try:
        with safe_open(path, "pt") as file:
            return list(file.metadata() or {})
    except SafetensorError, OSError:
        return None


def serialize_model(network: Network, training: Mapping[str, Any] | None = None) -> bytes:
    """Serialize the deployed form of `network` and its `training` metadata as a model file."""
    header: dict[str, Any] = {"architecture": str(network.architecture), "scale": network.scale, "training": training}
    image_settings = network.trained_for.to_settings()
    if image_settings:
        header["images"] = image_settings
    if not network.even:
        network = network.for_deployment().cpu()
    if isinstance(network, SRNetwork) and network.own_blocks():
        header["blocks"] = sorted(network.architecture.custom_types)
        header[_REFERENCE_OUTPUT_KEY] = compute_reference_output(network)
    return serialize_tensors("model", header, network.state_dict())


def save_model(network: Network, path: PathLike, training: Mapping[str, Any] | None = None) -> None:
    """Write `network` to `path`, with optional `training` metadata."""
    write_atomically(Path(path).expanduser(), serialize_model(network, training))


def load_model(path: PathLike, blocks: Blocks = (), *, scale: int | None = None) -> Network:
    """Load the model file `path`, or the pretrained model of that name, on the CPU and in eval mode.

    Nothing in the file is executed. `blocks` must define any custom block types that it contains.
    `scale` selects among a pretrained model's scales. For a file, it must equal the stored scale.
    """
    custom_configs = kinds_of(blocks)
    model_path = resolve_model_path(path, scale)
    if not model_path.is_file():
        raise InputError(
            f"There is no model file {model_path}. {_FILE_HINT}, "
            f"or a pretrained model: {', '.join(PRETRAINED_ARCHITECTURES)}."
        )
    header, tensors = read_tensor_file("model", model_path)
    try:
        network = build_network(parse_model(header["architecture"], custom_configs), header["scale"])
        network.trained_for = ImageTask(network.scale, **header.get("images", {}))
        network.fold()
        network.load_state_dict(tensors)
    except InputError as error:
        raise InputError(f"{path} holds a network that cannot be built. {error}") from error
    except (KeyError, TypeError, RuntimeError) as error:
        mismatch = "its weights do not match its architecture"
        if header.get("blocks"):
            raise _build_changed_blocks_error(path, header, mismatch) from error
        raise InputError(f"{path} is corrupt: {mismatch}. Copy it again.") from error
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{path} is corrupt: some of its weights are not finite. Copy or train it again.")
    network.eval()
    if network.own_blocks():
        _verify_reference_output(network, header, path)
    _validate_scale(network, scale, str(path))
    return network


def _verify_reference_output(network: Network, header: Mapping[str, Any], path: PathLike) -> None:
    stored, recomputed = header[_REFERENCE_OUTPUT_KEY], compute_reference_output(network)
    measurement = Measurement("its output for a reference image", stored, recomputed, atol=1e-4, rtol=1e-5)
    mismatch = find_mismatch([measurement])
    if mismatch:
        raise _build_changed_blocks_error(path, header, mismatch)


def _build_changed_blocks_error(path: PathLike, header: Mapping[str, Any], mismatch: str) -> InputError:
    return InputError(
        f"{path} was trained with another definition of its blocks, {header.get('blocks')}: {mismatch}. "
        "Give the original definition."
    )


def _validate_scale(network: Network, scale: int | None, model_name: str) -> None:
    if scale not in (None, network.scale):
        raise InputError(f"{model_name} upscales by {network.scale}, not by {scale}. Omit the scale.")


def read_training_metadata(path: Path) -> dict[str, Any]:
    header, _ = read_tensor_file("model", path)
    return header.get("training") or {}


def compute_weights_digest(network: Network) -> str:
    """Hash the model file of `network`, without training metadata."""
    return hashlib.sha256(serialize_model(network)).hexdigest()[:16]


def load_network_on_device(
    model: PathLike | Network, device: str, blocks: Blocks = (), scale: int | None = None
) -> Network:
    """Load the file `model`, or copy the deployed form of the network `model`, and move it to `device`."""
    if not isinstance(model, Network):
        return load_model(model, blocks, scale=scale).to(resolve_device(device))
    _validate_scale(model, scale, "The network")
    return model.for_deployment().to(resolve_device(device))
