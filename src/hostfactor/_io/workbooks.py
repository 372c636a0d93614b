"""Reader for Excel and OpenDocument workbooks, whose size is checked before calamine loads them."""

import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple
from xml.parsers import expat

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hostfactor._data.name_matching import format_cell
from hostfactor._diagnostics import make_info
from hostfactor._errors import InputError, import_extra
from hostfactor._formatting import format_items
from hostfactor._io.column_names import KnownNames
from hostfactor._io.files import InputPath, translate_read_errors
from hostfactor._io.header import PREVIEW_LINE_COUNT, detect_header
from hostfactor._io.limits import check_expanded_size, check_object_count
from hostfactor._io.parsing import TypedGrid
from hostfactor._io.qpcr import RESULTS_SECTION, is_qpcr_header
from hostfactor._io.text import join_cells

_WORKSHEET_BLOCK_BYTES = 2**22
# The column letters and the row number of a cell with content, in the XML of a worksheet.
_CELL_ADDRESS_TEMPLATE = ' r="({column})({row})"[^<>/]*>'
_DIMENSION_PATTERN = re.compile(rb'dimension ref="(?:\w+:)?([A-Z]{1,3})(\d{1,7})"')
# The types of BrtRowHdr, and of the records from BrtCellRk to BrtFmlaError, in [MS-XLSB]. Each starts with its index.
_ROW_RECORD_TYPE = 0
_CELL_RECORD_TYPES = range(2, 12)


def read_excel_grid(path: InputPath, known: KnownNames | None) -> TypedGrid:
    """Read the visible worksheet with the most cells, since the others tend to be notes, or that of qPCR results."""
    calamine = import_extra("python_calamine", "excel", f"{path}: reading this format")
    with translate_read_errors(path, "an Excel workbook"), path.open("rb") as stream:
        if zipfile.is_zipfile(stream):
            _check_workbook_size(path, zipfile.ZipFile(stream))
        stream.seek(0)
        workbook = calamine.CalamineWorkbook.from_filelike(stream)
        worksheets = [
            workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
            for metadata in workbook.sheets_metadata
            if metadata.visible == calamine.SheetVisibleEnum.Visible
        ]
        selected = max(
            worksheets, key=lambda candidate: (_has_qpcr_results(candidate), candidate.height * candidate.width)
        )
        check_object_count(path, selected.height * selected.width, "cells")
        cells = selected.to_python(preserve_errors=True)  # Otherwise #DIV/0! would be read as a missing value.
    first_line_number = selected.start[0] + 1 if selected.start else 1
    rows = {
        line_number: [cell if type(cell) is float else _convert_excel_cell(cell) for cell in row]
        for line_number, row in enumerate(cells, start=first_line_number)
        if any(map(format_cell, row))
    }

    text_rows = ((line_number, join_cells(map(format_cell, row))) for line_number, row in rows.items())
    header = detect_header(path, text_rows, known)
    data_rows = {
        line_number: row
        for line_number, row in rows.items()
        if header.first_data_line is not None
        and line_number >= header.first_data_line
        and not _is_excel_comment(row, header.typical_cell_count)
    }
    frame = pd.DataFrame(list(data_rows.values()), index=list(data_rows), columns=range(selected.width), dtype=object)
    width = len(header.column_names)
    has_extra_cell = frame.iloc[:, width:].map(format_cell).ne("").any(axis=1)
    if has_extra_cell.any():
        raise InputError(
            f"{path}, line {has_extra_cell.idxmax()}: a cell to the right of the table has no column name."
        )

    diagnostics = header.diagnostics
    if skipped := [worksheet.name for worksheet in worksheets if worksheet.height and worksheet is not selected]:
        message = f"{path}: read the worksheet {selected.name!r}, and not {format_items(skipped)}."
        diagnostics = [make_info("worksheet_selected", message, worksheet=selected.name), *diagnostics]
    return TypedGrid(path, frame.iloc[:, :width].infer_objects().set_axis(header.column_names, axis=1), diagnostics)


def _has_qpcr_results(worksheet: Any) -> bool:
    """Return whether `worksheet` is the results of a qPCR run, which are much smaller than its amplification curves."""
    if worksheet.name.strip().lower() != RESULTS_SECTION:
        return False
    return any(is_qpcr_header(list(map(format_cell, row))) for row in worksheet.to_python(nrows=PREVIEW_LINE_COUNT))


class _WorksheetExtent(NamedTuple):
    """The last column and row of a worksheet, as in a cell's address."""

    column: str
    row: str

    @classmethod
    def from_shape(cls, row_count: int, column_count: int) -> _WorksheetExtent:
        letters = ""
        while column_count:
            column_count, digit = divmod(column_count - 1, 26)
            letters = chr(ord("A") + digit) + letters
        return cls(letters, str(row_count))

    @property
    def cell_count(self) -> int:
        width = sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(self.column)))
        return width * int(self.row)


def _check_workbook_size(path: InputPath, archive: zipfile.ZipFile) -> None:
    """Check the size of a workbook before calamine allocates each worksheet up to its last row and column."""
    check_expanded_size(path, sum(member.file_size for member in archive.infolist()))
    cell_count = 0
    for extent in _iter_extents(archive):
        cell_count += extent.cell_count
        remedy = f"A worksheet extends to {extent.column}{extent.row}. Delete any cells far from its table."
        check_object_count(path, cell_count, "cells", remedy)


