"""Streaming tokenization of delimited text: from bytes to lines, rows and blocks of cells."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hostfactor._arrays import BoolArray, IndexArray
from hostfactor._diagnostics import Diagnostic
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.files import InputPath, LimitedStream, open_decompressed, translate_read_errors
from hostfactor._io.limits import (
    MAX_COLUMN_COUNT,
    MAX_COLUMN_NAME_LENGTH,
    MAX_LINE_LENGTH,
    check_line_count,
    check_object_count,
)

# Text is processed in chunks of whole lines of about this many characters.
CHUNK_SIZE = 400_000
# The first chunk has at least this many lines, however long they are, because the column types are inferred from it.
MIN_FIRST_CHUNK_LINES = 16
# Error messages quote at most this many characters of a line or cell.
MAX_QUOTED_LENGTH = 60
SEPARATORS = "\t;,| "
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]
_DETECTION_BYTES = 2**20

type Line = tuple[int, str]  # The line number, counted from 1, and the text without its line terminator.


class TextChunk(NamedTuple):
    """Consecutive lines as one string, in which every line ends with a newline."""

    first_line_number: int
    text: str


def _decode_file(path: InputPath) -> Iterator[str]:
    """Decode a file strictly and incrementally, in the encoding that chardet reports.

    chardet cannot stream, and giving it the whole file raises the cost of reading a table of 114 MB from 59 MB and
    1.0 s to 244 MB and 1.6 s. Leading ASCII is equal in UTF-8 and Windows-1252, so chardet starts where that ends.
    """
    with translate_read_errors(path, "text"), open_decompressed(path) as stream:
        for block in _read_blocks(stream):
            if block.isascii() and b"\0" not in block:
                yield block.decode("ascii")
                continue
            import chardet

            block += stream.read(_DETECTION_BYTES)  # Beyond max_bytes, so that a split character is tolerated.
            encoding = chardet.detect(block, max_bytes=_DETECTION_BYTES, include_encodings=_ENCODINGS)["encoding"]
            if encoding is None:
                raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save the table as CSV UTF-8.")
            remaining_blocks = chain(_read_blocks(io.BytesIO(block)), _read_blocks(stream))
            try:
                yield from codecs.iterdecode(remaining_blocks, encoding)
            except UnicodeDecodeError as error:
                context = error.object[max(0, error.start - 20) : error.end + 20]
                raise InputError(
                    f"{path} is not valid {encoding} text: byte {error.object[error.start]:#04x} in {context!r} cannot "
                    "be decoded. The file may be truncated or mix encodings. Save the table as CSV UTF-8."
                ) from error


def _read_blocks(stream: LimitedStream | io.BytesIO) -> Iterator[bytes]:
    return iter(partial(stream.read, CHUNK_SIZE), b"")


def _read_chunks(path: InputPath) -> Iterator[str]:
    """Yield the text of a file in chunks of whole lines, with universal newlines."""
    newline_decoder = io.IncrementalNewlineDecoder(None, translate=True)
    pending: list[str] = []  # The parts of a line that is incomplete.
    pending_length = 0
    line_count = 0
    for decoded_text in chain(_decode_file(path), [None]):
        text = newline_decoder.decode(decoded_text or "", final=decoded_text is None)
        lines, newline, incomplete_line = text.rpartition("\n")
        line_end = text.partition("\n")[0]
        if pending_length + len(line_end) > MAX_LINE_LENGTH:
            raise InputError(
                f"{path}, line {line_count + 1}: the line exceeds the limit of {MAX_LINE_LENGTH:,} characters. The "
                "file may be damaged, or may not be a table."
            )
        if newline:
            _check_column_count(path, line_count + 1, [*pending, line_end])
            line_count += text.count("\n")
            check_line_count(path, line_count)
            yield "".join([*pending, lines, newline])
            pending = []
            pending_length = 0
        pending.append(incomplete_line)
        pending_length += len(incomplete_line)
    if pending_length:
        _check_column_count(path, line_count + 1, pending)
        yield "".join([*pending, "\n"])


def _check_column_count(path: InputPath, line_number: int, line_parts: list[str]) -> None:
    if sum(map(len, line_parts)) < MAX_COLUMN_COUNT:
        return
    for separator in SEPARATORS:
        if sum(part.count(separator) for part in line_parts) >= MAX_COLUMN_COUNT:
            raise InputError(
                f"{path}, line {line_number}: the line exceeds the limit of {MAX_COLUMN_COUNT:,} columns, separated by "
                f"{separator!r}. The file may be damaged, or may lack its line breaks."
            )


def check_column_names(path: InputPath, names: list[str]) -> None:
    """Raise if a name is too long to be one, since the time to match some patterns grows with its square."""
    longest_name = max(names, key=len, default="")
    if len(longest_name) > MAX_COLUMN_NAME_LENGTH:
        raise InputError(
            f"{path}: the column name that starts with {longest_name[:MAX_QUOTED_LENGTH]!r} exceeds the limit of "
            f"{MAX_COLUMN_NAME_LENGTH:,} characters. The file may be damaged, or may not be a table."
        )


class LineReader:
    """A reader with lookahead that returns the lines of a text file singly or in chunks.

    Creating a Python string for each line of a large table is too slow, so chunks are split only on demand.
    """

    def __init__(self, path: InputPath) -> None:
        self.path = path
        self._chunks = _read_chunks(path)
        self._buffer: list[str] = []  # Split lines, which are unread from `_buffer_index` on.
        self._buffer_index = 0
        self._next_line_number = 1

    def __iter__(self) -> LineReader:
        return self

    def __next__(self) -> Line:
        if not self._fill_buffer(1):
            raise StopIteration
        line = (self._next_line_number, self._buffer[self._buffer_index])
        self._buffer_index += 1
        self._next_line_number += 1
        return line

    def peek_lines(self) -> Iterator[Line]:
        """Yield the unread lines without consuming them."""
        offset = 0
        while self._fill_buffer(offset + 1):
            yield self._next_line_number + offset, self._buffer[self._buffer_index + offset]
            offset += 1

    def read_lines(self) -> list[Line]:
        """Consume and return the non-blank lines, for a format whose words are all held in memory."""
        lines = []
        word_count = 0
        for line_number, line in self:
            if line.strip():
                word_count += 1 + line.count("\t") + line.count(" ")
                check_object_count(self.path, word_count, "words")
                lines.append((line_number, line))
        return lines

    def skip_to_line(self, line_number: int) -> None:
        """Continue at a line that `peek_lines` has yielded, or at the line after it."""
        self._buffer_index += line_number - self._next_line_number
        self._next_line_number = line_number

    def read_chunk(self) -> TextChunk | None:
        """Consume and return the next chunk of lines, or return None at the end of the file."""
        if self._buffer_index < len(self._buffer):
            self._fill_buffer(MIN_FIRST_CHUNK_LINES)
            line_length = len(self._buffer[self._buffer_index]) + 1
            stop = self._buffer_index + max(MIN_FIRST_CHUNK_LINES, CHUNK_SIZE // line_length)
            text = _join_lines(self._buffer[self._buffer_index : stop])
            del self._buffer[:stop]
            self._buffer_index = 0
        else:
            text = next(self._chunks, "")
        if not text:
            return None
        chunk = TextChunk(self._next_line_number, text)
        self._next_line_number += text.count("\n")
        return chunk

    def set_end_marker(self, marker: str) -> None:
        """End the input before the first line that contains `marker`. Reading raises if there is no such line."""
        unread_text = _join_lines(self._buffer[self._buffer_index :])
        self._buffer = []
        self._buffer_index = 0
        self._chunks = filter(None, self._stop_at_marker(chain([unread_text], self._chunks), marker))

    def _stop_at_marker(self, chunks: Iterator[str], marker: str) -> Iterator[str]:
        for chunk in chunks:
            marker_index = chunk.find(marker)
            if marker_index >= 0:
                yield chunk[: chunk.rfind("\n", 0, marker_index) + 1]
                return
            yield chunk
        raise InputError(f"{self.path} ends before the line with {marker!r}. The file may be truncated.")

    def _fill_buffer(self, line_count: int) -> bool:
        """Buffer at least `line_count` unread lines, and return whether the file has that many."""
        while len(self._buffer) - self._buffer_index < line_count:
            chunk = next(self._chunks, None)
            if chunk is None:
                return False
            del self._buffer[: self._buffer_index]
            self._buffer += chunk[:-1].split("\n")
            self._buffer_index = 0
        return True


def _join_lines(lines: Iterable[str]) -> str:
    return "\n".join([*lines, ""])


def join_cells(cells: Iterable[str]) -> str:
    """Join cells to a tab-separated row. Tabs and newlines within a cell become spaces."""
    return "\t".join(cell.replace("\t", " ").replace("\n", " ") for cell in cells)


def strip_cells(cells: Iterable[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def split_header(row: str) -> list[str]:
    """Split a tab-separated row into stripped cells, without the blank ones at its end."""
    return strip_cells(row.rstrip().split("\t"))


def count_filled_cells(row: str) -> int:
    """Count the non-empty cells of a tab-separated row."""
    cells = row.split("\t")
    return len(cells) - cells.count("")


def normalize_rows(
    path: InputPath, lines: Iterable[Line], separator: str, continuation: Iterable[Line] = ()
) -> Iterator[Line]:
    """Convert delimited lines to tab-separated rows without quotes.

    `continuation` is read only to complete a quoted cell that extends beyond `lines`.
    """
    lines = iter(lines)
    for line_number, line in lines:
        if separator == " ":
            line = line.strip()
        if '"' not in line or (line.startswith("#") and line.count('"') % 2):
            yield line_number, _replace_separator(line, separator)
            continue
        next_lines = (text for _, text in chain(lines, continuation))
        try:
            yield line_number, _parse_quoted_row(line, separator, next_lines)
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line_number}: a quote in the row {line[:MAX_QUOTED_LENGTH]!r} is not closed properly "
                f"({error})."
            ) from error


def _replace_separator(line: str, separator: str) -> str:
    if separator == "\t":
        return line
    if separator != " ":
        return line.replace("\t", " ").replace(separator, "\t")
    if "  " in line or "\t" in line:
        return re.sub(r"\s+", "\t", line)
    return line.replace(" ", "\t")


def _parse_quoted_row(line: str, separator: str, next_lines: Iterator[str]) -> str:
    """Parse one row with the `csv` module.

    pyarrow.csv is not used, because it reads an unclosed quote to the end of the file without an error, splits the
    quoted cell of `a, "b, c"`, and takes 2.4 s instead of 0.2 s for a table of 60,000 columns from R's write.csv.
    """
    if line.count('"') % 2:  # A quoted cell may continue on the next lines.
        record_lines = (text + "\n" for text in chain([line], next_lines))
        return join_cells(next(csv.reader(record_lines, delimiter=separator, skipinitialspace=True, strict=True)))
    # R quotes only the ids, so the numbers after the last quote bypass the slower CSV parser.
    quoted_end = line.find(separator, line.rindex('"'))
    if quoted_end < 0:
        quoted_end = len(line)
    cells = next(csv.reader([line[:quoted_end]], delimiter=separator, skipinitialspace=True))
    return join_cells(cells) + _replace_separator(line[quoted_end:], separator)


@dataclass(frozen=True, kw_only=True)
class CellBlock:
    """Rows of a table as one row-major Arrow array of strings, so that the cost per cell is independent of shape."""

    path: InputPath
    line_numbers: IndexArray
    column_names: NDArray[np.object_]
    cells: pa.Array
    is_semicolon_separated: bool = False  # Locales with decimal commas use this separator.

    def take_columns(self, indices: IndexArray) -> CellBlock:
        """Return the columns at `indices`, which are in ascending order."""
        width = len(self.column_names)
        if 2 * len(indices) < width:
            row_starts = np.arange(0, len(self.cells), width)
            cells = self.cells.take((row_starts[:, None] + indices).ravel())
        else:  # A filter copies each run of adjacent cells at once.
            column_mask = np.bincount(indices, minlength=width) > 0
            cells = self.cells.filter(np.tile(column_mask, len(self.line_numbers)))
        return replace(self, column_names=self.column_names[indices], cells=cells)

    def filter_rows(self, row_mask: BoolArray) -> CellBlock:
        cells = self.cells.filter(np.repeat(row_mask, len(self.column_names)))
        return replace(self, line_numbers=self.line_numbers[row_mask], cells=cells)

    def reshape_to_matrix(self, per_cell: pa.Array) -> NDArray:
        """Convert an Arrow array with one element per cell to a NumPy array of rows x columns."""
        return per_cell.to_numpy(zero_copy_only=False).reshape(len(self.line_numbers), len(self.column_names))

    def to_strings(self) -> NDArray[np.object_]:
        """Return the stripped cells as an array of rows x columns."""
        return self.reshape_to_matrix(pc.utf8_trim_whitespace(self.cells))

    def raise_cell_error(self, invalid_mask: pa.Array, reason: str) -> NoReturn:
        """Raise an `InputError` with the location and text of the first invalid cell, followed by `reason`."""
        index = pc.index(invalid_mask, True).as_py()
        row, column = divmod(index, len(self.column_names))
        cell = self.cells[index].as_py().strip()[:MAX_QUOTED_LENGTH]
        raise InputError(
            f"{self.path}, line {self.line_numbers[row]}, column {self.column_names[column]!r}: {cell!r} {reason}"
        )


def _split_cells(text: str, separator: str, width: int, excluded_line_starts: str = "") -> pa.Array | None:
    """Split unquoted lines into one row-major array of cells.

    Returns None if a line does not have `width` cells, or starts with a character of `excluded_line_starts`.

    pyarrow.csv is not used, because it builds one array per column. For 196 x 60,642 counts, it takes 0.57 s with genes
    in rows and 1.6 s and 229 MB with genes in columns. All of `read_dataset` takes 0.44 s, and 0.77 s and 131 MB.
    """
    encoded = text.encode()
    codes = np.frombuffer(encoded, dtype=np.uint8)
    is_newline = codes == ord("\n")
    cell_ends = np.flatnonzero((codes == ord(separator)) | is_newline)
    line_ends = cell_ends[width - 1 :: width]
    if len(cell_ends) != np.count_nonzero(is_newline) * width or not is_newline[line_ends].all():
        return None
    line_starts = encoded[:1] + codes[line_ends[:-1] + 1].tobytes()
    if not set(excluded_line_starts.encode()).isdisjoint(line_starts):
        return None
    # An Arrow string array consists of the concatenated bytes, and the offset at which each string starts.
    offsets = np.zeros(len(cell_ends) + 1, dtype=np.int32)
    offsets[1:] = cell_ends
    offsets[1:] -= np.arange(len(cell_ends), dtype=np.int32)  # The number of preceding separators.
    data = encoded.translate(None, f"{separator}\n".encode())
    return pa.StringArray.from_buffers(len(cell_ends), pa.py_buffer(offsets), pa.py_buffer(data))


@dataclass(frozen=True)
class TextGrid:
    """The header of a delimited table, and a reader that is positioned at its first data row."""

    reader: LineReader
    header: list[str]
    separator: str = "\t"
    typical_cell_count: int = 0  # The median number of non-empty cells in a row.
    has_quoting: bool = True
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_column_names(self.path, self.header)

    @property
    def path(self) -> InputPath:
        return self.reader.path

    def to_frame(self) -> pd.DataFrame:
        """Read all rows as stripped text, indexed by line number. Short rows are padded with blank cells."""
        rows: dict[int, list[str]] = {}
        for line_number, row in self.iter_rows(self.reader):
            check_object_count(self.path, (len(rows) + 1) * len(self.header), "cells")
            rows[line_number] = strip_cells(self.split_row(line_number, row))
        cells = np.array(list(rows.values()), dtype=object).reshape(len(rows), len(self.header))
        return pd.DataFrame(cells, index=list(rows), columns=self.header, dtype=object)

    def iter_rows(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Yield `lines` as tab-separated rows, without blank lines and comments."""
        if self.has_quoting:
            lines = normalize_rows(self.path, lines, self.separator, continuation=self.reader)
        for line_number, row in lines:
            # A mostly filled row that starts with "#" is data, with an id such as "#12".
            is_comment = row.startswith("#") and count_filled_cells(row) <= self.typical_cell_count / 2
            if row.strip() and not is_comment:
                yield line_number, row

    def split_row(self, line_number: int, row: str) -> list[str]:
        """Split a tab-separated row into one cell per column. Raise if it has non-blank cells beyond the header."""
        cells = row.split("\t")
        width = len(self.header)
        if extra_cells := [cell for cell in cells[width:] if cell.strip()]:
            raise InputError(
                f"{self.path}, line {line_number}: {len(cells):,} cells, but the header has {width:,}; the extra cells "
                f"are {format_items(extra_cells)}. A cell that contains the separator must be quoted."
            )
        return cells[:width] + [""] * (width - len(cells))

    def iter_blocks(self) -> Iterator[CellBlock]:
        """Yield the remaining rows as one block of cells per chunk."""
        column_names = np.array(self.header, dtype=object)
        while chunk := self.reader.read_chunk():
            line_numbers, cells = self._split_chunk(chunk)
            if len(line_numbers):
                yield CellBlock(
                    path=self.path,
                    line_numbers=line_numbers,
                    column_names=column_names,
                    cells=cells,
                    is_semicolon_separated=self.separator == ";",
                )

    def _split_chunk(self, chunk: TextChunk) -> tuple[IndexArray, pa.Array]:
        """Return the line number of each data row in `chunk`, and the cells of these rows."""
        width = len(self.header)
        # Most chunks have no quotes, comments or blank rows, and are split without a loop over their lines.
        if '"' not in chunk.text and self.separator != " ":
            cells = _split_cells(chunk.text, self.separator, width, excluded_line_starts=f"{self.separator}# \n")
            if cells is not None:
                return chunk.first_line_number + np.arange(len(cells) // width), cells

        lines = enumerate(chunk.text[:-1].split("\n"), start=chunk.first_line_number)
        rows = dict(self.iter_rows(lines))
        cells = _split_cells(_join_lines(rows.values()), "\t", width)
        if cells is None:
            trimmed_rows = [self._trim_row(line_number, row) for line_number, row in rows.items()]
            cells = _split_cells(_join_lines(trimmed_rows), "\t", width)
        return np.array(list(rows), dtype=np.intp), cells

    def _trim_row(self, line_number: int, row: str) -> str:
        """Remove blank cells beyond the header. Raise for a short row, since any of its cells may be the absent one."""
        cell_count = row.count("\t") + 1
        if cell_count < len(self.header):
            first_cell = row.partition("\t")[0][:MAX_QUOTED_LENGTH]
            raise InputError(
                f"{self.path}, line {line_number}: the row {first_cell!r} has {cell_count:,} of the header's "
                f"{len(self.header):,} cells. The file may be truncated; write NA for a missing value."
            )
        return "\t".join(self.split_row(line_number, row))
