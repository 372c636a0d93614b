"""Quality control of raw values: a subsample for the detectors, per-gene statistics, and missing-value codes."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray, is_device_array
from hostfactor._data import device_values
from hostfactor._data.gene_ids import find_summary_rows
from hostfactor._data.values import (
    BATCH_VALUES,
    DenseOrSparse,
    Moments,
    clip_to_nonnegative,
    compute_column_extrema,
    compute_moments,
    compute_power_sums,
    compute_range,
    find_empty_rows,
    get_evenly_spaced_indices,
    get_stored_values,
    is_sparse,
    iter_row_batches,
    replace_stored_values,
    take_columns,
    to_dense,
)
from hostfactor._data.view import View, validate_finite
from hostfactor._errors import InputError
from hostfactor._formatting import format_items

# A fit needs at least this many samples.
MIN_SAMPLES = 4
# A feature needs this many observed values or, under the rank likelihood, values that differ from its mode.
MIN_INFORMATIVE_SAMPLES = 3
# With fewer genes, a sample can be all zeros or equal to another by chance, so most detectors do not run.
MIN_GENES_FOR_DETECTION = 30
# The size of a `DataSubsample`: every sample of a typical study, and enough genes for a fraction to be within 2%.
MAX_SUBSAMPLE_ROWS = 1000
MAX_SUBSAMPLE_GENES = 1000
# A row is summed into this many 32-bit words before its checksum is computed, which is ten times faster.
CHECKSUM_WORDS = 128

# Numbers that statistics programs and data entry conventions use for a missing value.
SENTINEL_CODES = (-99999.0, -9999.0, -999.0, -888.0, -666.0, -99.0, 99.0, 888.0, 999.0, 9999.0, 99999.0)
# If zero is a real measurement, weakly expressed genes also have nonzero values below these limits.
LOW_INTENSITY = 100
LOW_LOG_INTENSITY = 4


class NoUsableFeatureError(InputError):
    """No feature of a view varies enough to be modeled."""


class DataSubsample(NamedTuple):
    """Evenly spaced samples and genes of a view, as a dense array that is small enough to analyze at once."""

    values: FloatArray  # NaN where a value is missing or infinite.
    sample_indices: IndexArray
    gene_indices: IndexArray
    totals: FloatArray  # Per sample, the sum of the positive values of all genes.
    n_genes: int  # Of the whole view.
    genes: list[str]  # The names of `gene_indices`.

    @classmethod
    def from_view(cls, view: View, max_genes: int | None = None) -> DataSubsample:
        """Load at most `max_genes` genes of `view`, or by default `MAX_SUBSAMPLE_GENES`."""
        sample_indices = get_evenly_spaced_indices(view.n_samples, MAX_SUBSAMPLE_ROWS)
        gene_indices = get_evenly_spaced_indices(view.n_genes, max_genes or MAX_SUBSAMPLE_GENES)
        ones = np.ones(view.n_genes, np.float32)
        batches = []
        totals = []
        for batch in view.take_rows(sample_indices).iter_batches():
            batches.append(to_dense(batch if len(gene_indices) == view.n_genes else take_columns(batch, gene_indices)))
            totals.append(clip_to_nonnegative(batch) @ ones)
        values = np.vstack(batches)
        values[np.isinf(values)] = np.nan
        return cls(
            values=values,
            sample_indices=sample_indices,
            gene_indices=gene_indices,
            totals=np.concatenate(totals),
            n_genes=view.n_genes,
            genes=view.get_gene_names(gene_indices),
        )


class QCStatistics(NamedTuple):
    """What one pass over all values of a view finds."""

    varying_mask: BoolArray  # Per gene. It is False for a summary row, such as a total.
    min_value: float
    original_rows: IndexArray  # Per sample, the first sample that has the same values.
    log_moments: Moments | None = None  # Per gene, if the pass computed the logs.


class _ChunkStatistics(NamedTuple):
    gene_min: FloatArray
    gene_max: FloatArray
    empty_mask: BoolArray  # Per sample, whether all values are zero or missing.
    checksums: np.ndarray  # Per sample.
    log_power_sums: FloatArray


type LogFunction = Callable[[DenseOrSparse], DenseOrSparse]


def validate_sample_count(n_samples: int) -> None:
    if n_samples < MIN_SAMPLES:
        raise InputError(f"There are {n_samples} sample(s), and a fit needs at least {MIN_SAMPLES}.")


def compute_qc_statistics(view: View, *, is_ordinal: bool = False, to_logs: LogFunction | None = None) -> QCStatistics:
    """Find the varying genes and the duplicate samples of `view`, and raise if its values cannot be fitted.

    With `is_ordinal`, as for mutation calls, a sample may be all zeros or equal to another. With `to_logs`, the same
    pass computes the moments of that function of the values.
    """
    validate_sample_count(view.n_samples)
    statistics = _merge_statistics(view.to_chunks(on_device=True).map(partial(_compute_chunk_statistics, to_logs)))
    validate_finite(np.fmax(statistics.gene_max, -statistics.gene_min), view.genes)
    varying_mask = statistics.gene_max > statistics.gene_min
    if view.genes:
        varying_mask[find_summary_rows(view.genes)] = False
    if not varying_mask.any():
        raise NoUsableFeatureError("No gene varies between the samples.")

    original_rows = np.arange(view.n_samples)
    if view.n_genes >= MIN_GENES_FOR_DETECTION and not is_ordinal:
        if statistics.empty_mask.any():
            sample_ids = format_items(view.get_sample_ids(np.flatnonzero(statistics.empty_mask)))
            raise InputError(
                f"Every value is zero or missing in sample {sample_ids}. Remove the samples that were not measured."
            )
        _, first_rows, inverse = np.unique(statistics.checksums, return_index=True, return_inverse=True)
        original_rows = first_rows[inverse]

    return QCStatistics(
        varying_mask=varying_mask,
        min_value=float(np.nanmin(statistics.gene_min)),
        original_rows=original_rows,
        log_moments=None if to_logs is None else compute_moments(statistics.log_power_sums),
    )


def _compute_chunk_statistics(to_logs: LogFunction | None, chunk: DenseOrSparse) -> _ChunkStatistics:
    return _merge_statistics(_compute_batch_statistics(to_logs, batch) for _, batch in iter_row_batches(chunk))


def _compute_batch_statistics(to_logs: LogFunction | None, batch: DenseOrSparse) -> _ChunkStatistics:
    gene_min, gene_max = compute_column_extrema(batch)
    # An infinite value is reported after the pass.
    with np.errstate(invalid="ignore", over="ignore"):
        log_power_sums = np.zeros(0) if to_logs is None else compute_power_sums(to_logs(batch))
    return _ChunkStatistics(
        gene_min=gene_min,
        gene_max=gene_max,
        empty_mask=find_empty_rows(batch),
        checksums=_compute_row_checksums(batch),
        log_power_sums=log_power_sums,
    )


def _merge_statistics(chunk_statistics: Iterable[_ChunkStatistics]) -> _ChunkStatistics:
    """Combine the statistics of consecutive chunks, of which only one at a time is in memory."""
    iterator = iter(chunk_statistics)
    total = next(iterator)
    empty_masks = [total.empty_mask]
    checksums = [total.checksums]
    for statistics in iterator:
        empty_masks.append(statistics.empty_mask)
        checksums.append(statistics.checksums)
        total = total._replace(
            gene_min=np.fmin(total.gene_min, statistics.gene_min),
            gene_max=np.fmax(total.gene_max, statistics.gene_max),
            log_power_sums=total.log_power_sums + statistics.log_power_sums,
        )
    return total._replace(empty_mask=np.concatenate(empty_masks), checksums=np.concatenate(checksums))


def _compute_row_checksums(batch: DenseOrSparse) -> np.ndarray:
    """Compute a 64-bit checksum of each row, which on the host is the CRC-32 of two parts of it."""
    if is_device_array(batch):
        return device_values.compute_row_checksums(batch)
    if is_sparse(batch):
        row_parts = [(batch.indices[start:stop], batch.data[start:stop]) for start, stop in pairwise(batch.indptr)]
    else:
        words = batch.view(np.uint32)
        n_summed = words.shape[1] // CHECKSUM_WORDS * CHECKSUM_WORDS
        if n_summed:
            sums = words[:, :n_summed].reshape(len(words), -1, CHECKSUM_WORDS).sum(axis=1, dtype=np.uint32)
            words = np.hstack([sums, words[:, n_summed:]])
        middle = words.shape[1] // 2
        row_parts = [(row[:middle], row[middle:]) for row in words]
    return np.array([zlib.crc32(first) << 32 | zlib.crc32(second) for first, second in row_parts], np.uint64)


def find_sentinel_codes(values: FloatArray) -> list[float]:
    """Return the `SENTINEL_CODES` that are over twice as far from zero as any other value of the same sign."""
    lower, upper = compute_range(values)
    if lower in SENTINEL_CODES or upper in SENTINEL_CODES:
        lower, upper = compute_range(values[~np.isin(values, SENTINEL_CODES)])
    return [code for code in SENTINEL_CODES if not 2 * lower <= code <= 2 * upper]


def is_zero_sentinel(values: FloatArray, *, is_log_scale: bool) -> bool:
    """Return whether the nonzero values are so large that a zero would mean "not detected", as in proteomics."""
    is_low = values <= (LOW_LOG_INTENSITY if is_log_scale else LOW_INTENSITY)
    return not np.any(is_low & (values != 0))


def mask_missing_codes(codes: Sequence[float], values: DenseOrSparse) -> DenseOrSparse:
    """Replace `codes` by NaN. `values` is returned without a copy if no code is within its range."""
    if is_device_array(values):
        return device_values.mask_values(values, codes)
    if 0 in codes and is_sparse(values) and values.nnz < np.prod(values.shape):
        values = to_dense(values)
    stored = get_stored_values(values)
    if not stored.size:
        return values
    # Both extrema of a batch are computed while it is in the CPU cache. A C- or F-ordered array is not copied.
    batches = np.array_split(stored.ravel("K"), 1 + stored.size // BATCH_VALUES)
    ranges = [(np.fmin.reduce(batch), np.fmax.reduce(batch)) for batch in batches]
    codes_in_range = [code for code in codes if any(lower <= code <= upper for lower, upper in ranges)]
    if not codes_in_range:
        return values
    return replace_stored_values(values, np.where(np.isin(stored, codes_in_range), np.float32(np.nan), stored))
