"""The raw cells of a metadata column with their locations, so that a message can name the offending samples."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# A message names at most this many samples.
_MAX_NAMED_SAMPLES = 5


class SampleCells(list[Any]):
    """A list of one cell per sample that also has the sample ids and, by id, the lines of the file."""

    def __init__(
        self, cells: Iterable[Any], sample_ids: Sequence[Any] | None, line_by_id: Mapping[str, int] | None = None
    ) -> None:
        super().__init__(cells)
        self.sample_ids = sample_ids
        self.line_by_id = line_by_id or {}


def copy_locations(source: Iterable[Any], cells: Iterable[Any]) -> list[Any]:
    """Return `cells` as a list with the locations of `source`, if it has any."""
    if isinstance(source, SampleCells):
        return SampleCells(cells, source.sample_ids, source.line_by_id)
    return list(cells)


def format_sample_cells(cells: Sequence[Any], rows: Sequence[int]) -> str:
    """Format the cells at `rows` with their locations: "'-2' for sample 'P05' (line 6), '-7' for ... and 3 more"."""
    text = ", ".join(f"{str(cells[row])!r} for {_format_location(cells, row)}" for row in rows[:_MAX_NAMED_SAMPLES])
    if len(rows) > _MAX_NAMED_SAMPLES:
        text += f" and {len(rows) - _MAX_NAMED_SAMPLES:,} more"
    return text


def find_rows(cells: Sequence[Any], values: Iterable[Any]) -> list[int]:
    """Return the rows of the cells that equal one of `values`."""
    value_set = set(values)
    return [row for row, cell in enumerate(cells) if cell in value_set]


def _format_location(cells: Sequence[Any], row: int) -> str:
    if not isinstance(cells, SampleCells) or cells.sample_ids is None:
        return f"the sample at index {row}"
    sample_id = str(cells.sample_ids[row])
    line_number = cells.line_by_id.get(sample_id)
    return f"sample {sample_id!r}" if line_number is None else f"sample {sample_id!r} (line {line_number})"
