"""The selection of samples by conditions on their metadata, as in --where."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import get_class_key
from hostfactor._data.numbers import NumberFormat, parse_bound, parse_number, parse_quantity_or_limit
from hostfactor._data.sample_cells import find_rows, format_sample_cells
from hostfactor._diagnostics import make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.metadata import add_diagnostics, get_source, has_column, parse_column
from hostfactor.cli._console import add_error_context

_CONDITION_PATTERN = re.compile(r"(.+?)(!=|<=|>=|==|=|<|>)(.+)")
_INEQUALITIES = {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge}


class Condition(NamedTuple):
    """A comparison of a metadata column with a number, or with a comma-separated list of values."""

    column_name: str
    comparison: str
    value: str

    @classmethod
    def from_text(cls, text: str) -> Condition:
        """Parse the value of --where."""
        match = _CONDITION_PATTERN.fullmatch(text.strip())
        if match is None:
            raise InputError(
                f"--where {text!r} must be a condition such as tissue=blood,spleen or site!=B or 'age>18'. In a shell, "
                "quote a condition that has < or >."
            )
        return cls._make(part.strip() for part in match.groups())

    def __str__(self) -> str:
        return "".join(self)

    def evaluate(self, dataset: Dataset, option: str = "--where", cohorts: Sequence[Dataset] = ()) -> BoolArray:
        """Return the mask of the samples that satisfy the condition, which a missing value never does.

        A value that the condition lists must occur in `dataset` or in one of `cohorts`. Errors cite `option`.
        """
        cells = parse_column(dataset, self.column_name)
        levels = sorted({cell for cell in cells if cell is not None})
        location = f"{option} {str(self)!r}: {self.column_name!r} in {get_source(dataset).metadata_path}"
        if self.comparison in _INEQUALITIES:
            return self._evaluate_inequality(cells, location)
        other_levels = {cell for cohort in cohorts for cell in parse_column(cohort, self.column_name) if cell}
        keys = self._parse_value_keys(sorted({*levels, *other_levels}), location)
        is_negated = self.comparison == "!="
        matching_levels = {level for level in levels if (_get_value_key(level) in keys) != is_negated}
        return np.array([cell in matching_levels for cell in cells])

    def _evaluate_inequality(self, cells: Sequence[str | None], location: str) -> BoolArray:
        bound = parse_number(self.value)
        if bound is None:
            raise InputError(f"--where {str(self)!r}: {self.comparison} needs a number after it.")
        non_numeric = [cell for cell in set(cells) - {None} if parse_quantity_or_limit(cell) is None]
        if non_numeric:
            examples = format_sample_cells(cells, find_rows(cells, non_numeric))
            raise InputError(f"{location} has {examples}, which is not a number.")
        with add_error_context(location):
            numbers = NumberFormat.detect(self.column_name, cells).parse(self.column_name, cells)
        for row, cell in enumerate(cells):
            if (cap := parse_bound(cell)) and cap.is_strict:  # An age of >89 satisfies age>89.
                numbers[row] = np.nextafter(numbers[row], cap.direction * np.inf)
        return _INEQUALITIES[self.comparison](numbers, bound)

    def _parse_value_keys(self, levels: Sequence[str], location: str) -> set[str | float]:
        """Return the keys of the listed values. A value that equals a level is not split at its commas."""
        level_keys = {_get_value_key(level) for level in levels}
        if _get_value_key(self.value) in level_keys:
            return {_get_value_key(self.value)}
        values = [value.strip() for value in self.value.split(",")]
        unknown_values = [value for value in values if _get_value_key(value) not in level_keys]
        if unknown_values:
            raise InputError(
                f"{location} has no value {format_items(unknown_values)}. Its values are {format_items(levels, 20)}."
            )
        return {_get_value_key(value) for value in values}


def _get_value_key(value: str) -> str | float:
    """Return a key that is equal for equal numbers, and for different spellings of a label."""
    number = parse_number(value)
    return get_class_key(value) if number is None else number


def filter_samples(cohorts: Mapping[str, Dataset], conditions: Sequence[Condition]) -> dict[str, Dataset]:
    """Keep the samples that satisfy every condition, and drop the cohorts that have none.

    A condition applies only to the cohorts that have its column.
    """
    filtered = {}
    dropped_diagnostics = []
    for name, dataset in cohorts.items():
        prefix = f"{name}: " if len(cohorts) > 1 else ""
        mask = np.ones(dataset.n_samples, bool)
        applied_conditions = []
        diagnostics = []
        for condition in conditions:
            column_name = condition.column_name
            if is_column_applicable(cohorts, dataset, column_name):
                cohorts_with_column = [other for other in cohorts.values() if has_column(other, column_name)]
                mask &= condition.evaluate(dataset, cohorts=cohorts_with_column)
                applied_conditions.append(condition)
            else:
                message = f"{prefix}there is no {column_name!r}, so --where {str(condition)!r} does not apply."
                diagnostics.append(make_info("filter_not_applicable", message, cohort=name, column=column_name))

        if applied_conditions:
            rows = np.flatnonzero(mask)
            message = (
                f"{prefix}Only the {len(rows):,} of {dataset.n_samples:,} samples with "
                f"{_format_conditions(applied_conditions)} are used."
            )
            diagnostic = make_info("samples_filtered", message, cohort=name, n_selected=len(rows))
            if not len(rows):
                dropped_diagnostics.append(diagnostic)
                continue
            diagnostics.append(diagnostic)
            dataset = dataset.take_rows(rows)
        filtered[name] = add_diagnostics(dataset, diagnostics)

    if not filtered:
        metadata_path = get_source(next(iter(cohorts.values()))).metadata_path
        raise InputError(f"{metadata_path}: no sample has {_format_conditions(conditions)}.")
    first_name = next(iter(filtered))
    filtered[first_name] = add_diagnostics(filtered[first_name], dropped_diagnostics)
    return filtered


def _format_conditions(conditions: Sequence[Condition]) -> str:
    return " and ".join(repr(str(condition)) for condition in conditions)


def is_column_applicable(cohorts: Mapping[str, Dataset], dataset: Dataset, column_name: str) -> bool:
    """Return False only if `dataset` lacks a column that another cohort has. A column that all lack is an error."""
    return has_column(dataset, column_name) or not any(has_column(other, column_name) for other in cohorts.values())
