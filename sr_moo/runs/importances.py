"""Gene importances: the main effects in a sparse additive model, which is scikit-learn's cross-validated lasso."""

from __future__ import annotations  # so that `inspect.signature` does not evaluate TYPE_CHECKING imports

import warnings
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sr_moo.blocks.registry import is_custom
from sr_moo.blocks.rules import get_type_name
from sr_moo.runs.genes import get_gene_columns, get_hyperparameters
from sr_moo.space import Architecture
from sr_moo.utils.errors import InputError

if TYPE_CHECKING:
    from sr_moo.runs.result import SearchResult

MIN_NETWORK_COUNT = 10
MAX_NETWORK_COUNT = 1000  # a longer history is subsampled, which bounds the time
_FOLD_COUNT = 5
_STEP_QUANTILES = np.arange(8) / 8
_LASSO_OPTIONS = {"alphas": 25, "eps": 3e-3, "tol": 1e-3, "max_iter": 5000}
_SEED = 0


def _describe_block(name: str) -> dict[str, str | int]:
    """Return the type and hyperparameters of the block called `name`, which are the features of its gene."""
    (block_config,) = Architecture.outline(name).blocks
    features: dict[str, str | int] = {"type": get_type_name(block_config), **get_hyperparameters(block_config)}
    if is_custom(block_config):
        features |= {f"label {index}": label for index, label in enumerate(name.split("_")[1:-1])}
    return features


def _add_step_features(features: pd.DataFrame) -> pd.DataFrame:
    """Return `features` and their step functions at `_STEP_QUANTILES`, which can express a nonlinear effect."""
    steps = {
        f"{name} > {threshold}": values > threshold
        for name, values in features.items()
        for threshold in np.unique(np.quantile(values, _STEP_QUANTILES, method="lower"))
    }
    return features.assign(**steps).astype(float)


def _encode_gene(values: pd.Series, random: np.random.Generator) -> pd.DataFrame:
    """Return the numeric features of the gene column `values`.

    A missing value is replaced by a random one of the column. Otherwise the absence of a block would reveal the depth.
    """
    if values.nunique() < 2:
        return pd.DataFrame(index=values.index)
    values = values.fillna(pd.Series(random.choice(values.dropna().to_numpy(), len(values)), values.index))
    if str(values.name).startswith("block_"):
        descriptions = {name: _describe_block(name) for name in values.unique()}
        features = pd.DataFrame([descriptions[name] for name in values], index=values.index)
    else:
        features = values.to_frame()
    # A hyperparameter that a block's type lacks is 0.
    return _add_step_features(pd.get_dummies(features, dtype=float).fillna(0))


def _encode_genes(networks: pd.DataFrame) -> pd.DataFrame:
    """Return the features of `networks`, with (gene, feature) columns. Of equivalent features, the first is kept."""
    random = np.random.default_rng(_SEED)
    features = pd.concat({gene: _encode_gene(networks[gene], random) for gene in get_gene_columns(networks)}, axis=1)
    return features.loc[:, (features.nunique() > 1) & ~features.rank().T.duplicated()]


def _explain_variance(features: pd.DataFrame, targets: pd.Series) -> pd.Series:
    """Return the fraction of the variance of `targets` that each gene of `features`, from `_encode_genes`, explains."""
    from sklearn.exceptions import ConvergenceWarning  # scikit-learn is slow to import
    from sklearn.linear_model import LassoCV
    from sklearn.model_selection import KFold
    from sklearn.preprocessing import scale

    features = features.loc[targets.index]
    if features.empty or len(targets) < MIN_NETWORK_COUNT or targets.nunique() == 1:
        return pd.Series(dtype=float)
    matrix = scale(features.to_numpy(float))
    model = LassoCV(**_LASSO_OPTIONS, cv=KFold(_FOLD_COUNT, shuffle=True, random_state=_SEED))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # held-out errors reject such fits
        model.fit(matrix, scale(targets.to_numpy(float)))
    held_out_r2 = 1 - model.mse_path_.mean(axis=1).min()
    # The covariances of the terms with their sum add up to the model's variance (Pratt's measure).
    terms = matrix * model.coef_
    covariances = pd.Series(terms.T @ terms.sum(axis=1), features.columns).groupby(level=0).sum().clip(lower=0)
    return max(held_out_r2, 0) * covariances / (covariances.sum() or 1)


def compute_importances(result: SearchResult) -> pd.DataFrame:
    """Return the fraction of each objective's variance in `result` that each gene explains, as genes by objectives."""
    networks = result.trained
    if len(networks) < MIN_NETWORK_COUNT:
        raise InputError(
            f"Importances need at least {MIN_NETWORK_COUNT} trained networks, and {result.folder} has "
            f"{len(networks)}. Search with more generations or a larger population."
        )
    networks = networks.sample(min(len(networks), MAX_NETWORK_COUNT), random_state=_SEED)
    features = _encode_genes(networks)
    importances = pd.DataFrame(index=pd.Index(get_gene_columns(networks), name="gene"))
    for objective in result.goals.objectives:
        values = networks[objective.column].dropna()
        importances[objective.column] = _explain_variance(features, values.map(np.log) if objective.is_cost else values)
    return importances.fillna(0).sort_values(result.objective.column, ascending=False, kind="stable")
