"""Parsing of a grid of cells into a float32 matrix and its text columns, with detection of the decimal separator."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.name_matching import MISSING_LABELS, UNDETECTED_CT_REGEX, format_cell
from hostfactor._diagnostics import Diagnostic
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.column_names import KnownNames
from hostfactor._io.files import InputPath
from hostfactor._io.text import MAX_QUOTED_LENGTH, CellBlock, TextGrid
from hostfactor._preprocessing.scale import MAX_CT, Scale

type Axis = Literal["rows", "columns"]
type FormatScale = Scale | Literal["ct", "fractions", "shares"]

MISSING_VALUES = sorted(MISSING_LABELS | {"null", "None", ".", "Filtered"})
# These mean "not detected", but do not specify whether a low level is a small number or, as for a Ct, a large one.
_UNDETECTED_REGEX = r"(?i)^(n\.?d\.?|(not |un)detected|(< ?|b|below )(lod|l?loq|dl|ql))$"
# The column types of a `TypedGrid` are inferred from this many rows.
_TYPE_INFERENCE_ROWS = 1000
# The sample ids are searched in this many rows and columns at the start of a table.
_ID_PREVIEW_SIZE = 40

_NUMBER_REGEX = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
# This also matches malformed numbers, so that a sample with "1,200", "<5" or "12 ng" raises an error and is not
# classified as an annotation.
_NUMBER_LIKE_REGEX = r"(?i)^[-+−(<>]?\s*([.,]?\p{Nd}[\p{Nd}.,'’\p{Zs}]*(e[-+]?\d+)?([-)%]| \pL+)?|inf)$|^#.*[!?]$"
_DIGIT_GROUPS_TEMPLATE = r"^[-+]?[1-9]\d{0,2}(%s\d{3})+(\.\d+)?$"
# float32 rounds most integers of this many digits.
_LONG_INTEGER_PATTERN = re.compile(r"\s*\d{8,}\s*")
_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d|\d\d?:\d\d:\d\d")
_NUMBER_FORMAT_REMEDY = "Save the numbers with decimal points and without thousands separators."
_AMBIGUOUS_SEPARATOR_REASON = f"may have a decimal or thousands separator. {_NUMBER_FORMAT_REMEDY}"


@dataclass(frozen=True, kw_only=True)
class RawTable:
    """The values of a file in the file's orientation, which every format's reader returns.

    Attributes
    ----------
    values : array of float32
        Dense, sparse or on disk.
    column_names : list of str
        The names of the columns of `values`.
    text_columns : DataFrame
        The other columns, including the ids, indexed by line number.
    text_rows : dict
        The non-numeric rows by name, such as a row with the class of each sample.
    genes_in, id_column, sample_metadata, scale
        None unless the format or layout defines them. `id_column` is an index into `text_columns`, and
        `sample_metadata` has one row per sample.
    undetected_ct_count : int
        The number of cells such as "Undetermined", which are `MAX_CT` in `values`.
    omits_undetected : bool
        Whether a gene that the file does not list was not detected.
    sample_suffixes : list of str
        If one file or lane contains several samples, the suffix that each adds to its name.
    pending_layer : str or None
        The requested layer, if it may still name a quantity or a taxonomic rank of `values`.
    """

    path: InputPath
    values: Any
    column_names: list[str]
    text_columns: pd.DataFrame
    text_rows: dict[str, list[str]] = field(default_factory=dict)
    genes_in: Axis | None = None
    id_column: int | None = None
    sample_metadata: pd.DataFrame | None = None
    scale: FormatScale | None = None
    undetected_ct_count: int = 0
    omits_undetected: bool = False
    sample_suffixes: list[str] = field(default_factory=list)
    pending_layer: str | None = None
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def filter_rows(self, row_mask: BoolArray) -> RawTable:
        return replace(self, values=self.values[row_mask], text_columns=self.text_columns[row_mask])

    def add_diagnostic(self, diagnostic: Diagnostic) -> RawTable:
        return replace(self, diagnostics=[*self.diagnostics, diagnostic])


class TypedCells(NamedTuple):
    """The cells of a `TypedGrid`, separated by their stored type."""

    numbers: FloatArray  # NaN where a cell is not stored as a number.
    mixed_columns: IndexArray  # The columns that do not have a numeric dtype.
    text: CellBlock  # The cells of `mixed_columns`, blank where they are stored as numbers.


@dataclass(frozen=True)
class TypedGrid:
    """A table from a format that distinguishes numbers from text: Excel, Parquet or R."""

    path: InputPath
    frame: pd.DataFrame  # Indexed by line number.
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @classmethod
    def from_frame(cls, path: InputPath, frame: pd.DataFrame) -> TypedGrid:
        """Create a grid from `frame`, which is modified. Any index but the default becomes the first columns."""
        if frame.index.names != [None] or not frame.index.equals(pd.RangeIndex(len(frame))):
            index_columns = frame.index.to_frame().set_axis([name or "" for name in frame.index.names], axis=1)
            frame = pd.concat([index_columns.reset_index(drop=True), frame.reset_index(drop=True)], axis=1)
        frame.index = range(1, len(frame) + 1)
        frame.columns = [str(name).strip() for name in frame.columns]
        return cls(path, frame)

    @property
    def header(self) -> list[str]:
        return list(self.frame.columns)

    def to_frame(self) -> pd.DataFrame:
        """Return all rows as stripped text, indexed by line number."""
        return format_frame(self.frame)

    def split_by_type(self, columns: IndexArray, row_count: int | None = None) -> TypedCells:
        """Separate the stored numbers from the other cells, in `columns` of the first `row_count` rows."""
        frame = self.frame.iloc[:row_count, columns]
        is_mixed = np.array([dtype.kind not in "iuf" for dtype in frame.dtypes], dtype=bool)
        mixed_cells = frame.loc[:, is_mixed].to_numpy(dtype=object)
        is_number = np.frompyfunc(_is_number, 1, 1)(mixed_cells).astype(bool)
        with np.errstate(all="ignore"):  # A value that overflows becomes infinite, and is rejected later.
            numbers = frame.loc[:, ~is_mixed].to_numpy(dtype=np.float32, na_value=np.nan, copy=True)
            if is_mixed.any():
                all_numbers = np.empty(frame.shape, dtype=np.float32)
                all_numbers[:, ~is_mixed] = numbers
                all_numbers[:, is_mixed] = np.where(is_number, mixed_cells, np.nan)
                numbers = all_numbers
        texts = np.full(mixed_cells.shape, "", dtype=object)
        texts[~is_number] = list(map(format_cell, mixed_cells[~is_number]))
        block = CellBlock(
            path=self.path,
            line_numbers=frame.index.to_numpy(),
            column_names=frame.columns[is_mixed].to_numpy(dtype=object),
            cells=pa.array(texts.ravel(), pa.string()),
        )
        return TypedCells(numbers, np.flatnonzero(is_mixed), block)


type Grid = TextGrid | TypedGrid


class ColumnRoles(NamedTuple):
    """The header indices of the text columns and the numeric columns. Other columns are not read."""

    text: IndexArray
    numeric: IndexArray

    @classmethod
    def from_leading_text(cls, text_count: int, width: int) -> ColumnRoles:
        """Create the roles of a table whose first `text_count` columns are text."""
        indices = np.arange(width)
        return cls(indices[:text_count], indices[text_count:])

    @classmethod
    def from_mask(cls, is_text: BoolArray) -> ColumnRoles:
        """Create the roles from a mask. If no column is text, the first is, as it must contain the ids."""
        if not is_text.any():
            return cls.from_leading_text(1, len(is_text))
        return cls(np.flatnonzero(is_text), np.flatnonzero(~is_text))


def _is_number(cell: object) -> bool:
    return isinstance(cell, float | int) and not isinstance(cell, bool)


def format_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert all cells and column names to stripped strings, with blank cells for missing values."""
    cells = np.frompyfunc(format_cell, 1, 1)(frame.astype(object).to_numpy())
    return pd.DataFrame(cells, index=frame.index, columns=[str(name).strip() for name in frame.columns], dtype=object)


