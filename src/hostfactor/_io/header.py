"""Detection of the separator of a delimited table, and of its header among titles, comments and blank rows."""

import re
from collections import Counter
from collections.abc import Iterable
from statistics import median_high
from typing import NamedTuple

from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.column_names import KnownNames, is_gene_id_name, is_id_name
from hostfactor._io.files import InputPath
from hostfactor._io.layouts import LAYOUTS
from hostfactor._io.limits import MAX_LEADING_COMMENT_COUNT
from hostfactor._io.olink import find_olink_header
from hostfactor._io.qpcr import select_results_section
from hostfactor._io.text import (
    MAX_QUOTED_LENGTH,
    SEPARATORS,
    Line,
    LineReader,
    TextGrid,
    check_column_names,
    count_filled_cells,
    normalize_rows,
    split_header,
    strip_cells,
)

# The separator and the header are detected from this many lines.
PREVIEW_LINE_COUNT = 100
# With long lines, the preview ends after this many characters, once it has this many lines.
_PREVIEW_LENGTH = 2**24
_MIN_PREVIEW_LINE_COUNT = 8
# This many cells at each end of a row are searched for the name of an id column.
_SEARCHED_CELL_COUNT = 50
_QUOTED_TEXT_PATTERN = re.compile(r'"[^"]*"')


class Header(NamedTuple):
    """The result of header detection."""

    column_names: list[str]
    first_data_line: int | None  # None if the table has no data rows.
    typical_cell_count: int  # The median number of non-empty cells in a data row.
    diagnostics: list[Diagnostic]


def read_delimited_grid(reader: LineReader, known: KnownNames | None = None) -> TextGrid:
    """Detect the separator and header of delimited text. `known` is None unless it contains expression values."""
    preview = _read_preview(reader.path, reader.peek_lines())
    if known is not None and select_results_section(reader, [line for _, line in preview]):
        preview = _read_preview(reader.path, reader.peek_lines())
    if preview and re.fullmatch(r'"?sep=."?', preview[0][1]):  # This line declares the separator to Excel.
        line_number, _ = preview.pop(0)
        reader.skip_to_line(line_number + 1)
    separator = _detect_separator([line for _, line in preview if line.strip() and not line.startswith("#")])
    header = detect_header(reader.path, normalize_rows(reader.path, reader.peek_lines(), separator), known)
    if header.first_data_line is None:
        last_line_number, _ = max(reader.peek_lines())
        reader.skip_to_line(last_line_number + 1)
    else:
        reader.skip_to_line(header.first_data_line)
    return TextGrid(
        reader=reader,
        header=header.column_names,
        separator=separator,
        typical_cell_count=header.typical_cell_count,
        diagnostics=header.diagnostics,
    )


def _detect_separator(lines: list[str]) -> str:
    """Return the character that has the same count in the most lines. Spaces rank last, since names contain them."""
    lines = [_QUOTED_TEXT_PATTERN.sub("", line) for line in lines]
    histograms = {char: Counter(line.count(char) for line in lines if char in line) for char in SEPARATORS}
    if histograms["\t"].total() >= 0.8 * len(lines):
        return "\t"
    frequent_chars = [char for char in "\t;,|" if histograms[char].total() > len(lines) / 2]
    return max(frequent_chars or histograms, key=lambda char: max(histograms[char].values(), default=0))


