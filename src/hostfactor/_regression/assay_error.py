"""The measurement error that another laboratory's assay would add to the features of a panel.

The reliability of a feature is the fraction of its measured variance that is not error.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._model.linear_predictor import LinearPredictor
from hostfactor._preprocessing.normalization import compute_count_shrinkage
from hostfactor._preprocessing.view_transform import ViewTransform, zip_view_slices
from hostfactor._regression.problem import RegressionProblem

# The error has three parts, each with this variance for a standardized feature of median sd. One is proportional to the
# feature's variance, one is constant on the log scale, and one comes from the reference genes and is shared.
ERROR_VARIANCE = 0.5
# The reliability of a feature that no other platform measures. It is positive, so that the feature can be included.
MIN_RELIABILITY = 0.05


@dataclass(frozen=True)
class AssayError:
    """Errors of P standardized features, with the covariance diag(`variance`) + `loadings`ᵀ `loadings`."""

    variance: FloatArray
    loadings: FloatArray  # A row for each view's size factor.

    @property
    def total_variance(self) -> FloatArray:
        return self.variance + np.sum(self.loadings**2, axis=0)

    def compute_covariance(self, features: Sequence[int]) -> FloatArray:
        """Compute the rows `features` of the covariance matrix."""
        covariance = self.loadings[:, features].T @ self.loadings
        covariance[np.arange(len(features)), features] += self.variance[features]
        return covariance


def estimate_assay_error(problem: RegressionProblem, predictor: LinearPredictor) -> AssayError:
    """Estimate the error from each feature's sd and counts, and its agreement between cohorts here and in the atlas."""
    atlas = problem.atlas
    preprocessor = problem.data.preprocessor
    transforms = preprocessor.view_transforms
    log_scale_variance = ERROR_VARIANCE * (np.median(preprocessor.feature_sds) / preprocessor.feature_sds) ** 2
    reliability = _compute_cohort_reliability(problem, predictor)
    loadings = np.zeros((len(transforms), len(reliability)))
    for view, (transform, columns) in enumerate(zip_view_slices(transforms)):
        reliability[columns] *= _compute_count_reliability(transform)
        if atlas is not None and atlas.gene_statistics is not None:
            statistics = atlas.gene_statistics.take_genes(np.arange(columns.start, columns.stop))
            if statistics.is_same_tissue(transform.mean):
                reliability[columns] *= statistics.reliability / statistics.reliability.max()
        if len(transform.log_transform.reference_indices):
            loadings[view, columns] = np.sqrt(log_scale_variance[columns])
    measured_variance = (1 + ERROR_VARIANCE + log_scale_variance) / np.maximum(reliability, MIN_RELIABILITY)
    return AssayError(variance=measured_variance - 1, loadings=loadings)


def _compute_count_reliability(transform: ViewTransform) -> FloatArray:
    """Discount the genes of low counts, which are near the detection limit of other assays."""
    if transform.scale != "counts" or transform.rank_transform is not None:
        return np.ones(len(transform.mean))
    return np.sqrt(compute_count_shrinkage(transform.mean))


def _compute_cohort_reliability(problem: RegressionProblem, predictor: LinearPredictor) -> FloatArray:
    """Compute the fraction of each feature's squared covariance with `predictor` that the training cohorts share.

    It is multiplied by the fraction of samples that measure the feature, because imputed values agree by construction.
    """
    operator = problem.operator
    observed_fraction = 1 - operator.n_missing / problem.n_samples
    cohorts = problem.data.cohorts
    if cohorts is None:
        return observed_fraction
    eta = operator.matmat(problem.compute_total_weights(predictor).T)
    covariances = []
    for cohort in np.unique(cohorts):
        in_cohort = (cohorts == cohort)[:, None]
        covariances.append(operator.rmatmat(in_cohort * (eta - eta.mean(axis=0, where=in_cohort)) / in_cohort.sum()))
    cohort_sizes = np.unique_counts(cohorts).counts
    shared_squares = np.average(covariances, axis=0, weights=cohort_sizes) ** 2
    total_squares = np.average(np.square(covariances), axis=0, weights=cohort_sizes)
    return observed_fraction * shared_squares.sum(axis=1) / np.maximum(total_squares.sum(axis=1), 1e-30)
