"""The elements of a report, and their rendering as one self-contained HTML file.

The text of every element is plain text, which the template escapes.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray
from hostfactor._atomic_files import write_atomically
from hostfactor._formatting import format_count
from hostfactor._io.results import FORMULA_PATTERN, SIGNED_NUMBER_PATTERN
from hostfactor._model.fitted_model import FittedModel
from hostfactor._plotting.chart import Chart
from hostfactor._plotting.figure import Figure
from hostfactor._plotting.vega_lite import Spec, build_spec
from hostfactor.bundled import VEGA_SCRIPT_PATH
from hostfactor.plotting._arguments import find_name
from hostfactor.plotting._names import make_figure, make_name_formatter


@dataclass(frozen=True, eq=False)
class Table:
    """A table that the reader can sort and, if it is long, filter.

    Attributes
    ----------
    title : str
    columns : DataFrame, or mapping of str to array
        A report has hundreds of small tables, which are much faster to build and to encode as arrays.
    caption : str
    id : str
        The HTML id.
    linked_columns : sequence of str
        The columns in which "network 3", or a label that starts with "3.", links to that network.
    row_filters : mapping of str to array
        By the label of its button, the mask of the rows that a filter keeps.
    """

    title: str
    columns: pd.DataFrame | Mapping[str, np.ndarray]
    caption: str = ""
    _: KW_ONLY
    id: str = ""
    linked_columns: Sequence[str] = ()
    row_filters: Mapping[str, BoolArray] = field(default_factory=dict)

    def encode_content(self) -> dict[str, Any]:
        """Encode the table as JSON values for the page's script."""
        columns = [{"name": name, **_encode_cells(np.asarray(cells))} for name, cells in self.columns.items()]
        content: dict[str, Any] = {"columns": columns}
        if self.linked_columns:
            content["linkedColumns"] = list(self.linked_columns)
        if self.row_filters:
            content["rowFilters"] = {label: np.flatnonzero(mask).tolist() for label, mask in self.row_filters.items()}
        return content


@dataclass(frozen=True)
class CodeBlock:
    """Lines of monospaced text, with a button that copies them."""

    title: str
    text: str


@dataclass(frozen=True)
class ListItem:
    """An item of a list. It starts with `label`, which links to the HTML id `target`, or is bold if there is none."""

    text: str
    _: KW_ONLY
    label: str = ""
    target: str = ""


@dataclass(frozen=True)
class BulletList:
    """An unordered list."""

    items: Sequence[ListItem]


@dataclass(frozen=True)
class Alert:
    """A highlighted paragraph that warns the reader."""

    text: str


@dataclass(frozen=True)
class Section:
    """A title with elements under it. A nested section is collapsible unless `is_collapsed` is None."""

    title: str
    elements: Sequence[Element]
    _: KW_ONLY
    id: str = ""
    subtitle: str = ""
    is_collapsed: bool | None = None

    def iter_leaves(self) -> Iterator[Element]:
        """Yield all elements other than sections, depth first."""
        for element in self.elements:
            if isinstance(element, Section):
                yield from element.iter_leaves()
            else:
                yield element


# A string is a paragraph.
Element = str | Alert | BulletList | Chart | CodeBlock | Table | Section


