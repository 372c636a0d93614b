"""The heat map of the top genes in each sample."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._plotting.chart import FOREGROUND, GRAY, CategoryAxis, Chart, Heatmap, Line
from hostfactor.plotting._names import NamedModel, select_top_genes
from hostfactor.plotting._predictor_charts import select_largest_weights

# The limits of the heat map of samples. Its color limit is in standard deviations.
HEATMAP_GENES_PER_NETWORK = 10
HEATMAP_PANEL_GENES = 30
HEATMAP_MAX_SAMPLES = 200
HEATMAP_COLOR_LIMIT = 2.5


class HeatmapSamples(NamedTuple):
    """The samples that a heat map can show.

    Attributes
    ----------
    ids : list of str
    scores : array of shape (N, K)
    standardized : array of shape (N, P)
        NaN where a value is missing.
    n_total : int
        The number of samples that these were taken from.
    """

    ids: list[str]
    scores: FloatArray
    standardized: FloatArray
    n_total: int


def _select_heatmap_genes(named: NamedModel, factors: list[int]) -> dict[int, str]:
    """Return the row labels by gene index: the top genes of `factors` or, without any, of the predictor."""
    symbols = named.networks.symbols
    if not named.model.n_factors:
        max_weights = np.abs(named.model.linear_predictor.feature_weights).max(axis=0, initial=0)
        return {gene: symbols[gene] for gene in select_largest_weights(max_weights, HEATMAP_PANEL_GENES).tolist()}
    labels: dict[int, str] = {}
    for factor in factors:
        top_genes = select_top_genes(named.genes_by_factor[factor], HEATMAP_GENES_PER_NETWORK)
        for gene in top_genes["gene_index"].tolist():
            labels.setdefault(gene, f"{symbols[gene]} ({factor + 1})")
    return labels


def _order_heatmap_samples(groups: dict[str, IndexArray], sort_key: FloatArray) -> dict[str, IndexArray]:
    """Sort each group's rows by `sort_key`, and thin all groups proportionally to about `HEATMAP_MAX_SAMPLES`."""
    n_samples = sum(map(len, groups.values()))
    ordered_groups = {}
    for label, rows in groups.items():
        ordered_rows = rows[np.argsort(sort_key[rows], kind="stable")]
        if n_samples > HEATMAP_MAX_SAMPLES:
            n_selected = math.ceil(len(rows) * HEATMAP_MAX_SAMPLES / n_samples)
            ordered_rows = ordered_rows[np.linspace(0, len(rows) - 1, n_selected).astype(int)]
        ordered_groups[label] = ordered_rows
    return ordered_groups


def build_heatmap_chart(
    named: NamedModel, factors: list[int], samples: HeatmapSamples, outcome_name: str, groups: dict[str, IndexArray]
) -> Chart | None:
    """Plot standardized expression, with one row per gene, and the rows of `samples` in `groups`."""
    gene_labels = _select_heatmap_genes(named, factors)
    if not gene_labels:
        return None
    genes = np.array(list(gene_labels))
    has_factors = named.model.n_factors > 0
    if has_factors:
        sort_key = samples.scores[:, factors[0]]
        sort_description = f"the score of network {factors[0] + 1}"
    else:
        sort_key = samples.standardized[:, genes[0]]
        sort_description = "the first gene"
    groups = _order_heatmap_samples(groups, sort_key)
    rows = np.concatenate(list(groups.values()))
    group_sizes = np.array(list(map(len, groups.values())))
    group_ends = np.cumsum(group_sizes) - 0.5
    group_centers = group_ends - group_sizes / 2

    x_axis = CategoryAxis(
        f"Samples, by {outcome_name}" if outcome_name else "Samples",
        [label for label, group_rows in groups.items() for _ in group_rows],
        ticks=dict(zip(group_centers.tolist(), groups, strict=True)),
    )
    y_axis = CategoryAxis("Gene (network)" if has_factors else "Gene", list(gene_labels.values()))
    matrix = samples.standardized[np.ix_(rows, genes)].astype(float).T
    cells = Heatmap.from_matrix(
        np.nan_to_num(matrix), value_name="standard deviations", color_limit=HEATMAP_COLOR_LIMIT, has_colorbar=True
    )
    dividers = [Line([end, end], y_axis.limits, color=FOREGROUND, width=1) for end in group_ends[:-1]]

    subject = "Within each group, samples" if len(groups) > 1 else "Samples"
    caption = f"Standard deviations from each gene's mean. {subject} are sorted by {sort_description}."
    if len(rows) < samples.n_total:
        caption += f" Shown are {len(rows):,} of {samples.n_total:,}."
    return Chart(
        title="The leading networks' genes in each sample" if has_factors else "The strongest genes in each sample",
        x_axis=x_axis,
        y_axis=y_axis,
        marks=[replace(cells, sample_indices=cells.x), *_mark_missing_values(matrix), *dividers],
        caption=caption,
        is_full_width=True,
        sample_ids=[samples.ids[row] for row in rows],
    )


def _mark_missing_values(matrix: FloatArray) -> list[Line]:
    """Strike through each run of NaN in a row, which would otherwise look like average values."""
    rows, edges = np.nonzero(np.diff(np.isnan(matrix), axis=1, prepend=False, append=False))
    runs = zip(rows[::2], edges.reshape(-1, 2) - 0.5, strict=True)
    return [Line(run, [row, row], color=GRAY, label="not measured") for row, run in runs]
