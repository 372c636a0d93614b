"""Clinical predictors, the Gaussian process, and sample weights."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from hostfactor import FactorClassifier, FactorRegressor, FactorSurvival, InputError, cross_validate, load, validate
from hostfactor._simulation import (
    compute_true_survival,
    make_factor_data,
    make_interaction_classification,
    make_survival_target,
)
from hostfactor.report import make_report

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # The short chains do not converge.
SHORT_CHAIN = {"n_burnin": 30, "n_draws": 30, "n_chains": 1}
METHODS = {
    "vb": {},
    "two-step": {"joint": False},
    "gibbs": {"inference": "gibbs", **SHORT_CHAIN},
    "ibp": {"prior": "ibp", **SHORT_CHAIN},
    "online": {"inference": "online"},
    "panel": {"panel_size": 15},
}
# The second stage receives the draws of both samplers in the same form.
SLOW_IBP = pytest.param("ibp", marks=pytest.mark.slow)
TRAIN = slice(200)
TEST = slice(200, None)


@pytest.fixture(scope="module")
def data():
    """Three factors, two clinical predictors, and a continuous outcome `y` that depends on both."""
    X, scores, _ = make_factor_data(700, 150, 3, density=0.25, size=(0.6, 1.2))
    rng = np.random.default_rng(0)
    clinical = pd.DataFrame({"age": rng.normal(60, 10, 700), "stage": rng.choice(["I", "II", "III"], 700)})
    clinical_eta = (0.1 * (clinical["age"] - 60) + 2 * (clinical["stage"] == "III")).to_numpy()
    noise = rng.normal(0, 0.5, 700)
    y = scores[:, 0] + clinical_eta + noise
    return SimpleNamespace(X=X, y=y, scores=scores, clinical=clinical, clinical_eta=clinical_eta, noise=noise)


@pytest.fixture(scope="module")
def combined_model(data):
    return FactorRegressor().fit(data.X[TRAIN], data.y[TRAIN], predictors=data.clinical[TRAIN])


@pytest.mark.parametrize("method", ["vb", "two-step", "online", "panel", "gibbs", SLOW_IBP])
def test_predictor_weights_are_recovered_and_saved(data, method, tmp_path):
    settings = METHODS[method]
    model = FactorRegressor(**settings).fit(data.X[TRAIN], data.y[TRAIN], predictors=data.clinical[TRAIN])
    model.save(tmp_path / "model.npz")
    model = load(tmp_path)
    weights = model.predictor_weights_["weight"]["y"]
    assert weights["age", ""] == pytest.approx(0.1, rel=0.15)
    assert weights["stage", "III"] - weights["stage", "I"] == pytest.approx(2, rel=0.15)

    test_inputs = {"X": data.X[TEST], "predictors": data.clinical[TEST]}
    y_test = data.y[TEST]
    assert model.score(y=y_test, **test_inputs) > 0.85
    assert model.explain(**test_inputs).sum(axis=1).to_numpy() == pytest.approx(model.predict(**test_inputs))
    assert model.shares_.sum(axis=1).item() == pytest.approx(1)
    if "n_draws" in settings:
        table = model.predict_table(**test_inputs)
        coverage = np.mean((table["lower90(y)"] < y_test) & (y_test < table["upper90(y)"]))
        assert 0.8 < coverage < 0.98


def test_missing_value_or_unseen_level_is_imputed_by_the_mean(combined_model, data):
    predictors = pd.DataFrame({"age": [None, 70, 700], "stage": ["iii ", "IV", None]})
    with pytest.warns(UserWarning, match="'age'|'stage'") as warning_records:
        terms = combined_model.explain(data.X[:3], predictors=predictors)
    assert terms["predictor(age)"].iloc[0] == 0
    assert list(np.sign(terms["predictor(stage)"])) == [1, 0, 0]
    messages = " ".join(str(record.message) for record in warning_records)
    assert "not seen in training ('IV')" in messages
    assert "'700.0', far from its training mean" in messages


def test_validation_on_another_platform_reports_the_clinical_baseline(combined_model, data):
    shifted = data.X[TEST] + np.random.default_rng(0).normal(0, 3, 150).astype(np.float32)
    metrics = validate(combined_model, shifted, data.y[TEST], predictors=data.clinical[TEST]).metrics["y"]
    assert metrics["cohorts"]["new"]["alignment"]
    assert metrics["r2"] > 0.85
    assert metrics["alone"]["predictors"]["r2"] == pytest.approx(data.clinical_eta.var() / data.y.var(), abs=0.06)


def test_only_prediction_requires_the_predictors(combined_model, data):
    assert combined_model.transform(data.X[TEST]).shape == (500, 3)
    with pytest.raises(InputError, match="also predicts from 'age', 'stage'"):
        combined_model.predict(data.X[TEST])
    with pytest.raises(InputError, match="not fitted with the predictor 'sex'"):
        combined_model.predict(data.X[TEST], predictors=data.clinical[TEST].assign(sex="f"))


@pytest.mark.parametrize(
    ("gene_effect", "clinical_effect"), [(2, 0), (0, 1.5), pytest.param(2, 1.5, marks=pytest.mark.slow)]
)
def test_combined_model_matches_the_better_of_genes_and_predictors(data, gene_effect, clinical_effect):
    y = gene_effect * data.scores[:, 0] + clinical_effect * data.clinical_eta + 3 * data.noise > clinical_effect
    validation = cross_validate(FactorClassifier(), data.X[TRAIN], y[TRAIN], predictors=data.clinical[TRAIN], n_folds=3)
    metrics = validation.metrics["y"]
    predictors_only = metrics["alone"]["predictors"]
    genes_only = metrics["alone"]["genes"]
    assert metrics["auc"] > max(predictors_only["auc"], genes_only["auc"]) - 0.01
    assert predictors_only["gain"] == pytest.approx(metrics["auc"] - predictors_only["auc"])
    assert (predictors_only["gain_interval"][0] > 0) == (gene_effect > 0)
    assert (genes_only["gain_interval"][0] > 0) == (clinical_effect > 0)


def test_survival_is_calibrated_with_clinical_and_kernel_terms(data):
    risk = data.clinical_eta / 2 + data.scores[:, 1] ** 2 - 1.3
    y = make_survival_target(risk, np.random.default_rng(0))
    # This test trains on the last 500 samples, and predicts the first 200.
    model = FactorSurvival(nonlinear=True).fit(data.X[200:], y[200:], predictors=data.clinical[200:])
    predicted = model.predict_survival(data.X[:200], [0.5, 1.5], predictors=data.clinical[:200]).ravel()
    expected = compute_true_survival(risk[:200], [0.5, 1.5]).ravel()
    assert np.polyfit(predicted, expected, 1) == pytest.approx([1, 0], abs=0.1)
    assert np.corrcoef(predicted, expected)[0, 1] > 0.93
    page = make_report(model, data.X[200:], y[200:]).html()
    assert "Clinical predictors: time (risk)" in page
    assert "Nonlinear part: time (risk)" in page


def test_kernel_selects_the_two_interacting_factors(tmp_path):
    X, y = make_interaction_classification(1400, seed=0)
    FactorClassifier(nonlinear=True).fit(X[:400], y[:400]).save(tmp_path / "model.npz")
    model = load(tmp_path)
    assert [len(kernel.factor_indices) for kernel in model.model_.kernels] == [2]
    log_odds = model.decision_function(X[400:])
    assert roc_auc_score(y[400:], log_odds) > 0.88
    assert model.explain(X[400:]).sum(axis=1).to_numpy() == pytest.approx(log_odds)
    assert model.shares_["nonlinear"].item() > 0.9


def test_panel_covers_the_interacting_factors(tmp_path):
    X, y = make_interaction_classification(1400, seed=0)
    FactorClassifier(nonlinear=True, panel_size=40).fit(X[:400], y[:400]).save(tmp_path / "model.npz")
    model = load(tmp_path)
    is_in_panel = np.isin(np.arange(1000).astype(str), [gene.removeprefix("x") for gene in model.panel_.index])
    assert is_in_panel.sum() == 40
    log_odds = model.decision_function(np.where(is_in_panel, X[400:], np.nan))
    assert roc_auc_score(y[400:], log_odds) > 0.83
    assert model.explain(X[400:]).sum(axis=1).to_numpy() == pytest.approx(log_odds)
    assert "Its inputs are 2 networks from the panel" in make_report(model, X[:400], y[:400]).html()


@pytest.mark.parametrize("method", ["vb", "two-step", "gibbs", SLOW_IBP])
def test_every_inference_method_supports_a_kernel(data, method):
    y = data.scores[:, 0] + 2 * np.cos(2 * data.scores[:, 1]) + data.noise
    model = FactorRegressor(nonlinear=True, **METHODS[method]).fit(data.X[TRAIN], y[TRAIN])
    assert model.score(data.X[TEST], y[TEST]) > 0.7  # The linear term explains 0.3.


def test_linear_outcome_gets_no_kernel(cohort, classifier):
    model = FactorClassifier(nonlinear=True).fit(cohort.X, cohort.y)
    assert model.predict_proba(cohort.new_X) == pytest.approx(classifier.predict_proba(cohort.new_X))
    assert "the prediction is linear" in " ".join(model.notices_)


def test_equal_weights_have_no_effect_and_zero_weight_drops_the_sample(cohort, classifier):
    X = pd.concat([cohort.X, cohort.new_X[:20]])
    y = pd.concat([cohort.y, cohort.new_y[:20]])
    model = FactorClassifier().fit(X, y, sample_weight=[3] * 120 + [0] * 20)
    assert model.predict_proba(cohort.new_X) == pytest.approx(classifier.predict_proba(cohort.new_X))


@pytest.mark.parametrize("method", ["vb", "two-step", "gibbs"])
def test_sample_weights_determine_the_mix_of_conflicting_subgroups(data, method):
    is_odd = np.arange(200) % 2 == 1
    y = np.where(is_odd, data.scores[TRAIN, 0], data.scores[TRAIN, 1]) + data.noise[TRAIN] / 2
    model = FactorRegressor(**METHODS[method]).fit(data.X[TRAIN], y, sample_weight=np.where(is_odd, 9, 1))
    slopes = np.linalg.lstsq(data.scores[TEST], model.predict(data.X[TEST]))[0]
    assert slopes == pytest.approx([0.9, 0.1, 0], abs=0.17)


def test_class_weight_multiplies_the_odds(data):
    y = data.noise[TRAIN] > 0
    unweighted = FactorClassifier().fit(data.X[TRAIN], y)
    weighted = FactorClassifier().fit(data.X[TRAIN], y, sample_weight=np.where(y, 4, 1))
    shift = np.mean(weighted.decision_function(data.X[TEST]) - unweighted.decision_function(data.X[TEST]))
    assert shift == pytest.approx(np.log(4), abs=0.3)


@pytest.mark.parametrize("weights", [[1] * 119, [-1] + [1] * 119, [np.nan] + [1] * 119, [0] * 120])
def test_invalid_sample_weights_raise(cohort, weights):
    with pytest.raises(InputError, match="sample_weight"):
        FactorClassifier().fit(cohort.X, cohort.y, sample_weight=weights)
