"""The results in words: the report's summary section, and the sentences that other sections and the terminal share."""

import numpy as np

from hostfactor._diagnostics import Severity, get_messages
from hostfactor._evaluation import Metrics, get_primary_metric, verdict
from hostfactor._evaluation.metrics import MAX_CALIBRATION_SLOPE
from hostfactor._formatting import format_count, format_metric, join_words
from hostfactor._model import tables
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.linear_predictor import NONLINEAR_TERM, format_term_name
from hostfactor._model.posterior import MIN_REPLICABILITY
from hostfactor._outcomes import Outcome
from hostfactor.plotting._predictor_charts import select_kernels, select_largest_weights
from hostfactor.report._association_sections import describe_network_test, describe_test_result
from hostfactor.report._data import ReportData, round_percentages
from hostfactor.report._gene_descriptions import N_NAMED_TOP_GENES, describe_network_genes
from hostfactor.report._outcomes import get_presenter
from hostfactor.report._page import Alert, BulletList, Element, ListItem, Section


def build_summary_section(data: ReportData) -> Section:
    """Summarize how well each outcome is predicted, and by which networks."""
    model = data.model
    elements: list[Element] = [_summarize_outcome(data, outcome, tasks) for outcome, tasks in model.outcome_slices]
    if model.n_factors:
        if not model.outcomes:
            elements.append(_summarize_unsupervised_fit(data))
            elements += [_summarize_time(data, name) for name in data.associations_by_outcome]
        elements.append(describe_replication(data))
    elements += [Alert(message) for message in get_messages(model.fit_record.diagnostics, Severity.WARNING)]
    if model.n_factors and data.networks.gene_set_index.terms.empty and len(model.views) == 1:
        text = "No gene set matches these gene names, so networks are named by their top genes. See the notices."
        elements.append(Alert(text))
    return Section("Summary", elements, id="summary")


def _summarize_unsupervised_fit(data: ReportData) -> Section:
    variance = data.model.factors.variance_explained
    items = [
        _build_network_item(data, factor, f"explains {variance[factor]:.0%} of the variance.")
        for factor in data.largest_factors
    ]
    introduction = f"Together they explain {variance.sum():.0%} of the variance. No outcome was given."
    if items:
        introduction += " The main ones are:"
    title = f"{format_count(data.model.n_factors, 'gene network')} found"
    return Section(title, [introduction, BulletList(items), *_build_factor_alerts(data, data.largest_factors)])


def _summarize_time(data: ReportData, time_name: str) -> Section:
    """List the networks that change over time, in a fit without an outcome."""
    factors = data.select_associated_factors(time_name)
    items = [_build_network_item(data, factor, describe_role(data, factor, time_name), time_name) for factor in factors]
    introduction = describe_test_result(data, data.associations_by_outcome[time_name])
    return Section(f"Networks associated with {time_name}", [introduction, BulletList(items)])


def _summarize_outcome(data: ReportData, outcome: Outcome, tasks: slice) -> Section:
    """State the accuracy of one outcome's prediction, and list its components."""
    model = data.model
    metrics = data.metrics.get(outcome.name)
    subject = get_presenter(outcome).title
    elements: list[Element] = []
    if metrics is None:
        title = f"Networks associated with {subject}" if model.n_factors else f"The predictor of {subject}"
        elements.append("Accuracy has not been measured. To estimate it for new samples, run hostfactor cv.")
    else:
        title = f"{subject} {verdict.format_claim(outcome, metrics)}"
        accuracy = (
            f"In cross-validation over {metrics['n_folds']} folds and {metrics['n_samples']:,} samples, "
            f"{describe_primary_metric(outcome, metrics)}"
        )
        elements.append(" ".join([accuracy, *verdict.format_caveats(outcome, metrics)]))
        if needed_views := verdict.describe_needed_views(outcome, metrics):
            elements.append(needed_views)
        if not verdict.grade_prediction(outcome, metrics):
            elements.append(Alert(f"The results below for {outcome.name} may not generalize beyond these samples."))

    if outcome.name in data.associations_by_outcome:
        elements.append(describe_test_result(data, data.associations_by_outcome[outcome.name]))
    factors = data.select_summary_factors(outcome.name)
    linear_items = [
        _build_network_item(data, factor, describe_role(data, factor, outcome.name), outcome.name) for factor in factors
    ]
    linear_items += _build_remainder_items(data, outcome, tasks, factors)
    additive_items = _build_additive_items(data, outcome, tasks)
    has_direct_weights = model.linear_predictor.feature_weights[tasks].any()
    if linear_items and has_direct_weights and not model.is_panel and not additive_items:
        elements.append(
            f"The prediction is a weighted sum of {data.feature_noun}s. Projected on the networks, its variance "
            "divides as follows."
        )
    elements.append(BulletList(linear_items + additive_items + _build_view_items(model, tasks)))
    return Section(title, [*elements, *_build_factor_alerts(data, factors)])


