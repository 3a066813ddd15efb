"""The adapter that makes a surrogate of a regressor with scikit-learn's `fit` and `predict`."""

import inspect
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Protocol, runtime_checkable

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from sr_moo.space.genome import Candidate, GenomeSpace
from sr_moo.surrogate.feature_encoding import CandidateEncoder
from sr_moo.surrogate.protocol import Surrogate
from sr_moo.utils.errors import InputError

_PROBE_COUNT = 512
_PROBE_DAMPING = 0.1


@runtime_checkable
class Regressor(Protocol):
    def fit(self, X: np.ndarray, y: np.ndarray, /) -> Any: ...
    def predict(self, X: np.ndarray, /) -> Any: ...


class RegressorSurrogate(Surrogate):
    """A copy of `regressor` for each column of `targets`, which it receives standardized.

    The standard deviation is 0 unless the regressor's `predict` has a `return_std` parameter.
    """

    def __init__(
        self, regressor: Regressor, space: GenomeSpace, candidates: Sequence[Candidate], targets: np.ndarray
    ) -> None:
        self._encoder = getattr(space, "embedding", None) or CandidateEncoder(space)
        features = sparse.csr_array(self._encoder.encode(candidates))
        self._feature_count = features.shape[1]
        self._active_columns = np.union1d(features.indices, [0])  # a regressor needs at least one column
        self._features = features[:, self._active_columns].toarray()
        self._target_mean = targets.mean(0)
        self._target_std = targets.std(0) + 1e-12
        self._has_std = "return_std" in inspect.signature(regressor.predict).parameters
        self._regressors: list[Any] = [deepcopy(regressor) for _ in targets.T]
        for copy, target in zip(self._regressors, ((targets - self._target_mean) / self._target_std).T, strict=True):
            copy.fit(self._features, target)

    def predict(self, candidates: Sequence[Candidate]) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation for `candidates`, both (candidate_count, target_count)."""
        features = self._encoder.encode(candidates)[:, self._active_columns]
        return self._predict_features(features.toarray() if sparse.issparse(features) else features)

    def compute_credits(self) -> np.ndarray:
        """Return how far each choice lowers each target, in a linear approximation of the regressor.

        It is fitted to the predictions for probes, whose features are drawn independently from the training features.
        """
        rows = np.random.default_rng(0).integers(len(self._features), size=(_PROBE_COUNT, self._features.shape[1]))
        probes = np.take_along_axis(self._features, rows, axis=0)
        predictions, _ = self._predict_features(probes)
        coefficients = np.zeros((len(self._regressors), self._feature_count))
        for row, target in enumerate((predictions - predictions.mean(0)).T):
            coefficients[row, self._active_columns] = lsqr(probes - probes.mean(0), target, damp=_PROBE_DAMPING)[0]
        return np.array(list(map(self._encoder.compute_contributions, -coefficients)))

    def _predict_features(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, standard_deviation = np.zeros((2, len(features), len(self._regressors)))
        for column, regressor in enumerate(self._regressors):
            if self._has_std:
                predictions, standard_deviation[:, column] = regressor.predict(features, return_std=True)
            else:
                predictions = regressor.predict(features)
            if np.size(predictions) != len(features) or not np.isfinite(predictions).all():
                raise InputError(
                    f"The surrogate {type(regressor).__name__} must predict one finite number for each of "
                    f"{len(features)} rows, got {np.isfinite(predictions).sum()} in shape {np.shape(predictions)}."
                )
            mean[:, column] = np.ravel(predictions)
        return self._target_mean + self._target_std * mean, self._target_std * standard_deviation
