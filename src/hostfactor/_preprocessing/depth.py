"""Detection of a shift that all genes of a sample share, and the test of whether it follows an outcome."""

from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.values import compute_moments, compute_power_sums, compute_row_medians
from hostfactor._preprocessing.quality_control import MIN_GENES_FOR_DETECTION, MIN_SAMPLES

# All genes share a shift if subtracting it lowers the variance of this fraction of them. The shift is uniform if as
# many have a slope on it within `SLOPE_TOLERANCE` of 1, or within two standard errors.
MIN_STABILIZED_FRACTION = 2 / 3
SLOPE_TOLERANCE = 0.25
# No biological effect moves this fraction of all genes of a genome in one direction.
GENOME_WIDE_STABILIZED_FRACTION = 0.8


class DepthEvidence(NamedTuple):
    """What is known, apart from the values, about whether a shift of all genes of a panel is depth."""

    targets: FloatArray | None = None  # N x T, for the samples of the subsample.
    is_expected: bool = False  # Whether the training data of the model that is being aligned had a size factor.


class SharedShift(NamedTuple):
    """A per-sample shift of the logs of nearly all genes, which is either depth or a biological effect."""

    is_uniform: bool  # Whether it multiplies every gene by the same factor, as depth does.
    is_beyond_biology: bool  # Whether it must be depth if the genes are genome-wide.
    columns: IndexArray  # The genes that were tested.
    mean_logs: FloatArray  # Per tested gene.
    residual_variances: FloatArray  # Per tested gene, after the shift is subtracted.


def detect_shared_shift(logs: FloatArray) -> SharedShift | None:
    """Detect a per-sample shift of nearly all genes. `logs` is NaN where a value is too low to follow the depth."""
    n_observed, mean_logs, variances = compute_moments(compute_power_sums(logs))
    candidates = np.flatnonzero((n_observed >= max(MIN_SAMPLES, len(logs) / 2)) & (variances > 1e-10))
    if len(candidates) < max(MIN_GENES_FOR_DETECTION, logs.shape[1] / 4):
        return None

    # Cross-fitting: even genes are regressed on the median of the odd genes and vice versa, so that a gene's own noise
    # does not bias its slope.
    halves = [candidates[0::2], candidates[1::2]]
    centered_halves = [logs.take(half, axis=1) - mean_logs[half].astype(logs.dtype) for half in halves]
    half_medians = [compute_row_medians(centered) for centered in centered_halves]
    cross_products = np.zeros(logs.shape[1])
    size_squares = np.zeros(logs.shape[1])
    for half, centered, log_sizes in zip(halves, centered_halves, half_medians[::-1], strict=True):
        missing_mask = np.isnan(centered)
        centered[missing_mask] = 0
        cross_products[half] = log_sizes @ centered
        size_squares[half] = log_sizes**2 @ ~missing_mask
    cross_products = cross_products[candidates]
    size_squares = np.maximum(size_squares[candidates], 1e-30)
    slopes = cross_products / size_squares
    # Subtracting the shift lowers the variance of a gene whose slope exceeds 1/2.
    stabilized_fraction = float(np.mean(slopes > 1 / 2))
    if stabilized_fraction < MIN_STABILIZED_FRACTION:
        return None

    n_observed = n_observed[candidates]
    squares = n_observed * variances[candidates]
    standard_errors = np.sqrt(np.maximum(squares - slopes * cross_products, 0) / (n_observed - 2) / size_squares)
    has_unit_slope = np.abs(slopes - 1) < np.maximum(SLOPE_TOLERANCE, 2 * standard_errors)
    is_uniform = bool(np.mean(has_unit_slope) >= MIN_STABILIZED_FRACTION)
    return SharedShift(
        is_uniform=is_uniform,
        is_beyond_biology=is_uniform or stabilized_fraction >= GENOME_WIDE_STABILIZED_FRACTION,
        columns=candidates,
        mean_logs=mean_logs[candidates],
        residual_variances=np.maximum(squares - 2 * cross_products + size_squares, 0) / n_observed,
    )


def compute_shared_effect_p_value(logs: FloatArray, targets: FloatArray) -> float:
    """Test whether nearly all genes rise or fall with any column of `targets`, with a Bonferroni correction."""
    return min((targets.shape[1] * _compute_task_p_value(logs, target) for target in targets.T), default=1.0)


def _compute_task_p_value(logs: FloatArray, target: FloatArray) -> float:
    """Apply a t-test to the effect of `target` that `MIN_STABILIZED_FRACTION` of the genes have at least.

    A minority of genes with large effects moves each sample's total and median, but hardly this quantile.
    """
    from scipy.special import betainc

    is_labeled = ~np.isnan(target)
    if is_labeled.sum() < MIN_SAMPLES or not np.ptp(target[is_labeled]):
        return 1.0
    target = target[is_labeled] - target[is_labeled].mean()
    moments = compute_moments(compute_power_sums(logs[is_labeled]))
    centered = (logs[is_labeled] - moments.mean)[:, moments.variance > 0]
    if not centered.size:
        return 1.0
    slopes = target @ np.nan_to_num(centered) / (target @ target)
    shared_slope = np.clip(0, *np.quantile(slopes, [1 - MIN_STABILIZED_FRACTION, MIN_STABILIZED_FRACTION]))
    if not shared_slope:
        return 1.0
    log_sizes = shared_slope * target + compute_row_medians(centered - np.outer(target, slopes))
    unexplained_fraction = max(1 - np.corrcoef(log_sizes, target)[0, 1] ** 2, 0)
    return float(betainc(len(target) / 2 - 1, 1 / 2, unexplained_fraction))
