"""Merging of datasets from several files: cohorts are concatenated by gene, and views are joined by sample id."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from hostfactor._arrays import IndexArray
from hostfactor._data.dataset import Dataset, DatasetSource, join_sample_ids, reindex_samples, validate_sample_coverage
from hostfactor._data.gene_ids import map_to_human_symbols
from hostfactor._data.name_matching import find_duplicates, normalize_name
from hostfactor._data.sample_ids import get_tcga_patient, match_samples
from hostfactor._data.stacking import concatenate_views
from hostfactor._data.view import View
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.metadata import (
    UNMATCHED_METADATA_CODE,
    add_diagnostics,
    add_tcga_patients,
    get_column_names,
    get_source,
    parse_column,
)
from hostfactor._preprocessing.quality_control import DataSubsample
from hostfactor._preprocessing.scale import detect_scale


def concatenate_cohorts(cohorts: Mapping[str, Dataset]) -> Dataset:
    """Concatenate the samples of several cohorts, in order.

    The genes that occur in more than half of the cohorts are kept, with missing values where a cohort lacks one.
    """
    datasets = list(cohorts.values())
    sources = [get_source(dataset) for dataset in datasets]
    diagnostics = [diagnostic for source in sources for diagnostic in source.diagnostics]
    expression_view, gene_diagnostics = _concatenate_expression_views(datasets)
    diagnostics += gene_diagnostics

    sample_ids = [sample_id for dataset in datasets for sample_id in dataset.get_sample_ids()]
    if duplicates := find_duplicates(sample_ids):
        message = (
            f"Sample ids recur between the files ({format_items(duplicates, 3)}), so each id is prefixed with its "
            "cohort's name. If they are the same subjects, exclude one of the cohorts."
        )
        diagnostics.append(make_info("sample_ids_prefixed", message, count=len(duplicates)))
        sample_ids = [
            f"{name}/{sample_id}" for name, dataset in cohorts.items() for sample_id in dataset.get_sample_ids()
        ]
    views = [replace(expression_view, sample_ids=sample_ids)]
    for view_index in range(1, len(datasets[0].views)):
        views.append(_concatenate_view_rows([dataset.views[view_index] for dataset in datasets], sample_ids))

    metadata, column_errors = _concatenate_metadata(datasets)
    path_suffix = f" and {len(cohorts) - 1:,} more"
    metadata_path = sources[0].metadata_path
    if len({str(source.metadata_path) for source in sources}) > 1:
        metadata_path = Path(f"{metadata_path}{path_suffix}")
    gene_annotations = sources[0].gene_annotations
    gene_annotations = gene_annotations[~gene_annotations.index.duplicated()]
    merged_source = DatasetSource(
        expression_path=Path(f"{sources[0].expression_path}{path_suffix}"),
        metadata_path=metadata_path,
        gene_annotations=gene_annotations.reindex(expression_view.genes).fillna(""),
        column_errors=column_errors,
        diagnostics=diagnostics,
        line_numbers={} if duplicates else _merge_line_numbers(sources),
    )
    return Dataset(views, metadata=add_tcga_patients(metadata, sample_ids), source=merged_source)


def _merge_line_numbers(sources: Sequence[DatasetSource]) -> dict[str, dict[str, int]]:
    merged: dict[str, dict[str, int]] = {}
    for source in reversed(sources):
        for name, line_by_id in source.line_numbers.items():
            merged.setdefault(name, {}).update(line_by_id)
    return merged


def _concatenate_expression_views(datasets: list[Dataset]) -> tuple[View, list[Diagnostic]]:
    """Stack the first views on their common genes, which are matched by human symbol unless all lists are equal."""
    views = []
    for dataset in datasets:
        view = dataset.views[0]
        is_counts = detect_scale(DataSubsample.from_view(view), view.scale) == "counts"
        views.append(view.merge_duplicate_genes(add=is_counts))
    gene_lists = [list(view.genes or []) for view in views]
    symbol_lists = gene_lists
    if any(gene_list != gene_lists[0] for gene_list in gene_lists):
        symbol_lists = [map_to_human_symbols(gene_list) for gene_list in gene_lists]

    cohort_counts = Counter(symbol for symbols in symbol_lists for symbol in dict.fromkeys(symbols))
    genes = [symbol for symbol, count in cohort_counts.items() if count > len(datasets) / 2]
    if not genes:
        examples = "; ".join(
            f"{get_source(dataset).expression_path} has {format_items(dataset.views[0].genes or [], 2)}"
            for dataset in datasets
        )
        raise InputError(f"The cohorts share no gene: {examples}. Map any probes to genes with --platform.")
    diagnostics = []
    if len(genes) < len(cohort_counts):
        message = f"{len(genes):,} of the {len(cohort_counts):,} genes are in more than half of the files."
        diagnostics.append(make_info("common_genes_selected", message, count=len(genes)))

    columns = [_select_gene_columns(genes, *names) for names in zip(gene_lists, symbol_lists, strict=True)]
    return concatenate_views(views, genes, columns), diagnostics


def _select_gene_columns(requested_symbols: list[str], gene_ids: list[str], symbols: list[str]) -> IndexArray:
    """Return the column of each requested symbol, or -1.

    Of several ids with one symbol, the id that equals the symbol is selected, or else the first in sorted order.
    """
    columns = sorted(range(len(gene_ids)), key=lambda column: (gene_ids[column] != symbols[column], gene_ids[column]))
    column_by_symbol: dict[str, int] = {}
    for column in columns:
        column_by_symbol.setdefault(symbols[column], column)
    return np.array([column_by_symbol.get(symbol, -1) for symbol in requested_symbols], dtype=np.intp)


def _concatenate_view_rows(views: Sequence[View], sample_ids: list[str]) -> View:
    """Stack the cohorts' rows of one file."""
    columns = [np.arange(view.n_genes) for view in views]
    return replace(concatenate_views(views, views[0].gene_names, columns), sample_ids=sample_ids)


