"""Gene identifiers: matching, merging of duplicates, and mapping of ids, aliases and orthologs to human symbols."""

import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.name_matching import find_duplicates, match_names, normalize_name
from hostfactor._data.name_search import prefilter_names
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._formatting import format_items
from hostfactor.bundled import GENE_IDS_DIRECTORY

# A list is treated as symbols, or as Entrez ids, only if more than this fraction of it is recognized as such.
MIN_RECOGNIZED_FRACTION = 0.5
# Most integers below this are valid Entrez ids, so row numbers would be mistaken for ids. Real lists far exceed it.
MIN_LARGEST_ENTREZ_ID = 50_000
# The same lists of genes are matched for every training cohort and every fold, so the last few results are cached.
N_CACHED_GENE_LISTS = 4

_ENSEMBL_VERSION_PATTERN = re.compile(r"^(ens[a-z]*\d{6,})\.\d+")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "sept", "oct", "nov", "dec")
# NanoString appends a background correction factor to a probe's name, as in B2M|0. A|1 has an Entrez id instead.
_NANOSTRING_SUFFIX_PATTERN = re.compile(r"\|0(\.\d+)?$")
_MONTH = f"(?:{'|'.join(_MONTHS)})"
_DATE = rf"\d\d?[-. ]+{_MONTH}(?:-\d+)?|{_MONTH}-\d\d|\d{{4}}-\d\d-\d\d(?: 00:00:00)?|\d\d?[/.]\d\d?[/.](?:\d\d){{1,2}}"
# The first lookahead spares most lines the alternatives.
_DATE_LINE_PATTERN = re.compile(rf"\n(?=\d|....?-)((?i:{_DATE}))(?=\n)")
_HTSEQ_ROWS = ("no_feature", "ambiguous", "too_low_aqual", "not_aligned", "alignment_not_unique")
_STAR_ROWS = ("n_unmapped", "n_multimapping", "n_nofeature", "n_ambiguous")
# HTSeq's rows had no leading underscores before version 0.5.4, and R prefixes the underscores with an X.
_SUMMARY_ROWS = frozenset(
    [prefix + row for prefix in ("", "__", "x__") for row in _HTSEQ_ROWS]
    + [*_STAR_ROWS, "total", "totals", "grand total", "sum"]
)


class MergedGenes(NamedTuple):
    """A matrix with one column per unique gene name."""

    values: FloatArray
    genes: list[str]  # In order of first occurrence.
    indices: IndexArray  # The index in `genes` of each input column.


class GeneIdentity(NamedTuple):
    """The symbols of the gene that an identifier denotes."""

    symbol: str  # In the gene's species.
    human_symbol: str  # The current symbol of the gene, or of its human ortholog.


class GeneIdTables(NamedTuple):
    """Lookup tables for human, mouse and rat genes."""

    by_ensembl_id: dict[str, GeneIdentity]
    by_entrez_id: dict[str, GeneIdentity]
    human_symbol_by_symbol: dict[str, str]
    human_symbol_by_alias: dict[str, str]


def match_genes(queries: Sequence[str], candidates: Sequence[str]) -> IndexArray:
    """Return the index of each query in `candidates`, which has no exact duplicates, or -1.

    Exact matches come first. Whitespace, letter case, Ensembl versions and NanoString's suffixes are then ignored
    where that is unambiguous.
    """
    return _match_gene_tuples(tuple(queries), tuple(candidates)).copy()


@lru_cache(N_CACHED_GENE_LISTS)
def _match_gene_tuples(queries: tuple[str, ...], candidates: tuple[str, ...]) -> IndexArray:
    normalizers = (str.strip, normalize_name, normalize_gene_name)
    return match_names(queries, candidates, [(normalize, normalize) for normalize in normalizers])


def normalize_gene_name(name: str) -> str:
    """Normalize the letter case and whitespace of `name`, and remove an Ensembl version or a NanoString suffix."""
    # A suffix after the version is kept: ENSG00000002586.20_PAR_Y is the copy of the gene on another chromosome.
    return _ENSEMBL_VERSION_PATTERN.sub(r"\1", _strip_nanostring_suffix(normalize_name(name)))


def _strip_nanostring_suffix(name: str) -> str:
    return _NANOSTRING_SUFFIX_PATTERN.sub("", name) if "|" in name else name


