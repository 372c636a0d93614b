"""The dataset, which combines views of the same samples with their metadata, and the joining of views by sample id."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray, IndexArray, get_namespace, is_device_array, to_host
from hostfactor._data.groups import merge_groups
from hostfactor._data.metadata import MetadataColumn, validate_length
from hostfactor._data.name_matching import find_duplicates, normalize_labels, normalize_name
from hostfactor._data.operator_device import get_free_device_bytes, upload_values
from hostfactor._data.sample_ids import match_samples
from hostfactor._data.storage import ReindexedArray
from hostfactor._data.values import DenseOrSparse, is_sparse, replace_stored_values
from hostfactor._data.view import DEFAULT_VIEW_NAME, View, get_presence_matrix
from hostfactor._diagnostics import Diagnostic
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._settings import Settings, get_view_value, uses_gibbs


@dataclass(frozen=True, eq=False, kw_only=True)
class DatasetSource:
    """The provenance of a dataset that was read from files.

    Attributes
    ----------
    expression_path : pathlib.Path or zipfile.Path
        The expression file, or the directory of several.
    metadata_path : pathlib.Path or zipfile.Path
        The sample metadata file, or the expression file if it contains the metadata.
    gene_annotations : DataFrame
        The other text columns of the expression file, indexed by gene id.
    column_errors : dict
        By column name, the reason why a metadata column cannot be used.
    diagnostics : list of Diagnostic
        The decisions of the reader.
    id_column : str or None
        The column of the sample metadata file that matched the samples.
    line_numbers : dict
        By metadata column and then by sample id, the line of the file that has the cell.
    known_levels : dict
        By metadata column, the levels that it had in the training data of a model.
    """

    expression_path: Any
    metadata_path: Any
    gene_annotations: pd.DataFrame = field(repr=False)
    column_errors: dict[str, str] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    id_column: str | None = None
    line_numbers: dict[str, dict[str, int]] = field(default_factory=dict, repr=False)
    known_levels: dict[str, list[Any]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Views of the same samples, the sample metadata, and the parsed columns that have a role in the analysis.

    Attributes
    ----------
    views : list of View
        The first view determines where a fit computes. The rows of the others are sent along with its chunks.
    metadata : DataFrame
        The unparsed sample metadata, with one row per sample. It has no columns if there is no such table.
    outcomes : list of MetadataColumn
    covariates : list of MetadataColumn
        Variables whose effects are removed from the genes.
    predictors : list of MetadataColumn
        Clinical variables that predict the outcomes together with the genes.
    annotations : list of MetadataColumn
        The remaining columns. They are searched for related samples and for confounders.
    groups : list or None
        Samples with the same label, such as those of one subject, are not independent.
    groups_are_complete : bool
        Whether the samples are declared to be independent if `groups` is None. Given groups are always complete.
    excluded_features : dict or None
        By view name, the mask of the unique genes that are copies of an outcome. None leaves the decision to the fit.
    cohorts : MetadataColumn or None
        Each cohort is preprocessed on its own scale.
    sample_weight : array or None
        Positive weights of the samples in the outcome models.
    source : DatasetSource or None
    """

    views: list[View]
    _: KW_ONLY
    metadata: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    outcomes: list[MetadataColumn] = field(default_factory=list)
    covariates: list[MetadataColumn] = field(default_factory=list)
    predictors: list[MetadataColumn] = field(default_factory=list)
    annotations: list[MetadataColumn] = field(default_factory=list)
    groups: list[Any] | None = None
    groups_are_complete: bool = False
    excluded_features: dict[str, BoolArray] | None = None
    cohorts: MetadataColumn | None = None
    sample_weight: FloatArray | None = None
    source: DatasetSource | None = None

    def __post_init__(self) -> None:
        if duplicates := find_duplicates([column.name for column in self.model_columns]):
            raise InputError(
                f"{format_items(duplicates)} is named more than once among outcomes, covariates and predictors."
            )
        if duplicates := find_duplicates([view.name for view in self.views]):
            raise InputError(f"More than one view is named {format_items(duplicates)}.")
        if self.predictors and not self.outcomes:
            names = format_items(column.name for column in self.predictors)
            raise InputError(f"Predictor {names} has no outcome to predict.")

        for column in self.model_columns + self.annotations:
            column.validate_length(self.n_samples)
        if self.cohorts is not None:
            self.cohorts.validate_length(self.n_samples)
        for view in self.views:
            validate_length(view.name, view.n_samples, self.n_samples)
        if self.groups is not None:
            validate_length("groups", len(self.groups), self.n_samples)

    @property
    def model_columns(self) -> list[MetadataColumn]:
        """The outcomes, covariates and predictors."""
        return self.outcomes + self.covariates + self.predictors

    @property
    def n_samples(self) -> int:
        return self.views[0].n_samples

    @property
    def is_in_memory(self) -> bool:
        return all(view.is_in_memory for view in self.views)

    def get_sample_ids(self, rows: IndexArray | None = None) -> list[str]:
        return self.views[0].get_sample_ids(rows)

    def assign_client(self, client: Any) -> Dataset:
        """Return a copy whose chunks are held by the workers of the Dask `client`."""
        return replace(self, views=[replace(view, client=client) for view in self.views])

    def to_contiguous(self) -> Dataset:
        """Apply `View.to_contiguous` to each view."""
        return replace(self, views=[view.to_contiguous() for view in self.views])

    def load_for_fit(self, settings: Settings) -> Dataset:
        """Put the views that are small enough in the memory order, the precision and the device that a fit uses."""
        views = []
        for view in self.views:
            # Rounding to float32 would create ties among ranks.
            is_ranked = get_view_value("likelihood", settings.likelihood, view.name) == "rank"
            loaded = view.to_contiguous(None if is_ranked else np.float32)
            views.append(replace(loaded, values=upload_values(loaded.values)) if settings.device == "cuda" else loaded)
        return replace(self, views=views)

    @property
    def is_on_device(self) -> bool:
        return any(is_device_array(view.values) for view in self.views)

    def select_views(self, names: Collection[str]) -> Dataset:
        """Keep only the views `names`. All samples remain, even if they have none of them."""
        return replace(self, views=[view for view in self.views if view.name in names])

    def take_rows(self, rows: IndexArray) -> Dataset:
        """Select the samples `rows`, in ascending order, without copying the values of the views."""
        has_metadata_rows = len(self.metadata) > 0
        return replace(
            self,
            views=[view.take_rows(rows) for view in self.views],
            metadata=self.metadata.iloc[rows].reset_index(drop=True) if has_metadata_rows else self.metadata,
            outcomes=[column.take_rows(rows) for column in self.outcomes],
            covariates=[column.take_rows(rows) for column in self.covariates],
            predictors=[column.take_rows(rows) for column in self.predictors],
            annotations=[column.take_rows(rows) for column in self.annotations],
            groups=None if self.groups is None else [self.groups[row] for row in rows],
            cohorts=None if self.cohorts is None else self.cohorts.take_rows(rows),
            sample_weight=None if self.sample_weight is None else self.sample_weight[rows],
        )

    def get_cohort_rows(self) -> dict[str, IndexArray]:
        """Return the rows of each cohort, or an empty dict if `cohorts` is None."""
        if self.cohorts is None:
            return {}
        return group_rows_by_cohort(self.cohorts, self.get_sample_ids())

    def get_covariate_values(self) -> dict[str, list[Any]]:
        """Return the columns that prediction needs besides the views: the covariates and the predictors."""
        return {column.name: column.values for column in self.covariates + self.predictors}

    def get_group_codes(self, original_rows: IndexArray | None = None) -> IndexArray | None:
        """Encode `groups` as integers from 0, or return None if no samples are grouped.

        A sample with a missing label forms its own group. `original_rows` has, for each sample, the first row with
        the same values; the group of such a duplicate is merged with that of its original.
        """
        rows = np.arange(self.n_samples)
        if original_rows is None:
            original_rows = rows
        duplicate_rows = np.flatnonzero(original_rows != rows)
        if self.groups is None and not duplicate_rows.size:
            return None

        codes = rows.copy()
        first_rows: dict[Any, int] = {}
        for row, label in enumerate(normalize_labels(self.groups or [])):
            if label is not None:
                codes[row] = first_rows.setdefault(label, row)
        return merge_groups(codes, np.column_stack([original_rows[duplicate_rows], duplicate_rows]).tolist())


