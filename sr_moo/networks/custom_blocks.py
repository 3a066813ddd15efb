"""Custom block types, defined by a user's torch module."""

import copy
import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import Any

import torch
from torch import nn

from sr_moo.blocks.cost import Cost
from sr_moo.blocks.rules import MAX_CHANNELS, BlockKind
from sr_moo.blocks.verification import Measurement, find_mismatch
from sr_moo.blocks.width_adapter import build_with_width_adapter
from sr_moo.layers.convolution import use_weight_seed
from sr_moo.layers.equivariance import compute_weight_tying
from sr_moo.layers.reparameterization import reparameterize
from sr_moo.networks.block_fingerprint import compute_block_digest
from sr_moo.networks.block_validation import generate_probe_features, run_block, validate_block, validate_equivariance
from sr_moo.networks.flop_count import count_module_cost, verify_flop_counter
from sr_moo.space import Architecture
from sr_moo.utils.errors import InputError, RunError
from sr_moo.utils.pickling import CloudPickled
from sr_moo.utils.validation import validate_integer

MAX_CUSTOM_CONFIGS = 1000


class ModuleBlocks(CloudPickled):
    """A custom block type: every combination of `choices` for `module`, with each output channel count in `out`.

    The module is built as `module(input_channels, out=..., **choice)`. If it has no `out` parameter, it must preserve
    its width: it is built with `out` input channels, after a 1x1 convolution if the previous block has another width.
    """

    def __init__(self, module: Callable[..., nn.Module], /, *, out: Any, name: str | None = None, **choices: Any):
        if isinstance(module, nn.Module) or not callable(module):
            raise InputError(f"module must be a class or a factory function, got a {type(module).__name__}.")
        signature = inspect.signature(module, annotation_format=Format.FORWARDREF)  # annotations may be unresolvable
        self.module = module
        self.has_out_parameter = "out" in signature.parameters
        self.name = getattr(module, "__name__", "").replace("_", "") if name is None else name
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]{1,63}", self.name):
            raise InputError(f"name must be 2 to 64 letters and digits, starting with a letter, got '{self.name}'.")
        self.choices = {key: _label_choices(key, values) for key, values in {**choices, "out": out}.items()}
        for out_channels in self.choices["out"].values():
            validate_integer("out", out_channels, minimum=1, maximum=MAX_CHANNELS, hint="or a list of them")
        config_count = prod(map(len, self.choices.values()))
        if config_count > MAX_CUSTOM_CONFIGS:
            raise InputError(
                f"'{self.name}' has {config_count:,} configurations, and the limit is {MAX_CUSTOM_CONFIGS:,}. "
                "Give fewer choices."
            )

    def kinds(self) -> list[ModuleBlockConfig]:
        """Return new block configurations with empty caches, since a notebook may have redefined the module's code."""
        return [ModuleBlockConfig(self, labels) for labels in product(*self.choices.values())]

    def __repr__(self) -> str:
        choices = ", ".join(f"{key}={list(labels)}" for key, labels in self.choices.items())
        return f"ModuleBlocks({self.name}, {choices})"


def _label_choices(key: str, values: Any) -> dict[str, Any]:
    """Return the `values` of the hyperparameter `key`, by the labels that represent them in block names."""
    values = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    texts = [getattr(value, "__name__", None) or str(value) for value in values]
    labels = ["x".join(re.findall(r"[A-Za-z0-9.+-]+", text)) for text in texts]
    has_memory_address = any(" at 0x" in text for text in texts)
    has_duplicates = len({label.casefold() for label in labels}) < len(values)
    if not values or has_memory_address or has_duplicates or not all(labels):
        raise InputError(f"{key} must be one or more distinct numbers, words or classes, got {values!r}.")
    return dict(zip(labels, values, strict=True))


