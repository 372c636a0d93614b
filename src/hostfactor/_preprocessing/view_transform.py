"""The fitted preprocessing of one view: scale conversion, normalization, feature selection and standardization."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray, cast_like
from hostfactor._data.device_values import apply_on_host
from hostfactor._data.gene_ids import check_gene_names
from hostfactor._data.values import (
    DenseOrSparse,
    compute_row_means,
    get_evenly_spaced_indices,
    take_columns,
    to_dense,
)
from hostfactor._data.view import View, find_unique_genes, make_view_slices
from hostfactor._diagnostics import Diagnostic
from hostfactor._errors import InputError
from hostfactor._preprocessing.depth import DepthEvidence
from hostfactor._preprocessing.feature_selection import (
    FeatureSelection,
    compute_selection_criterion,
    select_gaussian_features,
    select_ranked_features,
)
from hostfactor._preprocessing.nondetects import DetectionLimits, fit_detection_limits
from hostfactor._preprocessing.normalization import (
    IDENTITY_LOG_TRANSFORM,
    LogTransform,
    fit_housekeeping_transform,
    fit_log_transform,
    validate_counts,
)
from hostfactor._preprocessing.quality_control import (
    MAX_SUBSAMPLE_ROWS,
    DataSubsample,
    QCStatistics,
    compute_qc_statistics,
    mask_missing_codes,
)
from hostfactor._preprocessing.ranks import RankTransform
from hostfactor._preprocessing.scale import (
    CONVERSION_DESCRIPTIONS,
    Scale,
    compute_typical_level,
    decide_scale,
    validate_single_scale,
)
from hostfactor._preprocessing.scale_conversion import LogConversion
from hostfactor._preprocessing.view_diagnostics import (
    report_missing_codes,
    report_nondetects,
    report_scale,
)
from hostfactor._settings import Settings

# A panel has only a few reference genes, so they are selected among more genes than the detectors need.
N_REFERENCE_CANDIDATES = 10_000
# The share of the modeled features in a composition is estimated from this many samples.
N_SHARE_SAMPLES = 200


@dataclass(frozen=True, kw_only=True)
class ViewTransform:
    """Everything that is fitted to one view before inference.

    Methods that take a `batch` expect rows of a view that `clean_view` has returned. Their `columns` argument has the
    column in `batch` of each of `genes`, or -1 for an absent gene. It is None if `batch` is in training order.

    Attributes
    ----------
    name : str
    input_genes : list of str or None
        The training columns, including duplicates. None for an array without names.
    n_inputs : int
    typical_level : float
        The result of `compute_typical_level` on the training data.
    log_transform : LogTransform
    selected_indices : array
        The indices among `genes` of the features that are modeled.
    mean, sd : array
        Per selected feature. After an alignment, `mean` is NaN for a feature that the platform does not measure.
    missing_codes : list of float
    conversion : LogConversion or None
        Is applied before `log_transform`.
    rank_transform : RankTransform or None
        Under the rank likelihood, is applied to the selected features after `log_transform`.
    detection_limits : DetectionLimits or None
        Takes precedence over `missing_codes`, for the genes that it names.
    """

    name: str
    input_genes: list[str] | None
    n_inputs: int
    typical_level: float
    log_transform: LogTransform
    selected_indices: IndexArray
    mean: FloatArray
    sd: FloatArray
    missing_codes: list[float] = field(default_factory=list)
    conversion: LogConversion | None = None
    rank_transform: RankTransform | None = None
    detection_limits: DetectionLimits | None = None

    @property
    def is_ct(self) -> bool:
        return self.conversion is not None and self.conversion.kind == "ct"

    @property
    def is_abundance(self) -> bool:
        """Whether the values are abundances or their logs, so that an overall level and a log base are meaningful."""
        return self.rank_transform is None and (self.conversion is None or self.is_ct)

    @property
    def is_platform_dependent(self) -> bool:
        """Whether another laboratory's values of the selected features could be shifted."""
        is_ordinal = self.rank_transform is not None and self.rank_transform.is_ordinal
        return len(self.selected_indices) > 0 and not is_ordinal

    @property
    def scale(self) -> str:
        """The scale that is reported to the user."""
        if self.conversion is not None and not self.is_ct:
            return self.conversion.kind
        if self.rank_transform is not None and self.log_transform.scale == "log":
            return "ranks"
        return self.log_transform.scale

    @cached_property
    def genes(self) -> list[str]:
        """The unique input genes."""
        return list(find_unique_genes(tuple(self.input_genes)) if self.input_genes else map(str, range(self.n_inputs)))

    @property
    def measured_mask(self) -> BoolArray:
        """Whether the platform measures each selected feature."""
        return ~np.isnan(self.mean)

    @property
    def measured_indices(self) -> IndexArray:
        """The indices among `genes` of the selected features that the platform measures."""
        return self.selected_indices[self.measured_mask]

    @property
    def required_indices(self) -> IndexArray:
        """The indices among `genes` that prediction reads, which include the reference genes."""
        return np.union1d(self.measured_indices, self.log_transform.reference_indices)

    @property
    def reference_weights(self) -> dict[str, float]:
        """By reference gene, the weight of its abundance in a sample's size factor."""
        log_transform = self.log_transform
        weights = log_transform.reference_weights / (log_transform.reference_weights @ log_transform.reference_means)
        names = [self.genes[index] for index in log_transform.reference_indices]
        return dict(zip(names, weights.tolist(), strict=True))

    def clean_view(self, view: View) -> View:
        """Impute the non-detects of `view`, mask its missing codes, apply `conversion`, and merge duplicate genes."""
        return clean_view(view, self.log_transform.scale, self.missing_codes, self.conversion, self.detection_limits)

    def select_features(self, indices: IndexArray) -> ViewTransform:
        """Keep only `indices` among the selected features."""
        return replace(
            self,
            selected_indices=self.selected_indices[indices],
            mean=self.mean[indices],
            sd=self.sd[indices],
            rank_transform=None if self.rank_transform is None else self.rank_transform.select_features(indices),
        )

    def expand_to_input_features(self, values: np.ndarray) -> np.ndarray:
        """Expand from one column per selected feature to one per input column, with 0 for the unselected ones."""
        expanded = np.zeros((len(values), len(self.genes)), values.dtype)
        expanded[:, self.selected_indices] = values
        if self.input_genes is None or len(self.genes) == self.n_inputs:
            return expanded
        gene_indices = {gene: index for index, gene in enumerate(self.genes)}
        return expanded[:, [gene_indices[gene] for gene in self.input_genes]]

    def extract_features(self, batch: DenseOrSparse, columns: IndexArray | None = None) -> FloatArray:
        """Copy the raw values of the selected features into a dense array, with NaN for absent genes."""
        feature_columns = self.selected_indices if columns is None else columns[self.selected_indices]
        values = to_dense(take_columns(batch, feature_columns))
        if (feature_columns < 0).any():
            values += cast_like(np.where(feature_columns < 0, np.nan, 0), like=values)
        return values

    def compute_logs(self, batch: DenseOrSparse, columns: IndexArray | None = None) -> FloatArray:
        """Compute the normalized logs of the selected features."""
        size_factors = self.log_transform.compute_size_factors(batch, columns)
        return self.log_transform.transform(self.extract_features(batch, columns), size_factors)

    def transform(self, batch: DenseOrSparse, columns: IndexArray | None = None) -> FloatArray:
        """Compute the standardized values of the selected features."""
        values = self.compute_logs(batch, columns)
        if self.rank_transform is not None:
            values = apply_on_host(self.rank_transform.transform, values)
        values -= cast_like(self.mean, like=values)
        values /= cast_like(self.sd, like=values)
        return values

    def transform_uncentered(self, batch: DenseOrSparse) -> DenseOrSparse:
        """Transform a sparse `batch` without subtracting `mean`, which would make it dense."""
        size_factors = self.log_transform.compute_size_factors(batch)
        values = self.log_transform.transform(take_columns(batch, self.selected_indices), size_factors)
        values.data /= self.sd.astype(values.dtype)[values.indices]
        return values

    def inverse_transform(
        self, mean: FloatArray, variance: FloatArray, deviates: Sequence[float] = (0.0,)
    ) -> list[FloatArray]:
        """Map Gaussian distributions of standardized values to quantiles on the input scale, at size factor 1.

        Parameters
        ----------
        mean, variance : array of shape (N, P)
        deviates : sequence of float
            The standard normal quantiles to map. The first must be 0, which gives the median or, for ordinal features,
            the mean.

        Returns
        -------
        list of array
            One N x P array per deviate. A larger deviate gives larger values, even for Ct values.
        """
        logs: list[FloatArray]
        if self.rank_transform is None:
            logs = [self.mean + self.sd * (mean + deviate * np.sqrt(variance)) for deviate in deviates]
        else:
            # The slope of a normal score on its latent value equals the variance of the score.
            latent_mean = (self.mean + self.sd * mean) / self.sd**2
            latent_sd = np.sqrt(np.clip(1 - (1 - variance) / self.sd**2, 0.05, 1))
            logs = [self.rank_transform.inverse_transform(latent_mean + deviate * latent_sd) for deviate in deviates]
            if self.rank_transform.is_ordinal:
                logs[0] = self.rank_transform.compute_expected_values(latent_mean, latent_sd)

        if self.log_transform.scale != "log":
            return [self.log_transform.offset * np.maximum(np.exp2(quantile) - 1, 0) for quantile in logs]
        if self.conversion is None:
            return logs
        sorted_quantiles = np.sort(self.conversion.inverse_transform(np.array(logs)), axis=0)
        deviate_ranks = np.argsort(np.argsort(deviates))
        return list(sorted_quantiles[deviate_ranks])

    def compute_sample_levels(
        self, batch: DenseOrSparse, columns: IndexArray | None = None, *, include_size_factor: bool
    ) -> FloatArray:
        """Compute each sample's mean standardized value, optionally as it was before library size normalization."""
        levels = compute_row_means(self.transform(batch, columns))
        if not include_size_factor:
            return levels
        size_factors = self.log_transform.compute_size_factors(batch, columns)
        return levels + np.log2(size_factors) * np.mean(1 / self.sd)


