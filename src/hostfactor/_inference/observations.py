"""Observation models of the features: Gaussian noise, or the rank likelihood for values with many ties.

The normal scores of binary calls and ordinal grades are nonlinear in the factors, and a linear model would add a
factor for each nonlinearity. So a small ordinal probit factor model is fitted first, by adding components for as long
as its residuals have significant ones. The variational fit then reads its working response, as in iteratively
reweighted least squares, which is linear in the factors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray, get_namespace, is_device_array, to_device, to_host
from hostfactor._compilation import compile_kernel
from hostfactor._data.operator import DataOperator
from hostfactor._data.view import expand_to_features
from hostfactor._inference.initialization import compute_principal_components
from hostfactor._inference.rotation import fit_varimax_rotation
from hostfactor._model.posterior import FactorPosterior
from hostfactor._preprocessing.preprocessor import TrainingData
from hostfactor._settings import Hyperparameters

# Each round adds one in this many of the significant components, because the weaker ones may be nonlinear functions of
# the stronger ones.
COMPONENTS_PER_NEW_FACTOR = 3
MAX_PROBIT_ROUNDS = 8
MAX_PROBIT_FACTORS = 60
# The number of Newton steps after each round, and their step length.
N_NEWTON_STEPS = 6
NEWTON_DAMPING = 0.7
# The factors explain at most this fraction of a feature's latent variance.
MAX_EXPLAINED_FRACTION = 0.9

# A product of this many terms fits in float64 while the signal-to-noise ratio of each loading is below 4e9.
LOG_PRODUCT_LENGTH = 32

# The normal distribution function and density are tabulated out to TABLE_LIMIT standard deviations.
TABLE_LIMIT = 7
TABLE_POINTS_PER_SD = 256
# An interval narrower than this many standard deviations is treated as its midpoint.
MIN_INTERVAL_WIDTH = 0.05
# This bound stands for infinity.
MAX_BOUND = 4 * TABLE_LIMIT

_GRID = np.arange(-TABLE_LIMIT * TABLE_POINTS_PER_SD, TABLE_LIMIT * TABLE_POINTS_PER_SD + 2) / TABLE_POINTS_PER_SD
_NORMAL_TABLE = np.array(
    [[math.erfc(-x / math.sqrt(2)) / 2, math.exp(-x * x / 2) / math.sqrt(2 * math.pi)] for x in _GRID]
)


class ObservationModel(Protocol):
    """The likelihood of the features given the factors, as variational inference uses it."""

    def compute_working_response(self, data: TrainingData, operator: DataOperator) -> DataOperator:
        """Return the matrix that the factors are fitted to. `operator` is that of `data`, held in memory."""
        ...

    def update_noise(self, residual_squares: FloatArray, n_observed: FloatArray) -> tuple[FloatArray, float]:
        """Return each feature's expected noise precision, and the features' term of the evidence lower bound."""
        ...

    def compute_noise_absorption(
        self, loadings: FloatArray, precision: FloatArray, n_present: FloatArray, views: Sequence[slice]
    ) -> FloatArray:
        """Compute, V x K, the log likelihood that a larger noise variance would recover if a factor were removed.

        `n_present` is the number of samples that have each view.
        """
        ...

    def adjust_posterior(self, posterior: FactorPosterior, views: Sequence[slice]) -> FactorPosterior:
        """Convert a posterior for the working response into one for the values from which new samples are scored."""
        ...


@dataclass(frozen=True)
class GaussianObservations:
    """The `ObservationModel` with Gaussian noise, whose precision ψ has a gamma prior for each feature."""

    hyperparameters: Hyperparameters

    def compute_working_response(self, data: TrainingData, operator: DataOperator) -> DataOperator:
        return operator

    def update_noise(self, residual_squares: FloatArray, n_observed: FloatArray) -> tuple[FloatArray, float]:
        """Return E[ψ], and the expected log likelihood minus the KL divergence of ψ, up to a constant.

        Given ψ, a missing value is Gaussian around its fitted mean, so it changes neither the shape nor the rate.
        """
        shape = self.hyperparameters.noise_shape + n_observed / 2
        rate = self.hyperparameters.noise_rate + np.maximum(residual_squares, 0) / 2
        bound = float(np.sum(shape * (np.log(shape / rate) - 1 - math.log(2 * math.pi))))
        return shape / rate, bound

    def compute_noise_absorption(
        self, loadings: FloatArray, precision: FloatArray, n_present: FloatArray, views: Sequence[slice]
    ) -> FloatArray:
        shape = self.hyperparameters.noise_shape + n_present / 2
        feature_weights = precision * expand_to_features(n_present / (2 * shape), views)
        # The relative increase x of the gamma rate costs shape × log(1 + x) instead of shape × x.
        weights = to_device(feature_weights.astype(np.float32), like=loadings)
        sum_gaps = _sum_log_gaps if is_device_array(loadings) else _sum_log_gaps_compiled
        return shape[:, None] * np.array([sum_gaps(loadings, weights, view.start, view.stop) for view in views])

    def adjust_posterior(self, posterior: FactorPosterior, views: Sequence[slice]) -> FactorPosterior:
        return posterior


@dataclass(frozen=True)
class RankObservations(GaussianObservations):
    """The `ObservationModel` that approximates the rank likelihood, in the views that have many ties."""

    has_many_ties: BoolArray  # One per view.

    def compute_working_response(self, data: TrainingData, operator: DataOperator) -> DataOperator:
        """Replace the normal scores of the tied views by the working response of an ordinal probit factor model."""
        view_slices, presence = operator.layout
        ranks = data.compute_rank_levels()
        tied_features = np.flatnonzero(expand_to_features(self.has_many_ties, view_slices))
        response = np.zeros((operator.n_samples, len(tied_features)), np.float32)
        for view_index in np.flatnonzero(self.has_many_ties):
            rows = np.flatnonzero(presence[:, view_index])
            if not rows.size:
                continue
            view = view_slices[view_index]
            view_features = np.arange(view.start, view.stop)
            is_in_view = np.isin(ranks.columns, view_features)
            response_columns = np.flatnonzero(np.isin(tied_features, view_features))
            response[np.ix_(rows, response_columns)] = _compute_probit_response(
                ranks.levels[rows].compress(is_in_view, axis=1),
                ranks.offset[rows].compress(is_in_view, axis=1),
                ranks.sd[is_in_view],
            )
        return operator.map_chunks(lambda chunk, values: chunk.replace_columns(tied_features, values), response)

    def adjust_posterior(self, posterior: FactorPosterior, views: Sequence[slice]) -> FactorPosterior:
        """Substitute the noise precision of the normal scores, which have the working response's loadings."""
        explained_variance = np.sum(posterior.loadings * (posterior.correlation @ posterior.loadings), axis=0)
        noise_variance = np.maximum(1 - explained_variance, 1 - MAX_EXPLAINED_FRACTION)
        is_tied = expand_to_features(self.has_many_ties, views)
        precision = np.where(is_tied, 1 / noise_variance, posterior.precision)
        return replace(posterior, precision=precision.astype(np.float32))


