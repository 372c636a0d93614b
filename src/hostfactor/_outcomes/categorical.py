"""Outcomes whose labels are classes, either nominal or ordinal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Self, TypeGuard

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.metadata import CLASSES, CONTINUOUS, MetadataColumn, get_class_key
from hostfactor._data.name_matching import normalize_labels
from hostfactor._data.numbers import MISSING_CODES, NumberFormat, parse_number
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._likelihoods import BINARY_LIKELIHOODS, BinaryLikelihood, ProportionalOddsLikelihood
from hostfactor._outcomes.base import Outcome, ScoreScaling, fit_calibration_slope
from hostfactor._outcomes.positive_class import select_positive_class

ORDERED = "ordered"
MAX_CLASSES = 100
MAX_ORDINAL_CLASSES = 20
# Additive smoothing of the ordinal class counts, so that a class without training samples has a positive probability.
PSEUDOCOUNT = 0.5


@dataclass(frozen=True)
class BinaryColumn(MetadataColumn):
    """A column of two classes, whose positive class the user or a fitted model has chosen."""

    positive_class: Any = None


def mark_positive_class(column: MetadataColumn, label: Any) -> MetadataColumn:
    """Return `column` with the class that matches `label` as its positive class, or unchanged if none matches."""
    positive_class = find_class(label, [*column.levels, *column.expected_levels])
    if positive_class is None:
        return column
    return BinaryColumn(
        name=column.name,
        values=column.values,
        kind=CLASSES,
        expected_levels=column.expected_levels,
        diagnostics=column.diagnostics,
        positive_class=positive_class,
    )


@dataclass(frozen=True)
class CategoricalOutcome(Outcome):
    """A nominal outcome. Two classes form one task, for the positive class; more form one-vs-rest tasks.

    Attributes
    ----------
    classes : list
        The labels, sorted.
    head : str
        The key of the likelihood in `BINARY_LIKELIHOODS`.
    first_is_positive : bool
        Whether the first of two classes is the positive one.
    threshold : float or None
        The η from which the positive class is predicted. If it is None, the most probable class is predicted.
    threshold_criterion : str
        The goal for which `threshold` was selected, such as "a sensitivity of 90%".
    """

    classes: list[Any]
    head: str
    first_is_positive: bool = False
    threshold: float | None = None
    threshold_criterion: str = ""

    kind = CLASSES
    uses_head_setting = True

    @classmethod
    def from_column(cls, column: MetadataColumn, head: str) -> Self:
        name = column.name
        n_labeled = len(column.observed_values)
        labels = {*column.observed_values, *column.expected_levels}
        if len(labels) == 1:
            raise InputError(f"Outcome {name!r} has only one class, {format_items(labels)}; at least 2 are needed.")
        if len({isinstance(label, str) for label in labels}) > 1:
            raise InputError(f"Outcome {name!r} mixes text and numbers: {format_items(labels)}.")
        classes = sorted(labels)
        if len(classes) > min(MAX_CLASSES, max(10, n_labeled / 2, len(column.expected_levels))):
            raise InputError(
                f"Outcome {name!r} has {len(classes):,} classes among {n_labeled:,} samples: {format_items(classes)}. "
                f"It looks like an id or a continuous variable. The limit is {MAX_CLASSES} classes, with a mean of at "
                "least 2 samples per class."
            )
        if len(classes) > 2:
            return cls(name, classes, head)
        positive_class = column.positive_class if isinstance(column, BinaryColumn) else select_positive_class(classes)
        return cls(name=name, classes=classes, head=head, first_is_positive=positive_class == classes[0])

    def parse_labels(self, cells: Mapping[str, Sequence[Any]]) -> MetadataColumn:
        labels = _mask_missing_codes(normalize_labels(cells[self.name], self.classes), self.classes)
        class_by_label = {label: find_class(label, self.classes) for label in set(labels) - {None}}
        unknown = sorted(str(label) for label, match in class_by_label.items() if match is None)
        if unknown:
            raise InputError(
                f"{self.name!r} has {format_items(unknown)}, but the model's classes are "
                f"{format_items(self.classes, 20)}. Map each value to a class, as in "
                f"--label {self.classes[-1]}={unknown[0]}, or exclude those samples with --where."
            )
        values = [class_by_label.get(label) for label in labels]
        column = MetadataColumn(self.name, values, CLASSES, expected_levels=self.classes)
        return mark_positive_class(column, self.positive_class) if len(self.classes) == 2 else column

    @property
    def task_slice(self) -> slice:
        """The slice of `classes` that have a task: the positive one of two, or otherwise all."""
        if len(self.classes) != 2:
            return slice(None)
        return slice(0, 1) if self.first_is_positive else slice(1, 2)

    @property
    def task_classes(self) -> list[Any]:
        return self.classes[self.task_slice]

    @property
    def positive_class(self) -> Any:
        """The class that sensitivity refers to, or None if there are more than two."""
        return self.task_classes[0] if len(self.classes) == 2 else None

    @property
    def task_names(self) -> list[str]:
        return self.estimate_names[self.task_slice]

    def encode_targets(self, column: MetadataColumn) -> FloatArray:
        indicators = encode_one_hot(column.values, self.classes)
        return np.where(column.observed_mask[:, None], indicators, np.nan)[:, self.task_slice]

    def get_stratification_label(self, value: Any) -> Any:
        return value

    @property
    def likelihood(self) -> BinaryLikelihood:
        return BINARY_LIKELIHOODS[self.head]

    @property
    def estimate_names(self) -> list[str]:
        return [f"{self.name}:{label}" for label in self.classes]

    def compute_log_odds(self, eta: FloatArray, variance: FloatArray) -> FloatArray:
        """Compute the log odds of the second of two classes, even if it is not positive, or of each versus the rest."""
        return self.likelihood.compute_log_odds(-eta if self.first_is_positive else eta, variance)

    def predict_estimates(self, eta: FloatArray, variance: FloatArray) -> FloatArray:
        """Predict the class probabilities, normalized to sum to 1."""
        log_odds = self.compute_log_odds(eta, variance)
        if len(self.classes) == 2:
            log_odds = np.hstack([-log_odds, log_odds])
        log_probabilities = _compute_log_sigmoid(log_odds)
        return np.exp(log_probabilities - np.logaddexp.reduce(log_probabilities, axis=1, keepdims=True))

    def predict(self, eta: FloatArray, variance: FloatArray) -> np.ndarray:
        if self.threshold is None:
            class_indices = self.predict_estimates(eta, variance).argmax(axis=1)
        else:
            is_positive = eta[:, 0] >= self.threshold
            class_indices = (is_positive != self.first_is_positive).astype(int)
        return np.array(self.classes)[class_indices]

    def with_threshold(self, eta: float, criterion: str) -> Self:
        """Return a copy that predicts the positive class at and above `eta`."""
        return replace(self, threshold=eta, threshold_criterion=criterion)

    @property
    def threshold_probability(self) -> float | None:
        """The probability of the positive class at `threshold`, for a sample without missing genes."""
        if self.threshold is None:
            return None
        probabilities = self.predict_estimates(np.array([[self.threshold]]), np.zeros(1))
        return probabilities[0, self.task_slice].item()

    def describe_threshold(self) -> str:
        """Describe the decision threshold in a sentence, or return "" if there is none."""
        if self.threshold is None:
            return ""
        return (
            f"{self.positive_class} is predicted from a probability of {self.threshold_probability:.3g}, which "
            f"cross-validation chose for {self.threshold_criterion}."
        )


def is_binary(outcome: Outcome) -> TypeGuard[CategoricalOutcome]:
    """Return whether `outcome` has two nominal classes, and can therefore have a decision threshold."""
    return isinstance(outcome, CategoricalOutcome) and len(outcome.classes) == 2


def get_decision_boundary(outcome: Outcome) -> float | None:
    """Return the η at which a task's predicted label changes, or None if `outcome` is not nominal."""
    if not isinstance(outcome, CategoricalOutcome):
        return None
    return outcome.threshold or 0.0


