"""The default positive class is the one that is not the control."""

import numpy as np
import pytest
from scipy.special import expit

from hostfactor import FactorClassifier
from hostfactor._outcomes.positive_class import select_positive_class

CASE_AND_CONTROL_LABELS = [
    # The labels of public cohorts.
    ("SLE", "healthy"),
    ("asthma", "control"),
    ("active", "latent"),
    ("COVID-19", "non-COVID-19"),
    ("critical", "noncritical"),
    ("symptomatic", "asymptomatic"),
    ("died", "survived"),
    ("poor", "good"),
    ("ERpos", "ERneg"),
    ("mutated", "unmutated"),
    ("recurrence", "norecurrence"),
    ("MUT", "WT"),
    ("Tumor", "Normal"),
    ("severe", "mild"),
    ("sepsis", "no_sepsis"),
    ("sepsis", "sirs"),
    ("ACR", "Stable"),
    ("progressor", "nonprogressor"),
    ("tb_hiv", "hiv_only"),
    ("ATB", "LTB"),
    ("ATB", "HC"),
    ("LTBI", "Control"),
    ("PTB", "OD"),
    ("TB", "other"),
    ("latent", "healthy"),
    ("melioidosis", "other_sepsis"),
    ("Asymptomatic", "healthy"),
    # Other conventions.
    ("case", "sibling"),
    ("AD", "CTRL"),
    ("HD", "control"),
    ("HIV+", "HIV-"),
    ("H1N1", "mock"),
    ("drug", "placebo"),
    ("KO", "wild-type"),
    ("Yes", "no"),
    ("non-survivor", "survivor"),
    ("sepsis non-survivor", "sepsis survivor"),
    ("Nonsurvivors", "Survivor"),
    ("abnormal", "normal"),
    ("unfavorable", "favorable"),
    ("febrile", "afebrile"),
    ("RSV", "uninfected"),
    ("relapse", "relapse-free"),
    ("WT infected", "WT mock"),
    ("disease control", "healthy control"),
    ("non-small cell lung cancer", "benign"),
    ("sick", "well"),
]


@pytest.mark.parametrize(("case", "control"), CASE_AND_CONTROL_LABELS)
def test_control_is_not_positive(case, control):
    assert select_positive_class([case, control]) == case
    assert select_positive_class([control, case]) == case


@pytest.mark.parametrize("classes", [["ALL", "AML"], ["0", "1"], ["-1", "1"], [0, 1], [False, True], ["a", "b"]])
def test_second_class_is_positive_without_a_control(classes):
    assert select_positive_class(classes) == classes[1]


def test_sensitivity_refers_to_the_cases_and_probabilities_to_sorted_classes(cohort):
    labels = {"sick": "SLE", "well": "healthy"}
    model = FactorClassifier(sensitivity=0.97).fit(cohort.X, cohort.y.map(labels))
    assert list(model.classes_) == ["SLE", "healthy"]
    assert set(model.signature().index.get_level_values(0)) == {"status:SLE"}
    is_case = (cohort.new_y == "sick").to_numpy()
    probabilities = model.predict_proba(cohort.new_X)
    assert probabilities[is_case, 0].mean() > 0.7
    np.testing.assert_allclose(expit(model.decision_function(cohort.new_X)), probabilities[:, 1], atol=1e-6)
    is_called = model.predict(cohort.new_X) == "SLE"
    np.testing.assert_array_equal(is_called, probabilities[:, 0] >= model.threshold_)
    assert is_called[is_case].mean() > is_case[is_called].mean()