def _sum_log_gaps(loadings: FloatArray, weights: FloatArray, start: int, stop: int) -> FloatArray:
    """Sum x − log(1 + x) over the columns `start` to `stop` of each row, for x = weight × loading²."""
    xp = get_namespace(loadings)
    increases = xp.square(loadings[:, start:stop]) * weights[start:stop]
    return to_host(xp.sum(increases - xp.log1p(increases), axis=1, dtype=xp.float64))


@compile_kernel(fastmath=True, nogil=True, error_model="numpy")
def _sum_log_gaps_compiled(loadings: FloatArray, weights: FloatArray, start: int, stop: int) -> FloatArray:
    """Run `_sum_log_gaps` on the host, with one logarithm per product of `LOG_PRODUCT_LENGTH` terms."""
    sums = np.zeros(len(loadings))
    for k in range(len(loadings)):
        for first in range(start, stop, LOG_PRODUCT_LENGTH):
            row = loadings[k, first : min(first + LOG_PRODUCT_LENGTH, stop)]
            row_weights = weights[first:]
            total = 0.0
            product = 1.0
            for p in range(len(row)):
                increase = np.float64(row[p] * row[p] * row_weights[p])
                total += increase
                product *= 1 + increase
            sums[k] += total - np.log(product)
    return sums


def select_observation_model(data: TrainingData, hyperparameters: Hyperparameters) -> ObservationModel:
    """Choose the observation model. The normal scores of a ranked view with few ties are treated as Gaussian."""
    rank_transforms = [transform.rank_transform for transform in data.preprocessor.view_transforms]
    has_many_ties = np.array([ranks is not None and ranks.has_many_ties for ranks in rank_transforms])
    if has_many_ties.any():
        return RankObservations(hyperparameters, has_many_ties)
    return GaussianObservations(hyperparameters)


