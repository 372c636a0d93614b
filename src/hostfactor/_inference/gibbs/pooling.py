"""The pooling of the chains' histories into one posterior."""

from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.view import ViewLayout, expand_to_features, get_view_widths, sum_by_view
from hostfactor._inference import TaskPosterior
from hostfactor._inference.gibbs.conditionals import ChainData
from hostfactor._inference.gibbs.history import (
    ChainHistory,
    FactorMatching,
    PosteriorAccumulator,
    PredictorDraws,
    compute_row_cosines,
    match_factors,
    select_monitored_samples,
)
from hostfactor._inference.sweep import MIN_CONFIDENT_GENES
from hostfactor._model.fitted_model import MIN_CHAIN_AGREEMENT, FactorTree
from hostfactor._model.posterior import FactorPosterior, compute_canonical_order
from hostfactor._priors.coalescent import build_consensus_tree

# Draws are kept of this many direct effects, those with the largest variance. The others add up to a normal error.
MAX_GENES_WITH_DRAWS = 256


class PooledPosterior(NamedTuple):
    """The posterior summaries over all chains."""

    factors: FactorPosterior
    membership: FloatArray  # K x P probabilities
    score_variance: FloatArray  # K x (1 + K): the variance of a sample's scores s is this times (1, s²)
    chain_agreement: FloatArray  # K
    tasks: list[TaskPosterior]
    gene_selection: FloatArray  # P: the probability that a gene is in any network
    tree: FactorTree | None


class _Moments(NamedTuple):
    mean: FloatArray
    variance: FloatArray


class _DirectEffects(NamedTuple):
    """One task's direct effects over the draws."""

    mean: FloatArray  # P
    genes: IndexArray  # G: those whose draws are kept
    draws: FloatArray  # draws x G
    other_variance: FloatArray  # P: 0 for `genes`


def pool_chains(histories: list[ChainHistory], n_kept: int, data: ChainData, *, keep_all: bool) -> PooledPosterior:
    """Summarize the first `n_kept` draws of each chain.

    Unless `keep_all` is set, a factor is reported only if it has MIN_CONFIDENT_GENES probable members, or a bulk in
    most draws.
    """
    layout = data.operator.layout
    n_draws = sum(history.n_accumulated for history in histories)
    accumulators, matchings = _align_chains(histories)
    total = reduce(add, accumulators)

    has_members = np.sum(total.member_counts > n_draws / 2, axis=1) >= MIN_CONFIDENT_GENES
    is_reported = has_members | (total.bulk_counts[:, 0] > n_draws / 2) | keep_all
    is_kept = expand_to_features(_find_active_views(total, n_draws, layout), layout.view_slices) & is_reported[:, None]
    # The variance of the dropped loadings is returned to the noise. Their genes would otherwise dominate the scores.
    noise_variance_sums = sum(history.noise_variance_sums for history in histories)
    precision = n_draws / (noise_variance_sums + np.sum(total.loading_squares, axis=0, where=~is_kept))
    total = total.mask_loadings(is_kept)

    order, signs = compute_canonical_order(total.loadings[is_reported])
    reported_factors = np.flatnonzero(is_reported)[order]
    total = total.reorder_factors(FactorMatching(reported_factors, signs[order]))
    loadings, loading_variance = _compute_moments(total.loadings, total.loading_squares, n_draws)
    signal = loadings**2 @ precision
    factors = FactorPosterior.from_estimates(
        loadings=loadings.astype(np.float32),
        variance=loading_variance.astype(np.float32),
        support=total.member_counts > n_draws / 2,
        precision=np.asarray(precision, np.float32),
        correlation=total.correlation / n_draws,
        evidence=data.operator.n_samples / 2 * (signal - np.log1p(signal)),
    )
    chain_agreement = _compute_chain_agreement(
        [accumulator.mask_loadings(is_kept).loadings[reported_factors] for accumulator in accumulators]
    )

    trees = [
        tree.pad_leaves(len(matching.indices)).relabel_leaves(matching.indices)
        for history, matching in zip(histories, matchings, strict=True)
        for tree in history.trees
    ]
    consensus = None
    if trees:
        # With one chain the agreement is NaN, which must not count as disagreement.
        is_stable = has_members[reported_factors] & ~(chain_agreement < MIN_CHAIN_AGREEMENT)
        linkage, support = build_consensus_tree(trees, reported_factors, is_stable)
        consensus = FactorTree(linkage, support)

    predictors = [history.predictors for history in histories]
    n_tasks = len(data.outcome_samplers)
    return PooledPosterior(
        factors=factors,
        membership=(total.member_counts / n_draws).astype(np.float32),
        score_variance=_fit_score_variance(total, n_draws),
        chain_agreement=chain_agreement,
        tasks=[_pool_task(predictors, n_kept, task, data, factors) for task in range(n_tasks)],
        gene_selection=np.sum([history.network_counts for history in histories], axis=0) / n_draws,
        tree=consensus,
    )