def group_rows_by_cohort(cohorts: MetadataColumn, sample_ids: list[str]) -> dict[str, IndexArray]:
    """Return the rows of each cohort, in the order of first occurrence."""
    cohorts.validate_length(len(sample_ids))
    unassigned_ids = [sample_ids[row] for row in np.flatnonzero(~cohorts.observed_mask)]
    if unassigned_ids:
        raise InputError(f"{cohorts.name!r} is missing for sample {format_items(unassigned_ids)}.")
    labels = np.array(cohorts.values, object)
    return {name: np.flatnonzero(labels == name) for name in dict.fromkeys(cohorts.values)}


def validate_backend(dataset: Dataset, settings: Settings) -> None:
    """Raise, before any computation, if `settings` are incompatible with where the values of `dataset` are stored."""
    uses_cluster = settings.scheduler is not None or dataset.views[0].client is not None
    if uses_gibbs(settings) and (settings.device == "cuda" or not dataset.is_in_memory):
        raise InputError(
            "Gibbs sampling makes thousands of passes, so it needs the data in memory and on the CPU. "
            "Use inference 'vb' or 'online', or use fewer samples."
        )
    if uses_cluster and settings.inference == "online":
        raise InputError(
            "Inference 'online' processes minibatches sequentially, so it cannot use a cluster. Use inference 'vb'."
        )
    if uses_cluster and (settings.device == "cuda" or dataset.is_on_device):
        raise InputError("Cluster workers compute on their CPUs. Set either a scheduler or device 'cuda', not both.")
    if settings.device == "cuda":
        get_free_device_bytes()  # Raises if there is no usable GPU.


