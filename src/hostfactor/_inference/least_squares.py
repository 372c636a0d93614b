"""The least-squares regression of the features on the scores, and its rotation to sparse loadings.

With an unconstrained correlation of the scores, the loadings R W fit the features as well as W does, for every
invertible R. Everything here needs only sums over the samples, so it is the same on every backend.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    cast_like,
    concatenate_arrays,
    get_namespace,
    matmul_float32,
    sum_products,
    take_along,
    to_host,
)
from hostfactor._data.view import expand_to_features, sum_by_view
from hostfactor._inference.empirical_null import estimate_bulk_variance
from hostfactor._inference.initialization import sort_views_by_width
from hostfactor._inference.rotation import fit_sparse_rotation

# A factor with a smaller fraction of its variance in the bulk is treated as exactly sparse.
MIN_BULK_FRACTION = 0.05
# Before the rotation, a factor is active in a view if its signal there is this many standard errors above zero.
VIEW_SIGNAL_SDS = 4.0


class FeatureRegressions(NamedTuple):
    """The sufficient statistics of the features' regressions on scores that have unit variance."""

    cross_products: FloatArray  # Sᵀ X
    gram: FloatArray  # E[Sᵀ S]
    view_grams: FloatArray  # V x K x K: the same over the samples that have each view.
    view_fractions: FloatArray  # The fraction of the samples that have each view.

    def select_factors(self, factors: IndexArray) -> FeatureRegressions:
        rows, columns = np.ix_(factors, factors)
        return self._replace(
            cross_products=take_along(self.cross_products, factors),
            gram=self.gram[rows, columns],
            view_grams=self.view_grams[:, rows, columns],
        )


class BulkEstimate(NamedTuple):
    """The size of the bulk of the loadings, and of the whole signal."""

    typical_variance: FloatArray  # Per feature, the bulk's variance in the median factor.
    view_totals: FloatArray  # V x K sums of the bulk's variance over the features.
    view_signals: FloatArray  # V x K estimated sums of the squared true loadings.

    @property
    def is_negligible(self) -> bool:
        """Whether the factors, taken together, are exactly sparse."""
        return bool(self.view_totals.sum() <= MIN_BULK_FRACTION * self.view_signals.sum())

    def select_factors(self, factor_mask: BoolArray) -> BulkEstimate:
        return self._replace(
            view_totals=self.view_totals[:, factor_mask], view_signals=self.view_signals[:, factor_mask]
        )

    @property
    def is_sparse(self) -> BoolArray:
        """The V x K mask of the factors that have no bulk in each view."""
        return self.view_totals < MIN_BULK_FRACTION * self.view_signals

    @property
    def is_identified(self) -> BoolArray:
        """Whether each factor is exactly sparse in its main view, so that its zeros identify its rotation."""
        main_views = self.view_signals.argmax(axis=0)
        return self.is_sparse[main_views, np.arange(len(main_views))]


