"""What a clinician reads: drivers, risk groups, cases found and missed, cohorts, views and a panel's formula."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hostfactor import FactorClassifier, FactorOrdinal, FactorSurvival, cross_validate, validate
from hostfactor._evaluation import verdict
from hostfactor._evaluation.survival_metrics import compute_log_rank_p_value
from hostfactor._plotting.chart import Labels, StepLine, Ticks
from hostfactor.interpretation import find_networks
from hostfactor.plotting._names import NamedModel
from hostfactor.report import make_report, validation_report
from hostfactor.report._drivers import describe_drivers
from hostfactor.report._formula import build_formula_section


@pytest.fixture(scope="module")
def survival(cohort):
    rng = np.random.default_rng(0)
    event_times = rng.exponential(np.exp(-cohort.level / 3))
    censoring_times = rng.uniform(0, 4, len(event_times))
    columns = {"time": np.minimum(event_times, censoring_times), "event": event_times < censoring_times}
    return pd.DataFrame(columns, index=cohort.X.index)


def evaluate_formula(text, sample):
    """Evaluate the assignments of a formula for one sample, and return their values by name."""
    text = re.sub(r"\[(\w+)\]", lambda match: repr(float(sample[match[1]])), text.replace("\n    ", " "))
    namespace = {"log2": np.log2, "exp": np.exp, "normal_cdf": stats.norm.cdf}
    for line in text.replace("^", "**").splitlines():
        name, expression = line.split(" = ")
        if name != "call":
            namespace[name.removesuffix("(v)")] = eval(
                f"lambda v: {expression}" if "(v)" in name else expression, namespace
            )
    return namespace


@pytest.mark.parametrize("head", ["logistic", "probit"])
def test_formula_gives_the_probability_and_the_call_from_raw_values(cohort, head):
    model = FactorClassifier(panel_size=6, sensitivity=0.9, head=head).fit(2**cohort.X, cohort.y)
    text = build_formula_section(model.model_).elements[1].text
    new_X = 2 ** cohort.new_X[:60]
    probabilities = np.array([evaluate_formula(text, sample)["probability of sick"] for _, sample in new_X.iterrows()])
    np.testing.assert_allclose(probabilities, model.predict_proba(new_X)[:, 0], atol=1e-3)
    cut_off = float(re.search(r"call = sick if the probability is at least ([\d.]+), else well", text)[1])
    assert list(np.where(probabilities >= cut_off, "sick", "well")) == list(model.predict(new_X))


def test_formula_gives_the_survival_and_the_grade(cohort, survival):
    sample = cohort.new_X[:1]
    model = FactorSurvival(panel_size=6).fit(cohort.X, survival)
    values = evaluate_formula(build_formula_section(model.model_).elements[1].text, sample.iloc[0])
    probabilities = [value for name, value in values.items() if name.startswith("probability of no event")]
    np.testing.assert_allclose(probabilities, model.predict_table(sample).filter(like=":survival").iloc[0], atol=1e-3)

    model = FactorOrdinal(panel_size=6).fit(cohort.X, pd.qcut(cohort.level, 3, labels=["low", "mid", "high"]))
    values = evaluate_formula(build_formula_section(model.model_).elements[1].text, sample.iloc[0])
    assert values["probability above mid"] == pytest.approx(model.predict_table(sample)["level:high"].item(), abs=1e-3)


def test_panel_report_names_only_its_own_genes_and_methods(cohort):
    estimator = FactorClassifier(panel_size=5)
    validation = cross_validate(estimator, cohort.X, cohort.y, n_folds=2, jobs=1)
    report = make_report(estimator.fit(cohort.X, cohort.y), cohort.X, cohort.y, validation=validation)
    panel_genes = set(report.tables["Panel genes"]["gene"])
    assert set(re.findall(r"G\d+", " ".join(validation.predictions["driven_by(status)"]))) - panel_genes
    assert set() < set(re.findall(r"G\d+", " ".join(report.tables["Samples"]["what drove it"]))) <= panel_genes
    methods = report.sections[-1].elements[1]
    assert "forward selection" in methods
    assert "selection of the panel repeated in each fold" in methods
    assert "network's share" not in methods


def test_drivers_of_another_fit_are_matched_to_networks_with_their_sign(classifier):
    named = NamedModel(model=classifier.model_, networks=find_networks(classifier))
    loadings = pd.DataFrame(classifier.components_.T, classifier.feature_names_in_)
    is_specific = loadings.drop(columns=2).abs().max(axis=1) < 0.2
    up_genes, down_genes = (", ".join((sign * loadings[2][is_specific]).nlargest(3).index) for sign in (1, -1))
    unloaded_genes = ", ".join(loadings.abs().max(axis=1).nsmallest(3).index)
    texts = [f"high network ({genes})" for genes in (up_genes, down_genes, unloaded_genes)] + ["age; single genes"]
    descriptions = describe_drivers(named, texts, {"age": [0, 0, 0, 63.0]})
    assert [text.partition(":")[0] for text in descriptions] == [
        "high network 3",
        "low network 3",
        "a network found only in that fold",
        "age = 63; single genes",
    ]


def test_risk_groups_of_patients_are_those_of_the_kaplan_meier_curves(cohort, survival):
    age = (60 + 4 * np.log(survival["time"])).round().rename("age").to_frame()
    validation = cross_validate(FactorSurvival(), cohort.X, survival, predictors=age, n_folds=2, jobs=1)
    model = FactorSurvival().fit(cohort.X, survival, predictors=age)
    report = make_report(model, cohort.X, survival, predictors=age, validation=validation)
    samples = report.tables["Samples"].set_index("sample")
    chart = report.charts["Risk groups: time"]
    curves, ticks, labels = ([mark for mark in chart.marks if type(mark) is kind] for kind in (StepLine, Ticks, Labels))
    assert len({curve.color for curve in curves}) == 3
    for curve, censoring_marks, at_risk in zip(curves, ticks, labels[:3], strict=True):
        group = survival[samples["risk group"] == curve.label.split()[0]]
        assert f"({group['event'].sum()} events in {len(group)})" in curve.label
        assert list(censoring_marks.x) == pytest.approx(sorted(group["time"][~group["event"]]))
        assert list(map(int, at_risk.texts)) == [(group["time"] >= time).sum() for time in at_risk.x]
    assert labels[3].texts[0].startswith("log-rank p")

    stated_ages = samples["what drove it"].str.extract(r"age = (\d+)")[0].dropna().astype(float)
    assert len(stated_ages) > 20
    assert stated_ages.tolist() == age["age"][stated_ages.index].tolist()
    external = validation_report(validate(model, cohort.X, survival, predictors=age))
    assert external.tables["Samples"]["what drove it"].str.contains("age = ").any()


@given(st.integers(0, 1000))
def test_log_rank_test_of_two_groups_agrees_with_scipy(seed):
    rng = np.random.default_rng(seed)
    times = rng.integers(1, 12, 40).astype(float)
    events = rng.random(40) < 0.7
    groups = np.arange(40) % 2
    samples = [stats.CensoredData.right_censored(times[groups == group], ~events[groups == group]) for group in (0, 1)]
    p_value = compute_log_rank_p_value(times, events, groups, np.zeros(40, int))
    assert p_value == pytest.approx(stats.logrank(*samples).pvalue)


def test_validation_counts_the_cases_found_and_missed(cohort, classifier):
    cohorts = np.repeat(["north", "east"], 150)
    validation = validate(classifier, cohort.new_X, cohort.new_y, cohorts=cohorts)
    report = validation_report(validation)
    counts = report.tables["Found and missed: status"].set_index(["cohort", "class"])
    predictions = validation.predictions.query("cohort == 'east'")
    confusion = pd.crosstab(predictions["true(status)"], predictions["status"])
    n_true_positives, n_false_negatives = confusion.loc["sick"]
    n_cases = n_true_positives + n_false_negatives
    expected_counts = [n_cases, n_true_positives, n_false_negatives, confusion.loc["well", "sick"]]
    assert counts.loc["east", "sick"].tolist() == expected_counts
    assert f"{n_true_positives} of {n_cases} sick ({n_false_negatives} missed)" in report.html()
    assert len(repr(validation)) < 400


@pytest.mark.filterwarnings("ignore:Only cohort")
def test_class_of_one_cohort_has_no_auc_and_the_report_shows_the_cohorts(cohort):
    X = pd.concat([cohort.X, cohort.new_X[:60]])
    cohorts = pd.Series(np.repeat(["west", "east", "north"], 60), X.index)
    y = pd.concat([cohort.y, cohort.new_y[:60]])
    y[:15] = "rare"
    validation = cross_validate(FactorClassifier(), X, y, cohorts=cohorts, jobs=1)
    metrics = validation.metrics["status"]
    assert "auc" not in metrics["classes"]["rare"]
    assert metrics["auc"] == pytest.approx(np.mean([metrics["classes"][label]["auc"] for label in ("sick", "well")]))

    report = make_report(FactorClassifier().fit(X, y, cohorts=cohorts), X, y, validation=validation)
    summary = report.sections[0].elements[0].elements[0]
    assert "Each fold was a whole cohort" in summary
    assert "15 samples of rare met a model that had no rare in training" in summary
    assert report.tables["Samples"]["cohort"].tolist() == cohorts.tolist()
    assert list(report.charts["Scores of network 1 by cohort"].y_axis.categories) == ["east", "north", "west"]


def test_network_lists_genes_in_its_strongest_view_and_drivers_name_no_absent_feature(cohort):
    X = {"rna": cohort.X.iloc[:, :300], "protein": cohort.X.iloc[:80, 300:]}
    model = FactorClassifier().fit(X, cohort.y).model_
    samples = make_report(model, X, cohort.y).tables["Samples"]
    assert samples["flags"].str.contains("no protein data").tolist() == [False] * 80 + [True] * 40
    assert samples["what drove it"].str.contains(r"network \d")[80:].sum() > 30
    assert not samples["what drove it"].str.contains("protein").any()

    view_index = model.view_variance[0].argmax()
    support = model.factors.support.copy()
    support[0, model.view_slices[view_index]] = False
    factors = replace(model.factors, support=support)
    genes = find_networks(replace(model, factors=factors)).displayed_genes.query("factor == 'factor_1'")
    assert set(genes["view"]) == {"rna", "protein"}


@pytest.mark.parametrize(
    ("lower_limits", "expected"),
    [
        ((0.01, -0.01), "rna is needed, and leaving out protein is not shown to do harm"),
        ((0.01, 0.01), "rna and protein are each needed"),
        ((-0.01, -0.01), "no single view is shown to be needed"),
    ],
)
def test_sentence_says_which_view_is_needed(classifier, lower_limits, expected):
    views = {
        name: {"alone": {"auc": auc, "auc_interval": [0, 1]}, "without": {"auc": 0.8}, "gain_interval": [lower, 0.1]}
        for name, auc, lower in zip(["rna", "protein"], [0.8, 0.9], lower_limits, strict=True)
    }
    sentence = verdict.describe_needed_views(classifier.model_.outcomes[0], {"views": views})
    assert expected in sentence
    assert "Alone, protein does best" in sentence


def test_claim_says_that_most_calls_are_wrong_despite_a_high_auc(classifier):
    metrics = {"auc": 0.85, "auc_interval": [0.7, 0.9], "classes": {"sick": {"tpr": 0.3}, "well": {"tpr": 0.4}}}
    claim = verdict.format_claim(classifier.model_.outcomes[0], metrics)
    assert claim == "is predicted well in rank, but most calls are wrong"
