"""Geweke cases for the IBP sampler's sweep, and for its individual steps."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hostfactor._inference.gibbs.ibp_sampler import IBPSampler, IBPState, IBPViewState
from hostfactor._priors.coalescent import CoalescentTree
from hostfactor._priors.ibp import GammaPrior, IBPHyperprior
from tests.support.geweke import GewekeCase
from tests.support.geweke_model import (
    GewekeModel,
    RejectedDrawError,
    step_correlation,
    step_factor_count,
    step_factor_scales,
    step_gene_parameters,
    step_latent_values,
    step_rotation,
)

# This is more concentrated than the default, so that the statistics have light tails.
HYPERPRIOR = IBPHyperprior(
    beta=1.0,
    selection="fixed",
    selection_a=1.0,
    bulk_inflation=5.0,
    concentration=GammaPrior(4, 3),
    slab_precision=GammaPrior(4, 2),
    noise_rate=GammaPrior(4, 4),
    min_noise_rate=0.5,
    log_noise_shape=(1.0, 0.4),
    log_decay=(0.0, 0.7),
)


def draw_ibp_members(is_selected, concentration, beta, rng):
    """Draw a K x P mask: each selected gene joins existing networks in proportion to their sizes, and adds new ones."""
    n_genes = len(is_selected)
    members = np.zeros((0, n_genes), bool)
    for n_earlier, gene in enumerate(np.flatnonzero(is_selected)):
        members[:, gene] = rng.random(len(members)) < members.sum(axis=1) / (beta + n_earlier)
        n_new = rng.poisson(concentration * beta / (beta + n_earlier))
        members = np.vstack([members, np.tile(np.arange(n_genes) == gene, (n_new, 1))])
    return members


def draw_coalescent(n_leaves, decay, rng):
    """Draw a tree in which each pair of lineages merges at rate 1, and return it with its scores' covariance."""
    lineages = [([leaf], []) for leaf in range(n_leaves)]
    height = 0.0
    covariance = np.eye(n_leaves)
    while len(lineages) > 1:
        height += rng.exponential(2 / (len(lineages) * (len(lineages) - 1)))
        left_leaves, left_gaps = lineages.pop(rng.integers(len(lineages)))
        right_leaves, right_gaps = lineages.pop(rng.integers(len(lineages)))
        correlation = 0.9 * np.exp(-decay * height)
        covariance[np.ix_(left_leaves, right_leaves)] = correlation
        covariance[np.ix_(right_leaves, left_leaves)] = correlation
        lineages.append((left_leaves + right_leaves, [*left_gaps, height, *right_gaps]))
    leaves, gaps = lineages[0]
    return CoalescentTree(np.array(leaves, np.intp), np.array(gaps, float), decay), covariance


def draw_gamma(prior, rng):
    return rng.gamma(prior.shape, 1 / prior.rate)


class ViewDraw(NamedTuple):
    state: IBPViewState
    members: np.ndarray
    is_selected: np.ndarray
    precision: np.ndarray


