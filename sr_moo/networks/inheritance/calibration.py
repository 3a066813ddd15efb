"""A network's activations on fixed synthetic images, from which pruning gets channel importances and targets."""

from collections.abc import Callable, Iterable
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from sr_moo.networks.base import Network

_IMAGE_COUNT, _IMAGE_SIDE, _SUPERSAMPLING = 4, 32, 4
_DISC_COUNT, _MIN_RADIUS, _MAX_RADIUS = 150, 1.0, 24.0
_CHROMA_DEVIATION, _NOISE_DEVIATION = 0.05, 0.02


@cache
def render_calibration_images() -> Tensor:
    """Render (N, 3, H, W) images of overlapping discs: the dead leaves model, which has the statistics of photos."""
    generator = torch.Generator().manual_seed(0)
    random = partial(torch.rand, generator=generator, dtype=torch.float32)
    normal = partial(torch.randn, generator=generator, dtype=torch.float32)
    coordinates = torch.arange(_IMAGE_SIDE * _SUPERSAMPLING) / _SUPERSAMPLING
    images = []
    for _ in range(_IMAGE_COUNT):
        rows, columns = _IMAGE_SIDE * (1.5 * random(2, _DISC_COUNT, 1) - 0.25)
        radii = _MIN_RADIUS * (_MAX_RADIUS / _MIN_RADIUS) ** random(_DISC_COUNT) ** 2
        squared_distances = (coordinates - rows).square()[:, :, None] + (coordinates - columns).square()[:, None]
        top_discs = (squared_distances < radii.square()[:, None, None]).byte().max(0).indices
        colors = 0.1 + 0.8 * random(_DISC_COUNT, 1) + _CHROMA_DEVIATION * normal(_DISC_COUNT, 3)
        images.append(colors[top_discs].permute(2, 0, 1))
    downscaled = functional.interpolate(torch.stack(images), size=_IMAGE_SIDE, mode="bicubic", antialias=True)
    noise = _NOISE_DEVIATION * random(_IMAGE_COUNT, 1, 1, 1) * normal(_IMAGE_COUNT, 1, _IMAGE_SIDE, _IMAGE_SIDE)
    return (downscaled + noise).clamp(0, 1)


def run_with_hooks(network: Network, modules: Iterable[nn.Module], hook: Callable[[nn.Module, Tensor], None]) -> Tensor:
    """Run `network` on the calibration images, and call `hook(module, input)` before each of `modules` first runs."""

    def call_once(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        handles[module].remove()
        hook(module, inputs[0])

    handles = {module: module.register_forward_pre_hook(call_once) for module in modules}
    try:
        return network(render_calibration_images()[:, : network.channels].to(network.first.weight))
    finally:
        for handle in handles.values():
            handle.remove()


def record_inputs(network: Network, modules: Iterable[nn.Module]) -> dict[nn.Module, Tensor]:
    """Return the first input of each of `modules` when `network` runs on the calibration images."""
    inputs: dict[nn.Module, Tensor] = {}
    run_with_hooks(network, modules, inputs.__setitem__)
    return inputs
