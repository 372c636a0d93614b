"""Metrics of a table of held-out predictions, with 95% confidence intervals, overall and in subgroups.

Samples that different models predicted are never ranked against each other, because those models differ by the samples
that were held out. In a small dataset, a case is predicted by the model that had the fewest cases in training, which
biases a pooled AUC downward. Across cohorts, the models also differ by their offsets.

Nor are samples of different cohorts compared. Cohorts differ in their distribution of outcomes, so a model that only
recognized the cohort would appear to predict the outcome.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.groups import encode_groups
from hostfactor._data.metadata import MetadataColumn, format_level
from hostfactor._data.numbers import parse_number
from hostfactor._errors import InputError
from hostfactor._evaluation import SENSITIVITY_KEY, get_evaluator, get_primary_metric
from hostfactor._evaluation.evaluator import HeldOutSamples, Metrics, OutcomeEvaluator, RankingTask, VarianceFunction
from hostfactor._formatting import format_items
from hostfactor._model.tables import OUTLIER_COLUMN
from hostfactor._outcomes import Outcome, fit_outcome, is_binary
from hostfactor._outcomes.survival_statistics import MetricFunction

# The AUC or concordance index of an uninformative score.
CHANCE_CONCORDANCE = 0.5
N_RESAMPLES = 1000
RESAMPLE_BATCH_SIZE = 25
CRITICAL_Z = NormalDist().inv_cdf(0.975)
# The candidate values that a score interval is searched among.
PROPORTION_GRID = np.linspace(0, 1, 2001)
# The calibration slope is bounded, because its estimate is infinite if the score separates the classes.
MAX_CALIBRATION_SLOPE = 20.0
MAX_SUBGROUPS = 30
# A numeric column is split into N_QUANTILE_SUBGROUPS quantile bins if it has fewer samples per value than this.
MIN_SAMPLES_PER_VALUE = 8
N_QUANTILE_SUBGROUPS = 4
# If a fold has fewer samples per cohort than this on average, too few pairs are comparable, so each cohort's folds are
# pooled. That is conservative.
MIN_MEAN_BLOCK_SIZE = 3


@dataclass(frozen=True)
class Bootstrap:
    """The design from which confidence intervals are computed.

    Attributes
    ----------
    groups : array or None
        Each sample's group code. Groups are resampled as units. None means that all samples are independent.
    seed : int
        The seed of the resamples.
    is_cross_validation : bool
        Whether the samples also trained the models of other folds, which widens the intervals.
    cohorts : array or None
        Each sample's cohort code. Samples are compared only within a cohort.
    """

    groups: IndexArray | None
    seed: int
    is_cross_validation: bool = True
    cohorts: IndexArray | None = None

    def take_rows(self, rows: IndexArray) -> Bootstrap:
        return replace(
            self,
            groups=None if self.groups is None else self.groups[rows],
            cohorts=None if self.cohorts is None else self.cohorts[rows],
        )


def validate_outcome_names(names: Iterable[str], *, has_cohorts: bool) -> None:
    """Raise an `InputError` if another column of the table of predictions would overwrite that of an outcome."""
    reserved_names = {"sample", "fold", OUTLIER_COLUMN}
    if has_cohorts:
        reserved_names.add("cohort")
    if conflicts := sorted(reserved_names.intersection(names)):
        raise InputError(
            f"The name {format_items(conflicts)} is reserved for a column of the results. Fit the outcome under "
            "another name."
        )


def encode_blocks(folds: IndexArray, cohorts: IndexArray | None) -> IndexArray:
    """Encode the combinations of a fold and a cohort, within which samples are exchangeable without signal."""
    return encode_groups(folds if cohorts is None else folds * (cohorts.max() + 1) + cohorts)


def compute_metrics(column: MetadataColumn, predictions: pd.DataFrame, bootstrap: Bootstrap) -> Metrics:
    """Compute each metric of the labels in `column`, with its interval. `predictions` needs a column "fold"."""
    evaluator = get_evaluator(fit_outcome(column))
    samples = select_labeled_samples(evaluator, column, predictions, bootstrap)
    return _estimate_with_intervals(evaluator, samples, evaluator.make_metrics(samples), bootstrap)


def compute_detailed_metrics(column: MetadataColumn, predictions: pd.DataFrame, bootstrap: Bootstrap) -> Metrics:
    """Compute the results of `compute_metrics`, their variation over the folds, and the outcome type's details."""
    evaluator = get_evaluator(fit_outcome(column))
    samples = select_labeled_samples(evaluator, column, predictions, bootstrap)
    functions = evaluator.make_metrics(samples)
    return {
        **_estimate_with_intervals(evaluator, samples, functions, bootstrap),
        **_summarize_folds(functions, samples, predictions["fold"].to_numpy()[column.observed_mask]),
        **evaluator.compute_details(samples),
    }


