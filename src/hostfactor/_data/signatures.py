"""A published gene signature, and its conversion from a list of signed genes or a mapping of weights."""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._data.name_matching import find_duplicates, format_cell
from hostfactor._errors import InputError
from hostfactor._formatting import format_items

# Text that is copied from a paper has a minus sign or an en dash in place of a hyphen.
MINUS_SIGNS = ("-", "−", "–")


@dataclass(frozen=True, kw_only=True)
class Signature:
    """A linear score of the log values of some genes.

    Attributes
    ----------
    name : str
    weights : dict
        The weight of each gene, which is 1 or -1 unless `is_weighted`.
    is_weighted : bool
        If false, the score is the mean of the up genes minus the mean of the down genes.
    high_class : str or None
        The class that a high score indicates, if the source says so.
    unscored_genes : tuple of str
        The genes that the source lists without the weight or direction that the others have.
    """

    name: str
    weights: dict[str, float]
    is_weighted: bool
    high_class: str | None = None
    unscored_genes: tuple[str, ...] = ()

    @classmethod
    def from_signed_genes(cls, name: str, genes: Iterable[object]) -> Signature:
        """Create an unweighted signature. A down gene starts with a minus sign."""
        texts = [text for text in map(format_cell, genes) if text]
        pairs = [
            (text.lstrip("".join(MINUS_SIGNS) + "+ "), -1.0 if text.startswith(MINUS_SIGNS) else 1.0) for text in texts
        ]
        return cls.from_pairs(name, pairs, is_weighted=False)

    @classmethod
    def from_weights(cls, name: str, weights: Mapping[object, object]) -> Signature:
        """Create a weighted signature from a dict or a Series."""
        pairs = []
        for gene, weight in weights.items():
            if not isinstance(weight, numbers.Real) or not math.isfinite(weight):
                raise InputError(f"In signature {name!r}, the weight of {gene!r} is {weight!r}, not a finite number.")
            pairs.append((format_cell(gene), float(weight)))
        return cls.from_pairs(name, pairs, is_weighted=True)

    @classmethod
    def from_pairs(cls, name: str, pairs: Iterable[tuple[str, float]], *, is_weighted: bool) -> Signature:
        """Create a signature from genes and their weights. A gene that is listed again is one of several probes."""
        pairs = [(gene, weight) for gene, weight in pairs if weight != 0]
        if not pairs:
            raise InputError(f"Signature {name!r} has no gene with a weight other than 0.")
        weights: dict[str, float] = {}
        if is_weighted:
            for gene, weight in pairs:
                weights[gene] = weights.get(gene, 0.0) + weight
            return cls(name=name, weights=weights, is_weighted=True)
        conflicting_genes = find_duplicates([gene for gene, _ in dict.fromkeys(pairs)])
        if conflicting_genes:
            raise InputError(f"Signature {name!r} has {format_items(conflicting_genes)} both up and down.")
        return cls(name=name, weights=dict(pairs), is_weighted=False)

    def compute_coefficients(self, is_measured: BoolArray) -> FloatArray:
        """Compute the coefficient of each gene if only those in `is_measured` are available."""
        coefficients = np.array(list(self.weights.values())) * is_measured
        if self.is_weighted:
            return coefficients
        group_sizes = np.where(coefficients > 0, np.sum(coefficients > 0), np.sum(coefficients < 0))
        return coefficients / np.maximum(group_sizes, 1)
