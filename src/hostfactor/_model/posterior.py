"""The posterior of the factor model, and the conditional distribution of a sample's factor scores given it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hostfactor._arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    cast_like,
    get_namespace,
    matmul_float32,
    take_along,
    to_device,
    to_host,
)
from hostfactor._data.operator import DataOperator
from hostfactor._data.operator_chunks import OperatorChunk
from hostfactor._data.view import ViewLayout, group_masks_by_pattern
from hostfactor._model.atlas import NetworkLabel

# A network with at least this replicability was recovered in the other half of a cohort, at |r| ≥ 0.5, in about nine
# cases of ten.
MIN_REPLICABILITY = 0.6
# A factor is broad if its members hold at most this fraction of its variance, or if they are most of the features.
MIN_MEMBER_VARIANCE_FRACTION = 0.05
# The iterative imputation of a chunk stops after this many iterations, or when no score changes by the tolerance.
MAX_IMPUTATION_ITERATIONS = 50
IMPUTATION_TOLERANCE = 1e-3


@dataclass(frozen=True)
class FactorPosterior:
    """The fitted factor model x = loadingsᵀ s + covariate_effectsᵀ c + noise, with s ~ N(0, correlation).

    Here x is a sample's standardized features, s its factor scores and c its covariates. Every inference method
    returns this type, and a fitted model saves it.

    Attributes
    ----------
    loadings : array of shape (K, P)
        The posterior means of the loadings.
    variance : array of shape (K, P)
        Their posterior variances.
    support : boolean array of shape (K, P)
        The members of each factor's network.
    precision : array of shape (P,)
        The noise precision of each feature.
    covariate_effects : array of shape (C, P)
    evidence : array of shape (K,)
        The amount by which the objective would fall without each factor.
    correlation : array of shape (K, K)
        The correlation matrix of the scores.
    replicability : array of shape (K,)
        From 0 to 1, or NaN if it was not measured.
    explained : array of shape (P,), optional
        The R² of each feature in the training data, if it was measured.
    labels : list
        Per factor, the atlas network or gene set that guided it, or None. The list is empty if no factor was guided.
    """

    loadings: FloatArray
    variance: FloatArray
    support: BoolArray
    precision: FloatArray
    covariate_effects: FloatArray
    evidence: FloatArray
    correlation: FloatArray
    replicability: FloatArray
    explained: FloatArray | None = None
    labels: list[NetworkLabel | None] = field(default_factory=list)

    @classmethod
    def from_estimates(
        cls,
        *,
        loadings: FloatArray,
        variance: FloatArray,
        support: BoolArray,
        precision: FloatArray,
        correlation: FloatArray,
        evidence: FloatArray,
    ) -> FactorPosterior:
        """Create the posterior on the host as inference leaves it: without covariates or measured replicability."""
        n_factors, n_features = loadings.shape
        return cls(
            loadings=to_host(loadings),
            variance=to_host(variance),
            support=support,
            precision=precision,
            covariate_effects=np.zeros((0, n_features), np.float32),
            evidence=evidence,
            correlation=correlation,
            replicability=np.full(n_factors, np.nan),
        )

    @property
    def n_factors(self) -> int:
        return len(self.loadings)

    @property
    def names(self) -> list[str]:
        return [f"factor_{index + 1}" for index in range(self.n_factors)]

    @property
    def is_guided(self) -> BoolArray:
        """Whether an atlas network or a gene set gave each factor's prior mean."""
        return np.array([label is not None for label in self.get_labels()], bool)

    @property
    def is_broad(self) -> BoolArray:
        """Whether each factor is spread over the features, so that its members do not describe it."""
        squares = self.loadings**2
        member_variance = np.sum(squares, axis=1, where=self.support)
        has_few_members = member_variance <= MIN_MEMBER_VARIANCE_FRACTION * squares.sum(axis=1)
        return has_few_members | (self.support.mean(axis=1) > 1 / 2)

    @property
    def fails_to_replicate(self) -> BoolArray:
        """Whether each factor's replicability was measured and is below `MIN_REPLICABILITY`.

        An atlas network never fails: it was learned from other samples, and entered on the evidence of these.
        """
        is_from_atlas = [label is not None and label.atlas_id is not None for label in self.get_labels()]
        return (self.replicability < MIN_REPLICABILITY) & ~np.array(is_from_atlas, bool)

    @cached_property
    def variance_explained(self) -> FloatArray:
        """The fraction of the features' variance that each factor explains.

        The variance that correlated factors explain jointly is divided in proportion to what each explains alone.
        """
        gram = (self.loadings @ self.loadings.T).astype(float) / max(self.loadings.shape[1], 1)
        total = np.vdot(gram, self.correlation) if self.explained is None else max(self.explained.mean(), 0)
        return gram.diagonal() * total / max(gram.trace(), 1e-30)

    def get_labels(self) -> list[NetworkLabel | None]:
        """Return `labels` with one entry per factor."""
        return self.labels or [None] * self.n_factors

    def select_features(self, features: BoolArray | IndexArray | slice) -> FactorPosterior:
        """Return the marginal model of a subset of the features."""
        return replace(
            self,
            loadings=self.loadings[:, features],
            variance=self.variance[:, features],
            support=self.support[:, features],
            precision=self.precision[features],
            covariate_effects=self.covariate_effects[:, features],
            explained=None if self.explained is None else self.explained[features],
        )

    def select_factors(self, factors: IndexArray) -> FactorPosterior:
        """Return the posterior of the factors with these indices, in that order."""
        return replace(
            self,
            loadings=self.loadings[factors],
            variance=self.variance[factors],
            support=self.support[factors],
            correlation=self.correlation[np.ix_(factors, factors)],
            evidence=self.evidence[factors],
            replicability=self.replicability[factors],
            labels=[self.labels[factor] for factor in factors] if self.labels else [],
        )

    def to_canonical_form(self) -> FactorPosterior:
        """Fix the order and the signs of the factors, which the model does not identify."""
        order, signs = compute_canonical_order(self.loadings)
        loadings = self.loadings * signs[:, None]
        correlation = self.correlation * np.outer(signs, signs)
        return replace(self, loadings=loadings, correlation=correlation).select_factors(order)

    def multiply_by_covariance(self, vectors: FloatArray) -> FloatArray:
        """Multiply row vectors by the model's covariance matrix of the standardized features."""
        return vectors @ self.loadings.T @ self.correlation @ self.loadings + vectors / self.precision

    def compute_score_weights(self) -> FloatArray:
        """Compute the K x P weights, in the loadings' dtype, that map a complete sample to its scores."""
        return FactorScorer(self.loadings, self.variance, self.precision, self.correlation).compute_weights()

    def compute_score_covariance(self) -> FloatArray:
        """Compute the posterior covariance of a complete sample's scores."""
        return FactorScorer(self.loadings, self.variance, self.precision, self.correlation).compute_covariance()

    def impute_operator(self, operator: DataOperator) -> DataOperator:
        """Return `operator` with its missing values and absent views replaced by the factor model's predictions."""
        view_slices, presence = operator.layout
        if presence.all() and not operator.n_missing.any():
            return operator
        scorer = FactorScorer(self.loadings, self.variance, self.precision, self.correlation, views=view_slices)
        scores = operator.stack_chunks(scorer.score_chunk, presence, on_device=True)
        impute = partial(_impute_chunk, self.loadings, view_slices)
        return operator.map_chunks(impute, scores, presence, layout=ViewLayout(view_slices, np.ones_like(presence)))


