"""The digest of a user's loss or degradation, from its responses to fixed probe inputs.

It depends on what the code computes, and not on its text or on the version of Python or torch. It is a stored format:
a change to it, or to the probe image, invalidates users' runs and checkpoints.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

CUSTOM_PREFIX = "custom:"
_PROJECTION_COUNT = 3


def compute_response_digest(responses: Iterable[np.ndarray]) -> str:
    """Hash the norm and some fixed projections of each of `responses`, rounded so that processors agree."""
    summaries = []
    for response in responses:
        values = response.astype(np.float64).ravel()
        norm = np.linalg.norm(values)
        directions = np.cos(np.outer(np.arange(1, _PROJECTION_COUNT + 1), np.arange(len(values)) ** 2))
        projections = directions @ values / (norm + 1e-30)
        summaries.append((f"{norm:.3g}", [round(1000 * projection) for projection in projections.tolist()]))
    return CUSTOM_PREFIX + hashlib.sha256(repr(summaries).encode()).hexdigest()[:16]


def render_probe_image(side: int, channels: int) -> np.ndarray:
    """Return a (`side`, `side`, `channels`) float32 image in [0, 1], with gradients, edges and every frequency."""
    rows, columns, bands = np.indices((side, side, channels))
    chirp = np.cos((rows**2 + 2 * columns**2) / side + bands)
    return ((rows + columns) / (4 * side) + 0.25 * (1 + chirp)).astype(np.float32)
