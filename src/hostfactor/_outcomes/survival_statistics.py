"""Estimators that are based on risk sets: Kaplan-Meier, Breslow, Cox's likelihood and concordance indices."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.groups import encode_groups

# Maps sample weights, with a row of N per bootstrap resample, to a value per row, or NaN where it is undefined.
MetricFunction = Callable[[FloatArray], FloatArray]


class StepFunction(NamedTuple):
    """A right-continuous function of time that jumps at `times`. `values` starts with its value before the first."""

    times: FloatArray
    values: FloatArray

    def evaluate(self, times: FloatArray | float) -> FloatArray:
        return self.values[np.searchsorted(self.times, times, "right")]

    def evaluate_left_limit(self, times: FloatArray | float) -> FloatArray:
        return self.values[np.searchsorted(self.times, times, "left")]


class RiskSets:
    """The risk set of each distinct event time, which consists of the samples whose time is not earlier."""

    def __init__(self, times: FloatArray, events: BoolArray, weights: FloatArray | None = None) -> None:
        self._weights = np.ones(len(times)) if weights is None else weights
        self._event_weights = self._weights * events
        self._event_times, time_indices = np.unique(times[events], return_inverse=True)
        self._event_counts = np.bincount(time_indices, self._weights[events], len(self._event_times))
        # In descending order of time, each risk set is a prefix.
        self._descending_order = np.argsort(-times, kind="stable")
        self._last_indices = np.searchsorted(-times[self._descending_order], -self._event_times, "right") - 1

    def estimate_survival(self) -> StepFunction:
        """Compute the Kaplan-Meier estimate of the survival function."""
        conditional_survival = 1 - self._event_counts / self._sum_at_risk(1.0)
        return StepFunction(self._event_times, np.cumprod(np.append(1, conditional_survival)))

    def estimate_cumulative_hazard(self, risk: FloatArray | float = 0.0) -> StepFunction:
        """Compute Breslow's baseline cumulative hazard. Without `risk`, it is the Nelson-Aalen estimate."""
        increments = self._event_counts / self._sum_at_risk(np.exp(risk))
        return StepFunction(self._event_times, np.cumsum(np.append(0, increments)))

    def compute_log_likelihood(self, risk: FloatArray) -> float:
        """Compute Cox's log partial likelihood of the log hazard ratios `risk`, with Breslow's method for ties."""
        risk = risk - risk.max()
        return float(self._event_weights @ risk - self._event_counts @ np.log(self._sum_at_risk(np.exp(risk)) + 1e-300))

    def _sum_at_risk(self, values: FloatArray | float) -> FloatArray:
        """Compute the weighted sum of `values` over each risk set."""
        return np.cumsum((self._weights * values)[self._descending_order])[self._last_indices]


def fit_kaplan_meier(times: FloatArray, events: BoolArray) -> StepFunction:
    """Compute the Kaplan-Meier estimate of the survival function."""
    return RiskSets(times, events).estimate_survival()


def estimate_censoring_survival(times: FloatArray, events: BoolArray) -> StepFunction:
    """Estimate the probability of being uncensored, by reverse Kaplan-Meier. An event precedes a tied censoring."""
    return fit_kaplan_meier(np.where(events, np.nextafter(times, -np.inf), times), ~events)


def make_harrell_metric(
    times: FloatArray, events: BoolArray, risk: FloatArray, blocks: IndexArray, event_weights: FloatArray | float = 1.0
) -> MetricFunction:
    """Create Harrell's concordance index within `blocks`, or Uno's if `event_weights` are given.

    A sample that is censored at the time of an event counts as having survived longer.
    """
    order = 2.0 * encode_groups(times) + ~events
    return make_concordance_metric(order, risk, event_weights * events.astype(float), blocks)


def make_concordance_metric(
    order: FloatArray, score: FloatArray, pair_weights: FloatArray, blocks: IndexArray
) -> MetricFunction:
    """Create a stratified concordance index, which takes O(N log N) time per resample.

    Among the pairs within a block that differ in `order`, it is the fraction in which the earlier sample has the higher
    `score`. A tie in `score` counts as one half. The weight of a pair is the earlier sample's entry of `pair_weights`,
    divided by the size of the block as in van Elteren's test.
    """
    order_ranks = encode_groups(order)
    score_ranks = encode_groups(score)
    n_score_ranks = score_ranks.max() + 1
    pair_weights = pair_weights / np.bincount(blocks)[blocks]
    sum_comparable = _make_suffix_sum(blocks, order_ranks)
    sum_tied = _make_suffix_sum(blocks * n_score_ranks + score_ranks, order_ranks)
    # Two different score ranks share a binary prefix and then differ in one bit, so each pair is counted at one bit.
    bit_levels = []
    for bit in range(int(score_ranks.max()).bit_length()):
        is_set = (score_ranks >> bit) & 1
        prefixes = score_ranks >> (bit + 1)
        bit_levels.append((is_set, _make_suffix_sum(blocks * n_score_ranks + prefixes, order_ranks)))

    def compute_concordance(weights: FloatArray) -> FloatArray:
        untied = sum(is_set * sum_same_prefix(weights * (1 - is_set)) for is_set, sum_same_prefix in bit_levels)
        concordant = (weights * (sum_tied(weights) / 2 + untied)) @ pair_weights
        comparable = (weights * sum_comparable(weights)) @ pair_weights
        return np.clip(divide_or_nan(concordant, comparable), 0, 1)

    return compute_concordance


def divide_or_nan(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    """Divide two vectors, with NaN where `denominator` is not positive or is negligible relative to `numerator`."""
    is_defined = denominator > 1e-12 * np.abs(numerator)
    return np.divide(numerator, denominator, out=np.full(len(numerator), np.nan), where=is_defined)


def _make_suffix_sum(groups: IndexArray, ranks: IndexArray) -> Callable[[FloatArray], FloatArray]:
    """Create a function that sums, for each sample, the weights of the samples in its group with a higher rank."""
    n_ranks = ranks.max() + 1
    keys = encode_groups(groups) * n_ranks + ranks
    order = np.argsort(keys)
    last_of_rank = np.searchsorted(keys[order], keys, "right") - 1
    last_of_group = np.searchsorted(keys[order], keys - ranks + n_ranks - 1, "right") - 1

    def compute_suffix_sums(weights: FloatArray) -> FloatArray:
        cumulative_weights = np.cumsum(weights[:, order], axis=1)
        return cumulative_weights[:, last_of_group] - cumulative_weights[:, last_of_rank]

    return compute_suffix_sums