def parse_grid(grid: Grid, known: KnownNames, roles: ColumnRoles | None = None) -> RawTable:
    """Split a grid into its numeric matrix, text columns and text rows. If `roles` is None, they are inferred."""
    if isinstance(grid, TextGrid):
        return _parse_text_grid(grid, known, roles)
    return _parse_typed_grid(grid, known, roles)


def make_no_rows_error(grid: Grid) -> InputError:
    first_name = grid.header[0][:MAX_QUOTED_LENGTH] if grid.header else ""
    return InputError(f"{grid.path} has no rows below its header, which starts with {first_name!r}.")


def _parse_text_grid(grid: TextGrid, known: KnownNames, roles: ColumnRoles | None) -> RawTable:
    blocks = grid.iter_blocks()
    first_block = next(blocks, None)
    if first_block is None:
        raise make_no_rows_error(grid)
    may_have_id_rows = roles is None  # A layout that defines the roles has no such rows.
    if roles is None:
        roles = _infer_text_grid_roles(first_block, grid.header, known)
    _check_has_numeric_columns(grid, roles)

    parser = NumberParser()
    value_buffer = bytearray()  # It grows in place, whereas concatenating the blocks would double the peak memory.
    text_blocks = []
    line_numbers = []
    text_rows: dict[str, list[str]] = {}
    for block in chain([first_block], blocks):
        numeric_block = block.take_columns(roles.numeric)
        text_cells = block.take_columns(roles.text).to_strings()
        row_names = text_cells[:, 0]
        parser.check_thousands_points(numeric_block)
        is_text_row = np.zeros(len(row_names), bool)
        if may_have_id_rows:
            is_text_row = _find_long_id_rows(row_names, known, partial(_get_row_cells, numeric_block))
        values = None if is_text_row.any() else parser.try_parse_fast(numeric_block)
        if values is None:
            is_text_row |= _find_text_rows(numeric_block, row_names, known)
            text_rows.update(zip(row_names[is_text_row], _get_row_cells(numeric_block, is_text_row), strict=True))
            values = parser.parse_block(numeric_block.filter_rows(~is_text_row))
        value_buffer += values.to_numpy(zero_copy_only=False).data
        text_blocks.append(text_cells[~is_text_row])
        line_numbers.append(block.line_numbers[~is_text_row])

    column_names = first_block.column_names
    text_columns = pd.DataFrame(
        np.concatenate(text_blocks), index=np.concatenate(line_numbers), columns=column_names[roles.text], dtype=object
    )
    return RawTable(
        path=grid.path,
        values=np.frombuffer(value_buffer, dtype=np.float32).reshape(len(text_columns), len(roles.numeric)),
        column_names=column_names[roles.numeric].tolist(),
        text_columns=text_columns,
        text_rows=text_rows,
        undetected_ct_count=parser.undetected_ct_count,
        diagnostics=grid.diagnostics,
    )


