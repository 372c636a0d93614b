"""The pooling of several training cohorts on one log scale.

Each cohort gets a transform of its own, and `location_scale` then maps its logs to the common scale. The cohorts stay
where they are stored: the pooled view applies these transforms to each chunk that is read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data import storage
from hostfactor._data.dataset import Dataset
from hostfactor._data.gene_ids import check_gene_names
from hostfactor._data.groups import encode_groups
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.stacking import RowBlock, StackedArray, StackedView, stack_blocks
from hostfactor._data.values import compute_row_means, get_evenly_spaced_indices
from hostfactor._data.view import View
from hostfactor._diagnostics import Diagnostic, make_info, make_warning
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._outcomes import detect_time_unit_mismatch, encode_targets, fit_outcome
from hostfactor._preprocessing.location_scale import (
    TargetMoments,
    compute_average_cohort_moments,
    estimate_location_scale,
    fit_within_cohort_effects,
)
from hostfactor._preprocessing.quality_control import DataSubsample
from hostfactor._preprocessing.ranks import detect_ordinal
from hostfactor._preprocessing.scale import SCALE_DESCRIPTIONS, AmbiguousScaleError
from hostfactor._preprocessing.view_transform import (
    ViewFit,
    ViewTransform,
    compute_selection_scores,
    fit_normalized_log_transform,
    fit_view_transform,
)
from hostfactor._settings import Settings

# A view needs this many samples in a cohort to be aligned.
MIN_ALIGNMENT_SAMPLES = 6
# The outcome effects are estimated in memory, from a subsample of at most this fraction of `MAX_LOADED_BYTES`.
EFFECT_SUBSAMPLE_FRACTION = 1 / 8


class CohortFit(NamedTuple):
    """The transform of all genes of one cohort, which depends on no other cohort's samples."""

    transform: ViewTransform
    selection_scores: FloatArray  # Per selected feature.
    n_samples: int


@dataclass(frozen=True, kw_only=True)
class CohortView(StackedView):
    """The values of several cohorts, with the fit of each cohort's raw values by its name."""

    cohort_fits: Mapping[str, CohortFit]


def attach_cohort_fits(view: View, pooled_view: View) -> View:
    """Attach the fits that gave `pooled_view` to the raw `view`, so that a fold reuses those of its whole cohorts."""
    if not isinstance(pooled_view, CohortView):
        return view
    attributes = {field.name: getattr(view, field.name) for field in fields(View)}
    return CohortView(**attributes, cohort_fits=pooled_view.cohort_fits)


def is_too_small_to_align(view: View) -> bool:
    """Return whether only some samples have `view`, and fewer than `MIN_ALIGNMENT_SAMPLES`."""
    return bool(0 < view.present_mask.sum() < min(MIN_ALIGNMENT_SAMPLES, view.n_samples))


def check_cohort_outcomes(dataset: Dataset) -> list[Diagnostic]:
    """Raise or warn if an outcome differs only between cohorts, since the alignment removes such differences."""
    cohort_rows = dataset.get_cohort_rows()
    diagnostics: list[Diagnostic] = []
    if len(cohort_rows) < 2:
        return diagnostics
    for outcome in dataset.outcomes:
        columns = {cohort: outcome.take_rows(rows) for cohort, rows in cohort_rows.items()}
        labeled_columns = {cohort: column for cohort, column in columns.items() if column.observed_values}
        if all(len(set(column.observed_values)) == 1 for column in labeled_columns.values()):
            raise InputError(
                f"No cohort has two values of {outcome.name!r}, so it is fully confounded with the cohorts' platforms."
            )
        diagnostics += detect_time_unit_mismatch(labeled_columns)
        if len(labeled_columns) > 1:
            for cohort in labeled_columns:
                diagnostics += _check_exclusive_classes(cohort, labeled_columns)
    return diagnostics


def _check_exclusive_classes(cohort: str, columns: dict[str, MetadataColumn]) -> list[Diagnostic]:
    """Warn if `cohort` has classes that no other cohort has, and raise if all of its classes are exclusive."""
    column = columns[cohort]
    other_levels = sorted({level for name, other in columns.items() if name != cohort for level in other.levels})
    exclusive_levels = sorted(column.levels.difference(other_levels))
    if not exclusive_levels:
        return []
    message = (
        f"Only cohort {cohort!r} has {format_items(exclusive_levels)} for {column.name!r}; the others have "
        f"{format_items(other_levels)}. If these are synonyms for the same classes, map them, as in "
        f"--label {other_levels[0]}={exclusive_levels[0]}."
    )
    if len(exclusive_levels) == len(column.levels):
        raise InputError(message)
    levels = [str(level) for level in exclusive_levels]
    return [make_warning("cohort_exclusive_classes", message, cohort=cohort, outcome=column.name, classes=levels)]