def set_positive_class(outcome: Outcome, label: Any) -> Outcome | None:
    """Return a copy of `outcome` whose positive class is `label`, or None if it has no such class.

    The copy is only for computing metrics, because the sign of η is not changed.
    """
    if not isinstance(outcome, CategoricalOutcome):
        return None
    positive_class = find_class(label, outcome.classes)
    if positive_class is None:
        return None
    return replace(outcome, first_is_positive=len(outcome.classes) == 2 and positive_class == outcome.classes[0])


def parse_ordinal_column(name: str, cells: Sequence[Any], order: Sequence[Any] | None = None) -> MetadataColumn:
    """Parse ordered classes. The result's `expected_levels` lists them in ascending order.

    `order` may be omitted only if all values are numbers.
    """
    values = normalize_labels(cells, order or ())
    diagnostics = []
    if order is None:
        value_by_key = {get_class_key(value): value for value in values if value is not None}
        non_numeric = [value for value in value_by_key.values() if parse_number(value) is None]
        if non_numeric:
            raise InputError(
                f"The order of {format_items(non_numeric)} in {name!r} is unknown. List the classes in ascending "
                f"order, as in --ordinal {name}=LOW,MID,HIGH or in an ordered Categorical."
            )
        number_format = NumberFormat.detect(name, values)
        diagnostics = number_format.report_missing_codes(name, values)
        grades = [value for value in value_by_key.values() if not number_format.is_missing_code(value)]
        order = sorted(grades, key=lambda value: parse_number(value) or 0)
    values = _mask_missing_codes(values, order)
    class_by_key = {get_class_key(label): label for label in order}
    formatted_order = format_items(order, MAX_ORDINAL_CLASSES)
    if len(class_by_key) < len(order):
        raise InputError(f"The order of {name!r} has a duplicate class: {formatted_order}.")
    unknown = [
        value for value in dict.fromkeys(values) if value is not None and get_class_key(value) not in class_by_key
    ]
    if unknown:
        raise InputError(
            f"{name!r} has {format_items(unknown)}, which is not among its ordered classes, {formatted_order}. "
            "Add it to the order, or leave it blank."
        )
    if len(order) > MAX_ORDINAL_CLASSES:
        raise InputError(
            f"{name!r} has {len(order):,} ordered classes, but the limit is {MAX_ORDINAL_CLASSES}. Treat it as a "
            "continuous outcome."
        )
    labels = [None if value is None else class_by_key[get_class_key(value)] for value in values]
    return MetadataColumn(name, labels, ORDERED, expected_levels=list(order), diagnostics=diagnostics)


