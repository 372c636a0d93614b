import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from hostfactor._data.chunks import ChunkedArray, make_slices
from hostfactor._data.operator import DataOperator, iterate_subspace
from hostfactor._data.operator_chunks import AffineChunk, DenseChunk, SparseChunk
from hostfactor._data.values import compute_moments, compute_power_sums, compute_row_means


@given(seed=st.integers(0, 1000))
def test_sparse_chunk_matches_dense_chunk(seed):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=(9, 14)) * (rng.random((9, 14)) < 0.4)).astype(np.float32)
    values[rng.random(values.shape) < 0.1] = np.nan
    basis = rng.normal(size=(9, 2))
    offsets = rng.normal(size=(2, 14))
    scores = rng.normal(size=(9, 3))
    loadings = rng.normal(size=(3, 14))
    dense_chunk = DenseChunk((values - basis @ offsets).astype(np.float32), slice(9))
    sparse_chunk = SparseChunk(sparse.csr_array(values), basis, offsets, slice(9))

    def assert_chunks_match():
        np.testing.assert_allclose(dense_chunk.matmat(loadings.T), sparse_chunk.matmat(loadings.T), atol=1e-4)
        np.testing.assert_allclose(dense_chunk.rmatmat(scores), sparse_chunk.rmatmat(scores), atol=1e-4)
        np.testing.assert_allclose(dense_chunk.take_columns([3, 1]), sparse_chunk.take_columns([3, 1]), atol=1e-4)
        np.testing.assert_allclose(dense_chunk.sum_feature_squares(), sparse_chunk.sum_feature_squares(), atol=1e-4)

    assert_chunks_match()
    dense_chunk.fill_missing(scores, loadings)
    sparse_chunk.fill_missing(scores, loadings)
    assert_chunks_match()


@given(seed=st.integers(0, 1000), n_columns=st.integers(1, 5))
def test_affine_chunk_matches_the_standardized_matrix(seed, n_columns):
    rng = np.random.default_rng(seed)
    values = rng.normal(8, 0.5, (9, 14)).astype(np.float32)
    columns = np.sort(rng.choice(14, 11, replace=False))
    mean = rng.normal(8, 0.1, 11)
    sd = rng.uniform(0.2, 2, 11)
    chunk = AffineChunk(values, columns, mean, sd, slice(0, 9))
    X = (values[:, columns] - mean) / sd
    feature_vectors = rng.normal(size=(11, n_columns))
    sample_vectors = rng.normal(size=(9, n_columns))
    weights = rng.uniform(0.1, 1, 9)
    np.testing.assert_allclose(chunk.matmat(feature_vectors), X @ feature_vectors, atol=1e-4)
    np.testing.assert_allclose(chunk.rmatmat(sample_vectors), X.T @ sample_vectors, atol=1e-4)
    assert chunk.rmatmat(sample_vectors).T.flags.c_contiguous
    np.testing.assert_allclose(chunk.take_columns(np.array([3, 1])), X[:, [3, 1]], atol=1e-4)
    np.testing.assert_allclose(chunk.sum_weighted_squares(weights), weights @ X**2, rtol=1e-4)
    np.testing.assert_allclose(chunk.sum_sample_squares(), np.sum(X**2, axis=1), rtol=1e-4)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_products_follow_scipy_conventions(is_weighted):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(25, 12)).astype(np.float32)
    row_slices = make_slices(25, 10)
    chunks = ChunkedArray.from_chunks(row_slices, [DenseChunk(X[rows].copy(), rows) for rows in row_slices])
    operator = DataOperator(chunks, n_features=12)
    if is_weighted:
        weights = rng.uniform(0.2, 1, 25)
        operator = operator.weight_rows(weights, operator.compute_weighted_mean(weights))
        X = np.sqrt(weights)[:, None] * (X - np.average(X, axis=0, weights=weights))

    right = rng.normal(size=(12, 3))
    scores = X @ right
    np.testing.assert_allclose(operator.matmat(right), scores, atol=1e-4)
    np.testing.assert_allclose(operator.rmatmat(scores), X.T @ scores, atol=1e-3)
    assert operator.rmatmat(scores).T.flags.c_contiguous
    cross, gram = operator.normal_matmat(right)
    np.testing.assert_allclose(cross, X.T @ scores, atol=1e-3)
    np.testing.assert_allclose(gram, scores.T @ scores, atol=1e-3)
    np.testing.assert_allclose(operator.sum_feature_squares(), np.sum(X**2, axis=0), atol=1e-3)
    np.testing.assert_allclose(operator.sum_sample_squares(), np.sum(X**2, axis=1), atol=1e-3)


def test_imputing_a_copy_leaves_the_original_unchanged():
    operator = DataOperator.from_dense(np.array([[1.0, np.nan], [2.0, 3.0]]))
    imputed = operator.copy()
    imputed.sum_chunks(lambda chunk: chunk.fill_missing(np.ones((2, 1)), np.full((1, 2), 5.0)))
    assert imputed.take_columns(np.array([1])).ravel().tolist() == [5, 3]
    assert operator.take_columns(np.array([1])).ravel().tolist() == [0, 3]


def test_subspace_iteration_finds_the_dominant_eigenvectors():
    matrix = np.diag([100.0, 50.0, 1.0, 0.5, 0.1])
    start = np.random.default_rng(0).normal(size=(5, 2))
    basis = iterate_subspace(lambda vectors: matrix @ vectors, start, n_iterations=5)
    np.testing.assert_allclose(basis @ basis.T, np.diag([1.0, 1.0, 0.0, 0.0, 0.0]), atol=1e-6)


@given(
    seed=st.integers(0, 1000),
    batch_size=st.integers(1, 20),
    level=st.floats(-1000, 1000),
    container=st.sampled_from([np.array, sparse.csr_array]),
)
def test_batched_moments_match_numpy(seed, batch_size, level, container):
    rng = np.random.default_rng(seed)
    values = rng.normal(level, 0.5, (20, 4)).astype(np.float32)
    values[2:][rng.random((18, 4)) < 0.3] = np.nan
    power_sums = sum(compute_power_sums(container(values[rows])) for rows in make_slices(20, batch_size))
    moments = compute_moments(power_sums)
    np.testing.assert_allclose(moments.mean, np.nanmean(values.astype(float), axis=0), atol=1e-5)
    np.testing.assert_allclose(moments.variance, np.nanvar(values.astype(float), axis=0), rtol=1e-4)


@given(
    seed=st.integers(0, 1000),
    missing_fraction=st.sampled_from([0, 0.3, 0.9]),
    container=st.sampled_from([np.array, sparse.csr_array]),
)
def test_row_means_match_masked_means(seed, missing_fraction, container):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=(8, 5)) * (rng.random((8, 5)) < 0.6)).astype(np.float32)
    values[rng.random(values.shape) < missing_fraction] = np.nan
    expected = np.ma.masked_invalid(values).mean(axis=1).filled(-7)
    np.testing.assert_allclose(compute_row_means(container(values), default=-7), expected, atol=1e-6)
