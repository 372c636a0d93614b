"""The conclusions that one outcome's metrics support, as sentences for the terminal summary and the report."""

from collections.abc import Iterable
from typing import NamedTuple

from hostfactor._evaluation import SENSITIVITY_KEY, Metrics, get_evaluator, get_metric_labels, get_primary_metric
from hostfactor._formatting import format_count, format_metric, join_words
from hostfactor._outcomes import Outcome

SIGNIFICANCE_LEVEL = 0.05
# The repr of a validation has this many metrics of each outcome, of which the first is the primary one.
N_REPR_METRICS = 2


class BaselineLabel(NamedTuple):
    """How a baseline model is named and explained to the reader."""

    name: str
    description: str


BASELINES = {
    "elastic_net": BaselineLabel("elastic net", "a regression that picks some of the genes, as glmnet does"),
    "ridge": BaselineLabel("ridge regression", "a regression that gives every gene a little weight"),
    "two_step": BaselineLabel(
        "two-step fit", "networks found without the outcome, and then a regression on their scores"
    ),
}


def grade_prediction(outcome: Outcome, metrics: Metrics) -> str | None:
    """Grade the primary metric, or return None if it is not significant or may be due to a confounder.

    The grade is that of the lowest significant value, overall or within the levels of any confounder.
    """
    if not _is_significant(outcome, metrics) or _find_explanatory_confounders(metrics):
        return None
    primary = get_primary_metric(outcome)
    results = [metrics, *metrics.get("within", {}).values()]
    lowest_value = min(
        result[primary.key]
        for result in results
        if primary.key in result and result[primary.interval_key][0] > primary.chance
    )
    return get_evaluator(outcome).grade_metrics(metrics | {primary.key: lowest_value})


def format_claim(outcome: Outcome, metrics: Metrics) -> str:
    """Format the conclusion of a cross-validation, as the predicate that follows the outcome's name."""
    if grade := grade_prediction(outcome, metrics):
        return f"is predicted {grade}"
    if _is_significant(outcome, metrics):
        confounders = join_words(repr(name) for name in _find_explanatory_confounders(metrics))
        return f"cannot be told apart from {confounders}"
    return "is not predicted clearly better than chance"


def format_external_claim(outcome: Outcome, metrics: Metrics) -> str:
    """Format the conclusion of an external validation, in which the primary metric may be undefined."""
    if get_primary_metric(outcome).key not in metrics:
        return "does not vary enough to be judged"
    return format_claim(outcome, metrics)


def get_available_metric_labels(outcome: Outcome, results: Iterable[Metrics]) -> dict[str, str]:
    """Return the label of each metric that any of `results` has, including those of an external validation."""
    labels = dict(get_metric_labels(outcome))
    available_keys: set[str] = set()
    for metrics in results:
        available_keys |= metrics.keys()
        for key in metrics:
            if key.startswith(SENSITIVITY_KEY) and f"{key}_interval" in metrics:
                class_name = key.partition(":")[2] or metrics["positive"]
                labels[key] = f"sensitivity for {class_name} at {100 * metrics['specificity']:g}% specificity"
    labels["calibration_slope"] = "calibration slope"
    return {key: label for key, label in labels.items() if key in available_keys}


def format_caveats(outcome: Outcome, metrics: Metrics) -> list[str]:
    """Format the sentences that must accompany the primary metric."""
    sentences = []
    if "left_out" in metrics:
        unit = "cohort" if metrics["folds_are_cohorts"] else f"level of {metrics['left_out']!r}"
        sentences.append(f"Each fold was a whole {unit}, left out in turn.")
    for label, details in metrics.get("classes", {}).items():
        if "n_untrained" in details:
            sentences.append(
                f"{format_count(details['n_untrained'], 'sample')} of {label} met a model that had no {label} in "
                f"training, so the AUC of that class {'leaves them out' if 'auc' in details else 'is not in the mean'}."
            )
    if "p_value" in metrics:
        sentences.append(f"A permutation test gives p = {metrics['p_value']:.2g}.")
    sentences += format_gain_over_predictors(outcome, metrics)
    sentences += _format_better_baselines(outcome, metrics)
    sentences += _format_confounders(outcome, metrics)
    return sentences


def format_gain_over_predictors(outcome: Outcome, metrics: Metrics) -> list[str]:
    """State whether the genes improve on the clinical predictors. The list is empty if there are no predictors."""
    clinical_metrics = metrics.get("alone", {}).get("predictors")
    if not clinical_metrics:
        return []
    primary = get_primary_metric(outcome)
    clinical_value = clinical_metrics[primary.key]
    has_gain = _has_significant_gain(outcome, clinical_value, clinical_metrics)
    conclusion = "add to them" if has_gain else "are not shown to add anything"
    return [
        f"With the clinical predictors alone {primary.label} is {clinical_value:.3f}. The genes change that by "
        f"{format_metric(clinical_metrics, 'gain')}, so they {conclusion}."
    ]


