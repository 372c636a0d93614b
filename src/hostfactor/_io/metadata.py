"""Sample metadata as text: joining a table to the samples by id, and parsing its columns."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, IndexArray
from hostfactor._data.dataset import Dataset, DatasetSource
from hostfactor._data.name_matching import (
    get_label_key,
    is_missing_label,
    normalize_labels,
    normalize_name,
    split_words,
)
from hostfactor._data.numbers import parse_quantity
from hostfactor._data.sample_cells import SampleCells, find_rows, format_sample_cells
from hostfactor._data.sample_ids import (
    get_tcga_patient,
    is_tcga_normal,
    match_samples,
    normalize_tcga_barcode,
    strip_file_suffix,
)
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_count, format_items
from hostfactor._io.column_names import (
    is_annotation_name,
    is_id_name,
    is_row_number_column,
    is_sample_id_name,
    simplify_column_name,
)
from hostfactor._io.files import InputPath

# The code of the diagnostic that lists the rows of the metadata that match no sample.
UNMATCHED_METADATA_CODE = "metadata_rows_without_sample"

_EXCEL_ERRORS = frozenset(["#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"])
_ID_WORDS = frozenset(["id", "no", "nr", "number", "code", "barcode"])
# Pairs of columns are tried as compound ids in a table of at most this many columns.
_MAX_PAIRED_COLUMNS = 40


@dataclass(frozen=True)
class MetadataTable:
    """A file of sample metadata, before it is joined to the samples."""

    path: Path
    frame: pd.DataFrame  # Text, indexed by line number.
    is_positional: bool = False  # A CLS file has no ids, so its rows are matched by position.
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def list_candidate_ids(self) -> list[str]:
        """List the cells of the columns that are named as ids, or that have nearly unique names.

        If no column is named as ids, those with the most unique values are listed even if they are numeric.
        """
        if self.is_positional:
            return []
        columns = [cells[cells != ""] for _, cells in self.frame.items()]
        is_named = [is_id_name(cells.name) and not is_row_number_column(cells) for cells in columns]
        unique_counts = [cells.nunique() for cells in columns]
        candidate_ids: list[str] = []
        for cells, has_id_name, unique_count in zip(columns, is_named, unique_counts, strict=True):
            is_unique = unique_count > 0.9 * min(len(cells), max(unique_counts))
            if has_id_name or (is_unique and (not any(is_named) or _has_names(cells))):
                candidate_ids += cells.tolist()
        return list(dict.fromkeys(candidate_ids))


def _has_names(cells: pd.Series) -> bool:
    """Return whether a column of unique cells may contain ids: its name says so, or they are codes such as R12."""
    if _ID_WORDS.intersection(split_words(cells.name)):
        return True
    are_codes = all(re.search(r"\d", cell) and parse_quantity(cell) is None for cell in cells[:10])
    return are_codes and not is_annotation_name(cells.name)


class JoinedMetadata(NamedTuple):
    """Sample metadata in the order of the samples."""

    frame: pd.DataFrame  # One row per sample, which is blank if the file does not list the sample.
    column_errors: dict[str, str]  # By column name, the reason why a column cannot be used.
    diagnostics: list[Diagnostic]
    id_column: str | None
    line_by_id: dict[str, int]


class _IdMatchRank(NamedTuple):
    """The criteria for the column of sample ids, in order of precedence."""

    matches_majority: bool
    barcode_length: int
    match_count: int
    normal_tissue_count: int
    has_sample_id_name: bool
    has_id_name: bool


class _IdMatch(NamedTuple):
    """The result of matching the samples against one column of the metadata."""

    cells: pd.Series
    rows: IndexArray  # The row of each sample, or -1.
    normal_tissue_mask: BoolArray  # The TCGA samples of normal tissue that have only their patient's row.
    rank: _IdMatchRank


def join_metadata(
    table: MetadataTable, sample_ids: list[str], expression_path: InputPath, outcome_names: Sequence[str] = ()
) -> JoinedMetadata:
    """Left-join `table` to the samples of an expression file, on the column that best matches `sample_ids`.

    The `outcome_names` of a TCGA patient describe their tumor, so they are blank for normal tissue beside tumors.
    """
    if table.is_positional:
        if len(table.frame) != len(sample_ids):
            raise InputError(
                f"{table.path} has {len(table.frame)} labels, but {expression_path} has {len(sample_ids)} samples."
            )
        message = f"{table.path} has no ids, so its labels follow the order of the samples in {expression_path}."
        return JoinedMetadata(
            table.frame, {}, [make_info("metadata_joined_by_position", message)], id_column=None, line_by_id={}
        )

    id_cells, rows, normal_tissue_mask, _ = _select_id_column(table, sample_ids, expression_path)
    metadata_ids = id_cells.tolist()
    id_pairs = [(sample_id, metadata_ids[row]) for sample_id, row in zip(sample_ids, rows, strict=True) if row >= 0]
    matched_ids = [metadata_id for _, metadata_id in id_pairs]
    frame, column_errors = _merge_duplicate_rows(table, id_cells, matched_ids)
    frame = frame.iloc[rows].reset_index(drop=True)
    frame.loc[rows < 0] = ""

    diagnostics = list(table.diagnostics)
    outcome_mask = frame.columns.map(normalize_name).isin(list(map(normalize_name, outcome_names)))
    if normal_tissue_mask.any() and outcome_mask.any() and not all(map(is_tcga_normal, sample_ids)):
        frame.loc[normal_tissue_mask, outcome_mask] = ""
        normal_ids = [sample_ids[index] for index in np.flatnonzero(normal_tissue_mask)]
        message = (
            f"Samples of normal tissue do not get their patient's {format_items(frame.columns[outcome_mask])}, and so "
            f"are unlabeled: {format_items(normal_ids, 3)}. To label one, give it a row of its own in {table.path}."
        )
        diagnostics.append(make_info("normal_tissue_unlabeled", message, count=len(normal_ids)))
    if inexact := [f"{sample_id} = {metadata_id}" for sample_id, metadata_id in id_pairs if sample_id != metadata_id]:
        message = f"Sample ids that {expression_path} and {table.path} spell differently: {format_items(inexact, 3)}."
        diagnostics.append(make_info("inexact_sample_ids", message, count=len(inexact)))
    if unlabeled := [sample_ids[index] for index in np.flatnonzero(rows < 0)]:
        message = (
            f"Samples of {expression_path} that are not in {table.path}, and so unlabeled: {format_items(unlabeled)}."
        )
        diagnostics.append(make_info("samples_without_metadata", message, count=len(unlabeled)))
    if unmatched := id_cells[~id_cells.isin([*matched_ids, ""])].unique().tolist():
        message = (
            f"Samples of {table.path} that are not in {expression_path}, and so excluded: {format_items(unmatched)}."
        )
        diagnostics.append(make_info(UNMATCHED_METADATA_CODE, message, count=len(unmatched)))
    first_lines = id_cells.drop_duplicates()
    line_by_metadata_id = dict(zip(first_lines, first_lines.index, strict=True))
    line_by_id = {sample_id: line_by_metadata_id[metadata_id] for sample_id, metadata_id in id_pairs}
    return JoinedMetadata(frame, column_errors, diagnostics, id_column=id_cells.name, line_by_id=line_by_id)


def add_tcga_patients(metadata: pd.DataFrame, sample_ids: Sequence[str]) -> pd.DataFrame:
    """Complete or add the column `patient` from TCGA barcodes, so that a patient's samples stay in one fold."""
    if not get_tcga_patient(sample_ids[0]) and not get_tcga_patient(sample_ids[-1]):
        return metadata
    barcodes = pd.Series([get_tcga_patient(sample_id) for sample_id in sample_ids], dtype=object)
    if not barcodes[barcodes != ""].duplicated().any():
        return metadata
    is_patient_column = [simplify_column_name(name) in ("patient", "patientid") for name in metadata.columns]
    if not any(is_patient_column):
        return metadata.assign(patient=barcodes)
    index = is_patient_column.index(True)
    cells = metadata.iloc[:, index]
    patient_ids = cells.mask(cells == "").groupby(barcodes.mask(barcodes == "")).transform("first")
    metadata = metadata.copy()
    metadata.isetitem(index, cells.mask(cells == "", patient_ids.fillna(barcodes)))
    return metadata


