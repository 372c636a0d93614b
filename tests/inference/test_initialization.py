"""Principal components, and the sample weights that make them robust to outliers."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from hostfactor import FactorModel
from hostfactor._data.operator_chunks import DenseChunk, SparseChunk, WeightedChunk
from hostfactor._inference import initialization
from hostfactor._inference.initialization import compute_principal_components, estimate_leave_one_out_errors
from hostfactor._simulation import OUTLIER_PERTURBATIONS, compute_recovery, make_factor_data
from tests.support.operators import make_dense_operator


@pytest.mark.parametrize("max_exact_samples", [0, 100])
def test_principal_components_match_the_svd(max_exact_samples, monkeypatch):
    monkeypatch.setattr(initialization, "MAX_EXACT_SAMPLES", max_exact_samples)
    X = make_factor_data(80, 300, 3, density=[0.5, 0.3, 0.15]).X
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    components = compute_principal_components(make_dense_operator(X.copy()), 10)
    assert components.n_significant == 3
    singular_vectors, singular_values, _ = np.linalg.svd(X, full_matrices=False)
    np.testing.assert_allclose(components.variances[:3], singular_values[:3] ** 2 / 80, rtol=0.02)
    inner_products = np.sum(components.scores[:, :3] * singular_vectors[:, :3], axis=0)
    np.testing.assert_allclose(np.abs(inner_products), np.sqrt(80), rtol=0.02)


@pytest.mark.parametrize("outlier_type", OUTLIER_PERTURBATIONS)
def test_two_outliers_do_not_become_a_factor(outlier_type):
    X, _, loadings = make_factor_data(280, 2000, 6)
    X[:2] += OUTLIER_PERTURBATIONS[outlier_type](X, np.random.default_rng(0))
    model = FactorModel(scale="log").fit(pd.DataFrame(X).rename(index="s{}".format))
    recovery = compute_recovery(loadings, model.components_, model.support_)
    assert recovery.n_factors == len(loadings), recovery
    assert recovery.support_f1 > 0.97, recovery
    if outlier_type in ("weak_noise", "sparse_spikes"):
        return
    diagnostics = model.model_.fit_record.diagnostics
    (message,) = [diagnostic.message for diagnostic in diagnostics if diagnostic.code == "outlying_samples"]
    assert message in model.notices_
    assert message.startswith("2 of 280")
    assert "'s0'" in message
    assert "'s1'" in message


def test_leave_one_out_errors_match_regression_on_the_other_samples():
    X = make_factor_data(40, 3000, 3, density=0.3).X
    X[:3] += np.array([[0.5], [1], [3]]) * np.random.default_rng(0).normal(size=(3, 3000))
    X -= X.mean(axis=0)
    expected = []
    for row in range(40):
        # Subtracting a reference sample constrains the regression weights to sum to 1.
        reference, *others = np.delete(X, row, axis=0).astype(float)
        residual_squares = np.linalg.lstsq((others - reference).T, X[row] - reference)[1]
        expected.append(residual_squares[0])
    components = compute_principal_components(make_dense_operator(X), 20)
    np.testing.assert_allclose(estimate_leave_one_out_errors(components), expected, rtol=0.05)


@pytest.mark.parametrize("is_sparse", [False, True])
@given(st.integers(0, 1000))
def test_weighted_chunk_matches_the_weighted_matrix(is_sparse, seed):
    rng = np.random.default_rng(seed)
    stored_values = (rng.normal(size=(9, 7)) * (rng.random((9, 7)) < 0.5)).astype(np.float32)
    basis = rng.normal(size=(9, 2))
    offsets = rng.normal(size=(2, 7))
    center = rng.normal(size=7).astype(np.float32)
    weights = rng.uniform(0.01, 1, 9)
    X = (stored_values - basis @ offsets).astype(np.float32)
    if is_sparse:
        unweighted_chunk = SparseChunk(sparse.csr_array(stored_values), basis, offsets, slice(9))
    else:
        unweighted_chunk = DenseChunk(X, slice(9))
    chunk = WeightedChunk(center[None], unweighted_chunk, weights, np.ones((len(X), 1), bool))

    expected = np.sqrt(weights)[:, None] * (X - center)
    scores = rng.normal(size=(9, 2))
    loadings = rng.normal(size=(2, 7))
    np.testing.assert_allclose(chunk.matmat(loadings.T), expected @ loadings.T, atol=1e-3)
    np.testing.assert_allclose(chunk.rmatmat(scores), expected.T @ scores, atol=1e-3)
    np.testing.assert_allclose(chunk.take_columns(np.array([1, 4])), expected[:, [1, 4]], atol=1e-3)
    np.testing.assert_allclose(chunk.sum_feature_squares(), np.sum(expected**2, axis=0), atol=1e-3)
    np.testing.assert_allclose(chunk.sum_sample_squares(), np.sum(expected**2, axis=1), atol=1e-3)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("n_removed", [3, 5, 6])
def test_components_beyond_the_degrees_of_freedom_are_not_significant(n_removed):
    X = np.random.default_rng(0).standard_normal((6, 40))
    components = compute_principal_components(make_dense_operator(X), 4, n_removed)
    assert components.n_significant <= max(5 - n_removed, 0)
