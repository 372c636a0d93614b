"""A model and its predictions as tables, which are the same in Python and in the result files."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray
from hostfactor._data.metadata import MetadataColumn
from hostfactor._model.drivers import format_driver_column_name
from hostfactor._model.fitted_model import FittedModel, IBPSummary
from hostfactor._model.intervals import (
    BOUND_NAMES,
    compute_credible_interval,
    compute_loading_intervals,
    compute_outcome_intervals,
    compute_score_intervals,
    compute_weight_draws,
    require_gibbs,
)
from hostfactor._model.prediction import Prediction
from hostfactor._model.scoring import split_feature_weights
from hostfactor._outcomes import Outcome, iter_task_slices

OUTLIER_COLUMN = "far_from_training"
UNCERTAINTY_FILES = (
    "loading_intervals.tsv",
    "score_intervals.tsv",
    "weight_intervals.tsv",
    "membership.tsv",
    "diagnostics.tsv",
)
IBP_FILES = ("gene_selection.tsv", "n_factors.tsv")


class TaskScales(NamedTuple):
    """Per task, the affine map origin + unit × η that puts η in the units of a continuous target."""

    origin: FloatArray
    unit: FloatArray


def get_task_scales(model: FittedModel) -> TaskScales:
    scalings = [outcome.score_scaling for outcome in model.outcomes for _ in outcome.task_names]
    return TaskScales(
        origin=np.array([scaling.offset for scaling in scalings], float),
        unit=np.array([scaling.scale for scaling in scalings], float),
    )


# Tables of the model


def build_loading_table(model: FittedModel) -> pd.DataFrame:
    """Tabulate each modeled gene's change on the log scale per standard deviation of each factor."""
    loadings = model.factors.loadings * model.gene_sds
    return pd.DataFrame(loadings.T, _make_gene_index(model), model.factors.names)


def add_view_column(table: pd.DataFrame, model: FittedModel) -> pd.DataFrame:
    """Append each gene's view to a table that is indexed by gene, if the model has several views."""
    if len(model.views) == 1:
        return table
    view_by_gene = {model.get_gene_prefix(view) + gene: view.name for view in model.views for gene in view.genes}
    return table.assign(view=table.index.get_level_values("gene").map(view_by_gene))


def build_view_variance_table(model: FittedModel) -> pd.DataFrame:
    """Tabulate the fraction of each view's variance that each factor explains."""
    return pd.DataFrame(model.view_variance, pd.Index(model.factors.names, name="factor"), model.view_names)


def build_view_fraction_table(model: FittedModel) -> pd.DataFrame:
    """Tabulate, per task, each view's fraction of the training variance of the signature."""
    fractions = np.ones((len(model.task_names), 1)) if model.view_fractions is None else model.view_fractions
    return pd.DataFrame(fractions, pd.Index(model.task_names, name="task"), model.view_names)


def build_variance_fraction_table(model: FittedModel) -> pd.DataFrame:
    """Tabulate, per task, each term's fraction of the training variance of η."""
    index = pd.Index(model.task_names, name="task")
    table = pd.DataFrame(model.variance_fractions, index, [*model.factors.names, "direct"])
    return table.assign(**model.additive_variance_fractions)


def build_signature_table(model: FittedModel) -> pd.DataFrame:
    """Tabulate, per task and gene, the terms of η = intercept + Σ weight × (log value − mean).

    A weight is the sum of the columns `networks` and `direct`.
    """
    predictor = model.linear_predictor
    network_weights, direct_weights = split_feature_weights(model.factors, predictor, ~np.isnan(model.gene_means))
    scales = get_task_scales(model)
    weight_scale = scales.unit[:, None] / model.gene_sds
    columns = {
        "weight": ((network_weights + direct_weights) * weight_scale).ravel(),
        "networks": (network_weights * weight_scale).ravel(),
        "direct": (direct_weights * weight_scale).ravel(),
        "mean": np.tile(model.gene_means, predictor.n_tasks),
        "intercept": np.repeat(scales.origin + scales.unit * predictor.intercept, len(model.modeled_genes)),
    }
    index = pd.MultiIndex.from_product([model.task_names, model.modeled_genes], names=["task", "gene"])
    return add_view_column(pd.DataFrame(columns, index), model)


