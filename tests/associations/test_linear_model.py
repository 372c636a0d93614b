"""The vectorized linear mixed model, against dense formulas for one feature at a time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import minimize_scalar

from hostfactor._associations.linear import fit_linear_contrasts, moderate_variances


def compute_p_values(estimates):
    return 2 * stats.t.sf(np.abs(estimates.effect) / np.sqrt(estimates.variance), estimates.dof)


def fit_reference(values, design, groups):
    """Return the last coefficient with its variance and Satterthwaite's degrees of freedom, by dense REML."""
    same_subject = (groups[:, None] == groups).astype(float)
    identity = np.eye(len(values))
    residual_dof = len(values) - design.shape[1]

    def compute_projection(covariance):
        precision = np.linalg.inv(covariance)
        coefficient_covariance = np.linalg.inv(design.T @ precision @ design)
        weights = coefficient_covariance @ design.T @ precision
        return precision - precision @ design @ weights, coefficient_covariance, weights[-1]

    def compute_criterion(ratio):
        covariance = identity + ratio * same_subject
        projection, coefficient_covariance, _ = compute_projection(covariance)
        log_determinants = np.linalg.slogdet(covariance)[1] - np.linalg.slogdet(coefficient_covariance)[1]
        return residual_dof * np.log(values @ projection @ values) + log_determinants

    ratio = minimize_scalar(compute_criterion, bounds=(0, 100)).x
    projection, coefficient_covariance, weights = compute_projection(identity + ratio * same_subject)
    components = [identity, same_subject]
    information = [[np.trace(projection @ a @ projection @ b) / 2 for a in components] for b in components]
    gradient = np.array([weights @ component @ weights for component in components])
    unscaled_variance = coefficient_covariance[-1, -1]
    dof = 2 * unscaled_variance**2 / (gradient @ np.linalg.solve(information, gradient))
    return weights @ values, unscaled_variance * (values @ projection @ values) / residual_dof, dof


@settings(max_examples=10)
@given(st.integers(0, 1000), st.booleans(), st.sampled_from([0, 0.15]))
def test_mixed_model_equals_dense_reml(seed, is_subject_level, missing_fraction):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(20), rng.integers(1, 5, 20))
    tested = rng.normal(size=20)[groups] if is_subject_level else rng.normal(size=len(groups))
    design = np.column_stack([np.ones(len(groups)), rng.normal(50, 10, len(groups)), tested])
    values = 8 + rng.normal(size=(len(groups), 4)) + rng.normal(size=(20, 4))[groups] * [0, 0.5, 1, 3]
    values[rng.random(values.shape) < missing_fraction] = np.nan
    estimates = fit_linear_contrasts(values, design, np.array([[0, 0, 1.0]]), groups)
    for feature, column in enumerate(values.T):
        rows = ~np.isnan(column)
        effect, variance, dof = fit_reference(column[rows], design[rows], groups[rows])
        assert estimates.effect[0, feature] == pytest.approx(effect, abs=0.02 * np.sqrt(variance))
        assert estimates.variance[0, feature] == pytest.approx(variance, rel=0.02)
        assert estimates.dof[0, feature] == pytest.approx(dof, rel=0.03)


def test_features_that_share_a_rounded_variance_ratio_match_their_separate_fits():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(20), rng.integers(1, 5, 20))
    design = np.column_stack([np.ones(len(groups)), groups % 2])
    values = rng.normal(size=(len(groups), 600)) + rng.normal(size=(20, 600))[groups]
    together = fit_linear_contrasts(values, design, np.array([[0, 1.0]]), groups)
    alone = fit_linear_contrasts(values[:, :50], design, np.array([[0, 1.0]]), groups)
    np.testing.assert_allclose(together.effect[:, :50], alone.effect, atol=0.01)
    np.testing.assert_allclose(together.variance[:, :50], alone.variance, rtol=0.03)


def test_independent_samples_give_the_t_test_and_unidentified_contrasts_give_nan():
    rng = np.random.default_rng(0)
    is_case = np.arange(20) < 8
    values = rng.normal(size=(20, 8))
    values[:3, 4] = np.nan
    values[is_case, 5] = np.nan
    values[:, 6] = 3
    values[:, 7] = np.nan
    design = np.column_stack([np.ones(20), is_case, ~is_case])
    estimates = fit_linear_contrasts(values, design, np.array([[0, 1.0, -1], [0, 1, 0]]), None)
    expected = stats.ttest_ind(values[is_case, :5], values[~is_case, :5], nan_policy="omit").pvalue
    np.testing.assert_allclose(compute_p_values(estimates)[0, :5], expected)
    assert np.isnan(estimates.effect[0, 5:]).all()
    assert np.isnan(estimates.effect[1]).all()


def test_feature_that_equals_the_class_is_significant():
    design = np.column_stack([np.ones(10), np.arange(10) % 2])
    estimates = fit_linear_contrasts(design[:, 1:], design, np.array([[0, 1.0]]), None)
    assert compute_p_values(estimates).item() < 1e-20


def test_balanced_pairs_give_the_paired_t_test():
    rng = np.random.default_rng(0)
    before, after = rng.normal(size=(2, 12, 5)) + 2 * rng.normal(size=(12, 5))
    design = np.column_stack([np.ones(24), np.arange(24) >= 12])
    groups = np.tile(np.arange(12), 2)
    estimates = fit_linear_contrasts(np.vstack([before, after]), design, np.array([[0, 1.0]]), groups, is_robust=True)
    np.testing.assert_allclose(compute_p_values(estimates)[0], stats.ttest_rel(after, before).pvalue, rtol=0.01)


def test_robust_variance_is_calibrated_when_subjects_have_their_own_slopes():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(12), 8)
    time = np.tile(np.linspace(-1, 1, 8), 12)
    design = np.column_stack([np.ones(96), groups < 5, time, time * (groups < 5)])
    values = rng.normal(size=(96, 4000)) + 2 * time[:, None] * rng.normal(size=(12, 4000))[groups]
    rates = [
        np.mean(compute_p_values(fit_linear_contrasts(values, design, np.eye(4)[3:], groups, is_robust=flag)) < 0.05)
        for flag in (False, True)
    ]
    assert rates[0] > 0.3
    assert 0.035 < rates[1] < 0.06


def test_moderated_p_values_equal_those_of_limma():
    """The expected values are from `eBayes(lmFit(t(values), design))` in limma 3.54."""
    samples = np.arange(1, 13)[:, None]
    genes = np.arange(1, 31)
    values = np.sin(1.3 * samples * genes + genes) * np.exp(np.cos(genes))
    values[:3, 1] = np.nan
    design = np.column_stack([np.ones(12), samples % 2])
    estimates = moderate_variances(fit_linear_contrasts(values, design, np.array([[0, 1.0]]), None))
    np.testing.assert_allclose(
        compute_p_values(estimates)[0, :4], [0.63133334, 0.42881761, 0.32684736, 0.92468543], rtol=1e-5
    )
