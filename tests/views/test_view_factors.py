"""Factors of several views, some of which are absent from some samples."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from hostfactor import FactorModel
from hostfactor._data.operator import DataOperator
from hostfactor._data.view import ViewLayout
from hostfactor._inference.sweep import compute_sufficient_statistics
from hostfactor._inference.variational import VariationalFit
from hostfactor._settings import Settings
from hostfactor._simulation import TWO_VIEW_PATTERN, make_two_views
from hostfactor.bundled import influenza
from hostfactor.interpretation import find_networks

pytestmark = pytest.mark.filterwarnings("ignore:.*lack the view")


@pytest.mark.parametrize("incomplete_view", ["small", "large"])
@pytest.mark.parametrize("inference", ["vb", pytest.param("online", marks=pytest.mark.slow)])
def test_shared_and_view_specific_factors_are_distinguished(incomplete_view, inference):
    views, truth = make_two_views(seed=5)
    model = FactorModel(inference=inference).fit(views | {incomplete_view: views[incomplete_view][66:]})
    assert model.n_factors_ == len(TWO_VIEW_PATTERN)
    correlation = np.abs(np.corrcoef(truth.scores.T, model.transform(views).T)[:8, 8:])
    _, matches = linear_sum_assignment(-correlation)
    assert correlation[np.arange(8), matches].min() > 0.9
    np.testing.assert_array_equal(model.view_variance_.to_numpy()[matches] > 0, TWO_VIEW_PATTERN)
    has_small_view_members = model.support_[matches][:, model.views_["small"]].any(axis=1)
    np.testing.assert_array_equal(has_small_view_members, np.array(TWO_VIEW_PATTERN)[:, 1])


def make_incomplete_views():
    """Return three concatenated views with zeros where a sample lacks one, the mask of the values, and the layout."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 3)) @ rng.normal(size=(3, 50)) + rng.normal(size=(40, 50))
    presence = rng.random((40, 3)) < 0.7
    presence[~presence.any(axis=1), 0] = True
    widths = [25, 15, 10]
    is_observed = np.repeat(presence, widths, axis=1)
    return X * is_observed, is_observed, ViewLayout.from_widths(widths, presence)


def test_sufficient_statistics_match_scoring_each_sample_on_its_views():
    X, is_observed, layout = make_incomplete_views()
    operator = DataOperator.from_dense(X, layout)
    no_targets = np.zeros((40, 0))
    state = VariationalFit(operator, no_targets, [], Settings(n_factors=3)).state
    statistics = compute_sufficient_statistics(operator, no_targets, state)

    cross_products = np.zeros((3, 50))
    view_grams = np.zeros((3, 3, 3))
    log_variance_sums = np.zeros(3)
    for sample, features, has_view in zip(X, is_observed, layout.presence, strict=True):
        loadings = state.loadings[:, features]
        precision = state.precision[features]
        information = loadings * precision @ loadings.T + np.diag(state.variance[:, features] @ precision)
        covariance = np.linalg.inv(np.linalg.inv(state.correlation) + information)
        mean = covariance @ (loadings * precision) @ sample[features]
        cross_products += np.outer(mean, sample)
        view_grams[has_view] += np.outer(mean, mean) + covariance
        log_variance_sums += np.log(covariance.diagonal())
    np.testing.assert_allclose(statistics.cross_products, cross_products, atol=1e-3)
    np.testing.assert_allclose(statistics.scores.gram - statistics.absent_grams, view_grams, atol=1e-3)
    mean_variance = statistics.scores.covariance.diagonal() / 40
    np.testing.assert_allclose(40 * np.log(mean_variance) - statistics.log_variance_gap, log_variance_sums, atol=1e-3)
    assert not operator.n_missing.any()


