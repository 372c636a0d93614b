"""The evidence that a cohort gives for each network of an atlas and for each gene set.

Both tests are competitive: they compare a network's genes with the cohort's other genes, in its whitened principal
subspace. There the features have the identity covariance matrix, so that following a dominant factor, such as a batch,
is no evidence for a network. Neither test adapts a network to the cohort first.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._model.atlas import GENE_SET_KIND, Atlas, NetworkLabel
from hostfactor._model.blood_atlas import CELL_TYPE_KIND

# The tissue test measures how much of this many leading components an atlas's cell types explain. That is up to 5% in
# tumors and nasal brushings, which contain leukocytes, and at least 9% in whole blood.
N_TISSUE_COMPONENTS = 10
MIN_CELL_TYPE_R2 = 0.08

# The log Bayes factor that a network needs. Among a thousand networks that the data lack, none reaches it by chance.
MIN_NETWORK_EVIDENCE = 10.0
# With thousands of genes, generic co-expression passes that test. So the variance of a network's scores must also be
# this multiple of that of a network with permuted genes, which is a reliability of 0.8.
MIN_VARIANCE_RATIO = 5.0
# That ratio falls as components are added. Beyond this many, the required signal stays constant, so that a large cohort
# supports no fewer networks than a small one.
MAX_COUNTED_COMPONENTS = 40
# This ridge penalty on the correlation matrix of the networks keeps it invertible when few genes match.
NETWORK_RIDGE = 1e-4

# A set's leading eigenvalue must exceed the Marchenko-Pastur edge by this many Tracy-Widom scale units.
MIN_TRACY_WIDOM_DEVIATE = 4.0
# For a small set that scale is tiny, while two co-regulated genes meet by chance. This is the minimum excess, in genes.
MIN_EXCESS_GENES = 0.75
# A factor takes a set's name, so the set and the genes with this cosine to the factor must share this fraction of the
# smaller group. Otherwise the few platelet genes in a set for cell adhesion would name the platelets' factor.
MIN_ALIGNED_COSINE = 0.6
MIN_SET_OVERLAP = 0.3
# The number of iterations of Tyler's estimator, which makes the features' directions isotropic.
N_TYLER_ITERATIONS = 3
# Two guides with this cosine in the whitened subspace describe the same factor.
MIN_DUPLICATE_COSINE = 0.8


class Guides(NamedTuple):
    """The networks and gene sets that the data support, each in order of decreasing evidence."""

    loadings: FloatArray  # K x P prior means, up to a positive scale per row.
    labels: list[NetworkLabel]

    @classmethod
    def from_zeros(cls, n_features: int) -> Guides:
        return cls(np.zeros((0, n_features), np.float32), [])

    @property
    def is_gene_set(self) -> BoolArray:
        return np.array([label.kind == GENE_SET_KIND for label in self.labels], bool)

    def select(self, indices: IndexArray) -> Guides:
        return Guides(self.loadings[indices], [self.labels[index] for index in indices])


def is_same_tissue(atlas: Atlas, components: FloatArray, gene_means: FloatArray) -> bool:
    """Test whether a cohort is of the atlas's tissue, by its genes' mean levels or else by its R x P `components`.

    Every tissue supports some networks of blood, such as the cell cycle, but their loadings and names were not learned
    for it. The levels cannot decide for centered values, nor the components for a few samples of mononuclear cells.
    """
    if atlas.gene_statistics is not None and atlas.gene_statistics.is_same_tissue(gene_means):
        return True
    is_matched = atlas.loadings.any(axis=0)
    is_cell_type = np.array([label.kind == CELL_TYPE_KIND for label in atlas.labels])
    cell_types = _whiten_rows(_square_with_sign(atlas.loadings[is_cell_type].compress(is_matched, axis=1)))
    basis = _whiten_rows(components[:N_TISSUE_COMPONENTS].compress(is_matched, axis=1))
    chance_r2 = len(cell_types) / is_matched.sum()
    r2 = np.sum((basis @ cell_types.T) ** 2) / max(len(basis), 1)
    return bool(r2 >= chance_r2 + MIN_CELL_TYPE_R2 * (1 - chance_r2))


def select_networks(atlas: Atlas, components: FloatArray) -> Guides:
    """Select the networks that the R x P principal `components` support, by backward elimination.

    Each component is regressed on all remaining networks, across the genes. A network's test is the F test of its R
    coefficients, so it needs evidence that no other network accounts for. The regressors are the signed squares of the
    loadings, so that the evidence comes from a network's leading genes.
    """
    is_matched = atlas.loadings.any(axis=0)
    n_genes = int(is_matched.sum())
    regressors = _square_with_sign(atlas.loadings.compress(is_matched, axis=1))
    regressors -= regressors.mean(axis=1, keepdims=True)
    regressors /= np.linalg.norm(regressors, axis=1, keepdims=True) + np.float32(1e-30)
    basis = _whiten_rows(components[: n_genes // 2].compress(is_matched, axis=1))
    gram = (regressors @ regressors.T).astype(float) + NETWORK_RIDGE * np.eye(len(regressors))
    projections = regressors @ basis.T

    rank = len(basis)
    min_ratio = 1 + (MIN_VARIANCE_RATIO - 1) * MAX_COUNTED_COMPONENTS / max(rank, MAX_COUNTED_COMPONENTS)
    networks = np.arange(len(regressors))
    inverse_gram = np.linalg.inv(gram)
    while networks.size and rank:
        coefficients = inverse_gram @ projections[networks]
        partial_r2 = (np.sum(coefficients**2, axis=1) / inverse_gram.diagonal()).clip(1e-12, 1 - 1e-6)
        variance_ratio = partial_r2 / (1 - partial_r2) * (n_genes - rank - 1) / rank
        weakest = variance_ratio.argmin()
        evidence = _compute_log_bayes_factor(variance_ratio[weakest], rank, n_genes)
        if variance_ratio[weakest] >= min_ratio and evidence >= MIN_NETWORK_EVIDENCE:
            return Guides(atlas.loadings, atlas.labels).select(networks[np.argsort(-variance_ratio, kind="stable")])
        # The Schur complement is the inverse Gram matrix of the remaining networks.
        inverse_gram -= np.outer(inverse_gram[weakest], inverse_gram[weakest]) / inverse_gram[weakest, weakest]
        is_remaining = np.arange(len(networks)) != weakest
        inverse_gram = inverse_gram[np.ix_(is_remaining, is_remaining)]
        networks = networks[is_remaining]
    return Guides.from_zeros(len(is_matched))


def add_gene_sets(networks: Guides, gene_sets: Mapping[str, IndexArray], components: FloatArray) -> Guides:
    """Put the gene sets that the R x P principal `components` support before the atlas `networks`.

    A set's mean loadings are the leading eigenvector of its members' directions, so that members may have either sign.
    Of the sets that describe one factor, only the best supported enters. If an atlas network describes that factor too,
    the network keeps its loadings and its id, and takes the set's name.
    """
    basis = _whiten_rows(components)
    if not len(basis):
        return networks
    directions = _compute_isotropic_directions(basis)
    candidates = []
    for name, members in gene_sets.items():
        excess = _compute_excess_eigenvalue(directions[members], len(directions))
        if excess > 0:
            candidates.append((-excess, name))

    labels = list(networks.labels)
    network_axes = _normalize_rows(_square_with_sign(networks.loadings) @ directions)
    set_axes = np.zeros((0, len(basis)))
    set_loadings = []
    set_labels = []
    for _, name in sorted(candidates):
        members = gene_sets[name]
        member_vectors, _, axes = np.linalg.svd(directions[members], full_matrices=False)
        is_duplicate = np.abs(set_axes @ axes[0]).max(initial=0) >= MIN_DUPLICATE_COSINE
        if is_duplicate or _compute_overlap(directions @ axes[0], members) < MIN_SET_OVERLAP:
            continue
        set_axes = np.vstack([set_axes, axes[0]])
        network_cosines = np.abs(network_axes @ axes[0])
        if network_cosines.max(initial=0) >= MIN_DUPLICATE_COSINE:
            network = network_cosines.argmax()
            if labels[network] is networks.labels[network]:
                labels[network] = NetworkLabel(id=labels[network].id, name=name, kind=labels[network].kind)
            continue
        member_loadings = member_vectors[:, 0] / np.abs(member_vectors[:, 0]).max()
        loadings = np.zeros(len(directions), np.float32)
        loadings[members] = member_loadings if member_loadings.sum() >= 0 else -member_loadings
        set_loadings.append(loadings)
        set_labels.append(NetworkLabel(id=name, name=name, kind=GENE_SET_KIND))
    return Guides(np.vstack([*set_loadings, networks.loadings]), set_labels + labels)


def compute_marker_cosines(first: FloatArray, second: FloatArray) -> FloatArray:
    """Compute the cosines between the rows of two matrices of loadings, with the weight on their leading genes."""
    return _normalize_rows(_square_with_sign(first)) @ _normalize_rows(_square_with_sign(second)).T


def _compute_log_bayes_factor(variance_ratio: float, rank: int, n_genes: int) -> float:
    """Compute the log Bayes factor of a regression with this F statistic, under the empirical Bayes g-prior."""
    g = max(variance_ratio - 1, 0)
    unexplained = 1 / (1 + variance_ratio * rank / (n_genes - rank - 1))
    return float((n_genes - rank - 1) * np.log1p(g) - (n_genes - 1) * np.log1p(g * unexplained)) / 2


def _compute_excess_eigenvalue(directions: FloatArray, n_features: int) -> float:
    """Compute by how much the leading eigenvalue of M x R unit vectors exceeds the threshold for a random set.

    A random set is drawn without replacement from `n_features` isotropic directions, so the threshold's distance from
    the mean eigenvalue has the finite population correction. Without it, no large set of a small assay could pass.
    """
    n_members, rank = directions.shape
    gram = directions @ directions.T if n_members < rank else directions.T @ directions
    root_sum = np.sqrt(n_members) + np.sqrt(rank)
    edge = root_sum**2 / rank
    tracy_widom_scale = root_sum * (n_members**-0.5 + rank**-0.5) ** (1 / 3) / rank
    margin = max(MIN_TRACY_WIDOM_DEVIATE * tracy_widom_scale, MIN_EXCESS_GENES)
    mean_eigenvalue = n_members / rank
    correction = np.sqrt(1 - (n_members - 1) / n_features)
    threshold = mean_eigenvalue + correction * (edge + margin - mean_eigenvalue)
    return float(np.linalg.eigvalsh(gram)[-1] - threshold)


def _compute_overlap(cosines: FloatArray, members: IndexArray) -> float:
    """Compute the overlap coefficient of a set's `members` and the features that are aligned with its axis."""
    is_aligned = np.abs(cosines) >= MIN_ALIGNED_COSINE
    return int(is_aligned[members].sum()) / max(min(len(members), int(is_aligned.sum())), 1)


def _compute_isotropic_directions(basis: FloatArray) -> FloatArray:
    """Compute a unit vector per feature, P x R, so that no single feature can carry a set."""
    directions = _normalize_rows(basis.T)
    for _ in range(N_TYLER_ITERATIONS):
        directions = _normalize_rows(_whiten_rows(directions.T).T)
    return directions


def _whiten_rows(rows: FloatArray) -> FloatArray:
    """Return an orthonormal basis of the centered `rows`."""
    centered = rows - rows.mean(axis=1, keepdims=True)
    eigenvalues, eigenvectors = np.linalg.eigh((centered @ centered.T).astype(float))
    is_nonzero = eigenvalues > 1e-6 * eigenvalues.max(initial=0)
    return (eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])).T.astype(np.float32) @ centered


def _square_with_sign(loadings: FloatArray) -> FloatArray:
    return loadings * np.abs(loadings)


def _normalize_rows(rows: FloatArray) -> FloatArray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + np.float32(1e-30))
