"""The selection of a view's features to model, and the moments that standardize them."""

from typing import NamedTuple, cast

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.chunks import tree_sum
from hostfactor._data.values import (
    compute_moments,
    compute_power_sums,
    get_evenly_spaced_indices,
    select_largest,
    take_columns,
    to_dense,
)
from hostfactor._data.view import View
from hostfactor._diagnostics import Diagnostic
from hostfactor._preprocessing.normalization import LogTransform, compute_count_shrinkage
from hostfactor._preprocessing.quality_control import MIN_INFORMATIVE_SAMPLES, NoUsableFeatureError, QCStatistics
from hostfactor._preprocessing.ranks import RankTransform, compute_shared_variance
from hostfactor._preprocessing.view_diagnostics import (
    TRANSFORM_DESCRIPTIONS,
    report_feature_selection,
    report_missing_values,
    report_unusable_features,
)
from hostfactor._settings import Settings

# Under the rank likelihood, at most this many samples are used to fit the distributions, and to select features.
MAX_RANK_FIT_SAMPLES = 5000
MAX_RANK_SELECTION_SAMPLES = 500


class FeatureSelection(NamedTuple):
    """The features to model, with the moments of their logs or normal scores."""

    indices: IndexArray  # Among the unique genes.
    mean: FloatArray
    sd: FloatArray
    diagnostics: list[Diagnostic]
    rank_transform: RankTransform | None = None


def select_gaussian_features(
    view: View,
    log_transform: LogTransform,
    qc: QCStatistics,
    settings: Settings,
    selection_scores: FloatArray | None = None,
) -> FeatureSelection:
    """Select the features of the cleaned `view` by their logs, or by `selection_scores`.

    The values are read only if `qc` lacks the moments of the logs.
    """
    n_observed, mean, variance = qc.log_moments or compute_moments(
        tree_sum(compute_power_sums(log_transform.compute_logs(batch)) for batch in view.iter_batches())
    )
    sd = np.sqrt(variance)
    usable_mask = qc.varying_mask & (n_observed >= MIN_INFORMATIVE_SAMPLES) & (sd > 1e-6 * np.abs(mean))
    if not usable_mask.any():
        raise NoUsableFeatureError(
            f"No gene varies between the samples once {TRANSFORM_DESCRIPTIONS[log_transform.scale]}."
        )
    diagnostics = report_unusable_features(int(np.sum(~usable_mask)), "constant, almost always missing or only totals")

    indices = _find_candidates(view, usable_mask, settings)
    max_genes = cast("int | None", settings.max_genes)
    if max_genes and len(indices) > max_genes:
        if selection_scores is None:
            selection_scores = compute_selection_criterion(log_transform, mean, n_observed * variance, qc, settings)
        n_candidates = len(indices)
        indices = _select_top_features(view, indices, selection_scores[indices], max_genes)
        diagnostics.append(report_feature_selection(max_genes, len(indices), n_candidates, settings.select_by))
    diagnostics += report_missing_values(int(np.sum(view.n_samples - n_observed[indices])))
    return FeatureSelection(indices=indices, mean=mean[indices], sd=sd[indices], diagnostics=diagnostics)


def compute_selection_criterion(
    log_transform: LogTransform, mean: FloatArray, variance: FloatArray, qc: QCStatistics, settings: Settings
) -> FloatArray:
    """Compute the `select_by` criterion from the moments of the logs. Higher is better."""
    if settings.select_by == "intensity":
        return mean
    # Values whose floor is exactly 0 derive from read counts, as do CPM, TPM and their logs with a pseudocount.
    if log_transform.scale == "counts" or qc.min_value == 0:
        return variance * compute_count_shrinkage(mean) ** 2
    return variance


def select_ranked_features(
    view: View, log_transform: LogTransform, qc: QCStatistics, settings: Settings
) -> FeatureSelection:
    """Select the features of the cleaned `view` by their ranks, and fit their empirical distributions."""
    diagnostics = []
    indices = _find_candidates(view, qc.varying_mask, settings)
    max_genes = cast("int | None", settings.max_genes)
    if max_genes and len(indices) > max_genes:
        logs = _load_logs(view, log_transform, indices, MAX_RANK_SELECTION_SAMPLES)
        criterion = compute_shared_variance(RankTransform.fit(logs).transform(logs))
        indices = _select_top_features(view, indices, criterion, max_genes)
        diagnostics.append(report_feature_selection(max_genes, len(indices), len(criterion), "shared variance"))

    logs = _load_logs(view, log_transform, indices, MAX_RANK_FIT_SAMPLES)
    rank_transform = RankTransform.fit(logs)
    n_observed, mean, variance = compute_moments(compute_power_sums(rank_transform.transform(logs)))
    # If only one or two samples differ from the mode, standardization would turn them into extreme outliers.
    usable_mask = n_observed * (1 - rank_transform.mode_fractions) > MIN_INFORMATIVE_SAMPLES - 0.5
    if not usable_mask.any():
        raise NoUsableFeatureError(
            f"No feature has {MIN_INFORMATIVE_SAMPLES} samples that differ from its most common value."
        )
    n_unusable = int(np.sum(~usable_mask) + np.sum(~qc.varying_mask))
    diagnostics += report_unusable_features(n_unusable, f"the same in all but {MIN_INFORMATIVE_SAMPLES - 1} samples")
    missing_fractions = 1 - n_observed[usable_mask] / len(logs)
    diagnostics += report_missing_values(round(np.sum(missing_fractions) * view.n_samples))
    return FeatureSelection(
        indices=indices[usable_mask],
        mean=mean[usable_mask],
        sd=np.sqrt(variance[usable_mask]),
        diagnostics=diagnostics,
        rank_transform=rank_transform.select_features(np.flatnonzero(usable_mask)),
    )


def _load_logs(view: View, log_transform: LogTransform, indices: IndexArray, max_samples: int) -> FloatArray:
    """Load the logs of the genes `indices` in evenly spaced samples, in float64, since float32 would create ties."""
    subset = view.take_rows(get_evenly_spaced_indices(view.n_samples, max_samples))
    return np.vstack(
        [
            log_transform.transform(to_dense(take_columns(batch, indices)), log_transform.compute_size_factors(batch))
            for batch in subset.iter_batches(np.float64)
        ]
    )


def _find_candidates(view: View, usable_mask: BoolArray, settings: Settings) -> IndexArray:
    """Return the indices of the usable genes that `view` allows to be selected."""
    if view.candidate_genes is not None:
        # A cohort is fitted without `panel_size` before it is pooled, and must keep the reference genes for that.
        usable_mask = usable_mask & view.get_gene_mask(
            view.candidate_genes | view.required_genes | view.reference_genes
        )
    if settings.panel_size is not None:
        usable_mask = usable_mask & ~view.get_gene_mask(view.reference_genes)
    if not usable_mask.any():
        raise NoUsableFeatureError("None of the genes that may be selected varies between the samples.")
    return np.flatnonzero(usable_mask)


def _select_top_features(view: View, indices: IndexArray, criterion: FloatArray, count: int) -> IndexArray:
    """Keep the `count` of `indices` that have the highest `criterion`, and the required genes of `view`."""
    selected_mask = view.get_gene_mask(view.required_genes)[indices]
    selected_mask[select_largest(criterion, count)] = True
    return indices[selected_mask]
