"""The report's sections on networks: one card per network, time courses, and an overview of all networks."""

import re
from dataclasses import replace

import numpy as np

from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._formatting import format_count, join_words
from hostfactor._model.posterior import MIN_REPLICABILITY
from hostfactor._plotting.chart import PALETTE, Chart
from hostfactor.interpretation._names import has_lost_atlas_name
from hostfactor.plotting._association_charts import build_link_chart
from hostfactor.plotting._names import NOT_REPLICATED_MARKER, select_top_genes
from hostfactor.plotting._network_charts import build_loading_matrix_chart, build_top_genes_chart, build_variance_chart
from hostfactor.plotting._score_charts import ScoredFactor, build_factor_chart, list_classes
from hostfactor.plotting._time_charts import build_time_course_chart, tabulate_visits
from hostfactor.report._association_sections import describe_network_test
from hostfactor.report._data import GROUP_COLUMN_NAME, ReportData
from hostfactor.report._gene_descriptions import N_NAMED_TOP_GENES, describe_gene_trend, list_top_symbols
from hostfactor.report._page import Alert, BulletList, Element, ListItem, Section, Table
from hostfactor.report._summary import describe_size_and_replicability

# The limits of a network's card. The limit on points over all cards bounds the size of the page.
MAX_CARD_OUTCOMES = 3
MAX_CARD_GENE_BARS = 8
MAX_POINTS_PER_CHART = 600
MAX_TOTAL_POINTS = 60_000

# A time course needs this many distinct times.
MIN_TIME_POINTS = 3
_TIME_COLUMN_PATTERN = re.compile(
    r"time|hours?|days?|weeks?|months?|visit|minutes?|gestation|^(hr?s?|min|[hd]pi)$", re.IGNORECASE
)


def build_networks_section(data: ReportData) -> Section | None:
    """Present a card for each network. The cards of all but the leading networks are collapsed."""
    model = data.model
    if not model.n_factors:
        return None
    introduction = (
        "A network is a group of co-expressed genes. Samples with a higher score express more of its up genes and less "
        "of its down genes, if the other scores are equal. Networks are numbered by the variance that they explain, "
        "and may be correlated. A broad network has small loadings on many genes, so its strongest genes are listed "
        "in place of members. Replicability, from 0 to 1, is the correlation of a network's loadings with those from "
        f"two halves of the subjects. {NOT_REPLICATED_MARKER} marks networks below {MIN_REPLICABILITY}, which may be "
        "specific to these samples."
    )
    if any(model.atlas_ids):
        introduction += (
            " The halves are fitted without the atlas, so in a small study its networks have low values too. They are "
            "not marked, because they were learned from other samples. The names of the blood atlas's networks are "
            "model-labelled from their marker genes."
        )
    if model.outcomes:
        introduction += (
            " The scores are those of the training samples, so their association with an outcome may be optimistic."
        )
    elements: list[Element] = [introduction]
    elements += [_build_card(data, factor) for factor in data.leading_factors]
    other_factors = _list_other_factors(data)
    for fails_to_replicate, html_id in ((False, "other-networks"), (True, "unreplicated-networks")):
        cards = [
            _build_card(data, factor)
            for factor in other_factors
            if data.networks.fails_to_replicate[factor] == fails_to_replicate
        ]
        if cards:
            title = format_count(len(cards), "other network") + (
                " that did not replicate" if fails_to_replicate else ""
            )
            elements.append(Section(title, cards, id=html_id, is_collapsed=True))
    return Section("Networks", elements, id="networks")


def _list_other_factors(data: ReportData) -> list[int]:
    return [factor for factor in range(data.model.n_factors) if factor not in data.leading_factors]


def _build_card(data: ReportData, factor: int) -> Section:
    """Present one network: its two directions, its scores, its enriched terms and its genes."""
    factors = data.model.factors
    genes = data.genes_by_factor[factor]
    terms = data.terms_by_factor[factor]

    elements: list[Element] = []
    if factor in data.factor_warnings:
        elements.append(Alert(data.factor_warnings[factor]))
    network = data.network_records[factor]
    if has_lost_atlas_name(network):
        elements.append(
            f"Its prior was the atlas network “{network['atlas_name']}”. It does not have that name, because none of "
            "that network's markers is among its top genes."
        )
    for result in data.associations_by_outcome.values():
        elements.append(f"Its score {describe_network_test(result, factor)}.")
    elements.append(
        BulletList(
            [_describe_direction(data, factor, direction) for direction in ("up", "down")]
            + _describe_views(data, factor)
        )
    )
    elements += _build_score_charts(data, factor)
    if len(genes):
        elements.append(build_top_genes_chart(data, factor, MAX_CARD_GENE_BARS))
    if len(terms):
        elements.append(_build_term_table(factor, terms))
    elif len(data.networks.gene_set_index.terms):
        elements.append("No gene set is enriched in this network.")
    if len(genes):
        elements.append(_build_gene_table(factor, genes))

    subtitle_parts = [
        describe_size_and_replicability(data, factor),
        f"{factors.variance_explained[factor]:.1%} of the variance",
    ]
    for outcome_name, fractions in data.prediction_fractions.items():
        if fractions[factor] > 0.01:
            percentage = data.prediction_percentages[outcome_name].get(factor, round(100 * fractions[factor]))
            subtitle_parts.append(f"{percentage}% of the prediction of {outcome_name}")
    return Section(
        data.network_labels[factor],
        elements,
        id=factors.names[factor],
        subtitle=" · ".join(subtitle_parts),
        is_collapsed=factor not in data.leading_factors,
    )


