"""The surrogates of discrete variables, the regressor adapter, and the preparation of their targets."""

import numpy as np
import pytest
from pymoo.core.problem import Problem
from pymoo.core.variable import Binary, Choice, Integer
from sklearn.ensemble import RandomForestRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct
from sklearn.linear_model import BayesianRidge, Ridge

from sr_moo import InputError
from sr_moo.operators import GuidedMutation
from sr_moo.operators.variables import VariableSpace
from sr_moo.problems.slots import SlotSpace
from sr_moo.space.genome import Candidate
from sr_moo.surrogate import variable_process
from sr_moo.surrogate.registry import resolve_surrogate
from sr_moo.surrogate.targets import build_constraint_targets, cap_penalties
from sr_moo.surrogate.variable_embedding import CandidateMatrix

BINARY_SPACE = VariableSpace(Problem(n_var=30, vtype=bool))
BITS = np.random.default_rng(0).integers(2, size=(160, 30))


def test_posterior_equals_scikit_learns(monkeypatch):
    monkeypatch.setattr(variable_process, "_KERNELS", [variable_process._Kernel(0.1, 1, 4, 0.01)])
    monkeypatch.setattr(variable_process, "_RELEVANCE_ITERATIONS", 0)
    training_bits = BITS[:40]
    targets = np.sin(training_bits @ np.arange(30.0))[:, None]
    surrogate = variable_process.VariableGaussianProcess(BINARY_SPACE, CandidateMatrix(training_bits), targets)
    mean, standard_deviation = surrogate.predict(CandidateMatrix(BITS))

    points = (BITS - training_bits.mean(0)) / training_bits.var(0).sum() ** 0.5
    reference = GaussianProcessRegressor(
        0.1 * DotProduct(1e-9) + RBF(0.5), alpha=0.01, optimizer=None, normalize_y=True
    ).fit(points[:40], targets[:, 0])
    expected_mean, unscaled_deviation = reference.predict(points, return_std=True)
    signal_variance = reference.alpha_ @ reference.y_train_ / 40
    np.testing.assert_allclose(mean[:, 0], expected_mean, atol=1e-6)
    np.testing.assert_allclose(standard_deviation[:, 0], unscaled_deviation * signal_variance**0.5, rtol=1e-5)


def test_relevance_determination_learns_an_interaction_among_irrelevant_variables():
    targets = BITS[:, :3].prod(1, keepdims=True).astype(float)
    surrogate = resolve_surrogate("gaussian_process")(BINARY_SPACE, CandidateMatrix(BITS[:100]), targets[:100])
    mean, _ = surrogate.predict(CandidateMatrix(BITS[100:]))
    assert np.abs(mean - targets[100:]).max() < 0.15


@pytest.mark.parametrize("surrogate", ["gaussian_process", Ridge(1e-6), BayesianRidge()])
def test_additive_function_of_mixed_domains_is_recovered(surrogate):
    variables = {"flag": Binary(), "letter": Choice(options=list("abcd")), "count": Integer(bounds=(5, 104))}
    space = VariableSpace(Problem(vars=variables | {"size": Choice(options=[64, 8, 16])}))
    contributions = [np.array([0, 3.0]), np.array([1, -2, 4, 0.0]), np.arange(100) / 20, np.array([2, 5, -1.0])]
    chains = np.random.default_rng(0).integers(space.domain_sizes, size=(150, 4))
    values = sum(table[column] for table, column in zip(contributions, chains.T, strict=True))
    targets = np.column_stack([values, 100 - 10 * values])
    model = resolve_surrogate(surrogate)(space, list(CandidateMatrix(chains[:120])), targets[:120])
    np.testing.assert_allclose(model.predict(CandidateMatrix(chains))[0] / [1, 10], targets / [1, 10], atol=0.05)
    credits = model.compute_credits()
    for variable, table in enumerate(contributions):
        differences = credits[:, : len(table), variable] - credits[:, :1, variable]
        np.testing.assert_allclose(differences / [[-1], [10]], [table - table[0]] * 2, atol=0.4)


def test_forest_attributes_a_sum_to_its_blocks():
    space = SlotSpace(kinds=("a", "b", "c"), slots=4, min_active=1)
    chains = np.random.default_rng(0).integers(3, size=(40, 4))
    targets = np.array([1.0, 5, -3])[chains].sum(1, keepdims=True)
    model = resolve_surrogate(RandomForestRegressor(10, random_state=0))(space, CandidateMatrix(chains), targets)
    assert model.compute_credits()[0].mean(1).argsort().tolist() == [1, 0, 2]
    mean, standard_deviation = model.predict([Candidate((1, 1, 1, 1)), Candidate((2, 2, 2, 2))])
    assert mean[0] > targets.mean() > mean[1] and not standard_deviation.any()


def test_regressor_supplies_its_standard_deviation():
    model = resolve_surrogate(BayesianRidge())(BINARY_SPACE, CandidateMatrix(BITS[:20]), BITS[:20, :1] * 1.0)
    _, standard_deviation = model.predict(CandidateMatrix(BITS))
    assert standard_deviation[:20].max() < standard_deviation[20:].min()


def test_regressor_class_is_rejected():
    with pytest.raises(InputError, match="an instance, got the class Ridge"):
        GuidedMutation(surrogate=Ridge)


@pytest.mark.parametrize("predictions", [np.zeros(3), np.full(160, np.nan)])
def test_invalid_predictions_are_rejected(predictions):
    class FaultyRegressor:
        def fit(self, X, y):
            pass

        def predict(self, X):
            return predictions

    model = resolve_surrogate(FaultyRegressor())(BINARY_SPACE, CandidateMatrix(BITS), BITS[:, :1] * 1.0)
    with pytest.raises(InputError, match="FaultyRegressor must predict one finite number for each of 160 rows"):
        model.predict(CandidateMatrix(BITS))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2, 4, 1e10, np.inf, np.nan], [1, 2, 4, 4, 4, 4]),
        ([1, 1 + 1e-12, 5, 900], [1, 1 + 1e-12, 5, 900]),
        ([np.nan, np.inf], [0, 0]),
    ],
)
def test_penalties_are_capped_at_the_worst_ordinary_value(values, expected):
    assert cap_penalties(np.array(values)).tolist() == expected


@pytest.mark.parametrize("violation", [1e10, np.inf, np.nan, 2])
def test_constraint_targets_are_positive_exactly_for_violations_and_failures(violation):
    constraints = np.array([[-3], [-2], [-1], [violation], [-1]])
    targets = build_constraint_targets(constraints, np.array([False] * 4 + [True]))
    assert (targets.max(1) > 0).tolist() == [False, False, False, True, True]
