"""Ridge regression (maximum a posteriori estimation with normal priors) under any likelihood.

`fit_ridge` uses Newton's method on an explicit design matrix. `fit_non_negative_ridge` adds an active-set constraint
to it, and `fit_laplace` adds the Laplace approximation.

scikit-learn's solvers do not apply, because they take neither an offset nor the probit, ordinal and survival
likelihoods.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, get_namespace
from hostfactor._likelihoods import Likelihood, QuadraticExpansion

# A small variance in η smooths the corner of the hinge loss, and hardly changes the other likelihoods.
SMOOTHING = 0.05


def compute_log_likelihood(
    likelihood: Likelihood, y: FloatArray, eta: FloatArray, smoothing: float = SMOOTHING
) -> FloatArray:
    """Compute each sample's log likelihood, smoothed by the variance `smoothing` in `eta`."""
    return likelihood.compute_bound(y, eta, np.full_like(eta, smoothing))


def expand_log_likelihood(
    likelihood: Likelihood, y: FloatArray, eta: FloatArray, smoothing: float = SMOOTHING
) -> QuadraticExpansion:
    """Compute the second-order Taylor expansion of each sample's log likelihood, with a positive curvature."""
    value, gradient, curvature = likelihood.expand_bound(y, eta, smoothing)
    return QuadraticExpansion(value, gradient, get_namespace(curvature).maximum(curvature, 1e-8))


def compute_derivatives(
    likelihood: Likelihood, y: FloatArray, eta: FloatArray, smoothing: float = SMOOTHING
) -> tuple[FloatArray, FloatArray]:
    """Compute the gradient of the log likelihood in `eta`, and its curvature (the negated Hessian diagonal)."""
    expansion = expand_log_likelihood(likelihood, y, eta, smoothing)
    return expansion.gradient, expansion.curvature


MAX_NEWTON_STEPS = 30
# A line search halves a step at most this many times.
MAX_BACKTRACKING_STEPS = 12
# The last step is the first whose squared Newton decrement is below this. The step raises the log posterior by half of
# the decrement, and leaves about the square of that to gain.
NEWTON_TOLERANCE = 0.1


def fit_ridge(
    likelihood: Likelihood,
    y: FloatArray,
    design: FloatArray,
    offset: FloatArray | float = 0.0,
    likelihood_weight: float = 1.0,
    initial_eta: FloatArray | None = None,
) -> FloatArray:
    """Fit a ridge regression with standard normal priors by Newton's method with backtracking.

    The result b maximizes likelihood_weight · log p(y | offset + design · b) − |b|² / 2. For other prior standard
    deviations, scale the columns of `design`. `initial_eta` is a warm start for design · b, such as the fitted values
    of a similar regression: it saves steps, and does not change the optimum.
    """

    def expand_objective(coefficients: FloatArray) -> _NewtonPoint:
        eta = offset + design @ coefficients.astype(design.dtype)
        value, gradient, curvature = expand_log_likelihood(likelihood, y, eta)
        log_posterior = float(likelihood_weight * value.sum() - coefficients @ coefficients / 2)
        return _NewtonPoint(log_posterior, likelihood_weight * gradient, likelihood_weight * curvature)

    system = _NewtonSystem(design)
    coefficients: FloatArray = np.zeros(design.shape[1])
    point = expand_objective(coefficients)
    if initial_eta is not None:
        eta_gradient, curvature = compute_derivatives(likelihood, y, offset + initial_eta)
        curvature = likelihood_weight * curvature
        # The gradient at b = 0 of the quadratic expansion around `initial_eta`.
        eta_gradient = likelihood_weight * eta_gradient + curvature * initial_eta
        warm_start, _ = system.compute_step(eta_gradient, curvature, coefficients)
        warm_point = expand_objective(warm_start)
        if warm_point.log_posterior > point.log_posterior:
            coefficients = warm_start
            point = warm_point

    for _ in range(MAX_NEWTON_STEPS):
        step, gradient = system.compute_step(point.eta_gradient, point.curvature, coefficients)
        while gradient @ step > NEWTON_TOLERANCE:
            trial_point = expand_objective(coefficients + step)
            if trial_point.log_posterior < point.log_posterior:
                step /= 2
            else:
                point = trial_point
                break
        coefficients += step
        if gradient @ step <= NEWTON_TOLERANCE:
            break
    return coefficients


class _NewtonPoint(NamedTuple):
    """The objective at one iterate, with the derivatives of the weighted log likelihood in each sample's η."""

    log_posterior: float
    eta_gradient: FloatArray
    curvature: FloatArray


