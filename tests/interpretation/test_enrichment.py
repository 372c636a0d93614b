"""The matching of gene sets to modeled genes, and the hypergeometric test."""

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from hostfactor._associations.multiple_testing import compute_q_values
from hostfactor._io.gene_sets import GeneSets
from hostfactor.interpretation._enrichment import (
    GeneSetTable,
    compute_enrichment,
    compute_hypergeometric_tails,
    index_gene_sets,
)
from hostfactor.interpretation._gene_sets import Annotation, load_bundled_sets

GENES = [f"G{index}" for index in range(200)]


def make_table(**members):
    collection = GeneSets(source="test", terms=list(members), names=list(members), members=list(members.values()))
    return GeneSetTable.from_collections([collection])


@settings(max_examples=20)
@given(st.integers(0, 2**32))
def test_enrichment_agrees_with_a_direct_computation(seed):
    rng = np.random.default_rng(seed)
    background = GENES[:60]
    gene_lists = {(name, "up"): rng.choice(60, rng.integers(8, 30), replace=False) for name in "fg"}
    # The sets have repeated members, members that are not in the background, and any part of the first list.
    members = {f"t{index}": rng.choice(GENES[:90], rng.integers(1, 20)).tolist() for index in range(15)}
    members["planted"] = []
    for index, genes in enumerate(members.values()):
        genes += [GENES[gene] for gene in gene_lists["f", "up"][: 2 * index]]
    enrichment = compute_enrichment(gene_lists, index_gene_sets(make_table(**members), background))
    assert "planted" in enrichment["term"].tolist()

    modeled_members = {term: set(genes) & set(background) for term, genes in members.items()}
    tested_sets = {term: genes for term, genes in modeled_members.items() if len(genes) >= 3}
    for (factor, _), gene_list in gene_lists.items():
        overlaps = [[GENES[gene] for gene in gene_list if GENES[gene] in genes] for genes in tested_sets.values()]
        set_sizes = list(map(len, tested_sets.values()))
        p_values = stats.hypergeom.sf(np.array(list(map(len, overlaps))) - 1, 60, set_sizes, len(gene_list))
        columns = {"genes": map(",".join, overlaps), "p": p_values, "q": stats.false_discovery_control(p_values)}
        expected = pd.DataFrame(columns, list(tested_sets)).query("q <= 0.05").sort_index()
        actual = enrichment[enrichment["factor"] == factor].set_index("term")
        assert actual["p"].is_monotonic_increasing
        assert actual["genes"].to_dict() == expected["genes"].to_dict()
        np.testing.assert_allclose(actual[["p", "q"]].sort_index(), expected[["p", "q"]])


@given(st.integers(2, 30_000), st.integers(0, 2**32))
def test_tails_agree_with_scipy_for_every_overlap_above_the_mean(background_size, seed):
    rng = np.random.default_rng(seed)
    list_sizes = rng.integers(1, min(background_size, 3000), 20)
    set_sizes = rng.integers(1, background_size, 20)
    overlaps = rng.integers(set_sizes * list_sizes // background_size + 1, np.minimum(set_sizes, list_sizes) + 1)
    expected = stats.hypergeom.sf(overlaps - 1, background_size, set_sizes, list_sizes)
    tails = compute_hypergeometric_tails(overlaps, set_sizes, list_sizes, background_size)
    np.testing.assert_allclose(tails, expected, rtol=1e-8, atol=1e-290)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30), st.integers(0, 30))
def test_q_values_agree_with_scipy_when_large_p_values_are_omitted(p_values, n_omitted):
    expected = stats.false_discovery_control(p_values + [1] * n_omitted)[: len(p_values)]
    q_values = compute_q_values(np.array(p_values), len(p_values) + n_omitted)
    np.testing.assert_allclose(q_values, expected, atol=1e-300)


def test_bundled_sets_are_indexed_once_per_process():
    assert Annotation().gene_set_table is Annotation(rule="3sd").gene_set_table


def test_random_lists_are_rarely_enriched_in_the_bundled_sets():
    background = sorted({gene for genes in load_bundled_sets()[3].members for gene in genes})
    rng = np.random.default_rng(0)
    gene_lists = {
        (str(index), "up"): rng.choice(len(background), rng.integers(5, 300), replace=False) for index in range(300)
    }
    index = index_gene_sets(Annotation().gene_set_table, background)
    assert len(index.terms) > 5000
    assert compute_enrichment(gene_lists, index)["factor"].nunique() <= 0.05 * len(gene_lists)


def test_redundant_term_is_folded_into_the_more_significant_one():
    table = make_table(
        redundant=GENES[1:10] + GENES[50:55], best=GENES[:10], distinct=GENES[10:16], unrelated=GENES[100:150]
    )
    enrichment = compute_enrichment({("f", "up"): np.arange(16)}, index_gene_sets(table, GENES)).set_index("term")
    assert enrichment["folded_into"].to_dict() == {"best": "", "redundant": "best", "distinct": ""}
    assert enrichment.loc["best", "fold"] == 200 / 16


def test_case_is_ignored_only_if_the_match_is_unambiguous():
    background = ["Ifit1", "Mx1", "ENSG00000000003.15", "Abc", "ABc", "Dl"]
    table = make_table(a=["IFIT1", "MX1", "ENSG00000000003", "ABC", "dl"], b=["ifit1", "Mx1", "Abc"])
    index = index_gene_sets(table, background, measured_genes=["dl"])
    assert [np.flatnonzero(row).tolist() for row in index.membership.toarray()] == [[0, 1], [0, 1], [0], [1], [], []]
    assert index.n_matched == 4
    assert index.n_inexact == 2
