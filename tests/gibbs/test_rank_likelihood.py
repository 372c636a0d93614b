"""The rank likelihood's kernels, against plain reference implementations."""

import numpy as np
import pytest
from numpy.random import default_rng
from scipy import stats

from hostfactor._inference.gibbs.rank_likelihood import (
    N_TAIL_SCALING_STEPS,
    OFFSET_MULTIPLIER_SD,
    SampleOrder,
    draw_latent_values,
    draw_truncated_normal,
)
from tests.support.geweke_horseshoe import CASES
from tests.support.geweke_model import SAMPLE_WEIGHTS

N_FACTORS = 3


@pytest.mark.parametrize("lower", [-np.inf, -9, -1.3, -0.1, 0.2, 0.5, 30])
def test_truncated_normal_draws_have_the_right_distribution(lower):
    for upper in np.nan_to_num(lower, neginf=-3) + np.array([1e-6, 0.5, 2, 4, np.inf]):
        rng = default_rng(0)
        draws = [draw_truncated_normal(lower, upper, rng) for _ in range(4000)]
        assert stats.kstest(draws, stats.truncnorm(lower, upper).cdf).pvalue > 0.001


def scale_about_pivot(values, means, sds, pivot, rng):
    """Return `values` after Metropolis steps on the multiplier of their distances from `pivot`."""
    distances = values - pivot

    def compute_log_density(multiplier):
        return stats.norm.logpdf(pivot + multiplier * distances, means, sds).sum() + len(values) * np.log(multiplier)

    quadratic, linear = np.array([distances, means - pivot]) @ (distances / sds**2)
    mode = np.roots([quadratic, -linear, -len(values)]).max()
    multiplier = 1.0
    for _ in range(N_TAIL_SCALING_STEPS):
        proposal = multiplier * np.exp(2.4 * rng.standard_normal() / np.sqrt(quadratic * mode**2 + len(values)))
        if compute_log_density(proposal) - compute_log_density(multiplier) > -rng.standard_exponential():
            multiplier = proposal
    return pivot + multiplier * distances


def update_feature(*, latent, fitted, offset, levels, sds, loading_squares, rng):
    """Update one feature's sorted, observed values, starting from an offset multiplier of 1.

    Returns the latent values, the offset multiplier and the scale factor of the loadings.
    """
    values = latent + offset
    means = fitted + offset
    for n, level in enumerate(levels):
        lower = values[levels < level].max(initial=-np.inf)
        upper = values[levels > level].min(initial=np.inf)
        z = draw_truncated_normal((lower - means[n]) / sds[n], (upper - means[n]) / sds[n], rng)
        values[n] = means[n] + sds[n] * z
    for is_upper_tail in (True, False):
        is_above = levels >= levels[int(rng.random() * len(levels))]
        if not is_above.all():
            tail = is_above if is_upper_tail else ~is_above
            pivot = values[~is_above].max() if is_upper_tail else values[is_above].min()
            values[tail] = scale_about_pivot(values[tail], means[tail], sds[tail], pivot, rng)
    values -= np.average(values - means, weights=sds**-2) + rng.standard_normal() / np.linalg.norm(1 / sds)

    variance = 1 / (np.sum((offset / sds) ** 2) + OFFSET_MULTIPLIER_SD**-2)
    multiplier = variance * (offset / sds**2) @ (values - fitted) + np.sqrt(variance) * rng.standard_normal()
    values -= multiplier * offset
    square_sum = np.sum(((values - fitted) / sds) ** 2) + loading_squares + (multiplier / OFFSET_MULTIPLIER_SD) ** 2
    scale_factor = np.sqrt(rng.chisquare(len(values) + N_FACTORS + 1) / square_sum)
    return scale_factor * values, scale_factor * multiplier, scale_factor


def test_latent_values_match_the_reference_moves():
    rng = default_rng(0)
    precision = np.linspace(1, 4, 6)
    loading_squares = np.linspace(2, 5, 6)
    latent, fitted, offset = rng.normal(0, 1, (3, 6, 30)).astype(np.float32)
    root_weights = rng.uniform(0.5, 1, 30)
    levels = np.argsort(np.argsort(latent + offset)) // np.array([1, 1, 2, 7, 15, 27])[:, None]
    levels[1::2, :4] = -1
    expected = latent.astype(float)
    multipliers = np.ones(6)
    order = SampleOrder.from_levels(levels)
    scale_factors = draw_latent_values(
        latent, multipliers, fitted, offset, order, root_weights, precision, N_FACTORS, loading_squares, default_rng(1)
    )

    reference_rng = default_rng(1)
    for p in range(len(levels)):
        is_missing = levels[p] < 0
        observed = np.argsort(levels[p], kind="stable")[is_missing.sum() :]
        sds = 1 / (root_weights * np.sqrt(precision[p]))
        expected[p, observed], multiplier, scale_factor = update_feature(
            latent=expected[p, observed],
            fitted=fitted[p, observed],
            offset=offset[p, observed],
            levels=levels[p, observed],
            sds=sds[observed],
            loading_squares=loading_squares[p],
            rng=reference_rng,
        )
        expected[p, is_missing] = reference_rng.normal(scale_factor * fitted[p, is_missing], sds[is_missing])
        assert multipliers[p] == pytest.approx(multiplier, rel=1e-4)
        assert scale_factors[p] == pytest.approx(scale_factor, rel=1e-4)
    np.testing.assert_allclose(latent, expected, atol=1e-4)


def test_normal_scores_are_regressed_on_the_latent_values():
    model = CASES["ranks"].model
    state = model.draw_prior(default_rng(0))
    simulation = model.simulate(state, default_rng(0))
    regression = simulation.data.rank_views[0].regress_normal_scores(state.latent[0])
    for gene, is_observed in enumerate(model.is_observed.T):
        normal_scores = simulation.values[is_observed, gene]
        latent = state.latent[0].values[gene, is_observed]
        weights = SAMPLE_WEIGHTS[is_observed]
        slope, intercept = np.polyfit(latent, normal_scores, 1, w=np.sqrt(weights))
        residual_variance = np.average((normal_scores - intercept - slope * latent) ** 2, weights=weights)
        assert np.array(regression)[:, gene] == pytest.approx([intercept, slope, residual_variance], abs=1e-4)
