"""Conversions between measurement scales: of training values to logs, and of new values to the training scale."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.values import DenseOrSparse, compute_row_means, to_dense
from hostfactor._errors import InputError
from hostfactor._preprocessing.quality_control import DataSubsample, mask_missing_codes
from hostfactor._preprocessing.scale import CONVERSION_DESCRIPTIONS, MAX_CT, MAX_LOG_VALUE, ScaleDecision

# Is added to a fraction and to its complement, because the logit would otherwise amplify the noise near 0 and 1.
FRACTION_MARGIN = 0.01


@dataclass(frozen=True)
class LogConversion:
    """A fixed, per-sample transform of Ct values, fractions or shares to logs, which precedes all other transforms.

    Attributes
    ----------
    kind : {"ct", "fractions", "shares"}
        Ct values are subtracted from `MAX_CT`. Fractions become logits (M-values), and shares become centered log
        ratios (CLR).
    total : float
        The value of a whole, such as 1 or 100.
    margin : float
        Is added to each proportion before the log is taken.
    selected_share : float
        For shares, the typical proportion of the features that are modeled.
    """

    kind: str
    total: float = 1.0
    margin: float = FRACTION_MARGIN
    selected_share: float = 1.0

    @classmethod
    def fit(cls, decision: ScaleDecision, subsample: DataSubsample) -> LogConversion:
        kind = decision.scale
        if kind == "ct":
            return cls(kind)
        if kind == "fractions":
            max_value = np.nanmax(mask_missing_codes(decision.missing_codes, subsample.values))
            return cls(kind, total=1.0 if max_value <= 1 else 100.0)
        proportions = subsample.values / np.maximum(subsample.totals[:, None], 1e-30)
        # A zero is below the sample's detection limit, which is about its smallest positive proportion.
        detection_limits = np.fmin.reduce(np.where(proportions > 0, proportions, np.nan), axis=1)
        return cls(kind, total=float(np.median(subsample.totals)), margin=float(np.nanmedian(detection_limits)) / 2)

    def fit_selected_share(self, logs: FloatArray, selected_indices: IndexArray) -> LogConversion:
        """Estimate `selected_share` from the transformed values `logs` of all features."""
        (proportions,) = replace(self, total=1.0, selected_share=1.0).inverse_transform(logs[None])
        return replace(self, selected_share=float(np.median(np.nansum(proportions[:, selected_indices], axis=1))))

    def transform(self, values: DenseOrSparse) -> FloatArray:
        values = to_dense(values)
        if self.kind == "ct":
            return CT_CONVERSION.convert(values, to_logs=True)
        self._validate_range(values)
        if self.kind == "fractions":
            return np.log2((values / self.total + self.margin) / (1 - values / self.total + self.margin))
        row_totals = np.maximum(np.nansum(values, axis=1, keepdims=True), 1e-30)
        logs = np.log2(values / row_totals + self.margin)
        return logs - compute_row_means(logs)[:, None]

    def inverse_transform(self, logs: FloatArray) -> FloatArray:
        """Invert `transform` for a stack of N x P estimates. Shares are normalized by the row sums of the first."""
        if self.kind == "ct":
            return MAX_CT - logs
        ratios = np.exp2(logs)
        if self.kind == "fractions":
            return self.total * np.clip((ratios * (1 + self.margin) - self.margin) / (1 + ratios), 0, 1)
        padded_total = self.selected_share + self.margin * logs.shape[2]
        padded_proportions = ratios / np.nansum(ratios[0], axis=1, keepdims=True) * padded_total
        return self.total * np.maximum(padded_proportions - self.margin, 0)

    def _validate_range(self, values: FloatArray) -> None:
        upper_bound = self.total if self.kind == "fractions" else np.inf
        out_of_range = values[(values < 0) | (values > upper_bound)]
        if out_of_range.size:
            valid_range = f"from 0 to {upper_bound:g}" if self.kind == "fractions" else "never below 0"
            raise InputError(
                f"The values are read as {CONVERSION_DESCRIPTIONS[self.kind]}, {valid_range}, but one is "
                f"{out_of_range[0]:g}."
            )


class ScaleConversion(NamedTuple):
    """A scale on which new data may have been written instead of that of the training data.

    Attributes
    ----------
    name : str
    log2_factor : float
        0 if the values are abundances. Otherwise, `log2_factor` times a value is log2(`pseudocount` + abundance).
    pseudocount : float
    penalty : float
        The evidence that this conversion requires, where a shift of a sample's overall level requires 1.
    """

    name: str
    log2_factor: float
    pseudocount: float = 0.0
    penalty: float = 0.9

    def convert(self, values: FloatArray, *, to_logs: bool) -> FloatArray:
        """Convert abundances to log2 values, or logs to either log2 values or abundances."""
        if not self.log2_factor:
            abundances = np.maximum(values, 0) + self.pseudocount
            return np.log2(np.where(abundances > 0, abundances, np.nan))
        logs = self.log2_factor * values
        if self.log2_factor < 0:
            logs += MAX_CT
        return logs if to_logs else np.exp2(np.minimum(logs, MAX_LOG_VALUE)) - self.pseudocount


_LN_TO_LOG2 = 1 / np.log(2)
_LOG10_TO_LOG2 = np.log2(10)

CT_CONVERSION = ScaleConversion("Ct values", -1.0)
# The base of the training logs is unknown, so any of the bases 2, e and 10 may need conversion to any other.
_BASE_CHANGES = [
    ScaleConversion("logs to another base", ratio**exponent)
    for ratio in (_LN_TO_LOG2, _LOG10_TO_LOG2, _LOG10_TO_LOG2 / _LN_TO_LOG2)
    for exponent in (1, -1)
]
_FROM_ABUNDANCES = [ScaleConversion("values before the log", 0.0, pseudocount) for pseudocount in (1.0, 0.0)]
_FROM_LOGS = [
    ScaleConversion("logs", log2_factor, pseudocount=pseudocount, penalty=0.9 if log2_factor == 1 else 1.3)
    for log2_factor in (1.0, _LN_TO_LOG2, _LOG10_TO_LOG2)
    for pseudocount in (1.0, 0.0)
]


def list_scale_conversions(declared_scale: str, *, model_uses_logs: bool) -> list[ScaleConversion | None]:
    """List the candidate scales of new data, the most probable first. None stands for the training scale."""
    if declared_scale == "ct":
        return [CT_CONVERSION]
    log_candidates: list[ScaleConversion | None] = [None, *_BASE_CHANGES] if model_uses_logs else [*_FROM_LOGS]
    abundance_candidates: list[ScaleConversion | None] = [*_FROM_ABUNDANCES] if model_uses_logs else [None]
    if declared_scale == "log":
        return log_candidates
    if declared_scale != "auto":
        return abundance_candidates
    if model_uses_logs:
        return [*log_candidates, *abundance_candidates, CT_CONVERSION]
    return [*abundance_candidates, *log_candidates, CT_CONVERSION]
