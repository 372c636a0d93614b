"""The rank transform and the rank likelihood."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hostfactor import FactorClassifier, FactorModel, load
from hostfactor._inference.observations import compute_truncated_normal_derivatives
from hostfactor._preprocessing.ranks import MAX_KNOTS, RankTransform
from hostfactor._simulation import compute_recovery, make_factor_data

INCREASING_FUNCTIONS = [
    np.exp,
    lambda x: (x - 8) ** 3,
    lambda x: 1e5 * x - 3,
    lambda x: np.arctan(x - 8),
    lambda x: -1 / (x + 9),
]


def compute_reference_score(training_values, value):
    """Compute a normal score directly from its definition."""
    observed = training_values[~np.isnan(training_values)]
    value = np.clip(value, observed.min(), observed.max())
    lower, upper = stats.norm.ppf([np.mean(observed < value), np.mean(observed <= value)])
    return lower if lower == upper else stats.truncnorm.mean(lower, upper)


def apply_increasing_functions(X):
    return pd.DataFrame({gene: INCREASING_FUNCTIONS[index % 5](X[gene]) for index, gene in enumerate(X)})


@given(
    training_values=st.lists(st.sampled_from([-2.0, 0.0, 0.5, 1.0, 7.0, np.nan]), min_size=3, max_size=30),
    value=st.sampled_from([-9, -2, 0, 0.2, 0.5, 1, 3, 7, 99.0]),
)
def test_normal_score_is_the_mean_of_the_latent_interval(training_values, value):
    training_values = np.array([*training_values, 1.0])
    transform = RankTransform.fit(np.column_stack([training_values, np.arange(len(training_values))]))
    score, missing_score = transform.transform(np.array([[value, np.nan]]))[0]
    assert score == pytest.approx(compute_reference_score(training_values, value), abs=1e-4)
    assert np.isnan(missing_score)


def test_thinned_knots_approximate_the_exact_scores():
    values = np.random.default_rng(0).normal(size=(3000, 2))
    values[:1000, 1] = 0
    transform = RankTransform.fit(values)
    assert len(transform.knots) <= MAX_KNOTS
    for column, scores in zip(values.T, transform.transform(values).T, strict=True):
        expected = [compute_reference_score(column, value) for value in column[::97]]
        np.testing.assert_allclose(scores[::97], expected, atol=0.03)


def test_level_rounded_to_float32_is_the_same_level():
    levels = np.repeat([0.1, 0.3, 0.7], 5)[:, None]
    rounded_levels = levels.astype(np.float32).astype(float)
    for training_values, new_values in [(levels, rounded_levels), (rounded_levels, levels)]:
        transform = RankTransform.fit(training_values)
        np.testing.assert_array_equal(transform.transform(new_values), transform.transform(training_values))


def test_truncated_normal_derivatives_match_scipy():
    rng = np.random.default_rng(0)
    lower, mean = rng.normal(size=(2, 200, 3)).astype(np.float32)
    upper = lower + np.float32([0.01, 1, 50]) * rng.uniform(0.5, 1.5, (200, 1)).astype(np.float32)
    sd = np.array([0.7, 1.0, 0.9])
    gradient, information = compute_truncated_normal_derivatives(lower, upper, mean, sd)
    expected_mean, expected_variance = stats.truncnorm.stats((lower - mean) / sd, (upper - mean) / sd, moments="mv")
    np.testing.assert_allclose(gradient, expected_mean, atol=0.04)
    np.testing.assert_allclose(information, 1 - expected_variance, atol=0.04)


@pytest.mark.parametrize("max_genes", [pytest.param(None, marks=pytest.mark.slow), 200])
def test_fit_is_invariant_to_increasing_transforms_of_the_features(cohort, max_genes):
    X = cohort.X.astype(float)
    new_X = cohort.new_X.astype(float)
    model = FactorClassifier(likelihood="rank", max_genes=max_genes).fit(X, cohort.y)
    transformed_model = FactorClassifier(likelihood="rank", max_genes=max_genes)
    transformed_model.fit(apply_increasing_functions(X), cohort.y)
    np.testing.assert_array_equal(model.components_, transformed_model.components_)
    np.testing.assert_array_equal(
        model.predict_proba(new_X), transformed_model.predict_proba(apply_increasing_functions(new_X))
    )
    assert model.score(new_X, cohort.new_y) > 0.85


@pytest.mark.parametrize(
    "observe",
    [
        pytest.param(np.exp, id="skewed"),
        pytest.param(lambda x: x > 1.4, id="binary"),
        pytest.param(lambda x: np.digitize(x, [1, 2, 3]), id="graded", marks=pytest.mark.slow),
        pytest.param(lambda x: (x - 1).clip(0), id="censored", marks=pytest.mark.slow),
    ],
)
def test_rank_likelihood_recovers_non_gaussian_data_better(observe):
    latent, _, loadings = make_factor_data(300, 300, 4, density=0.1, size=(1, 2), seed=4)
    X = observe(latent) * 1.0
    rank_model = FactorModel(likelihood="rank").fit(X)
    gaussian_model = FactorModel(likelihood="gaussian", scale="log").fit(X)
    rank_recovery = compute_recovery(loadings, rank_model.components_, rank_model.support_)
    gaussian_recovery = compute_recovery(loadings, gaussian_model.components_, gaussian_model.support_)
    assert rank_recovery.n_factors == 4
    assert rank_recovery.support_f1 > max(0.95, gaussian_recovery.support_f1 + 0.1)


def test_binary_calls_are_ranked_by_default_and_a_sample_may_be_all_zeros(cohort, tmp_path):
    calls = (cohort.X > 9.3).astype(float)
    calls.iloc[:2] = 0
    calls.iloc[5, :50] = np.nan
    FactorClassifier().fit(calls, cohort.y, covariates={"batch": [0, 1] * 60}).save(tmp_path / "model.npz")
    model = load(tmp_path)
    new_calls = (cohort.new_X > 9.3).astype(float)
    new_covariates = {"batch": [0, 1] * 150}
    assert model.scale_ == "ranks"
    assert model.score(new_calls, cohort.new_y, covariates=new_covariates) > 0.8

    hidden_mask = np.tile(np.arange(400) < 100, (300, 1))
    imputed = model.impute(new_calls.mask(hidden_mask), covariates=new_covariates).values
    true_calls = new_calls[imputed.columns].iloc[:, :90].to_numpy()
    probabilities = imputed.iloc[:, :90].to_numpy()
    assert np.mean((probabilities - true_calls) ** 2) < 0.9 * true_calls.var(axis=0).mean()
    is_probable = probabilities > 0.5
    assert true_calls[is_probable].mean() == pytest.approx(probabilities[is_probable].mean(), abs=0.1)