def fit_pooled_view_transform(
    dataset: Dataset, view: View, settings: Settings, excluded_mask: BoolArray | None
) -> ViewFit:
    """Fit like `fit_view_transform`, after putting the cohorts of `dataset` on one log scale.

    The view in the result is a `CohortView`. Ordinal features mean the same in all cohorts, so they are not pooled.
    """
    may_be_ordinal = settings.likelihood != "gaussian" and view.present_mask.any() and not isinstance(view, CohortView)
    if may_be_ordinal and detect_ordinal(DataSubsample.from_view(view.drop_absent_samples()).values):
        return fit_view_transform(view, settings, excluded_mask=excluded_mask)

    outcomes = [fit_outcome(column) for column in dataset.outcomes]
    targets = encode_targets(outcomes, dataset.outcomes, dataset.n_samples)
    rows_by_cohort, diagnostics = _select_alignable_rows(dataset, view)
    diagnostics += check_gene_names(view.genes or [])
    cohort_fits = _fit_cohorts(view, rows_by_cohort, settings, excluded_mask, targets)
    diagnostics.append(_report_cohort_scales(cohort_fits))

    shared_mask = _find_shared_genes(cohort_fits)
    if not shared_mask.all():
        n_shared = int(shared_mask.sum())
        message = f"{n_shared:,} genes are measured in more than half of the cohorts, and are used."
        diagnostics.append(make_info("genes_shared_by_cohorts", message, count=n_shared))
    cohort_rows = list(rows_by_cohort.values())
    pooled_view = _pool_cohorts(view, cohort_rows, cohort_fits, shared_mask, targets, dataset.get_group_codes())

    cohort_scores = [_expand_to_genes(fit.transform, fit.selection_scores)[shared_mask] for fit in cohort_fits.values()]
    selection_scores = np.zeros(len(shared_mask))
    selection_scores[shared_mask] = _average_over_cohorts(np.array(cohort_scores), cohort_rows)
    pooled_fit = fit_normalized_log_transform(pooled_view, settings, selection_scores)
    diagnostics += pooled_fit.diagnostics
    input_genes = list(view.genes) if view.genes else None
    transform = replace(pooled_fit.transform, input_genes=input_genes, n_inputs=view.n_genes)
    return pooled_fit._replace(transform=transform, diagnostics=diagnostics)


def _select_alignable_rows(dataset: Dataset, view: View) -> tuple[dict[str, IndexArray], list[Diagnostic]]:
    """Return the rows that have `view` in each cohort where they are enough to align, and report the other cohorts."""
    cohort_rows = {}
    diagnostics = []
    for cohort, rows in dataset.get_cohort_rows().items():
        cohort_view = view.take_rows(rows)
        if is_too_small_to_align(cohort_view):
            sample_ids = cohort_view.drop_absent_samples().get_sample_ids()
            message = (
                f"In cohort {cohort!r} only {format_items(sample_ids)} have it, too few to align, so it is not used "
                "for them."
            )
            diagnostics.append(make_info("view_too_small_to_align", message, cohort=cohort, sample_ids=sample_ids))
        elif cohort_view.present_mask.any():
            cohort_rows[cohort] = rows[cohort_view.present_mask]
    if not cohort_rows:
        raise InputError(f"No cohort has the {MIN_ALIGNMENT_SAMPLES} samples with a value that aligning it needs.")
    return cohort_rows, diagnostics


