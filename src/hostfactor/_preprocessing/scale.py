"""Detection of the measurement scale of raw values: counts, intensities, logs, proportions or qPCR Ct values."""

from typing import Literal, NamedTuple, cast

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._data.values import (
    clip_to_nonnegative,
    compute_moments,
    compute_power_sums,
)
from hostfactor._data.view import View
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._preprocessing.ct_detection import MIN_CT, NONDETECT_CTS, detect_ct_values, detect_named_scale
from hostfactor._preprocessing.quality_control import (
    MIN_GENES_FOR_DETECTION,
    MIN_SAMPLES,
    DataSubsample,
    find_sentinel_codes,
    is_zero_sentinel,
    mask_missing_codes,
)
from hostfactor._preprocessing.ranks import detect_ordinal
from hostfactor._settings import Settings

Scale = Literal["counts", "linear", "log"]
SCALE_DESCRIPTIONS = {"counts": "raw counts", "linear": "linear intensities", "log": "log values"}
# The values of the `scale` setting that a `LogConversion` handles.
CONVERSION_DESCRIPTIONS = {"ct": "Cts", "fractions": "fractions", "shares": "shares of a whole"}

# No log expression value and no Ct reaches this.
MAX_LOG_VALUE = 50
# PCR runs this many cycles, each of which doubles the product, so MAX_CT − Ct is a log2 abundance.
MAX_CT = 40.0
# The row sums of values that are normalized to percent, to counts per 10,000 and to counts per million.
NORMALIZED_TOTALS = (100, 1e4, 1e6)
# The relative errors of such sums, and of those of shares, which are often rounded or lack their rarest features.
TOTAL_TOLERANCE = 0.001
SHARE_TOTAL_TOLERANCE = 0.02
# At most this fraction of the values at each end are outliers, which do not decide the scale.
OUTLIER_FRACTION = 0.005
# The upper tail of signed logs and standardized values is at most this many times as long as the lower one.
MAX_TAIL_RATIO = 2.5
# Values accumulate somewhere, such as at 0, at integers or at the ends of a range, if this fraction of them is there.
MIN_PEAK_FRACTION = 0.02
# The totals of raw counts differ between samples by more than this ratio.
MIN_DEPTH_RATIO = 1.2


class AmbiguousScaleError(InputError):
    """Two scales that give different results are both plausible, so the user must declare one."""


class ScaleDecision(NamedTuple):
    """How the raw values of a view are read.

    Attributes
    ----------
    scale : {"counts", "linear", "log", "ct", "fractions", "shares", "ranks"}
    source : {"declared", "format", "values"}
    evidence : str
        A clause that says what decided the scale.
    missing_codes : list of float
        The numbers that cannot be measurements on this scale, in these data or in new data.
    nondetect_codes : list of float
        Those of `missing_codes` that mean "not detected".
    """

    scale: str
    source: Literal["declared", "format", "values"]
    evidence: str
    missing_codes: list[float]
    nondetect_codes: list[float]

    @property
    def converted_scale(self) -> Scale:
        """The scale of the values after any `LogConversion`."""
        return cast(Scale, self.scale) if self.scale in SCALE_DESCRIPTIONS else "log"

    @property
    def is_abundance(self) -> bool:
        """Whether the values are abundances or their logs, so that a size factor is meaningful."""
        return self.scale in SCALE_DESCRIPTIONS or self.scale == "ct"


