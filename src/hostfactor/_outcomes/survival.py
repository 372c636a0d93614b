"""The survival outcome: a right-censored time to an event, modeled by proportional hazards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._data.metadata import CONTINUOUS, MetadataColumn
from hostfactor._data.numbers import NumberFormat
from hostfactor._diagnostics import Diagnostic, make_info, make_warning
from hostfactor._errors import InputError
from hostfactor._formatting import format_count, format_items
from hostfactor._likelihoods import ProportionalHazardsLikelihood
from hostfactor._likelihoods.scaled_baseline import decode_survival_targets, encode_survival_targets
from hostfactor._outcomes.base import Outcome, ScoreScaling, fit_calibration_slope
from hostfactor._outcomes.survival_parsing import (
    SURVIVAL,
    SurvivalColumn,
    classify_event_levels,
    parse_levels,
    parse_survival_target,
    split_time_event,
)
from hostfactor._outcomes.survival_statistics import RiskSets, StepFunction

MIN_EVENTS = 2
# In a recoded event column, this level marks censoring under any column name.
CENSORED_LEVEL = "no event"
# The number of Gauss-Hermite nodes for averaging a survival curve over the uncertainty in η.
N_QUADRATURE_NODES = 9
# Two cohorts whose maximum follow-up times differ by this factor may use different units, such as weeks and days.
UNIT_MISMATCH_RATIO = 5


@dataclass(frozen=True, eq=False)
class SurvivalOutcome(Outcome):
    """A time to an event, modeled as one task whose score is the log hazard ratio relative to an average sample.

    Attributes
    ----------
    name, event_name : str
        The names of the time column and the event column.
    event_value : str or None
        The value that marks an event, if the user specified it.
    horizons : list of float
        The times at which survival probabilities are reported.
    event_times : array
        The distinct times of the training events.
    marginal_hazard : array
        The cumulative hazard of all training samples, before the first of `event_times` and from each one on.
    baseline_hazard : array
        The same for a sample whose score is 0.
    last_time : float
        The maximum follow-up time in training.
    center : float
        The parameter of that name in `ProportionalHazardsLikelihood`.
    offset, scale : float
        The calibrated score is offset + scale × η.
    time_format : NumberFormat
        The notation of the times in training.
    is_event_by_level : dict
        Whether each value that the event column had in training marks an event.
    """

    event_name: str
    event_value: str | None
    horizons: list[float]
    event_times: FloatArray
    marginal_hazard: FloatArray
    baseline_hazard: FloatArray
    last_time: float
    center: float
    offset: float = 0.0
    scale: float = 1.0
    time_format: NumberFormat = field(default_factory=NumberFormat)
    is_event_by_level: dict[str, bool] = field(default_factory=dict)

    kind = SURVIVAL

    @classmethod
    def from_column(cls, column: MetadataColumn, head: str) -> Self:
        assert isinstance(column, SurvivalColumn)
        times, events = split_time_event(column.observed_values)
        n_events = int(events.sum())
        if n_events < MIN_EVENTS:
            raise InputError(
                f"{column.event_name!r} has {format_count(n_events, 'event')}; {MIN_EVENTS} or more are needed."
            )
        last_time = float(times.max())
        are_all_events_last = times[events].min() == last_time and events[times == last_time].all()
        if are_all_events_last or not column.horizons:
            raise InputError(
                f"{column.name!r} has no comparable pair of samples: no sample was followed beyond another's event."
            )
        marginal_hazard = RiskSets(times, events).estimate_cumulative_hazard()
        sample_hazards = _evaluate_positive_hazard(marginal_hazard, times)
        return cls(
            name=column.name,
            event_name=column.event_name,
            event_value=column.event_value,
            horizons=column.horizons,
            event_times=marginal_hazard.times,
            marginal_hazard=marginal_hazard.values,
            baseline_hazard=marginal_hazard.values,
            last_time=last_time,
            center=float(np.average(np.log(sample_hazards), weights=sample_hazards)),
            time_format=column.number_format,
            is_event_by_level=column.is_event_by_level,
        )

    @property
    def column_names(self) -> list[str]:
        return [self.name, self.event_name]

    def parse_labels(self, cells: Mapping[str, Sequence[Any]]) -> MetadataColumn:
        column = parse_survival_target(
            self.column_names,
            cells[self.name],
            cells[self.event_name],
            self.event_value,
            time_format=self.time_format,
            known_levels={CENSORED_LEVEL: False} | self.is_event_by_level,
        )
        diagnostics = []
        if column.observed_mask.any():
            diagnostics += column.diagnostics
            times, _ = split_time_event(column.observed_values)
            last_time = times.max()
            if not 1 / UNIT_MISMATCH_RATIO < last_time / self.last_time < UNIT_MISMATCH_RATIO:
                message = (
                    f"{self.name!r} runs to {last_time:g} here, and ran to {self.last_time:g} in training. If the "
                    "units differ, the concordance is still valid, but the Brier score and time-dependent curves are "
                    "not."
                )
                diagnostics.append(
                    make_info("time_unit_mismatch", message, last_time=last_time, training_last_time=self.last_time)
                )
        return replace(column, horizons=self.horizons, diagnostics=diagnostics)

    def format_labels(self, column: MetadataColumn) -> dict[str, list[Any]]:
        """Write the status as "event" or "censored", which is unambiguous even in a column named "alive"."""
        status_names = ("censored", "event")
        times = [None if value is None else value[0] for value in column.values]
        statuses = [None if value is None else status_names[value[1]] for value in column.values]
        return {self.name: times, self.event_name: statuses}

    @property
    def task_names(self) -> list[str]:
        return [f"{self.name}:risk"]

    def encode_targets(self, column: MetadataColumn) -> FloatArray:
        times, events = split_time_event(column.values)
        sample_hazards = _evaluate_positive_hazard(StepFunction(self.event_times, self.marginal_hazard), times)
        return np.where(column.observed_mask, encode_survival_targets(events, sample_hazards), np.nan)[:, None]

    def to_association_column(self, column: MetadataColumn) -> MetadataColumn:
        """Convert the labels to martingale residuals: the observed minus the expected number of events."""
        times, events = split_time_event(column.values)
        residuals = events - StepFunction(self.event_times, self.marginal_hazard).evaluate(times)
        return MetadataColumn(self.name, np.where(column.observed_mask, residuals, np.array(None)).tolist(), CONTINUOUS)

    def compute_strata(self, targets: FloatArray) -> FloatArray:
        """Split both the censored samples and the events at their median time."""
        censored_median, event_median = (
            float(np.median(targets[mask])) if mask.any() else 0.0 for mask in (targets < 0, targets > 0)
        )
        return np.where(np.isnan(targets), np.nan, np.searchsorted([censored_median, 0, event_median], targets))

    def get_stratification_label(self, value: Any) -> Any:
        _, is_event = value
        return "event" if is_event else None

    @property
    def likelihood(self) -> ProportionalHazardsLikelihood:
        return ProportionalHazardsLikelihood(center=self.center)

    def calibrate(self, targets: FloatArray, eta: FloatArray, weights: FloatArray) -> Self:
        """Fit the calibration slope and Breslow's baseline hazard by a Cox model of the out-of-fold `eta`."""
        events, sample_hazards = decode_survival_targets(targets[:, 0])
        # A risk set depends only on the last event time that a sample reached, which its target encodes.
        # The time -1 stands for any time before the first event.
        time_grid = np.append(-1.0, self.event_times)
        hazard_midpoints = (self.marginal_hazard[1:] + self.marginal_hazard[:-1]) / 2
        time_indices = np.searchsorted(hazard_midpoints, sample_hazards * (1 - 1e-9))
        risk_sets = RiskSets(time_grid[np.maximum(time_indices, events)], events, weights)
        centered_eta = eta[:, 0] - eta.mean()
        slope = fit_calibration_slope(lambda slope: risk_sets.compute_log_likelihood(slope * centered_eta))
        baseline_hazard = risk_sets.estimate_cumulative_hazard(slope * centered_eta).evaluate(time_grid)
        return replace(self, baseline_hazard=baseline_hazard, offset=float(-slope * eta.mean()), scale=slope)

    @property
    def score_scaling(self) -> ScoreScaling:
        return ScoreScaling(self.offset, self.scale)

    @property
    def estimate_names(self) -> list[str]:
        return [*self.task_names, *(f"{self.name}:survival({horizon:g})" for horizon in self.horizons)]

    def predict_estimates(self, eta: FloatArray, variance: FloatArray) -> FloatArray:
        """Predict the risk score, followed by the survival probability at each horizon."""
        risk = super().predict_estimates(eta, variance)
        return np.hstack([risk, self.predict_survival(eta, variance, np.array(self.horizons))])

    def predict_survival(self, eta: FloatArray, variance: FloatArray, times: FloatArray) -> FloatArray:
        """Predict the N x times survival probabilities, averaged over a normal η by Gauss-Hermite quadrature."""
        nodes, node_weights = np.polynomial.hermite_e.hermegauss(N_QUADRATURE_NODES if variance.any() else 1)
        baseline_hazard = StepFunction(self.event_times, self.baseline_hazard).evaluate(times)
        sd = np.sqrt(variance)
        survival = np.zeros((len(eta), len(times)))
        for node, node_weight in zip(nodes, node_weights / node_weights.sum(), strict=True):
            hazard_ratio = np.exp(np.minimum(self.offset + self.scale * (eta + node * sd), 100))
            survival += node_weight * np.exp(-hazard_ratio * baseline_hazard)
        return np.minimum(survival, 1)

    def predict_columns(self, eta: FloatArray, variance: FloatArray) -> dict[str, Any]:
        return dict(zip(self.estimate_names, self.predict_estimates(eta, variance).T, strict=True))


