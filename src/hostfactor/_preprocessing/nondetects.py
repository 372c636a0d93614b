"""Non-detects: zeros among large intensities or logs, Ct values at the last cycle, and informative blanks.

A non-detect is either left-censored, so that the true value is low, or a dropout that is missing at random. Dropouts
occur at one rate in all features. A feature with significantly more non-detects than that rate explains is censored,
and gets half-minimum imputation. A blank may also mean that a feature was not measured, as in one batch, so blanks are
censored only in a feature where they depend on the outcome. Elsewhere, both readings predict alike.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._data.chunks import tree_sum
from hostfactor._data.gene_ids import match_genes_across_id_types
from hostfactor._data.values import DenseOrSparse, count_observed, get_stored_values, take_columns, to_dense
from hostfactor._data.view import View
from hostfactor._preprocessing.quality_control import MIN_INFORMATIVE_SAMPLES, mask_missing_codes
from hostfactor._preprocessing.scale import MAX_LOG_VALUE, ScaleDecision

# The level of the binomial test. A false positive adds noise to one feature, and a false negative erases a marker.
CENSORING_P_VALUE = 0.001
# The familywise level of the test of blanks, which uses the labels.
BLANK_P_VALUE = 0.01
N_RATE_ITERATIONS = 10


@dataclass(frozen=True)
class DetectionLimits:
    """The values that replace the non-detects of the censored genes.

    Attributes
    ----------
    codes : list of float
        The raw values that mean "not detected". NaN stands for a blank and for any missing-value code.
    values : dict
        By gene name, the raw value that is a factor of two below the gene's lowest detected abundance in training.
    """

    codes: list[float]
    values: dict[str, float]

    def impute(self, view: View, missing_codes: list[float]) -> View:
        """Impute the non-detects of the censored genes, and replace any other of `missing_codes` by NaN."""
        genes = view.gene_names
        unique_genes = list(dict.fromkeys(genes))
        matches = match_genes_across_id_types(list(self.values), unique_genes)
        pairs = zip(matches.tolist(), self.values.values(), strict=True)
        limit_by_gene = {unique_genes[index]: limit for index, limit in pairs if index >= 0}
        limits = np.array([limit_by_gene.get(gene, np.nan) for gene in genes], np.float32)
        return view.map_values(partial(_impute_nondetects, self.codes, missing_codes, limits))


def _impute_nondetects(
    codes: list[float], missing_codes: list[float], limits: FloatArray, values: DenseOrSparse
) -> FloatArray:
    values = to_dense(values)
    masked = mask_missing_codes(missing_codes, values)
    nondetect_mask = np.isin(values, codes)
    if np.isnan(codes).any():
        blank_mask = np.isnan(masked)
        # A sample whose values are all blank lacks the view.
        nondetect_mask |= blank_mask & ~blank_mask.all(axis=1, keepdims=True)
    imputed = np.where(nondetect_mask, limits, masked)

    # A new sample may be logged where the training data were not, or the reverse. Its limits must be in its own units.
    # Low limits are certainly logs only if 0 is a code, since the intensities would otherwise all be high.
    has_linear_limits = np.any(limits > MAX_LOG_VALUE)
    rows = np.flatnonzero((np.fmax.reduce(masked, axis=1) > MAX_LOG_VALUE) != has_linear_limits)
    if rows.size and (has_linear_limits or 0 in codes):
        converted_limits = np.log2(np.maximum(limits, 1)) if has_linear_limits else np.exp2(limits)
        imputed[rows] = np.where(nondetect_mask[rows], converted_limits, masked[rows])
    return imputed


def fit_detection_limits(view: View, decision: ScaleDecision, targets: FloatArray | None) -> DetectionLimits | None:
    """Find the censored genes of `view`, which has raw values and the N x T `targets`, or return None."""
    codes = decision.nondetect_codes
    is_censored = _detect_censored_genes(view, decision)
    if targets is not None and targets.size:
        sentinel_codes = [code for code in decision.missing_codes if code not in codes]
        masked_view = view.map_values(partial(mask_missing_codes, sentinel_codes))
        has_informative_blanks = _detect_informative_blanks(masked_view, targets)
        if has_informative_blanks.any():
            codes = [*codes, np.nan]
            is_censored |= has_informative_blanks
    if not is_censored.any():
        return None

    # Ct values are negated, so that the minimum is the lowest abundance on every scale.
    sign = -1 if decision.scale == "ct" else 1
    indices = np.flatnonzero(is_censored)
    batches = (to_dense(take_columns(batch, indices)) for batch in view.iter_batches())
    minima = np.fmin.reduce(sign * mask_missing_codes(decision.missing_codes, np.vstack(list(batches))))
    is_additive = decision.scale in ("log", "ct", "ranks")
    limits = sign * (minima - 1) if is_additive else minima - np.abs(minima) / 2
    genes = view.get_gene_names(indices)
    # Of duplicate genes, the one with the lowest abundance comes last, and sets the limit.
    order = np.argsort(-minima, kind="stable")
    return DetectionLimits(codes, {genes[index]: float(limits[index]) for index in order})


def _detect_censored_genes(view: View, decision: ScaleDecision) -> BoolArray:
    """Test whether each gene has more of the non-detect codes than dropout explains."""
    codes = decision.nondetect_codes
    is_ct = decision.scale == "ct"
    if not codes or not (is_ct or any(map(_has_zeros, view.iter_batches()))):
        return np.zeros(view.n_genes, bool)
    counts = tree_sum(_count_nondetects(codes, to_dense(batch)) for batch in view.iter_batches())
    n_nondetects, n_measured = counts.sum(axis=0)
    n_detected = n_measured - n_nondetects
    is_informative = n_detected >= MIN_INFORMATIVE_SAMPLES
    # If no well of a qPCR assay fails at random, any gene that does not amplify in a new sample is low.
    if not is_informative.any() or (is_ct and np.median(n_detected[is_informative]) == view.n_samples):
        return is_informative
    dropout_rate = _estimate_dropout_rate(counts[0, 0, is_informative], counts[0, 1, is_informative])
    return is_informative & _exceeds_dropout_rate(n_nondetects, n_measured, dropout_rate)


def _detect_informative_blanks(view: View, targets: FloatArray) -> BoolArray:
    """Test whether each gene's blanks depend on a column of `targets`, which is split at its mean.

    The p-value is the Chernoff bound exp(−G / 2) of the G-test, which also holds for rare blanks and rare classes.
    """
    is_informative = np.zeros(view.n_genes, bool)
    n_blanks = view.n_samples - tree_sum(map(count_observed, view.iter_batches()))
    indices = np.flatnonzero(np.minimum(n_blanks, view.n_samples - n_blanks) >= MIN_INFORMATIVE_SAMPLES)
    if not indices.size:
        return is_informative
    blank_mask = np.vstack([np.isnan(to_dense(take_columns(batch, indices))) for batch in view.iter_batches()])
    min_statistic = np.log(len(indices) * targets.shape[1] / BLANK_P_VALUE)
    for target in targets.T:
        is_labeled = ~np.isnan(target)
        is_high = target[is_labeled] * is_labeled.sum() > target[is_labeled].sum()
        blanks = blank_mask[is_labeled]
        half_g = _compute_log_loss(blanks) - _compute_log_loss(blanks[is_high]) - _compute_log_loss(blanks[~is_high])
        is_informative[indices] |= half_g > min_statistic
    return is_informative


def _compute_log_loss(indicators: BoolArray) -> FloatArray:
    """Compute minus the maximized Bernoulli log likelihood of each column."""
    from scipy.special import entr

    fractions = indicators.sum(axis=0) / max(len(indicators), 1)
    return len(indicators) * (entr(fractions) + entr(1 - fractions))


def _has_zeros(batch: DenseOrSparse) -> bool:
    return np.count_nonzero(get_stored_values(batch) != 0) < batch.shape[0] * batch.shape[1]


def _count_nondetects(codes: list[float], batch: FloatArray) -> FloatArray:
    """Count each gene's non-detects and measurements, in two strata of samples, as a 2 x 2 x P array.

    The second stratum has the samples in which most genes are undetected, as are the controls of a panel of markers.
    They do not enter the dropout rate.
    """
    nondetect_mask = np.isin(batch, codes)
    measured_mask = ~np.isnan(batch)
    is_mostly_undetected = 2 * nondetect_mask.sum(axis=1) > measured_mask.sum(axis=1)
    strata = np.array([~is_mostly_undetected, is_mostly_undetected], np.float32)
    return np.stack([strata @ nondetect_mask, strata @ measured_mask], axis=1, dtype=float)


def _estimate_dropout_rate(n_nondetects: FloatArray, n_measured: FloatArray) -> float:
    """Estimate the non-detect rate of the uncensored genes, by iterating upward from the genes' lower quartile."""
    rate = float(np.quantile((n_nondetects + 0.5) / (n_measured + 1), 0.25))
    for _ in range(N_RATE_ITERATIONS):
        is_uncensored = ~_exceeds_dropout_rate(n_nondetects, n_measured, rate)
        rate = float(n_nondetects[is_uncensored].sum()) / max(float(n_measured[is_uncensored].sum()), 1)
    return rate


def _exceeds_dropout_rate(n_nondetects: FloatArray, n_measured: FloatArray, rate: float) -> BoolArray:
    """Test each gene's number of non-detects with a one-sided binomial test."""
    from scipy.special import bdtrc

    return bdtrc(n_nondetects - 1, n_measured.astype(np.intp), rate) < CENSORING_P_VALUE
