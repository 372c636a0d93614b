"""The TPBN posterior table and the compiled coordinate update, against direct quadrature."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hostfactor._priors.tpbn import compute_posterior_table, update_coefficients

LOG_RHO = np.linspace(-160, 60, 12001)


class ExactPosterior(NamedTuple):
    mean: float
    variance: float
    log_bayes_factor: float


def integrate_posterior(z, t, a, b):
    """Compute the posterior of θ by quadrature over the local variance ρ."""
    rho = np.exp(LOG_RHO)
    log_weights = stats.betaprime.logpdf(rho, a, b) + LOG_RHO + stats.norm.logpdf(z, 0, np.sqrt(1 + t**2 * rho))
    weights = np.exp(log_weights - log_weights.max())
    retention = t**2 * rho / (1 + t**2 * rho)
    mean = np.average(retention * z, weights=weights)
    variance = np.average(retention + (retention * z - mean) ** 2, weights=weights)
    log_marginal = log_weights.max() + np.log(np.trapezoid(weights, LOG_RHO))
    return ExactPosterior(mean, variance, log_marginal - stats.norm.logpdf(z))


def update_single_coefficient(z, t, a, b):
    """Return the kernel's posterior mean and variance of θ, and its `CoefficientUpdate`."""
    mean, variance = np.zeros((2, 1, 1), np.float32)
    update = update_coefficients(
        mean,
        variance,
        cross_products=np.array([[z]]),
        gram=np.eye(1),
        precision=np.ones(1),
        log_scale=np.log([t]),
        table=compute_posterior_table(a, b),
    )
    return mean.item(), variance.item(), update


@given(st.floats(-60, 60), st.floats(-7, 6), st.sampled_from([(0.5, 0.5), (1.0, 0.5), (0.1, 0.2), (2.0, 3.0)]))
def test_single_coefficient_matches_quadrature(z, log_t, shapes):
    a, b = shapes
    mean, variance, update = update_single_coefficient(z, np.exp(log_t), a, b)
    expected = integrate_posterior(z, np.exp(log_t), a, b)
    assert mean == pytest.approx(expected.mean, abs=0.1)
    assert variance == pytest.approx(expected.variance, rel=0.06, abs=1e-3)
    assert update.log_bayes_factor.item() == pytest.approx(expected.log_bayes_factor, abs=0.1)
    upper = integrate_posterior(z, np.exp(log_t + 1e-3), a, b).log_bayes_factor
    lower = integrate_posterior(z, np.exp(log_t - 1e-3), a, b).log_bayes_factor
    assert update.gradient.item() == pytest.approx((upper - lower) / 2e-3, abs=0.06)


@pytest.mark.parametrize(("a", "b"), [(0.01, 0.01), (12, 12), (0.01, 12), (12, 0.01)])
def test_table_is_finite_for_extreme_shapes(a, b):
    assert np.isfinite(compute_posterior_table(a, b)).all()


def test_large_coefficient_is_not_shrunk():
    mean, variance, _ = update_single_coefficient(10_000.0, 1.0, 0.5, 0.5)
    assert mean == pytest.approx(10_000, abs=0.01)
    assert variance == pytest.approx(1, abs=0.01)


def test_coordinate_update_matches_the_reference_loop():
    rng = np.random.default_rng(0)
    n_factors = 7  # Not a multiple of the four rows that the kernel unrolls.
    n_features = 300  # More than one tile.
    scores = rng.normal(size=(40, n_factors)) + rng.normal(size=(40, 1))
    X = scores @ (rng.normal(size=(n_factors, n_features)) * (rng.random((n_factors, n_features)) < 0.3))
    X += rng.normal(size=X.shape)
    cross_products = scores.T @ X
    gram = scores.T @ scores
    precision = rng.uniform(0.5, 2, n_features)
    log_scale = rng.uniform(-3, 0, n_factors)
    initial_mean = rng.normal(0, 0.1, cross_products.shape)
    mean = initial_mean.astype(np.float32)
    variance = np.zeros(cross_products.shape, np.float32)
    update = update_coefficients(
        mean,
        variance,
        cross_products=cross_products,
        gram=gram,
        precision=precision,
        log_scale=log_scale,
        table=compute_posterior_table(0.5, 0.5),
    )

    for p in (0, 100, 255, 256, 299):
        expected_mean = initial_mean[:, p].copy()
        expected_variance = np.zeros(n_factors)
        for k in range(n_factors):
            standard_error = 1 / np.sqrt(precision[p] * gram[k, k])
            residual = cross_products[k, p] - gram[k] @ expected_mean + gram[k, k] * expected_mean[k]
            z = residual * precision[p] * standard_error
            theta = integrate_posterior(z, np.exp(log_scale[k]) / standard_error, 0.5, 0.5)
            expected_mean[k] = theta.mean * standard_error
            expected_variance[k] = theta.variance * standard_error**2
        np.testing.assert_allclose(mean[:, p], expected_mean, atol=3e-3)
        np.testing.assert_allclose(variance[:, p], expected_variance, rtol=0.03)
    residual_squares = np.sum((X - scores @ mean) ** 2, axis=0) + np.diag(gram) @ variance
    np.testing.assert_allclose(np.sum(X**2, axis=0) - update.explained_squares, residual_squares, rtol=1e-3)
    np.testing.assert_array_equal(update.n_confident, np.sum(mean**2 > 9 * variance, axis=1))
