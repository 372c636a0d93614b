"""Mapping of probe or gene ids to gene symbols, by a GEO platform table or any table with a column of each."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from hostfactor._data.gene_ids import match_genes
from hostfactor._data.name_matching import normalize_name
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.column_names import simplify_column_name

# The simplified names of a gene column, in order of precedence. Symbols come first, as gene sets use them.
_GENE_COLUMN_NAMES = (
    "genesymbol",
    "symbol",
    "hgncsymbol",
    "genesymbols",
    "ilmngene",
    "geneassignment",
    "genename",
    "gene",
    "orf",
    "entrezgeneid",
    "entrezid",
    "geneid",
    "ensemblgeneid",
    "ensemblid",
)
# A candidate platform applies only if it maps more than this fraction of the probes.
_MIN_MAPPED_FRACTION = 0.2
_MISSING_GENE_MARKERS = ("", "---", "NA")


@dataclass(frozen=True)
class Platform:
    """A text table with a column of probe ids and a column of genes."""

    path: Path
    frame: pd.DataFrame

    def get_genes(self, probes: Sequence[str]) -> list[str]:
        """Return the gene of each probe, or "" for a probe that is unknown or does not have exactly one gene."""
        probe_cells, gene_cells = self._select_columns(probes)
        genes_by_probe: dict[str, set[str]] = defaultdict(set)
        for probe, cell in zip(probe_cells, gene_cells, strict=True):
            genes_by_probe[probe].update(_parse_gene_cell(cell))
        unique_genes = [next(iter(genes)) if len(genes) == 1 else "" for genes in genes_by_probe.values()]
        return [unique_genes[index] if index >= 0 else "" for index in match_genes(probes, list(genes_by_probe))]

    def map_probes(self, probes: Sequence[str], source_name: str) -> tuple[list[str], Diagnostic]:
        """Return `get_genes(probes)` and a summary. Raise if no probe of the file `source_name` has a gene."""
        genes = self.get_genes(probes)
        if not any(genes):
            probe_cells, gene_cells = self._select_columns(probes)
            raise InputError(
                f"{self.path} has a gene for none of the probes of {source_name}. The probes are "
                f"{format_items(probes, 3)}; its column {probe_cells.name!r} has {format_items(probe_cells, 3)}, and "
                f"{gene_cells.name!r} has {format_items(gene_cells, 3)}."
            )
        unmapped = [probe for probe, gene in zip(probes, genes, strict=True) if not gene]
        mapped_count = len(probes) - len(unmapped)
        gene_column_name = self.frame.columns[self._find_gene_column()]
        message = f"{self.path}: {mapped_count:,} probes were renamed by the column {gene_column_name!r}."
        if unmapped:
            message += f" Probes with no gene, or with several, were excluded: {format_items(unmapped, 3)}."
        return genes, make_info("probes_mapped", message, mapped_count=mapped_count, unmapped_count=len(unmapped))

    def _select_columns(self, probes: Sequence[str]) -> tuple[pd.Series, pd.Series]:
        """Return the column that contains the most `probes`, and the gene column."""
        columns = [cells for _, cells in self.frame.items()]
        gene_cells = columns.pop(self._find_gene_column())
        unique_probes = set(probes)
        return max(columns, key=lambda cells: len(unique_probes.intersection(cells))), gene_cells

    def _find_gene_column(self) -> int:
        names = [simplify_column_name(name) for name in self.frame.columns]
        indices = [names.index(name) for name in _GENE_COLUMN_NAMES if name in names]
        if len(names) > 1 and indices:
            return indices[0]
        if len(names) == 2:
            return 1
        raise InputError(
            f"{self.path} needs a column of probes and a column of genes, but has "
            f"{format_items(self.frame.columns, 20)}. Name the gene column 'symbol'."
        )


def _parse_gene_cell(cell: str) -> set[str]:
    """Split a cell into genes. GEO separates them by "///", and Affymetrix writes "accession // symbol // ..."."""
    entries = [entry.split("//") for entry in cell.split("///")]
    genes = {fields[1] if len(fields) > 1 else fields[0] for fields in entries}
    return {gene.strip() for gene in genes}.difference(_MISSING_GENE_MARKERS)


def select_platform(probes: Sequence[str], platforms: Sequence[Platform]) -> Platform | None:
    """Return the platform that maps the most probes, or None if none maps a substantial fraction."""
    mapped_fractions = [np.mean([bool(gene) for gene in platform.get_genes(probes)]) for platform in platforms]
    if max(mapped_fractions, default=0) > _MIN_MAPPED_FRACTION:
        return platforms[int(np.argmax(mapped_fractions))]
    return None


def map_gene_symbols(
    genes: Sequence[str], table: pd.DataFrame, path: Path, known_symbols: Collection[str], column: str | None = None
) -> dict[str, str]:
    """Map gene ids to the symbols that gene sets use, omitting ids without exactly one symbol that differs from the id.

    The symbols are those in `column` of `table`, or by default in the column with the most `known_symbols`.
    """
    columns = [cells.fillna("").astype(str) for _, cells in table.items()]
    if len(columns) < 2:
        raise InputError(
            f"{path} needs a column of gene ids and one of symbols, but has only {format_items(table.columns)}."
        )
    id_match_counts = [np.sum(match_genes(genes, cells.unique().tolist()) >= 0) for cells in columns]
    if max(id_match_counts) == 0:
        raise InputError(
            f"No column of {path} contains the gene ids. The expression data have {format_items(genes, 3)}; "
            f"the table's column {columns[0].name!r} has {format_items(columns[0], 3)}."
        )
    if column is None:
        normalized_symbols = set(map(normalize_name, known_symbols))
        symbol_scores = [len(normalized_symbols.intersection(map(normalize_name, cells))) for cells in columns]
    else:
        symbol_scores = [int(normalize_name(str(cells.name)) == normalize_name(column)) for cells in columns]
        if not any(symbol_scores):
            raise InputError(f"{path} has no column {column!r}. Its columns are {format_items(table.columns, 20)}.")
    # If no column contains a known symbol, all are kept, and `Platform` selects one by its name.
    if any(symbol_scores):
        id_cells = columns[np.argmax(id_match_counts)]
        symbol_cells = columns[np.argmax(symbol_scores)]
        columns = [id_cells.rename("id"), symbol_cells.rename("symbol")]
    symbols, _ = Platform(path, pd.concat(columns, axis=1)).map_probes(list(genes), "the expression data")
    return {gene: symbol for gene, symbol in zip(genes, symbols, strict=True) if symbol and symbol != gene}
