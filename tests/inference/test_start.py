"""The rotated start, the Gram matrices that row subsets share, and the correlation of the scores in the sweeps."""

import numpy as np
import pytest
from scipy import sparse, stats

from hostfactor import FactorModel
from hostfactor._data.chunks import ChunkedArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.operator import DataOperator
from hostfactor._data.operator_chunks import SparseChunk
from hostfactor._data.view import View, ViewLayout
from hostfactor._inference import initialization, sweep
from hostfactor._inference.initialization import (
    SampleMatrix,
    compute_principal_components,
    fit_sample_weights,
    refine_components,
)
from hostfactor._inference.replicability import fit_split_halves
from hostfactor._inference.variational import VariationalFit
from hostfactor._preprocessing.preprocessor import Preprocessor
from hostfactor._settings import Settings
from hostfactor._simulation import compute_recovery, make_factor_data, make_factor_data_with_background
from tests.support.operators import make_dense_operator


def standardize_columns(X):
    return ((X - X.mean(axis=0)) / X.std(axis=0)).astype(np.float32)


def test_components_from_the_gram_matrices_match_those_of_the_weighted_rows():
    rng = np.random.default_rng(0)
    presence = rng.random((60, 2)) < [1, 0.7]
    X = (make_factor_data(60, 300, 3, density=0.3).X + 1) * np.repeat(presence, [200, 100], axis=1)
    rows = np.flatnonzero(rng.random(60) < 0.6)
    weights = rng.uniform(0.1, 1, len(rows))
    samples = SampleMatrix.from_operator(DataOperator.from_dense(X, ViewLayout.from_widths([200, 100], presence)))
    components = samples.take_rows(rows).compute_components(weights, 3)

    subset = DataOperator.from_dense(X[rows], ViewLayout.from_widths([200, 100], presence[rows]))
    expected = compute_principal_components(subset.weight_rows(weights, subset.compute_weighted_mean(weights)), 3)
    np.testing.assert_allclose(components.variances, expected.variances, rtol=1e-4)
    np.testing.assert_allclose(components.sample_squares, expected.sample_squares, rtol=1e-4)
    np.testing.assert_allclose(np.abs(components.scores), np.abs(expected.scores), atol=1e-3)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_row_subset_does_not_inherit_imputations(is_sparse):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 8)).astype(np.float32)
    X[rng.random(X.shape) < 0.2] = np.nan
    if is_sparse:
        chunk = SparseChunk(sparse.csr_array(X), np.ones((20, 1)), np.zeros((1, 8)), slice(0, 20))
        operator = DataOperator(ChunkedArray.from_chunks([chunk.rows], [chunk]), 8)
    else:
        operator = make_dense_operator(X.copy(), chunk_rows=6)
    operator.map_chunks(lambda chunk, scores: chunk.fill_missing(scores, np.ones((1, 8))), np.ones((20, 1)))
    assert np.all(operator.take_columns(slice(8))[np.isnan(X)] == 1)
    rows = np.array([0, 3, 5, 12, 13, 19])
    subset = operator.take_rows(rows)
    np.testing.assert_array_equal(subset.take_columns(slice(8)), np.nan_to_num(X[rows]))
    np.testing.assert_array_equal(subset.n_missing, np.isnan(X[rows]).sum(axis=0))


@pytest.mark.parametrize("max_exact_samples", [0, 600])
def test_half_fit_does_not_depend_on_the_other_half(max_exact_samples, monkeypatch):
    monkeypatch.setattr(initialization, "MAX_EXACT_SAMPLES", max_exact_samples)
    X = make_factor_data_with_background(80, 500, 3, density=0.05).X
    settings = Settings(scale="log")
    data = Preprocessor.fit_transform(Dataset([View(X)]), settings)
    values = data.build_operator(in_memory=True).take_columns(slice(500))

    def fit_halves(values):
        return fit_split_halves(data, SampleMatrix.from_operator(make_dense_operator(values.copy())), settings, 3)

    expected = fit_halves(values)
    values[0] = values[0, ::-1]
    is_unchanged = [np.array_equal(*pair) for pair in zip(fit_halves(values), expected, strict=True)]
    assert sorted(is_unchanged) == [False, True]


