"""Ridge regressions on all features, by preconditioned nonlinear conjugate gradients.

The preconditioner is the Hessian under a low-rank plus diagonal model of the features' covariance. The same model
gives the Hessian of a `QuadraticLikelihood`, which stands in for samples that are not held in memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray, compute_weighted_grams, get_namespace, to_host
from hostfactor._data.operator import DataOperator
from hostfactor._likelihoods import Likelihood, QuadraticExpansion
from hostfactor._regression.solvers import MAX_BACKTRACKING_STEPS, expand_log_likelihood

# A regression has converged when an update changes η by less than this fraction of the noise variance.
CONJUGATE_GRADIENT_TOLERANCE = 1e-3
# The line search accepts a step that lowers the log posterior by this much, which rounding can cause.
ROUNDING_TOLERANCE = 1e-3
# The lower bound on the variance of a standardized feature that the basis does not explain.
MIN_RESIDUAL_VARIANCE = 0.02


class Response(NamedTuple):
    """The labeled samples of one regression."""

    likelihood: Likelihood
    mask: BoolArray  # Selects the samples among all N.
    y: FloatArray
    offset: FloatArray


class DerivativeSums(NamedTuple):
    """Sums over samples of the derivatives of the log likelihood in η, with one value per response."""

    curvature: FloatArray
    squared_curvature: FloatArray
    absolute_gradient: FloatArray
    squared_gradient: FloatArray

    @classmethod
    def from_derivatives(cls, gradient: FloatArray, curvature: FloatArray) -> DerivativeSums:
        """Sum host or device arrays that have a row per response and a column per sample."""
        xp = get_namespace(gradient)
        terms = (curvature, curvature * curvature, xp.abs(gradient), gradient * gradient)
        return cls._make(to_host(xp.sum(term, axis=1)) for term in terms)

    def add(self, other: DerivativeSums) -> DerivativeSums:
        """Return the sums over the samples of both."""
        return DerivativeSums(*map(np.add, self, other, strict=True))

    @property
    def dispersion(self) -> FloatArray:
        """The variance of the gradients over its expectation: 1 for classes, and 1 − R² for a continuous target."""
        return self.squared_gradient / (self.curvature + 1e-12) + 1e-12

    @property
    def n_effective(self) -> FloatArray:
        """Kish's effective sample size, with the curvatures as weights."""
        return (self.curvature + 1e-12) ** 2 / (self.squared_curvature + 1e-30)

    @property
    def n_informative(self) -> FloatArray:
        """The effective number of labels: all of them for balanced classes, and four times the size of a rare class."""
        return self.absolute_gradient**2 / (self.squared_gradient + 1e-30)


class QuadraticLikelihood(Protocol):
    """A quadratic approximation, in the weights, of the log likelihood of further samples. Rows are responses."""

    sums: DerivativeSums
    basis_information: FloatArray

    def compute_gradient(self, weights: FloatArray, rows: IndexArray) -> FloatArray:
        """Compute the gradient at the `weights` of the responses `rows`."""

    def multiply_by_hessian(self, direction: FloatArray, rows: IndexArray) -> FloatArray:
        """Multiply the `direction` of each of the responses `rows` by its negated Hessian."""


class CovarianceModel(NamedTuple):
    """The approximation of X as basis · axes · loadings plus independent noise."""

    axes: FloatArray  # n_basis x rank, with orthonormal columns.
    loadings: FloatArray  # rank x P
    residual_variance: FloatArray  # P

    @classmethod
    def fit(cls, operator: DataOperator, basis: FloatArray, cross_products: FloatArray) -> CovarianceModel:
        """Regress the features on `basis` by least squares. `cross_products` is basisᵀ X."""
        loadings = np.linalg.pinv(basis.T @ basis, rcond=1e-8, hermitian=True).astype(np.float32) @ cross_products
        residual_squares = operator.sum_feature_squares() - np.einsum("kp,kp->p", cross_products, loadings)
        residual_variance = np.maximum(residual_squares / operator.n_samples, MIN_RESIDUAL_VARIANCE)
        # Only the principal axes of the loadings that account for more of X than two samples do are kept.
        eigenvalues, axes = np.linalg.eigh((loadings @ loadings.T).astype(float))
        axes = axes[:, eigenvalues * operator.n_samples > 2 * operator.n_features].astype(np.float32)
        return cls(axes, axes.T @ loadings, residual_variance.astype(np.float32))

    def project(self, feature_weights: FloatArray) -> FloatArray:
        """Convert rows of feature weights to the basis weights that give the same η, apart from the noise."""
        return feature_weights @ self.loadings.T @ self.axes.T

    def expand(self, basis_gradients: FloatArray) -> FloatArray:
        """Apply the transpose of `project`."""
        return basis_gradients @ self.axes @ self.loadings


