"""Evidence on whether values are qPCR Ct values or logs, which lie in the same range and run in opposite directions."""

import json
import re
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._data.values import compute_moments, compute_power_sums
from hostfactor._preprocessing.quality_control import MIN_GENES_FOR_DETECTION, DataSubsample
from hostfactor.bundled import BLOOD_ATLAS_PATH

# Almost all Ct values are above this, and almost all log expression values are below it.
MIN_CT = 15
# A gene whose mean Ct exceeds this fails to amplify in many samples.
MAX_RELIABLE_CT = 36
# The Ct values that instruments and analysts assign to a well that did not amplify.
NONDETECT_CTS = (40.0, 45.0, 999.0)
# No qPCR panel has more assays than this.
MAX_CT_GENES = 1500
# A panel of up to one plate of assays is often selected to amplify in every sample.
PLATE_GENES = 96
# A correlation gives the direction of the values if it exceeds this, and a number of standard errors. That is lower
# for a reference of the user's own, which is of the same tissue.
MIN_CORRELATION = 0.3
MIN_Z_SCORE = 2.3
MIN_REFERENCE_Z_SCORE = 1.5
# The gene means of log ratios and standardized values have a lower sd than this, and say nothing about abundance.
MIN_LEVEL_SD = 0.5
# The usual reference genes of qPCR that are among the most abundant transcripts of every tissue, and the level of the
# test that their values are the lowest.
ABUNDANT_GENES = frozenset(["ACTB", "GAPDH", "B2M", "RPLP0", "RPL13A", "PPIA", "EEF1A1", "18S", "RN18S", "RNA18S5"])
ABUNDANT_RANK_P_VALUE = 0.02
# Quantiles of expression are clipped to this distance from 0 and 1, where their normal scores are infinite.
QUANTILE_MARGIN = 0.001

# A name with Ct, ΔCt or ΔΔCt as a word. "CT" alone is a name for controls, and Applied Biosystems writes a Cyrillic т.
_CT_NAME_PATTERN = re.compile(
    r"(?<![^\W_])(([dΔ∆δ]|(?i:delta)[\W_]?){1,2} ?(?i:c[tqpт])|DD?C[tq]|C[tqт])(?![^\W_])(?![\W_]*\d+$)"
)
_POWER_PREFIX_PATTERN = re.compile(r"(2 ?(\^|\*\*)[\W_]*|(?<![^\W_])2[ (]*[-−–] ?)$")
# A hyphen after a name, as in IFIT1-Ct or IFIT1 - Ct, is not a minus sign.
_NEGATION_PREFIX_PATTERN = re.compile(
    r"((^|[(\[_]|(?<![^\W_])40 ?)[-−–] ?| [-−–]|(?<![^\W_])(neg(ative)?|minus)[\W_]*)\(?$", re.IGNORECASE
)


class CtEvidence(NamedTuple):
    """A decision between Ct values and logs, with a clause that gives its reason."""

    is_ct: bool | None  # None if both are plausible.
    description: str


def detect_ct_scale(name: str) -> Literal["ct", "log", "linear"] | None:
    """Return the scale that a column name such as Ct, IFIT1_dCt, -ΔΔCt or 2^-ΔΔCt declares, or None.

    A difference of Cts falls with expression as a Ct does, its negative is a log, and a power of that is linear.
    """
    match = _CT_NAME_PATTERN.search(name)
    if match is None:
        return None
    prefix = name[: match.start()]
    if _POWER_PREFIX_PATTERN.search(prefix):
        return "linear"
    return "log" if _NEGATION_PREFIX_PATTERN.search(prefix) else "ct"


def detect_named_scale(genes: list[str]) -> str | None:
    """Return the scale that `detect_ct_scale` finds in the names of all `genes`, or None."""
    scale = detect_ct_scale(genes[0])
    return scale if scale and all(detect_ct_scale(gene) == scale for gene in genes) else None


