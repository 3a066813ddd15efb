"""The Gaussian-process surrogate of problems with a fixed list of discrete variables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from sr_moo.space.genome import Candidate
from sr_moo.surrogate.protocol import Surrogate
from sr_moo.surrogate.variable_embedding import VariableEmbedding

_RELEVANCE_ITERATIONS = 2
_MIN_RELEVANCE = 0.1
_MIN_LIKELIHOOD_GAIN = 0.2  # in twice the log likelihood per sample; relevances are fitted, so a small gain is chance


class _Kernel(NamedTuple):
    """A linear plus a radial basis function (RBF) kernel, plus noise."""

    linear_variance: float
    rbf_variance: float
    rbf_precision: int
    noise_variance: float

    def compute_covariance(self, products: np.ndarray, similarities: np.ndarray) -> np.ndarray:
        """Combine inner `products` and `similarities`, the values of the RBF kernel at precision 1."""
        covariance = np.multiply(products, self.linear_variance)
        if self.rbf_variance:
            rbf_term = similarities * self.rbf_variance
            for _ in range(self.rbf_precision - 1):  # several times faster than a power
                rbf_term *= similarities
            covariance += rbf_term
        return covariance


# From exactly additive targets, such as a knapsack's weight, to rugged ones.
_KERNELS = (
    _Kernel(1, 0, 1, 1e-4),
    _Kernel(1, 0, 1, 0.03),
    _Kernel(1, 0.3, 1, 0.003),
    _Kernel(0.1, 1, 1, 0.003),
    _Kernel(0.1, 1, 1, 0.1),
    _Kernel(0.1, 1, 4, 0.01),
)


class _Posterior:
    """The posterior of one standardized `target` under the most likely of `_KERNELS`.

    `features` are centered, and `relevances` weight their squares in the kernel.
    """

    def __init__(self, features: np.ndarray, target: np.ndarray, relevances: np.ndarray) -> None:
        self._scales = np.sqrt(relevances / (features.var(0) @ relevances + 1e-9))
        self._points = features * self._scales
        self._squared_norms = (self._points**2).sum(1)
        products, similarities = self._compare_points(self._points, self._squared_norms)
        self.negative_log_likelihood = np.inf
        for kernel in _KERNELS:
            covariance = kernel.compute_covariance(products, similarities)
            np.fill_diagonal(covariance, covariance.diagonal() + kernel.noise_variance)
            cholesky_factor = linalg.cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)
            dual_weights = linalg.cho_solve((cholesky_factor, True), target, check_finite=False)
            signal_variance = dual_weights @ target / len(target) + 1e-12
            negative_log_likelihood = np.log(signal_variance) + 2 * np.log(cholesky_factor.diagonal()).mean()
            if negative_log_likelihood < self.negative_log_likelihood:
                self.negative_log_likelihood = negative_log_likelihood
                self._kernel, self._signal_variance = kernel, signal_variance
                self._cholesky_factor, self._dual_weights = cholesky_factor, dual_weights

    def predict(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = features * self._scales
        squared_norms = (points**2).sum(1)
        covariance = self._kernel.compute_covariance(*self._compare_points(points, squared_norms))
        whitened = linalg.solve_triangular(self._cholesky_factor, covariance.T, lower=True, check_finite=False)
        prior_variances = self._kernel.linear_variance * squared_norms + self._kernel.rbf_variance
        variances = (prior_variances - np.einsum("ij,ij->j", whitened, whitened)).clip(0)
        return covariance @ self._dual_weights, np.sqrt(self._signal_variance * variances)

    def compute_gradient(self) -> np.ndarray:
        """Return the gradient of the posterior mean at the mean of the training features."""
        linear_variance, rbf_variance, rbf_precision, _ = self._kernel
        slopes = linear_variance + rbf_variance * rbf_precision * np.exp(-0.5 * rbf_precision * self._squared_norms)
        return (slopes * self._dual_weights) @ self._points * self._scales

    def _compare_points(self, points: np.ndarray, squared_norms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the inner products and the RBF similarities between `points` and the training points."""
        products = points @ self._points.T
        exponents = products - squared_norms[:, None] / 2
        exponents -= self._squared_norms / 2
        return products, np.exp(exponents, out=exponents)


class VariableGaussianProcess(Surrogate):
    """One Gaussian process for each column of `targets`, with automatic relevance determination (ARD).

    A variable's relevance is estimated from the squared gradient of the previous fit, and is kept only if it makes the
    target clearly more likely.
    """

    def __init__(self, space: Any, candidates: Sequence[Candidate], targets: np.ndarray) -> None:
        self._embedding: VariableEmbedding = space.embedding
        features = self._embedding.encode(candidates)
        self._feature_mean = features.mean(0)
        self._target_mean = targets.mean(0)
        self._target_std = targets.std(0) + 1e-12
        standardized_targets = (targets - self._target_mean) / self._target_std
        features -= self._feature_mean
        self._posteriors = [self._fit_target(features, target) for target in standardized_targets.T]

    def predict(self, candidates: Sequence[Candidate]) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and standard deviation for `candidates`, both (candidate_count, target_count)."""
        features = self._embedding.encode(candidates) - self._feature_mean
        mean, standard_deviation = np.stack([posterior.predict(features) for posterior in self._posteriors], axis=2)
        return self._target_mean + self._target_std * mean, self._target_std * standard_deviation

    def compute_credits(self) -> np.ndarray:
        """Return how far each value lowers each target, to first order: (target_count, value_count, variable_count)."""
        gradients = self._target_std[:, None] * [posterior.compute_gradient() for posterior in self._posteriors]
        return np.array(list(map(self._embedding.compute_contributions, -gradients)))

    def _fit_target(self, features: np.ndarray, target: np.ndarray) -> _Posterior:
        posterior = _Posterior(features, target, np.ones(features.shape[1]))
        for _ in range(_RELEVANCE_ITERATIONS):
            magnitudes = np.sqrt(self._embedding.average_by_variable(posterior.compute_gradient() ** 2))
            relevances = (magnitudes / (magnitudes.mean() + 1e-12)) ** 2 + _MIN_RELEVANCE
            reweighted = _Posterior(features, target, relevances)
            if reweighted.negative_log_likelihood > posterior.negative_log_likelihood - _MIN_LIKELIHOOD_GAIN:
                break
            posterior = reweighted
        return posterior
