"""Outcome types: how each encodes its labels as targets, which likelihood it has, and how it predicts.

An outcome's metrics are in `hostfactor._evaluation`, and its wording in `hostfactor.report`. Both are looked up by
`Outcome.kind`.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._data.metadata import MetadataColumn
from hostfactor._errors import InputError
from hostfactor._likelihoods import Likelihood
from hostfactor._outcomes.base import ContinuousOutcome, Outcome, ScoreScaling
from hostfactor._outcomes.categorical import (
    ORDERED,
    CategoricalOutcome,
    OrdinalOutcome,
    get_decision_boundary,
    is_binary,
    mark_positive_class,
    parse_ordinal_column,
    set_positive_class,
)
from hostfactor._outcomes.prevalence import (
    PrevalenceMoments,
    compute_prevalence_moments,
    compute_target_covariance,
    describe_class_mix,
)
from hostfactor._outcomes.survival import SurvivalOutcome, detect_time_unit_mismatch, recode_outcome_column
from hostfactor._outcomes.survival_parsing import (
    SURVIVAL,
    Polarity,
    SurvivalColumn,
    detect_polarity,
    find_event_column,
    parse_survival_target,
    split_time_event,
)

__all__ = [
    "ORDERED",
    "OUTCOME_TYPES",
    "SURVIVAL",
    "CategoricalOutcome",
    "ContinuousOutcome",
    "OrdinalOutcome",
    "Outcome",
    "Polarity",
    "PrevalenceMoments",
    "ScoreScaling",
    "SurvivalColumn",
    "SurvivalOutcome",
    "compute_prevalence_moments",
    "compute_strata",
    "compute_target_covariance",
    "describe_class_mix",
    "detect_polarity",
    "detect_time_unit_mismatch",
    "encode_targets",
    "find_event_column",
    "fit_outcome",
    "get_decision_boundary",
    "get_likelihoods",
    "get_task_names",
    "is_binary",
    "iter_task_slices",
    "mark_positive_class",
    "parse_ordinal_column",
    "parse_survival_target",
    "recode_outcome_column",
    "set_positive_class",
    "split_time_event",
]

OUTCOME_TYPES: dict[str, type[Outcome]] = {
    outcome_type.kind: outcome_type
    for outcome_type in (CategoricalOutcome, ContinuousOutcome, OrdinalOutcome, SurvivalOutcome)
}


def fit_outcome(column: MetadataColumn, head: str = "logistic") -> Outcome:
    """Fit the encoding of the outcome type that `column.kind` names. `head` selects the likelihood of classes."""
    if not column.observed_mask.any():
        raise InputError(f"Outcome {column.name!r} has no labels: every value is blank, NA or NaN.")
    return OUTCOME_TYPES[column.kind].from_column(column, head)


def iter_task_slices(outcomes: Sequence[Outcome]) -> Iterator[tuple[Outcome, slice]]:
    """Yield each outcome with the slice of its tasks among the tasks of all `outcomes`."""
    start = 0
    for outcome in outcomes:
        stop = start + len(outcome.task_names)
        yield outcome, slice(start, stop)
        start = stop


def get_task_names(outcomes: Sequence[Outcome]) -> list[str]:
    """Return the name of each task of `outcomes`."""
    return [name for outcome in outcomes for name in outcome.task_names]


def get_likelihoods(outcomes: Sequence[Outcome]) -> list[Likelihood]:
    """Return the likelihood of each task of `outcomes`."""
    return [outcome.likelihood for outcome in outcomes for _ in outcome.task_names]


def encode_targets(outcomes: Sequence[Outcome], columns: Sequence[MetadataColumn], n_samples: int) -> FloatArray:
    """Encode the labels of all `outcomes` as an N x T matrix, with NaN for a missing label."""
    targets = [outcome.encode_targets(column) for outcome, column in zip(outcomes, columns, strict=True)]
    return np.hstack([np.zeros((n_samples, 0)), *targets])


def compute_strata(outcomes: Sequence[Outcome], targets: FloatArray) -> FloatArray:
    """Compute a row per sample for stratified splitting. Equal rows form a stratum; a missing label is infinite."""
    strata = [outcome.compute_strata(targets[:, tasks]) for outcome, tasks in iter_task_slices(outcomes)]
    return np.nan_to_num(np.hstack([targets[:, :0], *strata]), nan=np.inf)
