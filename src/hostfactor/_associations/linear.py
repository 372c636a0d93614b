"""Contrasts in a linear mixed model with a random intercept per subject, for many features at once.

Each feature has its own ratio λ of the variance between subjects to that within them, which is estimated by restricted
maximum likelihood (REML). Without repeated subjects, the model is ordinary least squares.

Arrays have a leading batch axis B. Complete features with equal λ share one whitened design, so they form a batch with
B = 1 and F columns. The others, such as those with missing values, each have their own, and form a batch with F = 1.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import digamma, polygamma

from hostfactor._arrays import FloatArray, IndexArray

# The REML criterion is evaluated at these values of log(1 + λ × the mean number of samples per subject), and its
# minimum is interpolated.
LOG_INFLATION_GRID = np.linspace(0, 9, 46)
# If there are more features than multiples of this step in the grid's range, their estimates are rounded to it, so that
# they can share whitened designs. A standard error then changes by at most a quarter of the step.
LOG_INFLATION_STEP = 0.05
# The number of values in a batch's largest array, which bounds the working memory.
MAX_BATCH_VALUES = 1_000_000
# Fewer features with one design are not worth the overhead of a batch.
MIN_SHARED_FEATURES = 4
# A relative sum of squares below this is rounding error.
RANK_TOLERANCE = 1e-10
# Fewer features say too little about the distribution of their variances.
MIN_MODERATED_FEATURES = 10
# This floor, relative to the median, keeps a nearly constant feature from distorting that distribution. It is limma's.
MIN_RELATIVE_VARIANCE = 1e-5


class Estimates(NamedTuple):
    """The estimates of T contrasts in F features. Each field is T x F, and NaN where a contrast is not estimable."""

    effect: FloatArray
    variance: FloatArray
    dof: FloatArray  # The degrees of freedom of `variance`.
    unscaled_variance: FloatArray  # The factor of `variance` that is due to the feature's pattern of missing values.

    @classmethod
    def make_empty(cls, n_contrasts: int, n_features: int) -> Estimates:
        return cls._make(np.full((len(cls._fields), n_contrasts, n_features), np.nan))


class _Batch(NamedTuple):
    """Features that are fitted together."""

    features: IndexArray  # B x F
    values: FloatArray  # B x N x F, centered, and 0 where a value is missing.
    mask: FloatArray  # B x N x 1, which is 1 where a value is observed.


class _Subjects:
    """The subject of each sample."""

    def __init__(self, codes: IndexArray) -> None:
        self.codes = codes
        self._indicator = csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
        self.mean_size = len(codes) / self._indicator.shape[0]

    def sum_samples(self, values: FloatArray) -> FloatArray:
        """Sum a B x N x F array over the samples of each subject."""
        n_batches, n_samples, n_columns = values.shape
        sums = self._indicator @ values.swapaxes(0, 1).reshape(n_samples, -1)
        return sums.reshape(-1, n_batches, n_columns).swapaxes(0, 1)

    def whiten(self, values: FloatArray, mask: FloatArray, ratios: FloatArray) -> FloatArray:
        """Multiply `values` by the inverse square root of the covariance, for the B x 1 x 1 variance `ratios`."""
        sizes = self.sum_samples(mask)
        fractions = (1 - (1 + ratios * sizes) ** -0.5) / np.maximum(sizes, 1)
        return values - mask * (fractions * self.sum_samples(values))[:, self.codes]


def fit_linear_contrasts(
    values: FloatArray,
    design: FloatArray,
    contrasts: FloatArray,
    groups: IndexArray | None,
    *,
    is_robust: bool = False,
    has_random_intercept: bool = True,
) -> Estimates:
    """Regress each column of `values` on `design`, over its observed samples, and estimate `contrasts`.

    Parameters
    ----------
    values : array of shape (N, F)
    design : array of shape (N, C)
        Its columns must span the constant, and may be linearly dependent.
    contrasts : array of shape (T, C)
    groups : array of shape (N,), or None
        The code of each sample's subject, from 0. The degrees of freedom are then Satterthwaite's.
    is_robust : bool
        Whether to use the cluster-robust variance and its degrees of freedom where they are more conservative. A
        contrast within subjects needs that, because the subjects may differ in their response.
    has_random_intercept : bool
        If false, λ is 0 and the effects are those of ordinary least squares.
    """
    estimates = Estimates.make_empty(len(contrasts), values.shape[1])
    subjects = None if groups is None else _Subjects(groups)
    # With columns of unit norm, one tolerance suits all of them.
    norms = np.maximum(np.linalg.norm(design, axis=0), RANK_TOLERANCE)
    design = design / norms
    contrasts = contrasts / norms
    ratios: FloatArray = np.zeros(values.shape[1])
    if subjects is not None and has_random_intercept:
        ratios = _estimate_variance_ratios(values, design, subjects)
    for batch in _iter_batches(values, design.shape[1], ratios):
        batch_ratios = ratios[batch.features[:, :1, None]]
        # A feature with too few observed values divides by zero, and gets NaN.
        with np.errstate(divide="ignore", invalid="ignore"):
            batch_estimates = _fit_batch(batch, design, contrasts, subjects, batch_ratios, is_robust=is_robust)
        for array, batch_array in zip(estimates, batch_estimates, strict=True):
            array[:, batch.features] = batch_array.swapaxes(0, 1)
    return estimates


def _iter_batches(values: FloatArray, n_terms: int, keys: FloatArray) -> Iterator[_Batch]:
    """Yield batches of the complete features that have equal `keys`, and then of the features that share no design."""
    n_samples = len(values)
    _, key_codes, key_counts = np.unique(keys, return_inverse=True, return_counts=True)
    is_shared = (key_counts[key_codes] >= MIN_SHARED_FEATURES) & ~np.isnan(values.sum(axis=0))
    batch_size = max(MAX_BATCH_VALUES // n_samples, 1)
    for code in np.unique(key_codes[is_shared]):
        features = np.flatnonzero(is_shared & (key_codes == code))
        for start in range(0, len(features), batch_size):
            columns = features[start : start + batch_size]
            centered = values.take(columns, axis=1).astype(float)
            centered -= centered.mean(axis=0)
            yield _Batch(columns[None], centered[None], np.ones((1, n_samples, 1)))

    features = np.flatnonzero(~is_shared)
    batch_size = max(batch_size // n_terms, 1)
    for start in range(0, len(features), batch_size):
        columns = features[start : start + batch_size]
        batch_values = values.T[columns, :, None].astype(float)
        mask = 1.0 - np.isnan(batch_values)
        means = np.nansum(batch_values, axis=1, keepdims=True) / np.maximum(mask.sum(axis=1, keepdims=True), 1)
        yield _Batch(columns[:, None], np.nan_to_num(batch_values - means), mask)


def _estimate_variance_ratios(values: FloatArray, design: FloatArray, subjects: _Subjects) -> FloatArray:
    """Estimate each feature's λ by a grid search with parabolic interpolation."""
    n_features = values.shape[1]
    criteria = np.empty((len(LOG_INFLATION_GRID), n_features))
    for batch in _iter_batches(values, design.shape[1], np.zeros(n_features)):
        criteria[:, batch.features] = _compute_reml_criteria(batch, design, subjects)

    best = criteria.argmin(axis=0)
    center = best.clip(1, len(criteria) - 2)
    below, middle, above = np.take_along_axis(criteria, center + np.array([[-1], [0], [1]]), axis=0)
    curvature = below - 2 * middle + above
    offsets = np.divide(below - above, 2 * curvature, out=(best - center).astype(float), where=curvature > 0)
    log_inflations = LOG_INFLATION_GRID[center] + offsets.clip(-1, 1) * LOG_INFLATION_GRID[1]
    if n_features > LOG_INFLATION_GRID[-1] / LOG_INFLATION_STEP:
        log_inflations = np.round(log_inflations / LOG_INFLATION_STEP) * LOG_INFLATION_STEP
    return np.expm1(log_inflations) / subjects.mean_size


