"""Geweke cases for the horseshoe sampler's sweep, and for its individual steps."""

import numpy as np

from hostfactor._inference.gibbs.horseshoe_sampler import RELATIVE_SLAB_VARIANCE, HorseshoeSampler, HorseshoeState
from hostfactor._priors.mgp_draws import GammaProcessDraw
from tests.support.geweke import GewekeCase
from tests.support.geweke_model import (
    N_GENES,
    GewekeModel,
    step_correlation,
    step_effect_scales,
    step_factor_scales,
    step_gene_parameters,
    step_latent_values,
    step_outcomes,
    step_rotation,
    step_scores,
)

# The concentration of the δs in a full-rank view. With so few values, the sampler's own formula would give 1.
CONCENTRATION = 4.0


class HorseshoeModel(GewekeModel):
    """The TPBN prior on the loadings, with the multiplicative gamma process on the factors' scales."""

    def __init__(self, likelihood_names=(), *, fixed_penalty=0.0, **options):
        super().__init__(HorseshoeSampler, likelihood_names, **options)
        self.delta_means = np.array([self.settings.mgp_a1] + [self.settings.mgp_a2] * (self.n_factors - 1))
        self.fixed_penalty = fixed_penalty
        self.sampler.concentrations = np.where(self.sampler.is_full_rank, CONCENTRATION, 1.0)

    def draw_state(self, rng):
        is_full_rank = self.sampler.is_full_rank[:, None]
        while True:  # Rejection sampling applies the penalties on the bulk.
            processes = [self.draw_process(flag, rng) for flag in self.sampler.is_full_rank]
            tau = np.array([self.compute_tau(process) for process in processes])
            scores, score_precision = self.draw_scores(rng)
            bulk = self.draw_bulk(rng)
            penalties = is_full_rank * tau + self.fixed_penalty
            if rng.random() < np.exp(-np.sum(penalties * bulk * np.mean(scores**2, axis=0)) / 2):
                break

        free_shrinkage = rng.gamma(0.5, 1 / rng.gamma(0.5, size=(len(tau), 1)), tau.shape)
        is_shrinkage_fixed = is_full_rank | (self.settings.shrinkage is not None)
        shrinkage = np.where(is_shrinkage_fixed, self.sampler.fixed_shrinkage[:, None], free_shrinkage)
        scale = np.sqrt(shrinkage * np.where(is_full_rank, bulk, rng.normal(0, tau**-0.5) ** 2))
        slab_precision = self.expand_to_genes(is_full_rank * shrinkage / RELATIVE_SLAB_VARIANCE)
        local_precision = self.draw_local_precisions(slab_precision, rng)
        base_fields = self.draw_base_fields(
            rng,
            scores=scores,
            score_precision=score_precision,
            bulk=bulk,
            network_variance=self.expand_to_genes(scale) ** 2 / (local_precision + slab_precision),
            precision=rng.gamma(self.settings.noise_shape, 1 / self.settings.noise_rate, N_GENES),
        )
        return HorseshoeState(
            **base_fields,
            scale=scale,
            shrinkage=shrinkage,
            local_precision=local_precision.astype(np.float32),
            fixed_penalties=np.full(tau.shape, self.fixed_penalty),
            processes=processes,
        )

    def draw_process(self, is_full_rank, rng):
        """Draw one view's gamma process. At full rank, the δs include the terms √τ of the scales' normal densities."""
        if is_full_rank:
            delta = rng.gamma(CONCENTRATION * self.delta_means + np.arange(self.n_factors, 0, -1) / 2) / CONCENTRATION
        else:
            delta = rng.gamma(self.delta_means)
        return GammaProcessDraw(delta, rng.permutation(self.n_factors))

    def compute_tau(self, process):
        tau = np.empty(self.n_factors)
        tau[process.order] = np.cumprod(process.delta)
        return tau

    def draw_local_precisions(self, slab_precision, rng):
        """Draw the K x P local precisions by rejection, in proportion to the mass that the slab leaves to each."""
        local_precision = np.zeros(slab_precision.shape)
        while not local_precision.all():
            candidates = 1 / self.draw_local_variances(slab_precision.shape, rng)
            is_accepted = rng.random(candidates.shape) ** 2 < candidates / (candidates + slab_precision)
            local_precision = np.where(is_accepted & (local_precision == 0), candidates, local_precision)
        return local_precision

    def compute_statistics(self, state, simulation):
        statistics = super().compute_statistics(state, simulation)
        standardized = state.local_precision * (state.network_loadings / self.expand_to_genes(state.scale)) ** 2
        statistics["local precision"] = np.log(state.local_precision).sum()
        statistics["standardized network"] = np.tanh(standardized / 4).sum()
        for view, (scale, process) in enumerate(zip(state.scale, state.processes, strict=True)):
            squared_scales = scale**2 / state.shrinkage[view]
            if self.sampler.is_full_rank[view]:
                squared_scales *= np.mean(state.scores**2, axis=0)
            statistics |= {
                f"scale in view {view}": np.log(scale).sum(),
                f"standardized scale in view {view}": self.compute_tau(process) @ squared_scales,
                f"scale at the last position in view {view}": np.log(squared_scales[process.order[-1]]),
                f"first delta in view {view}": process.delta[0],
                f"last delta in view {view}": process.delta[-1],
                f"dispersion of the deltas in view {view}": np.abs(process.delta / self.delta_means - 1).sum(),
                f"shrinkage in view {view}": np.log(state.shrinkage[view]).sum(),
            }
        return statistics