def _iter_extents(archive: zipfile.ZipFile) -> Iterator[_WorksheetExtent]:
    """Yield the extent of each worksheet of an xlsx, xlsb or ods file."""
    for member in archive.infolist():
        name = member.filename
        if "worksheets/" in name and name.endswith(".xml"):
            with archive.open(member) as stream:
                yield _measure_worksheet(stream, member.compress_size)
        elif "worksheets/" in name and name.endswith(".bin") and "binaryIndex" not in name:
            yield _measure_binary_worksheet(archive.read(member))
        elif name == "content.xml":
            with archive.open(member) as stream:
                yield from _OpenDocumentMeter().measure_tables(stream)


def _measure_binary_worksheet(content: bytes) -> _WorksheetExtent:
    """Measure a worksheet of an xlsb file, which is a sequence of records that each have a type and a size."""
    row = 0
    row_count = 0
    column_count = 0
    offset = 0
    while offset < len(content):
        record_type, offset = _read_varint(content, offset)
        size, offset = _read_varint(content, offset)
        index = int.from_bytes(content[offset : offset + 4], "little")
        if record_type == _ROW_RECORD_TYPE:
            row = index
        elif record_type in _CELL_RECORD_TYPES:
            row_count = max(row_count, row + 1)
            column_count = max(column_count, index + 1)
        offset += size
    return _WorksheetExtent.from_shape(row_count, column_count)


def _read_varint(content: bytes, offset: int) -> tuple[int, int]:
    """Read an integer of up to four bytes with seven bits each, and return it with the offset after it."""
    value = 0
    for shift in (0, 7, 14, 21):
        byte = content[offset]
        offset += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value, offset


class _OpenDocumentMeter:
    """A parser that measures the tables of an ods file, in which one element may stand for many rows or cells."""

    def __init__(self) -> None:
        self._shapes: list[list[int]] = []
        self._row_count = 0
        self._column_count = 0

    def measure_tables(self, stream: IO[bytes]) -> list[_WorksheetExtent]:
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._start_element
        parser.ParseFile(stream)
        return [_WorksheetExtent.from_shape(*shape) for shape in self._shapes]

    def _start_element(self, tag: str, attributes: dict[str, str]) -> None:
        if tag in ("table:table-cell", "table:covered-table-cell"):
            self._column_count += int(attributes.get("table:number-columns-repeated", 1))
            if "table:formula" in attributes or any(name.startswith("office:") for name in attributes):
                self._shapes[-1] = [self._row_count, max(self._shapes[-1][1], self._column_count)]
        elif tag == "table:table-row":
            self._row_count += int(attributes.get("table:number-rows-repeated", 1))
            self._column_count = 0
        elif tag == "table:table":
            self._shapes.append([0, 0])
            self._row_count = 0


def _measure_worksheet(stream: IO[bytes], stored_size: int) -> _WorksheetExtent:
    """Return an extent that includes all cells with content of a worksheet of an xlsx file.

    Listing the addresses would double the time to read a workbook, so it is done only where a search finds one beyond
    the declared extent. That is ignored if it has more cells than `stored_size` bytes, as it includes formatted cells.
    """
    text = stream.read(_WORKSHEET_BLOCK_BYTES)
    extent = _WorksheetExtent("A", "1")
    if declaration := _DIMENSION_PATTERN.search(text):
        declared = _WorksheetExtent(declaration[1].decode(), declaration[2].decode())
        if declared.cell_count <= stored_size:
            extent = declared
    while True:
        patterns = [
            _CELL_ADDRESS_TEMPLATE.format(column=_make_successor_regex(extent.column, "Z"), row="[0-9]+"),
            _CELL_ADDRESS_TEMPLATE.format(column="[A-Z]+", row=_make_successor_regex(extent.row, "9")),
        ]
        if pc.match_substring_regex(pa.scalar(text), "|".join(patterns)).as_py():
            any_address = _CELL_ADDRESS_TEMPLATE.format(column="[A-Z]{1,3}", row="[0-9]{1,7}")
            columns, rows = zip(extent, *re.findall(any_address, text.decode("latin-1")), strict=True)
            extent = _WorksheetExtent(max(set(columns), key=lambda name: (len(name), name)), max(set(rows), key=int))
        block = stream.read(_WORKSHEET_BLOCK_BYTES)
        if not block:
            return extent
        text = text[-200:] + block  # The overlap includes a tag that two blocks share.


def _make_successor_regex(numeral: str, last_digit: str) -> str:
    """Return a pattern for the numerals that are greater than `numeral`, whose digits are 0 to 9 or A to Z."""
    digit = "[0-9]" if last_digit == "9" else "[A-Z]"
    alternatives = [f"{digit}{{{len(numeral) + 1},}}"]
    for index, character in enumerate(numeral):
        if character != last_digit:
            greater_digit = f"[{chr(ord(character) + 1)}-{last_digit}]"
            alternatives.append(numeral[:index] + greater_digit + digit * (len(numeral) - index - 1))
    return "|".join(alternatives)


def _convert_excel_cell(cell: object) -> object:
    """Convert an empty cell to None, and an error such as #DIV/0! to its text."""
    return None if cell == "" else getattr(cell, "value", cell)


def _is_excel_comment(row: list[object], typical_cell_count: int) -> bool:
    return str(row[0]).startswith("#") and len(row) - row.count(None) <= typical_cell_count / 2
