"""Cell type scores."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostfactor import InputError, score_cell_types
from hostfactor._data.gene_ids import load_gene_id_tables
from hostfactor._data.view import View
from hostfactor._model.blood_atlas import load_blood_atlas
from hostfactor.bundled import influenza
from hostfactor.interpretation._cell_types import MARKERS, build_marker_weights, compute_cell_scores
from hostfactor.interpretation._expression import standardize_logs
from tests.support.command_line import read_tsv, run_command

NETWORKS = {
    "neutrophil": "neutrophils",
    "monocyte": "classical monocytes",
    "b_cell": "B cells",
    "plasma_cell": "plasma cells",
    "cd4_t_cell": "T cells (CD4 and naive)",
    "cd8_t_cell": "CD8 effector T cells",
    "nk_cell": "NK cells",
}
INTERFERON = "type I interferon response"


@pytest.fixture(scope="module")
def blood(simulate_blood):
    return simulate_blood([*NETWORKS.values(), INTERFERON], seed=0, n_samples=150, n_genes=3000)


@pytest.fixture(scope="module")
def blood_scores(blood):
    return score_cell_types(blood[0])


def make_view(frame):
    return View(frame.to_numpy(), list(frame.columns), list(frame.index))


def test_each_score_follows_its_own_cell_type_most(blood, blood_scores):
    for cell_type, network in NETWORKS.items():
        correlations = blood[1].corrwith(blood_scores[cell_type])
        assert correlations.idxmax() == network
        assert correlations[network] > 0.6


def test_scores_are_standardized_and_indexed_like_the_input(blood, blood_scores):
    assert blood_scores.index.equals(blood[0].index)
    assert blood_scores.columns[:7].tolist() == list(NETWORKS)
    np.testing.assert_allclose(blood_scores[list(NETWORKS)].mean(), 0, atol=1e-9)
    np.testing.assert_allclose(blood_scores[list(NETWORKS)].std(ddof=0), 1)


def test_every_marker_is_in_the_atlas():
    assert {gene for markers in MARKERS.values() for gene in markers.split()} <= set(load_blood_atlas().genes)


def test_complete_markers_give_their_plain_weighted_mean():
    atlas = load_blood_atlas()
    weights = build_marker_weights(atlas.genes)
    weights = weights[weights.any(axis=1)]
    levels = pd.Series(atlas.gene_statistics.level, atlas.genes)
    genes = weights.index.union(levels.index[::20])
    logs = pd.DataFrame(np.random.default_rng(0).normal(size=(20, len(genes))), columns=genes) + 4 + 8 * levels[genes]
    expected = pd.DataFrame(standardize_logs(logs.to_numpy()), columns=genes)[weights.index] @ weights
    expected = (expected - expected.mean()) / expected.std(ddof=0)
    np.testing.assert_allclose(score_cell_types(logs, scale="log"), expected, atol=1e-4)


@pytest.mark.parametrize("variant", ["counts", "linear", "centered", "ensembl", "entrez", "probes"])
def test_scores_do_not_depend_on_the_scale_or_the_ids(blood, blood_scores, variant):
    X = blood[0]
    rng = np.random.default_rng(0)
    tables = load_gene_id_tables()
    if variant == "counts":
        X = pd.DataFrame(rng.poisson(2**X * rng.uniform(2, 20, (len(X), 1))), X.index, X.columns)
    elif variant == "linear":
        X = 2**X
    elif variant == "centered":
        X = (X - X.mean()) / X.std()
    elif variant == "probes":
        X = pd.concat([X, X.iloc[:, ::2]], axis=1)
    else:
        identities = tables.by_ensembl_id if variant == "ensembl" else tables.by_entrez_id
        X = X.rename(columns={gene.symbol: gene_id for gene_id, gene in identities.items()})
    scores = compute_cell_scores(make_view(X))
    assert scores.corrwith(blood_scores)[list(NETWORKS)].min() > 0.93


@settings(max_examples=4)
@given(st.integers(0, 1000))
def test_scores_do_not_depend_on_the_order_of_genes_or_samples(seed):
    genes = " ".join(MARKERS.values()).split()[:60]
    X = pd.DataFrame(np.random.default_rng(seed).normal(8, 1, (12, len(genes))), columns=genes)
    shuffled = X.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)
    with pytest.warns(UserWarning, match="does not look like blood"):
        scores = [score_cell_types(frame, scale="log") for frame in (X, shuffled)]
    pd.testing.assert_frame_equal(scores[1].sort_index(), scores[0], atol=1e-3, check_index_type=False)


def test_absent_markers_are_imputed_without_the_interferon_response(blood):
    X, truth = blood
    absent = MARKERS["monocyte"].split()[1:] + MARKERS["cd8_t_cell"].split()
    X = X.drop(columns=absent, errors="ignore")
    scores = score_cell_types(X)
    assert scores["cd8_t_cell"].isna().all()
    correlations = truth.corrwith(scores["monocyte"])
    assert correlations["classical monocytes"] > truth["classical monocytes"].corr(X["CD14"]) + 0.1
    assert abs(correlations[INTERFERON]) < 0.2


def test_other_tissue_gets_no_automatic_scores(blood):
    X = blood[0].apply(np.random.default_rng(0).permutation)
    is_marker = load_blood_atlas().match_genes(list(X.columns)).gene_statistics.is_lineage_marker
    assert compute_cell_scores(make_view(X)) is not None
    assert compute_cell_scores(make_view(X - 3 * is_marker)) is None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_values_that_cannot_be_preprocessed_alone_get_no_automatic_scores(blood):
    assert compute_cell_scores(make_view(blood[0].iloc[[0] * 5].reset_index(drop=True))) is None


def test_invalid_input_names_the_remedy(blood):
    X = blood[0]
    with pytest.raises(InputError, match="no gene names"):
        score_cell_types(X.to_numpy())
    with pytest.raises(InputError, match="Put samples in rows"):
        score_cell_types(X.T)
    with pytest.raises(InputError, match="at least 4; X has 3"):
        score_cell_types(X[:3])
    with pytest.raises(InputError, match="scale"):
        score_cell_types(X, scale="tpm")


def test_influenza_lowers_lymphocytes_and_raises_monocytes():
    X, metadata = influenza()
    scores = score_cell_types(X[metadata["hours"].between(45, 84)])
    differences = scores.groupby(metadata["label"]).mean().diff().loc["symptomatic"]
    assert differences["lymphocyte"] < -0.5 < 0.5 < differences["monocyte"]


def test_fit_writes_the_same_scores(simulate_blood, tmp_path):
    X, _ = simulate_blood(list(NETWORKS.values()), seed=1, n_samples=20, n_genes=600)
    X.T.to_csv(tmp_path / "expression.csv", index_label="gene")
    run_command(f"fit {tmp_path}/expression.csv --out {tmp_path}/out")
    expected = score_cell_types(X)[list(NETWORKS)]
    np.testing.assert_allclose(read_tsv(tmp_path / "out/cell_types.tsv")[list(NETWORKS)], expected, atol=1e-3)


def test_scores_follow_measured_fractions(shared_data):
    directory = shared_data / "sets" / "cells_sdy420"
    scores = score_cell_types(read_tsv(directory / "expression.tsv.gz").T)
    fractions = read_tsv(directory / "samples.tsv")[["cd8_pos_t_cells", "nk_cells"]]
    cd8 = fractions.corrwith(scores["cd8_t_cell"], method="spearman")
    nk = fractions.corrwith(scores["nk_cell"], method="spearman")
    assert cd8["cd8_pos_t_cells"] > 0.65
    assert nk["nk_cells"] > 0.45
    assert max(cd8["nk_cells"], nk["cd8_pos_t_cells"]) < 0.1
