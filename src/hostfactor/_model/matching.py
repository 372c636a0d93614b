"""Matching of a model's genes to the columns of new data, and the fraction of the model that the matches recover."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.dataset import reorder_views
from hostfactor._data.gene_ids import match_genes_across_id_types
from hostfactor._data.view import View
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.posterior import FactorScorer
from hostfactor._model.scoring import ScoredSamples, SignatureEvaluator, compute_feature_weights
from hostfactor._preprocessing.preprocessor import get_unusable_view_names
from hostfactor._preprocessing.view_transform import ViewTransform

# The genes that are present must recover this fraction of the variance of each signature or, in a model without
# outcomes, of the factor scores.
MIN_RECOVERED_FRACTION = 0.7
# New shares must have this fraction of the training features, modeled or not, since all enter each centered log ratio.
MIN_COMPOSITION_FRACTION = 0.75


class MatchedView(NamedTuple):
    """One view of new data, with the transform that standardizes it."""

    transform: ViewTransform
    view: View  # Its duplicate genes are merged.
    columns: IndexArray  # The column of `view` for each of the transform's genes, or -1.
    raw_view: View  # As it was given.

    @property
    def is_present(self) -> BoolArray:
        """Per modeled gene, whether the view has it and the model's platform measures it."""
        return (self.columns[self.transform.selected_indices] >= 0) & self.transform.measured_mask


class Coverage(NamedTuple):
    """How much of a model a subset of its genes recovers."""

    fraction: float
    target: str  # What `fraction` refers to, such as "its signature".


def order_views_like_model(model: FittedModel, views: Sequence[View]) -> list[View]:
    """Put joined `views` in the model's order, with an empty view for each one that is absent."""
    expected = {view.name: (view.input_genes, view.n_inputs) for view in model.views}
    return reorder_views(expected, views, get_unusable_view_names(model.fit_record.diagnostics))


def match_views(model: FittedModel, views: Sequence[View]) -> tuple[list[MatchedView], list[Diagnostic]]:
    """Match the genes of every view, and raise an `InputError` if too many are absent.

    The genes of a view that all samples lack do not count as absent.
    """
    matched_views = [match_view(transform, view) for transform, view in zip(model.views, views, strict=True)]
    for matched in matched_views:
        _validate_composition(matched)
        if model.is_panel:
            _validate_panel_genes(matched)
    is_present = np.concatenate([matched.is_present for matched in matched_views])
    is_measured = ~np.isnan(model.gene_means)
    if not np.any(is_measured & ~is_present):
        return matched_views, []
    _, diagnostics = validate_coverage(model, is_present, views)
    return matched_views, diagnostics


def match_view(transform: ViewTransform, view: View) -> MatchedView:
    """Merge the duplicate genes of `view`, and locate the transform's genes in it."""
    cleaned_view = transform.clean_view(assign_gene_names(transform, view))
    columns = locate_columns(transform, cleaned_view)
    return MatchedView(transform=transform, view=cleaned_view, columns=columns, raw_view=view)


def select_matching_cohorts(model: FittedModel, views: Sequence[View]) -> FittedModel:
    """Give each view of a model of several cohorts the genes of the training cohort that its columns match best.

    This only decides whether too many genes are absent. Each sample's cohort is selected when it is standardized.
    """
    if not model.cohorts:
        return model
    transforms = []
    for transform, view in zip(model.views, views, strict=True):
        cohort_transforms = list(model.get_cohort_transforms(transform.name).values())
        if not cohort_transforms or not view.present_mask.any():
            transforms.append(transform)
            continue
        unique_genes = list(dict.fromkeys(assign_gene_names(transform, view).genes or []))
        best_transform = max(cohort_transforms, key=partial(_compute_gene_overlap, unique_genes))
        transforms.append(replace(best_transform, missing_codes=[], conversion=None, detection_limits=None))
    return replace(model, views=transforms)


def _compute_gene_overlap(genes: list[str], transform: ViewTransform) -> float:
    """Compute the fraction of the genes that `transform` measures that are among `genes`."""
    columns = match_genes_across_id_types(transform.genes, genes, required=transform.measured_indices)
    return float(np.mean(columns[transform.measured_indices] >= 0))


def locate_columns(transform: ViewTransform, view: View) -> IndexArray:
    """Find the column of `view` for each of the transform's genes, or -1, across types of gene identifier."""
    return match_genes_across_id_types(transform.genes, view.genes or [], required=transform.measured_indices)


def assign_gene_names(transform: ViewTransform, view: View) -> View:
    """Name the columns of `view` by position if it or the training data have no gene names."""
    if view.genes is not None and transform.input_genes is not None:
        return view
    if view.n_genes != transform.n_inputs:
        raise InputError(
            f"The new data have {view.n_genes:,} genes and the model has {transform.n_inputs:,}. "
            "Without gene names on both sides, the columns must be those of the training data."
        )
    return replace(view, genes=transform.input_genes or transform.genes)


def _validate_composition(matched: MatchedView) -> None:
    transform = matched.transform
    if transform.conversion is None or transform.conversion.kind != "shares":
        return
    expected_columns = np.delete(matched.columns, transform.selected_indices[~transform.measured_mask])
    n_present = np.sum(expected_columns >= 0)
    if n_present < MIN_COMPOSITION_FRACTION * len(expected_columns):
        raise InputError(
            f"The values of {transform.name!r} are shares of a whole, so each is read relative to all the others, but "
            f"the new data have only {n_present:,} of the {len(expected_columns):,} features of the training data. "
            "Provide all of them, with 0 for a feature that was not detected."
        )


