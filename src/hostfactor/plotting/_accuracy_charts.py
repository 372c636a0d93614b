"""The charts of a validation, which are drawn from one outcome's entry in metrics.json."""

from typing import Any

import numpy as np
import pandas as pd

from hostfactor._evaluation import EVALUATOR_TYPES, Metrics
from hostfactor._plotting.chart import (
    BLUE,
    FOREGROUND,
    GRAY,
    PALETTE,
    Axis,
    CategoryAxis,
    Chart,
    Heatmap,
    Labels,
    Line,
    Mark,
    Points,
    get_color,
    make_reference_line,
    plot_forest,
)

_UNIT_INTERVAL = (0, 1)
_DIAGONAL = make_reference_line(_UNIT_INTERVAL, _UNIT_INTERVAL)
_CALIBRATION_CAPTION = "Calibrated probabilities lie on the diagonal."


def _select_curves(outcome_metrics: Metrics, positive_class: Any) -> dict[str, Metrics]:
    """Select the cutpoints or classes that have a curve. Of two classes, one's curves would mirror the other's."""
    if "cuts" in outcome_metrics:
        return outcome_metrics["cuts"]
    curves = {label: metrics for label, metrics in outcome_metrics["classes"].items() if "roc" in metrics}
    label = str(positive_class)
    return {label: curves[label]} if positive_class is not None and label in curves else curves


def build_roc_chart(outcome_name: str, outcome_metrics: Metrics, positive_class: Any = None) -> Chart:
    """Plot the ROC curve of each class against the rest, or of each cutpoint of ordered classes."""
    class_metrics = _select_curves(outcome_metrics, positive_class)
    marks = [_DIAGONAL]
    for index, (label, metrics) in enumerate(class_metrics.items()):
        curve = Line(
            metrics["roc"]["fpr"],
            metrics["roc"]["tpr"],
            color=get_color(index),
            label=f"{label} (AUC {metrics['auc']:.3f})",
            is_dashed=index >= len(PALETTE),
        )
        marks.append(curve)
    return Chart(
        title=f"ROC: {outcome_name}",
        x_axis=Axis("False positive rate"),
        y_axis=Axis("True positive rate"),
        marks=marks,
        caption="The mean over the folds or cohorts. The diagonal is chance.",
    )


def build_calibration_chart(outcome_name: str, outcome_metrics: Metrics, positive_class: Any = None) -> Chart:
    """Plot the reliability diagram of each curve of the ROC chart, or that of the survival at one time."""
    if "risk_groups" in outcome_metrics:
        return _build_survival_calibration_chart(outcome_name, outcome_metrics["calibration"])
    class_metrics = _select_curves(outcome_metrics, positive_class)
    marks: list[Mark] = [_DIAGONAL]
    for index, (label, metrics) in enumerate(class_metrics.items()):
        predicted = metrics["calibration"]["predicted"]
        observed = metrics["calibration"]["observed"]
        color = get_color(index)
        marks.append(Line(predicted, observed, color=color, label=label, is_dashed=index >= len(PALETTE), width=1.5))
        marks.append(Points(predicted, observed, color=color))
    return Chart(
        title=f"Calibration: {outcome_name}",
        x_axis=Axis("Predicted probability"),
        y_axis=Axis("Observed frequency"),
        marks=marks,
        caption=_CALIBRATION_CAPTION,
    )


def build_confusion_chart(outcome_name: str, class_metrics: dict[str, Metrics]) -> Chart:
    """Plot the confusion matrix, with cells that are shaded by their fraction of the row and link to their samples."""
    true_labels = list(class_metrics)
    predicted_labels = list(class_metrics[true_labels[0]]["called"])
    counts = np.array([list(metrics["called"].values()) for metrics in class_metrics.values()])
    row_fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    # Zeros are omitted from a large matrix.
    rows, columns = np.nonzero((counts > 0) | (len(counts) < 5))
    sample_filters = [
        {f"true {outcome_name}": true_labels[row], f"called {outcome_name}": predicted_labels[column]}
        for row, column in zip(rows, columns, strict=True)
    ]
    # Negative values are blue, and a limit above 1 keeps the cells light enough for the text.
    cells = Heatmap(
        columns,
        rows,
        values=-row_fractions[rows, columns],
        color_limit=1.7,
        value_name="samples",
        tooltip_values=counts[rows, columns],
        sample_filters=sample_filters,
    )
    labels = Labels(columns, rows, color=FOREGROUND, texts=[f"{count:,}" for count in counts[rows, columns]])
    return Chart(
        title=f"Confusion: {outcome_name}",
        x_axis=CategoryAxis("Predicted", predicted_labels),
        y_axis=CategoryAxis("True", true_labels),
        marks=[cells, labels],
        caption="Samples, by true and predicted class. Click a cell for its samples.",
        is_full_width=len(true_labels) > 5,
    )


