"""The charts of the course of a fit, and of the posterior under the Indian buffet process prior."""

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._data.values import get_evenly_spaced_indices
from hostfactor._model import tables
from hostfactor._model.fitted_model import ChainTraces, Clade, IBPSummary
from hostfactor._plotting.chart import (
    FOREGROUND,
    GRAY,
    GREEN,
    Axis,
    Bars,
    CategoryAxis,
    Chart,
    Labels,
    Line,
    Mark,
    get_color,
)

MAX_TRACE_POINTS = 300
N_SELECTION_BINS = 20


def _build_chains_chart(title: str, y_axis: Axis, draws_by_chain: FloatArray, caption: str) -> Chart:
    """Plot one thinned line per chain."""
    indices = get_evenly_spaced_indices(draws_by_chain.shape[1], MAX_TRACE_POINTS)
    lines = [
        Line(indices + 1, draws[indices], color=get_color(chain), label=f"chain {chain + 1}", width=1)
        for chain, draws in enumerate(draws_by_chain)
    ]
    return Chart(title=title, x_axis=Axis("Draw", is_integer=True), y_axis=y_axis, marks=lines, caption=caption)


def build_factor_count_trace_chart(ibp: IBPSummary) -> Chart:
    counts = ibp.factor_counts.astype(float)
    y_axis = Axis("Factors", include=[max(counts.min() - 1, 0), counts.max() + 1], is_integer=True)
    caption = "After the burn-in. A trend shows that the chains have not converged."
    return _build_chains_chart("Number of factors over time", y_axis, counts, caption)


def build_factor_count_chart(ibp: IBPSummary) -> Chart:
    probabilities = tables.build_factor_count_table(ibp)["probability"]
    counts = probabilities.index.to_numpy()
    return Chart(
        title="Posterior of the number of factors",
        x_axis=Axis("Factors", include=[counts.min() - 0.9, counts.max() + 0.9], is_integer=True),
        y_axis=Axis("Draws", is_percent=True),
        marks=[Bars(counts, probabilities.to_numpy())],
        caption="Over all chains.",
    )


def build_gene_selection_chart(ibp: IBPSummary) -> Chart:
    counts, edges = np.histogram(ibp.gene_selection, N_SELECTION_BINS, range=(0, 1))
    centers = (edges[1:] + edges[:-1]) / 2
    is_selected = centers > 0.5
    thickness = 0.9 / N_SELECTION_BINS
    marks = [
        Bars(centers[~is_selected], counts[~is_selected], color=GRAY, label="left out", thickness=thickness),
        Bars(centers[is_selected], counts[is_selected], color=GREEN, label="selected", thickness=thickness),
    ]
    return Chart(
        title="Gene selection",
        x_axis=Axis("Probability of being in a network"),
        y_axis=Axis("Genes", is_integer=True),
        marks=marks,
        caption="Genes with intermediate probabilities are uncertain.",
    )


def build_dendrogram_chart(clades: list[Clade], network_labels: list[str]) -> Chart:
    """Plot the consensus tree. `clades` lists children before their parents, so the last one is the root."""
    leaf_order = clades[-1].factors
    row_by_clade: dict[tuple[int, ...], float] = {(factor,): row for row, factor in enumerate(leaf_order)}
    marks: list[Mark] = []
    for clade in clades:
        child_rows = [row_by_clade[tuple(child.factors)] for child in clade.children]
        row = (child_rows[0] + child_rows[-1]) / 2
        row_by_clade[tuple(clade.factors)] = row
        for child, child_row in zip(clade.children, child_rows, strict=True):
            heights = [child.height, clade.height, clade.height]
            marks.append(Line(heights, [child_row, child_row, row], color=FOREGROUND, width=1.5))

    # Each support value is written above the branch that leads from its clade to the parent.
    inner_clades = clades[:-1]
    support_labels = Labels(
        [clade.height + 0.028 for clade in inner_clades],
        [row_by_clade[tuple(clade.factors)] - 0.4 for clade in inner_clades],
        color=GREEN,
        texts=[f"{round(clade.support, 2):.0%}" for clade in inner_clades],
    )
    caption = (
        "Factors that join early are correlated, with either sign. Numbers are the fraction of draws with a clade. "
        "Factors without members, or on which the chains differ, join last."
    )
    return Chart(
        title="Tree of factors",
        x_axis=Axis("1 − correlation of the scores", include=[0, 1]),
        y_axis=CategoryAxis("Network", [network_labels[factor] for factor in leaf_order]),
        marks=[*marks, support_labels],
        caption=caption,
        is_full_width=True,
    )


def build_objective_chart(objective: FloatArray) -> Chart:
    return Chart(
        title="Objective",
        x_axis=Axis("Sweep", is_integer=True),
        y_axis=Axis("Objective"),
        marks=[Line(np.arange(1, len(objective) + 1), objective)],
        caption="In a converged fit, the objective reaches a plateau.",
    )


def build_trace_chart(traces: ChainTraces, index: int) -> Chart:
    """Plot the draws of one traced quantity, with its convergence diagnostics."""
    if np.isnan(traces.r_hat[index]):
        caption = "There is no R-hat for a constant, or for too few chains or draws."
    else:
        caption = f"R-hat {traces.r_hat[index]:.3f}; effective sample size {traces.ess[index]:,.0f}."
    return _build_chains_chart(f"Trace: {traces.names[index]}", Axis("Value"), traces.values[:, :, index], caption)
