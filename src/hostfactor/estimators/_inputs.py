"""Conversion of the per-sample arguments, such as `y` and `covariates`, into metadata columns joined to `X`."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CLASSES, CONTINUOUS, SCORE_COLUMN_PREFIX, MetadataColumn
from hostfactor._data.name_matching import format_cell, normalize_name
from hostfactor._data.sample_cells import SampleCells
from hostfactor._data.sample_ids import match_samples
from hostfactor._errors import InputError, emit_warning
from hostfactor._formatting import format_items
from hostfactor._model.alignment import TargetPrior, get_reference_column_names, parse_reference
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.matching import order_views_like_model
from hostfactor._outcomes import ORDERED, Outcome, mark_positive_class, parse_ordinal_column, recode_outcome_column
from hostfactor._preprocessing.covariates import CovariateEncoder
from hostfactor.estimators._views import (
    convert_views,
    format_names,
    get_sample_ids,
    is_default_index,
    is_unnamed_integer_index,
)


def convert_columns(table: Any, X: Any, default_name: str) -> dict[str, list[Any]]:
    """Convert `table` to named lists with a value per sample of `X`. If both have ids, they are joined by id.

    `default_name` names unnamed columns, and the argument in messages.
    """
    frame = _convert_to_frame(table, default_name)
    if frame.columns.has_duplicates:
        duplicates = format_items(frame.columns[frame.columns.duplicated()])
        raise InputError(f"{default_name} repeats the column {duplicates}.")
    columns = {str(name): _convert_to_builtins(column) for name, column in frame.items()}
    sources = table.values() if isinstance(table, dict) else [table]
    sample_ids = get_sample_ids(X)
    if any(isinstance(source, pd.Series | pd.DataFrame) for source in sources):
        rows = _join_by_id(sample_ids, frame.index, default_name)
        if rows is not None:
            columns = {name: [values[row] if row >= 0 else None for row in rows] for name, values in columns.items()}
        elif sample_ids is None or is_default_index(sample_ids):
            sample_ids = frame.index
    elif sample_ids is not None and len(sample_ids) != len(frame):  # The lengths are validated later.
        sample_ids = None
    return {name: SampleCells(values, sample_ids) for name, values in columns.items()}


def convert_labels(values: Any, X: Any, name: str) -> list[Any]:
    """Convert an argument that has one value per sample, such as the groups."""
    columns = convert_columns(values, X, name)
    if len(columns) != 1:
        raise InputError(f"{name} must have one value per sample, but has the columns {format_items(columns)}.")
    return next(iter(columns.values()))


def convert_cohorts(values: Any, X: Any) -> MetadataColumn:
    """Convert the argument `cohorts` to a column of classes."""
    return MetadataColumn.from_values("cohorts", convert_labels(values, X, "cohorts"), CLASSES)


def convert_metadata(table: Any, X: Any, excluded_names: Collection[str]) -> list[MetadataColumn]:
    """Parse the columns of the argument `sheet`, except those that already have a role or are invalid."""
    columns = []
    for name, values in convert_columns(table, X, "sheet").items():
        if name not in excluded_names and not name.startswith(SCORE_COLUMN_PREFIX):
            with suppress(InputError, TypeError):  # A cell such as a list is not hashable.
                columns.append(MetadataColumn.from_values_lenient(name, values))
    return columns


def convert_training_variables(table: Any, X: Any, default_name: str) -> list[MetadataColumn]:
    """Parse the covariates or predictors of a fit. A column of categorical dtype has classes, even if numeric."""
    if table is None:
        return []
    dtypes = _convert_to_frame(table, default_name).dtypes
    categorical_names = {str(name) for name, dtype in dtypes.items() if isinstance(dtype, pd.CategoricalDtype)}
    return [
        MetadataColumn.from_values(name, values, CLASSES if name in categorical_names else None)
        for name, values in convert_columns(table, X, default_name).items()
    ]


def convert_variables(X: Any, covariates: Any, predictors: Any = None) -> dict[str, list[Any]]:
    """Convert the covariates and predictors of a prediction to their values by name."""
    variables: dict[str, list[Any]] = {}
    if covariates is not None:
        variables |= convert_columns(covariates, X, "covariate")
    if predictors is not None:
        variables |= convert_columns(predictors, X, "predictor")
    return variables


def parse_like_training(
    values_by_name: Mapping[str, Sequence[Any]], encoders: Sequence[CovariateEncoder]
) -> list[MetadataColumn]:
    """Parse those variables of `encoders` that `values_by_name` has, with their kind and notation in training."""
    return [
        MetadataColumn.from_values(
            encoder.name,
            values_by_name[encoder.name],
            kind=CLASSES if encoder.levels else CONTINUOUS,
            number_format=encoder.number_format,
            known_levels=encoder.levels,
        )
        for encoder in encoders
        if encoder.name in values_by_name
    ]


class OutcomeCells(NamedTuple):
    """A column of `y`, with its name there, or None if it has no name."""

    source_name: str | None
    values: list[Any]


def select_outcome_cells(y: Any, X: Any, column_names: list[str]) -> dict[str, OutcomeCells]:
    """Select the columns of `y` by name. Those of `column_names` that it lacks get its other columns, in order."""
    field_names = getattr(getattr(y, "dtype", None), "names", None)
    if field_names and len(field_names) == 2 and y.dtype[0].kind == "b":
        # In scikit-survival's structured array, the first field is the event indicator, under any name.
        y = {"time": y[field_names[1]], "event": y[field_names[0]]}
    elif field_names:
        y = {name: y[name] for name in field_names}
    columns = convert_columns(y, X, "y")
    normalized_columns = {normalize_name(name): values for name, values in columns.items()}
    if all(normalize_name(name) in normalized_columns for name in column_names):
        return {name: OutcomeCells(name, normalized_columns[normalize_name(name)]) for name in column_names}
    if len(columns) != len(column_names):
        raise InputError(
            f"y has {len(columns)} columns, but the model needs {len(column_names)}: {format_items(column_names)}."
        )
    has_names = isinstance(y, dict | pd.DataFrame) and all(isinstance(name, str) for name in y)
    source_by_key = {normalize_name(name): name for name in columns}
    matched_sources = [source_by_key.pop(normalize_name(name), None) for name in column_names]
    other_sources = (name for name in columns if name not in matched_sources)
    source_names = [next(other_sources) if name is None else name for name in matched_sources]
    return {
        name: OutcomeCells(source_name if has_names else None, columns[source_name])
        for name, source_name in zip(column_names, source_names, strict=True)
    }


def convert_outcome_values(y: Any, X: Any, outcomes: Sequence[Outcome]) -> dict[str, Sequence[Any]]:
    """Select the columns of `outcomes` from `y`. An event column of another name is recoded by that name."""
    outcome_by_column = {name: outcome for outcome in outcomes for name in outcome.column_names}
    values_by_name = {}
    for name, (source_name, values) in select_outcome_cells(y, X, list(outcome_by_column)).items():
        values_by_name[name], _ = recode_outcome_column(
            outcome_by_column[name], name, source_name or name, None, values
        )
    return values_by_name


def convert_outcomes(model: FittedModel, y: Any, X: Any) -> list[MetadataColumn]:
    """Parse `y` as the outcomes of `model` were parsed in training."""
    values_by_name = convert_outcome_values(y, X, model.outcomes)
    return [outcome.parse_labels(values_by_name) for outcome in model.outcomes]


def convert_model_dataset(
    model: FittedModel,
    X: Any,
    y: Any = None,
    groups: Any = None,
    variables: Mapping[str, Sequence[Any]] | None = None,
    *,
    cohorts: Any = None,
) -> Dataset:
    """Convert the arguments of a function that applies a fitted `model` to samples, with the roles of training.

    `variables` is the result of `convert_variables`. A covariate or predictor of the model that it lacks is omitted.
    """
    outcomes = convert_outcomes(model, y, X) if y is not None and model.outcomes else []
    covariates = parse_like_training(variables or {}, model.covariates)
    predictors = parse_like_training(variables or {}, model.predictors)
    if not outcomes:  # A dataset without outcomes cannot have predictors, but their values are still needed.
        covariates += predictors
        predictors = []
    return Dataset(
        order_views_like_model(model, convert_views(X, None)),
        outcomes=outcomes,
        covariates=covariates,
        predictors=predictors,
        groups=None if groups is None else convert_labels(groups, X, "groups"),
        cohorts=None if cohorts is None else convert_cohorts(cohorts, X),
    )


def convert_gene_symbols(symbols: Any) -> Any:
    """Convert the setting `gene_symbols` to a dict of strings, without the ids that have no symbol."""
    if not isinstance(symbols, Mapping | pd.Series):
        return symbols
    pairs = ((format_cell(gene), format_cell(symbol)) for gene, symbol in symbols.items())
    return {gene: symbol for gene, symbol in pairs if symbol}


def add_expected_classes(column: MetadataColumn, classes: Any) -> MetadataColumn:
    """Declare the `classes` of `partial_fit`, which later batches may bring to an outcome."""
    labels = np.asarray(classes).tolist()
    if column.kind != ORDERED:
        return replace(column, expected_levels=labels)
    if set(labels) <= set(column.expected_levels):
        return column
    # `classes` is usually sorted alphabetically, so it does not define an order. Only numbers can be inserted.
    order = parse_ordinal_column(column.name, column.expected_levels + labels).expected_levels
    return parse_ordinal_column(column.name, column.values, order)


def apply_positive_class(columns: list[MetadataColumn], label: Any) -> list[MetadataColumn]:
    """Make `label` the positive class of each outcome that has two classes and this one among them."""
    class_counts = [len({*column.levels, *column.expected_levels}) for column in columns]
    # A later batch of `partial_fit` may have one class.
    if label is None or max(class_counts) < 2:
        return columns
    marked_columns = [
        mark_positive_class(column, label) if count == 2 else column
        for column, count in zip(columns, class_counts, strict=True)
    ]
    if all(marked is column for marked, column in zip(marked_columns, columns, strict=True)):
        classes = format_items(sorted({str(level) for column in columns for level in column.levels}), 20)
        raise InputError(f"positive={label!r} must be one of an outcome's two classes. The classes are {classes}.")
    return marked_columns


def convert_target_prior(model: FittedModel, X: Any, prevalence: Any, reference: Any) -> TargetPrior:
    """Convert the arguments `prevalence` and `reference` of an alignment."""
    if hasattr(prevalence, "to_dict"):
        prevalence = prevalence.to_dict()
    if reference is None:
        return TargetPrior(prevalence)
    sample_ids = get_sample_ids(X)
    if hasattr(reference, "reindex") and sample_ids is not None and reference.index.isin(sample_ids).all():
        # The reference may list only the samples whose outcome is known.
        reference = reference.reindex(sample_ids)
    reference_names = get_reference_column_names(model)
    outcomes = [outcome for outcome in model.outcomes if outcome.column_names == reference_names]
    values_by_name = convert_outcome_values(reference, X, outcomes)
    return TargetPrior(prevalence, parse_reference(model, values_by_name))


def convert_sample_weight(sample_weight: Any, X: Any, n_samples: int) -> FloatArray:
    """Validate scikit-learn's `sample_weight`, and join it to `X`."""
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_samples, sample_weight)
    shape = np.asarray(sample_weight).shape
    weights = convert_labels(sample_weight, X, "sample_weight") if len(shape) == 1 else None
    if weights is None or len(weights) != n_samples:
        raise InputError(f"sample_weight must have the shape ({n_samples},), not {shape}.")
    invalid = [weight for weight in weights if not isinstance(weight, int | float) or not 0 <= weight < np.inf]
    if invalid:
        raise InputError(f"sample_weight must be finite numbers of 0 or more, but has {format_items(invalid)}.")
    if not any(weights):
        raise InputError("Every sample_weight is zero. At least one must be positive.")
    return np.array(weights, float)