def _validate_panel_genes(matched: MatchedView) -> None:
    transform = matched.transform
    required = transform.required_indices
    absent_genes = [transform.genes[index] for index in required if matched.columns[index] < 0]
    if absent_genes:
        raise InputError(
            f"Only {len(required) - len(absent_genes):,} of the model's {len(required):,} genes are present, and a "
            f"panel needs them all. Absent: {format_items(absent_genes)}. The new data have "
            f"{format_items(matched.view.genes or [])}. With --align, a few absent genes are inferred from the others."
        )


def validate_coverage(
    model: FittedModel, is_present: BoolArray, views: Sequence[View], *, is_aligning: bool = False
) -> tuple[float, list[Diagnostic]]:
    """Return the fraction of the model that the genes in `is_present` recover, or raise if it is too small."""
    if is_present.all():
        return 1.0, []
    incomplete_views = []
    for view, columns in zip(views, model.view_slices, strict=True):
        if is_present[columns].all():
            continue
        if len(views) > 1 and not is_present[columns].any():
            raise InputError(
                f"View {view.name!r} has none of the model's features: it has {format_items(view.genes or [])}. "
                "Check that the views have the right names."
            )
        incomplete_views.append(view)

    coverage = _compute_coverage(model, is_present)
    recovered = f"{coverage.fraction:.0%} of {coverage.target}"
    absent_genes = format_items(np.array(model.modeled_genes)[~is_present])
    if coverage.fraction < MIN_RECOVERED_FRACTION:
        alignment_remedy = "" if is_aligning else "For another platform, add --align. "
        raise InputError(
            f"Only {is_present.sum():,} of the model's {len(is_present):,} genes are present. They recover "
            f"{recovered}, and at least {MIN_RECOVERED_FRACTION:.0%} is needed. Absent: {absent_genes}. The new data "
            f"have {format_items(incomplete_views[0].genes or [])}. {alignment_remedy}"
            "If the model or the data have probe ids, map them to genes with --platform."
        )
    n_absent = np.sum(~is_present)
    message = (
        f"{n_absent:,} of the model's {len(is_present):,} genes are absent, and were inferred from the rest, which "
        f"recover {recovered}: {absent_genes}."
    )
    diagnostic = make_info("genes_absent", message, n_absent=n_absent, recovered_fraction=coverage.fraction)
    return coverage.fraction, [diagnostic]


def _compute_coverage(model: FittedModel, is_present: BoolArray) -> Coverage:
    """Compute the squared correlation, under the factor model, of predictions from these genes and from all genes.

    With several outcomes, the lowest is returned. Without outcomes, the predictions are the factor scores, weighted by
    the variance that each factor explains.
    """
    factors = model.covariance_factors
    if model.outcomes:
        predictor = model.linear_predictor
        if model.panel_factors is not None:
            predictor = replace(predictor, factor_weights=predictor.feature_weights @ factors.loadings.T)
        full_weights = compute_feature_weights(factors, predictor)
        subset_weights = compute_feature_weights(factors, predictor, is_present)
        if len(model.outcomes) == 1:
            rows_by_target = {"its signature": slice(None)}
        else:
            rows_by_target = {f"its signature for {outcome.name!r}": tasks for outcome, tasks in model.outcome_slices}
    else:
        scorer = FactorScorer.from_posterior(factors)
        factor_sds = np.sqrt(factors.variance_explained)[:, None]
        full_weights = factor_sds * scorer.compute_weights()
        subset_weights = factor_sds * scorer.compute_weights(is_present)
        rows_by_target = {"its factors": slice(None)}

    gene_covariances = factors.multiply_by_covariance(full_weights)
    full_variance = np.sum(full_weights * gene_covariances, axis=1)
    subset_variance = np.sum(subset_weights * factors.multiply_by_covariance(subset_weights), axis=1)
    covariance = np.sum(subset_weights * gene_covariances, axis=1)
    recovered_variance = covariance**2 / np.maximum(subset_variance, 1e-30)
    coverages = [
        Coverage(float(recovered_variance[rows].sum() / full_variance[rows].sum()), target)
        for target, rows in rows_by_target.items()
        if full_variance[rows].any()
    ]
    if not coverages:
        # Any gene recovers a constant prediction.
        return Coverage(float(is_present.any()), next(iter(rows_by_target)))
    return min(coverages)


def compute_sample_coverage(model: FittedModel, result: ScoredSamples) -> FloatArray:
    """Compute the fraction of the model that each sample's observed genes recover.

    The variance that a sample's missing genes add is compared with that of a sample in which all genes are missing.
    """
    missing_values = np.full((1, len(model.gene_means)), np.nan)
    covariates = np.zeros((1, len(model.factors.covariate_effects)))
    empty_result = SignatureEvaluator(model.factors, model.linear_predictor).evaluate(missing_values, covariates)
    total_variance = _sum_missing_variance(model, empty_result)
    return 1 - _sum_missing_variance(model, result) / np.maximum(total_variance, 1e-30)


def _sum_missing_variance(model: FittedModel, result: ScoredSamples) -> FloatArray:
    if model.outcomes:
        return result.variance.sum(axis=1)
    return result.score_variance @ model.factors.variance_explained
