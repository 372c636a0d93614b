"""A view, which is one assay's raw measurements of the samples, and the layout of several views in one matrix."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray, is_device_array
from hostfactor._data.chunks import ChunkedArray, identity, make_slices
from hostfactor._data.device_values import apply_on_host
from hostfactor._data.gene_ids import N_CACHED_GENE_LISTS, merge_duplicate_genes
from hostfactor._data.storage import ChunkTransform, ReindexedArray, split_into_chunks
from hostfactor._data.values import DenseOrSparse, is_sparse, iter_row_batches, stack_rows
from hostfactor._errors import InputError
from hostfactor._formatting import format_items

DEFAULT_VIEW_NAME = "expression"
# Sums of squares of larger values overflow float32.
MAX_ABS_VALUE = 1e15
# `View.to_contiguous` and `View.load_rows` copy arrays up to this size.
MAX_CONTIGUOUS_COPY_BYTES = 2**28
# A data frame is column-major. Transposing it in blocks that stay in the CPU cache is up to twice as fast.
TRANSPOSE_BLOCK_COLUMNS = 256


@dataclass(frozen=True)
class View:
    """A samples x genes matrix of raw values, with its identifiers.

    Attributes
    ----------
    values : array-like
        A NumPy, CSR, CuPy, Dask or on-disk array, with NaN where a value is missing.
    genes : sequence of str or None
        The names of the columns after `chunk_transform`.
    sample_ids : sequence of str or None
        One per row of `values`.
    rows : array or None
        The rows of `values` that the view consists of, in ascending order. They are selected without a copy.
    chunk_transform : callable
        Is applied to each chunk when it is loaded. It may merge columns.
    client : distributed.Client or None
        The cluster whose workers hold the chunks.
    name : str
    scale : str or None
        The scale of the values according to the file format.
    measured_rows : bool array or None
        Per row of `values`, whether that sample has this view; None if all do. The other rows are NaN.
    candidate_genes : frozenset of str or None
        If given, feature selection considers only these genes. The scale and the size factors still use all genes.
    required_genes : frozenset of str
        Feature selection keeps these genes in addition to those that it selects, unless they are constant.
    reference_genes : frozenset of str
        In a fit with `panel_size`, exactly these genes determine the size factor, and they are not features.
    reference_priorities : mapping
        By gene, a factor on its merit as a panel's reference gene. It is 1 for other genes, and 0 excludes a gene.
    """

    values: Any
    genes: Sequence[str] | None = None
    sample_ids: Sequence[str] | None = None
    rows: IndexArray | None = None
    chunk_transform: ChunkTransform = identity
    client: Any = None
    name: str = DEFAULT_VIEW_NAME
    scale: str | None = None
    measured_rows: BoolArray | None = None
    candidate_genes: frozenset[str] | None = None
    required_genes: frozenset[str] = frozenset()
    reference_genes: frozenset[str] = frozenset()
    reference_priorities: Mapping[str, float] = field(default_factory=dict)

    @property
    def n_samples(self) -> int:
        return self.values.shape[0] if self.rows is None else len(self.rows)

    @property
    def n_genes(self) -> int:
        return self.values.shape[1] if self.genes is None else len(self.genes)

    @property
    def gene_names(self) -> Sequence[str]:
        """The names of the genes or, if they have none, their column numbers."""
        return self.genes or list(map(str, range(self.n_genes)))

    @property
    def is_in_memory(self) -> bool:
        values = self.values.source if isinstance(self.values, ReindexedArray) else self.values
        return is_sparse(values) or _is_dense_in_memory(values)

    @property
    def present_mask(self) -> BoolArray:
        """Whether each sample has this view."""
        if self.measured_rows is None:
            return np.ones(self.n_samples, bool)
        return self.measured_rows if self.rows is None else self.measured_rows[self.rows]

    def take_rows(self, rows: IndexArray) -> View:
        """Select the samples `rows`, in ascending order, without copying their values."""
        if np.array_equal(rows, np.arange(self.n_samples)):  # Indexing with an array would copy every chunk.
            return self
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def drop_absent_samples(self) -> View:
        return self.take_rows(np.flatnonzero(self.present_mask))

    def mark_absent(self) -> View:
        """Return a copy that no sample has."""
        return replace(self, measured_rows=np.zeros(self.values.shape[0], bool))

    def get_sample_ids(self, rows: IndexArray | None = None) -> list[str]:
        """Return the ids of the samples `rows`, or of all samples. Without `sample_ids`, row numbers are the ids."""
        selection = self if rows is None else self.take_rows(rows)
        value_rows = range(self.n_samples) if selection.rows is None else selection.rows
        if self.sample_ids is None:
            return [str(row) for row in value_rows]
        return [self.sample_ids[row] for row in value_rows]

    def to_chunks(self, *, on_device: bool = False) -> ChunkedArray:
        """Split the view into row chunks. Each is a read-only dense or CSR array of any numeric dtype.

        The chunks of a device array are copied to the host, unless `on_device` is set.
        """
        return split_into_chunks(self.values, self.rows, self.chunk_transform, self.client, on_device=on_device)

    def iter_batches(self, dtype: type = np.float32) -> Iterator[DenseOrSparse]:
        """Yield all samples in cache-sized batches, in this process."""
        for chunk in replace(self, client=None).to_chunks().iter_chunks():
            yield from (batch for _, batch in iter_row_batches(chunk, dtype))

    def load_values(self, dtype: type = np.float32) -> DenseOrSparse:
        """Load all samples into one array."""
        return stack_rows(list(self.iter_batches(dtype)))

    def load_rows(self, rows: IndexArray) -> View:
        """Copy the samples `rows` into a float32 array in this process, for several passes, unless it is too large."""
        subset = replace(self.take_rows(rows), client=None)
        is_loaded = subset.rows is None and _is_dense_in_memory(self.values) and self.values.dtype == np.float32
        if is_loaded or 4 * subset.n_samples * subset.n_genes > MAX_CONTIGUOUS_COPY_BYTES:
            return subset
        loaded = View(subset.load_values(), self.genes, subset.get_sample_ids(), name=self.name, scale=self.scale)
        return loaded.copy_gene_constraints(self)

    def map_values(self, function: ChunkTransform, *, supports_device: bool = False) -> View:
        """Apply `function`, which must treat each row independently.

        A dense array in memory is transformed once. Any other array is transformed lazily, in every pass. A
        function that has no `supports_device` receives each chunk of a device array on the host.
        """
        if is_device_array(self.values) and not supports_device:
            function = partial(apply_on_host, function)
        if not _is_dense_in_memory(self.values):
            return replace(self, chunk_transform=partial(_apply_in_sequence, self.chunk_transform, function))
        is_small_subset = self.rows is not None and 2 * len(self.rows) <= len(self.values)
        view = self._copy_rows() if is_small_subset else self
        return replace(view, values=function(view.values))

    def to_contiguous(self, dtype: type | None = None) -> View:
        """Copy the rows of a small dense array into C order and `dtype` once, so that no pass has to copy them."""
        if not _is_dense_in_memory(self.values):
            return self
        is_ready = self.rows is None and self.values.flags.c_contiguous and dtype in (None, self.values.dtype.type)
        if is_ready or self.n_samples * self.values[0].nbytes > MAX_CONTIGUOUS_COPY_BYTES:
            return self
        return self._copy_rows(dtype)

    def merge_duplicate_genes(self, *, add: bool) -> View:
        """Merge the columns that have the same name into their sum if `add`, and otherwise into their mean."""
        if self.genes is None or len(find_unique_genes(tuple(self.genes))) == len(self.genes):
            return self
        merged = self.map_values(partial(_merge_duplicate_columns, self.genes, add))
        return replace(merged, genes=list(find_unique_genes(tuple(self.genes))))

    def copy_gene_constraints(self, source: View) -> Self:
        """Return this view with the constraints that `source` puts on the selection of features and reference genes."""
        return replace(
            self,
            candidate_genes=source.candidate_genes,
            required_genes=source.required_genes,
            reference_genes=source.reference_genes,
            reference_priorities=source.reference_priorities,
        )

    def get_gene_names(self, indices: IndexArray) -> list[str]:
        """Return the names of the genes `indices`. Without `genes`, the column numbers are the names."""
        return [str(index) if self.genes is None else self.genes[index] for index in indices.tolist()]

    def get_gene_mask(self, names: frozenset[str]) -> BoolArray:
        """Return whether each gene is among `names`. Without `genes`, the column numbers are the names."""
        if not names:
            return np.zeros(self.n_genes, bool)
        return np.fromiter(map(names.__contains__, self.gene_names), bool, self.n_genes)

    def _copy_rows(self, dtype: type | None = None) -> View:
        if self.rows is None:
            return replace(self, values=_copy_to_c_order(self.values, dtype))
        return replace(
            self,
            values=_copy_to_c_order(self.values[self.rows], dtype),
            sample_ids=self.get_sample_ids(),
            rows=None,
            measured_rows=self.present_mask,
        )


@lru_cache(N_CACHED_GENE_LISTS)
def find_unique_genes(genes: tuple[str, ...]) -> tuple[str, ...]:
    """Remove the repeats from `genes`. The result is cached, since each step and each fold needs it."""
    return tuple(dict.fromkeys(genes))


def _copy_to_c_order(values: np.ndarray, dtype: type | None) -> np.ndarray:
    with np.errstate(over="ignore"):  # A value that overflows is rejected as infinite.
        if values.flags.c_contiguous:
            return np.asarray(values, dtype)
        result = np.empty(values.shape, dtype or values.dtype)
        for columns in make_slices(values.shape[1], TRANSPOSE_BLOCK_COLUMNS):
            result[:, columns] = values[:, columns]
    return result


def _is_dense_in_memory(values: Any) -> bool:
    return isinstance(values, np.ndarray) and not isinstance(values, np.memmap)


def _apply_in_sequence(first: ChunkTransform, second: ChunkTransform, values: DenseOrSparse) -> DenseOrSparse:
    return second(first(values))


def _merge_duplicate_columns(genes: Sequence[str], add: bool, values: DenseOrSparse) -> DenseOrSparse:
    if not is_sparse(values):
        return merge_duplicate_genes(values, genes, add=add).values
    if np.isnan(values.data).any():  # The product below would propagate NaN, and not ignore it.
        return type(values)(merge_duplicate_genes(values.toarray(), genes, add=add).values)
    n_genes = len(genes)
    merged_columns = merge_duplicate_genes(np.zeros((0, n_genes)), genes, add=add).indices
    weights = np.ones(n_genes) if add else 1 / np.bincount(merged_columns)[merged_columns]
    aggregation = type(values)((weights.astype(np.float32), (np.arange(n_genes), merged_columns)))
    return (values @ aggregation).sorted_indices()


def get_presence_matrix(views: Sequence[View]) -> BoolArray:
    """Return the N x V matrix that indicates which sample has which view."""
    return np.column_stack([view.present_mask for view in views])


def validate_finite(max_abs_values: FloatArray, genes: Sequence[str] | None) -> None:
    """Raise if a gene's largest absolute value exceeds `MAX_ABS_VALUE`."""
    columns = np.flatnonzero(max_abs_values > MAX_ABS_VALUE).tolist()
    if columns:
        names = columns if genes is None else [genes[column] for column in columns]
        raise InputError(f"Values are infinite or above {MAX_ABS_VALUE:g} for gene {format_items(names)}.")