class MissingPattern(NamedTuple):
    """Samples that lack the same features and covariates, and therefore share one posterior covariance."""

    rows: IndexArray
    missing_features: IndexArray
    unknown_latents: IndexArray  # All factors, and then the unknown covariates, as rows of `FactorScorer.loadings`.
    covariance: FloatArray  # Of the unknown latent variables.


class ScoreEstimates(NamedTuple):
    """The result of `FactorScorer.score_values`. The N x P arrays are on the values' device, and 0 where missing."""

    scores: FloatArray  # N x K posterior means.
    adjusted_values: FloatArray  # The values minus the effects of the known covariates.
    residuals: FloatArray  # The values minus the effects of the factors and of all covariates.
    patterns: list[MissingPattern]


class FactorScorer:
    """The Gaussian posterior of a sample's factor scores given its features, for both training and prediction.

    Its precision matrix is Σ⁻¹ + E[W Ψ Wᵀ], for the score correlation Σ, the loadings W and the noise precisions Ψ.
    Missing data are handled in one of two ways. `score_chunk` imputes them iteratively, because an operator's chunk
    offers only matrix products. `score_values` marginalizes them exactly, in a dense array.

    Products with a side of length P are computed in the dtype of the arguments, and K x K matrices in float64.

    Parameters
    ----------
    loadings, variance, precision, correlation : arrays
        As in `FactorPosterior`. For `score_chunk`, the first two may be on a device.
    views : sequence of slices
        The columns of each view, for samples that lack whole views.
    covariate_effects : array of shape (C, P), optional
        An unknown covariate is treated as one more latent variable, with these loadings and a standard normal prior.
    """

    def __init__(
        self,
        loadings: FloatArray,
        variance: FloatArray,
        precision: FloatArray,
        correlation: FloatArray,
        *,
        views: Sequence[slice] = (slice(None),),
        covariate_effects: FloatArray | None = None,
    ) -> None:
        self.n_factors = loadings.shape[0]
        if covariate_effects is not None and len(covariate_effects):
            loadings = np.vstack([loadings, covariate_effects])
            variance = np.vstack([variance, np.zeros_like(covariate_effects)])
        self.loadings = loadings
        self.noise_precision = precision
        self._variance = variance
        self._factors = slice(0, self.n_factors)
        self.prior_precision = np.eye(loadings.shape[0])
        self.prior_precision[self._factors, self._factors] = np.linalg.inv(correlation)
        self.view_information = np.array([self._compute_information(view) for view in views])

    @classmethod
    def from_posterior(cls, posterior: FactorPosterior) -> FactorScorer:
        """Create a float64 scorer, in which a sample's scores do not depend on the other samples in its batch."""
        return cls(
            posterior.loadings.astype(float),
            posterior.variance.astype(float),
            posterior.precision.astype(float),
            posterior.correlation,
            covariate_effects=posterior.covariate_effects.astype(float),
        )

    def __getstate__(self) -> dict[str, Any]:
        # A scorer is sent to a cluster's workers in every sweep, and this K x P array is cheap to recompute.
        return {name: value for name, value in vars(self).items() if name != "weighted_loadings"}

    @cached_property
    def weighted_loadings(self) -> FloatArray:
        """The product W Ψ."""
        return self.loadings * to_device(self.noise_precision, like=self.loadings)

    def compute_covariance(self, present: BoolArray | None = None) -> FloatArray:
        """Compute the covariance of the scores of a sample that has the features `present`, by default all."""
        missing_features = np.zeros(0, np.intp) if present is None else np.flatnonzero(~present)
        return np.linalg.inv(self._compute_precision(missing_features)[self._factors, self._factors])

    def compute_view_covariance(self, has_view: BoolArray) -> FloatArray:
        """Compute the covariance of the scores of a sample that has the views in the mask `has_view`."""
        precision = self.prior_precision + self.view_information[has_view].sum(axis=0)
        return np.linalg.inv(precision[self._factors, self._factors])

    def compute_weights(self, present: BoolArray | None = None) -> FloatArray:
        """Compute the K x P weights that give the scores of a sample that has the features `present`."""
        weighted_loadings = self.weighted_loadings[self._factors, :]
        if present is not None and not present.all():
            weighted_loadings = weighted_loadings * cast_like(present, like=weighted_loadings)
        return cast_like(self.compute_covariance(present), like=weighted_loadings) @ weighted_loadings

    def score_chunk(self, chunk: OperatorChunk, presence: BoolArray) -> FloatArray:
        """Compute the posterior mean scores on the chunk's device, and impute its missing values from them in place.

        Iterating to a fixed point gives the same result for a cached chunk and for one that was just read.
        `presence` says which views each of the chunk's samples has.
        """
        covariances = [
            (rows, chunk.to_device(self.compute_view_covariance(has_view)))
            for has_view, rows in group_masks_by_pattern(presence, chunk.to_device)
        ]
        weighted_loadings = chunk.to_device(self.weighted_loadings[self._factors, :])
        xp = get_namespace(weighted_loadings)

        def compute_scores() -> FloatArray:
            scores = xp.astype(chunk.matmat(weighted_loadings.T), xp.float64)
            if len(covariances) == 1:
                return scores @ covariances[0][1]
            for rows, covariance in covariances:
                scores[rows] = scores[rows] @ covariance
            return scores

        scores = compute_scores()
        if not chunk.n_missing.any():
            return scores
        for _ in range(MAX_IMPUTATION_ITERATIONS):
            chunk.fill_missing(scores, self.loadings[self._factors, :])
            previous_scores = scores
            scores = compute_scores()
            if xp.all(xp.abs(scores - previous_scores) < IMPUTATION_TOLERANCE):
                break
        return scores

    def score_values(self, values: FloatArray, covariates: FloatArray | None = None) -> ScoreEstimates:
        """Score standardized samples, marginalizing the `values` and `covariates` that are NaN.

        `values` may be on a device. Without `covariates`, all of them are unknown.
        """
        xp = get_namespace(values)
        n_samples = values.shape[0]
        if covariates is None:
            covariates = np.full((n_samples, len(self.loadings) - self.n_factors), np.nan)
        unknown_mask = np.hstack([np.ones((n_samples, self.n_factors), bool), np.isnan(covariates)])
        loadings = to_device(self.loadings, like=values)
        missing_mask = xp.isnan(values)
        # Only the features that some sample lacks distinguish the patterns.
        incomplete_features = np.flatnonzero(to_host(xp.any(missing_mask, axis=0)))
        pattern_mask = to_host(take_along(missing_mask, incomplete_features, axis=1))
        if covariates.size:
            values = values - to_device(np.nan_to_num(covariates), like=values) @ loadings[self.n_factors :, :]
        if incomplete_features.size:
            values = xp.where(missing_mask, 0.0, values)

        projections = to_host(values @ to_device(self.weighted_loadings, like=values).T)
        latents = np.zeros(unknown_mask.shape)
        patterns = []
        for rows in _group_equal_rows(np.hstack([pattern_mask, unknown_mask])):
            missing_features = incomplete_features[pattern_mask[rows[0]]]
            unknown = np.flatnonzero(unknown_mask[rows[0]])
            covariance = np.linalg.inv(self._compute_precision(missing_features)[np.ix_(unknown, unknown)])
            latents[np.ix_(rows, unknown)] = projections[np.ix_(rows, unknown)] @ covariance
            patterns.append(
                MissingPattern(
                    rows=rows, missing_features=missing_features, unknown_latents=unknown, covariance=covariance
                )
            )

        residuals = to_device(-latents, like=values) @ loadings
        residuals += values
        if incomplete_features.size:
            residuals = xp.where(missing_mask, 0.0, residuals)
        return ScoreEstimates(
            scores=latents[:, self._factors], adjusted_values=values, residuals=residuals, patterns=patterns
        )

    def _compute_precision(self, missing_features: IndexArray) -> FloatArray:
        """Compute the posterior precision of all latent variables, for a sample that lacks `missing_features`."""
        precision = self.prior_precision + self.view_information.sum(axis=0)
        if missing_features.size:
            precision -= self._compute_information(missing_features)
        return precision

    def _compute_information(self, features: slice | IndexArray) -> FloatArray:
        """Compute the information matrix E[W Ψ Wᵀ] of a subset of the features."""
        loadings, weighted_loadings, variance = (
            array[:, features] if isinstance(features, slice) else take_along(array, features, axis=1)
            for array in (self.loadings, self.weighted_loadings, self._variance)
        )
        product = to_host(weighted_loadings @ loadings.T).astype(np.float64)
        variance_sums = to_host(variance @ to_device(self.noise_precision[features], like=variance))
        return (product + product.T) / 2 + np.diag(variance_sums)


