"""The standardized data matrix as a linear operator, and subspace iteration on an operator."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray, get_namespace, is_device_array, to_device, to_float32, to_host
from hostfactor._data.chunks import ChunkedArray
from hostfactor._data.operator_chunks import DenseChunk, OperatorChunk, WeightedChunk
from hostfactor._data.operator_device import DeviceChunk
from hostfactor._data.view import ViewLayout, expand_to_features


class DataOperator:
    """The standardized N x P matrix X, which is accessed only through row chunks.

    The chunks may be dense, sparse, on a GPU, on disk or on a cluster. Each product or sum takes one pass over them.
    `sum_chunks`, `stack_chunks` and `map_chunks` run a custom pass: they call `function(chunk, *rows)` with an
    `OperatorChunk` and that chunk's rows of each `per_sample` array. A matrix product is returned on the device of its
    argument. If the chunks are on a device, `prototype` is any array on that device.
    """

    def __init__(
        self, chunks: ChunkedArray, n_features: int, layout: ViewLayout | None = None, prototype: Any = None
    ) -> None:
        self._chunks = chunks
        self._prototype = prototype
        self.n_samples = chunks.n_rows
        self.n_features = n_features
        self.layout = layout or ViewLayout.from_shape(self.n_samples, n_features)

    @classmethod
    def from_dense(cls, values: FloatArray, layout: ViewLayout | None = None) -> DataOperator:
        """Wrap `values` as a single chunk, which takes ownership of them and may modify them."""
        n_samples, n_features = values.shape
        rows = slice(0, n_samples)
        if is_device_array(values):
            chunks = ChunkedArray.from_chunks([rows], [DeviceChunk(to_float32(values), rows)], is_sequential=True)
            return cls(chunks, n_features, layout, prototype=values)
        chunk = DenseChunk(np.ascontiguousarray(values, np.float32), rows)
        return cls(ChunkedArray.from_chunks([rows], [chunk]), n_features, layout)

    @property
    def is_on_device(self) -> bool:
        return self._prototype is not None

    def to_device(self, array: Any) -> Any:
        """Move `array` to the device that holds the chunks, which is the host for a cluster too."""
        return to_device(array, like=self._prototype)

    @cached_property
    def n_missing(self) -> FloatArray:
        """The number of missing values of each feature, among the samples that have its view."""
        return self.sum_chunks(lambda chunk: chunk.n_missing)

    @property
    def n_observed(self) -> FloatArray:
        """The number of observed values of each feature."""
        return self.layout.samples_per_feature - self.n_missing

    def sum_chunks[Tree](self, function: Callable[..., Tree], *per_sample: Any) -> Tree:
        """Add the arrays, or nested tuples of arrays, that `function` returns for the chunks."""
        return self._chunks.sum(function, *per_sample)

    def stack_chunks(
        self, function: Callable[..., FloatArray], *per_sample: Any, on_device: bool = False
    ) -> FloatArray:
        """Concatenate the rows that `function` returns for the chunks, on the host unless `on_device` is set."""
        move = self.to_device if on_device else to_host
        results = [move(rows) for rows in self._chunks.map(function, *per_sample)]
        return get_namespace(results[0]).concat(results)

    def map_chunks(
        self, function: Callable[..., Any], *per_sample: Any, layout: ViewLayout | None = None
    ) -> DataOperator:
        """Return the operator whose chunks `function` derives from these chunks."""
        chunks = self._chunks.derive(function, *per_sample, cache=self._chunks.is_cached)
        return DataOperator(chunks, self.n_features, layout or self.layout, self._prototype)

    def copy(self) -> DataOperator:
        """Return an operator whose missing values can be imputed without affecting this one."""
        chunks = self._chunks.derive(lambda chunk: chunk.copy(), cache=True)
        return DataOperator(chunks, self.n_features, self.layout, self._prototype)

    def matmat(self, matrix: FloatArray) -> FloatArray:
        """Compute X B for `matrix` B of shape P x K. The result is N x K, in float64."""
        xp = get_namespace(matrix)
        product = self.stack_chunks(lambda chunk: chunk.matmat(matrix), on_device=is_device_array(matrix))
        return xp.astype(product, xp.float64)

    def rmatmat(self, matrix: FloatArray) -> FloatArray:
        """Compute Xᵀ S for `matrix` S of shape N x K. The result is P x K in float32, with a C-ordered transpose."""
        return self.sum_chunks(lambda chunk, rows: chunk.rmatmat(rows), matrix)

    def normal_matmat(self, matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Compute Xᵀ S (as `rmatmat` does) and, on the host, the float64 Gram matrix Sᵀ S for S = X B, in one pass."""

        def compute_products(chunk: OperatorChunk) -> tuple[FloatArray, FloatArray]:
            scores = chunk.matmat(chunk.to_device(matrix))
            xp = get_namespace(scores)
            precise_scores = xp.astype(scores, xp.float64)
            return to_device(chunk.rmatmat(scores).T, like=matrix).T, to_host(precise_scores.T @ precise_scores)

        return self.sum_chunks(compute_products)

    def sum_feature_squares(self) -> FloatArray:
        """Compute the sum of squares of each column, including the current imputations of missing values."""
        return self.sum_chunks(lambda chunk: chunk.sum_feature_squares())

    def sum_sample_squares(self) -> FloatArray:
        """Compute the sum of squares of each row."""
        return self.stack_chunks(lambda chunk: chunk.sum_sample_squares())

    def take_columns(self, indices: IndexArray | slice, *, on_device: bool = False) -> FloatArray:
        """Return a dense copy of the columns `indices`, on the host unless `on_device` is set."""
        return self.stack_chunks(lambda chunk: chunk.take_columns(indices), on_device=on_device)

    def take_rows(self, rows: IndexArray) -> DataOperator:
        """Copy the sorted `rows` of an operator that is cached in this process. Imputed values become missing again."""
        chunks = []
        start = 0
        for chunk in self._chunks.iter_chunks():
            stop = int(np.searchsorted(rows, chunk.rows.stop))
            if stop > start:
                chunks.append(chunk.take_rows(rows[start:stop] - chunk.rows.start, slice(start, stop)))
            start = stop
        layout = ViewLayout(self.layout.view_slices, self.layout.presence[rows])
        row_slices = [chunk.rows for chunk in chunks]
        subset = ChunkedArray.from_chunks(row_slices, chunks, is_sequential=self.is_on_device)
        return DataOperator(subset, self.n_features, layout, self._prototype)

    def compute_weighted_mean(self, weights: FloatArray) -> FloatArray:
        """Compute the weighted mean of each feature over the samples that have its view."""
        view_slices, presence = self.layout
        total_weights = to_float32(expand_to_features(weights @ presence + 1e-30, view_slices))
        return self.rmatmat(weights[:, None])[:, 0] / total_weights

    def weight_rows(self, weights: FloatArray, center: FloatArray) -> DataOperator:
        """Return the operator diag(√weights) (X − center), which shares this operator's values."""
        view_slices, presence = self.layout
        if presence.all():
            view_slices = [slice(0, self.n_features)]
            presence = presence[:, :1]
        view_indicator = expand_to_features(np.eye(len(view_slices)), view_slices)
        view_centers = (view_indicator * center).astype(np.float32)
        return self.map_chunks(partial(WeightedChunk, view_centers), weights, presence)


def iterate_subspace(
    apply_operator: Callable[[FloatArray], FloatArray], basis: FloatArray, n_iterations: int
) -> FloatArray:
    """Approximate the dominant invariant subspace of a symmetric operator by subspace iteration.

    `apply_operator` multiplies a matrix of column vectors by the operator, and `basis` has the starting vectors. The
    result has orthonormal columns.
    """
    for _ in range(n_iterations):
        basis = np.linalg.qr(apply_operator(basis))[0]
    return basis