def apply_sample_weight(dataset: Dataset, weights: FloatArray) -> Dataset:
    """Attach `weights` to `dataset`, and drop the samples of weight 0. Equal weights are equivalent to none."""
    rows = np.flatnonzero(weights)
    dataset = replace(dataset, sample_weight=weights if np.ptp(weights[rows]) else None)
    return dataset if len(rows) == dataset.n_samples else dataset.take_rows(rows)


def _convert_to_builtins(column: pd.Series) -> list[Any]:
    values = column.tolist()
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return values
    return [value.item() if isinstance(value, np.generic) else value for value in values]


def _convert_to_frame(table: Any, default_name: str) -> pd.DataFrame:
    if isinstance(table, pd.DataFrame):
        return table
    if isinstance(table, pd.Series):
        return table.to_frame(default_name if table.name is None else table.name)
    if isinstance(table, pd.Categorical):
        return pd.DataFrame({default_name: table})
    if isinstance(table, dict):
        try:
            return pd.DataFrame(table)
        except ValueError as error:
            raise InputError(f"{default_name} must have one value per sample in each column ({error}).") from error
    if isinstance(table, str):
        raise InputError(
            f"{default_name} must have one value per sample; got the string {table!r}. To use a column of the sample "
            f"metadata, pass its values, as in metadata[{table!r}]."
        )
    array = np.array(table, dtype=object) if isinstance(table, list | tuple) else np.asarray(table)
    if array.ndim not in (1, 2):
        raise InputError(
            f"{default_name} should be a 1d array or a table with one row per sample; got the shape {array.shape}."
        )
    array = array.reshape(len(array), -1)
    names = [f"{default_name}{index}" for index in range(array.shape[1])]
    return pd.DataFrame(array, columns=names if len(names) > 1 else [default_name])


