"""Weight inheritance: initializing a network from a trained model, for fine-tuning and transfer learning."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from sr_moo.blocks.minimal.config import GatedConfig
from sr_moo.blocks.rules import BlockKind
from sr_moo.data.custom_degradation import CustomDegradation
from sr_moo.data.degradation import Degradation
from sr_moo.images.metrics import LUMA_WEIGHTS
from sr_moo.networks import Network, SRNetwork, build_network, load_model
from sr_moo.networks.inheritance.chain import ChainInheritance, list_layer_modules, zero_parameters
from sr_moo.networks.model_file import compute_weights_digest, read_training_metadata
from sr_moo.networks.tails import get_last_conv
from sr_moo.space import Blocks, Model, Upscaler, parse_model
from sr_moo.space.layer_alignment import align_layers
from sr_moo.space.parents import compute_parent_distance, find_pretrained_name
from sr_moo.utils.errors import InputError

log = logging.getLogger(__name__)

_TEACHER_KEY, _NAME_SEPARATOR = "teacher name", ", "
_PROVENANCE_KEYS = ("parent", _TEACHER_KEY)


class Adaptation(NamedTuple):
    """The recovery of a model from pruning or from a domain shift, of which `steps` steps are done.

    `rate_factor` is its learning rate relative to that of a training from scratch.
    """

    rate_factor: float
    steps: int

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self | None:
        """Return the adaptation that the training `metadata` or settings record, if any."""
        match metadata:
            case {"adaptation": [int() | float() as rate_factor, int(steps)]} if 0 <= rate_factor <= 1 and steps >= 0:
                return cls(rate_factor, steps)
        return None


@dataclass(frozen=True)
class InitialModel:
    """The model that a training starts from. `steps` counts its training so far, or is 0 at another scale.

    `provenance` holds the names of the pretrained models that it derives from, as training metadata.
    """

    network: Network
    digest: str
    steps: int
    adaptation: Adaptation | None = None
    provenance: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path, scale: int | None, blocks: Blocks) -> Self:
        """Load the model file `path`, with its custom `blocks`, for a training at `scale`."""
        network, metadata = load_model(path, blocks), read_training_metadata(path)
        steps = _get_trained_steps(metadata) if scale in (None, network.scale) else 0
        provenance = {key: metadata[key] for key in _PROVENANCE_KEYS if isinstance(metadata.get(key), str)}
        pretrained_name = find_pretrained_name(path)
        if pretrained_name is not None:
            provenance = {"parent": pretrained_name}
        return cls(network, compute_weights_digest(network), steps, Adaptation.from_metadata(metadata), provenance)

    @classmethod
    def deserialize(cls, content: bytes, scale: int | None, blocks: Blocks) -> Self:
        """Load the model file whose bytes are `content`, as `load` does."""
        with TemporaryDirectory() as directory:
            path = Path(directory, "model.safetensors")
            path.write_bytes(content)
            return cls.load(path, scale, blocks)

    @property
    def source_models(self) -> list[str]:
        """The names in `provenance`."""
        return [name for names in self.provenance.values() for name in names.split(_NAME_SEPARATOR)]

    def get_continued_metadata(self, steps: int, adaptation: Adaptation | None) -> dict[str, Any]:
        """Return the metadata from which `load` restores this model's history, plus `steps` steps of `adaptation`."""
        metadata: dict[str, Any] = {**self.provenance, "total steps": self.steps + steps}
        if adaptation is not None:
            metadata["adaptation"] = [adaptation.rate_factor, adaptation.steps + steps]
        return metadata

    def inherit_degradation(self) -> Degradation | CustomDegradation | None:
        """Return the degradation that the model was trained for."""
        degradation = self.network.trained_for.degrade
        if degradation is not None:
            log.info("The initial model was trained for '%s', which is kept. --degrade none drops it.", degradation)
        return degradation

    def inherit_peak(self, detected_peak: int | None) -> int | None:
        """Return the model's peak for 16-bit images, unless their `detected_peak` exceeds it."""
        peak = self.network.trained_for.peak
        if peak is None or detected_peak in (None, peak):
            return detected_peak
        if detected_peak is not None and detected_peak > peak:
            log.warning(
                "The initial model was trained for a peak of %d, and these images need %d.", peak, detected_peak
            )
            return detected_peak
        log.info("The initial model was trained for a peak of %d, which is kept. --peak sets another.", peak)
        return peak