class ConjugateGradientRidge:
    """Ridge regressions on all features and a small basis, with one product with X for all responses at a time.

    Attributes
    ----------
    weights, gradient : arrays of shape (n_responses, P + n_basis)
        The coefficients of the features and then of the basis, and the gradient of the log likelihood in them.
    eta, curvature : arrays of shape (n_responses, N)
        The linear predictor without the offset, and the negated second derivative of the log likelihood in it.
    sums : DerivativeSums
        Like `gradient`, they include the samples of a quadratic likelihood.
    basis_information : array of shape (n_responses, n_basis, n_basis)
        The Fisher information of the basis coefficients at the start of the last call to `optimize`.
    has_current_fit : bool
        Whether `optimize` has run since the likelihood last changed.
    """

    def __init__(
        self, operator: DataOperator, basis: FloatArray, covariance: CovarianceModel, responses: Sequence[Response]
    ) -> None:
        self._operator = operator
        self._responses = responses
        self.has_current_fit = False
        self._quadratic: QuadraticLikelihood | None = None
        self.basis = basis.astype(np.float32)
        self.covariance = covariance
        self.feature_columns = slice(operator.n_features)
        self.basis_columns = slice(operator.n_features, None)
        self.has_noise = np.array([response.likelihood.has_noise for response in responses])
        self.all_rows = np.arange(len(responses))

        self.weights = np.zeros((len(responses), operator.n_features + basis.shape[1]), np.float32)
        self.gradient = np.zeros_like(self.weights)
        self.eta = np.zeros((len(responses), len(basis)), np.float32)
        self.curvature = np.zeros_like(self.eta)
        self._eta_gradient = np.zeros_like(self.eta)
        self._log_likelihood = np.zeros(len(responses))
        self._expand_at_eta()
        self._update_statistics(self.all_rows)
        self._n_informative = self.sums.n_informative

    @property
    def _noise_variance(self) -> FloatArray:
        """The scale of the tolerances, which is the dispersion unless overfitting may have reduced it.

        Classes that a fit separates have a dispersion near 0 among its own samples, and it would never converge. With
        a quadratic likelihood, samples far outnumber features, and the dispersion is that of new samples.
        """
        return np.where(self.has_noise | (self._quadratic is not None), self.sums.dispersion, 1)

    def set_weights(self, weights: FloatArray) -> None:
        """Move to `weights`. `set_quadratic_likelihood` must follow, and brings `gradient` up to date."""
        self.weights[:] = weights
        self.eta = self._compute_eta(self.weights)
        self._expand_at_eta()

    def set_quadratic_likelihood(self, quadratic: QuadraticLikelihood) -> None:
        """Add `quadratic` to the log likelihood, in place of any earlier one."""
        self._quadratic = quadratic
        self.has_current_fit = False
        self._update_statistics(self.all_rows)

    def compute_relative_change(self, previous_eta: FloatArray) -> FloatArray:
        """Compute each response's mean squared change in η since `previous_eta`, relative to the noise variance."""
        change = self.eta - previous_eta
        squared_change = np.einsum("fn,fn,fn->f", self.curvature, change, change)
        return squared_change / (self._noise_variance * self._n_informative + 1e-30)

    def optimize(
        self, prior_variance: FloatArray, max_steps: IndexArray | int, relative_tolerance: float = 0.0
    ) -> None:
        """Move `weights` toward the posterior mode under `prior_variance` by Polak-Ribière conjugate gradients.

        Each response stops independently: after its `max_steps`, or when the predicted gain in log posterior is
        negligible or is below `relative_tolerance` times its initial value.
        """
        self.has_current_fit = True
        precondition = self._build_preconditioner(prior_variance)
        prior_precision = 1 / prior_variance
        n_informative = self._n_informative * (self.sums.curvature + 1e-12) / (self.curvature.sum(axis=1) + 1e-12)
        direction = np.zeros_like(self.weights)
        previous_gradient = np.zeros_like(self.weights)
        previous_gain = np.ones(len(self.weights), np.float32)
        is_active = np.ones(len(self.weights), bool)
        for step in range(np.max(max_steps)):
            is_active &= step < max_steps
            gradient = self.gradient - self.weights * prior_precision
            preconditioned = precondition(gradient)
            gain = np.vecdot(gradient, preconditioned)
            if step == 0:
                min_gain = relative_tolerance * gain
            else:
                is_active &= gain > min_gain
                is_active &= gain > CONJUGATE_GRADIENT_TOLERANCE * self._noise_variance * n_informative
                if not is_active.any():
                    return
            momentum = np.maximum(gain - np.vecdot(previous_gradient, preconditioned), 0) / (previous_gain + 1e-30)
            direction *= momentum[:, None]
            direction += preconditioned
            previous_gradient = gradient
            previous_gain = gain
            active_rows = np.flatnonzero(is_active)
            self._search_line(active_rows, direction[is_active], gradient[is_active], prior_precision[is_active])

    def _compute_eta(self, weights: FloatArray) -> FloatArray:
        eta = weights[:, self.basis_columns] @ self.basis.T
        eta += self._operator.matmat(weights[:, self.feature_columns].T).T
        return eta

    def _search_line(
        self, rows: IndexArray, direction: FloatArray, gradient: FloatArray, prior_precision: FloatArray
    ) -> None:
        """Take a Newton step along `direction` for each response in `rows`, with backtracking."""
        eta_direction = self._compute_eta(direction)
        # The derivatives in the step size of the log posterior, and of the penalty, which has all quadratic terms.
        directional_derivative = np.vecdot(gradient, direction)
        scaled_direction = direction * prior_precision
        penalty_gradient = np.vecdot(scaled_direction, self.weights[rows])
        penalty_curvature = np.vecdot(scaled_direction, direction)
        if self._quadratic is not None:
            penalty_gradient -= np.vecdot(self._quadratic.compute_gradient(self.weights[rows], rows), direction)
            penalty_curvature += np.vecdot(self._quadratic.multiply_by_hessian(direction, rows), direction)

        for index, row in enumerate(rows.tolist()):
            curvature = self.curvature[row] @ eta_direction[index] ** 2 + penalty_curvature[index]
            step_size = directional_derivative[index] / (curvature + 1e-30)
            for _ in range(MAX_BACKTRACKING_STEPS):
                eta = self.eta[row] + step_size * eta_direction[index]
                expansion = self._expand_response(row, eta)
                penalty_increase = step_size * (penalty_gradient[index] + step_size * penalty_curvature[index] / 2)
                if expansion.value.sum() - self._log_likelihood[row] >= penalty_increase - ROUNDING_TOLERANCE:
                    self.eta[row] = eta
                    self.weights[row] += step_size * direction[index]
                    self._store_expansion(row, expansion)
                    break
                step_size /= 2
        self._update_statistics(rows)

    def _expand_response(self, row: int, eta: FloatArray) -> QuadraticExpansion:
        response = self._responses[row]
        return expand_log_likelihood(response.likelihood, response.y, response.offset + eta[response.mask])

    def _expand_at_eta(self) -> None:
        for row, eta in enumerate(self.eta):
            self._store_expansion(row, self._expand_response(row, eta))

    def _store_expansion(self, row: int, expansion: QuadraticExpansion) -> None:
        mask = self._responses[row].mask
        self._log_likelihood[row] = expansion.value.sum()
        self._eta_gradient[row][mask] = expansion.gradient
        self.curvature[row][mask] = expansion.curvature

    def _update_statistics(self, rows: IndexArray) -> None:
        """Recompute `gradient` for the responses in `rows`, and `sums` for all responses."""
        eta_gradient = self._eta_gradient[rows]
        self.gradient[rows, self.feature_columns] = self._operator.rmatmat(eta_gradient.T).T
        self.gradient[rows, self.basis_columns] = eta_gradient @ self.basis
        self.sums = DerivativeSums.from_derivatives(self._eta_gradient, self.curvature)
        if self._quadratic is not None:
            self.gradient[rows] += self._quadratic.compute_gradient(self.weights[rows], rows)
            self.sums = self.sums.add(self._quadratic.sums)

    def _build_preconditioner(self, prior_variance: FloatArray) -> Callable[[FloatArray], FloatArray]:
        """Return the product with the inverse Hessian under the covariance model, by the Woodbury identity."""
        features = self.feature_columns
        basis = self.basis_columns
        axes, loadings, residual_variance = self.covariance
        identity = np.eye(len(axes))

        inverse_diagonal = prior_variance.copy()
        inverse_diagonal[:, features] /= 1 + prior_variance[:, features] * np.outer(
            self.sums.curvature, residual_variance
        )
        self.basis_information = compute_weighted_grams(self.basis, self.curvature)
        if self._quadratic is not None:
            self.basis_information += self._quadratic.basis_information
        basis_covariance = axes @ compute_weighted_grams(loadings.T, inverse_diagonal[:, features]) @ axes.T
        basis_covariance += inverse_diagonal[:, basis, None] * identity
        inner_inverse = np.linalg.solve(identity + self.basis_information @ basis_covariance, self.basis_information)

        def precondition(gradient: FloatArray) -> FloatArray:
            step = inverse_diagonal * gradient
            projected = self.covariance.project(step[:, features]) + step[:, basis]
            correction = np.matvec(inner_inverse, projected).astype(np.float32)
            step -= inverse_diagonal * np.hstack([self.covariance.expand(correction), correction])
            return step

        return precondition
