"""One sweep of coordinate ascent variational inference (CAVI), and the pruning of unsupported factors.

A sweep has two halves. `compute_sufficient_statistics` is the local step, a pass over the samples. `update_state` is
the global step, which needs only those statistics. Batch and stochastic inference share both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    cast_like,
    copy_array,
    get_namespace,
    matmul_float32,
    sum_weighted_squares,
    take_along,
    to_host,
)
from hostfactor._data.chunks import tree_sum
from hostfactor._data.operator import DataOperator
from hostfactor._data.operator_chunks import OperatorChunk
from hostfactor._data.view import expand_to_features, get_view_widths, group_masks_by_pattern
from hostfactor._inference.least_squares import FeatureRegressions, fit_mixing, solve_least_squares
from hostfactor._inference.observations import ObservationModel
from hostfactor._inference.start import InitialFactors
from hostfactor._inference.supervision import (
    OutcomeRegressions,
    ScoreStatistics,
    condition_scores_on_targets,
    fit_outcome_regressions,
    update_outcome_regressions,
)
from hostfactor._likelihoods import Likelihood
from hostfactor._model.posterior import FactorScorer
from hostfactor._priors import LoadingPrior
from hostfactor._settings import Hyperparameters

PROGRESS_STAGE = "Fitting factors"
# With this many initial passes, a task's regression holds its seeded factor near the labels during the first sweeps.
N_INITIAL_OUTCOME_ROUNDS = 10
# A seed is pruned like any other factor unless its initial log Bayes factor, after N_SEED_ROUNDS passes, exceeds this.
MIN_INITIAL_SEED_EVIDENCE = 4.0
N_SEED_ROUNDS = 6
# The labels account for a seeded factor's scores, so it is kept if its loadings alone have this log Bayes factor.
MIN_SEEDED_EVIDENCE = 10.0
# A factor needs this many confident loadings.
MIN_CONFIDENT_GENES = 3
# The minimum of Σ ψ W², the signal-to-noise ratio with which the features determine a score. With many samples, far
# weaker factors would pass the other tests.
MIN_SIGNAL = 0.5
# The candidates for the degrees of freedom of the scores' inverse Wishart prior, as multiples of the number of factors.
DEGREES_OF_FREEDOM_GRID = 2.0 ** np.arange(13)


@dataclass(kw_only=True)
class VariationalState:
    """The variational posterior of everything but the scores. The K x P arrays are updated in place.

    Attributes
    ----------
    loadings, variance : float32 arrays of shape (K, P)
        The posterior moments of the loadings, on the device of the data. All other arrays are on the host.
    views : list of slices
    log_scale : array of shape (V, K)
        The log scales of the loadings' prior.
    precision : array of shape (P,)
        The expected noise precisions.
    correlation : array of shape (K, K)
        The correlation matrix Σ of the scores' prior: the inverse of the posterior mean of Σ⁻¹.
    prior : LoadingPrior
    observations : ObservationModel
    outcomes : OutcomeRegressions
    is_seeded : boolean array of shape (K,)
        Whether each factor was seeded from a task's labels.
    has_bulk : boolean array of shape (K,)
        Whether most features follow each factor weakly, so that the sweeps must not rotate it.
    """

    loadings: FloatArray
    variance: FloatArray
    views: list[slice]
    log_scale: FloatArray
    precision: FloatArray
    correlation: FloatArray
    prior: LoadingPrior
    observations: ObservationModel
    outcomes: OutcomeRegressions
    is_seeded: BoolArray
    has_bulk: BoolArray

    @property
    def n_factors(self) -> int:
        return self.loadings.shape[0]

    def keep_factors(self, factors: IndexArray) -> None:
        """Remove all factors but those with these indices."""
        self.loadings = take_along(self.loadings, factors)
        self.variance = take_along(self.variance, factors)
        self.log_scale = self.log_scale[:, factors]
        self.correlation = self.correlation[np.ix_(factors, factors)]
        self.is_seeded = self.is_seeded[factors]
        self.has_bulk = self.has_bulk[factors]
        self.outcomes = self.outcomes.select_factors(factors)


class SufficientStatistics(NamedTuple):
    """Everything that the global step needs from the data. Every field is a sum over the samples."""

    cross_products: FloatArray  # Sᵀ X, on the device of the data.
    square_sums: FloatArray  # Σ x² per feature.
    n_samples: float
    n_missing: FloatArray  # Per feature.
    scores: ScoreStatistics
    n_absent: FloatArray  # Per view, the number of samples that lack it.
    absent_grams: FloatArray  # V x K x K: those samples' part of the scores' Gram matrix.
    log_variance_gap: FloatArray  # Per factor, the Jensen gap N log(mean variance) − Σ log(variance) of its scores.


class SweepResult(NamedTuple):
    """The by-products of `update_state`."""

    objective: float  # The evidence lower bound (ELBO), up to a constant.
    evidence: FloatArray  # Per factor, the amount by which the objective would fall without it.
    n_confident: FloatArray  # Per factor, the number of confident loadings.
    regressions: FeatureRegressions  # For the scores as rescaled to unit second moment.


def initialize_state(
    start: InitialFactors,
    targets: FloatArray,
    likelihoods: Sequence[Likelihood],
    *,
    prior: LoadingPrior,
    observations: ObservationModel,
    hyperparameters: Hyperparameters,
) -> VariationalState:
    """Shrink the least-squares loadings of the `start`, and regress the targets on its scores."""
    least_squares = start.least_squares
    views = least_squares.views
    cross_products = least_squares.regressions.cross_products
    view_grams = least_squares.view_grams
    precision = least_squares.precision
    loadings = copy_array(least_squares.estimates)
    variance = get_namespace(loadings).zeros_like(loadings)
    log_scale = initialize_log_scale(loadings, views)
    update = prior.update_loadings(
        loadings,
        variance,
        cross_products=cross_products,
        view_grams=view_grams,
        precision=precision,
        log_scale=log_scale,
        views=views,
    )

    is_seeded = np.zeros(loadings.shape[0], bool)
    if start.n_seeded:
        seeds = slice(0, start.n_seeded)
        seed_evidence = _compute_seed_evidence(
            prior,
            cross_products=cross_products[seeds, :],
            view_grams=view_grams[:, seeds, seeds],
            precision=precision,
            log_scale=log_scale[:, seeds],
            views=views,
        )
        is_seeded[seeds] = seed_evidence > MIN_INITIAL_SEED_EVIDENCE

    surrogates = [likelihood.surrogate for likelihood in likelihoods]
    return VariationalState(
        loadings=loadings,
        variance=variance,
        views=views,
        log_scale=log_scale + update.compute_scale_step(),
        precision=precision,
        correlation=fit_score_correlation(least_squares.gram, float(least_squares.n_samples))[0],
        prior=prior,
        observations=observations,
        outcomes=fit_outcome_regressions(surrogates, targets, start.scores, hyperparameters, N_INITIAL_OUTCOME_ROUNDS),
        is_seeded=is_seeded,
        has_bulk=start.has_bulk,
    )


def initialize_log_scale(loadings: FloatArray, views: Sequence[slice]) -> FloatArray:
    """Set each view's and factor's prior scale to a quarter of its mean absolute loading, and return the V x K logs."""
    xp = get_namespace(loadings)
    magnitudes = np.array([to_host(xp.sum(xp.abs(loadings[:, view]), axis=1)) for view in views], float)
    return np.log(magnitudes / get_view_widths(views)[:, None] / 4 + 1e-6)


def _compute_seed_evidence(
    prior: LoadingPrior,
    *,
    cross_products: FloatArray,
    view_grams: FloatArray,
    precision: FloatArray,
    log_scale: FloatArray,
    views: list[slice],
) -> FloatArray:
    """Compute the log Bayes factor that features follow each seed, in its best view.

    This has to precede the sweeps, which inflate the evidence by adapting the scores to the features.
    """
    xp = get_namespace(cross_products)
    loadings = xp.zeros(cross_products.shape, dtype=xp.float32, device=cross_products.device)
    variance = xp.zeros_like(loadings)
    for _ in range(N_SEED_ROUNDS):
        update = prior.update_loadings(
            loadings,
            variance,
            cross_products=cross_products,
            view_grams=view_grams,
            precision=precision,
            log_scale=log_scale,
            views=views,
        )
        log_scale = log_scale + update.compute_scale_step()
    return update.log_bayes_factor.max(axis=0)


def hold_rotation(state: VariationalState, regressions: FeatureRegressions, anchor: FloatArray | None = None) -> None:
    """Mix the loadings so that the next scores improve the subspace, but do not rotate the factors that have a bulk.

    The TPBN prior's sharp peak would rotate them to make their bulk appear sparse, which finds fewer known networks.
    The mixing cancels that rotation to first order. Given the least-squares loadings `anchor` of an earlier sweep, it
    also undoes the rotation that has accumulated since.
    """
    if not state.has_bulk.any():
        return
    mixing = fit_mixing(state.loadings, state.variance, state.precision, regressions, state.views)
    # A factor whose loadings have been shrunk to nothing has no direction to hold.
    is_held = state.has_bulk & (mixing.diagonal() > 0.5)
    mixing = np.where(is_held[:, None], mixing, np.eye(len(mixing)))
    if anchor is not None:
        estimates = solve_least_squares(regressions.cross_products, regressions.view_grams, state.views)
        weighted_estimates = estimates * cast_like(state.precision, like=estimates)
        information = to_host(weighted_estimates @ estimates.T) + 1e-6 * np.eye(len(mixing))
        rotation = np.linalg.solve(information, to_host(weighted_estimates @ anchor.T)).T
        is_held &= rotation.diagonal() > 0.5
        mixing = np.where(is_held[:, None], rotation @ mixing, mixing)
    state.loadings = matmul_float32(mixing / mixing.diagonal()[:, None], state.loadings)


def compute_sufficient_statistics(
    operator: DataOperator, targets: FloatArray, state: VariationalState
) -> SufficientStatistics:
    """Compute the posterior of every sample's scores, and sum its statistics, in one pass over the data."""
    precision = state.precision.astype(np.float32)
    scorer = FactorScorer(state.loadings, state.variance, precision, state.correlation, views=state.views)
    compute_statistics = partial(_compute_chunk_statistics, scorer, state.outcomes)
    return operator.sum_chunks(compute_statistics, targets, operator.layout.presence)


