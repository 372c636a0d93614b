"""Reader for the exports of qPCR instruments, which have one row per well and target.

The column names are those of Applied Biosystems' and Bio-Rad's software, and of long tables that people keep.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._data.name_matching import is_missing_label
from hostfactor._data.sample_ids import match_samples
from hostfactor._diagnostics import Diagnostic, make_info, make_warning
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.column_names import KnownNames, is_id_name
from hostfactor._io.column_patterns import HeaderMatcher
from hostfactor._io.files import InputPath, select_layer
from hostfactor._io.long_tables import pivot_long_table
from hostfactor._io.parsing import ColumnRoles, Grid, RawTable, TypedGrid, parse_grid
from hostfactor._io.text import LineReader
from hostfactor._preprocessing.ct_detection import NONDETECT_CTS, detect_ct_scale
from hostfactor._preprocessing.scale import MAX_CT

_MAX_COLUMN_COUNT = 100
_SAMPLE_COLUMN = "Sample Name|Sample|Sample ID"
_TARGET_COLUMN = (
    "Target Name|Target|Detector Name|Detector|Gene|Gene Name|Gene ID|Symbol|Assay|Feature|Feature ID|Probe"
)
_CT_NAMES = ("Ct", "Cт", "Cq", "Cp", "Crt")
# In order of precedence. Punctuation is ignored, so "ΔCt" also matches "-ΔCt" and "∆Ct".
_VALUE_COLUMNS = (
    "|".join(
        template.format(name)
        for template in (
            *("{}", "{} Mean", "Mean {}", "Avg {}"),
            *("d{}", "Δ{}", "Delta {}", "Δ{} Mean", "Delta {} Mean", "neg d{}", "40-{}"),
            *("dd{}", "ΔΔ{}", "Delta Delta {}", "neg dd{}", "2^-d{}", "2^-Δ{}", "2^-dd{}", "2^-ΔΔ{}"),
        )
        for name in _CT_NAMES
    )
    + "|RQ"
)
# If one of these differs between the wells of a sample and target, the wells are not technical replicates.
_CONDITION_COLUMN = "Time|Day|Hours|Visit|Tissue|Dose|Biological Set Name|Biogroup Name|Biological Group Name"
_TECHNICAL_COLUMN = "Batch|Plate|Plate ID|Run|Well|Well Position|Replicate|Task|Content|Omit|Omitted"
_CONTROL_SAMPLE_REGEX = r"(ntc|nrt|no[ _-]?rt|-rt|no[ _-]template([ _-]control)?)[ _-]?\d*"
# These name either a well without a template, or a sample of an untreated group.
_POSSIBLE_CONTROL_REGEX = r"(h2o|water|blank)[ _-]?\d*"
# By column pattern, a regular expression for the cells of the wells that do not measure a sample.
_EXCLUDED_WELLS = {
    "Task|Content": r"(ntc|nrt|nac|std|standard|blocked|(pos|neg)(itive|ative)?[ _]?(ctrl|control)).*",
    "Omit|Omitted": "true|yes",
    _SAMPLE_COLUMN: "",
    _TARGET_COLUMN: "",
}
# Bio-Rad's software, which has this column, leaves the Cq of a well without amplification blank or NaN.
_BIO_RAD_COLUMN = "Content"
# Technical replicates usually agree within half a cycle.
_MAX_REPLICATE_RANGE = 2.0
_SECTION_PATTERN = re.compile(r"""[\s"]*\[([A-Za-z][A-Za-z ]*)\][\s",;|]*""")
RESULTS_SECTION = "results"


def select_results_section(reader: LineReader, preview: list[str]) -> bool:
    """Restrict `reader` to the section [Results] if the lines of `preview` have sections. Return whether it did."""
    if not any(map(_SECTION_PATTERN.fullmatch, preview)):
        return False
    # The generator stops at the section after the results, so later sections are not read.
    titles = ((line_number, line) for line_number, line in reader.peek_lines() if _SECTION_PATTERN.fullmatch(line))
    start = next((line_number for line_number, line in titles if f"[{RESULTS_SECTION}]" in line.lower()), None)
    if start is None:
        return False
    _, next_title = next(titles, (0, None))
    reader.skip_to_line(start + 1)
    if next_title is not None:
        reader.set_end_marker(next_title)
    return True


def is_qpcr_header(header: list[str]) -> bool:
    if len(header) > _MAX_COLUMN_COUNT:
        return False
    return all(map(HeaderMatcher(header).find_columns, (_SAMPLE_COLUMN, _TARGET_COLUMN, _VALUE_COLUMNS)))


def parse_qpcr_table(grid: Grid, known: KnownNames, layer: str | None) -> RawTable:
    """Parse a table for which `is_qpcr_header` holds into targets x samples, with the mean of replicate wells."""
    header = grid.header
    matcher = HeaderMatcher(header)
    # The increment sign in "∆Ct" counts as punctuation, so the differences are sorted after the plain Cts.
    value_columns = sorted(matcher.find_columns(_VALUE_COLUMNS), key=lambda index: "∆" in header[index])
    quantity_names = [header[index] for index in value_columns]
    quantity = select_layer(grid.path, quantity_names, layer)
    value_column = value_columns[quantity_names.index(quantity)]
    scale = detect_ct_scale(re.sub("(?i)c(r?t|[pq])", "Ct", quantity)) or "linear"

    # Instruments omit the blank cells at the end of a row, and add short rows of settings below the table.
    frame = grid.to_frame()
    sample_names = frame.iloc[:, matcher.find_first_column(_SAMPLE_COLUMN)].tolist()
    is_excluded = flag_control_samples(sample_names, known)
    for pattern, regex in _EXCLUDED_WELLS.items():
        if (index := matcher.find_first_column(pattern)) is not None:
            is_excluded |= frame.iloc[:, index].str.fullmatch(regex, case=False).to_numpy(bool)
    frame = frame[~is_excluded]
    if frame.empty:
        raise InputError(f"{grid.path} is a qPCR export in which no well has both a sample and a target.")
    is_blank_undetected = scale == "ct" and matcher.find_first_column(_BIO_RAD_COLUMN) is not None
    frame.isetitem(value_column, _convert_numbers(frame.iloc[:, value_column], is_blank_undetected))

    patterns = "|".join([_SAMPLE_COLUMN, _TARGET_COLUMN, _CONDITION_COLUMN])
    text_indices = sorted(
        {*matcher.find_columns(patterns), *known.find_id_and_metadata_columns(header)} - {value_column}
    )
    roles = ColumnRoles(np.array(text_indices), np.array([value_column]))
    table = parse_grid(TypedGrid(grid.path, frame, grid.diagnostics), known, roles)
    message = f"{grid.path} is a qPCR table, of which {quantity!r} was read."
    if is_excluded.any():
        message += f" {is_excluded.sum():,} rows of controls, standards, and omitted or empty wells were excluded."
    diagnostic = make_info("layout_detected", message, layout="a qPCR table", quantity=quantity)
    table = replace(table.add_diagnostic(diagnostic), genes_in="rows", scale=scale)

    text_matcher = HeaderMatcher(list(table.text_columns.columns))
    sample_column = next(iter(text_matcher.find_columns(_SAMPLE_COLUMN)))
    target_column = next(iter(text_matcher.find_columns(_TARGET_COLUMN)))
    table = _average_replicates(table, sample_column, target_column)
    return pivot_long_table(table, [target_column], sample_column)


def _convert_numbers(cells: pd.Series, is_blank_undetected: bool) -> pd.Series:
    """Convert the cells that are numbers. A Ct has no thousands separator, so 25,890 has a decimal comma."""
    if is_blank_undetected:
        cells = cells.mask(cells.map(is_missing_label), "Undetermined")
    numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce")
    return numbers.astype(object).where(numbers.notna(), cells)


def _average_replicates(table: RawTable, sample_column: int, target_column: int) -> RawTable:
    """Give each well the mean of its sample and target."""
    text = table.text_columns
    keys = [text.iloc[:, sample_column].to_numpy(), text.iloc[:, target_column].to_numpy()]
    if not pd.MultiIndex.from_arrays(keys).has_duplicates:
        return table
    means, diagnostics = average_wells(table.path, table.values, keys, text, table.scale)
    return replace(table, values=means, diagnostics=[*table.diagnostics, *diagnostics])


def flag_control_samples(names: list[str], known: KnownNames) -> BoolArray:
    """Flag the wells without a template: those such as NTC, and those such as Water1 that the metadata do not list."""
    samples = pd.Series(names, dtype=str)
    possible_controls = samples[samples.str.fullmatch(_POSSIBLE_CONTROL_REGEX, case=False)].unique()
    unlisted_controls = possible_controls[match_samples(possible_controls.tolist(), known.sample_ids) < 0]
    is_control = samples.str.fullmatch(_CONTROL_SAMPLE_REGEX, case=False) | samples.isin(unlisted_controls)
    return is_control.to_numpy(bool, copy=True)


def average_wells(
    path: InputPath, values: FloatArray, keys: list[np.ndarray], annotations: pd.DataFrame, scale: str | None
) -> tuple[FloatArray, list[Diagnostic]]:
    """Replace each row of `values` by the mean of the rows with the same `keys`. Raise if their `annotations` differ.

    As in the instruments' software, a well that did not amplify counts only if none did.
    """
    labels = np.array([": ".join(parts) for parts in zip(*keys, strict=True)], dtype=object)
    technical_columns = HeaderMatcher(list(annotations.columns)).find_columns(_TECHNICAL_COLUMN)
    for index, (name, cells) in enumerate(annotations.items()):
        differs = cells.groupby(labels).transform("nunique").to_numpy() > 1
        if differs.any() and index not in technical_columns and not is_id_name(name):
            raise InputError(
                f"{path}: the wells of {labels[differs][0]!r} differ in {name!r}, so they are not replicates. Give "
                "each sample a unique name."
            )

    wells = pd.DataFrame(values, dtype=float)
    is_undetected = wells.isin(NONDETECT_CTS) & (scale == "ct")
    detected = wells.mask(is_undetected).groupby(labels)
    means = detected.transform("mean")
    means = means.mask(means.isna() & is_undetected.groupby(labels).transform("any"), MAX_CT)
    well_count = detected.size().max()
    message = f"{path}: each value is the mean of up to {well_count} replicate wells that amplified."
    diagnostics = [make_info("replicate_wells_averaged", message, count=well_count)]
    ranges = (detected.max() - detected.min()).max(axis=1)
    if scale != "linear" and len(discordant := ranges.index[ranges > _MAX_REPLICATE_RANGE]):
        message = (
            f"{path}: replicate wells differ by more than {_MAX_REPLICATE_RANGE:g} cycles for "
            f"{format_items(discordant)}. Omit a well that failed."
        )
        diagnostics.append(make_warning("discordant_replicate_wells", message, count=len(discordant)))
    return means.to_numpy(np.float32), diagnostics
