"""The model file format: an uncompressed .npz archive of plain arrays and a JSON header. Nothing is pickled.

The header mirrors the saved dataclasses and named tuples, with one key per field under the field's name. An array is
stored in the archive, and the header holds its name. The annotations of the classes, and never the file, determine
which types are constructed.
"""

import json
import math
import typing
import zipfile
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hostfactor._atomic_files import write_atomically
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.migrations import migrate_model
from hostfactor._outcomes import OUTCOME_TYPES, Outcome

# Renaming or removing a saved field requires a new version, and a step in `migrations`.
FORMAT_VERSION = 3
MODEL_FILE_NAME = "model.npz"

# Archives are written uncompressed. One that was compressed afterwards may expand by this ratio, or to this size.
MAX_EXPANSION_RATIO = 100
MAX_UNCHECKED_BYTES = 64 * 2**20
# The limit of a length that takes no space in the file: that of an axis of an empty array, or a number of genes.
MAX_DECLARED_LENGTH = 20_000_000


def save_model(model: FittedModel, path: Path | str) -> None:
    save_parts(path, model=model)


def load_model(path: Path | str) -> FittedModel:
    """Load a model of any released format version from a model file, or from the results directory that holds one."""
    path = Path(path)
    if path.is_dir():
        cohort_paths = sorted(path.glob("model-*.npz"))
        if cohort_paths and not (path / MODEL_FILE_NAME).exists():
            raise InputError(f"{path} has a model for each cohort. Specify one of them: {format_items(cohort_paths)}.")
        path /= MODEL_FILE_NAME
    (model,) = load_parts(path, "model", model=FittedModel)
    return model


def save_parts(path: Path | str, **parts: Any) -> None:
    """Atomically write named `parts`: dataclasses or named tuples of arrays, JSON values and more such objects."""
    arrays: dict[str, Any] = {}
    header = {"format": "hostfactor", "format_version": FORMAT_VERSION}
    for name, part in parts.items():
        header[name] = _encode(part, name, arrays)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        np.savez(stream, header=np.array(json.dumps(header, default=_format_label)), **arrays)


def load_parts(path: Path, description: str, **types: type) -> list[Any]:
    """Load the parts that have the given names and `types`. Errors call the file a `description`, such as "model"."""
    try:
        header, arrays = _read_archive(path)
        version = header["format_version"]
        if version <= FORMAT_VERSION:
            if "model" in header:
                header["model"] = migrate_model(header["model"], arrays, version)
            parts = {name: _decode(part_type, header[name], arrays) for name, part_type in types.items()}
            if "model" in parts:
                _validate_sizes(parts["model"])
            return list(parts.values())
    except OSError as error:
        raise InputError(f"{path}: cannot read a {description} there ({error.strerror or error}).") from error
    except MemoryError:
        raise
    except Exception as error:  # zipfile and NumPy raise exceptions of many types for a corrupt file.
        raise InputError(f"{path} is not a hostfactor {description}, or is damaged ({error}).") from error
    raise InputError(
        f"{path} has format version {version}, but this hostfactor reads up to {FORMAT_VERSION}. Upgrade hostfactor."
    )


@cache
def get_field_types(record_type: Any) -> dict[str, Any]:
    """Return the annotation of each saved field of a dataclass or named tuple, by name."""
    annotations = typing.get_type_hints(record_type)
    names = [field.name for field in fields(record_type)] if is_dataclass(record_type) else record_type._fields
    return {name: annotations[name] for name in names}


def is_record_type(annotation: Any) -> bool:
    """Return whether `annotation` is a dataclass or a named tuple."""
    return isinstance(annotation, type) and (is_dataclass(annotation) or hasattr(annotation, "_fields"))


