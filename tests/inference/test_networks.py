"""Correlated factors, their rotation and members, and their replicability."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from scipy.optimize import approx_fprime, brentq

from hostfactor import FactorClassifier, FactorModel
from hostfactor._inference import empirical_null, networks
from hostfactor._inference.least_squares import BulkEstimate, FeatureRegressions, LeastSquaresFit
from hostfactor._inference.rotation import HUBER_THRESHOLD, LKJ_POWER, RotationLoss, RotationProblem
from hostfactor._priors.tpbn import TPBNPrior
from hostfactor._settings import Settings
from hostfactor._simulation import compute_recovery, make_factor_data, make_factor_data_with_background


def assert_recovered(model, loadings, min_f1):
    recovery = compute_recovery(loadings, model.components_, model.support_)
    assert recovery.n_factors == len(loadings), recovery
    assert recovery.support_f1 > min_f1, recovery


@pytest.mark.parametrize(("inference", "min_f1"), [("vb", 0.97), ("online", 0.95)])
def test_correlated_factors_are_recovered_with_their_correlation(inference, min_f1):
    X, scores, loadings = make_factor_data(280, 3000, 12, size=(0.4, 1), correlation=0.6)
    model = FactorModel(inference=inference).fit(X)
    assert_recovered(model, loadings, min_f1)
    off_diagonal = np.triu_indices(12, 1)
    mean_correlation = np.abs(model.factor_correlation_[off_diagonal]).mean()
    assert mean_correlation == pytest.approx(np.corrcoef(scores.T)[off_diagonal].mean(), abs=0.03)
    np.testing.assert_allclose(np.corrcoef(model.transform(X).T), model.factor_correlation_, atol=0.06)


@pytest.mark.parametrize("inference", ["vb", "online"])
def test_members_are_separated_from_the_bulk(inference):
    X, _, loadings = make_factor_data_with_background(500, 2000, 8, density=0.02, size=(0.8, 1.2), correlation=0.4)
    assert_recovered(FactorModel(inference=inference).fit(X), loadings, min_f1=0.9)


def test_scores_loadings_and_variance_fractions_are_consistent():
    X, true_scores, _ = make_factor_data_with_background(300, 1000, 5, size=(0.8, 1.2), correlation=0.5)
    model = FactorClassifier().fit(X, true_scores[:, 0] > 0)
    scores = model.transform(X)
    centered = X - X.mean(axis=0)
    refitted_loadings = np.linalg.lstsq(scores, centered)[0]
    np.testing.assert_allclose(model.components_[model.support_], refitted_loadings[model.support_], rtol=0.25)
    explained_fraction = 1 - np.mean(np.var(centered - scores @ model.components_, axis=0) / X.var(axis=0))
    assert model.explained_variance_ratio_.sum() == pytest.approx(explained_fraction, abs=1e-3)
    outcome_factor = np.abs(np.corrcoef(true_scores[:, 0], scores.T)[0, 1:]).argmax()
    assert model.shares_.iloc[0, outcome_factor] > 0.7


def test_fit_is_invariant_to_the_seed_and_the_sample_order():
    X = make_factor_data_with_background(150, 800, 10, correlation=0.4).X
    model = FactorModel(random_state=1).fit(X)
    other_seed_model = FactorModel(random_state=2).fit(X)
    reversed_model = FactorModel(random_state=1).fit(X[::-1])
    np.testing.assert_array_equal(model.components_, other_seed_model.components_)
    np.testing.assert_array_equal(model.replicability_, other_seed_model.replicability_)
    np.testing.assert_allclose(model.components_, reversed_model.components_, atol=0.02)


def test_factor_of_a_single_subject_does_not_replicate():
    X, _, loadings = make_factor_data(200, 1000, 3)
    subjects = np.arange(200) // 10
    X[subjects == 0, :50] += 3
    grouped_model = FactorModel().fit(X, groups=subjects)
    ungrouped_model = FactorModel().fit(X)
    subject_factor = np.abs(grouped_model.components_[:, :50]).sum(axis=1).argmax()
    assert grouped_model.replicability_[subject_factor] < 0.4
    assert np.delete(grouped_model.replicability_, subject_factor).min() > 0.9
    assert ungrouped_model.replicability_[subject_factor] > 0.8
    assert grouped_model.n_factors_ == len(loadings) + 1


@pytest.mark.parametrize("bulk_sd", [0, 0.05, 0.2])
@pytest.mark.parametrize("includes_leakage", [False, True])
def test_false_discovery_rate_is_controlled(bulk_sd, includes_leakage):
    rng = np.random.default_rng(0)
    error_variance = np.tile(rng.uniform(0.002, 0.006, 4000).astype(np.float32), (50, 1))
    is_member = rng.random(error_variance.shape) < 0.02
    loadings = np.where(is_member, 0.6 + 8 * bulk_sd, bulk_sd * rng.standard_t(20, is_member.shape))
    estimates = (loadings + np.sqrt(error_variance) * rng.normal(size=loadings.shape)).astype(np.float32)
    bulk_variance = empirical_null.estimate_bulk_variance(
        estimates, error_variance, np.ones(4000), includes_leakage=includes_leakage
    )
    is_significant = empirical_null.select_significant_loadings(estimates, error_variance, bulk_variance)
    assert np.mean(~is_member[is_significant]) < 1.3 * empirical_null.FALSE_DISCOVERY_RATE
    assert np.mean(is_significant[is_member]) > 0.98


@given(st.integers(0, 1000))
def test_bulk_scale_solves_its_score_equation(seed):
    rng = np.random.default_rng(seed)
    error_variance, multipliers = rng.uniform(0.5, 2, (2, 1, 5000)).astype(np.float32)
    squares = ((error_variance + 4 * multipliers) * rng.normal(size=5000) ** 2).astype(np.float32)

    def compute_gradient(scale):
        variance = error_variance + scale * multipliers
        is_untrimmed = squares / variance < empirical_null.TRIM_SDS**2
        return np.sum(is_untrimmed * multipliers / variance * (squares / variance / stats.truncnorm.var(-3, 3) - 1))

    scales = empirical_null._fit_bulk_scales_compiled(squares, error_variance, multipliers)
    assert scales[0] == pytest.approx(brentq(compute_gradient, 0.1, 50), rel=0.02)


@given(st.integers(0, 1000))
def test_rotation_gradient_matches_finite_differences(seed):
    rng = np.random.default_rng(seed)
    loadings = rng.standard_t(3, (3, 200)).astype(np.float32)
    gram = np.cov(rng.normal(size=(3, 10)))
    initial_rotation = np.eye(3) + 0.2 * rng.normal(size=(3, 3))

    def compute_loss(step):
        rotation = (np.eye(3) + step.reshape(3, 3)) @ initial_rotation
        covariance = np.linalg.inv(rotation).T @ gram @ np.linalg.inv(rotation)
        correlation = covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
        log_prior = -special.huber(HUBER_THRESHOLD, np.abs(rotation @ loadings)).sum()
        log_prior += LKJ_POWER / 2 * np.linalg.slogdet(correlation)[1]
        return -log_prior / 200 - np.linalg.slogdet(rotation)[1]

    expected = approx_fprime(np.zeros(9), compute_loss, 1e-6).reshape(3, 3)
    loss = RotationLoss(RotationProblem.from_loadings(loadings, gram), initial_rotation)
    np.testing.assert_allclose(loss.gradient, expected, atol=1e-3)


def test_factors_with_collinear_loadings_are_not_unmixed():
    estimates = np.outer([0.9, 0.25], np.ones(12)).astype(np.float32)
    gram = 30 * np.eye(2)
    regressions = FeatureRegressions(30 * estimates, gram, gram[None], np.ones(1))
    least_squares = LeastSquaresFit(regressions, estimates, np.full(12, 15.0), [slice(0, 12)], np.ones(12))
    bulk = BulkEstimate(np.zeros(12, np.float32), view_totals=np.zeros((1, 2)), view_signals=np.ones((1, 2)))
    fit = networks._NetworkFit(least_squares, bulk, estimates.copy(), TPBNPrior(Settings()))
    fit.shrink_loadings(np.zeros((1, 2)), networks.MAX_SHRINKAGE_ROUNDS)
    np.testing.assert_allclose(fit.loadings, estimates, atol=0.05)
