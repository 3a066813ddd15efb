"""Seeding of the global random generators, from which users' datasets, degradations and losses usually sample."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def use_global_seed(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch's CPU with `seed`, and restore their states afterwards."""
    from sr_moo.layers.convolution import use_weight_seed  # imports torch

    with use_weight_seed(seed):  # holds a lock, so that concurrent trainings do not interleave their samples
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
