"""A Griffe extension that makes the API reference show what `help` shows."""

import re
from typing import Any

import griffe

# The names of a numpydoc entry that describes several parameters together, such as "X, y, groups".
PARAMETER_GROUP_PATTERN = re.compile(r"^\w+(, \w+)+(?= :|$)", re.MULTILINE)


def _load_runtime_docstring(definition: griffe.Object) -> None:
    """Load the docstring of an estimator or a plot, which is assembled when its module is imported."""
    if definition.docstring is not None:
        definition.docstring.value = griffe.dynamic_import(definition.path).__doc__


def _join_parameter_groups(docstring: str) -> str:
    """Join each group's names by no-break spaces. Griffe would otherwise repeat the description for each name."""
    return PARAMETER_GROUP_PATTERN.sub(lambda match: match[0].replace(" ", "\N{NO-BREAK SPACE}"), docstring)


class RuntimeDocstrings(griffe.Extension):
    """Adjusts each docstring after Griffe has read it from the source."""

    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.path.startswith("hostfactor.estimators.") and cls.name.startswith("Factor"):
            _load_runtime_docstring(cls)

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if func.path.startswith("hostfactor.plotting.") and func.name.startswith("plot_"):
            _load_runtime_docstring(func)
        if func.docstring is not None:
            func.docstring.value = _join_parameter_groups(func.docstring.value)
