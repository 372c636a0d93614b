"""The preprocessing of a cohort on its own platform, restricted to the genes of a model and in their order."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.chunks import tree_sum
from hostfactor._data.gene_ids import match_genes_across_id_types
from hostfactor._data.values import DenseOrSparse, compute_moments, compute_power_sums, iter_row_batches
from hostfactor._data.view import View
from hostfactor._diagnostics import Diagnostic
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.matching import assign_gene_names
from hostfactor._preprocessing.quality_control import MIN_GENES_FOR_DETECTION
from hostfactor._preprocessing.view_diagnostics import SCALE_DIAGNOSTIC_CODE
from hostfactor._preprocessing.view_transform import ViewTransform, fit_view_transform
from hostfactor._settings import Settings, validate_settings

# None of a panel's genes is background, so the offset of its log transform is this fraction of the lowest of them.
PANEL_OFFSET_FRACTION = 1 / 16
# This is added to the log2 variance of a reference gene, so that one that is stable by chance does not get all weight.
MIN_REFERENCE_VARIANCE = 0.01


class Platform(NamedTuple):
    """How a cohort measures the genes of one view."""

    transform: ViewTransform  # Has the model's genes in the model's order, with their mean and sd in the cohort.
    view: View  # The cohort's values, with duplicate genes merged.
    diagnostics: list[Diagnostic]


def fit_platform(
    model: FittedModel, training: ViewTransform, view: View, scale: str, symbols: Mapping[str, str]
) -> Platform:
    """Fit a cohort's own transform of `view`, and restrict it to the genes that the `training` transform models."""
    named_view = assign_gene_names(training, view)
    validate_settings(Settings(scale=scale))
    settings = Settings(
        scale=scale,
        likelihood="gaussian" if training.rank_transform is None else "rank",
        max_genes=None,
        panel_size=len(training.required_indices) if model.is_panel else None,
    )
    training_transforms = [training, *model.get_cohort_transforms(training.name).values()]
    view_fit = fit_view_transform(
        named_view,
        settings,
        reference_logs=_get_training_means(training, named_view, symbols) if training.is_abundance else None,
        expects_depth=any(len(transform.log_transform.reference_indices) for transform in training_transforms),
    )
    transform = restrict_transform(view_fit.transform, view_fit.view, training, symbols, is_panel=model.is_panel)
    diagnostics = [diagnostic for diagnostic in view_fit.diagnostics if diagnostic.code == SCALE_DIAGNOSTIC_CODE]
    return Platform(transform, view_fit.view, diagnostics)


def _get_training_means(training: ViewTransform, view: View, symbols: Mapping[str, str]) -> FloatArray:
    """Return, for each column of `view`, the mean log of its gene in training, or NaN if the gene is not modeled."""
    genes = list(dict.fromkeys(view.genes or []))
    indices = match_genes_across_id_types(training.genes, genes, symbols, training.required_indices)
    pairs = zip(indices[training.selected_indices].tolist(), training.mean.tolist(), strict=True)
    mean_by_gene = {genes[index]: mean for index, mean in pairs if index >= 0}
    return np.array([mean_by_gene.get(gene, np.nan) for gene in view.genes or []])


def restrict_transform(
    cohort: ViewTransform, view: View, training: ViewTransform, symbols: Mapping[str, str], *, is_panel: bool
) -> ViewTransform:
    """Give the `cohort` transform, which has cleaned `view`, the modeled and reference genes of the `training` one."""
    # For each training gene, its position among the cohort's selected genes, or -1. The additional last element maps
    # the index -1 of an unmatched gene to -1.
    positions = np.full(len(cohort.genes) + 1, -1)
    positions[cohort.selected_indices] = np.arange(len(cohort.selected_indices))
    positions = positions[match_genes_across_id_types(training.genes, cohort.genes, symbols, training.required_indices)]
    transform = _reindex_transform(cohort, training, positions[training.selected_indices])

    reference_positions = positions[training.log_transform.reference_indices]
    reference_positions = reference_positions[reference_positions >= 0]
    if not (is_panel and reference_positions.size):
        return transform
    transform = _use_panel_references(transform, cohort, reference_positions)
    mean, sd = compute_standardized_moments(transform, view)
    return replace(transform, mean=transform.mean + mean * transform.sd, sd=transform.sd * sd)


