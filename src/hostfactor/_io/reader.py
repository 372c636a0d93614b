"""The steps from expression files and sample metadata in any format to a `Dataset`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from hostfactor._data import storage
from hostfactor._data.dataset import Dataset
from hostfactor._data.name_matching import normalize_name
from hostfactor._diagnostics import make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.binary_formats import read_mudata_view
from hostfactor._io.column_names import KnownNames, is_statistic_name, is_unnamed_integer_column
from hostfactor._io.dataset_builder import DatasetBuilder
from hostfactor._io.feature_ids import build_site_ids
from hostfactor._io.files import check_no_layer
from hostfactor._io.formats import read_metadata_table, read_table
from hostfactor._io.metadata import MetadataTable, add_diagnostics, report_placeholders
from hostfactor._io.orientation import detect_orientation
from hostfactor._io.parsing import RawTable, is_mostly_text
from hostfactor._io.platforms import Platform, select_platform
from hostfactor._io.sample_files import read_expression_files


def read_dataset(
    expression: Path | Sequence[Path],
    samples: Path | None = None,
    *,
    known_genes: Sequence[str] = (),
    genes_in: Literal["auto", "rows", "columns"] = "auto",
    layer: str | None = None,
    platform: Path | None = None,
    candidate_platforms: Sequence[Path] = (),
    requested_columns: Sequence[str] = (),
    outcome_names: Sequence[str] = (),
    view: str | None = None,
    has_independent_samples: bool = False,
    known_levels: Mapping[str, list[Any]] | None = None,
    max_loaded_bytes: int | None = None,
) -> Dataset:
    """Read an expression file, or files of one sample each, and join the sample metadata by id.

    Parameters
    ----------
    expression : Path or sequence of Path
        Files, directories or zip archives.
    samples : Path, optional
        The sample metadata. Its ids also determine the orientation of the expression table.
    known_genes : sequence of str
        The genes of a saved model, which also determine the orientation.
    genes_in : {"auto", "rows", "columns"}
    layer : str, optional
        The matrix, quantity or taxonomic rank to read, in a file that has several.
    platform : Path, optional
        A table that maps the probes to genes.
    candidate_platforms : sequence of Path
        If `platform` is None, the one that maps the probes is applied, if any does.
    requested_columns : sequence of str
        The metadata columns that will be used. One that is among the genes is read as metadata even if it is numeric.
    outcome_names : sequence of str
        Those of `requested_columns` that are outcomes.
    view : str, optional
        The modality to read from a MuData.
    has_independent_samples : bool
        Whether each sample will be predicted on its own, so that the values of the others must not affect it.
    known_levels : mapping, optional
        By metadata column, the levels that it had when a model was trained.
    max_loaded_bytes : int, optional
        A larger matrix of an AnnData or a MuData stays on disk. The default is `storage.MAX_LOADED_BYTES`.

    Returns
    -------
    Dataset
        One float32 view, text metadata and no column roles. The diagnostics are in `source`.
    """
    if genes_in not in ("auto", "rows", "columns"):
        raise InputError(f"--genes-in must be 'auto', 'rows' or 'columns'; got {genes_in!r}.")
    paths = [Path(expression)] if isinstance(expression, Path | str) else [Path(path) for path in expression]
    metadata_table = None
    if samples is not None and Path(samples).resolve() != paths[0].resolve():
        metadata_table = read_metadata_table(Path(samples))
    platforms = [Platform(path, read_table(path)) for path in ([platform] if platform else candidate_platforms)]
    known = _collect_known_names(() if platform else known_genes, platforms, metadata_table, requested_columns)

    other_inputs = [Path(path) for path in (samples, platform, *candidate_platforms) if path]
    if max_loaded_bytes is None:
        max_loaded_bytes = storage.MAX_LOADED_BYTES
    read_files = partial(
        read_expression_files, paths, layer=layer, excluded_paths=other_inputs, max_loaded_bytes=max_loaded_bytes
    )
    table = read_files(known) if view is None else read_mudata_view(paths[0], view, layer, max_loaded_bytes)
    if 0 in table.values.shape:
        raise InputError(f"{table.path} has no rows of expression values.")

    declared_axis = None if genes_in == "auto" else genes_in
    orientation = detect_orientation(table, known, declared_axis)
    if orientation.genes_in == "columns" and (skipped_genes := _find_skipped_genes(table, known)):
        known = replace(known, genes=[*known.genes, *skipped_genes])
        del table  # This frees the first matrix before the second is read.
        table = read_files(known)
        orientation = orientation._replace(id_column=detect_orientation(table, known, "columns").id_column)
    if orientation.genes_in == "rows":
        builder = _orient_genes_in_rows(table, orientation.id_column, known)
    else:
        builder = _orient_genes_in_columns(table, orientation.id_column, known)
    builder.diagnostics = table.diagnostics + orientation.diagnostics + builder.diagnostics
    builder.mark_ct_names(table, orientation.id_column)
    if not table.genes_in:
        builder.select_quantity(known)
    builder.drop_summaries()
    builder.select_rank(known)
    check_no_layer(table.path, builder.pending_layer)
    if not table.genes_in and orientation.genes_in == "rows" and builder.values.size:
        builder.drop_non_sample_columns(known, compare_values=not has_independent_samples)
    builder.mark_undetected_cts(table.undetected_ct_count)
    builder.merge_replicate_wells(known)
    builder.validate_ids()
    builder.validate_finite()
    if selected_platform := platforms[0] if platform else select_platform(builder.genes, platforms):
        builder.map_probes(selected_platform)
    if metadata_table:
        builder.join_metadata(metadata_table, outcome_names)
        builder.drop_metadata_copies(known, requested_columns)
    dataset = builder.build_dataset(known_levels or {})
    return add_diagnostics(dataset, report_placeholders(dataset, requested_columns))


def _collect_known_names(
    genes: Sequence[str], platforms: list[Platform], metadata: MetadataTable | None, requested_columns: Sequence[str]
) -> KnownNames:
    probes = [probe for platform in platforms for probe in platform.frame.iloc[:, 0]]
    metadata_columns = {name for name in requested_columns if name.strip()}
    known = KnownNames(genes=[*probes, *genes], metadata_columns=metadata_columns)
    if metadata is None:
        return known
    return replace(_exclude_supplied_columns(known, metadata.frame), sample_ids=metadata.list_candidate_ids())


def _exclude_supplied_columns(known: KnownNames, metadata: pd.DataFrame) -> KnownNames:
    """Stop searching among the genes for the columns of `metadata`. The mutation status TP53 is not the gene TP53."""
    supplied_keys = set(map(normalize_name, metadata.columns))
    remaining_names = {name for name in known.metadata_columns if normalize_name(name) not in supplied_keys}
    return replace(known, metadata_columns=remaining_names)


def _find_skipped_genes(table: RawTable, known: KnownNames) -> list[str]:
    """Return the numeric columns of a table with genes in columns that were parsed as text, as statistics of the genes.

    The columns are parsed before the orientation is known. Among genes, "Natriuretic peptides B" is a measurement.
    """
    return [
        name
        for name, cells in table.text_columns.items()
        if is_statistic_name(name) and not known.is_sample_metadata_name(name) and not is_mostly_text(cells.tolist())
    ]


def _orient_genes_in_rows(table: RawTable, id_column: int, known: KnownNames) -> DatasetBuilder:
    """Transpose the table. Its other text columns annotate the genes, and its metadata rows annotate the samples."""
    genes = table.text_columns.iloc[:, id_column].tolist()
    gene_annotations = _extract_annotation_columns(table, id_column)
    diagnostics = []
    if (site_ids := build_site_ids(table.text_columns, id_column, known.genes)) is not None:
        gene_annotations = table.text_columns
        genes = site_ids.tolist()
        message = f"{table.path}: each row is a site, and is named by its protein and position, such as {genes[0]!r}."
        diagnostics.append(make_info("site_ids_built", message))
    if table.sample_metadata is not None:
        known = _exclude_supplied_columns(known, table.sample_metadata)
    metadata_rows = known.find_metadata_among_genes(genes) if isinstance(table.values, np.ndarray) else []
    sample_annotations = table.text_rows | {genes[row]: _format_numbers(table.values[row]) for row in metadata_rows}

    annotation_names = dict.fromkeys(filter(None, gene_annotations.columns))
    if annotation_names and not table.genes_in:
        message = (
            f"{table.path}: columns read as annotations of the genes, not as samples: "
            f"{format_items(annotation_names, 10)}."
        )
        diagnostics.append(make_info("gene_annotation_columns", message, count=len(annotation_names)))
    if sample_annotations:
        message = (
            f"{table.path}: rows read as annotations of the samples, not as genes: "
            f"{format_items(sample_annotations, 10)}."
        )
        diagnostics.append(make_info("sample_annotation_rows", message, count=len(sample_annotations)))
    builder = DatasetBuilder.from_table(
        table,
        values=table.values.T,
        sample_annotations=pd.DataFrame(sample_annotations, index=table.column_names, dtype=object),
        gene_annotations=gene_annotations.set_axis(genes),
        diagnostics=diagnostics,
    )
    builder.filter_genes(~np.isin(np.arange(len(genes)), metadata_rows))
    return builder


def _orient_genes_in_columns(table: RawTable, id_column: int, known: KnownNames) -> DatasetBuilder:
    """Keep the orientation. The other text columns annotate the samples, and the text rows annotate the genes."""
    sample_ids = table.text_columns.iloc[:, id_column]
    if "" in sample_ids.to_numpy():
        raise InputError(f"{table.path}, line {sample_ids.index[sample_ids == ''][0]}: the sample has no id.")
    known = replace(known, metadata_columns=())  # The requested columns are already among the text columns.
    metadata_columns = [] if table.genes_in else known.find_metadata_among_genes(table.column_names)
    numeric_annotations = {
        table.column_names[column]: _format_numbers(table.values[:, column]) for column in metadata_columns
    }
    numeric_frame = pd.DataFrame(numeric_annotations, index=sample_ids.index, dtype=object)
    sample_annotations = pd.concat([_extract_annotation_columns(table, id_column), numeric_frame], axis=1)

    diagnostics = []
    if annotation_names := list(filter(None, sample_annotations.columns)):
        message = (
            f"{table.path}: columns read as annotations of the samples, not as genes: "
            f"{format_items(annotation_names, 10)}."
        )
        diagnostics.append(make_info("sample_annotation_columns", message, count=len(annotation_names)))
    if table.text_rows and not table.genes_in:
        message = f"{table.path}: rows with text and no numbers were excluded: {format_items(table.text_rows)}."
        diagnostics.append(make_info("text_rows_excluded", message, count=len(table.text_rows)))
    builder = DatasetBuilder.from_table(
        table,
        values=table.values,
        sample_annotations=sample_annotations.set_axis(sample_ids.tolist()),
        gene_annotations=pd.DataFrame(table.text_rows, index=table.column_names, dtype=object),
        diagnostics=diagnostics,
    )
    if not table.genes_in:
        line_by_id = dict(zip(sample_ids, sample_ids.index, strict=True))
        builder.line_numbers = dict.fromkeys(sample_annotations.columns, line_by_id)
    builder.filter_genes(~np.isin(np.arange(len(table.column_names)), metadata_columns))
    return builder


def _extract_annotation_columns(table: RawTable, id_column: int) -> pd.DataFrame:
    """Return the text columns other than the ids. Raise for an unnamed numeric one, which is a gene or a sample."""
    annotations = table.text_columns.loc[:, np.arange(table.text_columns.shape[1]) != id_column]
    if table.genes_in:
        return annotations
    for index, (name, cells) in enumerate(annotations.items()):
        if name or is_mostly_text(cells.tolist()):
            continue
        is_row_number = index == 0 and id_column > 0 and is_unnamed_integer_column(cells)
        if not is_row_number:
            raise InputError(
                f"{table.path}: the column that starts with {format_items(cells[:3])} has no name in the header."
            )
    return annotations


def _format_numbers(numbers: np.ndarray) -> list[str]:
    return [str(number).removesuffix(".0") for number in numbers]
