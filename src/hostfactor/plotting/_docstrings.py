"""The descriptions of the parameters that the public plot functions share."""

import inspect
import textwrap
from collections.abc import Callable

LINE_WIDTH = 100

_COLUMN_TYPE = "array-like or str"
_COLUMN_FORMS = "A Series is joined to `X` by sample id. For an AnnData, a string names a column of `obs`."
_FACTOR_FORMS = 'its number, counted from 1 as in the report, its column name such as "factor_1", or its name'

# The type and the default description of each parameter.
PARAMETERS = {
    "model": ("fitted estimator or path", "An estimator, a saved model or a results directory."),
    "models": ("sequence or mapping", "Two or more models, as in `compare_networks`."),
    "validation": ("object", "The result of `cross_validate` or of `validate`."),
    "X": ("array-like, DataFrame, AnnData or dict of views", "Training samples or new ones, as in `fit`."),
    "y": ("array-like, DataFrame or str", f"The outcome by which the samples are grouped. {_COLUMN_FORMS}"),
    "by": (_COLUMN_TYPE, f"A value per sample, or a table of times and events. {_COLUMN_FORMS}"),
    "color": (
        _COLUMN_TYPE,
        f"A class or a number per sample, which sets its color. {_COLUMN_FORMS}",
    ),
    "time": (_COLUMN_TYPE, 'The time of each sample: numbers, or labels such as "day 3".'),
    "groups": (_COLUMN_TYPE, "The subject of each sample."),
    "sheet": ("DataFrame", "Sample metadata, which is joined to `X` by sample id."),
    "covariates": ("DataFrame", "The values of the model's covariates, if it has any."),
    "predictors": ("DataFrame", "The values of the model's clinical predictors, if it has any."),
    "cohorts": ("array-like", "The cohort of each sample, as in `fit`."),
    "factor": ("int or str", f"The network: {_FACTOR_FORMS}."),
    "factors": (
        "sequence of int or str",
        f"The networks, each by {_FACTOR_FORMS}. By default, the largest that replicate.",
    ),
    "gene": (
        "str",
        'The id, symbol or alias of a modeled gene. With several views, it may be "VIEW:GENE".',
    ),
    "n_genes": ("int", "The number of genes."),
    "view": ("str", "The view whose genes are shown. By default, all views."),
    "by_view": ("bool", "Whether to divide the variance by view. By default, true for a model with several views."),
    "outcome": ("str", "The name of the outcome. By default, the first one to which the plot applies."),
    "task": ("str", 'A row of the estimator\'s `shares_`, such as "status:sick". By default, the first one.'),
    "contrast": ("str", "A value of the column `contrast` of `compute_associations`. By default, the first one."),
    "features": ('{"networks", "cell_types"}', "The features whose effects are shown."),
    "quantity": ("str", "A row of diagnostics.tsv. By default, the first one."),
    "trace": ("bool", "Whether to plot each chain's draws in place of their histogram."),
    "networks": (
        "Networks",
        "The result of `find_networks`, which names the networks and genes. By default, it is called once per model.",
    ),
}


def document_parameters[Function: Callable[..., object]](**descriptions: str) -> Callable[[Function], Function]:
    """Make a decorator that appends the sections Parameters and Returns to the docstring of a plot function.

    `descriptions` replace those of `PARAMETERS`.
    """

    def decorate(function: Function) -> Function:
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Parameters", "----------"]
        for name, parameter in inspect.signature(function).parameters.items():
            type_name, description = PARAMETERS[name]
            if parameter.default is not parameter.empty:
                type_name += ", optional" if parameter.default is None else f", default={parameter.default!r}"
            lines.append(f"{name} : {type_name}")
            lines.append(textwrap.indent(textwrap.fill(descriptions.get(name, description), LINE_WIDTH), "    "))
        lines += ["", "Returns", "-------", "Figure", "    The plot, which displays in a notebook and has `savefig`."]
        function.__doc__ = "\n".join(lines)
        return function

    return decorate
