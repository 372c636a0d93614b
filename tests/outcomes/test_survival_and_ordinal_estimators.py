"""`FactorSurvival` and `FactorOrdinal` on simulated outcomes."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import log_loss

from hostfactor import (
    FactorClassifier,
    FactorOrdinal,
    FactorRegressor,
    FactorSurvival,
    InputError,
    cross_validate,
    load,
)
from hostfactor._simulation import compute_true_survival, make_ordinal_target, make_survival_target
from hostfactor.report import make_report

SHORT_CHAIN = {"n_burnin": 30, "n_draws": 30, "n_chains": 1}
METHODS = {
    "online": {"inference": "online"},
    "two-step": {"joint": False},
    "panel": {"panel_size": 30},
    "gibbs": {"inference": "gibbs", **SHORT_CHAIN},
    "gibbs on factors": {"inference": "gibbs", "direct_genes": False, **SHORT_CHAIN},
    "ibp": {"prior": "ibp", **SHORT_CHAIN},
}
# The quick combinations test also fits both outcome types with these.
SLOW_METHODS = ("gibbs on factors", "ibp")
TIMES = [0.3, 0.8, 1.5]
GRADES = ["none", "mild", "bad", "grave"]
# Predicting the class frequencies has a log loss of 1.35.
MAX_LOG_LOSS = 1.0


@pytest.fixture(scope="module")
def study(cohort):
    """Survival and ordinal targets, with the cohort's 300 new samples for training and the other 120 for testing."""
    rng = np.random.default_rng(0)
    train_risk = cohort.new_level.to_numpy() / 2
    test_risk = cohort.level.to_numpy() / 2
    return SimpleNamespace(
        X=cohort.new_X.to_numpy()[:, :200],
        X_test=cohort.X.to_numpy()[:, :200],
        y=make_survival_target(train_risk, rng),
        y_test=make_survival_target(test_risk, rng),
        grades=make_ordinal_target(2 * train_risk, rng),
        test_grades=make_ordinal_target(2 * test_risk, rng),
        true_survival=compute_true_survival(test_risk, TIMES),
    )


@pytest.fixture(scope="module")
def survival_model(study):
    return FactorSurvival().fit(study.X, study.y)


def assert_calibrated(model, study):
    survival = model.predict_survival(study.X_test, TIMES)
    slope, intercept = np.polyfit(survival.ravel(), study.true_survival.ravel(), 1)
    assert slope == pytest.approx(1, abs=0.1)
    assert intercept == pytest.approx(0, abs=0.1)
    assert np.abs(survival - study.true_survival).mean() < 0.1


def test_predicted_survival_is_calibrated(survival_model, study):
    assert_calibrated(survival_model, study)
    assert survival_model.score(study.X_test, study.y_test) > 0.75
    assert "'True' is read as the event" in " ".join(survival_model.notices_)


@pytest.mark.filterwarnings("ignore::UserWarning")  # The short chains do not converge.
@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_METHODS else []) for name in METHODS]
)
def test_each_method_fits_and_saves_both_outcome_types(study, method, tmp_path):
    X = sparse.csr_array(study.X) if method == "online" else study.X
    FactorSurvival(**METHODS[method]).fit(X, study.y).save(tmp_path / "model.npz")
    model = load(tmp_path)
    assert_calibrated(model, study)
    assert model.predict_table(study.X_test).notna().all(axis=None)

    FactorOrdinal(**METHODS[method]).fit(X, study.grades).save(tmp_path / "model.npz")
    assert log_loss(study.test_grades, load(tmp_path).predict_proba(study.X_test)) < MAX_LOG_LOSS


@pytest.mark.parametrize("direct_genes", [True, False])
@pytest.mark.parametrize("log_rate", [0, -3])
def test_independent_survival_times_do_not_affect_factors(study, log_rate, direct_genes):
    y = make_survival_target(np.full(300, log_rate), np.random.default_rng(1))
    model = FactorSurvival(direct_genes=direct_genes).fit(study.X, y)
    assert model.n_factors_ == 4
    assert model.converged_
    assert model.predict(study.X_test).std() < 0.6


def test_survival_functions_agree_with_predicted_survival(survival_model, study):
    functions = survival_model.predict_survival_function(study.X_test)
    expected = survival_model.predict_survival(study.X_test, [0, *TIMES])
    assert np.array([function([0, *TIMES]) for function in functions]) == pytest.approx(expected)
    assert survival_model.predict_survival_function(study.X_test, return_array=True) == pytest.approx(
        survival_model.predict_survival(study.X_test, survival_model.unique_times_)
    )


