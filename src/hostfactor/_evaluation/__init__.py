"""Evaluation on held-out samples: cross-validation, external validation, and the metrics of each outcome type."""

from typing import Any

from hostfactor._evaluation.categorical_metrics import SENSITIVITY_KEY, CategoricalEvaluator, OrdinalEvaluator
from hostfactor._evaluation.evaluator import ContinuousEvaluator, Metrics, OutcomeEvaluator, PrimaryMetric
from hostfactor._evaluation.survival_metrics import SurvivalEvaluator
from hostfactor._outcomes import CategoricalOutcome, ContinuousOutcome, OrdinalOutcome, Outcome, SurvivalOutcome

__all__ = [
    "EVALUATOR_TYPES",
    "SENSITIVITY_KEY",
    "Metrics",
    "OutcomeEvaluator",
    "PrimaryMetric",
    "get_evaluator",
    "get_metric_labels",
    "get_primary_metric",
]

EVALUATOR_TYPES: dict[str, type[OutcomeEvaluator[Any]]] = {
    CategoricalOutcome.kind: CategoricalEvaluator,
    ContinuousOutcome.kind: ContinuousEvaluator,
    OrdinalOutcome.kind: OrdinalEvaluator,
    SurvivalOutcome.kind: SurvivalEvaluator,
}


def get_evaluator(outcome: Outcome) -> OutcomeEvaluator[Any]:
    """Return the object that defines the metrics of `outcome`."""
    return EVALUATOR_TYPES[outcome.kind](outcome)


def get_primary_metric(outcome: Outcome) -> PrimaryMetric:
    """Return the metric by which predictions of `outcome` are graded."""
    return EVALUATOR_TYPES[outcome.kind].primary_metric


def get_metric_labels(outcome: Outcome) -> dict[str, str]:
    """Return the display label of each metric of `outcome`, by its key."""
    return EVALUATOR_TYPES[outcome.kind].metric_labels