def test_row_weights_leave_absent_views_at_zero():
    X, is_observed, layout = make_incomplete_views()
    operator = DataOperator.from_dense(X, layout)
    rng = np.random.default_rng(1)
    weights = rng.uniform(0.2, 1, 40)
    scores = rng.normal(size=(40, 2))
    loadings = rng.normal(size=(2, 50))
    center = operator.compute_weighted_mean(weights)
    np.testing.assert_allclose(center, weights @ X / (weights @ is_observed), atol=1e-5)

    weighted = operator.weight_rows(weights, center)
    expected = np.sqrt(weights)[:, None] * (X - center) * is_observed
    np.testing.assert_allclose(weighted.take_columns(np.arange(50)), expected, atol=1e-4)
    np.testing.assert_allclose(weighted.matmat(loadings.T), expected @ loadings.T, atol=1e-3)
    np.testing.assert_allclose(weighted.rmatmat(scores), expected.T @ scores, atol=1e-3)
    np.testing.assert_allclose(weighted.sum_feature_squares(), np.sum(expected**2, axis=0), rtol=1e-3)
    np.testing.assert_allclose(weighted.sum_sample_squares(), np.sum(expected**2, axis=1), rtol=1e-3)


def test_covariate_is_removed_from_a_view_that_is_mostly_in_one_batch(omics):
    batch = np.arange(450) < 225
    batch_effect = np.outer(batch, np.linspace(-4, 4, 60))
    views = {"large": omics.complete_views["large"], "small": (omics.complete_views["small"] + batch_effect)[:270]}
    model = FactorModel().fit(views, covariates={"batch": batch})
    assert model.n_factors_ == len(TWO_VIEW_PATTERN)
    imputed = model.impute(views, "small", {"batch": batch}).values
    assert imputed[270:].mean().abs().mean() < 0.25


def test_absent_view_is_imputed_nearly_as_well_as_by_the_true_shared_factors(omics, model):
    imputed, lower, upper = model.impute({"large": omics.new_X["large"]}, "small")
    held_out = omics.new_X["small"]
    shared_signal = omics.truth.scores[150:, :3] @ omics.truth.loadings[:3, 400:]
    oracle_error = np.mean((shared_signal - held_out) ** 2)
    assert np.mean((imputed - held_out) ** 2) < 1.06 * oracle_error < 0.9 * held_out.var().mean()
    assert 0.86 < np.mean((lower <= held_out) & (held_out <= upper)) < 0.93


def test_imputation_keeps_measured_values_and_uses_their_scale(omics):
    abundances = 2 ** (omics.X["small"] + 12)
    X = omics.X | {"small": abundances}
    imputed, lower, upper = FactorModel().fit(X).impute(X, "small")
    for table in (imputed, lower, upper):
        np.testing.assert_allclose(table.loc[abundances.index], abundances)
    held_out = 2 ** (omics.complete_views["small"][:50] + 12)
    assert 0.85 < np.mean((lower[:50] <= held_out) & (held_out <= upper[:50])) < 0.95


@pytest.mark.slow
def test_enrichment_tests_only_the_views_of_genes():
    X = influenza()[0].iloc[:, :1500]
    noise = np.random.default_rng(0).normal(size=(len(X), 30))
    metabolites = (X.iloc[:, :30] + noise).set_axis([f"m{index}" for index in range(30)], axis=1)
    networks = find_networks(FactorModel().fit({"metabolites": metabolites, "rna": X}))
    assert set(networks.terms["view"]) == {"rna"}
    assert networks.summary["name"].str.contains("interferon", case=False).any()
    assert networks.terms["genes"].str.startswith("rna:").all()
    assert any("'metabolites'" in message and "not tested" in message for message in networks.notices)


def test_explained_variance_is_computed_on_the_observed_values():
    views, _ = make_two_views(300, (400, 80))
    expected = FactorModel().fit(views).view_variance_.sum()
    incomplete_view = views["small"][::2].mask(np.random.default_rng(0).random((150, 80)) < 0.2)
    model = FactorModel().fit(views | {"small": incomplete_view})
    assert model.view_variance_.sum().tolist() == pytest.approx(expected, abs=0.04)
