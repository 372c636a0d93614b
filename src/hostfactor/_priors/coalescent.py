"""Kingman's coalescent over the factors: the tree, its Metropolis-Hastings moves, and the consensus of its draws.

The factors' scores diffuse down the tree. A tree is stored as its leaves from left to right and the heights of the
K − 1 gaps between adjacent leaves. Two leaves merge at the height t of the highest gap between them, and the
correlation of their scores is MAX_CORRELATION · exp(−decay · t).
"""

from collections import Counter
from dataclasses import dataclass
from functools import reduce
from itertools import combinations

import numba
import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._compilation import compile_kernel, compile_subroutine

# The fraction of a factor's variance that diffuses down the tree. The rest is independent of the other factors.
MAX_CORRELATION = 0.9
# At this height, in units of 1 / decay, the correlation is 0 to rounding error.
INDEPENDENT_HEIGHT = 40.0

Clade = frozenset[int]


@dataclass(frozen=True)
class CoalescentTree:
    """A binary tree whose leaves are the factors."""

    leaves: IndexArray  # the factors, from left to right
    gaps: FloatArray  # K − 1 heights
    decay: float

    def compute_correlation(self) -> FloatArray:
        """Compute the K x K correlation matrix of the scores."""
        gap_correlations = MAX_CORRELATION * np.exp(-self.decay * self.gaps)
        return _compute_leaf_correlations(self.leaves, gap_correlations)

    def add_leaf(self, rng: np.random.Generator) -> CoalescentTree:
        """Return a tree with one more factor, which has the last index and is attached as the prior specifies."""
        leaves, gaps = _attach_leaf(self.leaves, self.gaps, len(self.leaves), rng)
        return CoalescentTree(leaves, gaps, self.decay)

    def pad_leaves(self, n_leaves: int) -> CoalescentTree:
        """Return a tree with further factors, up to a total of `n_leaves`, that are independent of all others."""
        added_leaves = np.arange(len(self.leaves), n_leaves)
        added_gaps = self.gaps.max(initial=0) + added_leaves * INDEPENDENT_HEIGHT / self.decay
        return CoalescentTree(np.append(self.leaves, added_leaves), np.append(self.gaps, added_gaps), self.decay)

    def remove_leaf(self, factor: int) -> CoalescentTree:
        """Return a tree without `factor`, in which the indices of the later factors are decremented."""
        leaves, gaps = _detach_leaf(self.leaves, self.gaps, self.leaves.tolist().index(factor))
        return CoalescentTree(leaves - (leaves > factor), gaps, self.decay)

    def relabel_leaves(self, order: IndexArray) -> CoalescentTree:
        """Return the same tree, in which the factor `order[i]` has the index i."""
        return CoalescentTree(np.argsort(order)[self.leaves], self.gaps, self.decay)


def draw_tree(
    tree: CoalescentTree,
    scores: FloatArray,
    log_decay_prior: tuple[float, float],
    n_proposals: int,
    rng: np.random.Generator,
) -> tuple[CoalescentTree, FloatArray]:
    """Update `tree` given the scores. `log_decay_prior` is a mean and a standard deviation.

    Returns the tree, and a sign by which to multiply each factor, because a tree's correlations are all positive.
    """
    prior_mean, prior_sd = log_decay_prior
    signs: FloatArray = np.ones(len(tree.leaves))
    if len(signs) < 2:
        return CoalescentTree(tree.leaves, tree.gaps, rng.lognormal(prior_mean, prior_sd)), signs
    gram_root = np.ascontiguousarray(np.transpose(np.linalg.qr(scores, mode="r")))
    leaves, gaps, decay, signs = _run_metropolis(
        tree.leaves.copy(),
        tree.gaps.copy(),
        tree.decay,
        signs,
        gram_root,
        len(scores),
        prior_mean,
        prior_sd,
        n_proposals,
        rng,
    )
    return CoalescentTree(leaves, gaps, decay), signs