def _join_by_id(sample_ids: pd.Index | None, table_ids: pd.Index, table_name: str) -> IndexArray | None:
    """Find each sample's row in a table, or -1. Return None if the rows correspond by position."""
    if sample_ids is None or sample_ids.equals(table_ids):
        return None
    sample_names = format_names(sample_ids)
    row_names = format_names(table_ids)
    n_shared = len(set(sample_names) & set(row_names))
    if sample_names == row_names or _is_positional(sample_ids, table_ids, n_shared, table_name):
        return None
    if table_ids.has_duplicates:
        duplicates = format_items(table_ids[table_ids.duplicated()])
        raise InputError(f"{table_name} repeats the sample id {duplicates}, so it cannot be joined to X.")
    rows = match_samples(sample_names, row_names)
    if np.all(rows < 0):
        raise InputError(
            f"X and {table_name} share no sample id. X has {format_items(sample_ids)}; {table_name} has "
            f"{format_items(table_ids)}."
        )
    if np.any(rows < 0):
        emit_warning(f"{table_name} has no row for sample {format_items(sample_ids[rows < 0])}.")
    unused_ids = table_ids.delete(np.unique(rows[rows >= 0]))
    if len(unused_ids):
        emit_warning(f"{table_name} has rows for samples that are not in X: {format_items(unused_ids)}.")
    return rows


def _is_positional(sample_ids: pd.Index, table_ids: pd.Index, n_shared: int, table_name: str) -> bool:
    """Return whether two different indexes correspond by position, or raise an `InputError` if that is ambiguous.

    An unnamed integer index may hold ids, or only the row numbers of an earlier table.
    """
    if len(sample_ids) != len(table_ids):
        return False
    if not is_unnamed_integer_index(sample_ids) and not is_unnamed_integer_index(table_ids):
        return False
    is_permutation = n_shared == len(table_ids)
    has_default_index = is_default_index(sample_ids) or is_default_index(table_ids)
    if is_permutation != has_default_index or n_shared == 0:
        return not is_permutation
    raise InputError(
        f"X and {table_name} number their rows differently: {format_items(sample_ids, 3)} and "
        f"{format_items(table_ids, 3)}. To join them by these numbers, pass {table_name}.reindex(X.index); to join "
        f"them by position, pass {table_name}.to_numpy()."
    )
