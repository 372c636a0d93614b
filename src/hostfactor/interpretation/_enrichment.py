"""Gene set enrichment (over-representation analysis).

A `GeneSetTable` holds gene sets as a sparse matrix. `index_gene_sets` matches it to the modeled genes, and
`compute_enrichment` tests lists of genes against the result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import gammaln

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._associations.multiple_testing import MAX_Q_VALUE, compute_q_values
from hostfactor._data.gene_ids import GeneIdentity, identify_genes, map_to_human_symbols, normalize_gene_name
from hostfactor._io.gene_sets import GeneSets

# A set with fewer modeled genes is not tested.
MIN_SET_SIZE = 3
# Two terms are redundant if the Jaccard index of their overlaps with a gene list is at least this.
MIN_REDUNDANT_JACCARD = 0.5
# The column `coverage` is the fraction that a term contains of a list's first N_TOP_GENES genes that are in any set.
N_TOP_GENES = 30

ENRICHMENT_DTYPES = {
    "factor": object,
    "direction": object,
    "term": object,
    "name": object,
    "overlap": int,
    "p": float,
    "q": float,
    "genes": object,
    "fold": float,
    "set_size": int,
    "list_size": int,
    "coverage": float,
    "source": object,
    "folded_into": object,
}


@dataclass(frozen=True, eq=False, kw_only=True)
class GeneSetTable:
    """Gene sets in a form that does not depend on the data, so that one table serves many models.

    Attributes
    ----------
    terms : DataFrame
        One row per set, with the columns term, name and source.
    genes : list of str
        The distinct gene names in the sets.
    membership : boolean sparse array of shape (n_sets, len(genes))
    """

    terms: pd.DataFrame
    genes: list[str]
    membership: csr_array

    @classmethod
    def from_collections(cls, collections: Sequence[GeneSets]) -> Self:
        """Concatenate the sets of `collections`. A gene that a set lists twice counts once."""
        members = [genes for collection in collections for genes in collection.members]
        gene_codes, genes = pd.factorize(np.array(list(chain.from_iterable(members)), object))
        set_codes = np.repeat(np.arange(len(members)), list(map(len, members)))
        term_rows = [
            (term, name, collection.source)
            for collection in collections
            for term, name in zip(collection.terms, collection.names, strict=True)
        ]
        return cls(
            terms=pd.DataFrame(term_rows, columns=["term", "name", "source"], dtype=object),
            genes=genes.tolist(),
            membership=_build_indicator(set_codes, gene_codes, (len(members), len(genes))),
        )

    @cached_property
    def normalized_genes(self) -> list[str]:
        return list(map(normalize_gene_name, self.genes))

    @cached_property
    def identities(self) -> dict[str, GeneIdentity]:
        return identify_genes(self.genes)


@dataclass(frozen=True, eq=False, kw_only=True)
class GeneSetIndex:
    """The gene sets that are large enough to be tested among some background genes.

    Attributes
    ----------
    background : list of str
    terms : DataFrame
        One row per tested set, with the columns term, name, source and size.
    membership : boolean sparse array of shape (len(background), len(terms))
    n_matched : int
        The number of background genes that are in any set.
    n_inexact : int
        The number of those that match only in another letter case, by a previous symbol or as orthologs.
    """

    background: list[str]
    terms: pd.DataFrame
    membership: csr_array
    n_matched: int
    n_inexact: int


def _build_indicator(rows: IndexArray, columns: IndexArray, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape)


def index_gene_sets(table: GeneSetTable, background: Sequence[str], measured_genes: Sequence[str] = ()) -> GeneSetIndex:
    """Match the sets of `table` to the distinct `background` genes.

    `measured_genes` may include genes that were not modeled. A name that matches one of those is not assigned to a
    background gene, and they can make a case-insensitive match ambiguous.
    """
    index_by_gene = dict.fromkeys(measured_genes, -1) | {gene: index for index, gene in enumerate(background)}
    gene_indices = _match_set_genes(table, index_by_gene)
    matched_names = np.flatnonzero(gene_indices >= 0)
    assignment = _build_indicator(matched_names, gene_indices[matched_names], (len(table.genes), len(background)))
    membership = table.membership @ assignment
    set_sizes = membership.sum(axis=1)
    tested_sets = np.flatnonzero(set_sizes >= MIN_SET_SIZE)
    n_matched = len(np.unique(gene_indices[matched_names]))
    return GeneSetIndex(
        background=list(background),
        terms=table.terms.assign(size=set_sizes).iloc[tested_sets].reset_index(drop=True),
        membership=csr_array(membership[tested_sets].T),
        n_matched=n_matched,
        n_inexact=n_matched - len(set(background).intersection(table.genes)),
    )


def _match_set_genes(table: GeneSetTable, index_by_gene: Mapping[str, int]) -> IndexArray:
    """Return the value in `index_by_gene` of each gene of `table`, or -1.

    A gene matches by its name, else by a normalized name that is unique in the data, else by its current symbol or its
    human ortholog. Several may have one match, because collections differ in their spelling.
    """
    if not table.genes:
        return np.zeros(0, np.intp)
    index_by_key: dict[str, int | None] = {}
    for key, index in zip(map(normalize_gene_name, index_by_gene), index_by_gene.values(), strict=True):
        index_by_key[key] = None if key in index_by_key else index
    index_by_ortholog: dict[str, int] = {}
    for symbol, index in zip(map_to_human_symbols(list(index_by_gene)), index_by_gene.values(), strict=True):
        # The first background gene takes precedence.
        if index_by_ortholog.get(symbol, -1) < 0:
            index_by_ortholog[symbol] = index

    indices = []
    for name, key in zip(table.genes, table.normalized_genes, strict=True):
        match = index_by_gene.get(name, index_by_key.get(key))
        if match is None and (identity := table.identities.get(name)):
            match = index_by_gene.get(identity.symbol, index_by_ortholog.get(identity.human_symbol))
        indices.append(-1 if match is None else match)
    return np.array(indices, np.intp)


def compute_enrichment(gene_lists: Mapping[tuple[str, str], IndexArray], index: GeneSetIndex) -> pd.DataFrame:
    """Test each gene list against every set with a one-sided hypergeometric test.

    The p-values of each list are adjusted by the Benjamini-Hochberg procedure.

    Parameters
    ----------
    gene_lists : mapping of (factor, direction) to array
        Distinct indices into `index.background`, in descending order of importance.
    index : GeneSetIndex

    Returns
    -------
    DataFrame
        One row per list and significant term, in ascending order of p-value within a list, with the columns of
        `ENRICHMENT_DTYPES`.
    """
    term_ids, term_names, sources = (index.terms[name].to_numpy() for name in ("term", "name", "source"))
    set_sizes = index.terms["size"].to_numpy()
    background = np.array(index.background, object)
    lists = list(gene_lists.values())
    list_indices, set_indices, overlaps, p_values = _test_overlaps(lists, index)

    rows = []
    offsets = np.searchsorted(list_indices, np.arange(len(lists) + 1))
    for key, genes, start, stop in zip(gene_lists, lists, offsets[:-1], offsets[1:], strict=True):
        q_values = compute_q_values(p_values[start:stop], len(term_ids))
        tests = start + np.flatnonzero(q_values <= MAX_Q_VALUE)
        if not tests.size:
            continue
        tests = tests[np.lexsort([term_ids[set_indices[tests]], p_values[tests]])]
        sets = set_indices[tests]
        sets_by_gene = index.membership[genes]
        membership = sets_by_gene[:, sets].toarray().T
        top_genes = np.flatnonzero(np.diff(sets_by_gene.indptr))[:N_TOP_GENES]
        representatives = _find_representative_terms(membership)
        columns = [
            term_ids[sets],
            term_names[sets],
            overlaps[tests],
            p_values[tests],
            q_values[tests - start],
            [",".join(background[genes[is_member]]) for is_member in membership],
            overlaps[tests] / len(genes) / (set_sizes[sets] / len(background)),
            set_sizes[sets],
            np.full(len(sets), len(genes)),
            membership[:, top_genes].mean(axis=1),
            sources[sets],
            np.where(representatives >= 0, term_ids[sets[representatives]], ""),
        ]
        rows += [(*key, *cells) for cells in zip(*columns, strict=True)]
    return pd.DataFrame(rows, columns=list(ENRICHMENT_DTYPES), dtype=object).astype(ENRICHMENT_DTYPES)


def _test_overlaps(
    lists: list[IndexArray], index: GeneSetIndex
) -> tuple[IndexArray, IndexArray, IndexArray, FloatArray]:
    """Return the list, set, overlap and p-value of each pair whose overlap exceeds its expectation, sorted by list.

    Any other pair has a p-value of at least 1/2, so it cannot change a q-value below that.
    """
    n_genes = len(index.background)
    list_sizes = np.array(list(map(len, lists)), np.intp)
    genes = np.concatenate([np.zeros(0, np.intp), *lists])
    lists_by_gene = _build_indicator(np.repeat(np.arange(len(lists)), list_sizes), genes, (len(lists), n_genes))
    pairs = (lists_by_gene.astype(np.intp) @ index.membership).tocoo()
    set_sizes = index.terms["size"].to_numpy()[pairs.col]
    is_enriched = pairs.data * n_genes > set_sizes * list_sizes[pairs.row]
    list_indices = pairs.row[is_enriched]
    overlaps = pairs.data[is_enriched]
    p_values = compute_hypergeometric_tails(overlaps, set_sizes[is_enriched], list_sizes[list_indices], n_genes)
    return list_indices, pairs.col[is_enriched], overlaps, p_values


def compute_hypergeometric_tails(
    overlaps: IndexArray, set_sizes: IndexArray, list_sizes: IndexArray, background_size: int
) -> FloatArray:
    """Compute the probability that a random list has at least each of `overlaps`, which must exceed their means.

    The probabilities are summed by their recurrence until the terms are negligible. `scipy.stats.hypergeom.sf` gives
    the same values, but takes longer than all other steps of `find_networks` together.
    """
    log_factorials = gammaln(np.arange(1, background_size + 2))

    def compute_log_binomial(n: IndexArray | int, k: IndexArray) -> FloatArray:
        return log_factorials[n] - log_factorials[k] - log_factorials[n - k]

    terms = np.exp(
        compute_log_binomial(set_sizes, overlaps)
        + compute_log_binomial(background_size - set_sizes, list_sizes - overlaps)
        - compute_log_binomial(background_size, list_sizes)
    )
    tails = terms.copy()
    # The four cells of the contingency table of each unfinished sum.
    active = np.arange(len(tails))
    in_both = overlaps.astype(float)
    set_only = set_sizes - in_both
    list_only = list_sizes - in_both
    in_neither = background_size - set_sizes - list_only
    step = 0
    while active.size:
        numerators = (set_only[active] - step) * (list_only[active] - step)
        step += 1
        terms *= numerators / ((in_both[active] + step) * (in_neither[active] + step))
        tails[active] += terms
        is_unfinished = terms > np.finfo(float).eps * tails[active]
        active = active[is_unfinished]
        terms = terms[is_unfinished]
    return tails


def _find_representative_terms(membership: BoolArray) -> IndexArray:
    """Return, for each row of `membership`, the earlier row with which it is redundant, or -1 if there is none."""
    indicators = membership.astype(np.float32)
    intersections = indicators @ indicators.T
    sizes = intersections.diagonal()
    unions = sizes[:, None] + sizes - intersections
    is_redundant = np.triu(intersections >= MIN_REDUNDANT_JACCARD * unions, 1)
    representatives = np.full(len(membership), -1)
    for term in range(len(membership)):
        if representatives[term] < 0:
            representatives[is_redundant[term] & (representatives < 0)] = term
    return representatives
