"""Detection of dataset shift: a gene-wise offset from the training data, as another platform or laboratory has.

`ShiftDetector` compares samples with the training data by their residuals: the part of each gene that no combination
of the factors, covariates and outcomes explains. A batch of cases alone is therefore not shifted. The test reads all
samples of a file, so it may only reject the file, and never changes a sample's values.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.values import compute_moments, compute_power_sums, compute_row_means
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.posterior import FactorScorer
from hostfactor._model.scoring import compute_feature_weights

# The number of genes that are tested. Half have the largest weights, and half are evenly spaced among the rest.
MAX_TESTED_GENES = 1000
# Residuals are clipped to this many training standard deviations, so that a gene with near-zero variance in training
# cannot dominate the statistics.
RESIDUAL_CLIP = 4.0
# For a normal variable x: the standard deviation of x over the mean of |x|, and the coefficient of variation of |x|.
SD_PER_MEAN_ABSOLUTE = np.sqrt(np.pi / 2)
ABSOLUTE_VALUE_CV = np.sqrt(np.pi / 2 - 1)
# The mean squared residual, in training variances, that samples of the training platform can have in common: as a
# subgroup of subjects (to which half of the noise variance is added), and as replicates of one atypical subject.
SUBGROUP_VARIANCE = 0.15
SINGLE_SUBJECT_VARIANCE = 4.5
# A sample is an outlier if its misfit over many genes exceeds this, and its residuals are over twice the noise sd.
OUTLIER_MISFIT = 2.0
# A shift must be present in this many samples, or in this fraction of a smaller batch.
MIN_SHIFTED_SAMPLES = 12
MIN_SHIFTED_FRACTION = 0.85
# The prior standard deviation of a sample's displacement along an additional direction, which is nearly flat.
DIRECTION_PRIOR_SD = 10


class ResidualStatistics(NamedTuple):
    """The statistics of the residuals of N samples, for G tested genes."""

    misfits: FloatArray  # (N, 2): with equal gene weights, and with each gene's weight in the prediction.
    is_outlier: BoolArray  # (N,)
    has_other_scale: BoolArray  # (N,): whether the raw values are of another kind than the training data's.
    power_sums: FloatArray  # (2, 3, G): of the clipped residuals of all samples, and of those on another scale.

    @classmethod
    def from_batches(cls, batches: Sequence[ResidualStatistics]) -> ResidualStatistics:
        return cls(
            misfits=np.concatenate([batch.misfits for batch in batches]),
            is_outlier=np.concatenate([batch.is_outlier for batch in batches]),
            has_other_scale=np.concatenate([batch.has_other_scale for batch in batches]),
            power_sums=np.sum([batch.power_sums for batch in batches], axis=0),
        )


class Shift(NamedTuple):
    """The offset that the samples of a batch have in common. A significant shift sorts after any other."""

    is_significant: bool
    size: float  # In standard deviations of a typical gene.


class _LeaveOneOutRegression:
    """The regression of each gene on all other genes, under a factor model whose loadings are `basis`."""

    def __init__(self, basis: FloatArray, precision: FloatArray, factor_correlation: FloatArray) -> None:
        n_factors = len(factor_correlation)
        correlation = np.eye(len(basis))
        correlation[:n_factors, :n_factors] = factor_correlation
        self.basis = basis
        self._scorer = FactorScorer(basis.astype(float), np.zeros(basis.shape), precision.astype(float), correlation)
        self._score_weights = self._scorer.compute_weights()
        leverage = np.sum(self._score_weights * basis, axis=0)
        # This turns a gene's residual into its leave-one-out residual. It is large if there are few genes.
        self.inflation = 1 / (1 - leverage)

    def decompose(self, values: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the scores and the leave-one-out residuals of standardized `values`."""
        clipped = np.clip(values, -2 * RESIDUAL_CLIP, 2 * RESIDUAL_CLIP)
        scores = clipped @ self._score_weights.T
        is_incomplete = np.isnan(scores).any(axis=1)
        if is_incomplete.any():
            scores[is_incomplete] = self._scorer.score_values(clipped[is_incomplete]).scores
        return scores, (values - scores @ self.basis) * self.inflation