def join_views(views: Sequence[View], sample_ids: Sequence[str] = ()) -> list[View]:
    """Outer-join `views` on their sample ids, or by position unless all of them have ids.

    The joined samples are `sample_ids`, followed by the others in the order of first occurrence.
    """
    if any(view.sample_ids is None for view in views):
        joined = _join_views_by_position(views)
    else:
        joined_ids, rows_per_view = join_sample_ids({view.name: view.get_sample_ids() for view in views}, sample_ids)
        joined = [reindex_samples(view, rows, joined_ids) for view, rows in zip(views, rows_per_view, strict=True)]
    validate_sample_coverage(joined)
    return joined


def _join_views_by_position(views: Sequence[View]) -> list[View]:
    if len({view.n_samples for view in views}) > 1:
        sizes = ", ".join(f"{view.name!r} has {view.n_samples:,}" for view in views)
        raise InputError(
            f"The views have different numbers of samples ({sizes}), and not all have sample ids to join on. "
            "Pass DataFrames indexed by sample id, or a row of NaN for each sample that lacks a view."
        )
    id_lists = [view.get_sample_ids() for view in views if view.sample_ids is not None]
    if any(ids != id_lists[0] for ids in id_lists):
        raise InputError(
            "Some views have sample ids in different orders, and others have none. Give sample ids to all views."
        )
    rows = np.arange(views[0].n_samples)
    return [reindex_samples(view, rows, id_lists[0] if id_lists else None) for view in views]


def join_sample_ids(
    ids_by_view: Mapping[str, list[str]],
    sample_ids: Sequence[str] = (),
    aliases_by_view: Mapping[str, Mapping[str, str]] | None = None,
) -> tuple[list[str], list[IndexArray]]:
    """Compute the union of the views' sample ids, starting with `sample_ids`.

    `aliases_by_view` maps, for a view that has ids of its own, the ids of other views to those of the same samples.

    Returns
    -------
    joined_ids : list of str
    rows_per_view : list of array
        For each view, the row of each joined id in that view, or -1.
    """
    joined_ids = list(sample_ids)
    rows_per_view = []
    for name, view_ids in ids_by_view.items():
        if duplicates := find_duplicates(view_ids):
            raise InputError(
                f"View {name!r} has sample {format_items(duplicates)} more than once, so it cannot be joined."
            )
        aliases = (aliases_by_view or {}).get(name, {})
        expected_ids = [aliases.get(sample_id, sample_id) for sample_id in joined_ids]
        if not joined_ids:
            matched_rows = np.zeros(0, np.intp)
        elif view_ids == expected_ids:
            matched_rows = np.arange(len(view_ids))
        else:
            matched_rows = match_samples(expected_ids, view_ids)
        new_rows = np.setdiff1d(np.arange(len(view_ids)), matched_rows)
        used_ids = set(joined_ids)  # With aliases, two views may use one id for different samples.
        joined_ids += [f"{name}/{view_ids[row]}" if view_ids[row] in used_ids else view_ids[row] for row in new_rows]
        rows_per_view.append(np.append(matched_rows, new_rows))

    rows_per_view = [np.pad(rows, (0, len(joined_ids) - len(rows)), constant_values=-1) for rows in rows_per_view]
    if len(rows_per_view) > 1:
        _validate_view_overlap(ids_by_view, joined_ids, rows_per_view)
    return joined_ids, rows_per_view


