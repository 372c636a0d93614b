"""The wording, charts and tables that depend on the type of an outcome.

`get_presenter` looks up the `OutcomePresenter` of an outcome by its `kind`.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._evaluation import Metrics
from hostfactor._evaluation.categorical_metrics import find_missed_classes
from hostfactor._formatting import format_count, join_words
from hostfactor._outcomes import (
    CategoricalOutcome,
    ContinuousOutcome,
    OrdinalOutcome,
    Outcome,
    SurvivalOutcome,
)
from hostfactor.plotting._accuracy_charts import (
    build_auc_over_time_chart,
    build_brier_over_time_chart,
    build_calibration_chart,
    build_confusion_chart,
    build_prediction_chart,
    build_roc_chart,
)
from hostfactor.plotting._survival_charts import build_risk_group_chart
from hostfactor.report._page import Element, Table


class OutcomePresenter[OutcomeT: Outcome](ABC):
    """The presentation of one outcome. The defaults suit an outcome whose prediction is one number.

    In the methods' arguments, `values` has the labels of the labeled samples, and `metrics` is the outcome's entry in
    metrics.json.
    """

    def __init__(self, outcome: OutcomeT) -> None:
        self.outcome = outcome

    @property
    def title(self) -> str:
        """The outcome as the subject of a sentence."""
        return self.outcome.name

    @property
    def summary(self) -> Any:
        """The outcome's entry in summary.json."""
        return self.outcome.kind

    @property
    @abstractmethod
    def model_name(self) -> str:
        """The name of the outcome's likelihood, for the methods paragraph."""

    def describe_accuracy(self, metrics: Metrics) -> str:
        """Return the text that follows the primary metric in the summary, starting with its punctuation."""
        return "."

    def describe_threshold(self) -> str:
        """Describe the decision threshold, or return "" if there is none."""
        return ""

    def describe_threshold_performance(self, metrics: Metrics) -> str:
        """Describe the sensitivity and specificity at the decision threshold, or return "" if there is none."""
        return ""

    def select_prediction_columns(self, predictions: pd.DataFrame) -> dict[str, Any]:
        """Select and round the columns of `predictions` that the table of samples shows."""
        estimates = predictions[self.outcome.estimate_names[0]].to_numpy(float)
        decimals = 2 - int(np.floor(np.log10(np.nanstd(estimates) or 1)))
        return {f"predicted {self.outcome.name}": estimates.round(decimals)}

    @abstractmethod
    def build_accuracy_elements(
        self, metrics: Metrics, metric_table: Table, held_out: pd.DataFrame | None
    ) -> list[Element]:
        """Arrange the accuracy charts around `metric_table`. `held_out` has the estimates, and last the true values."""


class ContinuousPresenter(OutcomePresenter[ContinuousOutcome]):
    """The presentation of a continuous outcome."""

    model_name = "Gaussian"
    summary = "continuous"

    def describe_accuracy(self, metrics: Metrics) -> str:
        return f", and the root mean squared error was {metrics['rmse']:.3g}."

    def build_accuracy_elements(
        self, metrics: Metrics, metric_table: Table, held_out: pd.DataFrame | None
    ) -> list[Element]:
        if held_out is None:
            return [metric_table]
        chart = build_prediction_chart(self.outcome.name, held_out.iloc[:, 0], held_out.iloc[:, -1])
        return [chart, metric_table]


class _ClassPresenter[OutcomeT: (CategoricalOutcome, OrdinalOutcome)](OutcomePresenter[OutcomeT]):
    """What the presentations of unordered and ordered classes have in common."""

    def select_prediction_columns(self, predictions: pd.DataFrame) -> dict[str, Any]:
        name = self.outcome.name
        class_names = list(map(str, self.outcome.classes))
        probabilities = predictions[self.outcome.estimate_names].to_numpy(float)
        # With a decision threshold, the predicted class need not be the most probable one.
        if name in predictions:
            class_indices = pd.Index(class_names).get_indexer(predictions[name].astype(str))
        else:
            class_indices = probabilities.argmax(axis=1)
        return {
            f"called {name}": np.array(class_names, object)[class_indices],
            f"probability of that {name}": probabilities[np.arange(len(class_indices)), class_indices].round(3),
        }


