"""The comparison of the networks of several fits, in Python and on the command line."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostfactor import FactorModel, InputError, compare_networks
from hostfactor._data.gene_ids import load_gene_id_tables
from hostfactor.interpretation._comparison import cluster_factors
from hostfactor.interpretation._similarity import MIN_SIMILARITY
from hostfactor.report._comparison import comparison_report
from tests.support.command_line import read_text, read_tsv, run_command

SHARED = ["type I interferon response", "platelets", "B cells"]


@pytest.fixture(scope="module")
def cohorts(simulate_blood):
    """Simulate two cohorts that share three networks. The second is linear, and has Ensembl ids."""
    first, first_scores = simulate_blood([*SHARED, "red cells"], seed=1)
    second, second_scores = simulate_blood([*SHARED, "cell cycle"], seed=2)
    ensembl_ids = {gene.symbol: gene_id for gene_id, gene in load_gene_id_tables().by_ensembl_id.items()}
    return {"a": (first, first_scores), "b": (2 ** second.rename(columns=ensembl_ids), second_scores)}


@pytest.fixture(scope="module")
def unguided_models(cohorts):
    return {name: FactorModel(atlas=None).fit(X) for name, (X, _) in cohorts.items()}


@pytest.fixture(scope="module")
def guided_models(cohorts):
    return {name: FactorModel(atlas="blood").fit(X) for name, (X, _) in cohorts.items()}


@pytest.mark.parametrize("guided_names", ["", "a", "ab"])
def test_rows_join_the_factors_of_the_same_true_network(cohorts, unguided_models, guided_models, guided_names):
    models = unguided_models | {name: guided_models[name] for name in guided_names}
    table = compare_networks(models)
    rows = {}
    for name, (X, truth) in cohorts.items():
        scores = pd.DataFrame(np.asarray(models[name].transform(X)), X.index, models[name].get_feature_names_out())
        assert sorted(table[f"factor:{name}"].dropna()) == sorted(scores.columns)
        for network in truth:
            factor = scores.corrwith(truth[network]).abs().idxmax()
            rows[name, network] = table[table[f"factor:{name}"] == factor].iloc[0]
    for network in SHARED:
        assert rows["a", network].name == rows["b", network].name
        assert rows["a", network]["name"].startswith(network)
        assert pd.notna(rows["a", network]["atlas_id"]) == bool(guided_names)
    assert rows["a", "red cells"]["n_models"] == rows["b", "cell cycle"]["n_models"] == 1


def test_reversed_and_reordered_factors_of_any_organism_are_matched(classifier):
    model = classifier.model_
    factors = model.factors.select_factors(np.array([2, 0, 3, 1]))
    factors = replace(factors, loadings=factors.loadings * np.array([[1], [-1], [1], [1]]))
    table = compare_networks([classifier, replace(model, factors=factors)]).sort_values("factor:model_1")
    assert table["factor:model_2"].tolist() == ["factor_2", "factor_4", "factor_1", "factor_3"]
    assert (table["sign:model_1"] * table["sign:model_2"]).tolist() == [-1, 1, 1, 1]
    np.testing.assert_allclose(table["similarity"], 1, rtol=1e-5)


@pytest.mark.parametrize("n_genes", [30, 400])
def test_permuted_gene_names_give_no_match(cohort, n_genes):
    X = cohort.X.iloc[:, :n_genes]
    permuted = X.set_axis(np.random.default_rng(0).permutation(X.columns), axis=1)
    models = [FactorModel().fit(X), FactorModel().fit(permuted)]
    table = compare_networks(models)
    assert len(table) >= 4
    assert (table["n_models"] == 1).all()
    assert "No network is in more than one model." in comparison_report(models).html()


def test_model_without_factors_has_an_empty_column(cohort, classifier):
    with pytest.warns(UserWarning, match="No factor was found"):
        noise = FactorModel().fit(cohort.X.apply(np.random.default_rng(0).permutation))
    assert compare_networks([classifier, noise])["factor:model_2"].isna().tolist() == [True] * 4
    assert "0 networks are in both models" in comparison_report([noise, noise]).html()


@given(st.integers(0, 10_000), st.integers(2, 4))
def test_clusters_partition_the_factors_and_respect_studies_and_identities(seed, n_studies):
    rng = np.random.default_rng(seed)
    studies = np.repeat(np.arange(n_studies), 4).tolist()
    identities = [identity for _ in range(n_studies) for identity in rng.permutation(["x", "y", None, None, None])[:4]]
    strength = np.triu(rng.random((len(studies), len(studies))), 1)
    strength += strength.T
    clusters = cluster_factors(strength, studies, identities)
    assert sorted(index for cluster in clusters for index in cluster) == list(range(len(studies)))
    for cluster in clusters:
        assert len({studies[index] for index in cluster}) == len(cluster)
        cluster_identities = [identities[index] for index in cluster if identities[index]]
        if cluster_identities:
            assert cluster_identities == [cluster_identities[0]] * identities.count(cluster_identities[0])
        elif len(cluster) > 1:
            assert strength[np.ix_(cluster, cluster)].sum() >= MIN_SIMILARITY * len(cluster) * (len(cluster) - 1)


def test_invalid_models_are_named(cohort, classifier, unguided_models):
    with pytest.raises(InputError, match="two or more models; got 1"):
        compare_networks([classifier])
    with pytest.raises(InputError, match="list or a dict"):
        compare_networks(classifier)
    with pytest.raises(InputError, match="'model_2' is a FactorModel, and not a fitted"):
        compare_networks([classifier, FactorModel()])
    with pytest.raises(InputError, match=r"shares only 0 genes.*'G0'.*--gene-table"):
        compare_networks([classifier, unguided_models["a"]])
    with pytest.raises(InputError, match="'model_2' have no names"):
        compare_networks([classifier, FactorModel().fit(cohort.X.to_numpy())])


def test_names_stay_text_in_the_page(unguided_models):
    page = comparison_report({"<b>x</b>": unguided_models["a"], "name": unguided_models["b"]})
    assert "<b>x</b>" not in page.html()
    assert len(page.tables["Networks in two or more models"]) == len(SHARED)


@pytest.mark.slow
def test_command_maps_probes_by_the_gene_table_and_protects_a_fit(cohorts, unguided_models, tmp_path):
    X = cohorts["a"][0]
    probes = [f"{index}_at" for index in range(X.shape[1])]
    X.set_axis(probes, axis=1).T.to_csv(tmp_path / "probes.csv", index_label="probe")
    pd.DataFrame({"probe": probes, "symbol": X.columns}).to_csv(tmp_path / "genes.csv", index=False)
    run_command(f"fit {tmp_path}/probes.csv --gene-table {tmp_path}/genes.csv --out {tmp_path}/array")
    unguided_models["b"].save(tmp_path / "sequencing.npz")
    command = f"compare {tmp_path}/array {tmp_path}/sequencing.npz --out {tmp_path}"

    assert "3 networks are in both models" in run_command(f"{command}/out").stdout
    table = read_tsv(tmp_path / "out/comparison.tsv")
    assert table[["factor:array", "factor:sequencing"]].notna().all(axis=1).sum() == len(SHARED)
    assert len(read_tsv(tmp_path / "out/pairs.tsv")) == len(SHARED)
    assert "platelets" in read_text(tmp_path / "out/report.html")
    assert "platelets" in read_text(tmp_path / "out/comparison.svg")

    assert "Choose another --out" in run_command(f"{command}/array", exit_code=2).stderr
    assert (tmp_path / "array/networks.tsv").exists()
    run_command(f"compare {tmp_path}/array --out {tmp_path}/out", exit_code=2)
