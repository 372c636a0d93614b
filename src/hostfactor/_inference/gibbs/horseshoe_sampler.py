"""The sweep under the horseshoe prior, with the multiplicative gamma process (MGP) on the factors' scales.

The number of columns is a fixed, generous truncation level, and the MGP decides how many are active (Gan et al.).

In a view of finite rank, the MGP is the prior of the horseshoe's scales, as in the variational fit.

Real expression data have full rank: every further column would gain hundreds of units of log likelihood, from a weak
bulk or from a few correlated genes, whereas a δ of the MGP costs about one. Such a view differs in three ways.

- A column has one scale λ = √b, which multiplies its bulk, its horseshoe, and a normal slab that bounds the horseshoe's
  tails (Piironen and Vehtari 2017). A column therefore cannot keep a few genes while λ vanishes.
- The MGP is the prior of λ times the root mean square of the scores, so that inflating the scores cannot evade it.
- The concentration of the δs grows with the size of the data, as the gains in log likelihood do.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._data.view import expand_to_features, sum_by_view
from hostfactor._inference.gibbs.conditionals import ChainData, ChainState
from hostfactor._inference.gibbs.initialization import (
    add_spare_factors,
    allocate_fixed_factors,
    build_base_state,
    count_strong_components,
)
from hostfactor._inference.gibbs.parameter_expansion import ScaledPriorTerms
from hostfactor._inference.gibbs.samplers import Sampler
from hostfactor._priors import mgp_draws, tpbn_draws
from hostfactor._priors.loading_draws import BULK_SD, GeneRegressions
from hostfactor._priors.mgp_draws import GammaProcessDraw
from hostfactor._priors.tpbn import CONFIDENT_SDS
from hostfactor._priors.variates import draw_normals

# The truncation level exceeds the number of strong principal components by this many columns, or by this fraction.
MIN_MARGIN_COLUMNS = 10
MARGIN_FRACTION = 0.25
# In a view of finite rank, this penalty removes the bulk of those further columns. A dense factor is detectable only as
# a strong component, and many undetectable bulks would together replace the noise.
NO_BULK_PENALTY = 1e12
# In a full-rank view, the δs have this concentration per gene, or per sample if those are more. The active factors
# then end near the component whose eigenvalue is twice the noise's.
CONCENTRATION_PER_DIMENSION = 0.125
# In a full-rank view, the horseshoe's scale is this number divided by P, times λ. A real bulk is never exactly normal,
# so a free scale would grow until the horseshoe's peak had fitted the bulk, differently in each chain.
RELATIVE_SCALE_NUMERATOR = 10.0
# The slab's variance, as a multiple of λ².
RELATIVE_SLAB_VARIANCE = 100.0
# Weak networks in a bulk have many arrangements, and their local scales allow only small rotations in one round.
N_BULK_ROTATION_ROUNDS = 2
# The number of draws that fit the gamma processes to the initial scales.
N_INITIAL_PROCESS_DRAWS = 20


@dataclass
class HorseshoeState(ChainState):
    """A state in which a loading's network part is N(0, scale² / local_precision), times any slab."""

    scale: FloatArray  # V x K: σ
    shrinkage: FloatArray  # V x K: φ, for σ = √φ λ
    local_precision: FloatArray  # K x P, float32
    fixed_penalties: FloatArray  # V x K: constants, to which `compute_bulk_penalties` adds the MGP's
    processes: list[GammaProcessDraw]  # one per view

    def rescale_factors(self, multipliers: FloatArray) -> None:
        super().rescale_factors(multipliers)
        self.scale /= multipliers


