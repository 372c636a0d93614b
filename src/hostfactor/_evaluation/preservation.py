"""The preservation of a model's networks in another cohort: a permutation test of their genes' coexpression."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._associations.multiple_testing import compute_q_values
from hostfactor._data.values import get_evenly_spaced_indices
from hostfactor._data.view import View
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.matching import match_views
from hostfactor._model.posterior import FactorPosterior
from hostfactor._model.prediction import standardize_view

# A network is tested on at most MAX_NETWORK_GENES of its strongest members, and needs MIN_NETWORK_GENES. One with fewer
# members, as a broad factor may have, is tested on the N_FALLBACK_GENES genes with the largest loadings.
MAX_NETWORK_GENES = 100
MIN_NETWORK_GENES = 5
N_FALLBACK_GENES = 30
MAX_PRESERVATION_SAMPLES = 1000
N_RANDOM_GENE_SETS = 999
PRESERVATION_MAX_Q = 0.05
# A preserved network has at least this fraction of its training coherence, which gene selection biases upward.
MIN_PRESERVED_FRACTION = 0.5
PRESERVED = "holds"
WEAKENED = "weaker"
NOT_PRESERVED = "does not hold"
UNTESTED = "too few genes"
PRESERVATION_VERDICTS = (PRESERVED, WEAKENED, NOT_PRESERVED, UNTESTED)


class _NetworkCoherence(NamedTuple):
    """One row of the preservation table. The field names are its column names."""

    n_genes: int
    in_training: float = np.nan
    coherence: float = np.nan
    p: float = np.nan


def compute_preservation(model: FittedModel, views: list[View]) -> pd.DataFrame:
    """Test whether each network's genes are still coexpressed in `views`, against random gene sets of the same size."""
    profiles, measured_genes = _compute_unit_profiles(model, views)
    factors = model.factors
    tested_genes = [
        _select_network_genes(factors.loadings[factor], factors.support[factor], measured_genes)
        for factor in range(factors.n_factors)
    ]
    n_random_genes = min(MAX_NETWORK_GENES, len(measured_genes))
    padded_signs = np.zeros((factors.n_factors, n_random_genes), np.float32)
    for factor, genes in enumerate(tested_genes):
        padded_signs[factor, : len(genes)] = np.sign(factors.loadings[factor, genes])
    random_gene_sets = np.random.default_rng(0).choice(measured_genes, (N_RANDOM_GENE_SETS, n_random_genes))
    null_coherences = compute_coherence(profiles, random_gene_sets, padded_signs)

    rows = []
    for factor, genes in enumerate(tested_genes):
        if len(genes) < MIN_NETWORK_GENES:
            rows.append(_NetworkCoherence(len(genes)))
            continue
        signs = padded_signs[factor, : len(genes)]
        coherence = compute_coherence(profiles, genes[None], signs).item()
        row = _NetworkCoherence(
            n_genes=len(genes),
            in_training=_compute_model_coherence(factors.select_features(genes), signs),
            coherence=coherence,
            p=float(np.mean(np.append(null_coherences[:, factor], coherence) >= coherence)),
        )
        rows.append(row)

    table = pd.DataFrame(rows, index=pd.Index(factors.names, name="factor"), columns=list(_NetworkCoherence._fields))
    is_tested = table["p"].notna()
    table["q"] = np.nan
    table.loc[is_tested, "q"] = compute_q_values(table["p"][is_tested].to_numpy(float))
    is_weakened = table["coherence"] < MIN_PRESERVED_FRACTION * table["in_training"]
    conditions = [~is_tested, table["q"] > PRESERVATION_MAX_Q, is_weakened]
    return table.assign(verdict=np.select(conditions, [UNTESTED, NOT_PRESERVED, WEAKENED], PRESERVED))


def compute_coherence(profiles: FloatArray, gene_sets: IndexArray, signs: FloatArray) -> FloatArray:
    """Compute the mean pairwise correlation in each row of `gene_sets`, with the genes multiplied by `signs`.

    `profiles` has a row per gene that is centered and has unit norm. If `signs` has a row for each of K networks, the
    result has K columns. A sign of 0 omits the gene.
    """
    n_genes = np.count_nonzero(signs, axis=-1)
    squared_norms = np.array([np.sum((signs @ profiles[genes]) ** 2, axis=-1) for genes in gene_sets])
    return (squared_norms - n_genes) / np.maximum(n_genes * (n_genes - 1), 1)


def _select_network_genes(loadings: FloatArray, is_member: BoolArray, measured_genes: IndexArray) -> IndexArray:
    """Select the genes on which a network is tested, from the strongest."""
    genes = np.argsort(-np.abs(loadings), kind="stable")
    genes = genes[is_member[genes]] if is_member.sum() >= MIN_NETWORK_GENES else genes[:N_FALLBACK_GENES]
    return genes[np.isin(genes, measured_genes)][:MAX_NETWORK_GENES]


def _compute_unit_profiles(model: FittedModel, views: list[View]) -> tuple[FloatArray, IndexArray]:
    """Center and normalize each gene in a subsample. Return a row per gene, and the indices of the genes that vary."""
    rows = get_evenly_spaced_indices(views[0].n_samples, MAX_PRESERVATION_SAMPLES)
    matched_views, _ = match_views(model, [view.take_rows(rows) for view in views])
    values = np.hstack([standardize_view(matched) for matched in matched_views])
    n_observed = np.sum(~np.isnan(values), axis=0)
    values = np.nan_to_num(values - np.nansum(values, axis=0) / np.maximum(n_observed, 1))
    norms = np.linalg.norm(values, axis=0)
    profiles = np.ascontiguousarray((values / np.maximum(norms, 1e-6)).T, np.float32)
    return profiles, np.flatnonzero(norms > 1e-6)


def _compute_model_coherence(factors: FactorPosterior, signs: FloatArray) -> float:
    """Compute the coherence of all genes of `factors` under the covariance that the factor model implies."""
    n_genes = len(signs)
    covariance = factors.multiply_by_covariance(np.eye(n_genes))
    scaled_signs = signs / np.sqrt(covariance.diagonal())
    return float((scaled_signs @ covariance @ scaled_signs - n_genes) / (n_genes * (n_genes - 1)))