def compute_stratified_metric(
    column: MetadataColumn, predictions: pd.DataFrame, bootstrap: Bootstrap, strata: IndexArray
) -> Metrics:
    """Compute the primary metric within `strata`, where -1 excludes a sample. It is empty if no pair is comparable."""
    evaluator = get_evaluator(fit_outcome(column))
    samples = select_labeled_samples(evaluator, column, predictions, bootstrap)
    strata = strata[column.observed_mask]
    rows = np.flatnonzero(strata >= 0)
    n_blocks = samples.blocks.max() + 1
    stratified_samples = samples._replace(blocks=strata * n_blocks + samples.blocks).take_rows(rows)
    function = evaluator.make_stratified_metric(stratified_samples)
    if np.isnan(_evaluate_unweighted(function, stratified_samples)):
        return {}
    return _estimate_with_intervals(evaluator, stratified_samples, {evaluator.primary_metric.key: function}, bootstrap)


def compute_metric_difference(
    outcome: Outcome,
    column: MetadataColumn,
    predictions: pd.DataFrame,
    reference_predictions: pd.DataFrame,
    bootstrap: Bootstrap,
) -> Metrics:
    """Compute the primary metric of `predictions` minus that of a reference model, with a paired bootstrap interval."""
    evaluator = get_evaluator(outcome)
    primary = get_primary_metric(outcome)
    samples = select_labeled_samples(evaluator, column, predictions, bootstrap)
    reference_samples = select_labeled_samples(evaluator, column, reference_predictions, bootstrap)
    metric = evaluator.make_metrics(samples)[primary.key]
    reference_metric = evaluator.make_metrics(reference_samples)[primary.key]
    difference, interval = _estimate_difference(metric, reference_metric, samples, primary.chance, bootstrap)
    return {"gain": difference, "gain_interval": interval}


def compare_with_score(task: RankingTask, scores: FloatArray, samples: HeldOutSamples, bootstrap: Bootstrap) -> Metrics:
    """Evaluate fixed `scores` on `task`, with the model's paired lead. The result is empty if no pair is comparable."""
    metric = task.make_metric(scores)
    estimate = _evaluate_unweighted(metric, samples)
    if np.isnan(estimate):
        return {}
    # The scores were not learned from these samples, so their own variance is not inflated.
    variance = None if task.make_variance is None else task.make_variance(scores)
    if variance is None:
        replicates = _resample_metrics({task.key: metric}, samples.groups, bootstrap.seed)[task.key]
        lower, upper = _compute_percentile_interval(estimate, replicates, samples.groups, np.ones(()))
    else:
        lower, upper = _compute_score_interval(estimate, variance, 1.0)
    model_metric = task.make_metric(task.model_scores)
    difference, interval = _estimate_difference(model_metric, metric, samples, CHANCE_CONCORDANCE, bootstrap)
    return {
        task.key: estimate,
        f"{task.key}_lower": lower,
        f"{task.key}_upper": upper,
        f"model_{task.key}": _evaluate_unweighted(model_metric, samples),
        "difference": difference,
        "difference_lower": interval[0],
        "difference_upper": interval[1],
    }


def _estimate_difference(
    metric: MetricFunction,
    reference_metric: MetricFunction,
    samples: HeldOutSamples,
    chance: float,
    bootstrap: Bootstrap,
) -> tuple[float, list[float]]:
    """Estimate the model's `metric` minus `reference_metric`, with a paired bootstrap interval."""

    def compute_difference(weights: FloatArray) -> FloatArray:
        return metric(weights) - reference_metric(weights)

    difference = _evaluate_unweighted(compute_difference, samples)
    inflation = _compute_variance_inflation(chance, np.array(_evaluate_unweighted(metric, samples)), bootstrap)
    replicates = _resample_metrics({"gain": compute_difference}, samples.groups, bootstrap.seed)["gain"]
    return difference, _compute_percentile_interval(difference, replicates, samples.groups, inflation)


