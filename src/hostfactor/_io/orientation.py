"""Detection of the id column of a table, of the axis that has the genes, and of unrecognized annotation columns."""

import re
from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.gene_ids import match_genes
from hostfactor._data.sample_ids import match_samples
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.column_names import (
    KnownNames,
    is_annotation_name,
    is_gene_id_name,
    is_id_name,
    is_row_number_column,
    is_sample_id_name,
    is_unnamed_integer_column,
)
from hostfactor._io.feature_ids import find_site_columns
from hostfactor._io.long_tables import find_crossed_column
from hostfactor._io.parsing import Axis, RawTable
from hostfactor._io.quantity_grid import match_affixed_samples
from hostfactor._preprocessing.quality_control import MIN_GENES_FOR_DETECTION

type Matcher = Callable[[Sequence[str], Sequence[str]], IndexArray]

# A list of names is classified from this many of them.
_MAX_INSPECTED_NAMES = 2000
# Samples are compared on at most this many genes.
_MAX_COMPARED_GENES = 500

_GENE_NAME_PATTERN = re.compile(
    r"ENS[A-Z]*[GT]\d{6,}.*|.+_at|ILMN_\d+|A_\d\d_P\d+|[NX][MR]_\d+.*|LOC\d{5,}|LINC\d{5}|C\d+orf\d+"
    r"|SLC\d+A\d+|ZNF\d+|TMEM\d+|RP[LS]\d+|HLA-[A-Z]+\d?|ACTB|GAPDH|TP53",
    re.IGNORECASE,
)
_SAMPLE_NAME_PATTERN = re.compile(
    r"GSM\d+.*|[SED]R[RXS]\d+.*|TCGA[-.].+|GTEX[-.].+|.+\.(bam|cel)|(sample|patient).?\d+", re.IGNORECASE
)
_NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_AVERAGE_NAME_PATTERN = re.compile(r"(?<![^\W_])(mean|avg|average|median)(?![^\W_])", re.IGNORECASE)
# These words also occur in sample names, such as SD_rat1 and total_RNA, so they count only beside an average. After a
# number, "min" is a unit of time.
_OTHER_SUMMARY_NAME_PATTERN = re.compile(
    r"(?<![^\W_])(sd|stdev|sem|var|(?<!\d[\W_])min|max|sum|total)(?![^\W_])", re.IGNORECASE
)


class Orientation(NamedTuple):
    """The result of orientation detection."""

    id_column: int  # An index into `RawTable.text_columns`.
    genes_in: Axis
    diagnostics: list[Diagnostic]  # Not empty if the axis was inferred by a heuristic.


class _IdColumnRank(NamedTuple):
    """The criteria for the default id column, in order of precedence."""

    is_not_empty: bool
    is_diverse_candidate: bool
    is_first_or_named_candidate: bool
    is_candidate: bool


def detect_orientation(table: RawTable, known: KnownNames, genes_in: Axis | None) -> Orientation:
    """Detect the id column and the gene axis, from the format, `genes_in`, the known names or else heuristics."""
    if table.genes_in:
        if genes_in not in (None, table.genes_in):
            raise InputError(f"{table.path}: this format has its genes in {table.genes_in}. Omit --genes-in.")
        known_genes = known.genes if table.genes_in == "rows" else ()
        id_column, matched_axis = _match_known_names(table, KnownNames(genes=known_genes))
        if matched_axis != "rows":
            id_column = find_default_id_column(table)
        return Orientation(id_column, table.genes_in, [])

    id_column, matched_axis = _match_known_names(table, known)
    _check_has_names(table, id_column, known, is_axis_declared=genes_in is not None)
    _check_not_long_form(table, id_column)
    if axis := genes_in or matched_axis:
        return Orientation(id_column, axis, [])
    axis, reason = _infer_gene_axis(table, id_column)
    other_axis = "columns" if axis == "rows" else "rows"
    message = f"{table.path}: read with genes in {axis}, as {reason}. If not, use --genes-in {other_axis}."
    return Orientation(id_column, axis, [make_info("orientation_inferred", message, genes_in=axis)])