def _select_id_column(table: MetadataTable, sample_ids: list[str], expression_path: InputPath) -> _IdMatch:
    """Select the column that matches the samples best. Raise if none does, or if two disagree and rank equally."""
    matches = [_match_id_column(cells, sample_ids) for _, cells in table.frame.items()]
    if not any(match.rank.match_count for match in matches):
        matches += [_match_id_column(cells, sample_ids) for cells in _find_compound_ids(table.frame, sample_ids)]
    best = max(matches, key=lambda match: match.rank)
    if np.all(best.rows < 0):
        example = next((match.cells for match in matches if is_id_name(match.cells.name)), matches[0].cells)
        raise InputError(
            f"No column of {table.path} contains the sample ids of {expression_path}. The samples are "
            f"{format_items(sample_ids, 3)}; the metadata column {example.name!r} has {format_items(example, 3)}."
        )
    for match in matches:
        if match.rank == best.rank and not np.array_equal(match.rows, best.rows):
            raise InputError(
                f"{table.path}: the columns {best.cells.name!r} and {match.cells.name!r} both contain sample ids of "
                f"{expression_path}, in different rows. Name the correct one 'sample'."
            )
    return best


def _find_compound_ids(frame: pd.DataFrame, sample_ids: list[str]) -> list[pd.Series]:
    """Join each pair of columns that together name samples, as a run and its channel do, with an underscore."""
    if frame.shape[1] > _MAX_PAIRED_COLUMNS:
        return []
    keys = set(map(normalize_name, sample_ids))
    prefixes = {key.rpartition("_")[0] for key in keys}
    compound_columns = []
    for first, second in permutations((cells for _, cells in frame.items()), 2):
        if not any(key.endswith(f"_{normalize_name(second.iloc[0])}") for key in keys):
            continue
        stems = first.map(lambda cell: cell if normalize_name(cell) in prefixes else strip_file_suffix(cell))
        cells = (stems + "_" + second).rename(f"{first.name}_{second.name}")
        if cells.map(normalize_name).isin(keys).any():
            compound_columns.append(cells)
    return compound_columns


