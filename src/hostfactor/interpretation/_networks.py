"""The factors of a model as named gene networks: their members, enriched terms, summary table and export formats."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._data.gene_ids import identify_genes
from hostfactor._diagnostics import Diagnostic, get_messages, make_info
from hostfactor._formatting import format_items
from hostfactor._io.results import escape_cell, write_rows
from hostfactor._model import tables
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.posterior import MIN_REPLICABILITY
from hostfactor.interpretation._annotation_file import load_model_annotation
from hostfactor.interpretation._arguments import get_fitted_model
from hostfactor.interpretation._enrichment import (
    MIN_SET_SIZE,
    N_TOP_GENES,
    GeneSetIndex,
    GeneSetTable,
    compute_enrichment,
    index_gene_sets,
)
from hostfactor.interpretation._gene_sets import Annotation, read_annotation
from hostfactor.interpretation._names import NUISANCE_KINDS, has_lost_atlas_name, name_networks, select_best_terms

# Only the core of a network, which is its largest loadings, is tested: thousands of genes would dilute enrichment.
MAX_CORE_SIZE = 300
# A broad factor has no informative members. Its core is this fraction of the genes, if their z exceeds the minimum.
BROAD_CORE_FRACTION = 0.1
MIN_BROAD_CORE_Z = 3

# Gene sets apply only if this fraction of the modeled genes match, or of the sets' genes if those are fewer.
MIN_MATCHED_FRACTION = 0.2
# The repr lists this many networks.
N_REPR_NETWORKS = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class Networks:
    """The gene networks of a fitted model, which `find_networks` returns.

    Attributes
    ----------
    summary : DataFrame
        One row per factor, as in networks.tsv: its `name`, `atlas_id`, `kind`, `top_genes`, numbers of members,
        `variance_explained`, `replicability`, and fraction of each prediction.
    genes : DataFrame
        One row per factor and member gene, in descending order of importance. `effect` is the change in the gene's log
        value per standard deviation of the score, `loading` is that in standard deviations of the gene, and `z` is the
        absolute loading over its posterior standard deviation. `core` marks the genes that were tested for enrichment.
    terms : DataFrame
        One row per factor, direction and enriched term, as in enrichment.tsv.
    notices : list of str
        Messages on how the genes were matched to the gene sets.
    rule : {"posterior", "3sd"}
        The rule that selected the members.
    """

    summary: pd.DataFrame
    terms: pd.DataFrame
    rule: str
    # The columns of `genes`, with `gene_index` and `member`, for all genes that are members or in a core.
    memberships: pd.DataFrame
    fails_to_replicate: BoolArray
    symbols: list[str]  # The display name of each modeled gene.
    input_symbols: dict[str, str]  # The symbol of each input gene whose id differs from it.
    gene_set_index: GeneSetIndex  # The tested gene sets, of the view that has the most.
    diagnostics: list[Diagnostic]

    def __repr__(self) -> str:
        names = [f"{number}. {name}" for number, name in enumerate(self.summary["name"][:N_REPR_NETWORKS], start=1)]
        ellipsis = ["..."] if len(self.summary) > N_REPR_NETWORKS else []
        counts = (
            f"{len(self.summary):,} networks, {len(self.genes):,} memberships and {len(self.terms):,} enriched terms"
        )
        return "\n    ".join([f"Networks: {counts}", *names, *ellipsis, "attributes: summary, genes, terms, notices"])

    @cached_property
    def genes(self) -> pd.DataFrame:
        members = self.memberships[self.memberships["member"]]
        return members.drop(columns=["gene_index", "member"]).reset_index(drop=True)

    @cached_property
    def displayed_genes(self) -> pd.DataFrame:
        """The genes that a report lists: those of `genes` and the cores, but of a broad network only its core."""
        is_broad = self.memberships["factor"].isin(self.summary.index[self.summary["broad"]])
        return self.memberships[self.memberships["core"] | ~is_broad].reset_index(drop=True)

    @property
    def notices(self) -> list[str]:
        return get_messages(self.diagnostics)

    @property
    def is_nuisance(self) -> pd.Series:
        """Whether each network is technical or a genotype, and so says little about a disease."""
        return self.summary["kind"].isin(NUISANCE_KINDS)

    def write_edges(self, path: Path | str) -> None:
        """Write an edge list from each factor to its genes, with the column names that Cytoscape recognizes.

        A broad network has few members or none, so its strongest genes are written too, with `member` set to False.

        Parameters
        ----------
        path : path
            The TSV file to write.
        """
        genes = self.memberships
        replicability = {name: escape_cell(round(value, 2)) for name, value in self.summary["replicability"].items()}
        columns = {
            "source": genes["factor"].tolist(),
            "interaction": genes["direction"].tolist(),
            "target": _escape_names(genes["gene"].tolist()),
            "symbol": _escape_names(genes["symbol"].tolist()),
            "effect": [f"{effect:.4g}" for effect in genes["effect"].tolist()],
            "z": [f"{z:.4g}" for z in genes["z"].tolist()],
            "core": list(map(str, genes["core"].tolist())),
            "replicability": [replicability[name] for name in genes["factor"].tolist()],
        }
        if "view" in genes:
            columns["view"] = _escape_names(genes["view"].tolist())
        columns["member"] = list(map(str, genes["member"].tolist()))
        write_rows(Path(path), [list(columns), *zip(*columns.values(), strict=True)])

    def write_gmt(self, path: Path | str) -> None:
        """Write the genes of `write_edges` as one gene set per factor and direction, described by the network's name.

        Parameters
        ----------
        path : path
            The GMT file to write.
        """
        symbols_by_set: dict[tuple[str, str], list[str]] = {}
        for factor, direction, symbol in self.memberships[["factor", "direction", "symbol"]].to_numpy().tolist():
            symbols_by_set.setdefault((factor, direction), []).append(symbol)
        descriptions = {
            factor: f"{name} ({remark})" if remark else name
            for factor, name, remark in self.summary[["name", "remark"]].itertuples()
        }
        rows = [
            [f"{factor}_{direction}", *_escape_names([descriptions[factor], *dict.fromkeys(symbols)])]
            for (factor, direction), symbols in symbols_by_set.items()
        ]
        write_rows(Path(path), rows)


class _ViewEnrichment(NamedTuple):
    """The enriched terms of one view, and the gene sets that were tested."""

    gene_set_index: GeneSetIndex
    terms: pd.DataFrame
    diagnostics: list[Diagnostic]


def find_networks(
    model: Any,
    gene_sets: Sequence[Path | str] | Path | str | None = None,
    gene_table: pd.DataFrame | Path | str | None = None,
    gene_column: str | None = None,
    rule: str | None = None,
) -> Networks:
    """Select each factor's member genes, test them for gene set enrichment, and name the resulting networks.

    Parameters
    ----------
    model : fitted estimator or path
        An estimator, a saved model or a results directory. A directory's own options replace the defaults below.
    gene_sets : path or sequence of paths, optional
        GMT files, or an OBO file and a GAF file. They replace the bundled sets, unless one path is "bundled".
    gene_table : DataFrame or path, optional
        A table with the symbol of each probe or other id.
    gene_column : str, optional
        The column of `gene_table` that has the symbols. By default, the one with the most names in the gene sets.
    rule : {"posterior", "3sd"}, default="posterior"
        Whether members are the model's `support_`, or the genes beyond three standard deviations of the loadings.

    Returns
    -------
    Networks
        The tables of the networks, of their genes and of their enriched terms.

    Examples
    --------
    >>> from hostfactor import FactorModel
    >>> from hostfactor.bundled import influenza
    >>> from hostfactor.interpretation import find_networks
    >>> X, _ = influenza()
    >>> networks = find_networks(FactorModel(max_genes=500).fit(X))
    >>> names = networks.summary["name"]
    """
    previous = load_model_annotation(model)
    model = get_fitted_model(model)
    annotation = read_annotation(model.unprefixed_genes, gene_sets, gene_table, gene_column, rule, previous)
    return build_networks(model, annotation)


def build_networks(model: FittedModel, annotation: Annotation) -> Networks:
    """Build the networks of `model` from an annotation that has already been read."""
    factors = model.factors
    unprefixed_symbols = _add_bundled_symbols(annotation.symbols, model.unprefixed_genes)
    input_symbols = _prefix_symbols(model, unprefixed_symbols)
    symbols = [input_symbols.get(gene, gene) for gene in model.modeled_genes]
    diagnostics = []
    if n_renamed := sum(gene in input_symbols for gene in model.modeled_genes):
        message = f"Gene symbols replace the ids of {n_renamed:,} of the {len(symbols):,} modeled genes."
        diagnostics.append(make_info("gene_symbols_used", message, n_renamed=n_renamed, n_genes=len(symbols)))

    genes = _select_network_genes(model, symbols, annotation.rule)
    core_genes = genes[genes["core"]].drop_duplicates(["factor", "direction", "symbol"])
    enrichments = [
        _enrich_view(model, index, core_genes, annotation, unprefixed_symbols) for index in range(len(model.views))
    ]
    for enrichment in enrichments:
        diagnostics += enrichment.diagnostics
    nonempty_terms = [enrichment.terms for enrichment in enrichments if len(enrichment.terms)]
    terms = pd.concat(nonempty_terms or [enrichments[0].terms], ignore_index=True)
    terms["replicability"] = terms["factor"].map(pd.Series(factors.replicability, factors.names))

    best_terms = select_best_terms(model, terms)
    names = name_networks(model, core_genes, best_terms, unprefixed_symbols, use_atlas=annotation.use_bundled)
    # An atlas network is exempt from the split-half test, but not if it has lost its name and so is like a new one.
    has_lost_name = np.array(list(map(has_lost_atlas_name, names.to_dict("records"))), bool)
    fails_to_replicate = factors.fails_to_replicate | (has_lost_name & (factors.replicability < MIN_REPLICABILITY))
    indexes = [enrichment.gene_set_index for enrichment in enrichments]
    return Networks(
        summary=_summarize_networks(model, names, genes[genes["member"]], best_terms, fails_to_replicate),
        fails_to_replicate=fails_to_replicate,
        terms=terms,
        memberships=genes,
        symbols=symbols,
        input_symbols=input_symbols,
        rule=annotation.rule,
        gene_set_index=max(indexes, key=lambda index: len(index.terms)),
        diagnostics=diagnostics,
    )


def _add_bundled_symbols(symbols: dict[str, str], genes: list[str]) -> dict[str, str]:
    """Add symbols for the Ensembl and Entrez ids among `genes` that remain after the user's own `symbols`."""
    names = {gene: symbols.get(gene, gene) for gene in genes}
    identities = identify_genes(list(names.values()))
    names |= {gene: identities[name].symbol for gene, name in names.items() if name in identities}
    return {gene: name for gene, name in names.items() if name != gene}


