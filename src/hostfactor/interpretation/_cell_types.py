"""The relative abundance of blood cell types, from their marker genes.

A score is the mean of a cell type's standardized markers, in contrast with the cell types that it would otherwise
follow. The atlas imputes the markers that a platform lacks. The atlas's own networks make worse scores, because a
network is a state more than a lineage: that of CD8 T cells omits the naive ones.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.view import View
from hostfactor._errors import InputError, emit_warning
from hostfactor._formatting import format_items
from hostfactor._model.blood_atlas import CELL_TYPE_KIND, BloodAtlas, load_bundled_atlas
from hostfactor._preprocessing.normalized_logs import fit_normalized_logs, iter_normalized_logs
from hostfactor._preprocessing.quality_control import MIN_SAMPLES
from hostfactor._settings import Settings, validate_settings
from hostfactor.interpretation._expression import standardize_logs

# The lists are model-labelled. benchmarks/blood_atlas.py checks them against the profiles of sorted cells.
MARKERS = {
    "neutrophil": "FCGR3B CSF3R CXCR2 CXCR1 MME VNN2 AQP9 FPR1 NCF4 MXD1 BASP1 NAMPT ALPL MNDA NCF2",
    "monocyte": "CD14 VCAN FCN1 CSF1R CPVL CD33 CD300E MS4A6A CST3 LGALS2 SLC7A7 TGFBI CD86 LRP1 KYNU",
    "b_cell": "CD19 MS4A1 CD79A CD79B CD22 BANK1 BLK FCRLA PAX5 VPREB3 FCRL2 EBF1",
    "plasma_cell": "JCHAIN MZB1 TNFRSF17 TXNDC5 DERL3 IGHA1 IGHG1 GLDC CD38",
    "cd4_t_cell": "CD40LG IL7R MAL ICOS CD28 TRAT1 CD5 LEF1 CCR7 TSHZ2 AQP3 CTLA4",
    "cd8_t_cell": "CD8A CD8B",
    "nk_cell": "KLRF1 NCAM1 NCR1 KLRD1 SH2D1B SPON2 CLIC3 IL2RB AKR1C3 S1PR5 CD160",
    "eosinophil": "CLC SIGLEC8 ALOX15 PRSS33 OLIG2 CCL23 IL5RA PTGDR2",
    "basophil": "HDC CPA3 MS4A2 GATA2 AKAP12 ENPP3",
    "plasmacytoid_dendritic_cell": "CLEC4C LILRA4 SERPINF1 DNASE1L3 SCAMP5",
    "platelet": "PPBP PF4 ITGA2B GP9 GNG11 TUBB1 TREML1 SH3BGRL2",
    "red_cell": "ALAS2 SLC4A1 CA1 AHSP EPB42 GYPB SELENBP1 HBD",
    "t_cell": "CD3D CD3E CD3G CD2 CD5 CD6 THEMIS TRAT1 BCL11B LCK",
    "lymphocyte": "CD3D CD3E CD2 CD79A CD247 LCK ETS1 CD7 EVL CD96 SKAP1 CD79B",
    "effector_t_cell": "GZMH GZMK CCL5 KLRG1 LAG3 EOMES CD3G THEMIS",
}
# The columns of the result. Effector T cells only serve a contrast.
CELL_TYPES = tuple(name for name in MARKERS if name != "effector_t_cell")
# The disjoint populations that make up nearly all leukocytes.
LEUKOCYTE_TYPES = ("neutrophil", "monocyte", "b_cell", "cd4_t_cell", "cd8_t_cell", "nk_cell")
# The weight in a score of another type's markers. Naive CD8 cells have the markers of CD4 cells, effector CD8 cells
# have those of NK cells, and some NK cells have CD8A. Neutrophils and lymphocytes are nearly complementary fractions.
CONTRASTS = {
    ("cd4_t_cell", "cd8_t_cell"): -0.3,
    ("nk_cell", "cd8_t_cell"): -0.25,
    ("cd8_t_cell", "effector_t_cell"): 0.3,
    ("cd8_t_cell", "nk_cell"): -0.15,
    ("neutrophil", "lymphocyte"): -0.7,
    ("lymphocyte", "neutrophil"): -0.7,
}
# The variance of a standardized gene that the atlas's networks leave unexplained.
NOISE_VARIANCE = 0.4
# Centered values have no levels to recognize blood by. They are taken for blood if at least this many markers have
# correlations that follow the atlas's this closely. Whole blood mostly has 0.7 to 0.9, and tumors up to 0.3.
MIN_PATTERN_MARKERS = 20
MIN_PATTERN_CORRELATION = 0.5


class CellScores(NamedTuple):
    """The scores of one cohort."""

    scores: pd.DataFrame
    is_blood: bool


def score_cell_types(X: Any, *, scale: str = "auto") -> pd.DataFrame:
    """Score the relative abundance of the cell types of blood in each sample of one cohort.

    Parameters
    ----------
    X : DataFrame or AnnData of shape (n_samples, n_genes)
        Whole blood or PBMC, on any scale. Genes are named by symbol, Ensembl id or Entrez id.
    scale : {"auto", "counts", "linear", "log", "ct"}, default="auto"
        The scale of the values, as in the estimators. By default, it is detected.

    Returns
    -------
    DataFrame
        One row per sample and one column per cell type, with mean 0 and standard deviation 1. The scores compare
        samples, and are not fractions. A cell type of which no marker is measured has NaN.
    """
    from hostfactor.estimators._views import convert_views, get_sample_ids

    validate_settings(Settings(scale=scale))
    view = convert_views(X, None)[0]
    if view.genes is None:
        raise InputError("X has no gene names. Pass a DataFrame whose columns are genes, or an AnnData.")
    if view.n_samples < MIN_SAMPLES:
        raise InputError(f"Cell scores compare samples, so they need at least {MIN_SAMPLES}; X has {view.n_samples}.")
    result = score_view(view, load_bundled_atlas(), scale)
    if result is None:
        raise InputError(
            f"X has no marker of a blood cell, such as FCGR3B or CD8A. Its genes are {format_items(view.genes, 3)}. "
            "Put samples in rows, and name the genes by symbol, Ensembl id or Entrez id."
        )
    if not result.is_blood:
        emit_warning("X does not look like blood, and the cell scores have been validated only in blood.")
    sample_ids = get_sample_ids(X)
    return result.scores if sample_ids is None else result.scores.set_axis(sample_ids)


def compute_cell_scores(
    view: View, scale: str = "auto", symbols: Mapping[str, str] | None = None
) -> pd.DataFrame | None:
    """Score the raw `view` of one cohort, or return None if it is not blood. `symbols` maps its ids to symbols."""
    if view.genes is None or view.present_mask.sum() < MIN_SAMPLES:
        return None
    try:
        result = score_view(view, load_bundled_atlas(), scale, symbols)
    except InputError:
        # A model can read values that cannot be preprocessed alone, and the optional scores must not fail its tests.
        return None
    return result.scores if result is not None and result.is_blood else None


def score_view(
    view: View, blood_atlas: BloodAtlas, scale: str = "auto", symbols: Mapping[str, str] | None = None
) -> CellScores | None:
    """Score every sample that has `view`, one batch at a time. The result is None if no marker varies."""
    atlas_genes = blood_atlas.atlas.genes
    marker_weights = build_marker_weights(atlas_genes)
    is_marker = marker_weights.any(axis=1).to_numpy()
    genes = list(dict.fromkeys(view.genes or []))
    gene_indices = blood_atlas.atlas.find_genes([symbols.get(gene, gene) for gene in genes] if symbols else genes)
    if not is_marker[gene_indices[gene_indices >= 0]].any():
        return None

    fit = fit_normalized_logs(view, scale, {genes[index] for index in np.flatnonzero(gene_indices >= 0)})
    transform = fit.transform
    atlas_indices = gene_indices[transform.selected_indices]
    marker_columns = np.flatnonzero(is_marker[atlas_indices])
    if not marker_columns.size:
        return None

    weights = _compute_feature_weights(blood_atlas, marker_weights.to_numpy(), atlas_indices)
    batch_scores = []
    marker_gram = np.zeros((len(marker_columns), len(marker_columns)))
    for logs in iter_normalized_logs(fit):
        standardized = standardize_logs(logs, transform.mean, transform.sd)
        batch_scores.append(standardized @ weights)
        marker_gram += standardized[:, marker_columns].T @ standardized[:, marker_columns]

    scores = pd.DataFrame(np.nan, index=pd.Index(view.get_sample_ids(), name="sample"), columns=list(CELL_TYPES))
    scores.loc[view.present_mask] = np.vstack(batch_scores)
    measured_genes = {atlas_genes[index] for index in atlas_indices[marker_columns]}
    scores[[name for name in CELL_TYPES if measured_genes.isdisjoint(MARKERS[name].split())]] = np.nan

    statistics = blood_atlas.atlas.gene_statistics
    assert statistics is not None
    has_blood_levels = statistics.take_genes(atlas_indices).is_same_tissue(transform.mean)
    is_blood = has_blood_levels or _has_blood_correlations(marker_gram, blood_atlas, atlas_indices[marker_columns])
    return CellScores((scores - scores.mean()) / scores.std(ddof=0), is_blood)


def build_marker_weights(genes: list[str]) -> pd.DataFrame:
    """Build the weight of each of `genes` in each score, for a platform that measures every marker."""
    means = pd.DataFrame({name: pd.Series(1.0, markers.split()) for name, markers in MARKERS.items()})
    means = means.reindex(genes).fillna(0)
    means /= means.sum()
    weights = means[list(CELL_TYPES)]
    for (cell_type, other_type), weight in CONTRASTS.items():
        weights[cell_type] += weight * means[other_type]
    return weights


def _compute_feature_weights(blood_atlas: BloodAtlas, marker_weights: FloatArray, indices: IndexArray) -> FloatArray:
    """Compute the weights of the features, which are the atlas's genes at `indices`.

    The probes of a marker share its weight. An absent marker is replaced by its posterior mean under the atlas's factor
    model, which is linear in the features. Only the cell types' networks contribute to it, so that an induced response
    is not read as a change in composition.
    """
    loadings = blood_atlas.atlas.loadings
    probe_counts = np.bincount(indices, minlength=len(marker_weights))
    is_absent = probe_counts == 0
    feature_loadings = loadings[:, indices] / probe_counts[indices].astype(np.float32)
    precision = feature_loadings @ loadings[:, indices].T + NOISE_VARIANCE * np.linalg.inv(blood_atlas.correlation)
    is_cell_type = np.array([label.kind == CELL_TYPE_KIND for label in blood_atlas.atlas.labels])
    network_weights = is_cell_type[:, None] * (loadings[:, is_absent] @ marker_weights[is_absent])
    score_weights = np.linalg.solve(precision.astype(float), network_weights)
    return (marker_weights[indices] / probe_counts[indices, None] + feature_loadings.T @ score_weights).astype(float)


def _has_blood_correlations(gram: FloatArray, blood_atlas: BloodAtlas, indices: IndexArray) -> bool:
    """Return whether the markers at `indices`, whose Gram matrix is `gram`, correlate as they do in the atlas."""
    if len(indices) < MIN_PATTERN_MARKERS:
        return False
    loadings = blood_atlas.atlas.loadings[:, indices]
    expected = loadings.T @ blood_atlas.correlation @ loadings
    observed = gram / np.sqrt(np.outer(gram.diagonal(), gram.diagonal()))
    pairs = np.triu_indices(len(indices), 1)
    return bool(np.corrcoef(observed[pairs], expected[pairs])[0, 1] >= MIN_PATTERN_CORRELATION)
