"""Central credible intervals: of loadings, scores and predictions after Gibbs sampling, and of imputed values.

The first axis of an array of intervals is (lower, upper).
"""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray
from hostfactor._data.chunks import make_slices
from hostfactor._data.name_matching import normalize_name
from hostfactor._data.view import View, expand_to_features, get_presence_matrix, group_rows_by_pattern
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.matching import assign_gene_names, match_view
from hostfactor._model.posterior import FactorScorer
from hostfactor._model.prediction import Prediction, build_covariate_design
from hostfactor._model.scoring import ScoredSamples
from hostfactor._model.screening import standardize_and_screen
from hostfactor._preprocessing.scale import MAX_CT
from hostfactor._preprocessing.view_transform import ViewTransform, clean_view

CREDIBLE_PERCENT = 90
TAIL_PROBABILITIES = (0.5 - CREDIBLE_PERCENT / 200, 0.5 + CREDIBLE_PERCENT / 200)
TAIL_DEVIATES = tuple(NormalDist().inv_cdf(probability) for probability in TAIL_PROBABILITIES)
BOUND_NAMES = (f"lower{CREDIBLE_PERCENT}", f"upper{CREDIBLE_PERCENT}")
# The number of samples whose draws of η, or intermediate imputations, are in memory at a time.
BATCH_ROWS = 256


def require_gibbs[Part](part: Part | None) -> Part:
    """Return a `part` of a model that only Gibbs sampling produces, or raise an `InputError` if it is None."""
    if part is None:
        raise InputError("Only a model fitted with inference 'gibbs' has credible intervals and chains.")
    return part


def compute_credible_interval(estimate: FloatArray, draws: FloatArray, axis: int) -> FloatArray:
    """Compute the quantiles of `draws`, widened to contain `estimate`, which a skewed posterior can put beyond them."""
    lower, upper = np.quantile(draws, TAIL_PROBABILITIES, axis=axis)
    return np.stack([np.minimum(lower, estimate), np.maximum(upper, estimate)])


def compute_loading_intervals(model: FittedModel) -> FloatArray:
    """Compute the intervals of the loadings on the log scale, of shape (2, K, P)."""
    return _compute_normal_interval(model.factors.loadings, model.factors.variance) * model.gene_sds


def compute_score_intervals(model: FittedModel, result: ScoredSamples) -> FloatArray:
    """Compute the intervals of the factor scores, of shape (2, N, K)."""
    coefficients = require_gibbs(model.uncertainty).score_variance
    variance = coefficients[:, 0] + result.scores**2 @ coefficients[:, 1:].T + result.score_variance
    return _compute_normal_interval(result.scores, variance)


def compute_weight_draws(model: FittedModel) -> FloatArray:
    """Compute the draws of the factors' weights in η, of shape (D, T, K)."""
    task_draws = require_gibbs(model.uncertainty).task_draws
    deviations = [draws.coefficients[:, 1 : 1 + model.n_factors] for draws in task_draws]
    return model.linear_predictor.factor_weights + np.stack(deviations, axis=1)


def compute_outcome_intervals(model: FittedModel, result: ScoredSamples) -> list[FloatArray]:
    """Compute, per outcome, the intervals of its estimates, of shape (2, N, n_estimates)."""
    batches_by_outcome: list[list[FloatArray]] = [[] for _ in model.outcomes]
    for rows in make_slices(len(result.eta), BATCH_ROWS):
        batch = ScoredSamples._make(array[rows] for array in result)
        eta_draws = _compute_eta_draws(model, batch)
        n_samples, n_draws, _ = eta_draws.shape
        for batches, (outcome, tasks) in zip(batches_by_outcome, model.outcome_slices, strict=True):
            flat_eta = eta_draws[:, :, tasks].reshape(n_samples * n_draws, -1)
            draws = outcome.predict_estimates(flat_eta, np.zeros(1)).reshape(n_samples, n_draws, -1)
            estimates = outcome.predict_estimates(batch.eta[:, tasks], batch.variance[:, tasks])
            batches.append(compute_credible_interval(estimates, draws, axis=1))
    return [np.concatenate(batches, axis=1) for batches in batches_by_outcome]


def _compute_eta_draws(model: FittedModel, result: ScoredSamples) -> FloatArray:
    """Compute the posterior predictive draws of η, of shape (N, D, T)."""
    missing_variance = result.variance + result.missing_draw_variance
    eta_draws = []
    start = 0
    for task, draws in enumerate(require_gibbs(model.uncertainty).task_draws):
        stop = start + len(draws.feature_indices) + len(draws.dense_weights)
        design = np.column_stack([np.ones(len(result.scores)), result.scores, result.residual_features[:, start:stop]])
        noise = np.sqrt(draws.variance + missing_variance[:, [task]]) * draws.normal_deviates
        eta_draws.append(result.eta[:, [task]] + design @ draws.coefficients.T + noise)
        start = stop
    return np.stack(eta_draws, axis=2)


def _compute_normal_interval(mean: FloatArray, variance: FloatArray) -> FloatArray:
    return np.stack([mean + deviate * np.sqrt(variance) for deviate in TAIL_DEVIATES])


