"""The guided stage of a variational fit, which refits the factors with an atlas and gene sets as the loadings' prior.

The networks and sets that the data support each become a factor, and replace the unguided factors that they account
for. The others remain as new factors. The scores are a regression of each sample on these loadings (dual regression),
which fixes the rotation, so that a guided factor keeps its identity. The loadings then adapt under the atlas prior.

There may be more factors than samples, because the prior means identify the scores. If the data support no guide, the
unguided posterior is returned unchanged.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import (
    BoolArray,
    FloatArray,
    cast_like,
    concatenate_arrays,
    get_namespace,
    matmul_float32,
    sum_products,
    to_host,
)
from hostfactor._data.operator import DataOperator
from hostfactor._data.view import expand_to_features
from hostfactor._diagnostics import Diagnostic, make_info, make_warning
from hostfactor._formatting import format_count, format_items
from hostfactor._inference.empirical_null import estimate_bulk_variance, select_significant_loadings
from hostfactor._inference.guide_selection import (
    Guides,
    add_gene_sets,
    compute_marker_cosines,
    is_same_tissue,
    select_networks,
)
from hostfactor._inference.initialization import RobustSampleWeights, compute_principal_components, limit_components
from hostfactor._inference.least_squares import MIN_BULK_FRACTION
from hostfactor._inference.networks import select_active_views
from hostfactor._inference.observations import ObservationModel
from hostfactor._inference.start import N_SPARE_COMPONENTS
from hostfactor._inference.sweep import fit_score_correlation, initialize_log_scale
from hostfactor._model.atlas import Atlas
from hostfactor._model.posterior import FactorPosterior, FactorScorer, compute_canonical_order
from hostfactor._model.prior_knowledge import MIN_SET_SIZE, PriorKnowledge
from hostfactor._preprocessing.preprocessor import TrainingData
from hostfactor._priors import LoadingPrior
from hostfactor._priors.atlas import AtlasLoadings
from hostfactor._priors.tpbn import TPBNPrior
from hostfactor._settings import IMPLICIT_ATLASES, FactorSettings

# Guides are tested in at most this many principal components, and in one per FEATURES_PER_COMPONENT features unless the
# unguided fit has more factors.
MAX_TEST_COMPONENTS = 100
FEATURES_PER_COMPONENT = 20
# An unguided factor is replaced if the R² of its loadings on the guides, plus its largest squared correlation with a
# guide's scores, exceeds this.
MAX_REDUNDANCY = 0.8
# It is also replaced if the signed squares of its loadings have this cosine with a guide's.
MIN_MARKER_COSINE = 0.35
# The same holds if it has this cosine with a gene set's projection on the unguided factors. This fraction of the
# set's squared norm is added to the projection's, so that a set that those factors miss replaces none of them.
MIN_SET_COSINE = 0.5
MIN_PROJECTED_FRACTION = 0.03
# If `max_factors` binds, this fraction of it is reserved for new factors.
MIN_NEW_FRACTION = 1 / 4
# The prior standard deviation of a standardized loading around its mean, in the ridge regression that tests members.
RIDGE_PRIOR_SD = 0.15
# A member's effect is at least this fraction of the smallest among this many leading genes.
MIN_RELATIVE_EFFECT = 0.4
N_LEADING_GENES = 5
# The initial variance of a guided factor's bulk, relative to the noise. In blood it converges to a third of this.
INITIAL_BULK_RATIO = 0.02
# The number of updates of the loadings, of their prior scales and of the noise.
N_ADAPTATION_ROUNDS = 3


class GuidedFactors(NamedTuple):
    """The result of the guided stage."""

    posterior: FactorPosterior
    atlas: Atlas | None  # All networks, over the modeled features, if the data support any of them.
    knowledge: PriorKnowledge


class _RidgeFit(NamedTuple):
    estimates: FloatArray  # K x P
    error_ratio: FloatArray  # Per factor, the sampling variance of an estimate over the feature's noise variance.


def guide_factors(
    unguided: FactorPosterior,
    data: TrainingData,
    operator: DataOperator,
    *,
    weights: FloatArray,
    weighting: RobustSampleWeights,
    observations: ObservationModel,
    settings: FactorSettings,
) -> GuidedFactors:
    """Refit the `unguided` factors with the atlas and the prior sets of `settings`, where the data support them.

    `operator` and `weights` are those of `data`, in memory. The guides are tested on the samples of `weighting`, which
    the fit started from, so that an incremental fit keeps its networks between restarts.
    """
    transforms = data.preprocessor.view_transforms
    knowledge = PriorKnowledge.from_settings(settings, transforms)
    gene_means = np.concatenate([transform.mean for transform in transforms])
    guides = _select_guides(knowledge, weighting, gene_means, unguided.n_factors, settings)
    posterior = unguided
    if guides.labels:
        posterior = fit_guided_factors(
            guides,
            unguided,
            observations.compute_working_response(data, operator).weight_rows(weights, weighting.center),
            observations=observations,
            feature_sds=data.preprocessor.feature_sds,
            settings=settings,
        )
    return GuidedFactors(
        posterior=posterior,
        atlas=knowledge.atlas if any(label.atlas_id for label in guides.labels) else None,
        knowledge=knowledge,
    )


def _select_guides(
    knowledge: PriorKnowledge,
    weighting: RobustSampleWeights,
    gene_means: FloatArray,
    n_unguided: int,
    settings: FactorSettings,
) -> Guides:
    """Select the networks and gene sets that the samples of `weighting` support."""
    operator = weighting.operator
    guides = Guides.from_zeros(operator.n_features)
    if knowledge.atlas is None and not knowledge.gene_sets:
        return guides
    rank = max(operator.n_features // FEATURES_PER_COMPONENT, n_unguided + N_SPARE_COMPONENTS)
    rank = limit_components(operator, min(rank, MAX_TEST_COMPONENTS))
    scores = weighting.components.scores
    if scores.shape[1] < rank:
        scores = compute_principal_components(operator, rank).scores
    components = operator.rmatmat(scores[:, :rank]).T

    atlas = knowledge.atlas
    if atlas is not None and (settings.atlas != "auto" or is_same_tissue(atlas, components, gene_means)):
        guides = select_networks(atlas, components)
    if knowledge.gene_sets:
        guides = add_gene_sets(guides, knowledge.gene_sets, components)
    return guides


def fit_guided_factors(
    guides: Guides,
    unguided: FactorPosterior,
    operator: DataOperator,
    *,
    observations: ObservationModel,
    feature_sds: FloatArray,
    settings: FactorSettings,
) -> FactorPosterior:
    """Fit one factor per guide, and new factors that start from the `unguided` ones, to the weighted `operator`."""
    guides, new_loadings = _select_factors(guides, unguided, operator, settings)
    n_guided = len(guides.labels)
    loadings = np.vstack([guides.loadings, new_loadings])
    is_in_prior = np.vstack([guides.loadings != 0, np.zeros(new_loadings.shape, bool)])
    adapt = partial(
        _adapt_loadings,
        operator=operator,
        is_in_prior=is_in_prior,
        precision=unguided.precision,
        observations=observations,
        feature_sds=feature_sds,
        prior=TPBNPrior(settings),
    )
    posterior = adapt(loadings)
    sets = np.flatnonzero(guides.is_gene_set)
    if sets.size:
        # Scores from a set's genes alone follow those genes' noise. So they are computed again, from all members.
        loadings[sets] = posterior.loadings[sets] * (posterior.support | is_in_prior)[sets]
        posterior = adapt(loadings)

    order, signs = compute_canonical_order(posterior.loadings)
    signs[:n_guided] = 1
    return replace(
        posterior,
        loadings=posterior.loadings * signs[:, None],
        correlation=posterior.correlation * np.outer(signs, signs),
        labels=[*guides.labels, *[None] * len(new_loadings)],
    ).select_factors(order)


def _compute_scores(loadings: FloatArray, precision: FloatArray, operator: DataOperator) -> FloatArray:
    """Regress each sample on the `loadings`, with missing values and absent views integrated out."""
    view_slices, presence = operator.layout
    loadings = operator.to_device(loadings)
    variance = get_namespace(loadings).zeros_like(loadings)
    scorer = FactorScorer(loadings, variance, precision, np.eye(loadings.shape[0]), views=view_slices)
    return operator.stack_chunks(scorer.score_chunk, presence)


def _select_factors(
    guides: Guides, unguided: FactorPosterior, operator: DataOperator, settings: FactorSettings
) -> tuple[Guides, FloatArray]:
    """Return the guides that fit within the limit on factors, and the starting loadings of the new factors."""
    max_factors = settings.n_factors or settings.max_factors
    residuals, redundancy = _compare_with_guides(guides, unguided, operator)
    n_reserved = min(int(np.sum(redundancy <= MAX_REDUNDANCY)), int(MIN_NEW_FRACTION * max_factors))
    if len(guides.labels) > max_factors - n_reserved:
        guides = guides.select(np.arange(max_factors - n_reserved))
        residuals, redundancy = _compare_with_guides(guides, unguided, operator)
    n_new = max_factors - len(guides.labels)
    if settings.n_factors is None:
        # A guide replaces at most one factor, so that the model never loses a dimension.
        n_new = min(n_new, max(int(np.sum(redundancy <= MAX_REDUNDANCY)), unguided.n_factors - len(guides.labels)))
    return guides, residuals[np.sort(np.argsort(redundancy, kind="stable")[:n_new])]


def _compare_with_guides(
    guides: Guides, unguided: FactorPosterior, operator: DataOperator
) -> tuple[FloatArray, FloatArray]:
    """Return the residuals of the unguided loadings in a regression on the guides, and each factor's redundancy."""
    loadings = unguided.loadings
    precision = unguided.precision
    scorer = FactorScorer(guides.loadings, np.zeros_like(guides.loadings), precision, np.eye(len(guides.labels)))
    residuals = loadings - loadings @ scorer.compute_weights().T @ guides.loadings
    r2 = 1 - (residuals**2 @ precision) / (loadings**2 @ precision + 1e-30)
    unguided_scores = _normalize_columns(_compute_scores(loadings, precision, operator))
    guided_scores = _normalize_columns(_compute_scores(guides.loadings, precision, operator))
    redundancy = r2 + np.max((unguided_scores.T @ guided_scores) ** 2, axis=1)

    # In a large cohort, a small factor may have a network's leading genes without its weak loadings.
    redundancy += np.abs(compute_marker_cosines(loadings, guides.loadings)).max(axis=1) > MIN_MARKER_COSINE

    # A set lists only some of its network's genes. Its projection on the unguided factors has the others too.
    set_loadings = guides.loadings[guides.is_gene_set]
    if set_loadings.size and unguided.n_factors:
        gram = (loadings * precision) @ loadings.T + 1e-6 * np.eye(len(loadings))
        products = (set_loadings * precision) @ loadings.T
        projected_squares = np.vecdot(np.linalg.solve(gram, products.T).T, products)
        projected_squares += MIN_PROJECTED_FRACTION * (set_loadings**2 @ precision)
        squared_cosines = products**2 / np.outer(projected_squares, gram.diagonal())
        is_set_factor = squared_cosines.max(axis=0) > MIN_SET_COSINE**2
        redundancy += is_set_factor
    return residuals, redundancy


