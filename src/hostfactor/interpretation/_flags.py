"""Detection of factors that may be artifacts: confounding, library size, array background, and outlying samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray
from hostfactor._data.metadata import CLASSES, CONTINUOUS, MetadataColumn
from hostfactor._formatting import format_items
from hostfactor._model.blood_atlas import NETWORK_KINDS
from hostfactor._model.fitted_model import FittedModel
from hostfactor._preprocessing.normalization import MAX_PANEL_GENES

# A metadata column is a confounder of a factor only if it explains at least this fraction of the scores' variance.
MIN_CONFOUNDER_R2 = 0.5
# Quantiles of the genes' mean expression explain up to about a tenth of the variance of a real pathway's loadings.
MIN_BACKGROUND_R2 = 0.15
N_EXPRESSION_QUANTILES = 10
# A factor is attributed to outliers only if they number at most MAX_OUTLIER_COUNT, and one in SAMPLES_PER_OUTLIER.
MAX_OUTLIER_COUNT = 5
SAMPLES_PER_OUTLIER = 20


@dataclass(frozen=True, kw_only=True)
class FactorFlag:
    """A possible cause of a factor other than biology.

    Attributes
    ----------
    factor : int
    cause : str
        The name of a metadata column, or a description.
    evidence : str
    advice : str
        A sentence that tells the user what to check.
    sample_ids : sequence of str
        The outlying samples, if those are the cause.
    """

    factor: int
    cause: str
    evidence: str
    advice: str
    sample_ids: Sequence[str] = ()


def flag_confounded_factors(
    scores: FloatArray, columns: Sequence[MetadataColumn], outcome_r2: FloatArray
) -> list[FactorFlag]:
    """Flag the factors whose scores a metadata column explains clearly better than any outcome does.

    `outcome_r2` is each factor's largest R² with an outcome. A column that duplicates or refines an outcome reaches
    that R² too, so a confounder must exceed it by half, or by half of the residual variance if that is less.
    """
    min_r2 = np.maximum(MIN_CONFOUNDER_R2, outcome_r2 + np.minimum(outcome_r2, 1 - outcome_r2) / 2)
    advice = "Check whether that variable is a confounder."
    flags = []
    for column in columns:
        if column.observed_mask.mean() < 1 / 2:
            continue
        r2, is_significant = _convert_dates_to_days(column).compute_explained_variance(scores)
        is_confounded = is_significant & (r2 >= min_r2)
        # Replicates agree in nearly all factors, so the column that identifies them is specific to none.
        identifies_replicates = len(column.levels) > len(scores) / 3 and is_confounded.sum() > len(is_confounded) / 2
        if identifies_replicates:
            continue
        for factor in np.flatnonzero(is_confounded).tolist():
            flags.append(FactorFlag(factor=factor, cause=column.name, evidence=f"R² = {r2[factor]:.2f}", advice=advice))
    return flags


def flag_library_size_factors(scores: FloatArray, library_size: MetadataColumn) -> list[FactorFlag]:
    """Flag the factors whose scores the library size explains, whatever their association with an outcome."""
    advice = "Check how the data were normalized, or add each sample's total as a covariate."
    flags = flag_confounded_factors(scores, [library_size], outcome_r2=np.zeros(scores.shape[1]))
    return [replace(flag, advice=advice) for flag in flags]


def flag_background_factors(model: FittedModel) -> list[FactorFlag]:
    """Flag the factors whose loadings depend on the genes' mean expression.

    Array background and saturation shift all weakly expressed genes in one direction, and all strongly expressed genes
    in the other. A network that an atlas has named is not flagged, because its kind says whether it is technical.
    """
    advice = "Array background, sequencing depth or normalization can cause this."
    flags = []
    for view_index, (view, view_slice) in enumerate(zip(model.views, model.view_slices, strict=True)):
        # In a small panel of drugs or proteins, the mean level is itself biological.
        is_targeted_panel = len(model.views) > 1 and len(view.genes) < MAX_PANEL_GENES
        if is_targeted_panel or not view.is_abundance or not len(view.selected_indices):
            continue
        # The means of ratios and of centered values carry no information.
        if view.mean.std() < np.median(view.sd):
            continue
        ranks = np.argsort(np.argsort(view.mean))
        quantiles = MetadataColumn("level", (N_EXPRESSION_QUANTILES * ranks // len(ranks)).tolist(), CLASSES)
        view_factors = np.flatnonzero(model.view_variance.argmax(axis=1) == view_index)
        r2, is_significant = quantiles.compute_explained_variance(model.factors.loadings[view_factors, view_slice].T)
        for index in np.flatnonzero(is_significant & (r2 >= MIN_BACKGROUND_R2)):
            flag = FactorFlag(
                factor=int(view_factors[index]),
                cause="the genes' mean level",
                evidence=f"R² = {r2[index]:.2f}",
                advice=advice,
            )
            flags.append(flag)
    has_kind = [label is not None and label.kind in NETWORK_KINDS for label in model.factor_labels]
    return [flag for flag in flags if not has_kind[flag.factor]]


def flag_outlier_factors(scores: FloatArray, sample_ids: Sequence[str]) -> list[FactorFlag]:
    """Flag the factors that have half of their variance in fewer samples than would be expected by chance."""
    squared_deviations = (scores - np.median(scores, axis=0)) ** 2
    max_count = min(MAX_OUTLIER_COUNT, len(scores) // SAMPLES_PER_OUTLIER)
    flags = []
    for factor, squares in enumerate(squared_deviations.T):
        largest_rows = np.argsort(-squares, kind="stable")[:max_count]
        n_outliers = np.sum(np.cumsum(squares[largest_rows]) <= squares.sum() / 2) + 1
        if n_outliers <= max_count:
            outlier_ids = [sample_ids[row] for row in largest_rows[:n_outliers]]
            flag = FactorFlag(
                factor=factor,
                cause="a few outlying samples",
                evidence=format_items(outlier_ids),
                advice="Check those samples.",
                sample_ids=outlier_ids,
            )
            flags.append(flag)
    return flags


def _convert_dates_to_days(column: MetadataColumn) -> MetadataColumn:
    """Convert a column of mostly distinct dates to days, because only a trend over time can be estimated from it."""
    is_mostly_distinct = len(column.levels) > len(column.values) / 2
    if not is_mostly_distinct or any(sum(map(str.isdigit, str(level))) < 6 for level in column.levels):
        return column
    dates = pd.to_datetime(pd.Series(column.values), errors="coerce", format="mixed", utc=True)
    if dates.count() < len(column.observed_values):
        return column
    days = (dates - dates.min()).dt.days
    return MetadataColumn.from_values(column.name, days.tolist(), CONTINUOUS)
