"""The design matrices and contrasts with which features are tested against one outcome."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._associations.cox import fit_cox_effects
from hostfactor._associations.linear import Estimates, fit_linear_contrasts
from hostfactor._data.groups import encode_groups
from hostfactor._data.metadata import MetadataColumn
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._outcomes import CategoricalOutcome, OrdinalOutcome, Outcome, SurvivalOutcome, split_time_event
from hostfactor._outcomes.positive_class import select_positive_class

# With more classes, each is compared with the mean of the others, because the pairs would be too many to read.
MAX_PAIRWISE_CLASSES = 5
# Each visit adds a contrast per pair of classes. Text with more values is a date or an id.
MAX_VISITS = 20

_BASELINE_PATTERN = re.compile(r"base|bl$|pre|before|screen|enrol|admi|diagnos|dx$|acute|start|first|early")
# A number in the label of a visit. A hyphen after a word, as in "day-3", is not a minus sign.
VISIT_NUMBER_PATTERN = re.compile(r"(?<!\w)-?\d+\.?\d*|\d+\.?\d*")


class Contrast(NamedTuple):
    """A quantity that is tested."""

    name: str  # Such as "sick vs well".
    comparison: str  # Completes "higher" or "lower", such as "in sick than in well".
    weights: FloatArray  # One per column of the design matrix, or of a term.


class _Term(NamedTuple):
    """The design columns of one variable, and the contrasts of their coefficients."""

    columns: FloatArray
    contrasts: list[Contrast]


@dataclass(frozen=True, kw_only=True)
class StudyDesign:
    """What a test must allow for, with one value per sample.

    Attributes
    ----------
    adjustments : list of MetadataColumn
        The covariates and clinical predictors.
    groups, cohorts : array or None
        The codes of the subjects and of the cohorts.
    are_groups_inferred : bool
        Whether the groups were found by the similarity of their values. They then only widen the intervals, because a
        random intercept would absorb the very differences that are tested.
    time : MetadataColumn or None
        The visit or time of each sample.
    """

    adjustments: Sequence[MetadataColumn] = ()
    groups: IndexArray | None = None
    cohorts: IndexArray | None = None
    are_groups_inferred: bool = False
    time: MetadataColumn | None = None

    def take_rows(self, rows: IndexArray) -> StudyDesign:
        """Select the samples `rows`. Groups are dropped unless there are several, of which one is repeated."""
        groups = None if self.groups is None else encode_groups(self.groups[rows])
        if groups is not None and not 1 < len(np.unique(groups)) < len(groups):
            groups = None
        return replace(
            self,
            adjustments=[column.take_rows(rows) for column in self.adjustments],
            groups=groups,
            cohorts=None if self.cohorts is None else encode_groups(self.cohorts[rows]),
            time=None if self.time is None else self.time.take_rows(rows),
        )

    @property
    def columns(self) -> list[MetadataColumn]:
        """The adjustments and the time."""
        return [*self.adjustments, *([] if self.time is None else [self.time])]


class OutcomeTest:
    """The regressions of any feature on one outcome, in the samples that have the outcome and all adjustments.

    Attributes
    ----------
    rows : array
        Those samples.
    design : StudyDesign
        Of those samples.
    contrasts : list of Contrast
        The outcome's contrasts, followed by their interactions with the time.
    """

    def __init__(self, outcome: Outcome, column: MetadataColumn, design: StudyDesign) -> None:
        self.rows = np.flatnonzero(np.all([entry.observed_mask for entry in [column, *design.columns]], axis=0))
        column = column.take_rows(self.rows)
        design = design.take_rows(self.rows)
        self.contrasts: list[Contrast] = []
        self.design = design
        self._column = column
        self._linear_models: list[tuple[_Term, bool]] = []
        self.is_survival = isinstance(outcome, SurvivalOutcome)
        if self.is_survival:
            self.contrasts = [Contrast("log hazard ratio", "in samples with an earlier event", np.ones(1))]
        if self.is_survival or len(set(column.values)) < 2:
            return

        term = _encode_outcome(outcome, column)
        time_term = None if design.time is None else _encode_time(design.time)
        # If one of them determines the other, as for the classes "before" and "after", they are one variable.
        if time_term and (_is_spanned(term.columns, time_term.columns) or _is_spanned(time_term.columns, term.columns)):
            self.design = design = replace(design, time=None)
            time_term = None
        fixed_columns = _encode_columns(design.columns, len(self.rows), design.cohorts)
        self._add_linear_model(term, fixed_columns, _varies_within_subjects(term.columns, design.groups))
        if time_term is not None:
            self._add_linear_model(_multiply_terms(term, time_term), fixed_columns, design.groups is not None)

    def _add_linear_model(self, term: _Term, fixed_columns: FloatArray, is_robust: bool) -> None:
        padding = (0, fixed_columns.shape[1])
        contrasts = [contrast._replace(weights=np.pad(contrast.weights, padding)) for contrast in term.contrasts]
        self._linear_models.append((_Term(np.hstack([term.columns, fixed_columns]), contrasts), is_robust))
        self.contrasts += contrasts

    def estimate_contrasts(self, values: FloatArray, contrasts: Sequence[Contrast] | None = None) -> Estimates:
        """Estimate the contrasts in each column of `values`, which has a row for every sample.

        `contrasts` may be those of a test in more samples. The result then has NaN for each that this test lacks.
        """
        contrasts = self.contrasts if contrasts is None else contrasts
        estimates = Estimates.make_empty(len(contrasts), values.shape[1])
        if not (self.contrasts and self.rows.size and values.size):
            return estimates
        fitted = self._fit_models(values if len(self.rows) == len(values) else values[self.rows])
        indices = {contrast.name: index for index, contrast in enumerate(self.contrasts)}
        rows = np.array([indices.get(contrast.name, -1) for contrast in contrasts], np.intp)
        for array, source in zip(estimates, fitted, strict=True):
            array[rows >= 0] = source[rows[rows >= 0]]
        return estimates

    def _fit_models(self, values: FloatArray) -> Estimates:
        design = self.design
        if self.is_survival:
            times, events = split_time_event(self._column.values)
            adjustments = _encode_columns(design.columns, len(values), cohorts=None)[:, 1:]
            strata = np.zeros(len(values), np.intp) if design.cohorts is None else design.cohorts
            return fit_cox_effects(values, times, events, design=adjustments, strata=strata, groups=design.groups)
        results = []
        for model, is_robust in self._linear_models:
            weights = np.array([contrast.weights for contrast in model.contrasts])
            estimates = fit_linear_contrasts(
                values,
                model.columns,
                weights,
                design.groups,
                is_robust=is_robust or design.are_groups_inferred,
                has_random_intercept=not design.are_groups_inferred,
            )
            results.append(estimates)
        return Estimates._make(map(np.vstack, zip(*results, strict=True)))


def parse_time(name: str, values: Sequence[Any]) -> MetadataColumn:
    """Parse a time column as visits, if it has text or a few repeated integers, and otherwise as a continuous time."""
    time = MetadataColumn.from_values(name, values)
    distinct_values = list(dict.fromkeys(time.observed_values))
    if len(distinct_values) < 2:
        raise InputError(
            f"The time {name!r} needs at least 2 values, but has {format_items(distinct_values) or 'none'}."
        )
    if len(time.levels) > MAX_VISITS:
        raise InputError(
            f"The time {name!r} has {len(time.levels):,} different texts ({format_items(distinct_values, 3)}), and at "
            f"most {MAX_VISITS} visits can be compared. Give numbers, such as the days since the first sample."
        )
    return time


def _encode_outcome(outcome: Outcome, column: MetadataColumn) -> _Term:
    """Encode classes as indicators. Any other outcome is one number, which for ordered classes is the rank."""
    if not isinstance(outcome, CategoricalOutcome):
        values = np.array(outcome.to_association_column(column).values, float)
        name = "per step" if isinstance(outcome, OrdinalOutcome) else "per unit"
        return _encode_slope(values, name, f"at a higher {outcome.name}")

    labels = np.array(column.values, object)
    classes = [label for label in outcome.classes if label in column.values]
    indicators = np.column_stack([labels == label for label in classes]).astype(float)
    weights = dict(zip(classes, np.eye(len(classes)), strict=True))
    contrasts = []
    if len(classes) > MAX_PAIRWISE_CLASSES:
        for label, class_weights in weights.items():
            contrast_weights = class_weights - (1 - class_weights) / (len(classes) - 1)
            contrasts.append(Contrast(f"{label} vs others", f"in {label} than in the other classes", contrast_weights))
        return _Term(indicators, contrasts)
    for pair in combinations(classes, 2):
        case = select_positive_class(pair) if outcome.positive_class is None else outcome.positive_class
        control = pair[1 - pair.index(case)]
        contrasts.append(
            Contrast(f"{case} vs {control}", f"in {case} than in {control}", weights[case] - weights[control])
        )
    return _Term(indicators, contrasts)


def _encode_time(time: MetadataColumn) -> _Term:
    """Encode visits as indicators that are compared with the first visit, or a continuous time as a slope."""
    if not time.levels:
        return _encode_slope(np.array(time.values, float), f"slope on {time.name}", f"in the slope on {time.name}")
    visits = sort_visits(time.levels)
    indicators = np.column_stack([np.array(time.values, object) == visit for visit in visits]).astype(float)
    weights = np.eye(len(visits))
    contrasts = []
    for visit, visit_weights in zip(visits[1:], weights[1:], strict=True):
        name = f"change from {time.name} {visits[0]} to {visit}"
        contrasts.append(Contrast(name, f"in the {name}", visit_weights - weights[0]))
    return _Term(indicators, contrasts)


def sort_visits(visits: set[Any]) -> list[Any]:
    """Sort visits: one that is named like a baseline, then those with numbers in natural order, then the others."""

    def get_key(visit: Any) -> tuple[bool, bool, str, list[float]]:
        text = str(visit).casefold()
        numbers = list(map(float, VISIT_NUMBER_PATTERN.findall(text)))
        return not _BASELINE_PATTERN.match(text), not numbers, VISIT_NUMBER_PATTERN.sub("", text), numbers

    return sorted(sorted(visits), key=get_key)


def _encode_slope(values: FloatArray, name: str, comparison: str) -> _Term:
    columns = np.column_stack([np.ones(len(values)), values - values.mean()])
    return _Term(columns, [Contrast(name, comparison, np.array([0.0, 1.0]))])


def _multiply_terms(first: _Term, second: _Term) -> _Term:
    """Form the interaction of two terms, which spans both of them."""
    columns = np.einsum("ni,nj->nij", first.columns, second.columns).reshape(len(first.columns), -1)
    contrasts = [
        Contrast(
            f"{first_contrast.name}, {second_contrast.name}",
            f"{first_contrast.comparison} {second_contrast.comparison}",
            np.kron(first_contrast.weights, second_contrast.weights),
        )
        for first_contrast in first.contrasts
        for second_contrast in second.contrasts
    ]
    return _Term(columns, contrasts)


def _encode_columns(columns: Sequence[MetadataColumn], n_samples: int, cohorts: IndexArray | None) -> FloatArray:
    """Encode an intercept per cohort, and each complete column as a standardized variable or as indicators."""
    blocks = [np.ones((n_samples, 1)) if cohorts is None else _encode_indicators(cohorts)]
    for column in columns:
        if column.levels:
            blocks.append(_encode_indicators(encode_groups(column.values))[:, 1:])
        elif len(set(column.values)) > 1:
            values = np.array(column.values, float)[:, None]
            blocks.append((values - values.mean()) / values.std())
    return np.hstack(blocks)


def _encode_indicators(codes: IndexArray) -> FloatArray:
    return (codes[:, None] == np.arange(codes.max() + 1)).astype(float)


def _is_spanned(columns: FloatArray, basis: FloatArray) -> bool:
    residuals = columns - basis @ np.linalg.lstsq(basis, columns)[0]
    return bool(np.all(np.linalg.norm(residuals, axis=0) <= 1e-8 * np.linalg.norm(columns, axis=0)))


def _varies_within_subjects(columns: FloatArray, groups: IndexArray | None) -> bool:
    if groups is None:
        return False
    _, first_rows = np.unique(groups, return_index=True)
    return not np.array_equal(columns, columns[first_rows][groups])
