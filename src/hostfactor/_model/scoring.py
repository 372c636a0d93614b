"""Evaluation of a fitted linear predictor on standardized samples, with missing inputs marginalized."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, sum_products, take_along, to_device, to_host
from hostfactor._model.linear_predictor import LinearPredictor, TaskDraws
from hostfactor._model.posterior import FactorPosterior, FactorScorer, ScoreEstimates

# The standardized values are returned for a model without factors that has at most this many features, which is the
# size of the largest panel.
MAX_RETAINED_FEATURES = 500


class ScoredSamples(NamedTuple):
    """The factor scores and linear predictors of N samples. Every field has one row per sample.

    Attributes
    ----------
    scores : array of shape (N, K)
    eta : array of shape (N, T)
        The linear predictor η.
    variance : array of shape (N, T)
        The variance of η that is due to missing features.
    direct : array of shape (N, T)
        The part of η that does not act through the factors.
    residual_norm : array of shape (N,)
        The Euclidean norm of the factor model's residuals.
    distance : array of shape (N,)
        A root mean square that is about 1 for a sample from the training distribution.
    observed_fraction : array of shape (N,)
        The fraction of the modeled features that is not missing.
    score_variance : array of shape (N, K)
        The variance that missing features and unknown covariates add to the scores.
    residual_features : array of N rows
        The functions of the residuals that each task's posterior draws multiply, concatenated over the tasks.
    values : array of shape (N, P) or (N, 0)
        The standardized features, if the model has no factors and at most `MAX_RETAINED_FEATURES` features.
    missing_draw_variance : array of N rows
        For each task with posterior draws, the variance that the missing features would add to the draws.
    eta_by_view : array of shape (N, T, V) or (N, T, 0)
        The contribution of each view's values to η, if there are several views.
    """

    scores: FloatArray
    eta: FloatArray
    variance: FloatArray
    direct: FloatArray
    residual_norm: FloatArray
    distance: FloatArray
    observed_fraction: FloatArray
    score_variance: FloatArray
    residual_features: FloatArray
    values: FloatArray
    missing_draw_variance: FloatArray
    eta_by_view: FloatArray

    @classmethod
    def concatenate(cls, chunks: Iterable[ScoredSamples]) -> ScoredSamples:
        """Concatenate the results of consecutive row chunks."""
        return cls._make(np.concatenate(field_chunks) for field_chunks in zip(*chunks, strict=True))


class SignatureEvaluator:
    """Applies a linear predictor in residual form to the scores and residuals that `FactorScorer` computes.

    Parameters
    ----------
    posterior : FactorPosterior
    predictor : LinearPredictor
    draws : sequence of TaskDraws
        The posterior draws of each task's coefficients, after Gibbs sampling.
    views : sequence of slices
        The columns of each view. With several views, η is also decomposed by view.
    panel_posterior : FactorPosterior, optional
        The factors from which a panel was selected. A panel has no factors of its own, but its kernel terms read
        these factors' scores, which are then estimated from the panel's features and returned as `scores`.
    """

    def __init__(
        self,
        posterior: FactorPosterior,
        predictor: LinearPredictor,
        draws: Sequence[TaskDraws] = (),
        views: Sequence[slice] = (),
        *,
        panel_posterior: FactorPosterior | None = None,
    ) -> None:
        self._scorer = FactorScorer.from_posterior(posterior)
        self._panel_scorer = None if panel_posterior is None else FactorScorer.from_posterior(panel_posterior)
        self._predictor = predictor
        self._draws = draws if panel_posterior is None else ()
        self._views = views if len(views) > 1 else ()
        self._noise_variance = 1 / self._scorer.noise_precision
        self._complete_covariance = self._scorer.compute_covariance()
        self._draw_variance = self._compute_draw_variance()

    def evaluate(self, values: FloatArray, covariates: FloatArray) -> ScoredSamples:
        """Score standardized samples and compute η. Unknown entries of `values` and `covariates` are NaN.

        `values` may be on a device. Only its products with the model's weights are then copied to the host.
        """
        n_samples, n_features = values.shape
        empty = np.zeros((n_samples, 0))
        estimates = self._scorer.score_values(values, covariates)
        scores = estimates.scores
        adjusted_values = estimates.adjusted_values
        residuals = estimates.residuals

        direct = _multiply_rows(residuals, self._predictor.feature_weights)
        eta = self._predictor.intercept + scores @ self._predictor.factor_weights.T + direct
        eta_variance, score_variance = self._compute_missing_variance(estimates)
        residual_features: list[FloatArray] = [empty]
        for task in self._draws:
            residual_features += [
                to_host(take_along(residuals, task.feature_indices, axis=1)),
                _multiply_rows(residuals, task.dense_weights),
            ]

        n_observed = np.zeros(n_samples, np.intp)
        missing_draw_variance = np.zeros((n_samples, len(self._draws)))
        for pattern in estimates.patterns:
            n_observed[pattern.rows] = n_features - len(pattern.missing_features)
            missing_draw_variance[pattern.rows] = self._draw_variance[:, pattern.missing_features].sum(axis=1)
        residuals *= residuals
        feature_weights = np.array([np.ones(n_features), self._scorer.noise_precision])
        residual_squares, weighted_squares = _multiply_rows(residuals, feature_weights).T
        sum_of_squares = np.maximum(weighted_squares, sum_products(adjusted_values, adjusted_values, axis=1))
        retains_values = not self._scorer.n_factors and n_features <= MAX_RETAINED_FEATURES
        if self._panel_scorer is not None:
            scores = self._panel_scorer.score_values(values, covariates).scores
        return ScoredSamples(
            scores=scores,
            eta=eta,
            variance=eta_variance,
            direct=direct,
            residual_norm=np.sqrt(residual_squares),
            distance=np.sqrt(sum_of_squares / np.maximum(n_observed, 1)),
            observed_fraction=n_observed / n_features,
            score_variance=score_variance,
            residual_features=np.hstack(residual_features),
            values=to_host(adjusted_values) if retains_values else empty,
            missing_draw_variance=missing_draw_variance,
            eta_by_view=self._decompose_by_view(estimates),
        )

    def _compute_draw_variance(self) -> FloatArray:
        """Compute, per task and feature, the variance that the feature's residual adds to the task's draws."""
        variance = np.zeros((len(self._draws), len(self._noise_variance)))
        for index, task in enumerate(self._draws):
            mean_squares = np.mean(task.coefficients[:, 1 + self._scorer.n_factors :] ** 2, axis=0)
            feature_squares, dense_squares = np.split(mean_squares, [len(task.feature_indices)])
            variance[index] += dense_squares @ task.dense_weights**2
            variance[index, task.feature_indices] += feature_squares
        return variance * self._noise_variance

    def _compute_missing_variance(self, estimates: ScoreEstimates) -> tuple[FloatArray, FloatArray]:
        """Compute the variances of η and of the scores in excess of those of a complete sample."""
        factor_weights = self._predictor.factor_weights
        factors = slice(self._scorer.n_factors)
        eta_variance = np.zeros((len(estimates.scores), self._predictor.n_tasks))
        score_variance = np.zeros(estimates.scores.shape)
        for pattern in estimates.patterns:
            excess_covariance = pattern.covariance[factors, factors] - self._complete_covariance
            score_variance[pattern.rows] = np.diag(excess_covariance).clip(0)
            missing = pattern.missing_features
            if missing.size:
                factor_variance = np.sum(factor_weights @ excess_covariance * factor_weights, axis=1).clip(0)
                direct_variance = self._predictor.feature_weights[:, missing] ** 2 @ self._noise_variance[missing]
                eta_variance[pattern.rows] = factor_variance + direct_variance
        return eta_variance, score_variance

    def _decompose_by_view(self, estimates: ScoreEstimates) -> FloatArray:
        """Split η, which is linear in the observed values, into one term per view."""
        scorer = self._scorer
        values = estimates.adjusted_values
        contributions = np.zeros((values.shape[0], self._predictor.n_tasks, len(self._views)))
        if not self._views:
            return contributions
        for pattern in estimates.patterns:
            rows = pattern.rows
            unknown = pattern.unknown_latents
            direct_weights = self._predictor.feature_weights.copy()
            direct_weights[:, pattern.missing_features] = 0
            latent_weights = np.pad(self._predictor.factor_weights, [(0, 0), (0, len(unknown) - scorer.n_factors)])
            latent_weights = latent_weights - direct_weights @ scorer.loadings[unknown].T
            weights = direct_weights + latent_weights @ pattern.covariance @ scorer.weighted_loadings[unknown]
            pattern_values = take_along(values, rows)
            contributions[rows] = np.dstack(
                [_multiply_rows(pattern_values[:, view], weights[:, view]) for view in self._views]
            )
        return contributions


def _multiply_rows(values: FloatArray, weights: FloatArray) -> FloatArray:
    """Compute `values @ weights.T` on the device of `values`, and return it on the host."""
    return to_host(values @ to_device(weights, like=values).T)


def split_feature_weights(
    posterior: FactorPosterior, predictor: LinearPredictor, present: BoolArray | None = None
) -> tuple[FloatArray, FloatArray]:
    """Compute the T x P weights of the standardized features in η: those through the factors, and the direct ones.

    With the mask `present`, they are the weights for a sample that has only those features.
    """
    score_weights = FactorScorer.from_posterior(posterior).compute_weights(present)
    residual_weights = predictor.feature_weights if present is None else predictor.feature_weights * present
    direct_weights = residual_weights - residual_weights @ posterior.loadings.T @ score_weights
    return predictor.factor_weights @ score_weights, direct_weights


def compute_feature_weights(
    posterior: FactorPosterior, predictor: LinearPredictor, present: BoolArray | None = None
) -> FloatArray:
    """Compute the total T x P weights of the standardized features in η."""
    factor_part, direct_part = split_feature_weights(posterior, predictor, present)
    return factor_part + direct_part
