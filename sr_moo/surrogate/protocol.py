"""The interface of a surrogate model."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from sr_moo.space.genome import Candidate, GenomeSpace


class Surrogate(Protocol):
    """A regression model that is fitted to evaluated candidates, and predicts the targets of others.

    The targets are objectives, which are minimized, or constraints, which are violated where they are positive.
    """

    def predict(self, candidates: Sequence[Candidate]) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation for `candidates`, both (candidate_count, target_count)."""

    def compute_credits(self) -> np.ndarray | None:
        """Return how far each block lowers each target, as (target_count, len(space.kinds), space.slots).

        A model that cannot attribute targets to blocks returns None. Mutation then follows any reported credits alone.
        """


# Fits a surrogate to `(space, candidates, targets)`, where `targets` is (candidate_count, target_count).
type SurrogateFactory = Callable[[GenomeSpace, Sequence[Candidate], np.ndarray], Surrogate]
