"""A whole build of the atlas, with a cache of the cohorts' summaries and of the networks on disk."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory

from atlas.cohorts import CohortSummary, read_summary, select_cohorts
from atlas.labels import REJECTED_KIND, find_parents, match_labels, read_label_table
from atlas.networks import N_MARKERS, SharedNetworks, fit_shared_networks
from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._model.atlas import Atlas
from hostfactor._model.blood_atlas import CELL_TYPE_KIND, BloodAtlas

DEFAULT_CACHE_DIRECTORY = Path(__file__).parents[1] / ".atlas_cache"
# A marker scores at least this fraction of its network's best, so that a small network is not padded with noise.
MIN_MARKER_FRACTION = 0.3


def build_blood_atlas(
    data_directory: Path, excluded: Collection[str] = (), cache_directory: Path | None = DEFAULT_CACHE_DIRECTORY
) -> BloodAtlas:
    """Build the atlas from the cohorts in `data_directory`, without `excluded` and all that share people with them.

    The cache does not notice changes to the data or to the package. Pass None to compute everything anew.
    """
    table = select_cohorts(excluded)
    fit_networks = _open_cache(cache_directory, "cohorts.py", "networks.py").cache(_fit_networks)
    networks = fit_networks(data_directory.resolve(), table.to_dict("records"), cache_directory)
    return label_networks(networks, read_label_table(), table.index.tolist())


def load_summaries(data_directory: Path, rows: Sequence[dict], cache_directory: Path | None) -> list[CohortSummary]:
    """Summarize the cohorts in `rows`, which are records of cohorts.tsv."""
    read = _open_cache(cache_directory, "cohorts.py").cache(read_summary)
    return [
        read(data_directory / row["directory"], None if pd.isna(row["series"]) else row["series"], row["platform"])
        for row in rows
    ]


def label_networks(networks: SharedNetworks, label_table: pd.DataFrame, cohorts: list[str]) -> BloodAtlas:
    """Give the networks their labels and markers, drop the rejected ones, merge families, and sort them by id."""
    labels = match_labels(networks.marker_scores, networks.genes, label_table)
    order = [index for index in np.argsort([label.id for label in labels]) if labels[index].kind != REJECTED_KIND]
    labels = [labels[index] for index in order]
    loadings = networks.loadings[order]
    correlation = networks.correlation[np.ix_(order, order)]
    basis = merge_families(loadings, correlation, find_parents(labels, label_table))
    inverse = np.linalg.inv(basis)
    covariance = inverse.T @ correlation @ inverse
    score_sds = np.sqrt(covariance.diagonal())

    markers = [_select_markers(pd.Series(scores, networks.genes)) for scores in basis @ networks.marker_scores[order]]
    lineage_markers = {
        gene for label, genes in zip(labels, markers, strict=True) if label.kind == CELL_TYPE_KIND for gene in genes
    }
    is_lineage_marker = np.array([gene in lineage_markers for gene in networks.genes])
    return BloodAtlas(
        atlas=Atlas(
            genes=networks.genes.tolist(),
            loadings=(score_sds[:, None] * basis @ loadings).astype(np.float32),
            labels=labels,
            gene_statistics=replace(networks.gene_statistics, is_lineage_marker=is_lineage_marker),
        ),
        markers=markers,
        correlation=(covariance / np.outer(score_sds, score_sds)).astype(np.float32),
        coherence=networks.coherence.to_numpy(np.float32)[order],
        platforms=networks.coherence.columns.tolist(),
        cohorts=cohorts,
    )


def merge_families(loadings: FloatArray, correlation: FloatArray, parents: IndexArray) -> FloatArray:
    """Compute the change of basis that makes each parent its family's first principal axis, and its children contrasts.

    Many cohorts split a module such as the plasma cells' in two. A small cohort supports only one factor for it, which
    would otherwise match either part. The axis is that of the parent's leading genes: over all genes, independent
    components are orthogonal even if they share their markers. `parents` has each network's parent, or -1.
    """
    basis = np.eye(len(loadings))
    for parent in np.unique(parents[parents >= 0]):
        children = np.flatnonzero(parents == parent)
        family = np.append(parent, children)
        marker_loadings = loadings[:, np.argsort(-loadings[parent])[:N_MARKERS]]
        cholesky = np.linalg.cholesky(correlation[np.ix_(family, family)])
        weights = cholesky @ np.linalg.svd(cholesky.T @ marker_loadings[family], full_matrices=False).U[:, 0]
        basis[parent, family] = weights * np.sign(weights[0])
        axis = basis[parent] @ marker_loadings
        basis[children] -= np.outer(marker_loadings[children] @ axis / (axis @ axis), basis[parent])
    return basis


def _select_markers(scores: pd.Series) -> list[str]:
    leading = scores.nlargest(N_MARKERS)
    return leading.index[leading >= MIN_MARKER_FRACTION * leading.max()].tolist()


def _fit_networks(data_directory: Path, rows: Sequence[dict], cache_directory: Path | None) -> SharedNetworks:
    return fit_shared_networks(load_summaries(data_directory, rows, cache_directory))


def _open_cache(cache_directory: Path | None, *source_names: str) -> Memory:
    """Open a cache that is specific to the contents of the given source files."""
    sources = b"".join((Path(__file__).parent / name).read_bytes() for name in source_names)
    return Memory(cache_directory and cache_directory / hashlib.sha256(sources).hexdigest()[:12], verbose=0)