def _prefix_symbols(model: FittedModel, symbols: dict[str, str]) -> dict[str, str]:
    """Map the model's gene names to symbols, both with the prefix of their view."""
    prefixed_symbols: dict[str, str] = {}
    for view in model.views:
        prefix = model.get_gene_prefix(view)
        prefixed_symbols |= {prefix + gene: prefix + symbols[gene] for gene in view.genes if gene in symbols}
    return prefixed_symbols


def _select_network_genes(model: FittedModel, symbols: list[str], rule: str) -> pd.DataFrame:
    """Build a table with one row per factor and member or core gene, in descending order of importance."""
    factors = model.factors
    loadings = factors.loadings.astype(float)
    is_member = factors.support if rule == "posterior" else _apply_three_sd_rule(loadings, model.view_slices)
    z_scores = np.abs(loadings) / np.sqrt(np.maximum(factors.variance, 1e-12))
    # This is between the correlation, which favors genes of low variance, and the log change, which favors noisy ones.
    importance = np.abs(loadings) * np.sqrt(model.relative_sds)

    is_core = np.zeros_like(is_member)
    for view_index, view_slice in enumerate(model.view_slices):
        ranks = np.argsort(np.argsort(-importance[:, view_slice], axis=1, kind="stable"), axis=1)
        broad_core_size = np.clip(BROAD_CORE_FRACTION * ranks.shape[1], N_TOP_GENES, MAX_CORE_SIZE)
        broad_core = (ranks < broad_core_size) & (z_scores[:, view_slice] > MIN_BROAD_CORE_Z)
        sparse_core = is_member[:, view_slice] & (ranks < MAX_CORE_SIZE)
        # A network can be sparse in some views, and yet broad in the view of which it explains the most.
        is_strongest_view = model.view_variance.argmax(axis=1) == view_index
        is_broad = factors.is_broad | (
            is_strongest_view & ~is_member[:, view_slice].any(axis=1) & is_member.any(axis=1)
        )
        is_core[:, view_slice] = np.where(is_broad[:, None], broad_core, sparse_core)

    order = np.argsort(-importance, axis=1, kind="stable")
    factor_indices, selected_ranks = np.nonzero(np.take_along_axis(is_member | is_core, order, axis=1))
    gene_indices = order[factor_indices, selected_ranks]
    selected_loadings = loadings[factor_indices, gene_indices]
    columns = {
        "factor": np.array(factors.names, dtype=object)[factor_indices],
        "direction": np.array(["down", "up"], dtype=object)[(selected_loadings > 0).astype(int)],
        "gene": np.array(model.modeled_genes, dtype=object)[gene_indices],
        "symbol": np.array(symbols, dtype=object)[gene_indices],
        "effect": selected_loadings * model.gene_sds[gene_indices],
        "loading": selected_loadings,
        "z": z_scores[factor_indices, gene_indices],
        "core": is_core[factor_indices, gene_indices],
        "gene_index": gene_indices,
        "member": is_member[factor_indices, gene_indices],
    }
    if len(model.views) > 1:
        columns["view"] = model.gene_views[gene_indices]
    return pd.DataFrame(columns)