def split_into_subgroups(column: MetadataColumn) -> dict[str, IndexArray]:
    """Return the rows of each level of `column` in ascending order, or of each quartile if its numbers rarely recur."""
    levels = set(column.observed_values)
    if not levels:
        raise InputError(f"{column.name!r} has no values to define subgroups by.")
    number_by_level = {level: number for level in levels if (number := parse_number(level)) is not None}
    is_numeric = len(number_by_level) == len(levels)
    max_numeric_levels = min(MAX_SUBGROUPS, len(column.observed_values) / MIN_SAMPLES_PER_VALUE)
    if is_numeric and len(levels) > max_numeric_levels and not column.levels:
        numbers = np.array(column.values, float)
        edges = np.unique(np.nanquantile(numbers, np.arange(1, N_QUANTILE_SUBGROUPS) / N_QUANTILE_SUBGROUPS))
        bins = np.where(column.observed_mask, np.searchsorted(edges, numbers), -1)
        subgroups = [np.flatnonzero(bins == index) for index in np.unique(bins[column.observed_mask])]
        return {f"{numbers[rows].min():g} to {numbers[rows].max():g}": rows for rows in subgroups}
    if len(levels) > MAX_SUBGROUPS:
        raise InputError(
            f"{column.name!r} has {len(levels):,} values ({format_items(sorted(levels), 3)}), but metrics can be "
            f"computed for at most {MAX_SUBGROUPS} subgroups."
        )
    values = np.array(column.values, object)
    sorted_levels = sorted(levels, key=number_by_level.__getitem__) if is_numeric else sorted(levels, key=str)
    return {format_level(level): np.flatnonzero(values == level) for level in sorted_levels}


def compute_subgroup_metrics(
    column: MetadataColumn, predictions: pd.DataFrame, bootstrap: Bootstrap, subgroups: dict[str, IndexArray]
) -> dict[str, Metrics]:
    """Compute the metrics that are defined in each subgroup with a label, as an overall value can hide a failure.

    The folds are pooled, because a subgroup may have only one or two samples in each. That is conservative.
    """
    evaluator = get_evaluator(fit_outcome(column))
    results = {}
    for name, rows in subgroups.items():
        if not column.observed_mask[rows].any():
            continue
        pooled_predictions = predictions.iloc[rows].assign(fold=1)
        labels = column.take_rows(rows)
        samples = select_labeled_samples(evaluator, labels, pooled_predictions, bootstrap.take_rows(rows))
        functions = _drop_undefined_metrics(evaluator.make_metrics(samples), samples)
        estimates = _estimate_with_intervals(evaluator, samples, functions, bootstrap)
        results[name] = {"n_samples": len(samples.labels), **estimates}
    return results


def compute_external_metrics(
    outcome: Outcome, column: MetadataColumn, predictions: pd.DataFrame, bootstrap: Bootstrap, specificity: float
) -> Metrics:
    """Compute the metrics that are defined on external samples, with the sensitivity and the calibration slope."""
    evaluator = get_evaluator(outcome)
    samples = select_labeled_samples(evaluator, column, predictions, bootstrap)
    sensitivities = evaluator.make_sensitivity_metrics(samples, specificity)
    sensitivity_functions = {key: sensitivity.function for key, sensitivity in sensitivities.items()}
    functions = _drop_undefined_metrics(evaluator.make_metrics(samples) | sensitivity_functions, samples)
    sensitivity_keys = sensitivities.keys() & functions.keys()
    metrics = _estimate_with_intervals(evaluator, samples, functions, bootstrap)
    # The bootstrap accounts for the error of the threshold, but is degenerate at a sensitivity of 1.
    for key in sensitivity_keys:
        limits = [*metrics[f"{key}_interval"], *_compute_wilson_interval(metrics[key], sensitivities[key].n_cases)]
        metrics[f"{key}_interval"] = [min(limits), max(limits)]
    metrics |= _summarize_folds(functions, samples, predictions["fold"].to_numpy()[column.observed_mask])
    if evaluator.primary_metric.key not in functions:
        return metrics
    if np.ptp(samples.estimates[:, 0]) > 0:
        sample_weight = metrics["n_groups"] / len(samples.labels)
        log_likelihoods = [
            evaluator.make_slope_log_likelihood(samples.take_rows(rows)) for rows in samples.list_cohort_rows()
        ]
        metrics |= _estimate_calibration_slope(log_likelihoods, sample_weight)
    if sensitivity_keys:
        metrics["specificity"] = specificity
    if is_binary(outcome) and SENSITIVITY_KEY in functions:
        metrics["positive"] = str(outcome.positive_class)
    return metrics | evaluator.compute_details(samples)