def _build_factor_alerts(data: ReportData, factors: list[int]) -> list[Alert]:
    return [Alert(data.factor_warnings[factor]) for factor in factors if factor in data.factor_warnings]


def describe_role(data: ReportData, factor: int, outcome_name: str) -> str:
    """Describe a network's test and its part in the prediction, as a sentence without its subject "It"."""
    predicates = []
    if outcome_name in data.associations_by_outcome:
        predicates.append(describe_network_test(data.associations_by_outcome[outcome_name], factor))
    if outcome_name in data.prediction_fractions:
        percentage = data.prediction_percentages[outcome_name][factor]
        predicates.append(
            f"carries {percentage}% of the prediction" if percentage else "carries less than 1% of the prediction"
        )
    return f"{'. It '.join(predicates)}."


def _build_network_item(data: ReportData, factor: int, role: str, outcome_name: str = "") -> ListItem:
    name = data.network_records[factor]["name"]
    details = describe_size_and_replicability(data, factor)
    return ListItem(
        f"{details[0].upper()}{details[1:]}. It {role} {describe_network_genes(data, factor, outcome_name)}",
        label=f"Network {factor + 1}: {name}.",
        target=data.model.factors.names[factor],
    )


def _build_remainder_items(
    data: ReportData, outcome: Outcome, tasks: slice, listed_factors: list[int]
) -> list[ListItem]:
    """Describe the part of the linear predictor that the listed factors do not account for."""
    model = data.model
    percentages = data.prediction_percentages[outcome.name]
    max_weights = np.abs(model.linear_predictor.feature_weights[tasks]).max(axis=0)
    top_symbols = [data.networks.symbols[gene] for gene in select_largest_weights(max_weights, N_NAMED_TOP_GENES)]
    top_genes_clause = f", led by {join_words(top_symbols)}" if top_symbols else ""
    if model.is_panel:
        quantity = f"{percentages['direct']}% of the" if model.additive_variance_fractions else "the whole"
        text = f"carries {quantity} prediction{top_genes_clause}."
        return [ListItem(text, label=f"The {data.feature_noun} panel", target="predictor")]

    items = []
    if percentages["other"]:
        label = "The other networks" if listed_factors else "Networks"
        items.append(ListItem(f"carry {percentages['other']}% of the prediction.", label=label, target="predictor"))
    if percentages["direct"]:
        text = f"add {percentages['direct']}%{top_genes_clause}."
        items.append(ListItem(text, label=f"Direct {data.feature_noun}s", target="predictor"))
    return items


def _build_additive_items(data: ReportData, outcome: Outcome, tasks: slice) -> list[ListItem]:
    """Describe the contributions of the clinical predictors and of the nonlinear term."""
    model = data.model
    percentages = data.prediction_percentages[outcome.name]
    items = []
    if model.clinical:
        parts = {predictor.name: percentages[format_term_name(predictor)] for predictor in model.predictors}
        listing = join_words(f"{name} {parts[name]}%" for name in sorted(parts, key=lambda name: -parts[name]))
        text = f"carry {sum(parts.values())}% of the prediction: {listing}."
        items.append(ListItem(text, label="Clinical predictors", target="predictor"))

    factors = sorted({factor for kernel in select_kernels(model, tasks) for factor in kernel.factor_indices.tolist()})
    if factors:
        if model.is_panel:
            inputs = f"{format_count(len(factors), 'network')} from the panel's genes"
        else:
            inputs = join_words(f"network {factor + 1}" for factor in factors)
        text = f"carries {percentages[NONLINEAR_TERM]}% of the prediction. Its inputs are {inputs}."
        items.append(ListItem(text, label="The nonlinear term", target="predictor"))
    return items