class HorseshoeSampler(Sampler[HorseshoeState]):
    """The horseshoe or any other TPBN prior, with the multiplicative gamma process on the factors' scales."""

    state_type = HorseshoeState

    @property
    def n_rotation_rounds(self) -> int:
        return N_BULK_ROTATION_ROUNDS if self.is_mostly_bulk.any() else 1

    @cached_property
    def narrow_bulk_variance(self) -> FloatArray:
        """In a full-rank view, the MGP takes the place of the narrow component."""
        return np.where(self.is_full_rank, BULK_SD**2, super().narrow_bulk_variance)

    @cached_property
    def concentrations(self) -> FloatArray:
        """Per view, the concentration of the δs. With `n_factors`, the MGP is not meant to make factors inactive."""
        dimensions = np.maximum(self.view_widths, self.layout.presence.sum(axis=0))
        is_concentrated = self.is_full_rank & (self.settings.n_factors is None)
        return np.maximum(CONCENTRATION_PER_DIMENSION * dimensions * is_concentrated, 1.0)

    @cached_property
    def fixed_shrinkage(self) -> FloatArray:
        """Per view, the φ of all factors if the view has full rank."""
        if self.settings.shrinkage:
            return np.full(len(self.view_widths), self.settings.shrinkage)
        return (RELATIVE_SCALE_NUMERATOR / self.view_widths) ** 2

    @cached_property
    def slab_precision(self) -> FloatArray:
        """Per view, what the slab adds to each local precision."""
        return self.is_full_rank * self.fixed_shrinkage / RELATIVE_SLAB_VARIANCE

    def initialize_state(self, data: ChainData, rng: np.random.Generator) -> HorseshoeState:
        """Start from the strong components, randomly rotated, and from the next ones, unrotated and without members."""
        if self.settings.n_factors:
            rotated_counts = allocate_fixed_factors(self, data)
            total_counts = rotated_counts
        else:
            rotated_counts = add_spare_factors(self, count_strong_components(self, data))
            margins = np.maximum(MARGIN_FRACTION * rotated_counts, MIN_MARGIN_COLUMNS / len(rotated_counts))
            total_counts = self.add_factor_counts(rotated_counts, np.ceil(margins).astype(np.intp))
        base_state, members = build_base_state(
            self, data, rng, rotated_counts=rotated_counts, total_counts=total_counts
        )
        is_margin = np.arange(len(members)) >= rotated_counts.sum()
        members[is_margin] = False
        state = self.add_prior_variables(base_state, members, rng)
        lacks_bulk = np.outer(~self.is_full_rank, is_margin)
        state.fixed_penalties[lacks_bulk] = NO_BULK_PENALTY
        state.bulk[lacks_bulk] = 1 / NO_BULK_PENALTY
        return self.redraw_initial_state(state, data, rng)

    def add_prior_variables(
        self, base_state: ChainState, members: BoolArray, rng: np.random.Generator
    ) -> HorseshoeState:
        settings = self.settings
        is_full_rank = self.is_full_rank[:, None]
        mean_magnitude = sum_by_view(np.abs(base_state.loadings * members), self.layout.view_slices) / self.view_widths
        tied_scale = np.sqrt(self.fixed_shrinkage[:, None] * base_state.bulk)
        scale = np.ascontiguousarray(np.where(is_full_rank, tied_scale, mean_magnitude.T / 2 + 1e-4))

        # Non-members draw their local precisions from the prior. Members get those that match their loadings.
        local_precision = tpbn_draws.draw_prior_precisions(members.shape, settings, rng)
        member_loadings = np.where(members, base_state.loadings, 1)
        local_precision[members] = self._combine_by_view(np.divide, scale, member_loadings)[members] ** 2

        is_shrinkage_fixed = is_full_rank | (settings.shrinkage is not None)
        state = HorseshoeState(
            **vars(base_state),
            scale=scale,
            shrinkage=np.where(is_shrinkage_fixed, self.fixed_shrinkage[:, None], scale**2),
            local_precision=local_precision,
            fixed_penalties=np.zeros(scale.shape),
            processes=[GammaProcessDraw(np.ones(len(members)), np.argsort(-view_scale)) for view_scale in scale],
        )
        for _ in range(N_INITIAL_PROCESS_DRAWS):
            self.draw_processes(state, rng)
        return state

    def draw_loadings(
        self,
        state: HorseshoeState,
        view_index: int,
        loadings: FloatArray,
        regressions: GeneRegressions,
        overrelaxation: float,
        rng: np.random.Generator,
    ) -> None:
        tpbn_draws.draw_loadings(
            loadings,
            state.bulk[view_index],
            state.scale[view_index],
            np.ascontiguousarray(state.local_precision[:, self.layout.view_slices[view_index]]),
            self.compute_bulk_penalties(state)[view_index] * np.mean(state.scores**2, axis=0),
            state.processes[view_index].factor_precision / state.shrinkage[view_index],
            float(self.fixed_shrinkage[view_index] * self.is_full_rank[view_index]),
            float(self.slab_precision[view_index]),
            regressions,
            draw_normals(loadings.shape, rng),
            overrelaxation,
            rng,
        )

    def get_noise_prior(self, state: HorseshoeState, view_index: int, data: ChainData) -> tuple[float, float]:
        return self.settings.noise_shape, self.settings.noise_rate

    def compute_network_variance(self, state: HorseshoeState) -> FloatArray:
        slab_precision = expand_to_features(self.slab_precision.astype(np.float32), self.layout.view_slices)
        return self._combine_by_view(np.divide, state.scale**2, state.local_precision + slab_precision)

    def compute_bulk_penalties(self, state: HorseshoeState) -> FloatArray:
        """Compute the V x K numbers t of the prior's terms exp(−t b m / 2), for scores with the mean square m."""
        return state.fixed_penalties + self.is_full_rank[:, None] * self._get_tau(state)

    def compute_score_precision(self, state: HorseshoeState) -> FloatArray:
        """Add the terms by which the bulk penalties depend on the scores."""
        penalties = np.sum(self.compute_bulk_penalties(state) * state.bulk, axis=0)
        return state.score_precision + np.diag(penalties / len(state.scores))

    def draw_hyperparameters(self, state: HorseshoeState, data: ChainData, rng: np.random.Generator) -> None:
        for scale, genes in zip(state.scale, self.layout.view_slices, strict=True):
            local_precision = np.ascontiguousarray(state.local_precision[:, genes])
            network_loadings = np.ascontiguousarray(state.network_loadings[:, genes])
            tpbn_draws.draw_local_precisions(local_precision, network_loadings, scale, self.settings, rng)
            state.local_precision[:, genes] = local_precision
        self.draw_processes(state, rng)

    def draw_processes(self, state: HorseshoeState, rng: np.random.Generator) -> None:
        """Update each view's gamma process, and its φs unless they are fixed."""
        variances = state.scale**2 * np.where(self.is_full_rank[:, None], np.mean(state.scores**2, axis=0), 1.0)
        for view_index, process in enumerate(state.processes):
            shrinkage = state.shrinkage[view_index]
            if self.settings.shrinkage is None and not self.is_full_rank[view_index]:
                shrinkage[:] = mgp_draws.draw_shrinkage(
                    shrinkage, process.factor_precision * variances[view_index], rng
                )
            state.processes[view_index] = mgp_draws.draw_gamma_process(
                process, variances[view_index] / shrinkage, self.concentrations[view_index], self.settings, rng
            )

    def compute_scaled_prior_terms(self, state: HorseshoeState) -> ScaledPriorTerms:
        """Summarize the scales of the views of finite rank. The MGP of the others is invariant to rescaling."""
        has_free_scale = ~self.is_full_rank
        squares = self._get_tau(state) / state.shrinkage * state.scale**2
        return ScaledPriorTerms(int(has_free_scale.sum()), has_free_scale @ squares)

    def find_members(self, state: HorseshoeState) -> BoolArray:
        """Select the network parts that are too large to be bulk or estimation error, because none is exactly 0."""
        inverse_square_sums = 1 / (self.layout.presence.T @ state.scores**2)
        noise_variance = (1 / state.precision).astype(np.float32)
        null_variance = self.compute_bulk_variance(state)
        null_variance += self._combine_by_view(np.multiply, inverse_square_sums, noise_variance)
        return state.network_loadings**2 > np.float32(CONFIDENT_SDS**2) * null_variance

    def _get_tau(self, state: HorseshoeState) -> FloatArray:
        """Return the V x K precisions that the gamma processes give the factors."""
        return np.array([process.factor_precision for process in state.processes])