class IBPModel(GewekeModel):
    """The IBP prior. `options` may include fields of `IBPHyperprior`.

    `factor_odds` has each view's prior odds of one more factor. With it, `n_factors` is the largest number.
    """

    def __init__(self, method="sticks", likelihood_names=(), *, n_factors=3, factor_odds=None, **options):
        overrides = {name: options.pop(name) for name in IBPHyperprior._fields if name in options}
        self.hyperprior = HYPERPRIOR._replace(**overrides)
        super().__init__(IBPSampler, likelihood_names, n_factors=n_factors, buffet_sampler=method, **options)
        self.sampler.hyperpriors = [self.hyperprior] * len(self.layout.view_slices)
        self.factor_odds = factor_odds
        self.has_births = factor_odds is not None
        if self.has_births:
            self.sampler.factor_log_odds = np.log(factor_odds)
            self.sampler.max_factors = n_factors
            self.sampler.view_limits = np.full(len(factor_odds), n_factors)

    def draw_prior(self, rng):
        """Draw the number of factors and their home views, unless they are fixed, and then the state."""
        if not self.has_births:
            return self.draw_state(rng)
        odds = np.array(self.factor_odds)
        count_weights = odds.sum() ** np.arange(self.sampler.max_factors)
        while True:
            self.n_factors = 1 + rng.choice(len(count_weights), p=count_weights / count_weights.sum())
            self.home_views = rng.choice(len(odds), self.n_factors, p=odds / odds.sum())
            with suppress(RejectedDrawError):
                return self.draw_state(rng)

    def draw_view(self, genes, rng):
        hyperprior = self.hyperprior
        n_observed = self.is_observed[:, genes].sum(axis=0)
        while True:
            selection_a = hyperprior.selection_a
            if hyperprior.selection == "sampled":
                selection_a = rng.exponential(selection_a)
            # With a small a, 1 − ρ could round to 0.
            selection_rate = 1.0 if hyperprior.selection == "off" else min(rng.beta(1, selection_a), 1 - 1e-12)
            is_selected = rng.random(len(n_observed)) < selection_rate
            concentration = draw_gamma(hyperprior.concentration, rng)
            members = draw_ibp_members(is_selected, concentration, hyperprior.beta, rng)
            noise_rate = draw_gamma(hyperprior.noise_rate, rng)
            if len(members) <= self.n_factors and noise_rate >= hyperprior.min_noise_rate:
                break
            self.reject_draw()
        members = rng.permutation(np.pad(members, [(0, self.n_factors - len(members)), (0, 0)]))
        slab_precision = draw_gamma(hyperprior.slab_precision, rng)
        log_shape_mean, log_shape_sd = hyperprior.log_noise_shape
        noise_shape = rng.lognormal(log_shape_mean, log_shape_sd)
        # Tempering multiplies the prior of each precision by a power of it.
        precision = rng.gamma(noise_shape - (1 - hyperprior.likelihood_power) * n_observed / 2, 1 / noise_rate)
        state = IBPViewState(
            selection_rate=selection_rate,
            selection_a=selection_a,
            concentration=concentration,
            slab_precision=slab_precision,
            noise_shape=noise_shape,
            noise_rate=noise_rate,
        )
        return ViewDraw(state=state, members=members, is_selected=is_selected, precision=precision)

    def draw_state(self, rng):
        views = [self.draw_view(genes, rng) for genes in self.layout.view_slices]
        members = np.hstack([view.members for view in views])
        network_variance = np.hstack([view.members / view.state.slab_precision for view in views])
        precision = np.hstack([view.precision for view in views])
        tree = None
        score_covariance = None
        if self.settings.tree:
            log_decay_mean, log_decay_sd = self.hyperprior.log_decay
            tree, score_covariance = draw_coalescent(self.n_factors, rng.lognormal(log_decay_mean, log_decay_sd), rng)
        scores, score_precision = self.draw_scores(rng, score_covariance)
        base_fields = self.draw_base_fields(
            rng,
            scores=scores,
            score_precision=score_precision,
            bulk=self.draw_bulk(rng),
            network_variance=network_variance,
            precision=precision,
            bulk_multiplier=1 + self.hyperprior.bulk_inflation * members,
        )
        return IBPState(
            **base_fields,
            members=members,
            is_selected=np.hstack([view.is_selected for view in views]),
            view_states=[view.state for view in views],
            tree=tree,
        )

    def compute_statistics(self, state, simulation):
        assert state.is_selected[state.members.any(axis=0)].all()
        assert not state.network_loadings[~state.members].any()
        statistics = super().compute_statistics(state, simulation)
        for view, (genes, view_state) in enumerate(zip(self.layout.view_slices, state.view_states, strict=True)):
            sizes = state.members[:, genes].sum(axis=1)
            view_statistics = vars(view_state) | {
                "networks": np.count_nonzero(sizes),
                "singletons": np.sum(sizes == 1),
                "memberships": sizes.sum(),
                "selected": state.is_selected[genes].sum(),
                "standardized network": view_state.slab_precision * np.sum(state.network_loadings[:, genes] ** 2),
            }
            statistics |= {f"{name} in view {view}": value for name, value in view_statistics.items()}
        if state.tree is not None:
            statistics |= {
                "heights": np.log(state.tree.gaps).sum(),
                "root": state.tree.gaps.max(initial=0),
                "decay": np.log(state.tree.decay),
                "correlations": state.tree.compute_correlation().sum() - len(state.members),
            }
        return statistics


MANY_MEMBERS = {"selection": "off", "concentration": GammaPrior(20, 15)}
VARYING_COUNT = {"n_factors": 4, "factor_odds": [1.0]}
CASES = {
    "sticks": GewekeCase(IBPModel("sticks")),
    "collapsed": GewekeCase(IBPModel("collapsed")),
    "outcomes, sampled a": GewekeCase(IBPModel("sticks", ["gaussian", "probit"], beta=2.0, selection="sampled")),
    "direct genes, no selection": GewekeCase(IBPModel("collapsed", ["logistic"], direct=True, selection="off")),
    "absent views": GewekeCase(IBPModel("collapsed", ["probit"], view_widths=(2, 2), has_absent_views=True)),
    "rank view": GewekeCase(IBPModel("sticks", view_widths=(2, 2), rank_views=[0], selection="off")),
    "latent step": GewekeCase(IBPModel(rank_views=[0], **MANY_MEMBERS), step_latent_values),
    "tempered": GewekeCase(IBPModel(likelihood_power=0.6, log_noise_shape=(1.2, 0.1)), step_gene_parameters),
    "tree, births and deaths": GewekeCase(IBPModel("collapsed", ["probit"], tree=True, **VARYING_COUNT)),
    "birth step with a tree": GewekeCase(IBPModel(tree=True, selection="off", **VARYING_COUNT), step_factor_count),
    "birth step with absent views": GewekeCase(
        IBPModel(beta=2.0, view_widths=(2, 2), has_absent_views=True, n_factors=4, factor_odds=[1.0, 0.5]),
        step_factor_count,
    ),
    "birth step with outcomes": GewekeCase(
        IBPModel("sticks", ["gaussian"], subject_labels="constant", shrinkage=4.0, n_factors=4, factor_odds=[1.5]),
        step_factor_count,
    ),
    "birth step with an absent rank view": GewekeCase(
        IBPModel(view_widths=(2, 2), has_absent_views=True, rank_views=[1], n_factors=4, factor_odds=[1.0, 0.5]),
        step_factor_count,
    ),
    "scale step": GewekeCase(IBPModel("sticks", ["probit"], tree=True, **MANY_MEMBERS), step_factor_scales),
    "rotation step": GewekeCase(IBPModel("sticks", ["probit"], tree=True, **MANY_MEMBERS), step_rotation),
    "tree step": GewekeCase(IBPModel(tree=True, n_factors=6, **MANY_MEMBERS), step_correlation),
    "sticks step": GewekeCase(IBPModel("sticks", beta=2.0), step_gene_parameters),
    "collapsed step": GewekeCase(IBPModel("collapsed", beta=2.0), step_gene_parameters),
}
