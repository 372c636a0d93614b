"""The text, charts and tables of the report for different kinds of fit."""

import html
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from hostfactor import (
    FactorClassifier,
    FactorModel,
    FactorRegressor,
    InputError,
    compute_associations,
    cross_validate,
    validate,
)
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CLASSES, CONTINUOUS, MetadataColumn
from hostfactor._data.view import View
from hostfactor._evaluation import get_evaluator
from hostfactor._evaluation.cross_validation import cross_validate_dataset
from hostfactor._model.fitted_model import ChainTraces
from hostfactor._outcomes import fit_outcome
from hostfactor._settings import Settings
from hostfactor.interpretation import find_networks
from hostfactor.pipeline import fit_model
from hostfactor.report import Report, make_report, validation_report
from hostfactor.report._gene_descriptions import describe_gene_trend


def extract_text(report):
    """Return the visible text of the page, after asserting that every axis has a label."""
    assert [title for title, chart in report.charts.items() if not (chart.x_axis.label and chart.y_axis.label)] == []
    text = re.sub(r"<(script|style).*?</\1>|<[^>]*>", " ", report.html(), flags=re.S)
    return html.unescape(" ".join(text.split()))


def test_no_accuracy_is_reported_without_cross_validation(report):
    text = extract_text(report)
    assert "Accuracy has not been measured" in text
    assert "AUC" not in text


def test_stated_effect_is_signed_like_the_table(cohort, classifier, report):
    table = compute_associations(classifier, cohort.X, cohort.y)
    for factor in report.data.select_associated_factors("status"):
        row = table.iloc[factor]
        expected = f"is {row.direction} (effect {row.effect:+.2f}, 95% CI {row.lower:+.2f} to {row.upper:+.2f}, q"
        assert expected in extract_text(report)


def test_true_networks_lead_and_their_directions_match_the_classes(cohort, report):
    data = report.data
    factors = data.select_associated_factors("status")[:2]
    assert {np.abs(cohort.loadings @ data.model.factors.loadings[factor]).argmax() for factor in factors} == {2, 3}
    means = cohort.X.groupby(cohort.y).mean()
    for factor in factors:
        for direction, genes in pd.DataFrame(data.genes_by_factor[factor]).groupby("direction")["gene"]:
            sign = "higher" if means[genes].mean(axis=1).idxmax() == "sick" else "lower"
            trend = describe_gene_trend(data, factor, "status", direction)
            assert trend.startswith(f"are {sign} in sick than in well")
    unrelated_factor = int(data.outcome_r2["status"].argmin())
    assert describe_gene_trend(data, unrelated_factor, "status", "up") == "are not significantly associated with status"


@pytest.mark.parametrize(
    ("metric", "value", "lower_bound", "expected"),
    [
        ("auc", 0.95, 0.9, "very well"),
        ("auc", 0.95, 0.45, None),
        ("auc", 0.6, 0.51, "weakly"),
        ("r2", 0.6, 0.3, "well"),
    ],
)
def test_grade_requires_an_interval_that_excludes_chance(metric, value, lower_bound, expected):
    outcome = fit_outcome(MetadataColumn("y", [0, 1], CLASSES if metric == "auc" else CONTINUOUS))
    metrics = {metric: value, f"{metric}_interval": [lower_bound, 1], "classes": {}}
    assert get_evaluator(outcome).grade_metrics(metrics) == expected


def test_many_classes_with_missing_labels_and_a_continuous_outcome(cohort):
    stage = pd.qcut(cohort.level, 9, labels=list("abcdefghi")).astype(object).mask(np.arange(120) < 3)
    y = pd.DataFrame({"stage": stage, "level": cohort.level})
    outcomes = [MetadataColumn.from_values(name, values.tolist()) for name, values in y.items()]
    dataset = Dataset([View(cohort.X.to_numpy())], outcomes=outcomes)
    settings = Settings(max_factors=6)
    validation = cross_validate_dataset(dataset, settings, n_folds=2, jobs=1)
    report = make_report(fit_model(dataset, settings), cohort.X, y, validation=validation)

    text = extract_text(report)
    assert re.search(r"stage \(9 classes\) is predicted [a-z ]+, but not in every class", text)
    assert f"R² was {validation.metrics['level']['r2']:.3f}" in text
    assert report.tables["By class: stage"]["samples"].sum() == 117
    assert len(report.charts["ROC: stage"].marks) == 1 + 9
    assert sum(map(int, report.charts["Confusion: stage"].marks[-1].texts)) == 117
    np.testing.assert_allclose(report.charts["Predicted and observed: level"].marks[-1].x, cohort.level)


def test_library_size_factor_is_flagged(cohort):
    X = cohort.X + np.random.default_rng(0).normal(0, 1, (120, 1))
    report = make_report(FactorModel(scale="log").fit(X), X)
    text = extract_text(report)
    assert list(report.data.factor_warnings) == [0]
    assert re.search(r"Network 1 may reflect mean expression \(R² = (0.[89]\d|1.00)\)", text)
    assert "No outcome was given" in text


