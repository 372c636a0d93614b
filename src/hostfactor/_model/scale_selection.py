"""Per-sample selection of the scale conversion under which new values match the training data.

Each decision reads one sample, the model and the declared scale, and never the other samples of a file.

1. A declared scale is applied, and nothing else is tried.
2. A sample that is plausible on the training scale is left as it is.
3. Any other sample gets the `CandidateTransform` of highest penalized likelihood, if it then fits the training data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray, is_device_array, take_along, to_host
from hostfactor._data.values import DenseOrSparse, compute_row_means, compute_row_medians, get_stored_values, to_dense
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.matching import MatchedView
from hostfactor._model.shift_detection import ResidualStatistics, ShiftDetector, compute_misfit
from hostfactor._preprocessing.scale import MAX_LOG_VALUE, SCALE_DESCRIPTIONS, detect_ct_samples
from hostfactor._preprocessing.scale_conversion import CT_CONVERSION, ScaleConversion, list_scale_conversions
from hostfactor._preprocessing.view_transform import ViewTransform
from hostfactor._settings import get_view_value

# The overall levels of new samples may span this multiple of the training samples' range.
LEVEL_RANGE_MARGIN = 1.5
# If a gene's typical training value exceeds this, a sample that stays in the range of logs has another scale.
MIN_ABUNDANT_VALUE = 10 * MAX_LOG_VALUE
# A correction must lower the log misfit by MIN_LOG_GAIN per unit of penalty or, if that is more, by MIN_EVIDENCE over
# the number of genes.
MIN_LOG_GAIN = 0.5
MIN_EVIDENCE = 12.0
# Misfits are floored at this fraction of the noise variance, so that a transform gains nothing by fitting too well.
MIN_MISFIT_FRACTION = 1 / 4
# A level correction has a penalty of 1. Reference genes remove an offset from logs without one, so each of these bounds
# that the absolute log2 size factor exceeds adds 1.
SIZE_FACTOR_PENALTY_BOUNDS = (1, 8)
# The penalty of reading values as Cts, if they are in the range of Cts and if they are not.
CT_PENALTIES = (0.3, 1.5)


@dataclass(frozen=True, eq=False)
class CandidateTransform:
    """A hypothesis about new values: their scale, and whether their overall level is offset."""

    transform: ViewTransform
    columns: IndexArray  # The column of the new data for each of the transform's genes, or -1.
    conversion: ScaleConversion | None = None
    corrects_level: bool = False  # Whether each sample is moved to the overall level of the training data.

    @property
    def expects_logs(self) -> bool:
        """Whether the training values were logs."""
        return self.transform.log_transform.scale == "log"

    @property
    def changes_scale(self) -> bool:
        """Whether the conversion takes logs, exponentiates them or negates them, and does not only change the base."""
        return self.conversion is not None and not (self.conversion.log2_factor > 0 and self.expects_logs)

    @property
    def max_log_value(self) -> float:
        """The limit of raw values that are used as logs. It is higher if the training values were large."""
        return max(MAX_LOG_VALUE, 4 * self.transform.typical_level)

    def describe_scale(self, raw_values: DenseOrSparse) -> str:
        """Name the scale that a candidate that `changes_scale` takes `raw_values` to have."""
        assert self.conversion is not None
        if self.conversion.log2_factor < 0:
            return self.conversion.name
        if self.conversion.log2_factor:
            return SCALE_DESCRIPTIONS["log"]
        stored = get_stored_values(raw_values)
        return SCALE_DESCRIPTIONS["linear" if np.any(stored > np.floor(stored)) else "counts"]

    def describe_training_scale(self) -> str:
        return CT_CONVERSION.name if self.transform.is_ct else SCALE_DESCRIPTIONS[self.transform.log_transform.scale]

    def flag_ct_samples(self, raw_values: FloatArray) -> BoolArray:
        training_level = float(np.nanmedian(self.transform.mean)) if self.expects_logs else 0.0
        return detect_ct_samples(raw_values, training_level)

    def compute_penalty(self, raw_values: FloatArray, converted: DenseOrSparse) -> FloatArray:
        """Compute the prior penalty of this candidate per sample, in units of the gain that a correction needs."""
        penalty = np.full(len(raw_values), float(self.corrects_level))
        if self.conversion == CT_CONVERSION:
            # Cts have no natural origin, so a level correction costs them little.
            return np.where(self.flag_ct_samples(raw_values), *CT_PENALTIES) + penalty / 10
        if self.expects_logs:
            size_factors = self.transform.log_transform.compute_size_factors(converted, self.columns)
            penalty += np.searchsorted(SIZE_FACTOR_PENALTY_BOUNDS, np.abs(np.nan_to_num(np.log2(size_factors))))
        if self.conversion is not None:
            penalty += self.conversion.penalty
        return penalty

    def compute_log_jacobian(self, raw_values: FloatArray) -> FloatArray:
        """Compute, per sample, the mean log derivative of the raw values with respect to their log2 values.

        Without this term, the candidate that compresses the values most would fit best. It is infinite for a sample
        whose values are impossible under this candidate.
        """
        log2_factor = float(self.expects_logs) if self.conversion is None else self.conversion.log2_factor
        if log2_factor and self.transform.rank_transform is not None:
            # The values were ranked without a log transform, and may have any magnitude.
            return np.zeros(len(raw_values))
        if log2_factor:
            if self.conversion is None:
                is_impossible = _flag_too_large(raw_values, self.max_log_value)
            else:
                is_impossible = np.any(max(log2_factor, 1) * np.abs(raw_values) > MAX_LOG_VALUE, axis=1)
            return np.where(is_impossible, np.inf, -np.log(abs(log2_factor)))

        is_observed = ~np.isnan(raw_values)
        positive_values = np.where(raw_values > 0, raw_values, np.nan)
        min_positive = np.fmin.reduce(positive_values, axis=1, keepdims=True, initial=1e30)
        log_derivatives = np.log(np.log(2) * np.fmax(raw_values, min_positive))
        log_jacobian = np.sum(log_derivatives, axis=1, where=is_observed) / is_observed.sum(axis=1).clip(1)
        if self.conversion is not None or self.transform.log_transform.scale == "counts":
            log_jacobian[np.any(raw_values < 0, axis=1)] = np.inf
        return log_jacobian

    def convert(self, batch: DenseOrSparse, detector: ShiftDetector) -> DenseOrSparse:
        """Convert raw values to the scale and level of the raw training values."""
        if self.conversion is not None:
            batch = self.conversion.convert(to_dense(batch), to_logs=self.expects_logs)
        if not self.corrects_level:
            return batch

        transform = self.transform.select_features(detector.tested_genes)
        batch = to_dense(batch)
        logs = transform.extract_features(batch, self.columns)
        training_logs = transform.mean
        if not self.expects_logs:
            logs = np.log2(np.where(logs > 0, logs / transform.log_transform.offset, np.nan))
            training_logs = np.log2(np.maximum(np.exp2(transform.mean) - 1, 1e-3))
        batch = self._subtract_levels(batch, compute_row_medians(logs - training_logs))
        if len(transform.log_transform.reference_indices):
            return batch
        # Without reference genes, the median is refined by a regression that allows for the factors.
        displacements, _ = detector.regress_out(1 / transform.sd[None], transform.transform(batch, self.columns))
        return self._subtract_levels(batch, displacements[:, 0])

    def _subtract_levels(self, batch: FloatArray, log2_levels: FloatArray) -> FloatArray:
        if self.expects_logs:
            return batch - log2_levels[:, None]
        return batch * np.exp2(-log2_levels.clip(-99, 99))[:, None]


class BatchScreening(NamedTuple):
    """The decision for each sample of a batch, and its evidence."""

    statistics: ResidualStatistics
    candidate_indices: IndexArray  # (N,): the transform that was applied.
    is_converted: BoolArray  # (N,): whether the most likely transform changes the kind of scale.


class _CandidateScore(NamedTuple):
    """The fit of a candidate transform to each sample of a batch."""

    costs: FloatArray  # Twice the negative log likelihood per gene, plus the scaled penalty.
    is_outlier: BoolArray


@dataclass(frozen=True, kw_only=True)
class SampleStandardizer:
    """The selection and application of one candidate transform per sample, for one view of one training platform.

    Attributes
    ----------
    detector : ShiftDetector
    candidates : sequence of CandidateTransform
        The first is the default: the declared scale if there is one, and otherwise the training scale.
    level_range : array of shape (2,)
        The bounds of the overall levels that are plausible on the training scale.
    levels_include_size_factor : bool
    max_training_value : float
        The highest typical raw value of a tested gene.
    """

    detector: ShiftDetector
    candidates: Sequence[CandidateTransform]
    level_range: FloatArray
    levels_include_size_factor: bool
    max_training_value: float

    @classmethod
    def from_model(
        cls, model: FittedModel, detector: ShiftDetector, matched: MatchedView, scale: str
    ) -> SampleStandardizer:
        """List the candidate transforms of one view, whose values are declared to have `scale`."""
        transform = matched.transform
        training_scale = get_view_value("scale", model.fit_record.settings["scale"], transform.name)
        # The candidates read Ct values after the view's transform has turned them into logs.
        tested = replace(transform, conversion=None).select_features(detector.tested_genes)
        (typical_values,) = tested.inverse_transform(np.zeros((1, len(tested.sd))), np.zeros(1))
        return cls(
            detector=detector,
            candidates=_list_candidates(matched, scale, is_training_scale_declared=training_scale != "auto"),
            level_range=_get_level_range(model, model.view_names.index(transform.name)),
            levels_include_size_factor=model.is_panel,
            max_training_value=float(np.fmax.reduce(typical_values, axis=None, initial=0)),
        )

    def standardize(self, batch: DenseOrSparse) -> tuple[FloatArray, BatchScreening]:
        """Standardize each sample of `batch` with its selected candidate, and summarize the residuals.

        A batch on a device stays there, and only its tested genes are copied, unless it needs another candidate.
        """
        default = self.candidates[0]
        if is_device_array(batch) and (default.changes_scale or default.corrects_level):
            batch = to_host(batch)
        values = self._apply_candidate(default, batch)
        raw_values = self._extract_tested_values(batch)
        has_other_magnitude = self._flag_other_magnitude(raw_values)
        selected = np.zeros(len(raw_values), np.intp)
        most_likely = selected.copy()
        changes_scale = np.array([candidate.changes_scale for candidate in self.candidates])
        rows = np.flatnonzero(self._flag_implausible(batch, raw_values, values, has_other_magnitude))
        if rows.size:
            most_likely[rows], score = self._find_most_likely(_take_host_rows(batch, rows), raw_values[rows])
            fallbacks = self._select_fallbacks(raw_values[rows], has_other_magnitude[rows])
            # Cts vary little as abundances, so they fit any panel whose genes have similar training means.
            is_ct = has_other_magnitude[rows] & default.flag_ct_samples(raw_values[rows])
            is_misread = is_ct & ~changes_scale[most_likely[rows]]
            selected[rows] = np.where(score.is_outlier | is_misread, fallbacks, most_likely[rows])
        for index in np.unique(selected[selected > 0]).tolist():
            rows = np.flatnonzero(selected == index)
            values = to_host(values)
            values[rows] = self._apply_candidate(self.candidates[index], _take_host_rows(batch, rows))

        is_converted = changes_scale[selected] | changes_scale[most_likely]
        tested_values = to_host(take_along(values, self.detector.tested_genes, axis=1))
        statistics = self.detector.summarize(tested_values, is_converted | has_other_magnitude)
        return values, BatchScreening(statistics, selected, is_converted)

    def compute_costs(self, batch: DenseOrSparse) -> FloatArray:
        """Compare each sample with this platform on its default scale, at any overall level.

        Returns an N x 2 array: the penalized negative log likelihood, and whether the sample does not fit at all.
        """
        conversion = self.candidates[0].conversion
        candidates = [candidate for candidate in self.candidates if candidate.conversion == conversion]
        raw_values = self._extract_tested_values(batch)
        _, score = replace(self, candidates=candidates)._find_most_likely(batch, raw_values)
        is_misfit = score.is_outlier | self._flag_other_magnitude(raw_values)
        return np.column_stack([score.costs, is_misfit.astype(float)])

    def _apply_candidate(self, candidate: CandidateTransform, batch: DenseOrSparse) -> FloatArray:
        return candidate.transform.transform(candidate.convert(batch, self.detector), candidate.columns)

    def _extract_tested_values(self, batch: DenseOrSparse) -> FloatArray:
        default = self.candidates[0]
        tested = default.transform.select_features(self.detector.tested_genes)
        return to_host(tested.extract_features(batch, default.columns))

    def _flag_other_magnitude(self, raw_values: FloatArray) -> BoolArray:
        """Flag the samples that are in the range of logs where the training data were far above it, or the reverse."""
        if self.max_training_value > MIN_ABUNDANT_VALUE:
            return (np.fmax.reduce(raw_values, axis=1) <= MAX_LOG_VALUE) & ~_flag_shallow_counts(raw_values)
        default = self.candidates[0]
        if default.expects_logs and default.transform.typical_level <= MAX_LOG_VALUE:
            return _flag_too_large(raw_values, default.max_log_value)
        return np.zeros(len(raw_values), bool)

    def _flag_implausible(
        self, batch: DenseOrSparse, raw_values: FloatArray, values: FloatArray, has_other_magnitude: BoolArray
    ) -> BoolArray:
        """Flag the samples that other candidates are tried on. `values` are those under the default candidate.

        Another scale, base or offset would change a sample's overall level, so a level that the training data had is
        plausible however badly the sample fits.
        """
        default = self.candidates[0]
        if len(self.candidates) == 1 or default.changes_scale:
            return np.full(len(raw_values), len(self.candidates) > 1)
        transform = default.transform
        levels = compute_row_means(values)
        is_implausible = has_other_magnitude.copy()
        if self.levels_include_size_factor:
            size_factors = transform.log_transform.compute_size_factors(batch, default.columns)
            levels += np.log2(size_factors) * np.mean(1 / transform.sd)
        else:
            is_implausible |= default.compute_penalty(raw_values, batch) > 0
        lower, upper = self.level_range
        return is_implausible | ~((lower <= levels) & (levels <= upper))

    def _find_most_likely(self, batch: DenseOrSparse, raw_values: FloatArray) -> tuple[IndexArray, _CandidateScore]:
        """Return the index and the score of each sample's candidate of lowest cost."""
        default = self.candidates[0]
        indices = np.zeros(len(raw_values), np.intp)
        best = self._score_candidate(default, batch, raw_values)
        may_change_scale = (default.expects_logs or default.changes_scale) | ~_flag_shallow_counts(raw_values)
        for index, candidate in enumerate(self.candidates[1:], 1):
            is_possible = np.isfinite(candidate.compute_log_jacobian(raw_values))
            rows = np.flatnonzero(is_possible & may_change_scale if candidate.changes_scale else is_possible)
            if not rows.size:
                continue
            score = self._score_candidate(candidate, batch[rows], raw_values[rows])
            is_better = score.costs < best.costs[rows]
            rows = rows[is_better]
            indices[rows] = index
            best.costs[rows] = score.costs[is_better]
            best.is_outlier[rows] = score.is_outlier[is_better]
        return indices, best

    def _select_fallbacks(self, raw_values: FloatArray, has_other_magnitude: BoolArray) -> IndexArray:
        """Select a candidate from the range of the values alone, for samples that no candidate fits.

        The samples of another platform then get one and the same transform, which preserves their ranking.
        """
        default = self.candidates[0]
        fallbacks = np.zeros(len(raw_values), np.intp)
        conversions = [candidate.conversion for candidate in self.candidates if candidate.changes_scale]
        if not conversions:
            return fallbacks
        # If a conversion has two candidates, the second corrects the level.
        index_by_conversion = {candidate.conversion: index for index, candidate in enumerate(self.candidates)}
        fallbacks[has_other_magnitude | default.changes_scale] = index_by_conversion[conversions[0]]
        if CT_CONVERSION in conversions:
            fallbacks[default.flag_ct_samples(raw_values)] = index_by_conversion[CT_CONVERSION]
        return fallbacks

    def _score_candidate(
        self, candidate: CandidateTransform, batch: DenseOrSparse, raw_values: FloatArray
    ) -> _CandidateScore:
        """Compute the penalized negative log likelihood of each sample under one candidate."""
        transform = candidate.transform.select_features(self.detector.tested_genes)
        converted = candidate.convert(batch, self.detector)
        residuals = self.detector.compute_residuals(transform.transform(converted, candidate.columns))
        is_observed = ~np.isnan(residuals)
        n_observed = is_observed.sum(axis=1)

        misfit = compute_misfit(residuals, clip=np.inf)
        costs = np.log(np.maximum(misfit, MIN_MISFIT_FRACTION * self.detector.noise_variance))
        mean_log_sds = is_observed @ np.nan_to_num(np.log(transform.sd)) / n_observed.clip(1)
        costs += 2 * (mean_log_sds + candidate.compute_log_jacobian(raw_values))
        if transform.rank_transform is not None:
            # Any value has a rank on every cohort's scale, so only the Jacobian can tell the cohorts apart.
            logs = transform.compute_logs(converted, candidate.columns)
            costs += 2 * transform.rank_transform.compute_log_width(logs)

        cost_per_penalty = np.maximum(MIN_LOG_GAIN, MIN_EVIDENCE / np.maximum(n_observed - 2, 1e-3))
        costs += cost_per_penalty * candidate.compute_penalty(raw_values, converted)
        costs[n_observed == 0] = np.inf
        return _CandidateScore(costs, self.detector.flag_outliers(residuals) | np.isinf(costs))


