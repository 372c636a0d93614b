"""Births and deaths of the IBP sampler's factors, by reversible jump Markov chain Monte Carlo (Green 1995).

A birth inserts a factor at a random index. Its scores and bulk variances come either from the prior, which suits an
inactive factor, or from the residuals, which suits a factor that the chain lacks. Its loadings and its weights in the
outcomes come from their conditionals. The noise precisions and the scores' precision matrix are integrated out, and are
redrawn after an accepted move. So is the split of the loadings into network and bulk parts, which the caller redraws.

A death is the reverse. Both moves evaluate one ratio, on the state that has the factor.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._data.view import expand_to_features
from hostfactor._inference.gibbs.conditionals import (
    ChainData,
    ChainState,
    NoisePosterior,
    substitute_latent_products,
)
from hostfactor._inference.gibbs.outcome_sampler import WEIGHT_SCALE_INDEX
from hostfactor._inference.gibbs.score_proposals import build_residual_proposal
from hostfactor._likelihoods import GaussianMessage
from hostfactor._priors.loading_draws import compute_bulk_log_prior, draw_prior_bulk
from hostfactor._priors.variates import draw_acceptance

if TYPE_CHECKING:
    from hostfactor._inference.gibbs.ibp_sampler import IBPSampler, IBPState

# In a bulk, no inactive factor can pay the prior's cost, so this fraction of the proposals comes from the residuals.
BULK_RESIDUAL_PROBABILITY = 0.85


def step_factor_count(
    sampler: IBPSampler,
    state: IBPState,
    data: ChainData,
    noise: NoisePosterior,
    view_index: int,
    rng: np.random.Generator,
) -> None:
    """Propose the birth or the death of a factor whose home is one view, and on acceptance update `state` and `noise`.

    The missing values in `data` and the conditional `noise` must be those of `state`.
    """
    is_birth = rng.random() < 0.5
    uses_residuals = rng.random() < (BULK_RESIDUAL_PROBABILITY if sampler.is_mostly_bulk.any() else 0.5)
    n_factors = len(state.loadings)
    if is_birth:
        if not sampler.allows_birth(state, view_index):
            return
        factor = int(rng.integers(n_factors + 1))
        extended = state.take_factors(np.insert(np.arange(n_factors), factor, 0))
        extended.home_views[factor] = view_index
        sampler.propose_prior_variables(extended, factor, rng)
    else:
        if n_factors == 1 or view_index not in state.home_views:
            return
        factor = int(rng.choice(n_factors, p=compute_death_probabilities(state, view_index)))
        extended = state

    jump = FactorJump(sampler=sampler, state=extended, data=data, factor=factor, is_birth=is_birth, rng=rng)
    if is_birth:
        log_ratio = jump.evaluate_scores(noise, uses_residuals)
        regression = jump.regress_residuals(noise)
    else:
        regression = jump.regress_residuals(noise)
        log_ratio = jump.evaluate_scores(regression.noise, uses_residuals)
    log_ratio += jump.evaluate_bulk(regression, uses_residuals)
    log_loading_ratio, rate_change = jump.evaluate_loadings(regression)
    log_ratio += log_loading_ratio + jump.evaluate_weights(state)
    log_ratio += sampler.compute_insertion_log_ratio(extended, factor) + sampler.factor_log_odds[view_index]
    log_ratio += np.log(compute_death_probabilities(extended, view_index)[factor] * len(extended.loadings))
    if not draw_acceptance(log_ratio if is_birth else -log_ratio, rng):
        return

    vars(state).update(vars(extended if is_birth else sampler.remove_factor(state, factor)))
    noise.rate[:] = regression.noise.rate + rate_change * is_birth
    state.precision = noise.draw_precision(state.precision, rng)
    sampler.update_score_precision(state, rng)


def compute_death_probabilities(state: ChainState, view_index: int) -> FloatArray:
    """Compute the probability of proposing each factor's death: within the view, ∝ 1 / (its rank by variance)²."""
    factors = np.flatnonzero(state.home_views == view_index)
    variances = np.vecdot(state.loadings, state.loadings) * np.sum(state.scores**2, axis=0)
    weights = np.zeros(len(variances))
    weights[factors[np.argsort(variances[factors])]] = np.arange(1.0, len(factors) + 1) ** -2
    return weights / weights.sum()