def _build_survival_calibration_chart(time_name: str, calibration: Metrics) -> Chart:
    predicted = calibration["predicted"]
    observed = calibration["observed"]
    return Chart(
        title=f"Calibration at {time_name} {calibration['time']:g}",
        x_axis=Axis("Predicted survival"),
        y_axis=Axis("Observed (Kaplan-Meier)"),
        marks=[_DIAGONAL, Line(predicted, observed), Points(predicted, observed)],
        caption=_CALIBRATION_CAPTION,
    )


def build_auc_over_time_chart(time_name: str, metrics: Metrics) -> Chart:
    """Plot the time-dependent AUC from the entry "over_time" of an outcome's metrics."""
    aucs = np.array(metrics["auc"], float)
    is_defined = ~np.isnan(aucs)
    times = np.array(metrics["time"])[is_defined]
    chance_line = make_reference_line([0, metrics["time"][-1]], [0.5, 0.5])
    return Chart(
        title=f"AUC over time: {time_name}",
        x_axis=Axis(time_name),
        y_axis=Axis("AUC", include=[1]),
        marks=[chance_line, Line(times, aucs[is_defined]), Points(times, aucs[is_defined])],
        caption="The AUC of the predicted risk for an event by each time. 0.5 is chance.",
    )


def build_brier_over_time_chart(time_name: str, metrics: Metrics) -> Chart:
    """Plot the Brier score from the entry "over_time" of an outcome's metrics."""
    times = metrics["time"]
    marks = [
        Line(times, metrics["brier_without_model"], color=GRAY, label="Kaplan-Meier estimate"),
        Line(times, metrics["brier"], label="this model"),
        Points(times, metrics["brier"]),
    ]
    return Chart(
        title=f"Brier score over time: {time_name}",
        x_axis=Axis(time_name, include=[0]),
        y_axis=Axis("Brier score", include=[0]),
        marks=marks,
        caption="The mean squared error of the predicted survival probability. Lower is better.",
    )


def build_prediction_chart(outcome_name: str, predicted: pd.Series, observed: pd.Series) -> Chart:
    """Plot the predictions of a continuous outcome against its values. Both are indexed by sample id."""
    values = np.array([observed, predicted], float)
    limits = [values.min(), values.max()]
    points = Points(values[0], values[1], sample_indices=np.arange(len(observed)))
    return Chart(
        title=f"Predicted and observed: {outcome_name}",
        x_axis=Axis("Observed"),
        y_axis=Axis("Predicted"),
        marks=[make_reference_line(limits, limits), points],
        caption="A perfect prediction lies on the diagonal.",
        sample_ids=observed.index.tolist(),
    )


def build_subgroup_chart(
    outcome_name: str, outcome_kind: str, column_name: str, metrics_by_level: dict[str, Metrics]
) -> Chart | None:
    """Plot the primary metric within each level of a column, or return None if it is undefined in all of them."""
    evaluator_type = EVALUATOR_TYPES[outcome_kind]
    metric = evaluator_type.primary_metric
    evaluated = {level: metrics for level, metrics in metrics_by_level.items() if metric.key in metrics}
    if not evaluated:
        return None
    label = evaluator_type.metric_labels[metric.key]
    return plot_forest(
        title=f"{label} by {column_name}: {outcome_name}",
        x_axis=Axis(label, include=[1]),
        y_axis=CategoryAxis(column_name, list(evaluated)),
        estimates=np.array([metrics[metric.key] for metrics in evaluated.values()]),
        intervals=np.array([metrics[f"{metric.key}_interval"] for metrics in evaluated.values()]),
        colors=[BLUE] * len(evaluated),
        null_value=metric.chance,
        caption="With 95% intervals. The dashed line is chance.",
    )
