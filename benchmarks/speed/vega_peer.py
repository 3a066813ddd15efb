"""Vega, the ESRN authors' code. It is not a dependency: `make .venv/peer` installs it, to pass as --peer."""

import sys
from dataclasses import replace
from functools import lru_cache, partial

import torch

from benchmarks import common
from sr_moo.space import SPACES

BUDGETS = {
    "ESRN-V": {"max_params": "324K", "max_multi_adds": "73.4G"},
    "ESRN": {"max_params": "1014K", "max_multi_adds": "228.4G"},
}


def sample_architectures(count, seed):
    """Sample `count` architectures for each budget. C blocks get recursion 3, the only value that Vega supports."""
    space = SPACES["paper"].replace()
    space.kinds = tuple(replace(config, recursion=3) if config.type == "C" else config for config in space.kinds)
    return [
        architecture
        for limits in BUDGETS.values()
        for architecture in common.sample_architectures(space, count, seed, **limits)
    ]


def build_network(vega_directory, architecture, device="cpu"):
    if vega_directory not in sys.path:
        sys.path.append(vega_directory)
        __import__("vega").set_backend("pytorch", "CPU")
    from vega.networks.erdb_esr import ESRN

    names = [block.name.rsplit("_", block.type == "C")[0] for block in architecture.blocks]
    network = ESRN(*[None] * 6, 32, 2, None, names)
    network(torch.rand(1, 3, 8, 8))  # Vega creates some layers in the first forward pass
    return network.to(device)


def build_training_step(network, batch, patch, dtype=torch.float32):
    """Return a function that runs one Adam step on a batch already on the device, which excludes data loading."""
    device = next(network.parameters()).device
    lr, hr = (torch.rand(batch, 3, size, size, device=device) for size in (patch, 2 * patch))
    adam = torch.optim.Adam(network.parameters(), 1e-4)

    def step():
        adam.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = torch.nn.functional.l1_loss(network(lr), hr)
        loss.backward()
        adam.step()

    return step


@lru_cache(maxsize=1)
def _build_job(vega_directory, architecture, job, batch, patch):
    network = build_network(vega_directory, architecture)
    if job == "upscaling":
        return partial(torch.no_grad()(network), torch.rand(1, 3, 360, 640))
    return build_training_step(network, batch, patch, getattr(torch, job))


def run_job(*job):
    """Run one upscaling or training step. Each process caches the network between calls."""
    _build_job(*job)()