class ResidualRegression(NamedTuple):
    """The regression of each gene's residuals under the other factors on one factor's scores."""

    cross_products: FloatArray  # P
    score_squares: FloatArray  # P: over the samples that have the gene's view
    noise: NoisePosterior  # without the factor

    def compute_rate_change(self, loadings: FloatArray) -> FloatArray:
        """Compute half of the change in the residual sums of squares that these `loadings` cause."""
        change = loadings * (loadings * self.score_squares / 2 - self.cross_products)
        return np.maximum(change, self.noise.rate * (1e-9 - 1))  # Rounding must not leave a negative rate.

    def estimate_error_variance(self, shrinkage: FloatArray | float) -> FloatArray:
        """Estimate the sampling variance of the least-squares loadings, if `shrinkage` times them is the fit."""
        rate = self.noise.rate + self.compute_rate_change(shrinkage * self.cross_products / self.score_squares)
        return rate / self.noise.shape / self.score_squares


@dataclass(frozen=True, kw_only=True)
class FactorJump:
    """The terms of the log acceptance ratio for the birth of `factor`, which `state` already contains.

    Each method evaluates one group of the factor's variables, given the earlier groups: it returns the log of their
    posterior ratio divided by their proposal density. In a birth, it first draws them into `state`.
    """

    sampler: IBPSampler
    state: IBPState
    data: ChainData
    factor: int
    is_birth: bool
    rng: np.random.Generator

    def evaluate_scores(self, noise: NoisePosterior, uses_residuals: bool) -> float:
        """Evaluate the scores. `noise` is the conditional without the factor."""
        scores = self.state.scores[:, self.factor]
        prior = self.sampler.build_score_predictive(self.state, self.factor)
        if not uses_residuals:
            if self.is_birth:
                scores[:] = prior.draw_scores(self.rng)
            return 0.0
        view_index = self.state.home_views[self.factor]
        precision = (noise.shape / noise.rate)[self.sampler.layout.view_slices[view_index]]
        other_scores = np.delete(self.state.scores, self.factor, axis=1)
        # The leading component may be a clique of a few genes, which a bulk fits badly, so later ones are tried too.
        rank = int(self.rng.geometric(0.5)) - 1
        proposal = build_residual_proposal(
            self.data.subspaces[view_index],
            precision,
            other_scores,
            root_weights=self.data.root_weights,
            score_sds=prior.sds,
            rank=rank,
        )
        if self.is_birth:
            scores[:] = proposal.draw_scores(self.rng) * self.rng.choice([-1, 1])
        log_proposal = np.logaddexp.reduce(proposal.compute_log_density(np.stack([scores, -scores]))) - np.log(2)
        return float(prior.compute_log_density(scores) - log_proposal)

    def regress_residuals(self, noise: NoisePosterior) -> ResidualRegression:
        """Regress on the factor's scores. `noise` belongs to the chain's current state, which in a death has it."""
        state = self.state
        view_slices, presence = self.sampler.layout
        weighted_scores = state.scores * self.data.root_weights
        factor_scores = weighted_scores[:, [self.factor]]
        products = self.data.operator.rmatmat(factor_scores).T
        substitute_latent_products(products, state, self.data, factor_scores)

        view_grams = (factor_scores * presence).T @ weighted_scores
        score_squares = expand_to_features(view_grams[:, self.factor].copy(), view_slices)
        view_grams[:, self.factor] = 0
        cross_products = products[0].astype(float)
        for genes, gram_row in zip(view_slices, view_grams.astype(np.float32), strict=True):
            cross_products[genes] -= gram_row @ state.loadings[:, genes]
        regression = ResidualRegression(cross_products, score_squares, noise)
        if self.is_birth:
            return regression
        loadings = state.loadings[self.factor]
        rate = noise.rate - loadings * (loadings * score_squares / 2 - cross_products)
        return regression._replace(noise=noise._replace(rate=np.maximum(rate, 1e-9 * noise.rate)))

    def evaluate_bulk(self, regression: ResidualRegression, uses_residuals: bool) -> float:
        """Evaluate √b in each view. The proposal from the residuals is a folded logistic around a moment estimate."""
        bulk = self.state.bulk[:, self.factor]
        narrow_variances = self.sampler.narrow_bulk_variance
        if not uses_residuals:
            if self.is_birth:
                bulk[:] = draw_prior_bulk(narrow_variances, self.rng)
            return 0.0

        gene_bulk = self.state.gene_bulk
        error_variances = regression.estimate_error_variance(1.0) / gene_bulk
        excesses = (regression.cross_products / regression.score_squares) ** 2 / gene_bulk - error_variances
        log_ratio = 0.0
        for view_index, genes in enumerate(self.sampler.layout.view_slices):
            weights = (error_variances[genes] + max(excesses[genes].mean(), 0)) ** -2
            estimate = max(float(weights @ excesses[genes] / weights.sum()), 0.0)
            standard_error = np.sqrt(2 / weights.sum())
            center = np.sqrt(estimate)
            scale = standard_error / (2 * np.sqrt(estimate + standard_error))
            if self.is_birth:
                bulk[view_index] = self.rng.logistic(center, scale) ** 2
            deviates = np.abs(np.sqrt(bulk[view_index]) - np.array([center, -center])) / scale
            log_proposal = np.logaddexp.reduce(-deviates - 2 * np.log1p(np.exp(-deviates))) - np.log(scale)
            log_ratio += compute_bulk_log_prior(bulk[view_index], narrow_variances[view_index]) - log_proposal
        return log_ratio

    def evaluate_loadings(self, regression: ResidualRegression) -> tuple[float, FloatArray]:
        """Evaluate the loadings and the genes' likelihood. Also return the change in the noise's rates."""
        factor_state = self.state.take_factors(np.array([self.factor]))
        prior_variance = self.sampler.compute_bulk_variance(factor_state)[0].astype(float)
        prior_variance += self.sampler.compute_network_variance(factor_state)[0]
        shrinkage = prior_variance / (prior_variance + regression.estimate_error_variance(0.0))
        error_variance = regression.estimate_error_variance(shrinkage)
        shrinkage = prior_variance / (prior_variance + error_variance)
        mean = shrinkage * regression.cross_products / regression.score_squares
        variance = shrinkage * error_variance
        if self.is_birth:
            self.state.loadings[self.factor] = mean + np.sqrt(variance) * self.rng.standard_normal(len(mean))

        loadings = self.state.loadings[self.factor].astype(float)
        deviances = loadings**2 / prior_variance - (loadings - mean) ** 2 / variance + np.log(prior_variance / variance)
        rate_change = regression.compute_rate_change(loadings)
        log_likelihood_ratio = -regression.noise.shape @ np.log1p(rate_change / regression.noise.rate)
        return log_likelihood_ratio - deviances.sum() / 2, rate_change

    def evaluate_weights(self, current: IBPState) -> float:
        """Evaluate the factor's weight in each task, given auxiliary variables drawn at the `current` state."""
        scores = self.state.scores[:, self.factor]
        log_ratio = 0.0
        for outcome_sampler, task, current_task in zip(
            self.data.outcome_samplers, self.state.tasks, current.tasks, strict=True
        ):
            if self.is_birth:
                task.local_precision[self.factor] = outcome_sampler.draw_prior_local_precision(self.rng)
            message = GaussianMessage(np.zeros(len(scores)), np.zeros(len(scores)))
            if self.data.joint:
                eta = outcome_sampler.compute_eta(current_task, current.scores)
                message = outcome_sampler.draw_score_message(current_task, current.scores, eta, self.rng)

            other_parts = self.state.scores @ task.weights - scores * task.weights[self.factor]
            linear_term = scores @ (message.kappa - message.omega * other_parts)
            precision = task.weight_precision[self.factor] + message.omega @ scores**2
            if self.is_birth:
                task.weights[self.factor] = self.rng.normal(linear_term / precision, precision**-0.5)
            if self.data.joint:
                # The slab multiplies the prior without renormalizing it, so it is absent from the determinant.
                prior_precision = task.local_precision[self.factor] / task.scales[WEIGHT_SCALE_INDEX] ** 2
                log_ratio += (linear_term**2 / precision + np.log(prior_precision / precision)) / 2
        return log_ratio
