"""Reader for R's .rds and .RData files: matrices, data frames, SummarizedExperiment, ExpressionSet, and lists."""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hostfactor._diagnostics import make_info
from hostfactor._errors import InputError, import_extra
from hostfactor._formatting import format_items
from hostfactor._io.files import InputPath, read_decompressed, select_layer, translate_read_errors
from hostfactor._io.limits import check_object_count
from hostfactor._io.parsing import RawTable, TypedGrid, format_frame

_EXPORT_REMEDY = (
    "In R, save a matrix with row and column names, or a data frame, with saveRDS(). "
    "For a Seurat object, LayerData(object, 'counts') returns the matrix."
)
# Double, logical or pattern entries; no symmetry; and the storage.
_MATRIX_CLASS_PATTERN = re.compile("[dln]g[CRTe]Matrix")
# R stores this symbol in an S4 slot that is NULL.
_NULL_SLOT = "\x01NULL\x01"


class _NamedMatrix(NamedTuple):
    """A float32 matrix, dense or sparse, and its dimnames, which may be None."""

    values: Any
    row_names: Any
    column_names: Any


def read_r_expression(path: InputPath, layer: str | None) -> TypedGrid | RawTable:
    """Read the object or assay that `layer` names, or else the object named counts, or else the largest."""
    # R's NA is a signaling NaN, which raises a floating-point warning when it is cast.
    with translate_read_errors(path, "an R file"), np.errstate(invalid="ignore"):
        objects = _load_objects(path, lambda r_object: _count_values(r_object) > 0)
        names = sorted(objects, key=lambda name: (not name.endswith("counts"), -_count_values(objects[name])))
        is_assay_name = layer not in objects and bool(_get_assays(objects[names[0]]))
        name = select_layer(path, names, None if is_assay_name else layer)
        table = _convert_object(path, objects[name], layer if is_assay_name else None)
    if len(names) == 1:
        return table
    message = f"{path}: of the objects {format_items(names)}, {name!r} was read. --layer selects another."
    return replace(table, diagnostics=[*table.diagnostics, make_info("r_object_selected", message, name=name)])


def read_r_metadata_grid(path: InputPath) -> TypedGrid:
    """Read the smallest data frame, since a larger one in the same file would be the expression values."""
    with translate_read_errors(path, "an R file"):
        frames = _load_objects(path, lambda r_object: isinstance(r_object, pd.DataFrame))
        return _convert_data_frame(path, min(frames.values(), key=_count_values))


def _load_objects(path: InputPath, is_supported: Callable[[Any], bool]) -> dict[str, Any]:
    """Return the supported objects in a file by name. Raise if there are none."""
    rdata = import_extra("rdata", "r", f"{path}: reading R's formats")
    # rdata warns about each class that it returns as plain slots, which is the form that this module reads.
    with warnings.catch_warnings(action="ignore"):
        constructors = dict(rdata.parser.DEFAULT_ALTREP_MAP)
        for name in (b"compact_intseq", b"compact_realseq"):
            constructors[name] = partial(_expand_sequence, path, constructors[name])
        parsed = rdata.parser.parse_data(read_decompressed(path), altrep_constructor_dict=constructors)
        class_map = dict(rdata.conversion.DEFAULT_CLASS_MAP)
        class_map |= {
            "data.frame": partial(_build_data_frame, class_map["data.frame"]),
            "Date": partial(_format_dates, "D"),
            "POSIXct": partial(_format_dates, "s"),
            "difftime": _format_durations,
            "Surv": _split_survival_matrix,
        }
        content = rdata.conversion.convert(parsed, class_map, default_encoding="utf-8")
    objects = _flatten_lists(content, name="")
    if supported := {name: r_object for name, r_object in objects.items() if is_supported(r_object)}:
        return supported
    class_names = [getattr(r_object, "class", [type(r_object).__name__])[0] for r_object in objects.values()]
    raise InputError(
        f"{path} is an R file that contains {format_items(class_names) or 'nothing'}, and no supported table. "
        f"{_EXPORT_REMEDY}"
    )


def _expand_sequence(path: InputPath, constructor: Callable[[Any], Any], state: Any) -> Any:
    """Expand a sequence such as 1:n, of which R stores only the length, the start and the step."""
    check_object_count(path, int(state.value[0]), "elements in a sequence")
    return constructor(state)