def _normalize_columns(columns: FloatArray) -> FloatArray:
    return columns / (np.linalg.norm(columns, axis=0) + 1e-30)


def _adapt_loadings(
    initial_loadings: FloatArray,
    *,
    operator: DataOperator,
    is_in_prior: BoolArray,
    precision: FloatArray,
    observations: ObservationModel,
    feature_sds: FloatArray,
    prior: LoadingPrior,
) -> FactorPosterior:
    """Compute the scores from `initial_loadings`, fit the loadings and the noise to them, and test the members.

    The entries of `initial_loadings` in the mask `is_in_prior` are the prior means, once the scores have unit variance.
    """
    scores = _compute_scores(initial_loadings, precision, operator)
    score_sds = np.sqrt(np.mean(scores**2, axis=0)) + 1e-30
    scores /= score_sds
    deviations = initial_loadings * score_sds[:, None].astype(np.float32)
    means = deviations * is_in_prior
    deviations -= means
    has_mean = means.any(axis=1)
    means = operator.to_device(means)
    deviations = operator.to_device(deviations)

    views, presence = operator.layout
    cross_products = operator.rmatmat(operator.to_device(scores)).T
    # The ridge keeps the updates finite for a factor that is 0 in all samples of a view.
    grams = [scores[rows].T @ scores[rows] + 1e-6 * np.eye(len(has_mean)) for rows in presence.T]
    ridge_fits = []
    view_fits = []
    for view, gram in zip(views, grams, strict=True):
        ridge_fits.append(_fit_ridge(cross_products[:, view], gram, means[:, view], precision[view]))
        view_fits.append(
            AtlasLoadings(
                means[:, view],
                deviations[:, view],
                bulk_ratio=INITIAL_BULK_RATIO * has_mean,
                log_scale=initialize_log_scale(ridge_fits[-1].estimates, [slice(0, view.stop - view.start)])[0],
                cross_products=cross_products[:, view],
                gram=gram,
                prior=prior,
            )
        )

    feature_squares = operator.sum_feature_squares()
    for _ in range(N_ADAPTATION_ROUNDS):
        explained_squares = [fit.update_posterior(precision[view]) for view, fit in zip(views, view_fits, strict=True)]
        precision, _ = observations.update_noise(feature_squares - np.hstack(explained_squares), operator.n_observed)
        precision = precision.astype(np.float32)

    view_evidence = np.array([fit.log_bayes_factor for fit in view_fits])
    is_active = select_active_views(view_evidence)
    feature_mask = expand_to_features(is_active.T, views)
    multipliers = cast_like(feature_mask, like=means)
    loadings = concatenate_arrays([fit.loadings for fit in view_fits], axis=1) * multipliers
    variance = concatenate_arrays([fit.variance for fit in view_fits], axis=1) * multipliers
    members = []
    for view, gram, ridge_fit in zip(views, grams, ridge_fits, strict=True):
        is_significant = _test_members(ridge_fit, precision[view], feature_sds[view])
        # A ridge cannot move far from the mean. So the cohort's own estimate, given the other factors' loadings,
        # must reach half of the ridge estimate, whatever the atlas says.
        residual_products = cross_products[:, view] - matmul_float32(gram, loadings[:, view])
        cohort_estimates = loadings[:, view] + residual_products / cast_like(
            gram.diagonal()[:, None].copy(), like=means
        )
        members.append(is_significant & to_host(2 * cohort_estimates * ridge_fit.estimates > ridge_fit.estimates**2))
    correlation, _ = fit_score_correlation(scores.T @ scores, len(scores))
    information = to_host(matmul_float32(loadings**2 + variance, precision))
    score_divergence = len(scores) / 2 * np.log1p(information / np.linalg.inv(correlation).diagonal())
    return FactorPosterior.from_estimates(
        loadings=loadings,
        variance=variance,
        support=np.hstack(members) & feature_mask,
        precision=precision,
        correlation=correlation,
        evidence=np.sum(view_evidence * is_active, axis=0) - score_divergence,
    )