def _match_id_column(cells: pd.Series, sample_ids: list[str]) -> _IdMatch:
    row_by_id = {cell: row for row, cell in enumerate(cells.tolist()) if cell}
    id_rows = np.array([*row_by_id.values(), -1], dtype=np.intp)  # The index -1, for no match, selects the row -1.
    rows = id_rows[match_samples(sample_ids, list(row_by_id))]
    match_count = int(np.sum(rows >= 0))
    normal_tissue_mask = np.zeros(len(rows), dtype=bool)
    if any(map(normalize_tcga_barcode, list(row_by_id)[:100])):
        row_by_barcode = {normalize_tcga_barcode(cell): row for cell, row in row_by_id.items()}
        for index, sample_id in enumerate(sample_ids):
            if rows[index] < 0 and is_tcga_normal(sample_id):
                rows[index] = row_by_barcode.get(get_tcga_patient(sample_id), -1)
                normal_tissue_mask[index] = rows[index] >= 0
    rank = _IdMatchRank(
        # If the ids are 1, 2, 3, a column of row numbers matches too, and may even match more of them.
        matches_majority=match_count > len(sample_ids) / 2 and not is_row_number_column(cells),
        # A sample barcode is more specific than a patient barcode, although that matches more samples.
        barcode_length=len(normalize_tcga_barcode(cells.iloc[rows.max()])) if match_count else 0,
        match_count=match_count,
        normal_tissue_count=int(normal_tissue_mask.sum()),
        has_sample_id_name=is_sample_id_name(cells.name),
        has_id_name=bool(cells.name) and is_id_name(cells.name),
    )
    return _IdMatch(cells=cells, rows=rows, normal_tissue_mask=normal_tissue_mask, rank=rank)


