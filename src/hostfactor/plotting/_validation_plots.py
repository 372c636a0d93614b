"""The public plots of a result of `cross_validate` or `validate`."""

from collections.abc import Callable
from typing import Any

from hostfactor._errors import InputError
from hostfactor._evaluation import EVALUATOR_TYPES, Metrics
from hostfactor._evaluation.signatures import COMPARISONS_KEY
from hostfactor._formatting import format_items
from hostfactor._plotting.figure import Figure
from hostfactor.plotting._accuracy_charts import (
    build_auc_over_time_chart,
    build_brier_over_time_chart,
    build_calibration_chart,
    build_confusion_chart,
    build_prediction_chart,
    build_roc_chart,
    build_subgroup_chart,
)
from hostfactor.plotting._arguments import find_name, require_chart
from hostfactor.plotting._comparison_charts import build_signature_chart, select_best_records
from hostfactor.plotting._docstrings import document_parameters
from hostfactor.plotting._names import make_figure
from hostfactor.plotting._survival_charts import build_risk_group_chart


@document_parameters()
def plot_roc(validation: Any, outcome: str | None = None) -> Figure:
    """Plot the ROC curve of each class against the rest, or of each cutpoint of ordered classes."""
    name, metrics = _select_metrics(validation, outcome, "several classes", lambda metrics: "classes" in metrics)
    return make_figure(build_roc_chart(name, metrics, metrics.get("positive_class")))


@document_parameters()
def plot_calibration(validation: Any, outcome: str | None = None) -> Figure:
    """Plot the observed against the predicted probabilities, of classes or of survival."""
    name, metrics = _select_metrics(
        validation,
        outcome,
        "classes or times to an event",
        lambda metrics: "classes" in metrics or "risk_groups" in metrics,
    )
    return make_figure(build_calibration_chart(name, metrics, metrics.get("positive_class")))


@document_parameters()
def plot_confusion(validation: Any, outcome: str | None = None) -> Figure:
    """Plot the number of samples by true and predicted class."""
    name, metrics = _select_metrics(validation, outcome, "several classes", lambda metrics: "classes" in metrics)
    return make_figure(build_confusion_chart(name, metrics["classes"]))


@document_parameters()
def plot_predictions(validation: Any, outcome: str | None = None) -> Figure:
    """Plot the predicted against the observed values of a continuous outcome."""
    name, _ = _select_metrics(validation, outcome, "continuous values", lambda metrics: "rmse" in metrics)
    table = validation.predictions[[name, f"true({name})"]].astype(float).dropna()
    return make_figure(build_prediction_chart(name, table.iloc[:, 0], table.iloc[:, 1]))


@document_parameters()
def plot_risk_groups(validation: Any, outcome: str | None = None) -> Figure:
    """Plot the Kaplan-Meier curves of the tertiles of predicted risk, with the numbers at risk and a log-rank test."""
    return make_figure(build_risk_group_chart(*_select_survival_metrics(validation, outcome)))


@document_parameters()
def plot_auc_over_time(validation: Any, outcome: str | None = None) -> Figure:
    """Plot the AUC of the predicted risk for an event by each time."""
    name, metrics = _select_survival_metrics(validation, outcome)
    return make_figure(build_auc_over_time_chart(name, metrics["over_time"]))


@document_parameters()
def plot_brier_over_time(validation: Any, outcome: str | None = None) -> Figure:
    """Plot the Brier score of the predicted survival at each time, beside that of the Kaplan-Meier estimate."""
    name, metrics = _select_survival_metrics(validation, outcome)
    return make_figure(build_brier_over_time_chart(name, metrics["over_time"]))


@document_parameters(by="A column that `cross_validate` was given as `by`. By default, the cohort, if any.")
def plot_subgroups(validation: Any, by: str | None = None, outcome: str | None = None) -> Figure:
    """Plot the primary metric in each cohort, or in each level of a column `by` that `cross_validate` was given."""
    name, metrics = _select_metrics(
        validation, outcome, "cohorts or a column in by", lambda metrics: "cohorts" in metrics or "by" in metrics
    )
    subgroups = ({"cohort": metrics["cohorts"]} if "cohorts" in metrics else {}) | metrics.get("by", {})
    column_name = list(subgroups)[find_name(list(subgroups), by, "by")]
    kinds = (kind for kind, evaluator in EVALUATOR_TYPES.items() if evaluator.metric_labels.keys() <= metrics.keys())
    kind = next(kinds, None)
    chart = None if kind is None else build_subgroup_chart(name, kind, column_name, subgroups[column_name])
    return make_figure(require_chart(chart, f"{name} does not vary within any level of {column_name}"))


@document_parameters()
def plot_signatures(validation: Any, outcome: str | None = None) -> Figure:
    """Plot the paired differences between the model and the best published signatures."""
    name, metrics = _select_metrics(
        validation,
        outcome,
        "evaluated signatures",
        lambda metrics: COMPARISONS_KEY in metrics and bool(select_best_records(metrics)),
    )
    return make_figure(build_signature_chart(name, metrics))


def _select_survival_metrics(validation: Any, outcome: str | None) -> tuple[str, Metrics]:
    return _select_metrics(validation, outcome, "times to an event", lambda metrics: "risk_groups" in metrics)


def _select_metrics(
    validation: Any, outcome: str | None, requirement: str, is_plottable: Callable[[Metrics], bool]
) -> tuple[str, Metrics]:
    """Return the name and the metrics of `outcome`. `requirement` states `is_plottable` for the error message."""
    if not isinstance(getattr(validation, "metrics", None), dict):
        raise InputError(f"validation must be a result of cross_validate or validate; got {type(validation).__name__}.")
    names = [name for name, metrics in validation.metrics.items() if is_plottable(metrics)]
    if not names:
        raise InputError(
            f"This plot needs a validation with {requirement}, which {format_items(validation.metrics)} lacks."
        )
    name = names[find_name(names, outcome, "outcome")]
    return name, validation.metrics[name]
