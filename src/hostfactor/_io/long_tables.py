"""Pivoting of long tables, which have one row per sample and gene."""

from dataclasses import replace

import numpy as np
import pandas as pd

from hostfactor._arrays import IndexArray
from hostfactor._data.sample_ids import match_samples
from hostfactor._diagnostics import make_info
from hostfactor._errors import InputError
from hostfactor._io.column_names import KnownNames
from hostfactor._io.limits import check_array_size
from hostfactor._io.parsing import RawTable
from hostfactor._preprocessing.ct_detection import detect_ct_scale


def find_crossed_column(text: pd.DataFrame, id_column: int) -> int | None:
    """Return a column that forms a nearly complete grid of unique pairs with the ids, as in a long table."""
    if text.shape[1] < 2:
        return None
    ids = text.iloc[:, id_column]
    unique_id_count = ids.nunique()
    if unique_id_count > len(ids) / 2:
        return None
    for index, (_, cells) in enumerate(text.items()):
        grid_size = unique_id_count * cells.nunique()
        if len(ids) <= grid_size <= 2 * len(ids) and len(set(zip(ids, cells, strict=True))) == len(ids):
            return index
    return None


def pivot_by_known_samples(table: RawTable, known: KnownNames) -> RawTable:
    """Pivot a long table with unknown column names, if it has one numeric column and one with the known samples."""
    if table.genes_in or len(table.column_names) != 1 or not known.sample_ids:
        return table
    text = table.text_columns
    for sample_column, (name, cells) in enumerate(text.items()):
        gene_column = find_crossed_column(text, sample_column)
        if gene_column is None or np.mean(match_samples(cells.unique().tolist(), known.sample_ids) >= 0) <= 1 / 2:
            continue
        message = f"{table.path} is a long table of the samples {name!r} and the genes {text.columns[gene_column]!r}."
        table = table.add_diagnostic(make_info("layout_detected", message, layout="a long table"))
        table = replace(table, genes_in="rows", scale=detect_ct_scale(table.column_names[0]))
        return pivot_long_table(table, [gene_column], sample_column)
    return table


def pivot_long_table(table: RawTable, gene_columns: list[int], sample_column: int) -> RawTable:
    """Pivot a table with one row per sample and gene to genes x samples.

    The text columns that are constant within each gene become gene annotations, and those that are constant within
    each sample become sample metadata.
    """
    text = table.text_columns
    column_codes = [pd.factorize(cells)[0] for _, cells in text.items()]
    gene_keys = pd.DataFrame({column: column_codes[column] for column in gene_columns})
    gene_codes = gene_keys.groupby(gene_columns, sort=False).ngroup().to_numpy()
    sample_codes = column_codes[sample_column]
    gene_rows, gene_annotation_columns = _find_group_constants(gene_codes, column_codes)
    sample_rows, metadata_columns = _find_group_constants(sample_codes, column_codes)
    sample_ids = text.iloc[:, sample_column]
    if "" in sample_ids.iloc[sample_rows].to_numpy():
        raise InputError(f"{table.path}, line {sample_ids.index[sample_ids == ''][0]}: the sample has no id.")

    description = f"its table of {len(gene_rows):,} features x {len(sample_rows):,} samples"
    check_array_size(table.path, description, 4 * len(gene_rows) * len(sample_rows))
    if len(sample_rows) == len(text) and len(gene_rows) > 1:
        gene_column_name = text.columns[gene_columns[0]]
        raise InputError(
            f"{table.path} has the column names of a long table, with the genes in {gene_column_name!r}, but only one "
            f"row per sample. If the genes are its columns, rename the column {gene_column_name!r}."
        )
    values = np.full((len(gene_rows), len(sample_rows)), np.nan, dtype=np.float32)
    observed_rows = np.flatnonzero(~np.isnan(table.values[:, 0]))
    observed_values = table.values[observed_rows, 0]
    coordinates = (gene_codes[observed_rows], sample_codes[observed_rows])
    values[coordinates] = observed_values
    conflicting_rows = observed_rows[values[coordinates] != observed_values]
    if len(conflicting_rows):
        row = conflicting_rows[0]
        is_replicate = (gene_codes == gene_codes[row]) & (sample_codes == sample_codes[row])
        line_numbers = ", ".join(map(str, text.index[is_replicate][:5]))
        raise InputError(
            f"{table.path}, lines {line_numbers}: the sample {sample_ids.iloc[row]!r} has several values for "
            f"{text.iloc[row, gene_columns[0]]!r}. Keep one or their mean, or give each replicate a unique id."
        )
    return replace(
        table,
        values=values,
        text_rows={},
        column_names=sample_ids.iloc[sample_rows].tolist(),
        text_columns=text.iloc[gene_rows, gene_annotation_columns],
        id_column=gene_annotation_columns.index(gene_columns[0]),
        sample_metadata=text.iloc[sample_rows, metadata_columns],
    )


def _find_group_constants(group_codes: IndexArray, column_codes: list[IndexArray]) -> tuple[IndexArray, list[int]]:
    """Return the first row of each group, and the indices of the columns that are constant within every group."""
    _, first_rows = np.unique(group_codes, return_index=True)
    constant_columns = [
        index for index, codes in enumerate(column_codes) if np.array_equal(codes[first_rows][group_codes], codes)
    ]
    return first_rows, constant_columns
