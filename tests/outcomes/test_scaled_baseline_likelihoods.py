"""The proportional hazards and proportional odds likelihoods, their derivatives and their samplers."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from hostfactor._inference.supervision import fit_outcome_regressions
from hostfactor._likelihoods.scaled_baseline import (
    GUMBEL_MIXTURE_MEANS,
    GUMBEL_MIXTURE_VARIANCES,
    GUMBEL_MIXTURE_WEIGHTS,
    MAX_CUMULATIVE_HAZARD,
    ScaledBaselineLikelihood,
    decode_survival_targets,
    sample_log_concave,
)
from hostfactor._settings import Hyperparameters
from tests.support.geweke import MAX_Z_SCORE, get_max_z_score
from tests.support.geweke_outcomes import CASES, LIKELIHOODS, compute_regression_drift, simulate_targets

ZERO_VARIANCE = np.zeros(1)
STEP = 1e-6


class Example(NamedTuple):
    likelihood: ScaledBaselineLikelihood
    y: np.ndarray
    mean: np.ndarray
    variance: np.ndarray


def make_example(name, seed, n_samples=20):
    rng = np.random.default_rng(seed)
    mean = rng.normal(0, 1.5, n_samples)
    return Example(
        likelihood=replace(LIKELIHOODS[name], scale=rng.uniform(0.5, 2.5)),
        y=simulate_targets(name, mean, rng),
        mean=mean,
        variance=rng.uniform(0, 1, n_samples),
    )


def test_proportional_hazards_is_weibull_likelihood():
    likelihood, _, eta, _ = make_example("hazard", 0)
    y = simulate_targets("hazard", eta, np.random.default_rng(0), likelihood.scale)
    events, times = decode_survival_targets(y)
    time_scale = np.exp(likelihood.center - (eta + likelihood.center) / likelihood.scale)
    weibull = stats.weibull_min(likelihood.scale, scale=time_scale)
    expected = np.where(events, weibull.logpdf(times), weibull.logsf(times))
    assert likelihood.compute_bound(y, eta, ZERO_VARIANCE) == pytest.approx(expected)


def test_proportional_odds_is_difference_of_logistic_functions():
    likelihood, y, eta, _ = make_example("cumulative", 0)
    cutpoints = likelihood.scale * np.array([-np.inf, *likelihood.cutpoints, np.inf])
    probabilities = np.diff(special.expit(cutpoints - eta[:, None]))
    expected = probabilities[np.arange(len(y)), y.astype(int)]
    assert np.exp(likelihood.compute_bound(y, eta, ZERO_VARIANCE)) == pytest.approx(expected)


@pytest.mark.parametrize("name", LIKELIHOODS)
@given(st.integers(0, 1000))
def test_message_is_gradient_of_bound(name, seed):
    likelihood, y, mean, variance = make_example(name, seed)
    variance += STEP
    compute_bound = likelihood.compute_bound
    kappa, omega = likelihood.compute_message(y, mean, variance)
    mean_difference = compute_bound(y, mean + STEP, variance) - compute_bound(y, mean - STEP, variance)
    variance_difference = compute_bound(y, mean, variance + STEP) - compute_bound(y, mean, variance - STEP)
    assert kappa - omega * mean == pytest.approx(mean_difference / (2 * STEP), rel=1e-4, abs=1e-4)
    is_unclipped = omega < MAX_CUMULATIVE_HAZARD * 0.999
    expected = variance_difference[is_unclipped] / (2 * STEP)
    assert -omega[is_unclipped] / 2 == pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("name", LIKELIHOODS)
@given(st.integers(0, 1000))
def test_scale_derivatives_match_finite_differences(name, seed):
    likelihood, y, mean, variance = make_example(name, seed)
    above = replace(likelihood, scale=likelihood.scale + STEP)
    below = replace(likelihood, scale=likelihood.scale - STEP)
    gradient, _ = likelihood.compute_scale_derivatives(y, mean, variance)
    bound_difference = np.sum(above.compute_bound(y, mean, variance) - below.compute_bound(y, mean, variance))
    assert gradient.sum() == pytest.approx(bound_difference / (2 * STEP), rel=1e-4, abs=1e-4)

    _, curvature = likelihood.compute_scale_derivatives(y, mean, ZERO_VARIANCE)
    gradient_above, _ = above.compute_scale_derivatives(y, mean, ZERO_VARIANCE)
    gradient_below, _ = below.compute_scale_derivatives(y, mean, ZERO_VARIANCE)
    assert curvature.sum() == pytest.approx((gradient_below - gradient_above).sum() / (2 * STEP), rel=1e-4)


@pytest.mark.parametrize("name", LIKELIHOODS)
@pytest.mark.parametrize(("weight", "scale"), [(0.5, 1.0), (3.0, 2.5)])
def test_variational_updates_recover_weight_and_scale(name, weight, scale):
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((3000, 2))
    y = simulate_targets(name, weight * scores[:, 0], rng, scale)
    regressions = fit_outcome_regressions([LIKELIHOODS[name]], y[:, None], scores, Hyperparameters(), 80)
    assert regressions.weights[0] == pytest.approx([weight, 0], rel=0.1, abs=0.1)
    assert regressions.likelihoods[0].scale == pytest.approx(scale, rel=0.1)


def test_normal_mixture_approximates_gumbel_density():
    x = np.linspace(-4, 20, 500)
    component_densities = stats.norm.pdf(x[:, None], GUMBEL_MIXTURE_MEANS, np.sqrt(GUMBEL_MIXTURE_VARIANCES))
    assert component_densities @ GUMBEL_MIXTURE_WEIGHTS == pytest.approx(stats.gumbel_r.pdf(x), abs=3e-4)


@pytest.mark.parametrize(("shape", "mode", "sd"), [(3, 2, 1.5), (3, 2.8, 0.2), (400, 390, 30)])
def test_log_concave_sampler_is_exact_with_approximate_mode(shape, mode, sd):
    rng = np.random.default_rng(0)
    draws = [sample_log_concave(lambda x: (shape - 1) * np.log(x) - x, mode, sd, rng) for _ in range(3000)]
    assert stats.kstest(draws, stats.gamma(shape).cdf).pvalue > 0.001


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_regression_sampler_passes_geweke_test(name):
    assert get_max_z_score(compute_regression_drift(name, 300, 4)) < MAX_Z_SCORE


@pytest.mark.parametrize("prior", ["horseshoe", pytest.param("buffet", marks=pytest.mark.slow)])
def test_full_sweep_with_both_likelihoods_passes_geweke_test(prior):
    assert get_max_z_score(CASES[prior].compute_drift(80, 2)) < MAX_Z_SCORE


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_geweke_test_detects_fixed_scale(name, monkeypatch):
    monkeypatch.setattr(ScaledBaselineLikelihood, "sample_scale", lambda self, y, eta, rng: replace(self, scale=0.5))
    assert get_max_z_score(compute_regression_drift(name, 300, 4)) > MAX_Z_SCORE
