from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from hostfactor import FactorClassifier
from hostfactor._data import storage
from hostfactor._inference import initialization
from hostfactor._preprocessing import preprocessor
from hostfactor._simulation import make_factor_data


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """Make 300 samples behave like a large dataset: several chunks, a subsample, and no caching in memory."""
    monkeypatch.setattr(initialization, "GRAM_BATCH_FEATURES", 32)
    monkeypatch.setattr(storage, "MAX_CHUNK_ROWS", 70)
    monkeypatch.setattr(storage, "MAX_LOADED_BYTES", 0)
    monkeypatch.setattr(preprocessor, "SUBSAMPLE_SIZE", 200)


@pytest.fixture(scope="session")
def counts():
    """Generate counts with many zeros, some missing values and a batch effect.

    `assert_matches_dense_fit` fits the same counts in another container, and compares with the fit of the NumPy array.
    """
    rng = np.random.default_rng(0)
    logs, scores, _ = make_factor_data(300, 240, 3, density=0.25, noise=0.4)
    batch = rng.choice(["a", "b"], 300)
    logs += np.outer(batch == "a", rng.normal(0, 0.5, 240))
    X = rng.poisson(np.exp(logs) * rng.uniform(0.5, 2, (300, 1))).astype(np.float32)
    X[rng.random(X.shape) < 0.01] = np.nan
    y = scores[:, 0] + 0.5 * rng.normal(size=300) > 0
    covariates = {"batch": batch}

    @cache  # The first call is within a test, so the small limits apply.
    def fit_dense():
        model = FactorClassifier(max_genes=200).fit(X, y, covariates=covariates)
        return model, model.predict_proba(X, covariates)

    def assert_matches_dense_fit(values, **settings):
        expected, expected_probabilities = fit_dense()
        model = FactorClassifier(max_genes=200, **settings).fit(values, y, covariates=covariates)
        assert model.n_factors_ == expected.n_factors_ >= 3
        np.testing.assert_allclose(model.components_, expected.components_, atol=1e-3)
        probabilities = model.predict_proba(values, covariates)
        np.testing.assert_allclose(probabilities, expected_probabilities, atol=1e-3)

    return SimpleNamespace(X=X, y=y, assert_matches_dense_fit=assert_matches_dense_fit)
