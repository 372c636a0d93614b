"""Readers for the formats that a library parses: Parquet, AnnData, MuData, and 10x Genomics' sparse matrices."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from hostfactor._data import storage
from hostfactor._data.sample_ids import strip_compression_suffix
from hostfactor._diagnostics import make_info
from hostfactor._errors import InputError, import_extra
from hostfactor._formatting import format_items
from hostfactor._io.files import (
    InputPath,
    is_zarr_store,
    measure_expanded_size,
    open_decompressed,
    select_layer,
    translate_read_errors,
)
from hostfactor._io.limits import check_array_size, check_expanded_size, check_object_count, get_stored_size
from hostfactor._io.parsing import RawTable, TypedGrid, format_frame
from hostfactor._io.text import LineReader, strip_cells

# Arrow holds buffers for every Parquet column that it is reading, which for 60,000 columns far exceed the values.
PARQUET_COLUMN_BATCH_SIZE = 2000
_DEFAULT_10X_FEATURE_TYPE = "Gene Expression"


def read_parquet_grid(path: InputPath) -> TypedGrid:
    """Read a Parquet file in batches of columns."""
    from pyarrow.parquet import ParquetFile

    with translate_read_errors(path, "Parquet"), path.open("rb") as stream:
        file = ParquetFile(stream, pre_buffer=False)
        metadata = file.metadata
        row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        row_count = max(metadata.num_rows, sum(group.num_rows for group in row_groups))
        check_expanded_size(path, sum(group.total_byte_size for group in row_groups))
        check_array_size(path, f"its table of {row_count:,} rows", 4 * row_count * metadata.num_columns)
        # As dictionaries, strings are held once, however many rows repeat them.
        text_names = [field.name for field in file.schema_arrow if field.type in (pa.string(), pa.large_string())]
        check_object_count(path, row_count * max(len(text_names), 1), "rows or text cells")
        file = ParquetFile(stream, metadata=metadata, pre_buffer=False, read_dictionary=text_names)
        schema = file.schema_arrow
        names = schema.names
        columns = []
        for start in range(0, len(names), PARQUET_COLUMN_BATCH_SIZE):
            columns += file.read(names[start : start + PARQUET_COLUMN_BATCH_SIZE], use_threads=False).columns
        frame = pa.Table.from_arrays(columns, schema=schema).to_pandas(use_threads=False)
        del columns  # This frees the Arrow copy before the frame is rearranged.
        return TypedGrid.from_frame(path, frame)


def read_store(path: InputPath, layer: str | None, max_loaded_bytes: int) -> RawTable:
    """Read an HDF5 file or Zarr store that contains an AnnData or a 10x Genomics matrix."""
    if not isinstance(path, Path) or strip_compression_suffix(path.name) != path.name:
        raise InputError(f"{path} is a compressed or archived HDF5 file. Extract it first.")
    with _open_store(path, "AnnData or HDF5") as store:
        if "obs" in store and "var" in store:
            return _read_anndata(path, store, layer, max_loaded_bytes)
        if _list_10x_groups(store):
            return _read_10x_hdf5(path, store, layer)
        raise InputError(
            f"{path} is neither AnnData nor 10x's HDF5: it contains {format_items(store)}. Save it as h5ad or CSV."
        )


@contextmanager
def _open_store(path: Path, format_name: str) -> Iterator[Any]:
    """Open a store. Meanwhile, ignore anndata's warnings about old file layouts, which the readers support."""
    with (
        translate_read_errors(path, format_name),
        warnings.catch_warnings(action="ignore"),
        storage.open_store(path) as store,
    ):
        yield store


def _list_arrays(element: Any) -> list[Any]:
    """List the arrays in an element of a store, which is an array or a group."""
    if hasattr(element, "shape"):
        return [element]
    return [array for name in element for array in _list_arrays(element[name])]


def _check_element_size(path: Path, element: Any, *, is_annotation: bool) -> None:
    """Check the declared size of an element, since HDF5 and Zarr supply zeros for all chunks that are not stored."""
    # A chunk is decompressed whole, even if it is larger than its array.
    sizes = [max(math.prod(array.shape or ()), math.prod(array.chunks or ())) for array in _list_arrays(element)]
    if is_annotation:
        check_object_count(path, sum(sizes), f"cells in {element.name!r}")
    else:
        check_array_size(path, f"the matrix {element.name!r}", 4 * sum(sizes))


def _read_annotations(path: Path, element: Any) -> pd.DataFrame:
    _check_element_size(path, element, is_annotation=True)
    return _read_anndata_element(path, element)


def _read_anndata_element(path: Path, element: Any) -> Any:
    return import_extra("anndata.io", "anndata", f"{path}: reading this format").read_elem(element)