def recode_outcome_column(
    outcome: Outcome, column_name: str, source_name: str, event_value: str | None, cells: Sequence[Any]
) -> tuple[Sequence[Any], list[Diagnostic]]:
    """Convert the `cells` of the column `source_name` to the coding that `outcome` expects in `column_name`.

    Only an event column is converted, because a substitute has its own coding, as "alive" has in place of "dead".
    `event_value` is the VALUE of an option that was given as NAME=VALUE.
    """
    if not (isinstance(outcome, SurvivalOutcome) and column_name == outcome.event_name):
        if event_value is not None:
            raise InputError(
                f"{source_name}={event_value} specifies an event value, but it replaces {column_name!r}, which is not "
                "an event column."
            )
        return cells, []
    if source_name == column_name and event_value is None:
        return cells, []
    levels = parse_levels(cells)
    is_event = classify_event_levels(source_name, levels, event_value)
    event_levels = [level for level in is_event if is_event[level]]
    message = f"In {source_name!r}, {format_items(event_levels) or 'no value'} marks the event."
    codes = {True: outcome.event_value or "event", False: CENSORED_LEVEL}
    recoded_cells = [None if level is None else codes[is_event[level]] for level in levels]
    return recoded_cells, [make_info("event_column_recoded", message, column=source_name, event_levels=event_levels)]


