"""Gibbs sampling of the latent values of the extended rank likelihood (Hoff 2007), one feature at a time.

The latent values are normal, and only their order is observed. They replace the view's columns of X in a sweep.

Among N distinct values, each is confined to an interval of about 1/N by its neighbors, so single-site draws would need
N² sweeps to move them all. They are therefore also shifted and scaled together, by the generalized Gibbs (group) moves
of Liu and Sabatti (2000).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._compilation import compile_kernel, compile_subroutine
from hostfactor._data.operator import DataOperator
from hostfactor._data.view import ViewLayout
from hostfactor._preprocessing.ranks import RankLevels

# The covariates' effect on a latent value is a multiple of their effect on the normal scores. The multiplier has a
# normal prior with this standard deviation.
OFFSET_MULTIPLIER_SD = 3.0
# The number of Metropolis steps in each scaling of one tail.
N_TAIL_SCALING_STEPS = 3


@dataclass
class LatentState:
    """The current latent values of one view."""

    values: FloatArray  # P x the samples that have the view, float32: without the covariates' effect
    offset_multipliers: FloatArray  # P: that effect, as a multiple of the effect on the normal scores


class NormalScoreRegression(NamedTuple):
    """The regression of each feature's normal scores on its latent values. A saved model takes normal scores."""

    intercept: FloatArray
    slope: FloatArray
    residual_variance: FloatArray


class SampleOrder(NamedTuple):
    """The samples of each feature in ascending order of value, followed by those whose value is missing."""

    samples: IndexArray  # P x N
    is_level_start: BoolArray  # P x N: whether the value exceeds the previous one
    n_observed: IndexArray  # P

    @classmethod
    def from_levels(cls, levels: IndexArray) -> SampleOrder:
        """Sort P x N `levels`, in which −1 marks a missing value."""
        samples = np.argsort(np.where(levels < 0, levels.shape[1], levels), axis=1, kind="stable")
        is_level_start = np.diff(np.take_along_axis(levels, samples, axis=1), prepend=-1) > 0
        return cls(samples.astype(np.int32, "C"), np.ascontiguousarray(is_level_start), np.sum(levels >= 0, axis=1))


class RankView:
    """One view under the rank likelihood.

    Ranks have no scale, so each feature's noise precision is fixed at a value that gives its latent values a variance
    of about 1. All arguments except `view_index` cover all views.
    """

    def __init__(
        self,
        view_index: int,
        *,
        layout: ViewLayout,
        operator: DataOperator,
        rank_levels: RankLevels,
        sample_weights: FloatArray,
        precision: FloatArray,
    ) -> None:
        self.view_index = view_index
        self.genes = layout.view_slices[view_index]
        self.precision = precision[self.genes].astype(float)
        self._rows = np.flatnonzero(layout.presence[:, view_index])
        self._root_weights = np.sqrt(sample_weights[self._rows])

        gene_indices = np.r_[self.genes]
        is_in_view = np.isin(rank_levels.columns, gene_indices)
        levels = rank_levels.levels[:, is_in_view][self._rows].T
        self._order = SampleOrder.from_levels(levels)
        self._offset = rank_levels.offset[:, is_in_view][self._rows].T.astype(np.float32, "C")
        self._normal_scores = operator.take_columns(gene_indices)[self._rows].T.astype(np.float32, "C")

        # The weighted moments of the normal scores, over the observed values.
        weights = (levels >= 0) * sample_weights[self._rows]
        self._mean_weights = (weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)).astype(np.float32, "C")
        self._mean = np.einsum("pn,pn->p", self._mean_weights, self._normal_scores)
        self._covariance_weights = self._mean_weights * (self._normal_scores - self._mean[:, None])
        self._variance = np.einsum("pn,pn->p", self._covariance_weights, self._normal_scores)

    def initialize_state(self) -> LatentState:
        """Start the latent values at the normal scores."""
        return LatentState(self._normal_scores.copy(), np.ones(len(self._normal_scores)))

    def update_state(
        self,
        latent: LatentState,
        scores: FloatArray,
        loadings: FloatArray,
        prior_variance: FloatArray,
        rng: np.random.Generator,
    ) -> None:
        """Overwrite `latent`, and the view's `loadings`, which are scaled with it and have `prior_variance`."""
        scale_factors = draw_latent_values(
            latent.values,
            latent.offset_multipliers,
            loadings.T @ scores[self._rows].T.astype(np.float32),
            self._offset,
            self._order,
            self._root_weights,
            self.precision,
            len(loadings),
            np.sum(loadings**2 / prior_variance, axis=0),
            rng,
        )
        loadings *= scale_factors.astype(np.float32)

    def compute_cross_products(self, latent: LatentState, weighted_scores: FloatArray) -> FloatArray:
        """Compute the K x P matrix SᵀX, where X is the latent values with rows multiplied by the root weights."""
        return (weighted_scores[self._rows].T * self._root_weights).astype(np.float32) @ latent.values.T

    def project_samples(self, latent: LatentState, feature_weights: FloatArray, n_samples: int) -> FloatArray:
        """Compute X `feature_weights`ᵀ for the same X. Samples that lack the view get 0."""
        projections = np.zeros((n_samples, len(feature_weights)))
        projections[self._rows] = (feature_weights @ latent.values * self._root_weights).T
        return projections

    def sum_feature_squares(self, latent: LatentState) -> FloatArray:
        """Compute each feature's sum of squares in the same X."""
        return np.square(latent.values) @ np.square(self._root_weights).astype(np.float32)

    def regress_normal_scores(self, latent: LatentState) -> NormalScoreRegression:
        """Regress each feature's normal scores on its latent values, by weighted least squares."""
        mean = np.einsum("pn,pn->p", self._mean_weights, latent.values)
        covariance = np.einsum("pn,pn->p", self._covariance_weights, latent.values)
        variance = np.einsum("pn,pn,pn->p", self._mean_weights, latent.values, latent.values) - mean**2
        slope = covariance / np.maximum(variance, np.float32(1e-12))
        residual_variance = np.maximum(self._variance - slope * covariance, 1e-6)
        return NormalScoreRegression(self._mean - slope * mean, slope, residual_variance)


