"""Stratified Cox regression of many features at once, each in its own model with the same adjustments.

Newton's method needs the information matrix of the adjustments, which would cost a pass over all features for each
adjustment. So that of the model without any feature serves as a preconditioner. The estimates and their variances still
converge to the exact ones. Ties are handled by Breslow's method.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth
from scipy.sparse import csr_array

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._associations.linear import MAX_BATCH_VALUES, RANK_TOLERANCE, Estimates
from hostfactor._data.groups import sum_by_group

MAX_NEWTON_ITERATIONS = 50
# A fit has converged when its step is shorter than this many standard errors. That step is still taken.
STEP_TOLERANCE = 0.04
# The precision of a wide normal prior on a log hazard ratio per standard deviation. It keeps an estimate finite if a
# feature orders all events perfectly, and identifies the coefficients of collinear adjustments.
PRIOR_PRECISION = 30.0**-2


class _RiskSets:
    """The risk set of each event, for samples that are sorted by stratum and then by descending time.

    The samples that enter a stratum's risk set between two event times form a bin, so a risk set is a prefix of bins.
    """

    def __init__(self, times: FloatArray, events: BoolArray, strata: IndexArray) -> None:
        self.events = events
        starts_stratum = np.diff(strata, prepend=-1) != 0
        tie_codes = np.cumsum(starts_stratum | (np.diff(times, prepend=np.nan) != 0))
        follows_event = np.isin(tie_codes - 1, tie_codes[events]) & (np.diff(tie_codes, prepend=0) != 0)
        self._bins = np.cumsum(starts_stratum | follows_event) - 1
        self._indicator = csr_array((np.ones(len(times)), (self._bins, np.arange(len(times)))))
        self._event_indicator = self._indicator[:, events]
        boundaries = [*self._bins[starts_stratum], self._bins[-1] + 1]
        self._strata = [slice(start, stop) for start, stop in pairwise(boundaries)]

    def sum_at_risk(self, values: FloatArray) -> FloatArray:
        """Sum the N x F `values` over the risk set of each event."""
        sums = self._indicator @ values
        for bins in self._strata:
            sums[bins] = np.cumsum(sums[bins], axis=0)
        return sums[self._bins[self.events]]

    def sum_over_events(self, values: FloatArray) -> FloatArray:
        """Sum the E x F `values`, for each sample, over the events at which it is at risk."""
        sums = self._event_indicator @ values
        for bins in self._strata:
            sums[bins] = np.cumsum(sums[bins][::-1], axis=0)[::-1]
        return sums[self._bins]


class _PartialLikelihood:
    """The partial likelihoods of F models at the N x F log hazard ratios `risk`, each over the samples in `mask`."""

    def __init__(self, risk_sets: _RiskSets, risk: FloatArray, mask: BoolArray) -> None:
        self._risk_sets = risk_sets
        self._event_mask = mask[risk_sets.events]
        risk = risk - risk.max(axis=0)
        self._hazard_ratios = np.exp(risk) * mask
        self._totals = risk_sets.sum_at_risk(self._hazard_ratios) + 1e-100
        self._cumulative_hazards = risk_sets.sum_over_events(self._event_mask / self._totals)
        self.log_likelihood = np.sum(self._event_mask * (risk[risk_sets.events] - np.log(self._totals)), axis=0)
        # The martingale residuals, which are the gradient by `risk`.
        self.residuals = -self._hazard_ratios * self._cumulative_hazards
        self.residuals[risk_sets.events] += self._event_mask

    def multiply_by_information(self, vectors: FloatArray) -> FloatArray:
        """Multiply each column of `vectors` by the negative Hessian by `risk`."""
        weighted_means = self._compute_risk_set_means(vectors) * self._event_mask / self._totals
        centered = self._cumulative_hazards * vectors - self._risk_sets.sum_over_events(weighted_means)
        return self._hazard_ratios * centered

    def compute_score_residuals(self, values: FloatArray) -> FloatArray:
        """Compute each sample's term of the gradient by the coefficients of `values` (Lin and Wei 1989)."""
        events = self._risk_sets.events
        residuals = -self.multiply_by_information(values)
        residuals[events] += self._event_mask * (values[events] - self._compute_risk_set_means(values))
        return residuals

    def _compute_risk_set_means(self, values: FloatArray) -> FloatArray:
        return self._risk_sets.sum_at_risk(self._hazard_ratios * values) / self._totals


class _NullModel(NamedTuple):
    """The Cox model of the adjustments alone."""

    risk_sets: _RiskSets
    design: FloatArray  # N x C
    basis: FloatArray  # An orthonormal basis of the design and the constant.
    coefficients: FloatArray  # C x 1
    covariance: FloatArray  # C x C


