"""Feature encoding of blocks, which lets a regression generalize to unobserved block configs and depths."""

from collections.abc import Hashable, Sequence
from dataclasses import fields, is_dataclass
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from sr_moo.space.genome import Candidate, GenomeSpace

_MAX_THRESHOLDS = 8
_SPECIFIC_FEATURE_WEIGHT = 0.7  # of the feature of one choice or one octave of depth; shared features have weight 1
_RBF_WIDTH_OCTAVES = 0.8


def _get_attributes(choice: Any) -> dict[Any, Any]:
    if hasattr(choice, "traits"):
        attributes = choice.traits
    elif is_dataclass(choice) and not isinstance(choice, type):
        attributes = {field.name: getattr(choice, field.name) for field in fields(choice) if field.compare}
    elif isinstance(choice, tuple):
        attributes = dict(enumerate(choice))
    elif isinstance(choice, Real):
        attributes = {0: choice}
    else:
        attributes = {}
    return {name: value for name, value in attributes.items() if isinstance(value, Hashable)}


def _encode_one_hot(values: list[Any]) -> sparse.csr_array:
    """Return the one-hot encoding of `values`: one column per distinct value."""
    columns = {value: index for index, value in enumerate(dict.fromkeys(values))}
    return sparse.eye_array(len(columns), format="csr")[[columns[value] for value in values]]


def _encode_thermometer(values: np.ndarray) -> sparse.csr_array:
    """Return the thermometer encoding of `values`: one column per threshold, nonzero where value >= threshold."""
    levels = np.unique(values)[1:]
    thresholds = levels[:: len(levels) // _MAX_THRESHOLDS + 1]
    return sparse.csr_array((values[:, None] >= thresholds) / max(len(thresholds), 1) ** 0.5)


@lru_cache(maxsize=8)
def encode_choices(choices: tuple[Hashable, ...]) -> sparse.csr_array:
    """Encode `choices` as (choice_count, feature_count): an intercept, a one-hot identity, and their attributes."""
    attributes_by_choice = list(map(_get_attributes, choices))
    columns = [_encode_one_hot([0] * len(choices)), _SPECIFIC_FEATURE_WEIGHT * _encode_one_hot(list(choices))]
    for name in dict.fromkeys(name for attributes in attributes_by_choice for name in attributes):
        values = [attributes.get(name, -np.inf) for attributes in attributes_by_choice]
        is_numeric = all(isinstance(value, Real) for value in values)
        columns.append(_encode_thermometer(np.array(values, float)) if is_numeric else _encode_one_hot(values))
    return sparse.hstack(columns, format="csr")


def _encode_depths(slot_count: int) -> np.ndarray:
    """Encode depths as (slot_count, feature_count): an intercept, and a radial basis function (RBF) per octave."""
    octaves = np.log2(np.arange(1, slot_count + 1))[:, None]
    centers = np.arange(np.ceil(octaves.max()) + 1)
    basis_values = np.exp(-(((octaves - centers) / _RBF_WIDTH_OCTAVES) ** 2))
    return np.column_stack([np.ones(slot_count), _SPECIFIC_FEATURE_WEIGHT * basis_values])


class BlockFeatures:
    """The features of a block: the outer product of the features of its config and of its depth."""

    def __init__(self, space: Any) -> None:
        self._config_features = encode_choices(tuple(space.kinds))
        self._depth_features = _encode_depths(space.slots)

    def sum_features(self, rows: np.ndarray, choice_indices: np.ndarray, depths: np.ndarray) -> sparse.csr_array:
        """Sum the features of blocks into (row_count, feature_count). Each argument has one element per block."""
        shape = rows.max() + 1, self._config_features.shape[0]
        columns = [
            sparse.csr_array((weights[depths], (rows, choice_indices)), shape) @ self._config_features
            for weights in self._depth_features.T
        ]
        return sparse.hstack(columns, format="csr")

    def compute_contributions(self, coefficients: np.ndarray) -> np.ndarray:
        """Multiply each block's features by (feature_count,) `coefficients`. Return (choice_count, slot_count)."""
        coefficients = coefficients.reshape(self._depth_features.shape[1], -1)
        return self._config_features @ (self._depth_features @ coefficients).T


class CandidateEncoder:
    """The features of a candidate of `space`: those of its variant, and the sum of those of its blocks."""

    def __init__(self, space: GenomeSpace) -> None:
        self._block_features = BlockFeatures(space)
        has_variants = len(space.variants) > 1
        self._variant_features = encode_choices(tuple(space.variants)) if has_variants else sparse.csr_array((1, 0))

    def encode(self, candidates: Sequence[Candidate]) -> sparse.csr_array:
        """Return the features of `candidates`, as (candidate_count, feature_count)."""
        chains, variants = zip(*candidates, strict=True)
        blocks = [(row, choice, depth) for row, chain in enumerate(chains) for depth, choice in enumerate(chain)]
        block_features = self._block_features.sum_features(*np.array(blocks).T)
        return sparse.hstack([self._variant_features[list(variants)], block_features], format="csr")

    def compute_contributions(self, coefficients: np.ndarray) -> np.ndarray:
        """Multiply each block's features by (feature_count,) `coefficients`. Return (choice_count, slot_count)."""
        return self._block_features.compute_contributions(coefficients[self._variant_features.shape[1] :])


class VariableFeatures:
    """The counterpart of `BlockFeatures` for independent variables, each with its own domain of values."""

    def __init__(self, domains: Sequence[tuple[Hashable, ...]]) -> None:
        sizes = np.array(list(map(len, domains)))
        self._value_features = sparse.block_diag(list(map(encode_choices, domains)), format="csr")
        self._offsets = sizes.cumsum() - sizes
        self._valid_mask = np.arange(sizes.max()) < sizes[:, None]

    def sum_features(self, rows: np.ndarray, choice_indices: np.ndarray, depths: np.ndarray) -> sparse.csr_array:
        shape = rows.max() + 1, self._value_features.shape[0]
        counts = sparse.csr_array((np.ones(len(rows)), (rows, self._offsets[depths] + choice_indices)), shape)
        return counts @ self._value_features

    def compute_contributions(self, coefficients: np.ndarray) -> np.ndarray:
        contributions = np.zeros(self._valid_mask.shape)
        contributions[self._valid_mask] = self._value_features @ coefficients
        return contributions.T


def get_feature_encoder(space: Any) -> BlockFeatures | VariableFeatures:
    return getattr(space, "features", None) or BlockFeatures(space)
