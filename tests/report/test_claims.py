"""The page's statements about genes, classes and samples, checked against the input data."""

import base64
import gzip
import html
import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostfactor import FactorClassifier, FactorRegressor, cross_validate
from hostfactor._evaluation import verdict
from hostfactor._simulation import make_factor_data
from hostfactor.bundled import influenza
from hostfactor.plotting._names import make_name_formatter
from hostfactor.report import Report, _data, make_report
from hostfactor.report._gene_descriptions import describe_gene_trend
from hostfactor.report._outcomes import get_presenter
from hostfactor.report._search_index import encode_search_index
from hostfactor.report._summary import format_bounded_metric

TREND_PATTERN = re.compile(r"are (?P<sign>higher|lower) (?:in (?P<first>\w+) than in (?P<second>\w+)|at a higher \w+)")
AGREEING_GENES_PATTERN = re.compile(r"the values of (.*?) are ")
NAMED_GENES_PATTERN = re.compile(
    r"(?:in this term \(|top genes \(|led by |: 1 gene, )(.*?)(?: and others|; enrichment|\)|\. )"
)
EXCEPTED_GENES_PATTERN = re.compile(r"not significantly for (.*?)\.$")


def split_gene_list(match):
    return set(re.split(r", | and | or ", match[1])) if match else set()


def extract_claims(report):
    """Return each gene that a list item names, with the match of the trend that the item states for it."""
    claims = []
    for item in re.findall(r"<li>(.*?)</li>", report.html()):
        text = html.unescape(re.sub("<[^>]*>", "", item))
        text = re.split(r" Its (?:up|down) genes are enriched", text)[0]
        trend = TREND_PATTERN.search(text)
        if trend is None or "though the named ones" in text:
            continue
        named_genes = split_gene_list(AGREEING_GENES_PATTERN.search(text) or NAMED_GENES_PATTERN.search(text))
        excepted_genes = split_gene_list(EXCEPTED_GENES_PATTERN.search(text.strip()))
        claims += [(gene, trend) for gene in named_genes - excepted_genes]
    return claims


def verify_claims(report, X, y):
    """Assert that every claim agrees with the data, and return the number of claims."""
    claims = extract_claims(report)
    for gene, trend in claims:
        if trend["first"]:
            means = X[gene].groupby(y).mean()
            difference = means[trend["first"]] - means[trend["second"]]
        else:
            difference = X[gene].corr(y)
        assert (difference > 0) == (trend["sign"] == "higher"), (gene, trend[0])
    return len(claims)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([0, 2, 3]))
def test_claims_about_genes_agree_with_their_values(seed, n_classes):
    """A tenth of the genes have a direct association with the outcome, which may oppose that of their network."""
    rng = np.random.default_rng(seed)
    values, scores, _ = make_factor_data(90, 200, 4, density=0.25, seed=seed)
    target = scores[:, :3] @ rng.normal(0, 1, 3) + rng.normal(0, 0.5, 90)
    direct_effects = rng.normal(0, 1.5, 200) * (rng.random(200) < 0.1)
    values += np.outer(target / target.std(), direct_effects)
    X = pd.DataFrame(values + 8).add_prefix("G").rename(index="s{}".format)
    if n_classes:
        target = pd.qcut(target, n_classes, labels=list("abc"[:n_classes])).tolist()
    y = pd.Series(target, X.index, name="y")
    estimator = FactorClassifier() if n_classes else FactorRegressor()
    assert verify_claims(make_report(estimator.fit(X, y), X, y), X, y) > 0


def test_single_associated_gene_is_not_described_as_opposing_its_network(cohort, classifier, report):
    """One gene has a significant association, and the other genes a negligible one of the same sign."""
    data = report.data
    factor = int(data.outcome_r2["status"].argmin())
    top_gene = data.genes_by_factor[factor][0]
    X = cohort.X - cohort.X.groupby(cohort.y).transform("mean") + cohort.X.mean()
    X.loc[cohort.y == "sick"] += 0.001
    X.loc[cohort.y == "sick", top_gene["gene"]] += 1.2 * X[top_gene["gene"]].std()
    modified = make_report(classifier, X, cohort.y).data
    assert describe_gene_trend(modified, factor, "status", top_gene["direction"]) == (
        f"are not significantly associated with status as a group, but the values of {top_gene['symbol']} are higher "
        "in sick than in well"
    )

    # If it is the only gene of its direction, there is no group to describe.
    memberships = modified.networks.memberships
    networks = replace(modified.networks, memberships=memberships[memberships["gene"] == top_gene["gene"]])
    trend = describe_gene_trend(replace(modified, networks=networks), factor, "status", top_gene["direction"])
    assert trend == "are higher in sick than in well"


