"""The networks that many cohorts share, by group factor analysis of their principal components.

The components of all cohorts are stacked as if they were samples. Their leading subspace is rotated to sparse loadings
by the rotation of an ordinary fit. Unlike a pooled fit, this covers the genes that some platforms lack.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from atlas.cohorts import CohortSummary
from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._inference.rotation import fit_sparse_rotation
from hostfactor._model.gene_statistics import GeneStatistics

# About half of this many replicate. The others absorb single variable genes, which would otherwise join a network.
N_CANDIDATES = 150
# A gene is included if these fractions of the cohorts measure it and express it.
MIN_MEASURED_FRACTION = 0.29
MIN_EXPRESSED_FRACTION = 0.2
# The variance of a cohort's components is capped at that of the component with this index, because the few largest are
# often batches. The cohort's weight is this power of its size, so that no cohort dominates.
CAPPED_COMPONENT_INDEX = 3
COHORT_SIZE_POWER = 0.25
N_SUBSPACE_ITERATIONS = 6
N_OVERSAMPLES = 20
N_VARIMAX_ITERATIONS = 20
N_ROTATION_STEPS = 60
N_MARKERS = 20
# A network replicates if its coherence reaches this on two platforms. Candidates that are noise have 0.2 to 0.45.
MIN_COHERENCE = 0.55
MIN_PLATFORMS = 2


@dataclass(frozen=True, kw_only=True)
class SharedNetworks:
    """The K networks that replicate, in descending order of variance. The fields are those of `BloodAtlas`."""

    genes: pd.Index
    loadings: FloatArray
    marker_scores: FloatArray  # (K, G): the criterion by which genes are ranked as markers.
    correlation: FloatArray
    coherence: pd.DataFrame
    gene_statistics: GeneStatistics  # Without lineage markers, which depend on the labels.


@dataclass(frozen=True, kw_only=True)
class _Block:
    """A cohort's components on the atlas's genes, with 0 for the genes that it lacks."""

    summary: CohortSummary
    components: FloatArray
    is_measured: BoolArray

    @classmethod
    def from_summary(cls, summary: CohortSummary, genes: pd.Index) -> _Block:
        components = summary.components.reindex(columns=genes, fill_value=0).to_numpy(np.float32)
        return cls(summary=summary, components=components, is_measured=summary.mean.index.get_indexer(genes) >= 0)

    @property
    def weight(self) -> float:
        return self.summary.n_samples**COHORT_SIZE_POWER

    def compute_scores(self, loadings: FloatArray, gene_weights: FloatArray) -> FloatArray:
        """Regress each component on the networks, by weighted least squares over the measured genes."""
        weighted = loadings * (gene_weights**2 * self.is_measured)
        gram = (weighted @ loadings.T).astype(float)
        return np.linalg.lstsq(gram, weighted @ self.components.T)[0].T.astype(np.float32)


def fit_shared_networks(summaries: Sequence[CohortSummary], n_candidates: int = N_CANDIDATES) -> SharedNetworks:
    """Find `n_candidates` networks in the cohorts, and keep those that replicate."""
    genes = select_genes(summaries)
    blocks = [_Block.from_summary(summary, genes) for summary in summaries]
    coverage = np.mean([block.is_measured for block in blocks], axis=0, dtype=np.float32)
    # A gene that few cohorts measure has imprecise loadings, and must not determine the subspace or the rotation.
    gene_weights = np.sqrt(coverage)
    means = pd.DataFrame({summary.name: summary.mean.reindex(genes) for summary in summaries})
    sds = pd.DataFrame({summary.name: summary.sd.reindex(genes) for summary in summaries})
    relative_sds = (sds / sds.median()).median(axis=1).to_numpy(np.float32)

    subspace = _fit_subspace(blocks, gene_weights, n_candidates)
    rotation = fit_sparse_rotation(
        subspace, np.eye(n_candidates), relative_sds, N_ROTATION_STEPS, varimax_iterations=N_VARIMAX_ITERATIONS
    )
    candidates = (rotation @ subspace).astype(np.float32)
    skewness = np.sum((candidates - candidates.mean(axis=1, keepdims=True)) ** 3, axis=1, keepdims=True)
    candidates *= np.sign(skewness) / gene_weights

    coherence = measure_coherence(summaries, genes, candidates, gene_weights)
    platform_coherence = coherence.groupby([summary.platform for summary in summaries]).median().T
    replicated = np.flatnonzero((platform_coherence >= MIN_COHERENCE).sum(axis=1) >= MIN_PLATFORMS)

    loadings = candidates[replicated]
    scores = [block.compute_scores(loadings, gene_weights) for block in blocks]
    covariance = np.average([score.T @ score for score in scores], axis=0, weights=[block.weight for block in blocks])
    score_sds = np.sqrt(covariance.diagonal())
    loadings *= score_sds[:, None].astype(np.float32)
    order = np.argsort(-np.sum(loadings**2, axis=1), kind="stable")
    return SharedNetworks(
        genes=genes,
        loadings=loadings[order],
        marker_scores=loadings[order] * gene_weights * np.sqrt(relative_sds),
        correlation=(covariance / np.outer(score_sds, score_sds))[np.ix_(order, order)].astype(np.float32),
        coherence=platform_coherence.iloc[replicated[order]],
        gene_statistics=GeneStatistics(
            level=means.rank(pct=True).mean(axis=1).to_numpy(np.float32),
            sd=sds.median(axis=1).to_numpy(np.float32),
            coverage=coverage,
            reliability=_compute_reliability(blocks, scores),
            is_lineage_marker=np.zeros(len(genes), bool),
        ),
    )


def select_genes(summaries: Sequence[CohortSummary]) -> pd.Index:
    """Select the genes that enough cohorts measure and express, in alphabetical order."""
    measured_counts = pd.Series(np.concatenate([summary.mean.index for summary in summaries])).value_counts()
    expressed_counts = pd.Series(np.concatenate([summary.expressed_genes for summary in summaries])).value_counts()
    measured = measured_counts.index[measured_counts >= MIN_MEASURED_FRACTION * len(summaries)]
    expressed = expressed_counts.index[expressed_counts >= MIN_EXPRESSED_FRACTION * len(summaries)]
    return measured.intersection(expressed).sort_values()


def measure_coherence(
    summaries: Sequence[CohortSummary], genes: pd.Index, loadings: FloatArray, gene_weights: FloatArray
) -> pd.DataFrame:
    """Correlate two halves of each network's leading genes, given the other networks. The result has a row per cohort.

    It is low for one variable gene, for a batch of another cohort, and for a fragment of another network.
    """
    rows = {}
    for summary in summaries:
        block = _Block.from_summary(summary, genes)
        scores = block.compute_scores(loadings, gene_weights)
        weighted = loadings * (gene_weights * block.is_measured)
        leading = np.argpartition(-weighted, range(N_MARKERS), axis=1)[:, :N_MARKERS]
        rows[summary.name] = [
            _correlate_halves(block, scores, loadings, network, indices) for network, indices in enumerate(leading)
        ]
    return pd.DataFrame(rows).T


def _correlate_halves(
    block: _Block, scores: FloatArray, loadings: FloatArray, network: int, genes: IndexArray
) -> float:
    partial_residuals = block.components[:, genes] - scores @ loadings[:, genes]
    partial_residuals += np.outer(scores[:, network], loadings[network, genes])
    terms = partial_residuals * loadings[network, genes]
    first = terms[:, ::2].sum(axis=1)
    second = terms[:, 1::2].sum(axis=1)
    return float(first @ second / np.sqrt((first @ first) * (second @ second)))


def _fit_subspace(blocks: list[_Block], gene_weights: FloatArray, n_components: int) -> FloatArray:
    """Compute the principal axes of the stacked cohorts, by subspace iteration with EM for the unmeasured genes."""
    stacked = np.vstack([_equalize_components(block) for block in blocks]) * gene_weights
    stops = np.cumsum([len(block.components) for block in blocks])
    axes = np.random.default_rng(0).standard_normal((n_components + N_OVERSAMPLES, len(stacked)), np.float32) @ stacked
    for iteration in range(N_SUBSPACE_ITERATIONS):
        basis = np.linalg.qr(stacked @ (axes / np.linalg.norm(axes, axis=1, keepdims=True)).T).Q
        axes = basis.T @ stacked
        rotation = np.linalg.eigh((axes @ axes.T).astype(float)).eigenvectors[:, ::-1].astype(np.float32)
        axes = rotation.T @ axes
        # The first iteration's axes are still too random to impute from.
        if iteration:
            block_scores = np.split(basis @ rotation[:, :n_components], stops[:-1])
            for block, rows, scores in zip(blocks, np.split(stacked, stops[:-1]), block_scores, strict=True):
                rows[:, ~block.is_measured] = scores @ axes[:n_components, ~block.is_measured]
    return axes[:n_components]


def _equalize_components(block: _Block) -> FloatArray:
    """Cap the variance of a cohort's components, and scale the cap to the cohort's weight."""
    variances = np.sum(block.components**2, axis=1) / block.is_measured.sum()
    cap = variances[CAPPED_COMPONENT_INDEX]
    return block.components * (block.weight / np.sqrt(np.maximum(variances, cap)))[:, None].astype(np.float32)


def _compute_reliability(blocks: list[_Block], scores: list[FloatArray]) -> FloatArray:
    """Compute `GeneStatistics.reliability`, with a gene's covariances with the networks' scores as its profile."""
    profiles = [
        _normalize_columns((block_scores / np.linalg.norm(block_scores, axis=0)).T @ block.components)
        for block, block_scores in zip(blocks, scores, strict=True)
    ]
    total = np.sum(profiles, axis=0)
    return np.mean([np.vecdot(profile, _normalize_columns(total - profile), axis=0) for profile in profiles], axis=0)


def _normalize_columns(matrix: FloatArray) -> FloatArray:
    return matrix / np.maximum(np.linalg.norm(matrix, axis=0), np.float32(1e-6))