def clean_view(
    view: View,
    scale: Scale,
    missing_codes: list[float],
    conversion: LogConversion | None,
    detection_limits: DetectionLimits | None = None,
) -> View:
    """Mask `missing_codes`, apply `conversion`, and merge duplicate genes: counts are added, other values averaged."""
    if detection_limits is not None:
        view = detection_limits.impute(view, missing_codes)
    elif missing_codes:
        view = view.map_values(partial(mask_missing_codes, missing_codes), supports_device=True)
    if conversion is not None:
        view = view.map_values(conversion.transform)
    return view.merge_duplicate_genes(add=scale == "counts")


def zip_view_slices(transforms: Sequence[ViewTransform]) -> list[tuple[ViewTransform, slice]]:
    """Pair each transform with the columns of its selected features in the standardized matrix."""
    view_slices = make_view_slices([len(transform.selected_indices) for transform in transforms])
    return list(zip(transforms, view_slices, strict=True))


def concatenate_sds(transforms: Sequence[ViewTransform]) -> FloatArray:
    return np.concatenate([transform.sd for transform in transforms])


def compute_relative_sds(transforms: Sequence[ViewTransform]) -> FloatArray:
    """Concatenate the features' sds, with each view rescaled to the median sd of the first. Ranks have sd 1."""
    view_sds = [np.ones(len(transform.sd)) if transform.rank_transform else transform.sd for transform in transforms]
    if len(view_sds) == 1:
        return view_sds[0].copy()
    medians = [np.median(sds) if len(sds) else 1.0 for sds in view_sds]
    return np.concatenate([sds * (medians[0] / median) for sds, median in zip(view_sds, medians, strict=True)])


