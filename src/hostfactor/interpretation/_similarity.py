"""The similarity of networks from different fits, over the genes that both have.

It is the cosine between the signed squares of the loadings. Squaring leaves the leading genes, which replicate, and
removes the bulk of weak loadings, which follows the cohort and the platform.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.gene_ids import map_to_human_symbols, match_genes, merge_duplicate_genes
from hostfactor._model.atlas import Atlas
from hostfactor._model.fitted_model import FittedModel

# Two networks have their leading genes in common from this similarity on.
MIN_SIMILARITY = 0.4
# A similarity must exceed the best that either network reaches when the genes are permuted. Chance matches are
# likely only among few genes, so the number of permutations is this budget over the number of genes, within limits.
PERMUTATION_BUDGET = 200_000
MIN_PERMUTATIONS = 20
MAX_PERMUTATIONS = 1000
# The genes behind a similarity are at most this many, each with more than this fraction of the largest term.
N_LEADING_TERMS = 20
MIN_LEADING_FRACTION = 0.01


@dataclass(frozen=True)
class NetworkProfiles:
    """The signed squared loadings of K networks on unique genes, which have their human symbols where they have one."""

    genes: list[str]
    values: FloatArray

    @classmethod
    def from_model(cls, model: FittedModel, symbols: Mapping[str, str] | None = None) -> Self:
        """Take the factors of all views, with the probes of a gene averaged. `symbols` maps unprefixed ids."""
        genes = []
        for view in model.views:
            view_symbols = map_to_human_symbols(view.genes, symbols)
            genes += [model.get_gene_prefix(view) + view_symbols[index] for index in view.selected_indices]
        merged = merge_duplicate_genes(_square_loadings(model.factors.loadings, model.relative_sds), genes, add=False)
        return cls(merged.genes, merged.values)


@dataclass(frozen=True, kw_only=True)
class Similarity:
    """The similarities between the networks of two fits.

    Attributes
    ----------
    values : array of shape (K1, K2)
        From -1 to 1. A negative value means that the scores run in opposite directions.
    is_significant : boolean array of shape (K1, K2)
        Whether a value is beyond chance. With few shared genes, large values arise by chance.
    genes : list of str
        The G shared genes.
    first, second : arrays of shape (K1, G) and (K2, G)
        The profiles on those genes, with unit norm.
    """

    values: FloatArray
    is_significant: BoolArray
    genes: list[str]
    first: FloatArray
    second: FloatArray

    @property
    def strength(self) -> FloatArray:
        """The absolute values, with 0 for those that are not significant."""
        return np.abs(self.values) * self.is_significant

    def get_leading_terms(self, first_factor: int, second_factor: int) -> pd.Series:
        """Return the largest terms of the absolute similarity of two networks, by gene and in descending order."""
        terms = self.first[first_factor] * self.second[second_factor]
        terms *= np.sign(terms.sum())
        indices = np.argsort(-terms, kind="stable")[:N_LEADING_TERMS]
        indices = indices[terms[indices] > MIN_LEADING_FRACTION * terms.max(initial=0)]
        return pd.Series(terms[indices], [self.genes[index] for index in indices])


def compute_similarity(first: NetworkProfiles, second: NetworkProfiles) -> Similarity:
    """Compare every network of `first` with every network of `second`."""
    second_indices = match_genes(first.genes, second.genes)
    return _compare_profiles(first, second_indices, second.values[:, second_indices[second_indices >= 0]])


def compute_atlas_similarity(profiles: NetworkProfiles, atlas: Atlas) -> Similarity:
    """Compare every network of `profiles` with every network of an atlas that has gene statistics."""
    assert atlas.gene_statistics is not None
    atlas_indices = atlas.find_genes(profiles.genes)
    shared_indices = atlas_indices[atlas_indices >= 0]
    atlas_values = _square_loadings(atlas.loadings[:, shared_indices], atlas.gene_statistics.sd[shared_indices])
    return _compare_profiles(profiles, atlas_indices, atlas_values)


def _compare_profiles(first: NetworkProfiles, matches: IndexArray, second_values: FloatArray) -> Similarity:
    """Compare `first` with `second_values`, which have a column for each gene whose entry in `matches` is not -1."""
    first_indices = np.flatnonzero(matches >= 0)
    first_values = _normalize_profiles(first.values[:, first_indices])
    second_values = _normalize_profiles(second_values)
    values = first_values @ second_values.T

    rng = np.random.default_rng(0)
    second_by_gene = np.ascontiguousarray(second_values.T)
    null_maxima = np.zeros_like(values)
    n_genes = len(first_indices)
    n_permutations = np.clip(PERMUTATION_BUDGET // n_genes, MIN_PERMUTATIONS, MAX_PERMUTATIONS) if n_genes else 0
    for _ in range(n_permutations):
        permuted = second_by_gene[rng.permutation(n_genes)]
        np.maximum(null_maxima, np.abs(first_values @ permuted), out=null_maxima)
    thresholds = np.maximum.outer(null_maxima.max(axis=1, initial=0), null_maxima.max(axis=0, initial=0))
    return Similarity(
        values=values,
        is_significant=np.abs(values) > thresholds,
        genes=[first.genes[index] for index in first_indices],
        first=first_values,
        second=second_values,
    )


def _square_loadings(loadings: FloatArray, sds: FloatArray) -> FloatArray:
    """Square the loadings on the scale by which a network's genes are ranked, and keep their signs."""
    return (loadings * np.abs(loadings) * sds).astype(np.float32)


def _normalize_profiles(values: FloatArray) -> FloatArray:
    """Clip each row at its second largest magnitude, so that one gene is no match, and scale it to unit norm."""
    if values.shape[1] > 1:
        limits = np.partition(np.abs(values), -2, axis=1)[:, [-2]]
        values = values.clip(-limits, limits)
    return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), np.float32(1e-20))