def decide_scale(
    subsample: DataSubsample, format_scale: str | None, settings: Settings, reference_logs: FloatArray | None = None
) -> ScaleDecision:
    """Decide the scale of a view from the `settings`, then from the file format, and then from the values alone.

    `reference_logs` has the mean log of each gene of the view in data whose direction is known, or NaN.

    Raises
    ------
    AmbiguousScaleError
        If the values may be either Ct values or logs.
    """
    sentinel_codes = find_sentinel_codes(subsample.values)
    masked = subsample._replace(values=mask_missing_codes(sentinel_codes, subsample.values))
    source: Literal["declared", "format", "values"]
    if settings.scale != "auto":
        source = "declared"
        scale = cast(str, settings.scale)
        evidence = f"scale is {scale!r}"
    elif settings.likelihood == "rank" and format_scale != "ct":
        source = "declared"
        scale = "ranks"
        evidence = "likelihood is 'rank'"
    else:
        scale, evidence = _infer_scale(masked, format_scale, settings, reference_logs)
        source = "format" if scale == format_scale else "values"

    # On the unbounded scales, a new sample could have a measurement that equals a positive code.
    is_unbounded = scale in ("counts", "linear", "shares") or (scale == "ranks" and source == "declared")
    if is_unbounded or np.any(masked.values > MAX_LOG_VALUE):
        sentinel_codes = [code for code in sentinel_codes if code < 0]
    zero_codes = []
    if scale in ("linear", "log", "ct") and is_zero_sentinel(masked.values, is_log_scale=scale != "linear"):
        zero_codes = [0.0]
    nondetect_codes = zero_codes
    if scale == "ct":
        # A new ΔCt can be 0, so 0 is a non-detect only if the training data use it as one.
        nondetect_codes = [*NONDETECT_CTS, *(zero_codes if np.any(masked.values == 0) else [])]
    missing_codes = list(dict.fromkeys([*sentinel_codes, *zero_codes, *nondetect_codes]))
    return ScaleDecision(
        scale=scale, source=source, evidence=evidence, missing_codes=missing_codes, nondetect_codes=nondetect_codes
    )


def _infer_scale(
    subsample: DataSubsample, format_scale: str | None, settings: Settings, reference_logs: FloatArray | None
) -> tuple[str, str]:
    """Return the scale of values that have no sentinel codes, and the evidence for it."""
    values = subsample.values
    evidence = "the file format says so"
    if format_scale is None and (format_scale := detect_named_scale(subsample.genes)):
        evidence = "the names of the genes say so"
    if format_scale in ("fractions", "shares") and np.any(values < 0):
        format_scale = None  # These are their logits or logs.
    if format_scale in CONVERSION_DESCRIPTIONS:
        return format_scale, evidence
    value_range = f"from {np.fmin.reduce(values, axis=None):.3g} to {np.fmax.reduce(values, axis=None):.3g}"
    if format_scale is None:
        if settings.likelihood == "auto" and detect_ordinal(values):
            return "ranks", f"most features have the same few values, {value_range}"
        proportion_scale = _detect_proportions(subsample)
        if proportion_scale == "shares":
            return "shares", f"each sample sums to about {np.median(subsample.totals):.0f}"
        if proportion_scale == "fractions":
            return "fractions", f"they range {value_range}, and many are near each end"

    scale = _detect_abundance_scale(subsample, format_scale)
    if scale == format_scale:
        return scale, evidence
    is_in_range = format_scale is None and bool(is_in_ct_range(values).mean() > 1 / 2)
    if scale != "log" and not is_in_range:
        return scale, f"they range {value_range}"
    ct_evidence = detect_ct_values(subsample, reference_logs, is_in_range=is_in_range)
    if ct_evidence is None:
        return scale, f"they range {value_range}"
    if ct_evidence.is_ct is None:
        raise AmbiguousScaleError(
            f"The values, {ct_evidence.description}, may be Cts or logs: a higher Ct or ΔCt means less expression, "
            "and a higher log intensity means more. Declare the scale with --scale ct or --scale log (in Python, "
            'scale="ct" or scale="log").'
        )
    return "ct" if ct_evidence.is_ct else scale, ct_evidence.description


def detect_scale(subsample: DataSubsample, format_scale: str | None = None) -> Scale:
    """Detect whether raw values are counts, linear intensities or logs, which include Ct values."""
    values = mask_missing_codes(find_sentinel_codes(subsample.values), subsample.values)
    return _detect_abundance_scale(subsample._replace(values=values), format_scale)


