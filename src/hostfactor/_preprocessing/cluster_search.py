"""The search for related samples in the values, where neither the user nor the format gives the subjects.

Clusters of similar samples are proposed by a metadata column, by a part of the sample ids, or by the values alone. A
subtype is such a cluster too, so `_ClusterSearch._interpret_clusters` decides what they are.
"""

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.groups import group_repeated_rows, merge_groups, sum_by_group
from hostfactor._data.metadata import MetadataColumn
from hostfactor._outcomes import Outcome
from hostfactor._preprocessing.similarity import (
    compute_design_correlations,
    compute_held_out_r2,
    compute_marker_similarity,
    compute_partial_correlations,
    compute_precision,
    find_nearest_neighbors,
    find_partition,
)

# Clusters of at most this size are too small to be subtypes.
MAX_REPLICATE_COUNT = 4
# Classifications of a disease seldom have more subtypes.
MAX_SUBTYPE_COUNT = 6
# Subjects seldom have more samples than this.
MAX_VISIT_COUNT = 15
# The lower quartile of the genes' absolute z-scores between two clusters is 0.32 if no gene differs, and 0.6 if almost
# half of them do.
MAX_SUBTYPE_Z_SCORE = 0.6
# Margins in sds of similarity. In cohorts without known repeats, the median sample stays below the first, and 1% of
# the samples are in a cluster with the second.
CLEAR_MARGIN = 3.5
ISOLATED_MARGIN = 7.0
# Marker genes reach this median margin in unrelated samples.
MIN_MARKER_MARGIN = 2.0
# Genes can be found that separate fewer clusters than this by a clear margin, whether or not they are subjects.
MIN_CLEAR_MARKER_CLUSTERS = 20
# The level of the tests that clusters share their nearest neighbors, or their outcome. A search makes many tests.
CLUSTER_P_VALUE = 0.001
# Clusters leak an outcome if ridge regression retains less than this fraction of its R² when each is held out together.
MAX_RETAINED_R2 = 1 / 3
# A column proposes clusters if this fraction of samples, above chance, have the value of their nearest neighbor.
MIN_NEIGHBOR_AGREEMENT = 0.25
# A cluster that contains more than this fraction of a class is that class, and not a subject.
MAX_CLASS_FRACTION = 2 / 3

SUBJECT_WORDS = "subject|patient|donor|individual|participant|person|volunteer|animal|mouse"
# Other ids, such as that of a single cell's specimen. These names are less specific, so the values must confirm them.
_SPECIMEN_COLUMN_PATTERN = re.compile(
    r"(sample|specimen|library)[ ._-]?(id|name)?|orig[._]ident|u?subjid|p?id", re.IGNORECASE
)
# A numbered subject, as a value of a column or a part of a sample id. The values must confirm these too.
_SUBJECT_LABEL_PATTERN = re.compile(rf"({SUBJECT_WORDS}|subj|pat|pt|p)[ ._-]?\d+", re.IGNORECASE)
# A sample id consists of fields, or of words that end in a number, as "P01T2" does.
_ID_PART_PATTERNS = (re.compile(r"[^ ._:/-]+"), re.compile(r"\D*\d+"))

type Clusters = list[list[int]]


class ClusterKind(Enum):
    """The interpretation of clusters of similar samples."""

    SUBJECTS = auto()
    SUBTYPES = auto()
    AMBIGUOUS = auto()


class Clustering(NamedTuple):
    """Clusters of similar samples, with the decision and its evidence."""

    kind: ClusterKind
    clusters: Clusters  # The rows of each cluster that has several samples.
    column_name: str | None = None  # The metadata column that defines the clusters, if one does.


class ComparedSamples(NamedTuple):
    """The data in which related samples are searched for."""

    rows: IndexArray
    values: FloatArray  # len(rows) x P, standardized.
    sds: FloatArray  # Per feature, before standardization.
    design: FloatArray  # The cohort indicators, or else a constant, and the covariates. `values` lack their effects.


class _Target(NamedTuple):
    """One outcome, in those of the compared samples that have a label."""

    rows: IndexArray  # Among the compared samples.
    residuals: FloatArray  # len(rows) x T, without the effects of the design.
    precision: FloatArray


def detect_related_samples(
    dataset: Dataset, outcomes: Sequence[Outcome], compared: ComparedSamples
) -> list[Clustering]:
    """Find the clusterings that matter to the validation of a dataset without declared groups.

    Unless all samples are `compared`, only the metadata and the sample ids propose clusters.
    """
    search = _ClusterSearch(dataset, outcomes, compared)
    search.add_labeled_clusters()
    if len(compared.rows) == dataset.n_samples and not search.has_subjects():
        search.add_unlabeled_clusters()
    if search.has_subjects():  # Any other cluster consists of several subjects.
        return [clustering for clustering in search.clusterings if clustering.kind is ClusterKind.SUBJECTS]
    return search.clusterings


