"""A Markdown extension that converts LaTeX to MathML, so that a page needs no script or font from another host."""

import html
import re
from typing import Any

from markdown import Extension, Markdown
from markdown.postprocessors import Postprocessor
from math_core import LatexToMathML

# The element in which pymdownx.arithmatex wraps a formula: a span if it is inline, and a div if it is displayed.
FORMULA_PATTERN = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
# Postprocessors of a higher priority restore the text that Markdown has stashed.
POSTPROCESSOR_PRIORITY = 5

_converter = LatexToMathML(allow_unreliable_rendering=True)


def _convert_formula(match: re.Match[str]) -> str:
    """Return the MathML of a formula. Invalid LaTeX raises `LatexError`, which fails the build."""
    tag, latex = match.groups()
    mathml = _converter.convert_with_local_state(html.unescape(latex), displaystyle=tag == "div")
    return f'<{tag} class="arithmatex">{mathml}</{tag}>'


class FormulaPostprocessor(Postprocessor):
    """Replaces each formula of a rendered page with its MathML."""

    def run(self, text: str) -> str:
        return FORMULA_PATTERN.sub(_convert_formula, text)


class FormulaExtension(Extension):
    """Registers `FormulaPostprocessor`."""

    def extendMarkdown(self, md: Markdown) -> None:
        md.postprocessors.register(FormulaPostprocessor(md), "formulas", POSTPROCESSOR_PRIORITY)


def makeExtension(**config: Any) -> Extension:
    return FormulaExtension(**config)