def _fit_ridge(cross_products: FloatArray, gram: FloatArray, means: FloatArray, precision: FloatArray) -> _RidgeFit:
    """Regress the features on the scores around the prior `means`, which works with more factors than samples."""
    inverse = np.linalg.inv(gram + np.median(1 / precision) / RIDGE_PRIOR_SD**2 * np.eye(len(gram)))
    estimates = means + matmul_float32(inverse, cross_products - matmul_float32(gram, means))
    return _RidgeFit(estimates, np.diag(inverse @ gram @ inverse).astype(np.float32))


def _test_members(ridge_fit: _RidgeFit, precision: FloatArray, feature_sds: FloatArray) -> BoolArray:
    """Test the ridge estimates against the empirical null, as an unguided fit tests its least-squares estimates.

    The prior makes hundreds of weak loadings significant in a strong network. So where a factor has a bulk, a member
    also needs an effect on the log scale that is comparable to those of the leading genes.
    """
    estimates = ridge_fit.estimates
    xp = get_namespace(estimates)
    error_variance = cast_like(ridge_fit.error_ratio[:, None] + 1e-12, like=estimates) / cast_like(
        precision, like=estimates
    )
    bulk_variance = estimate_bulk_variance(estimates, error_variance, feature_sds, includes_leakage=True)
    has_bulk = to_host(xp.sum(bulk_variance, axis=1)) > MIN_BULK_FRACTION * sum_products(estimates, estimates, axis=1)
    effects = np.abs(to_host(estimates)) * feature_sds.astype(np.float32)
    rank = min(N_LEADING_GENES, effects.shape[1])
    min_effects = MIN_RELATIVE_EFFECT * np.partition(effects, -rank, axis=1)[:, -rank] * has_bulk
    return select_significant_loadings(estimates, error_variance, bulk_variance) & (effects >= min_effects[:, None])


