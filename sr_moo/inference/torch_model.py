"""A user-defined `torch.nn.Module` as a tileable model."""

import copy
import hashlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from sr_moo.inference.external_model import ExternalModel, summarize_error
from sr_moo.inference.value_range import ValueRange
from sr_moo.networks.devices import OutOfMemoryHandler
from sr_moo.networks.model_file import serialize_tensors
from sr_moo.utils.errors import InputError, RunError


class TorchModel(ExternalModel):
    """A float32 copy of `module` in eval mode, whose channels, scale and value range are detected by running it."""

    def __init__(
        self, module: nn.Module, device: torch.device, scale: int | None, value_range: ValueRange | None
    ) -> None:
        self.name, self.device = f"The module {type(module).__name__}", device
        self.module = copy.deepcopy(module).eval().requires_grad_(False).to(device, torch.float32)
        self._detect_channels_and_scale()
        self._check_scale(scale)
        self._detect_size_multiple()
        self.value_range = value_range or self._detect_value_range()

    def _detect_channels_and_scale(self) -> None:
        errors = []
        for channels in (3, 1):
            self.channels = channels
            try:
                return self._detect_scale()
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def run_raw(self, inputs: Sequence[Tensor]) -> Tensor:
        return call_module(self.module, inputs[0], self.name)

    def compute_content_digest(self) -> str:
        """Hash the structure, the weights and one output, which covers behavior that only the module's code defines."""
        tensors = {**self.module.state_dict(), "test output": self._run_test_image()}
        return hashlib.sha256(serialize_tensors("module", {"structure": repr(self.module)}, tensors)).hexdigest()


def call_module(module: Callable[[Tensor], Tensor], image: Tensor, name: str) -> Tensor:
    """Call `module` on a copy of `image`, which it may modify in place. Any failure is a RunError with its `name`."""
    try:
        with OutOfMemoryHandler("Use a smaller tile."):
            output = module(image.clone(memory_format=torch.contiguous_format))
        if not isinstance(output, Tensor):
            raise TypeError(f"it returns a {type(output).__name__}, and a tensor is expected")
    except RunError:
        raise
    except Exception as error:  # a user-defined forward() may raise any exception
        size = f"{image.shape[3]}x{image.shape[2]}"
        raise RunError(f"{name} fails on {size} pixels: {summarize_error(error)}") from error
    return output.float()
