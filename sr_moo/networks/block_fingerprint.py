"""The fingerprints of custom blocks that files store, and that `sr_moo.blocks.verification` compares.

Both are stored formats: a change to the text that is hashed, or to the reference image, invalidates users' files.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sr_moo.layers.reparameterization import reparameterize
from sr_moo.networks.base import Network
from sr_moo.networks.block_validation import PROBE_SIZES, generate_probe_features


def compute_block_digest(module: nn.Module, in_channels: int) -> str:
    """Hash the trace of a newly initialized `module` and its deployed shapes. This reparameterizes it in place."""
    text = describe_block(module, in_channels)
    text += repr([tuple(parameter.shape) for parameter in reparameterize(module).parameters()])
    return hashlib.sha256(text.encode()).hexdigest()


def compute_reference_output(network: Network) -> list[float]:
    """Return a subsample of the output of `network` for a fixed image, which a model file stores."""
    image = (torch.arange(network.channels * 32 * 32) ** 2 % 251 / 250).view(1, -1, 32, 32)
    with torch.no_grad():
        return network(image.to(network.first.weight.dtype)).flatten()[::211].tolist()


def describe_block(module: nn.Module, in_channels: int) -> str:
    """Describe the initial weights of `module` and trace its torch calls, in training mode and in eval mode.

    The text depends on every function that the module calls, and not on comments or variable names.
    """
    tensors = dict((*module.named_parameters(), *module.named_buffers()))
    entries: list[object] = [(name, _summarize_tensor(tensor)) for name, tensor in tensors.items()]
    for is_training, size in zip((True, False), PROBE_SIZES, strict=True):
        features = generate_probe_features(in_channels, *size, batch=2)
        with _CallTracer([features, *tensors.values()]) as tracer:
            output = module.train(is_training)(features)
        entries += [*tracer.calls, tracer.serialize_value(output)]
    return repr(entries)


def _summarize_tensor(tensor: Tensor) -> object:
    """Return the shape, norm and a fixed projection of `tensor`, rounded so that processors agree."""
    flat = tensor.detach().double().flatten()
    projection = flat @ torch.arange(len(flat)).double().square().cos() / (flat.norm() + 1e-30)
    rounded_projection = round(1000 * projection.nan_to_num().item())
    return tuple(tensor.shape), tensor.requires_grad, f"{flat.norm():.4g}", rounded_projection


class _CallTracer(TorchFunctionMode):
    """A log of the calls that return or modify a tensor. It refers to `inputs` and earlier results by index."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.calls: list[object] = []
        self._tensors = list(inputs)  # referenced here, so that no id is reused
        self._index_by_id = {id(tensor): index for index, tensor in enumerate(inputs)}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        # For a property, such as `.mT`, `func` is the descriptor's getter.
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        results = result if isinstance(result, list | tuple) else [result]
        outputs = [value for value in results if isinstance(value, Tensor)]
        if outputs or name == "__setitem__":
            self.calls.append((name, self.serialize_value(args), self.serialize_value(sorted(kwargs.items()))))
            self._index_by_id |= {id(tensor): index for index, tensor in enumerate(outputs, len(self._tensors))}
            self._tensors += outputs
        return result

    def serialize_value(self, value: Any) -> object:
        match value:
            case Tensor() if id(value) in self._index_by_id:
                return f"#{self._index_by_id[id(value)]}"
            case Tensor():
                return _summarize_tensor(value)
            case np.ndarray():
                return _summarize_tensor(torch.tensor(value.copy()))
            case list() | tuple():
                return list(map(self.serialize_value, value))
            case float():
                return f"{value:.6g}"
        return getattr(value, "__name__", None) or str(value)
