"""Lazy arrays, and the splitting of an array in memory, on a GPU, on disk or in Dask into row chunks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from hostfactor._arrays import IndexArray, get_namespace, is_device_array, take_along, to_float32, to_host
from hostfactor._data.chunks import ChunkedArray, DistributedChunkedArray, make_slices, scatter_chunks
from hostfactor._data.values import DenseOrSparse, is_sparse, take_columns, to_dense
from hostfactor._errors import InputError, import_extra

# A matrix on disk is loaded into memory, or cached there after standardization, only up to this size.
MAX_LOADED_BYTES = 2**29
# A chunk has enough rows for BLAS to reach full speed, and few enough values to bound the memory of a pass.
# Below 32 MiB, glibc also reuses a freed chunk's memory instead of mapping new pages.
CHUNK_VALUES = 8_000_000
MIN_CHUNK_ROWS = 400
MAX_CHUNK_ROWS = 4096
# An operation on a chunk of this many values takes a GPU much longer than launching it does.
DEVICE_CHUNK_VALUES = 2**26

ChunkTransform = Callable[[DenseOrSparse], DenseOrSparse]


@dataclass(frozen=True, eq=False)
class DiskArray:
    """A matrix in an HDF5 file or a Zarr store.

    It holds no open file, so it can be sent to cluster workers that have access to the same `path`.
    """

    path: Path
    key: str
    shape: tuple[int, int]
    columns: IndexArray | None = None

    def __getitem__(self, index: Any) -> DenseOrSparse | DiskArray:
        """Read the rows for `array[rows]`, or return another `DiskArray` for `array[:, columns]`."""
        if isinstance(index, tuple):
            current_columns = np.arange(self.shape[1]) if self.columns is None else self.columns
            columns = current_columns[index[1]]
            return replace(self, shape=(self.shape[0], len(columns)), columns=columns)
        try:
            with open_store(self.path) as store:
                values = read_rows(wrap_element(store[self.key]), index)
        except OSError as error:
            raise InputError(f"{self.path} could not be read ({error}).") from error
        return values if self.columns is None else take_columns(values, self.columns)


@dataclass(frozen=True, eq=False)
class ReindexedArray:
    """A lazy row permutation of `source`. `source_rows` has each row's index in `source`, or -1 for a row of NaN."""

    source: Any
    source_rows: IndexArray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.source_rows), self.source.shape[1]

    def __getitem__(self, rows: slice | IndexArray) -> DenseOrSparse:
        source_rows = self.source_rows[rows]
        present_mask = source_rows >= 0
        present_values = self._read_source(source_rows[present_mask])
        if present_mask.all():
            return present_values
        dtype = np.result_type(present_values.dtype, np.float32)
        values = np.full((len(source_rows), self.shape[1]), np.nan, dtype)
        values[present_mask] = to_dense(present_values)
        return values

    def _read_source(self, source_rows: IndexArray) -> DenseOrSparse:
        if not len(source_rows):
            return np.zeros((0, self.shape[1]), np.float32)
        if isinstance(self.source, np.ndarray) or is_sparse(self.source):
            return self.source[source_rows]
        if is_device_array(self.source):
            return to_host(take_along(self.source, source_rows))
        ascending_rows, inverse = np.unique(source_rows, return_inverse=True)
        values = read_rows(self.source, ascending_rows)
        if hasattr(values, "compute"):
            values = values.compute()
        return values[inverse]


@contextmanager
def open_store(path: Path) -> Iterator[Any]:
    """Open a Zarr directory or an HDF5 file for reading."""
    if path.is_dir():
        zarr = import_extra("zarr", "anndata", f"Reading {path}")
        yield zarr.open_group(path, mode="r")
    else:
        h5py = import_extra("h5py", "anndata", f"Reading {path}")
        with h5py.File(path, "r") as file:
            yield file


def wrap_element(element: Any) -> Any:
    """Return an element of an AnnData store as an array. A sparse matrix is stored as a group of three arrays."""
    if hasattr(element, "shape"):
        return element
    return import_extra("anndata.io", "anndata", "Reading a sparse matrix").sparse_dataset(element)


def read_rows(array: Any, rows: slice | IndexArray) -> DenseOrSparse:
    """Read `rows`, which must be ascending, from an out-of-core array."""
    if isinstance(rows, slice):
        return _validate_indices(array[rows])
    start = int(rows[0])
    stop = int(rows[-1]) + 1
    # One contiguous read is faster than many short ones if at least half of its rows are requested.
    if stop - start <= 2 * len(rows):
        return _validate_indices(array[start:stop])[rows - start]
    return _validate_indices(array[rows])


