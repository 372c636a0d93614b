"""Map and reduce over consecutive row chunks, on local threads or on the workers of a Dask cluster."""

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import batched
from typing import Any

import numpy as np

from hostfactor._arrays import is_device_array
from hostfactor._parallel import (
    SubmitFunction,
    map_on_cluster,
    resubmit_unfinished,
    retry_on_data_loss,
    run_in_threads,
    scatter,
)

# A cluster adds results in a fixed tree with this fan-in, so that rounding does not depend on the scheduling.
REDUCTION_FAN_IN = 8
# The rows of this many chunks are scattered at once, which bounds both the round trips and the client's memory.
SCATTER_BATCH_CHUNKS = 16


def identity(value: Any) -> Any:
    return value


def make_slices(length: int, step: int) -> list[slice]:
    """Split `range(length)` into slices of `step` items, as scikit-learn's `gen_batches` does.

    Prediction uses this function, and importing scikit-learn would add 0.9 s to it.
    """
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def tree_map(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the corresponding leaves of nested tuples or named tuples."""
    if not isinstance(trees[0], tuple):
        return function(*trees)
    make_tuple = getattr(trees[0], "_make", tuple)
    return make_tuple(tree_map(function, *children) for children in zip(*trees, strict=True))


def tree_sum[Tree](trees: Iterable[Tree]) -> Tree:
    """Add arrays, or the corresponding leaves of nested tuples of arrays."""
    return reduce(partial(tree_map, operator.add), trees)


class ChunkedArray:
    """Consecutive row chunks that are loaded on demand in this process.

    `map`, `sum` and `derive` call `function(chunk, *rows)`, where `rows` has the chunk's rows of each `per_sample`
    array. Such an array may be on a device, or be any object that can be sliced and converted by `np.asarray`.

    Parameters
    ----------
    row_slices : sequence of slice
        The rows of each chunk.
    loaders : sequence of callable
        Each returns one chunk.
    is_cached : bool
        Whether the loaders return the same objects in every pass.
    is_sequential : bool
        Whether to process one chunk at a time, as a device's memory requires, instead of one per thread.
    """

    def __init__(
        self,
        row_slices: Sequence[slice],
        loaders: Sequence[Callable[[], Any]],
        *,
        is_cached: bool = False,
        is_sequential: bool = False,
    ) -> None:
        self.row_slices = row_slices
        self.loaders = loaders
        self.is_cached = is_cached
        self.is_sequential = is_sequential

    @staticmethod
    def from_chunks(row_slices: Sequence[slice], chunks: Iterable[Any], *, is_sequential: bool = False) -> ChunkedArray:
        """Wrap chunks that are already in memory."""
        loaders = [partial(identity, chunk) for chunk in chunks]
        return ChunkedArray(row_slices, loaders, is_cached=True, is_sequential=is_sequential)

    @property
    def n_rows(self) -> int:
        return self.row_slices[-1].stop

    def iter_chunks(self) -> Iterator[Any]:
        """Load the chunks one at a time on the calling thread."""
        return (load() for load in self.loaders)

    def map(self, function: Callable[..., Any], *per_sample: Any) -> Iterator[Any]:
        """Apply `function` to each chunk, and yield the results in row order."""
        tasks = self._compose_loaders(function, per_sample)
        if self.is_sequential:
            return (task() for task in tasks)
        return run_in_threads(tasks)

    def sum[Tree](self, function: Callable[..., Tree], *per_sample: Any) -> Tree:
        """Apply `function` to each chunk, and add the results with `tree_sum`."""
        return tree_sum(self.map(function, *per_sample))

    def derive(self, function: Callable[..., Any], *per_sample: Any, cache: bool) -> ChunkedArray:
        """Return the results of `function` as new chunks. Without `cache`, they are recomputed in every pass."""
        if cache:
            chunks = self.map(function, *per_sample)
            return ChunkedArray.from_chunks(self.row_slices, chunks, is_sequential=self.is_sequential)
        loaders = self._compose_loaders(function, per_sample)
        return ChunkedArray(self.row_slices, loaders, is_sequential=self.is_sequential)

    def _compose_loaders(self, function: Callable[..., Any], per_sample: Sequence[Any]) -> list[Callable[[], Any]]:
        return [
            partial(_load_and_apply, function, load, [_slice_rows(array, rows) for array in per_sample])
            for rows, load in zip(self.row_slices, self.loaders, strict=True)
        ]


def _slice_rows(array: Any, rows: slice) -> Any:
    """Select `rows`. The array API needs an index for every axis."""
    return array[rows, ...] if is_device_array(array) else array[rows]


def _load_and_apply(function: Callable[..., Any], load: Callable[[], Any], arguments: list[np.ndarray]) -> Any:
    return function(load(), *arguments)


class DistributedChunkedArray(ChunkedArray):
    """Row chunks that stay on the workers of a Dask cluster. Only functions and their results are transferred.

    Dask recomputes a lost chunk by itself if all of its inputs survive. Scattered data have no task to recompute them
    from, however, and both in-memory values and the `per_sample` arrays are scattered, so that the scheduler never
    holds a copy. Dask cancels the tasks that depend on such lost data, and this class resubmits them.

    Parameters
    ----------
    client : distributed.Client
    row_slices : sequence of slice
    submit_chunks : callable
        Takes chunk indices, creates those chunks on the workers from the original source, and returns their futures.
    futures : list of distributed.Future, optional
        The chunks, if they have already been submitted.
    """

    def __init__(
        self,
        client: Any,
        row_slices: Sequence[slice],
        submit_chunks: SubmitFunction,
        futures: list[Any] | None = None,
    ) -> None:
        super().__init__(row_slices, loaders=[])
        self._client = client
        self._submit_chunks = submit_chunks
        self._futures = futures or submit_chunks(range(len(row_slices)))
        self._scattered_arrays: dict[int, list[Any]] = {}

    def map(self, function: Callable[..., Any], *per_sample: Any) -> Iterator[Any]:
        def gather_results() -> list[Any]:
            return [future.result() for future in self._submit_map(function, per_sample)]

        return iter(retry_on_data_loss(gather_results, self._recompute_lost_chunks))

    def sum[Tree](self, function: Callable[..., Tree], *per_sample: Any) -> Tree:
        def reduce_results() -> Tree:
            futures = self._submit_map(function, per_sample)
            while len(futures) > 1:
                batches = make_slices(len(futures), REDUCTION_FAN_IN)
                futures = [self._client.submit(tree_sum, futures[batch], pure=False) for batch in batches]
            return futures[0].result()

        total = retry_on_data_loss(reduce_results, self._recompute_lost_chunks)
        return tree_map(np.copy, total)  # Deserialized arrays may be read-only.

    def derive(self, function: Callable[..., Any], *per_sample: Any, cache: bool) -> ChunkedArray:
        if not cache:
            return _DerivedChunkedArray(self, function, per_sample)
        # The closure does not refer to `self`, so that the workers can release the source chunks.
        client = self._client
        row_slices = self.row_slices
        submit_source_chunks = self._submit_chunks

        def submit_chunks(indices: Sequence[int]) -> list[Any]:
            arguments = [_scatter_rows(client, array, row_slices, indices) for array in per_sample]
            return map_on_cluster(client, function, submit_source_chunks(indices), *arguments)

        futures = retry_on_data_loss(partial(self._submit_map, function, per_sample), self._recompute_lost_chunks)
        return DistributedChunkedArray(client, row_slices, submit_chunks, futures)

    def _submit_map(self, function: Callable[..., Any], per_sample: Sequence[Any]) -> list[Any]:
        arguments = [self._scatter_once(array) for array in per_sample]
        return map_on_cluster(self._client, function, self._futures, *arguments)

    def _scatter_once(self, array: np.ndarray) -> list[Any]:
        """Scatter the rows of `array`, and keep them on the workers until `array` is garbage-collected here."""
        key = id(array)
        if key not in self._scattered_arrays:
            indices = range(len(self.row_slices))
            self._scattered_arrays[key] = _scatter_rows(self._client, array, self.row_slices, indices)
            weakref.finalize(array, self._scattered_arrays.pop, key, None)
        return self._scattered_arrays[key]

    def _recompute_lost_chunks(self) -> None:
        self._scattered_arrays.clear()
        resubmit_unfinished(self._futures, self._submit_chunks)


class _DerivedChunkedArray(ChunkedArray):
    """The results of `function` on a cluster's chunks, which are computed within the tasks of each pass.

    Many such results share the memory of their source chunk. If they were stored, Dask would count that memory twice,
    and spill chunks to disk although they fit.
    """

    def __init__(self, source: ChunkedArray, function: Callable[..., Any], per_sample: Sequence[Any]) -> None:
        super().__init__(source.row_slices, loaders=[])
        self._source = source
        self._per_sample = per_sample
        self._apply_after = partial(_apply_to_derived_chunk, function, len(per_sample))

    def map(self, function: Callable[..., Any], *per_sample: Any) -> Iterator[Any]:
        return self._source.map(partial(self._apply_after, function), *self._per_sample, *per_sample)

    def sum[Tree](self, function: Callable[..., Tree], *per_sample: Any) -> Tree:
        return self._source.sum(partial(self._apply_after, function), *self._per_sample, *per_sample)

    def derive(self, function: Callable[..., Any], *per_sample: Any, cache: bool) -> ChunkedArray:
        return self._source.derive(partial(self._apply_after, function), *self._per_sample, *per_sample, cache=cache)


def _apply_to_derived_chunk(
    derive: Callable[..., Any], n_derive_arguments: int, function: Callable[..., Any], chunk: Any, *rows: Any
) -> Any:
    return function(derive(chunk, *rows[:n_derive_arguments]), *rows[n_derive_arguments:])


def scatter_chunks(client: Any, loaders: Sequence[Callable[[], Any]], indices: Sequence[int]) -> list[Any]:
    """Load the chunks `indices` here, one at a time, and scatter them to the workers in round-robin order."""
    workers = _list_workers(client)
    futures = []
    for index in indices:
        futures += scatter(client, [loaders[index]()], workers[index % len(workers)])
    return futures


def _scatter_rows(client: Any, array: np.ndarray, row_slices: Sequence[slice], indices: Sequence[int]) -> list[Any]:
    """Scatter the rows of `array` for the chunks `indices` to the chunks' workers, a few chunks in each message."""
    workers = _list_workers(client)
    futures: dict[int, Any] = {}
    for worker_index, worker in enumerate(workers):
        worker_chunks = [index for index in indices if index % len(workers) == worker_index]
        for batch in batched(worker_chunks, SCATTER_BATCH_CHUNKS, strict=False):
            rows = [np.array(array[row_slices[index]]) for index in batch]
            futures.update(zip(batch, scatter(client, rows, worker), strict=True))
    return [futures[index] for index in indices]


def _list_workers(client: Any) -> Sequence[str | None]:
    """Return the sorted worker addresses, or `[None]`, which means any worker, while none is connected."""
    return sorted(client.nthreads()) or [None]