def _parse_typed_grid(grid: TypedGrid, known: KnownNames, roles: ColumnRoles | None) -> RawTable:
    """Parse a typed grid. Only the cells that are not stored as numbers are parsed as text."""
    if grid.frame.empty:
        raise make_no_rows_error(grid)
    if roles is None:
        roles = _infer_typed_grid_roles(grid, known)
    _check_has_numeric_columns(grid, roles)

    text_columns = format_frame(grid.frame.iloc[:, roles.text])
    values, mixed_columns, block = grid.split_by_type(roles.numeric)

    def get_row_cells(row_mask: BoolArray) -> list[list[str]]:
        return format_frame(grid.frame.iloc[row_mask].iloc[:, roles.numeric]).to_numpy().tolist()

    row_names = text_columns.iloc[:, 0].to_numpy()
    is_text_row = _find_long_id_rows(row_names, known, get_row_cells)
    if len(mixed_columns):
        is_text_row |= _find_text_rows(block, row_names, known) & np.isnan(values).all(axis=1)
    text_rows: dict[str, list[str]] = {}
    if is_text_row.any():
        text_rows.update(zip(row_names[is_text_row], get_row_cells(is_text_row), strict=True))
        values = values[~is_text_row]
        text_columns = text_columns[~is_text_row]
    parser = NumberParser()
    if len(mixed_columns):
        block = block.filter_rows(~is_text_row)
        parser.check_thousands_points(block)
        parsed_values = block.reshape_to_matrix(parser.parse_block(block))
        values[:, mixed_columns] = np.fmax(values[:, mixed_columns], parsed_values)  # One of each pair is NaN.
    header = grid.header
    return RawTable(
        path=grid.path,
        values=values,
        column_names=[header[index] for index in roles.numeric],
        text_columns=text_columns,
        text_rows=text_rows,
        undetected_ct_count=parser.undetected_ct_count,
        diagnostics=grid.diagnostics,
    )


