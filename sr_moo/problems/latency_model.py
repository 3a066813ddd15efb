"""The latency predictor, which lets the repair operator avoid networks that would exceed the latency limit."""

import numpy as np
from scipy.optimize import nnls

from sr_moo.blocks.registry import get_family
from sr_moo.space import SearchSpace
from sr_moo.space.genome import Candidate

_MIN_MEASUREMENTS = 4
_TARGET_MEASUREMENTS = 8


class LatencyModel:
    """A linear model of latency in Multi-Adds and channel counts, fitted by non-negative least squares (NNLS).

    Memory-bound blocks have separate coefficients. `limit` is the latency limit in seconds.
    """

    def __init__(self, space: SearchSpace, scale: int, limit: float) -> None:
        self._space = space
        self._scale = scale
        self._limit = limit
        self._normalized_features: dict[Candidate, np.ndarray] = {}
        self._coefficients: np.ndarray | None = None

    @property
    def missing_measurement_count(self) -> int:
        """The number of further measurements that a reliable prediction needs."""
        return max(_TARGET_MEASUREMENTS - len(self._normalized_features), 0)

    def add_measurement(self, candidate: Candidate, seconds: float) -> None:
        # Dividing by `seconds` makes the fit minimize the relative error.
        self._normalized_features[candidate] = self._compute_features(candidate) / seconds
        self._coefficients = None

    def predict_latency_ratio(self, candidate: Candidate) -> float:
        """Return the predicted latency of `candidate` divided by the limit, or 0 with too few measurements."""
        if len(self._normalized_features) < _MIN_MEASUREMENTS:
            return 0
        if self._coefficients is None:
            design_matrix = np.array(list(self._normalized_features.values()))
            self._coefficients = nnls(design_matrix, np.ones(len(design_matrix)))[0]
        return float(self._compute_features(candidate) @ self._coefficients) / self._limit

    def _compute_features(self, candidate: Candidate) -> np.ndarray:
        """Return an intercept and the width, then G Multi-Adds and channels of compute- and memory-bound blocks."""
        width = self._space.variants[candidate.variant].width
        features = np.array([[1.0, width], [0, 0], [0, 0]])
        for index in candidate.chain:
            block = self._space.get_block_config(index, candidate.variant)
            layer_count = getattr(block, "layer_evaluations", getattr(block, "layers", 1))
            channel_count = layer_count * getattr(block, "widening", 1) * block.out
            row = 2 if get_family(block).is_memory_bound else 1
            features[row] += block.cost(width, self._scale).multi_adds / 1e9, channel_count
            width = block.out
        return features.ravel()