class LeastSquaresFit:
    """The unshrunk loadings and the scores' Gram matrices, which are rotated together.

    Parameters
    ----------
    regressions : FeatureRegressions
    estimates : array of shape (K, P)
        The result of `solve_least_squares` for `regressions`.
    precision : array of shape (P,)
        The noise precisions.
    views : list of slices
    feature_sds : array of shape (P,)
        The standard deviations before standardization.
    """

    def __init__(
        self,
        regressions: FeatureRegressions,
        estimates: FloatArray,
        precision: FloatArray,
        views: list[slice],
        feature_sds: FloatArray,
    ) -> None:
        self.precision = precision.astype(np.float32)
        self.views = views
        self.feature_sds = feature_sds
        self.gram = regressions.gram
        self.view_grams = regressions.view_grams
        self.view_fractions = regressions.view_fractions
        # The scores have unit variance. In stochastic inference this is an effective sample size.
        self.n_samples = regressions.gram.diagonal().max(initial=0)
        self.estimates = estimates
        self._cross_products: FloatArray | None = regressions.cross_products

    @property
    def regressions(self) -> FeatureRegressions:
        """The sufficient statistics in the current basis."""
        if self._cross_products is None:
            self._cross_products = multiply_by_view(self.view_grams, self.estimates, self.views)
        return FeatureRegressions(
            cross_products=self._cross_products,
            gram=self.gram,
            view_grams=self.view_grams,
            view_fractions=self.view_fractions,
        )

    def rotate(self, rotation: FloatArray) -> FloatArray:
        """Apply W → R W and s → R⁻ᵀ s. Returns R, with its rows scaled so that the scores keep unit variance."""
        inverse = np.linalg.inv(rotation)
        gram = inverse.T @ self.gram @ inverse
        scale = np.sqrt(gram.diagonal() / self.n_samples)
        self.gram = gram / np.outer(scale, scale)
        self.view_grams = inverse.T @ self.view_grams @ inverse / np.outer(scale, scale)
        scaled_rotation = rotation * scale[:, None]
        self.estimates = matmul_float32(scaled_rotation, self.estimates)
        self._cross_products = None
        return scaled_rotation

    def fit_sparse_rotation(
        self, factor_mask: BoolArray, max_steps: int, *, varimax_iterations: int, lkj_power: float
    ) -> FloatArray:
        """Fit a block-diagonal rotation of the factors in `factor_mask`, grouped by their widest active view.

        In one joint rotation, the noise of a wide view would rotate the factors that are absent from it.
        """
        view_signals = self._estimate_signals()
        error_norms = np.sqrt(2 * sum_by_view(self.precision**-2, self.views))
        signal_errors = self._compute_inverse_diagonals() * error_norms[:, None]
        is_active = (view_signals > VIEW_SIGNAL_SDS * signal_errors) | (view_signals == view_signals.max(axis=0))
        order = sort_views_by_width(self.views)

        rotation = np.eye(len(self.gram))
        for rank, view_index in enumerate(order):
            is_in_wider_view = is_active[order[:rank]].any(axis=0)
            factors = np.flatnonzero(factor_mask & is_active[view_index] & ~is_in_wider_view)
            if len(factors) < 2:
                continue
            is_remaining_view = np.isin(np.arange(len(order)), order[rank:])
            feature_mask = expand_to_features(is_remaining_view, self.views)
            estimates = take_along(self.estimates, factors)
            block = np.ix_(factors, factors)
            rotation[block] = fit_sparse_rotation(
                take_along(estimates, feature_mask, axis=1) if rank else estimates,
                self.gram[block],
                self.feature_sds[feature_mask],
                max_steps,
                varimax_iterations,
                lkj_power,
            )
        return rotation

    def compute_error_variance(self) -> FloatArray:
        """Compute the K x P sampling variances of the estimates."""
        inverse_diagonals = cast_like(self._compute_inverse_diagonals().T, like=self.estimates)
        noise_variance = cast_like(1 / self.precision, like=self.estimates)
        variances = [inverse_diagonals[:, index, None] * noise_variance[view] for index, view in enumerate(self.views)]
        return concatenate_arrays(variances, axis=1)

    def estimate_bulk(self) -> BulkEstimate:
        """Fit the bulk of each factor in each view."""
        xp = get_namespace(self.estimates)
        typical_variance = np.zeros(len(self.precision), np.float32)
        view_totals = np.zeros((len(self.views), len(self.gram)))
        if len(self.gram):
            error_variance = self.compute_error_variance()
            for view, totals in zip(self.views, view_totals, strict=True):
                bulk = estimate_bulk_variance(self.estimates[:, view], error_variance[:, view], self.feature_sds[view])
                totals[:] = to_host(xp.sum(bulk, axis=1))
                typical_variance[view] = to_host(xp.sum(bulk, axis=0)) * (np.median(totals) / (totals.sum() + 1e-30))
        return BulkEstimate(typical_variance, view_totals, self._estimate_signals())

    def _estimate_signals(self) -> FloatArray:
        """Estimate the V x K sums of the squared true loadings."""
        squares = np.array(
            [sum_products(self.estimates[:, view], self.estimates[:, view], axis=1) for view in self.views]
        )
        errors = self._compute_inverse_diagonals() * sum_by_view(1 / self.precision, self.views)[:, None]
        return np.maximum(squares - errors, 0)

    def _compute_inverse_diagonals(self) -> FloatArray:
        return np.linalg.inv(self.view_grams).diagonal(axis1=1, axis2=2)


def fit_mixing(
    loadings: FloatArray,
    variance: FloatArray,
    precision: FloatArray,
    regressions: FeatureRegressions,
    views: Sequence[slice],
) -> FloatArray:
    """Regress each factor's least-squares loadings on the shrunk `loadings` of all factors, and return K x K rows.

    The off-diagonal coefficients are the rotation that the shrinkage implies: the scores that the shrunk loadings give
    are mixtures of the present scores, with these weights.
    """
    precision = cast_like(precision, like=loadings)
    weighted_loadings = loadings * precision
    information = to_host(weighted_loadings @ loadings.T) + np.diag(to_host(variance @ precision) + 1e-6)
    products = np.zeros(information.shape)
    for view, gram in zip(views, regressions.view_grams, strict=True):
        products += np.linalg.solve(gram, to_host(regressions.cross_products[:, view] @ weighted_loadings[:, view].T))
    return np.linalg.solve(information.astype(float), products.T).T


def solve_least_squares(cross_products: FloatArray, view_grams: FloatArray, views: Sequence[slice]) -> FloatArray:
    """Solve each view's normal equations for the K x P loadings, in float32."""
    return multiply_by_view(np.linalg.inv(view_grams), cross_products, views)


def multiply_by_view(view_matrices: FloatArray, values: FloatArray, views: Sequence[slice]) -> FloatArray:
    """Multiply each view's columns of the K x P `values` by that view's K x K matrix, in float32."""
    products = [matmul_float32(matrix, values[:, view]) for matrix, view in zip(view_matrices, views, strict=True)]
    return concatenate_arrays(products, axis=1)