def _describe_direction(data: ReportData, factor: int, direction: str) -> ListItem:
    """Describe the up or down genes of a network: their number, best term, and trend with each outcome."""
    network = data.network_records[factor]
    n_genes = int(np.sum(data.genes_by_factor[factor]["direction"] == direction))
    if n_genes:
        quantity = format_count(n_genes, data.feature_noun)
        if network["broad"] or not data.genes_by_factor[factor]["member"].all():
            quantity += " among its strongest"
        top_symbols = join_words(list_top_symbols(data, factor, direction))
        sentences = [f"{quantity}, led by {top_symbols}." if n_genes > 1 else f"{quantity}, {top_symbols}."]
    else:
        sentences = [f"no {data.feature_noun}s."]

    best_term = network[f"{direction}_term"]
    if isinstance(best_term, str):
        sentences.append(f"Best-matching term: {best_term}.")
    if n_genes:
        subject = "its values" if n_genes == 1 else f"these {data.feature_noun}s"
        for outcome_name in data.associations_by_outcome:
            trend = describe_gene_trend(data, factor, outcome_name, direction)
            if len(data.associations_by_outcome) > 1:
                sentences.append(f"For {outcome_name}, {subject} {trend}.")
            else:
                sentences.append(f"{subject.capitalize()} {trend}.")
    return ListItem(" ".join(sentences), label=f"{direction.capitalize()}:")


def _describe_views(data: ReportData, factor: int) -> list[ListItem]:
    """Name a network's top features in each of several views, from the view of which it explains the most."""
    model = data.model
    if len(model.views) == 1:
        return []
    genes = data.genes_by_factor[factor]
    items = []
    for index in np.argsort(-model.view_variance[factor], kind="stable"):
        view = model.views[index]
        symbols = select_top_genes(genes[genes["view"] == view.name], N_NAMED_TOP_GENES)["symbol"]
        if len(symbols):
            listing = join_words(symbol.removeprefix(model.get_gene_prefix(view)) for symbol in symbols)
            text = f"{model.view_variance[factor, index]:.1%} of its variance, led by {listing}."
            items.append(ListItem(text, label=f"In {view.name}:"))
    return items