class _ClusterSearch:
    """The sources of clusters, which share one similarity matrix, and the clusterings that they have added so far.

    Clusters that are faint, or that may be subtypes, count only if they leak an outcome. Otherwise both readings give
    one result.
    """

    def __init__(self, dataset: Dataset, outcomes: Sequence[Outcome], compared: ComparedSamples) -> None:
        self.clusterings: list[Clustering] = []
        self._dataset = dataset
        self._rows = compared.rows
        self._values = compared.values
        # Weakly varying genes are mostly noise, so they get less weight.
        weights = np.minimum(compared.sds / np.median(compared.sds), 2).astype(np.float32)
        weighted_halves = [compared.values[:, start::2] * weights[start::2] for start in (0, 1)]
        self._half_grams = [half @ half.T for half in weighted_halves]
        self._design = compared.design.astype(np.float32)
        self._fixed_kernel = self._design @ self._design.T
        self._precision = compute_precision(np.add(*self._half_grams), self._fixed_kernel)
        self._similarity = compute_partial_correlations(self._precision) - compute_design_correlations(self._design)
        self._neighbors = find_nearest_neighbors(self._similarity)

        pairs = list(zip(outcomes, dataset.outcomes, strict=True))
        self._targets = [self._make_target(outcome, column, compared.design) for outcome, column in pairs]
        self._class_labels = [
            [None if value is None else outcome.get_stratification_label(value) for value in column.values]
            for outcome, column in pairs
        ]
        self._class_sizes = [Counter(labels) for labels in self._class_labels]

    def add_labeled_clusters(self) -> None:
        """Add the column or part of the sample ids that best predicts nearest neighbors, preferring one of subjects."""
        candidates = []
        for name, labels in iter_labelings(self._dataset):
            clusters = group_repeated_rows(labels)
            agreement = _compute_neighbor_agreement(self._encode_clusters(clusters), self._neighbors)
            if agreement <= MIN_NEIGHBOR_AGREEMENT or any(map(self._contains_class, clusters)):
                continue
            kind = self._interpret_clusters(clusters, sum(label is not None for label in labels), name)
            if kind is ClusterKind.SUBJECTS or self._leaks_outcome(clusters):
                is_id = bool(_SPECIMEN_COLUMN_PATTERN.fullmatch(name or "")) or all(
                    _SUBJECT_LABEL_PATTERN.fullmatch(str(labels[cluster[0]])) for cluster in clusters
                )
                clustering = Clustering(ClusterKind.SUBJECTS if is_id else kind, clusters, name)
                candidates.append(((clustering.kind is ClusterKind.SUBJECTS, agreement), clustering))
        if candidates:
            self.clusterings.append(max(candidates, key=lambda candidate: candidate[0])[1])

    def add_unlabeled_clusters(self) -> None:
        """Add the certain replicates, and then a partition that is clear, or else one that leaks an outcome."""
        partition = find_partition(self._similarity)
        isolated_clusters = partition.list_clusters(ISOLATED_MARGIN)
        clear_clusters = partition.list_clusters(CLEAR_MARGIN)
        if 2 * len(isolated_clusters) > len(clear_clusters):
            isolated_clusters = clear_clusters  # Most of them are certainly repeats, so the others probably are.
        self._add_clusters([rows for rows in isolated_clusters if len(rows) <= MAX_REPLICATE_COUNT], is_clear=True)

        partitions = [partition]
        # The search by markers takes longest, and clusters cannot leak an outcome that their fragments do not share.
        if partition.median_margin <= CLEAR_MARGIN and self._list_concordant_targets(partition.list_clusters()):
            halves = [np.ascontiguousarray(self._values[:, start::2]) for start in (0, 1)]
            marker_similarity = compute_marker_similarity(halves, self._half_grams, self._design)
            if (marker_partition := find_partition(marker_similarity)).median_margin > MIN_MARKER_MARGIN:
                partitions.append(marker_partition)
        for candidate in sorted(partitions, key=lambda candidate: candidate.median_margin <= CLEAR_MARGIN):
            clusters = candidate.list_clusters()
            may_be_chance = candidate is not partition and len(clusters) < MIN_CLEAR_MARKER_CLUSTERS
            if self._add_clusters(clusters, is_clear=candidate.median_margin > CLEAR_MARGIN and not may_be_chance):
                return
        self._add_clusters(isolated_clusters, is_clear=True)

    def has_subjects(self) -> bool:
        """Return whether most samples are in a group."""
        codes = self._encode_subjects()
        return bool(np.median(np.bincount(codes)[codes]) > 1)

    def _add_clusters(self, clusters: Clusters, *, is_clear: bool) -> bool:
        """Add `clusters` if they are clear subjects or leak an outcome, and return whether they are either."""
        if not clusters:
            return False
        kind = self._interpret_clusters(clusters, len(self._rows))
        are_faint_subjects = kind is ClusterKind.SUBJECTS and not is_clear
        # A faint cluster that is a large part of a small class would always seem to leak it.
        max_fraction = 1 - MAX_CLASS_FRACTION if are_faint_subjects else MAX_CLASS_FRACTION
        clusters = [rows for rows in clusters if not self._contains_class(rows, max_fraction)]
        are_clear_subjects = kind is ClusterKind.SUBJECTS and is_clear
        if not clusters or not (are_clear_subjects or self._leaks_outcome(clusters)):
            return False
        if are_faint_subjects:
            clusters = self._join_nearest_neighbors(clusters)
        # One diagnostic is enough for clusters that are not grouped.
        if kind is ClusterKind.SUBJECTS or all(item.kind is ClusterKind.SUBJECTS for item in self.clusterings):
            self.clusterings.append(Clustering(kind, clusters))
        return True

    def _join_nearest_neighbors(self, clusters: Clusters) -> Clusters:
        """Join the samples of faint `clusters`, which often split a subject, to their nearest neighbors.

        A chain of neighbors that would absorb a class, or half of the samples, is not joined.
        """
        codes = self._encode_clusters(clusters)
        is_clustered = np.bincount(codes)[codes] > 1
        rows = np.flatnonzero(is_clustered | is_clustered[self._neighbors])
        pairs = np.column_stack([rows, self._neighbors[rows]]).tolist()
        joined_clusters = group_repeated_rows(merge_groups(codes, pairs).tolist())
        is_too_coarse = any(2 * len(rows) > len(codes) or self._contains_class(rows) for rows in joined_clusters)
        return clusters if is_too_coarse else joined_clusters

    def _interpret_clusters(self, clusters: Clusters, n_samples: int, column_name: str | None = None) -> ClusterKind:
        """Decide what `clusters` are, which may cover only some of the `n_samples`.

        Subjects have fewer samples than there are subjects. A few large clusters are subtypes if they have a column,
        which is then tested as a confounder, or if many genes do not distinguish them. Subjects differ in nearly all.
        """
        # The median is over samples, so that neither fragments nor a few merged clusters change it.
        typical_size = statistics.median_low([len(cluster) for cluster in clusters for _ in cluster])
        typical_count = round(n_samples / typical_size)
        if typical_size <= min(MAX_REPLICATE_COUNT, typical_count) or typical_size < typical_count:
            return ClusterKind.SUBJECTS
        if typical_size <= MAX_VISIT_COUNT or typical_count > MAX_SUBTYPE_COUNT:
            return ClusterKind.AMBIGUOUS
        is_subtypes = column_name is not None or self._compute_quartile_z_score(clusters) < MAX_SUBTYPE_Z_SCORE
        return ClusterKind.SUBTYPES if is_subtypes else ClusterKind.AMBIGUOUS

    def _compute_quartile_z_score(self, clusters: Clusters) -> float:
        """Compute the lower quartile, over genes and pairs of clusters, of the absolute two-sample z-score."""
        codes = self._encode_clusters(clusters)
        largest_clusters = sorted(group_repeated_rows(codes.tolist()), key=len)[-MAX_SUBTYPE_COUNT:]
        means = [self._values[rows].mean(axis=0) for rows in largest_clusters]
        variances = [self._values[rows].var(axis=0, ddof=1) / len(rows) + 1e-12 for rows in largest_clusters]
        z_scores = [
            np.abs(means[first] - means[second]) / np.sqrt(variances[first] + variances[second])
            for first, second in combinations(range(len(means)), 2)
        ]
        return float(np.quantile(z_scores, 1 / 4)) if z_scores else 0.0

    def _encode_subjects(self) -> IndexArray:
        subjects = [item for item in self.clusterings if item.kind is ClusterKind.SUBJECTS]
        clusters = [cluster for item in subjects for cluster in item.clusters]
        return merge_groups(np.arange(self._dataset.n_samples), clusters)[self._rows]

    def _encode_clusters(self, clusters: Clusters) -> IndexArray:
        """Return a code for each of the compared samples, which is equal within each of the disjoint `clusters`."""
        codes = np.arange(self._dataset.n_samples)
        for rows in clusters:
            codes[rows] = rows[0]
        return codes[self._rows]

    def _contains_class(self, rows: Sequence[int], fraction: float = MAX_CLASS_FRACTION) -> bool:
        """Return whether `rows` contain over `fraction` of a class. One group cannot be both trained on and tested."""
        for labels, class_sizes in zip(self._class_labels, self._class_sizes, strict=True):
            for label, count in Counter(labels[row] for row in rows).items():
                if label is not None and count > fraction * class_sizes[label]:
                    return True
        return False

    def _make_target(self, outcome: Outcome, column: MetadataColumn, design: FloatArray) -> _Target:
        rows = np.flatnonzero(column.observed_mask[self._rows])
        targets = outcome.encode_targets(column)[self._rows[rows]].astype(float)
        residuals = targets - design[rows] @ np.linalg.lstsq(design[rows], targets)[0]
        if len(rows) in (0, len(self._rows)):
            return _Target(rows, residuals, self._precision)
        cells = np.ix_(rows, rows)
        return _Target(rows, residuals, compute_precision(np.add(*self._half_grams)[cells], self._fixed_kernel[cells]))

    def _leaks_outcome(self, clusters: Clusters) -> bool:
        """Return whether an outcome is alike within `clusters`, and is predictable mostly from the same cluster."""
        for target in self._list_concordant_targets(clusters):
            labeled_clusters = group_repeated_rows(self._encode_clusters(clusters)[target.rows].tolist())
            ungrouped_r2 = compute_held_out_r2(target.precision, [], target.residuals)
            grouped_r2 = compute_held_out_r2(target.precision, labeled_clusters, target.residuals)
            if max(grouped_r2, 0) < MAX_RETAINED_R2 * ungrouped_r2:
                return True
        return False

    def _list_concordant_targets(self, clusters: Clusters) -> list[_Target]:
        cluster_codes = self._encode_clusters(clusters)
        subject_codes = self._encode_subjects()
        return [
            target
            for target in self._targets
            if _is_concordant(target.residuals, cluster_codes[target.rows], subject_codes[target.rows])
        ]