def _merge_duplicate_rows(
    table: MetadataTable, id_cells: pd.Series, matched_ids: list[str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Give all rows of one sample its first non-missing value in each column.

    Also returns an error message for each column with conflicting values, which is raised only if the column is used.
    The conflicting values become blank.
    """
    frame = table.frame.copy()
    column_errors: dict[str, str] = {}
    is_duplicate = (id_cells.isin(matched_ids) & id_cells.duplicated(keep=False)).to_numpy()
    if not is_duplicate.any():
        return frame, column_errors
    duplicate_ids = id_cells[is_duplicate]
    for column_index, (name, cells) in enumerate(table.frame[is_duplicate].items()):
        first_values: dict[str, str] = {}
        first_lines: dict[str, int] = {}
        conflicting_ids = set()
        for line_number, sample_id, cell in zip(cells.index, duplicate_ids, cells, strict=True):
            if is_missing_label(cell):
                continue
            first_value = first_values.setdefault(sample_id, cell)
            first_line = first_lines.setdefault(sample_id, line_number)
            if get_label_key(first_value) != get_label_key(cell):
                conflicting_ids.add(sample_id)
                message = (
                    f"{table.path}, lines {first_line}, {line_number}: the sample {sample_id!r} has several rows, with "
                    f"{first_value!r} and {cell!r} for {name!r}. Keep the correct one."
                )
                column_errors.setdefault(name, message)
        first_values |= dict.fromkeys(conflicting_ids, "")
        frame.iloc[is_duplicate, column_index] = [first_values.get(sample_id, "") for sample_id in duplicate_ids]
    return frame, column_errors


def get_source(dataset: Dataset) -> DatasetSource:
    """Return the provenance of a dataset that was read from files."""
    assert dataset.source is not None
    return dataset.source


def add_diagnostics(dataset: Dataset, diagnostics: Iterable[Diagnostic]) -> Dataset:
    """Return a copy of `dataset` with `diagnostics` appended to those of its source."""
    source = get_source(dataset)
    return replace(dataset, source=replace(source, diagnostics=[*source.diagnostics, *diagnostics]))


def replace_columns(dataset: Dataset, columns: Mapping[str, Sequence[str | None]]) -> Dataset:
    """Add `columns` to the metadata, in place of any whose names differ from theirs only in spelling."""
    replaced_keys = {normalize_name(name) for name in columns}
    is_kept = [normalize_name(name) not in replaced_keys for name in dataset.metadata.columns]
    text_columns = {name: [cell or "" for cell in cells] for name, cells in columns.items()}
    return replace(dataset, metadata=dataset.metadata.loc[:, is_kept].assign(**text_columns))


def get_column_names(dataset: Dataset) -> list[str]:
    """Return the names of the metadata columns, except for blank ones."""
    return [name for name in dataset.metadata.columns if name]


def has_column(dataset: Dataset, name: str) -> bool:
    """Return whether the metadata have the column `name`, ignoring letter case and whitespace."""
    return normalize_name(name) in map(normalize_name, get_column_names(dataset))


def parse_column(dataset: Dataset, name: str) -> list[str | None]:
    """Return the metadata column `name`, with normalized labels, and None for missing values."""
    source = get_source(dataset)
    cells = _get_column_cells(dataset, name)
    if cells.name in source.column_errors:
        raise InputError(source.column_errors[cells.name])
    try:
        located_cells = SampleCells(cells, dataset.get_sample_ids(), source.line_numbers.get(cells.name))
        labels = cast("list[str | None]", normalize_labels(located_cells, source.known_levels.get(name, ())))
    except InputError as error:
        raise InputError(f"{source.metadata_path}, column {name!r}: {error}") from error

    if error_rows := find_rows(labels, _EXCEL_ERRORS):
        raise InputError(
            f"{source.metadata_path}: {name!r} has {format_sample_cells(labels, error_rows)}. That is a spreadsheet "
            "error. Correct it, or leave it blank."
        )
    return labels


def report_placeholders(dataset: Dataset, names: Sequence[str]) -> list[Diagnostic]:
    """Report the non-blank cells of the columns `names` that are read as missing values."""
    diagnostics = []
    for name in names:
        try:
            is_missing = [label is None for label in parse_column(dataset, name)]
        except InputError:  # The error is raised again where the column is used.
            continue
        column = _get_column_cells(dataset, name)
        cells = SampleCells(column, dataset.get_sample_ids(), get_source(dataset).line_numbers.get(column.name))
        rows = np.flatnonzero(is_missing & ~column.isin(["", "nan"]).to_numpy()).tolist()
        if rows:
            message = (
                f"{get_source(dataset).metadata_path}: {format_count(len(rows), 'sample', 'has', 'have')} no {name!r}, "
                f"as {format_items(column.iloc[rows].unique())} is read as a missing value: "
                f"{format_sample_cells(cells, rows)}."
            )
            diagnostics.append(make_info("missing_value_placeholders", message, column=name, count=len(rows)))
    return diagnostics


def _get_column_cells(dataset: Dataset, name: str) -> pd.Series:
    """Return the raw column `name`. Letter case and whitespace are ignored unless a column matches exactly."""
    path = get_source(dataset).metadata_path
    header = list(dataset.metadata.columns)
    indices = [index for index, column_name in enumerate(header) if column_name == name]
    if not indices:
        key = normalize_name(name)
        indices = [index for index, column_name in enumerate(header) if normalize_name(column_name) == key]
    if len(indices) == 1:
        return dataset.metadata.iloc[:, indices[0]]
    if indices:
        matches = format_items(header[index] for index in indices)
        raise InputError(f"{path}: several columns match {name!r}: {matches}. Give them different names.")

    if name in (dataset.views[0].genes or ()):
        raise InputError(
            f"{path}: {name!r} is a numeric column among the expression values, so it was read as a gene. "
            "Move it to a sample metadata file, and pass that with --samples."
        )
    column_names = get_column_names(dataset)
    if not column_names:
        raise InputError(f"{path} has no column {name!r}. Pass a sample metadata file with --samples.")
    name_by_key = {normalize_name(column_name): column_name for column_name in column_names}
    if suggestions := [name_by_key[key] for key in difflib.get_close_matches(normalize_name(name), name_by_key)]:
        raise InputError(f"{path} has no column {name!r}. Did you mean {format_items(suggestions)}?")
    raise InputError(f"{path} has no column {name!r}. Its columns are {format_items(column_names, 20)}.")