def _detect_abundance_scale(subsample: DataSubsample, format_scale: str | None) -> Scale:
    """Values that look like logs overrule `format_scale`, since a table may be logged without renaming its columns."""
    values = subsample.values
    if format_scale in ("log", "ct") or _is_log_scale(values, subsample.totals):
        return "log"
    if np.any(values < 0):
        return "linear"
    if format_scale == "counts" or (format_scale is None and _is_count_scale(values, subsample.totals)):
        return "counts"
    return "linear"


def _exceeds_log_range(values: FloatArray) -> bool:
    return bool(np.count_nonzero(values > MAX_LOG_VALUE) > OUTLIER_FRACTION * np.count_nonzero(values > 0))


def _is_log_scale(values: FloatArray, totals: FloatArray) -> bool:
    has_negative = np.any(values < 0)
    if _exceeds_log_range(values):
        if not has_negative:
            return False
        # Background subtraction makes some intensities negative, but their distribution stays right-skewed.
        lower, upper = np.nanquantile(values, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION])
        return bool(upper <= -MAX_TAIL_RATIO * lower)
    if has_negative or not np.any(values > 0):
        return True
    if not np.any(values > np.floor(values)):
        # Small integers are rounded logs, unless most of the nonzero ones are 1 or 2, as single-cell counts are.
        is_low_depth = np.any(values == 0) and np.median(values[values > 0]) <= 2
        return not is_low_depth and not np.any(values > MAX_LOG_VALUE)
    has_fixed_total = any(np.allclose(totals, total, rtol=TOTAL_TOLERANCE) for total in NORMALIZED_TOTALS)
    is_normalized = totals.max() < 1 + TOTAL_TOLERANCE or has_fixed_total
    return not is_normalized and not _has_multiplicative_noise(values)