class CategoricalPresenter(_ClassPresenter[CategoricalOutcome]):
    """The presentation of unordered classes."""

    @property
    def title(self) -> str:
        classes = self.outcome.classes
        description = join_words(map(str, classes), "or") if len(classes) < 4 else f"{len(classes)} classes"
        return f"{self.outcome.name} ({description})"

    @property
    def summary(self) -> Any:
        return self.outcome.classes

    @property
    def model_name(self) -> str:
        return self.outcome.head

    def describe_accuracy(self, metrics: Metrics) -> str:
        class_metrics = metrics["classes"]
        majority_fraction = max(entry["n_samples"] for entry in class_metrics.values()) / metrics["n_samples"]
        text = (
            f". {metrics['accuracy']:.0%} were classified correctly, against {majority_fraction:.0%} by always "
            "predicting the largest class."
        )
        if self.outcome.threshold is not None:
            text += f" {self.describe_threshold_performance(metrics)}"
        for label in find_missed_classes(metrics):
            samples = format_count(class_metrics[label]["n_samples"], "sample")
            n_correct = class_metrics[label]["called"][label]
            quantity = f"only {n_correct:,}" if n_correct else "none"
            verb = "was" if n_correct < 2 else "were"
            text += f" Of the {samples} of {label}, {quantity} {verb} classified correctly."
        return text

    def describe_threshold(self) -> str:
        return self.outcome.describe_threshold()

    def describe_threshold_performance(self, metrics: Metrics) -> str:
        outcome = self.outcome
        positive_metrics = metrics.get("classes", {}).get(str(outcome.positive_class))
        if outcome.threshold is None or not positive_metrics:
            return ""
        return (
            f"At the threshold for {outcome.threshold_criterion}, the sensitivity for {outcome.positive_class} was "
            f"{positive_metrics['tpr']:.0%} and the specificity {positive_metrics['tnr']:.0%}."
        )

    def build_accuracy_elements(
        self, metrics: Metrics, metric_table: Table, held_out: pd.DataFrame | None
    ) -> list[Element]:
        name = self.outcome.name
        class_metrics = metrics["classes"]
        return [
            build_roc_chart(name, metrics, self.outcome.positive_class),
            build_calibration_chart(name, metrics, self.outcome.positive_class),
            build_confusion_chart(name, class_metrics),
            metric_table,
            _build_class_table(name, class_metrics),
        ]


class OrdinalPresenter(_ClassPresenter[OrdinalOutcome]):
    """The presentation of ordered classes."""

    model_name = "proportional odds"

    @property
    def title(self) -> str:
        return f"{self.outcome.name} ({self._format_range()})"

    @property
    def summary(self) -> Any:
        return {"kind": self.outcome.kind, "classes": self.outcome.classes}

    def describe_accuracy(self, metrics: Metrics) -> str:
        return (
            ". That is the fraction of pairs of samples from different classes that were ordered correctly. "
            f"{metrics['accuracy']:.0%} were classified correctly, and {metrics['within_one_class']:.0%} to within one "
            "class."
        )

    def build_accuracy_elements(
        self, metrics: Metrics, metric_table: Table, held_out: pd.DataFrame | None
    ) -> list[Element]:
        name = self.outcome.name
        return [
            build_roc_chart(name, metrics),
            build_calibration_chart(name, metrics),
            build_confusion_chart(name, metrics["classes"]),
            metric_table,
        ]

    def _format_range(self) -> str:
        return f"from {self.outcome.classes[0]} to {self.outcome.classes[-1]}"


class SurvivalPresenter(OutcomePresenter[SurvivalOutcome]):
    """The presentation of a time to an event."""

    model_name = "proportional hazards"

    @property
    def title(self) -> str:
        return f"{self.outcome.name} (the time to an event)"

    @property
    def summary(self) -> Any:
        return {"kind": self.outcome.kind, "event": self.outcome.event_name}

    def describe_accuracy(self, metrics: Metrics) -> str:
        return (
            ". That is the fraction of pairs of samples in which the earlier event had the higher predicted risk. "
            f"There were {metrics['n_events']:,} events."
        )

    def select_prediction_columns(self, predictions: pd.DataFrame) -> dict[str, Any]:
        outcome = self.outcome
        estimates = predictions[outcome.estimate_names].to_numpy(float).round(2)
        return {
            f"risk ({outcome.name})": estimates[:, 0],
            f"chance of no event by {outcome.name} {outcome.horizons[-1]:g}": estimates[:, -1],
        }

    def build_accuracy_elements(
        self, metrics: Metrics, metric_table: Table, held_out: pd.DataFrame | None
    ) -> list[Element]:
        name = self.outcome.name
        return [
            build_risk_group_chart(name, metrics),
            build_calibration_chart(name, metrics),
            build_auc_over_time_chart(name, metrics["over_time"]),
            build_brier_over_time_chart(name, metrics["over_time"]),
            metric_table,
        ]


PRESENTERS: dict[str, type[OutcomePresenter[Any]]] = {
    CategoricalOutcome.kind: CategoricalPresenter,
    ContinuousOutcome.kind: ContinuousPresenter,
    OrdinalOutcome.kind: OrdinalPresenter,
    SurvivalOutcome.kind: SurvivalPresenter,
}


def get_presenter(outcome: Outcome) -> OutcomePresenter[Any]:
    """Return the presenter for `outcome`."""
    return PRESENTERS[outcome.kind](outcome)


def _build_class_table(outcome_name: str, class_metrics: dict[str, Metrics]) -> Table:
    column_names = {"n_samples": "samples", "auc": "AUC", "tpr": "sensitivity", "tnr": "specificity"}
    frame = pd.DataFrame(
        class_metrics.values(), index=pd.Index(class_metrics, name="class"), columns=list(column_names)
    )
    frame = frame.rename(columns=column_names).round(3).reset_index()
    caption = "Each class against the rest."
    if frame["AUC"].isna().any():
        caption += " A class that was never in training has no AUC."
    return Table(f"By class: {outcome_name}", frame, caption)
