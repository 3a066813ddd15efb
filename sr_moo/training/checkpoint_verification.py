"""Verification of a checkpoint's custom blocks by its stored PSNR, when its digests are not comparable."""

import copy
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from sr_moo.blocks.verification import Measurement, find_mismatch, warn_incomparable_digests
from sr_moo.networks import Network
from sr_moo.training.validation import ValidationCrops

_PSNR_TOLERANCE = 1e-3  # dB, well above the rounding differences between processors


def verify_checkpoint_blocks(
    checkpoint: Path, network: Network, tensors: Mapping[str, Tensor], crops: ValidationCrops, psnr: float | None
) -> bool:
    """Return whether the best weights, the last of `tensors`, load into `network` and score `psnr` on `crops`.

    `psnr` is None if `checkpoint` was written before the first validation.
    """
    network = copy.deepcopy(network)
    names = list(network.state_dict())
    best_weights = [tensors[key] for key in sorted(tensors, key=int)][-len(names) :]
    measurements = []
    try:
        network.load_state_dict(dict(zip(names, best_weights, strict=False)))
        if psnr is not None:
            measurements.append(Measurement("the PSNR", psnr, crops.compute_psnr(network.eval()), atol=_PSNR_TOLERANCE))
    except RuntimeError:  # mismatched shapes, or a diverged output
        return False
    if find_mismatch(measurements):
        return False
    evidence = "Its weights reproduce the stored PSNR." if measurements else "Its weights load, but have no PSNR yet."
    warn_incomparable_digests(checkpoint, evidence, "delete it and train again")
    return True
