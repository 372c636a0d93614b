"""Robust principal component analysis (PCA), which gives the subspace that inference starts from.

The steps are: down-weight outlying samples, compute the principal components with each feature weighted by its noise
precision (view by view, if there are several), and count those above the noise level.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    cast_like,
    get_namespace,
    matmul_float32,
    sum_products,
    take_along,
    to_host,
)
from hostfactor._data.operator import DataOperator
from hostfactor._data.view import get_view_widths

# Up to this many samples, the exact eigendecomposition costs no more than subspace iteration.
MAX_EXACT_SAMPLES = 600
# The samples' Gram matrix is accumulated over batches of this many features.
GRAM_BATCH_FEATURES = 1024
# The numbers of subspace iterations from random directions, and from the components of slightly different weights.
N_SUBSPACE_ITERATIONS = 3
N_WARM_ITERATIONS = 2
# Subspace iteration costs time in proportion to the components, so more than these are computed only if over the given
# fraction of them are significant.
N_INITIAL_COMPONENTS = 64
MAX_SIGNIFICANT_FRACTION = 3 / 4
# A noise variance is estimated as if this many more samples had shown a variance of 1/2. Otherwise a feature that the
# components fit by chance would dominate them.
NOISE_PSEUDO_SAMPLES = 4
# With fewer features per sample, the noisiest features stand out as components, which would make them appear to have
# no noise. The precisions are then left to the sweeps.
MIN_FEATURES_PER_SAMPLE = 2

# The worst outliers mask the next worst, so the weights are updated up to this many times, until none changes by the
# ratio WEIGHT_TOLERANCE.
MAX_WEIGHT_UPDATES = 2
WEIGHT_TOLERANCE = 1.25
# Samples whose prediction error is below this quantile keep the weight 1.
REFERENCE_QUANTILE = 0.75
# Outliers that resemble each other predict each other well. So a sample is excluded, by giving it EXCLUDED_WEIGHT, if
# its variance is OUTLIER_VARIANCE_RATIO times that of all but the MAX_OUTLIER_COUNT most variable samples.
MAX_OUTLIER_COUNT = 5
OUTLIER_VARIANCE_RATIO = 2.5
EXCLUDED_WEIGHT = 1e-6
# No score is this many standard deviations from zero by chance.
OUTLIER_SCORE_SDS = 4.5


class Components(NamedTuple):
    """Principal components, by decreasing variance."""

    scores: FloatArray  # N x K, with unit variance.
    variances: FloatArray  # The variance of X that each component explains.
    sample_squares: FloatArray  # The sum of squares of each sample.
    n_significant: int  # The number of leading components that exceed the noise level.
    # Whether every component is above the Marchenko-Pastur edge. Real data have no finite rank, so this is the rule.
    exceeds_limit: bool = False
    # Whether the noise of single features may account for some of the significant components.
    may_be_noise: bool = False
    # Sᵀ X / N, K x P on the device of X, after subspace iteration. A further iteration can start from them.
    loadings: FloatArray | None = None


class SampleMatrix(NamedTuple):
    """An operator in memory, with the Gram matrix X Xᵀ of each view if the samples are few enough for an exact PCA.

    Sample weights, centering and row subsets all act on the N x N matrices, so none needs a pass over the data. An
    entry depends only on its two samples, so a subset learns nothing about the others.
    """

    operator: DataOperator
    view_grams: FloatArray | None  # V x N x N

    @classmethod
    def from_operator(cls, operator: DataOperator) -> SampleMatrix:
        """Compute the Gram matrices. The missing values of `operator` must not have been imputed."""
        if operator.n_samples > MAX_EXACT_SAMPLES:
            return cls(operator, None)
        return cls(operator, np.array([_compute_sample_gram(operator, view) for view in operator.layout.view_slices]))

    def take_rows(self, rows: IndexArray) -> SampleMatrix:
        """Select the samples with the sorted indices `rows`, without any imputations."""
        operator = self.operator.take_rows(rows)
        if self.view_grams is None:
            return SampleMatrix.from_operator(operator)
        return SampleMatrix(operator, self.view_grams[:, rows][:, :, rows])

    def sum_sample_squares(self) -> FloatArray:
        if self.view_grams is None:
            return self.operator.sum_sample_squares()
        return np.einsum("vnn->n", self.view_grams)

    def compute_components(
        self, weights: FloatArray, n_components: int, previous: Components | None = None
    ) -> Components:
        """Compute the principal components of the samples with these `weights`, around their weighted mean.

        Subspace iteration starts from the `previous` components, if they are given.
        """
        operator = self.operator
        if self.view_grams is None:
            weighted_operator = operator.weight_rows(weights, operator.compute_weighted_mean(weights))
            if previous is None or previous.loadings is None:
                return compute_principal_components(weighted_operator, n_components)
            return _iterate_components(weighted_operator, previous.loadings, N_WARM_ITERATIONS)
        gram = np.zeros(self.view_grams.shape[1:])
        for view_gram, has_view in zip(self.view_grams, operator.layout.presence.T, strict=True):
            view_weights = weights * has_view
            mean_weights = view_weights / (view_weights.sum() + 1e-30)
            mean_products = view_gram @ mean_weights
            offsets = mean_products - mean_weights @ mean_products / 2
            root_weights = np.sqrt(view_weights)
            gram += (view_gram - offsets - offsets[:, None]) * np.outer(root_weights, root_weights)
        return _decompose_sample_gram(gram, n_components, operator.n_features, n_removed=0)


class RobustSampleWeights(NamedTuple):
    """Sample weights that limit the influence of outliers, and the weighted data."""

    weights: FloatArray  # One per sample, at most 1.
    center: FloatArray  # The weighted mean of each feature.
    operator: DataOperator  # X with the weights and the center applied.
    components: Components  # The principal components of that operator.


def limit_components(operator: DataOperator, max_factors: int) -> int:
    """Return the largest number of components that leaves enough samples and features to estimate the noise."""
    return min(max_factors, operator.n_samples // 2, operator.n_features // 2)


def compute_principal_components(operator: DataOperator, n_components: int, n_removed: int = 0) -> Components:
    """Compute up to `n_components` principal components, and count those above the Marchenko-Pastur edge.

    `n_removed` is the number of directions in sample space that have already been regressed out of `operator`.
    """
    if operator.n_samples <= MAX_EXACT_SAMPLES:
        gram = _compute_sample_gram(operator, slice(0, operator.n_features))
        return _decompose_sample_gram(gram, n_components, operator.n_features, n_removed)
    directions = np.random.default_rng(0).standard_normal((n_components, operator.n_features), dtype=np.float32)
    return _iterate_components(operator, operator.to_device(directions), N_SUBSPACE_ITERATIONS, n_removed=n_removed)


def refine_components(operator: DataOperator, components: Components, n_rounds: int, n_removed: int = 0) -> Components:
    """Recompute the `components` with each feature weighted by its noise precision, as factor analysis does.

    The precisions and the components are estimated alternately `n_rounds` times. The result counts as significant only
    the components that a variational fit with dense loadings would keep.
    """
    n_samples = operator.n_samples
    n_components = len(components.variances)
    if not n_components:
        return components
    if operator.n_features < MIN_FEATURES_PER_SAMPLE * n_samples:
        # No standardized feature has a noise variance above 1, however uneven the noise is.
        max_noise_variance = _compute_marchenko_pastur_edge(np.array(operator.n_features / n_samples))
        n_certain = int(np.sum(components.variances > max_noise_variance))
        return components._replace(
            exceeds_limit=n_certain == n_components, may_be_noise=n_certain < components.n_significant
        )
    feature_squares = operator.sum_feature_squares()
    is_exact = n_samples <= MAX_EXACT_SAMPLES
    for _ in range(n_rounds):
        loadings = components.loadings
        if loadings is None:
            loadings = operator.rmatmat(
                operator.to_device(components.scores[:, : components.n_significant] / n_samples)
            ).T
        significant_loadings = loadings[: components.n_significant, :]
        explained_squares = n_samples * sum_products(significant_loadings, significant_loadings, axis=0)
        residual_squares = np.maximum(feature_squares - explained_squares, 0)
        n_free_samples = max(n_samples - n_removed - components.n_significant, 1)
        unbiased_squares = residual_squares * n_samples / n_free_samples
        precision = (n_samples + NOISE_PSEUDO_SAMPLES) / (unbiased_squares + NOISE_PSEUDO_SAMPLES / 2)
        if is_exact:
            root_precision = np.sqrt(precision).astype(np.float32)
            gram = _compute_sample_gram(operator, slice(0, operator.n_features), root_precision)
            components = _decompose_sample_gram(gram, n_components, operator.n_features, n_removed)
        else:
            components = _iterate_components(operator, loadings, N_WARM_ITERATIONS, precision, n_removed)
    n_significant = _count_above_threshold(
        components.variances, components.sample_squares, operator.n_features, n_removed, _compute_variational_threshold
    )
    return components._replace(n_significant=n_significant, exceeds_limit=components.n_significant == n_components)


def _assemble_components(
    scores: FloatArray, variances: FloatArray, sample_squares: FloatArray, n_features: int, n_removed: int
) -> Components:
    n_significant = _count_above_threshold(
        variances, sample_squares, n_features, n_removed, _compute_marchenko_pastur_edge
    )
    return Components(scores=scores, variances=variances, sample_squares=sample_squares, n_significant=n_significant)


def _compute_sample_gram(operator: DataOperator, view: slice, feature_scales: FloatArray | None = None) -> FloatArray:
    """Compute X Xᵀ over the columns `view`, after multiplying them by `feature_scales`."""
    gram = operator.to_device(np.zeros((operator.n_samples, operator.n_samples)))
    for start in range(view.start, view.stop, GRAM_BATCH_FEATURES):
        batch = slice(start, min(start + GRAM_BATCH_FEATURES, view.stop))
        columns = operator.take_columns(batch, on_device=True)
        if feature_scales is not None:
            columns *= operator.to_device(feature_scales[batch])
        gram += columns @ columns.T
    return to_host(gram)


def _decompose_sample_gram(gram: FloatArray, n_components: int, n_features: int, n_removed: int) -> Components:
    """Compute the exact components from the eigendecomposition of X Xᵀ."""
    n_samples = len(gram)
    # The rotation would amplify the error of a float32 decomposition until it depended on the order of the samples.
    variances, eigenvectors = _compute_leading_eigenpairs(gram / n_samples, n_components)
    return _assemble_components(eigenvectors * np.sqrt(n_samples), variances, gram.diagonal(), n_features, n_removed)


def _iterate_components(
    operator: DataOperator,
    loadings: FloatArray,
    n_iterations: int,
    precision: FloatArray | None = None,
    n_removed: int = 0,
) -> Components:
    """Approximate the components of X diag(√`precision`) by subspace iteration from K x P `loadings`.

    Unlike `iterate_subspace`, this orthogonalizes the scores, through K x K matrices. That gives the Ritz values and
    vectors without a further pass over the data.
    """
    n_samples = operator.n_samples
    feature_weights = cast_like(np.ones(operator.n_features) if precision is None else precision, like=loadings)
    for _ in range(n_iterations):
        basis = loadings * feature_weights
        # Scores of equal variance keep their Gram matrix well conditioned.
        basis /= cast_like(sum_products(basis, loadings, axis=1)[:, None] + 1e-12, like=basis)
        scores = operator.matmat(basis.T)
        cross_products = operator.rmatmat(scores).T / n_samples
        gram_eigenvalues, gram_eigenvectors = _compute_leading_eigenpairs(
            to_host(scores.T @ scores) / n_samples, basis.shape[0]
        )
        whitening = (gram_eigenvectors / np.sqrt(gram_eigenvalues)).T
        moments = to_host((cross_products * feature_weights) @ cross_products.T)
        ritz_values, ritz_vectors = np.linalg.eigh(whitening @ moments @ whitening.T)
        rotation = ritz_vectors[:, ::-1].T @ whitening
        loadings = matmul_float32(rotation, cross_products)
    if precision is None:
        sample_squares = operator.sum_sample_squares()
    else:
        # Only the mean of the samples' sums of squares is used once the features are weighted.
        sample_squares = np.full(n_samples, operator.sum_feature_squares() @ precision / n_samples)
    scores = to_host(scores @ cast_like(rotation.T, like=scores))
    variances = np.maximum(ritz_values[::-1], 1e-12)
    components = _assemble_components(scores, variances, sample_squares, operator.n_features, n_removed)
    return components._replace(loadings=loadings)


def _compute_leading_eigenpairs(symmetric: FloatArray, max_count: int) -> tuple[FloatArray, FloatArray]:
    """Return the largest eigenvalues and their eigenvectors, without those that are only rounding error."""
    eigenvalues, eigenvectors = np.linalg.eigh(symmetric)
    indices = np.flatnonzero(eigenvalues > 1e-6 * eigenvalues.max(initial=1e-6))[::-1][:max_count]
    return eigenvalues[indices], eigenvectors[:, indices]


def _compute_marchenko_pastur_edge(aspect_ratio: FloatArray) -> FloatArray:
    return (1 + np.sqrt(aspect_ratio)) ** 2


def _compute_variational_threshold(aspect_ratio: FloatArray) -> FloatArray:
    """Compute the threshold of empirical variational Bayesian PCA (Nakajima et al. 2015)."""
    signal = 2.5129 * np.sqrt(aspect_ratio)
    return (1 + signal) * (1 + aspect_ratio / signal)


def _count_above_threshold(
    variances: FloatArray,
    sample_squares: FloatArray,
    n_features: int,
    n_removed: int,
    compute_threshold: Callable[[FloatArray], FloatArray],
) -> int:
    """Count the leading components that each exceed a threshold for the variance that the earlier ones leave.

    `compute_threshold` maps the ratio of the matrix's shorter side to its longer side to a multiple of the mean noise
    eigenvalue.
    """
    n_free_samples = max(len(sample_squares) - 1 - n_removed, 0)
    # A view with few samples can have more components than degrees of freedom, if the removed directions span its mean.
    variances = variances[:n_free_samples]
    n_earlier = np.arange(len(variances))
    residual_variance = sample_squares.mean() - np.cumsum(variances) + variances
    shorter_side = min(n_free_samples, n_features) - n_earlier
    longer_side = max(n_free_samples, n_features) - n_earlier
    is_above = variances > residual_variance / shorter_side * compute_threshold(shorter_side / longer_side)
    return int(np.argmin(np.append(is_above, False)))


def sort_views_by_width(views: Sequence[slice]) -> IndexArray:
    """Return the indices of `views` by decreasing number of features."""
    return np.argsort(-get_view_widths(views), kind="stable")


def find_scores_by_view(
    operator: DataOperator, find_scores: Callable[[int, DataOperator, int, int], FloatArray]
) -> FloatArray:
    """Find factor scores in one view after another, from the widest, deflating each view by the earlier scores.

    In the concatenated views, the noise of a large view would hide the factors that are specific to a small one.

    `find_scores(view_index, residual_operator, n_earlier, n_removed)` returns new scores for the samples that have the
    view. `n_earlier` is the number of earlier scores, and `n_removed` is their rank on those samples. The scores are
    concatenated, and are 0 for samples about which no view is informative.
    """
    view_slices, presence = operator.layout
    if len(view_slices) == 1:
        return find_scores(0, operator, 0, 0)
    scores = np.zeros((operator.n_samples, 0))
    is_scored = np.zeros(operator.n_samples, bool)
    for view_index in sort_views_by_width(view_slices).tolist():
        view = view_slices[view_index]
        has_view = presence[:, view_index]
        values = take_along(operator.take_columns(view, on_device=True), has_view)
        scores[has_view] = _extend_scores(scores[has_view], values, is_scored[has_view])
        basis = _compute_orthonormal_basis(scores[has_view]).astype(np.float32)
        values -= matmul_float32(basis, matmul_float32(basis.T, values))
        new_scores = find_scores(view_index, DataOperator.from_dense(values), scores.shape[1], basis.shape[1])
        scores = np.hstack([scores, expand_to_all_samples(new_scores, has_view)])
        is_scored |= has_view
    return scores


def find_subspace(weighting: RobustSampleWeights, n_components: int, n_rounds: int) -> Components:
    """Compute up to `n_components` precision-weighted components of the weighted data, by `refine_components`."""
    if len(weighting.operator.layout.view_slices) > 1:
        return _compute_multiview_components(weighting.operator, n_components, n_rounds)
    return refine_components(weighting.operator, weighting.components, n_rounds)


def _compute_multiview_components(operator: DataOperator, n_components: int, n_rounds: int) -> Components:
    """Collect the components that exceed each view's own noise level, followed by the best of the others."""
    view_slices, presence = operator.layout
    n_reserved = np.minimum(get_view_widths(view_slices) // 2, n_components // (2 * len(view_slices)))
    spare_scores: list[tuple[int, FloatArray]] = []  # Each with its rank among the spare components of its view.
    view_components: list[Components] = []

    def find_significant_scores(view_index: int, residuals: DataOperator, n_earlier: int, n_removed: int) -> FloatArray:
        n_reserved[view_index] = 0
        max_count = min(
            n_components - n_earlier - n_reserved.sum(),
            residuals.n_features // 2 + 1,
            (residuals.n_samples - n_removed) // 2,
        )
        if max_count <= 0:
            return np.zeros((residuals.n_samples, 0))
        components = compute_principal_components(residuals, max_count, n_removed)
        components = refine_components(residuals, components, n_rounds, n_removed)
        view_components.append(components)
        significant, spare = np.hsplit(components.scores, [components.n_significant])
        spare_scores.extend(enumerate(expand_to_all_samples(spare, presence[:, view_index]).T))
        return significant

    significant_scores = find_scores_by_view(operator, find_significant_scores)
    exceeds_limit = bool(view_components) and view_components[0].exceeds_limit
    spare_scores.sort(key=lambda ranked: ranked[0])
    candidates = np.column_stack([significant_scores, *(scores for _, scores in spare_scores)])
    scores = np.linalg.qr(candidates[:, :n_components])[0] * np.sqrt(operator.n_samples)
    loadings = operator.rmatmat(operator.to_device(scores / operator.n_samples)).T
    return Components(
        scores=scores,
        variances=sum_products(loadings, loadings, axis=1).astype(float),
        sample_squares=operator.sum_sample_squares(),
        n_significant=significant_scores.shape[1],
        exceeds_limit=exceeds_limit,
        may_be_noise=not exceeds_limit and any(components.may_be_noise for components in view_components),
    )


def expand_to_all_samples(scores: FloatArray, has_view: BoolArray) -> FloatArray:
    """Insert a row of zeros into one view's `scores` for each sample that lacks the view."""
    expanded = np.zeros((len(has_view), scores.shape[1]))
    expanded[has_view] = scores
    return expanded


def _extend_scores(scores: FloatArray, values: FloatArray, is_scored: BoolArray) -> FloatArray:
    """Predict the scores of the samples that had no earlier view from this view's `values`, by probabilistic PCA."""
    if is_scored.all() or not scores.size:
        return scores
    known_scores = scores[is_scored]
    identity = np.eye(scores.shape[1])
    known_values = take_along(values, is_scored)
    loadings = matmul_float32(np.linalg.solve(known_scores.T @ known_scores + identity, known_scores.T), known_values)
    residuals = known_values - matmul_float32(known_scores, loadings)
    noise_variance = float(get_namespace(values).mean(residuals**2)) if is_scored.any() else 1.0
    precision = to_host(loadings @ loadings.T) + (noise_variance + 1e-3) * identity
    return np.where(is_scored[:, None], scores, np.linalg.solve(precision, to_host(loadings @ values.T)).T)


def _compute_orthonormal_basis(scores: FloatArray) -> FloatArray:
    singular_vectors, singular_values, _ = np.linalg.svd(scores, full_matrices=False)
    return singular_vectors[:, singular_values > 1e-6 * singular_values.max(initial=0)]


def fit_sample_weights(
    samples: SampleMatrix, n_components: int, *, needs_all_components: bool = False
) -> RobustSampleWeights:
    """Down-weight outlying samples, so that none becomes a factor by itself.

    With thousands of features, a sample with only 1.5 times the noise of the others is a significant component. So
    each sample is scaled until its leave-one-out prediction error is no larger than that of a typical sample.

    Unless it `needs_all_components`, the result may have fewer than `n_components`, if the last one is only noise.
    """
    operator = samples.operator
    features_per_sample = operator.layout.features_per_sample
    # A sample that lacks a view is evaluated on the views that it has.
    observed_fraction = features_per_sample / operator.n_features
    total_squares = samples.sum_sample_squares() / observed_fraction
    n_ignored = min(MAX_OUTLIER_COUNT, operator.n_samples // 10)
    is_excluded = total_squares > OUTLIER_VARIANCE_RATIO * np.sort(total_squares)[-1 - n_ignored]
    # The expected maximum of N chi-squared variables, relative to their mean.
    chance_ratio = 1 + 2 * np.sqrt(np.log(operator.n_samples) / features_per_sample)

    weights = np.where(is_excluded, EXCLUDED_WEIGHT, 1.0)
    is_exact = samples.view_grams is not None
    n_computed = n_components if is_exact or needs_all_components else min(n_components, N_INITIAL_COMPONENTS)
    components = None
    for n_updates in range(MAX_WEIGHT_UPDATES + 1):
        components = samples.compute_components(weights, n_computed, components)
        errors = estimate_leave_one_out_errors(components) / weights / observed_fraction
        new_weights = np.minimum(chance_ratio * np.quantile(errors, REFERENCE_QUANTILE) / errors, 1)
        new_weights[is_excluded] = EXCLUDED_WEIGHT
        max_change = np.max([new_weights / weights, weights / new_weights])
        if n_updates == MAX_WEIGHT_UPDATES or max_change < WEIGHT_TOLERANCE:
            break
        weights = new_weights
    assert components is not None
    if n_computed < n_components and components.n_significant > MAX_SIGNIFICANT_FRACTION * n_computed:
        components = samples.compute_components(weights, n_components)
    center = operator.compute_weighted_mean(weights)
    weighted_operator = operator.weight_rows(weights, center)
    return RobustSampleWeights(weights=weights, center=center, operator=weighted_operator, components=components)


def estimate_leave_one_out_errors(components: Components) -> FloatArray:
    """Approximate each sample's residual sum of squares after regression on the other samples.

    That is the reciprocal of its diagonal entry in (X Xᵀ)⁻¹. Everything beyond the significant components is counted as
    one more direction.
    """
    n_samples = len(components.scores)
    significant = slice(components.n_significant)
    leverages = components.scores[:, significant] ** 2 / n_samples
    eigenvalues = components.variances[significant] * n_samples
    min_squares = 1e-4 * components.sample_squares.mean()
    residual_squares = np.maximum(components.sample_squares - leverages @ eigenvalues, min_squares)
    residual_leverage = np.maximum(1 - 1 / n_samples - leverages.sum(axis=1), 0)
    return 1 / (leverages @ (1 / eigenvalues) + residual_leverage**2 / residual_squares)


def find_dominant_samples(scores: FloatArray) -> IndexArray:
    """Find, per factor, the sample with over half of its variance and a score beyond chance; -1 if there is none."""
    variance_fractions = scores**2 / np.maximum(np.sum(scores**2, axis=0), 1e-30)
    min_fraction = max(1 / 2, OUTLIER_SCORE_SDS**2 / len(scores))
    return np.where(variance_fractions.max(axis=0) > min_fraction, variance_fractions.argmax(axis=0), -1)
