"""The binary and Gaussian likelihoods, against their exact log densities."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

from hostfactor._likelihoods import Likelihood
from hostfactor._regression.solvers import compute_log_likelihood, fit_ridge
from tests.support.likelihoods import LIKELIHOODS

EXACT_LOG_LIKELIHOODS = {
    "logistic": lambda y, eta: special.log_expit((2 * y - 1) * eta),
    "probit": lambda y, eta: stats.norm.logcdf((2 * y - 1) * eta),
    "svm": lambda y, eta: -2 * np.maximum(1 - (2 * y - 1) * eta, 0),
    "gaussian": lambda y, eta: stats.norm.logpdf(y, eta),
}
given_one_sample = given(
    y=st.sampled_from([0.0, 1.0]).map(np.atleast_1d),
    mean=st.floats(-8, 8).map(np.atleast_1d),
    variance=st.floats(0.05, 4).map(np.atleast_1d),
)


@pytest.mark.parametrize("name", LIKELIHOODS)
@given_one_sample
def test_bound_is_below_expected_log_likelihood_and_exact_at_zero_variance(name, y, mean, variance):
    likelihood = LIKELIHOODS[name]
    compute_exact = EXACT_LOG_LIKELIHOODS[name]
    nodes = np.linspace(-9, 9, 4001)
    expected = np.average(compute_exact(y, mean + np.sqrt(variance) * nodes), weights=stats.norm.pdf(nodes))
    assert likelihood.compute_bound(y, mean, variance) <= expected + 1e-5
    assert likelihood.compute_bound(y, mean, np.zeros(1)) == pytest.approx(compute_exact(y, mean), abs=1e-9)


@pytest.mark.parametrize("name", LIKELIHOODS)
@given_one_sample
def test_message_is_gradient_of_bound(name, y, mean, variance):
    compute_bound = LIKELIHOODS[name].compute_bound
    step = 1e-5
    kappa, omega = LIKELIHOODS[name].compute_message(y, mean, variance)
    mean_difference = compute_bound(y, mean + step, variance) - compute_bound(y, mean - step, variance)
    variance_difference = compute_bound(y, mean, variance + step) - compute_bound(y, mean, variance - step)
    assert kappa - omega * mean == pytest.approx(mean_difference / (2 * step), abs=1e-4)
    assert -omega / 2 == pytest.approx(variance_difference / (2 * step), abs=1e-4)


@pytest.mark.parametrize("name", LIKELIHOODS)
@pytest.mark.parametrize(("n_samples", "n_features"), [(60, 5), (15, 40)])
def test_ridge_converges_to_posterior_mode(name, n_samples, n_features):
    likelihood = LIKELIHOODS[name]
    rng = np.random.default_rng(0)
    design = rng.normal(size=(n_samples, n_features))
    offset = rng.normal(size=n_samples)
    y = (design[:, 0] + rng.normal(size=n_samples) > 0).astype(float)

    def compute_loss(coefficients):
        log_likelihood = compute_log_likelihood(likelihood, y, offset + design @ coefficients).sum()
        return coefficients @ coefficients / 2 - 0.7 * log_likelihood

    min_loss = optimize.minimize(compute_loss, np.zeros(n_features)).fun
    for initial_eta in (None, 2 * y - 1, 50 * rng.normal(size=n_samples)):
        coefficients = fit_ridge(likelihood, y, design, offset, 0.7, initial_eta)
        assert compute_loss(coefficients) == pytest.approx(min_loss, abs=0.01)


@pytest.mark.parametrize("name", ["logistic", "gaussian"])
@given_one_sample
def test_closed_form_expansion_matches_finite_differences(name, y, mean, variance):
    likelihood = LIKELIHOODS[name]
    expected = Likelihood.expand_bound(likelihood, y, mean, variance.item())
    np.testing.assert_allclose(likelihood.expand_bound(y, mean, variance.item()), expected, atol=1e-4)
