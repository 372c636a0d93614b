"""The reader of the gene sets that serve as the prior of a fit."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hostfactor._io.gene_sets import read_gene_sets


def read_prior_sets(paths: Sequence[Path]) -> dict[str, list[str]]:
    """Read the genes of each set by its name. A name that is not unique gets the set's id and file as a suffix."""
    collections = read_gene_sets(paths)
    name_counts = Counter(name for collection in collections for name in collection.names)
    gene_sets = {}
    for collection in collections:
        for term, name, members in zip(collection.terms, collection.names, collection.members, strict=True):
            gene_sets[name if name_counts[name] == 1 else f"{name} ({term} in {collection.source})"] = members
    return gene_sets