def select_labeled_samples(
    evaluator: OutcomeEvaluator[Any], column: MetadataColumn, predictions: pd.DataFrame, bootstrap: Bootstrap
) -> HeldOutSamples:
    """Select the labeled rows of `predictions`. The blocks are the cohorts, split by fold for a rank-based metric."""
    outcome = evaluator.outcome
    is_labeled = column.observed_mask
    groups = np.arange(len(is_labeled)) if bootstrap.groups is None else bootstrap.groups
    cohorts = np.zeros(len(is_labeled), np.intp) if bootstrap.cohorts is None else bootstrap.cohorts
    cohorts = encode_groups(cohorts[is_labeled])
    has_predicted_labels = is_binary(outcome) and outcome.name in predictions
    by_cohort = HeldOutSamples(
        labels=column.observed_values,
        estimates=predictions[outcome.estimate_names].to_numpy(float)[is_labeled],
        blocks=cohorts,
        groups=encode_groups(groups[is_labeled]),
        cohorts=cohorts if cohorts.any() else None,
        predicted_labels=predictions[outcome.name][is_labeled].tolist() if has_predicted_labels else None,
    )
    if not evaluator.primary_metric.is_rank_based:
        return by_cohort
    blocks = encode_blocks(predictions["fold"].to_numpy()[is_labeled], by_cohort.cohorts)
    if by_cohort.cohorts is not None and np.bincount(blocks).mean() < MIN_MEAN_BLOCK_SIZE:
        return by_cohort
    by_fold = by_cohort._replace(blocks=blocks)
    # Folds that were stratified by another outcome may contain no comparable pair of a rare one.
    return by_cohort if np.isnan(_evaluate_unweighted(evaluator.make_stratified_metric(by_fold), by_fold)) else by_fold


def _evaluate_unweighted(function: MetricFunction, samples: HeldOutSamples) -> float:
    return function(np.ones((1, len(samples.labels)))).item()


def _drop_undefined_metrics(functions: dict[str, MetricFunction], samples: HeldOutSamples) -> dict[str, MetricFunction]:
    return {
        key: function for key, function in functions.items() if not np.isnan(_evaluate_unweighted(function, samples))
    }


def _summarize_folds(functions: dict[str, MetricFunction], samples: HeldOutSamples, folds: IndexArray) -> Metrics:
    """Compute each metric's mean and standard deviation over the folds, and count the samples, groups and folds."""
    fold_weights = (np.unique(folds)[:, None] == folds).astype(float)
    summary: Metrics = {}
    for key, function in functions.items():
        values = pd.Series(function(fold_weights)).dropna()
        summary[f"{key}_over_folds"] = {
            "mean": values.mean() if len(values) else None,
            "sd": values.std() if len(values) > 1 else None,
        }
    return summary | {"n_samples": len(folds), "n_groups": int(samples.groups.max()) + 1, "n_folds": len(fold_weights)}


def _estimate_with_intervals(
    evaluator: OutcomeEvaluator[Any],
    samples: HeldOutSamples,
    functions: dict[str, MetricFunction],
    bootstrap: Bootstrap,
) -> Metrics:
    """Evaluate each metric, with a score interval if it has a variance function, or else a cluster bootstrap."""
    primary = evaluator.primary_metric
    metrics: Metrics = {key: _evaluate_unweighted(function, samples) for key, function in functions.items()}
    variances = evaluator.make_variance_functions(samples)
    resampled_functions = {key: function for key, function in functions.items() if key not in variances}
    replicates = _resample_metrics(resampled_functions, samples.groups, bootstrap.seed)
    inflation = _compute_variance_inflation(
        primary.chance, np.array(metrics.get(primary.key, primary.chance)), bootstrap
    )
    for key in functions:
        if key not in variances:
            interval = _compute_percentile_interval(metrics[key], replicates[key], samples.groups, inflation)
        elif key == primary.key:
            # Like the variance, the inflation depends on the hypothesized value of the primary metric.
            grid_inflation = _compute_variance_inflation(primary.chance, PROPORTION_GRID, bootstrap)
            interval = _compute_score_interval(metrics[key], variances[key], grid_inflation)
        else:
            interval = _compute_score_interval(metrics[key], variances[key], inflation)
        metrics[f"{key}_interval"] = interval
    return metrics


