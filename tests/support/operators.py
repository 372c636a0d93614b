"""Operators built directly from arrays, and variational fits of them, for tests of the numerical kernels."""

from hostfactor._data.chunks import ChunkedArray, make_slices
from hostfactor._data.operator import DataOperator
from hostfactor._data.operator_chunks import DenseChunk
from hostfactor._inference.variational import VariationalFit, run_batch
from hostfactor._settings import Settings


def make_dense_operator(values, chunk_rows=2048):
    """Split standardized float32 `values` into chunks, which take ownership of them."""
    row_slices = make_slices(len(values), chunk_rows)
    chunks = [DenseChunk(values[rows], rows) for rows in row_slices]
    return DataOperator(ChunkedArray.from_chunks(row_slices, chunks), values.shape[1])


def fit_factor_posterior(operator, targets, likelihoods):
    """Run batch variational inference with the default settings, and return the `FactorPosterior`."""
    fit = VariationalFit(operator, targets, likelihoods, Settings())
    run_batch(fit, fit.weighting.operator, targets)
    return fit.compute_posterior()
