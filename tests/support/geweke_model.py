"""The small generative model of the Geweke tests, and the individual steps of a sweep.

The model is written from its definition, without the sampler's code.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from hostfactor._data.operator import DataOperator
from hostfactor._data.view import ViewLayout, expand_to_features
from hostfactor._inference.gibbs import birth_death, conditionals, gene_effects, outcome_sampler
from hostfactor._inference.gibbs.conditionals import ChainData
from hostfactor._inference.gibbs.gene_effects import PolygenicBasis
from hostfactor._inference.gibbs.outcome_sampler import GeneEffectInputs, OutcomeSampler, TaskState
from hostfactor._inference.gibbs.rank_likelihood import OFFSET_MULTIPLIER_SD, LatentState, RankView
from hostfactor._inference.gibbs.samplers import Sampler
from hostfactor._inference.gibbs.score_proposals import WISHART_PRIOR_SAMPLES, compute_view_subspaces
from hostfactor._preprocessing.ranks import RankLevels
from hostfactor._priors.loading_draws import BULK_SD, WIDE_BULK_PROBABILITY
from hostfactor._settings import Settings
from tests.support.likelihoods import LIKELIHOODS

N_SAMPLES = 6
N_GENES = 4
N_COUNT_PROPOSALS = 4
GROUPS = np.array([0, 0, 0, 1, 1, 2])
SAMPLE_WEIGHTS = np.linspace(0.3, 1, N_SAMPLES)
CENTER = np.linspace(-0.2, 0.4, N_GENES)
GENE_SDS = np.array([0.5, 1, 1, 2])
# With so few values, the sampler's own formula would make the narrow component as wide as the other.
NARROW_BULK_VARIANCE = 0.02
# Small columns keep η in the range where labels are informative.
NUISANCE = np.column_stack([np.full(N_SAMPLES, 0.2), np.linspace(-0.2, 0.2, N_SAMPLES)])
POLYGENIC_DIRECTIONS = np.array([[0.3, -0.2, 0, 0.1], [0.1, 0.2, 0.3, -0.2]])
PARTIAL_PRESENCE = np.array([[1, 0], [0, 1], [1, 1], [1, 0], [1, 1], [1, 0]], bool)

# For genes in a rank view: the level of each value in ascending order, the fixed precision, and the covariates' effect.
RANK_LEVELS = np.array([[0, 1, 2, 3, 4, 5], [0, 0, 1, 1, 1, 2], [0, 1, 2, 3, 4, 5], [0, 0, 0, 1, 1, 1]])
RANK_PRECISION = np.array([1.0, 3, 0.7, 2])
RANK_OFFSET = 0.3 * np.cos(np.arange(24.0)).reshape(N_SAMPLES, N_GENES)


class RejectedDrawError(Exception):
    """A rejection step has discarded a draw of the prior, including its number of factors."""


class Simulation(NamedTuple):
    """One simulated data set, as the sampler and the statistics need it."""

    data: ChainData
    values: np.ndarray
    targets: np.ndarray
    rank_levels: RankLevels


class GewekeModel:
    """The parts of the model that all priors share. A subclass provides `draw_state`.

    Half of the first gene's values are missing, and so is each task's first label.

    Parameters
    ----------
    sampler_type
    likelihood_names
        One per task.
    n_factors
    direct, polygenic
        Whether the outcomes have these gene effects.
    subject_labels
        None if there are no subjects. Otherwise whether a subject's labels are "varying" or "constant".
    is_full_rank
        One flag for all views, or one per view.
    view_widths
    has_absent_views
        Whether some samples lack each of two views.
    rank_views
        The indices of the views in which only the order of each gene's values is observed.
    """

    likelihoods = LIKELIHOODS
    has_births = False

    def __init__(
        self,
        sampler_type,
        likelihood_names=(),
        *,
        n_factors=2,
        direct=False,
        polygenic=False,
        subject_labels=None,
        is_full_rank=False,
        view_widths=(N_GENES,),
        has_absent_views=False,
        rank_views=(),
        **settings,
    ):
        n_views = len(view_widths)
        self.likelihood_names = likelihood_names
        self.n_factors = n_factors
        self.direct = direct
        self.polygenic = polygenic
        self.subject_labels = subject_labels
        self.rank_views = rank_views
        self.settings = Settings(**settings)
        self.directions = POLYGENIC_DIRECTIONS if polygenic else POLYGENIC_DIRECTIONS[:0]
        self.home_views = np.arange(n_factors) % n_views

        presence = PARTIAL_PRESENCE if has_absent_views else np.ones((N_SAMPLES, n_views), bool)
        self.layout = ViewLayout.from_widths(view_widths, presence)
        self.is_present = expand_to_features(presence, self.layout.view_slices)
        self.is_observed = self.is_present.copy()
        self.is_observed[1:4, 0] = False
        self.is_ranked = expand_to_features(np.isin(np.arange(n_views), rank_views), self.layout.view_slices)

        is_full_rank = np.full(n_views, is_full_rank)
        self.sampler = sampler_type(
            settings=self.settings,
            layout=self.layout,
            is_mostly_bulk=is_full_rank,
            is_full_rank=is_full_rank,
            gene_sds=GENE_SDS,
        )
        self.sampler.narrow_bulk_variance = np.where(is_full_rank, BULK_SD**2, NARROW_BULK_VARIANCE)

    def draw_prior(self, rng):
        return self.draw_state(rng)

    def run_sweep(self, state, data, rng):
        """Run the sampler's sweep, without its births and deaths if the model's number of factors is fixed."""
        sampler_type = type(self.sampler) if self.has_births else Sampler
        sampler_type.run_sweep(self.sampler, state, data, rng)

    def reject_draw(self):
        """Start the whole draw again if the number of factors varies. Otherwise the caller repeats only its part."""
        if self.has_births:
            raise RejectedDrawError

    def expand_to_genes(self, view_values):
        """Convert V x K to K x P."""
        return expand_to_features(np.transpose(view_values), self.layout.view_slices)

    def draw_local_variances(self, shape, rng):
        return rng.gamma(self.settings.tpbn_a, 1 / rng.gamma(self.settings.tpbn_b, size=shape))

    def draw_task(self, likelihood_name, rng):
        while True:  # Rejection sampling applies the slab.
            weight_scale = np.sqrt(self.settings.shrinkage or rng.standard_cauchy() ** 2)
            variances = np.ones(self.n_factors) if self.direct else self.draw_local_variances(self.n_factors, rng)
            weights = rng.normal(0, weight_scale * np.sqrt(variances))
            if rng.random() < np.exp(-np.sum(weights**2) / (2 * outcome_sampler.SLAB_SD**2)):
                break
            self.reject_draw()

        sizes = np.arange(N_GENES + 1)
        size_ratios = gene_effects.MODEL_SIZE_DECAY * (1 - sizes[:-1] / N_GENES)
        size_weights = np.cumprod([1, *size_ratios]) / (sizes + 1)
        gene_order = rng.permutation(N_GENES)
        n_direct = rng.choice(sizes, p=size_weights / size_weights.sum())
        direct_genes = gene_order[: n_direct if self.direct else 0]

        eta_scale = self.likelihoods[likelihood_name].eta_scale
        subject_scale = abs(rng.normal(0, outcome_sampler.SUBJECT_SCALE * eta_scale))
        if self.subject_labels != "varying":
            subject_scale = 0.0
        polygenic_scale = 0.0
        if self.polygenic:
            median = outcome_sampler.POLYGENIC_MEDIAN_SCALE * eta_scale
            polygenic_scale = median * rng.lognormal(0, outcome_sampler.POLYGENIC_LOG_SD)
        direct_scale = outcome_sampler.DIRECT_SCALE * eta_scale
        return TaskState(
            intercepts=rng.normal(0, 5, 2),
            weights=weights,
            local_precision=(1 / variances).astype(np.float32),
            subject_effects=rng.normal(0, subject_scale, 3 if self.subject_labels else N_SAMPLES - 1),
            direct_genes=direct_genes,
            direct_effects=direct_scale * rng.standard_t(outcome_sampler.DIRECT_DEGREES_OF_FREEDOM, len(direct_genes)),
            polygenic_coefficients=rng.normal(0, polygenic_scale, len(self.directions)),
            scales=np.array([weight_scale, subject_scale, polygenic_scale]),
        )

    def draw_bulk(self, rng):
        """Draw the V x K bulk variances."""
        is_wide = rng.random((len(self.layout.view_slices), self.n_factors)) < WIDE_BULK_PROBABILITY
        return rng.normal(0, np.where(is_wide, BULK_SD, self.sampler.narrow_bulk_variance[:, None] ** 0.5)) ** 2

    def draw_scores(self, rng, covariance=None):
        """Draw the scores and their precision matrix, which is Wishart unless their `covariance` is given."""
        if covariance is None:
            wishart_root = rng.standard_normal((WISHART_PRIOR_SAMPLES + self.n_factors + 1, self.n_factors))
            covariance = WISHART_PRIOR_SAMPLES * np.linalg.inv(wishart_root.T @ wishart_root)
        scores = rng.standard_normal((N_SAMPLES, self.n_factors)) @ np.linalg.cholesky(covariance).T
        return scores, np.linalg.inv(covariance)

    def draw_base_fields(self, rng, *, scores, score_precision, bulk, network_variance, precision, bulk_multiplier=1):
        """Complete the fields of a `ChainState`, given the prior's variables."""
        degrees_of_freedom = conditionals.GENE_BULK_DEGREES_OF_FREEDOM
        gene_bulk = degrees_of_freedom / rng.chisquare(degrees_of_freedom, N_GENES) * self.sampler.gene_bulk_scale
        bulk_variance = self.expand_to_genes(bulk) * gene_bulk * bulk_multiplier
        network_loadings = rng.normal(0, np.sqrt(network_variance))
        return {
            "scores": scores,
            "score_precision": score_precision,
            "loadings": rng.normal(network_loadings, np.sqrt(bulk_variance)).astype(np.float32),
            "network_loadings": network_loadings.astype(np.float32),
            "bulk": bulk,
            "gene_bulk": gene_bulk.astype(np.float32),
            "precision": np.where(self.is_ranked, RANK_PRECISION, precision),
            "tasks": [self.draw_task(name, rng) for name in self.likelihood_names],
            "home_views": self.home_views,
            "latent": [
                LatentState(np.zeros(0), rng.normal(0, OFFSET_MULTIPLIER_SD, self.sampler.view_widths[view]))
                for view in self.rank_views
            ],
        }

    def compute_eta(self, state, task, values):
        eta = NUISANCE @ task.intercepts + state.scores @ task.weights
        eta += np.nan_to_num(values)[:, task.direct_genes] @ task.direct_effects
        eta += np.nan_to_num(values) @ (task.polygenic_coefficients @ self.directions)
        if self.subject_labels == "constant":
            return (np.bincount(GROUPS[1:], eta[1:]) / np.bincount(GROUPS[1:]))[GROUPS]
        if self.subject_labels == "varying":
            return eta + task.subject_effects[GROUPS]
        return eta

    def draw_labels(self, likelihood_name, eta, rng):
        if likelihood_name == "gaussian":
            return rng.normal(eta, rng.gamma(2.0) ** -0.5)
        inverse_link = {"logistic": expit, "probit": ndtr}[likelihood_name]
        # Without the jitter, so few labels would often be constant within subjects by chance.
        return (rng.random(len(eta)) < inverse_link(eta)) + 1e-9 * np.arange(len(eta))

    def simulate(self, state, rng):
        """Draw the genes and the labels given `state`, and overwrite its latent values."""
        noise_sd = np.outer(SAMPLE_WEIGHTS, state.precision) ** -0.5
        values = rng.normal(CENTER + state.scores @ state.loadings, noise_sd).astype(np.float32)
        self.set_latent_values(state, values)
        rank_levels = self.compute_rank_levels(state)
        values = np.where(self.is_observed, values, np.nan)
        values[:, self.is_ranked] = np.where(rank_levels.levels < 0, np.nan, rank_levels.levels / 2 - 1)
        operator = DataOperator.from_dense(np.where(self.is_present, values, 0), self.layout)
        rank_views = [
            RankView(
                view,
                layout=self.layout,
                operator=operator,
                rank_levels=rank_levels,
                sample_weights=SAMPLE_WEIGHTS,
                precision=RANK_PRECISION,
            )
            for view in self.rank_views
        ]

        basis = PolygenicBasis(self.directions, self.directions @ np.nan_to_num(values).T, 0.0)
        basis = basis if self.polygenic else None
        gene_inputs = GeneEffectInputs(operator, np.ones((N_SAMPLES, 1)), basis) if self.direct else None
        targets = np.zeros((N_SAMPLES, len(self.likelihood_names)))
        outcome_samplers = []
        for name, task, y in zip(self.likelihood_names, state.tasks, targets.T, strict=True):
            y[:] = self.draw_labels(name, self.compute_eta(state, task, values), rng)
            if self.subject_labels == "constant":
                y[:] = y[[2, 2, 2, 3, 3, 5]]
            y[0] = np.nan
            outcome_samplers.append(
                OutcomeSampler(
                    self.likelihoods[name],
                    y,
                    nuisance=NUISANCE,
                    groups=GROUPS if self.subject_labels else None,
                    gene_inputs=gene_inputs,
                    hyperparameters=self.settings,
                )
            )
        data = ChainData(
            operator=operator.copy().weight_rows(SAMPLE_WEIGHTS, CENTER),
            root_weights=np.sqrt(SAMPLE_WEIGHTS)[:, None],
            imputed_operator=operator,
            center=CENTER,
            outcome_samplers=outcome_samplers,
            joint=self.settings.joint,
            rank_views=rank_views,
        )
        if self.has_births:
            data = data._replace(subspaces=compute_view_subspaces(data.operator, np.ones(N_GENES), N_SAMPLES))
        return Simulation(data=data, values=values, targets=targets, rank_levels=rank_levels)

    def set_latent_values(self, state, values):
        for view, latent in zip(self.rank_views, state.latent, strict=True):
            view_values = (values - CENTER)[self.layout.presence[:, view], self.layout.view_slices[view]]
            latent.values = view_values.T.astype(np.float32, "C")

    def collect_latent_values(self, state, *, include_offset=False):
        """Return the latent values as N x P, with NaN where there are none."""
        values = np.full((N_SAMPLES, N_GENES), np.nan)
        multipliers = np.zeros(N_GENES)
        for view, latent in zip(self.rank_views, state.latent, strict=True):
            genes = self.layout.view_slices[view]
            values[self.layout.presence[:, view], genes] = latent.values.T
            multipliers[genes] = latent.offset_multipliers
        return values + multipliers * RANK_OFFSET if include_offset else values

    def compute_rank_levels(self, state):
        values = np.where(self.is_observed, self.collect_latent_values(state, include_offset=True), np.inf)
        ranks = np.argsort(np.argsort(values, axis=0), axis=0)
        levels = np.where(self.is_observed, np.take_along_axis(RANK_LEVELS.T, ranks, axis=0), -1)
        genes = np.flatnonzero(self.is_ranked)
        return RankLevels(columns=genes, levels=levels[:, genes], offset=RANK_OFFSET[:, genes], sd=np.ones(len(genes)))

    def compute_statistics(self, state, simulation):
        values = np.where(self.is_ranked, self.collect_latent_values(state), simulation.values - CENTER)
        residuals = (values - state.scores @ state.loadings) * np.outer(SAMPLE_WEIGHTS, state.precision) ** 0.5
        gram = state.scores.T @ state.scores
        bulk_parts = state.loadings - state.network_loadings
        statistics = {
            "factors": len(gram),
            "factors of the first view": np.sum(state.home_views == 0),
            "variance of the first factor": np.tanh(gram[0, 0] * np.sum(state.loadings[0] ** 2)),
            "scores": np.trace(gram),
            "standardized scores": np.vdot(state.score_precision, gram),
            "score products": np.tanh(np.triu(gram, 1) / N_SAMPLES).sum(),
            "score precision": np.linalg.slogdet(state.score_precision)[1],
            "noise": np.log(state.precision).sum(),
            "noise of the incomplete gene": np.log(state.precision[0]),
            "residual": np.nansum(np.tanh(residuals**2 / 4)),
            "loadings": np.log1p(np.abs(state.loadings)).sum(),
            "network": np.log1p(np.abs(state.network_loadings)).sum(),
            "bulk": np.sqrt(state.bulk).sum(),
            "gene bulk": np.log(state.gene_bulk).sum(),
            "standardized bulk": np.tanh(bulk_parts**2 / self.sampler.compute_bulk_variance(state) / 4).sum(),
        }
        if len(self.layout.view_slices) > 1:
            for view, genes in enumerate(self.layout.view_slices):
                statistics |= {
                    f"loadings in view {view}": np.log1p(np.abs(state.loadings[:, genes])).sum(),
                    f"residual in view {view}": np.nansum(np.tanh(residuals[:, genes] ** 2 / 4)),
                    f"bulk in view {view}": np.sqrt(state.bulk[view]).sum(),
                    f"scores without view {view}": np.sum(state.scores[~self.layout.presence[:, view]] ** 2),
                }
        if self.rank_views:
            statistics |= self.compute_latent_statistics(state, simulation.rank_levels, residuals)
        for task_index in range(len(state.tasks)):
            task_statistics = self.compute_task_statistics(state, simulation, task_index)
            statistics |= {f"{name} {task_index}": value for name, value in task_statistics.items()}
        return statistics

    def compute_latent_statistics(self, state, rank_levels, residuals):
        """Also assert that the latent values have the observed order."""
        values = self.collect_latent_values(state, include_offset=True)[:, rank_levels.columns]
        levels = rank_levels.levels
        is_below = (levels[:, None] < levels) & (levels[:, None] >= 0)
        assert np.all((values[:, None] <= values + 1e-4 * (1 + np.abs(values)))[is_below])
        residuals = residuals[:, rank_levels.columns]
        observed_values = np.where(levels < 0, np.nan, values)
        return {
            "latent residual": np.nansum(np.tanh(residuals**2 / 4)),
            "latent residual where missing": np.nansum(np.tanh(residuals**2 / 4), where=levels < 0),
            "mean latent residual": np.tanh(np.nanmean(residuals, axis=0) ** 2).sum(),
            "residual by level": np.nansum(np.tanh(residuals) * (levels - 1), where=levels >= 0),
            "latent range": np.log1p(np.nanmax(observed_values, axis=0) - np.nanmin(observed_values, axis=0)).sum(),
            "offset multipliers": sum(np.tanh(latent.offset_multipliers**2 / 20).sum() for latent in state.latent),
        }

    def compute_task_statistics(self, state, simulation, task_index):
        task = state.tasks[task_index]
        y = simulation.targets[:, task_index]
        eta = self.compute_eta(state, task, simulation.values)
        if self.likelihoods[self.likelihood_names[task_index]].has_noise:
            loss = np.abs(y - eta)
            centered_y = y
        else:
            loss = np.exp(np.tanh((1 - 2 * y) * eta))
            centered_y = y - 0.5
        statistics = {
            "loss": np.nansum(np.log1p(loss)),
            "agreement": np.nansum(np.tanh(eta) * np.tanh(centered_y)),
            "intercepts": np.sum(task.intercepts**2),
            "intercept dispersion": np.abs(np.log(np.mean(task.intercepts**2) / 20)),
            "weights": np.log1p(np.abs(task.weights)).sum(),
            "standardized weights": task.weight_precision @ task.weights**2,
            "local precision of the weights": np.log(task.local_precision).sum(),
            "subject effects": np.log1p(np.abs(task.subject_effects)).sum(),
            "direct gene count": len(task.direct_genes),
            "direct gene indices": task.direct_genes.sum(),
            "polygenic effects": np.log1p(np.abs(task.polygenic_coefficients)).sum(),
            "standardized polygenic effects": np.sum((task.polygenic_coefficients / task.scales[-1]) ** 2),
            "direct effects": np.log1p(np.abs(task.direct_effects)).sum(),
        }
        return statistics | {f"scale {index}": np.log(scale) for index, scale in enumerate(task.scales) if scale}