def _take_host_rows(batch: DenseOrSparse, rows: IndexArray) -> DenseOrSparse:
    return to_host(take_along(batch, rows)) if is_device_array(batch) else batch[rows]


def _list_candidates(matched: MatchedView, scale: str, *, is_training_scale_declared: bool) -> list[CandidateTransform]:
    """List the transforms that the declared `scale` leaves open, with the default first.

    Values of the training data's kind are corrected only if neither their scale nor that of the training data was
    declared. For values of another kind, the base, the pseudocount and the unit remain to be determined.
    """
    transform = matched.transform
    unconverted = CandidateTransform(transform, matched.columns)
    if not transform.is_abundance or (scale == "ct" and transform.is_ct):
        return [unconverted]
    conversions = list_scale_conversions(scale, model_uses_logs=unconverted.expects_logs)
    candidates = [replace(unconverted, conversion=conversion) for conversion in conversions]
    log_transform = transform.log_transform
    # In all other cases, the size factors remove any offset of the level.
    if not len(log_transform.reference_indices) or (unconverted.expects_logs and log_transform.offset):
        candidates += [replace(candidate, corrects_level=True) for candidate in candidates]
    if scale == "auto" and not is_training_scale_declared:
        return candidates
    return candidates[:1] + [candidate for candidate in candidates[1:] if candidate.changes_scale]