class Imputation(NamedTuple):
    """Tables of samples by a view's modeled features. An observed value appears unchanged in all three."""

    values: pd.DataFrame
    lower90: pd.DataFrame
    upper90: pd.DataFrame

    def as_table(self) -> pd.DataFrame:
        """Join the values, the lower bounds and the upper bounds side by side."""
        tables = [self.values]
        for bound_name, bounds in zip(BOUND_NAMES, (self.lower90, self.upper90), strict=True):
            tables.append(bounds.set_axis([f"{bound_name}({feature})" for feature in bounds.columns], axis=1))
        return pd.concat(tables, axis=1)


def impute_view(
    model: FittedModel,
    views: Sequence[View],
    variables: Mapping[str, Sequence[Any]],
    prediction: Prediction,
    view_name: str,
) -> Imputation:
    """Impute a view's missing values from the factors, on the scale of its input. `prediction` is that of `views`."""
    if model.is_panel:
        raise InputError("A panel has no factors to impute from.")
    normalized_names = [normalize_name(name) for name in model.view_names]
    if normalize_name(view_name) not in normalized_names:
        raise InputError(f"The model has no view {view_name!r}. Its views are {format_items(model.view_names, 20)}.")
    prediction.raise_if_shifted()
    view_index = normalized_names.index(normalize_name(view_name))
    transform = model.views[view_index]
    factors = model.factors.select_features(model.view_slices[view_index])

    scores = prediction.result.scores
    design, _ = build_covariate_design(model, variables, len(scores))
    observed, size_factors = _get_observed_values(model, view_index, views[view_index])
    scorer = FactorScorer.from_posterior(model.factors)
    tables = np.empty((len(Imputation._fields), *observed.shape))
    missing_mask = np.isnan(observed)
    is_incomplete = missing_mask.any(axis=1)
    for has_view, pattern_rows in group_rows_by_pattern(get_presence_matrix(views)):
        score_covariance = scorer.compute_covariance(expand_to_features(has_view, model.view_slices))
        score_variance = np.sum(factors.loadings * (score_covariance @ factors.loadings), axis=0)
        row_indices = np.arange(len(scores))[pattern_rows][is_incomplete[pattern_rows]]
        for batch in make_slices(len(row_indices), BATCH_ROWS):
            rows = row_indices[batch]
            mean = scores[rows] @ factors.loadings + np.nan_to_num(design[rows]) @ factors.covariate_effects
            variance = scores[rows] ** 2 @ factors.variance + 1 / factors.precision + score_variance
            quantiles = transform.inverse_transform(mean, variance, deviates=[0.0, *TAIL_DEVIATES])
            for table, estimates in zip(tables, quantiles, strict=True):
                table[rows] = _apply_size_factors(transform, estimates, size_factors[rows])
    np.copyto(tables, observed, where=~missing_mask)

    index = pd.Index(prediction.sample_ids, name="sample")
    columns = [transform.genes[gene_index] for gene_index in transform.selected_indices]
    return Imputation._make(pd.DataFrame(table, index, columns, copy=False) for table in tables)


def _get_observed_values(model: FittedModel, view_index: int, view: View) -> tuple[FloatArray, FloatArray]:
    """Return the modeled features of `view` on the scale of the imputed values, and each sample's size factor.

    A missing value is NaN. A sample that lacks the view has the size factor 1.
    """
    transform = model.views[view_index]
    matched = match_view(transform, view)
    standardized, screening = standardize_and_screen(model, matched, "auto")
    # If screening has selected a cohort or a conversion, the values have no unit in common but the model's.
    if screening.diagnostics or (model.cohorts and transform.is_platform_dependent):
        values = transform.inverse_transform(standardized, np.zeros(1), deviates=[0.0, *TAIL_DEVIATES])[0]
        return values, np.ones(view.n_samples)
    del standardized

    unconverted = clean_view(
        assign_gene_names(transform, view),
        transform.log_transform.scale,
        transform.missing_codes,
        None,
        transform.detection_limits,
    )
    values = np.vstack(
        [transform.extract_features(batch, matched.columns) for batch in unconverted.iter_batches(np.float64)]
    )
    batches = matched.view.iter_batches(np.float64)
    size_factors = [transform.log_transform.compute_size_factors(batch, matched.columns) for batch in batches]
    return values, np.nan_to_num(np.concatenate(size_factors), nan=1)


def _apply_size_factors(transform: ViewTransform, values: FloatArray, size_factors: FloatArray) -> FloatArray:
    """Convert `values` on the input scale from the size factor 1 to each sample's own."""
    log_transform = transform.log_transform
    if not len(log_transform.reference_indices):
        return values
    if log_transform.scale != "log":
        return values * size_factors[:, None]
    logs = MAX_CT - values if transform.is_ct else values
    abundances = np.maximum(np.exp2(logs) - log_transform.offset, 0)
    logs = np.log2(log_transform.offset + abundances * size_factors[:, None])
    return MAX_CT - logs if transform.is_ct else logs
