"""Integer codes for samples that have a label in common, such as a subject, a level or a fold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray


def encode_groups(labels: Any) -> IndexArray:
    """Encode `labels` as integers from 0, in sorted order."""
    return np.unique(labels, return_inverse=True)[1]


def group_repeated_rows(labels: Sequence[Any]) -> list[list[int]]:
    """List the rows of each label, other than None, that occurs more than once."""
    rows_by_label: dict[Any, list[int]] = {}
    for row, label in enumerate(labels):
        rows_by_label.setdefault(label, []).append(row)
    return [rows for label, rows in rows_by_label.items() if label is not None and len(rows) > 1]


def sum_by_group(values: FloatArray, codes: IndexArray) -> FloatArray:
    """Sum the rows of `values` that have the same code. The result has one row per code."""
    from scipy.sparse import csc_array  # Slow to import, and prediction does not need it.

    n_rows = len(codes)
    indicator = csc_array((np.ones(n_rows, np.float32), codes, np.arange(n_rows + 1)))
    return indicator @ values


def merge_groups(groups: IndexArray, clusters: Sequence[Sequence[int]]) -> IndexArray:
    """Merge the groups that a cluster of rows connects, and return the codes of the connected components."""
    # Union-find on the few groups that the clusters touch is much faster than building a sparse graph.
    parents = np.arange(groups.max() + 1)
    for cluster in clusters:
        members = groups[list(cluster)]
        roots = _find_roots(parents, members)
        parents[np.append(roots, members)] = roots.min()
    return encode_groups(_find_roots(parents, groups))


def _find_roots(parents: IndexArray, nodes: IndexArray) -> IndexArray:
    while np.any(parents[nodes] != nodes):
        nodes = parents[nodes]
    return nodes


def compute_intraclass_correlation(values: FloatArray, groups: IndexArray) -> float:
    """Compute the fraction of the variance of `values` that lies between groups, or 1 if it is not identifiable."""
    group_sizes = np.bincount(groups)
    within_dof = len(values) - np.count_nonzero(group_sizes)
    total_variance = np.var(values)
    if not within_dof or total_variance < 1e-12:
        return 1.0
    group_means = np.bincount(groups, values) / np.maximum(group_sizes, 1)
    residuals = values - group_means[groups]
    return max(1 - float(residuals @ residuals / within_dof / total_variance), 0.0)


def assign_folds(strata: FloatArray, groups: IndexArray | None, n_folds: int, rng: np.random.Generator) -> IndexArray:
    """Assign each sample to a fold by stratified group k-fold splitting.

    scikit-learn's `StratifiedGroupKFold` is not used. It rejects a small study in which every stratum has fewer samples
    than folds, and takes 25 times as long: 1.1 s for 10,000 samples, and a fit assigns folds twice.

    Parameters
    ----------
    strata : array of shape (N, T)
        Samples with equal rows belong to one stratum. Values may be infinite.
    groups : array of shape (N,), or None
        Codes from 0. The samples of a group are assigned to the same fold.
    """
    stratum_codes = _encode_strata(strata)
    if groups is not None:
        return _assign_groups_to_folds(stratum_codes, groups, n_folds, rng)[groups]
    n_samples = len(stratum_codes)
    order = np.lexsort((rng.random(n_samples), stratum_codes))
    folds = np.empty(n_samples, np.intp)
    folds[order] = np.arange(n_samples) % n_folds
    return folds


def _encode_strata(strata: FloatArray) -> IndexArray:
    """Encode the distinct rows of `strata` in lexicographic order."""
    # Sorting whole rows is slow, so duplicates are first removed by a random projection.
    projection = np.arctan(strata) @ np.random.default_rng(0).random(strata.shape[1])
    _, first_rows, inverse = np.unique(projection, return_index=True, return_inverse=True)
    _, codes = np.unique(strata[first_rows], axis=0, return_inverse=True)
    return codes.ravel()[inverse]


def _assign_groups_to_folds(
    stratum_codes: IndexArray, groups: IndexArray, n_folds: int, rng: np.random.Generator
) -> IndexArray:
    """Assign groups greedily, the largest first, each to the fold that has the least of its strata."""
    counts = np.zeros((groups.max() + 1, stratum_codes.max() + 1))
    np.add.at(counts, (groups, stratum_codes), 1)
    group_fractions = counts / counts.sum(axis=0)
    group_sizes = counts.sum(axis=1)
    # The jitter lets the seed reorder groups of similar size.
    order = np.argsort(-group_sizes * rng.uniform(0.8, 1.2, len(group_sizes)))

    fold_fractions = np.zeros((n_folds, counts.shape[1]))
    fold_sizes = np.zeros(n_folds)
    group_folds = np.empty(len(counts), np.intp)
    for group in order:
        overlap = (fold_fractions @ group_fractions[group]).round(12)
        fold = np.lexsort((fold_sizes, overlap))[0]
        group_folds[group] = fold
        fold_fractions[fold] += group_fractions[group]
        fold_sizes[fold] += group_sizes[group]
    return group_folds
