"""The Gibbs sweep that all priors share. `horseshoe_sampler` and `ibp_sampler` specialize it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.view import ViewLayout, get_view_widths
from hostfactor._inference.empirical_null import BULK_SD_POWER
from hostfactor._inference.gibbs import conditionals, parameter_expansion
from hostfactor._inference.gibbs.conditionals import ChainData, ChainState, NoisePosterior, ScoreStatistics
from hostfactor._inference.gibbs.parameter_expansion import ScaledPriorTerms
from hostfactor._inference.least_squares import VIEW_SIGNAL_SDS
from hostfactor._inference.sweep import MIN_SIGNAL
from hostfactor._priors.coalescent import CoalescentTree
from hostfactor._priors.loading_draws import BULK_SD, GeneRegressions
from hostfactor._settings import OutcomeSettings

# A larger value would mix the weakest factors faster, but the log likelihood, which is an even function of the
# deviations, more slowly.
OVERRELAXATION = 0.92
# The number of other factors with which each factor is sheared and rotated in one round.
N_ROTATION_PARTNERS = 12
# A fixed noise precision is represented by a gamma conditional with this shape, which no residual can move.
FIXED_NOISE_SHAPE = 1e12


@dataclass
class Sampler[State: ChainState](ABC):
    """The sweep that all priors share. All chains use one sampler, so every mutable value belongs in the state."""

    settings: OutcomeSettings
    layout: ViewLayout
    is_mostly_bulk: BoolArray  # V: whether each view's loadings are mostly bulk
    is_full_rank: BoolArray  # V: whether each view has ever weaker factors, as all that are mostly bulk do
    gene_sds: FloatArray  # before standardization

    @property
    def n_rotation_rounds(self) -> int:
        """The number of rounds of rotations and hyperparameter draws in a sweep."""
        return 1

    @cached_property
    def view_widths(self) -> IndexArray:
        return get_view_widths(self.layout.view_slices)

    @cached_property
    def gene_bulk_scale(self) -> FloatArray:
        """The prior scale of each gene's g. It is lower for genes that vary more, as regulated genes tend to."""
        return (np.median(self.gene_sds) / self.gene_sds) ** BULK_SD_POWER

    @cached_property
    def narrow_bulk_variance(self) -> FloatArray:
        """Per view, the standard error of a bulk variance near 0, given the scores."""
        return np.minimum(np.sqrt(2 / self.view_widths) / self.layout.presence.sum(axis=0), BULK_SD**2)

    @cached_property
    def signal_thresholds(self) -> FloatArray:
        """Per view, three times the signal Σ ψ W² at which dense loadings become detectable above the noise."""
        return np.maximum(3 * np.sqrt(self.view_widths / self.layout.presence.sum(axis=0)), MIN_SIGNAL)

    @cached_property
    def max_factors(self) -> int:
        """The most factors in all views: the safety limit, unless `n_factors` fixes their number."""
        return self.settings.n_factors or min(self.settings.max_factors, len(self.layout.presence) - 1)

    @cached_property
    def view_limits(self) -> IndexArray:
        """Per view, the most factors that its size allows. At full rank, half of the dimensions estimate the noise."""
        n_samples = self.layout.presence.sum(axis=0)
        half_rank = np.minimum(self.view_widths, n_samples) // 2
        return np.maximum(np.where(self.is_full_rank, half_rank, np.minimum(self.view_widths, n_samples - 1)), 1)

    def add_factor_counts(self, counts: IndexArray, added_counts: IndexArray) -> IndexArray:
        """Add to each view's number of factors, as far as `view_limits` and `max_factors` allow."""
        counts = counts.copy()
        for view_index, n_added in enumerate(added_counts):
            n_allowed = min(self.max_factors - counts.sum(), self.view_limits[view_index] - counts[view_index])
            counts[view_index] += min(n_added, n_allowed)
        return counts

    def redraw_initial_state(self, state: State, data: ChainData, rng: np.random.Generator) -> State:
        """Draw the loadings and scores of `state` once without overrelaxation, and return it.

        An initial state is far in the tails of the prior, and overrelaxation would only reflect it to the other tail.
        """
        self.draw_latent_values(state, data, rng)
        self.draw_gene_parameters(state, data, rng, overrelaxation=0.0)
        conditionals.draw_scores(state, self.compute_score_precision(state), data, [], 0.0, rng)
        return state

    def run_sweep(self, state: State, data: ChainData, rng: np.random.Generator) -> ScoreStatistics:
        """Update all of `state` by steps that leave the posterior invariant."""
        self.draw_latent_values(state, data, rng)
        self.draw_gene_parameters(state, data, rng)
        return self.finish_sweep(state, data, rng)

    def finish_sweep(
        self, state: State, data: ChainData, rng: np.random.Generator, n_partners: int = N_ROTATION_PARTNERS
    ) -> ScoreStatistics:
        """Run the steps that follow `draw_gene_parameters`. Each factor is rotated with `n_partners` others."""
        for _ in range(self.n_rotation_rounds):
            self.rotate_factors(state, data, rng, n_partners)
            self.draw_hyperparameters(state, data, rng)
        self.rescale_factors(state, data, rng)
        self.draw_correlation(state, rng)
        messages = []
        for outcome_sampler, task in zip(data.outcome_samplers, state.tasks, strict=True):
            eta = outcome_sampler.update_state(task, state.scores, rng)
            if data.joint:
                messages.append(outcome_sampler.draw_score_message(task, state.scores, eta, rng))
        return conditionals.draw_scores(state, self.compute_score_precision(state), data, messages, OVERRELAXATION, rng)

    def draw_latent_values(self, state: State, data: ChainData, rng: np.random.Generator) -> None:
        """Update the rank views. As in the next steps, the split into network and bulk parts is integrated out."""
        if not data.rank_views:
            return
        variance = self.compute_bulk_variance(state) + self.compute_network_variance(state)
        for rank_view, latent in zip(data.rank_views, state.latent, strict=True):
            genes = rank_view.genes
            rank_view.update_state(latent, state.scores, state.loadings[:, genes], variance[:, genes], rng)

    def draw_gene_parameters(
        self, state: State, data: ChainData, rng: np.random.Generator, overrelaxation: float = OVERRELAXATION
    ) -> NoisePosterior:
        """Draw the missing values, and then each view's loadings and noise precisions."""
        view_regressions, square_sums = conditionals.augment_data(state, data, self.narrow_bulk_variance, rng)
        noise = NoisePosterior(
            shape=np.full(len(square_sums), FIXED_NOISE_SHAPE),
            rate=FIXED_NOISE_SHAPE / state.precision,
            is_free=np.zeros(len(square_sums), bool),
        )
        for view_index, genes in enumerate(self.layout.view_slices):
            regressions = view_regressions[view_index]
            loadings = np.ascontiguousarray(state.loadings[:, genes])
            self.draw_loadings(state, view_index, loadings, regressions, overrelaxation, rng)
            state.loadings[:, genes] = loadings
            if data.has_free_noise(view_index):
                shape, rate = self.get_noise_prior(state, view_index, data)
                residual_squares = conditionals.compute_residual_squares(loadings, regressions, square_sums[genes])
                noise.shape[genes] = shape + max(int(self.layout.presence[:, view_index].sum()) - data.n_removed, 1) / 2
                noise.rate[genes] = rate + residual_squares / 2
                noise.is_free[genes] = True
        state.precision = noise.draw_precision(state.precision, rng)
        return noise

    def rotate_factors(
        self, state: State, data: ChainData, rng: np.random.Generator, n_partners: int = N_ROTATION_PARTNERS
    ) -> None:
        """Shear and rotate pairs of factors, and then redraw the split into network and bulk parts."""
        bulk_variance = self.compute_bulk_variance(state)
        network_variance = self.compute_network_variance(state)
        parameter_expansion.sample_factor_rotations(
            state,
            self.compute_score_precision(state),
            np.reciprocal(bulk_variance + network_variance),
            self.view_widths,
            n_partners,
            data.joint,
            rng,
        )
        conditionals.draw_loading_split(state, bulk_variance, network_variance, self.gene_bulk_scale, rng)

    def rescale_factors(self, state: State, data: ChainData, rng: np.random.Generator) -> None:
        """Update the scale of each factor's scores relative to its coefficients."""
        prior_terms = self.compute_scaled_prior_terms(state)
        parameter_expansion.sample_factor_scales(state, prior_terms, self.narrow_bulk_variance, data.joint, rng)

    def draw_correlation(self, state: State, rng: np.random.Generator) -> None:
        """Update the variables that describe the correlation of the scores."""
        conditionals.draw_score_precision(state, rng)

    def compute_score_precision(self, state: State) -> FloatArray:
        """Compute the precision matrix of a training sample's scores, given all variables of the prior."""
        return state.score_precision

    def compute_bulk_variance(self, state: State) -> FloatArray:
        """Compute the K x P prior variances of the loadings' bulk parts, in float32."""
        return self._combine_by_view(np.multiply, state.bulk + 1e-20, state.gene_bulk)

    def detect_bulk(self, state: State, members: BoolArray) -> BoolArray:
        """Test the loadings of the non-members for signal.

        Returns a K x (1 + V) mask. The first column says whether the bulk alone would make the factor detectable. The
        others say whether it is significant in each view, given the scores.
        """
        signals = self.compute_signals(state, np.square(state.loadings) * ~members)
        # A sample that lacks a factor's home view is hardly informative about its score, so it is not counted.
        presence = self.layout.presence.astype(float)
        n_shared_samples = np.maximum(presence.T @ presence, 1)[state.home_views]
        null_sd = np.sqrt(2 * self.view_widths) / n_shared_samples
        is_detectable = np.any(signals > self.signal_thresholds, axis=1)
        return np.column_stack([is_detectable, signals > VIEW_SIGNAL_SDS * null_sd])

    def compute_signals(self, state: State, squared_loadings: FloatArray) -> FloatArray:
        """Compute Σ ψ W² for each factor and view, for scores of unit variance."""
        precision = state.precision.astype(np.float32)
        signals = [squared_loadings[:, genes] @ precision[genes] for genes in self.layout.view_slices]
        return np.column_stack(signals) * state.scores.var(axis=0)[:, None]

    def get_tree(self, state: State) -> CoalescentTree | None:
        """Return the tree over the factors, if the prior has one."""
        return None

    def _combine_by_view(self, operation: np.ufunc, view_values: FloatArray, gene_values: FloatArray) -> FloatArray:
        """Combine `gene_values` with the V x K `view_values` of each gene's view, into a K x P float32 array."""
        result = np.empty((view_values.shape[1], gene_values.shape[-1]), np.float32)
        for genes, factor_values in zip(self.layout.view_slices, view_values.astype(np.float32), strict=True):
            operation(factor_values[:, None], gene_values[..., genes], out=result[:, genes])
        return result

    @property
    @abstractmethod
    def state_type(self) -> type[State]:
        """The class of the state, for loading checkpoints."""

    @abstractmethod
    def initialize_state(self, data: ChainData, rng: np.random.Generator) -> State:
        """Draw a random initial state."""

    @abstractmethod
    def add_prior_variables(self, base_state: ChainState, members: BoolArray, rng: np.random.Generator) -> State:
        """Extend `base_state` with initial values of the prior's variables that approximately select `members`."""

    @abstractmethod
    def draw_loadings(
        self,
        state: State,
        view_index: int,
        loadings: FloatArray,
        regressions: GeneRegressions,
        overrelaxation: float,
        rng: np.random.Generator,
    ) -> None:
        """Overwrite one view's `loadings` and bulk variances, as `_priors.loading_draws` describes."""

    @abstractmethod
    def get_noise_prior(self, state: State, view_index: int, data: ChainData) -> tuple[FloatArray | float, float]:
        """Return the shape and rate of the gamma prior on one view's noise precisions."""

    @abstractmethod
    def compute_network_variance(self, state: State) -> FloatArray:
        """Compute the K x P prior variances of the loadings' network parts, in float32."""

    @abstractmethod
    def draw_hyperparameters(self, state: State, data: ChainData, rng: np.random.Generator) -> None:
        """Update the prior's variables, given the network parts of the loadings."""

    @abstractmethod
    def compute_scaled_prior_terms(self, state: State) -> ScaledPriorTerms:
        """Summarize the prior's variables that rescaling a factor divides."""

    @abstractmethod
    def find_members(self, state: State) -> BoolArray:
        """Return the K x P mask of the genes that are in each network."""
