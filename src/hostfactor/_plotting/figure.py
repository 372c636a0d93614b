"""A chart as an image: in a notebook, or in a file of a given physical size."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from hostfactor._errors import InputError, import_extra
from hostfactor._plotting.vega_lite import FONT_SIZE, Spec

FILE_FORMATS = ("png", "svg", "pdf", "jpeg")
PIXELS_PER_INCH = 96
POINTS_PER_INCH = 72
MILLIMETERS_PER_INCH = 25.4
# If long names leave the plotting area less than this many pixels, the whole figure is scaled down instead.
MIN_PLOT_SIZE = 100

_SVG_SIZE_PATTERN = re.compile(r'width="([\d.]+)" height="([\d.]+)"')


@dataclass(frozen=True)
class Figure:
    """A chart that can be saved to a file, or displayed in a notebook. Both need the extra 'plots'.

    Attributes
    ----------
    spec : dict
        The Vega-Lite specification, which `altair.Chart.from_dict` also accepts.
    caption : str
        How to read the chart. It is not part of the image.
    """

    spec: Spec
    caption: str = ""

    def __repr__(self) -> str:
        return f"Figure({self.spec.get('title')!r})"

    def savefig(
        self,
        file: Path | str | IO[Any],
        *,
        format: str | None = None,
        dpi: float = 200,
        width_mm: float | None = None,
        height_mm: float | None = None,
        font_size: float = 7,
    ) -> None:
        """Save the figure as PNG, SVG, PDF or JPEG. Long names are never truncated.

        Parameters
        ----------
        file : path or file object
            Where to write the image.
        format : {"png", "svg", "pdf", "jpeg"}, optional
            By default, the extension of `file`, or "png" if it has none.
        dpi : float, default=200
            The resolution of PNG and JPEG.
        width_mm, height_mm : float, optional
            The size of the whole figure, such as a width of 89 for one column of a journal. By default, it is that on
            the screen. `height_mm` requires `width_mm`.
        font_size : float, default=7
            With `width_mm`, the size of the labels in points. It is reduced if they would not fit otherwise.
        """
        extension = Path(file).suffix[1:] if isinstance(file, str | os.PathLike) else ""
        file_format = (format or extension or "png").lower().replace("jpg", "jpeg")
        if file_format not in FILE_FORMATS:
            raise InputError(f"The format of a figure must be png, svg, pdf or jpeg; got {file_format!r}.")
        for name, value in {"dpi": dpi, "width_mm": width_mm, "height_mm": height_mm, "font_size": font_size}.items():
            if value is not None and not value > 0:
                raise InputError(f"{name} must be positive; got {value!r}.")
        if width_mm is None and height_mm is not None:
            raise InputError("height_mm requires width_mm.")

        svg = _render_svg(self.spec) if width_mm is None else _render_to_size(self.spec, width_mm, height_mm, font_size)
        width_inches = _get_size(svg)[0] / PIXELS_PER_INCH if width_mm is None else width_mm / MILLIMETERS_PER_INCH
        content = _convert_svg(svg, file_format, width_inches, dpi)
        if isinstance(file, str | os.PathLike):
            Path(file).write_bytes(content)
        else:
            file.write(content.decode() if file_format == "svg" and hasattr(file, "encoding") else content)

    def _repr_svg_(self) -> str:
        return _render_svg(self.spec)


def _import_converter() -> Any:
    return import_extra("vl_convert", "plots", "Saving or showing a figure")


def _render_svg(spec: Spec) -> str:
    return _import_converter().vegalite_to_svg(spec)


def _get_size(svg: str) -> tuple[float, float]:
    match = _SVG_SIZE_PATTERN.search(svg)
    assert match is not None
    return float(match[1]), float(match[2])


def _render_to_size(spec: Spec, width_mm: float, height_mm: float | None, font_size: float) -> str:
    """Render with the plotting area that gives the figure the requested shape, when its text has `font_size`."""
    target_width = width_mm / MILLIMETERS_PER_INCH * POINTS_PER_INCH * FONT_SIZE / font_size
    parameters = [
        parameter | {"value": 0.65 * target_width} if parameter["name"] == "legendWidth" else parameter
        for parameter in spec["params"]
    ]
    spec = spec | {"params": parameters}
    width, height = _get_size(_render_svg(spec))
    margin_width = width - spec["width"]
    plot_width = max(target_width - margin_width, MIN_PLOT_SIZE)
    plot_height = spec["height"]
    if height_mm is not None:
        target_height = (plot_width + margin_width) * height_mm / width_mm
        plot_height = max(target_height - (height - spec["height"]), 1)
    return _render_svg(spec | {"width": plot_width, "height": plot_height})


def _convert_svg(svg: str, file_format: str, width_inches: float, dpi: float) -> bytes:
    """Convert an image to `file_format`, at a physical width. The PDF and PNG converters take a pixel as a point."""
    width, height = _get_size(svg)
    scale = width_inches * (PIXELS_PER_INCH if file_format == "svg" else POINTS_PER_INCH) / width
    svg = _SVG_SIZE_PATTERN.sub(f'width="{scale * width:g}" height="{scale * height:g}"', svg, count=1)
    converter = _import_converter()
    match file_format:
        case "svg":
            return svg.encode()
        case "pdf":
            return converter.svg_to_pdf(svg)
        case "png":
            return converter.svg_to_png(svg, ppi=dpi)
        case _:
            return converter.svg_to_jpeg(svg, scale=dpi / POINTS_PER_INCH)
