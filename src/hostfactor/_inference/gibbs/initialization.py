"""The initial state of a chain: principal components, rotated from a random basis to sparse loadings.

Rotations of the factors mix slowly, so a chain cannot start from random loadings. The decomposition and the rotations
are those of the variational start.
"""

from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.operator import DataOperator
from hostfactor._inference.empirical_null import estimate_bulk_variance, select_significant_loadings
from hostfactor._inference.gibbs.conditionals import ChainData, ChainState
from hostfactor._inference.gibbs.samplers import Sampler
from hostfactor._inference.initialization import (
    Components,
    compute_principal_components,
    expand_to_all_samples,
    find_scores_by_view,
    limit_components,
    refine_components,
)
from hostfactor._inference.rotation import fit_sparse_rotation, fit_varimax_rotation

# A view of finite rank is rotated with this many more components, because a small network can be among them.
N_SPARE_FACTORS = 2
# In a full-rank view, a component is strong if its eigenvalue is this multiple of the remaining mean. The
# estimate of a weaker component of a wide matrix adds more error than it removes (Gavish and Donoho 2014).
STRONG_EIGENVALUE_RATIO = 2.0
N_PRECISION_ROUNDS = 2
MAX_ROTATION_STEPS = 150
MIN_NOISE_VARIANCE = 0.05


class _ViewRegression(NamedTuple):
    """The regression of one view on the initial scores."""

    loadings: FloatArray
    noise_variance: FloatArray
    members: BoolArray
    bulk: FloatArray  # per factor


def count_strong_components(sampler: Sampler, data: ChainData) -> IndexArray:
    """Count each view's principal components that stand out from the noise, in what the wider views leave of it."""
    counts = np.zeros(len(sampler.view_widths), np.intp)

    def find_view_scores(view_index: int, residual: DataOperator, n_earlier: int, n_removed: int) -> FloatArray:
        n_components = limit_components(residual, sampler.max_factors - n_earlier)
        if not n_components:
            return np.zeros((residual.n_samples, 0))
        components = _compute_weighted_components(residual, n_components, n_removed)
        counts[view_index] = components.n_significant
        if sampler.is_full_rank[view_index]:
            variances = components.variances[: components.n_significant]
            remaining_variances = components.sample_squares.mean() - np.cumsum(variances) + variances
            remaining_ranks = min(residual.n_samples - n_removed, residual.n_features) - np.arange(len(variances))
            is_strong = variances * remaining_ranks > STRONG_EIGENVALUE_RATIO * remaining_variances
            counts[view_index] = np.logical_and.accumulate(is_strong).sum()
        return components.scores[:, : counts[view_index]]

    find_scores_by_view(data.operator, find_view_scores)
    return counts


def _compute_weighted_components(operator: DataOperator, n_components: int, n_removed: int) -> Components:
    """Compute principal components with each gene weighted by its noise precision."""
    components = compute_principal_components(operator, n_components, n_removed)
    return refine_components(operator, components, N_PRECISION_ROUNDS, n_removed)


def add_spare_factors(sampler: Sampler, counts: IndexArray) -> IndexArray:
    """Add N_SPARE_FACTORS to each view of finite rank, and one factor to the widest view if there would be none."""
    counts = sampler.add_factor_counts(counts, N_SPARE_FACTORS * ~sampler.is_full_rank)
    counts[np.argmax(sampler.view_widths)] += not counts.any()
    return counts


def allocate_fixed_factors(sampler: Sampler, data: ChainData) -> IndexArray:
    """Divide a fixed number of factors among the views, by their components' ratios to the noise's largest."""
    ratios = []
    for _, coordinates, has_view in data.subspaces:
        noise_edge = (np.sqrt(coordinates.shape[1]) + np.sqrt(has_view.sum())) ** 2
        ratios.append(np.vecdot(coordinates, coordinates) / noise_edge)
    views = np.repeat(np.arange(len(ratios)), [len(view_ratios) for view_ratios in ratios])
    selected = np.argsort(-np.concatenate(ratios), kind="stable")[: sampler.max_factors]
    return np.bincount(views[selected], minlength=len(ratios))


