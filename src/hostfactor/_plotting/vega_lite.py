"""Translation of a chart into a Vega-Lite specification, which the report's page and `figure.Figure` both render.

User-supplied names enter a specification only as data or as parameter values, and never as part of an expression.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hostfactor._arrays import FloatArray
from hostfactor._plotting.chart import (
    BLUE,
    RED,
    Axis,
    Bars,
    CategoryAxis,
    Chart,
    GradientPoints,
    Heatmap,
    Labels,
    Line,
    Mark,
    Points,
    StepLine,
    Ticks,
)

Spec = dict[str, Any]


# Sizes, in pixels.
FONT_SIZE = 12
CHARACTER_WIDTH = 7
LEGEND_SYMBOL_WIDTH = 34
MAX_AXIS_EXTENT = 2000  # Beyond this, an axis title would overlap its labels.
AXIS_WIDTH = 70  # The typical width of a numeric axis, with its title.
MIN_PLOT_WIDTH = 220  # The width of the plotting area on the narrowest screen.

_TEXT_COLOR = "#3b4754"
_GRID_COLOR = "#dde2e8"
CONFIG = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "view": {"stroke": _GRID_COLOR},
    "axis": {
        "labelFontSize": FONT_SIZE,
        "titleFontSize": FONT_SIZE,
        "titleFontWeight": "normal",
        "labelPadding": 5,
        "labelColor": _TEXT_COLOR,
        "titleColor": _TEXT_COLOR,
        "gridColor": _GRID_COLOR,
        "domain": False,
        "ticks": False,
    },
    "legend": {
        "labelFontSize": FONT_SIZE,
        "labelColor": _TEXT_COLOR,
        "orient": "bottom",
        "offset": 8,
        # A color bar and a legend would not fit side by side on a phone.
        "layout": {"bottom": {"direction": "vertical", "margin": 4}},
        "labelLimit": {"expr": "maxLegendLabelWidth"},
    },
    "title": {"anchor": "start", "fontSize": 14, "offset": 10},
}
_MARK_DEFINITIONS: dict[type[Mark], Spec] = {
    Line: {"type": "line", "order": False, "strokeJoin": "round"},
    StepLine: {"type": "line", "order": False, "strokeJoin": "round", "interpolate": "step-after"},
    Points: {"type": "circle", "size": 36, "opacity": 0.75},
    GradientPoints: {"type": "circle", "size": 36, "opacity": 0.9},
    Ticks: {"type": "tick", "orient": "vertical", "size": 7, "thickness": 1, "opacity": 1},
    Bars: {"type": "rect"},
    Heatmap: {"type": "rect"},
    Labels: {"type": "text", "fontSize": FONT_SIZE},
}
# The fields that have one value per item of a mark, and not one for the whole mark.
_ITEM_FIELDS = ("x", "y", "text", "value", "tooltipValue", "sample", "filter")


def build_spec(chart: Chart, format_text: Callable[[str], str] = str) -> Spec:
    """Translate `chart` into a Vega-Lite specification. `format_text` is applied to the title and the axis labels."""
    series = list(dict.fromkeys((mark.color, mark.label) for mark in chart.marks))
    heatmap = next((mark for mark in chart.marks if isinstance(mark, Heatmap)), None)
    parameters: dict[str, Any] = {
        "seriesLabels": [label for _, label in series],
        # The page adapts these widths to the screen. A limit of 0 means none, so a saved figure has whole names.
        "maxLabelWidth": 0,
        "maxRotatedLabelWidth": 0,
        "maxLegendLabelWidth": 0,
        "legendWidth": 0.65 * chart.width,
    }
    encoding = {}
    axis_metadata: dict[str, Spec] = {}
    for channel, axis in (("x", chart.x_axis), ("y", chart.y_axis)):
        if isinstance(axis, CategoryAxis):
            ticks = axis.tick_labels
            parameters[f"{channel}Ticks"] = {"positions": list(map(float, ticks)), "labels": list(ticks.values())}
            encoding[channel] = _encode_category_axis(channel, axis)
            axis_metadata[channel] = {"categories": list(axis.categories)}
        else:
            encoding[channel] = _encode_numeric_axis(axis, [getattr(mark, channel) for mark in chart.marks])
            axis_metadata[channel] = {"isPercent": axis.is_percent}
        encoding[channel] |= {"field": channel, "type": "quantitative", "stack": None}
        encoding[channel]["axis"] |= {"title": format_text(axis.label), "labelFlush": False}
    return {
        "$schema": "https://vega.github.io/schema/vega-lite/v6.json",
        "title": format_text(chart.title),
        "width": chart.width - AXIS_WIDTH,
        "height": chart.height,
        "config": CONFIG,
        "params": [{"name": name, "value": value} for name, value in parameters.items()],
        "encoding": encoding,
        "layer": _build_layers(chart, series),
        # The page reads this for its tooltips and links.
        "usermeta": {
            "valueName": heatmap.value_name if heatmap else None,
            "sampleIds": list(chart.sample_ids),
            **axis_metadata,
        },
    }


def _encode_numeric_axis(axis: Axis, coordinates: list[ArrayLike]) -> Spec:
    scale: Spec = {"nice": False, "zero": False, "padding": 8}
    if axis.include:
        # Vega-Lite's "unionWith" does the same, but logs a warning if the scale has several fields or layers.
        values = _concatenate([axis.include, *coordinates])
        scale["domain"] = [values.min().item(), values.max().item()]
    guide: Spec = {"tickCount": 4, "format": "~%" if axis.is_percent else ",~f", "labelOverlap": "greedy"}
    if axis.ticks:
        guide["values"] = list(axis.ticks)
        del guide["tickCount"]
    if axis.is_integer:
        guide["tickMinStep"] = 1
    return {"scale": scale, "axis": guide}


def _encode_category_axis(channel: str, axis: CategoryAxis) -> Spec:
    ticks = axis.tick_labels
    guide: Spec = {
        "values": list(map(float, ticks)),
        "labelExpr": f"{channel}Ticks.labels[indexof({channel}Ticks.positions, datum.value)]",
        "grid": False,
        "labelOverlap": False,
        "labelLimit": {"expr": "maxLabelWidth"},
        "maxExtent": MAX_AXIS_EXTENT,
    }
    required_width = CHARACTER_WIDTH * max(map(len, ticks.values()), default=0) * len(ticks)
    if channel == "x" and required_width > MIN_PLOT_WIDTH:
        guide["labelAngle"] = -45 if len(ticks) < 10 else -90
        guide["labelLimit"] = {"expr": "maxRotatedLabelWidth"}
    scale = {"domain": list(axis.limits), "reverse": channel == "y", "nice": False, "zero": False}
    return {"scale": scale, "axis": guide}


def _encode_series_color(chart: Chart, series: list[tuple[str, str]]) -> Spec:
    """Encode the color of each series, which is a pair of a color and a label. The legend lists the labeled ones."""
    scale = {"domain": list(range(len(series))), "range": [color for color, _ in series]}
    labeled_indices = [index for index, (_, label) in enumerate(series) if label]
    legend = None
    if labeled_indices:
        entry_width = LEGEND_SYMBOL_WIDTH + CHARACTER_WIDTH * max(len(label) for _, label in series)
        legend = {
            "title": None,
            "values": labeled_indices,
            "labelExpr": "seriesLabels[datum.value]",
            "columns": {"expr": f"max(1, floor(legendWidth / {entry_width}))"},
            "symbolType": "stroke" if all(isinstance(mark, Line | Heatmap) for mark in chart.marks) else "square",
            "symbolOpacity": 1,
            "symbolStrokeWidth": 2,
        }
    return {"field": "series", "type": "nominal", "scale": scale, "legend": legend}


def _encode_heatmap_fill(heatmap: Heatmap) -> Spec:
    """Encode a diverging gradient whose midpoint is transparent, so that it also suits a dark background."""
    limit = float(heatmap.color_limit)
    scale = {"domain": [-limit, 0, limit], "range": [BLUE, "transparent", RED], "interpolate": "rgb", "clamp": True}
    colorbar = {"title": None, "format": "+.2~g", "gradientLength": 160, "gradientThickness": 10, "tickCount": 3}
    return {
        "field": "value",
        "type": "quantitative",
        "scale": scale,
        "legend": colorbar if heatmap.has_colorbar else None,
    }


def _build_layers(chart: Chart, series: list[tuple[str, str]]) -> list[Spec]:
    """Build one layer per type of mark, in the order in which the types first occur."""
    marks = [mark for mark in chart.marks if np.size(mark.x)]
    if not marks:
        return [{"mark": "point", "data": {"values": []}}]
    x_span = _compute_span([mark.x for mark in marks])
    y_span = _compute_span([mark.y for mark in marks])
    series_color = _encode_series_color(chart, series)

    layers: dict[type[Mark], Spec] = {}
    for index, mark in enumerate(marks):
        # One record per mark, with a list per field, is far smaller than one record per item.
        record = {
            "mark": index,
            "series": series.index((mark.color, mark.label)),
            "x": _round_values(mark.x, x_span),
            "y": _round_values(mark.y, y_span),
            **_get_mark_fields(mark),
        }
        if type(mark) not in layers:
            layers[type(mark)] = _make_empty_layer(mark, series_color)
        layers[type(mark)]["data"]["values"].append(record)

    for layer in layers.values():
        records = layer["data"]["values"]
        item_fields = [name for name in _ITEM_FIELDS if any(name in record for record in records)]
        layer["data"]["values"] = [{name: [] for name in item_fields} | record for record in records]
        layer["transform"].insert(0, {"flatten": item_fields})
    return list(layers.values())


def _make_empty_layer(mark: Mark, series_color: Spec) -> Spec:
    """Create the layer for the type of `mark`, with its encoding and no data."""
    encoding: Spec = {"fill": _encode_heatmap_fill(mark)} if isinstance(mark, Heatmap) else {"color": series_color}
    edges = {}
    if isinstance(mark, GradientPoints):
        colorbar = {
            "title": mark.value_name,
            "titleFontWeight": "normal",
            "gradientLength": 160,
            "gradientThickness": 10,
        }
        encoding = {
            "fill": {"field": "value", "type": "quantitative", "scale": {"scheme": "viridis"}, "legend": colorbar}
        }
    elif isinstance(mark, Line):
        encoding["strokeDash"] = {"field": "dash", "scale": None}
        encoding["strokeWidth"] = {"field": "width", "type": "quantitative", "scale": None}
        encoding["detail"] = {"field": "mark"}
    elif isinstance(mark, Labels):
        encoding["text"] = {"field": "text"}
    elif isinstance(mark, Heatmap):
        edges = {channel: _get_centered_edges(channel) for channel in "xy"}
    elif isinstance(mark, Bars) and mark.is_horizontal:
        edges = {"x": ("0", "datum.x"), "y": _get_centered_edges("y")}
    elif isinstance(mark, Bars):
        edges = {"x": _get_centered_edges("x"), "y": ("0", "datum.y")}

    transforms = []
    for channel, (start, end) in edges.items():
        transforms.append({"calculate": start, "as": f"{channel}Start"})
        transforms.append({"calculate": end, "as": f"{channel}End"})
        encoding[channel] = {"field": f"{channel}Start"}
        encoding[f"{channel}2"] = {"field": f"{channel}End"}
    return {
        "mark": _MARK_DEFINITIONS[type(mark)],
        "data": {"values": []},
        "transform": transforms,
        "encoding": encoding,
    }


def _get_centered_edges(channel: str) -> tuple[str, str]:
    """Return the expressions for the edges of a rectangle that is centered on its coordinate in `channel`."""
    return f"datum.{channel} - datum.size / 2", f"datum.{channel} + datum.size / 2"


def _get_mark_fields(mark: Mark) -> dict[str, Any]:
    """Return the data fields that are specific to the type of `mark`."""
    fields: dict[str, Any] = {}
    if isinstance(mark, Line):
        fields["dash"] = [5, 4] if mark.is_dashed else [1, 0]
        fields["width"] = mark.width
    if isinstance(mark, Labels):
        fields["text"] = list(mark.texts)
    if isinstance(mark, Bars):
        fields["size"] = float(mark.thickness)
    if isinstance(mark, Points | Heatmap) and mark.sample_indices is not None:
        fields["sample"] = np.ravel(mark.sample_indices).tolist()
    if isinstance(mark, GradientPoints):
        fields["value"] = _round_values(mark.values, _compute_span([mark.values]))
    if isinstance(mark, Heatmap):
        fields["size"] = float(mark.cell_size)
        fields["value"] = _round_values(mark.values, 10 * mark.color_limit)
        if mark.tooltip_values is not None:
            fields["tooltipValue"] = np.ravel(mark.tooltip_values).tolist()
        if mark.sample_filters is not None:
            fields["filter"] = [list(sample_filter.items()) for sample_filter in mark.sample_filters]
    return fields


def _concatenate(arrays: list[ArrayLike]) -> FloatArray:
    return np.concatenate([np.ravel(array) for array in arrays]).astype(float)


def _compute_span(coordinates: list[ArrayLike]) -> float:
    """Compute the range of the coordinates, or their magnitude if they are constant."""
    values = _concatenate(coordinates)
    return float(np.ptp(values) or np.abs(values[0]))


def _round_values(values: ArrayLike, span: float) -> list[float]:
    """Round to a ten-thousandth of `span`, which is well under a pixel and keeps the page small."""
    decimals = max(4 - int(np.floor(np.log10(span or 1))), 0)
    rounded = np.round(np.ravel(values).astype(float), decimals)
    is_integral = np.all((rounded % 1 == 0) & (np.abs(rounded) < 2**53))
    return (rounded.astype(int) if is_integral else rounded).tolist()