def merge_duplicate_genes(values: FloatArray, genes: Sequence[str], *, add: bool) -> MergedGenes:
    """Merge the columns that have the same gene name into their sum if `add`, or else their mean, ignoring NaN."""
    unique_genes = list(dict.fromkeys(genes))
    if len(unique_genes) == len(genes):
        return MergedGenes(values, unique_genes, np.arange(len(genes), dtype=np.intp))
    index_by_gene = {gene: index for index, gene in enumerate(unique_genes)}
    indices = np.array([index_by_gene[gene] for gene in genes], dtype=np.intp)
    group_sizes = np.bincount(indices)
    column_order = np.argsort(indices, kind="stable")
    group_starts = np.cumsum(group_sizes) - group_sizes
    merged = values[:, column_order[group_starts]].astype(np.result_type(values.dtype, np.float32), copy=False)
    for size in np.unique(group_sizes[group_sizes > 1]):
        groups = np.flatnonzero(group_sizes == size)
        group_columns = column_order[group_starts[groups, None] + np.arange(size)]
        # Sorting fixes the order of summation, so that the rounding does not depend on the order of the columns.
        duplicates = np.sort(values[:, group_columns], axis=2)
        observed_counts = np.count_nonzero(~np.isnan(duplicates), axis=2)
        sums = np.where(observed_counts > 0, np.nansum(duplicates, axis=2, dtype=np.float64), np.nan)
        merged[:, groups] = sums if add else sums / np.maximum(observed_counts, 1)
    return MergedGenes(merged, unique_genes, indices)


def check_gene_names(genes: Sequence[str], *, is_unique: bool = False) -> list[Diagnostic]:
    """Report duplicate gene names, unless `is_unique` rules them out, and symbols that Excel has converted to dates."""
    diagnostics = []
    if not is_unique and (duplicates := find_duplicates(genes)):
        message = (
            f"Duplicate gene names were merged (counts are summed, other values averaged): {format_items(duplicates)}."
        )
        diagnostics.append(make_info("duplicate_genes_merged", message, count=len(duplicates)))
    if dates := _find_dates(genes):
        message = (
            f"Some gene names look like dates: {format_items(dates)}. Excel converts symbols such as SEPT2 and MARCH1 "
            "to dates. The names are kept unchanged, and will not match those symbols in other files."
        )
        diagnostics.append(make_info("date_like_gene_names", message, count=len(dates)))
    return diagnostics


def _find_dates(names: Sequence[str]) -> list[str]:
    """Return the distinct names that are dates, sorted. One search of all names is faster than one per name."""
    candidates = [names[index] for index in prefilter_names(names, [*_MONTHS, *"0123456789"])]
    return sorted(set(_DATE_LINE_PATTERN.findall("\n".join(["", *candidates, ""]))))


def is_summary_row(name: str) -> bool:
    """Return whether `name` denotes a count of unassigned reads or a spreadsheet total, and not a gene."""
    return name.strip().lower() in _SUMMARY_ROWS


def find_summary_rows(names: Sequence[str]) -> list[int]:
    """Return the indices of the `names` for which `is_summary_row` holds."""
    return [index for index in prefilter_names(names, _SUMMARY_ROWS) if is_summary_row(names[index])]


def starts_with_gene_symbol(name: str) -> bool:
    """Return whether the first word of `name` is a current human, mouse or rat symbol, as in "KRAS_G12D"."""
    first_word = re.split(r"[\s_.]", name, maxsplit=1)[0]
    return first_word in load_gene_id_tables().human_symbol_by_symbol


def identify_genes(names: Sequence[str]) -> dict[str, GeneIdentity]:
    """Look up symbols, aliases, Ensembl ids and Entrez ids in the bundled tables.

    Unknown names are omitted. For a symbol or alias, `GeneIdentity.symbol` is the name as given.
    """
    tables = load_gene_id_tables()
    symbols = tables.human_symbol_by_symbol
    identities = {name: GeneIdentity(name, symbols[name]) for name in names if name in symbols}
    for name in (name for name in names if "|0" in name):
        if (symbol := _strip_nanostring_suffix(name)) in symbols:
            identities[name] = GeneIdentity(symbol, symbols[symbol])
    ensembl_ids = {name: name.partition(".")[0].upper() for name in names if name[:3].upper() == "ENS"}
    numeric_names = [name for name in names if name.isdecimal()]

    # The genes of other organisms often have the name of a human alias, so aliases need a list of known symbols.
    symbol_count = len(names) - len(ensembl_ids) - len(numeric_names)
    if len(identities) > MIN_RECOGNIZED_FRACTION * symbol_count:
        current_symbols = {identity.human_symbol for identity in identities.values()}
        for name in names:
            human_symbol = tables.human_symbol_by_alias.get(name)
            if human_symbol is not None and name not in identities and human_symbol not in current_symbols:
                identities[name] = GeneIdentity(name, human_symbol)

    for name, ensembl_id in ensembl_ids.items():
        if ensembl_id in tables.by_ensembl_id:
            identities[name] = tables.by_ensembl_id[ensembl_id]

    entrez_genes = {name: tables.by_entrez_id[name] for name in numeric_names if name in tables.by_entrez_id}
    is_mostly_entrez = len(entrez_genes) > MIN_RECOGNIZED_FRACTION * len(numeric_names)
    if is_mostly_entrez and max(map(int, entrez_genes)) > MIN_LARGEST_ENTREZ_ID:
        identities |= entrez_genes
    return identities


