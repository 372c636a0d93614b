"""The row chunks of a `DataOperator` on a GPU, and their placement in its memory."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import Any, Self

import numpy as np

from hostfactor._arrays import (
    FloatArray,
    IndexArray,
    copy_array,
    get_namespace,
    take_along,
    to_device,
    to_float32,
    to_host,
)
from hostfactor._data.chunks import ChunkedArray, identity, make_slices, tree_sum
from hostfactor._data.operator_chunks import OperatorChunk
from hostfactor._errors import InputError, import_extra

# X may use this fraction of the free device memory. Its missing mask and the working memory each add a quarter.
DEVICE_MEMORY_FRACTION = 2 / 3
# A variational sweep holds about a dozen float64 numbers per sample and factor.
DEVICE_WORKING_BYTES_PER_SAMPLE = 10_000
# Device operations that need a temporary copy of the values process this many at a time.
DEVICE_BATCH_VALUES = 2**25


class DeviceChunk(OperatorChunk):
    """A dense chunk on a GPU, which uses only the array API standard.

    It takes ownership of the device array `values`, which has NaN for missing values, and modifies it.
    """

    def __init__(self, values: Any, rows: slice) -> None:
        n_rows, n_features = values.shape
        xp = get_namespace(values)
        self.rows = rows
        self.n_missing = np.zeros(n_features)
        self._xp = xp
        self._values = values
        self._batch_slices = make_slices(n_rows, max(DEVICE_BATCH_VALUES // n_features, 1))
        self._missing_masks = []
        self._feature_squares: FloatArray | None = None
        for batch_rows in self._batch_slices:
            batch = values[batch_rows, :]
            missing_mask = xp.isnan(batch)
            if xp.any(missing_mask):
                self.n_missing += to_host(xp.count_nonzero(missing_mask, axis=0))
                values[batch_rows, :] = xp.where(missing_mask, xp.zeros_like(batch[:1, :]), batch)
                self._missing_masks.append((batch_rows, missing_mask))

    def to_device(self, array: Any) -> Any:
        return to_device(array, like=self._values)

    def wrap_values(self, values: FloatArray) -> OperatorChunk:
        return DeviceChunk(values, self.rows)

    def matmat(self, matrix: FloatArray) -> FloatArray:
        return to_device(self._values @ self.to_device(to_float32(matrix)), like=matrix)

    def rmatmat(self, matrix: FloatArray) -> FloatArray:
        return to_device(self.to_device(to_float32(matrix)).T @ self._values, like=matrix).T

    def take_columns(self, indices: IndexArray | slice) -> FloatArray:
        return self._values[:, indices] if isinstance(indices, slice) else take_along(self._values, indices, axis=1)

    def take_rows(self, indices: IndexArray, rows: slice) -> OperatorChunk:
        values = self._replace_missing(copy_array(self._values), np.nan) if self._missing_masks else self._values
        return DeviceChunk(take_along(values, indices), rows)

    def replace_columns(self, indices: IndexArray, values: FloatArray) -> Self:
        """Return a copy whose columns `indices` are `values`, and whose missing values are all reset to 0."""
        # The array API has no assignment to indexed columns, so the columns are gathered from both arrays.
        n_features = self._values.shape[1]
        source_columns = np.arange(n_features)
        source_columns[indices] = n_features + np.arange(len(indices))
        candidates = self._xp.concat([self._values, self.to_device(to_float32(values))], axis=1)
        chunk = copy.copy(self)
        chunk._values = self._replace_missing(take_along(candidates, source_columns, axis=1), 0.0)
        chunk._feature_squares = None
        return chunk

    def fill_missing(self, scores: FloatArray, loadings: FloatArray) -> None:
        scores = self.to_device(to_float32(scores))
        loadings = self.to_device(to_float32(loadings))
        for rows, missing_mask in self._missing_masks:
            self._values[rows, :] = self._xp.where(missing_mask, scores[rows, :] @ loadings, self._values[rows, :])

    def sum_feature_squares(self) -> FloatArray:
        if self._feature_squares is None or self._missing_masks:
            self._feature_squares = self.sum_weighted_squares(np.ones(self._values.shape[0], np.float32))
        return self._feature_squares

    def sum_sample_squares(self) -> FloatArray:
        sums = [to_host(self._xp.sum(self._square_batch(rows), axis=1)) for rows in self._batch_slices]
        return np.concatenate(sums, dtype=float)

    def sum_weighted_squares(self, weights: FloatArray) -> FloatArray:
        weights = self.to_device(to_float32(weights))
        return tree_sum(to_host(weights[rows] @ self._square_batch(rows)).astype(float) for rows in self._batch_slices)

    def _replace_missing(self, values: Any, fill_value: float) -> Any:
        """Overwrite the entries of `values` at which this chunk has a missing value, and return `values`."""
        for rows, missing_mask in self._missing_masks:
            values[rows, :] = self._xp.where(missing_mask, fill_value, values[rows, :])
        return values

    def _square_batch(self, rows: slice) -> Any:
        return self._xp.square(self._values[rows, :])


def create_device_prototype() -> Any:
    """Return an empty array on the current GPU."""
    cupy = import_cupy()
    return cupy.empty((0,), dtype=cupy.float32)


def upload_values(values: Any) -> Any:
    """Copy a dense array in memory to the GPU, if a standardized copy will fit there too. Otherwise return it."""
    is_dense = isinstance(values, np.ndarray) and not isinstance(values, np.memmap)
    if not is_dense or values.nbytes + 4 * values.size > get_free_device_bytes():
        return values
    return to_device(np.ascontiguousarray(values), like=create_device_prototype())


def transfer_to_device(
    chunks: ChunkedArray, n_features: int, prototype: Any, *, must_cache: bool = False
) -> ChunkedArray:
    """Convert float32 `chunks` to `DeviceChunk`s on the device of the array `prototype`.

    If X fits in the device memory, it is kept there in as few chunks as the working memory allows, because every kernel
    launch and synchronization has a fixed cost. Otherwise every pass loads the chunks again, unless `must_cache`.
    """
    n_bytes = 4 * n_features * chunks.n_rows
    free_bytes = get_free_device_bytes()
    if n_bytes > free_bytes and not must_cache:
        loaders = [
            partial(_load_device_chunk, rows, load, n_features, prototype)
            for rows, load in zip(chunks.row_slices, chunks.loaders, strict=True)
        ]
        return ChunkedArray(chunks.row_slices, loaders, is_sequential=True)

    max_rows = max(free_bytes // 3 // DEVICE_WORKING_BYTES_PER_SAMPLE, 1)
    source_chunks = chunks.map(identity)
    device_chunks = [
        _create_device_chunk(list(row_slices), source_chunks, n_features, prototype)
        for _, row_slices in groupby(chunks.row_slices, lambda rows: rows.start // max_rows)
    ]
    return ChunkedArray.from_chunks([chunk.rows for chunk in device_chunks], device_chunks, is_sequential=True)


def _load_device_chunk(rows: slice, load: Callable[[], FloatArray], n_features: int, prototype: Any) -> DeviceChunk:
    return _create_device_chunk([rows], [load()], n_features, prototype)


def _create_device_chunk(
    row_slices: list[slice], source_chunks: Iterable[FloatArray], n_features: int, prototype: Any
) -> DeviceChunk:
    """Copy the next `len(row_slices)` items of `source_chunks` into one device array."""
    xp = get_namespace(prototype)
    start = row_slices[0].start
    stop = row_slices[-1].stop
    values = xp.empty((stop - start, n_features), dtype=xp.float32, device=prototype.device)
    for rows, source_chunk in zip(row_slices, source_chunks, strict=False):
        values[rows.start - start : rows.stop - start, :] = to_device(source_chunk, like=prototype)
    return DeviceChunk(values, slice(start, stop))


def get_free_device_bytes() -> int:
    """Return the GPU memory that is available for X. Raise an `InputError` if there is no usable GPU."""
    cupy = import_cupy()
    try:
        # The driver counts the blocks that CuPy's pool has cached as used.
        cupy.get_default_memory_pool().free_all_blocks()
        free_bytes, _ = cupy.cuda.runtime.memGetInfo()
    except RuntimeError as error:
        raise InputError(f"device 'cuda' found no usable GPU ({error}). Use device 'cpu'.") from error
    return int(DEVICE_MEMORY_FRACTION * free_bytes)


def import_cupy() -> Any:
    return import_extra("cupy", "cuda", "device 'cuda', besides an NVIDIA GPU,")
