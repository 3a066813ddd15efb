"""Operator fusion with `torch.compile`, for the layers that gain from it."""

import logging
import math
from functools import cache
from types import MethodType

import torch

from sr_moo.blocks.minimal.module import GatedLayer
from sr_moo.networks import Network

log = logging.getLogger(__name__)

# Activations that the gated layers of one shape compute in a training. Fewer do not amortize 30 s of compilation.
# A CPU has faster kernels in `use_fused_gated_layers`.
_MIN_ACTIVATION_COUNT = {"cpu": math.inf, "cuda": 5 * 10**11}


@cache
def _compile_forward(device: torch.device) -> object | None:
    try:  # A compiler can be installed and still fail, for example without Python's headers.
        torch.compile(lambda values: values + 1)(torch.zeros(16, device=device))
    except RuntimeError as error:
        log.info("Gated blocks would train faster on this GPU with Triton and a working C++ compiler.")
        log.debug("torch.compile failed: %s", str(error))
        return None
    return torch.compile(GatedLayer.forward, dynamic=False, recompile_limit=64)  # type: ignore[call-overload]


def compile_gated_layers(network: Network, pixel_count: int) -> None:
    """Compile the gated layers of `network` if a training on `pixel_count` LR pixels amortizes the compilation.

    These layers are memory-bound, so operator fusion speeds them up. Other blocks gain nothing.
    """
    device = network.first.weight.device
    layers_by_shape: dict[object, list[GatedLayer]] = {}
    for layer in network.modules():
        if isinstance(layer, GatedLayer):
            layers_by_shape.setdefault((layer.widen.weight.shape, layer.spread.kernel_size), []).append(layer)
    for layers in layers_by_shape.values():
        activation_count = len(layers) * layers[0].widen.out_channels * pixel_count
        if activation_count < _MIN_ACTIVATION_COUNT[device.type]:
            continue
        compiled_forward = _compile_forward(device)
        if compiled_forward is not None:
            for layer in layers:
                layer.forward = MethodType(compiled_forward, layer)  # type: ignore[method-assign,arg-type]