class ViewLayout(NamedTuple):
    """The columns of the standardized matrix that belong to each view, and the samples that have each view.

    An absent view is 0 in the matrix, and its entries do not count as missing values.
    """

    view_slices: list[slice]
    presence: BoolArray  # N x V

    @classmethod
    def from_widths(cls, widths: Sequence[int], presence: BoolArray) -> ViewLayout:
        return cls(make_view_slices(widths), presence)

    @classmethod
    def from_shape(cls, n_samples: int, n_features: int) -> ViewLayout:
        """Create the layout of a single view that every sample has."""
        return cls([slice(0, n_features)], np.ones((n_samples, 1), bool))

    @property
    def samples_per_feature(self) -> FloatArray:
        """The number of samples that have each feature's view."""
        return expand_to_features(self.presence.sum(axis=0), self.view_slices)

    @property
    def features_per_sample(self) -> IndexArray:
        """The number of features in the views that each sample has."""
        return self.presence @ get_view_widths(self.view_slices)


def make_view_slices(widths: Sequence[int]) -> list[slice]:
    """Return the column slices of adjacent views that have `widths` features."""
    boundaries = [0, *np.cumsum(widths).tolist()]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def get_view_widths(view_slices: Sequence[slice]) -> IndexArray:
    return np.array([columns.stop - columns.start for columns in view_slices])


