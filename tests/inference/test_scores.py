"""The posterior of the factor scores, given the features and given the labels."""

import pickle

import numpy as np
import pytest

from hostfactor._data.operator import DataOperator
from hostfactor._inference.supervision import OutcomeRegressions, condition_scores_on_targets
from hostfactor._model.posterior import FactorPosterior, FactorScorer
from hostfactor._simulation import make_factor_data
from tests.support.likelihoods import LIKELIHOODS


@pytest.mark.parametrize(("n_tasks", "is_ragged"), [(1, True), (3, False), (6, False), (3, True)])
def test_low_rank_correction_matches_one_solve_per_sample(n_tasks, is_ragged):
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(4, 9))
    precision = np.eye(4) + loadings @ loadings.T
    unsupervised_scores = rng.normal(size=(12, 4))
    targets = rng.normal(size=(12, n_tasks))
    targets[rng.random(targets.shape if is_ragged else 12) < 0.3] = np.nan
    weights = rng.normal(size=(n_tasks, 4))
    intercept = rng.normal(size=n_tasks)
    regressions = OutcomeRegressions(
        likelihoods=[LIKELIHOODS["gaussian"]] * n_tasks,
        intercept=intercept,
        weights=weights,
        variance=np.zeros_like(weights),
        log_scale=np.zeros(n_tasks),
    )
    means, statistics = condition_scores_on_targets(unsupervised_scores, np.linalg.inv(precision), regressions, targets)

    gram = np.zeros((4, 4))
    task_grams = np.zeros((n_tasks, 4, 4))
    log_determinant = 0
    for mean, unsupervised_mean, y in zip(means, unsupervised_scores, targets, strict=True):
        is_labeled = ~np.isnan(y)
        covariance = np.linalg.inv(precision + weights[is_labeled].T @ weights[is_labeled])
        label_term = (y - intercept)[is_labeled] @ weights[is_labeled]
        np.testing.assert_allclose(mean, covariance @ (precision @ unsupervised_mean + label_term))
        gram += covariance + np.outer(mean, mean)
        task_grams[is_labeled] += covariance + np.outer(mean, mean)
        log_determinant += np.linalg.slogdet(covariance)[1]
    # Where a sample lacks only some labels, assuming independence along fixed axes narrows the posterior slightly.
    tolerance = 0.01 if is_ragged and n_tasks > 1 else 1e-6
    np.testing.assert_allclose(statistics.gram, gram, atol=tolerance * gram.max())
    np.testing.assert_allclose(statistics.outcomes.gram[:, 1:, 1:], task_grams, atol=tolerance * gram.max())
    assert log_determinant * (1 + tolerance) < statistics.log_determinant <= log_determinant + 1e-9


@pytest.fixture
def factor_data():
    return make_factor_data(30, 400, 3, density=0.3)


@pytest.fixture
def posterior(factor_data):
    return FactorPosterior.from_estimates(
        loadings=factor_data.loadings,
        variance=np.zeros_like(factor_data.loadings),
        support=factor_data.loadings != 0,
        precision=np.ones(400, np.float32),
        correlation=0.7 * np.eye(3) + 0.3,
        evidence=np.zeros(3),
    )


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_iterative_imputation_matches_exact_marginalization(factor_data, posterior, missing_fraction):
    X = factor_data.X
    X[np.random.default_rng(1).random(X.shape) < missing_fraction] = np.nan
    expected = FactorScorer.from_posterior(posterior).score_values(X.astype(float)).scores
    operator = posterior.impute_operator(DataOperator.from_dense(X))
    np.testing.assert_allclose(operator.matmat(posterior.compute_score_weights().T), expected, atol=1e-3)


def test_pickled_scorer_omits_the_weighted_loadings(posterior):
    scorer = FactorScorer.from_posterior(posterior)
    serialized = pickle.dumps(scorer)
    assert len(serialized) < 3 * scorer.loadings.nbytes
    np.testing.assert_array_equal(pickle.loads(serialized).compute_weights(), scorer.compute_weights())