def _compute_chunk_statistics(
    scorer: FactorScorer, outcomes: OutcomeRegressions, chunk: OperatorChunk, targets: FloatArray, presence: BoolArray
) -> SufficientStatistics:
    """Compute one chunk's statistics. Only vectors and K x K matrices leave the chunk's device."""
    n_samples = len(presence)
    scores = scorer.score_chunk(chunk, presence)
    targets = chunk.to_device(targets)[:, : len(outcomes.likelihoods)]
    absent_grams = np.zeros_like(scorer.view_information)
    pattern_sums = []
    # Samples with the same views share one covariance matrix.
    for has_view, rows in group_masks_by_pattern(presence, chunk.to_device):
        unsupervised_scores = scores[rows]
        n_rows = unsupervised_scores.shape[0]
        covariance = scorer.compute_view_covariance(has_view)
        pattern_scores, statistics = condition_scores_on_targets(
            unsupervised_scores, covariance, outcomes, targets[rows]
        )
        if n_rows == n_samples:
            scores = pattern_scores
        else:
            scores[rows] = pattern_scores
        absent_grams[~has_view] += statistics.gram
        pattern_sums.append((statistics, n_rows * np.log(statistics.covariance.diagonal() / n_rows)))

    statistics, log_variance_sum = tree_sum(pattern_sums)
    return SufficientStatistics(
        cross_products=chunk.rmatmat(scores).T,
        square_sums=chunk.sum_feature_squares(),
        n_samples=n_samples,
        n_missing=chunk.n_missing,
        scores=statistics,
        n_absent=np.array([n_samples - np.count_nonzero(has_view) for has_view in presence.T], float),
        absent_grams=absent_grams,
        log_variance_gap=n_samples * np.log(statistics.covariance.diagonal() / n_samples) - log_variance_sum,
    )