def step_latent_values(sampler, state, data, rng):
    sampler.draw_latent_values(state, data, rng)
    _split_loadings(sampler, state, rng)


def step_gene_parameters(sampler, state, data, rng):
    sampler.draw_gene_parameters(state, data, rng)
    _split_loadings(sampler, state, rng)


def step_factor_count(sampler, state, data, rng):
    noise = sampler.draw_gene_parameters(state, data, rng)
    for view_index in rng.integers(len(sampler.view_widths), size=N_COUNT_PROPOSALS):
        birth_death.step_factor_count(sampler, state, data, noise, view_index, rng)
    _split_loadings(sampler, state, rng)


def _split_loadings(sampler, state, rng):
    """Redraw the network parts of new loadings, because the statistics read them."""
    bulk_variance = sampler.compute_bulk_variance(state)
    network_variance = sampler.compute_network_variance(state)
    conditionals.draw_loading_split(state, bulk_variance, network_variance, sampler.gene_bulk_scale, rng)


def step_rotation(sampler, state, data, rng):
    sampler.rotate_factors(state, data, rng)


def step_factor_scales(sampler, state, data, rng):
    sampler.rescale_factors(state, data, rng)


def step_correlation(sampler, state, data, rng):
    sampler.draw_correlation(state, rng)


def step_outcomes(sampler, state, data, rng):
    for task_sampler, task in zip(data.outcome_samplers, state.tasks, strict=True):
        task_sampler.update_state(task, state.scores, rng)


def step_effect_scales(sampler, state, data, rng):
    for task_sampler, task in zip(data.outcome_samplers, state.tasks, strict=True):
        eta = task_sampler.compute_eta(task, state.scores)
        for _ in range(10):
            eta = task_sampler.rescale_effects(task, eta, rng)


def step_scores(sampler, state, data, rng):
    conditionals.augment_data(state, data, sampler.narrow_bulk_variance, rng)
    messages = []
    for task_sampler, task in zip(data.outcome_samplers, state.tasks, strict=True):
        eta = task_sampler.compute_eta(task, state.scores)
        messages.append(task_sampler.draw_score_message(task, state.scores, eta, rng))
    conditionals.draw_scores(state, sampler.compute_score_precision(state), data, messages, 0.5, rng)