class ShiftDetector:
    """The comparison of one view of new samples with the training data.

    Attributes
    ----------
    tested_genes : array of int
        Indices into the view's modeled genes. The methods take the standardized values of these genes.
    noise_variance : float
        The mean variance of a leave-one-out residual.
    """

    def __init__(self, model: FittedModel, view_index: int, is_measured: BoolArray) -> None:
        factors = model.covariance_factors
        columns = model.view_slices[view_index]
        weights = compute_feature_weights(model.factors, model.linear_predictor)
        importance = np.linalg.norm(weights[:, columns], axis=0)
        self.tested_genes = _select_tested_genes(importance, is_measured)
        self._gene_weightings = np.array([np.ones(len(self.tested_genes)), importance[self.tested_genes] + 1e-30])

        # The directions in which the outcomes move the genes, with a prior standard deviation of 2.
        if factors.n_factors:
            outcome_directions = factors.multiply_by_covariance(weights)
        else:
            outcome_directions = np.vstack([weights, np.sign(weights)])
        repeated_weights = np.resize(weights, outcome_directions.shape)
        eta_variance = np.sum(outcome_directions * repeated_weights, axis=1, keepdims=True)
        outcome_directions /= np.sqrt(eta_variance) / 2 + 1e-30

        tested_columns = columns.start + self.tested_genes
        basis = np.vstack([factors.loadings, factors.covariate_effects, outcome_directions])[:, tested_columns]
        self._correlation = factors.correlation
        self._precision = factors.precision[tested_columns]
        self._regression = _LeaveOneOutRegression(basis, self._precision, self._correlation)
        self._extended_regressions: dict[bytes, _LeaveOneOutRegression] = {}

        self.noise_variance = float(np.mean(self._regression.inflation / self._precision))
        statistics = model.training_statistics
        samples_per_subject = 1.0 if statistics is None else statistics.samples_per_subject
        self._n_training_subjects = model.fit_record.n_samples / samples_per_subject

    def compute_residuals(self, values: FloatArray) -> FloatArray:
        """Subtract from each gene its prediction from the other genes."""
        _, residuals = self._regression.decompose(values)
        return residuals

    def regress_out(self, directions: FloatArray, values: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each sample's displacement along additional `directions`, and the residuals that remain."""
        basis = self._regression.basis
        key = directions.tobytes()
        if key not in self._extended_regressions:
            extended_basis = np.vstack([basis, DIRECTION_PRIOR_SD * directions])
            self._extended_regressions[key] = _LeaveOneOutRegression(extended_basis, self._precision, self._correlation)
        scores, residuals = self._extended_regressions[key].decompose(values)
        return DIRECTION_PRIOR_SD * scores[:, len(basis) :], residuals

    def flag_outliers(self, residuals: FloatArray) -> BoolArray:
        """Flag the samples whose misfit exceeds `OUTLIER_MISFIT` by more than their number of genes explains."""
        sampling_margin = _compute_sampling_margin(np.sum(~np.isnan(residuals), axis=1).clip(1))
        return compute_misfit(residuals) > max(OUTLIER_MISFIT, 4 * self.noise_variance) * sampling_margin

    def summarize(self, values: FloatArray, has_other_scale: BoolArray) -> ResidualStatistics:
        """Compute the statistics of a batch of standardized `values`."""
        residuals = self.compute_residuals(values).clip(-RESIDUAL_CLIP, RESIDUAL_CLIP)
        total_weights = ~np.isnan(residuals) @ self._gene_weightings.T + 1e-300
        # fmax replaces NaN by 0.
        mean_magnitudes = np.fmax(np.abs(residuals), 0) @ self._gene_weightings.T / total_weights
        power_sums = np.zeros((2, 3, len(self.tested_genes)))
        power_sums[0] = compute_power_sums(residuals)
        if has_other_scale.any():
            power_sums[1] = compute_power_sums(residuals[has_other_scale])
        return ResidualStatistics(
            misfits=(SD_PER_MEAN_ABSOLUTE * mean_magnitudes) ** 2,
            is_outlier=self.flag_outliers(residuals),
            has_other_scale=has_other_scale,
            power_sums=power_sums,
        )

    def estimate_shift(self, statistics: ResidualStatistics) -> Shift:
        """Test all samples for a shift, and separately those on another scale, which the others could outnumber."""
        shift = self._test_mean_residuals(statistics, has_other_scale=False)
        if not statistics.has_other_scale.any():
            return shift
        return max(shift, self._test_mean_residuals(statistics, has_other_scale=True))

    def _test_mean_residuals(self, statistics: ResidualStatistics, *, has_other_scale: bool) -> Shift:
        """Test whether the mean residuals of some samples exceed what their subjects and sampling error can explain.

        Samples on another scale probably come from another platform, so they get no allowance for an atypical subject.
        That allowance would also hide logs that are read as abundances: those barely vary, like replicates.
        """
        misfits = statistics.misfits[statistics.has_other_scale] if has_other_scale else statistics.misfits
        power_sums = statistics.power_sums[int(has_other_scale)]
        # A platform shifts all of its samples, so an offset that only a few atypical subjects have does not count.
        n_shifted = min(MIN_SHIFTED_SAMPLES, math.ceil(MIN_SHIFTED_FRACTION * len(misfits)))
        misfit_bounds = np.sort(misfits, axis=0)[-n_shifted]
        n_observed, mean, variance = compute_moments(power_sums)
        variance *= n_observed / np.maximum(n_observed - 1, 1)
        shifts = [Shift(is_significant=False, size=0.0)]
        if not n_observed.any():
            return shifts[0]

        noise = self.noise_variance
        is_observed = n_observed > 0
        for weighting, misfit_bound in zip(self._gene_weightings, misfit_bounds, strict=True):
            weights = weighting * is_observed / (weighting @ is_observed)
            margin = _compute_sampling_margin(1 / (weights @ weights))
            squared_shift = min((SD_PER_MEAN_ABSOLUTE * weights @ np.abs(mean)) ** 2, misfit_bound)
            sampling_variance = (weights @ np.sqrt(variance / np.maximum(n_observed, 1))) ** 2
            threshold = np.sqrt(margin) * (SUBGROUP_VARIANCE + noise / 2)
            threshold += margin**2 * (sampling_variance + 1 / self._n_training_subjects)
            if has_other_scale:
                threshold += margin * max(noise, 1) / (weights @ n_observed) ** 2
            else:
                # Samples that differ less than subjects do may be replicates of one subject, unless they are outliers.
                independence = min((weights @ np.sqrt(variance)) ** 2 / noise, 1)
                effective_subjects = 1 + (weights @ n_observed - 1) * max(independence, statistics.is_outlier.mean())
                threshold += margin * max(noise, 1) * SINGLE_SUBJECT_VARIANCE / effective_subjects**2
            shifts.append(Shift(is_significant=bool(squared_shift > threshold), size=float(np.sqrt(squared_shift))))
        return max(shifts)


def _compute_sampling_margin(n_genes: np.ndarray) -> FloatArray:
    """Compute the ratio of a mean of `n_genes` absolute residuals to its expectation, at three standard errors."""
    return 1 + 3 * ABSOLUTE_VALUE_CV / np.sqrt(n_genes)


def _select_tested_genes(importance: FloatArray, is_measured: BoolArray) -> IndexArray:
    """Select the most important of the measured genes, and as many again that are evenly spaced among the rest."""
    half = MAX_TESTED_GENES // 2
    ranked = np.flatnonzero(is_measured)[np.argsort(-importance[is_measured], kind="stable")]
    remaining = np.sort(ranked[half:])
    positions = np.linspace(0, len(remaining) - 1, min(len(remaining), half)).astype(int)
    return np.sort(np.append(ranked[:half], remaining[positions]))


def compute_misfit(residuals: FloatArray, clip: float = RESIDUAL_CLIP) -> FloatArray:
    """Compute a robust mean squared residual per sample. It is below 1 for most samples of the training platform."""
    means = compute_row_means(np.minimum(np.abs(residuals), clip))
    return (SD_PER_MEAN_ABSOLUTE * means) ** 2 + 1e-12
