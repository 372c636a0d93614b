"""Features that overlap or share an id: the nested ranks of a taxonomy, and the modified sites of one protein."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._io.column_names import SITE_COLUMN_REGEXES, simplify_column_names
from hostfactor._io.files import InputPath, select_layer

_RANK_BY_PREFIX = {
    "d": "domain",
    "k": "kingdom",
    "p": "phylum",
    "c": "class",
    "o": "order",
    "f": "family",
    "g": "genus",
    "s": "species",
    "t": "strain",
}
_RANK_PREFIX_PATTERN = re.compile(rf"\s*([{''.join(_RANK_BY_PREFIX)}])__")
# In order of precedence. R's make.names converts the others to a point.
_LINEAGE_SEPARATOR_PATTERNS = (re.compile(r"\|"), re.compile(";"), re.compile(r"\.(?=[a-z]__)"))
# The ids are tested for lineages in a subsample of this size.
_MAX_INSPECTED_IDS = 100
# A parent's value includes its child's, apart from rounding, in at least this fraction of the comparisons.
_MIN_NESTED_FRACTION = 0.9


class RankSelection(NamedTuple):
    """One rank of a table in which each read is counted again at every rank."""

    name: str
    gene_mask: BoolArray
    other_names: list[str]
    is_compositional: bool  # Whether the top rank sums to 1 or to 100.


def select_nested_rank(
    path: InputPath, genes: Sequence[str], values: FloatArray, known_genes: Sequence[str], layer: str | None
) -> RankSelection | None:
    """Select one rank if the `genes` are lineages that extend one another, or else return None.

    It is `layer`, or else the rank of a model's `known_genes`, or else the species, the totals or the deepest level.
    """
    inspected_ids = genes[:: len(genes) // _MAX_INSPECTED_IDS + 1]
    for separator in _LINEAGE_SEPARATOR_PATTERNS:
        if sum(bool(separator.search(gene)) for gene in inspected_ids) > len(inspected_ids) / 4:
            break
    else:
        return None
    lineages = [tuple(separator.split(gene)) for gene in genes]
    index_by_lineage = {lineage: index for index, lineage in enumerate(lineages)}
    parents = np.array([index_by_lineage.get(lineage[:-1], -1) for lineage in lineages])
    has_parent = parents >= 0
    # A protein group such as P1;P2 may extend another too, so ids without a taxon's prefix need a clear majority.
    min_fraction = 1 / 4 if any("__" in gene for gene in inspected_ids) else 1 / 2
    if has_parent.mean() <= min_fraction or not _are_values_nested(
        values[:, has_parent], values[:, parents[has_parent]]
    ):
        return None

    has_ranks = any(_RANK_PREFIX_PATTERN.match(lineage[0]) for lineage in lineages)
    ranks = np.array([_get_rank_name(lineage, has_ranks=has_ranks) for lineage in lineages], dtype=object)
    rank_names = list(dict.fromkeys(ranks[np.argsort([len(lineage) for lineage in lineages], kind="stable")]))
    if layer is not None:
        rank = select_layer(path, rank_names, layer)
    elif known_ranks := Counter(ranks[pd.Index(genes).isin(known_genes)]):
        rank = known_ranks.most_common(1)[0][0]
    elif has_ranks or not any("g__" in gene for gene in genes):
        rank = "species" if "species" in rank_names else rank_names[-1]
    else:  # HUMAnN lists each pathway's total, and then divides it among the taxa.
        rank = rank_names[0]
    root_totals = np.nansum(values[:, [len(lineage) == 1 for lineage in lineages]], axis=1)
    return RankSelection(
        name=rank,
        gene_mask=ranks == rank,
        other_names=[name for name in rank_names if name != rank],
        is_compositional=any(np.isclose(np.median(root_totals), total, rtol=0.02) for total in (1, 100)),
    )


def _are_values_nested(children: FloatArray, parents: FloatArray) -> bool:
    """Return whether parents include their children. In QIIME's tables, a parent has only the unassigned reads."""
    is_present = children > 0
    return bool(np.sum(is_present & (parents >= 0.99 * children)) >= _MIN_NESTED_FRACTION * is_present.sum())


def _get_rank_name(lineage: Sequence[str], *, has_ranks: bool) -> str:
    if has_ranks and (match := _RANK_PREFIX_PATTERN.match(lineage[-1])):
        return _RANK_BY_PREFIX[match[1]]
    return f"level {len(lineage)}"


def find_site_columns(text: pd.DataFrame, id_column: int) -> list[int]:
    """Return the columns that are named as the residue and the position of a site. A genomic position is none."""
    names = simplify_column_names(list(text.columns))
    if any(re.fullmatch("chr|chrom|chromosome(name)?|seqnames", name) for name in names):
        return []
    site_columns = []
    for regex in SITE_COLUMN_REGEXES:
        matches = [index for index, name in enumerate(names) if index != id_column and re.fullmatch(regex, name)]
        site_columns += matches[:1]
    return site_columns


def build_site_ids(text: pd.DataFrame, id_column: int, known_genes: Sequence[str]) -> pd.Series | None:
    """Return ids such as P04637_S15 if the rows are the sites of proteins, or else None.

    They are if a column is named as a site, and the plain ids repeat or a model has the ids with sites.
    """
    site_columns = find_site_columns(text, id_column)
    if not site_columns:
        return None
    ids = text.iloc[:, id_column]
    # MaxQuant lists every protein that has the peptide, and the site's position in each.
    protein, *site_parts = (text.iloc[:, index].str.partition(";")[0] for index in (id_column, *site_columns))
    sites = pd.concat(site_parts, axis=1).sum(axis=1)
    site_ids = (protein + "_" + sites).where((sites != "") & (ids != ""), ids)
    if known_genes:
        return site_ids if site_ids.isin(known_genes).sum() > ids.isin(known_genes).sum() else None
    return site_ids if site_ids.nunique() > protein.nunique() else None
