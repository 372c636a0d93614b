"""The steps that `reader` applies to an oriented matrix: selecting, validating and annotating its genes and samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray
from hostfactor._data.dataset import Dataset, DatasetSource
from hostfactor._data.gene_ids import find_summary_rows, starts_with_gene_symbol
from hostfactor._data.name_matching import find_duplicates, is_missing_label, normalize_name
from hostfactor._data.sample_ids import derive_sample_name, match_samples
from hostfactor._data.storage import DiskArray
from hostfactor._data.values import compute_range, get_stored_values
from hostfactor._data.view import View
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.column_names import KnownNames
from hostfactor._io.feature_ids import select_nested_rank
from hostfactor._io.files import InputPath, select_layer
from hostfactor._io.metadata import MetadataTable, add_tcga_patients, join_metadata
from hostfactor._io.orientation import detect_non_sample_columns, detect_outlying_samples
from hostfactor._io.parsing import FormatScale, RawTable
from hostfactor._io.platforms import Platform
from hostfactor._io.qpcr import average_wells, flag_control_samples
from hostfactor._io.quantity_grid import are_quantity_names, detect_quantity_grid, make_quantity_choice_error
from hostfactor._preprocessing.ct_detection import detect_ct_scale
from hostfactor._preprocessing.quality_control import MIN_GENES_FOR_DETECTION
from hostfactor._preprocessing.scale import MAX_CT, MAX_LOG_VALUE

# A gene is compared with the metadata column of the same name on this many samples.
_MAX_COMPARED_SAMPLES = 2000
# Gene names are class labels if at most this many are unique, and each occurs at least this often on average.
_MAX_CLASS_LABELS = 10


@dataclass(kw_only=True)
class DatasetBuilder:
    """A matrix of samples x genes with its annotations, which the steps of `read_dataset` modify in place."""

    path: InputPath
    metadata_path: InputPath
    values: Any
    genes: list[str]  # May contain duplicates.
    sample_ids: list[str]
    metadata: pd.DataFrame
    gene_annotations: pd.DataFrame  # Indexed by the file's gene ids, including those that are dropped.
    scale: FormatScale | None
    diagnostics: list[Diagnostic]
    pending_layer: str | None  # The requested layer, until a step has used it.
    column_errors: dict[str, str] = field(default_factory=dict)
    id_column: str | None = None
    line_numbers: dict[str, dict[str, int]] = field(default_factory=dict)

    @classmethod
    def from_table(
        cls,
        table: RawTable,
        *,
        values: Any,
        sample_annotations: pd.DataFrame,
        gene_annotations: pd.DataFrame,
        diagnostics: list[Diagnostic],
    ) -> DatasetBuilder:
        """Create a builder from the oriented `values` of `table`, and from annotations that are indexed by id."""
        metadata = sample_annotations.reset_index(drop=True)
        if table.sample_metadata is not None:
            metadata = pd.concat([table.sample_metadata.reset_index(drop=True), metadata], axis=1)
        return cls(
            path=table.path,
            metadata_path=table.path,
            values=values,
            genes=gene_annotations.index.tolist(),
            sample_ids=sample_annotations.index.tolist(),
            metadata=metadata,
            gene_annotations=gene_annotations,
            scale=table.scale,
            pending_layer=table.pending_layer,
            diagnostics=diagnostics,
        )

    def build_dataset(self, known_levels: Mapping[str, list[Any]]) -> Dataset:
        source = DatasetSource(
            expression_path=self.path,
            metadata_path=self.metadata_path,
            gene_annotations=self.gene_annotations,
            column_errors=self.column_errors,
            diagnostics=self.diagnostics,
            id_column=self.id_column,
            line_numbers=self.line_numbers,
            known_levels=dict(known_levels),
        )
        view = View(self.values, genes=self.genes, sample_ids=self.sample_ids, scale=self.scale)
        return Dataset([view], metadata=add_tcga_patients(self.metadata, self.sample_ids), source=source)

    def filter_genes(self, gene_mask: BoolArray | list[bool]) -> None:
        indices = np.flatnonzero(gene_mask)
        if len(indices) == len(self.genes):
            return
        # Summary rows come first or last, and a slice then avoids a copy of the matrix.
        is_contiguous = len(indices) > 0 and indices[-1] - indices[0] + 1 == len(indices)
        self.values = self.values[:, slice(indices[0], indices[-1] + 1) if is_contiguous else indices]
        if isinstance(self.values, np.ndarray) and not self.values.flags.forc:
            self.values = self.values.copy()
        self.genes = [self.genes[index] for index in indices]

    def filter_samples(self, sample_mask: BoolArray) -> None:
        rows = np.flatnonzero(sample_mask)
        self.values = self.values[rows]
        self.sample_ids = [self.sample_ids[row] for row in rows]
        self.metadata = self.metadata.iloc[rows].reset_index(drop=True)

    def select_quantity(self, known: KnownNames) -> None:
        """If the apparent samples are a grid of samples by quantities, keep one quantity. Raise if none is chosen."""
        names = self.sample_ids
        can_compare_values = self.values.shape[1] >= MIN_GENES_FOR_DETECTION
        detect_outliers = partial(detect_outlying_samples, self.values) if can_compare_values else None
        if are_quantity_names(names) and not known.intersect_ids(names):
            sample_by_index = {name: {index: derive_sample_name(self.path)} for index, name in enumerate(names)}
        elif grid := detect_quantity_grid(names, known.sample_ids, self.pending_layer, detect_outliers):
            sample_by_index = grid.sample_by_index
        else:
            return

        is_listed = match_samples(names, known.sample_ids) >= 0
        quantity_names = list(sample_by_index)
        candidates = [name for name in quantity_names if is_listed[list(sample_by_index[name])].any()] or quantity_names
        if self.pending_layer is None and len(candidates) > 1:
            raise make_quantity_choice_error(self.path, quantity_names)
        quantity = select_layer(self.path, quantity_names, self.pending_layer) if self.pending_layer else candidates[0]
        samples = sample_by_index[quantity]
        self.sample_ids = [name if is_listed[index] else samples.get(index, name) for index, name in enumerate(names)]
        self.scale = self.scale or detect_ct_scale(quantity)
        self.pending_layer = None
        message = f"{self.path}: the columns of the quantity {quantity!r} were read as the samples."
        if len(quantity_names) > 1:
            is_selected = np.isin(np.arange(len(names)), list(samples))
            message += f" These were excluded: {format_items(compress(names, ~is_selected))}."
            self.filter_samples(is_selected)
        self.diagnostics.append(make_info("quantity_selected", message, quantity=quantity))

    def select_rank(self, known: KnownNames) -> None:
        """If the genes are taxa at several nested ranks, keep one rank."""
        if not isinstance(self.values, np.ndarray) or self.values.size == 0:
            return
        rank = select_nested_rank(self.path, self.genes, self.values, known.genes, self.pending_layer)
        if rank is None:
            return
        self.filter_genes(rank.gene_mask)
        self.pending_layer = None
        if rank.is_compositional:
            self.scale = "shares"
        message = (
            f"{self.path} counts the same reads at several ranks. Only the {len(self.genes):,} features of the rank "
            f"{rank.name!r} were read, and not {format_items(rank.other_names, 10)}. --layer selects another."
        )
        self.diagnostics.append(make_info("rank_selected", message, rank=rank.name))

    def drop_summaries(self) -> None:
        """Drop totals, counts of unassigned reads, and genes without a name.

        A missing value such as NA counts as no name if it repeats, as it does after a failed lookup of gene symbols.
        """
        is_on_disk = isinstance(self.values, DiskArray)
        summary_samples = [] if is_on_disk else [self.sample_ids[row] for row in find_summary_rows(self.sample_ids)]
        summary_genes = [self.genes[index] for index in find_summary_rows(self.genes)]
        missing_names = {"", *filter(is_missing_label, find_duplicates(self.genes))}
        unnamed_count = sum(gene in missing_names for gene in self.genes)
        if summaries := summary_samples + summary_genes:
            message = f"{self.path}: summary rows or columns were excluded: {format_items(summaries)}."
            self.diagnostics.append(make_info("summaries_excluded", message, count=len(summaries)))
        if unnamed_count:
            message = f"{self.path}: genes without a name were excluded ({unnamed_count:,})."
            self.diagnostics.append(make_info("unnamed_genes_excluded", message, count=unnamed_count))
        if summary_samples:
            self.filter_samples(~np.isin(self.sample_ids, summary_samples))
        if summary_genes or unnamed_count:
            dropped_genes = {*missing_names, *summary_genes}
            self.filter_genes([gene not in dropped_genes for gene in self.genes])

    def drop_non_sample_columns(self, known: KnownNames, *, compare_values: bool) -> None:
        """Drop the numeric columns among the samples that are annotations of the genes."""
        is_annotation = detect_non_sample_columns(self.values, self.sample_ids, known, compare_values=compare_values)
        if not is_annotation.any():
            return
        names = [self.sample_ids[index] for index in np.flatnonzero(is_annotation)]
        message = (
            f"{self.path}: columns that differ from the samples in name and values were excluded: "
            f"{format_items(names, 10)}. If one is a sample, list it in --samples."
        )
        self.diagnostics.append(make_info("non_sample_columns_excluded", message, count=len(names)))
        self.filter_samples(~is_annotation)

    def validate_ids(self) -> None:
        """Raise if there are no genes or samples, if sample ids repeat, or if the gene names are class labels."""
        if 0 in self.values.shape:
            raise InputError(f"{self.path} has only summaries and unnamed values, and no genes or no samples.")
        if duplicates := find_duplicates(self.sample_ids):
            raise InputError(
                f"{self.path}: sample ids occur more than once: {format_items(duplicates)}. "
                "Give each sample a unique id."
            )
        unique_genes = dict.fromkeys(self.genes)
        if len(unique_genes) <= min(_MAX_CLASS_LABELS, len(self.genes) / _MAX_CLASS_LABELS):
            raise InputError(
                f"{self.path}: the {len(self.genes):,} genes have only the names {format_items(unique_genes)}, which "
                "look like classes. Put the gene ids in the first column."
            )

    def validate_finite(self) -> None:
        """Raise if a value is infinite. The values of a matrix on disk are validated when they are read."""
        if isinstance(self.values, DiskArray):
            return
        # Unlike isinf of all values, their range allocates no second matrix.
        if np.isinf(compute_range(get_stored_values(self.values))).any():
            rows, columns = (abs(self.values) == np.inf).nonzero()
            raise InputError(
                f"{self.path}, gene {self.genes[columns[0]]!r}, sample {self.sample_ids[rows[0]]!r}: the value is "
                f"'{self.values[rows[0], columns[0]]}' or too large for float32 (infinite values: {len(rows):,}). The "
                "most common cause is the log of zero: provide the values before the log transform, or write NA."
            )

    def mark_ct_names(self, table: RawTable, id_column: int) -> None:
        """Set the scale that a name such as Ct or -ΔΔCt declares, in every gene, every sample or the corner cell."""
        for names in (self.genes, self.sample_ids, [table.text_columns.columns[id_column]]):
            scale = detect_ct_scale(names[0]) if names and self.scale is None else None
            if scale and all(detect_ct_scale(name) == scale for name in names):
                self.scale = scale

    def mark_undetected_cts(self, count: int) -> None:
        """Set the scale to "ct" if the file has `count` cells such as "Undetermined"."""
        if count == 0:
            return
        self.scale = self.scale or "ct"
        if self.scale != "ct" or np.mean(self.values > MAX_LOG_VALUE) > np.mean(self.values < MAX_CT):
            raise InputError(
                f"{self.path} has cells such as 'Undetermined', which denote a Ct of {MAX_CT:g}, but its values are "
                "not Cts. Write 0 for not detected, or NA for not measured."
            )
        message = (
            f"{self.path}: cells such as 'Undetermined' ({count:,}) are read as a Ct of {MAX_CT:g}, which means not "
            "detected."
        )
        self.diagnostics.append(make_info("undetected_cts", message, count=count))

    def merge_replicate_wells(self, known: KnownNames) -> None:
        """In a wide table of Cts, drop the controls without a template, and average the samples with the same id."""
        if self.scale != "ct" or not isinstance(self.values, np.ndarray):
            return
        is_control = flag_control_samples(self.sample_ids, known)
        if is_control.any():
            message = f"{self.path}: controls were excluded: {format_items(compress(self.sample_ids, is_control))}."
            self.diagnostics.append(make_info("control_rows_excluded", message, count=is_control.sum()))
            self.filter_samples(~is_control)
        is_repeated = pd.Index(self.sample_ids).duplicated()
        if is_repeated.any():
            keys = [np.array(self.sample_ids, dtype=object)]
            self.values, diagnostics = average_wells(self.path, self.values, keys, self.metadata, self.scale)
            self.diagnostics += diagnostics
            self.filter_samples(~is_repeated)

    def map_probes(self, platform: Platform) -> None:
        """Rename the probes to genes, and drop those without exactly one gene."""
        genes, diagnostic = platform.map_probes(self.genes, str(self.path))
        self.genes = genes
        self.diagnostics.append(diagnostic)
        self.filter_genes([bool(gene) for gene in genes])

    def join_metadata(self, table: MetadataTable, outcome_names: Sequence[str]) -> None:
        """Join a metadata file, whose columns replace those of the same name from the expression file."""
        joined = join_metadata(table, self.sample_ids, self.path, outcome_names)
        embedded_metadata = self.metadata.loc[:, ~self.metadata.columns.isin(joined.frame.columns)]
        self.metadata = pd.concat([joined.frame, embedded_metadata], axis=1)
        self.metadata_path = table.path
        self.column_errors = joined.column_errors
        self.id_column = joined.id_column
        self.line_numbers = dict.fromkeys(joined.frame.columns, joined.line_by_id)
        self.diagnostics += joined.diagnostics

    def drop_metadata_copies(self, known: KnownNames, requested_columns: Sequence[str]) -> None:
        """Drop each apparent gene that has the name and the values of a metadata column, and so could leak an outcome.

        A gene of the model stays. So does a measurement that the metadata repeat, such as TP53_mut or CRP, unless it is
        one of `requested_columns`.
        """
        requested_keys = set(map(normalize_name, requested_columns))
        copied_names = set()
        shared_names = set(self.metadata.columns).intersection(self.genes).difference(known.genes)
        for name, cells in self.metadata.loc[:, self.metadata.columns.isin(shared_names)].items():
            numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce")[:_MAX_COMPARED_SAMPLES].dropna()
            column = self.values[:, [self.genes.index(name)]][:_MAX_COMPARED_SAMPLES]
            gene_values = column @ np.ones(1)  # The product is a dense vector for both dense and sparse values.
            is_copy = len(numbers) > 1 and np.allclose(gene_values[numbers.index], numbers, rtol=1e-4)
            if is_copy and (normalize_name(name) in requested_keys or not starts_with_gene_symbol(name)):
                copied_names.add(name)
        if not copied_names or copied_names.issuperset(self.genes):
            return
        message = (
            f"{self.path}: these duplicate columns of the sample metadata, and were not read as genes: "
            f"{format_items(sorted(copied_names))}."
        )
        self.diagnostics.append(make_info("metadata_copies_excluded", message, count=len(copied_names)))
        self.filter_genes([gene not in copied_names for gene in self.genes])