def _build_data_frame(constructor: Callable[[Any, Any], Any], columns: Any, attributes: Mapping[str, Any]) -> Any:
    """Build a data frame, in which a nested table such as a Surv becomes the columns NAME.time and NAME.status."""
    if not isinstance(columns, dict):
        return constructor(columns, attributes)
    flat_columns = {}
    for name, column in columns.items():
        if getattr(column, "ndim", 1) == 1:
            flat_columns[name] = column
            continue
        table = pd.DataFrame(column.to_pandas() if hasattr(column, "to_pandas") else column)
        for part_name, cells in table.items():
            # The result of scale() is a matrix of one column.
            flat_columns[name if table.shape[1] == 1 else f"{name}.{part_name}"] = cells.to_numpy()
    return constructor(flat_columns, attributes)


def _format_dates(unit: str, numbers: Any, attributes: Mapping[str, Any]) -> np.ndarray:
    """Convert R's days or seconds since 1970 to ISO dates, so that a date is never taken for a duration."""
    dates = pd.to_datetime(_fill_missing(numbers), unit=unit)
    return np.array([None if date is pd.NaT else str(date).removesuffix(" 00:00:00") for date in dates], dtype=object)


def _format_durations(numbers: Any, attributes: Mapping[str, Any]) -> np.ndarray:
    unit = attributes["units"][0]
    durations = [None if np.isnan(number) else f"{number:.10g} {unit}" for number in _fill_missing(numbers)]
    return np.array(durations, dtype=object)


def _fill_missing(numbers: Any) -> np.ndarray:
    return np.ma.filled(np.ma.asarray(numbers).astype(float), np.nan).ravel()


def _split_survival_matrix(matrix: Any, attributes: Mapping[str, Any]) -> pd.DataFrame:
    """Convert a Surv to a table. Only in a right-censored one does the column `status` mark the event at `time`."""
    names = [str(name) for name in attributes["dimnames"][1]]
    if (censoring := attributes["type"][0]) != "right":
        names = [f"{censoring}_{name}" for name in names]
    return pd.DataFrame(np.asarray(matrix), columns=names)


def _flatten_lists(content: Any, name: str) -> dict[str, Any]:
    """Return the elements of nested named lists by their R expression, such as `y$counts`."""
    if not isinstance(content, dict):
        return {name: content}
    objects: dict[str, Any] = {}
    for key, element in content.items():
        objects |= _flatten_lists(element, f"{name}${key}" if name else str(key))
    return objects


def _count_values(r_object: Any) -> int:
    """Return the size of the object's matrix, or 0 if it has none."""
    matrix = next(iter(_get_assays(r_object).values()), r_object)
    shape = matrix.Dim if _get_matrix_class(matrix) else getattr(matrix, "shape", ())
    return int(np.prod(shape, dtype=np.int64)) if len(shape) == 2 else 0


def _get_matrix_class(r_object: Any) -> str:
    """Return the class of a general matrix of the package Matrix, such as dgTMatrix, or "" for any other object."""
    if isinstance(r_object, pd.DataFrame):
        return ""
    return next(filter(_MATRIX_CLASS_PATTERN.fullmatch, getattr(r_object, "class", ())), "")


def _get_assays(r_object: Any) -> dict[str, Any]:
    """Return the matrices of a Bioconductor object by name, with the default one first."""
    if isinstance(r_object, pd.DataFrame):
        return {}
    matrices = r_object.assays.data.listData if hasattr(r_object, "colData") else getattr(r_object, "assayData", {})
    items = matrices.items() if isinstance(matrices, Mapping) else enumerate(matrices, start=1)
    assays = {str(name): matrix for name, matrix in items}
    return {name: assays[name] for name in sorted(assays, key=lambda name: name != "exprs")}


def _convert_object(path: InputPath, r_object: Any, assay_name: str | None) -> TypedGrid | RawTable:
    if isinstance(r_object, pd.DataFrame):
        return _convert_data_frame(path, r_object)
    if _get_assays(r_object):
        return _convert_bioconductor_object(path, r_object, assay_name)
    values, row_names, column_names = _convert_matrix(r_object)
    if isinstance(values, np.ndarray) and row_names is not None and column_names is not None:
        return TypedGrid.from_frame(path, pd.DataFrame(values, index=row_names, columns=column_names))
    return _build_table(path, values, pd.DataFrame(index=row_names), pd.DataFrame(index=column_names))