def fit_cox_effects(
    values: FloatArray,
    times: FloatArray,
    events: BoolArray,
    *,
    design: FloatArray,
    strata: IndexArray,
    groups: IndexArray | None,
) -> Estimates:
    """Estimate the log hazard ratio per standard deviation of each column of `values`, over its observed samples.

    Each model is adjusted for the columns of `design`, and has a baseline hazard for each code in `strata`. With the
    subject codes `groups`, the variance is the cluster-robust one where that is larger.
    """
    n_samples, n_features = values.shape
    estimates = Estimates.make_empty(1, n_features)
    if not events.any():
        return estimates
    order = np.lexsort((-times, strata))
    null_model = _fit_null_model(_RiskSets(times[order], events[order], strata[order]), design[order])
    batch_size = max(MAX_BATCH_VALUES // 8 // n_samples, 1)  # A batch has many arrays, which then fit in the cache.
    for start in range(0, n_features, batch_size):
        columns = slice(start, start + batch_size)
        effects, variances = _fit_features(
            null_model, values[order, columns], None if groups is None else groups[order]
        )
        estimates.effect[0, columns] = effects
        estimates.variance[0, columns] = variances
    # The robust variance is estimated mostly from the subjects that have an event.
    estimates.dof[:] = np.inf if groups is None else max(len(np.unique(groups[events])) - 1, 1)
    return estimates


def _fit_null_model(risk_sets: _RiskSets, design: FloatArray) -> _NullModel:
    """Fit the adjustments by Newton's method with step halving."""
    mask = np.ones((len(design), 1), bool)
    coefficients = np.zeros((design.shape[1], 1))
    step = coefficients
    best_objective = -np.inf
    for _ in range(MAX_NEWTON_ITERATIONS):
        likelihood = _PartialLikelihood(risk_sets, design @ (coefficients + step), mask)
        objective = likelihood.log_likelihood.item() - PRIOR_PRECISION * np.sum((coefficients + step) ** 2) / 2
        if objective < best_objective:
            step = step / 2
            continue
        best_objective = objective
        coefficients = coefficients + step
        information = design.T @ likelihood.multiply_by_information(design)
        covariance = np.linalg.inv(information + PRIOR_PRECISION * np.eye(len(information)))
        gradient = design.T @ likelihood.residuals - PRIOR_PRECISION * coefficients
        step = covariance @ gradient
        if np.vdot(step, gradient) < STEP_TOLERANCE**4:
            break
    basis = orth(np.column_stack([np.ones(len(design)), design]))
    return _NullModel(risk_sets=risk_sets, design=design, basis=basis, coefficients=coefficients, covariance=covariance)


def _fit_features(
    null_model: _NullModel, values: FloatArray, groups: IndexArray | None
) -> tuple[FloatArray, FloatArray]:
    """Fit one model per column of `values`, and return the features' coefficients and variances."""
    risk_sets, design, basis, null_coefficients, preconditioner = null_model
    mask = ~np.isnan(values)
    n_observed = np.maximum(mask.sum(axis=0), 1)
    values = np.where(mask, values - np.nansum(values, axis=0, dtype=float) / n_observed, 0)
    values /= np.sqrt(np.sum(values**2, axis=0) / n_observed) + 1e-100

    n_features = values.shape[1]
    # The first row has the coefficients of the features, and the others those of the adjustments.
    coefficients = np.tile(np.vstack([0, null_coefficients]), n_features)
    steps = np.zeros_like(coefficients)
    best_objectives = np.full(n_features, -np.inf)
    # The regression of each feature on the adjustments, in the metric of the information.
    regressions = np.zeros((design.shape[1], n_features))
    variances = np.full(n_features, np.nan)
    active = np.arange(n_features)
    for _ in range(MAX_NEWTON_ITERATIONS):
        trial = coefficients[:, active] + steps[:, active]
        features = values.take(active, axis=1)
        likelihood = _PartialLikelihood(risk_sets, features * trial[0] + design @ trial[1:], mask.take(active, axis=1))
        objectives = likelihood.log_likelihood - PRIOR_PRECISION * np.sum(trial**2, axis=0) / 2

        adjusted = features - design @ regressions[:, active]
        products = likelihood.multiply_by_information(adjusted)
        cross_information = design.T @ products - PRIOR_PRECISION * regressions[:, active]
        corrections = preconditioner @ cross_information
        information = np.einsum("nf,nf->f", adjusted, products) - np.sum(cross_information * corrections, axis=0)
        information = np.maximum(information, 0) + PRIOR_PRECISION
        trial_regressions = regressions[:, active] + corrections

        # The Newton step follows from block elimination of the adjustments.
        gradient = np.vstack([np.einsum("nf,nf->f", features, likelihood.residuals), design.T @ likelihood.residuals])
        gradient -= PRIOR_PRECISION * trial
        slope_steps = (gradient[0] - np.sum(trial_regressions * gradient[1:], axis=0)) / information
        newton_steps = np.vstack([slope_steps, preconditioner @ gradient[1:] - trial_regressions * slope_steps])

        has_improved = objectives >= best_objectives[active]
        improved = active[has_improved]
        best_objectives[improved] = objectives[has_improved]
        coefficients[:, improved] = trial[:, has_improved]
        regressions[:, improved] = trial_regressions[:, has_improved]
        steps[:, active] = np.where(has_improved, newton_steps, steps[:, active] / 2)
        trial_variances = 1 / information
        if groups is not None:
            score_residuals = likelihood.compute_score_residuals(features - design @ trial_regressions)
            trial_variances = np.maximum(
                trial_variances, _compute_robust_variance(score_residuals, information, groups)
            )
        variances[improved] = trial_variances[has_improved]

        active = active[~has_improved | (np.sum(newton_steps * gradient, axis=0) > STEP_TOLERANCE**2)]
        if not active.size:
            break
    # A feature that is constant, or that the adjustments determine, has no effect of its own.
    residuals = values - basis @ (basis.T @ values)
    is_estimable = np.einsum("nf,nf->f", residuals, residuals) > RANK_TOLERANCE * n_observed
    return np.where(is_estimable, coefficients[0] + steps[0], np.nan), np.where(is_estimable, variances, np.nan)


def _compute_robust_variance(score_residuals: FloatArray, information: FloatArray, groups: IndexArray) -> FloatArray:
    subject_scores = sum_by_group(score_residuals, groups)
    n_subjects = len(subject_scores)
    return np.sum(subject_scores**2, axis=0) / information**2 * n_subjects / (n_subjects - 1)
