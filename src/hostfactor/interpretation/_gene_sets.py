"""The gene sets and gene symbols with which a model is interpreted: the bundled ones, and those of the user."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from hostfactor._data.gene_ids import match_genes
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.column_names import simplify_column_name
from hostfactor._io.formats import read_table
from hostfactor._io.gene_sets import GeneSets, read_gene_sets
from hostfactor._io.platforms import map_gene_symbols
from hostfactor.bundled import GENE_SETS_DIRECTORY
from hostfactor.interpretation._enrichment import GeneSetTable

NETWORK_RULES = ("posterior", "3sd")
BLOOD_MODULE_SOURCE = "blood transcription modules"
# The display name of each bundled collection, by file name.
BUNDLED_SOURCES = {
    "hallmark_v7.5.1.gmt": "MSigDB Hallmark",
    "go_bp.gmt.gz": "GO biological process",
    "go_mf.gmt.gz": "GO molecular function",
    "go_cc.gmt.gz": "GO cellular component",
    "btm_li.gmt": BLOOD_MODULE_SOURCE,
}

_SYMBOL_COLUMN_PATTERN = re.compile(r"(external|hgnc|hugo|mgi)?(gene)?(symbols?|genenames?)|genes|featurename")
_MISSING_SYMBOLS = ("", "?", "-", "---", "NA")
# The separator in a compound id: "|" in TCGA and GENCODE (IFIT1|3434), or "_" in RSEM (ENSG00000185745_IFIT1).
_ID_SEPARATOR_PATTERN = r"\||(?<=\d{6})_(?!PAR_Y)"


@dataclass(frozen=True, kw_only=True)
class Annotation:
    """The user's inputs to the interpretation of a model.

    Attributes
    ----------
    user_sets : list of GeneSets
        The collections that the user gave.
    use_bundled : bool
        Whether the bundled gene sets are tested as well.
    symbols : dict
        The symbol of each gene id that has one.
    rule : {"posterior", "3sd"}
        The rule that selects the members of a network.
    """

    user_sets: list[GeneSets] = field(default_factory=list)
    use_bundled: bool = True
    symbols: dict[str, str] = field(default_factory=dict)
    rule: str = "posterior"

    @property
    def collections(self) -> list[GeneSets]:
        return self.user_sets + (load_bundled_sets() if self.use_bundled else [])

    @cached_property
    def gene_set_table(self) -> GeneSetTable:
        """All sets that are tested."""
        if self.use_bundled and not self.user_sets:
            return _load_bundled_table()
        return GeneSetTable.from_collections(self.collections)


@cache
def load_bundled_sets() -> list[GeneSets]:
    """Read the gene sets that are distributed with hostfactor."""
    collections = read_gene_sets([GENE_SETS_DIRECTORY / file_name for file_name in BUNDLED_SOURCES])
    return [replace(collection, source=BUNDLED_SOURCES[collection.source]) for collection in collections]


@cache
def _load_bundled_table() -> GeneSetTable:
    return GeneSetTable.from_collections(load_bundled_sets())


def read_annotation(
    genes: Sequence[str],
    gene_sets: Sequence[Path | str] | Path | str | None = None,
    gene_table: pd.DataFrame | Path | str | None = None,
    gene_column: str | None = None,
    rule: str | None = None,
    previous: Annotation | None = None,
) -> Annotation:
    """Read and validate the user's annotation of `genes`. An omitted argument keeps its value in `previous`."""
    annotation = previous or Annotation()
    if rule is not None:
        if rule not in NETWORK_RULES:
            raise InputError(f"The network rule must be one of {format_items(NETWORK_RULES)}; got {rule!r}.")
        annotation = replace(annotation, rule=rule)
    if gene_sets:
        paths = [Path(gene_sets)] if isinstance(gene_sets, Path | str) else list(map(Path, gene_sets))
        user_paths = [path for path in paths if path != Path("bundled")]
        annotation = replace(annotation, user_sets=read_gene_sets(user_paths), use_bundled=Path("bundled") in paths)
    if gene_table is None:
        if gene_column is not None:
            raise InputError(f"The gene column {gene_column!r} was specified without a gene table.")
        return annotation

    if isinstance(gene_table, pd.DataFrame):
        has_default_index = isinstance(gene_table.index, pd.RangeIndex) and gene_table.index.name is None
        table = gene_table.reset_index(drop=has_default_index, allow_duplicates=True)
        table_path = Path("the gene table")
    else:
        table_path = Path(gene_table)
        table = read_table(table_path)
    unique_genes = list(dict.fromkeys(genes))
    symbols = map_gene_symbols(unique_genes, table, table_path, set(annotation.gene_set_table.genes), gene_column)
    return replace(annotation, symbols=symbols)


