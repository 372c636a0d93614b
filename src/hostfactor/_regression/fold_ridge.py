"""Ridge regressions of one task in all of its inner folds at once, by the truncated Newton method (Newton-CG).

A fold is a vector of 0/1 weights on the task's labeled samples, so one evaluation of the likelihood serves all folds.
Each Newton step is solved by compiled conjugate gradients. The prior variances have a small sum and decay quickly, so
the Hessian is the identity plus a matrix of low numerical rank, and a few products with it cost less than forming it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._compilation import compile_kernel
from hostfactor._likelihoods import NUISANCE_PRIOR_SD, QuadraticExpansion
from hostfactor._regression.problem import TaskFold
from hostfactor._regression.solvers import (
    MAX_BACKTRACKING_STEPS,
    MAX_NEWTON_STEPS,
    NEWTON_TOLERANCE,
    expand_log_likelihood,
)

# Conjugate gradients stop when the squared residual is below this fraction of the squared Newton decrement, or of
# NEWTON_TOLERANCE. The Hessian is at least the identity, so the squared residual bounds the error in the decrement.
RESIDUAL_TOLERANCE = 0.02
MAX_CONJUGATE_GRADIENT_STEPS = 200
# The designs are padded with zeros to a multiple of this many columns, the width of a SIMD register.
COLUMN_ALIGNMENT = 8


class ColumnPrior(NamedTuple):
    """The columns of one fold's regression, and numbers that their prior variances are proportional to."""

    columns: IndexArray
    relative_variances: FloatArray


class FoldRidge:
    """The ridge regressions of one task's `folds`, each with its null model as the offset.

    The last fold must contain the samples of all the others.
    """

    def __init__(self, folds: Sequence[TaskFold]) -> None:
        self._full_fold = folds[-1]
        self._membership = np.array([fold.mask[self._full_fold.mask] for fold in folds])
        self._offset = np.zeros(self._membership.shape)
        self._offset[self._membership] = np.concatenate([fold.null_eta / fold.link_scale for fold in folds])

    def fit(
        self, values: FloatArray, priors: Sequence[ColumnPrior], total_variance: float
    ) -> tuple[FloatArray, list[FloatArray]]:
        """Regress each fold on its own columns of `values`, which has a row for each of the N samples.

        In each fold, the prior variances sum to `total_variance`, in squared log odds.

        Returns
        -------
        intercepts, weights
            What each fold's regression adds to its null model, on the scale of the link.
        """
        full_fold = self._full_fold
        n_nuisance = full_fold.nuisance.shape[1]
        n_columns = n_nuisance + max(len(prior.columns) for prior in priors)
        n_columns += -n_columns % COLUMN_ALIGNMENT
        columns = np.zeros((len(priors), n_columns), np.intp)
        prior_sds = np.zeros(columns.shape, np.float32)
        columns[:, :n_nuisance] = np.arange(n_nuisance)
        prior_sds[:, :n_nuisance] = 1
        weight_slices = [slice(n_nuisance, n_nuisance + len(prior.columns)) for prior in priors]
        for index, (prior, weight_slice) in enumerate(zip(priors, weight_slices, strict=True)):
            variance_scale = total_variance / max(float(prior.relative_variances.sum()), 1e-30)
            variances = variance_scale * prior.relative_variances
            columns[index, weight_slice] = n_nuisance + prior.columns
            prior_sds[index, weight_slice] = full_fold.likelihood.eta_scale * np.sqrt(variances)

        all_values = np.hstack([full_fold.nuisance, values[full_fold.mask]], dtype=np.float32)
        designs = np.empty((len(priors), len(all_values), n_columns), np.float32)
        _gather_designs(np.ascontiguousarray(all_values), columns, prior_sds, designs)
        weights = full_fold.link_scale * self._maximize_posteriors(designs) * prior_sds
        return NUISANCE_PRIOR_SD * weights[:, 0], [row[part] for row, part in zip(weights, weight_slices, strict=True)]

    def _maximize_posteriors(self, designs: FloatArray) -> FloatArray:
        """Return each fold's posterior mode under standard normal priors, with the stopping rule of `fit_ridge`."""
        n_folds, _, n_columns = designs.shape
        coefficients: FloatArray = np.zeros((n_folds, n_columns))
        eta: FloatArray = self._offset
        log_posterior, expansion = self._expand_objective(coefficients, eta)
        is_active = np.ones(n_folds, bool)
        for _ in range(MAX_NEWTON_STEPS):
            step = np.zeros_like(coefficients)
            eta_step = np.zeros_like(eta)
            decrement = np.zeros(n_folds)
            for index in np.flatnonzero(is_active).tolist():
                decrement[index] = solve_newton_step(
                    designs[index],
                    expansion.gradient[index],
                    expansion.curvature[index],
                    coefficients[index],
                    step[index],
                    eta_step[index],
                )
            is_active = decrement > NEWTON_TOLERANCE
            if not is_active.any():
                return coefficients + step

            for _ in range(MAX_BACKTRACKING_STEPS):
                trial_log_posterior, expansion = self._expand_objective(coefficients + step, eta + eta_step)
                has_overshot = is_active & ~(trial_log_posterior >= log_posterior)
                if not has_overshot.any():
                    break
                step[has_overshot] /= 2
                eta_step[has_overshot] /= 2
            coefficients = coefficients + step
            eta = eta + eta_step
            log_posterior = trial_log_posterior
        return coefficients

    def _expand_objective(self, coefficients: FloatArray, eta: FloatArray) -> tuple[FloatArray, QuadraticExpansion]:
        """Return each fold's log posterior, and the expansion of its log likelihood, which is 0 outside the fold."""
        expansion = expand_log_likelihood(self._full_fold.likelihood, self._full_fold.y, eta)
        value, gradient, curvature = (np.where(self._membership, term, 0.0) for term in expansion)
        log_posterior = value.sum(axis=1) - np.vecdot(coefficients, coefficients) / 2
        return log_posterior, QuadraticExpansion(value, gradient, curvature)