def _apply_three_sd_rule(loadings: FloatArray, view_slices: list[slice]) -> BoolArray:
    """Select the loadings that exceed three standard deviations of their factor's loadings in their view."""
    blocks = [loadings[:, view_slice] for view_slice in view_slices if view_slice.stop > view_slice.start]
    return np.hstack([np.abs(block) > 3 * block.std(axis=1, keepdims=True) for block in blocks])


def _enrich_view(
    model: FittedModel, view_index: int, core_genes: pd.DataFrame, annotation: Annotation, symbols: dict[str, str]
) -> _ViewEnrichment:
    """Test the core genes in one view, with that view's modeled genes as the background."""
    view = model.views[view_index]
    view_slice = model.view_slices[view_index]
    measured_genes = [symbols.get(gene, gene) for gene in view.genes]
    background = list(dict.fromkeys(measured_genes[gene] for gene in view.selected_indices))
    if model.n_factors:
        index, diagnostics = _index_applicable_sets(annotation, background, measured_genes)
    else:
        index = _index_no_sets(background)
        diagnostics = []

    prefix = model.get_gene_prefix(view)
    prefixed_background = [prefix + gene for gene in background]
    core_genes = core_genes[core_genes["gene_index"].between(view_slice.start, view_slice.stop - 1)]
    index_by_symbol = {symbol: index for index, symbol in enumerate(prefixed_background)}
    indices_by_list: dict[tuple[str, str], list[int]] = {}
    for factor, direction, symbol in core_genes[["factor", "direction", "symbol"]].to_numpy().tolist():
        indices_by_list.setdefault((factor, direction), []).append(index_by_symbol[symbol])
    gene_lists = {key: np.array(indices) for key, indices in indices_by_list.items()}
    terms = compute_enrichment(gene_lists, replace(index, background=prefixed_background))
    if len(model.views) == 1:
        return _ViewEnrichment(index, terms, diagnostics)

    if model.n_factors and index.terms.empty:
        message = (
            "its features are in no gene set, so they are not tested. If they are genes, map them with --gene-table."
        )
        diagnostics = [make_info("view_not_in_gene_sets", message, view=view.name)]
    diagnostics = [diagnostic.add_prefix(f"View {view.name!r}: ") for diagnostic in diagnostics]
    return _ViewEnrichment(index, terms.assign(view=view.name), diagnostics)