def expand_to_features(per_view: np.ndarray, view_slices: Sequence[slice]) -> np.ndarray:
    """Repeat along the last axis, from one entry per view to one per feature."""
    return np.repeat(per_view, get_view_widths(view_slices), axis=-1)


def sum_by_view(per_feature: np.ndarray, view_slices: Sequence[slice]) -> FloatArray:
    """Sum along the last axis, from one entry per feature to one per view."""
    return np.stack([per_feature[..., columns].sum(axis=-1) for columns in view_slices], axis=-1, dtype=float)


def group_rows_by_pattern(presence: BoolArray) -> list[tuple[BoolArray, IndexArray | slice]]:
    """Pair each distinct row of `presence` (a missingness pattern) with the indices of the samples that have it."""
    return [
        (pattern, slice(None) if mask is ... else np.flatnonzero(mask))
        for pattern, mask in group_masks_by_pattern(presence)
    ]


def group_masks_by_pattern(
    presence: BoolArray, to_device: Callable[[BoolArray], Any] = np.asarray
) -> list[tuple[BoolArray, Any]]:
    """Pair each distinct row of `presence` with a mask of its samples, which is `...` if no view is absent.

    Unlike integer indices, these masks can index a device array once `to_device` has transferred them.
    """
    if presence.all():
        return [(presence[0], ...)]
    patterns, codes = np.unique(presence, axis=0, return_inverse=True)
    return [(pattern, to_device(codes.ravel() == code)) for code, pattern in enumerate(patterns)]
