"""Charts rendered to files by Vega-Lite."""

import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostfactor import InputError
from hostfactor._plotting.chart import Axis, CategoryAxis, Chart, Heatmap, Points
from hostfactor._plotting.figure import Figure
from hostfactor._plotting.vega_lite import build_spec

pytest.importorskip("vl_convert")

TRANSLATION_PATTERN = r'translate\(([-\d.]+),([-\d.]+)\)"'


def render_svg(figure):
    stream = io.BytesIO()
    figure.savefig(stream, format="svg")
    return stream.getvalue().decode()


def render_chart(x_axis, y_axis, mark, title="title"):
    return render_svg(Figure(build_spec(Chart(title=title, x_axis=x_axis, y_axis=y_axis, marks=[mark]))))


def list_texts(svg):
    return list(ElementTree.fromstring(svg).itertext())


def list_point_positions(svg):
    matches = re.findall(rf'aria-roledescription="circle" transform="{TRANSLATION_PATTERN}', svg)
    return np.array(matches, float)


def test_every_figure_has_its_title_axis_labels_and_legend(report):
    for title, chart in report.charts.items():
        texts = set(list_texts(render_svg(report.figure(title))))
        legend_labels = {mark.label for mark in chart.marks if mark.label and len(mark.x)}
        assert {chart.x_axis.label, chart.y_axis.label, *legend_labels} <= texts
        assert title.replace(":sick", " (sick)") in texts


def test_unknown_chart_title_is_rejected_with_the_known_ones(report):
    with pytest.raises(InputError, match=r"chart must be one of .*; got 'Volcano'"):
        report.figure("Volcano")


def test_savefig_infers_the_format_from_the_extension(report, tmp_path):
    figure = report.figure("Variance explained")
    for extension, signature in {"png": b"\x89PNG", "PDF": b"%PDF", "svg": b"<svg"}.items():
        path = tmp_path / f"figure.{extension}"
        figure.savefig(path, dpi=96)
        assert path.read_bytes().startswith(signature)
    with pytest.raises(InputError, match="got 'eps'"):
        figure.savefig(tmp_path / "figure.eps")


def test_savefig_rejects_matplotlib_arguments(report, tmp_path):
    with pytest.raises(TypeError, match="bbox_inches"):
        report.figure("Variance explained").savefig(tmp_path / "figure.png", bbox_inches="tight")


def test_names_are_rendered_as_literal_text():
    name = "a'\"]+<b>${x}"
    axis = CategoryAxis(name, [name, "b"])
    svg = render_chart(axis, axis, Points([0], [0], label=name), title=name)
    assert list_texts(svg).count(name) == 6


def test_points_are_aligned_with_their_ticks():
    svg = render_chart(Axis("x", include=[0, 10]), CategoryAxis("y", ["top", "bottom"]), Points([4], [1]))
    x, y = list_point_positions(svg)[0]
    assert float(re.search(rf"{TRANSLATION_PATTERN}[^>]*>4<", svg)[1]) == pytest.approx(x, abs=1)
    assert float(re.search(rf"{TRANSLATION_PATTERN}[^>]*>bottom<", svg)[2]) == pytest.approx(y + 4, abs=1)
    assert float(re.search(rf"{TRANSLATION_PATTERN}[^>]*>top<", svg)[2]) < y


@settings(max_examples=12)
@given(st.floats(-1e6, 1e6), st.just(0) | st.floats(1e-3, 1e7))
def test_numeric_axis_covers_its_values_with_a_few_distinct_ticks(minimum, span):
    svg = render_chart(CategoryAxis("x", ["a"]), Axis("y"), Points([0, 0], [minimum, minimum + span]))
    y_positions = list_point_positions(svg)[:, 1]
    assert len(y_positions) == 2
    assert np.all((y_positions > 0) & (y_positions < 210))
    tick_labels = [text for text in list_texts(svg) if text not in ("title", "x", "y", "a")]
    assert 1 <= len(set(tick_labels)) == len(tick_labels) <= 7


def test_heatmap_opacity_is_proportional_to_the_magnitude_up_to_the_limit():
    heatmap = Heatmap.from_matrix(np.array([[-1.0, 0.0, 0.5, 4.0]]), value_name="value", color_limit=2)
    svg = render_chart(CategoryAxis("x", list("abcd")), CategoryAxis("y", ["a"]), heatmap)
    fills = re.findall(r'aria-roledescription="rect mark"[^>]* fill="([^"]*)"', svg)
    assert fills == ["rgba(0, 114, 178, 0.5)", "rgba(213, 94, 0, 0.25)", "rgb(213, 94, 0)"]
