"""Credit assignment by block config and depth, and its selection probabilities: equations 4 to 6 of the ESRN paper."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse.linalg import lsqr

from sr_moo.surrogate.feature_encoding import BlockFeatures, VariableFeatures

_EMA_DECAY = 0.9  # the paper's alpha
_EPSILON = 0.001
_RIDGE_DAMPING = 1.0


class CreditMatrix:
    """Credits in dB as `values[index in space.kinds, depth]`, NaN where unobserved. Depth counts active blocks from 0.

    For a problem with pymoo's variable types it is `values[index of the value, variable]`.
    """

    def __init__(self, kinds: int, depths: int) -> None:
        self.values = np.full((kinds, depths), np.nan)

    def update(self, chain: Iterable[int], credits: Iterable[float]) -> None:
        """Update the exponential moving average (EMA) of each block of `chain` with its credit: equation 4.

        The first credit of a cell initializes it. Non-finite `credits` are ignored.
        """
        for depth, (choice, credit) in enumerate(zip(chain, credits, strict=False)):
            if not np.isfinite(credit):
                continue
            previous = self.values[choice, depth]
            if np.isnan(previous):
                self.values[choice, depth] = credit
            else:
                self.values[choice, depth] = _EMA_DECAY * previous + (1 - _EMA_DECAY) * credit

    def has_observations(self) -> bool:
        return not np.isnan(self.values).all()

    def filled(self) -> np.ndarray:
        """Return `values` after mean imputation: an unobserved cell gets the mean of the observed ones at its depth."""
        is_observed = ~np.isnan(self.values)
        depth_means = np.nansum(self.values, 0) / is_observed.sum(0).clip(1)
        return np.where(is_observed, self.values, depth_means)

    def shared(self, features: BlockFeatures | VariableFeatures) -> np.ndarray:
        """Estimate each cell's margin over the mean of its depth, by ridge regression on `features`."""
        choices, depths = np.nonzero(~np.isnan(self.values))
        imputed = self.filled()
        margins = (imputed - imputed.mean(0))[choices, depths]
        design_matrix = features.sum_features(np.arange(len(margins)), choices, depths)
        coefficients = lsqr(design_matrix, margins, damp=_RIDGE_DAMPING)[0]
        return features.compute_contributions(coefficients)


def standardize_credits(credits: np.ndarray, valid_mask: np.ndarray | bool = True) -> np.ndarray:
    """Center (target_count, choice_count, slot_count) `credits` per slot, and give each target unit variance.

    Cells outside the (choice_count, slot_count) `valid_mask` are ignored.
    """
    centered = credits - credits.mean(1, keepdims=True, where=valid_mask)
    return centered / (centered.std((1, 2), keepdims=True, where=valid_mask) + 1e-12)


def compute_selection_probabilities(credits: np.ndarray) -> np.ndarray:
    """Return the probability of each choice along the first axis of `credits`: equations 5 and 6, squared."""
    weights = (credits - credits.min(0) + _EPSILON) ** 2
    return weights / weights.sum(0)