def detect_ct_values(
    subsample: DataSubsample, reference_logs: FloatArray | None, *, is_in_range: bool
) -> CtEvidence | None:
    """Decide between Ct values and logs, or return None if nothing suggests Ct values.

    `reference_logs` is as in `decide_scale`, and `is_in_range` is whether most values are in the range of Ct values.
    """
    is_panel = subsample.n_genes <= MAX_CT_GENES
    if reference_logs is None and not is_in_range and not is_panel:
        return None
    values = subsample.values
    n_observed, means, variances = compute_moments(compute_power_sums(values))
    means[n_observed == 0] = np.nan
    if reference_logs is not None:
        reference_logs = reference_logs[subsample.gene_indices]
        if direction := _correlate_levels(means, reference_logs, MIN_REFERENCE_Z_SCORE):
            verb = "decrease" if direction < 0 else "increase"
            return CtEvidence(direction < 0, f"they {verb} as the genes' expression increases")
        if np.sum(reference_logs > MIN_CT) > np.sum(reference_logs < MIN_CT):
            return CtEvidence(False, "the reference logs are as high")

    if is_in_range:
        for last_cycle in NONDETECT_CTS:
            if np.sum(values == last_cycle) > 1 + np.sum(values > last_cycle):
                return CtEvidence(True, f"they accumulate at {last_cycle:g}, the last cycle")
        if np.any(values < 0) or not is_panel or _are_lowest_values_unreliable(values):
            return CtEvidence(False, "their range, their number or their least reliable genes rule out Cts")
    # Proteins and methylation may also be low where transcripts are abundant, so only logs are proved in this way.
    direction = _correlate_levels(means, _get_typical_levels(subsample.genes), MIN_Z_SCORE) if is_panel else 0
    if direction < 0 or (is_panel and _are_abundant_genes_lowest(subsample.genes, means, variances)):
        return CtEvidence(None, "which are low in the genes that are usually abundant")
    if not is_in_range:
        return None
    if direction > 0:
        return CtEvidence(False, "they are high in the genes that are usually abundant")
    return CtEvidence(None, f"around {np.nanmedian(means):.0f}")


def _are_lowest_values_unreliable(values: FloatArray) -> bool:
    """Test whether the genes that fail or are noisiest have low values. Among Ct values, they have the highest."""
    n_detected, means, variances = compute_moments(compute_power_sums(np.where(values == 0, np.nan, values)))
    is_detected = n_detected > 0
    means = means[is_detected]
    zero_counts = np.sum(values == 0, axis=0)[is_detected]
    # A qPCR panel of several plates has assays near the detection limit, and those would be the ones that fail.
    if len(means) > PLATE_GENES and zero_counts @ (means > np.quantile(means, 0.75)) < zero_counts.sum() / 2:
        return True
    # The genes that respond most have the lowest Cts too, so noise alone does not decide.
    if len(means) < MIN_GENES_FOR_DETECTION or MIN_CT <= means.min() <= means.max() <= MAX_RELIABLE_CT:
        return False
    ranks = np.argsort(np.argsort([means, variances[is_detected]]))
    return bool(np.corrcoef(ranks[0], ranks[1])[0, 1] * np.sqrt(len(means)) < -MIN_Z_SCORE)


def _are_abundant_genes_lowest(genes: list[str], means: FloatArray, variances: FloatArray) -> bool:
    """Test whether the reference genes have the lowest values. Unlike a correlation, this has power in a few genes."""
    indices = [index for index, gene in enumerate(genes) if gene.upper() in ABUNDANT_GENES]
    if not indices or np.isnan(means[indices]).any() or np.nanstd(means) <= MIN_LEVEL_SD:
        return False
    # The reference gene of ΔCt values is 0 in every sample.
    is_subtracted = not np.any(means[indices] + variances[indices]) and np.nanmedian(means) > 0
    return bool(is_subtracted or np.mean(means <= means[indices].max()) ** len(indices) <= ABUNDANT_RANK_P_VALUE)


def _correlate_levels(means: FloatArray, reference_levels: FloatArray, min_z_score: float) -> int:
    """Return the sign of the correlation of the gene `means` with `reference_levels`, or 0 if it is not clear."""
    pairs = np.array([means, reference_levels])[:, ~np.isnan(means + reference_levels)]
    if pairs.shape[1] <= 2 or pairs.std(axis=1).min() <= MIN_LEVEL_SD:
        return 0
    correlation = np.corrcoef(pairs)[0, 1]
    is_clear = abs(correlation) > max(MIN_CORRELATION, min_z_score / np.sqrt(pairs.shape[1]))
    return int(np.sign(correlation)) if is_clear else 0


def _get_typical_levels(genes: list[str]) -> FloatArray:
    """Return the normal score of each gene's typical expression in the blood atlas, or NaN for an unknown gene."""
    from scipy.special import ndtri

    quantile_by_symbol = _load_expression_quantiles()
    quantiles = np.array([quantile_by_symbol.get(gene.upper(), np.nan) for gene in genes])
    return ndtri(quantiles.clip(QUANTILE_MARGIN, 1 - QUANTILE_MARGIN))


@cache
def _load_expression_quantiles() -> dict[str, float]:
    """Read each gene's typical quantile of expression from the bundled atlas, without loading its networks."""
    with np.load(BLOOD_ATLAS_PATH) as arrays:
        genes = json.loads(arrays["header"].item())["blood_atlas"]["atlas"]["genes"]
        quantiles = arrays["blood_atlas.atlas.gene_statistics.level"].tolist()
    return dict(zip(genes, quantiles, strict=True))
