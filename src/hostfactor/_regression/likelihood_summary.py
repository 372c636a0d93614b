"""A second-order summary of the log likelihood of samples that are not held in memory.

One pass over the samples gives the exact gradient at an anchor, and their total curvature. The Hessian is that
curvature times the covariance model of the samples in memory. Where samples far outnumber features, the summary is
accurate near its anchor, so a regression needs a pass only when it has moved far from there.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray, compute_weighted_grams, get_namespace, to_float32, to_host
from hostfactor._data.operator import DataOperator, iterate_subspace
from hostfactor._data.operator_chunks import OperatorChunk
from hostfactor._likelihoods import Likelihood
from hostfactor._regression.conjugate_gradient import ConjugateGradientRidge, CovarianceModel, DerivativeSums
from hostfactor._regression.solvers import compute_derivatives

# A missing label gets this value and the weight 0, so that no chunk needs a mask. All likelihoods are finite here.
PLACEHOLDER_LABEL = 0.5
# The Hessian of a summary has up to this many components beyond the factors, from this many subspace iterations.
N_RESIDUAL_COMPONENTS = 16
N_SUBSPACE_ITERATIONS = 2
# A secant is ignored if its step changes the log likelihood by less than about this, which rounding could cause.
MIN_SECANT_CURVATURE = 0.1


class LikelihoodSummary(NamedTuple):
    """The expansion of some samples' log likelihood, with a row per response.

    The columns of `anchor` and `gradient` are the features, the intercept and the covariates.
    """

    anchor: FloatArray
    gradient: FloatArray
    sums: DerivativeSums

    def add(self, other: LikelihoodSummary) -> LikelihoodSummary:
        """Summarize the samples of both. Their Hessians are proportional, so the anchors average by curvature."""
        sums = self.sums.add(other.sums)
        other_fraction = to_float32(other.sums.curvature / (sums.curvature + 1e-30))[:, None]
        anchor = self.anchor + other_fraction * (other.anchor - self.anchor)
        return LikelihoodSummary(anchor, self.gradient + other.gradient, sums)


class SampleSet:
    """Samples whose log likelihood is summarized, for one likelihood per response.

    Parameters
    ----------
    operator : DataOperator
    nuisance : array of shape (N, 1 + C)
    likelihoods : sequence of Likelihood
    targets : array of shape (N, n_responses)
        NaN where a label is missing.
    weights : array of shape (N, n_responses)
        0 for a sample that a response omits.
    """

    def __init__(
        self,
        operator: DataOperator,
        nuisance: FloatArray,
        likelihoods: Sequence[Likelihood],
        *,
        targets: FloatArray,
        weights: FloatArray,
    ) -> None:
        self._operator = operator
        self._likelihoods = likelihoods
        is_labeled = ~np.isnan(targets)
        labels = np.where(is_labeled, targets, PLACEHOLDER_LABEL)
        arrays = (to_float32(nuisance), labels, to_float32(weights * is_labeled))
        self._per_sample = [operator.to_device(array) for array in arrays]

    def summarize(self, anchor: FloatArray) -> LikelihoodSummary:
        """Expand the log likelihood around `anchor`, in one pass. No per-sample result leaves a chunk."""
        summarize_chunk = partial(_summarize_chunk, self._likelihoods, to_float32(anchor))
        gradient, sums = self._operator.sum_chunks(summarize_chunk, *self._per_sample)
        return LikelihoodSummary(anchor, gradient, sums)


def _summarize_chunk(
    likelihoods: Sequence[Likelihood],
    anchor: FloatArray,
    chunk: OperatorChunk,
    nuisance: FloatArray,
    targets: FloatArray,
    weights: FloatArray,
) -> tuple[FloatArray, DerivativeSums]:
    """Compute the gradient in the coefficients and the derivative sums on the chunk's device, and return them."""
    anchor = chunk.to_device(anchor)
    xp = get_namespace(anchor)
    n_features = anchor.shape[1] - nuisance.shape[1]
    eta = xp.astype(chunk.matmat(anchor[:, :n_features].T) + nuisance @ anchor[:, n_features:].T, xp.float64)
    derivatives = [
        compute_derivatives(likelihood, targets[:, index], eta[:, index])
        for index, likelihood in enumerate(likelihoods)
    ]
    gradient, curvature = (xp.stack(rows) * weights.T for rows in zip(*derivatives, strict=True))
    eta_gradient = to_float32(gradient)
    coefficient_gradient = xp.concat([chunk.rmatmat(eta_gradient.T).T, eta_gradient @ nuisance], axis=1)
    return to_host(coefficient_gradient), DerivativeSums.from_derivatives(gradient, curvature)


def fit_residual_loadings(operator: DataOperator, basis: FloatArray, model: CovarianceModel) -> FloatArray:
    """Find rows R such that Rᵀ R approximates the part of the features' covariance that `model` lacks.

    They are the principal components of the residuals whose eigenvalues exceed the edge of the Marchenko-Pastur law.
    There are many if a setting has limited the number of factors.
    """
    residual_sds = np.sqrt(model.residual_variance)[:, None]
    basis_gram = to_float32(basis.T @ basis)

    def multiply_by_correlation(vectors: FloatArray) -> FloatArray:
        weights = to_float32(vectors / residual_sds)
        products, _ = operator.normal_matmat(weights)
        return (products - model.expand(model.project(weights.T) @ basis_gram).T) / residual_sds / operator.n_samples

    shape = (operator.n_features, min(N_RESIDUAL_COMPONENTS, operator.n_features))
    start = np.random.default_rng(0).standard_normal(shape, np.float32)
    subspace = iterate_subspace(multiply_by_correlation, start, N_SUBSPACE_ITERATIONS)
    vectors, eigenvalues, _ = np.linalg.svd(multiply_by_correlation(subspace), full_matrices=False)
    aspect_ratio = operator.n_features / operator.n_samples
    is_signal = eigenvalues > (1 + math.sqrt(aspect_ratio)) ** 2
    return to_float32(residual_sds * vectors[:, is_signal] * np.sqrt(eigenvalues[is_signal] - 1 - aspect_ratio)).T