def _reindex_transform(cohort: ViewTransform, training: ViewTransform, positions: IndexArray) -> ViewTransform:
    """Give the `cohort` transform the modeled genes of the `training` transform, in their order.

    `positions` has the position of each of those genes among the cohort's selected genes, or -1. A gene that the cohort
    does not measure gets a mean of NaN, and is appended to the input genes under its training name if necessary.
    """
    input_genes = cohort.input_genes or cohort.genes
    selected_indices = cohort.selected_indices[positions]
    unmeasured_genes = [training.genes[index] for index in training.selected_indices[positions < 0].tolist()]
    if unmeasured_genes:
        genes = pd.Index([*cohort.genes, *unmeasured_genes], dtype=object).unique()
        selected_indices[positions < 0] = genes.get_indexer(unmeasured_genes)
        input_genes = [*input_genes, *genes[len(cohort.genes) :]]
    return replace(
        cohort,
        name=training.name,
        input_genes=None if training.input_genes is None else input_genes,
        n_inputs=len(input_genes),
        selected_indices=selected_indices,
        mean=np.where(positions >= 0, cohort.mean[positions], np.nan),
        sd=np.where(positions >= 0, cohort.sd[positions], np.nan),
        rank_transform=None if cohort.rank_transform is None else cohort.rank_transform.select_features(positions),
    )


def _use_panel_references(transform: ViewTransform, cohort: ViewTransform, positions: IndexArray) -> ViewTransform:
    """Compute the size factors from the panel's reference genes, so that a later sample needs only the panel's genes.

    `positions` locates the reference genes among the selected genes of the `cohort` transform.
    """
    log_transform = cohort.log_transform
    has_many_genes = len(cohort.genes) >= MIN_GENES_FOR_DETECTION
    mean_logs = cohort.mean[positions]
    if log_transform.scale == "log":
        offset = 0.0
        reference_means = np.exp2(mean_logs)
    else:
        offset = log_transform.offset
        reference_means = offset * np.maximum(np.exp2(mean_logs) - 1, 1e-3)
    if log_transform.scale == "linear" and not has_many_genes:
        offset *= np.maximum(np.exp2(cohort.mean.min()) - 1, 1e-6) * PANEL_OFFSET_FRACTION
    # A gene that was stable in training may vary here, which only a cohort with many genes can show.
    variances = cohort.sd[positions] ** 2 + MIN_REFERENCE_VARIANCE if has_many_genes else 1
    log_transform = replace(
        log_transform,
        offset=float(offset),
        reference_indices=cohort.selected_indices[positions],
        reference_weights=(1 / reference_means / variances).astype(np.float32),
        reference_means=reference_means.astype(np.float32),
    )
    return replace(transform, log_transform=log_transform)


def compute_standardized_moments(transform: ViewTransform, view: View) -> tuple[FloatArray, FloatArray]:
    """Compute the mean and standard deviation of each standardized gene, or NaN for a gene without values."""
    power_sums = view.to_chunks().sum(partial(_sum_standardized_powers, transform))
    count, mean, variance = compute_moments(power_sums)
    return np.where(count > 0, mean, np.nan), np.where(variance > 0, np.sqrt(variance), np.nan)


def _sum_standardized_powers(transform: ViewTransform, chunk: DenseOrSparse) -> FloatArray:
    # The genes that `_reindex_transform` appended have no column.
    columns = np.arange(len(transform.genes))
    columns[chunk.shape[1] :] = -1
    return tree_sum(compute_power_sums(transform.transform(batch, columns)) for _, batch in iter_row_batches(chunk))
