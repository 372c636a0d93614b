"""The record of one chain's draws, in memory that does not grow with the length of the chain.

The factors of each draw are matched in order and sign to those of the earlier draws, which undoes label switching.
If the number of factors varies, a draw counts as zero in each factor that it lacks.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import linear_sum_assignment

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._inference.gibbs.conditionals import ChainData, ChainState, ScoreStatistics
from hostfactor._inference.gibbs.gene_effects import MAX_DIRECT_GENES
from hostfactor._inference.gibbs.samplers import Sampler
from hostfactor._inference.sweep import MIN_CONFIDENT_GENES
from hostfactor._priors.coalescent import CoalescentTree

# A chain keeps at most this many draws, evenly spaced.
MAX_KEPT_DRAWS = 1500
# At most this many of the kept draws are added to the K x P sums.
MAX_ACCUMULATED_DRAWS = 300
# Predictions are kept for at most this many samples.
MAX_MONITORED_SAMPLES = 2000
# A factor is inactive in a draw if the genes leave more than this fraction of its scores' prior variance.
MAX_UNEXPLAINED_SCORE_FRACTION = 0.5

# The columns of `ChainHistory.scalars`.
SCALAR_NAMES = (
    "log likelihood",
    "mean noise variance",
    "number of networks",
    "number of factors",
    "number of active factors",
)
LOG_LIKELIHOOD_COLUMN = 0
NETWORK_COUNT_COLUMN = 2
FACTOR_COUNT_COLUMN = 3


class FactorMatching(NamedTuple):
    """For each reference factor, the matching factor and the sign that aligns the two."""

    indices: IndexArray
    signs: FloatArray


@dataclass(frozen=True)
class PosteriorAccumulator:
    """Sums over draws, with one row per factor.

    A single draw is also an accumulator, so draws and whole chains are combined by the same code.
    """

    scores: FloatArray  # K x N
    score_squares: FloatArray
    loadings: FloatArray  # K x P
    loading_squares: FloatArray
    member_counts: FloatArray  # K x P
    bulk_counts: FloatArray  # K x (1 + V): the sums of `Sampler.detect_bulk`
    correlation: FloatArray  # K x K

    @classmethod
    def from_draw(
        cls,
        *,
        scores: FloatArray,
        score_covariance: FloatArray,
        loadings: FloatArray,
        members: BoolArray,
        has_bulk: BoolArray,
    ) -> PosteriorAccumulator:
        """Rescale one draw so that the prior of its scores has unit variance."""
        sds = np.sqrt(score_covariance.diagonal())
        scores = (scores / sds).T
        loadings = loadings * sds[:, None].astype(np.float32)
        return cls(
            scores=scores,
            score_squares=scores**2,
            loadings=loadings,
            loading_squares=loadings**2,
            member_counts=members.astype(np.float32),
            bulk_counts=has_bulk.astype(float),
            correlation=score_covariance / np.outer(sds, sds),
        )

    def pad_factors(self, n_factors: int, n_draws: int) -> PosteriorAccumulator:
        """Append empty, independent factors, up to a total of `n_factors`. `n_draws` is the number in the sums."""
        n_added = n_factors - len(self.loadings)
        if not n_added:
            return self
        arrays = {name: np.pad(array, [(0, n_added), (0, 0)]) for name, array in vars(self).items()}
        arrays["correlation"] = block_diag(self.correlation, n_draws * np.eye(n_added))
        return PosteriorAccumulator(**arrays)

    def reorder_factors(self, matching: FactorMatching) -> PosteriorAccumulator:
        """Select the factors `matching.indices`, and multiply each by its sign."""
        indices, signs = matching
        row_signs = signs[:, None].astype(np.float32)
        return PosteriorAccumulator(
            scores=self.scores[indices] * row_signs,
            score_squares=self.score_squares[indices],
            loadings=self.loadings[indices] * row_signs,
            loading_squares=self.loading_squares[indices],
            member_counts=self.member_counts[indices],
            bulk_counts=self.bulk_counts[indices],
            correlation=self.correlation[indices][:, indices] * np.outer(signs, signs),
        )

    def mask_loadings(self, is_kept: BoolArray) -> PosteriorAccumulator:
        """Set the loadings outside the K x P mask `is_kept` to exactly 0."""
        zero = np.float32(0)
        return replace(
            self,
            loadings=np.where(is_kept, self.loadings, zero),
            loading_squares=np.where(is_kept, self.loading_squares, zero),
            member_counts=np.where(is_kept, self.member_counts, zero),
        )

    def __add__(self, other: PosteriorAccumulator) -> PosteriorAccumulator:
        return PosteriorAccumulator(**{name: array + getattr(other, name) for name, array in vars(self).items()})


class _GeneModel(NamedTuple):
    """One draw's linear Gaussian model of X. For a rank view, it describes the normal scores."""

    center: FloatArray
    loadings: FloatArray
    precision: FloatArray
    information: FloatArray  # W Ψ Wᵀ

    @classmethod
    def from_state(cls, state: ChainState, statistics: ScoreStatistics, data: ChainData) -> _GeneModel:
        """Convert the parameters of the rank views from their latent values to their normal scores."""
        if not data.rank_views:
            return cls(
                center=data.center,
                loadings=state.loadings,
                precision=state.precision,
                information=statistics.information,
            )
        center = data.center.copy()
        loadings = state.loadings.copy()
        precision = state.precision.copy()
        for rank_view, latent in zip(data.rank_views, state.latent, strict=True):
            genes = rank_view.genes
            regression = rank_view.regress_normal_scores(latent)
            center[genes] = regression.intercept
            loadings[:, genes] *= regression.slope
            precision[genes] = 1 / (regression.residual_variance + regression.slope**2 / precision[genes])
        information = loadings * precision.astype(np.float32) @ loadings.T
        return cls(center=center, loadings=loadings, precision=precision, information=information)