def _read_archive(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Verify the sizes and checksums of an archive, and return its header and its arrays."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        expanded_bytes = sum(member.file_size for member in members)
        max_bytes = max(MAX_UNCHECKED_BYTES, MAX_EXPANSION_RATIO * path.stat().st_size)
        if expanded_bytes > max_bytes:
            raise ValueError(f"it expands to {expanded_bytes:,} bytes, and the limit for its size is {max_bytes:,}")
        arrays = {member.filename.removesuffix(".npy"): _read_array(archive, member) for member in members}
    return json.loads(arrays["header"].item()), arrays


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """Read a .npy member, after verifying that it holds the array that it declares, which NumPy would allocate."""
    # With other methods, zipfile does not bound the memory that one read takes.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} is compressed with a method other than deflate")
    with archive.open(member) as stream:
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        declared_bytes = math.prod(shape) * dtype.itemsize
        stored_bytes = member.file_size - stream.tell()
        if declared_bytes != stored_bytes:
            raise ValueError(f"{member.filename} declares {declared_bytes:,} bytes, but holds {stored_bytes:,}")
        if not declared_bytes and math.prod(length or 1 for length in shape) > MAX_DECLARED_LENGTH:
            raise ValueError(f"{member.filename} declares the shape {shape}, but holds no values")
        stream.seek(0)
        # This reads to the end of the member, where zipfile verifies the checksum.
        return np.lib.format.read_array(stream, allow_pickle=False)


def _validate_sizes(model: FittedModel) -> None:
    """Raise a `ValueError` if the numbers of genes in a model's header and arrays are excessive or inconsistent."""
    for view in model.views + [view for cohort in model.cohorts for view in cohort.views]:
        n_named_genes = view.n_inputs if view.input_genes is None else len(view.input_genes)
        if view.n_inputs > MAX_DECLARED_LENGTH or view.n_inputs != n_named_genes:
            raise ValueError(f"view {view.name!r} declares {view.n_inputs:,} genes")
        if not view.selected_indices.shape == view.mean.shape == view.sd.shape:
            raise ValueError(f"the arrays of view {view.name!r} differ in length")
    n_genes = len(model.gene_means)
    if model.factors.loadings.shape[1] != n_genes or model.linear_predictor.feature_weights.shape[1] != n_genes:
        raise ValueError(f"its loadings or weights do not have its {n_genes:,} genes")


def _encode(value: Any, name: str, arrays: dict[str, Any]) -> Any:
    """Convert `value` to JSON data. Each array is added to `arrays`, and replaced by its dotted name."""
    if isinstance(value, np.ndarray):
        arrays[name] = value
        return name
    value_type: Any = type(value)
    if is_record_type(value_type):
        encoded = {"kind": value.kind} if isinstance(value, Outcome) else {}
        for field_name in get_field_types(value_type):
            encoded[field_name] = _encode(getattr(value, field_name), f"{name}.{field_name}", arrays)
        return encoded
    if isinstance(value, list) and value and _needs_encoding(value[0]):
        return [_encode(item, f"{name}.{index}", arrays) for index, item in enumerate(value)]
    return value.value if isinstance(value, Enum) else value


def _format_label(label: Any) -> str:
    """Return the text of a class label that JSON lacks, such as an interval of `pandas.cut` or a date."""
    if isinstance(label, np.generic | np.ndarray):
        raise TypeError(f"A field of type {type(label).__name__} must be converted to a built-in type to be saved.")
    return str(label)


def _needs_encoding(item: Any) -> bool:
    """Return whether a list that starts with `item` is more than JSON data, as lists of gene names are not."""
    return item is None or isinstance(item, np.ndarray) or is_record_type(type(item))


def _decode(annotation: Any, value: Any, arrays: dict[str, Any]) -> Any:
    """Construct the type that `annotation` names from the JSON data `value`."""
    if value is None:
        return None
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if type(None) in arguments:
        return _decode(arguments[0], value, arrays)
    if np.ndarray in (annotation, origin) or origin is np.typing.NDArray:
        return arrays[value]
    if origin is list:
        if arguments[0] in (str, int, float, Any):
            return value
        return [_decode(arguments[0], item, arrays) for item in value]
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return annotation(value)
    if annotation is Outcome:
        value = dict(value)
        annotation = OUTCOME_TYPES[value.pop("kind")]
    if is_record_type(annotation):
        # An unknown key raises a KeyError here, and a missing key a TypeError unless the field has a default.
        field_types = get_field_types(annotation)
        return annotation(**{name: _decode(field_types[name], item, arrays) for name, item in value.items()})
    return value
