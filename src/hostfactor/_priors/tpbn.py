"""The three-parameter beta normal (TPBN) prior, of which the horseshoe is the case a = b = 1/2.

Variational inference integrates the local scales out. A coefficient is observed as z ~ N(θ, 1), with θ ~ N(0, t² ρ)
and ρ ~ BetaPrime(a, b). The exact posterior of θ depends only on z and t, so it is tabulated once and interpolated.
The regressions of the features and of the outcomes on the scores both use this update.

The Gibbs draws are in `tpbn_draws`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from hostfactor._arrays import FloatArray, cast_like, copy_array, get_namespace, is_device_array, to_device, to_host
from hostfactor._compilation import compile_kernel
from hostfactor._priors import CoefficientUpdate
from hostfactor._priors.loading_draws import subtract_rows
from hostfactor._priors.mgp import GammaProcessEstimate, update_gamma_process
from hostfactor._settings import Hyperparameters

# The table's rows are evenly spaced in log t.
LOG_T_MIN = -12.0
LOG_T_STEP = 0.25
N_LOG_T = 97
# Its columns are evenly spaced in √|z|, which is fine where the shrinkage ends and still reaches large z.
ROOT_Z_STEP = 1 / 24
N_ROOT_Z = 1537
# The indices of the quantities at each node: E[θ] / z, Var[θ], KL(posterior ‖ prior), and d log p(z) / d log t.
MEAN_RATIO, VARIANCE, DIVERGENCE, GRADIENT = range(4)

# A coefficient is confident when its posterior mean is this many standard deviations from zero.
CONFIDENT_SDS = 3.0
# This many regressions are updated together, so that their coefficients stay in the processor's cache.
TILE_SIZE = 256
# The parallel update stops when no z-score would change by this much, which is near the rounding error of large ones.
Z_TOLERANCE = 1e-4


@dataclass(frozen=True)
class TPBNPrior:
    """The `LoadingPrior` with TPBN loadings, and one multiplicative gamma process per view on their scales."""

    hyperparameters: Hyperparameters
    processes: tuple[GammaProcessEstimate, ...] = ()  # Empty before the first update of the scales.

    def update_loadings(
        self,
        mean: FloatArray,
        variance: FloatArray,
        *,
        cross_products: FloatArray,
        view_grams: FloatArray,
        precision: FloatArray,
        log_scale: FloatArray,
        views: Sequence[slice],
    ) -> CoefficientUpdate:
        """Apply `update_coefficients` to each view, with that view's Gram matrix and scales."""
        table = compute_posterior_table(self.hyperparameters.tpbn_a, self.hyperparameters.tpbn_b)
        updates = []
        for view, gram, view_log_scale in zip(views, view_grams, log_scale, strict=True):
            # The kernel needs contiguous arrays, and the array API does not promise that a slice is a view.
            needs_copy = len(views) > 1
            view_mean = copy_array(mean[:, view]) if needs_copy else mean
            view_variance = get_namespace(mean).empty_like(view_mean) if needs_copy else variance
            update = update_coefficients(
                view_mean,
                view_variance,
                cross_products=cross_products[:, view],
                gram=gram,
                precision=precision[view],
                log_scale=view_log_scale,
                table=table,
            )
            updates.append(update)
            if needs_copy:
                mean[:, view] = view_mean
                variance[:, view] = view_variance
        return CoefficientUpdate(
            explained_squares=np.concatenate([update.explained_squares for update in updates]),
            divergence=np.array([update.divergence for update in updates]),
            log_bayes_factor=np.array([update.log_bayes_factor for update in updates]),
            gradient=np.array([update.gradient for update in updates]),
            information=np.array([update.information for update in updates]),
            n_confident=np.array([update.n_confident for update in updates]),
        )

    def update_scales(self, log_scale: FloatArray, update: CoefficientUpdate) -> tuple[TPBNPrior, float]:
        """Update each view's gamma process, and take a clipped Newton step in that view's log scales."""
        n_views, n_factors = log_scale.shape
        processes = list(self.processes) or [GammaProcessEstimate(np.ones(n_factors))] * n_views
        log_density = 0.0
        for view in range(n_views):
            processes[view], scale_prior = update_gamma_process(processes[view], log_scale[view], self.hyperparameters)
            gradient = update.gradient[view] + scale_prior.gradient
            information = update.information[view] + scale_prior.information
            log_scale[view] += np.clip(gradient / information, -1, 1)
            log_density += scale_prior.log_density
        return replace(self, processes=tuple(processes)), log_density