def detect_header(path: InputPath, rows: Iterable[Line], known: KnownNames | None) -> Header:
    """Detect the header among tab-separated `rows`. `known` is None unless the table contains expression values."""
    preview = _read_preview(path, ((line_number, row) for line_number, row in rows if row.strip()))
    if not preview:
        raise InputError(f"{path} is empty.")
    texts = [row for _, row in preview]
    uncommented_rows = [row for row in texts if not row.startswith("#")] or texts
    body_rows = uncommented_rows[len(uncommented_rows) // 2 :][-10:]
    typical_cell_count = median_high(map(count_filled_cells, body_rows))
    header_index, corner_name = find_olink_header(texts) or (None, None)
    if header_index is None:
        header_index = next(index for index in range(len(preview)) if _is_header(preview, index, typical_cell_count))

    diagnostics = []
    titles = [" ".join(row.split())[:MAX_QUOTED_LENGTH] for row in texts[:header_index] if not row.startswith("#")]
    if titles:
        message = f"{path}: skipped the lines above the header: {format_items(titles, 3)}."
        diagnostics.append(make_info("title_lines_skipped", message, count=len(titles)))

    check_column_names(path, texts[header_index].split("\t"))
    column_names = [] if known is None else _find_implicit_header(texts[header_index], known)
    data_index = header_index
    if not column_names:
        data_index += 1
        column_names = _complete_header(texts[header_index].lstrip("#"), texts[data_index:])
    if corner_name:
        column_names[0] = corner_name
    return Header(
        column_names=column_names,
        first_data_line=preview[data_index][0] if data_index < len(preview) else None,
        typical_cell_count=typical_cell_count,
        diagnostics=diagnostics,
    )


def _read_preview(path: InputPath, lines: Iterable[Line]) -> list[Line]:
    """Read the first lines, and continue until they extend beyond any long block of comments."""
    preview: list[Line] = []
    uncommented_length = 0
    uncommented_count = 0
    for line_number, line in lines:
        preview.append((line_number, line))
        if len(preview) > MAX_LEADING_COMMENT_COUNT:
            raise InputError(f"{path} exceeds the limit of {MAX_LEADING_COMMENT_COUNT:,} lines that start with '#'.")
        if len(preview) % PREVIEW_LINE_COUNT == 0 and not preview[-PREVIEW_LINE_COUNT // 2][1].startswith("#"):
            break
        if not line.startswith("#"):
            uncommented_length += len(line)
            uncommented_count += 1
        if uncommented_length > _PREVIEW_LENGTH and uncommented_count >= _MIN_PREVIEW_LINE_COUNT:
            break
    return preview


def _find_implicit_header(row: str, known: KnownNames) -> list[str]:
    """Return the header of a headerless layout, if `row` is its first row and not a header of numbered samples."""
    cells = split_header(row)
    if is_id_name(cells[0]) or set(cells[1:]) <= set(known.sample_ids):
        return []
    for layout in LAYOUTS:
        if layout.implicit_header and re.fullmatch(layout.first_row_pattern, "\t".join(cells)):
            return list(layout.implicit_header)
    return []


def _is_header(preview: list[Line], index: int, typical_cell_count: int) -> bool:
    """Return whether `preview[index]` names the columns of rows that have `typical_cell_count` non-empty cells."""
    if index == len(preview) - 1:
        return True
    line_number, row = preview[index]
    next_line_number, next_row = preview[index + 1]
    if row.startswith("#") and next_row.startswith("#"):
        return False
    cell_count = count_filled_cells(row)
    next_cell_count = count_filled_cells(next_row)
    first_cell = row.partition("\t")[0].strip()

    blank_corner_count = 1 if next_row.startswith("\t") else 0
    is_next_row_full = next_cell_count + blank_corner_count >= typical_cell_count
    if is_next_row_full and _is_title(row, [text for _, text in preview[index + 1 : index + PREVIEW_LINE_COUNT]]):
        return False
    if first_cell.startswith("#"):
        # The last comment may be the header, unless the comments before it are full rows too.
        previous_cell_count = count_filled_cells(preview[index - 1][1]) if index > 0 else 0
        is_first_full_row = cell_count >= max(typical_cell_count, 2) > previous_cell_count
        return is_first_full_row and row.count("\t") == next_row.count("\t") and not next_row.startswith("#")
    if next_cell_count >= typical_cell_count and _is_group_row(row.split("\t"), next_row.split("\t")):
        return False
    if first_cell.endswith(":") and cell_count <= 2:  # A key and a value, such as "Exported by:" and "Ann".
        return False
    if cell_count >= typical_cell_count:
        return True
    if next_line_number > line_number + 1 and first_cell and cell_count <= 2:  # A title above a blank line.
        return False
    if typical_cell_count == 2:  # One sample name after a blank corner cell or, as R writes it, without one.
        return not first_cell or ("\t" not in row and " " not in first_cell)
    return cell_count > typical_cell_count / 2


def _is_title(row: str, following_rows: list[str]) -> bool:
    """Return whether a row that contains the separator is a title, because the next row looks like a header."""
    cells = row.split("\t")
    next_cells, *data_rows = (
        strip_cells(text.split("\t", _SEARCHED_CELL_COUNT)[:_SEARCHED_CELL_COUNT]) for text in following_rows
    )
    next_names = list(filter(None, next_cells))
    # The next row is not a header if it repeats one unit, or if a value in it, such as "patient", recurs below.
    is_unit_row = len(next_names) > 2 and len(set(next_names[1:])) == 1
    if is_unit_row or any(set(next_names).intersection(data_row) for data_row in data_rows):
        return False

    # Prose has a space after each comma.
    is_prose = row.startswith("#") or ("\t " in row and "\t " not in following_rows[0])
    has_id_name = is_id_name(cells[0]) or _has_id_name(cells)
    next_has_numbers = any(re.fullmatch(r"[-+]?[\d.,]+", name) for name in next_names)
    could_be_title = not has_id_name and not next_has_numbers
    if _has_id_name(next_cells):
        is_short_phrase = len(cells) < 5 and any(" " in cell for cell in cells)
        return is_prose or (could_be_title and is_short_phrase)
    return is_prose and could_be_title


def _is_group_row(cells: list[str], next_cells: list[str]) -> bool:
    """Return whether a row above the header groups its columns, as "sick, sick, well" or merged "sick, , well" do."""
    if is_gene_id_name(next_cells[0]) and not cells[0]:
        return True
    has_gaps_or_duplicates = "" in cells[1:] or len(set(cells)) < len(cells)
    return has_gaps_or_duplicates and not _has_id_name(cells) and _has_id_name(next_cells)


def _has_id_name(cells: list[str]) -> bool:
    searched_cells = cells[:_SEARCHED_CELL_COUNT] + cells[-_SEARCHED_CELL_COUNT:]
    return any(is_id_name(cell) for cell in searched_cells if cell)


def _complete_header(header_row: str, data_rows: list[str]) -> list[str]:
    """Split the header, and add blank names so that every column with data has a name."""
    names = split_header(header_row)
    if not data_rows:
        return names
    filled_width = max(row.rstrip().count("\t") + 1 for row in data_rows)
    typical_width = median_high(row.count("\t") + 1 for row in data_rows)
    header_width = header_row.count("\t") + 1
    if filled_width == len(names) + 1 and typical_width == header_width + 1:
        return ["", *names]  # R's write.table omits the cell above the row names.
    return names + [""] * (min(filled_width, header_width) - len(names))