@dataclass(frozen=True)
class OrdinalOutcome(Outcome):
    """Ordered classes, modeled by proportional odds as one task whose score is the log odds ratio of a higher class.

    Attributes
    ----------
    classes : list
        The labels, in ascending order.
    marginal_cutpoints : list of float
        The cumulative log odds of each class but the highest, among all training samples.
    cutpoints : list of float
        The cumulative log odds for a sample whose score is 0.
    offset, scale : float
        The calibrated score is offset + scale × η.
    """

    classes: list[Any]
    marginal_cutpoints: list[float]
    cutpoints: list[float]
    offset: float = 0.0
    scale: float = 1.0

    kind = ORDERED

    @classmethod
    def from_column(cls, column: MetadataColumn, head: str) -> Self:
        labels = set(column.observed_values)
        if len(labels) == 1:
            raise InputError(
                f"Outcome {column.name!r} has only one class, {format_items(labels)}; at least 2 are needed."
            )
        counts = np.array([column.values.count(label) for label in column.expected_levels], float)
        cutpoints = _compute_cumulative_log_odds(counts)
        return cls(
            name=column.name,
            classes=column.expected_levels,
            marginal_cutpoints=cutpoints.tolist(),
            cutpoints=cutpoints.tolist(),
        )

    def parse_labels(self, cells: Mapping[str, Sequence[Any]]) -> MetadataColumn:
        return parse_ordinal_column(self.name, cells[self.name], self.classes)

    @property
    def task_names(self) -> list[str]:
        return [f"{self.name}:score"]

    def encode_ranks(self, values: list[Any]) -> FloatArray:
        """Return the index of each value in `classes`, or NaN if it is not a class."""
        rank_by_label = {label: rank for rank, label in enumerate(self.classes)}
        return np.array([rank_by_label.get(value, np.nan) for value in values], float)

    def encode_targets(self, column: MetadataColumn) -> FloatArray:
        # Only a later batch of `partial_fit` can have an unknown class.
        unknown = set(column.observed_values) - set(self.classes)
        if unknown:
            raise InputError(
                f"{self.name!r} has {format_items(sorted(unknown))}, which its first batch lacked. Declare all classes "
                "in the first batch, with an ordered Categorical."
            )
        return self.encode_ranks(column.values)[:, None]

    def to_association_column(self, column: MetadataColumn) -> MetadataColumn:
        ranks = np.where(column.observed_mask, self.encode_ranks(column.values), np.array(None))
        return MetadataColumn(self.name, ranks.tolist(), CONTINUOUS)

    @property
    def likelihood(self) -> ProportionalOddsLikelihood:
        centered_cutpoints = np.array(self.marginal_cutpoints) - np.mean(self.marginal_cutpoints)
        return ProportionalOddsLikelihood(cutpoints=tuple(centered_cutpoints.tolist()))

    def calibrate(self, targets: FloatArray, eta: FloatArray, weights: FloatArray) -> OrdinalOutcome:
        """Fit the calibration slope, with each cutpoint set so that the mean predictions match the class fractions."""
        from scipy.optimize import brentq  # Prediction does not need this slow import.

        ranks = targets[:, 0].astype(np.intp)
        centered_eta = eta[:, 0] - eta.mean()
        counts = np.bincount(ranks, weights, len(self.classes)).astype(float)
        cumulative_fractions = compute_sigmoid(_compute_cumulative_log_odds(counts))

        def apply_slope(slope: float) -> OrdinalOutcome:
            def compute_residual(cutpoint: float, fraction: float) -> float:
                return float(np.average(compute_sigmoid(cutpoint - slope * centered_eta), weights=weights) - fraction)

            bound = slope * np.abs(centered_eta).max() + 40
            cutpoints = [brentq(compute_residual, -bound, bound, (fraction,)) for fraction in cumulative_fractions]
            return replace(self, cutpoints=cutpoints, offset=float(-slope * eta.mean()), scale=slope)

        def compute_log_likelihood(slope: float) -> float:
            probabilities = apply_slope(slope).predict_estimates(eta, np.zeros_like(eta))
            return float(weights @ compute_label_log_probabilities(probabilities, ranks))

        return apply_slope(fit_calibration_slope(compute_log_likelihood))

    @property
    def score_scaling(self) -> ScoreScaling:
        return ScoreScaling(self.offset, self.scale)

    @property
    def estimate_names(self) -> list[str]:
        return [f"{self.name}:{label}" for label in self.classes]

    def predict_estimates(self, eta: FloatArray, variance: FloatArray) -> FloatArray:
        """Predict the class probabilities, which sum to 1."""
        attenuation = self.likelihood.compute_attenuation(self.scale**2 * variance)
        cumulative_probabilities = compute_sigmoid((self.cutpoints - self._compute_scores(eta)) * attenuation)
        return np.diff(cumulative_probabilities, axis=1, prepend=0, append=1)

    def predict(self, eta: FloatArray, variance: FloatArray) -> np.ndarray:
        return np.array(self.classes)[self.predict_estimates(eta, variance).argmax(axis=1)]

    def predict_columns(self, eta: FloatArray, variance: FloatArray) -> dict[str, Any]:
        return super().predict_columns(eta, variance) | {self.task_names[0]: self._compute_scores(eta)[:, 0]}

    def _compute_scores(self, eta: FloatArray) -> FloatArray:
        return self.offset + self.scale * eta


