"""Studies in which repeated subjects or a confounder would make a naive validation report a false signal."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold

from hostfactor import FactorClassifier, FactorRegressor, cross_validate
from hostfactor._evaluation.verdict import format_caveats, format_claim
from hostfactor._outcomes import CategoricalOutcome
from hostfactor._regression.problem import RegressionProblem
from hostfactor._simulation import make_factor_data
from hostfactor.bundled import influenza
from hostfactor.report import make_report

pytestmark = pytest.mark.filterwarnings("ignore:.*(is confounded|No factor)")
OUTCOME = CategoricalOutcome("y", [False, True], "logistic")


def simulate_batches(seed, agreement=0.88, signal=0.0):
    """Return X, y and a batch indicator that shifts all genes and equals y with the probability `agreement`."""
    rng = np.random.default_rng(seed)
    batch = np.arange(120) % 2 == 0
    y = batch ^ (rng.random(120) > agreement)
    X, _, loadings = make_factor_data(120, 300, 3, density=0.15, seed=seed)
    X = X + np.outer(batch, rng.normal(0, 0.8, 300)) + signal * np.outer(y, loadings[0])
    return X, y, batch


def compute_cv_metrics(estimator, X, y, **options):
    return cross_validate(estimator, X, y, n_folds=4, jobs=1, **options).metrics["y"]


@pytest.mark.slow
def test_random_subject_labels_are_not_predicted_without_subject_column():
    X, metadata = influenza()
    subjects, _ = metadata["subject"].factorize()
    y = np.random.default_rng(0).permutation(np.arange(17) % 2)[subjects]
    metrics = compute_cv_metrics(FactorClassifier(max_genes=2000, max_factors=15), X, y)
    assert metrics["n_groups"] < 25
    assert metrics["auc_interval"][0] < 0.5


def test_batch_in_metadata_is_reported_as_confounder():
    X, y, batch = simulate_batches(0)
    metadata = pd.DataFrame(
        {
            "run": np.where(batch, "A", "B"),
            "id": np.argsort(np.argsort(y)),
            "y_code": y + 1,
            "age": np.arange(120) * 7 % 41,
        }
    )
    validation = cross_validate(FactorClassifier(), X, y, sheet=metadata, n_folds=4)
    metrics = validation.metrics["y"]
    assert metrics["auc"] > 0.8
    assert list(metrics["within"]) == ["run"]
    assert metrics["within"]["run"]["auc"] == pytest.approx(0.5, abs=0.2)
    page = make_report(FactorClassifier().fit(X, y), X, y, validation=validation).html()
    assert "cannot be told apart from" in page
    assert "is predicted" not in page


def test_one_batch_per_class_has_no_comparable_pairs():
    X, y, batch = simulate_batches(0, agreement=1)
    metrics = compute_cv_metrics(FactorClassifier(), X, y, sheet={"plate": batch + 1})
    assert format_claim(OUTCOME, metrics) == "cannot be told apart from 'plate'"
    assert "leaves nothing to compare" in format_caveats(OUTCOME, metrics)[-1]


@pytest.mark.parametrize("signal", [0, 3])
def test_predictor_is_tested_as_a_confounder_like_an_unnamed_column(signal):
    X, y, batch = simulate_batches(0, signal=signal)
    column = {"run": np.where(batch, "A", "B")}
    unnamed = compute_cv_metrics(FactorClassifier(), X, y, sheet=column)
    named = compute_cv_metrics(FactorClassifier(), X, y, predictors=column)
    assert named["within"]["run"]["auc"] == pytest.approx(unnamed["within"]["run"]["auc"], abs=0.02)
    assert format_claim(OUTCOME, named) == format_claim(OUTCOME, unnamed)
    assert named["within"]["run"]["may_explain_it"] == (signal == 0)


def test_column_that_few_samples_have_does_not_explain_the_accuracy_in_the_others():
    X, y, batch = simulate_batches(0, agreement=1)
    is_filled = np.arange(len(y)) % 10 < 2
    metrics = compute_cv_metrics(FactorClassifier(), X, y, sheet={"plate": np.where(is_filled, batch + 1, np.nan)})
    assert metrics["within"]["plate"]["auc"] > 0.9
    assert format_claim(OUTCOME, metrics) == "is predicted very well"


def test_true_signal_remains_within_batches():
    X, y, batch = simulate_batches(0, agreement=0.75, signal=3)
    metrics = compute_cv_metrics(FactorClassifier(), X, y, sheet={"run": batch})
    assert metrics["within"]["run"]["auc"] > 0.9
    assert format_claim(OUTCOME, metrics) == "is predicted very well"


@pytest.mark.parametrize(("n_agreeing_subjects", "expected_confounders"), [(10, []), (16, ["site"])])
def test_confounder_significance_counts_subjects_not_samples(n_agreeing_subjects, expected_confounders):
    subjects = np.arange(160) // 10
    y = subjects % 2 == 0
    X, _, loadings = make_factor_data(160, 300, 3, density=0.15)
    X = X + 6 * np.outer(y, loadings[0])
    site = np.where(y ^ (subjects >= n_agreeing_subjects), "A", "B")
    metrics = compute_cv_metrics(FactorClassifier(), X, y, groups=subjects, sheet={"site": site})
    assert list(metrics["within"]) == expected_confounders


def test_continuous_confounder_of_continuous_outcome_is_detected():
    X, scores, _ = make_factor_data(160, 300, 3, density=0.2)
    y = scores[:, 0] + np.random.default_rng(0).normal(0, 0.6, 160)
    metrics = compute_cv_metrics(FactorRegressor(), X, y, sheet={"rin": 7 + scores[:, 0]})
    assert metrics["r2"] > 0.5
    assert metrics["within"]["rin"]["r2"] < 0.2
    assert metrics["within"]["rin"]["may_explain_it"]


@pytest.mark.parametrize(
    "settings", [{}, *(pytest.param({name: False}, marks=pytest.mark.slow) for name in ("direct_genes", "joint"))]
)
def test_batch_adjustment_leaves_no_residual_batch_signal(settings):
    """The outcome follows the batch in the test samples too, so any residual batch effect would predict it."""
    aucs = []
    for seed in range(8):
        X, y, batch = simulate_batches(seed)
        model = FactorClassifier(**settings).fit(X[:80], y[:80], covariates={"batch": batch[:80]})
        aucs.append(roc_auc_score(y[80:], model.decision_function(X[80:], {"batch": batch[80:]})))
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize(("signal", "min_auc", "max_auc"), [(0, 0.3, 0.7), (3, 0.85, 1)])
def test_baselines_are_adjusted_for_covariates(signal, min_auc, max_auc):
    X, y, batch = simulate_batches(1, signal=signal)
    metrics = compute_cv_metrics(FactorClassifier(), X, y, covariates={"batch": batch}, baselines=True)
    for baseline_metrics in metrics["baselines"].values():
        assert min_auc < baseline_metrics["auc"] <= max_auc


def test_replicates_in_other_cohorts_are_excluded_from_training(cohort):
    rng = np.random.default_rng(0)
    X = np.vstack([cohort.X[:90], cohort.X[:30] + rng.normal(0, 0.05, (30, 400))])
    y = rng.permutation(np.arange(90) % 2)[np.arange(120) % 90]
    predictions = cross_validate(FactorClassifier(), X, y, leave_out=np.arange(120) // 30).predictions
    assert roc_auc_score(y[90:], predictions["y:1"][90:]) < 0.75


def test_grid_search_routes_groups_and_covariates_to_fit(monkeypatch):
    problems = []
    make_training_masks = RegressionProblem.make_training_masks

    def record_problem(problem, rng):
        problems.append(problem)
        return make_training_masks(problem, rng)

    monkeypatch.setattr(RegressionProblem, "make_training_masks", record_problem)
    X, y, batch = simulate_batches(0, signal=3)
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(FactorClassifier(), {"max_factors": [10]}, cv=GroupKFold(2), error_score="raise")
        search.fit(X, y, groups=np.arange(120) // 4, covariates=pd.DataFrame({"batch": batch}))
    assert [problem.data.groups.max() + 1 for problem in problems] == [15, 15, 30]
    assert [problem.data.design.shape[1] for problem in problems] == [2, 2, 2]
    model = search.best_estimator_
    expected_accuracy = np.mean(model.predict(X, {"batch": ~batch}) == y)
    assert model.score(X, y, covariates={"batch": ~batch}) == expected_accuracy
