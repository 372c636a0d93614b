"""The sweep under the Indian buffet process (IBP) prior, with gene selection and a coalescent prior on the scores."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.view import expand_to_features
from hostfactor._inference.gibbs.birth_death import step_factor_count
from hostfactor._inference.gibbs.conditionals import ChainData, ChainState, ScoreStatistics, draw_score_precision
from hostfactor._inference.gibbs.count_warmup import sample_factor_counts
from hostfactor._inference.gibbs.factor_count import compute_factor_log_odds
from hostfactor._inference.gibbs.horseshoe_sampler import HorseshoeSampler
from hostfactor._inference.gibbs.initialization import add_spare_factors, build_base_state
from hostfactor._inference.gibbs.parameter_expansion import ScaledPriorTerms
from hostfactor._inference.gibbs.samplers import Sampler
from hostfactor._inference.gibbs.score_proposals import (
    ScoreDistribution,
    build_normal_predictive,
    build_wishart_predictive,
)
from hostfactor._priors import coalescent, ibp
from hostfactor._priors.coalescent import CoalescentTree
from hostfactor._priors.loading_draws import GeneRegressions
from hostfactor._priors.variates import draw_normals, draw_uniform_odds

# With β = 1 all network sizes are plausible, and each network would absorb the hundreds of genes in the tails of a
# non-normal bulk. In such views β is this number times P, which makes each member about this many times less probable.
IBP_BETA_PER_GENE = 40.0
# The number of horseshoe sweeps with which an IBP chain starts.
N_WARM_START_SWEEPS = 80
# The numbers of tree proposals per factor, in a sweep and at initialization.
N_TREE_PROPOSALS = 5
N_INITIAL_TREE_PROPOSALS = 100
# At this decay rate, the factors of the initial tree are almost independent.
INITIAL_TREE_DECAY = 100.0
# A new factor is proposed with members in a view with this probability, and otherwise with only a bulk.
NETWORK_PROPOSAL_PROBABILITY = 0.25


@dataclass
class IBPViewState:
    """The hyperparameters of one view's IBP. Each view has its own, so a factor may have members in only some views."""

    selection_rate: float  # ρ
    selection_a: float
    concentration: float  # α
    slab_precision: float  # τ
    noise_shape: float
    noise_rate: float


@dataclass
class IBPState(ChainState):
    """A state in which a member's network part is N(0, 1 / slab_precision), and a non-member's is 0."""

    members: BoolArray  # K x P
    is_selected: BoolArray  # P: the genes that may join a network, which include all members
    view_states: list[IBPViewState]
    tree: CoalescentTree | None

    def take_factors(self, indices: IndexArray) -> Self:
        state = super().take_factors(indices)
        state.members = self.members[indices]
        return state