def test_risk_is_sum_of_contributions_and_determines_survival(survival_model, study):
    risk = survival_model.predict(study.X_test)
    survival = survival_model.predict_survival(study.X_test, [0, *TIMES])
    assert survival_model.explain(study.X_test).sum(axis=1).to_numpy() == pytest.approx(risk)
    assert np.all(survival[:, 0] == 1)
    assert np.all(np.diff(survival) <= 0)
    assert np.ptp(np.log(-np.log(survival[:, 2])) - risk) < 1e-6
    with pytest.warns(UserWarning, match="No training sample was followed beyond"):
        survival_model.predict_survival(study.X_test, 50)


def test_only_prognostic_networks_have_significant_hazard_ratios(survival_model, study):
    table = survival_model.hazard_ratios(study.X, study.y)
    assert list(table["q"] < 0.001) == [False, False, True, True]
    assert np.all(table["lower95"] < table["hazard_ratio"])
    assert np.all(table["hazard_ratio"] < table["upper95"])


def test_risk_is_invariant_to_structured_array_input_and_time_unit(survival_model, study):
    y = np.rec.fromarrays([study.y["event"], 365 * study.y["time"]], names=["died", "days"])
    risk = FactorSurvival().fit(study.X, y).predict(study.X_test)
    assert risk == pytest.approx(survival_model.predict(study.X_test))


@pytest.mark.slow
def test_survival_is_cross_validated_and_reported(survival_model, study):
    metadata = pd.DataFrame({"vital": np.where(study.y["event"], "Dead", "Alive"), "days": 365 * study.y["time"]})
    validation = cross_validate(FactorSurvival(), study.X, study.y, sheet=metadata, n_folds=3, baselines=True)
    metrics = validation.metrics["time"]
    assert metrics["c_index_interval"][0] > 0.7
    assert metrics["baselines"]["elastic_net"]["c_index"] > 0.7
    assert not metrics["within"]
    assert np.all(np.less(metrics["over_time"]["brier"], metrics["over_time"]["brier_without_model"]))
    page = make_report(survival_model, study.X, study.y, validation=validation).html()
    for title in ("Risk groups: time", "AUC over time", "Hazard ratios: time"):
        assert title in page


def test_partial_fit_learns_from_consecutive_batches(study):
    survival_model = FactorSurvival()
    ordinal_model = FactorOrdinal()
    for rows in (slice(240), slice(240, None)):
        survival_model.partial_fit(study.X[rows], study.y[rows])
        ordinal_model.partial_fit(study.X[rows], study.grades[rows])
    assert_calibrated(survival_model, study)
    assert log_loss(study.test_grades, ordinal_model.predict_proba(study.X_test)) < MAX_LOG_LOSS
    with pytest.raises(InputError, match="'7', which its first batch lacked"):
        ordinal_model.partial_fit(study.X[:5], [0, 1, 2, 3, 7])


def test_invalid_targets_raise(study):
    with pytest.raises(InputError, match="has 0 events"):
        FactorSurvival().fit(study.X, study.y.assign(event=0))
    with pytest.raises(InputError, match="needs 2: 'time', 'event'"):
        FactorSurvival().fit(study.X, study.y["time"])
    with pytest.raises(InputError, match="Use FactorSurvival"):
        FactorRegressor().fit(study.X, study.y)
    with pytest.raises(InputError, match=r"The order of .* is unknown"):
        FactorOrdinal().fit(study.X, np.array(GRADES)[study.grades])


def test_ordinal_model_outperforms_nominal_model(study):
    X = study.X[:120]
    grades = study.grades[:120]
    ordinal_model = FactorOrdinal().fit(X, pd.Categorical.from_codes(grades, [*GRADES, "unseen"], ordered=True))
    assert list(ordinal_model.classes_) == [*GRADES, "unseen"]
    ordinal_probabilities = ordinal_model.predict_proba(study.X_test)
    nominal_probabilities = FactorClassifier().fit(X, grades).predict_proba(study.X_test)
    assert ordinal_probabilities.sum(axis=1) == pytest.approx(1)
    rows = np.arange(120)
    ordinal_log_likelihood = np.log(ordinal_probabilities[rows, study.test_grades]).mean()
    nominal_log_likelihood = np.log(nominal_probabilities[rows, study.test_grades]).mean()
    assert ordinal_log_likelihood > nominal_log_likelihood + 0.02


def test_ordinal_score_accepts_list_of_labels(cohort):
    grades = pd.cut(cohort.level, [-np.inf, -1, 1, np.inf], labels=["low", "mid", "high"])
    model = FactorOrdinal().fit(cohort.X, grades)
    accuracy = np.mean(model.predict(cohort.X) == grades)
    assert model.score(cohort.X, grades.tolist()) == accuracy
    assert accuracy > 0.7
