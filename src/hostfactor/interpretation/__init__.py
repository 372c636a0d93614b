"""Biological interpretation of factors: member genes, gene set enrichment, network names, and cell types."""

from hostfactor.interpretation._cell_types import score_cell_types
from hostfactor.interpretation._comparison import compare_networks
from hostfactor.interpretation._networks import Networks, find_networks

__all__ = ["Networks", "compare_networks", "find_networks", "score_cell_types"]