def _has_multiplicative_noise(values: FloatArray) -> bool:
    """Test whether homoscedastic Gaussian noise fits clearly better after a log transform (Box and Cox 1964)."""
    n_positive = np.count_nonzero(values > 0, axis=0)
    columns = np.flatnonzero(n_positive >= MIN_SAMPLES)
    if not columns.size:
        return False
    # Ratios, such as 2^−ΔΔCt, lie on both sides of 1 for nearly every gene, which logs do not.
    gene_min = np.fmin.reduce(values)[columns]
    spans_one = (gene_min <= 1) & (np.fmax.reduce(values)[columns] >= 1)
    is_ratio = gene_min.all() and np.mean(spans_one) > 0.8
    if not is_ratio:
        # Only the most highly expressed genes are informative, because log(1 + x) is nearly x for small x.
        positive_means = clip_to_nonnegative(values).sum(axis=0)[columns] / n_positive[columns]
        columns = columns[np.argsort(-positive_means)[: max(10, len(columns) // 10)]]
    values = values.take(columns, axis=1).astype(float)
    values[values == 0] = np.nan

    logs = np.log(values)
    counts, mean_logs, log_variances = compute_moments(compute_power_sums(logs))
    raw_squares = counts @ compute_moments(compute_power_sums(values)).variance
    log_squares = counts @ log_variances
    if not log_squares > 0:
        return False
    mean_log_likelihood_gain = np.log(raw_squares / log_squares) / 2 - counts @ mean_logs / counts.sum()
    min_gain = 0 if is_ratio or np.nanmax(values) < 1 else 0.05
    return bool(mean_log_likelihood_gain > min_gain)


def _is_count_scale(values: FloatArray, totals: FloatArray) -> bool:
    if is_zero_sentinel(values, is_log_scale=False) and not np.all(values[:, np.any(values > 0, axis=0)] > 0):
        return False  # Counts have small values next to their zeros. These intensities are either large or undetected.
    if not np.any(values > np.floor(values)):
        return True
    if not _exceeds_log_range(values):
        return False

    # Estimated counts, as from salmon or RSEM, are integers for genes without multi-mapping reads, and 0 for
    # unexpressed genes. Rounding alone gives as many small values that end in .5 as integers.
    small_values = values[(values > 0) & (values < MAX_LOG_VALUE)]
    remainders = small_values % 1
    n_excess_integers = np.sum(remainders == 0) - np.sum(remainders == 1 / 2)
    has_integer_evidence = n_excess_integers > MIN_PEAK_FRACTION * np.sum(values > 0) and np.any(small_values < 1)
    # Normalized values have zeros too, but their totals are nearly equal.
    has_zero_evidence = np.mean(values == 0) > MIN_PEAK_FRACTION and totals.max() > MIN_DEPTH_RATIO * totals.min()
    return bool(has_integer_evidence or has_zero_evidence)


def _detect_proportions(subsample: DataSubsample) -> str | None:
    """Detect compositional data ("shares") or independent proportions ("fractions"), or return None.

    Shares sum to 1 or 100 in each sample. Fractions, such as methylation beta values, span the range up to 1 or 100.
    """
    values = subsample.values
    max_value = np.fmax.reduce(values, axis=None)
    total = 1 if max_value <= 1 else 100
    if not max_value <= total or np.any(values < 0) or len(subsample.gene_indices) <= 2:
        return None
    if np.allclose(subsample.totals, total, rtol=SHARE_TOTAL_TOLERANCE):
        return "shares"
    if 2 * max_value <= total:
        return None
    counts, _ = np.histogram(values[~np.isnan(values)], bins=5, range=(0, total))
    # Percentages must be bimodal, which distinguishes them from logs and counts.
    end_excess = min(counts[0], counts[-1]) - (0 if total == 1 else counts[2])
    has_both_ends = end_excess > MIN_PEAK_FRACTION * counts.sum()
    return "fractions" if has_both_ends and np.median(subsample.totals) > total else None


def is_in_ct_range(values: FloatArray) -> BoolArray:
    """Return whether each row of `values` is mostly above `MIN_CT`, and nowhere above `MAX_LOG_VALUE`."""
    is_in_range = np.fmax.reduce(values, axis=1) <= MAX_LOG_VALUE
    return is_in_range & (np.count_nonzero(values > MIN_CT, axis=1) > np.count_nonzero(values < MIN_CT, axis=1))


def detect_ct_samples(values: FloatArray, training_level: float) -> BoolArray:
    """Detect the rows of `values` that are in the range of Ct values, unless the training data were too.

    `training_level` is the median gene mean of training data that were logs, and 0 for other training data.
    """
    return is_in_ct_range(values) & (training_level < MIN_CT)


def validate_single_scale(view: View, subsample: DataSubsample) -> None:
    """Raise if only some samples are logs, as when tables were joined after one of them was log-transformed."""
    row_max = np.fmax.reduce(subsample.values, axis=1)
    log_mask = row_max <= MAX_LOG_VALUE
    if not log_mask.any() or log_mask.all() or len(subsample.gene_indices) < MIN_GENES_FOR_DETECTION:
        return
    # Counts of low depth are small too, but they are integers.
    log_mask &= np.any(subsample.values > np.floor(subsample.values), axis=1)
    if log_mask.any() and np.median(row_max[~log_mask]) > 10 * MAX_LOG_VALUE:
        log_ids = format_items(view.get_sample_ids(subsample.sample_indices[log_mask]), 3)
        other_ids = format_items(view.get_sample_ids(subsample.sample_indices[~log_mask]), 3)
        raise InputError(
            f"The samples are not on one scale: {log_ids} stay below {MAX_LOG_VALUE}, as logs do, while {other_ids} "
            f"reach {np.nanmax(row_max):,.0f}. Provide all samples untransformed or all as logs; or, if they are "
            "different cohorts, name their column in --cohort."
        )


def compute_typical_level(values: FloatArray) -> float:
    """Compute the 90th percentile of the nonzero absolute values, which is the level of a well-expressed gene."""
    magnitudes = np.abs(values)
    magnitudes = magnitudes[magnitudes > 0]
    if not magnitudes.size:
        return 1.0
    index = int(0.9 * magnitudes.size)
    return float(np.partition(magnitudes, index)[index])