class _SharedValues:
    """The parts of specifications that many charts repeat. The page stores each once, which halves their size."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._index_by_json: dict[str, int] = {}

    def extract(self, spec: Spec) -> Spec:
        """Replace those parts of `spec` by references, which `readSpec` in templates/charts.js resolves."""
        layers = [
            {name: value if name == "data" else self._add(value) for name, value in layer.items()}
            for layer in spec["layer"]
        ]
        references = {name: self._add(spec[name]) for name in ("$schema", "config", "usermeta")}
        encoding = {channel: self._add(definition) for channel, definition in spec["encoding"].items()}
        return (
            spec | references | {"params": list(map(self._add, spec["params"])), "encoding": encoding, "layer": layers}
        )

    def _add(self, value: Any) -> dict[str, int]:
        index = self._index_by_json.setdefault(json.dumps(value), len(self.values))
        if index == len(self.values):
            self.values.append(value)
        return {"$ref": index}


class Page:
    """A report, as an HTML page and as its individual charts and tables.

    Attributes
    ----------
    title : str
        The title of the page.
    charts : dict
        The charts by title. `figure` renders one.
    tables : dict of DataFrame
        The tables by title.
    """

    def __init__(self, model: FittedModel, title: str, sections: list[Section], sample_noun: str = "samples") -> None:
        """Collect the charts and tables of `sections`. The header calls the model's samples by `sample_noun`."""
        self.model = model
        self.title = title
        self.sections = sections
        self._sample_noun = sample_noun
        self._elements = [element for section in sections for element in section.iter_leaves()]
        self.charts = {element.title: element for element in self._elements if isinstance(element, Chart)}

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {table.title: pd.DataFrame(table.columns) for table in self._elements if isinstance(table, Table)}

    def __repr__(self) -> str:
        contents = f"{format_count(len(self.charts), 'chart')} and {format_count(len(self.tables), 'table')}"
        return f"<{type(self).__name__} {self.title!r}, with {contents}; save(path) writes its page>"

    def figure(self, title: str) -> Figure:
        """Convert one chart of the page to a figure.

        Parameters
        ----------
        title : str
            A key of `charts`.

        Returns
        -------
        Figure
            Displaying or saving it needs the extra 'plots'.
        """
        find_name(list(self.charts), title, "chart")
        return make_figure(self.charts[title], self.model)

    def html(self) -> str:
        """Render the page.

        Returns
        -------
        str
            The HTML, with its scripts, styles and data inline.
        """
        format_names = make_name_formatter(self.model)
        shared_values = _SharedValues()
        return _load_template().render(
            format_names=format_names,
            encode_chart=lambda chart: shared_values.extract(build_spec(chart, format_names)),
            title=self.title,
            subtitle=self._format_subtitle(),
            sections=self.sections,
            shared_values=shared_values.values,
            search_index=self._encode_search_index(),
            vega=VEGA_SCRIPT_PATH.read_text(encoding="utf-8"),
            licenses=VEGA_SCRIPT_PATH.with_name("LICENSES").read_text(encoding="utf-8"),
            spreadsheet_patterns={"formula": FORMULA_PATTERN.pattern, "number": SIGNED_NUMBER_PATTERN.pattern},
        )

    def save(self, path: Path | str) -> None:
        """Write the page as one HTML file, which needs no network connection.

        Parameters
        ----------
        path : path
            The file to write. An existing one is replaced atomically.
        """
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(self.html(), encoding="utf-8")

    def _encode_search_index(self) -> str:
        """Return the data of the gene search. A page without any has no search box."""
        return ""

    def _format_subtitle(self) -> str:
        model = self.model
        samples = f"{model.fit_record.n_samples:,} {self._sample_noun}"
        if model.is_panel:
            return f"{samples} · a panel of {model.n_required_genes} genes"
        features = f"{len(model.modeled_genes):,} {'features' if len(model.views) > 1 else 'genes'}"
        return f"{samples} · {features} · {format_count(model.n_factors, 'network')}"


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hostfactor.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["group_by_type"] = _group_by_type
    return environment.get_template("report.html")


def _encode_cells(cells: np.ndarray) -> dict[str, list[Any]]:
    """Encode non-finite numbers as None, because JSON lacks them, and dictionary-encode text that mostly repeats."""
    if cells.dtype.kind in "fiu":
        return {"cells": np.where(np.isfinite(cells), cells, np.array(None)).tolist()}
    texts = list(map(str, np.where(pd.isna(cells), "", cells.astype(object))))
    code_by_text = {text: code for code, text in enumerate(dict.fromkeys(texts))}
    if 2 * len(code_by_text) < len(texts):
        return {"cells": [code_by_text[text] for text in texts], "levels": list(code_by_text)}
    return {"cells": texts}


def _group_by_type(elements: Sequence[Element]) -> list[tuple[str, list[Element]]]:
    """Group consecutive elements by the name of their type, so that charts or tables can share a row."""
    return [(name, list(group)) for name, group in groupby(elements, lambda element: type(element).__name__)]
