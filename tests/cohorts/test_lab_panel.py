import re

import numpy as np
import pytest

from hostfactor import FactorClassifier, FactorRegressor, InputError, cross_validate, load
from hostfactor._model.formulas import format_formulas
from hostfactor._regression.threshold import compute_conformal_threshold

pytestmark = pytest.mark.filterwarnings("ignore:.*converted")


def evaluate_formula(formula, sample):
    """Evaluate a formula from its text alone, by translating it to Python."""
    namespace = {"log2": np.log2, "sample": sample.copy()}
    source = re.sub(r"\[(.*?)\]", r"sample['\1']", formula).replace("^", "**").replace("x(v) =", "x = lambda v:")
    for step in source.split("; "):
        nondetect = re.fullmatch(r"(.*) = (.*) if it is (.*)", step)
        if nondetect:
            gene, limit, codes = nondetect.groups()
            exec(f"if {gene} in [{codes.replace(' or', ',')}]: {gene} = {limit}", namespace)
        else:
            exec(step, namespace)
    return namespace["score"]


@pytest.mark.parametrize("scale", ["log", "linear", "counts", "ct"])
def test_formula_reproduces_the_score(simulator, scale):
    converters = {"log": lambda X: X, "linear": lambda X: 2**X, "counts": simulator.draw_counts, "ct": lambda X: 36 - X}
    convert = converters[scale]
    X, y = simulator.draw_cohort(80, 1)
    new_X = convert(simulator.draw_cohort(5, 2)[0])
    panel = FactorClassifier(panel_size=10, scale="ct" if scale == "ct" else "auto").fit(convert(X), y)
    assert len(panel.panel_) == 10
    assert panel.panel_["reference"].count() == 2
    (formula,) = format_formulas(panel.model_).values()
    assert set(re.findall(r"\[(.*?)\]", formula)) == set(panel.panel_.index)
    scores = [evaluate_formula(formula, sample) for _, sample in new_X.iterrows()]
    np.testing.assert_allclose(scores, panel.decision_function(new_X), atol=2e-3)


def test_intercept_has_the_units_of_a_continuous_target(simulator):
    X, y = simulator.draw_cohort(80, 1)
    model = FactorRegressor().fit(X, 100 + 20.0 * (y == "sick"))
    signature = model.signature().droplevel("task")
    predicted = signature["intercept"].iloc[0] + (X - signature["mean"]) @ signature["weight"]
    np.testing.assert_allclose(predicted, model.predict(X), atol=1e-3)


def test_panel_of_counts_scores_single_pcr_samples(simulator):
    X, y = simulator.draw_cohort(100, 1)
    new_counts = simulator.draw_counts(simulator.draw_cohort(15, 2)[0])
    panel = FactorClassifier(panel_size=10).fit(simulator.draw_counts(X), y)
    cts = 33 - np.log2(new_counts[panel.panel_.index])
    reference_genes = panel.panel_["reference"].dropna().index
    delta_cts = cts.sub(cts[reference_genes].mean(axis=1), axis=0)
    for pcr_values in (cts, delta_cts, 2**-delta_cts):
        individual = [panel.predict_proba(pcr_values[row : row + 1])[0] for row in range(15)]
        np.testing.assert_allclose(individual, panel.predict_proba(new_counts), atol=1e-4)


def test_cts_that_fit_no_conversion_are_not_read_as_counts(simulator):
    X, y = simulator.draw_cohort(100, 1)
    new_X, _ = simulator.draw_cohort(1, 2)
    panel = FactorClassifier(panel_size=10).fit(simulator.draw_counts(X - X.mean() + 8), y)
    cts = 25 - (new_X - X.mean())[panel.panel_.index] + 2 * (-1.0) ** np.arange(10)
    with pytest.raises(InputError, match="shifted"):
        panel.predict(cts)


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_conformal_threshold_has_the_requested_coverage(coverage):
    draws = np.random.default_rng(0).standard_normal((4000, 20))
    is_covered = [scores[0] >= compute_conformal_threshold(scores[1:], coverage) for scores in draws]
    assert np.mean(is_covered) == pytest.approx(coverage, abs=0.025)


@pytest.mark.parametrize(
    ("criterion", "label"), [("sensitivity", "sick"), pytest.param("specificity", "healthy", marks=pytest.mark.slow)]
)
def test_threshold_generalizes_and_is_saved(simulator, criterion, label, tmp_path):
    X, y = simulator.draw_noisy_cohort(480, 1, prevalence=0.4)
    new_X, new_y = simulator.draw_noisy_cohort(1000, 2, prevalence=0.4)
    default = FactorClassifier().fit(X, y)
    thresholded = FactorClassifier(**{criterion: 0.95}).fit(X, y)
    thresholded.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")

    assert np.mean(default.predict(new_X)[new_y == label] == label) < 0.87
    assert np.mean(loaded.predict(new_X)[new_y == label] == label) == pytest.approx(0.95, abs=0.05)
    probabilities = thresholded.predict_proba(new_X)
    np.testing.assert_array_equal(probabilities, default.predict_proba(new_X))
    np.testing.assert_array_equal(thresholded.predict(new_X) == "sick", probabilities[:, 1] >= thresholded.threshold_)


def test_cross_validation_evaluates_labels_at_the_threshold_of_each_fold(simulator):
    X, y = simulator.draw_noisy_cohort(120, 1, prevalence=0.4)
    validation = cross_validate(FactorClassifier(sensitivity=0.95), X, y, n_folds=3, jobs=1)
    metrics = validation.metrics["status"]
    labels = validation.predictions["status"]
    assert metrics["accuracy"] == pytest.approx(np.mean(labels == y))
    assert metrics["classes"]["sick"]["tpr"] == pytest.approx(np.mean(labels[y == "sick"] == "sick"))
    assert metrics["classes"]["sick"]["tpr"] > 0.85


def test_threshold_requires_one_criterion_and_two_classes(simulator):
    X, y = simulator.draw_cohort(30, 1)
    with pytest.raises(InputError, match="mutually exclusive"):
        FactorClassifier(sensitivity=0.9, specificity=0.9).fit(X, y)
    with pytest.raises(InputError, match="at most 1"):
        FactorClassifier(sensitivity=90).fit(X, y)
    with pytest.raises(InputError, match="no effect without an outcome of two classes"):
        FactorClassifier(sensitivity=0.9).fit(X, np.arange(30) % 3)
    with pytest.raises(InputError, match="partial_fit"):
        FactorClassifier(sensitivity=0.9).partial_fit(X, y)
    with pytest.warns(UserWarning, match="15 samples of one class of 'status' can guarantee a sensitivity of only 94%"):
        FactorClassifier(sensitivity=0.99).fit(X, y)