class ViewFit(NamedTuple):
    """The result of `fit_view_transform`."""

    transform: ViewTransform
    view: View  # After `clean_view`.
    qc: QCStatistics
    diagnostics: list[Diagnostic]


def fit_view_transform(
    view: View,
    settings: Settings,
    *,
    excluded_mask: BoolArray | None = None,
    targets: FloatArray | None = None,
    reference_logs: FloatArray | None = None,
    expects_depth: bool = False,
) -> ViewFit:
    """Fit the scale transform, feature selection and standardization of `view`, on the samples that have it.

    The decisions are made on at most `MAX_SUBSAMPLE_ROWS` samples, and any further samples are read in one pass.

    Parameters
    ----------
    view : View
    settings : Settings
        The settings of this view, from `get_view_settings`.
    excluded_mask : bool array, optional
        The unique genes that may be neither features nor reference genes.
    targets : array of shape (N, T), optional
        They decide only whether a shift of all genes of a panel is depth, and whether blanks are non-detects.
    reference_logs : array, optional
        Per input column, the gene's mean log in data whose direction is known, or NaN. It identifies Ct values.
    expects_depth : bool
        Whether a uniform shift of all genes of a panel is depth even without `targets`.
    """
    if not view.present_mask.any():
        raise InputError("No sample has a value.")
    present_rows = np.flatnonzero(view.present_mask)
    rows = present_rows[get_evenly_spaced_indices(len(present_rows), MAX_SUBSAMPLE_ROWS)]
    targets = None if targets is None else targets[rows]
    raw_subset = view.load_rows(rows)
    raw_subsample = _load_subsample(raw_subset, settings)
    decision = decide_scale(raw_subsample, view.scale, settings, reference_logs)
    scale = decision.converted_scale
    detection_limits = fit_detection_limits(raw_subset, decision, targets)
    conversion = LogConversion.fit(decision, raw_subsample) if decision.scale in CONVERSION_DESCRIPTIONS else None

    cleaned_view = clean_view(view, scale, decision.missing_codes, conversion, detection_limits)
    is_unchanged = cleaned_view.values is view.values and cleaned_view.chunk_transform is view.chunk_transform
    subset = raw_subset if is_unchanged else cleaned_view.load_rows(rows)
    subsample = raw_subsample if is_unchanged else _load_subsample(subset, settings)
    if excluded_mask is not None:
        # A copy of an outcome must not become a reference gene, which would carry it into every normalized value.
        subsample.values[:, excluded_mask[subsample.gene_indices]] = np.nan
    is_complete = len(rows) == len(present_rows)
    is_ordinal = decision.scale == "ranks"
    # If there are more samples, the empty ones are reported by the pass over all of them.
    qc = _exclude_genes(compute_qc_statistics(subset, is_ordinal=is_ordinal or not is_complete), excluded_mask)

    log_transform = IDENTITY_LOG_TRANSFORM
    depth_diagnostics: list[Diagnostic] = []
    if decision.is_abundance:
        validate_single_scale(subset, subsample)
        evidence = DepthEvidence(targets, expects_depth)
        log_transform, depth_diagnostics = fit_log_transform(subset, subsample, scale, qc, settings, evidence)

    present_view = cleaned_view.drop_absent_samples()
    if not is_complete:
        qc = compute_qc_statistics(present_view, is_ordinal=is_ordinal, to_logs=log_transform.compute_logs)
        qc = _exclude_genes(qc, excluded_mask)
        validate_counts(scale, qc)
    if is_ordinal or settings.likelihood == "rank":
        selection = select_ranked_features(present_view, log_transform, qc, settings)
    else:
        selection = select_gaussian_features(subset if is_complete else present_view, log_transform, qc, settings)

    transform = _make_transform(view, subsample, log_transform, selection)
    if conversion is not None and conversion.kind == "shares":
        logs = subset.take_rows(get_evenly_spaced_indices(len(rows), N_SHARE_SAMPLES)).load_values()
        conversion = conversion.fit_selected_share(to_dense(logs), transform.selected_indices)
    transform = replace(
        transform, missing_codes=decision.missing_codes, conversion=conversion, detection_limits=detection_limits
    )
    diagnostics = [
        *check_gene_names(view.genes or [], is_unique=cleaned_view.n_genes == view.n_genes),
        *report_scale(decision, settings),
        *depth_diagnostics,
        *report_nondetects(detection_limits, raw_subsample),
        *report_missing_codes(decision.missing_codes, detection_limits, raw_subsample),
        *selection.diagnostics,
    ]
    return ViewFit(transform=transform, view=cleaned_view, qc=_expand_to_all_samples(qc, view), diagnostics=diagnostics)


