"""The row chunks of a `DataOperator`: dense, sparse plus low-rank, lazily standardized, and lazily weighted."""

import copy
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray, get_namespace, to_device, to_float32
from hostfactor._data.values import DenseOrSparse, broadcast_rows, iter_row_batches

# One factor per sample and one per feature. Their product is the noise standard deviation of a value.
NoiseSd = tuple[FloatArray, FloatArray]

# Below this fraction of missing values, imputing them one by one is faster than a full matrix product.
SPARSE_FILL_FRACTION = 0.01
# A matrix product first copies the values into blocks, which takes longer than this many matrix-vector products.
MAX_VECTOR_PRODUCTS = 3


class OperatorChunk(ABC):
    """Consecutive rows of the standardized matrix X. Missing values are 0 until they are imputed.

    A matrix product is returned on the device of its argument, columns on the chunk's device, and sums on the host.

    Attributes
    ----------
    rows : slice
        The rows of X.
    n_missing : array of shape (P,)
        The number of missing values of each feature.
    """

    rows: slice
    n_missing: FloatArray

    def to_device(self, array: Any) -> Any:
        """Move `array` to the device that holds this chunk."""
        return array

    def wrap_values(self, values: FloatArray) -> OperatorChunk:
        """Create a chunk of the same rows from float32 `values` on this chunk's device, and let it own them."""
        return DenseChunk(np.ascontiguousarray(values), self.rows)

    @abstractmethod
    def matmat(self, matrix: FloatArray) -> FloatArray:
        """Compute X B for `matrix` B of shape P x K."""

    @abstractmethod
    def rmatmat(self, matrix: FloatArray) -> FloatArray:
        """Compute Xᵀ S for `matrix` S with one row per sample, as the transpose of a C-ordered K x P array."""

    @abstractmethod
    def take_columns(self, indices: IndexArray | slice) -> FloatArray:
        """Return the columns `indices` as a dense array."""

    @abstractmethod
    def fill_missing(self, scores: FloatArray, loadings: FloatArray) -> None:
        """Impute each missing value in place with its entry of `scores @ loadings`."""

    @abstractmethod
    def sum_feature_squares(self) -> FloatArray:
        """Compute Σ_n x² per feature, including the current imputations."""

    @abstractmethod
    def sum_sample_squares(self) -> FloatArray:
        """Compute Σ_p x² per sample."""

    def sum_weighted_squares(self, weights: FloatArray) -> FloatArray:
        """Compute Σ_n weight x² per feature. Only chunks that a `WeightedChunk` wraps need this."""
        raise NotImplementedError

    def sum_weighted_powers(self, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Compute Σ_n weight x and Σ_n weight x² per feature."""
        return self.rmatmat(weights[:, None])[:, 0], self.sum_weighted_squares(weights)

    def sample_missing(
        self, scores: FloatArray, loadings: FloatArray, noise_sd: NoiseSd, rng: np.random.Generator
    ) -> None:
        """Impute like `fill_missing`, with Gaussian noise added. Only Gibbs sampling, on the host, needs this."""
        raise NotImplementedError

    def copy(self) -> Self:
        """Return a chunk that can be imputed independently. Only Gibbs sampling, on the host, needs this."""
        raise NotImplementedError

    def take_rows(self, indices: IndexArray, rows: slice) -> OperatorChunk:
        """Copy the rows `indices`, without imputations, to the `rows` of a new matrix. The chunk is unweighted."""
        raise NotImplementedError


class DenseChunk(OperatorChunk):
    """A chunk that is a dense float32 array.

    It takes ownership of `values`, which must be C-ordered with NaN for missing values, and modifies them. Only missing
    values ever change, so a complete chunk computes its sums of squares once and is never copied.
    """

    def __init__(self, values: FloatArray, rows: slice) -> None:
        n_features = values.shape[1]
        self.rows = rows
        self.n_missing = np.zeros(n_features)
        self._values = to_float32(values)
        self._missing_indices = np.zeros(0, np.intp)  # Into the flattened values.
        self._observed_squares = self._compute_feature_squares()
        if np.isnan(self._observed_squares).any():
            self._missing_indices = np.flatnonzero(np.isnan(self._values))
            self._values.put(self._missing_indices, 0)
            self._observed_squares = self._compute_feature_squares()
            self.n_missing += np.bincount(self._missing_indices % n_features, minlength=n_features)

    def matmat(self, matrix: FloatArray) -> FloatArray:
        return _multiply_dense(self._values, matrix)

    def rmatmat(self, matrix: FloatArray) -> FloatArray:
        return _multiply_dense_transpose(self._values, matrix)

    def take_columns(self, indices: IndexArray | slice) -> FloatArray:
        return self._values[:, indices]

    def take_rows(self, indices: IndexArray, rows: slice) -> OperatorChunk:
        values = self._values
        if self._missing_indices.size:
            values = values.copy()
            values.put(self._missing_indices, np.nan)
        return DenseChunk(values[indices], rows)

    def replace_columns(self, indices: IndexArray, values: FloatArray) -> Self:
        """Return a copy whose columns `indices` are `values`, and whose missing values are all reset to 0."""
        chunk = copy.copy(self)
        chunk._values = self._values.copy()
        chunk._values[:, indices] = values
        chunk._values.put(self._missing_indices, 0)
        chunk._observed_squares = chunk._compute_feature_squares()
        return chunk

    def fill_missing(self, scores: FloatArray, loadings: FloatArray) -> None:
        scores = to_float32(scores)
        loadings = to_float32(loadings)
        if self._missing_indices.size < SPARSE_FILL_FRACTION * self._values.size:
            missing_rows, missing_columns = np.divmod(self._missing_indices, self._values.shape[1])
            imputed = np.einsum("mk,km->m", scores[missing_rows], loadings[:, missing_columns])
        else:
            imputed = (scores @ loadings).take(self._missing_indices)
        self._values.put(self._missing_indices, imputed)

    def sample_missing(
        self, scores: FloatArray, loadings: FloatArray, noise_sd: NoiseSd, rng: np.random.Generator
    ) -> None:
        self.fill_missing(scores, loadings)
        sample_sd, feature_sd = noise_sd
        missing_rows, missing_columns = np.divmod(self._missing_indices, self._values.shape[1])
        deviates = rng.standard_normal(self._missing_indices.size, np.float32)
        noise = deviates * sample_sd[missing_rows] * feature_sd[missing_columns]
        self._values.put(self._missing_indices, self._values.take(self._missing_indices) + noise)

    def sum_feature_squares(self) -> FloatArray:
        return self._compute_feature_squares() if self._missing_indices.size else self._observed_squares

    def sum_sample_squares(self) -> FloatArray:
        return np.einsum("np,np->n", self._values, self._values).astype(np.float64)

    def sum_weighted_squares(self, weights: FloatArray) -> FloatArray:
        return np.einsum("n,np,np->p", to_float32(weights), self._values, self._values).astype(np.float64)

    def copy(self) -> Self:
        chunk = copy.copy(self)
        if self._missing_indices.size:
            chunk._values = self._values.copy()
        return chunk

    def __sizeof__(self) -> int:
        """Report the size of the values, so that Dask's scheduler moves tasks to chunks and not the reverse."""
        return self._values.nbytes

    def _compute_feature_squares(self) -> FloatArray:
        return np.einsum("np,np->p", self._values, self._values).astype(np.float64)


class AffineChunk(OperatorChunk):
    """A chunk of complete raw values that are standardized within each product, X = (values[:, columns] − mean) / sd.

    A standardized copy would double the memory, and take as long as two sweeps. `values` is a read-only float32 array.
    """

    def __init__(self, values: FloatArray, columns: IndexArray, mean: FloatArray, sd: FloatArray, rows: slice) -> None:
        self.rows = rows
        self.n_missing = np.zeros(len(columns))
        self._values = values
        self._columns = columns
        self._sd = to_float32(sd)
        self._mean = np.zeros(values.shape[1], np.float32)  # Per column of `values`.
        self._mean[columns] = mean

    def matmat(self, matrix: FloatArray) -> FloatArray:
        weights = np.zeros((self._values.shape[1], matrix.shape[1]), np.float32)
        weights[self._columns] = matrix / self._sd[:, None]
        return _multiply_dense(self._values, weights) - self._mean @ weights

    def rmatmat(self, matrix: FloatArray) -> FloatArray:
        product = _multiply_dense_transpose(self._values, matrix).T
        product -= np.outer(to_float32(matrix.sum(axis=0)), self._mean)
        return (product.take(self._columns, axis=1) / self._sd).T

    def take_columns(self, indices: IndexArray | slice) -> FloatArray:
        columns = self._columns[indices]
        return (self._values.take(columns, axis=1) - self._mean[columns]) / self._sd[indices]

    def fill_missing(self, scores: FloatArray, loadings: FloatArray) -> None:
        """Do nothing, since no value is missing."""

    def sum_feature_squares(self) -> FloatArray:
        return self.sum_weighted_squares(np.ones(len(self._values)))

    def sum_sample_squares(self) -> FloatArray:
        return np.square(self.take_columns(slice(None))).sum(axis=1, dtype=float)

    def sum_weighted_squares(self, weights: FloatArray) -> FloatArray:
        return self.sum_weighted_powers(weights)[1]

    def sum_weighted_powers(self, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Compute both sums while a batch is in the CPU cache."""
        weights = to_float32(weights)
        sums, squares = np.zeros((2, len(self._mean)))
        for rows, batch in iter_row_batches(self._values):
            deviations = batch - self._mean
            sums += weights[rows] @ deviations
            squares += weights[rows] @ np.square(deviations, out=deviations)
        return sums[self._columns] / self._sd, squares[self._columns] / self._sd**2

    def __sizeof__(self) -> int:
        return self._values.nbytes


def _multiply_dense(values: FloatArray, matrix: FloatArray) -> FloatArray:
    matrix = to_float32(matrix)
    if 1 < matrix.shape[1] <= MAX_VECTOR_PRODUCTS:
        return np.column_stack([values @ column for column in np.ascontiguousarray(matrix.T)])
    return values @ matrix


def _multiply_dense_transpose(values: FloatArray, matrix: FloatArray) -> FloatArray:
    """Compute `values.T @ matrix` as the transpose of a C-ordered array."""
    matrix = to_float32(matrix)
    if 1 < matrix.shape[1] <= MAX_VECTOR_PRODUCTS:
        return np.array([column @ values for column in np.ascontiguousarray(matrix.T)]).T
    return (matrix.T @ values).T


class SparseChunk(OperatorChunk):
    """A chunk that is a sparse matrix minus a low-rank term, X = D − B O, so that centering is implicit.

    Parameters
    ----------
    values : CSR array
        D, with NaN for missing values. The chunk takes ownership of it and modifies it.
    basis : array of shape (n_rows, 1 + C)
        B, which has a column of ones and the covariates.
    offsets : array of shape (1 + C, P)
        O, which has the means and the covariate effects.
    rows : slice
    """

    def __init__(self, values: DenseOrSparse, basis: FloatArray, offsets: FloatArray, rows: slice) -> None:
        self.rows = rows
        self._values = values
        self._basis = basis.astype(np.float32)
        self._offsets = offsets.astype(np.float32)
        self._missing_indices = np.flatnonzero(np.isnan(values.data))  # Into the stored values.
        self._missing_rows = np.searchsorted(values.indptr, self._missing_indices, side="right") - 1
        self._missing_columns = values.indices[self._missing_indices]
        self.n_missing = np.bincount(self._missing_columns, minlength=values.shape[1]).astype(float)
        # A missing entry of X is 0 where D equals the low-rank term.
        self._missing_offsets = self._multiply_at_missing(self._basis, self._offsets)
        values.data[self._missing_indices] = self._missing_offsets
        # Computed on demand, because a chunk may be created for a single pass that does not need them.
        self._feature_squares: FloatArray | None = None

    def matmat(self, matrix: FloatArray) -> FloatArray:
        matrix = np.ascontiguousarray(matrix, np.float32)
        return self._values @ matrix - self._basis @ (self._offsets @ matrix)

    def rmatmat(self, matrix: FloatArray) -> FloatArray:
        matrix = np.ascontiguousarray(matrix, np.float32)
        sparse_product = np.ascontiguousarray((self._values.T @ matrix).T)
        return (sparse_product - matrix.T @ self._basis @ self._offsets).T

    def take_columns(self, indices: IndexArray | slice) -> FloatArray:
        return self._values[:, indices].toarray() - self._basis @ self._offsets[:, indices]

    def take_rows(self, indices: IndexArray, rows: slice) -> OperatorChunk:
        values = self._values
        if self._missing_indices.size:
            values = values.copy()
            values.data[self._missing_indices] = np.nan
        return SparseChunk(values[indices], self._basis[indices], self._offsets, rows)

    def fill_missing(self, scores: FloatArray, loadings: FloatArray) -> None:
        self._values.data[self._missing_indices] = self._missing_offsets + self._multiply_at_missing(scores, loadings)

    def sample_missing(
        self, scores: FloatArray, loadings: FloatArray, noise_sd: NoiseSd, rng: np.random.Generator
    ) -> None:
        self.fill_missing(scores, loadings)
        sample_sd, feature_sd = noise_sd
        sd = sample_sd[self._missing_rows] * feature_sd[self._missing_columns]
        self._values.data[self._missing_indices] += rng.standard_normal(self._missing_indices.size, np.float32) * sd

    def sum_feature_squares(self) -> FloatArray:
        if self._feature_squares is None or self._missing_indices.size:
            self._feature_squares = self.sum_weighted_squares(np.ones(len(self._basis)))
        return self._feature_squares

    def sum_sample_squares(self) -> FloatArray:
        values = self._values.astype(float)
        basis = self._basis.astype(float)
        offsets = self._offsets.astype(float)
        sparse_squares = values.power(2) @ np.ones(values.shape[1])
        low_rank_terms = basis @ (offsets @ offsets.T) - 2 * (values @ offsets.T)
        return sparse_squares + np.sum(basis * low_rank_terms, axis=1)

    def sum_weighted_squares(self, weights: FloatArray) -> FloatArray:
        values = self._values.astype(float)
        offsets = self._offsets.astype(float)
        weighted_basis = self._basis.T * weights
        sparse_squares = np.bincount(
            values.indices, values.data**2 * broadcast_rows(values, weights), minlength=values.shape[1]
        )
        low_rank_terms = weighted_basis @ self._basis @ offsets - 2 * (values.T @ weighted_basis.T).T
        return sparse_squares + np.sum(offsets * low_rank_terms, axis=0)

    def copy(self) -> Self:
        chunk = copy.copy(self)
        if self._missing_indices.size:
            chunk._values = self._values.copy()
        return chunk

    def __sizeof__(self) -> int:
        return self._values.data.nbytes + self._values.indices.nbytes

    def _multiply_at_missing(self, row_factors: FloatArray, column_factors: FloatArray) -> FloatArray:
        """Compute the entries of `row_factors @ column_factors` at the missing values only."""
        return np.einsum("mk,km->m", row_factors[self._missing_rows], column_factors[:, self._missing_columns])


class WeightedChunk(OperatorChunk):
    """Another chunk with each row centered and multiplied by the square root of its weight, without a copy.

    Parameters
    ----------
    view_centers : array of shape (V, P)
        Row v has the centers of the features of view v and is 0 elsewhere, so that an absent view stays 0.
    chunk : OperatorChunk
    weights : array of shape (n_rows,)
    presence : bool array of shape (n_rows, V)
    """

    def __init__(
        self, view_centers: FloatArray, chunk: OperatorChunk, weights: FloatArray, presence: BoolArray
    ) -> None:
        self.rows = chunk.rows
        self.n_missing = chunk.n_missing
        self._chunk = chunk
        self._view_centers = view_centers
        self._center = view_centers.sum(axis=0)
        self._weights = weights
        self._sqrt_weights = np.sqrt(weights).astype(np.float32)[:, None]
        self._presence = presence
        self._feature_squares: FloatArray | None = None
        self._device_view_centers = chunk.to_device(to_float32(view_centers))
        self._device_sqrt_weights = chunk.to_device(self._sqrt_weights)
        self._device_presence = chunk.to_device(to_float32(presence))

    def to_device(self, array: Any) -> Any:
        return self._chunk.to_device(array)

    def matmat(self, matrix: FloatArray) -> FloatArray:
        device_matrix = self.to_device(to_float32(matrix))
        center_product = self._device_presence @ (self._device_view_centers @ device_matrix)
        product = self._device_sqrt_weights * (self._chunk.matmat(device_matrix) - center_product)
        return to_device(product, like=matrix)

    def rmatmat(self, matrix: FloatArray) -> FloatArray:
        scaled = to_float32(self.to_device(matrix) * self._device_sqrt_weights)
        transposed_product = self._chunk.rmatmat(scaled).T
        xp = get_namespace(transposed_product)
        transposed_product -= xp.tensordot(scaled.T @ self._device_presence, self._device_view_centers, axes=1)
        return to_device(transposed_product, like=matrix).T

    def take_columns(self, indices: IndexArray | slice) -> FloatArray:
        if self._presence.all():
            centers = self.to_device(self._center[indices])
        else:
            centers = self._device_presence @ self.to_device(self._view_centers[:, indices])
        columns = self._chunk.take_columns(indices) - centers
        columns *= self._device_sqrt_weights
        return columns

    def fill_missing(self, scores: FloatArray, loadings: FloatArray) -> None:
        scores, loadings = self._unweight_factors(scores, loadings)
        self._chunk.fill_missing(scores, loadings)
        self._feature_squares = None

    def sample_missing(
        self, scores: FloatArray, loadings: FloatArray, noise_sd: NoiseSd, rng: np.random.Generator
    ) -> None:
        scores, loadings = self._unweight_factors(scores, loadings)
        sample_sd, feature_sd = noise_sd
        self._chunk.sample_missing(scores, loadings, (sample_sd / self._sqrt_weights[:, 0], feature_sd), rng)
        self._feature_squares = None

    def sum_feature_squares(self) -> FloatArray:
        if self._feature_squares is None:
            weighted_sums, weighted_squares = self._chunk.sum_weighted_powers(self._weights)
            center_terms = self._weights @ self._presence @ self._view_centers - 2 * weighted_sums
            self._feature_squares = weighted_squares + self._center * center_terms
        return self._feature_squares

    def sum_sample_squares(self) -> FloatArray:
        center_products = self._chunk.matmat(self._center[:, None])[:, 0]
        center_terms = self._presence @ (self._view_centers @ self._center) - 2 * center_products
        return self._weights * (self._chunk.sum_sample_squares() + center_terms)

    def copy(self) -> Self:
        return type(self)(self._view_centers, self._chunk.copy(), self._weights, self._presence)

    def _unweight_factors(self, scores: FloatArray, loadings: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Convert a factorization of this chunk to one of the wrapped chunk, with the center as an extra factor."""
        sqrt_weights = self._device_sqrt_weights
        xp = get_namespace(sqrt_weights)
        augmented_scores = xp.concat([xp.ones_like(sqrt_weights), self.to_device(scores) / sqrt_weights], axis=1)
        augmented_loadings = xp.concat([self.to_device(self._center[None]), self.to_device(loadings)])
        return augmented_scores, augmented_loadings