@lru_cache(maxsize=8)
def compute_posterior_table(a: float, b: float) -> FloatArray:
    """Tabulate the posterior of θ, as a float32 array of shape (N_LOG_T, N_ROOT_Z, 4).

    The prior variance v = t² ρ is integrated out by the trapezoid rule in log v, for all nodes in one matrix product.
    """
    step = 0.4 / max(1.0, math.sqrt(min(a, b)))
    log_v = np.arange(-44.0, 56.0, step)
    log_rho = log_v - 2 * (LOG_T_MIN + LOG_T_STEP * np.arange(N_LOG_T))[:, None]
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    prior = step * np.exp(a * log_rho - (a + b) * np.logaddexp(0, log_rho) - log_beta)
    # Below the grid v acts as 0, and the quadrature weights form a geometric series.
    prior[:, 0] /= -math.expm1(-a * step)

    z = (ROOT_Z_STEP * np.arange(N_ROOT_Z)) ** 2
    shrinkage = 1 / (1 + np.exp(log_v))[:, None]
    retention = 1 / (1 + np.exp(-log_v))[:, None]
    likelihood = np.sqrt(shrinkage) * np.exp(np.maximum(-0.5 * z**2 * shrinkage, -700))
    marginal = prior @ likelihood
    # The moments of the shrinkage factor, unlike those of its complement, stay accurate for large z.
    mean_shrinkage = prior @ (shrinkage * likelihood) / marginal
    shrinkage_variance = prior @ (shrinkage**2 * likelihood) / marginal - mean_shrinkage**2
    variance = 1 - mean_shrinkage + z**2 * shrinkage_variance
    divergence = -0.5 * ((z * mean_shrinkage) ** 2 + variance) - np.log(marginal)
    gradient = prior @ (retention * (z**2 * shrinkage - 1) * likelihood) / marginal
    return np.stack([1 - mean_shrinkage, np.maximum(variance, 0), divergence, gradient], axis=-1).astype(np.float32)


def update_coefficients(
    mean: FloatArray,
    variance: FloatArray,
    *,
    cross_products: FloatArray,
    gram: FloatArray,
    precision: FloatArray,
    log_scale: FloatArray,
    table: FloatArray,
) -> CoefficientUpdate:
    """Take one pass of coordinate ascent, a predictor at a time, in P regressions on the same K predictors S.

    Parameters
    ----------
    mean, variance : C-contiguous float32 arrays of shape (K, P)
        The posterior moments of the coefficients. They are overwritten. They may be on a device, together with
        `cross_products`. All other arguments and the result are on the host.
    cross_products : array of shape (K, P)
        SᵀX.
    gram : array of shape (K, K)
        E[SᵀS].
    precision : array of shape (P,)
        The noise precision of each regression.
    log_scale : array of shape (K,)
        The log of each predictor's prior scale.
    table : array
        The result of `compute_posterior_table`.
    """
    n_predictors, n_regressions = mean.shape
    if is_device_array(mean) and n_predictors:
        return _update_in_parallel(
            mean,
            variance,
            cross_products=cross_products,
            gram=gram,
            precision=precision,
            log_scale=log_scale,
            table=table,
        )
    explained_squares = np.zeros(n_regressions, np.float32)
    sums = np.zeros((6, n_predictors))
    if not n_predictors:
        return _assemble_update(explained_squares, sums)
    _update_tiles(
        mean,
        variance,
        np.ascontiguousarray(cross_products, np.float32),
        np.ascontiguousarray(gram, np.float32),
        np.ascontiguousarray(precision, np.float32),
        np.ascontiguousarray(log_scale, np.float32),
        table.ravel(),
        explained_squares,
        sums,
    )
    return _assemble_update(explained_squares, sums)


