"""The report's sections on prediction: Accuracy, Views and Predictor."""

import numpy as np
import pandas as pd

from hostfactor._data.metadata import MetadataColumn
from hostfactor._evaluation import Metrics, get_metric_labels, get_primary_metric, verdict
from hostfactor._formatting import format_metric, join_words
from hostfactor._model import tables
from hostfactor._outcomes import Outcome
from hostfactor.plotting._accuracy_charts import build_subgroup_chart
from hostfactor.plotting._names import make_name_formatter
from hostfactor.plotting._network_charts import build_view_variance_chart
from hostfactor.plotting._predictor_charts import (
    build_clinical_weight_chart,
    build_nonlinear_chart,
    build_prediction_fraction_chart,
    build_view_fraction_chart,
    build_weight_chart,
    select_kernels,
    select_largest_weights,
)
from hostfactor.report._data import ReportData
from hostfactor.report._formula import build_formula_section
from hostfactor.report._method_sections import describe_view_scale
from hostfactor.report._outcomes import get_presenter
from hostfactor.report._page import Element, Section, Table
from hostfactor.report._summary import format_bounded_metric

# The metrics for which a lower value is better.
ERROR_METRICS = ("brier", "rmse", "log_loss")
# The length of the table of direct weights.
MAX_DIRECT_GENE_ROWS = 100


def build_accuracy_section(data: ReportData) -> Section | None:
    """Present each outcome's cross-validated metrics and charts."""
    if not data.metrics:
        return None
    elements: list[Element] = ["Each sample was predicted by a model that was trained without it."]
    for outcome in data.model.outcomes:
        metrics = data.metrics.get(outcome.name)
        if not metrics:
            continue
        held_out = None
        if data.held_out_predictions is not None and outcome.name in data.observed_outcomes:
            predictions = data.held_out_predictions.set_axis(data.samples.ids)
            held_out = join_estimates_and_labels(predictions, outcome, data.observed_outcomes[outcome.name])
        metric_table = _build_metric_table(outcome, metrics)
        elements += get_presenter(outcome).build_accuracy_elements(metrics, metric_table, held_out)
        if "alone" in metrics:
            elements.append(_build_gain_table(outcome, metrics["alone"]))

        subgroups = [("cohort", metrics["cohorts"])] if "cohorts" in metrics else []
        subgroups += metrics.get("by", {}).items()
        for column_name, metrics_by_level in subgroups:
            if chart := build_subgroup_chart(outcome.name, outcome.kind, column_name, metrics_by_level):
                elements.append(chart)
            source = "Held-out predictions of all folds together"
            elements.append(build_subgroup_table(outcome, column_name, metrics_by_level, source))
    return Section("Accuracy", elements, id="accuracy")


def join_estimates_and_labels(predictions: pd.DataFrame, outcome: Outcome, column: MetadataColumn) -> pd.DataFrame:
    """Return the estimates of the labeled samples, with their labels as the last column."""
    estimates = predictions[outcome.estimate_names][column.observed_mask]
    joined = pd.concat([estimates.reset_index(drop=True), pd.Series(column.observed_values)], axis=1)
    return joined.set_axis(estimates.index)


def _build_metric_table(outcome: Outcome, metrics: Metrics) -> Table:
    """Tabulate the metrics of the model, of the model within confounders, and of the comparison models."""
    labels = get_metric_labels(outcome)
    primary_key = get_primary_metric(outcome).key

    def format_row(model_name: str, model_metrics: Metrics) -> dict[str, str]:
        return {"model": model_name} | {label: format_metric(model_metrics, key) for key, label in labels.items()}

    rows = [format_row("this model", metrics)]
    for name, stratified_metrics in metrics.get("within", {}).items():
        if primary_key in stratified_metrics:
            row = dict.fromkeys(rows[0], "")
            row["model"] = f"within {name}"
            row[labels[primary_key]] = format_metric(stratified_metrics, primary_key)
            rows.append(row)
    rows += [format_row(f"{name} alone", entry) for name, entry in metrics.get("alone", {}).items()]
    rows += [format_row(verdict.BASELINES[name].name, entry) for name, entry in metrics.get("baselines", {}).items()]
    rows += [format_row(f"{size} genes", entry) for size, entry in metrics.get("by_panel_size", {}).items()]

    sentences = [
        "With 95% intervals, which account for the variation between training sets.",
        _describe_metric_directions(outcome),
    ]
    for name in metrics.get("baselines", {}):
        baseline = verdict.BASELINES[name]
        sentences.append(f"The {baseline.name} is {baseline.description}.")
    return Table(f"Cross-validated figures: {outcome.name}", pd.DataFrame(rows), " ".join(sentences))


