"""Declarative descriptions of charts: axes, marks and colors.

Vega-Lite chooses the domains, ticks and color gradients when `vega_lite.build_spec` translates a chart.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from hostfactor._arrays import FloatArray

# The Okabe-Ito palette, whose colors are distinct under every type of color blindness.
BLUE = "#0072b2"
RED = "#d55e00"
GREEN = "#009e73"
ORANGE = "#e69f00"
PINK = "#cc79a7"
SKY_BLUE = "#56b4e9"
FOREGROUND = "#1c2733"  # The report's style sheet replaces this color in its dark theme.
PALETTE = (BLUE, RED, GREEN, ORANGE, PINK, SKY_BLUE, FOREGROUND)
GRAY = "#9aa5b1"

# Chart dimensions, in pixels.
DEFAULT_WIDTH = 430
FULL_WIDTH = 900
NUMERIC_AXIS_HEIGHT = 210
# In characters.
MAX_SHORT_LABEL_LENGTH = 20


@dataclass(frozen=True)
class Axis:
    """A numeric axis, whose domain covers the marks and the values in `include`. Without `ticks`, they are chosen."""

    label: str
    _: KW_ONLY
    include: Sequence[float] = ()
    ticks: Sequence[float] = ()
    is_percent: bool = False
    is_integer: bool = False


@dataclass(frozen=True)
class CategoryAxis:
    """An axis with one category at each of the coordinates 0, 1, 2 and so on, from the left or from the top.

    Marks refer to a category by its coordinate. Names therefore need not be unique, and jittered points and the
    branches of a dendrogram can lie between categories.

    Attributes
    ----------
    label : str
    categories : sequence of str
    ticks : mapping of float to str, optional
        Labels by coordinate, for categories that are too many to be labeled individually.
    """

    label: str
    categories: Sequence[str]
    _: KW_ONLY
    ticks: Mapping[float, str] | None = None

    @property
    def limits(self) -> tuple[float, float]:
        return -0.5, len(self.categories) - 0.5

    @property
    def tick_labels(self) -> Mapping[float, str]:
        return dict(enumerate(self.categories)) if self.ticks is None else self.ticks


@dataclass(frozen=True)
class Mark:
    """Graphical items at the coordinates `x` and `y`. A mark that has a `label` appears in the legend."""

    x: ArrayLike
    y: ArrayLike
    _: KW_ONLY
    color: str = BLUE
    label: str = ""


@dataclass(frozen=True, kw_only=True)
class Line(Mark):
    """A polyline through the coordinates, in their order."""

    is_dashed: bool = False
    width: float = 2


@dataclass(frozen=True, kw_only=True)
class StepLine(Line):
    """A right-continuous step function."""


@dataclass(frozen=True, kw_only=True)
class Points(Mark):
    """A scatter plot. `sample_indices` has the index of each point in `Chart.sample_ids`."""

    sample_indices: ArrayLike | None = None


@dataclass(frozen=True, kw_only=True)
class GradientPoints(Points):
    """Points whose `values` are shown on a sequential color scale, with a color bar."""

    values: ArrayLike
    value_name: str


@dataclass(frozen=True, kw_only=True)
class Ticks(Mark):
    """A short vertical stroke at each coordinate."""


@dataclass(frozen=True, kw_only=True)
class Bars(Mark):
    """Bars from zero to `y`, or to `x` if they are horizontal. `thickness` is in the units of the other axis."""

    thickness: float = 0.8
    is_horizontal: bool = False


@dataclass(frozen=True, kw_only=True)
class Labels(Mark):
    """Text centered on each coordinate."""

    texts: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Heatmap(Mark):
    """Cells on a diverging color scale: blue at -`color_limit`, transparent at 0 and red at `color_limit`.

    Attributes
    ----------
    values : array-like
        The value of each cell, which determines its color.
    color_limit : float
    value_name : str
        The name of the quantity in a cell's tooltip.
    has_colorbar : bool
    cell_size : float
        The width and height of a cell, in the units of the axes.
    tooltip_values : array-like, optional
        What the tooltips show instead of `values`.
    sample_indices : array-like, optional
        The index of each cell's sample in `Chart.sample_ids`.
    sample_filters : sequence of dict, optional
        For each cell, the column values that select its rows in the report's table of samples.
    """

    values: ArrayLike
    color_limit: float = 1
    value_name: str = "value"
    has_colorbar: bool = False
    cell_size: float = 1
    tooltip_values: ArrayLike | None = None
    sample_indices: ArrayLike | None = None
    sample_filters: Sequence[dict[str, str]] | None = None

    @classmethod
    def from_matrix(
        cls, matrix: FloatArray, *, value_name: str, color_limit: float = 1, has_colorbar: bool = False
    ) -> Self:
        """Create one cell for each nonzero element of `matrix`, with its column as x and its row as y."""
        rows, columns = np.nonzero(matrix)
        return cls(
            x=columns,
            y=rows,
            values=matrix[rows, columns],
            color_limit=color_limit,
            value_name=value_name,
            has_colorbar=has_colorbar,
        )


@dataclass(frozen=True, kw_only=True)
class Chart:
    """A titled plot. It has at most one `Heatmap` among its marks."""

    title: str
    x_axis: Axis | CategoryAxis
    y_axis: Axis | CategoryAxis
    marks: Sequence[Mark]
    caption: str = ""
    is_full_width: bool = False
    sample_ids: Sequence[str] = ()
    numeric_height: int = NUMERIC_AXIS_HEIGHT

    def __repr__(self) -> str:
        return f"Chart({self.title!r})"

    @property
    def width(self) -> int:
        """The width in pixels, including the axes."""
        return FULL_WIDTH if self.is_full_width else DEFAULT_WIDTH

    @property
    def has_long_labels(self) -> bool:
        """Whether the labels of the rows would be truncated at half of a page's width."""
        labels = self.y_axis.tick_labels.values() if isinstance(self.y_axis, CategoryAxis) else []
        return any(len(label) > MAX_SHORT_LABEL_LENGTH for label in labels)

    @property
    def height(self) -> int:
        """The height in pixels, excluding the axes. Rows get less height each as their number grows."""
        if isinstance(self.y_axis, Axis):
            return self.numeric_height
        n_rows = len(self.y_axis.categories)
        row_height = 22 if n_rows <= 15 else 15
        min_height = min(88 * n_rows, 176)
        return max(n_rows * row_height, min_height)


