"""A panel's calculation, from the measured values to a probability and a predicted class."""

import re

import numpy as np

from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.formulas import format_formulas
from hostfactor._outcomes import CategoricalOutcome, OrdinalOutcome, Outcome, SurvivalOutcome
from hostfactor.report._page import CodeBlock, Section

# With more formulas than this, their section is collapsed.
MAX_EXPANDED_FORMULAS = 2

# The semicolons that separate assignments, and the signs that start the terms of the score.
_STEP_SEPARATOR_PATTERN = re.compile(r"; (?![^[]*\])")
_TERM_SEPARATOR_PATTERN = re.compile(r" (?=[+-][\d.e+-]+ \* \()")


def build_formula_section(model: FittedModel) -> Section:
    """Present one formula per task and, with several training cohorts, per cohort."""
    formulas = format_formulas(model)
    suffixes = [f" in {cohort.name}" for cohort in model.cohorts if cohort.views] or [""]
    blocks = []
    for suffix in suffixes:
        for outcome in model.outcomes:
            for task, task_name in enumerate(outcome.task_names):
                *steps, score_step = _STEP_SEPARATOR_PATTERN.split(formulas[task_name + suffix])
                score_step = _TERM_SEPARATOR_PATTERN.sub("\n    ", score_step)
                lines = [*steps, score_step, *_format_prediction_steps(outcome, task)]
                blocks.append(CodeBlock(task_name + suffix, "\n".join(lines)))
    legend = "[GENE] is the value measured for a gene, in the units of the training file. Every gene must be measured."
    return Section("The formula", [legend, *blocks], id="formula", is_collapsed=len(blocks) > MAX_EXPANDED_FORMULAS)


def _format_prediction_steps(outcome: Outcome, task: int) -> list[str]:
    """Write the steps from a task's score to its prediction."""
    offset, scale = outcome.score_scaling
    estimates_at_zero = outcome.predict_estimates(
        np.full((1, len(outcome.task_names)), -offset / scale), np.zeros((1, 1))
    )[0]
    match outcome:
        case CategoricalOutcome():
            return _format_class_steps(outcome, task)
        case OrdinalOutcome():
            cumulative = np.cumsum(estimates_at_zero)[:-1].clip(1e-12, 1 - 1e-12)
            cutpoints = zip(outcome.classes[:-1], np.log(cumulative / (1 - cumulative)), strict=True)
            return [
                f"probability above {label} = 1 / (1 + exp({cutpoint:.6g} - score))" for label, cutpoint in cutpoints
            ]
        case SurvivalOutcome():
            baselines = zip(outcome.horizons, estimates_at_zero[1:], strict=True)
            return [f"probability of no event by {time:g} = {baseline:.6g}^exp(score)" for time, baseline in baselines]
        case _:
            return [f"predicted {outcome.name} = score"]


def _format_class_steps(outcome: CategoricalOutcome, task: int) -> list[str]:
    label = outcome.task_classes[task]
    link = "normal_cdf(score)" if outcome.head == "probit" else "1 / (1 + exp(-score))"
    if outcome.positive_class is None:
        return [
            f"p = {link}",
            f"probability of {label} = p / the sum of p over all classes",
            "call = the class with the highest probability",
        ]
    (other_label,) = (other for other in outcome.classes if other != label)
    threshold = 0.5 if outcome.threshold_probability is None else outcome.threshold_probability
    return [
        f"probability of {label} = {link}",
        f"call = {label} if the probability is at least {threshold:.6g}, else {other_label}",
    ]
