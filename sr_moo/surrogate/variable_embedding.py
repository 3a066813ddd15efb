"""Dense features for problems with a fixed list of discrete variables."""

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from sr_moo.space.genome import Candidate

_MAX_RAMPS = 16
_MAX_IDENTITY_COLUMNS = 64
_ORDINAL_IDENTITY_WEIGHT = 0.5


class CandidateMatrix(Sequence[Candidate]):
    """Candidates of one length, stored as the rows of `chains`, which an embedding reads without conversion."""

    def __init__(self, chains: np.ndarray) -> None:
        self.chains = chains

    def __len__(self) -> int:
        return len(self.chains)

    def __iter__(self) -> Iterator[Candidate]:
        return (Candidate(tuple(chain)) for chain in self.chains.tolist())

    def __getitem__(self, index: Any) -> Any:
        chains = self.chains[index]
        return CandidateMatrix(chains) if chains.ndim == 2 else Candidate(tuple(chains.tolist()))


def _embed_identities(size: int) -> np.ndarray:
    """Return `size` points at distance 1 from each other: one-hot vectors, or a fixed random projection of them."""
    if size <= _MAX_IDENTITY_COLUMNS:
        return np.eye(size) / 2**0.5
    signs = np.random.default_rng(0).choice([-1, 1], (size, _MAX_IDENTITY_COLUMNS))
    return signs / (2 * _MAX_IDENTITY_COLUMNS) ** 0.5


@lru_cache(maxsize=64)
def _embed_domain(domain: tuple[Hashable, ...]) -> np.ndarray:
    """Return a row of features for each value of `domain`. Numbers get a piecewise linear encoding of their rank."""
    size = len(domain)
    if size <= 2:
        return np.arange(size, dtype=float)[:, None]
    if not all(isinstance(value, Real) for value in domain):
        return _embed_identities(size)
    ramp_count = min(size - 1, _MAX_RAMPS)
    positions = np.array(domain, float).argsort().argsort() * ramp_count / (size - 1)
    ramps = (positions[:, None] - np.arange(ramp_count)).clip(0, 1) / ramp_count**0.5
    if ramp_count < size - 1:
        return ramps
    return np.hstack([ramps, _ORDINAL_IDENTITY_WEIGHT * _embed_identities(size)])


class VariableEmbedding:
    """An encoder of candidates whose chains index `domains`. A binary variable has one feature, 0 or 1."""

    def __init__(self, domains: Sequence[tuple[Hashable, ...]]) -> None:
        self._tables = list(map(_embed_domain, domains))
        widths = np.array([table.shape[1] for table in self._tables])
        self._column_starts = widths.cumsum() - widths
        self._variable_by_column = np.repeat(np.arange(len(domains)), widths)
        # Each distinct table is stored once, flattened, so that one indexing operation encodes all variables.
        table_by_domain = dict(zip(domains, self._tables, strict=True))
        starts = np.cumsum([0, *(table.size for table in table_by_domain.values())])
        start_by_domain = dict(zip(table_by_domain, starts, strict=False))
        self._flat_tables = np.concatenate([table.ravel() for table in table_by_domain.values()])
        self._strides = widths[self._variable_by_column]
        self._offsets = np.concatenate(
            [start_by_domain[domain] + np.arange(width) for domain, width in zip(domains, widths, strict=True)]
        )

    def encode(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Return the features of `candidates`, as (candidate_count, feature_count)."""
        if isinstance(candidates, CandidateMatrix):
            chains = candidates.chains
        else:
            chains = np.array([candidate.chain for candidate in candidates])
        return self._flat_tables[chains.take(self._variable_by_column, axis=1) * self._strides + self._offsets]

    def compute_contributions(self, coefficients: np.ndarray) -> np.ndarray:
        """Multiply each value's features by `coefficients`. Return (value_count, variable_count), padded with 0."""
        contributions = np.zeros((max(map(len, self._tables)), len(self._tables)))
        for variable, (table, start) in enumerate(zip(self._tables, self._column_starts, strict=True)):
            contributions[: len(table), variable] = table @ coefficients[start : start + table.shape[1]]
        return contributions

    def average_by_variable(self, values: np.ndarray) -> np.ndarray:
        """Replace each of the (feature_count,) `values` by the mean over the features of its variable."""
        return np.bincount(self._variable_by_column, values)[self._variable_by_column] / self._strides