@dataclass(frozen=True)
class ModuleBlockConfig:
    """One configuration of a custom block `type`. It is validated and measured lazily, once for each input width."""

    type: ModuleBlocks
    labels: tuple[str, ...]
    _digests: dict[int, str] = field(default_factory=dict, compare=False, repr=False)
    _costs: dict[tuple[int, int], Cost] = field(default_factory=dict, compare=False, repr=False)
    _unique_parameter_counts: dict[tuple[int, int], int] = field(default_factory=dict, compare=False, repr=False)

    @property
    def name(self) -> str:
        return "_".join([self.type.name, *self.labels])

    @property
    def out(self) -> int:
        return int(self.labels[-1])

    @property
    def hyperparameters(self) -> dict[str, Any]:
        choices = self.type.choices
        return {key: choices[key][label] for key, label in zip(choices, self.labels, strict=True)}

    @property
    def traits(self) -> dict[str, Any]:
        return {"type": self.type.name, **self.hyperparameters}

    def module(self, inputs: int) -> nn.Module:
        """Build the module for `inputs` channels. It is a deep copy, since a hyperparameter may be a shared module."""
        if self.type.has_out_parameter:
            return copy.deepcopy(self.type.module(inputs, **self.hyperparameters))
        keywords = {key: value for key, value in self.hyperparameters.items() if key != "out"}
        return copy.deepcopy(build_with_width_adapter(inputs, self.out, lambda: self.type.module(self.out, **keywords)))

    def cost(self, inputs: int, scale: int) -> Cost:
        """Validate the block on `inputs` channels, and count the cost of its deployed form at `scale`."""
        if (inputs, scale) not in self._costs:
            verify_flop_counter()  # first, so that an error in fvcore is not attributed to the block
            with self._use_test_module(inputs) as module:
                validate_block(module, inputs, self.out)
                deployed = reparameterize(module).eval()
                self._costs[inputs, scale] = count_module_cost(
                    deployed, lambda height, width: (generate_probe_features(inputs, height, width),), scale
                )
        return self._costs[inputs, scale]

    def distinct(self, inputs: int, order: int) -> int:
        """Count the unique deployed parameters under the group of this `order`. Reject a non-equivariant block."""
        if (inputs, order) not in self._unique_parameter_counts:
            with self._use_test_module(inputs, f" with symmetry={order}") as module:
                validate_equivariance(module, inputs, order)
                tyings = compute_weight_tying(reparameterize(module), order).values()
                self._unique_parameter_counts[inputs, order] = sum(tying.unique_parameter_count for tying in tyings)
        return self._unique_parameter_counts[inputs, order]

    def definition(self, inputs: int) -> str:
        """Return the block's digest on `inputs` channels, as it was first computed."""
        if inputs not in self._digests:
            self._digests[inputs] = self.compute_digest(inputs)
        return self._digests[inputs]

    def compute_digest(self, in_channels: int) -> str:
        with self._use_test_module(in_channels) as module:
            return compute_block_digest(module, in_channels)

    @contextmanager
    def _use_test_module(self, in_channels: int, condition: str = "") -> Iterator[nn.Module]:
        """Yield a new seeded module, and convert any exception to an `InputError` that names the block."""
        try:
            with use_weight_seed(0), torch.enable_grad():
                yield self.module(in_channels).to(memory_format=torch.channels_last)
        except Exception as error:
            cause = error if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
            raise InputError(
                f"The block {self.name} cannot be used on {in_channels} input channels{condition}. {cause}"
            ) from error


def validate_patch_size(block_configs: Iterable[BlockKind], patch_size: int) -> None:
    """Raise an `InputError` if a custom block among `block_configs` fails on a square input of `patch_size`."""
    for config in block_configs:
        if not isinstance(config, ModuleBlockConfig):
            continue
        features = generate_probe_features(config.out, patch_size, patch_size, batch=2)
        try:
            with use_weight_seed(0), torch.no_grad():
                run_block(config.module(config.out), features)
        except InputError as error:
            raise InputError(f"The block {config.name} needs a larger patch than {patch_size}. {error}") from error


def verify_block_definitions(architecture: Architecture) -> None:
    """Raise a `RunError` if the digest of a custom block in `architecture` has changed since it was first computed.

    A worker imports a block's dependencies again, and they may have been edited since the search started.
    """
    mismatch = find_mismatch(
        Measurement(f"the digest of {config.name}", config.definition(in_channels), config.compute_digest(in_channels))
        for config, in_channels in zip(architecture.blocks, architecture.block_input_channels, strict=True)
        if isinstance(config, ModuleBlockConfig)
    )
    if mismatch:
        raise RunError(f"A block's code has changed since Python first loaded it: {mismatch}. Restart Python.")
