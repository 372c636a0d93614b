"""The point estimates of the multiplicative gamma process."""

import numpy as np
import pytest
from scipy import stats

from hostfactor._priors.mgp import GammaProcessEstimate, update_gamma_process
from hostfactor._settings import Hyperparameters


def fit_gamma_process(log_scale, hyperparameters):
    """Iterate to convergence, and check that no update lowers the log density."""
    process = GammaProcessEstimate(np.ones(len(log_scale)))
    log_densities = []
    for _ in range(300):
        process, scale_prior = update_gamma_process(process, log_scale, hyperparameters)
        log_densities.append(scale_prior.log_density)
    assert np.diff(log_densities).min() > -1e-9
    return process, scale_prior


@pytest.mark.parametrize("shrinkage", [None, 1e-2])
def test_updates_converge_to_a_mode_and_report_its_gradient(shrinkage):
    hyperparameters = Hyperparameters(shrinkage=shrinkage)
    log_scale = np.array([-3.0, -1.0, -4.5, -2.0])
    process, scale_prior = fit_gamma_process(log_scale, hyperparameters)

    perturbed_priors = [fit_gamma_process(log_scale + 1e-5 * step, hyperparameters)[1] for step in np.eye(4)]
    differences = np.array([prior.log_density - scale_prior.log_density for prior in perturbed_priors])
    np.testing.assert_allclose(differences / 1e-5, scale_prior.gradient, atol=1e-3)
    if shrinkage:
        magnitudes = np.sort(np.exp(log_scale))[::-1] / np.sqrt(shrinkage)
        density = stats.halfnorm.pdf(magnitudes, scale=np.cumprod(process.delta) ** -0.5) * magnitudes
        density *= stats.gamma.pdf(process.delta, [2.1, 3.1, 3.1, 3.1]) * process.delta
        assert scale_prior.log_density == pytest.approx(np.log(density).sum())
