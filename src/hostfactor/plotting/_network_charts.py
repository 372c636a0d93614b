"""The charts of a model's networks: their explained variance and their loadings."""

import numpy as np
import pandas as pd

from hostfactor._plotting.chart import (
    BLUE,
    FOREGROUND,
    GRAY,
    Axis,
    Bars,
    CategoryAxis,
    Chart,
    Heatmap,
    Labels,
    plot_bars,
)
from hostfactor.plotting._names import NamedModel, select_top_genes

# A smaller fraction would be rounded to 0%.
MIN_LABELED_FRACTION = 0.005
# The approximate number of columns in the heat map of loadings.
N_LOADING_COLUMNS = 240


def build_variance_chart(named: NamedModel, leading_factors: list[int]) -> Chart:
    """Plot each network's fraction of the variance, and highlight `leading_factors` if there are any."""
    variance = named.model.factors.variance_explained
    factors = np.arange(len(variance))
    is_leading = np.isin(factors, leading_factors)
    marks = [
        Bars(factors[is_leading] + 1, variance[is_leading], color=BLUE, label="leading"),
        Bars(factors[~is_leading] + 1, variance[~is_leading], color=GRAY, label="others"),
    ]
    if not leading_factors:
        marks = [Bars(factors + 1, variance)]
    return Chart(
        title="Variance explained",
        x_axis=Axis("Network", is_integer=True),
        y_axis=Axis("Share of the variance", is_percent=True),
        marks=marks,
        caption=f"Together the networks explain {variance.sum():.0%} of the variance of the standardized genes.",
    )


def build_view_variance_chart(named: NamedModel, factors: list[int]) -> Chart:
    """Plot the fraction of each view's variance that each of `factors` explains."""
    variance = named.model.view_variance[factors]
    cells = Heatmap.from_matrix(variance, value_name="share of the variance", color_limit=1.5 * float(variance.max()))
    texts = [f"{value:.0%}" if value >= MIN_LABELED_FRACTION else "<1%" for value in np.ravel(cells.values)]
    caption = "The share of each view's standardized variance. Blank where a network is not in a view."
    return Chart(
        title="Variance explained by view",
        x_axis=CategoryAxis("View", named.model.view_names),
        y_axis=CategoryAxis("Network", [named.network_labels[factor] for factor in factors]),
        marks=[cells, Labels(cells.x, cells.y, color=FOREGROUND, texts=texts)],
        caption=caption + named.describe_selection(factors),
        is_full_width=True,
    )


def build_top_genes_chart(named: NamedModel, factor: int, max_count: int, view_name: str | None = None) -> Chart:
    """Plot the effects of a network's most important genes, in all views or in one."""
    genes = named.genes_by_factor[factor]
    if view_name is not None and len(named.model.views) > 1:
        genes = genes[genes["view"] == view_name]
    top_genes = select_top_genes(genes, max_count)
    return plot_bars(
        title=f"Top genes of network {factor + 1}",
        value_label="Log change per standard deviation",
        category_label="Gene",
        categories=top_genes["symbol"].tolist(),
        values=top_genes["effect"],
        caption="The genes with the largest loadings, weighted by their variability.",
    )


def build_loading_matrix_chart(named: NamedModel, factors: list[int], title: str = "Loadings") -> Chart:
    """Plot the loadings of each factor's top genes in adjacent columns, so that shared genes lie off the diagonal."""
    genes_per_factor = max(3, N_LOADING_COLUMNS // len(factors))
    top_genes = np.concatenate([named.genes_by_factor[factor][:genes_per_factor] for factor in factors])
    top_genes = top_genes[~pd.Index(top_genes["gene_index"]).duplicated()]
    column_lookup = pd.Index(top_genes["gene_index"])
    loadings = np.zeros((len(factors), len(top_genes)))
    for row, factor in enumerate(factors):
        members = named.genes_by_factor[factor]
        columns = column_lookup.get_indexer(members["gene_index"])
        is_plotted = columns >= 0
        loadings[row, columns[is_plotted]] = members["loading"][is_plotted]

    caption = "Standardized loadings. A gene is blank where it is not in the network."
    return Chart(
        title=title,
        x_axis=CategoryAxis(f"Top {genes_per_factor} genes of each", top_genes["symbol"].tolist(), ticks={}),
        y_axis=CategoryAxis("Network", [named.network_labels[factor] for factor in factors]),
        marks=[Heatmap.from_matrix(loadings, value_name="loading", has_colorbar=True)],
        caption=caption + named.describe_selection(factors),
        is_full_width=True,
    )
