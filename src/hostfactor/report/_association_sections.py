"""The report's section on the association tests, and the sentences about them that the summaries share."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray
from hostfactor._associations.results import ContrastTests, OutcomeAssociations
from hostfactor._formatting import format_count, format_q_value, join_words
from hostfactor._plotting.chart import Chart
from hostfactor.plotting._association_charts import (
    FALSE_DISCOVERY_CLAUSE,
    build_cell_effect_chart,
    build_network_effect_chart,
    select_estimates,
)
from hostfactor.report._data import ReportData
from hostfactor.report._page import Element, Section, Table

# The limits of an outcome's number of forest plots, and of its table of genes.
MAX_PLOTTED_CONTRASTS = 3
MAX_GENE_ROWS = 100


def describe_test_result(data: ReportData, result: OutcomeAssociations) -> str:
    """State how many networks and genes are associated with an outcome."""
    if np.isnan(result.genes.p).all():
        return (
            f"Nothing could be tested against {result.name}: too few samples or subjects differ in it, after "
            "adjustment for the other variables."
        )
    counts = [(result.genes, data.feature_noun)]
    if data.model.n_factors:
        counts.insert(0, (result.networks, "network"))
    phrases = []
    for tests, noun in counts:
        n_significant = int(tests.is_significant.any(axis=0).sum())
        quantity = f"{n_significant:,}" if n_significant else "none"
        phrases.append(f"{quantity} of {format_count(tests.q.shape[1], noun)}")
    return f"Associated with {result.name}, {FALSE_DISCOVERY_CLAUSE}: {' and '.join(phrases)}."


def describe_network_test(result: OutcomeAssociations, factor: int) -> str:
    """Describe a network's best contrast, as the predicate of a sentence. Only one that passes has a direction."""
    tests = result.networks
    if np.isnan(tests.q[:, factor]).all():
        return f"could not be tested against {result.name}"
    contrast = int(tests.find_best_contrasts()[factor])
    q_value = format_q_value(tests.q[contrast, factor])
    if not tests.is_significant[contrast, factor]:
        return f"is not significantly associated with {result.name} ({q_value})"
    effect = tests.effect[contrast, factor]
    # A difference is rounded to the second significant digit of its margin of error.
    n_decimals = max(1 - math.floor(math.log10(tests.upper[contrast, factor] - effect or 1)), 0)
    spec = ".3g" if result.is_survival else f"+.{n_decimals}f"

    def format_effect(source: ContrastTests) -> str:
        limits = np.array([source.effect, source.lower, source.upper])[:, contrast, factor]
        estimate, lower, upper = np.exp(limits) if result.is_survival else limits
        return f"{estimate:{spec}}, 95% CI {lower:{spec}} to {upper:{spec}}"

    details = [f"{'hazard ratio' if result.is_survival else 'effect'} {format_effect(tests)}, {q_value}"]
    adjusted = result.adjusted_networks
    if adjusted is not None and not np.isnan(adjusted.q[contrast, factor]):
        details.append(f"adjusted for cell composition {format_effect(adjusted)}")
    return f"is {result.describe_direction(contrast, effect)} ({'; '.join(details)})"


def describe_test_design(result: OutcomeAssociations) -> str:
    """Describe the model in which each feature was tested."""
    samples = format_count(result.n_samples, "sample")
    has_repeats = result.n_subjects < result.n_samples
    if has_repeats:
        samples += (
            f" of {format_count(result.n_subjects, 'inferred subject' if result.are_subjects_inferred else 'subject')}"
        )
    adjustments = list(result.adjustments)
    has_random_intercept = has_repeats and not (result.is_survival or result.are_subjects_inferred)
    if result.is_survival:
        model = "a Cox model stratified by cohort" if result.n_cohorts > 1 else "a Cox model"
    else:
        model = "a linear mixed model with a random intercept per subject" if has_random_intercept else "a linear model"
        adjustments += ["cohort"] if result.n_cohorts > 1 else []
    if has_repeats and not has_random_intercept:
        model += " with cluster-robust variances"
    adjustment_clause = f", adjusted for {join_words(adjustments)}" if adjustments else ""
    return f"Each feature was tested against {result.name} in {samples}, by {model}{adjustment_clause}."