def _compute_reml_criteria(batch: _Batch, design: FloatArray, subjects: _Subjects) -> FloatArray:
    """Compute −2 times the profiled restricted log likelihood at each grid point, with the shape (G, B, F)."""
    basis, inverse_root, _ = _orthonormalize(batch.mask * design)
    sizes = subjects.sum_samples(batch.mask)
    residual_dof = sizes.sum(axis=1) - np.count_nonzero(inverse_root.any(axis=1), axis=1)[:, None]
    # The criterion depends on the values only through their least-squares residuals.
    residuals = batch.values - basis @ (basis.mT @ batch.values)
    total_squares = np.einsum("bnf,bnf->bf", residuals, residuals)
    residual_sums = subjects.sum_samples(residuals)
    basis_sums = subjects.sum_samples(basis)

    # Subjects of one size have the same weight at every grid point, so their products are summed once.
    distinct_sizes = np.unique(sizes)
    size_masks = [sizes == size for size in distinct_sizes]
    subject_counts = np.array([mask.sum(axis=1) for mask in size_masks])
    basis_products = np.array([(mask * basis_sums).mT @ basis_sums for mask in size_masks])
    residual_products = np.array([(mask * basis_sums).mT @ residual_sums for mask in size_masks])
    squared_sums = residual_sums**2
    residual_squares = np.array([(mask.mT @ squared_sums)[:, 0] for mask in size_masks])

    criteria = []
    for ratio in np.expm1(LOG_INFLATION_GRID) / subjects.mean_size:
        # By Woodbury's identity, a subject's inverse covariance is I − weight × 1 1ᵀ.
        weights = ratio / (1 + ratio * distinct_sizes)
        gram = np.eye(design.shape[1]) - np.tensordot(weights, basis_products, axes=1)
        cross_products = np.tensordot(weights, residual_products, axes=1)
        explained_squares = np.einsum("bcf,bcf->bf", cross_products, np.linalg.inv(gram) @ cross_products)
        squares = total_squares - np.tensordot(weights, residual_squares, axes=1) - explained_squares
        log_determinants = np.tensordot(np.log1p(ratio * distinct_sizes), subject_counts, axes=1)
        log_determinants += np.linalg.slogdet(gram).logabsdet[:, None]
        criteria.append(residual_dof * np.log(np.maximum(squares, 1e-300)) + log_determinants)
    return np.array(criteria)