def _compute_probit_response(levels: IndexArray, offset: FloatArray, sd: FloatArray) -> FloatArray:
    """Fit an ordinal probit factor model to one view, and compute its working response in the units of X.

    The arguments are as in `RankLevels`: a normal score is `sd` times the sum of a value of X and its `offset`.
    """
    lower, upper = _compute_latent_bounds(levels)
    n_observed = np.sum(levels >= 0, axis=0).clip(1)
    normal_scores, _ = compute_truncated_normal_derivatives(lower, upper, np.zeros_like(lower), np.ones(len(sd)))
    # The regression coefficient of a normal score on its latent value equals the normal score's variance.
    latent_to_x = np.maximum(np.sum(normal_scores**2, axis=0) / n_observed, 1e-3) / sd
    latent_offset = ((offset - offset.mean(axis=0)) / latent_to_x).astype(np.float32)

    model = _ProbitFactorModel(lower, upper, latent_offset)
    for _ in range(MAX_PROBIT_ROUNDS):
        if not model.add_factors():
            break
    mean_information = np.maximum(model.information.sum(axis=0) / n_observed, 0.01)
    response = model.scores @ model.loadings + model.gradient * model.noise_sd / mean_information
    response = latent_to_x * response * (levels >= 0)
    return response - response.sum(axis=0) / n_observed


def _compute_latent_bounds(levels: IndexArray) -> tuple[FloatArray, FloatArray]:
    """Bound each latent value by the normal quantiles of its level's range of ranks. A missing value is unbounded."""
    from scipy.special import ndtri

    n_features = levels.shape[1]
    features = np.arange(n_features)
    # Row 0 of the counts is for the missing values, whose level is -1.
    bins = ((levels + 1) * n_features + features).ravel()
    counts = np.bincount(bins, minlength=(levels.max() + 2) * n_features).reshape(-1, n_features)
    counts[0] = 0
    cumulative_fractions = np.cumsum(counts, axis=0) / counts.sum(axis=0).clip(1)
    cutpoints = ndtri(cumulative_fractions).clip(-MAX_BOUND, MAX_BOUND).astype(np.float32)
    lower = cutpoints[levels.clip(0), features]
    upper = np.where(levels < 0, np.float32(MAX_BOUND), cutpoints[levels + 1, features])
    return np.ascontiguousarray(lower), np.ascontiguousarray(upper)


