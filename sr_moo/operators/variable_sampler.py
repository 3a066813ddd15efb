"""Mutation of integer, binary and Choice variables. A solution is a row of indices into the variables' domains."""

from collections.abc import Container

import numpy as np

from sr_moo.operators.variables import VariableSpace
from sr_moo.space.genome import Candidate
from sr_moo.surrogate.variable_embedding import CandidateMatrix

_MAX_ATTEMPTS = 30
_MAX_RATE = 0.5
_RESAMPLED_VARIABLES = 2  # half of the resampled bits flip, so binary variables get the usual 1 / n_var
_UNIFORM_FRACTION = 0.25
_STEP_FRACTION = 0.3
_MIN_STEPPED_DOMAIN_SIZE = 8


class VariableSampler:
    """A sampler of children, which resamples each variable in `slots` with probability `mutation_rate`.

    `weights`, (distribution_count, value_count, variable_count), are the relative probabilities of the new values. Each
    child uses one of these distributions. A `mutation_rate` of None follows from the number of variables.
    """

    def __init__(
        self,
        space: VariableSpace,
        slots: list[int],
        weights: np.ndarray,
        mutation_rate: float | None,
        rng: np.random.Generator,
    ) -> None:
        self._rng = rng
        self._is_rate_fixed = mutation_rate is not None
        self._rate = min(_RESAMPLED_VARIABLES / space.slots, _MAX_RATE) if mutation_rate is None else mutation_rate
        self._is_mutable = np.isin(np.arange(space.slots), slots)
        self._domain_sizes = space.domain_sizes
        self._is_stepped = space.is_integer & (space.domain_sizes >= _MIN_STEPPED_DOMAIN_SIZE)
        self._distribution_count, self._value_count, _ = weights.shape
        weights = np.concatenate([np.ones_like(weights[:1]), weights]) * space.valid_mask  # distribution 0 is uniform
        # Each variable's probabilities add 1 to the cumulative sum, so one binary search samples for all variables.
        self._cumulative_probabilities = (weights / weights.sum(1, keepdims=True)).transpose(0, 2, 1).cumsum()

    def sample_children(self, parents: np.ndarray) -> np.ndarray:
        """Return one child for each row of `parents`."""
        distributions = 1 + self._rng.integers(self._distribution_count, size=len(parents))
        return self._resample(parents, np.full(len(parents), self._rate), distributions)

    def sample_pool(self, parents: np.ndarray) -> np.ndarray:
        """Return one child for each row of `parents`, with the variety that pre-screening needs.

        Some children ignore the weights. Unless the rate is fixed, the others draw theirs log-uniformly from the
        default to `_MAX_RATE`, so that the surrogate can select a long step. Some integers move to a nearby value.
        """
        count = len(parents)
        is_guided = self._rng.random(count) >= _UNIFORM_FRACTION
        distributions = is_guided * (1 + self._rng.integers(self._distribution_count, size=count))
        rates = np.full(count, self._rate)
        if not self._is_rate_fixed:
            rates *= (_MAX_RATE / self._rate) ** (is_guided * self._rng.random(count))
        children = self._resample(parents, rates, distributions)

        rows, columns = ((children != parents) & self._is_stepped).nonzero()
        is_selected = self._rng.random(len(rows)) < _STEP_FRACTION
        rows, columns = rows[is_selected], columns[is_selected]
        sizes = self._domain_sizes[columns]
        steps = ((sizes / 4) ** self._rng.random(len(rows))).astype(int) * self._rng.choice([-1, 1], len(rows))
        children[rows, columns] = (parents[rows, columns] + steps).clip(0, sizes - 1)
        return children

    def replace_duplicates(
        self, children: np.ndarray, parents: np.ndarray, evaluated: Container[Candidate]
    ) -> np.ndarray:
        """Return `children` with each repeated or `evaluated` row sampled again, at most `_MAX_ATTEMPTS` times."""
        children = children.copy()
        batch: set[Candidate] = set()
        rows = list(range(len(children)))
        for _ in range(_MAX_ATTEMPTS):
            duplicate_rows = []
            for row, candidate in zip(rows, CandidateMatrix(children[rows]), strict=True):
                if candidate in batch or candidate in evaluated:
                    duplicate_rows.append(row)
                batch.add(candidate)
            if not duplicate_rows:
                break
            rows = duplicate_rows
            children[rows] = self.sample_children(parents[rows])
        return children

    def _resample(self, parents: np.ndarray, rates: np.ndarray, distributions: np.ndarray) -> np.ndarray:
        rows, columns = ((self._rng.random(parents.shape) < rates[:, None]) & self._is_mutable).nonzero()
        segments = distributions[rows] * parents.shape[1] + columns
        positions = self._cumulative_probabilities.searchsorted(segments + self._rng.random(len(rows)))
        children = parents.copy()
        children[rows, columns] = (positions - segments * self._value_count).clip(0, self._domain_sizes[columns] - 1)
        return children