@pytest.mark.slow
def test_claims_in_the_demo_report():
    X, metadata = influenza()
    y = metadata["label"]
    report = make_report(FactorClassifier().fit(X, y, groups=metadata["subject"]), X, y)
    assert verify_claims(report, X, y) > 100
    assert ("IFI27", "are higher in symptomatic than in asymptomatic") in [
        (gene, trend[0]) for gene, trend in extract_claims(report)
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options", [{}, {"prior": "ibp", "n_burnin": 10, "n_draws": 20, "max_genes": 200, "n_chains": 1}]
)
def test_claims_for_three_tuberculosis_classes(shared_data, options):
    directory = shared_data / "sets" / "tb_gse19491"
    X = pd.read_csv(directory / "expression.tsv.gz", sep="\t", index_col=0).T
    y = pd.read_csv(directory / "samples.tsv", sep="\t", index_col=0)["label"]
    report = make_report(FactorClassifier(**options).fit(X, y), X, y)
    assert verify_claims(report, X, y) > 10
    text = re.sub(r"<(script|style).*?</\1>|<[^>]*>", " ", report.html(), flags=re.S)
    assert re.findall(r"factor_\d+|label:[A-Z]+|\b(?:n|max)_[a-z]+", text) == []


def test_genes_that_oppose_their_network_are_described_by_their_own_tests(report):
    data = report.data
    factor = data.leading_factors[0]
    (result,) = data.associations.outcomes
    opposed = replace(result, networks=result.networks._replace(effect=-result.networks.effect))
    opposed_data = replace(data, associations=replace(data.associations, outcomes=[opposed]))
    trend = describe_gene_trend(data, factor, "status", "up")
    assert TREND_PATTERN.match(trend)
    assert describe_gene_trend(opposed_data, factor, "status", "up") == trend


def test_report_without_tests_makes_no_claims_about_genes(report):
    assert extract_claims(report)
    assert not extract_claims(Report(replace(report.data, associations=None)))


def test_subsample_of_gene_values_keeps_a_rare_class(cohort, classifier, monkeypatch):
    monkeypatch.setattr(_data, "MAX_GENE_VALUE_SAMPLES", 40)
    y = cohort.y.where((cohort.y == "well") | ((cohort.y == "sick").cumsum() <= 5))
    groups = make_report(classifier, cohort.X, y).data.sample_groups["status"]
    assert len(groups["sick"]) == 5


def test_lines_in_a_score_chart_are_the_class_means(cohort, report):
    lines = report.charts["Scores of network 1 by status"].marks[-2:]
    means = pd.Series(report.data.scores[:, 0]).groupby(cohort.y.to_numpy()).mean()
    np.testing.assert_allclose([line.x[0] for line in lines], means)


@pytest.fixture(scope="module")
def validation(cohort):
    return cross_validate(FactorClassifier(), cohort.X, cohort.y, n_folds=2, jobs=1, baselines=True)


@pytest.mark.parametrize(("n_correct", "expected"), [(0, "none was"), (1, "only 1 was"), (5, "only 5 were")])
def test_summary_counts_the_correct_predictions_of_a_missed_class(classifier, validation, n_correct, expected):
    metrics = validation.metrics["status"]
    sick_metrics = metrics["classes"]["sick"] | {"n_samples": 12, "tpr": n_correct / 12, "called": {"sick": n_correct}}
    modified_metrics = metrics | {"classes": metrics["classes"] | {"sick": sick_metrics}}
    text = get_presenter(classifier.model_.outcomes[0]).describe_accuracy(modified_metrics)
    assert text.endswith(f"Of the 12 samples of sick, {expected} classified correctly.")


def test_summary_names_only_the_baselines_that_beat_the_model(classifier):
    baselines = {"ridge": {"auc": 0.91}, "elastic_net": {"auc": 0.8}, "two_step": {"auc": 0.99}}
    metrics = {"auc": 0.9, "auc_interval": [0.8, 0.95], "baselines": baselines}
    assert verdict.format_caveats(classifier.model_.outcomes[0], metrics) == [
        "The ridge regression did better: the AUC was 0.910, though within this model's interval.",
        "The two-step fit did better: the AUC was 0.990, beyond this model's interval.",
    ]