def add_teacher_names(metadata: dict[str, Any], names: Sequence[str]) -> None:
    """Add the pretrained models `names` to the teachers in the training `metadata`."""
    if names:
        earlier_names = metadata[_TEACHER_KEY].split(_NAME_SEPARATOR) if _TEACHER_KEY in metadata else []
        metadata[_TEACHER_KEY] = _NAME_SEPARATOR.join(dict.fromkeys([*earlier_names, *names]))


def _get_trained_steps(metadata: Mapping[str, Any]) -> int:
    match metadata:
        case {"total steps": int(steps)} | {"settings": {"steps": int(steps)}} | {"steps": int(steps)}:
            return max(steps, 0)
    return 0


def resolve_target_architecture(architecture: str | Model | None, source: Model, custom_blocks: Blocks) -> Model:
    """Parse `architecture`, which defaults to `source`, and reject it unless it can inherit the weights of `source`.

    SRes and HRes may inherit from each other, and default to the size of `source`.
    """
    target = parse_model(architecture or source, custom_blocks)
    if isinstance(architecture, str) and "channels" not in architecture.lower():
        target = replace(target, channels=source.channels)
    source = replace(source, channels=target.channels)
    if isinstance(source, Upscaler) and isinstance(target, Upscaler) and "=" not in str(architecture):
        return replace(source, name=target.name)
    if not can_inherit(target, source):
        if getattr(source, "frame", None) == "minimal":
            rule = "Another one needs frame=minimal, the same skip, and a layer of a type that the model has."
        else:
            rule = "It may differ only by its channels, a lower symmetry, and the number of layers in gated blocks."
        raise InputError(
            f"The initial model is '{source}', not '{target}'. Omit the architecture to use the model's. {rule}"
        )
    return target


def can_inherit(target: Model, source: Model) -> bool:
    """Return whether a network of `target` can inherit the weights of a network of `source`."""
    source = replace(source, channels=target.channels)
    if isinstance(source, Upscaler) or isinstance(target, Upscaler):
        return (
            isinstance(source, Upscaler)
            and isinstance(target, Upscaler)
            and target == replace(source, name=target.name)
        )
    if source.frame == "minimal":
        return math.isfinite(compute_parent_distance(target, source))
    blocks = tuple(map(_match_layer_count, source.blocks, target.blocks, strict=False))
    compatible = replace(source, blocks=blocks, symmetry=min(source.symmetry, target.symmetry))
    return len(blocks) == len(source.blocks) and target == compatible


def _match_layer_count(source_block: BlockKind, target_block: BlockKind) -> BlockKind:
    """Return the config `source_block`, with the `layers` of `target_block` if both are gated."""
    if isinstance(source_block, GatedConfig) and isinstance(target_block, GatedConfig):
        return replace(source_block, layers=target_block.layers)
    return source_block


