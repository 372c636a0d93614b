"""Location-scale batch correction that allows for a cohort's distribution of outcomes.

A gene's mean and variance in a cohort depend on the cohort's case mix, so standardizing each cohort separately would
remove part of the signal. Pooling training cohorts and aligning a new cohort both use `estimate_location_scale`.
"""

from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.groups import sum_by_group

# The prior sample size with which a gene's variance in a cohort is shrunk toward the reference variance.
VARIANCE_PRIOR_SAMPLES = 8
# In a cohort of one class, a gene keeps at least this fraction of its variance, however well it separates the classes.
MIN_VARIANCE_FRACTION = 0.05
# An estimate of outcome effects is shrunk to zero if its z² is below this. Chance effects would enter the location of
# every cohort, and add up to a signal that identifies the cohort's case mix.
EFFECT_Z2_THRESHOLD = 4.0


class TargetMoments(NamedTuple):
    """The mean and covariance of the T task targets in a population, which describe its case mix."""

    mean: FloatArray
    covariance: FloatArray

    @classmethod
    def from_targets(cls, targets: FloatArray, fallback: TargetMoments | None = None) -> TargetMoments:
        """Estimate the moments from N x T `targets`, with those of `fallback` for a task that has no labels."""
        n_labeled = np.sum(~np.isnan(targets), axis=0)
        mean = np.nansum(targets, axis=0) / np.maximum(n_labeled, 1)
        centered = center_targets(targets)
        covariance = centered.T @ centered / np.sqrt(np.maximum(np.outer(n_labeled, n_labeled), 1))
        if fallback is None:
            return cls(mean, covariance)
        has_labels = n_labeled > 0
        return cls(
            mean=np.where(has_labels, mean, fallback.mean),
            covariance=np.where(np.outer(has_labels, has_labels), covariance, fallback.covariance),
        )

    def predict_feature_moments(self, reference: TargetMoments, effects: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Predict the mean and variance in this population of features that are standardized in `reference`.

        `effects` has the T x P regression coefficients of the features on the targets.
        """
        mean = (self.mean - reference.mean) @ effects
        variance_change = np.sum(effects * ((self.covariance - reference.covariance) @ effects), axis=0)
        return mean, np.maximum(1 + variance_change, MIN_VARIANCE_FRACTION)


def center_targets(targets: FloatArray) -> FloatArray:
    """Subtract each task's mean, and replace missing labels by 0."""
    n_labeled = np.maximum(np.sum(~np.isnan(targets), axis=0), 1)
    return np.nan_to_num(targets - np.nansum(targets, axis=0) / n_labeled)


def solve_normal_equations(gram: FloatArray, cross: FloatArray) -> FloatArray:
    """Solve for the minimum-norm coefficients, since the Gram matrix of centered one-hot targets is singular."""
    return np.linalg.pinv(gram, rcond=1e-8, hermitian=True) @ cross


def estimate_location_scale(
    *,
    mean: FloatArray,
    sd: FloatArray,
    n_samples: int,
    reference_sd: FloatArray,
    expected_moments: tuple[FloatArray, FloatArray],
) -> tuple[FloatArray, FloatArray]:
    """Estimate the location and scale that standardize a cohort's features to their expected mean and variance.

    Parameters
    ----------
    mean, sd : array of shape (P,)
        The moments of the features among the `n_samples` of the cohort. NaN for a feature that is not measured.
    reference_sd : array of shape (P,)
        The variances are shrunk toward these squared, times the cohort's median ratio to them.
    expected_moments : tuple of array
        The result of `TargetMoments.predict_feature_moments` for the cohort.

    Returns
    -------
    location, scale : array of shape (P,)
        For a feature that is not measured, `location` is NaN and `scale` is that of the prior.
    """
    expected_mean, expected_variance = expected_moments
    variance = sd**2 / expected_variance
    prior_variance = reference_sd**2 * np.nanmedian(variance / reference_sd**2)
    pooled_squares = n_samples * variance + VARIANCE_PRIOR_SAMPLES * prior_variance
    scale = np.sqrt(pooled_squares / (n_samples + VARIANCE_PRIOR_SAMPLES))
    location = mean - expected_mean * scale
    return location, np.where(np.isnan(scale), np.sqrt(prior_variance), scale)


def compute_average_cohort_moments(targets: FloatArray, cohort_rows: list[IndexArray]) -> TargetMoments:
    """Compute the case mix of an average cohort: the overall mean of `targets`, and their within-cohort covariance."""
    centered = np.where(np.isnan(targets), np.nan, _center_within_cohorts(targets, cohort_rows))
    return TargetMoments(TargetMoments.from_targets(targets).mean, TargetMoments.from_targets(centered).covariance)


def _center_within_cohorts(targets: FloatArray, cohort_rows: list[IndexArray]) -> FloatArray:
    centered = np.zeros_like(targets)
    for rows in cohort_rows:
        centered[rows] = center_targets(targets[rows])
    return centered


def fit_within_cohort_effects(
    values: FloatArray, targets: FloatArray, cohort_rows: list[IndexArray], groups: IndexArray | None
) -> FloatArray:
    """Regress `values`, which are standardized per cohort, on the targets with a fixed effect per cohort.

    The T x P coefficients are shrunk by the non-negative garrote, and then to the fraction of them that replicates.
    Missing `values` are overwritten with 0.
    """
    np.copyto(values, 0, where=np.isnan(values))
    centered = _center_within_cohorts(targets, cohort_rows)
    cohort_sizes = np.full(len(targets), np.inf)
    for rows in cohort_rows:
        cohort_sizes[rows] = len(rows)
    gram = centered.T @ centered
    effects = np.zeros((len(gram), values.shape[1]))
    for task, sample_weights in enumerate(solve_normal_equations(gram, centered.T)):
        effects[task] = _estimate_replicated_effects(values, sample_weights, cohort_sizes, groups)
    return effects


def _estimate_replicated_effects(
    values: FloatArray, sample_weights: FloatArray, cohort_sizes: FloatArray, groups: IndexArray | None
) -> FloatArray:
    """Shrink the least-squares effects `sample_weights @ values` by their leave-one-group-out calibration slope.

    Among thousands of genes, some pass any threshold by chance. Those do not replicate in the left-out samples, so the
    slope is 0 unless the genes carry signal.
    """
    sample_weights = sample_weights.astype(np.float32)
    effects = sample_weights @ values
    null_variance = float(sample_weights @ sample_weights)
    contributions: FloatArray = sample_weights[:, None] * values
    # A sample also enters its cohort's mean, which these factors remove along with it.
    inflation: FloatArray = 1 / (1 - 1 / cohort_sizes)
    if groups is not None:
        contributions = sum_by_group(contributions, groups)
        inflation = 1 / np.maximum(1 - np.bincount(groups, 1 / cohort_sizes), 1 / 2)

    products = np.zeros(len(contributions))
    squared_norms = np.zeros(len(contributions))
    for index, (contribution, factor) in enumerate(zip(contributions, inflation.tolist(), strict=True)):
        training_effects = _apply_garrote(effects - factor * contribution, null_variance)
        products[index] = contribution @ training_effects
        squared_norms[index] = training_effects @ training_effects
    # Each pair of groups enters the sum twice, which doubles its variance.
    replicated_norm = _apply_garrote(products.sum(keepdims=True), 2 * len(products) * products.var()).item()
    slope = np.clip(replicated_norm / max(squared_norms.mean(), 1e-30), 0, 1)
    return slope * _apply_garrote(effects, null_variance)


def _apply_garrote(estimates: FloatArray, null_variance: float) -> FloatArray:
    return estimates * np.maximum(1 - EFFECT_Z2_THRESHOLD * null_variance / np.maximum(estimates**2, 1e-30), 0)
