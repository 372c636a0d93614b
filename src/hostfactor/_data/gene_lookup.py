"""Find the features that measure the genes which a user names, whatever the type of either id."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from hostfactor._data.gene_ids import load_gene_id_tables, map_to_human_symbols, match_genes


def find_features(
    genes: Sequence[str], features: Sequence[str], symbols: Mapping[str, str] | None = None
) -> dict[str, list[str]]:
    """List for each gene the feature of that name or else all features, such as probes, of that human symbol.

    `symbols` maps feature ids to symbols, in addition to the bundled tables.
    """
    features = list(dict.fromkeys(features))
    indices = match_genes(genes, features)
    matches = {gene: [features[index]] if index >= 0 else [] for gene, index in zip(genes, indices, strict=True)}
    if all(matches.values()):
        return matches
    features_by_symbol = defaultdict(list)
    for feature, symbol in zip(features, map_to_human_symbols(features, symbols), strict=True):
        features_by_symbol[symbol.upper()].append(feature)
    # A list of a few genes is too short for `map_to_human_symbols` to accept its aliases.
    symbol_by_alias = load_gene_id_tables().human_symbol_by_alias
    for gene, symbol in zip(genes, map_to_human_symbols(genes), strict=True):
        if symbol not in load_gene_id_tables().human_symbol_by_symbol:
            symbol = symbol_by_alias.get(symbol.upper(), symbol)
        matches[gene] = matches[gene] or features_by_symbol.get(symbol.upper()) or features_by_symbol[gene.upper()]
    return matches