def _infer_text_grid_roles(block: CellBlock, header: list[str], known: KnownNames) -> ColumnRoles:
    is_text = np.isin(np.arange(len(header)), known.find_annotation_columns(header))
    if _try_cast_to_float(block.take_columns(np.flatnonzero(~is_text)).cells) is None:
        text_mask, number_mask = _classify_cells(block)
        is_text |= _find_text_columns(text_mask, number_mask, is_annotation=is_text, header=header, known=known)
    preview = block.filter_rows(np.arange(len(block.line_numbers)) < _ID_PREVIEW_SIZE)
    preview_cells = preview.take_columns(np.arange(min(len(header), _ID_PREVIEW_SIZE))).to_strings()
    return ColumnRoles.from_mask(known.mark_sample_id_columns(header, preview_cells, is_text))


def _infer_typed_grid_roles(grid: TypedGrid, known: KnownNames) -> ColumnRoles:
    header = grid.header
    is_text = np.isin(np.arange(len(header)), known.find_annotation_columns(header))
    numbers, mixed_columns, block = grid.split_by_type(np.arange(len(header)), _TYPE_INFERENCE_ROWS)
    mixed_text_mask, mixed_number_mask = _classify_cells(block)
    text_mask = np.zeros(numbers.shape, dtype=bool)
    text_mask[:, mixed_columns] = mixed_text_mask
    number_mask = ~np.isnan(numbers)
    number_mask[:, mixed_columns] |= mixed_number_mask
    is_text |= _find_text_columns(text_mask, number_mask, is_annotation=is_text, header=header, known=known)
    preview_cells = format_frame(grid.frame.iloc[:_ID_PREVIEW_SIZE, :_ID_PREVIEW_SIZE]).to_numpy()
    return ColumnRoles.from_mask(known.mark_sample_id_columns(header, preview_cells, is_text))


def _find_text_columns(
    text_mask: BoolArray, number_mask: BoolArray, *, is_annotation: BoolArray, header: list[str], known: KnownNames
) -> BoolArray:
    """Return the mask of the columns that are mostly text in the data rows, and are not a known gene or sample."""
    is_data_row = number_mask[:, ~is_annotation].any(axis=1)
    if not is_data_row.any():
        return text_mask.any(axis=0)
    is_text = text_mask[is_data_row].sum(axis=0) > number_mask[is_data_row].sum(axis=0)
    names = [header[column] for column in np.flatnonzero(is_text)]
    known_ids = known.intersect_ids(names)
    is_text[is_text] = [name not in known_ids for name in names]
    return is_text


def _find_text_rows(block: CellBlock, row_names: np.ndarray, known: KnownNames) -> BoolArray:
    """Return the mask of the rows that have text and no numbers, and are not a known gene or sample."""
    if _try_cast_to_float(_clean_cells(block.cells)) is not None:
        return np.zeros(len(block.line_numbers), dtype=bool)
    text_mask, number_mask = _classify_cells(block)
    is_text = (text_mask.sum(axis=1) > 1) & ~number_mask.any(axis=1)
    names = row_names[is_text].tolist()
    known_ids = known.intersect_ids(names)
    is_text[is_text] = [name not in known_ids for name in names]
    return is_text


def _find_long_id_rows(
    row_names: np.ndarray, known: KnownNames, get_row_cells: Callable[[BoolArray], list[list[str]]]
) -> BoolArray:
    """Return the mask of the metadata rows that stay text, because float32 could merge their integers."""
    row_mask = np.zeros(len(row_names), bool)
    if indices := known.find_possible_id_rows(row_names.tolist()):
        row_mask[indices] = True
        row_mask[indices] = [any(map(_LONG_INTEGER_PATTERN.fullmatch, cells)) for cells in get_row_cells(row_mask)]
    return row_mask