def _read_anndata(path: Path, store: Any, layer: str | None, max_loaded_bytes: int) -> RawTable:
    """Read an AnnData, which has samples in rows and their metadata in `obs`."""
    keys = {"X": "X", "raw": "raw/X"} | {name: f"layers/{name}" for name in store.get("layers", ())}
    keys = {name: key for name, key in keys.items() if key in store and store[key].attrs.get("encoding-type") != "null"}
    if layer is None and "X" not in keys:
        remedy = f" Choose one of {format_items(keys, 20)} with --layer." if keys else ""
        raise InputError(f"{path} has no X.{remedy}")
    key = keys[select_layer(path, list(keys), layer)]
    obs = _read_annotations(path, store["obs"])
    var = _read_annotations(path, store["raw/var" if key == "raw/X" else "var"])
    _check_element_size(path, store[key], is_annotation=False)
    attributes = store[key].attrs
    shape = (
        store[key].shape if hasattr(store[key], "shape") else attributes.get("shape", attributes.get("h5sparse_shape"))
    )
    if tuple(shape) != (len(obs), len(var)):
        raise InputError(
            f"{path}: {key} has the shape {' x '.join(map(str, shape))}, but there are {len(obs):,} samples and "
            f"{len(var):,} genes. The file may be damaged."
        )
    if _is_out_of_core(store[key], max_loaded_bytes):
        _check_row_pointers(path, store[key])
        absolute_key = getattr(store[key], "name", key).lstrip("/")
        values = storage.DiskArray(path.resolve(), absolute_key, (len(obs), len(var)))
    else:
        values = _convert_to_float32(_read_anndata_element(path, store[key]))

    gene_annotations = var.loc[:, [dtype.kind == "O" for dtype in var.dtypes]]
    table = RawTable(
        path=path,
        values=values,
        column_names=[str(name).strip() for name in var.index],
        text_columns=format_frame(pd.DataFrame({"sample": obs.index}, index=range(1, len(obs) + 1))),
        text_rows=format_frame(gene_annotations).to_dict("list"),
        genes_in="columns",
        id_column=0,
        sample_metadata=format_frame(obs),
    )
    if layer is None and "raw" in keys:
        message = f"{path}: X was read. It also has .raw, which --layer raw reads."
        table = table.add_diagnostic(make_info("raw_layer_available", message))
    return table


def _is_out_of_core(element: Any, max_loaded_bytes: int) -> bool:
    """Return whether a matrix is too large to load, and can be read by row chunks, which a CSC matrix cannot."""
    if hasattr(element, "shape"):
        return 4 * element.size > max_loaded_bytes
    return element.attrs.get("encoding-type") == "csr_matrix" and 8 * element["data"].size > max_loaded_bytes


def _check_row_pointers(path: Path, element: Any) -> None:
    """Check the row pointers of a sparse matrix that stays on disk. Its column indices are checked as they are read."""
    if hasattr(element, "shape"):
        return
    pointers = element["indptr"][:]
    entry_count = min(element["data"].shape[0], element["indices"].shape[0])
    is_ascending = len(pointers) > 0 and pointers[0] == 0 and np.all(pointers[1:] >= pointers[:-1])
    if not is_ascending or len(pointers) != element.attrs["shape"][0] + 1 or pointers[-1] > entry_count:
        raise InputError(f"{path}: the sparse matrix {element.name!r} has invalid row pointers. It may be damaged.")


def _convert_to_float32(matrix: Any) -> Any:
    from scipy import sparse

    if not sparse.issparse(matrix):
        return np.asarray(matrix, np.float32)
    matrix.check_format()  # SciPy would write outside of its arrays for an invalid index.
    return sparse.csr_array(matrix, dtype=np.float32)


def list_mudata_views(path: Path) -> list[str]:
    """Return the names of the modalities of a MuData file, or an empty list for any other file."""
    if path.suffix.lower() != ".h5mu" and not is_zarr_store(path):
        return []
    with _open_store(path, "MuData") as store:
        if "mod" not in store:
            return []
        return [str(name) for name in store["mod"].attrs.get("mod-order", store["mod"])]


def read_mudata_view(path: Path, view: str, layer: str | None, max_loaded_bytes: int) -> RawTable:
    """Read one modality of a MuData, with the global `obs` and its own. If only others have `layer`, X is read."""
    with _open_store(path, "MuData") as store:
        modalities = store["mod"]
        if view not in modalities:
            raise InputError(f"{path} has no view {view!r}. Its views are {format_items(modalities, 20)}.")
        views_with_layer = [name for name in modalities if layer in list(modalities[name].get("layers", ()))]
        if views_with_layer and view not in views_with_layer:
            layer = None
        table = _read_anndata(path, modalities[view], layer, max_loaded_bytes)
        sample_index = _read_annotations(path, modalities[view]["obs"]).index
        global_obs = _read_annotations(path, store["obs"]).reindex(sample_index)
    view_obs = cast(pd.DataFrame, table.sample_metadata)
    view_obs = view_obs.loc[:, ~view_obs.columns.isin(global_obs.columns)]
    frames = [format_frame(global_obs).reset_index(drop=True), view_obs.reset_index(drop=True)]
    return replace(table, sample_metadata=pd.concat(frames, axis=1))


