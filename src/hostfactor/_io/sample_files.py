"""Reading of the expression files of a command: one table, or files of one sample each in a directory or archive."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from hostfactor._arrays import IndexArray
from hostfactor._data.name_matching import find_duplicates
from hostfactor._data.sample_ids import (
    PER_SAMPLE_FILE_SUFFIXES,
    derive_sample_name,
    match_samples,
    strip_compression_suffix,
)
from hostfactor._diagnostics import make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.column_names import KnownNames
from hostfactor._io.files import InputPath, list_contained_files, select_layer
from hostfactor._io.formats import read_expression_file
from hostfactor._io.orientation import find_default_id_column
from hostfactor._io.parsing import RawTable
from hostfactor._io.quantity_grid import are_quantity_names, make_quantity_choice_error
from hostfactor._preprocessing.ct_detection import detect_ct_scale


class MultiSampleFileError(InputError):
    """One of several expression files contains more than one sample."""


_AUXILIARY_FILE_PATTERN = re.compile(
    r"(readme|manifest|filelist|licen[cs]e|md5(?!\d)).*|.*\.(summary|log|json|md)", re.IGNORECASE
)
# This many files per suffix are parsed to determine which files in a directory contain one sample each.
_MAX_PROBED_FILES = 3


def read_expression_files(
    paths: Sequence[Path], known: KnownNames, layer: str | None, excluded_paths: Collection[Path], max_loaded_bytes: int
) -> RawTable:
    """Read one table, or stack files that contain one sample each. `paths` may include directories and archives.

    `excluded_paths` are the other inputs of the command, which may be in the same directory.
    """
    files = [file for path in paths for file in _find_expression_files(path, known, excluded_paths)]
    if len(files) == 1:
        return read_expression_file(files[0], known, layer, max_loaded_bytes)

    first_table = _read_single_sample(files[0], known, layer)
    gene_text = first_table.text_columns
    suffixes = first_table.sample_suffixes or [""]
    values = np.zeros((len(files), len(suffixes), len(gene_text)), dtype=np.float32)
    id_column = find_default_id_column(first_table)
    genes = _get_row_ids(first_table)
    column_names = []
    undetected_ct_count = 0
    for index, file in enumerate(files):
        table = first_table if index == 0 else _read_single_sample(file, known, layer)
        if (table.scale, table.sample_suffixes) != (first_table.scale, first_table.sample_suffixes):
            raise InputError(f"{file} and {first_table.path} come from different tools, or have different quantities.")
        if table.omits_undetected and not find_duplicates(list(_get_row_ids(table))):
            new_rows = table.text_columns[~pd.Index(_get_row_ids(table)).isin(genes)]
            gene_text = pd.concat([gene_text, new_rows]).fillna("")
            genes = gene_text.iloc[:, id_column].to_numpy()
            values = np.pad(values, ((0, 0), (0, 0), (0, len(new_rows)))) if len(new_rows) else values
            values[index][:, pd.Index(genes).get_indexer(_get_row_ids(table))] = table.values.T
        else:
            values[index] = table.values[_match_gene_rows(table, genes, first_table.path)].T
        column_names.append(table.column_names[0].removesuffix(suffixes[0]))
        undetected_ct_count += table.undetected_ct_count
    sample_ids = _select_sample_ids(files, column_names, suffixes, known)
    description = "one sample" if len(suffixes) == 1 else f"{len(suffixes)} samples"
    message = f"{len(files):,} files were read as {description} each: {format_items(sample_ids, 3)}."
    return replace(
        first_table,
        path=paths[0] if len(paths) == 1 else Path(f"{paths[0]} and {len(paths) - 1:,} more"),
        values=values.reshape(len(sample_ids), -1).T,
        column_names=sample_ids,
        text_columns=gene_text,
        genes_in="rows",
        sample_metadata=None,
        scale=first_table.scale or detect_ct_scale(column_names[0]),
        undetected_ct_count=undetected_ct_count,
        diagnostics=[make_info("per_sample_files", message, count=len(files)), *first_table.diagnostics],
    )


def _find_expression_files(path: Path, known: KnownNames, excluded_paths: Collection[Path]) -> list[InputPath]:
    """Return `path`, or the expression files in it if it is a directory or archive.

    A pipeline's output directory also contains logs and other files. The expression files are those with a known
    suffix, or else those with the most frequent suffix that can be read as one sample each.
    """
    contained_files = list_contained_files(path)
    if contained_files is None:
        return [path]
    excluded = {excluded_path.resolve() for excluded_path in excluded_paths}
    files = [
        file for file in contained_files if not _is_auxiliary(file, known) and Path(str(file)).resolve() not in excluded
    ]
    if len(files) == 1:
        return files
    for suffix in (*PER_SAMPLE_FILE_SUFFIXES, ".mtx"):
        if matches := [file for file in files if _has_suffix(file, suffix)]:
            return matches

    files_by_suffix: dict[str, list[InputPath]] = defaultdict(list)
    for file in files:
        files_by_suffix[Path(strip_compression_suffix(file.name)).suffix.lower()].append(file)
    for candidates in sorted(files_by_suffix.values(), key=len, reverse=True):
        for file in candidates[:_MAX_PROBED_FILES]:
            with suppress(InputError):
                table = read_expression_file(file, known, layer=None)
                if _has_one_sample(table) or are_quantity_names(table.column_names):
                    return candidates
    contents = f"It contains {format_items(file.name for file in files)}" if files else "It is empty"
    raise InputError(
        f"{path} is a directory or an archive without files of one sample each. {contents}. Pass one table."
    )


def _is_auxiliary(file: InputPath, known: KnownNames) -> bool:
    """Return whether `file` is named as documentation, a log or checksums, and not as the output of a sample MD5."""
    if not _AUXILIARY_FILE_PATTERN.fullmatch(file.name):
        return False
    has_tool_suffix = any(_has_suffix(file, suffix) for suffix in PER_SAMPLE_FILE_SUFFIXES)
    return not has_tool_suffix and derive_sample_name(file) not in known.sample_ids


def _has_suffix(file: InputPath, suffix: str) -> bool:
    return strip_compression_suffix(file.name).lower().endswith(suffix.lower())


def _read_single_sample(path: InputPath, known: KnownNames, layer: str | None) -> RawTable:
    """Read a file of one sample, or of one multiplexed lane. `layer` selects among columns such as Area and Height."""
    table = read_expression_file(path, known, layer)
    if not table.genes_in and (are_quantity_names(table.column_names) or layer in table.column_names):
        if layer is None:
            raise make_quantity_choice_error(path, table.column_names)
        name = select_layer(path, table.column_names, layer)
        values = table.values[:, [table.column_names.index(name)]]
        table = replace(table, values=values, column_names=[name], pending_layer=None)
    if not _has_one_sample(table):
        raise MultiSampleFileError(
            f"{path} has {len(table.column_names):,} columns of values ({format_items(table.column_names, 3)}). Here, "
            "several expression files must contain one sample each."
        )
    return table


def _has_one_sample(table: RawTable) -> bool:
    has_one_lane = len(table.column_names) == max(len(table.sample_suffixes), 1)
    return has_one_lane and table.genes_in != "columns" and isinstance(table.values, np.ndarray)


def _get_row_ids(table: RawTable) -> np.ndarray:
    return table.text_columns.iloc[:, find_default_id_column(table)].to_numpy()


def _match_gene_rows(table: RawTable, expected_genes: np.ndarray, reference_path: InputPath) -> slice | IndexArray:
    """Return the row of `table` for each of `expected_genes`, which are those of the file `reference_path`."""
    genes = _get_row_ids(table)
    if np.array_equal(expected_genes, genes):
        return slice(None)
    if len(genes) == len(expected_genes) == len(set(genes)) and set(genes) == set(expected_genes):
        return pd.Index(genes).get_indexer(expected_genes)
    differences = sorted(set(genes) ^ set(expected_genes))
    differences = differences or find_duplicates(list(genes)) or find_duplicates(list(expected_genes))
    raise InputError(
        f"{table.path} has {len(genes):,} genes and {reference_path} has {len(expected_genes):,}; they differ in "
        f"{format_items(differences, 3)}. One may be truncated, or counted against another annotation."
    )


def _select_sample_ids(
    files: list[InputPath], column_names: list[str], suffixes: list[str], known: KnownNames
) -> list[str]:
    """Select as ids the column, file or directory names: the unique ones that match the most known samples.

    Each name is repeated with every one of `suffixes`.
    """
    file_names = [derive_sample_name(file) for file in files]
    candidates = [column_names, file_names]
    ancestors = [Path(str(file)).absolute().parents for file in files]
    for directories in zip(*ancestors, strict=False):
        candidates.append([directory.name for directory in directories])
    unique_candidates = [names for names in candidates if not find_duplicates(names)]
    if not unique_candidates:
        duplicate = find_duplicates(file_names)[0]
        duplicate_files = [file for file, name in zip(files, file_names, strict=True) if name == duplicate]
        raise InputError(
            f"The sample {duplicate!r} has several files: {format_items(duplicate_files, 3)}. Pass one file per sample."
        )
    id_lists = [[name + suffix for name in names for suffix in suffixes] for names in unique_candidates]
    return max(id_lists, key=lambda names: int(np.sum(match_samples(names, known.sample_ids) >= 0)))