def _get_row_cells(block: CellBlock, row_mask: BoolArray) -> list[list[str]]:
    return block.filter_rows(row_mask).to_strings().tolist()


def _check_has_numeric_columns(grid: Grid, roles: ColumnRoles) -> None:
    if not len(roles.numeric):
        raise InputError(
            f"{grid.path} has no column of expression values: {format_items(grid.header, 8)} contain ids, text or "
            "annotations."
        )


class NumberParser:
    """A parser for successive blocks of one file, which requires a consistent decimal separator."""

    def __init__(self) -> None:
        self.undetected_ct_count = 0
        self._has_decimal_comma = False
        self._are_points_checked = False

    def check_thousands_points(self, block: CellBlock) -> None:
        """Raise if the first block that has a point or an integer of four digits uses points to group digits."""
        if self._are_points_checked or len(block.cells) == 0:
            return
        if has_thousands_points(block.cells, is_semicolon_separated=block.is_semicolon_separated):
            block.raise_cell_error(pc.match_substring(block.cells, "."), _AMBIGUOUS_SEPARATOR_REASON)
        has_long_cell = pc.max(pc.binary_length(block.cells)).as_py() > 3
        self._are_points_checked = has_long_cell or pc.any(pc.match_substring(block.cells, ".")).as_py()

    def try_parse_fast(self, block: CellBlock) -> pa.Array | None:
        """Parse a block of standard numbers and missing values, or return None if it has other cells."""
        if self._has_decimal_comma:
            return None
        values = _try_cast_to_float(block.cells)
        if values is None:
            values = _try_cast_to_float(_mask_missing_cells(block.cells))
        return values

    def parse_block(self, block: CellBlock) -> pa.Array:
        """Parse a block that may have padding, decimal commas or Unicode minus signs. Raise for any other text."""
        cells = _clean_cells(block.cells)
        if not self._has_decimal_comma:
            self._has_decimal_comma = _detect_decimal_comma(block, cells)
        cells = self._replace_undetected_cts(cells)
        if self._has_decimal_comma:
            has_point = pc.match_substring(cells, ".")
            if pc.any(has_point).as_py():
                reason = f"has a point, but other numbers have decimal commas. {_NUMBER_FORMAT_REMEDY}"
                block.raise_cell_error(has_point, reason)
            cells = pc.replace_substring(cells, ",", ".")
        values = _try_cast_to_float(cells)
        if values is None:
            cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
            values = _try_cast_to_float(cells)
        if values is None:
            is_invalid = pc.invert(pc.match_substring_regex(cells, _NUMBER_REGEX))
            invalid_cell = cells.filter(is_invalid)[0].as_py()
            if _DATE_PATTERN.match(invalid_cell):
                reason = "is a date or a time. Clear the cell's date format, and check its number."
            elif re.match(_UNDETECTED_REGEX, invalid_cell):
                reason = (
                    "is not a number. If it means not detected, write 0 for an abundance, or Undetermined for a Ct. "
                    "If it means not measured, write NA."
                )
            else:
                reason = "is not a number. Write a plain number, or NA for a missing value."
            block.raise_cell_error(is_invalid, reason)
        return values

    def _replace_undetected_cts(self, cells: pa.Array) -> pa.Array:
        # A search of the concatenated cells for one letter spares most blocks the regular expression.
        characters = cells.buffers()[2]
        if characters is None or b"n" not in characters.to_pybytes().lower():
            return cells
        is_undetected = pc.match_substring_regex(cells, UNDETECTED_CT_REGEX)
        self.undetected_ct_count += pc.sum(is_undetected, min_count=0).as_py()
        return pc.if_else(is_undetected, f"{MAX_CT:g}", cells)


