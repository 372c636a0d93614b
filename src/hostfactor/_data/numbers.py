"""The notation of the numbers in a metadata column: their unit, decimal mark and missing-value codes.

The notation is detected once, in the training data. A model saves it, and applies it to each new value alone.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, Self

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._data.name_matching import format_cell, normalize_labels, normalize_name
from hostfactor._data.sample_cells import find_rows, format_sample_cells
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_count, format_items

MISSING_CODES = (-99999.0, -9999.0, -999.0, -888.0, -666.0, -99.0, 99.0, 888.0, 999.0, 9999.0, 99999.0)
# This is also a plausible age, percentage or weight, so it is a code only if the training data use it as one.
PLAUSIBLE_CODE = 99.0

_QUANTITY_PATTERN = re.compile(
    r"""
    (?P<number>
        [-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?
        | (?P<grouped>[-+−]?[1-9]\d{0,2}((,\d{3})+(\.\d+)?|(\.\d{3})+(,\d+)?))
    )
    \ ?
    (?P<unit>
        [%‰°]?
        | °?[^\W\d_]+[23]?(\(s\)|\.)?([ -][^\W\d_]+)?  # Such as years, m2, month(s) or pack-years.
        | ([^\W\d_]|×|(?<=\ )10)\S*/\S+ | /[^\W\d_]\S*  # Such as mg/dL, x10^9/L or /min.
    )
    """,
    re.VERBOSE,
)
# A number whose point or comma may be a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_AMBIGUOUS_SEPARATOR_PROBLEM = (
    "Such a number may have a decimal or thousands separator. Use decimal points, and no thousands separators."
)
# A value that was capped, for privacy or at the limit of an assay: >89, 90+, 90 or older, <0.5.
_BOUND_PATTERN = re.compile(
    r"(?P<prefix>[<>]=?|[≤≥]|(over|above|under|below|(more|greater|less) than) )? ?(?P<number>.+?)"
    r"(?P<suffix> ?\+| (or|and) (older|over|above|more))?",
    re.IGNORECASE,
)
_LOWER_PREFIXES = ("<", "≤", "under", "below", "less")
_INCLUSIVE_PREFIXES = ("", "<=", ">=", "≤", "≥")
_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d.*|\d{1,4}[/.-]\w{1,3}[/.-]\d{2,4}")
_UNIT_SYNONYMS = {
    synonym: synonyms[0]
    for synonyms in (
        ("%", "percent", "pct"),
        ("years", "year", "yrs", "yr", "y", "yo", "yearsold", "yearold"),
        ("months", "month", "mos", "mo"),
        ("weeks", "week", "wks", "wk", "w"),
        ("days", "day", "d"),
        ("hours", "hour", "hrs", "hr", "h"),
        ("minutes", "minute", "mins", "min"),
    )
    for synonym in synonyms
}


class Quantity(NamedTuple):
    """A cell that consists of a number and an optional unit."""

    value: float  # With any comma read as a decimal mark. NaN if the number has digit groups, as 1,234.5 has.
    unit: str
    separator: str  # The point or comma in the cell's text, or "".
    is_ambiguous: bool  # Whether `separator` may be a thousands separator.


def parse_quantity(cell: Any) -> Quantity | None:
    """Split `cell` into a finite number and a unit, or return None if it is not a quantity."""
    if isinstance(cell, timedelta):
        cell = format_cell(cell)
    if not isinstance(cell, str):
        try:
            value = float(cell)
        except TypeError, ValueError:
            return None
        return Quantity(value, "", "", is_ambiguous=False) if math.isfinite(value) else None
    match = _QUANTITY_PATTERN.fullmatch(cell.strip())
    if match is None or match["unit"].startswith(("or ", "and ")):  # "90 or older" is a bound.
        return None
    text = match["number"]
    value = math.nan if match["grouped"] else float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    if math.isinf(value):
        return None
    return Quantity(
        value=value,
        unit=match["unit"],
        separator=next((character for character in text if character in ".,"), ""),
        is_ambiguous=bool(match["grouped"] or _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text)),
    )


class Bound(NamedTuple):
    """A cell that gives only a limit of its value, such as >89."""

    limit: Quantity
    direction: int  # 1 if the value is at or above the limit, and -1 if it is at or below it.
    is_strict: bool


def parse_bound(cell: Any) -> Bound | None:
    """Parse a capped value, or return None if `cell` is not one."""
    match = _BOUND_PATTERN.fullmatch(cell) if isinstance(cell, str) else None
    if match is None or bool(match["prefix"]) == bool(match["suffix"]):
        return None
    limit = parse_quantity(match["number"])
    if limit is None:
        return None
    prefix = (match["prefix"] or "").lower()
    direction = -1 if prefix.startswith(_LOWER_PREFIXES) else 1
    return Bound(limit, direction, is_strict=prefix not in _INCLUSIVE_PREFIXES)


def parse_quantity_or_limit(cell: Any) -> Quantity | None:
    """Parse like `parse_quantity`, but return the limit of a capped value."""
    quantity = parse_quantity(cell)
    if quantity is None and (bound := parse_bound(cell)):
        return bound.limit
    return quantity


def is_date(cell: Any) -> bool:
    return bool(_DATE_PATTERN.fullmatch(str(cell)))


def parse_number(value: Any) -> float | None:
    """Convert `value` to a finite float, or return None if it has a unit, may have digit groups, or is not a number."""
    quantity = parse_quantity(value)
    if quantity is None or quantity.unit or math.isnan(quantity.value):
        return None
    return None if quantity.is_ambiguous and quantity.separator == "," else quantity.value


def get_unit_key(unit: str) -> str:
    """Return the key that is equal for all spellings of one unit."""
    key = normalize_name(unit).replace("\N{GREEK SMALL LETTER MU}", "u").removesuffix("(s)").removesuffix(".")
    return _UNIT_SYNONYMS.get(key, key)


def select_codes_outside(lower: float, upper: float) -> list[float]:
    """Select the `MISSING_CODES` that are over twice as far from zero as any value from `lower` to `upper`."""
    return [code for code in MISSING_CODES if not 2 * min(lower, 0) <= code <= 2 * max(upper, 0)]


def detect_missing_codes(quantities: Iterable[Quantity]) -> list[float]:
    """Detect the codes that are implausible as values of a training column, whether or not it contains them."""
    values = set()
    present_codes = set()
    for quantity in quantities:
        if quantity.value in MISSING_CODES and not quantity.unit:
            present_codes.add(quantity.value)
        elif not math.isnan(quantity.value):
            values.add(quantity.value)
    if len(values) < 2:
        return []
    codes = select_codes_outside(min(values), max(values))
    return [code for code in codes if code != PLAUSIBLE_CODE or code in present_codes]


@dataclass(frozen=True)
class NumberFormat:
    """The notation of a numeric column.

    Attributes
    ----------
    unit : str
        The suffix of the training values, such as "%". A new value may omit it.
    decimal_mark : str or None
        A point or a comma. It decides only cells such as 1,200, which are refused if they have the other separator.
        If it is None, both are decimal marks.
    missing_codes : list of float
        The numbers that stand for a missing value when they have no unit.
    """

    unit: str = ""
    decimal_mark: str | None = None
    missing_codes: list[float] = field(default_factory=list)

    @classmethod
    def detect(cls, name: str, cells: Sequence[Any]) -> Self:
        """Detect the notation of the training column `name`, and raise if it mixes units. Text cells are ignored."""
        quantities = {}
        labels = normalize_labels(cells)
        for label in dict.fromkeys(labels):
            quantity = parse_quantity(label)
            if quantity is not None:
                quantities[label] = quantity
        missing_codes = detect_missing_codes(quantities.values())
        # A zero is the same in any notation.
        neutral_values = [0, *missing_codes]
        quantities = {
            label: quantity
            for label, quantity in quantities.items()
            if quantity.unit or quantity.separator or quantity.value not in neutral_values
        }
        return cls(
            _detect_unit(name, quantities, labels), _detect_decimal_mark(name, quantities, labels), missing_codes
        )

    def parse(self, name: str, cells: Sequence[Any]) -> FloatArray:
        """Convert each cell of the column `name` to a float, or to NaN if it is missing. Raise for any other cell.

        A capped value is converted to its limit.
        """
        labels = normalize_labels(cells)
        numbers = np.full(len(labels), np.nan)
        rows_by_problem = defaultdict(list)
        for row, label in enumerate(labels):
            if label is None:
                continue
            quantity = parse_quantity_or_limit(label)
            if problem := self._find_problem(label, quantity):
                rows_by_problem[problem].append(row)
            elif quantity is not None and not self.is_missing_code(label):
                numbers[row] = quantity.value
        if rows_by_problem:
            problem, rows = next(iter(rows_by_problem.items()))
            raise InputError(f"{name!r} has {format_sample_cells(labels, rows)}. {problem}")
        return numbers

    def _find_problem(self, label: Any, quantity: Quantity | None) -> str:
        """Return why `label`, which was parsed as `quantity`, is invalid and how to correct it, or ""."""
        if quantity is None:
            if is_date(label):
                return "A date is not a number. For a duration, subtract the start date, such as that of diagnosis."
            return "The column is continuous, so a value must be a number or blank."
        if quantity.unit and get_unit_key(quantity.unit) != get_unit_key(self.unit):
            expected = f"the unit {self.unit!r}" if self.unit else "no unit"
            return f"The column had {expected} in training. Convert the values to the unit of the training data."
        if math.isnan(quantity.value):
            return "A number must not have a thousands separator. Write 1126.7 in place of 1,126.7."
        if quantity.is_ambiguous and self.decimal_mark not in (None, quantity.separator):
            return _AMBIGUOUS_SEPARATOR_PROBLEM
        return ""

    def is_missing_code(self, cell: Any) -> bool:
        return bool(self.missing_codes) and parse_number(cell) in self.missing_codes

    def report_missing_codes(self, name: str, cells: Sequence[Any]) -> list[Diagnostic]:
        """Report the cells of the column `name` that are missing-value codes."""
        codes = set(filter(self.is_missing_code, set(cells)))
        if not codes:
            return []
        rows = find_rows(cells, codes)
        count = len(rows)
        message = (
            f"{format_count(count, 'sample', 'has', 'have')} no {name!r}, as {format_items(sorted(map(str, codes)))} "
            f"is read as a code for a missing value: {format_sample_cells(cells, rows)}."
        )
        return [make_info("missing_value_codes", message, column=name, count=count)]


def report_bounds(name: str, labels: Sequence[Any]) -> list[Diagnostic]:
    """Report the capped values among the normalized `labels` of the numeric column `name`."""
    rows = find_rows(labels, filter(parse_bound, set(labels)))
    if not rows:
        return []
    message = f"In {name!r}, a capped value is read as its limit: {format_sample_cells(labels, rows)}."
    return [make_info("capped_values", message, column=name, count=len(rows))]


def _detect_unit(name: str, quantities: dict[Any, Quantity], labels: Sequence[Any]) -> str:
    """Return the unit that all `quantities` share, or raise. A number without a unit has a unit of its own."""
    label_by_key: dict[str, Any] = {}
    for label, quantity in quantities.items():
        if quantity.unit or quantity.value:
            label_by_key.setdefault(get_unit_key(quantity.unit), label)
    units = [quantities[label].unit for label in label_by_key.values()]
    if len(units) > 1:
        examples = format_sample_cells(labels, [labels.index(label) for label in label_by_key.values()])
        raise InputError(
            f"{name!r} mixes the units {format_items(unit or 'no unit' for unit in units)}, as in {examples}. Convert "
            "the values to one unit. If they are classes, name the column in --categorical, or give it a categorical "
            "dtype in Python."
        )
    return units[0] if units else ""


def _detect_decimal_mark(name: str, quantities: dict[Any, Quantity], labels: Sequence[Any]) -> str:
    """Return the decimal mark, or raise if a cell is ambiguous, as 1,200 is beside 12 or 1.5."""
    # A number with digit groups is refused when it is parsed, with a more specific cause.
    quantities = {label: quantity for label, quantity in quantities.items() if not math.isnan(quantity.value)}
    separators = {quantity.separator for quantity in quantities.values()}
    ambiguous_labels = [label for label, quantity in quantities.items() if quantity.is_ambiguous]
    # A cell such as 1,5 proves that its separator is a decimal mark. Otherwise, integers suggest that it is not.
    if any(quantity.separator and not quantity.is_ambiguous for quantity in quantities.values()):
        separators.discard("")
    if ambiguous_labels and len(separators) > 1:
        examples = format_sample_cells(labels, find_rows(labels, ambiguous_labels))
        raise InputError(f"{name!r} has {examples}. {_AMBIGUOUS_SEPARATOR_PROBLEM}")
    return "," if separators == {","} else "."