def match_genes_across_id_types(
    queries: Sequence[str],
    candidates: Sequence[str],
    symbols: Mapping[str, str] | None = None,
    required: IndexArray | slice = slice(None),
) -> IndexArray:
    """Match genes by name as `match_genes` does, and the remaining ones by their human symbol.

    Several queries, such as the probes of one gene, may match one candidate. `symbols` maps ids to symbols in addition
    to the bundled tables. These are loaded only if one of the queries at `required` has no match by name.
    """
    indices = match_genes(queries, candidates)
    if np.all(indices[required] >= 0):
        return indices
    candidate_symbols = map_to_human_symbols(candidates, symbols)
    index_by_symbol: dict[str, int] = {}
    for index in sorted(range(len(candidates)), key=candidates.__getitem__):
        index_by_symbol.setdefault(candidate_symbols[index], index)
    symbol_indices = [index_by_symbol.get(symbol, -1) for symbol in map_to_human_symbols(queries, symbols)]
    return np.where(indices >= 0, indices, np.array(symbol_indices, dtype=np.intp))


def map_to_human_symbols(names: Sequence[str], symbols: Mapping[str, str] | None = None) -> list[str]:
    """Return the current human symbol of each name, after applying `symbols`. Unknown names are unchanged."""
    if symbols:
        names = [symbols.get(name, name) for name in names]
    return list(_map_tuple_to_human_symbols(tuple(names)))


@lru_cache(N_CACHED_GENE_LISTS)
def _map_tuple_to_human_symbols(names: tuple[str, ...]) -> tuple[str, ...]:
    identities = identify_genes(list(dict.fromkeys(names)))
    return tuple(identities[name].human_symbol if name in identities else name for name in names)


@cache
def load_gene_id_tables() -> GeneIdTables:
    """Load the bundled identifier and ortholog tables, once per process."""
    human = _read_id_table("human_ids.tsv.gz")
    rodents = _read_id_table("orthologs.tsv.gz")
    # The human rows come last, so that they override rodent rows with the same key.
    all_species = pd.concat([rodents, human.assign(human_symbol=human["symbol"])])
    symbol_pairs = zip(all_species["symbol"].tolist(), all_species["human_symbol"].tolist(), strict=True)
    genes = [GeneIdentity(symbol, human_symbol) for symbol, human_symbol in symbol_pairs]
    return GeneIdTables(
        by_ensembl_id=_index_unambiguous_ids(all_species["ensembl"].tolist(), genes),
        by_entrez_id=dict(zip(all_species["entrez"].tolist(), genes, strict=True)),
        human_symbol_by_symbol=dict(genes),
        human_symbol_by_alias=_index_unambiguous_ids(human["aliases"].tolist(), human["symbol"].tolist()),
    )


def _read_id_table(file_name: str) -> pd.DataFrame:
    return pd.read_csv(GENE_IDS_DIRECTORY / file_name, sep="\t", dtype=object, na_filter=False)


def _index_unambiguous_ids[Gene](id_lists: list[str], genes: list[Gene]) -> dict[str, Gene]:
    """Map each id in the "|"-separated `id_lists` to its gene, omitting ids that are listed more than once."""
    gene_by_id: dict[str, Gene | None] = {}
    for id_list, gene in zip(id_lists, genes, strict=True):
        for gene_id in id_list.split("|"):
            gene_by_id[gene_id] = None if gene_id in gene_by_id else gene
    return {gene_id: gene for gene_id, gene in gene_by_id.items() if gene_id and gene}
