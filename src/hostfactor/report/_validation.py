"""The report of an external validation."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hostfactor import __version__
from hostfactor._errors import InputError
from hostfactor._evaluation import Metrics, get_primary_metric, verdict
from hostfactor._evaluation.preservation import MIN_PRESERVED_FRACTION, PRESERVATION_MAX_Q, PRESERVATION_VERDICTS
from hostfactor._formatting import format_count, format_metric, join_words
from hostfactor._outcomes import CategoricalOutcome, OrdinalOutcome, Outcome
from hostfactor.interpretation import Networks
from hostfactor.plotting._accuracy_charts import build_subgroup_chart
from hostfactor.plotting._arguments import name_model
from hostfactor.plotting._names import NamedModel
from hostfactor.report._drivers import DRIVERS_CAPTION
from hostfactor.report._outcomes import get_presenter
from hostfactor.report._page import Alert, BulletList, Element, ListItem, Page, Section, Table
from hostfactor.report._prediction_sections import build_subgroup_table, join_estimates_and_labels
from hostfactor.report._sample_section import build_sample_table
from hostfactor.report._signatures import build_signature_section
from hostfactor.report._summary import describe_primary_metric, format_bounded_metric

if TYPE_CHECKING:
    from hostfactor._evaluation.external import ExternalValidation

# The summary lists at most this many networks, of those with at least this fraction of a prediction's variance.
MAX_LISTED_NETWORKS = 3
MIN_LISTED_FRACTION = 0.05


def validation_report(validation: ExternalValidation, networks: Networks | None = None) -> Page:
    """Create the report of an external validation.

    Parameters
    ----------
    validation : object
        The result of `validate`.
    networks : Networks, optional
        The result of `find_networks` for the validated model. By default, it is called with the bundled gene sets.

    Returns
    -------
    Page
        It has the same `save`, `figure`, `charts` and `tables` as a `Report`.
    """
    if not hasattr(validation, "cohort_models"):
        raise InputError(
            f"validation must be a result of validate; got {type(validation).__name__}. Pass a result of "
            "cross_validate to make_report."
        )
    named = name_model(validation.model, networks)
    model = named.model
    preservation = build_preservation_table(validation, named.networks)
    case_counts = count_cases(validation)
    sections = [
        _build_summary_section(validation, preservation, case_counts),
        _build_accuracy_section(validation, case_counts),
    ]
    signature_section = build_signature_section(validation.metrics)
    if signature_section is not None:
        sections.append(signature_section)
    sections.append(_build_samples_section(validation, named))
    if len(preservation):
        sections.append(_build_preservation_section(preservation, len(model.outcomes)))
    notices = BulletList([ListItem(message) for message in validation.notices])
    sections.append(Section("Notices", [notices], id="notices"))
    sections.append(_build_methods_section(validation))
    title = f"Validation in {join_words(validation.cohort_models)}"
    return Page(model, title, sections, sample_noun="training samples")


def build_preservation_table(validation: ExternalValidation, networks: Networks) -> pd.DataFrame:
    """Add to `validation.networks` each network's name, and its largest fraction of any prediction's variance."""
    preservation = validation.networks
    max_fractions = np.max(list(validation.model.outcome_variance_fractions.values()), axis=0)[:-1]
    descriptions = networks.summary[["name"]].assign(share=max_fractions)
    descriptions = descriptions.reindex(preservation.index.get_level_values("factor"))
    return descriptions.set_axis(preservation.index).join(preservation)


def count_cases(validation: ExternalValidation) -> dict[str, pd.DataFrame]:
    """Count, for each outcome with classes, the samples that were found and missed per cohort and class."""
    counts = {}
    for outcome, column in validation.evaluated_outcomes:
        if not isinstance(outcome, CategoricalOutcome | OrdinalOutcome):
            continue
        labels = np.array(list(map(str, column.values)), object)
        predicted_labels = validation.predictions[outcome.name].astype(str).to_numpy()
        rows = []
        for cohort_name in validation.metrics[outcome.name]["cohorts"]:
            is_in_cohort = column.observed_mask & (validation.predictions["cohort"].to_numpy() == cohort_name)
            for label in map(str, outcome.classes):
                is_case = labels[is_in_cohort] == label
                is_predicted = predicted_labels[is_in_cohort] == label
                masks = [is_case, is_case & is_predicted, is_case & ~is_predicted, ~is_case & is_predicted]
                rows.append([cohort_name, label, *(int(mask.sum()) for mask in masks)])
        counts[outcome.name] = pd.DataFrame(
            rows, columns=["cohort", "class", "samples", "found", "missed", "false calls"]
        )
    return counts


def describe_cases(counts: pd.DataFrame, cohort_name: str) -> str:
    """State how many samples of each class were found in one cohort. `counts` is a table of `count_cases`."""
    rows = counts[(counts["cohort"] == cohort_name) & (counts["samples"] > 0)].to_dict("records")
    listing = join_words(
        f"{row['found']:,} of {row['samples']:,} {row['class']} ({row['missed']:,} missed)" for row in rows
    )
    return f"It found {listing}."


def _build_case_table(outcome: Outcome, counts: pd.DataFrame) -> Table:
    caption = "At the model's own threshold. A false call is a sample of another class that was predicted as this one."
    return Table(f"Found and missed: {outcome.name}", counts, caption)


def describe_preservation(cohort_preservation: pd.DataFrame) -> str:
    """State how many networks have each verdict in one cohort."""
    counts = cohort_preservation["verdict"].value_counts()
    n_preserved, n_weaker, n_lost, n_untested = (counts.get(name, 0) for name in PRESERVATION_VERDICTS)
    clauses = [f"{n_preserved} {'is' if n_preserved == 1 else 'are'} preserved"]
    for description, count in {"weaker": n_weaker, "lost": n_lost, "without enough genes": n_untested}.items():
        if count:
            clauses.append(f"{count} {'is' if count == 1 else 'are'} {description}")
    return f"Of {format_count(len(cohort_preservation), 'network')}, {join_words(clauses)}."


def _build_summary_section(
    validation: ExternalValidation, preservation: pd.DataFrame, case_counts: dict[str, pd.DataFrame]
) -> Section:
    subsections = []
    for outcome, _ in validation.evaluated_outcomes:
        subject = get_presenter(outcome).title
        factor_fractions = validation.model.outcome_variance_fractions[outcome.name][:-1]
        for cohort_name, metrics in validation.metrics[outcome.name]["cohorts"].items():
            elements: list[Element] = [_describe_metrics(outcome, metrics)]
            if outcome.name in case_counts:
                elements.append(describe_cases(case_counts[outcome.name], cohort_name))
            if len(preservation):
                elements += _summarize_preservation(preservation.loc[cohort_name].assign(share=factor_fractions))
            if metrics["alignment"]:
                text = (
                    f"The model was aligned, {metrics['alignment']}. Predicted classes and probabilities depend on "
                    "that assumption, but the ranking of the samples hardly does."
                )
                elements.append(Alert(text))
            title = f"In {cohort_name}, {subject} {verdict.format_external_claim(outcome, metrics)}"
            subsections.append(Section(title, elements))
    return Section("Summary", subsections, id="summary")


def _summarize_preservation(cohort_preservation: pd.DataFrame) -> list[Element]:
    """Count the verdicts in one cohort, and list those of the networks that contribute most to the prediction."""
    contributors = cohort_preservation[cohort_preservation["share"] >= MIN_LISTED_FRACTION]
    items = [
        ListItem(
            f"({network['share']:.0%} of it): {network['verdict']}.",
            label=f"Network {_get_network_number(factor_name)}, {network['name']}",
            target="preservation",
        )
        for factor_name, network in contributors.nlargest(MAX_LISTED_NETWORKS, "share").iterrows()
    ]
    text = describe_preservation(cohort_preservation)
    if items:
        text += " Those that carry most of the prediction:"
    return [text, BulletList(items)]


def _describe_metrics(outcome: Outcome, metrics: Metrics) -> str:
    """Describe the discrimination and the calibration in one cohort."""
    samples = format_count(metrics["n_samples"], "sample")
    if get_primary_metric(outcome).key not in metrics:
        labels = verdict.get_available_metric_labels(outcome, [metrics])
        listing = join_words(f"{label} was {format_metric(metrics, key)}" for key, label in labels.items())
        return f"The outcome does not vary among the {samples}. Their {listing}."

    sentences = [f"In {samples}, {describe_primary_metric(outcome, metrics)}"]
    if "calibration_slope" in metrics:
        lower, upper = metrics["calibration_slope_interval"]
        conclusion = ""
        if upper < 1:
            conclusion = ", so the predictions are too extreme"
        elif lower > 1:
            conclusion = ", so the predictions are not extreme enough"
        sentences.append(
            f"The calibration slope was {format_bounded_metric(metrics, 'calibration_slope')}{conclusion}."
        )
    return " ".join(sentences + verdict.format_gain_over_predictors(outcome, metrics))


def _build_accuracy_section(validation: ExternalValidation, case_counts: dict[str, pd.DataFrame]) -> Section:
    elements: list[Element] = []
    if len(validation.cohort_models) > 1:
        elements.append("A chart that does not name the cohorts pools them.")
    for outcome, column in validation.evaluated_outcomes:
        metrics = validation.metrics[outcome.name]
        metric_table = build_subgroup_table(outcome, "cohort", metrics["cohorts"], "The saved model in each cohort")
        if outcome.name in case_counts:
            elements.append(_build_case_table(outcome, case_counts[outcome.name]))
        if get_primary_metric(outcome).key not in metrics:
            elements.append(metric_table)
            continue
        forest_plot = build_subgroup_chart(outcome.name, outcome.kind, "cohort", metrics["cohorts"])
        if forest_plot is not None and len(metrics["cohorts"]) > 1:
            elements.append(forest_plot)
        held_out = join_estimates_and_labels(validation.predictions, outcome, column)
        elements += get_presenter(outcome).build_accuracy_elements(metrics, metric_table, held_out)
    return Section("Accuracy", elements, id="accuracy")


def _build_samples_section(validation: ExternalValidation, named: NamedModel) -> Section:
    predictions = validation.predictions
    has_several_cohorts = len(validation.cohort_models) > 1
    table = build_sample_table(
        named,
        label_columns={column.name: column for _, column in validation.evaluated_outcomes},
        predictions=predictions,
        cohorts=predictions["cohort"].tolist() if has_several_cohorts else None,
        variables=validation.variables,
        extra_columns={},
        flag_masks={},
        caption=DRIVERS_CAPTION,
    )
    return Section("Samples", [table], id="samples")


def _build_preservation_section(preservation: pd.DataFrame, n_outcomes: int) -> Section:
    frame = preservation.reset_index().sort_values("share", ascending=False, kind="stable")
    frame["name"] = frame["factor"].map(_get_network_number) + ". " + frame["name"]
    column_names = {
        "name": "network",
        "cohort": "cohort",
        "verdict": "verdict",
        "share": "share of prediction" if n_outcomes == 1 else "largest share of a prediction",
        "n_genes": "genes",
        "in_training": "coherence in training",
        "coherence": "coherence here",
        "q": "q",
    }
    frame = frame[list(column_names)].rename(columns=column_names).round(3)
    introduction = (
        "Coherence is the mean correlation between a network's strongest genes, signed by their directions. A "
        f"network holds, or is preserved, if its coherence exceeds that of random genes (q ≤ {PRESERVATION_MAX_Q}) and "
        f"is at least {MIN_PRESERVED_FRACTION:.0%} of its value in training."
    )
    return Section(
        "Networks", [introduction, Table("Networks in each cohort", frame, id="network-table")], id="preservation"
    )


def _get_network_number(factor_name: str) -> str:
    return factor_name.removeprefix("factor_")


def _build_methods_section(validation: ExternalValidation) -> Section:
    model = validation.model
    sentences = [
        f"A hostfactor model that had been fitted to {model.fit_record.n_samples:,} samples was applied, without "
        f"refitting, to {join_words(validation.cohort_models)}, with hostfactor {__version__}."
    ]
    for cohort_name, cohort_model in validation.cohort_models.items():
        alignment = cohort_model.alignment
        if cohort_model is not model and alignment is not None:
            sentences.append(
                f"In {cohort_name}, each gene was centered and scaled to the training data, {alignment.assumption}; "
                f"the genes measured there recover {alignment.recovered_fraction:.0%} of the signature's variance."
            )
    sentences.append(
        "Intervals are score intervals for proportions, from the profile likelihood for the calibration slope, and "
        "otherwise from a bootstrap."
    )
    return Section("Methods", [" ".join(sentences)], id="methods")