def _validate_view_overlap(
    ids_by_view: Mapping[str, list[str]], joined_ids: list[str], rows_per_view: list[IndexArray]
) -> None:
    views_per_sample = np.sum([rows >= 0 for rows in rows_per_view], axis=0)
    for (name, view_ids), rows in zip(ids_by_view.items(), rows_per_view, strict=True):
        if views_per_sample[rows >= 0].max() == 1:
            other_ids = [joined_ids[index] for index in np.flatnonzero(rows < 0)]
            raise InputError(
                f"View {name!r} shares no sample id with the other views. It has {format_items(view_ids, 3)}, and "
                f"they have {format_items(other_ids, 3)}."
            )


def reindex_samples(view: View, source_rows: IndexArray, sample_ids: list[str] | None) -> View:
    """Reorder `view` lazily. `source_rows` has each sample's row in it, or -1. An all-NaN row is also absent."""
    # The index -1 selects the appended False.
    present_mask = np.append(_find_nonempty_rows(view), False)[source_rows]
    if not np.array_equal(source_rows, np.arange(view.n_samples)):
        view = replace(view, values=ReindexedArray(view.values, source_rows))
    return replace(view, sample_ids=sample_ids, measured_rows=None if present_mask.all() else present_mask)


def _find_nonempty_rows(view: View) -> BoolArray:
    return np.concatenate(list(replace(view, client=None).to_chunks(on_device=True).map(_flag_nonempty_rows)))


def _flag_nonempty_rows(chunk: DenseOrSparse) -> BoolArray:
    if is_sparse(chunk):
        n_columns = chunk.shape[1]
        return replace_stored_values(chunk, np.isnan(chunk.data)) @ np.ones(n_columns, np.float32) < n_columns
    xp = get_namespace(chunk)
    return ~to_host(xp.all(xp.isnan(chunk), axis=1))


def reorder_views(
    expected: Mapping[str, tuple[Sequence[str] | None, int]],
    views: Sequence[View],
    unusable_names: Collection[str] = (),
) -> list[View]:
    """Order and name `views` as a model has them, with an absent view in place of each that is not given.

    `expected` maps each of the model's view names to its genes and their number. A single table, which has the default
    view name, is matched to the model's first view if the model has no view of that name. The views
    `unusable_names`, which the fit left out, are ignored.
    """
    unusable_keys = set(map(normalize_name, unusable_names))
    views_by_key = {key: view for view in views if (key := normalize_name(view.name)) not in unusable_keys}
    expected_keys = [normalize_name(name) for name in expected]
    has_unmatched_default = DEFAULT_VIEW_NAME in views_by_key and DEFAULT_VIEW_NAME not in expected_keys
    if has_unmatched_default and expected_keys[0] not in views_by_key:
        views_by_key[expected_keys[0]] = views_by_key.pop(DEFAULT_VIEW_NAME)

    unknown_keys = views_by_key.keys() - set(expected_keys)
    absent_keys = set(expected_keys) - views_by_key.keys()
    if unknown_keys and absent_keys:
        unknown_names = format_items(views_by_key[key].name for key in sorted(unknown_keys))
        raise InputError(f"The model has no view {unknown_names}. Its views are {format_items(expected, 20)}.")

    reordered = []
    for key, (name, (genes, n_genes)) in zip(expected_keys, expected.items(), strict=True):
        if key in views_by_key:
            reordered.append(replace(views_by_key[key], name=name))
        else:
            reordered.append(_make_absent_view(name, genes, n_genes, template=views[0]))
    if not views_by_key:
        raise InputError(
            f"The model does not use the view {format_items(unusable_names)}. It needs {format_items(expected)}."
        )
    if unknown_keys:
        validate_sample_coverage(reordered)
    return reordered


def _make_absent_view(name: str, genes: Sequence[str] | None, n_genes: int, *, template: View) -> View:
    """Create a view that none of the samples of `template` has."""
    n_samples = template.n_samples
    return View(
        values=ReindexedArray(np.zeros((0, n_genes), np.float32), np.full(n_samples, -1)),
        genes=genes,
        sample_ids=None if template.sample_ids is None else template.get_sample_ids(),
        name=name,
        measured_rows=np.zeros(n_samples, bool),
    )


def validate_sample_coverage(views: Sequence[View]) -> None:
    """Raise if a sample is absent from all `views`."""
    empty_rows = np.flatnonzero(~get_presence_matrix(views).any(axis=1))
    if empty_rows.size:
        sample_ids = format_items(views[0].get_sample_ids(empty_rows))
        raise InputError(f"Sample {sample_ids} has no value in any view. Remove it.")