def _match_known_names(table: RawTable, known: KnownNames) -> tuple[int, Axis | None]:
    """Return the id column and the gene axis that agree best with the known genes and samples, if either does."""
    columns = [cells.tolist() for _, cells in table.text_columns.items()]
    default_column = find_default_id_column(table)
    # Exact matching is tried first, because it is much faster.
    for gene_matcher, sample_matcher in ((None, None), (match_genes, match_samples), (None, match_affixed_samples)):
        gene_overlaps = [_compute_jaccard_index(known.genes, cells, gene_matcher) for cells in columns]
        sample_overlaps = [_compute_jaccard_index(known.sample_ids, cells, sample_matcher) for cells in columns]
        rows_score = max(gene_overlaps) + _compute_jaccard_index(known.sample_ids, table.column_names, sample_matcher)
        columns_score = max(sample_overlaps) + _compute_jaccard_index(known.genes, table.column_names, gene_matcher)
        if rows_score == columns_score:
            continue
        axis: Axis = "rows" if rows_score > columns_score else "columns"
        overlaps = gene_overlaps if axis == "rows" else sample_overlaps
        # Another column replaces the default one only if it matches the known names far better.
        if max(overlaps) > 2 * overlaps[default_column]:
            return int(np.argmax(overlaps)), axis
        return default_column, axis
    return default_column, None


def _compute_jaccard_index(known_names: Sequence[str], names: list[str], matcher: Matcher | None) -> float:
    """Return the size of the intersection over that of the union, with exact matching if `matcher` is None.

    The intersection alone would not do, since the samples 1 to 20 are also among the genes 1 to 700.
    """
    if len(known_names) == 0:
        return 0.0
    unique_names = set(names)
    if matcher is None:
        match_count = len(unique_names.intersection(known_names))
    else:
        match_count = int(np.sum(matcher(known_names, list(unique_names)) >= 0))
    return match_count / (len(known_names) + len(unique_names) - match_count)


def find_default_id_column(table: RawTable) -> int:
    """Return the first text column or, if that contains row numbers or classes, one named as ids or else the next."""
    if table.id_column is not None:
        return table.id_column
    columns = [cells for _, cells in table.text_columns.items()]
    if len(columns) <= 1:
        return 0
    is_named = [is_id_name(cells.name) and not is_unnamed_integer_column(cells) and any(cells) for cells in columns]
    has_complete_named_ids = any(
        is_named[index] and not cells.isin(["", "NA"]).any() for index, cells in enumerate(columns)
    )
    ranks = []
    for index, cells in enumerate(columns):
        # The row numbers of a sorted table look like Entrez ids. A complete named column is valid in both cases.
        is_row_number = is_row_number_column(cells) or (is_unnamed_integer_column(cells) and has_complete_named_ids)
        is_candidate = not is_row_number and not is_annotation_name(cells.name)
        inspected_cells = cells.iloc[:_MAX_INSPECTED_NAMES]
        is_diverse = is_named[index] or inspected_cells.nunique() > len(inspected_cells) / 2
        rank = _IdColumnRank(
            is_not_empty=any(cells),
            is_diverse_candidate=is_candidate and is_diverse,
            is_first_or_named_candidate=is_candidate and (index == 0 or is_named[index]),
            is_candidate=is_candidate,
        )
        ranks.append(rank)
    return ranks.index(max(ranks))


def _check_has_names(table: RawTable, id_column: int, known: KnownNames, *, is_axis_declared: bool) -> None:
    """Raise if the table has no ids, or if its first row or id column contains values instead of names."""
    ids = table.text_columns.iloc[:, id_column]
    if not any(ids):
        raise InputError(f"{table.path}: the column of ids, {ids.name!r}, is empty.")
    if is_id_name(ids.name) or len(known.intersect_ids(ids.tolist())) > len(ids) / 2:
        return
    has_numbered_columns = is_axis_declared and all(map(str.isdecimal, table.column_names))
    if not has_numbered_columns and _has_only_unknown_numbers(table.column_names, known):
        first_row = format_items([ids.name, *table.column_names], 4)
        raise InputError(
            f"{table.path} seems to have no header: its first row is {first_row}. Add a row of names; if these "
            "numbers are the names, name the first column 'gene' or 'sample'."
        )
    if is_annotation_name(ids.name) or _has_only_unknown_numbers(ids.tolist(), known):
        raise InputError(
            f"{table.path} seems to have no column of ids: the column {ids.name!r} contains {format_items(ids, 3)}. "
            "Add one; if these are the ids, name the column 'gene' or 'sample'."
        )


def _has_only_unknown_numbers(names: list[str], known: KnownNames) -> bool:
    """Return whether all `names` are numbers, of which at most half are known genes or samples."""
    return all(map(_NUMBER_PATTERN.fullmatch, names)) and len(known.intersect_ids(names)) <= len(names) / 2


def _check_not_long_form(table: RawTable, id_column: int) -> None:
    """Raise if the ids and another column form a nearly complete grid of unique pairs, as in a long table."""
    names = table.text_columns.columns
    crossed_column = find_crossed_column(table.text_columns, id_column)
    if crossed_column not in (None, *find_site_columns(table.text_columns, id_column)):
        raise InputError(
            f"{table.path} seems to be in long form, with a row for each {names[id_column]!r} and "
            f"{names[crossed_column]!r}. Name its columns 'sample', 'feature' and 'value'."
        )


