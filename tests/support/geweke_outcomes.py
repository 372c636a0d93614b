"""Geweke cases for the proportional hazards and proportional odds likelihoods.

A chain does not store the scale of such a likelihood, so each simulated data set draws a new one from its prior.
"""

import numpy as np
from scipy.special import expit

from hostfactor._likelihoods import ProportionalHazardsLikelihood, ProportionalOddsLikelihood
from hostfactor._likelihoods.scaled_baseline import SCALE_PRIOR_RATE, SCALE_PRIOR_SHAPE, encode_survival_targets
from tests.support.geweke import GewekeCase, compute_drift, draw_coefficients
from tests.support.geweke_horseshoe import HorseshoeModel
from tests.support.geweke_ibp import IBPModel

LIKELIHOODS = {
    "hazard": ProportionalHazardsLikelihood(center=-0.5),
    "cumulative": ProportionalOddsLikelihood(cutpoints=(-1.2, 0.2, 1.0)),
}


def simulate_targets(name, eta, rng, scale=None):
    """Draw targets from the definition of the likelihood `name`. By default, `scale` is drawn from its prior."""
    likelihood = LIKELIHOODS[name]
    if scale is None:
        scale = rng.gamma(SCALE_PRIOR_SHAPE, 1 / SCALE_PRIOR_RATE)
    if name == "cumulative":
        cumulative_probabilities = expit(scale * np.array(likelihood.cutpoints) - eta[:, None])
        return np.sum(rng.random((len(eta), 1)) > cumulative_probabilities, axis=1).astype(float)
    log_times = likelihood.center + (np.log(rng.standard_exponential(len(eta))) - eta - likelihood.center) / scale
    event_times = np.exp(log_times.clip(-30, 30))
    censoring_times = rng.uniform(0.1, 3, len(eta))
    return encode_survival_targets(event_times < censoring_times, np.minimum(event_times, censoring_times))


def compute_regression_drift(name, n_chains, n_steps):
    """Test a regression on a fixed design, whose many labels make the test sensitive to the likelihood alone."""
    design = np.column_stack([np.ones(30), np.linspace(-1.5, 1.5, 30)])

    def update_coefficients(coefficients, y, rng):
        message = LIKELIHOODS[name].sample_message(y, design @ coefficients, rng)
        coefficients[:] = draw_coefficients(design, message, np.ones(2), rng)

    def compute_statistics(coefficients, y):
        intercept, slope = coefficients
        return {
            "intercept": intercept,
            "slope": slope,
            "agreement": np.nansum((y - np.nanmean(y)) * np.tanh(design @ coefficients)),
            "intercept squared": intercept**2,
            "slope squared": slope**2,
        }

    return compute_drift(
        lambda rng: rng.standard_normal(2),
        lambda coefficients, rng: simulate_targets(name, design @ coefficients, rng),
        update_coefficients,
        compute_statistics,
        n_chains=n_chains,
        n_steps=n_steps,
    )


class ScaledBaselineMixin:
    """Makes a `GewekeModel` use this module's likelihoods."""

    likelihoods = LIKELIHOODS

    def draw_labels(self, likelihood_name, eta, rng):
        return simulate_targets(likelihood_name, eta, rng)


class ScaledBaselineHorseshoeModel(ScaledBaselineMixin, HorseshoeModel):
    pass


class ScaledBaselineIBPModel(ScaledBaselineMixin, IBPModel):
    pass


CASES = {
    "horseshoe": GewekeCase(ScaledBaselineHorseshoeModel(list(LIKELIHOODS))),
    "horseshoe, direct genes": GewekeCase(ScaledBaselineHorseshoeModel(list(LIKELIHOODS), direct=True)),
    "buffet": GewekeCase(ScaledBaselineIBPModel("collapsed", list(LIKELIHOODS), direct=True)),
}
