"""The regressions on all features, and their role in the ensemble."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LassoCV, LogisticRegression, RidgeCV

from hostfactor import FactorClassifier, FactorRegressor
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.view import View
from hostfactor._inference.variational import fit_variational
from hostfactor._preprocessing import preprocessor
from hostfactor._regression import conjugate_gradient, ensemble, solvers
from hostfactor._regression.adaptive_shrinkage import (
    add_linear_bins,
    estimate_normal_prior,
    fit_adaptive_shrinkage,
    interpolate_rows,
)
from hostfactor._regression.all_features import AllFeaturesRidge
from hostfactor._regression.problem import RegressionProblem, TaskFold
from hostfactor._settings import Settings
from hostfactor._simulation import make_factor_data
from tests.support.learning import make_linear_data, simulate_outcome

pytestmark = pytest.mark.filterwarnings("ignore:The fit did not converge")


@pytest.mark.parametrize("likelihood", ["gaussian", "logistic", "probit"])
def test_conjugate_gradients_converge_to_the_newton_solution(likelihood, monkeypatch):
    monkeypatch.setattr(conjugate_gradient, "CONJUGATE_GRADIENT_TOLERANCE", 1e-9)
    X, y, _, _ = make_linear_data(80, 120, 10)
    settings = Settings()
    if likelihood != "gaussian":
        y = y > 0.8
        settings = Settings(head=likelihood)
    dataset = Dataset([View(X)], outcomes=[MetadataColumn.from_values("y", list(y))])
    rng = np.random.default_rng(0)
    result = fit_variational(preprocessor.Preprocessor.fit_transform(dataset, settings), settings, rng)
    problem = RegressionProblem.from_inference(result)
    folds = [TaskFold(problem, 0, mask) for mask in problem.make_training_masks(rng)[:2]]

    ridge = AllFeaturesRidge(problem, folds)
    prior_variance = 10 ** rng.uniform(-3, 0, ridge.weights.shape)
    ridge.optimize(prior_variance, 60)

    design = np.hstack([problem.operator.take_columns(np.arange(120)), ridge.basis])
    for fold, prior_sds, weights in zip(folds, np.sqrt(prior_variance), ridge.weights, strict=True):
        expected = prior_sds * solvers.fit_ridge(fold.link, fold.y, design[fold.mask] * prior_sds, fold.null_eta)
        np.testing.assert_allclose(weights, expected, atol=0.01)


def test_linear_binning_and_interpolation_match_numpy():
    rng = np.random.default_rng(0)
    grid = np.arange(10)
    positions = rng.uniform(0, 9, (3, 200))
    counts = np.zeros((3, 10))
    add_linear_bins(positions, counts)
    np.testing.assert_allclose(counts, np.maximum(1 - np.abs(positions[:, :, None] - grid), 0).sum(axis=1))

    table = rng.normal(size=(3, 10))
    result = np.empty_like(positions)
    interpolate_rows(table, positions, result)
    np.testing.assert_allclose(result, [np.interp(positions[row], grid, table[row]) for row in range(3)])


@given(st.integers(0, 1000))
def test_empirical_bayes_is_close_to_the_oracle_prior(seed):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(1, 4000))
    assert estimate_normal_prior(noise * 2, np.full_like(noise, 6)) == pytest.approx(1 / 2, abs=0.06)

    effects = rng.normal(0, 6, (1, 4000)) * (rng.random(4000) < 0.02)
    z_scores = effects + noise
    oracle_mean = z_scores * 36 / 37 / (1 + 49 * np.sqrt(37) * np.exp(-(z_scores**2) * 18 / 37))
    posterior_mean = z_scores * fit_adaptive_shrinkage(z_scores).shrinkage
    assert np.sum((posterior_mean - effects) ** 2) < 1.15 * np.sum((oracle_mean - effects) ** 2)


@pytest.mark.parametrize(("n_samples", "n_causal"), [(500, 300), (350, 50), (150, 8)])
def test_ensemble_matches_the_better_of_ridge_and_lasso(n_samples, n_causal):
    X, y, X_test, y_test = make_linear_data(n_samples, 300, n_causal)
    penalties = np.abs((y - y.mean()) @ X).max() / n_samples * np.geomspace(1, 0.01, 20)
    baseline = RidgeCV(np.geomspace(1, 1e4, 12)) if n_causal == 300 else LassoCV(alphas=penalties)
    assert FactorRegressor().fit(X, y).score(X_test, y_test) > baseline.fit(X, y).score(X_test, y_test) - 0.01


def test_factor_learned_from_the_labels_does_not_bias_stacking():
    data = simulate_outcome(1000, "sparse", explained_fraction=0.9, is_binary=False, seed=7, n_causal=200)
    model = FactorRegressor().fit(data.X_train, data.y_train)
    assert model.n_factors_ > 10
    assert model.score(data.X_test, data.y_test) > 0.82


@pytest.mark.parametrize(
    ("signal", "is_binary", "is_expected"), [("sparse", True, True), ("factors", True, False), ("factors", False, True)]
)
def test_few_class_labels_get_empirical_bayes_only_for_a_sparse_signal(signal, is_binary, is_expected):
    data = simulate_outcome(200, signal, explained_fraction=0.9, is_binary=is_binary, seed=0)
    model = FactorClassifier() if is_binary else FactorRegressor()
    with mock.patch.object(ensemble, "fit_empirical_bayes", wraps=ensemble.fit_empirical_bayes) as spy:
        model.fit(data.X_train, data.y_train)
    assert spy.called == is_expected


def test_many_classes_share_one_inner_fold_and_are_separated(monkeypatch):
    rng = np.random.default_rng(0)
    y = np.arange(1200) % 20
    class_means = 2 * rng.normal(size=(20, 300)) * (rng.random((20, 300)) < 0.05)
    X = make_factor_data(1200, 300, 3, density=0.1).X + class_means[y]
    fold_counts = []
    fit_empirical_bayes = ensemble.fit_empirical_bayes

    def record_fold_count(problem, folds):
        fold_counts.append(len(folds))
        return fit_empirical_bayes(problem, folds)

    monkeypatch.setattr(ensemble, "fit_empirical_bayes", record_fold_count)
    accuracy = FactorClassifier().fit(X[:600], y[:600]).score(X[600:], y[600:])
    assert fold_counts == [2 * 20]
    assert accuracy >= LogisticRegression(max_iter=1000).fit(X[:600], y[:600]).score(X[600:], y[600:]) - 0.01