def _align_chains(histories: list[ChainHistory]) -> tuple[list[PosteriorAccumulator], list[FactorMatching]]:
    """Put all chains' factors in one order. The second pass matches to their sum, so that no chain is privileged."""
    sums = [(history.accumulator, history.n_accumulated) for history in histories if history.accumulator is not None]
    n_factors = max(len(accumulator.loadings) for accumulator, _ in sums)
    accumulators = [accumulator.pad_factors(n_factors, n_draws) for accumulator, n_draws in sums]
    reference = accumulators[0].loadings
    for _ in range(2):
        matchings = [match_factors(reference, accumulator.loadings) for accumulator in accumulators]
        aligned = [
            accumulator.reorder_factors(matching) for accumulator, matching in zip(accumulators, matchings, strict=True)
        ]
        reference = np.sum([accumulator.loadings for accumulator in aligned], axis=0)
    return aligned, matchings


def _find_active_views(total: PosteriorAccumulator, n_draws: int, layout: ViewLayout) -> BoolArray:
    """Return a K x V mask of the views in which a factor has a probable member, a bulk, or its strongest signal."""
    view_slices, presence = layout
    signals = sum_by_view(total.loadings**2, view_slices) * presence.sum(axis=0) / np.sqrt(get_view_widths(view_slices))
    has_member = sum_by_view(total.member_counts > n_draws / 2, view_slices) > 0
    has_bulk = total.bulk_counts[:, 1:] > n_draws / 2
    return has_member | has_bulk | (signals == signals.max(axis=1, keepdims=True))


def _compute_chain_agreement(chain_loadings: list[FloatArray]) -> FloatArray:
    """Compute, per factor, the lowest cosine between one chain's loadings and the others' sum; NaN for one chain."""
    if len(chain_loadings) < 2:
        return np.full(len(chain_loadings[0]), np.nan)
    total = np.sum(chain_loadings, axis=0)
    cosines = [compute_row_cosines(loadings, total - loadings).diagonal() for loadings in chain_loadings]
    return np.min(cosines, axis=0).astype(float)


def _compute_moments(sums: FloatArray, square_sums: FloatArray, count: int) -> _Moments:
    mean = sums / count
    return _Moments(mean, np.maximum(square_sums / count - mean**2, 0))


def _fit_score_variance(total: PosteriorAccumulator, n_draws: int) -> FloatArray:
    """Model the posterior variance of the training scores by non-negative least squares, for use on new samples.

    The terms are a constant, the factor's own squared score (from the uncertainty of its scale), and the other factors'
    squared scores (from the uncertainty of the rotation).
    """
    mean, variance = _compute_moments(total.scores, total.score_squares, n_draws)
    n_factors = len(mean)
    squares = mean**2
    squared_norms = np.sum(squares, axis=0)
    coefficients = np.zeros((n_factors, 1 + n_factors))
    for k in range(n_factors):
        design = np.column_stack([np.ones_like(squares[k]), squares[k], squared_norms - squares[k]])
        constant, scale_coefficient, rotation_coefficient = nnls(design, variance[k])[0]
        coefficients[k, 0] = constant
        coefficients[k, 1:] = rotation_coefficient
        coefficients[k, 1 + k] = scale_coefficient
    return coefficients