def fit_normalized_log_transform(view: View, settings: Settings, selection_scores: FloatArray) -> ViewFit:
    """Fit the feature selection and standardization of values that are known to be normalized logs.

    No detector runs. `view` has unique genes, and `selection_scores` has one score per gene, where higher is better.
    """
    present_view = view.drop_absent_samples()
    subsample = _load_subsample(present_view, settings)
    log_transform = fit_housekeeping_transform(present_view, subsample, "log", 0.0, settings)
    qc = compute_qc_statistics(present_view, to_logs=log_transform.compute_logs)
    if settings.likelihood == "rank":
        selection = select_ranked_features(present_view, log_transform, qc, settings)
    else:
        selection = select_gaussian_features(present_view, log_transform, qc, settings, selection_scores)
    transform = _make_transform(view, subsample, log_transform, selection)
    return ViewFit(
        transform=transform, view=view, qc=_expand_to_all_samples(qc, view), diagnostics=selection.diagnostics
    )


def compute_selection_scores(transform: ViewTransform, settings: Settings, qc: QCStatistics) -> FloatArray:
    """Rank the selected features by the `select_by` criterion, as quantiles that are comparable between platforms."""
    criterion = compute_selection_criterion(transform.log_transform, transform.mean, transform.sd**2, qc, settings)
    return (1 + np.argsort(np.argsort(criterion, kind="stable"))) / len(criterion)