def _compute_variance_inflation(chance: float, value: FloatArray, bootstrap: Bootstrap) -> FloatArray:
    """Compute the ratio of the variance in cross-validation to that on an independent test set.

    Each sample also trains the models that predict the others, so a random similarity of two samples counts twice.
    That doubles the variance if the primary metric's `value` is at chance, and adds nothing if it is perfect.
    """
    if not bootstrap.is_cross_validation:
        return np.ones_like(value)
    skill = np.clip((value - chance) / (1 - chance), 0, 1)
    return 2 - skill**2


def _resample_metrics(
    functions: dict[str, MetricFunction], groups: IndexArray, seed: int
) -> dict[str, list[FloatArray]]:
    """Evaluate each metric on the same cluster bootstrap resamples, and return the batches of replicates."""
    if not functions:
        return {}
    rng = np.random.default_rng(seed)
    n_groups = groups.max() + 1
    replicates: dict[str, list[FloatArray]] = {key: [] for key in functions}
    for _ in range(N_RESAMPLES // RESAMPLE_BATCH_SIZE):
        group_counts = rng.multinomial(n_groups, np.full(n_groups, 1 / n_groups), RESAMPLE_BATCH_SIZE)
        weights = group_counts[:, groups].astype(float)
        for key, function in functions.items():
            replicates[key].append(function(weights))
    return replicates


def _compute_percentile_interval(
    estimate: float, replicates: list[FloatArray], groups: IndexArray, inflation: FloatArray
) -> list[float]:
    """Compute an expanded percentile interval, whose tails are narrowed to allow for the variance `inflation`."""
    n_groups = groups.max() + 1
    # With few groups the bootstrap variance is biased and noisy. This correction approximates Student's quantile.
    expansion = float(np.sqrt(inflation * (n_groups + 1) / max(n_groups - 2.5, 0.5)))
    tail_probability = NormalDist().cdf(-CRITICAL_Z * expansion)
    return np.nanquantile(np.append(replicates, estimate), [tail_probability, 1 - tail_probability]).tolist()


def _compute_score_interval(estimate: float, variance: VarianceFunction, inflation: FloatArray | float) -> list[float]:
    """Invert a score test on PROPORTION_GRID. The interval is wide even for a perfect result on few samples."""
    is_accepted = (PROPORTION_GRID - estimate) ** 2 <= CRITICAL_Z**2 * inflation * variance(PROPORTION_GRID)
    accepted = np.append(PROPORTION_GRID[is_accepted], estimate)
    return [accepted.min().item(), accepted.max().item()]


def _compute_wilson_interval(proportion: float, n_trials: int) -> list[float]:
    return _compute_score_interval(proportion, lambda p: p * (1 - p) / n_trials, 1.0)


def _estimate_calibration_slope(log_likelihoods: list[Callable[[float], float]], sample_weight: float) -> Metrics:
    """Estimate the calibration slope with a profile likelihood interval. A slope below 1 indicates overconfidence.

    `log_likelihoods` has one function of the slope per cohort, so that each cohort has its own intercept.
    `sample_weight` scales their sum, so that each group counts as one observation.
    """
    from scipy.optimize import brentq, minimize_scalar  # This import is slow, and only external validation needs it.

    def compute_log_likelihood(slope: float) -> float:
        return sum(log_likelihood(slope) for log_likelihood in log_likelihoods)

    bounds = (-MAX_CALIBRATION_SLOPE, MAX_CALIBRATION_SLOPE)
    estimate = float(minimize_scalar(lambda slope: -compute_log_likelihood(slope), bounds=bounds).x)
    cutoff = compute_log_likelihood(estimate) - CRITICAL_Z**2 / 2 / sample_weight

    def compute_excess(slope: float) -> float:
        return compute_log_likelihood(slope) - cutoff

    interval = [
        bound if compute_excess(bound) >= 0 else brentq(compute_excess, bound, estimate, xtol=1e-4) for bound in bounds
    ]
    return {"calibration_slope": estimate, "calibration_slope_interval": interval}
