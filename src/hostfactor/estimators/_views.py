"""Conversion of the argument `X`, in any of its containers, into views."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.utils import check_array

from hostfactor._data.dataset import join_sample_ids, join_views
from hostfactor._data.name_matching import UNDETECTED_CT_REGEX, format_cell
from hostfactor._data.view import View
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._parallel import get_current_client
from hostfactor._preprocessing.scale import MAX_CT

# The arrays of these packages are not loaded whole, but read in chunks.
OUT_OF_CORE_PACKAGES = ("dask", "h5py", "zarr", "anndata")
# The arrays of these packages stay on their GPU.
DEVICE_PACKAGES = ("cupy",)


def convert_views(X: Any, estimator: Any) -> list[View]:
    """Convert one table, a dict of tables or a MuData to views that are joined by sample id."""
    tables = _get_tables_by_view(X)
    if tables is None:
        return [convert_view(X, estimator)]
    if not tables:
        raise InputError("X has no views. Pass a dict such as {'rna': X1, 'protein': X2}.")
    views = []
    for name, table in tables.items():
        try:
            view = convert_view(table, estimator)
        except (TypeError, ValueError) as error:
            raise InputError(f"View {name!r}: {error}") from error
        views.append(replace(view, name=name, sample_ids=_get_explicit_ids(table)))
    return join_views(views, format_names(getattr(X, "obs_names", [])))


def convert_view(X: Any, estimator: Any) -> View:
    """Convert an array, sparse matrix, DataFrame, AnnData, or Dask, HDF5 or Zarr array, with samples in rows."""
    sample_ids = get_sample_ids(X)
    genes = X.var_names if hasattr(X, "var_names") else getattr(X, "columns", None)
    scale = None
    if isinstance(X, pd.DataFrame):
        X, scale = _replace_undetected_cts(X)
    values = _extract_matrix(X)
    client = get_current_client() if hasattr(values, "to_delayed") else None
    if not _is_out_of_core(values) and _get_package(values) not in DEVICE_PACKAGES:
        values = check_array(values, accept_sparse="csr", ensure_all_finite=False, estimator=estimator)
    elif len(values.shape) != 2 or not all(size > 0 for size in values.shape):
        raise InputError(f"X must be samples x genes, of known size, but its shape is {values.shape}.")

    gene_names = None
    if genes is not None and not is_default_index(pd.Index(genes)):
        gene_names = format_names(genes)
        if "" in gene_names:
            raise InputError(
                f"X has {gene_names.count(''):,} genes without a name, the first in column {gene_names.index(''):,}. "
                "Drop them, or name them by their ids."
            )
    # `annotate` passes the genes that a mask in `var` marks.
    candidate_genes = getattr(X, "candidate_genes", None)
    return View(
        values,
        gene_names,
        None if sample_ids is None else format_names(sample_ids),
        client=client,
        scale=scale,
        candidate_genes=None if candidate_genes is None else frozenset(format_names(candidate_genes)),
    )


def get_sample_ids(X: Any) -> pd.Index | None:
    """Return the sample ids of `X`, joined over its views, or None if it has none."""
    tables = _get_tables_by_view(X) if isinstance(X, Mapping) else None
    if tables:
        ids_by_view = {}
        for name, table in tables.items():
            ids = _get_explicit_ids(table)
            if ids is not None:
                ids_by_view[name] = ids
        return pd.Index(join_sample_ids(ids_by_view)[0], name="sample") if ids_by_view else None
    if hasattr(X, "to_dask_array"):
        return X.index.compute()
    return X.index if isinstance(X, pd.DataFrame) else getattr(X, "obs_names", None)


def _get_tables_by_view(X: Any) -> dict[str, Any] | None:
    """Return the tables of a dict or a MuData, or None if `X` is one table."""
    # SciPy's DOK format is a Mapping too.
    tables = X if isinstance(X, Mapping) and not issparse(X) else getattr(X, "mod", None)
    if not isinstance(tables, Mapping):
        return None
    return {str(name).strip(): table for name, table in tables.items()}


def _get_explicit_ids(table: Any) -> list[str] | None:
    """Return the sample ids of `table`, or None if it has only a default index."""
    ids = get_sample_ids(table)
    return None if ids is None or is_default_index(ids) else format_names(ids)


def _replace_undetected_cts(frame: pd.DataFrame) -> tuple[pd.DataFrame, str | None]:
    """Replace cells such as "Undetermined" by `MAX_CT`. If there are any, also return the scale that they imply."""
    if frame.select_dtypes(exclude=["number", "bool"]).empty:
        return frame, None
    pattern = re.compile(UNDETECTED_CT_REGEX)
    is_undetected = frame.map(lambda cell: isinstance(cell, str) and bool(pattern.match(cell.strip())))
    if not is_undetected.any(axis=None):
        return frame, None
    return frame.astype(object).mask(is_undetected.to_numpy(), MAX_CT), "ct"


def _extract_matrix(X: Any) -> Any:
    """Return the values of an AnnData or a data frame. Any other object is returned as it is."""
    matrix = X
    if hasattr(X, "var_names"):
        matrix = X.X
        if matrix is None:
            raise InputError(f"The AnnData has no X. Its layers are {format_items(filter(None, X.layers)) or 'none'}.")
    elif hasattr(X, "to_dask_array"):
        matrix = _extract_dask_frame_values(X)
    if isinstance(matrix, pd.DataFrame):
        return _extract_frame_values(matrix)
    if getattr(matrix, "format", None) == "csc" and hasattr(matrix, "to_memory"):
        # A backed matrix that is stored by gene cannot be read in chunks of samples.
        return matrix.to_memory()
    return matrix


def _extract_dask_frame_values(frame: Any) -> Any:
    non_numeric = _find_non_numeric_columns(frame)
    if non_numeric:
        raise InputError(
            f"X must be numeric, but the column {format_items(non_numeric)} is not. Move the sample ids to the index."
        )
    return frame.astype(np.float32).to_dask_array(lengths=True)


def _extract_frame_values(frame: pd.DataFrame) -> Any:
    dtypes = set(frame.dtypes)
    # With any other fill value, such as NaN, the entries that are not stored are not zeros.
    if dtypes and all(isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in dtypes):
        return frame.sparse.to_coo()
    if frame.size and all(isinstance(dtype, np.dtype) and dtype.kind in "iub" for dtype in dtypes):
        # Integers are converted to floats later and in batches, as those of an array are.
        return frame.to_numpy()
    float_type = np.float32 if dtypes == {np.dtype(np.float32)} else np.float64
    try:
        return frame.to_numpy(float_type, na_value=np.nan)
    except (TypeError, ValueError) as error:
        columns = format_items(_find_non_numeric_columns(frame))
        raise InputError(f"X must be numeric, but the column {columns} is not ({error}).") from error


def _find_non_numeric_columns(frame: Any) -> list[Any]:
    return [name for name, dtype in frame.dtypes.items() if not pd.api.types.is_numeric_dtype(dtype)]


def _is_out_of_core(matrix: Any) -> bool:
    if isinstance(matrix, np.memmap):
        return True
    return _get_package(matrix) in OUT_OF_CORE_PACKAGES and not isinstance(matrix, np.ndarray) and not issparse(matrix)


def _get_package(matrix: Any) -> str:
    return type(matrix).__module__.partition(".")[0]


def format_names(names: Iterable[Any]) -> list[str]:
    names = names.tolist() if isinstance(names, pd.Index) else list(names)
    try:
        return list(map(str.strip, names))  # This is several times faster for the names of 60,000 genes.
    except TypeError:
        return list(map(format_cell, names))


def is_unnamed_integer_index(index: pd.Index) -> bool:
    return index.name is None and index.inferred_type == "integer"


def is_default_index(index: pd.Index) -> bool:
    """Test the values and not the type, because pandas 3 makes a RangeIndex of any evenly spaced integers."""
    return is_unnamed_integer_index(index) and index.equals(pd.RangeIndex(len(index)))