def _convert_bioconductor_object(path: InputPath, experiment: Any, assay_name: str | None) -> RawTable:
    assays = _get_assays(experiment)
    assay_name = select_layer(path, list(assays), assay_name)
    if hasattr(experiment, "colData"):  # SummarizedExperiment
        genes = _extract_row_data(experiment)
        samples = _convert_s4_data_frame(experiment.colData, experiment.colData.rownames)
    else:  # ExpressionSet
        genes = experiment.featureData.data
        samples = experiment.phenoData.data
    table = _build_table(path, _convert_matrix(assays[assay_name]).values, genes, samples)
    if len(assays) == 1:
        return table
    message = f"{path}: of the assays {format_items(assays)}, {assay_name!r} was read. --layer selects another."
    return table.add_diagnostic(make_info("assay_selected", message, name=assay_name))


def _convert_data_frame(path: InputPath, frame: pd.DataFrame) -> TypedGrid:
    check_object_count(path, len(frame), "rows")
    if frame.index.equals(pd.RangeIndex(1, len(frame) + 1)):  # R's default row names.
        frame = frame.reset_index(drop=True)
    return TypedGrid.from_frame(path, frame)


def _convert_matrix(matrix: Any) -> _NamedMatrix:
    if isinstance(matrix, pd.DataFrame):
        return _NamedMatrix(matrix.to_numpy(np.float32, na_value=np.nan), matrix.index, matrix.columns)
    if _get_matrix_class(matrix):
        return _NamedMatrix(_convert_s4_matrix(matrix), *matrix.Dimnames)
    if isinstance(matrix, np.ndarray):
        return _NamedMatrix(np.ma.filled(matrix.astype(np.float32), np.nan), None, None)
    # rdata converts a matrix with dimnames to an xarray.DataArray.
    indexes = matrix.indexes
    row_names, column_names = (indexes[axis].rename(None) if axis in indexes else None for axis in matrix.dims)
    return _NamedMatrix(matrix.to_numpy().astype(np.float32), row_names, column_names)


def _convert_s4_matrix(matrix: Any) -> Any:
    """Convert a matrix of the package Matrix, whose class names its storage: by column, row or triplet, or dense."""
    from scipy import sparse

    shape = tuple(matrix.Dim)
    storage = _get_matrix_class(matrix)[2]
    if hasattr(matrix, "x"):
        entries = _fill_missing(matrix.x).astype(np.float32)
    else:  # A pattern matrix stores only the positions of its true entries.
        entries = np.ones(len(matrix.j if storage == "R" else matrix.i), np.float32)
    if storage == "e":
        return entries.reshape(shape, order="F")
    if storage == "T":
        return sparse.coo_array((entries, (matrix.i, matrix.j)), shape=shape).tocsc()
    if storage == "R":
        values = sparse.csr_array((entries, matrix.j, matrix.p), shape=shape)
    else:
        values = sparse.csc_array((entries, matrix.i, matrix.p), shape=shape)
    values.check_format()  # SciPy would write outside of its arrays for an invalid index.
    return values.tocsc()


def _extract_row_data(experiment: Any) -> pd.DataFrame:
    """Return the gene annotations of a SummarizedExperiment, which are stored in `rowRanges` if it has that slot."""
    row_ranges = getattr(experiment, "rowRanges", None)
    if row_ranges is None:
        return _convert_s4_data_frame(experiment.elementMetadata, experiment.NAMES)
    ranges = row_ranges.ranges if hasattr(row_ranges, "ranges") else row_ranges.partitioning
    return _convert_s4_data_frame(row_ranges.elementMetadata, ranges.NAMES)


def _convert_s4_data_frame(frame: Any, row_names: Any) -> pd.DataFrame:
    """Return the atomic columns of a Bioconductor DataFrame, or an empty frame if it has no row names."""
    if row_names is None or (isinstance(row_names, str) and row_names == _NULL_SLOT):
        return pd.DataFrame()
    columns = frame.listData or {}
    atomic_columns = {name: cells for name, cells in columns.items() if getattr(cells, "shape", ()) == row_names.shape}
    return pd.DataFrame(atomic_columns, index=row_names)


def _build_table(path: InputPath, values: Any, genes: pd.DataFrame, samples: pd.DataFrame) -> RawTable:
    """Build a table from a matrix of genes x samples, and frames of annotations that are indexed by id."""
    if values.shape != (len(genes), len(samples)):
        raise InputError(f"{path} is an R file whose matrix lacks the names of its rows or columns. {_EXPORT_REMEDY}")
    return RawTable(
        path=path,
        values=values,
        column_names=[str(name).strip() for name in samples.index],
        text_columns=format_frame(genes.reset_index(names="", allow_duplicates=True)),
        genes_in="rows",
        id_column=0,
        sample_metadata=format_frame(samples),
    )
