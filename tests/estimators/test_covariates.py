import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from hostfactor import FactorClassifier, FactorModel, InputError
from hostfactor._simulation import make_factor_data


@pytest.fixture(scope="module")
def batch_study():
    """Simulate a batch effect that is confounded with the outcome in the first 200 of 600 samples only."""
    rng = np.random.default_rng(0)
    X, scores, _ = make_factor_data(600, 500, 3, density=0.15, seed=1)
    y = scores[:, 0] + 0.6 * rng.normal(size=600) > 0
    confounded_batch = y ^ (rng.random(600) < 0.12)
    random_batch = rng.random(600) < 0.5
    is_batch_b = np.where(np.arange(600) < 200, confounded_batch, random_batch)
    X += np.outer(is_batch_b, rng.normal(0, 0.8, 500))
    return X, y, pd.DataFrame({"batch": np.where(is_batch_b, "B", "A")})


@pytest.fixture(scope="module", params=[True, False])
def adjusted_model(batch_study, request):
    X, y, metadata = batch_study
    with pytest.warns(UserWarning, match="'batch' is confounded with 'y:True'"):
        return FactorClassifier(direct_genes=request.param).fit(X[:200], y[:200], covariates=metadata[:200])


def test_adjustment_removes_the_batch_from_the_prediction(batch_study, adjusted_model):
    X, y, metadata = batch_study
    unadjusted_log_odds = FactorClassifier().fit(X[:200], y[:200]).decision_function(X[200:])
    log_odds = adjusted_model.decision_function(X[200:], metadata[200:])
    assert roc_auc_score(y[200:], log_odds) > roc_auc_score(y[200:], unadjusted_log_odds) + 0.05
    design = np.column_stack([np.ones(400), y[200:], metadata["batch"][200:] == "B"])
    _, disease_effect, batch_effect = np.linalg.lstsq(design, log_odds)[0]
    assert abs(batch_effect) < 0.25 * disease_effect


def test_unknown_batch_is_inferred_from_the_genes(batch_study, adjusted_model):
    X, _, metadata = batch_study
    with pytest.warns(UserWarning, match="not seen in training: 'C'"):
        log_odds = adjusted_model.decision_function(X[200:], {"batch": ["C"] * 400})
    with pytest.warns(UserWarning, match="not given"):
        np.testing.assert_array_equal(adjusted_model.decision_function(X[200:]), log_odds)
    assert np.corrcoef(log_odds, adjusted_model.decision_function(X[200:], metadata[200:]))[0, 1] > 0.98


def test_adjusted_covariate_is_not_a_factor(batch_study):
    X, _, metadata = batch_study
    assert FactorModel().fit(X[200:]).n_factors_ == 4
    assert FactorModel().fit(X[200:], covariates=metadata[200:]).n_factors_ == 3


def test_outcome_that_equals_the_batch_is_not_learned(batch_study):
    X, _, metadata = batch_study
    y = metadata["batch"][200:400].rename("y")
    with pytest.warns(UserWarning, match="explains 100% of it"):
        model = FactorClassifier().fit(X[200:400], y, covariates=metadata[200:400])
    assert model.predict_proba(X[400:], metadata[400:])[:, 1].std() < 0.1


def test_identifier_is_rejected_as_a_covariate(batch_study):
    X, _, _ = batch_study
    with pytest.raises(InputError, match="600 levels among 600 samples"):
        FactorModel().fit(X, covariates={"id": [f"s{index}" for index in range(600)]})
