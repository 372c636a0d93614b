"""Cohorts that differ in their outcomes, with genes that are noise within each cohort."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from hostfactor import FactorClassifier, FactorOrdinal, FactorRegressor, FactorSurvival, cross_validate, validate
from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._evaluation.metrics import Bootstrap, compute_subgroup_metrics

pytestmark = pytest.mark.filterwarnings("ignore:No factor|Each sample is read|.*far from the training")

PREVALENCES = (0.15, 0.85, 0.3, 0.7)
# By estimator, the primary metric and its value at chance.
PRIMARY_METRICS = {
    FactorClassifier: ("auc", 0.5),
    FactorOrdinal: ("c_index", 0.5),
    FactorRegressor: ("r2", 0.0),
    FactorSurvival: ("c_index", 0.5),
}


def draw_labels(estimator_class, risks, rng):
    """Draw labels that increase with the probabilities `risks`."""
    latent = np.log(risks / (1 - risks)) + rng.logistic(size=len(risks))
    if estimator_class is FactorSurvival:
        return pd.DataFrame({"time": np.exp(-latent), "event": rng.random(len(risks)) < 0.8})
    by_estimator = {FactorClassifier: (latent > 0).astype(int), FactorOrdinal: np.digitize(latent, [-1, 1])}
    return by_estimator.get(estimator_class, latent)


def draw_null_cohorts(estimator_class, seed, cohort_size=40, n_genes=400):
    rng = np.random.default_rng(seed)
    cohorts = np.repeat(np.arange(len(PREVALENCES)), cohort_size)
    platform_means = rng.uniform(5, 12, n_genes) + rng.normal(0, 0.5, (len(PREVALENCES), n_genes))
    X = platform_means[cohorts] + rng.normal(0, 0.5, (len(cohorts), n_genes))
    return X, draw_labels(estimator_class, np.array(PREVALENCES)[cohorts], rng), cohorts.astype(str)


@pytest.mark.parametrize("seed", range(3))
def test_cohort_transforms_do_not_carry_the_prevalence(seed):
    X, y, cohorts = draw_null_cohorts(FactorClassifier, seed, cohort_size=200, n_genes=1000)
    is_train = np.arange(len(y)) % 5 == 0
    model = FactorClassifier().fit(X[is_train], y[is_train], cohorts=cohorts[is_train])
    assert roc_auc_score(y[~is_train], model.decision_function(X[~is_train])) == pytest.approx(0.5, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("estimator_class", PRIMARY_METRICS)
def test_cross_validation_is_at_chance(estimator_class):
    key, chance = PRIMARY_METRICS[estimator_class]
    runs = []
    for seed in range(6):
        X, y, cohorts = draw_null_cohorts(estimator_class, seed)
        (metrics,) = cross_validate(estimator_class(), X, y, cohorts=cohorts, n_folds=4, jobs=1).metrics.values()
        runs.append({"value": metrics[key], "lower": metrics[f"{key}_interval"][0], "p": metrics["p_value"]})
    runs = pd.DataFrame(runs)
    assert runs["value"].mean() == pytest.approx(chance, abs=0.05)
    assert np.sum((runs["p"] <= 0.05) | (runs["lower"] > chance)) <= 1


@pytest.mark.parametrize("estimator_class", PRIMARY_METRICS)
def test_validation_gives_no_credit_for_recognizing_the_cohort(simulator, estimator_class):
    """The predictions follow each cohort's risk, and are unrelated to the labels within a cohort."""
    rng = np.random.default_rng(0)

    def draw_genes(risks, seed):
        X, _ = simulator.draw_cohort(len(risks), seed, prevalence=0)
        return X.to_numpy() + 2 * np.outer(np.log(risks / (1 - risks)), simulator.loadings[0])

    training_risks = rng.uniform(0.05, 0.95, 150)
    model = estimator_class().fit(draw_genes(training_risks, 1), draw_labels(estimator_class, training_risks, rng))
    risks = np.repeat([0.15, 0.85], 200)
    validation = validate(model, draw_genes(risks, 2), draw_labels(estimator_class, risks, rng), cohorts=risks)
    (metrics,) = validation.metrics.values()
    key, chance = PRIMARY_METRICS[estimator_class]
    assert metrics[key] < chance + 0.07
    assert metrics[f"{key}_interval"][0] < chance
    assert metrics["calibration_slope_interval"][0] < 0
    assert metrics.get("sensitivity_at_specificity", 0) < 0.2


def test_cohort_of_cases_is_not_ranked_against_a_cohort_of_controls(simulator, model):
    case_X, case_y = simulator.draw_cohort(20, 2, prevalence=1)
    control_X, control_y = simulator.draw_cohort(20, 3, prevalence=0)
    metrics = validate(model, {"a": case_X, "b": control_X}, {"a": case_y, "b": control_y}).metrics["status"]
    assert "auc" not in metrics
    assert metrics["accuracy"] > 0.8


def test_subgroup_metrics_compare_samples_within_cohorts():
    cohorts = np.repeat([0, 1], 20)
    is_case = np.tile(np.arange(20) < 3, 2) != cohorts
    probability = 0.2 + 0.6 * cohorts
    predictions = pd.DataFrame({"y:False": 1 - probability, "y:True": probability, "fold": 1})
    column = MetadataColumn("y", is_case.tolist(), CLASSES)
    bootstrap = Bootstrap(groups=None, seed=0, cohorts=cohorts)
    subgroups = compute_subgroup_metrics(column, predictions, bootstrap, {"all": np.arange(40)})
    assert subgroups["all"]["auc"] == 0.5
