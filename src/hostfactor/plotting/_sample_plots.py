"""The public plots of samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._associations.samples import standardize_rows
from hostfactor._data.gene_lookup import find_features
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.values import get_evenly_spaced_indices
from hostfactor._errors import InputError
from hostfactor._outcomes import ORDERED, SURVIVAL, fit_outcome
from hostfactor._plotting.figure import Figure
from hostfactor.interpretation import Networks
from hostfactor.interpretation._arguments import get_fitted_model
from hostfactor.interpretation._associations import analyze_inputs, score_dataset
from hostfactor.plotting._arguments import (
    FactorKey,
    convert_column,
    convert_samples,
    find_factor,
    find_factors,
    find_name,
    name_model,
    require_chart,
    require_networks,
    select_factors,
)
from hostfactor.plotting._association_charts import (
    build_cell_effect_chart,
    build_link_chart,
    build_network_effect_chart,
)
from hostfactor.plotting._docstrings import document_parameters
from hostfactor.plotting._heatmap_chart import HeatmapSamples, build_heatmap_chart
from hostfactor.plotting._names import N_LEADING_FACTORS, NamedModel, make_figure
from hostfactor.plotting._predictor_charts import build_nonlinear_chart
from hostfactor.plotting._score_charts import (
    ScoredFactor,
    build_factor_chart,
    build_gene_chart,
    build_scatter_chart,
    group_samples,
    list_classes,
    restore_gene_scale,
)
from hostfactor.plotting._time_charts import build_time_course_chart, parse_times, tabulate_visits

# The heat map draws from this many samples, so that a large table is not standardized whole.
MAX_HEATMAP_CANDIDATES = 1000
# The number of samples whose genes are standardized at once.
GENE_BATCH_SIZE = 5000


class _Samples:
    """The samples of `X`, with their scores under a model."""

    def __init__(self, model: Any, X: Any, covariates: Any, cohorts: Any, networks: Networks | None) -> None:
        self.named = name_model(model, networks)
        self.model = self.named.model
        self.dataset = convert_samples(self.model, X, covariates, cohorts)
        self.ids = self.dataset.get_sample_ids()
        self.scores = score_dataset(self.model, self.dataset)
        self._X = X

    def select_factor(self, key: FactorKey) -> ScoredFactor:
        factor = find_factor(self.named, key)
        return ScoredFactor(factor, self.scores[:, factor], self.ids)

    def convert_column(self, values: Any, parameter: str) -> MetadataColumn | None:
        return convert_column(self.model, self.dataset, self._X, values, parameter)

    def standardize_genes(self, rows: IndexArray) -> FloatArray:
        return standardize_rows(self.model, self.dataset, rows, check_shift=self.dataset.cohorts is None)


@document_parameters(factors="Two networks, by default the first two. With one, the plot is that of `plot_factor`.")
def plot_scores(
    model: Any,
    X: Any,
    color: Any = None,
    *,
    factors: FactorKey | Sequence[FactorKey] | None = None,
    covariates: Any = None,
    cohorts: Any = None,
    networks: Networks | None = None,
) -> Figure:
    """Plot the scores of one network against those of another, with a point per sample."""
    samples = _Samples(model, X, covariates, cohorts, networks)
    default_factors = [1, 2] if samples.model.n_factors > 1 else [1]
    indices = find_factors(samples.named, default_factors if factors is None else factors)
    if len(indices) > 2:
        raise InputError(f"factors must name one or two networks; got {factors!r}.")
    first, *others = (samples.select_factor(index + 1) for index in indices)
    column = samples.convert_column(color, "color")
    chart = (
        build_scatter_chart(samples.named, first, others[0], column) if others else build_factor_chart(first, column)
    )
    return make_figure(chart, samples.model)


@document_parameters()
def plot_factor(
    model: Any,
    X: Any,
    by: Any = None,
    *,
    factor: FactorKey = 1,
    color: Any = None,
    covariates: Any = None,
    cohorts: Any = None,
    networks: Networks | None = None,
) -> Figure:
    """Plot one network's scores by a column.

    The plot is a strip chart for classes, a scatter plot for numbers, Kaplan-Meier curves for a table of times and
    events, and a histogram without `by`.
    """
    samples = _Samples(model, X, covariates, cohorts, networks)
    columns = [samples.convert_column(by, "by"), samples.convert_column(color, "color")]
    return make_figure(build_factor_chart(samples.select_factor(factor), *columns), samples.model)


@document_parameters(factor="The network, by default that on which the gene loads most.")
def plot_gene(
    model: Any,
    X: Any,
    gene: str,
    *,
    factor: FactorKey | None = None,
    color: Any = None,
    covariates: Any = None,
    cohorts: Any = None,
    networks: Networks | None = None,
) -> Figure:
    """Plot a gene's log values against the scores of a network."""
    samples = _Samples(model, X, covariates, cohorts, networks)
    require_networks(samples.model)
    index = _find_gene(samples.named, gene)
    if factor is None:
        factor = int(np.abs(samples.model.factors.loadings[:, index]).argmax()) + 1
    n_samples = len(samples.ids)
    batches = np.array_split(np.arange(n_samples), -(-n_samples // GENE_BATCH_SIZE))
    values = np.concatenate(
        [restore_gene_scale(samples.model, samples.standardize_genes(rows))[:, index] for rows in batches]
    )
    if np.isnan(values).all():
        raise InputError(f"X has no value of the gene {gene!r}.")
    chart = build_gene_chart(
        samples.named, samples.select_factor(factor), index, values, samples.convert_column(color, "color")
    )
    return make_figure(chart, samples.model)


@document_parameters(factors="The networks. By default, the three most associated with `y`, or the largest.")
def plot_heatmap(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    factors: FactorKey | Sequence[FactorKey] | None = None,
    covariates: Any = None,
    cohorts: Any = None,
    networks: Networks | None = None,
) -> Figure:
    """Plot the top genes of some networks, or those of a panel, in each sample, with the samples grouped by `y`."""
    samples = _Samples(model, X, covariates, cohorts, networks)
    column = samples.convert_column(y, "y")
    if factors is not None:
        indices = find_factors(samples.named, factors)
    elif column is None or not samples.model.n_factors:
        indices = samples.named.largest_factors or list(range(samples.model.n_factors))[:N_LEADING_FACTORS]
    else:
        indices = np.argsort(-_compute_r2(column, samples.scores), kind="stable")[:N_LEADING_FACTORS].tolist()
    candidates = np.arange(len(samples.ids)) if column is None else np.flatnonzero(column.observed_mask)
    rows = candidates[get_evenly_spaced_indices(len(candidates), MAX_HEATMAP_CANDIDATES)]
    groups = {"all samples": np.arange(len(rows))}
    if column is not None:
        groups = {label: np.flatnonzero(mask) for label, mask in group_samples(column.take_rows(rows)).items()}
    subsample = HeatmapSamples(
        ids=[samples.ids[row] for row in rows],
        scores=samples.scores[rows],
        standardized=samples.standardize_genes(rows),
        n_total=len(samples.ids),
    )
    chart = build_heatmap_chart(samples.named, indices, subsample, column.name if column else "", groups)
    return make_figure(require_chart(chart, "the networks have no member genes"), samples.model)


@document_parameters(color="The class of each sample. Each class has its own mean line.")
def plot_time_course(
    model: Any,
    X: Any,
    time: Any,
    *,
    factor: FactorKey = 1,
    groups: Any = None,
    color: Any = None,
    covariates: Any = None,
    cohorts: Any = None,
    networks: Networks | None = None,
) -> Figure:
    """Plot a network's mean score over `time` in each class of `color`, and a thin line per subject of `groups`."""
    samples = _Samples(model, X, covariates, cohorts, networks)
    scored = samples.select_factor(factor)
    time_column = samples.convert_column(time, "time")
    subjects = samples.convert_column(groups, "groups")
    classes = samples.convert_column(color, "color")
    if classes is not None and not list_classes(classes):
        raise InputError(f"color must have classes, but {classes.name!r} has numbers. Divide it with pandas.cut.")
    if time_column is None or np.isnan(parse_times(time_column)).all():
        raise InputError("time must have numbers, or labels that differ only in a number, such as 'day 3'.")
    visits = tabulate_visits(time_column, subjects.values if subjects else None, classes)
    label = samples.named.network_labels[scored.factor]
    chart = build_time_course_chart(
        label, time_column.name, visits, scored.scores, has_subject_lines=subjects is not None
    )
    return make_figure(chart, samples.model)


@document_parameters()
def plot_links(
    model: Any,
    X: Any,
    sheet: Any,
    *,
    factors: Sequence[FactorKey] | None = None,
    covariates: Any = None,
    cohorts: Any = None,
    networks: Networks | None = None,
) -> Figure:
    """Plot the fraction of each network's variance that each column of `sheet` explains (adjusted R²)."""
    samples = _Samples(model, X, covariates, cohorts, networks)
    columns = [
        samples.convert_column(values, "sheet") for _, values in pd.DataFrame(sheet).dropna(axis=1, how="all").items()
    ]
    r2_by_column = {column.name: _compute_r2(column, samples.scores) for column in columns if column is not None}
    if not r2_by_column:
        raise InputError("sheet has no column with values.")
    return make_figure(
        build_link_chart(samples.named, r2_by_column, select_factors(samples.named, factors)), samples.model
    )


@document_parameters()
def plot_nonlinear_term(
    model: Any, X: Any, task: str | None = None, *, covariates: Any = None, cohorts: Any = None
) -> Figure:
    """Plot the nonlinear part of a prediction over the one or two networks that affect it most."""
    fitted_model = get_fitted_model(model)
    kernels = fitted_model.kernels
    if not kernels:
        raise InputError("The prediction is linear: the fit had nonlinear=False, or found no nonlinear dependence.")
    kernel = kernels[find_name([fitted_model.task_names[kernel.task] for kernel in kernels], task, "task")]
    scores = score_dataset(fitted_model, convert_samples(fitted_model, X, covariates, cohorts))
    return make_figure(build_nonlinear_chart(fitted_model, kernel, scores), fitted_model)


@document_parameters(
    y="The outcomes, as in `compute_associations`.",
    time="The visit or time of each sample, which adds the interactions with time.",
)
def plot_associations(
    model: Any,
    X: Any,
    y: Any = None,
    groups: Any = None,
    covariates: Any = None,
    *,
    predictors: Any = None,
    cohorts: Any = None,
    time: Any = None,
    features: str = "networks",
    outcome: str | None = None,
    contrast: str | None = None,
    networks: Networks | None = None,
) -> Figure:
    """Plot the most significant effects of `compute_associations` in one contrast, with their 95% intervals.

    For a time to an event, the effects are hazard ratios.
    """
    named = name_model(model, networks)
    find_name(["networks", "cell_types"], features, "features")
    associations, _ = analyze_inputs(
        named.model, X, y, groups, covariates, predictors=predictors, cohorts=cohorts, time=time
    )
    result = associations.outcomes[find_name([result.name for result in associations.outcomes], outcome, "outcome")]
    index = find_name(result.contrasts, contrast, "contrast")
    if features == "networks":
        chart = build_network_effect_chart(named, result, index)
    else:
        chart = build_cell_effect_chart(associations.cell_types, result, index)
    return make_figure(require_chart(chart, f"no {features.replace('_', ' ')} could be tested"), named.model)


def _compute_r2(column: MetadataColumn, scores: FloatArray) -> FloatArray:
    if column.kind in (ORDERED, SURVIVAL):
        column = fit_outcome(column).to_association_column(column)
    return column.compute_explained_variance(scores).adjusted_r2


def _find_gene(named: NamedModel, gene: str) -> int:
    """Return the index of a modeled gene. Of several matches, that of the earliest view is taken."""
    model = named.model
    for names in (model.modeled_genes, named.networks.symbols):
        if gene in names:
            return names.index(gene)
    for view, view_slice in zip(model.views, model.view_slices, strict=True):
        names = [view.genes[index] for index in view.selected_indices]
        query = str(gene).removeprefix(f"{view.name}:")
        if matches := find_features([query], names)[query]:
            return view_slice.start + names.index(matches[0])
    reason = (
        "was not among the modeled genes; raise max_genes" if gene in model.genes else "is not in the training data"
    )
    raise InputError(f"The gene {gene!r} {reason}.")
