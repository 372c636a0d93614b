"""Partially collapsed Gibbs draws of the loadings, one factor's row at a time, shared by all priors.

A loading is its network part plus a bulk part of variance b_k g_p, for factor k and gene p. Given the other rows, each
gene's regression gives an estimate of the loading with a known error variance. A prior can therefore update its
variances with the row integrated out, using only normal densities, and then draw the row.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import register_jitable

from hostfactor._arrays import FloatArray
from hostfactor._compilation import compile_subroutine
from hostfactor._priors.variates import compute_log32

# Constants in the kernels are cast, because a Python float would promote their loops to float64.
f32 = np.float32

# The prior of √b_k is a mixture of two half-normals. The wide one has this standard deviation, on standardized genes.
BULK_SD = 0.3
# The weight of the wide component. Without the narrow component, a bulk too small to distinguish from noise would
# appear and vanish, and move the scores and the likelihood with it.
WIDE_BULK_PROBABILITY = 0.02
# The number of rows whose regressions are computed by one matrix product.
ROWS_PER_BLOCK = 16


class GeneRegressions(NamedTuple):
    """Sufficient statistics of the regression of each gene of one view on the scores. The arrays are float32."""

    cross_products: FloatArray  # K x P: SᵀX
    gram: FloatArray  # K x K: SᵀS
    noise_variance: FloatArray  # P
    gene_bulk: FloatArray  # P: g
    narrow_bulk_variance: float  # of the narrow component of the prior of √b


class RowWorkspace(NamedTuple):
    """Scratch arrays for the row that is being drawn, with one value per gene.

    A loading's prior variance is b × `bulk_multiplier` + the factor's network variance × `network_multiplier`.
    """

    estimate: FloatArray
    error_variance: FloatArray
    bulk_multiplier: FloatArray
    network_multiplier: FloatArray
    variance: FloatArray  # the current prior variance
    previous_variance: FloatArray  # the prior variance before any update of this row
    proposed_variance: FloatArray
    block_fit: FloatArray  # ROWS_PER_BLOCK x P: the part of the cross products that the other blocks explain


@numba.njit(inline="always")
def allocate_workspace(n_genes: int) -> RowWorkspace:
    """Allocate an uninitialized workspace."""
    buffer = np.empty((7 + ROWS_PER_BLOCK, n_genes), f32)
    return RowWorkspace(
        estimate=buffer[0],
        error_variance=buffer[1],
        bulk_multiplier=buffer[2],
        network_multiplier=buffer[3],
        variance=buffer[4],
        previous_variance=buffer[5],
        proposed_variance=buffer[6],
        block_fit=buffer[7:],
    )


@numba.njit(inline="always")
def subtract_rows(
    residual: FloatArray, matrix: FloatArray, weights: FloatArray, first_row: int, stop_row: int, first_column: int
) -> None:
    """Subtract weights[first_row:stop_row] @ matrix[first_row:stop_row, first_column:] from `residual`, in place.

    The loop is unrolled by four rows, to reduce the number of stores.
    """
    n_columns = len(residual)
    while first_row + 4 <= stop_row:
        weight0 = weights[first_row]
        weight1 = weights[first_row + 1]
        weight2 = weights[first_row + 2]
        weight3 = weights[first_row + 3]
        row0 = matrix[first_row, first_column:]
        row1 = matrix[first_row + 1, first_column:]
        row2 = matrix[first_row + 2, first_column:]
        row3 = matrix[first_row + 3, first_column:]
        for p in range(n_columns):
            residual[p] -= weight0 * row0[p] + weight1 * row1[p] + weight2 * row2[p] + weight3 * row3[p]
        first_row += 4
    for row_index in range(first_row, stop_row):
        weight0 = weights[row_index]
        row0 = matrix[row_index, first_column:]
        for p in range(n_columns):
            residual[p] -= weight0 * row0[p]


@compile_subroutine(fastmath=True, error_model="numpy")
def regress_row(row: RowWorkspace, factor: int, loadings: FloatArray, regressions: GeneRegressions) -> None:
    """Compute the estimates and error variances of one factor's loadings. Factors must be visited in order."""
    block_start = factor - factor % ROWS_PER_BLOCK
    block_stop = min(block_start + ROWS_PER_BLOCK, len(loadings))
    if factor == block_start:
        off_block_gram = regressions.gram[block_start:block_stop].copy()
        off_block_gram[:, block_start:block_stop] = 0
        np.dot(off_block_gram, loadings, row.block_fit[: block_stop - block_start])

    estimate = row.estimate
    error_variance = row.error_variance
    cross_products = regressions.cross_products[factor]
    block_fit = row.block_fit[factor - block_start]
    noise_variance = regressions.noise_variance
    for p in range(len(estimate)):
        estimate[p] = cross_products[p] - block_fit[p]
    subtract_rows(estimate, loadings, regressions.gram[factor], block_start, factor, 0)
    subtract_rows(estimate, loadings, regressions.gram[factor], factor + 1, block_stop, 0)
    inverse_square_sum = f32(1) / regressions.gram[factor, factor]
    for p in range(len(estimate)):
        estimate[p] *= inverse_square_sum
        error_variance[p] = noise_variance[p] * inverse_square_sum


