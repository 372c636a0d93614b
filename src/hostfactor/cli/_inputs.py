"""Read the files that a command names into one dataset per cohort.

The expression files are one table, one file per sample, or one table per cohort.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from hostfactor._data import storage
from hostfactor._data.dataset import Dataset, group_rows_by_cohort
from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._data.name_matching import find_duplicates, normalize_name
from hostfactor._data.sample_ids import derive_sample_name
from hostfactor._data.view import DEFAULT_VIEW_NAME
from hostfactor._errors import InputError
from hostfactor._formatting import format_count, format_items
from hostfactor._io.binary_formats import list_mudata_views
from hostfactor._io.merging import attach_views, attach_views_to_cohorts
from hostfactor._io.metadata import get_source, parse_column
from hostfactor._io.reader import read_dataset
from hostfactor._io.sample_files import MultiSampleFileError
from hostfactor._model.fitted_model import FittedModel
from hostfactor._preprocessing.preprocessor import get_unusable_view_names
from hostfactor.cli._filters import Condition, filter_samples, is_column_applicable
from hostfactor.cli._options import FileOptions

# A single file with one of these names does not identify its cohort, so the cohort is named after the directory.
GENERIC_FILE_NAMES = ("expression", "counts", "matrix", "data")
# The suffixes of the formats that hold a whole cohort. `derive_sample_name` removes those of the others.
_COHORT_SUFFIX_PATTERN = re.compile(r"\.(h5ad|h5mu|h5|zarr|parquet|rds|rdata|rda|gct|mtx|xlsm|zip)$", re.IGNORECASE)
# The diagnostics of a directory of samples and of a multiplexed lane, which are stacked with the other files.
_PARTIAL_COHORT_CODES = ("per_sample_files", "probe_sets_split")


def read_cohorts(
    paths: Sequence[Path],
    options: FileOptions,
    column_names: Sequence[str],
    model: FittedModel | None = None,
    *,
    outcome_names: Sequence[str] = (),
    may_align: bool = False,
) -> dict[str, Dataset]:
    """Read the expression files, the views and the metadata, and return the selected samples by cohort name.

    Parameters
    ----------
    paths : sequence of Path
        The expression files.
    options : FileOptions
    column_names : sequence of str
        The metadata columns that the command will use.
    model : FittedModel, optional
        The model that the samples are for. Its genes help to determine the tables' orientation.
    outcome_names : sequence of str
        Those of `column_names` that are outcomes.
    may_align : bool
        Whether `model` may be aligned to the files. A single --platform table may then list the model's probes, and
        not those of the files. Otherwise, `model` predicts each sample independently of the others.
    """
    conditions = [Condition.from_text(text) for text in options.where or []]
    n_metadata_files = len(options.samples or [])
    if n_metadata_files not in (0, 1, len(paths)):
        raise InputError(
            f"--samples is given {n_metadata_files} times for {format_count(len(paths), 'expression file')}. Give one "
            "table for all files, or one for each file in the same order."
        )
    requested_columns = [*column_names, *(condition.column_name for condition in conditions)]
    cohorts = _read_files(paths, options, requested_columns, model, outcome_names=outcome_names, may_align=may_align)
    return filter_samples(cohorts, conditions)


class _ViewFile(NamedTuple):
    """A view other than the expression files."""

    name: str
    path: Path
    is_mudata: bool


def _read_files(
    paths: Sequence[Path],
    options: FileOptions,
    requested_columns: Sequence[str],
    model: FittedModel | None,
    *,
    outcome_names: Sequence[str],
    may_align: bool,
) -> dict[str, Dataset]:
    """Read all samples of each cohort. See `read_cohorts`."""
    metadata_paths = options.samples or []
    shared_metadata_path = metadata_paths[0] if len(metadata_paths) == 1 else None
    platforms = options.platform or []
    model_genes = {normalize_name(view.name): view.genes for view in model.views} if model else {}
    expression_paths, view_files = _find_view_files(paths, options.parse_views())
    layer_by_view = _parse_layers(options.layer or [], [view_file.name for view_file in view_files])
    if model is not None:
        unusable_keys = set(map(normalize_name, get_unusable_view_names(model.fit_record.diagnostics)))
        view_files = [file for file in view_files if normalize_name(file.name) not in unusable_keys]
        if not expression_paths and not view_files:
            raise InputError(f"The model uses none of the given views. It needs {format_items(model.view_names)}.")
    default_layer = layer_by_view.get(DEFAULT_VIEW_NAME)
    read_file = partial(
        read_dataset,
        known_genes=model.views[0].genes if model else (),
        requested_columns=requested_columns,
        outcome_names=outcome_names,
        has_independent_samples=model is not None and not may_align,
        known_levels=_get_training_levels(model) if model else None,
        genes_in=cast(Any, options.genes_in),
        layer=default_layer,
        candidate_platforms=platforms,
        # All files together must fit into the memory that one file may use.
        max_loaded_bytes=storage.MAX_LOADED_BYTES // (len(expression_paths) + len(view_files)),
    )

    is_only_file = not expression_paths and len(view_files) == 1
    views = []
    for name, path, is_mudata in view_files:
        dataset = read_file(
            path,
            shared_metadata_path,
            known_genes=model_genes.get(normalize_name(name), []),
            layer=layer_by_view.get(normalize_name(name), default_layer if is_mudata or is_only_file else None),
            view=name if is_mudata else None,
        )
        views.append(replace(dataset, views=[replace(dataset.views[0], name=name)]))
    if not expression_paths:
        (name,) = _derive_cohort_names([view_files[0].path])
        return {name: attach_views(views[0], views[1:])}

    datasets = []
    if len(expression_paths) > 1 and len(metadata_paths) <= 1:
        # If the first file is a whole cohort, this is its only read. An error that is not due to the absence of the
        # other files is raised again below.
        with suppress(InputError):
            dataset = read_file(expression_paths[0], shared_metadata_path)
            codes = {diagnostic.code for diagnostic in get_source(dataset).diagnostics}
            if dataset.n_samples > 1 and codes.isdisjoint(_PARTIAL_COHORT_CODES):
                datasets.append(dataset)

    if not datasets and len(metadata_paths) <= 1:
        try:
            if len(platforms) == 1 and not may_align:
                dataset = read_file(
                    expression_paths, shared_metadata_path, platform=platforms[0], candidate_platforms=()
                )
            else:
                dataset = read_file(expression_paths, shared_metadata_path)
        except MultiSampleFileError:
            # The files are not one sample each, so each is read as a cohort.
            if len(expression_paths) == 1:
                raise
        else:
            (name,) = _derive_cohort_names([_find_common_path(expression_paths)])
            return {name: attach_views(dataset, views)}

    for index in range(len(datasets), len(expression_paths)):
        metadata_path = metadata_paths[index] if len(metadata_paths) > 1 else shared_metadata_path
        datasets.append(read_file(expression_paths[index], metadata_path))
    for dataset in datasets:
        if dataset.n_samples == 1:
            raise InputError(
                f"{get_source(dataset).expression_path} has only one sample, so it is not a cohort. Give either one "
                "file per cohort, or one file per sample and at most one --samples table."
            )
    names = _derive_cohort_names(expression_paths)
    return attach_views_to_cohorts(dict(zip(names, datasets, strict=True)), views)


def _get_training_levels(model: FittedModel) -> dict[str, list[Any]]:
    """Return the levels of each categorical outcome, covariate and predictor of `model`."""
    levels = {outcome.name: list(getattr(outcome, "classes", [])) for outcome in model.outcomes}
    return levels | {variable.name: variable.levels for variable in (*model.covariates, *model.predictors)}


def _parse_layers(texts: Sequence[str], view_names: Sequence[str]) -> dict[str, str]:
    """Parse each [VIEW=]NAME of --layer into a mapping by normalized view name. The default view is the main file."""
    view_keys = {DEFAULT_VIEW_NAME, *map(normalize_name, view_names)}
    layer_by_view: dict[str, str] = {}
    for text in texts:
        view_name, separator, layer = text.partition("=")
        view_key = normalize_name(view_name)
        if not separator or view_key not in view_keys:
            view_key = DEFAULT_VIEW_NAME
            layer = text
        if view_key in layer_by_view:
            raise InputError(f"--layer is given twice for the view {view_key!r}. Name other views as VIEW=NAME.")
        layer_by_view[view_key] = layer.strip()
    return layer_by_view


def _find_view_files(
    paths: Sequence[Path], named_paths: Sequence[tuple[str, Path]]
) -> tuple[list[Path], list[_ViewFile]]:
    """Return the plain expression files, and the other views: the modalities of a MuData, and each --view."""
    expression_paths = []
    view_files = []
    for path in paths:
        modalities = list_mudata_views(path)
        view_files += [_ViewFile(name, path, is_mudata=True) for name in modalities]
        if not modalities:
            expression_paths.append(path)
    if view_files and len(paths) > 1:
        raise InputError("A MuData must be the only expression file. To identify cohorts within it, use --cohort.")
    view_files += [_ViewFile(name, path, is_mudata=bool(list_mudata_views(path))) for name, path in named_paths]

    view_names = [normalize_name(view_file.name) for view_file in view_files]
    if expression_paths:
        view_names.append(DEFAULT_VIEW_NAME)
    if duplicates := find_duplicates(view_names):
        raise InputError(
            f"More than one view is named {format_items(duplicates)}. The expression file is the view "
            f"{DEFAULT_VIEW_NAME!r}."
        )
    if not view_names:
        raise InputError("There is no input. Give an expression file, or views with --view NAME=FILE.")
    return expression_paths, view_files


def _find_common_path(paths: Sequence[Path]) -> Path:
    """Return the only path, or the innermost named directory that contains all `paths`, or else the first."""
    first, *others = map(_normalize_path, paths)
    candidates = (path for path in (first, *first.parents) if path.name)
    return next((path for path in candidates if all(other.is_relative_to(path) for other in others)), first)


def _normalize_path(path: Path) -> Path:
    """Make `path` absolute and free of "..". Unlike `Path.resolve`, this keeps the names of symbolic links."""
    return Path(os.path.normpath(path.absolute()))


def _derive_cohort_names(paths: Sequence[Path]) -> list[str]:
    """Name the cohorts after their files or, if those names are not unique, after the nearest directories that are."""
    absolute_paths = list(map(_normalize_path, paths))
    stems = [_COHORT_SUFFIX_PATTERN.sub("", derive_sample_name(path)) for path in absolute_paths]
    if len(paths) == 1 and stems[0].lower() in GENERIC_FILE_NAMES:
        return [absolute_paths[0].parent.name or stems[0]]
    candidates = [stems]
    for directories in zip(*(path.parents for path in absolute_paths), strict=False):
        candidates.append([directory.name for directory in directories])
    candidates.append([path.name for path in absolute_paths])
    for names in candidates:
        if all(names) and not find_duplicates(names):
            return names
    raise InputError(f"The files {format_items(paths)} cannot be distinguished by name. Give each file only once.")


def build_cohort_column(cohorts: Mapping[str, Dataset], column_name: str | None) -> MetadataColumn:
    """Return the cohort of each sample of the concatenated `cohorts`."""
    labels = [label for name in cohorts for label in _get_cohort_labels(cohorts, name, column_name)]
    return MetadataColumn(column_name or "cohort", labels, CLASSES)


def split_cohorts(cohorts: Mapping[str, Dataset], column_name: str | None) -> dict[str, Dataset]:
    """Split each dataset that has the column `column_name` into one dataset per value."""
    split: dict[str, Dataset] = {}
    for name, dataset in cohorts.items():
        column = MetadataColumn(column_name or "cohort", _get_cohort_labels(cohorts, name, column_name), CLASSES)
        rows_by_label = group_rows_by_cohort(column, dataset.get_sample_ids())
        if duplicates := split.keys() & rows_by_label.keys():
            raise InputError(
                f"The cohort {format_items(duplicates)} is in two files. Rename it in one, or merge the files."
            )
        for label, rows in rows_by_label.items():
            split[label] = dataset.take_rows(rows)
    return split


def _get_cohort_labels(cohorts: Mapping[str, Dataset], name: str, column_name: str | None) -> list[str | None]:
    """Return the values of the cohort column in `cohorts[name]`, or else that name for each sample."""
    dataset = cohorts[name]
    if column_name and is_column_applicable(cohorts, dataset, column_name):
        return parse_column(dataset, column_name)
    return [name] * dataset.n_samples
