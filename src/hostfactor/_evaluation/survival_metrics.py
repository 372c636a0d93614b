"""Metrics of survival predictions, with inverse probability of censoring weighting (IPCW)."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.metadata import CONTINUOUS, MetadataColumn
from hostfactor._data.values import get_evenly_spaced_indices
from hostfactor._evaluation.categorical_metrics import compute_auc
from hostfactor._evaluation.evaluator import (
    HeldOutSamples,
    Metrics,
    OutcomeEvaluator,
    PrimaryMetric,
    RankingTask,
    make_mean_metric,
)
from hostfactor._outcomes import SurvivalOutcome, split_time_event
from hostfactor._outcomes.survival_parsing import MIN_AT_RISK_FRACTION, parse_event_indicators
from hostfactor._outcomes.survival_statistics import (
    MetricFunction,
    RiskSets,
    estimate_censoring_survival,
    fit_kaplan_meier,
    make_harrell_metric,
)

RISK_GROUPS = ("low", "middle", "high")
MAX_CURVE_POINTS = 200
MAX_AT_RISK_TIMES = 6
MAX_CALIBRATION_BINS = 5
MIN_CALIBRATION_BIN_SIZE = 30
# A continuous column that has a higher correlation with the times is the same time in another unit.
MIN_TIME_COPY_CORRELATION = 0.999


class _HorizonData(NamedTuple):
    """The predictions, statuses and IPCW weights at H horizons."""

    horizons: FloatArray  # H
    survival: FloatArray  # N x H predicted survival probabilities.
    is_event_free: BoolArray  # N x H
    weights: FloatArray  # N x H, with 0 for a sample that is censored before the horizon.
    event_weights: FloatArray  # N, with 0 for a censored sample.

    def compute_brier_losses(self, survival: FloatArray) -> FloatArray:
        """Compute the N x H weighted squared errors of `survival`."""
        return self.weights * (self.is_event_free - survival) ** 2


class SurvivalEvaluator(OutcomeEvaluator[SurvivalOutcome]):
    """Harrell's and Uno's concordance indices, and the Brier score averaged over the horizons."""

    primary_metric = PrimaryMetric(
        key="c_index", label="Harrell's C", chance=0.5, grade_thresholds=(0.85, 0.75, 0.65), is_rank_based=True
    )
    metric_labels: ClassVar = {"c_index": "C", "uno_c": "Uno's C", "brier": "Brier"}

    def make_metrics(self, samples: HeldOutSamples) -> dict[str, MetricFunction]:
        times, events = split_time_event(samples.labels)
        risk = samples.estimates[:, 0]
        data = self._compute_horizon_data(times, events, samples.estimates)
        truncated_weights = data.event_weights**2 * (times <= data.horizons[-1])
        uno_c = make_harrell_metric(times, events, risk, samples.blocks, truncated_weights)
        if np.isnan(uno_c(np.ones((1, len(times))))).item():
            # No event precedes the last horizon, so the index is not truncated there.
            uno_c = make_harrell_metric(times, events, risk, samples.blocks, data.event_weights**2)
        return {
            "c_index": self.make_stratified_metric(samples),
            "uno_c": uno_c,
            "brier": make_mean_metric(data.compute_brier_losses(data.survival).mean(axis=1)),
        }

    def make_stratified_metric(self, samples: HeldOutSamples) -> MetricFunction:
        (task,) = self.list_ranking_tasks(samples)
        return task.make_metric(task.model_scores)

    def list_ranking_tasks(self, samples: HeldOutSamples) -> list[RankingTask]:
        times, events = split_time_event(samples.labels)
        make_metric = partial(make_harrell_metric, times, events, blocks=samples.blocks)
        return [RankingTask("c_index", samples.estimates[:, 0], make_metric)]

    def make_slope_log_likelihood(self, samples: HeldOutSamples) -> Callable[[float], float]:
        times, events = split_time_event(samples.labels)
        risk_sets = RiskSets(times, events)
        centered_risk = samples.estimates[:, 0] - samples.estimates[:, 0].mean()
        return lambda slope: risk_sets.compute_log_likelihood(slope * centered_risk)

    def compute_details(self, samples: HeldOutSamples) -> Metrics:
        """Compute the time-dependent AUC and Brier score, the risk groups' curves and the calibration curve."""
        times, events = split_time_event(samples.labels)
        risk = samples.estimates[:, 0]
        data = self._compute_horizon_data(times, events, samples.estimates)
        marginal_survival = fit_kaplan_meier(times, events).evaluate(data.horizons)
        aucs = [
            compute_auc(~is_event_free, risk, samples.blocks, weights[None]).item()
            for is_event_free, weights in zip(data.is_event_free.T, data.weights.T, strict=True)
        ]
        cohorts = np.zeros_like(samples.blocks) if samples.cohorts is None else samples.cohorts
        middle = len(data.horizons) // 2
        return {
            "n_events": int(events.sum()),
            "over_time": {
                "time": data.horizons.tolist(),
                "auc": [None if np.isnan(auc) else auc for auc in aucs],
                "brier": data.compute_brier_losses(data.survival).mean(axis=0).tolist(),
                "brier_without_model": data.compute_brier_losses(marginal_survival).mean(axis=0).tolist(),
            },
            "risk_groups": compute_risk_groups(times, events, risk, samples.blocks),
            "log_rank_p": compute_log_rank_p_value(times, events, assign_risk_groups(risk, samples.blocks), cohorts),
            "calibration": _compute_calibration_curve(times, events, data.survival[:, middle], data.horizons[middle]),
        }

    def is_label_component(self, candidate: MetadataColumn, column: MetadataColumn) -> bool:
        """Return whether `candidate` is the event indicator in another coding, or the time in another unit."""
        rows = np.flatnonzero(candidate.observed_mask & column.observed_mask)
        times, events = split_time_event(column.take_rows(rows).values)
        candidate = candidate.take_rows(rows)
        if candidate.kind != CONTINUOUS:
            return parse_event_indicators(candidate) == events.tolist()
        if len(set(candidate.values)) <= 2 or np.ptp(times) == 0:
            return False
        return bool(np.corrcoef(times, candidate.values)[0, 1] > MIN_TIME_COPY_CORRELATION)

    def _compute_horizon_data(self, times: FloatArray, events: BoolArray, estimates: FloatArray) -> _HorizonData:
        """Compute the IPCW weights at the horizons within the follow-up, which may be shorter than in training."""
        horizons = np.array(self.outcome.horizons)
        max_horizon = np.quantile(times, 1 - MIN_AT_RISK_FRACTION / 2)
        is_evaluated = (horizons <= max_horizon) & (horizons < times.max())
        is_evaluated[0] = True
        horizons = horizons[is_evaluated]
        censoring_survival = estimate_censoring_survival(times, events)
        event_weights = events / censoring_survival.evaluate_left_limit(times)
        survivor_weights = 1 / np.maximum(censoring_survival.evaluate(horizons), 1e-12)
        is_at_risk = times[:, None] > horizons
        return _HorizonData(
            horizons=horizons,
            survival=estimates[:, 1:][:, np.flatnonzero(is_evaluated)],
            is_event_free=is_at_risk | ~events[:, None],
            weights=np.where(is_at_risk, survivor_weights, event_weights[:, None]),
            event_weights=event_weights,
        )


