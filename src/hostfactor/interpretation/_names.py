"""The name and kind of each network.

A network that an atlas or a gene set guided has that name, unless its top genes contradict it. Any other has a name
that ends in a direction, which says whether the named genes go up or down with its score. The name comes from the first
of these that applies: the blood atlas's network that it resembles, a dependence on the genes' mean level, genes that a
genotype controls, its best term, and its top genes.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hostfactor._data.gene_ids import map_to_human_symbols
from hostfactor._model.atlas import NetworkLabel
from hostfactor._model.blood_atlas import (
    CELL_TYPE_KIND,
    GENOTYPE_KIND,
    TECHNICAL_KIND,
    load_blood_atlas,
    load_bundled_atlas,
)
from hostfactor._model.fitted_model import FittedModel
from hostfactor.interpretation._flags import flag_background_factors
from hostfactor.interpretation._gene_sets import BLOOD_MODULE_SOURCE
from hostfactor.interpretation._similarity import MIN_SIMILARITY, NetworkProfiles, Similarity, compute_atlas_similarity

NUISANCE_KINDS = (TECHNICAL_KIND, GENOTYPE_KIND)
# A factor resembles an atlas network from this similarity on. Between 0.4 and 0.6 it is mostly a mixture of several.
MIN_RESEMBLANCE = 0.6
# It must also have this many of the network's markers, which a panel may lack.
MIN_SHARED_MARKERS = 2
# A term can name one direction of a network if it contains these fractions of its core and of its top genes.
MIN_NAMING_OVERLAP = 0.1
MIN_NAMING_COVERAGE = 0.2
# At this q-value, none of a hundred networks is likely to be named by chance.
MAX_NAMING_Q_VALUE = 1e-3
# The number of a network's top genes. A term or an atlas network gives its name only if it has one of them.
N_REPRESENTATIVE_GENES = 5
N_NAMING_GENES = 3
# Genes whose expression is set by sex, by a common deletion or by a strong cis eQTL. The list is model-labelled. A
# network is of the kind "genotype" if they have most of the variance of its core.
GENOTYPE_GENES = frozenset(
    """XIST TSIX RPS4Y1 RPS4Y2 EIF1AY KDM5D DDX3Y USP9Y UTY ZFY PRKY TXLNGY TMSB4Y NLGN4Y TTTY14 TTTY15 BCORP1
    HLA-DRB1 HLA-DRB3 HLA-DRB4 HLA-DRB5 HLA-DRB6 HLA-DQA1 HLA-DQA2 HLA-DQB1 HLA-DQB2 GSTM1 GSTM2 GSTT1 UGT2B17 RHD
    LILRA3 SIGLEC14 APOBEC3B BTNL3 BTNL8 ERAP2 UTS2 ZFP57 MYOM2 FOLR3 PSPHP1 CHURC1 KANSL1-AS1 LRRC37A LRRC37A2
    LRRC37A4P TMEM176A TMEM176B CLEC12A CLEC12B""".split()  # noqa: SIM905
)


class _Name(NamedTuple):
    """One row of the table of names. `term` and `q` are set if an enriched term gave the name."""

    name: str
    kind: str | None = None
    term: str | None = None
    direction: str | None = None
    q: float = np.nan


def select_best_terms(model: FittedModel, terms: pd.DataFrame) -> pd.DataFrame:
    """Select, per factor and direction, the significant term that best coincides with the core, by the F1 score.

    The p-value would favor large sets, such as the response to interferon gamma for the genes of type I interferon.
    """
    # Any term of strongly or weakly expressed genes would be enriched in a factor that depends on mean expression.
    background_factors = [model.factors.names[flag.factor] for flag in flag_background_factors(model)]
    is_eligible = (
        (terms["overlap"] >= MIN_NAMING_OVERLAP * terms["list_size"])
        & (terms["coverage"] >= MIN_NAMING_COVERAGE)
        & (terms["q"] <= MAX_NAMING_Q_VALUE)
        # Many titles of the blood modules are "TBA", or name another cell type than the one that has their genes.
        & (terms["source"] != BLOOD_MODULE_SOURCE)
        & ~terms["factor"].isin(background_factors)
    )
    eligible = terms[is_eligible]
    f1 = 2 * eligible["overlap"] / (eligible["list_size"] + eligible["set_size"])
    return eligible.iloc[np.argsort(-f1.to_numpy(), kind="stable")].drop_duplicates(["factor", "direction"])


def name_networks(
    model: FittedModel,
    core_genes: pd.DataFrame,
    best_terms: pd.DataFrame,
    symbols: Mapping[str, str],
    *,
    use_atlas: bool,
) -> pd.DataFrame:
    """Tabulate each factor's distinct name, atlas id, kind and top genes, and the term behind the name.

    `core_genes` has a row per factor and gene, in descending order of importance. If `use_atlas`, a factor that no
    atlas guided may be named after the blood atlas's network that it resembles.
    """
    top_genes = _list_top_genes(model.factors.names, core_genes)
    term_records = best_terms.to_dict("records")
    similarity = compute_atlas_similarity(NetworkProfiles.from_model(model, symbols), load_blood_atlas())
    resemblances = _find_resemblances(model, similarity) if use_atlas else {}
    background_factors = _find_background_factors(model, similarity)
    human_symbols = _normalize_symbols(model, core_genes["symbol"].tolist())
    genotype_factors = _find_genotype_factors(core_genes, human_symbols)
    rows = []
    for index, (label, factor) in enumerate(zip(model.factor_labels, model.factors.names, strict=True)):
        top_symbols = [human_symbols[symbol] for symbol in top_genes[factor]]
        if label is not None and label.name is not None and not _lacks_markers(label, top_symbols):
            row = _Name(label.name, label.kind, direction="up")
        elif index in resemblances:
            row = resemblances[index]
        elif index in background_factors:
            direction = _find_background_direction(model, index)
            row = _Name(f"weakly expressed genes {direction}", TECHNICAL_KIND, direction=direction)
        elif factor in genotype_factors:
            row = _Name(_format_top_genes(top_genes[factor]), GENOTYPE_KIND)
        else:
            row = _name_after_term(top_genes[factor], [term for term in term_records if term["factor"] == factor])
        rows.append(row)

    table = pd.DataFrame(rows, pd.Index(model.factors.names, name="factor"), columns=list(_Name._fields), dtype=object)
    first_genes = [next(iter(genes), "") for genes in top_genes.values()]
    table["name"] = make_names_distinct(table["name"].tolist(), first_genes)
    table["top_genes"] = [",".join(genes) for genes in top_genes.values()]
    table.insert(1, "atlas_id", pd.Series(model.atlas_ids, table.index, dtype=object))
    atlas_names = [label.name if label is not None and label.atlas_id else None for label in model.factor_labels]
    table.insert(2, "atlas_name", pd.Series(atlas_names, table.index, dtype=object))
    return table.astype({"q": float})


def has_lost_atlas_name(network: Mapping[Any, Any]) -> bool:
    """Return whether a row of the table of names is of a named atlas network whose top genes contradict that name."""
    return network["atlas_name"] is not None and not network["name"].startswith(network["atlas_name"])


def _lacks_markers(label: NetworkLabel, top_genes: Iterable[str]) -> bool:
    """Return whether `label` is of a biological network of the blood atlas, and no marker is among `top_genes`.

    A factor can follow the weak loadings of its prior while the markers are absent or unrelated to it. A technical
    network is exempt, because its name describes a property of thousands of genes.
    """
    blood_atlas = load_bundled_atlas()
    atlas_ids = [atlas_label.id for atlas_label in blood_atlas.atlas.labels]
    if label.id not in atlas_ids or label.kind == TECHNICAL_KIND:
        return False
    markers = blood_atlas.markers[atlas_ids.index(label.id)]
    return set(top_genes).isdisjoint(map(str.upper, markers))


def make_names_distinct(names: list[str], top_genes: list[str]) -> list[str]:
    """Append its top gene to each repeated name, and then its number to those that still repeat."""
    numbers = [f"network {index + 1}" for index in range(len(names))]
    for suffixes in (top_genes, numbers):
        counts = Counter(name.casefold() for name in names)
        names = [
            f"{name} ({suffix})" if suffix and counts[name.casefold()] > 1 else name
            for name, suffix in zip(names, suffixes, strict=True)
        ]
    return names


def _find_resemblances(model: FittedModel, similarity: Similarity) -> dict[int, _Name]:
    """Name each factor that is the best match of a blood atlas network, and whose own best match that network is."""
    blood_atlas = load_bundled_atlas()
    strength = similarity.strength
    resemblances = {}
    for factor, network in enumerate(strength.argmax(axis=1).tolist()):
        label = blood_atlas.atlas.labels[network]
        is_mutual = strength[:, network].argmax() == factor and label.id not in model.atlas_ids
        if not is_mutual or strength[factor, network] < MIN_RESEMBLANCE:
            continue
        shared_genes = similarity.get_leading_terms(factor, network).index
        if len(shared_genes.intersection(blood_atlas.markers[network])) >= MIN_SHARED_MARKERS:
            direction = "up" if similarity.values[factor, network] > 0 else "down"
            resemblances[factor] = _Name(f"{label.name} {direction}", label.kind, direction=direction)
    return resemblances


def _find_background_factors(model: FittedModel, similarity: Similarity) -> set[int]:
    """Find the factors that follow the genes' mean level, and not because a cell type's genes are abundant."""
    is_cell_type = [label.kind == CELL_TYPE_KIND for label in load_blood_atlas().labels]
    has_cell_type = np.any(similarity.strength[:, is_cell_type] >= MIN_SIMILARITY, axis=1)
    return {flag.factor for flag in flag_background_factors(model) if not has_cell_type[flag.factor]}


def _find_background_direction(model: FittedModel, factor: int) -> str:
    """Return whether the weakly expressed genes of the factor's main view go up or down, relative to the others."""
    view_index = model.view_variance[factor].argmax()
    ranks = np.argsort(np.argsort(model.views[view_index].mean))
    loadings = model.factors.loadings[factor, model.view_slices[view_index]]
    return "up" if loadings @ (ranks - ranks.mean()) < 0 else "down"