class IBPSampler(Sampler[IBPState]):
    """The IBP prior with gene selection and, optionally, a coalescent tree over the factors."""

    state_type = IBPState

    @cached_property
    def factor_log_odds(self) -> FloatArray:
        """Per view, the prior log odds of one more factor."""
        return compute_factor_log_odds(self.layout, self.is_full_rank)

    @cached_property
    def hyperpriors(self) -> list[ibp.IBPHyperprior]:
        """The constants of each view's model."""
        settings = self.settings
        default_betas = np.where(self.is_mostly_bulk, IBP_BETA_PER_GENE * self.view_widths, 1.0)
        return [
            ibp.IBPHyperprior(
                beta=settings.buffet_beta or default_beta,
                selection=settings.gene_selection,
                selection_a=settings.selection_a or n_genes / 2,
                likelihood_power=settings.likelihood_power or 1.0,
            )
            for default_beta, n_genes in zip(default_betas.tolist(), self.view_widths.tolist(), strict=True)
        ]

    def initialize_state(self, data: ChainData, rng: np.random.Generator) -> IBPState:
        """Draw a random initial state, with a warm start under the horseshoe if any view has sparse loadings.

        Continuous shrinkage can recover a small network in which no single gene has enough evidence to become a member.
        """
        counts = add_spare_factors(self, sample_factor_counts(self, data, rng))
        base_state, members = build_base_state(self, data, rng, rotated_counts=counts, total_counts=counts)
        if not self.is_mostly_bulk.all():
            horseshoe = HorseshoeSampler(**{field.name: getattr(self, field.name) for field in fields(Sampler)})
            horseshoe.concentrations = np.ones(len(counts))  # The warm start must keep the factors.
            warm_state = horseshoe.redraw_initial_state(
                horseshoe.add_prior_variables(base_state, members, rng), data, rng
            )
            for _ in range(N_WARM_START_SWEEPS):
                horseshoe.run_sweep(warm_state, data, rng)
            base_state = ChainState(**{field.name: getattr(warm_state, field.name) for field in fields(ChainState)})
            members = horseshoe.find_members(warm_state)
        return self.redraw_initial_state(self.add_prior_variables(base_state, members, rng), data, rng)

    def add_prior_variables(self, base_state: ChainState, members: BoolArray, rng: np.random.Generator) -> IBPState:
        view_states = [
            IBPViewState(
                selection_rate=1.0,
                selection_a=hyperprior.selection_a,
                concentration=1.0,
                slab_precision=2.0,
                noise_shape=1.0,
                noise_rate=0.2,
            )
            for hyperprior in self.hyperpriors
        ]
        state = IBPState(
            **vars(base_state),
            members=np.ascontiguousarray(members),
            is_selected=np.ones(members.shape[1], bool),
            view_states=view_states,
            tree=None,
        )
        if self.settings.tree:
            state.tree = CoalescentTree(np.zeros(0, np.intp), np.zeros(0), INITIAL_TREE_DECAY)
            for _ in range(len(members)):
                state.tree = state.tree.add_leaf(rng)
            self.draw_tree(state, N_INITIAL_TREE_PROPOSALS, rng)
        return state

    def run_sweep(self, state: IBPState, data: ChainData, rng: np.random.Generator) -> ScoreStatistics:
        """Also propose one birth or death, in a random view."""
        self.draw_latent_values(state, data, rng)
        noise = self.draw_gene_parameters(state, data, rng)
        step_factor_count(self, state, data, noise, int(rng.integers(len(self.view_widths))), rng)
        return self.finish_sweep(state, data, rng)

    def allows_birth(self, state: IBPState, view_index: int) -> bool:
        """Return whether the limits allow one more factor whose home is the view."""
        n_view_factors = np.count_nonzero(state.home_views == view_index)
        return bool(len(state.home_views) < self.max_factors and n_view_factors < self.view_limits[view_index])

    def propose_prior_variables(self, state: IBPState, factor: int, rng: np.random.Generator) -> None:
        """Give the factor no members or a network from the prior in each view, and a leaf from the prior."""
        state.members[factor] = False
        for genes, hyperprior in zip(self.layout.view_slices, self.hyperpriors, strict=True):
            if rng.random() < NETWORK_PROPOSAL_PROBABILITY:
                state.members[factor, genes] = ibp.draw_prior_network(state.is_selected[genes], hyperprior.beta, rng)
        if state.tree is not None:
            n_others = len(state.tree.leaves)
            state.tree = state.tree.add_leaf(rng).relabel_leaves(np.insert(np.arange(n_others), factor, n_others))

    def compute_insertion_log_ratio(self, state: IBPState, factor: int) -> float:
        """Account for the IBP's Poisson number of networks, and for their arrangements among the factors."""
        log_ratio = 0.0
        for genes, view_state, hyperprior in zip(
            self.layout.view_slices, state.view_states, self.hyperpriors, strict=True
        ):
            has_members = state.members[:, genes].any(axis=1)
            n_selected = int(state.is_selected[genes].sum())
            if has_members[factor]:
                weight = view_state.concentration * ibp.compute_harmonic_sum(n_selected, hyperprior.beta)
                proposal_probability = NETWORK_PROPOSAL_PROBABILITY
            else:
                weight = float(np.count_nonzero(~has_members))
                proposal_probability = 1 - NETWORK_PROPOSAL_PROBABILITY if n_selected else 1.0
            log_ratio += np.log(weight / len(has_members) / proposal_probability)
        return log_ratio

    def remove_factor(self, state: IBPState, factor: int) -> IBPState:
        """Return a state without `factor`, whose `score_precision` the caller must update."""
        reduced = state.take_factors(np.delete(np.arange(len(state.loadings)), factor))
        if state.tree is not None:
            reduced.tree = state.tree.remove_leaf(factor)
        return reduced

    def draw_loadings(
        self,
        state: IBPState,
        view_index: int,
        loadings: FloatArray,
        regressions: GeneRegressions,
        overrelaxation: float,
        rng: np.random.Generator,
    ) -> None:
        view_state = state.view_states[view_index]
        hyperprior = self.hyperpriors[view_index]
        genes = self.layout.view_slices[view_index]
        members = np.ascontiguousarray(state.members[:, genes])
        is_selected = state.is_selected[genes]
        parameters = ibp.IBPParameters(
            concentration=float(view_state.concentration),
            beta=float(hyperprior.beta),
            selection_rate=float(view_state.selection_rate),
        )
        ibp.draw_loadings(
            loadings,
            state.bulk[view_index],
            members,
            np.flatnonzero(is_selected),
            1 / view_state.slab_precision,
            hyperprior.bulk_inflation,
            parameters,
            self.settings.buffet_sampler == "sticks",
            regressions,
            draw_normals(members.shape, rng),
            draw_uniform_odds(members.shape, rng),
            overrelaxation,
            rng,
        )
        state.members[:, genes] = members
        unassigned_genes = np.flatnonzero(~members.any(axis=0))
        uniforms = rng.random(len(unassigned_genes))
        ibp.draw_gene_selection(is_selected, unassigned_genes, ibp.count_members(members), parameters, uniforms)

    def get_noise_prior(self, state: IBPState, view_index: int, data: ChainData) -> tuple[FloatArray, float]:
        view_state = state.view_states[view_index]
        n_observed = data.operator.n_observed[self.layout.view_slices[view_index]]
        # Tempering more degrees of freedom than the likelihood has could make the conditional's shape negative.
        exponent = self.hyperpriors[view_index].compute_tempering_exponent(np.maximum(n_observed - data.n_removed, 0))
        return view_state.noise_shape - exponent, view_state.noise_rate

    def compute_bulk_variance(self, state: IBPState) -> FloatArray:
        variance = super().compute_bulk_variance(state)
        variance.ravel()[np.flatnonzero(state.members)] *= np.float32(1 + self.hyperpriors[0].bulk_inflation)
        return variance

    def compute_network_variance(self, state: IBPState) -> FloatArray:
        slab_variances = np.array([1 / view_state.slab_precision for view_state in state.view_states], np.float32)
        return state.members * expand_to_features(slab_variances, self.layout.view_slices)

    def draw_hyperparameters(self, state: IBPState, data: ChainData, rng: np.random.Generator) -> None:
        sizes, square_sums = self._summarize_networks(state)
        for view_index, genes in enumerate(self.layout.view_slices):
            view_state = state.view_states[view_index]
            hyperprior = self.hyperpriors[view_index]
            n_selected = int(state.is_selected[genes].sum())
            n_networks = int(np.count_nonzero(sizes[view_index]))
            view_state.slab_precision = hyperprior.slab_precision.draw_posterior(
                sizes[view_index].sum() / 2, square_sums[view_index].sum() / 2, rng
            )
            view_state.concentration = ibp.draw_concentration(n_networks, n_selected, hyperprior, rng)
            view_state.selection_rate, view_state.selection_a = ibp.draw_selection_prior(
                view_state.selection_a, n_selected, int(self.view_widths[view_index]), hyperprior, rng
            )
            if data.has_free_noise(view_index):
                view_state.noise_shape, view_state.noise_rate = ibp.draw_noise_prior(
                    view_state.noise_shape, view_state.noise_rate, state.precision[genes], hyperprior, rng
                )

    def compute_scaled_prior_terms(self, state: IBPState) -> ScaledPriorTerms:
        sizes, square_sums = self._summarize_networks(state)
        slab_precisions = np.array([view_state.slab_precision for view_state in state.view_states])
        return ScaledPriorTerms(sizes.sum(axis=0), slab_precisions @ square_sums)

    def draw_correlation(self, state: IBPState, rng: np.random.Generator) -> None:
        if state.tree is None:
            super().draw_correlation(state, rng)
        else:
            self.draw_tree(state, N_TREE_PROPOSALS, rng)

    def draw_tree(self, state: IBPState, n_proposals_per_factor: int, rng: np.random.Generator) -> None:
        """Update the tree given the scores, and flip the factors' signs to match it."""
        assert state.tree is not None
        n_proposals = n_proposals_per_factor * len(state.loadings)
        log_decay_prior = self.hyperpriors[0].log_decay
        state.tree, signs = coalescent.draw_tree(state.tree, state.scores, log_decay_prior, n_proposals, rng)
        state.rescale_factors(signs)
        self.update_score_precision(state, rng)

    def update_score_precision(self, state: IBPState, rng: np.random.Generator) -> None:
        """Draw the precision matrix of the scores' prior from its full conditional, or derive it from the tree."""
        if state.tree is None:
            draw_score_precision(state, rng)
        else:
            state.score_precision = np.linalg.inv(state.tree.compute_correlation())

    def build_score_predictive(self, state: IBPState, factor: int) -> ScoreDistribution:
        """Build the prior of one factor's scores given the others'. A Wishart precision matrix is integrated out."""
        if state.tree is None:
            return build_wishart_predictive(np.delete(state.scores, factor, axis=1))
        return build_normal_predictive(state.scores, state.tree.compute_correlation(), factor)

    def detect_bulk(self, state: IBPState, members: BoolArray) -> BoolArray:
        """Count every factor of a view that is mostly bulk as detectable, because it has paid the prior's cost."""
        has_bulk = super().detect_bulk(state, members)
        has_bulk[:, 0] |= self.is_mostly_bulk[state.home_views]
        return has_bulk

    def find_members(self, state: IBPState) -> BoolArray:
        return state.members

    def get_tree(self, state: IBPState) -> CoalescentTree | None:
        return state.tree

    def _summarize_networks(self, state: IBPState) -> tuple[FloatArray, FloatArray]:
        """Return two V x K arrays: the numbers of members, and the sums of their squared network parts."""
        sizes = []
        square_sums = []
        for genes in self.layout.view_slices:
            network_loadings = state.network_loadings[:, genes]
            sizes.append(ibp.count_members(np.ascontiguousarray(state.members[:, genes])))
            square_sums.append(np.einsum("kp,kp->k", network_loadings, network_loadings))
        return np.array(sizes, float), np.array(square_sums, float)