def encode_one_hot(values: Sequence[Any], classes: Sequence[Any]) -> BoolArray:
    """Encode `values` as N x classes indicators. The row of a value that is not among `classes` is all False."""
    index_by_label = {label: index for index, label in enumerate(classes)}
    class_indices = np.fromiter(map(index_by_label.get, values, repeat(-1)), np.intp, len(values))
    return class_indices[:, None] == np.arange(len(classes))


def compute_label_log_probabilities(probabilities: FloatArray, class_indices: IndexArray) -> FloatArray:
    """Compute the log of the probability that each sample's true class received, clipped to be finite."""
    return np.log(np.maximum(probabilities[np.arange(len(class_indices)), class_indices], 1e-15))


def _mask_missing_codes(labels: list[Any], classes: Sequence[Any]) -> list[Any]:
    """Replace by None each label that is a missing-value code, such as 999, and is not one of `classes`."""
    codes = {label for label in set(labels) if parse_number(label) in MISSING_CODES}
    codes = {code for code in codes if find_class(code, classes) is None}
    return [None if label in codes else label for label in labels]


def find_class(label: Any, classes: Sequence[Any]) -> Any:
    """Return the element of `classes` that equals `label` up to spelling, or None."""
    key = get_class_key(label)
    return next((candidate for candidate in classes if get_class_key(candidate) == key), None)


def _compute_cumulative_log_odds(counts: FloatArray) -> FloatArray:
    """Compute the smoothed log odds of being in each class or a lower one, for all classes but the highest."""
    cumulative_counts = np.cumsum(counts + PSEUDOCOUNT)
    return np.log(cumulative_counts[:-1] / (cumulative_counts[-1] - cumulative_counts[:-1]))


def _compute_log_sigmoid(log_odds: FloatArray) -> FloatArray:
    # This equals scipy.special.log_expit, whose import would add 0.24 s to each `hostfactor predict`.
    return -np.logaddexp(0, -log_odds)


def compute_sigmoid(log_odds: FloatArray) -> FloatArray:
    return np.exp(_compute_log_sigmoid(log_odds))