def build_panel_table(model: FittedModel) -> pd.DataFrame:
    """Tabulate the genes of a panel, with their weights in each task and in the size factor."""
    signature = build_signature_table(model)
    table = signature["weight"].unstack("task").rename_axis(columns=None)
    table.insert(0, "mean", pd.Series(model.gene_means, model.modeled_genes))
    reference_weights = model.reference_weights
    if reference_weights:
        table = table.join(pd.Series(reference_weights, name="reference"), how="outer")
    for task, intercept in signature["intercept"].groupby("task").first().items():
        column_name = "intercept" if len(model.task_names) == 1 else f"intercept({task})"
        table[column_name] = intercept
    return add_view_column(table.rename_axis("gene"), model)


def build_predictor_weight_table(model: FittedModel) -> pd.DataFrame:
    """Tabulate, per task and clinical predictor, the term weight × (value − mean) of η.

    A categorical predictor has a row per level, whose value is 1 for the samples of that level and 0 for the others.
    """
    assert model.clinical is not None
    means = np.concatenate([variable.mean for variable in model.predictors])
    sds = np.concatenate([variable.sd for variable in model.predictors])
    weights = model.clinical.weights * get_task_scales(model).unit[:, None] / sds
    keys = [
        (task, variable.name, level)
        for task in model.task_names
        for variable in model.predictors
        for level in variable.levels or [""]
    ]
    index = pd.MultiIndex.from_tuples(keys, names=["task", "predictor", "level"])
    return pd.DataFrame({"weight": weights.ravel(), "mean": np.tile(means, len(weights))}, index)


def build_weight_interval_table(model: FittedModel) -> pd.DataFrame:
    """Tabulate, per task and factor, the change in η per standard deviation of the score, and its credible interval."""
    unit = get_task_scales(model).unit[:, None]
    weights = model.linear_predictor.factor_weights * unit
    intervals = compute_credible_interval(weights, compute_weight_draws(model) * unit, axis=0)
    columns = {"weight": weights.ravel()}
    for bound_name, bounds in zip(BOUND_NAMES, intervals, strict=True):
        columns[bound_name] = bounds.ravel()
    index = pd.MultiIndex.from_product([model.task_names, model.factors.names], names=["task", "factor"])
    return pd.DataFrame(columns, index)


def build_convergence_table(model: FittedModel) -> pd.DataFrame:
    """Tabulate R-hat and the effective sample size of each traced quantity."""
    traces = require_gibbs(model.traces)
    return pd.DataFrame({"r_hat": traces.r_hat, "ess": traces.ess}, pd.Index(traces.names, name="quantity"))


def build_factor_count_table(ibp: IBPSummary) -> pd.DataFrame:
    """Tabulate the posterior distribution of the number of factors that have three or more genes."""
    factor_counts, n_draws = np.unique(ibp.factor_counts, return_counts=True)
    return pd.DataFrame({"probability": n_draws / n_draws.sum()}, pd.Index(factor_counts, name="n_factors"))


def build_ibp_tables(model: FittedModel) -> dict[str, pd.DataFrame]:
    """Build the result tables that are specific to the IBP prior, by file name."""
    if model.ibp is None:
        return {}
    gene_selection = pd.DataFrame({"probability": model.ibp.gene_selection}, _make_gene_index(model))
    return dict(zip(IBP_FILES, [gene_selection, build_factor_count_table(model.ibp)], strict=True))


# Tables of a prediction


def build_score_table(model: FittedModel, prediction: Prediction) -> pd.DataFrame:
    return pd.DataFrame(prediction.result.scores, _make_sample_index(prediction), model.factors.names)


def build_score_interval_table(model: FittedModel, prediction: Prediction) -> pd.DataFrame:
    intervals = compute_score_intervals(model, prediction.result)
    return _build_interval_table(intervals, _make_sample_index(prediction), model.factors.names)


def build_outcome_columns(outcomes: list[Outcome], eta: FloatArray, variance: FloatArray) -> dict[str, Any]:
    """Build the prediction columns of all outcomes, by name."""
    columns: dict[str, Any] = {}
    for outcome, tasks in iter_task_slices(outcomes):
        columns |= outcome.predict_columns(eta[:, tasks], variance[:, tasks])
    return columns