def assign_risk_groups(risk: FloatArray, blocks: IndexArray) -> IndexArray:
    """Return each sample's index in `RISK_GROUPS`: its tertile of `risk` within its block. Ties share a tertile."""
    tertiles = np.zeros(len(risk), np.intp)
    for block in np.unique(blocks):
        block_risk = risk[blocks == block]
        sorted_risk = np.sort(block_risk)
        midranks = (np.searchsorted(sorted_risk, block_risk) + np.searchsorted(sorted_risk, block_risk, "right")) / 2
        tertiles[blocks == block] = len(RISK_GROUPS) * midranks // len(block_risk)
    return tertiles


def compute_risk_groups(
    times: FloatArray, events: BoolArray, risk: FloatArray, blocks: IndexArray, max_points: int = MAX_CURVE_POINTS
) -> dict[str, Metrics]:
    """Compute each risk group's Kaplan-Meier curve and censoring marks, each of `max_points`, and numbers at risk."""
    tertiles = assign_risk_groups(risk, blocks)
    table_times = _select_round_times(float(times.max()))
    risk_groups = {}
    for tertile in np.unique(tertiles):
        group_times = times[tertiles == tertile]
        group_events = events[tertiles == tertile]
        curve = fit_kaplan_meier(group_times, group_events)
        point_times = np.append(_thin(curve.times, max_points), group_times.max())
        censored_times = _thin(np.unique(group_times[~group_events]), max_points)
        risk_groups[RISK_GROUPS[tertile]] = {
            "n_samples": len(group_times),
            "n_events": int(group_events.sum()),
            "time": point_times.tolist(),
            "survival": curve.evaluate(point_times).round(4).tolist(),
            "censored": {"time": censored_times.tolist(), "survival": curve.evaluate(censored_times).round(4).tolist()},
            "at_risk": {"time": table_times, "n": [int(np.sum(group_times >= time)) for time in table_times]},
        }
    return risk_groups


