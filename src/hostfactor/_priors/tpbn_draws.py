"""Gibbs draws under the three-parameter beta normal (TPBN) prior, of which the horseshoe is the case a = b = 1/2.

They use the form θ ~ N(0, σ²/u), u ~ Ga(b, ν), ν ~ Ga(a, 1), in which every conditional is a gamma.
"""

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._compilation import compile_kernel
from hostfactor._priors import loading_draws
from hostfactor._priors.loading_draws import GeneRegressions
from hostfactor._priors.variates import draw_gammas
from hostfactor._settings import Hyperparameters

# Constants in the kernels are cast, because a Python float would promote their loops to float64.
f32 = np.float32

# The local precisions u stay between the inverse of this limit and the limit, so that their products fit in float32.
MAX_LOCAL_PRECISION = 1e15


def draw_prior_precisions(
    shape: tuple[int, ...], hyperparameters: Hyperparameters, rng: np.random.Generator
) -> FloatArray:
    """Draw local precisions u from the prior, in float32."""
    rates = rng.standard_gamma(hyperparameters.tpbn_a, shape) + 1 / MAX_LOCAL_PRECISION
    precisions = rng.standard_gamma(hyperparameters.tpbn_b, shape) / rates
    return precisions.clip(1 / MAX_LOCAL_PRECISION, MAX_LOCAL_PRECISION).astype(f32)


def draw_local_precisions(
    local_precision: FloatArray,
    coefficients: FloatArray,
    scale: FloatArray,
    hyperparameters: Hyperparameters,
    rng: np.random.Generator,
) -> None:
    """Draw the local precisions u in place, given their `coefficients` and the `scale` σ of each row."""
    rate_gammas = draw_gammas(hyperparameters.tpbn_a + hyperparameters.tpbn_b, local_precision.shape, rng)
    precision_gammas = draw_gammas(hyperparameters.tpbn_b + 0.5, local_precision.shape, rng)
    _update_local_precisions(local_precision, coefficients, scale, rate_gammas, precision_gammas)


@compile_kernel(fastmath=True, nogil=True, error_model="numpy")
def _update_local_precisions(
    local_precision: FloatArray,
    coefficients: FloatArray,
    scale: FloatArray,
    rate_gammas: FloatArray,
    precision_gammas: FloatArray,
) -> None:
    """Turn unit-rate gamma variates into draws of ν and then of u."""
    for k in range(len(local_precision)):
        weight = f32(0.5 / scale[k] ** 2)
        for p in range(local_precision.shape[1]):
            rate = (
                rate_gammas[k, p] / (f32(1) + local_precision[k, p]) + weight * coefficients[k, p] * coefficients[k, p]
            )
            draw = precision_gammas[k, p] / (rate + f32(1e-30))
            local_precision[k, p] = min(max(draw, f32(1 / MAX_LOCAL_PRECISION)), f32(MAX_LOCAL_PRECISION))


@compile_kernel(fastmath=True, nogil=True, error_model="numpy")
def draw_loadings(
    loadings: FloatArray,
    bulk: FloatArray,
    scale: FloatArray,
    local_precision: FloatArray,
    bulk_precision: FloatArray,
    scale_precision: FloatArray,
    tied_shrinkage: float,
    slab_precision: float,
    regressions: GeneRegressions,
    normals: FloatArray,
    overrelaxation: float,
    rng: np.random.Generator,
) -> None:
    """Draw each factor's `bulk` variance and `scale` σ with its loadings integrated out, and then its `loadings`.

    All three are overwritten. σ has a half-normal prior with `scale_precision`, and takes a random-walk Metropolis
    step on the log scale. Conditional on the loadings, it could change by only 1/√P of itself in a sweep.

    If `tied_shrinkage` is positive, σ² is that multiple of the bulk variance, and one step updates both.
    `bulk_precision` is added to the prior precision of √b, and `slab_precision` to each local precision.
    """
    row = loading_draws.allocate_workspace(loadings.shape[1])
    local_variance = row.network_multiplier
    bulk_multiplier = row.bulk_multiplier
    gene_bulk = regressions.gene_bulk
    for k in range(len(loadings)):
        loading_draws.regress_row(row, k, loadings, regressions)
        # Only the genes with a large local variance are informative about σ, so their number sets the step size.
        n_informative = f32(0)
        row_precision = local_precision[k]
        for p in range(len(local_variance)):
            local_variance[p] = f32(1) / (row_precision[p] + f32(slab_precision))
            bulk_multiplier[p] = gene_bulk[p] + f32(tied_shrinkage) * local_variance[p]
            n_informative += f32(row_precision[p] < f32(0.01))
        free_variance = 0.0 if tied_shrinkage else scale[k] ** 2
        bulk[k] = loading_draws.draw_bulk(
            row, bulk[k], regressions.narrow_bulk_variance, bulk_precision[k], free_variance, rng
        )

        if tied_shrinkage:
            scale[k] = np.sqrt(tied_shrinkage * bulk[k])
        else:
            log_step = rng.standard_normal() * (1.5 if rng.random() < 0.75 else 6.0) / np.sqrt(4 + n_informative)
            proposed_scale = scale[k] * np.exp(log_step)
            loading_draws.set_variance(row.proposed_variance, row, bulk[k], proposed_scale**2)
            log_prior_ratio = log_step - scale_precision[k] * (proposed_scale**2 - scale[k] ** 2) / 2
            if loading_draws.accept_variance(row, log_prior_ratio, rng):
                scale[k] = proposed_scale
        loading_draws.draw_row(row, loadings[k], normals[k], overrelaxation)
