"""The diagnostics that report how a view was read, and which of its features were kept."""

import numpy as np

from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._formatting import format_count, format_items
from hostfactor._preprocessing.nondetects import DetectionLimits
from hostfactor._preprocessing.quality_control import (
    DataSubsample,
)
from hostfactor._preprocessing.scale import (
    CONVERSION_DESCRIPTIONS,
    MAX_CT,
    SCALE_DESCRIPTIONS,
    ScaleDecision,
)
from hostfactor._settings import Settings

# The code of the diagnostic that reports the scale of a view.
SCALE_DIAGNOSTIC_CODE = "value_scale"

TRANSFORM_DESCRIPTIONS = {
    "counts": "they are divided by library size and logged",
    "linear": "they are logged",
    "log": "they are used as they are",
    "ct": f"{MAX_CT:g} minus each is used as its log",
    "fractions": "each becomes its log odds, as an M-value is",
    "shares": "each becomes its log, minus the mean log of its sample",
}


def report_feature_selection(max_genes: int, n_selected: int, n_candidates: int, criterion: str) -> Diagnostic:
    message = f"Kept the {max_genes:,} of {n_candidates:,} genes with the most {criterion}"
    if n_selected > max_genes:
        message += f", and {format_count(n_selected - max_genes, 'required gene')}"
    return make_info(
        "feature_selection", f"{message}.", n_selected=n_selected, n_candidates=n_candidates, criterion=criterion
    )


def report_unusable_features(count: int, reason: str) -> list[Diagnostic]:
    if not count:
        return []
    message = f"{format_count(count, 'gene', 'gets', 'get')} no weight, being {reason}."
    return [make_info("unusable_features", message, count=count)]


def report_scale(decision: ScaleDecision, settings: Settings) -> list[Diagnostic]:
    diagnostics = []
    is_declared = decision.source == "declared"
    values = {"scale": decision.scale, "is_declared": is_declared, "evidence": decision.evidence}
    if decision.scale != "ranks":
        verb = "were declared to be" if is_declared else "look like"
        description = (SCALE_DESCRIPTIONS | CONVERSION_DESCRIPTIONS)[decision.scale]
        message = f"The values {verb} {description}, so {TRANSFORM_DESCRIPTIONS[decision.scale]}."
        if not is_declared:
            message += f" Evidence: {decision.evidence}."
        diagnostics.append(make_info(SCALE_DIAGNOSTIC_CODE, message, **values))
    elif not is_declared:
        message = "The values look binary or ordinal, so only their order counts."
        diagnostics.append(make_info(SCALE_DIAGNOSTIC_CODE, message, **values))
    if settings.likelihood == "rank":
        diagnostics.append(make_info("rank_likelihood", "Only the order of each feature's values counts."))
    return diagnostics


def report_nondetects(detection_limits: DetectionLimits | None, raw_subsample: DataSubsample) -> list[Diagnostic]:
    if detection_limits is None:
        return []
    occurring_codes = _find_occurring_codes(detection_limits.codes, raw_subsample)
    code_names = [f"{code:g}" for code in occurring_codes]
    if np.isnan(detection_limits.codes).any():
        code_names.append("NaN")
    count = len(detection_limits.values)
    message = (
        f"Values of {format_items(code_names or [f'{detection_limits.codes[0]:g}'])} mean not detected. In "
        f"{format_count(count, 'gene')} they are read as half of the gene's lowest detected abundance: "
        f"{format_items(detection_limits.values)}. In any other gene they are treated as missing values."
    )
    return [make_info("nondetects_imputed", message, count=count)]


def report_missing_codes(
    missing_codes: list[float], detection_limits: DetectionLimits | None, raw_subsample: DataSubsample
) -> list[Diagnostic]:
    if detection_limits is not None:
        missing_codes = [code for code in missing_codes if code not in detection_limits.codes]
    occurring_codes = _find_occurring_codes(missing_codes, raw_subsample)
    if not occurring_codes:
        return []
    formatted_codes = format_items(f"{code:g}" for code in occurring_codes)
    message = f"Values of {formatted_codes} lie apart from all others, and are treated as missing values."
    return [make_info("missing_value_codes", message, codes=occurring_codes)]


def _find_occurring_codes(codes: list[float], subsample: DataSubsample) -> list[float]:
    min_value = np.fmin.reduce(subsample.values, axis=None)
    max_value = np.fmax.reduce(subsample.values, axis=None)
    return [code for code in codes if min_value <= code <= max_value and np.any(subsample.values == code)]


def report_missing_values(count: int) -> list[Diagnostic]:
    if not count:
        return []
    message = f"{format_count(count, 'missing value', 'is', 'are')} inferred by the model."
    return [make_info("missing_values_imputed", message, count=count)]
