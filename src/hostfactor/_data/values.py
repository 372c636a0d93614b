"""Operations on a samples x features matrix that is either dense or CSR. Only `to_dense` densifies a CSR array."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray, get_namespace, is_device_array, take_along, to_host
from hostfactor._data import device_values

# A NumPy array or a SciPy CSR array. SciPy is not imported for the annotation, because prediction does not need it.
DenseOrSparse = Any

# Elementwise operations run on batches of about this many values, which fit in the CPU cache.
BATCH_VALUES = 500_000
MIN_BATCH_ROWS = 48
# A sparse batch has this many times the rows of a dense one.
SPARSE_BATCH_MULTIPLIER = 8
# The number of columns in which `find_empty_rows` looks first.
N_SCREENED_COLUMNS = 32


class Moments(NamedTuple):
    """Per-feature statistics of the observed values."""

    count: FloatArray  # type: ignore[assignment]
    mean: FloatArray
    variance: FloatArray


def is_sparse(matrix: DenseOrSparse) -> bool:
    return hasattr(matrix, "indptr")


def get_stored_values(matrix: DenseOrSparse) -> FloatArray:
    """Return the `data` of a sparse matrix, or a dense matrix itself."""
    return matrix.data if is_sparse(matrix) else matrix


def replace_stored_values(matrix: DenseOrSparse, stored: np.ndarray) -> DenseOrSparse:
    """Return a matrix that has the sparsity structure of `matrix` and the values `stored`."""
    if is_sparse(matrix):
        return type(matrix)((stored, matrix.indices, matrix.indptr), matrix.shape)
    return stored


def broadcast_rows(matrix: DenseOrSparse, per_row: FloatArray) -> FloatArray:
    """Expand one number per row so that it broadcasts against the stored values of `matrix`."""
    return np.repeat(per_row, np.diff(matrix.indptr)) if is_sparse(matrix) else per_row[:, None]


def clip_to_nonnegative(matrix: DenseOrSparse) -> DenseOrSparse:
    """Replace negative and missing values by 0. The result is `matrix` itself if it has none."""
    stored = get_stored_values(matrix)
    if stored.min(initial=0) == 0:
        return matrix
    clipped = stored.clip(0, np.inf)
    np.copyto(clipped, 0, where=np.isnan(clipped))
    return replace_stored_values(matrix, clipped)


def take_columns(matrix: DenseOrSparse, columns: IndexArray) -> DenseOrSparse:
    """Return a copy of `columns`."""
    return matrix[:, columns] if is_sparse(matrix) else take_along(matrix, columns, axis=1)


def to_dense(matrix: DenseOrSparse) -> FloatArray:
    return matrix.toarray() if is_sparse(matrix) else matrix


def stack_rows(matrices: list[DenseOrSparse]) -> DenseOrSparse:
    """Stack `matrices` vertically. The result is sparse only if all of them are."""
    if not all(map(is_sparse, matrices)):
        return np.vstack([to_dense(matrix) for matrix in matrices])
    from scipy import sparse

    return sparse.vstack(matrices, format="csr")


def iter_row_batches(matrix: DenseOrSparse, dtype: type = np.float32) -> Iterator[tuple[slice, DenseOrSparse]]:
    """Yield the row slice and the values of each cache-sized batch. A batch may alias `matrix`, so it is read-only."""
    n_rows, n_columns = matrix.shape
    if is_device_array(matrix):  # A GPU needs large batches.
        xp = get_namespace(matrix)
        yield slice(0, n_rows), xp.astype(matrix, getattr(xp, np.dtype(dtype).name), copy=False)
        return
    multiplier = SPARSE_BATCH_MULTIPLIER if is_sparse(matrix) else 1
    batch_rows = max(MIN_BATCH_ROWS, BATCH_VALUES // n_columns * multiplier)
    for start in range(0, n_rows, batch_rows):
        rows = slice(start, min(start + batch_rows, n_rows))
        if is_sparse(matrix):
            yield rows, matrix[rows].astype(dtype, copy=False)
        else:
            yield rows, np.ascontiguousarray(matrix[rows], dtype)


def get_evenly_spaced_indices(length: int, max_count: int) -> IndexArray:
    """Return at most `max_count` evenly spaced indices from 0 to `length` - 1."""
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(np.intp)


def select_largest(values: FloatArray, count: int) -> IndexArray:
    """Return the sorted indices of the `count` largest `values`, in linear time. Ties go to the lower index."""
    if count >= len(values):
        return np.arange(len(values))
    if count <= 0:
        return np.arange(0)
    cutoff = np.partition(values, -count)[-count]
    selected_mask = values > cutoff
    selected_mask[np.flatnonzero(values == cutoff)[: count - selected_mask.sum()]] = True
    return np.flatnonzero(selected_mask)


def compute_column_extrema(matrix: DenseOrSparse) -> tuple[FloatArray, FloatArray]:
    """Compute the minimum and maximum of the observed values in each column, or NaN for a column that has none."""
    if is_device_array(matrix):
        return device_values.compute_column_extrema(matrix)
    if not is_sparse(matrix):
        return np.fmin.reduce(matrix), np.fmax.reduce(matrix)
    n_rows, n_columns = matrix.shape
    has_zero = np.bincount(matrix.indices, minlength=n_columns) < n_rows
    is_observed = ~np.isnan(matrix.data)
    columns = matrix.indices[is_observed]
    stored = matrix.data[is_observed]
    minima = np.where(has_zero, 0, np.inf).astype(matrix.dtype)
    maxima = -minima
    np.minimum.at(minima, columns, stored)
    np.maximum.at(maxima, columns, stored)
    is_empty = minima > maxima
    return np.where(is_empty, np.nan, minima), np.where(is_empty, np.nan, maxima)


def compute_range(values: FloatArray) -> tuple[float, float]:
    """Compute the smallest interval that contains zero and the observed values of a dense array."""
    return np.fmin.reduce(values, axis=None, initial=0), np.fmax.reduce(values, axis=None, initial=0)


def find_empty_rows(matrix: DenseOrSparse) -> BoolArray:
    """Find the rows whose values are all zero or missing."""
    if is_device_array(matrix):
        return device_values.find_empty_rows(matrix)
    if is_sparse(matrix):
        is_nonzero = replace_stored_values(matrix, np.abs(matrix.data) > 0)
        return is_nonzero @ np.ones(matrix.shape[1], np.float32) == 0
    # A few evenly spaced columns rule out nearly every row.
    empty_mask = ~np.any(np.abs(matrix[:, :: 1 + matrix.shape[1] // N_SCREENED_COLUMNS]) > 0, axis=1)
    empty_mask[empty_mask] = ~np.any(np.abs(matrix[empty_mask]) > 0, axis=1)
    return empty_mask


def compute_row_means(matrix: DenseOrSparse, default: float = 0.0) -> FloatArray:
    """Compute on the host the mean of the observed values in each row, or `default` for a row that has none."""
    n_columns = matrix.shape[1]
    sums = _sum_rows(matrix)
    counts = np.full(len(sums), n_columns, sums.dtype)
    if np.isnan(sums).any():
        stored = get_stored_values(matrix)
        xp = get_namespace(stored)
        missing_mask = xp.isnan(stored)
        sums = _sum_rows(replace_stored_values(matrix, xp.where(missing_mask, 0.0, stored)))
        counts -= _sum_rows(replace_stored_values(matrix, xp.astype(missing_mask, stored.dtype)))
    return np.divide(sums, counts, out=np.full_like(sums, default), where=counts > 0)


def _sum_rows(matrix: DenseOrSparse) -> FloatArray:
    if is_sparse(matrix):
        return matrix @ np.ones(matrix.shape[1], matrix.dtype)
    return to_host(get_namespace(matrix).sum(matrix, axis=1))


def compute_row_medians(values: FloatArray) -> FloatArray:
    """Compute the median of the observed values in each row of a dense matrix, or 0 for a row that has none."""
    sorted_values = np.sort(values, axis=1)
    counts = np.sum(~np.isnan(values), axis=1, keepdims=True)
    middle_indices = np.hstack([(counts - 1) // 2, counts // 2])
    return np.nan_to_num(np.take_along_axis(sorted_values, middle_indices, axis=1).mean(axis=1))


def count_observed(matrix: DenseOrSparse) -> IndexArray:
    """Count the values in each column that are not NaN."""
    n_rows, n_columns = matrix.shape
    if is_sparse(matrix):
        return n_rows - np.bincount(matrix.indices[np.isnan(matrix.data)], minlength=n_columns)
    missing_mask = np.isnan(matrix)
    return n_rows - missing_mask.sum(axis=0) if missing_mask.any() else np.full(n_columns, n_rows)


def compute_power_sums(matrix: DenseOrSparse) -> FloatArray:
    """Compute the count, sum and sum of squares of the observed values in each column, as a 3 x P float64 array.

    The power sums of several batches can be added, and then passed to `compute_moments`.
    """
    if is_device_array(matrix):
        return device_values.compute_power_sums(matrix)
    return _compute_sparse_power_sums(matrix) if is_sparse(matrix) else _compute_dense_power_sums(matrix)


def _compute_sparse_power_sums(matrix: DenseOrSparse) -> FloatArray:
    n_rows, n_columns = matrix.shape
    missing_mask = np.isnan(matrix.data)
    stored = np.where(missing_mask, 0, matrix.data).astype(float)
    counts = n_rows - np.bincount(matrix.indices[missing_mask], minlength=n_columns)
    sums = np.bincount(matrix.indices, stored, minlength=n_columns)
    squares = np.bincount(matrix.indices, stored**2, minlength=n_columns)
    return np.array([counts, sums, squares])


def _compute_dense_power_sums(matrix: FloatArray) -> FloatArray:
    n_rows, n_columns = matrix.shape
    counts = np.full(n_columns, n_rows)
    ones = np.ones(n_rows, matrix.dtype)
    rough_sums = ones @ matrix
    has_missing = np.isnan(rough_sums).any()
    if has_missing:
        missing_mask = np.isnan(matrix)
        counts = counts - missing_mask.sum(axis=0, dtype=np.int32)
        matrix = np.where(missing_mask, 0, matrix)
        rough_sums = ones @ matrix

    # The shifted-data algorithm: sums about an approximate mean are accurate enough in float32.
    shift = (rough_sums / np.maximum(counts, 1)).astype(np.float32)
    shifted = matrix - shift
    if has_missing:
        shifted *= ~missing_mask
    shifted_sums = ones @ shifted
    shifted_squares = np.einsum("np,np->p", shifted, shifted)
    shift64 = shift.astype(float)
    sums = counts * shift64 + shifted_sums
    squares = counts * shift64**2 + 2 * shift64 * shifted_sums + shifted_squares
    return np.array([counts, sums, squares])


def compute_moments(power_sums: FloatArray) -> Moments:
    """Convert the result of `compute_power_sums` to counts, means and population variances."""
    counts = power_sums[0]
    mean, mean_square = power_sums[1:] / np.maximum(counts, 1)
    return Moments(counts, mean, np.maximum(mean_square - mean**2, 0))
