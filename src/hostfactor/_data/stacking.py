"""A matrix whose rows come from several views, which stay where they are stored and are read chunk by chunk."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data import storage
from hostfactor._data.chunks import identity
from hostfactor._data.values import is_sparse, take_columns, to_dense
from hostfactor._data.view import View

# A stack is copied into memory only up to this fraction of `storage.MAX_LOADED_BYTES`, because a fit can hold two
# stacks, of raw and of pooled values, besides the standardized matrix.
MAX_COPY_FRACTION = 1 / 4


class RowBlock(NamedTuple):
    """The samples that one view contributes to a stack."""

    view: View
    rows: IndexArray  # The ascending row in the stack of each sample of `view`.
    columns: IndexArray  # For each column of the stack, its column in the result of `transform`, or -1 for NaN.
    transform: storage.ChunkTransform = identity

    def read_into(self, values: FloatArray, rows: IndexArray) -> None:
        """Write the block's samples among the ascending stack `rows` to their rows of `values`."""
        positions = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        output_rows = np.flatnonzero(self.rows[positions] == rows)
        if not output_rows.size:
            return
        absent_columns = np.flatnonzero(self.columns < 0)
        start = 0
        for batch in self.view.take_rows(positions[output_rows]).iter_batches():
            batch_values = to_dense(take_columns(self.transform(batch), self.columns))
            batch_values[:, absent_columns] = np.nan
            stop = start + len(batch_values)
            values[output_rows[start:stop]] = batch_values
            start = stop


@dataclass(frozen=True, eq=False)
class StackedArray:
    """A lazy, dense float32 matrix of disjoint row blocks. A row that is in no block is NaN."""

    blocks: Sequence[RowBlock]
    shape: tuple[int, int]

    def __getitem__(self, index: slice | IndexArray) -> FloatArray:
        """Read the rows `index`, which must be ascending."""
        rows = np.arange(*index.indices(self.shape[0])) if isinstance(index, slice) else index
        values = np.full((len(rows), self.shape[1]), np.nan, np.float32)
        for block in self.blocks:
            block.read_into(values, rows)
        return values


class StackedView(View):
    """A view whose values are the result of `stack_blocks`."""

    @property
    def is_in_memory(self) -> bool:
        """Whether the values are in memory at their full size, which those of a sparse block are not."""
        if not isinstance(self.values, StackedArray):
            return super().is_in_memory
        return all(block.view.is_in_memory and not is_sparse(block.view.values) for block in self.values.blocks)


def stack_blocks(blocks: Sequence[RowBlock], n_rows: int) -> StackedArray | FloatArray:
    """Stack `blocks` lazily, or into an array if that is small."""
    local_blocks = [block._replace(view=replace(block.view, client=None)) for block in blocks]
    n_columns = len(blocks[0].columns)
    stack = StackedArray(local_blocks, (n_rows, n_columns))
    return stack[:] if 4 * n_rows * n_columns <= MAX_COPY_FRACTION * storage.MAX_LOADED_BYTES else stack


def concatenate_views(views: Sequence[View], genes: Sequence[str], columns: Sequence[IndexArray]) -> StackedView:
    """Concatenate the samples of `views`. `columns` has, for each view, its column of each of `genes`, or -1."""
    blocks = []
    n_rows = 0
    for view, view_columns in zip(views, columns, strict=True):
        blocks.append(RowBlock(view, n_rows + np.arange(view.n_samples), view_columns))
        n_rows += view.n_samples
    return StackedView(
        values=stack_blocks(blocks, n_rows),
        genes=genes,
        name=views[0].name,
        scale=views[0].scale if len({view.scale for view in views}) == 1 else None,
        measured_rows=np.concatenate([view.present_mask for view in views]),
    )
