"""The atlas type: networks that were learned elsewhere, which a fit uses as the prior means of its loadings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.gene_ids import map_to_human_symbols, match_genes_across_id_types
from hostfactor._model.gene_statistics import GeneStatistics

# The kind of a network that a user's gene set defines. It is not part of an atlas, and so has no atlas id.
GENE_SET_KIND = "gene set"


@dataclass(frozen=True)
class NetworkLabel:
    """The identity of an atlas network or gene set, which a factor that it guides keeps in the saved model."""

    id: str
    name: str | None = None  # None if the network comes from a fitted model and has only an id.
    kind: str | None = None

    @property
    def atlas_id(self) -> str | None:
        return None if self.kind == GENE_SET_KIND else self.id


@dataclass(frozen=True)
class Atlas:
    """The mean loadings of K networks on G genes. Their spread is estimated from the cohort that they are fitted to.

    Attributes
    ----------
    genes : list of str
    loadings : float32 array of shape (K, G)
        The loadings of standardized genes on scores with unit variance.
    labels : list of NetworkLabel
    gene_statistics : GeneStatistics, optional
        None unless the atlas was built from many cohorts. Its genes are then current human symbols.
    """

    genes: list[str]
    loadings: FloatArray
    labels: list[NetworkLabel]
    gene_statistics: GeneStatistics | None = None

    def match_genes(self, genes: Sequence[str]) -> Self:
        """Return the atlas over `genes`, which may be symbols, Entrez or Ensembl ids. Unknown genes load 0."""
        return self.take_genes(self.find_genes(genes), genes)

    def find_genes(self, genes: Sequence[str], symbol_by_id: Mapping[str, str] | None = None) -> IndexArray:
        """Return the index of each of `genes` in the atlas, or -1. `symbol_by_id` adds to the bundled id tables."""
        if self.gene_statistics is None:
            return match_genes_across_id_types(genes, self.genes, symbol_by_id)
        # Every default fit matches the bundled atlas. Normalizing its symbols too would add a third to a small fit.
        index_by_symbol = {symbol: index for index, symbol in enumerate(self.genes)}
        symbols = map_to_human_symbols(genes, symbol_by_id)
        symbols = [symbol if symbol in index_by_symbol else symbol.upper() for symbol in symbols]
        return np.array([index_by_symbol.get(symbol, -1) for symbol in symbols], np.intp)

    def take_genes(self, indices: IndexArray, genes: Sequence[str]) -> Self:
        """Return the atlas of the genes at `indices`, renamed to `genes`. An index of -1 denotes an unknown gene."""
        loadings = self.loadings.take(indices, axis=1)
        loadings[:, indices < 0] = 0
        statistics = self.gene_statistics and self.gene_statistics.take_genes(indices)
        return replace(self, genes=list(genes), loadings=loadings, gene_statistics=statistics)
