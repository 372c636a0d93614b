"""Metrics of nominal and ordinal outcomes: AUC, accuracy, Brier score, log loss, and ROC and calibration curves.

`truth` holds class indicators. Like `probabilities`, it is N x classes, or a vector for one class versus the rest.
scikit-learn's metrics are not used, because these are stratified by block and take many bootstrap resamples at once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.groups import compute_intraclass_correlation, sum_by_group
from hostfactor._evaluation.evaluator import (
    HeldOutSamples,
    Metrics,
    OutcomeEvaluator,
    PrimaryMetric,
    RankingTask,
    SensitivityMetric,
    VarianceFunction,
    make_concordance_task,
    make_mean_metric,
)
from hostfactor._outcomes import CategoricalOutcome, OrdinalOutcome
from hostfactor._outcomes.categorical import compute_label_log_probabilities, encode_one_hot
from hostfactor._outcomes.survival_statistics import MetricFunction, divide_or_nan

# With more than two classes, each sensitivity's key is this prefix, a colon and the class.
SENSITIVITY_KEY = "sensitivity_at_specificity"
MAX_CALIBRATION_BINS = 10
MIN_CALIBRATION_BIN_SIZE = 10
N_ROC_POINTS = 201
# A class with a lower recall is reported as missed, because a high AUC can hide a class that is rarely predicted.
MIN_RECALL = 0.5


class CategoricalEvaluator(OutcomeEvaluator[CategoricalOutcome]):
    """The macro-averaged one-vs-rest AUC, the accuracy and the Brier score."""

    primary_metric = PrimaryMetric(
        key="auc", label="the AUC", chance=0.5, grade_thresholds=(0.9, 0.8, 0.7), is_rank_based=True
    )
    metric_labels: ClassVar = {"auc": "AUC", "accuracy": "accuracy", "brier": "Brier"}

    def make_metrics(self, samples: HeldOutSamples) -> dict[str, MetricFunction]:
        squared_errors = np.sum((samples.estimates - self._encode_truth(samples)) ** 2, axis=1)
        if len(self.outcome.classes) == 2:
            squared_errors /= 2  # The binary Brier score counts each error once.
        return {
            "auc": self.make_stratified_metric(samples),
            "accuracy": make_mean_metric(_flag_correct(self.outcome.classes, samples)),
            "brier": make_mean_metric(squared_errors),
        }

    def make_stratified_metric(self, samples: HeldOutSamples) -> MetricFunction:
        return partial(compute_macro_auc, self._encode_trained_truth(samples), samples.estimates, samples.blocks)

    def list_ranking_tasks(self, samples: HeldOutSamples) -> list[RankingTask]:
        """List each class against the rest. Of two classes, only the positive one is a default task."""
        default_classes = self.outcome.classes[self.outcome.task_slice]
        columns = zip(self.outcome.classes, self._encode_trained_truth(samples).T, samples.estimates.T, strict=True)
        return [
            RankingTask(
                key="auc",
                model_scores=probabilities,
                make_metric=partial(_make_auc_metric, truth, samples.blocks),
                make_variance=partial(_make_auc_variance, truth, blocks=samples.blocks, groups=samples.groups),
                class_name=str(label),
                is_default=label in default_classes,
            )
            for label, truth, probabilities in columns
        ]

    def make_variance_functions(self, samples: HeldOutSamples) -> dict[str, VarianceFunction]:
        class_variances = []
        for truth, score in zip(self._encode_trained_truth(samples).T, samples.estimates.T, strict=True):
            class_variance = _make_auc_variance(truth, score, samples.blocks, samples.groups)
            if class_variance is not None:
                class_variances.append(class_variance)

        def compute_auc_variance(auc: FloatArray) -> FloatArray:
            # The one-vs-rest AUCs of C classes have C - 1 degrees of freedom.
            degrees_of_freedom = max(len(class_variances) - 1, 1)
            return np.mean([variance(auc) for variance in class_variances], axis=0) / degrees_of_freedom

        return {"auc": compute_auc_variance, "accuracy": _make_accuracy_variance(self.outcome.classes, samples)}

    def make_sensitivity_metrics(self, samples: HeldOutSamples, specificity: float) -> dict[str, SensitivityMetric]:
        classes = self.outcome.classes
        truth = self._encode_truth(samples)
        sensitivities = {}
        for index in range(len(classes))[self.outcome.task_slice]:
            key = SENSITIVITY_KEY if len(classes) == 2 else f"{SENSITIVITY_KEY}:{classes[index]}"
            is_case = truth[:, index]
            cohort_rows = [rows for rows in samples.list_cohort_rows() if not is_case[rows].all()]
            function = partial(
                _compute_stratified_sensitivity, is_case, samples.estimates[:, index], cohort_rows, specificity
            )
            n_cases = sum(len(np.unique(samples.groups[rows][is_case[rows]])) for rows in cohort_rows)
            sensitivities[key] = SensitivityMetric(function, n_cases=n_cases)
        return sensitivities

    def make_slope_log_likelihood(self, samples: HeldOutSamples) -> Callable[[float], float]:
        return _make_multinomial_slope_log_likelihood(self._encode_truth(samples), samples.estimates)

    def compute_details(self, samples: HeldOutSamples) -> Metrics:
        """Compute the recall, specificity, confusion counts and curves of each class that occurs."""
        class_names = [str(label) for label in self.outcome.classes]
        truth = self._encode_truth(samples)
        predicted = _encode_predictions(self.outcome.classes, samples)
        trained_truth = self._encode_trained_truth(samples)
        by_class: dict[str, Metrics] = {}
        for index, class_name in enumerate(class_names):
            is_case = truth[:, index]
            if not is_case.any():
                continue
            by_class[class_name] = {
                "n_samples": int(is_case.sum()),
                "tpr": predicted[is_case, index].mean(),
                "tnr": 1 - predicted[~is_case, index].mean(),
                "called": dict(zip(class_names, predicted[is_case].sum(axis=0).tolist(), strict=True)),
                "calibration": _compute_calibration_curve(is_case, samples.estimates[:, index]),
            }
            is_untrained = is_case & ~trained_truth[:, index]
            if is_untrained.any():
                by_class[class_name]["n_untrained"] = int(is_untrained.sum())
            if trained_truth[:, index].any():
                rows = ~is_untrained
                by_class[class_name] |= _compute_roc(
                    is_case[rows], samples.estimates[rows, index], samples.blocks[rows]
                )
        return {
            "positive_class": None if self.outcome.positive_class is None else str(self.outcome.positive_class),
            "relative_brier": np.sum((samples.estimates - truth) ** 2) / np.sum((truth - truth.mean(axis=0)) ** 2),
            "calibration_error": np.mean([details["calibration"]["error"] for details in by_class.values()]),
            "classes": by_class,
        }

    def grade_metrics(self, metrics: Metrics) -> str | None:
        grade = super().grade_metrics(metrics)
        if grade is None or not (missed_classes := find_missed_classes(metrics)):
            return grade
        if len(missed_classes) == len(metrics["classes"]):
            return f"{grade} in rank, but most calls are wrong"
        return f"{grade}, but not in every class"

    def _encode_truth(self, samples: HeldOutSamples) -> BoolArray:
        return encode_one_hot(samples.labels, self.outcome.classes)

    def _encode_trained_truth(self, samples: HeldOutSamples) -> BoolArray:
        """Encode the classes, but not in a block whose model had no such class and gave it the probability 0.

        The AUC of that constant would be 0.5, which says nothing about the model.
        """
        is_trained = sum_by_group(samples.estimates, samples.blocks) > 0
        return self._encode_truth(samples) & is_trained[samples.blocks]


class OrdinalEvaluator(OutcomeEvaluator[OrdinalOutcome]):
    """The concordance index, the accuracy and the log loss."""

    primary_metric = PrimaryMetric(
        key="c_index", label="the concordance", chance=0.5, grade_thresholds=(0.9, 0.8, 0.7), is_rank_based=True
    )
    metric_labels: ClassVar = {"c_index": "concordance", "accuracy": "accuracy", "log_loss": "log loss"}

    def make_metrics(self, samples: HeldOutSamples) -> dict[str, MetricFunction]:
        ranks = self.outcome.encode_ranks(samples.labels).astype(np.intp)
        return {
            "c_index": self.make_stratified_metric(samples),
            "accuracy": make_mean_metric(_flag_correct(self.outcome.classes, samples)),
            "log_loss": make_mean_metric(-compute_label_log_probabilities(samples.estimates, ranks)),
        }

    def make_stratified_metric(self, samples: HeldOutSamples) -> MetricFunction:
        """Create the fraction of pairs from different classes that the expected rank orders correctly."""
        (task,) = self.list_ranking_tasks(samples)
        return task.make_metric(task.model_scores)

    def list_ranking_tasks(self, samples: HeldOutSamples) -> list[RankingTask]:
        expected_ranks = samples.estimates @ np.arange(len(self.outcome.classes))
        return [make_concordance_task(self.outcome.encode_ranks(samples.labels), expected_ranks, samples.blocks)]

    def make_variance_functions(self, samples: HeldOutSamples) -> dict[str, VarianceFunction]:
        return {"accuracy": _make_accuracy_variance(self.outcome.classes, samples)}

    def make_slope_log_likelihood(self, samples: HeldOutSamples) -> Callable[[float], float]:
        truth = encode_one_hot(samples.labels, self.outcome.classes)
        return _make_multinomial_slope_log_likelihood(truth, samples.estimates)

    def compute_details(self, samples: HeldOutSamples) -> Metrics:
        """Compute the confusion counts, and the curves of the binary problem that each cutpoint defines."""
        class_names = [str(label) for label in self.outcome.classes]
        ranks = self.outcome.encode_ranks(samples.labels)
        predicted_ranks = samples.estimates.argmax(axis=1)
        by_class = {}
        for rank, class_name in enumerate(class_names):
            counts = np.bincount(predicted_ranks[ranks == rank], minlength=len(class_names)).tolist()
            by_class[class_name] = {"n_samples": sum(counts), "called": dict(zip(class_names, counts, strict=True))}
        by_cutpoint = {}
        for rank, class_name in enumerate(class_names[:-1]):
            is_above = ranks > rank
            if is_above.any() and not is_above.all():
                probability_above = samples.estimates[:, rank + 1 :].sum(axis=1)
                by_cutpoint[f"above {class_name}"] = {
                    **_compute_roc(is_above, probability_above, samples.blocks),
                    "calibration": _compute_calibration_curve(is_above, probability_above),
                }
        return {
            "within_one_class": np.mean(np.abs(predicted_ranks - ranks) <= 1),
            "classes": by_class,
            "cuts": by_cutpoint,
        }


def find_missed_classes(metrics: Metrics) -> list[str]:
    """Return the classes of a nominal outcome whose recall is below MIN_RECALL."""
    return [label for label, details in metrics["classes"].items() if details["tpr"] < MIN_RECALL]


def compute_auc(truth: BoolArray, score: FloatArray, blocks: IndexArray, weights: FloatArray) -> FloatArray:
    """Compute the stratified AUC for each row of `weights`.

    It is the probability that a case has a higher score than a control of the same block, where a tie counts as one
    half. A block of m cases and n controls has the weight m n / (m + n), as in van Elteren's test.
    """
    cases, controls, block_starts = _compute_score_histogram(truth, score, blocks, weights)
    n_cases = np.add.reduceat(cases, block_starts, axis=1)
    n_controls = np.add.reduceat(controls, block_starts, axis=1)
    n_concordant = np.add.reduceat(cases * (np.cumsum(controls, axis=1) - controls / 2), block_starts, axis=1)
    # The cumulative sum also counted the controls of the preceding blocks.
    n_concordant -= n_cases * (np.cumsum(n_controls, axis=1) - n_controls)
    block_sizes = np.maximum(n_cases + n_controls, 1e-30)
    concordant_weight = np.sum(n_concordant / block_sizes, axis=1)
    total_weight = np.sum(n_cases * n_controls / block_sizes, axis=1)
    return np.clip(divide_or_nan(concordant_weight, total_weight), 0, 1)


def _make_auc_metric(truth: BoolArray, blocks: IndexArray, score: FloatArray) -> MetricFunction:
    return partial(compute_auc, truth, score, blocks)


def compute_macro_auc(
    truth: BoolArray, probabilities: FloatArray, blocks: IndexArray, weights: FloatArray
) -> FloatArray:
    """Average the one-vs-rest AUC over the classes for which it is defined."""
    pairs = zip(truth.T, probabilities.T, strict=True)
    class_aucs = np.array([compute_auc(is_case, score, blocks, weights) for is_case, score in pairs])
    return divide_or_nan(np.nansum(class_aucs, axis=0), np.sum(~np.isnan(class_aucs), axis=0))


def compute_sensitivity(truth: BoolArray, score: FloatArray, specificity: float, weights: FloatArray) -> FloatArray:
    """Compute the highest sensitivity of any threshold that has at least `specificity`, for each row of `weights`."""
    cases, controls, _ = _compute_score_histogram(truth, -score, np.zeros(len(truth), np.intp), weights)
    n_controls = controls.sum(axis=1)
    is_feasible = np.cumsum(controls, axis=1) <= (1 - specificity + 1e-9) * n_controls[:, None]
    sensitivity = divide_or_nan(np.sum(cases * is_feasible, axis=1), cases.sum(axis=1))
    return np.where(n_controls > 0, sensitivity, np.nan)


def _compute_stratified_sensitivity(
    truth: BoolArray, score: FloatArray, cohort_rows: list[IndexArray], specificity: float, weights: FloatArray
) -> FloatArray:
    """Average `compute_sensitivity` over the cohorts, each with its own threshold and weighted by its cases."""
    n_detected = np.zeros(len(weights))
    n_cases = np.zeros(len(weights))
    for rows in cohort_rows:
        sensitivity = compute_sensitivity(truth[rows], score[rows], specificity, weights[:, rows])
        n_cohort_cases = weights[:, rows] @ truth[rows] * ~np.isnan(sensitivity)
        n_detected += n_cohort_cases * np.nan_to_num(sensitivity)
        n_cases += n_cohort_cases
    return divide_or_nan(n_detected, n_cases)


class _ScoreHistogram(NamedTuple):
    """The weights of cases and controls, with a row per resample and a column per distinct score of each block."""

    cases: FloatArray
    controls: FloatArray
    block_starts: IndexArray  # The first column of each block. Within a block the scores ascend.


def _compute_score_histogram(
    truth: BoolArray, score: FloatArray, blocks: IndexArray, weights: FloatArray
) -> _ScoreHistogram:
    order = np.lexsort((score, blocks))
    is_new_block = np.diff(blocks[order], prepend=-1) != 0
    is_new_score = np.diff(score[order], prepend=np.nan) != 0
    bin_starts = np.flatnonzero(is_new_block | is_new_score)
    sorted_weights = weights[:, order]
    return _ScoreHistogram(
        cases=np.add.reduceat(sorted_weights * truth[order], bin_starts, axis=1),
        controls=np.add.reduceat(sorted_weights * ~truth[order], bin_starts, axis=1),
        block_starts=np.flatnonzero(is_new_block[bin_starts]),
    )


def _encode_predictions(classes: list[Any], samples: HeldOutSamples) -> BoolArray:
    """Encode the predicted labels as class indicators. By default the most probable class is predicted."""
    if samples.predicted_labels is None:
        return np.eye(len(classes), dtype=bool)[samples.estimates.argmax(axis=1)]
    return encode_one_hot(samples.predicted_labels, classes)


def _flag_correct(classes: list[Any], samples: HeldOutSamples) -> BoolArray:
    truth = encode_one_hot(samples.labels, classes)
    return truth[np.arange(len(truth)), _encode_predictions(classes, samples).argmax(axis=1)]


def _make_accuracy_variance(classes: list[Any], samples: HeldOutSamples) -> VarianceFunction:
    """Create the binomial variance of the accuracy, multiplied by the design effect of the groups."""
    is_correct = _flag_correct(classes, samples)
    n_samples = len(is_correct)
    design_effect = _compute_design_effect(np.ones(n_samples), is_correct - is_correct.mean(), samples.groups)
    return lambda accuracy: design_effect * accuracy * (1 - accuracy) / n_samples


def _make_auc_variance(
    truth: BoolArray, score: FloatArray, blocks: IndexArray, groups: IndexArray
) -> VarianceFunction | None:
    """Create Hanley and McNeil's variance of the AUC in Newcombe's symmetric form, summed over the blocks.

    Return None if no block has both a case and a control.
    """
    block_sizes = np.bincount(blocks)
    n_cases = np.bincount(blocks, truth)
    n_pairs = n_cases * (block_sizes - n_cases)
    if not n_pairs.any():
        return None
    block_coefficients = n_pairs / block_sizes**2 / np.sum(n_pairs / block_sizes) ** 2
    pair_term = block_coefficients.sum()
    shared_sample_term = block_coefficients @ (block_sizes / 2 - 1)
    rank_residuals = np.searchsorted(np.sort(score), score).astype(float)
    rank_residuals -= np.where(truth, rank_residuals[truth].mean(), rank_residuals[~truth].mean())
    design_effect = _compute_design_effect(truth - (n_cases / block_sizes)[blocks], rank_residuals, groups)

    def compute_variance(auc: FloatArray) -> FloatArray:
        pair_correlation = (1 - auc) / (2 - auc) + auc / (1 + auc)
        return design_effect * auc * (1 - auc) * (pair_term + shared_sample_term * pair_correlation)

    return compute_variance


def _compute_design_effect(weights: FloatArray, errors: FloatArray, groups: IndexArray) -> float:
    """Compute the factor by which correlation of the `errors` within groups multiplies the variance of Σ w × error."""
    max_design_effect = np.sum(np.bincount(groups, weights) ** 2) / np.sum(weights**2)
    return 1 + max(max_design_effect - 1, 0) * compute_intraclass_correlation(errors, groups)


def _make_multinomial_slope_log_likelihood(truth: BoolArray, probabilities: FloatArray) -> Callable[[float], float]:
    """Create the log likelihood of a slope that multiplies the log probabilities, profiled over class intercepts."""
    from scipy.optimize import minimize  # This import is slow, and only external validation needs it.

    is_present = truth.any(axis=0)
    truth = truth[:, is_present]
    logits = np.log(np.maximum(probabilities[:, is_present], 1e-300))
    logits -= logits.mean(axis=0)

    def compute_loss_and_gradient(intercepts: FloatArray, slope: float) -> tuple[float, FloatArray]:
        log_probabilities = slope * logits + intercepts
        log_probabilities -= np.logaddexp.reduce(log_probabilities, axis=1, keepdims=True)
        return -log_probabilities[truth].sum(), np.sum(np.exp(log_probabilities) - truth, axis=0)

    return lambda slope: -minimize(compute_loss_and_gradient, np.zeros(truth.shape[1]), (slope,), jac=True).fun


def _compute_roc(truth: BoolArray, score: FloatArray, blocks: IndexArray) -> Metrics:
    """Compute the AUC and the ROC curve of one class versus the rest."""
    unit_weights = np.ones((1, len(truth)))
    if np.isnan(compute_auc(truth, score, blocks, unit_weights)):
        # The class shares no block with another, so it can be compared only across blocks.
        blocks = np.zeros_like(blocks)
    return {
        "auc": compute_auc(truth, score, blocks, unit_weights).item(),
        "roc": _compute_roc_curve(truth, score, blocks),
    }


def _compute_roc_curve(truth: BoolArray, score: FloatArray, blocks: IndexArray) -> dict[str, list[float]]:
    """Average the blocks' ROC curves vertically, with weights that make the area equal the stratified AUC."""
    cases, controls, block_starts = _compute_score_histogram(truth, -score, blocks, np.ones((1, len(truth))))
    fpr_grid = np.linspace(0, 1, N_ROC_POINTS)
    curves = []
    block_weights = []
    for counts in np.hsplit(np.vstack([cases, controls]), block_starts[1:]):
        totals = counts.sum(axis=1)
        if totals.all():
            tpr, fpr = np.cumsum(np.insert(counts, 0, 0, axis=1), axis=1) / totals[:, None]
            curves.append(np.interp(fpr_grid, fpr, tpr))
            block_weights.append(totals.prod() / totals.sum())
    mean_tpr = np.average(curves, axis=0, weights=block_weights)
    return {"fpr": [0.0, *fpr_grid.round(4).tolist()], "tpr": [0.0, *mean_tpr.round(4).tolist()]}


def _compute_calibration_curve(truth: BoolArray, probability: FloatArray) -> dict[str, Any]:
    """Compute the reliability diagram and the expected calibration error, in quantile bins of `probability`."""
    n_bins = int(np.clip(len(probability) // MIN_CALIBRATION_BIN_SIZE, 1, MAX_CALIBRATION_BINS))
    bins = np.array_split(np.argsort(probability, kind="stable"), n_bins)
    sizes = [len(rows) for rows in bins]
    predicted = [probability[rows].mean() for rows in bins]
    observed = [truth[rows].mean() for rows in bins]
    error = np.average(np.abs(np.subtract(predicted, observed)), weights=sizes)
    return {"n": sizes, "predicted": predicted, "observed": observed, "error": error}
