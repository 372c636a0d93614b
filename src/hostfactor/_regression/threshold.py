"""Select decision thresholds for a target sensitivity or specificity, as conformal quantiles of out-of-fold scores."""

import math
from collections.abc import Sequence

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._diagnostics import Diagnostic, make_info, make_warning
from hostfactor._outcomes import Outcome, is_binary, iter_task_slices
from hostfactor._settings import Settings


def select_thresholds(
    outcomes: Sequence[Outcome], targets: FloatArray, out_of_fold: FloatArray, settings: Settings
) -> tuple[list[Outcome], list[Diagnostic]]:
    """Give each binary outcome the threshold that attains `settings.sensitivity` or `settings.specificity`.

    `targets` and `out_of_fold` are N x T. The latter has each sample's η from a whole fit without its fold, so that it
    is distributed like the η of a new sample.
    """
    metric = "sensitivity" if settings.sensitivity else "specificity"
    coverage = getattr(settings, metric)
    # Specificity is the sensitivity of the negated score for the negative class.
    label = 1 if settings.sensitivity else 0
    sign = 1 if settings.sensitivity else -1

    updated_outcomes: list[Outcome] = []
    diagnostics = []
    for outcome, tasks in iter_task_slices(outcomes):
        if not is_binary(outcome):
            updated_outcomes.append(outcome)
            continue
        scores = sign * out_of_fold[targets[:, tasks.start] == label, tasks.start]
        threshold = sign * compute_conformal_threshold(scores, coverage)
        if not settings.sensitivity:
            # A score at the threshold is predicted positive, and all scores of a constant model are tied there.
            threshold = math.nextafter(threshold, math.inf)
        outcome = outcome.with_threshold(threshold, f"a {metric} of {100 * coverage:g}%")
        updated_outcomes.append(outcome)
        diagnostics.append(make_info("decision_threshold", outcome.describe_threshold(), outcome=outcome.name))
        n_scores = len(scores)
        if _compute_conformal_rank(n_scores, coverage) < 1:
            message = (
                f"{n_scores} samples of one class of {outcome.name!r} can guarantee a {metric} of only "
                f"{n_scores / (n_scores + 1):.0%}; got {metric}={coverage:g}."
            )
            diagnostics.append(make_warning("too_few_threshold_samples", message, outcome=outcome.name, count=n_scores))
    return updated_outcomes, diagnostics


def compute_conformal_threshold(scores: FloatArray, coverage: float) -> float:
    """Return a threshold that a new, exchangeable score reaches with a probability of at least `coverage`.

    If there are too few `scores` for that guarantee, the result is their minimum.
    """
    rank = _compute_conformal_rank(len(scores), coverage)
    return float(np.sort(scores)[np.clip(rank - 1, 0, len(scores) - 1)])


def _compute_conformal_rank(n_scores: int, coverage: float) -> int:
    """Return the one-based rank of the threshold among the scores, which is 0 if there are too few."""
    return int((1 - coverage) * (n_scores + 1) + 1e-9)
