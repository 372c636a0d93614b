"""The start of a variational fit: the leading principal subspace, rotated to sparse and correlated factors.

Coordinate updates move very slowly along rotations, so the rotation is found before any sweep. One more factor is
seeded from each task's labels. No step of the start depends on `random_state`.

If some of the components may be noise, as in a narrow panel, the start is only rotated orthogonally. The oblique
rotation then follows the sweeps, which prune those components.
"""

from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, cast_like, matmul_float32, sum_products
from hostfactor._data.operator import DataOperator
from hostfactor._data.view import expand_to_features, get_view_widths
from hostfactor._inference.initialization import Components, RobustSampleWeights, find_subspace
from hostfactor._inference.least_squares import (
    BulkEstimate,
    FeatureRegressions,
    LeastSquaresFit,
    solve_least_squares,
)
from hostfactor._inference.observations import ObservationModel
from hostfactor._inference.rotation import LKJ_POWER, fit_varimax_rotation, select_influential_features

# The start takes this many components beyond the significant ones, because a small sparse factor can be among them.
N_SPARE_COMPONENTS = 5


class IterationLimits(NamedTuple):
    """The largest numbers of iterations in the steps of the start."""

    precision_rounds: int
    final_varimax_iterations: int  # Of a varimax that may be the only rotation.
    varimax_iterations: int  # Of one that only starts the oblique rotation.
    oblique_steps: int


FULL_LIMITS = IterationLimits(precision_rounds=2, final_varimax_iterations=30, varimax_iterations=12, oblique_steps=25)


class InitialFactors(NamedTuple):
    """The factors that a variational fit starts from."""

    scores: FloatArray  # N x K
    n_seeded: int  # The number of leading factors that are seeded from labels.
    least_squares: LeastSquaresFit
    bulk: BulkEstimate
    has_bulk: BoolArray  # Whether each factor was rotated obliquely, and is not exactly sparse.
    components: Components


def find_initial_factors(
    weighting: RobustSampleWeights,
    n_components: int,
    targets: FloatArray,
    *,
    observations: ObservationModel,
    feature_sds: FloatArray,
    use_all_components: bool = False,
    may_defer_rotation: bool = True,
    limits: IterationLimits = FULL_LIMITS,
    lkj_power: float = LKJ_POWER,
) -> InitialFactors:
    """Rotate up to `n_components` principal components, and seed one more factor from each column of `targets`.

    With `use_all_components`, every component is used whether or not it is significant, and no factor is seeded.
    `may_defer_rotation` must be false if no sweeps will follow.
    """
    operator = weighting.operator
    components = find_subspace(weighting, n_components, limits.precision_rounds)
    n_significant = components.n_significant
    has_only_signal = components.exceeds_limit and n_significant > N_SPARE_COMPONENTS
    stop = None if use_all_components else n_significant + (0 if has_only_signal else N_SPARE_COMPONENTS)
    significant = components.scores[:, :n_significant]
    spare = components.scores[:, n_significant:stop]

    # A seed is the part of the labels that the significant components miss, so it never competes with one of them.
    seeds = _regress_out(np.nan_to_num(targets - np.nanmean(targets, axis=0)), significant)
    seeds = seeds[:, :0] if use_all_components else seeds[:, seeds.std(axis=0) > 1e-3]
    n_seeded = seeds.shape[1]
    scores = np.hstack([seeds, significant, _regress_out(spare, seeds)])
    scores = scores[:, scores.std(axis=0) > 1e-3]
    scores /= np.sqrt(np.mean(scores**2, axis=0))
    cross_products = operator.rmatmat(operator.to_device(scores)).T

    is_rotated = np.arange(scores.shape[1]) >= n_seeded
    if not has_only_signal:
        # It separates exactly sparse factors, the factors of different views, and components that are only noise. An
        # oblique rotation would mix that noise into every factor, and none could then be pruned.
        varimax = _fit_balanced_varimax(cross_products[n_seeded:, :], operator, limits.final_varimax_iterations)
        scores[:, n_seeded:] = scores[:, n_seeded:] @ varimax.T
        cross_products[n_seeded:, :] = matmul_float32(varimax, cross_products[n_seeded:, :])
        significant_fractions = np.sum(varimax[:, :n_significant] ** 2, axis=1)
        is_rotated[n_seeded + np.argsort(-significant_fractions, kind="stable")[n_significant:]] = False

    least_squares = _regress_features(operator, scores, cross_products, observations, feature_sds)
    bulk = None if has_only_signal else least_squares.estimate_bulk()
    defers_rotation = may_defer_rotation and components.may_be_noise
    if bulk is not None and (defers_rotation or bulk.select_factors(is_rotated).is_negligible):
        is_rotated[:] = False
    else:
        rotation = least_squares.fit_sparse_rotation(
            is_rotated,
            limits.oblique_steps,
            varimax_iterations=limits.varimax_iterations if has_only_signal else 0,
            lkj_power=lkj_power,
        )
        scores = scores @ np.linalg.inv(least_squares.rotate(rotation))
        bulk = least_squares.estimate_bulk()
    return InitialFactors(
        scores=scores,
        n_seeded=n_seeded,
        least_squares=least_squares,
        bulk=bulk,
        has_bulk=is_rotated & ~bulk.is_identified,
        components=components,
    )


def _regress_out(columns: FloatArray, predictors: FloatArray) -> FloatArray:
    if not columns.size:
        return columns
    return columns - predictors @ np.linalg.lstsq(predictors, columns)[0]


def _fit_balanced_varimax(cross_products: FloatArray, operator: DataOperator, max_iterations: int) -> FloatArray:
    """Fit a varimax rotation to the most influential features, with the same total weight for every view."""
    view_slices = operator.layout.view_slices
    widths = get_view_widths(view_slices)
    # The varimax criterion sums fourth powers.
    view_weights = (widths.max() / widths) ** (1 / 4)
    feature_weights = expand_to_features(view_weights, view_slices) / operator.layout.samples_per_feature.clip(1)
    loadings = cross_products * cast_like(feature_weights, like=cross_products)
    return fit_varimax_rotation(select_influential_features(loadings), max_iterations)


def _regress_features(
    operator: DataOperator,
    scores: FloatArray,
    cross_products: FloatArray,
    observations: ObservationModel,
    feature_sds: FloatArray,
) -> LeastSquaresFit:
    """Regress each view on the `scores` of the samples that have it, and estimate the noise precisions."""
    views, presence = operator.layout
    n_samples, n_factors = scores.shape
    # One pseudo-sample per factor keeps the Gram matrices invertible, as the seeds of several classes are collinear.
    identity = np.eye(n_factors)
    regressions = FeatureRegressions(
        cross_products=cross_products,
        gram=scores.T @ scores + identity,
        view_grams=np.array([scores[has_view].T @ scores[has_view] + identity for has_view in presence.T]),
        view_fractions=presence.sum(axis=0) / n_samples,
    )
    estimates = solve_least_squares(cross_products, regressions.view_grams, views)
    n_present = operator.layout.samples_per_feature
    residual_squares = operator.sum_feature_squares() - sum_products(estimates, cross_products, axis=0)
    unbiased_squares = residual_squares * n_present / np.maximum(n_present - n_factors, 1)
    precision, _ = observations.update_noise(unbiased_squares, operator.n_observed)
    return LeastSquaresFit(regressions, estimates, precision, views, feature_sds)