def _build_view_items(model: FittedModel, tasks: slice) -> list[ListItem]:
    """Describe how the linear predictor divides among several views."""
    fractions = tables.build_view_fraction_table(model).iloc[tasks].mean()
    if len(model.views) == 1 or not fractions.any():
        return []
    fractions = fractions.sort_values(ascending=False, kind="stable")
    percentages = zip(fractions.index, round_percentages(fractions.tolist()), strict=True)
    listing = join_words(f"{name} {percentage}%" for name, percentage in percentages if percentage)
    return [ListItem(f"carry these shares of the weighted sum: {listing}.", label="The views", target="views")]


def describe_primary_metric(outcome: Outcome, metrics: Metrics) -> str:
    """Complete a sentence with the primary metric and its interval, followed by the details for the outcome's type."""
    metric = get_primary_metric(outcome)
    value = format_metric(metrics, metric.key).replace("(", "(95% CI ")
    return f"{metric.label} was {value}{get_presenter(outcome).describe_accuracy(metrics)}"


def format_bounded_metric(metrics: Metrics, key: str) -> str:
    """Format a metric with its interval. A calibration slope at the limit of its search is shown as a bound."""
    if key != "calibration_slope":
        return format_metric(metrics, key)
    estimate, lower, upper = (format_slope(slope) for slope in (metrics[key], *metrics[f"{key}_interval"]))
    return f"{estimate} ({lower} to {upper})"


def format_slope(slope: float) -> str:
    if abs(slope) < 0.999 * MAX_CALIBRATION_SLOPE:
        return f"{slope:.3g}"
    return f"over {MAX_CALIBRATION_SLOPE:g}" if slope > 0 else f"under -{MAX_CALIBRATION_SLOPE:g}"


def describe_feature_count(model: FittedModel) -> str:
    """State the number of modeled genes, or of features and views."""
    n_features = len(model.modeled_genes)
    if len(model.views) == 1:
        return f"{n_features:,} genes"
    return f"{n_features:,} features of {len(model.views)} views"


def describe_views(data: ReportData) -> dict[str, str]:
    """State each view's numbers of features and networks, and its explained variance, if there are several views."""
    model = data.model
    if len(model.views) == 1:
        return {}
    is_active = model.view_variance > 0
    is_private = is_active.sum(axis=1) == 1
    descriptions = {}
    for index, view in enumerate(model.views):
        features = format_count(len(view.selected_indices), "feature")
        networks = format_count(int(is_active[:, index].sum()), "network")
        n_private = np.sum(is_active[:, index] & is_private)
        descriptions[view.name] = (
            f"{features}, in {networks} of which {n_private} in no other view; "
            f"{model.view_variance[:, index].sum():.0%} of its variance explained."
        )
    return descriptions


def describe_replication(data: ReportData) -> str:
    """State how many networks replicated in split-half fits."""
    factors = data.model.factors
    if np.isnan(factors.replicability).all():
        return "The replicability of the networks was not measured."
    n_replicated = np.sum(factors.replicability >= MIN_REPLICABILITY)
    n_known = sum(atlas_id is not None for atlas_id in data.model.atlas_ids)
    networks = format_count(data.model.n_factors, "network")
    sentence = f"{n_replicated} of the {networks} replicated in separate fits to two halves of the subjects."
    if n_known:
        sentence += f" Those fits do not use the atlas, which supplied {n_known} of the networks."
    return sentence


def describe_size_and_replicability(data: ReportData, factor: int) -> str:
    """State a network's size and replicability, as in "98 genes, replicability 0.93"."""
    model = data.model
    network = data.network_records[factor]
    phrases = ["broad" if network["broad"] else format_count(network["n_up"] + network["n_down"], data.feature_noun)]
    genes = data.genes_by_factor[factor]
    if not network["broad"] and not genes["member"].all():
        phrases.append(f"broad in {join_words(dict.fromkeys(genes['view'][~genes['member']]))}")
    if model.traces and model.traces.has_chain_disagreement[factor]:
        phrases.append("chains differ")
    if not np.isnan(network["replicability"]):
        label = "did not replicate:" if data.networks.fails_to_replicate[factor] else "replicability"
        # Rounding down keeps a value that is under the threshold from being printed as the threshold.
        phrases.append(f"{label} {np.floor(100 * network['replicability']) / 100:.2f}")
    return ", ".join(phrases)