@dataclass
class PredictorDraws:
    """Each kept draw's predictor for a new subject: a linear function of the genes, at average covariates."""

    eta: FloatArray  # kept draws x monitored samples x T
    variance: FloatArray  # kept draws x T: of a sample's true η around `eta`
    score_variance: FloatArray  # kept draws x T: the part of `variance` that is due to the uncertain scores
    noise_variance: FloatArray  # kept draws x T: of a continuous target around the true η; 0 for other outcomes
    direct_genes: IndexArray  # kept draws x T x MAX_DIRECT_GENES, padded with zeros
    direct_effects: FloatArray  # of the same shape
    weight_sums: FloatArray  # T x P: the genes' weights without the direct effects, summed over the draws
    weight_square_sums: FloatArray


@dataclass
class ChainHistory:
    """The draws of one chain. Only `accumulator` and `trees` depend on the order and signs of the factors."""

    scalars: FloatArray  # kept draws x SCALAR_NAMES
    predictors: PredictorDraws
    noise_variance_sums: FloatArray  # P: over the accumulated draws
    network_counts: FloatArray  # P: the accumulated draws with the gene in a network of MIN_CONFIDENT_GENES or more
    n_sweeps: int = 0
    rng_state: dict[str, Any] = field(default_factory=dict)  # after the last sweep
    n_accumulated: int = 0
    accumulator: PosteriorAccumulator | None = None
    # The trees of the accumulated draws, over the accumulator's first rows.
    trees: list[CoalescentTree] = field(default_factory=list)

    @classmethod
    def from_capacity(cls, data: ChainData, n_kept: int) -> ChainHistory:
        """Allocate an empty history for `n_kept` draws."""
        n_tasks = len(data.outcome_samplers)
        n_genes = data.operator.n_features
        predictors = PredictorDraws(
            eta=np.zeros((n_kept, len(select_monitored_samples(data)), n_tasks), np.float32),
            variance=np.zeros((n_kept, n_tasks)),
            score_variance=np.zeros((n_kept, n_tasks)),
            noise_variance=np.zeros((n_kept, n_tasks)),
            direct_genes=np.zeros((n_kept, n_tasks, MAX_DIRECT_GENES), np.int32),
            direct_effects=np.zeros((n_kept, n_tasks, MAX_DIRECT_GENES), np.float32),
            weight_sums=np.zeros((n_tasks, n_genes)),
            weight_square_sums=np.zeros((n_tasks, n_genes)),
        )
        return cls(
            scalars=np.zeros((n_kept, len(SCALAR_NAMES))),
            predictors=predictors,
            noise_variance_sums=np.zeros(n_genes),
            network_counts=np.zeros(n_genes),
        )

    def record_draw(
        self,
        index: int,
        sampler: Sampler,
        state: ChainState,
        statistics: ScoreStatistics,
        data: ChainData,
        rng: np.random.Generator,
    ) -> None:
        """Record `state` as the kept draw `index`."""
        members = sampler.find_members(state)
        is_network = np.count_nonzero(members, axis=1) >= MIN_CONFIDENT_GENES
        gene_model = _GeneModel.from_state(state, statistics, data)
        noise_variance = np.mean(1 / gene_model.precision)
        has_bulk = sampler.detect_bulk(state, members)
        self.scalars[index] = (
            statistics.log_likelihood,
            float(noise_variance),
            np.count_nonzero(is_network),
            len(members),
            np.count_nonzero(is_network | has_bulk[:, 0]),
        )
        if data.outcome_samplers:
            self._record_predictors(index, state, gene_model, data, rng)
        if index % compute_thinning(len(self.scalars), MAX_ACCUMULATED_DRAWS) == 0:
            self._accumulate_factors(sampler, state, gene_model.loadings, members, has_bulk)
            self.noise_variance_sums += 1 / gene_model.precision
            self.network_counts += members[is_network].any(axis=0)
            self.n_accumulated += 1

    def _accumulate_factors(
        self, sampler: Sampler, state: ChainState, loadings: FloatArray, members: BoolArray, has_bulk: BoolArray
    ) -> None:
        draw = PosteriorAccumulator.from_draw(
            scores=state.scores,
            score_covariance=np.linalg.inv(state.score_precision),
            loadings=loadings,
            members=members,
            has_bulk=has_bulk,
        )
        if self.accumulator is None:
            indices = np.arange(len(loadings))
            self.accumulator = draw
        else:
            n_factors = max(len(loadings), len(self.accumulator.loadings))
            accumulator = self.accumulator.pad_factors(n_factors, self.n_accumulated)
            draw = draw.pad_factors(n_factors, 1)
            matching = match_factors(accumulator.loadings, draw.loadings)
            indices = matching.indices
            self.accumulator = accumulator + draw.reorder_factors(matching)

        tree = sampler.get_tree(state)
        if tree is not None:
            self.trees.append(tree.pad_leaves(len(indices)).relabel_leaves(indices))

    def _record_predictors(
        self, index: int, state: ChainState, gene_model: _GeneModel, data: ChainData, rng: np.random.Generator
    ) -> None:
        """Record each task's predictor, with the inactive factors integrated out as noise of the outcome.

        The data cannot distinguish their part of η from that noise, so it would widen the intervals of the true η by
        an amount that only the prior sets.
        """
        score_covariance = np.linalg.inv(state.score_precision + gene_model.information)
        prior_variances = np.linalg.inv(state.score_precision).diagonal()
        is_active = score_covariance.diagonal() <= MAX_UNEXPLAINED_SCORE_FRACTION * prior_variances
        weights = (state.weights @ score_covariance).astype(np.float32) @ gene_model.loadings * gene_model.precision
        intercepts = np.array([task.intercepts[0] for task in state.tasks]) - weights @ gene_model.center
        for task_weights, outcome_sampler, task in zip(weights, data.outcome_samplers, state.tasks, strict=True):
            basis = outcome_sampler.polygenic_basis
            if basis is not None:
                task_weights += task.polygenic_coefficients.astype(np.float32) @ basis.directions
        total_weights = weights.copy()
        for task_weights, task in zip(total_weights, state.tasks, strict=True):
            task_weights[task.direct_genes] += task.direct_effects
        eta = intercepts + data.imputed_operator.matmat(total_weights.T)

        draws = self.predictors
        rows = select_monitored_samples(data)
        for task_index, (outcome_sampler, task) in enumerate(zip(data.outcome_samplers, state.tasks, strict=True)):
            calibration = outcome_sampler.draw_predictive_calibration(task, state.scores, eta[:, task_index], rng)
            active_weights = task.weights * is_active
            score_variance = active_weights @ score_covariance @ active_weights
            total_variance = task.weights @ score_covariance @ task.weights
            inactive_variance = calibration.slope**2 * np.maximum(total_variance - score_variance, 0)
            attenuation = outcome_sampler.likelihood.compute_attenuation(inactive_variance)
            slope = attenuation * calibration.slope
            variance = score_variance + outcome_sampler.compute_omitted_variance(task)
            n_direct = len(task.direct_genes)
            draws.eta[index, :, task_index] = attenuation * calibration.shift + slope * eta[rows, task_index]
            draws.variance[index, task_index] = slope**2 * variance
            draws.score_variance[index, task_index] = slope**2 * score_variance
            draws.noise_variance[index, task_index] = calibration.noise_variance
            if outcome_sampler.likelihood.has_noise:
                draws.noise_variance[index, task_index] += inactive_variance
            draws.direct_genes[index, task_index, :n_direct] = task.direct_genes
            draws.direct_effects[index, task_index, :n_direct] = slope * task.direct_effects
            draws.weight_sums[task_index] += slope * weights[task_index]
            draws.weight_square_sums[task_index] += (slope * weights[task_index]) ** 2


def match_factors(reference: FloatArray, loadings: FloatArray) -> FactorMatching:
    """Match the rows of `loadings` to those of `reference`, by linear assignment on their squared cosines.

    Loadings are compared because scores would distinguish correlated networks less well.
    """
    cosines = compute_row_cosines(reference, loadings)
    reference_indices, indices = linear_sum_assignment(-(cosines**2))
    return FactorMatching(indices, np.where(cosines[reference_indices, indices] < 0, -1.0, 1.0))


def compute_row_cosines(first: FloatArray, second: FloatArray) -> FloatArray:
    """Compute the cosine similarity of each row of `first` with each row of `second`. That of a zero row is 0."""
    norms = np.outer(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1))
    return first @ second.T / np.maximum(norms, 1e-30)


def compute_thinning(n_items: int, max_items: int) -> int:
    """Compute the smallest stride that leaves at most `max_items` of `n_items`."""
    return max(-(-n_items // max_items), 1)


def select_monitored_samples(data: ChainData) -> IndexArray:
    """Select the evenly spaced samples whose predictions are kept."""
    n_samples = data.operator.n_samples
    return np.arange(0, n_samples, compute_thinning(n_samples, MAX_MONITORED_SAMPLES))