def _validate_indices(chunk: Any) -> Any:
    """Return `chunk`, or raise if it is sparse and has an index for which SciPy would access memory out of bounds."""
    if hasattr(chunk, "check_format"):
        try:
            chunk.check_format()
        except ValueError as error:
            raise InputError(f"A sparse matrix on disk has invalid indices; it may be damaged ({error}).") from error
    return chunk


def split_into_chunks(
    values: Any,
    rows: IndexArray | None,
    transform: ChunkTransform,
    client: Any,
    *,
    min_columns: int = 0,
    on_device: bool = False,
) -> ChunkedArray:
    """Split `values` into row chunks, each a dense array or a CSR array in canonical format.

    Parameters
    ----------
    values : array-like of shape (n_rows, n_columns)
    rows : array or None
        The rows to use, in ascending order, or None for all.
    transform : callable
        Is applied to each chunk when it is loaded.
    client : distributed.Client or None
        The cluster whose workers hold the chunks.
    min_columns : int
        The chunks are sized for at least this many columns, which they will have once other views are appended.
    on_device : bool
        Whether the chunks of a device array stay on the device. Otherwise each is copied to the host when it is loaded.
    """
    if hasattr(values, "to_delayed"):
        chunks = _split_dask_array(values if rows is None else values[rows], client)
        return chunks.derive(partial(_canonicalize_chunk, transform), cache=False)

    n_columns = max(values.shape[1], min_columns)
    chunk_rows = min(max(CHUNK_VALUES // n_columns, MIN_CHUNK_ROWS), MAX_CHUNK_ROWS)
    if on_device and is_device_array(values):
        chunk_rows = max(DEVICE_CHUNK_VALUES // n_columns, 1)
    row_slices = make_slices(values.shape[0] if rows is None else len(rows), chunk_rows)
    selections = row_slices if rows is None else [rows[row_slice] for row_slice in row_slices]
    if is_device_array(values):
        loaders = [partial(_load_device_chunk, values, transform, selection, on_device) for selection in selections]
        return ChunkedArray(row_slices, loaders, is_sequential=True)
    loaders = [partial(_load_chunk, values, transform, selection) for selection in selections]
    if not client:
        return ChunkedArray(row_slices, loaders)
    # Workers read a file themselves. Any other array is read here and scattered.
    submit = _submit_loaders if isinstance(values, DiskArray) else scatter_chunks
    return DistributedChunkedArray(client, row_slices, partial(submit, client, loaders))


def _submit_loaders(client: Any, loaders: Sequence[Callable[[], Any]], indices: Sequence[int]) -> list[Any]:
    return [client.submit(loaders[index], pure=False) for index in indices]


def _split_dask_array(array: Any, client: Any) -> ChunkedArray:
    """Use the non-empty row chunks of a Dask array, each merged across its columns."""
    array = array.rechunk({1: -1})
    chunk_sizes = np.array(array.chunks[0])
    nonempty_mask = chunk_sizes > 0
    boundaries = [0, *chunk_sizes[nonempty_mask].cumsum().tolist()]
    row_slices = [slice(start, stop) for start, stop in pairwise(boundaries)]
    delayed_chunks = list(array.to_delayed()[nonempty_mask, 0])
    if not client:
        return ChunkedArray(row_slices, [chunk.compute for chunk in delayed_chunks])

    def submit_chunks(indices: Sequence[int]) -> list[Any]:
        return client.compute([delayed_chunks[index] for index in indices])

    return DistributedChunkedArray(client, row_slices, submit_chunks)


def _load_chunk(values: Any, transform: ChunkTransform, rows: slice | IndexArray) -> DenseOrSparse:
    supports_indexing = isinstance(values, np.ndarray | DiskArray | ReindexedArray) or is_sparse(values)
    return _canonicalize_chunk(transform, values[rows] if supports_indexing else read_rows(values, rows))


def _load_device_chunk(values: Any, transform: ChunkTransform, rows: slice | IndexArray, on_device: bool) -> Any:
    chunk = values[rows, :] if isinstance(rows, slice) else take_along(values, rows)
    if not get_namespace(chunk).isdtype(chunk.dtype, "real floating"):
        chunk = to_float32(chunk)
    return transform(chunk if on_device else to_host(chunk))


def _canonicalize_chunk(transform: ChunkTransform, chunk: Any) -> DenseOrSparse:
    """Convert a sparse chunk to CSR with sorted, unique indices, and apply `transform`."""
    if hasattr(chunk, "tocsr"):
        chunk = chunk.tocsr()
        if not chunk.has_canonical_format:
            chunk = chunk.copy()
            chunk.sum_duplicates()
    return transform(chunk)
