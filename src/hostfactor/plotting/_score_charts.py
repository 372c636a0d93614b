"""The charts of the samples' scores: against an outcome or other column, each other, or a gene."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._data.metadata import CONTINUOUS, MetadataColumn
from hostfactor._data.numbers import parse_number
from hostfactor._data.values import get_evenly_spaced_indices
from hostfactor._evaluation.survival_metrics import compute_risk_groups
from hostfactor._formatting import format_count, format_number
from hostfactor._model.fitted_model import FittedModel
from hostfactor._outcomes import ORDERED, SURVIVAL, split_time_event
from hostfactor._plotting.chart import (
    FOREGROUND,
    GRAY,
    Axis,
    Bars,
    CategoryAxis,
    Chart,
    GradientPoints,
    Line,
    Mark,
    Points,
    make_distinct_colors,
)
from hostfactor.plotting._names import NamedModel
from hostfactor.plotting._survival_charts import build_kaplan_meier_chart

N_HISTOGRAM_BINS = 20
# The half width of the jitter, and of the line at a mean, in rows of a strip chart.
JITTER = 0.28
MEAN_LINE_EXTENT = 0.38
SCATTER_HEIGHT = 320
# A report has a Kaplan-Meier chart per network, so each curve has only this many steps and censoring marks.
MAX_SCORE_CURVE_POINTS = 60


class ScoredFactor(NamedTuple):
    """One factor's index, and its score in each sample."""

    factor: int
    scores: FloatArray
    sample_ids: Sequence[str]


def list_classes(column: MetadataColumn) -> list[Any]:
    """List the classes that occur in `column`, in their order if they have one. The list is empty for numbers."""
    if column.kind == ORDERED:
        return [label for label in column.expected_levels if label in column.values]
    if all(parse_number(level) is not None for level in column.levels):
        return sorted(column.levels, key=lambda level: parse_number(level) or 0.0)
    return sorted(column.levels)


def group_samples(column: MetadataColumn) -> dict[str, BoolArray]:
    """Divide the labeled samples into a few named groups: by class, by the time of their event, or into tertiles."""
    if column.kind == SURVIVAL:
        times, events = split_time_event(column.values)
        has_event = events & column.observed_mask
        median_time = float(np.median(times[has_event])) if has_event.any() else 0.0
        masks = {
            f"event by {format_number(median_time)}": has_event & (times <= median_time),
            "later event": has_event & (times > median_time),
            "no event seen": column.observed_mask & ~has_event,
        }
        return {label: mask for label, mask in masks.items() if mask.any()}
    if classes := list_classes(column):
        labels = np.array(column.values, object)
        return {str(label): labels == label for label in classes}
    values = np.array(column.values, float)
    tertiles = np.searchsorted(np.nanquantile(values, [1 / 3, 2 / 3]), values)
    tertile_masks = [column.observed_mask & (tertiles == index) for index in np.unique(tertiles[column.observed_mask])]
    return dict(zip(_format_ranges([values[mask] for mask in tertile_masks]), tertile_masks, strict=True))


def _format_ranges(groups: list[FloatArray]) -> list[str]:
    """Format the ranges of disjoint groups with three significant digits, or as many as make them distinct."""
    for n_digits in range(3, 18):
        ranges = [tuple(float(f"{limit:.{n_digits}g}") for limit in (group.min(), group.max())) for group in groups]
        if len(set(ranges)) == len(ranges):
            break
    return [" to ".join(f"{limit:,}".removesuffix(".0") for limit in limits) for limits in ranges]


def _make_points(x: FloatArray, y: FloatArray, color: MetadataColumn | None) -> list[Mark]:
    """Create a point per sample that has both coordinates, colored by class or on a gradient."""
    is_plotted = ~np.isnan(x + y)
    if color is None:
        indices = np.flatnonzero(is_plotted)
        return [Points(x[indices], y[indices], sample_indices=indices)]
    indices = np.flatnonzero(is_plotted & ~color.observed_mask)
    marks: list[Mark] = []
    if indices.size:
        marks.append(Points(x[indices], y[indices], color=GRAY, label=f"no {color.name}", sample_indices=indices))
    if color.kind == CONTINUOUS:
        indices = np.flatnonzero(is_plotted & color.observed_mask)
        values = np.array(color.values, float)[indices]
        return [
            *marks,
            GradientPoints(x[indices], y[indices], values=values, value_name=color.name, sample_indices=indices),
        ]
    groups = group_samples(color)
    for (label, mask), class_color in zip(groups.items(), make_distinct_colors(len(groups)), strict=True):
        indices = np.flatnonzero(is_plotted & mask)
        marks.append(Points(x[indices], y[indices], color=class_color, label=label, sample_indices=indices))
    return marks