def _thin(values: FloatArray, max_count: int) -> FloatArray:
    return values[get_evenly_spaced_indices(len(values), max_count)]


def _select_round_times(last_time: float) -> list[float]:
    """Select a few multiples of 1, 2 or 5 times a power of ten, from 0 to `last_time`."""
    if last_time <= 0:
        return [0.0]
    steps = 10 ** np.floor(np.log10(last_time / MAX_AT_RISK_TIMES)) * np.array([1, 2, 5, 10, 20])
    step = steps[last_time / steps < MAX_AT_RISK_TIMES][0]
    return [float(f"{index * step:.3g}") for index in range(int(last_time / step) + 1)]


def compute_log_rank_p_value(
    times: FloatArray, events: BoolArray, groups: IndexArray, strata: IndexArray
) -> float | None:
    """Test whether `groups` differ in survival by the stratified log-rank test, or return None if it is undefined."""
    from scipy.special import chdtrc  # Slow to import, and a report does not need it.

    n_groups = groups.max() + 1
    excess_events = np.zeros(n_groups)
    covariance = np.zeros((n_groups, n_groups))
    for stratum in np.unique(strata):
        is_in_stratum = strata == stratum
        event_times, n_events = np.unique(times[is_in_stratum & events], return_counts=True)
        sorted_times = [np.sort(times[is_in_stratum & (groups == group)]) for group in range(n_groups)]
        at_risk = np.column_stack([len(values) - np.searchsorted(values, event_times) for values in sorted_times])
        n_at_risk = at_risk.sum(axis=1)
        fractions = at_risk / n_at_risk[:, None]
        excess_events += np.bincount(groups[is_in_stratum & events], minlength=n_groups) - n_events @ fractions
        variances = n_events * (n_at_risk - n_events) / np.maximum(n_at_risk - 1, 1)
        covariance += np.diag(variances @ fractions) - (fractions.T * variances) @ fractions
    solution, _, degrees_of_freedom, _ = np.linalg.lstsq(covariance, excess_events, rcond=1e-10)
    return float(chdtrc(degrees_of_freedom, excess_events @ solution)) if degrees_of_freedom else None


def _compute_calibration_curve(times: FloatArray, events: BoolArray, survival: FloatArray, horizon: float) -> Metrics:
    """Compare the predicted `survival` at `horizon` with the Kaplan-Meier estimate, in quantile bins."""
    n_bins = int(np.clip(len(survival) // MIN_CALIBRATION_BIN_SIZE, 1, MAX_CALIBRATION_BINS))
    bins = np.array_split(np.argsort(survival, kind="stable"), n_bins)
    return {
        "time": horizon,
        "n": [len(rows) for rows in bins],
        "predicted": [survival[rows].mean() for rows in bins],
        "observed": [fit_kaplan_meier(times[rows], events[rows]).evaluate(horizon) for rows in bins],
    }
