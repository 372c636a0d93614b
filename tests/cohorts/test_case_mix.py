"""Alignment to a cohort whose distribution of outcomes differs from that of training and is not declared."""

import re

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier, FactorRegressor, FactorSurvival, load, validate
from hostfactor._simulation import make_survival_target

pytestmark = pytest.mark.filterwarnings("ignore:.*converted|.*are absent|Each sample is read")


def parse_estimate(aligned):
    """Return the estimated prevalence and its standard error, as fractions."""
    return [float(percentage) / 100 for percentage in re.findall(r"(\d+)%", aligned.notices_[-1])]


@pytest.mark.parametrize("prevalence", [0, 0.2, 0.5, 0.9, 1])
@pytest.mark.parametrize("data_format", ["logs", "counts", "Cts"])
def test_prevalence_is_estimated_without_labels(simulator, model, prevalence, data_format):
    logs, y = simulator.draw_cohort(80, 5, prevalence, platform=4)
    X = {"logs": logs, "counts": simulator.draw_counts(logs), "Cts": 36 - logs}[data_format]
    aligned = model.aligned_to(X)
    estimate, _ = parse_estimate(aligned)
    assert estimate == pytest.approx(prevalence, abs=0.2)
    assert aligned.score(X, y) > 0.8


def test_validation_detects_a_cohort_of_cases(simulator, model):
    X, y = simulator.draw_cohort(60, 5, 1, platform=4)
    metrics = validate(model, X, y).metrics["status"]
    assert metrics["accuracy"] > 0.85
    assert metrics["brier"] < 0.1


def test_validation_does_not_read_the_labels(simulator, model):
    X, y = simulator.draw_cohort(40, 5, 0.8, platform=4)
    flipped_y = y.map({"sick": "healthy", "healthy": "sick"})
    expected = validate(model, X, y).predictions["status:sick"]
    np.testing.assert_array_equal(validate(model, X, flipped_y).predictions["status:sick"], expected)


@pytest.mark.parametrize("prevalence", [0, 1])
def test_unidentifiable_prevalence_gives_uncertain_probabilities(simulator, model, prevalence):
    """Centered genes have no level, and one class has the same shape as the other."""
    X, _ = simulator.draw_cohort(80, 5, prevalence, platform=4)
    X -= X.mean()
    aligned = model.aligned_to(X, scale="log")
    _, standard_error = parse_estimate(aligned)
    assert standard_error > 0.25
    assert np.abs(aligned.predict_proba(X)[:, 1] - 0.5).mean() < 0.22


def test_shape_identifies_the_prevalence_without_a_level(simulator, model):
    X, y = simulator.draw_cohort(200, 5, 0.85, platform=4)
    X -= X.mean()
    aligned = model.aligned_to(X, scale="log")
    estimate, _ = parse_estimate(aligned)
    assert estimate == pytest.approx(0.85, abs=0.1)
    assert aligned.score(X, y) > 0.9


def test_estimate_is_saved_and_replayed(simulator, model_or_panel, tmp_path):
    X, _ = simulator.draw_cohort(40, 5, 0.9, platform=4)
    aligned = model_or_panel.aligned_to(X)
    aligned.save(tmp_path / "aligned.npz")
    loaded = load(tmp_path / "aligned.npz")
    later_X, _ = simulator.draw_cohort(20, 6, 0, platform=4)
    individual = [loaded.predict_proba(later_X[row : row + 1])[0] for row in range(3)]
    np.testing.assert_allclose(individual, aligned.predict_proba(later_X)[:3], atol=1e-12)


def test_estimate_is_independent_of_sample_and_gene_order(simulator, model):
    X, _ = simulator.draw_cohort(40, 5, 0.9, platform=4)
    expected = model.aligned_to(X).predict_proba(X)
    np.testing.assert_allclose(model.aligned_to(X.iloc[::-1, ::-1]).predict_proba(X), expected, atol=1e-4)


def test_cohort_of_one_of_three_classes_is_identified(simulator):
    def draw_classes(labels, seed, platform):
        X, _ = simulator.draw_cohort(len(labels), seed, 0, platform)
        return X + 4 * np.column_stack([labels == "sick", labels == "other"]) @ simulator.loadings[:2]

    y = np.repeat(["healthy", "other", "sick"], 40)
    model = FactorClassifier().fit(draw_classes(y, 1, platform=0), y)
    for label in np.unique(y):
        X = draw_classes(np.repeat(label, 50), 2, platform=4)
        assert np.mean(model.aligned_to(X).predict(X) == label) > 0.8