def build_base_state(
    sampler: Sampler,
    data: ChainData,
    rng: np.random.Generator,
    *,
    rotated_counts: IndexArray,
    total_counts: IndexArray,
) -> tuple[ChainState, BoolArray]:
    """Build a state from each view's `total_counts` leading components, of which `rotated_counts` are rotated.

    Each view is first deflated by the wider views' rotated factors. Also returns the K x P mask of the significant
    loadings.
    """
    operator = data.operator
    view_slices, presence = operator.layout
    is_mostly_bulk = sampler.is_mostly_bulk
    gene_sds = sampler.gene_sds
    rotated_views: list[int] = []
    unrotated_views: list[int] = []
    unrotated_scores = []

    def find_view_scores(view_index: int, residual: DataOperator, n_earlier: int, n_removed: int) -> FloatArray:
        scores: FloatArray = np.zeros((residual.n_samples, 0))
        if total_counts[view_index]:
            scores = _compute_weighted_components(residual, int(total_counts[view_index]), n_removed).scores
        leading, trailing = np.hsplit(scores, [rotated_counts[view_index]])
        rotated_views.extend([view_index] * leading.shape[1])
        unrotated_views.extend([view_index] * trailing.shape[1])
        unrotated_scores.append(expand_to_all_samples(trailing, presence[:, view_index]))
        if not leading.size:
            return leading
        return _rotate_scores(residual, leading, gene_sds[view_slices[view_index]], is_mostly_bulk[view_index], rng)

    rotated_scores = find_scores_by_view(operator, find_view_scores)
    scores = np.hstack([rotated_scores, *unrotated_scores])
    n_factors = scores.shape[1]
    cross_products = operator.rmatmat(scores).T
    square_sums = operator.sum_feature_squares()
    regressions = [
        _regress_view(scores[is_present], cross_products[:, genes], square_sums[genes], gene_sds[genes], has_bulk)
        for genes, is_present, has_bulk in zip(view_slices, presence.T, is_mostly_bulk, strict=True)
    ]
    loadings = np.hstack([regression.loadings for regression in regressions])
    noise_variance = np.hstack([regression.noise_variance for regression in regressions])
    members = np.hstack([regression.members for regression in regressions])

    state = ChainState(
        scores=scores / np.maximum(data.root_weights, 0.3),
        score_precision=np.linalg.inv(_compute_regularized_gram(scores) / len(scores)),
        loadings=loadings,
        network_loadings=loadings * members,
        bulk=np.stack([regression.bulk for regression in regressions]),
        gene_bulk=np.ones(len(noise_variance), np.float32),
        precision=1 / noise_variance.astype(float),
        tasks=[outcome_sampler.initialize_state(n_factors, rng) for outcome_sampler in data.outcome_samplers],
        home_views=np.array(rotated_views + unrotated_views, np.intp),
        latent=[rank_view.initialize_state() for rank_view in data.rank_views],
    )
    for rank_view in data.rank_views:
        state.precision[rank_view.genes] = rank_view.precision
    return state, members


def _rotate_scores(
    operator: DataOperator, scores: FloatArray, gene_sds: FloatArray, is_mostly_bulk: bool, rng: np.random.Generator
) -> FloatArray:
    """Rotate a random basis of the orthogonal `scores` to sparse loadings."""
    n_samples, n_factors = scores.shape
    loadings = operator.rmatmat(scores).T / np.float32(n_samples)
    random_basis = np.linalg.qr(rng.standard_normal((n_factors, n_factors)))[0]
    mixed_loadings = (random_basis @ loadings).astype(np.float32)
    if is_mostly_bulk:
        rotation = fit_sparse_rotation(mixed_loadings, np.eye(n_factors), gene_sds, MAX_ROTATION_STEPS)
    else:
        rotation = fit_varimax_rotation(mixed_loadings)
    scores = scores @ np.linalg.inv(rotation @ random_basis)
    return scores / np.sqrt(np.mean(scores**2, axis=0))


def _regress_view(
    scores: FloatArray, cross_products: FloatArray, square_sums: FloatArray, gene_sds: FloatArray, is_mostly_bulk: bool
) -> _ViewRegression:
    """Regress one view's genes on the `scores` of the samples that have the view."""
    n_samples, n_factors = scores.shape
    inverse_gram = np.linalg.inv(_compute_regularized_gram(scores))
    loadings = (inverse_gram @ cross_products).astype(np.float32)
    residual_squares = square_sums - np.sum(loadings * cross_products, axis=0)
    noise_variance = _estimate_noise_variance(residual_squares, n_samples - n_factors)
    error_variance = np.outer(inverse_gram.diagonal(), noise_variance).astype(np.float32)
    if is_mostly_bulk:
        bulk_variance = estimate_bulk_variance(loadings, error_variance, gene_sds)
    else:
        bulk_variance = np.zeros_like(error_variance)
    return _ViewRegression(
        loadings=loadings,
        noise_variance=noise_variance,
        members=select_significant_loadings(loadings, error_variance, bulk_variance),
        bulk=np.mean(bulk_variance + error_variance / len(noise_variance) ** 0.5, axis=1, dtype=float),
    )


def _compute_regularized_gram(scores: FloatArray) -> FloatArray:
    """Compute SᵀS + I, which is invertible even if a view has fewer samples than there are factors."""
    return scores.T @ scores + np.eye(scores.shape[1])


def _estimate_noise_variance(residual_squares: FloatArray, degrees_of_freedom: int) -> FloatArray:
    return np.maximum(residual_squares / max(degrees_of_freedom, 1), MIN_NOISE_VARIANCE).astype(np.float32)