def build_prediction_table(model: FittedModel, prediction: Prediction) -> pd.DataFrame:
    """Tabulate the predictions, any credible intervals and the outlier flags, or raise if the samples are shifted."""
    if model.outcomes:
        prediction.raise_if_shifted()
    result = prediction.result
    columns = build_outcome_columns(model.outcomes, result.eta, result.variance)
    if model.uncertainty is not None and model.outcomes:
        for outcome, intervals in zip(model.outcomes, compute_outcome_intervals(model, result), strict=True):
            for index, estimate_name in enumerate(outcome.estimate_names):
                for bound_name, bounds in zip(BOUND_NAMES, intervals, strict=True):
                    columns[f"{bound_name}({estimate_name})"] = bounds[:, index]
    columns[OUTLIER_COLUMN] = prediction.is_outlier
    return pd.DataFrame(columns, _make_sample_index(prediction))


def add_true_values(predictions: pd.DataFrame, outcomes: list[Outcome], columns: list[MetadataColumn]) -> pd.DataFrame:
    """Append the true outcomes in `columns` to a table of predictions. The long driver columns move to the end."""
    true_values = {}
    drivers = {}
    for outcome, column in zip(outcomes, columns, strict=True):
        for name, values in outcome.format_labels(column).items():
            true_values[f"true({name})"] = np.array(values, object)
        driver_column = format_driver_column_name(outcome)
        if driver_column in predictions:
            drivers[driver_column] = predictions[driver_column].to_numpy()
    return predictions.drop(columns=list(drivers)).assign(**true_values, **drivers)


def build_clinical_baseline_table(model: FittedModel, variables: Mapping[str, Sequence[Any]]) -> pd.DataFrame:
    """Tabulate the predictions of the model that has the clinical predictors and no genes."""
    assert model.clinical is not None
    design, _ = model.clinical.build_design(variables)
    design = np.column_stack([np.ones(len(design)), np.nan_to_num(design)])
    eta = design @ model.clinical.baseline_coefficients.T
    return pd.DataFrame(build_outcome_columns(model.clinical.baseline_outcomes, eta, np.zeros_like(eta)))


def build_contribution_table(model: FittedModel, prediction: Prediction, *, by_view: bool = False) -> pd.DataFrame:
    """Tabulate, per sample and task, the terms that sum to η. The genes' terms are by network, or else `by_view`."""
    predictor = model.linear_predictor
    result = prediction.result
    gene_terms = np.dstack([result.scores[:, None, :] * predictor.factor_weights, result.direct])
    gene_term_names = [*model.factors.names, "direct"]
    if by_view:
        gene_terms = result.eta_by_view if len(model.views) > 1 else gene_terms.sum(axis=2)
        gene_term_names = model.view_names

    scales = get_task_scales(model)
    intercept = np.broadcast_to(predictor.intercept + scales.origin / scales.unit, result.direct.shape)
    terms = np.dstack([intercept, gene_terms, *prediction.additive_terms.values()]) * scales.unit[:, None]
    index = pd.MultiIndex.from_product([prediction.sample_ids, model.task_names], names=["sample", "task"])
    column_names = ["intercept", *gene_term_names, *prediction.additive_terms]
    return pd.DataFrame(terms.reshape(len(index), -1), index, column_names)


def build_uncertainty_tables(model: FittedModel, prediction: Prediction) -> dict[str, pd.DataFrame]:
    """Build the result tables that are specific to Gibbs sampling, by file name."""
    if model.uncertainty is None:
        return {}
    gene_index = _make_gene_index(model)
    tables = [
        _build_interval_table(compute_loading_intervals(model).swapaxes(1, 2), gene_index, model.factors.names),
        build_score_interval_table(model, prediction),
        build_weight_interval_table(model) if model.outcomes else None,
        pd.DataFrame(model.uncertainty.membership.T, gene_index, model.factors.names),
        build_convergence_table(model),
    ]
    return {name: table for name, table in zip(UNCERTAINTY_FILES, tables, strict=True) if table is not None}


def _build_interval_table(intervals: FloatArray, index: pd.Index, names: list[str]) -> pd.DataFrame:
    """Tabulate `intervals` of shape (2, len(index), len(names)), with the two bounds of each name side by side."""
    columns = [f"{bound_name}({name})" for name in names for bound_name in BOUND_NAMES]
    return pd.DataFrame(np.moveaxis(intervals, 0, 2).reshape(len(index), len(columns)), index, columns)


def _make_sample_index(prediction: Prediction) -> pd.Index:
    return pd.Index(prediction.sample_ids, name="sample")


def _make_gene_index(model: FittedModel) -> pd.Index:
    return pd.Index(model.modeled_genes, name="gene")