def _build_gain_table(outcome: Outcome, metrics_by_part: dict[str, Metrics]) -> Table:
    rows = [{"over": f"{name} alone", "gain": format_metric(entry, "gain")} for name, entry in metrics_by_part.items()]
    label = get_primary_metric(outcome).label
    caption = f"The increase in {label} from using genes and predictors together, with 95% intervals."
    return Table(f"Gain from both: {outcome.name}", pd.DataFrame(rows), caption)


def _describe_metric_directions(outcome: Outcome) -> str:
    labels = get_metric_labels(outcome)
    error_labels = [label for key, label in labels.items() if key in ERROR_METRICS]
    score_labels = [label for key, label in labels.items() if key not in ERROR_METRICS]
    error_clause = f", and lower for {join_words(error_labels)}, a measure of error" if error_labels else ""
    return f"Higher is better for {join_words(score_labels)}{error_clause}."


def build_subgroup_table(
    outcome: Outcome, column_name: str, metrics_by_level: dict[str, Metrics], source: str
) -> Table:
    """Tabulate the metrics within each level of a column. `source` says which predictions they evaluate."""
    labels = verdict.get_available_metric_labels(outcome, metrics_by_level.values())
    rows = []
    for level, metrics in metrics_by_level.items():
        cells = [format_bounded_metric(metrics, key) if key in metrics else "" for key in labels]
        rows.append([level, metrics["n_samples"], *cells])
    level_name = "cohort" if column_name == "cohort" else "level"
    frame = pd.DataFrame(rows, columns=[level_name, "samples", *labels.values()])
    caption = f"{source}, with 95% intervals. Blank where a metric is undefined. {_describe_metric_directions(outcome)}"
    return Table(f"Figures by {column_name}: {outcome.name}", frame, caption)


def build_views_section(data: ReportData) -> Section | None:
    """Present which networks are active in each of several views, and each view's contribution to the predictions."""
    model = data.model
    if len(model.views) == 1:
        return None
    rows = [[view.name, describe_view_scale(view), len(view.genes), len(view.selected_indices)] for view in model.views]
    frame = pd.DataFrame(rows, columns=["view", "values", "features", "modeled"])
    caption = f"Features of all views but {model.views[0].name} are called VIEW:NAME on this page."
    sentences = [
        verdict.describe_needed_views(outcome, data.metrics.get(outcome.name, {})) for outcome in model.outcomes
    ]
    elements: list[Element] = [*filter(None, sentences), Table("The views", frame, caption)]
    if model.n_factors:
        elements.append(build_view_variance_chart(data, data.select_overview_factors(data.leading_factors)))
        elements.append(_build_shared_network_table(data))
    for outcome, tasks in model.outcome_slices:
        elements.append(build_view_fraction_chart(model, outcome, tasks))
        if metrics_by_view := data.metrics.get(outcome.name, {}).get("views"):
            elements.append(_build_view_ablation_table(outcome, metrics_by_view))
    return Section("Views", elements, id="views")


def _build_shared_network_table(data: ReportData) -> Table:
    """Tabulate the views in which each network is active, and the variance that it explains in each."""
    model = data.model
    view_names = np.array(model.view_names, object)
    is_active = model.view_variance > 0
    columns = {
        "network": data.network_labels,
        "kind": np.where(is_active.sum(axis=1) > 1, "shared", "private"),
        "views": [", ".join(view_names[mask]) for mask in is_active],
    }
    for name, variance in zip(view_names, model.view_variance.T, strict=True):
        columns[f"% of {name}"] = (100 * variance.astype(float)).round(1)
    columns["replicability"] = model.factors.replicability.astype(float).round(2)
    caption = (
        "A private network is in one view only. Sort by a view for the networks that explain most of its variance."
    )
    caption += data.format_replication_footnote(slice(None))
    return Table("Shared and private networks", pd.DataFrame(columns), caption, linked_columns=["network"])