def get_color(index: int) -> str:
    """Return the color of the series `index`, cycling through the palette."""
    return PALETTE[index % len(PALETTE)]


def make_distinct_colors(count: int) -> list[str]:
    """Return `count` colors other than the foreground: those of the palette if they suffice, or evenly spaced hues."""
    if count < len(PALETTE):
        return list(PALETTE[:count])
    return [f"hsl({round(360 * index / count)}, 70%, {35 + 25 * (index % 2)}%)" for index in range(count)]


def make_reference_line(x: ArrayLike, y: ArrayLike) -> Line:
    """Create a dashed gray line, as for chance level or for the identity."""
    return Line(x, y, color=GRAY, is_dashed=True, width=1)


def plot_bars(
    *,
    title: str,
    value_label: str,
    category_label: str,
    categories: Sequence[str],
    values: FloatArray,
    caption: str,
    is_percent: bool = False,
) -> Chart:
    """Plot one horizontal bar per category: red if positive and blue if negative, or green and gray for percentages."""
    rows = np.arange(len(values))
    sides = [(values >= 0, GREEN if is_percent else RED), (values < 0, GRAY if is_percent else BLUE)]
    marks = [Bars(values[mask], rows[mask], color=color, thickness=0.7, is_horizontal=True) for mask, color in sides]
    return Chart(
        title=title,
        x_axis=Axis(value_label, is_percent=is_percent),
        y_axis=CategoryAxis(category_label, categories),
        marks=marks,
        caption=caption,
    )


def plot_forest(
    *,
    title: str,
    x_axis: Axis,
    y_axis: CategoryAxis,
    estimates: FloatArray,
    intervals: FloatArray,
    colors: Sequence[str],
    null_value: float,
    caption: str,
) -> Chart:
    """Plot an estimate and its interval for each category, with a reference line at `null_value`."""
    marks: list[Mark] = [make_reference_line([null_value, null_value], y_axis.limits)]
    marks += [Line(interval, [row, row], color=colors[row]) for row, interval in enumerate(intervals)]
    marks.append(Points(estimates, np.arange(len(estimates)), color=FOREGROUND))
    return Chart(title=title, x_axis=x_axis, y_axis=y_axis, marks=marks, caption=caption)
