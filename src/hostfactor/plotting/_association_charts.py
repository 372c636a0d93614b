"""Forest plots of the association tests, and the heat map of the scores' links to metadata."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._associations.multiple_testing import MAX_Q_VALUE
from hostfactor._associations.results import ContrastTests, OutcomeAssociations
from hostfactor._plotting.chart import (
    BLUE,
    FOREGROUND,
    GRAY,
    GREEN,
    RED,
    Axis,
    CategoryAxis,
    Chart,
    Heatmap,
    Labels,
    Line,
    Points,
    plot_forest,
)
from hostfactor.plotting._names import NOT_REPLICATED_MARKER, NamedModel

# The heat map of links omits a smaller fraction of a score's variance.
MIN_PLOTTED_R2 = 0.05
# A forest plot has this many rows at most.
MAX_PLOTTED_FEATURES = 10
# The distance, in rows, of an adjusted estimate below the unadjusted one.
ADJUSTED_ROW_OFFSET = 0.32
FALSE_DISCOVERY_CLAUSE = f"at a false discovery rate of {MAX_Q_VALUE:.0%}"


def _format_cell_type(name: str) -> str:
    """Convert a column name such as cd8_t_cell to "CD8 T cell"."""
    return re.sub(r"\b(cd\d+|nk|[bt])\b", lambda match: match[0].upper(), name.replace("_", " "))


def _build_effect_chart(
    result: OutcomeAssociations,
    contrast: int,
    noun: str,
    labels: Sequence[str],
    tests: ContrastTests,
    adjusted: ContrastTests | None,
) -> Chart | None:
    """Plot the features with the smallest q-values in one contrast, or return None if none could be tested."""
    n_tested = int(np.sum(~np.isnan(tests.q[contrast])))
    if not n_tested:
        return None
    features = np.lexsort((tests.p[contrast], tests.q[contrast]))[: min(n_tested, MAX_PLOTTED_FEATURES)]
    estimates, intervals = select_estimates(result, tests, (contrast, features))
    is_significant = tests.is_significant[contrast]
    colors = np.where(is_significant, np.where(tests.effect[contrast] > 0, RED, BLUE), GRAY)

    if result.is_survival:
        title = f"Hazard ratios{'' if noun == 'Network' else ' of cell types'}: {result.name}"
        x_axis = Axis("Hazard ratio per standard deviation")
    else:
        title = f"{noun}s: {result.name}, {result.contrasts[contrast]}"
        x_axis = Axis("Effect on the score")
    n_significant = int(is_significant.sum())
    sentences = [f"With 95% intervals. To the right of the line, a score is higher {result.comparisons[contrast]}."]
    if len(features) < n_tested:
        sentences.append(f"Shown are the {len(features)} most significant of {n_tested}.")
    if not n_significant:
        sentences.append(f"None is significant {FALSE_DISCOVERY_CLAUSE}, even if its interval excludes the line.")
    elif not is_significant[features].all():
        sentences.append(f"Gray ones are not significant {FALSE_DISCOVERY_CLAUSE}.")
    if any(NOT_REPLICATED_MARKER in labels[feature] for feature in features):
        sentences.append(f"{NOT_REPLICATED_MARKER} Did not replicate, so its effect may be overstated.")
    chart = plot_forest(
        title=title,
        x_axis=x_axis,
        y_axis=CategoryAxis(noun, [labels[feature] for feature in features]),
        estimates=estimates,
        intervals=intervals,
        colors=colors[features].tolist(),
        null_value=float(result.is_survival),
        caption=" ".join(sentences),
    )
    if adjusted is None:
        return chart
    is_estimated = ~np.isnan(adjusted.effect[contrast, features])
    estimates, intervals = select_estimates(result, adjusted, (contrast, features[is_estimated]))
    rows = np.flatnonzero(is_estimated) + ADJUSTED_ROW_OFFSET
    lines = [Line(interval, [row, row], color=GREEN, width=1) for row, interval in zip(rows, intervals, strict=True)]
    points = Points(estimates, rows, color=GREEN, label="adjusted for cell composition")
    caption = f"{chart.caption} An effect that vanishes after the adjustment may be due to the abundance of cell types."
    return replace(chart, marks=[*chart.marks, *lines, points], caption=caption)


def select_estimates(
    result: OutcomeAssociations, tests: ContrastTests, index: tuple[int | IndexArray, IndexArray]
) -> tuple[FloatArray, FloatArray]:
    """Return the effects at `index` and their intervals, as hazard ratios if the outcome is a time to an event."""
    values = np.column_stack([tests.effect[index], tests.lower[index], tests.upper[index]])
    values = np.exp(values) if result.is_survival else values
    return values[:, 0], values[:, 1:]


def build_network_effect_chart(named: NamedModel, result: OutcomeAssociations, contrast: int) -> Chart | None:
    """Plot the networks with the smallest q-values in one contrast, or return None if none could be tested."""
    return _build_effect_chart(
        result, contrast, "Network", named.network_labels, result.networks, result.adjusted_networks
    )


def build_cell_effect_chart(cell_types: list[str], result: OutcomeAssociations, contrast: int) -> Chart | None:
    """Plot the cell types with the smallest q-values in one contrast, or return None if none could be tested."""
    labels = list(map(_format_cell_type, cell_types))
    return _build_effect_chart(result, contrast, "Cell type", labels, result.cell_types, None)


def build_link_chart(
    named: NamedModel,
    r2_by_column: dict[str, FloatArray],
    factors: list[int],
    title: str = "Links to outcomes and covariates",
) -> Chart:
    """Plot the adjusted R² of each of `factors` with each metadata column."""
    r2 = np.column_stack([column_r2[factors] for column_r2 in r2_by_column.values()])
    r2[r2 < MIN_PLOTTED_R2] = 0
    # A color limit above 1 keeps the cells light enough for the text.
    cells = Heatmap.from_matrix(r2, value_name="share of the variance", color_limit=1.25)
    labels = Labels(cells.x, cells.y, color=FOREGROUND, texts=[f"{value:.0%}" for value in np.ravel(cells.values)])
    caption = "The fraction of each score's variance that a column explains (adjusted R²); blank under 5%."
    return Chart(
        title=title,
        x_axis=CategoryAxis("Metadata column", list(r2_by_column)),
        y_axis=CategoryAxis("Network", [named.network_labels[factor] for factor in factors]),
        marks=[cells, labels],
        caption=caption + named.describe_selection(factors),
        is_full_width=len(r2_by_column) > 6,
    )