def update_state(
    state: VariationalState, statistics: SufficientStatistics, hyperparameters: Hyperparameters
) -> SweepResult:
    """Update the outcomes' regressions, the loadings, the noise and the prior's scales.

    `statistics.cross_products` is modified in place, so the statistics cannot be used again.
    """
    views = state.views
    scores = statistics.scores
    n_samples = statistics.n_samples
    n_present = n_samples - statistics.n_absent

    outcome_bound = scores.outcomes.bound.sum() - state.outcomes.divergence
    state.outcomes = update_outcome_regressions(state.outcomes, scores.outcomes, hyperparameters)

    # Parameter expansion: scores with unit second moment are optimal along the direction that trades their scale
    # against the loadings', in which plain coordinate ascent converges slowly.
    scale = np.sqrt(np.diag(scores.gram) / n_samples)
    cross_products = statistics.cross_products
    row_scales = cast_like(scale[:, None], like=cross_products)
    cross_products /= row_scales
    state.loadings *= row_scales
    state.log_scale = state.log_scale + np.log(scale)
    state.outcomes = state.outcomes.rescale_weights(scale)
    regressions = FeatureRegressions(
        cross_products=cross_products,
        gram=scores.gram / np.outer(scale, scale),
        view_grams=(scores.gram - statistics.absent_grams) / np.outer(scale, scale),
        view_fractions=n_present / n_samples,
    )
    state.correlation, correlation_bound = fit_score_correlation(regressions.gram, n_samples)
    score_bound = scores.log_determinant / 2 - n_samples * np.log(scale).sum() + correlation_bound

    update = state.prior.update_loadings(
        state.loadings,
        state.variance,
        cross_products=cross_products,
        view_grams=regressions.view_grams,
        precision=state.precision,
        log_scale=state.log_scale,
        views=views,
    )
    n_observed = expand_to_features(n_present, views) - statistics.n_missing
    residual_squares = statistics.square_sums - update.explained_squares
    state.precision, feature_bound = state.observations.update_noise(residual_squares, n_observed)
    state.prior, scale_bound = state.prior.update_scales(state.log_scale, update)

    absorbed = state.observations.compute_noise_absorption(state.loadings, state.precision, n_present, views)
    log_bayes_factor = np.sum(update.log_bayes_factor - absorbed, axis=0)
    log_variance_ratio = np.log(np.diag(scores.gram) / np.diag(scores.covariance))
    score_divergence = (n_samples * log_variance_ratio + statistics.log_variance_gap) / 2
    return SweepResult(
        objective=feature_bound + outcome_bound + score_bound - update.divergence.sum() + scale_bound,
        evidence=log_bayes_factor - np.where(state.is_seeded, MIN_SEEDED_EVIDENCE, score_divergence),
        n_confident=update.n_confident.sum(axis=0),
        regressions=regressions,
    )


