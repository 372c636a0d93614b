"""The groups of samples that are not independent, such as repeated visits of a subject or technical replicates.

A model that is tested on a relative of a training sample only has to recognize the subject, so cross-validation keeps
related samples in one fold. This module reads groups from the format, and applies those that `cluster_search` finds.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hostfactor._arrays import IndexArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.groups import group_repeated_rows, merge_groups
from hostfactor._data.sample_ids import get_tcga_patient
from hostfactor._diagnostics import Diagnostic, make_info, make_warning
from hostfactor._errors import InputError
from hostfactor._formatting import format_count, format_items
from hostfactor._preprocessing.cluster_search import SUBJECT_WORDS, Clustering, ClusterKind

GROUPING_COLUMN_CODE = "grouping_column_detected"
REPLICATES_CODE = "replicates_detected"
AMBIGUOUS_CLUSTERS_CODE = "ambiguous_clusters"
SUBTYPES_CODE = "subtypes_detected"
SEARCH_SKIPPED_CODE = "replicate_search_skipped"

_SUBJECT_COLUMN_PATTERN = re.compile(rf"({SUBJECT_WORDS})[ ._-]?(id|no|number|code)?", re.IGNORECASE)


def detect_subject_column(names: Iterable[str], get_labels: Callable[[str], Sequence[Any]]) -> str | None:
    """Return the first of the columns `names` that is named like a subject id and has repeated values."""
    for name in names:
        if _SUBJECT_COLUMN_PATTERN.fullmatch(name):
            subjects = [label for label in get_labels(name) if label is not None]
            if 2 < len(set(subjects)) < len(subjects):
                return name
    return None


def detect_subject_ids(dataset: Dataset) -> list[Clustering]:
    """Find the subjects that the format declares: by the name of a column, or by TCGA barcodes as sample ids."""
    columns = {column.name: column.values for column in dataset.annotations + dataset.predictors}
    if name := detect_subject_column(columns, columns.__getitem__):
        return [Clustering(ClusterKind.SUBJECTS, group_repeated_rows(columns[name]), name)]
    if dataset.views[0].sample_ids is None:
        return []
    clusters = group_repeated_rows([get_tcga_patient(sample_id) or None for sample_id in dataset.get_sample_ids()])
    return [Clustering(ClusterKind.SUBJECTS, clusters, "TCGA patient barcode")] if clusters else []


def merge_duplicate_samples(
    dataset: Dataset, original_rows_by_view: Mapping[str, IndexArray]
) -> tuple[IndexArray, list[Diagnostic]]:
    """Find each sample's original row. A duplicate in any one view is enough for a model to recognize a sample."""
    rows = np.arange(dataset.n_samples)
    duplicate_pairs = []
    diagnostics = []
    for name, original_rows in original_rows_by_view.items():
        duplicate_rows = np.flatnonzero(original_rows != rows)
        if not duplicate_rows.size:
            continue
        duplicate_pairs += np.column_stack([original_rows[duplicate_rows], duplicate_rows]).tolist()
        location = f" in the view {name!r}" if len(dataset.views) > 1 else ""
        message = (
            f"Sample {format_items(dataset.get_sample_ids(duplicate_rows))} has the same values as an earlier "
            f"one{location}. Validation keeps such copies together."
        )
        diagnostics.append(make_info("duplicate_samples", message, view=name, count=len(duplicate_rows)))
    if not duplicate_pairs:
        return rows, diagnostics
    _, first_rows, codes = np.unique(merge_groups(rows, duplicate_pairs), return_index=True, return_inverse=True)
    return first_rows[codes], diagnostics


def apply_clusterings(
    dataset: Dataset, clusterings: Sequence[Clustering], known_groups: IndexArray | None
) -> tuple[IndexArray | None, list[Diagnostic]]:
    """Merge `known_groups` with the clusters that are subjects, and return None if all samples are independent.

    An ambiguous clustering gives a warning and no groups. The predictor is nearly the same under both readings, so
    only a computation of held-out accuracy has to stop, by `raise_if_groups_are_ambiguous`.
    """
    groups = np.arange(dataset.n_samples) if known_groups is None else known_groups
    diagnostics = []
    unnamed_clusters = []
    for clustering in clusterings:
        name = clustering.column_name
        if clustering.kind is ClusterKind.AMBIGUOUS:
            message = (
                f"{_describe_clusters(dataset, clustering)} If a cluster is one subject or one batch, accuracy must "
                f"be measured on other clusters: give --group {name or 'COLUMN'} (groups= in Python). If the samples "
                "are from different subjects, as in a subtype, give --no-group (groups=np.arange(n_samples))."
            )
            diagnostics.append(make_warning(AMBIGUOUS_CLUSTERS_CODE, message, n_clusters=len(clustering.clusters)))
        elif clustering.kind is ClusterKind.SUBTYPES:
            message = (
                f"{_describe_clusters(dataset, clustering)} They are read as subtypes. If a cluster is one subject or "
                f"one batch, give --group {name or 'COLUMN'} (groups= in Python)."
            )
            diagnostics.append(make_info(SUBTYPES_CODE, message, n_clusters=len(clustering.clusters)))
        elif name is None:
            unnamed_clusters += clustering.clusters
        else:
            groups = merge_groups(groups, clustering.clusters)
            message = f"Samples with the same {name!r} are alike, so they stay together in validation."
            diagnostics.append(make_info(GROUPING_COLUMN_CODE, message, column=name))

    merged_groups = merge_groups(groups, unnamed_clusters)
    diagnostics += _report_merged_groups(dataset, groups, merged_groups)
    has_related_samples = merged_groups.max() + 1 < len(merged_groups)
    return (merged_groups if has_related_samples else None), diagnostics


def raise_if_groups_are_ambiguous(diagnostics: Sequence[Diagnostic]) -> None:
    """Raise an `InputError` if `apply_clusterings` could not tell subjects from subtypes."""
    for diagnostic in diagnostics:
        if diagnostic.code == AMBIGUOUS_CLUSTERS_CODE:
            raise InputError(diagnostic.message)


def _describe_clusters(dataset: Dataset, clustering: Clustering) -> str:
    clusters = clustering.clusters
    example_ids = format_items(dataset.get_sample_ids(np.array(clusters[0])), 3)
    source = "" if clustering.column_name is None else f", one per value of {clustering.column_name!r}"
    return (
        f"{sum(map(len, clusters)):,} samples form {format_count(len(clusters), 'cluster')} of similar samples{source} "
        f"(one has {example_ids}), and the outcome is predictable only from samples of the same cluster."
    )


def _report_merged_groups(dataset: Dataset, groups: IndexArray, merged_groups: IndexArray) -> list[Diagnostic]:
    merged_rows = np.flatnonzero(np.bincount(merged_groups)[merged_groups] > np.bincount(groups)[groups])
    if not merged_rows.size:
        return []
    example_ids = dataset.get_sample_ids(np.flatnonzero(merged_groups == merged_groups[merged_rows[0]]))
    n_groups = len(np.unique(merged_groups[merged_rows]))
    message = (
        f"{len(merged_rows):,} samples look like replicates or repeats of one subject, such as "
        f"{format_items(example_ids)}. They stay together in validation, as {format_count(n_groups, 'group')}."
    )
    return [make_info(REPLICATES_CODE, message, n_samples=len(merged_rows), n_groups=n_groups)]
