"""Library size normalization and the log transform. Both are applied to each sample independently."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray, cast_like, get_namespace, is_device_array, to_host
from hostfactor._data.chunks import tree_sum
from hostfactor._data.values import (
    DenseOrSparse,
    broadcast_rows,
    clip_to_nonnegative,
    compute_moments,
    compute_power_sums,
    get_stored_values,
    replace_stored_values,
    select_largest,
    take_columns,
    to_dense,
)
from hostfactor._data.view import View
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._preprocessing.depth import (
    DepthEvidence,
    SharedShift,
    compute_shared_effect_p_value,
    detect_shared_shift,
)
from hostfactor._preprocessing.quality_control import (
    MIN_GENES_FOR_DETECTION,
    MIN_SAMPLES,
    DataSubsample,
    QCStatistics,
)
from hostfactor._preprocessing.scale import MAX_LOG_VALUE, AmbiguousScaleError, Scale
from hostfactor._settings import Settings

# A view with at most this many genes may be a targeted panel, all of whose genes can rise in a disease.
MAX_PANEL_GENES = 2000
# A panel's shift may be signal if its association with the targets has a p-value below these. Keeping true depth in
# logs costs one factor, so the first is lenient. The second applies to counts, where it stops the fit.
SHIFT_P_VALUE = 0.05
COUNT_SHIFT_P_VALUE = 1e-4
# Intensities below this quantile of the positive ones are mostly background noise, which a plain log would amplify.
BACKGROUND_QUANTILE = 0.25
# Background noise is present if the log sd of weak features exceeds that of strong features by this ratio.
BACKGROUND_SD_RATIO = 1.25
# A panel's reference genes have mean expression between these quantiles.
REFERENCE_LEVEL_QUANTILES = (0.75, 0.97)
# Below this mean, log2(1 + x) does not shift with the library size as log2(x) does.
MIN_SIZE_SENSITIVE_LOG = 2
# The pseudocount that `compute_count_shrinkage` assumes, as a fraction of the library size: 20 counts per million.
SHRINKAGE_PSEUDOCOUNT_FRACTION = 2e-5


@dataclass(frozen=True)
class LogTransform:
    """The transform log2(1 + x / (offset × size factor)), or log2(x / size factor) if `offset` is 0.

    A sample's size factor is Σ weight × x over the reference genes, divided by Σ weight × mean. Without reference
    genes it is 1. On the "log" scale, input values are taken to be log2(offset + x), where `offset` is 1, or 0 if any
    value is negative or the reference genes are those of a panel.

    Attributes
    ----------
    scale : {"counts", "linear", "log"}
    offset : float
    reference_indices : array
        The indices of the reference genes among the unique input genes.
    reference_weights : array
    reference_means : array
        The typical abundance of each reference gene.
    """

    scale: Scale
    offset: float
    reference_indices: IndexArray
    reference_weights: FloatArray
    reference_means: FloatArray

    @property
    def preserves_zeros(self) -> bool:
        """Whether 0 stays 0, so that a sparse matrix can stay sparse."""
        return bool(self.offset) or not len(self.reference_indices)

    def compute_size_factors(self, batch: DenseOrSparse, columns: IndexArray | None = None) -> FloatArray:
        """Compute each sample's relative library size. Absent genes and missing values are left out of both sums.

        `columns` has the column of each input gene in `batch`, or -1, if `batch` is not in training order.
        """
        if not len(self.reference_indices):
            return np.ones(batch.shape[0])
        abundances = self._to_abundances(batch)
        reference_columns = self.reference_indices if columns is None else columns[self.reference_indices]
        # The extra last entry receives the absent genes, whose column is -1.
        weights, weighted_means = np.zeros((2, abundances.shape[1] + 1))
        weights[reference_columns] = self.reference_weights
        weighted_means[reference_columns] = self.reference_weights * self.reference_means
        stored = get_stored_values(abundances)
        weights = cast_like(weights[:-1], like=stored)

        observed_sums = to_host(abundances @ weights)
        expected_sums = weighted_means[:-1].sum()
        if np.isnan(observed_sums).any():
            xp = get_namespace(stored)
            missing_mask = xp.isnan(stored)
            observed_sums = to_host(replace_stored_values(abundances, xp.where(missing_mask, 0.0, stored)) @ weights)
            missing_indicator = replace_stored_values(abundances, xp.astype(missing_mask, stored.dtype))
            expected_sums = expected_sums - to_host(missing_indicator @ cast_like(weighted_means[:-1], like=stored))
        size_factors = np.full(len(observed_sums), np.nan)
        return np.divide(observed_sums, expected_sums, out=size_factors, where=observed_sums > 0)

    def compute_logs(self, batch: DenseOrSparse) -> DenseOrSparse:
        """Normalize and log-transform all genes of a `batch` that is in training order."""
        return self.transform(batch, self.compute_size_factors(batch))

    def transform(self, values: DenseOrSparse, size_factors: FloatArray) -> DenseOrSparse:
        """Normalize and log-transform `values`. The result is `values` itself if the transform is the identity."""
        if self.scale == "log" and not len(self.reference_indices):
            return values
        stored = get_stored_values(values)
        if not self.preserves_zeros:
            return to_dense(values) - cast_like(np.log2(size_factors)[:, None], like=stored)
        abundances = get_stored_values(self._to_abundances(values))
        divisors = broadcast_rows(values, cast_like(self.offset * size_factors, like=stored))
        if is_device_array(values):
            xp = get_namespace(values)
            return xp.log2(1 + xp.maximum(abundances, 0.0) / divisors)
        result = abundances.clip(0, np.inf)
        result /= divisors
        result += 1
        if result.dtype == np.float32:  # Without AVX-512, NumPy vectorizes only the natural logarithm.
            np.log(result, out=result)
            result *= np.float32(1 / np.log(2))
        else:
            np.log2(result, out=result)
        return replace_stored_values(values, result)

    def _to_abundances(self, values: DenseOrSparse) -> DenseOrSparse:
        if self.scale != "log":
            return values
        if is_device_array(values):
            return 2.0 ** get_namespace(values).minimum(values, float(MAX_LOG_VALUE)) - self.offset
        if not self.preserves_zeros:
            values = to_dense(values)
        offset = values.dtype.type(self.offset)
        logs = get_stored_values(values).clip(-np.inf, MAX_LOG_VALUE)
        return replace_stored_values(values, np.exp2(logs) - offset)


IDENTITY_LOG_TRANSFORM = LogTransform(
    scale="log",
    offset=0.0,
    reference_indices=np.zeros(0, np.intp),
    reference_weights=np.zeros(0, np.float32),
    reference_means=np.zeros(0, np.float32),
)


class _ReferenceGenes(NamedTuple):
    """Candidates for the genes that determine the size factor. Those with weight 0 are not used."""

    indices: IndexArray
    weights: FloatArray
    means: FloatArray


_NO_REFERENCE_GENES = _ReferenceGenes(np.zeros(0, np.intp), np.zeros(0), np.zeros(0))


def fit_log_transform(
    view: View, subsample: DataSubsample, scale: Scale, qc: QCStatistics, settings: Settings, evidence: DepthEvidence
) -> tuple[LogTransform, list[Diagnostic]]:
    """Select the offset and the reference genes of a view whose values are on `scale`."""
    is_panel = view.n_genes <= MAX_PANEL_GENES
    targets = evidence.targets if evidence.targets is not None and is_panel else np.zeros((view.n_samples, 0))
    offset = _fit_offset(subsample, scale, qc)
    if settings.panel_size is not None and view.reference_genes:
        return fit_housekeeping_transform(view, subsample, scale, offset, settings), []
    if scale == "counts":
        if settings.scale == "auto":
            _validate_count_depth(subsample, targets)
        references = _fit_count_references(view, qc.varying_mask)
        return _make_log_transform(scale, offset, _limit_references(references, view, settings)), []
    if settings.scale == "log":
        return _make_log_transform(scale, offset, _NO_REFERENCE_GENES), []

    logs = _get_size_sensitive_logs(subsample, scale, offset)
    shift = detect_shared_shift(logs)
    may_normalize = shift is not None or settings.panel_size is not None
    if may_normalize and compute_shared_effect_p_value(logs, targets) < SHIFT_P_VALUE:
        message = (
            f"Nearly all of the {view.n_genes:,} genes rise and fall by one factor, which follows the outcome. It is "
            "kept as signal. If it is a difference in depth or loading, normalize the values first."
        )
        diagnostics = [make_info("shared_shift_kept", message)] if shift is not None and shift.is_uniform else []
        return _make_log_transform(scale, offset, _NO_REFERENCE_GENES), diagnostics

    # In a panel, only an outcome or the training data can rule out that the shift is biological.
    is_testable = evidence.is_expected or targets.size > 0
    if shift is None or not (shift.is_uniform and is_testable if is_panel else shift.is_beyond_biology):
        return fit_housekeeping_transform(view, subsample, scale, offset, settings), []
    message = "The samples differ by a size factor that all genes share, such as depth or loading. It is removed."
    references = _weight_by_residual_variance(shift, subsample, offset if scale == "log" else 0)
    transform = _make_log_transform(scale, offset, _limit_references(references, view, settings))
    return transform, [make_info("size_factor_removed", message)]


def _validate_count_depth(subsample: DataSubsample, targets: FloatArray) -> None:
    """Raise if the library sizes of a panel of counts follow the targets, so that they may be the signal."""
    values = subsample.values
    # A panel of selected markers has neither mostly zeros, as single cells and microbes do, nor the estimated counts
    # of a transcriptome-wide quantifier such as salmon.
    if not targets.size or np.mean(values == 0) > 1 / 2 or np.any(values > np.floor(values)):
        return
    if compute_shared_effect_p_value(np.log2(1 + values), targets) < COUNT_SHIFT_P_VALUE:
        raise AmbiguousScaleError(
            f"The total counts of the {subsample.n_genes:,} genes follow the outcome. If that is sequencing depth or "
            "loading, use --scale counts, which removes it. If the genes themselves rise or fall together, use "
            '--scale linear, which keeps it (in Python, scale="counts" or scale="linear").'
        )


def fit_housekeeping_transform(
    view: View, subsample: DataSubsample, scale: Scale, offset: float, settings: Settings
) -> LogTransform:
    """Build a transform that has reference genes only for `panel_size`: those of `view`, or else stable ones.

    The laboratory that measures the panel will have a size factor, even if the training data have none.
    """
    panel_offset = 0.0 if scale == "log" else offset
    if settings.panel_size is not None and view.reference_genes:
        return _make_log_transform(scale, panel_offset, _fit_declared_references(view, scale))
    if settings.panel_size is not None and settings.scale != "log":
        references = _find_housekeeping_genes(subsample, scale)
        if references.weights.any():
            return _make_log_transform(scale, panel_offset, _limit_references(references, view, settings))
    return _make_log_transform(scale, offset, _NO_REFERENCE_GENES)


def _fit_offset(subsample: DataSubsample, scale: Scale, qc: QCStatistics) -> float:
    """Compute the `offset` of a `LogTransform`, and raise if the values cannot be on `scale`."""
    if scale == "log":
        return float(qc.min_value >= 0)
    if scale == "counts":
        validate_counts(scale, qc)
        return 1.0
    if not np.any(subsample.values > 0):
        raise InputError("The values cannot be linear intensities: none is above zero.")
    return _estimate_background(subsample.values)


def validate_counts(scale: Scale, qc: QCStatistics) -> None:
    """Raise if `scale` is "counts" and a value is negative."""
    if scale == "counts" and qc.min_value < 0:
        raise InputError(f"The values cannot be counts: one is {qc.min_value:g}.")


def _make_log_transform(scale: Scale, offset: float, references: _ReferenceGenes) -> LogTransform:
    """Build the transform with the reference genes that have weight."""
    has_weight = references.weights > 0
    return LogTransform(
        scale=scale,
        offset=offset,
        reference_indices=references.indices[has_weight],
        reference_weights=references.weights[has_weight].astype(np.float32),
        reference_means=references.means[has_weight].astype(np.float32),
    )


def _limit_references(references: _ReferenceGenes, view: View, settings: Settings) -> _ReferenceGenes:
    """Keep only the few reference genes that contribute most, if the fit is for a panel."""
    if settings.panel_size is None:
        return references
    priorities = [view.reference_priorities.get(gene, 1.0) for gene in view.get_gene_names(references.indices)]
    merits = references.weights * references.means * priorities
    selected = select_largest(merits, min(5, max(2, settings.panel_size // 8)))
    selected = selected[merits[selected] > 0]
    if not selected.size and references.weights.any():
        raise InputError("Every gene that could be the panel's reference is excluded. Name some in --reference-genes.")
    return _ReferenceGenes._make(array[selected] for array in references)


def _fit_declared_references(view: View, scale: Scale) -> _ReferenceGenes:
    """Give the reference genes of `view` equal contributions to the size factor."""
    indices = np.flatnonzero(view.get_gene_mask(view.reference_genes))
    names = np.array(view.get_gene_names(indices))
    if absent_names := view.reference_genes.difference(names):
        raise InputError(f"The reference gene {format_items(sorted(absent_names))} is not in the data.")
    values = np.vstack([to_dense(take_columns(batch, indices)) for batch in view.iter_batches()]).astype(float)
    logs = values if scale == "log" else _compute_positive_logs(values)
    # A size factor needs only one of them, so a reference gene may fail in single samples.
    n_detected = np.sum(~np.isnan(logs), axis=0)
    if np.any(is_unreliable := 2 * n_detected <= len(logs)):
        raise InputError(
            f"The reference gene {format_items(names[is_unreliable].tolist())} is undetected or missing in half of the "
            "samples or more. Choose genes that every sample expresses."
        )
    if (empty_rows := np.flatnonzero(np.isnan(logs).all(axis=1))).size:
        raise InputError(
            f"No reference gene is detected in sample {format_items(view.get_sample_ids(empty_rows))}. Remove the "
            "sample, or choose other reference genes."
        )
    means = np.exp2(np.nanmean(logs, axis=0).clip(max=MAX_LOG_VALUE))
    return _ReferenceGenes(indices, 1 / means, means)


def _compute_positive_logs(values: FloatArray) -> FloatArray:
    return np.log2(np.where(values > 0, values, np.nan))


def _estimate_background(values: FloatArray) -> float:
    """Estimate the offset for linear intensities.

    It is negligible if weak features are no noisier on the log scale than strong ones, as in mass spectrometry.
    """
    positive = values[values > 0]
    if not np.any(values <= 0):
        n_observed, means, variances = compute_moments(compute_power_sums(np.log2(values)))
        is_observed = n_observed >= MIN_SAMPLES
        sds_by_level = np.sqrt(variances[is_observed][np.argsort(means[is_observed])])
        weak_sds = sds_by_level[: int(BACKGROUND_QUANTILE * len(sds_by_level))]
        strong_sds = sds_by_level[len(sds_by_level) // 2 :]
        if len(weak_sds) and np.median(weak_sds) <= BACKGROUND_SD_RATIO * np.median(strong_sds):
            return float(np.quantile(positive, 0.01)) / 4
    return float(np.quantile(positive, BACKGROUND_QUANTILE))


def _get_size_sensitive_logs(subsample: DataSubsample, scale: Scale, offset: float) -> FloatArray:
    """Return the logs of the subsample, with NaN where a value would not follow a size factor."""
    if scale != "log":
        return _compute_positive_logs(subsample.values)
    logs = subsample.values
    # Large values are classified as logs only for being symmetric, and have no size factor.
    if np.any(np.abs(logs) > MAX_LOG_VALUE):
        return logs[:, :0]
    is_low = (offset > 0) & (clip_to_nonnegative(logs).mean(axis=0) < MIN_SIZE_SENSITIVE_LOG)
    return np.where(is_low, np.nan, logs) if is_low.any() else logs


def _weight_by_residual_variance(shift: SharedShift, subsample: DataSubsample, offset: float) -> _ReferenceGenes:
    """Weight the genes that follow `shift` by their inverse residual variance, with a floor on that variance."""
    means = np.exp2(shift.mean_logs) - offset
    variances = shift.residual_variances + np.quantile(shift.residual_variances, 0.1) + 1e-6
    return _ReferenceGenes(subsample.gene_indices[shift.columns], 1 / (means * variances), means)


def _find_housekeeping_genes(subsample: DataSubsample, scale: Scale) -> _ReferenceGenes:
    """Weight well-expressed genes by their inverse variance, in data that have no size variation.

    There are none among few features, or among values without an absolute level, such as log ratios.
    """
    logs = subsample.values if scale == "log" else _compute_positive_logs(subsample.values)
    candidates = np.flatnonzero(~np.isnan(logs).any(axis=0) & (np.abs(logs) <= MAX_LOG_VALUE).all(axis=0))
    if len(candidates) < MIN_GENES_FOR_DETECTION:
        return _NO_REFERENCE_GENES
    mean_logs = logs[:, candidates].mean(axis=0)
    sds = logs[:, candidates].std(axis=0)
    if scale == "log" and np.median(mean_logs) < 2 * np.median(sds):
        return _NO_REFERENCE_GENES

    # Weak genes are stable only because they are background, and the strongest, such as globins, because they saturate.
    lower, upper = np.quantile(mean_logs, REFERENCE_LEVEL_QUANTILES)
    eligible_mask = (lower <= mean_logs) & (mean_logs <= upper) & (sds > 0)
    precisions = eligible_mask / (sds**2 + 1e-6)
    means = np.exp2(mean_logs.astype(float))
    return _ReferenceGenes(subsample.gene_indices[candidates], precisions / means, means)


def _fit_count_references(view: View, varying_mask: BoolArray) -> _ReferenceGenes:
    """Weight each gene by its precision as an estimator of depth, which discounts erratic genes such as globins."""
    power_sums, log_total_sum = tree_sum(map(_sum_batch_proportions, view.iter_batches()))
    moments = compute_moments(power_sums)
    mean_depth = np.exp(log_total_sum / view.n_samples)
    means = moments.mean * mean_depth
    weights = varying_mask * means / (moments.variance * mean_depth**2 + means + 1)
    return _ReferenceGenes(np.arange(view.n_genes), weights, means)


def _sum_batch_proportions(batch: DenseOrSparse) -> tuple[FloatArray, float]:
    """Compute the power sums of the counts divided by winsorized sample totals, and the sum of those totals' logs."""
    n_genes = batch.shape[1]
    ones = np.ones(n_genes, np.float32)
    max_proportion = max(0.01, 3 / n_genes)
    stored = get_stored_values(batch)
    counts = get_stored_values(clip_to_nonnegative(batch))
    totals = replace_stored_values(batch, counts) @ ones
    for _ in range(2):
        max_counts = broadcast_rows(batch, np.maximum(max_proportion * totals, 1))
        totals = replace_stored_values(batch, np.minimum(counts, max_counts)) @ ones
    totals = np.maximum(totals, 1)
    proportions = replace_stored_values(batch, stored / broadcast_rows(batch, totals))
    return compute_power_sums(proportions), np.log(totals).sum(dtype=float)


def compute_count_shrinkage(mean_logs: FloatArray) -> FloatArray:
    """Compute the factor by which a larger pseudocount would shrink the sd of each gene's log2(1 + x).

    Without it, counting noise would make low counts appear to be the most variable genes.
    """
    levels = np.exp2(np.minimum(mean_logs, MAX_LOG_VALUE))
    return levels / (levels + SHRINKAGE_PSEUDOCOUNT_FRACTION * np.sum(np.maximum(levels - 1, 0)))