def describe_needed_views(outcome: Outcome, metrics: Metrics) -> str:
    """State which views the prediction needs, or return "" if no view was evaluated."""
    metrics_by_view = metrics.get("views")
    if not metrics_by_view:
        return ""
    primary = get_primary_metric(outcome)
    needed = [
        name
        for name, entry in metrics_by_view.items()
        if _has_significant_gain(outcome, entry["without"][primary.key], entry)
    ]
    others = [name for name in metrics_by_view if name not in needed]
    if not others:
        conclusion = f"{join_words(needed)} {'is' if len(needed) == 1 else 'are each'} needed"
    elif needed:
        conclusion = (
            f"{join_words(needed)} {'is' if len(needed) == 1 else 'are'} needed, and leaving out "
            f"{join_words(others, 'or')} is not shown to do harm"
        )
    else:
        conclusion = "no single view is shown to be needed beside the others"
    best_name = max(metrics_by_view, key=lambda name: metrics_by_view[name]["alone"][primary.key])
    best_value = format_metric(metrics_by_view[best_name]["alone"], primary.key)
    return f"To predict {outcome.name}, {conclusion}. Alone, {best_name} does best: {primary.label} is {best_value}."


def format_result_repr(class_name: str, metrics_by_outcome: dict[str, Metrics], attributes: str) -> str:
    """Summarize a validation in a line per outcome, followed by the names of its `attributes`."""
    lines = [class_name]
    for name, metrics in metrics_by_outcome.items():
        keys = [key for key in metrics if f"{key}_interval" in metrics][:N_REPR_METRICS]
        listing = ", ".join(f"{key} {format_metric(metrics, key)}" for key in keys)
        lines.append(f"{name}, in {format_count(metrics['n_samples'], 'sample')}: {listing}")
    return "\n    ".join([*lines, f"attributes: {attributes}"])


def format_view_contribution(outcome: Outcome, view_metrics: Metrics) -> str:
    """State one view's primary metric, and whether the view improves on the other views."""
    key = get_primary_metric(outcome).key
    has_gain = _has_significant_gain(outcome, view_metrics["without"][key], view_metrics)
    conclusion = "so it adds to them" if has_gain else "so it is not shown to add anything"
    return (
        f"{get_metric_labels(outcome)[key]} {view_metrics['alone'][key]:.3f} alone. It changes that of the other views "
        f"by {format_metric(view_metrics, 'gain')}, {conclusion}."
    )


def _format_better_baselines(outcome: Outcome, metrics: Metrics) -> list[str]:
    primary = get_primary_metric(outcome)
    sentences = []
    for name, baseline_metrics in metrics.get("baselines", {}).items():
        value = baseline_metrics[primary.key]
        if round(value, 3) > round(metrics[primary.key], 3):
            relation = "beyond" if value > metrics[primary.interval_key][1] else "though within"
            sentences.append(
                f"The {BASELINES[name].name} did better: {primary.label} was {value:.3f}, {relation} this model's "
                "interval."
            )
    return sentences


def _format_confounders(outcome: Outcome, metrics: Metrics) -> list[str]:
    primary = get_primary_metric(outcome)
    sentences = []
    adjusted_values = []
    for name, stratified in metrics.get("within", {}).items():
        association = f"{name!r} goes with both {outcome.name} and the genes"
        if not stratified["may_explain_it"]:
            if primary.key in stratified:
                adjusted_values.append(f"{format_metric(stratified, primary.key)} within {name!r}")
        elif primary.key in stratified:
            sentences.append(
                f"{association}. Within its levels {primary.label} is {format_metric(stratified, primary.key)}, so "
                "the genes may be telling only that."
            )
        else:
            sentences.append(
                f"{association}, and leaves nothing to compare within its levels. The figure stands only if it merely "
                f"restates {outcome.name}; if so, remove it from the sample metadata."
            )
    if adjusted_values:
        sentences.append(
            f"Allowing for what else goes with {outcome.name} and the genes, {primary.label} is "
            f"{join_words(adjusted_values)}."
        )
    return sentences


def _has_significant_gain(outcome: Outcome, reference_value: float, difference: Metrics) -> bool:
    """Return whether a gain is significant. The part that only raises a reference model to chance does not count."""
    return difference["gain_interval"][0] > max(get_primary_metric(outcome).chance - reference_value, 0)


def _is_significant(outcome: Outcome, metrics: Metrics) -> bool:
    """Return whether the interval excludes chance, and the permutation test, if one was run, rejects it."""
    excludes_chance = get_evaluator(outcome).grade_metrics(metrics) is not None
    return excludes_chance and metrics.get("p_value", 0) <= SIGNIFICANCE_LEVEL


def _find_explanatory_confounders(metrics: Metrics) -> list[str]:
    return [name for name, stratified in metrics.get("within", {}).items() if stratified["may_explain_it"]]
