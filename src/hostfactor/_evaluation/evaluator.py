"""The interface through which an outcome type defines its metrics, and the metrics of a continuous outcome."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.groups import encode_groups
from hostfactor._data.metadata import MetadataColumn
from hostfactor._outcomes import ContinuousOutcome, Outcome
from hostfactor._outcomes.survival_statistics import MetricFunction, divide_or_nan, make_concordance_metric

# One outcome's entry in metrics.json.
Metrics = dict[str, Any]
# Maps true values of a metric, from 0 to 1, to the sampling variance of its estimate.
VarianceFunction = Callable[[FloatArray], FloatArray]

GRADES = ("very well", "well", "moderately well", "weakly")


class PrimaryMetric(NamedTuple):
    """The metric by which predictions are graded.

    Attributes
    ----------
    key : str
        Its key in `Metrics`.
    label : str
        Its name in a sentence.
    chance : float
        Its value for an uninformative model.
    grade_thresholds : tuple of float
        The minimum value for each of the first three `GRADES`.
    is_rank_based : bool
        Whether it compares samples with each other, which is unbiased only if the same model predicted them.
    """

    key: str
    label: str
    chance: float
    grade_thresholds: tuple[float, float, float]
    is_rank_based: bool = False

    @property
    def interval_key(self) -> str:
        return f"{self.key}_interval"


class HeldOutSamples(NamedTuple):
    """The labeled samples of a validation, with their predictions.

    Attributes
    ----------
    labels : list
        The true values.
    estimates : array
        A column for each of the outcome's `estimate_names`.
    blocks : array
        Codes from 0. Rank-based metrics compare only samples of the same block, such as a fold or a batch.
    groups : array
        Codes from 0. Samples of the same group are not independent.
    cohorts : array or None
        Codes from 0, if there are several cohorts. No block spans two of them.
    predicted_labels : list or None
        The predicted classes, if a decision threshold may make them differ from the most probable ones.
    """

    labels: list[Any]
    estimates: FloatArray
    blocks: IndexArray
    groups: IndexArray
    cohorts: IndexArray | None = None
    predicted_labels: list[Any] | None = None

    def take_rows(self, rows: IndexArray) -> HeldOutSamples:
        return HeldOutSamples(
            labels=[self.labels[row] for row in rows],
            estimates=self.estimates[rows],
            blocks=encode_groups(self.blocks[rows]),
            groups=encode_groups(self.groups[rows]),
            cohorts=None if self.cohorts is None else encode_groups(self.cohorts[rows]),
            predicted_labels=None if self.predicted_labels is None else [self.predicted_labels[row] for row in rows],
        )

    def list_cohort_rows(self) -> list[IndexArray]:
        """List the rows of each cohort. Without cohorts, all rows form one."""
        if self.cohorts is None:
            return [np.arange(len(self.labels))]
        return [np.flatnonzero(self.cohorts == cohort) for cohort in np.unique(self.cohorts)]


class SensitivityMetric(NamedTuple):
    """A sensitivity at a fixed specificity, and the number of independent positive cases that it is estimated from."""

    function: MetricFunction
    n_cases: int


class RankingTask(NamedTuple):
    """An order of the samples by their outcome, by which any uncalibrated score can be evaluated.

    Attributes
    ----------
    key : str
        The key of the metric in `Metrics`.
    model_scores : array
        The model's own score of each sample.
    make_metric : callable
        Maps one score per sample to its metric.
    make_variance : callable or None
        Maps one score per sample to the variance function of its metric, if that is a proportion.
    class_name : str or None
        The class that is compared with the rest, if the outcome has unordered classes.
    is_default : bool
        Whether a score is evaluated on this task if its source does not name a class.
    """

    key: str
    model_scores: FloatArray
    make_metric: Callable[[FloatArray], MetricFunction]
    make_variance: Callable[[FloatArray], VarianceFunction | None] | None = None
    class_name: str | None = None
    is_default: bool = True


def make_concordance_task(values: FloatArray, model_scores: FloatArray, blocks: IndexArray) -> RankingTask:
    """Create the task of giving the higher score to the sample with the higher of two `values`."""
    pair_weights = np.ones(len(values))
    return RankingTask(
        "c_index", model_scores, lambda scores: make_concordance_metric(-values, scores, pair_weights, blocks)
    )


class OutcomeEvaluator[OutcomeT: Outcome](ABC):
    """The metrics of one outcome. A subclass is registered in `EVALUATOR_TYPES` under the outcome's `kind`."""

    primary_metric: ClassVar[PrimaryMetric]
    metric_labels: ClassVar[dict[str, str]]

    def __init__(self, outcome: OutcomeT) -> None:
        self.outcome = outcome

    @abstractmethod
    def make_metrics(self, samples: HeldOutSamples) -> dict[str, MetricFunction]:
        """Create a function for each key of `metric_labels`. Rank-based metrics must be stratified by block."""

    def make_stratified_metric(self, samples: HeldOutSamples) -> MetricFunction:
        """Create the primary metric within blocks, so that differences between blocks do not contribute to it."""
        metric = self.make_metrics(samples)[self.primary_metric.key]

        def average_over_blocks(weights: FloatArray) -> FloatArray:
            block_weights = [weights * (samples.blocks == block) for block in np.unique(samples.blocks)]
            values = np.array([metric(masked_weights) for masked_weights in block_weights])
            sizes = np.sum(block_weights, axis=2)
            return divide_or_nan(np.nansum(values * sizes, axis=0), np.sum(sizes * ~np.isnan(values), axis=0))

        return average_over_blocks

    def list_ranking_tasks(self, samples: HeldOutSamples) -> list[RankingTask]:
        """List the tasks on which published signatures are compared with the model. By default labels are numbers."""
        return [make_concordance_task(np.array(samples.labels, float), samples.estimates[:, 0], samples.blocks)]

    def make_variance_functions(self, samples: HeldOutSamples) -> dict[str, VarianceFunction]:
        """Create the variance functions of the metrics that are proportions.

        These get score intervals, because their bootstrap distribution is degenerate if every prediction is correct.
        """
        return {}

    def make_sensitivity_metrics(self, samples: HeldOutSamples, specificity: float) -> dict[str, SensitivityMetric]:
        """Create the sensitivities at `specificity`, if the outcome has any."""
        return {}

    def make_slope_log_likelihood(self, samples: HeldOutSamples) -> Callable[[float], float]:
        """Create the profile log likelihood of the calibration slope. By default the errors are Gaussian."""
        labels = np.array(samples.labels, float)
        predictions = samples.estimates[:, 0]
        return lambda slope: -len(labels) / 2 * np.log(np.var(labels - slope * predictions) + 1e-300)

    def compute_details(self, samples: HeldOutSamples) -> Metrics:
        """Compute the curves and counts that the report's charts need."""
        return {}

    def grade_metrics(self, metrics: Metrics) -> str | None:
        """Return the grade of the primary metric, or None if its confidence interval does not exclude chance."""
        primary = self.primary_metric
        if not metrics[primary.interval_key][0] > primary.chance:
            return None
        return GRADES[sum(metrics[primary.key] < threshold for threshold in primary.grade_thresholds)]

    def is_label_component(self, candidate: MetadataColumn, column: MetadataColumn) -> bool:
        """Return whether the metadata column `candidate` only duplicates a component of the labels in `column`."""
        return False


