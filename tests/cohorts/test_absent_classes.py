"""Cohorts that lack a class of the model, on platforms that keep all or little of its signal."""

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier, FactorOrdinal, cross_validate, validate
from tests.support.command_line import read_tsv

pytestmark = pytest.mark.filterwarnings("ignore:Only cohort|Each sample is read|.*are absent")

TRAINING_LABELS = np.repeat(["healthy", "mimic", "sick"], [27, 27, 12])
NEW_LABELS = np.repeat(["healthy", "sick"], 30)


def draw_diseases(simulator, labels, seed, platform, signal_fraction=1.0):
    """Draw two diseases that share a network, and differ in another. A platform may replace some variance by noise."""
    X, _ = simulator.draw_cohort(len(labels), seed, 0, platform, offset_sd=2)
    X += np.column_stack([4 * (labels != "healthy"), 3 * (labels == "mimic")]) @ simulator.loadings[:2]
    noise = np.random.default_rng(seed).standard_normal(X.shape) * X.std().to_numpy()
    return X.mean() + np.sqrt(signal_fraction) * (X - X.mean()) + np.sqrt(1 - signal_fraction) * noise


@pytest.fixture(scope="module")
def disease_model(simulator):
    return FactorClassifier().fit(draw_diseases(simulator, TRAINING_LABELS, 1, platform=0), TRAINING_LABELS)


def test_cohort_with_little_signal_does_not_collapse_into_one_class(simulator, disease_model):
    labels = []
    for platform in range(1, 7):
        X = draw_diseases(simulator, NEW_LABELS, 1 + platform, platform, signal_fraction=0.03)
        labels.append(disease_model.aligned_to(X, scale="log").predict(X))
    assert np.mean(np.array(labels) == "mimic", axis=1).max() < 1 / 3
    assert np.mean(labels == NEW_LABELS) > 0.58


def test_class_that_is_declared_absent_is_not_predicted_without_signal(simulator, disease_model):
    X = draw_diseases(simulator, NEW_LABELS, 2, platform=1, signal_fraction=0)
    aligned = disease_model.aligned_to(X, prevalence={"healthy": 0.7, "sick": 0.3}, scale="log")
    np.testing.assert_allclose(aligned.predict_proba(X).mean(axis=0), [0.7, 0, 0.3], atol=0.12)


def test_class_that_the_held_out_cohort_lacks_is_rarely_predicted(simulator):
    labels = {"a": np.repeat(["flu", "healthy", "sepsis"], [30, 24, 12]), "b": np.repeat(["healthy", "sepsis"], 24)}
    tables = {}
    for platform, (cohort, cohort_labels) in enumerate(labels.items(), 1):
        X, _ = simulator.draw_cohort(len(cohort_labels), platform, 0, platform)
        tables[cohort] = X + 4 * (cohort_labels[:, None] == ["flu", "sepsis"]) @ simulator.loadings[:2]
    X = pd.concat(tables.values())
    y = pd.Series(np.concatenate(list(labels.values())), X.index, name="y")
    cohorts = np.repeat(["a", "b"], [66, 48])
    predicted = cross_validate(FactorClassifier(), X, y, cohorts=cohorts, jobs=1).predictions["y"][66:]
    assert np.mean(predicted == "flu") < 0.1
    assert np.mean(predicted == labels["b"]) > 0.85
    validation = validate(FactorClassifier().fit(tables["a"], y[:66]), tables["b"], y[66:])
    assert np.mean(validation.predictions["y"] == predicted) > 0.95


def test_class_of_one_training_cohort_is_recognized_in_the_other(simulator):
    labels = [TRAINING_LABELS, NEW_LABELS]
    X = pd.concat([draw_diseases(simulator, labels[index], 1 + index, platform=index) for index in range(2)])
    model = FactorClassifier().fit(X, np.concatenate(labels), cohorts=np.repeat(["a", "b"], [66, 60]))
    new_labels = np.repeat(["healthy", "mimic", "sick"], 40)
    for platform in range(2):
        assert model.score(draw_diseases(simulator, new_labels, 5, platform), new_labels) > 0.8


def test_ordinal_cohort_may_lack_grades(simulator):
    def draw_grades(grades, seed, platform):
        X, _ = simulator.draw_cohort(len(grades), seed, 0, platform)
        return X + 4 * np.outer(grades, simulator.loadings[0])

    training_grades = np.repeat([1, 2, 3], 30)
    model = FactorOrdinal().fit(draw_grades(training_grades, 1, platform=0), training_grades)
    for present_grades in ([1], [3], [1, 2], [2, 3], [1, 3]):
        grades = np.resize(present_grades, 60)
        X = draw_grades(grades, 2, platform=3)
        assert np.mean(model.aligned_to(X).predict(X) == grades) > 0.8, present_grades


@pytest.mark.slow
def test_pbmc_cohort_without_sarcoidosis_is_not_predicted_to_have_it(shared_data):
    """The model of whole blood has little signal in these cells, so no class may dominate."""

    def read_cohort(name):
        X = read_tsv(shared_data / "sets" / name / "expression.tsv.gz").T
        return X, read_tsv(shared_data / "sets" / name / "samples.tsv")["label"].reindex(X.index)

    predictions = validate(FactorClassifier().fit(*read_cohort("tb_gse34608")), *read_cohort("tb_gse56153")).predictions
    assert np.mean(predictions["label"] == "sarcoidosis") < 0.6
    assert predictions["label:sarcoidosis"].mean() < 0.42
