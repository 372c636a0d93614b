"""Univariate feature screening: by marginal association, by a linear mixed model, and by meta-analysis of cohorts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray, to_float32
from hostfactor._regression.problem import RegressionProblem, TaskFold

# More features add little that the regressions on all features lack, and would slow the ridge regressions.
MAX_SCREENED_FEATURES = 256
# The predictor of the mixed model assumes that the features leave as much variance unexplained as they explain.
BLUP_ERROR_VARIANCE = 1.0


def select_top_features(statistic: FloatArray) -> IndexArray:
    """Return the indices of the MAX_SCREENED_FEATURES largest values of `statistic`, in descending order."""
    n_selected = min(MAX_SCREENED_FEATURES, len(statistic))
    indices = np.argpartition(-statistic, n_selected - 1)[:n_selected]
    return indices[np.argsort(-statistic[indices], kind="stable")]


def compute_log_likelihood_ratios(r_squared: FloatArray, effective_size: float) -> FloatArray:
    """Compute −n log(1 − r²) / 2, continued linearly above r² = 0.95 so that the order is preserved.

    r² can exceed 1, because the features' variances come from all samples and not from the fold.
    """
    return effective_size / 2 * np.where(r_squared < 0.95, -np.log1p(-np.minimum(r_squared, 0.95)), 2.05 + r_squared)


class FeatureAssociation(NamedTuple):
    """The association of each feature with one task's labels, in one fold."""

    marginal: FloatArray  # The covariance with the labels or, with several cohorts, the z-score of a meta-analysis.
    log_likelihood_ratios: FloatArray  # In the mixed model, which adjusts for the factors.
    blup: FloatArray  # The weights of the best linear unbiased predictor: nearly a ridge regression on all features.


class _Kinship:
    """The covariance X diag(variance) Xᵀ + error_variance I of the labels, for features with these prior variances.

    It is approximated from the factor model as S (W diag(variance) Wᵀ) Sᵀ + noise_variance I, for scores S and loadings
    W, so no N x N matrix is formed. `penalty` is the ridge penalty on the nuisance design and S that this implies.
    """

    def __init__(self, problem: RegressionProblem, variance: FloatArray, error_variance: float) -> None:
        loadings = problem.posterior.loadings
        n_nuisance = problem.nuisance_design.shape[1]
        self.noise_variance = error_variance + float(np.sum(variance / problem.posterior.precision))
        score_covariance = (loadings * variance) @ loadings.T + 1e-3 * variance.mean() * np.eye(len(loadings))
        self.penalty = 1e-6 * np.eye(n_nuisance + len(loadings))
        self.penalty[n_nuisance:, n_nuisance:] = self.noise_variance * np.linalg.inv(score_covariance)