def test_association_chart_includes_covariates_and_groups(cohort):
    covariates = pd.DataFrame({"batch": ["a", "b"] * 60})
    groups = np.arange(120) // 4
    model = FactorRegressor().fit(cohort.X, cohort.level, groups, covariates)
    report = make_report(model, cohort.X, cohort.level, groups, covariates)
    categories = report.charts["Links to outcomes and covariates"].x_axis.categories
    assert categories == ["level", "batch", "mean expression", "subject or group"]
    text = extract_text(report)
    assert "adjusted for batch" in text
    assert "are higher at a higher level" in text


def test_panel_report_lists_its_genes_and_has_no_networks(cohort):
    model = FactorClassifier(panel_size=5).fit(cohort.X, cohort.y)
    report = make_report(model, cohort.X, cohort.y)
    assert set(report.tables["Panel genes"]["gene"]) == set(model.panel_.index)
    assert "Networks" not in [section.title for section in report.sections]
    assert "a panel of 5 genes" in extract_text(report)


def test_report_without_factors_or_gene_names():
    noise = np.random.default_rng(0).normal(size=(100, 200))
    with pytest.warns(UserWarning, match="No factor"):
        model = FactorModel().fit(noise)
    assert "No factor was found" in extract_text(make_report(model, noise))
    y = ["a", "b"] * 50
    with pytest.warns(UserWarning, match="No factor"):
        model = FactorClassifier(joint=False).fit(noise, y)
    assert "Nothing has a weight in y (b)" in extract_text(make_report(model, noise, y))


def test_gibbs_traces_and_r_hat(report):
    model = report.data.model
    values = np.random.default_rng(0).normal(size=(3, 1000, 2))
    values[..., 1] = 4
    traces = ChainTraces(
        values=values,
        names=["log likelihood", "factors"],
        must_converge=np.array([True, False]),
        r_hat=np.array([1.234, np.nan]),
        ess=np.array([2500, np.nan]),
        chain_agreement=np.where(np.arange(model.n_factors) == 1, 0.5, 0.99),
        n_draws=1000,
    )
    settings = model.fit_record.settings | {"n_burnin": 2, "n_draws": None, "n_chains": 3}
    gibbs_model = replace(model, fit_record=replace(model.fit_record, settings=settings), traces=traces)
    gibbs_report = Report(replace(report.data, model=gibbs_model))

    lines = gibbs_report.charts["Trace: log likelihood"].marks
    assert [line.y[-1] for line in lines] == values[:, -1, 0].tolist()
    remarks = find_networks(gibbs_model).summary["remark"]
    assert np.flatnonzero(remarks.str.contains("chains differ")).tolist() == [1]
    assert gibbs_report.tables["Networks on which the chains differ"]["network"].str.startswith("2").tolist() == [True]
    text = extract_text(gibbs_report)
    assert "R-hat 1.234" in text
    assert (
        "2 burn-in and 1,000 further sweeps; the largest R-hat of the likelihood and the predictions was 1.23" in text
    )
    assert not re.search(r"\bnan\b", text)


@pytest.fixture(scope="module")
def validation(cohort):
    return cross_validate(FactorClassifier(), cohort.X, cohort.y, n_folds=2, jobs=1)


def test_held_out_predictions_are_joined_by_sample_id(cohort, classifier, validation):
    X = cohort.X.iloc[:10:-1]
    samples = make_report(classifier, X, cohort.y[X.index], validation=validation).tables["Samples"]
    assert samples["called status"].tolist() == validation.predictions["status"][X.index].tolist()


def test_samples_without_a_held_out_prediction_show_those_of_the_fit(cohort, classifier, validation):
    validation = replace(validation, predictions=validation.predictions[1:])
    assert "trained on these samples" in make_report(classifier, cohort.X, cohort.y, validation=validation).html()


def test_arguments_that_do_not_belong_to_the_model_are_rejected(cohort, classifier, validation):
    X, y = cohort.X, cohort.y
    external = validate(classifier, cohort.new_X, cohort.new_y)
    unsupervised = FactorModel(n_factors=classifier.model_.n_factors).fit(cohort.new_X)
    with pytest.raises(InputError, match="call validation_report"):
        make_report(classifier, cohort.new_X, cohort.new_y, validation=external)
    with pytest.raises(InputError, match="result of validate; got Validation"):
        validation_report(validation)
    with pytest.raises(InputError, match="the X that was cross-validated"):
        make_report(classifier, cohort.new_X, cohort.new_y, validation=validation)
    with pytest.raises(InputError, match="predicts nothing"), pytest.warns(UserWarning, match="y is ignored"):
        make_report(unsupervised, X, y, validation=validation)
    with pytest.raises(InputError, match="another model"):
        make_report(classifier, X, y, networks=find_networks(unsupervised))


def test_numeric_classes_and_an_outcome_that_is_named_like_a_factor(cohort):
    y = (cohort.y == "sick").astype(float).rename("factor_2")
    report = make_report(FactorClassifier().fit(cohort.X, y), cohort.X, y)
    samples = report.tables["Samples"]
    assert set(samples["true factor_2"]) == set(samples["called factor_2"])
    assert "Associated with factor_2," in extract_text(report)