@pytest.mark.parametrize(("n_factors", "expected_count"), [(2, 4), (6, 20)])
def test_more_components_are_computed_only_if_the_first_are_all_significant(n_factors, expected_count, monkeypatch):
    monkeypatch.setattr(initialization, "MAX_EXACT_SAMPLES", 0)
    monkeypatch.setattr(initialization, "N_INITIAL_COMPONENTS", 4)
    X = standardize_columns(make_factor_data(100, 400, n_factors, density=0.3).X)
    samples = SampleMatrix.from_operator(make_dense_operator(X))
    components = fit_sample_weights(samples, 20).components
    assert len(components.variances) == expected_count
    assert components.n_significant >= n_factors
    assert len(fit_sample_weights(samples, 20, needs_all_components=True).components.variances) == 20


@pytest.mark.parametrize("max_exact_samples", [0, 600])
def test_precision_weights_improve_the_scores_under_uneven_noise(max_exact_samples, monkeypatch):
    monkeypatch.setattr(initialization, "MAX_EXACT_SAMPLES", max_exact_samples)
    X, scores, _ = make_factor_data(100, 400, 2, density=0.3, noise=np.geomspace(0.1, 3, 400))
    operator = make_dense_operator(standardize_columns(X))
    centered = scores - scores.mean(axis=0)
    components = compute_principal_components(operator, 10)
    refined = refine_components(operator, components, n_rounds=2)
    plain_error = np.linalg.lstsq(components.scores[:, :2], centered)[1].sum()
    assert np.linalg.lstsq(refined.scores[:, :2], centered)[1].sum() < 0.7 * plain_error
    assert refined.n_significant == 2
    assert not refined.exceeds_limit


def test_correlated_networks_are_found_by_the_first_sweep():
    X, _, loadings = make_factor_data_with_background(300, 2000, 8, density=0.02, size=(0.8, 1.2), correlation=0.4)
    with pytest.warns(UserWarning, match="did not converge"):
        model = FactorModel(max_iter=1, n_factors=8).fit(X)
    assert compute_recovery(loadings, model.components_, model.support_).support_f1 > 0.9


def test_holding_the_rotation_limits_the_drift_of_factors_that_have_a_bulk():
    X = make_factor_data_with_background(100, 1000, 6, density=0.02, size=(0.8, 1.2), correlation=0.4).X
    no_targets = np.zeros((100, 0))

    def compute_drift(holds_rotation):
        fit = VariationalFit(make_dense_operator(standardize_columns(X)), no_targets, [], Settings(n_factors=6))
        assert fit.state.has_bulk.all()
        fit.state.has_bulk[:] = holds_rotation
        initial_correlation = fit.compute_posterior().correlation
        for _ in range(40):
            fit.update(fit.compute_statistics(fit.weighting.operator, no_targets))
        return np.abs(np.linalg.eigvalsh(fit.compute_posterior().correlation) - np.linalg.eigvalsh(initial_correlation))

    assert compute_drift(True).max() < compute_drift(False).max() / 2


@pytest.mark.parametrize("correlation", [0, 0.6])
def test_score_correlation_is_shrunk_only_if_chance_explains_it(correlation):
    scores = standardize_columns(make_factor_data(200, 10, 8, correlation=correlation).scores).astype(float)
    estimate, _ = sweep.fit_score_correlation(scores.T @ scores, 200)
    off_diagonal = np.triu_indices(8, 1)
    ratio = np.linalg.norm(estimate[off_diagonal]) / np.linalg.norm(np.corrcoef(scores.T)[off_diagonal])
    assert ratio > 0.9 if correlation else ratio < 0.4


def test_score_correlation_bayes_factor_matches_sequential_prediction(monkeypatch):
    monkeypatch.setattr(sweep, "DEGREES_OF_FREEDOM_GRID", np.array([2.0]))
    scores = standardize_columns(make_factor_data(30, 10, 3, correlation=0.5).scores).astype(float)
    expected = -stats.norm.logpdf(scores).sum()
    for row, score in enumerate(scores):
        degrees_of_freedom = 6 + row - 2
        shape = (6 * np.eye(3) + scores[:row].T @ scores[:row]) / degrees_of_freedom
        expected += stats.multivariate_t.logpdf(score, shape=shape, df=degrees_of_freedom)
    assert sweep.fit_score_correlation(scores.T @ scores, 30)[1] == pytest.approx(expected, abs=1e-3)
