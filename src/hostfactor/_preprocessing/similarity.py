"""Similarities between samples, the clusters that they form, and closed-form held-out ridge regression.

Throughout, `values` is a standardized N x P matrix, and a similarity is an N x N matrix with a unit diagonal.
`fixed_kernel` is the Gram matrix of the fixed effects that were removed from the values, or 1 for their mean alone.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.groups import sum_by_group
from hostfactor._data.values import select_largest

# The ridge penalty of the partial correlations and the held-out regression, relative to a unit diagonal.
RIDGE_PENALTY = 0.2
# The partial correlations within a large cluster are small, so the search by markers starts from a higher penalty.
MARKER_PENALTY = 2.0
# Coarser clusters, such as the sexes, would mask the subjects within them.
MAX_CLUSTER_FRACTION = 1 / 2
# The lower bound of the sd of unrelated samples' similarities, which is about that of 3,000 independent genes.
MIN_SIMILARITY_SD = 0.02
# The number of marker genes per half of the genes, and the number of times that they are selected from clusters.
N_MARKERS = 200
N_MARKER_ROUNDS = 2


class Partition(NamedTuple):
    """Clusters of samples, of which some may be single samples."""

    codes: IndexArray
    # Per sample, its mean similarity to its cluster minus that to the next nearest, in sds. It is 0 if it is alone.
    margins: FloatArray

    @property
    def median_margin(self) -> float:
        return float(np.median(self.margins))

    def list_clusters(self, min_margin: float = -np.inf) -> list[list[int]]:
        """List the rows of each cluster of several samples whose mean margin exceeds `min_margin`."""
        sizes = np.bincount(self.codes)
        is_listed = (sizes > 1) & (np.bincount(self.codes, self.margins) / sizes > min_margin)
        return [np.flatnonzero(self.codes == code).tolist() for code in np.flatnonzero(is_listed)]


def compute_cosine_similarity(values: FloatArray) -> FloatArray:
    return normalize_gram(values @ values.T)


def normalize_gram(gram: FloatArray) -> FloatArray:
    """Scale a copy of `gram` to a unit diagonal."""
    inverse_norms = 1 / np.sqrt(np.maximum(gram.diagonal(), 1e-12))
    similarity = gram * inverse_norms
    similarity *= inverse_norms[:, None]
    return similarity


def compute_precision(
    gram: FloatArray, fixed_kernel: FloatArray | float = 1.0, penalty: float = RIDGE_PENALTY
) -> FloatArray:
    """Invert the kernel of ridge regression on the normalized `gram` and the fixed effects."""
    return _invert_kernel(normalize_gram(gram) + fixed_kernel, penalty)


def compute_partial_correlations(precision: FloatArray) -> FloatArray:
    """Compute the correlation of each two samples given all others, from the result of `compute_precision`.

    It is the weight with which ridge regression copies the outcome of one sample to the other. Unlike a plain
    correlation, it is low for unrelated samples that share a disease or a batch with many others.
    """
    correlations = -normalize_gram(precision)
    np.fill_diagonal(correlations, 1)
    return correlations


def compute_design_correlations(design: FloatArray, penalty: float = RIDGE_PENALTY) -> FloatArray | float:
    """Compute the partial correlations of unrelated samples that are due to `design` alone, with a zero diagonal.

    They are as high as those of replicates within a batch of a few samples. Those of a constant are all equal, so they
    change no cluster, and count as 0.
    """
    if design.shape[1] == 1:
        return 0.0
    design = design.astype(float)
    residual_gram = np.eye(len(design)) - design @ np.linalg.pinv(design)
    precision = compute_precision(residual_gram.astype(np.float32), (design @ design.T).astype(np.float32), penalty)
    correlations = compute_partial_correlations(precision)
    np.fill_diagonal(correlations, 0)
    return correlations


def find_nearest_neighbors(similarity: FloatArray) -> IndexArray:
    off_diagonal = similarity.copy()
    np.fill_diagonal(off_diagonal, -np.inf)
    return off_diagonal.argmax(axis=1)


def find_partition(similarity: FloatArray) -> Partition:
    """Cluster the samples with `find_cluster_codes`, and compute their margins."""
    codes = find_cluster_codes(similarity)
    rows = np.arange(len(codes))
    sizes = np.bincount(codes)
    if len(sizes) == len(codes):
        return Partition(codes, np.zeros(len(codes)))
    fisher_z = np.arctanh(np.clip(similarity, -0.99, 0.99))
    np.fill_diagonal(fisher_z, 0)
    sums = sum_by_group(fisher_z, codes)
    inner_similarity = sums[codes, rows] / np.maximum(sizes[codes] - 1, 1)
    sums[codes, rows] = -np.inf
    outer_similarity = (sums / sizes[:, None]).max(axis=0)
    sd = max(fisher_z[codes[:, None] != codes].std(), MIN_SIMILARITY_SD)
    return Partition(codes, np.where(sizes[codes] > 1, inner_similarity - outer_similarity, 0) / sd)


def find_cluster_codes(similarity: FloatArray) -> IndexArray:
    """Select the disjoint subtrees of the average-linkage tree that have the highest total score.

    A subtree scores its size times the excess of the distance at which it joins its parent over the mean distance
    within it. As in HDBSCAN, each branch is cut at its own height, so that clusters may differ in size and tightness.
    """
    from scipy.cluster.hierarchy import linkage  # Only a fit with outcomes or annotations needs these imports.
    from scipy.spatial.distance import squareform

    n_samples = len(similarity)
    merges = linkage(np.maximum(1 - squareform(similarity, checks=False), 0), "average")
    children = merges[:, :2].astype(int).tolist()
    sizes = [1] * n_samples
    distance_sums = [0.0] * n_samples
    best_scores = [0.0] * n_samples
    is_selected = np.arange(2 * n_samples - 1) < n_samples
    for (left, right), distance in zip(children, merges[:, 2].tolist(), strict=True):
        for child in (left, right):
            size = sizes[child]
            if 1 < size <= MAX_CLUSTER_FRACTION * n_samples:
                score = size * distance - 2 * distance_sums[child] / (size - 1)
                is_selected[child] = score > best_scores[child]
                best_scores[child] = max(score, best_scores[child])
        sizes.append(sizes[left] + sizes[right])
        distance_sums.append(distance_sums[left] + distance_sums[right] + sizes[left] * sizes[right] * distance)
        best_scores.append(best_scores[left] + best_scores[right])

    # Each node inherits the highest selected node above it.
    roots = np.where(is_selected, np.arange(len(is_selected)), -1).tolist()
    for node, (left, right) in reversed(list(enumerate(children, n_samples))):
        if roots[node] >= 0:
            roots[left] = roots[right] = roots[node]
    return np.unique(roots[:n_samples], return_inverse=True)[1]


def compute_marker_similarity(
    halves: Sequence[FloatArray], half_grams: Sequence[FloatArray], design: FloatArray
) -> FloatArray:
    """Compute the similarity in the genes that agree best within clusters, as eQTL genes do within a subject.

    The markers of each of two `halves` of the genes are selected with the clusters of the other (cross-fitting), so
    that chance agreement cannot reinforce itself. This unites the fragments of a subject that has many samples.
    """
    fixed_kernel = design @ design.T
    design_correlations = compute_design_correlations(design, MARKER_PENALTY)
    similarities = [
        compute_partial_correlations(compute_precision(gram, fixed_kernel, MARKER_PENALTY)) - design_correlations
        for gram in half_grams
    ]
    for _ in range(N_MARKER_ROUNDS):
        similarities = [
            compute_cosine_similarity(_select_markers(values, find_cluster_codes(other_similarity)))
            for values, other_similarity in zip(halves, reversed(similarities), strict=True)
        ]
    return (similarities[0] + similarities[1]) / 2


def _select_markers(values: FloatArray, codes: IndexArray) -> FloatArray:
    """Select the genes that vary least within the clusters `codes`, and whiten them by their regularized scatter."""
    from scipy.linalg import solve_triangular

    n_samples = len(values)
    sizes = np.bincount(codes).astype(np.float32)
    if len(sizes) == n_samples:
        return values
    means = sum_by_group(values, codes) / sizes[:, None]
    between_squares = sizes @ means**2
    # Winsorizing leaves some genes nearly constant, and the variance that they lack counts as noise.
    noise_variances = (n_samples - between_squares).clip(0) / (n_samples - len(sizes))
    marker_indices = select_largest(between_squares, N_MARKERS)
    markers = values.take(marker_indices, axis=1)
    residuals = markers - means.take(marker_indices, axis=1)[codes]

    # Co-expressed genes share one gene's weight.
    redundancies = np.square(np.square(markers.T @ markers / n_samples)).sum(axis=1)
    weights = 1 / np.sqrt(np.maximum(redundancies, 1) * (noise_variances[marker_indices] + 0.03))
    residuals *= weights
    scatter = residuals.T @ residuals
    scatter[np.diag_indices_from(scatter)] += 2 * scatter.diagonal().mean() + 1e-3
    return solve_triangular(np.linalg.cholesky(scatter), (markers * weights).T, lower=True, check_finite=False).T


def compute_held_out_residuals(
    similarity: FloatArray, penalty: float, held_out_groups: Sequence[Any], targets: FloatArray
) -> FloatArray:
    """Compute the cross-validated residuals of kernel ridge regression with an intercept, in closed form.

    Each list of rows in `held_out_groups` is held out together, and every other row is held out alone.
    """
    return _solve_held_out_residuals(_invert_kernel(similarity.astype(float) + 1, penalty), held_out_groups, targets)


def compute_held_out_r2(precision: FloatArray, held_out_groups: Sequence[Any], targets: FloatArray) -> float:
    """Compute the R² of `compute_held_out_residuals` for centered `targets`, from the result of `compute_precision`."""
    residuals = _solve_held_out_residuals(precision, held_out_groups, targets)
    return float(1 - np.sum(residuals**2) / np.sum(targets**2))


def _invert_kernel(kernel: FloatArray, penalty: float) -> FloatArray:
    """Invert `kernel` plus `penalty` times the identity. `kernel` is overwritten."""
    from scipy.linalg import inv

    kernel[np.diag_indices_from(kernel)] += penalty
    return inv(kernel, overwrite_a=True, assume_a="pos", check_finite=False)


def _solve_held_out_residuals(precision: FloatArray, held_out_groups: Sequence[Any], targets: FloatArray) -> FloatArray:
    dual_coefficients = precision @ targets.astype(precision.dtype)
    residuals = dual_coefficients / precision.diagonal()[:, None]
    for size in set(map(len, held_out_groups)):
        rows = np.array([group for group in held_out_groups if len(group) == size])
        residuals[rows] = np.linalg.solve(precision[rows[:, :, None], rows[:, None, :]], dual_coefficients[rows])
    return residuals
