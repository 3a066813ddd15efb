"""The Gaussian-process surrogate of chains of blocks."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from sr_moo.space.genome import Candidate, GenomeSpace
from sr_moo.surrogate.feature_encoding import CandidateEncoder
from sr_moo.surrogate.protocol import Surrogate

_NOISE_VARIANCES = (0.01, 0.03, 0.1, 0.3)


class GaussianProcessSurrogate(Surrogate):
    """Gaussian process regression of `targets`, (candidate_count, target_count), with a linear plus an RBF kernel.

    The linear kernel models a sum over blocks and options. The radial basis function (RBF) kernel models interactions,
    such as diminishing returns. The noise variance maximizes the marginal likelihood of the first target.
    """

    def __init__(self, space: GenomeSpace, candidates: Sequence[Candidate], targets: np.ndarray) -> None:
        self._encoder = CandidateEncoder(space)
        features = self._encoder.encode(candidates)
        self._feature_count = features.shape[1]
        self._active_columns = np.unique(features.indices)
        self._centered_features = features[:, self._active_columns].toarray()
        self._feature_mean = self._centered_features.mean(0)
        self._centered_features -= self._feature_mean
        self._squared_norms = (self._centered_features**2).sum(1)
        self._squared_length_scale = self._squared_norms.mean() + 1e-9

        self._target_mean = targets.mean(0)
        self._target_std = targets.std(0) + 1e-12
        standardized_targets = (targets - self._target_mean) / self._target_std

        kernel, _ = self._compute_kernel(features)
        eigenvalues, self._eigenvectors = np.linalg.eigh(kernel)
        projected_targets = self._eigenvectors.T @ standardized_targets

        def compute_negative_log_likelihood(noise_variance: float) -> float:
            """Return the negative log marginal likelihood of the first target, at the optimal signal variance."""
            variances = eigenvalues + noise_variance
            return np.log(variances).mean() + np.log((projected_targets[:, 0] ** 2 / variances).mean() + 1e-12)

        self._variances = eigenvalues + min(_NOISE_VARIANCES, key=compute_negative_log_likelihood)
        self._dual_weights = self._eigenvectors @ (projected_targets / self._variances[:, None])
        self._signal_std = np.sqrt((projected_targets**2 / self._variances[:, None]).mean(0))

    def predict(self, candidates: Sequence[Candidate]) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and standard deviation for `candidates`, both (candidate_count, target_count)."""
        kernel, prior_variances = self._compute_kernel(self._encoder.encode(candidates))
        variances = prior_variances - ((kernel @ self._eigenvectors) ** 2 / self._variances).sum(1)
        standard_deviations = np.sqrt(variances.clip(0))[:, None] * self._signal_std
        mean = self._target_mean + self._target_std * (kernel @ self._dual_weights)
        return mean, self._target_std * standard_deviations

    def compute_credits(self) -> np.ndarray:
        """Return how far each block lowers each target in the linear term: (target_count, choice_count, slot_count)."""
        coefficients = np.zeros((len(self._target_std), self._feature_count))
        coefficients[:, self._active_columns] = (
            -(self._target_std * self._dual_weights).T @ self._centered_features / self._squared_length_scale
        )
        return np.array(list(map(self._encoder.compute_contributions, coefficients)))

    def _compute_kernel(self, features: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
        """Return the covariance of each row of `features` with the training candidates, and its prior variance."""
        active_features = features[:, self._active_columns]
        mean = self._feature_mean
        products = active_features @ self._centered_features.T - self._centered_features @ mean
        squared_norms = features.power(2).sum(1) - 2 * (active_features @ mean) + mean @ mean
        squared_distances = squared_norms[:, None] + self._squared_norms - 2 * products
        linear_kernel = products / self._squared_length_scale
        rbf_kernel = np.exp(-squared_distances / (2 * self._squared_length_scale))
        return linear_kernel + rbf_kernel, squared_norms / self._squared_length_scale + 1