def detect_time_unit_mismatch(columns_by_cohort: Mapping[str, MetadataColumn]) -> list[Diagnostic]:
    """Warn if the training cohorts of a survival outcome seem to use different time units. Other types pass."""
    last_times = {}
    for cohort, column in columns_by_cohort.items():
        if column.kind == SURVIVAL:
            times, _ = split_time_event(column.observed_values)
            last_times[cohort] = times.max()
    if not last_times:
        return []
    cohorts = sorted(last_times, key=lambda cohort: (last_times[cohort], cohort))
    shortest = cohorts[0]
    longest = cohorts[-1]
    if last_times[longest] < UNIT_MISMATCH_RATIO * last_times[shortest]:
        return []
    message = (
        f"{columns_by_cohort[shortest].name!r} runs to {last_times[shortest]:g} in cohort {shortest!r}, and to "
        f"{last_times[longest]:g} in {longest!r}. The cohorts share one baseline hazard, so the model is invalid if "
        "their units differ. Convert them to one unit."
    )
    return [make_warning("cohort_time_unit_mismatch", message, shortest_cohort=shortest, longest_cohort=longest)]


def _evaluate_positive_hazard(cumulative_hazard: StepFunction, times: FloatArray) -> FloatArray:
    """Evaluate `cumulative_hazard`, with half of its first jump in place of 0 so that its log is finite."""
    return np.maximum(cumulative_hazard.evaluate(times), cumulative_hazard.values[1] / 2)