def _concatenate_metadata(datasets: list[Dataset]) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return the stacked metadata and its column errors.

    Each table is parsed first, because each may have its own conventions, such as decimal commas.
    """
    names_by_key: dict[str, list[str]] = {}
    for dataset in datasets:
        names = get_column_names(dataset)
        key_counts = Counter(map(normalize_name, names))
        for name in names:
            key = normalize_name(name)
            spellings = names_by_key.setdefault(key, [name])
            if key_counts[key] > 1 and name not in spellings:  # In one table, Status and status are two columns.
                spellings.append(name)

    frames = []
    column_errors = {}
    for dataset in datasets:
        columns: dict[str, list[str | None]] = {}
        for key in dict.fromkeys(map(normalize_name, get_column_names(dataset))):
            for name in names_by_key[key]:
                try:
                    columns[name] = parse_column(dataset, name)
                except InputError as error:
                    columns[name] = [None] * dataset.n_samples
                    column_errors[name] = str(error)
        frames.append(pd.DataFrame(columns, index=range(dataset.n_samples), dtype=object))
    return pd.concat(frames, ignore_index=True).fillna(""), column_errors


def attach_views(first: Dataset, others: Sequence[Dataset]) -> Dataset:
    """Outer-join datasets of one view each by sample id, so that the result has every sample of any view."""
    if not others:
        return first
    datasets = [first, *others]
    ids_by_view = {dataset.views[0].name: dataset.get_sample_ids() for dataset in datasets}
    aliases_by_view = {dataset.views[0].name: _find_aliases(dataset, datasets) for dataset in others}
    sample_ids, source_rows = join_sample_ids(ids_by_view, aliases_by_view=aliases_by_view)
    views = []
    frames = []
    is_joined = np.zeros(len(sample_ids), bool)
    diagnostics = []
    column_errors: dict[str, str] = {}
    for dataset, rows in zip(datasets, source_rows, strict=True):
        views.append(reindex_samples(dataset.views[0], rows, sample_ids))
        diagnostics += _get_view_diagnostics(dataset, has_all_samples=dataset.n_samples == len(sample_ids))
        diagnostics += _report_paired_ids(dataset, rows, sample_ids)
        frame = dataset.metadata.reset_index(drop=True).reindex(rows, fill_value="").reset_index(drop=True)
        if aliases_by_view.get(dataset.views[0].name):
            # One id of this view may stand in several rows of the metadata, so an earlier view's row takes precedence.
            frame.loc[is_joined, frame.columns.isin(get_source(dataset).line_numbers)] = ""
        else:
            column_errors |= get_source(dataset).column_errors
        frames.append(frame)
        is_joined |= rows >= 0
    validate_sample_coverage(views)
    source = replace(
        get_source(first),
        column_errors=column_errors,
        diagnostics=list(dict.fromkeys(diagnostics)),
        line_numbers=_merge_line_numbers([get_source(dataset) for dataset in datasets]),
    )
    metadata = add_tcga_patients(_coalesce_metadata(frames), sample_ids)
    return Dataset(views, metadata=metadata, source=source)


def _find_aliases(dataset: Dataset, others: Sequence[Dataset]) -> dict[str, str]:
    """Map the sample ids of `others` to those of `dataset`, if the sample metadata have a separate id column for it."""
    id_column = get_source(dataset).id_column
    has_barcodes = bool(get_tcga_patient(dataset.get_sample_ids()[0]))
    aliases: dict[str, str] = {}
    for other in reversed(others):
        if get_source(other).id_column == id_column or list(other.metadata.columns).count(id_column) != 1:
            continue
        for sample_id, alias in zip(other.get_sample_ids(), other.metadata[id_column], strict=True):
            # Barcodes pair by their own rules, which keep a patient's id from their normal tissue.
            if not (has_barcodes and get_tcga_patient(sample_id)):
                aliases[sample_id] = alias
    return aliases


def _report_paired_ids(dataset: Dataset, rows: IndexArray, sample_ids: list[str]) -> list[Diagnostic]:
    """Report the samples of a view that were joined under another id."""
    view_ids = dataset.get_sample_ids()
    id_pairs = [(view_ids[row], sample_id) for row, sample_id in zip(rows, sample_ids, strict=True) if row >= 0]
    pairs = [f"{view_id} = {sample_id}" for view_id, sample_id in id_pairs if view_id != sample_id]
    if not pairs:
        return []
    message = f"Samples of the view {dataset.views[0].name!r} are paired with other ids: {format_items(pairs, 2)}."
    return [make_info("view_ids_paired", message, count=len(pairs))]


def attach_views_to_cohorts(cohorts: dict[str, Dataset], others: Sequence[Dataset]) -> dict[str, Dataset]:
    """Left-join to each cohort the views `others`, each of which spans all cohorts.

    A sample that is in no cohort has no known platform, and is excluded. The diagnostics go to the first cohort.
    """
    views_by_cohort = {name: [cohort.views[0]] for name, cohort in cohorts.items()}
    diagnostics = []
    for other in others:
        matched_rows = []
        for name, cohort in cohorts.items():
            sample_ids = cohort.get_sample_ids()
            aliases = _find_aliases(other, [cohort])
            expected_ids = [aliases.get(sample_id, sample_id) for sample_id in sample_ids]
            rows = match_samples(expected_ids, other.get_sample_ids())
            views_by_cohort[name].append(reindex_samples(other.views[0], rows, sample_ids))
            matched_rows.append(rows[rows >= 0])
        diagnostics += _get_view_diagnostics(other, has_all_samples=False)
        diagnostics += _check_cohort_coverage(other, np.concatenate(matched_rows))

    joined = {name: replace(cohort, views=views_by_cohort[name]) for name, cohort in cohorts.items()}
    first_name = next(iter(joined))
    joined[first_name] = add_diagnostics(joined[first_name], diagnostics)
    return joined


def _check_cohort_coverage(dataset: Dataset, matched_rows: IndexArray) -> list[Diagnostic]:
    """Report the samples of a view that match no cohort. Raise if none matches, or if one matches several cohorts."""
    path = get_source(dataset).expression_path
    sample_ids = np.array(dataset.get_sample_ids())
    match_counts = np.bincount(matched_rows, minlength=len(sample_ids))
    if not match_counts.any():
        raise InputError(f"{path} shares no sample id with the cohorts. It has {format_items(sample_ids, 3)}.")
    if match_counts.max() > 1:
        raise InputError(f"{path}: sample {format_items(sample_ids[match_counts > 1])} is in several cohorts.")
    unmatched = sample_ids[match_counts == 0]
    if len(unmatched) == 0:
        return []
    message = f"{path}: samples in no cohort are excluded: {format_items(unmatched)}."
    return [make_info("samples_without_cohort", message, count=len(unmatched))]


def _get_view_diagnostics(dataset: Dataset, *, has_all_samples: bool) -> list[Diagnostic]:
    """Return the diagnostics that hold after a join, in which a sample that only this view lacks is not excluded."""
    diagnostics = get_source(dataset).diagnostics
    return [diagnostic for diagnostic in diagnostics if has_all_samples or diagnostic.code != UNMATCHED_METADATA_CODE]


def _coalesce_metadata(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Join the metadata of several views. A blank cell is filled from a later view's column of the same name."""
    metadata, *later_frames = frames
    for frame in later_frames:
        unpaired_names = dict(enumerate(metadata.columns))  # Columns with a repeated name are paired in order.
        for name, cells in frame.items():
            index = next((index for index, candidate in unpaired_names.items() if candidate == name), None)
            if index is None:
                metadata.insert(metadata.shape[1], name, cells, allow_duplicates=True)
                continue
            del unpaired_names[index]
            column = metadata.iloc[:, index]
            metadata.isetitem(index, column.mask(column == "", cells))
    return metadata