def test_sample_table_shows_the_held_out_predictions(cohort, classifier, validation):
    report = make_report(classifier, cohort.X, cohort.y, validation=validation)
    predictions = validation.predictions
    table = report.tables["Samples"].set_index("sample")
    assert table["true status"].tolist() == predictions["true(status)"].tolist() == cohort.y.tolist()
    assert table["called status"].tolist() == predictions["status"].tolist()
    max_probabilities = predictions[["status:sick", "status:well"]].max(axis=1)
    np.testing.assert_allclose(table["probability of that status"], max_probabilities, atol=1e-3)
    assert "a regression that gives every gene a little weight" in report.html()


@pytest.mark.parametrize("panel_size", [None, 8])
def test_drivers_have_the_stated_direction_and_support_the_prediction(cohort, panel_size):
    model = FactorClassifier(panel_size=panel_size).fit(cohort.X, cohort.y)
    table = make_report(model, cohort.X, cohort.y).tables["Samples"].set_index("sample")
    values = cohort.X.assign(
        **{f"network {index + 1}": scores for index, scores in enumerate(model.transform(cohort.X).T)}
    )
    standardized = (values - values.mean()) / values.std()
    higher_class = standardized.groupby(cohort.y).mean().idxmax()
    agreements = []
    for sample_id, row in table[table["probability of that status"] > 0.9].iterrows():
        first_driver = row["what drove it"].partition(";")[0]
        if match := re.search(r"network \d+|G\d+", first_driver):
            is_measured_high = standardized.loc[sample_id, match[0]] > 0
            is_expected_high = higher_class[match[0]] == row["called status"]
            agreements.append(is_measured_high == first_driver.startswith("high") == is_expected_high)
    assert len(agreements) > 40
    assert np.mean(agreements) > 0.9


def test_name_formatter_replaces_identifiers_but_not_user_names(classifier):
    format_names = make_name_formatter(classifier.model_)
    expected = "network 2 in status (sick) needs the number of burn-in sweeps"
    assert format_names("factor_2 in status:sick needs n_burnin") == expected
    assert format_names("'factor_2' and my_factor_2") == "'factor_2' and my_factor_2"


@given(st.lists(st.floats(-0.2, 1), min_size=1, max_size=12))
def test_rounded_percentages_sum_to_100(fractions):
    fractions = [*fractions, 1 - sum(fractions)]
    percentages = _data.round_percentages(fractions)
    assert sum(percentages) == 100
    np.testing.assert_allclose(percentages, 100 * np.array(fractions), atol=1)


def test_shares_in_the_summary_sum_to_100(cohort, classifier):
    fractions = np.array([[0.004, 0.006, 0.487, 0.486, 0.017]])
    predictor = replace(classifier.model_.linear_predictor, variance_fractions=fractions)
    summary = make_report(replace(classifier.model_, linear_predictor=predictor), cohort.X, cohort.y).sections[0]
    texts = [item.text for element in summary.iter_leaves() for item in getattr(element, "items", [])]
    assert sum(map(int, re.findall(r"(?:carries|carry|add) (\d+)%", " ".join(texts)))) == 100


def test_unmeasured_values_are_neither_counted_nor_drawn_as_average(cohort, classifier, report):
    gene = report.data.genes_by_factor[2]["gene"][0]
    is_unmeasured = (cohort.y == "sick") & (np.arange(120) % 2 == 0)
    report = make_report(classifier, cohort.X.assign(**{gene: cohort.X[gene].mask(is_unmeasured)}), cohort.y)
    index = json.loads(gzip.decompress(base64.b64decode(encode_search_index(report.data))))
    counts = {group["name"]: group["sampleCounts"][index["ids"].index(gene)] for group in index["groups"]}
    assert counts == cohort.y[~is_unmeasured].value_counts().to_dict()

    chart = report.charts["The leading networks' genes in each sample"]
    lines = [mark for mark in chart.marks if mark.label == "not measured"]
    struck_ids = [chart.sample_ids[column] for line in lines for column in range(*np.ceil(line.x).astype(int))]
    assert sorted(struck_ids) == sorted(cohort.X.index[is_unmeasured])
    assert {chart.y_axis.categories[line.y[0]].split()[0] for line in lines} == {gene}


def test_calibration_slope_at_the_limit_of_its_search_is_shown_as_a_bound():
    metrics = {"calibration_slope": 19.99999, "calibration_slope_interval": [1.5, 20.0]}
    assert format_bounded_metric(metrics, "calibration_slope") == "over 20 (1.5 to over 20)"