def build_factor_chart(
    samples: ScoredFactor,
    by: MetadataColumn | None,
    color: MetadataColumn | None = None,
    *,
    max_points: int | None = None,
) -> Chart:
    """Plot one network's scores as a strip chart by class, a scatter plot, Kaplan-Meier curves, or a histogram."""
    title = f"Scores of network {samples.factor + 1}"
    if by is None:
        counts, edges = np.histogram(samples.scores, N_HISTOGRAM_BINS)
        bars = Bars((edges[1:] + edges[:-1]) / 2, counts, thickness=0.9 * (edges[1] - edges[0]))
        return Chart(title=title, x_axis=Axis("Score"), y_axis=Axis("Samples", is_integer=True), marks=[bars])
    title += f" by {by.name}"
    labeled_rows = np.flatnonzero(by.observed_mask)
    if by.kind == SURVIVAL:
        times, events = split_time_event(by.observed_values)
        groups = compute_risk_groups(
            times,
            events,
            samples.scores[labeled_rows],
            np.zeros(len(times), np.intp),
            max_points=MAX_SCORE_CURVE_POINTS,
        )
        return build_kaplan_meier_chart(
            title, by.name, groups, "Kaplan-Meier curves, for thirds of the samples by score."
        )

    rows = labeled_rows[get_evenly_spaced_indices(len(labeled_rows), max_points or len(labeled_rows))]
    by = by.take_rows(rows)
    color = None if color is None else color.take_rows(rows)
    scores = samples.scores[rows]
    if list_classes(by):
        chart = _build_strip_chart(title, scores, by, color)
    else:
        marks = _make_points(scores, np.array(by.values, float), color)
        chart = Chart(title=title, x_axis=Axis("Score"), y_axis=Axis(by.name), marks=marks)
    caption = chart.caption
    if len(rows) < len(labeled_rows):
        caption = f"{caption} Shown are {len(rows):,} of the {len(labeled_rows):,} samples.".lstrip()
    return replace(chart, caption=caption, sample_ids=[samples.sample_ids[row] for row in rows])


def _build_strip_chart(title: str, scores: FloatArray, by: MetadataColumn, color: MetadataColumn | None) -> Chart:
    """Plot a row of jittered points per class of `by`, with a line at its mean."""
    groups = group_samples(by)
    positions = np.random.default_rng(0).uniform(-JITTER, JITTER, len(scores)).round(2)
    mean_lines = []
    for row, mask in enumerate(groups.values()):
        positions[mask] += row
        mean = scores[mask].mean()
        mean_lines.append(Line([mean, mean], [row - MEAN_LINE_EXTENT, row + MEAN_LINE_EXTENT], color=FOREGROUND))
    points = _make_points(scores, positions, color or by)
    if color is None:
        points = [replace(mark, label="") for mark in points]
    return Chart(
        title=title,
        x_axis=Axis("Score"),
        y_axis=CategoryAxis(by.name, list(groups)),
        marks=[*points, *mean_lines],
        caption="A point per sample. Lines mark the means.",
    )


def build_scatter_chart(
    named: NamedModel, first: ScoredFactor, second: ScoredFactor, color: MetadataColumn | None
) -> Chart:
    """Plot one network's scores against another's."""
    return Chart(
        title=f"Networks {first.factor + 1} and {second.factor + 1}{f' by {color.name}' if color else ''}",
        x_axis=Axis(named.network_labels[first.factor]),
        y_axis=Axis(named.network_labels[second.factor]),
        marks=_make_points(first.scores, second.scores, color),
        caption="Scores, in standard deviations." + named.format_replication_footnote([first.factor, second.factor]),
        sample_ids=first.sample_ids,
        numeric_height=SCATTER_HEIGHT,
    )


def build_gene_chart(
    named: NamedModel, samples: ScoredFactor, gene: int, values: FloatArray, color: MetadataColumn | None
) -> Chart:
    """Plot a gene's `values`, which are NaN where it was not measured, against a network's scores."""
    symbol = named.networks.symbols[gene]
    is_measured = ~np.isnan(values)
    correlation = pd.Series(values).corr(pd.Series(samples.scores))
    return Chart(
        title=f"{symbol} and network {samples.factor + 1} (r = {correlation:.2f})",
        x_axis=Axis(named.network_labels[samples.factor]),
        y_axis=Axis(symbol),
        marks=_make_points(samples.scores, values, color),
        caption=f"Measured in {format_count(int(is_measured.sum()), 'sample')}.",
        sample_ids=samples.sample_ids,
    )


def restore_gene_scale(model: FittedModel, standardized: FloatArray) -> FloatArray:
    """Return values on the log scale. Under the rank likelihood, normal scores are mapped back to the input values."""
    values = model.gene_means + model.gene_sds * standardized.astype(np.float32)
    for view, view_slice in zip(model.views, model.view_slices, strict=True):
        if view.rank_transform is not None:
            normal_scores = values[:, view_slice]
            original_values = view.rank_transform.inverse_transform(normal_scores)
            values[:, view_slice] = np.where(np.isnan(normal_scores), np.nan, original_values)
    return values