def _update_in_parallel(
    mean: FloatArray,
    variance: FloatArray,
    *,
    cross_products: FloatArray,
    gram: FloatArray,
    precision: FloatArray,
    log_scale: FloatArray,
    table: FloatArray,
) -> CoefficientUpdate:
    """Run `update_coefficients` with the array API standard alone. `_update_tiles` is its compiled equivalent.

    A loop over the predictors would launch thousands of small kernels. But each new coefficient depends only on the
    new coefficients of earlier predictors, so the pass solves a triangular system of equations. Iterating on all of
    them at once reaches its solution in at most K iterations, and in a few unless the predictors are collinear.
    """
    xp = get_namespace(mean)
    n_predictors = mean.shape[0]
    nodes = to_device(table.reshape(-1, 4), like=mean)
    root_precision = cast_like(np.sqrt(precision), like=mean)
    root_gram = cast_like(np.sqrt(gram.diagonal())[:, None], like=mean)
    earlier_gram = cast_like(np.tril(gram, -1), like=mean)
    standard_error = 1 / (root_gram * root_precision)
    residual_to_z = root_precision / root_gram
    log_t = cast_like(log_scale[:, None], like=mean) - xp.log(standard_error)
    t_position = xp.minimum(xp.maximum((log_t - LOG_T_MIN) / LOG_T_STEP, 0.0), N_LOG_T - 1.01)
    interpolator = _TableInterpolator(nodes, t_position)

    later_terms = cast_like(np.triu(gram, 1), like=mean) @ mean
    partial_residual = cross_products - earlier_gram @ mean
    for _ in range(n_predictors):
        z = (partial_residual - later_terms) * residual_to_z
        values, slopes = interpolator.interpolate(z)
        theta_mean = z * values[..., MEAN_RATIO]
        mean[...] = theta_mean * standard_error
        previous_residual = partial_residual
        partial_residual = cross_products - earlier_gram @ mean
        if float(xp.max(xp.abs(partial_residual - previous_residual) * residual_to_z)) < Z_TOLERANCE:
            break

    theta_variance = values[..., VARIANCE]
    squared_mean = theta_mean * theta_mean
    second_moment = squared_mean + theta_variance
    variance[...] = theta_variance * standard_error * standard_error
    explained_squares = xp.sum(2 * mean * partial_residual - second_moment / (root_precision * root_precision), axis=0)
    terms = [
        values[..., DIVERGENCE],
        z * theta_mean - second_moment / 2 - values[..., DIVERGENCE],
        values[..., GRADIENT],
        values[..., GRADIENT] * values[..., GRADIENT],
        -slopes[..., GRADIENT],
        xp.astype(squared_mean > CONFIDENT_SDS**2 * theta_variance, xp.float32),
    ]
    return _assemble_update(to_host(explained_squares), to_host(xp.sum(xp.stack(terms), axis=2, dtype=xp.float64)))


