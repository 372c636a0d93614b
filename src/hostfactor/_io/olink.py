"""Reader for Olink's wide export, which has rows that describe the assays above and below the rows of the samples."""

import re
from dataclasses import replace

import numpy as np

from hostfactor._diagnostics import make_info
from hostfactor._errors import InputError
from hostfactor._io.column_names import KnownNames, simplify_column_name
from hostfactor._io.layouts import OLINK_CONTROL_SAMPLE_REGEX
from hostfactor._io.parsing import ColumnRoles, FormatScale, Grid, RawTable, TypedGrid, parse_grid

# The first cell of the header is replaced by one of these names, according to the line that declares the data's type.
SCALE_BY_OLINK_TITLE: dict[str, FormatScale] = {
    "Olink NPX data": "log",
    "Olink Quantified data": "linear",
    "Olink Ct data": "ct",
}
_ASSAY_ROW_PATTERN = re.compile(
    r"panel(version)?|uniprot(id)?|olinkid|unit|(max|plate)?lod|missingdatafreq|normalization|[lu]loq|assaywarning"
    r"|lowestquantifiablelevel"
)
_OLINK_ID_PATTERN = re.compile(r"OID\d+", re.IGNORECASE)
_CONTROL_ASSAY_PATTERN = re.compile(r"(inc|det|ext|amp) ctrl|\w+ control\b", re.IGNORECASE)
# A concentration below the limit of quantification is not detected, and one above it is unknown.
_VALUE_BY_FLAG = {"No Data": "", "> ULOQ": "", "< LLOQ": "0"}


def find_olink_header(rows: list[str]) -> tuple[int, str] | None:
    """Return the index of the row of assay names among the first tab-separated `rows`, and the table's title."""
    first_cells = [simplify_column_name(row.partition("\t")[0]) for row in rows[:12]]
    if "assay" not in first_cells or "olinkid" not in first_cells[first_cells.index("assay") :]:
        return None
    titles = [title for title in SCALE_BY_OLINK_TITLE if simplify_column_name(title[len("Olink") :]) in first_cells]
    default_title = "Olink Quantified data" if "unit" in first_cells else "Olink NPX data"
    return first_cells.index("assay"), titles[0] if titles else default_title


def parse_olink_table(grid: Grid, known: KnownNames) -> RawTable:
    """Parse a grid whose header `find_olink_header` has found. Columns such as Plate ID become sample metadata."""
    frame = grid.to_frame()
    row_names = frame.iloc[:, 0].map(simplify_column_name)
    olink_ids = frame[row_names == "olinkid"].iloc[0]
    is_assay = olink_ids.str.fullmatch(_OLINK_ID_PATTERN).to_numpy(bool)
    is_control_assay = np.array([bool(_CONTROL_ASSAY_PATTERN.match(name)) for name in grid.header])
    if not is_assay.any():
        raise InputError(f"{grid.path} is Olink's wide export, but its row 'OlinkID' has no id such as OID00471.")

    is_sample = ~row_names.str.fullmatch(_ASSAY_ROW_PATTERN) & (frame.iloc[:, 0] != "")
    is_sample &= frame.iloc[:, 1:].ne("").any(axis=1)  # Otherwise the row is a note.
    is_control = frame.iloc[:, 0].str.match(OLINK_CONTROL_SAMPLE_REGEX, case=False)
    samples = frame[is_sample & ~is_control].replace(_VALUE_BY_FLAG)
    scale = SCALE_BY_OLINK_TITLE[grid.header[0]]
    for index in np.flatnonzero(is_assay):
        # Olink's software may prefix a value with "#". A log is too small for a thousands separator.
        cells = samples.iloc[:, index].str.replace(r"^#(?=[-\d])", "", regex=True)
        samples.isetitem(index, cells if scale == "linear" else cells.str.replace(",", "."))
    roles = ColumnRoles(np.flatnonzero(~is_assay & ~is_control_assay), np.flatnonzero(is_assay & ~is_control_assay))
    table = parse_grid(TypedGrid(grid.path, samples.rename(columns={grid.header[0]: "sample"})), known, roles)
    message = f"{grid.path} is Olink's wide export. {is_control.sum():,} control samples were excluded."
    diagnostic = make_info("layout_detected", message, layout="Olink's wide export")
    return replace(table.add_diagnostic(diagnostic), genes_in="columns", id_column=0, scale=scale)