@compile_subroutine(fastmath=True, error_model="numpy")
def set_variance(variance: FloatArray, row: RowWorkspace, bulk: float, network_variance: float) -> None:
    """Write the row's prior variances into `variance`."""
    bulk_multiplier = row.bulk_multiplier
    network_multiplier = row.network_multiplier
    for p in range(len(variance)):
        variance[p] = f32(bulk) * bulk_multiplier[p] + f32(network_variance) * network_multiplier[p]


@compile_subroutine(fastmath=True, error_model="numpy")
def accept_variance(row: RowWorkspace, log_prior_ratio: float, rng: np.random.Generator) -> bool:
    """Draw the Metropolis decision on `row.proposed_variance`, and on acceptance copy it to `row.variance`."""
    estimate = row.estimate
    error_variance = row.error_variance
    variance = row.variance
    proposed_variance = row.proposed_variance
    deviance_change = f32(0)
    for p in range(len(estimate)):
        current_total = error_variance[p] + variance[p]
        proposed_precision = f32(1) / (error_variance[p] + proposed_variance[p])
        ratio = current_total * proposed_precision
        quadratic_change = estimate[p] * estimate[p] * proposed_precision * (f32(1) - f32(1) / ratio)
        deviance_change += quadratic_change - compute_log32(ratio)
    if not log_prior_ratio - deviance_change / 2 > -rng.standard_exponential():
        return False
    for p in range(len(estimate)):
        variance[p] = proposed_variance[p]
    return True


@register_jitable
def compute_narrow_odds(bulk: Any, narrow_variance: Any) -> Any:
    """Compute the odds that `bulk` comes from the narrow component of its prior, for scalars or arrays."""
    odds_at_zero = (1 / WIDE_BULK_PROBABILITY - 1) * BULK_SD / np.sqrt(narrow_variance)
    return odds_at_zero * np.exp(bulk / 2 * (BULK_SD**-2 - 1 / narrow_variance))


def draw_prior_bulk(narrow_variance: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Draw one bulk variance b from the prior for each entry of `narrow_variance`."""
    is_wide = rng.random(len(narrow_variance)) < WIDE_BULK_PROBABILITY
    return np.where(is_wide, BULK_SD**2, narrow_variance) * rng.standard_normal(len(narrow_variance)) ** 2


def compute_bulk_log_prior(bulk: float, narrow_variance: float) -> float:
    """Compute the log prior density of √`bulk`."""
    log_wide_density = np.log(WIDE_BULK_PROBABILITY * np.sqrt(2 / np.pi) / BULK_SD) - bulk / (2 * BULK_SD**2)
    return log_wide_density + np.log1p(compute_narrow_odds(bulk, narrow_variance))


@compile_subroutine(fastmath=True, error_model="numpy")
def draw_bulk(
    row: RowWorkspace,
    bulk: float,
    narrow_variance: float,
    added_precision: float,
    network_variance: float,
    rng: np.random.Generator,
) -> float:
    """Update a factor's bulk variance b by a Metropolis step. This must be the first update of the row.

    The prior of √b is the mixture with `narrow_variance`, times a normal density with `added_precision`. The step is on
    asinh √(b / mean error variance), a scale on which the genes are about equally informative at any b.
    """
    set_variance(row.previous_variance, row, bulk, network_variance)
    set_variance(row.variance, row, bulk, network_variance)
    mean_error = f32(0)
    error_variance = row.error_variance
    for p in range(len(error_variance)):
        mean_error += error_variance[p]
    mean_error /= len(error_variance)

    information = len(error_variance) ** (1.0 if rng.random() < 0.75 else 0.5) + added_precision * mean_error
    transformed = np.arcsinh(np.sqrt(bulk / mean_error))
    proposal = mean_error * np.sinh(transformed + 1.7 * rng.standard_normal() / np.sqrt(information)) ** 2
    set_variance(row.proposed_variance, row, proposal, network_variance)

    log_ratio = np.log((mean_error + proposal) / (mean_error + bulk)) / 2
    log_ratio -= (proposal - bulk) * (BULK_SD**-2 + added_precision) / 2
    proposed_odds = compute_narrow_odds(proposal, narrow_variance)
    current_odds = compute_narrow_odds(bulk, narrow_variance)
    log_ratio += np.log((1 + proposed_odds) / (1 + current_odds))
    return proposal if accept_variance(row, log_ratio, rng) else bulk


@compile_subroutine(fastmath=True, error_model="numpy")
def draw_row(row: RowWorkspace, loadings: FloatArray, normals: FloatArray, overrelaxation: float) -> None:
    """Overwrite one factor's `loadings` by Adler's (1981) overrelaxation.

    A loading's standardized deviation from its conditional mean is independent of the variances, so it remains valid
    after they change. Reflecting it about the mean suppresses the random walk of the scores and loadings, which
    constrain each other tightly.
    """
    reflected_weight = f32(overrelaxation)
    innovation_weight = f32(np.sqrt(1 - overrelaxation**2))
    estimate = row.estimate
    error_variance = row.error_variance
    previous_variance = row.previous_variance
    variance = row.variance
    for p in range(len(loadings)):
        previous_gain = previous_variance[p] / (previous_variance[p] + error_variance[p])
        gain = variance[p] / (variance[p] + error_variance[p])
        previous_deviation = loadings[p] - previous_gain * estimate[p]
        previous_z = previous_deviation / np.sqrt(previous_gain * error_variance[p] + f32(1e-30))
        z = innovation_weight * normals[p] - reflected_weight * previous_z
        loadings[p] = gain * estimate[p] + np.sqrt(gain * error_variance[p]) * z
