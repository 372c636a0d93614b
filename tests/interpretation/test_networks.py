"""The members, names and export formats of networks."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from hostfactor._data.metadata import CLASSES, CONTINUOUS, MetadataColumn
from hostfactor._io.gene_sets import read_gene_sets
from hostfactor.interpretation import find_networks

GENES = [f"G{index}" for index in range(400)]


def write_gmt(path, rows):
    path.write_text("".join("\t".join(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def true_sets_path(cohort, tmp_path_factory):
    """Write a GMT file with each direction of the first three true factors, with gene names in lower case."""
    rows = []
    for factor in range(3):
        for suffix, sign in (("+", 1), ("-", -1)):
            genes = [f"g{gene}" for gene in np.flatnonzero(sign * cohort.loadings[factor] > 0)]
            rows.append([f"{factor}{suffix}", f"planted {factor}{suffix}", *genes])
    return write_gmt(tmp_path_factory.mktemp("sets") / "planted.gmt", rows)


def test_networks_are_named_after_their_true_sets_or_top_genes(classifier, true_sets_path):
    networks = find_networks(classifier, true_sets_path)
    named = networks.summary.dropna(subset="term")
    assert sorted(named["name"].str[:9]) == ["planted 0", "planted 1", "planted 2"]
    for up_term, down_term in zip(named["up_term"], named["down_term"], strict=True):
        assert sorted([up_term[-1], down_term[-1]]) == ["+", "-"]
    unnamed = networks.summary.drop(named.index).iloc[0]
    assert sorted(re.findall(r"G\d+", unnamed["name"])) == sorted(unnamed["top_genes"].split(",")[:3])
    assert (named["name"].str.split().str[-1] == named["direction"]).all()
    # Genes are spelled as in the expression data, and not as in the sets.
    assert networks.terms["genes"].str.fullmatch(r"G\d+(,G\d+)*").all()
    assert "letter case" in networks.notices[0]


def test_members_are_the_support_with_their_effects(classifier):
    genes = find_networks(classifier.model_).genes
    effects = genes.pivot(index="factor", columns="gene", values="effect")
    effects = effects.reindex(classifier.get_feature_names_out(), columns=classifier.feature_names_in_).fillna(0)
    np.testing.assert_allclose(effects, classifier.components_ * classifier.support_, rtol=1e-5)
    assert ((genes["direction"] == "up") == (genes["effect"] > 0)).all()


def test_dense_factor_has_members_by_the_default_rule_but_not_by_the_three_sd_rule(classifier):
    loadings = np.zeros((4, 400))
    loadings[0] = np.resize([0.5, -0.5], 400)
    loadings[1, :5] = 0.8
    factors = replace(classifier.model_.factors, loadings=loadings, support=loadings != 0)
    model = replace(classifier.model_, factors=factors)
    assert find_networks(model, rule="3sd").genes["factor"].value_counts().to_dict() == {"factor_2": 5}
    networks = find_networks(model)
    assert networks.genes["factor"].value_counts().to_dict() == {"factor_1": 400, "factor_2": 5}
    assert networks.summary["broad"].tolist()[:2] == [True, False]
    assert networks.displayed_genes["factor"].value_counts().to_dict() == {"factor_1": 400 // 10, "factor_2": 5}


def test_exports_have_the_strongest_genes_of_a_broad_network(classifier, tmp_path):
    support = classifier.model_.factors.support.copy()
    support[0] = False
    networks = find_networks(replace(classifier.model_, factors=replace(classifier.model_.factors, support=support)))
    networks.write_edges(tmp_path / "edges.tsv")
    networks.write_gmt(tmp_path / "networks.gmt")
    edges = pd.read_csv(tmp_path / "edges.tsv", sep="\t")
    is_broad = edges["source"] == "factor_1"
    assert (edges["member"] == ~is_broad).all()
    expected = networks.displayed_genes.query("factor == 'factor_1'")["gene"].tolist()
    assert len(expected) >= 30
    assert edges["target"][is_broad].tolist() == expected
    assert "factor_1_up" in read_gene_sets([tmp_path / "networks.gmt"])[0].terms


def test_term_with_low_coverage_does_not_name_a_network(classifier, tmp_path):
    genes = find_networks(classifier).genes.query("factor == 'factor_1' and direction == 'up'")["gene"].tolist()
    path = write_gmt(tmp_path / "sets.gmt", [["small", "na", *genes[:5]], ["all", "na", *GENES]])
    networks = find_networks(classifier, path)
    assert networks.terms.iloc[0][["term", "q"]].tolist() == ["small", pytest.approx(0, abs=1e-3)]
    assert networks.summary["term"].isna().all()


def test_low_overlap_reports_example_ids_and_skips_the_bundled_sets(classifier):
    networks = find_networks(classifier)
    assert networks.terms.empty
    assert [diagnostic.code for diagnostic in networks.diagnostics] == ["low_gene_set_overlap", "bundled_sets_skipped"]
    assert "'G0'" in networks.notices[0]
    assert "'ABCA1'" in networks.notices[0]


def test_probes_of_one_gene_count_once(classifier, tmp_path):
    gene_table = pd.DataFrame({"probe": GENES, "symbol": [f"S{index // 2}" for index in range(400)]})
    members = np.unique(np.flatnonzero(classifier.support_[0] & (classifier.components_[0] > 0)) // 2)
    path = write_gmt(tmp_path / "sets.gmt", [["set", "na", *(f"S{index}" for index in members)]])
    networks = find_networks(classifier, path, gene_table)
    assert len(networks.gene_set_index.background) == 200
    term = networks.terms.iloc[0]
    assert term["factor"] == "factor_1"
    assert term["overlap"] == term["list_size"] == len(members)


def test_exports_round_trip_with_escaped_names(classifier, tmp_path):
    probes = find_networks(classifier).genes["gene"][:2].tolist()
    gene_table = pd.DataFrame({"probe": probes, "symbol": ["=1+1", "two\twords\nhere"]})
    networks = find_networks(classifier, gene_table=gene_table)
    networks.write_gmt(tmp_path / "networks.gmt")
    networks.write_edges(tmp_path / "edges.tsv")
    (collection,) = read_gene_sets([tmp_path / "networks.gmt"])
    edges = pd.read_csv(tmp_path / "edges.tsv", sep="\t")
    assert edges["symbol"][:2].tolist() == ["'=1+1", "two words here"]
    symbols_by_set = edges.groupby(edges["source"] + "_" + edges["interaction"])["symbol"].agg(list)
    assert dict(zip(collection.terms, collection.members, strict=True)) == symbols_by_set.to_dict()
    np.testing.assert_allclose(edges["effect"], networks.genes["effect"], rtol=1e-3)


def test_explained_variance_is_the_adjusted_r2_of_least_squares():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 3, 40)
    age = rng.normal(size=40)
    scores = (codes - age + rng.normal(size=40))[:, None]
    cases = {CLASSES: (codes, np.eye(3)[codes]), CONTINUOUS: (age, np.column_stack([np.ones(40), age]))}
    for kind, (values, design) in cases.items():
        column = MetadataColumn("x", [None, *values[1:].tolist()], kind)
        residual_variance = np.linalg.lstsq(design[1:], scores[1:])[1] / (39 - design.shape[1])
        expected = 1 - residual_variance / scores[1:].var(ddof=1)
        np.testing.assert_allclose(column.compute_explained_variance(scores).adjusted_r2, expected)
    id_column = MetadataColumn("id", list(map(str, range(40))), CLASSES)
    assert id_column.compute_explained_variance(scores).adjusted_r2 == [0]
