"""The construction of the standardized operator from cleaned views and their fitted transforms."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from hostfactor._arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    concatenate_arrays,
    get_namespace,
    is_device_array,
    matmul_float32,
    take_along,
    to_device,
    to_float32,
    to_host,
)
from hostfactor._data import storage
from hostfactor._data.operator import DataOperator
from hostfactor._data.operator_chunks import AffineChunk, DenseChunk, OperatorChunk, SparseChunk
from hostfactor._data.operator_device import create_device_prototype, transfer_to_device
from hostfactor._data.values import DenseOrSparse, is_sparse, iter_row_batches
from hostfactor._data.view import View, ViewLayout, get_presence_matrix
from hostfactor._preprocessing.view_transform import (
    ViewTransform,
    zip_view_slices,
)

# Above this fraction of stored values, dense products with dozens of columns are faster than sparse ones. A sparse
# matrix is therefore made dense, if that takes at most the given fraction of `storage.MAX_LOADED_BYTES`.
MAX_SPARSE_DENSITY = 0.03
MAX_DENSIFIED_FRACTION = 1 / 2
# An `AffineChunk` multiplies all raw columns, so at least this fraction of them must be features. It centers after
# the float32 product, which keeps four significant digits if each mean is within this many standard deviations of 0.
MIN_SELECTED_FRACTION = 2 / 3
MAX_MEAN_SDS = 300


def count_features(transforms: Sequence[ViewTransform]) -> int:
    return sum(len(transform.selected_indices) for transform in transforms)


def make_layout(views: Sequence[View], transforms: Sequence[ViewTransform]) -> ViewLayout:
    widths = [len(transform.selected_indices) for transform in transforms]
    return ViewLayout.from_widths(widths, get_presence_matrix(views))


def build_standardized_operator(
    views: Sequence[View],
    transforms: Sequence[ViewTransform],
    *,
    design: FloatArray,
    effects: FloatArray,
    device: str = "cpu",
    in_memory: bool = False,
) -> DataOperator:
    """Build the operator of the standardized `views` minus `design @ effects`.

    The first view is read in chunks from wherever it is stored, and the same rows of the other views are read with each
    chunk. The operator is on a GPU if `device` is "cuda" or a view is there. With `in_memory`, it is cached in this
    process, whatever its size.
    """
    n_features = effects.shape[1]
    layout = make_layout(views, transforms)
    other_values = [
        LazyRows(partial(_standardize_rows, view, transform), np.arange(len(design)))
        for view, transform in zip(views[1:], transforms[1:], strict=True)
    ]
    per_sample = [design, layout.presence, *other_values]
    first_view = views[0]
    raw_chunks = storage.split_into_chunks(
        first_view.values,
        first_view.rows,
        first_view.chunk_transform,
        None if in_memory else first_view.client,
        min_columns=n_features,
        on_device=True,
    )
    prototype = next((view.values for view in views if is_device_array(view.values)), None)
    if prototype is None and device == "cuda":
        prototype = create_device_prototype()
    if prototype is not None:
        chunks = raw_chunks.derive(partial(_standardize_dense, transforms, effects), *per_sample, cache=False)
        chunks = transfer_to_device(chunks, n_features, prototype, must_cache=in_memory)
        return DataOperator(chunks, n_features, layout, prototype)

    cache = in_memory or _can_cache_chunks(views, transforms)
    is_small = 4 * len(design) * n_features <= MAX_DENSIFIED_FRACTION * storage.MAX_LOADED_BYTES
    max_density = MAX_SPARSE_DENSITY if cache and is_small else 1.0
    standardize = partial(_standardize_chunk, transforms, effects, max_density)
    if not (in_memory or is_small) and _is_affine(transforms, effects):
        standardize = partial(_wrap_complete_chunk, transforms[0], standardize)
    chunks = raw_chunks.derive(standardize, np.arange(len(design)), *per_sample, cache=cache)
    return DataOperator(chunks, n_features, layout)


@dataclass(frozen=True, eq=False)
class LazyRows:
    """A per-sample array that computes only the rows that are selected from it, when it is loaded."""

    compute_rows: Callable[[IndexArray], FloatArray]
    rows: IndexArray

    def __getitem__(self, rows: slice | IndexArray) -> LazyRows:
        return replace(self, rows=self.rows[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> FloatArray:
        return to_host(self.load())

    def load(self) -> FloatArray:
        """Compute the rows, and leave them on their device."""
        return self.compute_rows(self.rows)


def _standardize_rows(view: View, transform: ViewTransform, rows: IndexArray) -> FloatArray:
    """Standardize the samples `rows` on the view's device. Those that lack the view get arbitrary values."""
    present_mask = view.present_mask[rows]
    if not present_mask.any():
        return np.zeros((len(rows), len(transform.selected_indices)), np.float32)
    view = view.take_rows(rows[present_mask])
    chunks = storage.split_into_chunks(view.values, view.rows, view.chunk_transform, None, on_device=True)
    values = concatenate_arrays(
        [batch for chunk in chunks.iter_chunks() for _, batch in _iter_standardized_batches(chunk, transform)]
    )
    return values if present_mask.all() else take_along(values, np.maximum(np.cumsum(present_mask) - 1, 0))


def _can_stay_sparse(transforms: Sequence[ViewTransform]) -> bool:
    return len(transforms) == 1 and transforms[0].rank_transform is None and transforms[0].log_transform.preserves_zeros