def _orthonormalize(design: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return an orthonormal basis of each design, the C x C matrix that maps it there, and a basis of its null space.

    All three are padded with columns of zeros.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(design.mT @ design)
    is_spanned = eigenvalues[:, None] > RANK_TOLERANCE
    inverse_root = eigenvectors * is_spanned / np.sqrt(np.maximum(eigenvalues[:, None], RANK_TOLERANCE))
    return design @ inverse_root, inverse_root, eigenvectors * ~is_spanned


def _fit_batch(
    batch: _Batch,
    design: FloatArray,
    contrasts: FloatArray,
    subjects: _Subjects | None,
    ratios: FloatArray,
    *,
    is_robust: bool,
) -> Estimates:
    """Fit a batch by generalized least squares. The fields of the result broadcast to B x T x F."""
    values = batch.values
    design = batch.mask * design
    if subjects is not None:
        values = subjects.whiten(values, batch.mask, ratios)
        design = subjects.whiten(design, batch.mask, ratios)
    basis, inverse_root, null_basis = _orthonormalize(design)
    n_observed = batch.mask.sum(axis=1, keepdims=True)
    residual_dof = n_observed - np.count_nonzero(inverse_root.any(axis=1), axis=1)[:, None, None]
    coordinates = contrasts @ inverse_root
    projections = basis.mT @ values
    residuals = values - basis @ projections
    residual_squares = np.einsum("bnf,bnf->bf", residuals, residuals)[:, None]

    unscaled_variance = np.sum(coordinates**2, axis=2, keepdims=True)
    variance = unscaled_variance * residual_squares / residual_dof
    dof = residual_dof
    if subjects is not None:
        # A contrast's estimate is the sum of the whitened values times these B x N x T weights.
        sample_weights = basis @ coordinates.mT
        dof = _compute_satterthwaite_dof(basis, sample_weights, subjects, batch.mask, ratios, residual_dof)
        unscaled_variance = 1 / n_observed
        if is_robust:
            robust_variance, robust_dof = _compute_robust_variance(basis, sample_weights, subjects, residuals)
            variance = np.maximum(variance, robust_variance)
            dof = np.minimum(dof, robust_dof)

    null_fraction = np.sum((contrasts @ null_basis) ** 2, axis=2) / np.sum(contrasts**2, axis=1)
    is_estimable = (null_fraction[..., None] < RANK_TOLERANCE) & (residual_dof > 0) & (dof > 1 / 2)
    # The test is undefined for a feature that is constant, or that the other terms determine.
    effects = coordinates @ projections
    total_squares = residual_squares + np.sum(projections**2, axis=1, keepdims=True)
    min_squares = RANK_TOLERANCE * total_squares
    is_estimable = is_estimable & (residual_squares + effects**2 / np.sum(coordinates**2, 2)[..., None] > min_squares)
    variance = np.maximum(variance, min_squares * unscaled_variance / n_observed)
    return Estimates._make(
        np.where(is_estimable, array, np.nan) for array in (effects, variance, dof, unscaled_variance)
    )


def _compute_satterthwaite_dof(
    basis: FloatArray,
    sample_weights: FloatArray,
    subjects: _Subjects,
    mask: FloatArray,
    ratios: FloatArray,
    residual_dof: FloatArray,
) -> FloatArray:
    """Compute the B x T x 1 degrees of freedom, from the expected REML information of log σ² and λ."""
    sizes = subjects.sum_samples(mask)
    # In whitened coordinates, the covariance's derivative by λ is Z diag(scales²) Zᵀ, for the subject indicators Z.
    scales = (1 + ratios * sizes) ** -0.5
    eigenvalues = sizes * scales**2
    basis_sums = scales * subjects.sum_samples(basis)
    leverages = np.sum(basis_sums**2, axis=2, keepdims=True)
    trace = np.sum(eigenvalues - leverages, axis=1, keepdims=True)
    squared_trace = np.sum(eigenvalues * (eigenvalues - 2 * leverages), axis=1, keepdims=True)
    squared_trace += np.sum((basis_sums.mT @ basis_sums) ** 2, axis=(1, 2), keepdims=True)
    information = squared_trace - trace**2 / residual_dof

    weight_sums = scales * subjects.sum_samples(sample_weights)
    log_variance_gradient = np.sum(weight_sums**2, axis=1) / np.sum(sample_weights**2, axis=1)
    partial_gradient = log_variance_gradient[..., None] - trace / residual_dof
    # The floor applies if the fixed effects leave λ unidentified.
    return 1 / (1 / residual_dof + partial_gradient**2 / np.maximum(information, RANK_TOLERANCE))


def _compute_robust_variance(
    basis: FloatArray, sample_weights: FloatArray, subjects: _Subjects, residuals: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Compute the cluster-robust variances, and the degrees of freedom of Bell and McCaffrey (2002).

    Each subject's squared score is scaled to be unbiased under the mixed model. In a balanced design of pairs, the
    result is the paired t-test.
    """
    variances = []
    dofs = []
    for weights in np.unstack(sample_weights[..., None], axis=2):
        model_variances = subjects.sum_samples(weights**2)
        fitted_weights = subjects.sum_samples(weights * basis)
        fitted_variances = np.sum(fitted_weights**2, axis=2, keepdims=True)
        score_variances = model_variances - fitted_variances
        corrections = np.where(score_variances > 1e-6 * model_variances, model_variances / score_variances, 0)
        variances.append(corrections.mT @ subjects.sum_samples(weights * residuals) ** 2)

        squared_norm = np.sum(corrections**2 * model_variances * (model_variances - 2 * fitted_variances), axis=(1, 2))
        squared_norm += np.sum((fitted_weights.mT @ (corrections * fitted_weights)) ** 2, axis=(1, 2))
        dofs.append(np.sum(corrections * score_variances, axis=(1, 2)) ** 2 / squared_norm)
    return np.concatenate(variances, axis=1), np.column_stack(dofs)[..., None]


def moderate_variances(estimates: Estimates) -> Estimates:
    """Shrink each contrast's variances toward their common prior, by the empirical Bayes method of Smyth (2004)."""
    variance = estimates.variance.copy()
    dof = estimates.dof.copy()
    for contrast, is_estimated in enumerate(~np.isnan(variance)):
        if is_estimated.sum() < MIN_MODERATED_FEATURES:
            continue
        unscaled_variance = estimates.unscaled_variance[contrast, is_estimated]
        scales = variance[contrast, is_estimated] / unscaled_variance
        feature_dof = dof[contrast, is_estimated]
        prior_scale, prior_dof = _fit_variance_prior(scales, feature_dof)
        posterior_scales = (prior_dof * prior_scale + feature_dof * scales) / (prior_dof + feature_dof)
        variance[contrast, is_estimated] = posterior_scales * unscaled_variance
        dof[contrast, is_estimated] = np.minimum(feature_dof + prior_dof, feature_dof.sum())
    return estimates._replace(variance=variance, dof=dof)


def _fit_variance_prior(variances: FloatArray, dof: FloatArray) -> tuple[float, float]:
    """Fit the scale and degrees of freedom of a scaled inverse chi-squared prior, by the moments of the logarithms."""
    variances = np.maximum(variances, MIN_RELATIVE_VARIANCE * np.median(variances))
    log_variances = np.log(variances) - digamma(dof / 2) + np.log(dof / 2)
    distinct_dof, counts = np.unique(dof, return_counts=True)
    sampling_variance = np.average(polygamma(1, distinct_dof / 2), weights=counts)
    # The floor gives a prior of millions of degrees of freedom, which stands for equal variances.
    excess_variance = max(log_variances.var(ddof=1) - sampling_variance, 1e-7)
    # Newton's method inverts the trigamma function, whose reciprocal is nearly linear.
    shape = 1 / 2 + 1 / excess_variance
    for _ in range(20):
        trigamma = polygamma(1, shape)
        shape += trigamma * (1 - trigamma / excess_variance) / polygamma(2, shape)
    return float(np.exp(log_variances.mean() + digamma(shape) - np.log(shape))), float(2 * shape)
