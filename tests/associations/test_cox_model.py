"""The vectorized Cox regression, against a generic optimizer of the partial likelihood."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from hostfactor._associations.cox import fit_cox_effects


def fit_reference(times, events, design, strata, groups=None):
    """Return the first coefficient under Breslow's likelihood, its variance, and its sandwich variance by `groups`."""
    is_at_risk = (times >= times[events, None]) & (strata == strata[events, None])

    def compute_probabilities(slopes):
        hazard_ratios = is_at_risk * np.exp(design @ slopes)
        return hazard_ratios / hazard_ratios.sum(axis=1, keepdims=True)

    def compute_loss(slopes):
        return -np.log(compute_probabilities(slopes)[:, events].diagonal()).sum()

    slopes = minimize(compute_loss, np.zeros(design.shape[1])).x
    probabilities = compute_probabilities(slopes)
    deviations = design - (probabilities @ design)[:, None]
    covariance = np.linalg.inv(np.einsum("en,eni,enj->ij", probabilities, deviations, deviations))
    if groups is None:
        return slopes[0], covariance[0, 0]
    influences = np.einsum("en,eni->ni", np.eye(len(times))[events] - probabilities, deviations) @ covariance[0]
    n_groups = groups.max() + 1
    return slopes[0], np.sum(np.bincount(groups, influences) ** 2) * n_groups / (n_groups - 1)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([0, 2]), st.sampled_from([1, 3]))
def test_estimates_equal_the_maximum_of_the_stratified_partial_likelihood(seed, n_adjustments, n_strata):
    rng = np.random.default_rng(seed)
    design = rng.normal(size=(90, n_adjustments))
    values = rng.normal(size=(90, 3)) + design.sum(axis=1, keepdims=True)
    values[:, 1] = np.exp(values[:, 1] / 2)
    strata = rng.integers(n_strata, size=90)
    times = np.round(rng.exponential(np.exp(design.sum(axis=1) / 2 - values[:, 0] + strata)), 1)
    events = rng.random(90) < 0.7
    values[rng.random(90) < 0.2, 2] = np.nan
    estimates = fit_cox_effects(values, times, events, design=design, strata=strata, groups=None)
    for feature, column in enumerate(values.T):
        rows = ~np.isnan(column)
        full_design = np.column_stack([column / np.nanstd(column), design])[rows]
        effect, variance = fit_reference(times[rows], events[rows], full_design, strata[rows])
        assert estimates.effect[0, feature] == pytest.approx(effect, abs=0.03 * np.sqrt(variance))
        assert estimates.variance[0, feature] == pytest.approx(variance, rel=0.02)


def test_repeated_subjects_have_the_sandwich_variance():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(30), 4)
    design = rng.normal(size=(30, 1))[groups]
    values = rng.normal(size=(30, 1))[groups] + 0.3 * rng.normal(size=(120, 1)) + design
    times = rng.exponential(size=30)[groups]
    events = (rng.random(30) < 0.7)[groups]
    strata = np.zeros(120, int)
    estimates = fit_cox_effects(values, times, events, design=design, strata=strata, groups=groups)
    _, expected_variance = fit_reference(times, events, np.hstack([values / values.std(), design]), strata, groups)
    assert estimates.variance.item() == pytest.approx(expected_variance, rel=0.02)
    assert estimates.dof.item() == events.sum() / 4 - 1


def test_degenerate_features_give_nan_or_a_finite_estimate():
    times = np.arange(1.0, 21)
    adjustment = np.random.default_rng(0).normal(size=(20, 1))
    values = np.column_stack([np.full(20, 0.1), np.full(20, np.nan), adjustment, -times])
    arguments = {"design": adjustment, "strata": np.zeros(20, int), "groups": None}
    effects = fit_cox_effects(values, times, np.ones(20, bool), **arguments).effect[0]
    assert np.isnan(effects[:3]).all()
    assert 5 < effects[3] < 100
    assert np.isnan(fit_cox_effects(values, times, np.zeros(20, bool), **arguments).effect).all()
