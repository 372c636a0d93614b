"""The sentences that name a network's genes, and say how those genes relate to an outcome."""

from collections.abc import Sequence

import numpy as np

from hostfactor._formatting import format_q_value, join_words
from hostfactor.report._data import ReportData

# The numbers of genes that a sentence names: of a term, and of a network's direction or of the direct weights.
N_NAMED_TERM_GENES = 3
N_NAMED_TOP_GENES = 4


def list_top_symbols(data: ReportData, factor: int, direction: str) -> list[str]:
    """List the most important genes of one direction of a network."""
    return list(dict.fromkeys(_get_gene_column(data, factor, direction, "symbol")))[:N_NAMED_TOP_GENES]


def describe_gene_trend(
    data: ReportData, factor: int, outcome_name: str, direction: str, term_symbols: Sequence[str] = ()
) -> str:
    """Describe how the genes of one direction of a network relate to an outcome, and which named genes deviate.

    A gene also loads on other factors, which may outweigh this one. The description therefore rests on its own test, in
    the network's best contrast, and not on the sign of its loading. `term_symbols` restricts the genes.
    """
    result = data.associations_by_outcome[outcome_name]
    named_symbols = list(term_symbols[:N_NAMED_TERM_GENES]) or list_top_symbols(data, factor, direction)
    if not result.contrasts:
        return _format_trends(outcome_name, None, {})
    contrast = int(result.networks.find_best_contrasts()[factor])
    effects = result.genes.effect[contrast]
    is_significant = result.genes.is_significant[contrast]

    # Each named gene is represented by its top probe.
    symbols = _get_gene_column(data, factor, direction, "symbol")
    gene_indices = _get_gene_column(data, factor, direction, "gene_index")
    gene_trends: dict[str, str | None] = {}
    for symbol in named_symbols:
        gene = gene_indices[symbols.tolist().index(symbol)]
        gene_trends[symbol] = (
            f"are {result.describe_direction(contrast, effects[gene])}" if is_significant[gene] else None
        )

    # The group has the direction in which most of its genes are significant. Failing that, it has the direction of a
    # significant network, if it has several genes and most of their effects agree with it.
    group_indices = gene_indices[np.isin(symbols, term_symbols)] if term_symbols else gene_indices
    signs = np.sign(effects[group_indices])
    implied_sign = np.sign(result.networks.effect[contrast, factor]) * (1 if direction == "up" else -1)
    group_signs = [sign for sign in (1, -1) if np.mean(is_significant[group_indices] & (signs == sign)) > 1 / 2]
    if result.networks.is_significant[contrast, factor] and len(signs) > 1 and np.mean(signs == implied_sign) > 1 / 2:
        group_signs.append(implied_sign)
    group_trend = f"are {result.describe_direction(contrast, group_signs[0])}" if group_signs else None
    return _format_trends(outcome_name, group_trend, gene_trends)


def _format_trends(outcome_name: str, group_trend: str | None, gene_trends: dict[str, str | None]) -> str:
    """Combine the trend of a group with those of its named genes. A trend that is not significant is None."""
    if group_trend and group_trend in gene_trends.values():
        exceptions = [symbol for symbol, trend in gene_trends.items() if trend != group_trend]
        if exceptions:
            return f"{group_trend}, though not significantly for {join_words(exceptions, 'or')}"
        return group_trend

    first_trend = next(filter(None, gene_trends.values()), None)
    if first_trend is None:
        if group_trend:
            return f"{group_trend} on average, though the named ones are not individually significant"
        return f"are not significantly associated with {outcome_name}"

    agreeing_symbols = [symbol for symbol, trend in gene_trends.items() if trend == first_trend]
    if group_trend:
        group_clause = f"differ in the direction of their association with {outcome_name}"
    else:
        group_clause = f"are not significantly associated with {outcome_name} as a group"
    return f"{group_clause}, but the values of {join_words(agreeing_symbols)} {first_trend}"


def describe_network_genes(data: ReportData, factor: int, outcome_name: str) -> str:
    """Describe the genes that give a network its name, their trend, and the best term of the opposite direction."""
    network = data.network_records[factor]
    genes = data.genes_by_factor[factor]
    noun = data.feature_noun
    if not len(genes):
        return f"No {noun} has a significant loading on it."
    if isinstance(network["term"], str):
        direction = network["direction"]
        term_symbols = _list_term_symbols(data, factor, direction)
        subject = f"Its genes in this term {_format_term_evidence(data, factor, direction)}"
    else:
        direction = genes["direction"][0]
        term_symbols = []
        subject = f"Its top {noun}s ({', '.join(list_top_symbols(data, factor, direction))})"

    if outcome_name in data.associations_by_outcome:
        text = f"{subject} {describe_gene_trend(data, factor, outcome_name, direction, term_symbols)}."
    else:
        text = f"{subject} are among its {direction} {noun}s."
    opposite = "down" if direction == "up" else "up"
    opposite_term = network[f"{opposite}_term"]
    if isinstance(opposite_term, str):
        text += (
            f" Its {opposite} genes are enriched in {opposite_term} {_format_term_evidence(data, factor, opposite)}."
        )
    return text


def _get_gene_column(data: ReportData, factor: int, direction: str, column_name: str) -> np.ndarray:
    genes = data.genes_by_factor[factor]
    return genes[column_name][genes["direction"] == direction]


def _get_best_term(data: ReportData, factor: int, direction: str) -> np.void:
    terms = data.terms_by_factor[factor]
    name = data.network_records[factor][f"{direction}_term"]
    return terms[(terms["direction"] == direction) & (terms["name"] == name)][0]


def _list_term_symbols(data: ReportData, factor: int, direction: str) -> list[str]:
    """List the genes of the best term. A symbol may contain a comma, so the term's list is searched and not split."""
    delimited_list = f",{_get_best_term(data, factor, direction)['genes']},"
    symbols = dict.fromkeys(_get_gene_column(data, factor, direction, "symbol"))
    offsets = {symbol: delimited_list.find(f",{symbol},") for symbol in symbols}
    return sorted((symbol for symbol in symbols if offsets[symbol] >= 0), key=lambda symbol: offsets[symbol])


def _format_term_evidence(data: ReportData, factor: int, direction: str) -> str:
    symbols = _list_term_symbols(data, factor, direction)
    listing = ", ".join(symbols[:N_NAMED_TERM_GENES])
    if len(symbols) > N_NAMED_TERM_GENES:
        listing += " and others"
    return f"({listing}; enrichment {format_q_value(_get_best_term(data, factor, direction)['q'])})"