def build_consensus_tree(
    trees: list[CoalescentTree], reported_factors: IndexArray, is_stable: BoolArray
) -> tuple[FloatArray, FloatArray]:
    """Build the majority-rule consensus of `trees` over the `reported_factors`.

    Only the reported factors for which `is_stable` holds count toward a clade. The others move between clades from
    draw to draw, and are joined at the root.

    Returns
    -------
    linkage
        A SciPy linkage matrix. A height is 1 − the correlation of the scores. Where more than two clades meet, they
        are joined one by one at the same height.
    support
        Per row, the fraction of `trees` that have the clade. It is NaN for all but the last row of a multifurcation.
    """
    n_reported = len(reported_factors)
    if n_reported < 2:
        return np.zeros((0, 4)), np.zeros(0)
    reported_index = np.full(len(trees[0].leaves), -1)
    reported_index[reported_factors[is_stable]] = np.flatnonzero(is_stable)

    clade_counts = Counter[Clade]()
    for tree in trees:
        tree_clades = set()
        for gap in range(len(tree.gaps)):
            start, stop = find_clade(tree.gaps, gap)
            tree_clades.add(Clade(reported_index[tree.leaves[start:stop]].tolist()) - {-1})
        clade_counts.update(tree_clades)
    support = {
        clade: count / len(trees)
        for clade, count in clade_counts.items()
        if 1 < len(clade) < is_stable.sum() and count > len(trees) / 2
    }
    support[Clade(range(n_reported))] = 1.0

    mean_correlation = reduce(np.add, (tree.compute_correlation() for tree in trees)) / len(trees)
    return _build_linkage(support, 1 - mean_correlation[np.ix_(reported_factors, reported_factors)])