class Secant(NamedTuple):
    """A step in the weights of each response, and the decrease that it caused in the exact gradient."""

    step: FloatArray
    gradient_decrease: FloatArray


class SummarizedLikelihood:
    """A summary as a `QuadraticLikelihood` in the weights of `ridge`, which must be at the summary's anchor.

    If the covariance model misses a correlation between features, a step overshoots in that direction. The summaries
    of the same samples at successive anchors reveal this, and correct the Hessian by the BFGS update.

    Parameters
    ----------
    ridge : ConjugateGradientRidge
        The last columns of its basis are scores.
    summary : LikelihoodSummary
    score_weights : array of shape (n_scores, P)
        The weights that compute those scores from the features.
    residual_loadings : array
        The result of `fit_residual_loadings`.
    previous : SummarizedLikelihood, optional
        The same samples at an earlier anchor.
    """

    def __init__(
        self,
        ridge: ConjugateGradientRidge,
        summary: LikelihoodSummary,
        *,
        score_weights: FloatArray,
        residual_loadings: FloatArray,
        previous: SummarizedLikelihood | None = None,
    ) -> None:
        self._covariance = ridge.covariance
        self._n_features = score_weights.shape[1]
        self._score_weights = score_weights
        self._residual_loadings = residual_loadings
        self._score_columns = slice(summary.gradient.shape[1], None)
        self._anchor = ridge.weights.copy()
        self._gradient = np.hstack([summary.gradient, summary.gradient[:, : self._n_features] @ score_weights.T])
        self.sums = summary.sums
        self.basis_information: FloatArray = _estimate_unit_information(ridge) * self.sums.curvature[:, None, None]

        self._secants: list[Secant] = []
        if previous is not None:
            secant = Secant(self._anchor - previous._anchor, previous._gradient - self._gradient)
            self._secants = [*previous._secants, secant]
        # Each correction is a vector per response, and the multiple of its outer product that the Hessian gains.
        self._corrections: list[tuple[FloatArray, FloatArray]] = []
        for secant in self._secants:
            self._update_hessian(secant, ridge.all_rows)

    def compute_gradient(self, weights: FloatArray, rows: IndexArray) -> FloatArray:
        """Compute the gradient at the `weights` of the responses `rows`."""
        return self._gradient[rows] - self.multiply_by_hessian(weights - self._anchor[rows], rows)

    def multiply_by_hessian(self, direction: FloatArray, rows: IndexArray) -> FloatArray:
        """Multiply the `direction` of each of the responses `rows` by its negated Hessian."""
        feature_direction, basis_direction = np.hsplit(direction, [self._n_features])
        basis_direction = basis_direction + self._covariance.project(feature_direction)
        basis_product = to_float32(np.matvec(self.basis_information[rows], basis_direction))
        total_direction = feature_direction + direction[:, self._score_columns] @ self._score_weights
        noise_product = total_direction * self._covariance.residual_variance
        noise_product += total_direction @ self._residual_loadings.T @ self._residual_loadings
        noise_product *= to_float32(self.sums.curvature[rows, None])

        product = np.hstack([noise_product + self._covariance.expand(basis_product), basis_product])
        product[:, self._score_columns] += noise_product @ self._score_weights.T
        for vectors, multiples in self._corrections:
            product += (multiples[rows] * np.vecdot(vectors[rows], direction))[:, None] * vectors[rows]
        return product

    def _update_hessian(self, secant: Secant, rows: IndexArray) -> None:
        """Apply the BFGS update, after which the Hessian maps the secant's step to its decrease in the gradient."""
        model_decrease = self.multiply_by_hessian(secant.step, rows)
        model_curvature = np.vecdot(secant.step, model_decrease)
        curvature = np.vecdot(secant.step, secant.gradient_decrease)
        is_valid = np.minimum(curvature, model_curvature) > MIN_SECANT_CURVATURE
        self._corrections.append((secant.gradient_decrease, is_valid / np.maximum(curvature, MIN_SECANT_CURVATURE)))
        self._corrections.append((model_decrease, is_valid / -np.maximum(model_curvature, MIN_SECANT_CURVATURE)))


def _estimate_unit_information(ridge: ConjugateGradientRidge) -> FloatArray:
    """Estimate each response's Fisher information of the basis, per unit of curvature, from the samples in memory.

    If the classes are nearly separable, few samples have any curvature. So the estimate is shrunk toward the basis's
    unweighted second moments, which count as one sample per column.
    """
    n_samples, n_basis = ridge.basis.shape
    curvature = ridge.curvature.astype(float) + 1e-12
    weights = curvature / curvature.sum(axis=1, keepdims=True)
    shrinkage = n_basis / (n_basis + 1 / np.vecdot(weights, weights))[:, None]
    return compute_weighted_grams(ridge.basis, weights + shrinkage * (1 / n_samples - weights))
