"""Cohorts that differ in which views and which outcomes they have."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from hostfactor import FactorClassifier, FactorOrdinal, cross_validate, validate
from hostfactor.cli.app import app
from hostfactor.report import make_report, validation_report

pytestmark = pytest.mark.filterwarnings("ignore:.*Each sample is read|.*lack the view")
COHORTS = np.repeat(["array", "seq"], 50)


@pytest.fixture(scope="module")
def two_cohorts(simulator):
    array_X, array_y = simulator.draw_cohort(50, 1)
    seq_X, seq_y = simulator.draw_cohort(50, 2, platform=2)
    return pd.concat([array_X, simulator.draw_counts(seq_X)]), pd.concat([array_y, seq_y])


@pytest.mark.parametrize("n_in_second_cohort", [*(pytest.param(count, marks=pytest.mark.slow) for count in (0, 3)), 5])
def test_view_that_few_samples_of_a_cohort_have(two_cohorts, n_in_second_cohort):
    X, y = two_cohorts
    views = {"rna": X.iloc[:, 20:], "protein": X.iloc[: 50 + n_in_second_cohort, :20]}
    model = FactorClassifier(scale={"protein": "auto"}).fit(views, y, cohorts=COHORTS)
    assert any("too few to align" in message for message in model.notices_) == (n_in_second_cohort > 0)
    assert "Views" in make_report(model, {"rna": views["rna"]}, y).html()

    validation = cross_validate(model, views, y, cohorts=COHORTS, jobs=1)
    assert min(metrics["auc"] for metrics in validation.metrics["status"]["cohorts"].values()) > 0.9
    assert "In 1 of 2 folds, too few training samples have or vary in the view 'protein'." in validation.notices


def test_imputed_and_reported_values_have_one_scale(two_cohorts):
    X, y = two_cohorts
    model = FactorClassifier().fit(X, y, cohorts=COHORTS)
    incomplete_X = X.copy()
    incomplete_X.iloc[::2, 0] = np.nan
    means = model.impute(incomplete_X).values.iloc[:, 0].groupby([COHORTS, np.arange(100) % 2]).mean()
    assert np.ptp(means) < 0.5
    reported = make_report(model, X, y).data.gene_values.standardized.astype(float)
    assert np.abs(reported[:50].mean(axis=0) - reported[50:].mean(axis=0)).max() < 0.5


def test_cohort_is_validated_on_the_outcomes_that_it_has(simulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = simulator.draw_cohort(80, 1)
    new_X, new_y = simulator.draw_cohort(40, 2)
    grades = pd.DataFrame({"grade": (y == "sick") + np.arange(80) % 2, "stage": np.arange(80) % 3})
    model = FactorOrdinal().fit(X, grades)
    model.save("model.npz")
    new_grades = pd.DataFrame({"grade": (new_y == "sick") + np.arange(40) % 2})
    validation = validate(model, new_X, new_grades.assign(stage=None))
    assert list(validation.metrics) == ["grade"]
    assert "so it is not validated" in validation_report(validation).html()

    new_X.rename_axis("sample").to_csv("x.csv")
    new_grades.rename_axis("sample").to_csv("metadata.csv")
    result = CliRunner().invoke(app, ["validate", "model.npz", "x.csv", "--samples", "metadata.csv", "--out", "out"])
    assert "metadata.csv has no column 'stage'" in result.stderr
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert list(metrics) == ["grade"]
    assert metrics["grade"]["c_index"] == pytest.approx(validation.metrics["grade"]["c_index"], abs=0.01)


def test_coverage_is_required_for_each_outcome(simulator):
    X, y = simulator.draw_cohort(200, 1)
    gene = X.iloc[:, 60]
    weak_outcome = gene + np.random.default_rng(0).normal(0, 0.9, 200) > gene.mean()
    model = FactorClassifier().fit(X, pd.DataFrame({"status": y, "weak": weak_outcome}))
    with pytest.raises(ValueError, match="70% is needed"):
        model.predict(X.iloc[:, :50])


def test_sample_with_only_an_unalignable_view_is_rejected(two_cohorts):
    X, y = two_cohorts
    views = {"rna": X.iloc[:99, 20:], "protein": X.iloc[np.r_[:50, 99], :20]}
    with pytest.raises(ValueError, match="'p2_49' has only views that too few"):
        FactorClassifier().fit(views, y, cohorts=COHORTS)
