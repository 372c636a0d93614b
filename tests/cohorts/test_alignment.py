import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostfactor import FactorClassifier, FactorModel, FactorOrdinal, FactorRegressor, InputError, load

pytestmark = pytest.mark.filterwarnings("ignore:.*converted|.*are absent")


@pytest.fixture(scope="module")
def regressor(simulator):
    X, y = simulator.draw_cohort(100, 1)
    return FactorRegressor().fit(X.to_numpy(), (y == "sick").to_numpy(float))


def compute_accuracy(model, X, y):
    return np.mean(model.predict(X) == y)


@pytest.mark.parametrize("data_format", ["logs", "intensities", "counts", "Cts", "Ensembl", "Entrez"])
def test_alignment_accepts_any_scale_and_gene_id(simulator, model_or_panel, data_format, tmp_path):
    logs, y = simulator.draw_cohort(260, 6, platform=2)
    versioned_ids = (simulator.gene_ids["ensembl"] + ".7").tolist()
    X = {
        "logs": logs,
        "intensities": 2**logs,
        "counts": simulator.draw_counts(logs),
        "Cts": 36 - logs,
        "Ensembl": simulator.draw_counts(logs).set_axis(versioned_ids, axis=1),
        "Entrez": logs.set_axis(simulator.gene_ids["entrez"].tolist(), axis=1),
    }[data_format]
    original_model = model_or_panel.model_
    model_or_panel.aligned_to(X[:60]).save(tmp_path / "aligned.npz")
    assert model_or_panel.model_ is original_model

    aligned = load(tmp_path / "aligned.npz")
    test_X = X[60:]
    assert compute_accuracy(aligned, test_X, y[60:]) > 0.85
    individual = [aligned.predict_proba(test_X[row : row + 1])[0] for row in range(5)]
    np.testing.assert_allclose(individual, aligned.predict_proba(test_X)[:5], atol=1e-12)


@settings(max_examples=8)
@given(seed=st.integers(0, 100))
def test_alignment_with_a_prevalence_is_invariant_to_gene_offsets(simulator, model, seed):
    X, _ = simulator.draw_cohort(30, 6, platform=2)
    shifted = X + np.random.default_rng(seed).normal(0, 1, X.shape[1])
    expected = model.aligned_to(X, prevalence=0.5).predict_proba(X)
    np.testing.assert_allclose(model.aligned_to(shifted, prevalence=0.5).predict_proba(shifted), expected, atol=1e-4)


def test_alignment_reports_the_source_of_the_case_mix(simulator, model):
    X, _ = simulator.draw_cohort(30, 6, platform=2)
    assert re.search(r"\(\d+% sick\) that was estimated.*standard error of \d+%", model.aligned_to(X).notices_[-1])
    assert "given their mix of classes (20% sick)" in model.aligned_to(X, prevalence=0.2).notices_[-1]


@pytest.mark.parametrize("prevalence", [0.1, 1.0])
def test_known_prevalence_corrects_the_labels(simulator, model_or_panel, prevalence):
    X, y = simulator.draw_cohort(150, 7, prevalence, platform=2)
    assert compute_accuracy(model_or_panel.aligned_to(X, prevalence=0.5), X, y) < 0.75
    aligned = model_or_panel.aligned_to(X, prevalence=prevalence)
    assert compute_accuracy(aligned, X, y) > 0.87
    aligned_by_class = model_or_panel.aligned_to(X, prevalence={"Healthy": 1 - prevalence})
    np.testing.assert_allclose(aligned_by_class.predict_proba(X), aligned.predict_proba(X), atol=1e-6)


def test_reference_samples_of_a_rare_class_give_the_prevalence_on_average(simulator, model_or_panel):
    percentages = []
    for seed in range(6):
        X, y = simulator.draw_cohort(200, seed, 0.85, platform=2)
        aligned = model_or_panel.aligned_to(X, reference=y[y == "healthy"])
        percentages.append(float(re.search(r"\((\d+)%", aligned.notices_[-1])[1]))
    # The distance between the classes has a relative error of about 6% in the one training set.
    assert np.mean(percentages) == pytest.approx(85, abs=10)


def test_reference_samples_identify_the_prevalence(simulator, model_or_panel):
    X, y = simulator.draw_cohort(200, 8, 0.85, platform=2)
    aligned = model_or_panel.aligned_to(X, reference=y[y == "healthy"][:20])
    assert compute_accuracy(aligned, X, y) > compute_accuracy(model_or_panel.aligned_to(X, prevalence=0.5), X, y) + 0.15
    percentage = re.search(r"\((\d+)%", aligned.notices_[-1])[1]
    assert float(percentage) == pytest.approx(85, abs=12)


def test_three_classes_require_prevalences_by_name(simulator):
    def draw_three_classes(n_samples, seed, **options):
        X, y = simulator.draw_cohort(n_samples, seed, **options)
        is_other = (np.arange(n_samples) % 2 == 1) & (y == "sick").to_numpy()
        return X + 4 * np.outer(is_other, simulator.loadings[1]), y.mask(is_other, "other")

    training_X, training_y = draw_three_classes(150, 1)
    model = FactorClassifier().fit(training_X, training_y)
    X, y = draw_three_classes(100, 2, prevalence=0.9, platform=3)
    aligned = model.aligned_to(X, prevalence={"healthy": 0.1})
    training_mix_accuracy = compute_accuracy(model.aligned_to(X, prevalence={"healthy": 0.5}), X, y)
    assert compute_accuracy(aligned, X, y) > training_mix_accuracy + 0.1
    with pytest.raises(InputError, match="CLASS=FRACTION"):
        model.aligned_to(X, prevalence=0.3)


