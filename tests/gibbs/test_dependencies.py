"""The optional package polyagamma is required exactly by the fits that draw Pólya-Gamma variates."""

import sys

import numpy as np
import pytest

from hostfactor import FactorClassifier, FactorModel, FactorOrdinal, FactorRegressor, FactorSurvival, InputError
from hostfactor._preprocessing.preprocessor import Preprocessor
from hostfactor._simulation import make_factor_data, make_survival_target

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

SHORT_RUN = {"n_burnin": 2, "n_draws": 4, "n_chains": 1}
GIBBS = {"inference": "gibbs", **SHORT_RUN}
X, SCORES, _ = make_factor_data(60, 80, 2, density=0.3)
CONTINUOUS = SCORES[:, 0]
BINARY = CONTINUOUS > 0
THREE_CLASSES = np.digitize(CONTINUOUS, [-0.5, 0.5])
SURVIVAL = make_survival_target(CONTINUOUS, np.random.default_rng(0))


@pytest.fixture(autouse=True)
def uninstall_polyagamma(monkeypatch):
    monkeypatch.setitem(sys.modules, "polyagamma", None)


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        pytest.param(FactorClassifier(**GIBBS), BINARY, id="binary"),
        pytest.param(FactorClassifier(**GIBBS), THREE_CLASSES, id="multiclass"),
        pytest.param(FactorClassifier(**GIBBS, joint=False), BINARY, id="two-step"),
        pytest.param(FactorClassifier(**SHORT_RUN, prior="ibp"), BINARY, id="ibp"),
        pytest.param(FactorOrdinal(**GIBBS), THREE_CLASSES, id="ordinal"),
    ],
)
def test_sampling_with_a_logistic_link_fails_before_preprocessing(estimator, y, monkeypatch):
    monkeypatch.setattr(Preprocessor, "fit_transform", lambda *_: pytest.fail("Preprocessing has started."))
    with pytest.raises(InputError, match=r"polyagamma.*\[gibbs\]"):
        estimator.fit(X, y)


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        pytest.param(FactorClassifier(), BINARY, id="variational"),
        pytest.param(FactorOrdinal(), THREE_CLASSES, id="variational ordinal"),
        pytest.param(FactorModel(**GIBBS), None, id="unsupervised"),
        pytest.param(FactorClassifier(**GIBBS, head="probit"), BINARY, id="probit"),
        pytest.param(FactorClassifier(**GIBBS, head="svm"), BINARY, id="svm"),
        pytest.param(FactorRegressor(**GIBBS), CONTINUOUS, id="continuous"),
        pytest.param(FactorSurvival(**GIBBS), SURVIVAL, id="survival"),
    ],
)
def test_other_fits_run_without_polyagamma(estimator, y):
    assert estimator.fit(X, y).n_factors_ > 0