def _is_affine(transforms: Sequence[ViewTransform], effects: FloatArray) -> bool:
    """Return whether standardization only shifts and scales each feature of a single view."""
    log_transform = transforms[0].log_transform
    is_identity = log_transform.scale == "log" and not len(log_transform.reference_indices)
    return is_identity and _can_stay_sparse(transforms) and not effects.size


def _can_cache_chunks(views: Sequence[View], transforms: Sequence[ViewTransform]) -> bool:
    """Return whether the standardized chunks fit in memory. Recomputing them doubles the time of each pass."""
    first_view = views[0]
    if first_view.client is not None:  # A cluster's workers spill to disk what does not fit in their memory.
        return True
    n_features = count_features(transforms)
    if 4 * first_view.n_samples * n_features <= storage.MAX_LOADED_BYTES:
        return True
    if not all(view.is_in_memory for view in views):
        return False
    if not any(is_sparse(view.values) for view in views):
        return True
    if not _can_stay_sparse(transforms):
        return False
    n_stored = first_view.values.nnz * first_view.n_samples / first_view.values.shape[0]
    is_smaller_than_input = 2 * n_features <= first_view.n_genes
    return 8 * n_stored <= storage.MAX_LOADED_BYTES or is_smaller_than_input


def _get_working_dtype(transform: ViewTransform) -> type:
    """Return float64 for a ranked view, where rounding to float32 would create ties."""
    return np.float32 if transform.rank_transform is None else np.float64


def _iter_standardized_batches(
    raw_chunk: DenseOrSparse, transform: ViewTransform
) -> Iterator[tuple[slice, FloatArray]]:
    """Yield the row slice and the standardized float32 values of each batch of `raw_chunk`, on its device."""
    for rows, batch in iter_row_batches(raw_chunk, _get_working_dtype(transform)):
        yield rows, to_float32(transform.transform(batch))


def _wrap_complete_chunk(
    transform: ViewTransform,
    standardize: Callable[..., OperatorChunk],
    raw_chunk: DenseOrSparse,
    row_indices: IndexArray,
    *per_sample: Any,
) -> OperatorChunk:
    """Wrap `raw_chunk` without a copy if its products are then fast and accurate, and otherwise call `standardize`."""
    is_usable = (
        not is_sparse(raw_chunk)
        and raw_chunk.dtype == np.float32
        and raw_chunk.flags.c_contiguous
        and len(transform.selected_indices) >= MIN_SELECTED_FRACTION * raw_chunk.shape[1]
        and np.all(np.abs(transform.mean) <= MAX_MEAN_SDS * transform.sd)
    )
    if not is_usable or np.isnan(np.ones(len(raw_chunk), np.float32) @ raw_chunk).any():
        return standardize(raw_chunk, row_indices, *per_sample)
    rows = slice(int(row_indices[0]), int(row_indices[-1]) + 1)
    return AffineChunk(raw_chunk, transform.selected_indices, transform.mean, transform.sd, rows)


def _standardize_chunk(
    transforms: Sequence[ViewTransform],
    effects: FloatArray,
    max_density: float,
    raw_chunk: DenseOrSparse,
    row_indices: IndexArray,
    design: FloatArray,
    presence: BoolArray,
    *other_values: FloatArray | LazyRows,
) -> OperatorChunk:
    """Standardize a chunk on the host. It stays sparse if it can, and at most `max_density` of it is stored."""
    rows = slice(int(row_indices[0]), int(row_indices[-1]) + 1)
    if not (is_sparse(raw_chunk) and _can_stay_sparse(transforms)):
        return DenseChunk(_standardize_dense(transforms, effects, raw_chunk, design, presence, *other_values), rows)
    (transform,) = transforms
    values = transform.transform_uncentered(raw_chunk.astype(np.float32, copy=False))
    basis = np.insert(design, 0, 1, axis=1)
    offsets = np.vstack([transform.mean / transform.sd, effects])
    if values.nnz <= max_density * math.prod(values.shape):
        return SparseChunk(values=values, basis=basis, offsets=offsets, rows=rows)
    dense_values = values.toarray()
    dense_values -= matmul_float32(basis, offsets)
    return DenseChunk(dense_values, rows)


def _standardize_dense(
    transforms: Sequence[ViewTransform],
    effects: FloatArray,
    raw_chunk: DenseOrSparse,
    design: FloatArray,
    presence: BoolArray,
    *other_values: FloatArray | LazyRows,
) -> FloatArray:
    """Standardize a chunk of the first view, append the other views, and subtract the covariate effects."""
    xp = get_namespace(raw_chunk)
    device = raw_chunk.device if is_device_array(raw_chunk) else None
    view_slices = [view_slice for _, view_slice in zip_view_slices(transforms)]
    values = xp.empty((len(design), effects.shape[1]), dtype=xp.float32, device=device)
    for rows, batch in _iter_standardized_batches(raw_chunk, transforms[0]):
        values[rows, view_slices[0]] = batch
    for view_slice, view_values in zip(view_slices[1:], other_values, strict=True):
        # A cluster's workers receive the rows already loaded.
        loaded = view_values.load() if isinstance(view_values, LazyRows) else view_values
        values[:, view_slice] = to_device(loaded, like=values)
    if effects.size:
        values -= matmul_float32(to_device(design, like=values), effects)
    for view_slice, present_mask in zip(view_slices, presence.T, strict=True):
        if not present_mask.all():
            values[:, view_slice] = xp.where(to_device(present_mask[:, None], like=values), values[:, view_slice], 0.0)
    return values