class ContinuousEvaluator(OutcomeEvaluator[ContinuousOutcome]):
    """The coefficient of determination and the root mean squared error."""

    primary_metric = PrimaryMetric(key="r2", label="R²", chance=0.0, grade_thresholds=(0.75, 0.5, 0.25))
    metric_labels: ClassVar = {"r2": "R2", "rmse": "RMSE"}

    def make_metrics(self, samples: HeldOutSamples) -> dict[str, MetricFunction]:
        labels = np.array(samples.labels)
        predictions = samples.estimates[:, 0]
        mean_squared_error = make_mean_metric((labels - predictions) ** 2)
        compute_r2 = _make_r2_metric(labels, predictions)
        metrics = {"r2": compute_r2, "rmse": lambda weights: np.sqrt(mean_squared_error(weights))}
        if samples.cohorts is not None:
            # The overall R² rewards telling the cohorts apart, and that within cohorts ignores a cohort's bias.
            compute_within_r2 = self.make_stratified_metric(samples._replace(blocks=samples.cohorts))
            metrics["r2"] = lambda weights: np.minimum(compute_r2(weights), compute_within_r2(weights))
        return metrics

    def make_stratified_metric(self, samples: HeldOutSamples) -> MetricFunction:
        """Create the R² of the labels and predictions after both are centered within each block."""
        table = pd.DataFrame({"label": samples.labels, "prediction": samples.estimates[:, 0]})
        table -= table.groupby(samples.blocks).transform("first")  # This makes constant labels exactly 0.
        table -= table.groupby(samples.blocks).transform("mean")
        return _make_r2_metric(table["label"].to_numpy(), table["prediction"].to_numpy())


def make_mean_metric(values: np.ndarray) -> MetricFunction:
    """Create the weighted mean of one value per sample, such as a loss."""
    return lambda weights: weights @ values / weights.sum(axis=1)


def _make_r2_metric(labels: FloatArray, predictions: FloatArray) -> MetricFunction:
    centered_labels = labels - labels.mean()
    squared_errors = (labels - predictions) ** 2

    def compute_r2(weights: FloatArray) -> FloatArray:
        total_squares = weights @ centered_labels**2 - (weights @ centered_labels) ** 2 / weights.sum(axis=1)
        return 1 - divide_or_nan(weights @ squared_errors, total_squares)

    return compute_r2
