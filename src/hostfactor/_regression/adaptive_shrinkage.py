"""Empirical Bayes priors for many normal estimates: one normal distribution, or a scale mixture of normals."""

from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._compilation import compile_kernel

# The variances of the mixture's components, relative to the sampling variance of an estimate.
COMPONENT_VARIANCES = np.append(0, np.geomspace(0.05, 1e5, 17))
# |z| is binned on this grid, which is uniform in arcsinh, so that EM costs the same for any number of estimates.
Z_GRID_STEP = 0.05
Z_GRID = np.sinh(Z_GRID_STEP * np.arange(141))
# EM starts with this weight on each non-null component, so that about one effect in 60 is non-null, and stops early.
# Thousands of small effects are hard to distinguish from none, and the normal prior covers that case.
INITIAL_COMPONENT_WEIGHT = 0.001
N_EM_STEPS = 30

# The likelihood of each component (column) at each grid point (row), up to a constant per row.
_GRID_LOG_LIKELIHOOD = -(Z_GRID[:, None] ** 2 / (1 + COMPONENT_VARIANCES) + np.log1p(COMPONENT_VARIANCES)) / 2
_GRID_LIKELIHOOD = np.exp(_GRID_LOG_LIKELIHOOD - _GRID_LOG_LIKELIHOOD.max(axis=1, keepdims=True))
# The finite difference matrix that differentiates a row of values on the grid.
_GRID_DERIVATIVE = np.gradient(np.eye(len(Z_GRID)), Z_GRID, axis=1)


def estimate_normal_prior(z_scores: FloatArray, precision: FloatArray) -> FloatArray:
    """Estimate the variance v of a normal prior per row, by the method of moments: E[z²] = 1 + v · precision."""
    excess_variance = np.maximum(np.mean(z_scores**2, axis=1, keepdims=True) - 1, 0)
    return excess_variance / np.mean(precision, axis=1, keepdims=True)


class AdaptiveShrinkage(NamedTuple):
    """The result of `fit_adaptive_shrinkage`."""

    shrinkage: FloatArray  # Each posterior mean divided by its estimate.
    selection_dof: FloatArray  # Per row, the degrees of freedom added because `shrinkage` depends on the estimates.


def fit_adaptive_shrinkage(z_scores: FloatArray) -> AdaptiveShrinkage:
    """Fit a scale mixture of normals to each row of `z_scores` by EM (adaptive shrinkage; Stephens 2017).

    The posterior means can be nearly sparse, like the lasso's estimates, while large effects are hardly shrunk.
    """
    positions = np.minimum(np.arcsinh(np.abs(z_scores)) / Z_GRID_STEP, len(Z_GRID) - 1.001)
    counts = np.zeros((len(z_scores), len(Z_GRID)))
    add_linear_bins(positions, counts)

    mixture = np.tile(np.where(COMPONENT_VARIANCES > 0, INITIAL_COMPONENT_WEIGHT, 1), (len(counts), 1))
    for _ in range(N_EM_STEPS):
        marginal_likelihood = mixture @ _GRID_LIKELIHOOD.T
        mixture = mixture * ((counts / marginal_likelihood) @ _GRID_LIKELIHOOD) + 1e-9

    weighted_shrinkage = mixture * COMPONENT_VARIANCES / (1 + COMPONENT_VARIANCES)
    grid_shrinkage = weighted_shrinkage @ _GRID_LIKELIHOOD.T / (mixture @ _GRID_LIKELIHOOD.T)
    shrinkage = np.empty_like(positions)
    interpolate_rows(grid_shrinkage, positions, shrinkage)
    selection_dof = np.sum(counts * Z_GRID * (grid_shrinkage @ _GRID_DERIVATIVE), axis=1)
    return AdaptiveShrinkage(shrinkage, selection_dof)


@compile_kernel(nogil=True, boundscheck=True)
def add_linear_bins(positions: FloatArray, counts: FloatArray) -> None:
    """Divide each of the fractional indices `positions` between its two neighbors in the same row of `counts`.

    With this linear binning, the counts are continuous in the positions.
    """
    for row in range(positions.shape[0]):
        for position in positions[row]:
            lower = int(position)
            upper_weight = position - lower
            counts[row, lower] += 1 - upper_weight
            counts[row, lower + 1] += upper_weight


@compile_kernel(nogil=True, boundscheck=True)
def interpolate_rows(table: FloatArray, positions: FloatArray, result: FloatArray) -> None:
    """Interpolate each row of `table` linearly at the fractional indices in that row of `positions`."""
    for row in range(positions.shape[0]):
        for column in range(positions.shape[1]):
            lower = int(positions[row, column])
            upper_weight = positions[row, column] - lower
            result[row, column] = table[row, lower] + upper_weight * (table[row, lower + 1] - table[row, lower])