class _NewtonSystem:
    """The linear system of a Newton step, in primal or dual form, whichever is smaller."""

    def __init__(self, design: FloatArray) -> None:
        self._design = design
        self._kernel = None
        n_samples, n_columns = design.shape
        if n_samples < n_columns:
            # The dual step is a small difference of large terms, so it needs double precision.
            self._design = design.astype(np.float64)
            self._kernel = self._design @ self._design.T

    def compute_step(
        self, eta_gradient: FloatArray, curvature: FloatArray, coefficients: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the Newton step from `coefficients`, and the gradient of the log posterior there."""
        design = self._design
        gradient = eta_gradient.astype(design.dtype) @ design - coefficients
        if self._kernel is None:
            scaled = design * np.sqrt(curvature, dtype=design.dtype)[:, None]
            return _solve_regularized(scaled.T @ scaled, 1, gradient), gradient
        dual_step = _solve_regularized(self._kernel, 1 / curvature, design @ gradient)
        return gradient - dual_step @ design, gradient


def _solve_regularized(matrix: FloatArray, diagonal: FloatArray | float, vector: FloatArray) -> FloatArray:
    """Solve (matrix + diag(diagonal)) x = vector in double precision, for a symmetric `matrix`."""
    matrix = matrix.astype(np.float64)
    matrix.flat[:: len(matrix) + 1] += diagonal
    return np.linalg.solve(matrix.T, vector)  # The transpose is in LAPACK's memory order.


class NonNegativeFit(NamedTuple):
    """The result of `fit_non_negative_ridge`."""

    nuisance_coefficients: FloatArray
    weights: FloatArray
    eta: FloatArray


def fit_non_negative_ridge(
    likelihood: Likelihood,
    y: FloatArray,
    *,
    nuisance: FloatArray,
    columns: FloatArray,
    offset: FloatArray,
    prior_mean: FloatArray,
    prior_sd: float,
    likelihood_weight: float,
) -> NonNegativeFit:
    """Fit non-negative weights for `columns` by an active-set method, which fixes the most negative weight at 0.

    The coefficients of `nuisance` are unconstrained, and have standard normal priors.
    """
    n_nuisance = nuisance.shape[1]
    is_free = np.ones(len(prior_mean), bool)
    eta = None
    while True:
        weights = prior_mean * is_free
        design = np.hstack([nuisance, prior_sd * columns[:, is_free]])
        prior_eta = offset + columns @ weights
        initial_eta = None if eta is None else eta - prior_eta
        coefficients = fit_ridge(likelihood, y, design, prior_eta, likelihood_weight, initial_eta)
        weights[is_free] += prior_sd * coefficients[n_nuisance:]
        eta = prior_eta + design @ coefficients
        if weights.min() >= 0:
            return NonNegativeFit(coefficients[:n_nuisance], weights, eta)
        is_free[weights.argmin()] = False


# A parameter of the likelihood, such as a noise variance, converges in this many alternations with the weights.
N_LIKELIHOOD_UPDATES = 4
# Leave-one-out predictions divide by 1 − leverage, which is kept above this.
MIN_LEVERAGE_COMPLEMENT = 0.05


class LaplaceFit(NamedTuple):
    """The Laplace approximation of a regression η = offset + intercept + columns · weights, at the mean covariates."""

    log_evidence: float  # The log marginal likelihood.
    intercept: float
    weights: FloatArray
    covariance: FloatArray  # The posterior covariance of `weights`.
    leave_one_out: FloatArray  # Each sample's approximate leave-one-out η, from one Newton step.


def fit_laplace(
    likelihood: Likelihood,
    y: FloatArray,
    *,
    nuisance: FloatArray,
    columns: FloatArray,
    prior_sds: FloatArray,
    offset: FloatArray | float,
    likelihood_weight: float,
) -> LaplaceFit:
    """Fit a small Bayesian regression on `columns` with zero-mean normal priors, by the Laplace approximation.

    The first column of `nuisance` is constant. Its coefficients have standard normal priors.
    """
    design = np.hstack([nuisance, columns * prior_sds])
    for _ in range(N_LIKELIHOOD_UPDATES):
        coefficients = fit_ridge(likelihood, y, design, offset, likelihood_weight)
        eta = offset + design @ coefficients
        gradient, curvature = compute_derivatives(likelihood, y, eta)
        gradient = likelihood_weight * gradient
        curvature = likelihood_weight * curvature
        covariance = np.linalg.inv((design.T * curvature) @ design + np.eye(len(coefficients)))
        eta_variance = np.sum(design @ covariance * design, axis=1)
        statistics = likelihood.compute_statistics(y, eta, eta_variance)
        if not statistics.size:
            break
        likelihood = likelihood.update_parameters(statistics)

    log_likelihood = likelihood_weight * compute_log_likelihood(likelihood, y, eta).sum()
    log_evidence = log_likelihood - coefficients @ coefficients / 2 + np.linalg.slogdet(covariance).logabsdet / 2
    n_nuisance = nuisance.shape[1]
    intercept = nuisance[0, 0] * coefficients[0]
    weights = coefficients[n_nuisance:] * prior_sds
    self_influence = gradient * eta_variance / np.maximum(1 - curvature * eta_variance, MIN_LEVERAGE_COMPLEMENT)
    return LaplaceFit(
        log_evidence=float(log_evidence),
        intercept=intercept,
        weights=weights,
        covariance=covariance[n_nuisance:, n_nuisance:] * np.outer(prior_sds, prior_sds),
        leave_one_out=offset + intercept + columns @ weights - self_influence,
    )


def average_by_evidence(fits: Sequence[LaplaceFit]) -> LaplaceFit:
    """Combine regressions on the same columns by Bayesian model averaging, in proportion to their evidence."""
    log_evidences = np.array([fit.log_evidence for fit in fits])
    log_total = np.logaddexp.reduce(log_evidences)
    probabilities = np.exp(log_evidences - log_total)
    weights = np.array([fit.weights for fit in fits])
    mean_weights = probabilities @ weights
    deviations = weights - mean_weights
    within_covariance = np.tensordot(probabilities, np.array([fit.covariance for fit in fits]), 1)
    between_covariance = (deviations.T * probabilities) @ deviations
    return LaplaceFit(
        log_evidence=log_total - np.log(len(fits)),
        intercept=probabilities @ np.array([fit.intercept for fit in fits]),
        weights=mean_weights,
        covariance=within_covariance + between_covariance,
        leave_one_out=probabilities @ np.array([fit.leave_one_out for fit in fits]),
    )
