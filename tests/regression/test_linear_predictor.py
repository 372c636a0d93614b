"""Screening, the ensemble, the regression on the factors, and panels."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from hostfactor import FactorClassifier, FactorRegressor, InputError
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.view import View
from hostfactor._inference.variational import fit_variational
from hostfactor._model.linear_predictor import LinearPredictor
from hostfactor._preprocessing.preprocessor import Preprocessor
from hostfactor._regression import ensemble
from hostfactor._regression.assay_error import AssayError
from hostfactor._regression.panel import select_panel
from hostfactor._regression.problem import RegressionProblem, TaskFold
from hostfactor._regression.screening import LinearMixedModel
from hostfactor._settings import Settings
from hostfactor._simulation import make_factor_data, make_weak_factor_classification


def compute_test_auc(model, X, y, n_train=150):
    model.fit(X[:n_train], y[:n_train])
    return roc_auc_score(y[n_train:], model.predict_proba(X[n_train:])[:, 1])


@pytest.fixture(scope="module")
def problem():
    """A continuous outcome with 50 samples and 80 features."""
    X, scores, _ = make_factor_data(50, 80, 2, density=0.4)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    outcome = MetadataColumn.from_values("y", list(X[:, 0] + scores[:, 0].astype(float)))
    data = Preprocessor.fit_transform(Dataset([View(X)], outcomes=[outcome]), Settings())
    return RegressionProblem.from_inference(fit_variational(data, Settings(), np.random.default_rng(0)))


def test_associations_match_the_mixed_model_with_an_explicit_kinship_matrix(problem):
    X = problem.operator.take_columns(np.arange(80))
    fold = TaskFold(problem, 0)
    (association,) = LinearMixedModel(problem).compute_associations([fold])

    reconstruction = problem.scores @ problem.posterior.loadings
    kinship = reconstruction @ reconstruction.T + np.sum(1 / problem.posterior.precision) * np.eye(50)
    precision = np.linalg.inv(kinship + 1e7)  # The constant is the variance of the intercept.
    y = fold.working_response
    adjusted_r2 = (y @ precision @ X) ** 2 / (y @ precision @ y) / np.einsum("np,nm,mp->p", X, precision, X)
    np.testing.assert_allclose(association.log_likelihood_ratios, -25 * np.log1p(-adjusted_r2), rtol=0.01, atol=1e-3)
    np.testing.assert_allclose(association.marginal, y @ X, rtol=1e-3, atol=1e-3)

    variance = problem.feature_prior.variance
    exact_blup = variance * (np.linalg.solve((X * variance) @ X.T + np.eye(50) + 1e7, y) @ X)
    assert np.corrcoef(association.blup, exact_blup)[0, 1] > 0.95
    assert np.linalg.norm(association.blup) == pytest.approx(np.linalg.norm(exact_blup), rel=0.1)


def test_panel_matches_naive_forward_selection(problem):
    X = problem.operator.take_columns(np.arange(80))
    posterior = problem.posterior
    rng = np.random.default_rng(0)
    full_weights = rng.normal(size=80)
    error = AssayError(variance=rng.exponential(size=80), loadings=rng.random((2, 80)))
    factor_covariance = posterior.loadings.T @ posterior.correlation @ posterior.loadings
    covariance = (X.T @ X / 50 + factor_covariance + np.diag(1 / posterior.precision)) / 2
    target_covariance = covariance @ full_weights

    def fit_weights(features):
        measured_covariance = covariance + np.diag(error.variance) + error.loadings.T @ error.loadings
        return np.linalg.solve(measured_covariance[np.ix_(features, features)], target_covariance[features])

    expected = [7]
    for _ in range(4):
        candidates = [[*expected, feature] for feature in range(60) if feature not in expected]
        expected = max(candidates, key=lambda features: fit_weights(features) @ target_covariance[features])
    weights = fit_weights(expected)
    slope = weights @ target_covariance[expected] / (weights @ covariance[np.ix_(expected, expected)] @ weights)

    predictor = LinearPredictor(np.zeros(1), np.zeros((1, posterior.n_factors)), full_weights[None])
    panel, features = select_panel(
        problem,
        predictor,
        5,
        error=error,
        is_included=np.arange(80) == 7,
        is_allowed=np.arange(80) < 60,
    )
    assert set(np.flatnonzero(panel.feature_weights[0])) == set(features) == set(expected)
    np.testing.assert_allclose(panel.feature_weights[0, expected], slope * weights, rtol=1e-3)


@pytest.mark.parametrize("head", ["logistic", "probit", "svm"])
@pytest.mark.parametrize("direct_genes", [True, False])
def test_every_head_predicts_calibrated_probabilities(head, direct_genes):
    X, scores, _ = make_factor_data(1300, 400, 4, density=0.15)
    true_probabilities = expit(1.5 * scores[:, 0] - scores[:, 1] - 1)
    y = np.random.default_rng(0).random(1300) < true_probabilities
    model = FactorClassifier(head=head, direct_genes=direct_genes).fit(X[:400], y[:400])
    probabilities = model.predict_proba(X[400:])[:, 1]
    assert np.mean(np.abs(probabilities - true_probabilities[400:])) < 0.07
    assert probabilities.mean() == pytest.approx(true_probabilities.mean(), abs=0.04)


@pytest.mark.parametrize("n_causal", [1, 4])
def test_direct_genes_capture_a_signal_outside_the_factors(n_causal):
    X, _, loadings = make_factor_data(600, 800, 3)
    causal_genes = np.flatnonzero(~loadings.any(axis=0))[:n_causal]
    y = X[:, causal_genes].sum(axis=1) > 0
    model = FactorClassifier()
    assert compute_test_auc(model, X, y) > 0.93
    assert set(model.signature()["direct"].abs().to_numpy().argsort()[-n_causal:]) == set(causal_genes)
    assert model.shares_["direct"].item() > 0.8
    assert compute_test_auc(FactorClassifier(joint=False), X, y) < 0.6


def test_joint_fit_finds_a_weak_factor_that_the_two_step_fit_misses():
    X, y = make_weak_factor_classification(700, 3000, n_weak_genes=40, size=0.33)
    two_step_auc = compute_test_auc(FactorClassifier(joint=False), X, y, 200)
    assert compute_test_auc(FactorClassifier(direct_genes=False), X, y, 200) > two_step_auc + 0.1
    assert compute_test_auc(FactorClassifier(), X, y, 200) > two_step_auc + 0.1


def test_random_labels_are_not_predicted_with_confidence(cohort):
    labels = np.random.default_rng(0).permutation(np.arange(300) % 2)
    probabilities = FactorClassifier().fit(cohort.new_X, labels).predict_proba(cohort.X)[:, 1]
    assert probabilities.std() < 0.07


@pytest.mark.parametrize("member", ensemble.ENSEMBLE_MEMBERS, ids=lambda member: type(member).__name__)
def test_each_ensemble_member_alone_follows_the_outcome(problem, member, monkeypatch):
    monkeypatch.setattr(ensemble, "ENSEMBLE_MEMBERS", [member])
    monkeypatch.setattr(type(member), "is_applicable", lambda *_: True)
    (predictor,) = ensemble.fit_ensemble(problem, np.random.default_rng(0))
    assert np.corrcoef(predictor.out_of_fold[:, 0], problem.data.targets[:, 0])[0, 1] > 0.5


@pytest.mark.parametrize("estimator_type", [FactorClassifier, FactorRegressor])
def test_signature_is_linear_and_decomposes_exactly(cohort, estimator_type):
    if estimator_type is FactorClassifier:
        model = FactorClassifier().fit(cohort.X, cohort.y)
        eta = -model.decision_function(cohort.new_X)  # The positive class, "sick", is the first.
    else:
        model = FactorRegressor().fit(cohort.X, cohort.level)
        eta = model.predict(cohort.new_X)
    terms = model.explain(cohort.new_X)
    signature = model.signature().droplevel("task")
    centered = cohort.new_X - signature["mean"]
    np.testing.assert_allclose(terms.sum(axis=1), eta, atol=1e-9)
    np.testing.assert_allclose(centered @ signature["weight"] + terms["intercept"].iloc[0], eta, atol=1e-4)
    np.testing.assert_allclose(centered @ signature["direct"], terms["direct"], atol=1e-4)

    training_terms = model.explain(cohort.X).drop(columns="intercept")
    expected_fractions = training_terms.cov().sum() / training_terms.sum(axis=1).var()
    np.testing.assert_allclose(model.shares_.iloc[0], expected_fractions, atol=1e-3)


def test_prediction_without_direct_genes_depends_only_on_the_scores(cohort):
    model = FactorClassifier(direct_genes=False).fit(cohort.X, cohort.y)
    assert not model.explain(cohort.new_X)["direct"].any()


def test_panel_needs_only_its_genes(cohort):
    model = FactorClassifier(panel_size=12).fit(cohort.X, cohort.y)
    genes = list(model.panel_.index)
    assert len(genes) == 12
    np.testing.assert_allclose(model.predict_proba(cohort.new_X[genes]), model.predict_proba(cohort.new_X))
    assert model.score(cohort.new_X[genes], cohort.new_y) > 0.8
    with pytest.raises(InputError, match=f"a panel needs them all. Absent: '{genes[0]}'"):
        model.predict(cohort.new_X[genes[1:]])


def test_panel_from_counts_includes_its_reference_genes(cohort):
    rng = np.random.default_rng(0)
    logs = pd.concat([cohort.X, cohort.new_X]) / 2 + 4
    counts = logs.copy()
    counts[:] = rng.poisson(2**logs * rng.uniform(0.3, 3, (420, 1)))
    model = FactorClassifier(panel_size=20).fit(counts[:120], cohort.y)
    assay = counts[120:][list(model.panel_.index)]
    assert assay.shape[1] <= 20
    assert model.panel_["reference"].count() == 2
    np.testing.assert_allclose(model.predict_proba(assay * 7), model.predict_proba(counts[120:]), atol=1e-6)
    assert model.score(assay, cohort.new_y) > 0.75