def _build_score_charts(data: ReportData, factor: int) -> list[Chart]:
    """Plot a network's scores against its most associated outcomes or else as a histogram, and by cohort."""
    outcome_names = sorted(data.outcome_r2, key=lambda name: -data.outcome_r2[name][factor])[:MAX_CARD_OUTCOMES]
    columns = [data.observed_outcomes[name] for name in outcome_names]
    samples = ScoredFactor(factor, data.scores[:, factor], data.samples.ids)
    has_cohorts = data.samples.cohorts is not None
    n_charts = data.model.n_factors * max(len(columns) + has_cohorts, 1)
    max_points = min(MAX_POINTS_PER_CHART, MAX_TOTAL_POINTS // n_charts)
    charts = [build_factor_chart(samples, column, max_points=max_points) for column in columns]
    charts = charts or [build_factor_chart(samples, None)]
    if data.samples.cohorts is not None and "cohort" not in outcome_names:
        cohorts = MetadataColumn("cohort", data.samples.cohorts, CLASSES)
        color = next((column for column in columns if list_classes(column)), None)
        charts.append(build_factor_chart(samples, cohorts, color, max_points=max_points))
    return charts


def _build_term_table(factor: int, terms: np.ndarray) -> Table:
    representatives = terms[terms["folded_into"] == ""]
    columns = {
        "term": representatives["name"],
        "direction": representatives["direction"],
        "q": representatives["q"],
        "fold": representatives["fold"].round(1),
        "overlap": representatives["overlap"],
        "genes": np.array([genes.replace(",", ", ") for genes in representatives["genes"]], object),
        "id": representatives["term"],
    }
    caption = "Fold is the observed overlap divided by the expected one. Click a list of genes to expand it."
    if n_redundant := len(terms) - len(representatives):
        caption += (
            f" The search at the top, and enrichment.tsv, also have {format_count(n_redundant, 'near-duplicate term')}."
        )
    return Table(f"Terms of network {factor + 1}", columns, caption)


def _build_gene_table(factor: int, genes: np.ndarray) -> Table:
    columns = {"gene": genes["symbol"]}
    if np.any(genes["symbol"] != genes["gene"]):
        columns["id"] = genes["gene"]
    columns |= {"direction": genes["direction"], "effect": genes["effect"].round(2), "z": genes["z"].round(1)}
    caption = "Effect is the log change per standard deviation of the score; z is its size in standard errors."
    return Table(f"Genes of network {factor + 1}", columns, caption)


def build_time_course_section(data: ReportData) -> Section | None:
    """Present each network's scores over time, if the metadata have a time column that varies within subjects."""
    if not data.model.n_factors or data.samples.groups is None:
        return None
    scalar_outcomes = [column for column in data.samples.outcomes if np.ndim(column.values[0]) == 0]
    time_name = data.associations.time_name if data.associations else None
    time_columns = [
        column
        for column in data.candidate_confounders + scalar_outcomes
        if column.name == time_name or _TIME_COLUMN_PATTERN.search(column.name)
    ]
    # The declared time is tried first, and then a column by which the user broke down the cross-validation.
    requested_names = {name for metrics in data.metrics.values() for name in metrics.get("by", {})}
    for column in sorted(
        time_columns, key=lambda column: (column.name != time_name, column.name not in requested_names)
    ):
        visits = tabulate_visits(column, data.samples.groups, None)
        times_per_subject = visits.groupby("subject")["time"].nunique().mean()
        if visits["time"].nunique() >= MIN_TIME_POINTS and times_per_subject > 1.1:
            return _present_time_courses(data, column)
    return None


def _present_time_courses(data: ReportData, time: MetadataColumn) -> Section:
    """Plot every network over time, by the first outcome that has a few classes."""
    class_columns = (
        column
        for column in data.observed_outcomes.values()
        if 1 < len(column.levels) < len(PALETTE) and column.name != time.name
    )
    classes = next(class_columns, None)
    visits = tabulate_visits(time, data.samples.groups, classes)

    def build_chart(factor: int) -> Chart:
        # Single subjects take most of a chart's bytes, and there may be a hundred charts.
        has_subject_lines = factor in data.leading_factors
        label = data.network_labels[factor]
        return build_time_course_chart(
            label, time.name, visits, data.scores[:, factor], has_subject_lines=has_subject_lines
        )

    class_clause = f" of each {classes.name}" if classes else ""
    elements: list[Element] = [f"Thick lines are the mean scores{class_clause}, and thin ones follow single subjects."]
    elements += map(build_chart, data.leading_factors)
    other_charts = list(map(build_chart, _list_other_factors(data)))
    if other_charts:
        title = f"Time courses of {format_count(len(other_charts), 'other network')}"
        elements.append(Section(title, other_charts, is_collapsed=True))
    return Section("Over time", elements, id="course")


def build_overview_section(data: ReportData) -> Section | None:
    """Present all networks together: their explained variance, associations with metadata, and loadings."""
    n_factors = data.model.n_factors
    if not n_factors:
        return None
    selected_factors = data.select_overview_factors(data.leading_factors)
    elements: list[Element] = [
        build_variance_chart(data, data.leading_factors),
        _build_link_chart(data, selected_factors, "Links to outcomes and covariates"),
        build_loading_matrix_chart(data, selected_factors),
    ]
    if len(selected_factors) < n_factors:
        all_factors = list(range(n_factors))
        charts = [
            _build_link_chart(data, all_factors, "All links to outcomes and covariates"),
            build_loading_matrix_chart(data, all_factors, "All loadings"),
        ]
        elements.append(Section(f"Links and loadings of all {n_factors} networks", charts, is_collapsed=True))
    return Section("All networks", elements, id="factors")


def _build_link_chart(data: ReportData, factors: list[int], title: str) -> Chart:
    """Plot the R² of each factor with the outcomes, covariates, predictors, library size, groups and confounders."""
    confounder_names = {flag.cause for flag in data.flags} | {GROUP_COLUMN_NAME}
    columns = [*data.adjustments, data.samples.library_size]
    columns += [
        column for column in data.candidate_confounders if column.name in confounder_names and column not in columns
    ]
    r2_by_column = {
        name: data.outcome_r2[name] * result.networks.is_significant.any(axis=0)
        for name, result in data.associations_by_outcome.items()
        if name in data.outcome_r2
    }
    r2_by_column |= {column.name: column.compute_explained_variance(data.scores).adjusted_r2 for column in columns}
    chart = build_link_chart(data, r2_by_column, factors, title)
    if not data.associations_by_outcome:
        return chart
    return replace(
        chart, caption=f"{chart.caption} An outcome's cell is also blank if the network's test is not significant."
    )