def describe_guides(
    posterior: FactorPosterior, knowledge: PriorKnowledge, settings: FactorSettings
) -> list[Diagnostic]:
    """Report how many of the atlas's networks and of the gene sets guide a factor of `posterior`."""
    labels = [label for label in posterior.labels if label is not None]
    diagnostics = []
    n_networks = sum(label.atlas_id is not None for label in labels)
    if n_networks and knowledge.atlas is not None:
        atlas_name = "the bundled blood atlas" if settings.atlas in ("auto", "blood") else "the atlas"
        n_genes = knowledge.atlas.loadings.any(axis=0).sum()
        message = (
            f"{n_networks} of the {len(knowledge.atlas.labels)} networks of {atlas_name} entered the model, on the "
            f"evidence of {n_genes:,} shared genes. "
            f"{format_count(posterior.n_factors - len(labels), 'factor', 'is', 'are')} new."
        )
        diagnostics.append(make_info("atlas_used", message, n_networks=n_networks, n_genes=n_genes))
    elif settings.atlas not in IMPLICIT_ATLASES:
        message = "The data support none of the atlas's networks, so the fit is the same as without it."
        diagnostics.append(make_warning("atlas_not_supported", message))

    if settings.prior_sets is not None:
        names = [label.name for label in labels if label.name in knowledge.gene_sets]
        message = (
            f"Of {format_count(len(settings.prior_sets), 'prior set')}, {len(knowledge.gene_sets):,} had at least "
            f"{MIN_SET_SIZE} modeled genes, and the data support a factor for "
            + (f"{len(names)}: {format_items(names)}." if names else "none.")
        )
        diagnostics.append(make_info("prior_sets_used", message, names=names))
    return diagnostics