def compute_canonical_order(loadings: FloatArray) -> tuple[IndexArray, FloatArray]:
    """Return the factors by decreasing variance, and the signs that give each one's loadings a positive skew."""
    squares = loadings**2
    order = np.argsort(-squares.sum(axis=1), kind="stable")
    third_moments = np.einsum("kp,kp->k", squares, loadings)
    return order, np.where(third_moments < 0, np.float32(-1), np.float32(1))


def _impute_chunk(
    loadings: FloatArray, view_slices: list[slice], chunk: OperatorChunk, scores: FloatArray, presence: BoolArray
) -> OperatorChunk:
    """Impute the chunk's missing values in place, and its absent views in a dense copy."""
    if chunk.n_missing.any():
        chunk.fill_missing(scores, loadings)
    if presence.all():
        return chunk
    values = chunk.take_columns(np.arange(loadings.shape[1]))
    xp = get_namespace(values)
    for view, has_view in zip(view_slices, presence.T, strict=True):
        if not has_view.all():
            # An absent view is 0, so adding the prediction imputes it.
            absent_scores = xp.where(chunk.to_device(has_view[:, None]), 0.0, scores)
            values[:, view] += matmul_float32(absent_scores, loadings[:, view])
    return chunk.wrap_values(values)


def _group_equal_rows(mask: BoolArray) -> list[IndexArray]:
    """Group the indices of equal rows by hashing, because `np.unique` would sort rows of length P."""
    if len(mask) and (mask == mask[0]).all():
        return [np.arange(len(mask))]
    rows_by_pattern: dict[bytes, list[int]] = {}
    for row, pattern in enumerate(np.packbits(mask, axis=1)):
        rows_by_pattern.setdefault(pattern.tobytes(), []).append(row)
    return [np.array(rows) for rows in rows_by_pattern.values()]