def _is_concordant(targets: FloatArray, cluster_codes: IndexArray, subject_codes: IndexArray) -> bool:
    """Test by one-way ANOVA whether a column of `targets` is alike within the clusters.

    Each known subject counts once, or a few replicates would confirm any clusters that contain them. The most
    extreme cluster is trimmed, since the F distribution does not hold for a rare class.
    """
    from scipy.special import betainc

    _, rows = np.unique(subject_codes, return_index=True)
    _, codes, sizes = np.unique(cluster_codes[rows], return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(rows):
        return False
    centered = targets[rows] - targets[rows].mean(axis=0)
    cluster_squares = sum_by_group(centered, codes) ** 2 / sizes[:, None]
    within_squares = np.sum(centered**2, axis=0) - cluster_squares.sum(axis=0)
    between_squares = np.sort(cluster_squares, axis=0)[:-1].sum(axis=0)
    unexplained_fractions = (within_squares + 1e-9) / (within_squares + between_squares + 1e-9)
    p_values = betainc((len(rows) - len(sizes)) / 2, (len(sizes) - 1) / 2, unexplained_fractions.clip(0, 1))
    return bool(len(p_values) * p_values.min() < CLUSTER_P_VALUE)


def iter_labelings(dataset: Dataset) -> Iterator[tuple[str | None, Sequence[Any]]]:
    """Yield the name and values of each metadata column, and then each part of the sample ids, which has no name.

    Labels that are all equal or all distinct propose no clusters, and are omitted.
    """
    labelings: list[tuple[str | None, Sequence[Any]]] = [
        (column.name, column.values) for column in dataset.annotations + dataset.predictors
    ]
    if dataset.views[0].sample_ids is not None:
        sample_ids = list(map(str, dataset.get_sample_ids()))
        for pattern in _ID_PART_PATTERNS:
            labelings += [(None, labels) for labels in zip(*map(pattern.findall, sample_ids), strict=False)]
    for name, labels in labelings:
        distinct_labels = set(labels)
        if len(distinct_labels) > 1 and len(distinct_labels - {None}) < len(labels) - labels.count(None):
            yield name, labels


def _compute_neighbor_agreement(codes: IndexArray, neighbors: IndexArray) -> float:
    """Compute the fraction, above chance, of samples with the code of their neighbor, or 0 if it is not significant."""
    from scipy.special import gammainc

    n_peers = np.bincount(codes)[codes] - 1
    n_matches = np.sum(codes[neighbors] == codes)
    expected_matches = n_peers.sum() / (len(codes) - 1)
    # Nearest neighbors are often mutual, so the Poisson test counts pairs of matches.
    if not n_matches or gammainc(n_matches / 2, expected_matches / 2) > CLUSTER_P_VALUE:
        return 0.0
    return float((n_matches - expected_matches) / np.count_nonzero(n_peers))