def read_10x_matrix_market(path: InputPath, layer: str | None) -> RawTable:
    """Read a Matrix Market file, with the feature and barcode files in its directory."""
    from scipy.io import mminfo, mmread

    features = pd.DataFrame(_read_sidecar_rows(path, ["features", "genes"]), dtype=object).fillna("")
    barcodes = [cells[0] for cells in _read_sidecar_rows(path, ["barcodes"])]
    with translate_read_errors(path, "Matrix Market"):
        with open_decompressed(path) as stream:
            n_rows, n_columns, entry_count, *_ = mminfo(stream)
        _check_10x_shape(path, (n_rows, n_columns), features, barcodes)
        # SciPy allocates the declared entries. Each takes a byte even if compressed, so few files are measured.
        if entry_count > get_stored_size(path) and entry_count > measure_expanded_size(path):
            raise InputError(
                f"{path} declares {entry_count:,} entries, which exceeds the number of its bytes. The file may be "
                "damaged or truncated."
            )
        with open_decompressed(path) as stream:
            matrix = mmread(stream, spmatrix=False)
    return _build_10x_table(path, matrix, features, barcodes, layer)


def _read_sidecar_rows(matrix_path: InputPath, stems: list[str]) -> list[list[str]]:
    """Read the first TSV file beside the matrix that has one of `stems`. GEO adds one prefix to all three names."""
    prefix = strip_compression_suffix(matrix_path.name).removesuffix(".mtx").removesuffix("matrix")
    directory = cast("InputPath", matrix_path.parent)
    siblings: dict[str, InputPath] = {strip_compression_suffix(file.name): file for file in directory.iterdir()}
    names = [f"{prefix}{stem}.tsv" for stem in stems] + [f"{stem}.tsv" for stem in stems]
    for name in names:
        if name in siblings:
            return [strip_cells(line.split("\t")[:3]) for _, line in LineReader(siblings[name]).read_lines()]
    raise InputError(f"{matrix_path} is a Matrix Market file, which has no names. Put {names[0]} in its directory.")


def _list_10x_groups(store: Any) -> list[str]:
    """Return the groups that contain a matrix: `matrix`, or one per genome before Cell Ranger 3."""
    return [name for name in store if hasattr(store[name], "keys") and {"barcodes", "indptr"} <= set(store[name])]


def _read_10x_hdf5(path: Path, store: Any, layer: str | None) -> RawTable:
    from scipy import sparse

    if "matrix" in store:
        group = store["matrix"]
        feature_keys = ["features/id", "features/name", "features/feature_type"]
        feature_type = layer
    else:
        group = store[select_layer(path, _list_10x_groups(store), layer)]
        feature_keys = ["genes", "gene_names"]
        feature_type = None
    _check_element_size(path, group, is_annotation=False)
    for key in ("barcodes", "shape", *feature_keys):
        if key in group:
            _check_element_size(path, group[key], is_annotation=True)
    feature_columns = {index: group[key].asstr()[:] for index, key in enumerate(feature_keys) if key in group}
    features = pd.DataFrame(feature_columns, dtype=object)
    barcodes = group["barcodes"].asstr()[:].tolist()
    shape = tuple(group["shape"])
    _check_10x_shape(path, shape, features, barcodes)
    matrix = sparse.csc_array((group["data"][:], group["indices"][:], group["indptr"][:]), shape)
    matrix.check_format()  # SciPy would write outside of its arrays for an invalid index.
    return _build_10x_table(path, matrix, features, barcodes, feature_type)


def _check_10x_shape(path: InputPath, shape: tuple[int, int], features: pd.DataFrame, barcodes: list[str]) -> None:
    if shape != (len(features), len(barcodes)) or 0 in shape:
        raise InputError(
            f"{path} is a matrix of {shape[0]:,} x {shape[1]:,}, but has the names of {len(features):,} features and "
            f"{len(barcodes):,} barcodes."
        )


def _build_10x_table(
    path: InputPath, matrix: Any, features: pd.DataFrame, barcodes: list[str], feature_type: str | None
) -> RawTable:
    """Select the features of one type. The columns of `features` are the id, and optionally the symbol and the type."""
    from scipy import sparse

    types = features[2] if 2 in features else pd.Series(_DEFAULT_10X_FEATURE_TYPE, features.index)
    unique_types = sorted(types.unique(), key=lambda name: name != _DEFAULT_10X_FEATURE_TYPE)
    selected_type = select_layer(path, unique_types, feature_type)
    symbols_and_ids = features.iloc[:, 1::-1]
    table = RawTable(
        path=path,
        values=sparse.csc_array(matrix, dtype=np.float32),
        column_names=barcodes,
        text_columns=symbols_and_ids.set_axis(["symbol", "id"][: symbols_and_ids.shape[1]], axis=1),
        genes_in="rows",
        id_column=0,
    )
    if len(unique_types) == 1:
        return table
    message = f"{path}: only the features of the type {selected_type!r} were read. --layer selects another."
    table = table.add_diagnostic(make_info("feature_type_selected", message, feature_type=selected_type))
    return table.filter_rows((types == selected_type).to_numpy())
