"""Geweke tests of the buffet's sweep, and of its moves alone: `python -m benchmarks.buffet_geweke`.

The prior is drawn here from the model's definition, with none of the sampler's code.
"""

import numpy as np

from benchmarks.gibbs_geweke import Case, genes, latent, report, scale, turn
from hostfactor.factors.buffet.coalescent import Tree
from hostfactor.factors.buffet.prior import Gamma, Prior
from hostfactor.factors.gibbs.buffet_sampler import BuffetSampler, BuffetState, ViewBuffet

# Tighter than the real priors, so that the statistics have light tails.
PRIOR = Prior(
    beta=1.0,
    selection="fixed",
    selection_a=1.0,
    widening=5.0,
    concentration=Gamma(4, 3),
    slab_precision=Gamma(4, 2),
    noise_rate=Gamma(4, 4),
    min_noise_rate=0.5,
    log_noise_shape=(1.0, 0.4),
    log_decay=(0.0, 0.7),
)


def draw_dishes(selected, concentration, beta, rng):
    """K x P: each customer takes earlier dishes by their popularity, and then some new ones."""
    taken = np.zeros((0, len(selected)), bool)
    for n_earlier, gene in enumerate(np.flatnonzero(selected)):
        taken[:, gene] = rng.random(len(taken)) < taken.sum(axis=1) / (beta + n_earlier)
        n_new = rng.poisson(concentration * beta / (beta + n_earlier))
        taken = np.vstack([taken, np.tile(np.arange(len(selected)) == gene, (n_new, 1))])
    return taken


def draw_coalescent(n_leaves, decay, rng):
    """The tree and its scores' covariance. Each pair of lineages merges at rate 1."""
    lineages, height, covariance = [([leaf], []) for leaf in range(n_leaves)], 0.0, np.eye(n_leaves)
    while (n := len(lineages)) > 1:
        height += rng.exponential(2 / (n * (n - 1)))
        (left, left_gaps), (right, right_gaps) = (lineages.pop(rng.integers(len(lineages))) for _ in range(2))
        covariance[np.ix_(left, right)] = covariance[np.ix_(right, left)] = 0.9 * np.exp(-decay * height)
        lineages.append((left + right, [*left_gaps, height, *right_gaps]))
    leaves, gaps = lineages[0] if lineages else ([], [])
    return Tree(np.array(leaves, np.intp), np.array(gaps, float), decay), covariance


class BuffetCase(Case):
    def __init__(self, method="sticks", heads=(), *, n_factors=3, **options):
        self.prior = PRIOR._replace(**{name: options.pop(name) for name in Prior._fields if name in options})
        super().__init__(BuffetSampler, heads, n_factors=n_factors, buffet_sampler=method, **options)
        self.sampler.priors = [self.prior] * len(self.layout.views)

    def draw_view(self, view, rng):
        """Its buffet, its members, its selected genes, its slabs' variances and its noise precisions."""
        prior, n_observed = self.prior, self.is_seen[:, view].sum(axis=0)

        def gamma(of):
            return rng.gamma(of.shape, 1 / of.rate)

        while True:
            a = rng.exponential(prior.selection_a) if prior.selection == "sampled" else prior.selection_a
            # 1 − ρ is kept from rounding to 0, which a small a allows.
            rate = 1.0 if prior.selection == "off" else min(rng.beta(1, a), 1 - 1e-12)
            selected, concentration = rng.random(len(n_observed)) < rate, gamma(prior.concentration)
            taken, noise_rate = draw_dishes(selected, concentration, prior.beta, rng), gamma(prior.noise_rate)
            if len(taken) <= self.n_factors and noise_rate >= prior.min_noise_rate:
                break
        members = rng.permutation(np.pad(taken, [(0, self.n_factors - len(taken)), (0, 0)]))
        slab, noise_shape = gamma(prior.slab_precision), rng.lognormal(*prior.log_noise_shape)
        # A power multiplies each precision's prior by ψ^−discount.
        precision = rng.gamma(noise_shape - (1 - prior.power) * n_observed / 2, 1 / noise_rate)
        buffet = ViewBuffet(rate, a, concentration, slab, noise_shape, noise_rate)
        return buffet, members, selected, members / slab, precision

    def draw_prior(self, rng):
        buffets, *parts = zip(*(self.draw_view(view, rng) for view in self.layout.views), strict=True)
        members, selected, slabs, precision = map(np.hstack, parts)
        tree = covariance = None
        if self.settings.tree:
            tree, covariance = draw_coalescent(self.n_factors, rng.lognormal(*self.prior.log_decay), rng)
        shared = self.draw_shared(slabs, 1 + self.prior.widening * members, precision, rng, covariance)
        return BuffetState(**shared, members=members, selected=selected, buffets=list(buffets), tree=tree)

    def statistics(self, state, observed):
        assert state.selected[state.members.any(axis=0)].all()
        assert not state.network[~state.members].any()
        found = super().statistics(state, observed)
        for number, (view, buffet) in enumerate(zip(self.layout.views, state.buffets, strict=True)):
            sizes = state.members[:, view].sum(axis=1)
            own = vars(buffet) | {
                "networks": np.count_nonzero(sizes),
                "singletons": np.sum(sizes == 1),
                "memberships": sizes.sum(),
                "selected": state.selected[view].sum(),
                "standardised network": buffet.slab_precision * np.sum(state.network[:, view] ** 2),
            }
            found |= {f"{name} in view {number}": value for name, value in own.items()}
        if tree := state.tree:
            found["heights"], found["root"] = np.log(tree.gaps).sum(), tree.gaps.max(initial=0)
            found["decay"], found["correlations"] = np.log(tree.decay), tree.covariance().sum() - len(sizes)
        return found


def tree(sampler, state, data, rng):
    """Given scores that came from it. The cases of the scale and the turn have one for its strong correlations."""
    sampler.move_tree(state, 10, rng)
    state.score_precision = np.linalg.inv(state.tree.covariance())


CROWDED = {"selection": "off", "concentration": Gamma(20, 15)}
CASES = {
    "sticks": (BuffetCase("sticks"), None),
    "collapsed": (BuffetCase("collapsed"), None),
    "heads, sampled a": (
        BuffetCase("sticks", ["gaussian", "probit"], beta=2.0, selection="sampled"),
        None,
    ),
    "direct genes, no selection": (BuffetCase("collapsed", ["logistic"], direct=True, selection="off"), None),
    "lacking views": (BuffetCase("collapsed", ["probit"], views=(2, 2), lacking=True), None),
    "a ranked view": (BuffetCase("sticks", views=(2, 2), ranked=[0], selection="off"), None),
    "latent values alone": (BuffetCase(ranked=[0], **CROWDED), latent),
    "tempered": (BuffetCase(power=0.6, log_noise_shape=(1.2, 0.1)), genes),
    "scale alone": (BuffetCase(heads=["probit"], tree=True, **CROWDED), scale),
    "turn alone": (BuffetCase(heads=["probit"], tree=True, **CROWDED), turn),
    "tree alone": (BuffetCase(tree=True, n_factors=6, **CROWDED), tree),
    "sticks alone": (BuffetCase("sticks", beta=2.0), genes),
    "collapsed alone": (BuffetCase("collapsed", beta=2.0), genes),
}

if __name__ == "__main__":
    report(CASES)