@compile_kernel(nogil=True)
def _gather_designs(values: FloatArray, columns: IndexArray, scales: FloatArray, designs: FloatArray) -> None:
    """Set `designs[f]` to `values[:, columns[f]] * scales[f]` for each fold f."""
    for fold in range(designs.shape[0]):
        for row in range(designs.shape[1]):
            for index in range(designs.shape[2]):
                designs[fold, row, index] = values[row, np.uintp(columns[fold, index])] * scales[fold, index]


@compile_kernel(fastmath=True, nogil=True, error_model="numpy")
def solve_newton_step(
    design: FloatArray,
    eta_gradient: FloatArray,
    curvature: FloatArray,
    coefficients: FloatArray,
    step: FloatArray,
    eta_step: FloatArray,
) -> float:
    """Solve (Dᵀ diag(curvature) D + I) s = Dᵀ eta_gradient − coefficients by conjugate gradients, for the float32 D.

    s is added to `step`, and D s is added to `eta_step` in the rows whose curvature is not 0. The result is the squared
    Newton decrement.
    """
    n_rows, n_columns = design.shape
    residual = np.empty(n_columns, np.float32)
    direction = np.empty(n_columns, np.float32)
    product = np.empty(n_columns, np.float32)
    eta_direction = np.zeros(n_rows, np.float32)
    for column in range(n_columns):
        residual[column] = -coefficients[column]
    for row in range(n_rows):
        _add_multiple(design[row], np.float32(eta_gradient[row]), residual)
    for column in range(n_columns):
        direction[column] = residual[column]
    residual_squares = _compute_dot(residual, residual)

    decrement = 0.0
    for _ in range(MAX_CONJUGATE_GRADIENT_STEPS):
        if residual_squares <= RESIDUAL_TOLERANCE * max(decrement, RESIDUAL_TOLERANCE * NEWTON_TOLERANCE):
            break
        for column in range(n_columns):
            product[column] = direction[column]
        # Both products with a row are taken while it is in the cache.
        for row in range(n_rows):
            if curvature[row] != 0:
                eta_direction[row] = _compute_dot(design[row], direction)
                _add_multiple(design[row], np.float32(curvature[row] * eta_direction[row]), product)
        step_size = residual_squares / _compute_dot(direction, product)
        decrement += float(step_size * residual_squares)
        for row in range(n_rows):
            eta_step[row] += step_size * eta_direction[row]
        _add_multiple(product, -step_size, residual)
        previous_squares = residual_squares
        residual_squares = _compute_dot(residual, residual)
        momentum = residual_squares / previous_squares
        for column in range(n_columns):
            step[column] += step_size * direction[column]
            direction[column] = residual[column] + momentum * direction[column]
    return decrement


# These two loops replace BLAS, which numba takes from SciPy: that library's threads would compete with NumPy's.
@compile_kernel(fastmath=True, nogil=True)
def _compute_dot(first: FloatArray, second: FloatArray) -> np.float32:
    total = np.float32(0)
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@compile_kernel(fastmath=True, nogil=True)
def _add_multiple(vector: FloatArray, multiple: np.float32, total: FloatArray) -> None:
    for index in range(len(vector)):
        total[index] += multiple * vector[index]