def describe_test_methods(data: ReportData) -> list[str]:
    """Write the sentences of the methods paragraph."""
    results = list(data.associations_by_outcome.values())
    if not results:
        return []
    sentences = list(map(describe_test_design, results))
    if not all(result.is_survival for result in results):
        sentences.append(f"In linear models, the variances of {data.feature_noun}s were moderated by empirical Bayes.")
    sentences.append("P-values were corrected by the Benjamini-Hochberg method over an outcome's contrasts.")
    if data.model.n_factors:
        sentences.append(
            f"A network's q-value was raised to the smallest among its {data.feature_noun}s with a consistent "
            "direction, which keeps the test valid in the samples that the networks were fitted to."
        )
    if any(result.adjusted_genes is not None for result in results):
        sentences.append(
            "The tests were repeated with the scores of the blood cell types, from marker genes, as further covariates."
        )
    return sentences


def build_associations_section(data: ReportData) -> Section | None:
    """Present the tests of the networks, cell types and genes against each outcome."""
    elements: list[Element] = []
    for result in data.associations_by_outcome.values():
        elements.append(f"{describe_test_result(data, result)} {describe_test_design(result)}")
        if np.isnan(result.genes.p).all():
            continue
        first_charts, *other_charts = (
            _build_charts(data, result, contrast) for contrast in _select_plotted_contrasts(result)
        )
        elements += first_charts
        if other_charts:
            charts = [chart for contrast_charts in other_charts for chart in contrast_charts]
            elements.append(Section(f"Other contrasts of {result.name}", charts, is_collapsed=True))
        elements.append(
            Section(f"Tables of the tests against {result.name}", _build_tables(data, result), is_collapsed=True)
        )
    return Section("Associations", elements, id="associations") if elements else None


def _select_plotted_contrasts(result: OutcomeAssociations) -> list[int]:
    """Select the contrasts in which the most genes pass, in descending order of that number."""
    counts = result.genes.is_significant.sum(axis=1)
    return np.argsort(-counts, kind="stable")[:MAX_PLOTTED_CONTRASTS].tolist()


def _build_charts(data: ReportData, result: OutcomeAssociations, contrast: int) -> list[Chart]:
    assert data.associations is not None
    charts = [
        build_network_effect_chart(data, result, contrast),
        build_cell_effect_chart(data.associations.cell_types, result, contrast),
    ]
    return [chart for chart in charts if chart is not None]


def _build_tables(data: ReportData, result: OutcomeAssociations) -> list[Table]:
    """Tabulate the best contrast of every network, and of the genes with the smallest q-values."""
    tables = []
    if data.model.n_factors:
        title = f"All {'hazard ratios' if result.is_survival else 'effects'}: {result.name}"
        frame = _tabulate_best_contrasts(
            result, "network", data.network_labels, result.networks, result.adjusted_networks
        )
        tables.append(
            Table(
                title,
                frame,
                "Each network's most significant contrast, with its 95% CI. associations.tsv has every contrast.",
            )
        )
    noun = data.feature_noun
    frame = _tabulate_best_contrasts(result, noun, data.networks.symbols, result.genes, result.adjusted_genes)
    unit = "per standard deviation" if result.is_survival else "on the log scale of the values"
    caption = f"Effects are {unit}. Shown are the {len(frame)} most significant; gene_associations.tsv has all."
    tables.append(Table(f"The most associated {noun}s: {result.name}", frame, caption))
    return tables


def _tabulate_best_contrasts(
    result: OutcomeAssociations, noun: str, labels: Sequence[str], tests: ContrastTests, adjusted: ContrastTests | None
) -> pd.DataFrame:
    features = tests.rank_features()
    if noun != "network":
        features = features[:MAX_GENE_ROWS]
    index = (tests.find_best_contrasts()[features], features)
    effect_name = "hazard ratio" if result.is_survival else "effect"
    estimates, intervals = select_estimates(result, tests, index)
    columns: dict[str, object] = {noun: [labels[feature] for feature in features]}
    if len(result.contrasts) > 1:
        columns["contrast"] = [result.contrasts[contrast] for contrast in index[0]]
    columns |= {
        effect_name: _round_significant(estimates, 3),
        "lower": _round_significant(intervals[:, 0], 3),
        "upper": _round_significant(intervals[:, 1], 3),
        "q": _round_significant(tests.q[index], 2),
    }
    if adjusted is not None:
        adjusted_estimates, _ = select_estimates(result, adjusted, index)
        columns[f"{effect_name}, cell-adjusted"] = _round_significant(adjusted_estimates, 3)
        columns["q, cell-adjusted"] = _round_significant(adjusted.q[index], 2)
    return pd.DataFrame(columns)


def _round_significant(values: FloatArray, n_digits: int) -> list[float]:
    return [float(f"{value:.{n_digits}g}") for value in values]