def _normalize_symbols(model: FittedModel, symbols: list[str]) -> dict[str, str]:
    """Map each of `symbols`, in any view, species or letter case, to its human symbol in upper case."""
    names = list(dict.fromkeys(symbols))
    unprefixed_names = names
    for view in model.views[1:]:
        unprefixed_names = [name.removeprefix(model.get_gene_prefix(view)) for name in unprefixed_names]
    human_symbols = map_to_human_symbols(unprefixed_names)
    return {name: symbol.upper() for name, symbol in zip(names, human_symbols, strict=True)}


def _find_genotype_factors(core_genes: pd.DataFrame, human_symbols: dict[str, str]) -> set[str]:
    """Find the factors whose cores have most of their variance in `GENOTYPE_GENES`."""
    is_genotype_gene = [human_symbols[symbol] in GENOTYPE_GENES for symbol in core_genes["symbol"].tolist()]
    variances = core_genes["effect"] ** 2
    genotype_variances = (variances * is_genotype_gene).groupby(core_genes["factor"]).sum()
    is_genotype = genotype_variances > variances.groupby(core_genes["factor"]).sum() / 2
    return set(is_genotype.index[is_genotype])


def _list_top_genes(factor_names: list[str], core_genes: pd.DataFrame) -> dict[str, dict[str, str]]:
    """Map each factor to the directions of its top genes, by symbol and in descending order of importance."""
    top_rows = core_genes.drop_duplicates(["factor", "symbol"]).groupby("factor").head(N_REPRESENTATIVE_GENES)
    top_genes: dict[str, dict[str, str]] = {factor: {} for factor in factor_names}
    for factor, symbol, direction in top_rows[["factor", "symbol", "direction"]].to_numpy().tolist():
        top_genes[factor][symbol] = direction
    return top_genes


def _name_after_term(top_genes: dict[str, str], best_terms: list[dict[Any, Any]]) -> _Name:
    """Name a network after the best term that has one of its top genes, or else after those genes."""
    for term in best_terms:
        if not top_genes.keys().isdisjoint(term["genes"].split(",")):
            name = f"{term['name']} {term['direction']}"
            return _Name(name, term=term["term"], direction=term["direction"], q=term["q"])
    return _Name(_format_top_genes(top_genes))


def _format_top_genes(top_genes: dict[str, str]) -> str:
    """List the top genes by direction, as in "RPS4Y1, KDM5D up; XIST down"."""
    symbols_by_direction: dict[str, list[str]] = {}
    for symbol, direction in list(top_genes.items())[:N_NAMING_GENES]:
        symbols_by_direction.setdefault(direction, []).append(symbol)
    clauses = [f"{', '.join(symbols)} {direction}" for direction, symbols in symbols_by_direction.items()]
    return "; ".join(clauses) or "no confident genes"