def test_mean_of_a_continuous_outcome_is_estimated(simulator):
    def draw_ages(mean_age, seed, platform):
        X, _ = simulator.draw_cohort(100, seed, 0, platform)
        ages = np.random.default_rng(50 + seed).normal(mean_age, 10, len(X))
        return X + np.outer((ages - 50) / 4, simulator.loadings[0]), ages

    regressor = FactorRegressor().fit(*draw_ages(50, 1, platform=0))
    X, ages = draw_ages(62, 2, platform=4)
    assert regressor.aligned_to(X).predict(X).mean() == pytest.approx(ages.mean(), abs=4)


def test_mean_risk_of_a_survival_cohort_is_estimated(simulator):
    def draw_risks(mean, seed, platform):
        X, _ = simulator.draw_cohort(200, seed, 0, platform, offset_sd=0.5)
        risks = np.random.default_rng(50 + seed).normal(mean, 1, len(X))
        return X + np.outer(3 * risks, simulator.loadings[0]), risks

    X, risks = draw_risks(0, 1, platform=0)
    model = FactorSurvival().fit(X, make_survival_target(risks, np.random.default_rng(0)))
    for mean_risk in (-1, 0, 1):
        expected = model.predict(draw_risks(mean_risk, 2, platform=0)[0]).mean()
        X, _ = draw_risks(mean_risk, 2, platform=4)
        aligned = model.aligned_to(X)
        assert "mean risk that was estimated" in aligned.notices_[-1]
        assert aligned.predict(X).mean() == pytest.approx(expected, abs=0.4)


def test_standard_error_covers_the_error_of_a_weak_signature(simulator):
    model = FactorClassifier().fit(*simulator.draw_noisy_cohort(60, 1))
    z_scores = []
    for platform, prevalence in enumerate(np.linspace(0, 1, 12), 1):
        X, _ = simulator.draw_noisy_cohort(40, 1 + platform, prevalence=prevalence, platform=platform, offset_sd=2)
        estimate, standard_error = parse_estimate(model.aligned_to(X, scale="log"))
        z_scores.append((estimate - prevalence) / standard_error)
    assert 0.4 < np.sqrt(np.mean(np.square(z_scores))) < 1.3


def test_each_of_several_outcomes_is_estimated(simulator):
    def draw_outcomes(n_samples, seed, prevalence, platform):
        X, y = simulator.draw_cohort(n_samples, seed, prevalence, platform)
        has_fever = np.random.default_rng(50 + seed).random(n_samples) < prevalence
        outcomes = pd.DataFrame({"status": y, "fever": np.where(has_fever, "yes", "no")})
        return X + 3 * np.outer(has_fever, simulator.loadings[1]), outcomes

    model = FactorClassifier().fit(*draw_outcomes(120, 1, 0.5, platform=0))
    X, outcomes = draw_outcomes(60, 2, 1, platform=4)
    assert np.all(np.mean(model.aligned_to(X).predict(X) == outcomes.to_numpy(), axis=0) > 0.8)


def test_covariates_and_missing_values_do_not_bias_the_estimate(simulator):
    def draw_with_sex(seed, prevalence, male_fraction, platform):
        X, y = simulator.draw_cohort(100, seed, prevalence, platform)
        rng = np.random.default_rng(50 + seed)
        is_male = rng.random(len(X)) < male_fraction
        X = (X + 3 * np.outer(is_male, simulator.loadings[0])).mask(rng.random(X.shape) < 0.05)
        return X, y, pd.DataFrame({"sex": np.where(is_male, "male", "female")}, X.index)

    X, y, covariates = draw_with_sex(1, 0.5, 0.5, platform=0)
    model = FactorClassifier().fit(X, y, covariates=covariates)
    X, y, covariates = draw_with_sex(2, 0.1, 0.9, platform=4)
    estimate, _ = parse_estimate(model.aligned_to(X, covariates=covariates))
    assert estimate == pytest.approx(0.1, abs=0.15)