def add_file_symbols(annotation: Annotation, gene_metadata: pd.DataFrame) -> Annotation:
    """Add the symbols that the expression file has in an annotation column, or in compound ids such as IFIT1|3434.

    The user's gene sets may then name a gene by any of its names in the file. The symbols that `annotation` already
    has, from a gene table, take precedence. `gene_metadata` contains text and is indexed by gene id.
    """
    gene_metadata = gene_metadata[~gene_metadata.index.duplicated()]
    ids = gene_metadata.index.to_series()
    alias_columns = [column for _, column in gene_metadata.items()]
    if any("|" in gene or gene.startswith("ENS") for gene in ids[:100]):
        id_fields = ids.str.split(_ID_SEPARATOR_PATTERN, expand=True, regex=True).fillna("")
        if id_fields.shape[1] > 1:
            alias_columns += [column for _, column in id_fields.items()]
    if not alias_columns:
        return annotation

    alias_columns = [_clean_aliases(column) for column in alias_columns]
    symbols = _select_symbol_column(ids, alias_columns).to_dict() | annotation.symbols
    display_names = ids.map(lambda gene: symbols.get(gene, gene))
    user_sets = [_rename_members(sets, display_names, [ids, *alias_columns]) for sets in annotation.user_sets]
    symbols = {gene: symbol for gene, symbol in symbols.items() if symbol != gene}
    return replace(annotation, symbols=symbols, user_sets=user_sets)


def _clean_aliases(column: pd.Series) -> pd.Series:
    """Reduce each protein group to its first gene, and drop the placeholders for a missing name."""
    first_names = column.map(lambda cell: cell.partition(";")[0])
    return first_names[~first_names.isin(_MISSING_SYMBOLS)]


def _select_symbol_column(ids: pd.Series, alias_columns: list[pd.Series]) -> pd.Series:
    """Select the column with the most human gene symbols, or else one whose name denotes symbols.

    The result is empty if the ids themselves are symbols.
    """
    human_symbols = {gene.upper() for gene in _load_bundled_table().genes}

    def count_symbols(column: pd.Series) -> int:
        return len(human_symbols.intersection(map(str.upper, column)))

    id_symbol_count = count_symbols(ids)
    symbol_counts = [count_symbols(column) for column in alias_columns]
    max_count = max(symbol_counts)
    if max_count > 2 * id_symbol_count and max_count > len(ids) / 100:
        return alias_columns[symbol_counts.index(max_count)]
    if id_symbol_count == 0:
        for column in alias_columns:
            if _SYMBOL_COLUMN_PATTERN.fullmatch(simplify_column_name(str(column.name))):
                return column
    return ids[:0]


def _rename_members(collection: GeneSets, display_names: pd.Series, name_columns: list[pd.Series]) -> GeneSets:
    """Replace the members of `collection` by their display names, through the column that matches most of them."""
    members = sorted(set(chain.from_iterable(collection.members)))
    candidates = [column.drop_duplicates() for column in (display_names, *name_columns)]
    matches = [match_genes(members, column.tolist()) for column in candidates]
    best = int(np.argmax([np.sum(rows >= 0) for rows in matches]))
    names = display_names[candidates[best].index].tolist()
    renaming = {member: names[row] for member, row in zip(members, matches[best], strict=True) if row >= 0}
    return replace(collection, members=[[renaming.get(gene, gene) for gene in genes] for genes in collection.members])