@torch.no_grad()
def inherit_weights(network: Network, source: Network) -> None:
    """Initialize `network` from the trained `source`, which `can_inherit` must accept. Both are on the CPU.

    In the minimal frame, layers, channels and kernels are pruned or added as needed. At another scale, a lean tail is
    resampled, and any other tail keeps its initialization.
    """
    network.fold()  # a model file holds the deployed form
    source_tail = getattr(source.architecture, "tail", None)
    inherits_tail = source_tail == getattr(network.architecture, "tail", None)
    inherits_tail &= source.scale == network.scale or source_tail == "lean"
    if (source.scale, source.channels) != (network.scale, network.channels):
        source = _convert_task(source, network.scale, network.channels)
    is_reshaped = network.architecture != source.architecture
    if is_reshaped and isinstance(network, SRNetwork) and isinstance(source, SRNetwork):
        if network.architecture.frame == "minimal":
            ChainInheritance(network.eval(), source.eval()).run(inherits_tail)
            return
        _resize_gated_blocks(network, source)
        excluded_prefixes = ["blocks."]
    else:
        excluded_prefixes = []
    if not inherits_tail:
        excluded_prefixes.append("tail.")
    _load_weights(network, source.state_dict(), tuple(excluded_prefixes))


def _load_weights(network: Network, weights: dict[str, Tensor], excluded_prefixes: tuple[str, ...]) -> None:
    included = {name: tensor for name, tensor in weights.items() if not name.startswith(excluded_prefixes)}
    network.load_state_dict(included, strict=False)


def _resize_gated_blocks(network: SRNetwork, source: SRNetwork) -> None:
    """Copy the blocks of `source`, which has the full frame, and drop gated layers or add identity layers."""
    block_layers = zip(list_layer_modules(network), list_layer_modules(source), strict=True)
    for layers, source_layers in block_layers:
        shapes, source_shapes = (tuple(layer.shape for layer in chain) for chain in (layers, source_layers))
        alignment = align_layers(shapes, source_shapes)
        for index, layer in enumerate(layers):
            if index in alignment:
                layer.module.load_state_dict(source_layers[alignment[index]].module.state_dict())
            else:
                zero_parameters(layer.module.get_submodule("narrow"))


def _convert_task(source: Network, scale: int, channels: int) -> Network:
    """Return a copy of `source` for `scale` and `channels`. At another scale, only a lean tail has trained weights."""
    converted = build_network(replace(source.architecture, channels=channels), scale)
    converted.fold()
    weights = source.state_dict()
    if source.channels != channels:
        weights |= _convert_image_channels(source)
    is_rescaled = source.scale != scale
    _load_weights(converted, weights, ("tail.",) if is_rescaled else ())
    if is_rescaled and getattr(source.architecture, "tail", None) == "lean":
        for name, parameter in converted.get_submodule("tail").named_parameters("tail"):
            parameter.copy_(_resample_subpixels(weights[name], source.scale, scale))
    return converted


def _resample_subpixels(weights: Tensor, source_scale: int, scale: int) -> Tensor:
    """Resample the (channels * source_scale**2, ...) kernel or bias before a pixel shuffle to `scale` subpixels."""
    subpixels = weights.reshape(-1, source_scale, source_scale, weights[0].numel()).permute(0, 3, 1, 2)
    resampled = functional.interpolate(subpixels, size=scale, mode="bilinear")
    return resampled.permute(0, 2, 3, 1).reshape(-1, *weights.shape[1:])


def _convert_image_channels(source: Network) -> dict[str, Tensor]:
    """Convert the first and last layers of `source` between RGB and grayscale, preserving the output for gray input."""
    luma = torch.tensor(LUMA_WEIGHTS, dtype=torch.float32)
    to_grayscale = source.channels == 3
    first_weight = source.first.weight
    weights = {
        "first.weight": first_weight.sum(1, keepdim=True) if to_grayscale else first_weight * luma[:, None, None]
    }
    if isinstance(source, SRNetwork):  # SRes and HRes have a separate luma branch, which needs no conversion
        last_conv = get_last_conv(source.tail)
        for name, parameter in last_conv.named_parameters(f"tail.{list(source.tail).index(last_conv)}"):
            if to_grayscale:
                weights[name] = torch.tensordot(luma, parameter.unflatten(0, (3, -1)), 1)
            else:
                weights[name] = torch.cat([parameter] * 3)
    return weights