class _TableInterpolator:
    """Bilinear interpolation in the flattened table `nodes`, at the fractional rows `t_position`."""

    def __init__(self, nodes: FloatArray, t_position: FloatArray) -> None:
        xp = get_namespace(nodes)
        self._nodes = nodes
        self._t_fractions = (t_position % 1)[..., None]
        corner_offsets = to_device(np.array([0, 1, N_ROOT_Z, N_ROOT_Z + 1])[:, None, None], like=nodes)
        self._row_offsets = xp.astype(t_position, xp.int64) * N_ROOT_Z + corner_offsets

    def interpolate(self, z: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the four quantities at the K x P values `z`, and their slopes in log t, each K x P x 4."""
        xp = get_namespace(z)
        z_position = xp.minimum(xp.sqrt(xp.abs(z)) / ROOT_Z_STEP, N_ROOT_Z - 1.01)
        indices = xp.reshape(self._row_offsets + xp.astype(z_position, xp.int64), (-1,))
        corners = xp.reshape(xp.take(self._nodes, indices, axis=0), (2, 2, *z.shape, 4))
        rows = corners[:, 0, ...] + (z_position % 1)[..., None] * (corners[:, 1, ...] - corners[:, 0, ...])
        difference = rows[1, ...] - rows[0, ...]
        return rows[0, ...] + self._t_fractions * difference, difference / LOG_T_STEP


def _assemble_update(explained_squares: FloatArray, sums: FloatArray) -> CoefficientUpdate:
    divergence, log_bayes_factor, gradient, squared_gradients, curvature, n_confident = sums
    return CoefficientUpdate(
        explained_squares=explained_squares,
        divergence=divergence,
        log_bayes_factor=log_bayes_factor,
        gradient=gradient,
        information=np.maximum(squared_gradients, curvature),
        n_confident=n_confident,
    )


@compile_kernel(fastmath=True, nogil=True, error_model="numpy")
def _update_tiles(
    mean: FloatArray,
    variance: FloatArray,
    cross_products: FloatArray,
    gram: FloatArray,
    precision: FloatArray,
    log_scale: FloatArray,
    table: FloatArray,
    explained_squares: FloatArray,
    sums: FloatArray,
) -> None:
    """Run `update_coefficients`. Each stage is a separate loop over a tile, so that the compiler vectorizes it."""
    f32 = np.float32  # A bare constant would promote the loops to float64.
    n_predictors, n_regressions = mean.shape
    workspace = np.empty((7, TILE_SIZE), f32)
    node_offsets = np.empty(TILE_SIZE, np.uint32)
    interpolated = np.empty(4 * TILE_SIZE, f32)
    root_precision = workspace[0]
    log_root_precision = workspace[1]
    z = workspace[2]
    t_fractions = workspace[3]
    z_fractions = workspace[4]
    t_stride = np.uint32(4 * N_ROOT_Z)
    z_stride = np.uint32(4)

    for start in range(0, n_regressions, TILE_SIZE):
        size = min(TILE_SIZE, n_regressions - start)
        partial_residual = workspace[5, :size]
        residual = workspace[6, :size]
        tile_explained = explained_squares[start:]
        for p in range(size):
            root_precision[p] = np.sqrt(precision[start + p])
            log_root_precision[p] = np.log(root_precision[p])

        for k in range(n_predictors):
            # Subtract the earlier predictors' terms from the cross products, and then the later predictors' terms.
            row_cross = cross_products[k, start:]
            row_mean = mean[k, start:]
            row_variance = variance[k, start:]
            for p in range(size):
                partial_residual[p] = row_cross[p]
            subtract_rows(partial_residual, mean, gram[k], 0, k, start)
            for p in range(size):
                residual[p] = partial_residual[p]
            subtract_rows(residual, mean, gram[k], k + 1, n_predictors, start)

            # Locate each coefficient in the table.
            root_gram = np.sqrt(gram[k, k])
            log_t_offset = log_scale[k] + np.log(root_gram) - f32(LOG_T_MIN)
            for p in range(size):
                z[p] = residual[p] * root_precision[p] / root_gram
                t_position = (log_root_precision[p] + log_t_offset) / f32(LOG_T_STEP)
                t_position = min(max(t_position, f32(0)), f32(N_LOG_T - 1.01))
                z_position = min(np.sqrt(abs(z[p])) / f32(ROOT_Z_STEP), f32(N_ROOT_Z - 1.01))
                row = np.int32(t_position)
                column = np.int32(z_position)
                t_fractions[p] = t_position - f32(row)
                z_fractions[p] = z_position - f32(column)
                node_offsets[p] = 4 * (row * N_ROOT_Z + column)

            # Interpolate bilinearly.
            curvature = f32(0)
            for p in range(size):
                t_fraction = t_fractions[p]
                z_fraction = z_fractions[p]
                node_offset = node_offsets[p]
                for quantity in range(4):
                    node = node_offset + np.uint32(quantity)
                    lower = table[node] + z_fraction * (table[node + z_stride] - table[node])
                    upper = table[node + t_stride] + z_fraction * (
                        table[node + t_stride + z_stride] - table[node + t_stride]
                    )
                    interpolated[4 * p + quantity] = lower + t_fraction * (upper - lower)
                # The last quantity is the gradient, so this is its finite difference in log t.
                curvature += (lower - upper) / f32(LOG_T_STEP)

            # Convert the moments of θ to those of the coefficients, and accumulate the sums.
            divergence = f32(0)
            log_likelihood_gain = f32(0)
            gradient = f32(0)
            squared_gradients = f32(0)
            n_confident = f32(0)
            for p in range(size):
                theta_mean = z[p] * interpolated[4 * p + MEAN_RATIO]
                theta_variance = interpolated[4 * p + VARIANCE]
                second_moment = theta_mean * theta_mean + theta_variance
                standard_error = f32(1) / (root_precision[p] * root_gram)
                row_mean[p] = theta_mean * standard_error
                row_variance[p] = theta_variance * standard_error * standard_error
                tile_explained[p] += (
                    f32(2) * theta_mean * standard_error * partial_residual[p]
                    - gram[k, k] * second_moment * standard_error * standard_error
                )
                log_likelihood_gain += z[p] * theta_mean - f32(0.5) * second_moment
                divergence += interpolated[4 * p + DIVERGENCE]
                gradient += interpolated[4 * p + GRADIENT]
                squared_gradients += interpolated[4 * p + GRADIENT] * interpolated[4 * p + GRADIENT]
                n_confident += f32(theta_mean * theta_mean > f32(CONFIDENT_SDS**2) * theta_variance)
            sums[0, k] += divergence
            sums[1, k] += log_likelihood_gain - divergence
            sums[2, k] += gradient
            sums[3, k] += squared_gradients
            sums[4, k] += curvature
            sums[5, k] += n_confident
