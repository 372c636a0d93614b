"""The rank-based inverse normal transform, under which each value stands for an interval of a latent Gaussian."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.chunks import make_slices
from hostfactor._data.values import compute_row_means

# The empirical distribution of a feature with more distinct values is represented by this many of them.
MAX_KNOTS = 255
# Ordinal features have at most this many values in common, such as 0 and 1, or −2 to 2.
MAX_ORDINAL_LEVELS = 10
# Ties are frequent if the normal scores retain less than this fraction of the latent variance.
MIN_RETAINED_VARIANCE = 0.9
# The binary search processes this many values and knots at a time, so that both stay in the CPU cache.
SEARCH_BATCH_VALUES = 40_000
# `detect_ordinal` needs this many samples, and examines at most this many features.
MIN_DETECTION_SAMPLES = 12
MAX_DETECTION_FEATURES = 300
# Integers from 0 that decay in frequency and exceed this value are counts, not grades.
MAX_GRADE = 4


@dataclass(frozen=True)
class RankTransform:
    """The empirical distribution of each feature. A new value outside the training range is clipped to it.

    Attributes
    ----------
    knots : array of shape (L, P)
        Training values in ascending order, padded with infinity.
    cdf : array of shape (2L, P)
        Row 2i is the fraction of the training values below knot i, and row 2i + 1 the fraction at or below it.
    """

    knots: FloatArray
    cdf: FloatArray

    @classmethod
    def fit(cls, values: FloatArray) -> RankTransform:
        n_samples, n_features = values.shape
        sorted_values = np.sort(values, axis=0)
        n_observed = np.maximum(np.sum(~np.isnan(values), axis=0), 1)

        # Mark the first and last row of each run of tied values, and count the values below and up to each run.
        rows = np.arange(n_samples)[:, None]
        is_run_start = np.vstack([~np.isnan(sorted_values[:1]), sorted_values[1:] > sorted_values[:-1]])
        is_run_end = np.vstack([is_run_start[1:], np.zeros(n_features, bool)]) | (rows == n_observed - 1)
        n_below = np.maximum.accumulate(np.where(is_run_start, rows, 0), axis=0)
        n_at_or_below = np.minimum.accumulate(np.where(is_run_end, rows + 1, n_samples)[::-1], axis=0)[::-1]

        is_knot = _select_knots(is_run_start, n_below, n_observed)
        knot_rows, features = np.nonzero(is_knot)
        knot_indices = np.cumsum(is_knot, axis=0)[knot_rows, features] - 1
        knots = np.full((knot_indices.max(initial=0) + 1, n_features), np.inf)
        knots[knot_indices, features] = sorted_values[knot_rows, features]
        cdf = np.ones((2 * len(knots), n_features), np.float32)
        cdf[2 * knot_indices, features] = n_below[knot_rows, features] / n_observed[features]
        cdf[2 * knot_indices + 1, features] = n_at_or_below[knot_rows, features] / n_observed[features]
        return cls(knots, cdf)

    @property
    def is_ordinal(self) -> bool:
        """Whether the features are binary calls or grades, which mean the same in every laboratory."""
        if not self.knots.size:
            return True
        return bool(np.median(np.isfinite(self.knots).sum(axis=0)) <= MAX_ORDINAL_LEVELS)

    @property
    def has_many_ties(self) -> bool:
        """Whether ties are so frequent that the normal scores lose much of the latent variance."""
        if not self.knots.size:
            return False
        score_variances = np.sum(np.diff(self.cdf, axis=0) * self._interval_means**2, axis=0)
        return bool(np.mean(score_variances) < MIN_RETAINED_VARIANCE)

    @cached_property
    def bounds(self) -> FloatArray:
        """The `cdf` as normal quantiles. Interval 2i is that of knot i, and 2i + 1 lies between knots i and i + 1."""
        from scipy.special import ndtri

        return ndtri(self.cdf.astype(float))

    @property
    def mode_fractions(self) -> FloatArray:
        """Per feature, the fraction of the training samples that have its most common value."""
        return np.diff(self.cdf, axis=0)[::2].max(axis=0)

    def select_features(self, indices: IndexArray) -> RankTransform:
        return RankTransform(self.knots[:, indices], self.cdf[:, indices])

    def transform(self, values: FloatArray) -> FloatArray:
        """Compute normal scores, which are the means of the values' latent intervals. NaN is preserved."""
        n_features = values.shape[1]
        flat_indices = self.find_intervals(values) * n_features + np.arange(n_features)
        scores = self._interval_means.take(flat_indices).astype(values.dtype)
        scores[np.isnan(values)] = np.nan
        return scores

    def inverse_transform(self, latent: FloatArray) -> FloatArray:
        """Map each latent value to the knot whose interval is nearest. NaN is preserved."""
        knot_indices = np.zeros(latent.shape, np.intp)
        for threshold in self._thresholds:
            knot_indices += latent > threshold
        return np.where(np.isnan(latent), np.nan, np.take_along_axis(self.knots, knot_indices, axis=0))

    def compute_expected_values(self, mean: FloatArray, sd: FloatArray) -> FloatArray:
        """Compute the expectation of `inverse_transform` for Gaussian latent values."""
        from scipy.special import ndtr

        finite_knots = np.where(np.isfinite(self.knots), self.knots, np.nan)
        increments = np.nan_to_num(np.diff(finite_knots, axis=0))
        expected = self.knots[0] + 0 * mean  # Has the shape and the NaNs of `mean`.
        for increment, threshold in zip(increments, self._thresholds, strict=True):
            expected += increment * ndtr((mean - threshold) / sd)
        return expected

    def compute_log_width(self, values: FloatArray) -> FloatArray:
        """Compute each sample's mean log width of the range of values that have the same score as its values.

        The width is about one training sd, or the distance from the median for a value far beyond the knots.
        """
        lower, median, upper = self.inverse_transform(np.outer([-1, 0, 1], np.ones(self.knots.shape[1])))
        robust_sd = np.maximum(upper - lower, 1e-30) / 2
        log_widths = np.log(np.maximum(np.abs(values - median), robust_sd))
        return compute_row_means(log_widths)

    def find_intervals(self, values: FloatArray) -> IndexArray:
        """Find the index of each value's latent interval, as `bounds` numbers them."""
        n_samples, n_features = values.shape
        batch_features = max(SEARCH_BATCH_VALUES // (n_samples + len(self.knots)), 1)
        intervals = np.empty(values.shape, np.intp)
        for columns in make_slices(n_features, batch_features):
            batch = np.ascontiguousarray(values[:, columns])
            intervals[:, columns] = _search_intervals(self._search_table[columns], batch)
        return intervals

    @cached_property
    def _interval_means(self) -> FloatArray:
        """The mean of the standard normal distribution truncated to each interval, or the bound of an empty one."""
        probabilities = np.diff(self.cdf.astype(float), axis=0)
        density_drops = -np.diff(np.exp(-(self.bounds**2) / 2), axis=0) / np.sqrt(2 * np.pi)
        return np.divide(density_drops, probabilities, out=self.bounds[1:].clip(-9, 9), where=probabilities > 0)

    @property
    def _thresholds(self) -> FloatArray:
        """The latent midpoints between the intervals of consecutive knots."""
        return (self.bounds[1:-1:2] + self.bounds[2::2]) / 2

    @cached_property
    def _search_table(self) -> FloatArray:
        """The knots with one row per feature, padded with NaN to a power of two."""
        n_knots, n_features = self.knots.shape
        table = np.full((n_features, 2 ** n_knots.bit_length()), np.nan)
        table[:, :n_knots] = np.where(np.isfinite(self.knots), self.knots, np.nan).T
        return table


def _select_knots(is_run_start: BoolArray, n_below: IndexArray, n_observed: IndexArray) -> BoolArray:
    """Mark every distinct value as a knot, or `MAX_KNOTS` of them at evenly spaced normal quantiles."""
    from scipy.special import ndtr, ndtri

    is_knot = is_run_start.copy()
    thinned_features = np.flatnonzero(is_run_start.sum(axis=0) > MAX_KNOTS)
    if thinned_features.size:
        counts = n_observed[thinned_features]
        probabilities = ndtr(np.linspace(-1, 1, MAX_KNOTS)[:, None] * ndtri(1 - 0.5 / counts))
        run_starts = n_below[(probabilities * counts).astype(int), thinned_features]
        is_knot[:, thinned_features] = False
        is_knot[run_starts, thinned_features] = True
    return is_knot


def _search_intervals(table: FloatArray, values: FloatArray) -> IndexArray:
    """Find the intervals by a branchless binary search that is vectorized over all samples and features."""
    flat_knots = table.ravel()
    row_starts = np.arange(0, table.size, table.shape[1])
    positions = np.tile(row_starts, (len(values), 1))
    step = table.shape[1] // 2
    while step:
        positions += step * (flat_knots[step:].take(positions) <= values)
        step //= 2

    intervals = 2 * (positions - row_starts)
    lower_knots = flat_knots.take(positions)
    upper_knots = flat_knots[1:].take(positions)
    is_between = (values > lower_knots) & (values < upper_knots)
    if is_between.any():
        is_above_lower = is_between & ~_is_equal_in_float32(values, lower_knots)
        intervals += is_above_lower * (1 + _is_equal_in_float32(values, upper_knots))
    return intervals


def _is_equal_in_float32(values: FloatArray, knots: FloatArray) -> BoolArray:
    """Compare allowing for either operand having been rounded to float32, as the file readers do."""
    with np.errstate(over="ignore"):
        return (values == knots.astype(np.float32)) | (values.astype(np.float32) == knots)


def detect_ordinal(values: FloatArray) -> bool:
    """Detect whether most features are binary or graded."""
    if len(values) < MIN_DETECTION_SAMPLES:
        return False
    values = values[:, :: values.shape[1] // MAX_DETECTION_FEATURES + 1]
    sorted_values = np.sort(values, axis=0)
    has_few_levels = np.sum(sorted_values[1:] > sorted_values[:-1], axis=0) < MAX_ORDINAL_LEVELS
    is_varying = np.fmax.reduce(values) > np.fmin.reduce(values)
    levels = np.unique(values[:, has_few_levels & is_varying])
    levels = levels[~np.isnan(levels)]
    if not 2 <= len(levels) <= MAX_ORDINAL_LEVELS or has_few_levels.mean() <= 1 / 2:
        return False
    # Counts of low depth have few distinct values too, but their frequencies decay from zero.
    frequencies = [np.sum(values == level) for level in range(MAX_GRADE + 2)]
    is_count_like = levels[0] == 0 and frequencies[-1] > 0 and min(frequencies[:2]) > max(frequencies[2:])
    return not is_count_like


def compute_shared_variance(scores: FloatArray) -> FloatArray:
    """Compute each feature's sum of squares in the leading principal components.

    It replaces the variance in feature selection, since all ranked features have the same variance.
    """
    scores = np.nan_to_num(scores).astype(np.float32)
    n_components = max(len(scores) // 10, 2)
    _, eigenvectors = np.linalg.eigh((scores @ scores.T).astype(float))
    components = eigenvectors[:, -n_components:].T.astype(np.float32)
    return np.sum((components @ scores) ** 2, axis=0)


class RankLevels(NamedTuple):
    """The order of the training samples in each of R ranked features, which is all that the rank likelihood observes.

    In these columns, the standardized matrix is (normal score − mean) / `sd` − `offset`.
    """

    columns: IndexArray  # R
    levels: IndexArray  # N x R, from `compute_dense_ranks`.
    offset: FloatArray  # N x R: the covariate effects.
    sd: FloatArray  # R


def compute_dense_ranks(values: FloatArray) -> IndexArray:
    """Rank each column: 0 for its lowest value, 1 for the next distinct value and so on, and −1 for NaN."""
    order = np.argsort(values, axis=0)
    sorted_values = np.take_along_axis(values, order, axis=0)
    is_new_level = np.diff(sorted_values, axis=0, prepend=sorted_values[:1]) > 0
    ranks = np.empty(values.shape, np.intp)
    np.put_along_axis(ranks, order, np.cumsum(is_new_level, axis=0), axis=0)
    return np.where(np.isnan(values), -1, ranks)
