"""The names and kinds of networks, inside and outside the atlas."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostfactor import FactorModel
from hostfactor._model.blood_atlas import load_bundled_atlas
from hostfactor.bundled import influenza
from hostfactor.interpretation import find_networks
from hostfactor.interpretation._names import make_names_distinct
from hostfactor.report import make_report

NETWORKS = ["type I interferon response", "platelets", "neutrophils", "sex (Y chromosome genes)"]


@pytest.fixture(scope="module")
def blood(simulate_blood):
    return simulate_blood(NETWORKS, seed=0)[0]


@pytest.fixture(scope="module")
def unguided_model(blood):
    return FactorModel(atlas=None).fit(blood).model_


@pytest.fixture(scope="module")
def guided_model(blood):
    return FactorModel().fit(blood).model_


def test_atlas_network_loses_its_name_if_no_marker_is_among_its_top_genes(blood, guided_model):
    factor = guided_model.atlas_ids.index("blood_009")
    blood_atlas = load_bundled_atlas()
    markers = blood_atlas.markers[[label.id for label in blood_atlas.atlas.labels].index("blood_009")]
    loadings = guided_model.factors.loadings.copy()
    loadings[factor, np.isin(guided_model.modeled_genes, markers)] = 0
    factors = replace(guided_model.factors, loadings=loadings, replicability=np.full(len(loadings), 0.3))
    model = replace(guided_model, factors=factors)
    networks = find_networks(model)
    network = networks.summary.iloc[factor]
    assert network[["atlas_id", "atlas_name", "kind"]].tolist() == ["blood_009", "platelets", None]
    assert network["name"].endswith(" up")
    is_from_atlas = networks.summary["atlas_id"].notna()
    assert np.flatnonzero(networks.fails_to_replicate & is_from_atlas).tolist() == [factor]
    assert "Its prior was the atlas network “platelets”" in make_report(model, blood).html()


def test_atlas_networks_have_their_names_ids_and_kinds(guided_model):
    networks = find_networks(guided_model)
    summary = networks.summary.set_index("name")
    assert networks.summary["atlas_id"].tolist() == guided_model.atlas_ids
    assert summary.loc[NETWORKS, "atlas_id"].tolist() == ["blood_018", "blood_009", "blood_001", "blood_046"]
    assert summary.loc[NETWORKS, "kind"].tolist() == ["process", "cell type", "cell type", "genotype"]
    assert networks.is_nuisance.set_axis(summary.index)[NETWORKS].tolist() == [False, False, False, True]


@pytest.mark.parametrize(("sign", "direction"), [(1, "up"), (-1, "down")])
def test_new_network_is_named_after_the_atlas_network_that_it_resembles(unguided_model, sign, direction):
    factors = replace(unguided_model.factors, loadings=sign * unguided_model.factors.loadings)
    summary = find_networks(replace(unguided_model, factors=factors)).summary
    assert set(summary["name"]) == {f"{name} {direction}" for name in NETWORKS}
    assert summary["atlas_id"].isna().all()


def test_term_that_coincides_with_a_network_beats_a_larger_one_with_a_smaller_p_value(tmp_path):
    rng = np.random.default_rng(0)
    genes = [f"G{index}" for index in range(3000)]
    X = pd.DataFrame(rng.normal(8, 1, (60, len(genes))), columns=genes)
    X[genes[:50]] += 2 * rng.normal(size=(60, 1))
    sets = {"specific": genes[:30], "general": genes[:110]}
    (tmp_path / "sets.gmt").write_text("\n".join("\t".join([name, name, *members]) for name, members in sets.items()))
    networks = find_networks(FactorModel().fit(X), tmp_path / "sets.gmt")
    assert networks.terms.sort_values("p")["name"].tolist() == ["general", "specific"]
    assert networks.summary["name"].tolist() == ["specific up"]


@pytest.mark.slow
@pytest.mark.parametrize("cohort_name", ["lupus_1", "lupus_2", "lupus_3", "lupus_4"])
def test_type_i_interferon_has_one_name_in_all_lupus_cohorts(shared_data, cohort_name):
    X = pd.read_csv(shared_data / "sets" / cohort_name / "expression.tsv.gz", sep="\t", index_col=0).T
    summary = find_networks(FactorModel(atlas=None).fit(X)).summary
    network = summary[summary["top_genes"].str.contains("IFI44L")].iloc[0]
    assert network["name"] == "type I interferon response up"
    assert network["up_term"] == "interferon alpha response"


def test_copies_of_a_factor_have_distinct_names(classifier):
    factors = classifier.model_.factors.select_factors(np.array([0, 0, 1, 1]))
    names = find_networks(replace(classifier.model_, factors=factors)).summary["name"]
    assert names.is_unique
    assert names.str.contains(r" (?:up|down)\b").all()


@given(st.lists(st.tuples(st.sampled_from(["a", "A", "b", "a (G)"]), st.sampled_from(["", "G", "H"])), max_size=8))
def test_names_become_distinct_and_keep_their_start(pairs):
    names = [name for name, _ in pairs]
    distinct = make_names_distinct(names, [gene for _, gene in pairs])
    assert len({name.casefold() for name in distinct}) == len(names)
    assert all(map(str.startswith, distinct, names, strict=True))


def test_deletion_polymorphism_is_a_genotype_in_any_tissue():
    rng = np.random.default_rng(0)
    deleted = ["GSTM1", "GSTM2", "GSTT1", "UGT2B17", "RHD"]
    X = pd.DataFrame(rng.normal(8, 0.3, (80, 200)), columns=[*deleted, *(f"G{index}" for index in range(195))])
    X[deleted] += 3 * rng.integers(0, 2, (80, 1))
    assert find_networks(FactorModel().fit(X)).summary["kind"].tolist() == ["genotype"]


@pytest.mark.slow
@pytest.mark.parametrize("atlas", ["blood", None])
def test_array_background_of_the_demo_is_technical(atlas):
    networks = find_networks(FactorModel(atlas=atlas).fit(influenza()[0]))
    assert networks.summary["kind"].iloc[0] == "technical"
    assert networks.summary["name"].is_unique
    assert networks.summary["name"].str.startswith("type I interferon response").sum() == 1