def _index_no_sets(background: list[str]) -> GeneSetIndex:
    return index_gene_sets(GeneSetTable.from_collections([]), background)


def _index_applicable_sets(
    annotation: Annotation, background: list[str], measured_genes: list[str]
) -> tuple[GeneSetIndex, list[Diagnostic]]:
    """Index the annotation's gene sets, without the bundled ones if too few genes match."""
    table = annotation.gene_set_table
    index = index_gene_sets(table, background, measured_genes)
    counts = {"n_matched": index.n_matched, "n_genes": len(background)}
    overlap = f"{index.n_matched:,} of the {len(background):,} modeled genes are in the gene sets"
    if index.n_inexact:
        overlap += f" ({index.n_inexact:,} of them in another letter case, by a previous symbol or as orthologs)"
    if index.n_matched >= MIN_MATCHED_FRACTION * min(len(background), len(table.genes)):
        message = f"{overlap}; {len(index.terms):,} sets have at least {MIN_SET_SIZE} of them and were tested."
        return index, [make_info("gene_set_overlap", message, **counts)]

    message = (
        f"Only {overlap}. The data have {format_items(background, 3)}; the sets have "
        f"{format_items(table.genes, 3)}. Map the ids with --gene-table, or give sets for this organism with "
        "--gene-sets."
    )
    diagnostics = [make_info("low_gene_set_overlap", message, **counts)]
    if not annotation.use_bundled:
        return index, diagnostics

    message = "The bundled sets, which are for human, mouse and rat genes, were not used."
    diagnostics.append(make_info("bundled_sets_skipped", message))
    if not annotation.user_sets:
        return _index_no_sets(background), diagnostics
    index, user_diagnostics = _index_applicable_sets(replace(annotation, use_bundled=False), background, measured_genes)
    return index, diagnostics + user_diagnostics


