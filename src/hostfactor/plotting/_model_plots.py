"""The public plots that need only a fitted model."""

from collections.abc import Sequence
from typing import Any

from hostfactor._errors import InputError
from hostfactor._model.fitted_model import FittedModel, IBPSummary
from hostfactor._model.intervals import require_gibbs
from hostfactor._outcomes import Outcome
from hostfactor._plotting.figure import Figure
from hostfactor.interpretation import Networks
from hostfactor.interpretation._arguments import get_fitted_model
from hostfactor.interpretation._comparison import compare_studies, load_studies
from hostfactor.plotting._arguments import (
    FactorKey,
    find_factor,
    find_factors,
    find_name,
    name_model,
    require_chart,
    require_networks,
    select_factors,
)
from hostfactor.plotting._comparison_charts import build_shared_network_chart
from hostfactor.plotting._docstrings import document_parameters
from hostfactor.plotting._names import make_figure
from hostfactor.plotting._network_charts import (
    build_loading_matrix_chart,
    build_top_genes_chart,
    build_variance_chart,
    build_view_variance_chart,
)
from hostfactor.plotting._predictor_charts import (
    build_clinical_weight_chart,
    build_prediction_fraction_chart,
    build_view_fraction_chart,
    build_weight_chart,
)
from hostfactor.plotting._sampler_charts import (
    build_dendrogram_chart,
    build_factor_count_chart,
    build_factor_count_trace_chart,
    build_gene_selection_chart,
    build_objective_chart,
    build_trace_chart,
)


@document_parameters(factors="The networks to highlight or, if `by_view`, to show.")
def plot_variance(
    model: Any,
    factors: Sequence[FactorKey] | None = None,
    *,
    by_view: bool | None = None,
    networks: Networks | None = None,
) -> Figure:
    """Plot the fraction of the variance that each network explains.

    The plot has a bar for every network or, if `by_view`, is a heat map of networks by views.
    """
    named = name_model(model, networks)
    require_networks(named.model)
    if len(named.model.views) > 1 if by_view is None else by_view:
        return make_figure(build_view_variance_chart(named, select_factors(named, factors)), named.model)
    highlighted_factors = [] if factors is None else find_factors(named, factors)
    return make_figure(build_variance_chart(named, highlighted_factors), named.model)


@document_parameters()
def plot_loadings(
    model: Any, factor: FactorKey = 1, *, n_genes: int = 15, view: str | None = None, networks: Networks | None = None
) -> Figure:
    """Plot the loadings of the `n_genes` most important genes of one network, in all views or in `view`."""
    named = name_model(model, networks)
    if view is not None:
        find_name(named.model.view_names, view, "view")
    if n_genes < 1:
        raise InputError(f"n_genes must be at least 1; got {n_genes!r}.")
    return make_figure(build_top_genes_chart(named, find_factor(named, factor), n_genes, view), named.model)


@document_parameters()
def plot_loading_matrix(
    model: Any, factors: Sequence[FactorKey] | None = None, *, networks: Networks | None = None
) -> Figure:
    """Plot the loadings of the top genes of several networks as a heat map, which shows the genes that they share."""
    named = name_model(model, networks)
    return make_figure(build_loading_matrix_chart(named, select_factors(named, factors)), named.model)


@document_parameters()
def plot_prediction_shares(model: Any, outcome: str | None = None, *, networks: Networks | None = None) -> Figure:
    """Plot how the variance of a prediction divides among networks, direct genes and clinical predictors."""
    named = name_model(model, networks)
    selected_outcome, _ = _find_outcome(named.model, outcome)
    return make_figure(build_prediction_fraction_chart(named, selected_outcome.name), named.model)


@document_parameters()
def plot_view_shares(model: Any, outcome: str | None = None) -> Figure:
    """Plot how the variance of a prediction divides among the views."""
    fitted_model = get_fitted_model(model)
    return make_figure(build_view_fraction_chart(fitted_model, *_find_outcome(fitted_model, outcome)), fitted_model)


@document_parameters()
def plot_weights(model: Any, task: str | None = None, *, networks: Networks | None = None) -> Figure:
    """Plot the largest weights of networks or, in a panel, of genes."""
    named = name_model(model, networks)
    chart = build_weight_chart(named, find_name(named.model.task_names, task, "task"))
    return make_figure(require_chart(chart, "all weights are 0"), named.model)


@document_parameters()
def plot_clinical_weights(model: Any, task: str | None = None) -> Figure:
    """Plot the weights of the clinical predictors."""
    fitted_model = get_fitted_model(model)
    if fitted_model.clinical is None:
        raise InputError("The model has no clinical predictors. Pass predictors to fit.")
    chart = build_clinical_weight_chart(fitted_model, find_name(fitted_model.task_names, task, "task"))
    return make_figure(chart, fitted_model)


@document_parameters()
def plot_objective(model: Any) -> Figure:
    """Plot the objective of the fit after each sweep."""
    return make_figure(build_objective_chart(get_fitted_model(model).fit_record.objective))


@document_parameters()
def plot_trace(model: Any, quantity: str | None = None) -> Figure:
    """Plot each Gibbs chain's draws of one quantity."""
    fitted_model = get_fitted_model(model)
    traces = require_gibbs(fitted_model.traces)
    return make_figure(build_trace_chart(traces, find_name(traces.names, quantity, "quantity")), fitted_model)


@document_parameters()
def plot_factor_count(model: Any, *, trace: bool = False) -> Figure:
    """Plot the posterior of the number of factors under the Indian buffet process prior."""
    ibp = _require_ibp(get_fitted_model(model))
    return make_figure(build_factor_count_trace_chart(ibp) if trace else build_factor_count_chart(ibp))


@document_parameters()
def plot_gene_selection(model: Any) -> Figure:
    """Plot the histogram of the genes' probabilities of being in any network, for a fit with prior="ibp"."""
    return make_figure(build_gene_selection_chart(_require_ibp(get_fitted_model(model))))


@document_parameters()
def plot_tree(model: Any, *, networks: Networks | None = None) -> Figure:
    """Plot the consensus tree of the factors, for a fit with prior="ibp" and tree=True."""
    named = name_model(model, networks)
    tree = _require_ibp(named.model).tree
    clades = tree.list_clades() if tree else []
    chart = build_dendrogram_chart(clades, named.network_labels) if clades else None
    return make_figure(require_chart(chart, "a tree needs a fit with tree=True and two or more factors"))


@document_parameters()
def plot_shared_networks(models: Any) -> Figure:
    """Plot the networks that two or more models share, with their number in each model."""
    chart = build_shared_network_chart(compare_studies(load_studies(models)))
    return make_figure(require_chart(chart, "no network is in more than one model"))


def _find_outcome(model: FittedModel, name: str | None) -> tuple[Outcome, slice]:
    return model.outcome_slices[find_name([outcome.name for outcome in model.outcomes], name, "outcome")]


def _require_ibp(model: FittedModel) -> IBPSummary:
    if model.ibp is None:
        raise InputError("This plot needs a model that was fitted with prior='ibp'.")
    return model.ibp
