"""Metrics within the levels of a column, and network scores over time."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from hostfactor import FactorClassifier, InputError, cross_validate
from hostfactor._simulation import make_factor_data
from hostfactor.report import make_report
from hostfactor.report._network_sections import build_time_course_section

SUBJECTS = np.repeat(np.arange(30), 4)
DAYS = np.tile([0, 2, 7, 14], 30)
LABELS = np.where(SUBJECTS % 2, "ill", "well")


@pytest.fixture(scope="module")
def X():
    """Generate data in which one factor is elevated in the ill subjects from day 7."""
    values, _, loadings = make_factor_data(120, 200, 3, density=0.2)
    is_elevated = (LABELS == "ill") & (DAYS >= 7)
    return values + np.outer(4 * is_elevated, loadings[0])


def test_metrics_are_computed_within_each_level_of_a_column(X):
    validation = cross_validate(
        FactorClassifier(), X, LABELS, SUBJECTS, by={"day": DAYS, "class": LABELS}, n_folds=3, jobs=1
    )
    metrics = validation.metrics["y"]
    by_day = metrics["by"]["day"]
    by_class = metrics["by"]["class"]
    probabilities = validation.predictions["y:well"]
    assert list(by_day) == ["0", "2", "7", "14"]
    assert by_day["0"]["auc"] < 0.75
    assert by_day["14"]["auc"] > 0.95
    assert by_day["2"]["auc"] == pytest.approx(roc_auc_score(LABELS[DAYS == 2], probabilities[DAYS == 2]))
    assert "auc" not in by_class["ill"]
    assert by_class["ill"]["accuracy"] == pytest.approx(metrics["classes"]["ill"]["tpr"])
    with pytest.raises(InputError, match="at most 30"):
        cross_validate(FactorClassifier(), X, LABELS, by=[f"id{row}" for row in range(120)])


@pytest.fixture(scope="module")
def model(X):
    return FactorClassifier().fit(X, LABELS, SUBJECTS)


@pytest.mark.parametrize(
    ("metadata", "has_time_course"),
    [
        ({"day": DAYS}, True),
        ({"timepoint": [f"D{day}" for day in DAYS]}, True),
        ({"dose": DAYS}, False),
        ({"days_in_hospital": SUBJECTS}, False),
    ],
)
def test_time_course_requires_a_time_column_that_varies_within_subjects(X, model, metadata, has_time_course):
    section = build_time_course_section(make_report(model, X, LABELS, SUBJECTS, sheet=pd.DataFrame(metadata)).data)
    assert (section is not None) == has_time_course
    if has_time_course:
        charts = list(section.iter_leaves())[1:]
        mean_lines = {mark.label: mark for mark in charts[0].marks if mark.label}
        assert len(charts) == model.n_factors_
        assert list(mean_lines["ill"].x) == [0, 2, 7, 14]
        assert list(np.abs(mean_lines["ill"].y - mean_lines["well"].y) > 1) == [False, False, True, True]