def step_gamma_processes(sampler, state, data, rng):
    sampler.draw_processes(state, rng)


# A large first δ lets the MGP dominate the other priors of the bulk, and a large φ makes the slab matter.
FULL_RANK = {"is_full_rank": True, "shrinkage": 25.0, "mgp_a1": 10.0}
ABSENT_VIEWS = {"view_widths": (2, 2), "has_absent_views": True}
CASES = {
    "no outcome": GewekeCase(HorseshoeModel()),
    "logistic, direct genes": GewekeCase(HorseshoeModel(["logistic"], direct=True)),
    "probit, subject labels": GewekeCase(HorseshoeModel(["probit"], direct=True, subject_labels="constant")),
    "gaussian, subject effects": GewekeCase(HorseshoeModel(["gaussian"], direct=True, subject_labels="varying")),
    "polygenic effects at full rank": GewekeCase(
        HorseshoeModel(["logistic"], direct=True, polygenic=True, subject_labels="constant", is_full_rank=True)
    ),
    "two outcomes, other shapes": GewekeCase(HorseshoeModel(["logistic", "gaussian"], tpbn_a=1.5, tpbn_b=2.0)),
    "fixed shrinkage": GewekeCase(HorseshoeModel(["logistic"], shrinkage=0.5, fixed_penalty=100.0)),
    "views of full and finite rank": GewekeCase(
        HorseshoeModel(["probit"], view_widths=(3, 1), is_full_rank=[True, False], n_factors=3)
    ),
    "absent views": GewekeCase(HorseshoeModel(["logistic"], direct=True, **ABSENT_VIEWS)),
    "ranks": GewekeCase(HorseshoeModel(["probit"], rank_views=[0])),
    "absent rank view": GewekeCase(HorseshoeModel(rank_views=[1], **ABSENT_VIEWS)),
    "process step": GewekeCase(HorseshoeModel(n_factors=4), step_gamma_processes),
    "process step at full rank": GewekeCase(HorseshoeModel(**FULL_RANK), step_gamma_processes),
    "gene step at full rank": GewekeCase(HorseshoeModel(**FULL_RANK), step_gene_parameters),
    "score step at full rank": GewekeCase(HorseshoeModel(**FULL_RANK), step_scores),
    "scale step at full rank": GewekeCase(HorseshoeModel(**FULL_RANK), step_factor_scales),
    "latent step": GewekeCase(HorseshoeModel(rank_views=[0]), step_latent_values),
    "gene step with views": GewekeCase(HorseshoeModel(**ABSENT_VIEWS), step_gene_parameters),
    "scale step with views": GewekeCase(
        HorseshoeModel(view_widths=(1, 1, 2), n_factors=3, is_full_rank=[False, True, False]), step_factor_scales
    ),
    "score step with views": GewekeCase(HorseshoeModel(["probit"], shrinkage=9.0, **ABSENT_VIEWS), step_scores),
    "gene step": GewekeCase(HorseshoeModel(), step_gene_parameters),
    "rotation step": GewekeCase(HorseshoeModel(["probit"], n_factors=3), step_rotation),
    "scale step": GewekeCase(HorseshoeModel(["probit"]), step_factor_scales),
    "correlation step": GewekeCase(HorseshoeModel(n_factors=3), step_correlation),
    "outcome step": GewekeCase(HorseshoeModel(["logistic"], direct=True, subject_labels="varying"), step_outcomes),
    "polygenic outcome step": GewekeCase(HorseshoeModel(["gaussian"], direct=True, polygenic=True), step_outcomes),
    "polygenic effect scale step": GewekeCase(
        HorseshoeModel(["logistic"], direct=True, polygenic=True), step_effect_scales
    ),
    "effect scale step": GewekeCase(
        HorseshoeModel(["logistic"], direct=True, subject_labels="varying"), step_effect_scales
    ),
    "score step": GewekeCase(
        HorseshoeModel(["gaussian", "probit"], n_factors=4, subject_labels="constant", shrinkage=9.0, noise_rate=100.0),
        step_scores,
    ),
}
