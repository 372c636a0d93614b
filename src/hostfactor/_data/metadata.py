"""A parsed column of the sample metadata, such as an outcome or a covariate."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.groups import sum_by_group
from hostfactor._data.name_matching import get_label_key, normalize_labels
from hostfactor._data.numbers import (
    NumberFormat,
    detect_missing_codes,
    get_unit_key,
    parse_number,
    parse_quantity,
    report_bounds,
)
from hostfactor._diagnostics import Diagnostic
from hostfactor._errors import InputError

# The kinds of column that are inferred from values. Saved models and results directories contain these strings.
CLASSES = "classes"
CONTINUOUS = "measurement"
# Integers with more distinct values than this are not inferred to be class codes.
MAX_CLASS_CODES = 10

_DECIMAL_PATTERN = re.compile(r"(-?\d+)[.,](\d*)")
# `annotate` writes scores to columns with this prefix. They are results, so they are not searched for confounders.
SCORE_COLUMN_PREFIX = "hostfactor_"


class ExplainedVariance(NamedTuple):
    """The variance of each of several variables that a metadata column explains."""

    adjusted_r2: FloatArray  # Adjusted, because the plain R² of a column with many levels is always high.
    is_significant: BoolArray


@dataclass(frozen=True)
class MetadataColumn:
    """One value per sample, with its statistical type.

    Attributes
    ----------
    name : str
    values : list
        None where a value is missing.
    kind : str
        `CLASSES`, `CONTINUOUS`, or the kind of another outcome type.
    expected_levels : list
        Classes that later batches will contain, or all classes in their order.
    diagnostics : list of Diagnostic
        How the column was parsed.
    number_format : NumberFormat
        The notation in which the numbers were written, which a model saves for new samples.
    """

    name: str
    values: list[Any]
    kind: str
    expected_levels: list[Any] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list, kw_only=True)
    number_format: NumberFormat = field(default_factory=NumberFormat, kw_only=True)

    @classmethod
    def from_values(
        cls,
        name: str,
        values: Sequence[Any],
        kind: str | None = None,
        number_format: NumberFormat | None = None,
        known_levels: Sequence[Any] = (),
    ) -> MetadataColumn:
        """Parse `values` as `kind`, in `number_format`. Either is detected from the values if it is None.

        If `kind` is `CLASSES`, a number such as 99 is a class unless `number_format` lists it as a missing-value code.
        For new samples, `known_levels` are the classes of training.
        """
        labels = normalize_labels(values, known_levels)
        if kind is None:
            kind, code_format = _infer_kind(labels)
            if kind == CLASSES:
                number_format = code_format
        parsed_values: list[Any]
        diagnostics = []
        if kind == CLASSES:
            number_format = number_format or NumberFormat()
            is_missing_code = number_format.is_missing_code
            parsed_values = [
                None if label is None or is_missing_code(label) else format_level(label) for label in labels
            ]
        else:
            number_format = number_format or NumberFormat.detect(name, labels)
            numbers = number_format.parse(name, labels).tolist()
            parsed_values = [None if math.isnan(number) else number for number in numbers]
            diagnostics += report_bounds(name, labels)
        diagnostics += number_format.report_missing_codes(name, labels)
        return cls(name, parsed_values, kind, diagnostics=diagnostics, number_format=number_format)

    @classmethod
    def from_values_lenient(cls, name: str, values: Sequence[Any]) -> MetadataColumn:
        """Parse like `from_values`, but treat up to two distinct strings among numbers, such as 'old', as missing."""
        with suppress(InputError):
            return cls.from_values(name, values)
        labels = normalize_labels(values)
        quantities = {label: parse_quantity(label) for label in labels if label is not None}
        units = {label: get_unit_key(quantity.unit) for label, quantity in quantities.items() if quantity is not None}
        ((main_unit, n_numbers),) = Counter(units.values()).most_common(1)
        if len(quantities) - n_numbers <= 2:
            with suppress(InputError):
                numeric_labels = [label if units.get(label) == main_unit else None for label in labels]
                return cls.from_values(name, numeric_labels, CONTINUOUS)
        return cls.from_values(name, values, CLASSES)  # Identifiers, of which some are numeric.

    @property
    def observed_mask(self) -> BoolArray:
        return np.array([value is not None for value in self.values], bool)

    @property
    def observed_values(self) -> list[Any]:
        return [value for value in self.values if value is not None]

    @property
    def levels(self) -> set[Any]:
        """The observed classes. The set is empty unless `kind` is `CLASSES`."""
        return set(self.observed_values) if self.kind == CLASSES else set()

    def validate_length(self, n_samples: int) -> None:
        validate_length(self.name, len(self.values), n_samples)

    def take_rows(self, rows: IndexArray) -> MetadataColumn:
        return replace(self, values=[self.values[row] for row in rows])

    def compute_explained_variance(self, values: FloatArray) -> ExplainedVariance:
        """Regress each column of `values`, which has one row per sample, on this column.

        The regression is a one-way ANOVA for classes, and a simple linear regression otherwise.
        """
        observed = self.observed_values
        n_observed = len(observed)
        values = values[self.observed_mask].astype(float)
        centered = values - values.sum(axis=0) / max(n_observed, 1)
        if self.levels:
            _, codes, level_sizes = np.unique(observed, return_inverse=True, return_counts=True)
            explained_squares = (1 / level_sizes) @ sum_by_group(centered, codes) ** 2
            model_dof = len(level_sizes) - 1
        else:
            regressor = np.array(observed) - np.mean(observed or 0)
            explained_squares = (regressor @ centered) ** 2 / max(regressor @ regressor, 1e-30)
            model_dof = 1
        r2 = explained_squares / np.maximum(np.sum(centered**2, axis=0), 1e-30)
        residual_dof = n_observed - 1 - model_dof
        adjusted_r2 = 1 - (1 - r2) * (n_observed - 1) / residual_dof if residual_dof > 0 else 0 * r2

        # Under the null hypothesis R² has a beta distribution. The threshold is near its 99th percentile.
        null_mean = min(model_dof / max(n_observed - 1, 1), 1)
        null_sd = np.sqrt(2 * null_mean * (1 - null_mean) / (n_observed + 1))
        threshold = null_mean + 3 * null_sd + 1 / (n_observed + 1)
        return ExplainedVariance(np.clip(adjusted_r2, 0, 1), r2 > threshold)


def _infer_kind(labels: Sequence[Any]) -> tuple[str, NumberFormat]:
    """Infer the kind of a column, and the format that masks its missing-value codes.

    Numbers, with or without a unit, are `CONTINUOUS` unless they have two values or are a few repeated integers.
    """
    observed = [label for label in labels if label is not None]
    distinct = set(observed)
    quantities = [quantity for quantity in map(parse_quantity, distinct) if quantity is not None]
    if len(quantities) <= len(distinct) / 2:
        return CLASSES, NumberFormat()
    missing_codes = detect_missing_codes(quantities)
    numbers = {quantity.value for quantity in quantities}.difference(missing_codes)
    is_integer = all(number.is_integer() for number in numbers)
    has_few_values = len(numbers) <= min(MAX_CLASS_CODES, len(observed) / 3)
    is_class_code = len(numbers) <= 2 or (is_integer and has_few_values)
    return CLASSES if is_class_code else CONTINUOUS, NumberFormat(missing_codes=missing_codes)


def validate_length(name: str, length: int, n_samples: int) -> None:
    """Raise unless the column or view `name` has one value per sample."""
    if length != n_samples:
        raise InputError(f"{name!r} has {length:,} values, for {n_samples:,} samples.")


def get_class_key(label: Any) -> str:
    """Return the key that is equal for all spellings of one class, whether it is given as a number or as text."""
    return get_label_key(format_level(label))


def format_level(value: Any) -> str:
    """Format a class label so that 4, 4.0 and '4.0' give the same string, as do '0,5' and '0.5'."""
    text = str(value)
    match = _DECIMAL_PATTERN.fullmatch(text)
    if match is None or parse_number(text) is None:
        return text
    integer_part, fraction = match.groups()
    return f"{integer_part}.{fraction}" if fraction.strip("0") else integer_part