def _pool_task(
    predictors: list[PredictorDraws], n_kept: int, task: int, data: ChainData, factors: FactorPosterior
) -> TaskPosterior:
    """Express each draw of one task's predictor in terms of the reported factors.

    Regressing a draw's η on the reported scores undoes the draw's order, signs and rotation of the factors at once.
    """
    operator = data.imputed_operator
    rows = select_monitored_samples(data)
    eta = np.concatenate([chain.eta[:n_kept, :, task] for chain in predictors]).astype(float)
    direct = _pool_direct_effects(predictors, n_kept, task, operator.n_features)

    scores = operator.matmat(factors.compute_score_weights().T)[rows]
    design = np.insert(scores, 0, 1, axis=1)
    gene_residuals = operator.take_columns(direct.genes)[rows] - scores @ factors.loadings[:, direct.genes]
    eta_from_scores = eta - direct.draws @ gene_residuals.T
    score_coefficients = eta_from_scores @ np.linalg.pinv(design, 1e-4).T

    if data.outcome_samplers[task].has_direct_genes:
        indirect = _compute_moments(
            np.sum([chain.weight_sums[task] for chain in predictors], axis=0),
            np.sum([chain.weight_square_sums[task] for chain in predictors], axis=0),
            len(eta),
        )
        feature_weights = indirect.mean + direct.mean
        score_weights = np.zeros(factors.n_factors)
        intercept = eta.mean() - operator.matmat(feature_weights[:, None])[rows].mean()
        residual_variance = (indirect.variance + direct.other_variance) @ (1 / factors.precision)
    else:
        feature_weights = np.zeros(operator.n_features)
        intercept, score_weights = np.split(score_coefficients.mean(axis=0), [1])
        residual_variance = np.mean((eta_from_scores - score_coefficients @ design.T) ** 2, axis=1)

    # Only these two variances attenuate the mean η. The genes' residuals already vary in `eta`. The omitted polygenic
    # directions were unmodeled noise in the training labels too, so the sampled effects are already attenuated by them.
    score_variance = np.mean([chain.score_variance[:n_kept, task] for chain in predictors])
    deviations = np.hstack([score_coefficients, direct.draws])
    deviations -= deviations.mean(axis=0)
    return TaskPosterior(
        intercept=np.ravel(intercept),
        score_weights=score_weights,
        feature_weights=feature_weights,
        deviations=deviations,
        features=direct.genes,
        variance=np.concatenate([chain.variance[:n_kept, task] for chain in predictors]) + residual_variance,
        noise_variance=np.concatenate([chain.noise_variance[:n_kept, task] for chain in predictors]),
        eta_variance=_compute_eta_variance(eta) + float(score_variance),
    )


def _pool_direct_effects(predictors: list[PredictorDraws], n_kept: int, task: int, n_genes: int) -> _DirectEffects:
    """Convert the sparse draws of one task's direct effects to moments, and to dense draws for the most variable."""
    genes = np.concatenate([chain.direct_genes[:n_kept, task] for chain in predictors])
    effects = np.concatenate([chain.direct_effects[:n_kept, task] for chain in predictors])
    n_draws = len(effects)
    sums = np.bincount(genes.ravel(), effects.ravel(), n_genes).astype(float)
    square_sums = np.bincount(genes.ravel(), effects.ravel() ** 2, n_genes).astype(float)
    mean, variance = _compute_moments(sums, square_sums, n_draws)

    n_selected = min(MAX_GENES_WITH_DRAWS, int(np.count_nonzero(mean)))
    selected_genes = np.sort(np.argsort(-variance, kind="stable")[:n_selected])
    variance[selected_genes] = 0
    # The effects of all other genes go to an extra column, which is discarded.
    gene_columns = np.full(n_genes, n_selected)
    gene_columns[selected_genes] = np.arange(n_selected)
    draws = np.zeros((n_draws, n_selected + 1))
    np.add.at(draws, (np.arange(n_draws)[:, None], gene_columns[genes]), effects)
    return _DirectEffects(mean=mean, genes=selected_genes, draws=draws[:, :-1], other_variance=variance)


def _compute_eta_variance(eta: FloatArray) -> float:
    """Compute the mean variance of draws x samples `eta`, after removing each draw's multiple of the posterior mean.

    Uncertainty about that multiple does not change any predicted label.
    """
    mean = eta.mean(axis=0)
    multiples = eta @ mean / np.maximum(mean @ mean, 1e-30)
    return float(np.mean((eta - np.outer(multiples, mean)) ** 2))