def _try_cast_to_float(cells: pa.Array) -> pa.Array | None:
    """Cast strings to float32, or return None if any is not a number."""
    for dtype in (pa.int32(), pa.float32()):  # Counts are parsed twice as fast as integers.
        with suppress(pa.ArrowInvalid):
            cells[:1000].cast(dtype)  # A failing cast is slow, so a prefix is tried first.
            return cells.cast(dtype).cast(pa.float32(), safe=False)
    return None


def _clean_cells(cells: pa.Array) -> pa.Array:
    """Strip the cells, and replace missing values by null."""
    return _mask_missing_cells(pc.utf8_trim_whitespace(cells))


def _mask_missing_cells(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(cells, pa.array(MISSING_VALUES)), None, cells)


def _classify_cells(block: CellBlock) -> tuple[BoolArray, BoolArray]:
    """Return the masks of the text cells and of the number-like cells. A missing or undetected value is in neither."""
    cells = _clean_cells(block.cells)
    is_number_like = pc.match_substring_regex(cells, _NUMBER_LIKE_REGEX)
    text_mask = block.reshape_to_matrix(pc.invert(is_number_like).fill_null(False))
    number_mask = block.reshape_to_matrix(is_number_like.fill_null(False))
    if text_mask.any():
        is_undetected = pc.match_substring_regex(cells, f"{UNDETECTED_CT_REGEX}|{_UNDETECTED_REGEX}")
        text_mask = text_mask & ~block.reshape_to_matrix(is_undetected.fill_null(False))
    return text_mask, number_mask


def is_mostly_text(cells: list[str]) -> bool:
    """Return whether fewer than half of the non-missing cells are number-like."""
    is_number_like = pc.match_substring_regex(_clean_cells(pa.array(cells, pa.string())), _NUMBER_LIKE_REGEX)
    return (pc.mean(is_number_like).as_py() or 0) < 0.5


def _detect_decimal_comma(block: CellBlock, cells: pa.Array) -> bool:
    """Return whether commas are decimal separators. Raise for numbers such as 1,234 if the block is ambiguous."""
    comma_cells = cells.filter(pc.match_substring(cells, ","))
    comma_cells = comma_cells.filter(pc.match_substring_regex(comma_cells, _NUMBER_LIKE_REGEX))
    if len(comma_cells) == 0:
        return False
    if _has_only_digit_groups(comma_cells, ",") and not block.is_semicolon_separated:
        block.raise_cell_error(pc.equal(cells, comma_cells[0]), _AMBIGUOUS_SEPARATOR_REASON)
    if pc.sum(pc.match_substring(cells, ".")).as_py() > len(comma_cells):
        reason = f"has a comma, but other numbers have decimal points. {_NUMBER_FORMAT_REMEDY}"
        block.raise_cell_error(pc.equal(cells, comma_cells[0]), reason)
    return True


def has_thousands_points(cells: pa.Array, *, is_semicolon_separated: bool = False) -> bool:
    """Return whether points appear to be thousands separators, as in 35, 1.200 and 12.345.

    A program that formats 35.0 as 35 would format the decimal 1.200 as 1.2.
    """
    point_cells = cells.filter(pc.match_substring(cells, "."))
    # The prefix is tested first, because it excludes nearly all tables at a fraction of the cost.
    if not _has_only_digit_groups(point_cells[:100], r"\.") or not _has_only_digit_groups(point_cells, r"\."):
        return False
    small_integer_count = pc.sum(pc.match_substring_regex(cells, r"^[1-9]\d?\d?$")).as_py()
    large_integer_count = pc.sum(pc.match_substring_regex(cells, r"^\d{4,}$")).as_py()
    has_trailing_zero = pc.any(pc.ends_with(point_cells, "0")).as_py()
    if (is_semicolon_separated or has_trailing_zero) and small_integer_count + large_integer_count > 0:
        return True
    # Many integers that all stay below 1,000 suggest that the larger ones are written with points.
    return small_integer_count > len(point_cells) / 3 and large_integer_count == 0


def _has_only_digit_groups(cells: pa.Array, separator_regex: str) -> bool:
    """Return whether there are cells, and each consists of groups of three digits between separators."""
    return bool(pc.all(pc.match_substring_regex(cells, _DIGIT_GROUPS_TEMPLATE % separator_regex)).as_py())
