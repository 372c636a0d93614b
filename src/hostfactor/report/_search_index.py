"""The index of the page's search: each gene's names, networks, weights and values, and each enriched term."""

import base64
import gzip
import json
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray
from hostfactor._data.gene_ids import load_gene_id_tables, map_to_human_symbols
from hostfactor._model import tables
from hostfactor._model.fitted_model import FittedModel
from hostfactor.plotting._names import make_name_formatter
from hostfactor.plotting._score_charts import restore_gene_scale
from hostfactor.report._data import ReportData

# These limits apply over all outcomes, so that the size of the page does not grow with the number of classes.
MAX_INDEXED_GROUPS = 16
MAX_INDEXED_TASKS = 16
# The search names the network that a gene correlates with most, from this absolute correlation.
MIN_INDEXED_CORRELATION = 0.5


def encode_search_index(data: ReportData) -> str:
    """Encode each gene's networks, weights and group statistics for templates/search.js.

    The JSON is compressed and Base64-encoded, because the page decodes it only when the reader searches.
    """
    model = data.model
    networks = data.networks
    modeled_genes = set(model.modeled_genes)
    reference_genes = set(model.reference_weights) if model.is_panel else set()
    unmodeled_genes = set(model.genes) - modeled_genes - reference_genes

    def list_ids_and_symbols(genes: set[str]) -> list[str]:
        return sorted(genes | {networks.input_symbols.get(gene, gene) for gene in genes})

    factor_indices = {name: factor for factor, name in enumerate(model.factors.names)}
    memberships = networks.displayed_genes
    index = {
        "ids": model.modeled_genes,
        "symbols": networks.symbols,
        "networkLabels": data.network_labels,
        "unmodeledGenes": list_ids_and_symbols(unmodeled_genes),
        "unmodeledReason": "is not in the panel" if model.is_panel else "is not among the genes that were modeled",
        "referenceGenes": list_ids_and_symbols(reference_genes),
        "viewPrefixes": [model.get_gene_prefix(view) for view in model.views[1:]],
        "discreteRanges": [
            [view_slice.start, view_slice.stop]
            for view, view_slice in zip(model.views, model.view_slices, strict=True)
            if not view.is_platform_dependent
        ],
        "memberships": {
            "genes": memberships["gene_index"].tolist(),
            "factors": memberships["factor"].map(factor_indices).tolist(),
            "directions": memberships["direction"].tolist(),
        },
        "aliases": _encode_aliases(data),
        "correlations": _encode_correlations(data),
        "terms": _encode_terms(data),
        "weights": _encode_weights(model),
        "groups": _encode_groups(data),
    }
    compressed = gzip.compress(
        json.dumps(index, separators=(",", ":"), allow_nan=False).encode(), compresslevel=4, mtime=0
    )
    return base64.b64encode(compressed).decode()


def _encode_weights(model: FittedModel) -> list[dict[str, Any]]:
    """Encode each task's weights per standard deviation of the gene, with two significant digits."""
    if not model.outcomes:
        return []
    format_names = make_name_formatter(model)
    weights = tables.build_signature_table(model)["weight"].to_numpy().reshape(-1, len(model.gene_sds))
    entries = []
    for task, name in enumerate(model.task_names[:MAX_INDEXED_TASKS]):
        standardized_weights = np.nan_to_num(weights[task] * model.gene_sds).tolist()
        rounded_weights = [float(f"{weight:.2g}") for weight in standardized_weights]
        entries.append({"name": format_names(name), "values": rounded_weights})
    return entries


def _encode_groups(data: ReportData) -> list[dict[str, Any]]:
    """Encode each gene's count of values in the largest groups of samples, and its mean and quartiles as hundredths."""
    if data.gene_values is None:
        return []
    rows_by_group = {
        (outcome_name, label): rows
        for outcome_name, groups in data.sample_groups.items()
        for label, rows in groups.items()
    }
    largest_groups = sorted(rows_by_group, key=lambda group: -len(rows_by_group[group]))[:MAX_INDEXED_GROUPS]
    values = restore_gene_scale(data.model, data.gene_values.standardized)
    entries = []
    for (outcome_name, label), rows in rows_by_group.items():
        if (outcome_name, label) in largest_groups:
            statistics = _compute_column_statistics(values[rows])
            encoded = {name: _convert_to_hundredths(statistic) for name, statistic in statistics.items()}
            counts = np.sum(~np.isnan(values[rows]), axis=0).tolist()
            entries.append({"outcome": outcome_name, "name": label, "sampleCounts": counts, "statistics": encoded})
    return entries