def _fit_cohorts(
    view: View,
    rows_by_cohort: dict[str, IndexArray],
    settings: Settings,
    excluded_mask: BoolArray | None,
    targets: FloatArray,
) -> dict[str, CohortFit]:
    """Fit a transform of all genes to each cohort. One cohort is the reference that identifies others' Ct values."""
    # A panel's constraints change the genes of a fit, so a fit without them cannot be reused.
    attached_fits = view.cohort_fits if isinstance(view, CohortView) and view.candidate_genes is None else {}
    fits = {name: fit for name, fit in attached_fits.items() if fit.n_samples == len(rows_by_cohort.get(name, ()))}
    pending_cohorts = [cohort for cohort in rows_by_cohort if cohort not in fits]
    if not pending_cohorts:
        return {cohort: fits[cohort] for cohort in rows_by_cohort}
    settings = replace(settings, max_genes=None, panel_size=None)

    def fit_cohort(cohort: str, reference_logs: FloatArray | None) -> CohortFit:
        rows = rows_by_cohort[cohort]
        try:
            fit = fit_view_transform(
                view.take_rows(rows),
                settings,
                excluded_mask=excluded_mask,
                targets=targets[rows],
                reference_logs=reference_logs,
            )
        except InputError as error:
            raise type(error)(f"In cohort {cohort!r}: {error}") from error
        return CohortFit(fit.transform, compute_selection_scores(fit.transform, settings, fit.qc), len(rows))

    ambiguity_errors = []
    for cohort in pending_cohorts:
        try:
            fits[cohort] = fit_cohort(cohort, None)
        except AmbiguousScaleError as error:
            ambiguity_errors.append(error)
    if not fits:
        raise ambiguity_errors[0]

    # Only logs can be mistaken for ΔCt values, and those come from panels of few genes.
    reference = max(
        (fit.transform for fit in fits.values()),
        key=lambda transform: (transform.scale != "log", transform.is_ct, len(transform.mean)),
    )
    reference_means = _expand_to_genes(reference, reference.mean)
    reference_logs = pd.Series(reference_means, reference.genes)[reference.input_genes or reference.genes].to_numpy()
    for cohort in pending_cohorts:
        if cohort not in fits or _has_reversed_means(fits[cohort].transform, reference_means):
            fits[cohort] = fit_cohort(cohort, reference_logs if reference.is_abundance else None)
    return {cohort: fits[cohort] for cohort in rows_by_cohort}


def _has_reversed_means(transform: ViewTransform, reference_means: FloatArray) -> bool:
    """Return whether the gene means of `transform` covary negatively with `reference_means`."""
    reference_deviations = reference_means[transform.selected_indices] - np.nanmean(reference_means)
    return bool(np.nansum((transform.mean - transform.mean.mean()) * reference_deviations) < 0)


def _report_cohort_scales(cohort_fits: dict[str, CohortFit]) -> Diagnostic:
    descriptions = []
    for cohort, fit in cohort_fits.items():
        scale = fit.transform.scale
        scale_description = "Cts" if fit.transform.is_ct else SCALE_DESCRIPTIONS.get(scale, scale)
        descriptions.append(f"{cohort!r} ({fit.n_samples:,} samples, {scale_description})")
    message = f"Each cohort is put on its own scale, and aligned with the others: {', '.join(descriptions)}."
    return make_info("cohorts_aligned", message, cohorts=list(cohort_fits))


def _find_shared_genes(cohort_fits: dict[str, CohortFit]) -> BoolArray:
    """Find the genes that vary in more than half of the cohorts."""
    sds = [_expand_to_genes(fit.transform, fit.transform.sd) for fit in cohort_fits.values()]
    shared_mask = np.mean(~np.isnan(sds), axis=0) > 1 / 2
    if not shared_mask.any():
        raise InputError(
            f"No gene varies in most of the cohorts {format_items(cohort_fits)}. If they name probes, use --platform."
        )
    return shared_mask