class LinearMixedModel:
    """A linear mixed model in which samples with similar expression have similar outcomes.

    Features are tested against a kinship in which all count equally, and which leaves no error. The predictor has the
    features' prior variances, which sum to 1, and BLUP_ERROR_VARIANCE.
    """

    def __init__(self, problem: RegressionProblem) -> None:
        self._problem = problem
        operator = problem.operator
        self._design = problem.score_design
        self._test_kinship = _Kinship(problem, np.ones(operator.n_features, np.float32), 0.0)
        self._blup_kinship = _Kinship(problem, problem.feature_prior.variance, BLUP_ERROR_VARIANCE)

        # The features' residual variances do not depend on the labels, so all folds share them.
        cross_products = problem.score_design_products
        inverse_gram = np.linalg.inv(self._design.T @ self._design + self._test_kinship.penalty)
        coefficients = inverse_gram.astype(np.float32) @ cross_products
        residual_squares = operator.sum_feature_squares() - np.einsum("kp,kp->p", cross_products, coefficients)
        self._residual_variance = to_float32(np.maximum(residual_squares, 0) / operator.n_samples + 1e-3)

    def compute_associations(self, folds: Sequence[TaskFold]) -> list[FeatureAssociation]:
        """Compute the associations in all `folds`, in one pass over X unless there are several cohorts."""
        problem = self._problem
        # The last axis has the working response, and its residuals under the two kinships.
        responses = np.zeros((len(self._design), len(folds), 3))
        for index, fold in enumerate(folds):
            design = self._design[fold.mask]
            gram = design.T @ design
            responses[fold.mask, index] = fold.working_response[:, None]
            for column, kinship in enumerate([self._test_kinship, self._blup_kinship], 1):
                coefficients = np.linalg.solve(gram + kinship.penalty, fold.working_response @ design)
                responses[fold.mask, index, column] -= design @ coefficients
        products = problem.operator.rmatmat(responses.reshape(len(responses), -1)).T.reshape(len(folds), 3, -1)

        prior_variance = problem.feature_prior.variance
        associations = []
        for index, fold in enumerate(folds):
            n_samples = len(fold.y)
            marginal, test_products, blup_products = products[index]
            if problem.data.cohorts is not None:
                marginal = compute_meta_analysis_z(*_compute_cohort_correlations(problem, fold))
            residual_squares = float(n_samples * fold.working_response @ responses[fold.mask, index, 1]) + 1e-12
            r_squared = test_products**2 / (residual_squares * self._residual_variance)
            total_variance = self._blup_kinship.noise_variance + n_samples * self._residual_variance * prior_variance
            association = FeatureAssociation(
                marginal=marginal,
                log_likelihood_ratios=compute_log_likelihood_ratios(r_squared, fold.effective_size),
                blup=blup_products * prior_variance / total_variance,
            )
            associations.append(association)
        return associations


def compute_meta_analysis_z(correlations: FloatArray, cohort_sizes: FloatArray) -> FloatArray:
    """Compute each feature's z-score in a random-effects meta-analysis (DerSimonian and Laird 1986).

    `correlations` has a row per cohort and a column per feature. A feature that is associated in only one cohort, or
    whose sign differs between cohorts, gets a low score.
    """
    effects = np.arctanh(correlations.clip(-0.99, 0.99))  # Fisher's transformation.
    weights = np.maximum(cohort_sizes - 3.0, 0.1)
    cochran_q = weights @ (effects - weights @ effects / weights.sum()) ** 2
    excess_heterogeneity = np.maximum(cochran_q - (len(cohort_sizes) - 1), 0)
    between_variance = excess_heterogeneity / max(weights.sum() - weights @ weights / weights.sum(), 1e-9)
    # A few cohorts estimate one feature's between-cohort variance poorly, so it is shrunk halfway to the mean.
    between_variance = (between_variance + between_variance.mean()) / 2
    precision = 1 / (1 / weights[:, None] + between_variance)
    return np.sum(precision * effects, axis=0) / np.sqrt(precision.sum(axis=0))


def _compute_cohort_correlations(problem: RegressionProblem, fold: TaskFold) -> tuple[FloatArray, FloatArray]:
    """Return the features' correlations with the labels, and the effective size, of each cohort whose labels vary.

    Each feature is assumed to have unit variance in each cohort.
    """
    cohorts = problem.data.cohorts
    assert cohorts is not None
    membership = cohorts[fold.mask, None] == np.unique(cohorts)
    sizes = membership.sum(axis=0)
    means = fold.working_response @ membership / np.maximum(sizes, 1)
    centered = membership * (fold.working_response[:, None] - means)
    norms = np.sqrt(sizes * np.sum(centered**2, axis=0))
    has_variation = norms > 1e-6
    if not has_variation.any():
        return np.zeros((1, problem.operator.n_features)), np.ones(1)
    responses = np.zeros((problem.n_samples, has_variation.sum()))
    responses[fold.mask] = centered[:, has_variation] / norms[has_variation]
    return problem.operator.rmatmat(responses).T, sizes[has_variation] * fold.effective_size / len(fold.y)