def _build_view_ablation_table(outcome: Outcome, metrics_by_view: dict[str, Metrics]) -> Table:
    key = get_primary_metric(outcome).key
    label = get_metric_labels(outcome)[key]
    rows = [
        {
            "view": name,
            "samples": metrics["n_samples"],
            f"{label} alone": format_metric(metrics["alone"], key),
            f"{label} without it": format_metric(metrics["without"], key),
            "gain from it": format_metric(metrics, "gain"),
        }
        for name, metrics in metrics_by_view.items()
    ]
    caption = "Cross-validated on the samples that have the view, with 95% intervals. The gain is over the other views."
    return Table(f"What each view gives: {outcome.name}", pd.DataFrame(rows), caption)


def build_predictor_section(data: ReportData) -> Section | None:
    """Present the terms of each prediction: networks, direct gene weights, clinical predictors and nonlinear terms."""
    model = data.model
    elements: list[Element] = []
    for outcome, tasks in model.outcome_slices:
        task_indices = range(tasks.start, tasks.stop)
        if model.n_factors or model.clinical:
            elements.append(build_prediction_fraction_chart(data, outcome.name))
        weight_charts = [
            build_weight_chart(data, task) or f"Nothing has a weight in {model.task_names[task]}."
            for task in task_indices
        ]
        if len(weight_charts) == 1:
            elements += weight_charts
        else:
            elements.append(Section(f"Weights for each class of {outcome.name}", weight_charts, is_collapsed=True))
        if model.clinical:
            elements += [build_clinical_weight_chart(model, task) for task in task_indices]
        if not model.is_panel:
            elements += [build_nonlinear_chart(model, kernel, data.scores) for kernel in select_kernels(model, tasks)]

    has_direct_weights = model.linear_predictor.feature_weights.any()
    if model.is_panel:
        if has_direct_weights:
            elements.append(_build_panel_table(data))
        elements.append(build_formula_section(model))
    elif has_direct_weights:
        caption = "Per standard deviation of the gene. signature.tsv has every gene."
        table = Table("Largest direct weights", _tabulate_direct_weights(data, MAX_DIRECT_GENE_ROWS), caption)
        elements.append(Section("Genes with direct weights", [table], is_collapsed=True))
    return Section("Predictor", elements, id="predictor") if elements else None


def _tabulate_direct_weights(data: ReportData, max_rows: int) -> pd.DataFrame:
    """Tabulate the genes with the largest direct weights, with their ids if those differ from their symbols."""
    model = data.model
    weights = model.linear_predictor.feature_weights
    genes = select_largest_weights(np.abs(weights).max(axis=0), max_rows)
    format_names = make_name_formatter(model)
    frame = pd.DataFrame(
        (weights.T[genes] * tables.get_task_scales(model).unit).round(4),
        columns=[f"weight, {format_names(name)}" for name in model.task_names],
    )
    if data.networks.symbols != model.modeled_genes:
        frame.insert(0, "id", np.array(model.modeled_genes)[genes])
    frame.insert(0, "gene", np.array(data.networks.symbols)[genes])
    return frame


def _build_panel_table(data: ReportData) -> Table:
    """Tabulate all genes that a panel measures: those with weights, and the reference genes for normalization."""
    model = data.model
    frame = _tabulate_direct_weights(data, len(model.modeled_genes))
    weighted_genes = frame["id" if "id" in frame else "gene"].tolist()
    reference_genes = list(model.reference_weights)
    unweighted_genes = [gene for gene in reference_genes if gene not in weighted_genes]
    unweighted_rows = pd.DataFrame({"gene": [data.networks.input_symbols.get(gene, gene) for gene in unweighted_genes]})
    if "id" in frame:
        unweighted_rows["id"] = unweighted_genes
    frame = pd.concat([frame, unweighted_rows], ignore_index=True)
    if reference_genes:
        all_genes = weighted_genes + unweighted_genes
        frame["role"] = ["reference" if gene in reference_genes else "signature" for gene in all_genes]
    caption = "All the genes to measure. Weights are per standard deviation; panel.tsv has the formula."
    return Table("Panel genes", frame, caption)