def _infer_gene_axis(table: RawTable, id_column: int) -> tuple[Axis, str]:
    """Infer the gene axis from the form of the names or the shape of the table, and return it with the reason."""
    ids = table.text_columns.iloc[:, id_column]
    row_score = _score_gene_names(ids.iloc[:_MAX_INSPECTED_NAMES].tolist())
    column_score = _score_gene_names(table.column_names[:_MAX_INSPECTED_NAMES])
    if abs(row_score - column_score) > 0.02:
        return "rows" if row_score > column_score else "columns", "the names suggest"

    n_rows, n_columns = table.values.shape
    longer_axis: Axis = "rows" if n_rows > n_columns else "columns"
    shorter_length, longer_length = sorted(table.values.shape)
    if is_gene_id_name(ids.name) or is_sample_id_name(ids.name):
        named_axis: Axis = "rows" if is_gene_id_name(ids.name) else "columns"
        # Some tools write "sample" in the corner cell to describe the header, and not the column below it.
        if named_axis == longer_axis or longer_length < max(1000, 5 * shorter_length):
            return named_axis, f"the id column is named {ids.name!r}"
    elif longer_length >= max(100, 3 * shorter_length):
        return longer_axis, f"that is the longer axis ({longer_length:,} against {shorter_length:,})"
    raise InputError(
        f"{table.path}: cannot determine whether the genes are the {n_rows:,} rows ({format_items(ids, 3)}) or the "
        f"{n_columns:,} columns ({format_items(table.column_names, 3)}). Specify --genes-in rows or --genes-in columns."
    )


def _score_gene_names(names: list[str]) -> float:
    """Return the fraction of `names` that look like genes, minus the fraction that look like samples."""
    gene_count = sum(1 for name in names if _GENE_NAME_PATTERN.fullmatch(name))
    sample_count = sum(1 for name in names if _SAMPLE_NAME_PATTERN.fullmatch(name))
    return (gene_count - sample_count) / len(names)


def detect_non_sample_columns(
    values: FloatArray, names: list[str], known: KnownNames, *, compare_values: bool
) -> BoolArray:
    """Return the mask of the apparent samples, the rows of `values`, that are annotations of the genes.

    Such a column is absent from the sample metadata, has a name of another form than the samples, and either is named
    as a summary statistic or, if `compare_values`, has outlying values.
    """
    name_templates = np.array([re.sub(r"\d+", "0", name) for name in names], dtype=object)
    is_listed = match_samples(names, known.sample_ids) >= 0
    if is_listed.all() or len(set(name_templates)) == 1:
        return np.zeros(len(names), dtype=bool)
    is_suspect = np.array([bool(_AVERAGE_NAME_PATTERN.search(name)) for name in names])
    if is_suspect.any():
        is_suspect |= np.array([bool(_OTHER_SUMMARY_NAME_PATTERN.search(name)) for name in names])
    if is_suspect.all():
        is_suspect[:] = False
    n_genes = values.shape[1]
    if compare_values and n_genes >= MIN_GENES_FOR_DETECTION and len(names) > 2:
        is_reference = is_listed if is_listed.sum() > 2 else ~is_suspect
        is_suspect |= detect_outlying_samples(values, is_reference)
    sample_templates = set(name_templates[is_listed | ~is_suspect])
    return is_suspect & np.array([template not in sample_templates for template in name_templates])


def detect_outlying_samples(values: FloatArray, is_reference: BoolArray) -> BoolArray:
    """Return the mask of the samples that differ from the reference samples in gene ranks or in magnitude.

    The rank correlation is used only if it is high among the reference samples, which it is not for centered genes.
    """
    gene_step = ceil(values.shape[1] / _MAX_COMPARED_GENES)
    frame = pd.DataFrame(values[:, ::gene_step].T)
    ranks = frame.rank(pct=True)
    magnitudes = frame.abs().where(frame != 0).quantile(0.9)
    with np.errstate(invalid="ignore", divide="ignore"):  # An empty sample has a correlation of NaN, and is kept.
        correlations = ranks.corrwith(ranks.loc[:, is_reference].mean(axis=1))
    reference_correlations = correlations[is_reference]
    is_uncorrelated = (reference_correlations.quantile(0.75) > 0.8) & (correlations < 0.5)
    reference_magnitude = magnitudes[is_reference & (correlations >= reference_correlations.median())].median()
    is_off_scale = np.abs(np.log10(magnitudes / reference_magnitude)) > 2
    return (is_uncorrelated | is_off_scale).to_numpy()
