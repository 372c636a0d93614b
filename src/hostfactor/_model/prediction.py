"""The steps of a prediction: design matrices, the pass that screens and scores the views, and outlier flags.

`pipeline.predict_samples` calls them in order. A `variables` argument maps the names of the covariates and clinical
predictors to their values.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray, concatenate_arrays, to_device
from hostfactor._data.name_matching import normalize_labels
from hostfactor._data.view import View, get_presence_matrix, get_view_widths
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_count, format_items
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.linear_predictor import compute_additive_terms
from hostfactor._model.matching import MIN_RECOVERED_FRACTION, MatchedView, compute_sample_coverage, match_view
from hostfactor._model.scoring import ScoredSamples, SignatureEvaluator
from hostfactor._model.screening import (
    Screening,
    keep_values,
    map_standardized_batches,
    map_unscreened_batches,
    merge_screenings,
    standardize_and_screen,
    standardize_lazily,
)

# A sample is an outlier if the root mean square of its standardized genes, or of their standardized residuals, exceeds
# this distance.
OUTLIER_DISTANCE = 3.0


@dataclass(frozen=True)
class Prediction:
    """The scores and linear predictors of some samples.

    Attributes
    ----------
    sample_ids : list of str
    result : ScoredSamples
        Its η includes the additive terms.
    is_outlier : array of shape (N,)
        Whether a sample is far from the training data, or has too few observed genes.
    diagnostics : list of Diagnostic
    shift_description : str
        Describes a gene-wise shift from the training data, or is empty. Under a shift, only the ranking is valid.
    additive_terms : dict of arrays of shape (N, T)
        The clinical and kernel terms of η, by name.
    """

    sample_ids: list[str]
    result: ScoredSamples
    is_outlier: BoolArray
    diagnostics: list[Diagnostic]
    shift_description: str = ""
    additive_terms: dict[str, FloatArray] = field(default_factory=dict)

    @property
    def is_shifted(self) -> bool:
        return bool(self.shift_description)

    def raise_if_shifted(self) -> None:
        if self.is_shifted:
            raise InputError(
                f"{self.shift_description} Predicted labels and probabilities would be wrong. Align the model to their "
                "cohort first, with --align or aligned_to(X). The ranking from decision_function or explain needs no "
                "alignment."
            )


class Designs(NamedTuple):
    """The design matrices of some samples, with NaN for unknown values."""

    covariates: FloatArray
    predictors: FloatArray
    diagnostics: list[Diagnostic]


def build_designs(
    model: FittedModel, variables: Mapping[str, Sequence[Any]], n_samples: int, *, signature_only: bool = False
) -> Designs:
    """Encode the covariates and, unless `signature_only` is set, the clinical predictors."""
    covariates, diagnostics = build_covariate_design(model, variables, n_samples)
    if signature_only or model.clinical is None:
        return Designs(covariates, np.zeros((n_samples, 0)), diagnostics)
    predictors, predictor_diagnostics = model.clinical.build_design(variables)
    return Designs(covariates, predictors, diagnostics + predictor_diagnostics)


def build_covariate_design(
    model: FittedModel, variables: Mapping[str, Sequence[Any]], n_samples: int
) -> tuple[FloatArray, list[Diagnostic]]:
    """Encode the covariates, with NaN for the unknown values, which scoring infers from the genes."""
    unexpected_names = variables.keys() - set(model.metadata_column_names)
    if unexpected_names:
        raise InputError(f"The model was not adjusted for {format_items(sorted(unexpected_names))}.")
    designs: list[FloatArray] = [np.zeros((n_samples, 0))]
    diagnostics = []
    for covariate in model.covariates:
        values = normalize_labels(variables.get(covariate.name, [None] * n_samples), covariate.levels)
        design = covariate.transform(values)
        designs.append(design)
        unknown_rows = np.flatnonzero(np.isnan(design[:, 0]))
        if not unknown_rows.size:
            continue
        unseen_levels = dict.fromkeys(values[row] for row in unknown_rows if values[row] is not None)
        cause = f"missing or was not seen in training: {format_items(unseen_levels)}" if unseen_levels else "not given"
        sample_count = format_count(unknown_rows.size, "sample")
        message = f"{covariate.name!r} was inferred from the genes for {sample_count}, where it is {cause}."
        diagnostics.append(make_info("covariate_inferred", message, name=covariate.name, n_samples=unknown_rows.size))
    return np.hstack(designs), diagnostics


def score_views(
    model: FittedModel,
    matched_views: list[MatchedView],
    covariate_design: FloatArray,
    scale: str | Mapping[str, str] | None,
) -> tuple[ScoredSamples, Screening]:
    """Screen and standardize each view, and score the views together.

    The first view is read in chunks, each with the same rows of the other views. `scale` declares the scale of the
    values. If it is None, they are known to have the model's scale, and are not screened.
    """
    other_values = []
    screenings = {}
    for matched in matched_views[1:]:
        values, screenings[matched.transform.name] = standardize_lazily(model, matched, scale)
        other_values.append(values)

    evaluator = SignatureEvaluator(
        model.factors,
        model.linear_predictor,
        draws=() if model.uncertainty is None else model.uncertainty.task_draws,
        views=model.view_slices,
        panel_posterior=model.panel_factors if model.kernels else None,
    )
    result, screenings[matched_views[0].transform.name] = map_standardized_batches(
        model, matched_views[0], scale, partial(_score_batch, evaluator), [covariate_design, *other_values]
    )
    return ScoredSamples._make(result), merge_screenings(screenings)


def _score_batch(
    evaluator: SignatureEvaluator, values: FloatArray, covariate_design: FloatArray, *other_values: FloatArray
) -> ScoredSamples:
    values = concatenate_arrays([values, *(to_device(other, like=values) for other in other_values)], axis=1)
    return evaluator.evaluate(values, covariate_design)


def flag_outliers(model: FittedModel, views: Sequence[View], result: ScoredSamples) -> BoolArray:
    """Flag the samples that are far from the training data, or whose observed genes recover too little of the model."""
    observed_fraction = result.observed_fraction
    is_outlier = (result.distance > OUTLIER_DISTANCE) | (observed_fraction == 0)
    # The genes of an absent view are not expected, because the predictive variance allows for them.
    expected_fraction = get_presence_matrix(views) @ get_view_widths(model.view_slices) / len(model.gene_means)
    has_missing_genes = observed_fraction < expected_fraction - 1e-9
    if has_missing_genes.any():
        has_low_coverage = compute_sample_coverage(model, result) < MIN_RECOVERED_FRACTION
        is_due_to_missing_genes = (expected_fraction == 1) | (observed_fraction < expected_fraction / 2)
        is_outlier |= has_missing_genes & has_low_coverage & is_due_to_missing_genes
    return is_outlier


def add_additive_terms(
    model: FittedModel, result: ScoredSamples, predictor_design: FloatArray, *, signature_only: bool = False
) -> tuple[ScoredSamples, dict[str, FloatArray]]:
    """Add the variance of an alignment to η and, unless `signature_only` is set, the clinical and kernel terms.

    Returns the updated result, and the terms by name.
    """
    if model.alignment is not None:
        result = result._replace(variance=result.variance + model.alignment.added_variance)
    # A panel has no factors, but its result holds the scores of `model.panel_factors` for the kernel terms to read.
    scores = result.scores
    result = result._replace(scores=scores[:, : model.n_factors])
    if signature_only:
        return result, {}
    additive = compute_additive_terms(model.clinical, predictor_design, model.kernels, scores, result.eta.shape[1])
    if not additive.terms:
        return result, {}
    result = result._replace(
        eta=result.eta + sum(additive.terms.values()),
        variance=result.variance + additive.missing_variance,
    )
    if model.uncertainty is not None:
        result = result._replace(missing_draw_variance=result.missing_draw_variance + additive.coefficient_variance)
    return result, additive.terms


def diagnose_samples(
    model: FittedModel, views: Sequence[View], screening: Screening, is_outlier: BoolArray
) -> list[Diagnostic]:
    """Report absent views, scale corrections, and either a shift or the outliers."""
    n_samples = len(is_outlier)
    diagnostics = []
    for transform, view in zip(model.views, views, strict=True):
        n_absent = np.sum(~view.present_mask)
        if n_absent and len(transform.selected_indices):
            message = (
                f"{n_absent:,} of {n_samples:,} samples lack the view {transform.name!r}, and are scored from the "
                "other views."
            )
            diagnostics.append(make_info("view_absent", message, view=transform.name, n_samples=n_absent))
    diagnostics += screening.diagnostics
    if screening.shift_description:
        message = (
            f"{screening.shift_description} Their scores can be compared with each other, but not with those of the "
            "training samples."
        )
        diagnostics.append(make_info("dataset_shift", message))
    elif is_outlier.any():
        outlier_ids = views[0].get_sample_ids(np.flatnonzero(is_outlier))
        message = (
            f"{len(outlier_ids):,} of {n_samples:,} samples are far from the training data or have few measured "
            f"genes, so their predictions are unreliable: {format_items(outlier_ids)}."
        )
        diagnostics.append(make_info("outlier_samples", message, n_samples=len(outlier_ids)))
    return diagnostics


def concatenate_predictions(
    predictions: Sequence[Prediction], rows: Sequence[IndexArray], sample_ids: list[str]
) -> Prediction:
    """Merge the predictions for disjoint `rows` of a dataset into its row order, without their diagnostics."""
    order = np.argsort(np.concatenate(rows))
    result = ScoredSamples.concatenate([prediction.result for prediction in predictions])
    is_outlier = np.concatenate([prediction.is_outlier for prediction in predictions])
    additive_terms = {
        name: np.concatenate([prediction.additive_terms[name] for prediction in predictions])[order]
        for name in predictions[0].additive_terms
    }
    return Prediction(
        sample_ids=sample_ids,
        result=ScoredSamples._make(array[order] for array in result),
        is_outlier=is_outlier[order],
        diagnostics=[],
        additive_terms=additive_terms,
    )


def standardize_view(matched: MatchedView) -> FloatArray:
    """Standardize all samples of a view without screening, with NaN for missing values."""
    (values,) = map_unscreened_batches(matched, keep_values, [])
    return values


def standardize_like_training(model: FittedModel, view_index: int, view: View) -> FloatArray:
    """Standardize a view, each sample on the scale of the most similar training cohort if there were several."""
    matched = match_view(model.views[view_index], view)
    values, _ = standardize_and_screen(model, matched, "auto" if model.cohorts else None)
    return values