def _pool_cohorts(
    view: View,
    cohort_rows: list[IndexArray],
    cohort_fits: dict[str, CohortFit],
    shared_mask: BoolArray,
    targets: FloatArray,
    groups: IndexArray | None,
) -> CohortView:
    """Build a view of logs with a common location and scale, which is NaN outside the cohorts and `shared_mask`.

    The common scale averages the cohorts' own log2 scales, so an effect on it is the cohorts' mean log2 fold change.
    """
    shared_genes = np.flatnonzero(shared_mask)
    transforms = [
        fit.transform.select_features(np.flatnonzero(shared_mask[fit.transform.selected_indices]))
        for fit in cohort_fits.values()
    ]
    blocks = []
    for rows, transform in zip(cohort_rows, transforms, strict=True):
        columns = np.full(len(shared_mask), -1)
        columns[transform.selected_indices] = np.arange(len(transform.selected_indices))
        blocks.append(RowBlock(transform.clean_view(view.take_rows(rows)), rows, columns, transform.transform))
    shared_blocks = [block._replace(columns=block.columns[shared_genes]) for block in blocks]
    effects = _estimate_effects(shared_blocks, targets, groups)

    reference_moments = compute_average_cohort_moments(targets, cohort_rows)
    expected_moments = []
    for rows in cohort_rows:
        cohort_moments = TargetMoments.from_targets(targets[rows], fallback=reference_moments)
        expected_moments.append(cohort_moments.predict_feature_moments(reference_moments, effects))
    means = np.array([_expand_to_genes(transform, transform.mean)[shared_genes] for transform in transforms])
    sds = np.array([_expand_to_genes(transform, transform.sd)[shared_genes] for transform in transforms])
    common_mean = _estimate_common_mean(means, cohort_rows)
    common_sd = _average_over_cohorts(sds / np.sqrt([variance for _, variance in expected_moments]), cohort_rows)

    for index, transform in enumerate(transforms):
        location, scale = estimate_location_scale(
            mean=means[index],
            sd=sds[index],
            n_samples=len(cohort_rows[index]),
            reference_sd=common_sd,
            expected_moments=expected_moments[index],
        )
        # Standardization with these two gives common_mean + common_sd × (log − location) / scale.
        relative_scale = scale / common_sd
        offset = location - common_mean * relative_scale
        is_measured = ~np.isnan(location)
        pooling_transform = replace(transform, mean=offset[is_measured], sd=relative_scale[is_measured])
        blocks[index] = blocks[index]._replace(transform=pooling_transform.transform)

    pooled_mask = np.isin(np.arange(view.n_samples), np.concatenate(cohort_rows))
    return CohortView(
        values=stack_blocks(blocks, view.n_samples),
        genes=None if view.genes is None else transforms[0].genes,
        sample_ids=view.get_sample_ids(),
        client=view.client,
        name=view.name,
        scale="log",
        measured_rows=None if pooled_mask.all() else pooled_mask,
        cohort_fits=cohort_fits,
    ).copy_gene_constraints(view)


def _estimate_effects(blocks: list[RowBlock], targets: FloatArray, groups: IndexArray | None) -> FloatArray:
    """Estimate the T x P within-cohort effects of `targets` on the standardized `blocks`, from a subsample of each."""
    n_genes = len(blocks[0].columns)
    if not targets.shape[1]:
        return np.zeros((0, n_genes))
    sampled_fraction = EFFECT_SUBSAMPLE_FRACTION * storage.MAX_LOADED_BYTES / (4 * len(targets) * n_genes)
    sampled_rows = []
    for block in blocks:
        count = max(int(sampled_fraction * len(block.rows)), MIN_ALIGNMENT_SAMPLES)
        sampled_rows.append(block.rows[get_evenly_spaced_indices(len(block.rows), count)])
    rows = np.sort(np.concatenate(sampled_rows))
    return fit_within_cohort_effects(
        values=StackedArray(blocks, (len(targets), n_genes))[rows],
        targets=targets[rows],
        cohort_rows=[np.searchsorted(rows, cohort_rows) for cohort_rows in sampled_rows],
        groups=None if groups is None else encode_groups(groups[rows]),
    )


def _expand_to_genes(transform: ViewTransform, per_feature: FloatArray) -> FloatArray:
    """Expand from one value per selected feature to one per unique gene, with NaN for the unselected ones."""
    expanded = np.full(len(transform.genes), np.nan)
    expanded[transform.selected_indices] = per_feature
    return expanded


def _average_over_cohorts(per_cohort: FloatArray, cohort_rows: Sequence[IndexArray]) -> FloatArray:
    """Average a statistic of shape (n_cohorts, P) over the cohorts that have it, weighted by their sample counts."""
    sample_counts = np.array([len(rows) for rows in cohort_rows])
    return sample_counts @ np.nan_to_num(per_cohort) / (sample_counts @ ~np.isnan(per_cohort))


def _estimate_common_mean(means: FloatArray, cohort_rows: Sequence[IndexArray]) -> FloatArray:
    """Average the cohorts' gene means, with an offset per cohort so that absent genes cause no bias."""
    offsets = compute_row_means(means - _average_over_cohorts(means, cohort_rows))
    return _average_over_cohorts(means - offsets[:, None], cohort_rows)