def _get_level_range(model: FittedModel, view_index: int) -> FloatArray:
    """Return the bounds of the overall levels that are plausible for a view."""
    if model.training_statistics is not None:
        return LEVEL_RANGE_MARGIN * model.training_statistics.level_range[:, view_index]
    # Format version 1 has no range. By Samuelson's inequality, none of n samples is over √(n − 1) standard deviations
    # from their mean. The level's variance is at most 1, which is assumed for a panel, as it has no covariance.
    variance = 1.0
    if not model.is_panel:
        weights = np.full((1, len(model.gene_means)), 1 / len(model.gene_means))
        variance = float(np.vdot(weights, model.factors.multiply_by_covariance(weights)))
    return np.sqrt(variance * model.fit_record.n_samples) * np.array([-1, 1])


def _flag_shallow_counts(raw_values: FloatArray) -> BoolArray:
    """Flag the samples that are integers and mostly 0 or 1: counts as small as logs, from a shallow library."""
    is_mostly_low = np.sum(raw_values <= 1, axis=1) >= np.sum(raw_values > 1, axis=1)
    return is_mostly_low & ~np.any(raw_values > np.floor(raw_values), axis=1)


def _flag_too_large(values: FloatArray, limit: float) -> BoolArray:
    """Flag the samples in which over a quarter of the observed values exceed `limit`, so that a typo does not count."""
    return np.sum(np.abs(values) > limit, axis=1) > np.sum(~np.isnan(values), axis=1) / 4