class _ProbitFactorModel:
    """Latent values with variance 1, modeled as offset + scores @ loadings + noise and observed only as intervals."""

    def __init__(self, lower: FloatArray, upper: FloatArray, offset: FloatArray) -> None:
        n_samples, n_features = lower.shape
        self._lower = lower - offset
        self._upper = upper - offset
        self._total_variance = np.maximum(1 - offset.var(axis=0), 0.1)
        self.scores: FloatArray = np.zeros((n_samples, 0), np.float32)
        self.loadings: FloatArray = np.zeros((0, n_features), np.float32)
        self._update_derivatives()

    def add_factors(self) -> bool:
        """Add the strongest principal components of the residuals, and refit. Returns whether there were any."""
        n_samples, n_features = self.gradient.shape
        n_factors = len(self.loadings)
        max_new_factors = min(n_samples // 4, n_features // 4, MAX_PROBIT_FACTORS) - n_factors
        if max_new_factors < 1:
            return False
        residuals = self.gradient / np.sqrt(np.mean(self.gradient**2, axis=0) + np.float32(1e-6))
        components = compute_principal_components(DataOperator.from_dense(residuals), max_new_factors, n_factors)
        if not components.n_significant:
            return False

        n_new_factors = math.ceil(components.n_significant / COMPONENTS_PER_NEW_FACTOR)
        new_scores = components.scores[:, :n_new_factors].astype(np.float32)
        new_loadings = (
            NEWTON_DAMPING * new_scores.T @ self.gradient * self.noise_sd / (self.information.sum(axis=0) + 1)
        )
        loadings = np.vstack([self.loadings, new_loadings])
        rotation = fit_varimax_rotation(loadings)
        self.scores = np.hstack([self.scores, new_scores]) @ rotation.T
        self.loadings = rotation @ loadings
        self._update_derivatives()
        for _ in range(N_NEWTON_STEPS):
            score_variance = self._update_scores()
            self._update_loadings(score_variance)
        return True

    def _update_scores(self) -> FloatArray:
        """Take a diagonal Newton step in the scores, rescale them to unit second moment, and return their variances."""
        scaled_loadings = self.loadings / self.noise_sd
        variance = 1 / (1 + self.information @ np.square(scaled_loadings).T)
        self.scores += NEWTON_DAMPING * variance * (self.gradient @ scaled_loadings.T - self.scores)
        scale = np.sqrt(np.mean(self.scores**2 + variance, axis=0))
        self.scores /= scale
        self.loadings *= scale[:, None]
        self._update_derivatives()
        return variance / scale**2

    def _update_loadings(self, score_variance: FloatArray) -> None:
        """Take a diagonal Newton step in the loadings, under a normal prior with each factor's empirical variance."""
        prior_precision = 1 / np.maximum(np.mean(self.loadings**2, axis=1, keepdims=True), np.float32(1e-3))
        penalty = prior_precision + score_variance.T @ self.information / self.noise_sd**2
        gradient = self.scores.T @ self.gradient / self.noise_sd - penalty * self.loadings
        information = np.square(self.scores).T @ self.information / self.noise_sd**2 + penalty
        self.loadings += NEWTON_DAMPING * gradient / information
        self._update_derivatives()

    def _update_derivatives(self) -> None:
        """Limit the explained variance, and recompute the noise and the derivatives of the log likelihood."""
        explained_variance = np.sum(self.loadings**2, axis=0) + np.float32(1e-12)
        self.loadings *= np.sqrt(np.minimum(MAX_EXPLAINED_FRACTION * self._total_variance / explained_variance, 1))
        self.noise_sd = np.sqrt(self._total_variance - np.sum(self.loadings**2, axis=0))
        self.gradient, self.information = compute_truncated_normal_derivatives(
            self._lower, self._upper, self.scores @ self.loadings, self.noise_sd
        )


def compute_truncated_normal_derivatives(
    lower: FloatArray, upper: FloatArray, mean: FloatArray, sd: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Differentiate the log probability that a normal value is in [`lower`, `upper`], with respect to mean / sd.

    The gradient equals the shift of the truncated distribution's mean, in standard deviations. The information, or
    negated second derivative, equals the fraction of the variance that the truncation removes. All arrays are N x P
    float32, except that `sd` has one value per column.
    """
    gradient, information = np.empty((2, *mean.shape), np.float32)
    _interpolate_derivatives(lower, upper, mean, (1 / sd).astype(np.float32), _NORMAL_TABLE, gradient, information)
    return gradient, information


@compile_kernel(fastmath=True, nogil=True, error_model="numpy")
def _interpolate_derivatives(
    lower: FloatArray,
    upper: FloatArray,
    mean: FloatArray,
    inverse_sd: FloatArray,
    table: FloatArray,
    gradient: FloatArray,
    information: FloatArray,
) -> None:
    """Fill `gradient` and `information` by linear interpolation in the `table` of the distribution and density."""
    for n in range(mean.shape[0]):
        for p in range(mean.shape[1]):
            lower_z = (lower[n, p] - mean[n, p]) * inverse_sd[p]
            upper_z = (upper[n, p] - mean[n, p]) * inverse_sd[p]
            # Reflect the interval [a, b] into the lower tail, where small probabilities keep their precision.
            sign = -1.0 if lower_z + upper_z > 0 else 1.0
            a = min(sign * lower_z, sign * upper_z)
            b = max(sign * lower_z, sign * upper_z)
            if b - a < MIN_INTERVAL_WIDTH or b < 1 - TABLE_LIMIT:
                gradient[n, p] = sign * max((a + b) / 2, b - MIN_INTERVAL_WIDTH)
                information[n, p] = 1
                continue

            a = max(a, -TABLE_LIMIT)
            b = min(b, TABLE_LIMIT)
            position_a = (a + TABLE_LIMIT) * TABLE_POINTS_PER_SD
            position_b = (b + TABLE_LIMIT) * TABLE_POINTS_PER_SD
            index_a = np.uint32(position_a)
            index_b = np.uint32(position_b)
            fraction_a = position_a - index_a
            fraction_b = position_b - index_b
            next_a = index_a + np.uint32(1)
            next_b = index_b + np.uint32(1)
            cdf_a = table[index_a, 0] * (1 - fraction_a) + table[next_a, 0] * fraction_a
            cdf_b = table[index_b, 0] * (1 - fraction_b) + table[next_b, 0] * fraction_b
            pdf_a = table[index_a, 1] * (1 - fraction_a) + table[next_a, 1] * fraction_a
            pdf_b = table[index_b, 1] * (1 - fraction_b) + table[next_b, 1] * fraction_b

            inverse_mass = 1 / (cdf_b - cdf_a)
            shift = (pdf_a - pdf_b) * inverse_mass
            gradient[n, p] = sign * shift
            information[n, p] = min(max(shift * shift - (a * pdf_a - b * pdf_b) * inverse_mass, 0.0), 1.0)