def _compute_column_statistics(values: FloatArray) -> dict[str, FloatArray]:
    """Compute the mean and the quartiles of each column's observed values, or NaN if it has none."""
    counts = np.sum(~np.isnan(values), axis=0)
    statistics: dict[str, FloatArray] = {"mean": np.nansum(values, axis=0) / np.where(counts, counts, np.nan)}
    # np.nanquantile loops over the columns in Python, which takes a second per group for 20,000 genes.
    sorted_values = np.sort(values, axis=0)
    columns = np.arange(values.shape[1])
    for name, probability in {"lowerQuartile": 0.25, "median": 0.5, "upperQuartile": 0.75}.items():
        ranks = probability * np.maximum(counts - 1, 0)
        lower = sorted_values[np.floor(ranks).astype(np.intp), columns]
        upper = sorted_values[np.ceil(ranks).astype(np.intp), columns]
        statistics[name] = lower + (upper - lower) * (ranks % 1)
    return statistics


def _convert_to_hundredths(values: FloatArray) -> list[int | None]:
    hundredths = np.nan_to_num(100 * values).round().astype(int)
    return np.where(np.isnan(values), np.array(None), hundredths).tolist()


def _encode_aliases(data: ReportData) -> list[str]:
    """List each modeled gene's current human symbol and previous symbols, other than its own, separated by spaces."""
    model = data.model
    aliases_by_symbol = defaultdict(list)
    for alias, symbol in load_gene_id_tables().human_symbol_by_alias.items():
        aliases_by_symbol[symbol].append(alias)
    encoded = []
    for view, view_slice in zip(model.views, model.view_slices, strict=True):
        names = [symbol.removeprefix(model.get_gene_prefix(view)) for symbol in data.networks.symbols[view_slice]]
        for name, symbol in zip(names, map_to_human_symbols(names), strict=True):
            aliases = dict.fromkeys([symbol, *aliases_by_symbol.get(symbol, [])])
            encoded.append(" ".join(alias for alias in aliases if alias != name))
    return encoded


def _encode_correlations(data: ReportData) -> dict[str, list[int]]:
    """Encode the network whose scores each gene's measured values correlate with most, and r in hundredths."""
    if data.gene_values is None or not data.model.n_factors:
        return {"genes": [], "factors": [], "values": []}
    values = data.gene_values.standardized.astype(np.float32)
    is_measured = (~np.isnan(values)).astype(np.float32)
    counts = np.maximum(is_measured.sum(axis=0), 1)
    centered = np.nan_to_num(values - np.nansum(values, axis=0) / counts)
    scores = data.scores[data.gene_values.rows].astype(np.float32).T
    score_squares = scores**2 @ is_measured - (scores @ is_measured) ** 2 / counts
    correlations = scores @ centered / np.sqrt(np.maximum(score_squares * np.sum(centered**2, axis=0), 1e-12))
    factors = np.abs(correlations).argmax(axis=0)
    strongest = correlations[factors, np.arange(len(factors))]
    genes = np.flatnonzero(np.abs(strongest) >= MIN_INDEXED_CORRELATION)
    return {
        "genes": genes.tolist(),
        "factors": factors[genes].tolist(),
        "values": (100 * strongest[genes]).round().astype(int).tolist(),
    }


def _encode_terms(data: ReportData) -> dict[str, list[Any]]:
    """Encode every enriched term, including those that the tables fold into a near duplicate."""
    terms = data.networks.terms
    factor_indices = {name: factor for factor, name in enumerate(data.model.factors.names)}
    term_codes, term_keys = pd.factorize(pd.Series(list(zip(terms["term"], terms["name"], strict=True)), dtype=object))
    return {
        "ids": [term_id for term_id, _ in term_keys],
        "names": [name for _, name in term_keys],
        "codes": term_codes.tolist(),
        "factors": terms["factor"].map(factor_indices).tolist(),
        "directions": terms["direction"].tolist(),
        "q": [float(f"{q_value:.2g}") for q_value in terms["q"]],
    }