def _summarize_networks(
    model: FittedModel,
    names: pd.DataFrame,
    members: pd.DataFrame,
    best_terms: pd.DataFrame,
    fails_to_replicate: BoolArray,
) -> pd.DataFrame:
    """Extend the table of `name_networks` to the table of networks."""
    factors = model.factors
    summary = names.copy()
    factor_names = summary.index
    for direction in ("up", "down"):
        member_counts = members["factor"][members["direction"] == direction].value_counts()
        summary[f"{direction}_term"] = best_terms[best_terms["direction"] == direction].set_index("factor")["name"]
        summary[f"n_{direction}"] = member_counts.reindex(factor_names, fill_value=0)
    summary["top_genes"] = summary.pop("top_genes")
    summary["variance_explained"] = factors.variance_explained
    summary["replicability"] = factors.replicability
    summary["broad"] = factors.is_broad

    remark_masks = {"broad": factors.is_broad, "did not replicate": fails_to_replicate}
    if model.traces:
        summary["agreement"] = model.traces.chain_agreement
        remark_masks["chains differ"] = model.traces.has_chain_disagreement
    remarks = [
        ", ".join(remark for remark, mask in remark_masks.items() if mask[factor]) for factor in range(model.n_factors)
    ]
    summary["remark"] = pd.Series(remarks, factor_names, dtype=object)
    if len(model.views) > 1:
        summary = summary.join(tables.build_view_variance_table(model).add_prefix("variance:"))
    return summary.join(tables.build_variance_fraction_table(model).T.add_prefix("share:"))


def _escape_names(names: list[str]) -> list[str]:
    """Escape names for GMT and Cytoscape readers, which split at tabs and line breaks even inside quotes."""
    escaped = {name: escape_cell(" ".join(name.split())) for name in set(names)}
    return [escaped[name] for name in names]