def test_absent_genes_are_removed_from_the_signature(simulator, model):
    X, y = simulator.draw_cohort(80, 6, platform=2)
    X = X.iloc[:, ::2]
    aligned = model.aligned_to(X)
    assert compute_accuracy(aligned, X, y) > 0.85
    signature = aligned.signature().droplevel("task").dropna()
    assert set(signature.index) == set(X)
    eta = signature["intercept"].iloc[0] + (X - signature["mean"]) @ signature["weight"]
    np.testing.assert_allclose(eta, aligned.explain(X).sum(axis=1), atol=1e-4)


def test_panel_drops_a_gene_that_the_platform_lacks(simulator, panel):
    X, y = simulator.draw_cohort(80, 6, platform=2)
    absent_gene = panel.panel_["status:sick"].abs().idxmax()
    aligned = panel.aligned_to(X.drop(columns=absent_gene))
    assert set(aligned.panel_.index) == set(panel.panel_.index) - {absent_gene}
    assert compute_accuracy(aligned, X[aligned.panel_.index], y) > 0.85


def test_platform_without_the_signature_genes_is_rejected(simulator, model):
    X, _ = simulator.draw_cohort(40, 6, platform=2)
    with pytest.raises(InputError, match=r"recover \d+% of its signature"):
        model.aligned_to(X.loc[:, simulator.loadings[0] == 0])


def test_uncorrelated_signature_genes_increase_the_added_variance(simulator, regressor):
    X, _ = simulator.draw_cohort(80, 6, platform=2)
    permuted = np.random.default_rng(0).permuted(X.to_numpy(), axis=0)
    baseline_variance = regressor.aligned_to(X.to_numpy()).model_.alignment.added_variance
    assert regressor.aligned_to(permuted).model_.alignment.added_variance > 3 * baseline_variance


def test_uncorrelated_signature_genes_give_the_prevalence(simulator, model):
    X, _ = simulator.draw_cohort(80, 6, platform=2)
    permuted = pd.DataFrame(np.random.default_rng(0).permuted(X.to_numpy(), axis=0), X.index, X.columns)
    probabilities = model.aligned_to(permuted, prevalence=0.3).predict_proba(permuted)[:, 1]
    assert probabilities.mean() == pytest.approx(0.3, abs=0.05)


def test_regressor_is_aligned_to_an_array(simulator, regressor):
    new_X, new_y = simulator.draw_cohort(60, 6, platform=2)
    aligned = regressor.aligned_to(new_X.to_numpy())
    assert aligned.score(new_X.to_numpy(), (new_y == "sick").to_numpy(float)) > 0.5


def test_aligned_factor_model_has_standard_scores(simulator):
    X, _ = simulator.draw_cohort(100, 1)
    new_X, _ = simulator.draw_cohort(60, 6, platform=2)
    scores = FactorModel().fit(X).aligned_to(new_X).transform(new_X)
    np.testing.assert_allclose(scores.mean(axis=0), 0, atol=1e-3)
    np.testing.assert_allclose(scores.std(axis=0), 1, atol=0.25)


@pytest.mark.parametrize(
    ("n_samples", "options", "message"),
    [
        (3, {}, "at least 6 samples, and there are 3"),
        (20, {"prevalence": 30}, "a fraction from 0 to 1"),
        (20, {"prevalence": {"ill": 0.3}}, "'ill' is not a class"),
        (20, {"prevalence": {"sick": 0.3, "healthy": 0.3}}, "add up to 0.6"),
        (20, {"prevalence": 0.3, "reference": ["sick"] * 20}, "not both"),
        (20, {"reference": ["sick"] * 3}, "3 values, for 20 samples"),
        (20, {"reference": [None] * 20}, "No reference sample"),
        (20, {"scale": "cycles"}, "scale must be one of"),
    ],
)
def test_invalid_arguments_are_rejected(simulator, model, n_samples, options, message):
    X, _ = simulator.draw_cohort(n_samples, 6, platform=2)
    with pytest.raises(InputError, match=message):
        model.aligned_to(X, **options)


def test_ordinal_outcome_accepts_a_prevalence(simulator):
    def draw_grades(frequencies, seed, platform=0):
        X, _ = simulator.draw_cohort(150, seed, 0, platform)
        grades = np.random.default_rng(seed).choice([1, 2, 3], 150, p=frequencies)
        return X + 4 * np.outer(grades, simulator.loadings[0]), pd.Series(grades, X.index, name="grade")

    training_X, training_y = draw_grades([0.4, 0.4, 0.2], 1)
    model = FactorOrdinal().fit(training_X, training_y)
    X, y = draw_grades([0.1, 0.1, 0.8], 2, platform=3)
    aligned = model.aligned_to(X, prevalence={"3": 0.8})
    assert compute_accuracy(aligned, X, y) > 0.85
    assert compute_accuracy(model.aligned_to(X, prevalence={"3": 0.2}), X, y) < 0.6
    assert compute_accuracy(model.aligned_to(X), X, y) > 0.85
    assert "80% grade 3" in aligned.notices_[-1]


@pytest.mark.parametrize("mean_age", [30, 70])
def test_covariates_of_reference_samples_are_not_read_as_prevalence(simulator, mean_age):
    def draw_cohort(seed, mean_age):
        X, y = simulator.draw_cohort(150, seed)
        age = pd.DataFrame({"age": np.random.default_rng(seed + 50).normal(mean_age, 10, len(X))}, X.index)
        return X + np.outer((age - 50) / 10, simulator.loadings[0]), y, age

    X, y, age = draw_cohort(1, 50)
    model = FactorClassifier().fit(X, y, covariates=age)
    X, y, age = draw_cohort(2, mean_age)
    aligned = model.aligned_to(X, age, reference=y[y == "healthy"][:40])
    assert np.mean(aligned.predict(X, covariates=age) == y) > 0.85