@compile_kernel(nogil=True, error_model="numpy")
def draw_latent_values(
    latent: FloatArray,
    offset_multipliers: FloatArray,
    fitted: FloatArray,
    offset: FloatArray,
    order: SampleOrder,
    root_weights: FloatArray,
    precision: FloatArray,
    n_factors: int,
    loading_squares: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    """Overwrite the P x N `latent` values and `offset_multipliers`, and return a scale factor per feature.

    The caller must multiply each feature's loadings by its scale factor. The observed order applies to `latent` +
    multiplier × `offset`, and `latent` is normal with mean `fitted`. `loading_squares` is each feature's sum of squared
    loadings, in units of their prior standard deviations.
    """
    scale_factors = np.ones(len(latent))
    buffer = np.ones((6, latent.shape[1]))
    for p in range(len(latent)):
        n_observed = order.n_observed[p]
        samples = order.samples[p]
        root_precision = np.sqrt(precision[p])
        # These hold the observed samples in ascending order.
        values = buffer[0][:n_observed]
        means = buffer[1][:n_observed]
        inverse_sds = buffer[2][:n_observed]
        offsets = buffer[3][:n_observed]
        residuals = buffer[4][:n_observed]
        ones = buffer[5][:n_observed]
        for rank in range(n_observed):
            n = samples[rank]
            offsets[rank] = offset[p, n]
            inverse_sds[rank] = root_precision * root_weights[n]
            values[rank] = latent[p, n] + offset_multipliers[p] * offsets[rank]
            means[rank] = fitted[p, n] + offset_multipliers[p] * offsets[rank]

        _draw_within_bounds(values, means, inverse_sds, order.is_level_start[p], rng)
        _scale_tails(values, means, inverse_sds, order.is_level_start[p], rng)
        for rank in range(n_observed):
            residuals[rank] = values[rank] - means[rank]
        if n_observed:
            _redraw_coefficient(residuals, ones, inverse_sds, 0.0, 0.0, rng)  # shifts all values
        offset_multipliers[p] += _redraw_coefficient(
            residuals, offsets, inverse_sds, offset_multipliers[p], OFFSET_MULTIPLIER_SD**-2, rng
        )

        # Scale the values, the loadings and the multiplier together, and draw the missing values.
        square_sum = loading_squares[p] + (offset_multipliers[p] / OFFSET_MULTIPLIER_SD) ** 2
        for rank in range(n_observed):
            square_sum += (residuals[rank] * inverse_sds[rank]) ** 2
        scale_factors[p] = np.sqrt(rng.chisquare(n_observed + n_factors + 1) / square_sum)
        offset_multipliers[p] *= scale_factors[p]
        for rank, n in enumerate(samples):
            if rank < n_observed:
                noise = scale_factors[p] * residuals[rank]
            else:
                noise = rng.standard_normal() / (root_precision * root_weights[n])
            latent[p, n] = scale_factors[p] * fitted[p, n] + noise
    return scale_factors


@compile_subroutine(error_model="numpy")
def draw_truncated_normal(lower: float, upper: float, rng: np.random.Generator) -> float:
    """Draw a truncated standard normal variate, by rejection from a uniform, exponential or normal (Robert 1995)."""
    sign = 1.0
    if lower < -upper:
        sign = -1.0
        reflected_lower = -upper
        upper = -lower
        lower = reflected_lower
    mode = max(lower, 0.0)
    if upper * upper - mode * mode < 2:
        while True:
            x = lower + (upper - lower) * rng.random()
            log_density_drop = (x * x - mode * mode) / 2
            uniform = rng.random()
            if uniform < 1 - log_density_drop or uniform < np.exp(-log_density_drop):
                return sign * x
    if lower > 0.3:
        rate = (lower + np.sqrt(lower * lower + 4)) / 2
        while True:
            x = lower + rng.standard_exponential() / rate
            if x <= upper and (x - rate) ** 2 < 2 * rng.standard_exponential():
                return sign * x
    while True:
        x = rng.standard_normal()
        if lower > 0:
            x = abs(x)
        if lower <= x <= upper:
            return sign * x


@compile_subroutine(error_model="numpy")
def _draw_within_bounds(
    values: FloatArray, means: FloatArray, inverse_sds: FloatArray, is_level_start: BoolArray, rng: np.random.Generator
) -> None:
    """Redraw each value between the maximum of the level below and the minimum of the level above."""
    n_values = len(values)
    level_start = 0
    lower = -np.inf
    while level_start < n_values:
        level_stop = level_start + 1
        while level_stop < n_values and not is_level_start[level_stop]:
            level_stop += 1
        upper = np.inf
        for n in range(level_stop, n_values):
            if n > level_stop and is_level_start[n]:
                break
            upper = min(upper, values[n])

        level_maximum = lower
        for n in range(level_start, level_stop):
            if lower < upper:
                z = draw_truncated_normal((lower - means[n]) * inverse_sds[n], (upper - means[n]) * inverse_sds[n], rng)
                values[n] = means[n] + z / inverse_sds[n]
            else:  # Rounding has made the interval empty.
                values[n] = lower
            level_maximum = max(level_maximum, values[n])
        level_start = level_stop
        lower = level_maximum


@compile_subroutine(error_model="numpy")
def _scale_tails(
    values: FloatArray, means: FloatArray, inverse_sds: FloatArray, is_level_start: BoolArray, rng: np.random.Generator
) -> None:
    """Scale the values from one random level upward, and then the values below another."""
    for is_upper_tail in (True, False):
        split = int(rng.random() * len(values))
        while split > 0 and not is_level_start[split]:
            split -= 1
        if split and is_upper_tail:
            _scale_about_pivot(values[split:], means[split:], inverse_sds[split:], float(values[:split].max()), rng)
        elif split:
            _scale_about_pivot(values[:split], means[:split], inverse_sds[:split], float(values[split:].min()), rng)


@compile_subroutine(fastmath=True, error_model="numpy")
def _scale_about_pivot(
    values: FloatArray, means: FloatArray, inverse_sds: FloatArray, pivot: float, rng: np.random.Generator
) -> None:
    """Multiply the distances of `values` from `pivot`, by Metropolis steps on the log of the multiplier."""
    quadratic = 0.0
    linear = 0.0
    for n in range(len(values)):
        distance = (values[n] - pivot) * inverse_sds[n]
        quadratic += distance * distance
        linear += distance * (means[n] - pivot) * inverse_sds[n]
    if not quadratic > 1e-20:
        return
    # The step size comes from the Hessian at the mode, which does not depend on the current multiplier.
    mode = (linear + np.sqrt(linear**2 + 4 * quadratic * len(values))) / (2 * quadratic)
    multiplier = 1.0
    for _ in range(N_TAIL_SCALING_STEPS):
        step = 2.4 * rng.standard_normal() / np.sqrt(quadratic * mode**2 + len(values))
        proposal = multiplier * np.exp(step)
        log_ratio = len(values) * step + (proposal - multiplier) * (linear - quadratic * (proposal + multiplier) / 2)
        if log_ratio > -rng.standard_exponential():
            multiplier = proposal
    for n in range(len(values)):
        values[n] = pivot + multiplier * (values[n] - pivot)


@compile_subroutine(fastmath=True, error_model="numpy")
def _redraw_coefficient(
    residuals: FloatArray,
    regressor: FloatArray,
    inverse_sds: FloatArray,
    coefficient: float,
    prior_precision: float,
    rng: np.random.Generator,
) -> float:
    """Redraw the coefficient of `regressor`, update `residuals`, and return the change in the coefficient."""
    precision = prior_precision
    gradient = -prior_precision * coefficient
    for n in range(len(residuals)):
        precision += (regressor[n] * inverse_sds[n]) ** 2
        gradient += regressor[n] * residuals[n] * inverse_sds[n] ** 2
    change = gradient / precision + rng.standard_normal() / np.sqrt(precision)
    for n in range(len(residuals)):
        residuals[n] -= change * regressor[n]
    return change