def fit_score_correlation(gram: FloatArray, n_samples: float) -> tuple[FloatArray, float]:
    """Estimate Σ from the `gram` matrix of scores with unit variance, under the prior Σ⁻¹ ~ Wishart(ν, I / ν).

    ν maximizes the marginal likelihood, so Σ stays near I unless the scores are correlated beyond chance. With a free
    Σ, one factor could persist as two highly correlated halves. Also returns the log Bayes factor against Σ = I.
    """
    from scipy.special import gammaln

    n_factors = len(gram)
    if not n_factors:
        return gram, 0.0
    nu = n_factors * DEGREES_OF_FREEDOM_GRID[:, None]
    shapes = (nu - np.arange(n_factors)) / 2
    terms = gammaln(shapes + n_samples / 2) - gammaln(shapes) + n_samples / 2 * (1 - np.log(nu / 2))
    terms -= (nu + n_samples) / 2 * np.log1p(np.linalg.eigvalsh(gram) / nu)
    log_bayes_factors = terms.sum(axis=1)
    best_nu = nu[log_bayes_factors.argmax(), 0]
    return (gram + best_nu * np.eye(n_factors)) / (n_samples + best_nu), float(log_bayes_factors.max())


def select_supported_factors(result: SweepResult, state: VariationalState, max_factors: int) -> IndexArray:
    """Return the indices of the factors that remain after pruning.

    If none is weak, the unseeded factors with the least evidence are pruned down to `max_factors`.
    """
    has_few_features = result.n_confident < MIN_CONFIDENT_GENES
    # A seeded factor may rest on many loadings that are too weak to be confident, but not on one or two.
    for factor in np.flatnonzero(state.is_seeded & has_few_features):
        feature_signals = np.sort(to_host(state.loadings[int(factor), :]) ** 2 * state.precision)
        leading_signal = feature_signals[1 - MIN_CONFIDENT_GENES :].sum()
        has_few_features[factor] = leading_signal > feature_signals.sum() / 2
    signal = sum_weighted_squares(state.loadings, state.precision)
    is_weak = (result.evidence < 0) | has_few_features | (signal < MIN_SIGNAL)
    if is_weak.any():
        return np.flatnonzero(~is_weak)
    pruning_order = np.lexsort((result.evidence, state.is_seeded))
    return np.sort(pruning_order[max(len(is_weak) - max_factors, 0) :])
