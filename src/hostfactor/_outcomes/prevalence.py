"""The prevalence of the classes in a cohort, and the moments of the targets that it implies."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._outcomes.base import Outcome
from hostfactor._outcomes.categorical import (
    CategoricalOutcome,
    OrdinalOutcome,
    compute_sigmoid,
    encode_one_hot,
    find_class,
)

# Prevalences may be given in rounded percentages, so their sum may differ from 1 by this much.
PREVALENCE_TOLERANCE = 0.011


class PrevalenceMoments(NamedTuple):
    """The moments of an outcome's targets in a cohort with a given prevalence, and a phrase that describes it."""

    mean: FloatArray
    covariance: FloatArray
    description: str


def compute_prevalence_moments(outcome: Outcome, training_mean: FloatArray, prevalence: Any) -> PrevalenceMoments:
    """Compute the moments of the targets in a cohort with a user-supplied `prevalence`.

    Parameters
    ----------
    training_mean : array
        The mean of each task's targets in training.
    prevalence : float or mapping
        The fraction of the positive one of two classes, or fractions by class. Classes that are not listed divide the
        remainder in their training proportions.
    """
    if isinstance(outcome, CategoricalOutcome):
        if len(outcome.classes) == 2:
            is_positive = encode_one_hot(outcome.task_classes, outcome.classes)[0]
            training_fractions = np.where(is_positive, training_mean, 1 - training_mean)
        else:
            training_fractions = training_mean
        fractions = _parse_prevalence(outcome, prevalence, training_fractions, outcome.task_classes[0])
        mean = fractions[outcome.task_slice]
        return PrevalenceMoments(mean, _compute_multinomial_covariance(mean), describe_class_mix(outcome, mean))
    if isinstance(outcome, OrdinalOutcome):
        training_fractions = np.diff(compute_sigmoid(np.array(outcome.marginal_cutpoints)), prepend=0, append=1)
        fractions = _parse_prevalence(outcome, prevalence, training_fractions, outcome.classes[-1])
        ranks = np.arange(len(fractions))
        mean_rank = np.average(ranks, weights=fractions)
        rank_variance = np.average((ranks - mean_rank) ** 2, weights=fractions)
        description = _format_class_mix([f"{outcome.name} {label}" for label in outcome.classes], fractions)
        return PrevalenceMoments(np.array([mean_rank]), np.array([[rank_variance]]), description)
    raise InputError(f"A prevalence applies to classes, and the first outcome, {outcome.name!r}, has none.")


def compute_target_covariance(outcome: Outcome, mean: FloatArray, training_covariance: FloatArray) -> FloatArray:
    """Compute the covariance of the targets in a cohort with another `mean`. Only that of indicators depends on it."""
    return _compute_multinomial_covariance(mean) if isinstance(outcome, CategoricalOutcome) else training_covariance


def describe_class_mix(outcome: Outcome, target_mean: FloatArray) -> str:
    """Describe the class fractions that `target_mean` implies, or return "" if `outcome` is not nominal."""
    if not isinstance(outcome, CategoricalOutcome):
        return ""
    return _format_class_mix(outcome.task_classes, target_mean.clip(0, 1))


def _parse_prevalence(
    outcome: CategoricalOutcome | OrdinalOutcome, prevalence: Any, training_fractions: FloatArray, positive_class: Any
) -> FloatArray:
    """Validate `prevalence` and return the fraction of each class. A scalar refers to `positive_class`."""
    classes = outcome.classes
    if not isinstance(prevalence, Mapping):
        if len(classes) > 2:
            raise InputError(f"{outcome.name!r} has {format_items(classes)}. Give each prevalence as CLASS=FRACTION.")
        prevalence = {positive_class: prevalence}
    fractions = np.array(training_fractions)
    is_given = np.zeros(len(classes), bool)
    for label, fraction in prevalence.items():
        if not (isinstance(fraction, Real) and 0 <= float(fraction) <= 1):
            raise InputError(f"A prevalence must be a fraction from 0 to 1, such as 0.3, not {fraction!r}.")
        match = find_class(label, classes)
        if match is None:
            raise InputError(
                f"{str(label)!r} is not a class of {outcome.name!r}, which has {format_items(classes, 20)}."
            )
        fractions[classes.index(match)] = fraction
        is_given[classes.index(match)] = True
    remainder = 1 - fractions[is_given].sum()
    if remainder < -PREVALENCE_TOLERANCE or (is_given.all() and remainder > PREVALENCE_TOLERANCE):
        raise InputError(f"The prevalences add up to {1 - remainder:g}, but must add up to 1.")
    fractions[~is_given] *= np.maximum(remainder, 0) / np.maximum(fractions[~is_given].sum(), 1e-12)
    return fractions


def _format_class_mix(labels: Sequence[Any], fractions: FloatArray) -> str:
    items = [f"{fraction:.0%} {label}" for label, fraction in zip(labels, fractions, strict=True)]
    return f"mix of classes ({', '.join(items)})"


def _compute_multinomial_covariance(mean: FloatArray) -> FloatArray:
    """Compute the covariance of class indicators from their estimated `mean`.

    The estimate is clipped, because it leaves [0, 1] in a cohort that is more extreme than a training class.
    """
    fractions = np.clip(mean, 0, 1)
    if len(fractions) > 1:
        fractions = fractions / fractions.sum()
    return np.diag(fractions) - np.outer(fractions, fractions)