def _load_subsample(view: View, settings: Settings) -> DataSubsample:
    return DataSubsample.from_view(view, None if settings.panel_size is None else N_REFERENCE_CANDIDATES)


def _exclude_genes(qc: QCStatistics, excluded_mask: BoolArray | None) -> QCStatistics:
    return qc if excluded_mask is None else qc._replace(varying_mask=qc.varying_mask & ~excluded_mask)


def _make_transform(
    view: View, subsample: DataSubsample, log_transform: LogTransform, selection: FeatureSelection
) -> ViewTransform:
    """Build the transform of the raw `view`. `subsample` has the cleaned values."""
    return ViewTransform(
        name=view.name,
        input_genes=None if view.genes is None else list(view.genes),
        n_inputs=view.n_genes,
        typical_level=compute_typical_level(subsample.values),
        log_transform=log_transform,
        selected_indices=selection.indices,
        mean=selection.mean,
        sd=selection.sd,
        rank_transform=selection.rank_transform,
    )


def _expand_to_all_samples(qc: QCStatistics, view: View) -> QCStatistics:
    """Reindex `qc` from the samples that have `view` to all samples."""
    present_rows = np.flatnonzero(view.present_mask)
    original_rows = np.arange(view.n_samples)
    original_rows[present_rows] = present_rows[qc.original_rows]
    return qc._replace(original_rows=original_rows)