def _build_linkage(support: dict[Clade, float], distance: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Build the linkage matrix of majority clades. Any two occur together in a draw, so they are nested or disjoint."""
    n_leaves = len(distance)
    roots = [Clade([factor]) for factor in range(n_leaves)]
    heights = dict.fromkeys(roots, 0.0)
    node_ids = {leaf: min(leaf) for leaf in roots}
    children = {}
    for clade in sorted(support, key=lambda clade: (len(clade), min(clade))):
        subclades = sorted((root for root in roots if root <= clade), key=min)
        children[clade] = subclades
        roots = [root for root in roots if root not in subclades] + [clade]
        pairs = combinations(subclades, 2)
        distances = np.concatenate([distance[np.ix_(list(first), list(second))].ravel() for first, second in pairs])
        heights[clade] = max(distances.mean(), max(heights[subclade] for subclade in subclades))

    linkage = []
    row_support = []
    for clade in sorted(children, key=lambda clade: heights[clade]):
        merged, *remaining = children[clade]
        for subclade in remaining:
            linkage.append((node_ids[merged], node_ids[subclade], heights[clade], len(merged | subclade)))
            row_support.append(np.nan)
            merged |= subclade
            node_ids[merged] = n_leaves + len(linkage) - 1
        row_support[-1] = support[clade]
    return np.array(linkage, float), np.array(row_support)


@compile_kernel(nogil=True)
def _compute_leaf_correlations(leaves: IndexArray, gap_correlations: FloatArray) -> FloatArray:
    correlations = np.ones((len(leaves), len(leaves)))
    for first in range(len(leaves)):
        correlation = 1.0
        for second in range(first + 1, len(leaves)):
            correlation = min(correlation, gap_correlations[second - 1])
            correlations[leaves[first], leaves[second]] = correlation
            correlations[leaves[second], leaves[first]] = correlation
    return correlations


@compile_kernel(nogil=True)
def find_clade(gaps: FloatArray, gap: int) -> tuple[int, int]:
    """Return the start and stop of the slice of leaves whose common ancestor is at `gap`."""
    start = gap
    stop = gap + 2
    while start > 0 and gaps[start - 1] < gaps[gap]:
        start -= 1
    while stop <= len(gaps) and gaps[stop - 1] < gaps[gap]:
        stop += 1
    return start, stop


@compile_kernel(fastmath=True, nogil=True, error_model="numpy")
def compute_log_densities(
    leaves: IndexArray, gaps: FloatArray, decay: float, signs: FloatArray, gram_root: FloatArray, n_samples: int
) -> tuple[float, float]:
    """Compute the log likelihood of scores S with SᵀS = gram_root gram_rootᵀ, and the log prior of the gaps.

    Merging clades from the lowest gap upward gives independent contrasts (Felsenstein 1973), so the cost is O(K²)
    instead of O(K³). Each clade stores, at its leftmost leaf, an estimate of its ancestor's scores and the variance of
    that estimate.
    """
    n_leaves, n_columns = gram_root.shape
    means = np.empty((n_leaves, n_columns))
    variances = np.ones(n_leaves)
    for position, leaf in enumerate(leaves):
        for column in range(n_columns):
            means[position, column] = signs[leaf] * gram_root[leaf, column]

    opposite_end = np.arange(n_leaves)  # for a position at one end of a clade, the position at its other end
    deviance = 0.0
    log_prior = 0.0
    for n_merged, gap in enumerate(_argsort_gaps(gaps)):
        left_start = opposite_end[gap]
        right_start = gap + 1
        right_end = opposite_end[gap + 1]
        opposite_end[left_start] = right_end
        opposite_end[right_end] = left_start
        shared_variance = MAX_CORRELATION * np.exp(-decay * gaps[gap])
        left_variance = variances[left_start] - shared_variance
        contrast_variance = left_variance + variances[right_start] - shared_variance
        square_sum = 0.0
        for column in range(n_columns):
            contrast = means[right_start, column] - means[left_start, column]
            square_sum += contrast * contrast
            means[left_start, column] += left_variance / contrast_variance * contrast
        variances[left_start] = shared_variance + left_variance * (1 - left_variance / contrast_variance)
        deviance += n_samples * np.log(contrast_variance) + square_sum / contrast_variance
        log_prior -= (n_leaves - 1 - n_merged) * gaps[gap]

    deviance += n_samples * np.log(variances[0])
    for column in range(n_columns):
        deviance += means[0, column] ** 2 / variances[0]
    return -deviance / 2, log_prior


@compile_subroutine()
def _argsort_gaps(gaps: FloatArray) -> IndexArray:
    """Sort by insertion, which is as fast as `np.argsort` at this size and much faster to compile."""
    order = np.arange(len(gaps))
    for gap in range(len(gaps)):
        position = gap
        while position > 0 and gaps[order[position - 1]] > gaps[gap]:
            order[position] = order[position - 1]
            position -= 1
        order[position] = gap
    return order


@compile_kernel(nogil=True)
def _attach_leaf(
    leaves: IndexArray, gaps: FloatArray, leaf: int, rng: np.random.Generator
) -> tuple[IndexArray, FloatArray]:
    """Attach `leaf` as the prior specifies: its lineage coalesces with each of the others at rate 1."""
    if not len(leaves):
        return np.full(1, leaf), gaps
    height = 0.0
    n_lineages = len(leaves)
    remaining_hazard = rng.standard_exponential()
    for gap in _argsort_gaps(gaps):
        interval_hazard = n_lineages * (gaps[gap] - height)
        if remaining_hazard < interval_hazard:
            break
        remaining_hazard -= interval_hazard
        height = gaps[gap]
        n_lineages -= 1
    height += remaining_hazard / n_lineages

    # Find the slice of leaves that descend from a random lineage at that height.
    lineage = int(rng.random() * n_lineages)
    start = 0
    stop = 0
    for _ in range(lineage + 1):
        start = stop
        stop += 1
        while stop < len(leaves) and gaps[stop - 1] <= height:
            stop += 1
    if rng.random() < 0.5:
        leaf_position = start
        gap_position = start
    else:
        leaf_position = stop
        gap_position = stop - 1

    new_leaves = np.full(len(leaves) + 1, leaf)
    new_gaps = np.full(len(leaves), height)
    for index in range(len(leaves)):
        new_leaves[index + (index >= leaf_position)] = leaves[index]
    for index in range(len(gaps)):
        new_gaps[index + (index >= gap_position)] = gaps[index]
    return new_leaves, new_gaps


@compile_kernel(nogil=True)
def _detach_leaf(leaves: IndexArray, gaps: FloatArray, position: int) -> tuple[IndexArray, FloatArray]:
    """Remove the leaf at `position`, and the lower of its two adjacent gaps."""
    is_left_gap_removed = position == len(gaps) or (position > 0 and gaps[position - 1] < gaps[position])
    gap_position = position - 1 if is_left_gap_removed else position
    new_leaves = leaves[1:].copy()
    new_gaps = gaps[1:].copy()
    for index in range(position):
        new_leaves[index] = leaves[index]
    for index in range(gap_position):
        new_gaps[index] = gaps[index]
    return new_leaves, new_gaps


@numba.njit(inline="always")
def _reverse_slice(values: np.ndarray, start: int, stop: int) -> None:
    for offset in range((stop - start) // 2):
        displaced = values[start + offset]
        values[start + offset] = values[stop - 1 - offset]
        values[stop - 1 - offset] = displaced


@compile_kernel(nogil=True, error_model="numpy")
def _run_metropolis(
    leaves: IndexArray,
    gaps: FloatArray,
    decay: float,
    signs: FloatArray,
    gram_root: FloatArray,
    n_samples: int,
    log_decay_mean: float,
    log_decay_sd: float,
    n_proposals: int,
    rng: np.random.Generator,
) -> tuple[IndexArray, FloatArray, float, FloatArray]:
    """Run Metropolis-Hastings moves of four types, and return the new leaves, gaps, decay and signs."""
    log_likelihood, log_prior = compute_log_densities(leaves, gaps, decay, signs, gram_root, n_samples)
    for _ in range(n_proposals):
        # Mirroring a clade leaves the tree unchanged, but changes which topologies a change of height can reach.
        start, stop = find_clade(gaps, int(rng.random() * len(gaps)))
        _reverse_slice(leaves, start, stop)
        _reverse_slice(gaps, start, stop - 1)

        new_leaves = leaves
        new_gaps = gaps.copy()
        new_decay = decay
        new_signs = signs.copy()
        move_selector = rng.random()
        gap = int(rng.random() * len(gaps))
        step = rng.standard_normal()
        log_ratio = 0.0
        is_regraft = 0.4 <= move_selector < 0.6
        if move_selector < 0.4:  # Rescale one height.
            log_ratio = step * (0.2 if move_selector < 0.2 else 1.0)
            new_gaps[gap] *= np.exp(log_ratio)
        elif is_regraft:  # Prune and regraft one leaf, with a random sign.
            position = int(rng.random() * len(leaves))
            new_leaves, new_gaps = _detach_leaf(leaves, gaps, position)
            new_leaves, new_gaps = _attach_leaf(new_leaves, new_gaps, leaves[position], rng)
            new_signs[leaves[position]] *= 1.0 if step > 0 else -1.0
        elif move_selector < 0.8:  # Flip the signs of one clade.
            start, stop = find_clade(gaps, gap)
            for leaf in leaves[start:stop]:
                new_signs[leaf] = -signs[leaf]
        else:  # Rescale the decay rate and, half of the time, all heights inversely.
            step /= 2
            offset = np.log(decay) - log_decay_mean
            new_decay = decay * np.exp(step)
            log_ratio = (offset**2 - (offset + step) ** 2) / (2 * log_decay_sd**2)
            if move_selector < 0.9:
                log_ratio -= len(gaps) * step
                for index in range(len(gaps)):
                    new_gaps[index] *= np.exp(-step)

        new_log_likelihood, new_log_prior = compute_log_densities(
            new_leaves, new_gaps, new_decay, new_signs, gram_root, n_samples
        )
        # A regraft is proposed from the prior, which therefore cancels.
        log_prior_ratio = 0.0 if is_regraft else new_log_prior - log_prior
        log_ratio += new_log_likelihood - log_likelihood + log_prior_ratio
        if log_ratio > -rng.standard_exponential():
            leaves = new_leaves
            gaps = new_gaps
            decay = new_decay
            signs = new_signs
            log_likelihood = new_log_likelihood
            log_prior = new_log_prior
    return leaves, gaps, decay, signs
